"""Infers the shapes and types of one node's outputs, with onnx's inference or with our own rules."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from tierbench.graph import shape_text
from tierbench.graph.operators import KINDS
from tierbench.models.onnx import attention, convolution, products, quantization
from tierbench.models.onnx.inputs import declared_axes
from tierbench.models.onnx.tensors import (
    ConflictError,
    Node,
    Tensor,
    UncountableError,
    malformed_is_uncountable,
    one_line,
)
from tierbench_kernels.problem import Shape

# The last opset in which reductions take their axes as an attribute, as vendor operators do.
_EQUIVALENT_OPSET = 17


def infer_outputs(node: Node, proto: onnx.NodeProto, read: Sequence[Tensor]) -> list[Tensor]:
    """Returns a tensor for each of the node's outputs. Its shape and type may be unknown."""
    with malformed_is_uncountable():
        is_channels_last = (
            node.op not in _SHAPE_RULES and node.equivalent and node.attributes.get("channels_last")
        )
        node = convolution.channels_first(node) if is_channels_last else node
        if node.operator == "nchwc.Conv" and node.op == "Conv":
            node = convolution.with_channel_padding(node)
        if node.op in _SHAPE_RULES and (node.equivalent or node.op in ("Einsum", "GroupNormalization")):
            outputs = _output_tensors(proto, _SHAPE_RULES[node.op](node), node[0].dtype)
        elif node.equivalent and node.op == "MatMul":
            shape = products.product_shape(node)
            has_labels = node.operator == "LinearClassifier"  # its labels come before its scores
            outputs = _output_tensors(proto, [shape[:1], shape] if has_labels else [shape], node[0].dtype)
        elif node.equivalent:
            outputs = _infer_equivalent(node, proto)
        else:
            outputs = _infer_with_onnx(proto, read, node.opset)
            if not outputs[0].known and KINDS.get(node.op) in ("elementwise", "norm"):
                # onnx has no rule for this operator.
                outputs[:1] = _output_tensors(proto, _elementwise_shapes(node), node[0].dtype)[:1]
        if node.equivalent:
            outputs = [
                Tensor.of(t.name, t.shape, _equivalent_dtype(node, index)) if t.known else t
                for index, t in enumerate(outputs)
            ]
        _check_shapes(node, outputs)
        if is_channels_last:
            outputs[0] = convolution.channels_last(outputs[0])
    # Older opsets give no shape for Dropout's mask, which inference does not compute.
    return outputs[:1] + [
        replace(outputs[0], name=tensor.name) if node.op == "Dropout" and not tensor.known else tensor
        for tensor in outputs[1:]
    ]


def _infer_with_onnx(proto: onnx.NodeProto, read: Sequence[Tensor], opset: int) -> list[Tensor]:
    try:
        schema = onnx.defs.get_schema(proto.op_type, opset)
    except onnx.defs.SchemaError:  # runtimes offered some operators before the standard did
        schema = onnx.defs.get_schema(proto.op_type)
    if not schema.has_type_and_shape_inference_function and schema.has_function:  # type: ignore[attr-defined]
        schema = onnx.defs.get_schema(proto.op_type)  # its newest version may have a rule
    if proto.op_type == "Range":  # its inference takes only scalars, but runtimes allow vectors of one
        read = [
            t if t.data is None or t.size != 1 else replace(t, shape=(), data=t.data.reshape(()))
            for t in read
        ]
    plain = helper.make_node(proto.op_type, proto.input, proto.output)
    plain.attribute.extend(entry for entry in proto.attribute if entry.name in schema.attributes)
    types = {tensor.name: helper.make_tensor_type_proto(tensor.dtype, tensor.shape) for tensor in read}
    data = {t.name: onnx.numpy_helper.from_array(t.data) for t in read if t.data is not None}
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, plain, types, data, opset_imports=[helper.make_opsetid("", opset)]
        )
    except onnx.shape_inference.InferenceError as error:
        if proto.op_type not in KINDS:
            return [Tensor(name) for name in proto.output]
        raise ConflictError(one_line(error)) from None
    except onnx.checker.ValidationError as error:
        raise UncountableError(f"not a valid {proto.op_type}: {one_line(error)}") from None
    return [_tensor(name, found.get(name, onnx.TypeProto())) for name in proto.output]


def _tensor(name: str, type_: onnx.TypeProto) -> Tensor:
    axes = declared_axes(type_)
    if any(dim.dim_value < 0 for dim in type_.tensor_type.shape.dim):
        raise ConflictError("its input is too small to give any output")
    shape = None if axes is None else [axis if isinstance(axis, int) else -1 for axis in axes]
    return Tensor.of(name, shape, type_.tensor_type.elem_type)


def _infer_equivalent(node: Node, proto: onnx.NodeProto) -> list[Tensor]:
    operands = [
        Tensor.of(f"operand{index}", t.shape, t.dtype if t.dtype == TensorProto.BOOL else TensorProto.FLOAT)
        for index, t in enumerate(node.present_operands)
    ]
    equivalent = helper.make_node(node.op, [tensor.name for tensor in operands], proto.output)
    equivalent.attribute.extend(proto.attribute)
    if node.operator == "ConvTransposeWithDynamicPads" and (pads := node.input(2)):
        if pads.data is None:
            return [Tensor(name) for name in proto.output]
        equivalent.attribute.append(helper.make_attribute("pads", pads.data.tolist()))
    return _infer_with_onnx(equivalent, operands, _EQUIVALENT_OPSET)


