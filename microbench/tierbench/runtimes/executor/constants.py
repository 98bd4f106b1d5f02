"""Gives a plan's launches their weights, scales, biases and thresholds.

The constants of a launch's fused layers are folded into its scale and bias, or into its thresholds.
A network that was retyped to integers gets seeded random constants instead.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import NamedTuple

import numpy as np

from tierbench.graph import (
    PRODUCT_KINDS,
    UNIT_QPARAMS,
    Graph,
    Layer,
    QParams,
    Weights,
    operators,
    without_subnormals,
)
from tierbench.plan import Launch, Stored, make_plan
from tierbench.runtimes.executor.seeding import seeded_constants, seeded_input
from tierbench_kernels.backend import Capabilities, Constants
from tierbench_kernels.precision import ELEMENTS, PRECISIONS, QUANTIZED, Array
from tierbench_kernels.problem import (
    AttentionProblem,
    ElementwiseProblem,
    GatherProblem,
    GemmProblem,
    Product,
    TransposedConvProblem,
)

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
        self._make_plan(graph, {})
        if graph.retyped and PRECISIONS[graph.retyped].result.limits:
            return
        if (open_weights := self.plan.prepared.open_weights) is None:
            raise NotImplementedError(f"{graph.name} has no weights to run with")
        self._weights, widened = open_weights(seed), dict[str, str]()
        while too_narrow := self._fold_quantized():
            widened |= too_narrow
            self._make_plan(graph, widened)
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
        if stored.numbers:
            return np.array(stored.numbers)
        if self._weights is None:
            return seeded_input(stored.element, size)
        return stored.layout.arranged(_as_stored(self._weights[stored.name], stored))

    def _make_plan(self, graph: Graph, wider_weights: Mapping[str, str]) -> None:
        self.plan = make_plan(graph, self._capabilities, wider_weights)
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
                    too_narrow |= {part.layers[0].name: error.element for part in launch.parts or [launch]}
        return too_narrow

    def _constants(self, launch: Launch) -> Constants:
        try:
            return (
                _folded_constants(launch, self._weights)
                if self._weights
                else seeded_constants(launch, self._generator)
            )
        except NotImplementedError as error:
            raise NotImplementedError(
                f"cannot run {launch.layers[0].operator} {launch.name!r}: {error}"
            ) from None


def _are_equal(first: Constants, second: Constants) -> bool:
    parts = (each.name for each in fields(Constants) if each.init)
    return first is second or all(np.array_equal(getattr(first, p), getattr(second, p)) for p in parts)


class _TooNarrowError(Exception):
    """The weights need a wider element type than the plan could tell from their shapes and types."""

    def __init__(self, element: str) -> None:
        self.element = element


class _Affine(NamedTuple):
    """A launch's raw result stands for (result - zero) x scale + bias. Each may vary by channel."""

    zero: Array
    scale: Array
    bias: Array


def _as_stored(values: Array, stored: Stored) -> Array:
    """Returns a constant's values, or its codes if it is stored as integers."""
    if stored.element == "int32":  # an index that is out of range stays so
        return np.clip(values, np.iinfo(np.int32).min, np.iinfo(np.int32).max)
    if stored.element not in QUANTIZED:
        return values
    if values.dtype.kind in "iu":
        return (values ^ np.uint8(0x80)).view(np.int8) if values.dtype == np.uint8 else values
    return np.asarray(np.rint(values.astype(np.float32) / stored.qparams.scale) + stored.qparams.zero_point)


def _side_by_side(parts: Sequence[Constants]) -> Constants:
    """Returns the constants of a GEMM whose columns are those of several."""

    def joined(name: str) -> Array | None:
        arrays = [getattr(part, name) for part in parts]
        if all(each is None for each in arrays):
            return None
        widths = (part.weights.shape[-1] for part in parts if part.weights is not None)
        filled = (np.zeros(n, np.float32) if a is None else a for a, n in zip(arrays, widths, strict=True))
        return np.concatenate(list(filled), axis=-1)

    weights, scale, bias, thresholds = map(joined, ("weights", "scale", "bias", "thresholds"))
    return Constants(
        weights, scale, bias, thresholds, exact=joined("exact"), weight_zeros=joined("weight_zeros")
    )


