"""Decides whether a case is faster or slower than its baseline, allowing for run-to-run variation.

The canary is a small fixed kernel that is timed beside each sample, to show how fast the machine was then.
Shifts, margins and uncertainties are logarithms of ratios, so 0.05 is about 5%. The weights were fitted to
runs of benchmarks/comparisons.py on one shared cloud machine. docs/method/verdicts.md has the method.
"""

import math
import statistics
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from tierbench.features.compare.document import Verdict
from tierbench.results import Basis
from tierbench.results.statistics import BUSY_SHARE

Probes: TypeAlias = frozenset[tuple[tuple[str, ...], float]]  # each probe's kind and names, and its rate

# A verdict of "same" needs the ratio within the first limit, and its interval within the second.
_SAME_MAX_CHANGE, _SAME_MAX_BOUND = math.log(1.05), math.log(1.15)
_MIN_MARGIN = 0.03  # repeats that follow each other share some of their drift
_MIN_HALF_WIDTH = 0.02  # the interval reaches at least this far on each side of the measured ratio
_SIMULATED_MARGIN = 1e-3
_MAX_MARGIN = 20.0

_PRIOR_REPEATS = 2  # the uncertainty within runs weighs as much as the scatter of this many repeats
_STANDARD_DEVIATIONS = 2.5
_ENOUGH_ROUNDS = 20

_CANARY_WEIGHT = 1.25  # a busy neighbour slows a kernel more than it slows the canary
_MAX_DRIFT = 0.10  # a larger difference means that the machine has changed, and not merely drifted
_HIDDEN_DRIFT = 0.06  # how far two quiet runs differ, with nothing in either file to show it
_HIDDEN_DRIFT_UNCORRECTED = 0.08
_DISTURBED_WEIGHT, _FOREIGN_WEIGHT, _SPREAD_WEIGHT = 0.25, 0.1, 0.8
_RATIO_SPREAD_WEIGHT = 1.5
_RATIO_CONTENTION_WEIGHT = 0.6  # only some cases wait for memory
_OVERLOADED_SHARE = 0.25
_TIME_SLICE_SECONDS = 1e-3  # shorter calls often fit between two turns of another program


class Machine(NamedTuple):
    """The state of one set of CPUs, or one accelerator, during a run."""

    hardware: str | None = None
    probes: Probes = frozenset()
    quiet_share: float = 1.0  # the share of its samples that were undisturbed
    foreign_share: float = 0.0  # the share of the CPUs' time that other programs took
    threads: int = 1


class CanaryRatio(NamedTuple):
    """The samples' times divided by the adjacent canaries' times, which cancels a slowdown of the machine."""

    median: float
    spread: float  # the upper quartile divided by the lower


class Timing(NamedTuple):
    """One run of one case. A time without usable samples has only `seconds` and `basis`."""

    seconds: float
    basis: Basis
    best_seconds: float | None = None
    fast_seconds: float | None = None  # the 2nd percentile
    rounds: int = 0
    canary_seconds: float | None = None  # the 10th percentile of the canaries timed beside the samples
    canary_ratio: CanaryRatio | None = None
    machine: Machine = Machine()
    filtered: bool = False  # whether samples that were preempted have been left out

    def divided_by(self, parts: float) -> "Timing":
        """Returns the timing of one part, if a call is split into `parts` equal parts."""
        ratio = self.canary_ratio
        return self._replace(
            seconds=self.seconds / parts,
            best_seconds=self.best_seconds and self.best_seconds / parts,
            fast_seconds=self.fast_seconds and self.fast_seconds / parts,
            canary_ratio=ratio and CanaryRatio(ratio.median / parts, ratio.spread),
        )


class Judgement(NamedTuple):
    ratio: float  # the candidate's time divided by the baseline's, so above 1 is slower
    interval: tuple[float, float] | None  # None where a side has no samples
    verdict: Verdict
    advice: str | None = None


def typical_seconds(repeats: Sequence[Timing]) -> float:
    return _median([run.seconds for run in repeats])


