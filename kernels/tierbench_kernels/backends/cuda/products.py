"""GEMM and convolution, as launches of the product kernels and of those that pack their operands."""

import dataclasses
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tierbench_kernels.backend import Call, Request, Step
from tierbench_kernels.backends.cuda import depthwise, product_operands
from tierbench_kernels.backends.cuda.epilogue import DeviceEpilogue
from tierbench_kernels.backends.cuda.gpu import Buffer, Card, Gpu, Launch
from tierbench_kernels.backends.cuda.passes.maps import bit_conversion
from tierbench_kernels.backends.cuda.product_geometry import Geometry, require_countable
from tierbench_kernels.backends.cuda.product_operands import ARITHMETIC, FP32, WORD_BYTES, Panels, Rows
from tierbench_kernels.backends.cuda.product_schedule import Schedule, schedules
from tierbench_kernels.backends.cuda.product_tiles import EMULATING_ARCHITECTURE, tiles
from tierbench_kernels.backends.cuda.structs import struct
from tierbench_kernels.backends.cuda.tensors import Launcher, device_step
from tierbench_kernels.backends.cuda.tile_search import fastest
from tierbench_kernels.backends.host import checked_weights
from tierbench_kernels.backends.packing import packed_sides, stored_bytes
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem

_PRODUCT_KERNELS = (
    tile.kernel(row) for row in ARITHMETIC.values() for sm in (75, 90) for tile in tiles(row, sm)
)
KERNELS = (*dict.fromkeys(_PRODUCT_KERNELS), *product_operands.KERNELS, *depthwise.KERNELS)
_MEMORY = np.dtype([("addresses", np.uint64, 7)])  # Memory in kernels/product.cuh


def prepare(gpu: Gpu, request: Request, schedule: Schedule | None = None) -> Step:
    """Prepares a GEMM or a convolution. Without a `schedule`, it searches for the fastest on this GPU."""
    problem, constants = request.problem, request.constants
    weights = checked_weights(problem, constants)
    if isinstance(problem, ConvProblem) and weights is not None and depthwise.suits(problem):
        return depthwise.prepare(gpu, problem, constants, weights)

    began, load_seconds = time.perf_counter(), gpu.load_seconds
    if schedule is None:
        case_key = repr((problem, packed_sides(request), request.algorithm))
        schedule = fastest(
            gpu, case_key, partial(schedules, gpu.card, request), partial(_trials, gpu, request)
        )
    tune_seconds = time.perf_counter() - began - (gpu.load_seconds - load_seconds)

    geometry = schedule.geometry
    if weights is None:
        right = _RightOperand.empty(gpu, geometry)
    else:
        key = (gpu, geometry.right, geometry.conv.pad_value, any(geometry.conv.padding))
        right = constants.packed(key, lambda: _RightOperand.constant(gpu, geometry, weights))
    launcher = _launcher(gpu, request, schedule, right)
    emulated = geometry.arithmetic.levels and gpu.card.architecture >= EMULATING_ARCHITECTURE
    variant = f"sm_{gpu.card.architecture} {schedule}" + (", emulated in int8" if emulated else "")
    weight_bytes = 0 if weights is None else geometry.right.nbytes
    step = device_step(gpu, problem, launcher, variant, weight_bytes, packed=packed_sides(request))
    return dataclasses.replace(step, tune_seconds=tune_seconds)


@dataclass(frozen=True)
class _RightOperand:
    """The right operand as the kernel reads it. `words` is None if it reads the step's input directly."""

    layout: Rows | Panels
    words: Buffer | None
    column_bits: Buffer | None = None
    border_sums: Buffer | None = None

    @classmethod
    def empty(cls, gpu: Gpu, geometry: Geometry) -> "_RightOperand":
        layout = geometry.right
        words = None if layout.is_plain else gpu.allocate(layout.nbytes)
        if not _counts_bits(gpu.card, geometry):
            return cls(layout, words)
        return cls(layout, words, gpu.allocate(layout.count * Panels.COLUMNS * WORD_BYTES))

    @classmethod
    def constant(cls, gpu: Gpu, geometry: Geometry, weights: Array) -> "_RightOperand":
        """Uploads constant weights, and packs them on the GPU with the kernels that pack other operands."""
        plain, right = gpu.constant(weights), cls.empty(gpu, geometry)
        gpu.bind(right.packing(plain))()
        gpu.wait()  # before `plain` is freed
        if _has_border_sums(geometry):
            return dataclasses.replace(right, border_sums=gpu.constant(_border_sums(geometry, weights)))
        return dataclasses.replace(right, words=right.words or plain)

    @classmethod
    def for_trial(cls, gpu: Gpu, geometry: Geometry) -> "_RightOperand":
        """Allocates the same buffers as `constant`, but leaves them uninitialised."""
        right, conv = cls.empty(gpu, geometry), geometry.conv
        if _has_border_sums(geometry):
            sums = math.prod(conv.kernel) * conv.groups * geometry.padded_columns
            return dataclasses.replace(right, border_sums=gpu.allocate(sums * WORD_BYTES))
        return dataclasses.replace(right, words=right.words or gpu.allocate(right.layout.nbytes))

    def packing(self, values: Buffer) -> list[Launch]:
        if self.words is None:
            return []
        launches = [self.layout.packing(values, self.words)]
        if self.column_bits and isinstance(self.layout, Panels):
            launches.append(self.layout.bit_counting(self.words, self.column_bits))
        return launches


