"""Reads an ONNX file's structure and small constants, and its weights only when they are asked for.

Each large tensor is left as a placeholder: it has a shape and a type, and `external_data` entries that say
where its values are. No other code follows a path that a model names, and no runtime is given one.
"""

import copy
import hashlib
import math
import mmap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from tierbench.errors import InputError
from tierbench.models.onnx.convolution import annotate_channel_padding
from tierbench.models.onnx.limits import (
    MAX_FILE_BYTES,
    check_constant_bytes,
    check_inlining,
    scan_file,
    within_limits,
)
from tierbench.models.onnx.nodes import input_and_stored_names, nested_nodes, reads, stored_tensors
from tierbench.models.onnx.tensors import is_small, one_line, stored_bytes
from tierbench.reading import note_input, open_input
from tierbench_kernels.precision import Array

TensorReader: TypeAlias = Callable[[TensorProto], Array]  # loads a placeholder's values

_ASSUMED_OPSET = 13
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")


@dataclass(frozen=True)
class Source:
    """An ONNX model as it was read or generated, before its inputs have sizes."""

    name: str
    label: str  # the model's name in error messages
    model: onnx.ModelProto
    digest: str
    tensor_reader: Callable[[int], TensorReader]  # takes a seed, which only generated models use
    notes: tuple[str, ...] = ()
    default_dims: Mapping[str, int] = field(default_factory=dict)
    # The external data files that exist, by the model's names for them; None for a generated model.
    weight_files: dict[str, Path] | None = None

    @classmethod
    def of(
        cls,
        name: str,
        model: onnx.ModelProto,
        default_dims: Mapping[str, int],
        tensor_reader: Callable[[int], TensorReader] = lambda seed: numpy_helper.to_array,
    ) -> "Source":
        """Wraps a generated model. Its initializers without values become placeholders."""
        digest = hashlib.sha256(model.SerializeToString()).hexdigest()
        for tensor in model.graph.initializer:
            if not tensor.HasField("raw_data"):
                tensor.external_data.add(key="seeded")
        return cls(name, name, model, digest, tensor_reader, (), default_dims)


def read_source(path: Path) -> Source:
    model, digest, spans = _parse(path)
    files = _ModelFiles(path)
    annotate_channel_padding(model.graph)
    with within_limits(path):
        for index, tensor in enumerate(stored_tensors(model)):
            if tensor.data_location == TensorProto.EXTERNAL:
                files.load_if_small(tensor)
                continue
            tensor.ClearField("external_data")
            if tensor.data_type != TensorProto.STRING and not is_small(tuple(tensor.dims), tensor.data_type):
                tensor.external_data.add(key="index", value=str(index))
                for name in _DATA_FIELDS:
                    tensor.ClearField(name)
    for tensor, span in zip(model.graph.initializer, spans, strict=True):
        if span and tensor.external_data:
            tensor.external_data.add(key="span", value=f"{span.start} {len(span)}")
    notes = files.notes()
    if not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.add(version=_ASSUMED_OPSET)
        notes += (f"the model names no opset of ONNX, so {_ASSUMED_OPSET} is assumed",)
    model = copy.deepcopy(model)  # protobuf frees a cleared field only together with its whole message
    present = {location: store for location in sorted(files.found) if (store := files.found[location])}
    return Source(path.stem, str(path), model, digest, lambda _: _ModelFiles(path).read, notes, {}, present)


def _parse(path: Path) -> tuple[onnx.ModelProto, str, list[range]]:
    """Returns the model as stored, the file's digest, and the byte range of each initializer's values."""
    model = onnx.ModelProto()
    with (
        open_input(path, "an ONNX file", MAX_FILE_BYTES) as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        memoryview(mapped) as content,
        within_limits(path),
    ):
        if mapped[:23] == b"version https://git-lfs":
            raise InputError(
                f"{path}: this is a Git LFS pointer, not the model; fetch it with `git lfs pull`"
            )
        try:
            spans = scan_file(content)
            model.ParseFromString(content)  # type: ignore[arg-type]  # any buffer will do, and spares a copy
        except (DecodeError, ValueError):
            model.Clear()
        digest = hashlib.sha256(content).hexdigest()
    if not model.HasField("graph"):
        raise InputError(f"{path}: not an ONNX model, or cut short; export or download it again")
    return model, digest, spans


