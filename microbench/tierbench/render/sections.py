"""The sections that a document is shown as: text, tables and plots.

A feature has one view, a function that turns its document into sections. `page` is true for an HTML page or
a notebook, and false for the terminal, which has less room:

    def layers_view(network: Network, page: bool) -> Sections:
        yield Title(network.name, ["Nothing was run."])
        yield Text(f"It takes {duration(network.seconds)}.", "conclusion")

        table = Table("Layers", network.layers, max_rows=None if page else 10)
        table.add("layer", lambda layer: layer.name, "name", total="total")
        table.add("shape", lambda layer: layer.shape, "word", wide=True)
        table.add("time", lambda layer: duration(layer.seconds), total=duration(network.seconds))
        table.add("", lambda layer: Cell(bar=layer.seconds / network.seconds), "bar")
        yield table

        yield Plot("Time by layer", (10, 4), partial(_draw_layers, network))
        if page:
            yield Card("How it was timed", [Text(network.method)], folded=True)
        yield Text(network.warnings, "warning")

`terminal.print_sections`, `page.html_page`, `exports.markdown` and `canvas.plot_file` draw them, and
`features.saving.save_document` picks one by a file's suffix. None and empty sections are left out, as is
a page's heading with nothing under it. All text is taken literally, so a view escapes nothing, except that a
plot passes names through `canvas.label`.

Only a page draws a `Title` or a `Plot`. A view must not import Matplotlib, which takes a second: `canvas`
loads it when a plot is drawn, and has helpers for whatever else would need it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from tierbench.render.text import UNKNOWN
from tierbench.wording import plural

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_PLOTS = 12  # the limit on plots of one kind in a page, since each is slow to draw
# The number in "block3/mlp", or in an exported transformer's "/encoder/layer.3/attention".
_BLOCK_NUMBER = re.compile(r"(?<=^block)\d+(?=/)|(?<=[a-z]\.)\d+(?=/)")
_MIN_BLOCKS_TO_MERGE = 3
_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)

# A column's kind. Numbers are aligned right, and a page prints a headline number large. In a narrow
# terminal a name is cut from the left, prose is wrapped, and a word stays whole.
Kind: TypeAlias = Literal["number", "headline", "name", "word", "prose", "bar"]
# A paragraph's style. Code is never wrapped, so that it can be copied.
Style: TypeAlias = Literal["plain", "conclusion", "note", "warning", "failure", "code"]


@dataclass(frozen=True)
class Title:
    text: str
    facts: Sequence[str] = ()  # lines under the title, such as the hardware


@dataclass(frozen=True)
class Heading:
    text: str
    introduction: str = ""


class Text:
    """Paragraphs. After the first `max_lines`, a terminal only counts them and a page collapses them."""

    def __init__(
        self, lines: str | Iterable[str], style: Style = "plain", max_lines: int | None = None
    ) -> None:
        all_lines = list(filter(None, [lines] if isinstance(lines, str) else lines))
        self.style = style
        self.lines = all_lines[:max_lines]
        self.hidden_lines = all_lines[len(self.lines) :]

    def __bool__(self) -> bool:
        return bool(self.lines or self.hidden_lines)


class Cell(NamedTuple):
    """A cell that has more than text. The terminal shows only its text, `best` and `bar`."""

    text: str = ""
    best: bool = False  # highlights it as the best of its row or column
    bar: float | None = None  # in a "bar" column, its length from 0 to 1
    dark: float = 0.0  # the length of the bar's dark part, on the same scale
    shade: float | None = None  # tints the cell, from 0 (bad) to 1 (good)
    tooltip: str = ""
    command: str = ""  # shown when the cell is clicked


Content: TypeAlias = Cell | str | int | None


@dataclass(frozen=True)
class Column:
    heading: str
    cells: Sequence[Cell]
    kind: Kind
    total: str
    wide: bool

    @property
    def is_number(self) -> bool:
        return self.kind in ("number", "headline")


class Table(Generic[_Item]):
    """A table with a row for each item.

    With `max_rows`, only that many rows are kept, and a note sends the reader to `more_in` for the others.
    A page collapses a long table, unless `folded` says otherwise.
    """

    def __init__(
        self,
        title: str,
        items: Iterable[_Item],
        notes: Iterable[str] = (),
        *,
        max_rows: int | None = None,
        more_in: str = "--json",
        folded: bool | None = None,
    ) -> None:
        all_items = list(items)
        self.title, self.folded = title, folded
        self.items = all_items[:max_rows]
        self.notes = list(filter(None, notes))
        self.columns: list[Column] = []
        if omitted := len(all_items) - len(self.items):
            self.notes.append(f"{plural(omitted, 'more row')} in {more_in}.")

    def add(
        self,
        heading: str,
        cell: Callable[[_Item], Content] | Iterable[Content],
        kind: Kind = "number",
        *,
        total: str = "",
        wide: bool = False,
        keep: bool = False,
    ) -> None:
        """Adds a column. `cell` is a function of an item, or the list of cells. None is shown as unknown.

        A column that is empty or unknown in every row is dropped, unless `keep` is set. A `wide` column is
        dropped if the terminal is too narrow. `total` is the column's cell in the totals row. Long headings
        wrap.
        """
        cells = list(map(_as_cell, map(cell, self.items) if callable(cell) else cell))
        if keep or any(each.text not in ("", UNKNOWN) or each.bar is not None for each in cells):
            self.columns.append(Column(heading, cells, kind, total, wide))

    def __bool__(self) -> bool:
        return bool(self.items and self.columns)

    def __getitem__(self, heading: str) -> list[str]:
        """Returns the text of a column's cells."""
        return [cell.text for cell in {each.heading: each for each in self.columns}[heading].cells]

    @property
    def rows(self) -> list[list[str]]:
        return [[cell.text for cell in row] for row in zip(*(c.cells for c in self.columns), strict=True)]

    @property
    def has_total(self) -> bool:
        return any(column.total for column in self.columns)

    def merge_repeated_blocks(self) -> None:
        """Merges rows that differ only in the block number of their first cell, as a transformer's do."""
        rows = self.rows
        groups = grouped(range(len(rows)), lambda at: (_BLOCK_NUMBER.sub("*", rows[at][0], 1), *rows[at][1:]))
        repeated = sum(len(group) for group in groups.values() if len(group) >= _MIN_BLOCKS_TO_MERGE)
        if not repeated or 2 * repeated < len(rows) or not any(_BLOCK_NUMBER.search(row[0]) for row in rows):
            return
        firsts = [group[0] for group in groups.values()]
        names = [
            Cell(f"{row[0]} (x{len(group)})" if group[1:] else rows[group[0]][0])
            for row, group in groups.items()
        ]
        self.items = [self.items[at] for at in firsts]
        self.columns = [replace(each, cells=[each.cells[at] for at in firsts]) for each in self.columns]
        self.columns[0] = replace(self.columns[0], cells=names)
        self.notes.insert(0, "Identical blocks share a row, with the figures of one. The total covers all.")


