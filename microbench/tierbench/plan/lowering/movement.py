"""Lowers layers that only move values. Each keeps the axis order in which its input is stored."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tierbench.graph import UNIT_QPARAMS, Layer, Value, operators
from tierbench.plan.fusion import Group
from tierbench.plan.launches import AxisOrder, Builder, Layout, Stored, dequantizing, literal, permuted
from tierbench.plan.lowering.common import (
    epilogue_of,
    float_type,
    is_index,
    launch_group,
    read_operand,
    require_storage,
    stored_element,
    unsupported_form,
)
from tierbench.plan.lowering.indices import fits_floats
from tierbench_kernels.precision import FLOATS, common_element
from tierbench_kernels.problem import (
    ConcatProblem,
    CopyProblem,
    Epilogue,
    GatherProblem,
    PadProblem,
    ResizeProblem,
)


def lower_concat(builder: Builder, group: Group) -> Stored:
    lead, result = group.lead, group.lead.outputs[0]
    activations = {value.name: value for value in lead.inputs}
    parts = [activations.get(value.name, value) for value in lead.operands if value and value.size]
    computed = [part for part in parts if part.name in activations]
    if not computed:
        raise unsupported_form(lead)
    found = list(map(builder.find, computed))
    element = common_element(*(stored.element for stored in found))
    grids = {stored.qparams for stored in found}
    if not builder.retyped:
        grids |= {part.qparams or UNIT_QPARAMS for part in parts if part.name not in activations}
    if result.element in FLOATS or len(grids) > 1:
        element = float_type(result)
    elif len(computed) < len(parts) and element not in FLOATS:
        element = stored_element(result)
    shape, order = result.shape, builder.order(max(computed, key=lambda part: part.size))
    rows = math.prod(permuted(shape, order)[: order.index(lead.attributes_of(operators.Concat).axis)])
    floats = element if element in FLOATS else None
    qparams = UNIT_QPARAMS if floats else found[0].qparams
    inputs = [
        builder.read(part, Layout.of(part.shape, order), floats)
        if part.name in activations
        else Stored(part.name, element, Layout.of(part.shape, order), qparams, constant=True)
        for part in parts
    ]
    widths = tuple(part.size // max(rows, 1) for part in parts)
    problem = ConcatProblem(precision=element, rows=rows, widths=widths)
    return launch_group(builder, group, problem, inputs, Layout.of(shape, order), qparams)


def lower_transpose(builder: Builder, group: Group) -> Stored:
    """Gives the tensor a new layout in place of moving its values, so it usually needs no kernel call."""
    value = group.lead.inputs[0]
    order = builder.order(value)
    axes = group.lead.attributes_of(operators.Transpose).order
    stored = builder.read(value, Layout.of(value.shape, order))
    return replace(stored, layout=Layout.of(group.lead.outputs[0].shape, tuple(map(axes.index, order))))


def lower_slice(builder: Builder, group: Group) -> Stored:
    lead, form = group.lead, group.lead.attributes_of(operators.Slice)
    if not form.steps:
        raise unsupported_form(lead)
    axes = zip(form.starts, form.steps, lead.outputs[0].shape, strict=True)
    ranges = [range(start, start + step * size, step) for start, step, size in axes]
    return _pick(builder, group, lead.name, lead.outputs[0], ranges)


def lower_split(builder: Builder, group: Group) -> Stored:
    """Stores every part that is read, and returns the first."""
    lead, form = group.lead, group.lead.attributes_of(operators.Split)
    if not form.axes:
        raise unsupported_form(lead)
    for part in lead.outputs:
        index, ranges = form.parts.index(part.name), list(map(range, part.shape))
        ranges[form.axes[0]] = range(sum(form.sizes[:index]), sum(form.sizes[: index + 1]))
        name = lead.name if part is lead.outputs[0] else f"{lead.name}:{index}"
        builder.stored[part.name] = _pick(builder, group, name, part, ranges)
    return builder.stored[lead.outputs[0].name]


def lower_expand(builder: Builder, group: Group) -> Stored:
    lead, value, whole = group.lead, _only_input(group.lead), group.lead.outputs[0].shape
    added = len(whole) - len(value.shape)
    own = builder.order(value)
    source = _source(builder, lead, value, lead.outputs[0], own)
    if value.size == lead.outputs[0].size:
        return source
    order = (*range(added), *(added + axis for axis in own))
    problem = CopyProblem.expanded(permuted(value.shape, own), permuted(whole, order), source.element)
    return launch_group(builder, group, problem, [source], Layout.of(whole, order), source.qparams)


def lower_tile(builder: Builder, group: Group) -> Stored:
    lead, value, whole = group.lead, _only_input(group.lead), group.lead.outputs[0].shape
    order = builder.order(value)
    source = _source(builder, lead, value, lead.outputs[0], order)
    repeats = tuple(whole[axis] // max(value.shape[axis], 1) for axis in order)
    problem = CopyProblem.tiled(permuted(value.shape, order), repeats, source.element)
    return launch_group(builder, group, problem, [source], Layout.of(whole, order), source.qparams)


def lower_pad(builder: Builder, group: Group) -> Stored:
    lead, value, result = group.lead, _only_input(group.lead), group.lead.outputs[0]
    form, rank, order = lead.attributes_of(operators.Pad), len(value.shape), builder.order(value)
    if len(form.pads) != 2 * rank or form.value is None:
        raise unsupported_form(lead)
    source = _source(builder, lead, value, result, order)
    fill = form.value if form.mode == "constant" else 0
    if source.element not in FLOATS and form.mode == "constant":
        fill = 1 if builder.retyped else fill / source.qparams.scale + source.qparams.zero_point
        source = replace(source, element=common_element(source.element, stored_element(result)))
    problem = PadProblem(
        precision=source.element,
        shape=permuted(value.shape, order),
        before=permuted(form.pads[:rank], order),
        after=permuted(form.pads[rank:], order),
        mode=form.mode,  # type: ignore[arg-type]
        value=fill,
    )
    return launch_group(builder, group, problem, [source], Layout.of(result.shape, order), source.qparams)


def lower_resize(builder: Builder, group: Group) -> Stored:
    lead, value, result = group.lead, _only_input(group.lead), group.lead.outputs[0]
    form, rank = lead.attributes_of(operators.Resize), len(value.shape)
    blends = form.mode != "nearest"
    if rank not in (3, 4) or not form.scales or form.scales[0] != 1 or not value.size:
        raise unsupported_form(lead)
    if blends and (form.antialias or form.excludes_outside or value.integer):
        raise unsupported_form(lead)
    channel_axis = 1 if form.scales[1] == 1 else rank - 1
    if form.scales[channel_axis] != 1:
        raise unsupported_form(lead)
    spatial = tuple(axis for axis in range(1, rank) if axis != channel_axis)
    order = (0, *spatial, channel_axis)
    (height, width), sizes, scales = (
        (1, *(each[axis] for axis in spatial))[-2:] for each in (value.shape, result.shape, form.scales)
    )
    by_sizes = scales == (sizes[0] / height, sizes[1] / width)

    epilogue = None
    if blends:
        source, (epilogue, qparams) = builder.read(value, Layout.of(value.shape, order)), epilogue_of(group)
        epilogue = dequantizing(epilogue, source.qparams)
    else:
        source = _source(builder, lead, value, result, order)
        qparams = source.qparams
    problem = ResizeProblem(
        precision=source.element,
        batch=value.shape[0],
        height=int(height),
        width=int(width),
        channels=value.shape[channel_axis],
        sizes=(int(sizes[0]), int(sizes[1])) if by_sizes else None,
        scales=None if by_sizes else (scales[0], scales[1]),
        mode=form.mode,
        coordinates=form.coordinates,
        rounding=form.rounding,
        cubic_coefficient=form.cubic_coefficient,
        epilogue=None if epilogue == Epilogue() and source.element == "fp32" else epilogue,
    )
    if problem.out_size != sizes:
        raise unsupported_form(lead)
    return launch_group(builder, group, problem, [source], Layout.of(result.shape, order), qparams)


def lower_gather(builder: Builder, group: Group) -> Stored:
    lead, result = group.lead, group.lead.outputs[0]
    (table, indices), (axis,) = filter(None, lead.operands), lead.attributes_of(operators.Axes).axes or (0,)
    if table in lead.inputs and indices not in lead.inputs and indices.number is not None:
        start, ranges = int(indices.number), list(map(range, table.shape))
        if -table.shape[axis] <= start < table.shape[axis]:
            ranges[axis] = ranges[axis][start:][:1]
            return _pick(builder, group, lead.name, result, ranges)
    picks = read_operand(builder, lead, indices, Layout(), None)
    if picks.element != "int32":
        raise NotImplementedError("no kernel takes indices that were computed from a mask")
    problem = GatherProblem(shape=table.shape, index_shape=indices.shape or (1,), axis=axis)
    if table in lead.inputs:
        source = _source(builder, lead, table, result, tuple(range(len(table.shape))))
        problem = replace(problem, precision=source.element, constant=False)
        return launch_group(builder, group, problem, [source, picks], Layout(), source.qparams)

    require_storage(builder, result)
    if result.integer and result.qparams is None:
        raise unsupported_form(lead)
    element = stored_element(result) if result.qparams else float_type(result)
    narrow = stored_element(lead.constants[0])
    if builder.retyped and element in FLOATS and narrow not in FLOATS and axis < len(table.shape) - 1:
        element, problem = narrow, replace(problem, epilogue=Epilogue(scale=True))
    problem = replace(problem, precision=element)
    return launch_group(builder, group, problem, [picks], Layout(), result.qparams or UNIT_QPARAMS)


def lower_gather_nd(builder: Builder, group: Group) -> Stored:
    """Lowers a GatherND of single values by constant indices, as PyTorch writes the indexing of a mask."""
    lead, table, indices = group.lead, _only_input(group.lead), group.lead.operands[1]
    if not indices or indices.data is None or indices.shape[-1] != len(table.shape):
        raise unsupported_form(lead)
    coordinates = np.where(indices.data < 0, indices.data + table.shape, indices.data)
    places = np.ravel_multi_index(tuple(coordinates.reshape(-1, len(table.shape)).T), table.shape)
    source = _source(builder, lead, table, lead.outputs[0], tuple(range(len(table.shape))))
    problem = GatherProblem(
        precision=source.element, shape=(table.size,), index_shape=places.shape, constant=False
    )
    return launch_group(
        builder, group, problem, [source, literal(*map(int, np.ravel(places)))], Layout(), source.qparams
    )


def _only_input(layer: Layer) -> Value:
    """Returns the tensor that a layer moves. Its other operands must be constants."""
    if layer.inputs != layer.operands[:1]:
        raise unsupported_form(layer)
    return layer.inputs[0]


def _source(builder: Builder, layer: Layer, value: Value, result: Value, order: AxisOrder) -> Stored:
    """Returns a tensor in the type that its moved values must have."""
    layout = Layout.of(value.shape, order)
    if is_index(value):
        if not (fits_floats(builder, layer, value) or result.name in builder.only_cast):
            raise NotImplementedError(f"no kernel moves indices, such as {value.name!r}")
        return builder.read(value, layout, "fp32")
    require_storage(builder, value)
    require_storage(builder, result)
    keeps_codes = result.element not in FLOATS and result.qparams == builder.find(value).qparams
    return builder.read(value, layout, None if keeps_codes else float_type(result))


def _pick(builder: Builder, group: Group, name: str, result: Value, ranges: Sequence[range]) -> Stored:
    """Copies a range of each axis of the group's input."""
    lead, value = group.lead, _only_input(group.lead)
    order = builder.order(value)
    source = _source(builder, lead, value, result, order)
    if list(ranges) == list(map(range, value.shape)):
        return source
    slices = [slice(each.start, None if each.stop < 0 else each.stop, each.step) for each in ranges]
    problem = CopyProblem.sliced(
        permuted(value.shape, order), tuple(slices[axis] for axis in order), source.element
    )
    layout = Layout.of(tuple(map(len, ranges)), order)
    return builder.launch(name, lead.kind, problem, [source], layout, source.qparams, tuple(group.layers))
