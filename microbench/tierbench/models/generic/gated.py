"""Builds the generic families of convolutional networks with gated activations: mobile ones and detectors."""

from typing import Any

from tierbench.models.builder import Tensor
from tierbench.models.generic.sampling import RandomNetwork, round_to_multiple

_NEAREST: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def _activate(net: RandomNetwork, x: Tensor, activation: str) -> Tensor:
    if activation == "LeakyRelu":
        return net.node(activation, x, alpha=0.1)
    return net.swish(x) if activation == "SiLU" else net.node(activation, x)


def _stem(net: RandomNetwork, activation: str, least_side: int, most_side: int) -> Tensor:
    side = round_to_multiple(net.rng.size(least_side, most_side), 16)
    x = net.conv(net.start(1, 3, side, side), net.rng.width(12, 40, unaligned=0), 3, 2)
    return _activate(net, x, activation)


def _mean(net: RandomNetwork, x: Tensor) -> Tensor:
    if net.rng.chance(0.75):
        return net.node("ReduceMean", x, net.indices(2, 3))
    return net.node("GlobalAveragePool", x)


def _squeeze_excite(net: RandomNetwork, x: Tensor, activation: str) -> Tensor:
    if activation == "SiLU":
        narrow = net.conv(_mean(net, x), round_to_multiple(x.channels / net.rng.size(4, 32), 2))
        gate = net.node("Sigmoid", net.conv(net.swish(narrow), x.channels))
    else:
        narrow = net.conv(_mean(net, x), round_to_multiple(x.channels / net.rng.size(3, 8), 8))
        gate = net.node("HardSigmoid", net.conv(net.node("Relu", narrow), x.channels), alpha=1 / 6)
    return net.node("Mul", x, gate)


def mobile(net: RandomNetwork) -> Tensor:
    """Builds inverted residual blocks, with squeeze-excite, SiLU or HardSwish, and 3x3 or 5x5 windows."""
    rng, activation = net.rng, ("SiLU", "HardSwish")[net.number % 2]
    if net.number % 3 == 0:
        x = _stem(net, activation, 128, 288)
    else:
        side = rng.size(6, 48)
        channels = rng.width(500 / side, 1600 / side, unaligned=0)
        x = net.conv(net.start(1, 16, side, side), channels)
    for _ in range(rng.between(3, 5)):
        own = "Relu" if activation == "HardSwish" and rng.chance(0.3) else activation
        ratio = min(rng.between(3, 6), int(1.6e6 / x.size), 1536 // x.channels)
        y = _activate(net, net.conv(x, ratio * x.channels), own) if ratio > 1 else x
        stride = 2 if x.side >= 12 and rng.chance(0.7 if x.side > 48 else 0.25) else 1
        y = _activate(net, net.conv(y, y.channels, rng.pick((3, 5)), stride, groups=y.channels), own)
        y = _squeeze_excite(net, y, activation) if rng.chance(0.75) else y
        y = net.conv(y, round_to_multiple(1.6 * x.channels, 8) if stride > 1 else x.channels)
        x = net.node("Add", y, x) if y.shape == x.shape else y
    if x.side > 16:
        return x
    return net.conv(_mean(net, _activate(net, net.conv(x, 4 * x.channels), activation)), rng.width(64, 1536))


def _split_block(net: RandomNetwork, x: Tensor, filters: int, activation: str) -> Tensor:
    """Adds a block that convolves half of its channels, and concatenates each result with the rest."""
    half = filters // 2
    x = _activate(net, net.conv(x, filters), activation)
    parts = net.nodes("Split", 2, x, net.indices(half, half), axis=1)
    for _ in range(net.rng.pick((1, 1, 2))):
        y = parts[-1]
        for _ in range(2):
            y = _activate(net, net.conv(y, half, 3), activation)
        parts.append(net.node("Add", parts[-1], y) if net.rng.chance(0.5) else y)
    return _activate(net, net.conv(net.concat(*parts), filters), activation)


def _box_head(net: RandomNetwork, x: Tensor) -> Tensor:
    """Adds a head that gives each pixel a distribution for each side of a box, and takes its mean."""
    bins = net.rng.between(8, 24)
    y = net.transpose(net.reshape(net.conv(x, 4 * bins), 1, 4, bins, -1), 0, 2, 1, 3)
    boxes = net.reshape(net.conv(net.node("Softmax", y, axis=1), 1, bias=False), 1, 4, -1)
    classes = net.rng.width(8, 96)
    return net.concat(boxes, net.node("Sigmoid", net.reshape(net.conv(x, classes), 1, classes, -1)))


def detector(net: RandomNetwork) -> Tensor:
    """Builds two levels of a feature pyramid, from blocks that split and concatenate, and a Resize."""
    rng = net.rng
    activation = rng.pick(("SiLU",) * 4 + ("LeakyRelu", "HardSwish"))
    if net.number % 3 == 0:
        x = _stem(net, activation, 320, 704)
        x = _activate(net, net.conv(x, rng.pick((32, 32, 48)), 3, 2), activation)
        return _split_block(net, x, x.channels, activation)
    side = 2 * rng.size(10, 44)
    filters = round_to_multiple(rng.size(2400 / side, 5000 / side), rng.pick((16, 32, 32)))
    fine = _split_block(net, net.conv(net.start(1, 16, side, side), filters), filters, activation)
    coarse = _activate(net, net.conv(fine, 2 * filters, 3, 2), activation)
    if rng.chance(0.4):
        pooled = [_activate(net, net.conv(coarse, filters), activation)]
        for _ in range(2):
            pooled.append(net.pooled(pooled[-1], "MaxPool", 5, 1, padded=True))
        coarse = _activate(net, net.conv(net.concat(*pooled), 2 * filters), activation)
    resized = net.node("Resize", coarse, "", net.constant([1, 1, 2, 2]), mode="nearest", **_NEAREST)
    x = _split_block(net, net.concat(resized, fine), filters, activation)
    return _box_head(net, x) if rng.chance(0.6) else x
