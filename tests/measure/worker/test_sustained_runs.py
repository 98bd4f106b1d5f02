import sys

import numpy as np
import pytest

from tierbench.host.sensors.sysfs import Conditions
from tierbench.measure.records.networks import sustained
from tierbench.measure.worker import sampling
from tierbench.measure.worker.network import ResidentMemory
from tierbench.measure.worker.sampling import SLICES, sustained_run_of


def loop(call_seconds, seconds):
    """`call_seconds` is a function of the time and the call's number."""
    now, calls = 0.0, 0

    def call():
        nonlocal now, calls
        now, calls = now + call_seconds(now, calls), calls + 1

    return sampling.loop(call, seconds, lambda: now)


def test_the_tail_shows_in_the_percentiles_and_the_throughput():
    run = sustained_run_of([loop(lambda _, call: 0.021 if call % 20 == 19 else 0.001, 40)], 40)
    latency = run.latency
    assert (latency.p50_seconds, latency.p90_seconds, latency.p99_seconds) == pytest.approx(
        (0.001, 0.001, 0.021)
    )
    assert run.calls_per_second == pytest.approx(500, rel=0.01)


def test_streams_add_up():
    run = sustained_run_of([loop(lambda *_: 0.01, 4), loop(lambda *_: 0.02, 4)], 4)
    assert run.calls_per_second == pytest.approx(150)
    assert [rate for _, rate in run.series] == pytest.approx([150] * SLICES)


def test_a_call_longer_than_the_run_still_runs_a_few_times():
    run = sustained_run_of([loop(lambda *_: 2, 1)], 1)
    assert (run.latency.runs, run.seconds, run.series) == (3, 6, [(1, 0.5)])


def test_kept_latencies_are_bounded_and_span_the_whole_run(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_LATENCIES", 64)
    done = loop(lambda _, call: 1 + (call >= 500), 1500)
    assert (done.calls, len(done.latencies) < 64) == (1000, True)
    assert np.mean(done.latencies) == pytest.approx(1.5, abs=0.05)


def test_throttling_shows_as_a_steady_state_below_the_burst():
    run = sustained_run_of([loop(lambda now, _: 0.01 if now < 20 else 0.02, 100)], 100)
    readings = [(at, Conditions("ondemand", None, 2e9, 40 + min(at, 30))) for at in range(0, 100, 5)]
    found = sustained(run, 4, readings)
    assert (found.burst_inputs_per_second, found.steady_inputs_per_second) == pytest.approx((400, 200))
    assert (found.governor, found.power_mode, found.start_celsius, found.peak_celsius) == (
        "ondemand",
        None,
        40,
        70,
    )
    assert (found.series[3].at_seconds, found.series[3].celsius) == (10, 50)


@pytest.mark.skipif(sys.platform != "linux", reason="hardware: only Linux keeps a peak that can be reset")
def test_peak_memory_counts_what_is_held_and_what_passes_but_not_loading():
    residency = ResidentMemory()
    held = np.ones(40_000_000, np.uint8)
    np.ones(200_000_000, np.uint8)
    residency.reset_peak()
    np.ones(60_000_000, np.uint8)
    assert residency.peak_bytes() == pytest.approx(held.size + 60e6, rel=0.15)
