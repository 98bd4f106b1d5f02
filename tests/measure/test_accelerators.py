"""Whole commands on invented cards, whose times come from a formula."""

import dataclasses
import re

import numpy as np
import pynvml
import pytest

import fake_accelerator
import tierbench
from fake_accelerator import CLOCK_SECONDS, LAUNCH_SECONDS, LIBRARY_RATES, ROOFS, truncated
from fake_backend import CURSED_M
from fake_nvml import WATTS, FakeNvml
from tierbench.features.benchmark import command
from tierbench.features.report.command import render_page
from tierbench.host.sensors import meter
from tierbench.measure import roof_cases
from tierbench.measure.jobs import JobError, KernelJob, Target, Task
from tierbench.measure.worker.pool import WorkerPool
from tierbench.results import read_results
from tierbench.roofline.bound import backend_key, ceilings_for
from tierbench_kernels import reference, registry
from tierbench_kernels.backend import TF32
from tierbench_kernels.problem import ConvProblem, GemmProblem

GEMM = GemmProblem(m=200, n=200, k=200)
MODEL = "fashion-cnn-32-fp32"
BRIEF = {"budget_seconds": 0.01}


@pytest.fixture(autouse=True)
def diary(tmp_path, monkeypatch):
    FakeNvml(monkeypatch, lacking=["TotalEnergyConsumption", "PowerUsage"])
    return fake_accelerator.install(tmp_path, monkeypatch)


def near(value):
    return pytest.approx(value, rel=0.02)


@pytest.mark.parametrize(
    "problem",
    [
        GemmProblem(m=64, n=64, k=1),
        GemmProblem(m=64, n=64, k=2048),
        ConvProblem(height=9, width=9, channels=8, filters=16, kernel=(3, 3), groups=2),
    ],
)
def test_the_tolerance_of_tf32_admits_it_and_nothing_coarser(problem):
    inputs, constants = reference.random_operands(problem, 0)

    def output(dropped_bits):
        cut = dataclasses.replace(constants, weights=truncated(constants.weights, dropped_bits))
        right = reference.answer(problem, [truncated(inputs[0], dropped_bits)], cut)
        return (right.low.astype(np.float64) + right.high) / 2

    loose = reference.answer(problem, inputs, constants, TF32)
    assert loose.mismatch(output(13)) is None
    assert loose.mismatch(output(16))
    assert reference.answer(problem, inputs, constants).mismatch(output(13))


def test_a_library_alone_is_held_to_its_own_cards_roofs_whatever_the_threads(diary):
    problems = [GEMM, dataclasses.replace(GEMM, precision="int8")]
    results = tierbench.kernels(problems=problems, backends=["cardlib:1"], threads=[1, 2], **BRIEF)
    assert sorted((each["backend"], each["device"]) for each in diary("open")) == [
        ("card", "card:1"),
        ("cardlib", "card:1"),
    ]
    assert {roof.device for roof in results.roofs} == {"card:1"}
    ieee, tf32, int8 = results.records
    for record in results.records:
        assert (record.status, record.accelerator, record.cpus) == ("ok", "Invented 200", None)
        assert (record.canary_samples, record.state.clock_hertz) == ([], 1.701e9)
        assert "--threads" not in record.command
    assert ieee.bound_seconds == near(GEMM.ops / (2 * ROOFS["fp32"]))
    assert (tf32.arithmetic, tf32.bound_seconds) == (TF32, near(GEMM.ops / (2 * ROOFS[TF32])))
    assert (int8.flags, int8.roof_share) == (["library-roof"], near(1))
    assert not any("beat their bound" in warning for warning in results.warnings)


def test_a_survey_has_links_apart_and_tries_a_library_on_the_unit_that_probes_miss(monkeypatch):
    monkeypatch.setattr(roof_cases, "_LARGEST_SIDE", 400)
    results = tierbench.roofs(backends=["card:0", "card:1", "cardlib:0"], **BRIEF)
    int8 = {(roof.device, roof.source): roof for roof in results.roofs if roof.name == "int8"}
    assert {key: roof.work_per_second for key, roof in int8.items()} == {
        ("card:0", "probe"): near(ROOFS["int8"]),
        ("card:1", "probe"): near(2 * ROOFS["int8"]),
        ("card:0", "library"): near(LIBRARY_RATES["int8"]),
    }
    assert int8["card:0", "probe"].caveat is None
    assert "big unit" in int8["card:1", "probe"].caveat
    assert {roof.kind for roof in results.roofs} == {"compute", "bandwidth"}
    assert [link.kind for link in results.links] == 2 * ["transfer", "launch"]
    # On the card's clock, a transfer is refused.
    assert {link.status for link in results.links} == {"ok"}
    assert not results.scaling


