"""Defines the ONNX reader's `Tensor` and `Node`, and the errors that leave a node uncounted."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from tierbench.graph import QParams, Value, shape_text
from tierbench.models.onnx.limits import MAX_ELEMENTS, MAX_RANK, LimitError
from tierbench.models.onnx.operators import Equivalent
from tierbench_kernels.precision import Array, precision_for
from tierbench_kernels.problem import Shape

# Only constants this small keep their values, since only they can be shapes, indices or clip bounds.
_MAX_SMALL_INDICES = 4096
_MAX_SMALL_NUMBERS = 64
_INT8_ACCURACY_LEVEL = 4  # the level at which MatMulNBits rounds its activations to int8

_TYPES_BY_NAME = {
    "FLOAT": ("fp32", 32),
    "FLOAT16": ("fp16", 16),
    "BFLOAT16": ("bf16", 16),
    "DOUBLE": ("fp32", 64),
    "COMPLEX64": ("fp32", 64),
    "COMPLEX128": ("fp32", 128),
    "BOOL": ("index", 8),
    "FLOAT4E2M1": ("fp4", 4),
    **{f"FLOAT6{form}": ("fp8", 6) for form in ("E2M3", "E3M2")},
    **{f"FLOAT8{form}": ("fp8", 8) for form in ("E4M3FN", "E4M3FNUZ", "E5M2", "E5M2FNUZ")},
    "FLOAT8E8M0": ("e8m0", 8),
    **{f"{sign}INT{bits}": ("index", bits) for sign in ("", "U") for bits in (16, 32, 64)},
    **{f"{sign}INT{bits}": (f"int{max(bits, 4)}", bits) for sign in ("", "U") for bits in (2, 4, 8)},
}
# Maps an ONNX type to its element name and bits. It omits strings, and types that this onnx lacks.
TYPES = {code: _TYPES_BY_NAME[name] for name, code in TensorProto.DataType.items() if name in _TYPES_BY_NAME}
_INTEGERS = frozenset(code for name, code in TensorProto.DataType.items() if "INT" in name)


class UncountableError(Exception):
    """A node's cost cannot be known. The message is the reason."""


class ConflictError(UncountableError):
    """A node's operands don't fit each other."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape = ()
    dtype: int = TensorProto.UNDEFINED  # UNDEFINED if its type or its shape is unknown
    element: str = "fp32"  # after a quantizer, this and `bits` are narrower than `dtype`
    bits: int = 32
    constant: bool = False  # the tensor does not depend on the values of the graph's inputs
    data: Array | None = None  # the values, kept only for a small constant
    origin: str | None = None  # the name of the stored weights that were rearranged or quantized to make it
    missing_reason: str | None = None  # why a small constant has no `data`, as a phrase for a message
    qparams: QParams | None = None  # the zero point is shifted to the signed range
    scale_bits: float = 0  # each value's share of the scales and zero points of its block

    @classmethod
    def of(cls, name: str, shape: Iterable[int] | None, dtype: int, **fields: Any) -> "Tensor":
        sizes = None if shape is None else tuple(map(int, shape))
        if sizes is None or dtype not in TYPES or min(sizes, default=0) < 0:
            return cls(name, constant=fields.get("constant", False))
        if len(sizes) > MAX_RANK:
            raise LimitError(f"{name!r} has over {MAX_RANK} axes")
        if math.prod(filter(None, sizes)) > MAX_ELEMENTS:
            raise LimitError(f"{name!r}, of {shape_text(sizes)}, has over {MAX_ELEMENTS:.1e} elements")
        return cls(name, sizes, dtype, *TYPES[dtype], **fields)

    @classmethod
    def stored(cls, name: str, proto: TensorProto) -> "Tensor":
        data = reason = None
        small = is_small(tuple(proto.dims), proto.data_type)
        if small and proto.data_location == TensorProto.EXTERNAL:
            location = next((entry.value for entry in proto.external_data if entry.key == "location"), "")
            reason = f"{name!r}, which is in the absent or unreadable file {location!r}"
        elif small:
            try:
                data = onnx.numpy_helper.to_array(proto)
            except (ValueError, TypeError):  # the shape is usually all that counts
                reason = f"{name!r}, whose values are missing or cut short"
        return cls.of(name, proto.dims, proto.data_type, constant=True, data=data, missing_reason=reason)

    @property
    def known(self) -> bool:
        return self.dtype != TensorProto.UNDEFINED

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def shape_text(self) -> str:
        return shape_text(self.shape)

    @property
    def number(self) -> float | None:
        """The tensor's value, if it has just one element and that is known."""
        return float(self.data.item()) if self.data is not None and self.data.size == 1 else None

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return onnx.helper.tensor_dtype_to_np_dtype(self.dtype)

    @cached_property  # so that a tensor's producer and consumers share one Value
    def value(self) -> Value:
        integer = self.dtype in _INTEGERS
        # uint8 is stored as int8, minus 128. An integer has a scale of 1 until it is dequantized.
        qparams = QParams(1.0, -128 if self.dtype == TensorProto.UINT8 else 0) if integer else self.qparams
        name = self.origin or self.name
        dtype = self.numpy_dtype.name if self.known else "float32"
        data = self.data if self.constant else None
        return Value(
            name, self.shape, self.bits, self.element, qparams, integer, self.scale_bits, dtype, data
        )