def judge(
    baseline: Sequence[Timing], candidate: Sequence[Timing], *, same_machine: bool | None = None
) -> Judgement:
    """Compares two sets of runs of a case. The ratio is as measured; only its interval allows for drift.

    Hardware with the same name is assumed to be the same machine, unless `same_machine` says otherwise.
    """
    ratio, runs = typical_seconds(candidate) / typical_seconds(baseline), (*baseline, *candidate)
    if not (all(run.fast_seconds for run in runs) and 0 < ratio < math.inf):
        return Judgement(ratio, None, "inconclusive", "one side has no samples; measure it with tierbench")
    if same_machine is None:
        same_machine = len({run.machine.hardware for run in runs}) == 1
    change = math.log(ratio)
    if all(run.basis == "simulated" for run in runs):
        exact: Verdict = "same" if abs(change) <= _SIMULATED_MARGIN else "slower" if change > 0 else "faster"
        return Judgement(ratio, (ratio, ratio), exact)

    low, high = _change_interval(baseline, candidate, same_machine)
    low, high = min(low, change - _MIN_HALF_WIDTH), max(high, change + _MIN_HALF_WIDTH)
    if same_machine and all(map(_is_overloaded, candidate)):
        low = min(low, 0.0)
    if same_machine and all(map(_is_overloaded, baseline)):
        high = max(high, 0.0)
    interval = (
        ratio * math.exp(max(low - change, -_MAX_MARGIN)),
        ratio * math.exp(min(high - change, _MAX_MARGIN)),
    )
    if low > 0 or high < 0:
        return Judgement(ratio, interval, "slower" if low > 0 else "faster")
    if abs(change) <= _SAME_MAX_CHANGE and max(-low, high) < _SAME_MAX_BOUND:
        return Judgement(ratio, interval, "same")
    drifted = same_machine and abs(_drift(candidate[0], baseline[0])) > _SAME_MAX_CHANGE
    return Judgement(ratio, interval, "inconclusive", _advice(runs, drifted))


def _change_interval(
    baseline: Sequence[Timing], candidate: Sequence[Timing], same_machine: bool
) -> tuple[float, float]:
    """Returns the lower and upper bounds of the log time ratio, corrected for the machine's own drift."""
    runs, n_baseline = (*baseline, *candidate), len(baseline)
    if same_machine and _can_use_canary_ratios(runs):
        log_times = [_log_canary_ratio(run, runs[0]) for run in runs]
        below = above = [_canary_ratio_uncertainty(run) for run in runs]
    else:
        log_times = [
            math.log(run.fast_seconds or 0) - (_drift(run, runs[0]) if same_machine else 0) for run in runs
        ]
        # Disturbance only adds time, so the lower bound depends on the candidate's noise, and the upper bound
        # on the baseline's.
        below, above = ([_uncertainty(run, same_machine) for run in side] for side in (candidate, baseline))
    old, new = log_times[:n_baseline], log_times[n_baseline:]
    shift = _median(new) - _median(old)
    return shift - _margin(below, old, new), shift + _margin(above, old, new)


def _margin(uncertainties: Sequence[float], old: Sequence[float], new: Sequence[float]) -> float:
    """Returns the distance from the change to one bound. Repeats narrow it if they agree, or widen it."""
    squared_margin = math.hypot(*uncertainties) ** 2 / len(uncertainties)
    if degrees_of_freedom := len(old) + len(new) - 2:
        observed = 2 * _STANDARD_DEVIATIONS**2 * (_squared_deviations(old) + _squared_deviations(new))
        pooled = (_PRIOR_REPEATS * squared_margin + observed) / (_PRIOR_REPEATS + degrees_of_freedom)
        squared_margin = pooled * (1 / len(old) + 1 / len(new)) / 2
    return max(math.sqrt(squared_margin), _MIN_MARGIN)


def _median(values: Sequence[float]) -> float:
    """Returns the median, with a shortcut for one value, which a large comparison needs a million times."""
    return values[0] if len(values) == 1 else statistics.median(values)


