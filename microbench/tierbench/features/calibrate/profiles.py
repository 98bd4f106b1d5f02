"""Makes a profile. Each cost model is fitted to as many generic networks as can be timed in the budget.

The budget is wall time, so each network is loaded and run once as it is chosen. The measuring loop then times
the networks as one group, whole and step by step, along with the roofs.
"""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tierbench.errors import InputError, Message, code_of
from tierbench.features.recording import ResultsWriter, rate_limited
from tierbench.graph import Graph
from tierbench.host.facts import free_bytes, read_host
from tierbench.measure.backends import OpenBackend, cpu_set
from tierbench.measure.cases import Cases, Run, plan_run
from tierbench.measure.jobs import JobError, Target, Task
from tierbench.measure.library_roofs import time_large_gemms
from tierbench.measure.log import Group, Outcome
from tierbench.measure.loop import Loop
from tierbench.measure.memory import need
from tierbench.measure.models import Model
from tierbench.measure.records.gather import gather
from tierbench.measure.records.kernels import DISTURBED
from tierbench.measure.records.roofs import LIBRARIES, probed_roofs
from tierbench.measure.request import Progress
from tierbench.models.generic import QUANTIZED_FAMILIES, family_of, generic_names
from tierbench.models.spec import ModelSpec
from tierbench.results import Record, Results
from tierbench.results.costs import CostModel, Disturbance
from tierbench.results.statistics import quiet_canary_seconds, slowdown
from tierbench.roofline.bound import backend_key, ceilings_for, wider_precisions
from tierbench.roofline.costs import Observation, fit
from tierbench.roofline.costs.estimating import disturbances
from tierbench.runtimes import StepFacts
from tierbench.wording import plural

_MAX_NETWORK_SHARE = 0.25  # one network may take this share of the remaining budget, so that others still fit
# A visit is one network's turn in a round: a warm-up run, a timed run, and sometimes a run timed by step.
_RUNS_PER_VISIT = 2.5
# Even a tiny network's visit takes this long, because it is repeated and the canary is timed around it.
_MIN_VISIT_SECONDS = 3e-3
_LOADED_BYTES_PER_SECOND = 2e7  # a slow device's rate to generate weights, run the reference, and pack
# Shares of one cost model's wall time. The rest goes on the timing rounds.
_LOADING_SHARE = 0.36  # for loading and checking the networks
_FINAL_CHECK_SHARE = 0.07  # for checking each output again, and for the fit
_ROUNDS = 20
_MEMORY_SHARE = 0.5  # of the free memory, for the loaded networks
_MAX_MEMORY_BYTES = 8 * 2**30
_MAX_LOAD_FAILURES = 20  # give up if this many networks fail to load before any has run
_ENOUGH_NETWORKS = 100  # a fit to fewer networks gets a warning
_SAMPLE_DIGITS = 4
_SAVING_SHARE = 0.02  # the largest share of the time that checkpoints may take from the timing rounds
_COST_MODEL_WARNING_CODES = ("no-cost-model", "disturbed-calibration", "few-networks")


class CostModelTarget(NamedTuple):
    """The backend and precision of one cost model. Its networks are timed in the same rounds."""

    backend: OpenBackend
    precision: str

    @property
    def label(self) -> str:
        if accelerator := self.backend.facts.accelerator:
            return f"{self.backend.target.spec} {self.precision} on {accelerator.name}"
        threads = plural(self.backend.target.threads, "thread")
        return f"{self.backend.target.spec} {self.precision} on {threads}"


def measure_profile(cases: Cases, precisions: Sequence[str], writer: ResultsWriter) -> Results:
    targets, fitted = cost_model_targets(cases, precisions), FittedCostModels()
    log = writer.begin(cases)

    def save() -> None:
        writer.save_unfinished(lambda: fitted.merged_with(gather(cases, log, complete=False)), log)

    loop = Loop(cases, log, rate_limited(save, share=_SAVING_SHARE))
    if earlier := writer.earlier:
        _restore_cases(loop, targets)
        fitted = FittedCostModels(
            list(earlier.cost_models),
            [each for each in earlier.warnings if code_of(each) in _COST_MODEL_WARNING_CODES],
        )
    for index in range(sum(group.finished for group in log.groups), len(targets)):
        save()
        if index < len(log.groups):  # it was interrupted in its rounds
            time_group(loop, targets[index], log.groups[index], log.groups[index].budget_seconds)
        else:
            time_generic(loop, targets[index])
        cases.progress(Progress(f"fitting, {targets[index].label}", 0))
        fitted.add(loop, targets[index], log.groups[index])
    large_gemms = time_large_gemms(cases, [roof for _, roof in probed_roofs(cases, log)], LIBRARIES)
    return fitted.merged_with(gather(cases, log, complete=True, large_gemms=large_gemms))


