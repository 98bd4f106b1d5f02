"""Builds the generic families of whole encoders, which take tokens, image patches or a spectrogram."""

import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from tierbench.models.builder import Tensor
from tierbench.models.generic.sampling import RandomNetwork
from tierbench.models.generic.sequences import layer_norm

# Successive networks take these ranges in turn, so that even a few of them span the sizes.
_LONG_TOKENS = ((1400, 2000), (600, 1000), (1000, 1400))
_STACK_WEIGHTS = ((2.5e7, 4e7), (8e6, 1.4e7), (4e7, 6e7), (1.4e7, 2.5e7))


class _Style(NamedTuple):
    """How a network is designed and exported, which is the same in all of its blocks."""

    heads: int
    expansion: int
    source: str  # tokens, patches, spectrogram or features
    attention: str  # `guarded` is PyTorch's scaled_dot_product_attention; the others say where the scale is
    activation: str
    decomposed: bool
    norm_first: bool
    layer_scale: bool


def _style(net: RandomNetwork, heads: int, sources: tuple[str, ...]) -> _Style:
    rng, source = net.rng, sources[net.number % len(sources)]
    is_text = source == "tokens"
    return _Style(
        heads=heads,
        expansion=rng.pick((2, 3, 4, 4, 4)),
        source=source,
        attention=rng.pick(("scores", "scores", "query") if is_text else ("guarded", "guarded", "query")),
        activation=rng.pick(("erf", "erf", "Gelu") if is_text else ("Gelu",) * 4 + ("erf", "tanh", "swish")),
        decomposed=is_text and rng.chance(0.6),
        norm_first=rng.chance(0.15 if is_text else 0.9),
        layer_scale=not is_text and rng.chance(0.35),
    )


def _embedding(net: RandomNetwork, style: _Style, length: int, hidden: int) -> tuple[Tensor, str | None]:
    """Adds the input and what turns it into about `length` tokens. Returns those, and any mask."""
    rng, mask = net.rng, None
    if style.source == "features":
        return net.start(1, length, hidden), None
    if style.source == "tokens":
        net.batch = 1
        tokens = net.input("tokens", length, dtype=TensorProto.INT64)
        x = net.node("Gather", net.random(rng.size(256, 4096), hidden, deviation=1), tokens)
        visible = net.node("Cast", net.input("mask", length, dtype=TensorProto.INT64), to=TensorProto.FLOAT)
        masked = net.node("Sub", net.constant(1), net.node("Unsqueeze", visible, net.indices(1, 2)))
        mask = net.node("Mul", masked, net.constant(-10000))
    elif style.source == "patches":
        patch, side = rng.between(6, 18), math.isqrt(length)
        x = net.conv(net.start(1, 3, side * patch, side * patch), hidden, patch, patch, padded=False)
        x = net.transpose(net.reshape(x, 1, hidden, -1), 0, 2, 1)
        x = net.concat(net.random(1, 1, hidden), x)  # a class token
    else:
        x = net.start(1, rng.width(32, 128, unaligned=0), 2 * length)
        for stride in (1, 2):
            x = net.node("Gelu", net.conv(x, hidden, 3, stride))
        x = net.transpose(x, 0, 2, 1)
    x = net.node("Add", x, net.random(*x.shape))
    return x if style.norm_first else layer_norm(net, x, style.decomposed), mask


