"""The launch geometry and structs of kernels/pass.cuh."""

from collections.abc import Sequence

import numpy as np

from tierbench_kernels.backends.cuda.gpu import Argument, Card, Kernel, Launch
from tierbench_kernels.backends.cuda.structs import DIVISOR, divisor, struct
from tierbench_kernels.backends.walks import join_axes
from tierbench_kernels.problem import Shape

THREADS = 256  # in a block
THREAD_ITEMS = 4  # the items that a thread takes; an item is one value or one vector
_MAX_AXES = 8
_WALK = np.dtype([("last", np.int32), ("sizes", DIVISOR, _MAX_AXES), ("strides", np.uint32, (_MAX_AXES, 2))])

Axis = tuple[int, int, int]  # a size, and a stride in each of two arrays


def kernels_of(source: str, *names: str) -> dict[str, Kernel]:
    return {name: Kernel(source, name) for name in names}


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()


def saturating_threads(card: Card) -> int:
    """Returns about how many threads it takes to saturate the GPU's memory bandwidth."""
    return card.multiprocessors * 1024


def launch(kernel: Kernel, count: int, *arguments: Argument, items: int = 1) -> Launch:
    """Returns a launch over `count` items, of which each thread takes `items`."""
    return Launch(kernel, (divide_up(count, THREADS * items), 1, 1), (THREADS, 1, 1), arguments)


def merged_axes(shape: Shape, first: Shape, second: Shape) -> list[Axis]:
    """Returns the merged axes of a loop over two arrays with these strides, innermost first; at least one."""
    sizes, strides = join_axes(shape, [first, second], 0)
    axes: list[Axis] = [(size, a, b) for size, a, b in zip(sizes, *strides, strict=True) if size > 1]
    return axes[::-1] or [(1, 1, 1)]


def walk(axes: Sequence[Axis]) -> np.generic:
    if len(axes) > _MAX_AXES:
        raise NotImplementedError(f"cuda: a pass walks {_MAX_AXES} axes at most, not {len(axes)}")
    padded = [*axes, *[(1, 0, 0)] * (_MAX_AXES - len(axes))]
    sizes, strides = [divisor(axis[0]) for axis in padded], [axis[1:] for axis in padded]
    return struct(_WALK, max(len(axes) - 1, 0), sizes, strides)
