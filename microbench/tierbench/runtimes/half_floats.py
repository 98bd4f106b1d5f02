"""Edits a 16-bit network's reference model, to compute in fp32 and to measure the error of rounding.

`add_rounding` adds an input, the dither. Each tensor that our executor stores is multiplied by it, rounded
to 16 bits, and divided by it again. Each dither so gives different rounding errors of the same size.
"""

import functools
from collections.abc import Collection

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from tierbench.graph import Graph
from tierbench.models.onnx.editing import LazyModel, is_placeholder
from tierbench.models.onnx.nodes import nested_graphs, nested_nodes, stored_tensors
from tierbench.plan import IDEAL, make_plan
from tierbench_kernels.precision import ELEMENTS, HALF_FLOATS, Array

DITHERS = (1.0, 0.93, 0.85, 0.77, 0.69, 0.61)  # none is above 1, which could make fp16 overflow
_TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def roundoff(element: str) -> float:
    """Returns the largest relative error of rounding to a float type."""
    return float(ml_dtypes.finfo(ELEMENTS[element].dtype).eps) / 2  # type: ignore[no-untyped-call]


def widen_floats(model: LazyModel, elements: Collection[str]) -> LazyModel:
    """Edits the model in place, so that its tensors of these types are fp32. Returns it with a new reader."""
    narrow = {_TYPES[name] for name in elements}
    own_types: dict[bytes, int] = {}  # of the placeholders, by what they have become
    for tensor in stored_tensors(model.proto):
        if tensor.data_type in narrow and is_placeholder(tensor):
            own_type, tensor.data_type = tensor.data_type, TensorProto.FLOAT
            own_types[tensor.SerializeToString()] = own_type
        elif tensor.data_type in narrow:
            tensor.CopyFrom(numpy_helper.from_array(model.values(tensor).astype(np.float32), tensor.name))
    for graph in nested_graphs(model.proto.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in narrow:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    for nodes in (model.proto.graph.node, *(function.node for function in model.proto.functions)):
        for node in nested_nodes(nodes):
            for entry in node.attribute:
                if entry.name in _TYPE_ATTRIBUTES and entry.i in narrow:
                    entry.i = TensorProto.FLOAT

    def read(tensor: TensorProto) -> Array:
        if (key := tensor.SerializeToString()) not in own_types:
            return model.read(tensor)
        stored = TensorProto.FromString(key)
        stored.data_type = own_types[key]
        return model.read(stored).astype(np.float32)

    return LazyModel(model.proto, read, model.label)


def add_rounding(model: LazyModel, graph: Graph, element: str) -> str:
    """Edits an fp32 model in place, to round what `graph` stores in 16 bits. Returns the dither's name."""
    model.require_opset_13()  # the first that casts to bf16
    editor = model.editor()
    dither, add = editor.unused_name("dither"), editor.node
    steps = [step for step in make_plan(graph, IDEAL).steps if step.kind != "view"]
    stored = {value.name for step in steps for value in step.inputs if value.element in HALF_FLOATS}
    products = [layer for layer in graph.layers if layer.matrices and layer.precision in HALF_FLOATS]
    stored |= {weights.name for layer in products for weights in layer.operands[1:2] if weights}

    @functools.cache
    def rounded(name: str) -> str:
        narrowed = add("Cast", add("Mul", name, dither), to=_TYPES[element])
        return add("Div", add("Cast", narrowed, to=TensorProto.FLOAT), dither)

    def visit(node: onnx.NodeProto) -> None:
        node.input[:] = [rounded(name) if name in stored else name for name in node.input]

    editor.rewrite(visit)
    model.proto.graph.input.append(onnx.helper.make_tensor_value_info(dither, TensorProto.FLOAT, ()))
    return dither
