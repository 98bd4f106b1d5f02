"""Writes each TFLite operator as ONNX nodes.

To support another, write a rule like `_pool` and list it in `_RULES`. A rule raises NotImplementedError
for a form that it cannot express, and the operator is then left uncounted.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tierbench.models.tflite.builder import NCHW, NHWC, Builder, Order, axis_in
from tierbench.models.tflite.file import Operator, Quantization, Tensor, reshape_target

_SAME = 0  # the schema's Padding; the other is VALID
_FUSED_ACTIVATIONS = {1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6", 4: "TANH"}
_CLIPS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_TIE_BREAK = 2**-19  # above the rounding error of fp32, and too small to move an average that is no tie
_END = np.iinfo(np.int64).max
_CHANNELS_FIRST: Order = (3, 0, 1, 2)  # ONNX's order for the weights of depthwise and transposed convolutions
# The operators that are one ONNX operator on the same operands.
_ELEMENTWISE = dict(
    pair.split(":")
    for pair in """ABS:Abs ADD:Add ADD_N:Sum CEIL:Ceil COS:Cos DIV:Div ELU:Elu EQUAL:Equal EXP:Exp FLOOR:Floor
    GREATER:Greater GREATER_EQUAL:GreaterOrEqual HARD_SWISH:HardSwish LESS:Less LESS_EQUAL:LessOrEqual LOG:Log
    LOGICAL_AND:And LOGICAL_NOT:Not LOGICAL_OR:Or LOGISTIC:Sigmoid MAXIMUM:Max MINIMUM:Min MUL:Mul NEG:Neg
    POW:Pow PRELU:PRelu RELU:Relu ROUND:Round SELECT_V2:Where SIGN:Sign SIN:Sin SQRT:Sqrt SUB:Sub
    TANH:Tanh""".split()  # noqa: SIM905
)


def translate(builder: Builder, op: Operator) -> None:
    builder.scope = op.outputs[0].name if op.outputs else op.name
    if not op.is_custom and op.name in _RULES:
        with suppress(NotImplementedError):
            return _RULES[op.name](builder, op)
    builder.add_uncounted(op)


def _finish(b: Builder, op: Operator, result: str, order: Order = NHWC) -> None:
    """Applies the operator's fused activation, and writes its output."""
    if code := op.options.get("fusedActivationFunction"):
        if code not in _FUSED_ACTIVATIONS:
            raise NotImplementedError(f"activation {code}")
        result = _function(b, op, _FUSED_ACTIVATIONS[code], result)
    (output,) = op.outputs
    b.write(output, result, order)


def _function(b: Builder, op: Operator, name: str, *operands: str) -> str:
    """Adds an elementwise function of real operands."""
    if name in _CLIPS:
        return b.node("Clip", *operands, *map(b.constant, _CLIPS[name]))
    match name:
        case "LEAKY_RELU":
            return b.node("LeakyRelu", *operands, alpha=float(op.options["alpha"]))
        case "GELU":
            return b.node("Gelu", *operands, approximate="tanh" if op.options.get("approximate") else "none")
        case "RSQRT":
            return b.node("Reciprocal", b.node("Sqrt", *operands))
        case "SQUARE":
            return b.node("Mul", *operands, *operands)
        case "SQUARED_DIFFERENCE":
            return _function(b, op, "SQUARE", b.node("Sub", *operands))
        case "NOT_EQUAL":
            return b.node("Not", b.node("Equal", *operands))
        case "CAST":
            if (dtype := op.outputs[0].dtype) is None:
                raise NotImplementedError("a type that ONNX lacks")
            return b.node("Cast", *operands, to=helper.np_dtype_to_tensor_dtype(dtype))
    return b.node(_ELEMENTWISE[name], *operands)


def _elementwise(b: Builder, op: Operator) -> None:
    tensors = [op[index] for index in range(max(len(op.inputs), 1))]
    order = b.order(*tensors)
    _finish(b, op, _function(b, op, op.name, *(b.real(each, order) for each in tensors)), order)


def _cast(b: Builder, op: Operator) -> None:
    """LiteRT converts the stored values, whatever scale they have."""
    if any(each.quantization for each in op.outputs):
        raise NotImplementedError("a cast to codes")
    order = b.order(op[0])
    _finish(b, op, _function(b, op, "CAST", b.codes(op[0], order)), order)


