"""What all kinds of work share: operands, an epilogue, and a window that slides over images."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from tierbench_kernels.precision import (
    ARITHMETICS,
    ELEMENTS,
    FLOATS,
    FORMATS,
    HALF_FLOATS,
    Element,
    Precision,
    precision_named,
)

Shape: TypeAlias = tuple[int, ...]

MAX_WINDOW_STEP = 1 << 20  # the largest stride, dilation or padding
# The number of thresholds per channel for each output type. It is also the bits of a packed value.
THRESHOLD_LEVELS = {"binary": 1, "ternary": 2}


class Operand(NamedTuple):
    shape: Shape
    element: Element

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dense_bytes(self) -> int:
        return self.element.dense_bytes(self.size)


ACTIVATIONS = (
    "gelu",
    "gelu-tanh",
    "swish",
    "hard-swish",
    "hard-sigmoid",
    "leaky-relu",
    "prelu",
    "sigmoid",
    "tanh",
)


@dataclass(frozen=True)
class Activation:
    """A function that a clip cannot express.

    swish         x sigmoid(alpha x), which is SiLU if alpha is 1
    hard-sigmoid  clip(alpha x + beta, 0, 1)
    hard-swish    x times that, usually with 1/6 and 1/2
    leaky-relu    alpha x below zero; for prelu, `Constants.slopes` gives each channel's
    """

    name: str
    alpha: float = 1.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        if self.name not in ACTIVATIONS:
            raise ValueError(
                f"epilogue: the activation must be one of {', '.join(ACTIVATIONS)}, not {self.name!r}"
            )


@dataclass(frozen=True)
class Epilogue:
    """Computes clip(activation(sums x scale + bias) + residual, low, high) in fp32, stored as `output`.

    Scale and bias hold one value per output channel. The residual is one more input, shaped like the
    output, and of `residual_element`. fp16 and bf16 outputs round half to even, and a bf16 subnormal may
    become zero. int8 and ternary outputs round so too, and saturate; binary is 1 from zero up, else -1.

    An activation's result is also rescaled by `Constants.rescale`, such as to an int8 output's scale and zero
    point. With `table`, each int8 output is replaced by its entry of `Constants.table`, which does the work
    of any chain of quantized layers that treat all values alike.

    With `thresholds`, integer sums are compared instead, and nothing else applies. A binary output is 1 from
    its channel's threshold up. A ternary one has two, in rising order: 0 from the first, 1 from the second.
    """

    scale: bool = False
    bias: bool = False
    residual: bool = False
    low: float | None = None
    high: float | None = None
    output: Literal["fp32", "fp16", "bf16", "int8", "ternary", "binary"] = "fp32"
    thresholds: bool = False
    activation: Activation | None = None
    table: bool = False

    def __post_init__(self) -> None:
        if self.table and self.output != "int8":
            raise ValueError("epilogue: a table needs an int8 output")
        if self.thresholds and (self.output not in THRESHOLD_LEVELS or len(self.features) > 2):
            raise ValueError("epilogue: thresholds give a binary or ternary output, and stand alone")
        if self.low is not None and self.high is not None and not self.low <= self.high:
            raise ValueError(f"epilogue: low {self.low} is above high {self.high}")

    @property
    def residual_element(self) -> str:
        """The output's type if that is a float, and otherwise fp32."""
        return self.output if self.output in FLOATS else "fp32"

    @property
    def features(self) -> frozenset[str]:
        """The fusions that a backend needs for this epilogue, named as in `Capabilities.fusions`."""
        used = {
            "scale": self.scale,
            "bias": self.bias,
            "residual": self.residual,
            "clip": self.low is not None or self.high is not None,
            "quantize": self.output not in FLOATS,
            self.output: self.output in HALF_FLOATS,
            "thresholds": self.thresholds,
            "table": self.table,
        }
        if self.activation:
            used[self.activation.name] = True
        return frozenset(name for name, present in used.items() if present)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The base class of all problems. It gives their operands, operation counts and sizes in bytes."""

    kind: ClassVar[str]
    precision: str = "fp32"
    epilogue: Epilogue | None = None

    def __post_init__(self) -> None:
        if self.precision not in ARITHMETICS:  # a problem can be counted without a kernel
            precision_named(self.precision)
        if self.types.activation_block and self.kind != "gemm":
            raise ValueError(f"{self.precision} is a format for gemm, not for {self.kind}")
        if self.epilogue and self.epilogue.thresholds and not (self.weights and self.types.result.limits):
            raise ValueError(f"{self.kind}: only integer sums over constant weights take thresholds")

    @property
    def types(self) -> Precision:
        return FORMATS[self.precision]

    @property
    def inputs(self) -> tuple[Operand, ...]:
        """The tensors that a step takes on each call; a residual comes last."""
        if self.epilogue and self.epilogue.residual:
            return (*self._sources(), Operand(self._result().shape, ELEMENTS[self.epilogue.residual_element]))
        return self._sources()

    @property
    def output(self) -> Operand:
        result = self._result()
        return Operand(result.shape, ELEMENTS[self.epilogue.output]) if self.epilogue else result

    @property
    def weights(self) -> Operand | None:
        """The constant operand, which a step packs once."""
        return None

    @property
    def depth(self) -> int:
        """Multiply-accumulates per output value."""
        return 0

    @property
    def macs(self) -> int:
        return self.output.size * self.depth

    @property
    def padding_macs(self) -> int:
        """The part of `macs` that multiplies a convolution's padding. A kernel may skip it."""
        return 0

    @property
    def ops(self) -> int:
        return 2 * self.macs

    @property
    def weight_bytes(self) -> int:
        return self.weights.dense_bytes if self.weights else 0

    @property
    def activation_bytes(self) -> int:
        """The size of the inputs and the output, each stored densely."""
        return sum(operand.dense_bytes for operand in (*self.inputs, self.output))

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        # Saved cases are matched by these fields, so those that older files lack appear only where used.
        if fields.get("quantizes_input") is False:
            del fields["quantizes_input"]
        for stage in ("activation", "table") if self.epilogue else ():
            if not fields["epilogue"][stage]:
                del fields["epilogue"][stage]
        return {"kind": self.kind, **fields}

    def _sources(self) -> tuple[Operand, ...]:
        raise NotImplementedError

    def _result(self) -> Operand:
        raise NotImplementedError

    def _require_at_least(self, least: int, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if min(value if isinstance(value, tuple) else (value,)) < least:
                raise ValueError(f"{self.kind}: {name} must be at least {least}, not {value}")


@dataclass(frozen=True, kw_only=True)
class WindowProblem(Problem):
    """A window that slides over NHWC images. Padding is (top, left, bottom, right)."""

    batch: int = 1
    height: int
    width: int
    channels: int
    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: tuple[int, int] = (1, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(1, "batch", "height", "width", "channels", "kernel", "stride", "dilation")
        self._require_at_least(0, "padding")
        for name in ("stride", "dilation", "padding"):
            if max(getattr(self, name)) > MAX_WINDOW_STEP:
                raise ValueError(
                    f"{self.kind}: {name} may be {MAX_WINDOW_STEP} at most, not {getattr(self, name)}"
                )
        if min(self.out_size) < 1:
            raise ValueError(
                f"{self.kind}: a {shape_text(self.kernel)} window at dilation {shape_text(self.dilation)} "
                f"does not fit a {self.height}x{self.width} image with padding {self.padding}"
            )

    @cached_property
    def out_size(self) -> tuple[int, int]:
        def along(axis: int, size: int) -> int:
            window_extent = (self.kernel[axis] - 1) * self.dilation[axis] + 1
            return (size + self.padding[axis] + self.padding[axis + 2] - window_extent) // self.stride[
                axis
            ] + 1

        return along(0, self.height), along(1, self.width)

    def _sources(self) -> tuple[Operand, ...]:
        return (Operand((self.batch, self.height, self.width, self.channels), self.types.activations),)

    def _describe(self, middle: str) -> str:
        text = f"{shape_text(self._sources()[0].shape)} {middle} {shape_text(self.kernel)}"
        for letter, pair in (("s", self.stride), ("d", self.dilation)):
            if pair != (1, 1):
                text += f" {letter}{pair[0] if pair[0] == pair[1] else shape_text(pair)}"
        return text


def shape_text(sizes: Shape) -> str:
    return "x".join(map(str, sizes))
