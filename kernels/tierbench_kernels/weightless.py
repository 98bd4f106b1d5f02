"""The reference for problems without weights: their float64 values, before any epilogue."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tierbench_kernels.activations import sigmoid
from tierbench_kernels.backend import Constants
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import (
    ConcatProblem,
    ConversionProblem,
    ElementwiseProblem,
    NormProblem,
    PoolProblem,
    Problem,
    TransposeProblem,
)
from tierbench_kernels.problem.moves import CopyProblem, GatherProblem, PadProblem
from tierbench_kernels.problem.passes import ReduceProblem, RotaryProblem
from tierbench_kernels.problem.upsampling import ResizeProblem, TransposedConvProblem

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "identity": np.positive,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "reciprocal": np.reciprocal,
    "exp": np.exp,
    "log": np.log,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "pow": np.power,
    "where": np.where,
    "equal": np.equal,
    "less": np.less,
    "lessorequal": np.less_equal,
    "greater": np.greater,
    "greaterorequal": np.greater_equal,
}
# The error allowed in these operations, in roundoffs of their result.
_RELATIVE_ROUNDOFFS = {
    **dict.fromkeys(("mul", "div", "sqrt", "reciprocal"), 4),
    **dict.fromkeys(("exp", "log", "erf"), 16),
    **dict.fromkeys(("equal", "less", "lessorequal", "greater", "greaterorequal"), 0),
}


def fit_to_domain(problem: Problem, inputs: Sequence[Array]) -> None:
    """Changes random inputs, in place, to ones for which the problem has an answer."""
    if isinstance(problem, GatherProblem):
        indices, size = inputs[0 if problem.constant else 1], problem.shape[problem.axis]
        indices[...] = indices.astype(np.int64) % (2 * size) - size
    elif isinstance(problem, ElementwiseProblem):
        first = inputs[0]
        if problem.operation == "where":
            first[...] = first > 0
        elif problem.operation in ("sqrt", "reciprocal", "log", "pow"):
            first[...] = np.clip(
                np.abs(first.astype(np.float32)), 1 if first.dtype.kind == "i" else 1 / 64, 127
            )


def values_of(problem: Problem, inputs: Sequence[Array], constants: Constants) -> tuple[Array, Array | float]:
    """Returns the exact output values, and the error allowed in each, in units of fp32's roundoff."""
    if isinstance(problem, GatherProblem):
        table, indices = (constants.weights, inputs[0]) if problem.constant else inputs[:2]
        assert table is not None
        return np.take(table.reshape(problem.shape), indices, problem.axis).astype(np.float64), 0.0
    x = inputs[0].astype(np.float64)
    if isinstance(problem, CopyProblem):
        steps = zip(np.indices(problem.shape, sparse=True), problem.strides, strict=True)
        return x.ravel()[problem.offset + sum(index * stride for index, stride in steps)], 0.0
    if isinstance(problem, PadProblem):
        widths = list(zip(problem.before, problem.after, strict=True))
        if problem.mode == "constant":
            return np.pad(x, widths, constant_values=problem.value), 0.0
        return np.pad(x, widths, problem.mode), 0.0
    if isinstance(problem, ResizeProblem):
        return _resize(problem, x)
    if isinstance(problem, RotaryProblem):
        return _rotary(problem, x, *(each.astype(np.float64) for each in inputs[1:3]))
    if isinstance(problem, ReduceProblem):
        reduce = getattr(np, problem.operation)
        roundoffs = 0 if problem.operation == "max" else 8 + math.sqrt(x.shape[-1])
        return reduce(x, axis=-1, keepdims=True), roundoffs * reduce(np.abs(x), axis=-1, keepdims=True)
    if isinstance(problem, ConversionProblem):
        return x, np.abs(x) if problem.source == "int32" else 0.0
    if isinstance(problem, TransposeProblem):
        return x.transpose(problem.order), 0.0
    if isinstance(problem, ConcatProblem):
        return np.concatenate(inputs, axis=1).astype(np.float64), 0.0
    if isinstance(problem, PoolProblem):
        return _pool(problem, x)
    if isinstance(problem, NormProblem):
        if problem.operation in ("layer-norm", "rms-norm"):
            return _standardize(problem, x)
        if problem.operation == "log-softmax":
            return _log_softmax(x)
        return _lrn(problem, x) if problem.operation == "lrn" else _softmax(x)
    if not isinstance(problem, ElementwiseProblem) or problem.operation not in _FUNCTIONS:
        raise NotImplementedError(f"no reference for {problem}")
    qparams = constants.grids or [(1.0, 0)] * len(problem.input_shapes)
    operands = [
        (x.astype(np.float64) - zero) * scale for x, (scale, zero) in zip(inputs, qparams, strict=False)
    ]
    values = np.broadcast_to(_FUNCTIONS[problem.operation](*operands), problem.shape).astype(np.float64)
    if problem.operation in ("sigmoid", "tanh"):
        return values, 16.0
    if problem.operation == "pow":
        return values, (16 + 8 * np.abs(np.log(np.abs(values) + 1e-38))) * np.abs(values)
    if problem.operation in _RELATIVE_ROUNDOFFS:
        return values, _RELATIVE_ROUNDOFFS[problem.operation] * np.abs(values)
    return values, 4 * sum(map(np.abs, operands))


