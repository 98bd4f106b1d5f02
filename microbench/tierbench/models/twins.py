"""A model in the standard operators that libraries run, as it is or retyped to floats."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tierbench.graph import PRODUCT_KINDS
from tierbench.graph.operators import KINDS
from tierbench.models.editing import Editor, with_opset_13
from tierbench.models.evaluating import plain_session, refusing
from tierbench.models.feeds import generated_inputs
from tierbench.models.loading import names_config
from tierbench.models.onnx.inference import Trace
from tierbench.models.onnx.nodes import reads
from tierbench.models.onnx.tensors import Node
from tierbench.models.qonnx import is_qonnx, rewrite_qonnx
from tierbench.models.quantizing import quantized_model
from tierbench.models.spec import ModelSpec
from tierbench.models.values import filled, outline

_MOVES = ("Transpose", "MaxPool", "Concat", "Slice", "Split")  # on codes as well as on floats
_PACKED = ("MatMulNBits", "MatMulBnb4", "MatMulFpQ4", "MatMulPacked", "MatMulBlockQuantized", "QMoE")


def remove_quantizers(model: onnx.ModelProto, traced: Trace) -> None:
    """In place. A quantizer that served as an activation becomes a ReLU. Inputs and outputs keep their types.

    The quantizers of weights stay, for `fold_constants`.
    """
    for node in traced.nodes:
        if node.operator.startswith(_PACKED):
            raise NotImplementedError(
                f"{node.operator} {node.name!r} keeps its weights packed, so the model has no float twin; "
                "give its fp32 original"
            )
        if isinstance(node, Node) and KINDS[node.op] in PRODUCT_KINDS and node[0].dtype != TensorProto.FLOAT:
            operands = TensorProto.DataType.Name(node[0].dtype).lower()
            raise NotImplementedError(
                f"{node.operator} {node.name!r} computes in {operands}, so the model has no float twin; "
                "give its fp32 original"
            )
    remover = _Remover(model, traced)
    remover.editor.rewrite(remover.visit)


def fold_constants(model: onnx.ModelProto) -> None:
    """In place. Left to a library, weights that come of integers would be kept and multiplied as such."""
    graph = model.graph
    flowing = {value.name for value in graph.input}
    fixed, wanted = [], {value.name for value in graph.output}
    for node in graph.node:
        if flowing.isdisjoint(reads(node)):
            fixed.append(node)
        else:
            flowing.update(node.output)
            wanted.update(reads(node))
    names = [name for node in fixed for name in node.output if name in wanted]
    if not names:
        return
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    constants = helper.make_model(
        helper.make_graph(fixed, "constants", [], outputs, graph.initializer),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )
    with refusing("onnxruntime"):
        values = plain_session(constants).run(None, {})
    kept = [node for node in graph.node if not flowing.isdisjoint(node.output)]
    graph.ClearField("node")
    graph.node.extend(kept)
    graph.initializer.extend(map(numpy_helper.from_array, values, names))
    Editor(model).rewrite(lambda node: None)  # which drops what nothing reads now


class _Remover:
    def __init__(self, model: onnx.ModelProto, traced: Trace) -> None:
        self.editor, self.tensors = Editor(model), traced.tensors
        self.results = {value.name for value in model.graph.output}
        self.producers = {name: node.op_type for node in model.graph.node for name in node.output}
        self.floated: set[str] = set()  # codes that are now floats
        self.codes = set(self.results)  # tensors that must keep their types
        for node in reversed(model.graph.node):
            if node.op_type != "DequantizeLinear" and not (
                _moves(node) and self.codes.isdisjoint(node.output)
            ):
                self.codes.update(node.input)
        self.sums: set[str] = set()  # tensors that a product has had a part in
        for node in model.graph.node:
            if KINDS.get(node.op_type) in PRODUCT_KINDS or not self.sums.isdisjoint(node.input):
                self.sums.update(filter(None, node.output))

    def visit(self, node: onnx.NodeProto) -> str | None:
        if not node.input or node.input[0] not in self.tensors or self.tensors[node.input[0]].constant:
            return None
        x = node.input[0]
        if node.op_type == "DequantizeLinear":
            return x if x in self.floated else None
        if _moves(node) and x in self.floated:
            self.floated.update(node.output)
        elif node.op_type == "QuantizeLinear" and node.output[0] not in self.codes:
            self.floated.add(node.output[0])
            zero = self.editor.stored(node.input[2]) if len(node.input) > 2 else np.zeros((), np.uint8)
            clips = zero is not None and zero.dtype.kind in "iu" and (zero == np.iinfo(zero.dtype).min).all()
            return self._activated(node) if clips else x
        elif is_qonnx(node):
            return self._activated(node)
        return None

    def _activated(self, node: onnx.NodeProto) -> str:
        x = node.input[0]
        producer = self.producers.get(x, "")
        is_linear = KINDS.get(producer) in PRODUCT_KINDS or producer in ("BatchNormalization", "Add", "Mul")
        if not is_linear or x not in self.sums or node.output[0] in self.results:
            return x
        if node.op_type == "MultiThreshold":  # it has absorbed the norm that kept the sums from growing
            return self.editor.node("Clip", x, self.editor.constant(0), self.editor.constant(6))
        return self.editor.node("Relu", x)


def _moves(node: onnx.NodeProto) -> bool:
    return node.op_type in _MOVES or KINDS.get(node.op_type) == "view"


def standard_model(spec: ModelSpec, seed: int = 0) -> onnx.ModelProto:
    """A retyped model is calibrated on generated inputs, if at all, and so is for timing only."""
    if spec.retyped not in (None, "fp32", "int8"):
        raise NotImplementedError(f"a library's network can be retyped to fp32 or int8, not {spec.retyped}")
    outlined = outline(spec)
    model = filled(spec, outlined, seed, expanded=bool(spec.retyped))
    has_qonnx = any(map(is_qonnx, model.graph.node))
    if spec.retyped == "int8" and not has_qonnx and _is_int8(spec):
        return model
    if has_qonnx:
        model = with_opset_13(model)
    if spec.retyped:
        remove_quantizers(model, outlined.trace)
    if has_qonnx:
        rewrite_qonnx(model, outlined.trace)
    if spec.retyped:
        fold_constants(model)
    if spec.retyped != "int8":
        return model
    batches = [generated_inputs(spec, seed)]
    if not names_config(spec.model):
        return quantized_model(model, batches)
    # The quantizer visits each channel in Python, and a vocabulary has many. Seeded ones are all alike.
    spared = [layer.name for layer in spec.graph().layers if not layer.matrices]
    return quantized_model(model, batches, spared, per_channel=False)


def _is_int8(spec: ModelSpec) -> bool:
    layers = replace(spec, retyped=None).graph().layers
    return {layer.precision for layer in layers if layer.matrices} == {"int8"}
