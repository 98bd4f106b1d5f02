"""Builds small TFLite files with the schema's classes, and runs them in LiteRT."""

import numpy as np
import pytest

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
SAME, VALID = 0, 1
RELU, RELU6 = 1, 3


class Net:
    """Tensors are indices. `kind` is the converter's mode: fp32, fp16, dynamic, int8, uint8 or int16."""

    def __init__(self, kind="fp32"):
        self.kind, self.random = kind, np.random.default_rng(0)
        self.dtype = kind if "int" in kind else "float32"
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(3, [], [self.graph], buffers=[schema.BufferT()])

    def tensor(self, shape, dtype=None, data=None, scale=None, zero=None, axis=0):
        dtype = dtype or self.dtype
        if scale is None and data is None and dtype in ("int8", "uint8", "int16"):
            scale, zero = {"int8": (0.04, -3), "uint8": (0.04, 125), "int16": (2**-12, 0)}[dtype]
        tensor = schema.TensorT(list(shape), getattr(schema.TensorType, dtype.upper()))
        tensor.name = f"t{len(self.graph.tensors)}"
        if scale is not None:
            scales = np.atleast_1d(scale).tolist()
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero or 0] * len(scales), quantizedDimension=axis
            )
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *shape, dtype=None, signature=None):
        self.graph.inputs.append(index := self.tensor(shape, dtype))
        self.graph.tensors[index].shapeSignature = signature
        return index

    def ints(self, values):
        return self.tensor(np.shape(values), "int32", np.array(values, np.int32))

    def constant(self, *shape):
        """Values from 0.5 to 1.5, in the type of the activations."""
        values = self.random.uniform(0.5, 1.5, shape)
        if self.dtype == "float32":
            return self.tensor(shape, data=values.astype(np.float32))
        return self.tensor(shape, data=np.rint(values * 64).astype(self.dtype), scale=1 / 64)

    def weights(self, *shape, axis=0, per_channel=True):
        """Returns weights with their filters along `axis`, and their bias."""
        filters = shape[axis]
        size, bias = (filters / np.prod(shape)) ** 0.5, self.random.uniform(-0.3, 0.3, filters)
        codes = self.random.integers(-127, 128, shape)
        scale = (
            size / 127 * self.random.uniform(0.5, 1, filters if per_channel and self.kind != "uint8" else 1)
        )
        if self.kind == "uint8":
            weights = self.tensor(shape, data=(codes // 2 + 120).astype(np.uint8), scale=scale, zero=120)
        elif self.kind == "fp32":
            weights = self.tensor(shape, data=(codes * size / 127).astype(np.float32))
        elif self.kind == "fp16":
            halves = self.tensor(shape, "float16", (codes * size / 127).astype(np.float16))
            weights = self.op("DEQUANTIZE", [halves], shape)
        else:
            weights = self.tensor(shape, "int8", codes.astype(np.int8), scale, axis=axis * (scale.size > 1))
        if self.dtype == "float32":
            return weights, self.tensor([filters], data=bias.astype(np.float32))
        dtype, scale = ("int64", scale * 2**-12) if self.kind == "int16" else ("int32", scale * 0.04)
        return weights, self.tensor([filters], dtype, np.rint(bias / scale).astype(dtype), scale)

    def op(self, name, inputs, shape, options=None, outputs=None, output=None, **fields):
        """Adds an operator with one output of `shape`, or with `outputs` of them. A new name is custom."""
        code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        self.model.operatorCodes.append(
            schema.OperatorCodeT(
                min(code, 127), name if code == schema.BuiltinOperator.CUSTOM else None, 1, code
            )
        )
        results = [self.tensor(shape, **output or {}) for _ in range(outputs or 1)]
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, list(inputs), results)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self.graph.operators.append(operator)
        return results if outputs else results[0]

    def shape(self, index):
        return tuple(self.graph.tensors[index].shape)

    def conv(self, x, filters, taps=3, stride=1, activation=0, groups=1, dilation=1):
        batch, height, width, channels = self.shape(x)
        return self.op(
            "CONV_2D",
            [x, *self.weights(filters, taps, taps, channels // groups)],
            (batch, -(-height // stride), -(-width // stride), filters),
            "Conv2D",
            strideH=stride,
            strideW=stride,
            dilationHFactor=dilation,
            dilationWFactor=dilation,
            fusedActivationFunction=activation,
        )

    def dense(self, x, features, depth=None, keep=False):
        depth = depth or self.shape(x)[-1]
        rows = self.shape(x)[:-1] if keep else (np.prod(self.shape(x)) // depth,)
        operands = [x, *self.weights(features, depth)]
        return self.op("FULLY_CONNECTED", operands, (*rows, features), "FullyConnected", keepNumDims=keep)

    def content(self, *outputs):
        import flatbuffers

        self.graph.outputs = list(outputs)
        builder = flatbuffers.Builder(0)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, folder, *outputs):
        path = folder / f"{self.kind}.tflite"
        path.write_bytes(self.content(*outputs))
        return path


def classifier(kind="int8", ends=None):
    """Returns a small MobileNet and its output. `ends` is the type of its input and output."""
    net = Net(kind)
    x = net.input(1, 9, 9, 3, dtype=ends)
    x = net.op("QUANTIZE", [x], net.shape(x)) if ends else x
    x = net.op("PAD", [x, net.ints([[0, 0], [0, 1], [1, 0], [0, 0]])], (1, 10, 10, 3))
    x = net.conv(x, 16, stride=2, activation=RELU6)
    operands = [x, *net.weights(1, 3, 3, 16, axis=3)]
    fields = {"strideH": 1, "strideW": 1, "depthMultiplier": 1, "fusedActivationFunction": RELU}
    y = net.op("DEPTHWISE_CONV_2D", operands, net.shape(x), "DepthwiseConv2D", **fields)
    x = net.op("ADD", [x, net.conv(y, 16, taps=1)], net.shape(x), "Add")
    x = net.op("MEAN", [x, net.ints([1, 2])], (1, 1, 1, 16), "Reducer", keepDims=True)
    x = net.dense(net.op("RESHAPE", [x, net.ints([1, 16])], (1, 16)), 10)
    if ends:
        x = net.op("DEQUANTIZE" if ends == "float32" else "QUANTIZE", [x], (1, 10), output={"dtype": ends})
    return net, x


def saved_classifier(folder, *arguments, **keywords):
    net, output = classifier(*arguments, **keywords)
    return net.save(folder, output)


def litert_outputs(path, inputs):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=1)
    details = interpreter.get_input_details()
    for detail, values in zip(details, inputs, strict=True):
        interpreter.resize_tensor_input(detail["index"], values.shape)
    interpreter.allocate_tensors()
    for detail, values in zip(details, inputs, strict=True):
        interpreter.set_tensor(detail["index"], values)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]
