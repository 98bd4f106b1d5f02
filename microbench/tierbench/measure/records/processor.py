"""Builds the results that describe the processor: its clocks, and its memory against the working set."""

from collections import defaultdict
from typing import Any, Literal

from tierbench.measure.backends import OpenBackend
from tierbench.measure.cases import Cases
from tierbench.measure.jobs import ClockJob, Target, WorkingSetJob
from tierbench.measure.log import Log, Outcome
from tierbench.measure.records.kernels import DISTURBED, placement_fields
from tierbench.results.machine import CacheSize
from tierbench.results.schema import Clock, MemoryCurve, MemoryPoint
from tierbench.results.statistics import quantile, roof_seconds
from tierbench_kernels.caches import cache_levels

# A program on the core's other hardware thread lowers the operations of a cycle, so a high quantile is taken.
# It leaves out the highest few, since anything that delays the chain of additions raises a reading.
_OPS_PER_CYCLE_QUANTILE = 0.7
_NO_ROOM = "the budget had no room for it; raise --budget"


def clocks(cases: Cases, log: Log) -> list[Clock]:
    core_types = {cpu.number: cpu.core_type for cpu in cases.backends.host.topology}
    found = []
    for task in cases.probes:
        if isinstance(job := task.job, ClockJob):
            backend, outcome = cases.backends[task.target], log[task]
            fields = placement_fields(backend) | _status_fields(outcome)
            if fields["status"] == "ok":
                cycles = outcome.samples.seconds
                fields |= {"hertz": 1 / roof_seconds(cycles), "median_hertz": 1 / quantile(cycles, 0.5)}
                if outcome.ops_per_cycle:
                    fields["ops_per_cycle"] = quantile(outcome.ops_per_cycle, _OPS_PER_CYCLE_QUANTILE)
            core_type = core_types.get(_cpus(backend)[0])
            found.append(Clock(precision=job.precision, core_type=core_type, busy_cores=job.cores, **fields))
    return found


def memory_curves(cases: Cases, log: Log) -> list[MemoryCurve]:
    points: dict[tuple[Target, Literal["bandwidth", "latency"], bool | None], list[MemoryPoint]] = (
        defaultdict(list)
    )
    for task in cases.probes:
        if isinstance(job := task.job, WorkingSetJob):
            size_bytes, fields = job.thread_bytes * task.target.threads, _status_fields(log[task])
            if fields["status"] == "ok":
                seconds = roof_seconds(fields["samples"])
                if job.kind == "latency":
                    fields["latency_seconds"] = seconds
                else:
                    fields["bytes_per_second"] = size_bytes / seconds
            point = MemoryPoint(working_set_bytes=size_bytes, **fields)
            points[task.target, job.kind, job.huge_pages].append(point)
    return [
        MemoryCurve(
            kind=kind,
            caches=[CacheSize(**vars(level)) for level in cache_levels(_cpus(cases.backends[target]))],
            huge_pages=huge_pages,
            points=members,
            **placement_fields(cases.backends[target]),
        )
        for (target, kind, huge_pages), members in points.items()
    ]


def _cpus(backend: OpenBackend) -> tuple[int, ...]:
    assert backend.target.cpus  # only pinned threads get these cases
    return backend.target.cpus


def _status_fields(outcome: Outcome) -> dict[str, Any]:
    """Returns the status, reason and samples. One sample is enough, as a large working set gets few."""
    if error := outcome.error:
        return {"status": "skipped" if error.status == "skipped" else "failed", "reason": error.reason}
    if outcome.samples.seconds:
        return {"status": "ok", "samples": outcome.samples.seconds}
    if outcome.samples.dropped:
        return {"status": "disturbed", "reason": DISTURBED}
    return {"status": "skipped", "reason": _NO_ROOM}
