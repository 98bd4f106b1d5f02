"""Processors that the system names alike are told apart, in one file and between files."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import tierbench
from fake_machines import CORTEX_A55, CORTEX_A76, arm_cpuinfo, caches, cpuinfo, features, tree, x86_cpuinfo
from fake_runs import run
from tierbench.host.facts import matrix_units, read_host
from tierbench.render.facts import run_facts
from tierbench.results import Host, to_json
from tierbench_kernels.backends.native import _native

ZEN_3 = x86_cpuinfo("AMD EPYC", 25, 1) | caches(1, 32, 512, 32768)
ZEN_4 = x86_cpuinfo("AMD EPYC", 25, 17, "avx512_bf16") | caches(1, 32, 1024, 32768)
XEON = "Intel(R) Xeon(R) CPU @ 2.20GHz"
NEOVERSE_N1, NEOVERSE_V1, NEOVERSE_V2 = 0x413FD0C1, 0x411FD401, 0x410FD4F1
DESIGNS = [
    (ZEN_3, "Zen 3"),
    (ZEN_4, "Zen 4"),
    (x86_cpuinfo("AMD EPYC", 25, 160), "Zen 4"),
    (x86_cpuinfo("AMD EPYC", 26, 2), "Zen 5"),
    (x86_cpuinfo("AMD EPYC", 40, 1), None),
    (x86_cpuinfo("AMD EPYC 7B12", 23, 49), "Zen 2"),
    (x86_cpuinfo(XEON, 6, 79), "Broadwell"),
    (x86_cpuinfo(XEON, 6, 85), "Skylake"),
    (x86_cpuinfo(XEON, 6, 85, "avx512_vnni"), "Cascade Lake"),
    (x86_cpuinfo(XEON, 6, 143), "Sapphire Rapids"),
    (x86_cpuinfo(XEON, 6, 207, "amx_tile"), "Emerald Rapids"),
    (x86_cpuinfo(XEON, 6, 167), "Rocket Lake"),
    (x86_cpuinfo(XEON, 6, 167, "amx_tile"), "Sapphire Rapids or later"),
    (x86_cpuinfo("AMD EPYC", 25, 2, "avx512f"), "Zen 4 or later"),
    (arm_cpuinfo(NEOVERSE_N1), "Neoverse N1"),
    (arm_cpuinfo(NEOVERSE_V1), "Neoverse V1"),
    (arm_cpuinfo(NEOVERSE_V2), "Neoverse V2"),
    (arm_cpuinfo(NEOVERSE_V2) | {"sys/class/dmi/id/sys_vendor": "Amazon EC2"}, "Neoverse V2"),
    (arm_cpuinfo(0x410FFFE0), None),
    (arm_cpuinfo(0x990F0010), None),
    (arm_cpuinfo(CORTEX_A55, CORTEX_A55, CORTEX_A76), "Cortex-A76 + Cortex-A55"),
    (arm_cpuinfo(CORTEX_A76, board="Raspberry Pi 5 Model B Rev 1.0"), "Cortex-A76"),
]


@pytest.fixture
def host_of(tmp_path_factory):
    return lambda files: read_host(tree(tmp_path_factory.mktemp("root"), files), [0], features(files))


@pytest.fixture
def saved(tmp_path):
    def save(seed, host):
        path = tmp_path / f"{seed}.json"
        path.write_text(to_json(run(seed).model_copy(update={"host": host})))
        return path

    return save


def as_first_version_wrote(host, name):
    return Host(**host.model_dump(exclude={"cpu_id", "microarchitecture"}) | {"cpu": name})


def devices(*files):
    card = tierbench.scorecard(*files, only="hardware").scorecards[0]
    return {each.candidate.name for each in card.standings}


def differing(*files):
    return {each.name for each in tierbench.compare(*files).conditions}


def test_every_design_has_a_name_of_its_own(host_of):
    hosts = [host_of(files) for files, _ in DESIGNS]
    assert len({host.cpu for host in hosts}) == len(DESIGNS)
    assert [host.microarchitecture for host in hosts] == [design for _, design in DESIGNS]
    assert host_of(ZEN_4).cpu_id == "AuthenticAMD family 25 model 17"
    assert host_of(arm_cpuinfo(NEOVERSE_V1)).cpu_id == "MIDR 0x411fd401"


@pytest.mark.parametrize(
    ("listing", "parts"),
    [
        ("machdep.cpu.brand_string: Apple M2\nhw.cpufamily: -634136515\n", ["Apple M2", "Avalanche"]),
        ("machdep.cpu.brand_string: Apple M9\nhw.cpufamily: 4660\n", ["Apple M9", "0x00001234"]),
        (
            "machdep.cpu.brand_string: Core i7-1068NG7\nmachdep.cpu.vendor: GenuineIntel\n"
            "machdep.cpu.family: 6\nmachdep.cpu.model: 126\nhw.cpufamily: 943936839\n",
            ["i7-1068NG7", "Ice Lake"],
        ),
    ],
)
def test_a_mac_is_named_by_sysctl(host_of, monkeypatch, listing, parts):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=listing))
    name = host_of({}).cpu
    assert all(part in name for part in parts)


@pytest.mark.parametrize("machines", [(ZEN_3, ZEN_4), (arm_cpuinfo(NEOVERSE_N1), arm_cpuinfo(NEOVERSE_V1))])
def test_two_generations_are_two_devices(host_of, saved, machines):
    files = [saved(seed, host_of(machine)) for seed, machine in enumerate(machines)]
    assert len(devices(*files)) == 2
    assert "CPU" in differing(*files)


@pytest.mark.parametrize(
    ("machine", "name"), [(ZEN_3, "AMD EPYC"), (arm_cpuinfo(NEOVERSE_V1), "unnamed aarch64 processor")]
)
def test_an_old_file_joins_a_new_one_from_its_machine(host_of, saved, machine, name):
    host = host_of(machine)
    files = saved(0, as_first_version_wrote(host, name)), saved(1, host), saved(2, host_of(ZEN_4))
    assert devices(*files) == {f"{host.cpu} x1", f"{host_of(ZEN_4).cpu} x1"}
    assert "CPU" not in differing(*files[:2])
    assert "CPU" in differing(files[0], files[2])


def test_old_files_are_told_apart_by_their_caches_and_units(host_of, saved):
    hosts = [as_first_version_wrote(host_of(each), "AMD EPYC") for each in (ZEN_3, ZEN_3, ZEN_4)]
    files = [saved(seed, host) for seed, host in enumerate(hosts)]
    assert devices(*files[:2]) == {"AMD EPYC x1"}
    assert len(devices(*files)) == 2


def test_criteria_may_leave_out_the_design(host_of, saved, tmp_path):
    (criteria := tmp_path / "c.toml").write_text('[prices]\n"AMD EPYC x1" = 100\n')
    assert not tierbench.scorecard(saved(0, host_of(ZEN_3)), criteria=criteria).warnings


@pytest.mark.parametrize(
    ("flags", "probed", "unprobed"),
    [
        ("avx2 fma", [], []),
        ("avx2 avx_vnni", ["AVX-VNNI"], []),
        ("avx512_vnni avx512_bf16", ["AVX-512 BF16"], []),
        (
            "avx_vnni avx512_vnni avx512_fp16 amx_int8 amx_bf16 amx_fp16",
            ["AMX-INT8", "AMX-BF16"],
            ["AMX-FP16", "AVX-512 FP16"],
        ),
        ("asimddp i8mm bf16", ["i8mm", "Arm BF16"], []),
        ("asimddp i8mm sme", ["i8mm"], ["SME"]),
    ],
)
def test_units_come_from_the_features_and_only_the_unprobed_are_owned_up_to(host_of, flags, probed, unprobed):
    host = host_of(cpuinfo(flags))
    assert [unit.name for unit in host.matrix_units if unit.probed] == probed
    assert [unit.name for unit in host.matrix_units if not unit.probed] == unprobed
    facts = run_facts(run(0).model_copy(update={"host": host}))[1]
    assert facts.partition("peak not measured for ")[2] == ", ".join(unprobed)


def test_the_features_are_those_that_the_kernels_detect_whatever_the_system_lists(tmp_path, monkeypatch):
    monkeypatch.setattr(_native, "cpu_features", lambda: {"avx2", "avx_vnni"})
    units = read_host(tree(tmp_path, cpuinfo("amx_int8 sme")), [0]).matrix_units
    assert [unit.name for unit in units] == ["AVX-VNNI"]


def test_unknown_features_do_not_mean_that_no_unit_is_present():
    assert matrix_units(None) is None


def test_an_old_file_s_units_are_still_unprobed_and_still_match_a_new_file(host_of, saved):
    host = host_of(ZEN_4)
    fields = as_first_version_wrote(host, "AMD EPYC").model_dump()
    old = Host.model_validate(fields | {"matrix_units": [{"name": "AVX-512 BF16", "precisions": ["bf16"]}]})
    assert "peak not measured for AVX-512 BF16" in run_facts(run(0).model_copy(update={"host": old}))[1]
    assert devices(saved(0, old), saved(1, host)) == {f"{host.cpu} x1"}
