"""Times as many generic networks as fit the budget, both whole and step by step, along with the roofs."""

import dataclasses
import shlex
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tierbench.errors import InputError
from tierbench.host.facts import free_bytes, read_host
from tierbench.host.sensors import Meter
from tierbench.measure.backends import OpenBackend
from tierbench.measure.cases.listing import empty_case_list
from tierbench.measure.cases.networks import Run, plan_run
from tierbench.measure.checkpoint import Checkpoint, Course, Stage, take_checkpoint, task_names
from tierbench.measure.jobs import JobError, Target, Task
from tierbench.measure.memory import need
from tierbench.measure.models import Model
from tierbench.measure.placement import cpu_set
from tierbench.measure.records.gather import gather
from tierbench.measure.request import Request
from tierbench.measure.schedules.rounds import Outcome, Progress, Rounds, Schedule
from tierbench.measure.schedules.sustained import SustainedSchedule
from tierbench.measure.worker.pool import WorkerPool
from tierbench.models.generic import QUANTIZED_FAMILIES, family_of, generic_names
from tierbench.models.spec import ModelSpec
from tierbench.results import Results
from tierbench.results.costs import Disturbance
from tierbench.results.statistics import quiet_canary_seconds, slowdown
from tierbench.roofline.bound import wider_precisions
from tierbench.runtimes.registry import runtime_names
from tierbench.wording import plural

_LARGEST_SHARE = 0.25  # the most of the remaining budget for one network, so that large ones leave room
_RUNS_PER_VISIT = 2.5  # in a round, a network has a warm-up run, a timed run, and sometimes a profiled run
_LEAST_VISIT_SECONDS = 3e-3  # a short network is repeated, and a canary (a fixed workload) is timed around it
_OPENED_BYTES_PER_SECOND = 2e7  # a slow device's rate to generate weights, run the reference, and pack
# Shares of one cost model's wall time. The rest goes on the timing rounds.
_OPENING_SHARE = 0.36  # for loading and checking the networks
_CLOSING_SHARE = 0.07  # for checking each output again, and for the fit
_ROUNDS = 20
_MEMORY_SHARE = 0.5
_MOST_MEMORY_BYTES = 8 * 2**30
_MOST_LOAD_FAILURES = 20  # give up if this many networks fail to load before any has run


@dataclass
class Allowance:
    """The loading time, time per round, and memory that remain for adding more networks."""

    opening_seconds: float
    round_seconds: float
    memory_bytes: int
    _ops: int = 0
    _run_seconds: float = 0.0

    @property
    def is_spent(self) -> bool:
        return self.opening_seconds <= 0 or self.round_seconds * _LARGEST_SHARE < _LEAST_VISIT_SECONDS

    def admits(self, run: Run) -> bool:
        """Says whether the network fits. Its time is estimated from the speed of the networks so far."""
        likely_seconds = run.job.ops * self._run_seconds / self._ops if self._ops else 0.0
        return (
            _RUNS_PER_VISIT * likely_seconds <= _LARGEST_SHARE * self.round_seconds
            and run.job.weight_bytes <= _OPENED_BYTES_PER_SECOND * self.opening_seconds
            and _held_bytes(run) <= _LARGEST_SHARE * self.memory_bytes
        )

    def charge(self, run: Run, run_seconds: float) -> None:
        self.round_seconds -= _RUNS_PER_VISIT * run_seconds + _LEAST_VISIT_SECONDS
        self.memory_bytes -= _held_bytes(run)
        self._ops += run.job.ops
        self._run_seconds += run_seconds


def _held_bytes(run: Run) -> int:
    """Returns the memory that a loaded network keeps. Only a library needs a second session to profile."""
    return need([Task(run.task.target, replace(run.job, profiled=run.on_library))]).held_bytes


class CostModelTarget(NamedTuple):
    """The backend and precision of one cost model. Its networks are timed in the same rounds."""

    backend: OpenBackend
    precision: str

    @property
    def label(self) -> str:
        if name := self.backend.accelerator_name:
            return f"{self.backend.target.spec} {self.precision} on {name}"
        threads = plural(self.backend.target.threads, "thread")
        return f"{self.backend.target.spec} {self.precision} on {threads}"


