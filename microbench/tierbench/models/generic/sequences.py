"""Builds the generic families of dense, attention and recurrent networks, as exporters write them."""

import math

import numpy as np
from onnx import TensorProto

from tierbench.models.builder import GATES, Tensor
from tierbench.models.generic.sampling import RandomNetwork, round_to_multiple

# Successive `wide` networks scale their weight count by these. Large ones are slow, and so are rare.
_WEIGHT_FACTORS = (1, 8, 2, 4, 2, 16, 1, 4)


def dense(net: RandomNetwork) -> Tensor:
    """Builds fully connected layers whose weights fit in a cache, on one row or many."""
    rng = net.rng
    rows, typical = 1 if rng.chance(0.55) else rng.size(2, 512), rng.size(24, 1400)
    typical = min(typical, int(math.sqrt(4e7 / rows)))
    x = net.start(rows, rng.width(typical / 2, typical * 2, unaligned=0.3))
    for _ in range(rng.between(1, 5)):
        x = net.dense(x, rng.width(typical / 2, typical * 2))
        x = net.batch_norm(x) if rng.chance(0.15) else x
        x = net.node(rng.pick(["Relu"] * 6 + ["Tanh", "Sigmoid"]), x)
    x = net.dense(x, rng.width(2, 1200, unaligned=0.6))
    return net.node("Softmax", x) if rng.chance(0.3) else x


def wide(net: RandomNetwork) -> Tensor:
    """Builds fully connected layers on few rows, with weights from last-level cache size to far beyond."""
    rng = net.rng
    factor = _WEIGHT_FACTORS[net.number % len(_WEIGHT_FACTORS)]
    weight_count, layers = rng.size(2e6 * factor, 4e6 * factor), rng.between(1, 3)
    side = math.sqrt(weight_count / layers)
    x = net.start(1 if rng.chance(0.8) else rng.size(2, 16), rng.width(side / 1.5, side * 3, unaligned=0))
    for _ in range(layers):
        width = round_to_multiple(weight_count / layers / x.shape[1], rng.pick((8, 64, 512)))
        x = net.node("Relu", net.dense(x, width))
    return x


def layer_norm(net: RandomNetwork, x: Tensor, decomposed: bool = False) -> Tensor:
    if not decomposed:
        return net.layer_norm(x, x.shape[-1])
    gain, bias = net.gain_and_bias(x.shape[-1])
    centred = net.node("Sub", x, net.node("ReduceMean", x, net.indices(-1)))
    y = net.node("Div", centred, net.root_mean_square(centred, 1e-5))
    return net.node("Add", net.node("Mul", y, gain), bias)


def _activation(net: RandomNetwork, x: Tensor) -> Tensor:
    form = net.rng.pick(("erf", "erf", "erf", "Gelu", "Gelu", "tanh", "Relu", "swish"))
    if form == "erf":
        gate, half = net.gelu_gate(x), net.constant(0.5)
        if net.rng.chance(0.6):
            return net.node("Mul", net.node("Mul", x, gate), half)
        return net.node("Mul", x, net.node("Mul", half, gate))
    if form == "swish":
        return net.swish(x)
    return net.node("Gelu", x, approximate="tanh") if form == "tanh" else net.node(form, x)


def _attention(net: RandomNetwork, x: Tensor, heads: int, mask: str | None) -> Tensor:
    rng, (_, length, hidden) = net.rng, x.shape
    size, form = hidden // heads, rng.pick(("separate", "separate", "separate", "sliced", "gathered"))
    if form == "separate":
        parts = [net.dense(x, hidden) for _ in "qkv"]
    elif form == "sliced":
        packed = net.dense(x, 3 * hidden)
        parts = [net.slice(packed, 2, index * hidden, (index + 1) * hidden, 1) for index in range(3)]
    else:
        stacked = net.transpose(net.reshape(net.dense(x, 3 * hidden), 0, length, 3, hidden), 2, 0, 1, 3)
        parts = [net.node("Gather", stacked, net.constant(index, np.int64)) for index in range(3)]
    query, key, value = (
        net.transpose(net.reshape(part, 0, length, heads, size), *order)
        for part, order in zip(parts, ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)), strict=True)
    )
    scaling = rng.pick(("Div", "Mul", "before"))
    if scaling == "before":
        query, key = (net.node("Mul", each, net.constant(size**-0.25)) for each in (query, key))
    scores = net.node("MatMul", query, key)
    scores = net.node("Div", scores, net.constant(size**0.5)) if scaling == "Div" else scores
    probabilities = net.softmax(scores, size**-0.5 if scaling == "Mul" else None, mask, axis=-1)
    return net.dense(net.merge_heads(net.node("MatMul", probabilities, value), 0, length, hidden), hidden)


def _embedded(net: RandomNetwork, batch: int, length: int, features: int) -> Tensor:
    net.batch = batch
    tokens = net.input("tokens", length, dtype=TensorProto.INT64)
    return net.node("Gather", net.random(net.rng.size(64, 4096), features, deviation=1), tokens)


