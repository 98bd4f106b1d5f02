"""Canonical graphs, evaluated in NumPy from their attributes alone, against ONNX Runtime on the model."""

import math
import pickle
from collections import Counter

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import as_strided
from onnxruntime import quantization

from onnx_text import graph, model, run, tensor
from tierbench.graph.retyping import retype
from tierbench.models.spec import load_model
from tierbench.plan.patterns import canonical, internal_tensors

F = np.float32


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, F)


def heads_in(array, heads):
    return as_strided(
        array.reshape(-1)[heads.offset :], heads.shape, [array.itemsize * s for s in heads.strides]
    )


def attention(form, shape, q, k, v, mask):
    q, k, v = (
        heads_in(np.ascontiguousarray(x), at) for x, at in ((q, form.query), (k, form.key), (v, form.value))
    )
    k, v = (x.repeat(form.heads // form.kv_heads, 1) for x in (k, v))
    scores = form.scale * q @ k.swapaxes(2, 3)
    if form.mask:
        scores = (
            scores + mask
            if form.mask == "add"
            else np.where(mask == (form.mask == "keep"), scores, form.fill)
        )
    distance = np.arange(k.shape[2]) - np.arange(q.shape[2])[:, None]
    if form.earliest is not None:
        scores = np.where(distance < form.earliest, -np.inf, scores)
    if form.latest is not None:
        scores = np.where(distance > form.latest, -np.inf, scores)
    shares, result = np.exp(scores - scores.max(-1, keepdims=True)), np.empty(shape, F)
    heads_in(result, form.output)[...] = shares / shares.sum(-1, keepdims=True) @ v
    return result


def rotary(form, shape, x, cosine, sine):
    part, half = x[..., : form.width], form.width // 2
    first, second = (
        (np.s_[..., ::2], np.s_[..., 1::2]) if form.interleaved else (np.s_[..., :half], np.s_[..., half:])
    )
    turned = np.empty_like(part)
    turned[first], turned[second] = -part[second], part[first]
    return np.concatenate([part * cosine + turned * sine, x[..., form.width :]], -1)


def rms_norm(form, shape, x, gain, shift):
    x = x / np.sqrt((x * x).mean(tuple(range(form.axis, x.ndim)), keepdims=True) + form.epsilon)
    return x * (1 if gain is None else gain) + (0 if shift is None else shift)


def gelu(form, shape, x):
    if form.by_tanh:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def matmul(form, shape, x, weights):
    if form.quantizes_input:
        step = (max(x.max(), 0) - min(x.min(), 0)) / 255
        zero = np.rint(-min(x.min(), 0) / step)
        x = (np.clip(np.rint(x / step) + zero, 0, 255) - zero) * step
    return x @ weights


MEANINGS = {
    "Attention": attention,
    "RotaryEmbedding": rotary,
    "RMSNormalization": rms_norm,
    "LayerNormalization": lambda f, s, x, *rest: rms_norm(
        f, s, x - x.mean(tuple(range(f.axis, x.ndim)), keepdims=True), *rest
    ),
    "Gelu": gelu,
    "MatMul": matmul,
    "Swish": lambda f, s, x: x / (1 + np.exp(-f.alpha * x)),
    "HardSwish": lambda f, s, x: x * np.clip(f.alpha * x + f.beta, 0, 1),
    "HardSigmoid": lambda f, s, x: np.clip(f.alpha * x + f.beta, 0, 1),
    "Transpose": lambda f, s, x: x.transpose(f.order),
    "Concat": lambda f, s, *parts: np.concatenate(parts, f.axis),
    "Gather": lambda f, s, x, indices: x.take(indices, f.axes[0]),
    "Slice": lambda f, s, x, *_: x[
        np.ix_(*(a + b * np.arange(n) for a, b, n in zip(f.starts, f.steps, s, strict=True)))
    ],
    "ReduceSum": lambda f, s, x, *_: x.sum(f.axes),
}
PLAIN = {"Add": np.add, "Mul": np.multiply, "Less": np.less, "Greater": np.greater, "Where": np.where}


def evaluate(source, feeds):
    weights, known = source.open_weights(0), dict(feeds)
    for layer in source.layers:
        operands = [v and (known[v.name] if v in layer.inputs else weights[v.name]) for v in layer.operands]
        (output,) = layer.outputs
        if layer.kind == "view":
            result = operands[0]
        elif layer.operator in PLAIN:
            result = PLAIN[layer.operator](*operands)
        else:
            result = MEANINGS[layer.operator](layer.attributes, output.shape, *operands)
        known[output.name] = result.reshape(output.shape).astype(output.dtype)
    return [known[value.name] for value in source.outputs]


@pytest.fixture
def check(tmp_path):
    """Returns the canonical layers, other than views, once their results have been compared."""

    def check(body, feeds, outputs="y", opset=17, **constants):
        inputs = ", ".join(
            f"{tensor(x.shape, x.dtype.name.replace('float32', 'float'))} {name}" for name, x in feeds.items()
        )
        results = ", ".join(f"float[] {name}" for name in outputs.split())
        arrays = {name: F(x) if isinstance(x, float) else x for name, x in constants.items()}
        proto = model(f"({inputs}) => ({results}) {{ {body} }}", opset=opset, **arrays)
        onnx.save(proto, tmp_path / "model.onnx")
        source = load_model(tmp_path / "model.onnx")
        result = pickle.loads(pickle.dumps(canonical(pickle.loads(pickle.dumps(source)))))
        assert not result.uncounted
        assert {name for layer in result.layers for name in layer.originals} == {
            x.name for x in source.layers
        }
        for found, wanted in zip(evaluate(result, feeds), run(proto, **feeds), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
        return [layer for layer in result.layers if layer.kind != "view"]

    return check


def names(layers):
    return " ".join(layer.operator for layer in layers)


NUMBERS = {
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "zero": 0.0,
    "half": 0.5,
    "eps": 0.1,
    "root": 2**0.5,
}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / math.pi) ** 0.5, "g": normal(8), "b": -normal(8)}
RMS = "p = Pow(x, two) m = ReduceMean<axes=[-1]>(p) e = Add(m, eps) r = Sqrt(e) "
CENTRED = "u = ReduceMean<axes=[-1]>(x) d = Sub(x, u) " + RMS.replace("(x", "(d")
ERF = "a = Div(x, root) e = Erf(a) s = Add(e, one) "


@pytest.mark.parametrize(
    ("body", "operators"),
    [
        (CENTRED + "n = Div(d, r) s = Mul(n, g) y = Add(s, b)", "LayerNormalization"),
        (CENTRED + "n = Div(d, r) y = Mul(g, n)", "LayerNormalization"),
        (RMS + "i = Reciprocal(r) n = Mul(x, i) c = Cast<to=1>(n) y = Mul(g, c)", "RMSNormalization"),
        (RMS.replace("[-1]", "[1, 2]") + "n = Div(x, r) y = Mul(n, g)", "RMSNormalization Mul"),
        (ERF + "t = Mul(x, s) y = Mul(t, half)", "Gelu"),
        ("h = Mul(half, x) " + ERF + "y = Mul(s, h)", "Gelu"),
        (
            "p = Pow(x, three) c = Mul(p, cubic) a = Add(x, c) z = Mul(a, slope) t = Tanh(z) s "
            "= Add(t, one) h = Mul(s, half) y = Mul(x, h)",
            "Gelu",
        ),
        ("a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)", "HardSwish"),
        ("a = Add(x, three) c = Clip(a, zero, six) y = Div(c, six)", "HardSigmoid"),
        ("h = HardSigmoid(x) y = Mul(h, x)", "HardSwish"),
        ("y = com.microsoft.QuickGelu(x)", "Swish"),
        ("y = com.microsoft.FastGelu(x, b)", "Add Gelu"),
        ("y = SimplifiedLayerNormalization<epsilon=0.1>(x, g)", "RMSNormalization"),
        (
            "n, m, i, s = com.microsoft.SkipLayerNormalization(x, x, g, b, g) y = Mul(n, s)",
            "Add Add LayerNormalization Mul",
        ),
        ("y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, x)", "Transpose MatMul Mul"),
    ],
)
def test_functions(check, body, operators):
    assert names(check(body, {"x": normal(2, 3, 8)}, **NUMBERS)) == operators


@pytest.mark.parametrize(
    "body",
    [
        RMS.replace("two", "three") + "y = Div(x, r)",
        RMS.replace("[-1]", "[1]") + "y = Div(x, r)",
        RMS + "y = Div(r, x)",
        "p = Pow(x, two) m = ReduceMean<axes=[-1]>(p) r = Sqrt(m) e = Add(r, eps) y = Div(x, e)",
        ERF.replace("root", "two") + "t = Mul(x, s) y = Mul(t, half)",
        ERF + "t = Mul(x, s) y = Mul(t, eps)",
        "a = Add(x, three) c = Clip(a, one, six) m = Mul(x, c) y = Div(m, six)",
        "t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) p = Softmax<axis=1>(s) y = MatMul(p, x)",
    ],
)
def test_a_near_miss_stays_as_it_is(body):
    constants = {name: F(value) for name, value in NUMBERS.items()}
    source = graph(f"(float[2,3,8] x) => (float[] y) {{ {body} }}", opset=17, **constants)
    assert canonical(source).layers == source.layers


GROUPED = """
    q4 = Reshape(q, split) qt = Transpose<perm=[0,2,1,3]>(q4) qs = Mul(qt, half)
    k4 = Reshape(k, split) kt = Transpose<perm=[0,2,1,3]>(k4) k5 = Unsqueeze(kt, third) ke = Expand(k5, wide)
    kr = Reshape(ke, folded) kx = Transpose<perm=[0,2,1]>(kr) ky = Reshape(kx, turned)
    v4 = Reshape(v, split) vt = Transpose<perm=[0,2,1,3]>(v4) v5 = Unsqueeze(vt, third) ve = Expand(v5, wide)
    vr = Reshape(ve, whole) s = MatMul(qs, ky) d = Div(s, three) MASK p = Softmax(m)
    nan = IsNaN(p) safe = Where(nan, zero, p) c = MatMul(safe, vr) ct = Transpose<perm=[0,2,1,3]>(c)
    y = Reshape(ct, merged)"""
SHAPES = {"split": [2, 9, -1, 8], "third": [2], "wide": [2, 2, 2, 9, 8], "folded": [8, 9, 8]}
SHAPES |= {"turned": [2, 4, 8, 9], "whole": [2, 4, 9, 8], "merged": [2, 9, 32]}
QKV = {"q": normal(2, 9, 32), "k": normal(2, 9, 16), "v": normal(2, 9, 16)[:, ::-1].copy()}
CAUSAL = np.tri(9, dtype=bool)


@pytest.mark.parametrize(
    ("step", "mask", "described"),
    [
        ("m = Add(d, mask)", np.zeros((1, 1, 9, 9), F), (None, None, None)),
        ("m = Add(mask, d)", np.where(CAUSAL, F(0), F(-np.inf)), (None, None, 0)),
        ("m = Where(mask, d, low)", CAUSAL & ~np.tri(9, k=-3, dtype=bool), (None, -2, 0)),
        ("m = Where(mask, low, d)", normal(2, 1, 1, 9) > 0.5, ("drop", None, None)),
        ("m = Add(d, mask)", np.where(CAUSAL, F(0), F(-3)), ("add", None, None)),
    ],
)
def test_grouped_attention_is_one_layer(check, step, mask, described):
    (layer,) = check(GROUPED.replace("MASK", step), QKV, mask=mask, low=-1e9, **SHAPES, **NUMBERS)
    form = layer.attributes
    assert [value.name for value in layer.inputs] == ["q", "k", "v"]
    assert (form.heads, form.kv_heads) == (4, 2)
    assert (form.mask, form.earliest, form.latest) == described


def test_the_bound_sees_through_the_guard_against_nans():
    inputs = "float[2,9,32] q, float[2,9,16] k, float[2,9,16] v"
    body = GROUPED.replace("MASK", "m = Identity(d)")
    source = graph(f"({inputs}) => (float[] y) {{ {body} }}", **SHAPES, half=F(0.5), three=F(3), zero=F(0))
    assert {"s", "p", "nan", "safe"} <= internal_tensors(source)
    first = canonical(retype(source, "int8")).layers[0]
    assert (first.operator, first.precision) == ("Attention", "int8")


PAST = {"pk": normal(2, 2, 3, 8), "pv": -normal(2, 2, 3, 8)}
TABLES = {"cos": np.cos(normal(16, 4)), "sin": np.sin(normal(16, 4))}
LENGTHS = np.array([9, 4], np.int32)


@pytest.mark.parametrize(
    ("body", "feeds", "outputs", "constants"),
    [
        (
            'y, a, b = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, v, "", pk, pv)',
            QKV | PAST,
            "y a b",
            {},
        ),
        (
            "y = com.microsoft.Attention<num_heads=2>(k, w, b, n)",
            {"k": QKV["k"], "n": LENGTHS},
            "y",
            {"w": normal(16, 48) / 4, "b": normal(48)},
        ),
        (
            "y, a = com.microsoft.Attention<num_heads=2, unidirectional=1>(k, w, b, , p)",
            {"k": QKV["k"], "p": normal(2, 2, 2, 3, 8)},
            "y a",
            {"w": normal(16, 48) / 4, "b": normal(48)},
        ),
        (
            "c, s, z = DynamicQuantizeLinear(k) y = com.microsoft.QAttention<num_heads=2>(c, "
            "w, b, s, ws, n, z, wz)",
            {"k": QKV["k"], "n": LENGTHS},
            "y",
            {"w": (normal(16, 48) * 15).astype(np.int8), "b": normal(48), "ws": 0.02, "wz": np.int8(0)},
        ),
        (
            "y = com.microsoft.MultiHeadAttention<num_heads=2>(k, v, k, b, n)",
            {"k": QKV["k"], "v": QKV["v"], "n": (normal(2, 9) < 1).astype(np.int32)},
            "y",
            {"b": normal(48)},
        ),
        (
            "y, a, b = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, "
            "local_window_size=4, do_rotary=1>(q, k, v, pk, pv, n, total, cos, sin)",
            {
                "q": normal(1, 9, 32),
                "k": normal(1, 9, 16),
                "v": -normal(1, 9, 16),
                "pk": normal(1, 1, 3, 16),
                "pv": normal(1, 1, 3, 16),
            },
            "y a b",
            {
                "n": np.int32([11]),
                "total": np.int32(12),
                "cos": np.cos(normal(16, 8)),
                "sin": np.sin(normal(16, 8)),
            },
        ),
    ],
)
def test_attention_operators(check, body, feeds, outputs, constants):
    layers = check(body.replace(", ,", ', "",'), feeds, outputs, opset=23, **constants)
    assert Counter(layer.operator for layer in layers)["Attention"] == 1


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 5, 8), (2, 5, 36)])
@pytest.mark.parametrize(
    "call", ["RotaryEmbedding<FORM>(x, cos, sin, at)", "com.microsoft.RotaryEmbedding<FORM>(x, at, cos, sin)"]
)
def test_rotary_operators(check, interleaved, shape, call):
    body = "y = " + call.replace("FORM", f"interleaved={interleaved}, num_heads=3, rotary_embedding_dim=8")
    layers = check(body, {"x": normal(*shape)}, opset=23, at=np.arange(10).reshape(2, 5), **TABLES)
    assert names(layers) == "RotaryEmbedding"


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz)",
        "c, s, z = DynamicQuantizeLinear(x) y = com.microsoft.MatMulIntegerToFloat(c, w, s, ws, z, wz)",
        "c, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(c, w, z, wz) f = Cast<to=1>(i) t "
        "= Mul(s, ws) y = Mul(f, t)",
    ],
)
def test_dynamic_int8_is_one_product(check, body):
    weights = {"w": (normal(8, 4) * 15).astype(np.int8), "ws": np.abs(normal(4)), "wz": np.zeros(4, np.int8)}
    (layer,) = check(body, {"x": normal(3, 8)}, **weights)
    assert (layer.operator, layer.precision, layer.attributes.quantizes_input) == ("MatMul", "int8", True)


