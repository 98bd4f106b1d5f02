"""How a pass walks over its inputs, on whatever device."""

import math
from collections.abc import Sequence

import numpy as np

from tierbench_kernels.problem import Shape

ARITY = {"identity": 1, "add": 2, "sub": 2, "mul": 2, "div": 2, "max": 2, "min": 2, "sigmoid": 1, "tanh": 1}


def broadcast_strides(shape: Shape, whole: Shape) -> Shape:
    """Of a contiguous array that is broadcast to `whole`."""
    if np.broadcast_shapes(shape, whole) != whole:
        raise ValueError(f"an input of {shape} does not broadcast to {whole}")
    shape = (1,) * (len(whole) - len(shape)) + shape
    return tuple(math.prod(shape[axis + 1 :]) * (shape[axis] == whole[axis]) for axis in range(len(shape)))


def join_axes(shape: Shape, strides: Sequence[Shape], keep: int) -> tuple[Shape, list[Shape]]:
    """The same walk in the fewest axes, though never under two. The last `keep` stay as they are."""
    joined: list[tuple[int, Shape]] = []
    for axis, (size, *steps) in enumerate(zip(shape, *strides, strict=True)):
        free = axis < len(shape) - keep
        if free and joined and joined[-1][1] == tuple(size * step for step in steps):
            joined[-1] = (joined[-1][0] * size, tuple(steps))
        elif size > 1 or not free:
            joined.append((size, tuple(steps)))
    joined[:0] = [(1, (0,) * len(strides))] * (2 - len(joined))
    sizes, by_axis = zip(*joined, strict=True)
    return sizes, list(zip(*by_axis, strict=True))
