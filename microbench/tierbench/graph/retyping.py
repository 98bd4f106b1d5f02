"""Changes the precision of a graph's layers. No values are converted, so the result is for timing only.

A float graph that is retyped to other floats must still compute the same function, since it is checked
against its original.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tierbench.errors import InputError, Message
from tierbench.graph import PRODUCT_KINDS, UNIT_QPARAMS, Effect, Graph, Layer, Value, Work, operators
from tierbench.graph.precisions import head_precision
from tierbench_kernels.precision import (
    ELEMENTS,
    FLOATS,
    FORMATS,
    LAYER_PRECISIONS,
    QUANTIZED,
    SMALL_FLOATS,
    Element,
    Precision,
    precision_for,
    precision_named,
)
from tierbench_kernels.problem import ConversionProblem, ConvProblem, Epilogue, GemmProblem


def retype(graph: Graph, precision: str) -> Graph:
    """Returns the graph with its weights and activations in the types of `precision`.

    Indices and masks keep their types, and an integer network's outputs are fp32. Conversions are no longer
    needed, and become views. In a `weights_only` graph, an integer precision applies only to the products
    that have weights.
    """
    if precision not in LAYER_PRECISIONS:
        known = ", ".join(LAYER_PRECISIONS)
        raise InputError(f"--precision: unknown precision {precision!r}; choose from {known}")
    target = FORMATS[precision]
    if graph.weights_only and target.activations.name in QUANTIZED:
        note = f"its weight products are retyped to {precision}, for timing only; the rest stays fp32"
        if head_precision(precision) != precision:
            note += f", and its embeddings and output head are {head_precision(precision)}"
        layers = tuple(_with_quantized_weights(graph, precision))
        return replace(graph, layers=layers, notes=(*graph.notes, note), retyped=precision)
    retyper, notes = _Retyper(graph, target), graph.notes
    if not _is_in_floats(graph, precision):
        notes += (Message(f"retyped to {precision}, for timing only", "retyped"),)
    return replace(
        graph,
        inputs=retyper.values(graph.inputs),
        outputs=retyper.values(graph.outputs),
        layers=tuple(map(retyper.layer, graph.layers)),
        notes=notes,
        retyped=precision,
    )


def _is_in_floats(graph: Graph, precision: str) -> bool:
    """Whether the graph computes and stores its products in this float type already."""
    types = {layer.precision for layer in graph.layers if layer.macs}
    types |= {value.element for layer in graph.layers for value in layer.matrices}
    return precision in FLOATS and {graph.precision, *types} == {precision}


def widen_weights(graph: Graph, elements: Mapping[str, str]) -> Graph:
    """Returns the graph with wider weight types. `elements` maps a layer's name to its new element type."""

    def widened(layer: Layer) -> Layer:
        element = ELEMENTS[elements[layer.name]]
        precision = precision_for(layer.inputs[0].element, element.name)
        matrices = tuple(_with_element(value, element) for value in layer.matrices)
        return replace(_layer_in_precision(layer, precision), matrices=matrices)

    layers = tuple(widened(layer) if layer.name in elements else layer for layer in graph.layers)
    return replace(graph, layers=layers)


