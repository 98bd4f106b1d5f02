"""Defines fused and integer operators in plain ones, as a float or QDQ model would have them.

A definition writes nodes that compute a node's outputs. For a form that it does not cover, it raises
NotImplementedError before it writes any, and the node stays.
"""

from collections.abc import Callable

from tierbench.graph import Uncounted
from tierbench.models.onnx import attention_definitions
from tierbench.models.onnx.tensors import Node, Tensor
from tierbench.models.onnx.writing import Writer

INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
_ACTIVATION_PARAMETERS = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


def is_compound(node: Node | Uncounted) -> bool:
    """Whether decomposing may replace the node."""
    if isinstance(node, Uncounted) or (node.operator == "Gelu" and not node.equivalent):
        return False
    return (
        node.operator in DEFINITIONS or node.operator in INTEGER_PRODUCTS
    ) and "is_decomposed" not in node.attributes


def dynamic_product(
    write: Writer, node: Node, x: str, scale: str | Tensor | None, zero: Tensor | None, to: Tensor | None
) -> str:
    """Writes a MatMul or Conv that quantizes the floats `x` itself, with a node's integer weights."""
    if node.op == "Conv":
        return write(
            "Conv", x, write.dequantize(node[1], scale, zero, 0), to=to, quantizes_input=1, **node.attributes
        )
    return write(
        "MatMul", x, write.dequantize(node[1], scale, zero, len(node[1].shape) - 1), to=to, quantizes_input=1
    )


def _integer_matmul(write: Writer, node: Node) -> None:
    """Defines DynamicQuantizeMatMul and MatMulIntegerToFloat."""
    bias, result = node.optional(2), node.outputs[0]
    to = None if bias else result
    scale, zero = (node.input(index) for index in ((2, 3) if node.quantizes_input else (3, 5)))
    if not (scale and len(scale.shape) < 2 and node[1].constant):
        raise NotImplementedError
    if node.quantizes_input:
        product = dynamic_product(write, node, node[0].name, scale, zero, to)
    elif (own := node.input(2)) and (source := write.float_source(node[0], own.name, node.input(4))):
        product = dynamic_product(write, node, source.input[0], scale, zero, to)
    elif own and own.number:
        weights = write.dequantize(node[1], scale, zero, len(node[1].shape) - 1)
        product = write("MatMul", write.dequantize(node[0], own, node.input(4)), weights, to=to)
    else:
        raise NotImplementedError
    if bias:
        write("Add", product, bias, to=result)


def _qlinear(write: Writer, node: Node) -> None:
    """Defines an operator on quantized tensors, each of which is followed by its scale and zero point."""
    attributes = dict(node.attributes)
    opset, last_axis = attributes.pop("opset", 13), len(node[0].shape) - 1
    if attributes.pop("channels_last", 0) or (
        opset < 13 and attributes.get("axis", -1) not in (-1, last_axis)
    ):
        raise NotImplementedError
    index = node.equivalent.output_scale if node.equivalent else None
    assert index is not None
    is_product = node.op in ("Conv", "MatMul", "Gemm")
    if is_product and any(each and len(each.shape) > 1 for each in (node.input(1), node.input(4))):
        raise NotImplementedError
    places = range(2, len(node.inputs), 3) if node.op == "Concat" else range(0, min(index, 6), 3)
    operands = []
    for place in places:
        codes, steps, zeros = map(node.input, range(place, place + 3))
        axis = None
        if is_product and place:  # the weights may have a scale for each output channel
            axis = 0 if node.op == "Conv" or attributes.get("transB") else len(node[1].shape) - 1
        operands.append(write.dequantize(codes, steps, zeros, axis))
    if is_product and (bias := node.optional(2)):
        scale = write("Mul", node.input(1), node.input(4))
        if (alpha := attributes.get("alpha", 1)) != 1:
            scale = write("Mul", scale, write.constant(alpha, "float32"))
        operands.append(write.dequantize(bias, scale, None, max(len(bias.shape) - 1, 0)))
    if node.input(index) is None:
        write(node.op, *operands, to=node.outputs[0], **attributes)
        return
    result = write(node.op, *operands, **attributes)
    zero = node.input(index + 1) or write.constant(0, node.outputs[0].numpy_dtype)
    write("QuantizeLinear", result, node.input(index), zero, to=node.outputs[0])


def _activated_product(write: Writer, node: Node) -> None:
    """Defines FusedConv and FusedGemm."""
    own = {name: value for name, value in node.attributes.items() if not name.startswith("activation")}
    activation = node.attributes.get("activation", b"Identity").decode()
    numbers = node.attributes.get("activation_params") or [
        node.attributes.get(f"activation_{name}") for name in ("alpha", "beta")
    ]
    if activation not in (*_ACTIVATION_PARAMETERS, "Clip", "Identity") or (
        activation == "Clip" and None in numbers
    ):
        raise NotImplementedError
    x = write.plus(write(node.op, *node.inputs[:3], **own), node.input(3))
    bounds = [write.constant(each, node[0].numpy_dtype) for each in numbers] if activation == "Clip" else []
    parameters = dict(zip(_ACTIVATION_PARAMETERS.get(activation, ()), numbers, strict=False))
    write(activation, x, *bounds, to=node.outputs[0], **parameters)


