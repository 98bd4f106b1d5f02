"""Elementwise operations and conversions: kernels/map.cu and kernels/bits.cu."""

import math
from collections.abc import Sequence

import numpy as np

from tierbench_kernels.backend import PACKED_CHANNELS, Constants, Request, Step
from tierbench_kernels.backends.cuda.epilogue import DeviceEpilogue
from tierbench_kernels.backends.cuda.gpu import Buffer, Gpu, Launch
from tierbench_kernels.backends.cuda.passes.geometry import ITEMS, fewest_axes, kernels_of, launch, walk
from tierbench_kernels.backends.cuda.structs import DIVISOR, divisor, struct
from tierbench_kernels.backends.cuda.tensors import Launcher, device_step
from tierbench_kernels.backends.packing import asked_packed
from tierbench_kernels.backends.walks import ARITY, broadcast_strides
from tierbench_kernels.problem import (
    THRESHOLD_LEVELS,
    ConversionProblem,
    ElementwiseProblem,
    Operand,
    Problem,
)

KERNELS = kernels_of("map.cu", "map_1", "map_4", "map_16") | kernels_of("bits.cu", "pack_bits", "unpack_bits")
_SOURCE = np.dtype(
    [
        ("values", np.uint64),
        ("exact_step", np.float64),
        *((name, np.float32) for name in ("step", "zero")),
        *((name, np.int32) for name in ("storage", "repeats")),
    ]
)
_STORAGES = ("float32", "int8", "int32")
_ABSENT = struct(_SOURCE, 0, 0, 0, 0, 0, 0)


def elementwise(gpu: Gpu, problem: ElementwiseProblem, constants: Constants) -> Step:
    if len(problem.input_shapes) != ARITY[problem.operation]:
        raise NotImplementedError(f"cuda: no {problem.operation} of {len(problem.input_shapes)} inputs")
    return device_step(gpu, problem, _map(gpu, problem, problem.operation, constants), problem.operation)


def conversion(gpu: Gpu, problem: ConversionProblem, request: Request) -> Step:
    """Prepares a conversion.

    Either side may be packed, so it runs up to three stages: unpack, convert, pack.
    """
    source, target = problem.inputs[0], problem.output
    if target.element.name not in ("fp32", "int8", "ternary", "binary"):
        raise NotImplementedError(f"cuda: no conversion to {problem.target}")
    reads, writes = asked_packed(request)
    reads, writes = reads and _is_packable(source), writes and _is_packable(target)
    stages = {}
    if reads:
        stages["unpack"] = bit_conversion(gpu, "unpack_bits", source)
    if problem.epilogue or source.element != target.element or not (reads or writes):
        stages["convert"] = _map(gpu, problem, "identity", request.constants)
    if writes:
        stages["pack"] = bit_conversion(gpu, "pack_bits", target)
    between = [gpu.allocate(source.size) for _ in range(len(stages) - 1)]

    def launcher(inputs: Sequence[Buffer], output: Buffer) -> list[Launch]:
        sides = zip(stages.values(), [inputs[0], *between], [*between, output], strict=True)
        return [each for stage, first, result in sides for each in stage([first, *inputs[1:]], result)]

    return device_step(gpu, problem, launcher, ", ".join(stages), packed=(reads, writes))


def _is_packable(operand: Operand) -> bool:
    return operand.element.name in THRESHOLD_LEVELS and (operand.shape or (1,))[-1] % PACKED_CHANNELS == 0


def bit_conversion(gpu: Gpu, name: str, operand: Operand) -> Launcher:
    """Returns a launcher of `pack_bits` or `unpack_bits`, which convert to and from the PACKED layout."""
    kernel, count, levels = KERNELS[name], operand.size // 16, THRESHOLD_LEVELS[operand.element.name]
    gpu.load(kernel)
    scalars = np.uint32(count), np.int32(levels)
    return lambda inputs, output: [launch(kernel, count, inputs[0], output, *scalars)]


def _map(gpu: Gpu, problem: Problem, operation: str, constants: Constants) -> Launcher:
    operands, whole = problem.inputs[: ARITY[operation]], problem.output.shape or (1,)
    grids = constants.grids or [(1.0, 0)] * len(operands)
    strides = [broadcast_strides(operand.shape, whole) for operand in operands]
    axes = fewest_axes(whole, strides[0], strides[-1])
    fields = [
        (step, step, zero, _STORAGES.index(operand.element.dtype_name), stride == 0)
        for operand, (step, zero), stride in zip(operands, grids, axes[0][1:], strict=False)
    ]
    fused = DeviceEpilogue(gpu, problem, constants)
    run = math.gcd(axes[0][0], whole[-1] if fused.by_channel else 0)
    all_bytes = all(operand.element.dtype.itemsize == 1 for operand in (*operands, problem.output))
    width = 16 if run % 16 == 0 and all_bytes and all(axes[0][1:]) else 1 if run % 4 else 4
    items = 1 if width == 16 else ITEMS
    kernel, count, walk_struct = KERNELS[f"map_{width}"], problem.output.size // width, walk(axes)
    gpu.load(kernel)
    scalars = struct(DIVISOR, *divisor(whole[-1])), np.uint32(count), np.int32(list(ARITY).index(operation))

    def launcher(inputs: Sequence[Buffer], output: Buffer) -> list[Launch]:
        sources = [struct(_SOURCE, each.address, *rest) for each, rest in zip(inputs, fields, strict=False)]
        left, right = (*sources, _ABSENT)[:2]
        epilogue = fused.struct(inputs, output)
        return [launch(kernel, count, left, right, walk_struct, epilogue, *scalars, items=items)]

    return launcher
