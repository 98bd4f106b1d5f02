"""Builds a problem's ONNX graph, from the operator that ONNX Runtime runs fastest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tierbench_kernels.backend import Format, Request
from tierbench_kernels.backends.layouts import UINT8_ZERO, stored_dtype, stored_shape, to_stored
from tierbench_kernels.backends.peer import pad_bias, pad_value_of, weights_of
from tierbench_kernels.problem import ConvProblem, Epilogue, Problem

INPUTS = ("x", "w")  # the second only where the right operand is not constant
OUTPUT = "y"
_DOMAINS = {"": 17, "com.microsoft": 1, "com.microsoft.nchwc": 1}
_IR_VERSION = 8
_MAX_WEIGHT_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the rest of the model


@dataclass(frozen=True)
class Graph:
    """A small ONNX graph.

    Its first node is the GEMM or convolution, and the constant "w" holds the weights.
    """

    nodes: Sequence[onnx.NodeProto]
    constants: Mapping[str, Any]
    inputs: tuple[Format, ...]
    output: Format

    def serialized(self, problem: Problem) -> bytes:
        inputs_and_output = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(stored_dtype(form)), stored_shape(operand.shape, form)
            )
            for name, operand, form in (
                *zip(INPUTS, problem.inputs, self.inputs, strict=False),
                (OUTPUT, problem.output, self.output),
            )
        ]
        values = [numpy_helper.from_array(np.asarray(value), name) for name, value in self.constants.items()]
        graph = helper.make_graph(
            self.nodes, problem.kind, inputs_and_output[:-1], inputs_and_output[-1:], values
        )
        opsets = [helper.make_opsetid(*domain) for domain in _DOMAINS.items()]
        return bytes(
            helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()
        )


def graph_for(request: Request) -> Graph:
    problem = request.problem
    if problem.weight_bytes > _MAX_WEIGHT_BYTES:
        raise NotImplementedError("onnxruntime: a model in memory holds under 2 GiB of weights")
    if problem.epilogue is not None:
        return _requantizing_graph(request)
    return _float_graph(request) if problem.precision == "fp32" else _integer_graph(request)


def _float_graph(request: Request) -> Graph:
    problem = request.problem
    operator, layout = ("Conv", "nchw") if isinstance(problem, ConvProblem) else ("MatMul", "plain")
    node = helper.make_node(operator, INPUTS, [OUTPUT], **_conv_attributes(problem))
    form = Format("fp32", layout)
    constants = {"w": weights_of(request)} if problem.weights else {}
    return Graph([node], constants, (form,) * len(problem.inputs), form)


def _integer_graph(request: Request) -> Graph:
    problem = request.problem
    constants, right = _quantized_operands(request)
    operator, layout = (
        ("ConvInteger", "nchw") if isinstance(problem, ConvProblem) else ("MatMulInteger", "plain")
    )
    sums = "sums" if pad_value_of(request) else OUTPUT
    nodes = [helper.make_node(operator, [*INPUTS, "x_zero", "w_zero"], [sums], **_conv_attributes(problem))]
    if pad_value_of(request):
        constants["bias"] = pad_bias(request).reshape(-1, 1, 1)
        nodes.append(helper.make_node("Add", [sums, "bias"], [OUTPUT]))
    return Graph(
        nodes, constants, (Format(_activation_type(request), layout), *right), Format("int32", layout)
    )


def _requantizing_graph(request: Request) -> Graph:
    problem, scale = request.problem, request.constants.scale
    fits = problem.epilogue in (Epilogue(output="int8"), Epilogue(scale=True, output="int8"))
    if problem.precision != "int8" or not fits or len(problem.inputs) > 1:
        raise NotImplementedError("onnxruntime: fuses only the scaling of int8 sums back to int8")
    constants, _ = _quantized_operands(request)
    form = Format(_activation_type(request))
    constants |= {"one": np.float32(1), "y_zero": _zero_point(form)}
    constants["scale"] = np.float32(1) if scale is None else scale
    names = ["x", "one", "x_zero", "w", "scale", "w_zero", "one", "y_zero"]
    if isinstance(problem, ConvProblem):
        constants["bias"] = pad_bias(request)
        # This is the NHWC form, to which ONNX Runtime rewrites every QLinearConv of a network.
        nhwc = {"domain": "com.microsoft", "channels_last": 1, **_conv_attributes(problem)}
        node = helper.make_node("QLinearConv", [*names, "bias"], [OUTPUT], **nhwc)
    else:
        weights = constants["w"]
        if scale is not None:  # a scale for each column needs a zero point of the same shape
            shape = weights.shape[-1:] if weights.ndim == 2 else (len(weights), 1, len(scale))
            constants |= {name: np.broadcast_to(constants[name], shape) for name in ("scale", "w_zero")}
        node = helper.make_node("QLinearMatMul", names, [OUTPUT])
    return Graph([node], constants, (form,), form)


def _quantized_operands(request: Request) -> tuple[dict[str, Any], tuple[Format, ...]]:
    """Returns every int8 operator's constants, and the right operand's format if it is an input."""
    left = Format(_activation_type(request))
    right = Format("uint8" if request.algorithm == "u8u8" else "int8")
    zero_points = {"x_zero": _zero_point(left, pad_value_of(request)), "w_zero": _zero_point(right)}
    if request.problem.weights is None:
        return zero_points, (right,)
    return {"w": to_stored(weights_of(request), right), **zero_points}, ()


def _activation_type(request: Request) -> str:
    return "int8" if request.algorithm == "s8s8" else "uint8"


def _zero_point(form: Format, value: int = 0) -> np.int8 | np.uint8:
    """Returns a signed value as this format stores it."""
    return np.uint8(UINT8_ZERO + value) if form.element == "uint8" else np.int8(value)


def _conv_attributes(problem: Problem) -> dict[str, Any]:
    if not isinstance(problem, ConvProblem):
        return {}
    return {
        "kernel_shape": problem.kernel,
        "strides": problem.stride,
        "pads": problem.padding,
        "dilations": problem.dilation,
        "group": problem.groups,
    }
