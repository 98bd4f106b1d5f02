"""Small ONNX models for tests, written in ONNX's own text syntax."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from tierbench.models.spec import load_model

QONNX = "qonnx.custom_op.general"


def model(text, *, opset=19, **weights):
    """`text` is a graph from its opening bracket on. A weight is an array, or the shape of fp32 ones."""
    domains = ("com.microsoft", "custom", QONNX, "onnx.brevitas", "finn.custom_op.general")
    imports = "".join(f', "{domain}": 1' for domain in domains if f"{domain}." in text)
    parsed = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}{imports}]> test {text}')
    for name, weight in weights.items():
        values = np.ones(weight, np.float32) if isinstance(weight, tuple) else np.asarray(weight)
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return parsed


def load(proto, **binding):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "test.onnx"
        path.write_bytes(proto.SerializeToString())
        return load_model(path, **binding)


def graph(text, **weights):
    return load(model(text, **weights))


def tensor(shape, dtype="float"):
    return f"{dtype}[{','.join(map(str, shape))}]" if shape else dtype


def run(proto, **feeds):
    """ONNX Runtime's outputs. Inputs that aren't given are all ones."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for value in proto.graph.input:
        if value.name not in feeds:
            kind = value.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            feeds[value.name] = np.ones([dim.dim_value for dim in kind.shape.dim], dtype)
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feeds)
