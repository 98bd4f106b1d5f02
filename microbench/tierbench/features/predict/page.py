"""Collects the HTML report of predictions."""

from collections.abc import Sequence
from typing import Any

from tierbench.features.predict import language_tables, tables
from tierbench.features.predict.plots import context_chart, prediction_heatmap
from tierbench.render.tables import folded
from tierbench.results.predictions import Case, Generation, Predictions
from tierbench.wording import plural

_MOST_LAYER_TABLES = 24


def predictions_view(document: Predictions) -> dict[str, Any]:
    predictions = document.predictions
    warnings, notes = tables.remarks(predictions)
    detailed = [each for each in predictions if each.layers]
    if len(detailed) > _MOST_LAYER_TABLES:
        notes.append("The layers of so many predictions are in the JSON alone.")
        detailed = []
    return {
        "template": "predictions.html",
        "title": title_of([*predictions, *document.generations]),
        "generations": generations_view(document.generations),
        "heatmap": prediction_heatmap(predictions) if len(predictions) > 1 else None,
        "totals": tables.totals_table(predictions) if predictions else None,
        "warnings": warnings,
        "notes": notes,
        "layers": [folded(tables.layers_table(each)) for each in detailed],
    }


def generations_view(
    cases: Sequence[Generation], diagnoses: Sequence[dict[str, Any]] = ()
) -> dict[str, Any] | None:
    if not cases:
        return None
    warnings, notes = language_tables.remarks(cases)
    return {
        "diagnoses": diagnoses,
        "chart": context_chart(cases) if len({each.context for each in cases}) > 1 else None,
        "speeds": language_tables.speed_table(cases, intervals=True),
        "memory": language_tables.memory_table(cases),
        "warnings": warnings,
        "notes": notes,
        "layers": list(map(language_tables.layers_table, cases[:_MOST_LAYER_TABLES])),
    }


def title_of(cases: Sequence[Case | Generation]) -> str:
    def named(names: set[str], noun: str) -> str:
        return min(names) if len(names) == 1 else plural(len(names), noun)

    models, devices = {case.model for case in cases}, {case.device for case in cases}
    return f"{named(models, 'network')} on {named(devices, 'device')}"