def _select(b: Builder, op: Operator) -> None:
    if op[0].rank not in (0, op[1].rank):
        raise NotImplementedError("a condition for each row")
    _finish(b, op, b.node("Where", b.codes(op[0]), b.real(op[1]), b.real(op[2])))


def _convert(b: Builder, op: Operator) -> None:
    """QUANTIZE and DEQUANTIZE are nothing but a read and a write."""
    source, (output,) = op[0], op.outputs
    if b.is_constant(source) and output.dtype == np.float32:
        return b.fold(output, source)
    order = b.order(source)
    real = b.real(source, order)
    _finish(b, op, b.node("Cast", real, to=TensorProto.FLOAT) if source.dtype == np.float16 else real, order)


def _is_dynamic(b: Builder, source: Tensor, weights: Tensor) -> bool:
    """Whether a product quantizes its float input in each run, as in a dynamic-range file."""
    is_int8 = weights.dtype == np.int8 and weights.quantization is not None
    return is_int8 and source.dtype == np.float32 and b.is_constant(weights)


def _dynamic_product(
    b: Builder, operator: str, source: str, weights: Tensor, order: Order, **attributes: Any
) -> str:
    """Adds a MatMulInteger or a ConvInteger, with the nodes that ONNX Runtime's quantizer puts around one."""
    assert weights.quantization
    scales, zero_points, axis = weights.quantization
    is_conv = operator == "ConvInteger"
    if zero_points.any() or (
        scales.size > 1 and axis_in(order, axis) != (0 if is_conv else weights.rank - 1)
    ):
        raise NotImplementedError("weights with zero points, or with scales along their depth")
    codes, scale, zero_point = b.nodes("DynamicQuantizeLinear", 3, source)
    sums = b.node(operator, codes, b.codes(weights, order), zero_point, b.constant(0, np.int8), **attributes)
    shape = () if scales.size == 1 else (-1, 1, 1) if is_conv else (-1,)
    scale = b.node("Mul", scale, b.constant(scales.reshape(shape)))
    return b.node("Mul", b.node("Cast", sums, to=TensorProto.FLOAT), scale)


def _bias(b: Builder, bias: Tensor | None, source: Tensor, weights: Tensor) -> list[str]:
    """Returns a product's bias, if any. LiteRT gives an integer one the scale of the sums, not its own."""
    if bias is None:
        return []
    if not (source.quantization and weights.quantization):
        return [b.real(bias)]
    scales = source.quantization.scales * weights.quantization.scales
    if bias.dtype != np.int32:  # ONNX cannot dequantize the int64 that goes with 16-bit activations
        return [b.constant(bias.values() * scales)]
    return [b.dequantize(b.codes(bias), Quantization(scales, np.zeros(scales.shape)), np.int32)]


