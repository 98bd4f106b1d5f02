"""Writes the plain nodes that replace a model's compound ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper, numpy_helper

from tierbench.models.onnx.nodes import claim_name, defined_names
from tierbench.models.onnx.operators import NEWEST_DOMAIN
from tierbench.models.onnx.tensors import Node, Tensor


class Writer:
    """Collects nodes in running order. A node that equals an earlier one is not written again."""

    def __init__(self, graph: onnx.GraphProto, tensors: Mapping[str, Tensor], used: set[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.originals: dict[str, tuple[str, ...]] = {}  # for each new node, the nodes that it comes from
        self.replacing: tuple[str, ...] = ()  # the names of the nodes being replaced, the main one first
        self.tensors, self.used = tensors, used
        self.producers = {name: node for node in graph.node for name in node.output}
        self._graph = graph
        self._taken = defined_names(graph) | {node.name for node in graph.node}
        self._written: dict[object, str] = {}

    def __call__(
        self, op: str, *inputs: str | Tensor | None, to: Tensor | None = None, **attributes: Any
    ) -> str:
        """Adds a node and returns the name of its output, which is that of `to` if it is given."""
        names = [each.name if isinstance(each, Tensor) else each or "" for each in inputs]
        while not names[-1]:
            names.pop()
        key = op, *names, repr(attributes)
        if to is None and key in self._written:
            return self._written[key]
        name = claim_name(f"{self.replacing[0]}/{op}", self._taken)
        output = self._written[key] = to.name if to else name
        self.nodes.append(helper.make_node(op, names, [output], name, domain=NEWEST_DOMAIN, **attributes))
        self.originals[name] = self.replacing
        return output

    def constant(self, values: npt.ArrayLike, dtype: npt.DTypeLike = np.int64) -> str:
        array = np.asarray(values, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._written:
            self._written[key] = claim_name("decomposed/constant", self._taken)
            self._graph.initializer.append(numpy_helper.from_array(array, self._written[key]))
        return self._written[key]

    def output(self, node: Node, index: int) -> Tensor | None:
        """Returns a node's output if something reads it."""
        return next((each for each in node.outputs[index : index + 1] if each.name in self.used), None)

    def plus(self, x: str | Tensor, addend: str | Tensor | None) -> str:
        return self("Add", x, addend) if addend else x if isinstance(x, str) else x.name

    def reshape(self, x: str | Tensor, *shape: int, to: Tensor | None = None) -> str:
        return self("Reshape", x, self.constant(shape), to=to)

    def slice(self, x: str | Tensor, start: int, stop: int, step: int = 1, axis: int = -1) -> str:
        return self("Slice", x, *(self.constant([each]) for each in (start, stop, axis, step)))

    def dequantize(
        self, codes: Tensor | None, scale: str | Tensor | None, zero: Tensor | None, axis: int | None = None
    ) -> str:
        return self("DequantizeLinear", codes, scale, zero, axis=axis)

    def float_source(self, codes: Tensor, scale: str | None, zero: Tensor | None) -> onnx.NodeProto | None:
        """Returns the DynamicQuantizeLinear whose three outputs these are, if there is one."""
        node = self.producers.get(codes.name)
        if (
            node
            and node.op_type == "DynamicQuantizeLinear"
            and zero
            and list(node.output[1:]) == [scale, zero.name]
        ):
            self.replacing += (node.name,)
            return node
        return None
