"""Stages the window: the input that a block of outputs reads, padded and converted to words once.

The window is a grid of cells. A cell holds one pixel's channels or, if so few channels would leave words
mostly empty, a whole row of the kernel. Rows and columns that the stride skips are left out, and the images
of a batch are stacked, so that a block may span several. A patch is the cells that one output pixel reads.
"""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from tierbench_kernels.backends.numba.arithmetic import CHUNK_BYTES, Arithmetic
from tierbench_kernels.backends.numba.compiler import Kernel, routine
from tierbench_kernels.backends.numba.vectors import (
    ADDRESS,
    BYTE,
    INTEGER,
    Builder,
    Value,
    copy_bytes,
    filled,
    first_lanes,
    inlined,
    load,
    pointer,
)
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem

_FEW_CHANNELS = 32


class Window(NamedTuple):
    # The source image.
    height: int
    width: int
    top: int
    left: int
    pixel_bytes: int
    # How the cells sample the source image.
    row_step: int
    column_step: int
    span: int  # pixels in a cell
    source_bytes: int
    # The grid.
    image_rows: int
    cells: int  # in a row
    cell_bytes: int
    inner_first: int  # cells from `inner_first` up to `inner_last` hold no padding
    inner_last: int
    # Where the outputs' patches lie in the grid.
    patch_rows: int
    stride_rows: int
    stride_cells: int


def lay_out(problem: ConvProblem, arithmetic: Arithmetic) -> tuple[Window, Array]:
    """Returns the window, and each step's byte offset within a patch, as (cells, steps in a cell)."""
    channels = problem.channels if arithmetic.lanewise else problem.channels // problem.groups
    has_few_channels = problem.groups == 1 and problem.dilation[1] == 1 and channels < _FEW_CHANNELS
    span = problem.kernel[1] if has_few_channels else 1
    row_step, rows, stride_rows, row_taps = _axis(problem, 0, problem.kernel[0])
    column_step, cells, stride_cells, cell_taps = _axis(problem, 1, problem.kernel[1] // span)

    steps = arithmetic.steps(span * channels)
    cell_bytes = steps * arithmetic.step_bytes
    if cell_bytes % 1024 == 0:  # or a tile's rows would all fall in one set of the cache
        cell_bytes += 64
    top, left = problem.padding[:2]
    inner_first = min(-(-left // column_step), cells)
    window = Window(
        height=problem.height,
        width=problem.width,
        top=top,
        left=left,
        pixel_bytes=problem.channels * arithmetic.value_bytes,
        row_step=row_step,
        column_step=column_step,
        span=span,
        source_bytes=span * channels * arithmetic.value_bytes,
        image_rows=rows,
        cells=cells,
        cell_bytes=cell_bytes,
        inner_first=inner_first,
        inner_last=max(min((left + problem.width - span) // column_step + 1, cells), inner_first),
        patch_rows=int(row_taps[-1]) + 1,
        stride_rows=stride_rows,
        stride_cells=stride_cells,
    )
    corners = (row_taps[:, None] * cells + cell_taps).reshape(-1, 1) * cell_bytes
    return window, corners + np.arange(1 if arithmetic.lanewise else steps) * arithmetic.step_bytes


def _axis(problem: ConvProblem, axis: int, taps: int) -> tuple[int, int, int, Array]:
    """Returns the pixels between cells along an axis, and then its extent, stride and taps in cells."""
    stride, dilation = problem.stride[axis], problem.dilation[axis] if taps > 1 else 0
    step = math.gcd(stride, dilation)
    extent = ((problem.out_size[axis] - 1) * stride + (taps - 1) * dilation) // step + 1
    return step, extent, stride // step, np.arange(taps, dtype=np.int64) * (dilation // step)


def stage_routine(arithmetic: Arithmetic) -> Kernel:
    """Returns the routine that fills a window.

    Cells are converted in whole chunks, so each may write past its end. They go in order, so the next cell
    overwrites that.
    """
    staged_bytes = arithmetic.steps(CHUNK_BYTES // arithmetic.value_bytes) * arithmetic.step_bytes

    @inlined(types.void, ADDRESS, ADDRESS, INTEGER)
    def convert_chunk(builder: Builder, target: Value, source: Value, count: Value) -> None:
        chunk = load(builder, ir.VectorType(BYTE, CHUNK_BYTES), source)
        chunk = builder.select(first_lanes(builder, count, CHUNK_BYTES, BYTE), chunk, filled(chunk, 0))
        words = arithmetic.convert(builder, chunk)
        builder.store(words, pointer(builder, words.type, target), align=1)

    @routine(arithmetic.name)
    def convert_cell(target: int, source: int, count: int) -> None:
        while count > CHUNK_BYTES:
            convert_chunk(target, source, CHUNK_BYTES)
            target += staged_bytes
            source += CHUNK_BYTES
            count -= CHUNK_BYTES
        convert_chunk(target, source, count)

    @routine(arithmetic.name)
    def stage(
        w: Window, first: int, last: int, images: int, end: int, pad: int, spare: int, target: int
    ) -> None:
        """Fills rows `first` to `last`. Nothing from `end` on is read; `pad` is a source cell of padding."""
        image, row = first // w.image_rows, first % w.image_rows
        source_step = w.column_step * w.pixel_bytes
        for _ in range(first, last):
            y = row * w.row_step - w.top
            source = images + ((image * w.height + y) * w.width - w.left) * w.pixel_bytes
            inside = 0 <= y < w.height
            inner_last = w.inner_last if inside else 0
            readable_bytes = end - source - w.source_bytes - CHUNK_BYTES
            while inner_last > 0 and (inner_last - 1) * source_step > readable_bytes:
                inner_last -= 1
            for cell in range(w.cells):
                cell_source = source
                if not w.inner_first <= cell < inner_last:
                    x = cell * w.column_step - w.left
                    low = max(-x, 0) * w.pixel_bytes
                    high = min((w.width - x) * w.pixel_bytes, w.source_bytes)
                    cell_source = pad
                    if inside and low < high:
                        copy_bytes(spare, pad, w.source_bytes)
                        copy_bytes(spare + low, source + low, high - low)
                        cell_source = spare
                convert_cell(target, cell_source, w.source_bytes)
                source += source_step
                target += w.cell_bytes
            row += 1
            if row == w.image_rows:
                image, row = image + 1, 0

    return stage
