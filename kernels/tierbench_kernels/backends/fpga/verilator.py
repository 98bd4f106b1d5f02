"""Builds a design's simulator, once: Verilator turns the RTL into C++, which is compiled with harness.cpp.

The compiler is called directly. Verilator's makefiles would need make, and refuse a path with a space.
"""

import fcntl
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.backends.fpga.design import Design
from tierbench_kernels.backends.fpga.registers import SOURCES, TOP, parameters
from tierbench_kernels.code_cache import cache_folder

_HARNESS = Path(__file__).with_name("harness.cpp")
_THIS_FILE = Path(__file__)  # this file is part of each cache key, since it holds the flags
_INSTALL = "`apt install verilator` or `conda install -c conda-forge verilator`"
_COMMAND_TIMEOUT_SECONDS = 1800
_VERILATOR_FLAGS = (
    "--cc",
    "--prefix",
    "Vtop",
    "--Mdir",
    ".",
    "-O3",
    "--x-assign",
    "unique",
    "--x-initial",
    "unique",
)
_COMPILER_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-pthread", "-w")


@dataclass(frozen=True)
class Tools:
    verilator: str
    version: str
    compiler: tuple[str, ...]  # with its flags
    macros: str  # the compiler's predefined macros, which identify its version and the CPU's features


def find_tools() -> Tools:
    """Finds Verilator and a C++ compiler. Raises UnavailableError, with the fix, if either is unusable."""
    verilator = shutil.which("verilator")
    if not verilator:
        raise UnavailableError(f"fpga: simulating needs Verilator, which is not on PATH. Run {_INSTALL}")
    name, *flags = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    compiler = shutil.which(name)
    if not compiler:
        raise UnavailableError(
            f"fpga: simulating needs a C++ compiler, and there is no {name}. "
            "Run `apt install g++`, or set CXX to one"
        )
    return _check_tools(str(Path(verilator).absolute()), (str(Path(compiler).absolute()), *flags))


def build(design: Design, sources: Sequence[Path] = SOURCES) -> Path:
    """Returns the path of the shared library that simulates this design, building it unless it is cached."""
    tools = find_tools()
    settings = [f"-G{name}={value}" for name, value in parameters(design).items()]

    def make(work: Path) -> Path:
        with ThreadPoolExecutor(1) as pool:
            runtime = pool.submit(_runtime, tools)
            model = _compile_model(tools, work, sources, settings, design.stream_bits // 8)
            shutil.copyfile(runtime.result(), work / "runtime.o")
        _run([*tools.compiler, "-shared", model, "runtime.o", "-o", "simulator.so"], work)
        return work / "simulator.so"

    folder = cache_folder("fpga", [repr(tools), *settings], [*sources, _HARNESS, _THIS_FILE])
    return _build_once(folder / "simulator.so", make)


def _compile_model(
    tools: Tools, work: Path, sources: Sequence[Path], settings: Sequence[str], beat_bytes: int
) -> str:
    for source in (*sources, _HARNESS):  # so that no tool sees the path that they came from
        shutil.copyfile(source, work / source.name)
    names = [source.name for source in sources]
    _run([tools.verilator, *_VERILATOR_FLAGS, "-Wno-fatal", "--top-module", TOP, *settings, *names], work)
    # As one unit, Verilator's headers are read once, and the cycle loop can inline the model.
    units = [*sorted(path.name for path in work.glob("Vtop*.cpp")), _HARNESS.name]
    (work / "model.cpp").write_text("".join(f'#include "{name}"\n' for name in units))
    _run([*tools.compiler, "-O2", f"-DTIERBENCH_BEAT_BYTES={beat_bytes}", "-c", "model.cpp"], work)
    return "model.o"


def _runtime(tools: Tools) -> Path:
    """Builds Verilator's runtime, which all designs share. It takes little time, so it is not optimised."""

    def make(work: Path) -> Path:
        (work / "runtime.cpp").write_text('#include "verilated.cpp"\n#include "verilated_threads.cpp"\n')
        _run([*tools.compiler, "-O0", "-c", "runtime.cpp"], work)
        return work / "runtime.o"

    return _build_once(cache_folder("verilated", [repr(tools)], [_THIS_FILE]) / "runtime.o", make)


def _build_once(target: Path, make: Callable[[Path], Path]) -> Path:
    """Builds `target` atomically, unless it exists. A file lock keeps two processes from both building it."""
    if target.exists():
        return target
    try:
        with (target.parent / "lock").open("a") as lock:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
                for abandoned in target.parent.glob("work-*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
            if not target.exists():
                with tempfile.TemporaryDirectory("", "work-", target.parent, True) as work:
                    make(Path(work).absolute()).replace(target)
    except OSError as error:
        raise UnavailableError(
            f"fpga: cannot build the simulator in {target.parent} ({error}). "
            "Set TIERBENCH_CACHE to a folder with room"
        ) from None
    return target


@cache
def _check_tools(verilator: str, compiler: tuple[str, ...]) -> Tools:
    version = _run([verilator, "--version"]).strip()
    major = re.match(r"Verilator (\d+)\.", version)
    if not major or int(major[1]) < 5:
        raise UnavailableError(
            f"fpga: simulating needs Verilator 5, and {verilator} is {version!r}. "
            "Run `conda install -c conda-forge verilator`"
        )
    include = Path(_run([verilator, "--getenv", "VERILATOR_ROOT"]).strip(), "include")
    if not (include / "verilated.cpp").exists():
        raise UnavailableError(
            f"fpga: Verilator's sources are not in {include}. Unset VERILATOR_ROOT, or run {_INSTALL}"
        )
    compiler += (*_COMPILER_FLAGS, f"-I{include}", f"-I{include / 'vltstd'}")
    list_macros = ("-dM", "-E", "-x", "c++", os.devnull)
    with suppress(UnavailableError):  # not every compiler has this flag on every CPU
        native = (*compiler, "-march=native")
        return Tools(verilator, version, native, _run([*native, *list_macros]))
    return Tools(verilator, version, compiler, _run([*compiler, *list_macros]))


def _run(command: Sequence[str], folder: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        cause = f"it ran for {_COMMAND_TIMEOUT_SECONDS} s"
    except OSError as error:
        cause = str(error)
    else:
        if done.returncode == 0:
            return done.stdout
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line.lower()), lines[-1])
    raise UnavailableError(
        f"fpga: {Path(command[0]).name} failed while building the simulator: {cause}\n"
        "It takes Verilator 5, a C++17 compiler (CXX picks one) and, for a large design, gigabytes of memory"
    )
