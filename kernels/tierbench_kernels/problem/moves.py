"""Work that picks values out of a tensor, without arithmetic."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from tierbench_kernels.precision import ELEMENTS
from tierbench_kernels.problem.base import Operand, Problem, Shape, shape_text


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, kw_only=True)
class CopyProblem(Problem):
    """Output (i, j, ...) is value offset + i x strides[0] + j x strides[1] + ... of the flattened input."""

    kind: ClassVar[str] = "copy"
    source_shape: Shape
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def sliced(cls, shape: Shape, slices: tuple[slice, ...], precision: str = "fp32") -> "CopyProblem":
        """Takes a slice of each of the first axes, as NumPy does."""
        slices += (slice(None),) * (len(shape) - len(slices))
        ranges = [range(size)[each] for size, each in zip(shape, slices, strict=True)]
        pairs = list(zip(ranges, _strides(shape), strict=True))
        return cls(
            source_shape=shape,
            shape=tuple(map(len, ranges)),
            strides=tuple(each.step * stride for each, stride in pairs),
            offset=sum(each.start * stride for each, stride in pairs),
            precision=precision,
        )

    @classmethod
    def expanded(cls, shape: Shape, whole: Shape, precision: str = "fp32") -> "CopyProblem":
        aligned = (1,) * (len(whole) - len(shape)) + shape
        if len(shape) > len(whole) or any(a not in (1, b) for a, b in zip(aligned, whole, strict=True)):
            raise ValueError(f"copy: {shape} does not broadcast to {whole}")
        strides = tuple(step * (size > 1) for size, step in zip(aligned, _strides(aligned), strict=True))
        return cls(source_shape=shape, shape=whole, strides=strides, precision=precision)

    @classmethod
    def tiled(cls, shape: Shape, repeats: Shape, precision: str = "fp32") -> "CopyProblem":
        """The output is (repeats[0], shape[0], repeats[1], ...), which reshapes to that of a Tile."""
        whole = tuple(size for pair in zip(repeats, shape, strict=True) for size in pair)
        strides = tuple(each for stride in _strides(shape) for each in (0, stride))
        return cls(source_shape=shape, shape=whole, strides=strides, precision=precision)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epilogue or not 0 < len(self.shape) == len(self.strides):
            raise ValueError(f"copy: each axis of {self.shape} needs a stride, and there is no epilogue")
        self._require_at_least(1, "shape")
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        first, last = (self.offset + sum(end(0, each) for each in reaches) for end in (min, max))
        if first < 0 or last >= math.prod(self.source_shape):
            raise ValueError(f"copy: values {first} to {last} are not all inside {self.source_shape}")

    def __str__(self) -> str:
        return f"copy {shape_text(self.source_shape)} to {shape_text(self.shape)}"

    @property
    def activation_bytes(self) -> int:
        return min(self.inputs[0].dense_bytes, self.output.dense_bytes) + self.output.dense_bytes

    def _sources(self) -> tuple[Operand, ...]:
        return (Operand(self.source_shape, self.types.activations),)

    def _result(self) -> Operand:
        return Operand(self.shape, self.types.activations)


@dataclass(frozen=True, kw_only=True)
class PadProblem(Problem):
    """Widens each axis, as NumPy's `pad` does. `value` is as it is stored, such as a zero point."""

    kind: ClassVar[str] = "pad"
    shape: Shape
    before: Shape
    after: Shape
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    value: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epilogue or not 0 < len(self.shape) == len(self.before) == len(self.after):
            raise ValueError(f"pad: each axis of {self.shape} needs two widths, and there is no epilogue")
        self._require_at_least(1, "shape")
        self._require_at_least(0, "before", "after")
        if self.mode not in ("constant", "edge", "reflect", "wrap"):
            raise ValueError(f"pad: the mode must be constant, edge, reflect or wrap, not {self.mode!r}")
        limits = self.types.activations.limits
        if limits and self.value not in range(limits[0], limits[1] + 1):
            raise ValueError(f"pad: {self.precision} cannot be padded with {self.value}")

    def __str__(self) -> str:
        return f"{self.mode} pad {shape_text(self.shape)} to {shape_text(self.output.shape)}"

    def _sources(self) -> tuple[Operand, ...]:
        return (Operand(self.shape, self.types.activations),)

    def _result(self) -> Operand:
        sizes = zip(self.before, self.shape, self.after, strict=True)
        return Operand(tuple(map(sum, sizes)), self.types.activations)


@dataclass(frozen=True, kw_only=True)
class GatherProblem(Problem):
    """Replaces `axis` of a table of `shape` by int32 indices, which are an input. Negative ones wrap.

    The table has the precision's activation type. It is the weights if `constant`, and otherwise the input
    before the indices. A call raises ValueError if an index is out of range.
    """

    kind: ClassVar[str] = "gather"
    shape: Shape
    index_shape: Shape
    axis: int = 0
    constant: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.axis < len(self.shape):
            raise ValueError(f"gather: {self.shape} has no axis {self.axis}")
        self._require_at_least(1, "shape")
        if self.epilogue and (self.axis == len(self.shape) - 1 or self.epilogue.thresholds):
            raise ValueError("gather: an epilogue needs channels after the axis, and has no thresholds")

    def __str__(self) -> str:
        return f"gather {shape_text(self.output.shape)} from {shape_text(self.shape)}"

    @property
    def table(self) -> Operand:
        return Operand(self.shape, self.types.activations)

    @property
    def weights(self) -> Operand | None:
        return self.table if self.constant else None

    @property
    def picked(self) -> Operand:
        """As much of the table as a call can read."""
        return self.table._replace(shape=(min(self.table.size, self.output.size),))

    @property
    def weight_bytes(self) -> int:
        return self.picked.dense_bytes if self.constant else 0

    @property
    def activation_bytes(self) -> int:
        skipped_bytes = 0 if self.constant else self.table.dense_bytes - self.picked.dense_bytes
        return super().activation_bytes - skipped_bytes

    def _sources(self) -> tuple[Operand, ...]:
        indices = Operand(self.index_shape, ELEMENTS["int32"])
        return (indices,) if self.constant else (self.table, indices)

    def _result(self) -> Operand:
        shape = (*self.shape[: self.axis], *self.index_shape, *self.shape[self.axis + 1 :])
        return Operand(shape, self.types.activations)
