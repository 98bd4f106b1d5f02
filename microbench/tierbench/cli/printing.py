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

_Result = TypeVar("_Result")
_Document = TypeVar("_Document", bound="BaseModel")
_log = logging.getLogger("tierbench")


def with_progress(work: Callable[..., _Result], kept: str = "", path: Path | None = None) -> _Result:
    """Ctrl-C exits with 130 and says what is `kept`; with a path, only if the work has written there."""
    from tierbench.render.progress import progress_display

    start = time.time()
    try:
        with progress_display() as progress:
            return work(progress=progress)
    except KeyboardInterrupt:
        saved = path is None or (path.exists() and path.stat().st_mtime >= start)
        _log.warning("interrupted%s", f"; {kept}" if kept and saved else "")
        raise Exit(130) from None


def show(
    document: _Document,
    as_json: bool,
    print_tables: Callable[[_Document], None],
    warnings: Sequence[str] = (),
    paths: Sequence[Path | str | None] = (),
) -> None:
    """The tables show the warnings themselves. Beside JSON, they go to standard error."""
    from tierbench.results import to_json

    if as_json:
        sys.stdout.write(to_json(document))
        for warning in warnings:
            _log.warning("%s", warning)
    else:
        print_tables(document)
    wrote(*paths)


def wrote(*paths: Path | str | None) -> None:
    sys.stdout.flush()
    if any(paths):
        _log.warning("wrote %s", " and ".join(str(path) for path in paths if path))


def fail(status: int, reason: str) -> int:
    _log.error("%s", reason)
    return status
