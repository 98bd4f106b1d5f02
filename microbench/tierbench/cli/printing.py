"""Results go to standard output; progress and notices go to standard error."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from typer import Exit

if TYPE_CHECKING:
    from pydantic import BaseModel

    from tierbench.render.sections import View

_Result = TypeVar("_Result")
_Document = TypeVar("_Document", bound="BaseModel")
_log = logging.getLogger("tierbench")


def with_progress(work: Callable[..., _Result], kept: str = "", path: Path | None = None) -> _Result:
    """Calls `work` under a progress display. Ctrl-C exits with 130, and prints the message `kept`.

    With a path, `kept` is printed only if the work has written that file, and its "{}" stands for the file.
    """
    from tierbench.render.progress import progress_display
    from tierbench.results.files import current_path

    start = time.time()
    try:
        with progress_display() as progress:
            return work(progress=progress)
    except KeyboardInterrupt:
        saved = path is None or (path.exists() and path.stat().st_mtime >= start)
        kept = kept.format(current_path(path)) if path else kept
        _log.warning("interrupted%s", f"; {kept}" if kept and saved else "")
        raise Exit(130) from None


def show(
    document: _Document,
    as_json: bool,
    print_tables: Callable[[_Document], None],
    warnings: Sequence[str] = (),
    paths: Sequence[Path | str | None] = (),
) -> None:
    """Prints tables, which include the warnings; or prints JSON, with the warnings on standard error."""
    from tierbench.results import to_json

    if as_json:
        sys.stdout.write(to_json(document))
        for warning in warnings:
            _log.warning("%s", warning)
    else:
        print_tables(document)
    wrote(*paths)


def printer(view: View[_Document]) -> Callable[[_Document], None]:
    from tierbench.render.terminal import print_sections

    return lambda document: print_sections(view(document, False))


def wrote(*paths: Path | str | None) -> None:
    from tierbench.results.files import current_path

    sys.stdout.flush()
    if any(paths):
        _log.warning("wrote %s", " and ".join(str(current_path(path)) for path in paths if path))


def fail(status: int, reason: str) -> int:
    _log.error("%s", reason)
    return status
