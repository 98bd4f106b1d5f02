"""Small networks with one known bottleneck each, in several variations."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from tierbench.models.builder import NetworkBuilder


class Planted(NamedTuple):
    name: str
    cause: str  # or the memory level
    network: NetworkBuilder


def dense(widths: Sequence[int], activation: str = "Relu") -> NetworkBuilder:
    net = NetworkBuilder()
    x = net.input("x", widths[0])
    for depth, width in pairwise(widths):
        x = net.node("Gemm", x, net.weights(depth, width, fan_in=depth, gain=2), net.random(width))
        x = net.node(activation, x)
    return net.output(x, widths[-1])


def convolutions(side: int, channels: Sequence[int], kernel: int) -> NetworkBuilder:
    net = NetworkBuilder()
    x = net.input("x", channels[0], side, side)
    for depth, filters in pairwise(channels):
        weights = net.weights(filters, depth, kernel, kernel, fan_in=depth * kernel**2, gain=2)
        x = net.node("Relu", net.node("Conv", x, weights, net.random(filters), pads=[kernel // 2] * 4))
    return net.output(x, channels[-1], side, side)


def planted(variations: int, seed: int, cache_bytes: int) -> Iterator[Planted]:
    """One plain case of each cause, and then some that are drawn at random."""
    side = _wide(4 * cache_bytes)
    yield _gemv([side, side])
    yield Planted("tiny-60x16", "overhead", dense([16] * 61))
    yield _convolutions("tiles", 56, [17] * 7, 3)
    yield _convolutions("compute", 28, [256] * 3, 3)
    draw = random.Random(seed)
    for _ in range(variations):
        layers = draw.randint(1, 3)
        side = _wide(draw.uniform(3, 6) * cache_bytes / layers)
        yield _gemv([int(side * draw.uniform(0.9, 1.2)) for _ in range(layers + 1)])

        depth, width = draw.randint(20, 200), draw.choice([4, 8, 10, 12, 24])
        if draw.random() < 0.5:
            network = dense([width] * (depth + 1), draw.choice(["Relu", "Sigmoid"]))
            yield Planted(f"tiny-{depth}x{width}", "overhead", network)
        else:
            yield Planted(f"tiny-conv-{depth}x{width}", "overhead", convolutions(1, [width] * (depth + 1), 1))

        counts = [draw.choice([5, 7, 9, 11, 17, 19]) for _ in range(draw.randint(4, 7))]
        yield _convolutions("tiles", draw.choice([28, 40, 64]), counts, draw.choice([3, 3, 5]))
        counts = [draw.choice([128, 192, 256]) for _ in range(draw.randint(2, 3))]
        yield _convolutions("compute", draw.choice([32, 40, 56]), counts, draw.choice([3, 3, 5]))


def _wide(weight_bytes: float) -> int:
    return math.isqrt(int(weight_bytes) // 4)


def _gemv(widths: Sequence[int]) -> Planted:
    return Planted(f"gemv-{'-'.join(map(str, widths))}", "DRAM", dense(widths))


def _convolutions(cause: str, side: int, channels: Sequence[int], kernel: int) -> Planted:
    name = f"conv{kernel}x{kernel}-{side}px-{'-'.join(map(str, channels))}"
    return Planted(name, cause, convolutions(side, channels, kernel))
