"""Follows an input's values through the graph, to the operators that take them as indices or as sizes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from tierbench.graph.operators import KINDS
from tierbench.models.onnx import Outline
from tierbench.models.onnx.attention import total_tokens
from tierbench.models.onnx.branches import running
from tierbench.models.onnx.nodes import nested_nodes, reads, subgraphs
from tierbench.models.onnx.operators import SIZED_BY_DATA
from tierbench.models.onnx.tensors import Node, Tensor, UncountableError
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

# Where an operator's table is among its inputs, by where its indices are.
_TABLES = {
    **{op: {1: 0} for op in ("Gather", "GatherElements", "GatherND", "GatherBlockQuantized")},
    **{op: {1: 0} for op in ("Scatter", "ScatterElements", "ScatterND", "MaxUnpool")},
    **{op: {1: 0} for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")},
    **{op: {0: 2, 1: 4, 8: 3} for op in ("EmbedLayerNormalization", "QEmbedLayerNormalization")},
    **{op: {2: 0} for op in ("RoiAlign", "CropAndResize", "TensorScatter")},
    "ArrayFeatureExtractor": {1: 0},
    "GroupQueryAttention": {9: 7},
    "OneHot": {0: 1},
    "RotaryEmbedding": {3: 1},
    "com.microsoft.RotaryEmbedding": {1: 2},
}
_INDEXED_AXES = {"NegativeLogLikelihoodLoss": 1, "SoftmaxCrossEntropyLoss": 1, "ArrayFeatureExtractor": -1}
_WRITING = ("Scatter", "ScatterElements", "ScatterND", "MaxUnpool")
# The inputs whose values set the size of an operator's result, or how often its body runs.
_SIZES = {
    **dict.fromkeys(("ConstantOfShape", "Loop", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Pad", "Split", "OneHot", "Upsample"), (1,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT"), (1,)),
    "NonMaxSuppression": (2,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
    "STFT": (1, 3),
}
_SAME_ORDER = frozenset("Cast CastLike Identity Flatten Reshape Squeeze Unsqueeze Expand".split())  # noqa: SIM905
_PICKING = frozenset("Gather Slice Split Tile Transpose ReduceMax ReduceMin".split())  # noqa: SIM905
_COMPARING = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")


@dataclass
class Use:
    """What the graph asks of one input. An array holds one number, or one for each column of the input."""

    rows: Array | None = None  # as indices, its values must be below these
    distinct: bool = False  # they say where to write, so a repeated one would leave the result undefined
    steps: int | None = None  # it repeats the length of a recurrence or of an attention's cache
    extent: Array | None = None  # the value at which it cuts off or masks nothing
    picture: Array | None = None  # it holds boxes to pool, within this width and height
    is_compared: bool = False
    is_size: bool = False


@dataclass(frozen=True)
class _Carrier:
    """A tensor that holds an input's values. If `exact`, each is at most `scale` x value + `offset`."""

    name: str
    exact: bool = True
    scale: float = 1
    offset: float = 0
    in_order: bool = True  # its last axis is still the input's
    columns: slice = field(default_factory=lambda: slice(None))  # where the values are on its last axis


