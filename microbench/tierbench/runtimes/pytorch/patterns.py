"""Finds the patterns for which PyTorch has one kernel: attention, norms, GELU, Swish and HardSwish."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch.nn import functional

from tierbench.graph import Graph, Layer, Value, operators
from tierbench.plan.patterns import Dataflow, Pattern, find_functions
from tierbench.runtimes.pytorch.operators import Constants, Function, Tensor

_ACTIVATIONS = {  # by operator, alpha and beta
    ("Swish", 1.0, 0.0): functional.silu,
    ("HardSwish", 0.16667, 0.5): functional.hardswish,
    ("HardSigmoid", 0.16667, 0.5): functional.hardsigmoid,
}


def find_patterns(graph: Graph, constants: Constants) -> Iterator[tuple[Pattern, Function]]:
    """Yields each pattern, with a function that computes it from its merged layer's operands."""
    for pattern in find_functions(graph):
        try:
            function = _fused_function(pattern.merged, constants)
        except NotImplementedError:  # its parts then run one by one
            continue
        yield replace(pattern, merged=replace(pattern.merged, operands=pattern.merged.inputs)), function
    flow = Dataflow(graph)
    for layer in graph.layers:
        if layer.operator == "Softmax" and (found := _match_attention(layer, flow, constants)):
            yield found


def _constant_of(layer: Layer) -> Value | None:
    return next((value for value in layer.operands if value and value not in layer.inputs), None)


def _fused_function(merged: Layer, constants: Constants) -> Function:
    """Returns PyTorch's function for a merged layer. Raises NotImplementedError if it has none."""
    if merged.operator == "Gelu":
        approximate = "tanh" if merged.attributes_of(operators.Gelu).by_tanh else "none"
        return lambda x: functional.gelu(x, approximate=approximate)
    if merged.kind != "norm":
        form = merged.attributes_of(operators.Activation)
        activation: Function | None = _ACTIVATIONS.get(
            (merged.operator, round(form.alpha, 5), round(form.beta, 5))
        )
        if activation is None:
            raise NotImplementedError("PyTorch's function has other coefficients")
        return activation
    if merged.inputs[0].dtype != merged.outputs[0].dtype:
        raise NotImplementedError("it changes the type")
    norm = merged.attributes_of(operators.Normalization)
    row = merged.inputs[0].shape[norm.axis :]
    gain, shift = (value and constants.tensor(value).reshape(row) for value in merged.operands[1:])
    if merged.operator == "RMSNormalization":
        return lambda x: functional.rms_norm(x, row, gain, norm.epsilon)
    return lambda x: functional.layer_norm(x, row, gain, shift, norm.epsilon)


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
