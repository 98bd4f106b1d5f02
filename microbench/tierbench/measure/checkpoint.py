"""Saves the state of an unfinished run, and checks whether another process may resume it.

A checkpoint is taken only between rounds, so a group's cases share every round even across a resume.
"""

import dataclasses
import hashlib
import platform
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from tierbench.graph import numbers_text
from tierbench.host.topology import cpu_list_text
from tierbench.measure.cases.kernels import overhead_task
from tierbench.measure.cases.listing import CaseList
from tierbench.measure.jobs import JobError, Opened, Prepared, Target, Task
from tierbench.measure.placement import chosen_host
from tierbench.measure.records.gather import version
from tierbench.measure.records.power import Metered
from tierbench.measure.request import Request
from tierbench.measure.schedules.rounds import Outcome, Rounds, Spell
from tierbench.measure.schedules.sustained import SustainedResult, SustainedSchedule
from tierbench.models.spec import ModelSpec
from tierbench.results import BackendEntry, Host, Results
from tierbench.results.paths import without_paths
from tierbench.results.schema import short_digest
from tierbench.runtimes import SessionFacts

_CHEAP_SECONDS = 0.05
_MOST_NAMED = 3
_MEMORY_TOLERANCE = 0.02  # what the kernel keeps for itself varies from boot to boot


class ResumeError(Exception):
    """Says what has changed since a checkpoint was taken."""


@dataclass(frozen=True)
class Stage:
    """Cases that share their rounds: a group by `task_names`, or a calibration's generic networks."""

    members: list[str]
    shift: Sequence[str] = ()


@dataclass(frozen=True)
class Course:
    stages: list[Stage]
    finished: int  # how many stages have been timed and checked
    simulated: Sequence[str] = ()
    warnings: Sequence[str] = ()  # about the finished stages


# These subclasses give pydantic the types that their bases name only in quotes, or that it cannot build.
@dataclass(frozen=True)
class _Opened(Opened):
    facts: SessionFacts


@dataclass
class _Outcome(Outcome):
    error: Annotated[Any, BeforeValidator(lambda pair: pair and JobError(*pair))] = None
    prepared: Prepared | _Opened | None = None


class Checkpoint(BaseModel):
    model_config = ConfigDict(defer_build=True)

    machine: str
    course: Course
    tasks: str  # a digest of all the tasks' names
    outcomes: dict[str, _Outcome]
    solos: dict[str, SustainedResult]  # the sustained results, under the key that saved files use
    metered: dict[str, Metered]
    passed_over: dict[str, str]
    rounds: list[int]
    spent_seconds: float
    under_way: Spell | None
    load_seconds: tuple[float, float]  # offered, and taken by other programs

    def restore(self, case_list: CaseList, rounds: Rounds, sustained: SustainedSchedule) -> dict[str, Task]:
        """Restores the saved state, and returns the run's tasks by name."""
        tasks = {name: task for task, name in task_names(case_list).items()}
        if self.tasks != short_digest(" ".join(sorted(tasks))):
            raise ResumeError("its cases and probes are not those that this machine would run now")
        rounds.outcomes |= {tasks[name]: each for name, each in self.outcomes.items()}
        rounds.rounds, rounds.spent_seconds = self.rounds, self.spent_seconds
        rounds.under_way = self.under_way
        rounds.load_meter.offered_seconds, rounds.load_meter.foreign_seconds = self.load_seconds
        sustained.results |= {tasks[name]: each for name, each in self.solos.items()}
        sustained.log.loaded |= {tasks[name]: each for name, each in self.metered.items()}
        sustained.log.passed_over |= {tasks[name]: each for name, each in self.passed_over.items()}
        return tasks


def take_checkpoint(
    names: dict[Task, str], rounds: Rounds, sustained: SustainedSchedule, course: Course
) -> dict[str, Any]:
    def by_name(by_task: dict[Task, Any]) -> dict[str, Any]:
        return {names[task]: each for task, each in by_task.items()}

    checkpoint = Checkpoint.model_construct(
        machine=this_machine(),
        course=course,
        tasks=short_digest(" ".join(sorted(names.values()))),
        outcomes=by_name(rounds.outcomes),
        solos=by_name(sustained.results),
        metered=by_name(sustained.log.loaded),
        passed_over=by_name(sustained.log.passed_over),
        rounds=rounds.rounds,
        spent_seconds=rounds.spent_seconds,
        under_way=rounds.under_way,
        load_seconds=(rounds.load_meter.offered_seconds, rounds.load_meter.foreign_seconds),
    )
    return {field: _plain(value) for field, value in checkpoint}


def task_names(case_list: CaseList) -> dict[Task, str]:
    """Names that are the same in every process. A network's job is not, as it may hold a temporary path."""
    others = (*case_list.cases, *map(overhead_task, case_list.cases), *case_list.probes)
    texts = {task: ascii(task) for task in others}
    for task, run in case_list.runs.items():
        texts[task] = ascii((task.target, run.model.graph.name, run.key(3, run.model.graph.digest)))
    return {task: short_digest(text) for task, text in texts.items()}


def target_name(target: Target) -> str:
    """A digest, since a selector may hold a path, which the saved file would shorten."""
    return short_digest(ascii(target))


def this_machine() -> str:
    """Identifies this machine without revealing its name."""
    return short_digest(ascii(platform.node()))


def sparingly(
    action: Callable[[], object], clock: Callable[[], float] = time.monotonic, share: float = 0.1
) -> Callable[[], None]:
    """Wraps an action so that it is skipped whenever it would take more than this share of the time."""
    due, last_seconds = 0.0, 0.0

    def act() -> None:
        nonlocal due, last_seconds
        if (start := clock()) >= due:
            action()
            seconds = clock() - start
            usual_seconds, last_seconds = min(seconds, last_seconds), seconds  # ignore one slow call
            due = start + usual_seconds / share if usual_seconds > _CHEAP_SECONDS else 0.0

    return act


