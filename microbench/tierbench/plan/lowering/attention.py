"""Lowers attention, which reads its heads where they lie and writes them merged."""

import math
from dataclasses import replace
from itertools import accumulate
from typing import Any

from tierbench.graph import UNIT_QPARAMS, Layer, Value
from tierbench.graph.operators import DotProductAttention, Heads
from tierbench.plan.fusion import Group
from tierbench.plan.launches import Builder, Layout, Stored, literal, permuted
from tierbench.plan.lowering.common import epilogue_of, launch_group, read_operand, unsupported_form
from tierbench_kernels.precision import FLOATS
from tierbench_kernels.problem import AttentionProblem, CopyProblem, ElementwiseProblem, Shape
from tierbench_kernels.problem.attention import HEAD_AXES

_LAYOUTS = ("tokens", "heads")
# Adding this to a score leaves nothing of the score, so it does the work of a mask that replaces scores.
_OVERWHELMING = -1e30


def lower_attention(builder: Builder, group: Group) -> Stored:
    lead, form = group.lead, group.lead.attributes
    if not isinstance(form, DotProductAttention):
        raise unsupported_form(lead)
    tensors = [value for value in lead.operands[:3] if value]
    precision, masks = _precision(builder, lead, form, tensors), []
    floats = precision if precision in FLOATS else None
    (batch, _, queries, key_depth), (*_, keys, value_depth) = form.query.shape, form.value.shape
    fields = _band_fields(form, queries, keys)
    if tensors[0] in lead.inputs and len(set(tensors)) == 1 and _is_packed(form, tensors[0]):
        inputs, fields["packed"] = [builder.read(tensors[0], Layout(), floats)], True
    else:
        inputs = []
        for name, tensor in zip(("query", "key", "value"), tensors, strict=True):
            choices = (*_LAYOUTS, "transposed") if name == "key" else _LAYOUTS
            stored, layout = _read_heads(builder, lead, tensor, getattr(form, name), choices, floats)
            inputs.append(stored)
            fields[f"{name}_layout"] = layout
    if mask := (*lead.operands, None)[3]:
        fields["mask"] = (*(1, 1, 1, 1, *mask.shape)[-4:-1], keys)
        masks = [_additive_mask(builder, lead, form, mask, fields["mask"])]

    written = {name: _layout_for(form.output, name) for name in _LAYOUTS}
    fields["output_layout"] = name = min(written, key=lambda name: written[name] != Layout())
    epilogue, qparams = epilogue_of(group)
    if builder.retyped and precision == "int8" and qparams == UNIT_QPARAMS:
        epilogue = replace(epilogue, scale=True)  # its codes have no scale of their own
    problem = AttentionProblem(
        precision=precision,
        batch=batch,
        heads=form.heads,
        key_heads=form.kv_heads,
        queries=queries,
        keys=keys,
        key_depth=key_depth,
        value_depth=value_depth,
        scale=form.scale,
        epilogue=epilogue if epilogue.features else None,
        **fields,
    )
    return launch_group(builder, group, problem, [*inputs, *masks], written[name], qparams)


def _precision(builder: Builder, lead: Layer, form: DotProductAttention, tensors: list[Value]) -> str:
    """Returns int8 only if the model rounds its probabilities, because the int8 kernel must."""
    elements = {builder.find(each).element if each in lead.inputs else "fp32" for each in tensors}
    if elements.isdisjoint(FLOATS) and (form.probabilities or builder.retyped):
        return "int8"
    if (form.products or form.probabilities) and not builder.retyped:
        raise NotImplementedError("no kernel rounds the scores of float attention")
    return lead.precision if lead.precision in FLOATS else "fp32"


def _band_fields(form: DotProductAttention, queries: int, keys: int) -> dict[str, Any]:
    """Any band is a causal window, whose last key is `offset` after the query."""
    if form.earliest is None and form.latest is None:
        return {}
    latest = keys - 1 if form.latest is None else form.latest
    if form.earliest is None:
        return {"causal": True, "offset": latest} if latest < keys - 1 else {}
    return {"causal": True, "offset": latest, "window": latest - form.earliest + 1}


def _is_packed(form: DotProductAttention, tensor: Value) -> bool:
    """Whether each row of the tensor is one token's queries, then its keys, then its values."""
    parts = form.query, form.key, form.value
    *starts, row = accumulate((each.shape[1] * each.shape[3] for each in parts), initial=0)
    batch, _, tokens, _ = form.query.shape
    for heads, start in zip(parts, starts, strict=True):
        strides = zip(heads.shape, heads.strides, (tokens * row, heads.shape[3], row, 1), strict=True)
        if (heads.offset, heads.shape[2]) != (start, tokens) or any(n > 1 and a != b for n, a, b in strides):
            return False
    return tensor.size == batch * tokens * row


def _layout_for(heads: Heads, name: str) -> Layout:
    """Returns the layout that puts heads which fill their tensor in one of the kernel's orders."""
    order = _model_order(heads)
    return Layout.of(permuted(heads.shape, order), tuple(map(order.index, HEAD_AXES[name])))


def _model_order(heads: Heads) -> tuple[int, ...]:
    return tuple(sorted(range(4), key=lambda axis: -heads.strides[axis]))


def _read_heads(
    builder: Builder, lead: Layer, tensor: Value, heads: Heads, choices: tuple[str, ...], floats: str | None
) -> tuple[Stored, str]:
    """Returns a query, key or value, and the name of its layout. It is copied only if no choice fits it."""
    order = _model_order(heads)
    is_dense = Heads.dense(permuted(heads.shape, order)).strides == permuted(heads.strides, order)
    if is_dense and math.prod(heads.shape) == tensor.size:
        current = builder.find(tensor).layout if tensor in lead.inputs else None
        name = min(choices, key=lambda name: _layout_for(heads, name) != current)
        return read_operand(builder, lead, tensor, _layout_for(heads, name), floats), name
    source = read_operand(builder, lead, tensor, Layout(), floats)
    problem = CopyProblem(
        precision=source.element,
        source_shape=tensor.shape,
        shape=permuted(heads.shape, HEAD_AXES["tokens"]),
        strides=permuted(heads.strides, HEAD_AXES["tokens"]),
        offset=heads.offset,
    )
    copy = builder.copy(f"{tensor.name}:heads", problem, [source], Layout())
    return replace(copy, qparams=source.qparams), "tokens"


def _additive_mask(
    builder: Builder, lead: Layer, form: DotProductAttention, mask: Value, shape: Shape
) -> Stored:
    """Returns what to add to the scores, for every key. Layers that share a mask share this too."""
    stored, own = read_operand(builder, lead, mask, Layout(), "fp32"), mask.shape or (1,)
    if form.mask != "add":
        choices = [literal(0.0), literal(min(form.fill, _OVERWHELMING))][:: 1 if form.mask == "keep" else -1]
        select = ElementwiseProblem(operation="where", shape=own, input_shapes=(own, (1,), (1,)))
        stored = builder.copy(f"{mask.name}:additive", select, [stored, *choices], Layout())
    if own[-1] != shape[-1]:
        stored = builder.copy(f"{mask.name}:expand", CopyProblem.expanded(own, shape), [stored], Layout())
    return stored
