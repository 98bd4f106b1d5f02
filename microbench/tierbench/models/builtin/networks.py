"""Defines the built-in networks: image classifiers, which output logits, a detector, and language models."""

import math
from typing import Literal

import numpy as np
from onnx import TensorProto

from tierbench.models.builder import NetworkBuilder, Tensor


def conv_block(
    x: Tensor,
    filters: int,
    kernel: int,
    stride: int = 1,
    *,
    groups: int = 1,
    pad: int | None = None,
    norm: bool = True,
    activation: Literal["relu", "relu6", "silu"] | None = "relu",
    gain: float = 1.0,
) -> Tensor:
    """Adds a convolution, then a batch norm (or a bias, without `norm`), then the activation."""
    net, pads = x.builder, [kernel // 2 if pad is None else pad] * 4
    gain *= 2 if activation else 1
    y = net.convolution(
        x, filters, (kernel, kernel), groups, bias=not norm, gain=gain, strides=[stride] * 2, pads=pads
    )
    y = net.batch_norm(y) if norm else y
    if activation == "silu":
        return net.swish(y)
    if activation == "relu6":
        return net.relu6(y)
    return net.node("Relu", y) if activation else y


def dense_layers(x: Tensor, *widths: int) -> NetworkBuilder:
    """Ends the network with fully connected layers, with ReLU between them."""
    net = x.builder
    for index, width in enumerate(widths, 1):
        net.scope, is_hidden = f"fc{index}", index < len(widths)
        weights = net.weights(x.channels, width, fan_in=x.channels, gain=2 if is_hidden else 1)
        x = net.node("Gemm", x, weights, net.random(width))
        x = net.node("Relu", x) if is_hidden else x
    return net.output(x, widths[-1])


def _image_input(scope: str = "stem", side: int = 224) -> tuple[NetworkBuilder, Tensor]:
    net = NetworkBuilder()
    net.scope = scope
    return net, net.input("x", 3, side, side)


def _imagenet_head(net: NetworkBuilder, x: Tensor) -> NetworkBuilder:
    net.scope = "head"
    return dense_layers(net.node("Flatten", net.node("GlobalAveragePool", x)), 1000)


def resnet18() -> NetworkBuilder:
    """Builds ResNet-18 (He et al. 2015)."""
    return _resnet((2, 2, 2, 2), bottleneck=False)


def resnet50() -> NetworkBuilder:
    """Builds ResNet-50 v1.5, which has its stride on the 3x3 convolution, as in torchvision and MLPerf."""
    return _resnet((3, 4, 6, 3), bottleneck=True)


def _resnet(depths: tuple[int, ...], bottleneck: bool) -> NetworkBuilder:
    net, x = _image_input()
    x = net.pool("MaxPool", conv_block(x, 64, 7, 2), 3, pad=1)
    branch_gain = 0.1  # weak branches keep the sum of many blocks from growing
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for block in range(depth):
            net.scope = f"layer{stage + 1}.{block}"
            stride = 2 if stage and not block else 1
            if bottleneck:
                y = conv_block(conv_block(x, width, 1), width, 3, stride)
                y = conv_block(y, 4 * width, 1, activation=None, gain=branch_gain)
            else:
                y = conv_block(conv_block(x, width, 3, stride), width, 3, activation=None, gain=branch_gain)
            if x.channels != y.channels:
                x = conv_block(x, y.channels, 1, stride, activation=None)
            x = net.node("Relu", net.node("Add", y, x))
    return _imagenet_head(net, x)


def mobilenet_v1() -> NetworkBuilder:
    """Builds MobileNet v1 (Howard et al. 2017), with a width multiplier of 1."""
    net, x = _image_input()
    x = conv_block(x, 32, 3, 2, activation="relu6")
    for index, filters in enumerate((64, 128, 128, 256, 256, *[512] * 6, 1024, 1024), 1):
        net.scope = f"block{index}"
        stride = 2 if index > 1 and filters > x.channels else 1
        x = conv_block(x, x.channels, 3, stride, groups=x.channels, activation="relu6")
        x = conv_block(x, filters, 1, activation="relu6")
    return _imagenet_head(net, x)


def mobilenet_v2() -> NetworkBuilder:
    """Builds MobileNet v2 (Sandler et al. 2018), with a width multiplier of 1."""
    net, x = _image_input()
    x = conv_block(x, 32, 3, 2, activation="relu6")
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (filters, depth, stride) in enumerate(stages, 1):
        for block in range(depth):
            net.scope = f"stage{stage}.{block}"
            y = conv_block(x, 6 * x.channels, 1, activation="relu6") if stage > 1 else x
            y = conv_block(y, y.channels, 3, 1 if block else stride, groups=y.channels, activation="relu6")
            y = conv_block(y, filters, 1, activation=None, gain=0.1 if block else 1)
            x = net.node("Add", y, x) if block else y
    net.scope = "head"
    return _imagenet_head(net, conv_block(x, 1280, 1, activation="relu6"))


# Each module's filter counts: 1x1, 3x3 reduction, 3x3, 5x5 reduction, 5x5, and pool projection.
_INCEPTION = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}


