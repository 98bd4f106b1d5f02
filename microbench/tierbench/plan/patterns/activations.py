"""Recognises GELU, Swish, HardSwish and HardSigmoid, in whatever order their arithmetic is written.

Each is a polynomial in x and in one gate, such as erf, whose argument is a polynomial in x. The layers around
a gate are multiplied out, and the coefficients are compared with the function's.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from typing import TypeAlias

from tierbench.graph import Layer, Value, operators
from tierbench.plan.patterns.dataflow import Dataflow, Match, is_float, operands_of
from tierbench_kernels.problem import Activation

_EPILOGUE_NAMES = {
    "Swish": "swish",
    "HardSwish": "hard-swish",
    "HardSigmoid": "hard-sigmoid",
    "LeakyRelu": "leaky-relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}
GATES = frozenset({"Erf", "Tanh", "Sigmoid", "HardSigmoid", "Clip"})
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")
_MAX_DEPTH = 6  # of the arithmetic on either side of a gate; it keeps the search linear in the layers

# Coefficients, keyed by the powers of x and of the gate.
Polynomial: TypeAlias = dict[tuple[int, int], float]
_ONE, _X, _CUBE, _GATE, _X_GATE = (0, 0), (1, 0), (3, 0), (0, 1), (1, 1)
_TANH_SLOPE = math.sqrt(2 / math.pi)
_GELU_ARGUMENTS = {"Erf": {_X: math.sqrt(0.5)}, "Tanh": {_X: _TANH_SLOPE, _CUBE: 0.044715 * _TANH_SLOPE}}


def activation_of(layer: Layer) -> Activation | None:
    """Returns the layer's function as an epilogue names it, or None if it is not an activation."""
    own = layer.attributes_of(operators.Activation)
    if layer.operator == "Gelu":
        by_tanh = layer.attributes_of(operators.Gelu).by_tanh
        return Activation("gelu-tanh" if by_tanh else "gelu") if len(layer.operands) == 1 else None
    if layer.operator == "PRelu" and (slopes := layer.operands[1]) and slopes not in layer.inputs:
        return Activation("prelu") if slopes.number is None else Activation("leaky-relu", slopes.number)
    name = _EPILOGUE_NAMES.get(layer.operator)
    return Activation(name, own.alpha, own.beta) if name else None


def match_activation(gate: Layer, flow: Dataflow) -> Match | None:
    if len(gate.inputs) != 1 or not is_float(gate.inputs[0]):
        return None
    x = gate.inputs[0]
    for _ in range(_MAX_DEPTH):
        if match := _match_from(x, gate, flow):
            return match
        writer = flow.writer(x, *_ARITHMETIC)
        if not (writer and writer.inputs):
            break
        x = writer.inputs[0]
    return None


def _match_from(x: Value, gate: Layer, flow: Dataflow) -> Match | None:
    before = [gate]
    argument = _expand(gate.inputs[0], {x.name: _X}, flow, before)
    if argument is None:
        return None
    gated = gate.outputs[0]
    for operator, attributes, wanted in _candidates(gate, argument, x):
        value = gated
        for _ in range(_MAX_DEPTH):
            last, parts = flow.sole_reader(value), list(before)
            if last is None or last.outputs[0].shape != x.shape:
                break
            value = last.outputs[0]
            found = _expand(value, {x.name: _X, gated.name: _GATE}, flow, parts)
            if found is None:
                break
            if _equal(found, wanted, x) and flow.is_closed(parts, last):
                return Match(operator, attributes, x, parts)
    return None


def _candidates(
    gate: Layer, argument: Polynomial, x: Value
) -> Iterator[tuple[str, operators.Attributes, Polynomial]]:
    """Yields each function that has this gate and argument, with its polynomial in x and the gate."""
    slope, shift = argument.get(_X, 0.0), argument.get(_ONE, 0.0)
    if gate.operator in _GELU_ARGUMENTS:
        if _equal(argument, _GELU_ARGUMENTS[gate.operator], x):
            yield "Gelu", operators.Gelu(by_tanh=gate.operator == "Tanh"), {_X: 0.5, _X_GATE: 0.5}
    elif not argument.keys() <= {_X, _ONE}:
        return
    elif gate.operator == "Sigmoid" and not shift:
        yield "Swish", operators.Activation(slope), {_X_GATE: 1.0}
    elif gate.operator == "HardSigmoid":
        own = gate.attributes_of(operators.Activation)
        yield (
            "HardSwish",
            operators.Activation(own.alpha * slope, own.alpha * shift + own.beta),
            {_X_GATE: 1.0},
        )
    elif gate.operator == "Clip" and shift and gate.effect:
        low, high = gate.effect.epilogue.low, gate.effect.epilogue.high
        if low == 0 and high:
            coefficients = operators.Activation(slope / high, shift / high)
            yield "HardSwish", coefficients, {_X_GATE: 1 / high}
            yield "HardSigmoid", coefficients, {_GATE: 1 / high}


def _expand(
    value: Value,
    variables: Mapping[str, tuple[int, int]],
    flow: Dataflow,
    parts: list[Layer],
    depth: int = _MAX_DEPTH,
) -> Polynomial | None:
    """Returns a tensor as a polynomial in `variables`, if it is one. Adds the layers used to `parts`."""
    if value.name in variables:
        return {variables[value.name]: 1.0}
    if value.number is not None:
        return {_ONE: value.number}
    layer = flow.writer(value, *_ARITHMETIC)
    if not (layer and depth and len(operands := operands_of(layer)) == 2):
        return None
    left = _expand(operands[0], variables, flow, parts, depth - 1)
    right = left and _expand(operands[1], variables, flow, parts, depth - 1)
    if not (left and right):
        return None
    parts.append(layer)
    number = operands[1].number
    if layer.operator == "Mul":
        return _times(left, right)
    if layer.operator == "Div":
        return _times(left, {_ONE: 1 / number}) if number else None
    if layer.operator == "Pow":
        return (
            _times(left, _times(left, left)) if number == 3 else _times(left, left) if number == 2 else None
        )
    sign = 1 if layer.operator == "Add" else -1
    return {powers: left.get(powers, 0) + sign * right.get(powers, 0) for powers in left | right}


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for first, second in product(left, right):
        result[first[0] + second[0], first[1] + second[1]] += left[first] * right[second]
    return result


def _equal(found: Polynomial, wanted: Polynomial, x: Value) -> bool:
    """Whether the coefficients agree, but for the rounding of constants to the type of `x`."""
    tolerance = {"float16": 2e-3, "bfloat16": 1e-2}.get(x.dtype, 1e-5)
    return found.keys() == wanted.keys() and all(
        math.isclose(found[powers], wanted[powers], rel_tol=tolerance) for powers in wanted
    )
