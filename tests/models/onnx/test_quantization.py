"""Quantized forms of a model have its MACs, and their own widths."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from onnx_text import QONNX, graph, load, model, run
from tierbench.models.spec import load_model

FLOAT_MODEL = """(float[1,4,8,8] x) => (float[] y) {
    a = Conv<pads=[1,1,1,1]>(x, w1, b1)
    b = Relu(a)
    c = Conv<group=2>(b, w2)
    d = Add(c, b)
    e = Concat<axis=1>(d, b)
    f = AveragePool<kernel_shape=[2,2]>(e)
    g = Sigmoid(f)
    h = GlobalAveragePool(g)
    i = Flatten(h)
    j = Gemm<transB=1>(i, w3, b3)
    k = MatMul(j, w4)
    y = Softmax(k)
}"""
SHAPES = {"w1": (16, 4, 3, 3), "b1": (16,), "w2": (16, 8, 1, 1), "w3": (24, 32), "b3": (24,), "w4": (24, 10)}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": np.random.default_rng(1).normal(size=(1, 4, 8, 8)).astype(np.float32)}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_what_onnx_runtime_quantizes_keeps_its_macs(form, tmp_path):
    generator = np.random.default_rng(0)
    weights = {name: generator.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
    source, target = tmp_path / "float.onnx", tmp_path / "quantized.onnx"
    onnx.save(onnx.shape_inference.infer_shapes(model(FLOAT_MODEL, **weights)), source)
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(
            source,
            target,
            Calibration(),
            quant_format=quantization.QuantFormat[form],
            activation_type=quantization.QuantType.QUInt8,
        )
    stripped = onnx.load(target)
    del stripped.graph.value_info[:]  # so that every shape has to be worked out
    original, twin = load_model(source), load(stripped)
    assert (twin.macs, twin.weights, twin.uncounted) == (original.macs, original.weights, ())
    assert twin.outputs[0].shape == (1, 10)
    products = [layer for layer in twin.layers if layer.macs]
    assert {layer.precision for layer in products} == {"int8"}
    assert sum(value.dense_bytes for layer in products for value in layer.matrices) == twin.weights
    assert sum(layer.weight_bytes for layer in twin.layers) < original.weights * 4 / 3


def quant(name, spec):
    """A QONNX quantizer of `name`: bipolar, none, or (bits, signed, narrow)."""
    if spec in ("bipolar", None):
        return f"{name}q = {QONNX}.BipolarQuant({name}, one)" if spec else f"{name}q = Identity({name})"
    bits, signed, narrow = spec
    return f"""{name}bits = Constant<value_float={bits}.0>()
        {name}q = {QONNX}.Quant<signed={signed}, narrow={narrow}>({name}, one, zero, {name}bits)"""


@pytest.mark.parametrize(
    ("activations", "weights", "precision", "weight_bits"),
    [
        ("bipolar", "bipolar", "binary", 1),
        ((1, 1, 0), (1, 1, 0), "binary", 1),
        ((1, 0, 0), "bipolar", "ternary", 1),  # 0 and 1 are not binary's -1 and 1
        ((2, 1, 1), (2, 1, 1), "ternary", 2),
        ((8, 1, 0), "bipolar", "ternary-int8", 1),
        ((2, 0, 0), (2, 1, 1), "ternary-int8", 2),
        ((2, 1, 1), (2, 1, 0), "int4-int8", 2),  # -2 is not ternary
        ((4, 0, 0), (3, 1, 1), "int4-int8", 3),
        ((8, 0, 0), (5, 1, 0), "int8", 5),
        ("bipolar", (8, 1, 1), "int8", 8),
        ((12, 1, 0), (8, 1, 0), "fp32", 8),
        (None, "bipolar", "fp32", 1),
    ],
)
def test_precision_is_the_narrowest_that_holds_both_operands(activations, weights, precision, weight_bits):
    body = f"{quant('x', activations)} {quant('w', weights)} y = MatMul(xq, wq)"
    counted = graph(f"(float[2,16] x) => (float[] y) {{ {body} }}", w=(16, 8), one=(), zero=np.float32(0))
    layer = counted.layers[-1]
    assert (layer.macs, layer.precision, layer.work[0].problem.precision) == (256, precision, precision)
    assert layer.weight_bytes == 16 * weight_bits


@pytest.mark.parametrize("domain", ["onnx.brevitas", "finn.custom_op.general", QONNX])
def test_qonnx_in_each_domain_and_with_no_opset_import(domain):
    text = f"""(float[1,8,6,6] x) => (float[] y) {{
        q = {domain}.BipolarQuant(x, one)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(q)
        v = {domain}.BipolarQuant(w, one)
        y = Conv(p, v)
    }}"""
    proto = model(text, w=(4, 8, 3, 3), one=())
    del proto.opset_import[:]
    counted = load(proto)
    assert (counted.macs, counted.layers[-1].precision) == (288, "binary")
    assert counted.layers[1].activation_bytes == (288 + 72) // 8
    assert "opset" in counted.notes[0]


def test_finn_thresholds_give_their_declared_type():
    text = f'(float[1,8] x) => (float[] y) {{ y = {QONNX}.MultiThreshold<out_dtype="UINT2">(x, t) }}'
    assert graph(text, t=(8, 3)).outputs[0].bits == 2


@pytest.mark.parametrize(
    ("name", "dtype", "precision"),
    [("float16", np.float16, "fp16"), ("bfloat16", ml_dtypes.bfloat16, "bf16")],
)
def test_half_width_floats(name, dtype, precision):
    proto = model(f"({name}[2,16] x) => ({name}[] y) {{ y = MatMul(x, w) }}")
    kind = proto.graph.input[0].type.tensor_type.elem_type
    proto.graph.initializer.add(
        name="w", dims=(16, 8), data_type=kind, raw_data=np.ones(128, dtype).tobytes()
    )
    (layer,) = load(proto).layers
    assert (layer.precision, layer.weight_bytes, layer.activation_bytes) == (precision, 256, 2 * (32 + 16))


def test_doubles_keep_their_bytes_and_get_a_note():
    counted = graph("(double[2,16] x) => (double[] y) { y = MatMul(x, w) }", w=np.ones((16, 8)))
    assert (counted.layers[0].precision, counted.layers[0].weight_bytes) == ("fp32", 1024)
    assert "doubles" in counted.notes[0]


@pytest.mark.parametrize(("zero", "pad_value"), [(np.uint8(3), -125), (np.int8(3), 3)])
def test_padding_holds_the_zero_point(zero, pad_value):
    text = """(float[1,2,4,4] x) => (float[] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, s)
        y = Conv<pads=[1,1,1,1]>(d, v)
    }"""
    counted = graph(text, s=(), z=zero, w=np.ones((2, 2, 3, 3), np.int8))
    assert counted.layers[-1].work[0].problem.pad_value == pad_value


def test_microsofts_self_quantizing_operators():
    text = """(float[5,1,8] x) => (float[] y) {
        h = com.microsoft.DynamicQuantizeLSTM<hidden_size=4>(x, w, r, , , , , , s, z, s, z)
        y = com.microsoft.DynamicQuantizeMatMul(h, v, s)
    }"""
    matrices = {"w": (1, 8, 16), "r": (1, 4, 16), "v": (4, 3), "z": (1,)}
    proto = model(text, s=(1,), **{name: np.zeros(shape, np.int8) for name, shape in matrices.items()})
    counted = load(proto)
    assert [(layer.precision, layer.macs) for layer in counted.layers] == [
        ("int8", 5 * 16 * 12),
        ("int8", 60),
    ]
    assert counted.outputs[0].shape == run(proto)[0].shape
