"""Translates single layers of a graph into PyTorch operators.

A rule takes a layer and returns a function of the layer's operands, in their order. A layer with no rule, or
in a form that its rule refuses, raises NotImplementedError. To add an operator, list its rule in `_RULES`.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.nn import functional

from tierbench.graph import Layer, Value, operators
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import PoolProblem

Tensor: TypeAlias = torch.Tensor
Function: TypeAlias = Callable[..., Any]  # returns a tensor, or one for each of the layer's outputs
FLOAT_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_INTEGER_TYPES = {8: torch.int8, 16: torch.int16, 32: torch.int32, 64: torch.int64}
_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSED = {1: functional.conv_transpose1d, 2: functional.conv_transpose2d, 3: functional.conv_transpose3d}


class Constants:
    """A graph's constants, as arrays and as tensors on the device. `floats` replaces every float type."""

    def __init__(self, arrays: Callable[[str], Array], place: torch.device, floats: str | None) -> None:
        self.array, self.place = arrays, place
        self._floats = FLOAT_TYPES[floats] if floats else None
        self._tensors: dict[str, Tensor] = {}

    def dtype(self, value: Value) -> torch.dtype:
        declared = declared_type(value)
        return self._floats if self._floats and declared.is_floating_point else declared

    def exact(self, value: Value) -> Tensor:
        """Returns a constant on the host, with floats in double precision, for folding."""
        values = self.array(value.name)
        return torch.tensor(values if values.dtype.kind in "biu" else values.astype("float64"))

    def placed(self, values: Tensor, like: Value) -> Tensor:
        """Moves values to the device, with floats in the type of `like`.

        Finite values are clamped so that a mask's huge values stay finite, since zero times infinity is NaN.
        """
        dtype = self.dtype(like) if values.is_floating_point() else values.dtype
        if dtype.is_floating_point:
            most = torch.finfo(dtype).max
            values = torch.where(values.isinf(), values, values.clamp(-most, most))
        return values.to(dtype).to(self.place)

    def tensor(self, value: Value) -> Tensor:
        if value.name not in self._tensors:
            self._tensors[value.name] = self.placed(self.exact(value), value)
        return self._tensors[value.name]


def declared_type(value: Value) -> torch.dtype:
    if value.integer:
        is_unsigned = value.qparams is not None and value.qparams.zero_point != 0
        return torch.uint8 if is_unsigned else _INTEGER_TYPES[max(value.bits, 8)]
    if value.element == "index":
        return torch.bool
    return torch.float64 if value.bits == 64 else FLOAT_TYPES.get(value.element, torch.float32)


def function_for(layer: Layer, constants: Constants) -> Function:
    if layer.kind == "view" and layer.operator not in _QUANTIZERS:
        return _view(layer, constants)
    if layer.operator in _QUANTIZERS:
        raise NotImplementedError("PyTorch has no quantized kernels for a card")
    if layer.operator in _WITHOUT_ATTRIBUTES:
        return _WITHOUT_ATTRIBUTES[layer.operator]
    if layer.operator not in _RULES or layer.attributes_of(operators.Window).channels_last:
        raise NotImplementedError(f"tierbench has no PyTorch form of {layer.operator}")
    return _RULES[layer.operator](layer, constants)


def _require(condition: object, form: str) -> None:
    if not condition:
        raise NotImplementedError(f"tierbench has no PyTorch form of it with {form}")


def _operand(layer: Layer, index: int) -> Value | None:
    return layer.operands[index] if index < len(layer.operands) else None


def _shape(layer: Layer, index: int = 0) -> tuple[int, ...]:
    value = _operand(layer, index)
    assert value
    return value.shape


def _constant_operand(layer: Layer, index: int, constants: Constants) -> Array | None:
    """Returns an operand that must be constant, such as the ends of a slice, or None if it is absent."""
    if (value := _operand(layer, index)) is None:
        return None
    _require(value.name not in (each.name for each in layer.inputs), f"a computed operand {value.name!r}")
    return constants.array(value.name)


def _view(layer: Layer, constants: Constants) -> Function:
    _require(len(layer.outputs) == 1, "several outputs")
    return lambda x, *_: x.reshape(layer.outputs[0].shape)


