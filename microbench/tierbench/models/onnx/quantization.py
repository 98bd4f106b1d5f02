"""Finds the real width of quantized tensors whose ONNX type hides it.

In a QDQ or QONNX graph a quantizer's output has a float type. It stays quantized through every operator that
only moves or selects values, and is counted at its quantized width. ONNX Runtime's block-quantized operators
pack several weights into each byte, and are counted as the matrices that those bytes hold.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from onnx import TensorProto

from tierbench.graph import QParams, shape_text
from tierbench.graph.operators import KINDS
from tierbench.models.onnx.tensors import (
    ConflictError,
    Node,
    Tensor,
    UncountableError,
    malformed_is_uncountable,
)
from tierbench_kernels.precision import QUANTIZED, SMALL_FLOATS, common_element
from tierbench_kernels.problem import Shape

QONNX_QUANTIZERS = ("Quant", "BipolarQuant", "Trunc", "MultiThreshold")
_NARROW_ELEMENTS = (*QUANTIZED, *SMALL_FLOATS)
_KEEP_QUANTIZATION = frozenset(
    """MaxPool GlobalMaxPool ReduceMax ReduceMin Transpose Gather GatherElements GatherND Slice Split Expand
    Tile DepthToSpace SpaceToDepth""".split()  # noqa: SIM905
)


def with_quantized_widths(
    node: Node, outputs: list[Tensor], graph_outputs: Collection[str]
) -> tuple[Tensor, ...]:
    """Returns the node's outputs with their true element types and bit widths."""
    if not node.present_operands:
        return tuple(outputs)
    with malformed_is_uncountable():
        first = _first_output(node, outputs[0], graph_outputs)
        if first.constant and _is_same_weights(node, first):
            first = replace(first, origin=node[0].origin or node[0].name)
        others = outputs[1:]
        if node.op == "Split":
            others = [_quantized_like(tensor, node[0]) for tensor in others]
        elif node.op == "DynamicQuantizeLinear":  # so that arithmetic on its scale is not counted as a layer
            others = [replace(tensor, constant=True) for tensor in others]
    return (first, *others)


def signed_zero_point(zero: Tensor | None, dtype: int) -> int | None:
    """Returns a scalar zero point, less 128 for uint8 (which is held as int8), or None if it is unknown."""
    number = 0 if zero is None else zero.number
    return None if number is None else int(number) - (128 if dtype == TensorProto.UINT8 else 0)


def quant_limits(bits: Any, attributes: Mapping[str, Any]) -> tuple[Any, Any]:
    """Returns the bounds at which a QONNX quantizer clamps, as numbers or as arrays, like `bits`."""
    narrow = attributes.get("narrow", 0)
    if attributes.get("signed", 1):
        return narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1
    return 0 * bits, 2**bits - 1 - narrow


def quant_range(node: Node) -> tuple[int, int]:
    """Returns the lowest and highest integer of a QONNX Quant or Trunc."""
    width = node[3 if node.op == "Quant" else len(node.operands) - 1].data
    if width is None or not 1 <= width.max() <= 64:
        raise UncountableError("its bit width is not a constant from 1 to 64")
    bits = math.ceil(width.max())
    return (-1, 1) if bits == 1 and node.attributes.get("signed", 1) else quant_limits(bits, node.attributes)


