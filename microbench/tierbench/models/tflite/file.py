"""Parses a TFLite flatbuffer into the tensors and operators of its main subgraph.

The schema's classes trust every offset and length, so this checks them. It leaves the weights in the file.
"""

import hashlib
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tierbench.errors import InputError
from tierbench.graph import shape_text
from tierbench.models.onnx.limits import MAX_RANK
from tierbench.models.onnx.nodes import claim_name
from tierbench.reading import open_input
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)
_MAX_FILE_BYTES = 2**36  # a file of over 2 GiB keeps its weights after the flatbuffer
_MAX_ENTRIES = 50_000  # tensors, or operators
_MAX_OPERANDS = 500_000
_MAX_ACTIVATION_ELEMENTS = 2**32
_DTYPES: dict[str, np.dtype[Any]] = {
    name.upper(): np.dtype(name)
    for name in "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool".split()  # noqa: SIM905
} | {"BFLOAT16": np.dtype(ml_dtypes.bfloat16), "INT4": np.dtype(ml_dtypes.int4)}


class Quantization(NamedTuple):
    """A value is (code - zero point) x scale. Each array has one number, or one for each index of `axis`."""

    scales: Array
    zero_points: Array
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Tensor:
    index: int
    name: str  # unique in the file
    shape: Shape
    dynamic_axes: frozenset[int]  # `shape` holds only a default for these
    dtype: np.dtype[Any] | None  # None for strings, resources and other types that no rule takes
    quantization: Quantization | None
    stored: Array | None  # a constant's bytes
    is_plain: bool  # false if its values are sparse, quantized in blocks, or a state that runs update

    @property
    def rank(self) -> int:
        return len(self.shape)

    def values(self) -> Array:
        """Returns a constant's values. Raises NotImplementedError for any other tensor."""
        if self.stored is None or self.dtype is None or not self.is_plain:
            raise NotImplementedError(f"{self.name!r} is not a plain constant")
        if self.dtype != ml_dtypes.int4:
            return self.stored.view(self.dtype).reshape(self.shape)
        pairs = self.stored.view(np.int8)  # the low half of a byte comes first
        codes = np.stack([pairs << 4 >> 4, pairs >> 4], axis=-1).ravel()
        return codes[: math.prod(self.shape)].reshape(self.shape).astype(self.dtype)


@dataclass(frozen=True)
class Operator:
    name: str  # as in CONV_2D, or a custom operator's own
    is_custom: bool
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any]  # by the schema's names, as in strideW

    def __getitem__(self, index: int) -> Tensor:
        if (tensor := self.optional(index)) is None:
            raise ValueError(f"its operand {index} is missing")
        return tensor

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None


@dataclass(frozen=True)
class TfliteFile:
    content: Array  # the mapped file; a change to it, or to a constant, stays in this process
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content.data).hexdigest()


class _DamageError(Exception):
    """The message says what is wrong with the file."""


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: the file is cut short or damaged ({cause}); convert or download it again")


