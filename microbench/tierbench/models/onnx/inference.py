"""Walks a graph once, and finds every tensor's shape and type.

onnx's whole-graph inference stops at unknown operators and at most computed shapes. Calling it for one node
at a time lets us evaluate small constants on the way, and continue past an unknown operator.
"""

import copy
import shlex
import warnings
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from tierbench.errors import InputError
from tierbench.graph import Uncounted, Value, shape_text
from tierbench.graph.operators import KINDS
from tierbench.models.onnx.control_flow import (
    BodyTracer,
    Expansions,
    Loop,
    executed_nodes,
    standard_definition,
)
from tierbench.models.onnx.inputs import Binding, declared_axes
from tierbench.models.onnx.limits import MAX_UNROLLED_NODES, check_constant_bytes, within_limits
from tierbench.models.onnx.nodes import attributes_of, claim_name, nested_graphs, reads, subgraphs
from tierbench.models.onnx.operators import (
    FOLDABLE_OPS,
    LAYOUT_DOMAINS,
    NEWEST_DOMAIN,
    NEWEST_OPSET,
    RANDOM_OPS,
    SIZED_BY_DATA,
    as_standard,
    equivalent_of,
)
from tierbench.models.onnx.outputs import infer_outputs
from tierbench.models.onnx.quantization import with_quantized_widths, with_unpacked_weights
from tierbench.models.onnx.source import Source
from tierbench.models.onnx.tensors import (
    ConflictError,
    Node,
    Tensor,
    UncountableError,
    is_small,
    malformed_is_uncountable,
)
from tierbench_kernels.precision import Array


@dataclass(frozen=True)
class Trace:
    """The result of shape inference: every tensor's shape and type, and the nodes that run."""

    nodes: tuple[Node | Uncounted, ...]  # the nodes that depend on the inputs' values, in execution order
    tensors: Mapping[str, Tensor]
    outputs: tuple[str, ...]
    batch: int
    conditions: Mapping[str, bool]  # the condition of each If that was replaced by a branch, by tensor name
    expansions: Expansions
    original: "Trace | None" = None  # the trace at the model's fixed batch size, if that was changed

    def values(self, names: Iterable[str]) -> tuple[Value, ...]:
        tensors = (self.tensors.get(name) for name in names)
        return tuple(tensor.value for tensor in tensors if tensor and tensor.known and not tensor.constant)


def trace(source: Source, binding: Binding, original: Trace | None = None) -> Trace:
    """Infers every tensor. If `binding` changes a fixed batch size, `original` is the trace before that."""
    with within_limits(source.label):
        tracer = _Tracer(source, binding, original)
        protos = executed_nodes(source.model.graph, tracer.decide, tracer.expand, tracer.enter)
        nodes = tuple(filter(None, map(tracer.visit, protos)))
    return Trace(
        nodes, tracer.tensors, tracer.outputs, binding.batch, tracer.conditions, tracer.expansions, original
    )


