"""Ranks devices on each model, task or kernel (a "contest") by their best results within the limits."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tierbench.features.compare.document import Contest, Point, Standing
from tierbench.features.compare.matching import seconds_of, verdict_fields, why_unusable
from tierbench.features.compare.runs import Entry, Run
from tierbench.models.generic import family_of
from tierbench.models.trained import TRAINED_NAMES
from tierbench.results.statistics import pareto_front

_MOST_KERNEL_ENTRIES = 5000  # past this, a kernel's contest keeps only each device's best
_UNRANKED = {"imported": "self-reported", "datasheet": "from a datasheet"}
_TASK = "task "
_SAME_THROUGHPUT = 1.05
_UNEXPLAINED = "its latency does not account for its lower throughput, as after a slow spell; measure again"


@dataclass(frozen=True)
class Requirements:
    """What the user asks of a device."""

    max_latency_seconds: float | None = None
    min_accuracy: float | None = None
    prices: Mapping[str, float] = field(default_factory=dict)  # by device name

    def missed(self, seconds: float, top1: float | None, is_network: bool = True) -> str | None:
        """The requirement that these figures miss, or None if they meet all."""
        if self.max_latency_seconds is not None and seconds > self.max_latency_seconds:
            return "over the latency limit"
        if self.min_accuracy is None or not is_network:
            return None
        if top1 is None:
            return "its accuracy is unknown"
        return "under the accuracy floor" if top1 < self.min_accuracy else None

    def per_dollar(self, device: str, per_second: float | None) -> float | None:
        return per_second / self.prices[device] if per_second and device in self.prices else None


class _Candidate(NamedTuple):
    """One configuration of one device in a contest."""

    source: int
    device: str
    entry: Entry


def device_names(runs: Sequence[Run]) -> dict[tuple[int, str], str]:
    """Names each device, by source index and hardware. Labels tell apart two files of one hardware."""
    counts = Counter(hardware for run in runs for hardware in run.source.devices)
    return {
        (index, hardware): hardware if counts[hardware] == 1 else f"{hardware} ({run.source.label})"
        for index, run in enumerate(runs)
        for hardware in run.source.devices
    }


def contests(runs: Sequence[Run], requirements: Requirements, with_kernels: bool) -> list[Contest]:
    """Lists the contests of tasks first, then of models, then of kernels that several devices ran.

    Every `run` includes the built-in trained networks, so they come after any other network.
    """
    names, by_key = device_names(runs), defaultdict(list)
    networks = [entry.network for run in runs for entry in run.entries if entry.network]
    families = {each.digest: each.family for each in networks if each.family}  # for files that state none
    for index, run in enumerate(runs):
        for entry in run.entries:
            # A vendor's kit holds generic calibration networks and proxies. Only the proxies are ranked.
            if entry.basis == "imported" and family_of(entry.name):
                continue
            if entry.tier == 3 or (entry.tier == 1 and with_kernels):
                for key in _contest_keys(entry, families):
                    by_key[key].append(_Candidate(index, names[index, entry.hardware], entry))
    with_kernel_points = sum(map(len, by_key.values())) <= _MOST_KERNEL_ENTRIES
    found = []
    for key, candidates in sorted(by_key.items(), key=lambda each: _sort_key(*each)):
        devices = {each.device for each in candidates}
        if candidates[0].entry.tier == 1 and len(devices) < min(2, len(names)):
            continue
        if key.startswith(_TASK):
            models = {next(_contest_keys(each.entry, families)) for each in candidates}
            if len(models) == 1:  # it would repeat that model's contest
                continue
        found.append(_contest(key, candidates, requirements, with_kernel_points))
    return found


def _sort_key(key: str, candidates: Sequence[_Candidate]) -> tuple[int, bool, bool]:
    is_built_in = all(each.entry.name in TRAINED_NAMES for each in candidates)
    return -candidates[0].entry.tier, is_built_in, not key.startswith(_TASK)


def _contest_keys(entry: Entry, families: Mapping[str | None, str]) -> Iterator[str]:
    """Yields the key of an entry's model or problem, and of its task (all models scored on the same data)."""
    if not (network := entry.network):
        yield f"{entry.work} {entry.cache}"
    elif network.digest is None:
        yield entry.work.rpartition(" x")[0]
    else:
        yield network.family or families.get(network.digest, network.digest)
        if network.data_digest:
            yield _TASK + network.data_digest


def _contest(
    key: str, candidates: Sequence[_Candidate], requirements: Requirements, with_kernel_points: bool
) -> Contest:
    first, is_task = candidates[0].entry, key.startswith(_TASK)
    from_latency = _lacks_a_sustained_run(candidates)
    timed = [
        (each, point) for each in candidates if (point := _point(each, requirements, is_task, from_latency))
    ]
    bests: dict[str, tuple[_Candidate, Point]] = {}
    for each, point in sorted(timed, key=lambda pair: (pair[1].basis != "measured", -pair[1].per_second)):
        if not point.excluded:
            bests.setdefault(each.device, (each, point))
    leader = next(iter(bests.values()), None)
    standings = [
        _standing(each.entry, point, rank, leader, requirements)
        for rank, (each, point) in enumerate(bests.values(), 1)
        if leader
    ]
    others: dict[str, list[_Candidate]] = defaultdict(list)
    for each in candidates:
        if each.device not in bests:
            others[each.device].append(each)
    for device, own in others.items():
        standings.append(
            _unranked_standing(own, [point for each, point in timed if each.device == device], requirements)
        )
    cold = ", cold" * (first.setup.cache == "cold")
    name = f"{first.name} {first.setup.precision}{cold}" if first.tier == 1 else first.name
    return Contest(
        key=hashlib.sha256(ascii(key).encode()).hexdigest()[:16],
        tier=first.tier,
        name=f"any model on {first.network.dataset}" if is_task and first.network else name,
        shape=first.shape if first.tier == 1 else "",
        standings=standings,
        points=_with_fronts([point for _, point in timed]) if with_kernel_points or first.tier == 3 else [],
    )


