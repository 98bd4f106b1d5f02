"""Language models as they are exported. Every shape and type is held to what ONNX Runtime really gives."""

import numpy as np
import onnx
import pytest

from onnx_text import load, model, run
from saved_specs import library_model
from support import OLD_ONNXRUNTIME
from tierbench.errors import InputError
from tierbench.models.feeds import feeds, generated_inputs
from tierbench.models.spec import ModelSpec
from tierbench.roofline.bound import Ceilings, Level
from tierbench.roofline.profile import ProfiledDevice
from tierbench.runtimes import Model
from tierbench.runtimes.onnxruntime import OnnxRuntime
from tierbench.runtimes.reference import Reference, mismatch
from tierbench_kernels.backend import Options


def saved(proto, folder, **dims):
    onnx.save(proto, folder / "model.onnx")
    return ModelSpec(str(folder / "model.onnx"), dims=tuple(dims.items()))


def inputs_of(spec):
    return dict(zip((feed.name for feed in feeds(spec)), generated_inputs(spec), strict=True))


def checked(proto, folder, **dims):
    spec = saved(proto, folder, **dims)
    graph = spec.graph()
    assert graph.uncounted == ()
    results = run(proto, **inputs_of(spec))
    assert [(out.shape, out.bits) for out in graph.outputs] == [(r.shape, 8 * r.itemsize) for r in results]
    return graph


def checked_in_bits(bits, proto, folder):
    """The old runtime has no 2-bit kernels to check against."""
    return saved(proto, folder).graph() if OLD_ONNXRUNTIME and bits == 2 else checked(proto, folder)


