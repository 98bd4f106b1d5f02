"""Reads power, clocks and temperature. A sensor that cannot be read gives a reason and never stops a run."""

from pathlib import Path

from tierbench.host.sensors.log import LogMeter
from tierbench.host.sensors.meter import Clock, Meter, SensorMeter
from tierbench.host.sensors.sysfs import find_hwmon, find_rapl, hwmon_drivers

_USE_A_METER = "give an external meter's log with --meter"


def open_meter(log: Path | None = None, root: Path = Path("/"), clock: Clock | None = None) -> Meter:
    """Opens an external meter's log if given, or else the first readable sensor. Only a bad log raises."""
    if log is not None:
        return LogMeter(log, clock)
    faults = []
    for sensor in (*find_rapl(root), *find_hwmon(root)):
        fault = sensor.fault()
        if fault is None:
            return SensorMeter(sensor, clock)
        faults.append(fault)
    if faults:
        return Meter(clock, reason=f"{faults[0]}, or {_USE_A_METER}")
    others = ", ".join(hwmon_drivers(root))
    ignored = f" (not known to cover the CPU: {others})" if others else ""
    return Meter(clock, reason=f"this machine shows no RAPL or hwmon power sensor{ignored}; {_USE_A_METER}")
