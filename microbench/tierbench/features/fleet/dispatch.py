"""Sends jobs to hosts and polls them. Each machine has one thread here, so it never runs two jobs at once."""

import contextlib
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from threading import Event
from typing import Any, Literal

from pydantic import Json, ValidationError

from tierbench.errors import InputError
from tierbench.features.fleet import agent
from tierbench.features.fleet.cluster import Cluster, HostError
from tierbench.features.fleet.members import Member
from tierbench.features.fleet.tracking import Attempt, Tracker
from tierbench.measure.schedules.rounds import Progress
from tierbench.results import Results
from tierbench.results.base import Model

_POLL_SECONDS = 0.25
_POLLING_SHARE = 0.05  # the share of the time spent polling, which takes CPU time from the host
_STOP_SECONDS = 8.0
_CHUNK_BYTES = 2**23


class _Progress(Model):
    phase: str
    done: float
    at_seconds: float  # by the host's clock


class _Outcome(Model):
    status: Literal["done", "refused", "failed"]
    reason: str = ""


class _Report(Model):
    progress: _Progress | None
    outcome: _Outcome | None
    results: Json[Results] | None = None


class Dispatcher:
    def __init__(self, cluster: Cluster, tracker: Tracker, stall_seconds: float) -> None:
        self._cluster, self._tracker, self._stall_seconds = cluster, tracker, stall_seconds
        self._stopping = Event()

    def run(self, members: Sequence[Member], tell: Callable[[Progress], None]) -> None:
        """Runs all jobs. Even after an error, it waits until every reachable host has stopped its job."""
        machines = defaultdict(list)
        for member in members:
            machines[member.machine].append(member)
        with ThreadPoolExecutor(len(machines)) as pool:
            try:
                serving = {pool.submit(self._serve, each) for each in machines.values()}
                while serving:
                    ended, serving = wait(serving, _POLL_SECONDS, FIRST_EXCEPTION)
                    for each in ended:
                        each.result()
                    tell(self._tracker.progress())
            finally:
                self._stopping.set()

    def _serve(self, members: Sequence[Member]) -> None:
        turns = deque(members)
        while turns and not self._stopping.is_set():
            if attempt := self._tracker.assign(member := turns.popleft()):
                self._tracker.close(attempt, self._attempt(attempt))
            elif self._tracker.may_need(member):
                self._stopping.wait(_POLL_SECONDS)
            if self._tracker.may_need(member):
                turns.append(member)

    def _attempt(self, attempt: Attempt) -> HostError | None:
        worker, token = attempt.member.workers[0], uuid.uuid4().hex

        def call(function: Callable[..., Any], *arguments: object) -> Any:
            try:
                return self._cluster.call(worker, function, token, *arguments, stopping=self._stopping)
            except HostError:
                raise
            except Exception as error:  # whatever the host raised, such as for a full disk
                raise HostError("failed", f"its worker said {error!r}") from error

        try:
            # The lease is twice a call's timeout, so that a slow call does not end the job.
            call(agent.start, 2 * self._cluster.patience_seconds)
            self._send(attempt, call)
            self._poll(attempt, call)
        except HostError as error:
            return error
        finally:
            with contextlib.suppress(Exception):  # a job that cannot be reached ends with its lease
                seconds = min(_STOP_SECONDS, self._cluster.patience_seconds)
                self._cluster.call(worker, agent.stop, token, seconds=seconds)
        return None

    def _send(self, attempt: Attempt, call: Callable[..., Any]) -> None:
        for name, path in attempt.job.files.items():
            try:
                with path.open("rb") as file:
                    for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
                        self._pause(0)
                        call(agent.receive, name, chunk)
            except OSError as error:
                raise InputError(f"{path}: cannot be read: {error.strerror}") from error
        call(agent.begin, attempt.job.request)

    def _poll(self, attempt: Attempt, call: Callable[..., Any]) -> None:
        progress, moved_at = None, time.monotonic()
        while True:
            asked_at = time.monotonic()
            report = _validated(call(agent.report))
            if report.results:
                self._tracker.keep(attempt, report.results)
            if report.outcome:
                if report.outcome.status != "done":
                    raise HostError(report.outcome.status, report.outcome.reason)
                if not (attempt.results and attempt.results.complete):
                    raise HostError("failed", "its job ended without its last results")
                return
            if report.progress and report.progress != progress:
                progress, moved_at, attempt.done = report.progress, asked_at, report.progress.done
            elif asked_at - moved_at > self._stall_seconds:
                phase, fix = progress.phase if progress else "starting", "if it is only slow, raise --stall"
                raise HostError("hung", f"no progress in {self._stall_seconds:g} s ({phase}); {fix}")
            spacing_seconds = max(_POLL_SECONDS, (time.monotonic() - asked_at) / _POLLING_SHARE)
            self._pause(min(spacing_seconds, 8 * _POLL_SECONDS, self._cluster.patience_seconds / 4))

    def _pause(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise HostError("unfinished", "interrupted")


def _validated(text: str) -> _Report:
    try:
        return _Report.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise HostError("failed", f"it sent a damaged report: {place}: {first['msg']}") from error
