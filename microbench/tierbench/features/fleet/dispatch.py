"""Gives jobs to hosts, polls them, and saves each result as soon as it arrives.

One client thread serves each machine, so a machine never runs two jobs at once.
"""

import contextlib
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from threading import Event, RLock
from typing import Any, Literal

from pydantic import Json, ValidationError

from tierbench.errors import InputError
from tierbench.features.fleet import agent
from tierbench.features.fleet.cluster import Cluster, HostError, Member
from tierbench.features.fleet.jobs import Job
from tierbench.features.fleet.output import OutputFolder, from_host, host_file, merged
from tierbench.measure.request import Progress
from tierbench.reading import first_fault
from tierbench.render.sections import grouped
from tierbench.results import Results
from tierbench.results.base import Model

_MAX_ATTEMPTS = 3  # so that a shard that crashes its host cannot crash every host in turn
_POLL_SECONDS = 0.25
_POLLING_SHARE = 0.05  # the share of the time spent polling, which takes CPU time from the host
_STOP_SECONDS = 8.0
_CHUNK_BYTES = 2**23


@dataclass
class Attempt:
    job: Job
    member: Member  # the host that runs it
    running: bool = True
    done: float = 0.0  # the finished share of its current phase
    results: Results | None = None
    error: HostError | None = None


@dataclass(frozen=True)
class Task:
    job: Job
    owner: Member | None  # the host that must run it; None for a shard, which any host may run
    attempts: list[Attempt]

    @property
    def finished(self) -> bool:
        return any(not attempt.running and attempt.error is None for attempt in self.attempts)

    @property
    def running(self) -> bool:
        return any(attempt.running for attempt in self.attempts)

    @property
    def results(self) -> Results | None:
        """The results of the attempt that got furthest."""
        found = [attempt.results for attempt in self.attempts if attempt.results]
        return max(found, key=lambda results: (results.complete, results.measured_seconds), default=None)

    def can_be_given_to(self, member: Member) -> bool:
        is_over = self.finished or len(self.attempts) >= _MAX_ATTEMPTS
        return not is_over and (self.owner is None or self.owner is member)


class Tracker:
    """Tracks which host runs which job, and saves their results. The machines' threads share it."""

    def __init__(self, tasks: Sequence[Task], folder: OutputFolder) -> None:
        self.tasks, self._folder = tasks, folder
        self.attempts: dict[str, list[Attempt]] = defaultdict(list)  # by host
        self._lock = RLock()

    def assign(self, member: Member) -> Attempt | None:
        with self._lock:
            for task in self.tasks:
                if task.can_be_given_to(member) and not task.running:
                    task.attempts.append(attempt := Attempt(task.job, member))
                    self.attempts[member.name].append(attempt)
                    return attempt
        return None

    def may_need(self, member: Member) -> bool:
        """Whether the host has had no error, and some work is left that it could still be given."""
        with self._lock:
            healthy = not any(attempt.error for attempt in self.attempts[member.name])
            return healthy and any(task.can_be_given_to(member) for task in self.tasks)

    def save_results(self, attempt: Attempt, results: Results) -> None:
        timed = any(each.samples for each in results.records) or any(each.samples for each in results.roofs)
        if not (timed or results.complete):
            return  # a run saves once before its first round, with nothing measured yet
        attempt.results = from_host(results, attempt.member.name)
        if so_far := self.results_of(attempt.member):
            self._folder.save(host_file(attempt.member.name), so_far)

    def close(self, attempt: Attempt, error: HostError | None) -> None:
        with self._lock:
            attempt.error, attempt.running = error, False

    def results_of(self, member: Member) -> Results | None:
        with self._lock:
            parts = [attempt.results for attempt in self.attempts[member.name] if attempt.results]
        return merged(parts) if parts else None

    def progress(self) -> Progress:
        with self._lock:
            finished = sum(task.finished for task in self.tasks)
            begun = sum(each.done for task in self.tasks for each in task.attempts if each.running)
        return Progress(f"{finished} of {len(self.tasks)} done", (finished + begun) / len(self.tasks))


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

    def run(self, members: Sequence[Member], report_progress: Callable[[Progress], None]) -> None:
        """Runs all jobs. Even after an error, it waits until every reachable host has stopped its job."""
        machines = grouped(members, lambda member: member.machine)
        with ThreadPoolExecutor(len(machines)) as pool:
            try:
                serving = {pool.submit(self._run_machine_jobs, each) for each in machines.values()}
                while serving:
                    ended, serving = wait(serving, _POLL_SECONDS, FIRST_EXCEPTION)
                    for each in ended:
                        each.result()
                    report_progress(self._tracker.progress())
            finally:
                self._stopping.set()

    def _run_machine_jobs(self, members: Sequence[Member]) -> None:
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
        progress, progressed_at = None, time.monotonic()
        while True:
            asked_at = time.monotonic()
            report = _parse_report(call(agent.report))
            if report.results:
                self._tracker.save_results(attempt, report.results)
            if report.outcome:
                if report.outcome.status != "done":
                    raise HostError(report.outcome.status, report.outcome.reason)
                if not (attempt.results and attempt.results.complete):
                    raise HostError("failed", "its job ended without its last results")
                return
            if report.progress and report.progress != progress:
                progress, progressed_at, attempt.done = report.progress, asked_at, report.progress.done
            elif asked_at - progressed_at > self._stall_seconds:
                phase, fix = progress.phase if progress else "starting", "if it is only slow, raise --stall"
                raise HostError("hung", f"no progress in {self._stall_seconds:g} s ({phase}); {fix}")
            spacing_seconds = max(_POLL_SECONDS, (time.monotonic() - asked_at) / _POLLING_SHARE)
            self._pause(min(spacing_seconds, 8 * _POLL_SECONDS, self._cluster.patience_seconds / 4))

    def _pause(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise HostError("unfinished", "interrupted")


def _parse_report(text: str) -> _Report:
    try:
        return _Report.model_validate_json(text)
    except ValidationError as error:
        raise HostError("failed", f"it sent a damaged report: {first_fault(error)}") from error
