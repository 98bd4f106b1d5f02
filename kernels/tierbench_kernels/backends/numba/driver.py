"""The compiled loop that each thread runs: take a task, stage its input window, and compute its tiles."""

from functools import cache
from typing import NamedTuple

from numba import types

from tierbench_kernels.backends.numba.arithmetic import Arithmetic
from tierbench_kernels.backends.numba.compiler import Kernel, compile_kernel, routine
from tierbench_kernels.backends.numba.schedule import Schedule
from tierbench_kernels.backends.numba.tile import PIXEL_ENTRY_BYTES, Pass, tile_routine
from tierbench_kernels.backends.numba.vectors import address, fetch_and_increment, write_int64
from tierbench_kernels.backends.numba.window import Window, stage_routine
from tierbench_kernels.precision import Array


class Tables(NamedTuple):
    taps: Array  # int32: bytes from a patch's first step to each of its steps
    pad: Array  # uint8: one unconverted cell of padding, plus a chunk that may be read past it
    row_kinds: Array  # int64: bytes that each output row adds to the address of its offsets
    column_kinds: Array  # int64: the same for each output column


@cache
def driver(arithmetic: Arithmetic) -> Kernel:
    stage, sweep = stage_routine(arithmetic), _sweep_routine(arithmetic)

    def run_tasks(
        w: Window,
        s: Schedule,
        tables: Tables,
        words: Array,
        offsets: Array,
        images: Array,
        output: Array,
        counter: Array,
        scratch: Array,
    ) -> None:
        pixels, taps, pad = address(scratch), address(tables.taps), address(tables.pad)
        window, end, steps = pixels + s.window_offset, address(images) + len(images), len(tables.taps)
        staged_block = -1
        while True:
            task = fetch_and_increment(address(counter))
            if task >= s.tasks:
                return
            block, share = task // s.shares, task % s.shares
            group, first = block // s.blocks, block % s.blocks * s.block_lines
            last = min(first + s.block_lines, s.lines)
            if block != staged_block:
                group_offsets = address(offsets) + group * offsets.strides[0]
                top, bottom = _list_pixels(w, s, tables, first, last, window, group_offsets, pixels)
                source = address(images) + group * s.input_group_bytes
                stage(w, top, bottom, source, end, pad, pixels + s.spare_offset, window)
                staged_block = block

            weights = address(words) + group * words.strides[0]
            target = address(output) + group * s.output_group_bytes + first * s.out_width * s.output_pitch
            share_end = min((share + 1) * s.share_columns, s.columns)
            for left in range(share * s.share_columns, share_end, s.sweep_columns):
                right = min(left + s.sweep_columns, share_end)
                for step in range(0, steps, s.pass_steps):
                    stop = min(step + s.pass_steps, steps)
                    part = Pass(step, stop, left, right, taps, weights, words.strides[1], s.output_pitch)
                    sweep(part, pixels, (last - first) * s.out_width, target)

    raw_bytes = types.Array(types.uint8, 1, "C", readonly=True)
    int32s, int64s = (types.Array(kind, 1, "C") for kind in (types.int32, types.int64))
    return compile_kernel(
        run_tasks,
        arithmetic.name,
        types.NamedUniTuple(types.int64, len(Window._fields), Window),
        types.NamedUniTuple(types.int64, len(Schedule._fields), Schedule),
        types.NamedTuple([int32s, raw_bytes, int64s, int64s], Tables),
        types.Array(types.int32, 5, "C"),
        types.Array(types.int32, 2, "C"),
        raw_bytes,
        raw_bytes,
        int64s,
        raw_bytes,
    )


@routine("pixels")
def _list_pixels(
    w: Window, s: Schedule, tables: Tables, first: int, last: int, window: int, offsets: int, entry: int
) -> tuple[int, int]:
    """Writes the pixel table for output lines `first` to `last`, and returns the window rows they read."""
    y = first % s.out_height
    top = first // s.out_height * w.image_rows + y * w.stride_rows
    row = bottom = top
    for _ in range(first, last):
        patch = window + (row - top) * w.cells * w.cell_bytes
        line_offsets = offsets + tables.row_kinds[y]
        for x in range(s.out_width):
            write_int64(entry, patch + x * w.stride_cells * w.cell_bytes)
            write_int64(entry + 8, line_offsets + tables.column_kinds[x])
            entry += PIXEL_ENTRY_BYTES
        y, row, bottom = y + 1, row + w.stride_rows, row + w.patch_rows
        if y == s.out_height:
            y, row = 0, bottom
    return top, bottom


def _sweep_routine(arithmetic: Arithmetic) -> Kernel:
    """Returns a routine that computes a pass in whole tiles, with single rows and vectors for the rest."""
    (rows, vectors), lanes = arithmetic.tile, arithmetic.lanes
    full_tile, one_vector_tile, one_row_tile, smallest_tile = (
        tile_routine(arithmetic, r, v) for r in (rows, 1) for v in (vectors, 1)
    )

    @routine(arithmetic.name)
    def sweep(p: Pass, pixels: int, rows_left: int, output: int) -> None:
        while rows_left > 0:
            tall, column = rows_left >= rows, p.left
            while column < p.right:
                wide = p.right - column >= vectors * lanes
                if tall and wide:
                    full_tile(p, pixels, output, column)
                elif tall:
                    one_vector_tile(p, pixels, output, column)
                elif wide:
                    one_row_tile(p, pixels, output, column)
                else:
                    smallest_tile(p, pixels, output, column)
                column += vectors * lanes if wide else lanes
            done = rows if tall else 1
            rows_left -= done
            pixels += done * PIXEL_ENTRY_BYTES
            output += done * p.output_pitch

    return sweep
