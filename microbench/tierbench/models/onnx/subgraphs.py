"""Cuts the nodes between some tensors out of a model, as a model of their own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import onnx
from onnx import helper, numpy_helper

from tierbench.graph import Uncounted, without_subnormals
from tierbench.graph.subgraphs import Subgraphs
from tierbench.models.onnx.editing import LazyModel
from tierbench.models.onnx.inference import Trace
from tierbench.models.onnx.inputs import Binding
from tierbench.models.onnx.nodes import dependents, reads
from tierbench.models.onnx.source import Source


class _Opened(Protocol):
    """The part of `OnnxWeights` that is needed here; its module imports this one."""

    outline: tuple[Source, Binding, Trace]
    model: LazyModel


def subgraphs_of(source: Source, binding: Binding, traced: Trace) -> Subgraphs:
    unsized, sized = _unsized_tensors(source, binding, traced), traced.values(traced.outputs)
    computed = unsized.union(value.name for value in sized)
    return Subgraphs(_extract, tuple(name for name in traced.outputs if name in computed), unsized)


def _unsized_tensors(source: Source, binding: Binding, traced: Trace) -> frozenset[str]:
    """Returns the tensors whose shapes are unknown or come from a run, and all that depend on them."""
    found = {name for name, tensor in traced.tensors.items() if not tensor.known} | set(binding.run_shapes)
    count = 0
    # Only the model has the Shape nodes that the trace folded, and only the trace has the unrolled loops.
    while len(found) > count:
        count, found = len(found), dependents(source.model.graph, found)
        for node in traced.nodes:
            read = node.inputs if isinstance(node, Uncounted) else [each.name for each in node.inputs if each]
            written = [each.name for each in node.outputs if each.name]
            if not found.isdisjoint([*read, *written]):
                found.update(written)
    return frozenset(found)


@contextmanager
def _extract(weights: _Opened, inputs: Sequence[str], outputs: Sequence[str]) -> Iterator[bytes | str]:
    """Yields the model that computes `outputs` from `inputs`, with the constants that it needs."""
    (source, binding, traced), whole = weights.outline, weights.model
    tensors, unsized = traced.tensors, _unsized_tensors(source, binding, traced)
    part = onnx.GraphProto(name="part")
    needed, given, nodes = set(outputs), set(inputs), []
    for node in reversed(whole.proto.graph.node):
        wanted = [name for name in node.output if name in needed and name not in given]
        if not wanted:
            continue
        # The trace has evaluated the arithmetic on shapes, whose tensors may lie outside this part.
        folded = [tensors[name] for name in wanted if name in tensors and name not in unsized]
        values = {each.name: each.data for each in folded if each.constant and each.data is not None}
        if len(values) == len(wanted):
            part.initializer.extend(numpy_helper.from_array(data, name) for name, data in values.items())
            continue
        if node.op_type == "CastLike" and tensors[node.input[1]].known:
            node = helper.make_node("Cast", node.input[:1], node.output, to=tensors[node.input[1]].dtype)
        nodes.append(node)
        needed.update(reads(node))
    if missing := [value.name for value in whole.proto.graph.input if value.name in needed - given]:
        raise NotImplementedError(f"its nodes also read the input {missing[0]!r}")

    part.node.extend(reversed(nodes))
    part.initializer.extend(each for each in whole.proto.graph.initializer if each.name in needed)
    sparse = whole.proto.graph.sparse_initializer
    part.sparse_initializer.extend(each for each in sparse if each.values.name in needed)
    part.input.extend(helper.make_tensor_value_info(n, tensors[n].dtype, tensors[n].shape) for n in inputs)
    part.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    model = onnx.ModelProto(
        ir_version=whole.proto.ir_version,
        opset_import=whole.proto.opset_import,
        functions=whole.proto.functions,
        graph=part,
    )
    with LazyModel(
        model, lambda each: without_subnormals(whole.read(each)), whole.label
    ).serialized() as content:
        yield content
