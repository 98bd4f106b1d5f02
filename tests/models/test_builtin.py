"""The built-in networks, against the figures published for their architectures."""

import math

import numpy as np
import onnx
import pytest

from onnx_text import load, run
from support import shared_file
from tierbench.errors import InputError
from tierbench.models.builder import NetworkBuilder
from tierbench.models.builtin import BUILTIN_NAMES, builtin_network
from tierbench.models.spec import load_model


def parameters(name):
    """As frameworks count them: without batch norm's running statistics, or constants such as shapes."""
    outline = builtin_network(name).outline().graph
    statistics = {i for node in outline.node if node.op_type == "BatchNormalization" for i in node.input[3:]}
    return sum(
        math.prod(t.dims) for t in outline.initializer if "weights" in t.name and t.name not in statistics
    )


@pytest.mark.parametrize(
    ("name", "count", "gmacs"),
    [
        ("resnet18", 11_689_512, 1.81),
        ("resnet50", 25_557_032, 4.09),
        ("mobilenet-v1", 4_231_976, 0.569),
        ("mobilenet-v2", 3_504_872, 0.301),
        ("googlenet", 6_998_552, 1.58),
        ("vgg16", 138_357_544, 15.47),
        ("alexnet", 60_965_224, 0.724),
        ("bert-base", 109_482_240, 11.17),
        ("vit-base", 86_567_656, 17.56),
        ("yolo-n", 3_151_888, 4.372),
    ],
)
def test_published_sizes(name, count, gmacs):
    assert parameters(name) == count
    assert load_model(name).macs / 1e9 == pytest.approx(gmacs, rel=0.003)


def test_sizes_in_closed_form():
    assert load_model("mlp").macs == 2048 * (784 + 2048 + 2048 + 10)
    assert load_model("lstm", dims={"sequence": 7}).macs == 7 * 650 * (2 * 8 * 650 + 10_000)
    block = load_model("bitnet-decode", dims={"past": 99})
    assert block.weights == 2560 * (2 * 2560 + 2 * 640 + 3 * 6912)
    assert block.macs == block.weights + 2 * 2560 * 100
    weighted = [layer for layer in block.layers if layer.weights]
    assert {layer.precision for layer in weighted} == {"ternary-int8"}
    assert sum(layer.weight_bytes for layer in weighted) == block.weights // 4


def test_cnv_is_layer_for_layer_the_reference_file():
    def summary(graph):
        return [(one.operator, one.work, one.weight_bytes, one.activation_bytes) for one in graph.layers]

    assert summary(load_model("cnv")) == summary(
        load_model(shared_file("models/made/cnv_1w1a_weightless.onnx"))
    )


@pytest.mark.parametrize("name", BUILTIN_NAMES)
def test_counting_is_complete_scales_with_the_batch_and_draws_no_weights(name, monkeypatch):
    monkeypatch.delattr(NetworkBuilder, "model")
    one, three = load_model(name), load_model(name, batch=3)
    assert one.uncounted == ()
    assert (three.macs, three.weights, three.batch) == (3 * one.macs, one.weights, 3)


@pytest.mark.parametrize("name", [name for name in BUILTIN_NAMES if name not in ("cnv", "vit-base")])
def test_outputs_are_finite_of_moderate_size_and_follow_the_input(name):
    dims = {"bert-base": {"sequence": 8}, "lstm": {"sequence": 8}, "bitnet-decode": {"past": 8}}.get(name, {})
    graph, generator = load_model(name, dims=dims, batch=2), np.random.default_rng(0)
    feeds = {
        value.name: generator.integers(0, 2, value.shape, np.int64)
        if value.element == "index"
        else generator.standard_normal(value.shape, np.float32)
        for value in graph.inputs
    }
    outputs = run(builtin_network(name).model(0), **feeds)
    assert [output.shape for output in outputs] == [value.shape for value in graph.outputs]
    for output in outputs:
        assert 0.05 < output.std() < 20
        assert np.abs(output[0] - output[1]).max() > 0.01 * output.std()


@pytest.mark.parametrize("name", ["mobilenet-v2", "cnv"])
def test_the_model_is_valid_seeded_and_counts_like_its_outline(name):
    proto = builtin_network(name).model(1)
    onnx.checker.check_model(proto)
    assert proto == builtin_network(name).model(1) != builtin_network(name).model(2)
    assert load(proto).layers == load_model(name).layers


def test_a_default_length_is_noted_and_an_unknown_name_refused():
    assert load_model("bert-base").notes == ("axis 'sequence' is taken as 128; set it with --dim sequence=N",)
    with pytest.raises(InputError, match="resnet18"):
        load_model("resnet")
