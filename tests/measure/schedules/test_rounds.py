import itertools
from types import SimpleNamespace

import pytest

from tierbench.host.limits import LoadMeter
from tierbench.measure.jobs import JobError, KernelJob, ProbeJob, Target, Task, Visit
from tierbench.measure.schedules.rounds import MOST_ROUNDS, Rounds, Schedule, Spell
from tierbench_kernels.problem import GemmProblem

TASKS = [Task(Target(spec), ProbeJob("compute", name, 1, "")) for spec in "ab" for name in "wxyz"]


class FakePool:
    """Also the clock, which only its visits and `sleep` advance."""

    def __init__(self, visit_seconds, doomed=None):
        self.visit_seconds, self.doomed = visit_seconds, doomed
        self.now, self.visited = 0.0, []

    def visit(self, *task):
        self.now += self.visit_seconds
        self.visited.append(Task(*task))
        if task == self.doomed:
            raise JobError("failed", "doomed")
        return Visit([self.visit_seconds], [1.0])

    def rest(self):
        pass

    def sleep(self, seconds):
        self.now += seconds


def run(pool, schedule, groups=(TASKS,)):
    progress = []
    rounds = Rounds(pool, schedule, progress.append, lambda: pool.now, pool.sleep)
    for index, group in enumerate(groups):
        rounds.load(group)
        list(rounds.time(group, len(groups) - index))
    assert all(0 <= each.done <= 1 for each in progress)
    return rounds


@pytest.mark.parametrize(
    ("budget_seconds", "fewest", "expected"), [(80, 3, 10), (83, 3, 10), (85, 3, 11), (1, 3, 3), (80, 20, 20)]
)
def test_rounds_end_nearest_the_budget_but_never_too_few(budget_seconds, fewest, expected):
    rounds = run(FakePool(1), Schedule(budget_seconds, fewest))
    assert rounds.rounds == [expected]
    assert {outcome.rounds for outcome in rounds.outcomes.values()} == {expected}


def test_quick_rounds_are_spread_over_the_whole_budget():
    rounds = run(FakePool(1e-6), Schedule(1000))
    assert rounds.rounds[0] == pytest.approx(MOST_ROUNDS, abs=2)
    assert rounds.spent_seconds == pytest.approx(1000, rel=0.01)


def test_groups_share_the_budget():
    rounds = run(FakePool(1), Schedule(80), [TASKS[:4], TASKS[4:]])
    assert (rounds.rounds, rounds.spent_seconds) == ([10, 10], 80)


def test_each_round_visits_everything_in_a_new_seeded_order_one_worker_at_a_time():
    pools = [FakePool(1) for _ in range(3)]
    for pool, seed in zip(pools, (0, 0, 1), strict=True):
        run(pool, Schedule(80, seed=seed))
    assert pools[0].visited == pools[1].visited != pools[2].visited
    orders = [tuple(pools[0].visited[start : start + 8]) for start in range(0, 80, 8)]
    assert len(set(orders)) > 5
    assert {order[0].target.spec for order in orders} == {"a", "b"}
    for order in orders:
        assert set(order) == set(TASKS)
        assert len(list(itertools.groupby(task.target for task in order))) == 2


def test_a_failed_task_is_not_visited_again():
    pool = FakePool(1, doomed=TASKS[0])
    rounds = run(pool, Schedule(80))
    assert pool.visited.count(TASKS[0]) == 1
    assert rounds.live(TASKS) == TASKS[1:]


@pytest.mark.parametrize(
    ("busy", "wall_seconds", "share"), [(17, 10, 0.25), (None, 10, None), (17, 0.1, None)]
)
def test_load_of_other_programs(busy, wall_seconds, share):
    readings = iter([0, busy])
    meter = LoadMeter(lambda cpus: next(readings), iter([0, wall_seconds]).__next__, iter([0, 1]).__next__)
    with meter.measuring([0, 1]):
        meter.credit(11)
    assert meter.foreign_share == share


@pytest.mark.parametrize(("others_seconds", "visits"), [(0.01, 7), (1.0, 20)])
def test_a_kernel_far_slower_than_the_rest_sits_out_rounds(others_seconds, visits):
    tasks = [Task(Target("a"), KernelJob(GemmProblem(m=m, n=1, k=1))) for m in range(1, 6)]

    class Uneven(FakePool):
        def load(self, *task):
            return SimpleNamespace(mismatch=None)

        def visit(self, *task):
            self.visit_seconds = 0.99 if task == tasks[0] else others_seconds
            return super().visit(*task)

    rounds = run(Uneven(0), Schedule(1, 20), [tasks])
    assert [outcome.rounds for outcome in rounds.outcomes.values()] == [visits, 20, 20, 20, 20]


@pytest.mark.parametrize(("spent_seconds", "more"), [(4, 6), (10, 1)])
def test_a_resumed_spell_spends_what_is_left_of_its_budget_and_at_least_a_round(spent_seconds, more):
    pool, task = FakePool(1), Task(Target("any"), ProbeJob("compute", "fp32", 1, "any"))
    rounds = Rounds(pool, Schedule(99), lambda _: None, lambda: pool.now, pool.sleep)
    rounds.rounds, rounds.spent_seconds, rounds.under_way = [4], spent_seconds, Spell(10, spent_seconds)
    rounds.load([task])
    assert len(list(rounds.time([task]))) == more
    assert (rounds.rounds, rounds.spent_seconds, rounds.under_way) == ([4 + more], spent_seconds + more, None)


@pytest.mark.parametrize(
    ("quiet_from", "visits", "spent_seconds"), [(0, 10, 80), (16, 25, 95), (999, 90, 160)]
)
def test_overtime_goes_to_the_disturbed_task_and_lasts_at_most_as_long_again(
    quiet_from, visits, spent_seconds
):
    class Busy(FakePool):
        def visit(self, *task):
            visit = super().visit(*task)
            lost = task == TASKS[0] and self.visited.count(task) < quiet_from
            return Visit(visit.samples, visit.canaries, lost_shares=[0.5 if lost else 0.04])

    rounds = run(Busy(1), Schedule(80))
    assert [rounds.outcomes[task].rounds for task in TASKS] == [visits] + [10] * 7
    assert (rounds.rounds, rounds.spent_seconds) == ([10], spent_seconds)
    assert rounds.outcomes[TASKS[0]].is_disturbed == (quiet_from == 999)
    assert run(Busy(1), Schedule(80), [TASKS[:4], TASKS[4:]]).rounds == [10, 10]
