"""The CPU's data caches, for blocking kernels and for sizing bandwidth probes.

Many Arm boards and virtual machines state no sizes, and a system-level cache is seldom listed at all. Such
levels are found by measuring, since a kernel that ran from one would beat a bound that knew only of DRAM.
"""

import itertools
import json
import os
import platform
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tierbench_kernels.code_cache import cache_folder, keep

_SYSFS = Path("/sys")
_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
# The DRAM buffer is this many times the caches, so even a thrash-resistant cache keeps little of it.
_DRAM_BUFFER_CACHE_MULTIPLE = 8
LEAST_DRAM_BYTES = 256 << 20  # also stands in for caches of unknown size
_USUAL_LEVELS = 3
_MAX_SLOWDOWN_IN_LEVEL = 1.15  # when the buffer's size doubles
_MIN_SLOWDOWN_BETWEEN_LEVELS = 1.3
_SWEEP_MODULE = "tierbench_kernels.backends.native.cache_sweep"
_SWEEP_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class CacheLevel:
    name: str
    capacity_bytes: int
    measured: bool = False


class Cache(NamedTuple):
    """One physical cache."""

    level: int
    capacity_bytes: int
    cpu_list: str  # the CPUs that share it, such as "0-3,8"


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cache_levels(cpus: Sequence[int], sysfs: Path = _SYSFS) -> list[CacheLevel]:
    """Returns each cache level's total capacity over these CPUs, from L1 outwards.

    If the system reports fewer than three levels, the further ones are found by measuring. Nothing is
    measured when another `sysfs` is given, because that describes another machine.
    """
    levels = stated_cache_levels(cpus, sysfs)
    if len(levels) >= _USUAL_LEVELS or sysfs != _SYSFS:
        return levels
    stated_bytes = sum(level.capacity_bytes for level in levels)
    # A boundary near the reported capacity is just a reported level, so it is dropped.
    beyond = [
        boundary for boundary in level_boundaries(_read_rates(tuple(cpus))) if boundary > 1.5 * stated_bytes
    ]
    # A last level that other programs share can show as several plateaus.
    del beyond[_USUAL_LEVELS - len(levels) - 1 : -1]
    for cumulative_bytes in beyond:
        number = int(levels[-1].name.removeprefix("L")) + 1 if levels else 1
        own_bytes = cumulative_bytes - sum(level.capacity_bytes for level in levels)
        levels.append(CacheLevel(f"L{number}", own_bytes, measured=True))
    return levels


