"""Builds a problem's OpenVINO model, in the form that the CPU plugin compiles to a single kernel."""

from typing import Any, NamedTuple

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from tierbench_kernels.backend import Format, Request
from tierbench_kernels.backends.layouts import UINT8_ZERO, stored_dtype
from tierbench_kernels.backends.peer import (
    float_type,
    pad_bias,
    pad_value_of,
    require_exact_in_fp32,
    weights_of,
)
from tierbench_kernels.precision import ELEMENTS, Array
from tierbench_kernels.problem import ConvProblem, Problem

Node = Any
FLOAT_TYPES = {"fp32": ov.Type.f32, "bf16": ov.Type.bf16, "fp16": ov.Type.f16}


class Model(NamedTuple):
    """An OpenVINO model and the formats of its inputs and its output."""

    model: ov.Model
    input: Format
    output: Format  # a 16-bit product keeps its type, as inside a network; any other gives fp32
    weight_bytes: int


def shared_tensor(values: Array) -> ov.Tensor:
    """Returns a tensor that shares the array's memory. OpenVINO takes bf16 only as raw bits."""
    if values.dtype.name == "bfloat16":
        return ov.Tensor(values.view(np.uint16), ov.Shape(values.shape), ov.Type.bf16)
    return ov.Tensor(values, shared_memory=True)


def model_for(request: Request, signed: bool = False) -> Model:
    """Returns the model for a request.

    `signed` gives a quantized convolution int8 activations in place of uint8; a quantized GEMM always has
    int8.
    """
    problem = request.problem
    floats = float_type(problem)
    if problem.precision == "binary":
        build, element, weight_bytes = _binary_convolution, "fp32", problem.weight_bytes
    elif request.algorithm == "quantized":
        # The types that the plugin's kernels take, so that it has nothing to convert.
        element = "uint8" if isinstance(problem, ConvProblem) and not signed else "int8"
        build, weight_bytes = _quantized_product, problem.weight_bytes
    else:
        build, element = _float_product, floats
        weight_bytes = ELEMENTS[floats].dense_bytes(problem.weights.size if problem.weights else 0)
    form = Format(element)
    input_type = FLOAT_TYPES.get(element, stored_dtype(form))
    parameters = [ops.parameter(operand.shape, input_type) for operand in problem.inputs]
    if isinstance(problem, ConvProblem):
        # The plugin's kernels work in NHWC, so these two transpositions cancel its own reorders.
        result = build(request, [ops.transpose(parameters[0], np.array([0, 3, 1, 2]))])
        result = ops.transpose(result, np.array([0, 2, 3, 1]))
    else:
        result = build(request, parameters)
    return Model(ov.Model([result], parameters), form, Format(floats), weight_bytes)


def _float_product(request: Request, inputs: list[Node]) -> Node:
    problem = request.problem
    if problem.precision == "int8":
        require_exact_in_fp32(request, "openvino")
    if problem.weights is None:
        return ops.matmul(*inputs, False, False)
    values = _arranged_weights(request).astype(ELEMENTS[float_type(problem)].dtype)
    weights = ov.op.Constant(shared_tensor(values), shared_memory=False)
    if not pad_value_of(request):
        return _product(problem, inputs[0], weights)
    sums = _product(problem, ops.subtract(inputs[0], _scalar(pad_value_of(request))), weights)
    return ops.add(sums, _by_channel(pad_bias(request)))


def _quantized_product(request: Request, inputs: list[Node]) -> Node:
    """Builds an int8 product. Its FakeQuantize changes no value, but makes the plugin pick int8 kernels.

    Scales of 1 would be dropped before that choice is made, so they are 1/2 and 2, which cancel exactly.
    """
    problem = request.problem
    if problem.weights is None:
        raise NotImplementedError("openvino: the quantized path needs constant weights")
    lowest = 0 if inputs[0].get_element_type() == ov.Type.u8 else -UINT8_ZERO
    value = -UINT8_ZERO - pad_value_of(request)
    limits = (lowest, lowest + 255, value / 2, (value + 255) / 2)
    activations = ops.fake_quantize(ops.convert(inputs[0], np.float32), *map(_scalar, limits), levels=256)
    weights = ops.multiply(ops.convert(ops.constant(_arranged_weights(request)), np.float32), _scalar(2))
    sums = _product(problem, activations, weights)
    return ops.add(sums, _by_channel(pad_bias(request))) if pad_value_of(request) else sums


def _suits_binary_kernel(problem: ConvProblem) -> bool:
    """Beyond these limits, the plugin fails to compile some shapes and gives wrong sums for others."""
    rows, columns = problem.kernel
    return (
        (problem.groups, problem.channels % 8, problem.dilation) == (1, 0, (1, 1))
        and rows <= min(problem.height, 5)
        and columns <= min(problem.width, 5)
        and max(problem.stride) <= 2
        and all(pad <= size // 2 for pad, size in zip(problem.padding, problem.kernel * 2, strict=True))
    )


def _binary_convolution(request: Request, inputs: list[Node]) -> Node:
    problem = request.problem
    assert isinstance(problem, ConvProblem)
    if not _suits_binary_kernel(problem):
        raise NotImplementedError(
            "openvino: BinaryConvolution needs one group, channels in eights, a window of up to 5x5 within "
            "the image, strides of 1 or 2, padding of up to half the window, and no dilation"
        )
    # The plugin packs bits with its vector kernel only if the limits are given per channel.
    limits = (_by_channel(np.full(problem.channels, limit)) for limit in (0, 0, 0, 1))
    bits = ops.fake_quantize(inputs[0], *limits, levels=2)
    weights = weights_of(request)
    packed = ov.Tensor(ov.Type.u1, ov.Shape(weights.shape))
    packed.data[:] = np.packbits(weights > 0, bitorder="little")
    # At a pad value of 0, the kernel leaves padded taps out of the sum, which is padding with zeros.
    pad_value = float(pad_value_of(request))
    return ops.binary_convolution(
        bits, ov.op.Constant(packed), *_conv_attributes(problem), "xnor-popcount", pad_value
    )


def _arranged_weights(request: Request) -> Array:
    problem, weights = request.problem, weights_of(request)
    if not isinstance(problem, ConvProblem):
        weights = weights.swapaxes(-1, -2)
    elif problem.groups > 1:
        weights = weights.reshape(problem.groups, -1, *weights.shape[1:])
    return np.ascontiguousarray(weights)


def _product(problem: Problem, activations: Node, weights: Node) -> Node:
    if not isinstance(problem, ConvProblem):
        return ops.matmul(activations, weights, False, True)
    convolve = ops.convolution if problem.groups == 1 else ops.group_convolution
    return convolve(activations, weights, *_conv_attributes(problem))


def _conv_attributes(problem: ConvProblem) -> list[list[int]]:
    return [
        list(pair) for pair in (problem.stride, problem.padding[:2], problem.padding[2:], problem.dilation)
    ]


def _scalar(value: float) -> Node:
    return ops.constant(np.float32(value))


def _by_channel(values: Array) -> Node:
    return ops.constant(values.astype(np.float32).reshape(1, -1, 1, 1))
