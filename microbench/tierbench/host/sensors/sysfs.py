"""Reads the sensors in Linux's sysfs: power (RAPL and hwmon), clock speed, temperature and power mode.

Each RAPL zone is a folder: `intel-rapl:0` is a package, `intel-rapl:0:1` a part of it. Of the parts, `core`
and `uncore` lie within the package's count and `dram` does not. `psys` includes the packages, and
`intel-rapl-mmio` is a second interface to the same counters.

Graphics cards, batteries, chargers and network cards also report power under hwmon. So only drivers known
to cover the processor are used, and only those of their channels that no other channel includes.
"""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tierbench.host.limits import read
from tierbench.host.sensors.meter import Counter, Sensor

_RAPL_STEP_SECONDS = 1e-3
_DEFAULT_STEP_SECONDS = 0.1
_MIN_SUPPLY_VOLTS = 4.5  # no processor takes this much, so such a rail feeds the regulators of the others
_ONE_CHANNEL_INA = re.compile(r"ina\d{3}(\D|$)")  # AMD's boards add a part number, as in ina260_u14
_INPUT_RAILS = ("VDD_IN", "POM_5V_IN", "VIN")  # each supplies a whole Jetson module
_SKIPPED_RAILS = ("VDDQ_VDD2_1V8AO", "NC")  # AGX Orin's memory is within VIN_SYS_5V0; NC is not connected
# Each row has a driver, the channel labels to sum, and what they cover. The first row that matches is used.
_CPU_DRIVERS = (
    ("amd_energy|zenergy", r"Esocket\d+", "the CPU packages"),
    ("amd_hsmp_hwmon|fam15h_power", r".*", "the CPU packages"),
    ("zenpower", r"SVI2_P_(Core|SoC)", "the CPU's cores and SoC"),
    ("macsmc_hwmon", r"Total System Power", "the whole machine"),
    ("power_meter", r"Grace Power Socket \d+", "the Grace sockets"),
)
_CPU_TEMPERATURE_DRIVERS = ("coretemp", "k10temp", "zenpower")
_CPU_ZONE = re.compile(r"cpu|x86_pkg|soc|core|cluster|^tj", re.IGNORECASE)
_VALID_CELSIUS_RANGE = (-60, 150)  # a zone that is switched off reads -256 on a Jetson

# devfreq's names for a Jetson's GPU, up to Orin and on Thor. Other chips' `.gpu` has another address.
_JETSON_GPUS = ("17000000.g*", "57000000.gpu", "gpu-gpc-0")
_JETSON_MEMORY = "bwmgr"  # before Thor, only root can read the memory's clock


def find_rapl(root: Path) -> Iterator[Sensor]:
    for interface in ("intel-rapl", "intel-rapl-mmio"):
        folders = sorted((root / "sys/class/powercap").glob(f"{interface}:*"))
        zones = [(read(folder / "name"), folder) for folder in folders]
        packages = [(name, folder) for name, folder in zones if name.startswith("package-")]
        if not packages:
            continue
        dram = [folder for name, folder in zones if name == "dram"]
        sockets = len({name.partition("-die-")[0] for name, _ in packages})
        covers = "the CPU package" if sockets == 1 else f"{sockets} CPU packages"
        counters = tuple(_rapl_counter(folder) for folder in [*(folder for _, folder in packages), *dram])
        yield Sensor("RAPL", covers + (" and DRAM" if dram else ""), _RAPL_STEP_SECONDS, counters)


def _rapl_counter(zone: Path) -> Counter:
    limit = read(zone / "max_energy_range_uj")
    wrap_joules = int(limit) * 1e-6 if limit.isdecimal() else None
    return Counter(partial(_read_scaled, zone / "energy_uj", 1e-6), wrap_joules)


def _read_scaled(path: Path, scale: float) -> float:
    """Returns a sensor's value in SI units. Raises OSError if it cannot be read."""
    try:
        return int(path.read_text(errors="replace")) * scale
    except ValueError:
        raise OSError(0, "it holds no number", str(path)) from None


