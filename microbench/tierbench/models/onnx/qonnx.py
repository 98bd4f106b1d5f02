"""Rewrites QONNX's quantizers as standard operators, which any runtime can run in floating point.

The arithmetic and its order are those of the qonnx package's executor, so that ties round the same way.
"""

import numpy as np
import onnx

from tierbench.models.onnx.editing import Editor, LazyModel
from tierbench.models.onnx.inference import Trace
from tierbench.models.onnx.nodes import attributes_of
from tierbench.models.onnx.operators import EQUIVALENTS, QONNX_DOMAINS
from tierbench.models.onnx.quantization import quant_limits
from tierbench.models.onnx.tensors import Tensor
from tierbench_kernels.precision import Array


def is_qonnx(node: onnx.NodeProto) -> bool:
    return node.domain in QONNX_DOMAINS and (node.domain, node.op_type) in EQUIVALENTS


def rewrite_qonnx(model: LazyModel, traced: Trace) -> None:
    """Replaces the model's QONNX nodes, in place. Its opset must be 13 or later."""
    editor, opsets = model.editor(), model.proto.opset_import
    editor.rewrite(
        lambda node: _QuantizerRewriter(editor, traced, node).rewrite_node() if is_qonnx(node) else None
    )
    unused = set(QONNX_DOMAINS) - {"", "ai.onnx", *(node.domain for node in editor.graph.node)}
    for entry in [entry for entry in opsets if entry.domain in unused]:
        opsets.remove(entry)


class _QuantizerRewriter:
    def __init__(self, editor: Editor, traced: Trace, node: onnx.NodeProto) -> None:
        self.editor, self.node, self.add = editor, node, editor.node
        self.tensors: list[Tensor | None] = [traced.tensors.get(name) for name in node.input]
        self.attributes = attributes_of(node)

    def rewrite_node(self) -> str:
        forms = {
            "Quant": self._quant,
            "BipolarQuant": self._bipolar,
            "Trunc": self._trunc,
            "MultiThreshold": self._multi_threshold,
        }
        return forms[EQUIVALENTS[self.node.domain, self.node.op_type].op]()

    def _bipolar(self) -> str:
        x, scale = self.node.input
        return self._add_unless_noop("Mul", self._sign(x), scale)

    def _quant(self) -> str:
        _, scale, zero, _ = self.node.input
        bits = self._constant_input(3)
        if self.attributes.get("signed", 1) and (bits == 1).all():
            codes = self._sign(self._unrounded_codes())
        else:
            codes = self._round(self._clamp(self._unrounded_codes(), bits), b"ROUND")
        return self._add_unless_noop("Mul", self._add_unless_noop("Sub", codes, zero), scale)

    def _trunc(self) -> str:
        """Rewrites a Trunc. Version 1 has five inputs; version 2 also has an output scale, and clamps."""
        scale, zero = self.node.input[1:3]
        codes = self.add("Round", self._unrounded_codes())
        if len(self.node.input) == 5:
            dropped_bits = self._constant_input(3) - self._constant_input(4)
            codes = self.add("Div", codes, self.editor.constant(2.0**dropped_bits))
        else:
            scale_ratio = self._constant_input(4) / self._constant_input(1)
            shift = self.editor.constant(2.0 ** np.round(np.log2(scale_ratio)))
            codes = self._clamp(self.add("Div", codes, shift), self._constant_input(5))
            scale, zero = self.node.input[4], self.add("Div", zero, shift)
        return self._add_unless_noop(
            "Mul", self._add_unless_noop("Sub", self._round(codes, b"FLOOR"), zero), scale
        )

    def _multi_threshold(self) -> str:
        """Rewrites a MultiThreshold: it compares along a new last axis, and counts thresholds reached."""
        x, thresholds = self.node.input
        if self.tensors[0] is None or not self.tensors[0].known:
            raise self._unsupported("the shape of its input is unknown")
        rank = len(self.tensors[0].shape)
        layout = self.attributes.get("data_layout", b"").decode() or ("NWC" if rank == 3 else "NC")
        after_channels = rank - 1 - (layout.index("C") if "C" in layout else 1)
        last = self.editor.constant([-1], np.int64)
        if after_channels:
            axes = self.editor.constant(np.arange(after_channels) + 1, np.int64)
            thresholds = self.add("Unsqueeze", thresholds, axes)
        reached = self.add("GreaterOrEqual", self.add("Unsqueeze", x, last), thresholds)
        counts = self.add("ReduceSum", self.add("Cast", reached, to=onnx.TensorProto.FLOAT), last, keepdims=0)
        scaled = self._add_unless_noop(
            "Mul", counts, self.editor.constant(self.attributes.get("out_scale", 1))
        )
        return self._add_unless_noop("Add", scaled, self.editor.constant(self.attributes.get("out_bias", 0)))

    def _unrounded_codes(self) -> str:
        x, scale, zero = self.node.input[:3]
        return self._add_unless_noop("Add", self._add_unless_noop("Div", x, scale), zero)

    def _sign(self, x: str) -> str:
        """Adds a sign function that maps 0 to 1, unlike ONNX's Sign."""
        zero, one, minus_one = map(self.editor.constant, (0, 1, -1))
        return self.add("Where", self.add("Less", x, zero), minus_one, one)

    def _clamp(self, x: str, bits: Array) -> str:
        low, high = quant_limits(bits, self.attributes)
        if bits.size == 1:
            return self.add("Clip", x, self.editor.constant(low.item()), self.editor.constant(high.item()))
        return self.add("Max", self.add("Min", x, self.editor.constant(high)), self.editor.constant(low))

    def _round(self, x: str, default: bytes) -> str:
        mode = self.attributes.get("rounding_mode", default).decode().upper()
        if operator := {"ROUND": "Round", "HALF_EVEN": "Round", "CEIL": "Ceil", "FLOOR": "Floor"}.get(mode):
            return self.add(operator, x)
        magnitude_roundings = {
            "UP": ("Ceil", 0),
            "DOWN": ("Floor", 0),
            "HALF_UP": ("Floor", 0.5),
            "HALF_DOWN": ("Ceil", -0.5),
        }
        if mode not in magnitude_roundings:
            raise self._unsupported(f"its rounding mode {mode!r} is unknown")
        operator, offset = magnitude_roundings[mode]
        magnitude = self.add(
            operator, self._add_unless_noop("Add", self.add("Abs", x), self.editor.constant(offset))
        )
        return self.add("Mul", self.add("Sign", x), magnitude)

    def _add_unless_noop(self, operator: str, x: str, operand: str) -> str:
        """Adds a binary operator, unless it is a no-op like x + 0, which would only add to the timing."""
        values = self.editor.stored(operand)
        if values is not None and values.size == 1 and values.item() == (operator in ("Mul", "Div")):
            return x
        return self.add(operator, x, operand)

    def _constant_input(self, index: int) -> Array:
        tensor, values = self.tensors[index], self.editor.stored(self.node.input[index])
        values = tensor.data if values is None and tensor else values
        if values is None:
            raise self._unsupported(f"its input {self.node.input[index]!r} is not a constant")
        return values.astype(np.float64)

    def _unsupported(self, cause: str) -> NotImplementedError:
        return NotImplementedError(f"{self.node.op_type} {self.node.name!r} cannot run: {cause}")
