"""Finds the build of the kernels that suits an instruction set."""

import importlib
from functools import cache

from tierbench_kernels.backends.cython.layout import Kernel
from tierbench_kernels.backends.native import _native

# For each instruction set, Cython's builds with the features that each needs beyond that set's, best first.
_BUILDS: dict[str, dict[str, set[str]]] = {
    "portable": {"_portable": set()},
    "avx2": {"_avx2": set()},
    "avx512-base": {"_avx512_base": set()},
    "avx512-vnni": {"_avx512_vnni": set()},
    "avx512": {
        "_avx512_popcount": {"avx512_vnni", "avx512_vpopcntdq"},
        "_avx512_vnni": {"avx512_vnni"},
        "_avx512_base": set(),
    },
    "neon-base": {"_neon_base": set()},
    "neon": {"_neon_dot": {"asimddp"}, "_neon_base": set()},
}
# Cython has no kernels for what these sets add, so it uses the set that each builds on.
_NARROWER = {"avx2-vnni": "avx2", "amx": "avx512", "neon-sdot": "neon"}


def nearest_set(isa: str) -> str:
    """Returns the instruction set that Cython's kernels use where `native` would use `isa`."""
    return _NARROWER.get(isa, isa)


def build_for(isa: str) -> str:
    """Returns the name of the module that holds a set's kernels on this processor."""
    return next(name for name, needs in _BUILDS[nearest_set(isa)].items() if needs <= _native.cpu_features())


@cache
def kernels_for(isa: str) -> dict[str, Kernel]:
    module = importlib.import_module(f"{__package__}.{build_for(isa)}")
    return {name: Kernel(**fields) for name, fields in module.KERNELS.items()}
