"""Transposition and concatenation: kernels/move.cu."""

import math
from collections.abc import Sequence

import numpy as np

from tierbench_kernels.backend import Step
from tierbench_kernels.backends.cuda.gpu import Buffer, Gpu, Launch
from tierbench_kernels.backends.cuda.passes.geometry import (
    THREAD_ITEMS,
    THREADS,
    Axis,
    divide_up,
    kernels_of,
    launch,
    merged_axes,
    next_power_of_two,
    walk,
)
from tierbench_kernels.backends.cuda.structs import DIVISOR, divisor, struct
from tierbench_kernels.backends.cuda.tensors import Launcher, device_step
from tierbench_kernels.backends.walks import broadcast_strides
from tierbench_kernels.problem import ConcatProblem, TransposeProblem

_COPY_UNIT_BYTES = (16, 4, 1)
KERNELS = kernels_of(
    "move.cu",
    *(f"{name}_{unit}" for name in ("gather", "concat") for unit in _COPY_UNIT_BYTES),
    *(f"transpose_{cells}" for cells in ("bytes", "squares", "words")),
)
_TILE_CELLS = THREADS * THREAD_ITEMS
_TILE_AXIS = np.dtype([("tiles", DIVISOR), *((name, np.uint32) for name in ("size", "stride", "shift"))])
_MAX_CONCAT_INPUTS = 8
_PARTS = np.dtype(
    [
        ("each", [("input", np.uint64), ("start", np.uint32), ("width", np.uint32)], _MAX_CONCAT_INPUTS),
        ("width", DIVISOR),
        *((name, np.uint32) for name in ("first", "output_width", "count")),
    ]
)


def transposition(gpu: Gpu, problem: TransposeProblem) -> Step:
    shape, itemsize = problem.output.shape, problem.output.element.dtype.itemsize
    strides = broadcast_strides(problem.shape, problem.shape)
    axes = merged_axes(shape, tuple(strides[axis] for axis in problem.order), broadcast_strides(shape, shape))
    if axes[0][1] == 1:
        return device_step(gpu, problem, _gather(gpu, axes, itemsize), "copy of rows")
    return device_step(gpu, problem, _tiled_transpose(gpu, axes, itemsize), "tiled transposition")


def _widest_copy_unit(row_bytes: int) -> int:
    return next(unit for unit in _COPY_UNIT_BYTES if row_bytes % unit == 0)


def _gather(gpu: Gpu, axes: Sequence[Axis], itemsize: int) -> Launcher:
    unit = _widest_copy_unit(axes[0][0] * itemsize)
    unit_values = unit // itemsize
    axes = [
        (axes[0][0] // unit_values, 1, 0),
        *((size, stride // unit_values, 0) for size, stride, _ in axes[1:]),
    ]
    kernel, count, walk_struct = KERNELS[f"gather_{unit}"], math.prod(axis[0] for axis in axes), walk(axes)
    gpu.load(kernel)
    return lambda inputs, out: [
        launch(kernel, count, inputs[0], out, walk_struct, np.uint32(count), items=THREAD_ITEMS)
    ]


def _tiled_transpose(gpu: Gpu, axes: Sequence[Axis], itemsize: int) -> Launcher:
    written, *others = axes
    read = others.pop([axis[1] for axis in others].index(1))
    cell_side = 4 if itemsize == 1 and read[0] % 4 == written[0] % 4 == 0 else 1
    kernel = KERNELS["transpose_" + ("squares" if cell_side == 4 else "bytes" if itemsize == 1 else "words")]
    gpu.load(kernel)

    read_size, written_size = read[0] // cell_side, written[0] // cell_side
    short_side = max(2, min(next_power_of_two(min(read_size, written_size)), math.isqrt(_TILE_CELLS)))
    read_length = short_side if read_size < written_size else _TILE_CELLS // short_side
    blocks, tile_axes = math.prod(axis[0] for axis in others), []
    for size, stride, length in [
        (read_size, read[2], read_length),
        (written_size, written[1], _TILE_CELLS // read_length),
    ]:
        tiles = divide_up(size, length)
        blocks *= tiles
        tile_axes.append(
            struct(_TILE_AXIS, divisor(tiles), size, stride // cell_side, length.bit_length() - 1)
        )
    walk_struct = walk([(size, first // cell_side, second // cell_side) for size, first, second in others])
    return lambda inputs, output: [
        launch(kernel, blocks * THREADS, inputs[0], output, *tile_axes, walk_struct)
    ]


def concatenation(gpu: Gpu, problem: ConcatProblem) -> Step:
    itemsize = problem.output.element.dtype.itemsize
    unit = _widest_copy_unit(math.gcd(*problem.widths) * itemsize)
    kernel, widths = KERNELS[f"concat_{unit}"], [width * itemsize // unit for width in problem.widths]
    gpu.load(kernel)

    def launch_from(inputs: Sequence[Buffer], output: Buffer, first: int) -> Launch:
        own_widths = widths[first : first + _MAX_CONCAT_INPUTS]
        sources = [
            (inputs[first + i].address, sum(own_widths[:i]), width) for i, width in enumerate(own_widths)
        ]
        sources += sources[-1:] * (_MAX_CONCAT_INPUTS - len(sources))
        count = problem.rows * sum(own_widths)
        parts = struct(_PARTS, sources, divisor(sum(own_widths)), sum(widths[:first]), sum(widths), count)
        return launch(kernel, count, parts, output, items=THREAD_ITEMS)

    def launcher(inputs: Sequence[Buffer], output: Buffer) -> list[Launch]:
        return [launch_from(inputs, output, first) for first in range(0, len(widths), _MAX_CONCAT_INPUTS)]

    return device_step(gpu, problem, launcher, "concat")