def _torch_padding(before: Sequence[int], after: Sequence[int]) -> list[int]:
    """Returns padding in the order that `functional.pad` takes: (before, after) pairs, last axis first."""
    return [size for pair in reversed(list(zip(before, after, strict=True))) for size in pair]


def split_window(layer: Layer) -> tuple[list[int], list[int]]:
    """Splits padding into a symmetric part per axis, which PyTorch's operators take, and the remainder."""
    pads = layer.attributes_of(operators.Window).pads
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    shared = list(map(min, before, after))
    return shared, _torch_padding(
        *([a - b for a, b in zip(side, shared, strict=True)] for side in (before, after))
    )


def padded(x: Tensor, border: Sequence[int], value: float = 0) -> Tensor:
    return functional.pad(x, border, value=value) if any(border) else x


def _convolution(layer: Layer, constants: Constants) -> Function:
    window, (padding, border) = layer.attributes_of(operators.Window), split_window(layer)
    _require(len(padding) in _CONVOLUTIONS, f"{len(padding)} spatial axes")
    convolve, rest = _CONVOLUTIONS[len(padding)], (window.strides, padding, window.dilations, window.groups)
    return lambda x, weights, bias=None: convolve(padded(x, border), weights, bias, *rest)


def _transposed_convolution(layer: Layer, constants: Constants) -> Function:
    window, (padding, border) = layer.attributes_of(operators.Window), split_window(layer)
    axes = zip(
        _shape(layer)[2:], _shape(layer, 1)[2:], window.strides, window.dilations, padding, strict=True
    )
    least = [(size - 1) * stride + (taps - 1) * gap + 1 - 2 * pad for size, taps, stride, gap, pad in axes]
    extra = [size - each for size, each in zip(layer.outputs[0].shape[2:], least, strict=True)]
    _require(len(padding) in _TRANSPOSED and not any(border) and min(extra) >= 0, "uneven padding")
    rest = (window.strides, padding, extra, window.groups, window.dilations)
    return lambda x, weights, bias=None: _TRANSPOSED[len(padding)](x, weights, bias, *rest)


