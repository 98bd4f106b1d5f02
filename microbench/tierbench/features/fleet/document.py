"""The summary of a fleet's run. The measurements are in a results file for each host."""

from typing import Literal, TypeAlias

from tierbench.results.base import BaseDocument, Count, Model, Positive

HostStatus: TypeAlias = Literal["done", "idle", "unfinished", "lost", "hung", "refused", "failed", "unusable"]


class FleetHost(Model):
    name: str
    workers: list[str]  # the addresses of its Dask workers
    kind: str | None = None  # its hardware; hosts of one kind are compared, and can share a sharded job
    status: HostStatus
    reason: str | None = None
    file: str | None = None  # its results file, relative to the summary's folder
    timed: Count = 0  # the number of records that have a time; for `roofs`, the number of roofs
    failed: Count = 0
    disturbed: Count = 0  # records with no time, because other programs took the CPU
    first_failure: str | None = None
    warnings: list[str] = []  # the warnings in its results file


class Missing(Model):
    """Work that no host finished."""

    work: str
    hosts: list[str]  # the hosts that it was given to
    reason: str
    kept: Count  # the number of cases that have a time from the rounds that did finish
    cases: list[str]  # the cases that are known to have no time at all


class SlowCase(Model):
    case: str
    ratio: Positive  # its time divided by the median time among hosts of the same kind


class HostSpeed(Model):
    """The speed of one host, compared with the other hosts of its kind."""

    host: str
    compared: Count  # the number of cases compared
    ratio: Positive  # the median, over those cases, of its time divided by the median host's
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
    merged_file: str | None = None  # for a sharded run, the results file that holds all records
    missing: list[Missing] = []
    standings: list[HostSpeed] = []  # only the hosts that could be compared
    warnings: list[str] = []

    @property
    def outliers(self) -> list[HostSpeed]:
        return [each for each in self.standings if each.outlier]

    @property
    def troubled(self) -> list[FleetHost]:
        """The hosts that had an error or did not finish."""
        return [host for host in self.fleet if host.status not in ("done", "idle")]
