"""The schedule of rounds: each task is visited once a round, in random order, until the budget ends.

Slowdowns last for seconds, so this gives each task the same chances at a quiet machine. A sample
that lost the CPU is dropped, and a task that is left with too few gets extra rounds (overtime).
"""

import math
import random
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tierbench.host.limits import LoadMeter
from tierbench.host.sensors import Conditions
from tierbench.measure.jobs import (
    JobError,
    KernelJob,
    Opened,
    Prepared,
    ProbeJob,
    Profile,
    Shares,
    Target,
    Task,
    Tuned,
    Visit,
)
from tierbench.measure.worker.pool import WorkerPool
from tierbench.measure.worker.sampling import LONG_SECONDS
from tierbench.results.statistics import MOST_LOST_SHARE, quantile

# Quick rounds are spaced out so that at most this many fit the budget, which limits the file's size.
MOST_ROUNDS = 400
# A kernel whose visits take this many times the median skips some rounds after its first few.
_OUTLIER_RATIO = 10
_FEWEST_VISITS = 3
_LONGEST_STRIDE = 8
# If samples were dropped, a figure needs the first number of good ones, and overtime aims at the second.
_FEWEST_SAMPLES, _WANTED_SAMPLES = 3, 10
_LEAST_OVERTIME_SECONDS = 2.0  # otherwise it may last as long as the rounds did


class Progress(NamedTuple):
    phase: str
    done: float  # of this phase, from 0 to 1


@dataclass(frozen=True)
class Schedule:
    budget_seconds: float
    fewest_rounds: int = 3  # taken even if they overrun the budget
    seed: int = 0


class Spell(NamedTuple):
    """The budget of the current group's rounds, and how much of it is spent."""

    budget_seconds: float
    spent_seconds: float


def too_few(kept: int, disturbed: int | None) -> bool:
    """Whether so many samples lost the CPU that the rest give no trustworthy figure."""
    return bool(disturbed) and kept < _FEWEST_SAMPLES


@dataclass
class Outcome:
    """All that is known of one task so far."""

    error: JobError | None = None
    tuned: Tuned | None = None
    prepared: Prepared | Opened | None = None
    mismatch: str | None = None
    checked_after_timing: bool = False
    rounds: int = 0
    samples: list[float] = field(default_factory=list)
    canaries: list[float] = field(default_factory=list)
    visit_seconds: float = 0.0  # what its last visit cost
    system_samples: list[float] = field(default_factory=list)
    system_canaries: list[float] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    shares: Shares | None = None  # of the visit in which an engine was busiest
    conditions: list[Conditions] = field(default_factory=list)  # an accelerator's, after each visit
    # How many of each kind lost the CPU, and are not in the lists above.
    disturbed_samples: int | None = None  # None if preemption cannot be detected
    disturbed_system_samples: int = 0
    disturbed_profiles: int = 0

    @property
    def is_disturbed(self) -> bool:
        return too_few(len(self.samples), self.disturbed_samples)

    def add(self, visit: Visit) -> None:
        self.rounds += 1
        disturbed = _keep_undisturbed(visit, self.samples, self.canaries)
        if visit.lost_shares:
            self.disturbed_samples = (self.disturbed_samples or 0) + disturbed
        if visit.system:
            kept = self.system_samples, self.system_canaries
            self.disturbed_system_samples += _keep_undisturbed(visit.system, *kept)
        if visit.shares:
            self.shares = max(visit.shares, self.shares or visit.shares)
        if visit.profile and visit.profile.lost_share > MOST_LOST_SHARE:
            self.disturbed_profiles += 1
        elif visit.profile:
            self.profiles.append(visit.profile)

    def lacks_samples(self, rounds: int) -> bool:
        """Whether dropped samples have left fewer of any kind than this many quiet rounds would give."""
        wanted = max(_FEWEST_SAMPLES, min(_WANTED_SAMPLES, rounds))
        return bool(
            (self.disturbed_samples and len(self.samples) < wanted)
            or (self.disturbed_system_samples and len(self.system_samples) < wanted)
            or too_few(len(self.profiles), self.disturbed_profiles)
        )


