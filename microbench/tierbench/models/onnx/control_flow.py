"""Replaces control flow by the nodes that really run.

An If becomes the branch that its condition selects, and a Loop or a Scan is unrolled, unless that depends on
data. An operator with no counting rule becomes the function that the ONNX standard defines it as.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from tierbench.models.onnx.nodes import (
    claim_name,
    defined_names,
    int_attribute,
    is_if,
    is_topologically_sorted,
    nested_graphs,
    reachable,
    reads,
    rename,
    stored_names,
)
from tierbench.models.onnx.tensors import Tensor

# Traces the nodes of a loop body with the given inputs, and returns every tensor that is then in scope.
BodyTracer: TypeAlias = Callable[[Sequence[onnx.NodeProto], Mapping[str, Tensor]], Mapping[str, Tensor]]
_INLINING_DOMAIN = "tierbench"  # a private domain for the functions that `standard_definition` inlines


@dataclass(frozen=True)
class Expansions:
    """Records the loops that a trace unrolled and the functions that it inlined, keyed by node outputs."""

    opset: int
    trips: dict[tuple[str, ...], int] = field(default_factory=dict)
    definitions: dict[tuple[str, ...], onnx.GraphProto] = field(default_factory=dict)

    def graph(self, node: onnx.NodeProto) -> onnx.GraphProto | None:
        key = tuple(node.output)
        if key in self.trips and (loop := Loop.of(node)):
            return loop.unrolled(self.trips[key], self.opset)
        return self.definitions.get(key)


def executed_nodes(
    graph: onnx.GraphProto,
    decide: Callable[[onnx.NodeProto], bool | None],
    expand: Callable[[onnx.NodeProto], onnx.GraphProto | None],
    enter: Callable[[onnx.GraphProto], None],
) -> Iterator[onnx.NodeProto]:
    """Yields the nodes that run, lazily, so that the callbacks can use what earlier nodes computed.

    `decide` gives an If's condition, and `expand` a graph to replace any other node. `enter` is called with
    each such graph before its nodes are yielded. A branch's names do not depend on what else is expanded.
    """

    def walk(scope: onnx.GraphProto, taken: set[str]) -> Iterator[onnx.NodeProto]:
        for node in scope.node:
            if is_if(node) and (branch := _selected_branch(node, decide(node))):
                inner, names = _with_unique_names(branch, taken), taken
            elif expanded := expand(node):  # all of its names start with that of the node's output
                inner, names = expanded, defined_names(expanded)
            else:
                yield node
                continue
            enter(inner)
            yield from walk(inner, names)
            for result, name in zip(inner.output, node.output, strict=True):
                if name:
                    yield onnx.helper.make_node("Identity", [result.name], [name])

    return walk(graph, defined_names(graph))


def inline_branches(
    graph: onnx.GraphProto, conditions: Mapping[str, bool], expansions: Expansions | None = None
) -> None:
    """Replaces each decided If by its branch, in place, and applies any `expansions`.

    `conditions` holds the values that a trace found, keyed by the name of the tensor that each If reads.
    """
    if not conditions and not (expansions and (expansions.trips or expansions.definitions)):
        return

    def enter(branch: onnx.GraphProto) -> None:
        graph.initializer.extend(branch.initializer)
        graph.sparse_initializer.extend(branch.sparse_initializer)

    expand = expansions.graph if expansions else lambda node: None
    nodes = list(executed_nodes(graph, lambda node: conditions.get(node.input[0]), expand, enter))
    graph.ClearField("node")
    graph.node.extend(nodes)


def _selected_branch(node: onnx.NodeProto, condition: bool | None) -> onnx.GraphProto | None:
    """Returns the branch that runs, or None if the condition is unknown or the branch is invalid."""
    branch = _subgraph(node, "then_branch" if condition else "else_branch")
    if condition is None or branch is None or branch.input or len(branch.output) != len(node.output):
        return None
    return branch if is_topologically_sorted(branch) else None


def _with_unique_names(branch: onnx.GraphProto, taken: set[str]) -> onnx.GraphProto:
    """Renames a branch's tensors that clash with `taken`, as in merged decoders, and adds them to it."""
    local = defined_names(branch)
    clashes = sorted(local & taken)
    taken |= local
    renamed = {name: claim_name(name, taken) for name in clashes}
    if not renamed:
        return branch
    copy = deepcopy(branch)
    rename(copy, renamed)
    return copy