def with_float_norms(graph: Graph) -> Graph:
    """Returns a canonical graph that was retyped to integers, with its layer norms back in fp32.

    So is all that they reach without crossing a product, such as residual sums, and so are attention's masks.
    Deployed transformers are quantized like this. A product reads a quantized copy of such a tensor.
    """
    if not graph.retyped or graph.weights_only or FORMATS[graph.retyped].activations.name not in QUANTIZED:
        return graph
    if not (floats := _around_norms(graph)):
        return graph

    def widened(value: Value) -> Value:
        return _with_element(value, ELEMENTS["fp32"]) if value.name in floats else value

    layers, quantized = list[Layer](), set[str]()
    for layer in graph.layers:
        inputs = {value.name: widened(value) for value in layer.inputs}
        if layer.kind in PRODUCT_KINDS:
            for value in layer.inputs:
                if value.name in floats and value.name not in _masks(layer):
                    codes = inputs[value.name] = replace(value, name=f"{value.name}/quantize")
                    if value.name not in quantized:
                        quantized.add(value.name)
                        layers.append(_quantizer(widened(value), codes))
        elif not floats.isdisjoint(inputs):
            layer = _layer_in_precision(layer, "fp32")
        operands = tuple(value and inputs.get(value.name, value) for value in layer.operands)
        outputs = tuple(map(widened, layer.outputs))
        layers.append(replace(layer, inputs=tuple(inputs.values()), operands=operands, outputs=outputs))
    given, results = (tuple(map(widened, values)) for values in (graph.inputs, graph.outputs))
    return replace(graph, inputs=given, outputs=results, layers=tuple(layers))


def _around_norms(graph: Graph) -> set[str]:
    """Returns the tensors that layers other than products connect to a layer norm or to a mask."""
    neighbours: dict[str, list[str]] = defaultdict(list)
    waiting: list[str] = []
    for layer in graph.layers:
        names = [value.name for value in (*layer.inputs, *layer.outputs) if value.element != "index"]
        if layer.kind in PRODUCT_KINDS:
            waiting += _masks(layer)
            continue
        for name in names:
            neighbours[name] += names
        if layer.operator in ("LayerNormalization", "RMSNormalization"):
            waiting += names
    reached: set[str] = set()
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += neighbours[name]
    return reached


def _masks(layer: Layer) -> list[str]:
    operands = layer.operands[3:] if isinstance(layer.attributes, operators.DotProductAttention) else ()
    return [value.name for value in operands if value and value.element != "index"]


def widen_small_floats(graph: Graph) -> Graph:
    """Returns the graph with its fp8 and fp4 layers computed in fp32, as a CPU runs them."""
    if not any(layer.precision in SMALL_FLOATS for layer in graph.layers):
        return graph
    layers = (
        _layer_in_precision(each, "fp32") if each.precision in SMALL_FLOATS else each for each in graph.layers
    )
    return replace(graph, layers=tuple(layers))


def _layer_in_precision(layer: Layer, precision: str) -> Layer:
    work = tuple(_work_in_precision(each, precision) for each in layer.work)
    return replace(layer, precision=precision, work=work)


def _work_in_precision(work: Work, precision: str) -> Work:
    problem = work.problem
    if isinstance(problem, ConvProblem) and FORMATS[precision].activations.name != "int8":
        problem = replace(problem, pad_value=0)  # only int8 has a zero point to pad with
    return Work(replace(problem, precision=precision), work.calls)


def _with_quantized_weights(graph: Graph, precision: str) -> Iterator[Layer]:
    """Yields the layers, with only the embeddings and the products that have weights quantized.

    Each such product reads a quantized copy of its input, and scales its accumulators back to floats.
    """
    head = precision_named(head_precision(precision))
    quantized_names: set[str] = set()
    for layer in graph.layers:
        if layer.matrices:
            target = head if layer.outputs[0] in graph.outputs else precision_named(precision)
            source = layer.inputs[0]
            codes = replace(_with_element(source, target.activations), name=f"{source.name}/quantize")
            if codes.name not in quantized_names:
                quantized_names.add(codes.name)
                yield _quantizer(source, codes)
            yield replace(
                _layer_in_precision(layer, target.name),
                inputs=(codes,),
                operands=(codes, *layer.operands[1:]),
                matrices=tuple(_with_element(value, target.weights) for value in layer.matrices),
                effect=layer.effect and replace(layer.effect, epilogue=Epilogue(scale=True)),
            )
        elif layer.selects and layer.constants and layer.inputs[0] == graph.inputs[0]:  # the embeddings
            tables = tuple(_with_element(value, head.weights) for value in layer.constants)
            yield replace(layer, constants=tables)
        else:
            yield layer


