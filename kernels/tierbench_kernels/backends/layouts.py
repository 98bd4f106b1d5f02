"""Tensors in the layouts and types that libraries prefer. Only upload and download convert.

Besides `plain` NHWC, an image can be `nchw`, or `nchw8c` or `nchw16c`, whose channels lie in zero-padded
blocks. Integers may be stored as `fp32`, and int8 as `uint8` with 128 added.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierbench_kernels.backend import Backend, Call, Format, Step
from tierbench_kernels.backends.host import aligned_copy, aligned_empty, host_activation_bytes
from tierbench_kernels.precision import ELEMENTS, Array
from tierbench_kernels.problem import Problem, Shape

UINT8_ZERO = 128


def stored_dtype(format: Format) -> np.dtype[Any]:
    return np.dtype(np.uint8) if format.element == "uint8" else ELEMENTS[format.element].dtype


def stored_shape(shape: Shape, format: Format) -> Shape:
    """Returns the shape by which a library knows the tensor. Channel blocks get no axis of their own."""
    block = _channel_block(format)
    if block is None:
        return shape
    batch, height, width, channels = shape
    return batch, channels + -channels % block, height, width


def to_stored(values: Array, format: Format) -> Array:
    """Returns the values in this format. They are not copied if they are in it already."""
    stored = values.view(np.uint8) ^ np.uint8(UINT8_ZERO) if format.element == "uint8" else values
    if block := _channel_block(format):
        stored = np.pad(stored, [(0, 0)] * 3 + [(0, -values.shape[3] % block)])
        stored = stored.reshape(*values.shape[:3], -1, block).transpose(0, 3, 1, 2, 4)
    if stored is values and values.dtype == stored_dtype(format) and values.flags.carray:
        return values
    stored = aligned_copy(stored.astype(stored_dtype(format), copy=False))
    return stored.reshape(stored_shape(values.shape, format))


def from_stored(stored: Array, format: Format, out: Array) -> None:
    if block := _channel_block(format):
        batch, height, width, channels = out.shape
        stored = stored.reshape(batch, -1, height, width, block).transpose(0, 2, 3, 1, 4)
        stored = stored.reshape(batch, height, width, -1)[..., :channels]
    if format.element == "uint8":
        stored = (stored ^ np.uint8(UINT8_ZERO)).view(np.int8)
    if stored is not out:
        out[...] = stored


def _channel_block(format: Format) -> int | None:
    if not format.layout.startswith("nchw"):
        return None
    return int(format.layout.removeprefix("nchw").removesuffix("c") or 1)


def stored_step(
    problem: Problem,
    bind: Callable[[Sequence[Any], Any], Call],
    inputs: Sequence[Format],
    output: Format,
    variant: str,
    weight_bytes: int,
) -> Step:
    """Returns a library's step, whose activation bytes are counted in the given formats.

    A library does not say whether it multiplies the padding, so it is taken to skip it.
    """
    operands = (*problem.inputs, problem.output)
    host = [operand.size * operand.element.dtype.itemsize for operand in operands]
    stored = [
        math.prod(stored_shape(operand.shape, format)) * stored_dtype(format).itemsize
        for operand, format in zip(operands, (*inputs, output), strict=True)
    ]
    skipped_bytes = sum(host) - host_activation_bytes(problem)
    activation_bytes = sum(stored) - skipped_bytes * stored[0] // host[0]
    executed_ops = 2 * (problem.macs - problem.padding_macs)
    return Step(bind, tuple(inputs), output, variant, executed_ops, weight_bytes, activation_bytes)


@dataclass
class Stored:
    values: Any
    format: Format


class LayoutBackend(Backend):
    """The base class for a library that reads and writes NumPy's memory in place."""

    def upload(self, values: Array, format: Format) -> Stored:
        return Stored(to_stored(values, format), format)

    def allocate(self, shape: Shape, format: Format, host: Array | None = None) -> Stored:
        if host is not None and format.layout == "plain" and host.dtype == stored_dtype(format):
            return Stored(host, format)
        return Stored(aligned_empty(stored_shape(shape, format), stored_dtype(format)), format)

    def download(self, tensor: Stored, out: Array) -> None:
        from_stored(tensor.values, tensor.format, out)
