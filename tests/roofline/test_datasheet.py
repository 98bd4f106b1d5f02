from functools import cache

import numpy as np
import pytest

import onnx_text
from tierbench.graph.retyping import retype
from tierbench.models.spec import load_model
from tierbench.plan.steps import ideal_footprint_bytes
from tierbench.results.catalogue import catalogue, find_device
from tierbench.results.datasheets import Datasheet, Fact
from tierbench.roofline.datasheet import DatasheetDevice, Totals
from tierbench.roofline.device import with_memory_fit

NVIDIA_INT8_TOPS = {"a100": 624, "h100": 1978.9, "4090": 660.6, "l4": 242.5, "orin-nano": 33.5}


@cache
def graph(name, batch=1):
    return load_model(name, batch=batch)


def device(peaks=(("fp32", 1e12),), dataflow=False, **figures):
    facts = {
        key: Fact(value=value, source="test")
        for key, value in {"bandwidth": 1e10, **figures}.items()
        if value
    }
    peaks = {name: Fact(value=value, source="test") for name, value in peaks}
    return Datasheet(name="toy", peaks=peaks, dataflow=dataflow, **facts)


def predict(net, sheet):
    return DatasheetDevice(sheet.name, sheet).predict(net)


def counted_bound(ops, weights, precision, sheet):
    return DatasheetDevice(sheet.name, sheet).totals_bound(Totals("net", ops, weights, precision, 1)).seconds


def test_weights_are_read_once_for_a_batch():
    one, many = (predict(graph("mlp", batch), device(on_chip=1e5)) for batch in (1, 16))
    assert one.bound_seconds == pytest.approx(4 * graph("mlp").weights / 1e10, rel=0.01)
    assert (one.limit, many.bound_seconds) == ("DRAM", pytest.approx(one.bound_seconds))
    assert many.qutibench_seconds == pytest.approx(16 * one.bound_seconds, rel=0.01)
    large = predict(graph("mlp", 1024), device(on_chip=1e5))
    assert (large.limit, large.bound_seconds) == (
        "compute",
        pytest.approx(2 * graph("mlp", 1024).macs / 1e12),
    )


def test_the_chip_holds_its_share_of_the_weights_just_once():
    mlp = graph("mlp")
    half = predict(mlp, device(on_chip=2 * mlp.weights))  # more than any one layer has
    assert half.bound_seconds == pytest.approx(2 * mlp.weights / 1e10, rel=0.01)
    whole = predict(mlp, device(on_chip=5 * mlp.weights))
    assert (whole.limit, whole.bound_seconds) == ("compute", pytest.approx(2 * mlp.macs / 1e12))


def test_activations_spill_only_from_a_small_chip_that_is_no_pipeline():
    net = graph("mobilenet-v1")
    small, pipeline = (predict(net, device(on_chip=1e4, dataflow=flow)) for flow in (False, True))
    assert pipeline.bound_inputs_per_second == pytest.approx(1e10 / (4 * net.weights), rel=0.02)
    assert pipeline.bound_inputs_per_second > 1 / pipeline.bound_seconds
    assert small.bound_seconds > 2 * pipeline.bound_seconds
    assert small.bound_inputs_per_second == pytest.approx(1 / small.bound_seconds)
    assert "cannot hold all the weights" in pipeline.warnings[0]


def test_an_embedding_table_is_not_read_whole():
    bert = graph("bert-base")
    assert predict(bert, device([("fp32", 1e18)])).bound_seconds == pytest.approx(
        4 * bert.weights / 1e10, rel=0.02
    )


def test_the_steps_add_up_on_every_device():
    net = retype(graph("mobilenet-v1"), "ternary")  # which gains nothing from Winograd
    ops = 2 * sum(layer.macs - layer.padding_macs for layer in net.layers)
    for sheet in catalogue():
        bound = predict(net, sheet)
        assert sum(step.bound_seconds for step in bound.layers) == pytest.approx(bound.bound_seconds)
        assert all(
            step.bound_seconds == max(step.compute_seconds, step.memory_seconds) for step in bound.layers
        )
        assert bound.bound_seconds >= counted_bound(ops, net.weights, "ternary", sheet) * (1 - 1e-9)


