"""Shows progress on standard error: a bar on a terminal, or an occasional line in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

from tierbench.measure.request import Progress

_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 10.0


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[Progress], None]]:
    """Yields a callback that draws between samples, since a refresh thread would disturb the timing."""
    console = Console(stderr=True)
    columns = (bars.TextColumn("{task.description:<18}"), bars.BarColumn(), bars.TaskProgressColumn())
    bar = bars.Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=1)
    shown_at = time.monotonic() - _REDRAW_SECONDS

    def show(progress: Progress) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at < (_REDRAW_SECONDS if console.is_interactive else _LOG_SECONDS):
            return
        shown_at = time.monotonic()
        if console.is_interactive:
            bar.update(task, description=progress.phase, completed=progress.done, refresh=True)
        else:
            console.out(f"{progress.phase}: {progress.done:.0%}", highlight=False)

    with bar if console.is_interactive else contextlib.nullcontext():
        yield show
