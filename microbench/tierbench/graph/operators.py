"""The graph's operators: the kind of layer that each one is, and the attributes that some of them have.

A model's reader fills in its format's defaults and resolves differences between versions, so that nothing
after it needs to know the format. To add an operator, list it under its kind in `_OPERATORS`.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal[
    "conv", "gemm", "attention", "recurrent", "pool", "norm", "elementwise", "conversion", "movement", "view"
]

_OPERATORS: dict[Kind, str] = {
    "conv": "Conv ConvTranspose DeformConv CausalConvWithState",
    "gemm": "Gemm MatMul Einsum Projections Experts",
    "attention": "Attention ProjectedAttention MultiHeadAttention GroupQueryAttention LinearAttention",
    "recurrent": "RNN LSTM GRU",
    "pool": """MaxPool AveragePool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool ArgMax ArgMin TopK
        ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare""",
    "norm": """BatchNormalization InstanceNormalization LayerNormalization GroupNormalization RMSNormalization
        LpNormalization MeanVarianceNormalization LRN Softmax LogSoftmax Hardmax SkipLayerNormalization
        EmbedLayerNormalization BlockedScale""",
    "elementwise": """Abs Acos Acosh Add And Asin Asinh Atan Atanh Bernoulli BitShift BitwiseAnd BitwiseNot
        BitwiseOr BitwiseXor Ceil Celu Clip Cos Cosh CumProd CumSum Div Elu Equal Erf Exp Expm1 Floor Gelu
        Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Log1p Max Mean
        Min Mish Mod Mul Neg Not Or Pow PRelu RandomNormal RandomNormalLike RandomUniform RandomUniformLike
        Reciprocal Relu RotaryEmbedding Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum
        Swish Tan Tanh ThresholdedRelu Trilu Where Xor GeGLU SwiGLU LogCumSumExp""",
    "conversion": """Cast CastLike QuantizeLinear DequantizeLinear DynamicQuantizeLinear Quant BipolarQuant
        Trunc MultiThreshold""",
    "movement": """CenterCropPad Col2Im Concat DepthToSpace Expand Gather GatherElements GatherND GridSample
        MaxUnpool OneHot Pad Resize ReverseSequence RoiAlign Scatter ScatterElements ScatterND Slice
        SpaceToDepth Split Tile Transpose Upsample GatherBlockQuantized ReorderInput ReorderOutput
        BlockedUpsample NonZero Compress Unique NonMaxSuppression Range ConstantOfShape Multinomial""",
    "view": "Reshape Flatten Squeeze Unsqueeze Identity Dropout",
}
KINDS = {operator: kind for kind, operators in _OPERATORS.items() for operator in operators.split()}


class QParams(NamedTuple):
    """Quantization parameters: a signed integer `code` stands for (code - zero_point) x scale."""

    scale: float
    zero_point: int


class Attributes:
    """The base of a layer's attributes. Axes count from 0, in the model's own order."""


@dataclass(frozen=True)
class MatMul(Attributes):
    """Attributes of a matrix product, which computes alpha x A x B + beta x C."""

    transpose_a: bool = False
    transpose_b: bool = False
    alpha: float = 1.0
    beta: float = 1.0
    quantizes_input: bool = False  # it rounds its float activations to int8 itself


@dataclass(frozen=True)
class Window(Attributes):
    """Attributes of a convolution or a pooling, with one stride and one dilation for each spatial axis."""

    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()  # before each axis, and then after each
    groups: int = 1
    channels_last: bool = False
    counts_padding: bool = False  # an average counts `pads`, but not a window's overhang beyond them
    output_padding: tuple[int, ...] = ()  # what a transposed convolution adds after each axis
    quantizes_input: bool = False  # it rounds its float activations to int8 itself


@dataclass(frozen=True)
class Softmax(Attributes):
    axes: tuple[int, ...] = (-1,)


@dataclass(frozen=True)
class Normalization(Attributes):
    epsilon: float = 1e-5
    groups: int = 1
    axis: int = -1  # the first axis that a layer norm spans, or the only axis of an Lp norm
    power: int = 2  # the p of an Lp norm


@dataclass(frozen=True)
class LocalResponseNorm(Attributes):
    size: int = 1
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0


@dataclass(frozen=True)
class Heads:
    """Where an attention's (batch, heads, tokens, size) lie in a row-major tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; 0 for an axis of length 1
    offset: int = 0
    qparams: QParams | None = None

    @classmethod
    def dense(cls, shape: tuple[int, ...], qparams: QParams | None = None) -> "Heads":
        strides = (math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape))
        return cls(shape, tuple(strides), 0, qparams)


