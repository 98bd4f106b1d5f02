"""Units, the anonymous fused layers that describe a workload or its proxy, and a rough cost for each.

A cost of 1 is the time of one multiply-accumulate on a vector unit. The constants are orders of magnitude
that hold for any processor, and none was fitted. They only say which mismatches matter most: a proxy that
matches every count has the right time whatever the true costs are.
"""

import math
from dataclasses import dataclass

from tierbench.graph.operators import Kind
from tierbench_kernels.problem import Shape

CALL = 100_000.0  # starting a kernel
ACTIVATION_BYTE = 1.0  # from a cache
WEIGHT_BYTE = 3.0  # from memory
_TAP = 4.0  # one element of a pooling or depthwise window, which needs a load of its own
_PER_VALUE = {"elementwise": 8.0, "norm": 40.0, "movement": 16.0, "pool": 8.0, "conversion": 16.0}
_EXP = 50.0  # an exponential or the like, as a vectorised polynomial
_POWER = 500.0  # a power with a fractional exponent, which few libraries vectorise
_LIKE_EXP = frozenset(
    {"Elu", "Erf", "Exp", "Gelu", "Log", "LogSoftmax", "Mish", "Selu"}
    | {"Sigmoid", "Softmax", "Softplus", "Swish", "Tanh"}
)
_FIRST_CHANNELS = 4  # a convolution on so few channels is a network's first
_FEW_ROWS = 8  # a matrix product with fewer is a GEMV


@dataclass(frozen=True)
class Window:
    """Always in two dimensions: a signal is an image of one row. Padding is (top, left, bottom, right)."""

    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: tuple[int, int] = (1, 1)


@dataclass(frozen=True)
class Unit:
    """A layer and all that fuses into it. Reshapes are not units, so a unit may reshape its inputs.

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
    inputs: tuple[Shape, ...]  # those of its first layer, without constants or a residual
    output: Shape
    precision: str = "fp32"
    # The fused epilogue, in order: Bias, Scale, BatchNormalization, Residual, Relu, Clip, Quantize.
    # For Attention, what comes between scores and softmax: Scale, Mask.
    tail: tuple[str, ...] = ()
    window: Window | None = None
    groups: int = 1
    axes: tuple[int, ...] = ()  # Transpose's order; the axes of a softmax, reduction or Concat; LRN's size
    macs: int = 0
    weight_bytes: int = 0
    activation_bytes: int = 0  # its inputs, its residual and its output

    @property
    def as_source(self) -> str:
        """The name that its readers record as their source. Runtimes fuse a residual with the next norm."""
        return f"{self.operator} + residual" if "Residual" in self.tail else self.operator


@dataclass(frozen=True)
class Sample:
    """Equal units with the same kind of source, and how often the workload runs them."""

    unit: Unit
    runs: float  # their number, each times the weight of its model
    count: int = 1  # their number
    source: str = ""  # `as_source` of the unit that makes its first input; empty for an input of the model
    forks: bool = False  # an earlier unit reads its first input too, so it opens a branch
    footprint_bytes: int = 0  # its model's weights and largest activations, to the nearest power of two


@dataclass(frozen=True)
class Statistics:
    samples: tuple[Sample, ...]  # sorted, to hide the order of the models' layers
    models: int = 1
    runs: float = 1.0  # the sum of the models' weights
    uncounted: tuple[tuple[str, float], ...] = ()  # operators of unknown cost, and their runs


def family_of(unit: Unit) -> str:
    """Names the kind of kernel that a unit runs on, such as "depthwise conv" or "gemv"."""
    if unit.operator == "ConvTranspose":
        return "transposed conv"
    if unit.kind == "conv":
        return _conv_family(unit)
    if unit.kind == "gemm":
        if len(unit.inputs) > 1:
            return "gemm of activations"
        return "gemv" if math.prod(unit.output[:-1]) < _FEW_ROWS else "gemm"
    return unit.kind if unit.macs else unit.operator


def _conv_family(unit: Unit) -> str:
    channels, taps = unit.inputs[0][1], taps_of(unit)
    if 1 < unit.groups == channels:
        return "depthwise conv"
    if channels <= _FIRST_CHANNELS:
        return "first conv"
    return "pointwise conv" if taps == 1 else "conv" if taps <= 9 else "wide-window conv"


def taps_of(unit: Unit) -> int:
    return math.prod((unit.window or Window()).kernel)


def values_of(unit: Unit) -> int:
    """The number of values that it writes or, for a pool, reads."""
    return (
        max(map(math.prod, (*unit.inputs[:1], unit.output)))
        if unit.kind == "pool"
        else math.prod(unit.output)
    )


def arithmetic(unit: Unit) -> float:
    """The cost of the unit's arithmetic alone, without its memory traffic."""
    if unit.kind == "attention":
        scores = unit.groups * math.prod(unit.output[:-1]) * unit.inputs[-1][-2]
        return unit.macs + _EXP * scores
    if unit.kind == "recurrent":  # each step reads the state's weights again, for a few rows
        return unit.macs * (1 + 2 * ACTIVATION_BYTE / unit.output[1]) + CALL * unit.output[0]
    if unit.macs:
        return unit.macs * (_TAP if family_of(unit) == "depthwise conv" else 1.0)
    if unit.window:
        return _TAP * math.prod(unit.output) * taps_of(unit)
    if unit.operator in ("LRN", "Pow"):
        return _POWER * values_of(unit)
    return values_of(unit) * (_EXP if unit.operator in _LIKE_EXP else _PER_VALUE.get(unit.kind, 8.0))


def cost(unit: Unit) -> float:
    return CALL + arithmetic(unit) + ACTIVATION_BYTE * unit.activation_bytes + WEIGHT_BYTE * unit.weight_bytes


def intensity(unit: Unit) -> float:
    """Operations per byte."""
    return 2 * unit.macs / max(unit.weight_bytes + unit.activation_bytes, 1)


@dataclass(frozen=True)
class Step:
    """A unit and where its operands come from: one source for each input, then one for a residual.

    A source is the index of an earlier step, or None for a new input of the network, in the shape that is
    wanted. A source of another shape has as many values, and is reshaped.
    """

    unit: Unit
    sources: tuple[int | None, ...]
    glue: bool = False  # it only joins the others, and stands for nothing in the workload


@dataclass(frozen=True)
class Blueprint:
    """The search's result, from which the ONNX file is built. A step that no other reads is an output."""

    steps: tuple[Step, ...]
    scale: float  # the proxy's time, times this, estimates the workload's
    notes: tuple[str, ...] = ()  # warnings for the user, such as about work that could not be represented
    omitted: tuple[Unit, ...] = ()  # the workload's units that no proxy can hold