def _first_output(node: Node, output: Tensor, graph_outputs: Collection[str]) -> Tensor:
    op = node.op
    if op in QONNX_QUANTIZERS:
        return _qonnx_output(node, output)
    if op == "QuantizeLinear":
        return replace(output, qparams=_qparams(node.optional(1), node.optional(2), output.dtype))
    if op == "DequantizeLinear" and output.name not in graph_outputs:
        element = node[0].element if node[0].element in _NARROW_ELEMENTS else output.element
        qparams = _qparams(node.optional(1), node.optional(2), node[0].dtype)
        return replace(
            output, element=element, bits=node[0].bits, qparams=qparams, scale_bits=_scale_bits(node)
        )
    if node.equivalent and (index := node.equivalent.output_scale) is not None:
        return replace(output, qparams=_qparams(node.input(index), node.input(index + 1), output.dtype))
    if node.equivalent and output.dtype == TensorProto.INT32:
        return replace(output, element="int32")
    # Standard ONNX declares a width below 8 bits with a Clip.
    if op == "Clip" and output.element in QUANTIZED:
        low, high = (bound.number if bound else None for bound in (node.optional(1), node.optional(2)))
        if low is not None and high is not None and low < high:
            return _with_range(output, int(low), int(high))
    if op == "Cast" and output.constant and node[0].element in _NARROW_ELEMENTS and output.element != "index":
        return _quantized_like(output, node[0])
    if KINDS.get(op) == "view" or op in _KEEP_QUANTIZATION:
        return _quantized_like(output, node[0])
    if _is_zero_padding(node):
        padded = _quantized_like(output, node[0])
        return _with_range(padded, -1, 1) if padded.element == "binary" else padded
    if op == "Concat" and all(tensor.element in _NARROW_ELEMENTS for tensor in node.present_operands):
        found = {tensor.qparams for tensor in node.present_operands}
        return replace(
            output,
            element=common_element(*(tensor.element for tensor in node.present_operands)),
            bits=max(tensor.bits for tensor in node.present_operands),
            qparams=found.pop() if len(found) == 1 else None,
        )
    return output


def _qonnx_output(node: Node, output: Tensor) -> Tensor:
    binary = replace(output, element="binary", bits=1)
    if node.op == "BipolarQuant":
        return replace(binary, qparams=_qparams(node.optional(1), None, TensorProto.INT8))
    if node.op == "MultiThreshold":
        name = node.attributes.get("out_dtype", b"").decode()
        if match := re.fullmatch(r"(U?)INT(\d\d?)", name):
            half = 2 ** (int(match[2]) - 1)
            return _with_range(output, 0, 2 * half - 1) if match[1] else _with_range(output, -half, half - 1)
        named = {
            "BIPOLAR": binary,
            "BINARY": _with_range(output, 0, 1),
            "TERNARY": _with_range(output, -1, 1),
        }
        return named.get(name, output)
    low, high = quant_range(node)
    if (low, high) == (-1, 1) and node.op == "Quant" and node[3].number == 1:
        return replace(
            binary, qparams=_qparams(node[1], None, TensorProto.INT8) if node[2].number == 0 else None
        )
    dtype = TensorProto.UINT8 if high > 127 else TensorProto.INT8
    return replace(_with_range(output, low, high), qparams=_qparams(node[1], node[2], dtype))


def _with_range(tensor: Tensor, low: int, high: int) -> Tensor:
    bits = max((high - low).bit_length(), 1)
    if low >= -1 and high <= 1:
        return replace(tensor, element="ternary", bits=bits)
    element = "int4" if bits <= 4 else "int8" if bits <= 8 else tensor.element
    return replace(tensor, element=element, bits=bits)


def _scale_bits(node: Node) -> float:
    """Returns the bits per weight of block scales. Per-channel scales are counted with the epilogue."""
    if not (node.attributes.get("block_size") and node[0].constant and node[0].size):
        return 0
    return sum(tensor.size * tensor.bits for tensor in node.present_operands[1:]) / node[0].size


def _quantized_like(tensor: Tensor, source: Tensor) -> Tensor:
    return replace(
        tensor, element=source.element, bits=source.bits, qparams=source.qparams, scale_bits=source.scale_bits
    )


def _qparams(scale: Tensor | None, zero: Tensor | None, dtype: int) -> QParams | None:
    factor, point = scale.number if scale else None, signed_zero_point(zero, dtype)
    return None if factor is None or point is None or not 0 < factor < math.inf else QParams(factor, point)


def _is_zero_padding(node: Node) -> bool:
    fill = node.optional(2)
    return node.op == "Pad" and (fill.number if fill else node.attributes.get("value", 0)) == 0


def _is_same_weights(node: Node, output: Tensor) -> bool:
    keeps_values = KINDS.get(node.op) in ("view", "conversion") or node.op in ("Transpose", "Clip")
    return keeps_values and output.size == node[0].size


