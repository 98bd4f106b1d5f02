"""What is counted of a model, how the counts are saved, and how two sets of them are compared."""

import json
from collections import Counter
from functools import cache

import numpy as np
import pytest

from hand_made_models import write_model
from tierbench import InputError
from tierbench.features.proxy import match
from tierbench.features.proxy.costs import total
from tierbench.features.proxy.layers import FusedLayer, Window
from tierbench.features.proxy.workload import (
    CUSTOM_OPERATOR,
    combined,
    model_statistics,
    read_statistics,
    statistics_of,
    to_text,
)
from tierbench.models.spec import load_model

graph_of = cache(load_model)


def layers(graph):
    return Counter({each.layer: each.count for each in model_statistics(graph).counts})


@pytest.mark.parametrize("name", ["googlenet", "bert-base", "lstm", "bitnet-decode", "fashion-cnn-32-int8"])
def test_no_mac_is_lost(name):
    graph = graph_of(name)
    assert total(statistics_of([(graph, 2.5)]).counts, match.macs) == 2.5 * graph.macs


def test_resnet18_has_eight_residuals_and_three_projected_shortcuts():
    statistics = statistics_of([(graph_of("resnet18"), 1)])
    assert total(statistics.counts, match.layer_count) == 20 + 2 + 1
    residual, branch, fusable = match.structure(statistics, statistics)
    assert (residual.workload, branch.workload) == (8 / 23, 3 / 23)
    assert fusable.workload >= 17 / 23
    assert {each.footprint_bytes for each in statistics.counts} == {64 << 20}  # 47 MB, and 4 MB in the pool


def test_an_attention_core_is_one_layer_with_its_transposes():
    found = layers(graph_of("bert-base"))
    [core] = [layer for layer in found if layer.kind == "attention"]
    assert (found[core], core.groups, core.epilogue) == (12, 12, ("Scale", "Mask"))
    assert (core.inputs, core.macs) == (((1, 128, 768),) * 3, 2 * 128 * 128 * 768)
    assert not {"Softmax", "Transpose"} & {layer.operator for layer in found}


def test_spelled_out_functions_count_as_one(tmp_path):
    body = """q, step, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)
        real = Cast<to = 1>(sums)  both = Mul(step, half)  scaled = Mul(real, both)  h = Add(scaled, b)
        d = Div(h, root)  e = Erf(d)  f = Add(e, one)  g = Mul(h, f)  y = Mul(g, half)"""
    weights = {"w": np.ones((16, 32), np.int8), "b": (32,), "half": np.float32(0.5)}
    weights |= {"root": np.float32(2**0.5), "one": np.float32(1)}
    path = write_model(tmp_path / "m.onnx", "(float[1,4,16] x) => (float[1,4,32] y)", body, **weights)
    assert sorted(
        (layer.operator, layer.precision, layer.epilogue) for layer in layers(load_model(path))
    ) == [
        ("DynamicQuantizeLinear", "fp32", ()),
        ("Gelu", "fp32", ()),
        ("MatMul", "int8", ("Bias", "Scale")),
    ]


def test_a_quantizer_and_the_clip_of_its_codes_are_one(tmp_path):
    body = """q = QuantizeLinear(x, step, zero)  c = Clip(q, low, high)  d = DequantizeLinear(c, step, zero)
        k = Clip(w, low, high)  v = DequantizeLinear(k, step, zero)  y = MatMul(d, v)"""
    codes = {"zero": np.int8(0), "low": np.int8(-1), "high": np.int8(1), "w": np.ones((16, 8), np.int8)}
    signature = "(float[1,16] x) => (float[1,8] y)"
    path = write_model(tmp_path / "m.onnx", signature, body, step=np.float32(0.5), **codes)
    found = {layer.operator: layer.precision for layer in layers(load_model(path))}
    assert found == {"MatMul": "ternary", "QuantizeLinear": "fp32"}


def test_a_signal_is_an_image_of_one_row(tmp_path):
    body = "h = Conv<pads = [1, 1]>(x, w, b)  y = ConvTranspose<strides = [2]>(h, v)"
    weights = {"w": (8, 4, 3), "b": (8,), "v": (8, 2, 2)}
    path = write_model(tmp_path / "m.onnx", "(float[1,4,10] x) => (float[1,2,20] y)", body, **weights)
    conv, transposed = layers(load_model(path))
    window = Window((1, 3), padding=(0, 1, 0, 1))
    shapes = ((1, 4, 1, 10),), (1, 8, 1, 10)
    assert conv == FusedLayer(
        "Conv", "conv", *shapes, "fp32", ("Bias",), window, 1, (), 960, 4 * 104, 4 * 120
    )
    assert (transposed.output, transposed.window) == ((1, 2, 1, 20), Window((1, 2), (1, 2)))


def test_a_custom_operator_loses_its_name(tmp_path):
    body = "h = Relu(x)  y = acme.SecretSauce(h)"
    found = model_statistics(
        load_model(write_model(tmp_path / "m.onnx", "(float[1,4] x) => (float[1,4] y)", body))
    )
    assert found.uncounted == ((CUSTOM_OPERATOR, 1),)
    assert "Secret" not in to_text([found])
    assert match.unknown_nodes(combined([found]))[0].layer_share == 0.5


def test_saved_statistics_pool_as_their_models_do_in_any_order(tmp_path):
    models = [model_statistics(graph_of("resnet18"), weight) for weight in (0.1, 0.2, 0.3)]
    models.append(model_statistics(graph_of("bert-base"), 7))
    path = tmp_path / "saved.json"
    resaved = json.dumps(json.loads(to_text(models[1:])), indent=2, sort_keys=True).replace(".0,", ",")
    path.write_text(resaved, encoding="utf-8-sig")
    assert combined([*read_statistics(path), models[0]]) == combined(models)
    assert sorted(each.weight for each in read_statistics(path, 2)) == [0.4, 0.6, 14]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:99], "not valid JSON"),
        (lambda _: "", "is empty"),
        (lambda _: '{"format": 1, "records": []}', "holds no workload's statistics"),
        (lambda _: '{"format": 1, "workload_statistics": []}', "holds no model"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade tierbench"),
        (lambda text: text.replace('"kind": "conv"', '"kind": 3'), "damaged statistics: .*kind"),
        (lambda text: text.replace('"groups": 1', '"groups": 0'), "layers have been changed"),
        (lambda text: text.replace('"weight": 1.0', '"weight": -1'), "not a number above 0"),
    ],
)
def test_damaged_statistics_are_refused(tmp_path, damage, words):
    path = tmp_path / "saved.json"
    path.write_text(damage(to_text([model_statistics(graph_of("resnet18"))])))
    with pytest.raises(InputError, match=f"saved.json(, line 1)?: .*{words}"):
        read_statistics(path)


def test_a_saved_file_keeps_the_keys_of_format_1():
    [model] = json.loads(to_text([model_statistics(graph_of("mlp"))]))["workload_statistics"]
    assert "tail" in model["samples"][0]["unit"]


@pytest.mark.parametrize(("operator", "dynamic"), [("MatMul", True), ("Conv", True), ("Attention", False)])
def test_only_operators_with_an_integer_form_are_dynamically_quantized(operator, dynamic):
    assert FusedLayer(operator, "gemm", (), (), "int8", ("Scale",), macs=1).is_dynamic_int8 == dynamic
