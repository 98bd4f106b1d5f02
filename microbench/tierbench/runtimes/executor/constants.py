"""Gives a plan's launches their weights, scales, biases and thresholds.

The constants of a launch's fused layers are folded into its scale and bias, or into its thresholds.
A network that was retyped to integers gets seeded random constants instead. Data can change a kernel's speed,
so the seeded scales are chosen to keep each tensor's values varied.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import fields
from typing import NamedTuple

import numpy as np

from tierbench.graph import PRODUCT_KINDS, Graph, Layer, QParams, Weights, operators, without_subnormals
from tierbench.graph.retyping import widen_weights
from tierbench.plan import Launch, Stored, make_plan
from tierbench_kernels.backend import Capabilities, Constants
from tierbench_kernels.precision import ELEMENTS, PRECISIONS, QUANTIZED, Array
from tierbench_kernels.problem import ElementwiseProblem, GemmProblem
from tierbench_kernels.reference import random_values

# The root mean square (RMS) of each type's activations, and the target RMS before clipping and rounding.
# The target errs high, because saturation limits a gain above 1, but nothing restores a faded signal.
_ACTIVATION_RMS = {"int8": 32.0, "ternary": 0.8, "binary": 1.0}
_TARGET_RMS = {"int8": 48.0, "ternary": 1.5, "binary": 1.0, "fp32": 1.0}
_WEIGHT_RMS = {"int8": 73.9, "int4": 4.6, "ternary": 0.82, "binary": 1.0}
_TERNARY_THRESHOLD = 0.35  # in standard deviations of the sums; about a quarter of the outputs are then zero
_ARITHMETIC = {"Add": np.add, "Sum": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_SLOPE_SAMPLE_POINT = 2.0**20  # far from 0, so that an affine map's offset costs its slope no precision


class PlanConstants:
    """A graph's plan, and its constants, which can be iterated over once in the order of the launches.

    Float weights are loaded only as their launch comes up, so that a caller can pack and then free each.
    """

    def __init__(self, graph: Graph, seed: int, capabilities: Capabilities) -> None:
        self._capabilities, self._generator = capabilities, np.random.default_rng(seed)
        self._weights: Weights | None = None
        self._folded: dict[int, Constants] = {}
        self.notes: tuple[str, ...] = ()
        self._make_plan(graph)
        if graph.retyped and PRECISIONS[graph.retyped].result.limits:
            return
        if graph.open_weights is None:
            raise NotImplementedError(f"{graph.name} has no weights to run with")
        self._weights, widened = graph.open_weights(seed), dict[str, str]()
        while too_narrow := self._fold_quantized():
            widened |= too_narrow
            self._make_plan(widen_weights(self.plan.graph, too_narrow))
            self.notes = (
                f"the weights of {len(widened)} layers, first {next(iter(widened))!r}, run in a wider type: "
                "their own cannot hold them once their zero points, scales and signs are folded in",
            )

    def __iter__(self) -> Iterator[Constants]:
        """Yields each launch's constants. Equal launches, such as a loop's iterations, share one object."""
        keys = [
            (launch.problem, *(matrix.name for layer in launch.layers[:1] for matrix in layer.matrices))
            for launch in self.program.launches
        ]
        uses_left, first_by_key = Counter(keys), dict[Hashable, Constants]()
        for index, (launch, key) in enumerate(zip(self.program.launches, keys, strict=True)):
            constants = self._folded.pop(index, None) or self._constants(launch)
            if self._weights and constants.weights is not None:
                if _are_equal(first_by_key.setdefault(key, constants), constants):
                    constants = first_by_key[key]
                uses_left[key] -= 1
                if not uses_left[key]:
                    del first_by_key[key]
            yield constants

    def input_values(self, stored: Stored, size: int) -> Array:
        """Returns the values of a constant that a launch takes as an input."""
        if self._weights is None:
            return np.random.default_rng(size).random(size, np.float32)
        return stored.layout.arranged(self._weights[stored.name])

    def _make_plan(self, graph: Graph) -> None:
        self.plan = make_plan(graph, self._capabilities)
        if self.plan.program is None:
            raise NotImplementedError(self.plan.refusal)
        self.program = self.plan.program

    def _fold_quantized(self) -> dict[str, str]:
        """Folds the integer products' constants early, since the result may change the plan.

        Returns the wider element type of each layer whose weights no longer fit their own.
        """
        self._folded, too_narrow = {}, {}
        for index, launch in enumerate(self.program.launches):
            if (operand := (launch.product or launch).problem.weights) and operand.element.limits:
                try:
                    self._folded[index] = self._constants(launch)
                except _TooNarrowError as error:
                    too_narrow[launch.layers[0].name] = error.element
        return too_narrow

    def _constants(self, launch: Launch) -> Constants:
        try:
            return (
                _folded_constants(launch, self._weights)
                if self._weights
                else _seeded_constants(launch, self._generator)
            )
        except NotImplementedError as error:
            raise NotImplementedError(
                f"cannot run {launch.layers[0].operator} {launch.name!r}: {error}"
            ) from None


def _are_equal(first: Constants, second: Constants) -> bool:
    parts = (each.name for each in fields(Constants) if each.init)
    return first is second or all(np.array_equal(getattr(first, p), getattr(second, p)) for p in parts)


def _seeded_constants(launch: Launch, rng: np.random.Generator) -> Constants:
    problem, epilogue = launch.problem, launch.problem.epilogue
    weights = random_values(problem.weights, rng) if problem.weights else None
    if weights is not None and problem.types.weights.name == "int4":
        weights[weights == -8] = 0  # else their mean is -1/2, and all sums after a ReLU are negative
    qparams: tuple[QParams, ...] = ()
    if isinstance(problem, ElementwiseProblem):
        scale = len(launch.inputs) ** -0.5
        qparams = tuple(QParams(1.0 if stored.element == "fp32" else scale, 0) for stored in launch.inputs)
    if epilogue is None:
        return Constants(weights, grids=qparams)

    channels, gain = problem.output.shape[-1], 1.0
    product = (launch.product or launch).problem
    if product.weights:
        sizes = _ACTIVATION_RMS[product.types.activations.name] * _WEIGHT_RMS[product.types.weights.name]
        deviation = sizes * math.sqrt(product.depth)
        gain = _TARGET_RMS[epilogue.output] / deviation
        if epilogue.thresholds:
            edge = _TERNARY_THRESHOLD * deviation
            edges = [0] if epilogue.output == "binary" else [-int(edge), int(edge) + 1]
            return Constants(weights, thresholds=np.repeat(np.array(edges, np.int32)[:, None], channels, 1))
    elif launch.loading:
        gain = _TARGET_RMS[epilogue.output]
    return Constants(
        weights,
        scale=np.full(channels, gain, np.float32) if epilogue.scale else None,
        bias=rng.uniform(-0.25, 0.25, channels).astype(np.float32) if epilogue.bias else None,
        grids=qparams,
    )


class _TooNarrowError(Exception):
    """The weights need a wider element type than the plan could tell from their shapes and types."""

    def __init__(self, element: str) -> None:
        self.element = element


class _Affine(NamedTuple):
    """A launch's raw result stands for (result - zero) x scale + bias. Each may vary by channel."""

    zero: Array
    scale: Array
    bias: Array