def _plain(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], float):  # samples: most of the data
        return list(value)
    if isinstance(value, list | tuple | frozenset):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if dataclasses.is_dataclass(value) or isinstance(value, BaseModel):
        return _plain(vars(value))
    if isinstance(value, JobError):
        return [value.status, value.reason]
    return value.item() if hasattr(value, "item") else value  # a backend may count in NumPy's numbers


def summary_of(command: str, request: Request, precisions: Sequence[str] = ()) -> dict[str, str]:
    """The settings that a resumed run must repeat. --timeout may change, and the host records --cpus."""
    models = [*request.models, *request.runs]
    specs, scorings = [each.spec for each in models], [each.scoring for each in models if each.scoring]
    shapes = [ascii((each.name, each.problem)) for each in request.subjects]
    precisions = [*precisions, *request.roof_precisions, *filter(None, (each.retyped for each in specs))]
    listed: dict[str, Iterable[object]] = {
        "the command": [command],
        "MODEL": [each.graph.name for each in models],
        "--backend": map(_without_folders, request.backends),
        "--precision": precisions or [each.problem.precision for each in request.subjects if not models],
        "--threads": request.threads,
        "--batch": [each.batch for each in specs],
        "--input": [f"{name}={'x'.join(map(str, shape))}" for each in specs for name, shape in each.inputs],
        "--dim": [f"{name}={size}" for each in specs for name, size in each.dims],
        "--value": [f"{name}={numbers_text(value)}" for each in specs for name, value in each.values],
        "--cache": request.caches,
        "--algorithm": request.algorithms,
        "--streams": request.streams,
        "--provider": [request.provider],
        "--loadgen": request.scenarios,
        "--sustain": [request.sustain_seconds and f"{request.sustain_seconds:g}"],
        "--tune": [request.tune_trials or None],
        "--meter": [request.meter and "given"],
        "--budget": [f"{request.budget_seconds:g}"],
        "--seed": [request.seed],
        "the fewest rounds": [request.fewest_rounds],
        "--preprocess": [each.preprocessing for each in scorings],
        "the data's digest": [each.dataset.digest for each in scorings],
        "the model's digest": [each.graph.digest[:12] for each in models],
        "the external weights' digest": _external_digests(dict.fromkeys(each.model for each in specs)),
        "the list of shapes": [f"{len(shapes)} with digest {short_digest(''.join(shapes))}"]
        if shapes
        else [],
    }
    texts = {name: [str(each) for each in values if each is not None] for name, values in listed.items()}
    return {name: ", ".join(dict.fromkeys(words)) for name, words in texts.items() if words}


def check_request(earlier: Results, summary: Mapping[str, str], request: Request) -> None:
    """Raises ResumeError if the host or the request has changed. It starts no worker."""
    if not earlier.request or earlier.host is None or not (earlier.complete or earlier.checkpoint):
        raise ResumeError("it does not record the command that wrote it")
    host = chosen_host(request.cpus, request.threads)
    then_bytes, now_bytes = earlier.host.memory_bytes or 0, host.memory_bytes or 0
    if abs(now_bytes - then_bytes) <= _MEMORY_TOLERANCE * then_bytes:
        host = host.model_copy(update={"memory_bytes": earlier.host.memory_bytes})
    _check_same(
        {**_host_facts(earlier.host), "tierbench": earlier.version, **earlier.request},
        {**_host_facts(host), "tierbench": version(), **summary},
    )


def check_backends(earlier: Results, backends: Sequence[BackendEntry]) -> None:
    _check_same(_backend_facts(earlier.backends), _backend_facts(backends))


def _external_digests(models: Iterable[str]) -> Iterator[str]:
    """Digests of external weight files, which a graph's own digest does not cover."""
    for model in models:
        for store in ModelSpec(model).format.weight_files().values():
            digest = hashlib.sha256()
            with store.open("rb") as file:
                for piece in iter(partial(file.read, 2**20), b""):
                    digest.update(piece)
            yield digest.hexdigest()[:12]


def _host_facts(host: Host) -> dict[str, str]:
    return {
        "the host's CPU": f"{host.cpu} ({host.machine})",
        "the host's system": host.system,
        "the host's memory": f"{(host.memory_bytes or 0) // 10**6:,} MB",
        "the host's CPU count": str(host.logical_cpus),
        "the list of usable CPUs": cpu_list_text(host.cpus),
        "the number of usable threads": str(host.threads),
        "Python": host.python,
    }


def _backend_facts(backends: Sequence[BackendEntry]) -> dict[str, str]:
    facts = {}
    for each in without_paths(backends):
        where = " ".join(filter(None, ("on", each.device, each.isa)))
        spec = _without_folders(each.spec)
        facts[f"backend {spec}"] = where if each.available else "unavailable"
        facts |= {f"{spec}'s {name}": number for name, number in each.versions.items()}
    return facts


def _without_folders(spec: str) -> str:
    """A selector may name a file, whose folders a results file does not keep."""
    return re.sub(r":.*/", ":", spec)


def _check_same(then: Mapping[str, str], now: Mapping[str, str]) -> None:
    changes = [
        f"{name} was {then.get(name, 'absent')} and is now {now.get(name, 'absent')}"
        for name in {**then, **now}
        if then.get(name) != now.get(name)
    ]
    if changes:
        more = len(changes[_MOST_NAMED:])
        raise ResumeError("; ".join([*changes[:_MOST_NAMED], *[f"and {more} more"] * bool(more)]))
