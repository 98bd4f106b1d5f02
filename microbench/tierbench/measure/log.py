"""The log of a run: everything that has been measured so far.

It is the only thing that changes during a run. The records are computed from it, and an unfinished results
file holds it as its checkpoint. It is saved only between rounds, so a group's cases share every round even
if the run is resumed.
"""

import contextlib
import platform
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from tierbench.host.limits import LoadMeter
from tierbench.host.sensors.meter import Window
from tierbench.host.sensors.sysfs import Conditions
from tierbench.measure.jobs import JobError, Opened, Prepared, Profile, Shares, Task, Tuned, Visit
from tierbench.measure.scores import Score
from tierbench.measure.worker.sampling import SustainedRun
from tierbench.results.schema import Latency, Power, Scenario, short_digest
from tierbench.results.statistics import MAX_PREEMPTED_SHARE

# Once samples have been dropped, a figure needs the minimum, and extra rounds aim for the wanted number.
_MIN_SAMPLES, _WANTED_SAMPLES = 3, 10


class ResumeError(Exception):
    """Says why a saved run cannot be resumed."""


@dataclass
class Samples:
    """Times in seconds, each with the time of the canary: a fixed loop that shows whether the CPU is slow."""

    seconds: list[float] = field(default_factory=list)
    canaries: list[float] = field(default_factory=list)
    dropped: int | None = None  # the number of preempted samples; None if preemption cannot be detected

    @property
    def is_disturbed(self) -> bool:
        return _too_few(len(self.seconds), self.dropped)

    def add(self, visit: Visit) -> None:
        lost = {index for index, share in enumerate(visit.lost_shares) if share > MAX_PREEMPTED_SHARE}
        self.seconds += [sample for index, sample in enumerate(visit.samples) if index not in lost]
        self.canaries += [canary for index, canary in enumerate(visit.canaries) if index not in lost]
        if visit.lost_shares:
            self.dropped = (self.dropped or 0) + len(lost)


def _too_few(kept: int, dropped: int | None) -> bool:
    """Whether so many samples were preempted that the rest give no trustworthy figure."""
    return bool(dropped) and kept < _MIN_SAMPLES


@dataclass
class Outcome:
    """All that is known of one task so far."""

    error: JobError | None = None
    tuned: Tuned | None = None
    prepared: Prepared | Opened | None = None
    mismatch: str | None = None  # what is wrong with its output
    checked_after_timing: bool = False
    trial_canaries: list[float] = field(default_factory=list)  # from a calibration's visit before the rounds

    # These are filled in during the rounds.
    rounds: int = 0
    visit_seconds: float = 0.0  # the wall time of its last visit
    samples: Samples = field(default_factory=Samples)
    system_samples: Samples = field(default_factory=Samples)  # with input loading and output fetching
    profiles: list[Profile] = field(default_factory=list)
    dropped_profiles: int = 0
    shares: Shares | None = None  # from the visit in which an FPGA engine was busiest
    conditions: list[Conditions] = field(default_factory=list)  # an accelerator's state after each visit
    ops_per_cycle: list[float] = field(default_factory=list)  # from each reading of the clock

    # These are filled in after the rounds, when the task runs alone.
    ran_alone: bool = False
    sustained: SustainedRun | None = None
    # Each reading is paired with the seconds since the sustained run began.
    sustained_conditions: list[tuple[float, Conditions]] = field(default_factory=list)
    scenarios: list[Scenario] = field(default_factory=list)
    score: Score | None = None
    notes: list[str] = field(default_factory=list)
    power_window: Window | None = None
    window_call_seconds: float = 0.0  # the mean time of a call in that window
    window_clocks_hertz: list[float] = field(default_factory=list)  # an accelerator's clock in that window
    power: Power | None = None  # the watts in that window, filled in when the run ends, or why there are none

    @property
    def profiles_are_disturbed(self) -> bool:
        return _too_few(len(self.profiles), self.dropped_profiles)

    def add(self, visit: Visit) -> None:
        self.rounds += 1
        self.samples.add(visit)
        if visit.system:
            self.system_samples.add(visit.system)
        if visit.ops_per_cycle:
            self.ops_per_cycle.append(visit.ops_per_cycle)
        if visit.shares:
            self.shares = max(visit.shares, self.shares or visit.shares)
        if visit.profile and visit.profile.lost_share > MAX_PREEMPTED_SHARE:
            self.dropped_profiles += 1
        elif visit.profile:
            self.profiles.append(visit.profile)

    def add_check(self, mismatch: str | None, after: str) -> None:
        """Records the mismatch from a repeated output check, unless an earlier check failed."""
        if mismatch and not self.mismatch:
            self.mismatch = f"right at first, but after {after} {mismatch}"

    def lacks_samples(self, rounds: int) -> bool:
        """Whether preemption has left too few samples or profiles, so that the task needs extra rounds."""
        wanted = max(_MIN_SAMPLES, min(_WANTED_SAMPLES, rounds))
        kinds = self.samples, self.system_samples
        return self.profiles_are_disturbed or any(
            each.dropped and len(each.seconds) < wanted for each in kinds
        )


