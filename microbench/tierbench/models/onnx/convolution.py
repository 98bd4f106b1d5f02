"""Counts convolution and pooling, also in the layouts that ONNX Runtime's optimizer writes.

Those are channels-last and NCHWc. NCHWc pads channels with zeros to whole blocks, and the file does not
record how many. The padding is not the network's work, so it is found from the zeros in the weights.
"""

import math
import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import onnx

from tierbench.graph import Work, operators
from tierbench.models.onnx.nodes import nested_graphs
from tierbench.models.onnx.operators import NCHWC_DOMAIN
from tierbench.models.onnx.products import Products, gemm
from tierbench.models.onnx.quantization import signed_zero_point
from tierbench.models.onnx.tensors import Node, Tensor
from tierbench_kernels.precision import FORMATS, Array
from tierbench_kernels.problem import ConvProblem, PoolProblem, Shape

_SLIDING_WINDOW_OPS = ("Conv", "DeformConv", "MaxPool", "AveragePool")
_NCHWC_BLOCK_SIZES = (4, 8, 16)  # all are tried, as the file does not say which processor it was made for
# Tierbench adds this attribute, which counts the output and input channels that are padding.
PADDING_ATTRIBUTE = "padded_channels"


def convolution(node: Node) -> Products:
    """Counts a convolution: as a ConvProblem in one or two dimensions, and as its im2col GEMM in more."""
    channel_axis = len(node[0].shape) - 1 if node.attributes.get("channels_last") else 1
    node = _without_channel_padding(channels_first(node))
    image, weights, output = node[0], node[1], node.outputs[0]
    precision = node.precision(image, weights)
    groups = node.attributes.get("group", 1)
    if len(image.shape) > 4 or not output.size:
        positions = output.shape[0] * math.prod(output.shape[2:])
        filters, depth = weights.shape[0] // groups, math.prod(weights.shape[1:])
        work = gemm(precision, batch=groups, m=positions, n=filters, k=depth, constant=weights.constant)
        return Products(precision, work, (weights,), takes_epilogue=groups == 1, channel_axis=channel_axis)
    window = _window_fields(node, weights.shape[2:])
    padded_int8 = any(window["padding"]) and FORMATS[precision].activations.name == "int8"
    problem = ConvProblem(
        precision=precision,
        filters=weights.shape[0],
        groups=groups,
        pad_value=_zero_point(node) if padded_int8 else 0,
        **window,
    )
    return Products(precision, (Work(problem),), (weights,), takes_epilogue=True, channel_axis=channel_axis)


def transposed_convolution(node: Node) -> Products:
    """Counts a ConvTranspose as the GEMM that computes each input position's patch of the output."""
    image, weights = channels_first(node)[0], node[1]
    precision = node.precision(image, weights)
    groups = node.attributes.get("group", 1)
    work = gemm(
        precision,
        batch=groups,
        m=image.shape[0] * math.prod(image.shape[2:]),
        n=math.prod(weights.shape[1:]),
        k=image.shape[1] // groups,
        constant=weights.constant,
    )
    return Products(precision, work, (weights,))


def causal_convolution(node: Node) -> Products:
    """Counts a causal convolution, which is depthwise and has as many outputs as inputs."""
    weights = node[1]
    precision, channels = node.precision(node[0], weights), weights.shape[0]
    positions = node.outputs[0].size // channels
    work = gemm(
        precision, batch=channels, m=positions, n=1, k=weights.size // channels, constant=weights.constant
    )
    return Products(precision, work, (weights,))


def pooling(node: Node, precision: str) -> tuple[Work, ...]:
    """Returns a pooling node's work, which is empty for a reduction that no PoolProblem describes."""
    node = channels_first(node)
    shape = node[0].shape
    if len(shape) not in (3, 4) or not node[0].size:
        return ()
    if node.op in ("MaxPool", "AveragePool"):
        kernel = tuple(node.attributes["kernel_shape"])
    elif node.op in ("GlobalMaxPool", "GlobalAveragePool") or _reduces_the_image(node):
        kernel = shape[2:]
    else:
        return ()
    operation: Literal["max", "average"] = "max" if "Max" in node.op else "average"
    return (Work(PoolProblem(precision=precision, operation=operation, **_window_fields(node, kernel))),)