def _gemm(layer: Layer, constants: Constants) -> Function:
    form = layer.attributes_of(operators.MatMul)

    def run(a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        a, b = a.T if form.transpose_a else a, b.T if form.transpose_b else b
        if c is not None:
            return torch.addmm(c, a, b, beta=form.beta, alpha=form.alpha)
        return a @ b if form.alpha == 1 else form.alpha * (a @ b)

    return run


def _einsum(layer: Layer, constants: Constants) -> Function:
    return functools.partial(torch.einsum, layer.attributes_of(operators.Einsum).equation)


def _recurrence(layer: Layer, constants: Constants) -> Function:
    """Runs an LSTM or GRU through torch.nn and so cuDNN, whose gate order differs from ONNX's."""
    form, is_lstm = layer.attributes_of(operators.Recurrence), layer.operator == "LSTM"
    _require(form.plain and form.direction != "reverse", "these attributes")
    _require(is_lstm or form.linear_before_reset, "its reset gate before the product")
    _require(not (_operand(layer, 4) or _operand(layer, 7)), "sequence lengths or peepholes")
    (steps, batch, width), (directions, rows, hidden) = _shape(layer), _shape(layer, 2)
    weights, recurrent, biases = (_constant_operand(layer, index, constants) for index in (1, 2, 3))
    both = torch.zeros(directions, 2 * rows) if biases is None else torch.tensor(biases)
    parts = {
        "weight_ih": weights,
        "weight_hh": recurrent,
        "bias_ih": both[:, :rows],
        "bias_hh": both[:, rows:],
    }
    module = (torch.nn.LSTM if is_lstm else torch.nn.GRU)(width, hidden, bidirectional=directions == 2).eval()
    for name, values in parts.items():
        for suffix, own in zip(("", "_reverse"), values, strict=False):
            gates = torch.asarray(own, copy=True).chunk(rows // hidden)
            ordered = torch.cat([gates[index] for index in ((0, 2, 3, 1) if is_lstm else (1, 0, 2))])
            getattr(module, f"{name}_l0{suffix}").data = ordered
    module.to(constants.place, constants.dtype(layer.inputs[0]))

    def run(x: Tensor, *rest: Tensor | None) -> list[Tensor]:
        given = [*rest[4:6], None, None][: 1 + is_lstm]
        states = [x.new_zeros(directions, batch, hidden) if s is None else s.contiguous() for s in given]
        sequence, last = module(x, tuple(states) if is_lstm else states[0])
        sequence = sequence.reshape(steps, batch, directions, hidden).transpose(1, 2)
        named = dict(zip(form.states, last if is_lstm else [last], strict=False))
        return [named.get(value.name, sequence) for value in layer.outputs]

    return run


def _pool(layer: Layer, constants: Constants) -> Function:
    problem = layer.work[0].problem if layer.work else None
    _require(isinstance(problem, PoolProblem) and len(layer.outputs) == 1, "three axes or indices")
    assert isinstance(problem, PoolProblem)
    window, (top, left, bottom, right) = layer.attributes_of(operators.Window), problem.padding
    size, kernel, stride = (problem.height, problem.width), problem.kernel, problem.stride
    image, shape = (problem.batch, problem.channels, *size), layer.outputs[0].shape
    is_max = problem.operation == "max"
    _require(is_max or problem.dilation == (1, 1), "dilation")

    def pool(
        x: Tensor, padding: tuple[int, int], ceil: bool, counted: bool = window.counts_padding
    ) -> Tensor:
        if is_max:
            return functional.max_pool2d(x, kernel, stride, padding, problem.dilation, ceil)
        return functional.avg_pool2d(x, kernel, stride, padding, ceil, counted)

    # Use PyTorch's own padding if it gives the same windows, since that makes no copy.
    is_even = not (window.counts_padding and any(split_window(layer)[1]))
    if is_even and 2 * top <= kernel[0] and 2 * left <= kernel[1]:
        for ceil in (False, True):
            try:
                found = pool(torch.empty(image, device="meta"), (top, left), ceil).shape[2:]
            except RuntimeError:  # the window exceeds the image
                continue
            if found == problem.out_size:
                return lambda x: pool(x.reshape(image), (top, left), ceil).reshape(shape)
    border = [left, right, top, bottom]
    if is_max:
        return lambda x: pool(padded(x.reshape(image), border, -math.inf), (0, 0), False).reshape(shape)
    _require(not window.counts_padding, "uneven padding that counts")
    shares = constants.placed(pool(padded(torch.ones(1, 1, *size), border), (0, 0), False), layer.outputs[0])
    return lambda x: (pool(padded(x.reshape(image), border), (0, 0), False) / shares).reshape(shape)


def _reduction(layer: Layer, constants: Constants) -> Function:
    is_global = layer.operator.startswith("Global")
    axes = tuple(range(2, len(_shape(layer)))) if is_global else layer.attributes_of(operators.Axes).axes
    _require(axes, "computed axes, or none")
    reduce, shape = _REDUCTIONS[layer.operator], layer.outputs[0].shape
    return lambda x, *_: reduce(x, dim=axes).reshape(shape).to(x.dtype)


def _softmax(layer: Layer, constants: Constants) -> Function:
    axes = layer.attributes_of(operators.Softmax).axes
    softmax = torch.softmax if layer.operator == "Softmax" else torch.log_softmax
    return lambda x: softmax(x.flatten(axes[0], axes[-1]), axes[0]).reshape(x.shape)


def _normalization(layer: Layer, constants: Constants) -> Function:
    form, shape = layer.attributes_of(operators.Normalization), _shape(layer)
    _require(len(layer.outputs) == 1, "several outputs")
    epsilon, row = form.epsilon, shape[form.axis :]
    if layer.operator == "BatchNormalization":
        return lambda x, gain, bias, *moments: functional.batch_norm(x, *moments, gain, bias, eps=epsilon)
    if layer.operator == "LpNormalization":
        return lambda x: x / torch.linalg.vector_norm(x, form.power, form.axis, keepdim=True)
    if layer.operator in ("InstanceNormalization", "GroupNormalization"):
        _require(_shape(layer, 1) == shape[1:2], "a scale for each group")
        groups = form.groups if layer.operator == "GroupNormalization" else shape[1]
        return lambda x, gain, bias: functional.group_norm(x, groups, gain, bias, epsilon)
    _require(all(each.shape == row for each in layer.operands[1:] if each), "a scale that broadcasts")
    if layer.operator == "LayerNormalization":
        return lambda x, gain, bias=None: functional.layer_norm(x, row, gain, bias, epsilon)
    return lambda x, gain: functional.rms_norm(x, row, gain, epsilon)


def _local_response_norm(layer: Layer, constants: Constants) -> Function:
    form = layer.attributes_of(operators.LocalResponseNorm)
    _require(form.size % 2, "an even size")  # PyTorch centres an even window differently
    settings = (form.size, form.alpha, form.beta, form.bias)
    return lambda x: functional.local_response_norm(x.float(), *settings).to(x.dtype)  # squares overflow fp16


def _activation(layer: Layer, constants: Constants) -> Function:
    form = layer.attributes_of(operators.Activation)
    if layer.operator != "HardSigmoid":
        function = functional.leaky_relu if layer.operator == "LeakyRelu" else functional.elu
        return lambda x: function(x, form.alpha)
    if math.isclose(form.alpha, 1 / 6, rel_tol=1e-6) and form.beta == 0.5:
        return lambda x: functional.hardsigmoid(x)
    return lambda x: (x * form.alpha).add_(form.beta).clamp_(0, 1)


def _gelu(layer: Layer, constants: Constants) -> Function:
    by_tanh = layer.attributes_of(operators.Gelu).by_tanh
    return functools.partial(functional.gelu, approximate="tanh" if by_tanh else "none")


def _clip(layer: Layer, constants: Constants) -> Function:
    if layer.effect is None:
        return lambda x, low=None, high=None: torch.clamp(x, low, high)
    low, high = layer.effect.epilogue.low, layer.effect.epilogue.high
    return lambda x, *_: x if low is None and high is None else torch.clamp(x, low, high).to(x.dtype)


def _cast(layer: Layer, constants: Constants) -> Function:
    dtype = constants.dtype(layer.outputs[0])
    return lambda x, *_: x.to(dtype)


def _concat(layer: Layer, constants: Constants) -> Function:
    axis = layer.attributes_of(operators.Concat).axis
    return lambda *parts: torch.cat(parts, axis)


def _transpose(layer: Layer, constants: Constants) -> Function:
    order = layer.attributes_of(operators.Transpose).order
    return lambda x: x.permute(order)


def _gather(layer: Layer, constants: Constants) -> Function:
    (axis,) = layer.attributes_of(operators.Axes).axes or (0,)
    if not _shape(layer, 1) and _operand(layer, 0) in layer.inputs[:1] and len(layer.inputs) == 1:
        position = int(_constant_operand(layer, 1, constants))  # type: ignore[arg-type]
        return lambda x, _: x.select(axis, position)
    if layer.operator == "GatherElements":
        return lambda x, indices: x.gather(axis, indices.long() % x.shape[axis])
    shape, before = layer.outputs[0].shape, (slice(None),) * axis
    return lambda x, indices: x[(*before, indices.reshape(-1))].reshape(shape)


def _slice(layer: Layer, constants: Constants) -> Function:
    starts, ends, axes, steps = (_constant_operand(layer, index, constants) for index in range(1, 5))
    _require(starts is not None and ends is not None, "an opset before 10")
    assert starts is not None and ends is not None
    _require(steps is None or (steps > 0).all(), "a step backwards")
    slices = [slice(None)] * len(_shape(layer))
    for at, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis, step = at if axes is None else int(axes[at]), 1 if steps is None else int(steps[at])
        slices[axis] = slice(*slice(start, end, step).indices(_shape(layer)[axis]))
    return lambda x, *_: x[tuple(slices)]


def _split(layer: Layer, constants: Constants) -> Function:
    (axis,) = layer.attributes_of(operators.Axes).axes or (0,)
    sizes = [value.shape[axis] for value in layer.outputs]
    _require(sum(sizes) == _shape(layer)[axis], "a part that nothing reads")
    return lambda x, *_: x.split(sizes, axis)


def _pad(layer: Layer, constants: Constants) -> Function:
    form, rank = layer.attributes_of(operators.Pad), len(_shape(layer))
    _require(len(form.pads) == 2 * rank and form.value is not None, "computed padding")
    border = _torch_padding(form.pads[:rank], form.pads[rank:])
    if form.mode == "constant":
        return lambda x, *_: padded(x, border, form.value or 0)
    _require(rank > 2 and not any(border[-4:]), f"{form.mode} padding of its channels")
    mode = {"edge": "replicate", "wrap": "circular"}.get(form.mode, form.mode)
    return lambda x, *_: functional.pad(x, border[:-4], mode)


def _expand(layer: Layer, constants: Constants) -> Function:
    return lambda x, _: x.expand(layer.outputs[0].shape)


def _tile(layer: Layer, constants: Constants) -> Function:
    counts = [
        whole // max(part, 1) for whole, part in zip(layer.outputs[0].shape, _shape(layer), strict=True)
    ]
    return lambda x, _: x.repeat(counts)


def _resize(layer: Layer, constants: Constants) -> Function:
    form, source, target = layer.attributes_of(operators.Resize), _shape(layer), layer.outputs[0].shape
    _require(len(source) == 4 and source[:2] == target[:2] and not form.antialias, "these axes or filters")
    is_whole = all(size % part == 0 for size, part in zip(target, source, strict=True))
    is_centred = form.coordinates in ("half_pixel", "pytorch_half_pixel")
    if form.mode == "nearest":
        floors = (form.coordinates, form.rounding) == ("asymmetric", "floor")
        _require(floors or (is_whole and is_centred and form.rounding.startswith("round")), "this rounding")
        return lambda x, *_: functional.interpolate(x, target[2:], mode="nearest")
    corners = form.coordinates == "align_corners"
    _require(form.mode == "linear" and (corners or is_centred), f"{form.mode} {form.coordinates} sampling")
    return lambda x, *_: functional.interpolate(x, target[2:], mode="bilinear", align_corners=corners)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def _variadic(function: Function) -> Function:
    return lambda *operands: functools.reduce(function, operands)


_QUANTIZERS = frozenset(name for name, kind in operators.KINDS.items() if kind == "conversion")
_QUANTIZERS -= {"Cast", "CastLike"}
_SAME_IN_TORCH = """Abs Add Ceil Cos Erf Exp Floor Log MatMul Mul Neg Reciprocal Relu Round Sigmoid Sign Sin
    Sqrt Sub Tanh Where Greater Less IsNaN"""
_WITHOUT_ATTRIBUTES: Mapping[str, Function] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_IN_TORCH.split()},
    "Div": _divide,
    "Pow": lambda x, power: torch.pow(x, power).to(x.dtype),
    "Sum": _variadic(torch.add),
    "Max": _variadic(torch.maximum),
    "Min": _variadic(torch.minimum),
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "Not": torch.logical_not,
    "HardSwish": functional.hardswish,
    "Mish": functional.mish,
    "Softplus": functional.softplus,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
}
_REDUCTIONS: Mapping[str, Function] = {
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), torch.mean),
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax"), torch.amax),
    "ReduceMin": torch.amin,
    "ReduceSum": torch.sum,
    "ReduceL2": torch.linalg.vector_norm,
}
_NORMS = ("Batch", "Instance", "Group", "Layer", "RMS", "Lp")
_RULES: Mapping[str, Callable[[Layer, Constants], Function]] = {
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "Gemm": _gemm,
    "Einsum": _einsum,
    **dict.fromkeys(("LSTM", "GRU"), _recurrence),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **{f"{name}Normalization": _normalization for name in _NORMS},
    "LRN": _local_response_norm,
    **dict.fromkeys(("LeakyRelu", "Elu", "HardSigmoid"), _activation),
    "Gelu": _gelu,
    "Clip": _clip,
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "Concat": _concat,
    "Transpose": _transpose,
    **dict.fromkeys(("Gather", "GatherElements"), _gather),
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "Expand": _expand,
    "Tile": _tile,
    **dict.fromkeys(("Resize", "Upsample"), _resize),
}
