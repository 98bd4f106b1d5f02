import sys
import time

import pytest

from tierbench.errors import InputError
from tierbench.runtimes import loadgen
from tierbench.runtimes.loadgen import SCENARIOS, run_loadgen

BATCHES = [["a"], ["b"], ["c"]]


class Recorder:
    def __init__(self, seconds=0.0, fails_after=None):
        self.seen, self.seconds, self.fails_after = [], seconds, fails_after

    def run(self, inputs):
        if len(self.seen) == self.fails_after:
            raise RuntimeError("the device is gone")
        self.seen.append(inputs[0])
        time.sleep(self.seconds)


@pytest.fixture
def expect(monkeypatch):
    """Sets the speed that LoadGen is told to expect, so that the session sees LoadGen's runs alone."""
    pytest.importorskip("mlperf_loadgen")
    return lambda rate: monkeypatch.setattr(loadgen, "_expected_rate", lambda *_: rate)


def test_single_stream(expect, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "audit.config").write_text("*.*.mode = 1\n")  # would switch LoadGen to its accuracy mode
    expect(2000)
    session = Recorder(0.001)
    result = run_loadgen(session, BATCHES, "SingleStream", 0.5)
    assert result.inputs == len(session.seen)
    assert result.valid == (result.inputs >= 64) == (not result.reason)
    assert set(session.seen) == {"a", "b", "c"}
    assert 0.001 <= result.p50_seconds <= result.p90_seconds <= result.p99_seconds
    assert [path.name for path in tmp_path.iterdir()] == ["audit.config"]
    assert capfd.readouterr() == ("", "")


def test_offline_counts_every_input_of_a_batch(expect):
    expect(1000)
    session = Recorder(0.001)
    result = run_loadgen(session, BATCHES, "Offline", 0.1, batch=8)
    assert (result.valid, result.reason, result.p90_seconds) == (True, None, None)
    assert result.inputs == 8 * len(session.seen)
    assert result.inputs / result.inputs_per_second >= 0.1 and result.inputs_per_second < 8 / 0.001


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_speed_is_found_without_being_told(scenario):
    pytest.importorskip("mlperf_loadgen")
    session = Recorder(0.001)
    assert 0 < run_loadgen(session, BATCHES, scenario, 0.1).inputs < len(session.seen)


def test_a_test_that_ends_early_is_run_again_with_more_work(expect):
    expect(8)  # with the margins, three samples
    session = Recorder(0.001)
    result = run_loadgen(session, BATCHES, "Offline", 0.3)
    assert len(session.seen) == 3 + result.inputs


def test_too_few_queries_are_invalid_with_a_reason(expect):
    expect(50)
    result = run_loadgen(Recorder(0.02), BATCHES, "SingleStream", 0.05)
    assert not result.valid
    assert "needs 64 queries" in result.reason


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_failure_is_raised_once_loadgen_has_finished(expect, scenario):
    expect(1000)
    with pytest.raises(RuntimeError, match="the device is gone"):
        run_loadgen(Recorder(fails_after=1), BATCHES, scenario, 0.5)


def test_a_missing_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlperf_loadgen", None)
    with pytest.raises(InputError, match=r"pip install 'tierbench\[mlperf\]'"):
        run_loadgen(Recorder(), BATCHES, "Offline", 1)
