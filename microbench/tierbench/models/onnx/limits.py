"""Checks the size limits on an ONNX graph (see docs/reference/files.md) before its memory is allocated.

A file's size alone bounds nothing. Two bytes can be a node that takes two hundred in memory, so the file is
scanned before it is parsed. A few nested functions can stand for billions of nodes, so they are sized before
they are inlined.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import onnx

from tierbench.errors import InputError
from tierbench.models.onnx.nodes import nested_nodes

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit; larger models keep their weights in external files
MAX_NODES = 200_000  # with functions expanded
MAX_UNROLLED_NODES = 50_000  # unrolling may add this many; a loop that needs more stays uncounted
MAX_MESSAGES = 2_000_000  # protobuf messages: nodes, attributes, tensors, declared types and their axes
MAX_FIELDS = 5_000_000  # protobuf messages, strings and numbers; a packed array counts as one field
MAX_SUBGRAPH_DEPTH = 30  # protobuf cannot parse deeper nesting
MAX_FUNCTION_DEPTH = 64
MAX_INLINED_BYTES = 2**28  # the most that inlining may add to a model
MAX_RANK = 32
MAX_ELEMENTS = 2**63 - 1  # in one tensor
# The total of the small constants that are folded, or that are read from external data.
MAX_CONSTANT_BYTES = 2**27

_VARINT, _DELIMITED = 0, 2  # protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_RAW_DATA_FIELD = 9  # the field number of TensorProto.raw_data
_MAX_NESTING = 100  # protobuf's limit on messages within messages
_TOO_DEEP_MESSAGE = f"its functions call themselves, or nest over {MAX_FUNCTION_DEPTH} deep"
_ITEM_BYTES = 16  # the memory that one number, or one reference to a string, takes


class LimitError(Exception):
    """A model exceeds a limit. `within_limits` converts this error to an InputError."""


@contextmanager
def within_limits(label: object) -> Iterator[None]:
    try:
        yield
    except LimitError as error:
        raise InputError(
            f"{label}: {error}, which is the limit; export a smaller part of the model"
        ) from None


def _check_counts(nodes: int, messages: int = 0, subgraph_depth: int = 0) -> None:
    if nodes > MAX_NODES:
        raise LimitError(f"the graph has over {MAX_NODES:,} nodes")
    if messages > MAX_MESSAGES:
        raise LimitError(f"it has over {MAX_MESSAGES:,} nodes, attributes, tensors and declared axes")
    if subgraph_depth > MAX_SUBGRAPH_DEPTH:
        raise LimitError(f"its branches and loops nest over {MAX_SUBGRAPH_DEPTH} deep")


def check_constant_bytes(size_bytes: int) -> None:
    if size_bytes > MAX_CONSTANT_BYTES:
        raise LimitError(f"its shapes, indices and bounds take over {MAX_CONSTANT_BYTES // 2**20} MiB")


def scan_file(content: memoryview) -> list[range]:
    """Checks a file in protobuf's wire format, and returns the byte range of each initializer's raw data.

    Raises LimitError, or ValueError if this is no protobuf message.
    """
    schema, spans = _schema(), list[range]()
    # This stack holds the (members, end, depth) of each message that encloses the current one.
    enclosing: list[tuple[dict[int, str], int, int]] = []
    members, end, depth = schema["ModelProto"], len(content), -1
    offset = nodes = messages = 0
    try:
        for _ in range(MAX_FIELDS + 1):
            while offset == end:
                if not enclosing:
                    return spans
                members, end, depth = enclosing.pop()
            key, offset = _varint(content, offset)
            if key & 7 == _VARINT:
                _, offset = _varint(content, offset)
            elif key & 7 != _DELIMITED:
                offset += _FIXED_BYTES[key & 7]
            else:
                size, offset = _varint(content, offset)
                if member := members.get(key >> 3):
                    if offset + size > end or len(enclosing) > _MAX_NESTING:
                        raise ValueError("a message overruns the one around it, or nests too deep")
                    enclosing.append((members, end, depth))
                    members, end = schema[member], offset + size
                    messages += 1
                    nodes += member == "NodeProto"
                    depth += member == "GraphProto"
                    _check_counts(nodes, messages, depth)
                    if member == "TensorProto" and len(enclosing) == 2:  # within the model and its graph
                        spans.append(range(0))
                else:
                    if (
                        key >> 3 == _RAW_DATA_FIELD
                        and len(enclosing) == 2
                        and members is schema["TensorProto"]
                    ):
                        spans[-1] = range(offset, offset + size)
                    offset += size
            if offset > end or key < 8:
                raise ValueError("a field overruns its message, or has no number")
    except LookupError:
        raise ValueError("it is cut short, or has an unknown wire type") from None
    raise LimitError(f"it has over {MAX_FIELDS:,} names and settings")


def _varint(content: memoryview, offset: int) -> tuple[int, int]:
    """Decodes the varint at `offset`. Returns its value, and the offset of the next item."""
    if (value := content[offset]) < 0x80:
        return value, offset + 1
    value &= 0x7F
    for index in range(1, 10):
        value |= (content[offset + index] & 0x7F) << 7 * index
        if content[offset + index] < 0x80:
            return value, offset + index + 1
    raise ValueError("a number has over ten bytes")


@cache
def _schema() -> dict[str, dict[int, str]]:
    """Maps each message type to the types of its fields that are messages too, by field number."""
    schema: dict[str, dict[int, str]] = {}
    pending: list[Any] = [onnx.ModelProto.DESCRIPTOR]
    while pending:
        message = pending.pop()
        members = {field.number: field.message_type for field in message.fields if field.message_type}
        schema[message.name] = {number: member.name for number, member in members.items()}
        pending += [member for member in members.values() if member.name not in schema]
    return schema


class _Size(NamedTuple):
    """The size of part of a model once its functions are inlined.

    The fields are upper bounds: each reference to a function's attribute is counted as the largest attribute
    that the call could supply.
    """

    nodes: int = 0
    messages: int = 0
    size_bytes: int = 0
    references: int = 0  # references to attributes of the enclosing function
    subgraph_depth: int = 0
    function_depth: int = 0

    def plus(self, other: "_Size") -> "_Size":
        return _Size(*map(int.__add__, self[:4], other[:4]), *map(max, self[4:], other[4:]))


def check_inlining(model: onnx.ModelProto) -> None:
    if model.functions:
        _InlinedSizes(model).total_size(model.graph.node, 0)
    else:  # a file's nested nodes were counted before it was parsed
        _check_counts(len(model.graph.node))


class _InlinedSizes:
    """Works out the size that messages would have with the model's functions inlined."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.functions = {_function_key(f.domain, f.name, f.overload): f for f in model.functions}
        # For each function, this caches the sizes of its body and of its largest default attribute.
        self.bodies: dict[tuple[str, str, str], tuple[_Size, _Size]] = {}
        nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
        self.max_bytes = MAX_INLINED_BYTES + sum(node.ByteSize() for node in nodes)
        # Inlining may replace any tensor name in a function with a caller's, so assume the longest.
        calls = (node for node in nested_nodes(nodes) if self._callee(node))
        self.name_bytes = max(
            (len(name) for node in calls for name in (*node.input, *node.output)), default=0
        )

    def total_size(self, messages: Iterable[Any], level: int) -> _Size:
        if level > 2 * MAX_FUNCTION_DEPTH + _MAX_NESTING:  # a call is two levels
            raise LimitError(_TOO_DEEP_MESSAGE)
        total = _Size()
        for message in messages:
            callee = isinstance(message, onnx.NodeProto) and self._callee(message)
            total = total.plus(
                self._call_size(message, callee, level) if callee else self._message_size(message, level)
            )
            _check_counts(total.nodes, total.messages, total.subgraph_depth)
            if total.function_depth > MAX_FUNCTION_DEPTH:
                raise LimitError(_TOO_DEEP_MESSAGE)
            if total.size_bytes > self.max_bytes:
                raise LimitError(f"inlining its functions adds over {MAX_INLINED_BYTES // 2**20} MiB")
        return total

    def _callee(self, node: onnx.NodeProto) -> tuple[str, str, str] | None:
        key = _function_key(node.domain, node.op_type, node.overload)
        return key if key in self.functions else None

    def _message_size(self, message: Any, level: int) -> _Size:
        is_node, inner = isinstance(message, onnx.NodeProto), _Size()
        size_bytes = self.name_bytes * (len(message.input) + len(message.output)) if is_node else 0
        for field, value in message.ListFields():
            items = [value] if isinstance(value, str | bytes) or not hasattr(value, "__len__") else value
            if field.message_type:
                inner = inner.plus(self.total_size(items, level + 1))
            else:
                is_text = isinstance(items[0], str | bytes)
                size_bytes += _ITEM_BYTES * len(items) + (sum(map(len, items)) if is_text else 0)
        if isinstance(message, onnx.GraphProto):
            inner = inner._replace(subgraph_depth=inner.subgraph_depth + 1)
        is_reference = isinstance(message, onnx.AttributeProto) and bool(message.ref_attr_name)
        return inner.plus(_Size(int(is_node), 1, size_bytes, int(is_reference)))

    def _call_size(self, node: onnx.NodeProto, callee: tuple[str, str, str], level: int) -> _Size:
        if callee not in self.bodies:
            function = self.functions[callee]
            body = self.total_size((*function.node, *function.value_info), level + 2)
            self.bodies[callee] = body, self._largest_attribute(function.attribute_proto, _Size(), level)
        body, default = self.bodies[callee]
        attribute, copies = self._largest_attribute(node.attribute, default, level), body.references
        return _Size(
            nodes=max(body.nodes, 1) + copies * attribute.nodes,
            messages=body.messages + copies * attribute.messages,
            size_bytes=body.size_bytes + copies * attribute.size_bytes,
            references=copies * attribute.references,
            subgraph_depth=body.subgraph_depth + attribute.subgraph_depth,
            function_depth=1 + body.function_depth + attribute.function_depth,
        )

    def _largest_attribute(
        self, attributes: Iterable[onnx.AttributeProto], default: _Size, level: int
    ) -> _Size:
        sizes = [self.total_size([attribute], level + 1) for attribute in attributes]
        return _Size(*map(max, zip(default, *sizes, strict=True)))


def _function_key(domain: str, name: str, overload: str) -> tuple[str, str, str]:
    return "" if domain == "ai.onnx" else domain, name, overload
