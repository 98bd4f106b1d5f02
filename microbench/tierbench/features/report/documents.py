"""The kinds of document: the view of each, and how a saved one is read back."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias, get_args

from tierbench.features.compare.document import Comparison
from tierbench.features.compare.view import comparison_view
from tierbench.features.diagnose.document import Diagnoses
from tierbench.features.diagnose.view import diagnoses_view
from tierbench.features.fleet.document import Fleet
from tierbench.features.fleet.view import fleet_view
from tierbench.features.importing.view import datasheet_view, results_view
from tierbench.features.listing.view import backends_view, inspection_view
from tierbench.features.predict.view import predictions_view
from tierbench.features.proxy.document import Proxy, Validation
from tierbench.features.proxy.view import proxy_view, validation_view
from tierbench.features.scorecard.document import Scorecard
from tierbench.features.scorecard.view import scorecard_view
from tierbench.features.sweep.document import Sweep
from tierbench.features.sweep.view import sweep_view
from tierbench.render.page import html_page, notebook_cell
from tierbench.render.sections import View
from tierbench.results.datasheets import Datasheet
from tierbench.results.files import read_saved, validated
from tierbench.results.machine import BackendList
from tierbench.results.paths import without_paths
from tierbench.results.predictions import Predictions
from tierbench.results.schema import Inspection, Results

Document: TypeAlias = Results | Predictions | Diagnoses | Sweep | Validation | Scorecard | Comparison
# The view of each kind of document, for `report` and notebooks.
VIEWS: dict[type, View[Any]] = {
    Results: results_view,
    Predictions: predictions_view,
    Diagnoses: diagnoses_view,
    Inspection: inspection_view,
    BackendList: backends_view,
    Datasheet: datasheet_view,
    Proxy: proxy_view,
    Validation: validation_view,
    Comparison: comparison_view,
    Scorecard: scorecard_view,
    Sweep: sweep_view,
    Fleet: fleet_view,
}


def read_document(path: str | os.PathLike[str]) -> Document:
    data = read_saved(path)
    # A file does not name its kind, so take the kind that has the most of its keys.
    kind = max(get_args(Document), key=lambda each: len(data.keys() & each.model_fields.keys()))
    document: Document = validated(kind, data, path)
    return document


def render_page(documents: Sequence[Document]) -> str:
    return html_page(*(VIEWS[type(each)](without_paths(each), True) for each in documents))


def cell_html(document: object) -> str:
    """Returns what a notebook shows for a document."""
    return notebook_cell(VIEWS[type(document)](without_paths(document), True))
