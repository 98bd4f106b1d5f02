"""Invented /proc and /sys trees, laid out as Linux's Documentation/ABI describes them."""

from tierbench.host.facts import read_host

CPUS = "sys/devices/system/cpu"
CORTEX_A55, CORTEX_A76, CORTEX_X1 = 0x412FD050, 0x414FD0B0, 0x411FD440


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def host(root, files, allowed=None):
    return read_host(
        tree(root, files), allowed or map(int, files[f"{CPUS}/online"].split(",")), features(files)
    )


def features(files):
    """What the kernels would detect on the processor that this /proc/cpuinfo describes."""
    lines = files.get("proc/cpuinfo", "").splitlines()
    return {flag for line in lines if line.startswith(("flags", "Features")) for flag in line.split()[2:]}


def listing(cpus):
    return ",".join(map(str, sorted(cpus)))


def sockets(*cores_by_socket, siblings_file="core_cpus_list"):
    """Each socket is a list of cores, and each core a list of CPUs. A socket is also a NUMA node."""
    files, online = {}, []
    for socket, cores in enumerate(cores_by_socket):
        members = [cpu for core in cores for cpu in core]
        files[f"sys/devices/system/node/node{socket}/cpulist"] = listing(members)
        online += members
        for core in cores:
            for cpu in core:
                files[f"{CPUS}/cpu{cpu}/topology/{siblings_file}"] = listing(core)
                files[f"{CPUS}/cpu{cpu}/topology/physical_package_id"] = socket
    return files | {f"{CPUS}/online": listing(online)}


def two_sockets(cores=4):
    """With SMT, numbered as servers do: every core's first CPU, and then every core's second."""
    pairs = [[cpu, cpu + 2 * cores] for cpu in range(2 * cores)]
    return sockets(pairs[:cores], pairs[cores:])


def alder_lake():
    """Four P-cores with SMT on CPUs 0-7, and four E-cores on 8-11."""
    cores = [*([cpu, cpu + 1] for cpu in range(0, 8, 2)), *([cpu] for cpu in range(8, 12))]
    return sockets(cores) | {"sys/devices/cpu_core/cpus": "0-7", "sys/devices/cpu_atom/cpus": "8-11"}


def single_cores(midrs=(), capacities=(), clocks_khz=()):
    files = sockets([[cpu] for cpu in range(max(len(midrs), len(capacities), len(clocks_khz)))])
    for name, values in (
        ("regs/identification/midr_el1", [f"{midr:#018x}" for midr in midrs]),
        ("cpu_capacity", capacities),
        ("cpufreq/cpuinfo_max_freq", clocks_khz),
    ):
        files |= {f"{CPUS}/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}
    return files


def big_little():
    """The little cores come first, as on most boards."""
    return single_cores([CORTEX_A55] * 4 + [CORTEX_A76] * 2, [414] * 4 + [1024, 1002])


def cpuinfo(flags, field="flags"):
    return {"proc/cpuinfo": f"processor\t: 0\nmodel name\t: Invented CPU\n{field}\t\t: {flags}\n"}


def rapl(packages=1, dram=True, range_uj=262_143_328_850):
    """With the zones that would count a package twice: its cores, the platform, and the MMIO door."""
    zones = {f"intel-rapl:{packages}": "psys", "intel-rapl-mmio:0": "package-0"}
    for package in range(packages):
        parts = ["core", "uncore", "dram"] if dram else ["core", "uncore"]
        zones[f"intel-rapl:{package}"] = f"package-{package}"
        zones |= {f"intel-rapl:{package}:{number}": part for number, part in enumerate(parts)}
    return {
        f"sys/class/powercap/{zone}/{file}": value
        for zone, name in zones.items()
        for file, value in (("name", name), ("energy_uj", 0), ("max_energy_range_uj", range_uj))
    }


def hwmon(*chips):
    """Each chip is its files."""
    return {
        f"sys/class/hwmon/hwmon{number}/{file}": value
        for number, chip in enumerate(chips)
        for file, value in chip.items()
    }


def x86_cpuinfo(name, family, model, flags="avx2"):
    vendor = "AuthenticAMD" if "AMD" in name else "GenuineIntel"
    fields = {"vendor_id": vendor, "cpu family": family, "model": model, "model name": name, "flags": flags}
    return {"proc/cpuinfo": "".join(f"{field}\t: {value}\n" for field, value in fields.items())}


def arm_cpuinfo(*midrs, board=None):
    blocks = [
        f"processor\t: {cpu}\nFeatures\t: fp asimd\nCPU implementer\t: {midr >> 24:#x}\nCPU architecture: 8\n"
        f"CPU variant\t: {midr >> 20 & 15:#x}\nCPU part\t: {midr >> 4 & 0xFFF:#05x}\n"
        f"CPU revision\t: {midr & 15}\n"
        for cpu, midr in enumerate(midrs)
    ]
    return {"proc/cpuinfo": "\n".join([*blocks, *[f"Model\t\t: {board}"] * bool(board)])}


def caches(cpus, l1_kib, l2_kib, l3_kib):
    """Each CPU has an L1 and an L2 of its own, and all share the L3."""
    return {
        f"{CPUS}/cpu{cpu}/cache/index{level}/{name}": value
        for cpu in range(cpus)
        for level, (kib, sharers) in enumerate([(l1_kib, cpu), (l2_kib, cpu), (l3_kib, f"0-{cpus - 1}")], 1)
        for name, value in {
            "type": "Unified",
            "level": level,
            "size": f"{kib}K",
            "shared_cpu_list": sharers,
        }.items()
    }
