"""Kernels in Apache TVM's TensorIR, compiled for this processor, scheduled by hand or by MetaSchedule."""

import sys

from tierbench_kernels.backend import Backend, Options, UnavailableError
from tierbench_kernels.backends.peer import require
from tierbench_kernels.backends.tvm.cpu import runnable_cpus
from tierbench_kernels.backends.tvm.imports import standing_in


def create(options: Options) -> Backend:
    excepthook = sys.excepthook  # importing TVM installs a hook that ends every child process
    try:
        with standing_in("torch", None):
            tvm = require("tvm", options, 'pip install ".[tvm]" in a checkout of tierbench')
    finally:
        sys.excepthook = excepthook
    from tierbench_kernels.backends.tvm.backend import TvmBackend

    if tvm.support.cc.get_cc() is None:
        raise UnavailableError(
            "tvm links its kernels with a C compiler, and found none; install gcc or clang"
        )
    return TvmBackend(options, runnable_cpus()[0])
