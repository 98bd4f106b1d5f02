"""Defines the anonymous fused layers that describe a workload and its proxy, and lists their operators."""

from dataclasses import dataclass

from tierbench.graph.operators import Kind
from tierbench_kernels.problem import Shape


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNARY = _names(
    """Abs Atan Ceil Celu Clip Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Mish Neg Pow
    Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Swish Tanh ThresholdedRelu"""
)
BINARY = _names("Add Div Max Mean Min Mul PRelu Sub Sum")
POOLS = _names("AveragePool GlobalAveragePool GlobalMaxPool MaxPool")
REDUCTIONS = _names("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare")
NORMS = _names(
    """BatchNormalization GroupNormalization InstanceNormalization LayerNormalization LogSoftmax
    LpNormalization LRN RMSNormalization Softmax"""
)
MOVEMENTS = _names("Concat DepthToSpace Expand Gather Pad Resize Slice SpaceToDepth Tile Transpose")
RECURRENT = _names("GRU LSTM RNN")
OPERATORS = _names(
    """Attention Conv ConvTranspose Gemm MatMul Where
    Cast QuantizeLinear DequantizeLinear DynamicQuantizeLinear"""
).union(UNARY, BINARY, POOLS, REDUCTIONS, NORMS, MOVEMENTS, RECURRENT)
DYNAMIC_QUANTIZER = "DynamicQuantizeLinear"
EPILOGUE_PARTS = ("Bias", "Scale", "BatchNormalization", "Residual", "Relu", "Clip", "Quantize")

# Standard ONNX has no quantizer that gives just -1 and 1, and few runtimes multiply in fp8 or fp4.
SUBSTITUTE_PRECISIONS = {"binary": "ternary", "fp8": "int8", "fp4": "int8"}


@dataclass(frozen=True)
class Window:
    """A 2-D sliding window. A 1-D signal is an image of one row. Padding is (top, left, bottom, right)."""

    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: tuple[int, int] = (1, 1)

    def span(self, axis: int) -> int:
        """Returns the input length that gives one output: the dilated kernel size minus the padding."""
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1 - sum(self.padding[axis::2])


@dataclass(frozen=True)
class FusedLayer:
    """A layer and all that fuses into it. Reshapes are not layers here, so it may reshape its inputs.

    operator             inputs                           output                 also
    Conv, ConvTranspose  (N, C, H, W)                     (N, K, H', W')         window, groups
    MaxPool, AveragePool (N, C, H, W)                     (N, C, H', W')         window
    GlobalAveragePool    (N, C, H, W)                     (N, C, 1, 1)
    Gemm, MatMul         (rows, k), on constant weights   (rows, n)
    MatMul               (batch, m, k), (batch, k, n)     (batch, m, n)
    Attention            (N, queries, D), 2 x (N, keys, D)  (N, queries, D)      groups: heads
    LSTM, GRU, RNN       (steps, N, features)             (steps, N, D x hidden) groups: D directions
    any other            as in the model                  as in the model        axes

    Attention is the whole core: the split into heads, scores, softmax, context and the merging of heads.
    """

    operator: str  # the standard ONNX name, even for a quantized or vendor-specific variant
    kind: Kind
    inputs: tuple[Shape, ...]  # without constants or a residual
    output: Shape
    precision: str = "fp32"
    # The fused parts, in the order of EPILOGUE_PARTS. For Attention, they are Scale and Mask, which come
    # before the softmax.
    epilogue: tuple[str, ...] = ()
    window: Window | None = None
    groups: int = 1
    axes: tuple[int, ...] = ()  # Transpose's order; the axes of a softmax, reduction or Concat; LRN's size
    macs: int = 0
    weight_bytes: int = 0
    activation_bytes: int = 0  # the bytes of its inputs, its residual and its output

    @property
    def as_source(self) -> str:
        """The name that its readers record as their `source`.

        A residual is part of the name, because runtimes fuse a residual with the norm that follows it.
        """
        return f"{self.operator} + residual" if "Residual" in self.epilogue else self.operator

    @property
    def is_dynamic_int8(self) -> bool:
        """Whether it is a MatMulInteger or ConvInteger, whose input is quantized anew in each run."""
        gives_floats = "Scale" in self.epilogue and "Quantize" not in self.epilogue
        return self.precision == "int8" and self.operator in ("MatMul", "Conv") and gives_floats


@dataclass(frozen=True)
class LayerCount:
    """A group of equal layers with the same kind of producer, and how often the workload runs them."""

    layer: FusedLayer
    runs: float  # the number of layers, each weighted by its model's weight
    count: int = 1  # the number of layers, unweighted
    source: str = ""  # `as_source` of the layer that makes its first input; empty for an input of the model
    forks: bool = False  # whether an earlier layer also reads its first input, so that it opens a branch
    footprint_bytes: int = 0  # its model's weights and largest activations, to the nearest power of two


@dataclass(frozen=True)
class Statistics:
    """The layers of a whole workload, or of a proxy."""

    counts: tuple[LayerCount, ...]  # sorted, to hide the order of the models' layers
    runs: float = 1.0  # the sum of the models' weights
    uncounted: tuple[tuple[str, float], ...] = ()  # operators of unknown cost, and their runs


@dataclass(frozen=True)
class Step:
    """A layer and the sources of its operands: one for each input, and then one for a residual.

    A source is the index of an earlier step, or None for a new network input of the required shape. A source
    whose shape differs has the same number of values, and is reshaped.
    """

    layer: FusedLayer
    sources: tuple[int | None, ...]
    glue: bool = False  # whether it only joins other steps, and represents no layer of the workload


@dataclass(frozen=True)
class Design:
    """The search's result, from which the ONNX file is built. A step that no other reads is an output."""

    steps: tuple[Step, ...]
    scale: float  # the proxy's time, multiplied by this, estimates the workload's
    warnings: tuple[str, ...] = ()  # why its scaled time may be off
    omitted: tuple[FusedLayer, ...] = ()  # the workload's layers that no proxy can hold
