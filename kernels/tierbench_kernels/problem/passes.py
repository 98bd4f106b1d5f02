"""Work without weights, which takes one pass over its inputs."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tierbench_kernels.precision import ELEMENTS
from tierbench_kernels.problem.base import Operand, Problem, Shape, WindowProblem, shape_text

# How many inputs each elementwise operation takes. A comparison gives 0 or 1, and `where` takes its second
# input where its first is not 0, and otherwise its third.
ARITY = {
    "identity": 1,
    **dict.fromkeys(("add", "sub", "mul", "div", "max", "min"), 2),
    **dict.fromkeys(("sigmoid", "tanh", "neg", "abs", "sqrt", "reciprocal", "exp", "log", "erf"), 1),
    "pow": 2,
    "where": 3,
    **dict.fromkeys(("equal", "less", "lessorequal", "greater", "greaterorequal"), 2),
}
# A backend has these norms only if it lists them among its operations.
OPTIONAL_NORMS = ("log-softmax", "layer-norm", "rms-norm")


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
    """Softmax, its logarithm, or one of these, along the last axis. A gain and a shift go in the epilogue.

    lrn         x / (offset + alpha x the mean of `size` nearby squares)^beta
    layer-norm  (x - mean) / sqrt(variance + epsilon)
    rms-norm    x / sqrt(the mean of the squares + epsilon)
    """

    kind: ClassVar[str] = "norm"
    operation: Literal["softmax", "lrn", "log-softmax", "layer-norm", "rms-norm"]
    shape: Shape
    size: int = 1
    alpha: float = 1e-4
    beta: float = 0.75
    offset: float = 1.0
    epsilon: float = 1e-5

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        if self.operation not in ("layer-norm", "rms-norm"):
            del fields["epsilon"]  # saved keys are digests of the other fields
        return fields

    def __str__(self) -> str:
        return f"{self.operation} {shape_text(self.shape)}"

    def _sources(self) -> tuple[Operand, ...]:
        return (self._result(),)

    def _result(self) -> Operand:
        return Operand(self.shape, self.types.activations)


@dataclass(frozen=True, kw_only=True)
class ReduceProblem(Problem):
    """Reduces the last axis to a length of 1."""

    kind: ClassVar[str] = "reduce"
    operation: Literal["mean", "sum", "max"]
    shape: Shape

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.operation not in ("mean", "sum", "max") or min(self.shape, default=0) < 1:
            raise ValueError(f"reduce: there is no {self.operation} along the last axis of {self.shape}")

    def __str__(self) -> str:
        return f"{self.operation} of rows {shape_text(self.shape)}"

    def _sources(self) -> tuple[Operand, ...]:
        return (Operand(self.shape, self.types.activations),)

    def _result(self) -> Operand:
        return Operand((*self.shape[:-1], 1), self.types.activations)


@dataclass(frozen=True, kw_only=True)
class RotaryProblem(Problem):
    """Rotary embedding: turns pairs (a, b) of the last axis to (a cos - b sin, b cos + a sin).

    Only the first `rotated` values turn. Value i pairs with i + rotated / 2, or if `interleaved` with its
    neighbour. The inputs are x, cos and sin. Those two are of `angle_shape`, whose last axis has an angle for
    each pair or for each value that turns, and whose other axes broadcast.
    """

    kind: ClassVar[str] = "rotary"
    shape: Shape
    angle_shape: Shape
    rotated: int
    interleaved: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rotated % 2 or not self.shape or not 0 < self.rotated <= self.shape[-1]:
            raise ValueError(f"rotary: {self.rotated} values of a row of {self.shape} do not make pairs")
        outer = zip(self.angle_shape[-2::-1], self.shape[-2::-1], strict=False)
        fits = 0 < len(self.angle_shape) <= len(self.shape) and all(a in (1, b) for a, b in outer)
        if not fits or self.angle_shape[-1] not in (self.rotated // 2, self.rotated):
            raise ValueError(
                f"rotary: angles of {self.angle_shape} do not fit {self.rotated} of {self.shape}"
            )

    def __str__(self) -> str:
        return f"rotary {shape_text(self.shape)}"

    def _sources(self) -> tuple[Operand, ...]:
        angles = Operand(self.angle_shape, self.types.activations)
        return self._result(), angles, angles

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
