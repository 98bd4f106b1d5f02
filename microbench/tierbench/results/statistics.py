"""Summarizes timing samples, both for a run and for the audit of a saved file. Also finds Pareto fronts.

Other work on a machine only ever adds time, so a case's time is a low quantile of its samples. A canary is
a small fixed kernel that is timed beside each sample, and shows whether the machine was quiet just then.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

QUIET_SLOWDOWN = 1.05  # a canary within this factor of its best time counts as undisturbed
BUSY_SHARE = 0.1  # the machine is busy if other programs take more than this share of the CPU time
MAX_PREEMPTED_SHARE = 0.05  # a sample that spent more of its time waiting for a CPU is dropped
ESTIMATE_QUANTILE = 0.10
_FAST_QUANTILE = 0.02  # not the minimum, which one moment of boost clock would set
_MIN_QUIET_SAMPLES = 5
_PERIODS = 5
_REPEAT_FACTOR = 1.03  # fitted to repeated runs, which differ by more than the samples of any one run show
_Item = TypeVar("_Item")


class Summary(NamedTuple):
    seconds: float
    best_seconds: float
    slow_period_seconds: float
    median_seconds: float
    p90_seconds: float
    fast_seconds: float  # the 2nd percentile
    quiet_samples: int
    canary_seconds: float | None  # the 10th percentile of the canaries

    @property
    def interval_seconds(self) -> tuple[float, float]:
        """The times that a repeat of the run may give.

        It reaches the median, since the best tenth of a run may owe its speed to a boost of the clock that a
        repeat does not get. Samples that are all equal, as a simulator's are, repeat exactly.
        """
        slow_seconds = max(self.slow_period_seconds, self.median_seconds)
        factor = _REPEAT_FACTOR if self.best_seconds < self.p90_seconds else 1
        return min(self.best_seconds, self.seconds / factor), slow_seconds * factor


def quantile(values: Sequence[float], share: float) -> float:
    return quantile_of_sorted(sorted(values), share)


def quantile_of_sorted(ordered: Sequence[float], share: float) -> float:
    position = share * (len(ordered) - 1)
    below = int(position)
    if below == position:
        return ordered[below]
    return ordered[below] + (position - below) * (ordered[below + 1] - ordered[below])


def quiet_canary_seconds(canaries: Sequence[float]) -> float:
    """Estimates the canary's time on an undisturbed machine."""
    return quantile(canaries, _FAST_QUANTILE)


def slowdown(canaries: Sequence[float], quiet_seconds: float) -> float:
    """Returns how many times slower the machine was in the samples that `summarize` uses; 1 if quiet."""
    limit = QUIET_SLOWDOWN * quiet_seconds
    typical = quantile(canaries, ESTIMATE_QUANTILE)
    if typical <= limit or sum(canary <= limit for canary in canaries) >= _MIN_QUIET_SAMPLES:
        return 1.0
    return typical / quiet_seconds


def summarize(samples: Sequence[float], canaries: Sequence[float], quiet_seconds: float | None) -> Summary:
    """Estimates a case's time from its samples, which are in the order taken, with one canary time each.

    `quiet_seconds` is the canary's undisturbed time. If it is None, every sample counts as quiet.
    """
    ordered = sorted(samples)
    seconds = quantile_of_sorted(ordered, ESTIMATE_QUANTILE)
    quiet_samples, canary_seconds = len(samples), None
    if quiet_seconds is not None:
        limit, ordered_canaries = QUIET_SLOWDOWN * quiet_seconds, sorted(canaries)
        quiet_samples = bisect_right(ordered_canaries, limit)
        canary_seconds = quantile_of_sorted(ordered_canaries, ESTIMATE_QUANTILE)
        if _MIN_QUIET_SAMPLES <= quiet_samples < ESTIMATE_QUANTILE * len(samples):
            # Where under a tenth of the run was quiet, only the canary can tell which samples to believe.
            quiet = [sample for sample, canary in zip(samples, canaries, strict=True) if canary <= limit]
            seconds = min(seconds, quantile(quiet, 0.5))
    return Summary(
        seconds=seconds,
        best_seconds=ordered[0],
        slow_period_seconds=max(seconds, _slow_period_seconds(samples)),
        median_seconds=quantile_of_sorted(ordered, 0.5),
        p90_seconds=quantile_of_sorted(ordered, 0.9),
        fast_seconds=quantile_of_sorted(ordered, _FAST_QUANTILE),
        quiet_samples=quiet_samples,
        canary_seconds=canary_seconds,
    )


def roof_seconds(samples: Sequence[float]) -> float:
    """Returns the fastest sample. A roof uses this so that a kernel's one lucky sample cannot beat it."""
    return min(samples)


def _slow_period_seconds(samples: Sequence[float]) -> float:
    """Returns what an unlucky repeat would report: the estimate from the second slowest fifth of the run.

    Disturbances last for seconds, so neighbouring samples are not independent. A confidence interval that
    assumed independence would shrink to nothing while repeats still disagreed.
    """
    if len(samples) <= _PERIODS:
        return max(samples)
    edges = [len(samples) * period // _PERIODS for period in range(_PERIODS + 1)]
    estimates = [quantile(samples[start:end], ESTIMATE_QUANTILE) for start, end in pairwise(edges)]
    return sorted(estimates)[-2]


def pareto_front(
    items: Iterable[_Item],
    *,
    accuracy: Callable[[_Item], float | None],
    cost: Callable[[_Item], float | None],
    maximize: bool = False,
) -> list[_Item]:
    """Returns the items that no other item dominates on accuracy and cost, cheapest first.

    `cost` is seconds or joules, or with `maximize` a throughput. An item that lacks a figure is left out.
    """
    points = []
    for item in items:
        quality, price = accuracy(item), cost(item)
        if quality is not None and price is not None and math.isfinite(quality) and math.isfinite(price):
            points.append((-price if maximize else price, quality, item))
    front: list[_Item] = []
    best_price, best_quality = -math.inf, -math.inf
    for price, quality, item in sorted(points, key=lambda point: (point[0], -point[1])):
        if quality > best_quality or (price, quality) == (best_price, best_quality):
            front.append(item)
            best_price, best_quality = price, quality
    return front
