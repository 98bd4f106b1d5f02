"""A model as a user asked for it: small and hashable, so that a worker can load it for itself."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from tierbench.graph import Graph, Numbers
from tierbench.graph.retyping import retype
from tierbench.models.generic import family_of
from tierbench.models.loading import load_model, load_outline
from tierbench.models.pytorch import NOTE, ExportedModule
from tierbench_kernels.problem import Shape

if TYPE_CHECKING:
    from tierbench.models.onnx import Outline


@dataclass(frozen=True)
class ModelSpec:
    model: str  # a built-in name, or the path of a file
    inputs: tuple[tuple[str, Shape], ...] = ()
    dims: tuple[tuple[str, int], ...] = ()
    batch: int | None = None
    retyped: str | None = None  # a precision to give its layers, for timing only
    module: ExportedModule | None = None  # the PyTorch module that `model` is the export of
    values: tuple[tuple[str, Numbers], ...] = ()  # fed to inputs

    def graph(self) -> Graph:
        graph = load_model(
            self.model,
            inputs=dict(self.inputs),
            dims=dict(self.dims),
            batch=self.batch,
            values=dict(self.values),
            module=self.module,
        )
        if self.module:
            graph = replace(graph, notes=(NOTE, *graph.notes))
        return graph if self.retyped is None else retype(graph, self.retyped)


def outline(spec: ModelSpec) -> "Outline":
    return _last_outline(spec) if family_of(spec.model) else _outline(spec)


def _outline(spec: ModelSpec) -> "Outline":
    return load_outline(
        spec.model, dict(spec.inputs), dict(spec.dims), spec.batch, dict(spec.values), spec.module
    )


# Opening a network asks several times, and calibration opens hundreds. A file could change in between.
_last_outline = lru_cache(maxsize=1)(_outline)