def googlenet() -> NetworkBuilder:
    """Builds GoogLeNet (Szegedy et al. 2014), with its 5x5 branches and LRN, but no auxiliary heads."""

    def conv(x: Tensor, filters: int, kernel: int, stride: int = 1) -> Tensor:
        # The gain is under 1 because max pooling also enlarges the activations.
        return conv_block(x, filters, kernel, stride, norm=False, gain=0.85)

    net, x = _image_input()
    x = net.node("LRN", net.pool("MaxPool", conv(x, 64, 7, 2), 3, ceil=True), size=5)
    x = net.node("LRN", conv(conv(x, 64, 1), 192, 3), size=5)
    for name, (one, reduce3, three, reduce5, five, pooled) in _INCEPTION.items():
        net.scope = f"inception{name}"
        x = net.pool("MaxPool", x, 3, ceil=True) if name.endswith("a") else x
        x = net.concat(
            conv(x, one, 1),
            conv(conv(x, reduce3, 1), three, 3),
            conv(conv(x, reduce5, 1), five, 5),
            conv(net.pool("MaxPool", x, 3, 1, pad=1), pooled, 1),
        )
    return _imagenet_head(net, x)


def vgg16() -> NetworkBuilder:
    """Builds VGG-16 (Simonyan and Zisserman 2014, configuration D)."""
    net, x = _image_input()
    for stage, (filters, depth) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        net.scope = f"stage{stage}"
        for _ in range(depth):
            x = conv_block(x, filters, 3, norm=False)
        x = net.pool("MaxPool", x, 2)
    return dense_layers(net.node("Flatten", x), 4096, 4096, 1000)


def alexnet() -> NetworkBuilder:
    """Builds AlexNet (Krizhevsky et al. 2012), with its two groups and LRN."""
    net, x = _image_input("stage1", 227)
    x = net.pool("MaxPool", net.node("LRN", conv_block(x, 96, 11, 4, pad=0, norm=False), size=5), 3)
    net.scope = "stage2"
    x = net.pool("MaxPool", net.node("LRN", conv_block(x, 256, 5, groups=2, norm=False), size=5), 3)
    net.scope = "stage3"
    for filters, groups in ((384, 1), (384, 2), (256, 2)):
        x = conv_block(x, filters, 3, groups=groups, norm=False)
    return dense_layers(net.node("Flatten", net.pool("MaxPool", x, 3)), 4096, 4096, 1000)


def cnv() -> NetworkBuilder:
    """Builds FINN's binary CIFAR-10 network (Umuroglu et al. 2017) in QONNX, with an 8-bit input image."""
    net, x = _image_input("", 32)
    one = net.constant(1)

    def sign(x: Tensor) -> Tensor:
        return net.qonnx_sign(x, one, "sign")

    x = net.qonnx_quant(x, 1 / 128, 8)
    for index, filters in enumerate((64, 64, 128, 128, 256, 256)):
        net.scope = f"conv{index}"
        sums = net.node("Conv", x, sign(net.random(filters, x.channels, 3, 3)))
        x = sign(net.batch_norm(sums, 9 * x.channels))
        x = net.pool("MaxPool", x, 2) if index in (1, 3) else x
    x = net.node("Flatten", x)
    for index, width in enumerate((512, 512, 10), 1):
        net.scope = f"fc{index}"
        sums = net.node("MatMul", x, sign(net.random(x.channels, width)))
        x = sign(net.batch_norm(sums, x.channels)) if index < 3 else sums
    return net.output(x, 10)


