"""Turns a graph into `FusedLayer`s, which keep its layers' shapes and counts but none of their names."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tierbench.features.proxy.layers import EPILOGUE_PARTS, FusedLayer, LayerCount, Window
from tierbench.graph import PRODUCT_KINDS, Effect, Graph, Layer, Work, operators
from tierbench.models.onnx.operators import EQUIVALENTS
from tierbench.plan.fusion import IDEAL, EpilogueRules, Group, fuse
from tierbench.plan.patterns import Dataflow, find_attention, find_functions, fold_padding, merge
from tierbench_kernels.precision import QUANTIZED
from tierbench_kernels.problem import ConvProblem, Epilogue, GemmProblem, Shape, WindowProblem

_STANDARD_NAMES = {operator: variant.op for (_, operator), variant in EQUIVALENTS.items()} | {
    "DeformConv": "Conv",
    "Upsample": "Upsample",
    **dict.fromkeys(("Quant", "IntQuant", "BipolarQuant", "MultiThreshold", "Trunc"), "QuantizeLinear"),
    **dict.fromkeys(("SkipLayerNormalization", "EmbedLayerNormalization"), "LayerNormalization"),
    "SkipSimplifiedLayerNormalization": "LayerNormalization",
}


def fused_layers(graph: Graph) -> Iterator[LayerCount]:
    """Yields each fused layer once. Patterns are merged first, so the result is the same for any exporter."""
    graph = _without_dynamic_scales(_merge_narrow_quantizers(fold_padding(graph)))
    graph = merge(graph, find_functions(graph))
    graph = merge(graph, find_attention(graph))
    base_tensors: dict[str, str] = {}  # maps each view to the tensor that it is a view of
    for layer in graph.layers:
        if layer.kind == "view" and layer.inputs:
            base_tensors[layer.outputs[0].name] = base_tensors.get(layer.inputs[0].name, layer.inputs[0].name)
    producers: dict[str, str] = {}
    already_read: set[str] = set()
    for group in fuse(graph, EpilogueRules(IDEAL)):
        lead = group.lead
        if lead.kind == "view" or not (lead.inputs and lead.inputs[0].size and lead.outputs[0].size):
            continue
        first = base_tensors.get(lead.inputs[0].name, lead.inputs[0].name)
        source, forks = producers.get(first, ""), first in already_read
        for fused in _layers_of(group):
            yield LayerCount(fused, 1.0, source=source, forks=forks)
            source, forks = fused.as_source, False
        already_read.update(base_tensors.get(value.name, value.name) for value in lead.inputs)
        producers |= {value.name: source for layer in group.layers for value in layer.outputs}


def _merge_narrow_quantizers(graph: Graph) -> Graph:
    """Merges QuantizeLinear and Clip, which is how standard ONNX writes a quantizer of under 8 bits."""
    flow, layers = Dataflow(graph), {id(layer): layer for layer in graph.layers}
    for layer in graph.layers:
        clip = flow.sole_reader(layer.outputs[0])
        if layer.operator == "QuantizeLinear" and clip and clip.operator == "Clip":
            layers[id(layer)] = replace(layer, outputs=clip.outputs)
            del layers[id(clip)]
    return replace(graph, layers=tuple(layers.values()))


def _without_dynamic_scales(graph: Graph) -> Graph:
    """Treats the scales of dynamic quantization as constants, and drops the layers that compute them."""
    scales: set[str] = set()
    layers = []
    for layer in graph.layers:
        remaining = tuple(value for value in layer.inputs if value.name not in scales)
        if layer.operator == "DynamicQuantizeLinear":
            scales.update(value.name for value in layer.outputs[1:])
            layers.append(replace(layer, outputs=layer.outputs[:1]))
        elif remaining == layer.inputs:
            layers.append(layer)
        elif remaining:
            effect = Effect(Epilogue(scale=True)) if layer.operator == "Mul" else layer.effect
            layers.append(replace(layer, inputs=remaining, effect=effect))
        else:
            scales.update(value.name for value in layer.outputs)
    return replace(graph, layers=tuple(layers))


def _layers_of(group: Group) -> list[FusedLayer]:
    """Returns one layer, or two for an attention operator that projects its own queries, keys and values."""
    lead = group.lead
    # The other inputs of a layer with MACs are a residual, masks and states.
    data_inputs = lead.inputs[: 1 if lead.matrices else 2] if lead.kind in PRODUCT_KINDS else lead.inputs
    parts = {part for layer in group.layers for part in _epilogue_parts(layer, lead)}
    residual_bytes = 4 * lead.outputs[0].size * ("Residual" in parts)
    written_bytes = sum(value.dense_bytes for value in group.outputs)
    name = lead.operator.rpartition(".")[2].rpartition(":")[2]
    is_blocked_norm = (lead.operator, lead.kind) == ("nchwc.Conv", "norm")
    fused = FusedLayer(
        operator="BatchNormalization" if is_blocked_norm else _STANDARD_NAMES.get(name, name),
        kind=lead.kind,
        inputs=tuple(value.shape for value in data_inputs),
        output=lead.outputs[0].shape,
        precision=lead.precision,
        epilogue=tuple(part for part in EPILOGUE_PARTS if part in parts),
        macs=lead.macs,
        weight_bytes=sum(layer.weight_bytes for layer in group.layers),
        activation_bytes=sum(map(lead.read_bytes, data_inputs)) + residual_bytes + written_bytes,
    )
    if lead.kind == "attention":
        return _normalize_attention(fused, lead)
    if lead.kind == "gemm":
        return [_normalize_gemm(fused, lead.work)]
    if lead.kind == "recurrent":
        return [_normalize_recurrent(fused, lead)]
    if lead.kind == "conv" or (lead.kind == "pool" and lead.work):
        return [_normalize_windowed(fused, lead)]
    groups = lead.attributes_of(operators.Normalization).groups
    return [
        replace(fused, axes=_axes(fused, lead) if data_inputs and data_inputs[0].shape else (), groups=groups)
    ]


def _epilogue_parts(layer: Layer, lead: Layer) -> list[str]:
    """Names what a layer adds to its group's epilogue. `lead` is the group's first layer."""
    if layer.effect is None or layer.kind == "view" or (layer is lead and lead.kind not in PRODUCT_KINDS):
        return []
    epilogue = layer.effect.epilogue
    if layer is lead:  # the lead's own scale only undoes the quantization of its operands
        has_bias = epilogue.bias and any(layer.operands[2:3])
        quantizes = layer.outputs[0].element in QUANTIZED
        return ["Bias"] * has_bias + ["Residual"] * epilogue.residual + ["Quantize"] * quantizes
    if layer.kind == "conversion":
        return ["Quantize"] * (epilogue.output != "fp32")
    if layer.operator in ("BatchNormalization", "Relu", "Clip"):
        return [layer.operator]
    if epilogue.residual:
        return ["Residual"]
    return ["Scale" if epilogue.scale else "Bias"]


def _normalize_gemm(fused: FusedLayer, work: Sequence[Work]) -> FusedLayer:
    if len(work) != 1 or not isinstance(gemm := work[0].problem, GemmProblem):
        return fused
    operator = "Gemm" if fused.operator == "Gemm" and gemm.constant else "MatMul"
    if gemm.constant:
        rows = gemm.batch * gemm.m
        return replace(fused, operator=operator, inputs=((rows, gemm.k),), output=(rows, gemm.n))
    inputs = (gemm.batch, gemm.m, gemm.k), (gemm.batch, gemm.k, gemm.n)
    return replace(fused, operator=operator, inputs=inputs, output=(gemm.batch, gemm.m, gemm.n))


def _normalize_attention(fused: FusedLayer, lead: Layer) -> list[FusedLayer]:
    if len(lead.work) < 2:
        return [fused]
    *projection, scores, context = (work.problem for work in lead.work)
    assert isinstance(scores, GemmProblem)
    assert isinstance(context, GemmProblem)
    first = lead.outputs[0].shape[0] if len(lead.outputs[0].shape) > 2 else 1
    batch = first if scores.batch % first == 0 else 1
    heads = scores.batch // batch
    sides = (scores.m, scores.k), (scores.n, scores.k), (scores.n, context.n), (scores.m, context.n)
    *inputs, output = ((batch, length, heads * size) for length, size in sides)
    attention = lead.attributes_of(operators.Attention)
    core = FusedLayer(
        operator="Attention",
        kind="attention",
        inputs=tuple(inputs),
        output=output,
        precision=scores.precision,
        epilogue=("Scale",) * attention.scaled + ("Mask",) * attention.masked,
        groups=heads,
        macs=scores.macs + context.macs,
        activation_bytes=scores.types.activations.dense_bytes(sum(map(math.prod, (*inputs, output)))),
    )
    if not projection:
        return [core]
    macs, moved_bytes = projection[0].macs, projection[0].activation_bytes
    dense = replace(fused, kind="gemm", epilogue=("Bias",), macs=macs, activation_bytes=moved_bytes)
    return [_normalize_gemm(dense, lead.work[:1]), core]


def _normalize_recurrent(fused: FusedLayer, lead: Layer) -> FusedLayer:
    if len(lead.work) != 2:
        return fused
    inputs, states = lead.work
    assert isinstance(inputs.problem, GemmProblem)
    assert isinstance(states.problem, GemmProblem)
    directions, batch = inputs.calls, states.problem.m
    steps = states.calls // directions
    return replace(
        fused,
        inputs=((steps, batch, inputs.problem.k),),
        output=(steps, batch, directions * states.problem.k),
        groups=directions,
    )


def _normalize_windowed(fused: FusedLayer, lead: Layer) -> FusedLayer:
    image, output = lead.inputs[0].shape, fused.output
    attributes = lead.attributes_of(operators.Window)
    if attributes.channels_last:
        image, output = ((shape[0], shape[-1], *shape[1:-1]) for shape in (image, output))
    if lead.work and isinstance(conv := lead.work[0].problem, ConvProblem):  # without NCHWc's padding
        image, output = (image[0], conv.channels, *image[2:]), (output[0], conv.filters, *output[2:])
    if len(image) > 4 or not lead.work:
        return replace(fused, operator=f"{fused.operator}{len(image) - 2}D")
    fused = replace(fused, inputs=(_as_image(image),), output=_as_image(output))
    problem = lead.work[0].problem
    if not isinstance(problem, WindowProblem):
        return replace(fused, window=_transposed_window(lead), groups=attributes.groups)
    if fused.operator not in ("Conv", "MaxPool", "AveragePool"):
        operator = "GlobalMaxPool" if "Max" in fused.operator else "GlobalAveragePool"
        return replace(fused, operator=operator, output=(*image[:2], 1, 1))
    window = Window(problem.kernel, problem.stride, problem.padding, problem.dilation)
    return replace(fused, window=window, groups=getattr(problem, "groups", 1))


def _as_image(shape: Shape) -> Shape:
    return (*shape[:2], *(1,) * (4 - len(shape)), *shape[2:])


def _transposed_window(lead: Layer) -> Window:
    def pair(values: Sequence[int], fill: int) -> tuple[int, int]:
        rows, columns = (fill, fill, *values)[-2:]
        return rows, columns

    window = lead.attributes_of(operators.Window)
    weights, pads = lead.operands[1], window.pads
    assert weights
    return Window(
        kernel=pair(weights.shape[2:], 1),
        stride=pair(window.strides, 1),
        padding=(*pair(pads[: len(pads) // 2], 0), *pair(pads[len(pads) // 2 :], 0)),
        dilation=pair(window.dilations, 1),
    )


def _axes(fused: FusedLayer, lead: Layer) -> tuple[int, ...]:
    if fused.operator == "Transpose":
        return lead.attributes_of(operators.Transpose).order
    if fused.operator == "LRN":
        return (lead.attributes_of(operators.LocalResponseNorm).size,)
    if fused.operator in ("Softmax", "LogSoftmax"):
        return lead.attributes_of(operators.Softmax).axes
    if fused.operator == "Concat":
        return (lead.attributes_of(operators.Concat).axis,)
    if operators.KINDS.get(fused.operator) != "pool":
        return ()
    # A reduction's axes are inferred from its shapes, since newer opsets give them as an operand.
    shape, output = fused.inputs[0], fused.output
    if len(shape) == len(output):
        return tuple(axis for axis, size in enumerate(shape) if size != output[axis])
    kept, axes = list(output), []
    for axis, size in enumerate(shape):
        if kept[:1] == [size]:
            del kept[0]
        else:
            axes.append(axis)
    return tuple(axes)