def transposed_sums(problem: TransposedConvProblem, images: Array, weights: Array) -> Array:
    """Returns the sums of a transposed convolution of float64 images."""
    (top, left), (height, width), groups = problem.padding[:2], problem.out_size, problem.groups
    uncut = (height + top + problem.padding[2], width + left + problem.padding[3])
    sums = np.zeros((problem.batch, *uncut, problem.filters))
    pixels = (images - problem.zero_point).reshape(-1, groups, problem.channels // groups).transpose(1, 0, 2)
    for y, x in np.ndindex(problem.kernel):
        tap = weights[y, x].astype(np.float64).reshape(pixels.shape[-1], groups, -1).transpose(1, 0, 2)
        shifted = sums[:, y * problem.dilation[0] :, x * problem.dilation[1] :]
        reached = shifted[:, :: problem.stride[0], :: problem.stride[1]][:, : problem.height, : problem.width]
        reached += (pixels @ tap).transpose(1, 0, 2).reshape(reached.shape)
    return sums[:, top : top + height, left : left + width]


def _resize(problem: ResizeProblem, images: Array) -> tuple[Array, float]:
    (rows, down), (columns, across) = problem.taps(0), problem.taps(1)
    values = (images[:, rows] * down[:, :, None, None]).sum(axis=2)
    values = (values[:, :, columns] * across[:, :, None]).sum(axis=3)
    return values, 0.0 if problem.mode == "nearest" else 16 * np.abs(images).max()


def _rotary(problem: RotaryProblem, x: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    half, end = problem.rotated // 2, problem.rotated
    a, b = (
        (np.s_[..., 0:end:2], np.s_[..., 1:end:2])
        if problem.interleaved
        else (np.s_[..., :half], np.s_[..., half:end])
    )
    of_a, of_b = (a, b) if cos.shape[-1] == end else (np.s_[..., :], np.s_[..., :])
    values, sizes = x.copy(), np.zeros_like(x)
    for own, angle, other in ((a, of_a, -x[b]), (b, of_b, x[a])):
        values[own] = x[own] * cos[angle] + other * sin[angle]
        sizes[own] = np.abs(x[own] * cos[angle]) + np.abs(other * sin[angle])
    return values, 4 * sizes


def _standardize(problem: NormProblem, x: Array) -> tuple[Array, Array]:
    """The error allowed does not grow with the mean."""
    if problem.operation == "layer-norm":
        x = x - x.mean(axis=-1, keepdims=True)
    values = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + problem.epsilon)
    return values, 32 * (1 + np.abs(values))


def _log_softmax(x: Array) -> tuple[Array, Array]:
    shifted = x - x.max(axis=-1, keepdims=True)
    values = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return values, 32 + 4 * np.abs(values)


def _pool(problem: PoolProblem, images: Array) -> tuple[Array, Array | float]:
    top, left, bottom, right = problem.padding
    (y_stride, x_stride), (y_dilation, x_dilation) = problem.stride, problem.dilation
    window_extent = ((problem.kernel[0] - 1) * y_dilation + 1, (problem.kernel[1] - 1) * x_dilation + 1)

    def windows(values: Array, fill: float) -> Array:
        padded = np.pad(values, ((0, 0), (top, bottom), (left, right), (0, 0)), constant_values=fill)
        all_windows = sliding_window_view(padded, window_extent, axis=(1, 2))  # type: ignore[call-overload,unused-ignore]
        return np.asarray(all_windows[:, ::y_stride, ::x_stride, :, ::y_dilation, ::x_dilation])

    if problem.operation == "max":
        return windows(images, -np.inf).max(axis=(4, 5)), 0.0
    taps = windows(np.ones_like(images[:1, :, :, :1]), problem.counts_padding).sum(axis=(4, 5))
    return windows(images, 0).sum(axis=(4, 5)) / taps, (8 + np.sqrt(taps)) * np.abs(images).max()


def _softmax(x: Array) -> tuple[Array, Array]:
    shifted = x - x.max(axis=-1, keepdims=True)
    values = np.exp(shifted)
    values /= values.sum(axis=-1, keepdims=True)
    return values, (32 + np.minimum(-shifted, 100)) * values + 1e-30  # what underflows may be flushed to zero


def _lrn(problem: NormProblem, x: Array) -> tuple[Array, Array]:
    sides = [(0, 0)] * (x.ndim - 1) + [((problem.size - 1) // 2, problem.size // 2)]
    means = sliding_window_view(np.pad(x * x, sides), problem.size, axis=-1).mean(axis=-1)
    values = x / (problem.offset + problem.alpha * means) ** problem.beta
    return values, (16 + problem.size) * np.abs(values)
