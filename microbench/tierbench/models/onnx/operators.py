"""Which operators the reader knows: the kind of layer that each is, and the standard twins of the others."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from onnx import NodeProto, TensorProto

from tierbench.graph.operators import KINDS

QONNX_DOMAINS = ("onnx.brevitas", "finn.custom_op.general", "qonnx.custom_op.general")
NCHWC_DOMAIN, _NHWC_DOMAIN = LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")

SELECTING = frozenset(
    {"Gather", "GatherElements", "GatherND", "GatherBlockQuantized", "Slice", "EmbedLayerNormalization"}
)
RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# Worked out when their operands are small constants. The rest loop, slide windows or resample.
FOLDED = frozenset(
    {op for op, kind in KINDS.items() if kind in ("elementwise", "conversion", "view") or "Reduce" in op}
    | {"ArgMax", "ArgMin", "TopK", "Constant", "ConstantOfShape", "EyeLike", "Range", "ReverseSequence"}
    | {"Concat", "Expand", "OneHot", "Pad", "Slice", "Split", "Tile", "Transpose"}
    | {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
)
SIZED_BY_DATA = frozenset({"NonZero", "Compress", "Unique", "NonMaxSuppression"})


def is_random(node: NodeProto) -> bool:
    """Dropout may be, if it has the input that puts it in training mode."""
    training = {"Dropout": 2, "BitmaskDropout": 2, "BiasDropout": 4}.get(node.op_type)
    return node.op_type in RANDOM if training is None else any(node.input[training : training + 1])


@dataclass(frozen=True)
class Twin:
    """The operator that does the same work as a quantized or a vendor's one, on the inputs at `operands`."""

    op: str
    operands: tuple[int, ...] | slice = field(default_factory=lambda: slice(None))
    dtype: int | None = None  # of the output, unless there is an output grid; None for the first operand's
    input_zero: int | None = None  # where the first operand's zero point is among the inputs
    output_grid: int | None = None  # where the output's scale is, with its zero point after it
    attributes: Mapping[str, int] = field(default_factory=dict)  # those that its name implies


_CHANNELS_LAST = {"channels_last": 1}

