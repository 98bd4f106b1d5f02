"""Whether a machine is virtual, and which caches each of its cores has."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import fake_machines
from fake_machines import CORTEX_A76, CPUS, arm_cpuinfo, cpuinfo, tree
from tierbench.host.facts import read_host

ARM = arm_cpuinfo(CORTEX_A76)
CLOCK_SOURCES = "sys/devices/system/clocksource/clocksource0/available_clocksource"
BOARD = "sys/firmware/devicetree/base/compatible"


def firmware(vendor, product):
    return {"sys/class/dmi/id/sys_vendor": vendor, "sys/class/dmi/id/product_name": product}


def caches_of(host):
    return [(each.core_type, each.name, each.capacity_bytes >> 10, each.cores) for each in host.core_caches]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (cpuinfo("avx2 hypervisor"), (True, None)),
        (cpuinfo("avx2 hypervisor") | {CLOCK_SOURCES: "tsc kvm-clock"}, (True, "KVM")),
        (cpuinfo("hypervisor") | {CLOCK_SOURCES: "hyperv_clocksource_tsc_page"}, (True, "Hyper-V")),
        (cpuinfo("avx2") | firmware("Amazon EC2", "c5.metal"), (False, None)),
        (ARM | firmware("Amazon EC2", "c7g.large"), (True, "Amazon EC2")),
        (ARM | firmware("Amazon EC2", "c8g.metal-24xl"), (False, None)),
        (ARM | {BOARD: "linux,dummy-virt\0"}, (True, None)),
        (ARM | {BOARD: "raspberrypi,5-model-b\0brcm,bcm2712\0"}, (False, None)),
        (ARM | firmware("Xenon Systems", "Altra server"), (None, None)),
        (ARM, (None, None)),
    ],
)
def test_a_virtual_machine_is_known_or_else_unknown(tmp_path, files, expected):
    host = read_host(tree(tmp_path, files), [0])
    assert (host.virtual_machine, host.hypervisor) == expected


@pytest.mark.parametrize(("answer", "is_virtual"), [("kern.hv_vmm_present: 1", True), ("", None)])
def test_a_mac_is_asked_through_sysctl(tmp_path, monkeypatch, answer, is_virtual):
    def sysctl(words, **_):
        return SimpleNamespace(stdout=f"{2**17}\n{2**24}\n4\n" if "-n" in words else answer)

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(subprocess, "run", sysctl)
    host = read_host(tmp_path, range(8))
    assert host.virtual_machine is is_virtual
    assert caches_of(host) == [(None, "L1", 128, 1), (None, "L2", 16384, 4)]


def test_each_core_type_has_its_own_caches_and_smt_siblings_are_one_core(tmp_path):
    files = fake_machines.alder_lake()
    for cpu in range(12):
        pair = f"{cpu & ~1}-{cpu | 1}"
        own = [(48, pair), (1280, pair)] if cpu < 8 else [(32, cpu), (2048, "8-11")]
        for level, (kib, sharers) in enumerate([*own, (12288, "0-11")], 1):
            entries = {"type": "Data", "level": level, "size": f"{kib}K", "shared_cpu_list": sharers}
            files |= {f"{CPUS}/cpu{cpu}/cache/index{level}/{name}": each for name, each in entries.items()}
    fast = [("P-core", "L1", 48, 1), ("P-core", "L2", 1280, 1), ("P-core", "L3", 12288, 8)]
    slow = [("E-core", "L1", 32, 1), ("E-core", "L2", 2048, 4), ("E-core", "L3", 12288, 8)]
    assert caches_of(fake_machines.host(tmp_path, files)) == fast + slow
    assert caches_of(fake_machines.host(tmp_path, files, [9, 10])) == slow
