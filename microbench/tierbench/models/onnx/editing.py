"""Edits an ONNX model and hands it to a library to run, even if it is too large for one file."""

import copy
import io
import logging
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx.version_converter
from onnx import TensorProto, helper, numpy_helper

from tierbench.errors import InputError
from tierbench.models.onnx.limits import MAX_FILE_BYTES
from tierbench.models.onnx.nodes import (
    claim_name,
    input_and_stored_names,
    nested_nodes,
    reads,
    stored_tensors,
)
from tierbench.models.onnx.source import TensorReader
from tierbench.models.onnx.tensors import stored_bytes
from tierbench.scratch import scratch_folder
from tierbench_kernels.precision import Array

# Matches a layer's number, embedded in the name of a node or a tensor.
LAYER_NUMBER_TAG = re.compile(r"@(\d+)@")
# Larger weights are passed to a library in a file, which avoids several copies in memory.
MAX_EMBEDDED_BYTES = 2**30
_PAGE_BYTES = 2**16  # a multiple of every system's page size, so that a library can map each tensor
_MAX_CAUSE_CHARACTERS = 300
_ERROR_BOILERPLATE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |(Exception from |Check '.*?' failed at )?\S+\.(cc|cpp|h|hpp):\d+:?"
)


@dataclass
class LazyModel:
    """A model whose large tensors may be placeholders. `read` loads a placeholder's values."""

    proto: onnx.ModelProto
    read: TensorReader = numpy_helper.to_array
    label: str = "the model"  # the model's name in error messages

    def values(self, tensor: TensorProto) -> Array:
        return self.read(tensor) if is_placeholder(tensor) else numpy_helper.to_array(tensor)

    def editor(self) -> "Editor":
        return Editor(self.proto, self.values)

    def require_opset_13(self) -> None:
        """Converts an older model to opset 13, which is the first with per-channel quantization."""
        versions = {entry.domain or "ai.onnx": entry.version for entry in self.proto.opset_import}
        for domain in sorted({node.domain or "ai.onnx" for node in self.proto.graph.node} - versions.keys()):
            self.proto.opset_import.add(domain=domain, version=1)
        if versions["ai.onnx"] < 13:
            with errors_as_unsupported("onnx's converter to opset 13", "convert"):
                self.proto = onnx.version_converter.convert_version(self.whole(), 13)
            self.proto.ir_version = max(self.proto.ir_version, 7)

    def whole(self) -> onnx.ModelProto:
        """Loads all the weights into `proto`, and returns that."""
        tensors = list(stored_tensors(self.proto))
        if sum(map(stored_bytes, tensors)) > MAX_FILE_BYTES:
            raise InputError(
                f"{self.label}: this needs the model as one ONNX file, which holds at most 2 GiB of weights; "
                "use a smaller model, or run it unchanged on native, onnxruntime or openvino"
            )
        for tensor in filter(is_placeholder, tensors):
            tensor.CopyFrom(numpy_helper.from_array(self.read(tensor), tensor.name))
        return self.proto

    @contextmanager
    def serialized(self) -> Iterator[bytes | str]:
        """Yields the model's bytes, or for a large model the path of a temporary copy with external data."""
        size_bytes = sum(map(stored_bytes, stored_tensors(self.proto)))
        if size_bytes <= MAX_EMBEDDED_BYTES:
            yield LazyModel(copy.deepcopy(self.proto), self.read).whole().SerializeToString()
            return
        with scratch_folder() as folder:
            if size_bytes > shutil.disk_usage(folder).free:
                raise InputError(
                    f"{self.label}: {folder.parent} has no room for a {size_bytes / 1e9:,.1f} GB copy of its "
                    "weights; set TMPDIR to a folder that has"
                )
            self._save(folder / "model.onnx")
            yield str(folder / "model.onnx")

    def _save(self, path: Path) -> None:
        """Writes the large tensors beside `path`, with one in memory at a time."""
        import onnx_ir

        proto = copy.deepcopy(self.proto)
        with path.with_name("weights").open("wb") as file:
            for tensor in stored_tensors(proto):
                if stored_bytes(tensor) >= _PAGE_BYTES:
                    values = onnx_ir.Tensor(self.values(tensor))
                    offset = file.seek(-(-file.tell() // _PAGE_BYTES) * _PAGE_BYTES)
                    values.tofile(file)
                    saved = onnx_ir.ExternalTensor(
                        "weights", offset, values.nbytes, values.dtype, shape=values.shape, name=tensor.name
                    )
                    tensor.CopyFrom(onnx_ir.serde.serialize_tensor(saved))
                elif is_placeholder(tensor):
                    tensor.CopyFrom(numpy_helper.from_array(self.read(tensor), tensor.name))
        path.write_bytes(proto.SerializeToString())


def is_placeholder(tensor: TensorProto) -> bool:
    return bool(tensor.external_data) or tensor.data_location == TensorProto.EXTERNAL


class Editor:
    """Rewrites a graph in place. New nodes and constants are named after the node being visited."""

    def __init__(self, model: onnx.ModelProto, values: TensorReader = numpy_helper.to_array) -> None:
        self.graph, self._values = model.graph, values
        self._names = input_and_stored_names(self.graph)
        self._stored = {tensor.name: tensor for tensor in self.graph.initializer}
        for node in nested_nodes(self.graph.node):
            self._names.update((node.name, *node.output))
        for node in self.graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self._stored[node.output[0]] = node.attribute[0].t
        self._nodes: list[onnx.NodeProto] = []
        self._name_prefix = ""

    def rewrite(self, visit: Callable[[onnx.NodeProto], str | None]) -> None:
        """Calls `visit` on each node, and then removes whatever the outputs no longer need.

        `visit` may add nodes before the one that it is given, and may change that one. If it returns a
        tensor's name, the node is removed and that tensor replaces its output.
        """
        self._nodes = []
        for node in self.graph.node:
            self._name_prefix, count_before = node.name, len(self._nodes)
            result = visit(node)
            if result is None:
                self._nodes.append(node)
                continue
            if len(self._nodes) == count_before or self._nodes[-1].output[0] != result:
                self.node("Identity", result)
            self._nodes[-1].name, self._nodes[-1].output[0] = node.name, node.output[0]
        self._remove_dead_code()

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = self.unused_name(f"{self._name_prefix}/{operator}")
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, values: npt.ArrayLike, dtype: npt.DTypeLike = np.float32) -> str:
        name = self.unused_name(f"{self._name_prefix}/constant")
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        self._stored[name] = self.graph.initializer[-1]
        return name

    def stored(self, name: str) -> Array | None:
        """Returns the values of an initializer or a Constant, or None for any other tensor."""
        return self._values(self._stored[name]) if name in self._stored else None

    def unused_name(self, name: str) -> str:
        return claim_name(name, self._names)

    def _remove_dead_code(self) -> None:
        needed = {value.name for value in self.graph.output}
        live_nodes = []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                needed.update(reads(node))
                live_nodes.append(node)
        self.graph.ClearField("node")
        self.graph.node.extend(reversed(live_nodes))
        for index in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[index].name not in needed:
                del self.graph.initializer[index]


def plain_session(
    model: LazyModel | onnx.ModelProto, folded_path: Path | None = None, shapes_first: bool = False
) -> Any:
    """Opens an unoptimised ONNX Runtime session on one thread, so that sums always have the same order.

    A ModelProto must hold all of its values. It is passed as bytes, so a saved copy refers to no other file.
    With `folded_path`, it makes only the optimisations that keep to standard operators, and saves the result.
    With `shapes_first`, each Shape node runs as soon as it can, and so keeps no tensor alive.
    """
    import onnxruntime

    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if folded_path else levels.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(folded_path or "")
    if shapes_first:
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    given = model.serialized() if isinstance(model, LazyModel) else nullcontext(model.SerializeToString())
    with given as content:
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=0)


@contextmanager
def quietly() -> Iterator[None]:
    """Silences a library that prints, or that gives advice through the root logger."""
    root, handler = logging.getLogger(), logging.NullHandler()
    disabled_level = root.manager.disable
    root.addHandler(handler)  # without a handler, the library's first message would install a permanent one
    logging.disable(logging.ERROR)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_level)
        root.removeHandler(handler)


@contextmanager
def errors_as_unsupported(library: str, verb: str = "run") -> Iterator[None]:
    """Turns a library's error into a one-line NotImplementedError, without the library's source paths."""
    try:
        yield
    except (InputError, MemoryError, NotImplementedError):
        raise
    except Exception as error:  # ONNX Runtime's errors have no other base class
        message = _ERROR_BOILERPLATE.sub("", LAYER_NUMBER_TAG.sub("", str(error)))
        cause = " ".join(message.split())[:_MAX_CAUSE_CHARACTERS]
        raise NotImplementedError(f"{library} cannot {verb} the model: {cause}") from error
