"""The measuring loop, which every command uses: it prepares, times and checks a group of cases.

Each task is visited once a round, in random order, until the budget ends. Slowdowns last for seconds, so this
gives each task the same chances at a quiet machine. A sample is dropped if preempted, and a task that is
left with too few gets extra rounds (overtime).
"""

import math
import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from tierbench.measure.cases import Cases, overhead_task
from tierbench.measure.jobs import KernelJob, NetworkJob, ProcessorJob, Task, Tuned
from tierbench.measure.log import Group, Log
from tierbench.measure.processor_cases import with_room_in_round
from tierbench.measure.request import Progress
from tierbench.measure.worker.sampling import LONG_CALL_SECONDS
from tierbench.results.statistics import quantile

# Quick rounds are spaced out so that at most this many fit the budget, which limits the file's size.
MOST_ROUNDS = 400
# A kernel whose visits take this many times the median skips some rounds after its first few.
_OUTLIER_RATIO = 10
_VISITS_BEFORE_SKIPPING = 3
_MAX_ROUND_STRIDE = 8
_LEAST_OVERTIME_SECONDS = 2.0  # overtime may last as long as the rounds did, or this long if that is more


class Loop:
    """Writes what it measures to `log`, and calls `save` after each round."""

    def __init__(
        self,
        cases: Cases,
        log: Log,
        save: Callable[[], object] = lambda: None,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.cases, self.log, self.save, self.clock = cases, log, save, clock
        self._pool, self._sleep = cases.backends.pool, sleep
        self._shuffler = random.Random(cases.request.seed)

    def measure(
        self,
        group: Group,
        budget_seconds: float,
        label: str = "",
        *,
        slowed: Callable[[], Collection[Task]] = tuple,
        after_rounds: Callable[[list[Task], list[Task]], None] = lambda kernels, probes: None,
    ) -> None:
        """Prepares and checks a group's cases, times them for `budget_seconds`, checks again and frees them.

        `slowed` returns further tasks that need overtime. `after_rounds` is called with the kernels and
        probes that have not failed, while they are still loaded. A resumed group keeps its saved budget, and
        gets at least one more round.
        """
        tasks, probes = self.cases.tasks_by_name(group.cases), self.cases.tasks_by_name(group.probes)
        self._tune(tasks)
        self._load(tasks, label)
        live = self.log.without_errors(tasks)
        kernels = [task for task in live if isinstance(task.job, KernelJob)]
        wanted = live + self.log.without_errors(probes) if self.cases.request.roofs_only else live
        if wanted:
            overheads = [task for task in dict.fromkeys(map(overhead_task, kernels)) if task not in live]
            self._load(overheads, label)
            if not group.rounds:
                group.budget_seconds = budget_seconds
            for _ in self._rounds(group, live + overheads + probes, label, slowed):
                self.save()
                if not self.log.without_errors(wanted):
                    break
            after_rounds(self.log.without_errors(kernels), self.log.without_errors(probes))
        self._check(live, label)
        group.finished = True

    def once(self, task: Task) -> None:
        """Loads a simulator's task, takes its one sample and frees it."""
        self._load_one(task)
        if (outcome := self.log[task]).error is None:
            self._visit(task)
            outcome.checked_after_timing = outcome.error is None and outcome.prepared is not None
        self._pool.unload()

    def _tune(self, tasks: Sequence[Task]) -> None:
        """Searches for each problem's schedule, once for all of its cache states."""
        trials, tuned = self.cases.request.tune_trials, dict[Task, Tuned]()
        untuned = [
            (task, task.job)
            for task in self.log.without_errors(tasks)
            if trials and isinstance(task.job, KernelJob) and not self.log[task].tuned
            if self.cases.backends[task.target].facts.capabilities.tunable
        ]
        for task, job in self.cases.reporting("tuning", untuned):
            warm = Task(task.target, KernelJob(job.problem, job.algorithm))
            with self.log.attempting(task) as outcome:
                outcome.tuned = tuned[warm] = tuned.get(warm) or self._pool.tune(task, trials)

    def _load(self, tasks: Sequence[Task], label: str) -> None:
        for task in self.cases.reporting(f"preparing{label}", self.log.without_errors(tasks)):
            self._load_one(task)

    def _load_one(self, task: Task) -> None:
        """Prepares a kernel or a network, and checks its output."""
        if isinstance(task.job, KernelJob | NetworkJob):
            with self.log.attempting(task) as outcome:
                outcome.prepared = self._pool.load(task)
                outcome.mismatch = outcome.mismatch or outcome.prepared.mismatch

    def _rounds(
        self, group: Group, tasks: list[Task], label: str, slowed: Callable[[], Collection[Task]]
    ) -> Iterator[None]:
        """Runs rounds until the budget is spent, and then any overtime. Yields after each round."""
        budget_seconds, start = group.budget_seconds, self.clock() - group.spent_seconds
        min_rounds = max(self.cases.request.fewest_rounds, group.rounds + 1)

        def done(share: float) -> float:
            spent = (self.clock() - start) / budget_seconds if budget_seconds else 1.0
            return min(spent, (group.rounds + share) / min_rounds)

        # It stops when one more round would end further from the budget than stopping does.
        while group.rounds < min_rounds or (self.clock() - start) * (1 + 0.5 / group.rounds) < budget_seconds:
            self._sleep_until(start + group.rounds * budget_seconds / MOST_ROUNDS)
            due = with_room_in_round(self._tasks_due(tasks, group.rounds), self.log, group)
            self._round(due, f"round {group.rounds + 1}{label}", done)
            group.rounds += 1
            group.spent_seconds = self.clock() - start
            yield

        ended, earlier_seconds = self.clock(), group.overtime_seconds
        limit_seconds = max(ended - start, _LEAST_OVERTIME_SECONDS)
        for extra in range(MOST_ROUNDS):
            slowed_tasks = set(slowed())
            due = [
                t
                for t in self.log.without_errors(tasks)
                if t in slowed_tasks or self.log[t].lacks_samples(group.rounds)
                if not isinstance(t.job, ProcessorJob)  # clocks and working sets get no overtime
            ]
            if not due or self.clock() >= ended + limit_seconds:
                break
            self._sleep_until(ended + extra * limit_seconds / MOST_ROUNDS)
            self._round(due, f"measuring again{label}", lambda _: (self.clock() - ended) / limit_seconds)
            group.overtime_seconds = earlier_seconds + self.clock() - ended
            yield

    def _round(self, tasks: list[Task], phase: str, done: Callable[[float], float]) -> None:
        """Visits each task in random order. `done` maps this round's progress to the whole phase's."""
        # A worker's tasks stay together, since waking a worker costs more than changing task.
        targets = list(dict.fromkeys(task.target for task in tasks))
        self._shuffler.shuffle(targets)
        self._shuffler.shuffle(tasks)
        tasks.sort(key=lambda task: targets.index(task.target))
        with self.log.load.measuring({cpu for target in targets for cpu in target.cpus or ()}):
            for index, task in enumerate(tasks):
                self.cases.progress(Progress(phase, min(done(index / len(tasks)), 1.0)))
                self._visit(task)
            self._pool.pause()

    def _tasks_due(self, tasks: list[Task], rounds: int) -> list[Task]:
        """Returns the tasks to visit in this round. A very slow kernel is visited only every few rounds."""
        tasks = self.log.without_errors(tasks)
        costs = {task: self.log[task].visit_seconds for task in tasks if isinstance(task.job, KernelJob)}
        if rounds < _VISITS_BEFORE_SKIPPING or not costs:
            return tasks
        slow_seconds = max(LONG_CALL_SECONDS, _OUTLIER_RATIO * quantile(list(costs.values()), 0.5))

        def stride(task: Task) -> int:
            seconds = costs.get(task, 0.0)
            return (
                min(math.ceil(seconds / LONG_CALL_SECONDS), _MAX_ROUND_STRIDE)
                if seconds > slow_seconds
                else 1
            )

        return [task for task in tasks if (rounds + 1 - _VISITS_BEFORE_SKIPPING) % stride(task) == 0]

    def _visit(self, task: Task) -> None:
        with self.log.attempting(task) as outcome:
            start = self.clock()
            visit = self._pool.visit(task)
            if sensor := self.cases.backends[task.target].sensor:
                outcome.conditions.append(sensor())
            outcome.add(visit)
            outcome.visit_seconds = self.clock() - start
            self.log.load.credit(visit.cpu_seconds)

    def _check(self, tasks: Sequence[Task], label: str) -> None:
        """Checks each output again, and frees its memory."""
        for task in self.cases.reporting(f"checking{label}", self.log.without_errors(tasks)):
            with self.log.attempting(task) as outcome:
                outcome.add_check(self._pool.check(task), "timing")
                outcome.checked_after_timing = True
        self._pool.unload()

    def _sleep_until(self, moment: float) -> None:
        if (early_seconds := moment - self.clock()) > 0:
            self._sleep(early_seconds)
