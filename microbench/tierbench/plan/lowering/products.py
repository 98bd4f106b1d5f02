"""Lowers convolutions and matrix products."""

import math
from dataclasses import replace

from tierbench.graph import Layer, Value, operators
from tierbench.plan.fusion import Group
from tierbench.plan.launches import Builder, Layout, Stored, channels_last, conversion
from tierbench.plan.lowering.common import epilogue_of, image_layouts, launch_group, unsupported_form
from tierbench.plan.preparing import product_problem
from tierbench_kernels.precision import FLOATS, common_element
from tierbench_kernels.problem import ConvProblem, GemmProblem, Problem, TransposedConvProblem


def lower_product(builder: Builder, group: Group) -> Stored:
    lead = group.lead
    activations = {value.name: value for value in lead.inputs}
    left, right = (value and activations.get(value.name) for value in lead.operands[:2])
    if left is None or not lead.work:
        raise unsupported_form(lead)
    if right is None:
        problem, operands, layout = _by_weights(builder, lead, left)
    elif lead.kind == "gemm":
        problem, operands, layout = _by_activations(builder, lead, left, right)
    else:
        raise NotImplementedError("its weights are not constant")
    return _launch_with_epilogue(builder, group, problem, operands, layout)


def _by_weights(builder: Builder, lead: Layer, source: Value) -> tuple[Problem, list[Stored], Layout]:
    """Returns the problem, its input, and the layout of its result."""
    problem, weights = product_problem(lead) if lead.effect else None, lead.operands[1]
    transposes = lead.attributes_of(operators.MatMul).transpose_a
    if isinstance(problem, ConvProblem):
        input_layout, layout = image_layouts(problem)
    elif isinstance(problem, TransposedConvProblem):
        order = channels_last(len(source.shape))
        input_layout, layout = (Layout.of(each.shape, order) for each in (source, lead.outputs[0]))
    elif isinstance(problem, GemmProblem) and weights and len(weights.shape) == 2:
        input_layout, layout = builder.find(source).layout, Layout()
        if transposes:
            input_layout = Layout.of(source.shape, (1, 0))
        elif input_layout.of_rows(problem.m) is None:  # else the weights' rows are permuted to match
            input_layout = Layout()
    else:
        raise unsupported_form(lead)

    element = problem.inputs[0].element.name
    operand = builder.read(source, input_layout, element if element in FLOATS else None)
    if common_element(operand.element, element) != element:
        raise NotImplementedError(f"its input is {operand.element}, but its kernel takes {element}")
    if transposes:
        operand = replace(operand, layout=Layout())
    if isinstance(problem, ConvProblem) and any(problem.padding):
        problem = replace(problem, pad_value=operand.qparams.zero_point)
    if isinstance(problem, TransposedConvProblem):
        problem = replace(problem, zero_point=operand.qparams.zero_point)
    return problem, [operand], layout


def _by_activations(
    builder: Builder, lead: Layer, left: Value, right: Value
) -> tuple[Problem, list[Stored], Layout]:
    """Returns the problem, its two inputs, and the layout of its result.

    A leading axis that only one operand has joins that operand's rows or columns, so nothing is repeated.
    """
    form = lead.attributes_of(operators.MatMul)
    if lead.effect is None and (form != operators.MatMul() or any(lead.operands[2:])):
        raise unsupported_form(lead)
    rank = max(len(left.shape), len(right.shape), 2)
    shapes = left.shape, right.shape if right.shape[1:] else (*right.shape, 1)
    first, second = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    leading, last_two = range(rank - 2), (rank - 2, rank - 1)
    shared = [axis for axis in leading if first[axis] == second[axis]]
    rows = [axis for axis in leading if first[axis] > second[axis]]
    columns = [axis for axis in leading if first[axis] < second[axis]]
    m, left_k = last_two[::-1] if form.transpose_a else last_two
    right_k, n = last_two[::-1] if form.transpose_b else last_two

    # Integer sums would need each call's row and column sums to remove a zero point.
    stored = [builder.find(value) for value in (left, right)]
    integers = all(each.element not in FLOATS and each.qparams.zero_point == 0 for each in stored)
    floats = None if integers and lead.effect else lead.precision if lead.precision in FLOATS else "fp32"
    problem = GemmProblem(
        precision=floats or "int8",
        batch=math.prod(first[axis] for axis in shared),
        m=math.prod(first[axis] for axis in (*rows, m)),
        n=math.prod(second[axis] for axis in (*columns, n)),
        k=first[left_k],
        constant=False,
    )
    operands = [
        builder.read(left, Layout.of(first, (*shared, *rows, m, left_k)), floats),
        builder.read(right, Layout.of(second, (*shared, right_k, *columns, n)), floats),
    ]
    result = (*map(max, first[:-2], second[:-2]), first[m], second[n])
    return problem, operands, Layout.of(result, (*shared, *rows, rank - 2, *columns, rank - 1))


def _residuals(builder: Builder, group: Group, layout: Layout, element: str) -> list[Stored]:
    """Returns the tensor that the group's epilogue adds, if there is one."""
    inside = {value.name for layer in group.layers for value in layer.outputs}
    for layer in group.layers:
        if layer.effect and layer.effect.epilogue.residual:
            operands = layer.operands[2:] if layer is group.lead else layer.operands
            name = next(value.name for value in operands if value and value.name not in inside)
            if addend := next((value for value in layer.inputs if value.name == name), None):
                return [builder.read(addend, layout, element)]
            return [Stored(name, element, layout, constant=True)]
    return []


def _launch_with_epilogue(
    builder: Builder, group: Group, problem: Problem, operands: list[Stored], layout: Layout
) -> Stored:
    lead = group.lead
    epilogue, qparams = epilogue_of(group)
    residuals = _residuals(builder, group, layout, epilogue.residual_element)
    fused = replace(problem, epilogue=epilogue if epilogue.features else None)
    if builder.capabilities.lacks(problem) or not builder.capabilities.lacks(fused):
        return launch_group(builder, group, fused, [*operands, *residuals], layout, qparams)

    sums = builder.launch(lead.name, lead.kind, problem, operands, layout, layers=(lead,))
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
