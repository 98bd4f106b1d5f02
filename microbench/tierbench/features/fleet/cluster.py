"""Connects to a cluster, Dask's or a local one, and finds its hosts. Every call to a worker times out."""

import asyncio
import concurrent.futures
import contextlib
import fnmatch
import logging
import os
import platform
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from tierbench.errors import InputError
from tierbench.features.fleet import agent
from tierbench.features.fleet.document import HostStatus
from tierbench.measure.models import PathLike
from tierbench.measure.records.gather import version
from tierbench.reading import read_json
from tierbench.render.sections import grouped
from tierbench.results.base import Model
from tierbench.wording import listing

_POLL_SECONDS = 0.25
_CLOSE_TIMEOUT_SECONDS = 2.0
_MAX_CONCURRENT_CALLS = 64
_MAX_NAME_LENGTH = 100


class HostError(Exception):
    def __init__(self, status: HostStatus, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class LocalCluster:
    """Nodes on this machine, whose agents run in this process. Each job is still a process of its own.

    It does not use Dask, whose open ports would let any user of the machine run code as this user.
    """

    def __init__(self, count: int, patience_seconds: float) -> None:
        self._names = [f"local-{number}" for number in range(1, count + 1)]
        self.patience_seconds = patience_seconds

    def workers(self, min_workers: int) -> list[str]:
        if len(self._names) < min_workers:
            raise InputError(
                f"--workers {min_workers}: is more than --local {len(self._names)}; leave it out"
            )
        return self._names

    def call(self, worker: str, function: Callable[..., Any], *arguments: object, **_: object) -> Any:
        token = agent.local_name.set(worker)
        try:
            return function(*arguments)
        finally:
            agent.local_name.reset(token)


class _DaskCluster:
    def __init__(self, client: Any, patience_seconds: float) -> None:
        self._client = client
        self.patience_seconds = patience_seconds

    def workers(self, min_workers: int) -> list[str]:
        """Waits for at least `min_workers` workers, and returns their addresses."""
        address, seconds = self._client.scheduler.address, self.patience_seconds
        deadline = time.monotonic() + seconds
        try:
            while len(found := self._addresses()) < min_workers and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        except HostError as error:
            raise InputError(f"--scheduler {address}: {error.reason}") from error
        if len(found) < min_workers:
            have = f"only {len(found)} of {min_workers} workers" if found else "no workers"
            raise InputError(
                f"the scheduler at {address} has {have} after {seconds:g} s; start one on each host with "
                f"`dask worker {address}`, or raise --patience"
            )
        return sorted(found)

    def call(
        self,
        worker: str,
        function: Callable[..., Any],
        *arguments: object,
        stopping: threading.Event | None = None,
        seconds: float | None = None,
    ) -> Any:
        """Calls a function on a worker, and returns its result or raises its exception."""
        seconds = seconds or self.patience_seconds
        deadline = time.monotonic() + seconds
        answer = self._submit(lambda: self._client.run(function, *arguments, workers=[worker]))
        try:
            while not concurrent.futures.wait([answer], _POLL_SECONDS).done:
                if stopping and stopping.is_set():
                    raise HostError("unfinished", "interrupted")
                self._require_alive(worker, seconds)
                if time.monotonic() > deadline and not answer.done():
                    raise HostError("hung", f"no answer in {seconds:g} s; if it is slow, raise --patience")
            if answer.cancelled() or answer.exception():
                time.sleep(_POLL_SECONDS)  # give the scheduler time to notice a dead worker
                self._require_alive(worker, seconds)
            return answer.result()[worker]
        finally:
            answer.cancel()

    def _require_alive(self, worker: str, seconds: float) -> None:
        if worker not in self._addresses([worker], seconds):
            raise HostError("lost", f"its Dask worker, {worker}, died or left the cluster")

    def _addresses(self, among: list[str] | None = None, seconds: float | None = None) -> list[str]:
        answer = self._submit(lambda: self._client.nthreads(among))
        try:
            return list(answer.result(seconds or self.patience_seconds))
        except Exception as error:  # Dask raises many types of error for a lost scheduler
            answer.cancel()
            raise HostError("lost", "the scheduler stopped answering") from error

    def _submit(self, request: Callable[[], Any]) -> "concurrent.futures.Future[Any]":
        async def ask() -> Any:
            return await request()  # inside its own event loop, a client's methods return coroutines

        return asyncio.run_coroutine_threadsafe(ask(), self._client.loop.asyncio_loop)


Cluster: TypeAlias = LocalCluster | _DaskCluster


def require_dask() -> None:
    try:
        import distributed  # noqa: F401
    except ImportError as error:
        raise InputError(f"--scheduler needs Dask ({error}); run `pip install 'tierbench[fleet]'`") from error


def scheduler_address(given: PathLike) -> str:
    """Returns a validated address. `given` is one, or the file from `dask scheduler --scheduler-file`."""
    text = os.fspath(given)
    if os.path.exists(text) or ":" not in text:  # noqa: PTH110 - it raises nothing
        found = read_json(Path(text), "a scheduler file, or an address such as tcp://HOST:8786", 2**26)
        if not isinstance(found, dict) or "address" not in found:
            raise InputError(f"--scheduler {given}: has no address; give a file from `dask scheduler`")
        text = str(found["address"])
    host, _, port = text.rpartition("://")[2].rstrip("/").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port[:6]) < 2**16):
        raise InputError(f"--scheduler {text}: write it with a host and a port, as in tcp://HOST:8786")
    return text.rstrip("/")


