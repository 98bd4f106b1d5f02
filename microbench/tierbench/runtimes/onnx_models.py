"""Prepares the ONNX model for a library: in standard operators, and retyped or quantized on request."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from tierbench.errors import InputError
from tierbench.graph import Graph
from tierbench.models.feeds import generated_inputs
from tierbench.models.onnx import Outline
from tierbench.models.onnx.editing import LAYER_NUMBER_TAG, Editor, LazyModel, plain_session
from tierbench.models.onnx.nodes import dependents, subgraphs
from tierbench.models.onnx.qonnx import is_qonnx, rewrite_qonnx
from tierbench.models.onnx.quantizing import (
    QUANTIZED_PRODUCTS,
    fold_constants,
    has_zero_points,
    quantized_model,
    remove_quantizers,
)
from tierbench.models.onnx.weights import runnable_model
from tierbench.models.spec import ModelSpec
from tierbench_kernels.precision import FLOATS, HALF_FLOATS, Array

_LARGEST_SAFE_WEIGHT = 64
# By operator, the input indices of each weight tensor and its zero point.
_WEIGHT_INPUTS = {
    "DequantizeLinear": ((0, 2),),
    "ConvInteger": ((1, 3),),
    "MatMulInteger": ((1, 3),),
    "QLinearConv": ((3, 5),),
    "QLinearMatMul": ((3, 5),),
    "QGemm": ((3, 5),),
    "QAttention": ((1, 7),),
    "DynamicQuantizeMatMul": ((1, 3),),
    "MatMulIntegerToFloat": ((1, 5),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
}


def standard_model(spec: ModelSpec, seed: int = 0, for_tensorrt: bool = False) -> LazyModel:
    """Returns the model in standard ONNX operators, retyped as `spec` asks.

    A model retyped to int8 is calibrated on generated inputs, so it is for timing only.
    """
    if spec.retyped not in (None, "fp32", "int8"):
        advice = "; openvino and torch convert it themselves" if spec.retyped in FLOATS else ""
        raise NotImplementedError(f"an ONNX model can be retyped to fp32 or int8, not {spec.retyped}{advice}")
    outlined = spec.format.outline()
    model = runnable_model(outlined, seed, expanded=bool(spec.retyped))
    has_qonnx = any(map(is_qonnx, model.proto.graph.node))
    layers = outlined.graph().layers if spec.retyped == "int8" else ()
    is_int8 = not has_qonnx and {layer.precision for layer in layers if layer.matrices} == {"int8"}
    if is_int8 and not (for_tensorrt and has_zero_points(model)):
        return model
    if has_qonnx:
        model.require_opset_13()
    if spec.retyped:
        remove_quantizers(model, outlined.trace)
    if has_qonnx:
        rewrite_qonnx(model, outlined.trace)
    if spec.retyped:
        fold_constants(model)
    if spec.retyped != "int8":
        return model
    # Per-channel quantization is slow over a config's large vocabulary, and gains nothing on seeded weights.
    is_config = spec.format.generates_tokens
    unquantized_layers = [layer.name for layer in layers if is_config and not layer.matrices]
    batches = [generated_inputs(spec, seed)]
    return LazyModel(
        quantized_model(
            model, batches, unquantized_layers, per_channel=not is_config, for_tensorrt=for_tensorrt
        )
    )


def unconverted_spec(spec: ModelSpec) -> ModelSpec:
    """Returns the spec that a library converts to fp16 or bf16, or `spec` if neither is requested."""
    if spec.retyped not in HALF_FLOATS:
        return spec
    own = replace(spec, retyped=None)
    return own if own.graph().precision in FLOATS else replace(spec, retyped="fp32")


def tag_layers(model: onnx.ModelProto, graph: Graph) -> None:
    """Appends `@N@` to the names of layer N's nodes and tensors, in place.

    The nodes that compute the layer's weights get its tag too.
    """
    by_name = {layer.name: index for index, layer in enumerate(graph.layers)}
    by_output = {value.name: index for index, layer in enumerate(graph.layers) for value in layer.outputs}
    input_dependent = dependents(model.graph, (value.name for value in model.graph.input))
    readers: dict[str, int] = {}
    renamed: dict[str, str] = {}
    for node in reversed(model.graph.node):
        output = next(filter(None, node.output), "")
        index = by_name.get(node.name, by_name.get(node.name.rpartition("/")[0]))
        if output not in input_dependent:
            index = readers.get(output)
        elif index is None and node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            index = by_output.get(output)
        node.name = LAYER_NUMBER_TAG.sub("", node.name)
        if index is not None:
            node.name += f"@{index}@"
            renamed |= {name: f"{name}@{index}@" for name in node.output if name}
            readers |= dict.fromkeys(node.input, index)
    if any(map(subgraphs, model.graph.node)):
        return  # subgraphs may refer to outer tensors by name, so those cannot be renamed
    for value in model.graph.output:
        renamed.pop(value.name, None)
    model.graph.ClearField("value_info")
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]


def quantize(
    spec: ModelSpec, batches: Iterable[Sequence[Array]], path: Path, seed: int = 0, reduce_range: bool = True
) -> None:
    """Saves an int8 copy, with the same dynamic axes. Each batch holds the model's inputs in order."""
    outlined = spec.format.outline()
    label = outlined.source.label
    products = [layer for layer in outlined.graph().layers if layer.matrices]
    if narrow := next((layer for layer in products if layer.precision != "fp32"), None):
        raise InputError(
            f"{label}: --quantize takes an fp32 model, and {narrow.operator} {narrow.name!r} is already "
            f"{narrow.precision}; drop --quantize, or give the fp32 original"
        )
    if not any(layer.operator in QUANTIZED_PRODUCTS for layer in products):
        raise InputError(f"{label}: it has no convolution or dense layer to quantize; drop --quantize")
    remaining = iter(batches)
    first = next(remaining, None)
    if first is None:
        raise InputError(f"{label}: --quantize has no calibration data; give some with --data")
    model = runnable_model(outlined, seed)
    _restore_dynamic_axes(model.proto, spec, outlined)
    try:
        quantized = quantized_model(model, itertools.chain([first], remaining), reduce_range=reduce_range)
        path.write_bytes(quantized.SerializeToString())
    except NotImplementedError as error:
        raise InputError(f"{label}: {error}; drop --quantize") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}; choose another place") from None


