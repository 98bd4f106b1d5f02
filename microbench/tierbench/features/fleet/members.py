"""Finds the hosts behind a cluster's workers, and gives each a unique name."""

import fnmatch
import platform
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from threading import Event

from tierbench.errors import InputError
from tierbench.features.fleet import agent
from tierbench.features.fleet.cluster import Cluster, HostError
from tierbench.measure.records.gather import version
from tierbench.results.base import Model
from tierbench.wording import listing

_ASKED_AT_ONCE = 64
_LONGEST_NAME = 100


class _Identity(Model):
    name: str
    machine: str
    kind: str
    version: str


@dataclass(frozen=True)
class Member:
    name: str  # safe to use as a file name
    workers: tuple[str, ...]  # the first runs its jobs
    machine: str  # members of one machine take turns
    kind: str | None = None
    failure: HostError | None = None  # why it can take no job


def find_hosts(cluster: Cluster, workers: Sequence[str], patterns: Sequence[str]) -> list[Member]:
    """Returns the hosts whose names match `patterns`. Raises InputError if none of them can take a job."""
    stopping = Event()
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        try:
            answers = list(pool.map(partial(_identify, cluster, stopping), workers))
        finally:
            stopping.set()
    members = _chosen(_uniquely_named(answers), patterns)
    if all(member.failure for member in members):
        raise InputError(f"no host can measure; {members[0].name}: {members[0].failure}")
    return members


def require_alike(members: Iterable[Member]) -> None:
    kinds = names_by(lambda member: member.kind, members)
    if len(kinds) > 1:
        groups = "; ".join(f"{listing(names)} ({kind})" for kind, names in kinds.items())
        raise InputError(f"--shard needs like hosts, and these differ: {groups}; choose one kind with --host")


def names_by(key: Callable[[Member], str | None], members: Iterable[Member]) -> dict[str | None, list[str]]:
    """Groups by `key` the names of the members that can take a job."""
    groups = defaultdict(list)
    for member in members:
        if not member.failure:
            groups[key(member)].append(member.name)
    return groups


def _identify(cluster: Cluster, stopping: Event, worker: str) -> Member:
    name, call = worker.rpartition("://")[2], partial(cluster.call, worker, stopping=stopping)
    fix = f"install tierbench {version()} where its Dask worker runs"
    try:
        name = str(call(platform.node))  # which needs no tierbench
        found = _Identity.model_validate_json(call(agent.identify))
    except HostError as error:
        failure = error
    except Exception as error:  # a failed import comes back as a plain Exception, with its text
        failure = HostError("unusable", f"it has no tierbench that can join a fleet ({error}); {fix}")
    else:
        differing = HostError("unusable", f"it has tierbench {found.version}; {fix}")
        return Member(
            found.name,
            (worker,),
            found.machine,
            found.kind,
            None if found.version == version() else differing,
        )
    return Member(name, (worker,), "", failure=failure)


def _uniquely_named(answers: Iterable[Member]) -> list[Member]:
    """Merges the workers of each host, and makes the names unique even on a file system that ignores case."""
    hosts = defaultdict(list)
    for answer in sorted(answers, key=lambda answer: (answer.name, bool(answer.failure))):
        hosts[answer.name, answer.machine].append(answer)
    members: dict[str, Member] = {}
    for same in hosts.values():
        name = plain = re.sub(r"[^A-Za-z0-9._-]|^[.-]", "_", same[0].name)[:_LONGEST_NAME] or "host"
        number = 1
        while name.lower() in members:
            number += 1
            name = f"{plain}_{number}"
        members[name.lower()] = replace(same[0], name=name, workers=tuple(each.workers[0] for each in same))
    return list(members.values())


def _chosen(members: list[Member], patterns: Sequence[str]) -> list[Member]:
    names = [member.name for member in members]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise InputError(f"--host {pattern}: matches no host; the cluster has {listing(names, 20)}")
    return [each for each in members if any(fnmatch.fnmatch(each.name, one) for one in patterns or ["*"])]
