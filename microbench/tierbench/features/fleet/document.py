"""The summary of a fleet's run. The measurements are in a results file for each host."""

from typing import Literal, TypeAlias

from tierbench.results.base import BaseDocument, Count, Model, Positive

HostStatus: TypeAlias = Literal["done", "idle", "unfinished", "lost", "hung", "refused", "failed", "unusable"]


class FleetHost(Model):
    name: str
    workers: list[str]  # the addresses of its Dask workers
    kind: str | None = None  # hosts of one kind are compared with each other, and can share a sweep
    status: HostStatus
    reason: str | None = None
    file: str | None = None  # its results file, relative to the summary's folder
    timed: Count = 0  # records that have a time; for `roofs`, roofs
    failed: Count = 0
    disturbed: Count = 0  # records with no time, because other programs took the CPU
    first_failure: str | None = None
    warnings: list[str] = []  # of its results


class Missing(Model):
    """Work that no host finished."""

    work: str
    hosts: list[str]  # the hosts that it was given to
    reason: str
    kept: Count  # cases with a time from the rounds that did finish
    cases: list[str]  # those known to have no time at all


class SlowCase(Model):
    case: str
    ratio: Positive  # its time over the median host's, among hosts of the same kind


class HostSpeed(Model):
    """One host against the others of its kind."""

    host: str
    compared: Count  # cases
    ratio: Positive  # the median over them
    slow: list[SlowCase]  # the slowest first
    unsure: Count  # cases that look slow, but by no more than the measurements' uncertainty
    outlier: bool


class Fleet(BaseDocument):
    format: int
    version: str
    started: str
    suite: str
    sharded: bool
    complete: bool  # whether all of the work was finished
    fleet: list[FleetHost]
    merged_file: str | None = None  # of a sharded run: all records as one results file
    missing: list[Missing] = []
    standings: list[HostSpeed] = []  # of the hosts that could be judged
    warnings: list[str] = []

    @property
    def outliers(self) -> list[HostSpeed]:
        return [each for each in self.standings if each.outlier]

    @property
    def troubled(self) -> list[FleetHost]:
        return [host for host in self.fleet if host.status not in ("done", "idle")]
