"""Pooling: kernels/pool.cu."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tierbench_kernels.backend import PACKED_CHANNELS, Constants, Request, Step
from tierbench_kernels.backends.cuda.epilogue import DeviceEpilogue
from tierbench_kernels.backends.cuda.gpu import Buffer, Gpu, Launch
from tierbench_kernels.backends.cuda.passes.geometry import (
    THREAD_ITEMS,
    THREADS,
    divide_up,
    kernels_of,
    launch,
    next_power_of_two,
    saturating_threads,
)
from tierbench_kernels.backends.cuda.structs import DIVISOR, divisor, struct
from tierbench_kernels.backends.cuda.tensors import Launcher, device_step
from tierbench_kernels.backends.packing import packed_sides
from tierbench_kernels.backends.windows import has_empty_window
from tierbench_kernels.problem import THRESHOLD_LEVELS, PoolProblem

KERNELS = kernels_of(
    "pool.cu",
    *(f"pool_{values}_{width}" for values in ("floats", "bytes") for width in (1, 4)),
    *("select_bytes_4", "select_bits_1", "select_bits_4"),
)
_AXIS = np.dtype(
    [("outputs", DIVISOR), *((name, np.uint32) for name in ("size", "stride", "dilation", "padding"))]
)
_WINDOW = np.dtype(
    [
        *((name, _AXIS) for name in ("y", "x")),
        *((name, DIVISOR) for name in ("vectors", "kernel_width")),
        *((name, np.uint32) for name in ("taps", "items")),
    ]
)
# Threads of a block that share a window; this leaves 8 adjacent threads to read whole memory sectors.
_MAX_SLICES = 32
_TAPS_PER_LAUNCH = (
    32  # a thread reads about this many window positions in the time that a second launch takes
)
_MAX_PARTS = 1024


def prepare(gpu: Gpu, problem: PoolProblem, request: Request) -> Step:
    if has_empty_window(problem):
        raise NotImplementedError(f"cuda: a window of pool {problem} holds nothing but padding")
    packed, _ = packed_sides(request)
    element, taps = problem.inputs[0].element, math.prod(problem.kernel)
    copies_bytes = problem.epilogue is None and element.dtype.itemsize == 1
    if packed:
        words = problem.channels // PACKED_CHANNELS * THRESHOLD_LEVELS[element.name]
        width = 1 if words % 4 else 4
        launcher = _max_copy_launcher(gpu, problem, f"select_bits_{width}", words // width)
    elif copies_bytes and problem.channels % 16 == 0 and taps <= _TAPS_PER_LAUNCH:
        launcher = _max_copy_launcher(gpu, problem, "select_bytes_4", problem.channels // 16)
    else:
        launcher = _pool(gpu, problem, request.constants)
    return device_step(gpu, problem, launcher, f"{problem.operation} pool", packed=(packed, packed))


def _window(problem: PoolProblem, vectors: int) -> tuple[np.generic, int]:
    """Returns the kernel's window struct, and the number of output vectors that it covers."""
    sizes, outputs = (problem.height, problem.width), map(divisor, problem.out_size)
    axes = zip(outputs, sizes, problem.stride, problem.dilation, problem.padding[:2], strict=True)
    taps, items = math.prod(problem.kernel), problem.output.size // problem.channels * vectors
    return struct(_WINDOW, *axes, divisor(vectors), divisor(problem.kernel[1]), taps, items), items


def _max_copy_launcher(gpu: Gpu, problem: PoolProblem, name: str, vectors: int) -> Launcher:
    kernel, (window, items) = KERNELS[name], _window(problem, vectors)
    gpu.load(kernel)
    return lambda inputs, output: [launch(kernel, items, inputs[0], output, window)]


def _threads_per_window(gpu: Gpu, problem: PoolProblem) -> int:
    """Returns how many threads should share a window. It exceeds 1 if too few windows would fill the GPU."""
    items = problem.output.size // _vector_width(problem)
    return max(1, min(saturating_threads(gpu.card) // items, math.prod(problem.kernel) // THREAD_ITEMS))


def _vector_width(problem: PoolProblem) -> int:
    return 1 if problem.channels % 4 else 4


def _pool(gpu: Gpu, problem: PoolProblem, constants: Constants) -> Launcher:
    """Returns a launcher. A window too large for one block is pooled in parts, which are then combined."""
    taps = math.prod(problem.kernel)
    # A denominator of 0 tells the kernel to divide by the number of taps that lie inside the image.
    denominator = (
        1 if problem.operation == "max" else taps * (problem.counts_padding or not any(problem.padding))
    )
    epilogue = DeviceEpilogue(gpu, problem, constants)
    parts = min(_threads_per_window(gpu, problem) // _MAX_SLICES, _MAX_PARTS)
    if parts < 2 or not denominator or taps <= _MAX_SLICES * _TAPS_PER_LAUNCH:
        return _pool_launcher(gpu, problem, epilogue, denominator)

    pixels = problem.output.size // problem.channels
    combining = PoolProblem(
        operation=problem.operation, height=parts, width=pixels, channels=problem.channels, kernel=(parts, 1)
    )
    no_epilogue = DeviceEpilogue(
        gpu, dataclasses.replace(problem, precision="fp32", epilogue=None), constants
    )
    first, second = (
        _pool_launcher(gpu, problem, no_epilogue, 1, parts),
        _pool_launcher(gpu, combining, epilogue, denominator),
    )
    totals = gpu.allocate(combining.inputs[0].dense_bytes)
    return lambda inputs, output: [*first(inputs, totals), *second([totals, *inputs[1:]], output)]


def _pool_launcher(
    gpu: Gpu, problem: PoolProblem, epilogue: DeviceEpilogue, denominator: int, parts: int = 1
) -> Launcher:
    width, values = _vector_width(problem), "floats" if problem.precision == "fp32" else "bytes"
    kernel, (window, items) = KERNELS[f"pool_{values}_{width}"], _window(problem, problem.channels // width)
    gpu.load(kernel)
    slices = min(next_power_of_two(_threads_per_window(gpu, problem)), _MAX_SLICES)
    grid, block = (divide_up(items, THREADS // slices), parts, 1), (THREADS // slices, slices, 1)
    scalars = np.int32(problem.operation == "max"), np.float32(denominator)

    def launcher(inputs: Sequence[Buffer], output: Buffer) -> list[Launch]:
        return [Launch(kernel, grid, block, (inputs[0], window, epilogue.struct(inputs, output), *scalars))]

    return launcher
