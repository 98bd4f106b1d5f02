"""The base class and helpers for backends whose tensors are plain NumPy arrays."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tierbench_kernels.backend import Backend, Call, Constants, Format, Step
from tierbench_kernels.precision import ELEMENTS, Array
from tierbench_kernels.problem import CopyProblem, GatherProblem, Operand, Problem, Shape, WindowProblem

_CACHE_LINE_BYTES = 64


def aligned_empty(shape: Shape, dtype: np.dtype[np.generic]) -> Array:
    """Returns an array that starts on a cache line.

    NumPy promises only 16-byte alignment, at which wide vectors straddle cache lines.
    """
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_copy(values: Array) -> Array:
    copy = aligned_empty(values.shape, values.dtype)
    copy[...] = values
    return copy


def checked_weights(problem: Problem, constants: Constants) -> Array | None:
    """Returns the problem's weights, or None if it takes none.

    Raises ValueError if their size or type is wrong, because kernels do not check.
    """
    wanted, values = problem.weights, constants.weights
    if wanted is None:
        return None
    if values is None or (values.size, values.dtype) != (wanted.size, wanted.element.dtype):
        raise ValueError(
            f"{problem.kind} {problem} needs {wanted.element.name} weights of shape {wanted.shape}"
        )
    return values


def check_tensors(operands: Sequence[Operand], tensors: Sequence[Array]) -> None:
    """Raises ValueError unless the arrays are contiguous and match the operands. Kernels check no bounds."""
    for operand, array in zip(operands, tensors, strict=True):
        if (array.shape, array.dtype) != (
            operand.shape,
            operand.element.dtype,
        ) or not array.flags.c_contiguous:
            raise ValueError(
                f"expected a contiguous array of {operand.element.dtype} {operand.shape}, "
                f"not {array.dtype} {array.shape} with strides {array.strides}"
            )


def _positions_read(problem: WindowProblem, axis: int, extent: int) -> int:
    stride, read = problem.stride[axis], np.zeros(extent, bool)
    for tap in range(problem.kernel[axis]):
        first = tap * problem.dilation[axis] - problem.padding[axis]
        end = first + problem.out_size[axis] * stride
        read[first if first >= 0 else first % stride : max(end, 0) : stride] = True
    return int(np.count_nonzero(read))


def host_activation_bytes(problem: Problem) -> int:
    """Returns the bytes of host arrays that any kernel must touch, without what a stride or a slice skips."""
    sizes = [operand.size * operand.element.dtype.itemsize for operand in (*problem.inputs, problem.output)]
    if isinstance(problem, WindowProblem):
        for axis, extent in enumerate((problem.height, problem.width)):
            sizes[0] = sizes[0] // extent * _positions_read(problem, axis, extent)
    elif isinstance(problem, CopyProblem) or (isinstance(problem, GatherProblem) and not problem.constant):
        sizes[0] = min(sizes[0], problem.output.size * problem.inputs[0].element.dtype.itemsize)
    return sum(sizes)


def host_step(
    problem: Problem,
    bind: Callable[[Sequence[Array], Array], Call],
    variant: str,
    weight_bytes: int,
    executed_ops: int | None = None,
) -> Step:
    """Returns a step whose inputs and output are all in the plain layout."""
    return Step(
        bind=bind,
        inputs=tuple(Format(operand.element.name) for operand in problem.inputs),
        output=Format(problem.output.element.name),
        variant=variant,
        executed_ops=problem.ops if executed_ops is None else executed_ops,
        weight_bytes=weight_bytes,
        activation_bytes=host_activation_bytes(problem),
    )


class HostBackend(Backend):
    def upload(self, values: Array, format: Format) -> Array:
        return values if values.flags.c_contiguous else aligned_copy(values)

    def allocate(self, shape: Shape, format: Format, host: Array | None = None) -> Array:
        return aligned_empty(shape, ELEMENTS[format.element].dtype) if host is None else host

    def view(self, tensor: Array, shape: Shape, format: Format) -> Array:
        dtype = ELEMENTS[format.element].dtype
        return (
            tensor.reshape(-1).view(np.uint8)[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
        )

    def download(self, tensor: Array, out: Array) -> None:
        if tensor is not out:
            out[...] = tensor
