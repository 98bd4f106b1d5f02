"""Chooses a problem's schedule: the winner of a search, which is cached on disk, or else the default."""

import json
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tierbench_kernels.backend import Call
from tierbench_kernels.backends.host import aligned_empty
from tierbench_kernels.backends.tvm.library import digest
from tierbench_kernels.backends.tvm.pipeline import Pipeline
from tierbench_kernels.backends.tvm.schedule import Schedule, Tile, hand_schedule
from tierbench_kernels.code_cache import keep
from tierbench_kernels.reference import answer, random_operands

_SAMPLE_SECONDS = 0.002
_TRIAL_SAMPLES = 5
_FINALISTS = 3
_FINAL_ROUNDS = 20
_MIN_SPEEDUP = 1.01  # a smaller speedup over the default schedule is noise


class Choice(NamedTuple):
    schedule: Schedule
    origin: str
    tune_seconds: float = 0.0


class Tuner:
    def __init__(self, trials: int) -> None:
        self._trials = trials
        self._failed: set[Path] = set()

    def choose(self, pipeline: Pipeline) -> Choice:
        """Returns the problem's schedule.

        It searches only if asked for more trials than the cached search had.
        """
        case = repr((pipeline.problem, pipeline.pool.threads))
        path = pipeline.library.folder / f"schedule-{digest(case.encode())}.json"
        hand = hand_schedule(pipeline.layout, pipeline.op)
        best, trials = _load(path) or (hand, 0)
        seconds = 0.0
        if self._trials > trials and path not in self._failed:
            start = time.perf_counter()
            try:
                best = _tune(pipeline, self._trials, [hand] if best == hand else [hand, best])
                _save(path, best, self._trials)
            except Exception as error:  # TVM and XGBoost raise errors of many types
                self._failed.add(path)
                warnings.warn(f"tvm: the search for {pipeline.problem} failed: {error}", stacklevel=1)
            seconds = time.perf_counter() - start
        origin = "hand" if best == hand else "tuned"
        return Choice(best, f"{origin} (search failed)" if path in self._failed else origin, seconds)


def _tune(pipeline: Pipeline, trials: int, incumbents: list[Schedule]) -> Schedule:
    """Searches, and returns the fastest of the search's best schedules and the `incumbents`.

    They are timed again in interleaved rounds, since the search's own timings were taken far apart.
    """
    from tierbench_kernels.backends.tvm.search import search

    problem = pipeline.problem
    inputs, constants = random_operands(problem, seed=0)
    expected = answer(problem, inputs, constants)
    output = aligned_empty(problem.output.shape, problem.output.element.dtype)

    def sampler(schedule: Schedule) -> Callable[[], float]:
        call = pipeline.build(schedule, constants)[0](inputs, output)
        output.view(np.uint8).fill(0x7F)  # or the last candidate's answer would pass for this one's
        call()
        if mismatch := expected.mismatch(output):
            raise ArithmeticError(f"{schedule} is wrong: {mismatch}")
        repeats = math.ceil(_SAMPLE_SECONDS / pipeline.pool.run(partial(_seconds, call, 1)))
        return partial(pipeline.pool.run, partial(_seconds, call, repeats))

    def measure(schedule: Schedule) -> float:
        sample = sampler(schedule)
        return min(sample() for _ in range(_TRIAL_SAMPLES))

    found = search(pipeline.layout, pipeline.op, trials, measure)[:_FINALISTS]
    finalists = {schedule: sampler(schedule) for schedule in (*incumbents, *found)}
    seconds = np.min([[sample() for sample in finalists.values()] for _ in range(_FINAL_ROUNDS)], axis=0)
    seconds[0] /= _MIN_SPEEDUP
    return list(finalists)[int(seconds.argmin())]


def _seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _save(path: Path, schedule: Schedule, trials: int) -> None:
    record = {"schedule": asdict(schedule), "trials": trials}
    keep(path, json.dumps({"digest": digest(json.dumps(record).encode()), **record}).encode())


def _load(path: Path) -> tuple[Schedule, int] | None:
    """Returns a saved schedule and its trials, or None if absent or damaged.

    Kernels trust their block sizes.
    """
    try:
        record = dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        return None
    if record.pop("digest", None) != digest(json.dumps(record).encode()):
        return None
    fields = record["schedule"]
    return Schedule(**fields | {"tile": Tile(**fields["tile"])}), record["trials"]
