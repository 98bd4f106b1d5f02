from types import SimpleNamespace

import psutil
import pytest

from fake_machines import tree
from tierbench.host import limits
from tierbench.host.facts import read_host
from tierbench.host.limits import memory_headroom_bytes


def version_2(quota, group=""):
    return {f"sys/fs/cgroup/{group}/cpu.max": f"{round(quota * 100_000) if quota else 'max'} 100000"}


def version_1(quota, group="", mount="cpu"):
    return {
        f"sys/fs/cgroup/{mount}/{group}/cpu.cfs_quota_us": round(quota * 100_000) if quota else -1,
        f"sys/fs/cgroup/{mount}/{group}/cpu.cfs_period_us": 100_000,
    }


@pytest.mark.parametrize("version", [version_1, version_2])
@pytest.mark.parametrize(("quota", "threads"), [(2, 2), (7.65, 7), (0.5, 1), (100, 64), (None, 64)])
def test_threads_respect_the_quota(tmp_path, version, quota, threads):
    assert read_host(tree(tmp_path, version(quota)), range(64)).threads == threads


@pytest.mark.parametrize(("version", "line"), [(version_1, "3:cpu,cpuacct:/a/b/c"), (version_2, "0::/a/b/c")])
def test_the_tightest_ancestor_wins(tmp_path, version, line):
    files = version(8, "a") | version(3, "a/b") | version(None, "a/b/c") | version(1, "a/other")
    assert read_host(tree(tmp_path, files | {"proc/self/cgroup": line}), range(64)).threads == 3


def test_a_container_sees_its_own_group_mounted_as_the_top(tmp_path):
    files = version_1(6, mount="cpu,cpuacct") | version_1(4, "job", mount="cpu,cpuacct")
    files["proc/self/cgroup"] = "3:cpu,cpuacct:/docker/1f/job"
    files["proc/self/mountinfo"] = (
        "9 8 0:3 /docker/1f /sys/fs/cgroup/cpu,cpuacct ro - cgroup c rw,cpu,cpuacct"
    )
    assert read_host(tree(tmp_path, files), range(64)).threads == 4


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used", "none", "stat"),
    [
        ("0::/a/b", "", "memory.max", "memory.current", "max", "inactive_file 100"),
        (
            "4:memory:/a/b",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            2**63 - 4096,
            "total_inactive_file 100",
        ),
    ],
)
def test_memory_respects_a_nested_limit_less_what_is_in_use(tmp_path, line, folder, limit, used, none, stat):
    group = f"sys/fs/cgroup/{folder}/a"
    tree(tmp_path, {"proc/self/cgroup": line, f"{group}/b/{limit}": none})
    assert memory_headroom_bytes(tmp_path) is None
    tree(tmp_path, {f"{group}/{limit}": 1000, f"{group}/{used}": 400, f"{group}/memory.stat": stat})
    assert read_host(tmp_path).available_memory_bytes == 700


def test_facts_are_unknown_without_proc_and_sys(tmp_path, monkeypatch):
    def absent():
        raise FileNotFoundError("/proc/meminfo")

    monkeypatch.setattr(psutil, "virtual_memory", absent)
    host = read_host(tmp_path, [0, 1])
    assert (host.threads, host.cpu_quota, host.memory_bytes) == (2, None, None)
    assert host.cpu.startswith("unnamed")


def test_garbled_limits_are_ignored(tmp_path):
    files = {"sys/fs/cgroup/cpu.max": "2 0", "sys/fs/cgroup/memory.max": "-", "proc/self/cgroup": "?"}
    assert read_host(tree(tmp_path, files | {"proc/self/mountinfo": "a - b"}), range(4)).threads == 4


@pytest.mark.parametrize(
    ("busy", "wall_seconds", "share"), [(17, 10, 0.25), (None, 10, None), (17, 0.1, None)]
)
def test_load_of_other_programs(monkeypatch, busy, wall_seconds, share):
    readings, meter = iter([0, busy]), limits.LoadMeter()
    clocks = SimpleNamespace(monotonic=iter([0, wall_seconds]).__next__, process_time=iter([0, 1]).__next__)
    monkeypatch.setattr(limits, "time", clocks)
    monkeypatch.setattr(limits, "busy_seconds", lambda cpus: next(readings))
    with meter.measuring([0, 1]):
        meter.credit(11)
    assert meter.foreign_share == share
