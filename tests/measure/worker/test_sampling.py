import pytest

from tierbench.host.preemption import PreemptionDetector
from tierbench.measure.worker.sampling import Sampler, cold_copies_needed, time_canary


def sampler(call_seconds, log, canary=lambda: 1.0):
    """Its clock costs a microsecond to read, and the first call after a pause takes ten times as long."""

    def timer(calls):
        slow_calls = 0 if log else 9
        log.append(list(calls))
        return 1e-6 + (len(calls) + slow_calls) * call_seconds

    return Sampler(timer, "spare", canary, PreemptionDetector())


@pytest.mark.parametrize("call_seconds", [1e-7, 1e-5, 1e-3, 1.0])
def test_samples_are_warm_and_free_of_the_clocks_cost(call_seconds):
    visit = sampler(call_seconds, []).visit()
    assert visit.samples
    assert visit.samples == pytest.approx([call_seconds] * len(visit.samples), rel=0.01)


@pytest.mark.parametrize(("call_seconds", "later_calls"), [(0.1, 2), (1.0, 1)])
def test_a_call_runs_once_to_warm_and_once_to_be_timed_unless_known_to_be_long(call_seconds, later_calls):
    log = []
    each = sampler(call_seconds, log)
    each.visit()
    assert log == [["spare"], ["spare"]]
    each.visit()
    assert len(log) == 2 + later_calls


def test_a_sample_takes_the_slower_of_the_canaries_around_it():
    canaries = iter([3, 1, 2])
    assert sampler(1e-5, [], lambda: next(canaries)).visit().canaries == [3, 2]


def test_a_cold_sample_evicts_then_warms_on_the_spare_then_times_each_copy_once():
    log = []
    visit = sampler(1e-3, log).visit_cold(lambda: log.append("evict"), ["a", "b"])
    assert log == ["evict", ["spare"], ["a", "b"]]
    assert visit.samples == [pytest.approx(1e-3, rel=0.01)]


def test_only_short_calls_need_several_cold_copies():
    assert cold_copies_needed(1e-3) == 1 < cold_copies_needed(1e-5)


@pytest.mark.parametrize("seconds", [0.0, -1.0, float("nan")])
def test_an_impossible_time_is_an_error(seconds):
    with pytest.raises(ValueError, match="clock gave"):
        Sampler(lambda calls: seconds, "call", lambda: 1.0, PreemptionDetector()).visit()


def test_the_canarys_cold_first_run_is_ignored():
    assert time_canary(lambda: None, iter([0, 7, 9]).__next__) == 2


@pytest.mark.parametrize(("call_seconds", "calls"), [(0.001, 3), (0.04, 2), (0.2, 0)])
def test_settling_takes_a_few_calls_as_far_as_they_fit(call_seconds, calls):
    log = []
    each = sampler(call_seconds, log)
    each.visit()
    del log[1:]
    each.settle(0.1)
    assert sum(map(len, log[1:])) == calls
