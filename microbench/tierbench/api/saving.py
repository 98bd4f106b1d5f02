"""The -o of a command that saves once: JSON, or for a name that says so the page or the plot."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from tierbench.errors import InputError
from tierbench.results import Output, to_json
from tierbench.results.files import Document
from tierbench.results.sweeps import Sweep
from tierbench.results.validations import Validation
from tierbench.tiers.models import PathLike
from tierbench.workload.decoders import config_path

JSON = (".json",)
JSON_OR_PAGE = (".json", ".html")
_FORMATS = {*JSON_OR_PAGE, ".png", ".svg", ".jpg", ".pdf", ".csv", ".md", ".xlsx", ".toml", ".onnx"}


def open_output(
    output: PathLike | None, sources: Iterable[object], suffixes: Collection[str] = _FORMATS
) -> Output | None:
    """`suffixes` are of the formats that the command writes, unless it has checked the name itself."""
    if output is None:
        return None
    check_apart(output, sources)
    check_format(output, suffixes)
    return Output(output)


def check_format(output: PathLike, suffixes: Collection[str]) -> None:
    """A name may promise no format, but not one that the file will not be in."""
    suffix = Path(output).suffix.lower()
    if {".htm": ".html", ".jpeg": ".jpg"}.get(suffix, suffix) in _FORMATS.difference(suffixes):
        choices = " or ".join(suffixes)
        raise InputError(f"{output}: this command writes no {suffix}; give -o a name that ends in {choices}")


def check_apart(output: PathLike, sources: Iterable[object]) -> None:
    paths = [os.fspath(each) for each in sources if isinstance(each, str | os.PathLike)]
    read = [os.path.realpath(config_path(path)) for path in paths] + list(map(os.path.realpath, paths))
    if os.path.realpath(output) in read:
        raise InputError(f"{output}: is one of the files to be read; give -o another name")


def save(document: Document, output: Output | None) -> None:
    if output:
        output.write(_content(document, output.paths[0].suffix.lower()[1:]))


def _content(document: Document, kind: str) -> str | bytes:
    """What draws is imported late, as Matplotlib takes a second."""
    if kind in ("html", "htm"):
        from tierbench.render.page import render_page

        return render_page([document])
    if kind in ("png", "svg") and isinstance(document, Sweep):
        from tierbench.render.choosing.sweep_plots import sweep_picture

        return sweep_picture(document, kind)
    if kind in ("png", "svg") and isinstance(document, Validation):
        from tierbench.render.proxy.validation_plots import validation_picture

        return validation_picture(document, kind)
    return to_json(document)
