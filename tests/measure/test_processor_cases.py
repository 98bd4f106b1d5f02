"""Which clocks and working sets `roofs` measures, how they share its budget, and what it records of them."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

import fake_machines
import tierbench
from tierbench.measure import processor_cases
from tierbench.measure.backends import OpenBackend
from tierbench.measure.jobs import (
    BackendFacts,
    ClockJob,
    JobError,
    ProbeJob,
    Target,
    Task,
    Visit,
    WorkingSetJob,
)
from tierbench.measure.log import Group, Log
from tierbench.measure.processor_cases import processor_tasks, with_room_in_round, working_set_sizes
from tierbench.measure.records.processor import clocks, memory_curves
from tierbench.results import read_results
from tierbench_kernels.backend import Capabilities

KIB, MIB = 2**10, 2**20
PEAK = ProbeJob("compute", "int8", 1, "formula")


class Backends(dict):
    """Stands for the open backends of a run on an Alder Lake, with one of them on these CPUs."""

    def __init__(self, root, threads, cpus, name="native"):
        self.target = Target(name, threads, cpus)
        facts = BackendFacts(name, "cpu", "avx2", "measured", Capabilities({}), {})
        self[self.target] = OpenBackend(self.target, facts)
        self.host = fake_machines.host(root, fake_machines.alder_lake())
        self.pool = SimpleNamespace(has_huge_pages=lambda target: True)

    def tasks(self):
        return processor_tasks(self, list(self.values()), [Task(self.target, PEAK)])


@pytest.fixture
def caches_of_100_mib(monkeypatch):
    monkeypatch.setattr(processor_cases, "cache_bytes", lambda cpus: 100 * MIB)
    monkeypatch.setattr(processor_cases, "dram_buffer_bytes", lambda cpus: 800 * MIB)


@pytest.mark.parametrize(
    ("caches_bytes", "buffer_bytes", "threads", "all_bytes"),
    [
        pytest.param(33 * MIB, 264 * MIB, 1, 132 * MIB, id="one core of a server"),
        pytest.param(960 * MIB, 7680 * MIB, 192, 3840 * MIB, id="two sockets"),
        pytest.param(0, 256 * MIB, 4, 64 * MIB, id="unknown caches"),
        pytest.param(96 * MIB, 256 * MIB, 3, 256 * MIB, id="a cache that only timing found"),
    ],
)
def test_the_sizes_reach_from_l1_to_main_memory_within_the_buffer(
    caches_bytes, buffer_bytes, threads, all_bytes
):
    sizes = working_set_sizes(caches_bytes, buffer_bytes, threads)
    assert sizes[:4] == [8 * KIB, 12 * KIB, 16 * KIB, 24 * KIB]
    assert all_bytes - 4096 * threads < sizes[-1] * threads <= all_bytes
    assert all(size % 4096 == 0 for size in sizes)
    assert all(1.25 < larger / size <= 2.5 for size, larger in pairwise(sizes))


@pytest.mark.usefixtures("caches_of_100_mib")
def test_smt_siblings_rest_while_the_clock_is_read_and_only_one_thread_measures_latency(tmp_path):
    def jobs(*setup):
        return [task.job for task in Backends(tmp_path, *setup).tasks()]

    several, single = jobs(4, (0, 2, 1, 3)), jobs(1, (8,))
    assert several[:2] == [ClockJob(None, 2), ClockJob("int8", 2)]
    assert {job.kind for job in several[2:]} == {"bandwidth"}
    assert {job.kind for job in single[2:]} == {"bandwidth", "latency"}
    assert jobs(64, None) == jobs(1, (0,), "plugin") == []


@pytest.mark.usefixtures("caches_of_100_mib")
@pytest.mark.parametrize("budget_seconds", [0.01, 1, 10])
def test_the_rounds_give_them_a_share_of_the_budget(tmp_path, budget_seconds):
    backends, log, group = Backends(tmp_path, 1, (0,)), Log(), Group([], [], budget_seconds=budget_seconds)
    roof, tasks = Task(backends.target, PEAK), backends.tasks()
    log.add([roof, *tasks])
    while group.spent_seconds < budget_seconds:
        due = with_room_in_round([roof, *tasks], log, group)
        assert roof in due
        for task in due:
            log[task].rounds += 1
            group.spent_seconds += 0.05 if task == roof else processor_cases._cost_seconds(task.job)
        group.rounds += 1
    assert 0.05 * group.rounds >= 0.55 * group.spent_seconds
    visits = {task.job: log[task].rounds for task in tasks}
    smallest, largest = (visits[task.job] for task in (tasks[2], tasks[-1]))
    assert visits[ClockJob(None, 1)] and visits[ClockJob("int8", 1)]
    if budget_seconds == 10:
        assert smallest > largest >= 2
    else:
        assert (largest, bool(smallest)) == (0, budget_seconds == 1)


def test_a_figure_comes_from_the_best_sample_and_one_without_any_says_why(tmp_path):
    backends, log = Backends(tmp_path, 2, (8, 9)), Log()
    jobs = [ClockJob("int8", 2), *(WorkingSetJob("bandwidth", size * MIB, False) for size in (1, 2, 4, 8))]
    clock, read, disturbed, failed, _ = tasks = [Task(backends.target, job) for job in jobs]
    log.add(tasks)
    for hertz in (2e9, 2.5e9, 4e9):
        log[clock].add(Visit([1 / hertz], [], ops_per_cycle=128))
    log[read].add(Visit([2e-3, 1e-3], []))
    log[disturbed].add(Visit([1e-3], [], [0.5]))
    log[failed].error = JobError("failed", "the worker crashed")
    cases = SimpleNamespace(backends=backends, probes=tasks)

    (found,), (curve,) = clocks(cases, log), memory_curves(cases, log)
    assert (found.hertz, found.median_hertz, found.ops_per_cycle) == pytest.approx((4e9, 2.5e9, 128))
    assert (found.core_type, found.busy_cores) == ("E-core", 2)
    assert [(each.working_set_bytes // MIB, each.status, each.bytes_per_second) for each in curve.points] == [
        (2, "ok", 2 * MIB / 1e-3),
        (4, "disturbed", None),
        (8, "failed", None),
        (16, "skipped", None),
    ]
    assert "raise --budget" in curve.points[-1].reason


def test_roofs_saves_them_and_another_command_does_not_measure_them(tmp_path):
    tierbench.roofs(threads=[1], precisions=["fp32"], budget_seconds=0.4, output=tmp_path / "roofs.json")
    results = read_results(tmp_path / "roofs.json")
    scalar, loaded = results.clocks
    assert (scalar.precision, scalar.ops_per_cycle, loaded.precision) == (None, None, "fp32")
    assert scalar.hertz and loaded.hertz and loaded.ops_per_cycle
    bandwidth, latency = (curve.points[0] for curve in results.memory_curves)
    assert bandwidth.bytes_per_second and latency.latency_seconds

    other = tierbench.kernels(
        gemms=["8x8x8"], backends=["native"], threads=[1], precisions=["fp32"], budget_seconds=0.01
    )
    assert other.roofs and other.clocks == other.memory_curves == []


def test_a_few_outliers_do_not_set_the_operations_per_cycle(tmp_path):
    backends, log = Backends(tmp_path, 2, (8, 9)), Log()
    log.add(tasks := [Task(backends.target, ClockJob("int8", 2))])
    for reading in (64, 128, 190, 70, 128, 128, 80, 128, 160, 128):  # three shared the core, two were delayed
        log[tasks[0]].add(Visit([1 / 3e9], [], ops_per_cycle=reading))
    (found,) = clocks(SimpleNamespace(backends=backends, probes=tasks), log)
    assert found.ops_per_cycle == 128
