"""QDQ, QONNX and retyped networks on integer kernels."""

import gzip
import logging
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from exact_qdq import run_exactly
from onnx_text import QONNX
from saved_specs import model_with_values
from small_models import BACKENDS, backend, normal, reference_outputs, saved
from support import shared_file
from tierbench.models.feeds import generated_inputs
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.executor.session import Executor, _downloaded
from tierbench.runtimes.reference import Reference, mismatch


def products(session):
    return [launch.problem for launch in session.plan.program.launches if launch.problem.macs]


def mnist(name, header_bytes):
    return np.frombuffer(gzip.decompress(shared_file(f"mnist/{name}").read_bytes()), np.uint8)[header_bytes:]


@pytest.mark.parametrize(
    ("name", "precision", "correct"),
    [("TFC_1W1A", "binary", 9296), ("TFC_1W2A", "ternary", 9474), ("TFC_2W2A", "ternary", 9660)],
)
def test_tfc_matches_qonnx_on_all_of_mnist(name, precision, correct):
    images = mnist("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 500, 1, 28, 28) / np.float32(255)
    session = Executor(
        backend("native"), ModelSpec(str(shared_file(f"models/qonnx_zoo/{name}.onnx")), batch=500).graph()
    )
    outputs = np.concatenate([session.run([batch])[0].copy() for batch in images])
    expected = np.load(shared_file("models/qonnx_zoo/tfc_reference_outputs.npz"))[name]
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=1e-5)
    assert (outputs.argmax(axis=1) == mnist("t10k-labels-idx1-ubyte.gz", 8)).sum() == correct
    assert {problem.precision for problem in products(session)} == {precision}
    assert [problem.epilogue.thresholds for problem in products(session)] == [True, True, True, False]


@pytest.mark.parametrize("name", ["pretrainedResnet_quant", "vww_96_int8", "kws_ref_model", "ad01_int8"])
def test_mlperf_tiny_is_within_one_step(name):
    spec = ModelSpec(str(shared_file(f"models/mlperf_tiny/{name}.onnx")), batch=200)
    inputs, session = generated_inputs(spec), Executor(backend("native"), spec.graph())
    (output,), expected = session.run(inputs), run_exactly(model_with_values(spec), *inputs)
    assert output.dtype == np.int8
    steps = np.abs(output.astype(int) - expected).max(axis=1)
    assert steps.max() <= 1
    assert np.median(steps) == 0
    assert {problem.precision for problem in products(session)} == {"int8"}


FLOAT_CNN = """(float[3,4,8,8] x) => (float[] y) {
    p = Pad(x, sides) a = Conv<pads=[1,1,1,1]>(p, first, bias) b = Relu(a)
    c = Conv<pads=[1,1,1,1], group=8>(b, depthwise) d = Add(c, b)
    e = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d) f = Sigmoid(e) g = Concat<axis=1>(e, f)
    h = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1>(g)
    i = Flatten(h) j = Gemm<transB=1>(i, dense, five) y = Softmax(j)
}"""


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("activations", "weights"), [("QInt8", "QInt8"), ("QUInt8", "QInt8"), ("QUInt8", "QUInt8")]
)
def test_what_onnx_runtime_quantizes(tmp_path, activations, weights, per_channel):
    constants = {"first": (8, 4, 3, 3), "bias": (8,), "depthwise": (8, 1, 3, 3), "five": (5,)}
    sides = np.int64([0, 0, 0, 0, 0, 0, 1, 1])
    source = saved(tmp_path, FLOAT_CNN, sides=sides, dense=normal(5, 64) / 100, **constants)
    x, spec = normal(3, 4, 8, 8) + 1, ModelSpec(str(tmp_path / "int8.onnx"))
    batches = iter([{"x": x}])
    logging.disable(logging.WARNING)
    quantization.quantize_static(
        onnx.load(source.model),
        spec.model,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        per_channel=per_channel,
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
    )
    logging.disable(logging.NOTSET)
    (expected,) = reference_outputs(spec, 0, [x])
    for name in BACKENDS:
        session = Executor(backend(name), spec.graph())
        assert np.abs(session.run([x])[0] - expected).max() <= 1.01 / 255
        # Only weights that are not symmetric take nine bits once their zero point is taken off.
        precisions = {problem.precision for problem in products(session)}
        assert "fp32" in precisions if session.facts.notes else precisions == {"int8"}
        assert bool(session.facts.notes) == (weights == "QUInt8" and not per_channel)