def test_no_roof_is_below_that_of_an_arithmetic_that_holds_its_values(monkeypatch):
    monkeypatch.setenv("FAKE_NARROWER", "1")
    monkeypatch.setattr(roof_cases, "_LARGEST_SIDE", 400)
    results = tierbench.roofs(backends=["card", "cardlib"], **BRIEF)
    probed = {roof.name: roof.work_per_second for roof in results.roofs if roof.source == "probe"}
    assert probed["binary"] == probed["ternary"] == probed["int8"] == near(ROOFS["int8"])
    assert probed["fp4"] == probed["fp8"] == probed["fp32"] == near(ROOFS["fp32"])
    (library,) = (roof for roof in results.roofs if roof.source == "library")
    peaks = ceilings_for(results.roofs, backend_key(library)).ops_per_second
    assert (peaks["ternary"], peaks["fp8"]) == (library.work_per_second, probed["fp8"])

    alone = tierbench.roofs(backends=["card"], precisions=["fp4", "ternary"], **BRIEF)
    rates = {roof.name: roof.work_per_second for roof in alone.roofs if roof.kind == "compute"}
    assert rates == {"fp4": near(ROOFS["fp32"]), "ternary": near(ROOFS["int8"])}


def test_a_roof_that_was_asked_for_and_has_no_probe_is_named():
    def warnings(**chosen):
        return [
            each for each in tierbench.roofs(backends=["card"], **chosen, **BRIEF).warnings if "probe" in each
        ]

    assert warnings(precisions=["q8_0", "fp4"]) == [
        "There is no fp4 roof, as none of these backends has a probe for it."
    ]
    assert warnings() == []


def test_a_fault_or_a_shape_too_large_for_the_card_costs_that_case_alone(diary):
    cursed, large = GemmProblem(m=CURSED_M, n=8, k=8), GemmProblem(m=1, n=1400, k=1400)
    results = tierbench.kernels(problems=[cursed, GEMM, large], backends=["card", "numpy"], **BRIEF)
    on_card = [record for record in results.records if record.accelerator]
    assert [record.status for record in on_card] == ["failed", "ok", "skipped"]
    assert "illegal memory access" in on_card[0].reason
    assert "memory of card:0" in on_card[2].reason
    assert [record.status for record in results.records if not record.accelerator] == 3 * ["ok"]
    assert len(diary("open")) == 2


def test_a_card_gets_its_memory_back_from_a_case_that_was_never_loaded(diary):
    with WorkerPool() as pool:
        target = Target("cardlib")
        pool.open(target)
        with pytest.raises(JobError, match="no binary gemm"):
            pool.load(Task(target, KernelJob(dataclasses.replace(GEMM, precision="binary"))))
        assert len(diary("release")) == 1


def test_a_search_for_a_kernel_is_not_taken_for_a_hang(monkeypatch):
    monkeypatch.setenv("FAKE_SEARCH_SECONDS", "0.5")
    with WorkerPool(timeout_seconds=0.01) as pool:
        assert pool.load(Task(Target("card"), KernelJob(GemmProblem(m=4, n=4, k=4)))).mismatch is None


def test_a_card_that_shares_the_hosts_memory_is_admitted_by_that(monkeypatch):
    monkeypatch.setenv("FAKE_ON_CHIP", "1")
    results = tierbench.kernels(problems=[GemmProblem(m=1, n=1400, k=1400)], backends=["card"], **BRIEF)
    assert results.records[0].status == "ok"


def test_the_cards_cache_makes_a_model_cold_and_tf32_stays_out_of_its_sum(diary):
    results = tierbench.kernels(MODEL, backends=["cardlib"], **BRIEF)
    (network,) = results.networks
    assert network.cache == "cold"
    assert diary("evict")
    records = {record.key: record for record in results.records if record.status == "ok"}
    summed = [records[kernel.key] for step in network.steps if not step.not_timed for kernel in step.kernels]
    assert [record.seconds for record in summed] == [
        pytest.approx(1e-6 + record.ops / LIBRARY_RATES["fp32"]) for record in summed
    ]
    assert {record.algorithm for record in summed} == {"ieee"}
    assert TF32 in {record.algorithm for record in records.values()}


def test_a_plain_run_measures_the_card_at_every_tier_with_its_own_energy(monkeypatch, tmp_path):
    FakeNvml(monkeypatch, throttles=pynvml.nvmlClocksEventReasonSwPowerCap)
    monkeypatch.setattr(meter, "_SHORTEST_WINDOW_SECONDS", 0.1)
    monkeypatch.setattr(meter, "_STEPS_IN_A_WINDOW", 1)
    monkeypatch.setattr(command, "_RUN_BACKENDS", ("native",))
    monkeypatch.setattr(command, "backend_names", lambda: ["card", "cardlib", "native"])
    monkeypatch.setattr(command, "FAMILY", MODEL)
    monkeypatch.setattr(command, "_TABLE_GEMM", GemmProblem(m=64, n=64, k=64))
    tierbench.run(MODEL, output=tmp_path / "out", limit=8, **BRIEF)
    results = read_results(tmp_path / "out" / "results.json")

    wholes = {record.backend: record for record in results.records if record.tier == 3}
    assert wholes.keys() == {"native", "card"}
    whole = wholes["card"]
    layers = [r for r in results.records if r.network_key == whole.key and r.scope == "layer"]
    assert (whole.status, whole.peak_memory_bytes) == ("ok", None)
    # A fast host outruns the card's invented clock, and its sustained median then caps `seconds`.
    assert sum(layer.seconds for layer in layers) == pytest.approx(whole.median_seconds - CLOCK_SECONDS)
    assert min(layer.seconds for layer in layers) == pytest.approx(LAUNCH_SECONDS, abs=CLOCK_SECONDS / 2)
    assert whole.system_seconds != pytest.approx(whole.median_seconds)
    assert whole.power.loaded_watts == pytest.approx(WATTS[0], rel=0.2)
    on_cpu = [record.power for record in results.records if record.power and not record.accelerator]
    assert {power.reason for power in on_cpu} == {results.power_source.reason} or results.power_source.name
    assert results.accelerators[0].state.throttled == {"power limit": 1}
    assert any(warning.startswith("card:0 was throttled: power limit") for warning in results.warnings)

    page = (tmp_path / "out" / "report.html").read_text()
    for words in ("card:0: Invented 100", "Between host and device", "energy counter", "tf32"):
        assert words in page
    assert not re.search(r"card[^<]*, 1 thread", page)


