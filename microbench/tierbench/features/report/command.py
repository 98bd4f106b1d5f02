"""`report` draws saved documents as a page or a plot, and `export` writes them as tidy tables."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias, get_args

from tierbench.errors import InputError
from tierbench.features.benchmark.view.kernels import precision_plots
from tierbench.features.benchmark.view.processor import memory_plots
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
from tierbench.features.report.tidy import TABLES, TidyTable
from tierbench.features.saving import open_output
from tierbench.features.scorecard.document import Scorecard
from tierbench.features.scorecard.view import scorecard_view
from tierbench.features.sweep.document import Sweep
from tierbench.features.sweep.view import sweep_view
from tierbench.measure.models import PathLike
from tierbench.render.canvas import plot_file
from tierbench.render.exports import Row, csv_text, markdown, rounded_table
from tierbench.render.page import html_page, notebook_cell
from tierbench.render.sections import Text, View
from tierbench.results import Results
from tierbench.results.datasheets import Datasheet
from tierbench.results.files import read_saved, validated
from tierbench.results.machine import BackendList
from tierbench.results.paths import shown_paths, without_paths
from tierbench.results.predictions import Predictions
from tierbench.results.schema import Inspection

Document: TypeAlias = Results | Predictions | Diagnoses | Sweep | Validation | Scorecard | Comparison
# Maps each kind of document to its view, for `report` and notebooks.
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


def report(*files: Document | PathLike, output: PathLike = "report.html") -> Path:
    """Draw documents, or their saved files, as one offline HTML page, and return its path.

    An `output` that ends in .png or .svg gets the page's first plot of speed by precision, alone, or for
    the results of `roofs` its first plot of memory.
    """
    if not files:
        raise InputError("report: name at least one results file")
    loaded = [each if isinstance(each, Document) else read_document(each) for each in files]
    page = open_output(output, files, (".html", ".png", ".svg"))
    assert page
    kind = page.paths[0].suffix.lower().lstrip(".")
    page.write(_plot_image(loaded, kind, output) if kind in ("png", "svg") else render_page(loaded))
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


def _plot_image(documents: Sequence[Document], kind: str, output: PathLike) -> bytes:
    runs = [without_paths(each) for each in documents if isinstance(each, Results)]
    # The only kernels of `roofs` are the libraries' large GEMMs, which are not what it is about.
    found = [plot for each in runs if not each.memory_curves for plot in precision_plots(each)]
    found += [plot for each in runs for plot in memory_plots(each)]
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
    chosen, destination = _export_format(format, output), open_output(output, files)
    first = _load_document(files[0])
    name, tidy = _choose_table(first, table)
    conclusions: list[str] = []
    labels = iter(shown_paths([os.fspath(file) for file in files if not isinstance(file, Document)]))

    def rows() -> Iterator[Row]:
        for number, file in enumerate(files):  # files are loaded one at a time, to save memory
            document = _load_document(file) if number else first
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
        all_rows = list(rows())
        text = json.dumps({"table": name, "rows": all_rows}, allow_nan=False) + "\n" if all_rows else ""
    else:
        all_rows = list(rows())
        names = tidy.markdown_columns.split() or [key for row in all_rows[:1] for key in row if key != "file"]
        shown = rounded_table(name.capitalize(), all_rows, ["file", *names] if files[1:] else names)
        text = markdown([Text(conclusions), shown])
    if not text:
        nonempty = [key for key, each in TABLES[type(first)].items() if any(each.rows(first))]
        hint = f"try --table {' or '.join(nonempty)}" if nonempty else "no other table has rows either"
        raise InputError(f"export: there are no {name} in this {_kind(first)} file; {hint}")
    if destination:
        destination.write(text.encode())
    return text


def _load_document(file: Document | PathLike) -> Document:
    return without_paths(file if isinstance(file, Document) else read_document(file))


def _kind(document: Document) -> str:
    return type(document).__name__.lower()


def _export_format(given: str | None, output: PathLike | None) -> str:
    if given is not None and given.lower() not in _FORMATS:
        raise InputError(f"--format {given!r}: give csv, md or json")
    from_suffix = "csv" if output is None else _FORMATS.get(Path(output).suffix.lower().lstrip("."))
    if chosen := _FORMATS[given.lower()] if given else from_suffix:
        return chosen
    raise InputError(f"{output}: its name gives no format; end it in .csv, .md or .json, or give --format")


def _choose_table(document: Document, given: str | None) -> tuple[str, TidyTable]:
    """Returns the named table, or by default the first that has rows."""
    tables = TABLES.get(type(document))
    if tables is None:
        raise InputError(f"export: has no tables for a {_kind(document)} file; `tierbench report` draws it")
    if given is None:
        nonempty = (name for name, each in tables.items() if any(each.rows(document)))
        given = next(nonempty, next(iter(tables)))
    if given.lower() not in tables:
        raise InputError(f"--table {given!r}: a {_kind(document)} file has {', '.join(tables)}")
    return given.lower(), tables[given.lower()]
