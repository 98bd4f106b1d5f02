"""Builds ONNX graphs: the built-in, generic and decoder networks, and the proxies.

Results, profiles and kits identify a network by a hash of its serialised graph. So the names, attributes and
order of the nodes and constants that a method adds must not change.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import TensorProto, helper, numpy_helper

from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# Explicit, because onnx's defaults are often newer than ONNX Runtime accepts.
OPSET = 20
_IR_VERSION = 9
_QONNX = "qonnx.custom_op.general"
# These keep their input's shape, so inference is skipped. That saves time on the commonest operators, and
# onnx has no rule for QONNX's.
_SHAPE_PRESERVING_OPS = {"Relu", "Clip", "BatchNormalization", "Quant", "BipolarQuant"}
_tensor_type = lru_cache(maxsize=4096)(helper.make_tensor_type_proto)


class Tensor(str):
    """The name of a tensor, which also gives its shape. Images and signals are channels-first."""

    builder: "NetworkBuilder"

    @cached_property
    def shape(self) -> Shape:
        return self.builder.shape(self)

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def side(self) -> int:
        """The length of the shortest spatial axis."""
        return min(self.shape[2:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class NetworkBuilder:
    """Builds an ONNX graph node by node.

    A node is named after `scope` and its operator, and its output after the node.

    Random weights get their values only in `model`, so a network that is just counted is quick to make.
    """

    def __init__(self, **default_dims: int) -> None:
        self.default_dims = {"batch": 1, **default_dims}  # the default size of each named axis
        self.batch: int | str = "batch"  # the first axis of every input and output
        self.scope = ""
        self._graph = onnx.GraphProto(name="network")
        self._weight_generators: dict[str, Callable[[np.random.Generator], Array]] = {}
        self._name_counts: Counter[str] = Counter()
        self._types = {"": onnx.TypeProto()}  # an omitted input has the empty name
        self._constants: dict[str, TensorProto] = {}
        self._next_to_infer = 0

    def input(self, name: str, *axes: int | str, dtype: int = TensorProto.FLOAT) -> Tensor:
        """Adds a graph input of shape (batch, *axes)."""
        sizes = [self.default_dims[size] if isinstance(size, str) else size for size in (self.batch, *axes)]
        self._graph.input.append(helper.make_tensor_value_info(name, dtype, [self.batch, *axes]))
        self._types[name] = helper.make_tensor_type_proto(dtype, sizes)
        return self._tensor(name)

    def output(self, x: str, *axes: int | str) -> "NetworkBuilder":
        self._graph.output.append(helper.make_tensor_value_info(x, TensorProto.FLOAT, [self.batch, *axes]))
        return self

    def node(self, operator: str, *inputs: str, name: str | None = None, **attributes: Any) -> Tensor:
        return self.nodes(operator, 1, *inputs, name=name, **attributes)[0]

    def nodes(
        self, operator: str, count: int, *inputs: str, name: str | None = None, **attributes: Any
    ) -> list[Tensor]:
        """Adds one node with `count` outputs."""
        names = [self.unique_name(name or operator.lower()) for _ in range(count)]
        self._graph.node.append(helper.make_node(operator, inputs, names, names[0], **attributes))
        return [self._tensor(each) for each in names]

    def shape(self, name: str) -> Shape:
        """Infers a tensor's shape, with each named axis at its default size."""
        while name not in self._types:
            node = self._graph.node[self._next_to_infer]
            self._next_to_infer += 1
            if node.op_type in _SHAPE_PRESERVING_OPS:
                self._types[node.output[0]] = self._types[node.input[0]]
            else:
                types = {each: self._types[each] for each in node.input}
                schema = onnx.defs.get_schema(node.op_type, OPSET)
                self._types |= onnx.shape_inference.infer_node_outputs(schema, node, types, self._constants)
        return tuple(axis.dim_value for axis in self._types[name].tensor_type.shape.dim)

    def outline(self) -> onnx.ModelProto:
        """Returns the model with the shapes of its random weights, but not their values."""
        domains = sorted({node.domain for node in self._graph.node} - {""})
        opsets = [helper.make_opsetid("", OPSET), *(helper.make_opsetid(domain, 1) for domain in domains)]
        return helper.make_model(
            self._graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="tierbench"
        )

    def model(self, seed: int) -> onnx.ModelProto:
        model, generator = self.outline(), np.random.default_rng(seed)
        for tensor in model.graph.initializer:
            if tensor.name in self._weight_generators:
                tensor.raw_data = numpy_helper.from_array(
                    self._weight_generators[tensor.name](generator)
                ).raw_data
        return model

    def tensor_reader(self, seed: int) -> Callable[[TensorProto], Array]:
        """Returns a function that draws the same weights as `model`, one tensor at a time, in any order."""
        generator, draws = np.random.default_rng(seed), list(self._weight_generators.values())
        positions = {name: position for position, name in enumerate(self._weight_generators)}
        states = [generator.bit_generator.state]  # the generator's state before each tensor is drawn

        def read(tensor: TensorProto) -> Array:
            for position in range(min(positions[tensor.name], len(states) - 1), positions[tensor.name] + 1):
                generator.bit_generator.state = states[position]
                values = draws[position](generator)
                states[position + 1 : position + 2] = [generator.bit_generator.state]
            return values

        return read

    # Constants and weights

    def constant(self, values: npt.ArrayLike, dtype: npt.DTypeLike = np.float32) -> Tensor:
        name = self.unique_name("constant")
        stored = numpy_helper.from_array(np.asarray(values, dtype), name)
        if len(stored.dims) < 2:  # only scalars and vectors can set a shape
            self._constants[name] = stored
        return self._initializer(stored)

    def indices(self, *values: int) -> Tensor:
        return self.constant(values, np.int64)

    def random(self, *shape: int, mean: float = 0.0, deviation: float = 0.05) -> Tensor:
        """Adds uniform random floats, which are several times quicker to draw than normal ones."""

        def draw(generator: np.random.Generator) -> Array:
            values = generator.random(shape, np.float32)
            values *= deviation * math.sqrt(12)
            values += mean - deviation * math.sqrt(3)
            return values

        return self._random_initializer(shape, TensorProto.FLOAT, draw)

    def weights(self, *shape: int, fan_in: int, gain: float = 1.0) -> Tensor:
        """Adds random weights that multiply their input's mean square by `gain`; 2 makes up for a ReLU."""
        return self.random(*shape, deviation=math.sqrt(gain / fan_in))

    def integers(self, *shape: int, largest: int) -> Tensor:
        """Adds random int8 weights from -largest to largest."""
        return self._random_initializer(
            shape, TensorProto.INT8, lambda rng: rng.integers(-largest, largest + 1, shape, np.int8)
        )

    # Data movement

    def reshape(self, x: str, *shape: int) -> Tensor:
        """Adds a Reshape. A 0 in `shape` keeps the input's size on that axis."""
        return self.node("Reshape", x, self.indices(*shape))

    def transpose(self, x: str, *order: int) -> Tensor:
        return self.node("Transpose", x, perm=order)

    def concat(self, *parts: str, axis: int = 1) -> Tensor:
        return self.node("Concat", *parts, axis=axis)

    def slice(self, x: str, axis: int, start: int, end: int, *step: int) -> Tensor:
        return self.node("Slice", x, *map(self.indices, (start, end, axis, *step)))

    # Layers

    def convolution(
        self,
        x: Tensor,
        filters: int,
        kernel: Shape,
        groups: int,
        *,
        bias: bool,
        gain: float,
        weights: str | None = None,
        **attributes: Any,
    ) -> Tensor:
        shape = (filters, x.channels // groups, *kernel)
        weights = weights or self.weights(*shape, fan_in=math.prod(shape[1:]), gain=gain)
        biases = [self.random(filters)] if bias else []
        return self.node("Conv", x, weights, *biases, group=groups, **attributes)

    def pool(
        self, operator: str, x: Tensor, kernel: int, stride: int = 2, *, pad: int = 0, ceil: bool = False
    ) -> Tensor:
        rank = len(x.shape) - 2
        kernels, strides, pads = [kernel] * rank, [stride] * rank, [pad] * 2 * rank
        return self.node(operator, x, kernel_shape=kernels, strides=strides, pads=pads, ceil_mode=int(ceil))

    def linear(self, x: str, features: int, width: int, name: str | None = None, bias: bool = True) -> Tensor:
        """Adds a MatMul from `features` to `width` on the last axis, and an Add of the bias."""
        y = self.node("MatMul", x, self.weights(features, width, fan_in=features), name=name)
        return self.node("Add", y, self.random(width), name=name and f"{name}_bias") if bias else y

    def recurrent(self, operator: str, x: str, *weights: str, hidden: int, directions: int) -> Tensor:
        """Adds an LSTM, GRU or RNN. A GRU applies its reset gate as PyTorch and Keras do."""
        direction = "bidirectional" if directions == 2 else "forward"
        reset = 1 if operator == "GRU" else None
        return self.node(
            operator, x, *weights, hidden_size=hidden, direction=direction, linear_before_reset=reset
        )

    def batch_norm(self, x: Tensor, variance: float = 1.0) -> Tensor:
        """Adds a batch norm that brings an input of the given `variance` to a variance of about 1."""
        channels = x.channels
        statistics = self.random(channels), self.random(channels, mean=variance, deviation=0.05 * variance)
        return self.node("BatchNormalization", x, *self.gain_and_bias(channels), *statistics)

    def layer_norm(self, x: str, *shape: int, **attributes: Any) -> Tensor:
        """Adds a layer norm over trailing axes of the given `shape`."""
        return self.node("LayerNormalization", x, *self.gain_and_bias(*shape), **attributes)

    def gain_and_bias(self, *shape: int) -> tuple[Tensor, Tensor]:
        return self.random(*shape, mean=1), self.random(*shape)

    def root_mean_square(self, x: str, epsilon: float) -> Tensor:
        """Adds the RMS of the last axis, in the operators that exporters write and runtimes fuse."""
        mean_square = self.node("ReduceMean", self.node("Pow", x, self.constant(2)), self.indices(-1))
        return self.node("Sqrt", self.node("Add", mean_square, self.constant(epsilon)))

    def relu6(self, x: str) -> Tensor:
        return self.node("Clip", x, self.constant(0), self.constant(6))

    def swish(self, x: str, name: str | None = None) -> Tensor:
        return self.node("Mul", x, self.node("Sigmoid", x), name=name)

    def gelu_gate(self, x: str) -> Tensor:
        """Adds 1 + erf(x / sqrt(2)). GELU is this times x / 2, multiplied in an exporter's own order."""
        erf = self.node("Erf", self.node("Div", x, self.constant(math.sqrt(2))))
        return self.node("Add", erf, self.constant(1))

    # Attention

    def softmax(self, scores: str, scale: float | None, mask: str | None = None, **attributes: Any) -> Tensor:
        """Adds softmax(scores * scale + mask)."""
        scores = self.node("Mul", scores, self.constant(scale)) if scale else scores
        return self.node("Softmax", self.node("Add", scores, mask) if mask else scores, **attributes)

    def merge_heads(self, x: str, *shape: int) -> Tensor:
        """Turns (batch, heads, tokens, size) into `shape`, which is (batch, tokens, heads x size)."""
        return self.reshape(self.transpose(x, 0, 2, 1, 3), *shape)

    def rotary(self, x: str, halves: list[Tensor], cosine: str, sine: str, name: str | None = None) -> Tensor:
        """Adds a rotary position embedding. `halves` are the two halves of x along its last axis."""
        rotated = self.concat(self.node("Neg", halves[1]), halves[0], axis=-1)
        return self.node("Add", self.node("Mul", x, cosine), self.node("Mul", rotated, sine), name=name)

    # Quantizers

    def qonnx_quant(self, x: str, scale: float, bits: int, signed: bool = True) -> Tensor:
        """Adds a QONNX Quant. Under 8 bits its range is symmetric, so that two bits hold -1, 0 and 1."""
        parameters = self.constant(scale), self.constant(0), self.constant(bits)
        attributes: dict[str, Any] = {"signed": int(signed), "narrow": int(bits < 8)}
        return self.node("Quant", x, *parameters, domain=_QONNX, rounding_mode="ROUND", **attributes)

    def qonnx_sign(self, x: str, scale: str, name: str | None = None) -> Tensor:
        return self.node("BipolarQuant", x, scale, name=name, domain=_QONNX)

    def narrowed(self, integers: str, largest: int) -> Tensor:
        """Clips int8 values, which is how standard ONNX declares a range of under 8 bits."""
        return self.node("Clip", integers, self.constant(-largest, np.int8), self.constant(largest, np.int8))

    def _random_initializer(
        self, shape: Shape, dtype: int, draw: Callable[[np.random.Generator], Array]
    ) -> Tensor:
        name = self.unique_name("weights")
        self._weight_generators[name] = draw
        return self._initializer(TensorProto(name=name, dims=shape, data_type=dtype))

    def _initializer(self, stored: TensorProto) -> Tensor:
        self._graph.initializer.append(stored)
        self._types[stored.name] = _tensor_type(stored.data_type, tuple(stored.dims))
        return self._tensor(stored.name)

    def _tensor(self, name: str) -> Tensor:
        tensor = Tensor(name)
        tensor.builder = self
        return tensor

    def unique_name(self, stem: str) -> str:
        name = f"{self.scope}/{stem}" if self.scope else stem
        self._name_counts[name] += 1
        return name if self._name_counts[name] == 1 else f"{name}_{self._name_counts[name]}"
