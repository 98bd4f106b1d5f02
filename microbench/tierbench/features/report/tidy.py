"""Turns documents into tidy tables: a row for each observation, and a column for each field.

A column's name includes its unit.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import BaseModel

from tierbench.features.compare.document import Comparison
from tierbench.features.diagnose.document import Diagnoses
from tierbench.features.proxy.document import Validation
from tierbench.features.scorecard.document import Scorecard
from tierbench.features.scorecard.view import tidy_rows
from tierbench.features.sweep.document import Sweep
from tierbench.render.exports import Row, Value
from tierbench.results import Record, Results, Roof
from tierbench.results.predictions import Predictions

_ROOF_UNITS = {"compute": "operations", "bandwidth": "bytes", "transfer": "bytes", "launch": "launches"}
_RENAMED_COLUMNS = {"top1": "top1_share", "top5": "top5_share"}
# These columns would repeat the source and device that a comparison's "standings" row already has.
_REDUNDANT_COLUMNS = ("best_source", "best_device", "nearest_source", "nearest_device")
_SAMPLE_FIELDS = ("samples", "canary_samples", "system_samples")
_ROOF_COLUMNS = "kind name device backend isa threads status basis work_per_second work_unit"
_CASE_COLUMNS = "model device backend precision batch threads"


class TidyTable(NamedTuple):
    rows: Callable[[Any], Iterable[Row]]
    markdown_columns: str = ""  # the space-separated columns that Markdown shows; by default all


def _flatten(model: BaseModel) -> Row:
    """Flattens a pydantic model into one row. Its class alone decides the columns, so all files agree."""
    kind: type = type(model)
    return {column: _value_at(model, path) for column, path in _columns(kind)}


@cache
def _columns(kind: type[BaseModel]) -> list[tuple[str, tuple[str | int, ...]]]:
    """Returns each column's name, with the attribute names and tuple indices that lead to its value."""
    found: list[tuple[str, tuple[str | int, ...]]] = []
    for name, field in kind.model_fields.items():
        parts: list[Any] = [field.annotation, *get_args(field.annotation)]
        inner = next((part for part in parts if _is_model(part)), None)
        if name in _SAMPLE_FIELDS or (inner and get_origin(field.annotation) is list):
            continue
        if inner:
            found += [(f"{name}_{column}", (name, *path)) for column, path in _columns(inner)]
        elif ("interval" in name or "range" in name) and any(get_origin(part) is tuple for part in parts):
            found += [(f"{name}_low", (name, 0)), (f"{name}_high", (name, 1))]
        else:
            found.append((_RENAMED_COLUMNS.get(name, name), (name,)))
    return found


