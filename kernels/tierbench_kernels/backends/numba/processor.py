"""The processor that Numba compiles for: this one, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES is set."""

from dataclasses import dataclass
from functools import cache

from numba.core.registry import cpu_target


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: frozenset[str]

    @property
    def isa(self) -> str:
        if self.triple.startswith(("aarch64", "arm64")):
            return "neon"
        if not self.triple.startswith("x86_64"):
            return "portable"
        return "avx512" if "avx512bw" in self.features else "avx2" if "avx2" in self.features else "sse2"

    @property
    def lanes(self) -> int:
        """The number of 32-bit words in a vector."""
        return {"avx512": 16, "avx2": 8}.get(self.isa, 4)

    @property
    def registers(self) -> int:
        return 32 if self.isa in ("avx512", "neon") else 16


@cache
def target_processor() -> Processor:
    triple, name, flags = cpu_target.target_context.codegen().magic_tuple()
    features = {flag[1:] for flag in flags.split(",") if flag.startswith("+")}
    if name.startswith("apple-m"):  # LLVM may list no features on macOS
        features.add("dotprod")
    return Processor(triple, name, frozenset(features))
