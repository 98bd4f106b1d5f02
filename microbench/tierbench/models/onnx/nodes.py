"""Walks over ONNX nodes, their subgraphs, the names that they read and the tensors that they store."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import onnx
from google.protobuf.message import Message

_Key = TypeVar("_Key")


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}


def int_attribute(node: onnx.NodeProto, name: str, default: int = 0) -> int:
    return next((entry.i for entry in node.attribute if entry.name == name), default)


def is_if(node: onnx.NodeProto) -> bool:
    return (node.op_type, len(node.input)) == ("If", 1) and node.domain in ("", "ai.onnx")


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields these nodes, and the nodes in their branches and loop bodies."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def nested_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yields the graph, and then its branches and loop bodies at any depth."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from nested_graphs(inner)


def reads(node: onnx.NodeProto) -> list[str]:
    """Returns the names of a node's inputs, and of the outer tensors that its branches or its body use."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = input_and_stored_names(graph) | {name for inner in graph.node for name in inner.output}
        used = [name for inner in graph.node for name in reads(inner)] + [out.name for out in graph.output]
        names += [name for name in used if name not in local]
    return names


def dependents(
    graph: onnx.GraphProto, names: Iterable[str], is_root: Callable[[onnx.NodeProto], bool] = lambda _: False
) -> set[str]:
    """Returns `names`, the outputs of nodes that `is_root` accepts, and all tensors computed from them."""
    found = set(names)
    for node in graph.node:
        if not found.isdisjoint(reads(node)) or is_root(node):
            found.update(filter(None, node.output))
    return found


def reachable(roots: Iterable[_Key], links: Mapping[_Key, Iterable[_Key]]) -> set[_Key]:
    """Returns `roots`, and every key that a chain of `links` leads to from them."""
    found, pending = set[_Key](), list(roots)
    while pending:
        if (key := pending.pop()) not in found:
            found.add(key)
            pending += links.get(key, ())
    return found


def stored_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Yields every tensor at any depth. Callers check each one's external path, so none may be missed."""
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for inner in [value] if isinstance(value, Message) else value:
                yield from [inner] if isinstance(inner, onnx.TensorProto) else stored_tensors(inner)


def stored_names(graph: onnx.GraphProto) -> set[str]:
    return {tensor.name for tensor in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}


def input_and_stored_names(graph: onnx.GraphProto) -> set[str]:
    return stored_names(graph) | {value.name for value in graph.input}


def defined_names(graph: onnx.GraphProto) -> set[str]:
    return input_and_stored_names(graph) | {name for node in graph.node for name in node.output if name}


def is_topologically_sorted(graph: onnx.GraphProto) -> bool:
    not_yet_made = {name for node in graph.node for name in node.output}
    for node in graph.node:
        if not not_yet_made.isdisjoint(reads(node)):
            return False
        not_yet_made.difference_update(node.output)
    return True


def claim_name(name: str, taken: set[str]) -> str:
    """Returns the name, with a number after it if it is taken, and adds the result to `taken`."""
    while name in taken:
        name = f"{name}#{len(taken)}"
    taken.add(name)
    return name


def rename(graph: onnx.GraphProto, renamed: Mapping[str, str]) -> None:
    """Renames tensors in place, in the graph and in its branches and loop bodies."""
    for scope in nested_graphs(graph):
        for value in (*scope.input, *scope.output, *scope.value_info):
            value.name = renamed.get(value.name, value.name)
        for tensor in (*scope.initializer, *(sparse.values for sparse in scope.sparse_initializer)):
            tensor.name = renamed.get(tensor.name, tensor.name)
        for node in scope.node:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
