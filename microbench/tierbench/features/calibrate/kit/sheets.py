"""Reads the two CSV files of a returned kit: its timings, and the description of the device."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tierbench.errors import InputError
from tierbench.features.calibrate.kit.layout import ABOUT, TIMINGS, sheet
from tierbench.features.measurements import TIMES, header_meaning, read_figures
from tierbench.results.catalogue import plain_name
from tierbench.table import Row, read_table
from tierbench_kernels.registry import MAX_THREADS

_SPELLINGS = {
    "fp32": ("f32", "float32", "float", "single"),
    "tf32": ("tensorfloat32",),
    "fp16": ("f16", "float16", "half"),
    "bf16": ("bfloat16",),
    "int8": ("i8", "u8", "uint8"),
}
_PRECISIONS = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others)}
_ANSWERS = dict.fromkeys(("yes", "y", "true", "1"), True) | dict.fromkeys(("no", "n", "false", "0"), False)
_FIGURE = re.compile(r"(?!#)\W*\d")  # not words, such as `error 12`, or a spreadsheet's #DIV/0!
_NOT_STATED = ("", "unknown", "na")
_ABOUT_COLUMNS = ("device", "sdk", "threads", "transfers_timed")
_MAX_CHARACTERS = 300
_MAX_SECONDS = 86_400


@dataclass(frozen=True)
class Timing:
    line: int
    seconds: float | None
    precision: str  # fp32 if none is stated; the outputs are checked against it
    note: str


@dataclass(frozen=True)
class About:
    device: str | None = None
    sdk: str | None = None
    threads: int | None = None
    transfers_timed: bool | None = None


def read_timings(folder: Path) -> dict[str, Timing]:
    """Returns each case's timing. A word in place of a time, such as `failed`, becomes its note."""
    path = sheet(folder, TIMINGS)
    rows = read_table(
        path,
        lambda names: "case" in names and bool(_latency_columns(names)),
        "the columns case and latency_ms",
    )
    (column, unit), *others = _latency_columns(rows[0].columns)
    if others:
        raise InputError(f"{path}: {column} and {others[0][0]} both give the latency; keep one")
    timed = [row for row in rows if _FIGURE.match(row.text(column))]
    seconds = dict(zip((row.line for row in timed), read_figures(timed, column, TIMES, unit), strict=True))
    timings: dict[str, Timing] = {}
    for row in rows:
        case, time = row.text("case").lower().removesuffix(".onnx"), seconds.get(row.line)
        if time and not case:
            raise row.error("it has a time, but no case")
        if time and time > _MAX_SECONDS:
            raise row.error(f"{column} is {row.text(column)!r}, which is over a day; check its unit")
        note = row.text("note") or ("" if time else row.text(column))
        timing = Timing(row.line, time, _precision(row) if time else "fp32", note[:_MAX_CHARACTERS])
        if case in timings and (earlier := timings[case]).seconds:
            if time and (time, timing.precision) != (earlier.seconds, earlier.precision):
                raise row.error(f"{case} has another time on line {earlier.line}; keep one")
        elif case:
            timings[case] = timing
    return timings


def read_about(folder: Path) -> About:
    path = sheet(folder, ABOUT)
    if not os.path.lexists(path):
        return About()
    expected = f"the columns {', '.join(_ABOUT_COLUMNS)}"
    if not (rows := read_table(path, lambda names: {"device", "sdk"} <= {*names}, expected, optional=True)):
        return About()
    row, *others = rows
    if others:
        raise others[0].error("a kit describes one device, in one row; remove the others")
    device, sdk, threads, transfers = (_stated(row, column) for column in _ABOUT_COLUMNS)
    count = row.integer("threads") if threads else None
    if count is not None and not 1 <= count <= MAX_THREADS:
        raise row.error(f"threads is {count}; give 1 to {MAX_THREADS}, or leave it empty")
    if transfers and plain_name(transfers) not in _ANSWERS:
        raise row.error(f"transfers_timed is {transfers[:40]!r}; write yes or no")
    return About(device, sdk, count, _ANSWERS.get(plain_name(transfers or "")))


def _latency_columns(names: Collection[str]) -> list[tuple[str, str]]:
    """Returns the name and unit of each column that holds a latency."""
    meanings = {name: header_meaning(name) for name in sorted(names)}
    return [(name, meaning[1]) for name, meaning in meanings.items() if meaning and meaning[0] == "latency"]


def _stated(row: Row, column: str) -> str | None:
    return None if plain_name(row.text(column)) in _NOT_STATED else row.text(column)[:_MAX_CHARACTERS]


def _precision(row: Row) -> str:
    text = _stated(row, "precision") or "fp32"
    if plain_name(text) not in _PRECISIONS:
        raise row.error(f"the precision is {text[:40]!r}; choose from {', '.join(_SPELLINGS)}")
    return _PRECISIONS[plain_name(text)]
