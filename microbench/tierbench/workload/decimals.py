"""Reads a table's column of fractional numbers, whichever mark it has for the decimal point."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from tierbench.workload.table import Row

_UNIT = r"[^\W\d_]+(?:[/ ][^\W\d_]+)*"
_CELL = re.compile(rf"'?([+-]?[.,]?\d(?:[\d.,'\u2019_ ]*\d)?[.,]?(?:[eE][+-]?\d{{1,3}})?) ?({_UNIT}|)")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # its mark may group thousands
_SPACERS = str.maketrans("", "", "'\u2019_ ")


def with_units(rows: Sequence[Row]) -> Sequence[Row]:
    """In a table of figures, a first row without a digit holds units. They pass to the rows below it."""
    if len(rows) < 2 or re.search(r"\d", "".join(rows[0].cells.values())):
        return rows
    words = {
        column: unicodedata.normalize("NFKC", cell).strip("()[] ") for column, cell in rows[0].cells.items()
    }
    units = {column: word for column, word in words.items() if re.fullmatch(_UNIT, word)}
    return [replace(row, units=units) for row in rows[1:]]


def read_decimals(rows: Sequence[Row], column: str) -> list[tuple[float, str]]:
    """Each row's number, with the unit that follows it in the cell or heads its column, if any."""
    cells = []
    for row in rows:
        text = unicodedata.normalize("NFKC", row.text(column)).replace("\u2212", "-")
        match = _CELL.fullmatch(text) if len(text) <= 60 else None
        if match is None:
            raise row.error(f"{column} is {text[:40]!r}, which is not a number")
        cells.append((match[1].translate(_SPACERS), match[2] or row.units.get(column, "")))
    point = _decimal_point(rows, column, [digits for digits, _ in cells])
    return [
        (_number(row, column, digits, point), unit) for row, (digits, unit) in zip(rows, cells, strict=True)
    ]


def _decimal_point(rows: Sequence[Row], column: str, numbers: Sequence[str]) -> str:
    """One number that can be read only one way settles it for the column."""
    for digits in numbers:
        marks = re.findall(r"[.,]", digits)
        if marks and not _EITHER.fullmatch(digits):
            return _other(marks[-1]) if marks.count(marks[-1]) > 1 else str(marks[-1])
    usual = "," if rows[0].separator == ";" else "."
    marked = [(row, digits) for row, digits in zip(rows, numbers, strict=True) if _EITHER.fullmatch(digits)]
    if marked and rows[0].separator == "," and all("." in digits for _, digits in marked):
        return "."
    for row, digits in marked:
        if usual not in digits or len(marked) < len(rows):
            raise row.error(
                f"{column} is {digits!r}, which may be {digits.replace(',', '.')} or "
                f"{re.sub('[.,]', '', digits)}; write it with no grouping, or with two or four decimals"
            )
    return usual


def _number(row: Row, column: str, digits: str, point: str) -> float:
    group = re.escape(_other(point))
    if re.fullmatch(rf"[+-]?(\d*|[1-9]\d{{0,2}}({group}\d{{3}})+)({re.escape(point)}\d*)?([eE].*)?", digits):
        number = float(digits.replace(_other(point), "").replace(point, "."))
        if math.isfinite(number):
            return number
    raise row.error(f"{column} is {digits!r}, which is not a number with {point!r} as its decimal point")


def _other(mark: str) -> str:
    return "." if mark == "," else ","
