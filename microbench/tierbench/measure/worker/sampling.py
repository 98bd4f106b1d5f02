"""Times calls and turns the times into samples. All clocks are passed in.

A visit takes the few samples that one job gives in one round. A sustained run repeats a call for a set time.
A canary is a fixed loop that is timed beside each sample, to reveal CPU slowdowns.
"""

import math
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tierbench.host.preemption import PreemptionDetector
from tierbench.measure.jobs import NO_CANARY, Shares, Visit
from tierbench.results.schema import Latency
from tierbench.results.statistics import BUSY_SHARE, quantile
from tierbench_kernels.backend import Backend, Call

SLICES = 40  # a sustained run reports its rate in this many equal intervals of time
_MIN_SUSTAINED_CALLS = 3
_MAX_LATENCIES = 2**16  # beyond this, an evenly spaced selection is kept
Timer = Callable[[Sequence[Call]], float]
# A sample is long enough to dwarf the timer's overhead, and short enough to fit between two interruptions.
_SAMPLE_SECONDS = 5e-4
_MAX_CALLS_PER_SAMPLE = 20_000
# Each cold call needs weights of its own, so a cold sample is kept shorter.
_COLD_SAMPLE_SECONDS = 1e-4
# At most this share of a cold sample is subtracted as timer overhead.
_MAX_TIMER_OVERHEAD_SHARE = 0.75
# Caches, clocks and thread pools all take a few passes to settle.
_WARMUP_SECONDS = 1e-3
_MAX_WARMUP_BATCHES = 3
_MAX_SETTLING_CALLS = 3
# A call this long needs no warm-up, since its cold start is a negligible part of it.
LONG_CALL_SECONDS = 0.25
# The samples of one visit are correlated, so many short visits give more information than a few long ones.
_VISIT_SECONDS = 2e-3
_MAX_SAMPLES_PER_VISIT = 2


@dataclass(frozen=True)
class StreamRun:
    """The calls that one stream made in a sustained run."""

    seconds: float
    calls: int
    latencies: Sequence[float]
    rates: list[float | None]  # calls per second in each slice; None where no call ended


@dataclass(frozen=True)
class SustainedRun:
    """The combined result of all the streams in a sustained run."""

    seconds: float
    calls_per_second: float
    latency: Latency
    series: list[tuple[float, float]]  # the end of each slice, and its calls per second
    peak_memory_bytes: int | None = None
    lost_share: float = 0.0  # the share of its time spent waiting for a CPU

    @property
    def is_disturbed(self) -> bool:
        """Whether it lost more CPU time than ordinary interruptions explain."""
        return self.lost_share > BUSY_SHARE


def loop(call: Call, seconds: float, clock: Callable[[], float] = time.perf_counter) -> StreamRun:
    """Repeats `call` for `seconds`, and returns its latencies and its rate in each slice of that time."""
    latencies, stride, calls = array("d"), 1, 0
    counts, busy_seconds = [0] * SLICES, [0.0] * SLICES
    start = last = clock()
    while calls < _MIN_SUSTAINED_CALLS or last - start < seconds:
        call()
        now = clock()
        index = min(int(SLICES * (now - start) / seconds), SLICES - 1)
        counts[index] += 1
        busy_seconds[index] += now - last
        if calls % stride == 0:
            latencies.append(now - last)
            if len(latencies) == _MAX_LATENCIES:
                latencies, stride = latencies[::2], 2 * stride
        calls, last = calls + 1, now
    rates = [count / busy if busy else None for count, busy in zip(counts, busy_seconds, strict=True)]
    return StreamRun(last - start, calls, latencies, rates)


def sustained_run_of(
    loops: Sequence[StreamRun], seconds: float, peak_memory_bytes: int | None = None
) -> SustainedRun:
    """Combines loops that ran side by side, each for `seconds`."""
    ordered = sorted(latency for each in loops for latency in each.latencies)
    percentiles = {f"p{percent}_seconds": quantile(ordered, percent / 100) for percent in (50, 90, 99)}
    by_slice = zip(*(each.rates for each in loops), strict=True)
    return SustainedRun(
        seconds=max(each.seconds for each in loops),
        calls_per_second=sum(each.calls / each.seconds for each in loops),
        latency=Latency(runs=sum(each.calls for each in loops), **percentiles),
        series=[
            (seconds * number / SLICES, sum(filter(None, rates)))
            for number, rates in enumerate(by_slice, 1)
            if all(rates)
        ],
        peak_memory_bytes=peak_memory_bytes,
    )


def cold_copies_needed(call_seconds: float) -> int:
    return math.ceil(_COLD_SAMPLE_SECONDS / call_seconds)


