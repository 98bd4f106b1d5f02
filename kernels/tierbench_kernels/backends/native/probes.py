"""Calls that measure the processor itself: its roofs, clock and memory, and whether it is at full speed."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from tierbench_kernels.backend import Call, Probe
from tierbench_kernels.backends.native import _native
from tierbench_kernels.backends.native.machine import choose_isa, cpus_in_use, machine
from tierbench_kernels.caches import LEAST_DRAM_BYTES, cache_bytes, cache_levels, dram_buffer_bytes
from tierbench_kernels.precision import NETWORK_PRECISIONS, Array

_READ_STYLES = ("read", "read, four streams", "read, prefetched")  # the order of ProductKernels::read
_COMPUTE_REPEATS = 1 << 16  # of a tile's 12 or 24 multiplications: about half a millisecond
_CANARY_REPEATS = 1 << 13
_CACHE_READ_BYTES = 64 << 20  # per thread and call
_DRAM_READ_BYTES = 32 << 20
_EVICTION_OVER_CACHES = 3
_WORKING_SET_READ_BYTES = 16 << 20  # per thread: a smaller working set is read several times over
_HUGE_PAGES_SHARE = 0.9  # a buffer with this much of it on huge pages counts as being on them
_MEMORY_SUMMARY = Path("/proc/self/smaps_rollup")


def roof_probes(isa: str, threads: int, cpus: tuple[int, ...] | None) -> list[Probe]:
    processor = machine(isa, threads, cpus)
    probes = []
    for precision in NETWORK_PRECISIONS:
        call = partial(processor.compute, precision, _COMPUTE_REPEATS)
        probes.append(Probe("compute", precision, call, 2 * call(), processor.variant(precision)))
        if variant := processor.second_variant(precision):
            call = partial(processor.second_compute, precision, _COMPUTE_REPEATS)
            probes.append(Probe("compute", precision, call, 2 * call(), variant))

    def add_reads(name: str, memory: _native.ReadProbe, size: int, repeats: int, holds: int | None) -> None:
        # The plain loop is enough for the nearest caches. Beyond them, the best style varies by processor.
        for index, style in enumerate(_READ_STYLES[:1] if name in ("L1", "L2") else _READ_STYLES):
            call = partial(memory.read, index, size, repeats)
            probes.append(Probe("bandwidth", name, call, call(), f"{isa} {style}", holds))

    nearer: list[int] = []
    for level in cache_levels(cpus_in_use(threads, cpus)):
        # Past all that the nearer levels hold, and at most halfway into this one. A level that is no larger
        # than those is a victim cache, and holds only what they do not.
        size = sum(nearer) + level.capacity_bytes // 2
        size = (min(size, 4 * max(nearer)) if nearer else size) // threads
        repeats = max(_CACHE_READ_BYTES // size, 1)
        add_reads(level.name, _native.ReadProbe(processor, size), size, repeats, level.capacity_bytes)
        nearer.append(level.capacity_bytes)
    add_reads("DRAM", _dram(isa, threads, cpus), _DRAM_READ_BYTES, 1, None)
    return probes


def measure_clock(isa: str, cpus: tuple[int, ...], precision: str | None) -> tuple[float, float | None]:
    """Returns the first CPU's hertz and operations per cycle, while all of them compute in this precision.

    Without a precision they run scalar code, and there are no operations to count.
    """
    hertz, macs_per_cycle = _native.measure_clock(machine(isa, len(cpus), cpus), precision)
    return hertz, 2 * macs_per_cycle if precision else None


class WorkingSets:
    """Times memory with a working set of any size, which is the start of each thread's DRAM buffer."""

    def __init__(self, isa: str, threads: int, cpus: tuple[int, ...] | None) -> None:
        self._machine = machine(isa, threads, cpus)
        self._buffers = _dram(isa, threads, cpus).buffers()

    def wake_threads(self) -> None:
        self._machine.compute("fp32", _CANARY_REPEATS)

    def read_seconds(self, thread_bytes: int) -> float:
        """Returns the time in which every thread reads its working set once, in the fastest style."""
        sets, repeats = self._first(thread_bytes), max(_WORKING_SET_READ_BYTES // thread_bytes, 1)
        _native.time_reads(self._machine, sets, 0, repeats)  # fills the caches
        styles = range(len(_READ_STYLES))
        return min(_native.time_reads(self._machine, sets, style, repeats) for style in styles) / repeats

    def load_seconds(self, thread_bytes: int) -> float:
        """Returns the latency of one load at a random place in the calling thread's working set."""
        return _native.time_dependent_load(self._first(thread_bytes)[0])

    def has_huge_pages(self) -> bool | None:
        """Whether Linux gave the buffers the huge pages that they asked for, or None if it does not say.

        It is judged from the whole process, in which nothing else is nearly as large.
        """
        try:
            huge = re.search(r"^AnonHugePages:\s*(\d+) kB", _MEMORY_SUMMARY.read_text(), re.MULTILINE)
        except OSError:
            return None
        buffer_bytes = sum(buffer.nbytes for buffer in self._buffers)
        return 1024 * int(huge[1]) >= _HUGE_PAGES_SHARE * buffer_bytes if huge else None

    def _first(self, thread_bytes: int) -> list[Array]:
        if thread_bytes > self._buffers[0].nbytes:
            raise ValueError(f"a working set of {thread_bytes} bytes is larger than the buffer")
        return [buffer[:thread_bytes] for buffer in self._buffers]


def canary() -> Call:
    """A short, fixed burst of arithmetic on the calling thread."""
    return partial(machine(choose_isa(None), 1, None).compute, "fp32", _CANARY_REPEATS)


def evictor(threads: int, cpus: Sequence[int] | None) -> Call:
    """A call that pushes everything else out of these threads' caches."""
    pinned = None if cpus is None else tuple(cpus)
    size = _EVICTION_OVER_CACHES * cache_bytes(cpus_in_use(threads, pinned)) or LEAST_DRAM_BYTES
    return partial(_dram(choose_isa(None), threads, pinned).read, 0, size // threads, 1)


@cache
def _dram(isa: str, threads: int, cpus: tuple[int, ...] | None) -> _native.ReadProbe:
    size = dram_buffer_bytes(cpus_in_use(threads, cpus))
    return _native.ReadProbe(machine(isa, threads, cpus), size // threads)
