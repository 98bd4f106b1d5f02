"""Reads an accelerator's power, clocks and temperature: NVML for NVIDIA cards, and PYNQ for FPGA boards.

Nothing here changes a setting. The PYNQ rail readings are untested on hardware.
"""

import importlib
import re
import uuid
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tierbench.host.sensors.log import LogMeter
from tierbench.host.sensors.meter import Clock, Counter, Meter, Sensor, SensorMeter
from tierbench.host.sensors.sysfs import Conditions, read_conditions, read_jetson_conditions
from tierbench_kernels.backend import Accelerator

_RAIL_UPDATE_SECONDS = 0.1
_SUPPLY_RAILS = ("12V", "VIN")  # input rails, which feed the regulators of all other rails
# A driver's default labels are skipped: PYNQ keeps one rail per name, so several chips' rails would collide.
_DEFAULT_RAIL_LABEL = re.compile(r"(power|pin|pout)\d*")
_NVML_COUNTER_UPDATE_SECONDS = 0.1
_AVERAGING_SECONDS = 1.0  # NVML averages power over this long, from Ampere on (except the A100)
# NVML also reports idling and clocks set by the user, which do not count as throttling.
_THROTTLE_CAUSES = {
    "SwPowerCap": "power limit",
    "HwPowerBrakeSlowdown": "power brake",
    "SwThermalSlowdown": "heat",
    "HwThermalSlowdown": "heat",
    "HwSlowdown": "hardware slowdown",
}


class Instruments(NamedTuple):
    meter: Meter
    conditions: Callable[[], Conditions]


def find_rails() -> Sensor | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PYNQ warns if libsensors is missing, and then finds no rails
            found = importlib.import_module("pynq").get_rails()
    except (ImportError, AttributeError, OSError):
        return None
    rails = {
        name: rail.power
        for name, rail in found.items()
        if rail.power and not _DEFAULT_RAIL_LABEL.fullmatch(name)
    }
    if not rails:
        return None
    supply = next((name for name in _SUPPLY_RAILS if name in rails), None)
    if supply:
        covers, used = f"the whole board ({supply})", [rails[supply]]
    else:
        covers, used = f"{len(rails)} of the board's rails: {', '.join(sorted(rails))}", list(rails.values())

    def total_watts() -> float:
        watts = sum(float(rail.value) for rail in used)
        if not watts > 0:  # PYNQ ignores a failed read, and returns its initial value of 0
            raise OSError("they read no power")
        return watts

    return Sensor("PYNQ's rails", covers, _RAIL_UPDATE_SECONDS, gauges=(total_watts,))


def instruments_of(accelerator: Accelerator, host_meter: Meter, root: Path = Path("/")) -> Instruments:
    """Returns an accelerator's power meter, and a function that reads its clocks and temperature.

    The host's meter is used only if it is external, or the accelerator shares the CPU's chip or board.
    """
    if accelerator.on_rails:
        # With no CPUs listed, this reads the chip's temperature and power mode, but no clock speed.
        return Instruments(_board_meter(host_meter), partial(read_conditions, [], root))
    try:
        card = NvmlCard(accelerator)
    except OSError as error:
        reason = (
            f"NVML cannot read the {accelerator.name} ({error}); give an external meter's log with --meter"
        )
        instruments = Instruments(Meter(host_meter.clock, reason), Conditions)
    else:
        instruments = Instruments(card.meter(host_meter.clock), card.conditions)
    on_chip = accelerator.shares_host_memory
    if on_chip:
        instruments = instruments._replace(
            conditions=partial(_jetson_conditions, instruments.conditions, root)
        )
    if isinstance(host_meter, LogMeter) or (on_chip and not host_meter.reason):
        return instruments._replace(meter=host_meter)
    return instruments


def _jetson_conditions(nvml: Callable[[], Conditions], root: Path) -> Conditions:
    """Returns NVML's readings with the gaps filled from sysfs, since NVML reports little on an Orin."""
    known = {name: value for name, value in vars(nvml()).items() if value is not None}
    return replace(read_jetson_conditions(root), **known)


def _board_meter(host_meter: Meter) -> Meter:
    """Picks an FPGA board's meter: an external log, else PYNQ's rails, else hwmon (as on a Kria)."""
    if isinstance(host_meter, LogMeter):
        return host_meter
    rails = find_rails()
    fault = rails.fault() if rails else "PYNQ names no power rail on this board"
    if rails and not fault:
        return SensorMeter(rails, host_meter.clock)
    if not host_meter.reason:
        return host_meter
    return Meter(host_meter.clock, f"{fault}; give an external meter's log with --meter")


