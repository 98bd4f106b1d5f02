"""The layout of each precision's operands in 32-bit words, and the launches that pack them."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tierbench_kernels.backends.cuda.gpu import Buffer, Kernel, Launch
from tierbench_kernels.backends.cuda.structs import struct

# From sm_90, 1-bit products use AND in place of XOR, and so need the number of set bits in each column.
# This must agree with kCountsBits in kernels/mma_arithmetic.cuh.
BIT_COUNT_ARCHITECTURE = 90
KERNELS = (_PACK_ROWS, _PACK_PANELS, _COUNT_BITS) = (
    Kernel("operands.cu", "pack_rows"),
    Kernel("operands.cu", "pack_panels"),
    Kernel("operands.cu", "count_column_bits", min_architecture=BIT_COUNT_ARCHITECTURE),
)
WORD_BYTES = 4
_THREADS, _WARP = 256, 32
_PACKING = np.dtype([("words", np.int64), ("sizes", np.int32, 10)], align=True)


@dataclass(frozen=True)
class Arithmetic:
    """How one precision is multiplied. All but fp32 name a struct in kernels/mma_arithmetic.cuh."""

    name: str
    instruction: str
    value_bytes: int  # the size of a value in a plain tensor
    min_architecture: int
    levels: int = 0  # bits that stand for one value on the 1-bit tensor cores
    weights_per_byte: int = 1  # narrow weights are widened in registers

    def words(self, values: int) -> int:
        if self.levels:
            return math.ceil(values / 32) * self.levels
        return math.ceil(values * self.value_bytes / WORD_BYTES)

    def filled_with(self, value: int) -> tuple[int, int]:
        """Returns the two words that, repeated, fill a convolution's padding with `value`.

        They differ only for ternary, whose two bit planes alternate word by word. Binary is always padded
        with +1, and a float only with 0.
        """
        if self.levels == 2:
            return 0xFFFFFFFF * (value < 0), 0xFFFFFFFF * (value < 1)
        word = 0 if self.levels else value % 256 * 0x01010101
        return word, word


FP32 = Arithmetic("Fp32", "fma", 4, 0)
INT8 = Arithmetic("Int8", "int8 mma", 1, 75)
INT2_WEIGHTS = Arithmetic("Int2Weights", "int8 mma", 1, 75, weights_per_byte=4)
ARITHMETIC = {
    "fp32": FP32,
    "fp16": Arithmetic("Fp16", "fp16 mma", 2, 75),
    "bf16": Arithmetic("Bf16", "bf16 mma", 2, 80),
    "fp8": Arithmetic("Fp8", "fp8 mma", 1, 89),
    "int8": INT8,
    "int4-int8": Arithmetic("Int4Weights", "int8 mma", 1, 75, weights_per_byte=2),
    "ternary-int8": INT2_WEIGHTS,
    "ternary": Arithmetic("Ternary", "b1 mma", 1, 75, levels=2),
    "binary": Arithmetic("Binary", "b1 mma", 1, 75, levels=1),
}


@dataclass(frozen=True)
class Rows:
    """A layout of `count` rows of `length` values, each padded with zeros to `row_words`."""

    arithmetic: Arithmetic
    count: int
    length: int
    row_words: int

    @property
    def nbytes(self) -> int:
        return self.count * self.row_words * WORD_BYTES

    @property
    def is_plain(self) -> bool:
        """Whether a plain tensor already has this layout, and needs no packing."""
        arithmetic = self.arithmetic
        return not arithmetic.levels and self.length * arithmetic.value_bytes == self.row_words * WORD_BYTES

    def packing(self, values: Buffer, words: Buffer) -> Launch:
        sizes = (1, self.length, 1, 1, self.row_words, 0, 0)
        return _packing(_PACK_ROWS, self, sizes, values, words)


@dataclass(frozen=True)
class Panels:
    """The right operand, packed in panels of 32 columns as kernels/panels.cuh describes.

    Before packing, its values have the shape (matrices, taps, channels, groups, columns).
    """

    COLUMNS: ClassVar[int] = 32
    STEP_WORDS: ClassVar[int] = 8  # a step is one mma instruction's slice of K: this many words of a left row
    is_plain: ClassVar[bool] = False

    arithmetic: Arithmetic
    matrices: int
    taps: int
    channels: int
    groups: int
    columns: int
    tap_words: int  # the words in one tap of the left operand

    @property
    def steps(self) -> int:
        return math.ceil(self.taps * self.tap_words / self.STEP_WORDS)

    @property
    def count(self) -> int:
        return self.matrices * self.groups * math.ceil(self.columns / self.COLUMNS)

    @property
    def nbytes(self) -> int:
        step_bytes = self.COLUMNS * self.STEP_WORDS * WORD_BYTES // self.arithmetic.weights_per_byte
        return self.count * self.steps * step_bytes

    def packing(self, values: Buffer, words: Buffer) -> Launch:
        panels_across = math.ceil(self.columns / self.COLUMNS)
        sizes = (
            self.taps,
            self.channels,
            self.groups,
            self.columns,
            self.tap_words,
            self.steps,
            panels_across,
        )
        return _packing(_PACK_PANELS, self, sizes, values, words)

    def bit_counting(self, words: Buffer, counts: Buffer) -> Launch:
        """Returns the launch that writes the number of set bits in each column, as int32."""
        return Launch(_COUNT_BITS, (self.count, 1, 1), (_WARP, 1, 1), (words, counts, np.int32(self.steps)))


def _packing(
    kernel: Kernel, layout: Rows | Panels, sizes: tuple[int, ...], values: Buffer, words: Buffer
) -> Launch:
    arithmetic, count = layout.arithmetic, layout.nbytes // WORD_BYTES
    packing_struct = struct(
        _PACKING, count, (arithmetic.value_bytes, arithmetic.levels, arithmetic.weights_per_byte, *sizes)
    )
    return Launch(
        kernel, (math.ceil(count / _THREADS), 1, 1), (_THREADS, 1, 1), (values, words, packing_struct)
    )
