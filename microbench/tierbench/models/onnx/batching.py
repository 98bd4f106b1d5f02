"""Finds which axis is the batch, and changes the batch size of a model that fixes it.

Items of a batch never affect one another. So an axis is not the batch if a product sums over it, a window
slides along it, or a recurrent or attention layer steps through it. Without such evidence, as after an
unknown operator, the batch is taken to be in its usual position.

Exporters write the batch size into Reshape targets, which can be corrected, and sometimes into other
constants, which cannot. So a new batch size is accepted only if every layer grows in proportion.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tierbench.errors import FixedBatchError
from tierbench.graph import PRODUCT_KINDS, Graph, Layer
from tierbench.graph.operators import KINDS
from tierbench.models.onnx.inference import Trace
from tierbench.models.onnx.inputs import Binding
from tierbench.models.onnx.nodes import reachable
from tierbench.models.onnx.products import labels
from tierbench.models.onnx.source import Source
from tierbench.models.onnx.tensors import Node, UncountableError, malformed_is_uncountable
from tierbench_kernels.problem import Shape

InputAxis: TypeAlias = tuple[str, int]
_SEVERAL_SLICES = ""  # marks a tensor that depends on more than one slice


class _Span(NamedTuple):
    """Locates an input's axis, or a factor of it, in a tensor: `size` indices, `stride` apart on `axis`."""

    source: InputAxis
    axis: int
    stride: int
    size: int


def is_ambiguous(binding: Binding) -> bool:
    """Whether it matters which axis is the batch. If its size is 1, the batch is 1 either way."""
    return not binding.has_named_batch and any(
        binding.shapes[name][axis] > 1 for name, axis in binding.batch_axes.items()
    )


def find_batch_axes(binding: Binding, traced: Trace) -> dict[str, int]:
    """Returns the batch axis of each input that has one.

    It is the usual axis, or else the second, as in (tokens, batch, features).
    """
    tracker = _AxisTracker({name: binding.shapes[name] for name in binding.batch_axes})
    for node in traced.nodes:
        if isinstance(node, Node):
            with suppress(UncountableError), malformed_is_uncountable():
                tracker.visit(node)
    mixed, found = reachable(tracker.mixed, tracker.aligned), {}
    candidates = reachable(tracker.kept_by_products, tracker.aligned) - mixed
    for name, usual_axis in binding.batch_axes.items():
        shape = binding.shapes[name]
        if (name, usual_axis) not in mixed:
            found[name] = usual_axis
        elif usual_axis == 0 and ((name, 1) in candidates or (shape[1] == 1 and len(shape) > 2)):
            found[name] = 1
    return found