def _folded_constants(launch: Launch, values: Weights) -> Constants:
    problem, epilogue = launch.problem, launch.problem.epilogue
    weights = None
    qparams: tuple[QParams, ...] = ()
    if launch.product or launch.kind in PRODUCT_KINDS:
        weights, affine = _product_weights(launch.product or launch, values)
    elif isinstance(problem, ElementwiseProblem):
        qparams, affine = tuple(stored.qparams for stored in launch.inputs), _affine(0, 1, 0)
    else:
        scale, zero = launch.inputs[0].qparams
        affine = _affine(zero, scale, 0)
    if epilogue is None:
        return Constants(weights, grids=qparams)

    layers = [layer for layer in launch.layers if layer.effect and layer.kind not in PRODUCT_KINDS]
    if epilogue.thresholds:
        assert weights is not None
        return _thresholds(launch, weights, affine, [_layer_function(layer, values) for layer in layers])

    mapped_points = (np.array([[0.0], [_SLOPE_SAMPLE_POINT]]) - affine.zero) * affine.scale + affine.bias
    for layer in layers:
        if (
            layer.effect
            and layer.effect.qparams is None
            and {"scale", "bias"} & layer.effect.epilogue.features
        ):
            mapped_points = _layer_function(layer, values)(mapped_points)
    scale, zero = launch.output.qparams
    mapped_points = np.broadcast_to(mapped_points / scale + zero, (2, problem.output.shape[-1]))
    exact = np.stack([(mapped_points[1] - mapped_points[0]) / _SLOPE_SAMPLE_POINT, mapped_points[0]])
    return Constants(
        None if launch.product else weights,
        scale=exact[0].astype(np.float32) if epilogue.scale else None,
        bias=exact[1].astype(np.float32) if epilogue.bias else None,
        grids=qparams,
        exact=exact if epilogue.output == "int8" else None,
    )


def _affine(*parts: Array | float) -> _Affine:
    return _Affine(*(np.asarray(part, np.float64).ravel() for part in parts))


