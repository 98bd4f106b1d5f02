"""Reduces a results file to what a comparison needs: its conditions, and each record's case and time.

The samples are dropped, so that hundreds of files fit in memory together.
"""

import json
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tierbench.features.compare.audit import Audit, audit
from tierbench.features.compare.document import Source
from tierbench.features.compare.verdicts import Timing, typical_seconds
from tierbench.results import Basis, Cache, Host, Record, Results, Roof
from tierbench.results.datasheets import Datasheet
from tierbench.results.machine import UNKNOWN_DEVICE, CacheSize
from tierbench.results.schema import Scope, Status
from tierbench.wording import plural

# The share of CPU time used by other programs, below which all runs count as equally quiet.
_NOISY_SHARE = 0.05


class Setup(NamedTuple):
    """How a problem was run. Two times are comparable only if all of these fields are equal."""

    backend: str
    device: str
    provider: str | None
    isa: str | None
    algorithm: str | None
    threads: int | None  # None on an accelerator
    streams: int
    placement: str | None
    precision: str
    retyped: str | None  # a library may compute two retypings of a model in the same `precision`
    cache: Cache | None  # None for layers and networks, whose cache state the user cannot choose

    def __str__(self) -> str:
        backend = [self.backend, (self.provider or "").removesuffix("ExecutionProvider"), self.algorithm]
        cpus = self.placement or (self.threads and plural(self.threads, "thread"))
        names_backend = not cpus and self.device.startswith(f"{self.backend}:")  # as "cuda:1" does
        parts = [
            " ".join(filter(None, backend[names_backend:])),
            cpus or self.device,
            f"{self.streams} streams" * (self.streams > 1),
            "cold" * (self.cache == "cold"),
        ]
        return ", ".join(filter(None, parts))


class NetworkFigures(NamedTuple):
    digest: str | None  # identifies the model at its batch size; an imported row has none
    family: str | None  # identifies the model at any batch size
    system_seconds: float | None
    inputs_per_second: float | None
    is_sustained: bool  # whether that throughput was observed, and not computed from the latency
    top1: float | None
    data_digest: str | None
    dataset: str | None


@dataclass(slots=True)
class Entry:
    """One record of a file, without its samples."""

    work: str  # identifies what was computed, by the problem or the model's hash and never by a name
    setup: Setup
    key: str
    tier: int
    scope: Scope
    name: str
    shape: str
    batch: int
    cache: Cache
    ops: int
    ops_per_byte: float | None
    hardware: str
    status: Status
    reason: str | None
    basis: Basis
    assumptions: str | None
    distribution: str
    joules_per_input: float | None
    network: NetworkFigures | None
    timings: list[Timing]  # a timing for each repeat of the run; empty if it has no time
    disqualified_by: str | None = None  # the finding of the audit that rules it out

    @property
    def seconds(self) -> float | None:
        return typical_seconds(self.timings) if self.timings else None

    @property
    def title(self) -> str:
        return (
            f"{self.name} ({self.setup.precision}, {f'batch {self.batch}, ' * (self.batch > 1)}{self.setup})"
        )

    @property
    def why_unusable(self) -> str | None:
        """Says why the entry has no usable time, or is None if it has one."""
        if self.status != "ok":
            return self.status + (f": {self.reason}" if self.reason else "")
        return self.disqualified_by or (None if self.timings else "it has no time")


@dataclass(frozen=True)
class Run:
    """One side of a comparison: a file, a folder of repeats, or a datasheet."""

    source: Source
    entries: list[Entry] = field(default_factory=list)  # one for each of the file's records
    conditions: dict[str, str] = field(default_factory=dict)
    audit: Audit | None = None  # a datasheet has none

    def by_case(self) -> dict[tuple[str, Setup], Entry]:
        """Returns the entries by their work and setup. If a file holds a case twice, the first is kept."""
        found: dict[tuple[str, Setup], Entry] = {}
        for entry in self.entries:
            found.setdefault((entry.work, entry.setup), entry)
        return found


