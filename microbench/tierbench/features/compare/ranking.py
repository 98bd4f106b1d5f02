"""Ranks the devices on each model, data set or kernel, by each one's best result within the user's limits."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tierbench.features.compare.document import Point, RankedDevice, Ranking
from tierbench.features.compare.matching import UNSAMPLED_BASES, verdict_fields
from tierbench.features.compare.runs import Entry, Run
from tierbench.models.generic import family_of
from tierbench.models.trained import TRAINED_NAMES
from tierbench.render.sections import grouped
from tierbench.results.statistics import pareto_front

_MAX_KERNEL_POINTS = 5000  # above this many, a kernel's ranking keeps only each device's best point
_DATA_SET_KEY_PREFIX = "task "  # marks a ranking of all the models that were scored on one data set
_SAME_THROUGHPUT_RATIO = 1.05
_UNEXPLAINED_REASON = "its latency does not explain its lower throughput; measure again"


class Requirements(NamedTuple):
    """The user's limits on latency and accuracy, and the devices' prices."""

    max_latency_seconds: float | None
    min_accuracy: float | None
    prices: Mapping[str, float]  # by device name

    def why_unmet(self, seconds: float, top1: float | None, is_network: bool = True) -> str | None:
        """Returns which limit these figures miss, or None if they meet all limits."""
        if self.max_latency_seconds is not None and seconds > self.max_latency_seconds:
            return "over the latency limit"
        if self.min_accuracy is None or not is_network:
            return None
        if top1 is None:
            return "its accuracy is unknown"
        return "under the minimum accuracy" if top1 < self.min_accuracy else None

    def per_dollar(self, device: str, per_second: float | None) -> float | None:
        return per_second / self.prices[device] if per_second and device in self.prices else None


class _Candidate(NamedTuple):
    """One configuration of one device."""

    source: int
    device: str
    entry: Entry


class _TimedPoint(NamedTuple):
    entry: Entry
    point: Point

    def inputs_per_call(self) -> float:
        """Returns how many inputs it serves, at its system latency, in the time of one sampled call."""
        return self.entry.batch * self.entry.setup.streams * (self.entry.seconds or 0) / self.point.seconds


def device_names(runs: Sequence[Run]) -> dict[tuple[int, str], str]:
    """Maps (source index, hardware) to a device name. Hardware in several files also gets a file's label."""
    counts = Counter(hardware for run in runs for hardware in run.source.devices)
    return {
        (index, hardware): hardware if counts[hardware] == 1 else f"{hardware} ({run.source.label})"
        for index, run in enumerate(runs)
        for hardware in run.source.devices
    }


def rankings(runs: Sequence[Run], requirements: Requirements, with_kernels: bool) -> list[Ranking]:
    """Ranks the devices on data sets first, then on models, then on kernels that several devices ran.

    `tierbench run` always times the built-in trained networks, so they come after any other network.
    """
    names, by_key = device_names(runs), defaultdict(list)
    networks = [entry.network for run in runs for entry in run.entries if entry.network]
    # Some files state no model family, so it is looked up by digest from the files that do.
    families = {each.digest: each.family for each in networks if each.family}
    for index, run in enumerate(runs):
        for entry in run.entries:
            # A vendor's kit holds generic calibration networks and proxies. Only the proxies are ranked.
            if entry.basis == "imported" and family_of(entry.name):
                continue
            if entry.tier == 3 or (entry.tier == 1 and with_kernels):
                for key in _workload_keys(entry, families):
                    by_key[key].append(_Candidate(index, names[index, entry.hardware], entry))
    with_kernel_points = sum(map(len, by_key.values())) <= _MAX_KERNEL_POINTS
    found = []
    for key, candidates in sorted(by_key.items(), key=lambda each: _sort_key(*each)):
        if candidates[0].entry.tier == 1 and len({each.device for each in candidates}) < min(2, len(names)):
            continue
        if key.startswith(_DATA_SET_KEY_PREFIX):
            models = {next(_workload_keys(each.entry, families)) for each in candidates}
            if len(models) == 1:  # it would repeat that model's ranking
                continue
        found.append(_ranking(key, candidates, requirements, with_kernel_points))
    return found


def _sort_key(key: str, candidates: Sequence[_Candidate]) -> tuple[int, bool, bool]:
    is_built_in = all(each.entry.name in TRAINED_NAMES for each in candidates)
    return -candidates[0].entry.tier, is_built_in, not key.startswith(_DATA_SET_KEY_PREFIX)


def _workload_keys(entry: Entry, families: Mapping[str | None, str]) -> Iterator[str]:
    """Yields the key of an entry's model or problem, and then that of the data set that it was scored on."""
    if not (network := entry.network):
        yield f"{entry.work} {entry.cache}"
    elif network.digest is None:
        yield entry.work.rpartition(" x")[0]  # without the batch size
    else:
        yield network.family or families.get(network.digest, network.digest)
        if network.data_digest:
            yield _DATA_SET_KEY_PREFIX + network.data_digest


