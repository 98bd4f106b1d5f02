"""A network as tierbench sees it: layers in running order, with their work, bytes and weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from tierbench.graph.operators import Attributes, Kind
from tierbench.graph.operators import QParams as QParams
from tierbench.graph.subgraphs import Subgraphs
from tierbench_kernels.precision import LAYER_PRECISIONS, Array
from tierbench_kernels.problem import Epilogue, Problem, Shape

_Attributes = TypeVar("_Attributes", bound=Attributes)
PRODUCT_KINDS: frozenset[Kind] = frozenset({"conv", "gemm", "attention", "recurrent"})

# The contents of a model input: one number that fills the tensor, or all of its elements.
Numbers: TypeAlias = int | float | tuple[int | float, ...]


UNIT_QPARAMS = QParams(1.0, 0)


@dataclass(frozen=True)
class Value:
    """A tensor that flows between layers. `bits` is its width after any quantizer."""

    name: str
    shape: Shape
    bits: int
    element: str = "fp32"  # the narrowest element type that holds it, or `index` for indices and masks
    qparams: QParams | None = field(default=None, compare=False)  # set if the tensor is quantized per tensor
    integer: bool = field(default=False, compare=False)  # the model gives it an integer type, not a float one
    scale_bits: float = 0  # each value's share of the scales and zero points of a block-scaled tensor
    dtype: str = field(default="float32", compare=False)  # its type in the model, as NumPy names it
    data: Array | None = field(default=None, compare=False, repr=False)  # the values of a small constant

    @property
    def number(self) -> float | None:
        """The value of a constant with one element, or None for any other tensor."""
        return float(self.data.item()) if self.data is not None and self.data.size == 1 else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dense_bytes(self) -> int:
        return -(-(self.size * self.bits + round(self.size * self.scale_bits)) // 8)


@dataclass(frozen=True)
class Work:
    """`calls` runs of one problem. For example, a recurrent layer repeats a small GEMM at every time step."""

    problem: Problem
    calls: int = 1


@dataclass(frozen=True)
class Effect:
    """A layer's computation, expressed as a kernel epilogue so that it can be fused.

    For a convolution or GEMM, it is what the layer applies to its own accumulators, such as its bias. `axis`
    is the output axis that the scale and bias run along, or None if both are scalars. For a quantizer,
    `qparams` holds its scale and zero point, if they are constant scalars.
    """

    epilogue: Epilogue
    axis: int | None = None
    qparams: QParams | None = None


@dataclass(frozen=True)
class Layer:
    name: str
    operator: str
    kind: Kind
    precision: str  # the narrowest of tierbench's precisions that holds the operands
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    work: tuple[Work, ...]  # empty where no kind of problem describes the layer; its bytes still count
    weights: int = 0  # the elements in `matrices`, excluding any shared with an earlier layer
    matrices: tuple[Value, ...] = ()  # its weight tensors; one that layers share has the same name in each
    constants: tuple[Value, ...] = ()  # its other constants: biases, scales, tables
    selects: bool = False  # it is a lookup or the like, which reads no more values than it writes
    effect: Effect | None = None  # None where no epilogue can express it
    operands: tuple[Value | None, ...] = ()  # all inputs, constant or not, named as in the model file
    attributes: Attributes | None = field(default=None, compare=False)
    # How many elements a run reads of each table that it reads only in part, keyed by the table's name.
    picked: Mapping[str, int] = field(default_factory=dict, compare=False)
    made_from: tuple[str, ...] = field(default=(), compare=False)  # see `originals`

    @property
    def originals(self) -> tuple[str, ...]:
        """The names of the model's layers that this one stands for, wholly or in part."""
        return self.made_from or (self.name,)

    @cached_property
    def macs(self) -> int:
        return sum(work.problem.macs * work.calls for work in self.work)

    @cached_property
    def padding_macs(self) -> int:
        return sum(work.problem.padding_macs * work.calls for work in self.work)

    @cached_property
    def weight_bytes(self) -> int:
        """The bytes of the constants that one run reads."""
        return sum(map(self.read_bytes, (*self.matrices, *self.constants)))

    @cached_property
    def activation_bytes(self) -> int:
        """The bytes of the inputs read and the outputs written."""
        written_bytes = 0 if self.kind == "view" else sum(value.dense_bytes for value in self.outputs)
        return sum(map(self.read_bytes, self.inputs)) + written_bytes

    @property
    def intensity(self) -> float | None:
        """Operations per byte, or None for a layer that moves no bytes."""
        moved_bytes = self.weight_bytes + self.activation_bytes
        return 2 * self.macs / moved_bytes if moved_bytes else None

    def attributes_of(self, kind: type[_Attributes]) -> _Attributes:
        """Returns the layer's attributes if they are of class `kind`, and otherwise that class's defaults."""
        return self.attributes if isinstance(self.attributes, kind) else kind()

    def read_bytes(self, value: Value) -> int:
        """Returns how many bytes of `value`, one of the layer's inputs or constants, a run reads."""
        if self.kind == "view":
            return 0
        if value.name in self.picked:
            return replace(value, shape=(min(self.picked[value.name], value.size),)).dense_bytes
        if self.selects and self.outputs[0].size < value.size:
            return replace(value, shape=self.outputs[0].shape).dense_bytes
        return value.dense_bytes


