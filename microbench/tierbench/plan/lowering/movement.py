"""Lowers layers that only move values."""

import math
from dataclasses import replace

from tierbench.graph import Value, operators
from tierbench.plan.fusion import Group
from tierbench.plan.launches import (
    Builder,
    Layout,
    Stored,
    permuted,
)
from tierbench.plan.lowering.common import float_type, launch_group
from tierbench_kernels.precision import FLOATS, common_element
from tierbench_kernels.problem import (
    ConcatProblem,
)


def lower_concat(builder: Builder, group: Group) -> Stored:
    lead, shape = group.lead, group.lead.outputs[0].shape
    activations = {value.name: value for value in lead.inputs}
    parts: list[Value] = [activations.get(value.name, value) for value in filter(None, lead.operands)]
    found = list(map(builder.find, parts))
    element = common_element(*(stored.element for stored in found))
    if lead.outputs[0].element in FLOATS or len({stored.qparams for stored in found}) > 1:
        element = float_type(lead.outputs[0])
    order = builder.order(parts[0])
    rows = math.prod(permuted(shape, order)[: order.index(lead.attributes_of(operators.Concat).axis)])
    floats = element if element in FLOATS else None
    inputs = [builder.read(part, Layout.of(part.shape, order), floats) for part in parts]
    widths = tuple(part.size // max(rows, 1) for part in parts)
    problem = ConcatProblem(precision=element, rows=rows, widths=widths)
    return launch_group(builder, group, problem, inputs, Layout.of(shape, order), inputs[0].qparams)


def lower_transpose(builder: Builder, group: Group) -> Stored:
    """Gives the tensor a new layout in place of moving its values, so it usually needs no kernel call."""
    value = group.lead.inputs[0]
    order = builder.order(value)
    axes = group.lead.attributes_of(operators.Transpose).order
    stored = builder.read(value, Layout.of(value.shape, order))
    return replace(stored, layout=Layout.of(group.lead.outputs[0].shape, tuple(map(axes.index, order))))
