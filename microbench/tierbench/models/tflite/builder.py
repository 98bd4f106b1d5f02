"""Builds the ONNX graph of a TFLite file, and hides its layouts and its quantization from the rules.

TFLite's images are NHWC, and ONNX's convolutions take NCHW. Each tensor stays in the layout in which it was
written, and is transposed only for a reader that needs the other. So a network has a Transpose at each end at
most, which the executor absorbs, since it holds images with their channels last.

A rule sees only real numbers. A quantized tensor is read through DequantizeLinear and written through
QuantizeLinear, which is the QDQ form that the executor and the libraries run in integers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tierbench.models.onnx.nodes import claim_name
from tierbench.models.onnx.tensors import is_small
from tierbench.models.tflite.file import Operator, Quantization, Tensor, TfliteFile
from tierbench_kernels.precision import Array

Order = tuple[int, ...]  # for each axis in ONNX, that axis in TFLite; empty for TFLite's own order
NHWC: Order = ()
NCHW: Order = (0, 3, 1, 2)
_DOMAIN = "tflite"  # of the operators without a rule, which the ONNX reader lists as uncounted
_IR_VERSION = 10
# ONNX Runtime fails to optimise some int8 graphs in the newer opset, so only these types get it.
_OPSET, _NEWER_OPSET, _NEWER_TYPES = 20, 21, (TensorProto.INT4, TensorProto.INT16, TensorProto.UINT16)
_WIDENED_NOTE = "its fp16 weights are widened to fp32 when it loads, as LiteRT does"


class Builder:
    def __init__(self, file: TfliteFile) -> None:
        self.notes: dict[str, None] = {}
        # If so, a tensor's declared shape gives only its rank and its channels.
        self.has_dynamic_sizes = any(tensor.dynamic_axes - {0} for tensor in file.inputs)
        self.scope = ""  # starts the names of new nodes
        self._file = file
        self._taken = {tensor.name for tensor in file.tensors}
        self._nodes: list[onnx.NodeProto] = []
        self._declared: list[onnx.ValueInfoProto] = []
        self._constants: dict[str, tuple[Array, np.dtype[Any]]] = {}  # the values, and the type to give them
        self._codes: dict[Tensor, dict[Order, str]] = {}  # the first entry is the one that was written
        self._weights: dict[tuple[Tensor, Order], str] = {}
        self._reals: dict[tuple[Tensor, Order], str] = {}
        self._folded: dict[Tensor, Tensor] = {}  # the constant that each DEQUANTIZE of one reads

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes(operator, 1, *inputs, **attributes)[0]

    def nodes(self, operator: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        """Adds a node with `count` outputs, and returns their names."""
        names = [claim_name(f"{self.scope}/{operator}", self._taken) for _ in range(max(count, 1))]
        self._nodes.append(helper.make_node(operator, inputs, names[:count], names[0], **attributes))
        return names

    def constant(self, values: Any, dtype: Any = np.float32, name: str = "") -> str:
        name = claim_name(name or f"{self.scope}/constant", self._taken)
        self._constants[name] = np.asarray(values), np.dtype(dtype)
        return name

    def integers(self, values: Any) -> str:
        return self.constant(values, np.int64)

    def order(self, *tensors: Tensor) -> Order:
        """Returns the layout in which an operator that takes either should read these tensors."""
        written = [next(iter(self._codes[each])) for each in tensors if each in self._codes]
        return NCHW if NCHW in written and max(each.rank for each in tensors) == 4 else NHWC

    def is_constant(self, tensor: Tensor) -> bool:
        return tensor in self._folded or (tensor.stored is not None and tensor not in self._codes)

    def codes(self, tensor: Tensor, order: Order = NHWC) -> str:
        """Returns a tensor in its stored type. One of a lower rank than `order` gains leading axes."""
        if self.is_constant(tensor):
            return self._stored(tensor, order)
        if tensor not in self._codes:
            if not tensor.is_plain:
                raise NotImplementedError(f"{tensor.name!r} is a state")
            raise ValueError(f"nothing produces {tensor.name!r}")
        forms = self._codes[tensor]
        if order not in forms:
            written, name = next(iter(forms.items()))
            if tensor.rank < len(order):
                name = self.node("Unsqueeze", name, self.integers(range(len(order) - tensor.rank)))
            axes = order or range(len(written))
            forms[order] = self.node("Transpose", name, perm=[axis_in(written, axis) for axis in axes])
        return forms[order]

    def _stored(self, tensor: Tensor, order: Order) -> str:
        if (tensor, order) not in self._weights:
            source = self._folded.get(tensor, tensor)
            values = source.values()
            if order and values.ndim:
                values = values.reshape((1,) * (len(order) - values.ndim) + values.shape).transpose(order)
            dtype = source.dtype if source.quantization else tensor.dtype
            self._weights[tensor, order] = self.constant(values, dtype, f"{tensor.name}:stored")
        return self._weights[tensor, order]

    def real(self, tensor: Tensor, order: Order = NHWC) -> str:
        """Returns a tensor, dequantized if it is quantized."""
        codes, stored = self.codes(tensor, order), self._folded.get(tensor, tensor)
        if stored.quantization is None:
            return codes
        if (tensor, order) not in self._reals:
            axis = axis_in(order, stored.quantization.axis + max(len(order) - stored.rank, 0))
            self._reals[tensor, order] = self.dequantize(
                codes, stored.quantization._replace(axis=axis), stored.dtype
            )
        return self._reals[tensor, order]

    def indices(self, tensor: Tensor) -> str:
        """Returns a tensor as int64, which ONNX wants for shapes and axes."""
        if self.is_constant(tensor):
            return self.integers(tensor.values())
        return self.node("Cast", self.codes(tensor), to=TensorProto.INT64)

    def dequantize(self, codes: str, quantization: Quantization, dtype: Any) -> str:
        return self._quantizer("DequantizeLinear", codes, quantization, dtype)

    def requantized(self, real: str, like: Tensor) -> str:
        """Rounds a rule's intermediate result as `like` is rounded, if that is quantized."""
        if like.quantization is None:
            return real
        codes = self._quantizer("QuantizeLinear", real, like.quantization, like.dtype)
        return self.dequantize(codes, like.quantization, like.dtype)

    def _quantizer(self, operator: str, name: str, quantization: Quantization, dtype: Any) -> str:
        scales, zero_points, axis = quantization
        if scales.size == 1:
            return self.node(operator, name, self.constant(scales[0]), self.constant(zero_points[0], dtype))
        return self.node(operator, name, self.constant(scales), self.constant(zero_points, dtype), axis=axis)

    def write(self, tensor: Tensor, real: str, order: Order = NHWC) -> None:
        """Gives a tensor its value, which is quantized if the tensor is."""
        if tensor.quantization:
            quantization = tensor.quantization._replace(axis=axis_in(order, tensor.quantization.axis))
            real = self._quantizer("QuantizeLinear", real, quantization, tensor.dtype)
        self._define(tensor, real, order)

    def _define(self, tensor: Tensor, name: str, order: Order = NHWC) -> None:
        if tensor in self._codes or tensor in self._folded:
            raise ValueError(f"{tensor.name!r} is written twice")
        self._codes[tensor] = {order: name}

    def fold(self, tensor: Tensor, constant: Tensor) -> None:
        """Makes a tensor stand for a constant's real values, so that each reader can lay them out."""
        constant.values()  # which raises unless they are plain
        self._folded[tensor] = constant
        if constant.dtype == np.float16:
            self.notes[_WIDENED_NOTE] = None

    def add_uncounted(self, operator: Operator) -> None:
        """Adds an operator without a rule. Its outputs' declared shapes let the later layers be counted."""
        inputs = []
        for tensor in filter(None, operator.inputs):
            is_readable = tensor.is_plain and tensor.dtype is not None
            if tensor in self._codes or is_readable:
                inputs.append(self.codes(tensor))
        names = self.nodes(operator.name, len(operator.outputs), *inputs, domain=_DOMAIN)
        for tensor, name in zip(operator.outputs, names, strict=False):
            self._define(tensor, name)
            # A converter that does not know a custom operator's shapes leaves them empty.
            if tensor.shape:
                self._declared.append(_value_info(tensor, name))

    def declare_input(self, tensor: Tensor) -> onnx.ValueInfoProto:
        self._define(tensor, tensor.name)
        return _value_info(tensor, tensor.name)

    def finish(self, inputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        outputs, renamed = [], dict[str, str]()
        for tensor in dict.fromkeys(self._file.outputs):
            self.scope = tensor.name
            name = self.codes(tensor)
            if name != tensor.name:
                if name in renamed or name in self._constants or any(name == each.name for each in inputs):
                    name = self.node("Identity", name)
                renamed[name] = tensor.name
            outputs.append(helper.make_tensor_value_info(tensor.name, _onnx_type(tensor.dtype), None))

        # A rule that gave up may have left nodes that nothing reads.
        nodes, needed = [], set(renamed)
        for node in reversed(self._nodes):
            if node.domain == _DOMAIN or not needed.isdisjoint(node.output):
                needed.update(node.input)
                for names in (node.input, node.output):
                    names[:] = [renamed.get(name, name) for name in names]
                nodes.append(node)
        declared = [value for value in self._declared if value.name not in renamed]
        for value in (value for value in self._declared if value.name in renamed):
            next(each for each in outputs if each.name == renamed[value.name]).type.CopyFrom(value.type)
        constants = [self._initializer(name) for name in self._constants if name in needed]
        graph = helper.make_graph(nodes[::-1], "main", inputs, outputs, constants, value_info=declared)
        is_newer = any(constant.data_type in _NEWER_TYPES for constant in constants)
        opsets = [helper.make_opsetid("", _NEWER_OPSET if is_newer else _OPSET)]
        opsets += [helper.make_opsetid(_DOMAIN, 1)] * any(node.domain == _DOMAIN for node in nodes)
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _initializer(self, name: str) -> TensorProto:
        """Returns a small constant with its values, and a large one as a placeholder."""
        values, dtype = self._constants[name]
        tensor = TensorProto(name=name, dims=values.shape, data_type=_onnx_type(dtype))
        if is_small(values.shape, tensor.data_type):
            return numpy_helper.from_array(self.read(tensor), name)
        tensor.external_data.add(key="tflite")
        return tensor

    def read(self, placeholder: TensorProto) -> Array:
        values, dtype = self._constants[placeholder.name]
        return np.asarray(values, dtype, order="C")


def axis_in(order: Order, axis: int) -> int:
    """Returns where one of TFLite's axes lies in this layout."""
    return order.index(axis % len(order)) if order else axis


def _onnx_type(dtype: np.dtype[Any] | None) -> int:
    return TensorProto.STRING if dtype is None else helper.np_dtype_to_tensor_dtype(dtype)


def _value_info(tensor: Tensor, name: str) -> onnx.ValueInfoProto:
    axes: list[int | str | None] = [
        None if axis in tensor.dynamic_axes else size for axis, size in enumerate(tensor.shape)
    ]
    if 0 in tensor.dynamic_axes and tensor.rank > 1:
        axes[0] = "batch"
    return helper.make_tensor_value_info(name, _onnx_type(tensor.dtype), axes)
