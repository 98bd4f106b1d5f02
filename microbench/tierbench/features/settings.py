"""What every measuring command shares: its settings, and a results file that is saved and can be resumed."""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from tierbench.errors import InputError, Message, UnsavedError
from tierbench.features.saving import JSON, check_apart, check_format, selected_files
from tierbench.graph import numbers_text
from tierbench.host.topology import cpu_list_text
from tierbench.measure.backends import chosen_host
from tierbench.measure.cases import Cases, list_cases, now, open_cases
from tierbench.measure.log import Log, ResumeError
from tierbench.measure.models import PathLike
from tierbench.measure.records.gather import gather, version
from tierbench.measure.request import CpuChoice, Progress, Request, ThreadCount
from tierbench.measure.roof_cases import list_roof_cases
from tierbench.measure.session import run_cases
from tierbench.models.spec import ModelSpec
from tierbench.results import Host, Output, Results, read_results, to_json
from tierbench.results.machine import BackendEntry
from tierbench.results.paths import without_paths
from tierbench.results.schema import short_digest
from tierbench.wording import listing

_log = logging.getLogger("tierbench")
_CHEAP_SECONDS = 0.05
_MOST_NAMED = 3
_MEMORY_TOLERANCE = 0.02  # what the kernel keeps for itself varies from boot to boot
OnProgress: TypeAlias = Callable[[Progress], None] | None


class ResultsWriter:
    """Saves a run's results to the first path, and resumes from it. With no paths, nothing is saved."""

    def __init__(self, *paths: PathLike | None, resume: bool = False) -> None:
        self.paths = [Path(path) for path in paths if path is not None]
        if resume and not self.paths:
            raise InputError("--resume finishes a saved run; name its file with -o")
        self.finished: Results | None = None  # a saved run that needs no more measuring
        self.earlier: Results | None = None  # a saved run that was interrupted
        self._resume, self._files, self._run_log = resume, Output(), Log()
        self._fields: dict[str, object] = {}
        self._notes: list[Message] = []
        self._saves = 0
        self._save_error: InputError | None = None  # set if the last save failed
        self._rescued: Output | None = None

    @contextlib.contextmanager
    def recording(self, command: str, request: Request, precisions: Sequence[str] = ()) -> Iterator[None]:
        """Wraps a run. Checks the paths and, to resume, loads the saved run and refuses any change."""
        models = [*request.models, *request.runs]
        data = [each.scoring.data for each in models if each.scoring]
        files = [each.spec.model for each in models if os.path.isfile(each.spec.model)]  # noqa: PTH113
        files += [name for each in data for name in (each.data, each.labels) if name]
        for path in self.paths:  # workers read these as the run goes, so none may be moved aside
            check_apart(path, [request.meter, *files, *selected_files(request.backends)])
        if self.paths:
            check_format(self.paths[0], JSON)
        try:
            summary = _summary(command, request, precisions) if self.paths else {}
            self._fields["request"] = summary
            if self._resume and (found := self._read()):
                if found.checkpoint:  # first, since another version may describe the same host differently
                    self._run_log = Log.from_checkpoint(found.checkpoint)
                _check_request(found, summary, request)
                self._resume_from(found)
            yield
        except ResumeError as error:
            fix = "Undo that, or leave out --resume to start again"
            raise InputError(f"{self.paths[0]}: cannot be resumed: {error}. {fix}") from None

    def begin(self, cases: Cases) -> Log:
        """Opens the files, and returns the log to resume or a new one. Call it after all input checks."""
        self._open()
        if self.earlier:
            _check_same(_backend_facts(self.earlier.backends), _backend_facts(cases.backends.entries()))
        return self._run_log

    def save_unfinished(self, results: Callable[[], Results], log: Log) -> None:
        """Saves the results so far, with the log as their checkpoint."""
        if self.paths:
            self.save(results().model_copy(update={"checkpoint": log.to_checkpoint()}))

    def save(self, results: Results) -> Results:
        """Saves the results and returns them. A full disk stops the run only on its first or final save."""
        results = results.model_copy(update={**self._fields, "warnings": [*self._notes, *results.warnings]})
        if not self.paths:
            return results
        text, self._saves = to_json(results), self._saves + 1
        try:
            self._files.write(text)
        except InputError as error:
            if self._saves == 1:
                raise
            whereabouts = self._rescue(text)
            if results.complete:
                raise UnsavedError(f"{error}. {whereabouts}", without_paths(results)) from error
            if self._save_error is None:
                _log.warning("%s. Measuring goes on. %s", error, whereabouts)
            self._save_error = error
        else:
            self._save_error = None
            self._drop_rescued()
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

    def _read(self) -> Results | None:
        # Unlike Path's, `exists` never raises. An empty file, as mktemp leaves, holds no run.
        if os.path.exists(self.paths[0]) and self.paths[0].stat().st_size:  # noqa: PTH110
            return read_results(self.paths[0])
        _log.warning("%s does not exist yet or is empty, so the run starts from the beginning", self.paths[0])
        return None

    def _resume_from(self, found: Results) -> None:
        if found.complete:
            _log.warning("%s is finished already, so nothing is measured", self.paths[0])
            self.finished = found
            self._open()
            return
        self.earlier, resumed = found, [*found.resumed, now()]
        self._fields |= {"started": found.started, "resumed": resumed}
        text = (
            f"This run was interrupted, and resumed at {' and '.join(resumed)}. The machine's speed may have "
            "changed in between, so run it again from the start for figures to publish."
        )
        self._notes = [Message(text, "resumed")]

    def _rescue(self, text: str) -> str:
        """Saves to the temporary folder, which may be on another disk. Returns a message that says where."""
        try:
            if self._rescued is None:
                self._rescued = Output(
                    Path(tempfile.mkdtemp(prefix="tierbench-rescued-"), self.paths[0].name)
                )
            self._rescued.write(text)
        except (InputError, OSError):
            if self._rescued and not self._rescued.paths[0].exists():
                self._drop_rescued()
            return f"{self._files.paths[0].name} keeps its last whole save, which --resume can finish"
        return f"The results are in {self._rescued.paths[0]} instead"

    def _drop_rescued(self) -> None:
        if self._rescued:
            shutil.rmtree(self._rescued.paths[0].parent, ignore_errors=True)
            self._rescued = None


