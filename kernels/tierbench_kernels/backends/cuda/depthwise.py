"""Convolutions whose groups are too narrow for a tile. Every integer precision runs as int8."""

import math
from collections.abc import Sequence

import numpy as np

from tierbench_kernels.backend import Constants, Step
from tierbench_kernels.backends.cuda.epilogue import DeviceEpilogue
from tierbench_kernels.backends.cuda.gpu import Buffer, Gpu, Kernel, Launch
from tierbench_kernels.backends.cuda.product_geometry import WINDOW, require_countable, window
from tierbench_kernels.backends.cuda.product_operands import ARITHMETIC, INT8
from tierbench_kernels.backends.cuda.structs import DIVISOR, divisor, struct
from tierbench_kernels.backends.cuda.tensors import device_step
from tierbench_kernels.precision import PRECISIONS, Array
from tierbench_kernels.problem import ConvProblem

_INT8_KERNEL = Kernel("depthwise.cu", "depthwise", (("QUADS", "ByteQuads"),), INT8.min_architecture)
_FLOAT_KERNELS = {
    name: Kernel("depthwise.cu", "depthwise", (("QUADS", f"{row.name}Quads"),), row.min_architecture)
    for name, row in ARITHMETIC.items()
    if PRECISIONS[name].result.limits is None
}
KERNELS = (_INT8_KERNEL, *_FLOAT_KERNELS.values())
_THREADS, _PIXELS_PER_THREAD = 128, 4
_MAX_GROUP_FILTERS = 8  # a tile would waste seven eighths of its columns on this many
_OWN_CHANNEL, _ONE_GROUP, _ANY_GROUPS = range(3)  # the enum Sharing in kernels/depthwise.cu
_DEPTHWISE = np.dtype(
    [("sizes", np.int32, 6), ("pad", np.uint32), ("divisors", DIVISOR, 2), ("window", WINDOW)]
)


def suits(conv: ConvProblem) -> bool:
    return conv.groups > 1 and conv.filters <= _MAX_GROUP_FILTERS * conv.groups


def prepare(gpu: Gpu, conv: ConvProblem, constants: Constants, weights: Array) -> Step:
    kernel = _FLOAT_KERNELS.get(conv.precision, _INT8_KERNEL)
    instruction = "dp4a" if kernel is _INT8_KERNEL else "fma"
    pixels, quads = conv.output.size // conv.filters, math.ceil(conv.filters / 4)
    threads, group_filters = math.ceil(pixels / _PIXELS_PER_THREAD) * quads, conv.filters // conv.groups
    require_countable(conv, threads, conv.channels, conv.filters)
    sharing = _ANY_GROUPS if group_filters % 4 else _ONE_GROUP
    if conv.channels == conv.filters == conv.groups == 4 * quads:
        sharing = _OWN_CHANNEL
    sizes = (threads, pixels, conv.channels, conv.channels // conv.groups, conv.filters, sharing)
    divisors = [divisor(quads), divisor(group_filters)]
    geometry = struct(_DEPTHWISE, sizes, INT8.filled_with(conv.pad_value)[0], divisors, window(conv))

    gpu.load(kernel)
    padding = [(0, 0)] * 3 + [(0, -conv.filters % 4)]
    stored = constants.packed(
        (gpu, "depthwise"), lambda: gpu.constant(np.pad(weights.reshape(conv.weights.shape), padding))
    )
    epilogue = DeviceEpilogue(gpu, conv, constants)

    def launches(inputs: Sequence[Buffer], output: Buffer) -> list[Launch]:
        arguments = (inputs[0], stored, geometry, epilogue.struct(inputs, output))
        return [Launch(kernel, (math.ceil(threads / _THREADS), 1, 1), (_THREADS, 1, 1), arguments)]

    variant = f"sm_{gpu.card.architecture} {instruction} depthwise"
    return device_step(gpu, conv, launches, variant, conv.depth * 4 * quads * weights.itemsize)
