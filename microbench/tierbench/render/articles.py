"""What the page shows of predictions, diagnoses, profiles and imports. Each view names its template."""

from collections.abc import Sequence
from typing import Any

from tierbench.render.facts import run_facts
from tierbench.render.folding import folded
from tierbench.render.heatmap import prediction_heatmap
from tierbench.render.measured import imported
from tierbench.render.measured.accelerator_tables import accelerator_tables
from tierbench.render.measured.kit_tables import is_kit, kit_tables
from tierbench.render.measured.profile_tables import cost_models_table
from tierbench.render.measured.roof_tables import roof_tables
from tierbench.render.predicted import diagnosis_tables, findings, generation_tables, prediction_tables
from tierbench.render.predicted.generation_plots import context_chart
from tierbench.render.predicted.waterfall import waterfall_chart
from tierbench.results import Results
from tierbench.results.diagnoses import DiagnosedGeneration, Diagnoses, Diagnosis
from tierbench.results.generations import Generation
from tierbench.results.predictions import Case, Predictions
from tierbench.wording import plural

MOST_CHARTS = 12  # of one kind: each takes a while to draw, and a sweep has many cases
_MOST_LAYER_TABLES = 24


def predictions_view(document: Predictions) -> dict[str, Any]:
    predictions = document.predictions
    warnings, notes = prediction_tables.remarks(predictions)
    detailed = [each for each in predictions if each.layers]
    if len(detailed) > _MOST_LAYER_TABLES:
        notes.append("The layers of so many predictions are in the JSON alone.")
        detailed = []
    return {
        "template": "predictions.html",
        "title": _title([*predictions, *document.generations]),
        "generations": _generations_view(document.generations),
        "heatmap": prediction_heatmap(predictions) if len(predictions) > 1 else None,
        "totals": prediction_tables.totals_table(predictions) if predictions else None,
        "warnings": warnings,
        "notes": notes,
        "layers": [folded(prediction_tables.layers_table(each)) for each in detailed],
    }


def diagnoses_view(document: Diagnoses) -> dict[str, Any]:
    measured = document.measurements
    return {
        "template": "diagnoses.html",
        "title": _title([*document.diagnoses, *document.undiagnosed, *document.generations]),
        "generations": _generations_view(document.generations),
        "facts": run_facts(measured) if measured else [],
        "warnings": findings.cautions(document),
        "views": diagnosis_views(document.diagnoses),
    }


def imported_view(results: Results) -> dict[str, Any]:
    if is_kit(results):
        charts, shown = [], kit_tables(results)
    else:
        charts = [imported.imported_chart(results)]
        shown = [imported.imported_summary(results), *imported.imported_tables(results)]
    return {
        "template": "tabled.html",
        "title": "Imported measurements",
        "facts": [],
        "warnings": results.warnings,
        "charts": charts,
        "tables": shown,
    }


def profile_view(results: Results) -> dict[str, Any]:
    """Its hundreds of generic networks are of no interest one by one."""
    title, *facts = run_facts(results)
    return {
        "template": "tabled.html",
        "title": title,
        "facts": facts,
        "warnings": results.warnings,
        "charts": [],
        "tables": [cost_models_table(results), *roof_tables(results.roofs), *accelerator_tables(results)],
    }


def diagnosis_views(diagnoses: Sequence[Diagnosis]) -> list[dict[str, Any]]:
    return [
        {
            "diagnosis": each,
            "conclusion": findings.conclusion(each),
            "waterfall": diagnosis_tables.waterfall_table(each),
            "chart": waterfall_chart(each) if number < MOST_CHARTS and not each.bound_only else None,
            "remedies": diagnosis_tables.remedies_table(each),
            "kinds": diagnosis_tables.kinds_table(each),
            "ranking": diagnosis_tables.ranking_table(each),
        }
        for number, each in enumerate(diagnoses)
    ]


def _generations_view(cases: Sequence[Generation]) -> dict[str, Any] | None:
    if not cases:
        return None
    warnings, notes = generation_tables.remarks(cases)
    return {
        "diagnoses": [
            {
                "title": generation_tables.case_label(each),
                "conclusions": list(generation_tables.conclusions(each)),
                "tables": [generation_tables.parts_table(each), generation_tables.remedies_table(each)],
            }
            for each in cases
            if isinstance(each, DiagnosedGeneration) and each.status == "ok"
        ],
        "chart": context_chart(cases) if len({each.context for each in cases}) > 1 else None,
        "speeds": generation_tables.speed_table(cases, intervals=True),
        "memory": generation_tables.memory_table(cases),
        "warnings": warnings,
        "notes": notes,
        "layers": list(map(generation_tables.layers_table, cases[:_MOST_LAYER_TABLES])),
    }


def _title(cases: Sequence[Case | Generation]) -> str:
    def named(names: set[str], noun: str) -> str:
        return min(names) if len(names) == 1 else plural(len(names), noun)

    models, devices = {case.model for case in cases}, {case.device for case in cases}
    return f"{named(models, 'network')} on {named(devices, 'device')}"
