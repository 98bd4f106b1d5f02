"""Computes a run's results from its cases and its log, with warnings that say what to try."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import metadata
from typing import Any

from tierbench.errors import Message
from tierbench.host.sensors.meter import Meter
from tierbench.measure.cases import Cases, now, overhead_task
from tierbench.measure.jobs import Target, Task
from tierbench.measure.log import Log
from tierbench.measure.records import layers
from tierbench.measure.records.decodes import decodes_of
from tierbench.measure.records.kernels import device_state, kernel_record
from tierbench.measure.records.networks import network_record
from tierbench.measure.records.processor import clocks, memory_curves
from tierbench.measure.records.roofs import library_roofs, probed_roofs, scaling_points, with_caveats
from tierbench.results import Network, Record, Results, Roof
from tierbench.results.machine import AcceleratorEntry, PowerSource
from tierbench.results.schema import FORMAT
from tierbench.results.statistics import BUSY_SHARE, QUIET_SLOWDOWN, quiet_canary_seconds, summarize
from tierbench.roofline.bound import ceilings_for
from tierbench.wording import plural
from tierbench_kernels.reference import DISTRIBUTION

_FEW_ROUNDS = 10
_RARELY_QUIET_SHARE = 0.15
_MIN_SUSTAINED_CLOCK_SHARE = 0.95  # warn if constant load takes the clock below this share of its peak
_THROTTLED_SHARE = 0.05
_QUIET_MACHINE_ADVICE = "Stop other programs, or raise --budget so that some rounds fall in a quiet period."


def gather(cases: Cases, log: Log, complete: bool, large_gemms: Sequence[Record] = ()) -> Results:
    """`large_gemms` were timed apart from these cases. They may set a roof, and are not listed."""
    host, probed, quiet_seconds = cases.backends.host, probed_roofs(cases, log), _quiet_seconds(cases, log)
    roofs = [roof for target, roof in probed if target not in cases.scaling_only]
    links = [roof for roof in roofs if roof.kind in ("transfer", "launch")]
    roofs = [roof for roof in roofs if roof not in links]
    records = _kernel_records(cases, log, roofs, quiet_seconds)
    from_libraries = library_roofs(roofs, [*records.values(), *large_gemms], host.matrix_units)
    tried_libraries = cases.request.roofs_only or bool(large_gemms)
    roofs = [*with_caveats(roofs, from_libraries, host, tried_libraries), *from_libraries]
    if from_libraries:
        records = _kernel_records(cases, log, roofs, quiet_seconds)
    networks = [
        layers.network_of(each, records, ceilings_for(roofs, each.backend.key)) for each in cases.networks
    ]
    run_records = _run_records(cases, log, roofs, quiet_seconds, networks, list(records.values()))
    results = Results(
        format=FORMAT,
        version=version(),
        started=cases.started,
        complete=complete,
        seed=cases.request.seed,
        distribution=DISTRIBUTION,
        budget_seconds=cases.request.budget_seconds,
        measured_seconds=sum(group.spent_seconds + group.overtime_seconds for group in log.groups),
        rounds=min((group.rounds for group in log.groups if group.rounds), default=0),
        foreign_share=log.load.foreign_share,
        host=host,
        power_source=_power_source(cases.backends.meter),
        backends=cases.backends.entries(),
        accelerators=_accelerators(cases, log),
        roofs=roofs,
        links=links,
        scaling=scaling_points((roof for _, roof in probed), host.cpus),
        clocks=clocks(cases, log),
        memory_curves=memory_curves(cases, log),
        records=list(map(_without_constant_canary, [*records.values(), *run_records])),
        networks=networks,
        decodes=list(decodes_of(cases, records)),
    )
    tuned = (each.tuned for each in log.outcomes.values() if each.tuned)
    tuning_warnings = (Message(text, "backend") for each in tuned for text in each.warnings)
    warnings = dict.fromkeys([*cases.backends.warnings, *tuning_warnings, *warnings_for(results)])
    return results.model_copy(update={"warnings": list(warnings)})


def imported_results(
    records: Iterable[Record], warnings: Iterable[str], seed: int = 0, **more: Any
) -> Results:
    """Wraps figures that were measured elsewhere in `Results`. `more` gives datasheets or cost models."""
    return Results(
        format=FORMAT,
        version=version(),
        started=now(),
        complete=True,
        seed=seed,
        distribution="unknown",
        budget_seconds=0,
        measured_seconds=0,
        rounds=0,
        warnings=[Message(text, "import") for text in warnings],
        host=None,
        backends=[],
        roofs=[],
        records=list(records),
        **more,
    )


def _quiet_seconds(cases: Cases, log: Log) -> dict[Target, float]:
    """Returns the canary's undisturbed time for each worker. It depends on the core and the thread count."""
    canaries: dict[Target, list[float]] = defaultdict(list)
    for task in cases.tasks:
        canaries[task.target] += log[task].samples.canaries
    return {target: quiet_canary_seconds(seconds) for target, seconds in canaries.items() if seconds}


