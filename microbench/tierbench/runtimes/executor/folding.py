"""Folds the constants of a launch's layers into its weights, scale, bias and thresholds."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tierbench.graph import PRODUCT_KINDS, Grid, Layer, operators
from tierbench.models.values import without_subnormals
from tierbench.plan import Launch
from tierbench.runtimes.executor.stored import StoredValues
from tierbench_kernels.backend import Constants
from tierbench_kernels.precision import ELEMENTS, QUANTIZED, Array
from tierbench_kernels.problem import ElementwiseProblem, GemmProblem

_ARITHMETIC = {"Add": np.add, "Sum": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_FAR = 2.0**20  # an affine map's slope is sampled this far out, so that its offset costs no digits


class TooNarrowError(Exception):
    """The weights need a wider element type than the plan could tell from their shapes and types."""

    def __init__(self, element: str) -> None:
        self.element = element


class _Reading(NamedTuple):
    """A launch's raw result stands for (result - zero) x scale + bias. Each may vary by channel."""

    zero: Array
    scale: Array
    bias: Array


def fold(launch: Launch, values: StoredValues) -> Constants:
    problem, epilogue = launch.problem, launch.problem.epilogue
    weights = None
    grids: tuple[Grid, ...] = ()
    if launch.product or launch.kind in PRODUCT_KINDS:
        weights, reading = _product(launch.product or launch, values)
    elif isinstance(problem, ElementwiseProblem):
        grids, reading = tuple(stored.grid for stored in launch.inputs), _reading(0, 1, 0)
    else:
        step, zero = launch.inputs[0].grid
        reading = _reading(zero, step, 0)
    if epilogue is None:
        return Constants(weights, grids=grids)

    layers = [layer for layer in launch.layers if layer.effect and layer.kind not in PRODUCT_KINDS]
    if epilogue.thresholds:
        assert weights is not None
        return _thresholds(launch, weights, reading, [_operation(layer, values) for layer in layers])

    ends = (np.array([[0.0], [_FAR]]) - reading.zero) * reading.scale + reading.bias
    for layer in layers:
        if layer.effect and layer.effect.grid is None and {"scale", "bias"} & layer.effect.epilogue.features:
            ends = _operation(layer, values)(ends)
    step, zero = launch.output.grid
    ends = np.broadcast_to(ends / step + zero, (2, problem.output.shape[-1]))
    exact = np.stack([(ends[1] - ends[0]) / _FAR, ends[0]])
    return Constants(
        None if launch.product else weights,
        scale=exact[0].astype(np.float32) if epilogue.scale else None,
        bias=exact[1].astype(np.float32) if epilogue.bias else None,
        grids=grids,
        exact=exact if epilogue.output == "int8" else None,
    )


def _reading(*parts: Array | float) -> _Reading:
    return _Reading(*(np.asarray(part, np.float64).ravel() for part in parts))


def _product(launch: Launch, values: StoredValues) -> tuple[Array, _Reading]:
    """The weights as the kernel takes them, and the scale and bias of its sums."""
    layer, operand = launch.layers[0], launch.problem.weights
    matrix, addend = (*layer.operands, None)[1:3]
    assert operand and matrix
    product = layer.attributes_of(operators.MatMul)

    def arranged(array: Array) -> Array:
        """Moves the output channels last."""
        if layer.kind == "conv":
            return array.transpose(*range(2, array.ndim), 1, 0)
        return array.T if product.transpose_b else array

    step, zero = launch.inputs[0].grid
    offset: Array | float = 0
    if operand.element.limits is None:
        weights, scale = arranged(without_subnormals(values[matrix.name])), np.ones(1)
    else:
        codes, scales = values.coded(matrix.name)
        weights, scales = arranged(codes), arranged(np.broadcast_to(scales, codes.shape))
        scale = scales[(0,) * (scales.ndim - 1)].astype(np.float64)
        if not (scales == scale.astype(scales.dtype)).all():
            raise TooNarrowError("fp32")
        weights = _narrowed(weights, operand.element.name)
        if zero:
            offset = zero * weights.sum(axis=tuple(range(weights.ndim - 1)), dtype=np.int64)
    if isinstance(problem := launch.problem, GemmProblem):
        columns = launch.inputs[0].layout.of_rows(problem.m)
        assert columns is not None
        weights = columns.arranged(weights, problem.n)
    bias: Array | float = 0
    if addend and addend.name not in (value.name for value in layer.inputs):
        bias = values[addend.name] * product.beta
    return (
        np.ascontiguousarray(weights, operand.element.dtype).reshape(operand.shape),
        _reading(offset, step * scale * product.alpha, bias),
    )


