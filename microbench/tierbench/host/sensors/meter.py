"""Power meters. The caller marks a time window around its work, and then reads that window's power.

A sensor is just a set of functions that return readings, so sysfs, NVML and a board's rails all fit.
"""

import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tierbench.results.schema import Basis

_SHORTEST_WINDOW_SECONDS = 1.0
_STEPS_IN_A_WINDOW = 10
# Polling at this interval adds little load, and a RAPL counter takes minutes to wrap.
_POLL_SECONDS = 0.1
Series = Sequence[tuple[float, float]]  # (seconds, reading) pairs


class Clock:
    """The system's clocks and timers, in a class so that tests can replace them."""

    def wall(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    @contextlib.contextmanager
    def repeating(self, action: Callable[[], None], period_seconds: float) -> Iterator[None]:
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(period_seconds):
                action()

        thread = threading.Thread(target=repeat, name="power sensor", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


@dataclass
class Window:
    """A period of steady work or of idling. Its length is filled in when it ends, and its power by `read`."""

    start: float  # seconds since the Unix epoch
    seconds: float = 0.0
    watts: float | None = None
    reason: str | None = None  # why there are no watts


class Meter:
    """The base class of meters. Used directly, it stands for a missing sensor, and `reason` says why."""

    name: str | None = None
    covers: str | None = None  # the hardware whose power it measures, in words
    basis: Basis = "measured"
    step_seconds = 0.0  # the time between updates of the reading

    def __init__(self, clock: Clock | None = None, reason: str | None = None) -> None:
        self.clock = clock or Clock()
        self.reason = reason

    @property
    def window_seconds(self) -> float:
        """How long to repeat the work for one reading. It grows if the sensor updates slower than stated."""
        return max(_SHORTEST_WINDOW_SECONDS, _STEPS_IN_A_WINDOW * self.step_seconds)

    @contextlib.contextmanager
    def window(self) -> Iterator[Window]:
        window, start = Window(self.clock.wall(), reason=self.reason), self.clock.monotonic()
        try:
            yield window
        finally:
            window.seconds = self.clock.monotonic() - start

    def idle(self) -> Window:
        with self.window() as window:
            if self.reason is None:
                self.clock.sleep(self.window_seconds)
        return window

    def read(self, window: Window) -> Window:
        """Returns the window with its watts set. A sensor has set them already; a log is read only now."""
        return window

    def _set_watts(self, window: Window, watts: float | None) -> None:
        if watts is None:
            window.reason = f"{self.name} gave too few fresh readings in {window.seconds:.3g} s"
        elif watts <= 0:
            window.reason = f"{self.name} read {watts:.3g} W, which cannot be right"
        else:
            window.watts = watts


def gauge_watts(watts: Series, start: float, step_seconds: float) -> float | None:
    """Averages evenly spaced readings, skipping the first update interval, which reflects earlier work."""
    fresh = [reading for seconds, reading in watts if seconds >= start + step_seconds]
    return statistics.fmean(fresh) if len(fresh) >= 2 else None


def counter_watts(joules: Series) -> float | None:
    """Returns an energy counter's mean slope.

    If the counter updates less often than it was read, only the time from its first update to its last is
    used.
    """
    steps = counter_steps(joules)
    span = joules if len(steps) == len(joules) - 1 else steps
    if len(span) < 2 or span[-1][0] <= span[0][0]:
        return None
    return (span[-1][1] - span[0][1]) / (span[-1][0] - span[0][0])


def counter_steps(joules: Series) -> Series:
    """Returns the readings at which an energy counter's value changed."""
    return [after for before, after in itertools.pairwise(joules) if after[1] != before[1]]


@dataclass(frozen=True)
class Counter:
    joules: Callable[[], float]
    wrap_joules: float | None = None


@dataclass(frozen=True)
class Sensor:
    """A set of energy counters and power gauges.

    They are summed, so none may include another. Reading one may raise OSError.
    """

    name: str
    covers: str
    step_seconds: float  # the time between updates of the reading
    counters: tuple[Counter, ...] = ()
    gauges: tuple[Callable[[], float], ...] = ()  # in watts

    def read(self) -> list[float]:
        return [counter.joules() for counter in self.counters] + [watts() for watts in self.gauges]

    def fault(self) -> str | None:
        """Returns why the sensor cannot be read, or None if it can."""
        try:
            self.read()
        except OSError as error:
            return _describe_read_error(self.name, error)
        return None


class SensorMeter(Meter):
    def __init__(self, sensor: Sensor, clock: Clock | None = None) -> None:
        super().__init__(clock)
        self._sensor = sensor
        self.name, self.covers, self.step_seconds = sensor.name, sensor.covers, sensor.step_seconds

    @contextlib.contextmanager
    def window(self) -> Iterator[Window]:
        polls: list[tuple[float, list[float]]] = []

        def poll() -> None:
            try:
                polls.append((self.clock.monotonic(), self._sensor.read()))
            except OSError as error:
                window.reason = window.reason or _describe_read_error(self._sensor.name, error)

        with super().window() as window:
            poll()
            with self.clock.repeating(poll, _POLL_SECONDS):
                yield window
            poll()
        if not window.reason:
            self._set_watts_from_polls(window, polls)

    def _set_watts_from_polls(self, window: Window, polls: list[tuple[float, list[float]]]) -> None:
        times, readings = zip(*polls, strict=True)
        channels = [list(zip(times, channel, strict=True)) for channel in zip(*readings, strict=True)]
        counters = self._sensor.counters
        parts = [gauge_watts(gauge, times[0], self.step_seconds) for gauge in channels[len(counters) :]]
        if counters:
            joules = _cumulative_joules(counters, channels)
            if joules is None:
                window.reason = f"{self.name}'s counter was reset while it was read"
                return
            steps = len(counter_steps(joules))
            if 0 < steps < len(polls) - 2:  # the last poll may come just after the one before
                self.step_seconds = max(self.step_seconds, window.seconds / steps)
            parts.append(counter_watts(joules))
        known = [part for part in parts if part is not None]
        self._set_watts(window, sum(known) if len(known) == len(parts) else None)


def _cumulative_joules(
    counters: tuple[Counter, ...], channels: list[list[tuple[float, float]]]
) -> Series | None:
    """Returns the total joules used up to each poll, or None if a counter that cannot wrap went down."""
    gains = [0.0] * len(channels[0])
    for counter, channel in zip(counters, channels, strict=False):
        for index, ((_, before), (_, after)) in enumerate(itertools.pairwise(channel), 1):
            if after < before:
                if counter.wrap_joules is None:
                    return None
                after += counter.wrap_joules
            gains[index] += after - before
    return list(zip((seconds for seconds, _ in channels[0]), itertools.accumulate(gains), strict=True))


def _describe_read_error(name: str, error: OSError) -> str:
    if isinstance(error, PermissionError) and error.filename:
        path = Path(error.filename)  # the same file of every other zone is unreadable too
        files = path.parent.parent / "*" / path.name
        # Precise power readings can leak secrets, so the advice gives access to this user only.
        return f"{name} may not be read by this user; allow it with `sudo chown $(id -u) {files}`"
    cause = ": ".join(map(str, filter(None, (error.filename, error.strerror or error))))
    return f"{name} cannot be read ({cause}); check its driver"
