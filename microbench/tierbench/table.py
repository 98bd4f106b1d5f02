"""Reads hand-written and spreadsheet-exported CSV files. Every CSV reader in tierbench uses this.

Titles, comments, empty rows and a last row of totals are skipped, and headers may be in any letter case. An
ambiguous number, such as 1.000, is an error that names its line.
"""

import csv
import io
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path

from tierbench.errors import InputError
from tierbench.reading import read_text

MAX_FILE_BYTES = 16 * 2**20
MAX_LOG_BYTES = 256 * 2**20
MAX_ROWS = 100_000
MAX_LINES = 2**20  # empty ones included: a spreadsheet may save all of its rows
_HEAD_CHARACTERS = 2**16  # the header must lie within this many characters of the start
_SEPARATORS = ",;\t| "
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_DIGIT = re.compile(r"\d")
_UNIT = r"[^\W\d_]+(?:[/ ][^\W\d_]+)*"
_NUMBER_WITH_UNIT = re.compile(
    rf"'?([+-]?[.,]?\d(?:[\d.,'\u2019_ ]*\d)?[.,]?(?:[eE][+-]?\d{{1,3}})?) ?({_UNIT}|)"
)
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # the mark may be a decimal point, or group thousands
# For each decimal mark, the marks that may then group thousands.
_GROUP_MARKS = {".": "[,'\u2019_ ]", ",": "[.'\u2019_ ]"}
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
        """Returns the cell as a whole number, or `default` if it is empty or its column is absent."""
        text = self.text(column).removeprefix("'")  # a spreadsheet's mark for a number kept as text
        if not text:
            if default is None:
                raise self.error(f"{column} is empty; give a whole number")
            return default
        # 1.024 can only be 1024, but 1.000 may be 1000 or 1.
        numbers = (_parse_number(text, point) for point in _GROUP_MARKS)
        values = sorted({int(n) for n in numbers if n is not None and n == int(n)}, key=abs, reverse=True)
        if len(values) == 1:
            return values[0]
        if not values:
            raise self.error(f"{column} is {text[:40]!r}, which is not a whole number")
        if self.separator == "," and "," in text:  # such a file has no decimal commas
            return values[0]
        raise self.error(
            f"{column} is {text!r}, which may be {values[0]} or {values[1]}; write it with digits alone"
        )


def read_table(
    path: Path,
    is_header: Callable[[Collection[str]], bool],
    expected: str,
    optional: bool = False,
    newest: bool = False,
) -> list[Row]:
    """Returns the rows below the first row that `is_header` accepts.

    `expected` describes that header in error messages. With `optional`, a table may have no rows. With
    `newest`, the file is a log, and only its last rows are read if it exceeds the size limits.
    """
    text = read_text(path, "a CSV file", MAX_LOG_BYTES if newest else MAX_FILE_BYTES)
    start = _start_of_newest(text) if newest else 0
    if text.count("\n", start) > MAX_LINES:
        raise InputError(f"{path}: the limit is {MAX_ROWS:,} rows; split the file")
    found = _find_header(path, text[:_HEAD_CHARACTERS], is_header)
    if found is None:
        raise InputError(f"{path}: found no header row; it needs {expected}")
    separator, header_line, header = found
    names = _column_names(header)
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
                f"more cells than the header's {width}; put quotes around any value that holds {separator!r}"
            )
        if len(rows) == MAX_ROWS:
            raise row.error(f"the limit is {MAX_ROWS:,} rows; split the file")
        rows.append(row)
    if rows and _TOTAL.fullmatch(next(filter(None, rows[-1].cells.values()))):
        # The user is told, since "sum" could also be a layer's name.
        _log.warning("%s, line %d: left out, as a row of totals", path, rows.pop().line)
    if not (rows or optional):
        raise InputError(f"{path}: there are no rows under the header")
    return rows


def with_units(rows: Sequence[Row]) -> Sequence[Row]:
    """Removes a first row that has no digits, and attaches its cells to the other rows as their units."""
    if len(rows) < 2 or re.search(r"\d", "".join(rows[0].cells.values())):
        return rows
    words = {
        column: unicodedata.normalize("NFKC", cell).strip("()[] ") for column, cell in rows[0].cells.items()
    }
    units = {column: word for column, word in words.items() if re.fullmatch(_UNIT, word)}
    return [replace(row, units=units) for row in rows[1:]]


def read_decimals(rows: Sequence[Row], column: str) -> list[tuple[float, str]]:
    """Returns each row's number and unit.

    The unit comes from the cell, else from the row of units, else is "".
    """
    cells = []
    for row in rows:
        text = unicodedata.normalize("NFKC", row.text(column)).replace("\u2212", "-")
        match = _NUMBER_WITH_UNIT.fullmatch(text) if len(text) <= 60 else None
        if match is None:
            raise row.error(f"{column} is {text[:40]!r}, which is not a number")
        cells.append((match[1], match[2] or row.units.get(column, "")))
    point = _decimal_point(rows, column, [digits for digits, _ in cells])
    numbers = []
    for row, (digits, unit) in zip(rows, cells, strict=True):
        if (number := _parse_number(digits, point)) is None:
            raise row.error(f"{column} is {digits!r}, which is not a number with {point!r} as decimal point")
        numbers.append((float(number), unit))
    return numbers