def run_of(label: str, results: Results, path: str | None = None) -> Run:
    audited, works = audit(results), _work_ids(results.records)
    entries = [
        _entry(record, work, timing, results)
        for record, work, timing in zip(results.records, works, audited.timings, strict=True)
    ]
    roofs = [roof.model_copy(update={"samples": []}) for roof in results.roofs if roof.work_per_second]
    devices = [each.hardware for each in entries] or [hardware_of(roof, results) for roof in roofs]
    source = Source(
        label=label,
        path=path,
        kind="imported" if results.host is None else "profile" if results.cost_models else "results",
        devices=list(dict.fromkeys([*devices, *(sheet.name for sheet in results.datasheets)])),
        bases=list(dict.fromkeys([each.basis for each in entries] + [roof.basis for roof in roofs])),
        started=results.started,
        records=len(entries),
        roofs=roofs + [roof for sheet in results.datasheets for roof in _datasheet_roofs(sheet)],
    )
    return Run(source, entries, _conditions_of(results), audited)


def datasheet_run(label: str, sheet: Datasheet | None) -> Run:
    """Returns a run without measurements, for a datasheet or, if `sheet` is None, an FPGA overlay."""
    device, roofs = (sheet.name, _datasheet_roofs(sheet)) if sheet else (label, [])
    return Run(Source(label=label, kind="datasheet", devices=[device], bases=["datasheet"], roofs=roofs))


def hardware_of(measured: Record | Roof, results: Results) -> str:
    """Names the hardware that ran a record or roof. A backend that did not open counts as the host's CPU."""
    on_host = measured.device in ("cpu", UNKNOWN_DEVICE)
    return measured.accelerator or (results.host.cpu if results.host and on_host else measured.device)


def _conditions_of(results: Results) -> dict[str, str]:
    """Returns what can differ between two runs apart from their cases, worded for the user."""
    if (host := results.host) is None:
        return {}
    found = {"CPU": host.cpu, "threads": str(host.threads)}
    if host.memory_bytes:
        found["memory"] = f"{host.memory_bytes / 2**30:.0f} GiB"
    found["accelerators"] = ", ".join(each.name for each in results.accelerators) or "none"
    found |= {"system": host.system, "Python": host.python, "tierbench": results.version}
    for backend in results.backends:
        found |= {f"{backend.spec} instruction set": backend.isa} if backend.isa else {}
        found |= {f"{name} version": version for name, version in backend.versions.items()}
    found |= {"input distribution": results.distribution, "seed": str(results.seed)}
    if (share := results.foreign_share) is not None:
        noisy = share >= _NOISY_SHARE
        found["other programs' CPU time"] = f"{share:.0%}" if noisy else f"under {_NOISY_SHARE:.0%}"
    states = [each.state.throttled for each in results.accelerators if each.state]
    if known := [causes for causes in states if causes is not None]:
        found["throttling"] = ", ".join(sorted({cause for causes in known for cause in causes})) or "none"
    found["run"] = "cut short" if not results.complete else "resumed" if results.resumed else "complete"
    return found


def _work_ids(records: Sequence[Record]) -> list[str]:
    """Returns an identifier for each record, which is equal in any file where the same work was done."""
    seen = Counter[tuple[str | None, str]]()
    works = []
    for record in records:
        problem = record.problem
        if record.tier == 1:
            stated = {name: value for name, value in problem.items() if value is not None}
            work = json.dumps(stated, sort_keys=True)
        elif "digest" not in problem:  # an imported row is identified by its counts alone
            work = f"{record.ops / max(record.batch * record.threads, 1):.4g} {problem.get('weights')}"
            work += f" x{record.batch}"
        elif record.tier == 2:
            # A step is identified by its layers, because its number shifts when a runtime's fusions change.
            work = f"{problem['digest']} {record.scope} {problem.get('layers') or problem.get('kind')}"
            seen[record.network_key, work] += 1
            work += f" {seen[record.network_key, work]}"
        else:
            work = str(problem["digest"])
        works.append(sys.intern(f"{record.tier} {work}"))
    return works