class _AxisTracker:
    """Follows the first two axes of each input through the graph."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.spans: dict[str, set[_Span]] = defaultdict(set)  # by tensor
        for name, shape in shapes.items():
            self.spans[name] = {
                _Span((name, axis), axis, 1, shape[axis]) for axis in (0, 1) if shape[axis] > 1
            }
        # For each tensor that lost an input axis to slicing or a reduction, the slice that it came from.
        self.slices: dict[str, dict[InputAxis, str]] = defaultdict(dict)
        self.aligned: dict[InputAxis, set[InputAxis]] = defaultdict(set)  # axes that share a position
        self.mixed: set[InputAxis] = set()  # axes along which some layer combines values
        self.kept_by_products: set[InputAxis] = set()  # axes that passed through a product unmixed

    def visit(self, node: Node) -> None:
        activations = [tensor for tensor in node.present_operands if not tensor.constant]
        input_axes = {span.source for tensor in activations for span in self.spans[tensor.name]}
        slices: dict[InputAxis, str] = {}
        for tensor in activations:
            for source, name in self.slices[tensor.name].items():
                slices[source] = name if slices.get(source, name) == name else _SEVERAL_SLICES
        if node.op == "Concat":  # a Concat may just stack the results for each item of the batch
            slices = {source: name for source, name in slices.items() if name != _SEVERAL_SLICES}
        is_product = KINDS[node.op] in PRODUCT_KINDS
        # A product of several slices mixes them, as a recurrent cell mixes one step with the earlier ones.
        if is_product:
            self.mixed.update(
                source for source in slices.keys() - input_axes if slices[source] == _SEVERAL_SLICES
            )

        for index, output in enumerate(node.outputs):
            by_position: dict[tuple[int, ...], _Span] = {}
            for span in self._output_spans(node, index):
                first = by_position.setdefault(span[1:], span)
                self.aligned[first.source].add(span.source)
                self.aligned[span.source].add(first.source)
            self.spans[output.name] = set(by_position.values())
            kept = reachable((span.source for span in by_position.values()), self.aligned)
            if is_product:
                self.kept_by_products |= kept
            if node.op in ("Gather", "Slice", "Split"):
                lost = dict.fromkeys((span.source for span in self.spans[node[0].name]), output.name)
            else:
                lost = dict.fromkeys(input_axes if KINDS[node.op] == "pool" else (), _SEVERAL_SLICES)
            self.slices[output.name] = {key: name for key, name in (slices | lost).items() if key not in kept}

    def _output_spans(self, node: Node, index: int) -> Iterator[_Span]:
        shape = node.outputs[index].shape
        if KINDS[node.op] == "view" and node[0].size:
            for span in self.spans[node[0].name] if index == 0 else ():
                yield from _spans_after_reshape(span, node[0].shape, shape)
            return
        for position, operand in enumerate(node.operands):
            for span in self.spans[operand.name] if operand else ():
                assert operand
                axis = _output_axis(node, position, span.axis, index)
                if axis is None and _mixes(node, position):
                    self.mixed.add(span.source)
                elif axis is not None and 0 <= axis < len(shape) and shape[axis] == operand.shape[span.axis]:
                    yield span._replace(axis=axis)


def _mixes(node: Node, position: int) -> bool:
    """Whether the node combines values along the axes of this operand that its output lacks."""
    kind = KINDS[node.op]
    if node.op in ("MatMul", "Gemm", "Einsum"):
        return position < len(labels(node)[0])
    windowed = kind == "pool" and "Pool" in node.op
    return position == 0 and (windowed or kind in ("conv", "attention", "recurrent"))


def _output_axis(node: Node, position: int, axis: int, index: int) -> int | None:
    """Returns where `axis` of operand `position` ends up in output `index`, or None if it is gone."""
    kind, rank, output_rank = KINDS[node.op], len(node[position].shape), len(node.outputs[index].shape)
    if node.op in ("MatMul", "Gemm", "Einsum"):
        terms, result = labels(node)
        label = terms[position][axis] if position < len(terms) else None
        return result.index(label) if label in result else None
    if kind == "recurrent":
        batch_first = bool(node.attributes.get("layout"))
        if position > 0 or axis != (0 if batch_first else 1):
            return None
        return 0 if batch_first else output_rank - 2
    if kind in ("conv", "attention") or "Pool" in node.op:
        return 0 if axis == 0 and position == 0 else None
    if kind == "pool":
        return _axis_after_reduction(node, axis) if position == 0 else None
    if node.op == "Transpose":
        return node.permutation.index(axis)
    if node.op in ("Gather", "GatherBlockQuantized"):
        gather_axis: int = node.attributes.get("axis", 0) % len(node[0].shape)
        if position == 1:
            return gather_axis + axis
        return None if axis == gather_axis else axis if axis < gather_axis else axis + output_rank - rank
    if node.op == "EmbedLayerNormalization":
        return axis
    if kind == "movement" and node.op not in ("Concat", "Expand"):
        return axis if position == 0 and rank == output_rank else None
    return axis + output_rank - rank  # as broadcasting aligns them


def _axis_after_reduction(node: Node, axis: int) -> int | None:
    """Returns the new position of an axis, or None if it is reduced away."""
    before, after = node[0].shape, node.outputs[0].shape
    if len(before) == len(after):
        return axis
    given = node.optional(1)
    listed: Sequence[int] = node.attributes.get("axes") or [node.attributes.get("axis", 0)]
    axes = {
        each % len(before) for each in (given.data.ravel() if given and given.data is not None else listed)
    }
    return None if axis in axes else axis - sum(each < axis for each in axes)


def _spans_after_reshape(span: _Span, before: Shape, after: Shape) -> Iterator[_Span]:
    """Yields where a span lies after a reshape. It may split over several axes, as features do over heads."""
    low = span.stride * math.prod(before[span.axis + 1 :])  # in elements of the flattened tensor
    high = low * span.size
    for axis, size in enumerate(after):
        step = math.prod(after[axis + 1 :])
        start, end = max(low, step), min(high, step * size)
        if start < end and start % step == start % low == end % start == high % end == step * size % end == 0:
            yield _Span(span.source, axis, start // step, end // start)


def rebatched_binding(source: Source, binding: Binding, batch: int) -> Binding:
    shapes = dict(binding.shapes)
    if {shapes[name][axis] for name, axis in binding.batch_axes.items()} != {binding.batch}:
        raise FixedBatchError(f"{source.label}: --batch {batch}: its inputs share no batch axis")
    for name, axis in binding.batch_axes.items():
        shapes[name] = (*shapes[name][:axis], batch, *shapes[name][axis + 1 :])
    return replace(
        binding,
        shapes=shapes,
        batch=batch,
        sizes_chosen=False,
        notes=(*binding.notes, f"the model's fixed batch of {binding.batch} is changed to {batch}"),
    )


def check_rebatched(source: Source, before: Graph, after: Graph) -> None:
    """Raises FixedBatchError unless every layer's work and output grew in proportion to the batch."""

    def scales(old: Layer, new: Layer | None) -> bool:
        return (
            new is not None
            and new.macs * before.batch == old.macs * after.batch
            and new.outputs[0].size * before.batch == old.outputs[0].size * after.batch
            and [work.calls for work in new.work] == [work.calls for work in old.work]
        )

    layers = {layer.name: layer for layer in after.layers}
    for layer in before.layers:
        if not scales(layer, layers.get(layer.name)):
            raise FixedBatchError(
                f"{source.label}: --batch {after.batch}: {layer.operator} {layer.name!r} is tied to a "
                f"batch of {before.batch}"
            )