def _squared_deviations(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    return sum((value - mean) ** 2 for value in values)


def _advice(runs: Sequence[Timing], drifted: bool) -> str:
    """Suggests the likeliest fix for an inconclusive verdict."""
    if max(run.machine.foreign_share for run in runs) > BUSY_SHARE:
        return "other programs took a share of the CPUs; stop them and run again"
    if min(run.rounds for run in runs) < _ENOUGH_ROUNDS:
        return f"a run had under {_ENOUGH_ROUNDS} rounds; raise --budget"
    if drifted:
        return "the machine's own speed differed between the runs; run both again, alternating them"
    if min(run.machine.quiet_share for run in runs) < 0.5:
        return "most of a run's samples were disturbed; raise --budget, or use a quieter machine"
    return "runs differ this much by chance; run both several times, alternating them"


def _drift(run: Timing, reference: Timing) -> float:
    """Returns how much slower the machine was than in `reference`, by signs that the case cannot affect.

    The canary shows the clock speed and a busy sibling thread. The probes show contention for caches and
    memory, as bandwidth that falls behind compute. A change that slows a whole backend moves neither.
    """
    shift = _contention(run.machine.probes, reference.machine.probes)
    if run.canary_seconds and reference.canary_seconds:
        shift += _CANARY_WEIGHT * (math.log(run.canary_seconds) - math.log(reference.canary_seconds))
    return _clamp_drift(shift)


def _uncertainty(run: Timing, is_drift_corrected: bool) -> float:
    """Returns the margin by which this run may exceed a repeat's time, about one time in fifty."""
    if run.basis == "simulated":
        return 0.0
    assert run.best_seconds
    quiet = run.machine.quiet_share
    return math.hypot(
        _HIDDEN_DRIFT if is_drift_corrected else _HIDDEN_DRIFT_UNCORRECTED,
        1 / run.rounds,  # each round is one chance of a quiet moment
        _DISTURBED_WEIGHT * (1 - quiet) / math.sqrt(1 + quiet * run.rounds),
        _FOREIGN_WEIGHT * run.machine.foreign_share,
        _SPREAD_WEIGHT * (math.log(run.seconds) - math.log(run.best_seconds)),
    )


def _can_use_canary_ratios(runs: Sequence[Timing]) -> bool:
    """Whether times can be divided by their canaries': every run must have canaries, at similar speeds."""
    canaries = [run.canary_seconds for run in runs if run.canary_ratio and run.canary_seconds]
    return len(canaries) == len(runs) and math.log(max(canaries) / min(canaries)) <= _MAX_DRIFT


def _log_canary_ratio(run: Timing, reference: Timing) -> float:
    """Returns the log of the run's time over its canary's, which holds even if all samples were disturbed."""
    assert run.canary_ratio
    contention = _contention(run.machine.probes, reference.machine.probes)
    return math.log(run.canary_ratio.median) - _RATIO_CONTENTION_WEIGHT * _clamp_drift(contention)


def _canary_ratio_uncertainty(run: Timing) -> float:
    assert run.canary_ratio
    scatter = math.log(run.canary_ratio.spread) / math.sqrt(run.rounds)
    return math.hypot(_HIDDEN_DRIFT, 1 / run.rounds, _RATIO_SPREAD_WEIGHT * scatter)


def _is_overloaded(run: Timing) -> bool:
    """Whether a run's samples may include other programs' time slices, and so be slow by any factor.

    A run with several threads waits for whichever has lost its CPU, which is harder to detect than with one.
    """
    may_be_preempted = run.machine.threads > 1 or (not run.filtered and run.seconds > _TIME_SLICE_SECONDS)
    return may_be_preempted and run.machine.foreign_share > _OVERLOADED_SHARE


def _clamp_drift(shift: float) -> float:
    return max(-_MAX_DRIFT, min(shift, _MAX_DRIFT))


@lru_cache(maxsize=1024)
def _contention(probes: Probes, reference: Probes) -> float:
    """Returns how much more the bandwidth probes slowed than the compute probes, since the reference run."""
    earlier = dict(reference)
    shifts = [(name[0], math.log(earlier[name]) - math.log(rate)) for name, rate in probes if name in earlier]
    compute = [shift for kind, shift in shifts if kind == "compute"]
    bandwidth = [shift for kind, shift in shifts if kind == "bandwidth"]
    return statistics.fmean(bandwidth) - statistics.fmean(compute) if compute and bandwidth else 0.0
