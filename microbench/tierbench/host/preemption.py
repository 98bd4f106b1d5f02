"""Measures how much of each sample a worker's threads spent preempted, that is, waiting for a CPU.

A thread's CPU clock says how long it was off its CPU, but not why. It may have slept, as an idle thread
pool does, and that is part of the work. So the scheduler's counters are read around each visit (one case's
turn in a round):

- A thread that never slept lost all of its time off the CPU: to another program, to its cgroup's quota, or
  to a hypervisor, where the kernel accounts for stolen time.
- A thread that slept lost no more than it waited on a run queue. If it is still waiting, the kernel has
  not counted that wait yet, so all its time off the CPU is lost. A work-stealing pool can finish without it.

Threads wait for each other, so a sample lost as much as its most delayed thread. Only the clocks are read
between samples, since reading the counters takes so long that a spinning pool would fall asleep.
"""

import contextlib
import os
import re
import resource
import threading
import time
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

# Set this variable to keep every sample. It is for tests, which share their CPUs and assert no speed.
_KEEP_DISTURBED_VARIABLE = "TIERBENCH_KEEP_DISTURBED"
_THREADS_FOLDER = Path("/proc/self/task")
_STATE_AND_SLEEPS = re.compile(rb"\nState:\s*(\w).*\nvoluntary_ctxt_switches:\s*(\d+)", re.DOTALL)
_CPU_WAKEUP_SECONDS = 1e-4  # an idle CPU may take this long to wake; another program's time slice is longer
# Limits the cost of `finding_threads`, as a library may keep hundreds of thread pools.
_THREADS_PER_SEARCH = 100


class Counters(NamedTuple):
    """The scheduler's totals for one thread, since it started."""

    cpu_seconds: float
    waited_seconds: float  # on a run queue; a wait is counted only when it ends
    time_slices: int
    sleeps: int
    runnable: bool


class Span(NamedTuple):
    """The wall time and the threads' CPU clocks around one sample."""

    seconds: float
    spare_seconds: float  # the time on all the worker's CPUs that none of its threads used
    cpu_before: dict[int, float]  # CPU seconds, by thread ID
    cpu_after: dict[int, float]


def lost_share(span: Span, before: dict[int, Counters], after: dict[int, Counters]) -> float:
    """Returns the share of a sample lost to preemption, given the threads' counters around its visit."""
    lost_seconds = 0.0
    for thread in span.cpu_before.keys() & span.cpu_after.keys() & before.keys() & after.keys():
        first, last = before[thread], after[thread]
        off_seconds = span.seconds - (span.cpu_after[thread] - span.cpu_before[thread])
        stayed_awake = span.cpu_before[thread] > first.cpu_seconds and last.sleeps == first.sleeps
        still_waits = last.cpu_seconds == span.cpu_after[thread]
        if not (last.runnable and (stayed_awake or still_waits)):
            waking_seconds = _CPU_WAKEUP_SECONDS * (last.time_slices - first.time_slices)
            off_seconds = min(off_seconds, last.waited_seconds - first.waited_seconds - waking_seconds)
        lost_seconds = max(lost_seconds, off_seconds)
    # Where the worker kept all of its CPUs busy, its threads were only waiting for each other.
    return max(min(lost_seconds, span.spare_seconds), 0.0) / span.seconds


class PreemptionDetector:
    """Finds samples that were preempted. This base class finds none, as suits an accelerator's cases."""

    @contextlib.contextmanager
    def visit(self) -> Iterator[list[float]]:
        """Yields a list that is filled on exit with each sample's preempted share, if that is known."""
        yield []

    @contextlib.contextmanager
    def finding_threads(self) -> Iterator[None]:
        """Starts to track the threads that run in this block.

        A thread that runs in a sample stays tracked.
        """
        yield

    @contextlib.contextmanager
    def sample(self) -> Iterator[None]:
        yield


def preemption_detector(cpus: int) -> PreemptionDetector:
    """Returns the best detector that this system supports, for one case on a worker with `cpus` CPUs."""
    if os.environ.get(_KEEP_DISTURBED_VARIABLE):
        return PreemptionDetector()
    if _has_counters():
        return _ThreadDetector(cpus)
    return _ProcessDetector() if cpus == 1 else PreemptionDetector()