def _is_model(annotation: Any) -> bool:
    return not get_origin(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _value_at(found: Any, path: tuple[str | int, ...]) -> Value:
    for step in path:
        found = found[step] if isinstance(step, int) else getattr(found, step)
        if found is None:
            return None
    if isinstance(found, list | tuple):
        return "; ".join(map(str, found))
    return json.dumps(found, ensure_ascii=False) if isinstance(found, dict) else found


def _pick_fields(model: BaseModel, names: str) -> Row:
    return {name: getattr(model, name) for name in names.split()}


def _record_rows(results: Results) -> Iterator[Row]:
    run: Row = {"host": results.host.cpu if results.host else None, "started": results.started}
    for record in results.records:
        rates = {"inputs_per_second": record.throughput(), "gops": record.gops}
        yield run | _flatten(record) | rates | {"roof_share": record.roof_share}


def _sample_rows(record: Record) -> Iterator[Row]:
    case = _pick_fields(
        record, "key tier name shape device backend precision threads batch cache status basis"
    )
    series = {"compute": record.samples, "system": record.system_samples, "canary": record.canary_samples}
    for name, samples in series.items():
        for number, seconds in enumerate(samples):
            yield case | {"series": name, "sample": number, "seconds": seconds}


def _roof_row(roof: Roof) -> Row:
    return _flatten(roof) | {"work_unit": _ROOF_UNITS.get(roof.kind)}


def _step_rows(results: Results) -> Iterator[Row]:
    for network in results.networks:
        shared = _pick_fields(network, "digest retyped batch device backend isa threads cache basis")
        yield from ({"network": network.name} | shared | _flatten(step) for step in network.steps)


def _decode_rows(results: Results) -> Iterator[Row]:
    setting = "model precision batch device backend isa threads basis"
    figures = "weight_bytes kernel_seconds bound_seconds tokens_per_second bound_tokens_per_second"
    return (_pick_fields(decode, f"{setting} {figures}") for decode in results.decodes)


def _cost_rows(results: Results) -> Iterator[Row]:
    for model in results.cost_models:
        shared = _pick_fields(model, "device backend isa threads") | {"basis": "estimated"}
        for cost in model.classes:
            for feature, seconds in cost.seconds_per.items():
                priced = _pick_fields(cost, "precision family name path kernels")
                yield shared | priced | {"feature": feature, "seconds_per_unit": seconds}


def _layer_rows(cases: Iterable[Any], basis_fields: str) -> Iterator[Row]:
    for case in cases:
        shared = _pick_fields(case, f"model retyped device backend batch threads arrangement {basis_fields}")
        yield from (shared | _flatten(layer) for layer in case.layers)


def _labelled_row(comparison: Comparison, model: BaseModel) -> Row:
    """Flattens a model, replacing each source's index with its label."""
    row = _flatten(model)
    for name in ("source", "sources", "missing_from"):
        if (numbers := getattr(model, name, None)) is not None:
            listed = numbers if isinstance(numbers, list) else [numbers]
            row[name] = "; ".join(comparison.sources[number].label for number in listed)
    return row


def _case_rows(comparison: Comparison) -> Iterator[Row]:
    for case in comparison.cases:
        shared = _flatten(case)
        yield from (shared | _labelled_row(comparison, cell) for cell in case.cells)


def _ranking_rows(comparison: Comparison, field_name: str) -> Iterator[Row]:
    for ranking in comparison.contests:
        shared = _pick_fields(ranking, "tier name shape") | {"workload_key": ranking.key}
        for each in getattr(ranking, field_name):
            row = shared | _labelled_row(comparison, each)
            yield {name: value for name, value in row.items() if name not in _REDUNDANT_COLUMNS}


def _condition_rows(comparison: Comparison) -> Iterator[Row]:
    for condition in comparison.conditions:
        for source, value in zip(comparison.sources, condition.values, strict=True):
            yield {"condition": condition.name, "source": source.label, "value": value}


_GENERATIONS = TidyTable(
    lambda document: map(_flatten, document.generations),
    "model device backend threads precision batch context status prefill_bound_seconds "
    "prefill_estimate_seconds decode_bound_tokens_per_second decode_estimate_tokens_per_second "
    "decode_bound_basis decode_estimate_basis memory_fits",
)
# Maps each kind of document to its tables, with the default first.
TABLES: Mapping[type[BaseModel], Mapping[str, TidyTable]] = {
    Results: {
        "records": TidyTable(
            _record_rows,
            "tier name shape device backend isa algorithm precision threads batch cache status basis seconds "
            "gops inputs_per_second top1_share flags reason",
        ),
        "samples": TidyTable(lambda run: (row for record in run.records for row in _sample_rows(record))),
        "roofs": TidyTable(lambda run: map(_roof_row, [*run.roofs, *run.links]), _ROOF_COLUMNS),
        "scaling": TidyTable(lambda run: map(_roof_row, run.scaling), f"{_ROOF_COLUMNS} speedup efficiency"),
        "clocks": TidyTable(lambda run: map(_flatten, run.clocks)),
        "memory": TidyTable(
            lambda run: (_flatten(c) | _flatten(point) for c in run.memory_curves for point in c.points)
        ),
        "steps": TidyTable(_step_rows),
        "decodes": TidyTable(_decode_rows),
        "costs": TidyTable(_cost_rows),
    },
    Predictions: {
        "predictions": TidyTable(
            lambda document: map(_flatten, document.predictions),
            f"{_CASE_COLUMNS} arrangement status bound_seconds bound_basis limit estimate_seconds "
            "interval_seconds_low interval_seconds_high estimate_basis coverage reason",
        ),
        "layers": TidyTable(
            lambda document: _layer_rows(document.predictions, "status bound_basis estimate_basis")
        ),
        "generations": _GENERATIONS,
    },
    Comparison: {
        "cases": TidyTable(
            _case_rows,
            "name shape precision batch configuration cache source status basis seconds speedup interval_low "
            "interval_high verdict reason",
        ),
        "standings": TidyTable(
            lambda document: _ranking_rows(document, "standings"),
            "name rank device best_configuration best_precision best_batch best_basis best_seconds "
            "best_per_second best_per_second_per_dollar best_top1_share speedup verdict reason",
        ),
        "points": TidyTable(lambda document: _ranking_rows(document, "points")),
        "forecasts": TidyTable(
            lambda document: (_labelled_row(document, each) for each in document.forecasts),
            "source prediction_model prediction_backend prediction_precision prediction_batch "
            "prediction_bound_seconds prediction_bound_basis prediction_estimate_seconds "
            "prediction_estimate_basis per_second per_second_per_dollar excluded prediction_reason",
        ),
        "generations": TidyTable(
            lambda document: (_labelled_row(document, each) for each in document.generations),
            "source generation_model generation_backend generation_precision generation_batch "
            "generation_context tokens_per_second first_token_seconds generation_decode_estimate_basis "
            "generation_decode_bound_basis tokens_per_second_per_dollar excluded",
        ),
        "sources": TidyTable(lambda document: map(_flatten, document.sources)),
        "roofs": TidyTable(
            lambda document: (
                {"label": s.label} | _roof_row(roof) for s in document.sources for roof in s.roofs
            ),
            f"label {_ROOF_COLUMNS}",
        ),
        "unmatched": TidyTable(
            lambda document: (_labelled_row(document, each) for each in document.unmatched)
        ),
        "conditions": TidyTable(_condition_rows),
        "flags": TidyTable(lambda document: (_labelled_row(document, each) for each in document.flags)),
    },
    Diagnoses: {
        "diagnoses": TidyTable(lambda document: map(_flatten, document.diagnoses)),
        "layers": TidyTable(lambda document: _layer_rows(document.diagnoses, "basis bound_basis")),
        "generations": _GENERATIONS,
    },
    Sweep: {
        "designs": TidyTable(
            lambda sweep: (
                _pick_fields(sweep, "model batch speed_basis") | _flatten(each) for each in sweep.designs
            ),
            "model precision pe simd speed_basis seconds inputs_per_second resources_luts resources_brams "
            "resources_dsps exceeds",
        )
    },
    Scorecard: {"cells": TidyTable(tidy_rows)},
    Validation: {"trials": TidyTable(lambda document: map(_flatten, document.trials))},
}
