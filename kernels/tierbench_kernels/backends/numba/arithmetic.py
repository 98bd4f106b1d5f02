"""Defines how each precision is multiplied on each processor.

Every method has the same form. A vector lane is an output column. A step takes one 32-bit word of inputs,
broadcast, and one word of weights per lane, each holding 32 / `bits` values. The result is an offset, which
depends only on the column's weights, plus `scale` times the sum of the steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeAlias

from llvmlite import ir
from numba.core import cgutils

from tierbench_kernels.backends.numba.processor import Processor
from tierbench_kernels.backends.numba.vectors import (
    BYTE,
    FLOAT,
    HALF,
    LONG,
    WORD,
    Builder,
    Value,
    call,
    filled,
    shuffled,
    viewed,
)

CHUNK_BYTES = 64  # unconverted input is converted this many bytes at a time
Planes: TypeAlias = Sequence[Value]


def _unchanged(builder: Builder, vector: Value) -> Value:
    return vector


@dataclass(frozen=True, eq=False)
class Arithmetic:
    name: str
    lanes: int
    tile: tuple[int, int]  # the accumulators kept in registers, as (rows, vectors)
    bits: int
    multiply_add: Callable[[Builder, Value, Planes, Planes], Value]  # sums, inputs, weights
    convert: Callable[[Builder, Value], Value] = _unchanged  # converts a chunk of input to words
    is_float: bool = False
    planes: int = 1  # words in a step: 2 for ternary's two bit planes, and otherwise 1
    scale: int = 1
    offset_per_weight: int = 0  # multiplied by the sum of a column's weights, and added to its offset
    offset_per_nonzero: int = 0  # multiplied by the number of a column's nonzero weights, and added too
    padding_reads_one: bool = False  # zero padding reads as 1, because one bit cannot hold 0
    max_sum_steps: int = 1 << 30  # the most steps that a sum can take before it must be widened
    widen: Callable[[Builder, Value], Value] = _unchanged
    lanewise: bool = False  # depthwise: each lane reads its own channel, and nothing is broadcast

    @property
    def value_bytes(self) -> int:
        """The size of one input or weight before conversion."""
        return 4 if self.is_float else 1

    @property
    def step_bytes(self) -> int:
        """The bytes that one step reads from a row's inputs, or from a column's weights."""
        return 4 * self.planes

    def steps(self, values: int) -> int:
        return -(-values * self.bits // 32)


@cache
def choose_arithmetic(processor: Processor, precision: str, lanewise: bool) -> Arithmetic:
    if lanewise and precision in ("ternary", "binary"):
        return choose_arithmetic(processor, "int8", lanewise)
    method = _method(processor, precision, lanewise)
    return replace(method, name=f"{processor.isa} {method.name}")


def _method(processor: Processor, precision: str, lanewise: bool) -> Arithmetic:
    # 6 x 4 sums, 4 weights and an input take 29 of 32 registers; 6 x 2 take 15 of 16.
    lanes, tile = processor.lanes, (6, processor.registers // 8)
    if precision == "fp32":
        name = "depthwise fma" if lanewise else "fma"
        return Arithmetic(name, lanes, tile, 32, _fma, is_float=True, lanewise=lanewise)
    if lanewise:
        return Arithmetic(
            "depthwise int32", lanes, tile, 32, _multiply, partial(_extend, WORD), lanewise=True
        )
    if precision == "int8":
        return _int8(processor, tile)
    return _bitwise(processor, planes=1 if precision == "binary" else 2)


def _int8(processor: Processor, tile: tuple[int, int]) -> Arithmetic:
    """Returns the best int8 method. All are exact, since none saturates and the result fits int32."""
    lanes, features = processor.lanes, processor.features
    if "avx512vnni" in features or ("avxvnni" in features and processor.isa == "avx2"):
        # Its inputs are unsigned, so each is raised by 128 and the offset takes that back.
        return Arithmetic("vnni", lanes, tile, 8, _vnni, _raise_by_128, offset_per_weight=-128)
    if "dotprod" in features:
        return Arithmetic("sdot", lanes, tile, 8, _sdot)
    if processor.isa in _PMADDWD:
        pairs = partial(_pmaddwd, _PMADDWD[processor.isa])
        return Arithmetic("pmaddwd", lanes, tile, 16, pairs, partial(_extend, HALF))
    return Arithmetic("int16 pairs", lanes, (4, tile[1]), 16, _pairs, partial(_extend, HALF))


def _bitwise(processor: Processor, planes: int) -> Arithmetic:
    """Returns the popcount method for binary (one plane) or ternary (two planes).

    A set bit is a negative value, and a binary dot product is K - 2 x (signs that differ).

    A ternary input is the mean of two binary ones, (x < 0) and (x <= 0), masked by the nonzero weights.
    Counting needs spare registers, so the tiles are shorter: 4 x 4 with 32 registers, and 4 x 2 or 2 x 2 with
    16.
    """
    by_word = "avx512vpopcntdq" in processor.features
    arithmetic = Arithmetic(
        f"{'binary' if planes == 1 else 'ternary'} {'popcount' if by_word else 'byte popcount'}",
        processor.lanes,
        (4, 4) if processor.registers == 32 else (4 // planes, 2),
        bits=1,
        multiply_add=partial(_count_differences, WORD if by_word else BYTE),
        convert=_signs if planes == 1 else _sign_pairs,
        planes=planes,
        scale=-2 // planes,
        offset_per_nonzero=1,
        padding_reads_one=planes == 1,
    )
    # A byte gains at most 8 from each plane of a step.
    return arithmetic if by_word else replace(arithmetic, max_sum_steps=255 // (8 * planes), widen=_add_bytes)


def _fma(builder: Builder, sums: Value, inputs: Planes, weights: Planes) -> Value:
    operands = [viewed(builder, vector, FLOAT) for vector in (inputs[0], weights[0], sums)]
    total = call(builder, f"llvm.fmuladd.v{sums.type.count}f32", operands[0].type, *operands)
    return viewed(builder, total, WORD)


def _multiply(builder: Builder, sums: Value, inputs: Planes, weights: Planes) -> Value:
    return builder.add(sums, builder.mul(inputs[0], weights[0]))


def _vnni(builder: Builder, sums: Value, inputs: Planes, weights: Planes) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
    return call(builder, name, sums.type, sums, inputs[0], weights[0])


def _sdot(builder: Builder, sums: Value, inputs: Planes, weights: Planes) -> Value:
    operands = (viewed(builder, vector, BYTE) for vector in (weights[0], inputs[0]))
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *operands)


_PMADDWD = {
    "avx512": "llvm.x86.avx512.pmaddw.d.512",
    "avx2": "llvm.x86.avx2.pmadd.wd",
    "sse2": "llvm.x86.sse2.pmadd.wd",
}


def _pmaddwd(name: str, builder: Builder, sums: Value, inputs: Planes, weights: Planes) -> Value:
    operands = (viewed(builder, vector, HALF) for vector in (inputs[0], weights[0]))
    return builder.add(sums, call(builder, name, sums.type, *operands))


def _pairs(builder: Builder, sums: Value, inputs: Planes, weights: Planes) -> Value:
    """Emulates pmaddwd on any processor. The product of two int8 values fits int16."""
    products = builder.mul(viewed(builder, inputs[0], HALF), viewed(builder, weights[0], HALF))
    wide = _extend(WORD, builder, products)
    even, odd = (shuffled(builder, wide, wide, range(first, wide.type.count, 2)) for first in (0, 1))
    return builder.add(sums, builder.add(even, odd))


def _count_differences(
    element: Value, builder: Builder, sums: Value, inputs: Planes, weights: Planes
) -> Value:
    total = viewed(builder, sums, element)
    for signs in inputs:
        differing = builder.xor(signs, weights[0])
        if len(weights) == 2:
            differing = builder.and_(differing, weights[1])
        name = f"llvm.ctpop.v{total.type.count}i{element.width}"
        total = builder.add(total, call(builder, name, total.type, viewed(builder, differing, element)))
    return viewed(builder, total, WORD)


def _add_bytes(builder: Builder, sums: Value) -> Value:
    for shift, mask in ((8, 0x00FF00FF), (16, 0xFFFF)):
        halves = (sums, builder.lshr(sums, filled(sums, shift)))
        sums = builder.add(*(builder.and_(half, filled(sums, mask)) for half in halves))
    return sums


def _extend(element: Value, builder: Builder, vector: Value) -> Value:
    return builder.sext(vector, ir.VectorType(element, vector.type.count))


def _raise_by_128(builder: Builder, chunk: Value) -> Value:
    return builder.xor(chunk, filled(chunk, -128))


def _signs(builder: Builder, chunk: Value, relation: str = "<") -> Value:
    return builder.bitcast(builder.icmp_signed(relation, chunk, filled(chunk, 0)), LONG)


def _sign_pairs(builder: Builder, chunk: Value) -> Value:
    """Returns the words of the two ternary planes, interleaved.

    It uses shifts because LLVM would send a shuffle through memory, where the load stalls.
    """
    first, second = _signs(builder, chunk), _signs(builder, chunk, "<=")
    low = builder.or_(builder.and_(first, LONG(0xFFFFFFFF)), builder.shl(second, LONG(32)))
    high = builder.or_(builder.lshr(first, LONG(32)), builder.and_(second, LONG(-1 << 32)))
    return cgutils.pack_array(builder, [low, high])