class _ThreadDetector(PreemptionDetector):
    def __init__(self, cpus: int) -> None:
        self._cpus = cpus
        self._threads = [threading.get_native_id()]
        self._seen_working = set(self._threads)
        self._searches_to_skip = 0
        self._before: dict[int, Counters] = {}
        self._spans: list[Span] = []

    @contextlib.contextmanager
    def visit(self) -> Iterator[list[float]]:
        shares: list[float] = []
        self._before, self._spans = _read_counters(self._threads), []
        yield shares
        after = _read_counters(self._threads)
        for span in self._spans:
            shares.append(lost_share(span, self._before, after))
            self._seen_working.update(t for t, cpu in span.cpu_after.items() if cpu != span.cpu_before.get(t))
        # Drop other cases' threads, which run briefly when the worker wakes and would slow each reading.
        self._threads = [t for t, counters in after.items() if t in self._seen_working or counters.runnable]

    @contextlib.contextmanager
    def finding_threads(self) -> Iterator[None]:
        if self._searches_to_skip:
            self._searches_to_skip -= 1
            yield
            return
        before = _cpu_seconds(_all_threads())
        yield
        after = _cpu_seconds(set(_all_threads()).difference(self._threads))
        found = _read_counters(thread for thread, seconds in after.items() if seconds != before.get(thread))
        if len(self._threads) + len(found) < self._cpus:  # a pool thread may never have got a CPU
            others = _read_counters(sorted(after.keys() - found.keys())[-_THREADS_PER_SEARCH:])
            found |= {thread: counters for thread, counters in others.items() if counters.runnable}
        self._threads += found
        self._before |= found
        self._searches_to_skip = len(before) // _THREADS_PER_SEARCH

    @contextlib.contextmanager
    def sample(self) -> Iterator[None]:
        # Reading this thread's own CPU clock may end its time slice, so that is read first and last.
        opened = time.perf_counter()
        cpu_before = _cpu_seconds(self._threads)
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        cpu_after = _cpu_seconds(reversed(self._threads))
        # The process's CPU clock cannot be used, as it lags by up to a tick for threads on other CPUs.
        used_seconds = sum(cpu - cpu_before.get(thread, cpu) for thread, cpu in cpu_after.items())
        spare_seconds = self._cpus * (time.perf_counter() - opened) - used_seconds
        self._spans.append(Span(seconds, spare_seconds, cpu_before, cpu_after))


class _ProcessDetector(PreemptionDetector):
    """A fallback for systems without per-thread counters, such as macOS.

    It detects preemption only of a single thread that never slept.
    """

    def __init__(self) -> None:
        self._shares: list[float] = []

    @contextlib.contextmanager
    def visit(self) -> Iterator[list[float]]:
        self._shares = []
        yield self._shares

    @contextlib.contextmanager
    def sample(self) -> Iterator[None]:
        before, cpu_before = resource.getrusage(resource.RUSAGE_SELF), time.process_time()
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        used_seconds, after = time.process_time() - cpu_before, resource.getrusage(resource.RUSAGE_SELF)
        preempted = after.ru_nivcsw > before.ru_nivcsw and after.ru_nvcsw == before.ru_nvcsw
        self._shares.append(max(1 - used_seconds / seconds, 0.0) if preempted else 0.0)


@cache
def _has_counters() -> bool:
    """Whether the kernel keeps scheduler statistics. If not, `schedstat` is missing or holds zeros."""
    own = _read_counters([threading.get_native_id()]) if _THREADS_FOLDER.is_dir() else {}
    return any(each.time_slices for each in own.values())


def _all_threads() -> Iterator[int]:
    return map(int, os.listdir(_THREADS_FOLDER))  # noqa: PTH208 - a Path for each costs more than its clock


def _cpu_seconds(threads: Iterable[int]) -> dict[int, float]:
    """Returns the CPU time of each of these threads that is still alive."""
    found = {}
    for thread in threads:
        try:
            # Linux's clock for a thread, as pthread_getcpuclockid makes it. Unlike /proc, it never lags.
            found[thread] = time.clock_gettime(~thread << 3 | 6)
        except OSError:
            continue
    return found


def _read_counters(threads: Iterable[int]) -> dict[int, Counters]:
    found = {}
    # `schedstat` is read last, so that it counts a wait that ends between the readings.
    for thread, cpu_seconds in _cpu_seconds(threads).items():
        with contextlib.suppress(OSError, ValueError):  # the thread has ended
            if status := _STATE_AND_SLEEPS.search(_read(f"{_THREADS_FOLDER}/{thread}/status")):
                _, waited, slices = map(int, _read(f"{_THREADS_FOLDER}/{thread}/schedstat").split())
                found[thread] = Counters(cpu_seconds, waited / 1e9, slices, int(status[2]), status[1] == b"R")
    return found


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - at half the cost of Path.read_bytes
        return file.read()
