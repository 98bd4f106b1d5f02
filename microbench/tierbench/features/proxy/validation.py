"""`synth --validate`: compares a proxy's time with its workload's, measured here and predicted elsewhere."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tierbench.errors import InputError
from tierbench.features.benchmark.command import default_runtimes
from tierbench.features.predict.command import DeviceChoice, device_files, device_list, read_devices
from tierbench.features.proxy import match
from tierbench.features.proxy.document import CONFIDENCE, Member, Standing, Swap, Trial, Validation
from tierbench.features.proxy.layers import Statistics
from tierbench.features.proxy.view import validation_view
from tierbench.features.saving import check_not_an_input, save_document, selected_files
from tierbench.features.settings import OnProgress, budget
from tierbench.measure.backends import chosen_host
from tierbench.measure.models import Model, PathLike, load_models
from tierbench.measure.request import CpuChoice, Request, ThreadCount
from tierbench.measure.session import BackendRecords, time_side_by_side
from tierbench.render.facts import backend_and_placement, run_facts
from tierbench.results import Output, Record, Results
from tierbench.results.predictions import Prediction
from tierbench.results.statistics import BUSY_SHARE, ESTIMATE_QUANTILE
from tierbench.roofline.device import Device
from tierbench.runtimes.registry import backend_names
from tierbench.wording import plural
from tierbench_kernels.precision import Array

_BUDGET_SECONDS = 30.0
_MIN_ROUNDS = 15
_MIN_BOOTSTRAP_ROUNDS, _RESAMPLES, _BOOTSTRAP_BLOCKS = 5, 2000, 5
_REPORT_SUFFIXES = (".html", ".htm", ".png", ".svg", ".json")

_WeightedModels = Sequence[tuple[Model, float]]


class Validator:
    """Validates a proxy. The constructor checks the settings, so a bad one is refused before the search."""

    def __init__(
        self,
        *,
        backends: Sequence[str] = (),
        threads: Sequence[ThreadCount] = (),
        cpus: CpuChoice = None,
        budget_seconds: float | None = None,
        timeout_seconds: float = 30.0,
        seed: int = 0,
        devices: DeviceChoice | Sequence[DeviceChoice] = (),
        report: PathLike | None = None,
        sources: Iterable[object] = (),
    ) -> None:
        """By default, every runtime is timed on one thread and on all. `report` must not be in `sources`."""
        self.request = Request(
            backends=backends or default_runtimes(),
            threads=threads or [1, "all"],
            cpus=cpus,
            timeout_seconds=timeout_seconds,
            seed=seed,
            **budget(budget_seconds, _BUDGET_SECONDS, _MIN_ROUNDS),
        )
        chosen_host(cpus, self.request.threads)
        for spec in backends:
            if spec.partition(":")[0] not in (*backend_names(), "all"):
                raise InputError(
                    f"--backend: unknown backend {spec!r}; choose from {', '.join(backend_names())}"
                )
        self.devices = read_devices(devices, (), ())[0] if device_list(devices) else []
        self.report: Output | None = None
        if report is not None:
            if Path(report).suffix.lower() not in _REPORT_SUFFIXES:
                raise InputError(f"--report {report}: give a name that ends in .html, .png, .svg or .json")
            check_not_an_input(
                report, [*sources, *device_files(devices), *selected_files(backends)], "--report"
            )
            self.report = Output(report, flag="--report")

    def run(
        self,
        members: _WeightedModels,
        proxy: PathLike,
        scale: float,
        statistics: tuple[Statistics, Statistics],
        absent: Sequence[str] = (),
        progress: OnProgress = None,
    ) -> Validation:
        """Times the proxy beside the workload's models, and predicts both on each device.

        `statistics` holds the workload's and then the proxy's. `absent` names the statistics files that were
        given in place of models.
        """
        [loaded] = load_models([Path(proxy)])
        compared = () if absent else members  # the proxy cannot be compared with part of a workload
        request = replace(self.request, runs=[*(model for model, _ in compared), loaded])
        results, backends = time_side_by_side(request, progress or (lambda _: None))
        standings = [_standing(each, compared, loaded, scale) for each in self.devices if compared]
        found = Validation(
            proxy=Path(proxy).name,
            scale=scale,
            members=[Member(name=model.graph.name, weight=weight) for model, weight in compared],
            absent=list(absent),
            facts=run_facts(results),
            rounds=results.rounds,
            disturbed=(results.foreign_share or 0) > BUSY_SHARE,
            trials=trials(results, backends, compared, loaded, scale),
            standings=standings,
            swaps=swaps_among(standings),
            by_kind=match.bars_by_kind(*statistics),
            by_intensity=match.bars_by_intensity(*statistics),
            warnings=results.warnings,
        )
        save_document(found, self.report, validation_view)
        return found


def trials(
    results: Results, backends: Iterable[BackendRecords], members: _WeightedModels, proxy: Model, scale: float
) -> list[Trial]:
    found = []
    for backend in backends:
        own, records = backend.record(proxy), [(backend.record(model), weight) for model, weight in members]
        label = backend_and_placement(own, results.records)
        found.append(trial_of(label, records, own, scale))
    return found


def trial_of(label: str, members: Sequence[tuple[Record, float]], proxy: Record, scale: float) -> Trial:
    """Compares records from the same rounds. An inexact result keeps its time, and gets a note."""
    named = [*((record.name, record) for record, _ in members), ("the proxy", proxy)]
    faults = {name: f"{name} is {record.status}: {record.reason}" for name, record in named}
    untimed = [faults[name] for name, record in named if record.seconds is None]
    workload_seconds = scaled_seconds = error = None
    if members and all(record.seconds for record, _ in members):
        workload_seconds = sum(weight * (record.seconds or 0) for record, weight in members)
    if proxy.seconds:
        scaled_seconds = scale * proxy.seconds
        error = workload_seconds and scaled_seconds / workload_seconds - 1
    return Trial(
        label=label,
        backend=proxy.backend,
        threads=proxy.threads,
        basis=proxy.basis,
        reason=". Also, ".join(untimed) or None,
        member_seconds=[record.seconds for record, _ in members],
        workload_seconds=workload_seconds,
        proxy_seconds=proxy.seconds,
        scaled_seconds=scaled_seconds,
        error=error,
        error_interval=None if error is None else _error_interval(members, proxy, scale, error),
        notes=[faults[name] for name, record in named if record.status == "inexact"],
    )


def _error_interval(
    members: Sequence[tuple[Record, float]], proxy: Record, scale: float, error: float
) -> tuple[float, float] | None:
    """Returns the error's confidence interval, by a paired block bootstrap, or None with too few rounds.

    Rounds are drawn in blocks, since a slowdown lasts for several rounds.
    """
    rounds = min(record.rounds for record in (proxy, *(record for record, _ in members)))
    if rounds < _MIN_BOOTSTRAP_ROUNDS:
        return None
    length = rounds // _BOOTSTRAP_BLOCKS
    starts = np.random.default_rng(0).integers(rounds, size=(_RESAMPLES, -(-rounds // length), 1))
    drawn = ((starts + np.arange(length)) % rounds).reshape(_RESAMPLES, -1)[:, :rounds]

    def resampled_seconds(record: Record) -> Array:
        by_round = np.array([part.mean() for part in np.array_split(record.samples, rounds)])
        return np.asarray(np.quantile(by_round[drawn], ESTIMATE_QUANTILE, axis=1))

    workload = sum(weight * resampled_seconds(record) for record, weight in members)
    errors = scale * resampled_seconds(proxy) / workload - 1
    low, high = np.quantile(errors, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return min(float(low), error), max(float(high), error)


def _standing(device: Device, members: _WeightedModels, proxy: Model, scale: float) -> Standing:
    own = device.predict(proxy.graph)
    parts = (own.device, own.backend, own.threads and plural(own.threads, "thread"), own.arrangement)
    predictions = [(device.predict(model.graph), weight) for model, weight in members]
    return standing_of(", ".join(str(part) for part in parts if part), predictions, own, scale)


def standing_of(
    device: str, members: Sequence[tuple[Prediction, float]], proxy: Prediction, scale: float
) -> Standing:
    """Compares estimates if every network has one, and otherwise bounds, so a sum never mixes the two."""
    predictions = [*(each for each, _ in members), proxy]
    is_bound = not all(each.estimate_seconds for each in predictions)

    def seconds(each: Prediction) -> float:
        return (each.bound_seconds if is_bound else each.estimate_seconds) or 0

    if lacking := next((each for each in predictions if not seconds(each)), None):
        name = "the proxy" if lacking is proxy else lacking.model
        cause = (lacking.reason or "it has no bound").partition("; try ")[0]  # that advice is for `predict`
        return Standing(device=device, reason=f"{name}: {cause}")
    return Standing(
        device=device,
        is_bound=is_bound,
        is_partial=any(each.uncounted or each.uncovered for each in predictions),
        basis=proxy.bound_basis if is_bound else proxy.estimate_basis,
        workload_seconds=sum(weight * seconds(each) for each, weight in members),
        scaled_seconds=scale * seconds(proxy),
    )


def swaps_among(standings: Iterable[Standing]) -> list[Swap]:
    """Returns the pairs of devices that the proxy ranks wrongly, widest gap first. A tie does not count."""
    timed = sorted(
        (each.workload_seconds, each.scaled_seconds, each.device)
        for each in standings
        if each.workload_seconds and each.scaled_seconds
    )
    swaps = [
        Swap(faster=first, slower=second, workload_ratio=long / short, proxy_ratio=later / earlier)
        for (short, earlier, first), (long, later, second) in itertools.combinations(timed, 2)
        if long > short and later < earlier
    ]
    return sorted(swaps, key=lambda swap: -swap.workload_ratio)
