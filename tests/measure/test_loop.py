import itertools
from types import SimpleNamespace

import pytest

from tierbench.measure.backends import OpenBackend, OpenBackends
from tierbench.measure.cases import Cases, overhead_task
from tierbench.measure.jobs import JobError, KernelJob, ProbeJob, Target, Task, Visit
from tierbench.measure.log import Group, Log
from tierbench.measure.loop import MOST_ROUNDS, Loop
from tierbench.measure.request import Request
from tierbench_kernels.problem import GemmProblem

TASKS = [Task(Target(spec), ProbeJob("compute", name, 1, "")) for spec in "ab" for name in "wxyz"]


class FakePool:
    """Also the clock, which only its visits and `sleep` advance."""

    def __init__(self, visit_seconds, doomed=None):
        self.visit_seconds, self.doomed = visit_seconds, doomed
        self.now, self.visited = 0.0, []

    def visit(self, task):
        self.now += self.visit_seconds
        self.visited.append(task)
        if task == self.doomed:
            raise JobError("failed", "doomed")
        return Visit([self.visit_seconds], [1.0])

    def load(self, task):
        return SimpleNamespace(mismatch=None)

    pause = unload = check = lambda *_: None

    def sleep(self, seconds):
        self.now += seconds


def run(pool, budget_seconds, tasks=TASKS, group=None, **settings):
    """Measures the tasks as one group, and returns the log."""
    progress, backends = [], OpenBackends(pool, None, None)
    backends |= {task.target: OpenBackend(task.target, None) for task in tasks}
    request = Request(backends=["any"], roof_precisions=["fp32"], budget_seconds=budget_seconds, **settings)
    kernels = {task: None for task in tasks if isinstance(task.job, KernelJob)}
    cases = Cases(
        request, backends, progress.append, kernels=kernels, probes=[t for t in tasks if t not in kernels]
    )
    names = [task.name for task in kernels], [task.name for task in cases.probes]
    log = Log(groups=[Group(*names, **group or {})])
    log.add(cases.tasks)
    Loop(cases, log, clock=lambda: pool.now, sleep=pool.sleep).measure(log.groups[0], budget_seconds)
    assert all(0 <= each.done <= 1 for each in progress) and log.groups[0].finished
    return log


@pytest.mark.parametrize(
    ("budget_seconds", "fewest", "expected"), [(80, 3, 10), (83, 3, 10), (85, 3, 11), (1, 3, 3), (80, 20, 20)]
)
def test_rounds_end_nearest_the_budget_but_never_too_few(budget_seconds, fewest, expected):
    log = run(FakePool(1), budget_seconds, fewest_rounds=fewest)
    assert log.groups[0].rounds == expected
    assert {outcome.rounds for outcome in log.outcomes.values()} == {expected}


def test_quick_rounds_are_spread_over_the_whole_budget():
    (group,) = run(FakePool(1e-6), 1000).groups
    assert group.rounds == pytest.approx(MOST_ROUNDS, abs=2)
    assert group.spent_seconds == pytest.approx(1000, rel=0.01)


def test_each_round_visits_everything_in_a_new_seeded_order_one_worker_at_a_time():
    pools = [FakePool(1) for _ in range(3)]
    for pool, seed in zip(pools, (0, 0, 1), strict=True):
        run(pool, 80, seed=seed)
    assert pools[0].visited == pools[1].visited != pools[2].visited
    orders = [tuple(pools[0].visited[start : start + 8]) for start in range(0, 80, 8)]
    assert len(set(orders)) > 5
    assert {order[0].target.spec for order in orders} == {"a", "b"}
    for order in orders:
        assert set(order) == set(TASKS)
        assert len(list(itertools.groupby(task.target for task in order))) == 2


def test_a_failed_task_is_not_visited_again():
    pool = FakePool(1, doomed=TASKS[0])
    log = run(pool, 80)
    assert pool.visited.count(TASKS[0]) == 1
    assert log.without_errors(TASKS) == TASKS[1:]


@pytest.mark.parametrize(("others_seconds", "visits"), [(0.01, 7), (1.0, 20)])
def test_a_kernel_far_slower_than_the_rest_sits_out_rounds(others_seconds, visits):
    tasks = [Task(Target("a"), KernelJob(GemmProblem(m=m, n=1, k=1))) for m in range(5, 0, -1)]
    assert overhead_task(tasks[0]) == tasks[-1]

    class Uneven(FakePool):
        def visit(self, task):
            self.visit_seconds = 0.99 if task == tasks[0] else others_seconds
            return super().visit(task)

    log = run(Uneven(0), 1, tasks, fewest_rounds=20)
    assert [log[task].rounds for task in tasks] == [visits, 20, 20, 20, 20]


@pytest.mark.parametrize(("spent_seconds", "more"), [(4, 6), (10, 1)])
def test_a_resumed_group_spends_what_is_left_of_its_budget_and_at_least_a_round(spent_seconds, more):
    earlier = {"budget_seconds": 10, "rounds": 4, "spent_seconds": spent_seconds}
    (group,) = run(FakePool(1), 99, TASKS[:1], earlier).groups
    assert (group.rounds, group.spent_seconds) == (4 + more, spent_seconds + more)


@pytest.mark.parametrize(
    ("quiet_from", "visits", "overtime_seconds"), [(0, 10, 0), (16, 25, 15), (999, 90, 80)]
)
def test_overtime_goes_to_the_disturbed_task_and_lasts_at_most_as_long_again(
    quiet_from, visits, overtime_seconds
):
    class Busy(FakePool):
        def visit(self, task):
            visit = super().visit(task)
            lost = task == TASKS[0] and self.visited.count(task) < quiet_from
            return Visit(visit.samples, visit.canaries, lost_shares=[0.5 if lost else 0.04])

    log = run(Busy(1), 80)
    (group,) = log.groups
    assert [log[task].rounds for task in TASKS] == [visits] + [10] * 7
    assert (group.rounds, group.spent_seconds, group.overtime_seconds) == (10, 80, overtime_seconds)
    assert log[TASKS[0]].samples.is_disturbed == (quiet_from == 999)
