"""The layouts of a graph that ONNX Runtime has optimised: channels last, and NCHWc.

NCHWc pads channels with zeros to whole blocks, and the file keeps no other trace of how many the network has.
The padding is not the network's work, so it is found in the weights, before their values are dropped.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx

from tierbench.models.onnx.nodes import nested_graphs
from tierbench.models.onnx.operators import NCHWC_DOMAIN
from tierbench.models.onnx.tensors import Node, Tensor
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

_BLOCKS = (4, 8, 16)  # the file does not say which processor it was made for
PADDING = "padded_channels"  # of the output and of the input


def channels_first(node: Node) -> Node:
    """A channels-last node, with its images, and NhwcConv's weights, seen in the standard's order."""
    if not node.attributes.get("channels_last"):
        return node

    def turned(tensor: Tensor) -> Tensor:
        return replace(tensor, shape=(tensor.shape[0], tensor.shape[-1], *tensor.shape[1:-1]))

    weights = turned(node[1]) if node.operator == "NhwcConv" else node.optional(1)
    return replace(
        node,
        attributes={**node.attributes, "channels_last": 0},
        operands=(turned(node[0]), weights, *node.operands[2:]),
        outputs=tuple(map(turned, node.outputs[:1])),
    )


def channels_last(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=(*tensor.shape[:1], *tensor.shape[2:], *tensor.shape[1:2]))


def reordered_shapes(node: Node) -> list[Shape]:
    """Of ReorderInput or ReorderOutput. The former's padding is left out, as its size is not stated."""
    if node.op == "ReorderInput":
        return [channels_first(node)[0].shape]
    batch, _, *image = node[0].shape
    output = replace(node[0], shape=(batch, node.attributes["channels"], *image))
    return [(channels_last(output) if node.attributes.get("channels_last") else output).shape]


def note_padding(graph: onnx.GraphProto) -> None:
    """In place, as an attribute of each such convolution whose weights are in the file."""
    graphs = list(nested_graphs(graph))
    stored = {tensor.name: tensor for each in graphs for tensor in each.initializer}
    nodes = [node for each in graphs for node in each.node if node.domain == NCHWC_DOMAIN]
    for node in (node for node in nodes if node.op_type == "Conv"):
        with suppress(LookupError, ValueError, TypeError):
            if (weights := stored[node.input[1]]).data_location != onnx.TensorProto.EXTERNAL:
                padding = _padding(onnx.numpy_helper.to_array(weights))
                node.attribute.append(onnx.helper.make_attribute(PADDING, padding))


def padded(node: Node) -> Node:
    """An NCHWc convolution, with as many input channels as its weights take, if padding makes up the rest."""
    batch, channels, *image = node[0].shape
    taken = node[1].shape[1] * node.attributes.get("group", 1)
    shape = batch, taken if 0 < taken - channels < max(_BLOCKS) else channels, *image
    return replace(node, operands=(replace(node[0], shape=shape), *node.operands[1:]))


def unpadded(node: Node) -> Node:
    """The convolution on the network's own channels. Any other stays as it is."""
    if node.operator != "nchwc.Conv":
        return node
    node = padded(node)
    image, weights, groups = node[0], node[1], node.attributes.get("group", 1)
    filters, depth = map(int.__sub__, weights.shape[:2], node.attributes.get(PADDING, (0, 0)))
    if groups == weights.shape[0]:  # depthwise
        groups = filters
    elif groups > 1:  # which it never pads
        return node
    image = replace(image, shape=(image.shape[0], depth * groups, *image.shape[2:]))
    weights = replace(weights, shape=(filters, depth, *weights.shape[2:]))
    return replace(
        node, operands=(image, weights, *node.operands[2:]), attributes={**node.attributes, "group": groups}
    )


def _padding(weights: Array) -> list[int]:
    """The order is (filter blocks, channel blocks, taps, channel, filter), or with too few channels for a
    block, (filter blocks, channels, taps, filter). A wrong size of block mixes real weights into the zeros.
    """
    filters, depth = weights.shape[:2]
    used = weights != 0
    blocks = [block for block in _BLOCKS if filters % block == 0]
    outputs = (used.reshape(filters // block, -1, block)[-1].any(axis=0) for block in blocks)
    inputs = (
        used.reshape(filters // block, depth // block, -1, block, block)[:, -1].any(axis=(0, 1, 3))
        for block in blocks
        if depth % block == 0
    )
    return [_most_unused(outputs), _most_unused(inputs)]


def _most_unused(blocks: Iterable[Array]) -> int:
    """At the end of any of these blocks. One that is all zeros is taken to have no padding."""
    return max((int(np.argmax(used[::-1])) for used in blocks), default=0)
