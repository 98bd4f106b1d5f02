"""Prints a command's results on standard output, and its progress and notices on standard error."""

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


def call_with_progress(
    ctx: Context,
    function: Callable[..., _Result],
    *arguments: object,
    interrupt_hint: str = "",
    path: Path | None = None,
) -> _Result:
    """Calls `function` with the command's options, under a progress display.

    On Ctrl-C it prints `interrupt_hint`, which says what was saved, and exits. With a `path`, the hint is
    printed only if the call has written that file, and the path replaces "{}" in the hint.
    """
    from tierbench.render.terminal import progress_display
    from tierbench.results.files import current_path

    start = time.time()
    try:
        with progress_display() as progress:
            return function(*arguments, progress=progress, **api_keywords(ctx))
    except KeyboardInterrupt:
        saved = path is None or (path.exists() and path.stat().st_mtime >= start)
        interrupt_hint = interrupt_hint.format(current_path(path)) if path else interrupt_hint
        _log.warning("interrupted%s", f"; {interrupt_hint}" if interrupt_hint and saved else "")
        raise Exit(130) from None


def print_document(
    ctx: Context,
    document: _Document,
    view: View[_Document],
    warnings: Sequence[str] = (),
    paths: Sequence[Path | str | None] | None = None,
) -> None:
    """Prints the document's view, and then names the files written: `paths`, or by default the -o file.

    With --json it prints the document itself, and logs `warnings`, which the view would have included.
    """
    from tierbench.render.terminal import print_sections
    from tierbench.results import to_json

    if ctx.params["as_json"]:
        sys.stdout.write(to_json(document))
        for warning in warnings:
            _log.warning("%s", warning)
    else:
        print_sections(view(document, False))
    log_written_files(*([api_keywords(ctx).get("output")] if paths is None else paths))


def log_written_files(*paths: Path | str | None) -> None:
    from tierbench.results.files import current_path

    sys.stdout.flush()
    if any(paths):
        _log.warning("wrote %s", " and ".join(str(current_path(path)) for path in paths if path))


def fail(status: int, reason: str) -> int:
    """Logs the reason as an error, and returns `status` for the command to exit with."""
    _log.error("%s", reason)
    return status
