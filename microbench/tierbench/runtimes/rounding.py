"""Edits the reference model to show how far a correct implementation's rounding may move the outputs.

`add_nudge` adds an input, the nudge, that shifts every value that is about to be quantized. At 0 it changes
nothing. At 1 or -1 it shifts each value by about as much as a correct implementation may err.

`round_activations` is for products of float activations and quantized weights. A library may round those
activations to int8, as ONNX Runtime does by default, with a scale for each block of a row.
"""

import numpy as np
import onnx
from onnx import TensorProto

from tierbench.graph import PRODUCT_KINDS, Layer
from tierbench.graph.operators import KINDS
from tierbench.models.onnx.editing import Editor
from tierbench.models.onnx.inference import Trace
from tierbench.models.onnx.operators import EQUIVALENTS

INT8_LEVEL = 4  # the accuracy_level at which MatMulNBits rounds its activations
_DEFAULT_BLOCK_SIZE = 32
_TYPES = {"fp32": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
# Runtimes requantize with rounded multipliers and biases, which an int8
# network tolerates. A binary one does not, so QONNX is shifted only by fp32's rounding error.
_INT8_RELATIVE_SHIFT = 1e-4
_QONNX_RELATIVE_SHIFT = 5e-7
_WIDER_RANGE = 1.1
_INT8_ROUNDING = ("QuantizeLinear", "DynamicQuantizeLinear")
_QONNX_ROUNDING = ("Round", "Floor", "Ceil", "Less", "GreaterOrEqual")


def add_nudge(model: onnx.ModelProto, traced: Trace) -> str | None:
    """Edits a standard model in place. Returns the new input's name, or None if the model rounds nothing."""
    nudger = _Nudger(model, traced)
    nudger.editor.rewrite(nudger.visit)
    if not any(nudger.name in node.input for node in model.graph.node):
        return None
    model.graph.input.append(onnx.helper.make_tensor_value_info(nudger.name, TensorProto.FLOAT, ()))
    return nudger.name


class _Nudger:
    def __init__(self, model: onnx.ModelProto, traced: Trace) -> None:
        self.editor, self.tensors = Editor(model), traced.tensors
        self.name = self.editor.unused_name("nudge")
        self.input_dependent = {value.name for value in model.graph.input}
        self.inexact: set[str] = set()  # tensors with a product's rounding errors and no nudge yet
        self.rounded: set[str] = set()  # tensors that lead straight to a QONNX quantizer
        for node in reversed(model.graph.node):
            if node.op_type in _QONNX_ROUNDING or not (
                _is_product(node) or self.rounded.isdisjoint(node.output)
            ):
                self.rounded.update(node.input[:1])

    def visit(self, node: onnx.NodeProto) -> None:
        if self.input_dependent.isdisjoint(node.input) or node.op_type in ("Shape", "Size"):
            return
        self.input_dependent.update(filter(None, node.output))
        x, equivalent = node.input[0], EQUIVALENTS.get((node.domain, node.op_type))
        index = equivalent.output_scale if equivalent else None
        is_fp32 = x not in self.tensors or self.tensors[x].dtype == TensorProto.FLOAT
        if node.op_type == "BatchNormalization" and node.output[0] in self.rounded:
            # Nudge before the norm. After it, the shift would swamp a channel with a tiny gain.
            node.input[0] = self._nudged(x, _QONNX_RELATIVE_SHIFT, self._term_size(x))
            return
        if _is_product(node) or not self.inexact.isdisjoint(node.input):
            self.inexact.update(filter(None, node.output))
        if node.op_type in _INT8_ROUNDING and is_fp32:
            size = self._term_size(x) if x in self.inexact else x
            node.input[0] = self._nudged(x, _INT8_RELATIVE_SHIFT, size)
        elif node.op_type in _QONNX_ROUNDING and is_fp32 and x in self.inexact:
            # Whole numbers are exact sums, and thresholds are often equal to them.
            add = self.editor.node
            size = add("Mul", self._term_size(x), add("Sign", add("Sub", x, add("Floor", x))))
            node.input[0] = self._nudged(x, _QONNX_RELATIVE_SHIFT, size)
        elif index is not None and any(node.input[index : index + 1]):
            scale = node.input[index]  # this operator quantizes internally, so nudge its scale
            node.input[index] = self._nudged(scale, _INT8_RELATIVE_SHIFT, scale)

    def _term_size(self, x: str) -> str:
        """Adds nodes that estimate the size of a sum's terms, which sets its error even if they cancel.

        The estimate is 0 where `x` is 0, because a ReLU's zeros are exact.
        """
        add = self.editor.node
        size = add("Abs", x)
        return add("Add", size, add("Mul", add("Sign", size), add("ReduceMean", size, keepdims=0)))

    def _nudged(self, x: str, share: float, size: str) -> str:
        add = self.editor.node
        return add("Add", x, add("Mul", size, add("Mul", self.name, self.editor.constant(share))))


def _is_product(node: onnx.NodeProto) -> bool:
    equivalent = EQUIVALENTS.get((node.domain, node.op_type))
    return KINDS.get(equivalent.op if equivalent else node.op_type) in PRODUCT_KINDS


def widen_dynamic_ranges(model: onnx.ModelProto) -> bool:
    """Edits the model in place, so that each dynamic quantizer rounds to other levels, as LiteRT's do.

    Returns whether it has any.
    """
    editor = Editor(model)
    quantizers = {
        node.output[0]: node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"
    }
    operands = {name: (node.input[0], *node.output[1:]) for name, node in quantizers.items()}

    def visit(node: onnx.NodeProto) -> None:
        if node.op_type == "DynamicQuantizeLinear":
            node.input[0] = editor.node("Mul", node.input[0], editor.constant(_WIDER_RANGE))
        elif node.input and node.input[0] in operands:
            node.input[0] = editor.node("QuantizeLinear", *operands[node.input[0]])

    editor.rewrite(visit)
    return bool(operands)


def keep_activations(model: onnx.ModelProto) -> None:
    """Edits the model in place, so that no MatMulNBits rounds its activations."""
    for node in model.graph.node:
        for entry in node.attribute if node.op_type == "MatMulNBits" else ():
            if entry.name == "accuracy_level" and entry.i == INT8_LEVEL:
                entry.i = 0


def round_activations(model: onnx.ModelProto, layers: list[Layer]) -> None:
    """Edits the model in place, so that these weight-only layers round their activations to int8."""
    editor, by_name = Editor(model), {layer.name: layer for layer in layers}
    add, constant = editor.node, editor.constant
    blocks = {
        name: entry.i
        for node in model.graph.node
        for entry in node.attribute
        if entry.name == "block_size" and entry.i
        for name in node.output
    }

    def visit(node: onnx.NodeProto) -> None:
        layer = by_name.get(node.name)
        if layer is None or not layer.inputs[0].size:
            return
        x, depth = node.input[0], layer.inputs[0].shape[-1]
        block = blocks.get(node.output[0]) or blocks.get(node.input[1], _DEFAULT_BLOCK_SIZE)
        shape = constant([-1, 1, depth if depth % block else block], np.int64)
        rows = add("Reshape", add("Cast", x, to=TensorProto.FLOAT), shape)
        scale = add("Add", add("Div", add("GlobalMaxPool", add("Abs", rows)), constant(127)), constant(1e-30))
        rounded = add("Mul", add("Floor", add("Add", add("Div", rows, scale), constant(0.5))), scale)
        node.input[0] = add(
            "Cast", add("Reshape", rounded, add("Shape", x)), to=_TYPES[layer.inputs[0].element]
        )

    editor.rewrite(visit)