@contextlib.contextmanager
def connected(address: str, patience_seconds: float) -> Iterator[Cluster]:
    with _quiet_logs():
        try:
            client = _client(address, patience_seconds)
        except Exception as error:
            cause = str(error) or f"no answer in {patience_seconds:g} s"
            raise InputError(
                f"--scheduler {address}: cannot be reached ({cause}); check that a Dask scheduler listens "
                "there, and Dask's TLS settings if it needs them"
            ) from error
        try:
            yield _DaskCluster(client, patience_seconds)
        finally:
            with contextlib.suppress(Exception):
                client.close(timeout=_CLOSE_TIMEOUT_SECONDS)


def _client(address: str, seconds: float) -> Any:
    """Connects in a daemon thread, since Dask's own timeout misses a peer that accepts and never answers."""
    from distributed import Client
    from distributed.versions import VersionMismatchWarning

    opened = concurrent.futures.Future[Any]()

    def connect() -> None:
        try:
            opened.set_result(Client(address, timeout=seconds, set_as_default=False))
        except Exception as error:
            opened.set_exception(error)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", VersionMismatchWarning)  # only text and bytes are exchanged
        threading.Thread(target=connect, daemon=True).start()
        return opened.result(seconds + _CLOSE_TIMEOUT_SECONDS)


@contextlib.contextmanager
def _quiet_logs() -> Iterator[None]:
    """Silences Dask's loggers, which print a traceback for each fault that the summary states in a line."""
    loggers = [logging.getLogger(name) for name in ("distributed", "distributed.client", "tornado")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


class _Identity(Model):
    name: str
    machine: str
    kind: str
    version: str


@dataclass(frozen=True)
class Member:
    """One host of the cluster."""

    name: str  # safe to use as a file name
    workers: tuple[str, ...]  # the addresses of its Dask workers, of which the first runs its jobs
    machine: str  # identifies the physical machine; members that share one take turns
    kind: str | None = None  # describes its CPU, thread count and GPUs
    failure: HostError | None = None  # why it can take no job


def find_hosts(cluster: Cluster, min_workers: int, patterns: Sequence[str]) -> list[Member]:
    """Returns the hosts whose names match `patterns`. Raises InputError if none of them can take a job."""
    stopping = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(_MAX_CONCURRENT_CALLS) as pool:
        try:
            answers = list(pool.map(partial(_identify, cluster, stopping), cluster.workers(min_workers)))
        finally:
            stopping.set()
    members = _uniquely_named(answers)
    names = [member.name for member in members]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise InputError(f"--host {pattern}: matches no host; the cluster has {listing(names, 20)}")
    members = [each for each in members if any(fnmatch.fnmatch(each.name, one) for one in patterns or ["*"])]
    if all(member.failure for member in members):
        raise InputError(f"no host can measure; {members[0].name}: {members[0].failure}")
    return members


def require_identical_hosts(members: Iterable[Member]) -> None:
    kinds = names_by(lambda member: member.kind, members)
    if len(kinds) > 1:
        groups = "; ".join(f"{listing(names)} ({kind})" for kind, names in kinds.items())
        raise InputError(f"--shard needs identical hosts, not {groups}; choose one kind with --host")


def names_by(key: Callable[[Member], str | None], members: Iterable[Member]) -> dict[str | None, list[str]]:
    """Groups by `key` the names of the members that can take a job."""
    groups = grouped((each for each in members if not each.failure), key)
    return {value: [each.name for each in group] for value, group in groups.items()}


def _identify(cluster: Cluster, stopping: threading.Event, worker: str) -> Member:
    name, call = worker.rpartition("://")[2], partial(cluster.call, worker, stopping=stopping)
    fix = f"install tierbench {version()} where its Dask worker runs"
    try:
        name = str(call(platform.node))  # this call works even if the host lacks tierbench
        found = _Identity.model_validate_json(call(agent.identify))
    except HostError as error:
        return Member(name, (worker,), "", failure=error)
    except Exception as error:  # a failed import comes back as a plain Exception, with its text
        cause = f"it has no tierbench that can join a fleet ({error})"
        return Member(name, (worker,), "", failure=HostError("unusable", f"{cause}; {fix}"))
    member = Member(found.name, (worker,), found.machine, found.kind)
    if found.version != version():
        return replace(member, failure=HostError("unusable", f"it has tierbench {found.version}; {fix}"))
    return member


def _uniquely_named(answers: Iterable[Member]) -> list[Member]:
    """Merges the workers of each host, and makes the names unique even on a file system that ignores case."""
    answers = sorted(answers, key=lambda answer: (answer.name, bool(answer.failure)))
    members: dict[str, Member] = {}
    for same in grouped(answers, lambda answer: (answer.name, answer.machine)).values():
        name = base_name = re.sub(r"[^A-Za-z0-9._-]|^[.-]", "_", same[0].name)[:_MAX_NAME_LENGTH] or "host"
        number = 1
        while name.lower() in members:
            number += 1
            name = f"{base_name}_{number}"
        members[name.lower()] = replace(same[0], name=name, workers=tuple(each.workers[0] for each in same))
    return list(members.values())
