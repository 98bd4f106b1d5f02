"""QONNX in standard operators, retyped twins, and --quantize."""

import logging
import platform
from dataclasses import replace

import numpy as np
import onnx
import pytest

from onnx_text import QONNX, model, run
from saved_specs import drawn, library_model, residual_network, saved
from support import shared_file
from tierbench.errors import InputError
from tierbench.models.feeds import feeds, generated_inputs
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.onnx_models import quantize

X = np.array([[-9, -2.5, -1.5, -0.25, 0, 0.5, 1.25, 9]], np.float32)


def quantizer(tmp_path, call, x=X, opset=13, **operands):
    text = f"(float{list(x.shape)} x) => (float{list(x.shape)} y) {{ y = {call} }}"
    proto = model(text, opset=opset, **{name: np.float32(value) for name, value in operands.items()})
    return run(library_model(saved(proto, tmp_path)), x=x)[0]


def operators(proto):
    return [node.op_type for node in proto.graph.node]


@pytest.mark.parametrize(
    ("settings", "bits", "expected"),
    [
        ("signed=1, narrow=0", 3, [-4, -2, -2, 0, 0, 0, 1, 3]),
        ("signed=1, narrow=1", 2, [-1, -1, -1, 0, 0, 0, 1, 1]),
        ("signed=0, narrow=1", 3, [0, 0, 0, 0, 0, 0, 1, 6]),
        ("signed=1", 1, [-1, -1, -1, -1, 1, 1, 1, 1]),
        ('rounding_mode="floor"', 8, [-9, -3, -2, -1, 0, 0, 1, 9]),
        ('rounding_mode="CEIL"', 8, [-9, -2, -1, 0, 0, 1, 2, 9]),
        ('rounding_mode="UP"', 8, [-9, -3, -2, -1, 0, 1, 2, 9]),
        ('rounding_mode="DOWN"', 8, [-9, -2, -1, 0, 0, 0, 1, 9]),
        ('rounding_mode="HALF_UP"', 8, [-9, -3, -2, 0, 0, 1, 1, 9]),
        ('rounding_mode="HALF_DOWN"', 8, [-9, -2, -1, 0, 0, 0, 1, 9]),
    ],
)
def test_quant(tmp_path, settings, bits, expected):
    call = f"{QONNX}.Quant<{settings}>(x, scale, zero, bits)"
    assert quantizer(tmp_path, call, X / 2, scale=0.5, zero=0, bits=bits).tolist() == [
        [code / 2 for code in expected]
    ]


def test_quant_with_a_zero_point(tmp_path):
    y = quantizer(tmp_path, f"{QONNX}.IntQuant<signed=0>(x, one, zero, bits)", one=1, zero=2, bits=2)
    assert y.tolist() == [[-2, -2, -2, 0, 0, 0, 1, 1]]


@pytest.mark.parametrize("domain", [QONNX, "onnx.brevitas", "finn.custom_op.general"])
def test_bipolar_quant_makes_zero_positive(tmp_path, domain):
    assert quantizer(tmp_path, f"{domain}.BipolarQuant(x, s)", opset=9, s=3).tolist() == [[-3] * 4 + [3] * 4]


def test_both_versions_of_trunc(tmp_path):
    x, known = np.array([[-7, 5, 100]], np.float32), {"one": 1, "zero": 0, "before": 6, "after": 4}
    assert quantizer(tmp_path, f"{QONNX}.Trunc(x, one, zero, before, after)", x, **known).tolist() == [
        [-2, 1, 25]
    ]
    second = f"{QONNX}.Trunc(x, one, zero, before, four, after)"
    assert quantizer(tmp_path, second, x, four=4, **known).tolist() == [[-8, 4, 28]]


@pytest.mark.parametrize(("layout", "axis"), [("NCHW", 1), ("NHWC", 3)])
def test_multi_threshold(tmp_path, layout, axis):
    x, levels = np.round(drawn(2, 3, 3, 3, deviation=2)), np.array([[-1, 0], [0, 2], [1, 1.5]])
    call = f'{QONNX}.MultiThreshold<out_scale=2.0, out_bias=-1.0, data_layout="{layout}">(x, t)'
    counts = np.moveaxis((np.moveaxis(x, axis, -1)[..., None] >= levels).sum(-1), -1, axis)
    assert (quantizer(tmp_path, call, x, t=levels) == 2 * counts - 1).all()


