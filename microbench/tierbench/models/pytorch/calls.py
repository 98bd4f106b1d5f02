"""Presents a module and its example arguments as a function from a list of tensors to a list of tensors."""

import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tierbench.errors import InputError


@dataclass(frozen=True)
class Call:
    module: Any
    leaves: dict[str, Any]  # the flattened arguments, by name: tensors, and constants such as flags
    skeleton: tuple[tuple[Any, ...], dict[str, Any]]  # the arguments, with each leaf's name in its place

    @classmethod
    def of(cls, module: Any, examples: object) -> "Call":
        """Makes a call. A tuple or list of `examples` gives positional arguments, and a mapping keywords."""
        args = tuple(examples) if isinstance(examples, tuple | list) else (examples,)
        args, keywords = ((), dict(examples)) if isinstance(examples, Mapping) else (args, {})
        parameters = _parameter_names(module)
        paths, structure = pytree.tree_flatten_with_path((args, keywords))
        leaves: dict[str, Any] = {}
        for (_, argument, *inner), leaf in paths:
            if hasattr(argument, "idx"):
                first = parameters[argument.idx] if argument.idx < len(parameters) else f"input{argument.idx}"
            else:
                first = argument.key
            name = f"{first}{pytree.keystr(tuple(inner))}"
            leaves[name] = leaf.detach().cpu().clone() if torch.is_tensor(leaf) else leaf
        call = cls(module, leaves, pytree.tree_unflatten(list(leaves), structure))
        if not call.tensors:
            raise InputError(
                f"example_inputs: this {type(examples).__name__} holds no tensor; give a torch.Tensor, "
                "a tuple of arguments or a dict of keywords"
            )
        return call

    @property
    def tensors(self) -> dict[str, Any]:
        return {name: leaf for name, leaf in self.leaves.items() if torch.is_tensor(leaf)}

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Returns the arguments, with these tensors in place of the examples that have their names."""
        args, keywords = pytree.tree_map({**self.leaves, **tensors}.__getitem__, self.skeleton)
        return args, keywords


def tensors_in(result: Any) -> Iterator[Any]:
    """Yields the tensors in a module's result, in the order of the export's outputs."""
    if torch.is_tensor(result):
        yield result
    elif isinstance(result, Mapping):
        yield from tensors_in(list(result.values()))
    elif isinstance(result, tuple | list):
        for each in result:
            yield from tensors_in(each)
    elif dataclasses.is_dataclass(result):
        yield from tensors_in([getattr(result, field.name) for field in dataclasses.fields(result)])


def module_of(layer: str) -> str:
    """Returns the submodule that made an exported layer, or the operator's name if the root module did."""
    return re.split(r"/[^/]*$|#\d+$", layer)[0]


def _parameter_names(module: Any) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):  # TorchScript has no signature
        return []
    return [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