def nbits(bits=4, level=0, dtype=np.float32, depth=64):
    name = "float" if dtype == np.float32 else "float16"
    text = f"""({name}[2,3,64] x) => ({name}[] y) {{
        y = com.microsoft.MatMulNBits<K={depth}, N=8, bits={bits}, block_size=16, accuracy_level={level}>
            (x, w, scales, zeros, "", bias) }}"""
    packed, zeros = np.ones((8, 4, 2 * bits), np.uint8), np.ones((8, bits // 2), np.uint8)
    return model(text, w=packed, scales=np.ones((8, 4), dtype), zeros=zeros, bias=np.ones(8, dtype))


@pytest.mark.parametrize(
    ("bits", "level", "dtype", "precision"),
    [
        (2, 0, np.float32, "fp32"),
        (2, 4, np.float32, "int4-int8"),
        (4, 0, np.float16, "fp16"),
        (4, 4, np.float32, "int4-int8"),
        (8, 4, np.float32, "int8"),
    ],
)
def test_matmul_nbits_reads_the_bytes_that_the_file_stores(bits, level, dtype, precision, tmp_path):
    proto = nbits(bits, level, dtype)
    (layer,) = checked_in_bits(bits, proto, tmp_path).layers
    assert (layer.macs, layer.weights, layer.precision) == (6 * 64 * 8, 64 * 8, precision)
    assert layer.weight_bytes == sum(len(tensor.raw_data) for tensor in proto.graph.initializer)


def test_a_librarys_int8_roof_bounds_4_bit_products():
    def predicted(precision):
        ceilings = Ceilings({precision: 1e6}, (Level("DRAM", 1e12, None),))
        return ProfiledDevice("cpu", "onnxruntime", 1, ceilings, "measured").predict(load(nbits(level=4)))

    assert predicted("int8").bound_seconds == pytest.approx(2 * 6 * 64 * 8 / 1e6)
    assert "--precision int8`" in predicted("fp32").reason


def test_packed_weights_that_contradict_their_attributes_are_uncounted():
    assert "128x8 weights of 4 bits" in load(nbits(depth=128)).uncounted[0].reason


def test_a_library_does_not_run_packed_weights_under_another_precisions_name(tmp_path):
    with pytest.raises(NotImplementedError, match="MatMulNBits"):
        library_model(ModelSpec(saved(nbits(), tmp_path).model, retyped="fp32"))


def test_a_twin_from_the_quantizer_has_the_same_macs_in_fewer_bytes(tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    text = "(int64[1,3] ids) => (float[] y) { e = Gather(table, ids) y = MatMul(e, w) }"
    proto = model(text, opset=21, table=(50, 64), w=(64, 128))
    proto.ir_version = 10
    original = load(proto)
    quantizer = MatMulNBitsQuantizer(proto, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    twin = checked(quantizer.model.model, tmp_path)
    lookup, product = twin.layers
    assert (lookup.operator, product.operator) == ("GatherBlockQuantized", "MatMulNBits")
    assert (twin.macs, twin.weights) == (original.macs, original.weights)
    per_block = 32 / 2 + 4 + 1 / 2  # its weights, scale and zero point
    assert (lookup.weight_bytes, product.weight_bytes) == (3 * 2 * per_block, 128 * 2 * per_block)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_table_packed_in_bytes(bits, tmp_path):
    text = f"""(int64[1,3] ids) => (float[] y) {{
        y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>(table, ids, scales) }}"""
    proto = model(text, table=np.ones((10, 4 * bits), np.uint8), scales=(10, 2))
    assert checked_in_bits(bits, proto, tmp_path).layers[0].weight_bytes == 3 * (4 * bits + 2 * 4)


PAST = "float[batch,2,past_sequence_length,16] pk, float[batch,2,past_sequence_length,16] pv"
PRESENT = "(float[] y, float[] nk, float[] nv)"


def grouped(packed=False, window=-1):
    widths = {"q": 128} if packed else {"q": 64, "k": 32, "v": 32}
    new = ", ".join(f"float[batch,sequence_length,{width}] {name}" for name, width in widths.items())
    operands = 'q, "", ""' if packed else "q, k, v"
    return model(f"""({new}, {PAST}, int32[batch] seqlens_k, int32 total) => {PRESENT} {{
        y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, local_window_size={window}>
            ({operands}, pk, pv, seqlens_k, total) }}""")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("batch", "new", "past"), [(2, 5, 0), (2, 1, 7), (1, 3, 4), (1, 1, 0)])
def test_grouped_attention_reads_shared_heads_once(packed, batch, new, past, tmp_path):
    dims = {"batch": batch, "sequence_length": new, "past_sequence_length": past}
    (layer,) = checked(grouped(packed), tmp_path, **dims).layers
    assert layer.macs == 2 * batch * 4 * new * (past + new) * 16
    floats = batch * (new * (128 + 64) + 2 * 32 * (past + past + new))
    assert layer.activation_bytes == 4 * (floats + batch + 1)


def test_an_open_head_size_follows_from_the_attentions_result(tmp_path):
    proto = grouped(packed=True)
    for past in proto.graph.input[1:3]:
        past.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ("batch", None, 64)))
    assert checked(proto, tmp_path, sequence_length=1, past_sequence_length=3).outputs[1].shape == (
        1,
        2,
        4,
        16,
    )


def test_a_local_window_counts_the_keys_that_reach_the_output(tmp_path):
    proto = grouped(window=4)
    spec = saved(proto, tmp_path, sequence_length=2, past_sequence_length=9)
    inputs = inputs_of(spec)
    assert (inputs["seqlens_k"].tolist(), inputs["total"].tolist()) == ([10], 11)
    before, keys = run(proto, **inputs)[0], 2
    for position in range(9):
        values = inputs["pv"].copy()
        values[:, :, position] += 1
        keys += not np.array_equal(run(proto, **inputs | {"pv": values})[0], before)
    assert keys < 11
    keys -= OLD_ONNXRUNTIME  # whose window leaves out the query's own key, and so is one wider
    assert spec.graph().macs == 2 * 4 * 2 * keys * 16


def block():
    """A decoder's block in the operators of ONNX Runtime GenAI's builder."""
    text = f"""(int64[batch,sequence_length] ids, int64[batch,total_sequence_length] attention_mask,
                {PAST}) => {PRESENT} {{
        count = ReduceSum(attention_mask, axes) last = Sub(count, one) seqlens = Cast<to=6>(last)
        shape = Shape(attention_mask) length = Gather(shape, one) total = Cast<to=6>(length)
        e = Gather(table, ids)
        n = SimplifiedLayerNormalization<axis=-1, epsilon=1e-5>(e, gain)
        qkv = com.microsoft.MatMulNBits<K=64, N=128, bits=4, block_size=32, accuracy_level=4>(n, w, scales)
        a, nk, nv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>
            (qkv, "", "", pk, pv, seqlens, total, cos, sin)
        s, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(e, a, gain)
        y = Add(s, sum)
    }}"""
    packed = np.random.default_rng(0).integers(0, 256, (128, 2, 16), np.uint8)
    tables = {"table": (50, 64), "gain": (64,), "scales": (256,), "cos": (512, 8), "sin": (512, 8)}
    return model(text, axes=np.int64([1]), one=np.int64(1), w=packed, **tables)


@pytest.mark.parametrize(
    ("new", "past", "given", "keys"), [(5, 0, {}, 5), (1, 7, {}, 8), (1, 32, {"total_sequence_length": 8}, 8)]
)
def test_a_block_takes_its_total_from_the_mask(new, past, given, keys, tmp_path):
    graph = checked(block(), tmp_path, sequence_length=new, past_sequence_length=past, **given)
    assert graph.macs == new * 64 * 128 + 2 * 4 * new * keys * 16
    assert next(each for each in graph.layers if each.kind == "attention").weight_bytes == 2 * new * 8 * 4 + 4


def test_a_total_that_the_past_cannot_make_is_refused():
    with pytest.raises(InputError, match="7 past and 1 new tokens do not make a total of 128"):
        load(block(), dims={"sequence_length": 1, "past_sequence_length": 7, "total_sequence_length": 128})
    with pytest.raises(InputError, match="as in --dim past_sequence_length=128 or"):
        load(block(), dims={"sequence_length": 1})


@pytest.mark.parametrize("shape", ["2,3,32", "2,2,3,16"])
def test_rotary_embedding_reads_a_row_for_each_token(shape, tmp_path):
    text = f"""(float[{shape}] x, int64[2,3] position_ids) => (float[] y) {{
        y = com.microsoft.RotaryEmbedding(x, position_ids, cos, sin) }}"""
    assert checked(model(text, cos=(99, 8), sin=(99, 8)), tmp_path).layers[0].weight_bytes == 2 * 6 * 8 * 4


@pytest.mark.parametrize("past", [0, 7])
def test_multi_head_attention_with_a_past(past, tmp_path):
    text = f"""(float[batch,3,32] x, {PAST}) => {PRESENT} {{
        y, nk, nv = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, "", "", "", pk, pv) }}"""
    assert checked(model(text), tmp_path, past_sequence_length=past).macs == 2 * 2 * 3 * (past + 3) * 16


def merged():
    """As Optimum merges two decoders: shared weights outside, and the same names in all three scopes."""
    text = """(float[1,new,4] x, float[1,old,4] past_key, bool[1] use_cache_branch) => (float[] y) {
        y = If(use_cache_branch) <
            then_branch = cached () => (float[] y) {
                all = Concat<axis=1>(past_key, x)
                length = Shape<start=1, end=2>(all)
                long = Greater(length, limit)
                h = If(long) <then_branch = a () => (float[] h) { h = MatMul(all, w) },
                              else_branch = b () => (float[] h) { h = Relu(all) }>
                y = MatMul(h, w)
            },
            else_branch = first () => (float[] y) <float[1] c = {0.5}> { h = Mul(x, c) y = MatMul(h, w) }>
    }"""
    return model(text, w=(4, 4), limit=np.int64([5]))


@pytest.mark.parametrize(
    ("dims", "rows", "products", "said"),
    [
        ({"old": 0}, 2, 1, "false, as the past is empty"),
        ({"old": 3}, 5, 1, "--dim use_cache_branch=0"),
        ({"old": 4}, 6, 2, "taken as true"),
        ({"old": 4, "use_cache_branch": 0}, 2, 1, "set to 0"),
    ],
)
def test_a_merged_decoder_counts_and_runs_one_branch(dims, rows, products, said, tmp_path):
    spec = saved(merged(), tmp_path, new=2, **dims)
    graph, inputs = spec.graph(), inputs_of(spec)
    assert (graph.macs, graph.weights, graph.uncounted) == (products * rows * 16, 16, ())
    assert said in graph.notes[-1]
    (wanted,) = run(merged(), **inputs, use_cache_branch=np.array([rows > 2]))
    assert graph.outputs[0].shape == wanted.shape
    (result,) = OnnxRuntime(Options()).open(Model(spec)).run(list(inputs.values()))
    np.testing.assert_allclose(result, wanted, atol=1e-5)


def test_each_branch_has_its_own_digest():
    assert (
        len({load(merged(), dims={"new": 1, "old": 1, "use_cache_branch": on}).digest for on in (0, 1)}) == 2
    )


def test_a_switch_takes_only_a_value_of_its_type():
    with pytest.raises(InputError, match="from 0 to 1"):
        load(merged(), dims={"new": 1, "old": 1, "use_cache_branch": 2})
    with pytest.raises(InputError, match="--dim use_cache_branch=N"):
        load(merged(), inputs={"use_cache_branch": (0,)})


def test_an_integer_switch_has_no_default():
    text = """(float[1,4] x, int64 rate) => (float[] y) { high = Equal(rate, wanted)
        y = If(high) <then_branch = a () => (float[] p) { p = MatMul(x, w) },
                      else_branch = b () => (float[] q) { q = Relu(x) }> }"""
    proto = model(text, w=(4, 4), wanted=np.int64(16000))
    unset = load(proto)
    assert [node.operator for node in unset.uncounted] == ["If"]
    assert "--dim rate=N" in unset.notes[-1]
    assert load(proto, dims={"rate": 16000}).macs == 16


@pytest.mark.parametrize(("new", "past"), [(5, 0), (1, 7)])
def test_a_block_runs_right_with_each_layer_in_one_step(new, past, tmp_path):
    spec = saved(block(), tmp_path, sequence_length=new, past_sequence_length=past)
    session, inputs = OnnxRuntime(Options()).open(Model(spec)), generated_inputs(spec)
    assert mismatch(session.run(inputs), Reference(spec).expected(inputs)) is None
    names = sorted(name for step in session.facts.steps for name in step.layers)
    assert names == sorted(layer.name for layer in spec.graph().layers)
