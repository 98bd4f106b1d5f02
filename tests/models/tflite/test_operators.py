"""Each operator's translation, run as plain ONNX, against LiteRT on the file itself."""

from functools import partial

import numpy as np
import pytest

from tflite_files import RELU, RELU6, SAME, VALID, Net, litert_outputs
from tierbench.models.feeds import generated_inputs
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.reference import Reference

IMAGE = (1, 6, 7, 4)


def depthwise(net, x):
    operands = [x, *net.weights(1, 3, 2, 8, axis=3)]
    fields = {"strideH": 2, "strideW": 1, "depthMultiplier": 2, "fusedActivationFunction": RELU6}
    return net.op("DEPTHWISE_CONV_2D", operands, (1, 3, 7, 8), "DepthwiseConv2D", **fields)


def transposed(padding, taps, size, net, x):
    weights, bias = net.weights(5, taps, taps, 4)
    operands, shape = [net.ints([1, *size, 5]), weights, x, bias], (1, *size, 5)
    return net.op("TRANSPOSE_CONV", operands, shape, "TransposeConv", padding=padding, strideH=2, strideW=2)


def pool(name, padding, shape, net, x):
    fields = {"strideH": 2, "strideW": 2, "filterHeight": 3, "filterWidth": 2, "padding": padding}
    return net.op(name, [x], shape, "Pool2D", **fields)


def resize(name, options, net, x, **fields):
    return net.op(name, [x, net.ints([11, 14])], (1, 11, 14, 4), options, **fields)


def on(name, shape=IMAGE, options=None, *integers, **fields):
    """An operator on the image and some integer constants."""
    return lambda net, x: net.op(name, [x, *map(net.ints, integers)], shape, options, **fields)


def with_constant(name, *shape):
    return lambda net, x: net.op(name, [x, net.constant(*shape)], IMAGE)


def softmax(net, x):
    output = {"scale": 1 / 256, "zero": -128} if net.kind == "int8" else {}
    return net.op("SOFTMAX", [x], IMAGE, "Softmax", output=output, beta=0.5)


def computed_reshape(net, x):
    integers = {"dtype": "int32"}
    shape = net.op("SHAPE", [x], [4], "Shape", output=integers, outType=2)
    operands = [shape, *map(net.ints, ([1], [2], [1]))]
    rows = net.op("STRIDED_SLICE", operands, [], "StridedSlice", output=integers, shrinkAxisMask=1)
    target = net.op("PACK", [rows, net.ints(-1)], [2], "Pack", output=integers, valuesCount=2)
    return net.op("RESHAPE", [x, target], (6, 28))


