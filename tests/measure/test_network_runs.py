"""Tiers 2 and 3 over fake sessions, whose times come from a formula."""

import shutil

import numpy as np
import pytest

import fake_backend
import fake_sessions
import tierbench
from fake_machines import hwmon, tree
from fake_sessions import CLASSES, LAYOUT_SECONDS, STEP_SECONDS, WIDTH
from tierbench.host import sensors
from tierbench.measure import cases, session
from tierbench.results import read_results
from tierbench_kernels.problem import GemmProblem

RUN_SECONDS = 5 * STEP_SECONDS + LAYOUT_SECONDS
OPS = 2 * WIDTH * (4 * WIDTH + CLASSES)
QUICK = {"threads": [1], "budget_seconds": 0.03}


@pytest.fixture(autouse=True)
def requests(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "open_meter", lambda log: sensors.open_meter(log, root=tmp_path / "machine"))
    return fake_sessions.install(tmp_path, monkeypatch)


@pytest.fixture
def model(tmp_path):
    return fake_sessions.write_model(tmp_path / "tiny.onnx")


@pytest.fixture
def data(tmp_path):
    """Of its 70 labels, 49 are the model's first choice and 7 more its second."""
    x = np.random.default_rng(0).standard_normal((70, WIDTH)).astype(np.float32)
    ranked = np.argsort(-x[:, :CLASSES], axis=1)
    np.savez(tmp_path / "data.npz", x=x, y=ranked[np.arange(70), np.repeat([0, 1, 7], [49, 7, 14])])
    return tmp_path / "data.npz"


def network(*models, backends=("fake",), **options):
    return tierbench.network(*models, backends=backends, **QUICK | options)


def by_name(results, tier):
    return {record.name: record for record in results.records if record.tier == tier}


def test_a_network_has_its_latencies_its_throughput_and_its_bound(model):
    single, double = network(model, batches=[1, 2]).records
    assert (single.tier, single.status, single.flags, single.checked_after_timing) == (3, "ok", [], True)
    assert single.seconds == pytest.approx(RUN_SECONDS)
    assert (single.ops, double.ops, double.batch) == (OPS, 2 * OPS, 2)
    assert (single.limit, single.weight_bytes) == ("L1", 2 * OPS)
    assert single.bound_seconds == pytest.approx(2 * OPS / fake_backend.BYTES_PER_SECOND["L1"])
    assert single.system_seconds >= min(*single.system_samples, single.latency.p50_seconds) > 0
    assert single.latency.p50_seconds <= single.latency.p90_seconds <= single.latency.p99_seconds
    assert single.inputs_per_second > 0
    assert (single.top1, single.sustained) == (None, None)


def test_layers_blocks_and_the_stage_stand_beside_their_kernels(model):
    results = tierbench.layers(model, backends=["fake"], **QUICK)
    parts, whole = by_name(results, 2), by_name(results, 3)["tiny"]
    kernel_seconds = fake_backend.expected_seconds(GemmProblem(m=1, n=WIDTH, k=WIDTH))
    assert [(part.scope, part.name) for part in parts.values() if part.scope != "layer"] == [
        ("block", "body.0"),
        ("block", "body.1"),
        ("stage", "body"),
    ]
    assert parts["body.0/first"].movement_seconds == pytest.approx(STEP_SECONDS - kernel_seconds)
    assert parts["body.0"].seconds == pytest.approx(2 * STEP_SECONDS + LAYOUT_SECONDS)
    assert parts["body.1"].seconds == pytest.approx(2 * STEP_SECONDS)
    assert parts["body"].kernel_seconds == pytest.approx(4 * kernel_seconds)
    assert parts["body"].bound_seconds == pytest.approx(4 * parts["body.0/first"].bound_seconds)
    assert (parts["reorder"].kernel_seconds, parts["reorder"].not_timed) == (
        None,
        "no conversion is timed alone",
    )
    assert {part.network_key for part in parts.values()} == {whole.key}
    assert len({record.key for record in results.records}) == len(results.records)
    assert {record.rounds for record in results.records} == {results.rounds}

    (planned,) = results.networks
    assert (planned.seconds, planned.record_key) == (whole.seconds, whole.key)
    assert whole.kernel_seconds == pytest.approx(planned.kernel_seconds)
    assert [(step.seconds, step.record_key) for step in planned.steps] == [
        (pytest.approx(STEP_SECONDS), parts[step.name].key) for step in planned.steps
    ]
    assert whole.latency is None


def test_a_step_that_the_profiler_cannot_time_is_not_given_zero(model):
    parts = by_name(tierbench.layers(model, backends=["fake:coarse"], **QUICK), 2)
    assert (parts["reorder"].status, parts["reorder"].seconds) == ("skipped", None)
    assert parts["body.0"].seconds == pytest.approx(2 * STEP_SECONDS)


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("wrong", "inexact", "is off by"),
        ("stale", "inexact", "is off by"),
        ("once", "inexact", "right at first, but after timing"),
        ("impostor", "failed", "wrong output"),
        ("refuse", "unsupported", "no Frobnicate kernel; try --backend onnxruntime"),
        ("absent", "skipped", "no such card"),
    ],
)
def test_a_fault_strikes_its_own_case_alone(model, fault, status, reason):
    struck, healthy = network(model, backends=[f"fake:{fault}", "fake"]).records
    assert (struck.status, healthy.status) == (status, "ok")
    assert reason in struck.reason
    assert (struck.seconds is not None) == (status == "inexact")