@pytest.mark.parametrize(
    ("name", "precision", "expected"),
    [
        ("tx2-maxn", "int8", "fp16"),
        ("tx2-maxn", "bf16", "fp32"),
        ("epyc-9654", "fp16", "fp32"),
        ("v6e", "ternary", "int4"),
        ("a100", "int4-int8", "int8"),
        ("a100", "fp8", "bf16"),
        ("h100", "fp4", "fp8"),
        ("b200", "fp4", "fp4"),
        ("hailo-8", "fp8", None),
        ("finn", "binary", "int2"),
        ("finn", "ternary-int8", None),
    ],
)
def test_a_missing_precision_runs_at_the_next_wider(name, precision, expected):
    assert DatasheetDevice(name, find_device(name)).arithmetic(precision) == expected


def test_a_precision_is_bounded_by_the_fastest_arithmetic_that_holds_it():
    net = retype(graph("mlp", 1024), "ternary")
    bound = predict(net, device([("int8", 8e12), ("int4", 1e12), ("ternary", 2e12)], bandwidth=None))
    assert bound.bound_seconds == pytest.approx(2 * net.macs / 8e12)
    assert not any("no peak" in warning for warning in bound.warnings)


@pytest.mark.parametrize(
    ("name", "precision", "tops"),
    [
        # A 1-bit mma runs at 8 times int8's rate, and three of them make a ternary product.
        *((name, "binary", 8 * int8) for name, int8 in NVIDIA_INT8_TOPS.items()),
        *((name, "ternary", 8 * int8 / 3) for name, int8 in NVIDIA_INT8_TOPS.items()),
        ("orin-nano", "bf16", 17),
        ("tx2-maxn", "binary", 5.36),
        # Three vector instructions make a binary product, and six a ternary one.
        ("epyc-9654", "binary", 96 * 3.7e-3 * 2 * 512 * 2 / 3),
        ("epyc-9654", "ternary", 96 * 3.7e-3 * 2 * 512 * 2 / 6),
        ("graviton3e", "binary", 64 * 2.6e-3 * 2 * 128 * 4 / 3),
        ("rpi5", "binary", 4 * 2.4e-3 * 2 * 128 * 2 / 3),
    ],
)
def test_a_narrow_precision_is_bounded_by_the_unit_that_runs_it(name, precision, tops):
    assert counted_bound(1e12, 0, precision, find_device(name)) == pytest.approx(1 / tops, rel=1e-3)


def test_it_says_what_it_assumed_or_why_it_cannot_run():
    refused = predict(graph("mlp"), find_device("edgetpu-fast"))
    assert refused.bound_seconds is None
    assert "no peak for fp32 or wider, only for int8" in refused.reason
    binary, first_layer = predict(graph("cnv"), find_device("finn")).warnings
    assert "binary, which runs as int2" in binary
    assert "or wider" in first_layer
    small = DatasheetDevice("toy", device(memory=1e6, bandwidth=None))
    tight = with_memory_fit(small.predict(graph("mlp")), ideal_footprint_bytes(graph("mlp")), small)
    assert ["compute alone" in tight.warnings[0], "needs 40.1" in tight.warnings[1]] == [True, True]


@pytest.mark.parametrize(
    ("precision", "peaks", "saves"),
    [
        ("fp32", {"fp32": 1e12}, True),
        ("fp16", {"fp32": 5e11, "fp16": 1e12}, True),
        ("int8", {"fp32": 1e12}, True),  # which runs as fp32
        ("fp16", {"fp32": 1e11, "fp16": 1e12}, False),  # a matrix unit
        ("int8", {"fp32": 1e12, "int8": 1e12}, False),
    ],
)
def test_the_bound_allows_for_winograd_in_floats_on_vector_units(precision, peaks, saves):
    net = retype(graph("resnet18"), precision)
    found = predict(net, device(peaks.items(), bandwidth=None))
    share = found.bound_seconds / (2 * sum(layer.macs - layer.padding_macs for layer in net.layers) / 1e12)
    assert any("Winograd" in note for note in found.notes) == saves
    assert 1 / 4 < share < 1 / 2 if saves else share == pytest.approx(1)


