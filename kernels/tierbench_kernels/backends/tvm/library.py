"""Kernels, compiled on first use and kept on disk as shared libraries."""

import ctypes
import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tierbench_kernels.backend import Call
from tierbench_kernels.backends.tvm import ir
from tierbench_kernels.backends.tvm.cpu import Cpu
from tierbench_kernels.code_cache import cache_folder
from tierbench_kernels.precision import Array

_loaded: dict[Path, Any] = {}


def versions() -> dict[str, str]:
    llvm = str(tvm.target.codegen.llvm_version_major())
    return {"tvm": tvm.__version__, "tvm-ffi": tvm_ffi.__version__, "llvm": llvm}


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


class Library:
    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        facts = [repr(cpu), tvm.target.codegen.llvm_get_system_cpu(), *versions().values()]
        self.folder = cache_folder("tvm", facts, Path(__file__).parent.glob("*.py"))
        self.seconds = 0.0  # spent compiling and loading, so far

    def kernel(self, kernel: ir.Kernel, *fixed: object) -> Callable[..., Call]:
        """Compiles or loads a kernel.

        The result takes its symbols' arrays and integers, and returns a call.
        """
        stem = self.folder / f"{kernel.__name__}-{digest(repr(fixed).encode())}"
        if stem not in _loaded:
            start = time.perf_counter()
            path = _find_cached(stem) or _compile(stem, ir.build(kernel, fixed, self.cpu.target))
            _loaded[stem] = tvm.runtime.load_module(str(path))
            self.seconds += time.perf_counter() - start
        return partial(_bind, _loaded[stem]["main"], [symbol.name for symbol in ir.symbols(kernel)])


def _bind(function: Callable[..., object], names: list[str], **values: Array | int) -> Call:
    return partial(function, *(_argument(values[name]) for name in names))


def _argument(value: Array | int) -> object:
    """Passes an array as a pointer that keeps it alive.

    A TVM tensor would have to be aligned and writeable.
    """
    return value if isinstance(value, int) else value.ctypes.data_as(ctypes.c_void_p)


def _find_cached(stem: Path) -> Path | None:
    """Returns a cached library whose contents match the digest in its name.

    Loading a damaged one can crash.
    """
    for path in stem.parent.glob(f"{stem.name}-*.so"):
        if os.access(path, os.R_OK) and path.stem.endswith(digest(path.read_bytes())):
            return path
    return None


def _compile(stem: Path, module: Any) -> Path:
    stem.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=stem.parent) as folder:
        draft = Path(folder, "kernel.so")
        module.export_library(draft, workspace_dir=folder)
        return draft.replace(f"{stem}-{digest(draft.read_bytes())}.so")