def quantized(path, proto, feeds, form):
    class Samples(quantization.CalibrationDataReader):
        left = iter([feeds])

        def get_next(self):
            return next(self.left, None)

    onnx.save(proto, path)
    quantization.quantize_static(path, path, Samples(), quant_format=form, per_channel=True)
    return canonical(load_model(path))


def test_qoperators_give_the_layers_of_qdq(tmp_path):
    body = """c = Conv(x, w, b) s = Sigmoid(c) m = Mul(c, s) a = Add(m, c) p = GlobalAveragePool(a)
        y = Conv(p, v)"""
    proto = model(
        f"(float[1,4,6,6] x) => (float[1,2,1,1] y) {{ {body} }}",
        w=normal(8, 4, 3, 3),
        b=normal(8),
        v=normal(2, 8, 1, 1),
    )
    forms = quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator
    graphs = [quantized(tmp_path / f"{form}.onnx", proto, {"x": normal(1, 4, 6, 6)}, form) for form in forms]
    first, second = ([(x.operator, x.work, x.effect, x.attributes) for x in each.layers] for each in graphs)
    assert first == second
    for index in (1, 2):
        arrays = [
            each.open_weights(0)[next(x for x in each.layers if x.macs).operands[index].name]
            for each in graphs
        ]
        np.testing.assert_allclose(*arrays, rtol=1e-6)


