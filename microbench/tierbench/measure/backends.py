"""Chooses the CPUs for each backend that a request names, opens it in a worker, and finds its roof probes."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tierbench.errors import InputError, Message
from tierbench.host.facts import read_host
from tierbench.host.sensors.accelerators import instruments_of
from tierbench.host.sensors.meter import Meter
from tierbench.host.sensors.sysfs import Conditions
from tierbench.host.topology import cpu_list_text, parse_cpu_list, working_order
from tierbench.measure.jobs import BackendFacts, JobError, ProbeJob, Target, Task
from tierbench.measure.request import CpuChoice, ThreadCount
from tierbench.measure.worker.pool import WorkerPool
from tierbench.results import Host
from tierbench.results.machine import UNKNOWN_DEVICE, BackendEntry, Cpu
from tierbench.roofline.bound import BackendKey, Ceilings
from tierbench.runtimes.onnxruntime import providers
from tierbench.runtimes.registry import CARD_RUNTIMES, backend_names, runtime_names
from tierbench.wording import plural
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.caches import allowed_cpus, cache_bytes

NATIVE = "native"
_ISA_OVERRIDE_BACKENDS = (NATIVE, "cython")  # the backends that read TIERBENCH_ISA


class CpuSet(NamedTuple):
    threads: int
    cpus: tuple[int, ...] | None  # None where the threads outnumber the CPUs, and so are not pinned


def can_pin() -> bool:
    return hasattr(os, "sched_setaffinity")


def chosen_host(choice: CpuChoice, threads: Sequence[ThreadCount]) -> Host:
    """Describes this machine, restricted to the CPUs that `--cpus` names."""
    if choice is None:
        return read_host()
    if not can_pin():
        raise InputError("--cpus: only Linux can pin threads to CPUs; leave it out")
    try:
        cpus = parse_cpu_list(choice if isinstance(choice, str) else ",".join(map(str, choice)))
    except ValueError as error:
        raise InputError(f"--cpus: {error}; write a list such as 0-3,8") from error
    if not cpus:
        raise InputError("--cpus: name at least one CPU, as in 0-3,8")
    allowed = allowed_cpus()
    if outside := set(cpus) - set(allowed):
        raise InputError(
            f"--cpus: {cpu_list_text(outside)} is offline or outside this process's affinity mask; "
            f"choose from {cpu_list_text(allowed)}"
        )
    if (most := max((count for count in threads if count != "all"), default=0)) > len(cpus):
        raise InputError(
            f"--threads {most} needs as many CPUs, but --cpus {cpu_list_text(cpus)} gives {len(cpus)}; "
            "lower --threads or name more"
        )
    return read_host(allowed=cpus)


def cpu_set(host: Host, count: ThreadCount, among: Sequence[int] | None = None) -> CpuSet:
    """Returns the first `count` CPUs of the host, or of `among`. "all" stays within any cgroup quota."""
    cpus = host.cpus if among is None else working_order(among, host.topology)
    threads = min(host.threads, len(cpus)) if count == "all" else count
    return CpuSet(threads, tuple(cpus[:threads]) if threads <= len(cpus) else None)


def placement(cpus: Sequence[int] | None, topology: Sequence[Cpu]) -> str | None:
    """Describes these CPUs beyond their thread count, such as "4 E-cores" or "48 cores, node 1".

    Cores are counted where the machine has several types or where threads share them, and nodes are named
    where it has several. On a plain machine the result is None.
    """
    members = [cpu for cpu in topology if cpu.number in (cpus or ())]
    cores = Counter({cpu.core: cpu.core_type for cpu in members}.values())
    parts = []
    if len({cpu.core_type for cpu in topology}) > 1 or cores.total() < len(members):
        parts += [plural(count, name) for name, count in cores.items()]
    nodes = {cpu.node for cpu in members if cpu.node is not None}
    if nodes and len({cpu.node for cpu in topology}) > 1:
        parts.append(f"node{'s' * (len(nodes) > 1)} {cpu_list_text(nodes)}")
    return ", ".join(parts) or None


def is_default_placement(cpus: Sequence[int] | None, topology: Sequence[Cpu]) -> bool:
    """Whether these CPUs have the core types and nodes that this many threads get by default."""
    first = working_order((cpu.number for cpu in topology), topology)[: len(cpus or ())]
    return placement(cpus, topology) == placement(first, topology)


@dataclass(frozen=True)
class OpenBackend:
    """A backend on one set of CPUs. If it failed to open, `error` says why and it runs nothing."""

    target: Target
    facts: BackendFacts
    error: JobError | None = None
    placement: str | None = None
    has_default_cpus: bool = True  # see `is_default_placement`
    cache_bytes: int = 0
    meter: Meter = field(default_factory=Meter)  # measures its power
    sensor: Callable[[], Conditions] | None = None  # reads an accelerator's clocks and temperature

    @property
    def key(self) -> BackendKey:
        return BackendKey(self.facts.device, *self.cpu_set, self.facts.name, self.facts.isa)

    @property
    def cpu_set(self) -> CpuSet:
        """The threads and CPUs that its records show. An accelerator always shows one thread and no CPUs."""
        return CpuSet(1, None) if self.facts.accelerator else CpuSet(self.target.threads, self.target.cpus)

    @property
    def is_runtime_only(self) -> bool:
        """Whether it runs only whole networks, and has no kernels."""
        return not self.error and not self.facts.capabilities.precisions

    @property
    def is_gpu_library(self) -> bool:
        """Whether it runs networks on a card in PyTorch or ONNX Runtime, and not on our executor."""
        return self.facts.accelerator is not None and self.facts.name in CARD_RUNTIMES

    @property
    def is_library(self) -> bool:
        return self.is_gpu_library or self.facts.name in runtime_names()

    @property
    def is_simulated(self) -> bool:
        return self.facts.basis == "simulated"

    def keeps_weights_on_chip(self, weight_bytes: int, ceilings: Ceilings) -> bool:
        """Whether the weights fit an accelerator's cache that has no roof, so that bounds omit them."""
        accelerator = self.facts.accelerator
        unprobed = not any(level.capacity_bytes for level in ceilings.levels)
        return accelerator is not None and unprobed and weight_bytes <= accelerator.cache_bytes

    def entry(self) -> BackendEntry:
        if self.error:
            return BackendEntry(spec=self.target.spec, available=False, reason=self.error.reason)
        return BackendEntry(
            spec=self.target.spec,
            available=True,
            device=self.facts.device,
            isa=self.facts.isa,
            versions={name: str(version) for name, version in self.facts.versions.items()},
            precisions={kind: list(names) for kind, names in self.facts.capabilities.precisions.items()},
        )


