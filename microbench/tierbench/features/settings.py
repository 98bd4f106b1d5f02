"""Defines the keywords that every measuring command takes, and its time budget."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypedDict

from tierbench.measure.models import PathLike
from tierbench.measure.request import CpuChoice, Progress, ThreadCount

OnProgress: TypeAlias = Callable[[Progress], None] | None


class Settings(TypedDict, total=False):
    threads: Sequence[ThreadCount]  # counts or "all"; the default is all
    cpus: CpuChoice  # the only CPUs to use, given as numbers or as text such as "0-3,8"
    meter: PathLike | None  # an external power meter's CSV log, in place of the machine's own sensors
    timeout_seconds: float  # a case that takes longer counts as hung
    seed: int


def checked(settings: Settings) -> Settings:
    """Returns the settings, or raises TypeError for an unknown keyword.

    Python does not enforce a TypedDict's keys, and an unknown one could set a request's internal fields.
    """
    if unknown := settings.keys() - Settings.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return settings


def budget(given_seconds: float | None, default_seconds: float, default_rounds: int) -> dict[str, Any]:
    """Returns a request's time budget. Only the default one is extended to reach `default_rounds`."""
    if given_seconds is None:
        return {"budget_seconds": default_seconds, "fewest_rounds": default_rounds}
    return {"budget_seconds": given_seconds}