def cost_model_targets(cases: Cases, precisions: Sequence[str]) -> list[CostModelTarget]:
    cpu_sets = [cpu_set(cases.backends.host, count) for count in cases.request.threads or ["all"]]
    backends = cases.backends.open_all(cases.request.backends, cpu_sets)
    for spec in (backend.target.spec for backend in backends if backend.is_simulated):
        command = shlex.join(["tierbench", "predict", "MODEL", "--device", spec])
        raise InputError(f"--backend {spec}: a simulator is slow, and needs no profile; use `{command}`")
    return [CostModelTarget(backend, precision) for backend in backends for precision in precisions]


def time_generic(loop: Loop, target: CostModelTarget) -> Group:
    """Times as many generic networks as fit the request's budget, which includes loading and checking."""
    deadline = loop.clock() + (1 - _FINAL_CHECK_SHARE) * loop.cases.request.budget_seconds
    runs, checking_seconds = _load_within_budget(loop, target)
    group = add_group(loop, target, runs)
    time_group(loop, target, group, max(deadline - loop.clock() - checking_seconds, 0))
    return group


def _restore_cases(loop: Loop, targets: Sequence[CostModelTarget]) -> None:
    """Rebuilds the cases of each group in a resumed run's log."""
    for target, group in zip(targets, loop.log.groups, strict=False):
        runs = [plan_network(loop.cases, target, _generic_model(target, name)) for name in group.models]
        _add_cases(loop.cases, target, runs)
    loop.log.check_tasks(loop.cases.tasks)


def time_group(loop: Loop, target: CostModelTarget, group: Group, seconds: float) -> None:
    tasks, probes = loop.cases.tasks_by_name(group.cases), loop.cases.tasks_by_name(group.probes)

    def slowed_tasks() -> list[Task]:
        """Lists the networks to measure again, and the roof probes, which were slowed with them."""
        networks = [task for task, factor in _slowdowns(loop, tasks).items() if factor > 1]
        return [*networks, *probes] if networks else []

    loop.measure(group, seconds, f", {target.label}", slowed=slowed_tasks)
    pool = loop.cases.backends.pool
    pool.forget_vectors()  # frees the networks' test inputs and expected outputs
    for worker in loop.cases.backends:  # ending a worker's process frees all of its memory
        pool.kill_worker(worker)


def _disturbance(loop: Loop, group: Group) -> Disturbance | None:
    """Returns how disturbed the networks still were after being measured again, or None if unknown."""
    tasks = loop.log.without_errors(loop.cases.tasks_by_name(group.cases))
    if not (slowdowns := _slowdowns(loop, tasks)):
        return None
    samples = [loop.log[task].samples for task in tasks]
    dropped = sum(each.dropped or 0 for each in samples)
    return Disturbance(
        slowdown=max(statistics.geometric_mean(slowdowns.values()), 1.0),
        sample_share=dropped / (dropped + sum(len(each.seconds) for each in samples)),
        network_share=1 - len(slowdowns) / len(tasks),
    )


def plan_network(cases: Cases, target: CostModelTarget, model: Model) -> Run:
    """Plans a run that is timed whole and by step, with no system latency or sustained run."""
    run = plan_run(model, target.backend, cases.request, streams=1, profiled=True)
    # Checking each step shows that the timed kernels are right. A 16-bit reference would take many more runs.
    has_reference = run.job.has_reference and not run.job.half_floats
    return replace(run, job=replace(run.job, brief=True, has_reference=has_reference))


def _add_cases(cases: Cases, target: CostModelTarget, runs: Sequence[Run]) -> list[Task]:
    """Adds the networks and their roof probes to `cases`, and returns the probes.

    Wider precisions are probed too, because a binary network, for example, also has int8 and fp32 layers.
    """
    precisions = {target.precision, *wider_precisions(target.precision)}
    precisions |= {"ternary-int8", "ternary"} if target.precision in ("ternary", "binary") else set()
    prober = cases.backends.prober(target.backend)
    probes = cases.backends.probe_tasks([prober] if prober else [], precisions)
    cases.runs |= {run.task: run for run in runs}
    cases.probes += [task for task in probes if task not in cases.probes]
    return probes


def add_group(loop: Loop, target: CostModelTarget, runs: Sequence[Run]) -> Group:
    probes = _add_cases(loop.cases, target, runs)
    models = [run.model.spec.model for run in runs]
    group = Group([run.task.name for run in runs], [task.name for task in probes], models)
    loop.log.add(probes)
    loop.log.groups.append(group)
    return group