@dataclass(frozen=True)
class _Channel:
    driver: str
    label: str
    path: Path
    step_seconds: float
    read: Callable[[], float]

    @property
    def is_counter(self) -> bool:
        return self.path.name.startswith("energy")


def find_hwmon(root: Path) -> Iterator[Sensor]:
    channels = _channels(root)
    for drivers, labels, covers in _CPU_DRIVERS:
        if found := [
            c for c in channels if re.fullmatch(drivers, c.driver) and re.fullmatch(labels, c.label)
        ]:
            yield _sensor(found, covers)
    rails = [
        c
        for c in channels
        if c.driver == "ina3221" or (_ONE_CHANNEL_INA.match(c.driver) and not c.is_counter)
    ]
    if rails:
        yield _board_sensor(rails)
    # With several ACPI meters, one may be a part of another, so only a single meter is used.
    meters = [c for c in channels if c.driver == "power_meter"]
    if len(meters) == 1 and read(meters[0].path.with_name("power1_is_battery")) != "1":
        yield _sensor(meters, "what the firmware's meter does, usually the whole machine")


def hwmon_drivers(root: Path) -> list[str]:
    return sorted({channel.driver for channel in _channels(root)})


def _board_sensor(rails: list[_Channel]) -> Sensor:
    if inputs := [rail for rail in rails if rail.label in _INPUT_RAILS]:
        return _sensor(inputs[:1], f"the whole module ({inputs[0].label})")
    if all(rail.driver != "ina3221" for rail in rails):
        supply = max(rails, key=_bus_volts)
        if _bus_volts(supply) >= _MIN_SUPPLY_VOLTS:
            return _sensor([supply], f"the board's {_bus_volts(supply):.0f} V supply")
    names = [rail.label for rail in rails]
    listed = f": {', '.join(names)}" if all(names) else ""
    return _sensor(rails, f"{len(rails)} of the board's rails{listed}")


def _bus_volts(rail: _Channel) -> float:
    """Returns the highest voltage input. Drivers number the bus and the far lower shunt differently."""
    return max(_read_ints(rail.path.parent.glob("in[0-2]_input")), default=0) / 1e3


def _sensor(channels: list[_Channel], covers: str) -> Sensor:
    return Sensor(
        f"hwmon {channels[0].driver}",
        covers,
        max(channel.step_seconds for channel in channels),
        counters=tuple(Counter(channel.read) for channel in channels if channel.is_counter),
        gauges=tuple(channel.read for channel in channels if not channel.is_counter),
    )


def _channels(root: Path) -> list[_Channel]:
    channels: list[_Channel] = []
    for entry in sorted((root / "sys/class/hwmon").glob("hwmon*")):
        # Older drivers keep their files with the device.
        folder = entry if (entry / "name").exists() else entry / "device"
        driver = read(folder / "name")
        channels += _ina3221_rails(folder) if driver == "ina3221" else _plain_channels(driver, folder)
    return channels


def _plain_channels(driver: str, folder: Path) -> Iterator[_Channel]:
    # Later patterns override earlier ones. An average is preferred, as it misses nothing between polls.
    patterns = ("energy*_input", "power*_input", "power*_average")
    paths = {path.name.partition("_")[0]: path for pattern in patterns for path in folder.glob(pattern)}
    for name, path in sorted(paths.items()):
        label = _first_text(folder, [f"{name}_label", f"{name}_oem_info", "label"])
        step_seconds = _step_seconds(folder, [f"{name}_average_interval", "update_interval"])
        yield _Channel(driver, label, path, step_seconds, partial(_read_scaled, path, 1e-6))


def _ina3221_rails(folder: Path) -> Iterator[_Channel]:
    """Yields an INA3221's three rails, which lack power files. Inputs above 3 are shunts and their sum."""
    for number in (1, 2, 3):
        label, current = read(folder / f"in{number}_label"), folder / f"curr{number}_input"
        if current.exists() and label not in _SKIPPED_RAILS and read(folder / f"in{number}_enable") != "0":
            watts = partial(_rail_watts, folder / f"in{number}_input", current)
            yield _Channel("ina3221", label, current, _step_seconds(folder, ["update_interval"]), watts)


