"""Finds the build of the kernels that suits an instruction set."""

import importlib
from functools import cache

from tierbench_kernels.backends.cython.layout import Kernel
from tierbench_kernels.backends.native import _native

# By family, lowest level first. `native` lists the levels that run here in the same order.
_MODULES = {
    "portable": ("_portable",),
    "avx2": ("_avx2",),
    "avx512": ("_avx512_base", "_avx512_vnni", "_avx512_popcount"),
    "neon": ("_neon_base", "_neon_dot"),
}


@cache
def kernels_for(isa: str) -> dict[str, Kernel]:
    family = isa.partition("-")[0]
    levels = [name for name in _native.instruction_sets() if name.startswith(family)]
    module = importlib.import_module(f"{__package__}.{_MODULES[family][levels.index(isa)]}")
    return {name: Kernel(**fields) for name, fields in module.KERNELS.items()}