def test_quantized_attention_keeps_its_parameters(tmp_path):
    body = """a = Transpose<perm=[0,2,1,3]>(q) b = Transpose<perm=[0,2,3,1]>(k) s = MatMul(a, b)
        d = Mul(s, half)
        p = Softmax(d) c = MatMul(p, a) t = Transpose<perm=[0,2,1,3]>(c) y = Mul(t, t)"""
    proto = model(f"(float[1,5,2,8] q, float[1,5,2,8] k) => (float[1,5,2,8] y) {{ {body} }}", half=F(0.5))
    feeds = {"q": normal(1, 5, 2, 8), "k": 2 * normal(1, 5, 2, 8)}
    layers = quantized(tmp_path / "model.onnx", proto, feeds, quantization.QuantFormat.QDQ).layers
    (form,) = (layer.attributes for layer in layers if layer.operator == "Attention")
    assert form.key.qparams.scale == pytest.approx(2 * form.query.qparams.scale)
    assert form.products and form.scale == pytest.approx(0.5, rel=0.01)
    assert form.probabilities and form.output.qparams and form.output.strides == (0, 8, 16, 1)


def test_attributes_for_kernels():
    body = """s = Slice(x, start, end, axis, step) a, b = Split<axis=1>(s, sizes) r = Resize(b, "", scales)
        y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(r, w)"""
    constants = {"start": [-2], "end": [0], "axis": [3], "step": [-2], "sizes": [1, 3], "w": (3, 1, 3, 3)}
    source = graph(f"(float[1,4,5,8] x) => (float[] y) {{ {body} }}", scales=F([1, 1, 1.5, 2]), **constants)
    sliced, split, resize, window = (layer.attributes for layer in source.layers)
    assert (sliced.starts, sliced.steps) == ((0, 0, 0, 6), (1, 1, 1, -2))
    assert (split.sizes, split.parts, resize.scales) == ((1, 3), ("a", "b"), (1, 1, 1.5, 2))
    assert (window.pads, window.output_padding) == ((0, 0, 1, 1), (0, 0))