def rename_columns(rows: Sequence[Row], standard_name: Callable[[str], str]) -> list[Row]:
    """Renames each column to its standard name. Raises InputError if two columns get the same name."""
    headers: dict[str, str] = {}
    for header in sorted(rows[0].columns):
        name = standard_name(header)
        if headers.setdefault(name, header) != header:
            raise InputError(f"{rows[0].path}: {headers[name]} and {header} both give {name}; keep one")
    names, columns = {header: name for name, header in headers.items()}, frozenset(headers)
    return [
        replace(row, columns=columns, cells={names[header]: cell for header, cell in row.cells.items()})
        for row in rows
    ]


def _start_of_newest(text: str) -> int:
    """Returns the offset in `text` of the last whole rows that fit within the size limits."""
    if len(text) <= MAX_FILE_BYTES and text.count("\n") < MAX_ROWS:
        return 0
    _, *newest = text[-MAX_FILE_BYTES:].rsplit("\n", MAX_ROWS)
    return len(text) - len("\n".join(newest))


def _find_header(
    path: Path, head: str, is_header: Callable[[Collection[str]], bool]
) -> tuple[str, int, list[str]] | None:
    """Returns the first separator that yields a header, with that header's line number and cells.

    csv.Sniffer cannot do this: it fails on a title row or a single column, and can take quadratic time.
    """
    for separator in _SEPARATORS:
        with suppress(InputError):  # the separator may be wrong, or the head may end inside quotes
            for line, cells in _records(path, head, separator):
                if is_header(_column_names(cells)):
                    return separator, line, cells
    return None


def _records(path: Path, text: str, separator: str, lines_before: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's line number and cells, without comments, empty rows or trailing empty cells."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = lines_before + 1
    try:
        for record in reader:
            if record and "\n" in record[-1].strip() and text.endswith(record[-1]):
                raise csv.Error("a cell runs on to the end of the file")
            if _spans_rows(record, separator):
                raise csv.Error("a cell runs on over other rows")
            cells = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not _is_comment(cells):
                yield line, cells
            line = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}; look for a quote that is not closed") from None


def _spans_rows(record: list[str], separator: str) -> bool:
    """Whether two stray quotes, such as ditto marks, have made one cell of several rows."""
    lines = separator.join(record).split("\n")
    full = (line for line in lines if line.count(separator) >= max(1, len(record) - 1))
    return len(lines) > 1 and len(list(filter(_DIGIT.search, full))) > 1


def _is_comment(cells: list[str]) -> bool:
    """`# note` is a comment, but `#` may head a column of row numbers, and `#3` may be a name."""
    return cells[0].startswith("# ") or (cells[0].startswith(("#", "```")) and len(cells) == 1)


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cell)).lower() for cell in cells]


def _decimal_point(rows: Sequence[Row], column: str, numbers: Sequence[str]) -> str:
    """Returns a column's decimal mark, which its first unambiguous number decides."""
    for digits in numbers:
        marks = re.findall(r"[.,]", digits)
        if marks and not _AMBIGUOUS.fullmatch(digits):
            groups_thousands = marks.count(marks[-1]) > 1
            return {".": ",", ",": "."}[marks[-1]] if groups_thousands else str(marks[-1])
    usual = "," if rows[0].separator == ";" else "."
    ambiguous = [
        (row, digits) for row, digits in zip(rows, numbers, strict=True) if _AMBIGUOUS.fullmatch(digits)
    ]
    if ambiguous and rows[0].separator == "," and all("." in digits for _, digits in ambiguous):
        return "."
    for row, digits in ambiguous:
        if usual not in digits or len(ambiguous) < len(rows):
            raise row.error(
                f"{column} is {digits!r}, which may be {digits.replace(',', '.')} or "
                f"{re.sub('[.,]', '', digits)}; write it with no grouping, or with two or four decimals"
            )
    return usual


def _parse_number(text: str, point: str) -> Decimal | None:
    """Reads a number whose decimal mark is `point`, and whose thousands may be grouped."""
    plain = rf"(\d+\{point}?|\d*\{point}\d+)([eE][+-]?0?\d\d?)?"
    grouped = rf"[1-9]\d{{0,2}}({_GROUP_MARKS[point]}\d{{3}})+(\{point}\d*)?"
    if len(text) > 60 or not re.fullmatch(f"[+-]?({plain}|{grouped})", text):
        return None
    return Decimal(re.sub(_GROUP_MARKS[point], "", text).replace(point, "."))
