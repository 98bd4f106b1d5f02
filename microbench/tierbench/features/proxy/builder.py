"""The network builder for proxies. It runs each node as it is added, so weights can be scaled to their input.

It writes each precision in the form that quantizers export and runtimes fuse. As in tierbench's own
quantizer, 8-bit activations are uint8, and 8-bit weights stay within 64 of zero.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper
from onnx.helper import np_dtype_to_tensor_dtype

from tierbench.errors import InputError
from tierbench.models.builder import OPSET, NetworkBuilder, Tensor
from tierbench.models.onnx.editing import plain_session
from tierbench_kernels.precision import Array, Precision
from tierbench_kernels.problem import Shape

FLOAT_TYPES: dict[str, Any] = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
_LARGEST_INTEGER = {"int8": 63, "int4": 7, "ternary": 1}
_MAX_WEIGHT_BYTES = 2_000_000_000  # with the nodes, within the 2 GiB of an ONNX file
_EVALUATION_OPSET = 21
_MIN_WEIGHT_MAGNITUDE = 0.1  # magnitudes run from this to 0.6, so that none is zero or a denormal in fp16
_WEIGHT_RMS = math.sqrt(0.35**2 + 0.5**2 / 12)


class Activation(NamedTuple):
    """A tensor and its element type. If it is quantized, `name` names its dequantized values."""

    name: str
    element: str = "fp32"
    qparams: tuple[str, str] | None = None  # the names of its scale and zero point
    integers: str | None = None  # the name of its quantized values

    @property
    def float_type(self) -> str:
        return self.element if self.element in FLOAT_TYPES else "fp32"


class ProxyBuilder(NetworkBuilder):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = np.random.default_rng(seed)
        self.values: dict[str, Array] = {}  # each tensor's values for one random input; floats are fp32
        self.element = "fp32"  # the float type that is being written
        self.reader_integer_type = "int8"  # the type to quantize to, as the layer's reader needs
        self.opset = OPSET
        self._masks: dict[tuple[Shape, str], str] = {}
        self._weight_bytes = 0

    def nodes(
        self, operator: str, count: int, *inputs: str, name: Any = None, **attributes: Any
    ) -> list[Tensor]:
        outputs = super().nodes(operator, count, *inputs, **attributes)
        operands = [self.values[each] if each else None for each in inputs]
        if operator == "Cast":
            attributes = {"to": onnx.TensorProto.FLOAT}
        self.values.update(zip(outputs, _evaluate(operator, operands, attributes, count), strict=True))
        return outputs

    def shape(self, name: str) -> Shape:
        return tuple(self.values[name].shape)

    def max_abs(self, name: str) -> float:
        return float(np.abs(self.values[name]).max())

    def rms(self, name: str) -> float:
        return rms(self.values[name])

    def free_values_except(self, activations: Iterable[Activation]) -> None:
        names = {name for x in activations for name in (x.name, x.integers, *(x.qparams or ()))}
        names.update(self._masks.values())
        self.values = {name: values for name, values in self.values.items() if name in names}

    def finish_model(self) -> onnx.ModelProto:
        self.values.clear()  # the keys refer back to this builder, and the cycle would keep the weights alive
        model = self.outline()
        model.graph.name = "proxy"
        model.opset_import[0].version = self.opset
        model.ir_version = helper.find_min_ir_version_for(model.opset_import)
        return model

    # Inputs and outputs

    def add_input(self, values: Array) -> str:
        name = self.unique_name("input")
        self.values[name] = values
        self._graph.input.append(self._value_info(name))
        return name

    def random_input(self, shape: Shape, element: str) -> Activation:
        """Adds a network input. An int8 input is fed as integers, so that it needs no quantizer."""
        if element != "int8":
            name = self.add_input(self.generator.standard_normal(shape, np.float32))
            return self.convert(Activation(name, self.element), element)
        integers = self.add_input(self.generator.integers(0, 256, shape, np.uint8))
        return self._dequantized(integers, (self.constant(1 / 64), self.constant(128, np.uint8)))

    def mask(self, shape: Shape) -> str:
        """Returns an additive attention mask: a network input that layers of one shape and type share."""
        if (shape, self.element) not in self._masks:
            self._masks[shape, self.element] = self.random_input(shape, self.element).name
        return self._masks[shape, self.element]

    def add_output(self, x: Activation) -> None:
        self.element = x.float_type
        self._graph.output.append(self._value_info(self.as_floats(x).name))

    # Constants and weights

    def constant(self, values: npt.ArrayLike, dtype: npt.DTypeLike = np.float32) -> Tensor:
        array = np.asarray(values, dtype)
        stored = array.astype(self._stored_type(array), copy=False)
        self._weight_bytes += stored.nbytes
        check_size(self._weight_bytes)
        name = super().constant(stored, stored.dtype)
        self.values[name] = array
        return name

    def random(self, *shape: int, mean: float = 0.0, deviation: float = 0.05) -> Tensor:
        return self.constant(mean + self.random_weights(shape) * deviation)

    def random_near(self, centre: float, *shape: int) -> Tensor:
        """Adds a random constant close to `centre`, which is 0 for a bias and nonzero for a gain."""
        return self.random(*shape, mean=centre, deviation=0.05 * (centre or 1))

    def random_weights(self, shape: Shape, element: str = "fp32") -> Array:
        """Returns random weights, none near zero: integers, or floats with a root mean square of 1."""
        if element not in FLOAT_TYPES:
            largest = _LARGEST_INTEGER[element]
            integers = self.generator.integers(-largest, largest, shape, np.int8)
            integers += integers >= 0
            return integers
        values = self.generator.random(shape, np.float32)
        values -= 0.5
        values += np.copysign(np.float32(_MIN_WEIGHT_MAGNITUDE), values)
        values /= _WEIGHT_RMS
        return values

    def add_weights(self, weights: Array, scale: float, precision: Precision) -> Tensor:
        """Adds the weights, multiplied by `scale`, to the graph in the form that their precision takes."""
        element = precision.weights.name
        if element in FLOAT_TYPES:
            return self.constant(weights * np.float32(scale))
        integers = self.constant(weights, np.int8)
        integers = integers if element == "int8" else self.narrowed(integers, _LARGEST_INTEGER[element])
        # Ternary networks apply the scale in their norms, and runtimes constant-fold a Cast.
        if precision.name == "ternary":
            return self.cast(integers)
        return self.node("DequantizeLinear", integers, self.constant(scale), self.constant(0, np.int8))

    def bias(self, channels: int, x: Activation, scale: float, precision: Precision) -> Tensor:
        """Adds a bias. For int8 it is int32 at the accumulator's scale, the only form that runtimes fuse."""
        if precision.name != "int8" or x.qparams is None:
            return self.random(channels)
        bias_scale = self.values[x.qparams[0]] * np.float32(scale)
        integers = np.clip(np.rint(0.05 * self.random_weights((channels,)) / bias_scale), -(2**24), 2**24)
        return self.node("DequantizeLinear", self.constant(integers, np.int32), self.constant(bias_scale))

    def trial_output(self, operator: str, x: Activation, weights: Array, **attributes: Any) -> Array:
        """Returns the output that a layer with these weights would give, and adds nothing to the graph."""
        return _evaluate(operator, [self.values[x.name], np.asarray(weights, np.float32)], attributes)[0]

    def dynamic_int8(
        self, operator: str, x: Activation, weights: Array, scale: float, **window: Any
    ) -> Tensor:
        """Adds an integer MatMul or Conv and scales its sums to floats, as ONNX Runtime's quantizer does."""
        x = x if x.integers else self.dynamically_quantized(x.name)
        assert x.integers and x.qparams
        operands = x.integers, self.constant(weights, np.int8), x.qparams[1], self.constant(0, np.int8)
        sums = self.cast(self.node(f"{operator}Integer", *operands, **window))
        return self.node("Mul", sums, self.node("Mul", x.qparams[0], self.constant(scale)))

    # Conversions

    def cast(self, name: str) -> Tensor:
        return self.node("Cast", name, to=np_dtype_to_tensor_dtype(np.dtype(FLOAT_TYPES[self.element])))

    def convert(self, x: Activation, element: str) -> Activation:
        if x.element == element:
            return x
        if x.float_type != self.element:
            x = Activation(self.cast(x.name), self.element)
        return x if element in FLOAT_TYPES else self.quantized(x.name, element)

    def in_fp32(self, x: Activation) -> str:
        """Converts to fp32, the only float type that the proxy's quantizers take."""
        self.element = "fp32"
        return self.convert(x, "fp32").name

    def quantized(self, name: str, element: str) -> Activation:
        if element == "ternary":
            qparams = self.constant(coarse_round(self.rms(name))), self.constant(0, np.int8)
            integers = self.narrowed(self.node("QuantizeLinear", name, *qparams), 1)
            return self._dequantized(integers, qparams, element)
        # Non-negative values get a zero point of 0, which lets runtimes drop a preceding Relu.
        is_signed = bool(self.values[name].min() < 0)
        scale = coarse_round(4 * self.rms(name) / (127 if is_signed else 255))
        qparams = self.constant(scale), self.constant(128 * is_signed, np.uint8)
        return self._dequantized(self.node("QuantizeLinear", name, *qparams), qparams)

    def requantized(self, name: str, source: Activation) -> Activation:
        """Quantizes a copy of `source` with its scale and zero point, so runtimes keep it in integers."""
        if source.element == "int8" and source.qparams:
            return self._dequantized(self.node("QuantizeLinear", name, *source.qparams), source.qparams)
        return Activation(name, source.element)

    def reshaped(self, x: Activation, shape: Shape) -> Activation:
        return x if self.shape(x.name) == shape else self.requantized(self.reshape(x.name, *shape), x)

    def dynamically_quantized(self, name: str) -> Activation:
        """Adds a dynamic quantizer. The result keeps the float tensor's name."""
        integers, scale, zero = self.nodes("DynamicQuantizeLinear", 3, name)
        return Activation(name, "fp32", (scale, zero), integers)

    def as_floats(self, x: Activation) -> Activation:
        """Dequantizes a dynamic quantizer's output for a layer that reads floats. Others pass through."""
        if x.element == "fp32" and x.integers and x.qparams:
            return Activation(self.node("DequantizeLinear", x.integers, *x.qparams))
        return x

    def _dequantized(self, integers: str, qparams: tuple[str, str], element: str = "int8") -> Activation:
        return Activation(self.node("DequantizeLinear", integers, *qparams), element, qparams, integers)

    def _stored_type(self, values: Array) -> np.dtype[Any]:
        return np.dtype(FLOAT_TYPES[self.element] if values.dtype == np.float32 else values.dtype)

    def _value_info(self, name: str) -> onnx.ValueInfoProto:
        dtype = np_dtype_to_tensor_dtype(self._stored_type(self.values[name]))
        return helper.make_tensor_value_info(name, dtype, self.shape(name))


