"""GEMM and convolution, as launches of the tiled, GEMV and depthwise kernels."""

from collections.abc import Sequence

import numpy as np

from tierbench_kernels.backend import Request, Step
from tierbench_kernels.backends.cuda import depthwise
from tierbench_kernels.backends.cuda.epilogue import DeviceEpilogue
from tierbench_kernels.backends.cuda.gpu import Buffer, Gpu, Launch
from tierbench_kernels.backends.cuda.product_geometry import Geometry, require_countable
from tierbench_kernels.backends.cuda.product_operands import ARITHMETIC, PACK, WORD_BYTES, Layout
from tierbench_kernels.backends.cuda.product_schedule import (
    FOUR_ROWS,
    ONE_ROW,
    THREADS,
    Schedule,
    schedule,
    tiles,
)
from tierbench_kernels.backends.cuda.tensors import device_step
from tierbench_kernels.backends.host import checked_weights
from tierbench_kernels.backends.packing import packed_sides
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem

PRECISIONS = tuple(ARITHMETIC)
_PRODUCTS = (
    tile.kernel(arithmetic)
    for arithmetic in ARITHMETIC.values()
    for tile in (*tiles(arithmetic), ONE_ROW, FOUR_ROWS)
)
KERNELS = (*dict.fromkeys(_PRODUCTS), PACK, *depthwise.KERNELS)


def prepare(gpu: Gpu, request: Request) -> Step:
    problem, constants = request.problem, request.constants
    weights = checked_weights(problem, constants)
    if isinstance(problem, ConvProblem) and weights is not None and depthwise.suits(problem):
        return depthwise.prepare(gpu, problem, constants, weights)

    geometry = Geometry.of(problem)
    chosen = schedule(geometry, gpu.card)
    kernel, blocks = chosen.tile.kernel(geometry.arithmetic), chosen.tile.count(geometry)
    require_countable(problem, blocks)
    reads_packed, writes_packed = packed_sides(request)
    described = geometry.struct(chosen.split_words, writes_packed)
    left, right = geometry.left, geometry.right
    gpu.load(kernel)
    if not (left.is_plain and right.is_plain):
        gpu.load(PACK)

    stored = border_sums = None
    if weights is not None:
        stored = constants.packed((gpu, right), lambda: right.constant(gpu, weights))
        conv = geometry.conv
        if conv.precision == "binary" and any(conv.padding) and conv.pad_value != 1:
            border_sums = constants.packed(
                (gpu, right, conv.pad_value),
                lambda: gpu.constant(_border_sums(right, weights, conv.pad_value)),
            )
    epilogue = DeviceEpilogue(gpu, problem, constants)
    # A step's calls share its scratch, as one stream runs them in turn.
    left_words = None if reads_packed or left.is_plain else gpu.allocate(left.nbytes)
    right_words = None if stored or right.is_plain else gpu.allocate(right.nbytes)
    joining = _joining(gpu, chosen, blocks)

    def launches(inputs: Sequence[Buffer], output: Buffer) -> list[Launch]:
        packings = [left.packing(gpu, inputs[0], left_words)] if left_words else []
        if right_words:
            packings.append(right.packing(gpu, inputs[1], right_words))
        operands = left_words or inputs[0], stored or right_words or inputs[1]
        arguments = (*operands, border_sums, *joining, described, epilogue.struct(inputs, output))
        return [*packings, Launch(kernel, (blocks, chosen.splits, 1), (THREADS, 1, 1), arguments)]

    variant = f"sm_{gpu.card.architecture} {geometry.arithmetic.instruction} {chosen}"
    weight_bytes = right.nbytes if stored else 0
    return device_step(gpu, problem, launches, variant, weight_bytes, packed=(reads_packed, writes_packed))


def _border_sums(layout: Layout, weights: Array, pad_value: int) -> Array:
    """What each tap must add where it met a 1, since a bit cannot hold 0, in place of the pad value."""
    sums = weights.reshape(layout.taps, layout.channels, layout.groups, layout.columns).sum(1, np.int32)
    return np.pad(
        sums * np.int32(pad_value - 1), [(0, 0), (0, 0), (0, layout.padded_columns - layout.columns)]
    )


def _joining(gpu: Gpu, chosen: Schedule, blocks: int) -> tuple[Buffer | None, Buffer | None]:
    """Room for the partial sums of a split K, and a counter for each tile."""
    if chosen.splits == 1:
        return None, None
    sums = blocks * chosen.splits * chosen.tile.rows * chosen.tile.columns
    return gpu.allocate(sums * WORD_BYTES), gpu.constant(np.zeros(blocks, np.uint32))