@dataclass
class RemainingBudget:
    """Tracks the loading time, time per round, and memory that remain for adding more networks."""

    loading_seconds: float
    round_seconds: float
    memory_bytes: int
    _ops: int = 0
    _run_seconds: float = 0.0

    @property
    def is_spent(self) -> bool:
        return self.loading_seconds <= 0 or self.round_seconds * _MAX_NETWORK_SHARE < _MIN_VISIT_SECONDS

    def admits(self, run: Run) -> bool:
        """Says whether the network fits. Its time is estimated from the speed of the networks so far."""
        likely_seconds = run.job.ops * self._run_seconds / self._ops if self._ops else 0.0
        return (
            _RUNS_PER_VISIT * likely_seconds <= _MAX_NETWORK_SHARE * self.round_seconds
            and run.job.weight_bytes <= _LOADED_BYTES_PER_SECOND * self.loading_seconds
            and _resident_bytes(run) <= _MAX_NETWORK_SHARE * self.memory_bytes
        )

    def charge(self, run: Run, run_seconds: float) -> None:
        self.round_seconds -= _RUNS_PER_VISIT * run_seconds + _MIN_VISIT_SECONDS
        self.memory_bytes -= _resident_bytes(run)
        self._ops += run.job.ops
        self._run_seconds += run_seconds


def _resident_bytes(run: Run) -> int:
    """Returns the memory that a loaded network keeps. A library loads a second copy to time its steps."""
    return need([Task(run.task.target, replace(run.job, profiled=run.on_library))]).held_bytes


def _load_within_budget(loop: Loop, target: CostModelTarget) -> tuple[list[Run], float]:
    """Loads and checks networks while the budget lasts.

    Returns their runs, and the seconds spent on checks that must be repeated after the rounds. Networks that
    failed are kept, to be reported. Unsupported ones are dropped, but the first is kept if nothing else is.
    """
    request, pool = loop.cases.request, loop.cases.backends.pool
    loading_seconds, available_bytes = _LOADING_SHARE * request.budget_seconds, free_bytes(read_host())
    if (accelerator := target.backend.facts.accelerator) and not accelerator.shares_host_memory:
        available_bytes = min(available_bytes, accelerator.free_bytes)
    remaining = RemainingBudget(
        loading_seconds,
        round_seconds=(1 - _LOADING_SHARE - _FINAL_CHECK_SHARE) * request.budget_seconds / _ROUNDS,
        memory_bytes=min(int(_MEMORY_SHARE * available_bytes), _MAX_MEMORY_BYTES),
    )
    deadline, checking_seconds = loop.clock() + loading_seconds, 0.0
    runs: list[Run] = []
    refused: list[tuple[Run, JobError]] = []
    # A library would run a network of under 8 bits in floats, so it gets quantized networks only for int8.
    fp32_networks_only = target.backend.is_library and target.precision != "int8"
    for name in generic_names(request.seed, "fp32" if fp32_networks_only else target.precision):
        remaining.loading_seconds = deadline - loop.clock()
        if remaining.is_spent if runs else len(refused) == _MAX_LOAD_FAILURES:
            break
        done_share = min(1 - remaining.loading_seconds / loading_seconds, 1)
        loop.cases.progress(Progress(f"preparing, {target.label}", done_share))
        run = plan_network(loop.cases, target, _generic_model(target, name))
        if runs and not remaining.admits(run):
            continue
        try:
            if refusal := run.refusal:
                raise refusal
            if not run.on_library and run.plan.program and run.plan.program.delegated:
                raise JobError("unsupported", "some of its layers have no kernel")
            start, opened = loop.clock(), pool.load(run.task)
            if run.job.checks_steps:  # each check then recomputes every step in NumPy
                checking_seconds += max(loop.clock() - start - (opened.prepare_seconds or 0), 0)
            visit = pool.visit(run.task)
        except JobError as error:
            refused.append((run, error))
            continue
        loop.log.outcomes[run.task.name] = Outcome(mismatch=opened.mismatch, trial_canaries=visit.canaries)
        remaining.charge(run, min(visit.samples))
        runs.append(run)
    failed = [(run, error) for run, error in refused if error.status == "failed"]
    for run, reason in failed or ([] if runs else refused[:1]):
        loop.log.outcomes[run.task.name] = Outcome(reason)
        runs.append(run)
    return runs, checking_seconds


