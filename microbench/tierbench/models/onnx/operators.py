"""Maps quantized and vendor operators to the standard operators that do the same work."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from onnx import NodeProto, TensorProto, defs

from tierbench.graph.operators import KINDS

QONNX_DOMAINS = ("onnx.brevitas", "finn.custom_op.general", "qonnx.custom_op.general")
NCHWC_DOMAIN, _NHWC_DOMAIN = LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
# The nodes that `decomposing` writes are standard ones of the newest opset, whatever the model's opset is.
# They may have attributes of tierbench's own.
NEWEST_DOMAIN, NEWEST_OPSET = "tierbench.newest", defs.onnx_opset_version()
_OWN_ATTRIBUTES = ("quantizes_input", "is_decomposed", "earliest", "latest")

# These pick values from a table, and read no more of it than they write.
SELECTING_OPS = frozenset(
    {"Gather", "GatherElements", "GatherND", "GatherBlockQuantized", "Slice", "EmbedLayerNormalization"}
)
RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# Constant folding is limited to these, whose cost is bounded by the sizes of their operands and results.
FOLDABLE_OPS = frozenset(
    {op for op, kind in KINDS.items() if kind in ("elementwise", "conversion", "view") or "Reduce" in op}
    | {"ArgMax", "ArgMin", "TopK", "Constant", "ConstantOfShape", "EyeLike", "Range", "ReverseSequence"}
    | {"Concat", "Expand", "OneHot", "Pad", "Slice", "Split", "Tile", "Transpose"}
    | {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
)
SIZED_BY_DATA = frozenset({"NonZero", "Compress", "Unique", "NonMaxSuppression"})


def as_standard(node: NodeProto) -> NodeProto:
    """Returns a node of NEWEST_DOMAIN as onnx knows it."""
    attributes = [each for each in node.attribute if each.name not in _OWN_ATTRIBUTES]
    return NodeProto(
        op_type=node.op_type, name=node.name, input=node.input, output=node.output, attribute=attributes
    )


def is_random(node: NodeProto) -> bool:
    """Whether the node is random. Dropout is, if it has the input that can put it in training mode."""
    training = {"Dropout": 2, "BitmaskDropout": 2, "BiasDropout": 4}.get(node.op_type)
    return node.op_type in RANDOM_OPS if training is None else any(node.input[training : training + 1])


@dataclass(frozen=True)
class Equivalent:
    """A standard operator that does a node's work. `operands` are positions among that node's inputs."""

    op: str
    operands: tuple[int, ...] | slice = field(default_factory=lambda: slice(None))
    dtype: int | None = None  # the type of an output with no zero point; None means the first operand's type
    input_zero: int | None = None  # the position of the first operand's zero point
    output_scale: int | None = None  # the position of the output's scale; its zero point is next
    attributes: Mapping[str, int] = field(default_factory=dict)  # implied by the operator's name


_CHANNELS_LAST = {"channels_last": 1}

_STANDARD = {
    "ConvInteger": Equivalent("Conv", (0, 1), TensorProto.INT32, input_zero=2),
    "MatMulInteger": Equivalent("MatMul", (0, 1), TensorProto.INT32),
    "QLinearConv": Equivalent("Conv", (0, 3, 8), input_zero=2, output_scale=6),
    "QLinearMatMul": Equivalent("MatMul", (0, 3), output_scale=6),
    "GroupedMatMul": Equivalent("Experts"),
    **{op: Equivalent(op) for op in ("CausalConvWithState", "LinearAttention")},
    # This operator is ONNX Runtime's, though it uses the standard domain.
    "SimplifiedLayerNormalization": Equivalent("LayerNormalization"),
}
_MICROSOFT = {
    "Attention": Equivalent("ProjectedAttention", (0, 1, 4)),
    "QAttention": Equivalent("ProjectedAttention", (0, 1, 8), TensorProto.FLOAT),
    "MultiHeadAttention": Equivalent("MultiHeadAttention", (0, 1, 2, 6)),
    "MatMulNBits": Equivalent("MatMul", (0, 1, 5)),
    "RotaryEmbedding": Equivalent("RotaryEmbedding", (0, 2, 3, 1)),
    **{op: Equivalent(op) for op in ("GroupQueryAttention", "GatherBlockQuantized")},
    "DynamicQuantizeLSTM": Equivalent("LSTM", (0, 1, 2)),
    "DynamicQuantizeMatMul": Equivalent("MatMul", (0, 1, 4)),
    "MatMulIntegerToFloat": Equivalent("MatMul", (0, 1, 6), TensorProto.FLOAT),
    "FusedConv": Equivalent("Conv", (0, 1, 2)),
    "FusedGemm": Equivalent("Gemm"),
    **{
        op: Equivalent("MatMul")
        for op in ("FusedMatMul", "FusedMatMulActivation", "TransposeMatMul", "GemmFastGelu")
    },
    **{op: Equivalent("MatMul", (0, 1)) for op in ("MatMulBnb4", "MatMulFpQ4", "MatMulPacked")},
    "MatMulBlockQuantizedFp4Weight": Equivalent("MatMul", (0, 1, 5)),
    "MatMulBlockQuantizedFp8Weight": Equivalent("MatMul", (0, 1, 4), attributes={"transB": 1}),
    "MatMulInteger16": Equivalent("MatMul", dtype=TensorProto.INT32),
    "CDist": Equivalent("MatMul", attributes={"transB": 1}),
    "GemmFloat8": Equivalent("Gemm", (0, 1, 2), TensorProto.FLOAT),
    **{op: Equivalent("Projections") for op in ("MatMulNBitsMlp", "MatMulNBitsQkv", "MatMulNBitsQLoRA")},
    **{op: Equivalent("Experts") for op in ("MoE", "QMoE")},
    **{op: Equivalent(op) for op in ("CausalConvWithState", "LinearAttention")},
    "DecoderMaskedSelfAttention": Equivalent("ProjectedAttention", (0, 1, 4)),
    "DecoderMaskedMultiHeadAttention": Equivalent("MultiHeadAttention", (0, 1, 2, 5)),
    "ConvTransposeWithDynamicPads": Equivalent("ConvTranspose", (0, 1, 3)),
    "QLinearConv": _STANDARD["QLinearConv"],
    **{op: Equivalent("Conv", (0, 1, 2), attributes=_CHANNELS_LAST) for op in ("NhwcConv", "NhwcFusedConv")},
    "NhwcMaxPool": Equivalent("MaxPool", attributes=_CHANNELS_LAST),
    "GroupNorm": Equivalent("GroupNormalization"),
    "BiasAdd": Equivalent("Sum"),
    "QGemm": Equivalent("Gemm", (0, 3, 6), TensorProto.FLOAT, output_scale=7),
    "QLinearAdd": Equivalent("Add", (0, 3), output_scale=6),
    "QLinearMul": Equivalent("Mul", (0, 3), output_scale=6),
    "QLinearWhere": Equivalent("Where", (0, 1, 4), output_scale=7),
    "QLinearConcat": Equivalent("Concat", slice(2, None, 3), output_scale=0),
    **{
        f"QLinear{op}": Equivalent(op, (0,), output_scale=3)
        for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax")
    },
    **{op: Equivalent("Gelu", (0,)) for op in ("Gelu", "BiasGelu", "FastGelu", "QuickGelu")},
    **{op: Equivalent(op) for op in ("SkipLayerNormalization", "EmbedLayerNormalization")},
    "QEmbedLayerNormalization": Equivalent("EmbedLayerNormalization", slice(8), TensorProto.FLOAT),
    "SkipSimplifiedLayerNormalization": Equivalent("SkipLayerNormalization"),
    "QuantizeLinear": Equivalent("QuantizeLinear", dtype=TensorProto.UINT8, output_scale=1),
    "DequantizeLinear": Equivalent("DequantizeLinear", dtype=TensorProto.FLOAT),
}
_POOLS = ("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool")
_NCHWC = {
    "Conv": Equivalent("Conv", (0, 1, 2)),
    "Upsample": Equivalent("BlockedUpsample"),
    **{op: Equivalent(op) for op in (*_POOLS, "ReorderInput", "ReorderOutput")},
}
_NHWC = {
    op: replace(equivalent, attributes=_CHANNELS_LAST)
    for op, equivalent in {
        **{op: Equivalent(op) for op in (*_POOLS, "Conv", "ConvTranspose")},
        "QLinearConv": _STANDARD["QLinearConv"],
        "QLinearConvTranspose": replace(_STANDARD["QLinearConv"], op="ConvTranspose"),
        "QLinearAveragePool": _MICROSOFT["QLinearAveragePool"],
    }.items()
}
_QONNX = {
    **{op: Equivalent(op) for op in ("Quant", "BipolarQuant", "Trunc", "MultiThreshold")},
    "IntQuant": Equivalent("Quant"),
}
EQUIVALENTS = {
    (domain, operator): equivalent
    for domain, equivalents in (
        ("", _STANDARD),
        ("com.microsoft", _MICROSOFT),
        (NCHWC_DOMAIN, _NCHWC),
        (_NHWC_DOMAIN, _NHWC),
        ("ai.onnx.ml", {op: Equivalent("MatMul") for op in ("LinearRegressor", "LinearClassifier")}),
        *((d, _QONNX) for d in QONNX_DOMAINS),
    )
    for operator, equivalent in equivalents.items()
}


def equivalent_of(domain: str, node: NodeProto) -> Equivalent | None:
    """Returns the node's standard equivalent, if it has one.

    ONNX Runtime turns a batch norm or a scale between NCHWc layers into a convolution, which only its name
    reveals.
    """
    if domain == NCHWC_DOMAIN and re.search(r"_(bn|mul)_nchwc(_token_\d+)?$", node.name):
        return Equivalent("BlockedScale", (0, 1, 2))
    return EQUIVALENTS.get((domain, node.op_type))
