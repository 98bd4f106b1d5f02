"""Kernel classes: sets of kernels whose time follows the same law. A family is a set of similar classes."""

from collections.abc import Sequence

from tierbench.workload.graph import Layer, Work
from tierbench_kernels.problem import ConvProblem, GemmProblem, PoolProblem

FIRST_CONVOLUTION = "first convolution"
WINOGRAD_CONVOLUTION = "3x3 convolution"
_IMAGE_CHANNELS = 7  # fewer than any vector holds

_OPERATORS = {
    "arithmetic": "Add Sub Mul Div Sum Mean Max Min PRelu Where And Or Xor Equal Greater Less "
    "GreaterOrEqual LessOrEqual RotaryEmbedding",
    "activation": "Relu Clip LeakyRelu HardSigmoid HardSwish ThresholdedRelu Abs Neg Not Sign Floor Ceil "
    "Round Sqrt Reciprocal Identity",
    "transcendental": "Sigmoid Tanh Erf Exp Log Pow Gelu Swish Elu Selu Celu Mish Softplus Softsign Sin Cos",
    "scaling": "BatchNormalization",
    "softmax": "Softmax LogSoftmax",
    "norm": "LayerNormalization SkipLayerNormalization EmbedLayerNormalization RMSNormalization "
    "InstanceNormalization GroupNormalization LpNormalization MeanVarianceNormalization "
    "SimplifiedLayerNormalization SkipSimplifiedLayerNormalization",
    "LRN": "LRN",
    "reduction": "ReduceMean ReduceSum ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare ArgMax ArgMin",
    "concat": "Concat",
    "transpose": "Transpose DepthToSpace SpaceToDepth",
    "copy": "Gather GatherBlockQuantized Slice Split Pad Expand Tile",
    "resize": "Resize Upsample",
}
_CLASSES = {operator.lower(): name for name, listed in _OPERATORS.items() for operator in listed.split()}

_FAMILIES = {
    "product": (
        *(FIRST_CONVOLUTION, WINOGRAD_CONVOLUTION, "1x1 convolution", "convolution", "grouped convolution"),
        *("transposed convolution", "GEMM", "batched GEMM", "batched GEMV", "attention"),
    ),
    "depthwise": ("depthwise convolution",),
    "GEMV": ("GEMV",),
    "recurrent": ("recurrent",),
    "pool": ("max pool", "average pool", "global pool", "reduction"),
    "elementwise": ("arithmetic", "activation", "scaling", "conversion"),
    "function": ("transcendental", "softmax", "norm"),
    "movement": ("concat", "transpose", "copy", "resize", "layout"),
    "view": ("view",),
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names}
PRODUCT_FAMILIES = ("product", "depthwise", "GEMV", "recurrent")


def family_of(cost_class: str) -> str:
    """A class with no relatives, such as LRN or TopK, is a family by itself."""
    return _FAMILY_OF.get(cost_class, cost_class)


def layer_class(layer: Layer) -> str:
    if layer.kind in ("view", "conversion", "recurrent", "attention"):
        return layer.kind
    if layer.operator == "ConvTranspose":
        return "transposed convolution"
    return (not layer.operator.startswith("Reduce") and work_class(layer.work)) or operator_class(
        layer.operator
    )


def operator_class(operator: str) -> str:
    return _CLASSES.get(operator.lower(), operator)


def work_class(work: Sequence[Work]) -> str | None:
    """Of a product or a pool."""
    problem = work[0].problem if work else None
    if isinstance(problem, ConvProblem):
        return _convolution_class(problem)
    if isinstance(problem, GemmProblem):
        name = "GEMV" if problem.m == 1 else "GEMM"
        return name if problem.constant else f"batched {name}"
    if isinstance(problem, PoolProblem):
        return "global pool" if problem.out_size == (1, 1) else f"{problem.operation} pool"
    return None


def suits_winograd(problem: ConvProblem) -> bool:
    return (problem.kernel, problem.stride, problem.dilation, problem.groups) == ((3, 3), (1, 1), (1, 1), 1)


def _convolution_class(problem: ConvProblem) -> str:
    if problem.groups > 1:
        return "depthwise convolution" if problem.groups == problem.channels else "grouped convolution"
    if problem.channels <= _IMAGE_CHANNELS:
        return FIRST_CONVOLUTION
    if problem.kernel == (1, 1):
        return "1x1 convolution"
    return WINOGRAD_CONVOLUTION if suits_winograd(problem) else "convolution"
