"""Chooses what the page shows of each kind of document."""

from collections.abc import Sequence
from typing import Any

from tierbench.features.compare.document import Comparison
from tierbench.features.compare.view.page import comparison_view
from tierbench.features.report.documents import VIEWS, Document
from tierbench.features.scorecard.document import Scorecard
from tierbench.features.scorecard.view import scorecard_view
from tierbench.features.sweep.document import Sweep
from tierbench.features.sweep.view import sweep_view
from tierbench.render.page import article, page_of
from tierbench.results.paths import without_paths


def render_page(documents: Sequence[Document]) -> str:
    return page_of([article_of(without_paths(document)) for document in documents])


def article_of(document: Document) -> dict[str, Any]:
    if own_view := VIEWS.get(type(document)):
        return article(own_view(document, True))
    if isinstance(document, Sweep):
        return sweep_view(document)
    if isinstance(document, Comparison):
        return comparison_view(document)
    if isinstance(document, Scorecard):
        return scorecard_view(document)
    raise TypeError(document)
