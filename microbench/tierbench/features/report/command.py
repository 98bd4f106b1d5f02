"""`report` draws saved documents as a page or a plot, and `export` writes them as tidy tables.

A tidy table has a row for each observation, and a column for each field, named with its unit.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, get_args, get_origin

from pydantic import BaseModel

from tierbench.errors import InputError
from tierbench.features.benchmark.view.kernels import precision_plots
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
from tierbench.features.saving import open_output
from tierbench.features.scorecard.document import Scorecard
from tierbench.features.scorecard.view import scorecard_view, tidy_rows
from tierbench.features.sweep.document import Sweep
from tierbench.features.sweep.view import sweep_view
from tierbench.measure.models import PathLike
from tierbench.render.canvas import plot_file
from tierbench.render.exports import Row, Value, csv_text, markdown, readable
from tierbench.render.page import html_page, notebook_cell
from tierbench.render.sections import Text, View
from tierbench.results import Record, Results, Roof
from tierbench.results.datasheets import Datasheet
from tierbench.results.files import read_saved, validated
from tierbench.results.machine import BackendList
from tierbench.results.paths import shown_paths, without_paths
from tierbench.results.predictions import Predictions
from tierbench.results.schema import Inspection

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
_FORMATS = {"csv": "csv", "md": "md", "markdown": "md", "json": "json"}
_ROOF_UNITS = {"compute": "operations", "bandwidth": "bytes", "transfer": "bytes", "launch": "launches"}
_RENAMED = {"top1": "top1_share", "top5": "top5_share"}
_REPEATED = ("best_source", "best_device", "nearest_source", "nearest_device")  # a standing has these
_SAMPLE_FIELDS = ("samples", "canary_samples", "system_samples")
_ROOF_COLUMNS = "kind name device backend isa threads status basis work_per_second work_unit"
_CASE_COLUMNS = "model device backend precision batch threads"


class Tidy(NamedTuple):
    rows: Callable[[Any], Iterable[Row]]
    brief: str = ""  # the columns that Markdown shows, where all would be too many to read


def report(*files: Document | PathLike, output: PathLike = "report.html") -> Path:
    """Draw documents, or their saved files, as one offline HTML page, and return its path.

    An `output` that ends in .png or .svg gets the page's first plot of speed by precision, alone.
    """
    if not files:
        raise InputError("report: name at least one results file")
    loaded = [each if isinstance(each, Document) else read_document(each) for each in files]
    page = open_output(output, files, (".html", ".png", ".svg"))
    assert page
    kind = page.paths[0].suffix.lower().lstrip(".")
    page.write(_picture(loaded, kind, output) if kind in ("png", "svg") else render_page(loaded))
    return page.paths[0]


def read_document(path: PathLike) -> Document:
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


def _picture(documents: Sequence[Document], kind: str, output: PathLike) -> bytes:
    runs = [without_paths(each) for each in documents if isinstance(each, Results)]
    found = [plot for each in runs for plot in precision_plots(each)]
    if not found:
        raise InputError(
            f"{output}: a picture shows one shape in several precisions, which these files lack; "
            "measure one with `tierbench kernels --gemm MxNxK`, or end the name in .html"
        )
    return plot_file(found[0], kind)


def export(
    *files: Document | PathLike,
    table: str | None = None,
    format: str | None = None,
    output: PathLike | None = None,
) -> str:
    """Return one table of these documents, or of their files, as text. They must be of one kind.

    `format` is "csv", "md" or "json"; by default it follows the name of `output`, or else is "csv".
    """
    if not files:
        raise InputError("export: name at least one file that -o saved")
    chosen, destination = _format(format, output), open_output(output, files)
    first = _loaded(files[0])
    name, tidy = _table(first, table)
    conclusions: list[str] = []
    labels = iter(shown_paths([os.fspath(file) for file in files if not isinstance(file, Document)]))

    def rows() -> Iterator[Row]:
        for number, file in enumerate(files):  # one at a time, as all may not fit in memory
            document = _loaded(file) if number else first
            label = None if isinstance(file, Document) else next(labels)
            if type(document) is not type(first):
                raise InputError(
                    f"{label or f'document {number + 1}'}: holds {_kind(document)}, "
                    f"and the first holds {_kind(first)}; export each kind by itself"
                )
            if isinstance(document, Comparison):
                conclusions.extend([*document.conclusion, *document.warnings])
            yield from ({"file": label} | row for row in tidy.rows(document))

    if chosen == "csv":
        text = csv_text(rows())
    elif chosen == "json":
        every = list(rows())
        text = json.dumps({"table": name, "rows": every}, allow_nan=False) + "\n" if every else ""
    else:
        every = list(rows())
        names = tidy.brief.split() or [key for row in every[:1] for key in row if key != "file"]
        shown = readable(name.capitalize(), every, ["file", *names] if files[1:] else names)
        text = markdown([Text(conclusions), shown])
    if not text:
        filled = [key for key, each in TABLES[type(first)].items() if any(each.rows(first))]
        hint = f"try --table {' or '.join(filled)}" if filled else "no other table has rows either"
        raise InputError(f"export: there are no {name} in this {_kind(first)} file; {hint}")
    if destination:
        destination.write(text.encode())
    return text


def _loaded(file: Document | PathLike) -> Document:
    return without_paths(file if isinstance(file, Document) else read_document(file))


def _kind(document: Document) -> str:
    return type(document).__name__.lower()


def _format(given: str | None, output: PathLike | None) -> str:
    if given is not None and given.lower() not in _FORMATS:
        raise InputError(f"--format {given!r}: give csv, md or json")
    named = "csv" if output is None else _FORMATS.get(Path(output).suffix.lower().lstrip("."))
    if chosen := _FORMATS[given.lower()] if given else named:
        return chosen
    raise InputError(f"{output}: its name gives no format; end it in .csv, .md or .json, or give --format")


def _table(document: Document, given: str | None) -> tuple[str, Tidy]:
    """Returns the named table, or by default the first that has rows."""
    tables = TABLES.get(type(document))
    if tables is None:
        raise InputError(f"export: has no tables for a {_kind(document)} file; `tierbench report` draws it")
    if given is None:
        filled = (name for name, each in tables.items() if any(each.rows(document)))
        given = next(filled, next(iter(tables)))
    if given.lower() not in tables:
        raise InputError(f"--table {given!r}: a {_kind(document)} file has {', '.join(tables)}")
    return given.lower(), tables[given.lower()]


def _flat(model: BaseModel) -> Row:
    """Flattens a model into one row. The columns depend only on its class, so every file has the same."""
    kind: type = type(model)
    return {column: _value(model, path) for column, path in _columns(kind)}


@cache
def _columns(kind: type[BaseModel]) -> list[tuple[str, tuple[str | int, ...]]]:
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
            found.append((_RENAMED.get(name, name), (name,)))
    return found


def _is_model(annotation: Any) -> bool:
    return not get_origin(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _value(found: Any, path: tuple[str | int, ...]) -> Value:
    for step in path:
        found = found[step] if isinstance(step, int) else getattr(found, step)
        if found is None:
            return None
    if isinstance(found, list | tuple):
        return "; ".join(map(str, found))
    return json.dumps(found, ensure_ascii=False) if isinstance(found, dict) else found


def _picked(model: BaseModel, names: str) -> Row:
    return {name: getattr(model, name) for name in names.split()}


def _records(results: Results) -> Iterator[Row]:
    run: Row = {"host": results.host.cpu if results.host else None, "started": results.started}
    for record in results.records:
        rates = {"inputs_per_second": record.throughput(), "gops": record.gops}
        yield run | _flat(record) | rates | {"roof_share": record.roof_share}


def _samples(record: Record) -> Iterator[Row]:
    case = _picked(record, "key tier name shape device backend precision threads batch cache status basis")
    series = {"compute": record.samples, "system": record.system_samples, "canary": record.canary_samples}
    for name, samples in series.items():
        for number, seconds in enumerate(samples):
            yield case | {"series": name, "sample": number, "seconds": seconds}


def _roof(roof: Roof) -> Row:
    return _flat(roof) | {"work_unit": _ROOF_UNITS.get(roof.kind)}


def _steps(results: Results) -> Iterator[Row]:
    for network in results.networks:
        shared = _picked(network, "digest retyped batch device backend isa threads cache basis")
        yield from ({"network": network.name} | shared | _flat(step) for step in network.steps)


def _costs(results: Results) -> Iterator[Row]:
    for model in results.cost_models:
        shared = _picked(model, "device backend isa threads") | {"basis": "estimated"}
        for cost in model.classes:
            for feature, seconds in cost.seconds_per.items():
                priced = _picked(cost, "precision family name path kernels")
                yield shared | priced | {"feature": feature, "seconds_per_unit": seconds}


def _layers(cases: Iterable[Any], bases: str) -> Iterator[Row]:
    for case in cases:
        shared = _picked(case, f"model retyped device backend batch threads arrangement {bases}")
        yield from (shared | _flat(layer) for layer in case.layers)


def _labelled_row(comparison: Comparison, model: BaseModel) -> Row:
    """Flattens a model, replacing each source's index with its label."""
    row = _flat(model)
    for name in ("source", "sources", "missing_from"):
        if (numbers := getattr(model, name, None)) is not None:
            listed = numbers if isinstance(numbers, list) else [numbers]
            row[name] = "; ".join(comparison.sources[number].label for number in listed)
    return row