def _attention_grids(launch: Launch, problem: AttentionProblem) -> tuple[QParams, ...]:
    form = launch.layers[0].attributes
    assert isinstance(form, operators.DotProductAttention)
    if problem.precision != "int8":
        return ()
    heads = launch.heads or (launch.inputs[:1] * 3 if problem.packed else launch.inputs[:3])
    unrounded = QParams(0.0, 0)
    return (*(each.qparams for each in heads), form.probabilities or unrounded, form.products or unrounded)


def _norm_affine(norm: Layer, values: Weights) -> _Affine:
    """Returns a layer norm's gain and shift, for each value of a row."""
    row = norm.inputs[0].shape[norm.attributes_of(operators.Normalization).axis :]
    gain, shift = (
        np.broadcast_to(values[each.name].reshape(each.shape[-len(row) :]), row) if each else default
        for each, default in zip(norm.operands[1:], (1.0, 0.0), strict=True)
    )
    return _affine(0, gain, shift)


def _folded_constants(launch: Launch, values: Weights) -> Constants:
    if launch.parts:
        return _side_by_side([_folded_constants(part, values) for part in launch.parts])
    problem, epilogue = launch.problem, launch.problem.epilogue
    if isinstance(problem, GatherProblem) and problem.weights and (rows := launch.layers[0].operands[0]):
        codes = _as_stored(values[rows.name], launch.output)
        return Constants(np.array(codes, problem.weights.element.dtype, order="C"))
    weights = zeros = None
    qparams: tuple[QParams, ...] = ()
    if (product := launch.product or launch).problem.weights:
        weights, zeros, affine = _product_weights(product, values)
    elif isinstance(product.problem, GemmProblem):
        scale = math.prod(stored.qparams.scale for stored in product.inputs[:2])
        affine = _product_affine(product.layers[0], values, 0, scale)
    elif isinstance(problem, AttentionProblem):
        qparams, affine = _attention_grids(launch, problem), _affine(0, 1, 0)
    elif getattr(problem, "operation", None) in ("layer-norm", "rms-norm"):
        affine = _norm_affine(launch.layers[0], values)
    elif isinstance(problem, ElementwiseProblem):
        qparams, affine = tuple(stored.qparams for stored in launch.inputs), _affine(0, 1, 0)
    else:
        scale, zero = launch.inputs[0].qparams
        affine = _affine(zero, scale, 0)
    if epilogue is None:
        return Constants(weights, grids=qparams, weight_zeros=zeros)

    layers = [layer for layer in launch.layers if layer.effect and layer.kind not in PRODUCT_KINDS]
    if epilogue.thresholds:
        assert weights is not None
        return _thresholds(launch, weights, affine, [_layer_function(layer, values) for layer in layers])

    table, target = None, launch.output.qparams
    if epilogue.table:  # the other stages give the table's input
        lookup = layers.pop()
        table = np.frombuffer(lookup.attributes_of(operators.Lookup).table, np.int8)
        quantizers = [layer.effect.qparams for layer in layers if layer.effect and layer.effect.qparams]
        target = quantizers[-1] if quantizers else lookup.inputs[0].qparams or UNIT_QPARAMS
    channels, slopes, rescale = problem.output.shape[-1], None, np.array([1.0, 0.0])
    if activation := epilogue.activation:
        at = next(at for at, layer in enumerate(layers) if layer.effect and layer.effect.epilogue.activation)
        if activation.name == "prelu" and (operand := layers[at].operands[1]):
            slopes = np.broadcast_to(values[operand.name].ravel(), channels).astype(np.float32)
        rescale = _scale_and_bias(_affine(0, 1, 0), layers[at + 1 :], values, target).ravel()
        layers, target = layers[:at], UNIT_QPARAMS
    exact = np.broadcast_to(_scale_and_bias(affine, layers, values, target), (2, channels)).copy()
    is_dynamic = isinstance(problem, Product) and problem.quantizes_input
    return Constants(
        None if launch.product else weights,
        scale=exact[0].astype(np.float32) if epilogue.scale else None,
        bias=exact[1].astype(np.float32) if epilogue.bias else None,
        grids=qparams,
        exact=exact if epilogue.output == "int8" and not (activation or is_dynamic) else None,
        slopes=slopes,
        rescale=(float(rescale[0]), float(rescale[1])),
        table=table,
        weight_zeros=None if launch.product else zeros,
    )