class Calibration:
    """Times networks for one cost model after another. Each gets the request's whole budget as wall time."""

    def __init__(
        self,
        pool: WorkerPool,
        request: Request,
        meter: Meter,
        progress: Callable[[Progress], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._pool, self._request, self._progress, self._clock = pool, request, progress, clock
        self._start = clock()
        self._checking_seconds = 0.0  # spent on checks that must be repeated after the rounds
        self._begun: list[list[Run]] = []  # the runs of each cost model that has been started
        self._finished = 0
        self._opening_canaries: dict[Target, list[float]] = defaultdict(list)
        self.case_list, self._open_backends = empty_case_list(pool, request)
        cpu_sets = [cpu_set(self.case_list.host, count) for count in request.threads or ["all"]]
        self.opened_backends = self._open_backends.enter(request.backends, cpu_sets)
        for spec in (backend.target.spec for backend in self.opened_backends if backend.is_simulated):
            command = shlex.join(["tierbench", "predict", "MODEL", "--device", spec])
            raise InputError(f"--backend {spec}: a simulator is slow, and needs no profile; use `{command}`")
        self._rounds = Rounds(
            pool, Schedule(request.budget_seconds, request.fewest_rounds, request.seed), progress, clock
        )
        self._sustained = SustainedSchedule(pool, self.case_list, self._rounds, meter, progress)

    def time_generic(
        self, sitting: CostModelTarget, after_round: Callable[[], None] = lambda: None
    ) -> list[Run]:
        """Times as many generic networks as fit the budget, and returns those that were tried."""
        budget_seconds, label = self._request.budget_seconds, f", {sitting.label}"
        probes = self._probes(sitting)
        if len(self._begun) == self._finished:
            self._begun.append(list(self._load_within_budget(sitting, label)))
        else:  # it was interrupted in its rounds
            self._rounds.load([run.task for run in self._begun[-1]], label)
        runs = self._begun[-1]
        left_seconds = self._start + (1 - _CLOSING_SHARE) * budget_seconds - self._clock()
        self._time(runs, probes, max(left_seconds - self._checking_seconds, 0), label, after_round)
        self._finished += 1
        return runs

    def time_given(self, sitting: CostModelTarget, models: Iterable[Model]) -> list[Run]:
        """Times these models in the same way, to test a cost model. The whole budget goes on the rounds."""
        runs, label = [self._plan(model, sitting) for model in models], f", {sitting.label}"
        self._rounds.outcomes |= {run.task: Outcome(run.refusal) for run in runs}
        self._rounds.load([run.task for run in runs], label)
        self._time(runs, self._probes(sitting), self._request.budget_seconds, label, lambda: None)
        return runs

    def disturbance(self, runs: Sequence[Run]) -> Disturbance | None:
        """Returns how disturbed these runs still were after being measured again, or None if unknown."""
        tasks = self._rounds.live(run.task for run in runs)
        outcomes = [self._rounds.outcomes[task] for task in tasks]
        if not (slowdowns := self._slowdowns(tasks)):
            return None
        disturbed = sum(each.disturbed_samples or 0 for each in outcomes)
        return Disturbance(
            slowdown=max(statistics.geometric_mean(slowdowns.values()), 1.0),
            sample_share=disturbed / (disturbed + sum(len(each.samples) for each in outcomes)),
            network_share=1 - len(slowdowns) / len(tasks),
        )

    def results(self, complete: bool) -> Results:
        return gather(self.case_list, self._rounds, self._sustained, complete)

    def so_far(self, warnings: Sequence[str]) -> Results:
        """Returns the unfinished results, with a checkpoint that also keeps these warnings."""
        stages = [Stage([run.model.spec.model for run in runs]) for runs in self._begun]
        course = Course(stages, self._finished, warnings=warnings)
        checkpoint = take_checkpoint(task_names(self.case_list), self._rounds, self._sustained, course)
        return gather(self.case_list, self._rounds, self._sustained, False, checkpoint)

    def restore(self, checkpoint: Checkpoint, sittings: Sequence[CostModelTarget]) -> None:
        self._finished = checkpoint.course.finished
        for sitting, stage in zip(sittings, checkpoint.course.stages, strict=False):
            self._begun.append([self._plan(_generic_model(sitting, name), sitting) for name in stage.members])
            self._add_cases(self._begun[-1], self._probes(sitting))
        checkpoint.restore(self.case_list, self._rounds, self._sustained)
        self._start = self._clock()

    def _plan(self, model: Model, sitting: CostModelTarget) -> Run:
        backend = sitting.backend
        run = plan_run(
            model, backend, self.case_list.host, self._request, backend.target.threads, 1, profiled=True
        )
        return dataclasses.replace(run, job=dataclasses.replace(run.job, brief=True))

    def _probes(self, sitting: CostModelTarget) -> list[Task]:
        """Lists roof probes for each precision that a layer may use: a binary network has int8 and fp32."""
        precisions = {sitting.precision, *wider_precisions(sitting.precision)}
        precisions |= {"ternary-int8", "ternary"} if sitting.precision in ("ternary", "binary") else set()
        prober = self._open_backends.prober(sitting.backend)
        return self._open_backends.probe_tasks([prober] if prober else [], precisions)

    def _load_within_budget(self, sitting: CostModelTarget, label: str) -> Iterator[Run]:
        """Loads and checks networks while the budget lasts. It skips unsupported ones, unless none runs."""
        budget_seconds = self._request.budget_seconds
        opening_seconds = _OPENING_SHARE * budget_seconds
        spare_bytes = free_bytes(read_host())
        if accelerator := sitting.backend.facts.accelerator:
            spare_bytes = (
                spare_bytes if accelerator.shares_host_memory else min(spare_bytes, accelerator.free_bytes)
            )
        allowance = Allowance(
            opening_seconds,
            round_seconds=(1 - _OPENING_SHARE - _CLOSING_SHARE) * budget_seconds / _ROUNDS,
            memory_bytes=min(int(_MEMORY_SHARE * spare_bytes), _MOST_MEMORY_BYTES),
        )
        deadline, running = self._clock() + opening_seconds, 0
        refused: dict[Task, tuple[Run, JobError]] = {}
        for model in _generic_models(sitting, self._request.seed):
            allowance.opening_seconds = deadline - self._clock()
            if allowance.is_spent if running else len(refused) == _MOST_LOAD_FAILURES:
                break
            self._progress(
                Progress(f"preparing{label}", min(1 - allowance.opening_seconds / opening_seconds, 1))
            )
            run = self._plan(model, sitting)
            if running and not allowance.admits(run):
                continue
            try:
                allowance.charge(run, self._trial_run(run))
            except JobError as error:
                refused[run.task] = run, error
            else:
                running += 1
                yield run
        faults = [pair for pair in refused.values() if pair[1].status == "failed"]
        for run, reason in faults or ([] if running else list(refused.values())[:1]):
            self._rounds.outcomes[run.task] = Outcome(reason)
            yield run

    def _trial_run(self, run: Run) -> float:
        """Loads and checks the network, and returns the seconds that one run takes."""
        if refusal := run.refusal:
            raise refusal
        start = self._clock()
        opened = self._pool.load(run.backend.target, run.job)
        if not run.job.has_reference:  # each check then recomputes every step in NumPy
            self._checking_seconds += max(self._clock() - start - (opened.prepare_seconds or 0), 0)
        visit = self._pool.visit(*run.task)
        self._opening_canaries[run.backend.target] += visit.canaries
        self._rounds.outcomes[run.task] = Outcome(prepared=opened, mismatch=opened.mismatch)
        return min(visit.samples)

    def _slowdowns(self, tasks: Sequence[Task]) -> dict[Task, float]:
        """Returns the factor by which the machine was slowed, judged by the canary, for each timed network.

        A slow spell may outlast the rounds, so the baseline is the canary's best time for any cost model, or
        during loading. With several threads only the same worker's canaries count, since a spinning thread
        pool slows the canary through the clock or a shared core, and a sleeping one does not.
        """
        outcomes = self._rounds.outcomes
        watched = {task: outcomes[task] for task in tasks if outcomes[task].disturbed_samples is not None}
        timed = {task: each for task, each in watched.items() if not each.is_disturbed}
        if not timed:
            return {}
        in_rounds: dict[Target, list[float]] = defaultdict(list)
        for task, outcome in outcomes.items():
            if outcome.disturbed_samples is not None:
                in_rounds[task.target] += outcome.canaries
        own = tasks[0].target

        def is_alike(target: Target) -> bool:
            return target == own or (target.threads == own.threads == 1 and target.cpus == own.cpus)

        quiet_seconds = min(
            quiet_canary_seconds(canaries)
            for target, canaries in (*in_rounds.items(), *self._opening_canaries.items())
            if canaries and is_alike(target)
        )
        return {task: slowdown(each.canaries, quiet_seconds) for task, each in timed.items()}

    def _add_cases(self, runs: Sequence[Run], probes: Sequence[Task]) -> None:
        self.case_list.runs.update({run.task: run for run in runs})
        self.case_list.probes.extend(task for task in probes if task not in self.case_list.probes)

    def _time(
        self,
        runs: Sequence[Run],
        probes: Sequence[Task],
        seconds: float,
        label: str,
        after_round: Callable[[], None],
    ) -> None:
        rounds = self._rounds
        self._add_cases(runs, probes)
        if live := rounds.live(run.task for run in runs):
            rounds.load(probes, label)

            def slowed() -> list[Task]:
                """Lists the networks to measure again, and the roof probes, which were slowed with them."""
                networks = [task for task, factor in self._slowdowns(live).items() if factor > 1]
                return [*networks, *probes] if networks else []

            for _ in rounds.time_for([*live, *probes], seconds, label, slowed):
                after_round()
        rounds.check(live, label)
        self._pool.forget_vectors()
        for target in self.case_list.opened_backends:  # a process that ends gives back all of its memory
            self._pool.dismiss(target)
        self._start, self._checking_seconds = self._clock(), 0.0


def _generic_models(sitting: CostModelTarget, seed: int) -> Iterator[Model]:
    precision = sitting.precision
    # A library runs no network below 8 bits as such, and must not seem to.
    written_in = (
        "fp32" if sitting.backend.facts.name in runtime_names() and precision != "int8" else precision
    )
    return (_generic_model(sitting, name) for name in generic_names(seed, written_in))


def _generic_model(sitting: CostModelTarget, name: str) -> Model:
    as_written = sitting.precision == "fp32" or family_of(name) in QUANTIZED_FAMILIES
    spec = ModelSpec(name, retyped=None if as_written else sitting.precision)
    return Model(spec.graph(), spec)
