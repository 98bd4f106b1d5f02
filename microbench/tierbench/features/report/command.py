"""`report` and `export`: saved files as a page, a plot, or tidy CSV, Markdown or JSON."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tierbench.errors import InputError
from tierbench.features.compare.document import Comparison
from tierbench.features.report.documents import Document, read_document
from tierbench.features.report.tidy import TABLES, Tidy
from tierbench.features.saving import open_output
from tierbench.measure.models import PathLike
from tierbench.render.canvas import plot_file
from tierbench.render.exports import Row, csv_text, json_text, markdown_table, markdown_text, readable
from tierbench.results import Results
from tierbench.results.paths import shown_paths, without_paths

_FORMATS = {"csv": "csv", "md": "md", "markdown": "md", "json": "json"}


def report(*files: Document | PathLike, output: PathLike = "report.html") -> Path:
    """Draw results, predictions and diagnoses, or their files, as one offline HTML page. Gives its path.

    An `output` that ends in .png or .svg gets the page's first plot of speed by precision, alone.
    """
    from tierbench.features.report.page import render_page  # Matplotlib takes a second to import

    if not files:
        raise InputError("report: name at least one results file")
    loaded = [each if isinstance(each, Document) else read_document(each) for each in files]
    page = open_output(output, files, (".html", ".png", ".svg"))
    assert page
    kind = page.paths[0].suffix.lower().lstrip(".")
    page.write(
        _picture(without_paths(loaded), kind, output) if kind in ("png", "svg") else render_page(loaded)
    )
    return page.paths[0]


def _picture(documents: Sequence[Document], kind: str, output: PathLike) -> bytes:
    from tierbench.features.benchmark.view.kernels import precision_plots

    found = [plot for each in documents if isinstance(each, Results) for plot in precision_plots(each)]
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
    """One table of these documents, or of their files, as text. They must be of one kind.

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
        text = json_text(name, list(rows()))
    else:
        text = _markdown(name, list(rows()), tidy, conclusions, several=len(files) > 1)
    if not text:
        filled = [key for key, each in TABLES[type(first)].items() if any(each.rows(first))]
        hint = f"try --table {' or '.join(filled)}" if filled else "no other table has rows either"
        raise InputError(f"export: there are no {name} in this {_kind(first)} file; {hint}")
    if destination:
        destination.write(text.encode())
    return text


def _markdown(name: str, rows: Sequence[Row], tidy: Tidy, conclusions: Sequence[str], several: bool) -> str:
    parts = [f"{markdown_text(sentence)}\n" for sentence in conclusions]
    if rows:
        names = tidy.brief.split() or list(rows[0])[1:]
        parts.append(markdown_table(readable(name.capitalize(), rows, ["file"] * several + names)))
    return "\n".join(parts)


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
