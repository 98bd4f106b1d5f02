"""The reference for problems without weights: their float64 values, before any epilogue."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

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

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "identity": np.positive,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "tanh": np.tanh,
}


def values_of(problem: Problem, inputs: Sequence[Array], constants: Constants) -> tuple[Array, Array | float]:
    """Returns the exact output values, and the error allowed in each, in units of fp32's roundoff."""
    x = inputs[0].astype(np.float64)
    if isinstance(problem, ConversionProblem):
        return x, np.abs(x) if problem.source == "int32" else 0.0
    if isinstance(problem, TransposeProblem):
        return x.transpose(problem.order), 0.0
    if isinstance(problem, ConcatProblem):
        return np.concatenate(inputs, axis=1).astype(np.float64), 0.0
    if isinstance(problem, PoolProblem):
        return _pool(problem, x)
    if isinstance(problem, NormProblem):
        return _lrn(problem, x) if problem.operation == "lrn" else _softmax(x)
    if not isinstance(problem, ElementwiseProblem) or problem.operation not in _FUNCTIONS:
        raise NotImplementedError(f"no reference for {problem}")
    qparams = constants.grids or [(1.0, 0)] * len(problem.input_shapes)
    operands = [
        (x.astype(np.float64) - zero) * scale for x, (scale, zero) in zip(inputs, qparams, strict=False)
    ]
    values = np.broadcast_to(_FUNCTIONS[problem.operation](*operands), problem.shape)
    if problem.operation in ("sigmoid", "tanh"):
        return values, 16.0
    return values, 4 * (np.abs(values) if problem.operation in ("mul", "div") else sum(map(np.abs, operands)))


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
