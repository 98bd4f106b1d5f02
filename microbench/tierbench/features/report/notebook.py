"""Shows a document in a notebook cell, inside an iframe that isolates the page's styles and ids."""

from html import escape
from typing import Any

from tierbench.features.fleet.document import Fleet
from tierbench.features.proxy.document import Proxy
from tierbench.features.report.documents import VIEWS, Document
from tierbench.features.report.page import article_of
from tierbench.render.page import article, page_of
from tierbench.render.tables import Table
from tierbench.results.datasheets import Datasheet
from tierbench.results.machine import BackendList
from tierbench.results.paths import without_paths
from tierbench.results.schema import Inspection

_FRAME_STYLE = "width: 100%; height: 600px; max-height: 1200px; border: 0; border-radius: 8px"
_FIT_TO_FRAME = """<style>body { padding: 16px; } footer, .brand { display: none; }</style>
<script>new ResizeObserver(() => {
  if (frameElement) frameElement.style.height = `${document.documentElement.offsetHeight + 1}px`;
}).observe(document.documentElement);</script>"""


def cell_html(document: Document | Inspection | BackendList | Datasheet | Proxy | Fleet) -> str:
    document = without_paths(document)
    articles = [_article(document)]
    page = page_of(articles).replace("</head>", f"{_FIT_TO_FRAME}</head>", 1)
    return f'<iframe title="tierbench" style="{_FRAME_STYLE}" srcdoc="{escape(page)}"></iframe>'


def _article(document: Document | Inspection | BackendList | Datasheet | Proxy | Fleet) -> dict[str, Any]:
    if view := VIEWS.get(type(document)):
        return article(view(document, True))
    assert isinstance(document, Document)
    return article_of(document)


def _tables_article(title: str, tables: list[Table], **rest: object) -> dict[str, Any]:
    empty: dict[str, Any] = {"facts": [], "warnings": [], "charts": []}
    return {"template": "tabled.html", "title": title, "tables": tables, **empty, **rest}
