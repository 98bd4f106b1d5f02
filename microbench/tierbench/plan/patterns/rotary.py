"""Recognises rotary position embeddings: x cos + rotated(x) sin."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

from tierbench.graph import Graph, Layer, Value, operators
from tierbench.plan.patterns.dataflow import Dataflow, operands_of, other_operand, with_operands


class _Columns(NamedTuple):
    """Some indices of a tensor's last axis."""

    source: Value
    indices: range


def find_rotary(graph: Graph) -> Iterator[tuple[Layer, Layer]]:
    """Yields the last layer of each rotary embedding, and the one layer that computes its result."""
    flow = Dataflow(graph)
    for layer in graph.layers:
        if layer.operator == "Add" and len(layer.inputs) == 2 and (found := _match(layer, flow)):
            yield found


def _match(total: Layer, flow: Dataflow) -> tuple[Layer, Layer] | None:
    products = [layer for value in total.inputs if (layer := flow.writer(value, "Mul"))]
    for direct, crossed in permutations(products, 2):
        for rotated in crossed.inputs:
            if not (rotation := _rotation(rotated, flow)):
                continue
            x, interleaved = rotation
            cosine, sine = other_operand(direct, x), other_operand(crossed, rotated)
            if cosine and sine and x.shape == rotated.shape == total.outputs[0].shape:
                last, whole = _with_unrotated(total, x, flow)
                attributes = operators.Rotary(x.shape[-1], interleaved)
                merged = replace(
                    last,
                    operator="RotaryEmbedding",
                    kind="elementwise",
                    work=(),
                    effect=None,
                    attributes=attributes,
                )
                return last, with_operands(
                    merged, (whole, cosine, sine), (whole, *direct.inputs, *crossed.inputs)
                )
    return None


def _rotation(value: Value, flow: Dataflow) -> tuple[Value, bool] | None:
    """Returns x and whether its pairs are interleaved, if the tensor is rotated(x)."""
    joined = flow.writer(_before_views(value, flow), "Concat")
    if not (joined and _joins_two_on_last_axis(joined)):
        return None
    negated, kept = operands_of(joined)
    negation = flow.writer(_before_views(negated, flow), "Neg")
    first = _columns(_before_views(kept, flow), flow)
    second = negation and _columns(_before_views(negation.inputs[0], flow), flow)
    if not (first and second and first.source.name == second.source.name):
        return None
    width = first.source.shape[-1]
    found = first.indices, second.indices, kept.shape[-1], negated.shape[-1]
    if width % 2 == 0 and found == (range(width // 2), range(width // 2, width), width // 2, width // 2):
        return first.source, False
    return (first.source, True) if found == (range(0, width, 2), range(1, width, 2), 1, 1) else None


def _with_unrotated(total: Layer, x: Value, flow: Dataflow) -> tuple[Layer, Value]:
    """Returns the last layer and the input, which are further out if only part of each head is rotated."""
    joined, part = flow.sole_reader(total.outputs[0]), _columns(x, flow)
    if joined and part and joined.operator == "Concat" and _joins_two_on_last_axis(joined):
        rest, width = _columns(operands_of(joined)[1], flow), x.shape[-1]
        if part.indices == range(width) and rest == (part.source, range(width, part.source.shape[-1])):
            return joined, part.source
    return total, x


def _joins_two_on_last_axis(concat: Layer) -> bool:
    axis = concat.attributes_of(operators.Concat).axis
    return len(concat.operands) == 2 and axis == len(concat.outputs[0].shape) - 1


def _before_views(value: Value, flow: Dataflow) -> Value:
    while (layer := flow.writer(value, "Reshape", "Unsqueeze", "Flatten")) and layer.kind == "view":
        value = layer.inputs[0]
    return value


def _columns(value: Value, flow: Dataflow) -> _Columns | None:
    layer = flow.writer(value, "Slice", "Split")
    if (
        not layer
        or len(layer.inputs) != 1
        or not value.shape
        or layer.inputs[0].shape[:-1] != value.shape[:-1]
    ):
        return None
    form = layer.attributes
    if isinstance(form, operators.Split) and form.axes == (len(value.shape) - 1,):
        start, step = sum(form.sizes[: form.parts.index(value.name)]), 1
    elif isinstance(form, operators.Slice) and form.steps and min(form.steps) > 0:
        start, step = form.starts[-1], form.steps[-1]
    else:
        return None
    return _Columns(layer.inputs[0], range(start, start + step * value.shape[-1], step))
