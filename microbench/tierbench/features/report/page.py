"""Chooses what the page shows of each kind of document."""

from collections.abc import Sequence
from typing import Any

from tierbench.features.report.documents import VIEWS, Document
from tierbench.render.page import article, page_of
from tierbench.results.paths import without_paths


def render_page(documents: Sequence[Document]) -> str:
    return page_of([article_of(without_paths(document)) for document in documents])


def article_of(document: Document) -> dict[str, Any]:
    if own_view := VIEWS.get(type(document)):
        return article(own_view(document, True))
    raise TypeError(document)
