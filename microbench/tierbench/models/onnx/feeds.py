"""Generates valid inputs for a model, from the way that its graph uses each of them.

Indices must lie within their tables, lengths must match their sequences, and boxes must lie in their images.
"""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from tierbench.errors import InputError
from tierbench.graph.operators import KINDS
from tierbench.models.onnx import Outline
from tierbench.models.onnx.attention import total_tokens
from tierbench.models.onnx.control_flow import executed_nodes
from tierbench.models.onnx.inputs import Binding
from tierbench.models.onnx.nodes import int_attribute, nested_nodes, reads, subgraphs
from tierbench.models.onnx.operators import SIZED_BY_DATA
from tierbench.models.onnx.tensors import Node, Tensor, UncountableError
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

_INDEXED_AXES = {"NegativeLogLikelihoodLoss": 1, "SoftmaxCrossEntropyLoss": 1, "ArrayFeatureExtractor": -1}
_SCATTER_OPS = ("Scatter", "ScatterElements", "ScatterND", "MaxUnpool")
# For each operator that takes indices: {position of the indices: position of the table that they index}.
_INDEX_TO_TABLE = {
    **{op: {1: 0} for op in ("Gather", "GatherElements", "GatherND", "GatherBlockQuantized")},
    **{op: {1: 0} for op in (*_INDEXED_AXES, *_SCATTER_OPS)},
    **{op: {0: 2, 1: 4, 8: 3} for op in ("EmbedLayerNormalization", "QEmbedLayerNormalization")},
    **{op: {2: 0} for op in ("RoiAlign", "CropAndResize", "TensorScatter")},
    "GroupQueryAttention": {9: 7},
    "OneHot": {0: 1},
    "RotaryEmbedding": {3: 1},
    "com.microsoft.RotaryEmbedding": {1: 2},
}
# For each operator, the positions of the inputs whose values set its result's size or its trip count.
_SIZE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Loop", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Pad", "Split", "OneHot", "Upsample"), (1,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT"), (1,)),
    "NonMaxSuppression": (2,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
    "STFT": (1, 3),
}
_ORDER_PRESERVING_OPS = frozenset("Cast CastLike Identity Flatten Reshape Squeeze Unsqueeze Expand".split())  # noqa: SIM905
_SELECTING_OPS = frozenset("Gather Slice Split Tile Transpose ReduceMax ReduceMin".split())  # noqa: SIM905
_COMPARISON_OPS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
MASK_NAME = re.compile("mask", re.IGNORECASE)
POSITION_NAME = re.compile(r"position|(^|_)pos(_|$)", re.IGNORECASE)


@dataclass
class InputConstraints:
    """The constraints on one input. Each array holds one number, or one for each column of the input."""

    index_limits: Array | None = None  # set if the input holds indices, which must be below these
    must_be_distinct: bool = False  # a scatter's result is undefined if an index repeats
    sequence_length: int | None = None  # the input must equal this length of a recurrence or of a KV cache
    extent: Array | None = None  # the value at which the input cuts off or masks no data
    image_size: Array | None = None  # the input holds boxes to pool, within this width and height
    is_compared: bool = False  # it is an operand of Less, Greater or the like
    is_size: bool = False  # it sets a tensor's size or a loop's trip count


@dataclass(frozen=True)
class _Derived:
    """A tensor computed from an input. If `exact`, each element is at most `scale` x value + `offset`."""

    name: str
    exact: bool = True
    scale: float = 1
    offset: float = 0
    in_order: bool = True  # the tensor's last axis is still the input's last axis
    columns: slice = field(default_factory=lambda: slice(None))  # where the input's values lie on that axis


class InputAnalysis:
    """Follows an input through the graph, to the operators that take its values as indices or as sizes.

    It ignores shapes that were found by running the model, so that run does not change its answers.
    """

    def __init__(self, outline: Outline) -> None:
        traced, run_shapes = outline.trace, outline.binding.run_shapes
        graph, expand = outline.source.model.graph, traced.expansions.graph
        self.nodes = list(
            executed_nodes(graph, lambda n: traced.conditions.get(n.input[0]), expand, lambda _: None)
        )
        self._traced_nodes = {n.outputs[0].name: n for n in traced.nodes if isinstance(n, Node) and n.outputs}
        self._tensors = {name: t for name, t in traced.tensors.items() if t.known and name not in run_shapes}
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in nested_nodes(self.nodes):
            for index, name in enumerate(node.input):
                self._readers[name].append((node, index))
            for inner in subgraphs(node):
                self._tensors |= {each.name: Tensor.stored(each.name, each) for each in inner.initializer}

    def constraints(self, name: str, arithmetic: bool = True) -> InputConstraints:
        """Returns an input's constraints. Without `arithmetic`, values are followed only while unchanged."""
        use, pending, seen = InputConstraints(), [_Derived(name)], {(name, True)}
        while pending:
            derived = pending.pop()
            for node, index in self._readers[derived.name]:
                # An invalid node sets no constraint. The runtime will refuse it by name.
                with suppress(ArithmeticError, LookupError, TypeError, ValueError, UncountableError):
                    self._add_constraints(use, self._tensors[name].shape, derived, node, index)
                    for result in self._derived_outputs(derived, node, index, arithmetic):
                        if (result.name, result.exact) not in seen:
                            seen.add((result.name, result.exact))
                            pending.append(result)
        return use

    def is_sized_by_data(self) -> bool:
        """Whether some shape is unknown because it depends on data, and not because a rule is missing."""
        for node in self.nodes:
            if subgraphs(node) or all(name in self._tensors for name in node.output if name):
                continue
            if node.op_type in SIZED_BY_DATA:
                return True
            operands_known = all(name in self._tensors for name in node.input if name)
            if operands_known and any(self._tensors[name].data is None for name in _size_inputs(node)):
                return True
        return False

    def tensors_affecting_shapes(self) -> set[str]:
        names: set[str] = set()
        for node in reversed(self.nodes):
            passes_on = node.op_type not in ("Shape", "Size") and not names.isdisjoint(node.output)
            names.update(reads(node) if passes_on or node.op_type in SIZED_BY_DATA else _size_inputs(node))
        return names

    def _add_constraints(
        self, use: InputConstraints, shape: Shape, derived: _Derived, node: onnx.NodeProto, index: int
    ) -> None:
        op = node.op_type
        use.is_size |= index in _SIZE_INPUTS.get(op, ())
        use.is_compared |= op in _COMPARISON_OPS
        if not derived.exact:
            return
        tables = _INDEX_TO_TABLE.get(f"{node.domain}.{op}", _INDEX_TO_TABLE.get(op, {}))
        if (table := tables.get(index)) is not None:
            rows = np.ceil(_input_limits(self._table_sizes(node, index, table), derived, shape))
            use.index_limits = _minimum(use.index_limits, np.maximum(rows, 1))
            use.must_be_distinct |= op in _SCATTER_OPS
        elif op in ("RoiAlign", "MaxRoiPool") and index == 1:
            scale = next((each.f for each in node.attribute if each.name == "spatial_scale"), 1.0)
            height, width = self._input(node, 0).shape[2:]
            use.image_size = np.array([width / scale, height / scale])
        elif op in ("RNN", "LSTM", "GRU") and index == 4:
            use.sequence_length = self._input(node, 0).shape[int_attribute(node, "layout")]
        elif op == "GroupQueryAttention" and index in (5, 6):
            # seqlens_k is the position of the last token.
            use.sequence_length = total_tokens(self._traced_nodes[node.output[0]]) - (index == 5)
        elif extent := self._extent(node, index):
            use.extent = _minimum(use.extent, np.maximum(np.floor(_input_limits(extent, derived, shape)), 0))

    def _table_sizes(self, node: onnx.NodeProto, index: int, table_index: int) -> Shape:
        """Returns the size of each table axis that the indices address, or (1,) for an unknown table."""
        op, table = node.op_type, self._tensors.get(node.input[table_index])
        if table is None:
            return (1,)
        if op in ("GatherND", "ScatterND"):
            indices = self._tensors.get(node.input[index])
            return table.shape[int_attribute(node, "batch_dims") :][: indices.shape[-1] if indices else None]
        if op == "OneHot":
            return (int(table.number or 1),)
        if op == "MaxUnpool":
            return (table.size,)
        if op == "TensorScatter":
            axis = int_attribute(node, "axis", -2)
            return (table.shape[axis] - self._input(node, 1).shape[axis] + 1,)
        axis = int_attribute(node, "gather_axis", int_attribute(node, "axis", _INDEXED_AXES.get(op, 0)))
        return (table.shape[axis],)

    def _extent(self, node: onnx.NodeProto, index: int) -> Shape:
        """Returns the value of an operand at which the node uses all of its data, or () if there is none."""
        op = node.op_type
        if op == "Slice" and index in (1, 2, 4):
            axes: Any = range(self._input(node, index).size)
            if any(node.input[3:4]):
                axes = self._input(node, 3).data
            return tuple(self._input(node, 0).shape[axis] if index == 2 else int(index == 4) for axis in axes)
        if op == "TopK" and index == 1:
            return (self._input(node, 0).shape[int_attribute(node, "axis", -1)],)
        if op == "ReverseSequence" and index == 1:
            return (self._input(node, 0).shape[int_attribute(node, "time_axis")],)
        if op == "NonMaxSuppression" and index == 2:
            return (self._input(node, 0).shape[1],)
        if op in _COMPARISON_OPS and (other := self._tensors.get(node.input[1 - index])) and other.constant:
            # A mask is made by comparing a length with 0, 1, 2, ...
            count = max(other.shape, default=1)
            if count > 1 and (other.data is None or np.array_equal(np.unique(other.data), np.arange(count))):
                return (count,)
        return ()

    def _derived_outputs(
        self, derived: _Derived, node: onnx.NodeProto, index: int, arithmetic: bool
    ) -> Iterator[_Derived]:
        op = node.op_type
        reordered = replace(derived, in_order=False, columns=slice(None))
        before, after = (self._tensors.get(name) for name in (derived.name, node.output[0]))
        same = derived if before and after and before.shape[-1:] == after.shape[-1:] else reordered
        if op in _ORDER_PRESERVING_OPS | _SELECTING_OPS and index == 0:
            result = same if op in _ORDER_PRESERVING_OPS else reordered
        elif op == "Concat":
            result = self._after_concat(derived, node, index) if same is reordered else same
        elif not arithmetic or op in _COMPARISON_OPS or KINDS.get(op) not in ("elementwise", "pool"):
            return
        elif op == "Where" and index:
            result = same
        else:
            result = self._after_arithmetic(same, node, index)
        yield from (replace(result, name=name) for name in node.output if name)

    def _after_concat(self, derived: _Derived, node: onnx.NodeProto, index: int) -> _Derived:
        """Tracks which columns hold the input's values after a Concat along the last axis."""
        parts = [self._tensors.get(name) for name in node.input[: index + 1]]
        widths = [part.shape[-1] for part in parts if part]
        if len(widths) < len(parts):
            return replace(derived, in_order=False, columns=slice(None))
        start, stop, _ = derived.columns.indices(widths[-1])
        return replace(derived, columns=slice(sum(widths[:-1]) + start, sum(widths[:-1]) + stop))

    def _after_arithmetic(self, derived: _Derived, node: onnx.NodeProto, index: int) -> _Derived:
        other = self._tensors.get(node.input[1 - index]) if len(node.input) == 2 else None
        if other and other.constant and other.data is not None and other.size:
            op, low, high = node.op_type, float(other.data.min()), float(other.data.max())
            if op == "Add" or (op == "Sub" and index == 0):
                return replace(derived, offset=derived.offset + (high if op == "Add" else -low))
            if low > 0 and (op == "Mul" or (op == "Div" and index == 0)):
                factor = high if op == "Mul" else 1 / low
                return replace(derived, scale=derived.scale * factor, offset=derived.offset * factor)
        return replace(derived, exact=False)

    def _input(self, node: onnx.NodeProto, index: int) -> Tensor:
        return self._tensors[node.input[index]]


def _size_inputs(node: onnx.NodeProto) -> list[str]:
    return [
        name for index, name in enumerate(node.input) if name and index in _SIZE_INPUTS.get(node.op_type, ())
    ]


def _input_limits(limits: Iterable[int], derived: _Derived, shape: Shape) -> Array:
    """Converts limits on a derived tensor's columns to limits on the input, whose shape is given."""
    bounds = np.array([*limits], np.float64)
    bounds = bounds[derived.columns] if bounds.size > 1 else bounds
    if not (derived.in_order and bounds.shape == shape[-1:]):
        bounds = np.array(bounds.min())
    if not math.isfinite(derived.scale + derived.offset):
        raise ValueError("a constant is not finite")
    return np.asarray(np.round((bounds - derived.offset) / derived.scale, 6))


def _minimum(first: Array | None, second: Array) -> Array:
    return np.asarray(second if first is None else np.minimum(first, second), np.int64)


def input_tensors(outline: Outline) -> list[Tensor]:
    tensors = [outline.trace.tensors[name] for name in outline.binding.shapes]
    for tensor in tensors:
        if not tensor.known:
            raise InputError(
                f"{outline.source.label}: input {tensor.name!r} does not hold numbers; "
                "export the model without its text processing"
            )
    return tensors


def valid_inputs(outline: Outline, seed: int) -> list[Array]:
    """Generates a valid value for each input.

    A model whose shapes depend on data gets the inputs that it was counted on, whatever the seed.
    """
    binding = outline.binding
    for name in binding.missing_values:
        raise InputError(
            f"{outline.source.label}: the value of input {name!r} sets how much work a run does; "
            f"give it with --value {shlex.quote(name)}=N"
        )
    # The 1 selects a different random stream from the one that draws the weights.
    generator = np.random.default_rng([0 if binding.run_shapes else seed, 1])
    analysis, inputs = InputAnalysis(outline), []
    for tensor in input_tensors(outline):
        name, dtype, is_mask = tensor.name, tensor.numpy_dtype, bool(MASK_NAME.search(tensor.name))
        if name in binding.values:
            values = binding.values[name].copy()
        elif name in binding.examples:
            values = tile_to_shape(binding.examples[name], tensor.shape)
        elif dtype.kind == "b":  # if the input selects data, false would leave nothing to compute
            values = np.full(tensor.shape, is_mask or name in analysis.tensors_affecting_shapes())
        else:
            use = analysis.constraints(name, arithmetic=dtype.kind in "iu" and not is_mask)
            values = _random_values(tensor, use, generator)
            if (
                use.index_limits is None
                and _is_embedding(tensor, binding)
                and name in analysis.tensors_affecting_shapes()
            ):
                # At unit variance, a speaker embedding makes generated speech up to twenty times too long.
                values = values / math.sqrt(tensor.shape[-1])
            values = np.asarray(values, dtype)
        inputs.append(values)
    return inputs


def shuffled_inputs(outline: Outline, inputs: Sequence[Array]) -> list[Array]:
    """Returns the same values in another order, wherever that keeps them valid and the work the same."""
    if outline.binding.run_shapes:
        return list(inputs)
    analysis, others = InputAnalysis(outline), []
    for name, values in zip(outline.binding.shapes, inputs, strict=True):
        other = values if name in outline.binding.values else np.roll(values, 1)
        use = analysis.constraints(name, arithmetic=values.dtype.kind in "iu")
        if use.image_size is not None:  # a box's columns are not interchangeable
            other = values
        elif values.dtype.kind in "iu" and use.index_limits is not None:
            other = np.where(other < use.index_limits, other, values)
        others.append(other)
    return others


def tile_to_shape(values: Array, shape: Shape) -> Array:
    for axis, size in enumerate(shape):
        values = values.take(np.arange(size), axis, mode="wrap")
    return values


def _is_embedding(tensor: Tensor, binding: Binding) -> bool:
    """Whether the input is one vector of floats for each item of the batch, in a model with other inputs."""
    shape, is_float = tensor.shape, tensor.numpy_dtype.kind == "f"
    is_vector = len(shape) > 0 and shape[-1] > 1 and math.prod(shape[:-1]) in (1, binding.batch)
    return is_vector and is_float and len(binding.shapes) > 1 and not MASK_NAME.search(tensor.name)


def _random_values(tensor: Tensor, use: InputConstraints, generator: np.random.Generator) -> Array:
    rows, dtype = use.index_limits, tensor.numpy_dtype
    if use.image_size is not None and tensor.shape[-1:] in ((4,), (5,)):
        return _random_boxes(tensor.shape, use.image_size, rows, generator)
    if rows is None and MASK_NAME.search(tensor.name):
        return np.ones(tensor.shape)
    if rows is None and dtype.kind not in "iu":
        return generator.standard_normal(tensor.shape, np.float32)
    if rows is not None and dtype.kind in "iu" and dtype.itemsize < 8:
        rows = np.minimum(rows, np.iinfo(dtype).max + 1)
    if rows is not None and use.must_be_distinct:
        return _distinct_indices(tensor.shape, rows, generator)
    if POSITION_NAME.search(tensor.name) and tensor.shape:
        positions = np.arange(tensor.shape[-1])
        return np.broadcast_to(positions if rows is None else positions % rows, tensor.shape).copy()
    if rows is not None:
        return np.asarray(generator.integers(0, rows, tensor.shape))
    if dtype.itemsize == 1:
        limits = np.iinfo(dtype)
        return generator.integers(limits.min, limits.max, tensor.shape, endpoint=True)
    value = 1 if use.sequence_length is None else use.sequence_length  # 1 will do for a flag or a divisor
    return np.full(tensor.shape, value)


def _random_boxes(
    shape: Shape, image_size: Array, rows: Array | None, generator: np.random.Generator
) -> Array:
    """Draws boxes as rows of x1, y1, x2, y2. With five columns, the index of the image comes first."""
    corners = np.sort(generator.random((*shape[:-1], 2, 2)), axis=-2) * image_size
    images = generator.integers(0, 1 if rows is None else rows.min(), (*shape[:-1], shape[-1] - 4))
    return np.concatenate([images, corners.reshape(*shape[:-1], 4)], axis=-1)


def _distinct_indices(shape: Shape, rows: Array, generator: np.random.Generator) -> Array:
    """Draws indices that do not repeat along any axis, as far as the table has room."""
    if rows.ndim:  # each row of the input is one place in the table
        count, places = math.prod(shape[:-1]), math.prod(rows.tolist())
        chosen = np.resize(generator.choice(places, min(count, places), replace=False), count)
        return np.stack(np.unravel_index(chosen, rows.tolist()), axis=-1).reshape(shape)
    count, places = math.prod(shape), int(rows)
    if count <= places:
        return generator.choice(places, shape, replace=False)
    return np.asarray(generator.permutation(places)[np.indices(shape).sum(axis=0) % places])
