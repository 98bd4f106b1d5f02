"""Reads a model again with its fused and integer operators replaced by their definitions.

The new nodes are traced like any others, so a QOperator model gives just the layers of its QDQ form, and the
constants that they derive are computed when they are asked for.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import onnx

from tierbench.graph import Graph, Weights
from tierbench.models.onnx import Outline
from tierbench.models.onnx.definitions import DEFINITIONS, INTEGER_PRODUCTS, dynamic_product, is_compound
from tierbench.models.onnx.inference import trace
from tierbench.models.onnx.nodes import reads
from tierbench.models.onnx.tensors import Node
from tierbench.models.onnx.weights import OnnxWeights, runnable_model
from tierbench.models.onnx.writing import Writer


def decompose(graph: Graph) -> Graph:
    """Returns the graph in plain operators. Like `graph`, it can be pickled, and holds no outline.

    A node that is left to ONNX Runtime stays as it is.
    """
    if graph.open_weights is None:
        return graph
    refused = graph.subgraphs.refused if graph.subgraphs else ()
    kept = frozenset(name for name, _ in refused)
    outline, originals = _plain_outline(graph.open_weights, kept)
    plain = outline.graph()
    layers = tuple(replace(layer, made_from=originals.get(layer.name, ())) for layer in plain.layers)
    open_weights = partial(_plain_weights, graph.open_weights, kept)
    subgraphs = graph.subgraphs and plain.subgraphs and replace(plain.subgraphs, refused=refused)
    return replace(plain, layers=layers, open_weights=open_weights, decompose=None, subgraphs=subgraphs)


def _plain_weights(open_weights: Callable[[int], Weights], kept: frozenset[str], seed: int) -> Weights:
    return OnnxWeights(_plain_outline(open_weights, kept)[0], seed)


def _plain_outline(
    open_weights: Callable[[int], Weights], kept: frozenset[str]
) -> tuple[Outline, dict[str, tuple[str, ...]]]:
    """Returns the decomposed model that some weights belong to, and the originals of each new node."""
    weights = open_weights(0)
    assert isinstance(weights, OnnxWeights)
    outline = weights.outline
    model = runnable_model(outline).proto
    graph, outputs = model.graph, set(outline.trace.outputs)
    readers = defaultdict(list)
    for proto in graph.node:
        for name in reads(proto):
            readers[name].append(proto)
    sole_readers = {
        name: found[0] for name, found in readers.items() if len(found) == 1 and name not in outputs
    }
    compound = {
        node.name: node for node in outline.trace.nodes if isinstance(node, Node) and is_compound(node)
    }
    write, replaced = Writer(graph, outline.trace.tensors, outputs | readers.keys()), set[str]()
    for proto in graph.node:
        if proto.name not in kept and (node := compound.get(proto.name)):
            write.replacing = (node.name,)
            with suppress(NotImplementedError):
                if node.operator in INTEGER_PRODUCTS:
                    replaced.update(_write_dynamic_product(write, node, sole_readers))
                else:
                    DEFINITIONS[node.operator](write, node)
                replaced.add(node.name)
        if proto.name not in replaced:
            write.nodes.append(proto)
    nodes = onnx.GraphProto(node=_without_unused_quantizers(write.nodes, outputs)).node
    graph.ClearField("node")
    graph.node.extend(nodes)
    source = replace(outline.source, model=model)
    return Outline(source, outline.binding, trace(source, outline.binding)), write.originals


def _write_dynamic_product(
    write: Writer, node: Node, sole_readers: Mapping[str, onnx.NodeProto]
) -> list[str]:
    """Writes one product for DynamicQuantizeLinear, an integer product, Cast and Mul by both scales.

    Returns the names of the Cast and the Mul.
    """
    cast = sole_readers.get(node.outputs[0].name)
    scaled = sole_readers.get(cast.output[0]) if cast and cast.op_type == "Cast" else None
    if not (cast and scaled and scaled.op_type == "Mul" and node[1].constant):
        raise NotImplementedError
    both = write.producers.get(next(name for name in scaled.input if name != cast.output[0]))
    result = write.tensors[scaled.output[0]]
    if not (both and both.op_type == "Mul") or result.shape != node.outputs[0].shape:
        raise NotImplementedError
    for own, other in (both.input, both.input[::-1]):
        scale = write.tensors[other]
        # A vector of scales runs along the last axis, which is not a convolution's channels.
        fits = scale.size == 1 or (node.op == "MatMul" and scale.shape == node[1].shape[-1:])
        is_stored = other not in write.producers
        if (
            fits
            and scale.constant
            and is_stored
            and (source := write.float_source(node[0], own, node.input(2)))
        ):
            write.replacing += (cast.name, scaled.name)
            dynamic_product(write, node, source.input[0], scale, node.input(3), result)
            return [cast.name, scaled.name]
    raise NotImplementedError


def _without_unused_quantizers(nodes: list[onnx.NodeProto], outputs: set[str]) -> list[onnx.NodeProto]:
    """Drops each DynamicQuantizeLinear that its products have absorbed, and the Muls of its scale."""
    scales = {node.output[1] for node in nodes if node.op_type == "DynamicQuantizeLinear"}
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        may_go = node.op_type == "DynamicQuantizeLinear" or (
            node.op_type == "Mul" and not scales.isdisjoint(node.input)
        )
        if not (may_go and needed.isdisjoint(node.output)):
            needed.update(reads(node))
            kept.append(node)
    return kept[::-1]
