"""ONNX Runtime's own operators, the standard's rarer products, and graphs that ONNX Runtime has optimised."""

import contextlib
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from onnxruntime.capi._pybind_state import get_all_operator_schema

import tierbench
from onnx_text import load, model, run
from tierbench.models.builtin import builtin_network
from tierbench.models.spec import load_model
from tierbench.models.trained import FOLDER

RANDOM = np.random.default_rng(0)
SCHEMAS = {(each.domain, each.name) for each in (*get_all_operator_schema(), *onnx.defs.get_all_schemas())}
# An older release, or one for another processor, lacks some of the kernels.
LACKING = errors.NotImplemented, errors.Fail, errors.InvalidGraph
MS = "com.microsoft"


def packed(*shape):
    return np.zeros(shape, np.uint8)


def drawn(*shape):
    return np.float32(RANDOM.normal(size=shape))


SCALE, ZERO = np.float32(1), np.uint8(0)
# The inputs, the node, its weights, and its MACs and weights in closed form.
RUN_ON_A_CPU = [
    (
        "float[1,8,64] x",
        f"{MS}.MatMulBnb4<K=64, N=32, block_size=64, quant_type=1>(x, w, s)",
        {"w": packed(1024), "s": (32,)},
        8 * 2048,
        2048,
    ),
    ("float[6,5] x", f"{MS}.TransposeMatMul<transA=1>(x, w)", {"w": (6, 7)}, 210, 42),
    ("float[5,2,3,4] x", f"{MS}.FusedMatMul<transBatchA=1>(x, w)", {"w": (2, 3, 4, 7)}, 840, 168),
    ("float[4,2,3,5] x", f"{MS}.FusedMatMul<transBatchA=1, transA=1>(x, w)", {"w": (2, 3, 4, 7)}, 840, 168),
    ("int16[5,6] x", f"{MS}.MatMulInteger16(x, w)", {"w": np.ones((6, 7), np.int16)}, 210, 42),
    ("float[5,6] x", f'{MS}.CDist<metric="sqeuclidean">(x, w)', {"w": (7, 6)}, 210, 42),
    (
        "float[1,2,5,5] x",
        f"{MS}.ConvTransposeWithDynamicPads<kernel_shape=[3,3]>(x, w, p)",
        {"w": (2, 4, 3, 3), "p": np.int64([1] * 4)},
        50 * 36,
        72,
    ),
    (
        "uint8[1,6,7,3] x",
        f"{MS}.QLinearConv<channels_last=1>(x, s, z, w, s, z, s, z)",
        {"w": packed(8, 3, 3, 3), "s": SCALE, "z": ZERO},
        20 * 216,
        216,
    ),
    ("uint8[1,6,8,3] x", f"{MS}.NhwcMaxPool<kernel_shape=[2,2], strides=[2,2]>(x)", {}, 0, 0),
    ("float[1,2,5,5] x, float[1,18,3,3] o", "DeformConv(x, w, o)", {"w": (4, 2, 3, 3)}, 9 * 72, 72),
    (
        "float[5,8] x, float[5,4] r",
        f"{MS}.MoE<k=2>(x, r, up, , down)",
        {"up": (4, 16, 8), "down": (4, 8, 16)},
        5 * 2 * 256,
        1024,
    ),
    ("float[2,6,9] x", f"{MS}.CausalConvWithState(x, w)", {"w": (6, 1, 4)}, 18 * 24, 24),
    (
        "float[1,5,8] q, float[1,5,4] k, float[1,5,6] v",
        f'{MS}.LinearAttention<q_num_heads=2, kv_num_heads=1, update_rule="linear">(q, k, v)',
        {},
        5 * 3 * 24,
        0,
    ),
    (
        "float[5,2] x",
        "ai.onnx.ml.LinearRegressor<targets=3, coefficients=[1.0,1.0,1.0,1.0,1.0,1.0]>(x)",
        {},
        30,
        6,
    ),
]
NBITS = "K=32, block_size=32, bits=4"
COUNTED_ONLY = [
    ("float[1,6,7,3] x", f"{MS}.NhwcConv(x, w)", {"w": (8, 3, 2, 3)}, 4 * 6 * 144, 144),
    ("float[1,6,7,3] x", f"{MS}.NhwcFusedConv(x, w)", {"w": (8, 3, 3, 2)}, 4 * 6 * 144, 144),
    ("float[5,6] x", f"{MS}.GemmFastGelu(x, w)", {"w": (6, 7)}, 210, 42),
    ("float[5,6] x", f'{MS}.FusedMatMulActivation<activation="Relu">(x, w)', {"w": (6, 7)}, 210, 42),
    ("float[5,6] x", f"{MS}.GemmFloat8<transB=1>(x, w)", {"w": (7, 6)}, 210, 42),
    (
        "float[5,32] x",
        f"{MS}.MatMulFpQ4(x, w, shape)",
        {"w": packed(140), "shape": np.int64([32, 7])},
        1120,
        224,
    ),
    ("float[5,32] x", f"{MS}.MatMulPacked<K=32, N=7>(x, w)", {"w": packed(7, 18)}, 1120, 224),
    (
        "float[5,32] x",
        f"{MS}.MatMulBlockQuantizedFp4Weight(x, w, s, t)",
        {"w": packed(7, 16), "s": packed(7, 2), "t": SCALE},
        1120,
        224,
    ),
    (
        "float[5,32] x",
        f"{MS}.MatMulNBitsMlp<{NBITS}, N=7>(x, , , a, s, , b, s)",
        {"a": packed(7, 1, 16), "b": packed(7, 1, 16), "s": (7,)},
        2240,
        448,
    ),
    (
        "float[5,32] x",
        f"{MS}.MatMulNBitsQkv<{NBITS}, Nq=8, Nkv=2>(x, , n, q, s, , k, t, , v, t)",
        {
            "n": (32,),
            "q": packed(8, 1, 16),
            "k": packed(2, 1, 16),
            "v": packed(2, 1, 16),
            "s": (8,),
            "t": (2,),
        },
        5 * 384,
        384,
    ),
    (
        "float[5,8] x, float[5,4] r",
        f"{MS}.QMoE<k=2, expert_weight_bits=4>(x, r, up, s, , down, t)",
        {"up": packed(4, 16, 4), "down": packed(4, 8, 8), "s": (4, 16), "t": (4, 8)},
        2560,
        1024,
    ),
    ("float[5,6] x, int64[5,2] i", "GroupedMatMul(x, w, i)", {"w": (4, 6, 7)}, 420, 168),
    (
        "float[1,1,8] x, float[2,1,2,9,4] past",
        f"{MS}.DecoderMaskedSelfAttention<num_heads=2>(x, w, b, , past)",
        {"w": (8, 24), "b": (24,)},
        192 + 2 * 9 * 8,
        192,
    ),
    (
        "float[1,1,8] x, float[1,2,9,4] k",
        f"{MS}.DecoderMaskedMultiHeadAttention<num_heads=2>(x, k, k)",
        {},
        2 * 9 * 8,
        0,
    ),
]