def _window(b: Builder, op: Operator, kernel: Sequence[int]) -> dict[str, Any]:
    """Returns the attributes of a convolution or a pool."""
    strides = [op.options["strideH"], op.options["strideW"]]
    dilations = [op.options.get("dilationHFactor", 1), op.options.get("dilationWFactor", 1)]
    if min(*strides, *dilations, *kernel) < 1 or op[0].rank != 4:
        raise ValueError("its input is no image, or its window has a size below 1")
    attributes: dict[str, Any] = {"kernel_shape": list(kernel), "strides": strides}
    if max(dilations) > 1:
        attributes["dilations"] = dilations
    if op.options["padding"] != _SAME:
        return attributes
    if b.has_dynamic_sizes and max(strides) > 1:
        return attributes | {"auto_pad": "SAME_UPPER"}
    totals = [
        _same_padding(size, (taps - 1) * dilation + 1, stride)
        for size, taps, dilation, stride in zip(op[0].shape[1:3], kernel, dilations, strides, strict=True)
    ]
    return attributes | {"pads": [total // 2 for total in totals] + [total - total // 2 for total in totals]}


def _same_padding(size: int, span: int, stride: int) -> int:
    return max(span - (size % stride or stride), 0)


def _convolution(b: Builder, op: Operator) -> None:
    source, weights, bias = op[0], op[1], op.optional(2)
    attributes = _window(b, op, weights.shape[1:3])
    # Weights are (filters, height, width, channels of a group), or (1, height, width, filters) if depthwise.
    order = NCHW if op.name == "CONV_2D" else _CHANNELS_FIRST
    attributes["group"] = source.shape[3] // weights.shape[order[1]]
    image = b.real(source, NCHW)
    if _is_dynamic(b, source, weights):
        result = _dynamic_product(b, "ConvInteger", image, weights, order, **attributes)
        result = b.node("Add", result, b.real(bias, NCHW)) if bias else result
    else:
        result = b.node("Conv", image, b.real(weights, order), *_bias(b, bias, source, weights), **attributes)
    _finish(b, op, result, NCHW)


def _transposed_convolution(b: Builder, op: Operator) -> None:
    target, weights, source = op[0], op[1], op[2]
    strides, is_same = [op.options["strideH"], op.options["strideW"]], op.options["padding"] == _SAME
    before, after = [], []
    for axis, stride in zip((1, 2), strides, strict=True):
        size, taps = source.shape[axis], weights.shape[axis]
        wanted = size * stride + (0 if is_same else max(taps - stride, 0))
        if b.is_constant(target) and not b.has_dynamic_sizes:
            wanted = int(target.values()[axis])
        before.append(_same_padding(wanted, taps, stride) // 2 if is_same else 0)
        after.append((size - 1) * stride + taps - wanted - before[-1])
    image = b.real(source, NCHW)
    if _is_dynamic(b, source, weights):  # ONNX has no integer form of this product
        image = b.node("DequantizeLinear", *b.nodes("DynamicQuantizeLinear", 3, image))
    result = b.node(
        "ConvTranspose",
        image,
        b.real(weights, _CHANNELS_FIRST),
        *_bias(b, op.optional(3), source, weights),
        kernel_shape=weights.shape[1:3],
        strides=strides,
        pads=before + [max(each, 0) for each in after],
        output_padding=[max(-each, 0) for each in after],
    )
    _finish(b, op, result, NCHW)


def _fully_connected(b: Builder, op: Operator) -> None:
    source, weights = op[0], op[1]
    if op.options.get("weightsFormat"):
        raise NotImplementedError("shuffled weights")
    (_, depth), rows = weights.shape, b.real(source)
    keeps_axes = op.options.get("keepNumDims") and source.rank != 2
    if not keeps_axes and source.shape[1:] != (depth,):
        # A library runs a product in integers only straight after a dequantizer.
        rows = b.requantized(b.node("Reshape", rows, b.integers([-1, depth])), source)
    bias = _bias(b, op.optional(2), source, weights)
    if _is_dynamic(b, source, weights):
        result = _dynamic_product(b, "MatMulInteger", rows, weights, (1, 0))
    elif keeps_axes:
        result = b.node("MatMul", rows, b.real(weights, (1, 0)))
    else:
        return _finish(b, op, b.node("Gemm", rows, b.real(weights), *bias, transB=1))
    _finish(b, op, b.node("Add", result, *bias) if bias else result)


def _batch_matmul(b: Builder, op: Operator) -> None:
    left_order, right_order = (
        (*range(tensor.rank - 2), tensor.rank - 1, tensor.rank - 2) if op.options.get(option) else NHWC
        for tensor, option in ((op[0], "adjX"), (op[1], "adjY"))
    )
    left = b.real(op[0], left_order)
    if _is_dynamic(b, op[0], op[1]):
        return _finish(b, op, _dynamic_product(b, "MatMulInteger", left, op[1], right_order))
    _finish(b, op, b.node("MatMul", left, b.real(op[1], right_order)))


def _pool(operator: str, b: Builder, op: Operator) -> None:
    attributes = _window(b, op, (op.options["filterHeight"], op.options["filterWidth"]))
    image, quantization = b.real(op[0], NCHW), op[0].quantization
    if operator == "AveragePool" and quantization:
        image = b.dequantize(b.codes(op[0], NCHW), _breaking_ties(quantization), op[0].dtype)
    _finish(b, op, b.node(operator, image, **attributes), NCHW)


def _breaking_ties(quantization: Quantization) -> Quantization:
    """Changes an average's input scale just enough to round most of its ties as LiteRT does.

    LiteRT rounds a tie away from code 0, and ONNX to even. After a ReLU the zero point is the lowest code and
    averages lie near it, so their ties go towards it. Otherwise most go away from it.
    """
    sign = -1 if quantization.zero_points[0] < -64 else 1
    return quantization._replace(scales=quantization.scales * (1 + sign * _TIE_BREAK))


def _axes(tensor: Tensor, rank: int) -> list[int]:
    return sorted({axis % rank for axis in np.unique(tensor.values()).tolist()})


def _reduce(operator: str, b: Builder, op: Operator) -> None:
    source, keeps_axes = op[0], bool(op.options.get("keepDims"))
    axes = _axes(op[1], max(source.rank, 1))
    if operator == "ReduceMean" and source.rank == 4 and axes == [1, 2]:
        mean = b.node("GlobalAveragePool", b.real(source, NCHW))
        if keeps_axes:
            return _finish(b, op, mean, NCHW)
        return _finish(b, op, b.node("Flatten", b.requantized(mean, op.outputs[0])))
    order = b.order(source) if keeps_axes else NHWC
    listed = b.integers([axis_in(order, axis) for axis in axes])
    attributes = {"keepdims": int(keeps_axes)} | ({} if axes else {"noop_with_empty_axes": 1})
    _finish(b, op, b.node(operator, b.real(source, order), listed, **attributes), order)


def _arg_reduce(operator: str, b: Builder, op: Operator) -> None:
    (axis,) = _axes(op[1], op[0].rank)
    _finish(b, op, _function(b, op, "CAST", b.node(operator, b.real(op[0]), axis=axis, keepdims=0)))


def _norm(operator: str, b: Builder, op: Operator) -> None:
    """Normalizes along the last axis. Only SOFTMAX has a beta."""
    scores, beta = b.real(op[0]), op.options.get("beta", 1)
    scores = scores if beta == 1 else b.node("Mul", scores, b.constant(beta))
    _finish(b, op, b.node(operator, scores, axis=-1))


def _local_response_norm(b: Builder, op: Operator) -> None:
    size = 2 * op.options["radius"] + 1
    alpha, beta, bias = (float(op.options[name]) for name in ("alpha", "beta", "bias"))
    result = b.node("LRN", b.real(op[0], NCHW), size=size, alpha=alpha * size, beta=beta, bias=bias)
    _finish(b, op, result, NCHW)


def _reshape(b: Builder, op: Operator) -> None:
    target = reshape_target(op)
    shape = b.indices(op[1]) if target is None else b.integers(target)
    _finish(b, op, b.node("Reshape", b.real(op[0]), shape))


def _squeeze(b: Builder, op: Operator) -> None:
    axes = op.options.get("squeezeDims")
    if axes is None or not len(axes):
        axes = [axis for axis, size in enumerate(op[0].shape) if size == 1 and axis not in op[0].dynamic_axes]
    _finish(b, op, b.node("Squeeze", b.real(op[0]), b.integers(axes)))


def _expand_dims(b: Builder, op: Operator) -> None:
    _finish(b, op, b.node("Unsqueeze", b.real(op[0]), b.integers(op[1].values().ravel())))


def _transpose(b: Builder, op: Operator) -> None:
    order = b.order(op[0])
    axes = [axis_in(order, axis % op[0].rank) for axis in op[1].values().tolist()]
    source = b.real(op[0], order)
    _finish(b, op, source if axes == sorted(axes) else b.node("Transpose", source, perm=axes))


def _concatenation(b: Builder, op: Operator) -> None:
    parts = [op[index] for index in range(max(len(op.inputs), 1))]
    order = b.order(*parts)
    axis = axis_in(order, op.options.get("axis", 0))
    _finish(b, op, b.node("Concat", *(b.real(part, order) for part in parts), axis=axis), order)


def _pack(b: Builder, op: Operator) -> None:
    axis = op.options.get("axis", 0)
    parts = [b.node("Unsqueeze", b.real(op[index]), b.integers([axis])) for index in range(len(op.inputs))]
    _finish(b, op, b.node("Concat", *parts, axis=axis))


def _split(b: Builder, op: Operator) -> None:
    source, (axis,) = (op[1], op[0].values().flat) if op.name == "SPLIT" else (op[0], op[2].values().flat)
    order, count = b.order(source), len(op.outputs)
    operands, attributes = [b.real(source, order)], {"axis": axis_in(order, int(axis))}
    if op.name == "SPLIT":
        attributes["num_outputs"] = count
    else:
        sizes = op[1].values()  # one of them may be -1, for the rest
        operands.append(b.integers(np.where(sizes < 0, source.shape[axis] - sizes.sum() - 1, sizes)))
    for output, part in zip(op.outputs, b.nodes("Split", count, *operands, **attributes), strict=True):
        b.write(output, part, order)


def _unpack(b: Builder, op: Operator) -> None:
    axis, count = op.options.get("axis", 0), len(op.outputs)
    parts = b.nodes("Split", count, b.real(op[0]), axis=axis, num_outputs=count)
    for output, part in zip(op.outputs, parts, strict=True):
        b.write(output, b.node("Squeeze", part, b.integers([axis])))


def _pad(b: Builder, op: Operator) -> None:
    source, pads, fill = op[0], op[1].values(), op.optional(2)
    if op.options.get("mode"):
        raise NotImplementedError("a mirror that repeats the edge")
    # In NCHW, the padding of an image can be folded into the convolution after it.
    order = NCHW if source.rank == 4 and not pads[[0, 3]].any() else b.order(source)
    listed = b.integers((pads[list(order)] if order else pads).T.ravel())
    mode = "reflect" if op.name == "MIRROR_PAD" else "constant"
    result = b.node("Pad", b.real(source, order), listed, *([b.real(fill)] if fill else []), mode=mode)
    _finish(b, op, result, order)


def _resize(mode: str, b: Builder, op: Operator) -> None:
    coordinates = "half_pixel" if op.options.get("halfPixelCenters") else "asymmetric"
    coordinates = "align_corners" if op.options.get("alignCorners") else coordinates
    image = b.real(op[0], NCHW)
    leading = b.node("Gather", b.node("Shape", b.codes(op[0], NCHW)), b.integers([0, 1]))
    result = b.node(
        "Resize",
        *(image, "", "", b.node("Concat", leading, b.indices(op[1]), axis=0)),
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode="floor" if coordinates == "asymmetric" else "round_prefer_ceil",
    )
    _finish(b, op, result, NCHW)


def _sliced(b: Builder, source: Tensor, order: Order, slices: dict[int, tuple[int, int, int]]) -> str:
    """`slices` holds the start, end and step of some axes. A slice of a whole axis is left out."""
    sizes = dict(enumerate(source.shape)) if not b.has_dynamic_sizes else {}
    rows = [
        (start, end, axis_in(order, axis), step)
        for axis, (start, end, step) in slices.items()
        if (start, step) != (0, 1) or end < (_END if axis in source.dynamic_axes else sizes.get(axis, _END))
    ]
    real = b.real(source, order)
    return b.node("Slice", real, *map(b.integers, zip(*rows, strict=True))) if rows else real


def _slice(b: Builder, op: Operator) -> None:
    order, spans = b.order(op[0]), zip(op[1].values().tolist(), op[2].values().tolist(), strict=True)
    slices = {
        axis: (start, _END if size < 0 else start + size, 1) for axis, (start, size) in enumerate(spans)
    }
    _finish(b, op, _sliced(b, op[0], order, slices), order)


def _strided_slice(b: Builder, op: Operator) -> None:
    entries = list(zip(*(op[index].values().tolist() for index in (1, 2, 3)), strict=True))

    def is_set(mask: str, index: int) -> bool:
        return bool(op.options.get(f"{mask}Mask", 0) >> index & 1)

    slices, dropped, added, axis = {}, list[int](), list[int](), 0
    for index, (start, end, step) in enumerate(entries):
        if is_set("ellipsis", index):
            axis = op[0].rank - sum(not is_set("newAxis", later) for later in range(index + 1, len(entries)))
            continue
        if is_set("newAxis", index):
            added.append(axis - len(dropped) + len(added))
            continue
        end += start if op.options.get("offset") else 0
        start = (0 if step > 0 else -1) if is_set("begin", index) else start
        end = (_END if step > 0 else -_END) if is_set("end", index) else end
        if is_set("shrinkAxis", index):
            end, step = start + 1 or _END, 1
            dropped.append(axis)
        slices[axis] = start, end, step
        axis += 1
    order = NHWC if dropped or added else b.order(op[0])
    result = _sliced(b, op[0], order, slices)
    for operator, axes in (("Squeeze", dropped), ("Unsqueeze", added)):
        result = b.node(operator, result, b.integers(axes)) if axes else result
    _finish(b, op, result, order)


def _gather(b: Builder, op: Operator) -> None:
    table, indices = (op[0], op[1]) if op.name == "GATHER" else (op[1], op[0])
    if op.options.get("batchDims"):
        raise NotImplementedError("batch axes")
    axis, quantization = op.options.get("axis", 0), table.quantization
    if quantization and quantization.scales.size == 1:  # so that only the chosen rows are dequantized
        rows = b.node("Gather", b.codes(table), b.codes(indices), axis=axis)
        return _finish(b, op, b.dequantize(rows, quantization, table.dtype))
    _finish(b, op, b.node("Gather", b.real(table), b.codes(indices), axis=axis))


def _rearrange_blocks(operator: str, b: Builder, op: Operator) -> None:
    _finish(b, op, b.node(operator, b.real(op[0], NCHW), blocksize=op.options["blockSize"]), NCHW)


def _shape(b: Builder, op: Operator) -> None:
    order = b.order(op[0])
    shape = b.node("Shape", b.codes(op[0], order))
    shape = b.node("Gather", shape, b.integers(np.argsort(order))) if order else shape
    _finish(b, op, _function(b, op, "CAST", shape))


_OTHER_FUNCTIONS = ("LEAKY_RELU", "GELU", "RSQRT", "SQUARE", "SQUARED_DIFFERENCE", "NOT_EQUAL")
_RULES: dict[str, Callable[[Builder, Operator], None]] = {
    **dict.fromkeys((*_ELEMENTWISE, *_CLIPS, *_OTHER_FUNCTIONS), _elementwise),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), _convert),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _convolution),
    **dict.fromkeys(("SPLIT", "SPLIT_V"), _split),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), _pad),
    **dict.fromkeys(("GATHER", "EMBEDDING_LOOKUP"), _gather),
    "TRANSPOSE_CONV": _transposed_convolution,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "MEAN": partial(_reduce, "ReduceMean"),
    "SUM": partial(_reduce, "ReduceSum"),
    "REDUCE_MAX": partial(_reduce, "ReduceMax"),
    "REDUCE_MIN": partial(_reduce, "ReduceMin"),
    "REDUCE_PROD": partial(_reduce, "ReduceProd"),
    "ARG_MAX": partial(_arg_reduce, "ArgMax"),
    "ARG_MIN": partial(_arg_reduce, "ArgMin"),
    "SOFTMAX": partial(_norm, "Softmax"),
    "LOG_SOFTMAX": partial(_norm, "LogSoftmax"),
    "L2_NORMALIZATION": partial(_norm, "LpNormalization"),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_norm,
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": _expand_dims,
    "TRANSPOSE": _transpose,
    "CONCATENATION": _concatenation,
    "PACK": _pack,
    "UNPACK": _unpack,
    "RESIZE_BILINEAR": partial(_resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "DEPTH_TO_SPACE": partial(_rearrange_blocks, "DepthToSpace"),
    "SPACE_TO_DEPTH": partial(_rearrange_blocks, "SpaceToDepth"),
    "CAST": _cast,
    "SELECT": _select,
    "SHAPE": _shape,
    "TILE": lambda b, op: _finish(b, op, b.node("Tile", b.real(op[0]), b.indices(op[1]))),
    "BROADCAST_TO": lambda b, op: _finish(b, op, b.node("Expand", b.real(op[0]), b.indices(op[1]))),
    "FILL": lambda b, op: _finish(b, op, b.node("Expand", b.real(op[1]), b.indices(op[0]))),
    "GATHER_ND": lambda b, op: _finish(b, op, b.node("GatherND", b.real(op[0]), b.indices(op[1]))),
}