@dataclass(frozen=True)
class Uncounted:
    """A node whose cost is unknown, which is not the same as zero."""

    name: str
    operator: str
    reason: str
    inputs: tuple[str, ...] = ()  # the tensors that it reads, which a plan must not fuse away
    constants: tuple[Value, ...] = ()  # its weights, which still count towards the memory footprint
    outputs: tuple[Value, ...] = field(default=(), compare=False)  # a scalar stands for an unknown shape


class Quantized(NamedTuple):
    """A quantized tensor, equal to codes x scale.

    The scale broadcasts to the codes. Any zero point has already been subtracted from the codes.
    """

    codes: Array
    scale: Array


class Weights(ABC):
    """A graph's constants, by the names in its layers' `operands`. Each model format supplies its own.

    A tensor is loaded when it is asked for, and is not kept. It may be a read-only map of the model's file.
    """

    @abstractmethod
    def __getitem__(self, name: str) -> Array:
        """Returns the dequantized values. Raises NotImplementedError if they cannot be computed."""

    def quantized(self, name: str) -> Quantized:
        return Quantized(self[name], np.ones((), np.float32))


@dataclass(frozen=True)
class Graph:
    name: str
    digest: str  # identifies the model and its bound shapes, whatever the file is called
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    layers: tuple[Layer, ...]
    uncounted: tuple[Uncounted, ...] = ()
    notes: tuple[str, ...] = ()  # assumptions that the user should hear of, such as a batch axis taken as 1
    batch: int = 1  # the size of its batch axis; 1 if it has none
    retyped: str | None = None  # the precision that its layers were given, for timing only
    family: str | None = None  # like `digest`, but independent of the batch size
    weights_only: bool = False  # retyping it to integers quantizes only the products that have weights
    values: tuple[tuple[str, Numbers], ...] = ()  # by name, inputs that were given a value or affect the work
    # Its argument is the seed for generated weights. It is None if the graph has no weights to run with.
    open_weights: Callable[[int], Weights] | None = field(default=None, compare=False, repr=False)
    # Given the graph, it reads the model again with its fused and integer operators written as plain ones.
    # It is None if the model has none.
    decompose: "Callable[[Graph], Graph] | None" = field(default=None, compare=False, repr=False)
    # It is None if the executor cannot leave any of the graph's nodes to ONNX Runtime.
    subgraphs: Subgraphs | None = field(default=None, compare=False, repr=False)

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)

    @property
    def weights(self) -> int:
        """The number of weights. A tensor that several layers share counts once."""
        return sum(layer.weights for layer in self.layers)

    @property
    def repeated_weight_bytes(self) -> int:
        """The bytes of weights that one run reads again, since several layers share them."""
        reads = [
            (matrix.name, layer.read_bytes(matrix)) for layer in self.layers for matrix in layer.matrices
        ]
        return sum(size for _, size in reads) - sum(dict(reads).values())

    @property
    def precision(self) -> str:
        """The precision of most of its MACs."""
        return max(
            LAYER_PRECISIONS,
            key=lambda name: sum(each.macs for each in self.layers if each.precision == name),
        )


def original_names(layers: Iterable[Layer]) -> tuple[str, ...]:
    """Returns the names of the model's layers whose work these layers do.

    A view that is only a part of one, such as a QLinearConv's DequantizeLinear, does none of its work.
    """
    working = (layer for layer in layers if layer.kind != "view" or layer.name in layer.originals)
    return tuple(dict.fromkeys(name for layer in working for name in layer.originals))


def without_subnormals(weights: Array) -> Array:
    """Flushes subnormal fp32 or bf16 weights to zero. Returns the same array if there are none.

    Weight decay leaves subnormals behind, and they can slow a product tenfold.
    """
    if weights.dtype.name not in ("float32", "bfloat16"):
        return weights
    tiny = np.finfo(np.float32).tiny
    subnormal = (-tiny < weights) & (weights < tiny) & (weights != 0)
    return np.where(subnormal, np.zeros((), weights.dtype), weights) if subnormal.any() else weights


def numbers_text(numbers: Numbers) -> str:
    """Formats the numbers in the syntax of --value."""
    return ",".join(map(str, numbers if isinstance(numbers, tuple) else [numbers]))


def shape_text(shape: Iterable[object]) -> str:
    """Formats a shape as users type it, such as 1x3x224x224."""
    return "x".join(map(str, shape)) or "a scalar"


def shape_of(layers: Sequence[Layer]) -> str:
    """Describes a step's shape as text: its layers' products, or its last layer's outputs if it has none."""
    products = [str(each.problem) for layer in layers if layer.macs for each in layer.work]
    outputs = ["x".join(map(str, value.shape)) for layer in layers[-1:] for value in layer.outputs]
    return "; ".join(products or outputs)