def _reduces_the_image(node: Node) -> bool:
    """Whether the node is a mean or maximum over height and width, as PyTorch exports global pooling."""
    given = node.optional(1)
    axes = given.data.ravel() if given and given.data is not None else node.attributes.get("axes", ())
    is_image = len(node[0].shape) == 4 and sorted(axis % 4 for axis in axes) == [2, 3]
    return is_image and node.op in ("ReduceMean", "ReduceMax")


def window_attributes(node: Node) -> operators.Window:
    """Returns the attributes of a convolution or a pool, with `auto_pad` converted to explicit pads."""
    get, rank = node.attributes.get, len(node[0].shape) - 2
    pads = get("pads")
    if node.operator == "ConvTransposeWithDynamicPads" and (given := node.input(2)):
        pads = None if given.data is None else given.data.tolist()
    window = operators.Window(
        strides=tuple(get("strides") or [1] * rank),
        dilations=tuple(get("dilations") or [1] * rank),
        pads=tuple(pads or [0] * 2 * rank),
        groups=get("group", 1),
        channels_last=bool(get("channels_last")),
        counts_padding=bool(get("count_include_pad")),
        quantizes_input=node.quantizes_input,
    )
    if node.op == "ConvTranspose":
        return _transposed_window(channels_first(node), window)
    if get("auto_pad") not in (b"SAME_UPPER", b"SAME_LOWER") or node.op not in _SLIDING_WINDOW_OPS:
        return window
    totals = [max(total, 0) for total in _needed_padding(channels_first(node), window)]
    before = [(total + (get("auto_pad") == b"SAME_LOWER")) // 2 for total in totals]
    return replace(window, pads=(*before, *map(operator.sub, totals, before)))


def _transposed_window(node: Node, window: operators.Window) -> operators.Window:
    """Adds a ConvTranspose's output padding, and the pads that `auto_pad` or `output_shape` implies."""
    get = node.attributes.get
    extra = tuple(get("output_padding") or [0] * len(window.strides))
    if not get("output_shape") and get("auto_pad") not in (b"SAME_UPPER", b"SAME_LOWER"):
        return replace(window, output_padding=extra)
    totals = [
        (node[0].shape[2 + axis] - 1) * window.strides[axis]
        + (node[1].shape[2 + axis] - 1) * window.dilations[axis]
        + (1 + extra[axis] - size)
        for axis, size in enumerate(node.outputs[0].shape[2:])
    ]
    extra = tuple(added - min(total, 0) for added, total in zip(extra, totals, strict=True))
    totals = [max(total, 0) for total in totals]
    before = [(total + (get("auto_pad") != b"SAME_UPPER")) // 2 for total in totals]
    return replace(window, pads=(*before, *map(operator.sub, totals, before)), output_padding=extra)


def _needed_padding(node: Node, window: operators.Window) -> list[int]:
    """Returns each axis's total padding, over both sides, at which the last window just fits."""
    kernel = node[1].shape[2:] if "Conv" in node.op else node.attributes["kernel_shape"]
    return [
        (size - 1) * window.strides[axis]
        + (kernel[axis] - 1) * window.dilations[axis]
        + 1
        - node[0].shape[2 + axis]
        for axis, size in enumerate(node.outputs[0].shape[2:])
    ]


def _window_fields(node: Node, kernel: Shape) -> dict[str, Any]:
    """Returns the fields of a WindowProblem. A 1-D signal becomes an image of height 1."""
    batch, channels, *image = node[0].shape
    window, rank = window_attributes(node), len(image)
    strides, dilations, pads = window.strides, window.dilations, list(window.pads)
    for axis, needed in enumerate(_needed_padding(node, window) if node.op in _SLIDING_WINDOW_OPS else ()):
        # The far side gains what ceil_mode needs, and loses what no window reaches.
        min_pad = needed - pads[axis]
        pads[axis + rank] = max(min(max(pads[axis + rank], min_pad), min_pad + strides[axis] - 1), 0)
    unit_axes = (1,) * (2 - rank)
    height, width = (*unit_axes, *image)
    return {
        "batch": batch,
        "height": height,
        "width": width,
        "channels": channels,
        "kernel": (*unit_axes, *kernel),
        "stride": (*unit_axes, *strides),
        "dilation": (*unit_axes, *dilations),
        "padding": tuple(pads) if rank == 2 else (0, pads[0], 0, pads[1]),
    }


def _zero_point(node: Node) -> int:
    if node.equivalent and node.equivalent.input_zero is not None:
        return signed_zero_point(node.input(node.equivalent.input_zero), node[0].dtype) or 0
    return node[0].qparams.zero_point if node[0].qparams else 0


def channels_first(node: Node) -> Node:
    """Gives a channels-last node's images, and NhwcConv's weights, their channels-first shapes."""
    if not node.attributes.get("channels_last"):
        return node

    def transposed(tensor: Tensor) -> Tensor:
        return replace(tensor, shape=(tensor.shape[0], tensor.shape[-1], *tensor.shape[1:-1]))

    weights = transposed(node[1]) if node.operator == "NhwcConv" else node.optional(1)
    return replace(
        node,
        attributes={**node.attributes, "channels_last": 0},
        operands=(transposed(node[0]), weights, *node.operands[2:]),
        outputs=tuple(map(transposed, node.outputs[:1])),
    )


def channels_last(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=(*tensor.shape[:1], *tensor.shape[2:], *tensor.shape[1:2]))


def reordered_shapes(node: Node) -> list[Shape]:
    """Returns the output shape of a ReorderInput or a ReorderOutput.

    The file does not state ReorderInput's channel padding, so that is left out.
    """
    if node.op == "ReorderInput":
        return [channels_first(node)[0].shape]
    batch, _, *image = node[0].shape
    output = replace(node[0], shape=(batch, node.attributes["channels"], *image))
    return [(channels_last(output) if node.attributes.get("channels_last") else output).shape]


def annotate_channel_padding(graph: onnx.GraphProto) -> None:
    """Adds an attribute with its padding to each NCHWc convolution whose weights are in the file."""
    graphs = list(nested_graphs(graph))
    stored = {tensor.name: tensor for each in graphs for tensor in each.initializer}
    nodes = [node for each in graphs for node in each.node if node.domain == NCHWC_DOMAIN]
    for node in (node for node in nodes if node.op_type == "Conv"):
        with suppress(LookupError, ValueError, TypeError):
            if (weights := stored[node.input[1]]).data_location != onnx.TensorProto.EXTERNAL:
                padding = _padded_channel_counts(onnx.numpy_helper.to_array(weights))
                node.attribute.append(onnx.helper.make_attribute(PADDING_ATTRIBUTE, padding))


def with_channel_padding(node: Node) -> Node:
    """Pads the input channels of an NCHWc convolution to the number that its weights take."""
    batch, channels, *image = node[0].shape
    wanted = node[1].shape[1] * node.attributes.get("group", 1)
    shape = batch, wanted if 0 < wanted - channels < max(_NCHWC_BLOCK_SIZES) else channels, *image
    return replace(node, operands=(replace(node[0], shape=shape), *node.operands[1:]))


def _without_channel_padding(node: Node) -> Node:
    """Removes an NCHWc convolution's padded channels. Other nodes are unchanged."""
    if node.operator != "nchwc.Conv":
        return node
    node = with_channel_padding(node)
    image, weights, groups = node[0], node[1], node.attributes.get("group", 1)
    filters, depth = map(int.__sub__, weights.shape[:2], node.attributes.get(PADDING_ATTRIBUTE, (0, 0)))
    if groups == weights.shape[0]:  # depthwise
        groups = filters
    elif groups > 1:  # grouped convolutions are never padded
        return node
    image = replace(image, shape=(image.shape[0], depth * groups, *image.shape[2:]))
    weights = replace(weights, shape=(filters, depth, *weights.shape[2:]))
    return replace(
        node, operands=(image, weights, *node.operands[2:]), attributes={**node.attributes, "group": groups}
    )


def _padded_channel_counts(weights: Array) -> list[int]:
    """Returns how many output and input channels of NCHWc weights are zero padding.

    Weights are ordered (filter blocks, channel blocks, taps, channel, filter), or with too few channels for a
    block, (filter blocks, channels, taps, filter). A wrong block size shows no padding.
    """
    filters, depth = weights.shape[:2]
    used = weights != 0
    blocks = [block for block in _NCHWC_BLOCK_SIZES if filters % block == 0]
    outputs = (used.reshape(filters // block, -1, block)[-1].any(axis=0) for block in blocks)
    inputs = (
        used.reshape(filters // block, depth // block, -1, block, block)[:, -1].any(axis=(0, 1, 3))
        for block in blocks
        if depth % block == 0
    )
    return [_max_trailing_zeros(outputs), _max_trailing_zeros(inputs)]


def _max_trailing_zeros(blocks: Iterable[Array]) -> int:
    """Returns the most trailing zeros in any of these blocks. A block of only zeros counts as unpadded."""
    return max((int(np.argmax(used[::-1])) for used in blocks), default=0)
