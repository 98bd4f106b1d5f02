"""Builds the generic families of convolutional networks, in operators that nearly every backend has."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tierbench.models.builder import Tensor
from tierbench.models.generic.sampling import Block, RandomNetwork, round_to_multiple
from tierbench_kernels.problem import Shape

_Quantizer = Callable[[Tensor], Tensor]
_MAX_TENSOR_ELEMENTS = 3e6
_POOLS = ("MaxPool", "MaxPool", "AveragePool")


def _random_stride(net: RandomNetwork, x: Tensor) -> int:
    return 2 if x.side >= 10 and net.rng.chance(0.25) else 1


def _spatial(net: RandomNetwork, x: Tensor) -> Tensor:
    rng = net.rng
    kernel = rng.pick([(3, 3)] * 14 + [(5, 5)] * 3 + [(7, 7), (2, 2), (1, 7), (3, 1)])
    dilation, padded = rng.pick([1] * 14 + [2, 3]), rng.chance(0.85)
    filters = net.filters(x, kernel[0] * kernel[1], 2)
    return net.conv_block(x, filters, kernel, _random_stride(net, x), dilation=dilation, padded=padded)


def _pointwise(net: RandomNetwork, x: Tensor) -> Tensor:
    stride = _random_stride(net, x) if net.rng.chance(0.5) else 1
    return net.conv_block(x, net.filters(x, spread=6), 1, stride, linear=net.rng.chance(0.25))


def _depthwise(net: RandomNetwork, x: Tensor) -> Tensor:
    kernel, stride = net.rng.pick((3, 3, 3, 3, 3, 5, 5, 7)), _random_stride(net, x)
    return net.conv_block(x, x.channels, kernel, stride, groups=x.channels, linear=net.rng.chance(0.2))


def _separable(net: RandomNetwork, x: Tensor) -> Tensor:
    y = _depthwise(net, x)
    return net.conv_block(y, net.filters(y, spread=3), linear=net.rng.chance(0.3))


def _inverted_residual(net: RandomNetwork, x: Tensor) -> Tensor:
    ratio = max(1, min(net.rng.between(2, 6), int(_MAX_TENSOR_ELEMENTS / 2 / x.size), 1536 // x.channels))
    y = net.conv_block(_depthwise(net, net.conv_block(x, ratio * x.channels)), x.channels, linear=True)
    return net.node("Add", y, x) if y.shape == x.shape else y


def _grouped(net: RandomNetwork, x: Tensor) -> Tensor:
    rng = net.rng
    divisors = [count for count in (2, 2, 2, 3, 4, 4, 5, 6, 8, 16, 32) if x.channels % count == 0]
    groups, kernel = rng.pick(divisors or [1]), rng.pick((1, 1, 1, 3, 3, 5))
    filters = round_to_multiple(
        net.filters(x, max(kernel**2 // groups, 1), 2), groups * rng.pick((1, 2, 8, 16))
    )
    y = net.conv_block(x, filters, kernel, _random_stride(net, x) if kernel > 1 else 1, groups=groups)
    if rng.chance(0.4):  # a channel shuffle
        split = net.reshape(y, 0, groups, filters // groups, *y.shape[2:])
        y = net.reshape(net.transpose(split, 0, 2, 1, 3, 4), 0, *y.shape[1:])
    if rng.chance(0.4):
        y = _depthwise(net, y)
    if y.shape[2:] == x.shape[2:] and filters % groups == 0 and rng.chance(0.5):
        y = _add_shortcut(net, net.conv_block(y, x.channels, groups=groups, linear=True), x)
    return y


def _add_shortcut(net: RandomNetwork, y: Tensor, x: Tensor) -> Tensor:
    first, second = (y, x) if net.rng.chance(0.7) else (x, y)
    total = net.node(net.rng.pick(("Add", "Add", "Sum")), first, second)
    return net.node("Relu", total) if net.rng.chance(0.8) else total


def _residual(net: RandomNetwork, x: Tensor) -> Tensor:
    rng, stride = net.rng, _random_stride(net, x)
    filters = net.filters(x, spread=2) if stride > 1 or rng.chance(0.15) else x.channels
    if x.channels >= 48 and rng.chance(0.6):
        inner = rng.width(filters / 6, filters / 2, unaligned=0.05)
        y = net.conv_block(net.conv_block(net.conv_block(x, inner), inner, 3, stride), filters, linear=True)
    else:
        y = net.conv_block(net.conv_block(x, net.filters(x, 18, 1.2), 3, stride), filters, 3, linear=True)
    shortcut = x if y.shape == x.shape else net.conv_block(x, filters, 1, stride, linear=True)
    return _add_shortcut(net, y, shortcut)


def _inception(net: RandomNetwork, x: Tensor) -> Tensor:
    """Adds parallel branches, concatenated by channel."""
    rng, parts = net.rng, []
    for _ in range(rng.between(2, 4)):
        kernel = rng.pick((0, 1, 1, 3, 3, 5))
        y = x if kernel else net.pooled(x, rng.pick(_POOLS), 3, 1, padded=True)
        y = net.conv_block(y, rng.width(max(x.channels / 10, 8), max(x.channels / 2, 16), unaligned=0.03))
        parts.append(net.conv_block(y, net.filters(y, kernel**2, 2), kernel) if kernel > 1 else y)
    return net.concat(*parts)


def _densenet(net: RandomNetwork, x: Tensor) -> Tensor:
    """Adds a norm, an activation and convolutions, and concatenates their output with the input."""
    y = net.conv_block(net.node("Relu", net.random_norm(x)), net.rng.width(24, 192, unaligned=0.03))
    if net.rng.chance(0.7):
        y = net.conv(y, net.rng.width(12, 64, unaligned=0.03), 3, bias=False)
    return net.concat(x, y)


def _pool(net: RandomNetwork, x: Tensor) -> Tensor:
    kernel, stride = net.rng.pick(((2, 2), (2, 2), (3, 2), (3, 2), (3, 2), (3, 1), (3, 1), (5, 1), (4, 4)))
    stride = stride if x.side >= 4 * stride else 1
    return net.pooled(x, net.rng.pick(_POOLS), kernel, stride, padded=stride == 1 or net.rng.chance(0.4))


def _lrn(net: RandomNetwork, x: Tensor) -> Tensor:
    return net.node("LRN", x, size=net.rng.pick((3, 5, 5, 7)), bias=net.rng.pick((1.0, 2.0)))


def _random_blocks(net: RandomNetwork, x: Tensor, blocks: Sequence[Block], max_blocks: int = 6) -> Tensor:
    """Adds random blocks, until there are `max_blocks` or a random budget of MACs is spent."""
    mac_budget = net.conv_macs + net.rng.size(3e7, 3e8)
    for _ in range(max_blocks):
        x = net.rng.pick(blocks)(net, x)
        if net.conv_macs > mac_budget:
            break
    return x


def _feature_map(
    net: RandomNetwork, min_channels: int = 12, max_channels: int = 768, max_elements: float = 9e5
) -> Tensor:
    return net.image(net.rng.width(min_channels, max_channels), net.rng.size(1.2e4, max_elements))


def _first_conv(net: RandomNetwork, side: int) -> Tensor:
    """Adds an input image, and the convolution that reads it."""
    rng, batch = net.rng, net.random_batch() if side < 128 else 1
    channels = rng.pick((3, 3, 3, 3, 3, 1, 1, 4))
    if rng.chance(0.15):
        x = net.transpose(net.start(batch, side, side, channels), 0, 3, 1, 2)
    else:
        x = net.start(batch, channels, side, side)
    kernel = rng.pick((3, 3, 3, 3, 5, 7, 7, 9, 11) if side > 40 else (3, 3, 5))
    stride = rng.pick((1, 2, 2) if kernel < 7 else (2, 2, 2, 3) if kernel < 9 else (3, 4, 4))
    return net.conv_block(x, rng.width(12, 128), kernel, stride, padded=rng.chance(0.7))


def stem(net: RandomNetwork) -> Tensor:
    x = _first_conv(net, net.rng.size(110, 288) if net.rng.chance(0.7) else net.rng.size(24, 110))
    if x.size < 1.5e6 and net.rng.chance(0.3):
        x = _lrn(net, x)
    return _random_blocks(net, x, (_pool, _pool, _pool, _spatial, _separable), 2)


def spatial(net: RandomNetwork) -> Tensor:
    return net.head(_random_blocks(net, _feature_map(net, 16, 640), [_spatial] * 5 + [_pool]), 0.2)


def large(net: RandomNetwork) -> Tensor:
    """Builds a network whose images are too large for the inner caches, or for any cache."""
    rng = net.rng
    channels = rng.width(24, 48 if net.number % 3 == 2 else 160, unaligned=0)
    if net.number % 3 == 2:  # a batch too large for any cache, through memory-bound layers
        side = rng.size(48, 160)
        x = net.start(max(rng.size(6e6, 1.4e7) // (channels * side**2), 1), channels, side, side)
        return net.conv_block(_pool(net, _depthwise(net, net.conv_block(x, channels))), channels)
    side = math.isqrt(rng.size(6e5, 4e6) // channels)
    x = net.start(1, channels, side, side)
    x = rng.pick((_spatial, _spatial, _separable, _pointwise))(net, net.node("Relu", net.batch_norm(x)))
    return _pool(net, x)


def pointwise(net: RandomNetwork) -> Tensor:
    return net.head(_random_blocks(net, _feature_map(net, 16, 2048), [_pointwise], 8))


def separable(net: RandomNetwork) -> Tensor:
    if net.rng.chance(0.5):
        return net.head(_random_blocks(net, _feature_map(net, 8, 256, 3e5), [_inverted_residual], 3))
    return net.head(_random_blocks(net, _feature_map(net, 16, 1280), [_separable], 4))


def grouped(net: RandomNetwork) -> Tensor:
    channels = round_to_multiple(net.rng.size(32, 768), net.rng.pick((4, 8, 12, 24, 32, 64)))
    return _random_blocks(net, net.image(channels, net.rng.size(1.2e4, 4e5)), [_grouped], 4)


def residual(net: RandomNetwork) -> Tensor:
    x = _feature_map(net, 16, 1536)
    x = net.conv_block(x, x.channels, 1) if x.channels < 300 else x
    return net.head(_random_blocks(net, x, [_residual], 3))


def branches(net: RandomNetwork) -> Tensor:
    x = _feature_map(net, 32, 1024, 6e5)
    x = net.pooled(x, "MaxPool", 2, 1) if x.channels > 200 else net.conv_block(x, net.filters(x))
    return net.head(_random_blocks(net, x, [net.rng.pick((_inception, _densenet))] * 5 + [_pool], 4))


def pools(net: RandomNetwork) -> Tensor:
    x = _feature_map(net, 12, 384, 1.5e6)
    if x.size < 3e5 and net.rng.chance(0.6):
        x = _lrn(net, _pointwise(net, x))
    x = _random_blocks(net, x, (_pool, _pool, _pool, _pointwise), 6)
    return net.head(x, 0.8)


def tiny(net: RandomNetwork) -> Tensor:
    """Builds a network so small that call and loop overheads cost as much as its arithmetic."""
    rng = net.rng
    if rng.chance(0.4):
        x = _first_conv(net, rng.size(8, 48))
    else:
        x = net.image(rng.width(4, 64), rng.size(200, 2e4))
    blocks = (_spatial, _spatial, _pointwise, _separable, _inverted_residual, _residual, _pool, _inception)
    return net.head(_random_blocks(net, x, blocks, rng.between(1, 6)), 0.6)


def deep(net: RandomNetwork) -> Tensor:
    """Builds a network with so many weights that each run evicts them from the cache, as in a large one."""
    rng = net.rng
    x = net.image(rng.width(48, 192, unaligned=0), rng.size(5e4, 2e5))
    while x.side > 8:
        x = rng.pick((_residual, _residual, _spatial, _separable))(net, x)
        x = net.pooled(x, "MaxPool", 2, 2)
        x = net.conv_block(x, rng.width(x.channels, min(3 * x.channels, 1024), unaligned=0))
    for kernel in (3, 1, 1, 3, 1):
        x = net.conv_block(x, rng.width(256, 2048 // kernel, unaligned=0), kernel)
    x = net.flatten(net.pooled(x, "MaxPool", 2, 2))
    return net.dense(x, round_to_multiple(rng.size(1.5e6, 1.6e7) / x.shape[1], 8))


def signal(net: RandomNetwork) -> Tensor:
    """Builds a chain of 1-D convolutions."""
    rng = net.rng
    channels = rng.between(1, 4) if rng.chance(0.5) else rng.width(8, 256)
    x = net.start(net.random_batch(), channels, rng.size(64, min(8192, 2e5 / channels)))
    for _ in range(rng.between(3, 6)):
        kernel, stride = rng.pick((1, 3, 3, 5, 7, 9, 15)), rng.pick((1, 1, 2)) if x.side > 16 else 1
        if x.channels > 4 and rng.chance(0.2):
            x = net.conv_block(x, x.channels, max(kernel, 3), stride, groups=x.channels)
        else:
            filters = rng.width(8, max(min(256, 4e7 / (x.size * kernel)), 16))
            x = net.conv_block(x, filters, kernel, stride, dilation=rng.pick((1, 1, 1, 2, 4)))
        x = _pool(net, x) if rng.chance(0.3) else x
    return net.head(x, 0.6)


def tower(net: RandomNetwork) -> Tensor:
    """Builds a whole classifier, mostly of one kind of block, for calibrating without a profiler.

    A short network spends much of its run on its input and output, and a total time cannot separate that
    from its layers. Here the input has few channels, the output is small, and the blocks repeat.
    """
    kinds = (_spatial, _residual, _inception, _densenet, _grouped, _separable, _inverted_residual, _pointwise)
    rng = net.rng
    blocks = [kinds[net.number % len(kinds)]] * 5 + [rng.pick(kinds)]
    mac_budget, has_lrn = rng.size(8e7, 1.2e9), rng.chance(0.2)
    x = _first_conv(net, rng.size(96, 256))
    for stage in range(4):
        x = _lrn(net, x) if has_lrn and stage < 2 and x.size < 1.5e6 else x
        if x.side >= 12 and (stage or x.size > 3e5 or rng.chance(0.5)):
            operator = rng.pick(("MaxPool", "MaxPool", "MaxPool", "AveragePool"))
            x = net.pooled(x, operator, rng.pick((2, 3, 3)), 2, padded=rng.chance(0.5))
        width = rng.width(min(1.2 * x.channels, 300), min(2.5 * x.channels, 640), unaligned=0.03)
        x = net.conv_block(x, width)
        for _ in range(rng.between(1, 4)):
            x = rng.pick(blocks)(net, x)
            if net.conv_macs > mac_budget * (stage + 1) / 4:
                break
        if x.side < 10:
            break
    return net.dense(net.flatten(net.global_average(x)), rng.width(10, 400, unaligned=0.6))


def medley(net: RandomNetwork) -> Tensor:
    """Builds a long chain of tiny layers, which runs quickly and shows a backend's fusions and layouts."""
    rng, widths, max_channels = net.rng, (16, 16, 32, 32, 32, 48, 8, 24, 24, 12, 20, 18, 13), 96

    def conv(x: Tensor, filters: int) -> Tensor:
        common = math.gcd(x.channels, filters)
        groups = rng.pick((1, 1, 1, math.gcd(common, 2), math.gcd(common, 4), common))
        return net.conv(x, filters, rng.pick((1, 3)), groups=groups, bias=rng.chance(0.5))

    x = net.start(1, rng.pick((3, 3, *widths)), *[rng.between(3, 10)] * 2)
    x = _epilogue(net, net.conv(x, rng.pick(widths), 3))
    for _ in range(12):
        block = rng.pick(("conv", "conv", "pool", "residual", "residual", "concat"))
        if block == "pool":
            x = net.pooled(x, rng.pick(("MaxPool", "AveragePool")), 3, 1, padded=True)
        elif block == "conv" or x.channels > max_channels:
            x = conv(x, rng.pick((min(x.channels, max_channels), *widths)))
        elif block == "concat":
            x = net.concat(x, _epilogue(net, conv(x, rng.pick(widths))))
        else:
            y = conv(x, x.channels)
            y = _epilogue(net, y) if rng.chance(0.2) else net.batch_norm(y) if rng.chance(0.5) else y
            other = net.conv(x, x.channels) if rng.chance(0.3) else x
            x = net.node(rng.pick(("Add", "Add", "Sum")), y, other)
        x = _epilogue(net, x)
    return net.head(x, 0.7)


