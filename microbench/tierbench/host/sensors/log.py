"""An external power meter, read from the CSV file that its logger appends to.

The log's rows are matched to each measuring window by wall-clock time.
"""

import functools
import itertools
import re
import statistics
import time
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import dateutil.parser

from tierbench.errors import InputError
from tierbench.host.sensors.meter import (
    Clock,
    Meter,
    Series,
    Window,
    counter_steps,
    counter_watts,
    gauge_watts,
)
from tierbench.table import Row, read_decimals, read_table, with_units

_STALE_SECONDS = 600  # a logger that buffers its output can be minutes behind
_MAX_INTERVAL_SECONDS = 10
_MAX_GAP_INTERVALS = 3.5
_LAG_SECONDS = 3.0  # how long to wait for new rows, on top of two sampling intervals
_RETRY_SECONDS = 0.5
_CHECK_THE_LOGGER = "keep the logger running and flushing each row, on this machine's clock and time zone"

_EXPECTED_COLUMNS = "a time column, and watts, volts and amps, or energy, such as `time,power (W)`"
_PREFIXES = {"": 1.0, "m": 1e-3, "milli": 1e-3, "u": 1e-6, "μ": 1e-6, "micro": 1e-6, "k": 1e3, "kilo": 1e3}
# For each quantity: the words that name it, and its units as multiples of the SI one.
_QUANTITIES = {
    "power": ({"power", "pwr", "p", "wattage"}, {"w": 1, "watt": 1, "watts": 1}),
    "voltage": ({"voltage", "u"}, {"v": 1, "volt": 1, "volts": 1}),
    "current": ({"current", "i"}, {"a": 1, "amp": 1, "amps": 1, "ampere": 1, "amperes": 1}),
    "energy": ({"energy"}, {"j": 1, "joule": 1, "joules": 1, "ws": 1, "wh": 3600}),
}
# A column whose name has one of these words is ignored.
_IGNORED_WORDS = {"apparent", "reactive", "factor", "va", "var", "max", "min", "peak", "limit", "shunt"}
_MISSING_READINGS = ("", "-", "--", "nan", "n/a", "na", "null", "none")  # rows with these are skipped
_DEVICE_COLUMNS = ("index", "gpu", "uuid", "pci.bus_id", "device", "channel", "sensor", "rail")
_MAINS_VOLTS = 90

_TIME_HEADERS = ("timestamp", "datetime", "epoch", "unix", "unixtime", "time", "ts", "t", "utc", "date")
_EPOCH_SECONDS = (1e9, 1e10)  # the years 2001 to 2286, so a timestamp's magnitude reveals its unit
_SECONDS_FIELD = re.compile(r"(?<=\d:\d\d):(\d\d(?:[.,]\d+)?)")
_TIME_FORMAT_ADVICE = "give Unix times, or dates with times such as 2026-03-01T14:05:09Z"


@dataclass(frozen=True)
class Log:
    readings: Series  # (Unix time, value), in order of time
    cumulative: bool  # true if the readings are a running total of joules, and not watts


class LogMeter(Meter):
    name = "the meter's log"
    basis = "imported"

    def __init__(self, path: Path, clock: Clock | None = None) -> None:
        super().__init__(clock)
        self._path, now = path, self.clock.wall()
        self._log = log = read_log(path, now)
        self.covers = "whatever the meter is wired to"
        if not log.readings[0][0] - _STALE_SECONDS < now < log.readings[-1][0] + _STALE_SECONDS:
            raise InputError(
                f"{path}: {_describe_span(log)}, and it is now {_format_time(now)}; {_CHECK_THE_LOGGER}"
            )
        fresh = counter_steps(log.readings) if log.cumulative else log.readings
        if len(fresh) < 2:
            raise InputError(
                f"{path}: the energy has hardly moved; log watts, or let the logger run for longer"
            )
        self.step_seconds = statistics.median(b[0] - a[0] for a, b in itertools.pairwise(fresh))
        if self.step_seconds > _MAX_INTERVAL_SECONDS:
            raise InputError(
                f"{path}: fresh readings are {self.step_seconds:.0f} s apart, and the limit is "
                f"{_MAX_INTERVAL_SECONDS} s; log watts, and more often"
            )

    def read(self, window: Window) -> Window:
        try:
            self._set_watts(window, self._watts(window.start, window.start + window.seconds))
        except InputError as error:  # the run's timings must survive a log that goes bad
            window.reason = str(error)
        return window

    def _watts(self, start: float, end: float) -> float | None:
        self._wait_for_rows_until(end)
        log = self._log
        inside = [(seconds, reading) for seconds, reading in log.readings if start <= seconds <= end]
        edges = [start, *(seconds for seconds, _ in inside), end]
        before, after = max(itertools.pairwise(edges), key=lambda pair: pair[1] - pair[0])
        if log.readings[0][0] > start + self.step_seconds or log.readings[-1][0] < end - self.step_seconds:
            missed = f"{_format_time(start)} to {_format_time(end)}"
            fault = f"{_describe_span(log)}, which does not cover {missed}; {_CHECK_THE_LOGGER}"
        elif after - before > _MAX_GAP_INTERVALS * self.step_seconds:
            gap = f"{after - before:.3g} s from {_format_time(before)}"
            fault = f"there is no reading for {gap}; {_CHECK_THE_LOGGER}"
        elif not log.cumulative:
            return gauge_watts(inside, start, self.step_seconds)
        elif any(b[1] < a[1] for a, b in itertools.pairwise(inside)):
            fault = f"the energy falls after {_format_time(start)}; it must be a running total"
        else:
            return counter_watts(inside)
        raise InputError(f"{self._path}: {fault}")

    def _wait_for_rows_until(self, end: float) -> None:
        deadline = end + _LAG_SECONDS + 2 * self.step_seconds
        while self._log.readings[-1][0] < end:
            self._log = read_log(self._path, end)
            if self._log.readings[-1][0] >= end or self.clock.wall() >= deadline:
                return
            self.clock.sleep(_RETRY_SECONDS)


