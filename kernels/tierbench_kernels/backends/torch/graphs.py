"""Captures PyTorch's work on a card as a CUDA graph that times itself.

The events are nodes of the graph, so their times leave out the host, and the card need not be kept busy
while the host queues the work. A kernel that spun for that would add to the energy of what is measured.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Generic, TypeVar

import torch

from tierbench_kernels.backend import Call

_Result = TypeVar("_Result")
_TRIAL_CALLS = 4
_TRIAL_REPLAYS = 3


class TimedWork(Generic[_Result]):
    """GPU work that is launched from the host on each run, and timed by CUDA events.

    `work` receives a function `mark`, which it calls at the end of each interval to be timed.
    """

    result: _Result  # what the last run returned

    def __init__(self, index: int, work: Callable[[Call], _Result]) -> None:
        self._index, self._work = index, work
        self._events: list[torch.cuda.Event] = []

    def replay(self) -> None:
        with torch.cuda.device(self._index):
            self._start(external=False)

    def _start(self, external: bool) -> None:
        def mark() -> None:
            self._events.append(torch.cuda.Event(enable_timing=True, external=external))
            self._events[-1].record()

        self._events.clear()
        mark()
        self.result = self._work(mark)

    def seconds(self) -> list[float]:
        """Runs the work, and returns the time of each marked interval."""
        self.replay()
        torch.cuda.synchronize(self._index)
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(self._events)]


class TimedGraph(TimedWork[_Result]):
    """Work that is captured once as a CUDA graph.

    Capturing runs nothing, and every replay writes to the same `result`.

    The work must have run before, so that cuDNN has chosen its kernels.
    """

    def __init__(self, index: int, work: Callable[[Call], _Result]) -> None:
        super().__init__(index, work)
        self._graph = torch.cuda.CUDAGraph()
        with _capturing(self._graph, index):
            self._start(external=True)

    def replay(self) -> None:
        self._graph.replay()


def graph_of(index: int, calls: Sequence[Call]) -> TimedGraph[None]:
    """Captures these calls in sequence, as one timed interval."""

    def work(mark: Call) -> None:
        for call in calls:
            call()
        mark()

    return TimedGraph(index, work)


def trial_seconds(index: int, call: Call) -> float:
    """Quickly measures a call's time on the GPU, for choosing between ways to do the same work."""
    call()
    graph = graph_of(index, [call] * _TRIAL_CALLS)
    return min(sum(graph.seconds()) for _ in range(_TRIAL_REPLAYS)) / _TRIAL_CALLS


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, index: int) -> Iterator[None]:
    """Captures into `graph`.

    Unlike `torch.cuda.graph`, it restores the current stream if the capture fails.
    """
    torch.cuda.synchronize(index)
    torch.cuda.empty_cache()  # only this frees the memory of graphs that are gone
    collecting = gc.isenabled()
    gc.disable()  # freeing another graph would end the capture
    # cuBLAS's workspace must lie in this graph's own memory, or destroying another graph could free it.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.cuda.stream(torch.cuda.Stream(index)):
            graph.capture_begin()
            try:
                yield
            finally:
                graph.capture_end()
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if collecting:
            gc.enable()