@dataclass(frozen=True)
class Loop:
    """A Loop or a Scan node."""

    node: onnx.NodeProto
    body: onnx.GraphProto
    carried: range  # the positions of the inputs that each trip hands to the next

    @classmethod
    def of(cls, node: onnx.NodeProto) -> "Loop | None":
        """Wraps a node. Returns None for other operators, malformed loops, and opset 8's batched Scan."""
        if node.op_type not in ("Loop", "Scan") or node.domain not in ("", "ai.onnx"):
            return None
        body, input_count = _subgraph(node, "body"), len(node.input)
        if (
            not body
            or len(body.input) != input_count
            or not any(node.output)
            or not is_topologically_sorted(body)
        ):
            return None
        if node.op_type == "Loop":
            is_valid = 0 <= input_count - 2 <= len(node.output) == len(body.output) - 1 and all(
                node.input[2:]
            )
            return cls(node, body, range(2, input_count)) if is_valid else None
        states = input_count - int_attribute(node, "num_scan_inputs")
        is_valid = (
            0 <= states < input_count and states <= len(node.output) == len(body.output) and all(node.input)
        )
        return cls(node, body, range(states)) if is_valid else None

    def trip_count(
        self, tensors: Mapping[str, Tensor], trace_body: BodyTracer, max_trips: int
    ) -> float | None:
        """Returns the trip count, or None if it depends on data. Above `max_trips`, it may be inexact."""
        node, body = self.node, self.body
        if node.op_type == "Scan":
            shape, axis = tensors[node.input[len(self.carried)]].shape, self._scan_option("input_axes", 0)
            return shape[axis] if -len(shape) <= axis < len(shape) else None

        limit = tensors[node.input[0]].number if node.input[0] else math.inf
        if limit is None or math.isnan(limit):
            return None
        true = Tensor.stored("", _scalar("", np.True_, body.input[1]))
        nodes, needed = _condition_nodes(body)
        counter, *names = (value.name for value in body.input)
        state = [tensors[name] if name else true for name in node.input[1:]]
        for trip in range(max_trips + 1):
            if trip >= limit or state[0].number == 0:
                return trip
            if state[0].number is None:
                return None
            index = Tensor.stored(counter, _scalar(counter, np.int64(trip), body.input[0]))
            found = trace_body(nodes, {counter: index, **dict(zip(names, state, strict=True))})
            before, state = state, list(state)
            for place, name in enumerate(names):
                if name in needed or place == 0:
                    state[place] = found[body.output[place].name]
            if counter not in needed and all(map(_is_unchanged, before, state)):
                return limit
        return max_trips + 1

    def initial_states(self) -> dict[int, str]:
        """Returns the name that `unrolled` gives each carried value before the first trip, by input position.

        Values that the body hands on unchanged are left out. Some exporters pass weights that way.
        """
        identities = (node for node in self.body.node if node.op_type == "Identity")
        copies = {node.output[0]: node.input[0] for node in identities if node.input and node.output}
        return {
            place: f"{next(filter(None, self.node.output))}:state{place}"
            for place, result in zip(self.carried, self._results(self.body), strict=False)
            if copies.get(result, result) != self.body.input[place].name
        }

    def unrolled(self, trips: int, opset: int) -> onnx.GraphProto | None:
        """Returns a graph without inputs that computes the node's outputs, and stores each weight once.

        Returns None for a loop of zero trips that stacks its results, since their shape is then unknown.
        """
        node, states = self.node, len(self.carried)
        stacks: list[list[str]] = [[] for _ in node.output[states:]]
        if stacks and not trips:
            return None
        prefix, graph, body = next(filter(None, node.output)), onnx.GraphProto(), deepcopy(self.body)
        _lift_weights(body, graph, prefix)
        local = set().union(*map(defined_names, nested_graphs(body)))

        def store(name: str, value: Any, like: onnx.ValueInfoProto | None = None) -> str:
            graph.initializer.append(_scalar(name, value, like))
            return name

        def slices(trip: int) -> Iterator[str]:
            for place, name in enumerate(node.input[states:]):
                position = trips - 1 - trip if self._scan_option("input_directions", place) else trip
                index = store(f"{prefix}/{trip}:index{place}", np.int64(position))
                picked, axis = f"{prefix}/{trip}:slice{place}", self._scan_option("input_axes", place)
                graph.node.append(helper.make_node("Gather", [name, index], [picked], axis=axis))
                yield picked

        initial = self.initial_states()
        graph.node.extend(helper.make_node("Identity", [node.input[at]], [initial[at]]) for at in initial)
        carried = [initial.get(place, node.input[place]) for place in self.carried]
        for trip in range(trips):
            if node.op_type == "Loop":
                counter = store(f"{prefix}/{trip}:trip", np.int64(trip), body.input[0])
                given = [counter, store(f"{prefix}/{trip}:condition", np.True_, body.input[1]), *carried]
            else:
                given = [*carried, *slices(trip)]
            names, copy = {name: f"{prefix}/{trip}/{name}" for name in local}, deepcopy(body)
            rename(copy, names | {value.name: name for value, name in zip(body.input, given, strict=True)})
            graph.node.extend(copy.node)
            graph.value_info.extend(copy.value_info)
            results = self._results(copy)
            carried = results[:states]
            for stack, name in zip(stacks, results[states:], strict=True):
                stack.append(name)

        graph.output.extend(onnx.ValueInfoProto(name=name) for name in carried)
        for place, stack in enumerate(stacks):
            order = stack[::-1] if self._scan_option("output_directions", place) else stack
            _add_stack(graph, order, self._scan_option("output_axes", place), f"{prefix}:stack{place}", opset)
        return graph

    def _results(self, body: onnx.GraphProto) -> list[str]:
        """Returns the names of a body's outputs, without a Loop's condition."""
        return [value.name for value in body.output[self.node.op_type == "Loop" :]]

    def _scan_option(self, name: str, place: int) -> int:
        numbers = next((entry.ints for entry in self.node.attribute if entry.name == f"scan_{name}"), ())
        return numbers[place] if place < len(numbers) else 0


