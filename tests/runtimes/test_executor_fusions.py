"""Activations, tables and dynamic products in the executor's epilogues, against ONNX Runtime."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from onnx_text import model, run, tensor
from small_models import backend
from tierbench.graph import original_names
from tierbench.graph.retyping import retype
from tierbench.models.spec import load_model
from tierbench.plan import make_plan
from tierbench.runtimes.executor.session import Executor
from tierbench_kernels.backends.native.backend import NativeBackend
from tierbench_kernels.problem import ACTIVATIONS

F, MS = np.float32, "com.microsoft"
NATIVE = NativeBackend.capabilities
ROWS = "(float[6,8] x) => (float[] y)"
IMAGE = "(float[2,8,5,5] x) => (float[] y)"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, F)


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


CONSTANTS = {
    "w": normal(8, 8, 1, 1) / 2,
    "b": normal(8),
    "slopes": normal(8, 1, 1),
    "m": normal(8, 8) / 2,
    "positions": normal(1, 6, 8),
    "w1d": normal(8, 8, 3) / 3,
    "wq": codes(np.int8, 8, 8, 1, 1) // 2,
    "wu": codes(np.uint8, 8, 8, 1, 1),
    "mq": codes(np.int8, 8, 8) // 2,
    "mu": codes(np.uint8, 8, 8),
    "bq": np.arange(-400, 400, 100, dtype=np.int32),
    "steps": np.linspace(0.004, 0.01, 8, dtype=F),
    "zeros": np.arange(90, 170, 10, dtype=np.uint8),
    **{"half": F(0.5), "one": F(1), "root": F(2**0.5), "s": F(0.0313), "t": F(0.0217), "fine": F(0.0041)},
    **{"z": np.uint8(120), "u": np.uint8(30), "u0": np.uint8(0), "u128": np.uint8(128), "i0": np.int8(0)},
}


def small(text):
    words = set("".join(each if each.isalnum() else " " for each in text).split())
    return model(text, opset=20, **{name: value for name, value in CONSTANTS.items() if name in words})


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(proto):
    """The file stays, since the executor reads its weights later."""
    path = Path.cwd() / "test.onnx"
    path.write_bytes(proto.SerializeToString())
    return load_model(path)


def executed(graph):
    session = Executor(backend("native"), graph)
    inputs = [normal(*value.shape) + F(index / 8) for index, value in enumerate(graph.inputs)]
    (output,) = session.run(inputs)
    output = output.copy()
    assert session.check_steps() is None
    return session, inputs, output


def launches(text, atol=2e-5):
    """Checks the output, and returns the launches that compute layers."""
    proto = small(text)
    session, inputs, output = executed(load(proto))
    (expected,) = run(proto, **{each.name: x for each, x in zip(proto.graph.input, inputs, strict=True)})
    assert len(np.unique(expected)) > 3
    np.testing.assert_allclose(output, expected, rtol=0, atol=atol)
    return [launch for launch in session.plan.program.launches if launch.layers]


def rounded(name, scale="s", zero="z"):
    form = f"{scale}, {zero}"
    return f"{name}q = QuantizeLinear({name}, {form}) {name}d = DequantizeLinear({name}q, {form})"


FUNCTIONS = [
    "f = Gelu(a)",
    'f = Gelu<approximate="tanh">(a)',
    "c = Div(a, root) d = Erf(c) e = Add(d, one) g = Mul(a, e) f = Mul(g, half)",
    "g = Sigmoid(a) f = Mul(a, g)",
    "f = HardSwish(a)",
    "f = HardSigmoid<alpha=0.3>(a)",
    "f = LeakyRelu<alpha=0.2>(a)",
    "f = PRelu(a, slopes)",
    "f = Sigmoid(a)",
    "f = Tanh(a)",
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_activation_and_a_residual_join_the_product(function):
    (launch,) = launches(f"{IMAGE} {{ a = Conv(x, w, b) {function} h = Mul(f, half) y = Add(h, x) }}")
    assert launch.problem.epilogue.activation and launch.problem.epilogue.residual


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_activation_after_a_clip_is_one_pass(function):
    found = launches(f"{IMAGE} {{ r = Relu(x) a = Sub(r, one) {function} y = Mul(f, slopes) }}")
    assert [bool(each.problem.epilogue.activation) for each in found] == [False, True, False]


@pytest.mark.parametrize(
    "function", [*(each for each in FUNCTIONS if "PRelu" not in each), "f = Softplus(a)"]
)
def test_a_quantized_chain_is_an_exact_table(function):
    text = (
        f"{IMAGE} {{ {rounded('x')} a = Identity(xd) {function} {rounded('f', 't', 'u')} y = Identity(fd) }}"
    )
    assert launches(text, atol=1e-6)[0].problem.epilogue.table


QUANTIZED_CONV = f"{rounded('x')} v = DequantizeLinear(wq, fine, i0) a = Conv(xd, v) {rounded('a')}"


def test_squeeze_excite_in_int8_needs_no_conversion():
    found = launches(
        f"""{IMAGE} {{ {QUANTIZED_CONV} g = Sigmoid(ad) {rounded("g", "fine", "u0")} f = Mul(ad, gd)
        {rounded("f", "t", "u")} p = GlobalAveragePool(fd) {rounded("p", "fine", "u")} c = Conv(pd, v)
        {rounded("c")} h = HardSigmoid(cd) {rounded("h", "fine", "u0")} e = Mul(hd, fd)
        r = QuantizeLinear(e, t, u) y = DequantizeLinear(r, t, u) }}""",
        atol=1e-6,
    )
    assert [(each.problem.kind, each.problem.epilogue.table) for each in found[1:-1]] == [
        ("conv", True),
        ("pool", False),
        ("conv", True),
        ("elementwise", False),
    ]


def test_an_activation_before_a_quantizer_is_rescaled():
    text = f"""{IMAGE} {{ a = Conv(x, w, b) f = HardSwish(a)
        r = QuantizeLinear(f, t, u) y = DequantizeLinear(r, t, u) }}"""
    assert len(launches(text)) == 2


def test_qoperators_keep_their_names():
    found = launches(f"""{IMAGE} {{ q = QuantizeLinear(x, s, z)
        a = QLinearConv(q, s, z, wq, fine, i0, s, z, bq)
        g = {MS}.QLinearSigmoid(a, s, z, fine, u0) f = {MS}.QLinearMul(a, s, z, g, fine, u0, t, u)
        c = QLinearConv(f, t, u, wq, fine, i0, s, z) y = DequantizeLinear(c, s, z) }}""")
    assert [len(original_names(each.layers)) for each in found] == [1, 3, 1, 1]


@pytest.mark.parametrize(
    "node",
    [
        "c = QLinearMatMul(q, s, z, mq, fine, i0, t, z)",
        f"c = {MS}.QGemm<transB=1, alpha=0.5>(q, s, z, mq, fine, i0, bq, t, z)",
        f"c = {MS}.QLinearLeakyRelu<alpha=0.1>(q, s, z, t, z)",
        f"c = {MS}.QLinearConcat<axis=1>(t, z, q, s, z, q, fine, u)",
        f"c = {MS}.QLinearSoftmax<axis=-1, opset=13>(q, s, z, share, u0)",
    ],
)
def test_qoperators(node):
    share = "share = Constant<value=float {0.00390625}>()"
    text = f"""(float[6,8] x) => (float[] y) {{ {share}
        q = QuantizeLinear(x, s, z) {node} y = DequantizeLinear(c, t, z) }}"""
    launches(text, atol=0.022 if "Softmax" in node else 1e-6)


@pytest.mark.parametrize(
    "text",
    [
        f'{IMAGE} {{ y = {MS}.FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, w, b) }}',
        f'{IMAGE} {{ y = {MS}.FusedConv<activation="Relu">(x, w, b, x) }}',
        f'{ROWS} {{ y = {MS}.FusedGemm<activation="LeakyRelu", activation_alpha=0.1>(x, m, b) }}',
        "(float[1,6,8] x) => (float[] y) "
        "{ a = MatMul(x, m) c = Add(a, b) d = Mul(c, b) y = Add(d, positions) }",
        "(float[2,8,9] x) => (float[] y) { a = Conv<pads=[1,1], strides=[2]>(x, w1d, b) y = Gelu(a) }",
    ],
)
def test_one_launch(text):
    assert len(launches(text)) == 1


@pytest.mark.parametrize("weights", ["mq, zero", "mu, zero, z", "mu, zero, zeros"])
def test_a_dynamic_product_takes_its_bias_activation_and_residual(weights):
    (launch,) = launches(f"""(float[2,6,8] x) => (float[] y) {{ q, step, zero = DynamicQuantizeLinear(x)
        i = MatMulInteger(q, {weights}) c = Cast<to=1>(i) both = Mul(step, steps) d = Mul(c, both)
        e = Add(d, b) f = Gelu(e) y = Add(f, x) }}""")
    assert launch.problem.quantizes_input


def test_a_dynamic_convolution():
    (launch,) = launches(f"""{IMAGE} {{ q, step, zero = DynamicQuantizeLinear(x)
        i = ConvInteger<pads=[1,1,1,1]>(q, wu, zero, u128) c = Cast<to=1>(i) both = Mul(step, fine)
        d = Mul(c, both) y = Add(d, slopes) }}""")
    assert launch.problem.quantizes_input


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3, 4, 5), (2, 3, 5, 8)),
        ((2, 3, 4, 5), (3, 5, 8)),
        ((2, 1, 4, 5), (1, 3, 5, 8)),
        ((4, 5), (3, 5, 8)),
        ((5,), (3, 5, 8)),
        ((3, 8, 5), (5,)),
    ],
)
@pytest.mark.parametrize(("zero", "precision"), [(None, "fp32"), ("i0", "int8"), ("z", "fp32")])
def test_products_of_two_activations(left, right, zero, precision):
    product = f"{rounded('x', 's', zero)} {rounded('v', 't', zero)} a = MatMul(xd, vd)"
    body = product if zero else "a = MatMul(x, v)"
    found = launches(f"({tensor(left)} x, {tensor(right)} v) => (float[] y) {{ {body} y = Add(a, b) }}")
    assert [each.problem.precision for each in found if each.problem.macs] == [precision]


MOBILE = f"""{IMAGE} {{ a = Conv(x, w, b) f = HardSwish(a) p = GlobalAveragePool(f) c = Conv(p, w)
    g = Sigmoid(c) e = Mul(f, g) d = Conv(e, w) h = PRelu(d, slopes)
    i = Sigmoid(h) j = Mul(h, i) y = Conv(j, w) }}"""


@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8", "int4-int8", "ternary", "binary"])
def test_a_retyped_network_keeps_its_values_varied(precision):
    _, _, output = executed(retype(load(small(MOBILE)), precision))
    assert np.isfinite(output).all() and output.std(axis=(2, 3)).min() > 0.01


def test_a_backend_keeps_the_parts_of_an_activation_that_it_lacks():
    lacking = replace(NATIVE, fusions=tuple(set(NATIVE.fusions) - {"table", *ACTIVATIONS}))
    plan = make_plan(load(small(f"{IMAGE} {{ a = Conv(x, w) g = Sigmoid(a) y = Mul(a, g) }}")), lacking)
    assert [step.fallback for step in plan.steps] == [None] * 3


def test_a_retyped_transformer_keeps_its_norms_and_residual_sums_in_floats():
    text = """(float[1,6,8] x) => (float[] y) { n = LayerNormalization(x, b) a = MatMul(n, m) f = Gelu(a)
        c = MatMul(f, m) r = Add(c, x) y = LayerNormalization(r, b) }"""
    steps = make_plan(retype(load(small(text)), "int8"), NATIVE).steps
    assert [(step.kind, step.inputs[0].element, step.outputs[0].element) for step in steps] == [
        ("norm", "fp32", "int8"),
        ("gemm", "int8", "int8"),
        ("gemm", "int8", "fp32"),
        ("norm", "fp32", "fp32"),
    ]
