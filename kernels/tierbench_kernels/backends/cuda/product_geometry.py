"""Describes a product to the kernels, with the structs of kernels/product.cuh and kernels/window.cuh."""

import dataclasses
import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tierbench_kernels.backends.cuda.product_operands import FP32, Arithmetic, Panels, Rows
from tierbench_kernels.backends.cuda.structs import DIVISOR, divisor, struct
from tierbench_kernels.problem import ConvProblem, GemmProblem, Problem, as_convolution

# A tap (one window position's channels) of this many words is padded to whole vectors, wasting at most 1/6.
_MIN_PADDED_TAP_WORDS = 16
# The largest count that kernels keep in an int, with room for a tile's overhang.
_MAX_COUNT = (1 << 31) - (1 << 16)

WINDOW = np.dtype(
    [
        ("size", np.uint32, 2),
        ("out_size", DIVISOR, 2),
        ("kernel_height", np.uint32),
        ("kernel_width", DIVISOR),
        ("stride_dilation_corner", np.uint32, 6),
    ]
)
_PRODUCT = np.dtype(
    [
        ("strides", np.int64, 2),
        ("sizes", np.int32, 12),
        ("tap_words", DIVISOR),
        ("window", WINDOW),
    ],
    align=True,
)


class Reading(IntEnum):
    """How a kernel reads the left operand, as in kernels/product.cuh. A quad is four words, read at once."""

    ROWS_OF_QUADS = 0
    TAPS_OF_QUADS = 1
    TAPS_OF_WORDS = 2
    ANY = 3


def window(conv: ConvProblem) -> tuple[object, ...]:
    """Returns the fields of Window in kernels/window.cuh."""
    top, left, bottom, right = conv.padding
    require_countable(conv, conv.height + top + bottom, conv.width + left + right, conv.depth)
    require_countable(conv, conv.batch * conv.height * conv.width, conv.output.size // conv.filters)
    return (
        (conv.height, conv.width),
        [divisor(size) for size in conv.out_size],
        conv.kernel[0],
        divisor(conv.kernel[1]),
        (*conv.stride, *conv.dilation, top, left),
    )


def require_countable(problem: Problem, *counts: int) -> None:
    if max(counts) > _MAX_COUNT:
        raise NotImplementedError(f"cuda: {problem} is too large: it counts to {max(counts)} in 32 bits")


@dataclass(frozen=True)
class Geometry:
    """A product as `matrices` convolutions, each with its own weights.

    A pointwise convolution is reshaped to a batch of one-pixel images.
    """

    conv: ConvProblem
    matrices: int
    arithmetic: Arithmetic

    @classmethod
    def of(cls, problem: Problem, arithmetic: Arithmetic) -> "Geometry":
        conv = as_convolution(problem)
        if conv.kernel == conv.stride == (1, 1) and not any(conv.padding):
            conv = dataclasses.replace(conv, batch=conv.batch * conv.height * conv.width, height=1, width=1)
        return cls(conv, problem.batch if isinstance(problem, GemmProblem) else 1, arithmetic)

    @property
    def rows(self) -> int:
        return self.conv.output.size // self.conv.filters

    @property
    def columns(self) -> int:
        return self.conv.filters // self.conv.groups

    @property
    def is_flat(self) -> bool:
        """Whether each row of the left operand is contiguous."""
        conv = self.conv
        return conv.kernel == (conv.height, conv.width) == (1, 1) and not any(conv.padding)

    @property
    def left(self) -> Rows:
        """The left operand's layout, which has a row for each group of each pixel."""
        conv = self.conv
        channels = conv.channels // conv.groups
        words = self.arithmetic.words(channels)
        if self.arithmetic != FP32 and words >= _MIN_PADDED_TAP_WORDS:
            words += -words % 4
        count = self.matrices * conv.batch * conv.height * conv.width * conv.groups
        return Rows(self.arithmetic, count, channels, words)

    @property
    def right(self) -> Rows | Panels:
        conv, left = self.conv, self.left
        if self.arithmetic == FP32:
            count = self.matrices * conv.depth * conv.groups
            return Rows(FP32, count, self.columns, self.padded_columns)
        sizes = (math.prod(conv.kernel), left.length, conv.groups, self.columns, left.row_words)
        return Panels(self.arithmetic, self.matrices, *sizes)

    @property
    def padded_columns(self) -> int:
        return self.columns + -self.columns % (4 if self.arithmetic == FP32 else Panels.COLUMNS)

    @property
    def depth_words(self) -> int:
        return math.prod(self.conv.kernel) * self.left.row_words

    @property
    def reading(self) -> Reading:
        if self.left.row_words % 4:
            return Reading.TAPS_OF_WORDS
        return Reading.ROWS_OF_QUADS if self.is_flat else Reading.TAPS_OF_QUADS

    def struct(self, split_words: int, writes_packed: bool) -> np.generic:
        """Returns the struct Product of kernels/product.cuh."""
        conv, tap_words = self.conv, self.left.row_words
        pixel_words = conv.groups * tap_words
        image_words = conv.height * conv.width * pixel_words
        right_stride = conv.groups * self.padded_columns
        steps = math.ceil(self.depth_words / Panels.STEP_WORDS)
        require_countable(conv, image_words, right_stride, self.matrices * self.rows, 8 * self.depth_words)
        # The zeros that pad a ternary tap have a set bit, so they count as values.
        depth = 16 * self.depth_words if self.arithmetic.levels == 2 else conv.depth
        require_countable(conv, depth)
        sizes = (
            *(self.rows, self.columns, self.padded_columns, conv.groups),
            *(depth, self.depth_words, split_words),
            *(pixel_words, right_stride, steps, self.reading, writes_packed),
        )
        strides = (image_words, conv.depth * right_stride)
        return struct(_PRODUCT, strides, sizes, divisor(tap_words), window(conv))
