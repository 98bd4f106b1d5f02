"""GEMMs and convolutions, as the fields of Problem and Stages in csrc/problem.h."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tierbench_kernels.backend import Constants
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import (
    ACTIVATIONS,
    ConvProblem,
    Epilogue,
    GemmProblem,
    Problem,
    Shape,
    WindowProblem,
)

# In the order of Output in csrc/types.h.
_OUTPUTS = ("sums", "fp32", "fp16", "bf16", "int8", "ternary", "binary")


def product_fields(problem: Problem, packed_input: bool, packed_output: bool) -> tuple[object, ...]:
    geometry: tuple[object, ...]
    if isinstance(problem, GemmProblem):
        y, x = ((size, 1, 1, 1, 0, size) for size in (1, problem.m))
        geometry = (problem.batch, y, x, problem.k, problem.n, 1, 0, problem.batch > 1)
    else:
        assert isinstance(problem, ConvProblem)
        channels = (problem.channels, problem.filters, problem.groups)
        geometry = (problem.batch, *axes(problem), *channels, problem.pad_value, False)
    sides = (problem.quantizes_input, packed_input, packed_output)
    return (problem.precision, *geometry, *epilogue_fields(problem.epilogue), *sides)


def axes(problem: WindowProblem) -> tuple[Shape, Shape]:
    size = (problem.height, problem.width)
    pairs = (size, problem.kernel, problem.stride, problem.dilation, problem.padding[:2], problem.out_size)
    y, x = zip(*pairs, strict=True)
    return y, x


def epilogue_fields(epilogue: Epilogue | None) -> tuple[int, float, float, int]:
    if epilogue is None:
        return _OUTPUTS.index("sums"), -math.inf, math.inf, 0
    low = -math.inf if epilogue.low is None else epilogue.low
    high = math.inf if epilogue.high is None else epilogue.high
    activation = 1 + ACTIVATIONS.index(epilogue.activation.name) if epilogue.activation else 0
    return _OUTPUTS.index(epilogue.output), low, high, activation


def stage_arrays(
    problem: Problem,
    constants: Constants,
    along_row: Callable[[Array | None], Array | None] = lambda same: same,
) -> list[Array | None]:
    """Returns the arrays of Stages, but for the residual. `along_row` repeats those that are per channel."""
    epilogue = problem.epilogue or Epilogue()
    activation, coefficients, slopes, table = epilogue.activation, None, None, None
    if activation:
        coefficients = np.array([activation.alpha, activation.beta, *constants.rescale], np.float32)
        if activation.name == "prelu" and (slopes := constants.slopes) is None:
            raise ValueError(f"{problem.kind} {problem} needs the slopes of its prelu")
    if epilogue.table:
        if constants.table is None:
            raise ValueError(f"{problem.kind} {problem} needs its table")
        table = np.roll(constants.table, 128)  # the kernels index it by an unsigned byte
    scale, bias, exact, slopes = map(along_row, (constants.scale, constants.bias, constants.exact, slopes))
    return [scale, bias, exact, coefficients, slopes, table]


def with_residual(
    stages: Sequence[Array | None], problem: Problem, inputs: Sequence[Array]
) -> list[Array | None]:
    residual = inputs[-1] if problem.epilogue and problem.epilogue.residual else None
    return [*stages[:2], residual, *stages[2:]]
