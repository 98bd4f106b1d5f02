"""Runs PyTorch's two ONNX exporters, names the nodes after their modules, and merges shared weights."""

import ast
import io
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch

from tierbench.models.onnx.editing import quietly
from tierbench.models.onnx.nodes import reads, rename
from tierbench.models.pytorch.calls import Call, module_of, tensors_in
from tierbench_kernels.precision import Array

_OPSET = 17
# This metadata lists the modules around a node, outermost first, and then the node's own name.
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
# The tracer cuts real names short, so during the export the modules are called scope0, scope1 and so on.
_SCOPED_NODE_NAME = re.compile(r"(.*/scope(\d+)(?:_\d+)?)/[^/]*")  # a suffix marks a module's later calls
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN")


class FlatModule(torch.nn.Module):  # type: ignore[misc]
    """Wraps a call to take and return plain tensors. With `scoped`, each submodule gets a scope name."""

    def __init__(self, call: Call, scoped: bool = False) -> None:
        super().__init__()
        named = list(call.module.named_modules())[::-1]  # children first, as a module keeps its first name
        self.call, self.names = call, [name for name, _ in named]
        for index, (_, module) in enumerate(named if scoped else []):
            self.add_module(f"scope{index}", module)
        self.root, self.training = call.module, False
        self.has_projections = any(isinstance(each, torch.nn.LSTM) and each.proj_size for _, each in named)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        args, keywords = self.call.arguments(dict(zip(self.call.tensors, tensors, strict=True)))
        with _UnrollProjectedLstms() if self.has_projections else nullcontext():
            return tuple(tensors_in(self.root(*args, **keywords)))

    def examples(self) -> tuple[Any, ...]:
        return tuple(map(torch.clone, self.call.tensors.values()))


def export_with_tracer(call: Call, batch_axes: Mapping[str, int]) -> onnx.ModelProto:
    """Exports with the tracer, by far the quicker exporter. Each input's `batch_axes` entry stays dynamic."""
    flat, content = FlatModule(call, scoped=True), io.BytesIO()
    # Without this, a failure prints the whole graph.
    with patch.object(torch._C, "_jit_onnx_log", create=True):
        torch.onnx.export(
            flat,
            flat.examples(),
            content,
            input_names=[*call.tensors],
            dynamic_axes={name: {axis: "batch"} for name, axis in batch_axes.items()},
            opset_version=_OPSET,
            dynamo=False,
            # Or else it merges equal weights, such as an untrained encoder's layers.
            keep_initializers_as_inputs=True,
        )
    model = onnx.load_model_from_string(content.getvalue())
    fed = [value for value in model.graph.input if value.name in call.tensors]
    model.graph.ClearField("input")
    model.graph.input.extend(fed)
    return _postprocess(model, flat)


def export_with_dynamo(call: Call) -> onnx.ModelProto:
    """Exports with torch.export, which knows newer operators."""
    flat = FlatModule(call)
    with quietly():
        program = torch.onnx.export(
            flat, flat.examples(), input_names=[*call.tensors], dynamo=True, verbose=False
        )
    model: onnx.ModelProto = program.model_proto
    indices = {f"root.{name}": index for index, name in enumerate(flat.names)}
    for node in model.graph.node:
        scopes: list[str] = next(
            (ast.literal_eval(each.value) for each in node.metadata_props if each.key == _SCOPES_KEY), []
        )
        known = [indices[scope] for scope in scopes if scope in indices]
        node.name = f"/scope{known[-1]}/{node.op_type}" if known else node.op_type
        node.ClearField("metadata_props")  # its stack traces would make the digest differ between scripts
    return _postprocess(model, flat)


def _postprocess(model: onnx.ModelProto, flat: FlatModule) -> onnx.ModelProto:
    """Names the nodes and merges shared weights. Raises on conflicting shapes, which no exporter checks."""
    _name_nodes(model.graph, flat.names)
    _share_weights(model.graph, flat.root)
    onnx.shape_inference.infer_shapes(model, strict_mode=True)
    return model


def _name_nodes(graph: onnx.GraphProto, modules: Sequence[str]) -> None:
    """Names a leaf module's main node after the module, and other nodes like `layer1.0/Add`."""
    parents = {name.rpartition(".")[0] for name in modules}
    calls: dict[tuple[str, str], list[onnx.NodeProto]] = defaultdict(list)
    for node in graph.node:
        found = _SCOPED_NODE_NAME.fullmatch(node.name)
        calls[(found[1], modules[int(found[2])]) if found else ("", "")].append(node)
    counts: Counter[str] = Counter()
    for (_, module), nodes in calls.items():
        main = max(reversed(nodes), key=lambda node: (node.op_type in _PRODUCTS, node.op_type != "Constant"))
        for node in nodes:
            is_main = module and module not in parents and node is main
            name = module if is_main else f"{module}/{node.op_type}".removeprefix("/")
            counts[name] += 1
            node.name = name if counts[name] == 1 else f"{name}#{counts[name]}"


