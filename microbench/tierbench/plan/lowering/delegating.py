"""Leaves the nodes that no kernel runs to ONNX Runtime.

Such nodes wait until a kernel needs one of their results, and then all that are waiting become one step.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tierbench.graph import UNIT_QPARAMS, Graph, Layer, Uncounted, Value
from tierbench.plan.launches import Builder, Crossing, Delegated, Layout, Stored, conversion, dequantizing
from tierbench.plan.lowering.common import require_storage, stored_element
from tierbench_kernels.precision import FLOATS, HALF_FLOATS, QUANTIZED
from tierbench_kernels.problem import Epilogue


class Waiting(NamedTuple):
    layer: Layer
    reason: str | None  # None for a layer that was fused into another, or that only views a tensor


def is_plain_view(layer: Layer) -> bool:
    return layer.kind == "view" and len(layer.inputs) == len(layer.outputs) == 1


class Delegator:
    def __init__(self, graph: Graph, builder: Builder) -> None:
        self._builder = builder
        self.waiting: list[Waiting] = []
        self._promised: set[str] = set()  # the tensors that the waiting layers write
        # A retyped graph's uncounted nodes keep their types, so the Values of the layers take precedence.
        values = [value for node in graph.uncounted for value in node.outputs]
        values += [value for layer in graph.layers for value in (*layer.inputs, *layer.outputs)]
        self._values = {value.name: value for value in (*values, *graph.inputs, *graph.outputs)}
        self._reads = Counter(value.name for layer in graph.layers for value in layer.inputs)
        self._reads.update(name for node in graph.uncounted for name in self._activations(node))
        self._reads.update(value.name for value in graph.outputs)

        # Where a view's result is not the model's tensor, or cannot be dequantized, a step reads its source.
        self._sources: dict[str, Value] = {}
        for layer in graph.layers:
            if layer.operator == "DynamicQuantizeLinear" and layer.kind != "view" and layer.inputs:
                # Its scale and zero point cannot pass between steps, so each step computes them again.
                self._sources[layer.outputs[0].name] = layer.inputs[0]
        padded = set[str]()
        for view in filter(is_plain_view, graph.layers):
            source, result = view.inputs[0], view.outputs[0]
            if view.operator == "Pad" or source.name in padded:
                padded.add(result.name)
            if result.name in padded or (result.element in QUANTIZED and result.qparams is None):
                self._sources[result.name] = self._sources.get(source.name, source)

        # Retyping makes views of the model's quantizers, so any other writes a tensor that the model lacks.
        self._model_names = {
            layer.outputs[0].name: layer.inputs[0].name
            for layer in graph.layers
            if graph.retyped and layer.operator == "QuantizeLinear" and layer.kind != "view" and layer.inputs
        }

    def as_layer(self, node: Uncounted) -> Layer:
        inputs = tuple(self._values[name] for name in self._activations(node))
        outputs = tuple(self._values[value.name] for value in node.outputs)
        return Layer(node.name, node.operator, "elementwise", "fp32", inputs, outputs, work=())

    def add(self, layers: Sequence[Layer], reason: str | None) -> None:
        self.waiting += [Waiting(layer, None if index else reason) for index, layer in enumerate(layers)]
        self._promised.update(value.name for layer in layers for value in layer.outputs)

    def is_needed_by(self, layers: Sequence[Layer]) -> bool:
        return any(value.name in self._promised for layer in layers for value in layer.inputs)

    def clear(self) -> None:
        self.waiting, self._promised = [], set()

    def emit(self, unsized: Sequence[str] = ()) -> None:
        """Adds the waiting layers' step, and the conversions around it. `unsized` are model outputs."""
        builder, layers = self._builder, [each.layer for each in self.waiting]
        reasons = {each.layer.name: each.reason for each in self.waiting if each.reason}
        lead = max(layers, key=lambda layer: (layer.name in reasons, layer.macs))
        builder.step = None
        read_inside = Counter(value.name for layer in layers for value in layer.inputs)
        wanted = {name for name in self._promised if self._reads[name] > read_inside[name]} - set(unsized)
        views = []
        for layer in reversed(layers):
            if is_plain_view(layer) and layer.outputs[0].name in wanted:
                wanted.remove(layer.outputs[0].name)
                wanted.add(layer.inputs[0].name)
                views.append(layer)
        read = (value for layer in layers for value in layer.inputs if value.name not in self._promised)
        sources = {each.name: each for each in (self._sources.get(value.name, value) for value in read)}
        inputs = tuple({each.value.name: each for each in map(self._input, sources.values())}.values())
        written = [value for layer in layers for value in layer.outputs if value.name in wanted]
        outputs = tuple(map(self._output, written))
        if outputs or unsized:
            position = len(builder.launches)
            step = Delegated(lead, tuple(layers), reasons, position, inputs, outputs, tuple(unsized))
            builder.delegated.append(step)
        for value, output in zip(written, outputs, strict=True):
            self._store(value, output.stored)
        for view in reversed(views):
            builder.stored[view.outputs[0].name] = builder.stored[view.inputs[0].name]

    def _activations(self, node: Uncounted) -> list[str]:
        return [name for name in dict.fromkeys(node.inputs) if name in self._values]

    def _element(self, value: Value) -> str:
        """Returns the type in which a value passes to or from ONNX Runtime."""
        if value.element in ("index", "int32"):
            return "int32"
        require_storage(self._builder, value)
        if not value.integer:
            return "fp16" if (value.element, value.dtype) == ("fp16", "float16") else "fp32"
        if value.dtype not in ("int8", "uint8"):
            raise NotImplementedError(f"{value.name!r} is a {value.dtype} tensor, which no step can pass on")
        return stored_element(value)

    def _in_model(self, value: Value) -> Value:
        return replace(value, name=self._model_names.get(value.name, value.name))

    def _input(self, value: Value) -> Crossing:
        element = self._element(value)
        stored = self._builder.read(value, Layout(), element if element in FLOATS else None)
        return Crossing(self._in_model(value), stored)

    def _output(self, value: Value) -> Crossing:
        return Crossing(self._in_model(value), Stored(f"{value.name}#delegated", self._element(value)))

    def _store(self, value: Value, stored: Stored) -> None:
        """Gives an output the type that its readers expect, which may be narrower than the model's floats."""
        builder = self._builder
        builder.stored[value.name] = stored
        if stored.element not in FLOATS:
            return
        if value.element in HALF_FLOATS:
            builder.stored[value.name] = builder.read(value, floats=value.element)
        elif value.element in QUANTIZED and (qparams := value.qparams):
            quantizer = Epilogue(scale=qparams == UNIT_QPARAMS, output=stored_element(value))  # type: ignore[arg-type]
            problem = conversion((value.size,), "fp32", dequantizing(quantizer, qparams))
            name = f"{value.name}:quantize"
            builder.stored[value.name] = builder.launch(
                name, "conversion", problem, [stored], Layout(), qparams
            )