def _kernel_records(
    cases: Cases, log: Log, roofs: list[Roof], quiet_seconds: dict[Target, float]
) -> dict[Task, Record]:
    @cache
    def seconds_of(task: Task) -> float | None:
        samples = log[task].samples
        if log[task].error or not samples.seconds or samples.is_disturbed:
            return None
        return summarize(samples.seconds, samples.canaries, quiet_seconds[task.target]).seconds

    ceilings = {target: ceilings_for(roofs, backend.key) for target, backend in cases.backends.items()}
    return {
        task: kernel_record(
            case,
            log[task],
            ceilings[task.target],
            quiet_seconds.get(task.target),
            seconds_of(overhead_task(task)),
        )
        for task, case in cases.kernels.items()
    }


def _run_records(
    cases: Cases,
    log: Log,
    roofs: list[Roof],
    quiet_seconds: dict[Target, float],
    networks: list[Network],
    kernels: Sequence[Record],
) -> list[Record]:
    """Returns the tier-2 records and then the tier-3 ones. It also adds the tier-2 times to `networks`."""
    layer_records, network_records = [], []
    for task, run in cases.runs.items():
        ceilings = ceilings_for(roofs, run.backend.key)
        whole = network_record(run, log[task], ceilings, quiet_seconds.get(task.target))
        if task.target in cases.on_library_threads and run.job.streams == 1:
            note = f"{whole.backend} takes {plural(whole.threads, 'thread')} by default on this machine"
            whole = whole.model_copy(update={"notes": [*whole.notes, note]})
        planned = {
            each.cache: index
            for index, each in enumerate(cases.networks)
            if (each.model.spec, each.backend.target) == (run.model.spec, task.target)
        }
        if run.job.profiled and planned:
            index = planned.get(run.cache, min(planned.values()))
            parts = layers.layer_records(run, log[task], whole, networks[index], ceilings, kernels)
            networks[index] = layers.with_layer_times(networks[index], whole, parts)
            whole = whole.model_copy(
                update=layers.kernel_fields(networks[index].steps, "layer of this network")
            )
            layer_records += parts
        network_records.append(whole)
    return layer_records + network_records


def _without_constant_canary(record: Record) -> Record:
    """Removes the constant canary times that an accelerator's or a simulator's worker reports."""
    if not record.accelerator and record.basis != "simulated":
        return record
    return record.model_copy(update={"canary_samples": [], "quiet_canary_seconds": None})


def _power_source(meter: Meter) -> PowerSource:
    return PowerSource(name=meter.name, covers=meter.covers, reason=meter.reason)


def _accelerators(cases: Cases, log: Log) -> list[AcceleratorEntry]:
    entries = {}
    for backend in cases.backends.values():
        device, accelerator = backend.facts.device, backend.facts.accelerator
        if accelerator and device not in entries:
            tasks = [task for task in cases.tasks if cases.backends[task.target].facts.device == device]
            entries[device] = AcceleratorEntry(
                device=device,
                **vars(accelerator),
                basis=backend.facts.basis,
                assumptions=backend.facts.assumptions,
                power_source=_power_source(backend.meter),
                state=device_state([reading for task in tasks for reading in log[task].conditions]),
            )
    return list(entries.values())


