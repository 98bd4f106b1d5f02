"""Work that changes the size of NHWC images: resizing and transposed convolution."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tierbench_kernels.precision import Array
from tierbench_kernels.problem.base import Operand, Problem, shape_text

# By ONNX's names.
RESIZE_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "coordinates": (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "tf_half_pixel_for_nn",
        "align_corners",
        "asymmetric",
    ),
    "rounding": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
}


@dataclass(frozen=True, kw_only=True)
class ResizeProblem(Problem):
    """ONNX's Resize, without antialiasing. Give either `sizes` or `scales`, as (height, width).

    A blend of integers is fractional, so it needs an epilogue to say how it is stored.
    """

    kind: ClassVar[str] = "resize"
    batch: int = 1
    height: int
    width: int
    channels: int
    sizes: tuple[int, int] | None = None
    scales: tuple[float, float] | None = None
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"  # of nearest
    cubic_coefficient: float = -0.75

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.sizes is None) == (self.scales is None):
            raise ValueError("resize: give either sizes or scales")
        self._require_at_least(1, "batch", "height", "width", "channels", "out_size")
        for name, choices in RESIZE_CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"resize: {name} must be one of {', '.join(choices)}, not {value!r}")

    def __str__(self) -> str:
        return f"{self.mode} resize {shape_text(self.inputs[0].shape)} to {shape_text(self.out_size)}"

    @property
    def out_size(self) -> tuple[int, int]:
        if self.sizes:
            return self.sizes
        assert self.scales
        height, width = np.array(self.scales, np.float32) * np.array([self.height, self.width], np.float32)
        return int(height), int(width)

    def taps(self, axis: int) -> tuple[Array, Array]:
        """Returns the input positions that each output blends, and their weights, as (outputs, taps)."""
        at = self._positions(axis)[:, None]
        if self.mode == "nearest":
            halves = np.rint(2 * at) / 2  # off a tie by only fp32's rounding is on it
            near = np.where(np.abs(at - halves) < 2.0**-22 * (1 + np.abs(at)), halves, at)
            rounded = {
                "round_prefer_floor": np.ceil(near - 0.5),
                "round_prefer_ceil": np.floor(near + 0.5),
                "floor": np.floor(at),
                "ceil": np.ceil(at),
            }
            indices, weights = rounded[self.rounding], np.ones_like(at)
        elif self.mode == "linear":
            indices = np.floor(at) + np.arange(2)
            weights = 1 - np.abs(at - indices)
        else:
            indices = np.floor(at) + np.arange(-1, 3)
            a, d = self.cubic_coefficient, np.abs(at - indices)
            weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
        return np.clip(indices, 0, (self.height, self.width)[axis] - 1).astype(np.int32), weights

    def _positions(self, axis: int) -> Array:
        """Where each output lies in the input. It is worked out in fp32, as runtimes do."""
        size, outputs = (self.height, self.width)[axis], self.out_size[axis]
        scale = np.float32(self.scales[axis] if self.scales else outputs / size)
        x = np.arange(outputs, dtype=np.float32)
        if outputs == 1 and self.coordinates in ("align_corners", "pytorch_half_pixel"):
            return np.zeros(1)
        at: Array = (x + 0.5) / scale - 0.5
        if self.coordinates == "align_corners":
            at = x * (size - 1) / (outputs - 1)
        elif self.coordinates == "asymmetric":
            at = x / scale
        elif self.coordinates == "tf_half_pixel_for_nn":
            at = (x + 0.5) / scale
        elif self.coordinates == "half_pixel_symmetric":
            at = size / 2 * (1 - outputs / (scale * np.float32(size))) + (x + 0.5) / scale - 0.5
        return at.astype(np.float64)

    def _sources(self) -> tuple[Operand, ...]:
        return (Operand((self.batch, self.height, self.width, self.channels), self.types.activations),)

    def _result(self) -> Operand:
        return Operand((self.batch, *self.out_size, self.channels), self.types.activations)


@dataclass(frozen=True, kw_only=True)
class TransposedConvProblem(Problem):
    """Adds (input pixel i - zero_point) x a tap's weights to output i x stride + tap x dilation - padding.

    The weights are (H, W, channels / groups, filters). Padding is (top, left, bottom, right), and is cut from
    the output; `output_padding` gives some back at the bottom and the right.
    """

    kind: ClassVar[str] = "transposed-conv"
    batch: int = 1
    height: int
    width: int
    channels: int
    filters: int
    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    output_padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    zero_point: int = 0

    def __post_init__(self) -> None:
        self._require_at_least(1, "batch", "height", "width", "channels", "filters", "groups")
        self._require_at_least(1, "kernel", "stride", "dilation", "out_size")
        self._require_at_least(0, "padding", "output_padding")
        super().__post_init__()
        if self.channels % self.groups or self.filters % self.groups:
            raise ValueError(
                f"{self.kind}: {self.groups} groups must divide both {self.channels} input channels "
                f"and {self.filters} output channels"
            )
        low, high = self.types.activations.limits or (0, 0)
        if not low <= self.zero_point <= high:
            raise ValueError(f"{self.kind}: {self.precision} cannot have a zero point of {self.zero_point}")
        if self.epilogue and self.epilogue.thresholds:
            raise ValueError(f"{self.kind}: the epilogue cannot have thresholds")

    def __str__(self) -> str:
        text = f"{shape_text(self.inputs[0].shape)} to {shape_text(self.output.shape[1:])}"
        return f"{text}, transposed {shape_text(self.kernel)}" + f" g{self.groups}" * (self.groups > 1)

    @property
    def out_size(self) -> tuple[int, int]:
        def along(axis: int, size: int) -> int:
            reach = (size - 1) * self.stride[axis] + (self.kernel[axis] - 1) * self.dilation[axis] + 1
            return reach + self.output_padding[axis] - self.padding[axis] - self.padding[axis + 2]

        return along(0, self.height), along(1, self.width)

    @property
    def weights(self) -> Operand:
        return Operand((*self.kernel, self.channels // self.groups, self.filters), self.types.weights)

    @property
    def depth(self) -> int:
        """The most multiply-accumulates that an output may have."""
        axes = zip(self.kernel, self.stride, self.dilation, strict=True)
        taps = math.prod(-(-size * math.gcd(stride, dilation) // stride) for size, stride, dilation in axes)
        return taps * self.channels // self.groups

    @property
    def macs(self) -> int:
        return self.batch * self.height * self.width * self.weights.size

    def _sources(self) -> tuple[Operand, ...]:
        return (Operand((self.batch, self.height, self.width, self.channels), self.types.activations),)

    def _result(self) -> Operand:
        return Operand((self.batch, *self.out_size, self.filters), self.types.result)
