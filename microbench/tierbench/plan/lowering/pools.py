"""Lowers pooling."""

from dataclasses import replace

from tierbench.graph import Layer, operators
from tierbench.plan.fusion import Group
from tierbench.plan.launches import Builder, Stored, dequantizing
from tierbench.plan.lowering.common import epilogue_of, image_layouts, launch_group, stored_element
from tierbench_kernels.precision import FLOATS
from tierbench_kernels.problem import PoolProblem


def lower_pool(builder: Builder, group: Group) -> Stored:
    lead, value = group.lead, group.lead.inputs[0]
    problem = lead.work[0].problem
    assert isinstance(problem, PoolProblem)
    input_layout, layout = image_layouts(problem)
    counts = _counts_padding(lead, problem)
    pads_with_zero_point = counts and builder.find(value).qparams.zero_point != 0
    operand = builder.read(value, input_layout, "fp32" if pads_with_zero_point else None)
    problem = replace(problem, precision=operand.element, counts_padding=counts)
    unchanged = stored_element(group.outputs[0]) == operand.element and group.outputs == lead.outputs
    if unchanged and (problem.operation == "max" or operand.element in FLOATS):
        return launch_group(builder, group, problem, [operand], layout, operand.qparams)
    epilogue, qparams = epilogue_of(group)
    if problem.operation == "average" and epilogue.output == "ternary":
        epilogue = replace(epilogue, scale=True)  # a retyped network's averages would all round to zero
    problem = replace(problem, epilogue=dequantizing(epilogue, operand.qparams))
    return launch_group(builder, group, problem, [operand], layout, qparams)


def _counts_padding(lead: Layer, problem: PoolProblem) -> bool:
    """Whether an average pool includes padding in its divisor.

    Padding that is added only to round the output size up never counts.
    """
    window = lead.attributes_of(operators.Window)
    if not window.counts_padding or not any(problem.padding):
        return False
    pads = window.pads
    end_pads = pads[2:] if len(pads) == 4 else (0, pads[1])
    if any(pads) and any(used > given for used, given in zip(problem.padding[2:], end_pads, strict=True)):
        raise NotImplementedError("no kernel for an average that counts only a part of its padding")
    return any(pads)