def _restore_dynamic_axes(model: onnx.ModelProto, spec: ModelSpec, outlined: Outline) -> None:
    """Makes dynamic axes symbolic again, except those that only a built-in network's defaults set."""
    source = outlined.source
    fixed = source.default_dims.keys() - {"batch", *dict(spec.dims)} if not spec.inputs else set()
    declared = {value.name: value.type for value in (*source.model.graph.input, *source.model.graph.output)}
    for value in (*model.graph.input, *model.graph.output):
        axes = declared[value.name].tensor_type.shape.dim
        for axis, original in zip(value.type.tensor_type.shape.dim, axes, strict=False):
            if original.dim_value <= 0 and original.dim_param not in fixed:
                axis.CopyFrom(original)


@functools.cache
def saturates() -> bool:
    """Whether ONNX Runtime's uint8 x int8 kernels saturate on this processor, found by trying them.

    On x86 without VNNI they add pairs of products in 16 bits, which overflow unless the weights are within 64
    of zero. Its uint8 x uint8 kernels are exact.
    """
    model = onnx.parser.parse_model("""<ir_version: 7, opset_import: ["": 13]>
        probe (uint8[4, 64] x) => (int32[4, 16] y) { y = MatMulInteger(x, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((64, 16), 127, np.int8), "w"))
    (sums,) = plain_session(model).run(None, {"x": np.full((4, 64), 255, np.uint8)})
    return bool((sums != 64 * 255 * 127).any())


def make_weights_unsigned(model: LazyModel) -> bool:
    """Adds 128 to int8 weights that could saturate, and to their zero points. Returns whether any changed.

    ONNX Runtime's `session.x64quantprecision` does the same, but only among its optimisations, and many files
    converted from TFLite then fail to load.
    """
    editor, changed = model.editor(), set()

    def unsigned(name: str, shape: tuple[int, ...]) -> str:
        values = editor.stored(name)
        return editor.constant(
            (np.zeros(shape) if values is None else values.astype(np.int16)) + 128, np.uint8
        )

    def visit(node: onnx.NodeProto) -> None:
        if not _could_saturate(editor, node):
            return
        for weights, zero in _WEIGHT_INPUTS[node.op_type]:
            node.input.extend([""] * (zero + 1 - len(node.input)))
            if node.input[zero] and not _is_int8(editor, node, zero):
                continue
            scales = editor.stored(node.input[1]) if node.op_type == "DequantizeLinear" else None
            node.input[weights] = unsigned(node.input[weights], ())
            node.input[zero] = unsigned(node.input[zero], () if scales is None else scales.shape)
            changed.add(node.name)

    editor.rewrite(visit)
    return bool(changed)


def has_wide_weights(model: LazyModel) -> bool:
    """Whether any of the model's int8 weights are large enough to saturate."""
    editor = model.editor()
    return any(_could_saturate(editor, node) for node in editor.graph.node)


def _could_saturate(editor: Editor, node: onnx.NodeProto) -> bool:
    if node.op_type not in _WEIGHT_INPUTS:
        return False
    if node.op_type != "DequantizeLinear" and _is_int8(editor, node, 2):
        return False  # its input's zero point is signed, and int8 x int8 is exact
    return any(_has_large_int8_weights(editor, node, weights) for weights, _ in _WEIGHT_INPUTS[node.op_type])


def _is_int8(editor: Editor, node: onnx.NodeProto, index: int) -> bool:
    values = editor.stored(node.input[index]) if index < len(node.input) else None
    return values is not None and values.dtype == np.int8


def _has_large_int8_weights(editor: Editor, node: onnx.NodeProto, index: int) -> bool:
    values = editor.stored(node.input[index])
    if values is None or values.dtype != np.int8 or values.ndim < 2:
        return False
    return max(-int(values.min(initial=0)), int(values.max(initial=0))) > _LARGEST_SAFE_WEIGHT