def _fused_matmul(write: Writer, node: Node) -> None:
    operands = []
    for tensor, side in ((node[0], "A"), (node[1], "B")):
        order = list(range(len(tensor.shape)))
        if node.attributes.get(f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if node.attributes.get(f"trans{side}"):
            order[-2:] = order[-2:][::-1]
        operands.append(tensor.name if order == sorted(order) else write("Transpose", tensor, perm=order))
    if (alpha := node.attributes.get("alpha", 1)) == 1:
        write("MatMul", *operands, to=node.outputs[0])
    else:
        write(
            "Mul", write("MatMul", *operands), write.constant(alpha, node[0].numpy_dtype), to=node.outputs[0]
        )


def _gelu(write: Writer, node: Node) -> None:
    approximate = "tanh" if node.operator == "FastGelu" else "none"
    write("Gelu", write.plus(node[0], node.input(1)), to=node.outputs[0], approximate=approximate)


def _quick_gelu(write: Writer, node: Node) -> None:
    alpha = write.constant(node.attributes.get("alpha", 1.702), node[0].numpy_dtype)
    write("Mul", node[0], write("Sigmoid", write("Mul", node[0], alpha)), to=node.outputs[0])


def _simplified_norm(write: Writer, node: Node) -> None:
    if write.output(node, 1):
        raise NotImplementedError
    attributes = {name: node.attributes.get(name) for name in ("axis", "epsilon")}
    write("RMSNormalization", node[0], node[1], to=node.outputs[0], **attributes)


def _skip_norm(write: Writer, node: Node) -> None:
    if write.output(node, 1) or write.output(node, 2):
        raise NotImplementedError
    is_rms = "Simplified" in node.operator
    total = write(
        "Add", write.plus(node[0], node.input(3 if is_rms else 4)), node[1], to=write.output(node, 3)
    )
    operator, shift = ("RMSNormalization", None) if is_rms else ("LayerNormalization", node.input(3))
    write(operator, total, node[2], shift, to=node.outputs[0], epsilon=node.attributes.get("epsilon", 1e-12))


def _embed_norm(write: Writer, node: Node) -> None:
    (batch, tokens), given, mask = node[0].shape, node.input(8), node.input(7)
    constants: list[Tensor | str | None] = [node.input(index) for index in range(2, 7)]
    if node.operator == "QEmbedLayerNormalization":  # five scales follow the mask, and then five zero points
        tables = (node.input(index) for index in range(2, 7))
        constants = [
            t and write.dequantize(t, node.input(8 + i), node.input(13 + i)) for i, t in enumerate(tables)
        ]
        given = None
    vocabulary, places, segments, gain, shift = constants
    assert places
    positions = write("Gather", places, given) if given else write.slice(places, 0, tokens, axis=0)
    words = write.plus(
        write("Gather", vocabulary, node[0]), node.input(1) and write("Gather", segments, node[1])
    )
    total = write("Add", words, positions, to=write.output(node, 2))
    epsilon = node.attributes.get("epsilon", 1e-12)
    write("LayerNormalization", total, gain, shift, to=node.outputs[0], epsilon=epsilon)
    if (lengths := write.output(node, 1)) and mask:
        ones = write(
            "Where",
            write("Equal", mask, write.constant(1, "int32")),
            *(write.constant(x, "int32") for x in (1, 0)),
        )
        write("ReduceSum", ones, write.constant([1]), to=lengths, keepdims=0)
    elif lengths:
        write("Identity", write.constant([0] * batch, "int32"), to=lengths)


DEFINITIONS: dict[str, Callable[[Writer, Node], None]] = {
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _integer_matmul),
    **{
        f"QLinear{op}": _qlinear for op in ("Conv", "MatMul", "Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax")
    },
    **dict.fromkeys(("QGemm", "QLinearConcat", "QLinearAveragePool", "QLinearGlobalAveragePool"), _qlinear),
    **dict.fromkeys(("FusedConv", "FusedGemm"), _activated_product),
    **dict.fromkeys(("FusedMatMul", "TransposeMatMul"), _fused_matmul),
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    "QuickGelu": _quick_gelu,
    "SimplifiedLayerNormalization": _simplified_norm,
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    **dict.fromkeys(("EmbedLayerNormalization", "QEmbedLayerNormalization"), _embed_norm),
    **dict.fromkeys(("Attention", "QAttention"), attention_definitions.attention),
    "MultiHeadAttention": attention_definitions.multi_head_attention,
    "GroupQueryAttention": attention_definitions.group_query_attention,
    "RotaryEmbedding": attention_definitions.rotary_embedding,
}