def _quantizer(source: Value, codes: Value) -> Layer:
    problem = ConversionProblem(precision="fp32", shape=source.shape, source="fp32", target=codes.element)
    return Layer(
        name=codes.name,
        operator="QuantizeLinear",
        kind="conversion",
        precision="fp32",
        inputs=(source,),
        outputs=(codes,),
        work=(Work(problem),),
        effect=Effect(Epilogue(scale=True, output=codes.element), qparams=UNIT_QPARAMS),  # type: ignore[arg-type]
        operands=(source,),
    )


class _Retyper:
    def __init__(self, graph: Graph, target: Precision) -> None:
        self.target = target
        self.is_quantized = target.activations.name in QUANTIZED
        self.weightless_precision = precision_for(target.activations.name, target.activations.name)
        self.float_outputs = {value.name for value in graph.outputs} if self.is_quantized else set()
        for layer in reversed(graph.layers):
            if _becomes_view(layer) and layer.outputs[0].name in self.float_outputs:
                self.float_outputs.add(layer.inputs[0].name)

    def values(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(map(self._value, values))

    def layer(self, layer: Layer) -> Layer:
        # An operand that is an activation must stay equal to its entry in `inputs`.
        inputs = {value.name: self._value(value) for value in layer.inputs}
        operands = tuple(value and inputs.get(value.name, value) for value in layer.operands)
        layer = replace(
            layer, inputs=self.values(layer.inputs), outputs=self.values(layer.outputs), operands=operands
        )
        if _becomes_view(layer):
            layer = replace(layer, kind="view", work=(), effect=None, outputs=layer.outputs[:1], constants=())
        elif layer.kind in PRODUCT_KINDS:
            layer = self._product(layer)
        elif layer.selects:  # an embedding table gets the type of the activations
            layer = replace(layer, constants=self.values(layer.constants))
        elif layer.effect and self.is_quantized:
            layer = replace(layer, effect=self._without_redundant_clip(layer.effect))
        precision = self.target.name if layer.matrices else self.weightless_precision
        return replace(layer, precision=precision, work=tuple(map(self._work, layer.work)))

    def _product(self, layer: Layer) -> Layer:
        scales = self.is_quantized or layer.attributes_of(operators.MatMul).alpha != 1
        effect = layer.effect and replace(
            layer.effect, epilogue=replace(layer.effect.epilogue, scale=scales, output="fp32"), qparams=None
        )
        matrices = tuple(_with_element(value, self.target.weights) for value in layer.matrices)
        attributes = layer.attributes
        if isinstance(attributes, operators.MatMul | operators.Window):
            attributes = replace(attributes, quantizes_input=False)
        return replace(layer, effect=effect, matrices=matrices, attributes=attributes)

    def _without_redundant_clip(self, effect: Effect) -> Effect:
        """Drops a clip, since quantizing saturates anyway. A ReLU is kept only for int8 activations."""
        low = 0.0 if effect.epilogue.low == 0 and self.target.activations.name == "int8" else None
        return replace(effect, epilogue=replace(effect.epilogue, low=low, high=None))

    def _value(self, value: Value) -> Value:
        if value.element == "index":
            return value
        if value.name in self.float_outputs:
            return _with_element(value, ELEMENTS["fp32"])
        return _with_element(value, self.target.activations)

    def _work(self, work: Work) -> Work:
        problem = work.problem
        has_weights = isinstance(problem, ConvProblem) or (
            isinstance(problem, GemmProblem) and problem.constant
        )
        return _work_in_precision(work, self.target.name if has_weights else self.weightless_precision)


def _becomes_view(layer: Layer) -> bool:
    if layer.kind == "conversion":
        return bool(layer.inputs) and "index" not in (layer.inputs[0].element, layer.outputs[0].element)
    return layer.kind == "view"


def _with_element(value: Value, element: Element) -> Value:
    qparams = UNIT_QPARAMS if element.name in QUANTIZED else None
    return replace(
        value, bits=element.bits, element=element.name, qparams=qparams, integer=False, scale_bits=0
    )
