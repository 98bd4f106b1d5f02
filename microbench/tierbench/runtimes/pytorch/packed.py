"""Convolutions and dense layers with packed weights, as `torch.compile` freezes them for a CPU."""

import math

import torch

from tierbench.graph import Layer, operators
from tierbench.runtimes.pytorch.operators import FLOAT_TYPES, Function, Tensor, padded, split_window
from tierbench_kernels.backends.torch.operators import packed_floats
from tierbench_kernels.problem import Epilogue


def can_pack(weights: Tensor) -> bool:
    return weights.dtype in map(FLOAT_TYPES.get, packed_floats()) and weights.numel() > 0


def packed_linear(layer: Layer, weights: Tensor, bias: Tensor | None) -> dict[str, Function]:
    rows = math.prod(layer.inputs[0].shape[:-1])
    if weights.dtype == torch.float32 and torch.backends.mkl.is_available():
        packed = torch.ops.mkl._mkl_reorder_linear_weight(weights, rows)
        return {"mkl linear": lambda x: torch.ops.mkl._mkl_linear.default(x, packed, weights, bias, rows)}
    packed = torch.ops.mkldnn._reorder_linear_weight(weights, rows)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return {"onednn linear": lambda x: linear(x, packed, bias, "none", [], "")}


def packed_convolution(
    layer: Layer, weights: Tensor, bias: Tensor | None, has_residual: bool, clip: Epilogue | None
) -> dict[str, Function]:
    """Returns a 2-D convolution that adds its residual and then clips. With a residual it takes only ReLU."""
    window, (padding, border) = layer.attributes_of(operators.Window), split_window(layer)
    batch, channels, height, width = layer.inputs[0].shape
    shape = [batch, channels, height + sum(border[2:]), width + sum(border[:2])]
    geometry = (padding, window.strides, window.dilations, window.groups)
    packed = torch.ops.mkldnn._reorder_convolution_weight(weights, *geometry, shape)
    activation, limits = _activation(clip)
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    convolve_and_add = torch.ops.mkldnn._convolution_pointwise.binary

    def run(x: Tensor, residual: Tensor | None = None) -> Tensor:
        x, rest = padded(x, border), (packed, bias, *geometry)
        if residual is None:
            sums: Tensor = convolve(x, *rest, activation, limits, "")
        else:  # this overload refuses the name "none"
            sums = convolve_and_add(x, residual, *rest, "add", None, activation if clip else None, limits, "")
        return sums

    return {"-".join(["onednn conv", *["add"] * has_residual, *[activation] * bool(clip)]): run}


def _activation(clip: Epilogue | None) -> tuple[str, list[float]]:
    """Returns PyTorch's name for a clip that oneDNN fuses, and its limits."""
    if clip is None:
        return "none", []
    if (clip.low, clip.high) == (0, None):
        return "relu", []
    return "hardtanh", [
        -math.inf if clip.low is None else clip.low,
        math.inf if clip.high is None else clip.high,
    ]
