"""Lowers layers that work on each value alone."""

from tierbench.graph import operators
from tierbench.plan.fusion import Group
from tierbench.plan.launches import Builder, Layout, Stored, conversion, dequantizing, permuted
from tierbench.plan.lowering.common import (
    epilogue_of,
    float_type,
    is_index,
    launch_group,
    move_axes_last,
    read_operand,
    require_storage,
    storing,
    unsupported_form,
)
from tierbench.plan.lowering.indices import fits_floats
from tierbench_kernels.problem import ElementwiseProblem, RotaryProblem

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_OPERATIONS = {"Sum": "add", "And": "min", "Or": "max"}  # any other has its operator's name


def lower_pointwise(builder: Builder, group: Group) -> Stored:
    value = group.lead.inputs[0]
    if group.axis is None:
        operand, shape = builder.read(value), value.shape
        shape = permuted(shape, operand.layout.axis_order(shape) or tuple(range(len(shape))))
    else:
        order = move_axes_last(builder.order(value), group.axis)
        operand, shape = builder.read(value, Layout.of(value.shape, order)), permuted(value.shape, order)
    epilogue, qparams = epilogue_of(group)
    problem = conversion(shape, operand.element, dequantizing(epilogue, operand.qparams))
    return launch_group(builder, group, problem, [operand], operand.layout, qparams)


def lower_elementwise(builder: Builder, group: Group) -> Stored:
    lead, shape = group.lead, group.lead.outputs[0].shape or (1,)
    operands = [value for value in lead.operands if value]
    # Rounding keeps integers in order, so a comparison is exact if one of its sides is.
    is_exact = any if lead.operator in COMPARISONS else all
    if not is_exact(fits_floats(builder, lead, value) for value in operands):
        raise NotImplementedError(f"no kernel for {lead.operator} of indices")
    is_bits = all(each.number in (0, 1) for each in operands[1:]) and lead.operator == "Where"
    if group.outputs[0].dtype != "bool" and not is_bits:
        require_storage(builder, group.outputs[0])
    full_size_input = next((value for value in lead.inputs if value.shape == shape), None)
    order = builder.order(full_size_input) if full_size_input else tuple(range(len(shape)))
    inputs, shapes = [], []
    for operand in operands:
        aligned = (1,) * (len(shape) - len(operand.shape)) + operand.shape
        floats = "fp32" if is_index(operand) else None
        inputs.append(read_operand(builder, lead, operand, Layout.of(aligned, order), floats))
        shapes.append(permuted(aligned, order))
    if len(inputs) != 2 and lead.operator in ("Sum", "Max", "Min"):
        raise NotImplementedError(f"no kernel for a {lead.operator} of {len(inputs)} tensors")
    epilogue, qparams = epilogue_of(group)
    elements = tuple(stored.element for stored in inputs)
    problem = ElementwiseProblem(
        operation=_OPERATIONS.get(lead.operator, lead.operator.lower()),
        shape=permuted(shape, order),
        input_shapes=tuple(shapes),
        input_elements=() if set(elements) == {"fp32"} else elements,
        epilogue=epilogue if epilogue.features else None,
    )
    return launch_group(builder, group, problem, inputs, Layout.of(shape, order), qparams)


def lower_rotary(builder: Builder, group: Group) -> Stored:
    lead, form = group.lead, group.lead.attributes
    if not isinstance(form, operators.Rotary):
        raise unsupported_form(lead)
    value, cosine, sine = filter(None, lead.operands)
    if cosine.shape != sine.shape or cosine.shape[-1:] != (form.width,):
        raise unsupported_form(lead)
    rank, floats = len(value.shape), float_type(value)
    order = move_axes_last(builder.order(value), rank - 1)
    angles = (1,) * (rank - len(cosine.shape)) + cosine.shape
    inputs = [builder.read(value, Layout.of(value.shape, order), floats)]
    inputs += [read_operand(builder, lead, each, Layout.of(angles, order), floats) for each in (cosine, sine)]
    epilogue, qparams = epilogue_of(group)
    problem = RotaryProblem(
        precision=floats,
        shape=permuted(value.shape, order),
        angle_shape=permuted(angles, order),
        rotated=form.width,
        interleaved=form.interleaved,
        epilogue=storing(epilogue, floats),
    )
    return launch_group(builder, group, problem, inputs, inputs[0].layout, qparams)
