"""Renders the report as one HTML file that needs no network. Its only script sorts the tables."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from tierbench.render import text
from tierbench.render.canvas import inline_svg
from tierbench.render.sections import Column, Heading, Plot, Sections, Table, Title
from tierbench.render.text import sentence

MOST_CHARTS = 12  # of one kind: each takes a while to draw, and a sweep has many cases


_NARROW_INCHES, _NARROW_LETTERS = 6, 75  # plots and tables up to this wide stand side by side


def html_page(*documents: Sections) -> str:
    """Draws each document's sections as an article of one page."""
    return page_of(list(map(article, documents)))


def article(sections: Sections) -> dict[str, Any]:
    every = list(filter(None, sections))
    # A heading is left out if nothing stands under it.
    pairs = itertools.pairwise([*every, Heading("")])
    shown = [each for each, after in pairs if not (isinstance(each, Heading) and isinstance(after, Heading))]
    title = next((each.text for each in shown if isinstance(each, Title)), "report")
    return {"template": "sections.html", "title": title, "sections": shown}


def _is_narrow(section: Plot | Table[Any]) -> bool:
    if isinstance(section, Plot):
        return section.inches[0] <= _NARROW_INCHES
    widths = [max(len(text) for text in _texts(column)) + 3 for column in section.columns]
    return sum(widths) <= _NARROW_LETTERS


def _texts(column: Column) -> Iterable[str]:
    return [*column.heading.split(), *(cell.text for cell in column.cells)]


def page_of(views: Sequence[dict[str, Any]]) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # here, as few commands draw a page

    environment = Environment(
        loader=PackageLoader("tierbench.render"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        each.__name__: each
        for each in (
            text.duration,
            text.percent,
            text.size,
            text.count,
            text.rate,
            text.signed,
            sentence,
        )
    }
    environment.filters |= {"svg": inline_svg, "kind": lambda section: type(section).__name__}
    environment.tests["narrow"] = _is_narrow
    return environment.get_template("report.html").render(articles=views)
