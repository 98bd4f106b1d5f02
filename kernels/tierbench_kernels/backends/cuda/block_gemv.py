"""GEMM with weights in GGUF's block formats, as launches of kernels/block_gemv.cu."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tierbench_kernels.backend import Constants, Request, Step
from tierbench_kernels.backends.cuda.epilogue import DeviceEpilogue
from tierbench_kernels.backends.cuda.gpu import VECTOR_BYTES, Buffer, Card, Extent, Gpu, Kernel, Launch
from tierbench_kernels.backends.cuda.structs import DIVISOR, divisor, struct
from tierbench_kernels.backends.cuda.tensors import device_step
from tierbench_kernels.backends.host import checked_weights
from tierbench_kernels.blocks import blocks_of
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import GemmProblem

_STEP_DEPTHS = {"q8_0": 64, "q4_0": 128, "q4_k": 128, "tq2_0": 256}  # kDepth in kernels/block_formats.cuh
PRECISIONS = tuple(_STEP_DEPTHS)

_TILE, _ROUND_STEPS, _STEP_BYTES = 8, 4, 64
# The activations in a chunk, and their size in shared memory with their scales and sums.
_CHUNK, _CHUNK_BYTES = 256, 320
_MAX_PARTIAL_SUM_BYTES = 16 << 10  # the shared memory allowed for the partial sums of a block's tiles
_BLOCK_PRODUCT = np.dtype(
    [
        *((name, np.int32) for name in ("rows", "outputs", "depth", "row_steps")),
        *((name, np.int32) for name in ("first_step", "steps", "tiles", "block_tiles", "prefetching_warps")),
        *((name, DIVISOR) for name in ("chunks", "tile_rounds", "warp_rounds")),
    ]
)


class Shape(NamedTuple):
    """The compile-time sizes of one kernel, which become its macros."""

    rows: int  # rows of activations, which share each load of weights
    threads: int
    batch: int  # chunks of activations that a warp loads at once

    def kernel(self, precision: str) -> Kernel:
        macros = {"FORMAT": precision.upper(), **{name.upper(): n for name, n in self._asdict().items()}}
        return Kernel("block_gemv.cu", "block_gemv", tuple(macros.items()))


# Each shape has as many threads as the registers allow in the format that needs the most.
SHAPES = (Shape(1, 1024, 2), Shape(2, 512, 4), Shape(4, 384, 4))
KERNELS = tuple(shape.kernel(precision) for precision in PRECISIONS for shape in SHAPES)


def prepare(gpu: Gpu, request: Request) -> Step:
    problem, constants = request.problem, request.constants
    weights = checked_weights(problem, constants)
    assert isinstance(problem, GemmProblem) and problem.weights and weights is not None
    matrix = weights.reshape(problem.weights.shape)
    shape = next((each for each in SHAPES if each.rows >= problem.m), SHAPES[-1])
    kernel = shape.kernel(problem.precision)
    slabs = list(_slabs(problem, shape, gpu.card))
    gpu.load(kernel)
    codes, headers = constants.packed(
        (gpu, problem.precision), lambda: tuple(map(gpu.constant, repack(matrix, problem.precision)))
    )
    epilogue = DeviceEpilogue(gpu, problem, constants)
    plain = DeviceEpilogue(gpu, dataclasses.replace(problem, epilogue=None), Constants())
    partial_sums = gpu.allocate(4 * problem.output.size) if len(slabs) > 1 else None

    def launches(inputs: Sequence[Buffer], output: Buffer) -> Iterator[Launch]:
        for index, slab in enumerate(slabs, 1):
            if partial_sums and index < len(slabs):
                stores = plain.struct(inputs, partial_sums)
            else:
                stores = epilogue.struct(inputs, output)
            arguments = (inputs[0], codes, headers, partial_sums if index > 1 else None, slab.product, stores)
            yield Launch(kernel, slab.grid, (shape.threads, 1, 1), arguments, slab.shared_bytes)

    variant = f"sm_{gpu.card.architecture} dp4a block gemv {shape.rows}x{_TILE}"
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
    step_blocks = _ceil(_STEP_BYTES, codes.shape[-1])

    def interleaved(part: Array, unit_bytes: int) -> Array:
        part = np.pad(part, [(0, -len(part) % _TILE), (0, -part.shape[1] % step_blocks), (0, 0)])
        units = part.reshape(len(part) // _TILE, _TILE, -1).view(f"V{unit_bytes}")
        return np.ascontiguousarray(units.transpose(0, 2, 1)).view(np.uint8)

    return interleaved(codes, VECTOR_BYTES), interleaved(headers, step_blocks * headers.shape[-1])


class _Slab(NamedTuple):
    product: np.generic
    grid: Extent
    shared_bytes: int


def _slabs(problem: GemmProblem, shape: Shape, card: Card) -> Iterator[_Slab]:
    """Yields a launch for each slab: a part of K whose activations fit in shared memory. One is usual."""
    step_depth, warps = _STEP_DEPTHS[problem.precision], shape.threads // 32
    tiles, row_groups = _ceil(problem.n, _TILE), _ceil(problem.m, shape.rows)
    row_steps, tile_sum_bytes = _ceil(problem.k, step_depth), 4 * shape.rows * _TILE

    # Each block takes a run of tiles. The number of runs is chosen so that the blocks fill the GPU in whole
    # waves.
    runs = max(card.multiprocessors // row_groups, 1)
    runs *= _ceil(tiles, runs * (_MAX_PARTIAL_SUM_BYTES // tile_sum_bytes - warps))
    block_tiles = _ceil(tiles, runs)
    grid = row_groups, _ceil(tiles, block_tiles), 1
    if max(problem.m, problem.k, tiles * row_steps) >= 2**31 - _CHUNK or grid[1] >= 2**16:
        raise NotImplementedError(f"cuda: gemm {problem} is too large for one launch")

    # Prefetching uses half of L2. The rest is for the headers, the activations and imperfect replacement.
    prefetching = card.l2_bytes // 2 // (card.multiprocessors * _ROUND_STEPS * _TILE * _STEP_BYTES)
    partial_sum_bytes = (block_tiles + warps) * tile_sum_bytes
    most_chunks = (card.shared_bytes - partial_sum_bytes) // (shape.rows * _CHUNK_BYTES)
    row_chunks = _ceil(problem.k, _CHUNK)
    slab_steps = _ceil(row_chunks, _ceil(row_chunks, most_chunks)) * _CHUNK // step_depth
    for first_step in range(0, row_steps, slab_steps):
        steps = min(slab_steps, row_steps - first_step)
        chunks, tile_rounds = _ceil(steps * step_depth, _CHUNK), _ceil(steps, _ROUND_STEPS)
        sizes = (
            problem.m,
            problem.n,
            problem.k,
            row_steps,
            first_step,
            steps,
            tiles,
            block_tiles,
            prefetching,
        )
        divisors = (chunks, tile_rounds, _ceil(block_tiles * tile_rounds, warps))
        product = struct(_BLOCK_PRODUCT, *sizes, *map(divisor, divisors))
        yield _Slab(product, grid, shape.rows * chunks * _CHUNK_BYTES + partial_sum_bytes)


def _ceil(count: int, size: int) -> int:
    return -(-count // size)
