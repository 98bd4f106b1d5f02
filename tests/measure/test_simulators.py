"""Runs on an invented simulator, whose times come from a formula."""

import itertools

import pytest

import fake_backend
import tierbench
from fake_backend import CURSED_M, OPS_PER_SECOND, TRANSFER_SECONDS, expected_seconds
from tierbench.cli import parsing
from tierbench.errors import InputError
from tierbench.features.benchmark.view.networks import latency_table
from tierbench.features.diagnose.measured import diagnose_results
from tierbench.features.report.command import render_page
from tierbench.host.facts import read_host
from tierbench.host.sensors.meter import Meter
from tierbench.measure.backends import OpenBackends, cpu_set
from tierbench.measure.worker.pool import WorkerPool
from tierbench_kernels.problem import GemmProblem
from views import best_cells, sections_of

SIMULATOR = "fake:simulator"
MODEL = "fashion-mlp-64-binary"


@pytest.fixture
def diary(tmp_path, monkeypatch):
    return fake_backend.install(tmp_path, monkeypatch)


def test_a_kernel_is_simulated_once_beyond_loading_its_weights(diary):
    problem = GemmProblem(m=8, n=32, k=64, precision="binary")
    results = tierbench.kernels(
        problems=[problem], gemms=["4000x4000x4000"], precisions=["binary"], caches=["warm", "cold"],
        backends=[SIMULATOR], threads=[1, 2], budget_seconds=1000, timeout_seconds=20,
    )  # fmt: skip
    huge, _, warm, cold = results.records
    assert warm.samples == [pytest.approx(expected_seconds(problem))]
    assert cold.samples == [pytest.approx(expected_seconds(problem) + TRANSFER_SECONDS)]
    assert [each["shape"] for each in diary("simulate")].count(str(problem)) == 3
    assert warm.bound_seconds == pytest.approx(problem.ops / OPS_PER_SECOND)
    assert (warm.busy_share, warm.stalled_share) == pytest.approx((warm.roof_share, 2 * warm.roof_share))
    assert {(each.basis, each.assumptions) for each in (*results.records, *results.roofs)} == {
        ("simulated", "10 GHz")
    }
    assert warm.checked_after_timing
    assert (warm.canary_samples, warm.transfer_seconds, warm.power.loaded_watts) == ([], None, None)
    assert (results.measured_seconds, results.warnings, len(diary("build"))) == (0, [], 1)
    assert huge.status == "skipped"
    assert "about 256 s" in huge.reason
    assert f"tierbench predict MODEL --device {SIMULATOR}" in huge.reason


def test_a_network_keeps_the_hosts_steps_out_of_its_simulated_time(diary):
    results = tierbench.layers(MODEL, backends=[SIMULATOR, "native"], threads=[1], budget_seconds=0.1)
    simulated, real = (record for record in results.records if record.tier == 3)
    parts = [r for r in results.records if r.scope == "layer" and r.network_key == simulated.key]
    timed, hosted = [r for r in parts if r.seconds], [r for r in parts if not r.seconds]
    assert simulated.status == real.status == "ok"
    assert simulated.seconds == pytest.approx(sum(part.seconds for part in timed))
    assert [part.seconds for part in timed] == pytest.approx([part.kernel_seconds for part in timed])
    assert simulated.host_steps == [part.name for part in hosted]
    assert {step.name for step in simulated.fallbacks} <= set(simulated.host_steps)
    assert 0 < simulated.ops == sum(part.ops for part in timed) < real.ops  # its first layer is ternary-int8
    assert simulated.bound_seconds < simulated.seconds
    assert any("of its operations" in note for note in simulated.notes)
    assert (simulated.rounds, simulated.system_seconds) == (1, None)
    assert real.rounds >= 3

    diagnosis = diagnose_results(results)[simulated.key]
    assert [layer.name for layer in diagnosis.layers] == [part.name for part in timed]

    table = latency_table([simulated.model_copy(update={"seconds": 1e-9}), real])
    assert ([column.heading for column in table.columns[1:]], best_cells(table)) == (
        ["fake (simulated)", "native"],
        set(),
    )
    assert any(
        "Simulated for 10 GHz" in note
        for each in sections_of(results)
        if hasattr(each, "notes")
        for note in each.notes
    )
    assert "(simulated)</h3>" in render_page([results])


def test_what_cannot_be_simulated_says_why_and_builds_once(diary):
    gemms = [f"{CURSED_M}x8x8", "4x8x8"]
    results = tierbench.kernels(
        gemms=gemms, precisions=["int8"], backends=[f"{SIMULATOR}-unbuilt", f"{SIMULATOR}-stuck"]
    )
    assert [(record.status, record.reason) for record in results.records] == [
        ("skipped", "no compiler; install one"),
        ("failed", "TimeoutError: the DMA is stuck"),
        ("skipped", "no compiler; install one"),
        ("ok", None),
    ]
    assert len(diary("build")) == 2
    assert "fake: its clock is off" in results.warnings


def test_scoring_that_would_take_too_long_leaves_the_time_standing(diary):
    results = tierbench.network(
        "fashion-mlp-64-fp32",
        "fashion-cnn-32-int8",
        backends=[SIMULATOR],
        timeout_seconds=1,
        sustain_seconds=500,
    )
    unsupported, unscored = results.records
    assert unsupported.status == "unsupported"
    assert "--precision" in unsupported.reason
    assert (unscored.status, unscored.top1, unscored.sustained) == ("ok", None, None)
    assert all(any(flag in note for note in unscored.notes) for flag in ("--limit", "--sustain"))


def test_a_simulator_enters_only_when_named(diary):
    host = read_host()
    with WorkerPool() as pool:
        backends, one = OpenBackends(pool, host, Meter()), [cpu_set(host, 1)]
        assert (backends.open_all([SIMULATOR], one, named=False), backends) == ([], {})
        assert backends.open_all([SIMULATOR], one) == list(backends.values()) != []
    assert diary("build") == []


def test_calibrating_a_simulator_is_refused_with_the_better_command(diary):
    with pytest.raises(InputError, match=f"tierbench predict MODEL --device {SIMULATOR}"):
        tierbench.calibrate(backends=[SIMULATOR])


def test_a_file_in_a_selector_keeps_its_commas_and_its_case(tmp_path):
    bitstream = tmp_path / "Rev B, final,2.BIT"
    bitstream.touch()
    specs = parsing.backends([f"native:avx2, fpga:{bitstream},numpy", "numpy"])
    assert specs == ["native:avx2", f"fpga:{bitstream}", "numpy"]


@pytest.mark.parametrize("parse", [parsing.backends, parsing.devices])
def test_entries_with_and_without_selectors_mix_in_any_order(parse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("x.toml", "a,b.toml", "c,d.bit"):
        (tmp_path / name).touch()
    entries = ["native", "fpga:x.toml", "native:avx2", "fpga:a,b.toml", "fpga:~/c,d.bit", "fpga:8x32@300"]
    entries += ["a,b.toml"] * (parse is parsing.devices)
    for listed in itertools.permutations(entries, 3):
        assert parse([",".join(listed)]) == list(listed)
