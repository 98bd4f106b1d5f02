"""Random designs, whose MACs and bytes are worked out here and owe nothing to the reader."""

import math
import random

from tierbench.features.proxy.layers import Design, FusedLayer, Step, Window

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1}


class Chain:
    """A chain of steps from an input of its own."""

    def __init__(self, steps, shape, precision="fp32"):
        self.steps, self.shape, self.precision, self.last = steps, shape, precision, None
        self.width = _BYTES[precision]

    def add(
        self, operator, kind, output, inputs=None, sources=None, weights=0, vectors=0, epilogue=(), **rest
    ):
        """`vectors` counts biases and gains, which are not quantized."""
        inputs = inputs or (self.shape,)
        weight_bytes = weights * self.width + vectors * (4 if self.precision == "int8" else self.width)
        if self.precision == "int8" and operator not in ("MaxPool", "Transpose"):
            epilogue, weight_bytes = (*epilogue, "Quantize"), weight_bytes + 5  # a step and a zero point
        moved = (sum(map(math.prod, inputs)) + math.prod(output)) * self.width
        moved += 4 * math.prod(output) * ("Residual" in epilogue)
        layer = FusedLayer(
            operator,
            kind,
            inputs,
            output,
            self.precision,
            epilogue,
            weight_bytes=weight_bytes,
            activation_bytes=moved,
            **rest,
        )
        self.steps.append(Step(layer, sources or (self.last,)))
        self.last, self.shape = len(self.steps) - 1, output
        return self.last

    def slid(self, channels, window):
        sides = [
            (side + sum(window.padding[i::2]) - (window.kernel[i] - 1) * window.dilation[i] - 1)
            // window.stride[i]
            + 1
            for i, side in enumerate(self.shape[2:])
        ]
        return (self.shape[0], channels, *sides)

    def window(self, kernel, stride=1, dilation=1):
        """Padded, and flat on a signal."""
        kernels = (kernel if self.shape[2] > 1 else 1, kernel)
        pads = tuple(size // 2 * dilation for size in kernels)
        strides, dilations = ((each if self.shape[2] > 1 else 1, each) for each in (stride, dilation))
        return Window(kernels, strides, pads * 2, dilations)

    def conv(
        self, filters, kernel=1, stride=1, dilation=1, groups=1, epilogue=("Bias", "Relu"), residual=None
    ):
        window = self.window(kernel, stride, dilation)
        output = self.slid(filters, window)
        depth = self.shape[1] // groups * math.prod(window.kernel)
        return self.add(
            "Conv",
            "conv",
            output,
            sources=(self.last, residual) if "Residual" in epilogue else None,
            weights=filters * depth,
            vectors=filters * (("Bias" in epilogue) + 4 * ("BatchNormalization" in epilogue)),
            epilogue=epilogue,
            window=window,
            groups=groups,
            macs=math.prod(output) * depth,
        )

    def transposed(self, filters):
        batch, channels, height, width = self.shape
        rows = min(height, 2)
        weights = channels * filters * rows * 2
        output, window = (batch, filters, rows * height, 2 * width), Window((rows, 2), (rows, 2))
        macs = batch * height * width * weights
        return self.add("ConvTranspose", "conv", output, weights=weights, window=window, macs=macs)

    def pool(self, operator, stride):
        window = self.window(3, stride)
        return self.add(operator, "pool", self.slid(self.shape[1], window), window=window)

    def dense(self, width, operator="MatMul", epilogue=("Bias",), residual=None):
        rows, depth = math.prod(self.shape[:-1]), self.shape[-1]
        return self.add(
            operator,
            "gemm",
            (rows, width),
            ((rows, depth),),
            (self.last, residual) if "Residual" in epilogue else None,
            weights=depth * width,
            vectors=width * ("Bias" in epilogue),
            epilogue=epilogue,
            macs=rows * depth * width,
        )

    def beside(self, *makers):
        """Branches from the same step."""
        start, ends = (self.last, self.shape), []
        for make in makers:
            self.last, self.shape = start
            ends.append(make())
        return tuple(ends)

    def attention(self, heads, epilogue):
        rows, width = math.prod(self.shape[:-1]), 8 * heads
        sources, shape = self.beside(*[lambda: self.dense(width)] * 3), (1, rows, width)
        macs = 2 * rows * rows * width
        return self.add(
            "Attention", "attention", shape, (shape,) * 3, sources, epilogue=epilogue, groups=heads, macs=macs
        )

    def recurrent(self, operator, hidden, directions):
        steps, features = math.prod(self.shape[:-1]), self.shape[-1]
        rows = directions * hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
        weights = rows * (features + hidden)
        return self.add(
            operator,
            "recurrent",
            (steps, 1, directions * hidden),
            ((steps, 1, features),),
            weights=weights,
            vectors=2 * rows,
            groups=directions,
            macs=steps * weights,
        )

    def layer_norm(self):
        return self.add("LayerNormalization", "norm", self.shape, vectors=2 * self.shape[-1])


def _image_block(chain, rng):
    quantized, channels = chain.precision == "int8", rng.choice((4, 8, 12, 16))
    stride = rng.choice((1, 2)) if min(side for side in chain.shape[2:] if side > 1) > 4 else 1
    epilogues = [("Bias", "Relu"), ("Bias",), *[("BatchNormalization", "Relu"), ()] * (not quantized)]
    start = chain.conv(channels, rng.choice((1, 3, 5)), stride, epilogue=rng.choice(epilogues))
    form = rng.choice(["grouped", "pool", "add", *["residual", "concat", "up", "pass"] * (not quantized)])
    if form == "grouped":
        chain.conv(channels, 3, dilation=rng.choice((1, 2)), groups=rng.choice((2, channels)))
    elif form == "pool":
        chain.pool(rng.choice(("MaxPool", "AveragePool")), 1)
    elif form == "residual":
        chain.conv(channels, 3, epilogue=("Bias", "Residual", "Relu"), residual=start)
    elif form == "add" and quantized:
        chain.add("Add", "elementwise", chain.shape, (chain.shape,) * 2, (chain.conv(channels), start))
    elif form == "concat":
        sources, shape = (
            chain.beside(lambda: chain.conv(channels), lambda: chain.conv(channels, 3)),
            chain.shape,
        )
        chain.add(
            "Concat", "movement", (shape[0], 2 * channels, *shape[2:]), (shape,) * 2, sources, axes=(1,)
        )
    elif form == "up" and chain.shape[3] < 16:
        chain.transposed(channels)
    elif form == "pass":
        operator = rng.choice(("LRN", "InstanceNormalization", "HardSwish", "Sigmoid", "LeakyRelu"))
        if operator == "LRN" and chain.shape[2] > 1:
            chain.add(operator, "norm", chain.shape, axes=(5,))
        elif operator == "InstanceNormalization":
            chain.add(operator, "norm", chain.shape, vectors=2 * channels)
        elif operator != "LRN":
            chain.add(operator, "elementwise", chain.shape)


def _sequence_block(chain, rng):
    width = rng.choice((16, 24, 40))
    start = chain.dense(width, rng.choice(("Gemm", "MatMul")), rng.choice((("Bias",), ("Bias", "Relu"))))
    if chain.precision == "int8":
        return
    form = rng.choice(("attention", "recurrent", "gelu", "softmax", "transpose"))
    if form == "attention" and chain.shape[0] > 1:
        chain.attention(rng.choice((1, 2, 3)), rng.choice((("Scale",), ("Scale", "Mask"))))
        chain.dense(width, epilogue=("Bias", "Residual"), residual=start)
        chain.layer_norm()
    elif form == "recurrent":
        chain.recurrent(rng.choice(("LSTM", "GRU", "RNN")), 12, rng.choice((1, 2)))
    elif form == "gelu":
        chain.add("Gelu", "elementwise", chain.shape)
    elif form == "softmax":
        chain.add("Softmax", "norm", chain.shape, axes=(1,))
    elif form == "transpose" and chain.shape[0] > 1:
        chain.add("Transpose", "movement", chain.shape[::-1], axes=(1, 0))


def random_design(seed, precision="fp32", blocks=4):
    """A chain on an image or a signal, and one on tokens."""
    rng, steps = random.Random(seed), []
    image = Chain(steps, (rng.choice((1, 2)), 3, rng.choice((1, 12, 17)), 20), precision)
    for _ in range(blocks):
        _image_block(image, rng)
    tokens = Chain(steps, (rng.choice((1, 9, 16)), 20), precision)
    for _ in range(blocks):
        _sequence_block(tokens, rng)
    return Design(tuple(steps), 10.0)
