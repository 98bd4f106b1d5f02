import dataclasses
import json
import subprocess
import sys

import pytest
from pydantic import ValidationError

import invented_devices as devices
from invented_devices import CEILINGS
from tierbench.graph import Uncounted
from tierbench.graph.retyping import retype
from tierbench.models.builtin import BUILTIN_NAMES
from tierbench.models.spec import load_model
from tierbench.results import to_json
from tierbench.results.costs import CostModel
from tierbench.roofline.bound import step_bounds, step_works, total_bound
from tierbench.roofline.costs.estimating import ceilings_of, estimate, nearest_model

MODELS = pytest.mark.parametrize("model", [devices.library_model, devices.executor_model])


@pytest.fixture(scope="module")
def resnet():
    return load_model("resnet18")


@MODELS
def test_terms_add_up_and_nothing_is_under_its_bound(model, resnet):
    whole = estimate(resnet, model())
    assert whole.estimate_seconds == pytest.approx(sum(step.estimate_seconds for step in whole.layers))
    for each in (whole, *(step for step in whole.layers if step.kind != "call")):
        low, high = each.interval_seconds
        assert each.bound_seconds <= low <= each.estimate_seconds <= high
    assert all(sum(step.terms.values()) == pytest.approx(step.estimate_seconds) for step in whole.layers)
    assert (whole.coverage, whole.uncovered) == (1, [])


@pytest.mark.parametrize("name", BUILTIN_NAMES)
def test_every_layer_lands_in_one_step_of_a_library(name):
    graph = load_model(name)
    named = [layer for step in estimate(graph, devices.library_model()).layers for layer in step.layers]
    assert sorted(named) == sorted(layer.name for layer in graph.layers)


def test_a_librarys_bound_is_the_one_that_a_measurement_gets(resnet):
    works = step_works(resnet, [facts for facts, _ in devices.library_steps(resnet)], 1)
    whole = estimate(resnet, devices.library_model())
    assert (whole.bound_seconds, whole.limit) == total_bound(step_bounds(works, CEILINGS, True))


def test_the_bound_allows_for_winograd(resnet):
    bound = estimate(resnet, devices.executor_model()).bound_seconds
    assert bound < devices.true_seconds(devices.executor_steps, resnet) < 2 * resnet.macs / 100e9


def test_an_operator_with_no_cost_model_is_listed_and_not_free():
    whole = estimate(load_model("lstm"), devices.library_model())
    assert "LSTM" in {each.operator for each in whole.uncovered}
    assert whole.coverage < 1
    assert {step.estimate_seconds for step in whole.layers if step.kind == "recurrent"} == {None}


def test_an_uncounted_node_is_listed_or_refused(resnet):
    graph = dataclasses.replace(resnet, uncounted=(Uncounted("mystery", "Custom", "an unknown operator"),))
    whole = estimate(graph, devices.library_model())
    assert [each.name for each in whole.uncovered] == ["mystery"]
    assert 0.9 < whole.coverage < 1
    assert [each.name for each in estimate(graph, devices.executor_model()).uncovered] == ["mystery"]
    refused = estimate(dataclasses.replace(graph, subgraphs=None), devices.executor_model())
    assert refused.estimate_seconds is None
    assert "mystery" in refused.reason


def test_a_step_in_onnx_runtime_is_listed_and_has_no_price():
    whole = estimate(load_model("lstm"), devices.executor_model())
    reasons = {each.operator: each.reason for each in whole.uncovered}
    assert reasons["LSTM"] == "no kernel takes it, so it runs in ONNX Runtime"
    assert whole.coverage < 1
    assert {step.estimate_seconds for step in whole.layers if step.cost_class == "in ONNX Runtime"} == {None}


def widening(whole):
    return whole.interval_seconds[1] / whole.estimate_seconds


def test_sizes_beyond_the_calibration_warn_and_widen_the_interval():
    model = devices.library_model()
    usual, large = (estimate(load_model("generic-spatial-1", batch=batch), model) for batch in (None, 256))
    assert not usual.warnings
    assert "extrapolated" in large.warnings[0]
    assert widening(large) > widening(usual)


def test_the_interval_widens_with_the_distance_from_what_was_seen():
    model = devices.library_model()
    far, farther = (estimate(load_model("generic-spatial-1", batch=batch), model) for batch in (2**12, 2**20))
    assert widening(farther) > 1.2 * widening(far)


def test_another_precision_is_scaled_by_the_roofs():
    graph, model = load_model("generic-pointwise-1"), devices.executor_model()
    floats, integers = estimate(graph, model), estimate(retype(graph, "int8"), model)
    assert integers.layers[0].terms["compute"] == pytest.approx(floats.layers[0].terms["compute"] / 4)
    assert "int8 is scaled by the roofs from fp32" in integers.warnings[0]
    assert widening(integers) > 1.5


def test_other_threads_are_scaled_with_a_warning(resnet):
    one, four = (estimate(resnet, devices.library_model(), threads=count) for count in (1, 4))
    assert one.estimate_seconds / 4 < four.estimate_seconds < one.estimate_seconds / 3
    assert "threads" in four.warnings[-1]
    assert widening(four) > 1.5 * widening(one)


def test_twice_the_bandwidth_helps_only_what_waits_for_memory(resnet):
    model = devices.executor_model()
    levels = tuple(each._replace(bytes_per_second=2 * each.bytes_per_second) for each in CEILINGS.levels)
    wider = dataclasses.replace(ceilings_of(model), levels=levels)

    def gain(graph):
        return estimate(graph, model).estimate_seconds / estimate(graph, model, wider).estimate_seconds

    assert gain(load_model("mlp")) > 1.6
    assert gain(resnet) < 1.15


def test_the_nearest_model_keeps_the_precision_before_the_threads():
    def variant(precision, threads):
        return devices.library_model().model_copy(update={"precision": precision, "threads": threads})

    models = [variant("fp32", 1), variant("fp32", 8), variant("int8", 2)]
    assert nearest_model(models, "fp32", 2) is models[0]
    assert nearest_model(models, "fp32", 6) is models[1]
    assert nearest_model(models, "binary", 8) is models[2]


@MODELS
def test_a_model_is_plain_versioned_json(model, resnet):
    data = json.loads(to_json(model()))
    assert estimate(resnet, CostModel.model_validate(data)) == estimate(resnet, model())
    with pytest.raises(ValidationError, match="calibrate again"):
        CostModel.model_validate(data | {"version": 2})


def test_estimating_needs_neither_scipy_nor_a_runtime():
    script = """
import sys
from tierbench.roofline.costs import estimate
from tierbench.results.costs import CostModel
from tierbench.models.spec import load_model
assert estimate(load_model("resnet18"), CostModel.model_validate_json(sys.stdin.read())).estimate_seconds
assert {"scipy", "onnxruntime", "openvino"}.isdisjoint(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", script], input=to_json(devices.library_model()), text=True, check=True
    )
