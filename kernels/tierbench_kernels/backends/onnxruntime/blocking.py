"""A convolution in ONNX Runtime's blocked layout, without the reorders at a network's two ends."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from tierbench_kernels.backend import Constants, Format, Request
from tierbench_kernels.backends.onnxruntime.graphs import INPUTS, OUTPUT, Graph, graph_for
from tierbench_kernels.problem import ConvProblem, Problem

_BLOCKED_DOMAIN = "com.microsoft.nchwc"


def blocked(graph: Graph, problem: Problem) -> Graph:
    """Returns the convolution as the optimiser rewrites it, or the same graph if it stays in NCHW."""
    optimised = _optimised(graph, problem)
    nodes = {node.op_type: node for node in optimised.node if node.domain == _BLOCKED_DOMAIN}
    if "Conv" not in nodes:
        return graph
    convolution = nodes["Conv"]
    weights = next(each for each in optimised.initializer if each.name == convolution.input[1])
    convolution.input[:] = INPUTS
    convolution.output[:] = [OUTPUT]
    form = Format("fp32", f"nchw{_block_size()}c")
    # A first layer, with fewer channels than a block, reads NCHW as it is.
    inputs = (form,) if "ReorderInput" in nodes else graph.inputs
    return Graph([convolution], {"w": numpy_helper.to_array(weights)}, inputs, form)


@cache
def _block_size() -> int:
    """Returns this processor's channel block size, found from how far the optimiser pads a single filter."""
    problem = ConvProblem(height=3, width=3, channels=1, filters=1, kernel=(3, 3))
    request = Request(problem, Constants(np.ones((3, 3, 1, 1), np.float32)), None, None, None)
    return int(_optimised(graph_for(request), problem).initializer[0].dims[0])


def _optimised(graph: Graph, problem: Problem) -> onnx.GraphProto:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3  # it warns that the saved graph suits this processor alone
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = str(Path(folder, "optimised.onnx"))
        onnxruntime.InferenceSession(graph.serialized(problem), options, ["CPUExecutionProvider"])
        return onnx.load(path).graph
