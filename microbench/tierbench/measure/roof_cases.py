"""Lists the cases of `roofs`: probes on each set of CPUs, and a large GEMM in case a library beats them."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

from tierbench.errors import Message
from tierbench.host.facts import free_bytes
from tierbench.host.topology import cpu_list_text
from tierbench.measure.backends import CpuSet, OpenBackend, cpu_set
from tierbench.measure.cases import Cases
from tierbench.measure.jobs import ProbeJob, Target, Task
from tierbench.measure.processor_cases import processor_tasks
from tierbench.measure.records import roofs
from tierbench.measure.request import ProblemToTime, ThreadCount
from tierbench.results import Host
from tierbench.results.machine import Cpu
from tierbench_kernels.backend import TF32
from tierbench_kernels.backends.peer import on_arm
from tierbench_kernels.caches import cache_bytes, dram_buffer_bytes
from tierbench_kernels.precision import FORMATS, LAYER_PRECISIONS, PRECISIONS
from tierbench_kernels.problem import GemmProblem

# Why a set of CPUs is measured, which decides what runs there:
#   asked    a requested thread count: every backend's roofs, and the libraries
#   part     one core type, or the first node: the CPU's roofs, and the libraries
#   node     a further node: only the CPU's roofs, as the libraries would repeat themselves
#   scaling  a point of the scaling curve: one compute roof, and main memory
Purpose: TypeAlias = Literal["asked", "part", "node", "scaling"]
_GEMM_DEPTH = 1024  # small enough that a library which sums int8 in fp32 stays exact
_LARGEST_SIDE = 4096
_WORKER_MEMORY_SHARE = 0.5  # of the free memory, for the workers that are open together
_PROBER_BYTES = 2**26  # a worker that runs probes, not counting its buffers
_LIBRARY_BYTES = 2**28  # a worker that has imported a large library


def cpu_sets_to_measure(host: Host, threads: Sequence[ThreadCount]) -> dict[CpuSet, Purpose]:
    """Returns the sets of CPUs to measure, each with its purpose.

    Each thread count gets a set on the whole host and one on each core type. Each NUMA node gets a set for
    the largest count. The default counts are one and all, with the scaling curve's points in between.
    """
    counts: Sequence[ThreadCount] = threads or [1, "all"]
    known = {cpu.number: cpu for cpu in host.topology}
    cpus = [known[number] for number in host.cpus if number in known]
    purposes: dict[CpuSet, Purpose] = {}

    def add(purpose: Purpose, sets: Iterable[CpuSet]) -> None:
        purposes.update(
            {each: purpose for each in sorted(sets, key=lambda s: s.threads) if each not in purposes}
        )

    def within(part: Sequence[int]) -> list[CpuSet]:
        return sorted(each for count in counts if (each := cpu_set(host, count, part)).cpus)

    add("asked", (cpu_set(host, count) for count in counts))
    for part in _group_cpus(cpus, lambda cpu: cpu.core_type):
        add("part", within(part))
    for index, part in enumerate(_group_cpus(cpus, lambda cpu: cpu.node)):
        add("node" if index else "part", within(part)[-1:])
    if not threads:
        add("scaling", (cpu_set(host, count) for count in _scaling_counts(cpus, host.threads)))
    return purposes


def split_by_memory(needed_bytes: Mapping[CpuSet, int], budget_bytes: float) -> list[list[CpuSet]]:
    """Splits the CPU sets into groups whose workers fit in memory together. An oversized set goes alone."""
    groups: list[list[CpuSet]] = []
    for each, size_bytes in needed_bytes.items():
        if not groups or sum(needed_bytes[other] for other in groups[-1]) + size_bytes > budget_bytes:
            groups.append([])
        groups[-1].append(each)
    return groups


def _group_cpus(cpus: Sequence[Cpu], key: Callable[[Cpu], Hashable]) -> list[list[int]]:
    """Groups the CPUs by `key`. The result is empty unless there are several groups."""
    parts: dict[Hashable, list[int]] = {}
    for cpu in cpus:
        parts.setdefault(key(cpu), []).append(cpu.number)
    return list(parts.values()) if len(parts) > 1 else []


def _scaling_counts(cpus: Sequence[Cpu], most: int) -> set[int]:
    """Returns the thread counts of the scaling curve, up to `most`.

    They are the powers of two and two counts where the curve should bend: the physical cores of the first
    core type and NUMA node, and all the physical cores.
    """
    leading = {cpu.core for cpu in cpus if (cpu.core_type, cpu.node) == (cpus[0].core_type, cpus[0].node)}
    bends = {len(leading), len({cpu.core for cpu in cpus})}
    return {count for count in {2**power for power in range(most.bit_length())} | bends if 0 < count <= most}


def list_roof_cases(cases: Cases) -> None:
    request, backends, host = cases.request, cases.backends, cases.backends.host
    purposes = cpu_sets_to_measure(host, request.threads)
    precisions = list(dict.fromkeys(FORMATS[name].arithmetic for name in request.roof_precisions))
    # Each backend is opened on the first set of CPUs, to learn what it is.
    opened = backends.open_all(request.backends, list(purposes)[:1])
    if backends.probes_whole_processor():
        specs = [*request.backends, *filter(roofs.installed, roofs.libraries_for_precisions(precisions))]
        opened = backends.open_all(specs, list(purposes)[:1])
    probers = {prober.target.spec: prober for prober in map(backends.prober, opened) if prober}
    cpu_probers = [spec for spec, prober in probers.items() if prober.facts.device == "cpu"]
    libraries = [each for each in opened if each.target.spec not in probers]
    cpu_libraries = [each.target.spec for each in libraries if each.facts.device == "cpu"]
    libraries_on = {cpus: cpu_libraries if why in ("asked", "part") else [] for cpus, why in purposes.items()}

    wanted = {cpus: libraries_on[cpus] for cpus, why in purposes.items() if why == "asked" or cpu_probers}
    needed_bytes = _needed_bytes(cases, len(cpu_probers), wanted)
    turns = split_by_memory(needed_bytes, _WORKER_MEMORY_SHARE * free_bytes(host))
    probe_precisions = [*precisions, *[TF32] * ("fp32" in precisions)]
    probes: list[Task] = []
    for turn in turns:
        for cpus in turn:
            on_curve = purposes[cpus] == "scaling"
            probing = [
                backends.open(spec, cpus) for spec in (probers if purposes[cpus] == "asked" else cpu_probers)
            ]
            tasks = backends.probe_tasks(probing, probe_precisions[:1] if on_curve else probe_precisions)
            probes += filter(_belongs_on_curve, tasks) if on_curve else tasks
            if purposes[cpus] in ("asked", "part"):
                probes += processor_tasks(backends, probing, tasks)
            for spec in libraries_on[cpus]:
                add_large_gemms(cases, backends.open(spec, cpus), precisions)
        if len(turns) > 1:  # a worker is restarted when its turn begins
            for target in backends:
                backends.pool.kill_worker(target)

    cases.probes = list(dict.fromkeys(probes))  # an accelerator's probes repeat on every set of CPUs
    if cases.probes and precisions != list(LAYER_PRECISIONS):  # warn only if precisions were chosen
        _warn_of_unprobed(cases, precisions)
    for library in (each for each in libraries if each.facts.accelerator):
        side, precisions = _LARGEST_SIDE, _precisions_with_unreached_units(cases, library.facts.device)
        _add_gemms(
            cases, library.target, [GemmProblem(m=side, n=side, k=side, precision=p) for p in precisions]
        )

    def targets(sets: Sequence[CpuSet]) -> set[Target]:
        return {target for target in backends if (target.threads, target.cpus) in sets}

    cases.worker_sets = list(map(targets, turns))
    cases.scaling_only = targets([cpus for cpus, purpose in purposes.items() if purpose == "scaling"])
    if len(turns) > 1:
        cases.reserved_bytes = max(sum(needed_bytes[cpus] for cpus in turn) for turn in turns)


def large_gemm(precision: str, threads: int) -> GemmProblem:
    """Returns a GEMM of about 1024^3 MACs per thread, capped so that its reference stays cheap."""
    side = min(256 * math.isqrt(16 * threads), _LARGEST_SIDE)
    return GemmProblem(m=side, n=side, k=_GEMM_DEPTH, precision=precision)


def add_large_gemms(cases: Cases, library: OpenBackend, precisions: Iterable[str]) -> None:
    _add_gemms(cases, library.target, [large_gemm(name, library.target.threads) for name in precisions])


def _add_gemms(cases: Cases, target: Target, problems: Iterable[GemmProblem]) -> None:
    for problem in problems:
        if not cases.backends[target].facts.capabilities.lacks(problem):
            subject = ProblemToTime(str(problem), problem, 1)
            cases.add_kernel(subject, cases.backends[target], "warm", skipped=_slow_algorithms())


def _slow_algorithms() -> tuple[str, ...]:
    """Returns the libraries' int8 algorithms that give up speed, and so cannot set a roof."""
    return ("exact", "u8u8") if on_arm() else ("exact", "u8u8", "s8s8")