def named(case):
    return case[1].partition("<")[0].partition("(")[0]


def one_node(inputs, node, weights):
    stateful = "WithState" in node or "LinearAttention" in node
    proto = model(f"({inputs}) => (float[] y) {{ {'y, state' if stateful else 'y'} = {node} }}", **weights)
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    proto.graph.output[0].ClearField("type")
    return proto


@pytest.mark.parametrize("case", [*RUN_ON_A_CPU, *COUNTED_ONLY], ids=named)
def test_products_count_in_closed_form_and_have_the_shapes_that_they_run_to(case):
    counted = load(proto := one_node(*case[:3]))
    assert (counted.macs, counted.weights, counted.uncounted) == (*case[3:], ())
    if any(case is each for each in RUN_ON_A_CPU):
        with contextlib.suppress(*LACKING):
            assert counted.outputs[0].shape == run(proto)[0].shape


@pytest.mark.parametrize("rank", [2, 3, 4])
def test_no_operator_that_multiplies_passes_for_free(rank):
    products = "Conv|MatMul|Gemm|Attention|Attn|LSTM|GRU|RNN|MoE|Einsum|CDist|^Linear|SVM|DeltaNet|Mamba|Proj"
    for domain, operator in sorted(SCHEMAS):
        if re.search(f"{products}|Mix|DFT|STFT|Search", operator):
            proto = model(
                f"(float[{','.join('4' * rank)}] x) => (float[] y) {{ y = Add(x, w) }}", w=(4,) * rank
            )
            proto.graph.node[0].domain, proto.graph.node[0].op_type = domain, operator
            counted = load(proto)
            assert counted.macs or counted.uncounted, operator


