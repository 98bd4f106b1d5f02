"""ONNX graphs of any number of layers, in the forms that strain a reader or a planner in different ways."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_CHANNELS = 8


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.inputs = ["x"]

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, values: Any) -> str:
        self.weights.append(numpy_helper.from_array(values, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def conv(self, image: str, side: int = 3, pad: int = 1) -> str:
        weights = self.constant(np.ones((_CHANNELS, _CHANNELS, side, side), np.float32))
        return self.add("Conv", image, weights, pads=[pad] * 4)


def _chain(graph: _Graph, layers: int) -> str:
    """With explicit padding and pooling, each of which the plan treats in a pass of its own."""
    last = "x"
    for _ in range(layers // 4):
        padded = graph.add("Pad", last, graph.constant(np.array([0, 0, 1, 1] * 2, np.int64)))
        last = graph.add("MaxPool", graph.add("Relu", graph.conv(padded, pad=0)), kernel_shape=[1, 1])
    return last


def _residual(graph: _Graph, layers: int) -> str:
    """Every tensor of the trunk has two readers, so the paths through it double with each block."""
    last = "x"
    for _ in range(layers // 5):
        branch = graph.conv(graph.add("Relu", graph.conv(last)), side=1, pad=0)
        last = graph.add("Relu", graph.add("Add", branch, last))
    return last


def _wide(graph: _Graph, layers: int) -> str:
    """One input has thousands of readers, whose results are all alive until one layer joins them."""
    branches = [graph.add("Relu", graph.conv("x")) for _ in range(layers // 2 - 1)]
    return graph.add("GlobalAveragePool", graph.add("Concat", *branches, axis=1))


def _absorbed(graph: _Graph, layers: int) -> str:
    """All its layers join the first one's step."""
    last = graph.conv("x")
    for number in range(1, layers):
        last = graph.add("Identity" if 2 * number < layers else "Relu", last)
    return last


def _many_inputs(graph: _Graph, layers: int) -> str:
    last = "x"
    for number in range(layers // 2):
        graph.inputs.append(f"x{number}")
        last = graph.add("Add", graph.conv(graph.inputs[-1]), last)
    return last


FAMILIES: dict[str, Callable[[_Graph, int], str]] = {
    "chain": _chain,
    "residual": _residual,
    "wide": _wide,
    "absorbed": _absorbed,
    "inputs": _many_inputs,
}


def save(family: str, layers: int, folder: Path) -> Path:
    graph = _Graph()
    result = FAMILIES[family](graph, layers)
    shape: list[str | int] = ["batch", _CHANNELS, 8, 8]
    images = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in graph.inputs]
    output = helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, None)
    proto = helper.make_graph(graph.nodes, family, images, [output], graph.weights)
    path = folder / f"{family}-{layers}.onnx"
    onnx.save(helper.make_model(proto, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