def _product_weights(launch: Launch, values: Weights) -> tuple[Array, _Affine]:
    """Returns the weights as the kernel takes them, and the affine map from its sums to real values."""
    layer, operand = launch.layers[0], launch.problem.weights
    matrix, addend = (*layer.operands, None)[1:3]
    assert operand and matrix
    product = layer.attributes_of(operators.MatMul)

    def arranged(array: Array) -> Array:
        """Moves the output channels last."""
        if layer.kind == "conv":
            return array.transpose(*range(2, array.ndim), 1, 0)
        return array.T if product.transpose_b else array

    input_scale, zero = launch.inputs[0].qparams
    offset: Array | float = 0
    if operand.element.limits is None:
        weights, scale = arranged(without_subnormals(values[matrix.name])), np.ones(1)
    else:
        codes, scales = values.quantized(matrix.name)
        weights, scales = arranged(codes), arranged(np.broadcast_to(scales, codes.shape))
        scale = scales[(0,) * (scales.ndim - 1)].astype(np.float64)
        if not (scales == scale.astype(scales.dtype)).all():
            raise _TooNarrowError("fp32")
        weights = _narrowed(weights, operand.element.name)
        if zero:
            offset = zero * weights.sum(axis=tuple(range(weights.ndim - 1)), dtype=np.int64)
    if isinstance(problem := launch.problem, GemmProblem):
        columns = launch.inputs[0].layout.of_rows(problem.m)
        assert columns is not None
        weights = columns.arranged(weights, problem.n)
    bias: Array | float = 0
    if addend and addend.name not in (value.name for value in layer.inputs):
        bias = values[addend.name].astype(np.float32, copy=False) * product.beta
    return (
        # Always a copy, so that no backend is timed on the pages of a mapped file.
        np.array(weights, operand.element.dtype, order="C").reshape(operand.shape),
        _affine(offset, input_scale * scale * product.alpha, bias),
    )


def _narrowed(codes: Array, element: str) -> Array:
    if codes.dtype.kind not in "iuf":  # one of ml_dtypes'
        codes = codes.astype(np.float32)
    for name in QUANTIZED[QUANTIZED.index(element) :]:
        if ELEMENTS[name].holds(codes):
            if name == element:
                return codes.astype(np.int8)
            raise _TooNarrowError(name)
    raise _TooNarrowError("fp32")


def _layer_function(layer: Layer, values: Weights) -> Callable[[Array], Array]:
    """Returns a function that applies a fused layer to a channels-last array, in that array's own dtype.

    A quantizer's function returns integer codes. A residual is left out, as the kernel adds it.
    """
    assert layer.effect is not None
    epilogue, activations = layer.effect.epilogue, {value.name for value in layer.inputs}
    if qparams := layer.effect.qparams:
        if epilogue.output == "binary":
            return lambda x: np.where(x >= 0, 1, -1)
        low, high = (-1, 1) if epilogue.low is None else (epilogue.low, epilogue.high)
        scale, zero = map(np.float32, qparams)
        return lambda x: np.clip(np.rint(x / scale + zero), low, high)
    if not (epilogue.scale or epilogue.bias):
        bounds = (-math.inf if epilogue.low is None else epilogue.low), epilogue.high
        return lambda x: np.clip(x, *bounds)

    operands = [operand for operand in layer.operands if operand]
    constants = [values[value.name].ravel() for value in operands if value.name not in activations]
    if layer.operator == "BatchNormalization":
        gain, shift, mean, variance = constants
        epsilon = np.float32(layer.attributes_of(operators.Normalization).epsilon)
        return lambda x: gain * (x - mean) / np.sqrt(variance.astype(x.dtype) + epsilon) + shift
    if layer.operator == "DequantizeLinear":
        return lambda x: (x - (constants[1] if constants[1:] else 0)) * constants[0]
    arithmetic = _ARITHMETIC[layer.operator]
    if operands[0].name in activations:
        return lambda x: arithmetic(x, constants[0])
    return lambda x: arithmetic(constants[0], x)


def _thresholds(
    launch: Launch, weights: Array, affine: _Affine, operations: list[Callable[[Array], Array]]
) -> Constants:
    """Returns the weights and the least sum that reaches each output level.

    The thresholds are found by bisection in float32, so that ties match the model. The fused layers are
    monotonic. A channel in which they decrease has its weights negated.
    """
    problem = launch.problem

    def codes(sums: Array) -> Array:
        x: Array = ((sums - affine.zero) * affine.scale).astype(np.float32) + affine.bias.astype(np.float32)
        for operation in operations:
            x = operation(x)
        return x

    largest = -(problem.types.activations.limits or (-1, 1))[0]
    max_sum = largest * np.abs(weights, dtype=np.int16).reshape(-1, weights.shape[-1]).sum(
        axis=0, dtype=np.int64
    )
    signs = np.where(codes(max_sum) < codes(-max_sum), -1, 1).astype(np.int16)
    levels = np.array([[1]] if problem.output.element.name == "binary" else [[0], [1]])
    low, high = -max_sum + 0 * levels, max_sum + 1 + 0 * levels
    while (unresolved := low < high).any():
        middle = (low + high) // 2
        reached = codes(signs * middle) >= levels
        low, high = np.where(unresolved & ~reached, middle + 1, low), np.where(reached, middle, high)
    return Constants(_narrowed(weights * signs, problem.types.weights.name), thresholds=low.astype(np.int32))
