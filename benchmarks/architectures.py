"""Whole networks drawn from a seed, to judge estimates on architectures that nobody has seen.

They share no code with the generator that calibration uses: these are full classifiers and encoders, in
stages of repeated blocks, as people design them.
"""

import random
from collections.abc import Callable

from tierbench.models.builder import NetworkBuilder, Tensor
from tierbench.models.builtin.networks import conv_block, dense_layers

Block = Callable[[NetworkBuilder, Tensor, int, int], Tensor]  # given its filters and its stride


def _eights(size: float) -> int:
    return 8 * max(1, round(size / 8))


def _staged(
    rng: random.Random, block: Block, width: float, growth: float, most_blocks: int
) -> NetworkBuilder:
    net = NetworkBuilder()
    net.scope = "stem"
    kernel, side = rng.choice((3, 5, 7)), rng.randrange(112, 264, 4)
    x = conv_block(net.input("x", 3, side, side), rng.choice((16, 24, 32, 48, 64)), kernel, 2)
    x = net.pool("MaxPool", x, 3, pad=1) if kernel > 3 else x
    for stage in range(4):
        for index in range(rng.randint(1, most_blocks)):
            net.scope = f"stage{stage}.{index}"
            stride = 2 if not index and (stage or kernel == 3) else 1
            x = block(net, x, _eights(width * growth**stage), stride)
    net.scope = "head"
    features = net.node("Flatten", net.node("GlobalAveragePool", x))
    return dense_layers(features, rng.choice((10, 100, 365, 1000)))


def residual(rng: random.Random) -> NetworkBuilder:
    squeeze = rng.choice((1, 2, 4))
    groups = rng.choice((1, 1, 4, 8)) if squeeze > 1 else 1

    def block(net: NetworkBuilder, x: Tensor, filters: int, stride: int) -> Tensor:
        if squeeze == 1:
            y = conv_block(conv_block(x, filters, 3, stride), filters, 3, activation=None, gain=0.1)
        else:
            inner = _eights(filters / squeeze)
            y = conv_block(conv_block(x, inner, 1), inner, 3, stride, groups=groups)
            y = conv_block(y, filters, 1, activation=None, gain=0.1)
        if stride > 1 or x.channels != filters:
            x = conv_block(x, filters, 1, stride, activation=None)
        return net.node("Relu", net.node("Add", y, x))

    return _staged(rng, block, rng.uniform(28, 72) * squeeze, rng.uniform(1.6, 2.1), 3)


def inverted(rng: random.Random) -> NetworkBuilder:
    def block(net: NetworkBuilder, x: Tensor, filters: int, stride: int) -> Tensor:
        y = conv_block(x, rng.choice((3, 4, 6)) * x.channels, 1, activation="relu6")
        y = conv_block(y, y.channels, rng.choice((3, 3, 5)), stride, groups=y.channels, activation="relu6")
        y = conv_block(y, filters, 1, activation=None, gain=0.3)
        return net.node("Add", y, x) if stride == 1 and x.channels == filters else y

    return _staged(rng, block, rng.uniform(16, 48), rng.uniform(1.6, 2.0), 4)


def dense(rng: random.Random) -> NetworkBuilder:
    growth = rng.choice((16, 24, 32, 40))

    def block(net: NetworkBuilder, x: Tensor, filters: int, stride: int) -> Tensor:
        if stride > 1:
            x = net.node("AveragePool", conv_block(x, filters, 1), kernel_shape=[2, 2], strides=[2, 2])
        for _ in range(2):
            y = conv_block(net.node("Relu", net.batch_norm(x)), 4 * growth, 1)
            x = net.concat(x, conv_block(y, growth, 3, norm=False, activation=None))
        return x

    return _staged(rng, block, rng.uniform(48, 96), 1.7, 4)


def inception(rng: random.Random) -> NetworkBuilder:
    def block(net: NetworkBuilder, x: Tensor, filters: int, stride: int) -> Tensor:
        def share(low: float, high: float) -> int:
            return _eights(filters * rng.uniform(low, high))

        x = net.pool("MaxPool", x, 3, pad=1) if stride > 1 else x
        return net.concat(
            conv_block(x, share(0.2, 0.35), 1),
            conv_block(conv_block(x, share(0.2, 0.35), 1), share(0.35, 0.5), 3),
            conv_block(conv_block(x, share(0.05, 0.1), 1), share(0.1, 0.15), rng.choice((3, 5))),
            conv_block(net.pool("MaxPool", x, 3, 1, pad=1), share(0.1, 0.15), 1),
        )

    return _staged(rng, block, rng.uniform(96, 200), rng.uniform(1.5, 1.8), 3)


def plain(rng: random.Random) -> NetworkBuilder:
    net, side, width = NetworkBuilder(), rng.randrange(64, 160, 4), rng.uniform(20, 56)
    x = net.input("x", 3, side, side)
    while side > 8:
        for _ in range(rng.randint(1, 3)):
            x = conv_block(x, _eights(width), 3, norm=False, gain=0.9)
        x, side, width = net.pool("MaxPool", x, 2), side // 2, width * rng.uniform(1.5, 2)
    hidden = _eights(rng.uniform(512, 2500))
    return dense_layers(net.node("Flatten", x), hidden, hidden, rng.choice((10, 200, 1000)))


def perceptron(rng: random.Random) -> NetworkBuilder:
    net, features = NetworkBuilder(), _eights(rng.uniform(200, 2000))
    widths = [_eights(rng.uniform(300, 2200)) for _ in range(rng.randint(2, 5))]
    return dense_layers(net.input("x", features), *widths, rng.randint(2, 100))


def encoder(rng: random.Random) -> NetworkBuilder:
    net, heads, size = NetworkBuilder(), rng.randint(3, 10), rng.choice((32, 40, 64))
    hidden, length = heads * size, rng.randint(40, 200)

    def split(x: str, *order: int) -> str:
        return net.node(
            "Transpose", net.reshape(net.linear(x, hidden, hidden), 0, 0, heads, size), perm=order
        )

    def add_and_norm(y: str, x: str) -> str:
        return net.layer_norm(net.node("Add", y, x), hidden)

    x: str = net.input("x", length, hidden)
    for layer in range(rng.randint(2, 6)):
        net.scope = f"layer{layer}"
        scores = net.node("MatMul", split(x, 0, 2, 1, 3), split(x, 0, 2, 3, 1))
        probabilities = net.node("Softmax", net.node("Div", scores, net.constant(size**0.5)))
        context = net.node(
            "Transpose", net.node("MatMul", probabilities, split(x, 0, 2, 1, 3)), perm=[0, 2, 1, 3]
        )
        x = add_and_norm(net.linear(net.reshape(context, 0, 0, hidden), hidden, hidden), x)
        x = add_and_norm(
            net.linear(net.node("Gelu", net.linear(x, hidden, 4 * hidden)), 4 * hidden, hidden), x
        )
    return net.output(x, length, hidden)


def architectures(seed: int, count: int, with_encoders: bool) -> dict[str, NetworkBuilder]:
    kinds = [residual, inverted, dense, inception, plain, perceptron, *[encoder] * with_encoders]
    chosen = ((index, kinds[index % len(kinds)]) for index in range(count))
    return {
        f"{kind.__name__}-{seed}-{index}": kind(random.Random(f"{seed} {index}")) for index, kind in chosen
    }
