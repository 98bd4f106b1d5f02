"""Cuts a product into blocks of pixels and slices of depth to suit the caches and the threads."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from tierbench_kernels.backends.cython._driver import ROWS
from tierbench_kernels.backends.cython.layout import Kernel, Layout
from tierbench_kernels.backends.cython.window import Window
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem

# A block's inputs, a slice of weights and the next slice fit an L2 of 512 KB together.
_BLOCK_BYTES = 256 << 10
_SLICE_BYTES = 128 << 10
# At least enough to pay for fetching the weights, and few enough to write the output in order.
_BLOCK_PIXELS = (144, 288)
_BLOCK_LINES = 16  # output lines per block, where neighbouring blocks would stage the same input lines
_MAX_BLOCK_PIXELS = 2048
_MIN_STEPS_FOR_THREADS = 1 << 14  # fewer vector steps take less time than waking a thread
_UNITS_PER_THREAD = 8  # with this many work units per thread, an uneven share costs little


class Sizes(TypedDict):
    threads: int
    blocks: int
    block_pixels: int  # the pixels of the largest block
    block_lines: int
    bursts: int
    slice_bursts: int
    out_bytes: int
    out_group_stride: int
    out_stride: int


@dataclass(frozen=True)
class Schedule:
    """A burst is what a tile sums in registers before it adds to the output; a slice is several bursts."""

    sizes: Sizes
    blocks: Array  # (first pixel, end pixel, first staged line, end line)
    runs: Array  # (offset, steps); see interface.pxd
    bursts: Array  # (first run, first step) of each burst, and a last row with the totals


def _even_boundaries(total: int, parts: int) -> Array:
    return np.arange(parts + 1) * total // parts


def _block_count(conv: ConvProblem, layout: Layout, window: Window, threads: int) -> int:
    pixels = len(window.origins)
    fitting = _BLOCK_BYTES * pixels // (len(window.lines) * window.staging["staged_bytes"])
    fewest, most = _BLOCK_PIXELS
    if window.reach > 1:
        most = max(most, min(_BLOCK_LINES * conv.out_size[1], _MAX_BLOCK_PIXELS))
    count = -(-pixels // min(max(fitting, fewest), most))
    units = layout.groups * layout.panels
    while count * units % threads and count * units < _UNITS_PER_THREAD * threads:
        count += 1
    return min(count, -(-pixels // ROWS))


def _blocks(window: Window, count: int) -> Array:
    pixels = len(window.origins)
    edges = np.minimum(_even_boundaries(-(-pixels // ROWS), count) * ROWS, pixels)
    first, last = (window.origins[at] // window.staging["staged_bytes"] for at in (edges[:-1], edges[1:] - 1))
    return np.stack([edges[:-1], edges[1:], first, last + window.reach], axis=1)


def plan_schedule(
    conv: ConvProblem, matrices: int, kernel: Kernel, layout: Layout, window: Window, threads: int
) -> Schedule:
    steps = len(window.offsets)
    if len(window.origins) * layout.groups * layout.panels * layout.vectors * steps < _MIN_STEPS_FOR_THREADS:
        threads = 1
    blocks = _blocks(window, _block_count(conv, layout, window, threads))

    slice_steps = _SLICE_BYTES // layout.step_bytes
    burst_steps = kernel.burst_steps or slice_steps
    cuts = _even_boundaries(steps, -(-steps // burst_steps))
    edges = np.union1d(cuts, np.flatnonzero(np.diff(window.offsets) != kernel.input_bytes) + 1)

    matrix_bytes = 4 * conv.output.size
    sizes = Sizes(
        threads=threads,
        blocks=len(blocks),
        block_pixels=int(np.max(blocks[:, 1] - blocks[:, 0])),
        block_lines=int(np.max(blocks[:, 3] - blocks[:, 2])),
        bursts=len(cuts) - 1,
        slice_bursts=slice_steps // burst_steps,
        out_bytes=matrices * matrix_bytes,
        out_group_stride=matrix_bytes if matrices > 1 else 4 * layout.columns,
        out_stride=4 * conv.filters,
    )
    runs = np.stack([window.offsets[edges[:-1]], np.diff(edges)], axis=1)
    return Schedule(sizes, blocks, runs, np.stack([np.searchsorted(edges, cuts), cuts], axis=1))