def _attention(net: RandomNetwork, style: _Style, x: Tensor, mask: str | None) -> Tensor:
    _, length, hidden = x.shape
    heads, size = style.heads, hidden // style.heads

    def split(projected: Tensor, *order: int) -> Tensor:
        return net.transpose(net.reshape(projected, 1, length, heads, size), *order)

    query = net.dense(x, hidden)
    query = net.node("Mul", query, net.constant(size**-0.5)) if style.attention == "query" else query
    query, value = split(query, 0, 2, 1, 3), split(net.dense(x, hidden), 0, 2, 1, 3)
    key = net.dense(x, hidden, bias=net.rng.chance(0.8))
    if style.attention == "guarded":
        key = net.transpose(net.reshape(split(key, 0, 2, 1, 3), -1, length, size), 0, 2, 1)
        key = net.reshape(key, 1, heads, size, length)
        query, key = (net.node("Mul", each, net.constant(size**-0.25)) for each in (query, key))
    else:
        key = split(key, 0, 2, 3, 1)
    scores = net.node("MatMul", query, key)
    scores = net.node("Div", scores, net.constant(size**0.5)) if style.attention == "scores" else scores
    weights = net.softmax(scores, None, mask, axis=-1)
    if style.attention == "guarded":
        weights = net.node("Where", net.node("IsNaN", weights), net.constant(0), weights)
    return net.dense(net.merge_heads(net.node("MatMul", weights, value), 1, length, hidden), hidden)


def _feed_forward(net: RandomNetwork, style: _Style, x: Tensor) -> Tensor:
    y = net.dense(x, style.expansion * x.shape[-1])
    if style.activation == "erf":
        y = net.node("Mul", net.node("Mul", y, net.gelu_gate(y)), net.constant(0.5))
    elif style.activation == "swish":
        y = net.swish(y)
    else:
        y = net.node("Gelu", y, approximate="tanh" if style.activation == "tanh" else None)
    return net.dense(y, x.shape[-1])


def _encoder(net: RandomNetwork, style: _Style, length: int, hidden: int, blocks: int) -> Tensor:
    x, mask = _embedding(net, style, length, hidden)
    for index in range(2 * blocks):
        y = layer_norm(net, x, style.decomposed) if style.norm_first else x
        y = _feed_forward(net, style, y) if index % 2 else _attention(net, style, y, mask)
        y = net.node("Mul", y, net.random(hidden, mean=0.5)) if style.layer_scale else y
        x = net.node("Add", y, x)
        x = x if style.norm_first else layer_norm(net, x, style.decomposed)
    x = layer_norm(net, x, style.decomposed) if style.norm_first else x
    if net.rng.chance(0.3):
        return net.node("Gather", x, net.constant(0, np.int64), axis=1)
    return x


def _heads(net: RandomNetwork, least_hidden: int, most_hidden: int) -> tuple[int, int]:
    """Draws a number of heads, and the width of all of them together."""
    size = net.rng.pick((32, 32, 48, 64, 64, 64, 80, 96))
    heads = max(2, round(net.rng.size(least_hidden, most_hidden) / size))
    return heads, heads * size


def encoder(net: RandomNetwork) -> Tensor:
    """Builds one or two blocks on 64 to 600 tokens."""
    heads, hidden = _heads(net, 128, 640)
    length = net.rng.width(64, min(600, max(1.2e9 / (12 * hidden**2), 96)), unaligned=0.5)
    style = _style(net, heads, ("patches", "tokens", "features", "tokens", "patches", "spectrogram"))
    return _encoder(net, style, length, hidden, 2 if length * hidden**2 < 3e7 else 1)


def long(net: RandomNetwork) -> Tensor:
    """Builds one block on up to 2,000 tokens, whose scores are larger than the caches."""
    heads, hidden = _heads(net, 192, 448)
    length = net.rng.width(*_LONG_TOKENS[net.number % len(_LONG_TOKENS)], unaligned=0.5)
    style = _style(net, heads, ("spectrogram", "features", "tokens", "spectrogram"))
    return _encoder(net, style, length, hidden, 1)


def stack(net: RandomNetwork) -> Tensor:
    """Builds so many wide blocks that their weights stream from main memory."""
    weight_count = net.rng.size(*_STACK_WEIGHTS[net.number % len(_STACK_WEIGHTS)])
    heads, hidden = _heads(net, math.isqrt(weight_count // 80), math.isqrt(weight_count // 40))
    style = _style(net, heads, ("patches", "tokens", "features"))
    length = net.rng.width(64, min(320, 6e9 / weight_count), unaligned=0.5)
    blocks = round(weight_count / ((4 + 2 * style.expansion) * hidden**2))
    return _encoder(net, style, length, hidden, max(blocks, 1))
