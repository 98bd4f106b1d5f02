"""Runs a request, and saves its results as it goes, so that the run survives Ctrl-C and a full disk."""

import contextlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tierbench.errors import InputError, Message, UnsavedError
from tierbench.features.saving import JSON, check_format, check_not_an_input, selected_files
from tierbench.features.settings import OnProgress
from tierbench.measure.cases import Cases, list_cases, now, open_cases
from tierbench.measure.library_roofs import libraries_that_beat_their_bounds, time_large_gemms
from tierbench.measure.log import Log, ResumeError
from tierbench.measure.models import PathLike
from tierbench.measure.records.gather import gather
from tierbench.measure.request import Request
from tierbench.measure.resuming import check_backends, check_request, request_summary
from tierbench.measure.roof_cases import list_roof_cases
from tierbench.measure.session import run_cases
from tierbench.results import Output, Results, read_results, to_json
from tierbench.results.paths import without_paths

_log = logging.getLogger("tierbench")
_CHEAP_SECONDS = 0.05  # a save that takes no longer than this is never skipped


class ResultsWriter:
    """Saves a run's results to the first path, and resumes from it. With no paths, nothing is saved."""

    def __init__(self, *paths: PathLike | None, resume: bool = False) -> None:
        self.paths = [Path(path) for path in paths if path is not None]
        if resume and not self.paths:
            raise InputError("--resume finishes a saved run; name its file with -o")
        self.finished: Results | None = None  # a saved run that needs no more measuring
        self.earlier: Results | None = None  # a saved run that was interrupted
        self._resume, self._files, self._run_log = resume, Output(), Log()
        self._extra_fields: dict[str, object] = {}
        self._notes: list[Message] = []
        self._save_count = 0
        self._save_error: InputError | None = None  # set if the last save failed
        self._fallback_output: Output | None = None

    @contextlib.contextmanager
    def recording(self, command: str, request: Request, precisions: Sequence[str] = ()) -> Iterator[None]:
        """Wraps a run, and checks its paths. To resume, it loads the saved run, whose request must match."""
        models = [*request.models, *request.runs]
        data = [each.scoring.data for each in models if each.scoring]
        files = [each.spec.model for each in models if os.path.isfile(each.spec.model)]  # noqa: PTH113
        files += [name for each in data for name in (each.data, each.labels) if name]
        for path in self.paths:  # workers read the inputs during the run, so no output may replace one
            check_not_an_input(path, [request.meter, *files, *selected_files(request.backends)])
        if self.paths:
            check_format(self.paths[0], JSON)
        try:
            summary = request_summary(command, request, precisions) if self.paths else {}
            self._extra_fields["request"] = summary
            if self._resume and (saved := self._read_saved_run()):
                if saved.checkpoint:  # load it first, as another version may describe this host differently
                    self._run_log = Log.from_checkpoint(saved.checkpoint)
                check_request(saved, summary, request)
                self._resume_from(saved)
            yield
        except ResumeError as error:
            fix = "Undo that, or leave out --resume to start again"
            raise InputError(f"{self.paths[0]}: cannot be resumed: {error}. {fix}") from None

    def begin(self, cases: Cases) -> Log:
        """Opens the files, and returns the log to resume or a new one. Call it after all input checks."""
        self._open()
        if self.earlier:
            check_backends(self.earlier, cases.backends.entries())
        return self._run_log

    def save_unfinished(self, results: Callable[[], Results], log: Log) -> None:
        """Saves the results so far, with the log as their checkpoint."""
        if self.paths:
            self.save(results().model_copy(update={"checkpoint": log.to_checkpoint()}))

    def save(self, results: Results) -> Results:
        """Saves the results and returns them. A full disk stops the run only on its first or final save."""
        results = results.model_copy(
            update={**self._extra_fields, "warnings": [*self._notes, *results.warnings]}
        )
        if not self.paths:
            return results
        text, self._save_count = to_json(results), self._save_count + 1
        try:
            self._files.write(text)
        except InputError as error:
            if self._save_count == 1:
                raise
            location_note = self._save_to_fallback(text)
            if results.complete:
                raise UnsavedError(f"{error}. {location_note}", without_paths(results)) from error
            if self._save_error is None:
                _log.warning("%s. Measuring goes on. %s", error, location_note)
            self._save_error = error
        else:
            self._save_error = None
            self._delete_fallback()
        return results

    def save_page(self, page: str, results: Results) -> None:
        """Writes the HTML report to the second path."""
        try:
            self._files.write(page, index=1)
        except InputError as error:
            message = f"{error}. The results are in {self._files.paths[0]}"
            raise UnsavedError(message, without_paths(results)) from error

    def _open(self) -> None:
        self._files = Output(*self.paths)
        if self.earlier or self.finished:
            self._files.adopt()

    def _read_saved_run(self) -> Results | None:
        # Unlike Path.exists, this never raises. An empty file, as mktemp leaves, holds no run.
        if os.path.exists(self.paths[0]) and self.paths[0].stat().st_size:  # noqa: PTH110
            return read_results(self.paths[0])
        _log.warning("%s does not exist yet or is empty, so the run starts from the beginning", self.paths[0])
        return None

    def _resume_from(self, saved: Results) -> None:
        if saved.complete:
            _log.warning("%s is finished already, so nothing is measured", self.paths[0])
            self.finished = saved
            self._open()
            return
        self.earlier, resumed = saved, [*saved.resumed, now()]
        self._extra_fields |= {"started": saved.started, "resumed": resumed}
        text = (
            f"This run was interrupted, and resumed at {' and '.join(resumed)}. The machine's speed may have "
            "changed in between, so run it again from the start for figures to publish."
        )
        self._notes = [Message(text, "resumed")]

    def _save_to_fallback(self, text: str) -> str:
        """Saves to the temporary folder, which may be on another disk. Returns a message that says where."""
        try:
            if self._fallback_output is None:
                self._fallback_output = Output(
                    Path(tempfile.mkdtemp(prefix="tierbench-rescued-"), self.paths[0].name)
                )
            self._fallback_output.write(text)
        except (InputError, OSError):
            if self._fallback_output and not self._fallback_output.paths[0].exists():
                self._delete_fallback()
            return f"{self._files.paths[0].name} keeps its last whole save, which --resume can finish"
        return f"The results are in {self._fallback_output.paths[0]} instead"

    def _delete_fallback(self) -> None:
        if self._fallback_output:
            shutil.rmtree(self._fallback_output.paths[0].parent, ignore_errors=True)
            self._fallback_output = None