def read_file(path: Path) -> TfliteFile:
    with open_input(path, "a TFLite file", _MAX_FILE_BYTES) as file:
        content = np.asarray(np.memmap(file, np.uint8, "c"))
    if content[:23].tobytes() == b"version https://git-lfs":
        raise InputError(f"{path}: this is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    if content[4:8].tobytes() != b"TFL3":
        raise InputError(f"{path}: not a TFLite model; convert or download it again")
    try:
        from ai_edge_litert import schema_py_generated as schema
    except ImportError:
        raise InputError(f'{path}: a TFLite file needs LiteRT; pip install "tierbench[litert]"') from None
    try:
        return _Parser(schema, content).parse()
    except _DamageError as error:
        raise damaged(path, str(error)) from None
    except MALFORMED:
        raise damaged(path, "a table lies outside it") from None


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


class _Parser:
    def __init__(self, schema: Any, content: Array) -> None:
        self._schema, self._content = schema, content
        self._model = schema.Model.GetRootAs(content.data)
        self._types, self._operators = _names(schema.TensorType), _names(schema.BuiltinOperator)
        self._taken: set[str] = set()
        # Entries may share a name or a list, so a small file could claim any amount of them.
        self._bytes_left, self._operands_left = 4 * content.size + 2**20, _MAX_OPERANDS

    def parse(self) -> TfliteFile:
        if not self._model.SubgraphsLength():
            raise _DamageError("it has no graph")
        graph = self._model.Subgraphs(0)
        if (count := max(graph.TensorsLength(), graph.OperatorsLength())) > _MAX_ENTRIES:
            raise _DamageError(f"it claims {count:,} tensors or operators, and the limit is {_MAX_ENTRIES:,}")
        self._tensors = tuple(self._tensor(at, graph.Tensors(at)) for at in range(graph.TensorsLength()))
        return TfliteFile(
            self._content,
            self._tensors,
            tuple(self._operator(graph.Operators(at)) for at in range(graph.OperatorsLength())),
            tuple(filter(None, self._operands(graph.InputsAsNumpy()))),
            tuple(filter(None, self._operands(graph.OutputsAsNumpy()))),
        )

    def _spend(self, size_bytes: int) -> None:
        self._bytes_left -= size_bytes
        if self._bytes_left < 0:
            raise _DamageError("it claims more names and lists than it can hold")

    def _vector(self, found: Array | int) -> Array:
        """The schema's classes give 0 for an absent vector."""
        vector = found if isinstance(found, np.ndarray) else np.zeros(0, np.int32)
        self._spend(vector.nbytes)
        return vector

    def _text(self, found: bytes | None) -> str:
        self._spend(len(found or b""))
        # A converter joins the names of the operators that it fused with semicolons.
        text = (found or b"").partition(b";")[0][:200].decode(errors="replace")
        return "".join(filter(str.isprintable, text))

    def _tensor(self, index: int, table: Any) -> Tensor:
        name = claim_name(self._text(table.Name()) or f"tensor{index}", self._taken)
        sizes, signature = self._vector(table.ShapeAsNumpy()), self._vector(table.ShapeSignatureAsNumpy())
        if max(sizes.size, signature.size) > MAX_RANK:
            raise _DamageError(f"{name!r} claims over {MAX_RANK} axes")
        shape, dtype = tuple(sizes.tolist()), _DTYPES.get(self._types.get(table.Type(), ""))
        stored, elements = self._stored(table.Buffer()), math.prod(shape)
        too_large = stored is None and math.prod(filter(None, shape)) > _MAX_ACTIVATION_ELEMENTS
        if too_large or min(shape, default=0) < 0:
            raise _DamageError(f"{name!r} claims a shape of {shape_text(shape)}")
        if stored is None and not elements:
            stored = np.zeros(0, np.uint8)
        parameters = table.Quantization()
        is_plain = not (table.Sparsity() or table.IsVariable() or (parameters and parameters.DetailsType()))
        if stored is not None and dtype is not None and is_plain:
            size_bytes = -(-elements // 2) if dtype == ml_dtypes.int4 else elements * dtype.itemsize
            if stored.size < size_bytes:
                raise _DamageError(f"{name!r} claims {shape_text(shape)} values in {stored.size:,} bytes")
            stored = stored[:size_bytes]
        is_integer = dtype is not None and (dtype.kind in "iu" or dtype == ml_dtypes.int4)
        quantization = self._quantization(name, shape, parameters) if parameters and is_integer else None
        dynamic_axes = frozenset(np.flatnonzero(signature[: len(shape)] < 0).tolist())
        return Tensor(index, name, shape, dynamic_axes, dtype, quantization, stored, is_plain)

    def _stored(self, index: int) -> Array | None:
        if index == 0:  # by convention the empty buffer
            return None
        if index >= self._model.BuffersLength():
            raise _DamageError(f"it has no buffer {index}")
        buffer = self._model.Buffers(index)
        if (offset := buffer.Offset()) > 1:
            return self._content[offset : offset + buffer.Size()]
        return buffer.DataAsNumpy() if buffer.DataLength() else None

    def _quantization(self, name: str, shape: Shape, table: Any) -> Quantization | None:
        scales, zero_points = self._vector(table.ScaleAsNumpy()), self._vector(table.ZeroPointAsNumpy())
        if not scales.view(np.int32).any():
            return None
        # Older converters give a depthwise bias the axis of its weights.
        axis = table.QuantizedDimension() if len(shape) > 1 and scales.size > 1 else 0
        fits = scales.size == 1 or (0 <= axis < len(shape) and shape[axis] == scales.size)
        is_valid = np.isfinite(scales).all() and (scales >= 0).all()
        if not (fits and is_valid and zero_points.size in (0, 1, scales.size)):
            raise _DamageError(f"the scales of {name!r} are not valid")
        return Quantization(
            scales, np.broadcast_to(zero_points if zero_points.size else 0, scales.shape), axis
        )

    def _operands(self, found: Array | int) -> tuple[Tensor | None, ...]:
        indices = self._vector(found)
        self._operands_left -= indices.size
        if self._operands_left < 0:
            raise _DamageError(f"it claims over {_MAX_OPERANDS:,} operands")
        if missing := [index for index in indices.tolist() if not -1 <= index < len(self._tensors)]:
            raise _DamageError(f"it has no tensor {missing[0]}")
        return tuple(None if index < 0 else self._tensors[index] for index in indices.tolist())

    def _operator(self, table: Any) -> Operator:
        if table.OpcodeIndex() >= self._model.OperatorCodesLength():
            raise _DamageError(f"it has no operator code {table.OpcodeIndex()}")
        entry = self._model.OperatorCodes(table.OpcodeIndex())
        code = max(entry.BuiltinCode(), entry.DeprecatedBuiltinCode())  # the older field ends at 127
        name = self._operators.get(code, f"OPERATOR_{code}")
        options = self._schema.BuiltinOptionsCreator(table.BuiltinOptionsType(), table.BuiltinOptions())
        fields = vars(options) if options else {}
        self._spend(sum(value.nbytes for value in fields.values() if isinstance(value, np.ndarray)))
        return Operator(
            self._text(entry.CustomCode()) or name if name == "CUSTOM" else name,
            name == "CUSTOM",
            self._operands(table.InputsAsNumpy()),
            tuple(filter(None, self._operands(table.OutputsAsNumpy()))),
            fields,
        )


def with_batch(file: TfliteFile, batch: int) -> bytes:
    """Returns the file with `batch` in each RESHAPE target that starts with the converter's batch size.

    It changes `file`. The ONNX reader corrects the same targets.
    """
    old = next((tensor.shape[:1] for tensor in file.inputs), ())
    targets = [
        reshape_target(operator)
        for operator in file.operators
        if operator.name == "RESHAPE" and operator[0].shape[:1] == old
    ]
    for target in [each for each in targets if each is not None and tuple(each[:1]) == old]:
        target[:1] = batch
    return file.content.tobytes()


def reshape_target(operator: Operator) -> Array | None:
    """Returns a RESHAPE's target, which older files keep in its options, or None if it is computed."""
    given = operator.optional(1)
    if given and given.rank == 1:
        return None if given.stored is None else given.values()
    target = operator.options.get("newShape")
    return np.zeros(0, np.int32) if target is None else np.asarray(target)
