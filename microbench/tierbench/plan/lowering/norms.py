"""Lowers softmax and the norms."""

import math
from dataclasses import replace

from tierbench.graph import operators
from tierbench.plan.fusion import Group
from tierbench.plan.launches import (
    Builder,
    Layout,
    Stored,
)
from tierbench.plan.lowering.common import epilogue_of, float_type, launch_group, move_axes_last
from tierbench_kernels.problem import (
    NormProblem,
)


def lower_norm(builder: Builder, group: Group) -> Stored:
    lead, value = group.lead, group.lead.inputs[0]
    axes = (1,) if lead.operator == "LRN" else lead.attributes_of(operators.Softmax).axes
    layout = Layout.of(value.shape, move_axes_last(builder.order(value), *axes))
    width = math.prod(value.shape[axis] for axis in axes)
    epilogue, qparams = epilogue_of(group)
    problem = NormProblem(
        precision=float_type(value),
        operation="softmax",
        shape=(value.size // max(width, 1), width),
        epilogue=epilogue if epilogue.features else None,
    )
    if lead.operator == "LRN":
        lrn = lead.attributes_of(operators.LocalResponseNorm)
        problem = replace(
            problem, operation="lrn", size=lrn.size, alpha=lrn.alpha, beta=lrn.beta, offset=lrn.bias
        )
    return launch_group(
        builder, group, problem, [builder.read(value, layout, problem.precision)], layout, qparams
    )
