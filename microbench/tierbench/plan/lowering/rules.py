"""Chooses the rule that lowers a group.

To support an operator, write a function like `lower_concat` and list it in `_RULES`. A rule raises
NotImplementedError for a form that it cannot lower, which then runs in ONNX Runtime.
"""

from collections.abc import Callable
from typing import TypeAlias

from tierbench.graph import Layer, operators
from tierbench.plan.fusion import Group, is_pointwise
from tierbench.plan.launches import Builder, Stored
from tierbench.plan.lowering import movement
from tierbench.plan.lowering.attention import lower_attention
from tierbench.plan.lowering.common import is_index, require_storage, unsupported_form
from tierbench.plan.lowering.elementwise import lower_elementwise, lower_pointwise, lower_rotary
from tierbench.plan.lowering.indices import lower_index_cast
from tierbench.plan.lowering.norms import lower_norm, lower_reduction
from tierbench.plan.lowering.pools import lower_pool
from tierbench.plan.lowering.products import lower_product
from tierbench_kernels.precision import FLOATS

_Rule: TypeAlias = Callable[[Builder, Group], Stored]

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs")
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), lower_product),
    **dict.fromkeys(("Softmax", "LogSoftmax", "LRN", "LayerNormalization", "RMSNormalization"), lower_norm),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax"), lower_reduction),
    **dict.fromkeys(("Resize", "Upsample"), movement.lower_resize),
    "Attention": lower_attention,
    "Concat": movement.lower_concat,
    "Expand": movement.lower_expand,
    "Gather": movement.lower_gather,
    "GatherND": movement.lower_gather_nd,
    "Not": lower_index_cast,
    "Pad": movement.lower_pad,
    "RotaryEmbedding": lower_rotary,
    "Slice": movement.lower_slice,
    "Split": movement.lower_split,
    "Tile": movement.lower_tile,
    "Transpose": movement.lower_transpose,
}
# Any other rule is never given indices or masks.
_TAKING_INDICES = (
    *(lower_attention, lower_elementwise, lower_index_cast, lower_reduction, movement.lower_expand),
    *(movement.lower_gather, movement.lower_gather_nd, movement.lower_slice, movement.lower_split),
    movement.lower_tile,
)


def lower_group(builder: Builder, group: Group) -> Stored:
    lead, rule = group.lead, _rule(group.lead)
    if rule is None or not lead.inputs or (len(lead.outputs) != 1 and lead.operator != "Split"):
        known = rule or lead.operator in ("Cast", "Quant", "QuantizeLinear", "DequantizeLinear")
        raise unsupported_form(lead) if known else NotImplementedError(f"no {lead.operator} kernel")
    for value in (*lead.inputs, *group.outputs):
        is_cast = lead.operator == "Cast" and value in lead.inputs
        if not (is_index(value) and (rule in _TAKING_INDICES or is_cast)):
            require_storage(builder, value)
    if any(layer.operator in _ARITHMETIC and layer.outputs[0].integer for layer in group.layers):
        raise NotImplementedError("no kernel for arithmetic on integer types, which wraps and truncates")
    return rule(builder, group)


def _rule(layer: Layer) -> _Rule | None:
    if layer.attributes_of(operators.Window).channels_last:
        return None
    if is_pointwise(layer):
        return lower_pointwise
    if layer.operator == "Cast":
        if is_index(layer.outputs[0]):
            return lower_index_cast
        from_floats = all(value.element in FLOATS for value in (*layer.inputs, *layer.outputs))
        from_index = any(map(is_index, layer.inputs)) and not layer.outputs[0].integer
        return lower_pointwise if from_floats or from_index else None
    if layer.kind == "pool" and layer.work and not layer.operator.startswith("QLinear"):
        return lower_pool
    return _RULES.get(layer.operator, lower_elementwise if layer.kind == "elementwise" else None)