_STANDARD = {
    "ConvInteger": Twin("Conv", (0, 1), TensorProto.INT32, input_zero=2),
    "MatMulInteger": Twin("MatMul", (0, 1), TensorProto.INT32),
    "QLinearConv": Twin("Conv", (0, 3, 8), input_zero=2, output_grid=6),
    "QLinearMatMul": Twin("MatMul", (0, 3), output_grid=6),
    "GroupedMatMul": Twin("Experts"),
    **{op: Twin(op) for op in ("CausalConvWithState", "LinearAttention")},
    "SimplifiedLayerNormalization": Twin("LayerNormalization"),  # ONNX Runtime's, in the standard domain
}
_MICROSOFT = {
    "Attention": Twin("ProjectedAttention", (0, 1, 4)),
    "QAttention": Twin("ProjectedAttention", (0, 1, 8), TensorProto.FLOAT),
    "MultiHeadAttention": Twin("MultiHeadAttention", (0, 1, 2, 6)),
    "MatMulNBits": Twin("MatMul", (0, 1, 5)),
    "RotaryEmbedding": Twin("RotaryEmbedding", (0, 2, 3, 1)),
    **{op: Twin(op) for op in ("GroupQueryAttention", "GatherBlockQuantized")},
    "DynamicQuantizeLSTM": Twin("LSTM", (0, 1, 2)),
    "DynamicQuantizeMatMul": Twin("MatMul", (0, 1, 4)),
    "MatMulIntegerToFloat": Twin("MatMul", (0, 1, 6), TensorProto.FLOAT),
    "FusedConv": Twin("Conv", (0, 1, 2)),
    "FusedGemm": Twin("Gemm"),
    **{
        op: Twin("MatMul")
        for op in ("FusedMatMul", "FusedMatMulActivation", "TransposeMatMul", "GemmFastGelu")
    },
    **{op: Twin("MatMul", (0, 1)) for op in ("MatMulBnb4", "MatMulFpQ4", "MatMulPacked")},
    "MatMulBlockQuantizedFp4Weight": Twin("MatMul", (0, 1, 5)),
    "MatMulBlockQuantizedFp8Weight": Twin("MatMul", (0, 1, 4), attributes={"transB": 1}),
    "MatMulInteger16": Twin("MatMul", dtype=TensorProto.INT32),
    "CDist": Twin("MatMul", attributes={"transB": 1}),
    "GemmFloat8": Twin("Gemm", (0, 1, 2), TensorProto.FLOAT),
    **{op: Twin("Projections") for op in ("MatMulNBitsMlp", "MatMulNBitsQkv", "MatMulNBitsQLoRA")},
    **{op: Twin("Experts") for op in ("MoE", "QMoE")},
    **{op: Twin(op) for op in ("CausalConvWithState", "LinearAttention")},
    "DecoderMaskedSelfAttention": Twin("ProjectedAttention", (0, 1, 4)),
    "DecoderMaskedMultiHeadAttention": Twin("MultiHeadAttention", (0, 1, 2, 5)),
    "ConvTransposeWithDynamicPads": Twin("ConvTranspose", (0, 1, 3)),
    "QLinearConv": _STANDARD["QLinearConv"],
    **{op: Twin("Conv", (0, 1, 2), attributes=_CHANNELS_LAST) for op in ("NhwcConv", "NhwcFusedConv")},
    "NhwcMaxPool": Twin("MaxPool", attributes=_CHANNELS_LAST),
    "GroupNorm": Twin("GroupNormalization"),
    "BiasAdd": Twin("Sum"),
    "QGemm": Twin("Gemm", (0, 3, 6), TensorProto.FLOAT, output_grid=7),
    "QLinearAdd": Twin("Add", (0, 3), output_grid=6),
    "QLinearMul": Twin("Mul", (0, 3), output_grid=6),
    "QLinearWhere": Twin("Where", (0, 1, 4), output_grid=7),
    "QLinearConcat": Twin("Concat", slice(2, None, 3), output_grid=0),
    **{
        f"QLinear{op}": Twin(op, (0,), output_grid=3)
        for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax")
    },
    **{op: Twin("Gelu", (0,)) for op in ("Gelu", "BiasGelu", "FastGelu", "QuickGelu")},
    **{op: Twin(op) for op in ("SkipLayerNormalization", "EmbedLayerNormalization")},
    "SkipSimplifiedLayerNormalization": Twin("SkipLayerNormalization"),
    "QuantizeLinear": Twin("QuantizeLinear", dtype=TensorProto.UINT8, output_grid=1),
    "DequantizeLinear": Twin("DequantizeLinear", dtype=TensorProto.FLOAT),
}
_POOLS = ("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool")
_NCHWC = {
    "Conv": Twin("Conv", (0, 1, 2)),
    "Upsample": Twin("BlockedUpsample"),
    **{op: Twin(op) for op in (*_POOLS, "ReorderInput", "ReorderOutput")},
}
_NHWC = {
    op: replace(twin, attributes=_CHANNELS_LAST)
    for op, twin in {
        **{op: Twin(op) for op in (*_POOLS, "Conv", "ConvTranspose")},
        "QLinearConv": _STANDARD["QLinearConv"],
        "QLinearConvTranspose": replace(_STANDARD["QLinearConv"], op="ConvTranspose"),
        "QLinearAveragePool": _MICROSOFT["QLinearAveragePool"],
    }.items()
}
_QONNX = {
    **{op: Twin(op) for op in ("Quant", "BipolarQuant", "Trunc", "MultiThreshold")},
    "IntQuant": Twin("Quant"),
}
TWINS = {
    (domain, operator): twin
    for domain, twins in (
        ("", _STANDARD),
        ("com.microsoft", _MICROSOFT),
        (NCHWC_DOMAIN, _NCHWC),
        (_NHWC_DOMAIN, _NHWC),
        ("ai.onnx.ml", {op: Twin("MatMul") for op in ("LinearRegressor", "LinearClassifier")}),
        *((d, _QONNX) for d in QONNX_DOMAINS),
    )
    for operator, twin in twins.items()
}


def twin_of(domain: str, node: NodeProto) -> Twin | None:
    """ONNX Runtime turns a batch norm or a scale between NCHWc layers into a convolution, named after it."""
    if domain == NCHWC_DOMAIN and re.search(r"_(bn|mul)_nchwc(_token_\d+)?$", node.name):
        return Twin("BlockedScale", (0, 1, 2))
    return TWINS.get((domain, node.op_type))
