"""Lowers layers that work on each value alone."""

from tierbench.plan.fusion import Group
from tierbench.plan.launches import (
    Builder,
    Layout,
    Stored,
    conversion,
    dequantizing,
    permuted,
)
from tierbench.plan.lowering.common import epilogue_of, launch_group, move_axes_last
from tierbench_kernels.problem import (
    ElementwiseProblem,
)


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
    activations = {value.name: value for value in lead.inputs}
    full_size_input = next((value for value in lead.inputs if value.shape == shape), None)
    order = builder.order(full_size_input) if full_size_input else tuple(range(len(shape)))
    inputs, shapes = [], []
    for operand in filter(None, lead.operands):
        aligned = (1,) * (len(shape) - len(operand.shape)) + operand.shape
        layout = Layout.of(aligned, order)
        if operand.name in activations:
            inputs.append(builder.read(activations[operand.name], layout))
        else:
            inputs.append(Stored(operand.name, "fp32", layout, constant=True))
        shapes.append(permuted(aligned, order))
    if len(inputs) != 2 and lead.operator in ("Sum", "Max", "Min"):
        raise NotImplementedError(f"no kernel for a {lead.operator} of {len(inputs)} tensors")
    epilogue, qparams = epilogue_of(group)
    elements = tuple(stored.element for stored in inputs)
    problem = ElementwiseProblem(
        operation="add" if lead.operator == "Sum" else lead.operator.lower(),
        shape=permuted(shape, order),
        input_shapes=tuple(shapes),
        input_elements=() if set(elements) == {"fp32"} else elements,
        epilogue=epilogue if epilogue.features else None,
    )
    return launch_group(builder, group, problem, inputs, Layout.of(shape, order), qparams)
