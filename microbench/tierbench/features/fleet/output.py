"""A fleet's output folder, and the merging of several shards' results into one file."""

import contextlib
import fcntl
import itertools
import logging
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from threading import Lock

from pydantic import BaseModel

from tierbench.errors import InputError
from tierbench.render.sections import grouped
from tierbench.results import Output, Record, Results, Roof, to_json
from tierbench.results.costs import CostModel

SUMMARY_FILE, MERGED_FILE, _HOSTS_FOLDER = "summary.json", "merged.json", "hosts"
_RUN_ENTRIES = (SUMMARY_FILE, MERGED_FILE, _HOSTS_FOLDER)  # everything that a run writes
_LOCK_FILE = ".tierbench-fleet.lock"
_log = logging.getLogger("tierbench")


def host_file(name: str) -> str:
    return f"{_HOSTS_FOLDER}/{name}.json"


class OutputFolder:
    """The output folder. The first write moves an earlier run's files aside, so that two runs never mix."""

    def __init__(self, path: Path, inputs: Iterable[str | Path] = ()) -> None:
        self._path = path
        own = [os.path.realpath(path / name) for name in _RUN_ENTRIES]
        for file in inputs:
            if any(map(Path(os.path.realpath(file)).is_relative_to, own)):
                raise InputError(
                    f"{file}: is an input, but is where the results would be written; choose another -o"
                )
        Output(path / SUMMARY_FILE)  # only to check that the folder can be written
        self._outputs: dict[str, Output] = {}
        self._lock = Lock()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder during a run. Otherwise a second fleet would move its files and mix the runs."""
        lock = self._path / _LOCK_FILE
        with contextlib.ExitStack() as stack:
            try:
                fcntl.flock(stack.enter_context(lock.open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{self._path}: another fleet is writing there; choose another -o") from None
            except OSError:  # some network file systems have no such lock
                pass
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    lock.unlink()

    def save(self, name: str, document: BaseModel) -> None:
        text = to_json(document)
        with self._lock:
            if not self._outputs:
                self._move_earlier_run_aside()
            if name not in self._outputs:
                self._outputs[name] = Output(self._path / name)
            self._outputs[name].write(text)

    def _move_earlier_run_aside(self) -> None:
        if earlier := [path for name in _RUN_ENTRIES if (path := self._path / name).exists()]:
            names = (self._path / f"earlier.{number}" for number in itertools.count(1))
            aside = next(path for path in names if not path.exists())
            try:
                aside.mkdir()
                for path in earlier:
                    path.rename(aside / path.name)
            except OSError as error:
                raise InputError(
                    f"{aside}: cannot be written: {error.strerror}; choose another -o"
                ) from error
            _log.warning("kept the earlier run in %s", aside)


def from_host(results: Results, name: str) -> Results:
    """Marks each record and roof with the host's name, and drops the checkpoint, which is of no use here."""
    marked = {
        field: [each.model_copy(update={"host_name": name}) for each in getattr(results, field)]
        for field in ("records", "roofs", "links", "scaling")
    }
    return results.model_copy(update={**marked, "host_name": name, "request": {}, "checkpoint": None})


def merged(parts: Sequence[Results]) -> Results:
    """Merges the shards' results. Every shard measured the roofs, and the highest of each is kept.

    Each record keeps the bound that its own shard computed.
    """
    if len(parts) == 1:
        return parts[0]
    records: dict[str, Record] = {}
    cost_models: dict[Hashable, CostModel] = {}
    for part in sorted(parts, key=lambda part: not part.complete):
        for record in part.records:
            records.setdefault(record.key, record)
        for model in part.cost_models:
            setup = model.device, model.backend, model.isa, model.provider, model.threads
            cost_models.setdefault((setup, model.precision), model)
    shares = [part.foreign_share for part in parts if part.foreign_share is not None]
    fields = {
        "host_name": parts[0].host_name if len({part.host_name for part in parts}) == 1 else None,
        "started": min(part.started for part in parts),
        "complete": all(part.complete for part in parts),
        "budget_seconds": sum(part.budget_seconds for part in parts),
        "measured_seconds": sum(part.measured_seconds for part in parts),
        "rounds": min(part.rounds for part in parts),
        "foreign_share": max(shares, default=None),
        "warnings": list(dict.fromkeys(warning for part in parts for warning in part.warnings)),
        "roofs": _highest_roofs(roof for part in parts for roof in part.roofs),
        "links": _highest_roofs(roof for part in parts for roof in part.links),
        "records": list(records.values()),
        "cost_models": list(cost_models.values()),
        "networks": [network for part in parts for network in part.networks],
        "decodes": [decode for part in parts for decode in part.decodes],
    }
    return parts[0].model_copy(update=fields)


def roof_identity(roof: Roof) -> Hashable:
    setup = roof.device, roof.accelerator, roof.threads, roof.placement
    return roof.kind, roof.name, roof.source, roof.backend, roof.isa, setup


def _highest_roofs(roofs: Iterable[Roof]) -> list[Roof]:
    groups = grouped(roofs, roof_identity).values()
    return [max(same, key=lambda roof: roof.work_per_second or 0) for same in groups]
