"""The micro-kernel, which accumulates a tile of a few rows by a few vectors in registers.

`pixels` points into a table with two addresses for each row: its inputs, and its columns' offsets. `taps` is
a table of how far each step's input lies from a row's first, so one loop walks a GEMM's row and a
convolution's patch alike. Each vector of columns has its own stream of weights.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tierbench_kernels.backends.numba.arithmetic import Arithmetic
from tierbench_kernels.backends.numba.compiler import Kernel, routine
from tierbench_kernels.backends.numba.vectors import (
    ADDRESS,
    FLOAT,
    INTEGER,
    LONG,
    WORD,
    Builder,
    Value,
    Words,
    call,
    filled,
    first_lanes,
    inlined,
    load,
    pointer,
    read_int32,
    splat,
    viewed,
)

PIXEL_ENTRY_BYTES = 16


class Pass(NamedTuple):
    """Steps `first` to `last` of columns `left` to `right`, whose weights all rows of a block reuse."""

    first: int
    last: int
    left: int
    right: int
    taps: int
    weights: int
    stream_bytes: int
    output_pitch: int


def tile_routine(arithmetic: Arithmetic, rows: int, vectors: int) -> Kernel:
    """Returns the routine for a tile of this size. Only a tile of one vector may be partly filled."""
    lanes, max_sum_steps, lanewise = arithmetic.lanes, arithmetic.max_sum_steps, arithmetic.lanewise
    sums_type = types.UniTuple(Words(lanes), rows * vectors)
    add_step = _step(arithmetic, sums_type, rows, vectors)
    store = _store(arithmetic, sums_type, rows, vectors)

    @inlined(sums_type)
    def zeros(builder: Builder) -> Value:
        return ir.ArrayType(ir.VectorType(WORD, lanes), rows * vectors)(None)

    @routine(f"{arithmetic.name} {rows}x{vectors}")
    def tile(p: Pass, pixels: int, output: int, column: int) -> None:
        weights = p.weights + column // lanes * p.stream_bytes
        channel_bytes = 4 * column if lanewise else 0
        first = p.first
        while first < p.last:
            sums, stop = zeros(), min(first + max_sum_steps, p.last)
            for step in range(first, stop):
                tap = read_int32(p.taps, step) + channel_bytes
                sums = add_step(sums, pixels, tap, weights, p.stream_bytes, step)
            store(sums, pixels, output, p.output_pitch, column, p.right, first == 0)
            first = stop

    return tile


def _step(arithmetic: Arithmetic, sums_type: Any, rows: int, vectors: int) -> Any:
    lanes, planes = arithmetic.lanes, range(arithmetic.planes)
    words, vector_bytes = ir.VectorType(WORD, lanes), 4 * lanes

    @inlined(sums_type, sums_type, ADDRESS, INTEGER, ADDRESS, INTEGER, INTEGER)
    def add_step(
        builder: Builder,
        sums: Value,
        pixels: Value,
        tap: Value,
        weights: Value,
        stream_bytes: Value,
        step: Value,
    ) -> Value:
        step_offset = builder.mul(step, LONG(lanes * arithmetic.step_bytes))
        streams = [builder.add(weights, builder.mul(stream_bytes, LONG(v))) for v in range(vectors)]
        loaded = [
            [load(builder, words, stream, step_offset, p * vector_bytes) for p in planes]
            for stream in streams
        ]
        for row in range(rows):
            source = load(builder, LONG, pixels, row * PIXEL_ENTRY_BYTES)
            inputs = [splat(builder, load(builder, WORD, source, tap, 4 * p), lanes) for p in planes]
            for vector in range(vectors):
                if arithmetic.lanewise:
                    inputs = [load(builder, words, source, tap, vector * vector_bytes)]
                index = row * vectors + vector
                total = arithmetic.multiply_add(
                    builder, builder.extract_value(sums, index), inputs, loaded[vector]
                )
                sums = builder.insert_value(sums, total, index)
        return sums

    return add_step


def _store(arithmetic: Arithmetic, sums_type: Any, rows: int, vectors: int) -> Any:
    lanes = arithmetic.lanes
    words = ir.VectorType(WORD, lanes)

    def add(builder: Builder, before: Value, sums: Value) -> Value:
        if arithmetic.is_float:
            return viewed(builder, builder.fadd(*(viewed(builder, v, FLOAT) for v in (before, sums))), WORD)
        return builder.add(
            before, builder.mul(arithmetic.widen(builder, sums), filled(sums, arithmetic.scale))
        )

    @inlined(types.void, sums_type, ADDRESS, ADDRESS, INTEGER, INTEGER, INTEGER, types.boolean)
    def store(
        builder: Builder,
        sums: Value,
        pixels: Value,
        output: Value,
        pitch: Value,
        column: Value,
        columns: Value,
        is_first: Value,
    ) -> None:
        """Adds the sums to the offsets if `is_first`, and else to the output of the earlier steps."""
        column_bytes = builder.mul(column, LONG(4))
        mask = first_lanes(builder, builder.sub(columns, column), lanes, WORD)
        totals = iter(cgutils.unpack_tuple(builder, sums))
        for row in range(rows):
            target = builder.add(output, builder.mul(pitch, LONG(row)))
            source = builder.select(
                is_first, load(builder, LONG, pixels, row * PIXEL_ENTRY_BYTES + 8), target
            )
            for vector in range(vectors):
                old, new = (
                    pointer(builder, words, at, column_bytes, 4 * lanes * vector) for at in (source, target)
                )
                if vectors > 1:
                    builder.store(add(builder, builder.load(old, align=4), next(totals)), new, align=4)
                    continue
                before = call(
                    builder, f"llvm.masked.load.v{lanes}i32.p0", words, old, WORD(4), mask, words(None)
                )
                after = add(builder, before, next(totals))
                call(builder, f"llvm.masked.store.v{lanes}i32.p0", ir.VoidType(), after, new, WORD(4), mask)

    return store
