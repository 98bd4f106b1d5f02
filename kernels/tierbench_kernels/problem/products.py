"""Work that multiplies and accumulates: GEMM and convolution."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tierbench_kernels.precision import BYTE, ELEMENTS, Element
from tierbench_kernels.problem.base import Operand, Problem, WindowProblem


@dataclass(frozen=True, kw_only=True)
class Product(Problem):
    """With `quantizes_input`, an int8 product takes fp32 and gives fp32.

    Each call rounds the whole input to 256 steps that span its values and zero, as ONNX's
    DynamicQuantizeLinear does, and the sums are those of the rounded values.
    """

    quantizes_input: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.quantizes_input:
            return
        if self.types.activations.name != "int8" or self.types.activation_block or not self.weights:
            raise ValueError(f"{self.kind}: only products of int8 by constant weights quantize their input")
        if self.epilogue and self.epilogue.thresholds:
            raise ValueError(
                f"{self.kind}: the sums of an input that is quantized are floats, with no thresholds"
            )

    @property
    def inputs(self) -> tuple[Operand, ...]:
        first, *others = super().inputs
        return (first._replace(element=ELEMENTS["fp32"]) if self.quantizes_input else first, *others)

    @property
    def output(self) -> Operand:
        floats = self.quantizes_input and not self.epilogue
        return super().output._replace(element=ELEMENTS["fp32"]) if floats else super().output


@dataclass(frozen=True, kw_only=True)
class GemmProblem(Product):
    """Multiplies (m, k) by (k, n), `batch` times, each time with its own two operands.

    The batch axis leads every shape, and is absent when it is 1. A right operand that is not `constant`,
    as in attention, is a second input and has the precision's weight type.

    In one of GGUF's formats the left operand is fp32, and the weights are n rows of blocks, as bytes.
    """

    kind: ClassVar[str] = "gemm"
    m: int
    n: int
    k: int
    batch: int = 1
    constant: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(1, "m", "n", "k", "batch")
        if self.quantizes_input and self.batch > 1:
            raise ValueError("gemm: only one matrix of weights can go with an input that is quantized")
        if self.types.activation_block and (self.batch > 1 or not self.constant):
            raise ValueError(f"gemm: {self.precision} is a format for one matrix of constant weights")
        if self.k % (multiple := self.types.depth_multiple):
            raise ValueError(f"gemm: {self.precision} needs K to be a multiple of {multiple}, not {self.k}")

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + (f" batch {self.batch}" if self.batch > 1 else "")

    @property
    def weights(self) -> Operand | None:
        return self._right() if self.constant else None

    @property
    def depth(self) -> int:
        return self.k

    def _matrices(self, rows: int, columns: int, element: Element) -> Operand:
        return Operand((self.batch, rows, columns) if self.batch > 1 else (rows, columns), element)

    def _right(self) -> Operand:
        if self.types.activation_block:
            return Operand((self.n, self.types.matrix_bytes(self.k, 1)), BYTE)
        return self._matrices(self.k, self.n, self.types.weights)

    def _sources(self) -> tuple[Operand, ...]:
        left = self._matrices(self.m, self.k, self.types.inputs)
        return (left,) if self.constant else (left, self._right())

    def _result(self) -> Operand:
        return self._matrices(self.m, self.n, self.types.result)


@dataclass(frozen=True, kw_only=True)
class ConvProblem(WindowProblem, Product):
    """A 2D convolution with weights of (H, W, channels / groups, filters).

    The padding is filled with `pad_value`, such as a zero point.
    """

    kind: ClassVar[str] = "conv"
    filters: int
    groups: int = 1
    pad_value: int = 0

    def __post_init__(self) -> None:
        self._require_at_least(1, "filters", "groups")
        super().__post_init__()
        if self.channels % self.groups or self.filters % self.groups:
            raise ValueError(
                f"conv: {self.groups} groups must divide both {self.channels} input channels "
                f"and {self.filters} output channels"
            )
        low, high = (not self.quantizes_input and self.types.activations.limits) or (0, 0)
        if not low <= self.pad_value <= high:
            raise ValueError(f"conv: {self.precision} cannot be padded with {self.pad_value}")

    def __str__(self) -> str:
        return self._describe(f"to {self.filters},") + (f" g{self.groups}" if self.groups > 1 else "")

    @property
    def weights(self) -> Operand:
        return Operand((*self.kernel, self.channels // self.groups, self.filters), self.types.weights)

    @property
    def depth(self) -> int:
        return math.prod(self.kernel) * self.channels // self.groups

    @cached_property
    def padding_macs(self) -> int:
        taps = math.prod((*self.out_size, *self.kernel))
        return self.macs // taps * (taps - self._taps_on_image(0) * self._taps_on_image(1))

    def _taps_on_image(self, axis: int) -> int:
        """Counts the taps along one axis, over all of its windows, that do not fall in the padding."""
        windows, taps = self.out_size[axis], self.kernel[axis]
        stride, dilation, before = self.stride[axis], self.dilation[axis], self.padding[axis]
        after = (windows - 1) * stride + (taps - 1) * dilation + 1 - before - (self.height, self.width)[axis]
        # Each window overhangs an edge by one stride less than the window outside it.
        overhangs = (each for outermost in (before, after) for each in range(outermost, 0, -stride)[:windows])
        return windows * taps - sum(min(taps, -(-overhang // dilation)) for overhang in overhangs)

    def _result(self) -> Operand:
        return Operand((self.batch, *self.out_size, self.filters), self.types.result)


def as_convolution(problem: Problem) -> ConvProblem:
    """Returns the problem as a convolution.

    One matrix of a GEMM becomes a 1x1 convolution of an image that is one pixel wide.
    """
    if isinstance(problem, ConvProblem):
        return problem
    assert isinstance(problem, GemmProblem)
    return ConvProblem(
        height=problem.m,
        width=1,
        channels=problem.k,
        filters=problem.n,
        kernel=(1, 1),
        precision=problem.precision,
    )