def transformer(net: RandomNetwork) -> Tensor:
    rng, batch = net.rng, net.random_batch()
    size = rng.pick((16, 24, 32, 32, 48, 64, 64, 80))
    heads = max(2, rng.size(64, 800) // size)
    hidden, decomposed, norm_first = heads * size, rng.chance(0.4), rng.chance(0.3)
    length = rng.width(12, max(min(400, 5e8 / (12 * hidden**2)) / batch, 16), unaligned=0.4)
    mask = None
    if rng.chance(0.5):
        x = net.node("Add", _embedded(net, batch, length, hidden), net.random(length, hidden))
        x = layer_norm(net, x, decomposed)
        visible = net.node("Cast", net.input("mask", length, dtype=TensorProto.INT64), to=TensorProto.FLOAT)
        masked = net.node("Sub", net.constant(1), net.node("Unsqueeze", visible, net.indices(1, 2)))
        mask = net.node("Mul", masked, net.constant(-10000))
    else:
        x = net.start(batch, length, hidden)
        x = layer_norm(net, net.dense(x, hidden), decomposed) if rng.chance(0.3) else x

    def pre_norm(x: Tensor) -> Tensor:
        return layer_norm(net, x, decomposed) if norm_first else x

    def add_and_post_norm(y: Tensor, x: Tensor) -> Tensor:
        total = net.node("Add", y, x)
        return total if norm_first else layer_norm(net, total, decomposed)

    x = add_and_post_norm(_attention(net, pre_norm(x), heads, mask), x)
    expanded = _activation(net, net.dense(pre_norm(x), rng.pick((2, 3, 4, 4)) * hidden))
    return add_and_post_norm(net.dense(expanded, hidden), x)


def _with_cache(net: RandomNetwork, new: Tensor, past: int, repeats: int) -> Tensor:
    """Appends new keys or values to cached ones, and repeats each head for the query heads that share it."""
    _, heads, length, size = new.shape
    extended = net.concat(net.input(f"{new}_cache", heads, past, size), new, axis=2)
    if repeats == 1:
        return extended
    spread = net.node("Unsqueeze", extended, net.indices(2))
    repeated = net.node("Expand", spread, net.indices(1, 1, repeats, 1, 1))
    return net.reshape(repeated, 0, heads * repeats, past + length, size)


def cached(net: RandomNetwork) -> Tensor:
    """Builds attention as a decoder runs it: one new token, or a few, attend to a long KV cache."""
    rng = net.rng
    size, kv_heads, repeats = rng.pick((32, 64, 64, 80, 128)), rng.between(1, 4), rng.pick((1, 2, 4, 4, 7))
    length, hidden = 1 if rng.chance(0.75) else rng.size(2, 48), rng.width(32, 128, unaligned=0)
    x = net.start(1, length, hidden)

    def heads_of(count: int) -> Tensor:
        projected = net.dense(x, count * size, bias=False)
        return net.transpose(net.reshape(projected, 0, length, count, size), 0, 2, 1, 3)

    for _ in range(2):
        past, query = rng.size(48, 2400), heads_of(kv_heads * repeats)
        keys, values = (_with_cache(net, heads_of(kv_heads), past, repeats) for _ in "kv")
        scores = net.node("MatMul", query, net.transpose(keys, 0, 1, 3, 2))
        context = net.node("MatMul", net.softmax(scores, size**-0.5, axis=-1), values)
        x = net.dense(net.merge_heads(context, 0, length, kv_heads * repeats * size), hidden, bias=False)
    return x


def recurrent(net: RandomNetwork) -> Tensor:
    rng, batch = net.rng, net.random_batch()
    typical = rng.size(24, 512)
    length = rng.size(6, max(min(200, 6e6 / typical**2 / batch), 12))
    features = rng.width(typical / 3, typical * 1.5)
    x = _embedded(net, batch, length, features) if rng.chance(0.3) else net.start(batch, length, features)
    x = net.transpose(x, 1, 0, 2)
    for layer in range(rng.between(2, 3)):
        operator = ("LSTM", "GRU", "LSTM", "RNN", "LSTM", "GRU")[(2 * net.number + layer) % 6]
        hidden, directions = rng.width(typical / 1.5, typical * 1.5), rng.pick((1, 1, 2))
        rows, depth = GATES[operator] * hidden, x.shape[2]
        weights = (
            net.weights(directions, rows, depth, fan_in=depth),
            net.weights(directions, rows, hidden, fan_in=hidden, gain=0.5),
            net.random(directions, 2 * rows),
        )
        states = net.recurrent(operator, x, *weights, hidden=hidden, directions=directions)
        x = net.merge_heads(states, 0, 0, -1)  # the directions lie on the same axis as heads do
    x = net.transpose(x, 1, 0, 2)
    if rng.chance(0.5):
        x = net.node("Gather", x, net.constant(-1, np.int64), axis=1)
    return net.dense(x, rng.width(2, 512, unaligned=0.5))


def _gelu(net: RandomNetwork, x: Tensor) -> Tensor:
    """Adds a GELU, with its factor of a half in one of the places where exporters put it."""
    half, place = net.constant(0.5), net.rng.pick(("output", "gate", "input"))
    halved = net.node("Mul", x, half) if place == "input" else x
    gate = net.gelu_gate(x)
    y = net.node("Mul", halved, net.node("Mul", gate, half) if place == "gate" else gate)
    return net.node("Mul", y, half) if place == "output" else y


def phrases(net: RandomNetwork) -> Tensor:
    """Builds a long chain of tiny dense layers, to show a backend's fusions. Some have the batch second."""
    rng = net.rng
    x = net.start(1, rng.size(2, 32), rng.pick((16, 32, 48, 64)))
    for _ in range(8):
        transposed = rng.chance(0.3)
        y = net.transpose(x, 1, 0, 2) if transposed else x
        y = net.dense(y, x.shape[-1], bias=rng.chance(0.85))
        y = net.transpose(y, 1, 0, 2) if transposed else y
        if rng.chance(0.4):
            y = _gelu(net, y) if rng.chance(0.7) else net.node("Relu", y)
        x = net.node("Add", y, x) if rng.chance(0.6) else y
        if rng.chance(0.6):
            x = layer_norm(net, x)
    return x