def _describe_span(log: Log) -> str:
    return f"the log runs from {_format_time(log.readings[0][0])} to {_format_time(log.readings[-1][0])}"


def _format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def read_log(path: Path, now: float) -> Log:
    rows = with_units(read_table(path, _is_header, _EXPECTED_COLUMNS, newest=True))
    rows = rows[:-1]  # the last may be half written
    if len(rows) < 2:
        raise InputError(f"{path}: there are too few rows to tell their rate; let the logger run for longer")
    quantities = _logged_quantities(rows[0].columns)
    columns = [_only_column(rows[0], quantity) for quantity in quantities]
    rows = [row for row in rows if not any(_is_missing(row.text(column)) for column in columns)]
    if not rows:
        raise InputError(f"{path}: column {columns[0]!r} is empty; check the logger")
    _check_one_source(rows)
    values, *amperes = (_values(rows, *pair) for pair in zip(columns, quantities, strict=True))
    if amperes:
        if max(values) > _MAINS_VOLTS:
            raise rows[0].error("at mains voltage, volts times amps overstates the power; log watts")
        values = [volts * current for volts, current in zip(values, amperes[0], strict=True)]
    by_time = defaultdict(list)  # a fast logger may stamp whole seconds
    for seconds, value in zip(_read_times(rows, now), values, strict=True):
        by_time[seconds].append(value)
    cumulative = quantities == ("energy",)
    merge = min if cumulative else statistics.fmean
    return Log([(seconds, merge(by_time[seconds])) for seconds in sorted(by_time)], cumulative)


def _is_missing(cell: str) -> bool:
    """Whether a cell holds no reading. nvidia-smi writes `[N/A]`, and a spreadsheet writes `#N/A`."""
    return cell.lower().strip("[]#") in _MISSING_READINGS


def _check_one_source(rows: Sequence[Row]) -> None:
    """Refuses a log that interleaves the rows of several devices, as nvidia-smi's may."""
    for column in sorted(rows[0].columns.intersection(_DEVICE_COLUMNS)):
        names = list(dict.fromkeys(row.text(column) for row in rows))
        if 1 < len(names) <= len(rows) / 2:  # with more values than that, it is a row counter
            second = next(row for row in rows if row.text(column) == names[1])
            raise second.error(
                f"{column} changes from {names[0][:40]!r} to {names[1][:40]!r}; log one device alone"
            )


def _is_header(names: Collection[str]) -> bool:
    return bool(
        _logged_quantities(names)
        and set(_time_columns(names)) - set(_quantity_columns(names, _logged_quantities(names)[0]))
    )


def _logged_quantities(names: Collection[str]) -> tuple[str, ...]:
    choices = (("power",), ("voltage", "current"), ("energy",))
    return next((choice for choice in choices if all(_quantity_columns(names, part) for part in choice)), ())


def _quantity_columns(names: Collection[str], quantity: str) -> list[str]:
    """Returns the columns that hold a quantity. Units outrank words, so `current_power_w` is a power."""
    found = []
    for name in sorted(names):
        words = _words(name)
        by_unit = [other for other in _QUANTITIES if _header_scale(name, other)]
        by_word = [other for other, (titles, _) in _QUANTITIES.items() if titles & set(words)]
        if (by_unit or by_word)[:1] == [quantity] and not _IGNORED_WORDS & set(words):
            found.append(name)
    return found


def _only_column(row: Row, quantity: str) -> str:
    first, *others = _quantity_columns(row.columns, quantity)
    if others:
        raise InputError(f"{row.path}: both {first!r} and {others[0]!r} give {quantity}; keep one")
    return first


