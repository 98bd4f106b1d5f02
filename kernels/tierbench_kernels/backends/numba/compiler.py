"""Compiles a kernel once for each processor, and keeps the machine code on disk.

Numba's `cache=True` is not suitable. Its folder is a setting of the whole process, it misses a change to a
function in another file, and it trusts a damaged file.
"""

import hashlib
import pickle
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import config, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from tierbench_kernels.backends.numba.processor import target_processor
from tierbench_kernels.code_cache import cache_folder, keep

Kernel = Callable[..., Any]

# No kernel allocates, so Numba's runtime and its reference counts are left out.
_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "boundscheck": False,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
_DIGEST_BYTES = hashlib.sha256().digest_size


def routine(label: str) -> Callable[[Kernel], Kernel]:
    """Decorates a function that only compiled code calls. `label` must tell apart closures of one source."""

    def decorate(function: Kernel) -> Kernel:
        return _dispatcher(function, label, no_cpython_wrapper=True, forceinline=True)  # type: ignore[no-any-return]

    return decorate


def compile_kernel(function: Kernel, label: str, *parameters: Any) -> Kernel:
    """Compiles or loads a function that releases the GIL. It does not check the types of its arguments."""
    dispatcher = _dispatcher(function, label, nogil=True)
    dispatcher._cache = _CheckedFile(_folder() / f"{function.__qualname__}.bin")
    entry: Kernel = dispatcher.compile(parameters)
    return entry


def _dispatcher(function: Kernel, label: str, **options: Any) -> Any:
    # Numba names symbols by __qualname__ and a serial number, which can repeat in code from another process.
    function.__qualname__ = f"{function.__name__} {label}".replace(" ", "_")
    return numba.njit(**_OPTIONS, **options)(function)


@cache
def _folder() -> Path:
    processor = target_processor()
    cache_key = [processor.triple, processor.name, *sorted(processor.features)]
    cache_key += [numba.__version__, llvmlite.__version__]
    cache_key += [repr(getattr(config, name)) for name in ("OPT", "LOOP_VECTORIZE", "BOUNDSCHECK")]
    return cache_folder("numba", cache_key, Path(__file__).parent.glob("*.py"))


class _CheckedFile(NullCache):  # type: ignore[misc]
    """A Numba cache that stores one compiled function in a file, after a SHA-256 that detects damage."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            stored = self._path.read_bytes()
        except OSError:
            return None
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() != digest:
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, result: Any) -> None:
        code = serialize.dumps(result._reduce())
        keep(self._path, hashlib.sha256(code).digest() + code)
