"""Reads a power meter's CSV log: which columns hold what, and in which units."""

import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tierbench.errors import InputError
from tierbench.measure.sensors.log_times import read_times, time_columns
from tierbench.measure.sensors.meter import Series
from tierbench.workload.decimals import read_decimals, with_units
from tierbench.workload.table import Row, read_table

_EXPECTED = "a time column, and watts, volts and amps, or energy, such as `time,power (W)`"
_PREFIXES = {"": 1.0, "m": 1e-3, "milli": 1e-3, "u": 1e-6, "μ": 1e-6, "micro": 1e-6, "k": 1e3, "kilo": 1e3}
# For each quantity: the words that name it, and its units as multiples of the SI one.
_QUANTITIES = {
    "power": ({"power", "pwr", "p", "wattage"}, {"w": 1, "watt": 1, "watts": 1}),
    "voltage": ({"voltage", "u"}, {"v": 1, "volt": 1, "volts": 1}),
    "current": ({"current", "i"}, {"a": 1, "amp": 1, "amps": 1, "ampere": 1, "amperes": 1}),
    "energy": ({"energy"}, {"j": 1, "joule": 1, "joules": 1, "ws": 1, "wh": 3600}),
}
_OTHER_QUANTITIES = {"apparent", "reactive", "factor", "va", "var", "max", "min", "peak", "limit", "shunt"}
_MISSED = ("", "-", "--", "nan", "n/a", "na", "null", "none")  # such a reading is a gap
_SOURCES = ("index", "gpu", "uuid", "pci.bus_id", "device", "channel", "sensor", "rail")
_MAINS_VOLTS = 90


@dataclass(frozen=True)
class Log:
    readings: Series  # by seconds since the Unix epoch, rising
    cumulative: bool  # joules so far, rather than watts


def read_log(path: Path, now: float) -> Log:
    rows = with_units(read_table(path, _is_header, _EXPECTED, newest=True))
    rows = rows[:-1]  # the last may be half written
    if len(rows) < 2:
        raise InputError(f"{path}: there are too few rows to tell their rate; let the logger run for longer")
    quantities = _usable(rows[0].columns)
    columns = [_only(rows[0], quantity) for quantity in quantities]
    rows = [row for row in rows if not any(_is_missed(row.text(column)) for column in columns)]
    if not rows:
        raise InputError(f"{path}: column {columns[0]!r} is empty; check the logger")
    _check_one_source(rows)
    values, *amperes = (_values(rows, *pair) for pair in zip(columns, quantities, strict=True))
    if amperes:
        if max(values) > _MAINS_VOLTS:
            raise rows[0].error("at mains voltage, volts times amps overstates the power; log watts")
        values = [volts * current for volts, current in zip(values, amperes[0], strict=True)]
    by_time = defaultdict(list)  # a fast logger may stamp whole seconds
    for seconds, value in zip(read_times(rows, now), values, strict=True):
        by_time[seconds].append(value)
    cumulative = quantities == ("energy",)
    merge = min if cumulative else statistics.fmean
    return Log([(seconds, merge(by_time[seconds])) for seconds in sorted(by_time)], cumulative)


def _is_missed(cell: str) -> bool:
    """nvidia-smi writes `[N/A]`, and a spreadsheet `#N/A`."""
    return cell.lower().strip("[]#") in _MISSED


def _check_one_source(rows: Sequence[Row]) -> None:
    """A logger may give each device its own rows, as nvidia-smi does. Their mean is no device's power."""
    for column in sorted(rows[0].columns.intersection(_SOURCES)):
        names = list(dict.fromkeys(row.text(column) for row in rows))
        if 1 < len(names) <= len(rows) / 2:  # more would be the rows' numbers
            second = next(row for row in rows if row.text(column) == names[1])
            raise second.error(
                f"{column} changes from {names[0][:40]!r} to {names[1][:40]!r}; log one device alone"
            )


def _is_header(names: Collection[str]) -> bool:
    return bool(_usable(names) and set(time_columns(names)) - set(_columns(names, _usable(names)[0])))


def _usable(names: Collection[str]) -> tuple[str, ...]:
    choices = (("power",), ("voltage", "current"), ("energy",))
    return next((choice for choice in choices if all(_columns(names, part) for part in choice)), ())


def _columns(names: Collection[str], quantity: str) -> list[str]:
    """A unit decides: `current_power_w` is no current."""
    found = []
    for name in sorted(names):
        words = _words(name)
        by_unit = [other for other in _QUANTITIES if _header_scale(name, other)]
        by_word = [other for other, (titles, _) in _QUANTITIES.items() if titles & set(words)]
        if (by_unit or by_word)[:1] == [quantity] and not _OTHER_QUANTITIES & set(words):
            found.append(name)
    return found


def _only(row: Row, quantity: str) -> str:
    first, *others = _columns(row.columns, quantity)
    if others:
        raise InputError(f"{row.path}: both {first!r} and {others[0]!r} give {quantity}; keep one")
    return first


def _values(rows: Sequence[Row], column: str, quantity: str) -> list[float]:
    values, header_scale = [], _header_scale(column, quantity)
    for row, (number, unit) in zip(rows, read_decimals(rows, column), strict=True):
        scale = _scale("".join(_words(unit)), quantity) if unit else header_scale
        if scale is None and unit:
            raise row.error(f"{column} is in {unit[:40]!r}, which is not a unit of {quantity}")
        if scale is None:
            example = "Wh" if quantity == "energy" else next(iter(_QUANTITIES[quantity][1])).upper()
            raise row.error(f"{column} has no unit; put one in its header, as in `{quantity} ({example})`")
        values.append(number * scale)
    return values


def _header_scale(name: str, quantity: str) -> float | None:
    """The reader of tables has split `mW` into `m_w`, and `kWh` into `k_wh`."""
    words = _words(name)
    units = ["".join(words[-2:]), *words[-1:], *(word for word in words if len(word) > 2)]
    return next(filter(None, (_scale(unit, quantity) for unit in units)), None)


def _scale(unit: str, quantity: str) -> float | None:
    for name, size in _QUANTITIES[quantity][1].items():
        if unit.endswith(name) and (prefix := _PREFIXES.get(unit.removesuffix(name))):
            return prefix * size
    return None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", unicodedata.normalize("NFKC", name).lower())
