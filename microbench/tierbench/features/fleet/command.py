"""`fleet`: runs a suite on every host of a cluster, or splits it between them."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tierbench.errors import InputError
from tierbench.features.fleet import cluster
from tierbench.features.fleet.dispatch import Dispatcher, Task, Tracker
from tierbench.features.fleet.document import Fleet, FleetHost
from tierbench.features.fleet.jobs import job_of, shards
from tierbench.features.fleet.output import MERGED_FILE, SUMMARY_FILE, OutputFolder, merged
from tierbench.features.fleet.summary import summary
from tierbench.features.settings import OnProgress
from tierbench.measure.cases import now
from tierbench.measure.models import ModelChoice, PathLike
from tierbench.measure.request import Progress
from tierbench.reading import noted_inputs

_MAX_LOCAL_NODES = 16
_MAX_SECONDS = 1_000_000
_DEFAULT_STALL_SECONDS = 1800.0  # twice what building a simulator may take


def fleet(
    suite: str = "kernels",
    *models: ModelChoice,
    scheduler: PathLike | None = None,
    local: int | None = None,
    shard: bool = False,
    hosts: Sequence[str] = (),
    workers: int = 1,
    slower_percent: float = 10.0,
    patience_seconds: float = 60.0,
    stall_seconds: float | None = None,
    output: PathLike = "fleet",
    progress: OnProgress = None,
    **keywords: Any,
) -> Fleet:
    """Run `roofs`, `kernels`, `network` or `calibrate`, with its models and keywords, on a cluster's hosts.

    `scheduler` is a Dask scheduler's address or file; `local` instead starts that many nodes on this machine.
    Each host runs the whole suite or, with `shard`, a part of it. `hosts` are glob patterns of host names,
    and `workers` is how many Dask workers to wait for. A host is given up after `patience_seconds` without an
    answer, or `stall_seconds` without progress. The folder `output` gets each host's results as they arrive,
    and the summary that is returned.
    """
    report_progress, started = progress or (lambda _: None), now()
    job = job_of(suite, models, keywords)
    if stall_seconds is None:
        stall_seconds = min(_DEFAULT_STALL_SECONDS + job.keywords.get("sustain_seconds", 0), _MAX_SECONDS)
    _check_limits(workers, slower_percent, patience_seconds, stall_seconds)
    if shard:
        shards(job, 1)  # to refuse a job that cannot be split before any host is contacted
    connection = _open_cluster(scheduler, local, patience_seconds)
    folder = OutputFolder(Path(output), [*noted_inputs(), *job.files.values()])
    report_progress(Progress("finding the hosts", 0))
    with folder.locked(), connection as opened:
        members = cluster.find_hosts(opened, workers, hosts)
        usable = [member for member in members if not member.failure]
        if shard:
            cluster.require_identical_hosts(usable)
            tasks = [Task(part, None, []) for part in shards(job, len(usable))]
        else:
            tasks = [Task(job, member, []) for member in members]
        tracker = Tracker(tasks, folder)
        try:
            Dispatcher(opened, tracker, stall_seconds).run(usable, report_progress)
        finally:
            found = summary(members, tracker, started, 1 + slower_percent / 100)
            refusals = [host for host in found.fleet if host.status == "refused"]
            if refusals and all(_ran_nothing(host) for host in found.fleet):
                raise InputError(f"{refusals[0].name}: {refusals[0].reason}")
            folder.save(SUMMARY_FILE, found)
            if found.merged_file:
                merged_results = merged([task.results for task in tasks if task.results])
                folder.save(MERGED_FILE, merged_results.model_copy(update={"complete": found.complete}))
    return found


def _ran_nothing(host: FleetHost) -> bool:
    return host.status in ("refused", "unusable", "idle") and not host.file


def _open_cluster(
    scheduler: PathLike | None, local: int | None, patience_seconds: float
) -> contextlib.AbstractContextManager[cluster.Cluster]:
    if scheduler is not None and local is None:
        cluster.require_dask()
        return cluster.connected(cluster.scheduler_address(scheduler), patience_seconds)
    if scheduler is not None or local is None:
        raise InputError(
            "give either --scheduler, with a Dask cluster's address or file, or --local N to try it"
        )
    if not 1 <= local <= _MAX_LOCAL_NODES:
        raise InputError(f"--local must be from 1 to {_MAX_LOCAL_NODES}, not {local}")
    return contextlib.nullcontext(cluster.LocalCluster(local, patience_seconds))


def _check_limits(workers: int, slower_percent: float, patience_seconds: float, stall_seconds: float) -> None:
    if workers < 1:
        raise InputError(f"--workers must be 1 or more, not {workers}")
    if not 0 <= slower_percent < math.inf:
        raise InputError(f"--slower must be a percentage of 0 or more, not {slower_percent}")
    for flag, seconds in (("--patience", patience_seconds), ("--stall", stall_seconds)):
        if not 0 < seconds <= _MAX_SECONDS:
            raise InputError(f"{flag} must be above 0 and at most {_MAX_SECONDS} seconds, not {seconds}")
