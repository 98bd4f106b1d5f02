"""Checks a command's output path (-o), and saves its document as JSON, a page or a plot, by the suffix."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from tierbench.errors import InputError
from tierbench.measure.models import PathLike
from tierbench.models.decoders import config_path
from tierbench.reading import noted_inputs
from tierbench.render.canvas import plot_file
from tierbench.render.exports import markdown
from tierbench.render.page import html_page
from tierbench.render.sections import Plot, View, flattened
from tierbench.results import Output, to_json
from tierbench.results.paths import without_paths

JSON = (".json",)
JSON_OR_PAGE = (".json", ".html")
_KNOWN_SUFFIXES = {
    *JSON_OR_PAGE,
    ".png",
    ".svg",
    ".jpg",
    ".pdf",
    ".csv",
    ".md",
    ".xlsx",
    ".toml",
    ".onnx",
    ".tflite",
}
_Document = TypeVar("_Document", bound=BaseModel)


def open_output(
    output: PathLike | None, sources: Iterable[object], suffixes: Collection[str] = _KNOWN_SUFFIXES
) -> Output | None:
    """Checks and opens the output. `suffixes` lists the formats that the command writes; by default, any."""
    if output is None:
        return None
    check_not_an_input(output, sources)
    check_format(output, suffixes)
    return Output(output)


def check_format(output: PathLike, suffixes: Collection[str]) -> None:
    """Refuses a suffix of a known format that the command does not write. Other suffixes are accepted."""
    suffix = Path(output).suffix.lower()
    if {".htm": ".html", ".jpeg": ".jpg"}.get(suffix, suffix) in _KNOWN_SUFFIXES.difference(suffixes):
        choices = " or ".join(suffixes)
        raise InputError(f"{output}: this command writes no {suffix}; give -o a name that ends in {choices}")


def check_not_an_input(output: PathLike, sources: Iterable[object] = (), flag: str = "-o") -> None:
    """Refuses to overwrite a file that the command has read, or one of the `sources` that it will read."""
    named = [os.fspath(each) for each in sources if isinstance(each, str | os.PathLike)]
    named += [os.fspath(config_path(path)) for path in named]
    is_input = any(_is_same_file(output, path) for path in {*named, *noted_inputs()})
    if is_input or _is_in_input_folder(output, named):
        raise InputError(f"{output}: is one of the files to be read; give {flag} another name")


def selected_files(specs: Iterable[object]) -> list[str]:
    """Lists the files that backend or device selectors may name, as in fpga:design.toml."""
    selectors = (spec.partition(":")[2].strip() for spec in specs if isinstance(spec, str))
    files = [os.path.expanduser(each) for each in selectors if each]  # noqa: PTH111 - it never raises
    return [*files, *(f"{each[:-4]}.hwh" for each in files if each.lower().endswith(".bit"))]


def _is_same_file(one: PathLike, other: PathLike) -> bool:
    try:
        return Path(one).samefile(other)  # this also works on a case-insensitive file system
    except (OSError, ValueError):
        return "\0" not in f"{one}{other}" and os.path.realpath(one) == os.path.realpath(other)


def _is_in_input_folder(output: PathLike, folders: Iterable[str]) -> bool:
    """Whether writing the output would overwrite a file in an input folder, such as a data set's image.

    JSON, HTML and ONNX files are taken to be earlier results, which may be overwritten.
    """
    if not os.path.isfile(output) or Path(output).suffix.lower() in (*JSON_OR_PAGE, ".onnx"):  # noqa: PTH113
        return False
    parents = Path(os.path.abspath(output)).parents  # noqa: PTH100 - an image may be a link
    return any(_is_same_file(parent, folder) for folder in folders for parent in parents)


def save_document(document: _Document, output: Output | None, view: View[_Document] | None = None) -> None:
    """Writes what the output's suffix asks for: a page, Markdown, the first plot, or else JSON."""
    if output is None:
        return
    kind = output.paths[0].suffix.lower()[1:]
    if view is None or kind not in ("html", "htm", "md", "png", "svg"):
        output.write(to_json(document))
        return
    sections = view(without_paths(document), True)
    if kind == "md":
        output.write(markdown(sections))
    elif kind in ("png", "svg"):
        output.write(plot_file(next(each for each in flattened(sections) if isinstance(each, Plot)), kind))
    else:
        output.write(html_page(sections))
