"""Lists the cases of a run. Raises InputError before anything is measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone

from tierbench.errors import InputError
from tierbench.graph.precisions import is_weight_only
from tierbench.measure.backends import OpenBackend, OpenBackends
from tierbench.measure.cases.kernels import Case, Cases, PlannedNetwork, plan_networks
from tierbench.measure.cases.networks import Run, plan_runs
from tierbench.measure.jobs import Target, Task
from tierbench.measure.placement import chosen_host, cpu_set
from tierbench.measure.request import Request
from tierbench.measure.worker.pool import WorkerPool
from tierbench.results import BackendEntry, Host
from tierbench.roofline.bound import wider_precisions


@dataclass(frozen=True, kw_only=True)
class CaseList:
    request: Request
    started: str
    host: Host
    opened_backends: dict[Target, OpenBackend]
    cases: dict[Task, Case] = field(default_factory=dict)
    networks: Sequence[PlannedNetwork] = ()
    runs: dict[Task, Run] = field(default_factory=dict)
    probes: list[Task] = field(default_factory=list)
    warnings: list[str]
    shifts: Sequence[frozenset[Target]] = ()  # sets of workers that are open at once and share their rounds
    reserved_bytes: int = 0  # for workers that are not open yet
    scaling_only: frozenset[Target] = frozenset()  # workers that run only the scaling curve's probes

    @property
    def backends(self) -> list[BackendEntry]:
        return list(
            {target.spec: backend.entry() for target, backend in self.opened_backends.items()}.values()
        )


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def empty_case_list(pool: WorkerPool, request: Request) -> tuple[CaseList, OpenBackends]:
    """Returns an empty case list, and the object that adds backends and warnings to it."""
    host = chosen_host(request.cpus, request.threads)
    open_backends = OpenBackends(pool, host)
    blank = CaseList(
        request=request,
        started=now(),
        host=host,
        opened_backends=open_backends.opened_backends,
        warnings=open_backends.warnings,
    )
    return blank, open_backends


def list_cases(pool: WorkerPool, request: Request) -> CaseList:
    blank, open_backends = empty_case_list(pool, request)
    host = blank.host
    cpu_sets = [cpu_set(host, count) for count in request.threads or ["all"]]
    if request.gemm_only:  # the main backends are listed first
        open_backends.enter(request.backends, cpu_sets)
    gemm_only = [
        each for each in open_backends.enter(request.gemm_only, cpu_sets, named=False) if not each.error
    ]
    # An accelerator's own backend is not GEMM-only: it runs everything that the CPU does.
    promoted = [
        each.target.spec
        for each in gemm_only
        if each.facts.accelerator and open_backends.prober(each) is each
    ]
    request = replace(request, backends=[*request.backends, *promoted])
    opened_backends = (
        open_backends.enter(request.backends, cpu_sets) if request.models or request.subjects else []
    )
    runs = plan_runs(open_backends, host, request)
    if request.tune_trials and not any(
        each.error or each.facts.capabilities.tunable for each in opened_backends
    ):
        raise InputError(f"--tune: {', '.join(request.backends)} cannot be tuned; add --backend tvm")
    _check_algorithms(request.algorithms, opened_backends)

    cases = Cases(request.algorithms)
    # A runtime without kernels is reported as unsupported only where kernels are all that was asked for.
    with_kernels = [each for each in opened_backends if not (runs and each.is_runtime_only)]
    networks = []
    for model in request.models:
        for backend in opened_backends:
            timed = cases if backend in with_kernels else None
            networks += plan_networks(model, backend, request.caches, backend.cache_bytes(host), timed)
    for subject in request.subjects:
        for backend in (*with_kernels, *gemm_only):
            for cache in request.caches or ["warm"]:
                cases.add(subject, backend, cache)
    if request.models and not cases.by_task and not runs:
        graph = request.models[0].graph
        unknown = ", ".join(sorted({node.operator for node in graph.uncounted}))
        cause = f" that can be counted ({unknown} cannot)" if unknown else " to time"
        raise InputError(
            f"{graph.name}: has no convolution or matrix product{cause}; `inspect` lists its layers"
        )

    running = [run.backend for run in runs.values() if not run.refusal]
    probers = list(filter(None, map(open_backends.prober, (*opened_backends, *gemm_only, *running))))
    probers += [
        open_backends.open(prober.target.spec, cpu_set(host, count))
        for prober in probers
        for count in request.roof_threads
    ]
    probers.sort(key=lambda prober: prober.target.threads)
    precisions = {case.arithmetic for case in cases.by_task.values()}
    for run in runs.values():
        own = {layer.precision for layer in run.model.graph.layers if layer.macs}
        precisions |= own.union(*map(wider_precisions, own)) if run.on_library else own
        if run.on_library and any(map(is_weight_only, run.model.graph.layers)):
            precisions.add("int8")
    return replace(
        blank,
        request=request,
        cases=cases.by_task,
        networks=networks,
        runs=runs,
        probes=open_backends.probe_tasks(probers, precisions),
        shifts=[frozenset(open_backends.opened_backends)],
    )


def _check_algorithms(wanted: Sequence[str], opened_backends: Sequence[OpenBackend]) -> None:
    lists = (names for backend in opened_backends for names in backend.facts.capabilities.algorithms.values())
    offered = sorted({name for names in lists for name in names})
    for name in wanted:
        if name not in offered:
            choice = f"choose from {', '.join(offered)}" if offered else "these backends offer no choice"
            raise InputError(f"--algorithm: unknown algorithm {name!r}; {choice}")
