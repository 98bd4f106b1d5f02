"""The backends that the contract is held against.

By default they are every backend that runs here, `native` once per instruction set, and `cython` once per
build. With TIERBENCH_HARNESS set to a command, they are that program's instruction sets instead.
"""

import os
from functools import cache

import harness
from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.backends.cython.sets import build_for, nearest_set
from tierbench_kernels.backends.native import _native
from tierbench_kernels.registry import backend_names, open_backend

HARNESS = os.environ.get("TIERBENCH_HARNESS")
BY_INSTRUCTION_SET = ("native", "cython")
APART = ("fpga",)  # tests/kernels/fpga holds it to the same contract, with stalls on its streams


@cache
def target_names():
    if HARNESS:
        return [f"native:{isa}" for isa in harness.instruction_sets(HARNESS)]
    sets = _native.instruction_sets()
    cython_sets = {build_for(isa): nearest_set(isa) for isa in sets}.values()
    names = [*(f"native:{isa}" for isa in sets), *(f"cython:{isa}" for isa in cython_sets)]
    for name in sorted(set(backend_names()) - {*BY_INSTRUCTION_SET, *APART}):
        try:
            open_backend(name)
        except UnavailableError:
            continue
        names.append(name)
    return names


@cache
def open_target(name, threads):
    if HARNESS:
        return harness.HarnessBackend(HARNESS, name.partition(":")[2], threads)
    return open_backend(name, threads)


def may_decline(name, problem):
    """What a library lacks (docs/reference/backends.md). test_peers.py has the binary cases OpenVINO runs."""
    sums_in_fp32 = name == "openvino" or (name, problem.kind) == ("torch", "conv")
    too_deep = sums_in_fp32 and problem.precision == "int8" and problem.depth > 1024
    return too_deep or (name, problem.precision) == ("openvino", "binary")
