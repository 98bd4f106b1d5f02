"""Prints sections in a terminal of 80 columns or more, or to a pipe, and shows progress."""

import contextlib
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import rich.table
import rich.text
from rich import box
from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console

from tierbench.measure.request import Progress
from tierbench.render.sections import Cell, Column, Heading, Sections, Table, Text, flattened
from tierbench.render.text import printable, shorten

_STYLES = {"conclusion": "bold", "note": "dim", "warning": "yellow", "failure": "red"}
_MIN_NAME_WIDTH, _READABLE_NAME_WIDTH = 10, 26
_HEADING_WIDTHS = (24, 12, 7)  # headings are wrapped to the first of these with which the table fits
_MAX_BAR_WIDTH = 30
_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 10.0


class _FittedColumn(NamedTuple):
    column: Column
    heading: str  # with line breaks
    width: int


def print_sections(sections: Sections) -> None:
    console, wants_gap = Console(), False
    for section in flattened(sections):
        if not isinstance(section, Heading | Text | Table):
            continue
        if wants_gap and not (isinstance(section, Text) and section.style in ("note", "code")):
            console.print()
        if isinstance(section, Heading):
            _print_line(console, section.text, "bold underline")
            if section.introduction:
                _print_line(console, section.introduction, "dim")
        elif isinstance(section, Text):
            _print_text(console, section)
        else:
            _print_table(console, section)
        wants_gap = not isinstance(section, Heading)


def _print_line(console: Console, line: str, style: str = "") -> None:
    """Prints a line literally, so that Rich takes nothing in it for markup."""
    console.print(rich.text.Text(printable(line), style))


def _print_text(console: Console, text: Text) -> None:
    if text.style == "code":
        for line in "\n".join(text.lines).splitlines():
            console.out(f"    {printable(line)}", highlight=False)
        return
    style, prefix = _STYLES.get(text.style, ""), "Warning: " if text.style == "warning" else ""
    for line in text.lines:
        _print_line(console, prefix + line, style)
    if text.hidden_lines:
        _print_line(console, f"And {len(text.hidden_lines):,} more, in --json and the report.", style)


def _print_table(console: Console, table: Table[Any]) -> None:
    if table.title:
        _print_line(console, table.title, "bold")
    for number, part in enumerate(_split_to_fit(table.columns, console.width)):
        if number:
            console.print()
        min_width = sum(
            1 + (min(each.width, _MIN_NAME_WIDTH) if each.column.kind == "prose" else each.width)
            for each in part
        )
        # A line that is too long is better than a figure with digits cut off.
        table_console = console if min_width - 1 <= console.width else Console(width=min_width)
        table_console.print(_rich_table(part, table.has_total, console.width))
    for note in table.notes:
        _print_line(console, note, "dim")


def _split_to_fit(columns: Sequence[Column], width: int) -> list[list[_FittedColumn]]:
    """Splits a table of numbers that is too wide into several, each of which repeats the row labels."""
    label_count = max(1, next((at for at, column in enumerate(columns) if column.is_number), len(columns)))
    labels, numbers = columns[:label_count], columns[label_count:]
    if not all(column.is_number or column.wide for column in numbers):
        return [_fit(columns, width)]
    parts = [[*labels, *numbers[:1]]]
    for column in numbers[1:]:
        if column.wide or _total_width(_fit([*parts[-1], column], width, _READABLE_NAME_WIDTH)) <= width:
            parts[-1].append(column)
        else:
            parts.append([*labels, column])
    return [_fit(part, width) for part in parts]


def _fit(columns: Sequence[Column], width: int, narrowest_name: int = _MIN_NAME_WIDTH) -> list[_FittedColumn]:
    """Fits columns to `width`. It wraps headings, then drops `wide` columns, and then shortens names."""
    content_widths = [max(map(cell_len, [each.total, *map(_cell_text, each.cells)])) for each in columns]
    for heading_width in _HEADING_WIDTHS:
        fitted = [_wrap_heading(*each, heading_width) for each in zip(columns, content_widths, strict=True)]
        if _total_width(fitted, gap=2) <= width:
            return fitted
    for at in reversed(range(len(columns))):
        if columns[at].wide and _total_width(fitted, gap=2) > width:
            return _fit([*columns[:at], *columns[at + 1 :]], width, narrowest_name)
    for at, each in enumerate(fitted):
        if each.column.kind == "name" and (excess := _total_width(fitted) - width) > 0:
            fitted[at] = each._replace(width=max(each.width - excess, min(each.width, narrowest_name)))
    return fitted


def _wrap_heading(column: Column, content_width: int, heading_width: int) -> _FittedColumn:
    """Wraps a column's heading, breaking at commas first, and works out the column's width."""
    heading = printable(column.heading)
    room = max(content_width, heading_width, *map(len, heading.split()))
    phrases = heading.split(", ") if len(heading) > room else [heading]
    lines = [line for phrase in phrases for line in textwrap.wrap(phrase, room, break_on_hyphens=False)]
    return _FittedColumn(column, "\n".join(lines), max([content_width, *map(cell_len, lines)]))


def _total_width(fitted: Sequence[_FittedColumn], gap: int = 1) -> int:
    return sum(each.width + gap for each in fitted) - gap


def _cell_text(cell: Cell) -> str:
    return printable(cell.text) if cell.bar is None else "#" * round(_MAX_BAR_WIDTH * min(cell.bar, 1))


def _rich_table(fitted: Sequence[_FittedColumn], has_total: bool, width: int) -> rich.table.Table:
    drawn = rich.table.Table(
        box=box.SIMPLE if has_total else box.SIMPLE_HEAD,
        show_edge=False,
        padding=0 if _total_width(fitted, gap=2) >= width else (0, 1, 0, 0),
        pad_edge=False,
        show_footer=has_total,
    )

    def drawn_cell(cell: Cell, each: _FittedColumn) -> rich.text.Text:
        text = shorten(_cell_text(cell), each.width) if each.column.kind == "name" else _cell_text(cell)
        return rich.text.Text(text, "bold green" if cell.best else "")

    for each in fitted:
        drawn.add_column(
            rich.text.Text(each.heading),
            drawn_cell(Cell(each.column.total), each),
            justify="right" if each.column.is_number else "left",
            overflow="fold",
            no_wrap=each.column.kind != "prose",
        )
    for row in zip(*(each.column.cells for each in fitted), strict=True):
        drawn.add_row(*map(drawn_cell, row, fitted))
    return drawn


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[Progress], None]]:
    """Shows a bar on standard error, or an occasional line if that is not a terminal.

    It yields a callback that draws between samples, since a refresh thread would disturb the timing.
    """
    console = Console(stderr=True)
    phase = bars.TextColumn("{task.description:<18}", markup=False)  # it may hold a model's name
    columns = (phase, bars.BarColumn(), bars.TaskProgressColumn())
    bar = bars.Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=1)
    shown_at = time.monotonic() - _REDRAW_SECONDS

    def show(progress: Progress) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at < (_REDRAW_SECONDS if console.is_interactive else _LOG_SECONDS):
            return
        shown_at = time.monotonic()
        if console.is_interactive:
            bar.update(task, description=printable(progress.phase), completed=progress.done, refresh=True)
        else:
            console.out(f"{printable(progress.phase)}: {progress.done:.0%}", highlight=False)

    with bar if console.is_interactive else contextlib.nullcontext():
        yield show