class _ModelFiles:
    """Reads tensors from an ONNX file and its external data.

    It checks the paths itself, since onnx and onnx-ir refuse the symbolic links of Hugging Face's cache.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._folder = path, path.parent.resolve()
        # Links may lead into these folders: the one that the model's own link points into, and the Hugging
        # Face cache's blob folders, both the repository's and the shared one.
        self._link_folders = [path.resolve().parent]
        for folder in self._folder.parents:
            if folder.name == "snapshots" and "--" in folder.parent.name:
                self._link_folders += [folder.parent / "blobs", folder.parent.parent / "blobs"]
        self.found: dict[str, Path | None] = {}  # keyed by the `location` that the model gives
        self._unreadable: set[str] = set()
        self._loaded_bytes = 0

    def find(self, location: str) -> Path | None:
        """Returns a data file's path, or None if absent. Raises InputError if it leaves the folder."""
        try:
            path = (self._folder / location).resolve()
            stays_inside = not Path(location).is_absolute() and ".." not in Path(location).parts
            if any(map(path.is_relative_to, [self._folder, *(self._link_folders if stays_inside else ())])):
                return path if path.is_file() else None
        except (OSError, ValueError, TypeError, RuntimeError):  # not a path, or a loop of links
            return None
        raise InputError(
            f"{self._path}: its external data {location!r} lies outside the model's folder; "
            "keep the data beside the model"
        )

    def load_if_small(self, tensor: TensorProto) -> None:
        """Loads a small external tensor into the model.

        It avoids `read`, since a model may have many thousands, and mapping each takes four times as long.
        """
        entries = _external_data_entries(tensor)
        location = entries.get("location", "")
        if location not in self.found:
            self.found[location] = self.find(location)
            if found := self.found[location]:
                note_input(found)
        if (path := self.found[location]) and is_small(tuple(tensor.dims), tensor.data_type):
            size_bytes = stored_bytes(tensor)
            self._loaded_bytes += size_bytes
            check_constant_bytes(self._loaded_bytes)
            try:
                with path.open("rb") as file:
                    file.seek(int(entries.get("offset", 0)))
                    content = file.read(size_bytes)
            except (OSError, ValueError, OverflowError):
                content = b""
            if len(content) < size_bytes:
                self._unreadable.add(location)
            else:
                tensor.raw_data = content
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")

    def notes(self) -> tuple[str, ...]:
        absent = [name for name, path in self.found.items() if path is None or name in self._unreadable]
        if not absent:
            return ()
        more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
        return (f"external data {absent[0]!r}{more} is absent or unreadable; weights are counted by shape",)

    def read(self, tensor: TensorProto) -> Array:
        """Returns a placeholder's values, memory-mapped if the file stores them as NumPy does."""
        entries = _external_data_entries(tensor)
        is_external = tensor.data_location == TensorProto.EXTERNAL
        place = repr(entries.get("location", "")) if is_external else "the file itself"
        prefix = f"{self._path}: its weights {tensor.name!r} are in {place}"
        try:
            if not is_external:
                return self._read_embedded(tensor, entries)
            if path := self.find(entries.get("location", "")):
                return _read_external(tensor, path, int(entries.get("offset", 0)))
        except OSError as error:
            raise InputError(f"{prefix}, which cannot be read: {error.strerror}") from None
        except InputError:
            raise
        except (ValueError, TypeError, LookupError, OverflowError):
            raise InputError(f"{prefix}, which is cut short or damaged; download it again") from None
        raise InputError(f"{prefix}, which is absent; put that file beside the model")

    def _read_embedded(self, tensor: TensorProto, entries: Mapping[str, str]) -> Array:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        offset, size_bytes = map(int, entries.get("span", "0 0").split())
        if size_bytes == math.prod(tensor.dims) * dtype.itemsize:
            return np.asarray(np.memmap(self._path, dtype, "r", offset, tuple(tensor.dims)))
        return numpy_helper.to_array(self._parsed_tensors[int(entries["index"])])

    @cached_property
    def _parsed_tensors(self) -> list[TensorProto]:
        return list(stored_tensors(_parse(self._path)[0]))


def _external_data_entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _read_external(tensor: TensorProto, path: Path, offset: int) -> Array:
    import onnx_ir  # slow to import, and most models don't need it

    dtype, shape = onnx_ir.DataType(tensor.data_type), onnx_ir.Shape(tensor.dims)
    return onnx_ir.ExternalTensor(path, offset, None, dtype, shape=shape, name=tensor.name).numpy()


def flatten(source: Source) -> Source:
    """Returns the source with its local functions inlined and its nodes in topological order."""
    model = source.model
    if not model.graph.node:
        raise InputError(f"{source.label}: the graph is empty; export the model again")
    with within_limits(source.label):
        check_inlining(model)
    if model.functions:
        # This avoids onnx-ir's inliner, which takes quadratic time and loses sparse tensors.
        try:
            model = onnx.inliner.inline_local_functions(model)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(f"{source.label}: its functions cannot be inlined: {one_line(error)}") from None
    try:
        _sort_nodes(model.graph)
    except ValueError as error:
        raise InputError(f"{source.label}: the graph is damaged: {error}") from None
    return replace(source, model=model)


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Sorts the nodes topologically, in place. Raises ValueError if the graph is damaged.

    ONNX demands that order, but runtimes don't, and so edited files often lack it.
    """
    defined, read_early = input_and_stored_names(graph), dict[str, str]()
    for index, node in enumerate(graph.node):
        names = (
            name
            for each in nested_nodes([node])
            for name in (each.name, each.op_type, each.domain, *each.input, *each.output)
        )
        if not all(isinstance(name, str) for name in names):  # protobuf gives bytes for what isn't UTF-8
            raise ValueError(f"a name in node {index} is not text")
        read_early |= {name: node.op_type for name in reads(node) if name not in defined}
        for name in filter(None, node.output):
            if name in defined:
                raise ValueError(f"{name!r} is defined twice")
            defined.add(name)
    for name, operator in read_early.items():
        if name not in defined:
            raise ValueError(f"{operator!r} reads {name!r}, which nothing produces")
    if not read_early:
        return
    import onnx_ir

    # onnx-ir sees only what each node reads and writes, since it refuses some attributes.
    nodes = list(graph.node)
    links = [onnx.NodeProto(name=str(at), input=reads(n), output=n.output) for at, n in enumerate(nodes)]
    inputs = [onnx.ValueInfoProto(name=name) for name in input_and_stored_names(graph)]
    ordered = onnx_ir.serde.deserialize_graph(onnx.GraphProto(node=links, input=inputs))
    ordered.sort()  # a cycle raises ValueError
    graph.ClearField("node")
    graph.node.extend(nodes[int(node.name or 0)] for node in ordered)