class Settings(TypedDict, total=False):
    threads: Sequence[ThreadCount]  # counts or "all"; the default is all
    cpus: CpuChoice  # narrows the run to these, given as numbers or as text such as "0-3,8"
    meter: PathLike | None  # an external power meter's CSV log, in place of the machine's own sensors
    timeout_seconds: float  # when a case counts as hung
    seed: int


def checked(settings: Settings) -> Settings:
    """Rejects unknown keywords, which Python allows and which could set a request's internal fields."""
    if unknown := settings.keys() - Settings.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return settings


def budget(given_seconds: float | None, default_seconds: float, default_rounds: int) -> dict[str, Any]:
    """Returns a request's time budget. Only the default one is extended to reach `default_rounds`."""
    if given_seconds is None:
        return {"budget_seconds": default_seconds, "fewest_rounds": default_rounds}
    return {"budget_seconds": given_seconds}


def measure(command: str, request: Request, progress: OnProgress, writer: ResultsWriter) -> Results:
    with writer.recording(command, request):
        if writer.finished:
            return writer.finished
        with open_cases(request, progress) as cases:
            if request.roofs_only:
                list_roof_cases(cases)
            else:
                list_cases(cases)
            log = writer.begin(cases)
            save = sparingly(lambda: writer.save_unfinished(lambda: gather(cases, log, complete=False), log))
            return writer.save(run_cases(cases, log, save))


def sparingly(
    action: Callable[[], object], clock: Callable[[], float] = time.monotonic, share: float = 0.1
) -> Callable[[], None]:
    """Wraps an action so that it is skipped whenever it would take more than this share of the time."""
    due, last_seconds = 0.0, 0.0

    def act() -> None:
        nonlocal due, last_seconds
        if (start := clock()) >= due:
            action()
            seconds = clock() - start
            usual_seconds, last_seconds = min(seconds, last_seconds), seconds  # ignore one slow call
            due = start + usual_seconds / share if usual_seconds > _CHEAP_SECONDS else 0.0

    return act


