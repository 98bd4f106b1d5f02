"""The cases of tier 1: one problem on one backend, alone or as a kernel of a model's plan."""

import dataclasses
import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tierbench.graph.retyping import widen_small_floats
from tierbench.host.topology import cpu_list_text
from tierbench.measure.backends import OpenBackend
from tierbench.measure.jobs import KernelJob, Task
from tierbench.measure.models import Model
from tierbench.measure.placement import can_pin
from tierbench.measure.request import Request, Subject, has_kernel
from tierbench.plan import Plan, PlanStep, make_plan
from tierbench.results import Cache, Network, NetworkStep, Record, StepKernel, UncountedNode
from tierbench.results.schema import case_key, non_default_fields
from tierbench.roofline.bound import Ceilings, Demand, bound
from tierbench_kernels.backend import TF32
from tierbench_kernels.problem import ConvProblem, GemmProblem, Problem

TIER = 1


@dataclass(frozen=True)
class Case:
    backend: OpenBackend
    job: KernelJob
    batch: int
    names: dict[str, None] = field(default_factory=dict, compare=False)  # an ordered set

    @property
    def task(self) -> Task:
        return Task(self.backend.target, self.job)

    @property
    def arithmetic(self) -> str:
        return TF32 if self.job.algorithm == TF32 else self.job.problem.precision

    @property
    def key(self) -> str:
        return key_of(
            self.backend, TIER, non_default_fields(self.job.problem), self.job.algorithm, self.job.cache
        )

    def command(self, request: Request) -> str:
        """The command that times just this case, without the model or list that it came from."""
        problem = self.job.problem
        fields = non_default_fields(problem)
        fields.pop("precision", None)
        if fields.keys() == {"kind", "m", "n", "k"}:
            words = ["--gemm", str(problem)]
        else:
            words = ["--problem", json.dumps(fields, separators=(",", ":"))]
        words += ["--precision", problem.precision, "--cache", self.job.cache]
        words += placement_words(self.backend, self.backend.target.threads, request)
        if self.job.algorithm:
            words += ["--algorithm", self.job.algorithm]
        return shlex.join(["tierbench", "kernels", *words])


class Cases:
    """The distinct cases of a run, in the order first asked for."""

    def __init__(self, algorithms: Sequence[str] = ()) -> None:
        self.by_task: dict[Task, Case] = {}
        self._algorithms = algorithms

    def add(self, subject: Subject, backend: OpenBackend, cache: Cache) -> list[Case]:
        """Adds and returns the subject's cases, one for each rival algorithm."""
        offered = backend.facts.capabilities.algorithms.get(subject.problem.precision, ())
        # If none of the requested algorithms is offered, the case is kept and reported as unsupported.
        chosen: Sequence[str | None] = (
            [name for name in offered if name in self._algorithms] or self._algorithms or offered or [None]
        )
        cases = []
        for algorithm in chosen if offered else [None]:
            job = KernelJob(subject.problem, algorithm, cache if subject.problem.weights else "warm")
            case = self.by_task.setdefault(Task(backend.target, job), Case(backend, job, subject.batch))
            case.names[subject.name] = None
            cases.append(case)
        return cases


def key_of(backend: OpenBackend, tier: int, problem: object, method: str | None, state: object) -> str:
    """A record's key. It omits CPU numbers and a default placement, so that machines can be compared."""
    facts = backend.facts
    setup = [facts.device, facts.name, facts.isa, method, backend.cpu_set.threads]
    if not backend.usual:
        setup.append(backend.placement)
    return case_key(tier, problem, setup, state)


def placement_words(backend: OpenBackend, threads: int, request: Request) -> list[str]:
    """The flags that end every record's command."""
    target = backend.target
    counted = [] if backend.facts.accelerator else ["--threads", str(threads)]
    words = ["--backend", target.spec, *counted, "--seed", str(request.seed)]
    if request.meter is not None:
        words += ["--meter", str(request.meter)]
    cpus = backend.cpu_set.cpus
    return [*words, "--cpus", cpu_list_text(cpus)] if cpus and can_pin() else words


def overhead_task(task: Task) -> Task:
    """The smallest problem of the same kind, whose time is the overhead of the call."""
    assert isinstance(task.job, KernelJob)
    problem = task.job.problem
    smallest: Problem = GemmProblem(m=1, n=1, k=1, precision=problem.precision)
    if isinstance(problem, ConvProblem):
        smallest = ConvProblem(
            height=1, width=1, channels=1, filters=1, kernel=(1, 1), precision=problem.precision
        )
    return Task(task.target, KernelJob(smallest))


class Term(NamedTuple):
    """Part of a step's time: `calls` calls of the fastest of these rival algorithms."""

    rivals: list[Task]
    calls: int


@dataclass(frozen=True)
class PlannedNetwork:
    model: Model
    backend: OpenBackend
    cache: Cache
    plan: Plan
    terms: list[list[Term]]  # by step


