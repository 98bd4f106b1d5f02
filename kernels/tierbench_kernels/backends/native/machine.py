"""Chooses the instruction set, and keeps one thread pool for each way of using the processor."""

import os
from collections.abc import Sequence
from functools import cache

from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.backends.native import _native
from tierbench_kernels.caches import allowed_cpus, stated_cache_levels
from tierbench_kernels.precision import NETWORK_PRECISIONS

_KNOWN_SETS = (
    "portable",
    *("avx2", "avx2-vnni", "avx512-base", "avx512-vnni", "avx512", "amx"),
    *("neon-base", "neon-sdot", "neon"),
)
_USUAL_L2_BYTES = 512 << 10
_L2_BYTES_RANGE = (256 << 10, 2 << 20)  # a larger L2 is shared by a cluster, and slower


def choose_isa(selector: str | None, backend: str = "native") -> str:
    """The selector's instruction set, or else TIERBENCH_ISA's, or else the best."""
    supported = _native.instruction_sets()
    name = (selector or os.environ.get("TIERBENCH_ISA", "")).strip().lower() or supported[-1]
    source = f"{backend}:{selector}" if selector else f"TIERBENCH_ISA={name}"
    if name not in _KNOWN_SETS:
        raise ValueError(f"{source}: no such instruction set; this processor runs {', '.join(supported)}")
    if name not in supported:
        raise UnavailableError(f"{source}: this processor runs only {', '.join(supported)}")
    return name


def check_isa(isa: str) -> None:
    """Raises UnavailableError if kernels that have only ever been emulated are wrong on this processor."""
    if wrong := _wrong_precisions(isa):
        right = next(name for name in reversed(_native.instruction_sets()) if not _wrong_precisions(name))
        raise UnavailableError(
            f"the {isa} kernels give wrong results in {', '.join(wrong)} on this processor, which is a bug "
            f"in tierbench; set TIERBENCH_ISA={right} to use slower kernels that are right"
        )


@cache
def _wrong_precisions(isa: str) -> list[str]:
    return [
        precision
        for precision in NETWORK_PRECISIONS
        if _native.only_emulated(isa, precision) and not _native.agrees_with_portable(isa, precision)
    ]


def cpus_in_use(threads: int, cpus: Sequence[int] | None) -> Sequence[int]:
    return cpus or allowed_cpus()[:threads]


@cache
def machine(isa: str, threads: int, cpus: tuple[int, ...] | None) -> _native.Machine:
    """Shared by all layers, since a pool for each would leave its helpers spinning through the next."""
    used = cpus_in_use(threads, cpus)
    shares = [level.capacity_bytes // len(used) for level in stated_cache_levels(used) if level.name == "L2"]
    low, high = _L2_BYTES_RANGE
    return _native.Machine(
        isa, threads, cpus or (), min(max(shares[0] if shares else _USUAL_L2_BYTES, low), high)
    )