@pytest.mark.parametrize(
    "body",
    [
        "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)",  # as in FlashAttention
        "a = Sigmoid(q) b = Concat<axis=0>(a, v) y = MatMul(k, v)",
    ],
)
def test_tensors_that_a_runtime_can_fuse_away_never_reach_main_memory(body):
    net = onnx_text.graph(f"(float[512,8] q, float[8,512] k, float[512,8] v) => (float[] y) {{ {body} }}")
    tensor_bytes = 4 * 512 * 8
    least = predict(net, device([("fp32", 1e18)], on_chip=1))
    assert tensor_bytes <= least.bound_seconds * 1e10 <= 4 * tensor_bytes


def truth(ops, weights, inputs):
    return 1e-3 + inputs * (1e-4 + 3 * ops / 1e12) + 4 * weights / 5e9


def measured(networks, batches=(1, 8, 64), noise=0.0):
    random, rows = np.random.default_rng(0), []
    for index in range(networks):
        ops, weights = 10 ** random.uniform(7, 10), 10 ** random.uniform(6, 7.5)
        slower = np.exp(random.normal(0, noise))
        rows += [
            (Totals(f"net{index}", ops, weights, "fp32", n), slower * truth(ops, weights, n)) for n in batches
        ]
    return rows


def calibrated(rows):
    sheet = device(on_chip=1)
    return sheet.model_copy(update={"fit": DatasheetDevice("toy", sheet).fit(rows)})


def test_a_fit_recovers_a_devices_costs():
    sheet, net = calibrated(measured(12)), graph("resnet18", 4)
    estimate = predict(net, sheet)
    assert estimate.estimate_seconds == pytest.approx(truth(2 * net.macs / 4, net.weights, 4))
    assert estimate.warnings == [] and estimate.interval_seconds
    assert predict(net, device()).estimate_seconds is None


def test_the_interval_covers_four_new_networks_in_five():
    rows = measured(400, batches=(1, 8), noise=0.3)
    toy = DatasheetDevice("toy", device())
    fit = toy.fit(rows[:200])
    ratios = [toy.fitted_seconds(totals, fit) / seconds for totals, seconds in rows[200:]]
    assert 0.72 < np.mean(np.abs(np.log(ratios)) <= np.log(fit.error_factor)) < 0.92


def test_one_measurement_scales_the_peak_and_gives_no_interval():
    net = graph("resnet18")
    row = Totals("resnet18", 2 * net.macs, net.weights, "fp32", 1), 0.05
    estimate = predict(graph("resnet18", 2), calibrated([row]))
    assert (estimate.estimate_seconds, estimate.interval_seconds) == (pytest.approx(0.1), None)
    assert "no interval" in estimate.warnings[0]
    assert "1 to 1 inputs a batch, and not 2" in estimate.warnings[1]


def test_an_estimate_warns_of_another_precision_and_never_beats_the_bound():
    rows = [(Totals(f"net{i}", 1e9 * i, 1e6, "fp32", 1), 1e-6) for i in range(1, 9)]
    net = retype(graph("resnet18"), "int8")
    estimate = predict(net, calibrated(rows))
    assert estimate.bound_seconds <= estimate.estimate_seconds == pytest.approx(2 * net.macs / 1e12, rel=0.5)
    assert "not in int8" in estimate.warnings[1] and estimate.interval_seconds is None


def test_a_precision_that_runs_as_a_wider_one_is_estimated_as_that():
    sheet, net = calibrated(measured(12)), graph("resnet18")
    narrow = predict(retype(net, "int8"), sheet)
    assert narrow.estimate_seconds == pytest.approx(predict(net, sheet).estimate_seconds)
