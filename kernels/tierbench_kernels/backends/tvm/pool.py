"""A TVM thread pool of any size that does not change the calling thread's affinity.

TVM gives each calling thread one pool, fixes its size for good, and changes that thread's affinity. So the
backend makes its parallel calls from a thread of its own.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import tvm

from tierbench_kernels.backend import Options

_Result = TypeVar("_Result")
_ONE_CPU_EACH = -2  # an affinity mode of TVM's
# About a millisecond; by default, idle workers would keep spinning during another backend's samples.
_SPIN_COUNT = "4000"
_start_lock = threading.Lock()


class Pool:
    def __init__(self, options: Options) -> None:
        self.threads = options.threads
        self._options = options
        self._executor: ThreadPoolExecutor | None = None
        self._process = 0
        self._thread = threading.local()

    def run(self, call: Callable[[], _Result]) -> _Result:
        if self.threads == 1 or getattr(self._thread, "leads", False):
            return call()
        if self._executor is None or self._process != os.getpid():  # threads don't survive a fork
            self._executor = ThreadPoolExecutor(
                1, "tierbench-tvm", _start_workers, (self._options, self._thread)
            )
            self._process = os.getpid()
        return self._executor.submit(call).result()


def _start_workers(options: Options, thread: threading.local) -> None:
    """Starts the workers of the calling thread's TVM pool."""
    thread.leads = True
    configure = tvm.get_global_func("runtime.config_threadpool")
    cpus = [str(cpu) for cpu in options.cpus or range(options.threads)]
    with _start_lock, _environment(TVM_BIND_THREADS="0", TVM_THREAD_POOL_SPIN_COUNT=_SPIN_COUNT):
        configure(_ONE_CPU_EACH, options.threads, cpus)
        # Once a task has run on every worker, they have all read the environment.
        nothing = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
        ctypes.CDLL(None).TVMBackendParallelLaunch(nothing, None, 0)
        if options.cpus and hasattr(os, "sched_setaffinity"):
            os.environ["TVM_BIND_THREADS"] = "1"
            configure(_ONE_CPU_EACH, options.threads, cpus)
            os.sched_setaffinity(0, options.cpus[:1])


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
