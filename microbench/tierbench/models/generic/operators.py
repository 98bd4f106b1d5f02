"""Builds the generic families that time weightless layers, and that show which ones a backend fuses."""

from collections.abc import Sequence
from typing import Any

from tierbench.models.builder import Tensor
from tierbench.models.generic.sampling import Block, RandomNetwork


def _unary(operator: str) -> Block:
    return lambda net, x: net.node(operator, x)


def _with_scalar(operator: str) -> Block:
    return lambda net, x: net.node(operator, x, net.constant(1.25))


def _per_channel(operator: str) -> Block:
    return lambda net, x: net.per_channel(operator, x)


def _gated(operator: str) -> Block:
    return lambda net, x: net.node("Mul", x, net.node(operator, x))


def _squeeze_excite(net: RandomNetwork, x: Tensor) -> Tensor:
    narrow = net.node("Relu", net.conv(net.global_average(x), max(x.channels // 4, 1)))
    return net.node("Mul", x, net.node("Sigmoid", net.conv(narrow, x.channels)))


def _softmax(net: RandomNetwork, x: Tensor) -> Tensor:
    return net.node(net.rng.pick(("Softmax", "Softmax", "LogSoftmax")), x, axis=net.rng.pick((1, -1, -1)))


_COMMON_BLOCKS: Sequence[Block] = (
    *map(_unary, ("Relu", "Sigmoid", "Tanh")),
    RandomNetwork.relu6,
    RandomNetwork.batch_norm,
    *map(_per_channel, ("Mul", "Add")),
    *map(_with_scalar, ("Mul", "Add", "Sub", "Div")),
    _gated("Sigmoid"),
)
_RARE_BLOCKS: Sequence[Block] = (
    *map(_unary, ("LeakyRelu", "HardSigmoid", "HardSwish", "Gelu", "Elu", "Erf", "Softplus")),
    _gated("HardSigmoid"),
    _per_channel("PRelu"),
)
# The `pairs` and `rarepairs` families leave these out.
_UNPAIRED_BLOCKS: Sequence[Block] = (
    lambda net, x: net.node("Sqrt", net.node("Abs", x)),
    lambda net, x: net.node("Exp", net.node("Neg", net.node("Pow", net.node("Tanh", x), net.constant(2)))),
    lambda net, x: net.node("InstanceNormalization", x, *net.gain_and_bias(x.channels)),
)


def _pad(net: RandomNetwork, x: Tensor, mode: str | None = None) -> Tensor:
    return net.node("Pad", x, net.indices(0, 0, 1, 1, 0, 0, 1, 1), mode=mode)


# A backend may fuse the next layer into one of these. The last two take a matrix, not an image.
_PRODUCERS: Sequence[Block] = (
    lambda net, x: net.conv(x, x.channels, 3),
    lambda net, x: net.conv(x, x.channels, bias=False),
    lambda net, x: net.conv(x, x.channels, 3, groups=x.channels),
    lambda net, x: net.conv(x, x.channels, groups=4),
    lambda net, x: net.node("Add", net.conv(x, x.channels), x),
    lambda net, x: net.batch_norm(net.pooled(x, "MaxPool", 3, 1, padded=True)),
    lambda net, x: net.pooled(x, "AveragePool", 3, 1, padded=True),
    lambda net, x: net.concat(net.conv(x, 16), net.conv(x, 16)),
    lambda net, x: net.conv(net.conv(x, x.channels - 3), x.channels - 3),  # unaligned channels
    lambda net, x: net.dense(x, x.channels),
    lambda net, x: net.dense(x, x.channels, bias=False),
)


def _every_pair(net: RandomNetwork, consumers: Sequence[Block]) -> Tensor:
    """Puts one producer, chosen by the network's number, before each of the consumers in turn."""
    index, rng = net.number % len(_PRODUCERS), net.rng
    is_matrix = index >= len(_PRODUCERS) - 2
    x = net.start(rng.size(1, 32), 96) if is_matrix else net.image(32, rng.size(2e3, 3e4))
    for consumer in consumers:
        x = _PRODUCERS[index](net, x if is_matrix or x.channels == 32 else net.conv(x, 32))
        x = consumer(net, x)
    return x


def pairs(net: RandomNetwork) -> Tensor:
    return _every_pair(net, _COMMON_BLOCKS)


def rarepairs(net: RandomNetwork) -> Tensor:
    """Builds `pairs` for the rare operators, apart so that a backend that lacks one still runs the rest."""
    return _every_pair(net, _RARE_BLOCKS)


def elementwise(net: RandomNetwork) -> Tensor:
    """Builds a chain of elementwise layers. Even-numbered networks use only the common operators."""
    rng = net.rng
    x = net.image(rng.width(8, 256), rng.size(1e3, 1e6))
    blocks = [*_COMMON_BLOCKS, _squeeze_excite, _squeeze_excite]
    blocks += [*_RARE_BLOCKS, *_UNPAIRED_BLOCKS, _softmax, _softmax] if net.number % 2 else []
    conv_at = rng.pick((0, 6))  # a backend may keep what follows a convolution in another layout
    for index in range(7):
        x = net.conv(x, x.channels, 3, groups=x.channels) if index == conv_at else x
        y = rng.pick(blocks)(net, x)
        x = net.node(rng.pick(("Add", "Add", "Sub", "Max", "Sum")), y, x) if rng.chance(0.3) else y
    return x


def _dense_between_transposes(net: RandomNetwork, x: Tensor) -> Tensor:
    order, inverse = net.rng.pick((((0, 2, 3, 1), (0, 3, 1, 2)), ((0, 2, 1, 3),) * 2, ((0, 1, 3, 2),) * 2))
    y = net.transpose(x, *order)
    return net.transpose(net.dense(y, y.shape[-1], bias=False), *inverse)


def _swap_halves(net: RandomNetwork, x: Tensor) -> Tensor:
    axis = net.rng.pick((1, 1, 2, 3))
    half, size = x.shape[axis] // 2, x.shape[axis]
    if not half:
        return x
    return net.concat(net.slice(x, axis, half, size, 1), net.slice(x, axis, 0, half, 1), axis=axis)


def _split(net: RandomNetwork, x: Tensor) -> Tensor:
    sizes = x.channels // 2, x.channels - x.channels // 2
    kept, changed = net.nodes("Split", 2, x, net.indices(*sizes), axis=1)
    return net.concat(kept, net.conv_block(changed, changed.channels))


def _upsample(net: RandomNetwork, x: Tensor) -> Tensor:
    """Upsamples by two, and pools back to the same size."""
    form = net.rng.pick(("nearest", "nearest", "linear", "linear", "transposed", "transposed", "shuffle"))
    if form == "transposed":
        kernel = net.rng.pick((2, 4))
        weights = net.weights(x.channels, x.channels, kernel, kernel, fan_in=x.channels * kernel**2 // 4)
        y = net.node("ConvTranspose", x, weights, strides=[2, 2], pads=[kernel // 2 - 1] * 4)
    elif form == "shuffle":
        y = net.node("DepthToSpace", net.conv(x, 4 * x.channels), blocksize=2, mode="CRD")
    elif form == "nearest":
        options: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        y = net.node("Resize", x, "", net.constant([1, 1, 2, 2]), mode=form, **options)
    else:
        y = net.node("Resize", x, "", net.constant([1, 1, 2, 2]), mode=form)
    return net.pooled(y, "MaxPool", 2, 2)


def _subtract_reduction(net: RandomNetwork, x: Tensor) -> Tensor:
    operator, axis = net.rng.pick(("ReduceMean", "ReduceMax", "ReduceSum")), net.rng.pick((1, 3))
    return net.node("Sub", x, net.node("Tanh", net.node(operator, x, net.indices(axis))))


_MOVEMENTS: Sequence[Block] = (
    *(_dense_between_transposes, _swap_halves, _split),
    lambda net, x: _pad(net, x, net.rng.pick(("constant", "reflect", "edge"))),
    lambda net, x: net.conv(_pad(net, x), x.channels, 3, padded=False),
    *(_upsample, _upsample, _subtract_reduction),
    lambda net, x: net.node("Sub", x, net.node("GlobalMaxPool", x)),
)


def movement(net: RandomNetwork) -> Tensor:
    rng = net.rng
    x = net.image(rng.width(8, 128), rng.size(1e3, 2e5))
    for _ in range(5):
        x = rng.pick(_MOVEMENTS)(net, x)
        x = net.conv_block(x, x.channels) if rng.chance(0.4) else x
    return x
