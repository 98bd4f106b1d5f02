"""Joins an outline with its weights: as a model for a library to run, or as arrays looked up by name."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tierbench.graph import Quantized, Weights
from tierbench.graph.operators import KINDS
from tierbench.models.onnx import Outline
from tierbench.models.onnx.control_flow import inline_branches
from tierbench.models.onnx.convolution import PADDING_ATTRIBUTE
from tierbench.models.onnx.editing import Editor, LazyModel
from tierbench.models.onnx.inference import Trace, evaluate
from tierbench.models.onnx.nodes import attributes_of, claim_name, nested_nodes, reads
from tierbench.models.onnx.operators import NEWEST_DOMAIN, NEWEST_OPSET, as_standard
from tierbench.models.onnx.quantization import quant_limits
from tierbench.models.onnx.tensors import Node
from tierbench_kernels.precision import Array

_ROUNDINGS = {"ROUND": np.rint, "HALF_EVEN": np.rint, "FLOOR": np.floor, "CEIL": np.ceil, "DOWN": np.trunc}


def runnable_model(outline: Outline, seed: int = 0, expanded: bool = True) -> LazyModel:
    """Returns the model as it was counted: flat, with fixed input shapes, and nodes named as its layers.

    `seed` draws a generated network's weights. Without `expanded`, loops and the standard's functions stay as
    they are, for a library to run.
    """
    model = copy.deepcopy(outline.source.model)
    model.ir_version = max(model.ir_version, 4)  # before that, weights had to be listed as inputs
    inline_branches(model.graph, outline.trace.conditions, outline.trace.expansions if expanded else None)
    for name, value in outline.binding.switches.items():
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    for node in model.graph.node:
        if node.output and (noise := outline.binding.noise.get(node.output[0])) is not None:
            node.CopyFrom(helper.make_node("Constant", [], node.output, value=numpy_helper.from_array(noise)))
    for node in nested_nodes(model.graph.node):
        # The reader added this attribute, and libraries don't know it.
        if node.attribute and node.attribute[-1].name == PADDING_ATTRIBUTE:
            del node.attribute[-1]
    _name_nodes(model.graph, outline.trace)
    _fix_shapes(model, outline)
    return LazyModel(model, outline.source.tensor_reader(seed), outline.source.label)


def _name_nodes(graph: onnx.GraphProto, traced: Trace) -> None:
    layers = {t.name: node.name for node in traced.nodes if isinstance(node, Node) for t in node.outputs}
    taken = set(layers.values())
    for node in graph.node:
        first = next(filter(None, node.output), node.op_type)
        node.name = layers.get(first) or claim_name(node.name or first, taken)


def _fix_shapes(model: onnx.ModelProto, outline: Outline) -> None:
    graph, tensors = model.graph, outline.trace.tensors
    graph.ClearField("value_info")  # it may describe another batch size
    inputs = {value.name: value.type for value in graph.input}
    graph.ClearField("input")
    for name, shape in outline.binding.shapes.items():
        graph.input.append(helper.make_tensor_value_info(name, inputs[name].tensor_type.elem_type, shape))
    # Output shapes are fixed only if no input's values can change them.
    is_static = not (outline.binding.values or outline.binding.run_shapes)
    for value in graph.output:
        if is_static and value.name in tensors and tensors[value.name].known:
            tensor = tensors[value.name]
            value.type.CopyFrom(helper.make_tensor_type_proto(tensor.dtype, tensor.shape))
        elif value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    # Exporters bake the batch size into Reshape targets. The trace has corrected them.
    editor = Editor(model)
    for node in graph.node:
        if node.op_type == "Reshape" and len(node.input) == 2 and node.output[0] in tensors:
            target, result = tensors[node.input[1]].data, tensors[node.output[0]]
            if target is not None and result.known and target.size and 0 < target[0] != result.shape[0]:
                node.input[1] = editor.constant(result.shape, np.int64)


class OnnxWeights(Weights):
    """Loads the constants that a model stores, and evaluates those that its nodes compute from them."""

    def __init__(self, outline: Outline, seed: int) -> None:
        self.outline = outline
        self.model = model = runnable_model(outline, seed)
        self._stored = {tensor.name: tensor for tensor in model.proto.graph.initializer}
        self._producers = {name: node for node in model.proto.graph.node for name in node.output}
        self._traced = outline.trace.tensors

    def __getitem__(self, name: str) -> Array:
        if name in self._stored:
            return self.model.values(self._stored[name])
        if name not in self._producers:
            raise NotImplementedError(f"the value of {name!r} is not stored in the model")
        node, traced = self._producers[name], self._traced.get(name)
        if traced and traced.constant and traced.data is not None:
            return traced.data
        if quantized := self._codes_and_scale(node):
            return np.asarray(quantized.codes.astype(np.float32) * quantized.scale)
        return self._evaluate_node(node, name, {read: self[read] for read in reads(node)})

    def quantized(self, name: str) -> Quantized:
        node = self._producers.get(name)
        if node and (node.op_type == "Transpose" or KINDS.get(node.op_type) == "view"):
            codes, scale = self.quantized(node.input[0])
            others = {read: self[read] for read in node.input[1:] if read}
            if scale.size > 1:
                scale = self._evaluate_node(
                    node, name, {**others, node.input[0]: np.broadcast_to(scale, codes.shape)}
                )
            codes = self._evaluate_node(node, name, {**others, node.input[0]: codes})
            return Quantized(codes, scale if scale.size > 1 else scale.reshape(()))
        return (node and self._codes_and_scale(node)) or super().quantized(name)

    def _codes_and_scale(self, node: onnx.NodeProto) -> Quantized | None:
        if node.op_type == "BipolarQuant":
            return Quantized(_signs(self[node.input[0]]), self[node.input[1]])
        if node.op_type in ("Quant", "IntQuant"):
            values, scale, zero, bits = (self[name] for name in node.input)
            return Quantized(_qonnx_codes(values / scale + zero, bits, attributes_of(node)) - zero, scale)
        if node.op_type == "DequantizeLinear":
            codes, scale, zero = self._linear_operands(node)
            return Quantized(codes.astype(np.int32) - zero.astype(np.int32) if zero.any() else codes, scale)
        return None

    def _linear_operands(self, node: onnx.NodeProto) -> tuple[Array, Array, Array]:
        """Returns the operands of a Q or DQ node, with its scale and zero point made broadcastable."""
        values, scale, *zeros = (self[name] for name in node.input if name)
        attributes = attributes_of(node)
        axis, block = attributes.get("axis", 1) % max(values.ndim, 1), attributes.get("block_size")

        def spread(numbers: Array) -> Array:
            if block:
                return np.repeat(numbers, block, axis).take(range(values.shape[axis]), axis)
            return numbers.reshape((-1, *[1] * (values.ndim - 1 - axis)) if numbers.size > 1 else ())

        return values, spread(scale), spread(zeros[0]) if zeros else np.zeros((), np.uint8)

    def _evaluate_node(self, node: onnx.NodeProto, output: str, feeds: Mapping[str, Array]) -> Array:
        attributes = attributes_of(node)
        # Common operators are evaluated here, because onnx's evaluator takes most of a second to import.
        if node.op_type == "Transpose":
            return feeds[node.input[0]].transpose(attributes.get("perm"))
        if node.op_type == "Cast":
            return feeds[node.input[0]].astype(helper.tensor_dtype_to_np_dtype(attributes["to"]))
        if node.op_type == "Constant" and "value" in attributes:
            return self.model.values(attributes["value"])
        if node.op_type == "QuantizeLinear" and "output_dtype" not in attributes:
            values, scale, zero = self._linear_operands(node)
            if zero.dtype.kind in "iu":
                limits = np.iinfo(zero.dtype)
                return np.asarray(np.clip(np.rint(values / scale) + zero, limits.min, limits.max), zero.dtype)
        try:
            if node.domain == NEWEST_DOMAIN:
                return evaluate(as_standard(node), feeds, [helper.make_opsetid("", NEWEST_OPSET)])[output]
            return evaluate(node, feeds, self.model.proto.opset_import)[output]
        except Exception as error:  # the evaluator may raise any error that NumPy does
            raise NotImplementedError(f"its constant {node.op_type} {node.name!r} has no value") from error


def _signs(values: Array) -> Array:
    return np.asarray(2 * (values >= 0).astype(np.int8) - 1)


def _qonnx_codes(values: Array, bits: Array, attributes: Mapping[str, Any]) -> Array:
    if attributes.get("signed", 1) and (bits == 1).all():
        return _signs(values)
    mode = attributes.get("rounding_mode", b"ROUND").decode().upper()
    if mode not in _ROUNDINGS:
        raise NotImplementedError(f"its weights are rounded by {mode}")
    low, high = quant_limits(1.0 * bits, attributes)
    return np.asarray(_ROUNDINGS[mode](np.clip(values, low, high)))
