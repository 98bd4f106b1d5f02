"""Writes rows as CSV, Markdown or JSON, escaped so that no name is read as a formula or as markup."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, TypeAlias

from tierbench.render import sections
from tierbench.render.tables import Column, Table
from tierbench.render.text import printable

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # the last four are their wide forms
# An underscore inside a word is not markup, and GitHub reads $ as mathematics.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
Value: TypeAlias = str | float | bool | None
Row: TypeAlias = dict[str, Value]


def csv_text(rows: Iterable[Row]) -> str:
    """Writes the rows as CSV. They must all have the same columns as the first."""
    out, rest = io.StringIO(), iter(rows)
    if first := next(rest, None):
        writer = csv.writer(out)
        writer.writerow(first)
        writer.writerows(map(_csv_cell, row.values()) for row in chain([first], rest))
    return out.getvalue()


def _csv_cell(value: Value) -> Value:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if not isinstance(value, str):
        return value
    if not value.isprintable():
        value = "".join(each if each in "\t\r\n" else printable(each) for each in value)
    return f"'{value}" if _FORMULA.match(value) else value


def json_text(table: str, rows: Sequence[Row]) -> str:
    return json.dumps({"table": table, "rows": rows}, allow_nan=False) + "\n" if rows else ""


def markdown_text(text: str) -> str:
    lines = (printable(line).translate(_ENTITIES) for line in re.split(r"\r\n|\r|\n", text))
    return "<br>".join(_MARKUP.sub(r"\\\g<0>", line) for line in lines)


def markdown(shown: sections.Sections) -> str:
    """Writes all but the plots."""
    parts: list[str] = []
    for section in sections.flattened(shown):
        if isinstance(section, sections.Title):
            parts += [f"# {markdown_text(section.text)}", *map(markdown_text, section.facts)]
        elif isinstance(section, sections.Heading):
            parts += [f"## {markdown_text(section.text)}", markdown_text(section.introduction)]
        elif isinstance(section, sections.Text):
            prefix = "Warning: " if section.style == "warning" else ""
            parts += [prefix + markdown_text(line) for line in [*section.lines, *section.rest]]
        elif isinstance(section, sections.Table):
            parts += [f"## {markdown_text(section.title)}", _markdown_table(section)]
            parts += map(markdown_text, section.notes)
    return "\n".join(f"{part}\n" for part in parts if part)


def _markdown_table(table: sections.Table[Any]) -> str:
    columns = [column for column in table.columns if column.kind != "bar"]
    rows: list[Sequence[str]] = [
        [markdown_text(column.heading) for column in columns],
        ["--:" if column.is_number else "---" for column in columns],
        *zip(*([markdown_text(cell.text) for cell in column.cells] for column in columns), strict=True),
    ]
    if table.has_total:
        rows.append([markdown_text(column.total) for column in columns])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def markdown_table(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = [
        line(markdown_text(column.title) for column in table.columns),
        line("--:" if column.kind == "number" else "---" for column in table.columns),
        *(line(map(markdown_text, row)) for row in [*table.rows, table.total] if row),
    ]
    parts = [f"## {markdown_text(table.title)}", "\n".join(lines), *map(markdown_text, table.notes)]
    return "\n\n".join(parts) + "\n"


def readable(title: str, rows: Sequence[Row], names: Sequence[str]) -> Table:
    """Makes a table of the named columns (or all), dropping empty ones and rounding to about four digits."""
    kept = [name for name in names or rows[0] if any(row.get(name) not in (None, "") for row in rows)]
    textual = {name for name in kept if any(isinstance(row.get(name), str | bool) for row in rows)}
    columns = [Column(name, "prose" if name in textual else "number") for name in kept]
    return Table(title, columns, [[_shown(row.get(name)) for name in kept] for row in rows])


def _shown(value: Value) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"
    return "" if value is None else str(value)
