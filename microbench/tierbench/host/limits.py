"""Reads this process's cgroup limits on CPU time and memory, and measures other programs' CPU load.

Cgroups may be of version 1 or 2. A limit may be set on any ancestor of the process's own group, and the
tightest one applies.
"""

import contextlib
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_MIN_MEASURED_CPU_SECONDS = 2.0  # CPU time is counted in ticks, which are too coarse for a shorter span
_NO_LIMIT_BYTES = 2**60  # cgroup v1 writes "no limit" as a number near 2^63


def cpu_quota(root: Path) -> float | None:
    """Returns how many CPUs' worth of time the process may use, or None if there is no quota."""
    quotas = []
    for group in _cgroup_folders(root, "cpu"):
        words = read(group / "cpu.max").split() or [
            read(group / "cpu.cfs_quota_us"),
            read(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_headroom_bytes(root: Path) -> int | None:
    """Returns the bytes that the process can still allocate. Reclaimable page cache counts as free."""
    headrooms = []
    for group in _cgroup_folders(root, "memory"):
        limits = (read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        limit = min((int(text) for text in limits if text.isdecimal()), default=_NO_LIMIT_BYTES)
        if limit >= _NO_LIMIT_BYTES:
            continue
        used = read(group / "memory.current") or read(group / "memory.usage_in_bytes")
        rows = (line.split() for line in read(group / "memory.stat").splitlines())
        stat = {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}
        page_cache = sum(
            stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file")
        )
        headrooms.append(max(0, limit - max(0, int(used) - page_cache if used.isdecimal() else 0)))
    return min(headrooms, default=None)


def read(path: Path) -> str:
    """Returns the text of a file in /proc or /sys, or "" if it is absent or unreadable."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of the process's cgroup and its ancestors, in each hierarchy with the controller."""
    paths = {}
    for line in read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        paths.update(dict.fromkeys(controllers.split(","), path))
    for hierarchy, mounted, mount_point in _cgroup_mounts(root, controller):
        own = PurePosixPath(paths.get(hierarchy) or "/")
        # A container often has its own group mounted as the top of the hierarchy.
        below = own.relative_to(mounted) if own.is_relative_to(mounted) else PurePosixPath()
        for ancestor in (below, *below.parents):
            yield root / mount_point.lstrip("/") / ancestor


def _cgroup_mounts(root: Path, controller: str) -> list[tuple[str, str, str]]:
    """Lists cgroup mounts as (name in /proc/self/cgroup or "" for version 2, mounted group, mount point)."""
    mounts = []
    for line in read(root / "proc/self/mountinfo").splitlines():
        place, kind = (part.split() for part in line.partition(" - ")[::2])
        if len(place) >= 5 and len(kind) >= 3:
            if kind[0] == "cgroup2":
                mounts.append(("", place[3], place[4]))
            elif kind[0] == "cgroup" and controller in kind[2].split(","):
                mounts.append((controller, place[3], place[4]))
    return mounts or [("", "/", "/sys/fs/cgroup"), (controller, "/", f"/sys/fs/cgroup/{controller}")]


def busy_seconds(cpus: Collection[int]) -> float | None:
    """Returns the time that these CPUs have been busy since boot, including time stolen by a hypervisor."""
    try:
        times = psutil.cpu_times(percpu=True)
        parts = ("user", "nice", "system", "steal")
        return float(sum(getattr(times[cpu], part, 0.0) for cpu in cpus for part in parts))
    except (OSError, IndexError):
        return None


@dataclass
class LoadMeter:
    """Measures the share of CPU time that other programs use, which a canary is too short to reveal."""

    offered_seconds: float = 0.0  # the CPU time that was available
    foreign_seconds: float = 0.0  # the part of that time that other programs used

    @contextlib.contextmanager
    def measuring(self, cpus: Collection[int]) -> Iterator[None]:
        before, start, own_start = busy_seconds(cpus), time.monotonic(), time.process_time()
        yield
        after = busy_seconds(cpus)
        if before is not None and after is not None:
            self.offered_seconds += len(cpus) * (time.monotonic() - start)
            self.foreign_seconds += after - before - (time.process_time() - own_start)

    def credit(self, cpu_seconds: float) -> None:
        """Subtracts CPU time that one of tierbench's workers used from other programs' total."""
        self.foreign_seconds -= cpu_seconds

    @property
    def foreign_share(self) -> float | None:
        if self.offered_seconds < _MIN_MEASURED_CPU_SECONDS:
            return None
        return max(0.0, self.foreign_seconds / self.offered_seconds)
