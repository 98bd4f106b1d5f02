"""Writes CSV or Markdown, escaped so that no name is read as a formula or as markup."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, TypeAlias

from tierbench.render.sections import Heading, Sections, Table, Text, Title, flattened
from tierbench.render.text import printable

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # the escapes are full-width = + - @
# An underscore inside a word is not markup, and GitHub reads $ as mathematics.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
Value: TypeAlias = str | float | bool | None
Row: TypeAlias = dict[str, Value]


def csv_text(rows: Iterable[Row]) -> str:
    """Writes the rows as CSV. They must all have the same columns as the first."""
    out, remaining = io.StringIO(), iter(rows)
    if first := next(remaining, None):
        writer = csv.writer(out)
        writer.writerow(first)
        writer.writerows(map(_csv_cell, row.values()) for row in chain([first], remaining))
    return out.getvalue()


def _csv_cell(value: Value) -> Value:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if not isinstance(value, str):
        return value
    if not value.isprintable():
        value = "".join(each if each in "\t\r\n" else printable(each) for each in value)
    return f"'{value}" if _FORMULA.match(value) else value


def _escaped(text: str) -> str:
    lines = (printable(line).translate(_ENTITIES) for line in re.split(r"\r\n|\r|\n", text))
    return "<br>".join(_MARKUP.sub(r"\\\g<0>", line) for line in lines)


def markdown(sections: Sections) -> str:
    """Returns the sections as Markdown, leaving out plots."""
    parts: list[str] = []
    for section in flattened(sections):
        if isinstance(section, Title):
            parts += [f"# {_escaped(section.text)}", *map(_escaped, section.facts)]
        elif isinstance(section, Heading):
            parts += [f"## {_escaped(section.text)}", _escaped(section.introduction)]
        elif isinstance(section, Text):
            prefix = "Warning: " if section.style == "warning" else ""
            parts += [prefix + _escaped(line) for line in [*section.lines, *section.hidden_lines]]
        elif isinstance(section, Table):
            parts += [f"## {_escaped(section.title)}", _markdown_table(section)]
            parts += map(_escaped, section.notes)
    return "\n".join(f"{part}\n" for part in parts if part)


def _markdown_table(table: Table[Any]) -> str:
    columns = [column for column in table.columns if column.kind != "bar"]
    rows: list[Sequence[str]] = [
        [_escaped(column.heading) for column in columns],
        ["--:" if column.is_number else "---" for column in columns],
        *zip(*([_escaped(cell.text) for cell in column.cells] for column in columns), strict=True),
    ]
    if table.has_total:
        rows.append([_escaped(column.total) for column in columns])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def rounded_table(title: str, rows: Sequence[Row], names: Sequence[str]) -> Table[Row]:
    """Makes a table of the named columns, with numbers rounded to about four digits."""
    table = Table(title, rows)
    for name in names:
        is_text = any(isinstance(row.get(name), str | bool) for row in rows)
        table.add(name, [_rounded_text(row.get(name)) for row in rows], "prose" if is_text else "number")
    return table


def _rounded_text(value: Value) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"
    return "" if value is None else str(value)