@dataclass(frozen=True)
class Node:
    """A node with its tensors.

    `operator` and `inputs` are as in the file. `op` and `operands` are those of the equivalent standard
    operator, and `node[i]` is operand i.
    """

    name: str
    operator: str
    op: str
    attributes: Mapping[str, Any]
    inputs: tuple[Tensor | None, ...]
    operands: tuple[Tensor | None, ...]
    equivalent: Equivalent | None
    opset: int
    outputs: tuple[Tensor, ...] = ()

    def __getitem__(self, index: int) -> Tensor:
        operand = self.optional(index)
        if operand is None:
            raise UncountableError(f"its operand {index} is missing")
        return operand

    def optional(self, index: int) -> Tensor | None:
        return self.operands[index] if index < len(self.operands) else None

    def input(self, index: int | None) -> Tensor | None:
        return self.inputs[index] if index is not None and index < len(self.inputs) else None

    @property
    def present_operands(self) -> list[Tensor]:
        return [operand for operand in self.operands if operand is not None]

    @property
    def permutation(self) -> tuple[int, ...]:
        """A Transpose's order of axes, which by default reverses them."""
        return tuple(self.attributes.get("perm") or range(len(self[0].shape))[::-1])

    @property
    def quantizes_input(self) -> bool:
        if self.operator.startswith("MatMulNBits"):
            return self.attributes.get("accuracy_level") == _INT8_ACCURACY_LEVEL
        return self.operator.startswith("DynamicQuantize") or bool(self.attributes.get("quantizes_input"))

    def precision(self, activations: Tensor, weights: Tensor) -> str:
        """Returns the precision in which the node multiplies these two operands."""
        return precision_for("int8" if self.quantizes_input else activations.element, weights.element)


def is_small(shape: Shape, dtype: int) -> bool:
    if dtype not in TYPES or len(shape) > MAX_RANK or min(shape, default=0) < 0:
        return False
    return math.prod(shape) <= (_MAX_SMALL_INDICES if TYPES[dtype][0] == "index" else _MAX_SMALL_NUMBERS)


def stored_bytes(tensor: TensorProto) -> int:
    """Returns a tensor's size in bytes, or 0 for strings and unknown types."""
    return -(-math.prod(tensor.dims) * TYPES.get(tensor.data_type, ("", 0))[1] // 8)


@contextmanager
def malformed_is_uncountable() -> Iterator[None]:
    """Turns the errors that an invalid node causes in a counting rule into an UncountableError."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise UncountableError(f"its operands or attributes are not valid: {one_line(error)}") from None


def one_line(error: Exception) -> str:
    text = " ".join(str(error).split()).replace("[ShapeInferenceError] ", "")
    return text[:200].rstrip(". ")