def warnings_for(results: Results) -> Iterator[Message]:
    """Yields each reason to doubt the figures."""
    counts = {
        "case": sum(record.status == "disturbed" for record in results.records),
        "roof": sum(roof.status == "disturbed" for roof in results.roofs),
    }
    disturbed = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
    if results.complete and disturbed:
        text = (
            f"There is no trustworthy figure for {disturbed}: other programs, a CPU quota or a hypervisor "
            "interrupted nearly every sample. Stop other programs, or choose idle CPUs with --cpus."
        )
        yield Message(text, "disturbed")
    timed = [record for record in results.records if record.seconds is not None and record.tier != 2]
    quiet = [
        canary <= QUIET_SLOWDOWN * (record.quiet_canary_seconds or 0)
        for record in timed
        for canary in record.canary_samples
    ]
    if quiet and (share := sum(quiet) / len(quiet)) < _RARELY_QUIET_SHARE:
        cause = f"The CPU ran at full speed during {share:.0%} of the samples"
        yield Message(f"{cause}, so times may be too long. {_QUIET_MACHINE_ADVICE}", "rarely-quiet")
    measured: list[Record | Roof] = [*timed, *results.roofs]
    on_cpu = not results.accelerators or any(not each.accelerator for each in measured)
    if on_cpu and (results.foreign_share or 0) > BUSY_SHARE:
        cause = f"Other programs took {results.foreign_share:.0%} of the measured CPUs' time"
        yield Message(f"{cause}. {_QUIET_MACHINE_ADVICE}", "busy")
    if results.complete and 0 < results.rounds < _FEW_ROUNDS:
        cause = f"Only {results.rounds} rounds fitted the budget"
        yield Message(f"{cause}, so a brief slowdown could affect them all. Raise --budget.", "few-rounds")
    limited_by_l3 = sum(record.limit == "L3" and not record.accelerator for record in timed)
    if limited_by_l3 and results.host and results.host.virtual_machine:
        cause = f"L3 limits {plural(limited_by_l3, 'case')}, and other virtual machines may share that cache"
        effect = "A repeat may differ by far more than the spread; --cache cold is steadier."
        yield Message(f"{cause}. {effect}", "shared-cache")
    for entry in results.accelerators:
        if causes := _describe_throttling(entry, results.records):
            effect = "Its figures hold for this cooling and power limit, and may vary more than usual."
            yield Message(f"{entry.device} was throttled: {causes}. {effect}", "throttled")
        if warning := _burst_clock_warning(entry, timed):
            yield Message(warning, "burst-clock")
    most_threads = max((each.threads for each in measured), default=0)
    if results.host and most_threads > results.host.threads:
        cause = f"{most_threads} threads took turns, as this process may use only {results.host.threads} CPUs"
        yield Message(f"{cause}. Lower --threads.", "too-many-threads")
    # A wrong answer may be cheaper to compute, as with saturating int8, so it says nothing of the roofs.
    if above := [record for record in timed if record.status == "ok" and "above-roof" in record.flags]:
        text = (
            f"{len(above)} of {len(timed)} cases beat their bound by over 3%. Either the machine was slow "
            "when the roofs were measured (raise --budget), or the backend uses a unit that no roof covers."
        )
        yield Message(text, "above-roof")
    if unbounded := ", ".join(sorted({record.backend for record in timed if record.bound_seconds is None})):
        cause = f"Some cases on {unbounded} have no bound, as their roofs could not be measured"
        yield Message(f"{cause}. `tierbench roofs` says why.", "no-bound")


def _burst_clock_warning(entry: AcceleratorEntry, records: Iterable[Record]) -> str | None:
    """Returns a warning if the device's clock was lower under constant load than in the short samples."""
    clocks = [
        (record.power.clock_hertz, record.state.clock_range_hertz[1])
        for record in records
        if record.device == entry.device and record.state and record.state.clock_range_hertz
        if record.power and record.power.clock_hertz and record.power.basis != "estimated"
    ]
    if not (
        drops := [(steady, burst) for steady, burst in clocks if steady < _MIN_SUSTAINED_CLOCK_SHARE * burst]
    ):
        return None
    steady, burst = min(drops, key=lambda pair: pair[0] / pair[1])
    return (
        f"{entry.device} lowered its clock for {len(drops)} of the {len(clocks)} cases that ran nonstop, at "
        f"worst from {burst / 1e6:,.0f} to {steady / 1e6:,.0f} MHz. Their times hold for short bursts, and "
        f"may be {burst / steady - 1:.0%} longer under constant load."
    )


def _describe_throttling(entry: AcceleratorEntry, records: Iterable[Record]) -> str:
    """Describes each notable cause of throttling, in the period where it was most frequent."""
    runs = (record.sustained for record in records if record.device == entry.device)
    periods = [("the rounds", entry.state), *(("a sustained run", each.state) for each in runs if each)]
    causes: dict[str, tuple[float, str]] = {}
    for during, state in periods:
        for cause, share in (state.throttled or {}).items() if state else ():
            if share >= max(_THROTTLED_SHARE, causes.get(cause, (0, ""))[0]):
                causes[cause] = share, during
    return "; ".join(
        f"{cause} in {share:.0%} of the readings of {during}" for cause, (share, during) in causes.items()
    )


@cache
def version() -> str:
    try:
        return metadata.version("tierbench")
    except metadata.PackageNotFoundError:
        return "source"
