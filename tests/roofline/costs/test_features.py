import pytest

import invented_devices as devices
from onnx_text import graph
from tierbench.models.spec import ModelSpec, load_model
from tierbench.plan import make_plan
from tierbench.results.costs import Rules
from tierbench.roofline.bound import Ceilings, Level
from tierbench.roofline.costs.features import _level_shares, unknown_features, with_features
from tierbench.roofline.costs.kernels import executor_kernels
from tierbench.roofline.costs.library import library_kernels
from tierbench_kernels.registry import open_backend

FAMILIES = ("stem", "separable", "grouped", "pools", "signal", "transformer", "recurrent", "movement", "wide")


def test_every_feature_that_is_counted_may_be_stored():
    model, counted = devices.library_model(), set()
    for name in (f"generic-{family}-{number}" for family in FAMILIES for number in range(4)):
        for _, features in with_features(library_kernels(load_model(name), model.rules), devices.CEILINGS):
            counted.update(features)
    assert len(counted) > 40
    cost = model.classes[0].model_copy(
        update={"seconds_per": dict.fromkeys([*counted, "compute: other"], 1.0)}
    )
    assert unknown_features(model.model_copy(update={"classes": [cost]})) == ["compute: other"]


def test_an_l3_that_is_smaller_than_all_the_l2s_serves_what_they_evict():
    levels = [Level("L2", 100, 1000), Level("L3", 10, 500), Level("DRAM", 1, None)]
    shares = {level.name: share for level, _, share in _level_shares(750, levels)}
    assert shares["DRAM"] == 0 < shares["L3"] and shares["L2"] + shares["L3"] == 1


def counts(text, **weights):
    kernels = library_kernels(graph(text, **weights), Rules())
    return [features for _, features in with_features(kernels, devices.CEILINGS)]


@pytest.mark.parametrize(("channels", "share"), [(48, 0), (40, 1)])
def test_all_of_a_layers_macs_are_ragged_if_its_channels_leave_part_of_a_vector(channels, share):
    text = f"(float[1,{channels},8,8] x) => (float[] y) {{ y = Conv<group={channels}>(x, w) }}"
    (features,) = counts(text, w=(channels, 1, 3, 3))
    assert features.get("padding: MACs of ragged columns", 0) == share * channels * 6 * 6 * 9


def test_only_a_long_run_that_overflows_the_cores_caches_goes_stale():
    levels = (Level("L2", 1e11, 2**20), Level("L3", 1e11, 2**26), Level("DRAM", 1e10, None))

    def stale(width, ops_per_second):
        network = graph(f"(float[1,{width}] x) => (float[] y) {{ y = MatMul(x, w) }}", w=(width, width))
        ceilings = Ceilings({"fp32": ops_per_second}, levels)
        ((_, features),) = with_features(library_kernels(network, Rules()), ceilings)
        weights = features.get("L3: all weights, stale", 0) / (4 * width**2)
        return features.get("overhead: stale calls", 0), weights

    assert stale(64, 1e3) == (0, 0)
    assert stale(1024, 1e12) == pytest.approx((0, 0), abs=0.1)
    assert stale(1024, 1e6) == pytest.approx((1, 1))


def executor_features(spec):
    program = make_plan(spec.graph(), open_backend("native", 1).capabilities).program
    return with_features(executor_kernels(program, Rules(), {}), devices.CEILINGS)


def test_a_quantized_models_epilogues_cost_more_than_a_retyped_ones():
    own = {name for _, each in executor_features(ModelSpec("generic-staticmobile-0")) for name in each}
    retyped = executor_features(ModelSpec("generic-mobile-0", retyped="int8"))
    assert {"epilogue: ties", "epilogue: table, ragged rows"} <= own
    assert any("epilogue: quantize" in each for _, each in retyped)
    assert not any("epilogue: ties" in each for _, each in retyped)