def _slowdowns(loop: Loop, tasks: Sequence[Task]) -> dict[Task, float]:
    """Returns the factor by which the machine was slowed, judged by the canary, for each timed network.

    A slowdown may outlast the rounds, so the baseline is the canary's best time for any cost model, or
    during loading. With several threads only the same worker's canaries count, since a pool whose
    idle threads spin slows the canary (by lowering the CPU frequency or sharing its core), and others do not.
    """
    samples = {task: loop.log[task].samples for task in tasks}
    timed = {
        task: each for task, each in samples.items() if each.dropped is not None and not each.is_disturbed
    }
    if not timed:
        return {}
    own_worker = tasks[0].target
    canaries: dict[tuple[Target, str], list[float]] = defaultdict(list)
    for task in loop.cases.tasks:
        worker, outcome = task.target, loop.log[task]
        if worker == own_worker or (
            worker.threads == own_worker.threads == 1 and worker.cpus == own_worker.cpus
        ):
            canaries[worker, "loading"] += outcome.trial_canaries
            if outcome.samples.dropped is not None:
                canaries[worker, "rounds"] += outcome.samples.canaries
    quiet_seconds = min(quiet_canary_seconds(each) for each in canaries.values() if each)
    return {task: slowdown(each.canaries, quiet_seconds) for task, each in timed.items()}


def _generic_model(target: CostModelTarget, name: str) -> Model:
    # A GPU library would run an fp32 model in fp16, unless it is explicitly retyped to fp32.
    is_plain_fp32 = target.precision == "fp32" and not target.backend.is_gpu_library
    keeps_precision = is_plain_fp32 or family_of(name) in QUANTIZED_FAMILIES
    spec = ModelSpec(name, retyped=None if keeps_precision else target.precision)
    return Model(spec.graph(), spec)


@dataclass
class FittedCostModels:
    models: list[CostModel] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, loop: Loop, target: CostModelTarget, group: Group) -> None:
        """Fits a cost model to the group that was timed last, or warns why there is none."""
        measured, label = gather(loop.cases, loop.log, complete=False), target.label
        runs = [loop.cases.runs[task] for task in loop.cases.tasks_by_name(group.cases)]
        records = measured.records[len(measured.records) - len(runs) :]
        verified = [(record, run) for record, run in zip(records, runs, strict=True) if record.status == "ok"]
        if not verified or _has_disturbed_roofs(target, measured):
            reason = next((record.reason for record in records if record.reason), "no network ran")
            reason = f"its roofs are unknown, as {DISTURBED}" if verified else reason
            self.warnings.append(Message(f"{label} has no cost model: {reason}.", "no-cost-model"))
            return
        record, run = verified[0]
        key = backend_key(record)  # an execution provider may run on another device than its worker
        model = fit(
            [observation_of(record, run.model.graph) for record, run in verified],
            None if run.on_library else target.backend.facts.capabilities,
            ceilings_for(measured.roofs, key),
            key=key,
            precision=target.precision,
            provider=run.job.provider,
        )
        disturbance = _disturbance(loop, group)
        self.models.append(model.model_copy(update={"disturbance": disturbance}))
        if disturbance and (faults := " and ".join(disturbances(disturbance))):
            text = f"For {label}, {faults}, which widens the intervals. Calibrate on an idle machine."
            self.warnings.append(Message(text, "disturbed-calibration"))
        if len(verified) < _ENOUGH_NETWORKS:
            text = f"Only {len(verified)} networks fitted the budget of {label}, so its estimates are rough."
            self.warnings.append(Message(f"{text} Raise --budget.", "few-networks"))

    def merged_with(self, measured: Results) -> Results:
        """Returns the measurements with the cost models and warnings so far added to them."""
        records = list(map(_with_rounded_samples, measured.records))
        warnings = [*self.warnings, *measured.warnings]
        return measured.model_copy(
            update={"records": records, "cost_models": [*self.models], "warnings": warnings}
        )


def _has_disturbed_roofs(target: CostModelTarget, measured: Results) -> bool:
    """Returns whether a roof that the fit needs, to price operations and bytes, was disturbed."""
    return any(
        roof.status == "disturbed" and (roof.kind == "bandwidth" or roof.name == target.precision)
        for roof in measured.roofs
        if backend_key(roof).shares_hardware(target.backend.key)
    )


def _with_rounded_samples(record: Record) -> Record:
    def rounded(samples: Sequence[float]) -> list[float]:  # their last digits would be most of the file
        return [float(f"{seconds:.{_SAMPLE_DIGITS}g}") for seconds in samples]

    return record.model_copy(
        update={"samples": rounded(record.samples), "canary_samples": rounded(record.canary_samples)}
    )


def observation_of(record: Record, graph: Graph) -> Observation:
    steps = tuple(
        StepFacts(layers=tuple(step.layers), **step.model_dump(exclude={"layers", "seconds"}))
        for step in record.steps
    )
    return Observation(graph, record.seconds, steps, tuple(step.seconds for step in record.steps))