def _values(rows: Sequence[Row], column: str, quantity: str) -> list[float]:
    values, header_scale = [], _header_scale(column, quantity)
    for row, (number, unit) in zip(rows, read_decimals(rows, column), strict=True):
        scale = _unit_scale("".join(_words(unit)), quantity) if unit else header_scale
        if scale is None and unit:
            raise row.error(f"{column} is in {unit[:40]!r}, which is not a unit of {quantity}")
        if scale is None:
            example = "Wh" if quantity == "energy" else next(iter(_QUANTITIES[quantity][1])).upper()
            raise row.error(f"{column} has no unit; put one in its header, as in `{quantity} ({example})`")
        values.append(number * scale)
    return values


def _header_scale(name: str, quantity: str) -> float | None:
    """Returns the scale of a header's unit. `read_table` has split `mW` into `m_w`, and `kWh` into `k_wh`."""
    words = _words(name)
    units = ["".join(words[-2:]), *words[-1:], *(word for word in words if len(word) > 2)]
    return next(filter(None, (_unit_scale(unit, quantity) for unit in units)), None)


def _unit_scale(unit: str, quantity: str) -> float | None:
    for name, size in _QUANTITIES[quantity][1].items():
        if unit.endswith(name) and (prefix := _PREFIXES.get(unit.removesuffix(name))):
            return prefix * size
    return None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", unicodedata.normalize("NFKC", name).lower())


def _time_columns(names: Collection[str]) -> list[str]:
    """Returns the columns that may hold the time, the likeliest first."""
    titled = (name for title in _TIME_HEADERS for name in sorted(names) if title in re.split(r"[\W_]+", name))
    return list(dict.fromkeys(titled))


def _read_times(rows: Sequence[Row], now: float) -> list[float]:
    """Returns Unix times from the first column with wall-clock times, skipping any of elapsed time."""
    columns, errors = _time_columns(rows[0].columns), []
    for column in columns:
        try:
            return _column_times(rows, column, now)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _column_times(rows: Sequence[Row], column: str, now: float) -> list[float]:
    if ":" not in rows[0].text(column):
        numbers = read_decimals(rows, column)
        return [_unix_seconds(row, column, number) for row, (number, _) in zip(rows, numbers, strict=True)]
    dates = [name for name in sorted(rows[0].columns) if name != column and re.match(r"date(?![a-z])", name)]
    utc = "utc" in column
    has_date = _parse_time(rows[0].text(column), False, utc) is not None
    texts = [" ".join(map(row.text, [column] if has_date else [*dates[:1], column])) for row in rows]

    # The log is being written now, which settles whether 03/04 is in March or in April.
    def seconds_from_now(day_first: bool) -> list[float]:
        return [abs((_parse_time(text, day_first, utc) or 0) - now) for text in (texts[-1], texts[0])]

    day_first = min((True, False), key=seconds_from_now)
    times = []
    for row, text in zip(rows, texts, strict=True):
        seconds = _parse_time(text, day_first, utc)
        if seconds is None:
            raise row.error(f"{text[:40]!r} is not a date with a time to the second; {_TIME_FORMAT_ADVICE}")
        times.append(seconds)
    return times


def _unix_seconds(row: Row, column: str, number: float) -> float:
    for ticks in (1, 1e3, 1e6, 1e9):
        if _EPOCH_SECONDS[0] <= number / ticks < _EPOCH_SECONDS[1]:
            return number / ticks
    raise row.error(
        f"{column} is {row.text(column)[:40]!r}, which is not a wall-clock time; {_TIME_FORMAT_ADVICE}"
    )


def _parse_time(text: str, day_first: bool, utc: bool) -> float | None:
    """Returns Unix time, or None if the text lacks a date or seconds.

    A time without a zone is taken as local time, or as UTC if `utc` is set.
    """
    match = _SECONDS_FIELD.search(text) if len(text) <= 80 else None
    if match is None:
        return None
    minute = _parse_minute(text[: match.start()] + text[match.end() :], day_first, utc)
    return None if minute is None else minute + float(match[1].replace(",", "."))


@functools.lru_cache(maxsize=16)  # dateutil is slow, and neighbouring rows share their minute
def _parse_minute(text: str, day_first: bool, utc: bool) -> float | None:
    def zone(name: str | None, offset_seconds: int | None) -> int | None:
        if offset_seconds is None and name and name not in time.tzname:
            raise ValueError(f"unknown time zone {name}")
        return 0 if utc and offset_seconds is None and not name else offset_seconds

    # By default, dateutil takes UTC+2 as two hours west, and applies `dayfirst` to 2026-03-01 too.
    text = re.sub(r"(UTC|GMT) ?(?=[+-])|[_年月日]", " ", text.upper())
    day_first = day_first and not re.match(r"\D*\d{4}", text)
    try:
        parsed = dateutil.parser.parse(text, default=datetime.min, dayfirst=day_first, tzinfos=zone)
        return float(parsed.timestamp()) if parsed.year > 2000 else None
    except (ValueError, OverflowError):
        return None
