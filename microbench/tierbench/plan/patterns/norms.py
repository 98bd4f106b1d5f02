"""Recognises layer norms and RMS norms over a tensor's last axes, from the square root that each has."""

import math

from tierbench.graph import Layer, Value, operators
from tierbench.plan.patterns.dataflow import Dataflow, Match, is_float_cast, operands_of, other_operand

NORMS = ("LayerNormalization", "RMSNormalization")


def match_norm(root: Layer, flow: Dataflow) -> Match | None:
    """Matches x / sqrt(mean(x^2) + epsilon), where x may be a tensor less its mean."""
    added = flow.writer(root.inputs[0], "Add") if root.inputs else None
    if not (added and len(added.inputs) == 1):
        return None
    epsilon, mean = other_operand(added, added.inputs[0]), flow.writer(added.inputs[0], "ReduceMean")
    if not (epsilon and mean) or epsilon.number is None or (axis := _first_axis(mean)) is None:
        return None
    square, division = flow.writer(mean.inputs[0], "Pow", "Mul"), _division(root, flow)
    if not (square and division and _is_square(square)):
        return None
    (dividers, numerator), squared = division, square.inputs[0]
    if dividers[-1].outputs[0].shape != squared.shape:
        return None
    parts = [square, mean, added, root, *dividers]
    norm = operators.Normalization(epsilon.number, axis=axis)
    tail, gain, shift = affine_tail(dividers[-1].outputs[0], axis, flow)

    # A pattern ends where libraries end theirs, since profiles record their fusions by spelling.
    centring: list[Layer] = []
    first, second = (_uncentred(value, axis, flow, centring) for value in (squared, numerator))
    if first and second and first.name == second.name and flow.is_closed(parts + centring, dividers[-1]):
        if gain and shift:
            return Match("LayerNormalization", norm, first, parts + centring + tail, (gain, shift))
        return Match("LayerNormalization", norm, first, parts + centring, (None, None))
    if squared.name != numerator.name:
        squared, numerator = (_uncast(value, flow, parts) for value in (squared, numerator))
    if squared.name != numerator.name or not flow.is_closed(parts, dividers[-1]):
        return None
    if gain and len(dividers) == 1:
        return Match("RMSNormalization", norm, squared, parts + tail[: -1 if shift else None], (gain, None))
    return Match("RMSNormalization", norm, squared, parts, (None, None))


def affine_tail(
    value: Value, axis: int, flow: Dataflow, gain: Value | None = None
) -> tuple[list[Layer], Value | None, Value | None]:
    """Returns the layers that apply a gain and a shift to a norm's result, and those two constants.

    `gain` is the one that the norm has already, if any.
    """
    tail: list[Layer] = []
    if gain is None:
        casts, result = flow.forward(value, is_float_cast)
        if scaled := _along_row(result, "Mul", axis, flow):
            tail, gain, value = [*casts, scaled[0]], scaled[1], scaled[0].outputs[0]
    shifted = _along_row(value, "Add", axis, flow)
    return ([*tail, shifted[0]], gain, shifted[1]) if shifted else (tail, gain, None)


def _along_row(value: Value, operator: str, axis: int, flow: Dataflow) -> tuple[Layer, Value] | None:
    """Returns the tensor's only reader and its constant, if that has one number for each place in a row."""
    layer, row = flow.sole_reader(value), value.shape[axis:]
    if not (layer and layer.operator == operator and len(layer.inputs) == 1):
        return None
    constant = other_operand(layer, value)
    if constant and constant.shape[-len(row) :] == row and constant.size == math.prod(row):
        return (layer, constant) if layer.outputs[0].shape == value.shape else None
    return None


def _first_axis(mean: Layer) -> int | None:
    """Returns the first axis of a mean, or None unless it spans the last axes and keeps them."""
    axes, rank = sorted(mean.attributes_of(operators.Axes).axes or ()), len(mean.inputs[0].shape)
    is_last = axes and axes == list(range(axes[0], rank)) and len(mean.outputs[0].shape) == rank
    return axes[0] if is_last else None


def _is_square(layer: Layer) -> bool:
    base, other = operands_of(layer)
    return other.number == 2 if layer.operator == "Pow" else base.name == other.name


def _division(root: Layer, flow: Dataflow) -> tuple[list[Layer], Value] | None:
    """Returns the layers that divide a tensor by the root, perhaps as a reciprocal, and that tensor."""
    layer = flow.sole_reader(root.outputs[0])
    if not layer or layer.operator not in ("Div", "Reciprocal"):
        return None
    if layer.operator == "Div":
        numerator, denominator = operands_of(layer)
        if denominator.name != root.outputs[0].name:
            return None
        if numerator.number != 1:
            return [layer], numerator
    product = flow.sole_reader(layer.outputs[0])
    other = other_operand(product, layer.outputs[0]) if product and product.operator == "Mul" else None
    return ([layer, product], other) if product and other else None


def _uncentred(value: Value, axis: int, flow: Dataflow, parts: list[Layer]) -> Value | None:
    """Returns x if the tensor is x - mean(x), and adds the layers between them to `parts`."""
    difference = flow.writer(_uncast(value, flow, parts), "Sub")
    if not difference:
        return None
    x, subtracted = operands_of(difference)
    mean = flow.writer(subtracted, "ReduceMean")
    if not mean or mean.inputs[0].name != x.name or _first_axis(mean) != axis:
        return None
    parts += [mean, difference]
    return x


def _uncast(value: Value, flow: Dataflow, parts: list[Layer]) -> Value:
    cast = flow.writer(value)
    if not (cast and is_float_cast(cast)):
        return value
    parts.append(cast)
    return cast.inputs[0]
