"""Whether one side is faster than another, given how much repeats of a run would differ."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from tierbench.analysis.comparison.drift import doubt, drift, is_crowded, keep_pace, paced_doubt, paced_level
from tierbench.analysis.comparison.timings import Timing
from tierbench.measure.statistics import BUSY_SHARE

Verdict: TypeAlias = Literal["faster", "slower", "same", "inconclusive"]

# These are logarithms of ratios.
_SAME, _RULED_OUT = math.log(1.05), math.log(1.15)  # for "same": the ratio's limit, and its interval's
_LEAST_MARGIN = 0.03  # repeats that follow each other share some of their drift
_LEAST_CHANGE = 0.02  # of the figures as they stand, however much drift may hide
_SIMULATED_MARGIN = 1e-3
_MOST_MARGIN = 20.0

_PRIOR_REPEATS = 2  # what the doubt within runs counts for, against the scatter between them
_DEVIATIONS = 2.5
_ENOUGH_ROUNDS = 20


class Judgement(NamedTuple):
    ratio: float  # the candidate's seconds over the baseline's, so above 1 is slower
    interval: tuple[float, float] | None  # None where a side has no samples
    verdict: Verdict
    advice: str | None = None


def typical_seconds(side: Sequence[Timing]) -> float:
    return _median([run.seconds for run in side])


def judge(
    baseline: Sequence[Timing], candidate: Sequence[Timing], *, same_machine: bool | None = None
) -> Judgement:
    """Each side is one or more runs of a case. The ratio is as measured; only its interval allows for drift.

    Hardware of one name is taken for the same machine, unless `same_machine` says otherwise.
    """
    ratio, runs = typical_seconds(candidate) / typical_seconds(baseline), (*baseline, *candidate)
    if not (all(run.fast_seconds for run in runs) and 0 < ratio < math.inf):
        return Judgement(ratio, None, "inconclusive", "one side has no samples; measure it with tierbench")
    if same_machine is None:
        same_machine = len({run.setting.hardware for run in runs}) == 1
    change = math.log(ratio)
    if all(run.basis == "simulated" for run in runs):
        exact: Verdict = "same" if abs(change) <= _SIMULATED_MARGIN else "slower" if change > 0 else "faster"
        return Judgement(ratio, (ratio, ratio), exact)

    low, high = _bounds(baseline, candidate, same_machine)
    low, high = min(low, change - _LEAST_CHANGE), max(high, change + _LEAST_CHANGE)
    if same_machine and all(map(is_crowded, candidate)):
        low = min(low, 0.0)
    if same_machine and all(map(is_crowded, baseline)):
        high = max(high, 0.0)
    interval = (
        ratio * math.exp(max(low - change, -_MOST_MARGIN)),
        ratio * math.exp(min(high - change, _MOST_MARGIN)),
    )
    if low > 0 or high < 0:
        return Judgement(ratio, interval, "slower" if low > 0 else "faster")
    if abs(change) <= _SAME and max(-low, high) < _RULED_OUT:
        return Judgement(ratio, interval, "same")
    drifted = same_machine and abs(drift(candidate[0], baseline[0])) > _SAME
    return Judgement(ratio, interval, "inconclusive", _advice(runs, drifted))


def _bounds(
    baseline: Sequence[Timing], candidate: Sequence[Timing], same_machine: bool
) -> tuple[float, float]:
    """Of the change that would be left if the machine had held still."""
    runs, split = (*baseline, *candidate), len(baseline)
    if same_machine and keep_pace(runs):
        levels = [paced_level(run, runs[0]) for run in runs]
        below = above = [paced_doubt(run) for run in runs]
    else:
        levels = [
            math.log(run.fast_seconds or 0) - (drift(run, runs[0]) if same_machine else 0) for run in runs
        ]
        # Disturbance only adds time, so each end depends on the side that would be the slower.
        below, above = ([doubt(run, same_machine) for run in side] for side in (candidate, baseline))
    old, new = levels[:split], levels[split:]
    shift = _median(new) - _median(old)
    return shift - _margin(below, old, new), shift + _margin(above, old, new)


def _margin(doubts: Sequence[float], old: Sequence[float], new: Sequence[float]) -> float:
    """Repeats narrow it if they agree, and widen it if they do not."""
    expected = math.hypot(*doubts) ** 2 / len(doubts)
    if freedom := len(old) + len(new) - 2:
        seen = 2 * _DEVIATIONS**2 * (_squares(old) + _squares(new))
        pooled = (_PRIOR_REPEATS * expected + seen) / (_PRIOR_REPEATS + freedom)
        expected = pooled * (1 / len(old) + 1 / len(new)) / 2
    return max(math.sqrt(expected), _LEAST_MARGIN)


def _median(values: Sequence[float]) -> float:
    """A large comparison takes a million of these, nearly all of one value."""
    return values[0] if len(values) == 1 else statistics.median(values)


def _squares(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    return sum((value - mean) ** 2 for value in values)


def _advice(runs: Sequence[Timing], drifted: bool) -> str:
    if max(run.setting.foreign_share for run in runs) > BUSY_SHARE:
        return "other programs took a share of the CPUs; stop them and run again"
    if min(run.rounds for run in runs) < _ENOUGH_ROUNDS:
        return f"a run had under {_ENOUGH_ROUNDS} rounds; raise --budget"
    if drifted:
        return "the machine's own speed differed between the runs; repeat both, by turns"
    if min(run.setting.quiet_share for run in runs) < 0.5:
        return "most of a run's samples were disturbed; raise --budget, or use a quieter machine"
    return "runs differ this much by chance; repeat both sides, by turns"