PRODUCTS = {
    "conv": lambda net, x: net.conv(x, 5, stride=2, activation=RELU),
    "dilated conv": lambda net, x: net.conv(x, 5, dilation=2),
    "grouped conv": lambda net, x: net.conv(x, 6, groups=2),
    "depthwise": depthwise,
    "transposed": partial(transposed, SAME, 3, (12, 13)),
    "transposed valid": partial(transposed, VALID, 2, (13, 14)),
    "dense": lambda net, x: net.dense(x, 5, depth=168),
    "dense rows": lambda net, x: net.dense(x, 5, keep=True),
    "matmul by weights": lambda net, x: net.op(
        "BATCH_MATMUL", [x, net.weights(4, 5, axis=1, per_channel=False)[0]], (1, 6, 7, 5), "BatchMatMul"
    ),
}
OTHERS = {
    "matmul": lambda net, x: net.op("BATCH_MATMUL", [x, x], (1, 6, 7, 7), "BatchMatMul", adjY=True),
    "max pool": partial(pool, "MAX_POOL_2D", VALID, (1, 2, 3, 4)),
    "average pool": partial(pool, "AVERAGE_POOL_2D", SAME, (1, 3, 4, 4)),
    "mean": on("MEAN", (1, 4), "Reducer", [2, 1]),
    "mean of channels": on("MEAN", (1, 6, 7, 1), "Reducer", [-1], keepDims=True),
    "max": on("REDUCE_MAX", (1, 7, 4), "Reducer", 1),
    **{name: on(name) for name in ("RELU", "RELU6", "RELU_N1_TO_1", "HARD_SWISH", "ABS")},
    "leaky": on("LEAKY_RELU", IMAGE, "LeakyRelu", alpha=0.2),
    "gelu": on("GELU", IMAGE, "Gelu", approximate=True),
    "prelu": with_constant("PRELU", 1, 1, 4),
    "add": with_constant("ADD", 4),
    "sub": with_constant("SUB", 7, 1),
    "mul": with_constant("MUL"),
    "squared difference": with_constant("SQUARED_DIFFERENCE", 4),
    "gate": lambda net, x: net.op("MUL", [x, on("MEAN", (1, 4), "Reducer", [1, 2])(net, x)], IMAGE),
    "softmax": softmax,
    "reshape": on("RESHAPE", (1, 42, 4), None, [1, -1, 4]),
    "old reshape": on("RESHAPE", (6, 28), "Reshape", newShape=[6, 28]),
    "computed reshape": computed_reshape,
    "squeeze": on("SQUEEZE", IMAGE[1:], "Squeeze", squeezeDims=[0]),
    "expand": on("EXPAND_DIMS", (*IMAGE, 1), None, -1),
    "transpose": on("TRANSPOSE", (1, 7, 4, 6), None, [0, 2, 3, 1]),
    "to channels first": on("TRANSPOSE", (1, 4, 6, 7), None, [0, 3, 1, 2]),
    "concat": lambda net, x: net.op("CONCATENATION", [x, 0], (1, 6, 7, 8), "Concatenation", axis=-1),
    "pack": lambda net, x: net.op("PACK", [x, 0], (1, 2, 6, 7, 4), "Pack", valuesCount=2, axis=1),
    "unpack": on("UNPACK", (1, 6, 7), "Unpack", outputs=4, num=4, axis=3),
    "split": lambda net, x: net.op("SPLIT", [net.ints(1), x], (1, 3, 7, 4), "Split", 2, numSplits=2),
    "split by sizes": on("SPLIT_V", (1, 6, 7, 2), "SplitV", [2, -1], 3, outputs=2, numSplits=2),
    "pad": on("PAD", (1, 7, 9, 7), None, [[0, 0], [1, 0], [0, 2], [1, 2]]),
    "mirror": on("MIRROR_PAD", (1, 7, 9, 4), "MirrorPad", [[0, 0], [1, 0], [0, 2], [0, 0]]),
    "slice": on("SLICE", (1, 2, 5, 4), None, [0, 1, 2, 0], [1, 2, -1, 4]),
    "strided slice": on(
        "STRIDED_SLICE", (1, 3, 5, 2), "StridedSlice", [0, 1, 4, 0], [1, 0, 0, -2], [1, 2, -1, 1], endMask=6
    ),
    "slice with masks": on(
        "STRIDED_SLICE",
        (1, 6, 1, 7),
        "StridedSlice",
        *([0, 0, 0, -1], [0, 0, 7, 0], [1, 1, 1, 1]),
        ellipsisMask=1,
        newAxisMask=2,
        shrinkAxisMask=8,
    ),
    "gather": on("GATHER", (1, 6, 2, 4), "Gather", [5, 0], axis=2),
    "depth to space": on("DEPTH_TO_SPACE", (1, 12, 14, 1), "DepthToSpace", blockSize=2),
    "tile": on("TILE", (1, 12, 7, 4), None, [1, 2, 1, 1]),
    **{
        f"{options} {flag}": partial(resize, name, options, **({flag: True} if flag else {}))
        for name, options in (
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        )
        for flag in ("", "alignCorners", "halfPixelCenters")
    },
}
FLOAT_ONLY = {
    **{name: on(name) for name in ("LOGISTIC", "TANH", "EXP", "ELU", "SQUARE", "NEG", "LOG_SOFTMAX")},
    "div": with_constant("DIV", 4),
    "maximum": with_constant("MAXIMUM", 4),
    "rsqrt": lambda net, x: net.op("RSQRT", [net.op("EXP", [x], IMAGE)], IMAGE),
    "sum": on("SUM", (1, 6, 1, 4), "Reducer", [2], keepDims=True),
    "l2": on("L2_NORMALIZATION", IMAGE, "L2Norm"),
    "lrn": on(
        "LOCAL_RESPONSE_NORMALIZATION",
        IMAGE,
        "LocalResponseNormalization",
        radius=1,
        bias=2,
        alpha=0.3,
        beta=0.7,
    ),
    "argmax": on("ARG_MAX", (1, 6, 7), "ArgMax", 3, output={"dtype": "int32"}, outputType=2),
}
CASES = [
    *((name, "fp32") for name in PRODUCTS | OTHERS | FLOAT_ONLY),
    *((name, "int8") for name in PRODUCTS | OTHERS),
    *((name, "dynamic") for name in PRODUCTS),
    *((name, kind) for name in ("conv", "depthwise", "dense") for kind in ("fp16", "uint8", "int16")),
]


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_an_operator_computes_what_litert_does(tmp_path, name, kind):
    net, build = Net(kind), (PRODUCTS | OTHERS | FLOAT_ONLY)[name]
    image = net.input(*IMAGE)
    # A pool of one pixel changes nothing but the layout, so that the operator meets both.
    fields = dict.fromkeys(("strideH", "strideW", "filterHeight", "filterWidth"), 1)
    pooled = net.op("MAX_POOL_2D", [image], IMAGE, "Pool2D", **fields)
    path = net.save(tmp_path, *np.ravel([build(net, image), build(net, pooled)]).tolist())
    spec = ModelSpec.of(path)
    assert spec.graph().uncounted == ()
    inputs = generated_inputs(spec)
    for ours, theirs in zip(Reference(spec).outputs(inputs), litert_outputs(path, inputs), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert theirs.min() < theirs.max()
        tolerance = 1 if "int" in kind else 0.04 if kind == "dynamic" else 2e-5
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), atol=tolerance, rtol=1e-5)


@pytest.mark.parametrize(("zero_point", "low", "high"), [(-128, -128, 0), (0, -128, 0), (0, 0, 128)])
def test_an_average_rounds_its_ties_as_litert_does(tmp_path, zero_point, low, high):
    net, quantization = Net("int8"), {"scale": 0.03, "zero": zero_point}
    net.graph.inputs = [net.tensor((1, 2, 2, 256), **quantization)]
    fields = dict.fromkeys(("strideH", "strideW", "filterHeight", "filterWidth"), 2)
    path = net.save(
        tmp_path, net.op("AVERAGE_POOL_2D", [0], (1, 1, 1, 256), "Pool2D", output=quantization, **fields)
    )
    inputs = [net.random.integers(low, high, (1, 2, 2, 256), np.int8)]
    assert np.array_equal(Reference(ModelSpec.of(path)).outputs(inputs)[0], litert_outputs(path, inputs)[0])


def test_a_cast_reads_codes_and_not_their_real_values(tmp_path):
    net = Net("uint8")
    path = net.save(tmp_path, net.op("CAST", [net.input(*IMAGE)], IMAGE, output={"dtype": "float32"}))
    inputs = generated_inputs(spec := ModelSpec.of(path))
    assert np.array_equal(Reference(spec).outputs(inputs)[0], litert_outputs(path, inputs)[0])