def _cases(comparison: Comparison) -> Iterator[Row]:
    for case in comparison.cases:
        shared = _flat(case)
        yield from (shared | _labelled_row(comparison, cell) for cell in case.cells)


def _contest_rows(comparison: Comparison, part: str) -> Iterator[Row]:
    for contest in comparison.contests:
        shared = _picked(contest, "tier name shape") | {"workload_key": contest.key}
        for each in getattr(contest, part):
            row = shared | _labelled_row(comparison, each)
            yield {name: value for name, value in row.items() if name not in _REPEATED}


def _conditions(comparison: Comparison) -> Iterator[Row]:
    for condition in comparison.conditions:
        for source, value in zip(comparison.sources, condition.values, strict=True):
            yield {"condition": condition.name, "source": source.label, "value": value}


_GENERATIONS = Tidy(
    lambda document: map(_flat, document.generations),
    "model device backend threads precision batch context status prefill_bound_seconds "
    "prefill_estimate_seconds decode_bound_tokens_per_second decode_estimate_tokens_per_second "
    "decode_bound_basis decode_estimate_basis memory_fits",
)
# The tables of each kind of document, with its default first. They follow the functions that they name.
TABLES: Mapping[type[BaseModel], Mapping[str, Tidy]] = {
    Results: {
        "records": Tidy(
            _records,
            "tier name shape device backend isa algorithm precision threads batch cache status basis seconds "
            "gops inputs_per_second top1_share flags reason",
        ),
        "samples": Tidy(lambda run: (row for record in run.records for row in _samples(record))),
        "roofs": Tidy(lambda run: map(_roof, [*run.roofs, *run.links]), _ROOF_COLUMNS),
        "scaling": Tidy(lambda run: map(_roof, run.scaling), f"{_ROOF_COLUMNS} speedup efficiency"),
        "steps": Tidy(_steps),
        "costs": Tidy(_costs),
    },
    Predictions: {
        "predictions": Tidy(
            lambda document: map(_flat, document.predictions),
            f"{_CASE_COLUMNS} arrangement status bound_seconds bound_basis limit estimate_seconds "
            "interval_seconds_low interval_seconds_high estimate_basis coverage reason",
        ),
        "layers": Tidy(lambda document: _layers(document.predictions, "status bound_basis estimate_basis")),
        "generations": _GENERATIONS,
    },
    Comparison: {
        "cases": Tidy(
            _cases,
            "name shape precision batch configuration cache source status basis seconds speedup interval_low "
            "interval_high verdict reason",
        ),
        "standings": Tidy(
            lambda document: _contest_rows(document, "standings"),
            "name rank device best_configuration best_precision best_batch best_basis best_seconds "
            "best_per_second best_per_second_per_dollar best_top1_share speedup verdict reason",
        ),
        "points": Tidy(lambda document: _contest_rows(document, "points")),
        "forecasts": Tidy(
            lambda document: (_labelled_row(document, each) for each in document.forecasts),
            "source prediction_model prediction_backend prediction_precision prediction_batch "
            "prediction_bound_seconds prediction_bound_basis prediction_estimate_seconds "
            "prediction_estimate_basis per_second per_second_per_dollar excluded prediction_reason",
        ),
        "generations": Tidy(
            lambda document: (_labelled_row(document, each) for each in document.generations),
            "source generation_model generation_backend generation_precision generation_batch "
            "generation_context tokens_per_second first_token_seconds generation_decode_estimate_basis "
            "generation_decode_bound_basis tokens_per_second_per_dollar excluded",
        ),
        "sources": Tidy(lambda document: map(_flat, document.sources)),
        "roofs": Tidy(
            lambda document: ({"label": s.label} | _roof(roof) for s in document.sources for roof in s.roofs),
            f"label {_ROOF_COLUMNS}",
        ),
        "unmatched": Tidy(lambda document: (_labelled_row(document, each) for each in document.unmatched)),
        "conditions": Tidy(_conditions),
        "flags": Tidy(lambda document: (_labelled_row(document, each) for each in document.flags)),
    },
    Diagnoses: {
        "diagnoses": Tidy(lambda document: map(_flat, document.diagnoses)),
        "layers": Tidy(lambda document: _layers(document.diagnoses, "basis bound_basis")),
        "generations": _GENERATIONS,
    },
    Sweep: {
        "designs": Tidy(
            lambda sweep: (_picked(sweep, "model batch speed_basis") | _flat(each) for each in sweep.designs),
            "model precision pe simd speed_basis seconds inputs_per_second resources_luts resources_brams "
            "resources_dsps exceeds",
        )
    },
    Scorecard: {"cells": Tidy(tidy_rows)},
    Validation: {"trials": Tidy(lambda document: map(_flat, document.trials))},
}
