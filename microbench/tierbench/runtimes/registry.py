"""Finds runtimes without importing them, and opens whatever `--backend` names.

A runtime is a module with a function `create(options) -> Runtime`: an entry of `_BUILT_IN`, or any module
that another distribution names in the entry point group `tierbench.runtimes`. A kernel backend of the same
name supplies its kernels, but is optional. A kernel backend without a runtime gets our executor.
"""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, NamedTuple

from tierbench.runtimes.session import Model, Runtime, Session
from tierbench_kernels import registry as kernels
from tierbench_kernels.backend import Backend, Capabilities, Options, Request, Step, UnavailableError
from tierbench_kernels.backends.host import HostBackend
from tierbench_kernels.precision import FLOATS

if TYPE_CHECKING:
    from tierbench.models.spec import ModelSpec


class _Entry(NamedTuple):
    module: str
    floats_only: bool = False  # on the CPU it leaves quantized models to the executor; see `runs_in_pytorch`
    extra: str = ""  # the extra to install, for a runtime without a kernel backend to say so


_BUILT_IN = {
    "litert": _Entry("tierbench.runtimes.litert", extra="litert"),
    "onnxruntime": _Entry("tierbench.runtimes.onnxruntime"),
    "openvino": _Entry("tierbench.runtimes.openvino"),
    "torch": _Entry("tierbench.runtimes.pytorch", floats_only=True),
}
# The runtimes that run on a GPU when given a selector, as in torch:cuda.
CARD_RUNTIMES = ("torch", "onnxruntime")


@cache
def _entries() -> dict[str, _Entry]:
    return {
        entry.name: _Entry(entry.module) for entry in entry_points(group="tierbench.runtimes")
    } | _BUILT_IN


def runtime_names() -> list[str]:
    """Returns the backends that run every model in their own runtime."""
    return sorted(name for name, entry in _entries().items() if not entry.floats_only)


def runs_in_pytorch(spec: "ModelSpec") -> bool:
    """Whether `torch` on the CPU runs this model itself. Otherwise our executor calls its kernels."""
    if spec.retyped not in (None, *FLOATS):
        return bool(spec.module)
    return bool(spec.module) or all(
        each.precision in FLOATS for each in replace(spec, retyped=None).graph().layers
    )


def backend_names() -> list[str]:
    """Returns every name that `--backend` takes: the kernel backends and the runtimes."""
    return sorted({*kernels.backend_names(), *_entries()})


def open_backend(spec: str, threads: int = 1, cpus: Sequence[int] | None = None) -> Backend:
    """Opens `name` or `name:selector`.

    Raises ValueError for a bad request, and UnavailableError for a missing library.
    """
    name, _, selector = spec.partition(":")
    if name in kernels.backend_names():
        return kernels.open_backend(spec, threads, cpus)
    if name not in _entries():
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(backend_names())}")
    return _RuntimeOnly(name, kernels.checked_options(threads, cpus, selector))


def open_session(backend: Backend, spec: "ModelSpec", seed: int = 0, provider: str | None = None) -> Session:
    """Opens a model on a backend. Raises NotImplementedError, naming the operator, if it cannot run there.

    `seed` seeds the weights of a built-in or retyped model. `provider` is ONNX Runtime's execution provider.
    """
    entry = _entries().get(backend.name)
    if entry is None or (entry.floats_only and not (backend.accelerator or runs_in_pytorch(spec))):
        from tierbench.runtimes.executor.session import Executor

        return Executor(backend, spec.graph(), seed)
    runtime = backend.runtime if isinstance(backend, _RuntimeOnly) else _create(backend.name, backend.options)
    return runtime.open(Model(spec, seed, provider))


def _create(name: str, options: Options) -> Runtime:
    try:
        runtime: Runtime = importlib.import_module(_entries()[name].module).create(options)
    except ImportError as error:
        advice = f'; pip install "tierbench[{extra}]"' if (extra := _entries()[name].extra) else ""
        raise UnavailableError(f"{name} cannot be loaded: {error}{advice}") from error
    return runtime


class _RuntimeOnly(HostBackend):
    """Presents a runtime as a backend with no kernels and no probes, so its bound uses the CPU's roofs."""

    capabilities = Capabilities({})

    def __init__(self, name: str, options: Options) -> None:
        super().__init__(options)
        self.name, self.runtime = name, _create(name, options)
        self.isa = options.selector  # which keeps the records of `name:a` and `name:b` apart

    def _prepare(self, request: Request) -> Step:
        raise NotImplementedError(f"{self.name} has no kernels")

    def versions(self) -> dict[str, str]:
        return self.runtime.versions()