def measure(command: str, request: Request, progress: OnProgress, writer: ResultsWriter) -> Results:
    """Runs a request and returns its results, which `writer` saves as the rounds finish."""
    with writer.recording(command, request):
        if writer.finished:
            return writer.finished
        with open_cases(request, progress) as cases:
            if request.roofs_only:
                list_roof_cases(cases)
            else:
                list_cases(cases)
            log = writer.begin(cases)
            save = rate_limited(
                lambda: writer.save_unfinished(lambda: gather(cases, log, complete=False), log)
            )
            results = run_cases(cases, log, save)
            too_fast = libraries_that_beat_their_bounds(results)
            if large_gemms := time_large_gemms(cases, results.roofs, too_fast):
                results = gather(cases, log, complete=True, large_gemms=large_gemms)
            return writer.save(results)


def rate_limited(
    action: Callable[[], object], clock: Callable[[], float] = time.monotonic, share: float = 0.1
) -> Callable[[], None]:
    """Wraps an action, and skips calls so that it takes at most `share` of the time, unless it is cheap."""
    next_call_time, last_seconds = 0.0, 0.0

    def wrapper() -> None:
        nonlocal next_call_time, last_seconds
        if (start := clock()) >= next_call_time:
            action()
            seconds = clock() - start
            usual_seconds, last_seconds = min(seconds, last_seconds), seconds  # ignore one slow call
            next_call_time = start + usual_seconds / share if usual_seconds > _CHEAP_SECONDS else 0.0

    return wrapper