@dataclass(frozen=True)
class Plot:
    """A Matplotlib figure. `draw` runs only when a page or a picture needs it."""

    title: str
    inches: tuple[float, float]  # on a page, plots of up to 6 inches stand side by side
    draw: Callable[[Figure], None]
    notes: Sequence[str] = ()
    name: str = ""  # its file name, when a command saves all of its plots
    folded: bool = False  # a page collapses it under its title


@dataclass(frozen=True)
class Card:
    """Sections that a page puts in one box, or hides under the title if `folded`. The title may be empty."""

    title: str
    sections: Sections
    folded: bool = False


Section: TypeAlias = Title | Heading | Text | Table[Any] | Plot | Card
Sections: TypeAlias = Iterable[Section | None]
View: TypeAlias = Callable[[_Item, bool], Sections]


def flattened(sections: Sections) -> Iterator[Section]:
    """Yields the sections that are not empty, with a heading and its contents in place of each card."""
    for section in filter(None, sections):
        if not isinstance(section, Card):
            yield section
        elif contents := list(flattened(section.sections)):
            yield from [Heading(section.title), *contents] if section.title else contents


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """Groups items by key, in the order in which each key first appears."""
    groups: dict[_Key, list[_Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _as_cell(content: Content) -> Cell:
    if isinstance(content, Cell):
        return content
    if isinstance(content, int):
        return Cell(f"{content:,}")
    return Cell(UNKNOWN if content is None else content)
