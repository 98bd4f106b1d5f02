"""What every measuring command shares: its settings, and the way from an order to its results."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from tierbench.api.keeping import Keeper
from tierbench.measure.rounds import Progress
from tierbench.measure.sensors import open_meter
from tierbench.measure.workers import Crew
from tierbench.results import Results
from tierbench.tiers.agenda import make_agenda
from tierbench.tiers.models import PathLike
from tierbench.tiers.order import Order
from tierbench.tiers.placement import CpuChoice, ThreadCount
from tierbench.tiers.session import run_agenda
from tierbench.tiers.survey import make_survey

OnProgress: TypeAlias = Callable[[Progress], None] | None


class Settings(TypedDict, total=False):
    threads: Sequence[ThreadCount]  # counts or "all", which is also what none means
    cpus: CpuChoice  # narrows the run to these, given as numbers or as text such as "0-3,8"
    meter: PathLike | None  # an external power meter's CSV log, in place of the machine's own sensors
    timeout_seconds: float  # when a case counts as hung
    seed: int


def checked(settings: Settings) -> Settings:
    """Python does not hold keywords to their annotation, and the rest of an order is not for callers."""
    if unknown := settings.keys() - Settings.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return settings


def budget(given_seconds: float | None, default_seconds: float, default_rounds: int) -> dict[str, Any]:
    """The default budget stretches to its rounds, and one that is given does not."""
    if given_seconds is None:
        return {"budget_seconds": default_seconds, "fewest_rounds": default_rounds}
    return {"budget_seconds": given_seconds}


def measure(command: str, order: Order, progress: OnProgress, keeper: Keeper) -> Results:
    with keeper.keeping(command, order):
        if keeper.finished:
            return keeper.finished
        tell = progress or (lambda _: None)
        meter = open_meter(None if order.meter is None else Path(order.meter))
        with Crew(order.seed, order.timeout_seconds) as crew:
            tell(Progress("starting workers", 0))
            agenda = make_survey(crew, order) if order.is_survey else make_agenda(crew, order)
            save = keeper.save if keeper.paths else None
            return keeper.save(run_agenda(crew, agenda, meter, tell, save, keeper.begin(agenda)))
