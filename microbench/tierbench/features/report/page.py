"""Chooses what the page shows of each kind of document."""

from collections.abc import Sequence
from typing import Any

from tierbench.features.benchmark.view.page import results_view
from tierbench.features.benchmark.view.roof_tables import accelerator_tables, roof_tables
from tierbench.features.calibrate.tables import cost_models_table, is_kit, kit_tables
from tierbench.features.compare.document import Comparison
from tierbench.features.compare.view.page import comparison_view
from tierbench.features.diagnose.document import Diagnoses
from tierbench.features.diagnose.page import diagnoses_view
from tierbench.features.importing import view
from tierbench.features.predict.page import predictions_view
from tierbench.features.proxy.document import Validation
from tierbench.features.proxy.view.validation import validation_view
from tierbench.features.report.documents import VIEWS, Document
from tierbench.features.scorecard.document import Scorecard
from tierbench.features.scorecard.view import scorecard_view
from tierbench.features.sweep.document import Sweep
from tierbench.features.sweep.view import sweep_view
from tierbench.render.facts import run_facts
from tierbench.render.page import article, page_of
from tierbench.results import Results
from tierbench.results.paths import without_paths
from tierbench.results.predictions import Predictions


def render_page(documents: Sequence[Document]) -> str:
    return page_of([article_of(without_paths(document)) for document in documents])


def article_of(document: Document) -> dict[str, Any]:
    if own_view := VIEWS.get(type(document)):
        return article(own_view(document, True))
    if isinstance(document, Predictions):
        return predictions_view(document)
    if isinstance(document, Diagnoses):
        return diagnoses_view(document)
    if isinstance(document, Sweep):
        return sweep_view(document)
    if isinstance(document, Validation):
        return validation_view(document)
    if isinstance(document, Comparison):
        return comparison_view(document)
    if isinstance(document, Scorecard):
        return scorecard_view(document)
    if document.host is None:
        return _imported_view(document)
    if document.cost_models:
        return _profile_view(document)
    return results_view(document)


def _imported_view(results: Results) -> dict[str, Any]:
    if is_kit(results):
        charts, shown = [], kit_tables(results)
    else:
        charts = [view.imported_chart(results)]
        shown = [view.imported_summary(results), *view.imported_tables(results)]
    return {
        "template": "tabled.html",
        "title": "Imported measurements",
        "facts": [],
        "warnings": results.warnings,
        "charts": charts,
        "tables": shown,
    }


def _profile_view(results: Results) -> dict[str, Any]:
    """Shows a profile's cost models and roofs, and omits the hundreds of networks that calibrated them."""
    title, *facts = run_facts(results)
    return {
        "template": "tabled.html",
        "title": title,
        "facts": facts,
        "warnings": results.warnings,
        "charts": [],
        "tables": [cost_models_table(results), *roof_tables(results.roofs), *accelerator_tables(results)],
    }