def stated_cache_levels(cpus: Sequence[int], sysfs: Path = _SYSFS) -> list[CacheLevel]:
    """Returns only the cache levels whose size the operating system reports."""
    caches = {each for cpu in cpus for each in _listed_caches(cpu, sysfs)}
    if not caches and sys.platform == "darwin":
        return [
            CacheLevel(f"L{level}", size_bytes * -(-len(cpus) // sharers))
            for level, size_bytes, sharers in _apple_caches()
        ]
    return [
        CacheLevel(f"L{level}", sum(each.capacity_bytes for each in caches if each.level == level))
        for level in sorted({each.level for each in caches})
    ]


def caches_of_cpu(cpu: int, sysfs: Path = _SYSFS) -> list[Cache]:
    """Returns the data caches that the system states for one CPU. macOS states those of its fastest cores."""
    caches = _listed_caches(cpu, sysfs)
    if not caches and sys.platform == "darwin":
        return [
            Cache(level, size_bytes, f"0-{sharers - 1}") for level, size_bytes, sharers in _apple_caches()
        ]
    return caches


def _listed_caches(cpu: int, sysfs: Path) -> list[Cache]:
    caches = []
    for index in (sysfs / f"devices/system/cpu/cpu{cpu}/cache").glob("index*"):
        try:
            kind, level, size, sharers = (
                (index / name).read_text().strip() for name in ("type", "level", "size", "shared_cpu_list")
            )
            size_bytes = int(size.rstrip("KMG")) * _UNITS.get(size[-1:], 1)
            if kind != "Instruction" and size_bytes:
                caches.append(Cache(int(level), size_bytes, sharers))
        except (OSError, ValueError):
            continue  # some Arm boards list a cache without its size
    return sorted(caches)


def cache_bytes(cpus: Sequence[int]) -> int:
    """Returns the total capacity of these CPUs' caches."""
    return sum(level.capacity_bytes for level in cache_levels(cpus))


def dram_buffer_bytes(cpus: Sequence[int]) -> int:
    """Returns the size of the buffer that a worker reads to probe DRAM and to empty these CPUs' caches."""
    stated_bytes = sum(level.capacity_bytes for level in stated_cache_levels(cpus))
    return max(_DRAM_BUFFER_CACHE_MULTIPLE * stated_bytes, LEAST_DRAM_BYTES)


def level_boundaries(rates: Mapping[int, float]) -> list[int]:
    """Returns the cumulative capacity at each cache level, given read rates by buffer size.

    There must be two sizes per doubling. Each plateau of the rates is a level, and the last is main memory. A
    boundary errs on the large side, which only shortens a bound.
    """
    sizes = sorted(rates)
    # A disturbance only slows a read, and no size is truly slower than a larger one.
    best = list(itertools.accumulate((rates[size] for size in reversed(sizes)), max))[::-1]
    plateaus: list[int] = []  # the index at which each begins
    for index in range(len(sizes) - 2):
        is_flat = best[index] <= _MAX_SLOWDOWN_IN_LEVEL * best[index + 2]
        if is_flat and (not plateaus or _MIN_SLOWDOWN_BETWEEN_LEVELS * best[index] < best[plateaus[-1]]):
            plateaus.append(index)
    boundaries = []
    for start, following in itertools.pairwise(plateaus):
        end = next(
            index
            for index in range(start, following + 1)
            if _MIN_SLOWDOWN_BETWEEN_LEVELS * best[index] < best[start]
        )
        # On a long slope, part of each buffer still came from a cache, or it would have been read slower.
        cached = (sizes[index] * (1 - best[following] / best[index]) for index in range(end, following))
        boundaries.append(round(max([sizes[end], *cached])))
    return boundaries


@cache
def _read_rates(cpus: tuple[int, ...]) -> dict[int, float]:
    """Returns the measured read rate for each buffer size, or an empty dict if measuring fails.

    The rates are cached on disk until the next boot, so that all runs and workers agree.
    """
    facts = [platform.node(), platform.release()]
    with suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    folder = cache_folder("caches", [*facts, str(sorted(cpus))], [Path(__file__)])
    path = folder / "read_rates.json"
    with suppress(OSError, ValueError):
        return _parse_rates(path.read_bytes())
    try:
        output = subprocess.run(
            [sys.executable, "-m", _SWEEP_MODULE, *map(str, cpus)],
            cwd=folder,  # -m imports from the working folder too
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            timeout=_SWEEP_TIMEOUT_SECONDS,
            check=True,
        ).stdout
        rates = _parse_rates(output)
    except (OSError, ValueError, subprocess.SubprocessError):
        return {}
    keep(path, output)
    return rates


def _parse_rates(content: bytes) -> dict[int, float]:
    return {int(size): float(rate) for size, rate in json.loads(content).items()}


def _apple_caches() -> list[tuple[int, int, int]]:
    """Returns each cache's level, its bytes, and the number of CPUs that share it."""
    names = [f"hw.perflevel0.{name}" for name in ("l1dcachesize", "l2cachesize", "cpusperl2")]
    try:
        output = subprocess.run(["/usr/sbin/sysctl", "-n", *names], capture_output=True, check=True).stdout
        l1_bytes, l2_bytes, sharers = map(int, output.split())
    except (OSError, ValueError, subprocess.CalledProcessError):
        return []
    return [(1, l1_bytes, 1), (2, l2_bytes, sharers)]