@dataclass
class Group:
    """Cases that are in memory together, and are timed in the same rounds as some roof probes.

    Both are listed by task name.
    """

    cases: list[str]
    probes: list[str]
    # A calibration's network names, so a resume can rebuild them.
    models: list[str] = field(default_factory=list)
    budget_seconds: float = 0.0
    rounds: int = 0
    spent_seconds: float = 0.0
    overtime_seconds: float = 0.0  # spent on extra rounds, on top of `spent_seconds`
    finished: bool = False  # it has been timed and checked


def _this_machine() -> str:
    """Identifies this machine without revealing its name."""
    return short_digest(ascii(platform.node()))


@dataclass
class Log:
    __pydantic_config__ = ConfigDict(extra="forbid")

    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by task name
    groups: list[Group] = field(default_factory=list)
    load: LoadMeter = field(default_factory=LoadMeter)
    machine: str = field(default_factory=_this_machine)

    def __getitem__(self, task: Task) -> Outcome:
        return self.outcomes[task.name]

    def add(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self.outcomes.setdefault(task.name, Outcome())

    def without_errors(self, tasks: Iterable[Task]) -> list[Task]:
        """Returns the tasks that have not failed or been skipped."""
        return [task for task in tasks if self[task].error is None]

    @contextlib.contextmanager
    def attempting(self, task: Task) -> Iterator[Outcome]:
        """Yields the task's outcome. A JobError in the block is stored in it, and the run goes on."""
        try:
            yield self[task]
        except JobError as error:
            self[task].error = error

    def to_checkpoint(self) -> dict[str, Any]:
        # Only workers create these, and pydantic 2.7 cannot dump a model whose schema is not yet built.
        Latency.model_rebuild()
        Scenario.model_rebuild()
        # The fallback converts NumPy scalars, which a backend may return.
        return dict(to_jsonable_python(self, fallback=lambda number: number.item()))

    @staticmethod
    def from_checkpoint(checkpoint: object) -> "Log":
        try:
            log = TypeAdapter(Log).validate_python(checkpoint)
        except ValidationError:
            raise ResumeError("its checkpoint is from another version of tierbench, or was altered") from None
        if log.machine != _this_machine():
            raise ResumeError("it was begun on a host of another name")
        return log

    def check_tasks(self, tasks: Iterable[Task]) -> None:
        """Raises ResumeError unless a resumed log has exactly these tasks."""
        names = {task.name for task in tasks}
        grouped = {name for group in self.groups for name in (*group.cases, *group.probes)}
        if self.outcomes.keys() != names or not grouped <= names:
            raise ResumeError("its cases and probes are not those that this machine would run now")
