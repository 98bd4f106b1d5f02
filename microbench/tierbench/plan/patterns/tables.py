"""Finds chains of layers that map one int8 tensor to another and treat all values alike.

Such a chain has only 256 possible inputs, so it is evaluated here, in float32 as the model says.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from heapq import heappop, heappush

import numpy as np

from tierbench.graph import Effect, Graph, Layer, QParams, Value, Work, operators
from tierbench.plan.patterns.activations import activation_of
from tierbench.plan.patterns.dataflow import Dataflow, operands_of
from tierbench_kernels.activations import activated
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConversionProblem, Epilogue

_UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": np.abs,
    "Erf": np.vectorize(math.erf),
    "Exp": np.exp,
    "Log": np.log,
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
}
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Pow": np.power,
    "Sub": np.subtract,
}
_PIECEWISE = ("hard-swish", "hard-sigmoid", "leaky-relu")  # their float32 arithmetic is defined exactly


def find_tables(graph: Graph) -> Iterator[tuple[Layer, Layer]]:
    """Yields the last layer of each longest chain, and a Lookup layer that stands for the chain."""
    flow, absorbed = Dataflow(graph), set[str]()
    for source in (*graph.inputs, *(value for layer in graph.layers for value in layer.outputs)):
        if not _holds_codes(source) or source.name in absorbed:
            continue
        layers, known = _evaluate_from(source, graph, flow)
        for last in reversed(layers):
            if _holds_codes(last.outputs[0]) and (parts := _closed_chain(last, layers, source, flow)):
                absorbed.update(part.outputs[0].name for part in parts if part is not last)
                yield last, _lookup(last, source, known[last.outputs[0].name])
                break


def _holds_codes(value: Value) -> bool:
    return value.integer and (value.element, value.bits) == ("int8", 8) and value.qparams is not None


def _evaluate_from(source: Value, graph: Graph, flow: Dataflow) -> tuple[list[Layer], dict[str, Array]]:
    """Returns the layers that are functions of `source` alone, in order, and their result for each code."""
    known: dict[str, Array] = {source.name: np.arange(-128, 128, dtype=np.float32)}
    layers: list[Layer] = []
    waiting = sorted(flow.positions[id(reader)] for reader in flow.readers[source.name] if reader)
    while waiting:
        layer = graph.layers[heappop(waiting)]
        name = layer.outputs[0].name
        if name in known or len(layer.outputs) > 1 or any(each.name not in known for each in layer.inputs):
            continue
        with np.errstate(all="ignore"):
            result = _evaluate(layer, known)
        if result is not None:
            known[name] = result.astype(np.float32)
            layers.append(layer)
            for reader in filter(None, flow.readers[name]):
                heappush(waiting, flow.positions[id(reader)])
    return layers, known


def _evaluate(layer: Layer, known: Mapping[str, Array]) -> Array | None:
    source, result = layer.inputs[0], layer.outputs[0]
    x = known[source.name]
    if layer.operator in ("QuantizeLinear", "DequantizeLinear"):
        qparams = result.qparams if layer.operator == "DequantizeLinear" else _rounding(layer)
        if qparams is None or len(layer.inputs) > 1 or "float32" not in (source.dtype, result.dtype):
            return None
        scale, zero = np.float32(qparams.scale), qparams.zero_point
        if layer.operator == "DequantizeLinear":
            return np.asarray((x - zero) * scale)
        codes: Array = np.clip(np.rint(np.nan_to_num(x / scale)) + zero, -128, 127)
        return codes if _holds_codes(result) else None
    if layer.kind == "view":
        return x if len(layer.inputs) == 1 else None
    if result.dtype != "float32" or any(value.shape != result.shape for value in layer.inputs):
        return None
    if (activation := activation_of(layer)) and activation.name != "prelu":
        return activated(activation, x if activation.name in _PIECEWISE else x.astype(np.float64))
    if layer.operator in ("Relu", "Clip") and layer.effect:
        low, high = layer.effect.epilogue.low, layer.effect.epilogue.high
        return np.asarray(np.clip(x, -math.inf if low is None else low, high))
    if layer.operator in _UNARY:
        return _UNARY[layer.operator](x)
    operands = [known.get(value.name, value.number) for value in operands_of(layer)]
    if layer.operator in _BINARY and len(operands) == 2 and all(each is not None for each in operands):
        return _BINARY[layer.operator](*(np.asarray(each, np.float32) for each in operands))
    return None


def _rounding(quantizer: Layer) -> QParams | None:
    """Returns a QuantizeLinear's scale and zero point. One that is a view keeps those of its input."""
    if quantizer.kind == "view":
        return quantizer.inputs[0].qparams
    return quantizer.effect.qparams if quantizer.effect else None


def _closed_chain(last: Layer, layers: list[Layer], source: Value, flow: Dataflow) -> list[Layer]:
    """Returns the layers from `source` to `last`, or none if they only view it or others need their work."""
    views = {source.name}
    for layer in layers:
        if layer.kind == "view" and layer.inputs[0].name in views:
            views.add(layer.outputs[0].name)
    needed, parts = {last.outputs[0].name}, []
    for layer in reversed(layers):
        if layer.outputs[0].name in needed:
            needed.update(value.name for value in layer.inputs)
            parts.append(layer)
    computing = [part for part in parts if part.outputs[0].name not in views]
    return parts if computing and flow.is_closed(computing, last) else []


def _lookup(last: Layer, source: Value, codes: Array) -> Layer:
    problem = ConversionProblem(precision="int8", shape=source.shape, source="int8", target="int8")
    epilogue = Epilogue(scale=True, bias=True, output="int8", table=True)
    return replace(
        last,
        operator="Lookup",
        kind="elementwise",
        precision="int8",
        inputs=(source,),
        operands=(source,),
        constants=(),
        work=(Work(problem),),
        effect=Effect(epilogue, qparams=last.outputs[0].qparams),
        attributes=operators.Lookup(codes.astype(np.int8).tobytes()),
    )
