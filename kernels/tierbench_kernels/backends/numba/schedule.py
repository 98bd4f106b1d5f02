"""Splits a problem into independent tasks, and sizes them for the caches.

A line is one row of one output image. A task takes one group, a block of lines and a share of the columns. It
goes through its share in sweeps of columns, and through each sweep's depth in passes of steps.
"""

import math
from typing import NamedTuple

from tierbench_kernels.backends.numba.arithmetic import CHUNK_BYTES, Arithmetic
from tierbench_kernels.backends.numba.tile import PIXEL_ENTRY_BYTES
from tierbench_kernels.backends.numba.window import Window
from tierbench_kernels.problem import ConvProblem, Shape

# A window and a sweep's weights stay in L2 together.
_WINDOW_BYTES = 128 << 10
_SWEEP_BYTES = 128 << 10
_PASS_STEPS = 512
# A block of fewer pixels would not repay fetching the weights, so its window may exceed _WINDOW_BYTES.
_MIN_BLOCK_PIXELS = 96
_DEEP_WINDOW_BYTES = 8 << 20
_MAX_WINDOW_BYTES = 1 << 30  # distances within a window are int32
# Waking a Python thread takes about as long as this many vector multiply-adds.
_STEPS_PER_THREAD = 200_000
_STEPS_PER_STORE = 8  # storing a vector of outputs takes about as long as this many
_TASKS_PER_THREAD = 4


class Schedule(NamedTuple):
    threads: int
    tasks: int
    # The output.
    out_height: int
    out_width: int
    lines: int
    columns: int  # the columns of one group
    output_pitch: int
    # The strides from one group to the next.
    input_group_bytes: int
    output_group_bytes: int
    # How the work is split.
    blocks: int
    block_lines: int
    shares: int
    share_columns: int
    sweep_columns: int  # the columns whose weights every row of a block reuses, one pass at a time
    pass_steps: int
    # Offsets in a thread's scratch memory: the pixel table, a spare unconverted cell, and the window.
    spare_offset: int
    window_offset: int
    scratch_bytes: int


def schedule(
    problem: ConvProblem, arithmetic: Arithmetic, window: Window, shape: Shape, threads: int
) -> Schedule:
    """Returns the schedule for weights of `shape`, which is (groups, cells, values in a cell, columns).

    If `shape` has more groups than the problem, they are the matrices of a batched GEMM, stored one after
    another.
    """
    groups, cells, values, columns = shape
    (out_height, out_width), (tile_rows, tile_vectors) = problem.out_size, arithmetic.tile
    lines, steps, panel = (
        problem.batch * out_height,
        cells * arithmetic.steps(values),
        tile_vectors * arithmetic.lanes,
    )
    panels = _ceil(columns, panel)
    # With fewer rows than a tile, fetching the weights dominates, so the time is about that of a whole tile.
    vectors = groups * max(lines * out_width, tile_rows) * _ceil(columns, arithmetic.lanes)
    work = vectors * (steps * arithmetic.planes + _STEPS_PER_STORE)
    threads = max(min(threads, work // _STEPS_PER_THREAD), 1)
    tasks_per_group = _ceil(_TASKS_PER_THREAD * threads, groups) if threads > 1 else 1

    row_bytes = window.cells * window.cell_bytes
    line_bytes = window.stride_rows * row_bytes + out_width * PIXEL_ENTRY_BYTES
    min_lines = max(min(_ceil(_MIN_BLOCK_PIXELS, out_width), _DEEP_WINDOW_BYTES // line_bytes), 1)
    blocks = max(
        lines // max(_WINDOW_BYTES // line_bytes, min_lines), min(tasks_per_group, lines // min_lines), 1
    )
    blocks = max(blocks, min(_ceil(tasks_per_group, panels), lines))
    block_lines = _ceil(lines, blocks)
    lines_multiple = tile_rows // math.gcd(tile_rows, out_width)
    if block_lines > lines_multiple:
        block_lines = min(_round_up(block_lines, lines_multiple), lines)
    blocks = _ceil(lines, block_lines)
    share_columns = _ceil(panels, _ceil(tasks_per_group, blocks)) * panel
    shares = _ceil(columns, share_columns)
    pass_steps = _ceil(steps, _ceil(steps, _PASS_STEPS))

    image_boundaries = min(problem.batch - 1, _ceil(block_lines - 1, out_height))
    rows = (block_lines - 1) * window.stride_rows + window.patch_rows
    rows += image_boundaries * max(window.patch_rows - window.stride_rows, 0)
    if rows * row_bytes > _MAX_WINDOW_BYTES:
        raise NotImplementedError(
            f"numba: the padded input under one row of outputs is over 1 GiB in {problem}"
        )
    spare_offset = _round_up(block_lines * out_width * PIXEL_ENTRY_BYTES, CHUNK_BYTES)
    window_offset = spare_offset + _round_up(window.source_bytes, CHUNK_BYTES)
    is_batched = groups > problem.groups
    return Schedule(
        threads=min(threads, groups * blocks * shares),
        tasks=groups * blocks * shares,
        out_height=out_height,
        out_width=out_width,
        lines=lines,
        columns=columns,
        output_pitch=4 * problem.filters,
        input_group_bytes=window.source_bytes * (lines if is_batched else 1),
        output_group_bytes=4 * columns * (lines if is_batched else 1),
        blocks=blocks,
        block_lines=block_lines,
        shares=shares,
        share_columns=share_columns,
        sweep_columns=max(_SWEEP_BYTES // (pass_steps * arithmetic.step_bytes * panel), 1) * panel,
        pass_steps=pass_steps,
        spare_offset=spare_offset,
        window_offset=window_offset,
        scratch_bytes=window_offset + rows * row_bytes + 4 * CHUNK_BYTES,  # the last chunk may widen fourfold
    )


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _round_up(count: int, size: int) -> int:
    return _ceil(count, size) * size
