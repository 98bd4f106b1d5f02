"""Reads tables as people and spreadsheets save them. Every CSV reader in tierbench goes through here.

The encoding, the separator, titles, comments, empty rows, a row of totals and the spelling of headers are
worked out. What could mean two things is an error that names the line.
"""

import csv
import io
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from tierbench.errors import InputError
from tierbench.reading import read_text

MAX_FILE_BYTES = 16 * 2**20
MAX_LOG_BYTES = 256 * 2**20
MAX_ROWS = 100_000
MAX_LINES = 2**20  # empty ones included: a spreadsheet may save all of its rows
_HEAD_CHARACTERS = 2**16  # the header must be within these
_SEPARATORS = ",;\t| "
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_DIGIT = re.compile(r"\d")
_PLAIN_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d{1,2})?", re.ASCII)
_GROUPED_NUMBER = re.compile(
    r"([+-]?[1-9]\d{0,2}([,.'\u2019_ ])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", re.ASCII
)
_log = logging.getLogger("tierbench")


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    separator: str
    columns: frozenset[str]  # the headers, in lower case with underscores
    cells: Mapping[str, str]
    units: Mapping[str, str] = field(default_factory=dict)  # by column, from a row under the header

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {cause}")

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def integer(self, column: str, default: int | None = None) -> int:
        """A whole number. `default` stands in for an absent column or an empty cell."""
        text = self.text(column).removeprefix("'")  # a spreadsheet's mark for a number kept as text
        text = "".join(str(unicodedata.decimal(character, character)) for character in text)
        if not text:
            if default is None:
                raise self.error(f"{column} is empty; give a whole number")
            return default
        readings = _whole_readings(text) if len(text) <= 40 else []
        if len(readings) == 1:
            return readings[0]
        if not readings:
            raise self.error(f"{column} is {text[:40]!r}, which is not a whole number")
        if self.separator == "," and "," in text:  # such a file has no decimal commas
            return readings[0]
        raise self.error(
            f"{column} is {text!r}, which may be {readings[0]} or {readings[1]}; write it plainly"
        )


def read_table(
    path: Path,
    is_header: Callable[[Collection[str]], bool],
    expected: str,
    optional: bool = False,
    newest: bool = False,
) -> list[Row]:
    """The rows under the first one whose names satisfy `is_header`. `expected` describes that to the user.

    A log may have grown for days. Of that, `newest` takes as many of the last rows as the limits allow.
    """
    text = read_text(path, "a CSV file", MAX_LOG_BYTES if newest else MAX_FILE_BYTES)
    start = _start_of_newest(text) if newest else 0
    if text.count("\n", start) > MAX_LINES:
        raise InputError(f"{path}: the limit is {MAX_ROWS:,} rows; split the file")
    found = _find_header(path, text[:_HEAD_CHARACTERS], is_header)
    if found is None:
        raise InputError(f"{path}: found no header row; it needs {expected}")
    separator, header_line, header = found
    names = _names(header)
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path}, line {header_line}: column {repeated[0]!r} appears twice; keep one")
    columns, width = frozenset(names), len(names)

    rows: list[Row] = []
    for line, cells in _records(path, text[start:], separator, text.count("\n", 0, start)):
        if line <= header_line or cells == header:  # files that were joined repeat their header
            continue
        row = Row(path, line, separator, columns, dict(zip(names, cells, strict=False)))
        if len(cells) > width:
            raise row.error(
                f"more cells than the header's {width}; put quotes round any value that holds {separator!r}"
            )
        if len(rows) == MAX_ROWS:
            raise row.error(f"the limit is {MAX_ROWS:,} rows; split the file")
        rows.append(row)
    if rows and _TOTAL.fullmatch(next(filter(None, rows[-1].cells.values()))):
        _log.warning("%s, line %d: left out, as a row of totals", path, rows.pop().line)  # or a layer's name
    if not (rows or optional):
        raise InputError(f"{path}: there are no rows under the header")
    return rows


def _start_of_newest(text: str) -> int:
    start, earliest = len(text), max(0, len(text) - MAX_FILE_BYTES)
    for _ in range(MAX_ROWS):
        if (before := text.rfind("\n", earliest, start)) < 0:
            return start + 1 if earliest else 0
        start = before
    return start + 1


def _find_header(
    path: Path, head: str, is_header: Callable[[Collection[str]], bool]
) -> tuple[str, int, list[str]] | None:
    """The separator that shows a header, with that header's line and cells."""
    for separator in _SEPARATORS:
        with suppress(InputError):  # the separator may be wrong, or the head may end inside quotes
            for line, cells in _records(path, head, separator):
                if is_header(_names(cells)):
                    return separator, line, cells
    return None


def _records(path: Path, text: str, separator: str, lines_before: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds anything but a comment, with its line number and no empty cells at its end."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = lines_before + 1
    try:
        for record in reader:
            if record and "\n" in record[-1].strip() and text.endswith(record[-1]):
                raise csv.Error("a cell runs on to the end of the file")
            if _holds_rows(record, separator):
                raise csv.Error("a cell runs on over other rows")
            cells = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not _is_comment(cells):
                yield line, cells
            line = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}; look for a quote that is not closed") from None


def _holds_rows(record: list[str], separator: str) -> bool:
    """Two stray quotes, such as ditto marks, make one cell of the rows between them."""
    lines = separator.join(record).split("\n")
    full = (line for line in lines if line.count(separator) >= max(1, len(record) - 1))
    return len(lines) > 1 and len(list(filter(_DIGIT.search, full))) > 1


def _is_comment(cells: list[str]) -> bool:
    """`# note` is one. `#` alone may head a column of row numbers, and `#3` may be a name."""
    return cells[0].startswith("# ") or (cells[0].startswith(("#", "```")) and len(cells) == 1)


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cell)).lower() for cell in cells]


def _whole_readings(text: str) -> list[int]:
    """Every whole number that the text can mean: 1.024 can only be 1024, but 1.000 can be 1000 or 1."""
    readings = []
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        readings.append(int(grouped[1].replace(grouped[2], "")))
    if _PLAIN_NUMBER.fullmatch(text) and (number := Decimal(text.replace(",", "."))) == int(number):
        readings.append(int(number))
    return readings
