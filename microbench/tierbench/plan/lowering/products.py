"""Lowers convolutions and matrix products."""

from dataclasses import replace

from tierbench.graph import operators
from tierbench.plan.fusion import Group
from tierbench.plan.launches import (
    Builder,
    Layout,
    Stored,
    conversion,
)
from tierbench.plan.lowering.common import epilogue_of, image_layouts, launch_group, unsupported_form
from tierbench_kernels.precision import FLOATS, common_element
from tierbench_kernels.problem import (
    ConvProblem,
    GemmProblem,
)


def lower_product(builder: Builder, group: Group) -> Stored:
    lead = group.lead
    source, weights = lead.operands[:2]
    if weights is None or weights.name in (value.name for value in lead.inputs):
        raise NotImplementedError("its weights are not constant")
    problem = lead.work[0].problem if lead.effect else None
    source = lead.inputs[0] if source and source.name == lead.inputs[0].name else None
    if source and isinstance(problem, ConvProblem):
        input_layout, layout = image_layouts(problem)
    elif source and isinstance(problem, GemmProblem) and len(weights.shape) == 2:
        input_layout, layout = builder.find(source).layout, Layout()
        if lead.attributes_of(operators.MatMul).transpose_a:
            input_layout = Layout.of(source.shape, (1, 0))
        elif (
            input_layout.of_rows(problem.m) is None
        ):  # otherwise the weights' rows are permuted to match the input
            input_layout = Layout()
    else:
        raise unsupported_form(lead)

    operand = builder.read(source, input_layout, problem.precision if problem.precision in FLOATS else None)
    if common_element(operand.element, kernel_element := problem.types.activations.name) != kernel_element:
        raise NotImplementedError(f"its input is {operand.element}, but its kernel takes {kernel_element}")
    if lead.attributes_of(operators.MatMul).transpose_a:
        operand = replace(operand, layout=Layout())
    if isinstance(problem, ConvProblem) and any(problem.padding):
        problem = replace(problem, pad_value=operand.qparams.zero_point)

    epilogue, qparams = epilogue_of(group)
    inside = {value.name for layer in group.layers for value in layer.outputs}
    others = [value for layer in group.layers for value in layer.inputs if value.name not in inside][1:]
    residuals = [
        builder.read(value, layout, epilogue.residual_element)
        for value in others or [source]
        if epilogue.residual
    ]
    fused = replace(problem, epilogue=epilogue if epilogue.features else None)
    if builder.capabilities.lacks(problem) or not builder.capabilities.lacks(fused):
        return launch_group(builder, group, fused, [operand, *residuals], layout, qparams)

    sums = builder.launch(lead.name, lead.kind, problem, [operand], layout, layers=(lead,))
    finish = conversion(problem.output.shape, sums.element, epilogue)
    return builder.launch(
        f"{lead.name}:epilogue",
        "elementwise",
        finish,
        [sums, *residuals],
        layout,
        qparams,
        tuple(group.layers),
        builder.launches[-1],
    )
