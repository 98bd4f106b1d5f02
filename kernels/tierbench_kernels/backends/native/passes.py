"""Problems without weights, as the fields of Pass in csrc/pass.h."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tierbench_kernels.backend import PACKED_CHANNELS, Constants
from tierbench_kernels.backends.host import checked_weights
from tierbench_kernels.backends.native.fields import axes, epilogue_fields
from tierbench_kernels.backends.walks import broadcast_strides, join_axes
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
from tierbench_kernels.problem.moves import CopyProblem, GatherProblem, PadProblem
from tierbench_kernels.problem.passes import ARITY, OPTIONAL_NORMS, ReduceProblem, RotaryProblem
from tierbench_kernels.problem.upsampling import ResizeProblem

_ANY_TYPE = ("pool", "elementwise", "conversion", "transpose", "concat", "copy", "pad", "gather", "resize")
PRECISIONS = {  # by kind of problem
    **dict.fromkeys((*_ANY_TYPE, "transposed-conv"), tuple(NETWORK_PRECISIONS)),
    **dict.fromkeys(("norm", "reduce", "rotary"), FLOATS),
}
OFFERED = (*ARITY, *OPTIONAL_NORMS)
OPERATIONS = (
    *ARITY,
    *("softmax", "lrn", *OPTIONAL_NORMS, "row mean", "row sum", "row max", "rotate halves", "rotate pairs"),
    *("max pool", "average pool", "resize", "overlap-add", "copy", "concat", "gather", "select"),
)
_FP32, _FP16, _BF16, _INT8, _PACKED_WORDS, _INT32 = range(6)  # Storage in csrc/pass_kernels.h
_LONG_ROW = 512  # values; shorter rows are joined, so that few of them end in a part of a vector
_CACHE_LINE_BYTES = 64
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
    details: Shape = ()
    # Constant sources, which come before and after the problem's inputs.
    leading: Sequence[Array] = ()
    trailing: Sequence[Array] = ()

    def fields(self) -> tuple[object, ...]:
        operation = OPERATIONS.index(self.operation)
        epilogue = epilogue_fields(self.epilogue)
        return (operation, self.shape, self.sources, *self.window, *self.lrn, *epilogue, self.details)

    def arrays(self, inputs: Sequence[Array]) -> list[Array]:
        """Returns the array of each source. A residual is none of them."""
        count = len(self.sources) - len(self.leading) - len(self.trailing)
        return [*self.leading, *inputs[:count], *self.trailing]

    def along_row(self, per_channel: Array | None) -> Array | None:
        """A scale or bias, repeated for as many pixels as a row has."""
        return None if per_channel is None else np.tile(per_channel, self.shape[-1] // per_channel.shape[-1])


def describe(problem: Problem, constants: Constants, packed: bool = False) -> Pass:
    first = problem.inputs[0]
    if isinstance(problem, PoolProblem):
        return _pool(problem, packed)
    if isinstance(problem, NormProblem | ReduceProblem):
        return _along_rows(problem)
    if isinstance(problem, RotaryProblem):
        return _rotary(problem)
    if isinstance(problem, ResizeProblem):
        return _resize(problem)
    if isinstance(problem, GatherProblem):
        return _gather(problem, constants)
    if isinstance(problem, PadProblem):
        return _pad(problem)
    if isinstance(problem, CopyProblem):
        return _copy(problem, problem.strides, problem.offset)
    if isinstance(problem, ConcatProblem):
        sources = [Source(storage_of(first), (width,)) for width in problem.widths]
        return Pass("concat", problem.output.shape, sources)
    if isinstance(problem, TransposeProblem):
        strides = broadcast_strides(first.shape, first.shape)
        return _copy(problem, tuple(strides[axis] for axis in problem.order), 0)
    if isinstance(problem, ConversionProblem):
        if problem.target not in (*FLOATS, "int8", "ternary", "binary"):
            raise NotImplementedError(f"native: no conversion to {problem.target}")
        epilogue = problem.epilogue or Epilogue(output=problem.target)  # type: ignore[arg-type]
        return _map("identity", problem, [first], ((1.0, 0),), epilogue)
    assert isinstance(problem, ElementwiseProblem)
    operands = problem.inputs[: len(problem.input_shapes)]
    if len(operands) != ARITY[problem.operation] or _INT32 in map(storage_of, operands):
        raise NotImplementedError(f"native: no {problem.operation} of these {len(operands)} inputs")
    qparams = constants.grids or [(1.0, 0)] * len(operands)
    return _map(problem.operation, problem, operands, qparams, _storing_epilogue(problem))


def _copy(problem: Problem, strides: Shape, offset: int) -> Pass:
    shape, (joined,) = join_axes(problem.output.shape, [strides], 0)
    return Pass("copy", shape, [Source(storage_of(problem.output), joined)], details=(offset,))


def _along_rows(problem: NormProblem | ReduceProblem) -> Pass:
    width, epilogue = problem.shape[-1], _storing_epilogue(problem)
    rows, sources = math.prod(problem.shape[:-1]), [Source(storage_of(problem.inputs[0]), (width, 1))]
    if isinstance(problem, ReduceProblem):
        return Pass(f"row {problem.operation}", (rows, 1), sources, epilogue)
    offset = problem.offset if problem.operation == "lrn" else problem.epsilon
    lrn = (problem.size, problem.alpha, problem.beta, offset)
    return Pass(problem.operation, (rows, width), sources, epilogue, lrn=lrn)


def _rotary(problem: RotaryProblem) -> Pass:
    angles = problem.angle_shape[-1]
    of_angles = broadcast_strides(problem.angle_shape, (*problem.shape[:-1], angles))
    of_values = broadcast_strides(problem.shape, problem.shape)
    shape, strides = join_axes(problem.shape, [of_values, of_angles, of_angles], 1)
    sources = [Source(storage_of(problem.inputs[0]), each) for each in strides]
    operation = "rotate pairs" if problem.interleaved else "rotate halves"
    return Pass(operation, shape, sources, _storing_epilogue(problem), details=(problem.rotated, angles))


def _gather(problem: GatherProblem, constants: Constants) -> Pass:
    axis, table = problem.axis, checked_weights(problem, constants)
    tables, count, width = map(
        math.prod, (problem.shape[:axis], problem.index_shape, problem.shape[axis + 1 :])
    )
    return Pass(
        "gather",
        (tables, count, width),
        [Source(storage_of(problem.table)), Source(_INT32)],
        problem.epilogue,
        details=(problem.shape[axis],),
        leading=[] if table is None else [np.ascontiguousarray(table)],
    )


def _pad(problem: PadProblem) -> Pass:
    def indices(size: int, before: int, after: int) -> Array:
        if problem.mode == "constant":
            return np.pad(np.arange(size), (before, after), constant_values=-1)
        return np.pad(np.arange(size), (before, after), problem.mode)

    sides = list(zip(problem.shape, problem.before, problem.after, strict=True))
    while len(sides) > 1 and sides[-1][1:] == (0, 0):
        sides.pop()
    return _select(problem, [indices(*each) for each in sides], problem.value)


def _select(problem: Problem, indices: Sequence[Array], fill: float = 0) -> Pass:
    """Picks these positions along the first axes, or `fill` for -1, and keeps the other axes whole."""
    source, count = problem.inputs[0], len(indices)
    shape = (*map(len, indices), math.prod(source.shape[count:]))
    strides = broadcast_strides(source.shape, source.shape)[:count]
    storage, dtype = storage_of(source), source.element.dtype
    arrays = [
        np.concatenate(indices).astype(np.int32),
        np.full(_CACHE_LINE_BYTES // dtype.itemsize, fill, dtype),
    ]
    return Pass("select", shape, [Source(storage, strides), Source(_INT32), Source(storage)], trailing=arrays)


def _resize(problem: ResizeProblem) -> Pass:
    (rows, down), (columns, across) = problem.taps(0), problem.taps(1)
    if problem.mode == "nearest" and not problem.epilogue:
        return _select(problem, [np.arange(problem.batch), rows[:, 0], columns[:, 0]])
    y = (problem.height, rows.shape[1], 1, 1, 0, len(rows))
    x = (problem.width, columns.shape[1], 1, 1, 0, len(columns))
    return Pass(
        "resize",
        (problem.batch, problem.channels),
        [Source(storage_of(problem.inputs[0])), *[Source(_INT32), Source(_FP32)] * 2],
        _storing_epilogue(problem),
        (y, x, False),
        trailing=[rows, down.astype(np.float32), columns, across.astype(np.float32)],
    )


def _map(
    operation: str,
    problem: Problem,
    operands: Sequence[Operand],
    qparams: Sequence[tuple[float, int]],
    epilogue: Epilogue | None,
) -> Pass:
    whole = problem.output.shape or (1,)
    prelu = epilogue and epilogue.activation and epilogue.activation.name == "prelu"
    per_channel = bool(epilogue and (epilogue.scale or epilogue.bias or prelu))
    unjoined = [broadcast_strides(operand.shape, whole) for operand in operands]
    shape, strides = join_axes(whole, unjoined, int(per_channel))
    # Rows join only as far as their scale and bias, repeated along the row, stay small.
    if all(each[-2] == shape[-1] * each[-1] for each in strides):
        most = min(shape[-2], _LONG_ROW // shape[-1])
        pixels = next((count for count in range(most, 1, -1) if shape[-2] % count == 0), 1)
        shape = (*shape[:-2], shape[-2] // pixels, shape[-1] * pixels)
        strides = [(*each[:-2], each[-2] * pixels, each[-1]) for each in strides]
    sources = []
    for operand, each, (scale, zero) in zip(operands, strides, qparams, strict=True):
        if storage_of(operand) != _INT8 and (scale, zero) != (1, 0):
            raise NotImplementedError(f"native: only 8-bit inputs take a scale, not {operand.element.name}")
        sources.append(Source(storage_of(operand), each, zero, scale))
    return Pass(operation, shape, sources, epilogue)


def _pool(problem: PoolProblem, packed: bool) -> Pass:
    epilogue = _storing_epilogue(problem) if problem.operation == "average" else problem.epilogue
    y, x = axes(problem)
    if has_empty_window(problem):
        raise NotImplementedError(f"native: a window of pool {problem} holds nothing but padding")
    image, channels = problem.inputs[0], problem.channels
    if packed:
        channels = channels // PACKED_CHANNELS * THRESHOLD_LEVELS[image.element.name]
    source = Source(_PACKED_WORDS if packed else storage_of(image))
    window = (y, x, problem.counts_padding)
    return Pass(f"{problem.operation} pool", (problem.batch, channels), [source], epilogue, window)


def _storing_epilogue(problem: Problem) -> Epilogue | None:
    """Returns the epilogue that stores values computed in fp32 as the problem's output, if they need one."""
    if problem.epilogue or problem.precision == "fp32":
        return problem.epilogue
    if problem.precision not in HALF_FLOATS:
        raise NotImplementedError(f"native: {problem.precision} {problem} needs an epilogue to be stored")
    return Epilogue(output=problem.precision)  # type: ignore[arg-type]


def storage_of(operand: Operand) -> int:
    storages = {"float32": _FP32, "float16": _FP16, "bfloat16": _BF16, "int8": _INT8, "int32": _INT32}
    if operand.element.dtype_name not in storages:
        raise NotImplementedError(f"native: only products take {operand.element.name}")
    return storages[operand.element.dtype_name]