class _Tracer:
    def __init__(self, source: Source, binding: Binding, original: Trace | None) -> None:
        graph = source.model.graph
        self.label = source.label
        self.binding = binding
        self.original = original
        self.outputs = tuple(value.name for value in graph.output)
        self.declared: dict[str, onnx.TypeProto] = {}
        self.node_names: set[str] = set()
        self.conditions: dict[str, bool] = {}
        self.folded_bytes = 0
        versions = [entry.version for entry in source.model.opset_import if entry.domain in ("", "ai.onnx")]
        self.opset = min(max(1, *versions), onnx.defs.onnx_opset_version())
        self.expansions = Expansions(self.opset)
        self.nodes_left = MAX_UNROLLED_NODES
        self.too_long_to_unroll: set[tuple[str, ...]] = set()  # each loop is identified by its outputs
        # Loops' initial states are never folded, so that the first trip is counted too.
        self.loop_states: set[str] = set()
        # Maps an operation and its operands to the first large constant that it computed.
        self.first_by_operation: dict[object, str] = {}
        # Maps each large computed constant to the first one that equals it.
        self.first_equal: dict[str, str] = {}
        types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
        self.tensors = {name: Tensor.of(name, binding.shapes.get(name), types[name]) for name in types}
        self.tensors |= {name: _constant(name, value) for name, value in binding.switches.items()}
        for name, value in binding.values.items():
            self.tensors[name] = replace(_constant(name, value), constant=False)
        self.enter(graph)

    def enter(self, graph: onnx.GraphProto) -> None:
        """Records the constants and declared types of the graph, or of a branch or loop body."""
        self.tensors |= {proto.name: Tensor.stored(proto.name, proto) for proto in graph.initializer}
        self.tensors |= {s.values.name: _sparse_tensor(s.values.name, s) for s in graph.sparse_initializer}
        self.declared |= {value.name: value.type for value in (*graph.value_info, *graph.output)}

    def decide(self, proto: onnx.NodeProto) -> bool | None:
        """Returns an If's condition if it follows from constants, shapes and switches, or else None."""
        condition = self.tensors.get(proto.input[0])
        if condition is None or condition.number is None:
            return None
        return self.conditions.setdefault(condition.name, bool(condition.number))

    def expand(self, proto: onnx.NodeProto) -> onnx.GraphProto | None:
        """Returns a loop unrolled, or the standard's definition of an operator that has no counting rule."""
        key = tuple(proto.output)
        if loop := Loop.of(proto):
            trip_nodes = (
                len(proto.input) + len(key) + sum(len(graph.node) for graph in nested_graphs(loop.body))
            )
            trips = loop.trip_count(self.tensors, self._body_tracer(loop.body), self.nodes_left // trip_nodes)
            if trips is not None and trips * trip_nodes > self.nodes_left:
                self.too_long_to_unroll.add(key)
            elif trips is not None:
                self.nodes_left -= int(trips) * trip_nodes
                self.expansions.trips[key] = int(trips)
                for place, name in loop.initial_states().items():
                    if (start := self.tensors[proto.input[place]]).element != "index" and start.size > 1:
                        self.loop_states.add(name)
        elif not _has_rule(proto):
            graph = standard_definition(proto, self.tensors, self.opset)
            if graph and len(graph.node) <= self.nodes_left:
                self.nodes_left -= len(graph.node)
                self.expansions.definitions[key] = graph
        return self.expansions.graph(proto)

    def _body_tracer(self, body: onnx.GraphProto) -> BodyTracer:
        """Returns a function that traces nodes of a loop's body without changing this tracer's state."""
        trial = copy.copy(self)
        trial.tensors = ChainMap({}, self.tensors)  # type: ignore[assignment]
        trial.declared, trial.first_by_operation, trial.first_equal, trial.original = {}, {}, {}, None
        trial.enter(body)

        def visit(nodes: Sequence[onnx.NodeProto], given: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            trial.node_names = set()
            trial.tensors |= {name: replace(tensor, name=name) for name, tensor in given.items()}
            for node in nodes:
                trial.visit(node)
            return trial.tensors

        return visit

    def visit(self, proto: onnx.NodeProto) -> Node | Uncounted | None:
        """Records the node's outputs. Returns None if they are all constants."""
        name = claim_name(proto.name or next(filter(None, proto.output), proto.op_type), self.node_names)
        read = [self.tensors[tensor] for tensor in reads(proto)]
        constant = all(tensor.constant for tensor in read) and proto.op_type not in RANDOM_OPS
        constant = constant and self.loop_states.isdisjoint(proto.output)
        try:
            node = self._node(name, proto)
            proto = as_standard(proto) if proto.domain == NEWEST_DOMAIN else proto
            node = replace(node, outputs=self._outputs(node, proto, read, constant))
            self.tensors |= {tensor.name: tensor for tensor in node.outputs if tensor.name}
            if all(tensor.constant for tensor in node.outputs):
                return None
            if node.op in KINDS:
                return node
            reason = self._why_uncounted(proto, read)
        except UncountableError as error:
            if isinstance(error, ConflictError) and self.binding.sizes_chosen:
                raise self._conflict_error(name, proto, error) from None
            reason = str(error)
            outputs = [self._fallback_tensor(output, constant) for output in proto.output if output]
            self.tensors |= {tensor.name: tensor for tensor in outputs}
            if constant and all(tensor.known for tensor in outputs):
                return None
        activations = tuple(tensor.name for tensor in read if not tensor.constant)
        written = tuple(self.tensors[output].value for output in proto.output if output in self.tensors)
        return Uncounted(name, proto.op_type, reason, activations, _constants_of(name, proto, read), written)

    def _node(self, name: str, proto: onnx.NodeProto) -> Node:
        domain = "" if proto.domain in ("ai.onnx", NEWEST_DOMAIN) else proto.domain
        opset = NEWEST_OPSET if proto.domain == NEWEST_DOMAIN else self.opset
        equivalent = equivalent_of(domain, proto)
        if equivalent is None and (domain or not onnx.defs.has(proto.op_type)):
            raise UncountableError(_no_rule_reason(proto))
        operands = inputs = tuple(self.tensors[tensor] if tensor else None for tensor in proto.input)
        if equivalent and isinstance(equivalent.operands, slice):
            operands = inputs[equivalent.operands]
        elif equivalent and isinstance(equivalent.operands, tuple):
            operands = tuple(inputs[index] if index < len(inputs) else None for index in equivalent.operands)
        try:
            attributes = attributes_of(proto)
        except ValueError:
            raise UncountableError("an attribute has no value") from None
        op, operator = equivalent.op if equivalent else proto.op_type, _operator_name(proto)
        attributes |= equivalent.attributes if equivalent else {}
        with malformed_is_uncountable():
            return with_unpacked_weights(
                Node(name, operator, op, attributes, inputs, operands, equivalent, opset)
            )

    def _outputs(
        self, node: Node, proto: onnx.NodeProto, read: list[Tensor], constant: bool
    ) -> tuple[Tensor, ...]:
        if not proto.output:
            raise UncountableError("it has no outputs")
        if node.op == "Constant" and (stored := _stored_constant(node, proto.output[0])):
            return (stored,)
        for tensor in read:
            if not tensor.known:
                raise UncountableError(f"the shape or type of its input {tensor.name!r} is unknown")
        if node.op in ("Shape", "Size"):
            return (_shape_or_size(node, proto.output[0]),)

        outputs = self._rebatched_reshape(node, proto) or infer_outputs(node, proto, read)
        constant = constant or (node.op == "CastLike" and node[0].constant)
        missing = next((t.missing_reason for t in read if t.missing_reason), None) if constant else None
        outputs = [replace(tensor, constant=constant, missing_reason=missing) for tensor in outputs]
        if constant and _worth_evaluating(node, outputs, read):
            outputs = _try_evaluate(proto, read, node.opset) or outputs
            self.folded_bytes += sum(tensor.data.nbytes for tensor in outputs if tensor.data is not None)
            check_constant_bytes(self.folded_bytes)
        outputs = [t if t.known or not t.name else self._fallback_tensor(t.name, constant) for t in outputs]
        if not all(tensor.known for tensor in outputs if tensor.name):
            has_rule = node.op in KINDS or node.op in SIZED_BY_DATA or constant
            raise UncountableError(
                _unknown_shape_reason(node) if has_rule else self._why_uncounted(proto, read)
            )
        results = with_quantized_widths(node, outputs, self.outputs)
        return self._share_duplicate_weights(proto, results) if constant else results

    def _share_duplicate_weights(
        self, proto: onnx.NodeProto, outputs: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        """Gives one origin to weights that are computed twice in the same way, as in each trip of a loop."""
        if all(self.tensors[name].data is not None for name in reads(proto)):
            # Equal small operands prove nothing: each ConstantOfShape, say, stands for different weights.
            return outputs
        operands = tuple(
            self.first_equal.get(name, name)
            if not name or (data := self.tensors[name].data) is None
            else (data.shape, data.dtype, data.tobytes())
            for name in reads(proto)
        )
        operation = proto.op_type, operands, *(entry.SerializeToString() for entry in proto.attribute)
        for index, tensor in enumerate(outputs):
            self.first_equal[tensor.name] = self.first_by_operation.setdefault(
                (index, operation), tensor.name
            )
        return tuple(replace(t, origin=t.origin or self.first_equal[t.name]) for t in outputs)

    def _why_uncounted(self, proto: onnx.NodeProto, read: Sequence[Tensor]) -> str:
        if tuple(proto.output) in self.too_long_to_unroll:
            return f"control flow: unrolled, it is over the limit of {MAX_UNROLLED_NODES:,} nodes"
        if not subgraphs(proto):
            return _no_rule_reason(proto)
        control_inputs = proto.input[: 2 if proto.op_type == "Loop" else 1]
        if reason := next(
            (t.missing_reason for t in read if t.name in control_inputs and t.missing_reason), None
        ):
            return f"control flow: what runs depends on {reason}"
        if flags := " ".join(f"--value {shlex.quote(name)}=N" for name in self.binding.missing_values):
            return f"control flow: an input that sets the work has no value; give {flags}"
        return "control flow: its branches or its body are not counted"

    def _fallback_tensor(self, name: str, constant: bool) -> Tensor:
        """Returns a tensor that cannot be inferred, as a run showed it or else as the file declares it."""
        if name in self.binding.run_shapes:
            return Tensor.of(name, *self.binding.run_shapes[name], constant=constant)
        type_ = self.declared.get(name, onnx.TypeProto())
        axes = None if self.original else declared_axes(type_)
        sizes = [self.binding.dims.get(axis) if isinstance(axis, str) else axis for axis in axes or ()]
        # A model whose batch axis was made dynamic after export still declares shapes for its old batch.
        stale = self.binding.has_dynamic_batch and self.binding.batch not in (1, *sizes) and not constant
        stale = stale and not any(isinstance(axis, str) for axis in axes or ())
        shape = None if axes is None or stale else [-1 if size is None else size for size in sizes]
        return Tensor.of(name, shape, type_.tensor_type.elem_type, constant=constant)

    def _rebatched_reshape(self, node: Node, proto: onnx.NodeProto) -> list[Tensor] | None:
        """Returns the output of a Reshape that keeps the batch first, ignoring its target's old batch."""
        if self.original is None or node.op != "Reshape" or node[0].constant:
            return None
        if proto.output[0] not in self.original.tensors:  # in a branch that the old batch did not take
            return None
        before, after = (self.original.tensors[name].shape for name in (node[0].name, proto.output[0]))
        old, new = self.original.batch, self.binding.batch
        if before[:1] == after[:1] == (old,) and node[0].shape == (new, *before[1:]):
            return [Tensor.of(proto.output[0], (new, *after[1:]), node[0].dtype)]
        return None

    def _conflict_error(self, name: str, proto: onnx.NodeProto, error: ConflictError) -> InputError:
        shapes = ", ".join(
            f"{key}={shape_text(shape)}" for key, shape in list(self.binding.shapes.items())[:4]
        )
        return InputError(
            f"{self.label}: with {shapes}, {proto.op_type} {name!r} cannot run: {error}; "
            "choose other sizes with --input, --dim, --value or --batch"
        )


def _operator_name(proto: onnx.NodeProto) -> str:
    """Returns the operator's name. One from a layout's domain gets that as a prefix, as in nchwc.Conv."""
    layout = proto.domain.rpartition(".")[2]
    return f"{layout}.{proto.op_type}" if proto.domain in LAYOUT_DOMAINS else proto.op_type


def _has_rule(proto: onnx.NodeProto) -> bool:
    return proto.op_type in KINDS or proto.op_type in FOLDABLE_OPS or equivalent_of("", proto) is not None


def _no_rule_reason(proto: onnx.NodeProto) -> str:
    return f"no counting rule for {proto.domain}{'.' if proto.domain else ''}{proto.op_type}"


def _unknown_shape_reason(node: Node) -> str:
    """Says why the shape of a node's output is unknown, though the shapes of its inputs are known."""
    sized_by_first_input = node.op in (*SIZED_BY_DATA, "Range", "ConstantOfShape")
    missing = [
        tensor for tensor in node.inputs[0 if sized_by_first_input else 1 :] if tensor and tensor.data is None
    ]
    if not missing:
        return "its output's shape cannot be worked out from its operands"
    if not all(tensor.constant for tensor in missing):
        return "its output's shape depends on data"
    cause = next((tensor.missing_reason for tensor in missing if tensor.missing_reason), None)
    return f"its output's shape depends on {cause or f'{missing[0].name!r}, which cannot be worked out'}"


def _constants_of(name: str, proto: onnx.NodeProto, read: Sequence[Tensor]) -> tuple[Value, ...]:
    """Returns the constants that a node reads, or that its branches or its body store."""
    graphs = [graph for inner in subgraphs(proto) for graph in nested_graphs(inner)]
    stored = [
        Tensor.of(f"{name}/{tensor.name}", tensor.dims, tensor.data_type, constant=True)
        for graph in graphs
        for tensor in graph.initializer
    ]
    return tuple(dict.fromkeys(t.value for t in (*read, *stored) if t.constant and t.known))


def _sparse_tensor(name: str, proto: onnx.SparseTensorProto) -> Tensor:
    return Tensor.of(name, proto.dims, proto.values.data_type, constant=True)


def _stored_constant(node: Node, name: str) -> Tensor | None:
    if isinstance(dense := node.attributes.get("value"), onnx.TensorProto):
        return Tensor.stored(name, dense)
    if isinstance(sparse := node.attributes.get("sparse_value"), onnx.SparseTensorProto):
        return _sparse_tensor(name, sparse)
    return None


def _shape_or_size(node: Node, name: str) -> Tensor:
    try:
        axes = slice(node.attributes.get("start"), node.attributes.get("end"))
        return _constant(
            name, np.array(node[0].shape[axes] if node.op == "Shape" else node[0].size, np.int64)
        )
    except (TypeError, OverflowError):
        raise UncountableError("its attributes or its input's size are out of range") from None


def _constant(name: str, data: Array) -> Tensor:
    dtype = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
    return Tensor.of(
        name, data.shape, dtype, constant=True, data=data if is_small(data.shape, dtype) else None
    )


def _worth_evaluating(node: Node, outputs: list[Tensor], read: list[Tensor]) -> bool:
    """Whether evaluation is sure to be quick, because the operands and the results are small."""
    if node.equivalent or any(tensor.data is None for tensor in read):
        return False
    if node.op in SIZED_BY_DATA:
        return True
    if node.op == "Pad" and (pads := node.optional(1)) and pads.data is not None and (pads.data < 0).any():
        return False  # the evaluator pads before it crops, so the intermediate result could be huge
    if not all(tensor.known and is_small(tensor.shape, tensor.dtype) for tensor in outputs):
        return False
    # An empty tensor can have huge other axes, along which NumPy may still allocate.
    return node.op in FOLDABLE_OPS and all(is_small(tuple(filter(None, t.shape)), t.dtype) for t in outputs)


def evaluate(
    node: onnx.NodeProto, feeds: Mapping[str, Any], opsets: Sequence[onnx.OperatorSetIdProto]
) -> dict[str, Array]:
    """Runs one node with onnx's reference evaluator, and returns its outputs by name.

    It may raise any error that NumPy does.
    """
    from onnx.reference import ReferenceEvaluator  # slow to import, and most graphs don't need it

    # A function, because the evaluator takes a bare node to be of the newest opset.
    function = onnx.helper.make_function("fold", "fold", list(feeds), node.output, [node], opsets)
    results = ReferenceEvaluator(function).run(None, dict(feeds), attributes={})
    return {name: np.asarray(data) for name, data in zip(node.output, results, strict=True)}


def _try_evaluate(proto: onnx.NodeProto, read: list[Tensor], opset: int) -> list[Tensor] | None:
    feeds = {tensor.name: tensor.data for tensor in read}
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            results = evaluate(proto, feeds, [onnx.helper.make_opsetid(proto.domain, opset)])
        return [_constant(name, results[name]) for name in proto.output]
    except Exception:  # any node that needed the value is then listed as uncounted
        return None