def rms(values: Array) -> float:
    """Returns the root mean square, but at least 1 / size, since a few values can all be small by chance."""
    root = math.sqrt(np.mean(np.square(values), dtype=np.float64))
    return max(root, 1 / values.size) if root else 1.0


def coarse_round(number: float) -> float:
    """Rounds to a power of 2**0.25, so that rounding differences between processors don't change the file."""
    return float(2 ** (round(4 * math.log2(number)) / 4))


def check_size(weight_bytes: int) -> None:
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise InputError(
            f"the proxy needs at least {weight_bytes / 1e9:.1f} GB of weights, and one ONNX file holds 2 GB; "
            "give a smaller --fraction"
        )


def _evaluate(
    operator: str, operands: list[Array | None], attributes: dict[str, Any], n_outputs: int = 1
) -> list[Array]:
    """Runs one node in ONNX Runtime."""
    feeds = {f"x{index}": np.asarray(values) for index, values in enumerate(operands) if values is not None}
    inputs = ["" if values is None else f"x{index}" for index, values in enumerate(operands)]
    outputs = [f"y{index}" for index in range(n_outputs)]
    graph = onnx.GraphProto(node=[helper.make_node(operator, inputs, outputs, **attributes)], name="node")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for name, values in feeds.items():
        graph.input.append(helper.make_tensor_value_info(name, np_dtype_to_tensor_dtype(values.dtype), None))
    opsets = [helper.make_opsetid("", _EVALUATION_OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    # The results are copied, since each would otherwise keep its session's whole memory arena alive.
    return [np.array(values) for values in plain_session(model).run(None, feeds)]
