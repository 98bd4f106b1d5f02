"""Builders that write a generic network as a quantizer would have left it, in dynamic or static int8."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto

from tierbench.models.builder import Tensor
from tierbench.models.generic.sampling import RandomNetwork
from tierbench_kernels.problem import Shape

_LARGEST_WEIGHT = 63  # larger ones would saturate a library's products on x86 without VNNI
_PRODUCTS = ("Conv", "MatMul")
_MOVES = ("Reshape", "Transpose", "Split", "Resize", "MaxPool")  # these keep their input's scale
_UNIT_RANGES = ("Sigmoid", "HardSigmoid", "Softmax")


def _weight_scale(fan_in: int, gain: float) -> float:
    return math.sqrt(3 * gain / fan_in) / _LARGEST_WEIGHT


class DynamicNetwork(RandomNetwork):
    """Its dense layers have int8 weights, and quantize their inputs as they run. All else is fp32."""

    def __init__(self, name: str, number: int) -> None:
        super().__init__(name, number)
        self._quantized: dict[str, list[Tensor]] = {}

    def linear(self, x: str, features: int, width: int, name: str | None = None, bias: bool = True) -> Tensor:
        if x not in self._quantized:
            self._quantized[x] = self.nodes("DynamicQuantizeLinear", 3, x)
        codes, scale, zero_point = self._quantized[x]
        weights = self.integers(features, width, largest=_LARGEST_WEIGHT)
        # A library would merge equal scales, and then not fuse the products that shared one.
        gain = self.rng.between(800_000, 1_200_000) / 1e6
        scale = self.node("Mul", scale, self.constant(_weight_scale(features, gain)))
        sums = self.node("MatMulInteger", codes, weights, zero_point, self.constant(0, np.int8), name=name)
        y = self.node("Mul", self.node("Cast", sums, to=TensorProto.FLOAT), scale)
        return self.node("Add", y, self.random(width)) if bias else y


class StaticNetwork(RandomNetwork):
    """A QDQ network with uint8 activations. With `products_only`, the other operators stay in floats."""

    def __init__(self, name: str, number: int, products_only: bool) -> None:
        super().__init__(name, number)
        self._products_only = products_only
        self._writers: dict[str, str] = {}  # each activation's operator
        self._qparams: dict[str, tuple[float, int]] = {}
        self._rounded: dict[str, Tensor] = {}

    def start(self, batch: int, *axes: int) -> Tensor:
        x = super().start(batch, *axes)
        self._writers[x], self._qparams[x] = "", self._random_qparams("")
        return x

    def nodes(
        self, operator: str, count: int, *inputs: str, name: str | None = None, **attributes: Any
    ) -> list[Tensor]:
        read = [self._read(each, operator) for each in inputs]
        outputs = super().nodes(operator, count, *read, name=name, **attributes)
        for each in outputs if inputs[0] in self._writers or inputs[-1] in self._writers else ():
            self._writers[each] = operator
            self._qparams[each] = (
                self._qparams[inputs[0]] if operator in _MOVES else self._random_qparams(operator)
            )
        return outputs

    def output(self, x: str, *axes: int | str) -> "StaticNetwork":
        super().output(self._read(x, ""), *axes)
        return self

    def weights(self, *shape: int, fan_in: int, gain: float = 1.0) -> Tensor:
        axis = 0 if len(shape) > 2 else 1
        scales = np.full(shape[axis], _weight_scale(fan_in, gain))
        return self._dequantized(self.integers(*shape, largest=_LARGEST_WEIGHT), scales, np.int8, axis)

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
        fan_in = math.prod(shape[1:])
        operands = [weights or self.weights(*shape, fan_in=fan_in, gain=gain)]
        if bias:
            scales = np.full(
                filters, np.float32(self._qparams[x][0]) * np.float32(_weight_scale(fan_in, gain))
            )
            codes = self.constant(np.arange(filters) % 17 - 8, np.int32)
            operands.append(self._dequantized(codes, scales, np.int32, 0))
        return self.node("Conv", x, *operands, group=groups, **attributes)

    def _dequantized(self, codes: str, scales: np.ndarray, dtype: type, axis: int) -> Tensor:
        zero_points = self.constant(np.zeros(len(scales)), dtype)
        return self.node("DequantizeLinear", codes, self.constant(scales), zero_points, axis=axis)

    def _random_qparams(self, operator: str) -> tuple[float, int]:
        if operator in _UNIT_RANGES:
            return 1 / 255, 0
        return 10 / self.rng.between(160, 240), 0 if operator == "Relu" else self.rng.between(112, 144)

    def _read(self, x: str, reader: str) -> str:
        """Returns what an operator reads in place of `x`. A ReLU shares the quantizer that follows it."""
        if x not in self._writers or reader == "Relu":
            return x
        if self._products_only and reader not in _PRODUCTS and self._writers[x] not in _PRODUCTS:
            return x
        if x not in self._rounded:
            scale, zero_point = self._qparams[x]
            qparams = self.constant(scale), self.constant(zero_point, np.uint8)
            (codes,) = super().nodes("QuantizeLinear", 1, x, *qparams)
            (self._rounded[x],) = super().nodes("DequantizeLinear", 1, codes, *qparams)
        return self._rounded[x]
