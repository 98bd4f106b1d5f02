"""Reads a model's constants: those in its file, and those that its nodes compute from them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tierbench.graph.operators import KINDS
from tierbench.models.onnx.nodes import reads
from tierbench_kernels.precision import Array

_ROUNDINGS = {"ROUND": np.rint, "HALF_EVEN": np.rint, "FLOOR": np.floor, "CEIL": np.ceil, "DOWN": np.trunc}


class Coded(NamedTuple):
    """Numbers as codes x scale. The scale broadcasts to the codes, from which any zero point is taken off."""

    codes: Array
    scale: Array


class StoredValues:
    """Reads constants on demand. It caches none, since most are large and have one reader."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._makers = {name: node for node in model.graph.node for name in node.output}
        self._opsets = list(model.opset_import)

    def __getitem__(self, name: str) -> Array:
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        if name not in self._makers:
            raise NotImplementedError(f"the value of {name!r} is not stored in the model")
        node = self._makers[name]
        if coded := self._decoded(node):
            return np.asarray(coded.codes.astype(np.float32) * coded.scale)
        return self._run(node, name, {read: self[read] for read in reads(node)})

    def coded(self, name: str) -> Coded:
        """A quantized constant's codes, followed through whatever rearranges it."""
        node = self._makers.get(name)
        if node and (node.op_type == "Transpose" or KINDS.get(node.op_type) == "view"):
            codes, scale = self.coded(node.input[0])
            others = {read: self[read] for read in node.input[1:] if read}
            if scale.size > 1:
                scale = self._run(node, name, {**others, node.input[0]: np.broadcast_to(scale, codes.shape)})
            codes = self._run(node, name, {**others, node.input[0]: codes})
            return Coded(codes, scale if scale.size > 1 else scale.reshape(()))
        return (node and self._decoded(node)) or Coded(self[name], np.ones((), np.float32))

    def _decoded(self, node: onnx.NodeProto) -> Coded | None:
        if node.op_type == "BipolarQuant":
            return Coded(_signs(self[node.input[0]]), self[node.input[1]])
        if node.op_type in ("Quant", "IntQuant"):
            values, scale, zero, bits = (self[name] for name in node.input)
            return Coded(_quant(values / scale + zero, bits, _attributes(node)) - zero, scale)
        if node.op_type == "DequantizeLinear":
            codes, scale, zero = self._linear_operands(node)
            return Coded(codes.astype(np.int32) - zero.astype(np.int32) if zero.any() else codes, scale)
        return None

    def _linear_operands(self, node: onnx.NodeProto) -> tuple[Array, Array, Array]:
        """The operands of a QuantizeLinear or DequantizeLinear, with scale and zero point broadcastable."""
        values, scale, *rest = (self[name] for name in node.input if name)
        attributes = _attributes(node)
        axis, block = attributes.get("axis", 1) % max(values.ndim, 1), attributes.get("block_size")

        def spread(numbers: Array) -> Array:
            if block:
                return np.repeat(numbers, block, axis).take(range(values.shape[axis]), axis)
            return numbers.reshape((-1, *[1] * (values.ndim - 1 - axis)) if numbers.size > 1 else ())

        return values, spread(scale), spread(rest[0]) if rest else np.zeros((), np.uint8)

    def _run(self, node: onnx.NodeProto, output: str, feeds: Mapping[str, Array]) -> Array:
        attributes = _attributes(node)
        # The usual ones are done here, because onnx's evaluator takes most of a second to import.
        if node.op_type == "Transpose":
            return feeds[node.input[0]].transpose(attributes.get("perm"))
        if node.op_type == "Cast":
            return feeds[node.input[0]].astype(helper.tensor_dtype_to_np_dtype(attributes["to"]))
        if node.op_type == "Constant" and "value" in attributes:
            return numpy_helper.to_array(attributes["value"])
        if node.op_type == "QuantizeLinear" and "output_dtype" not in attributes:
            values, scale, zero = self._linear_operands(node)
            if zero.dtype.kind in "iu":
                limits = np.iinfo(zero.dtype)
                return np.asarray(np.clip(np.rint(values / scale) + zero, limits.min, limits.max), zero.dtype)
        from onnx.reference import ReferenceEvaluator

        function = helper.make_function("fold", "fold", list(feeds), [output], [node], self._opsets)
        try:
            (result,) = ReferenceEvaluator(function).run(None, dict(feeds), attributes={})
        except Exception as error:  # it raises whatever NumPy does
            raise NotImplementedError(f"its constant {node.op_type} {node.name!r} has no value") from error
        return np.asarray(result)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def _signs(values: Array) -> Array:
    return np.asarray(2 * (values >= 0).astype(np.int8) - 1)


def _quant(values: Array, bits: Array, attributes: Mapping[str, Any]) -> Array:
    signed, narrow = attributes.get("signed", 1), attributes.get("narrow", 0)
    if signed and (bits == 1).all():
        return _signs(values)
    mode = attributes.get("rounding_mode", b"ROUND").decode().upper()
    if mode not in _ROUNDINGS:
        raise NotImplementedError(f"its weights are rounded by {mode}")
    low, high = (narrow - 2.0 ** (bits - 1), 2.0 ** (bits - 1) - 1) if signed else (0, 2.0**bits - 1 - narrow)
    return np.asarray(_ROUNDINGS[mode](np.clip(values, low, high)))