def _scale_and_bias(affine: _Affine, layers: Sequence[Layer], values: Weights, target: QParams) -> Array:
    """Returns one map for `affine`, then the affine ones of `layers`, then quantizing to `target`."""
    points = (np.array([[0.0], [_SLOPE_SAMPLE_POINT]]) - affine.zero) * affine.scale + affine.bias
    for layer in layers:
        effect = layer.effect
        if effect and effect.qparams is None and {"scale", "bias"} & effect.epilogue.features:
            points = _layer_function(layer, values)(points)
    points = points / target.scale + target.zero_point
    return np.stack([(points[1] - points[0]) / _SLOPE_SAMPLE_POINT, points[0]])


def _affine(*parts: Array | float) -> _Affine:
    return _Affine(*(np.asarray(part, np.float64).ravel() for part in parts))


def _product_weights(launch: Launch, values: Weights) -> tuple[Array, Array | None, _Affine]:
    """Returns the weights as the kernel takes them, any zero points, and the map from sums to real values."""
    layer, operand = launch.layers[0], launch.problem.weights
    problem, matrix, zeros = launch.problem, layer.operands[1], None
    assert operand and matrix
    product = layer.attributes_of(operators.MatMul)

    def arranged(array: Array) -> Array:
        """Moves the output channels last."""
        if isinstance(problem, TransposedConvProblem):  # from (channels, filters / groups, *kernel)
            groups = array.reshape(problem.groups, -1, array.shape[1], math.prod(problem.kernel))
            return groups.transpose(3, 1, 0, 2).reshape(*problem.kernel, -1, problem.filters)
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
        if isinstance(problem, GemmProblem) and problem.quantizes_input and operand.element.name == "int8":
            weights, zeros = _with_zero_points(weights)
        weights = _narrowed(weights, operand.element.name)
        if zero and not isinstance(problem, TransposedConvProblem):  # which subtracts its own
            offset = zero * weights.sum(axis=tuple(range(weights.ndim - 1)), dtype=np.int64)
    if isinstance(problem, GemmProblem):
        columns = launch.inputs[0].layout.of_rows(problem.m)
        assert columns is not None
        weights = columns.arranged(weights, problem.n)
    return (
        # Always a copy, so that no backend is timed on the pages of a mapped file.
        np.array(weights, operand.element.dtype, order="C").reshape(operand.shape),
        zeros,
        _product_affine(layer, values, offset, input_scale * scale),
    )


def _product_affine(layer: Layer, values: Weights, offset: Array | float, scale: Array | float) -> _Affine:
    """Returns the map from a product's sums to real values, given those of its two operands."""
    form, addend = layer.attributes_of(operators.MatMul), (*layer.operands, None)[2]
    bias: Array | float = 0
    if addend and addend.name not in (value.name for value in layer.inputs):
        bias = values[addend.name].astype(np.float32, copy=False) * form.beta
    return _affine(offset, scale * form.alpha, bias)


def _with_zero_points(codes: Array) -> tuple[Array, Array | None]:
    """Shifts each column of a matrix into the range of int8. Returns it, and the shifts if any is needed."""
    if codes.dtype == np.int8:
        return codes, None
    low, high = (extreme.astype(np.int32) for extreme in (codes.min(axis=0), codes.max(axis=0)))
    zeros = np.clip(0, -128 - low, 127 - high)
    return (codes + zeros, zeros.astype(np.float32)) if zeros.any() else (codes, None)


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
