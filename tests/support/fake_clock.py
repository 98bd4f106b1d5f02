"""Time that passes only when something sleeps."""

import contextlib

from tierbench.host.sensors.meter import Clock

EPOCH = 1_772_539_200.0  # 2026-03-03 12:00:00 UTC


class FakeClock(Clock):
    """`on_tick` is given the seconds so far whenever they move, to keep an invented sensor up to date."""

    def __init__(self, on_tick=lambda seconds: None):
        self._microseconds, self._on_tick, self._repeat = 0, on_tick, None
        on_tick(0.0)

    def monotonic(self):
        return self._microseconds / 1e6

    def wall(self):
        return EPOCH + self.monotonic()

    def sleep(self, seconds):
        end = self._microseconds + round(seconds * 1e6)
        while self._repeat and self._due < end:
            action, period = self._repeat
            self._move(self._due)
            self._due += period
            action()
        self._move(end)

    @contextlib.contextmanager
    def repeating(self, action, period_seconds):
        self._repeat = action, round(period_seconds * 1e6)
        self._due = self._microseconds + self._repeat[1]
        yield
        self._repeat = None

    def _move(self, microseconds):
        self._microseconds = microseconds
        self._on_tick(self.monotonic())


def energy_over(meter, seconds=None):
    with meter.window() as window:
        meter.clock.sleep(meter.window_seconds if seconds is None else seconds)
    return meter.read(window)