def test_cnvs_float_twin_is_an_ordinary_network():
    spec = ModelSpec("cnv", retyped="fp32")
    twin = library_model(spec)
    assert set(operators(twin)) <= {
        "Conv",
        "BatchNormalization",
        "Relu",
        "MaxPool",
        "Flatten",
        "MatMul",
        "Identity",
    }
    assert operators(twin).count("Relu") == 8
    assert 0.1 < run(twin, x=generated_inputs(spec)[0])[0].std() < 100


def test_a_qdq_models_float_twin_computes_nearly_the_same():
    spec = ModelSpec(str(shared_file("models/made/inverted_residual_qdq_int8.onnx")))
    twin, (x,) = library_model(replace(spec, retyped="fp32")), generated_inputs(spec)
    assert not any("Linear" in operator for operator in operators(twin))
    np.testing.assert_allclose(run(twin, x=x)[0], run(library_model(spec), x=x)[0], atol=0.03)


def test_a_float_twin_keeps_int8_inputs_and_outputs():
    twin = library_model(ModelSpec(str(shared_file("models/mlperf_tiny/ad01_int8.onnx")), retyped="fp32"))
    assert [operator for operator in operators(twin) if "Linear" in operator] == [
        "DequantizeLinear",
        "QuantizeLinear",
    ]
    assert run(twin)[0].dtype == np.int8


def test_what_has_no_twin_says_why(tmp_path):
    with pytest.raises(NotImplementedError, match="fp32 or int8, not binary"):
        library_model(ModelSpec("mlp", retyped="binary"))
    proto = model("(uint8[1,4] x) => (int32[1,2] y) { y = MatMulInteger(x, w) }", w=np.ones((4, 2), np.int8))
    with pytest.raises(NotImplementedError, match="MatMulInteger 'y' computes in uint8"):
        library_model(saved(proto, tmp_path, retyped="fp32"))


def test_the_int8_twin_has_only_int8_products(tmp_path):
    twin = library_model(saved(residual_network(), tmp_path, retyped="int8"))
    assert {layer.precision for layer in saved(twin, tmp_path).graph().layers if layer.macs} == {"int8"}


@pytest.mark.parametrize(("machine", "dtype"), [("x86_64", np.uint8), ("aarch64", np.int8)])
def test_quantized_activations_are_signed_on_arm(tmp_path, monkeypatch, machine, dtype):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    copy = library_model(saved(residual_network(), tmp_path, retyped="int8"))
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in copy.graph.initializer}
    zeros = [stored[node.input[2]] for node in copy.graph.node if node.op_type == "QuantizeLinear"]
    assert {each.dtype for each in zeros} == {np.dtype(dtype)}
    assert {layer.precision for layer in saved(copy, tmp_path).graph().layers if layer.macs} == {"int8"}


def test_quantize_quietly_makes_a_close_int8_model(tmp_path, capfd, caplog):
    spec, path = saved(residual_network(), tmp_path, batch=4), tmp_path / "int8.onnx"
    batches = [generated_inputs(spec, seed) for seed in range(4)]
    quantize(spec, iter(batches), path)
    assert capfd.readouterr() == ("", "") and not caplog.records and not logging.root.manager.disable
    proto, graph = onnx.load(path), ModelSpec(str(path), batch=4).graph()
    assert "BatchNormalization" not in operators(proto) and graph.macs == spec.graph().macs
    assert {layer.precision for layer in graph.layers if layer.macs} == {"int8"}
    weights = [
        onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer if len(tensor.dims) == 4
    ]
    assert len(weights) == 2 and all(set(abs(each).max(axis=(1, 2, 3))) == {64} for each in weights)
    (exact,), (close,) = (run(each, x=batches[0][0][:3]) for each in (residual_network(), proto))
    assert abs(close - exact).max() < 0.03 * abs(exact).max()
    assert feeds(ModelSpec(str(path), dims=(("batch", 3),)))[0].shape[0] == 3


def test_quantize_refuses_clearly(tmp_path):
    spec, path = saved(residual_network(), tmp_path), tmp_path / "int8.onnx"
    (x,) = generated_inputs(spec)
    plain = saved(model("(float[2] x) => (float[2] y) { y = Relu(x) }"), tmp_path, "plain")
    for arguments, message in [
        ((ModelSpec("cnv"), [[x]], path), "is already"),
        ((plain, [[x]], path), "no convolution or dense layer"),
        ((spec, [], path), "no calibration data"),
        ((spec, [[x * np.nan]], path), "NaN"),
        ((spec, [[x[0]]], path), "cannot quantize"),
        ((spec, [[x]], tmp_path / "absent" / "int8.onnx"), "cannot be written"),
    ]:
        with pytest.raises(InputError, match=message):
            quantize(*arguments)
    assert not path.exists()
