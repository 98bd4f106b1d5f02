"""Chooses a product's schedule by timing the most promising few on the GPU, and caches the choice on disk."""

import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

from tierbench_kernels.backend import Call
from tierbench_kernels.backends.cuda.gpu import SOURCES, Gpu
from tierbench_kernels.backends.cuda.product_schedule import Schedule
from tierbench_kernels.code_cache import cache_folder, keep

Trials = Callable[[Sequence[Schedule]], Sequence[Call]]  # gives a call to time for each schedule

MAX_TRIALS = 8
_MAX_COST_RATIO = 4  # a schedule estimated at over this many times the best is not worth compiling
_MAX_COMPILE_SECONDS = 10.0  # per search, so that a slow host stays within a case's time limit
_SAMPLE_SECONDS, _MAX_CALLS_PER_SAMPLE, _SAMPLES = 1e-4, 16, 3
# The choice for each key, so that every copy of a step gets the same one even if the disk cache fails.
_CHOSEN: WeakKeyDictionary[Gpu, dict[str, Schedule]] = WeakKeyDictionary()


def fastest(gpu: Gpu, key: str, rank_schedules: Callable[[], Sequence[Schedule]], trials: Trials) -> Schedule:
    """Returns the fastest schedule. `key` must name everything that the schedules' speed depends on."""
    chosen = _CHOSEN.setdefault(gpu, {})
    if key not in chosen:
        ranked = rank_schedules()
        max_cost = _MAX_COST_RATIO * ranked[0].cost(gpu.card)
        candidates = [each for each in ranked[:MAX_TRIALS] if each.cost(gpu.card) <= max_cost]
        can_search = len(candidates) > 1 and gpu.has_clock
        chosen[key] = _cached_or_searched(gpu, key, candidates, trials) if can_search else ranked[0]
    return chosen[key]


def _cached_or_searched(gpu: Gpu, key: str, candidates: Sequence[Schedule], trials: Trials) -> Schedule:
    """Returns the schedule cached on disk, or else searches.

    Only a complete search is cached, so a later process repeats one that ran out of time or memory.
    """
    card = gpu.card
    facts = (card.name, card.architecture, card.multiprocessors, card.l2_bytes, *gpu.versions().values())
    path = _folder(*facts) / hashlib.sha256(key.encode()).hexdigest()[:32]
    with suppress(OSError, KeyError, UnicodeError):
        return {str(each): each for each in candidates}[path.read_text(encoding="utf-8")]
    loaded = _load_until_deadline(gpu, candidates)
    try:
        seconds = _time_each(gpu, trials(loaded))
    except MemoryError:  # one step may still fit
        return candidates[0]
    best = loaded[seconds.index(min(seconds))]
    if len(loaded) == len(candidates):
        keep(path, str(best).encode())
    return best


@cache
def _folder(*facts: object) -> Path:
    """Returns the cache folder, which changes whenever a kernel or the scheduling code does."""
    sources = [*SOURCES.glob("*.cu*"), *SOURCES.parent.glob("product*.py")]
    return cache_folder("cuda-tiles", map(str, facts), sources)


def _load_until_deadline(gpu: Gpu, candidates: Sequence[Schedule]) -> Sequence[Schedule]:
    deadline = gpu.load_seconds + _MAX_COMPILE_SECONDS
    for count, schedule in enumerate(candidates, 1):
        gpu.load(schedule.kernel)
        if gpu.load_seconds > deadline:
            return candidates[:count]
    return candidates


def _time_each(gpu: Gpu, calls: Sequence[Call]) -> list[float]:
    """Returns each call's time.

    The calls are interleaved, since a GPU that idled while they compiled may still be raising its clock.
    """
    estimates = [max(gpu.time([call]), _SAMPLE_SECONDS / _MAX_CALLS_PER_SAMPLE) for call in calls]
    batches = [
        [call] * math.ceil(_SAMPLE_SECONDS / each) for call, each in zip(calls, estimates, strict=True)
    ]
    rounds = [[gpu.time(batch) / len(batch) for batch in batches] for _ in range(_SAMPLES)]
    return [min(samples) for samples in zip(*rounds, strict=True)]
