"""Finds backends without importing them.

A backend is a package with a function `create(options) -> Backend`: a folder of `backends/`, or any module
that another distribution names in the entry point group `tierbench.backends`. A folder whose backend
needs hardware of its own may have a quick `attached() -> bool` in `attached.py`.
"""

import importlib
import operator
import pkgutil
from collections.abc import Sequence
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from tierbench_kernels import backends
from tierbench_kernels.backend import Backend, Options, UnavailableError

MAX_THREADS = 1024


@cache
def _modules() -> dict[str, str]:
    folders = (module.name for module in pkgutil.iter_modules(backends.__path__) if module.ispkg)
    plugins = {entry.name: entry.module for entry in entry_points(group="tierbench.backends")}
    return plugins | {name: f"{backends.__name__}.{name}" for name in folders}


def backend_names() -> list[str]:
    return sorted(_modules())


def lacks_hardware(name: str) -> bool:
    """Whether the backend's hardware is known to be absent, without opening the backend."""
    has_check = any(Path(folder, name, "attached.py").exists() for folder in backends.__path__)
    return has_check and not importlib.import_module(f"{backends.__name__}.{name}.attached").attached()


def checked_options(threads: int, cpus: Sequence[int] | None, selector: str, tune_trials: int = 0) -> Options:
    if not 1 <= operator.index(threads) <= MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    if cpus is not None and len(cpus) != threads:
        raise ValueError(f"{threads} threads need as many CPUs to be pinned to, not {len(cpus)}")
    return Options(int(threads), None if cpus is None else tuple(cpus), selector or None, tune_trials)


def open_backend(
    spec: str, threads: int = 1, cpus: Sequence[int] | None = None, tune_trials: int = 0
) -> Backend:
    """Open `name` or `name:selector`. A bad request is a ValueError; a missing backend, UnavailableError."""
    name, _, selector = spec.partition(":")
    if name not in _modules():
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(backend_names())}")
    options = checked_options(threads, cpus, selector, tune_trials)
    try:
        backend: Backend = importlib.import_module(_modules()[name]).create(options)
    except ImportError as error:
        raise UnavailableError(f"{name} cannot be loaded: {error}") from error
    return backend
