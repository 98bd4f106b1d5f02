"""Who does which job, and what has come back. Each result is on disk as soon as it is known here."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from threading import RLock

from tierbench.analysis.merging import from_host, merged
from tierbench.measure.rounds import Progress
from tierbench.results import Results
from tierbench.tiers.fleet.cluster import HostError
from tierbench.tiers.fleet.folder import Folder
from tierbench.tiers.fleet.roster import Member
from tierbench.tiers.fleet.suite import Job

_MOST_ATTEMPTS = 3  # so that a shard that kills its host does not kill them all


@dataclass
class Attempt:
    job: Job
    member: Member
    running: bool = True
    done: float = 0.0  # of its present phase
    results: Results | None = None
    error: HostError | None = None

    @property
    def finished(self) -> bool:
        return not self.running and self.error is None


@dataclass(frozen=True)
class Duty:
    job: Job
    owner: Member | None  # a shard has none
    attempts: list[Attempt]

    @property
    def finished(self) -> bool:
        return any(attempt.finished for attempt in self.attempts)

    @property
    def running(self) -> bool:
        return any(attempt.running for attempt in self.attempts)

    @property
    def results(self) -> Results | None:
        """Of the attempt that got furthest."""
        found = [attempt.results for attempt in self.attempts if attempt.results]
        return max(found, key=lambda results: (results.complete, results.measured_seconds), default=None)

    def is_open_to(self, member: Member) -> bool:
        spent = self.finished or len(self.attempts) >= _MOST_ATTEMPTS
        return not spent and (self.owner is None or self.owner is member)


class Ledger:
    def __init__(self, duties: Sequence[Duty], folder: Folder) -> None:
        self.duties, self._folder = duties, folder
        self.attempts: dict[str, list[Attempt]] = defaultdict(list)  # by host
        self._lock = RLock()

    def assign(self, member: Member) -> Attempt | None:
        with self._lock:
            for duty in self.duties:
                if duty.is_open_to(member) and not duty.running:
                    duty.attempts.append(attempt := Attempt(duty.job, member))
                    self.attempts[member.name].append(attempt)
                    return attempt
        return None

    def may_need(self, member: Member) -> bool:
        """Whether it is sound, and some work is left that it could yet be given."""
        with self._lock:
            sound = not any(attempt.error for attempt in self.attempts[member.name])
            return sound and any(duty.is_open_to(member) for duty in self.duties)

    def keep(self, attempt: Attempt, results: Results) -> None:
        timed = any(each.samples for each in results.records) or any(each.samples for each in results.roofs)
        if not (timed or results.complete):
            return  # the save that precedes the first round
        attempt.results = from_host(results, attempt.member.name)
        if so_far := self.results_of(attempt.member):
            self._folder.save_host(attempt.member.name, so_far)

    def close(self, attempt: Attempt, error: HostError | None) -> None:
        with self._lock:
            attempt.error, attempt.running = error, False

    def results_of(self, member: Member) -> Results | None:
        with self._lock:
            parts = [attempt.results for attempt in self.attempts[member.name] if attempt.results]
        return merged(parts) if parts else None

    def progress(self) -> Progress:
        with self._lock:
            finished = sum(duty.finished for duty in self.duties)
            begun = sum(each.done for duty in self.duties for each in duty.attempts if each.running)
        return Progress(f"{finished} of {len(self.duties)} done", (finished + begun) / len(self.duties))