def _epilogue(net: RandomNetwork, x: Tensor) -> Tensor:
    """Adds a random subset of a norm, a scale, a shift and an activation."""
    rng = net.rng
    x = net.batch_norm(x) if rng.chance(0.4) else x
    if rng.chance(0.25):
        x = net.per_channel("Mul", x) if rng.chance(0.8) else x
        x = net.per_channel("Add", x) if rng.chance(0.8) else x
    if rng.chance(0.6):
        return net.relu6(x) if rng.chance(0.25) else net.node("Relu", x)
    return x


def _quantized_classifier(
    net: RandomNetwork,
    quantize_input: _Quantizer,
    weights: Callable[[Shape, int], Tensor],
    activate: Callable[[Tensor, int], Tensor],
    separable: bool = False,
) -> Tensor:
    """Builds a classifier that is quantized as real ones are, with an 8-bit input to its first layer.

    A retyped network from another family would lack that first layer.

    The second argument of `weights` and of `activate` is the layer's fan-in.
    """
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


def _qonnx_classifier(net: RandomNetwork, quantize: _Quantizer) -> Tensor:
    return _quantized_classifier(
        net,
        lambda x: net.qonnx_quant(x, 1 / 64, 8),
        lambda shape, _: quantize(net.random(*shape, deviation=1)),
        lambda x, fan_in: quantize(net.batch_norm(x, fan_in / 4)),
    )


def binary(net: RandomNetwork) -> Tensor:
    return _qonnx_classifier(net, lambda x: net.qonnx_sign(x, net.constant(1)))


def ternary(net: RandomNetwork) -> Tensor:
    return _qonnx_classifier(net, lambda x: net.qonnx_quant(x, 1, 2))


def int8(net: RandomNetwork) -> Tensor:
    def quantize(x: Tensor, zero_point: int = 0) -> Tensor:
        parameters = net.constant(1 / 40), net.constant(zero_point, np.int8)
        return net.node("DequantizeLinear", net.node("QuantizeLinear", x, *parameters), *parameters)

    def weights(shape: Shape, fan_in: int) -> Tensor:
        scale = net.constant(math.sqrt(2 / fan_in) / 73)  # 73 is the standard deviation of the integers
        integers = net.integers(*shape, largest=127)
        return net.node("DequantizeLinear", integers, scale, net.constant(0, np.int8))

    return _quantized_classifier(
        net, quantize, weights, lambda x, _: quantize(net.node("Relu", x), -128), True
    )
