"""Follows attention's heads through the layers that only move them, so that a kernel needs no copy."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tierbench.graph import Layer, Value, operators
from tierbench.graph.operators import Heads
from tierbench.plan.patterns.dataflow import Dataflow, scaling
from tierbench_kernels.problem import Shape


class Source(NamedTuple):
    """A tensor that holds an operand, but for a constant factor."""

    tensor: Value
    heads: Heads
    factor: float = 1.0


def sources(value: Value, heads: Heads, flow: Dataflow, *, scales: bool, repeats: bool) -> list[Source]:
    """Returns the tensors from which an operand can be read, the earliest last.

    The walk passes constant factors if `scales`, and the repetition of grouped heads if `repeats`.
    """
    found, factor = [Source(value, heads)], 1.0
    while (layer := flow.writer(value)) and len(layer.inputs) == 1:
        earlier = layer.inputs[0]
        if scales and (by := scaling(layer)):
            factor *= by
        elif layer.kind != "view":
            moved = _before(layer, value, heads) if repeats or layer.operator != "Expand" else None
            if moved is None:
                break
            heads = moved
        value = earlier
        if not value.integer:
            if value.qparams != heads.qparams:
                break
            found.append(Source(value, heads, factor))
    return found


def destination(last: Layer, heads: Heads, flow: Dataflow) -> tuple[Layer, Heads]:
    """Returns the last layer that merges the heads after `last`, and where they lie in its output."""
    found = last, heads
    while (layer := flow.sole_reader(last.outputs[0])) and len(layer.inputs) == len(layer.outputs) == 1:
        source, result = layer.inputs[0], layer.outputs[0]
        if layer.operator == "Transpose":
            order = layer.attributes_of(operators.Transpose).order
            moved = _moved(heads, source.shape, result.shape, [order.index(a) for a in range(len(order))])
            if moved is None:
                break
            heads = moved
        elif (
            heads.qparams is None and layer.operator == "QuantizeLinear" and layer.effect and result.bits == 8
        ):
            heads = replace(heads, qparams=layer.effect.qparams)
        elif layer.kind != "view":
            break
        last = layer
        if not result.integer:
            if result.qparams != heads.qparams:
                break
            found = layer, heads
    return found


def _before(layer: Layer, output: Value, heads: Heads) -> Heads | None:
    """Returns where the heads lie in a layer's input, given where they lie in `output`."""
    source, form, same = layer.inputs[0], layer.attributes, range(len(output.shape))
    if layer.operands[0] != source:
        return None
    if isinstance(form, operators.Transpose):
        return _moved(heads, output.shape, source.shape, form.order)
    if layer.operator == "Expand":
        return _unrepeated(heads, output.shape, source.shape)
    starts, axes = [0] * len(source.shape), list(same)
    if isinstance(form, operators.Slice) and set(form.steps) == {1}:
        starts = list(form.starts)
    elif isinstance(form, operators.Split) and form.axes:
        starts[form.axes[0]] = sum(form.sizes[: form.parts.index(output.name)])
    elif layer.operator == "Gather" and isinstance(form, operators.Axes) and form.axes:
        index, (axis,) = layer.operands[1], form.axes
        if not index or index.shape or index.number is None:
            return None
        starts[axis], axes = int(index.number) % source.shape[axis], [a + (a >= axis) for a in same]
    else:
        return None
    moved = _moved(heads, output.shape, source.shape, axes)
    skipped = sum(start * stride for start, stride in zip(starts, _strides(source.shape), strict=True))
    return moved and replace(moved, offset=moved.offset + skipped)


def _unrepeated(heads: Heads, expanded: Shape, source: Shape) -> Heads | None:
    """Undoes an Expand that repeats each head several times in a row."""
    if len(expanded) != len(source) or heads.offset:
        return None
    grown = [axis for axis, size in enumerate(source) if size != expanded[axis]]
    (batch, count, *rest), (batch_stride, stride, *others) = heads.shape, heads.strides
    if len(grown) != 1 or stride != _strides(expanded)[grown[0]] or count % (group := expanded[grown[0]]):
        return None
    strides = batch_stride, stride * group if count > group else 0, *others
    grouped = replace(heads, shape=(batch, count // group, *rest), strides=strides)
    is_whole = math.prod(heads.shape) == math.prod(expanded)
    return _moved(grouped, expanded, source, range(len(source))) if is_whole else None


def _moved(heads: Heads, shape: Shape, target: Shape, axes: Sequence[int]) -> Heads | None:
    """Returns where the heads lie once axis i of a tensor of `shape` is axis `axes[i]` of one of `target`.

    Returns None if strides cannot describe that.
    """
    old, dense = _strides(shape), _strides(target)

    def indices(position: int) -> list[int]:
        return [position // stride % size for stride, size in zip(old, shape, strict=True)]

    def mapped(position: int) -> int:
        return sum(index * dense[axis] for index, axis in zip(indices(position), axes, strict=True))

    # The mapping is linear as long as no index carries into the next axis.
    highest = indices(heads.offset)
    for size, stride in zip(heads.shape, heads.strides, strict=True):
        highest = [top + (size - 1) * step for top, step in zip(highest, indices(stride), strict=True)]
    if any(top >= size for top, size in zip(highest, shape, strict=True)):
        return None
    return replace(heads, strides=tuple(map(mapped, heads.strides)), offset=mapped(heads.offset))


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