def _unranked_standing(
    candidates: Sequence[_Candidate], points: Sequence[Point], requirements: Requirements
) -> Standing:
    """The standing of a device with no eligible result: its nearest miss, or else why nothing ran."""

    def distance(point: Point) -> tuple[bool, float, float, float]:
        excess_seconds = max(point.seconds - (requirements.max_latency_seconds or math.inf), 0)
        accuracy = 0 if requirements.min_accuracy is None else point.top1 or 0
        return point.basis != "measured", excess_seconds, -accuracy, -point.per_second

    nearest = min(points, key=distance, default=None)
    refusals = dict.fromkeys(str(why_unusable(each.entry)) for each in candidates)
    reason = nearest.excluded if nearest else "; ".join(list(refusals)[:3])
    return Standing(source=candidates[0].source, device=candidates[0].device, nearest=nearest, reason=reason)


def _lacks_a_sustained_run(candidates: Sequence[_Candidate]) -> bool:
    """Whether some network has no observed throughput, so that all must be ranked by their latency.

    An observed throughput includes slow spells, and would lose unfairly to one worked out from a latency.
    """
    ranked = [
        each.entry for each in candidates if each.entry.basis == "measured" and not why_unusable(each.entry)
    ]
    return any(entry.network and not entry.network.is_sustained for entry in ranked)


def _point(
    candidate: _Candidate, requirements: Requirements, is_task: bool, from_latency: bool
) -> Point | None:
    entry, network, seconds = candidate.entry, candidate.entry.network, seconds_of(candidate.entry)
    if seconds is None or why_unusable(entry):
        return None
    per_second = (network and network.inputs_per_second) or 1 / seconds
    latency, top1 = (max(seconds, network.system_seconds or 0), network.top1) if network else (seconds, None)
    if from_latency and entry.basis == "measured":
        per_second = entry.batch * entry.setup.streams / latency
    return Point(
        source=candidate.source,
        device=candidate.device,
        key=entry.key,
        configuration=f"{entry.name}, {entry.setup}" if is_task else str(entry.setup),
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
        excluded=requirements.missed(latency, top1, network is not None),
    )


def _standing(
    entry: Entry, best: Point, rank: int, leader: tuple[_Candidate, Point], requirements: Requirements
) -> Standing:
    fields: dict[str, Any] = {"rank": rank}
    if best.basis != "measured":
        fields = {"reason": f"{_UNRANKED.get(best.basis, best.basis)}, so not ranked"}
    elif reason := _why_unlike_leader(leader[0].entry, entry, requirements):
        fields |= {"verdict": "not comparable", "reason": reason}
    elif rank > 1:
        fields |= _against_leader(leader[0].entry, leader[1], entry, best)
    return Standing(source=best.source, device=best.device, best=best, **fields)


def _against_leader(leader: Entry, lead: Point, other: Entry, point: Point) -> dict[str, Any]:
    """Judges a device against the fastest. Throughput is measured once, so the latency samples must agree."""
    if not other.network:
        return verdict_fields(leader, other)

    def inputs_per_call(entry: Entry, own: Point) -> float:
        """How many inputs it serves, at its system latency, in the time of one sampled call."""
        return entry.batch * entry.setup.streams * (seconds_of(entry) or 0) / own.seconds

    found = verdict_fields(leader, other, inputs_per_call(other, point) / inputs_per_call(leader, lead))
    speedup = found["speedup"] = point.per_second / lead.per_second
    if interval := found["interval"]:
        found["interval"] = min(interval[0], speedup), max(interval[1], speedup)
    if found["verdict"] == "faster" or (found["verdict"] == "same" and speedup * _SAME_THROUGHPUT < 1):
        found |= {"verdict": "inconclusive", "reason": _UNEXPLAINED}
    return found


def _why_unlike_leader(leader: Entry, other: Entry, requirements: Requirements) -> str | None:
    if other.distribution != leader.distribution:
        return f"another input distribution: {other.distribution}, not {leader.distribution}"
    if requirements.min_accuracy is not None and leader.network and other.network:
        differs = leader.network.data_digest != other.network.data_digest
        return "its accuracy was scored on other data than the leader's" if differs else None
    return None


def _with_fronts(points: Sequence[Point]) -> list[Point]:
    measured = [each for each in points if each.basis == "measured"]
    speed_front = pareto_front(
        measured, accuracy=lambda each: each.per_second, cost=lambda each: each.seconds
    )
    top1_front = pareto_front(measured, accuracy=lambda p: p.top1, cost=lambda p: p.per_second, maximize=True)
    on_speed, on_accuracy = set(map(id, speed_front)), set(map(id, top1_front))
    return [
        each.model_copy(
            update={"on_front": id(each) in on_speed, "on_accuracy_front": id(each) in on_accuracy}
        )
        for each in points
    ]
