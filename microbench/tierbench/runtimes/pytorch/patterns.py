"""Finds the patterns for which PyTorch has one kernel: attention, norms, GELU, Swish and HardSwish."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch.nn import functional

from tierbench.graph import Graph, Layer, Value, operators
from tierbench.plan.patterns import Dataflow, Pattern, find_functions
from tierbench.runtimes.pytorch.operators import Constants, Function, Tensor, function_for

_ACTIVATIONS = {"Gelu": functional.gelu, "Swish": functional.silu, "HardSwish": functional.hardswish}


def find_patterns(graph: Graph, constants: Constants) -> Iterator[tuple[Pattern, Function]]:
    """Yields each pattern, with a function that computes it from its merged layer's operands."""
    on_host = Constants(constants.array, torch.device("cpu"), "fp32")
    for pattern in find_functions(graph):
        try:
            if _matches_parts(pattern, _fused_function(pattern, on_host), on_host):
                yield pattern, _fused_function(pattern, constants)
        except (NotImplementedError, RuntimeError, ValueError):  # its parts then run one by one
            continue
    flow = Dataflow(graph)
    for layer in graph.layers:
        if layer.operator == "Softmax" and (found := _match_attention(layer, flow, constants)):
            yield found


def _constant_of(layer: Layer) -> Value | None:
    return next((value for value in layer.operands if value and value not in layer.inputs), None)


def _fused_function(pattern: Pattern, constants: Constants) -> Function:
    if pattern.merged.operator in _ACTIVATIONS:
        activation: Function = _ACTIVATIONS[pattern.merged.operator]
        return activation
    names, row = [part.operator for part in pattern.parts], pattern.merged.inputs[0].shape[-1:]
    tail = pattern.parts[names.index("Div") + 1 :] if "Sub" in names else ()
    added, *affine = map(_constant_of, (pattern.parts[names.index("Add")], *tail))
    if added is None or None in affine:
        raise NotImplementedError("it has no constant epsilon, gain or bias")
    epsilon = constants.array(added.name).item()
    if pattern.merged.operator == "RMSNormalization":
        gain = _constant_of(pattern.parts[-1])
        scale = constants.tensor(gain).reshape(row) if gain else None
        return lambda x: functional.rms_norm(x, row, scale, epsilon)
    vectors = [constants.tensor(value).reshape(row) for value in affine if value]
    return lambda x: functional.layer_norm(x, row, *vectors, eps=epsilon)


def _matches_parts(pattern: Pattern, function: Function, constants: Constants) -> bool:
    """Whether `function` gives the same result as the pattern's layers on random data.

    A pattern is matched by its operators alone, so this is what checks its constants and axes.
    """
    (source,) = pattern.merged.inputs
    x = 2 * torch.randn(source.shape, generator=torch.Generator().manual_seed(0)) + 1
    tensors = {source.name: x}
    for part in pattern.parts:
        operands = [
            v and (tensors[v.name] if v.name in tensors else constants.tensor(v)) for v in part.operands
        ]
        result = tensors[part.outputs[0].name] = function_for(part, constants)(*operands)
    return bool(result.shape == x.shape and torch.allclose(function(x), result, rtol=2e-3, atol=2e-3))


def _match_attention(softmax: Layer, flow: Dataflow, constants: Constants) -> tuple[Pattern, Function] | None:
    """Matches a MatMul, an optional constant scale and added mask, a softmax over the keys, and a MatMul."""
    shape, context = softmax.outputs[0].shape, flow.sole_reader(softmax.outputs[0])
    if (
        len(shape) != 4
        or softmax.attributes_of(operators.Softmax).axes != (3,)
        or not _is_activation_matmul(context)
    ):
        return None
    assert context
    parts, masks, scale = [softmax, context], list[Value](), 1.0
    layer = flow.writer_if_sole_reader(softmax.inputs[0])
    if layer and layer.operator == "Add" and layer.operands[0] != layer.operands[1]:
        sides = [value for value in layer.operands if value]
        sides.sort(key=lambda value: not _computes_scores(flow.writer_if_sole_reader(value), flow))
        parts, masks, layer = [layer, *parts], sides[1:], flow.writer_if_sole_reader(sides[0])
    if layer and _is_scalar_scaling(layer):
        factor = _constant_of(layer)
        assert factor
        scale = float(constants.array(factor.name).item()) ** (1 if layer.operator == "Mul" else -1)
        parts, layer = [layer, *parts], flow.writer_if_sole_reader(layer.inputs[0])
    if not (layer and _is_activation_matmul(layer)) or context.operands[0] != softmax.outputs[0]:
        return None
    operands = (*layer.inputs, context.inputs[1], *masks)
    if layer.outputs[0].shape != shape or any(each.shape[:-2] != shape[:2] for each in operands[:3]):
        return None
    merged = replace(
        context,
        operator="Attention",
        kind="attention",
        inputs=(*operands[:3], *(mask for mask in masks if mask in parts[-3].inputs)),
        operands=operands,
        work=layer.work + context.work,
        effect=None,
    )

    def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        heads = _with_dense_rows([queries, keys.mT, values])
        mask = None if mask is None else mask.expand(shape)
        return functional.scaled_dot_product_attention(*heads, mask, scale=scale)

    return Pattern("Attention", (layer, *parts), merged, ()), attend


def _is_activation_matmul(layer: Layer | None) -> bool:
    return layer is not None and layer.operator == "MatMul" and len(layer.inputs) == 2


def _is_scalar_scaling(layer: Layer) -> bool:
    factor = _constant_of(layer) if layer.operator in ("Mul", "Div") else None
    return (
        factor is not None and factor.size == 1 and (layer.operator == "Mul" or factor == layer.operands[1])
    )


def _computes_scores(layer: Layer | None, flow: Dataflow) -> bool:
    return _is_activation_matmul(
        flow.writer_if_sole_reader(layer.inputs[0]) if layer and _is_scalar_scaling(layer) else layer
    )


def _with_dense_rows(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the tensors with a contiguous last axis, which the fused attention kernels require."""
    return [each if each.stride(-1) == 1 else each.contiguous() for each in tensors]
