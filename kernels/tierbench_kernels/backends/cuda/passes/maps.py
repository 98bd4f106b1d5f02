"""Elementwise operations and conversions: kernels/map.cu and kernels/bits.cu."""

import math
from collections.abc import Sequence

import numpy as np

from tierbench_kernels.backend import PACKED_CHANNELS, Constants, Request, Step
from tierbench_kernels.backends.cuda.epilogue import DeviceEpilogue
from tierbench_kernels.backends.cuda.gpu import Buffer, Gpu, Kernel, Launch
from tierbench_kernels.backends.cuda.passes.geometry import (
    THREAD_ITEMS,
    kernels_of,
    launch,
    merged_axes,
    walk,
)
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

KERNELS = {
    name: Kernel("map.cu", name, (("OPERATIONS", len(ARITY)),)) for name in ("map_1", "map_4", "map_16")
} | kernels_of("bits.cu", "pack_bits", "unpack_bits")
_SOURCE = np.dtype(
    [
        ("values", np.uint64),
        ("exact_step", np.float64),
        *((name, np.float32) for name in ("step", "zero")),
        *((name, np.int32) for name in ("storage", "repeats")),
    ]
)
_STORAGES = ("float32", "int8", "int32")
_NO_SOURCE = struct(_SOURCE, 0, 0, 0, 0, 0, 0)


def elementwise(gpu: Gpu, problem: ElementwiseProblem, constants: Constants) -> Step:
    if len(problem.input_shapes) != ARITY[problem.operation]:
        raise NotImplementedError(f"cuda: no {problem.operation} of {len(problem.input_shapes)} inputs")
    return device_step(gpu, problem, _map(gpu, problem, problem.operation, constants), problem.operation)


def conversion(gpu: Gpu, problem: ConversionProblem, request: Request) -> Step:
    """Prepares a conversion. Either side may be packed, so it may unpack, convert and pack in turn."""
    source, target = problem.inputs[0], problem.output
    if target.element.name not in ("fp32", "int8", "ternary", "binary"):
        raise NotImplementedError(f"cuda: no conversion to {problem.target}")
    unpacks, packs = asked_packed(request)
    unpacks, packs = unpacks and _is_packable(source), packs and _is_packable(target)
    stages = {}
    if unpacks:
        stages["unpack"] = bit_conversion(gpu, "unpack_bits", source)
    if problem.epilogue or source.element != target.element or not (unpacks or packs):
        stages["convert"] = _map(gpu, problem, "identity", request.constants)
    if packs:
        stages["pack"] = bit_conversion(gpu, "pack_bits", target)
    scratch = [gpu.allocate(source.size) for _ in range(len(stages) - 1)]

    def launcher(inputs: Sequence[Buffer], output: Buffer) -> list[Launch]:
        sides = zip(stages.values(), [inputs[0], *scratch], [*scratch, output], strict=True)
        return [each for stage, first, result in sides for each in stage([first, *inputs[1:]], result)]

    return device_step(gpu, problem, launcher, ", ".join(stages), packed=(unpacks, packs))


def _is_packable(operand: Operand) -> bool:
    return operand.element.name in THRESHOLD_LEVELS and (operand.shape or (1,))[-1] % PACKED_CHANNELS == 0


def bit_conversion(gpu: Gpu, name: str, operand: Operand) -> Launcher:
    """Returns a launcher of `pack_bits` or `unpack_bits`, which convert to and from the PACKED layout."""
    kernel, count, levels = KERNELS[name], operand.size // 16, THRESHOLD_LEVELS[operand.element.name]
    gpu.load(kernel)
    scalars = np.uint32(count), np.int32(levels)
    return lambda inputs, output: [launch(kernel, count, inputs[0], output, *scalars)]


def _map(gpu: Gpu, problem: Problem, operation: str, constants: Constants) -> Launcher:
    operands, shape = problem.inputs[: ARITY[operation]], problem.output.shape or (1,)
    qparams = constants.grids or [(1.0, 0)] * len(operands)
    strides = [broadcast_strides(operand.shape, shape) for operand in operands]
    axes = merged_axes(shape, strides[0], strides[-1])
    fields = [
        (scale, scale, zero, _STORAGES.index(operand.element.dtype_name), stride == 0)
        for operand, (scale, zero), stride in zip(operands, qparams, axes[0][1:], strict=False)
    ]
    epilogue = DeviceEpilogue(gpu, problem, constants)
    run_length = math.gcd(axes[0][0], shape[-1] if epilogue.has_channel_constants else 0)
    all_bytes = all(operand.element.dtype.itemsize == 1 for operand in (*operands, problem.output))
    width = 16 if run_length % 16 == 0 and all_bytes and all(axes[0][1:]) else 1 if run_length % 4 else 4
    items = 1 if width == 16 else THREAD_ITEMS
    kernel, count, walk_struct = KERNELS[f"map_{width}"], problem.output.size // width, walk(axes)
    gpu.load(kernel)
    scalars = struct(DIVISOR, *divisor(shape[-1])), np.uint32(count), np.int32(list(ARITY).index(operation))

    def launcher(inputs: Sequence[Buffer], output: Buffer) -> list[Launch]:
        sources = [struct(_SOURCE, each.address, *own) for each, own in zip(inputs, fields, strict=False)]
        left, right = (*sources, _NO_SOURCE)[:2]
        stores = epilogue.struct(inputs, output)
        return [launch(kernel, count, left, right, walk_struct, stores, *scalars, items=items)]

    return launcher
