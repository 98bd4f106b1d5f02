"""Chooses the rule that lowers a group.

To support an operator, write a function like `lower_concat` and list it in `_RULES`. A rule raises
NotImplementedError for a form that it cannot lower, which then runs in ONNX Runtime.
"""

from collections.abc import Callable

from tierbench.graph import operators
from tierbench.plan.fusion import Group, is_pointwise
from tierbench.plan.launches import (
    Builder,
    Stored,
)
from tierbench.plan.lowering.common import require_storage, unsupported_form
from tierbench.plan.lowering.elementwise import lower_elementwise, lower_pointwise
from tierbench.plan.lowering.movement import lower_concat, lower_transpose
from tierbench.plan.lowering.norms import lower_norm
from tierbench.plan.lowering.pools import lower_pool
from tierbench.plan.lowering.products import lower_product
from tierbench_kernels.precision import FLOATS

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


def lower_group(builder: Builder, group: Group) -> Stored:
    lead = group.lead
    rule = _RULES.get(lead.operator)
    only_floats = all(value.element in FLOATS for value in (*lead.inputs, *lead.outputs))
    from_index = lead.operator == "Cast" and lead.inputs[0].element == "index" and not lead.outputs[0].integer
    if is_pointwise(lead) or (lead.operator == "Cast" and only_floats) or from_index:
        rule = lower_pointwise
    elif rule is None and lead.kind == "elementwise":
        rule = lower_elementwise
    elif rule is None and lead.kind == "pool" and lead.work and not lead.operator.startswith("QLinear"):
        rule = lower_pool
    if lead.attributes_of(operators.Window).channels_last:
        rule = None
    if rule is None or len(lead.outputs) != 1:
        known = rule or lead.operator in ("Pad", "Cast", "Quant", "QuantizeLinear", "DequantizeLinear")
        raise unsupported_form(lead) if known else NotImplementedError(f"no {lead.operator} kernel")
    for value in group.outputs if from_index else (*lead.inputs, *group.outputs):
        require_storage(builder, value)
    if any(layer.operator in _ARITHMETIC and layer.outputs[0].integer for layer in group.layers):
        raise NotImplementedError("no kernel for arithmetic on integer types, which wraps and truncates")
    return rule(builder, group)


_RULES: dict[str, Callable[[Builder, Group], Stored]] = {
    **dict.fromkeys(("Conv", "Gemm", "MatMul"), lower_product),
    **dict.fromkeys(("Softmax", "LRN"), lower_norm),
    "Concat": lower_concat,
    "Transpose": lower_transpose,
}