@pytest.mark.parametrize("name", BACKENDS)
def test_unsigned_inputs_and_outputs_keep_their_type(tmp_path, name):
    text = """(uint8[2,3,4,4] x) => (uint8[] y, float[] z) {
        a = DequantizeLinear(x, quarter, zero) w = DequantizeLinear(codes, quarter)
        b = Conv<pads=[1,1,1,1]>(a, w) y = QuantizeLinear(b, seven, zero)
        c = Cast<to=1>(x) z = Mul(c, quarter)
    }"""
    codes = np.random.default_rng(0).integers(-9, 9, (5, 3, 3, 3), np.int8)
    spec = saved(tmp_path, text, quarter=0.25, seven=7, zero=np.uint8(100), codes=codes)
    inputs = generated_inputs(spec)
    for output, expected in zip(
        Executor(backend(name), spec.graph()).run(inputs), reference_outputs(spec, 0, inputs), strict=True
    ):
        assert output.dtype == expected.dtype
        assert np.abs(output.astype(float) - expected).max() <= (output.dtype == np.uint8)


QUANTIZERS = {
    "binary": f"{QONNX}.BipolarQuant({{}}, half)",
    "one bit": f"{QONNX}.Quant<signed=1, narrow=0>({{}}, half, nil, one)",
    "ternary": f"{QONNX}.Quant<signed=1, narrow=1>({{}}, half, nil, two)",
    "0 or 1": f"{QONNX}.Quant<signed=0, narrow=0>({{}}, half, nil, one)",
    "0 to 15": f"{QONNX}.Quant<signed=0, narrow=0>({{}}, half, nil, four)",
    "int4": f"{QONNX}.Quant<signed=1, narrow=0>({{}}, half, nil, four)",
    "uint8": f"{QONNX}.Quant<signed=0, narrow=0>({{}}, half, nil, eight)",
}
NORM = "BatchNormalization<epsilon=0.0>({}, gain, shift, mean, variance)"
POOL = "MaxPool<kernel_shape=[2,2], strides=[2,2]>({})"


def low_bit(folder, activations, weights, between):
    """Every constant is a small multiple of a power of two: sums are exact, and many of them are ties."""
    rng = np.random.default_rng(0)
    quantize, body = QUANTIZERS[activations].format, ""
    for index, template in enumerate(between):
        body += f" t{index + 1} = " + (template or QUANTIZERS[activations]).format(f"t{index}")
    text = f"""(float[3,32,4,4] x) => (float[] y) {{
        q = {quantize("x")} w = {QUANTIZERS[weights].format("filters")} t0 = Conv<pads=[1,1,1,1]>(q, w) {body}
        f = Flatten(t{len(between)}) v = {QUANTIZERS[weights].format("dense")}
        u = Transpose(v) y = MatMul(f, u)
    }}"""
    numbers = {"half": 0.5, "nil": 0, "one": 1, "two": 2, "four": 4, "eight": 8}
    return saved(
        folder,
        text,
        filters=(32, 32, 3, 3),
        dense=(5, 128),
        gain=np.float32(rng.choice([-1, -0.25, 0, 0.25, 1], 32)),
        shift=np.float32(rng.integers(-2, 3, 32) / 4),
        mean=np.float32(rng.integers(-4, 5, 32) / 2),
        variance=np.float32(rng.choice([4, 16], 32)),
        **numbers,
    )


def assert_exact(session, spec):
    inputs = [normal(3, 32, 4, 4)]
    np.testing.assert_array_equal(session.run(inputs)[0], reference_outputs(spec, 0, inputs)[0])
    assert session.check_steps() is None


