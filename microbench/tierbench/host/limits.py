"""What keeps CPU time and memory from this process: the limits of its cgroup, and other programs' load.

Cgroups may be of version 1 or 2. A limit may sit on any ancestor of the process's own group, and the
tightest one wins.
"""

import contextlib
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_SHORTEST_SECONDS = 2.0  # CPU time is counted in ticks, which are too coarse for a shorter span
_NO_LIMIT_BYTES = 2**60  # version 1 spells "none" as a number near 2^63


def cpu_quota(root: Path) -> float | None:
    """Returns how many CPUs' worth of time the process may use, or None if there is no quota."""
    quotas = []
    for group in _groups(root, "cpu"):
        words = read(group / "cpu.max").split() or [
            read(group / "cpu.cfs_quota_us"),
            read(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_headroom_bytes(root: Path) -> int | None:
    """Returns what the process can still allocate. Page cache counts as free, as the kernel reclaims it."""
    headrooms = []
    for group in _groups(root, "memory"):
        limits = (read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        limit = min((int(text) for text in limits if text.isdecimal()), default=_NO_LIMIT_BYTES)
        if limit >= _NO_LIMIT_BYTES:
            continue
        used = read(group / "memory.current") or read(group / "memory.usage_in_bytes")
        rows = (line.split() for line in read(group / "memory.stat").splitlines())
        stat = {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}
        files = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
        headrooms.append(max(0, limit - max(0, int(used) - files if used.isdecimal() else 0)))
    return min(headrooms, default=None)


def read(path: Path) -> str:
    """Returns the text of a file in /proc or /sys, or "" if it is absent or unreadable."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of the process's cgroup and its ancestors, in each hierarchy with the controller."""
    paths = {}
    for line in read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        paths.update(dict.fromkeys(controllers.split(","), path))
    for hierarchy, mounted, mount_point in _mounts(root, controller):
        own = PurePosixPath(paths.get(hierarchy) or "/")
        # A container often has its own group mounted as the top of the hierarchy.
        below = own.relative_to(mounted) if own.is_relative_to(mounted) else PurePosixPath()
        for ancestor in (below, *below.parents):
            yield root / mount_point.lstrip("/") / ancestor


def _mounts(root: Path, controller: str) -> list[tuple[str, str, str]]:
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
    """Measures the share of the CPUs that other programs use. The canary is too short to show that."""

    offered_seconds: float = 0.0  # the CPU time that was available
    foreign_seconds: float = 0.0  # and the part of it that other programs used

    @contextlib.contextmanager
    def measuring(self, cpus: Collection[int]) -> Iterator[None]:
        before, start, own_start = busy_seconds(cpus), time.monotonic(), time.process_time()
        yield
        after = busy_seconds(cpus)
        if before is not None and after is not None:
            self.offered_seconds += len(cpus) * (time.monotonic() - start)
            self.foreign_seconds += after - before - (time.process_time() - own_start)

    def credit(self, cpu_seconds: float) -> None:
        """Counts this CPU time as the benchmark's own, because one of its workers used it."""
        self.foreign_seconds -= cpu_seconds

    @property
    def foreign_share(self) -> float | None:
        if self.offered_seconds < _SHORTEST_SECONDS:
            return None
        return max(0.0, self.foreign_seconds / self.offered_seconds)