def with_unpacked_weights(node: Node) -> Node:
    """Replaces a node's packed weights by the tensor that they encode. Other nodes are unchanged."""
    if node.operator == "MatMulNBits":
        packed, bits = node[1], _weight_bits(node)
        depth, columns, block = (node.attributes[name] for name in ("K", "N", "block_size"))
        if packed.known and packed.size * 8 != columns * math.ceil(depth / block) * block * bits:
            raise UncountableError(
                f"{packed.shape_text} bytes are not {depth}x{columns} weights of {bits} bits"
            )
        return _with_weights(node, packed, (depth, columns), bits)
    if node.operator in ("MatMulBnb4", "MatMulFpQ4", "MatMulPacked", "MatMulBlockQuantizedFp4Weight"):
        return _with_weights(
            replace(node, attributes={**node.attributes, "transB": 0}), node[1], *_packed_shape(node)
        )
    if node.operator in ("LinearRegressor", "LinearClassifier") and node[0].known:
        depth = node[0].shape[-1]  # their weights are an attribute
        shape = depth, len(node.attributes["coefficients"]) // depth
        operands = node[0], Tensor.of(f"{node.name}:coefficients", shape, TensorProto.FLOAT, constant=True)
        return replace(node, inputs=operands, operands=operands, attributes={})
    if node.op == "GatherBlockQuantized":
        node = replace(node, attributes={**node.attributes, "axis": node.attributes.get("gather_axis", 0)})
        if (packed := node[0]).dtype == TensorProto.UINT8:
            bits = _weight_bits(node)
            return _with_weights(node, packed, (*packed.shape[:-1], packed.shape[-1] * 8 // bits), bits)
    return node


def gathered_shapes(node: Node) -> list[Shape]:
    table, axis = node[0].shape, node.attributes["axis"]
    if not -len(table) <= axis < len(table):
        raise ConflictError(f"a table of {shape_text(table)} has no axis {axis}")
    axis %= len(table)
    return [(*table[:axis], *node[1].shape, *table[axis + 1 :])]


def gathered_elements(node: Node) -> dict[str, int]:
    """Returns how many elements a GatherBlockQuantized reads of its table, scales and zero points."""
    fraction = node.outputs[0].size / node[0].size
    tables = (node[0], *node.present_operands[2:])
    return {table.value.name: math.ceil(table.size * fraction) for table in tables}


def packed_matrix(packed: Tensor, shape: Shape, bits: int) -> Tensor:
    """Returns the matrix that packed bytes encode.

    2-bit weights are counted as int4 elements, since their four levels do not fit ternary.
    """
    if packed.known and not (min(shape) >= 0 and 0 <= math.prod(shape) * bits <= packed.size * packed.bits):
        raise UncountableError(
            f"{packed.shape_text} bytes cannot hold {shape_text(shape)} weights of {bits} bits"
        )
    return replace(packed, shape=shape, bits=bits, element="int4" if bits <= 4 else "int8", data=None)


def _packed_shape(node: Node) -> tuple[Shape, int]:
    """Returns the (inputs, outputs) shape of the matrix that packed weights encode, and its bit width."""
    packed, attributes = node[1], node.attributes
    if node.operator == "MatMulBlockQuantizedFp4Weight":
        return (2 * packed.shape[1], packed.shape[0]), 4
    if node.operator == "MatMulFpQ4":
        if (given := node.input(2)) is None or given.data is None:
            raise UncountableError("the shape of its weights is not a known constant")
        return tuple(given.data.tolist()), 4
    shape = attributes["K"], attributes["N"]
    if node.operator == "MatMulPacked":  # its scales are interleaved with its weights
        return shape, max(packed.size * 8 // math.prod(shape), 1)
    return shape if attributes.get("transB", 1) else shape[::-1], 4


def _weight_bits(node: Node) -> int:
    bits: int = node.attributes.get("bits", 4)
    if not 2 <= bits <= 8:
        raise UncountableError(f"its weights have {bits} bits, and not 2 to 8")
    return bits


def _with_weights(node: Node, packed: Tensor, shape: Shape, bits: int) -> Node:
    weights = packed_matrix(packed, shape, bits)
    inputs, operands = (
        tuple(weights if tensor is packed else tensor for tensor in tensors)
        for tensors in (node.inputs, node.operands)
    )
    return replace(node, inputs=inputs, operands=operands)
