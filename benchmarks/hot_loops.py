"""Checks the native kernels' hot loops as GCC and Clang build them, for processors that need not be present.

A loop fails if it writes a vector register to the stack. A full tile's loop or a roof probe's also fails if
llvm-mca puts it under 85% of its arithmetic's limit on a processor that would choose it.
docs/develop/development.md has the method.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from disassembly import Loop, cycles, innermost_loops
from tables import table

LEAST_SHARE = 0.85
ROOT = Path(__file__).parents[1]

_ARM = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64")
TOOLCHAINS = {
    "gcc-x86": ("-DCMAKE_CXX_COMPILER=g++",),
    "clang-x86": ("-DCMAKE_CXX_COMPILER=clang++-19",),
    "gcc-arm": (*_ARM, "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"),
    "clang-arm": (*_ARM, "-DCMAKE_CXX_COMPILER=clang++-19", "-DCMAKE_CXX_COMPILER_TARGET=aarch64-linux-gnu"),
}

# LLVM has no model of the Cortex-A76 but the A57's, so its server version, the Neoverse N1, stands for it.
_WITH_SDOT = ("neoverse-n1", "neoverse-v1", "neoverse-v2")
_WITH_I8MM = ("neoverse-v1", "neoverse-v2", "neoverse-n2")  # and with bfmmla and fmlal
_WITH_VPOPCNT = ("icelake-server", "sapphirerapids", "znver4", "znver5")
# For each source file, the processors that would choose a kernel. The first word in its name counts.
CHOSEN_BY: dict[str, dict[str, tuple[str, ...]]] = {
    "avx2/kernels.cpp": {"": ("haswell", "skylake", "alderlake", "znver3")},
    "avx2/vnni.cpp": {"": ("alderlake",)},
    "avx512/bf16.cpp": {"": ("znver4", "znver5")},
    "amx/kernels.cpp": {"": ("sapphirerapids",)},
    "avx512/kernels.cpp": {
        "Pairs": ("skylake-avx512",),
        "Lookup": ("skylake-avx512", "cascadelake"),
        "": ("skylake-avx512", *_WITH_VPOPCNT),
    },
    "avx512/vnni.cpp": {"": ("cascadelake", *_WITH_VPOPCNT)},
    "avx512/popcount.cpp": {"": _WITH_VPOPCNT},
    "neon/kernels.cpp": {"ThroughFloat": ("cortex-a72",), "": ("cortex-a72", *_WITH_SDOT)},
    "neon/dot.cpp": {"": _WITH_SDOT},
    "neon/i8mm.cpp": {"": _WITH_I8MM},
    "neon/bf16.cpp": {"": _WITH_I8MM},
    "neon/fmlal.cpp": {"": _WITH_I8MM},
    "neon/fp16.cpp": {"": _WITH_SDOT},
}
# Plain C++ for processors whose registers are unknown, and the files that hold no products.
UNCHECKED = ("portable/kernels.cpp", "passes.cpp", "attention.cpp")

_HOT = re.compile(r"(multiply_\w+|Strips|depthwise_row|(matrix_)?peak)<")
_MULTIPLIES = re.compile(
    r"vfmadd|vpmadd|(\{vex\} )?vpdp|vdpbf16|tdp|vpshufb|vpopcnt|fmla|(u?s|bf)(dot|mmla)|cnt"
)
_TILE = re.compile(r"multiply_\w+<(.*), (\d), (\d)(?:, \w+)?>$")


class Timing(NamedTuple):
    loop: Loop
    processor: str
    cycles: float
    limit_cycles: float

    @property
    def share(self) -> float:
        return self.limit_cycles / self.cycles


class Outcome(NamedTuple):
    loops: list[Loop]
    timings: list[Timing]

    @property
    def faults(self) -> list[str]:
        spills = [f"{name(loop)} spills: {len(loop.spills)} stores" for loop in self.loops if loop.spills]
        slow = [
            f"{name(each.loop)} is at {each.share:.0%} on {each.processor}: "
            f"{each.cycles:.1f} cycles where its arithmetic needs {each.limit_cycles:.1f}"
            for each in self.timings
            if each.share < LEAST_SHARE
        ]
        return spills + slow


def name(loop: Loop) -> str:
    """The function, without its namespaces, result and parameters."""
    return re.sub(r"tierbench::|\(anonymous namespace\)::|^\w+ ", "", loop.function).split("(")[0]


def check(path: Path, chosen_by: dict[str, tuple[str, ...]]) -> Outcome:
    loops = [
        loop
        for loop in innermost_loops(path)
        if _HOT.match(name(loop)) and any(map(_MULTIPLIES.match, loop.instructions))
    ]
    main_loops = _main_loops(loops)
    if not main_loops:
        raise RuntimeError(f"{path} holds no full tile's loop, so the patterns here are out of date")
    pairs = [
        (loop, processor)
        for loop in main_loops
        for processor in next(each for word, each in chosen_by.items() if word in name(loop))
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return Outcome(loops, list(pool.map(lambda pair: _time(*pair), pairs)))


def _time(loop: Loop, processor: str) -> Timing:
    return Timing(loop, processor, cycles(loop, processor), cycles(loop.arithmetic(), processor))


def _main_loops(loops: Sequence[Loop]) -> list[Loop]:
    """Of each probe and each kernel's largest tile, the longest loop. Another takes leftover steps."""
    largest: dict[str, tuple[tuple[int, ...], Loop]] = {}
    size: tuple[int, ...]
    for loop in loops:
        if tile := _TILE.match(name(loop)):
            kernel, size = tile[1], (int(tile[2]), int(tile[3]), len(loop.instructions))
        elif name(loop).startswith(("peak", "matrix_peak")):
            kernel, size = name(loop), (len(loop.instructions),)
        else:
            continue
        if kernel not in largest or size > largest[kernel][0]:
            largest[kernel] = size, loop
    return [loop for _, loop in largest.values()]


def build(source: Path, folder: Path, settings: Sequence[str]) -> Iterator[tuple[str, Path]]:
    """Compiles the kernels with the project's own flags. Gives each instruction set's file and its object."""
    configure = ["cmake", "-S", str(source), "-B", str(folder), "-DTIERBENCH_HARNESS=ON", *settings]
    compile_core = ["cmake", "--build", str(folder), "--target", "core", "--parallel", str(os.cpu_count())]
    for command in (configure, compile_core):
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    for path in sorted(folder.glob("CMakeFiles/core.dir/csrc/*/*.o")):
        if not (file := f"{path.parent.name}/{path.stem}").endswith(UNCHECKED):
            yield file, path


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=ROOT, help="the checkout whose kernels are checked")
    parser.add_argument("--toolchain", action="append", choices=TOOLCHAINS, help="by default all; repeats")
    arguments = parser.parse_args(argv)
    rows, faults = [], list[str]()
    for toolchain in arguments.toolchain or TOOLCHAINS:
        folder = arguments.source / "build" / "loops" / toolchain
        for file, path in build(arguments.source, folder, TOOLCHAINS[toolchain]):
            loops, timings = outcome = check(path, CHOSEN_BY[file])
            worst = min(timings, key=lambda each: each.share)
            spilling = sum(bool(loop.spills) for loop in loops)
            counts = (len(loops), spilling, len(timings))
            rows.append([toolchain, file, *map(str, counts), f"{worst.share:.0%} on {worst.processor}"])
            faults += [f"{toolchain}, {file}: {fault}" for fault in outcome.faults]
    print(
        table(("built by", "file", "hot loops", "that spill", "timings", "lowest share of the limit"), rows)
    )
    print(*(f"- {fault}" for fault in faults), sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
