"""Keeps ONNX Runtime's int8 products exact on x86 without VNNI.

There it adds pairs of uint8 x int8 products in 16 bits, which saturate unless the weights are within 64 of
zero. Its uint8 x uint8 kernels are exact. Its own `session.x64quantprecision` makes the same change as is
made here, but only among its optimisations, and many files converted from TFLite then fail to load.
"""

import functools

import numpy as np
import onnx
from onnx import TensorProto, helper

from tierbench.models.onnx.editing import Editor, LazyModel, plain_session

_LARGEST_SAFE_WEIGHT = 64
# Where an operator's weights and their zero point are among its inputs.
_WEIGHTS = {
    "DequantizeLinear": ((0, 2),),
    "ConvInteger": ((1, 3),),
    "MatMulInteger": ((1, 3),),
    "QLinearConv": ((3, 5),),
    "QLinearMatMul": ((3, 5),),
    "QGemm": ((3, 5),),
    "QAttention": ((1, 7),),
    "DynamicQuantizeMatMul": ((1, 3),),
    "MatMulIntegerToFloat": ((1, 5),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
}


@functools.cache
def saturates() -> bool:
    """Whether the uint8 x int8 kernels saturate on this processor, found by trying them."""
    depth = 64
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, (4, depth))],
        [helper.make_tensor_value_info("y", TensorProto.INT32, (4, 16))],
        [onnx.numpy_helper.from_array(np.full((depth, 16), 127, np.int8), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    (sums,) = plain_session(model).run(None, {"x": np.full((4, depth), 255, np.uint8)})
    return bool((sums != depth * 255 * 127).any())


def make_weights_unsigned(model: LazyModel) -> bool:
    """Add 128 to the int8 weights that could saturate, and to their zero points. True if there were any."""
    editor, changed = model.editor(), set()

    def unsigned(name: str, shape: tuple[int, ...]) -> str:
        values = editor.stored(name)
        return editor.constant(
            (np.zeros(shape) if values is None else values.astype(np.int16)) + 128, np.uint8
        )

    def visit(node: onnx.NodeProto) -> None:
        if not _could_saturate(editor, node):
            return
        for weights, zero in _WEIGHTS[node.op_type]:
            node.input.extend([""] * (zero + 1 - len(node.input)))
            if node.input[zero] and not _is_int8(editor, node, zero):
                continue
            scales = editor.stored(node.input[1]) if node.op_type == "DequantizeLinear" else None
            node.input[weights] = unsigned(node.input[weights], ())
            node.input[zero] = unsigned(node.input[zero], () if scales is None else scales.shape)
            changed.add(node.name)

    editor.rewrite(visit)
    return bool(changed)


def has_wide_weights(model: LazyModel) -> bool:
    """Whether any of its int8 weights are large enough to saturate."""
    editor = model.editor()
    return any(_could_saturate(editor, node) for node in editor.graph.node)


def _could_saturate(editor: Editor, node: onnx.NodeProto) -> bool:
    if node.op_type not in _WEIGHTS:
        return False
    if node.op_type != "DequantizeLinear" and _is_int8(editor, node, 2):
        return False  # its input's zero point is signed, and int8 x int8 is exact
    return any(_is_wide(editor, node, weights) for weights, _ in _WEIGHTS[node.op_type])


def _is_int8(editor: Editor, node: onnx.NodeProto, index: int) -> bool:
    values = editor.stored(node.input[index]) if index < len(node.input) else None
    return values is not None and values.dtype == np.int8


def _is_wide(editor: Editor, node: onnx.NodeProto, index: int) -> bool:
    values = editor.stored(node.input[index])
    if values is None or values.dtype != np.int8 or values.ndim < 2:
        return False
    return max(-int(values.min(initial=0)), int(values.max(initial=0))) > _LARGEST_SAFE_WEIGHT
