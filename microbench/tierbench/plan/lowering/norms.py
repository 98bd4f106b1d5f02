"""Lowers the layers that work along some axes of a tensor: softmax, the norms and reductions."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tierbench.graph import Value, operators
from tierbench.plan.fusion import Group
from tierbench.plan.launches import Builder, Layout, Stored
from tierbench.plan.lowering.common import (
    epilogue_of,
    float_type,
    is_index,
    launch_group,
    move_axes_last,
    storing,
    unsupported_form,
)
from tierbench.plan.lowering.indices import fits_floats
from tierbench_kernels.problem import NormProblem, ReduceProblem, Shape

_NORMS = {
    "Softmax": "softmax",
    "LogSoftmax": "log-softmax",
    "LRN": "lrn",
    "LayerNormalization": "layer-norm",
    "RMSNormalization": "rms-norm",
}
_REDUCTIONS = {"ReduceMean": "mean", "ReduceSum": "sum", "ReduceMax": "max"}


def lower_norm(builder: Builder, group: Group) -> Stored:
    lead, value, form = group.lead, group.lead.inputs[0], group.lead.attributes
    epilogue, qparams = epilogue_of(group)
    axes: Sequence[int]
    if isinstance(form, operators.LocalResponseNorm):
        axes, fields = (1,), {"size": form.size, "alpha": form.alpha, "beta": form.beta, "offset": form.bias}
    elif isinstance(form, operators.Normalization):
        axes, fields = range(form.axis, len(value.shape)), {"epsilon": form.epsilon}
        gain, shift = (*lead.operands, None)[1:3]
        varies_by_row = any(math.prod(each.shape[: -len(axes)]) > 1 for each in (gain, shift) if each)
        is_statistic = lead.outputs[0].shape != value.shape  # only its mean or its deviation is read
        if lead.inputs != lead.operands[:1] or varies_by_row or is_statistic:
            raise unsupported_form(lead)
        epilogue = replace(epilogue, scale=epilogue.scale or bool(gain), bias=epilogue.bias or bool(shift))
    else:
        axes, fields = lead.attributes_of(operators.Softmax).axes, {}
    rows, shape = _read_rows(builder, value, axes)
    problem = NormProblem(
        precision=rows.element,
        operation=_NORMS[lead.operator],  # type: ignore[arg-type]
        shape=shape,
        epilogue=storing(epilogue, rows.element),
        **fields,  # type: ignore[arg-type]
    )
    return launch_group(builder, group, problem, [rows], rows.layout, qparams)


def lower_reduction(builder: Builder, group: Group) -> Stored:
    lead, value, axes = group.lead, group.lead.inputs[0], group.lead.attributes_of(operators.Axes).axes
    counts = lead.operator != "ReduceMean" and fits_floats(builder, lead, value)
    if axes is None or len(lead.inputs) > 1 or (not counts if is_index(value) else value.integer):
        raise unsupported_form(lead)
    rows, shape = _read_rows(builder, value, sorted(axes, key=builder.order(value).index))
    epilogue, qparams = epilogue_of(group)
    problem = ReduceProblem(
        precision=rows.element,
        operation=_REDUCTIONS[lead.operator],  # type: ignore[arg-type]
        shape=shape,
        epilogue=storing(epilogue, rows.element),
    )
    reduced = tuple(1 if axis in axes else size for axis, size in enumerate(value.shape))
    return launch_group(builder, group, problem, [rows], Layout.of(reduced, builder.order(value)), qparams)


def _read_rows(builder: Builder, value: Value, axes: Sequence[int]) -> tuple[Stored, Shape]:
    """Returns the value as a matrix of floats, whose rows span `axes`."""
    layout = Layout.of(value.shape, move_axes_last(builder.order(value), *axes))
    width = math.prod(value.shape[axis] for axis in axes)
    return builder.read(value, layout, float_type(value)), (value.size // max(width, 1), width)
