"""Binary and ternary GEMM on 1-bit tensor cores.

One launch arranges the activations as the instruction's fragments, and another multiplies. A step's time
includes both. kernels/bit_fragments.cuh has the layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tierbench_kernels.backend import Request, Step
from tierbench_kernels.backends.cuda.epilogue import DeviceEpilogue
from tierbench_kernels.backends.cuda.gpu import Buffer, Card, Gpu, Kernel, Launch
from tierbench_kernels.backends.cuda.structs import struct
from tierbench_kernels.backends.cuda.tensors import device_step
from tierbench_kernels.backends.host import checked_weights
from tierbench_kernels.backends.packing import packed_sides
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import THRESHOLD_LEVELS, ConvProblem, GemmProblem, Problem

AUTO, TENSOR_CORE, POPCOUNT = "auto", "tensor-core", "popcount"

LEAST_ARCHITECTURE = 80
EMULATING_ARCHITECTURE = 100  # from here the compiler builds the instruction out of int8 ones

_MULTIPLY = {name: Kernel("bit_mma.cu", f"mma_{name}", (), LEAST_ARCHITECTURE) for name in THRESHOLD_LEVELS}
_ARRANGE = {
    (name, source): Kernel("bit_packing.cu", f"arrange_{name}_{source}", (), LEAST_ARCHITECTURE)
    for name in THRESHOLD_LEVELS
    for source in ("rows", "packed_rows", "columns")
}
KERNELS = (*_MULTIPLY.values(), *_ARRANGE.values())

_FRAGMENTS = np.dtype(
    [
        *((name, np.uint64) for name in ("vectors", "counts")),
        *((name, np.int32) for name in ("lines", "tiles", "depth", "stages")),
    ]
)
_TILE_LINES, _GROUP_LINES, _STAGE_BITS = 128, 16, 512
_MULTIPLY_THREADS, _ARRANGE_THREADS = 128, 256
_MOST_COUNT = 2**31 - 1 - _STAGE_BITS  # of blocks, lines or depth, with room for the padding

# Reasoned, not measured. With less work, the popcount kernel should be done in about the time of our second
# launch. With more padding, as in a GEMV, few multiprocessors have a tile and most of each is wasted.
_LEAST_MACS = 1 << 27
_MOST_PADDING = 4  # times the real work


def algorithms(card: Card) -> dict[str, tuple[str, ...]]:
    """For `Capabilities.algorithms`. The default chooses one of the others for each problem."""
    if card.architecture < LEAST_ARCHITECTURE:
        return {}
    return dict.fromkeys(THRESHOLD_LEVELS, (AUTO, TENSOR_CORE, POPCOUNT))


def instruction(card: Card) -> str:
    return "b1 mma" + (" emulated in int8" if card.architecture >= EMULATING_ARCHITECTURE else "")


def takes(card: Card, request: Request) -> bool:
    """Whether a product is this module's to prepare, or to decline."""
    if request.algorithm != AUTO:
        return request.algorithm == TENSOR_CORE
    gemm = _as_gemm(request.problem)
    if gemm is None or card.architecture >= EMULATING_ARCHITECTURE or not _fits(gemm):
        return False
    padded_macs = _blocks(gemm) * _TILE_LINES**2 * _stages(gemm) * _stage_depth(gemm)
    return gemm.macs >= _LEAST_MACS and padded_macs <= _MOST_PADDING * gemm.macs


def prepare(gpu: Gpu, request: Request) -> Step:
    problem, constants = request.problem, request.constants
    gemm = _as_gemm(problem)
    if gemm is None:
        raise NotImplementedError(f"cuda: the {TENSOR_CORE} path takes only GEMMs and pointwise convolutions")
    if not _fits(gemm):
        raise NotImplementedError(f"cuda: {problem} is too large for the {TENSOR_CORE} path")
    reads, writes = packed_sides(request)
    multiply = _MULTIPLY[gemm.precision]
    rows = _ARRANGE[gemm.precision, "packed_rows" if reads else "rows"]
    columns = _ARRANGE[gemm.precision, "columns"]
    for kernel in (multiply, rows, columns):
        gpu.load(kernel)

    def pack(values: Array) -> _Fragments:
        packed, plain = _allocate(gpu, gemm, gemm.n), gpu.constant(values)
        gpu.bind([packed.arranging(columns, plain)])()
        gpu.wait()  # before `plain` is freed
        return packed

    key = (gpu, TENSOR_CORE, gemm.precision, gemm.batch, gemm.k, gemm.n)
    weights = checked_weights(problem, constants)
    right = _allocate(gpu, gemm, gemm.n) if weights is None else constants.packed(key, partial(pack, weights))
    left = _allocate(gpu, gemm, gemm.m)
    fused = DeviceEpilogue(gpu, problem, constants)

    def launcher(inputs: Sequence[Buffer], output: Buffer) -> list[Launch]:
        arguments = (left.struct, right.struct, fused.struct(inputs, output), np.int32(writes))
        return [
            left.arranging(rows, inputs[0]),
            *([] if gemm.constant else [right.arranging(columns, inputs[1])]),
            Launch(multiply, (_blocks(gemm), 1, 1), (_MULTIPLY_THREADS, 1, 1), arguments),
        ]

    variant = f"sm_{gpu.card.architecture} {instruction(gpu.card)} {_TILE_LINES}x{_TILE_LINES}"
    weight_bytes = right.vectors.nbytes + right.counts.nbytes if gemm.constant else 0
    return device_step(gpu, problem, launcher, variant, weight_bytes, packed=(reads, writes))


@dataclass(frozen=True)
class _Fragments:
    vectors: Buffer
    counts: Buffer
    struct: np.generic
    groups: int

    def arranging(self, kernel: Kernel, source: Buffer) -> Launch:
        return Launch(kernel, (self.groups, 1, 1), (_ARRANGE_THREADS, 1, 1), (source, self.struct))


def _allocate(gpu: Gpu, gemm: GemmProblem, lines: int) -> _Fragments:
    stages = _stages(gemm)
    padded = gemm.batch * _tiles(lines) * _TILE_LINES
    vectors, counts = gpu.allocate(padded * stages * _STAGE_BITS // 8), gpu.allocate(padded * 4)
    fields = struct(_FRAGMENTS, vectors.address, counts.address, lines, _tiles(lines), gemm.k, stages)
    return _Fragments(vectors, counts, fields, padded // _GROUP_LINES)


def _as_gemm(problem: Problem) -> GemmProblem | None:
    if isinstance(problem, GemmProblem):
        return problem
    if not isinstance(problem, ConvProblem) or any(problem.padding):
        return None
    if max(*problem.kernel, *problem.stride, problem.groups) > 1:
        return None
    pixels = problem.batch * problem.height * problem.width
    return GemmProblem(m=pixels, n=problem.filters, k=problem.channels, precision=problem.precision)


def _tiles(lines: int) -> int:
    return -(-lines // _TILE_LINES)


def _stage_depth(gemm: GemmProblem) -> int:
    return _STAGE_BITS // THRESHOLD_LEVELS[gemm.precision]


def _stages(gemm: GemmProblem) -> int:
    return -(-gemm.k // _stage_depth(gemm))


def _blocks(gemm: GemmProblem) -> int:
    return gemm.batch * _tiles(gemm.m) * _tiles(gemm.n)


def _fits(gemm: GemmProblem) -> bool:
    return max(_blocks(gemm) * _TILE_LINES // _GROUP_LINES, gemm.m, gemm.n, gemm.k) <= _MOST_COUNT