def padded_channels():
    """No layer's channels fill whole blocks of 8 or 16."""
    text = """(float[1,3,12,12] x) => (float[] y) {
        a = Conv<pads=[1,1,1,1]>(x, first) r = Relu(a) d = Conv<group=20, pads=[1,1,1,1]>(r, depthwise)
        s = Add(d, r) n = BatchNormalization(s, v, v, v, u) t = Relu(n)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(t)
        c = Conv(p, wide) g = GlobalAveragePool(c) e = Conv(g, gate) o = Sigmoid(e) m = Mul(c, o)
        z = Resize(m, , scales) b = Mul(z, each) y = Conv(b, last)
    }"""
    return model(
        text,
        first=drawn(20, 3, 3, 3),
        depthwise=drawn(20, 1, 3, 3),
        v=drawn(20),
        u=(20,),
        wide=drawn(36, 20, 1, 1),
        gate=drawn(36, 36, 1, 1),
        scales=np.float32([1, 1, 2, 2]),
        each=drawn(36, 1, 1),
        last=drawn(5, 36, 3, 3),
    )


ORIGINALS = {
    "padded channels": padded_channels,
    "padded input": lambda: model(
        "(float[1,20,6,6] x) => (float[] y) { y = Conv(x, w) }", w=drawn(10, 20, 3, 3)
    ),
    "mobilenet-v2": lambda: builtin_network("mobilenet-v2").model(0),
    "int8": lambda: onnx.load(FOLDER / "fashion-cnn-32-int8.onnx"),
}


@pytest.mark.parametrize("name", ORIGINALS)
def test_a_graph_that_onnx_runtime_saved_counts_as_its_original(name, tmp_path):
    proto, options = ORIGINALS[name](), onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "saved.onnx"), 3
    onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    original, saved = load(proto), load_model(tmp_path / "saved.onnx")
    assert (saved.macs, saved.weights, saved.uncounted) == (original.macs, original.weights, ())
    assert saved.outputs[0].shape == original.outputs[0].shape


def test_a_proxy_can_be_made_of_layers_that_have_their_channels_last(tmp_path):
    onnx.save(
        one_node("float[1,16,20,3] x", f"{MS}.NhwcConv(x, w)", {"w": (8, 3, 3, 3)}), tmp_path / "nhwc.onnx"
    )
    tierbench.synth(tmp_path / "nhwc.onnx", output=tmp_path / "proxy.onnx")
    assert "conv" in {layer.kind for layer in load_model(tmp_path / "proxy.onnx").layers if layer.macs}


@pytest.mark.parametrize("block", [8, 16])
def test_nchwc_padding_is_left_out_whatever_the_processors_block(block):
    def whole(channels):
        return -(-channels // block) * block

    weights = np.zeros((whole(24), whole(20), 3, 3), np.float32)
    weights[:24, :20] = 1
    blocked = weights.reshape(-1, block, whole(20) // block, block, 9).transpose(0, 2, 4, 3, 1)
    text = f"""(float[1,20,6,6] x) => (float[] y) {{
        a = {MS}.nchwc.ReorderInput(x) b = {MS}.nchwc.Conv(a, w) y = {MS}.nchwc.ReorderOutput<channels=24>(b)
    }}"""
    counted = load(model(text, w=blocked.reshape(weights.shape)))
    assert (counted.macs, counted.outputs[0].shape) == (16 * 24 * 20 * 9, (1, 24, 4, 4))
