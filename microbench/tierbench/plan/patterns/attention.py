"""Recognises attention: a softmax between two products of activations.

`find_attention` says which layers a fused kernel could replace, and `describe_attention` says exactly what
that kernel must compute, where `DotProductAttention` can express it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from tierbench.graph import Graph, Layer, Value, operators
from tierbench.graph.operators import DotProductAttention, Heads, QParams
from tierbench.plan.patterns.dataflow import (
    Dataflow,
    Pattern,
    is_float_cast,
    operands_of,
    other_operand,
    scaling,
    with_operands,
)
from tierbench.plan.patterns.heads import Source, destination, sources
from tierbench.plan.patterns.masks import HIDDEN, ConstantMasks

_SCALES = {"Mul", "Div"}
_MASKS = {"Add", "Sub", "Where"}
_MAX_LAYERS_BEFORE_SOFTMAX = 24


class _Core(NamedTuple):
    """The layers from one product to the other, in running order."""

    scores: Layer
    before: list[Layer]
    softmax: Layer
    after: list[Layer]
    context: Layer

    @property
    def probabilities(self) -> Value:
        return (self.after or [self.softmax])[-1].outputs[0]


class _Mask(NamedTuple):
    tensor: Value
    kind: Literal["add", "keep", "drop"]
    is_constant: bool
    fill: float = -math.inf


def find_attention(graph: Graph) -> Iterator[Pattern]:
    """Yields each softmax between two products of activations, with its scaling, mask and transposes."""
    flow, taken = Dataflow(graph), set[int]()
    for core in _cores(graph, flow):
        pattern = _pattern(core, flow)
        if taken.isdisjoint(map(id, pattern.parts)):
            taken.update(map(id, pattern.parts))
            yield pattern


def describe_attention(graph: Graph) -> Iterator[tuple[Layer, Layer]]:
    """Yields the last layer of each attention, and the one layer that computes its result."""
    flow, masks = Dataflow(graph), ConstantMasks(graph)
    found = [(each, each) for each in graph.layers if isinstance(each.attributes, DotProductAttention)]
    products = set[int]()
    for core in _cores(graph, flow):
        if id(core.scores) not in products and (merged := _described(core, masks)):
            products.add(id(core.context))
            found.append((core.context, merged))
    for last, layer in found:
        yield _in_place(last, _without_band_mask(layer, masks), flow)


def _cores(graph: Graph, flow: Dataflow) -> Iterator[_Core]:
    for softmax in graph.layers:
        if softmax.operator != "Softmax" or len(softmax.inputs) != 1:
            continue
        path = _path_from_scores(softmax.inputs[0], flow, _MAX_LAYERS_BEFORE_SOFTMAX)
        after, probabilities = flow.forward(softmax.outputs[0], _is_view_or_conversion)
        if guard := _nan_guard(probabilities, flow):
            rest, probabilities = flow.forward(guard[-1].outputs[0], _is_view_or_conversion)
            after += guard + rest
        context = flow.sole_reader(probabilities)
        if path and context and _is_activation_gemm(context):
            first, second = (layer.work[0].problem.to_dict() for layer in (path[0], context))
            if (first["batch"], first["m"], first["n"]) == (second["batch"], second["m"], second["k"]):
                yield _Core(path[0], path[1:], softmax, after, context)


def _path_from_scores(value: Value, flow: Dataflow, depth: int) -> list[Layer] | None:
    """Returns the product that makes a tensor of scores, and the layers between the two."""
    layer = flow.writer_if_sole_reader(value)
    if not (layer and depth):
        return None
    if _is_activation_gemm(layer):
        return [layer]
    if _is_view_or_conversion(layer) or layer.operator in _SCALES | _MASKS:
        for each in layer.inputs:
            if each.size == value.size and (path := _path_from_scores(each, flow, depth - 1)):
                return [*path, layer]
    return None


def _nan_guard(value: Value, flow: Dataflow) -> list[Layer]:
    """Returns the two layers of Where(IsNaN(x), 0, x), if they alone read x."""
    readers = [layer for layer in flow.readers[value.name] if layer]
    if len(flow.readers[value.name]) != 2 or [layer.operator for layer in readers] != ["IsNaN", "Where"]:
        return []
    test, where = readers
    condition, zero, _ = operands_of(where)
    is_guard = condition == test.outputs[0] and zero.number == 0 and flow.sole_reader(condition) is where
    return readers if is_guard else []


def _pattern(core: _Core, flow: Dataflow) -> Pattern:
    scores, before, softmax, after, context = core
    operands = (*scores.inputs, *(value for value in context.inputs if value != core.probabilities))
    splits = [flow.back(value, lambda x: _is_layout(x) or _is_scaling(x)) for value in operands]
    merging, output = flow.forward(context.outputs[0], _is_layout)
    before_softmax = [*(layer for passed, _ in splits for layer in passed), *before]
    names = {layer.operator for layer in before_softmax}
    merged = replace(
        _merged(core, operators.Attention(scaled=bool(names & _SCALES), masked=bool(names & _MASKS))),
        inputs=tuple(value for _, value in splits),
        outputs=(output,),
    )
    parts = (*before_softmax, scores, softmax, *after, context, *merging)
    return Pattern("Attention", parts, merged, internal=(scores, *before, softmax, *after))


def _merged(core: _Core, attributes: operators.Attention) -> Layer:
    return replace(
        core.context,
        operator="Attention",
        kind="attention",
        precision=core.scores.precision,
        work=core.scores.work + core.context.work,
        effect=None,
        attributes=attributes,
    )


def _described(core: _Core, masks: ConstantMasks) -> Layer | None:
    """Returns the core as one layer, or None if DotProductAttention cannot express it."""
    scores, before, softmax, after, context = core
    if scores.operator != "MatMul" or context.operator != "MatMul":
        return None
    (query, key), (probabilities, value) = operands_of(scores), operands_of(context)
    shape, rank = scores.outputs[0].shape, len(softmax.inputs[0].shape)
    if probabilities != core.probabilities or probabilities.shape != shape or not 2 <= len(shape) <= 4:
        return None
    if (
        softmax.attributes_of(operators.Softmax).axes != (rank - 1,)
        or softmax.inputs[0].shape[-1] != shape[-1]
    ):
        return None
    if any(len(each.shape) < 2 or each.integer for each in (query, key, value)):
        return None
    if not all(_keeps_values(layer) or layer.operator in ("IsNaN", "Where") for layer in after):
        return None
    if _rescales(before) or _rescales(after):
        return None
    if (steps := _scale_and_masks(scores.outputs[0], before)) is None:
        return None
    scale, applied, masked_shape = steps
    # An exporter may fold the heads into the batch for the products, and part them again for the mask.
    leading = _four_axes(masked_shape)[:2]
    if (
        len(masked_shape) > 4
        or masked_shape[-2:] != shape[-2:]
        or (len(shape) == 4 and masked_shape != shape)
    ):
        return None

    def heads(tensor: Value) -> Heads | None:
        own = leading if tensor.shape[:-2] == shape[:-2] else _four_axes(tensor.shape)[:2]
        is_shared = len(shape) == 4 and tensor is not query and own == (leading[0], 1)
        return (
            Heads.dense((*own, *tensor.shape[-2:]), tensor.qparams)
            if tensor.shape[:-2] == shape[:-2] or is_shared
            else None
        )

    queries, keys, values, output = map(heads, (query, key, value, context.outputs[0]))
    if not (queries and keys and values and output) or keys.shape[1] != values.shape[1]:
        return None
    if (rounding := _rounding(before, scale)) is None or len(set(_quantizers(after))) > 1:
        return None
    products, scale = rounding
    is_int8 = all(each.qparams for each in (query, key, value, probabilities))
    if (products or _quantizers(after)) and not is_int8:
        return None
    form = DotProductAttention(
        query=queries,
        key=replace(keys, shape=_swapped(keys.shape), strides=_swapped(keys.strides)),
        value=values,
        output=output,
        scale=scale,
        products=products,
        probabilities=probabilities.qparams,
    )
    remaining = []
    for mask in applied:
        if banded := mask.is_constant and _with_band(form, mask.tensor, mask.kind, masks):
            form = banded
        else:
            remaining.append(mask)
    if len(remaining) > 1:
        return None
    activations, tensor = [query, key, value], None
    for tensor, kind, is_constant, fill in remaining:
        form = replace(form, mask=kind, fill=fill)
        activations += [] if is_constant else [tensor]
    return with_operands(_merged(core, form), (query, key, value, tensor), activations)


def _scale_and_masks(value: Value, layers: list[Layer]) -> tuple[float, list[_Mask], tuple[int, ...]] | None:
    """Returns what `layers` do to the scores `value`, and the shape that the scores have when masked."""
    scale, masks, shape = 1.0, list[_Mask](), value.shape
    for layer in layers:
        if (factor := scaling(layer)) and not masks:
            scale *= factor
        elif mask := _mask(layer, value):
            if masks and layer.outputs[0].shape != shape:
                return None
            masks.append(mask)
            shape = layer.outputs[0].shape
        elif not _keeps_values(layer):
            return None
        value = layer.outputs[0]
    return scale, masks, shape


def _quantizers(layers: list[Layer]) -> list[QParams]:
    return [each.effect.qparams for each in layers if each.effect and each.effect.qparams]


def _rescales(layers: list[Layer]) -> bool:
    """Whether `layers` dequantize with another scale or zero point than they quantized with."""
    qparams = None
    for layer in layers:
        if layer.effect and layer.effect.qparams:
            qparams = layer.effect.qparams
        elif qparams and layer.operator == "DequantizeLinear" and layer.outputs[0].qparams != qparams:
            return True
    return False


def _rounding(layers: list[Layer], scale: float) -> tuple[QParams | None, float] | None:
    """Returns how `layers` round the scores before scaling them, and the scale that then applies.

    Returns None unless one rounding does it all. A later quantizer must keep every code, so its step may
    differ from the scaled one by under half in 255, and no mask may come before it.
    """
    grid, factor, is_masked = None, 1.0, False
    for layer in layers:
        factor *= scaling(layer) or 1.0
        is_masked |= layer.operator in _MASKS
        for step, zero in _quantizers([layer]):
            grid = grid or QParams(step / factor, zero)
            ratio = step / (grid.scale * factor)
            if is_masked or factor < 0 or zero != grid.zero_point or abs(ratio - 1) > 1 / 512:
                return None
            factor, scale = factor * ratio, scale * ratio
    return grid, scale


def _mask(layer: Layer, scores: Value) -> _Mask | None:
    if layer.operator == "Add" and (added := other_operand(layer, scores)):
        return _Mask(added, "add", added not in layer.inputs)
    if layer.operator != "Where":
        return None
    condition, if_true, if_false = operands_of(layer)
    fill = (if_false if if_true == scores else if_true).number
    if fill is None or not fill <= HIDDEN or condition == scores:
        return None
    return _Mask(condition, "keep" if if_true == scores else "drop", condition not in layer.inputs, fill)


def _with_band(
    form: DotProductAttention, mask: Value, kind: str, masks: ConstantMasks
) -> DotProductAttention | None:
    """Returns the attributes with a constant mask's band, or None if the mask is no band."""
    band = masks.band(mask, kind, form.query.shape[2], form.key.shape[2])
    if band is None:
        return None
    earliest = max((each for each in (form.earliest, band[0]) if each is not None), default=None)
    latest = min((each for each in (form.latest, band[1]) if each is not None), default=None)
    return replace(form, earliest=earliest, latest=latest)