class Sampler:
    """Samples one call, in batches if it is short."""

    def __init__(
        self, timer: Timer, call: Call, canary: Callable[[], float], detector: PreemptionDetector
    ) -> None:
        self._timer = timer
        self._call = call
        self._canary = canary
        self._detector = detector
        self.best_seconds = math.inf
        self._once_seconds = self._twice_seconds = math.inf

    def warm(self) -> None:
        spent_seconds = 0.0
        with self._detector.finding_threads():
            for _ in range(_MAX_WARMUP_BATCHES):
                calls = self._calls_per_batch()
                spent_seconds += calls * self._time_batch(calls)
                if spent_seconds >= _WARMUP_SECONDS:
                    break

    def settle(self, most_seconds: float) -> None:
        """Makes a few more warm-up calls, as many as fit in `most_seconds`."""
        if calls := min(_MAX_SETTLING_CALLS, int(most_seconds / self.best_seconds)):
            self._time_batch(calls)

    def visit(self, fewest_samples: int = 1, warm: bool = True) -> Visit:
        with self._detector.visit() as lost_shares:
            if warm and not LONG_CALL_SECONDS < self.best_seconds < math.inf:
                self.warm()
            calls = self._calls_per_batch()
            count = min(
                _MAX_SAMPLES_PER_VISIT, max(fewest_samples, int(_VISIT_SECONDS / (calls * self.best_seconds)))
            )
            samples, canaries = [], [self._canary()]
            for _ in range(count):
                with self._detector.sample():
                    samples.append(self._time_batch(calls))
                canaries.append(self._canary())
        return Visit(samples, list(map(max, canaries, canaries[1:])), lost_shares)

    def once(self) -> Visit:
        """Makes one warm-up call and takes one sample, which is enough for a deterministic simulator."""
        self._time_batch(1)
        return Visit([self._time_batch(1)], [NO_CANARY])

    def visit_cold(self, evict: Call, copies: Sequence[Call], subtract_overhead: bool = False) -> Visit:
        """Takes one sample with the weights out of cache.

        It evicts the caches, and makes the sampler's own call once to warm everything but the weights. It
        then times one pass over `copies`, each of which has its own weights. With `subtract_overhead`, the
        timer's overhead is subtracted from a short sample.
        """
        evict()
        with self._detector.visit() as lost_shares:
            before = self._canary()
            self._time_batch(1)
            with self._detector.sample():
                seconds = _checked_seconds(self._timer(copies))
            after = self._canary()
        if subtract_overhead and seconds < _SAMPLE_SECONDS:
            seconds -= min(self._timer_overhead_seconds(), _MAX_TIMER_OVERHEAD_SHARE * seconds)
        return Visit([seconds / len(copies)], [max(before, after)], lost_shares)

    def sustain(self, seconds: float) -> float:
        """Repeats the call for `seconds`, and returns the mean seconds per call."""
        calls = self._calls_per_batch()
        batches = loop(lambda: self._time_batch(calls), seconds)
        return batches.seconds / batches.calls / calls

    def _timer_overhead_seconds(self) -> float:
        """Estimates the cost of starting and stopping a device's timer, from timing one call and two."""
        self._once_seconds = min(self._once_seconds, self._timer([self._call]))
        self._twice_seconds = min(self._twice_seconds, self._timer([self._call] * 2))
        return max(2 * self._once_seconds - self._twice_seconds, 0.0)

    def _calls_per_batch(self) -> int:
        return max(1, min(_MAX_CALLS_PER_SAMPLE, math.ceil(_SAMPLE_SECONDS / self.best_seconds)))

    def _time_batch(self, calls: int) -> float:
        seconds = _checked_seconds(self._timer([self._call] * calls)) / calls
        self.best_seconds = min(self.best_seconds, seconds)
        return seconds


def time_canary(canary: Call, clock: Callable[[], float] = time.perf_counter) -> float:
    """Times the canary, a fixed loop that shows CPU slowdowns. The first of its two runs may be cold."""
    start = clock()
    canary()
    middle = clock()
    canary()
    return min(middle - start, clock() - middle)


def _checked_seconds(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise ValueError(f"the backend's clock gave {seconds} seconds")
    return seconds


class CycleCounter:
    """Times calls, and tracks their busy and stalled shares if the backend has cycle counters (an FPGA)."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._seconds = self._busy_seconds = self._stalled_seconds = 0.0

    def time(self, calls: Sequence[Call]) -> float:
        return self.count(lambda: self._backend.time(calls))

    def count(self, timed: Callable[[], float]) -> float:
        """Calls `timed`, which returns its own seconds, and accumulates the counters."""
        before, seconds, after = self._backend.activity(), timed(), self._backend.activity()
        if before and after:
            self._seconds += seconds
            self._busy_seconds += (after.busy_cycles - before.busy_cycles) / after.clock_hertz
            self._stalled_seconds += (after.stalled_cycles - before.stalled_cycles) / after.clock_hertz
        return seconds

    def take_shares(self) -> Shares | None:
        """Returns the shares of all that was timed since the last call, and resets them."""
        seconds, spent = self._seconds, (self._busy_seconds, self._stalled_seconds)
        self._seconds = self._busy_seconds = self._stalled_seconds = 0.0
        return Shares(*(each / seconds for each in spent)) if seconds else None


def mean_shares(parts: Sequence[tuple[float, Shares | None]]) -> Shares | None:
    """Returns the mean of these shares, weighted by their seconds."""
    known = [(seconds, shares) for seconds, shares in parts if shares]
    if not (total := sum(seconds for seconds, _ in known)):
        return None
    return Shares(
        busy=sum(seconds * shares.busy for seconds, shares in known) / total,
        stalled=sum(seconds * shares.stalled for seconds, shares in known) / total,
    )
