"""Draws the sizes and the layers of a generic network from its name.

A name must always give the same network, so the order of the random draws must not change.
"""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tierbench.models.builder import NetworkBuilder, Tensor
from tierbench_kernels.problem import Shape

_MAX_CONV_MACS = 7e8
_Choice = TypeVar("_Choice")


class Sampler:
    """Draws random numbers using only `random()`, whose stream Python keeps the same across versions."""

    def __init__(self, seed: str) -> None:
        self._next = random.Random(seed).random

    def chance(self, probability: float) -> bool:
        return self._next() < probability

    def between(self, low: int, high: int) -> int:
        """Draws a uniform integer, with both ends included."""
        return low + int(self._next() * (high - low + 1))

    def pick(self, choices: Sequence[_Choice]) -> _Choice:
        return choices[self.between(0, len(choices) - 1)]

    def size(self, low: float, high: float) -> int:
        """Draws a log-uniform integer of at least 1."""
        return max(1, round(low * math.pow(high / low, self._next())))

    def width(self, low: float, high: float, unaligned: float = 0.12) -> int:
        """Draws a count of channels or features: a multiple of 8, except with probability `unaligned`."""
        size = self.size(low, high)
        if self.chance(unaligned):
            return round_to_multiple(size, self.pick((1, 1, 2, 4)))
        if self.chance(0.3):
            return round_to_multiple(size, self.pick((8, 16)) if size > 24 else 8)
        return round_to_multiple(size, max(8, (1 << size.bit_length()) // self.pick((2, 4, 8))))


def round_to_multiple(size: float, step: int) -> int:
    """Returns the positive multiple of `step` that is nearest to `size`."""
    return step * max(1, round(size / step))


class RandomNetwork(NetworkBuilder):
    """Builds a network of fixed batch size, writing each layer in a random one of its exported forms."""

    def __init__(self, name: str, number: int) -> None:
        super().__init__()
        self.rng = Sampler(name)
        # The number that ends its name, which some families use to cycle through their variants.
        self.number = number
        self.conv_macs = 0

    def start(self, batch: int, *axes: int) -> Tensor:
        """Fixes the batch size, and adds the input `x`."""
        self.batch = batch
        return self.input("x", *axes)

    def random_batch(self) -> int:
        return self.rng.size(2, 8) if self.rng.chance(0.1) else 1

    def image(self, channels: int, elements: int) -> Tensor:
        """Adds an input image, usually square, with about `elements` values."""
        batch = self.random_batch()
        side = min(max(round(math.sqrt(elements / channels / batch)), 4), 240)
        other_side = self.rng.size(max(side / 3, 2), side) if self.rng.chance(0.1) else side
        return self.start(batch, channels, side, other_side)

    def conv(
        self,
        x: Tensor,
        filters: int,
        kernel: int | Shape = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        dilation: int = 1,
        padded: bool = True,
        bias: bool = True,
        weights: str | None = None,
    ) -> Tensor:
        """Adds a convolution. It is always padded if its window covers more than half of the input."""
        sides = x.shape[2:]
        kernels = (kernel,) * len(sides) if isinstance(kernel, int) else kernel
        spans = [dilation * (size - 1) + 1 for size in kernels]
        padded = padded or any(2 * span > side for span, side in zip(spans, sides, strict=True))
        window: dict[str, Any] = {
            "kernel_shape": kernels,
            "strides": [stride] * len(sides),
            "dilations": [dilation] * len(sides),
            "pads": [(span - 1) // 2 * padded for span in spans] + [span // 2 * padded for span in spans],
        }
        y = self.convolution(x, filters, kernels, groups, bias=bias, gain=1.5, weights=weights, **window)
        self.conv_macs += y.size * (x.channels // groups) * math.prod(kernels)
        return y

    def conv_block(self, x: Tensor, *sizes: Any, linear: bool = False, **options: Any) -> Tensor:
        """Adds a `conv` with a bias or a norm, and then an activation unless `linear` is set."""
        has_norm = self.rng.chance(0.3)
        y = self.conv(x, *sizes, bias=not has_norm, **options)
        y = self.random_norm(y) if has_norm else y
        if linear:
            return y
        return self.relu6(y) if self.rng.chance(0.2) else self.node("Relu", y)

    def filters(self, x: Tensor, taps: int = 1, spread: float = 2.5) -> int:
        """Draws a filter count within a factor of `spread` of x's channels, or fewer to limit run time."""
        max_filters = min(_MAX_CONV_MACS / (x.size * taps), 3e6 * x.channels / x.size, 2560)
        high = max(min(x.channels * spread, max_filters), 8)
        return self.rng.width(max(min(x.channels / spread, high / 2), 6), high)

    def pooled(self, x: Tensor, operator: str, kernel: int, stride: int, padded: bool = False) -> Tensor:
        pad = kernel // 2 if padded and kernel % 2 else 0
        kernel = min(kernel, x.side + 2 * pad)
        # Runtimes disagree on a last window that starts in the padding, so only unpadded pools round up.
        ceil = operator == "MaxPool" and not pad and stride < kernel and self.rng.chance(0.3)
        return self.pool(operator, x, kernel, stride, pad=pad, ceil=ceil)

    def dense(self, x: Tensor, width: int, bias: bool = True) -> Tensor:
        """Adds a fully connected layer on the last axis, as a Gemm or a MatMul."""
        features = x.shape[-1]
        if len(x.shape) == 2 and bias and self.rng.chance(0.75):
            transposed = self.rng.chance(0.6)
            weights = self.weights(*((width, features) if transposed else (features, width)), fan_in=features)
            return self.node("Gemm", x, weights, self.random(width), transB=int(transposed))
        return self.linear(x, features, width, bias=bias)

    def per_channel(self, operator: str, x: Tensor) -> Tensor:
        """Applies a binary operator to x and one constant for each channel."""
        ones = [1] * (len(x.shape) - 2)
        return self.node(operator, x, self.random(x.channels, *ones, mean=float(operator == "Mul")))

    def random_norm(self, x: Tensor) -> Tensor:
        """Adds a batch norm, sometimes with its scale and shift as separate operators."""
        if self.rng.chance(0.7):
            return self.batch_norm(x)
        x = self.batch_norm(x) if self.rng.chance(0.6) else x
        return self.per_channel("Add", self.per_channel("Mul", x))

    def flatten(self, x: Tensor) -> Tensor:
        return self.reshape(x, 0, x.size // x.shape[0]) if self.rng.chance(0.5) else self.node("Flatten", x)

    def global_average(self, x: Tensor) -> Tensor:
        form = self.rng.pick(("global", "global", "reduce", "window"))
        if form == "reduce" and len(x.shape) == 4:
            return self.node("ReduceMean", x, self.indices(2, 3))
        if form == "window":
            return self.node("AveragePool", x, kernel_shape=x.shape[2:])
        return self.node("GlobalAveragePool", x)

    def head(self, x: Tensor, probability: float = 0.35) -> Tensor:
        """With this probability, adds a classifier's last layers."""
        if not self.rng.chance(probability):
            return x
        y = self.dense(self.flatten(self.global_average(x)), self.rng.width(4, 1500, unaligned=0.6))
        return self.node("Softmax", y) if self.rng.chance(0.5) else y


# A Block adds a few layers after a tensor, and returns their output.
Block = Callable[[RandomNetwork, Tensor], Tensor]
