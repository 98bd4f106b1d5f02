"""Runs a kernel on plain Python threads, which works because the kernel releases the GIL.

`parallel=True` would share one pool with the user's own code, cap it at the CPU count, and, depending on the
threading layer that is installed, abort on a call from two threads or after a fork.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from tierbench_kernels.backends.host import aligned_empty
from tierbench_kernels.backends.numba.compiler import Kernel
from tierbench_kernels.precision import Array


class _Scratch(threading.local):
    memory: Array = np.empty(0, np.uint8)


_scratch = _Scratch()


class ThreadPool:
    """A thread pool in which the calling thread works too.

    With `cpus`, the first CPU is left for the caller, and each other thread is pinned to one of the rest.
    """

    def __init__(self, threads: int, cpus: Sequence[int] | None) -> None:
        self._threads, self._cpus = threads, cpus or ()
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork copies no threads

    def run(self, threads: int, kernel: Kernel, scratch_bytes: int, *arguments: object) -> None:
        """Calls `kernel(*arguments, counter, scratch)` on each thread; the counter shares out the tasks."""
        job = (kernel, scratch_bytes, (*arguments, np.zeros(1, np.int64)))
        if threads == 1:
            return _work(*job)
        pool = self._executor()
        helpers = [pool.submit(_work, *job) for _ in range(threads - 1)]
        _work(*job)
        for helper in helpers:
            if not helper.cancel():  # a thread that has not started yet would find no task left
                helper.result()

    def _executor(self) -> ThreadPoolExecutor:
        process = os.getpid()
        if process not in self._pools:
            free_cpus = iter(self._cpus[1:])
            self._pools[process] = ThreadPoolExecutor(
                self._threads - 1, "tierbench-numba", _pin, (free_cpus,)
            )
        return self._pools[process]


def _work(kernel: Kernel, scratch_bytes: int, arguments: tuple[object, ...]) -> None:
    if len(_scratch.memory) < scratch_bytes:
        _scratch.memory = aligned_empty((scratch_bytes,), np.dtype(np.uint8))
    kernel(*arguments, _scratch.memory)


def _pin(free_cpus: Iterator[int]) -> None:
    cpu = next(free_cpus, None)
    if cpu is not None and hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # if refused, the thread runs unpinned
            os.sched_setaffinity(0, [cpu])
