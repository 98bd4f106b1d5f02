"""Collapses the subgraphs that runtimes run as one operator, so that an exporter's choices do not count."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from tierbench.graph import Effect, Graph, Layer, Value, operators
from tierbench.plan.padding import fold_padding
from tierbench.roofline.costs.idioms import collapse, find_idioms
from tierbench_kernels.problem import Epilogue

_SCALES = ("Mul", "Div")
_MASKS = ("Add", "Sub", "Where")


def with_composites(graph: Graph) -> Graph:
    """Returns the graph with each norm, activation, dynamic quantizer and attention core as one layer."""
    layers = _without_dynamic_scales(_with_narrow_quantizers(fold_padding(graph)))
    spellings = {idiom.spelling for idiom in find_idioms(layers)}
    layers = [layer for layer, _ in collapse(layers, spellings)]
    edges = _Edges(layers, graph)
    replaced: dict[int, Layer | None] = {}
    for softmax in (layer for layer in layers if layer.operator == "Softmax"):
        merged, parts = _attention(softmax, edges)
        if parts and replaced.keys().isdisjoint(map(id, parts)):
            replaced |= dict.fromkeys(map(id, parts)) | {id(parts[-1]): merged}
    return replace(graph, layers=tuple(filter(None, (replaced.get(id(layer), layer) for layer in layers))))


def _with_narrow_quantizers(graph: Graph) -> list[Layer]:
    """Merges QuantizeLinear and Clip, which is how standard ONNX writes a quantizer of under 8 bits."""
    edges, layers = _Edges(graph.layers, graph), {id(layer): layer for layer in graph.layers}
    for layer in graph.layers:
        clip = edges.reader(layer.outputs[0])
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


class _Edges:
    def __init__(self, layers: Sequence[Layer], graph: Graph) -> None:
        self._producers = {value.name: layer for layer in layers for value in layer.outputs}
        self._readers: dict[str, list[Layer | None]] = defaultdict(list)
        for layer in layers:
            for value in layer.inputs:
                self._readers[value.name].append(layer)
        outside = [name for node in graph.uncounted for name in node.inputs]
        for name in (*outside, *(value.name for value in graph.outputs)):
            self._readers[name].append(None)

    def reader(self, value: Value) -> Layer | None:
        """The layer that reads a value, or None unless exactly one does."""
        readers = self._readers[value.name]
        return readers[0] if len(readers) == 1 else None

    def producer(self, value: Value) -> Layer | None:
        """The layer that writes a value, or None unless the value has exactly one reader."""
        return self._producers.get(value.name) if self.reader(value) else None

    def back(self, value: Value, passes: Callable[[Layer], bool]) -> tuple[list[Layer], Value]:
        """The layers that lead up to a value, last first, and what the earliest of them reads."""
        passed = []
        while (layer := self.producer(value)) and layer.inputs and passes(layer):
            passed.append(layer)
            # A mask may be as large as the scores, but other layers read it too.
            value = max(layer.inputs, key=lambda each: (each.size, self.producer(each) is not None))
        return passed, value

    def forward(self, value: Value, passes: Callable[[Layer], bool]) -> tuple[list[Layer], Value]:
        """The layers that follow a value while `passes` holds, and what the last of them writes."""
        passed = []
        while (layer := self.reader(value)) and passes(layer):
            passed.append(layer)
            value = layer.outputs[0]
        return passed, value


def _attention(softmax: Layer, edges: _Edges) -> tuple[Layer | None, list[Layer]]:
    """Returns the attention layer around a softmax and the layers that it replaces, or (None, [])."""
    if len(softmax.inputs) != 1:
        return None, []
    before, raw = edges.back(softmax.inputs[0], lambda x: _keeps_values(x) or x.operator in _SCALES + _MASKS)
    after, probabilities = edges.forward(softmax.outputs[0], _keeps_values)
    scores, context = edges.producer(raw), edges.reader(probabilities)
    if not (scores and context and _is_activation_gemm(scores) and _is_activation_gemm(context)):
        return None, []
    first, second = (layer.work[0].problem.to_dict() for layer in (scores, context))
    if (first["batch"], first["m"], first["n"]) != (second["batch"], second["m"], second["k"]):
        return None, []
    operands = (*scores.inputs, *(value for value in context.inputs if value != probabilities))
    splits = [edges.back(value, lambda x: _is_layout(x) or _is_scaling(x)) for value in operands]
    merging, output = edges.forward(context.outputs[0], _is_layout)
    early = [*(layer for passed, _ in splits for layer in passed), *before]
    found = {layer.operator for layer in early}
    merged = replace(
        context,
        operator="Attention",
        kind="attention",
        precision=scores.precision,
        inputs=tuple(value for _, value in splits),
        outputs=(output,),
        work=scores.work + context.work,
        effect=None,
        attributes=operators.Attention(
            scaled=not found.isdisjoint(_SCALES), masked=not found.isdisjoint(_MASKS)
        ),
    )
    return merged, [*early, scores, softmax, *after, context, *merging]


def _is_activation_gemm(layer: Layer) -> bool:
    return layer.kind == "gemm" and len(layer.work) == 1 and len(layer.inputs) == 2 and not layer.matrices


def _keeps_values(layer: Layer) -> bool:
    return layer.kind in ("view", "conversion") and len(layer.inputs) == 1


def _is_layout(layer: Layer) -> bool:
    return (layer.kind == "view" or layer.operator == "Transpose") and len(layer.inputs) == 1


def _is_scaling(layer: Layer) -> bool:
    return layer.operator in _SCALES and len(layer.inputs) == 1
