"""The processor's instruction sets, and the LLVM target for each."""

from dataclasses import dataclass
from typing import Any

from tierbench_kernels.backends.native import _native
from tierbench_kernels.backends.peer import on_arm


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
    has = _native.cpu_features()

    def present(**features: str) -> tuple[str, ...]:
        return tuple(llvm_name for llvm_name, name in features.items() if name in has)

    levels = []
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= has:
        extras = present(avx512vnni="avx512_vnni", avx512vpopcntdq="avx512_vpopcntdq")
        levels.append(Cpu("avx512", 16, 32, "x86-64-v4", extras))
    if {"avx2", "fma", "f16c"} <= has:
        levels.append(Cpu("avx2", 8, 16, "x86-64-v3"))
    if on_arm():
        levels.append(Cpu("neon", 4, 32, features=present(dotprod="asimddp")))
    return [*levels, PORTABLE]
