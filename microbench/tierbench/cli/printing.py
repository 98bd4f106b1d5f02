"""Results go to standard output; progress and notices go to standard error."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from typer import Context, Exit

from tierbench.cli.options import api_keywords

if TYPE_CHECKING:
    from pydantic import BaseModel

    from tierbench.render.sections import View

_Result = TypeVar("_Result")
_Document = TypeVar("_Document", bound="BaseModel")
_log = logging.getLogger("tierbench")


def call(
    ctx: Context,
    function: Callable[..., _Result],
    *arguments: object,
    kept: str = "",
    path: Path | None = None,
) -> _Result:
    """Calls `function` with the command's options, under a progress display. Ctrl-C prints `kept` and exits.

    With a path, `kept` is printed only if the work has written that file, and its "{}" stands for the file.
    """
    from tierbench.render.terminal import progress_display
    from tierbench.results.files import current_path

    start = time.time()
    try:
        with progress_display() as progress:
            return function(*arguments, progress=progress, **api_keywords(ctx))
    except KeyboardInterrupt:
        saved = path is None or (path.exists() and path.stat().st_mtime >= start)
        kept = kept.format(current_path(path)) if path else kept
        _log.warning("interrupted%s", f"; {kept}" if kept and saved else "")
        raise Exit(130) from None


def print_document(
    ctx: Context,
    document: _Document,
    view: View[_Document],
    warnings: Sequence[str] = (),
    paths: Sequence[Path | str | None] | None = None,
) -> None:
    """Prints the view, which includes the warnings; or with --json the document, and the warnings on stderr.

    It then names the files that were written: `paths`, or by default the one of -o.
    """
    from tierbench.render.terminal import print_sections
    from tierbench.results import to_json

    if ctx.params["as_json"]:
        sys.stdout.write(to_json(document))
        for warning in warnings:
            _log.warning("%s", warning)
    else:
        print_sections(view(document, False))
    wrote(*([api_keywords(ctx).get("output")] if paths is None else paths))


def wrote(*paths: Path | str | None) -> None:
    from tierbench.results.files import current_path

    sys.stdout.flush()
    if any(paths):
        _log.warning("wrote %s", " and ".join(str(current_path(path)) for path in paths if path))


def fail(status: int, reason: str) -> int:
    _log.error("%s", reason)
    return status
