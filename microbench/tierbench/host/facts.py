"""Describes this machine: its processor, caches, memory and matrix units. What cannot be read is None.

The processor is identified by its ID numbers, since a hypervisor may call every generation "AMD EPYC", and
Linux gives an Arm server no name at all. The tables follow Linux (intel-family.h and amd.c), LLVM
(cpu_model/x86.c), util-linux (lscpu-arm.c) and Apple's mach/machine.h.
"""

import os
import platform
import re
import resource
import subprocess
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from tierbench.host import limits
from tierbench.host.topology import parse_cpu_list, read_topology, working_order
from tierbench.results import Host
from tierbench.results.machine import CacheSize, CoreCache, Cpu, MatrixUnit
from tierbench_kernels.caches import allowed_cpus, cache_levels, caches_of_cpu

_INT8_PRECISIONS = ("int8", "int4-int8", "ternary-int8")  # narrower weights can be widened to int8
_ASSUMED_FREE_BYTES = 2**31  # used if the free memory cannot be read


class _KnownUnit(NamedTuple):
    name: str
    feature: str  # its name among `cpu_features`
    precisions: tuple[str, ...]
    probed: bool  # whether `native` has a probe for it
    superseded_by: str | None = None  # the feature of a unit that is at least as fast


_MATRIX_UNITS = (
    _KnownUnit("AMX-INT8", "amx_int8", (*_INT8_PRECISIONS, "ternary", "binary"), probed=True),
    _KnownUnit("AMX-BF16", "amx_bf16", ("bf16",), probed=True),
    _KnownUnit("AMX-FP16", "amx_fp16", ("fp16",), probed=False),
    _KnownUnit("AVX-512 BF16", "avx512_bf16", ("bf16",), probed=True),
    _KnownUnit("AVX-512 FP16", "avx512_fp16", ("fp16",), probed=False),
    _KnownUnit("AVX-VNNI", "avx_vnni", _INT8_PRECISIONS, probed=True, superseded_by="avx512_vnni"),
    _KnownUnit("SME", "sme", ("fp32", "fp16", "bf16", *_INT8_PRECISIONS), probed=False),
    _KnownUnit("i8mm", "i8mm", _INT8_PRECISIONS, probed=True),
    _KnownUnit("Arm BF16", "bf16", ("bf16",), probed=True),
)
# AMD's microarchitectures by CPUID family, each with its ranges of model numbers (inclusive).
_AMD_MICROARCHITECTURES = {
    0x17: {"Zen": [(0x00, 0x2F), (0x50, 0x5F)], "Zen 2": [(0x30, 0x4F), (0x60, 0xAF)]},
    0x19: {"Zen 3": [(0x00, 0x0F), (0x20, 0x5F)], "Zen 4": [(0x10, 0x1F), (0x60, 0xAF)]},
    0x1A: {
        "Zen 5": [(0x00, 0x2F), (0x40, 0x4F), (0x60, 0x7F), (0xD0, 0xD7)],
        "Zen 6": [(0x50, 0x5F), (0x80, 0xAF), (0xC0, 0xCF), (0xD8, 0xEF)],
    },
}
# Intel's microarchitectures, each with its model numbers in CPUID family 6.
_INTEL_MICROARCHITECTURES = {
    "Sandy Bridge": (0x2A, 0x2D),
    "Ivy Bridge": (0x3A, 0x3E),
    "Haswell": (0x3C, 0x3F, 0x45, 0x46),
    "Broadwell": (0x3D, 0x47, 0x4F, 0x56),
    "Skylake": (0x4E, 0x55, 0x5E, 0x8E, 0x9E, 0xA5, 0xA6),
    "Ice Lake": (0x6A, 0x6C, 0x7D, 0x7E),
    "Tiger Lake": (0x8C, 0x8D),
    "Rocket Lake": (0xA7,),
    "Alder Lake": (0x97, 0x9A),
    "Raptor Lake": (0xB7, 0xBA, 0xBF),
    "Meteor Lake": (0xAA, 0xAC),
    "Arrow Lake": (0xB5, 0xC5, 0xC6),
    "Lunar Lake": (0xBD,),
    "Panther Lake": (0xCC,),
    "Sapphire Rapids": (0x8F,),
    "Emerald Rapids": (0xCF,),
    "Granite Rapids": (0xAD, 0xAE),
    "Goldmont": (0x5C, 0x5F),
    "Goldmont Plus": (0x7A,),
    "Tremont": (0x86, 0x96, 0x9C),
    "Gracemont": (0xBE,),
    "Sierra Forest": (0xAF,),
    "Clearwater Forest": (0xDD,),
}
# Two later Xeons kept Skylake's model number, and each is known by the instructions that it added.
_SKYLAKE_XEON = 0x55
_SKYLAKE_SUCCESSORS = {"avx512_bf16": "Cooper Lake", "avx512_vnni": "Cascade Lake"}
# A hypervisor may show an older model number so that its VMs can migrate, but it cannot add instructions.
# For each vendor: a feature flag, and the microarchitectures that have it, oldest first.
_GENERATION_FLAGS = {
    "GenuineIntel": ("amx_tile", ("Sapphire Rapids", "Emerald Rapids", "Granite Rapids")),
    "AuthenticAMD": ("avx512f", ("Zen 4", "Zen 5", "Zen 6")),
}
# For each implementer code in Arm's ID register (MIDR): the vendor's name, and its cores by part number.
_ARM_IMPLEMENTERS = {
    0x41: ("Arm", {
        0xC07: "Cortex-A7", 0xC09: "Cortex-A9", 0xD03: "Cortex-A53", 0xD04: "Cortex-A35", 0xD05: "Cortex-A55",
        0xD07: "Cortex-A57", 0xD08: "Cortex-A72", 0xD09: "Cortex-A73", 0xD0A: "Cortex-A75",
        0xD0B: "Cortex-A76", 0xD0D: "Cortex-A77", 0xD41: "Cortex-A78", 0xD42: "Cortex-A78AE",
        0xD4B: "Cortex-A78C", 0xD46: "Cortex-A510", 0xD80: "Cortex-A520", 0xD47: "Cortex-A710",
        0xD4D: "Cortex-A715", 0xD81: "Cortex-A720", 0xD87: "Cortex-A725", 0xD44: "Cortex-X1",
        0xD4C: "Cortex-X1C", 0xD48: "Cortex-X2", 0xD4E: "Cortex-X3", 0xD82: "Cortex-X4", 0xD85: "Cortex-X925",
        0xD0C: "Neoverse N1", 0xD49: "Neoverse N2", 0xD8E: "Neoverse N3", 0xD40: "Neoverse V1",
        0xD4F: "Neoverse V2", 0xD84: "Neoverse V3", 0xD83: "Neoverse V3AE",
    }),
    0x43: ("Cavium", {0x0A1: "ThunderX", 0x0AF: "ThunderX2"}),
    0x46: ("Fujitsu", {0x001: "A64FX", 0x003: "MONAKA"}),
    0x48: ("HiSilicon", {0xD01: "TaiShan v110", 0xD02: "TaiShan v120"}),
    0x4E: ("NVIDIA", {0x003: "Denver 2", 0x004: "Carmel", 0x010: "Olympus"}),
    0x51: ("Qualcomm", {0x001: "Oryon"}),
    0x61: ("Apple", {
        0x022: "Icestorm M1", 0x023: "Firestorm M1", 0x024: "Icestorm M1 Pro", 0x025: "Firestorm M1 Pro",
        0x028: "Icestorm M1 Max", 0x029: "Firestorm M1 Max", 0x032: "Blizzard M2", 0x033: "Avalanche M2",
        0x034: "Blizzard M2 Pro", 0x035: "Avalanche M2 Pro", 0x038: "Blizzard M2 Max",
        0x039: "Avalanche M2 Max",
    }),
    0x6D: ("Microsoft", {0xD49: "Cobalt 100"}),
    0xC0: ("Ampere", {0xAC3: "Ampere-1", 0xAC4: "Ampere-1a"}),
}  # fmt: skip
# Keyed by sysctl's hw.cpufamily. From the M3 on, Apple names a family after the chip, not its cores.
_APPLE_FAMILIES = {
    0x1B588BB3: "Firestorm + Icestorm",
    0xDA33D83D: "Avalanche + Blizzard",
    0xFA33415E: "Ibiza",
    0x5F4DEA93: "Lobos",
    0x72015832: "Palma",
    0x6F5129AC: "Donan",
    0x17D5B93A: "Brava",
    0x1D5A87E8: "Hidra",
    0xF76C5B1A: "Sotra",
}
_MIDR_SHIFTS = {"CPU implementer": 24, "CPU variant": 20, "CPU part": 4, "CPU revision": 0}
_MIDR_ARCHITECTURE = 0xF << 16  # the same on every core since Armv7
_SYSCTL_AS_CPUINFO = {
    "machdep.cpu.brand_string": "model name",
    "machdep.cpu.vendor": "vendor_id",
    "machdep.cpu.family": "cpu family",
    "machdep.cpu.model": "model",
    "hw.cpufamily": "hw.cpufamily",
}
# Each hypervisor or cloud, by a word in the firmware's names for the machine or in a clock source's name.
_HYPERVISORS = {
    "amazon ec2": "Amazon EC2",
    "google compute engine": "Google Compute Engine",
    "vmware": "VMware",
    "virtualbox": "VirtualBox",
    "parallels": "Parallels",
    "apple virtualization": "Apple Virtualization",
    "hyper-v": "Hyper-V",
    "hyperv": "Hyper-V",
    "bhyve": "bhyve",
    "xen": "Xen",
    "kvm": "KVM",
    "openstack": "KVM",
    "qemu": "QEMU",
}
_HYPERVISOR_FILES = (
    *(f"class/dmi/id/{name}" for name in ("sys_vendor", "product_name", "product_version")),
    "hypervisor/type",
    "firmware/devicetree/base/hypervisor/compatible",
    "devices/system/clocksource/clocksource0/available_clocksource",
)
_PRODUCT_NUMBER = re.compile(r"\d\w?\d\d")  # as in "EPYC 7763", "EPYC 9R14" or "Ultra 7 155H"