def _ranking(
    key: str, candidates: Sequence[_Candidate], requirements: Requirements, with_kernel_points: bool
) -> Ranking:
    first, is_data_set = candidates[0].entry, key.startswith(_DATA_SET_KEY_PREFIX)
    usable = [each for each in candidates if not each.entry.why_unusable]
    # An observed throughput includes slow periods, and would lose unfairly to one computed from a latency. So
    # if any network lacks an observed throughput, all are ranked by their latency.
    measured = [each.entry.network for each in usable if each.entry.basis == "measured"]
    by_latency = any(network and not network.is_sustained for network in measured)
    timed = [_TimedPoint(each.entry, _point(each, requirements, is_data_set, by_latency)) for each in usable]
    points = [each.point for each in timed]
    qualified = [each for each in timed if not each.point.excluded]
    qualified.sort(key=lambda each: (each.point.basis != "measured", -each.point.per_second))
    bests = {device: own[0] for device, own in grouped(qualified, lambda each: each.point.device).items()}
    devices = [
        _ranked_device(each, rank, qualified[0], requirements) for rank, each in enumerate(bests.values(), 1)
    ]
    others = grouped((each for each in candidates if each.device not in bests), lambda each: each.device)
    for device, own in others.items():
        devices.append(
            _unranked_device(own, [each for each in points if each.device == device], requirements)
        )
    name = first.name
    if first.tier == 1:
        name += f" {first.setup.precision}" + ", cold" * (first.setup.cache == "cold")
    elif is_data_set and first.network:
        name = f"any model on {first.network.dataset}"
    return Ranking(
        key=hashlib.sha256(ascii(key).encode()).hexdigest()[:16],
        tier=first.tier,
        name=name,
        shape=first.shape if first.tier == 1 else "",
        standings=devices,
        points=_mark_pareto_fronts(points) if with_kernel_points or first.tier == 3 else [],
    )


def _point(candidate: _Candidate, requirements: Requirements, is_data_set: bool, by_latency: bool) -> Point:
    entry, network, seconds = candidate.entry, candidate.entry.network, candidate.entry.seconds
    assert seconds is not None
    per_second = (network and network.inputs_per_second) or 1 / seconds
    latency, top1 = (max(seconds, network.system_seconds or 0), network.top1) if network else (seconds, None)
    if by_latency and entry.basis == "measured":
        per_second = entry.batch * entry.setup.streams / latency
    return Point(
        source=candidate.source,
        device=candidate.device,
        key=entry.key,
        configuration=f"{entry.name}, {entry.setup}" if is_data_set else str(entry.setup),
        precision=entry.setup.precision,
        retyped=entry.setup.retyped is not None,
        batch=entry.batch,
        basis=entry.basis,
        seconds=latency,
        per_second=per_second,
        ops_per_second=entry.ops / seconds,
        ops_per_byte=entry.ops_per_byte,
        top1=top1,
        joules_per_input=entry.joules_per_input,
        per_second_per_dollar=requirements.per_dollar(candidate.device, per_second),
        excluded=requirements.why_unmet(latency, top1, network is not None),
    )


def _ranked_device(
    best: _TimedPoint, rank: int, leader: _TimedPoint, requirements: Requirements
) -> RankedDevice:
    point = best.point
    fields: dict[str, Any] = {"rank": rank}
    if point.basis != "measured":
        fields = {"reason": f"{UNSAMPLED_BASES.get(point.basis, point.basis)}, so not ranked"}
    elif reason := _why_incomparable(leader.entry, best.entry, requirements):
        fields |= {"verdict": "not comparable", "reason": reason}
    elif rank > 1:
        fields |= _verdict_against_leader(leader, best)
    return RankedDevice(source=point.source, device=point.device, best=point, **fields)


def _why_incomparable(leader: Entry, other: Entry, requirements: Requirements) -> str | None:
    if other.distribution != leader.distribution:
        return f"another input distribution: {other.distribution}, not {leader.distribution}"
    if requirements.min_accuracy is not None and leader.network and other.network:
        differs = leader.network.data_digest != other.network.data_digest
        return "its accuracy was scored on other data than the fastest device's" if differs else None
    return None


def _verdict_against_leader(leader: _TimedPoint, other: _TimedPoint) -> dict[str, Any]:
    """Judges a device against the fastest one.

    Throughput is measured only once, so the verdict comes from the latency samples, and is inconclusive if
    they contradict the throughput.
    """
    if not other.entry.network:
        return verdict_fields(leader.entry, other.entry)
    found = verdict_fields(leader.entry, other.entry, other.inputs_per_call() / leader.inputs_per_call())
    speedup = found["speedup"] = other.point.per_second / leader.point.per_second
    if interval := found["interval"]:
        found["interval"] = min(interval[0], speedup), max(interval[1], speedup)
    if found["verdict"] == "faster" or (found["verdict"] == "same" and speedup * _SAME_THROUGHPUT_RATIO < 1):
        found |= {"verdict": "inconclusive", "reason": _UNEXPLAINED_REASON}
    return found


def _unranked_device(
    own: Sequence[_Candidate], points: Sequence[Point], requirements: Requirements
) -> RankedDevice:
    """Describes a device with no result within the limits, by its nearest miss or else by why nothing ran."""

    def distance(point: Point) -> tuple[bool, float, float, float]:
        excess_seconds = max(point.seconds - (requirements.max_latency_seconds or math.inf), 0)
        accuracy = 0 if requirements.min_accuracy is None else point.top1 or 0
        return point.basis != "measured", excess_seconds, -accuracy, -point.per_second

    nearest = min(points, key=distance, default=None)
    reasons = dict.fromkeys(str(each.entry.why_unusable) for each in own)
    reason = nearest.excluded if nearest else "; ".join(list(reasons)[:3])
    return RankedDevice(source=own[0].source, device=own[0].device, nearest=nearest, reason=reason)


def _mark_pareto_fronts(points: Sequence[Point]) -> list[Point]:
    front = partial(pareto_front, [each for each in points if each.basis == "measured"])
    speed = {*map(id, front(accuracy=lambda p: p.per_second, cost=lambda p: p.seconds))}
    top1 = {*map(id, front(accuracy=lambda p: p.top1, cost=lambda p: p.per_second, maximize=True))}
    marks = ({"on_front": id(each) in speed, "on_accuracy_front": id(each) in top1} for each in points)
    return [each.model_copy(update=mark) for each, mark in zip(points, marks, strict=True)]