def _rail_watts(millivolts: Path, milliamperes: Path) -> float:
    return _read_scaled(millivolts, 1e-3) * _read_scaled(milliamperes, 1e-3)


def _step_seconds(folder: Path, names: Iterable[str]) -> float:
    milliseconds = _first_text(folder, names)
    return int(milliseconds) / 1e3 if milliseconds.isdecimal() else _DEFAULT_STEP_SECONDS


def _first_text(folder: Path, names: Iterable[str]) -> str:
    return next(filter(None, (read(folder / name) for name in names)), "")


@dataclass(frozen=True)
class Conditions:
    """One reading of a device's clock speeds, temperature and power settings. None means unknown."""

    governor: str | None = None
    power_mode: str | None = None
    clock_hertz: float | None = None  # the mean clock of the CPUs, or that of an accelerator's cores
    celsius: float | None = None  # the processor's hottest sensor
    memory_clock_hertz: float | None = None
    throttles: frozenset[str] | None = None  # why an accelerator is holding its clock down


def read_conditions(cpus: Sequence[int], root: Path = Path("/")) -> Conditions:
    policies = [root / f"sys/devices/system/cpu/cpu{cpu}/cpufreq" for cpu in cpus]
    modes = {
        "nvpmodel": _nvpmodel(root),
        "profile": read(root / "sys/firmware/acpi/platform_profile"),
        "preference": _distinct_settings(policy / "energy_performance_preference" for policy in policies),
    }
    kilohertz = _read_ints(policy / "scaling_cur_freq" for policy in policies)
    return Conditions(
        governor=_distinct_settings(policy / "scaling_governor" for policy in policies) or None,
        power_mode=", ".join(f"{kind} {mode}" for kind, mode in modes.items() if mode) or None,
        clock_hertz=statistics.fmean(kilohertz) * 1e3 if kilohertz else None,
        celsius=_celsius(root),
    )


def read_jetson_conditions(root: Path = Path("/")) -> Conditions:
    """Reads the chip's temperature and power mode, and on a Jetson its GPU and memory clocks."""
    chip, devfreq = read_conditions([], root), root / "sys/class/devfreq"
    gpus = [folder for pattern in _JETSON_GPUS for folder in sorted(devfreq.glob(pattern))]
    if not gpus:
        return chip
    core_hertz, memory_hertz = (
        next(filter(None, _read_ints(folder / "cur_freq" for folder in folders)), None)
        for folders in (gpus, [devfreq / _JETSON_MEMORY])
    )
    return replace(chip, clock_hertz=core_hertz, memory_clock_hertz=memory_hertz)


def _nvpmodel(root: Path) -> str:
    """Returns a Jetson's power mode. One file holds the mode's number, and another its name."""
    status = re.search(r"pmode:0*(\d+)", read(root / "var/lib/nvpmodel/status"))
    if status is None:
        return ""
    pattern = rf"^\s*<\s*POWER_MODEL\s+ID={status[1]}\s+NAME=([^\s>]+)"
    named = re.search(pattern, read(root / "etc/nvpmodel.conf"), re.MULTILINE)
    return (named or status)[1]


def _celsius(root: Path) -> float | None:
    chips = (root / "sys/class/hwmon").glob("hwmon*")
    zones = (root / "sys/class/thermal").glob("thermal_zone*")
    paths = [
        path
        for chip in chips
        if read(chip / "name") in _CPU_TEMPERATURE_DRIVERS
        for path in chip.glob("temp*_input")
    ] or [zone / "temp" for zone in zones if _CPU_ZONE.search(read(zone / "type"))]
    lowest, highest = _VALID_CELSIUS_RANGE
    readings = (millidegrees / 1e3 for millidegrees in _read_ints(paths))
    return max((celsius for celsius in readings if lowest < celsius < highest), default=None)


def _distinct_settings(paths: Iterable[Path]) -> str:
    return " and ".join(sorted({read(path) for path in paths} - {""}))


def _read_ints(paths: Iterable[Path]) -> list[int]:
    return [int(text) for path in paths if re.fullmatch(r"-?[0-9]+", text := read(path))]
