"""Measuring beside other work, with the default that every other test turns off."""

import dataclasses
import json
import sys
from types import SimpleNamespace

import pytest

import fake_sessions
import tierbench
from fake_sessions import LAYOUT_SECONDS, STEP_SECONDS
from tierbench.cli import main
from tierbench.features.calibrate import profiles
from tierbench.features.calibrate.profiles import RemainingBudget
from tierbench.measure import loop
from tierbench.measure.jobs import NetworkJob, ProbeJob
from tierbench.measure.worker import server
from tierbench_kernels.caches import allowed_cpus

pytestmark = pytest.mark.usefixtures("default_policy")
RUN_SECONDS = 5 * STEP_SECONDS + LAYOUT_SECONDS
QUICK = {"backends": ["fake"], "threads": [1], "budget_seconds": 1e-3}
NAMES = [f"generic-tiny-{number}" for number in range(2)]


@pytest.fixture(autouse=True)
def short_overtime(monkeypatch):
    monkeypatch.setattr(loop, "_LEAST_OVERTIME_SECONDS", 0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="hardware: only Linux pins a worker")
def test_beside_a_busy_loop_a_long_call_has_no_figure(rival, capfd):
    line = (
        f"kernels --gemm 1024x1024x1024 --precision fp32 --backend native --cpus {rival} --budget 0.01 --json"
    )
    status = main(line.split())
    (record,) = json.loads(capfd.readouterr().out)["records"]
    assert (record["status"], record.get("seconds")) == ("disturbed", None)
    assert record["disturbed_samples"] >= 3
    assert status == 3


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Its `busy` and `slow` say, of a job and the number of its visit, whether that takes twice as long.

    When it is busy, the other half is lost. When it is slow, the canary is too.
    """
    fake_sessions.install(tmp_path, monkeypatch)
    state = SimpleNamespace(busy=lambda job, visit: False, slow=lambda job, visit: False, lost_alone=[])
    state.model, counts = fake_sessions.write_model(tmp_path / "tiny.onnx"), {}
    true_visit, true_sustain = server.Server.visit, server.Server.sustain

    def with_fields(value, **changes):
        return dataclasses.replace(value, **{name: changes[name] for name in changes.keys() & vars(value)})

    def stretched(visit, busy, slow):
        count, canary = len(visit.samples), 2.0 if slow else 1.0
        profile = visit.profile and visit.profile._replace(canary=canary)
        if profile and hasattr(profile, "lost_share"):
            profile = profile._replace(lost_share=0.5 * busy)
        return with_fields(
            visit,
            samples=[seconds * (2 if busy or slow else 1) for seconds in visit.samples],
            canaries=[canary] * count,
            lost_shares=[0.5 if busy else 0.01] * count,
            system=visit.system and stretched(visit.system, busy, slow),
            profile=profile,
        )

    def visit(self, job):
        number = counts[job] = counts.get(job, 0) + 1
        return stretched(true_visit(self, job), state.busy(job, number), state.slow(job, number))

    def sustain(self, job, seconds):
        lost_share = state.lost_alone.pop(0) if state.lost_alone else 0.0
        return with_fields(true_sustain(self, job, seconds), lost_share=lost_share)

    monkeypatch.setattr(server.Server, "visit", visit)
    monkeypatch.setattr(server.Server, "sustain", sustain)
    monkeypatch.setattr(profiles, "generic_names", lambda *_: NAMES)
    monkeypatch.setattr(profiles, "_LOADING_SHARE", 1e6)
    monkeypatch.setattr(RemainingBudget, "is_spent", False)
    monkeypatch.setattr(RemainingBudget, "admits", lambda *_: True)
    return state


@pytest.fixture
def ample_overtime(monkeypatch):
    """It ends when its work is done, however slow this machine is."""
    monkeypatch.setattr(loop, "_LEAST_OVERTIME_SECONDS", 20)


@pytest.mark.usefixtures("ample_overtime")
def test_samples_that_lost_the_cpu_are_left_out_and_taken_again(machine):
    machine.busy = lambda job, visit: visit <= 4
    results = tierbench.network(machine.model, **QUICK)
    (record,) = results.records
    assert record.samples == pytest.approx([RUN_SECONDS] * 3)
    assert (record.status, record.disturbed_samples, results.rounds) == ("ok", 4, 3)
    assert len(record.canary_samples) == len(record.system_samples) == 3
    assert {roof.status for roof in results.roofs} == {"ok"}


def test_a_network_that_never_kept_the_cpu_is_not_compared(machine, tmp_path):
    tierbench.network(machine.model, output=tmp_path / "idle.json", **QUICK)
    machine.busy = lambda job, visit: True
    line = f"network {machine.model} --backend fake --threads 1 --budget 0.001 -o {tmp_path / 'busy.json'}"
    assert main(line.split()) == 3
    files = [str(tmp_path / name) for name in ("idle.json", "busy.json")]
    for pair in (files, files[::-1]):
        assert main(["compare", *pair, "--fail-slower", "5"]) == 3
    assert tierbench.compare(*files).cases[0].cells[1].speedup is None


def test_a_disturbed_probe_sets_no_roof_and_no_bound(machine):
    """The other way to probe main memory is a thousand times slower."""
    machine.busy = lambda job, visit: (
        isinstance(job, ProbeJob) and (job.name, job.variant) == ("DRAM", "formula")
    )
    results = tierbench.network(machine.model, **QUICK)
    assert [(roof.status, roof.work_per_second) for roof in results.roofs if roof.name == "DRAM"] == [
        ("disturbed", None)
    ]
    assert (results.records[0].status, results.records[0].bound_seconds) == ("ok", None)


def test_layers_have_no_figure_where_their_runs_lost_the_cpu(machine):
    machine.busy = lambda job, visit: isinstance(job, NetworkJob)
    records = tierbench.layers(machine.model, **QUICK).records
    assert {(record.status, record.seconds) for record in records if record.tier > 1} == {("disturbed", None)}
    assert main(f"diagnose {machine.model} --backend fake --threads 1 --budget 0.001".split()) == 3


@pytest.mark.parametrize(("lost_alone", "has_throughput"), [([0.5, 0.02], True), ([0.5, 0.5], False)])
def test_a_sustained_run_that_lost_the_cpu_is_tried_once_more(machine, lost_alone, has_throughput):
    machine.lost_alone = lost_alone.copy()
    (record,) = tierbench.network(machine.model, **QUICK).records
    assert (record.status, machine.lost_alone) == ("ok", [])
    assert bool(record.inputs_per_second) == bool(record.latency) == has_throughput


def test_no_undisturbed_time_exceeds_the_sustained_median(machine, monkeypatch):
    """The rounds fall in a slow spell, which is over when the network runs alone."""
    true_sustain = server.Server.sustain

    def sustain(*arguments):
        run = true_sustain(*arguments)
        steady = dict.fromkeys(("p50_seconds", "p90_seconds", "p99_seconds"), RUN_SECONDS)
        return dataclasses.replace(run, latency=run.latency.model_copy(update=steady))

    monkeypatch.setattr(server.Server, "sustain", sustain)
    machine.slow = lambda job, visit: True
    results = tierbench.network(machine.model, **QUICK)
    (record,) = results.records
    assert record.seconds == record.system_seconds == record.latency.p50_seconds == RUN_SECONDS
    assert record.interval_seconds == pytest.approx((RUN_SECONDS, 2 * RUN_SECONDS))
    found = tierbench.compare(results.model_copy(update={"measured_seconds": 9.0}))
    assert found.flags == []
    assert found.contests[0].points[0].seconds == RUN_SECONDS


def test_the_compute_latency_never_exceeds_the_latency_with_transfers(machine, monkeypatch):
    """Only the samples without transfers are slowed."""
    true_visit, true_sustain = server.Server.visit, server.Server.sustain

    def visit(self, job):
        found = true_visit(self, job)
        if not found.system:
            return found
        system = dataclasses.replace(found.system, samples=[RUN_SECONDS / 2] * len(found.system.samples))
        return dataclasses.replace(found, system=system)

    def sustain(*arguments):
        run = true_sustain(*arguments)
        slow = dict.fromkeys(("p50_seconds", "p90_seconds", "p99_seconds"), RUN_SECONDS)
        return dataclasses.replace(run, latency=run.latency.model_copy(update=slow))

    monkeypatch.setattr(server.Server, "visit", visit)
    monkeypatch.setattr(server.Server, "sustain", sustain)
    results = tierbench.network(machine.model, **QUICK)
    (record,) = results.records
    assert record.seconds == record.system_seconds == record.interval_seconds[0] == RUN_SECONDS / 2
    assert tierbench.compare(results.model_copy(update={"measured_seconds": 9.0})).flags == []


def predicted(profile):
    return tierbench.predict(NAMES[0], device=profile).predictions[0]


@pytest.mark.usefixtures("ample_overtime")
@pytest.mark.parametrize("trouble", ["busy", "slow"])
def test_a_calibration_measures_its_disturbed_part_again(machine, trouble):
    """A network's first visit only tries it out. All of the rounds are then disturbed."""
    setattr(machine, trouble, lambda job, visit: isinstance(job, NetworkJob) and 1 < visit <= 4)
    profile = tierbench.calibrate(**QUICK)
    for record in profile.records:
        assert record.seconds == pytest.approx(sum(step.seconds for step in record.steps), rel=0.01)
    (model,) = profile.cost_models
    assert (model.observations, model.disturbance.slowdown, model.disturbance.network_share) == (2, 1, 0)