def mlp() -> NetworkBuilder:
    """Builds an MNIST classifier with three hidden layers of 2,048 units."""
    return dense_layers(NetworkBuilder().input("x", 784), 2048, 2048, 2048, 10)


def bert_base() -> NetworkBuilder:
    """Builds BERT-base (Devlin et al. 2018): twelve encoder layers and the pooler."""
    net = NetworkBuilder(sequence=128)
    hidden, heads, vocabulary, positions = 768, 12, 30522, 512
    head_size = hidden // heads
    tokens, visible, segments = (
        net.input(name, "sequence", dtype=TensorProto.INT64)
        for name in ("input_ids", "attention_mask", "token_type_ids")
    )

    def add_and_norm(x: str, other: str) -> Tensor:
        return net.layer_norm(net.node("Add", x, other), hidden, name="norm", epsilon=1e-12)

    def project(x: str, name: str, *order: int) -> Tensor:
        return net.transpose(net.reshape(net.linear(x, hidden, hidden, name), 0, 0, heads, head_size), *order)

    net.scope = "embeddings"
    length = net.node("Shape", tokens, start=1)
    x = net.node("Gather", net.random(vocabulary, hidden), tokens, name="words")
    x = net.node("Add", x, net.node("Gather", net.random(2, hidden), segments, name="segments"))
    x = add_and_norm(x, net.node("Slice", net.random(positions, hidden), net.indices(0), length))
    masked = net.node("Sub", net.constant(1), net.node("Cast", visible, to=TensorProto.FLOAT))
    mask = net.reshape(net.node("Mul", masked, net.constant(-10000)), 0, 1, 1, -1)

    for layer in range(12):
        net.scope = f"layer{layer}"
        query, key = project(x, "query", 0, 2, 1, 3), project(x, "key", 0, 2, 3, 1)
        probabilities = net.softmax(net.node("MatMul", query, key, name="scores"), head_size**-0.5, mask)
        context = net.node("MatMul", probabilities, project(x, "value", 0, 2, 1, 3), name="context")
        x = add_and_norm(net.linear(net.merge_heads(context, 0, 0, hidden), hidden, hidden, "output"), x)
        expanded = net.node("Gelu", net.linear(x, hidden, 4 * hidden, "up"))
        x = add_and_norm(net.linear(expanded, 4 * hidden, hidden, "down"), x)

    net.scope = "pooler"
    first = net.node("Gather", x, net.constant(0, np.int64), axis=1)
    pooled = net.node("Tanh", net.linear(first, hidden, hidden, "dense"))
    return net.output(x, "sequence", hidden).output(pooled, hidden)