def _equivalent_dtype(node: Node, index: int) -> int:
    assert node.equivalent is not None
    if node.equivalent.output_scale is not None and (zero := node.input(node.equivalent.output_scale + 1)):
        return zero.dtype
    if node.op == "GroupQueryAttention" and index in (1, 2) and (past := node.optional(3)):
        return past.dtype  # the cache may be quantized
    if node.operator == "LinearClassifier" and index == 0:
        return TensorProto.INT64
    if node.operator == "GemmFloat8":
        return int(node.attributes.get("dtype", TensorProto.FLOAT))
    is_lookup = node.op in ("EmbedLayerNormalization", "GatherBlockQuantized")
    return node.equivalent.dtype or node[2 if is_lookup else 0].dtype


def _check_shapes(node: Node, outputs: list[Tensor]) -> None:
    """Raises for shape conflicts that some versions of onnx accept."""
    if node.op == "Reshape" and outputs[0].known and outputs[0].size != node[0].size:
        raise ConflictError(f"{node[0].shape_text} cannot be reshaped to {outputs[0].shape_text}")
    if node.op in ("Conv", "ConvTranspose"):
        weights = node[1].shape
        channels = weights[1] * node.attributes.get("group", 1) if node.op == "Conv" else weights[0]
        if tuple(kernel := node.attributes.get("kernel_shape") or weights[2:]) != weights[2:]:
            raise UncountableError(
                f"its kernel_shape is {shape_text(kernel)}, but its weights' is {shape_text(weights[2:])}"
            )
        if node[0].shape[1] != channels:
            raise ConflictError(
                f"its weights take {channels} channels, and its input is {node[0].shape_text}"
            )
    if node.op in ("Conv", "MaxPool", "AveragePool") and node[0].size and not outputs[0].size:
        raise ConflictError(f"its window does not fit an input of {node[0].shape_text}")
    if KINDS.get(node.op) == "recurrent" and not node.equivalent:
        products.check_recurrent_weights(node)
    if node.op == "Gemm":
        products.product_shape(node)


def _output_tensors(proto: onnx.NodeProto, shapes: Sequence[Shape], dtype: int) -> list[Tensor]:
    return [
        Tensor.of(name, shapes[index] if index < len(shapes) else None, dtype)
        for index, name in enumerate(proto.output)
    ]


def _elementwise_shapes(node: Node) -> list[Shape]:
    if KINDS[node.op] == "elementwise" and node.op not in ("RotaryEmbedding", "CumSum", "Trilu"):
        return [functools.reduce(np.broadcast_shapes, (tensor.shape for tensor in node.present_operands))]
    return [node[0].shape]


def _causal_conv_shapes(node: Node) -> list[Shape]:
    if any(node.attributes.get(name) for name in ("input_channels", "state_window", "state_length")):
        raise UncountableError("its extended forms are not counted")
    image, past = convolution.channels_first(node)[0], node.optional(3)
    history = (node[1].shape[-1] - 1) * node.attributes.get("dilation", 1)
    return [node[0].shape, past.shape if past else (*image.shape[:-1], history)]


def _upsample_shapes(node: Node) -> list[Shape]:
    return [tuple(size * scale for size, scale in zip(node[0].shape, node.attributes["scales"], strict=True))]


def _skip_norm_shapes(node: Node) -> list[Shape]:
    shape = node[0].shape
    return [shape, (*shape[:-1], 1), (*shape[:-1], 1), shape]


def _embed_norm_shapes(node: Node) -> list[Shape]:
    shape = (*node[0].shape, node[2].shape[1])
    return [shape, shape[:1], shape]


# The output shapes of the operators for which onnx has no rule.
_SHAPE_RULES: dict[str, Callable[[Node], list[Shape]]] = {
    "Einsum": lambda node: [products.product_shape(node)],
    **dict.fromkeys(("ProjectedAttention", "MultiHeadAttention"), attention.attention_shapes),
    "GroupQueryAttention": attention.attention_shapes,
    "GatherBlockQuantized": quantization.gathered_shapes,
    "Projections": products.projection_shapes,
    "Experts": products.expert_shapes,
    "LinearAttention": attention.linear_attention_shapes,
    "CausalConvWithState": _causal_conv_shapes,
    "BlockedUpsample": _upsample_shapes,
    **dict.fromkeys(("ReorderInput", "ReorderOutput"), convolution.reordered_shapes),
    "SkipLayerNormalization": _skip_norm_shapes,
    "EmbedLayerNormalization": _embed_norm_shapes,
    **dict.fromkeys(("Gelu", "Quant", "BipolarQuant", "Trunc", "MultiThreshold"), _elementwise_shapes),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "RotaryEmbedding"), _elementwise_shapes),
    **dict.fromkeys(("BlockedScale", "GroupNormalization"), _elementwise_shapes),
}
