"""Rewrites a graph in few operators, each with all that a kernel needs to know."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tierbench.graph import Graph, Layer, operators
from tierbench.graph.retyping import retype
from tierbench.plan.patterns.attention import describe_attention
from tierbench.plan.patterns.dataflow import Dataflow, Pattern, substitute, with_operands
from tierbench.plan.patterns.functions import find_functions
from tierbench.plan.patterns.norms import NORMS, affine_tail
from tierbench.plan.patterns.rotary import find_rotary


def canonical(graph: Graph, merges: Callable[[Pattern], bool] = lambda _: True) -> Graph:
    """Returns a graph that computes the same outputs, with each pattern as one layer.

    Fused and integer operators are first decomposed, so that each function has one form. What cannot be
    described exactly is left as it is. Each layer's `originals` name the layers of `graph` that it stands
    for, and its constants come from the result's `open_weights`. `merges` chooses which norms and
    activations become one layer.

    Give it the graph as it was loaded or retyped: decomposing reads the model again, and loses other edits.
    """
    if graph.decompose:
        plain = graph.decompose(graph)
        graph = replace(retype(plain, graph.retyped) if graph.retyped else plain, notes=graph.notes)
    graph = substitute(graph, _functions(graph, merges))
    for find in (_whole_norms, find_rotary, describe_attention, _global_pools):
        graph = substitute(graph, find(graph))
    return graph


def _functions(graph: Graph, merges: Callable[[Pattern], bool]) -> Iterator[tuple[Layer, Layer]]:
    for pattern in filter(merges, find_functions(graph)):
        merged = pattern.merged
        yield pattern.parts[-1], with_operands(merged, merged.operands, merged.inputs)


def _whole_norms(graph: Graph) -> Iterator[tuple[Layer, Layer]]:
    """Gives each norm three operands and an axis from 0, and the gain and the shift that follow it."""
    flow = Dataflow(graph)
    for layer in graph.layers:
        if layer.operator not in NORMS or len(layer.outputs) > 1:
            continue
        x, gain, shift = (*layer.operands, None)[:3]
        norm = layer.attributes_of(operators.Normalization)
        norm, last = replace(norm, axis=norm.axis % len(layer.outputs[0].shape)), layer
        if shift is None:
            tail, gain, shift = affine_tail(layer.outputs[0], norm.axis, flow, gain)
            last = tail[-1] if tail else layer
        whole = replace(layer, outputs=last.outputs, attributes=norm)
        yield last, with_operands(whole, (x, gain, shift), layer.inputs)


def _global_pools(graph: Graph) -> Iterator[tuple[Layer, Layer]]:
    for layer in graph.layers:
        if layer.operator == "ReduceMean" and layer.work:  # only a mean over the pixels has a PoolProblem
            window = operators.Window(strides=(1, 1), dilations=(1, 1), pads=(0, 0, 0, 0))
            yield (
                layer,
                replace(layer, operator="GlobalAveragePool", operands=layer.inputs, attributes=window),
            )
