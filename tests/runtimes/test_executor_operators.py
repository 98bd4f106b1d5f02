"""The operators of transformers and detectors on our own kernels, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from onnx_text import run
from small_models import backend, normal, saved
from tierbench.graph.retyping import retype
from tierbench.runtimes.executor.session import Executor
from tierbench_kernels.precision import NETWORK_PRECISIONS

F = np.float32
INTEGERS = {
    **{
        "i0": [0],
        "i1": [1],
        "i2": [2],
        "i3": [3],
        "back": [-2],
        "far": [-99],
        "last": -1,
        "picks": [[2, -1]],
    },
    **{"pixels": [2, 3], "sizes": [1, 3], "wide": [2, 1, 4, 5, 6], "repeats": [1, 2, 1, 3], "nought": 0},
    **{"sides": [0, 1, 2, 0, 0, 0, 1, 3], "to": [1, 4, 7, 11], "huge": 2**24 + 1},
    **{"split": [2, 9, -1, 8], "merged": [2, 9, 32], "lifted": [2, 1, 1, 9], "square": [2, 1, 9, 9]},
    **{"fused": [2, 9, 4, 24]},
}
CONSTANTS = {name: np.int64(value) for name, value in INTEGERS.items()} | {
    **{
        "w": (4, 4, 3, 3),
        "up": (4, 3, 3, 2),
        "six": (6,),
        "row": (6,),
        "token": (1, 4, 1, 6),
        "plane": (5, 6),
    },
    **{"half": 0.5, "low": -1e4, "zero": 0, "one": 1, "step": 0.05, "point": np.uint8(120)},
    **{"twice": F([1, 1, 2, 1.5]), "table": (20, 32), "gain": (32,), "shift": (32,)},
    **{f"w{name}": normal(32, 32, seed=seed) / 6 for seed, name in enumerate("qkvo")},
    **{"wide3": normal(32, 96) / 6, "cos": np.cos(normal(16, 4)), "sin": np.sin(normal(16, 4))},
    **{"band": np.tri(9, k=1, dtype=bool) & ~np.tri(9, k=-3, dtype=bool), "bias": (4, 9, 9)},
    **{"later": ~np.tri(9, k=-2, dtype=bool), "at": np.arange(18).reshape(2, 9) % 16},
}
IMAGE = {"x": normal(1, 4, 5, 6)}
TEXT = {"ids": np.arange(18).reshape(2, 9) * 7 % 20, "seen": np.int64([[1] * 6 + [0] * 3, [0] * 9])}


def check(spec, feeds, name="native", tolerance=1e-4, delegates=False):
    session = Executor(backend(name), spec.graph())
    (found,) = session.run([feeds[value.name] for value in session.plan.graph.inputs])
    (wanted,) = run(onnx.load(spec.model), **feeds)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(1.0 * found, wanted, atol=tolerance * np.abs(1.0 * wanted).max())
    assert session.check_steps() is None
    assert [step.fallback for step in session.facts.steps if step.is_delegated] == [] or delegates
    return session


def image_model(folder, body):
    result = "bool" if body.endswith("Less(a, x)") else "float"
    text = f"(float[1,4,5,6] x) => ({result}[] y) {{ a = Conv<pads=[1,1,1,1]>(x, w) {body} }}"
    return saved(folder, text, **CONSTANTS)


def quantize(spec, feeds, **options):
    class Samples(quantization.CalibrationDataReader):
        left = iter([feeds])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(spec.model, spec.model, Samples(), **options)
    return spec


MOVES = [
    "y = Slice(a, back, far, i3, back)",
    "p, q = Split<axis=1>(a, sizes) y = Concat<axis=1>(q, p)",
    "y = Gather<axis=1>(a, last)",
    "y = Gather<axis=2>(a, picks)",
    "y = Expand(a, wide)",
    "y = Tile(a, repeats)",
    "y = Pad(a, sides)",
    'y = Pad<mode="reflect">(a, sides)',
    'y = Resize(a, "", twice)',
    'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(a, "", "", to)',
    "y = Concat<axis=2>(token, a)",
    "y = ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,0], group=2>(a, up, six)",
]


@pytest.mark.parametrize("name", ["native", "private"])
@pytest.mark.parametrize(
    "body",
    [
        *MOVES,
        "y = Pad(a, sides, half)",
        'y = Resize<mode="cubic">(a, "", twice)',
        "y = ReduceSum<keepdims=0>(a, i2)",
        "y = ReduceMax(a, sizes)",
        "y = ReduceMean(a)",
        "y = LogSoftmax<axis=1>(a)",
        "y = LayerNormalization<axis=2>(a, plane, row)",
        "n = LayerNormalization(a, row) q = QuantizeLinear(n, step, point) "
        "y = DequantizeLinear(q, step, point)",
        "g = Greater(a, half) l = LessOrEqual(x, row) n = Not(l) b = And(g, n) y = Where(b, a, row)",
        "b = Abs(a) s = Sqrt(b) y = Pow(s, half)",
        "y = Less(a, x)",
    ],
)
def test_image_operators(tmp_path, name, body):
    check(image_model(tmp_path, body), IMAGE, name)


@pytest.mark.parametrize("body", MOVES)
def test_quantized_image_operators(tmp_path, body):
    check(quantize(image_model(tmp_path, body), IMAGE), IMAGE, tolerance=0.02)


def test_a_split_keeps_channels_last_and_reads_only_its_part(tmp_path):
    session = check(image_model(tmp_path, "p, q = Split<axis=1>(a, sizes) y = GlobalMaxPool(q)"), IMAGE)
    assert [step.kind for step in session.facts.steps] == ["conv", "movement", "pool"]
    assert session.facts.steps[1].read_bytes == 3 * 5 * 6 * 4


def test_integers_that_floats_cannot_tell_apart_are_delegated(tmp_path):
    spec = saved(tmp_path, "(int64[2] x) => (bool[] y) { y = Equal(x, huge) }", huge=CONSTANTS["huge"])
    check(spec, {"x": np.int64([2**24, 2**24 + 1])}, delegates=True)


PROJECTIONS = """b = MatMul(x, wq) q = Add(b, shift) k = MatMul(x, wk) v = MatMul(x, wv)
    q4 = Reshape(q, split) k4 = Reshape(k, split) v4 = Reshape(v, split)"""
BY_HEAD = "f = MatMul(x, wide3) g = Reshape(f, fused) q4, k4, v4 = Split<axis=3, num_outputs=3>(g)"
UNMASKED = "m = Identity(d)"
PADDING = """l = Reshape(seen, lifted) h = Expand(l, square) r = Cast<to=1>(h) u = Sub(one, r)
    z = Mul(u, low) m = Add(d, z)"""


def transformer(folder, mask=PADDING, projections=PROJECTIONS):
    text = f"""(int64[2,9] ids, int64[2,9] seen) => (float[2,9,32] y) {{
        e = Gather(table, ids) x = LayerNormalization(e, gain, shift) {projections}
        qt = Transpose<perm=[0,2,1,3]>(q4) kt = Transpose<perm=[0,2,3,1]>(k4)
        vt = Transpose<perm=[0,2,1,3]>(v4)
        s = MatMul(qt, kt) d = Mul(s, half) {mask} p = Softmax(m) c = MatMul(p, vt)
        ct = Transpose<perm=[0,2,1,3]>(c) cr = Reshape(ct, merged) o = MatMul(cr, wo) t = Add(o, x)
        y = LayerNormalization(t, gain) }}"""
    return saved(folder, text, **CONSTANTS)


def attentions(session):
    return [each.problem for each in session.plan.program.launches if each.kind == "attention"]


@pytest.mark.parametrize("name", ["native", "private"])
@pytest.mark.parametrize(
    "mask",
    [
        PADDING,
        "m = Add(d, bias)",
        "m = Where(band, d, low)",
        "m = Where(later, d, low)",
        "l = Reshape(seen, lifted) h = Cast<to=9>(l) m = Where(h, d, low)",
        "l = Reshape(seen, lifted) h = Equal(l, nought) m = Where(h, low, d)",
    ],
)
def test_masks(tmp_path, name, mask):
    (problem,) = attentions(check(transformer(tmp_path, mask), TEXT, name, tolerance=1e-3))
    assert problem.packed == (name == "native")


def test_heads_that_no_layout_describes_are_copied(tmp_path):
    assert attentions(check(transformer(tmp_path, UNMASKED, BY_HEAD), TEXT))


def test_grouped_causal_attention_with_rotary_embeddings(tmp_path):
    text = """(float[2,9,32] q, float[2,9,16] k) => (float[] y) { n = RMSNormalization(q, gain)
        r = RotaryEmbedding<num_heads=4>(n, cos, sin, at) s = RotaryEmbedding<num_heads=2>(k, cos, sin, at)
        y = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(r, s, k) }"""
    session = check(
        saved(tmp_path, text, opset=23, **CONSTANTS), {"q": normal(2, 9, 32), "k": normal(2, 9, 16)}
    )
    assert len(session.facts.steps) == 4


@pytest.mark.parametrize("form", list(quantization.QuantFormat))
@pytest.mark.parametrize("mask", [UNMASKED, "m = Add(d, bias)"])
def test_static_int8(tmp_path, form, mask):
    spec = quantize(transformer(tmp_path, mask), TEXT, quant_format=form)
    found = attentions(check(spec, TEXT, tolerance=0.02))
    assert [each.precision for each in found] == ["int8"] * (mask == UNMASKED)


def test_dynamic_int8_quantizes_its_input_once(tmp_path):
    spec = transformer(tmp_path)
    quantization.quantize_dynamic(spec.model, spec.model, weight_type=quantization.QuantType.QUInt8)
    (problem,) = attentions(check(spec, TEXT, tolerance=0.01))
    assert (problem.precision, problem.packed) == ("fp32", True)


@pytest.mark.parametrize("precision", NETWORK_PRECISIONS)
def test_a_retyped_transformer_keeps_its_values_varied(tmp_path, precision):
    session = Executor(backend("native"), retype(transformer(tmp_path).graph(), precision))
    (output,) = session.run(list(TEXT.values()))
    assert session.check_steps() is None
    assert not any(step.fallback for step in session.facts.steps)
    assert 0.3 < output.astype(F).std() < 3


def test_a_fused_operator_with_a_part_that_no_kernel_runs_is_delegated_whole(tmp_path):
    text = """(float[2,32] x, float[32] g) => (float[2,32] y) {
        a = MatMul(x, wq) y = SimplifiedLayerNormalization(a, g) }"""
    feeds = {"x": normal(2, 32), "g": normal(32)}
    session = check(saved(tmp_path, text, **CONSTANTS), feeds, delegates=True)
    assert [step.layers for step in session.facts.steps if step.is_delegated] == [("y",)]


@pytest.mark.parametrize("quantized", [False, True])
def test_onnx_runtimes_fused_embeddings_and_attention(tmp_path, quantized):
    text = """(int32[2,9] ids, int32[2,9] seen) => (float[2,9,32] y) {
        e, n = com.microsoft.EmbedLayerNormalization(ids, seen, table, wq, wk, gain, shift, seen)
        y = com.microsoft.Attention<num_heads=4>(e, wide3, offsets, n) }"""
    spec = saved(tmp_path, text, offsets=(96,), **CONSTANTS)
    if quantized:
        quantization.quantize_dynamic(spec.model, spec.model, extra_options={"DefaultTensorType": 1})
    feeds = {"ids": np.int32(TEXT["ids"]), "seen": np.int32(np.arange(9) < [[6], [9]])}
    check(spec, feeds, tolerance=0.01 if quantized else 1e-4)


def test_attention_that_reads_another_directly(tmp_path):
    attend = "Attention<q_num_heads=4, kv_num_heads=4>"
    text = f"(float[2,9,32] x) => (float[] y) {{ a = {attend}(x, x, x) y = {attend}(a, x, x) }}"
    check(saved(tmp_path, text, opset=23), {"x": normal(2, 9, 32)})


@pytest.mark.parametrize("rounded", ["s", "p"])
def test_attention_keeps_a_dequantizer_that_rescales(tmp_path, rounded):
    def requantized(name):
        scale = "half" if name == rounded else "step"
        codes = f"{name}q = QuantizeLinear({name}, step, point)"
        return f"{codes} {name}d = DequantizeLinear({name}q, {scale}, point)"

    text = f"""(float[2,9,8] q, float[2,8,9] k, float[2,9,8] v) => (float[] y) {{
        {" ".join(map(requantized, "qkv"))} s = MatMul(qd, kd) {requantized("s")}
        p = Softmax(sd) {requantized("p")} y = MatMul(pd, vd) }}"""
    feeds = {"q": normal(2, 9, 8) / 4, "k": normal(2, 8, 9), "v": normal(2, 9, 8, seed=1)}
    check(saved(tmp_path, text, **CONSTANTS), feeds, tolerance=0.1)  # a tie may round either way


@pytest.mark.parametrize("scales", [(0.6, 0.6), (1.5, 1.5), (0.6, 1.5)])
def test_an_old_resize_rounds_up_where_it_shrinks(tmp_path, scales):
    text = "(float[1,4,5,6] x) => (float[] y) { y = Resize(x, scales) }"
    check(saved(tmp_path, text, opset=10, scales=F([1, 1, *scales])), IMAGE, delegates=scales == (0.6, 1.5))


def test_a_norm_of_which_only_the_mean_is_read(tmp_path):
    check(image_model(tmp_path, "n, y = LayerNormalization(a, row, six)"), IMAGE, delegates=True)


def test_dynamic_int8_products_of_two_activations(tmp_path):
    spec = transformer(tmp_path, UNMASKED)
    quantization.quantize_dynamic(spec.model, spec.model, extra_options={"MatMulConstBOnly": False})
    check(spec, TEXT, tolerance=0.02, delegates=True)


def test_a_fused_product_in_delegated_attention(tmp_path):
    text = """(float[2,9,8] q, float[2,9,8] k) => (float[] y) {
        s = com.microsoft.FusedMatMul<alpha=-0.5, transB=1>(q, k) p = Softmax(s) y = MatMul(p, k) }"""
    check(saved(tmp_path, text), {"q": normal(2, 9, 8), "k": normal(2, 9, 8, seed=1)}, delegates=True)