def _add_stack(graph: onnx.GraphProto, names: Sequence[str], axis: int, result: str, opset: int) -> None:
    parts, axes = [f"{result}/{place}" for place in range(len(names))], f"{result}/axes"
    graph.initializer.append(numpy_helper.from_array(np.array([axis], np.int64), axes))
    for name, part in zip(names, parts, strict=True):
        if opset < 13:
            graph.node.append(helper.make_node("Unsqueeze", [name], [part], axes=[axis]))
        else:
            graph.node.append(helper.make_node("Unsqueeze", [name, axes], [part]))
    graph.node.append(helper.make_node("Concat", parts, [result], axis=axis))
    graph.output.add(name=result)


def _condition_nodes(body: onnx.GraphProto) -> tuple[list[onnx.NodeProto], set[str]]:
    """Returns the nodes that a Loop's condition depends on, in any trip, and the tensors that they need."""
    sources = {name: reads(node) for node in body.node for name in node.output}
    sources |= {value.name: [result.name] for value, result in zip(body.input[1:], body.output, strict=False)}
    needed = reachable([body.output[0].name], sources)
    return [node for node in body.node if not needed.isdisjoint(node.output)], needed


def _is_unchanged(before: Tensor, after: Tensor) -> bool:
    same_values = np.array_equal(before.data, after.data)  # type: ignore[arg-type]  # also where both are None
    return same_values and (before.shape, before.constant) == (after.shape, after.constant)