def plan_networks(
    model: Model, backend: OpenBackend, caches: Sequence[Cache], cache_bytes: int, cases: Cases | None
) -> list[PlannedNetwork]:
    """Plans the model for each cache state, and adds its kernels to `cases` unless that is None."""
    plan = make_plan(widen_small_floats(model.graph), backend.facts.capabilities)

    def terms(step: PlanStep, cache: Cache) -> Iterable[Term]:
        for work in step.work:
            if cases is None or not has_kernel(work.problem):
                continue
            subject = Subject(step.name, dataclasses.replace(work.problem, epilogue=None), model.graph.batch)
            # Only a recurrent layer's first time step finds its weights cold.
            reused = step.kind == "recurrent" and cache == "cold" and not caches
            parts: list[tuple[Cache, int]] = (
                [(cache, 1), ("warm", work.calls - 1)] if reused else [(cache, work.calls)]
            )
            for state, calls in parts:
                if calls:
                    yield Term([case.task for case in cases.add(subject, backend, state)], calls)

    return [
        PlannedNetwork(model, backend, cache, plan, [list(terms(step, cache)) for step in plan.steps])
        for cache in caches or [natural_cache(plan, cache_bytes)]
    ]


def natural_cache(plan: Plan, cache_bytes: int) -> Cache:
    return "cold" if plan.footprint_bytes > cache_bytes else "warm"


def make_network(planned: PlannedNetwork, records: Mapping[Task, Record], ceilings: Ceilings) -> Network:
    graph, facts, cpus = planned.model.graph, planned.backend.facts, planned.backend.cpu_set.cpus
    steps = [
        _step(step, terms, planned.cache, records, ceilings)
        for step, terms in zip(planned.plan.steps, planned.terms, strict=True)
        if step.kind != "view"
    ]
    timed = [step for step in steps if step.kernel_seconds is not None]
    library_notes = [
        f"The {precision} compute roof is the best verified library rate, which {library} set."
        for precision, library in ceilings.libraries.items()
        if any(step.macs and step.precision == precision for step in steps)
    ]
    return Network(
        name=graph.name,
        digest=graph.digest,
        retyped=planned.model.retyped,
        batch=graph.batch,
        device=facts.device,
        backend=facts.name,
        isa=facts.isa,
        threads=planned.backend.cpu_set.threads,
        cpus=None if cpus is None else list(cpus),
        placement=planned.backend.placement,
        accelerator=planned.backend.accelerator_name,
        cache=planned.cache,
        basis=facts.basis,
        assumptions=facts.assumptions,
        macs=graph.macs,
        weights=graph.weights,
        footprint_bytes=planned.plan.footprint_bytes,
        bound_seconds=_total(step.bound_seconds for step in steps),
        timed_bound_seconds=_total(step.bound_seconds for step in timed),
        kernel_seconds=_total(step.kernel_seconds for step in timed),
        steps=steps,
        uncounted=[UncountedNode(**dataclasses.asdict(node)) for node in graph.uncounted],
        notes=[*graph.notes, *library_notes],
    )


def _step(
    step: PlanStep, terms: list[Term], cache: Cache, records: Mapping[Task, Record], ceilings: Ceilings
) -> NetworkStep:
    chosen = [(min((records[task] for task in rivals), key=_rank), calls) for rivals, calls in terms]
    faults = [f"{record.status}: {record.reason}" for record, _ in chosen if record.status != "ok"]
    faults += [f"only {TF32} ran, which is not fp32" for record, _ in chosen if record.arithmetic == TF32]
    not_timed = next(iter(faults), None) if chosen else f"no {step.kind} kernel"
    if not_timed:
        kernel_seconds = None
        bound_seconds, limit = bound(_demand(step, cache), ceilings) or (None, None)
    else:
        kernel_seconds = sum(calls * (record.seconds or 0) for record, calls in chosen)
        bound_seconds = _total(
            record.bound_seconds and calls * record.bound_seconds for record, calls in chosen
        )
        limit = max(chosen, key=lambda pair: pair[1] * (pair[0].bound_seconds or 0))[0].limit
    return NetworkStep(
        name=step.name,
        kind=step.kind,
        precision=step.precision,
        layers=[layer.name for layer in step.layers],
        macs=step.macs,
        weight_bytes=step.weight_bytes,
        activation_bytes=step.activation_bytes,
        kernels=[StepKernel(key=record.key, calls=calls) for record, calls in chosen],
        bound_seconds=bound_seconds,
        limit=limit,
        kernel_seconds=kernel_seconds,
        not_timed=not_timed,
    )


def _rank(record: Record) -> tuple[bool, bool, float]:
    return record.arithmetic == TF32, record.status != "ok", record.seconds or 0


def _demand(step: PlanStep, cache: Cache) -> Demand:
    """The demand from the plan's dense sizes, for a step with no kernel to report its real ones."""
    cold_bytes = step.weight_bytes if cache == "cold" else 0
    written_bytes = min(sum(value.dense_bytes for value in step.outputs), step.activation_bytes)
    read_bytes = step.activation_bytes - written_bytes + step.weight_bytes - cold_bytes
    return Demand(step.precision, 2 * step.macs, read_bytes, written_bytes, cold_bytes)


def _total(terms: Iterable[float | None]) -> float | None:
    """The sum, or None if any term is unknown or there are none."""
    listed = list(terms)
    return None if not listed or None in listed else sum(term or 0 for term in listed)