def _narrowed(codes: Array, element: str) -> Array:
    if codes.dtype.kind not in "iuf":  # one of ml_dtypes'
        codes = codes.astype(np.float32)
    for name in QUANTIZED[QUANTIZED.index(element) :]:
        if ELEMENTS[name].holds(codes):
            if name == element:
                return codes.astype(np.int8)
            raise TooNarrowError(name)
    raise TooNarrowError("fp32")


def _operation(layer: Layer, values: StoredValues) -> Callable[[Array], Array]:
    """What a fused layer does to an array whose last axis is the channels, in that array's own arithmetic.

    A quantizer gives its codes. A residual is left out, as the kernel adds it.
    """
    assert layer.effect is not None
    epilogue, flowing = layer.effect.epilogue, {value.name for value in layer.inputs}
    if grid := layer.effect.grid:
        if epilogue.output == "binary":
            return lambda x: np.where(x >= 0, 1, -1)
        low, high = (-1, 1) if epilogue.low is None else (epilogue.low, epilogue.high)
        return lambda x: np.clip(np.rint(x / np.float32(grid[0]) + np.float32(grid[1])), low, high)
    if not (epilogue.scale or epilogue.bias):
        bounds = (-math.inf if epilogue.low is None else epilogue.low), epilogue.high
        return lambda x: np.clip(x, *bounds)

    operands = [operand for operand in layer.operands if operand]
    constants = [values[value.name].ravel() for value in operands if value.name not in flowing]
    if layer.operator == "BatchNormalization":
        gain, shift, mean, variance = constants
        epsilon = np.float32(layer.attributes_of(operators.Normalization).epsilon)
        return lambda x: gain * (x - mean) / np.sqrt(variance.astype(x.dtype) + epsilon) + shift
    if layer.operator == "DequantizeLinear":
        return lambda x: (x - (constants[1] if constants[1:] else 0)) * constants[0]
    arithmetic = _ARITHMETIC[layer.operator]
    if operands[0].name in flowing:
        return lambda x: arithmetic(x, constants[0])
    return lambda x: arithmetic(constants[0], x)


def _thresholds(
    launch: Launch, weights: Array, reading: _Reading, operations: list[Callable[[Array], Array]]
) -> Constants:
    """The least sum that reaches each level, found by bisection in float32 so that ties match the model.

    That arithmetic is monotonic. A channel in which it falls has its weights negated.
    """
    problem = launch.problem

    def codes(sums: Array) -> Array:
        x: Array = ((sums - reading.zero) * reading.scale).astype(np.float32) + reading.bias.astype(
            np.float32
        )
        for operation in operations:
            x = operation(x)
        return x

    largest = -(problem.types.activations.limits or (-1, 1))[0]
    reach = largest * np.abs(weights, dtype=np.int16).reshape(-1, weights.shape[-1]).sum(
        axis=0, dtype=np.int64
    )
    signs = np.where(codes(reach) < codes(-reach), -1, 1).astype(np.int16)
    levels = np.array([[1]] if problem.output.element.name == "binary" else [[0], [1]])
    low, high = -reach + 0 * levels, reach + 1 + 0 * levels
    while (open_ := low < high).any():
        middle = (low + high) // 2
        reached = codes(signs * middle) >= levels
        low, high = np.where(open_ & ~reached, middle + 1, low), np.where(reached, middle, high)
    return Constants(_narrowed(weights * signs, problem.types.weights.name), thresholds=low.astype(np.int32))
