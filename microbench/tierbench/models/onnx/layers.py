"""Turns traced nodes into layers."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from onnx import TensorProto

from tierbench.graph import Layer, Uncounted, Value, Work, operators
from tierbench.graph.operators import KINDS, Kind
from tierbench.models.onnx import attention, blocks, contraction, fused, recurrent, windows
from tierbench.models.onnx.effects import effect, own_effect
from tierbench.models.onnx.inference import Trace
from tierbench.models.onnx.operators import SELECTING
from tierbench.models.onnx.outputs import malformed_is_uncountable
from tierbench.models.onnx.products import Products, quantizes_input
from tierbench.models.onnx.tensors import Node, Tensor, UncountableError
from tierbench_kernels.precision import ELEMENTS, precision_for, widest
from tierbench_kernels.problem import ConversionProblem, ElementwiseProblem

_PRODUCTS: dict[str, Callable[[Node], Products | None]] = {
    "Conv": windows.convolution,
    "DeformConv": windows.convolution,
    "CausalConvWithState": windows.causal_convolution,
    "ConvTranspose": windows.transposed_convolution,
    "Gemm": contraction.matmul,
    "MatMul": contraction.matmul,
    "Einsum": contraction.einsum,
    "Projections": fused.projections,
    "Experts": fused.experts,
    "LinearAttention": fused.linear_attention,
    "Attention": attention.standard,
    "ProjectedAttention": attention.projected,
    "MultiHeadAttention": attention.multi_head,
    "GroupQueryAttention": attention.grouped,
    **dict.fromkeys(("RNN", "LSTM", "GRU"), recurrent.recurrence),
}
_PICKED: dict[str, Callable[[Node], dict[str, int]]] = {
    "Experts": fused.expert_elements,
    "GatherBlockQuantized": blocks.gathered_elements,
    **dict.fromkeys(("RotaryEmbedding", "GroupQueryAttention"), attention.rotary_elements),
}


def lower(trace: Trace) -> tuple[tuple[Layer, ...], tuple[Uncounted, ...], tuple[str, ...]]:
    """The layers, the nodes that could not be counted, and notes."""
    used = set(trace.outputs)
    for node in trace.nodes:
        used.update(node.inputs if isinstance(node, Uncounted) else _flowing_names(node))
    layers: list[Layer] = []
    uncounted: list[Uncounted] = []
    counted_weights: set[str] = set()
    too_wide = 0
    for node in trace.nodes:
        if isinstance(node, Uncounted):
            uncounted.append(node)
            continue
        try:
            with malformed_is_uncountable():
                layer = _layer(node, used)
        except UncountableError as error:
            held = _values(tensor for tensor in node.inputs if tensor and tensor.constant)
            uncounted.append(Uncounted(node.name, node.operator, str(error), _flowing_names(node), held))
            continue
        weights = sum(value.size for value in layer.matrices if value.name not in counted_weights)
        counted_weights.update(value.name for value in layer.matrices)
        layers.append(replace(layer, weights=weights).recounted())
        too_wide += bool(layer.macs) and (node[0].bits > 32 or node[0].element == "index")
    note = f"{too_wide} of its products are on doubles or wide integers, and are taken as fp32"
    return tuple(layers), tuple(uncounted), (note,) if too_wide else ()


def _layer(node: Node, used: set[str]) -> Layer:
    """All but its counts of weights and bytes."""
    read = [tensor for tensor in node.inputs[: 1 if node.op == "CastLike" else None] if tensor]
    written = [tensor for tensor in node.outputs if tensor.name and not tensor.constant]
    inputs = _values(tensor for tensor in read if not tensor.constant)
    outputs = _values([tensor for tensor in written if tensor.name in used] or written[:1])
    if not outputs:
        raise UncountableError("it has no outputs")
    products = _PRODUCTS[node.op](node) if node.op in _PRODUCTS else None
    matrices = _values(tensor for tensor in products.matrices if tensor.constant) if products else ()
    # int64 constants are axes, shapes and offsets: settings, not data.
    stored = _values(tensor for tensor in read if tensor.constant and tensor.dtype != TensorProto.INT64)
    weights = {value.name for value in matrices}
    if products:
        kind, precision, work = KINDS[node.op], products.precision, products.work
    else:
        numbers = [value.element for value in inputs if value.element != "index"]
        element = widest(*numbers or [outputs[0].element])
        kind, precision = _kind(node), precision_for(element, element)
        work = _work(node, kind, precision)
    return Layer(
        name=node.name,
        operator=node.operator,
        kind=kind,
        precision=precision,
        inputs=inputs,
        outputs=outputs,
        work=work,
        weights=0,
        weight_bytes=0,
        activation_bytes=0,
        matrices=matrices,
        constants=() if kind == "view" else tuple(each for each in stored if each.name not in weights),
        selects=node.op in SELECTING,
        effect=own_effect(node, products) if products else None if kind == "view" else effect(node),
        operands=tuple(replace(each.value(), name=each.name) if each else None for each in node.inputs),
        attributes=_attributes(node),
        picked=_PICKED[node.op](node) if node.op in _PICKED else {},
    )


def _attributes(node: Node) -> operators.Attributes | None:
    """With ONNX's defaults filled in, wherever the opset keeps them: in attributes or in operands."""
    op, kind, get = node.op, KINDS[node.op], node.attributes.get
    if kind == "conv" or op.endswith("Pool"):
        return windows.window_attributes(node)
    if kind == "gemm":
        transposes = bool(get("transA")), bool(get("transB"))
        return operators.MatMul(*transposes, get("alpha", 1.0), get("beta", 1.0), quantizes_input(node))
    if kind == "attention":
        return operators.Attention(masked=any(node.inputs[3:5]))
    if op in ("Softmax", "LogSoftmax") and (rank := len(node[0].shape)):
        axis = get("axis", -1 if node.opset >= 13 else 1) % rank
        return operators.Softmax((axis,) if node.opset >= 13 else tuple(range(axis, rank)))
    if op == "LRN":
        return operators.LocalResponseNorm(
            get("size", 1), get("alpha", 1e-4), get("beta", 0.75), get("bias", 1.0)
        )
    if kind == "norm":
        return operators.Normalization(get("epsilon", 1e-5), int(get("num_groups", 1)))
    if op == "Gelu":
        return operators.Gelu(by_tanh=get("approximate") == b"tanh")
    if op == "Concat":
        return operators.Concat(get("axis", 1) % len(node[0].shape))
    if op == "Transpose":
        return operators.Transpose(tuple(get("perm") or range(len(node[0].shape))[::-1]))
    if op == "Pad":
        given, fill, axes = node.optional(1), node.optional(2), node.optional(3)
        pads = given.data.tolist() if given and given.data is not None and not axes else get("pads", ())
        value = fill.number if fill else get("value", 0)
        return operators.Pad(tuple(pads), get("mode", b"constant").decode(), value)
    return None


