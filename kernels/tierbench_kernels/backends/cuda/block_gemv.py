"""GEMM with weights in GGUF's block formats. kernels/block_gemv.cu defines its tiles, steps and rounds."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tierbench_kernels.backend import Constants, Request, Step
from tierbench_kernels.backends.cuda.epilogue import DeviceEpilogue
from tierbench_kernels.backends.cuda.gpu import VECTOR_BYTES, Buffer, Card, Extent, Gpu, Kernel, Launch
from tierbench_kernels.backends.cuda.passes.geometry import divide_up
from tierbench_kernels.backends.cuda.product_geometry import require_countable
from tierbench_kernels.backends.cuda.structs import DIVISOR, divisor, struct
from tierbench_kernels.backends.cuda.tensors import device_step
from tierbench_kernels.backends.host import checked_weights
from tierbench_kernels.blocks import blocks_of
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import GemmProblem

_STEP_DEPTHS = {"q8_0": 64, "q4_0": 128, "q4_k": 128, "tq2_0": 256}  # kDepth in kernels/block_formats.cuh
PRECISIONS = tuple(_STEP_DEPTHS)

_TILE_OUTPUTS, _ROUND_STEPS, _STEP_BYTES = 8, 4, 64
# The activations in a chunk, and their size in shared memory with their scales and sums.
_CHUNK_VALUES, _CHUNK_BYTES = 256, 320
_MAX_PARTIAL_SUM_BYTES = 16 << 10  # the shared memory allowed for the partial sums of a block's tiles
_BLOCK_PRODUCT = np.dtype(
    [
        *((name, np.int32) for name in ("rows", "outputs", "depth", "row_steps")),
        *((name, np.int32) for name in ("first_step", "steps", "tiles", "block_tiles", "prefetching_warps")),
        *((name, DIVISOR) for name in ("chunks", "tile_rounds", "warp_rounds")),
    ]
)


class KernelSizes(NamedTuple):
    """The compile-time sizes of one kernel, which become its macros."""

    rows: int  # rows of activations, which share each load of weights
    threads: int
    batch: int  # not the problem's batch: the chunks of activations that a warp loads at once

    def kernel(self, precision: str) -> Kernel:
        macros = {"FORMAT": precision.upper(), **{name.upper(): n for name, n in self._asdict().items()}}
        return Kernel("block_gemv.cu", "block_gemv", tuple(macros.items()))


# Each kernel has as many threads as the registers allow in the format that needs the most.
_KERNEL_SIZES = (KernelSizes(1, 1024, 2), KernelSizes(2, 512, 4), KernelSizes(4, 384, 4))
KERNELS = tuple(sizes.kernel(precision) for precision in PRECISIONS for sizes in _KERNEL_SIZES)


def prepare(gpu: Gpu, request: Request) -> Step:
    problem, constants = request.problem, request.constants
    weights = checked_weights(problem, constants)
    assert isinstance(problem, GemmProblem) and problem.weights and weights is not None
    matrix = weights.reshape(problem.weights.shape)
    sizes = next((each for each in _KERNEL_SIZES if each.rows >= problem.m), _KERNEL_SIZES[-1])
    kernel = sizes.kernel(problem.precision)
    slabs = list(_slabs(problem, sizes, gpu.card))
    gpu.load(kernel)
    codes, headers = constants.packed(
        (gpu, problem.precision), lambda: tuple(map(gpu.constant, repack(matrix, problem.precision)))
    )
    epilogue = DeviceEpilogue(gpu, problem, constants)
    no_epilogue = DeviceEpilogue(gpu, dataclasses.replace(problem, epilogue=None), Constants())
    partial_sums = gpu.allocate(4 * problem.output.size) if len(slabs) > 1 else None

    def launches(inputs: Sequence[Buffer], output: Buffer) -> Iterator[Launch]:
        for index, slab in enumerate(slabs, 1):
            if partial_sums and index < len(slabs):
                stores = no_epilogue.struct(inputs, partial_sums)
            else:
                stores = epilogue.struct(inputs, output)
            arguments = (inputs[0], codes, headers, partial_sums if index > 1 else None, slab.struct, stores)
            yield Launch(kernel, slab.grid, (sizes.threads, 1, 1), arguments, slab.shared_bytes)

    variant = f"sm_{gpu.card.architecture} dp4a block gemv {sizes.rows}x{_TILE_OUTPUTS}"
    weight_bytes = codes.nbytes + headers.nbytes
    return device_step(gpu, problem, lambda *tensors: list(launches(*tensors)), variant, weight_bytes)


def repack(matrix: Array, precision: str) -> tuple[Array, Array]:
    """Separates a matrix's codes from its block headers, and interleaves the rows of each tile.

    No byte is changed. Only an incomplete tile or step is padded, with zeros.
    """
    blocks = blocks_of(matrix, precision)
    codes, start = blocks["qs"], blocks.dtype.fields["qs"][1]  # type: ignore[index]
    whole = blocks.view(np.uint8).reshape(*blocks.shape, -1)
    headers = np.concatenate([whole[..., :start], whole[..., start + codes.shape[-1] :]], axis=-1)
    step_blocks = divide_up(_STEP_BYTES, codes.shape[-1])

    def interleaved(part: Array, unit_bytes: int) -> Array:
        part = np.pad(part, [(0, -len(part) % _TILE_OUTPUTS), (0, -part.shape[1] % step_blocks), (0, 0)])
        units = part.reshape(len(part) // _TILE_OUTPUTS, _TILE_OUTPUTS, -1).view(f"V{unit_bytes}")
        return np.ascontiguousarray(units.transpose(0, 2, 1)).view(np.uint8)

    return interleaved(codes, VECTOR_BYTES), interleaved(headers, step_blocks * headers.shape[-1])


class _Slab(NamedTuple):
    struct: np.generic
    grid: Extent
    shared_bytes: int


def _slabs(problem: GemmProblem, sizes: KernelSizes, card: Card) -> Iterator[_Slab]:
    """Yields a launch for each slab: a part of K whose activations fit in shared memory. One is usual."""
    step_depth, warps = _STEP_DEPTHS[problem.precision], sizes.threads // 32
    tiles, row_groups = divide_up(problem.n, _TILE_OUTPUTS), divide_up(problem.m, sizes.rows)
    row_steps, tile_sum_bytes = divide_up(problem.k, step_depth), 4 * sizes.rows * _TILE_OUTPUTS

    # Each block takes a run of tiles. There are enough runs to fill the GPU in whole waves of blocks.
    runs = max(card.multiprocessors // row_groups, 1)
    runs *= divide_up(tiles, runs * (_MAX_PARTIAL_SUM_BYTES // tile_sum_bytes - warps))
    block_tiles = divide_up(tiles, runs)
    grid = row_groups, divide_up(tiles, block_tiles), 1
    require_countable(problem, problem.m, problem.k, tiles * row_steps)
    if grid[1] >= 2**16:
        raise NotImplementedError(f"cuda: gemm {problem} is too large for one launch")

    # Prefetching uses half of L2. The rest is for the headers, the activations and imperfect replacement.
    prefetch_warps = card.l2_bytes // 2 // (card.multiprocessors * _ROUND_STEPS * _TILE_OUTPUTS * _STEP_BYTES)
    partial_sum_bytes = (block_tiles + warps) * tile_sum_bytes
    max_chunks = (card.shared_bytes - partial_sum_bytes) // (sizes.rows * _CHUNK_BYTES)
    row_chunks = divide_up(problem.k, _CHUNK_VALUES)
    slab_steps = divide_up(row_chunks, divide_up(row_chunks, max_chunks)) * _CHUNK_VALUES // step_depth
    for first_step in range(0, row_steps, slab_steps):
        steps = min(slab_steps, row_steps - first_step)
        chunks, tile_rounds = divide_up(steps * step_depth, _CHUNK_VALUES), divide_up(steps, _ROUND_STEPS)
        whole_sizes = (problem.m, problem.n, problem.k, row_steps)
        slab_sizes = (first_step, steps, tiles, block_tiles, prefetch_warps)
        divisors = (chunks, tile_rounds, divide_up(block_tiles * tile_rounds, warps))
        product = struct(_BLOCK_PRODUCT, *whole_sizes, *slab_sizes, *map(divisor, divisors))
        yield _Slab(product, grid, sizes.rows * chunks * _CHUNK_BYTES + partial_sum_bytes)
