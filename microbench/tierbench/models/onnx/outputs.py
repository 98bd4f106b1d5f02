"""The shapes and types of one node's outputs: onnx's answer where it has one, and rules for the rest."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from tierbench.graph.operators import KINDS
from tierbench.models.onnx import attention, blocks, contraction, fused, layouts, recurrent
from tierbench.models.onnx.axes import declared_axes
from tierbench.models.onnx.tensors import ConflictError, Node, Tensor, UncountableError, by
from tierbench_kernels.problem import Shape

_TWIN_OPSET = 17  # the last in which reductions take their axes as an attribute, as their twins do


def infer_outputs(node: Node, proto: onnx.NodeProto, read: Sequence[Tensor], opset: int) -> list[Tensor]:
    """One tensor for each of the node's outputs, unknown where it can't be told."""
    with malformed_is_uncountable():
        turned = node.op not in _RULES and node.twin and node.attributes.get("channels_last")
        node = layouts.channels_first(node) if turned else node
        node = layouts.padded(node) if node.operator == "nchwc.Conv" and node.op == "Conv" else node
        if node.op in _RULES and (node.twin or node.op in ("Einsum", "GroupNormalization")):
            outputs = _named(proto, _RULES[node.op](node), node[0].dtype)
        elif node.twin and node.op == "MatMul":
            shape = contraction.matmul_shape(node)
            labelled = node.operator == "LinearClassifier"  # its labels come before its scores
            outputs = _named(proto, [shape[:1], shape] if labelled else [shape], node[0].dtype)
        elif node.twin:
            outputs = _ask_about_twin(node, proto)
        else:
            outputs = _ask_onnx(proto, read, opset)
            if not outputs[0].known and KINDS.get(node.op) in ("elementwise", "norm"):
                outputs[:1] = _named(proto, _same(node), node[0].dtype)[:1]  # no version has rules
        if node.twin:
            outputs = [
                Tensor.of(t.name, t.shape, _twin_dtype(node, index)) if t.known else t
                for index, t in enumerate(outputs)
            ]
        _check(node, outputs)
        if turned:
            outputs[0] = layouts.channels_last(outputs[0])
    # Older opsets leave out the shapes of training's by-products, which nothing computes in inference.
    return outputs[:1] + [
        replace(outputs[0], name=tensor.name) if node.op == "Dropout" and not tensor.known else tensor
        for tensor in outputs[1:]
    ]


@contextmanager
def malformed_is_uncountable() -> Iterator[None]:
    """Rules index and divide by what the file says. A node that defies its schema must not be a crash."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise UncountableError(f"its operands or attributes are not valid: {_one_line(error)}") from None


def _ask_onnx(proto: onnx.NodeProto, read: Sequence[Tensor], opset: int) -> list[Tensor]:
    try:
        schema = onnx.defs.get_schema(proto.op_type, opset)
    except onnx.defs.SchemaError:  # runtimes offered some operators before the standard did
        schema = onnx.defs.get_schema(proto.op_type)
    if not schema.has_type_and_shape_inference_function and schema.has_function:  # type: ignore[attr-defined]
        schema = onnx.defs.get_schema(
            proto.op_type
        )  # it is only a function, but a later version may have rules
    if proto.op_type == "Range":  # runtimes take vectors of one value, and the standard's functions give them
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
        raise ConflictError(_one_line(error)) from None
    except onnx.checker.ValidationError as error:
        raise UncountableError(f"not a valid {proto.op_type}: {_one_line(error)}") from None
    return [_tensor(name, found.get(name, onnx.TypeProto())) for name in proto.output]


def _tensor(name: str, type_: onnx.TypeProto) -> Tensor:
    axes = declared_axes(type_)
    if any(dim.dim_value < 0 for dim in type_.tensor_type.shape.dim):
        raise ConflictError("its input is too small to give any output")
    shape = None if axes is None else [axis if isinstance(axis, int) else -1 for axis in axes]
    return Tensor.of(name, shape, type_.tensor_type.elem_type)


def _ask_about_twin(node: Node, proto: onnx.NodeProto) -> list[Tensor]:
    operands = [
        Tensor.of(f"operand{index}", tensor.shape, TensorProto.BOOL if is_condition else TensorProto.FLOAT)
        for index, tensor in enumerate(node.present)
        for is_condition in [tensor.dtype == TensorProto.BOOL]
    ]
    twin = helper.make_node(node.op, [tensor.name for tensor in operands], proto.output)
    twin.attribute.extend(proto.attribute)
    if node.operator == "ConvTransposeWithDynamicPads" and (pads := node.input(2)):
        if pads.data is None:
            return [Tensor(name) for name in proto.output]
        twin.attribute.append(helper.make_attribute("pads", pads.data.tolist()))
    return _ask_onnx(twin, operands, _TWIN_OPSET)