def _kind(node: Node) -> Kind:
    """An operator's usual kind, unless this node leaves the stored values as they are."""
    if node.op == "Einsum":
        return "movement" if len(node.present) == 1 else "elementwise"
    kind = KINDS[node.op]
    if not node.present or node[0].constant:
        return "movement" if kind == "view" else kind
    source, result = node[0], node.outputs[0]
    same_width = (source.element, source.bits) == (result.element, result.bits)
    if node.op == "Transpose":
        order = node.attributes.get("perm") or range(len(source.shape))[::-1]
        moved = [axis for axis in order if source.shape[axis] != 1]
        unchanged = moved == sorted(moved)
    elif node.op == "DequantizeLinear":
        unchanged = source.bits == result.bits
    elif node.op in ("QuantizeLinear", "Quant"):
        unchanged = same_width and source.grid is not None and source.grid == result.grid
    else:
        unchanged = node.op in ("Cast", "CastLike") and source.dtype == result.dtype
    return "view" if unchanged else kind


def _work(node: Node, kind: Kind, precision: str) -> tuple[Work, ...]:
    result = node.outputs[0]
    if kind == "pool":
        return windows.pooling(node, precision)
    if kind == "elementwise":
        operands = node.present[: 1 if node.op in _PICKED else None]
        shapes = tuple(tensor.shape for tensor in operands if not tensor.constant or tensor.size > 1)
        operation = node.op.lower()
        return (
            Work(
                ElementwiseProblem(
                    precision=precision, operation=operation, shape=result.shape, input_shapes=shapes
                )
            ),
        )
    if kind == "conversion" and {node[0].element, result.element} <= ELEMENTS.keys():
        source, target = node[0].element, result.element
        return (
            Work(ConversionProblem(precision=precision, shape=result.shape, source=source, target=target)),
        )
    return ()


def _values(tensors: Iterable[Tensor]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(tensor.value() for tensor in tensors))


def _flowing_names(node: Node) -> tuple[str, ...]:
    return tuple(tensor.name for tensor in node.inputs if tensor and not tensor.constant)