class Uses:
    """It sees only the shapes that are known without a run, so its answers are the same before and after."""

    def __init__(self, outlined: Outline) -> None:
        traced, settled = outlined.trace, outlined.binding.settled
        graph, expand = outlined.source.model.graph, traced.expansions.graph
        self.nodes = list(running(graph, lambda n: traced.conditions.get(n.input[0]), expand, lambda _: None))
        self._counted = {n.outputs[0].name: n for n in traced.nodes if isinstance(n, Node) and n.outputs}
        self._tensors = {name: t for name, t in traced.tensors.items() if t.known and name not in settled}
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in nested_nodes(self.nodes):
            for index, name in enumerate(node.input):
                self._readers[name].append((node, index))
            for inner in subgraphs(node):
                self._tensors |= {each.name: Tensor.stored(each.name, each) for each in inner.initializer}

    def of(self, name: str, arithmetic: bool = True) -> Use:
        """Without `arithmetic`, values are followed only while they stay as they are."""
        use, pending, seen = Use(), [_Carrier(name)], {(name, True)}
        while pending:
            carrier = pending.pop()
            for node, index in self._readers[carrier.name]:
                # A node that defies its schema asks nothing, and the runtime will refuse it by name.
                with suppress(ArithmeticError, LookupError, TypeError, ValueError, UncountableError):
                    self._note(use, self._tensors[name].shape, carrier, node, index)
                    for onward in self._passed_on(carrier, node, index, arithmetic):
                        if (onward.name, onward.exact) not in seen:
                            seen.add((onward.name, onward.exact))
                            pending.append(onward)
        return use

    def is_sized_by_data(self) -> bool:
        """Whether some shape is unknown for want of values, and not for want of a rule."""
        for node in self.nodes:
            if subgraphs(node) or all(name in self._tensors for name in node.output if name):
                continue
            if node.op_type in SIZED_BY_DATA:
                return True
            operands_known = all(name in self._tensors for name in node.input if name)
            if operands_known and any(self._tensors[name].data is None for name in _sizes(node)):
                return True
        return False

    def deciding_sizes(self) -> set[str]:
        """The tensors whose values have a part in some shape."""
        deciding: set[str] = set()
        for node in reversed(self.nodes):
            passes_on = node.op_type not in ("Shape", "Size") and not deciding.isdisjoint(node.output)
            deciding.update(reads(node) if passes_on or node.op_type in SIZED_BY_DATA else _sizes(node))
        return deciding

    def _note(self, use: Use, shape: Shape, carrier: _Carrier, node: onnx.NodeProto, index: int) -> None:
        op = node.op_type
        use.is_size |= index in _SIZES.get(op, ())
        use.is_compared |= op in _COMPARING
        if not carrier.exact:
            return
        if (table := _TABLES.get(f"{node.domain}.{op}", _TABLES.get(op, {})).get(index)) is not None:
            rows = np.ceil(_undone(self._rows(node, index, table), carrier, shape))
            use.rows = _least(use.rows, np.maximum(rows, 1))
            use.distinct |= op in _WRITING
        elif op in ("RoiAlign", "MaxRoiPool") and index == 1:
            scale = next((each.f for each in node.attribute if each.name == "spatial_scale"), 1.0)
            height, width = self._input(node, 0).shape[2:]
            use.picture = np.array([width / scale, height / scale])
        elif op in ("RNN", "LSTM", "GRU") and index == 4:
            use.steps = self._input(node, 0).shape[_attribute(node, "layout", 0)]
        elif op == "GroupQueryAttention" and index in (5, 6):
            # seqlens_k is the position of the last token.
            use.steps = total_tokens(self._counted[node.output[0]]) - (index == 5)
        elif extent := self._extent(node, index):
            use.extent = _least(use.extent, np.maximum(np.floor(_undone(extent, carrier, shape)), 0))

    def _rows(self, node: onnx.NodeProto, index: int, place: int) -> Shape:
        """The size of each axis that the indices run along. Of an unknown table, only row 0 is safe."""
        op, table = node.op_type, self._tensors.get(node.input[place])
        if table is None:
            return (1,)
        if op in ("GatherND", "ScatterND"):
            indices = self._tensors.get(node.input[index])
            return table.shape[_attribute(node, "batch_dims", 0) :][: indices.shape[-1] if indices else None]
        if op == "OneHot":
            return (int(table.number or 1),)
        if op == "MaxUnpool":
            return (table.size,)
        if op == "TensorScatter":
            axis = _attribute(node, "axis", -2)
            return (table.shape[axis] - self._input(node, 1).shape[axis] + 1,)
        axis = _attribute(node, "gather_axis", _attribute(node, "axis", _INDEXED_AXES.get(op, 0)))
        return (table.shape[axis],)

    def _extent(self, node: onnx.NodeProto, index: int) -> Shape:
        """What an operand must be for the node to take in all of its data. Empty if nothing would do."""
        op = node.op_type
        if op == "Slice" and index in (1, 2, 4):
            axes: Any = range(self._input(node, index).size)
            if any(node.input[3:4]):
                axes = self._input(node, 3).data
            return tuple(self._input(node, 0).shape[axis] if index == 2 else int(index == 4) for axis in axes)
        if op == "TopK" and index == 1:
            return (self._input(node, 0).shape[_attribute(node, "axis", -1)],)
        if op == "ReverseSequence" and index == 1:
            return (self._input(node, 0).shape[_attribute(node, "time_axis", 0)],)
        if op == "NonMaxSuppression" and index == 2:
            return (self._input(node, 0).shape[1],)
        if op in _COMPARING and (other := self._tensors.get(node.input[1 - index])) and other.constant:
            # A mask is made by comparing a length with 0, 1, 2, ...
            count = max(other.shape, default=1)
            if count > 1 and (other.data is None or np.array_equal(np.unique(other.data), np.arange(count))):
                return (count,)
        return ()

    def _passed_on(
        self, carrier: _Carrier, node: onnx.NodeProto, index: int, arithmetic: bool
    ) -> Iterator[_Carrier]:
        op = node.op_type
        mixed = replace(carrier, in_order=False, columns=slice(None))
        before, after = (self._tensors.get(name) for name in (carrier.name, node.output[0]))
        same = carrier if before and after and before.shape[-1:] == after.shape[-1:] else mixed
        if op in _SAME_ORDER | _PICKING and index == 0:
            onward = same if op in _SAME_ORDER else mixed
        elif op == "Concat":
            onward = self._joined(carrier, node, index) if same is mixed else same
        elif not arithmetic or op in _COMPARING or KINDS.get(op) not in ("elementwise", "pool"):
            return
        elif op == "Where" and index:
            onward = same
        else:
            onward = self._computed(same, node, index)
        yield from (replace(onward, name=name) for name in node.output if name)

    def _joined(self, carrier: _Carrier, node: onnx.NodeProto, index: int) -> _Carrier:
        """After a Concat along the last axis."""
        parts = [self._tensors.get(name) for name in node.input[: index + 1]]
        widths = [part.shape[-1] for part in parts if part]
        if len(widths) < len(parts):
            return replace(carrier, in_order=False, columns=slice(None))
        start, stop, _ = carrier.columns.indices(widths[-1])
        return replace(carrier, columns=slice(sum(widths[:-1]) + start, sum(widths[:-1]) + stop))

    def _computed(self, carrier: _Carrier, node: onnx.NodeProto, index: int) -> _Carrier:
        other = self._tensors.get(node.input[1 - index]) if len(node.input) == 2 else None
        if other and other.constant and other.data is not None and other.size:
            op, least, most = node.op_type, float(other.data.min()), float(other.data.max())
            if op == "Add" or (op == "Sub" and index == 0):
                return replace(carrier, offset=carrier.offset + (most if op == "Add" else -least))
            if least > 0 and (op == "Mul" or (op == "Div" and index == 0)):
                factor = most if op == "Mul" else 1 / least
                return replace(carrier, scale=carrier.scale * factor, offset=carrier.offset * factor)
        return replace(carrier, exact=False)

    def _input(self, node: onnx.NodeProto, index: int) -> Tensor:
        return self._tensors[node.input[index]]


def _sizes(node: onnx.NodeProto) -> list[str]:
    return [name for index, name in enumerate(node.input) if name and index in _SIZES.get(node.op_type, ())]


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((entry.i for entry in node.attribute if entry.name == name), default)


def _undone(limits: Iterable[int], carrier: _Carrier, shape: Shape) -> Array:
    """Limits on the columns of a carrier, as limits on those of the input, whose shape is given."""
    own = np.array([*limits], np.float64)
    own = own[carrier.columns] if own.size > 1 else own
    if not (carrier.in_order and own.shape == shape[-1:]):
        own = np.array(own.min())
    if not math.isfinite(carrier.scale + carrier.offset):
        raise ValueError("a constant is not finite")
    return np.asarray(np.round((own - carrier.offset) / carrier.scale, 6))


def _least(first: Array | None, second: Array) -> Array:
    return np.asarray(second if first is None else np.minimum(first, second), np.int64)
