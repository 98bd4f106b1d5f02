"""A model as ONNX with its values, for whatever runs it. The reader sees only its outline."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tierbench.errors import InputError
from tierbench.models import onnx as reader
from tierbench.models.builtin import builtin_model
from tierbench.models.decoders.forward_pass import read_pass
from tierbench.models.editing import Editor
from tierbench.models.generic import family_of
from tierbench.models.loading import model_path, names_config
from tierbench.models.onnx import Outline
from tierbench.models.onnx.branches import inline_branches
from tierbench.models.onnx.external import ExternalData, stored_tensors
from tierbench.models.onnx.flattening import flatten
from tierbench.models.onnx.inference import Trace
from tierbench.models.onnx.limits import MAX_FILE_BYTES
from tierbench.models.onnx.source import parse_file
from tierbench.models.onnx.tensors import Node
from tierbench.models.spec import ModelSpec
from tierbench.reading import open_input
from tierbench_kernels.precision import Array


def outline(spec: ModelSpec) -> Outline:
    return _last_outline(spec) if family_of(spec.model) else _outline(spec)


def _outline(spec: ModelSpec) -> Outline:
    from tierbench.models.settling import read_outline  # which runs the models that this module makes

    if names_config(spec.model):
        request = read_pass(spec.model, dict(spec.inputs), dict(spec.dims))
        return reader.read_trace(request.source(), {}, request.dims, spec.batch)
    return read_outline(
        spec.model, dict(spec.inputs), dict(spec.dims), spec.batch, dict(spec.values), spec.module
    )


# Opening a network asks several times, and calibration opens hundreds. A file could change in between.
_last_outline = lru_cache(maxsize=1)(_outline)


def model_with_values(spec: ModelSpec, seed: int = 0) -> onnx.ModelProto:
    """The model as it was written, whatever `spec.retyped` is, but flat and with every input's shape fixed.

    Its nodes have the names of `spec.graph()`'s layers. `seed` draws a built-in's weights.
    """
    return filled(spec, outline(spec), seed)


def filled(spec: ModelSpec, outlined: Outline, seed: int, expanded: bool = True) -> onnx.ModelProto:
    """`model_with_values`, for a caller that has the outline already.

    Unless it is `expanded`, its loops and the standard's functions stay as they are, for a library to run.
    """
    return fitted(_whole(spec, seed), outlined, expanded)


def fitted(model: onnx.ModelProto, outlined: Outline, expanded: bool = True) -> onnx.ModelProto:
    """A model with its weights, made to follow its outline."""
    # The outline's, since it has one even if the file names none.
    model.ClearField("opset_import")
    model.opset_import.extend(outlined.source.model.opset_import)
    model = flatten(reader.Source(outlined.source.name, outlined.source.label, model, "")).model
    model.ir_version = max(model.ir_version, 4)  # before that, weights had to be listed as inputs
    inline_branches(model.graph, outlined.trace.conditions, outlined.trace.expansions if expanded else None)
    for name, value in outlined.binding.switches.items():
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    for node in model.graph.node if outlined.binding.noise else ():
        if node.output and (noise := outlined.binding.noise.get(node.output[0])) is not None:
            node.CopyFrom(helper.make_node("Constant", [], node.output, value=numpy_helper.from_array(noise)))
    _name_nodes(model.graph, outlined.trace)
    _fix_shapes(model, outlined)
    return model


def _whole(spec: ModelSpec, seed: int) -> onnx.ModelProto:
    if names_config(spec.model):
        return read_pass(spec.model, dict(spec.inputs), dict(spec.dims)).with_values(seed)
    path = model_path(spec.model)
    return builtin_model(spec.model, seed) if path is None else read_whole(path)


def read_whole(path: Path) -> onnx.ModelProto:
    model, _ = parse_file(path)
    external, room_bytes = ExternalData(path), MAX_FILE_BYTES - path.stat().st_size
    pieces = []
    for tensor in stored_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            pieces.append((tensor, *_locate(tensor, external)))
    if sum(size_bytes for *_, size_bytes in pieces) > room_bytes:
        raise InputError(
            f"{path}: with its weights it is over 2 GB, the limit for running a whole network; "
            "`inspect` and `kernels` take any size"
        )
    for tensor, store, offset, size_bytes in pieces:
        with open_input(store, "a model's external data", 2**63) as file:
            file.seek(offset)
            tensor.raw_data = file.read(size_bytes)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model


def _locate(tensor: onnx.TensorProto, external: ExternalData) -> tuple[Path, int, int]:
    """The file that holds a tensor, and its offset and length there in bytes."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    about = f"{external.model_path}: its weights are in {location!r}"
    store = external.find(location)
    if store is None:
        raise InputError(f"{about}, which is absent; put that file beside the model")
    stored_bytes = store.stat().st_size
    try:
        offset = int(entries.get("offset", 0))
        size_bytes = int(entries.get("length", stored_bytes - offset))
    except ValueError:
        offset = size_bytes = -1
    if min(offset, size_bytes) < 0 or offset + size_bytes > stored_bytes:
        raise InputError(f"{about}, which is cut short or belongs to another model; download it again")
    return store, offset, size_bytes


def _name_nodes(graph: onnx.GraphProto, traced: Trace) -> None:
    layers = {t.name: node.name for node in traced.nodes if isinstance(node, Node) for t in node.outputs}
    taken = set(layers.values())
    for node in graph.node:
        first = next(filter(None, node.output), node.op_type)
        name = layers.get(first, node.name or first)
        while first not in layers and name in taken:
            name = f"{name}#{len(taken)}"
        node.name = name
        taken.add(name)


def _fix_shapes(model: onnx.ModelProto, outlined: Outline) -> None:
    graph, tensors = model.graph, outlined.trace.tensors
    graph.ClearField("value_info")  # it may tell of another batch
    inputs = {value.name: value.type for value in graph.input}
    graph.ClearField("input")
    for name, shape in outlined.binding.shapes.items():
        graph.input.append(helper.make_tensor_value_info(name, inputs[name].tensor_type.elem_type, shape))
    is_static = not (outlined.binding.values or outlined.binding.settled)  # other data gives the same shapes
    for value in graph.output:
        if is_static and value.name in tensors and tensors[value.name].known:
            tensor = tensors[value.name]
            value.type.CopyFrom(helper.make_tensor_type_proto(tensor.dtype, tensor.shape))
        elif value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    # Exporters bake the batch size into Reshape targets. The trace has mended them.
    editor = Editor(model)
    for node in graph.node:
        if node.op_type == "Reshape" and len(node.input) == 2 and node.output[0] in tensors:
            target, result = tensors[node.input[1]].data, tensors[node.output[0]]
            if target is not None and result.known and target.size and 0 < target[0] != result.shape[0]:
                node.input[1] = editor.constant(result.shape, np.int64)


def without_subnormals(weights: Array) -> Array:
    """The same array if it has none. Weight decay leaves them behind, and they can slow a product tenfold."""
    subnormal = (np.abs(weights) < np.finfo(np.float32).tiny) & (weights != 0)
    return np.where(subnormal, np.float32(0), weights) if subnormal.any() else weights
