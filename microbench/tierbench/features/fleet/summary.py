"""Summarises a fleet's run: each host's status, the unfinished work, and the hosts that are slow."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tierbench.features.compare.runs import run_of
from tierbench.features.compare.verdicts import Timing, judge
from tierbench.features.fleet.cluster import Member, names_by
from tierbench.features.fleet.dispatch import Task, Tracker
from tierbench.features.fleet.document import Fleet, FleetHost, HostSpeed, HostStatus, Missing, SlowCase
from tierbench.features.fleet.output import MERGED_FILE, host_file, roof_identity
from tierbench.measure.records.gather import version
from tierbench.render.sections import grouped
from tierbench.results import Record, Results, Roof
from tierbench.results.schema import FORMAT
from tierbench.wording import listing, plural

_MIN_HOSTS = 3  # when only two differ, either may be the outlier
_MIN_HOSTS_FOR_SPREAD = 5
_MIN_ROOF_SAMPLES = 3
_OUTLIER_DEVIATIONS = 3 * 1.4826  # three standard deviations, in units of the median absolute deviation
_CHANCE_SHARE = 0.05  # the share of a healthy host's cases that may be judged slower by chance


class _HostTime(NamedTuple):
    key: Hashable  # equal for the same case on every host
    seconds: float
    host: str
    case: str
    # Empty for a roof, which needs no test, as its time is already its best sample.
    timings: Sequence[Timing] = ()


def host_speeds(
    hosts: Mapping[str, Results], min_slow_ratio: float, by_roofs: bool = False
) -> list[HostSpeed]:
    """Compares hosts of one kind on the cases that enough of them share or, if there are none, on roofs."""
    cases = [] if by_roofs else _group_shared_cases(_record_times(hosts))
    ratios, slow, unsure = defaultdict(list), defaultdict(list), Counter[str]()
    for times in cases or _group_shared_cases(_roof_times(hosts)):
        typical = sorted(times, key=lambda time: time.seconds)[(len(times) - 1) // 2]
        threshold = max(min_slow_ratio, _max_ordinary_ratio(times, typical))
        for time in times:
            ratios[time.host].append(ratio := time.seconds / typical.seconds)
            if ratio > threshold and _is_slower(typical, time):
                slow[time.host].append(SlowCase(case=time.case, ratio=ratio))
            elif ratio > threshold:
                unsure[time.host] += 1
    return [
        HostSpeed(
            host=host,
            compared=len(host_ratios),
            ratio=statistics.median(host_ratios),
            slow=sorted(slow[host], key=lambda case: -case.ratio),
            unsure=unsure[host],
            outlier=len(slow[host]) > _CHANCE_SHARE * len(host_ratios),
        )
        for host, host_ratios in ratios.items()
    ]


def _group_shared_cases(times: Iterable[_HostTime]) -> list[list[_HostTime]]:
    return [same for same in grouped(times, lambda time: time.key).values() if len(same) >= _MIN_HOSTS]


def _max_ordinary_ratio(times: Sequence[_HostTime], typical: _HostTime) -> float:
    """Returns the largest ratio to the median time that ordinary variation between these hosts explains."""
    if len(times) < _MIN_HOSTS_FOR_SPREAD:
        return 1.0
    deviation = statistics.median(abs(math.log(time.seconds / typical.seconds)) for time in times)
    return math.exp(_OUTLIER_DEVIATIONS * deviation)


def _is_slower(typical: _HostTime, time: _HostTime) -> bool:
    return not time.timings or judge(typical.timings, time.timings, same_machine=False).verdict == "slower"


def _record_times(hosts: Mapping[str, Results]) -> Iterator[_HostTime]:
    for host, results in hosts.items():
        for case, entry in run_of(host, results).by_case().items():
            if entry.seconds and entry.basis == "measured" and entry.tier != 2 and not entry.why_unusable:
                yield _HostTime((case, entry.hardware), entry.seconds, host, entry.title, entry.timings)


def _roof_times(hosts: Mapping[str, Results]) -> Iterator[_HostTime]:
    for host, results in hosts.items():
        for roof in results.roofs:
            if roof.work_per_second and roof.basis == "measured" and len(roof.samples) >= _MIN_ROOF_SAMPLES:
                where = roof.accelerator or roof.placement or plural(roof.threads, "thread")
                case = f"{roof.name} roof ({roof.backend}, {where})"
                yield _HostTime(roof_identity(roof), 1 / roof.work_per_second, host, case)


def summary(members: Sequence[Member], tracker: Tracker, started: str, min_slow_ratio: float) -> Fleet:
    sharded = tracker.tasks[0].owner is None
    gathered = {member.name: found for member in members if (found := tracker.results_of(member))}
    machines = names_by(lambda member: member.machine, members).values()
    warnings = [
        f"{listing(names)} are one machine and took turns, so drift in its speed may look like a slow host."
        for names in machines
        if len(names) > 1
    ]
    speeds: list[HostSpeed] = []
    for kind, names in names_by(lambda member: member.kind, members).items():
        hosts = {name: gathered[name] for name in names if name in gathered}
        speeds += host_speeds(hosts, min_slow_ratio, by_roofs=sharded)
        judged = {each.host for each in speeds}
        if unjudged := [name for name in hosts if name not in judged]:
            warnings.append(
                f"Too few hosts to tell whether {listing(unjudged)} ({kind}) ran slowly: "
                f"at least {_MIN_HOSTS} hosts of one kind must time the same case."
            )
    if doubtful := [each.host for each in speeds if each.unsure and not each.outlier]:
        warnings.append(
            f"Some cases took longer on {listing(doubtful)}, but the runs were too short or disturbed to "
            "be sure. Raise --budget."
        )
    return Fleet(
        format=FORMAT,
        version=version(),
        started=started,
        suite=tracker.tasks[0].job.suite,
        sharded=sharded,
        complete=all(task.finished for task in tracker.tasks),
        fleet=[_host(member, tracker, gathered.get(member.name)) for member in members],
        merged_file=MERGED_FILE if sharded and gathered else None,
        missing=[_missing(task) for task in tracker.tasks if not task.finished],
        standings=speeds,
        warnings=warnings,
    )


def _host(member: Member, tracker: Tracker, results: Results | None) -> FleetHost:
    attempts = tracker.attempts[member.name]
    error = member.failure or next((attempt.error for attempt in attempts if attempt.error), None)
    pending = any(task.owner is member and not task.finished for task in tracker.tasks)
    status: HostStatus = "unfinished" if pending else "done" if attempts else "idle"
    failed = [entry for entry in _records_or_roofs(results) if entry.status == "failed"]
    return FleetHost(
        name=member.name,
        workers=list(member.workers),
        kind=member.kind,
        status=error.status if error else status,
        reason=error.reason if error else None,
        file=host_file(member.name) if results else None,
        timed=_timed_count(results),
        failed=len(failed),
        disturbed=sum(entry.status == "disturbed" for entry in _records_or_roofs(results)),
        first_failure=f"{failed[0].name} on {failed[0].backend}: {failed[0].reason}" if failed else None,
        warnings=results.warnings if results else [],
    )


def _missing(task: Task) -> Missing:
    errors = [attempt.error for attempt in task.attempts] or [task.owner.failure if task.owner else None]
    records = task.results.records if task.results else []
    return Missing(
        work=task.job.label,
        hosts=[task.owner.name] if task.owner else [attempt.member.name for attempt in task.attempts],
        reason=errors[-1].reason if errors[-1] else "the run ended before its turn",
        kept=_timed_count(task.results),
        cases=[
            f"{each.name} {each.precision} ({each.backend})"
            for each in records
            if each.status in ("skipped", "disturbed")
        ],
    )


def _records_or_roofs(results: Results | None) -> Sequence[Record | Roof]:
    return (results.records or results.roofs) if results else []


def _timed_count(results: Results | None) -> int:
    return sum(entry.status in ("ok", "inexact") for entry in _records_or_roofs(results))
