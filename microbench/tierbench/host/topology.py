"""Reads each CPU's core, socket, NUMA node and core type from Linux's sysfs, and orders CPUs for workers."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from tierbench.host.limits import read
from tierbench.results.machine import Cpu

# Five digits are more than any kernel allows, and keep a mistyped range from filling memory.
_CPU_RANGE = re.compile(r"\s*([0-9]{1,5})(?:-([0-9]{1,5}))?\s*")
# An Intel hybrid has a PMU for each core type, whose sysfs folder lists its CPUs. The fastest comes first.
_INTEL_TYPES = {"cpu_core": "P-core", "cpu_atom": "E-core", "cpu_lowpower": "LP E-core"}
_MIDR_DESIGN_MASK = 0xFF00FFF0  # the implementer and the part, without the variant and the revision
# Cores of one type differ in boost by up to 15%. Below this share of the fastest, a core is another type.
_SAME_TYPE_CAPACITY_SHARE = 0.8


def parse_cpu_list(text: str) -> list[int]:
    """Parses a list such as "0-3,8" into sorted CPU numbers. Raises ValueError, naming the bad entry."""
    cpus: set[int] = set()
    for entry in text.split(",") if text.strip() else ():
        match = _CPU_RANGE.fullmatch(entry)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not span:
            raise ValueError(f"{entry!r} is neither a CPU nor a rising range")
        cpus.update(span)
    return sorted(cpus)


def cpu_list_text(cpus: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(set(cpus))), lambda pair: pair[1] - pair[0])
    spans = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def read_topology(sysfs: Path) -> list[Cpu]:
    """Lists the online CPUs, fastest core type first and then by number. Empty if sysfs has no topology."""
    folder = sysfs / "devices/system/cpu"
    cores = {}
    for cpu in _read_cpu_list(folder / "online"):
        names = ("core_cpus_list", "thread_siblings_list")  # the second is its name in older kernels
        if siblings := [
            each for name in names for each in _read_cpu_list(folder / f"cpu{cpu}/topology" / name)
        ]:
            cores[cpu] = min(siblings)
    nodes = {
        cpu: int(node.name.removeprefix("node"))
        for node in (sysfs / "devices/system/node").glob("node[0-9]*")
        for cpu in _read_cpu_list(node / "cpulist")
    }
    types = _intel_types(sysfs, list(cores)) or _types_by_design(folder, list(cores))
    return [
        Cpu(
            number=cpu,
            core=cores[cpu],
            socket=_read_int(folder / f"cpu{cpu}/topology/physical_package_id"),
            node=nodes.get(cpu),
            core_type=name,
        )
        for name, members in types.items()
        for cpu in sorted(members)
    ]


def working_order(cpus: Iterable[int], topology: Sequence[Cpu]) -> list[int]:
    """Sorts CPUs into the order in which workers use them.

    Every core gets one thread before any gets a second, since SMT siblings share their vector units. Within
    that, the fastest core type comes first, and one node is filled before the next.
    """
    wanted = set(cpus)
    types = list(dict.fromkeys(cpu.core_type for cpu in topology))
    threads_on_core: Counter[int] = Counter()
    rank = {}
    for cpu in topology:
        if cpu.number in wanted:
            rank[cpu.number] = (
                threads_on_core[cpu.core],
                types.index(cpu.core_type),
                cpu.node or 0,
                cpu.number,
            )
            threads_on_core[cpu.core] += 1
    return [*sorted(rank, key=rank.__getitem__), *sorted(wanted - rank.keys())]


def _intel_types(sysfs: Path, cpus: Sequence[int]) -> dict[str, list[int]]:
    """Groups an Intel hybrid's CPUs by core type. Empty unless sysfs gives the type of every CPU."""
    types = {
        name: [cpu for cpu in _read_cpu_list(sysfs / "devices" / unit / "cpus") if cpu in cpus]
        for unit, name in _INTEL_TYPES.items()
    }
    return types if sum(map(len, types.values())) == len(cpus) > 0 else {}


def _types_by_design(folder: Path, cpus: Sequence[int]) -> dict[str, list[int]]:
    """Groups CPUs into core types. CPUs of a type have the same Arm ID, if any, and a similar capacity."""
    design = {
        cpu: (_read_int(folder / f"cpu{cpu}/regs/identification/midr_el1", 16) or 0) & _MIDR_DESIGN_MASK
        for cpu in cpus
    }
    capacity = {cpu: _read_int(folder / f"cpu{cpu}/cpu_capacity") or 0 for cpu in cpus}
    # The clock speed only breaks ties in capacity. It varies too much to tell core types apart.
    speed = {
        cpu: (capacity[cpu], _read_int(folder / f"cpu{cpu}/cpufreq/cpuinfo_max_freq") or 0) for cpu in cpus
    }
    types: dict[int, list[int]] = {}  # each type's CPUs, keyed by the fastest of them
    for cpu in sorted(cpus, key=speed.__getitem__, reverse=True):
        alike = (
            leader
            for leader in types
            if design[leader] == design[cpu] and capacity[cpu] >= _SAME_TYPE_CAPACITY_SHARE * capacity[leader]
        )
        types.setdefault(next(alike, cpu), []).append(cpu)
    if len(types) <= 1:
        names = ["core"] * len(types)
    elif len({speed[leader] for leader in types}) == 1:  # nothing says which is the big one
        names = [f"{design[leader]:#x} core" for leader in types]
    else:
        middle = ["middle"] if len(types) == 3 else [f"middle-{n}" for n in range(1, len(types) - 1)]
        names = [f"{size} core" for size in ("big", *middle, "little")]
    return dict(zip(names, types.values(), strict=True))


def _read_cpu_list(path: Path) -> list[int]:
    try:
        return parse_cpu_list(read(path))
    except ValueError:
        return []


def _read_int(path: Path, base: int = 10) -> int | None:
    """Reads an integer, or gives None if the file is unreadable or holds -1, the kernel's "unknown"."""
    try:
        number = int(read(path), base)
    except ValueError:
        return None
    return number if number >= 0 else None
