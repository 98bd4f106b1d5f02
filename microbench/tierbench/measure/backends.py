"""Opens the backends that a request names, each in its worker, and finds the probes for their roofs."""

import itertools
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tierbench.errors import InputError
from tierbench.measure.jobs import BackendFacts, JobError, ProbeJob, Target, Task
from tierbench.measure.placement import CpuSet, is_usual, placement
from tierbench.measure.worker.pool import WorkerPool
from tierbench.results import BackendEntry, Host
from tierbench.roofline.bound import BackendKey, Ceilings
from tierbench.runtimes.registry import backend_names
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.caches import cache_bytes
from tierbench_kernels.problem import Problem

NATIVE = "native"
_FORCEABLE = (NATIVE, "cython")  # the backends that read TIERBENCH_ISA


@dataclass(frozen=True)
class OpenBackend:
    """A backend on one set of CPUs. If it failed to open, `error` says why and it runs nothing."""

    target: Target
    facts: BackendFacts
    error: JobError | None = None
    placement: str | None = None
    usual: bool = True  # its CPUs are the default ones for this thread count

    @property
    def holder(self) -> BackendKey:
        return BackendKey(self.facts.device, *self.cpu_set, self.facts.name, self.facts.isa)

    @property
    def cpu_set(self) -> CpuSet:
        """The threads and CPUs that its records state. An accelerator's do not depend on its worker's."""
        return CpuSet(1, None) if self.facts.accelerator else CpuSet(self.target.threads, self.target.cpus)

    @property
    def is_runtime_only(self) -> bool:
        """Whether it runs only whole networks, and has no kernels."""
        return not self.error and not self.facts.capabilities.precisions

    @property
    def is_simulated(self) -> bool:
        return self.facts.basis == "simulated"

    @property
    def accelerator_name(self) -> str | None:
        return self.facts.accelerator.name if self.facts.accelerator else None

    def lacks(self, problem: Problem) -> str | None:
        """Why it cannot run this kernel, or None if it can."""
        if self.is_runtime_only:
            return "it runs only whole networks; use `tierbench network`"
        return self.facts.capabilities.lacks(problem)

    def cache_bytes(self, host: Host) -> int:
        if self.facts.accelerator:
            return self.facts.accelerator.cache_bytes
        return cache_bytes(self.target.cpus or host.cpus)

    def keeps(self, weight_bytes: int, ceilings: Ceilings) -> bool:
        """Whether the weights fit an accelerator's cache that has no roof. The bound then omits them."""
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
    return f"{spec}:{forced}" if spec in _FORCEABLE and forced else spec


def open_in_worker(pool: WorkerPool, host: Host, spec: str, cpu_set: CpuSet) -> OpenBackend:
    target = Target(spec, *cpu_set)
    where = placement(target.cpus, host.topology), is_usual(target.cpus, host.topology)
    try:
        facts = pool.open(target)
    except JobError as error:
        name, _, selector = spec.partition(":")
        error.reason = error.reason.removeprefix(f"{spec}: ")  # tables already show the spec
        facts = BackendFacts(name, "unknown", selector or None, "measured", Capabilities({}), {})
        return OpenBackend(target, facts, error, *where)
    return OpenBackend(target, facts) if facts.accelerator else OpenBackend(target, facts, None, *where)


class OpenBackends:
    """The distinct backends of a run. `native` and `native:avx2` are one where AVX2 is the widest set."""

    def __init__(self, pool: WorkerPool, host: Host) -> None:
        self.opened_backends: dict[Target, OpenBackend] = {}
        self.warnings: list[str] = []
        self._probes_of: dict[Target, list[ProbeJob]] = {}
        self._by_spec: dict[tuple[str, CpuSet], OpenBackend] = {}
        self._named: set[Target] = set()
        self._pool, self._host = pool, host

    def enter(
        self, specs: Sequence[str], cpu_sets: Sequence[CpuSet], named: bool = True
    ) -> list[OpenBackend]:
        """Opens each spec on each set of CPUs. `all` means every backend but the slow simulators."""
        names = [name for spec in specs for name in (backend_names() if spec == "all" else [spec])]
        entered = {}
        for cpu_set, name in itertools.product(cpu_sets, names):
            backend = self.open(with_forced_isa(name), cpu_set)
            if named and name in specs:
                self._named.add(backend.target)
            entered[backend.target] = backend
        for target, backend in list(entered.items()):
            if backend.is_simulated and target not in self._named:
                del entered[target]
                self.opened_backends.pop(target, None)
                self._pool.dismiss(target)
        self.opened_backends |= entered
        return list(entered.values())

    def open(self, spec: str, cpu_set: CpuSet) -> OpenBackend:
        """Opens a backend once. An accelerator gets one worker, on the first set of CPUs given."""
        for (opened_spec, _), backend in self._by_spec.items():
            if opened_spec == spec and backend.facts.accelerator:
                return backend
        if (spec, cpu_set) not in self._by_spec:
            backend = open_in_worker(self._pool, self._host, spec, cpu_set)
            if backend.error and backend.error.status == "invalid":
                forced = os.environ.get("TIERBENCH_ISA") and spec in map(with_forced_isa, _FORCEABLE)
                raise InputError(
                    f"{'TIERBENCH_ISA' if forced else f'--backend {spec}'}: {backend.error.reason}"
                )
            self.warnings += [text for text in backend.facts.warnings if text not in self.warnings]
            same = (other for other in self.opened_backends.values() if other.holder == backend.holder)
            first = self._by_spec[spec, cpu_set] = next(same, backend)
            self.opened_backends[first.target] = first
            if first is not backend:
                self._pool.dismiss(backend.target)
        return self._by_spec[spec, cpu_set]

    def prober(self, backend: OpenBackend) -> OpenBackend | None:
        """The backend whose probes give its roofs: itself, else `native` or its accelerator's backend."""
        if self._probes(backend):
            return backend
        device, cpu_set = backend.facts.device, CpuSet(backend.target.threads, backend.target.cpus)
        if device == "cpu":
            return self.open(NATIVE, cpu_set)
        if not backend.facts.accelerator:
            return None
        try:
            prober = self.open(device, cpu_set)
        except InputError:  # no backend is named after its device
            return None
        if prober.error and (warning := f"{device} has no roofs: {prober.error.reason}") not in self.warnings:
            self.warnings.append(warning)
        return prober if self._probes(prober) else None

    def probe_tasks(self, probers: Sequence[OpenBackend], precisions: Collection[str]) -> list[Task]:
        """The compute probes for these precisions, and all the probes of other kinds."""
        tasks = [
            Task(prober.target, probe)
            for prober in probers
            for probe in self._probes(prober)
            if probe.kind != "compute" or probe.name in precisions
        ]
        return list(dict.fromkeys(tasks))

    def _probes(self, backend: OpenBackend) -> list[ProbeJob]:
        target = backend.target
        if target not in self._probes_of:
            try:
                self._probes_of[target] = [] if backend.error else self._pool.probes(target)
            except JobError as error:
                self._probes_of[target] = []
                self.warnings.append(f"The roof probes of {target.spec} did not load: {error.reason}.")
        return self._probes_of[target]