def test_beating_the_bound_is_flagged_and_another_devices_bound_is_unknown(model):
    results = network(model, backends=["fake:fast", "fake:card", "fake:lacking"])
    fast, card, lacking = results.records
    assert fast.flags == ["above-roof"]
    assert any(warning.code == "above-roof" for warning in results.warnings)
    assert (card.device, card.bound_seconds) == ("card", None)
    assert [(each.name, each.reason) for each in lacking.fallbacks] == [("reorder", "no such kernel")]


def test_a_key_follows_the_model_and_not_its_name(model, tmp_path):
    copy = shutil.copy(model, tmp_path / "renamed.onnx")
    (first,), (renamed, batched) = network(model, copy).records, network(copy, batches=[1, 3]).records
    assert first.key == renamed.key != batched.key


def test_accuracy_and_the_reference_are_computed_once_for_a_sweep(model, data, requests):
    records = network(model, backends=["fake", "fake:wrong"], batches=[1, 3], data=data).records
    for record in records[::2]:
        assert (record.top1, record.top5) == (pytest.approx(0.7), pytest.approx(0.8))
        assert (record.evaluation.inputs, record.evaluation.agreement) == (70, 1)
        assert record.evaluation.top1_interval[0] < 0.7 < record.evaluation.top1_interval[1]
    assert (records[1].evaluation.agreement, records[1].top1) == (0, pytest.approx(0.2))
    assert [requests.count(name) for name in ("make_vectors", "evaluate", "evaluate_reference")] == [2, 2, 1]


def test_data_that_does_not_fit_is_refused_before_any_worker_starts(model, tmp_path, requests):
    np.savez(tmp_path / "wide.npz", x=np.zeros((4, WIDTH + 1), np.float32), y=np.zeros(4, int))
    with pytest.raises(tierbench.InputError, match=r"wide\.npz"):
        network(model, data=tmp_path / "wide.npz")
    assert not requests


def test_a_sustained_run_gives_a_series_and_takes_none_of_the_budget(model):
    results = network(model, sustain_seconds=0.2)
    sustained = results.records[0].sustained
    assert sustained.seconds >= 0.2
    assert sustained.series[-1].at_seconds == pytest.approx(0.2)
    assert sustained.burst_inputs_per_second in [each.inputs_per_second for each in sustained.series]


def test_what_does_not_fit_memory_is_skipped_on_every_backend(model, monkeypatch, requests):
    monkeypatch.setattr(session, "memory_budget_bytes", lambda _: 10**6)
    records = network(model, backends=["fake:a", "fake:b"], batches=[1, 10**4]).records
    assert [record.status for record in records] == ["ok", "ok", "skipped", "skipped"]
    assert "too large for memory" in records[-1].reason


def test_an_interrupt_while_cases_run_alone_keeps_their_rounds(model, tmp_path):
    def interrupt(progress):
        if progress.phase.endswith("alone"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        network(model, output=tmp_path / "r.json", progress=interrupt)
    (record,) = read_results(tmp_path / "r.json").records
    assert (record.seconds, record.latency) == (pytest.approx(RUN_SECONDS), None)


def test_without_a_sensor_power_is_unknown_and_costs_nothing(model, requests):
    results = tierbench.layers(model, backends=["fake"], **QUICK)
    assert "no RAPL or hwmon" in results.power_source.reason
    for each in (*results.records, *results.roofs):
        assert (each.power.reason, each.power.joules_per_call) == (results.power_source.reason, None)
    assert not {"repeat", "sustain"} & set(requests)


def test_a_sensor_gives_power_at_every_tier_within_the_budget(model, tmp_path, monkeypatch, requests):
    tree(tmp_path / "machine", hwmon({"name": "ina226", "power1_input": 5_000_000, "update_interval": 10}))
    monkeypatch.setattr(sensors.meter, "_SHORTEST_WINDOW_SECONDS", 0.1)
    monkeypatch.setattr(sensors.meter, "_POLL_SECONDS", 0.01)
    results = tierbench.layers(model, backends=["fake"], batches=[2], **QUICK)
    first, second = by_name(results, 1).values()
    block, whole = by_name(results, 2)["body.1"], by_name(results, 3)["tiny"]
    roof = next(roof for roof in results.roofs if roof.kind == "compute")
    for each, ops in ((roof, roof.work), *((record, record.ops) for record in (first, block, whole))):
        assert (each.power.idle_watts, each.power.loaded_watts) == pytest.approx((5, 5))
        assert each.power.gops_per_watt == pytest.approx(ops / each.power.joules_per_call / 1e9)
    assert (whole.power.basis, whole.power.joules_per_input) == ("measured", whole.power.joules_per_call / 2)
    assert (block.power.basis, block.power.joules_per_call) == ("estimated", pytest.approx(10 * STEP_SECONDS))
    assert requests.count("repeat") == 2
    assert (second.power.loaded_watts, "raise --budget" in second.power.reason) == (None, True)
