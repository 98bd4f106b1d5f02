"""The processor's instruction sets, and the LLVM target for each."""

import importlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Cpu:
    """An instruction set level.

    It is used in place of the CPU's model name, which would promise features that a hypervisor may have
    masked.
    """

    isa: str
    lanes: int  # 32-bit words in a vector
    registers: int
    level: str = "generic"  # LLVM's name for it
    features: tuple[str, ...] = ()  # LLVM's names for features beyond the level

    @property
    def target(self) -> dict[str, Any]:
        return {"kind": "llvm", "mcpu": self.level, "mattr": [f"+{name}" for name in self.features]}


PORTABLE = Cpu("portable", 4, 16)


def runnable_cpus() -> list[Cpu]:
    """Returns every level that this processor can run, best first."""
    has = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__

    def present(**features: str) -> tuple[str, ...]:
        return tuple(name for name, numpy_name in features.items() if has.get(numpy_name))

    levels = []
    if has.get("AVX512_SKX"):
        extras = present(avx512vnni="AVX512VNNI", avx512vpopcntdq="AVX512VPOPCNTDQ")
        levels.append(Cpu("avx512", 16, 32, "x86-64-v4", extras))
    if has.get("AVX2") and has.get("FMA3"):
        levels.append(Cpu("avx2", 8, 16, "x86-64-v3"))
    if has.get("ASIMD"):
        levels.append(Cpu("neon", 4, 32, features=present(dotprod="ASIMDDP")))
    return [*levels, PORTABLE]