class Processor(NamedTuple):
    name: str  # the system's name for it, if any, with the microarchitecture or ID numbers in brackets
    identifier: str | None = None
    microarchitecture: str | None = None


def read_host(
    root: Path = Path("/"), allowed: Sequence[int] | None = None, features: Collection[str] | None = None
) -> Host:
    """Describes this machine. `allowed` overrides the affinity mask. Tests fake `root` and `features`."""
    cpuinfo, topology = limits.read(root / "proc/cpuinfo"), read_topology(root / "sys")
    processor = identify_processor(cpuinfo, root / "sys")
    cpus = working_order(allowed_cpus() if allowed is None else allowed, topology)
    core_types = Counter({cpu.core: cpu.core_type for cpu in topology}.values())
    quota = limits.cpu_quota(root)
    # The quota is rounded down, since one thread too many gets all of them throttled.
    threads = len(cpus) if quota is None else max(1, min(len(cpus), int(quota)))
    total_bytes, unused_bytes = _memory_bytes()
    ceilings = [unused_bytes, limits.memory_headroom_bytes(root)]
    if (address_space_bytes := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        ceilings.append(address_space_bytes)
    is_virtual, hypervisor = virtual_machine(cpuinfo_fields(cpuinfo), root / "sys")
    return Host(
        cpu=processor.name,
        cpu_id=processor.identifier,
        microarchitecture=processor.microarchitecture,
        virtual_machine=is_virtual,
        hypervisor=hypervisor,
        core_caches=core_caches(cpus, topology, root / "sys"),
        machine=platform.machine(),
        system=f"{platform.system()} {platform.release()}",
        python=platform.python_version(),
        logical_cpus=os.cpu_count(),
        cpus=cpus,
        cpu_quota=quota,
        threads=threads,
        memory_bytes=total_bytes,
        available_memory_bytes=min((size for size in ceilings if size is not None), default=None),
        caches=[
            CacheSize(name=level.name, capacity_bytes=level.capacity_bytes, measured=level.measured)
            for level in cache_levels(cpus[:threads], root / "sys")
        ],
        sockets=len({cpu.socket for cpu in topology} - {None}) or None,
        cores=core_types.total() or None,
        threads_per_core=max(Counter(cpu.core for cpu in topology).values(), default=None),
        numa_nodes=len({cpu.node for cpu in topology} - {None}) or None,
        core_types=dict(core_types) or None,
        topology=topology,
        matrix_units=matrix_units(cpu_features() if features is None else features),
    )


def free_bytes(host: Host) -> int:
    return _ASSUMED_FREE_BYTES if host.available_memory_bytes is None else host.available_memory_bytes


def virtual_machine(cpuinfo: Mapping[str, str], sysfs: Path) -> tuple[bool | None, str | None]:
    """Returns whether this is a virtual machine, and its hypervisor's name. Either may be unknown.

    An x86 processor says so itself. An Arm one does not, so there it is judged from the firmware.
    """
    if not cpuinfo and sys.platform == "darwin":
        present = _sysctl("kern.hv_vmm_present").get("kern.hv_vmm_present")
        return (None if present is None else present == "1"), None
    names = " ".join(limits.read(sysfs / file) for file in _HYPERVISOR_FILES).lower()
    named = (name for word, name in _HYPERVISORS.items() if re.search(rf"\b{word}(?![a-z])", names))
    hypervisor = next(named, None)
    if "flags" in cpuinfo:
        return (True, hypervisor) if "hypervisor" in cpuinfo["flags"].split() else (False, None)
    if ".metal" in names:  # EC2 gives its own name to whole machines too, such as c7g.metal
        return False, None
    # A device tree names a real board, or else a made-up one such as "linux,dummy-virt".
    board = limits.read(sysfs / "firmware/devicetree/base/compatible")
    if hypervisor or "virt" in board:
        return True, hypervisor
    return (False if board else None), None


def core_caches(cpus: Sequence[int], topology: Sequence[Cpu], sysfs: Path) -> list[CoreCache]:
    """Returns the caches of the first of these CPUs of each core type."""
    known = {cpu.number: cpu for cpu in topology}
    firsts: dict[str | None, int] = {}
    for number in cpus:
        firsts.setdefault(known[number].core_type if number in known else None, number)

    def cores_in(cpu_list: str) -> int | None:
        try:
            return len({known[cpu].core if cpu in known else cpu for cpu in parse_cpu_list(cpu_list)}) or None
        except ValueError:
            return None

    return [
        CoreCache(core_type=core_type, name=f"L{level}", capacity_bytes=size_bytes, cores=cores_in(cpu_list))
        for core_type, number in firsts.items()
        for level, size_bytes, cpu_list in caches_of_cpu(number, sysfs)
    ]


def _memory_bytes() -> tuple[int | None, int | None]:
    """Returns the installed and the available memory."""
    try:
        memory = psutil.virtual_memory()
    except (OSError, KeyError):
        return None, None
    return memory.total, memory.available


def cpu_features() -> Collection[str] | None:
    """Returns the features that the kernels detected, or None if their module cannot be loaded."""
    try:
        from tierbench_kernels.backends.native import _native
    except ImportError:
        return None
    return _native.cpu_features()


def matrix_units(features: Collection[str] | None) -> list[MatrixUnit] | None:
    """Lists the matrix units among a CPU's features, or gives None if those are unknown."""
    if features is None:
        return None
    return [
        MatrixUnit(name=unit.name, precisions=list(unit.precisions), probed=unit.probed)
        for unit in _MATRIX_UNITS
        if unit.feature in features and unit.superseded_by not in features
    ]


def cpuinfo_fields(text: str) -> dict[str, str]:
    """Parses "name: value" lines. Where CPUs differ in a field, the last CPU's value is kept."""
    rows = (line.partition(":") for line in text.splitlines())
    return {name.strip(): value.strip() for name, _, value in rows}


def identify_processor(cpuinfo: str, sysfs: Path) -> Processor:
    """Identifies the processor from the text of /proc/cpuinfo, or on macOS from sysctl."""
    fields = cpuinfo_fields(cpuinfo)
    if not cpuinfo and sys.platform == "darwin":
        listed = _sysctl(*_SYSCTL_AS_CPUINFO)
        fields = {field: listed[name] for name, field in _SYSCTL_AS_CPUINFO.items() if name in listed}
    brand = fields.get("model name") or fields.get("Model") or fields.get("Hardware")
    if midrs := _arm_id_registers(cpuinfo):
        return _arm_processor(midrs, brand, limits.read(sysfs / "class/dmi/id/sys_vendor"))
    name = brand or f"unnamed {platform.machine()} processor"
    family, model = _parse_int(fields.get("cpu family")), _parse_int(fields.get("model"))
    if family is not None and model is not None:
        vendor, numbers = fields.get("vendor_id", "x86"), f"family {family} model {model}"
        design = _x86_microarchitecture(vendor, family, model, fields.get("flags", "").split())
        details = [design] if design and _PRODUCT_NUMBER.search(name) else filter(None, [design, numbers])
        return Processor(f"{name} ({', '.join(details)})", f"{vendor} {numbers}", design)
    if (family := _parse_int(fields.get("hw.cpufamily"))) is not None:
        family &= 0xFFFFFFFF  # sysctl prints it as a signed number
        identifier, design = f"hw.cpufamily {family:#010x}", _APPLE_FAMILIES.get(family)
        return Processor(f"{name} ({design or identifier})", identifier, design)
    return Processor(name)


def _x86_microarchitecture(vendor: str, family: int, model: int, flags: Sequence[str]) -> str | None:
    design = None
    if vendor == "AuthenticAMD":
        designs = _AMD_MICROARCHITECTURES.get(family, {})
        design = next((name for name in designs if any(a <= model <= b for a, b in designs[name])), None)
    elif vendor == "GenuineIntel" and family == 6:
        design = next((name for name, models in _INTEL_MICROARCHITECTURES.items() if model in models), None)
        if model == _SKYLAKE_XEON:
            design = next((name for flag, name in _SKYLAKE_SUCCESSORS.items() if flag in flags), design)
    if design is None:
        return None
    flag, with_flag = _GENERATION_FLAGS[vendor]
    return f"{with_flag[0]} or later" if flag in flags and design not in with_flag else design


def _arm_id_registers(cpuinfo: str) -> list[int]:
    """Returns the ID register of each type of Arm core, in an order independent of the CPUs' numbering."""
    midrs = set()
    for fields in map(cpuinfo_fields, cpuinfo.split("\n\n")):
        if _parse_int(fields.get("CPU implementer")) is not None:
            parts = ((_parse_int(fields.get(name)) or 0) << shift for name, shift in _MIDR_SHIFTS.items())
            midrs.add(sum(parts) | _MIDR_ARCHITECTURE)
    return sorted(midrs, key=lambda midr: (midr >> 4 & 0xFFF, midr), reverse=True)


def _arm_processor(midrs: Sequence[int], brand: str | None, system_vendor: str) -> Processor:
    """Names an Arm processor, with its revision and system vendor, since many vendors license one core."""
    designs, cores = [], []
    for midr in midrs:
        implementer, part = midr >> 24, midr >> 4 & 0xFFF
        maker, parts = _ARM_IMPLEMENTERS.get(implementer, (f"implementer {implementer:#x}", {}))
        designs.append(parts.get(part))
        cores.append(f"{maker} {parts.get(part, f'part {part:#05x}')} r{midr >> 20 & 0xF}p{midr & 0xF}")
    name = " + ".join(cores)
    if brand:
        name = f"{brand} ({name})"
    elif system_vendor:
        name = f"{name} ({system_vendor})"
    design = " + ".join(dict.fromkeys(filter(None, designs))) if all(designs) else None
    return Processor(name, f"MIDR {' + '.join(f'{midr:#010x}' for midr in midrs)}", design)


def _sysctl(*names: str) -> dict[str, str]:
    """Reads macOS system values. The exit status is ignored, as one unknown name makes sysctl fail."""
    try:
        done = subprocess.run(["/usr/sbin/sysctl", *names], capture_output=True, text=True, check=False)
    except OSError:
        return {}
    return cpuinfo_fields(done.stdout)


def _parse_int(text: str | None) -> int | None:
    try:
        return int(text or "", 0)
    except ValueError:
        return None
