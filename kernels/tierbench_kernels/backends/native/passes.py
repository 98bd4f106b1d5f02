"""Problems without weights, as the fields of Pass in csrc/pass.h."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tierbench_kernels.backend import PACKED_CHANNELS, Constants
from tierbench_kernels.backends.native.fields import axes, epilogue_fields
from tierbench_kernels.backends.walks import ARITY, broadcast_strides, join_axes
from tierbench_kernels.backends.windows import has_empty_window
from tierbench_kernels.precision import FLOATS, HALF_FLOATS, NETWORK_PRECISIONS, Array
from tierbench_kernels.problem import (
    THRESHOLD_LEVELS,
    ConcatProblem,
    ConversionProblem,
    ElementwiseProblem,
    Epilogue,
    NormProblem,
    Operand,
    PoolProblem,
    Problem,
    Shape,
    TransposeProblem,
)

_ANY_TYPE = ("pool", "elementwise", "conversion", "transpose", "concat")
PRECISIONS = {**dict.fromkeys(_ANY_TYPE, tuple(NETWORK_PRECISIONS)), "norm": FLOATS}  # by kind of problem
ELEMENTWISE = tuple(ARITY)
OPERATIONS = (*ELEMENTWISE, "softmax", "lrn", "max pool", "average pool", "copy", "concat")
_FP32, _FP16, _BF16, _INT8, _PACKED_WORDS, _INT32 = range(6)  # Storage in csrc/pass_kernels.h
_LONG_ROW = 1024  # values; shorter rows are joined, since each costs a few calls
_NO_AXIS = (1, 1, 1, 1, 0, 1)


class Source(NamedTuple):
    storage: int
    strides: Shape = ()
    zero: int = 0
    step: float = 1.0


class Pass(NamedTuple):
    operation: str
    shape: Shape
    sources: Sequence[Source]
    epilogue: Epilogue | None = None
    window: tuple[Shape, Shape, bool] = (_NO_AXIS, _NO_AXIS, False)
    lrn: tuple[int, float, float, float] = (1, 0.0, 0.0, 1.0)

    def fields(self) -> tuple[object, ...]:
        operation = OPERATIONS.index(self.operation)
        return (operation, self.shape, self.sources, *self.window, *self.lrn, *epilogue_fields(self.epilogue))

    def along_row(self, per_channel: Array | None) -> Array | None:
        """A scale or bias, repeated for as many pixels as a row has."""
        return None if per_channel is None else np.tile(per_channel, self.shape[-1] // per_channel.shape[-1])


def describe(problem: Problem, constants: Constants, packed: bool = False) -> Pass:
    first = problem.inputs[0]
    shape: Shape
    if isinstance(problem, PoolProblem):
        return _pool(problem, packed)
    if isinstance(problem, NormProblem):
        shape = (first.size // first.shape[-1], first.shape[-1])
        lrn = (problem.size, problem.alpha, problem.beta, problem.offset)
        return Pass(problem.operation, shape, [Source(_storage(first))], _storing_epilogue(problem), lrn=lrn)
    if isinstance(problem, ConcatProblem):
        sources = [Source(_storage(first), (width,)) for width in problem.widths]
        return Pass("concat", problem.output.shape, sources)
    if isinstance(problem, TransposeProblem):
        strides = broadcast_strides(first.shape, first.shape)
        shape, (joined,) = join_axes(
            problem.output.shape, [tuple(strides[axis] for axis in problem.order)], 0
        )
        return Pass("copy", shape, [Source(_storage(first), joined)])
    if isinstance(problem, ConversionProblem):
        if problem.target not in (*FLOATS, "int8", "ternary", "binary"):
            raise NotImplementedError(f"native: no conversion to {problem.target}")
        epilogue = problem.epilogue or Epilogue(output=problem.target)  # type: ignore[arg-type]
        return _map("identity", problem, [first], ((1.0, 0),), epilogue)
    assert isinstance(problem, ElementwiseProblem)
    operands = problem.inputs[: len(problem.input_shapes)]
    if len(operands) != ARITY[problem.operation] or _INT32 in map(_storage, operands):
        raise NotImplementedError(f"native: no {problem.operation} of these {len(operands)} inputs")
    qparams = constants.grids or [(1.0, 0)] * len(operands)
    return _map(problem.operation, problem, operands, qparams, _storing_epilogue(problem))


def _map(
    operation: str,
    problem: Problem,
    operands: Sequence[Operand],
    qparams: Sequence[tuple[float, int]],
    epilogue: Epilogue | None,
) -> Pass:
    whole = problem.output.shape or (1,)
    shape, strides = join_axes(whole, [broadcast_strides(operand.shape, whole) for operand in operands], 1)
    # Rows join only as far as their scale and bias, repeated along the row, stay small.
    if all(each[-2] == shape[-1] * each[-1] for each in strides):
        most = min(shape[-2], _LONG_ROW // shape[-1])
        pixels = next((count for count in range(most, 1, -1) if shape[-2] % count == 0), 1)
        shape = (*shape[:-2], shape[-2] // pixels, shape[-1] * pixels)
        strides = [(*each[:-2], each[-2] * pixels, each[-1]) for each in strides]
    sources = []
    for operand, each, (scale, zero) in zip(operands, strides, qparams, strict=True):
        if _storage(operand) != _INT8 and (scale, zero) != (1, 0):
            raise NotImplementedError(f"native: only 8-bit inputs take a scale, not {operand.element.name}")
        sources.append(Source(_storage(operand), each, zero, scale))
    return Pass(operation, shape, sources, epilogue)


def _pool(problem: PoolProblem, packed: bool) -> Pass:
    epilogue = _storing_epilogue(problem) if problem.operation == "average" else problem.epilogue
    y, x = axes(problem)
    if has_empty_window(problem):
        raise NotImplementedError(f"native: a window of pool {problem} holds nothing but padding")
    image, channels = problem.inputs[0], problem.channels
    if packed:
        channels = channels // PACKED_CHANNELS * THRESHOLD_LEVELS[image.element.name]
    source = Source(_PACKED_WORDS if packed else _storage(image))
    window = (y, x, problem.counts_padding)
    return Pass(f"{problem.operation} pool", (problem.batch, channels), [source], epilogue, window)


def _storing_epilogue(problem: Problem) -> Epilogue | None:
    """Returns the epilogue that stores values computed in fp32 as the problem's output, if they need one."""
    if problem.epilogue or problem.precision == "fp32":
        return problem.epilogue
    if problem.precision not in HALF_FLOATS:
        raise NotImplementedError(f"native: {problem.precision} {problem} needs an epilogue to be stored")
    return Epilogue(output=problem.precision)  # type: ignore[arg-type]


def _storage(operand: Operand) -> int:
    storages = {"float32": _FP32, "float16": _FP16, "bfloat16": _BF16, "int8": _INT8, "int32": _INT32}
    if operand.element.dtype_name not in storages:
        raise NotImplementedError(f"native: only products take {operand.element.name}")
    return storages[operand.element.dtype_name]