def _share_weights(graph: onnx.GraphProto, root: Any) -> None:
    """Stores each of a module's weights once. The nodes must have their modules' names already.

    The exporters fold constants, such as a Linear's transposed weights, and store the result for each use.
    Equal values do not prove that two are the same weights, since an untrained encoder's layers are equal
    too. So each is traced to the parameters of the module that reads it.
    """
    modules = dict(root.named_modules())
    readers = {name: module_of(node.name) for node in reversed(graph.node) for name in reads(node)}
    internal = readers.keys() - {value.name for value in graph.output}
    by_signature: dict[Hashable, list[onnx.TensorProto]] = defaultdict(list)
    for tensor in graph.initializer:
        if len(tensor.dims) and tensor.name in internal:
            by_signature[tensor.data_type, tuple(sorted(tensor.dims)), tensor.raw_data[:1]].append(tensor)

    renamed, transposes = {}, {}
    for tensors in (each for each in by_signature.values() if len(each) > 1):
        originals: dict[Hashable, list[tuple[str, Array]]] = defaultdict(list)
        for tensor in tensors:
            values = onnx.numpy_helper.to_array(tensor)
            if not (owner := _source_parameters(values, readers[tensor.name], modules)):
                continue
            name, first = next(
                (each for each in originals[owner] if _equal_or_transposed(values, each[1])), ("", values)
            )
            if not name:
                originals[owner].append((tensor.name, values))
            elif np.array_equal(values, first):
                renamed[tensor.name] = name
            else:
                transposes[tensor.name] = name

    for index in reversed(range(len(graph.initializer))):
        if (name := graph.initializer[index].name) in renamed or name in transposes:
            del graph.initializer[index]
    rename(graph, renamed)
    for name, source in transposes.items():
        graph.node.insert(0, onnx.helper.make_node("Transpose", [source], [name], f"{name}/Transpose"))


def _source_parameters(values: Array, reader: str, modules: Mapping[str, Any]) -> frozenset[int]:
    """Returns the addresses of the parameters that these values come from, or none if that is in doubt.

    The source is the one equal parameter that is nearest to the `reader` module. Values that equal no
    parameter, such as a convolution's with a batch norm folded in, come from all of the reader's parameters
    together.
    """
    path = reader.split(".") if reader in modules else []
    enclosing = (modules[".".join(path[:depth])] for depth in range(len(path), -1, -1))
    scopes = [[*module.parameters(), *module.buffers()] for module in enclosing]
    for tensors in scopes:
        if equal := {
            each.data_ptr() for each in tensors if _equal_or_transposed(values, each.detach().numpy())
        }:
            return frozenset(equal if len(equal) == 1 else ())
    return frozenset(each.data_ptr() for each in scopes[0])


def _equal_or_transposed(values: Array, other: Array) -> bool:
    if values.size != other.size or not values.size or values.flat[0] != other.flat[0]:
        return False
    return np.array_equal(values, other) or (values.ndim == 2 and np.array_equal(values, other.T))


class _UnrollProjectedLstms(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """ONNX's LSTM has no projection, so an nn.LSTM with `proj_size` is exported step by step."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The other overload takes packed sequences.
        if function is torch.lstm and isinstance(args[1], tuple | list):
            hidden, cell = args[1]
            if hidden.shape[-1] != cell.shape[-1]:
                return _unrolled_lstm(*args)
        return function(*args, **kwargs or {})


def _unrolled_lstm(
    sequence: Any,
    state: Sequence[Any],
    weights: Sequence[Any],
    has_bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Any, Any, Any]:
    """Computes torch.lstm with a projection, step by step, in eval mode."""
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    directions, weight_count, final_states = 1 + bidirectional, 5 if has_bias else 3, []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            layer_weights = weights[index * weight_count : (index + 1) * weight_count]
            output, *final_state = _lstm_direction(
                sequence, state[0][index], state[1][index], layer_weights, direction == 1
            )
            outputs.append(output)
            final_states.append(final_state)
        sequence = torch.cat(outputs, -1) if bidirectional else outputs[0]
    hidden, cell = (torch.stack(each) for each in zip(*final_states, strict=True))
    return sequence.transpose(0, 1) if batch_first else sequence, hidden, cell


def _lstm_direction(
    sequence: Any, hidden: Any, cell: Any, weights: Sequence[Any], backwards: bool
) -> tuple[Any, ...]:
    on_input, on_hidden, *biases, projection = (each.t() for each in weights)
    steps = (sequence @ on_input + biases[0] + biases[1] if biases else sequence @ on_input).unbind()
    # PyTorch multiplies a constant first state too, so the exporter must not fold that product away.
    hidden = hidden + 0 * steps[0][:, :1]
    outputs = []
    for step in reversed(steps) if backwards else steps:
        input_gate, forget, candidate, output_gate = (step + hidden @ on_hidden).chunk(4, -1)
        cell = forget.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        hidden = (output_gate.sigmoid() * cell.tanh()) @ projection
        outputs.append(hidden)
    return torch.stack(outputs[::-1] if backwards else outputs), hidden, cell
