"""What a model format offers so that part of its graph can run in ONNX Runtime."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Subgraphs:
    # Given the graph's opened weights, and the names of some inputs and outputs, it yields the nodes between
    # them as an ONNX model, or as its path. It raises NotImplementedError if the inputs do not suffice.
    extract: Callable[[Any, Sequence[str], Sequence[str]], AbstractContextManager[bytes | str]]
    outputs: tuple[str, ...]  # the model's outputs, with those of unknown shape that `Graph.outputs` omits
    unsized: frozenset[str]  # the tensors whose shape only a run tells, and all that are computed from them
    refused: tuple[tuple[str, str], ...] = ()  # layers that a kernel refused once it was prepared, and why

    def refusing(self, reasons: Mapping[str, str]) -> "Subgraphs":
        """Returns a copy in which these layers are refused too."""
        return replace(self, refused=(*self.refused, *reasons.items()))
