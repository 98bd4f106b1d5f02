"""Draws sections as one HTML page that needs no network. Its only script sorts the tables."""

import html
import itertools
from typing import Any

from tierbench.render.canvas import inline_svg
from tierbench.render.sections import Column, Heading, Plot, Section, Sections, Table, Title
from tierbench.render.text import printable

_NARROW_INCHES, _NARROW_CHARACTERS = 6, 75  # plots and tables up to this wide stand side by side
_NAME_CHARACTERS = 26  # the least width that page.css gives a column of names
_FRAME_STYLE = "width: 100%; height: 600px; max-height: 1200px; border: 0; border-radius: 8px"


def html_page(*documents: Sections, in_notebook: bool = False) -> str:
    """Draws each document's sections as an article of one page."""
    from jinja2 import Environment, PackageLoader, StrictUndefined  # imported late, as few commands need it

    environment = Environment(
        loader=PackageLoader("tierbench.render"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"svg": inline_svg, "kind": lambda section: type(section).__name__}
    environment.tests["narrow"] = _is_narrow
    articles = list(map(_without_empty, documents))
    title = next((each.text for each in articles[0] if isinstance(each, Title)), "report")
    return environment.get_template("page.html").render(title=title, articles=articles, framed=in_notebook)


def notebook_cell(sections: Sections) -> str:
    """Returns the page inside an iframe, which keeps its styles and ids out of the notebook."""
    page = html.escape(html_page(sections, in_notebook=True))
    return f'<iframe title="tierbench" style="{_FRAME_STYLE}" srcdoc="{page}"></iframe>'


def _without_empty(sections: Sections) -> list[Section]:
    """Drops the empty sections, and then each heading that has nothing under it."""
    pairs = itertools.pairwise([*filter(None, sections), Heading("")])
    return [each for each, after in pairs if not (isinstance(each, Heading) and isinstance(after, Heading))]


def _is_narrow(section: Plot | Table[Any]) -> bool:
    if isinstance(section, Plot):
        return section.inches[0] <= _NARROW_INCHES
    return sum(map(_width_in_characters, section.columns)) <= _NARROW_CHARACTERS


def _width_in_characters(column: Column) -> int:
    """Returns a column's width, including its padding."""
    texts = [*column.heading.split(), *(cell.text for cell in column.cells)]
    return 3 + max(_NAME_CHARACTERS if column.kind == "name" else 0, *map(len, texts))
