"""Wraps each function that the package exports, so that it behaves like its command."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tierbench.features.proxy.document import Proxy
from tierbench.reading import noting_inputs
from tierbench.results.paths import without_paths

# The keywords that take a list. A single value for one of them is wrapped in a list.
LISTS = frozenset(
    {"backends", "precisions", "threads", "batches", "contexts", "caches", "streams", "algorithms", "loadgen"}
    | {"gemms", "shapes", "problems", "proxies", "models", "weights", "hosts", "pes", "simds", "weight_words"}
)
# These two tables name the file that is written if an output is only a folder, as in `-o new/`.
_FILE_NAMES_BY_COMMAND = {
    **dict.fromkeys(("roofs", "kernels", "layers", "network"), "results.json"),
    **dict.fromkeys(("calibrate", "import_"), "profile.json"),
    "backends": "backends.json",
    "compare": "comparison.json",
    "devices": "devices.json",
    "diagnose": "diagnoses.json",
    "inspect": "inspection.json",
    "predict": "predictions.json",
    "report": "report.html",
    "scorecard": "scorecard.json",
    "sweep": "sweep.json",
    "synth": "proxy.onnx",
}
_FILE_NAMES_BY_KEYWORD = {
    "save_quantized": "quantized.onnx",
    "save_statistics": "statistics.json",
    "report": "validation.html",
}


@functools.cache
def public(function: Callable[..., object]) -> Callable[..., object]:
    """Wraps a function so that a list keyword accepts one value, and an output keyword accepts a folder.

    The wrapped function never overwrites a file that it reads, and its result holds no absolute path.
    """

    @functools.wraps(function)
    def exported(*arguments: Any, **keywords: Any) -> object:
        lists = {name: [value] for name, value in keywords.items() if name in LISTS and _is_single(value)}
        with noting_inputs():
            found = function(*arguments, **keywords | lists | files_in_folders(function.__name__, keywords))
        # Two kinds of result keep their paths: a Proxy, which tells the caller where its file is,
        # and a str, which is the text of a file.
        return found if isinstance(found, Proxy | str) else without_paths(found)

    exported.__module__ = "tierbench"  # where pickle and help() find it
    return exported


def _is_single(value: object) -> bool:
    return value is not None and (isinstance(value, str) or not isinstance(value, Iterable))


def files_in_folders(command: str, keywords: Mapping[str, Any]) -> dict[str, Path]:
    """Returns each output keyword that ends in a slash, with a default file name added to its value.

    Only a str can end in a slash, because Path removes it.
    """
    # `run` and `fleet` have no default name, as they take a folder anyway.
    names = {**_FILE_NAMES_BY_KEYWORD, "output": _FILE_NAMES_BY_COMMAND.get(command, "")}
    if command == "export":
        kind = (keywords.get("format") or "csv").lower().replace("markdown", "md")
        names["output"] = f"{(keywords.get('table') or 'export').lower()}.{kind}"
    folders = [key for key in names if str(keywords.get(key)).endswith((os.sep, f"{os.sep}."))]
    return {key: Path(keywords[key], names[key]) for key in folders}
