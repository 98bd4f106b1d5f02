"""The precisions in which layers and networks store their weights and compute."""

from collections import Counter

from tierbench.graph import Graph, Layer, Value
from tierbench_kernels.precision import FLOATS, FORMATS, HALF_FLOATS, QUANTIZED

# ONNX Runtime's products that take the scales and zero points of their blocks as further operands.
_BLOCK_PRODUCTS = ("MatMulNBits", "MatMulBnb4", "MatMulBlockQuantized")


def head_precision(precision: str) -> str:
    """Returns the precision of a language model's embeddings and output head, which is never under 4 bits."""
    return precision if FORMATS[precision].weights.bits >= 4 else "int8"


def stored_weights(layer: Layer) -> tuple[Value, ...]:
    """Returns a product's weight matrices, and their block scales if those are separate tensors."""
    return layer.matrices + (layer.constants if layer.operator.startswith(_BLOCK_PRODUCTS) else ())


def is_weight_only(layer: Layer) -> bool:
    """Whether the layer multiplies float activations by quantized weights."""
    if layer.operator not in ("MatMul", "Gemm", "MatMulNBits") or not (layer.inputs and layer.matrices):
        return False
    x, first = layer.inputs[0], layer.operands[0]
    is_first = first is not None and first.name == x.name
    return is_first and x.element in FLOATS and layer.matrices[0].element in QUANTIZED


def unpacks_to_int8(layer: Layer) -> bool:
    """Whether a library's kernel unpacks the layer's 4-bit weights on the fly, and multiplies in int8."""
    return layer.operator == "MatMulNBits" and layer.precision == "int4-int8"


def layer_precision(layer: Layer) -> str:
    """Returns the narrowest arithmetic that a layer could run in.

    Our kernels widen 2 to 4 bits to int8, but another device may have int2 or int4 arithmetic.
    """
    bits = max((value.bits for value in (*layer.inputs[:2], *layer.matrices)), default=32)
    if layer.macs and layer.precision.endswith("int8") and bits <= 4:
        return "int2" if bits <= 2 else "int4"
    return layer.precision


def deployed_floats(graph: Graph, retyped: str | None) -> str | None:
    """Returns the float type in which a model is deployed on a GPU, or None to keep its own types.

    Unless `retyped` asks for another type, an fp32 model runs in fp16, as is usual for GPU inference.
    """
    return retyped or ("fp16" if graph.precision == "fp32" else None)


def half_floats(graph: Graph) -> str | None:
    """Returns the 16-bit float type of the graph's activations, if any. Of two, it is the coarser."""
    elements = {value.element for layer in graph.layers for value in (*layer.inputs, *layer.outputs)}
    return next((name for name in reversed(HALF_FLOATS) if name in elements), None)


def is_unquantized(graph: Graph) -> bool:
    """Whether the graph has no quantized tensor and no double."""
    values = (value for layer in graph.layers for value in (*layer.operands, *layer.outputs) if value)
    return all(each.element == "index" or (each.element in FLOATS and each.bits <= 32) for each in values)


def main_precision(graph: Graph) -> str:
    """Returns the `layer_precision` that accounts for the most MACs."""
    macs: Counter[str] = Counter()
    for layer in graph.layers:
        macs[layer_precision(layer)] += layer.macs
    return max(macs, key=macs.__getitem__, default="fp32")