def _without_band_mask(layer: Layer, masks: ConstantMasks) -> Layer:
    form, mask = layer.attributes, (*layer.operands, None)[3]
    assert isinstance(form, DotProductAttention)
    if (
        mask
        and form.mask
        and mask not in layer.inputs
        and (banded := _with_band(form, mask, form.mask, masks))
    ):
        form, mask = replace(banded, mask=None), None
    return replace(layer, operands=(*layer.operands[:3], mask), attributes=form)


def _in_place(last: Layer, layer: Layer, flow: Dataflow) -> tuple[Layer, Layer]:
    """Makes an attention read its operands before their heads are split, and write the heads merged."""
    form, (query, key, value, *mask) = layer.attributes, operands_of(layer)
    assert isinstance(form, DotProductAttention)
    queries = sources(query, form.query, flow, scales=True, repeats=False)
    keys = sources(key, form.key, flow, scales=True, repeats=True)
    values = sources(value, form.value, flow, scales=False, repeats=True)
    count = min({each.heads.shape[1] for each in keys} & {each.heads.shape[1] for each in values})
    q, k, v = _best(queries, form.heads), _best(keys, count), _best(values, count)
    last, output = destination(last, form.output, flow)
    scale = form.scale * q.factor * k.factor
    masked = bool(mask) or form.earliest is not None or form.latest is not None
    form = replace(
        form,
        query=q.heads,
        key=k.heads,
        value=v.heads,
        output=output,
        scale=scale,
        scaled=scale != 1,
        masked=masked,
    )
    tensors = q.tensor, k.tensor, v.tensor
    activations = (
        *layer.inputs,
        *(new for new, old in zip(tensors, (query, key, value), strict=True) if old in layer.inputs),
    )
    layer = replace(layer, outputs=last.outputs, attributes=form)
    return last, with_operands(layer, (*tensors, mask[0] if mask else None), activations)


