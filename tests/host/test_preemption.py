"""How much of a sample went to waiting for a CPU: from invented counters, and from this machine's."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tierbench.host import preemption
from tierbench.host.preemption import Counters, Span, lost_share, preemption_detector

pytestmark = pytest.mark.usefixtures("default_policy")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="hardware: only Linux pins a thread")


def share(ran, waited=0.0, slices=1, sleeps=0, runnable=True, warmed=0.1, later=0.1, spare=1.0):
    """Of a sample of a second, in which thread 1 always ran, and thread 2 did as stated."""
    span = Span(1.0, spare, {1: 1.0, 2: warmed}, {1: 2.0, 2: warmed + ran})
    before = dict.fromkeys((1, 2), Counters(0.0, 0.0, 0, 0, False))
    after = {
        1: Counters(3.0, 0.0, 0, 0, True),
        2: Counters(warmed + ran + later, waited, slices, sleeps, runnable),
    }
    return lost_share(span, before, after)


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        pytest.param({"ran": 1}, 0, id="it spun"),
        pytest.param({"ran": 1, "waited": 5}, 0, id="it waited outside the sample"),
        pytest.param({"ran": 0.99, "waited": 0.01, "slices": 50}, 0.01, id="many short interruptions"),
        pytest.param({"ran": 0.5, "waited": 0.5}, 0.5, id="a rival or a quota"),
        pytest.param({"ran": 0.7, "slices": 0}, 0.3, id="a hypervisor"),
        pytest.param({"ran": 0.2, "sleeps": 9}, 0, id="it slept"),
        pytest.param({"ran": 0.2, "warmed": 0}, 0, id="it was woken late"),
        pytest.param({"ran": 0, "later": 0, "runnable": False}, 0, id="it was not needed"),
        pytest.param({"ran": 0.2, "sleeps": 4000, "slices": 4000, "waited": 0.2}, 0, id="it woke slowly"),
        pytest.param({"ran": 0.2, "sleeps": 9, "waited": 0.3}, 0.3, id="it woke behind a rival"),
        pytest.param({"ran": 0.1, "sleeps": 1, "later": 0}, 0.9, id="it is waiting still"),
        pytest.param({"ran": 0.5, "waited": 0.5, "spare": 0}, 0, id="it waited for its own kind"),
    ],
)
def test_only_waiting_for_others_is_a_loss(story, expected):
    assert share(**story) == pytest.approx(expected, abs=1e-3)


def spin(cpu_seconds=0.03):
    end = time.thread_time() + cpu_seconds
    while time.thread_time() < end:
        pass


def watched(work):
    watch = preemption_detector(1)
    with watch.visit() as shares:
        with watch.finding_threads():
            work()
        with watch.sample():
            work()
    return shares[0]


@pytest.mark.parametrize("has_counters", [True, False])
def test_sleeping_is_no_loss(has_counters, monkeypatch):
    if not has_counters:
        monkeypatch.setattr(preemption, "_has_counters", lambda: False)
    assert any(watched(lambda: time.sleep(0.02)) < 0.05 for _ in range(50))


@on_linux
@pytest.mark.parametrize("has_counters", [True, False])
def test_the_calling_thread_loses_a_rivals_turns(has_counters, rival, monkeypatch):
    monkeypatch.setattr(preemption, "_has_counters", lambda: has_counters)

    def pinned():
        os.sched_setaffinity(threading.get_native_id(), [rival])
        return any(watched(spin) > 0.2 for _ in range(1 if has_counters else 20))

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(pinned).result()


@on_linux
def test_so_does_a_pools_thread_while_the_caller_sleeps(rival):
    with ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, [rival])) as pool:
        assert watched(lambda: pool.submit(spin).result()) > 0.2