def _keep_undisturbed(visit: Visit, samples: list[float], canaries: list[float]) -> int:
    """Appends the undisturbed samples, and returns the number of disturbed ones."""
    disturbed = {index for index, share in enumerate(visit.lost_shares) if share > MOST_LOST_SHARE}
    samples += [sample for index, sample in enumerate(visit.samples) if index not in disturbed]
    canaries += [canary for index, canary in enumerate(visit.canaries) if index not in disturbed]
    return len(disturbed)


def wants_another_round(rounds: int, spent_seconds: float, budget_seconds: float, fewest_rounds: int) -> bool:
    """True while one more round would end nearer the budget than stopping does."""
    return rounds < max(fewest_rounds, 1) or spent_seconds * (1 + 0.5 / rounds) < budget_seconds


class Rounds:
    """Runs groups of tasks one after another, and gathers their outcomes."""

    def __init__(
        self,
        pool: WorkerPool,
        schedule: Schedule,
        progress: Callable[[Progress], None],
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.outcomes: dict[Task, Outcome] = {}
        self.rounds: list[int] = []  # by group
        self.spent_seconds = 0.0
        self.under_way: Spell | None = None
        self.load_meter = LoadMeter()
        self.sensors: dict[Target, Callable[[], Conditions]] = {}  # of the workers on accelerators
        self._pool, self._schedule, self._progress = pool, schedule, progress
        self._clock, self._sleep = clock, sleep
        self._overtime_seconds = 0.0  # on top of the budget, so that later groups keep their shares
        self._shuffler = random.Random(schedule.seed)

    def tune(self, tasks: Sequence[Task], trials: int) -> None:
        """Search for each problem's schedule, once for all of its cache states."""
        tuned: dict[Task, Tuned] = {}
        for index, (target, job) in enumerate(tasks):
            assert isinstance(job, KernelJob)
            self._progress(Progress("tuning", index / len(tasks)))
            outcome = self.outcomes.setdefault(Task(target, job), Outcome())
            warm = Task(target, KernelJob(job.problem, job.algorithm))
            try:
                if warm not in tuned:
                    tuned[warm] = self._pool.tune(target, job, trials)
                outcome.tuned = tuned[warm]
            except JobError as error:
                outcome.error = error

    def load(self, tasks: Sequence[Task], label: str = "") -> None:
        """Prepare each kernel or network, and check its output."""
        for index, task in enumerate(tasks):
            outcome = self.outcomes.setdefault(task, Outcome())
            if outcome.error is None and not isinstance(task.job, ProbeJob):
                self._progress(Progress(f"preparing{label}", index / len(tasks)))
                self._load(task)

    def once(self, task: Task) -> None:
        """Load a simulator's task, take its one sample and free it. None of that counts as a round."""
        outcome = self.outcomes.setdefault(task, Outcome())
        self._load(task)
        if outcome.error is None:
            self._visit(task)
            outcome.checked_after_timing = outcome.error is None and outcome.prepared is not None
        self._pool.unload()

    def live(self, tasks: Iterable[Task]) -> list[Task]:
        return [task for task in tasks if self.outcomes[task].error is None]

    def time(self, tasks: Sequence[Task], groups_left: int = 1, label: str = "") -> Iterator[None]:
        """Spend this group's share of what is left of the budget. Yields after each round."""
        left_seconds = max(self._schedule.budget_seconds + self._overtime_seconds - self.spent_seconds, 0)
        return self.time_for(tasks, left_seconds / groups_left, label)

    def time_for(
        self,
        tasks: Sequence[Task],
        budget_seconds: float,
        label: str = "",
        slowed: Callable[[], Collection[Task]] = tuple,
    ) -> Iterator[None]:
        """Runs rounds for this long. A resumed group keeps its own budget, and gets at least one more.

        Overtime follows, for the tasks that lack samples and those that `slowed` names, while there are any.
        """
        if self.under_way is None:
            self.rounds.append(0)
        budget_seconds, used_seconds = self.under_way or (budget_seconds, 0.0)
        start, earlier_seconds = self._clock() - used_seconds, self.spent_seconds - used_seconds
        rounds = self.rounds[-1]
        fewest = max(self._schedule.fewest_rounds, rounds + 1)

        def visit_all(due: list[Task], phase: str, done: Callable[[float], float]) -> None:
            """`done` turns the share of this round into that of the phase."""
            order = self._shuffled(due)
            with self.load_meter.measuring({cpu for task in order for cpu in task.target.cpus or ()}):
                for index, task in enumerate(order):
                    self._progress(Progress(f"{phase}{label}", min(done(index / len(order)), 1.0)))
                    self._visit(task)
                self._pool.rest()
            self.under_way = Spell(budget_seconds, self._clock() - start)
            self.spent_seconds = earlier_seconds + self.under_way.spent_seconds

        def done(share: float) -> float:
            spent = (self._clock() - start) / budget_seconds if budget_seconds else 1.0
            return min(spent, (rounds + share) / fewest)

        while self.live(tasks) and wants_another_round(rounds, self._clock() - start, budget_seconds, fewest):
            self._sleep_until(start + rounds * budget_seconds / MOST_ROUNDS)
            visit_all(self._due(self.live(tasks), rounds), f"round {rounds + 1}", done)
            self.rounds[-1] = rounds = rounds + 1
            yield

        ended = self._clock()
        overtime_seconds = max(ended - start, _LEAST_OVERTIME_SECONDS)
        for extra in range(MOST_ROUNDS):
            again = set(slowed())
            due = [t for t in self.live(tasks) if t in again or self.outcomes[t].lacks_samples(rounds)]
            if not due or self._clock() >= ended + overtime_seconds:
                break
            self._sleep_until(ended + extra * overtime_seconds / MOST_ROUNDS)
            visit_all(due, "measuring again", lambda _: (self._clock() - ended) / overtime_seconds)
            yield
        self._overtime_seconds += self._clock() - ended
        self.under_way = None

    def check(self, tasks: Sequence[Task], label: str = "") -> None:
        """Check each output again, and free its memory."""
        self.under_way = None
        for index, task in enumerate(self.live(tasks)):
            if not isinstance(task.job, ProbeJob):
                self._progress(Progress(f"checking{label}", index / len(tasks)))
                outcome = self.outcomes[task]
                try:
                    mismatch = self._pool.check(task.target, task.job)
                except JobError as error:
                    outcome.error = error
                    continue
                outcome.checked_after_timing = True
                if mismatch and not outcome.mismatch:
                    outcome.mismatch = f"right at first, but after timing {mismatch}"
        self._pool.unload()

    def _sleep_until(self, moment: float) -> None:
        if (early_seconds := moment - self._clock()) > 0:
            self._sleep(early_seconds)

    def _load(self, task: Task) -> None:
        if isinstance(task.job, ProbeJob):
            return
        outcome = self.outcomes[task]
        try:
            outcome.prepared = self._pool.load(task.target, task.job)
            outcome.mismatch = outcome.mismatch or outcome.prepared.mismatch
        except JobError as error:
            outcome.error = error

    def _due(self, tasks: list[Task], rounds: int) -> list[Task]:
        """The tasks to visit in this round. A very slow kernel is visited only every few rounds."""
        costs = {task: self.outcomes[task].visit_seconds for task in tasks if isinstance(task.job, KernelJob)}
        if rounds < _FEWEST_VISITS or not costs:
            return tasks
        slow_seconds = max(LONG_SECONDS, _OUTLIER_RATIO * quantile(list(costs.values()), 0.5))

        def stride(task: Task) -> int:
            seconds = costs.get(task, 0.0)
            return min(math.ceil(seconds / LONG_SECONDS), _LONGEST_STRIDE) if seconds > slow_seconds else 1

        return [task for task in tasks if (rounds + 1 - _FEWEST_VISITS) % stride(task) == 0]

    def _shuffled(self, tasks: list[Task]) -> list[Task]:
        """A worker's tasks stay together, since waking a worker costs more than changing task."""
        targets = list(dict.fromkeys(task.target for task in tasks))
        self._shuffler.shuffle(targets)
        self._shuffler.shuffle(tasks)
        return sorted(tasks, key=lambda task: targets.index(task.target))

    def _visit(self, task: Task) -> None:
        outcome, start = self.outcomes[task], self._clock()
        try:
            visit = self._pool.visit(*task)
        except JobError as error:
            outcome.error = error
            return
        if task.target in self.sensors:
            outcome.conditions.append(self.sensors[task.target]())
        outcome.add(visit)
        outcome.visit_seconds = self._clock() - start
        self.load_meter.credit(visit.cpu_seconds)