@dataclass(frozen=True)
class Attention(Attributes):
    scaled: bool = True
    masked: bool = False


@dataclass(frozen=True, kw_only=True)
class DotProductAttention(Attention):
    """Attributes of softmax(scale x Q K^T + mask) V, whose operands are Q, K, V and the mask or None.

    Query head h reads key and value head h // (heads / kv_heads). The mask broadcasts to (batch, heads,
    queries, keys). A query whose scores are all -inf gives zeros.
    """

    query: Heads
    key: Heads
    value: Heads
    output: Heads
    scale: float
    # A boolean mask replaces scores by `fill`: where it is false for "keep", and where it is true for "drop".
    mask: Literal["add", "keep", "drop"] | None = None
    fill: float = float("-inf")
    # Query i sees key j only if earliest <= j - i <= latest. Causal attention has `latest` = keys - queries.
    earliest: int | None = None
    latest: int | None = None
    products: QParams | None = None  # how Q K^T is quantized, before the scale and the mask
    probabilities: QParams | None = None

    @property
    def heads(self) -> int:
        return self.query.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.key.shape[1]


@dataclass(frozen=True)
class Rotary(Attributes):
    """Attributes of x cos + rotated(x) sin, on the first `width` values of the last axis. The rest stay.

    The operands are x, cos and sin, and both tables broadcast to x[..., :width]. `rotated` turns each pair
    (a, b) into (-b, a). A pair is two neighbours if `interleaved`, and otherwise lies half of `width` apart.
    """

    width: int = 0
    interleaved: bool = False


@dataclass(frozen=True)
class Gelu(Attributes):
    by_tanh: bool = False


@dataclass(frozen=True)
class Concat(Attributes):
    axis: int = 0


@dataclass(frozen=True)
class Transpose(Attributes):
    order: tuple[int, ...] = ()  # the input's axis for each axis of the output


@dataclass(frozen=True)
class Pad(Attributes):
    pads: tuple[int, ...] = ()  # before each axis, then after each; empty if computed at run time
    mode: str = "constant"
    value: float | None = 0  # None if it is computed at run time


@dataclass(frozen=True)
class Axes(Attributes):
    """The axes that a reduction removes, or the one axis that Gather or Split works along."""

    axes: tuple[int, ...] | None = None  # None if they are computed at run time


@dataclass(frozen=True)
class Activation(Attributes):
    """The coefficients of LeakyRelu, Elu, HardSigmoid, HardSwish and Swish.

    HardSwish is x clip(alpha x + beta, 0, 1), and Swish is x sigmoid(alpha x).
    """

    alpha: float = 1.0
    beta: float = 0.0


@dataclass(frozen=True)
class Lookup(Attributes):
    """Attributes of a layer that the planner makes from a chain of quantized ones."""

    table: bytes = b""  # the int8 result for each code from -128 to 127


@dataclass(frozen=True)
class Split(Axes):
    sizes: tuple[int, ...] = ()
    parts: tuple[str, ...] = ()  # the name of each part; the layer's outputs omit those that nothing reads


@dataclass(frozen=True)
class Slice(Attributes):
    """The first index and the step on every axis. Both are empty if they are computed at run time."""

    starts: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()


@dataclass(frozen=True)
class Einsum(MatMul):
    equation: str = ""


@dataclass(frozen=True)
class Recurrence(Attributes):
    direction: str = "forward"
    # True if the time axis is first, the activations are the defaults, and there is no clip or coupled gate.
    plain: bool = True
    linear_before_reset: bool = False  # GRU only
    states: tuple[str, ...] = ()  # names of the final hidden and cell state outputs, even if unused


@dataclass(frozen=True)
class Resize(Attributes):
    """The interpolation mode and the coordinate mapping of a Resize, with ONNX's attribute values."""

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    antialias: bool = False
    scales: tuple[float, ...] = ()  # for every axis; empty if they are unknown, or axes round differently
    cubic_coefficient: float = -0.75
    excludes_outside: bool = False