def _warn_of_unprobed(cases: Cases, precisions: Sequence[str]) -> None:
    probed = {name for _, job in cases.probes if isinstance(job, ProbeJob) for name in job.roofs(precisions)}
    if missing := [name for name in precisions if name not in probed]:
        text = f"There is no {' or '.join(missing)} roof, as none of these backends has a probe for it."
        cases.backends.warnings.append(Message(text, "no-roofs"))


def _precisions_with_unreached_units(cases: Cases, device: str) -> list[str]:
    """Returns the GEMM precisions for which this device has a faster unit than its probe can reach."""
    names = (
        "fp32" if name == TF32 else name
        for target, job in cases.probes
        if isinstance(job, ProbeJob) and job.unreached and cases.backends[target].facts.device == device
        for name in job.roofs(cases.backends.probed_precisions)
    )
    return [name for name in dict.fromkeys(names) if name in PRECISIONS]


def _needed_bytes(cases: Cases, probers: int, libraries_on: Mapping[CpuSet, list[str]]) -> dict[CpuSet, int]:
    """Returns the memory for the workers of each set of CPUs that fits, and warns of each that does not."""
    host, needed_bytes = cases.backends.host, dict[CpuSet, int]()
    for cpus, libraries in libraries_on.items():
        numbers = cpus.cpus or host.cpus
        prober_bytes = _PROBER_BYTES + cache_bytes(numbers) + dram_buffer_bytes(numbers)
        size_bytes = probers * prober_bytes + len(libraries) * _LIBRARY_BYTES
        if size_bytes <= free_bytes(host) or not needed_bytes:  # the first is open already
            needed_bytes[cpus] = size_bytes
        else:
            text = (
                f"CPUs {cpu_list_text(numbers)} have no roofs: their workers need about "
                f"{size_bytes // 10**6:,} MB, and {free_bytes(host) // 10**6:,} MB is free. "
                "Free some memory, or name fewer with --cpus."
            )
            cases.backends.warnings.append(Message(text, "no-roofs"))
    return needed_bytes


def _belongs_on_curve(task: Task) -> bool:
    """Whether the probe belongs on a scaling curve. A cache level's probe does not."""
    return isinstance(task.job, ProbeJob) and task.job.capacity_bytes is None