def _counts_bits(card: Card, geometry: Geometry) -> bool:
    return geometry.arithmetic.levels > 0 and card.architecture >= product_operands.BIT_COUNT_ARCHITECTURE


def _has_border_sums(geometry: Geometry) -> bool:
    return geometry.arithmetic.levels == 1 and any(geometry.conv.padding) and geometry.conv.pad_value != 1


def _border_sums(geometry: Geometry, weights: Array) -> Array:
    """Returns what to add to a sum for each tap in the padding, which binary kernels read as +1."""
    conv = geometry.conv
    sums = weights.reshape(math.prod(conv.kernel), -1, conv.groups, geometry.columns).sum(1, np.int32)
    pad_widths = [(0, 0), (0, 0), (0, geometry.padded_columns - geometry.columns)]
    return np.pad(sums * np.int32(conv.pad_value - 1), pad_widths)


def _launcher(gpu: Gpu, request: Request, schedule: Schedule, right: _RightOperand) -> Launcher:
    """Returns a step's launcher. Its calls can share scratch memory, since one stream runs them in order."""
    problem, geometry, tile = request.problem, schedule.geometry, schedule.tile
    blocks = tile.count(geometry)
    require_countable(problem, blocks)
    product = geometry.struct(schedule.split_words, packed_sides(request)[1])
    for kernel in (schedule.kernel, *product_operands.KERNELS):
        if kernel.runs_on(gpu.card.architecture):
            gpu.load(kernel)
    epilogue = DeviceEpilogue(gpu, problem, request.constants)
    left_packing = _left_packing(gpu, request, geometry)
    left_words = gpu.allocate(geometry.left.nbytes) if left_packing else None
    pad_words = geometry.arithmetic.filled_with(geometry.conv.pad_value)
    padding = None
    if any(geometry.conv.padding) and any(pad_words):
        padding = gpu.constant(np.tile(np.array(pad_words, np.uint32), 2 * tile.threads))
    split_buffers: tuple[Buffer | None, ...] = (None, None)
    if schedule.splits > 1:  # room for the partial sums, and a counter for each tile
        partial_bytes = blocks * schedule.splits * tile.partial_sums * WORD_BYTES
        split_buffers = gpu.allocate(partial_bytes), gpu.constant(np.zeros(blocks, np.uint32))

    def launches(inputs: Sequence[Buffer], output: Buffer) -> list[Launch]:
        packings = list(left_packing(inputs, left_words)) if left_packing and left_words else []
        if problem.weights is None:
            packings += right.packing(inputs[1])
        operands = (left_words or inputs[0], right.words or inputs[1])
        buffers = (*operands, padding, right.border_sums, right.column_bits, *split_buffers)
        memory = struct(_MEMORY, [buffer.address if buffer else 0 for buffer in buffers])
        arguments = (memory, product, epilogue.struct(inputs, output))
        grid, shared_bytes = (blocks, schedule.splits, 1), tile.shared_bytes(geometry.arithmetic)
        return [*packings, Launch(schedule.kernel, grid, (tile.threads, 1, 1), arguments, shared_bytes)]

    return launches


def _left_packing(gpu: Gpu, request: Request, geometry: Geometry) -> Launcher | None:
    """Returns the launcher that converts a step's first input to the kernel's layout, if it differs."""
    layout, source, is_packed = geometry.left, request.problem.inputs[0], packed_sides(request)[0]
    levels = geometry.arithmetic.levels
    if is_packed and not levels:
        return bit_conversion(gpu, "unpack_bits", source)
    if is_packed:  # packed words are copied as if they were floats
        layout = Rows(FP32, layout.count, layout.length // 32 * levels, layout.row_words)
    elif layout.length * levels == 32 * layout.row_words:
        require_countable(request.problem, source.size // 4)
        return bit_conversion(gpu, "pack_bits", source)
    return None if layout.is_plain else lambda inputs, words: [layout.packing(inputs[0], words)]


def _trials(gpu: Gpu, request: Request, candidates: Sequence[Schedule]) -> list[Call]:
    """Returns a call to time for each candidate schedule. The calls share uninitialised operands."""
    problem, (packed_in, packed_out) = request.problem, packed_sides(request)
    inputs = [gpu.allocate(stored_bytes(each, packed_in and i == 0)) for i, each in enumerate(problem.inputs)]
    output = gpu.allocate(stored_bytes(problem.output, packed_out))
    allocate_right = _RightOperand.empty if problem.weights is None else _RightOperand.for_trial
    rights = {geometry: allocate_right(gpu, geometry) for geometry in {each.geometry for each in candidates}}
    launchers = (_launcher(gpu, request, each, rights[each.geometry]) for each in candidates)
    steps = (
        device_step(gpu, problem, launcher, "", packed=(packed_in, packed_out)) for launcher in launchers
    )
    return [step.bind(inputs, output) for step in steps]
