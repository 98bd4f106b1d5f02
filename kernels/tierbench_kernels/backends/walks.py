"""The shapes and strides with which a kernel without weights loops over its inputs, on any device."""

import math
from collections.abc import Sequence

import numpy as np

from tierbench_kernels.problem import Shape

# The elementwise operations that CUDA has too. ARITY in problem/passes.py lists them all.
ARITY = {"identity": 1, "add": 2, "sub": 2, "mul": 2, "div": 2, "max": 2, "min": 2, "sigmoid": 1, "tanh": 1}


def broadcast_strides(shape: Shape, whole: Shape) -> Shape:
    """Returns the strides, in elements, of a contiguous array of `shape` that is broadcast to `whole`."""
    if np.broadcast_shapes(shape, whole) != whole:
        raise ValueError(f"an input of {shape} does not broadcast to {whole}")
    shape = (1,) * (len(whole) - len(shape)) + shape
    return tuple(math.prod(shape[axis + 1 :]) * (shape[axis] == whole[axis]) for axis in range(len(shape)))


def join_axes(shape: Shape, strides: Sequence[Shape], keep: int) -> tuple[Shape, list[Shape]]:
    """Merges adjacent axes that are contiguous in every input, and returns the new shape and strides.

    The result has at least two axes. The last `keep` axes are never merged.
    """
    joined: list[tuple[int, Shape]] = []
    for axis, (size, *steps) in enumerate(zip(shape, *strides, strict=True)):
        mergeable = axis < len(shape) - keep
        if mergeable and joined and joined[-1][1] == tuple(size * step for step in steps):
            joined[-1] = (joined[-1][0] * size, tuple(steps))
        elif size > 1 or not mergeable:
            joined.append((size, tuple(steps)))
    joined[:0] = [(1, (0,) * len(strides))] * (2 - len(joined))
    sizes, by_axis = zip(*joined, strict=True)
    return sizes, list(zip(*by_axis, strict=True))