@pytest.mark.parametrize(("method", "megahertz"), [("repeat", 1360), ("sustain", 1360), ("repeat", 1685)])
def test_a_clock_that_falls_under_constant_load_is_recorded_and_named(monkeypatch, method, megahertz):
    nvml, nonstop = FakeNvml(monkeypatch), getattr(WorkerPool, method)
    monkeypatch.setattr(meter, "_SHORTEST_WINDOW_SECONDS", 0.5)
    monkeypatch.setattr(meter, "_STEPS_IN_A_WINDOW", 1)

    def throttled(*arguments):
        nvml.core_megahertz = megahertz
        try:
            return nonstop(*arguments)
        finally:
            nvml.core_megahertz = 1700

    monkeypatch.setattr(WorkerPool, method, throttled)
    if method == "repeat":
        results = tierbench.kernels(problems=[GEMM], backends=["card"], **BRIEF)
    else:
        results = tierbench.network("fashion-mlp-64-fp32", backends=["card"], **BRIEF)
    (record,) = results.records
    assert (record.state.clock_hertz, record.power.clock_hertz) == (1.7e9, megahertz * 1e6)
    named = [each for each in results.warnings if "lowered its clock" in each]
    assert len(named) == (megahertz == 1360)
    assert all(re.search("1,700 to 1,360 MHz.* 25% longer", each) for each in named)


def test_steps_that_fall_back_to_the_cpu_are_timed_by_the_host():
    results = tierbench.layers("fashion-mlp-64-fp32", MODEL, backends=["cardlib"], **BRIEF)
    whole = next(record for record in results.records if record.tier == 3 and record.model == MODEL)
    assert whole.status == "ok"
    assert whole.fallbacks
    assert any("host's clock" in note for note in whole.notes)
    assert any(record.problem["kind"] == "transfer" and record.seconds for record in results.records)


def test_streams_are_for_cpus():
    results = tierbench.network(MODEL, backends=["card"], streams=[2], limit=8, **BRIEF)
    assert [(record.status, "--batch" in record.reason) for record in results.records] == [
        ("unsupported", True)
    ]


def test_the_roofs_of_two_cards_predict_each_without_a_thread_count(tmp_path):
    path = tmp_path / "roofs.json"
    render_page([tierbench.roofs(backends=["card:0", "card:1"], output=path, **BRIEF)])
    first, second = tierbench.predict("resnet18", device=path, threads=[8]).predictions
    assert [(each.backend, each.threads) for each in (first, second)] == [("card:0", None), ("card:1", None)]
    assert first.bound_seconds == near(2 * second.bound_seconds)


def test_a_cards_profile_predicts_and_diagnoses(tmp_path):
    path = tmp_path / "profile.json"
    (model,) = tierbench.calibrate(backends=["card"], output=path, budget_seconds=3).cost_models
    assert (model.device, model.ops_per_second.keys()) == ("card:0", {"fp32"})
    (prediction,) = tierbench.predict(MODEL, device=path, backends=["card:0"], threads=[4]).predictions
    assert prediction.threads is None
    assert prediction.estimate_seconds > prediction.bound_seconds
    (diagnosis,) = tierbench.diagnose(MODEL, device=path).diagnoses
    assert "threads" not in {remedy.change for remedy in diagnosis.remedies}


def test_a_measured_diagnosis_blames_launches_and_never_threads():
    (diagnosis,) = tierbench.diagnose("fashion-mlp-64-fp32", backends=["card"], **BRIEF).diagnoses
    assert (diagnosis.device, diagnosis.threads, diagnosis.cause) == ("card:0", None, "overhead")


def test_a_backend_without_its_hardware_is_not_opened_by_a_plain_run(monkeypatch):
    def no_driver(name):
        raise OSError(name)

    monkeypatch.setattr("ctypes.CDLL", no_driver)
    assert [name for name in registry.backend_names() if registry.lacks_hardware(name)] == ["cublas", "cuda"]
    assert not {"cublas", "cuda"} & set(command._optional_backends())
    monkeypatch.setattr("ctypes.CDLL", lambda name: None)
    assert {"cublas", "cuda"} <= set(command._optional_backends())