def with_forced_isa(spec: str) -> str:
    """Adds TIERBENCH_ISA to the spec, so that a record's command works without that variable."""
    forced = os.environ.get("TIERBENCH_ISA")
    return f"{spec}:{forced}" if spec in _ISA_OVERRIDE_BACKENDS and forced else spec


def open_in_worker(pool: WorkerPool, host: Host, spec: str, cpu_set: CpuSet) -> OpenBackend:
    target, error = Target(spec, *cpu_set), None
    try:
        facts = pool.open(target)
    except JobError as caught:
        name, _, selector = spec.partition(":")
        facts = BackendFacts(name, UNKNOWN_DEVICE, selector or None, "measured", Capabilities({}), {})
        # By the backend protocol, a backend's messages start with its name. Tables show that already.
        error = JobError(caught.status, caught.reason.removeprefix(f"{spec}: "))
    if facts.accelerator:
        return OpenBackend(target, facts, cache_bytes=facts.accelerator.cache_bytes)
    where, is_default = (
        placement(target.cpus, host.topology),
        is_default_placement(target.cpus, host.topology),
    )
    return OpenBackend(target, facts, error, where, is_default, cache_bytes(target.cpus or host.cpus))


class OpenBackends(dict[Target, OpenBackend]):
    """The distinct backends of a run. `native` and `native:avx2` count as one if AVX2 is the widest ISA."""

    def __init__(self, pool: WorkerPool, host: Host, meter: Meter, provider: str | None = None) -> None:
        self.pool, self.host, self.meter = pool, host, meter
        # With a card's provider, `onnxruntime` means the backend on that card.
        self._spec_overrides = {providers.BACKEND: providers.choose_provider(provider).spec}
        self.warnings: list[Message] = []
        self.probed_precisions: set[str] = set()  # every precision that was passed to `probe_tasks`
        self._probes_by_target: dict[Target, list[ProbeJob]] = {}
        self._by_spec: dict[tuple[str, CpuSet], OpenBackend] = {}
        self._explicitly_named: set[Target] = set()

    def entries(self) -> list[BackendEntry]:
        return list({target.spec: backend.entry() for target, backend in self.items()}.values())

    def open_all(
        self, specs: Sequence[str], cpu_sets: Sequence[CpuSet], named: bool = True
    ) -> list[OpenBackend]:
        """Opens each spec on each set of CPUs, and returns the backends. `all` means every backend.

        Simulators are slow, so one is kept only if some call listed it by name with `named` set.
        """
        names = [name for spec in specs for name in (backend_names() if spec == "all" else [spec])]
        entered = {}
        for cpu_set, name in itertools.product(cpu_sets, names):
            backend = self.open(with_forced_isa(self._spec_overrides.get(name, name)), cpu_set)
            if named and name in specs:
                self._explicitly_named.add(backend.target)
            entered[backend.target] = backend
        for target, backend in list(entered.items()):
            if backend.is_simulated and target not in self._explicitly_named:
                del entered[target]
                self.pop(target, None)
                self.pool.kill_worker(target)
        self.update(entered)
        return list(entered.values())

    def open(self, spec: str, cpu_set: CpuSet) -> OpenBackend:
        """Opens a backend once. An accelerator gets one worker, on the first set of CPUs given."""
        for (opened_spec, opened_cpus), backend in self._by_spec.items():
            if opened_spec == spec and (opened_cpus == cpu_set or backend.facts.accelerator):
                return backend
        backend = open_in_worker(self.pool, self.host, spec, cpu_set)
        if backend.error and backend.error.status == "invalid":
            forced = os.environ.get("TIERBENCH_ISA") and spec in map(with_forced_isa, _ISA_OVERRIDE_BACKENDS)
            source = f"TIERBENCH_ISA={backend.facts.isa}" if forced else f"--backend {spec}"
            raise InputError(f"{source}: {backend.error.reason}")
        self.warnings += backend.facts.warnings
        if same := next((other for other in self.values() if other.key == backend.key), None):
            self.pool.kill_worker(backend.target)
        backend = same or self._with_sensors(backend)
        self[backend.target] = self._by_spec[spec, cpu_set] = backend
        return backend

    def prober(self, backend: OpenBackend) -> OpenBackend | None:
        """Returns the backend whose probes give this one's roofs: itself, `native`, or its accelerator's."""
        if self._probes(backend):
            return backend
        device, cpu_set = backend.facts.device, CpuSet(backend.target.threads, backend.target.cpus)
        if device == "cpu":
            prober = self.open(NATIVE, cpu_set)
            if prober.error:  # as when the widest instruction set fails its self-check
                prober = self.open(with_forced_isa(NATIVE), cpu_set)
            if prober.error and not backend.error:
                self.warnings.append(Message(f"The CPU has no roofs: {prober.error.reason}", "no-roofs"))
            return prober
        if not backend.facts.accelerator:
            return None
        try:
            prober = self.open(device, cpu_set)
        except InputError:  # no backend is named after its device
            return None
        if prober.error:
            self.warnings.append(Message(f"{device} has no roofs: {prober.error.reason}", "no-roofs"))
        return prober if self._probes(prober) else None

    def probes_whole_processor(self) -> bool:
        """Whether some roofs come from a `native` that is not held to one instruction set.

        A library uses the whole processor, so only then may its rate become a roof.
        """
        probers = list(map(self.prober, list(self.values())))
        return any(spec == NATIVE and backend in probers for (spec, _), backend in self._by_spec.items())

    def probe_tasks(self, probers: Sequence[OpenBackend], precisions: Collection[str]) -> list[Task]:
        """Returns tasks for the compute probes of these precisions, and for all probes of other kinds."""
        self.probed_precisions.update(precisions)
        tasks = [
            Task(prober.target, probe)
            for prober in probers
            for probe in self._probes(prober)
            if probe.roofs(precisions)
        ]
        return list(dict.fromkeys(tasks))

    def _probes(self, backend: OpenBackend) -> list[ProbeJob]:
        target = backend.target
        if target not in self._probes_by_target:
            try:
                self._probes_by_target[target] = [] if backend.error else self.pool.probes(target)
            except JobError as error:
                self._probes_by_target[target] = []
                text = f"{target.spec} has no roofs, as its probes did not load: {error.reason}."
                self.warnings.append(Message(text, "no-roofs"))
        return self._probes_by_target[target]

    def _with_sensors(self, backend: OpenBackend) -> OpenBackend:
        if backend.is_simulated:
            return replace(backend, meter=Meter(self.meter.clock, "a simulator's power is not its device's"))
        if not backend.facts.accelerator:
            return replace(backend, meter=self.meter)
        for other in self.values():
            if other.sensor and other.facts.device == backend.facts.device:
                return replace(backend, meter=other.meter, sensor=other.sensor)
        meter, sensor = instruments_of(backend.facts.accelerator, self.meter)
        return replace(backend, meter=meter, sensor=sensor)