def _summary(command: str, request: Request, precisions: Sequence[str] = ()) -> dict[str, str]:
    """The settings that a resumed run must repeat. --timeout may change, and the host records --cpus."""
    models = [*request.models, *request.runs]
    specs, scorings = [each.spec for each in models], [each.scoring for each in models if each.scoring]
    shapes = [ascii((each.name, each.problem)) for each in request.subjects]
    precisions = [*precisions, *request.roof_precisions, *filter(None, (each.retyped for each in specs))]
    listed: dict[str, Iterable[object]] = {
        "the command": [command],
        "MODEL": [each.graph.name for each in models],
        "--backend": map(_without_folders, request.backends),
        "--precision": precisions or [each.problem.precision for each in request.subjects if not models],
        "--threads": request.threads,
        "--batch": [each.batch for each in specs],
        "--input": [f"{name}={'x'.join(map(str, shape))}" for each in specs for name, shape in each.inputs],
        "--dim": [f"{name}={size}" for each in specs for name, size in each.dims],
        "--value": [f"{name}={numbers_text(value)}" for each in specs for name, value in each.values],
        "--cache": request.caches,
        "--algorithm": request.algorithms,
        "--streams": request.streams,
        "--provider": [request.provider],
        "--loadgen": request.scenarios,
        "--sustain": [request.sustain_seconds and f"{request.sustain_seconds:g}"],
        "--tune": [request.tune_trials or None],
        "--meter": [request.meter and "given"],
        "--budget": [f"{request.budget_seconds:g}"],
        "--seed": [request.seed],
        "the fewest rounds": [request.fewest_rounds],
        "--preprocess": [each.preprocessing for each in scorings],
        "the data's digest": [each.dataset.digest for each in scorings],
        "the model's digest": [each.graph.digest[:12] for each in models],
        "the external weights' digest": _external_digests(dict.fromkeys(each.model for each in specs)),
        "the list of shapes": shapes and [f"{len(shapes)} with digest {short_digest(''.join(shapes))}"],
    }
    texts = {name: [str(each) for each in values if each is not None] for name, values in listed.items()}
    return {name: ", ".join(dict.fromkeys(words)) for name, words in texts.items() if words}


def _check_request(earlier: Results, summary: Mapping[str, str], request: Request) -> None:
    """Raises ResumeError if the host or the request has changed. It starts no worker."""
    if not earlier.request or earlier.host is None or not (earlier.complete or earlier.checkpoint):
        raise ResumeError("it does not record the command that wrote it")
    host = chosen_host(request.cpus, request.threads)
    then_bytes, now_bytes = earlier.host.memory_bytes or 0, host.memory_bytes or 0
    if abs(now_bytes - then_bytes) <= _MEMORY_TOLERANCE * then_bytes:
        host = host.model_copy(update={"memory_bytes": earlier.host.memory_bytes})
    _check_same(
        {**_host_facts(earlier.host), "tierbench": earlier.version, **earlier.request},
        {**_host_facts(host), "tierbench": version(), **summary},
    )


def _external_digests(models: Iterable[str]) -> Iterator[str]:
    """Digests of external weight files, which a graph's own digest does not cover."""
    for model in models:
        for store in ModelSpec(model).format.weight_files().values():
            digest = hashlib.sha256()
            with store.open("rb") as file:
                for piece in iter(partial(file.read, 2**20), b""):
                    digest.update(piece)
            yield digest.hexdigest()[:12]


def _host_facts(host: Host) -> dict[str, str]:
    return {
        "the host's CPU": f"{host.cpu} ({host.machine})",
        "the host's system": host.system,
        "the host's memory": f"{(host.memory_bytes or 0) // 10**6:,} MB",
        "the host's CPU count": str(host.logical_cpus),
        "the list of usable CPUs": cpu_list_text(host.cpus),
        "the number of usable threads": str(host.threads),
        "Python": host.python,
    }


def _backend_facts(backends: Sequence[BackendEntry]) -> dict[str, str]:
    facts = {}
    for each in without_paths(backends):
        where = " ".join(filter(None, ("on", each.device, each.isa)))
        spec = _without_folders(each.spec)
        facts[f"backend {spec}"] = where if each.available else "unavailable"
        facts |= {f"{spec}'s {name}": number for name, number in each.versions.items()}
    return facts


def _without_folders(spec: str) -> str:
    """A selector may name a file, whose folders a results file does not keep."""
    return re.sub(r":.*/", ":", spec)


def _check_same(then: Mapping[str, str], now: Mapping[str, str]) -> None:
    changes = [
        f"{name} was {then.get(name, 'absent')} and is now {now.get(name, 'absent')}"
        for name in {**then, **now}
        if then.get(name) != now.get(name)
    ]
    if changes:
        raise ResumeError(listing(changes, _MOST_NAMED, "; "))
