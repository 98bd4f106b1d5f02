"""Families that are quantized as real networks are: the input is a float image, quantized to 8 bits.

Converting another family to a precision gives every tensor one type, with no such first layer or quantizers.
"""

import math
from collections.abc import Callable

import numpy as np

from tierbench.models.builder import Tensor
from tierbench.models.generic.sampling import RandomNetwork
from tierbench_kernels.problem import Shape

Quantizer = Callable[[Tensor], Tensor]


def _classifier(
    net: RandomNetwork,
    quantize_input: Quantizer,
    weights: Callable[[Shape, int], Tensor],
    activate: Callable[[Tensor, int], Tensor],
    separable: bool = False,
) -> Tensor:
    """The second argument of `weights` and of `activate` is the layer's fan-in."""
    rng = net.rng
    side = rng.size(20, 112)
    x = net.start(1, rng.pick((3, 3, 1)), side, side)
    x, padded = quantize_input(x), rng.chance(0.5)
    for index in range(rng.between(2, 5) if rng.chance(0.85) else 0):
        kernel, stride = rng.pick((3, 3, 3, 5) if not index else (3, 3, 1)), rng.pick((1, 1, 1, 2))
        groups = x.channels if separable and index and kernel > 1 and rng.chance(0.4) else 1
        filters = (
            groups if groups > 1 else rng.width(16 << min(index, 2), 96 << min(index, 2), unaligned=0.05)
        )
        shape = filters, x.channels // groups, kernel, kernel
        fan_in = math.prod(shape[1:])
        matrix = weights(shape, fan_in)
        x = net.conv(x, filters, kernel, stride, groups=groups, padded=padded, bias=False, weights=matrix)
        x = activate(x, fan_in)
        x = net.pooled(x, "MaxPool", 2, 2) if x.side > 40 or (x.side > 5 and rng.chance(0.4)) else x
    while x.size > 8192:
        x = net.pooled(x, "MaxPool", 2, 2)
    x = net.flatten(x)
    widths = [*(rng.width(48, 768, unaligned=0) for _ in range(rng.between(0, 2))), rng.size(2, 200)]
    for index, width in enumerate(widths, 1):
        fan_in = x.channels
        x = net.node("MatMul", x, weights((fan_in, width), fan_in))
        x = activate(x, fan_in) if index < len(widths) else x
    return x


def _low_bit(net: RandomNetwork, quantize: Quantizer) -> Tensor:
    return _classifier(
        net,
        lambda x: net.qonnx_quant(x, 1 / 64, 8),
        lambda shape, _: quantize(net.random(*shape, deviation=1)),
        lambda x, fan_in: quantize(net.batch_norm(x, fan_in / 4)),
    )


def binary(net: RandomNetwork) -> Tensor:
    return _low_bit(net, lambda x: net.qonnx_sign(x, net.constant(1)))


def ternary(net: RandomNetwork) -> Tensor:
    return _low_bit(net, lambda x: net.qonnx_quant(x, 1, 2))


def int8(net: RandomNetwork) -> Tensor:
    def quantize(x: Tensor, zero_point: int = 0) -> Tensor:
        parameters = net.constant(1 / 40), net.constant(zero_point, np.int8)
        return net.node("DequantizeLinear", net.node("QuantizeLinear", x, *parameters), *parameters)

    def weights(shape: Shape, fan_in: int) -> Tensor:
        scale = net.constant(math.sqrt(2 / fan_in) / 73)  # 73 is the standard deviation of the integers
        integers = net.integers(*shape, largest=127)
        return net.node("DequantizeLinear", integers, scale, net.constant(0, np.int8))

    return _classifier(net, quantize, weights, lambda x, _: quantize(net.node("Relu", x), -128), True)