class NvmlCard:
    """One NVIDIA card. The constructor raises OSError if NVML cannot find it.

    NVML has its own card numbers and ignores CUDA_VISIBLE_DEVICES, so cards are found by UUID or address.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._name = accelerator.name
        try:
            self._nvml = importlib.import_module("pynvml")
        except ImportError:
            raise OSError("its Python binding is missing, which `pip install nvidia-ml-py` adds") from None
        self._call("nvmlInit")
        self._handle = self._find_handle(accelerator)

    def meter(self, clock: Clock | None) -> Meter:
        """Returns a meter that reads the energy counter (Volta and later), or else the power reading."""
        covers = f"the {self._name} and its memory"
        joules = Counter(self._milliunit_reader("nvmlDeviceGetTotalEnergyConsumption"))
        energy_sensor = Sensor(
            "NVML's energy counter", covers, _NVML_COUNTER_UPDATE_SECONDS, counters=(joules,)
        )
        if energy_sensor.fault() is None:
            return SensorMeter(energy_sensor, clock)
        watts = self._milliunit_reader("nvmlDeviceGetPowerUsage")
        power_sensor = Sensor("NVML's power reading", covers, _AVERAGING_SECONDS, gauges=(watts,))
        fault = power_sensor.fault()
        return Meter(clock, reason=fault) if fault else _AveragedMeter(power_sensor, clock)

    def conditions(self) -> Conditions:
        nvml = self._nvml
        core_megahertz = self._read("nvmlDeviceGetClockInfo", nvml.NVML_CLOCK_SM)
        memory_megahertz = self._read("nvmlDeviceGetClockInfo", nvml.NVML_CLOCK_MEM)
        # Each pair is a deprecated name and its successor. A driver may have only one of them.
        celsius = self._read_old_or_new("Temperature", "TemperatureV", nvml.NVML_TEMPERATURE_GPU)
        bits = self._read_old_or_new("CurrentClocksThrottleReasons", "CurrentClocksEventReasons")
        return Conditions(
            clock_hertz=1e6 * core_megahertz if core_megahertz else None,
            memory_clock_hertz=1e6 * memory_megahertz if memory_megahertz else None,
            celsius=celsius,
            throttles=None if bits is None else self._throttles(bits),
        )

    def _throttles(self, bits: int) -> frozenset[str]:
        return frozenset(
            cause
            for name, cause in _THROTTLE_CAUSES.items()
            if bits & getattr(self._nvml, f"nvmlClocksThrottleReason{name}")
        )

    def _find_handle(self, accelerator: Accelerator) -> Any:
        """Finds the card by UUID, or else by PCI address, which also works for a MIG slice."""
        error = OSError("the backend gives neither a UUID nor a PCI address")
        ways = {"UUID": _nvml_uuid(accelerator.uuid or ""), "PciBusId": accelerator.pci_address}
        for way, identity in ways.items():
            try:
                if identity:
                    return self._call(f"nvmlDeviceGetHandleBy{way}", identity)
            except OSError as refusal:
                error = refusal
        raise error

    def _milliunit_reader(self, function: str) -> Callable[[], float]:
        return lambda: float(self._call(function, self._handle)) / 1e3

    def _read_old_or_new(self, older: str, newer: str, *arguments: int) -> int | None:
        value = self._read(f"nvmlDeviceGet{older}", *arguments)
        return self._read(f"nvmlDeviceGet{newer}", *arguments) if value is None else value

    def _read(self, function: str, *arguments: int) -> int | None:
        try:
            return int(self._call(function, self._handle, *arguments))
        except OSError:
            return None

    def _call(self, function: str, *arguments: object) -> Any:
        if not hasattr(self._nvml, function):
            raise OSError(f"this nvidia-ml-py has no {function}")
        try:
            return getattr(self._nvml, function)(*arguments)
        except self._nvml.NVMLError as error:
            raise OSError(str(error)) from error


class _AveragedMeter(SensorMeter):
    """Reads a moving average that updates several times a second, so two averaging periods are enough."""

    @property
    def window_seconds(self) -> float:
        return 2 * _AVERAGING_SECONDS


def _nvml_uuid(text: str) -> str | None:
    try:
        return f"GPU-{uuid.UUID(text.replace('-', '')[-32:])}"
    except ValueError:
        return None
