"""Converts a fused group of layers into units, which keep its shapes and counts but no names."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tierbench.features.proxy.units import Unit, Window
from tierbench.graph import PRODUCT_KINDS, Layer, Work, operators
from tierbench.models.onnx.operators import TWINS
from tierbench.plan.fusion import Group
from tierbench_kernels.precision import QUANTIZED
from tierbench_kernels.problem import ConvProblem, GemmProblem, Shape, WindowProblem

_STANDARD_NAMES = {operator: variant.op for (_, operator), variant in TWINS.items()} | {
    "DeformConv": "Conv",
    "Upsample": "Upsample",
    **dict.fromkeys(("Quant", "IntQuant", "BipolarQuant", "MultiThreshold", "Trunc"), "QuantizeLinear"),
    **dict.fromkeys(("SkipLayerNormalization", "EmbedLayerNormalization"), "LayerNormalization"),
    "SkipSimplifiedLayerNormalization": "LayerNormalization",
}
_TAIL = ("Bias", "Scale", "BatchNormalization", "Residual", "Relu", "Clip", "Quantize")


def _standard_name(layer: Layer) -> str:
    if (layer.operator, layer.kind) == ("nchwc.Conv", "norm"):
        return "BatchNormalization"
    name = layer.operator.rpartition(".")[2].rpartition(":")[2]
    return _STANDARD_NAMES.get(name, name)


def units_of(group: Group) -> list[Unit]:
    """Returns one unit, or two for an attention operator that projects its own queries, keys and values."""
    lead = group.lead
    # The other inputs of a layer with MACs are a residual, masks and states.
    read = lead.inputs[: 1 if lead.matrices else 2] if lead.kind in PRODUCT_KINDS else lead.inputs
    parts = {part for layer in group.layers for part in _tail_parts(layer, lead)}
    residual_bytes = 4 * lead.outputs[0].size * ("Residual" in parts)
    written_bytes = sum(value.dense_bytes for value in group.outputs)
    unit = Unit(
        operator=_standard_name(lead),
        kind=lead.kind,
        inputs=tuple(value.shape for value in read),
        output=lead.outputs[0].shape,
        precision=lead.precision,
        tail=tuple(part for part in _TAIL if part in parts),
        macs=lead.macs,
        weight_bytes=sum(layer.weight_bytes for layer in group.layers),
        activation_bytes=sum(map(lead.read_bytes, read)) + residual_bytes + written_bytes,
    )
    if lead.kind == "attention":
        return _attention(unit, lead)
    if lead.kind == "gemm":
        return [_gemm(unit, lead.work)]
    if lead.kind == "recurrent":
        return [_recurrent(unit, lead)]
    if lead.kind == "conv" or (lead.kind == "pool" and lead.work):
        return [_windowed(unit, lead)]
    return [replace(unit, axes=_axes(unit, lead), groups=lead.attributes_of(operators.Normalization).groups)]


def _tail_parts(layer: Layer, lead: Layer) -> list[str]:
    """Names what a layer adds to its group's epilogue (`Unit.tail`). `lead` is the group's first layer."""
    if layer.effect is None or layer.kind == "view" or (layer is lead and lead.kind not in PRODUCT_KINDS):
        return []
    epilogue = layer.effect.epilogue
    if layer is lead:  # its scale only undoes the quantizing of its operands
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


def _gemm(unit: Unit, work: Sequence[Work]) -> Unit:
    if len(work) != 1 or not isinstance(gemm := work[0].problem, GemmProblem):
        return unit
    operator = "Gemm" if unit.operator == "Gemm" and gemm.constant else "MatMul"
    if gemm.constant:
        rows = gemm.batch * gemm.m
        return replace(unit, operator=operator, inputs=((rows, gemm.k),), output=(rows, gemm.n))
    inputs = (gemm.batch, gemm.m, gemm.k), (gemm.batch, gemm.k, gemm.n)
    return replace(unit, operator=operator, inputs=inputs, output=(gemm.batch, gemm.m, gemm.n))


def _attention(unit: Unit, lead: Layer) -> list[Unit]:
    if len(lead.work) < 2:
        return [unit]
    *projection, scores, context = (work.problem for work in lead.work)
    assert isinstance(scores, GemmProblem)
    assert isinstance(context, GemmProblem)
    first = lead.outputs[0].shape[0] if len(lead.outputs[0].shape) > 2 else 1
    batch = first if scores.batch % first == 0 else 1
    heads = scores.batch // batch
    sides = (scores.m, scores.k), (scores.n, scores.k), (scores.n, context.n), (scores.m, context.n)
    *inputs, output = ((batch, length, heads * size) for length, size in sides)
    attention = lead.attributes_of(operators.Attention)
    core = Unit(
        operator="Attention",
        kind="attention",
        inputs=tuple(inputs),
        output=output,
        precision=scores.precision,
        tail=("Scale",) * attention.scaled + ("Mask",) * attention.masked,
        groups=heads,
        macs=scores.macs + context.macs,
        activation_bytes=scores.types.activations.dense_bytes(sum(map(math.prod, (*inputs, output)))),
    )
    if not projection:
        return [core]
    macs, moved_bytes = projection[0].macs, projection[0].activation_bytes
    dense = replace(unit, kind="gemm", tail=("Bias",), macs=macs, activation_bytes=moved_bytes)
    return [_gemm(dense, lead.work[:1]), core]


def _recurrent(unit: Unit, lead: Layer) -> Unit:
    if len(lead.work) != 2:
        return unit
    inputs, states = lead.work
    assert isinstance(inputs.problem, GemmProblem)
    assert isinstance(states.problem, GemmProblem)
    directions, batch = inputs.calls, states.problem.m
    steps = states.calls // directions
    return replace(
        unit,
        inputs=((steps, batch, inputs.problem.k),),
        output=(steps, batch, directions * states.problem.k),
        groups=directions,
    )


def _windowed(unit: Unit, lead: Layer) -> Unit:
    image, output = lead.inputs[0].shape, unit.output
    if lead.attributes_of(operators.Window).channels_last:
        image, output = ((shape[0], shape[-1], *shape[1:-1]) for shape in (image, output))
    if lead.work and isinstance(conv := lead.work[0].problem, ConvProblem):  # without NCHWc's padding
        image, output = (image[0], conv.channels, *image[2:]), (output[0], conv.filters, *output[2:])
    if len(image) > 4 or not lead.work:
        return replace(unit, operator=f"{unit.operator}{len(image) - 2}D")
    unit = replace(unit, inputs=(_as_image(image),), output=_as_image(output))
    problem = lead.work[0].problem
    if not isinstance(problem, WindowProblem):
        return replace(
            unit, window=_transposed_window(lead), groups=lead.attributes_of(operators.Window).groups
        )
    if unit.operator not in ("Conv", "MaxPool", "AveragePool"):
        operator = "GlobalMaxPool" if "Max" in unit.operator else "GlobalAveragePool"
        return replace(unit, operator=operator, output=(*image[:2], 1, 1))
    window = Window(problem.kernel, problem.stride, problem.padding, problem.dilation)
    return replace(unit, window=window, groups=getattr(problem, "groups", 1))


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


def _axes(unit: Unit, lead: Layer) -> tuple[int, ...]:
    shape = unit.inputs[0] if unit.inputs else ()
    if not shape:
        return ()
    if unit.operator == "Transpose":
        return lead.attributes_of(operators.Transpose).order
    if unit.operator == "LRN":
        return (lead.attributes_of(operators.LocalResponseNorm).size,)
    if unit.operator in ("Softmax", "LogSoftmax"):
        return lead.attributes_of(operators.Softmax).axes
    if unit.operator == "Concat":
        return (lead.attributes_of(operators.Concat).axis,)
    return _reduced_axes(shape, unit.output) if operators.KINDS.get(unit.operator) == "pool" else ()


def _reduced_axes(shape: Shape, output: Shape) -> tuple[int, ...]:
    """Infers the reduced axes from the shapes, since newer opsets give them as an operand."""
    if len(shape) == len(output):
        return tuple(axis for axis, size in enumerate(shape) if size != output[axis])
    kept, axes = list(output), []
    for axis, size in enumerate(shape):
        if kept[:1] == [size]:
            del kept[0]
        else:
            axes.append(axis)
    return tuple(axes)
