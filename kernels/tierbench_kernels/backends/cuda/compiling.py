"""Compiles CUDA C to machine code with NVRTC, which needs neither a GPU nor a driver."""

import importlib
import textwrap
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.backends.cuda.gpu import SOURCES, Kernel
from tierbench_kernels.code_cache import cache_folder, keep

_INSTALL = 'pip install ".[cuda13]" in a checkout of tierbench, or ".[cuda12]" if nvidia-smi says CUDA 12'
# NVRTC 12 takes a generic lambda for host code, and refuses it, unless the device is the default.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v")


@dataclass(frozen=True)
class Compiled:
    image: bytes  # a cubin; or PTX for the driver to finish, where the card is newer than NVRTC
    log: str  # warnings, and each function's registers and spills


def cupy_cuda() -> Any:
    """Imports and returns `cupy.cuda`, or raises UnavailableError."""
    try:
        return importlib.import_module("cupy").cuda
    except (ImportError, OSError, RuntimeError) as error:
        raise unavailable("CuPy cannot be imported", error) from error


def unavailable(what: str, error: Exception) -> UnavailableError:
    """Returns a short error for a missing library, since CuPy's own messages are a page long."""
    lines = [line.strip() for line in str(error.__cause__ or error).splitlines() if line.strip("= ")]
    cause = textwrap.shorten(" ".join(lines[:1]), 100, placeholder=" ...")
    return UnavailableError(f"{what} ({cause}); run {_INSTALL}")


def nvrtc_version() -> str:
    cuda = cupy_cuda()
    try:
        return "{}.{}".format(*cuda.nvrtc.getVersion())
    except (ImportError, OSError, RuntimeError) as error:
        raise unavailable("NVRTC cannot be loaded", error) from error


def target(architecture: int, specific: bool = False) -> str:
    """Returns the NVRTC target whose code a GPU of this architecture can run.

    A `specific` target, such as sm_90a, has further instructions, and its code runs on no other architecture.
    """
    version = nvrtc_version()
    supported = cupy_cuda().nvrtc.getSupportedArchs()
    if architecture in supported:
        return f"sm_{architecture}a" if specific else f"sm_{architecture}"
    if specific:
        raise UnavailableError(f"NVRTC {version} cannot compile for sm_{architecture}a; run {_INSTALL}")
    if architecture < min(supported):
        raise UnavailableError(
            f"NVRTC {version} compiles for sm_{min(supported)} and later, not sm_{architecture}; "
            'an older one may: pip install ".[cuda12]" in place of ".[cuda13]"'
        )
    return f"compute_{max(each for each in supported if each < architecture)}"


def compile_kernel(kernel: Kernel, architecture: int, sources: Path = SOURCES) -> Compiled:
    """Compiles the kernel's whole file, and caches it on disk until the file or any header changes."""
    source = sources / kernel.source
    macros = [f"-D{name}={value}" for name, value in kernel.macros]
    options = [f"--gpu-architecture={target(architecture, kernel.architecture_specific)}", *_OPTIONS, *macros]
    cache_key = [nvrtc_version(), kernel.source, *options]
    path = cache_folder("cuda", cache_key, [source, *sources.glob("*.cuh")]) / "compiled"
    if (compiled := _read_cached(path)) is None:
        compiled = _compile(source, [*options, f"-I{sources}"])
        keep(path, zlib.compress(compiled.log.replace("\0", "").encode() + b"\0" + compiled.image))
    return compiled


def _compile(source: Path, options: list[str]) -> Compiled:
    nvrtc = cupy_cuda().nvrtc
    program = nvrtc.createProgram(source.read_text(encoding="utf-8"), source.name, (), ())
    try:
        nvrtc.compileProgram(program, options)
        image = nvrtc.getCUBIN(program) if "=sm_" in options[0] else nvrtc.getPTX(program)
        return Compiled(image + b"\0", nvrtc.getProgramLog(program))  # CuPy cuts the last byte off both
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise RuntimeError(f"NVRTC cannot compile {source.name} with {' '.join(options)}:\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)


def _read_cached(path: Path) -> Compiled | None:
    """Returns the cached code, or None if it is absent or damaged. The driver would trust a damaged file."""
    try:
        log, _, image = zlib.decompress(path.read_bytes()).partition(b"\0")
    except (OSError, zlib.error):
        return None
    return Compiled(image, log.decode())
