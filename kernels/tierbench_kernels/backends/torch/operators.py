"""Builds a problem's PyTorch operator, with its weights packed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from tierbench_kernels.backend import Format, Request
from tierbench_kernels.backends.host import aligned_copy
from tierbench_kernels.backends.layouts import UINT8_ZERO
from tierbench_kernels.backends.peer import (
    float_type,
    pad_bias,
    pad_value_of,
    require_exact_in_fp32,
    weights_of,
)
from tierbench_kernels.backends.torch.tensors import CHANNELS_LAST, from_numpy
from tierbench_kernels.precision import ELEMENTS, Array
from tierbench_kernels.problem import ConvProblem, GemmProblem

_NOTHING_FUSED: tuple[object, ...] = ("none", [], "")
_FP32_SUMS = (1.0, 0, torch.float32)  # the output's scale, zero point and type


class Operator(NamedTuple):
    run: Callable[..., torch.Tensor]  # takes the inputs, and returns a new tensor
    input: Format
    output: Format
    variant: str
    weight_bytes: int


def packed_floats() -> tuple[str, ...]:
    """Returns the float types for which oneDNN has kernels on this processor.

    Its 16-bit operators round their results to the type of their operands.
    """
    supported = {
        "fp32": True,
        "bf16": torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        "fp16": torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return tuple(filter(supported.get, supported))


def operator_for(request: Request) -> Operator:
    problem, algorithm = request.problem, request.algorithm
    if isinstance(problem, ConvProblem):
        if algorithm == "mkl":
            raise NotImplementedError("torch: MKL has no convolution")
        return (_quantized_conv if algorithm == "quantized" else _float_conv)(request, problem)
    assert isinstance(problem, GemmProblem)
    if algorithm == "exact":
        return _integer_matmul(request, problem)
    if problem.constant and problem.batch == 1:
        return _packed_linear(request, problem)
    if algorithm in ("mkl", "quantized"):
        raise NotImplementedError(f"torch: the {algorithm} path needs one matrix of constant weights")
    run = (
        with_weights(torch.matmul, _copy_to_tensor(weights_of(request))) if problem.constant else torch.matmul
    )
    form = Format(problem.precision)
    return Operator(run, form, form, "matmul", problem.weight_bytes)


def _packed_linear(request: Request, problem: GemmProblem) -> Operator:
    weights, rows, form = _copy_to_tensor(weights_of(request).T), problem.m, Format(float_type(problem))
    if request.algorithm == "mkl":
        packed = torch.ops.mkl._mkl_reorder_linear_weight(weights, rows)
        # It takes the plain weights too, for their shape, and its buffer is far larger than what it reads.
        run = with_weights(torch.ops.mkl._mkl_linear.default, packed, weights, None, rows)
        return Operator(run, form, form, "mkl linear", problem.weight_bytes)
    if request.algorithm != "quantized":
        packed = torch.ops.mkldnn._reorder_linear_weight(weights, rows)
        run = with_weights(torch.ops.mkldnn._linear_pointwise.default, packed, None, *_NOTHING_FUSED)
        return Operator(run, form, form, "onednn linear", _packed_bytes(packed))
    packed = torch.ops.onednn.qlinear_prepack(weights, [rows, problem.k])
    quantized = (1.0, UINT8_ZERO, packed, *_unit_scales(problem.n), None, *_FP32_SUMS)
    run = with_weights(torch.ops.onednn.qlinear_pointwise.default, *quantized, *_NOTHING_FUSED)
    return Operator(run, Format("uint8"), form, "onednn qlinear u8s8", _packed_bytes(packed))


def _integer_matmul(request: Request, problem: GemmProblem) -> Operator:
    def by_batch(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        sums = torch.empty(problem.output.shape, dtype=torch.int32)
        for x, w, out in zip(left, right, sums, strict=True):
            torch._int_mm(x, w, out=out)
        return sums

    run = torch._int_mm if problem.batch == 1 else by_batch
    if problem.constant:
        values = weights_of(request)
        # _int_mm cannot prepack. With one input row, column-major weights are several times faster; with a
        # few rows, row-major ones are.
        by_column = problem.m == 1 and problem.k > 1  # it misreads the strides of a single transposed row
        run = with_weights(
            run, _copy_to_tensor(values.swapaxes(-1, -2)).mT if by_column else _copy_to_tensor(values)
        )
    return Operator(run, Format("int8"), Format("int32"), "int_mm", problem.weight_bytes)


def _float_conv(request: Request, problem: ConvProblem) -> Operator:
    if problem.precision == "int8":
        require_exact_in_fp32(request, "torch")
    padding, shape, border = split_padding(problem, by_kernel=not pad_value_of(request))
    window = (padding, problem.stride, problem.dilation, problem.groups)
    floats = float_type(problem)
    weights = _copy_to_tensor(weights_of(request).astype(ELEMENTS[floats].dtype))
    packed = torch.ops.mkldnn._reorder_convolution_weight(weights, *window, shape)
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    run = bordered(with_weights(convolve, packed, None, *window, *_NOTHING_FUSED), border, problem.pad_value)
    form = Format(floats, CHANNELS_LAST)
    return Operator(run, form, form, f"onednn conv {floats}", _packed_bytes(packed))


def _quantized_conv(request: Request, problem: ConvProblem) -> Operator:
    padding, shape, border = split_padding(problem, by_kernel=True)
    window = (problem.stride, padding, problem.dilation, problem.groups)
    zero = UINT8_ZERO + pad_value_of(request)
    scales, zeros = _unit_scales(problem.filters)
    bias = _copy_to_tensor(pad_bias(request).astype(np.float32)) if pad_value_of(request) else None
    packed = torch.ops.onednn.qconv_prepack(
        _copy_to_tensor(weights_of(request)), scales, 1.0, zero, *window, shape
    )
    quantized = (1.0, zero, packed, scales, zeros, bias, *window, *_FP32_SUMS)
    run = with_weights(torch.ops.onednn.qconv_pointwise.default, *quantized, *_NOTHING_FUSED)
    formats = Format("uint8", CHANNELS_LAST), Format("fp32", CHANNELS_LAST)
    return Operator(bordered(run, border, zero), *formats, "onednn qconv u8s8", _packed_bytes(packed))


def split_padding(problem: ConvProblem, by_kernel: bool) -> tuple[list[int], list[int], list[int]]:
    """Splits the padding, because PyTorch's kernels can only pad opposite sides equally.

    Returns the padding that the kernel applies (none unless `by_kernel`), the shape of the kernel's input,
    and the border to add beforehand.
    """
    top, left, bottom, right = problem.padding
    rows, columns = (min(top, bottom), min(left, right)) if by_kernel else (0, 0)
    border = [left - columns, right - columns, top - rows, bottom - rows]
    shape = [
        problem.batch,
        problem.channels,
        problem.height + sum(border[2:]),
        problem.width + sum(border[:2]),
    ]
    return [rows, columns], shape, border


def bordered(run: Callable[..., torch.Tensor], border: list[int], value: int) -> Callable[..., torch.Tensor]:
    return (lambda x: run(torch.nn.functional.pad(x, border, value=value))) if any(border) else run


def with_weights(function: Callable[..., torch.Tensor], *rest: object) -> Callable[..., torch.Tensor]:
    return lambda x: function(x, *rest)


def _copy_to_tensor(values: Array) -> torch.Tensor:
    return from_numpy(aligned_copy(values))


def _unit_scales(channels: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.ones(channels, dtype=torch.float32), torch.zeros(channels, dtype=torch.int64)


def _packed_bytes(packed: torch.Tensor) -> int:
    return int(torch.ops.mkldnn._nbytes(packed))