def _lift_weights(body: onnx.GraphProto, outer: onnx.GraphProto, prefix: str) -> None:
    """Moves the body's constants, at any depth, into `outer`, so that all trips share them."""
    for depth, graph in enumerate(nested_graphs(body)):
        for place, node in reversed(list(enumerate(graph.node))):
            holds_tensor = node.attribute and node.attribute[0].HasField("t")
            if node.op_type == "Constant" and node.output and holds_tensor:
                graph.initializer.append(node.attribute[0].t)
                graph.initializer[-1].name = node.output[0]
                del graph.node[place]
        rename(graph, {name: f"{prefix}:body{depth}/{name}" for name in stored_names(graph)})
        outer.initializer.extend(graph.initializer)
        outer.sparse_initializer.extend(graph.sparse_initializer)
        graph.ClearField("initializer")
        graph.ClearField("sparse_initializer")


def _scalar(name: str, value: Any, like: onnx.ValueInfoProto | None) -> onnx.TensorProto:
    """Makes a loop counter or condition: a scalar, or a one-element vector if `like` is declared as one."""
    is_vector = like is not None and len(like.type.tensor_type.shape.dim) == 1
    return numpy_helper.from_array(np.array([value] if is_vector else value), name)


def _subgraph(node: onnx.NodeProto, name: str) -> onnx.GraphProto | None:
    return next((entry.g for entry in node.attribute if entry.name == name and entry.HasField("g")), None)


def standard_definition(
    node: onnx.NodeProto, tensors: Mapping[str, Tensor], opset: int
) -> onnx.GraphProto | None:
    """Expands a node by the function that the ONNX standard defines it as, or returns None if it has none.

    The result is a graph without inputs that computes the node's outputs.
    """
    if not any(node.output) or not all(tensors[name].known for name in node.input if name):
        return None
    try:
        schema = onnx.defs.get_schema(node.op_type, opset, "" if node.domain == "ai.onnx" else node.domain)
        function = _schema_function(node, schema, tensors, opset)
        if not function.node:
            return None
        call = helper.make_node(function.name, node.input, node.output, domain=_INLINING_DOMAIN)
        defaults = (each.default_value for each in schema.attributes.values() if each.default_value.name)
        call.attribute.extend({each.name: each for each in (*defaults, *node.attribute)}.values())
        function.domain = _INLINING_DOMAIN
        imports = [*function.opset_import, helper.make_opsetid(_INLINING_DOMAIN, 1)]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
        inputs = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(node.input) if name]
        caller = helper.make_graph([call], "call", inputs, outputs)
        model = helper.make_model(caller, functions=[function], opset_imports=imports)
        graph = onnx.inliner.inline_local_functions(model).graph
    except Exception:  # an operator that onnx lacks, or whatever its builders raise for a malformed node
        return None
    graph.ClearField("input")
    prefix, local = next(filter(None, node.output)), set().union(*map(defined_names, nested_graphs(graph)))
    rename(graph, {name: f"{prefix}/{name}" for name in local})
    return graph


def _schema_function(
    node: onnx.NodeProto, schema: Any, tensors: Mapping[str, Tensor], opset: int
) -> onnx.FunctionProto:
    """Returns the operator's function body. `schema` is an OpSchema, whose type stubs omit these methods."""
    if schema.has_context_dependent_function:
        inputs = (tensors[name] if name else None for name in node.input)
        types = [helper.make_tensor_type_proto(t.dtype, t.shape) if t else onnx.TypeProto() for t in inputs]
        version = max(each for each in schema.context_dependent_function_opset_versions if each <= opset)
        content = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        version = max(each for each in schema.function_opset_versions if each <= opset)
        content = schema.get_function_with_opset_version(version)
    return onnx.FunctionProto.FromString(content)
