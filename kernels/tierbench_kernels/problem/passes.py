"""Work without weights, which takes one pass over its inputs."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from tierbench_kernels.precision import ELEMENTS
from tierbench_kernels.problem.base import Operand, Problem, Shape, WindowProblem, shape_text


@dataclass(frozen=True, kw_only=True)
class PoolProblem(WindowProblem):
    """Max or average pooling.

    Padding is ignored, except that an average with `counts_padding` counts it as zeros.

    An average of integers is fractional, so it needs an epilogue to say how it is stored.
    """

    kind: ClassVar[str] = "pool"
    operation: Literal["max", "average"]
    counts_padding: bool = False

    def __str__(self) -> str:
        return self._describe(self.operation)

    def _result(self) -> Operand:
        return Operand((self.batch, *self.out_size, self.channels), self.types.activations)


@dataclass(frozen=True, kw_only=True)
class ElementwiseProblem(Problem):
    """Applies `operation` in fp32 to inputs that broadcast to `shape`. Integer results need an epilogue.

    Inputs are of the precision's activation type, unless `input_elements` gives each its own.
    """

    kind: ClassVar[str] = "elementwise"
    operation: str
    shape: Shape
    input_shapes: tuple[Shape, ...]
    input_elements: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.operation} {shape_text(self.shape)}"

    def _sources(self) -> tuple[Operand, ...]:
        names = self.input_elements or [self.types.activations.name] * len(self.input_shapes)
        pairs = zip(self.input_shapes, names, strict=True)
        return tuple(Operand(shape, ELEMENTS[name]) for shape, name in pairs)

    def _result(self) -> Operand:
        return Operand(self.shape, self.types.activations)


@dataclass(frozen=True, kw_only=True)
class ConversionProblem(Problem):
    """Converts values to another element type, or between the layouts that the step's formats name.

    With an epilogue, whose output is then the `target`, it quantizes, dequantizes, normalises or clips.
    """

    kind: ClassVar[str] = "conversion"
    shape: Shape
    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source} to {self.target} {shape_text(self.shape)}"

    def _sources(self) -> tuple[Operand, ...]:
        return (Operand(self.shape, ELEMENTS[self.source]),)

    def _result(self) -> Operand:
        return Operand(self.shape, ELEMENTS[self.target])


@dataclass(frozen=True, kw_only=True)
class NormProblem(Problem):
    """Softmax along the last axis; or LRN, x / (offset + alpha x the mean of `size` nearby squares)^beta."""

    kind: ClassVar[str] = "norm"
    operation: Literal["softmax", "lrn"]
    shape: Shape
    size: int = 1
    alpha: float = 1e-4
    beta: float = 0.75
    offset: float = 1.0

    def __str__(self) -> str:
        return f"{self.operation} {shape_text(self.shape)}"

    def _sources(self) -> tuple[Operand, ...]:
        return (self._result(),)

    def _result(self) -> Operand:
        return Operand(self.shape, self.types.activations)


@dataclass(frozen=True, kw_only=True)
class TransposeProblem(Problem):
    """Axis i of the output is axis `order[i]` of the input."""

    kind: ClassVar[str] = "transpose"
    shape: Shape
    order: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epilogue or sorted(self.order) != list(range(len(self.shape))):
            raise ValueError(f"transpose: {self.order} must list each axis once, and takes no epilogue")

    def __str__(self) -> str:
        return f"transpose {shape_text(self.shape)} to {shape_text(self.output.shape)}"

    def _sources(self) -> tuple[Operand, ...]:
        return (Operand(self.shape, self.types.activations),)

    def _result(self) -> Operand:
        return Operand(tuple(self.shape[axis] for axis in self.order), self.types.activations)


@dataclass(frozen=True, kw_only=True)
class ConcatProblem(Problem):
    """Joins matrices of `rows` rows side by side.

    To join tensors along any axis, fold that axis and the later ones into `widths`.
    """

    kind: ClassVar[str] = "concat"
    rows: int
    widths: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epilogue or not self.widths:
            raise ValueError("concat: it needs an input, and takes no epilogue")
        self._require_at_least(1, "rows", "widths")

    def __str__(self) -> str:
        return f"concat {self.rows}x({'+'.join(map(str, self.widths))})"

    def _sources(self) -> tuple[Operand, ...]:
        return tuple(Operand((self.rows, width), self.types.activations) for width in self.widths)

    def _result(self) -> Operand:
        return Operand((self.rows, sum(self.widths)), self.types.activations)