def _entry(record: Record, work: str, timing: Timing | None, results: Results) -> Entry:
    setup = Setup(
        record.backend,
        record.device,
        record.provider,
        record.isa,
        record.algorithm,
        None if record.accelerator else record.threads,
        record.streams,
        record.placement,
        record.precision,
        record.retyped,
        record.cache if record.tier == 1 else None,
    )
    moved_bytes = (record.weight_bytes or 0) + (record.activation_bytes or 0)
    return Entry(
        work=work,
        setup=setup,
        key=record.key,
        tier=record.tier,
        scope=record.scope,
        name=f"{record.model} {record.name}" if record.tier == 2 and record.model else record.name,
        shape=record.shape,
        batch=record.batch,
        cache=record.cache,
        ops=record.ops,
        ops_per_byte=record.ops / moved_bytes if record.activation_bytes else None,
        hardware=hardware_of(record, results),
        status=record.status,
        reason=record.reason,
        basis=record.basis,
        assumptions=record.assumptions,
        distribution=results.distribution,
        joules_per_input=record.power.joules_per_input if record.power else None,
        network=_network_figures(record, timing) if record.tier == 3 else None,
        timings=[timing] if timing else [],
    )


def _network_figures(record: Record, timing: Timing | None) -> NetworkFigures:
    data, digest = record.evaluation, record.problem.get("digest")
    return NetworkFigures(
        None if digest is None else str(digest),
        record.family,
        record.system_seconds,
        record.throughput(timing.seconds) if timing else None,
        record.inputs_per_second is not None,
        None if record.retyped else record.top1,
        data.digest if data else None,
        data.dataset if data else None,
    )


def _datasheet_roofs(sheet: Datasheet) -> list[Roof]:
    rates = {str(name): fact.value for name, fact in sheet.peaks.items()}
    rates |= {"DRAM": sheet.bandwidth.value} if sheet.bandwidth else {}
    return [
        Roof(
            kind="bandwidth" if name == "DRAM" else "compute",
            name=name,
            device=sheet.name,
            backend="datasheet",
            variant="",
            threads=1,
            accelerator=sheet.name,
            status="ok",
            basis="datasheet",
            work=0,
            work_per_second=rate,
        )
        for name, rate in rates.items()
    ]


def with_named_processor(results: Results, hosts: Callable[[], Sequence[Host]]) -> Results:
    """Names the processor in a file that lacks a CPU identifier, such as one saved by version 0.1.0.

    Such a file has only the system's name for it, which several generations may share. Its caches, CPU count
    and matrix units show whether it comes from the same processor as another file. `hosts` reads every
    compared file, so it is called only if needed.
    """
    if results.host is None or results.host.cpu_id:
        return results
    host = results.host.model_copy(update={"cpu": _processor_name(results.host, hosts())})
    return results.model_copy(update={"host": host})


def _processor_name(host: Host, others: Sequence[Host]) -> str:
    matches = {other.cpu for other in others if other.cpu_id and _is_same_machine(host, other)}
    if len(matches) == 1:
        return matches.pop()
    if any(other.cpu == host.cpu and _caches_or_units_differ(host, other) for other in others):
        caches = [f"{level.name} {level.capacity_bytes >> 10} KiB" for level in _stated_caches(host)]
        if traits := ", ".join([*caches, *_unit_names(host)]):
            return f"{host.cpu} ({traits})"
    return host.cpu


def _is_same_machine(host: Host, identified: Host) -> bool:
    return (
        (host.cpu.startswith("unnamed ") or identified.cpu.startswith(f"{host.cpu} ("))
        and (host.machine, host.logical_cpus) == (identified.machine, identified.logical_cpus)
        and host.threads == identified.threads
        and not _caches_or_units_differ(host, identified)
    )


def _caches_or_units_differ(one: Host, other: Host) -> bool:
    """Whether two hosts' caches or matrix units differ.

    Cache sizes are totals, so they are compared only if the thread counts are equal.
    """
    both_known = one.matrix_units is not None and other.matrix_units is not None
    if both_known and _unit_names(one) != _unit_names(other):
        return True
    return one.threads == other.threads and _stated_caches(one) != _stated_caches(other)


def _unit_names(host: Host) -> list[str]:
    return [unit.name for unit in host.matrix_units or ()]


def _stated_caches(host: Host) -> list[CacheSize]:
    return [level for level in host.caches if not level.measured]
