"""Follows quantized values through a graph whose types call them floats.

In a QDQ or QONNX graph, what comes out of a quantizer is a float tensor on paper only. It stays on the
quantizer's grid through every operator that just moves or picks values, and is counted at that width.
"""

import math
import re
from collections.abc import Collection
from dataclasses import replace

from onnx import TensorProto

from tierbench.graph.operators import KINDS
from tierbench.models.onnx.outputs import malformed_is_uncountable
from tierbench.models.onnx.tensors import Node, Tensor, UncountableError
from tierbench_kernels.precision import QUANTIZED, SMALL_FLOATS, widest

QONNX_QUANTIZERS = ("Quant", "BipolarQuant", "Trunc", "MultiThreshold")
_NARROW = (*QUANTIZED, *SMALL_FLOATS)
_KEEP_THE_GRID = frozenset(
    """MaxPool GlobalMaxPool ReduceMax ReduceMin Transpose Gather GatherElements GatherND Slice Split Expand
    Tile DepthToSpace SpaceToDepth""".split()  # noqa: SIM905
)


def quantized(node: Node, outputs: list[Tensor], results: Collection[str]) -> tuple[Tensor, ...]:
    """The node's outputs with their true widths. `results` are the graph's outputs."""
    if not node.present:
        return tuple(outputs)
    with malformed_is_uncountable():
        first = _first_output(node, outputs[0], results)
        if first.constant and _is_same_weights(node, first):
            first = replace(first, origin=node[0].origin or node[0].name)
        rest = outputs[1:]
        if node.op == "Split":
            rest = [_like(tensor, node[0]) for tensor in rest]
        elif node.op == "DynamicQuantizeLinear":  # arithmetic on a scale is no layer, be it dynamic or not
            rest = [replace(tensor, constant=True) for tensor in rest]
    return (first, *rest)


def signed_zero(zero: Tensor | None, dtype: int) -> int | None:
    """A single zero point, shifted as uint8 values are when they are held as int8."""
    number = 0 if zero is None else zero.number
    return None if number is None else int(number) - (128 if dtype == TensorProto.UINT8 else 0)


def quant_range(node: Node) -> tuple[int, int]:
    """The lowest and highest integer of a QONNX Quant or Trunc."""
    width = node[3 if node.op == "Quant" else len(node.operands) - 1].data
    if width is None or not 1 <= width.max() <= 64:
        raise UncountableError("its bit width is not a constant from 1 to 64")
    bits, narrow = math.ceil(width.max()), node.attributes.get("narrow", 0)
    if not node.attributes.get("signed", 1):
        return 0, 2**bits - 1 - narrow
    return (-1, 1) if bits == 1 else (-(2 ** (bits - 1)) + narrow, 2 ** (bits - 1) - 1)


def _first_output(node: Node, output: Tensor, results: Collection[str]) -> Tensor:
    op = node.op
    if op in QONNX_QUANTIZERS:
        return _qonnx(node, output)
    if op == "QuantizeLinear":
        return replace(output, grid=_grid(node.optional(1), node.optional(2), output.dtype))
    if op == "DequantizeLinear" and output.name not in results:
        element = node[0].element if node[0].element in _NARROW else output.element
        grid = _grid(node.optional(1), node.optional(2), node[0].dtype)
        return replace(output, element=element, bits=node[0].bits, grid=grid, scale_bits=_scale_bits(node))
    if node.twin and (index := node.twin.output_grid) is not None:
        return replace(output, grid=_grid(node.input(index), node.input(index + 1), output.dtype))
    if node.twin and output.dtype == TensorProto.INT32:
        return replace(output, element="int32")
    if op == "Clip" and output.element in QUANTIZED:  # how standard ONNX spells widths below 8 bits
        low, high = (bound.number if bound else None for bound in (node.optional(1), node.optional(2)))
        if low is not None and high is not None and low < high:
            return _ranging(output, int(low), int(high))
    if op == "Cast" and output.constant and node[0].element in _NARROW and output.element != "index":
        return _like(output, node[0])
    if KINDS.get(op) == "view" or op in _KEEP_THE_GRID:
        return _like(output, node[0])
    if _is_zero_padding(node):
        padded = _like(output, node[0])
        return _ranging(padded, -1, 1) if padded.element == "binary" else padded
    if op == "Concat" and all(tensor.element in _NARROW for tensor in node.present):
        grids = {tensor.grid for tensor in node.present}
        return replace(
            output,
            element=widest(*(tensor.element for tensor in node.present)),
            bits=max(tensor.bits for tensor in node.present),
            grid=grids.pop() if len(grids) == 1 else None,
        )
    return output


def _qonnx(node: Node, output: Tensor) -> Tensor:
    binary = replace(output, element="binary", bits=1)
    if node.op == "BipolarQuant":
        return replace(binary, grid=_grid(node.optional(1), None, TensorProto.INT8))
    if node.op == "MultiThreshold":
        name = node.attributes.get("out_dtype", b"").decode()
        if match := re.fullmatch(r"(U?)INT(\d\d?)", name):
            half = 2 ** (int(match[2]) - 1)
            return _ranging(output, 0, 2 * half - 1) if match[1] else _ranging(output, -half, half - 1)
        named = {"BIPOLAR": binary, "BINARY": _ranging(output, 0, 1), "TERNARY": _ranging(output, -1, 1)}
        return named.get(name, output)
    low, high = quant_range(node)
    if (low, high) == (-1, 1) and node.op == "Quant" and node[3].number == 1:
        return replace(binary, grid=_grid(node[1], None, TensorProto.INT8) if node[2].number == 0 else None)
    shifted = TensorProto.UINT8 if high > 127 else TensorProto.INT8
    return replace(_ranging(output, low, high), grid=_grid(node[1], node[2], shifted))


def _ranging(tensor: Tensor, low: int, high: int) -> Tensor:
    bits = max((high - low).bit_length(), 1)
    if low >= -1 and high <= 1:
        return replace(tensor, element="ternary", bits=bits)
    return replace(
        tensor, element="int4" if bits <= 4 else "int8" if bits <= 8 else tensor.element, bits=bits
    )


def _scale_bits(node: Node) -> float:
    """Of weights that are dequantized block by block. One scale for each output belongs to an epilogue."""
    if not (node.attributes.get("block_size") and node[0].constant and node[0].size):
        return 0
    return sum(tensor.size * tensor.bits for tensor in node.present[1:]) / node[0].size


def _like(tensor: Tensor, source: Tensor) -> Tensor:
    return replace(
        tensor, element=source.element, bits=source.bits, grid=source.grid, scale_bits=source.scale_bits
    )


def _grid(scale: Tensor | None, zero: Tensor | None, dtype: int) -> tuple[float, int] | None:
    step, point = scale.number if scale else None, signed_zero(zero, dtype)
    return None if step is None or point is None or not 0 < step < math.inf else (step, point)


def _is_zero_padding(node: Node) -> bool:
    fill = node.optional(2)
    return node.op == "Pad" and (fill.number if fill else node.attributes.get("value", 0)) == 0


def _is_same_weights(node: Node, output: Tensor) -> bool:
    keeps = KINDS.get(node.op) in ("view", "conversion") or node.op in ("Transpose", "Clip")
    return keeps and output.size == node[0].size