def test_a_slow_spell_that_never_ends_travels_with_each_estimate(machine):
    machine.slow = lambda job, visit: isinstance(job, NetworkJob) and visit > 1
    profile = tierbench.calibrate(**QUICK)
    (model,), slow = profile.cost_models, predicted(profile)
    assert slow.interval_seconds[0] == pytest.approx(
        max(slow.estimate_seconds / model.spread / 2, slow.bound_seconds)
    )
    assert slow.disturbance.slowdown == pytest.approx(2)
    assert "100%" in slow.warnings[0]


def test_a_network_that_never_kept_the_cpu_is_not_fitted_and_widens_the_interval(machine):
    machine.busy = lambda job, visit: isinstance(job, NetworkJob) and job.spec.model == NAMES[-1]
    profile = tierbench.calibrate(**QUICK)
    (model,), found = profile.cost_models, predicted(profile)
    assert model.observations == 1
    assert found.disturbance.network_share == 0.5
    assert found.interval_seconds[1] >= 1.5 * model.spread * found.estimate_seconds


def test_nothing_is_fitted_without_roofs(machine):
    machine.busy = lambda job, visit: isinstance(job, ProbeJob)
    assert tierbench.calibrate(**QUICK).cost_models == []


@pytest.mark.parametrize(("threads", "slowdown"), [(1, 2), (2, 1)])
def test_a_pool_that_spins_beside_the_canary_is_no_slow_spell(machine, monkeypatch, threads, slowdown):
    """The second backend's canary is always slower. On one thread, no pool can be the cause."""
    visit = server.Server.visit

    def beside_a_pool(self, job):
        found = visit(self, job)
        factor = 2 if self._target.spec == "fake:spinning" else 1
        return dataclasses.replace(found, canaries=[factor * each for each in found.canaries])

    monkeypatch.setattr(server.Server, "visit", beside_a_pool)
    profile = tierbench.calibrate(**QUICK | {"backends": ["fake", "fake:spinning"], "threads": [threads]})
    assert [model.disturbance.slowdown for model in profile.cost_models] == pytest.approx([1, slowdown])


def test_threads_that_outnumber_the_cpus_are_not_each_others_rivals():
    keywords = {"gemms": "512x512x512", "precisions": "fp32", "backends": "native", "budget_seconds": 0.01}
    (record,) = tierbench.kernels(**keywords, threads=len(allowed_cpus()) + 1).records
    assert (record.status, record.disturbed_samples) == ("ok", None)