@pytest.mark.parametrize(
    ("activations", "weights", "precision", "packed"),
    [
        ("binary", "binary", "binary", 2),
        ("one bit", "one bit", "binary", 2),
        ("ternary", "binary", "ternary", 2),
        ("ternary", "ternary", "ternary", 2),
        ("0 or 1", "ternary", "ternary", 2),
        ("binary", "ternary", "ternary", 0),
        ("0 to 15", "ternary", "ternary-int8", 0),
        ("uint8", "int4", "int4-int8", 0),
        ("int4", "int4", "int4-int8", 0),
    ],
)
def test_low_bit_layers_are_exact_on_the_narrowest_kernel(tmp_path, activations, weights, precision, packed):
    spec = low_bit(tmp_path, activations, weights, [NORM, None, POOL])
    for name in ("native", "numpy", "private-bare"):
        session = Executor(backend(name), spec.graph())
        assert_exact(session, spec)
        assert {problem.precision for problem in products(session)} == {precision}
        assert len(session.plan.program.packed) == (packed if name == "native" else 0)


@pytest.mark.parametrize("activations", ["binary", "ternary", "0 or 1"])
@pytest.mark.parametrize(
    ("between", "thresholds"),
    [([NORM, "Relu({})", None, POOL], True), ([POOL, NORM, None], False), ([NORM, POOL, None], False)],
)
def test_other_orders_of_norm_pool_and_quantizer(tmp_path, activations, between, thresholds):
    spec = low_bit(tmp_path, activations, "ternary", between)
    session = Executor(backend("native"), spec.graph())
    assert_exact(session, spec)
    assert products(session)[0].epilogue.thresholds == thresholds


def test_weights_that_cannot_be_negated_run_wider(tmp_path):
    spec = low_bit(tmp_path, "binary", "int4", [NORM, None, POOL])
    model = onnx.load(spec.model)
    filters = next(tensor for tensor in model.graph.initializer if tensor.name == "filters")
    filters.raw_data = (4 * onnx.numpy_helper.to_array(filters)).tobytes()  # so that some are -8
    onnx.save(model, spec.model)
    session = Executor(backend("native"), spec.graph())
    assert_exact(session, spec)
    assert [problem.precision for problem in products(session)] == ["int8", "int4-int8"]
    assert "'t0'" in session.facts.notes[0]


def test_cnv_stays_packed_from_its_first_layer_to_its_last():
    spec = ModelSpec("cnv", batch=2)
    inputs, session = generated_inputs(spec), Executor(backend("native"), spec.graph())
    assert mismatch(session.run(inputs), Reference(spec).expected(inputs)) is None
    quantize, *packed, last = session.facts.steps
    assert (quantize.kind, len(packed), last.written_bytes) == ("conversion", 10, 80)
    assert [8 * step.written_bytes for step in packed] == [
        step.outputs[0].size for step in session.plan.steps[1:-1]
    ]


BRANCHES = """(float[2,8,6,6] x) => (float[] y) {
    a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a) c = Add(b, x) d = LRN<size=3>(c)
    e = Conv(d, w) f = AveragePool<kernel_shape=[3,3]>(c) g = Concat<axis=1>(e, f)
    h = Flatten(g) y = MatMul(h, dense)
}"""


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        *(("cnv", each) for each in ("int8", "int4-int8", "ternary-int8", "ternary", "binary")),
        ("mobilenet-v2", "int8"),
        ("mobilenet-v2", "binary"),
        *((None, each) for each in ("int8", "ternary", "binary")),
    ],
)
def test_a_retyped_network_is_right_step_by_step_and_stays_varied(tmp_path, model, precision):
    spec = ModelSpec(
        model or saved(tmp_path, BRANCHES, w=(8, 8, 3, 3), dense=(256, 64)).model, retyped=precision
    )
    session = Executor(backend("native" if model else "private"), spec.graph())
    session.load(generated_inputs(spec))
    assert session.check_steps() is None
    assert {problem.precision for problem in products(session)} == {precision}
    for action, call in zip(session._actions, session._calls, strict=True):
        call()
        if action in session._launches and (problem := session._launches[action].problem).macs:
            values = _downloaded(action.output, problem.output)
            assert np.unique(values, return_counts=True)[1].max() < 0.8 * values.size, action.name
