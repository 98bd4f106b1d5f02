"""The ONNX model that a library is given: in standard operators, retyped or quantized if that was asked."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx

from tierbench.errors import InputError
from tierbench.graph import Graph
from tierbench.models.feeds import generated_inputs
from tierbench.models.onnx import Outline
from tierbench.models.onnx.editing import TAG, LazyModel
from tierbench.models.onnx.nodes import dependents, subgraphs
from tierbench.models.onnx.qonnx import is_qonnx, rewrite_qonnx
from tierbench.models.onnx.quantizing import (
    QUANTIZED_PRODUCTS,
    fold_constants,
    quantized_model,
    remove_quantizers,
)
from tierbench.models.onnx.weights import runnable_model
from tierbench.models.spec import ModelSpec
from tierbench_kernels.precision import Array


def standard_model(spec: ModelSpec, seed: int = 0) -> LazyModel:
    """A retyped model is calibrated on generated inputs, if at all, and so is for timing only."""
    if spec.retyped not in (None, "fp32", "int8"):
        raise NotImplementedError(f"a library's network can be retyped to fp32 or int8, not {spec.retyped}")
    outlined = spec.format.outline()
    model = runnable_model(outlined, seed, expanded=bool(spec.retyped))
    has_qonnx = any(map(is_qonnx, model.proto.graph.node))
    layers = outlined.graph().layers if spec.retyped == "int8" else ()
    if not has_qonnx and {layer.precision for layer in layers if layer.matrices} == {"int8"}:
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
    # The quantizer visits each channel in Python, and a config's vocabulary has many, all seeded alike.
    is_config = spec.format.generates_tokens
    spared = [layer.name for layer in layers if is_config and not layer.matrices]
    return LazyModel(
        quantized_model(model, [generated_inputs(spec, seed)], spared, per_channel=not is_config)
    )


def tag_layers(model: onnx.ModelProto, graph: Graph) -> None:
    """Tags the model in place. A layer's tag also goes on the nodes that compose it or make its weights."""
    by_name = {layer.name: index for index, layer in enumerate(graph.layers)}
    by_output = {value.name: index for index, layer in enumerate(graph.layers) for value in layer.outputs}
    flowing = dependents(model.graph, (value.name for value in model.graph.input))
    readers: dict[str, int] = {}
    renamed: dict[str, str] = {}
    for node in reversed(model.graph.node):
        output = next(filter(None, node.output), "")
        index = by_name.get(node.name, by_name.get(node.name.rpartition("/")[0]))
        if output not in flowing:
            index = readers.get(output)
        elif index is None and node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            index = by_output.get(output)
        node.name = TAG.sub("", node.name)
        if index is not None:
            node.name += f"@{index}@"
            renamed |= {name: f"{name}@{index}@" for name in node.output if name}
            readers |= dict.fromkeys(node.input, index)
    if any(map(subgraphs, model.graph.node)):
        return  # they may use the outer tensors' names
    for value in model.graph.output:
        renamed.pop(value.name, None)
    model.graph.ClearField("value_info")
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]


def quantize(
    spec: ModelSpec, batches: Iterable[Sequence[Array]], path: Path, seed: int = 0, reduce_range: bool = True
) -> None:
    """Saves an int8 copy, with the same open axes. Each batch holds the model's inputs in order."""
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
    _reopen_axes(model.proto, spec, outlined)
    try:
        quantized = quantized_model(model, itertools.chain([first], remaining), reduce_range=reduce_range)
        path.write_bytes(quantized.SerializeToString())
    except NotImplementedError as error:
        raise InputError(f"{label}: {error}; drop --quantize") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}; choose another place") from None


def _reopen_axes(model: onnx.ModelProto, spec: ModelSpec, outlined: Outline) -> None:
    """Makes open axes symbolic again, except those that only a built-in network's defaults bind."""
    source = outlined.source
    fixed = source.default_dims.keys() - {"batch", *dict(spec.dims)} if not spec.inputs else set()
    declared = {value.name: value.type for value in (*source.model.graph.input, *source.model.graph.output)}
    for value in (*model.graph.input, *model.graph.output):
        axes = declared[value.name].tensor_type.shape.dim
        for axis, original in zip(value.type.tensor_type.shape.dim, axes, strict=False):
            if original.dim_value <= 0 and original.dim_param not in fixed:
                axis.CopyFrom(original)