def _twin_dtype(node: Node, index: int) -> int:
    assert node.twin is not None
    if node.twin.output_grid is not None and (zero := node.input(node.twin.output_grid + 1)):
        return zero.dtype
    if node.op == "GroupQueryAttention" and index in (1, 2) and (past := node.optional(3)):
        return past.dtype  # which may be quantized
    if node.operator == "LinearClassifier" and index == 0:
        return TensorProto.INT64
    if node.operator == "GemmFloat8":
        return int(node.attributes.get("dtype", TensorProto.FLOAT))
    looks_up = node.op in ("EmbedLayerNormalization", "GatherBlockQuantized")
    return node.twin.dtype or node[2 if looks_up else 0].dtype


def _check(node: Node, outputs: list[Tensor]) -> None:
    """Misfits that onnx lets through, or did in some of its versions."""
    if node.op == "Reshape" and outputs[0].known and outputs[0].size != node[0].size:
        raise ConflictError(f"{by(node[0].shape)} cannot be reshaped to {by(outputs[0].shape)}")
    if node.op in ("Conv", "ConvTranspose"):
        weights = node[1].shape
        channels = weights[1] * node.attributes.get("group", 1) if node.op == "Conv" else weights[0]
        if tuple(kernel := node.attributes.get("kernel_shape") or weights[2:]) != weights[2:]:
            raise UncountableError(f"its kernel_shape is {by(kernel)}, but its weights' is {by(weights[2:])}")
        if node[0].shape[1] != channels:
            raise ConflictError(f"its weights take {channels} channels, and its input is {by(node[0].shape)}")
    if node.op in ("Conv", "MaxPool", "AveragePool") and node[0].size and not outputs[0].size:
        raise ConflictError(f"its window does not fit an input of {by(node[0].shape)}")
    if node.op in recurrent.GATES and not node.twin:
        recurrent.check_weights(node)
    if node.op == "Gemm":
        contraction.matmul_shape(node)


def _named(proto: onnx.NodeProto, shapes: Sequence[Shape], dtype: int) -> list[Tensor]:
    return [
        Tensor.of(name, shapes[index] if index < len(shapes) else None, dtype)
        for index, name in enumerate(proto.output)
    ]


def _same(node: Node) -> list[Shape]:
    if KINDS[node.op] == "elementwise" and node.op not in ("RotaryEmbedding", "CumSum", "Trilu"):
        return [functools.reduce(np.broadcast_shapes, (tensor.shape for tensor in node.present))]
    return [node[0].shape]


def _causal(node: Node) -> list[Shape]:
    if any(node.attributes.get(name) for name in ("input_channels", "state_window", "state_length")):
        raise UncountableError("its extended forms are not counted")
    image, past = layouts.channels_first(node)[0], node.optional(3)
    history = (node[1].shape[-1] - 1) * node.attributes.get("dilation", 1)
    return [node[0].shape, past.shape if past else (*image.shape[:-1], history)]


def _upsampled(node: Node) -> list[Shape]:
    return [tuple(size * scale for size, scale in zip(node[0].shape, node.attributes["scales"], strict=True))]


def _skip_norm(node: Node) -> list[Shape]:
    shape = node[0].shape
    return [shape, (*shape[:-1], 1), (*shape[:-1], 1), shape]


def _embed_norm(node: Node) -> list[Shape]:
    shape = (*node[0].shape, node[2].shape[1])
    return [shape, shape[:1], shape]


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split()).replace("[ShapeInferenceError] ", "")
    return text[:200].rstrip(". ")


_RULES: dict[str, Callable[[Node], list[Shape]]] = {
    "Einsum": lambda node: [contraction.einsum_shape(node)],
    "ProjectedAttention": attention.projected_shapes,
    "MultiHeadAttention": attention.multi_head_shapes,
    "GroupQueryAttention": attention.grouped_shapes,
    "GatherBlockQuantized": blocks.gathered_shapes,
    "Projections": fused.projection_shapes,
    "Experts": fused.expert_shapes,
    "LinearAttention": fused.linear_attention_shapes,
    "CausalConvWithState": _causal,
    "BlockedUpsample": _upsampled,
    **dict.fromkeys(("ReorderInput", "ReorderOutput"), layouts.reordered_shapes),
    **dict.fromkeys(("BlockedScale", "GroupNormalization"), _same),
    "SkipLayerNormalization": _skip_norm,
    "EmbedLayerNormalization": _embed_norm,
    **dict.fromkeys(("Gelu", "Quant", "BipolarQuant", "Trunc", "MultiThreshold"), _same),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "RotaryEmbedding"), _same),
}