def vit_base() -> NetworkBuilder:
    """Builds ViT-B/16 (Dosovitskiy et al. 2020) for images of 224 x 224, with its classifier."""
    net, x = _image_input("embeddings")
    hidden, heads, tokens = 768, 12, 1 + 14 * 14

    def norm(x: str) -> Tensor:
        return net.layer_norm(x, hidden, name="norm", epsilon=1e-6)

    def project(x: str, name: str, *order: int) -> Tensor:
        return net.transpose(net.reshape(net.linear(x, hidden, hidden, name), 0, 0, heads, -1), *order)

    patches = conv_block(x, hidden, 16, 16, pad=0, norm=False, activation=None)
    for_each_image = net.concat(net.node("Shape", x, end=1), net.indices(1, 1), axis=0)
    class_token = net.node("Expand", net.random(1, 1, hidden), for_each_image)
    x = net.concat(class_token, net.transpose(net.reshape(patches, 0, hidden, -1), 0, 2, 1))
    x = net.node("Add", x, net.random(tokens, hidden), name="positions")
    for layer in range(12):
        net.scope = f"layer{layer}"
        y = norm(x)
        query, key = project(y, "query", 0, 2, 1, 3), project(y, "key", 0, 2, 3, 1)
        probabilities = net.softmax(net.node("MatMul", query, key, name="scores"), (hidden // heads) ** -0.5)
        context = net.node("MatMul", probabilities, project(y, "value", 0, 2, 1, 3), name="context")
        x = net.node("Add", net.linear(net.merge_heads(context, 0, 0, hidden), hidden, hidden, "output"), x)
        expanded = net.node("Gelu", net.linear(norm(x), hidden, 4 * hidden, "up"))
        x = net.node("Add", net.linear(expanded, 4 * hidden, hidden, "down"), x)
    net.scope = "head"
    first = net.node("Gather", norm(x), net.constant(0, np.int64), axis=1)
    return net.output(net.linear(first, hidden, 1000, "dense"), 1000)


def yolo_n() -> NetworkBuilder:
    """Builds an anchor-free detector with the sizes of YOLOv8n, for images of 640 x 640 and 80 classes.

    For each of 8,400 cells it outputs a box's centre and size, as fractions of the image, and class scores.
    """
    side, classes, bins = 640, 80, 16
    net, x = _image_input(side=side)

    def conv(x: Tensor, filters: int, kernel: int = 1, stride: int = 1, gain: float = 1.15) -> Tensor:
        return conv_block(x, filters, kernel, stride, norm=False, activation="silu", gain=gain)

    def split_block(x: Tensor, filters: int, depth: int = 1, residual: bool = False) -> Tensor:
        half = filters // 2
        parts = net.nodes("Split", 2, conv(x, filters), net.indices(half, half), axis=1)
        for _ in range(depth):
            y = conv(conv(parts[-1], half, 3), half, 3, gain=0.3 if residual else 1.15)
            parts.append(net.node("Add", parts[-1], y) if residual else y)
        return conv(net.concat(*parts), filters)

    def upsampled(x: Tensor) -> Tensor:
        scales = net.constant([1, 1, 2, 2])
        return net.node(
            "Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )

    def head(x: Tensor, hidden: int, width: int) -> Tensor:
        y = conv_block(conv(conv(x, hidden, 3), hidden, 3), width, 1, norm=False, activation=None)
        return net.reshape(y, 0, width, -1)

    x, stages = conv(x, 16, 3, 2), []
    for stage, depth in enumerate((1, 2, 2, 1), 1):
        net.scope = f"stage{stage}"
        x = split_block(conv(x, 16 << stage, 3, 2), 16 << stage, depth, residual=True)
        stages.append(x)
    net.scope = "pyramid"
    pooled = [conv(x, 128)]
    for _ in range(3):
        pooled.append(net.pool("MaxPool", pooled[-1], 5, 1, pad=2))
    coarse = conv(net.concat(*pooled), 256, gain=0.3)
    net.scope = "neck"
    middle = split_block(net.concat(upsampled(coarse), stages[2]), 128)
    fine = split_block(net.concat(upsampled(middle), stages[1]), 64)
    middle = split_block(net.concat(conv(fine, 64, 3, 2), middle), 128)
    levels = fine, middle, split_block(net.concat(conv(middle, 128, 3, 2), coarse), 256)

    net.scope = "boxes"
    logits = net.concat(*(head(level, 64, 4 * bins) for level in levels), axis=2)
    net.scope = "classes"
    scores = net.node("Sigmoid", net.concat(*(head(level, classes, classes) for level in levels), axis=2))
    # The distance from a cell's centre to each side of its box is the mean of a distribution over `bins`.
    net.scope = "decode"
    shares = net.node("Softmax", net.transpose(net.reshape(logits, 0, 4, bins, -1), 0, 2, 1, 3), axis=1)
    distances = net.node("Conv", shares, net.constant(np.arange(bins).reshape(1, bins, 1, 1)))
    before, after = net.nodes("Split", 2, net.reshape(distances, 0, 4, -1), net.indices(2, 2), axis=1)
    sides = [level.side for level in levels]
    centres = net.constant(np.hstack([np.indices((n, n))[::-1].reshape(2, -1) + 0.5 for n in sides]))
    low, high = net.node("Sub", centres, before), net.node("Add", centres, after)
    boxes = net.concat(
        net.node("Mul", net.node("Add", low, high), net.constant(0.5)), net.node("Sub", high, low)
    )
    boxes = net.node("Mul", boxes, net.constant(np.hstack([np.full(n * n, 1 / n) for n in sides])))
    return net.output(net.concat(boxes, scores), 4 + classes, sum(n * n for n in sides))


def lstm() -> NetworkBuilder:
    """Builds the medium Penn Treebank language model (Zaremba et al. 2014): two LSTM layers of 650 units."""
    net = NetworkBuilder(sequence=35)
    hidden, vocabulary = 650, 10000
    tokens = net.input("tokens", "sequence", dtype=TensorProto.INT64)
    net.scope = "embedding"
    x = net.node("Gather", net.random(vocabulary, hidden, deviation=1), net.node("Transpose", tokens))
    for layer in (1, 2):
        net.scope = f"layer{layer}"
        weights = [net.weights(1, 4 * hidden, hidden, fan_in=hidden, gain=2) for _ in ("input", "state")]
        states = net.node("LSTM", x, *weights, net.random(1, 8 * hidden), hidden_size=hidden)
        x = net.node("Squeeze", states, net.indices(1))
    net.scope = "decoder"
    logits = net.linear(net.transpose(x, 1, 0, 2), hidden, vocabulary, "dense")
    return net.output(logits, "sequence", vocabulary)


def bitnet_decode() -> NetworkBuilder:
    """Builds one of the 30 blocks of BitNet b1.58 2B4T (Ma et al. 2025), decoding one token.

    The KV cache holds `past` tokens. The block outputs the new key and value for the caller to store.
    Appending them here would copy the whole cache at every token, which no real decoder does.
    """
    net = NetworkBuilder(past=1024)
    hidden, mlp_width, kv_heads, queries_per_kv_head, head_size = 2560, 6912, 5, 4, 128
    x = net.input("x", hidden)
    # The rotary embedding of the new token's position.
    cosine, sine = (net.input(name, 1, 1, head_size) for name in ("cos", "sin"))
    past_key, past_value = (
        net.input(name, kv_heads, "past", head_size) for name in ("past_key", "past_value")
    )
    zero = net.constant(0, np.int8)

    def normalize_and_quantize(x: str, width: int) -> Tensor:
        """Adds an RMS norm, written as an L2 norm times sqrt(width), and then absmax int8 quantization."""
        gain = net.random(width, mean=math.sqrt(width), deviation=0.05 * math.sqrt(width))
        x = net.node("Mul", net.node("LpNormalization", x, name="norm"), gain)
        scale = net.node("Div", net.node("ReduceMax", net.node("Abs", x), keepdims=0), net.constant(127))
        integers = net.node("QuantizeLinear", x, scale, zero, name="quantize")
        return net.node("DequantizeLinear", integers, scale, zero, name="dequantize")

    def linear(x: str, features: int, width: int, name: str) -> Tensor:
        ternary = net.narrowed(net.integers(features, width, largest=1), 1)
        weights = net.node("DequantizeLinear", ternary, net.constant(math.sqrt(1.5 / features)), zero)
        return net.node("MatMul", x, weights, name=name)

    def heads(x: str, count: int, name: str) -> Tensor:
        projected = linear(x, hidden, kv_heads * count * head_size, name)
        return net.reshape(projected, 0, kv_heads, count, head_size)

    def rotate(x: str) -> Tensor:
        halves = [net.slice(x, -1, 0, head_size // 2), net.slice(x, -1, head_size // 2, head_size)]
        return net.rotary(x, halves, cosine, sine)

    net.scope = "attention"
    y = normalize_and_quantize(x, hidden)
    query, key, value = (
        rotate(heads(y, queries_per_kv_head, "query")),
        rotate(heads(y, 1, "key")),
        heads(y, 1, "value"),
    )
    scores = [
        net.node("Einsum", query, keys, name=name, equation="bhgd,bhtd->bhgt")
        for name, keys in (("own_score", key), ("scores", past_key))
    ]
    probabilities = net.softmax(net.concat(*scores, axis=-1), head_size**-0.5)
    own = net.node("MatMul", net.slice(probabilities, -1, 0, 1), value, name="own_context")
    cached = net.node("MatMul", net.slice(probabilities, -1, 1, 2**31), past_value, name="context")
    y = normalize_and_quantize(net.reshape(net.node("Add", cached, own), 0, hidden), hidden)
    x = net.node("Add", linear(y, hidden, hidden, "output"), x)

    net.scope = "mlp"
    y = normalize_and_quantize(x, hidden)
    gate = net.node("Relu", linear(y, hidden, mlp_width, "gate"))
    y = net.node("Mul", net.node("Mul", gate, gate), linear(y, hidden, mlp_width, "up"))
    x = net.node("Add", linear(normalize_and_quantize(y, mlp_width), mlp_width, hidden, "down"), x)
    return net.output(x, hidden).output(key, kv_heads, 1, head_size).output(value, kv_heads, 1, head_size)