def _best(found: list[Source], heads: int) -> Source:
    """Returns the earliest source with so many heads, preferring one whose last axis is contiguous."""
    fitting = [each for each in reversed(found) if each.heads.shape[1] == heads]
    return next((each for each in fitting if each.heads.strides[3] <= 1), fitting[0])


def _four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + shape


def _swapped(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return *sizes[:2], sizes[3], sizes[2]


def _keeps_values(layer: Layer) -> bool:
    """Whether a layer changes its input only by rounding it, to a float type or to int8."""
    is_quantizer = (
        layer.operator == "QuantizeLinear" and layer.effect is not None and layer.outputs[0].bits == 8
    )
    return layer.kind == "view" or is_float_cast(layer) or is_quantizer


def _is_activation_gemm(layer: Layer) -> bool:
    return layer.kind == "gemm" and len(layer.work) == 1 and len(layer.inputs) == 2 and not layer.matrices


def _is_view_or_conversion(layer: Layer) -> bool:
    return layer.kind in ("view", "conversion") and len(layer.inputs) == 1


def _is_layout(layer: Layer) -> bool:
    return (layer.kind == "view" or layer.operator == "Transpose") and len(layer.inputs) == 1


def _is_scaling(layer: Layer) -> bool:
    return layer.operator in _SCALES and len(layer.inputs) == 1
