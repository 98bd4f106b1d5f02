"""The PACKED layout, for the backends that offer it.

A packed tensor is uint32 of (words, levels). A word holds 32 channels, the first in its lowest bit, and a
set bit of level L means that the value is below L.
"""

import dataclasses
import math

import numpy as np

from tierbench_kernels.backend import PACKED, PACKED_CHANNELS, Capabilities, Format, Request, Step
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import THRESHOLD_LEVELS, Operand, Problem, Shape

WORD = np.dtype(np.uint32)
_PACKING = Capabilities({}, packs=True)


def packed_shape(shape: Shape, format: Format) -> Shape:
    return math.prod(shape) // PACKED_CHANNELS, THRESHOLD_LEVELS[format.element]


def pack(values: Array, format: Format) -> Array:
    levels = np.arange(THRESHOLD_LEVELS[format.element], dtype=np.int8)[:, None]
    below = values.reshape(-1, 1, PACKED_CHANNELS) < levels
    return np.packbits(below, axis=-1, bitorder="little").view(WORD)[..., 0]


def unpack(words: Array, out: Array) -> None:
    below = np.unpackbits(words[..., None].view(np.uint8), axis=-1, bitorder="little").view(np.int8)
    out[...] = (1 - below[:, 0] - below[:, -1]).reshape(out.shape)


def asked_packed(request: Request) -> tuple[bool, bool]:
    """Returns whether the request asks for a packed first input, and whether for a packed output."""
    first, result = request.inputs[0] if request.inputs else None, request.output
    return first is not None and first.layout == PACKED, result is not None and result.layout == PACKED


def packed_sides(request: Request) -> tuple[bool, bool]:
    """Returns whether the step will read its first input packed, and whether it will write packed output."""
    problem, (reads, writes) = request.problem, asked_packed(request)
    reads = reads and _PACKING.reads_packed(problem)
    return reads, writes and _PACKING.writes_packed(problem) if problem.depth else reads


def stored_bytes(operand: Operand, packed: bool) -> int:
    return operand.dense_bytes if packed else operand.size * operand.element.dtype.itemsize


def with_packing(step: Step, problem: Problem, reads: bool, writes: bool) -> Step:
    """Returns a plain step with its formats and activation bytes adjusted for packed input or output."""
    first, result = problem.inputs[0], problem.output
    others = sum(stored_bytes(operand, False) for operand in (*problem.inputs[1:], result))
    if reads:  # a stride may skip some of the input, so what is read shrinks in proportion
        read_bytes = (step.activation_bytes - others) * first.element.bits // 8
        inputs = (Format(first.element.name, PACKED), *step.inputs[1:])
        step = dataclasses.replace(step, inputs=inputs, activation_bytes=read_bytes + others)
    if writes:
        activation_bytes = step.activation_bytes - result.size + result.dense_bytes
        output = Format(result.element.name, PACKED)
        step = dataclasses.replace(step, output=output, activation_bytes=activation_bytes)
    return step
