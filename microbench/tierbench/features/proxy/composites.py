"""Collapses the subgraphs that runtimes run as one operator, so that an exporter's choices do not count."""

from collections.abc import Sequence
from dataclasses import replace

from tierbench.graph import Effect, Graph, Layer
from tierbench.plan.patterns import Dataflow, find_attention, find_functions, fold_padding, merge
from tierbench_kernels.problem import Epilogue


def with_composites(graph: Graph) -> Graph:
    """Returns the graph with each norm, activation, dynamic quantizer and attention core as one layer."""
    layers = _without_dynamic_scales(_with_narrow_quantizers(fold_padding(graph)))
    graph = replace(graph, layers=tuple(layers))
    graph = merge(graph, find_functions(graph))
    return merge(graph, find_attention(graph))


def _with_narrow_quantizers(graph: Graph) -> list[Layer]:
    """Merges QuantizeLinear and Clip, which is how standard ONNX writes a quantizer of under 8 bits."""
    flow, layers = Dataflow(graph), {id(layer): layer for layer in graph.layers}
    for layer in graph.layers:
        clip = flow.sole_reader(layer.outputs[0])
        if layer.operator == "QuantizeLinear" and clip and clip.operator == "Clip":
            layers[id(layer)] = replace(layer, outputs=clip.outputs)
            del layers[id(clip)]
    return list(layers.values())


def _without_dynamic_scales(layers: Sequence[Layer]) -> list[Layer]:
    """Treats the scales of dynamic quantization as constants, and drops the layers that compute them."""
    scales: set[str] = set()
    kept = []
    for layer in layers:
        remaining = tuple(value for value in layer.inputs if value.name not in scales)
        if layer.operator == "DynamicQuantizeLinear":
            scales.update(value.name for value in layer.outputs[1:])
            kept.append(replace(layer, outputs=layer.outputs[:1]))
        elif remaining == layer.inputs:
            kept.append(layer)
        elif remaining:
            effect = Effect(Epilogue(scale=True)) if layer.operator == "Mul" else layer.effect
            kept.append(replace(layer, inputs=remaining, effect=effect))
        else:
            scales.update(value.name for value in layer.outputs)
    return kept
