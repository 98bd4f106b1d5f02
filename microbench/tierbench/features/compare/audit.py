"""Recomputes a results file's times from its samples, and checks the file against them and its own roofs.

The checks find damage and careless edits, and cannot find samples that were forged consistently.
docs/method/verdicts.md lists each kind of finding and what it does to a comparison.
"""

import json
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Literal, NamedTuple, TypeAlias

from tierbench.features.compare.verdicts import CanaryRatio, Machine, Timing
from tierbench.results import Record, Results
from tierbench.results.schema import case_key, imported_key, non_default_fields
from tierbench.results.statistics import (
    ESTIMATE_QUANTILE,
    QUIET_SLOWDOWN,
    Summary,
    quantile,
    quantile_of_sorted,
    roof_seconds,
    summarize,
)
from tierbench.roofline.bound import BackendKey, Ceilings, above_roof, backend_key, ceilings_for
from tierbench_kernels.problem import Problem, problem_from_dict

_Kind: TypeAlias = Literal[
    "misstated", "wrong-key", "wrong-ops", "impossible", "duplicate", "copied", "above-roof"
]
# Maps what ran a case, and its settings, to the case's key.
_KeyFunction: TypeAlias = Callable[[tuple[object, ...], object], str]

_ROUNDING = 1e-3  # a relative tolerance, as a profile keeps four digits of each sample
_CLOCK_SLACK = 1.05  # the largest ratio allowed between a device's clock and the host's
_FAR_ABOVE_ROOF_RATIO = 2
# Two records cannot share this many distinct samples by chance. A layer needs more, because its profiler may
# count in whole microseconds.
_MIN_DISTINCT_SAMPLES, _MIN_DISTINCT_LAYER_SAMPLES = 3, 8
# These limits are about ten times beyond the fastest hardware, at one-bit precision.
_SHORTEST_SECONDS = 1e-11
_MAX_OPS_PER_THREAD_SECOND = 1e14
_MAX_OPS_PER_SECOND = 1e18
_MAX_COUNT = 10**24
# Half of the calls take the median time or longer, so the mean time is at least half of the median.
_MAX_THROUGHPUT_OVER_MEDIAN = 2.1


class Finding(NamedTuple):
    kind: _Kind
    text: str
    record: int | None = None  # an index into the file's records; None for the file itself or a roof

    @property
    def disqualifies(self) -> bool:
        """Whether the samples themselves cannot be trusted, so that the record must not be ranked."""
        return self.kind in ("wrong-ops", "impossible", "copied")


class Audit(NamedTuple):
    """The result of checking one file. A comparison keeps this in place of the file's samples."""

    timings: list[Timing | None]  # each record's timing, or None where it has no time
    findings: list[Finding]
    fingerprint: int  # equal for two copies of one run
    sample_hashes: dict[int, int]  # by record index; only for samples too varied to repeat by chance


def audit(results: Results) -> Audit:
    """Recomputes every time in a file from its samples, and lists the inconsistencies."""
    timed = {index: record for index, record in enumerate(results.records) if record.seconds is not None}
    sampled = {index: record for index, record in timed.items() if record.samples}
    summaries = {index: summary_of(record) for index, record in sampled.items()}
    cases, ceilings = _CaseChecker(results), cache(partial(ceilings_for, results.roofs))
    # A run that was cut short holds the samples of a round that its clock has not counted.
    run_seconds = _CLOCK_SLACK * results.measured_seconds if results.complete else math.inf
    findings = [Finding("misstated", text) for text in _misstated_roofs(results)]
    for index, record in timed.items():
        summary = summaries.get(index)
        seconds = summary.seconds if summary else record.seconds or 0.0
        findings += [Finding(kind, text, index) for kind, text in cases.mismatches(record)]
        if text := next(_impossibilities(record, seconds, summary, run_seconds), ""):
            findings.append(Finding("impossible", text, index))
        elif finding := _roof_finding(index, record, seconds, ceilings(backend_key(record))):
            findings.append(finding)
        findings += [Finding("misstated", text, index) for text in _misstatements(record, summary)]

    # Layers are left out of the sum, because their samples are parts of their networks' samples.
    separate = (each for each in sampled.values() if each.basis == "measured" and each.tier != 2)
    if (spent_seconds := sum(sum(each.samples) for each in separate)) > run_seconds:
        text = f"its samples add up to {spent_seconds:.3g} s, in a run of {results.measured_seconds:.3g} s"
        findings.append(Finding("impossible", text))
    hashes = {index: hash(tuple(record.samples)) for index, record in sampled.items()}
    distinctive = {index: hashes[index] for index, each in sampled.items() if _has_distinctive_samples(each)}
    findings += _copies_within_file(timed, distinctive)
    return Audit(_timings(results, summaries), findings, _fingerprint(results, hashes), distinctive)


def copies_across_files(audits: Sequence[Audit], names: Sequence[str]) -> list[list[Finding]]:
    """Returns, for each file, findings that it duplicates an earlier file or copies samples from one."""
    first_file_by_fingerprint: dict[int, int] = {}
    first_file_by_hash: dict[int, int] = {}
    findings = []
    for file_index, each in enumerate(audits):
        if (original := first_file_by_fingerprint.setdefault(each.fingerprint, file_index)) != file_index:
            findings.append([Finding("duplicate", f"it is the same run as {names[original]}")])
            continue
        findings.append(
            [
                Finding("copied", f"its samples are copies of some in {names[owner]}", index)
                for index, value in each.sample_hashes.items()
                if (owner := first_file_by_hash.setdefault(value, file_index)) != file_index
            ]
        )
    return findings


def _has_canaries(record: Record) -> bool:
    return record.quiet_canary_seconds is not None and len(record.canary_samples) == len(record.samples)


def summary_of(record: Record) -> Summary:
    """Recomputes the statistics that a record should state from its samples."""
    quiet_seconds = record.quiet_canary_seconds if _has_canaries(record) else None
    summary = summarize(record.samples, record.canary_samples, quiet_seconds)
    seconds = record.seconds
    if record.tier != 3 or not seconds or seconds != record.latency_cap_seconds:
        return summary
    # A network's time is its sustained median or its system latency, where that is the shorter.
    return summary._replace(
        seconds=min(seconds, summary.seconds), best_seconds=min(seconds, summary.best_seconds)
    )


def _timings(results: Results, summaries: Mapping[int, Summary]) -> list[Timing | None]:
    """Returns each record's timing, or None where it has no time. `summaries` is keyed by record index."""
    hardware_keys = [backend_key(record)._replace(backend="", isa=None) for record in results.records]
    n_samples, n_quiet = Counter[BackendKey](), Counter[BackendKey]()
    for index, summary in summaries.items():
        n_samples[hardware_keys[index]] += len(results.records[index].samples)
        n_quiet[hardware_keys[index]] += summary.quiet_samples

    @cache
    def machine(key: BackendKey, accelerator: str | None) -> Machine:
        probes = frozenset(
            ((roof.kind, roof.name, roof.backend, roof.isa or ""), roof.work_per_second)
            for roof in results.roofs
            if roof.work_per_second and roof.source == "probe" and backend_key(roof).shares_hardware(key)
        )
        return Machine(
            hardware=accelerator or (results.host.cpu if results.host else None),
            probes=probes,
            quiet_share=n_quiet[key] / n_samples[key] if n_samples[key] else 1.0,
            foreign_share=0.0 if accelerator else min(max(results.foreign_share or 0.0, 0.0), 1.0),
            threads=key.threads,
        )

    return [
        _timing(record, summaries.get(index), machine(hardware_keys[index], record.accelerator))
        for index, record in enumerate(results.records)
    ]


def _timing(record: Record, summary: Summary | None, machine: Machine) -> Timing | None:
    if record.seconds is None:
        return None
    if summary is None or not (summary.best_seconds > 0 and math.isfinite(sum(record.samples))):
        return Timing(record.seconds, record.basis)
    samples = len(record.samples)
    return Timing(
        seconds=summary.seconds,
        basis=record.basis,
        best_seconds=summary.best_seconds,
        fast_seconds=summary.fast_seconds,
        rounds=min(max(record.rounds, math.ceil(samples / 2)), samples),  # a round gives one sample or two
        canary_seconds=summary.canary_seconds,
        canary_ratio=_canary_ratio(record) if _has_canaries(record) and not record.accelerator else None,
        machine=machine,
        filtered=record.disturbed_samples is not None,
    )


def _canary_ratio(record: Record) -> CanaryRatio | None:
    """Returns the samples' ratio to their canaries, or None if a damaged file puts it out of range."""
    ratios = sorted(map(operator.truediv, record.samples, record.canary_samples))
    lower, upper = quantile_of_sorted(ratios, 0.25), quantile_of_sorted(ratios, 0.75)
    if not (lower > 0 and math.isfinite(upper / lower)):
        return None
    return CanaryRatio(quantile_of_sorted(ratios, 0.5), upper / lower)


class _CaseChecker:
    """Checks that a record's key and operation count follow from the case that it describes."""

    def __init__(self, results: Results) -> None:
        self._worker_devices = {entry.device for entry in results.backends if entry.device}
        self._macs = {(each.digest, each.retyped): each.macs for each in results.networks}

    def mismatches(self, record: Record) -> Iterator[tuple[_Kind, str]]:
        ops = None
        if record.tier == 1:
            kernel = _parse_kernel_problem(json.dumps(record.problem))
            if kernel is None:
                yield "wrong-ops", "its problem is not one that tierbench can time"
                return
            key_of, problem, ops = kernel
            if (precision := problem.precision) != record.precision:
                yield "wrong-ops", f"it states {record.precision}, but its problem is in {precision}"
        elif record.tier == 2:
            step = {name: value for name, value in record.problem.items() if name != "layers"}
            key_of = partial(case_key, record.tier, step)
        else:
            digest = str(record.problem.get("digest"))
            key_of, macs = partial(case_key, record.tier, digest), self._macs.get((digest, record.retyped))
            if macs is not None and record.basis == "measured":  # a simulator leaves the host's steps out
                ops = 2 * macs * record.streams
        if ops is not None and ops != record.ops:
            yield "wrong-ops", f"it states {record.ops:,} operations, but its problem has {ops:,}"
        if _key_without_suffix(record) not in self._possible_keys(record, key_of):
            yield "wrong-key", "its key does not match its case, so one of them was edited"

    def _possible_keys(self, record: Record, key_of: _KeyFunction) -> Iterator[str]:
        """Yields every key that the record's case could have had.

        A record does not say whether its placement was the default, or which device's worker ran a provider.
        """
        if record.basis == "imported":
            inputs = record.threads * record.batch
            yield imported_key(record.device, record.model or "", record.precision, record.variant, inputs)
            return
        in_network = record.tier > 1
        method = record.provider if in_network else record.algorithm
        state = [record.retyped, record.streams] if in_network else record.cache
        threads = 1 if record.accelerator else record.threads * record.streams
        for device in (record.device, *(self._worker_devices if in_network else ())):
            runner = (device, record.backend, record.isa, method, threads)
            yield key_of(runner, state)
            yield key_of((*runner, record.placement), state)


@lru_cache(maxsize=1 << 14)
def _parse_kernel_problem(text: str) -> tuple[_KeyFunction, Problem, int] | None:
    """Returns the key function, problem and operation count of a problem's JSON, or None if invalid.

    The result is cached, because the compared files mostly hold the same cases.
    """
    try:
        problem = problem_from_dict(json.loads(text))
        return cache(partial(case_key, 1, non_default_fields(problem))), problem, int(problem.ops)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None


def _key_without_suffix(record: Record) -> str:
    """Returns the key without the suffix that an imported row gets when it repeats another row."""
    return record.key.partition("-")[0] if record.basis == "imported" else record.key


def _misstatements(record: Record, summary: Summary | None) -> Iterator[str]:
    """Yields a message for each stated figure that does not match the record's samples."""
    if summary is None:
        if record.basis in ("measured", "simulated"):
            yield f"it is said to be {record.basis}, but has no samples"
        return
    if record.canary_samples and not _has_canaries(record):
        yield f"it has {len(record.samples)} samples, but {len(record.canary_samples)} canary samples"
    # Each end of an interval lies between the samples' own range, which 0.1.0 stated, and the widened one.
    low, high = record.interval_seconds or summary.interval_seconds
    lowest, highest = summary._replace(seconds=summary.best_seconds).interval_seconds
    figures = (
        ("a time", record.seconds, summary.seconds),
        ("a best time", low, min(max(low, lowest), summary.best_seconds)),
        ("an upper limit", high, max(min(high, highest), summary.slow_period_seconds)),
        ("a median", record.median_seconds, summary.median_seconds),
        ("a 90th percentile", record.p90_seconds, summary.p90_seconds),
    )
    for name, stated, actual in figures:
        if stated is None or math.isclose(stated, actual, rel_tol=_ROUNDING):
            continue
        is_rounding = stated == record.seconds and _depends_on_rounding(record)
        if not (is_rounding and _is_possible_estimate(stated, record.samples)):
            yield f"it states {name} of {stated:.4g} s, but its samples give {actual:.4g} s"
            break
    # The canaries beside the system samples are not saved, so those samples give only a range.
    stated, samples = record.system_seconds, record.system_samples
    if not (stated and samples) or stated == record.sustained_median_seconds:
        return
    if not _is_possible_estimate(stated, samples):
        actual = quantile(samples, ESTIMATE_QUANTILE)
        yield f"it states a system latency of {stated:.4g} s, but its samples give {actual:.4g} s"


def _is_possible_estimate(seconds: float, samples: list[float]) -> bool:
    """Whether `summarize` could give this time, for some choice of which samples were quiet."""
    return min(samples) * (1 - _ROUNDING) <= seconds <= quantile(samples, ESTIMATE_QUANTILE) * (1 + _ROUNDING)


def _depends_on_rounding(record: Record) -> bool:
    """Whether a profile's rounding may have moved a canary across the line between quiet and disturbed."""
    limit_seconds = QUIET_SLOWDOWN * (record.quiet_canary_seconds or 0)
    near = (each for each in record.canary_samples if math.isclose(each, limit_seconds, rel_tol=_ROUNDING))
    return any(each == float(f"{each:.4g}") for each in near)


def _misstated_roofs(results: Results) -> Iterator[str]:
    for roof in (*results.roofs, *results.links):
        if roof.work_per_second and roof.samples:
            actual = min(roof.work, _MAX_COUNT) / roof_seconds(roof.samples)
            if not math.isclose(roof.work_per_second, actual, rel_tol=_ROUNDING):
                name = f"the {roof.name} roof of {roof.backend}"
                yield f"{name} states {roof.work_per_second:.4g}/s, but its samples give {actual:.4g}/s"


def _impossibilities(
    record: Record, seconds: float, summary: Summary | None, run_seconds: float
) -> Iterator[str]:
    """Yields a message for each physically impossible figure. The caller must stop at the first."""
    total_seconds = sum(record.samples)
    times = (summary.best_seconds, total_seconds) if summary else (seconds,)
    if not all(0 < each < math.inf for each in times):
        yield "its times are not all finite and above zero"
        return
    ops, cpus = max(record.ops, record.executed_ops or 0), record.threads * record.streams
    if not 0 < cpus * record.batch < _MAX_COUNT or ops > _MAX_COUNT:
        yield "its threads, batch or operations are too large to be real"
        return
    max_ops_per_second = _MAX_OPS_PER_SECOND
    if record.device == "cpu" and record.basis == "measured" and record.provider is None:
        max_ops_per_second = _MAX_OPS_PER_THREAD_SECOND * cpus
    if seconds < _SHORTEST_SECONDS or ops > max_ops_per_second * seconds:
        yield f"{ops:,} operations in {seconds:.3g} s is faster than any such hardware"
    if summary and record.basis == "measured" and total_seconds > run_seconds:
        yield f"its samples add up to {total_seconds:.3g} s, which is longer than the run"
    if record.latency and (rate := record.inputs_per_second):
        median_seconds = record.latency.p50_seconds
        if rate * median_seconds > _MAX_THROUGHPUT_OVER_MEDIAN * record.batch * record.streams:
            yield f"{rate:.4g} inputs/s is impossible with a median latency of {median_seconds:.3g} s"


def _roof_finding(index: int, record: Record, seconds: float, ceilings: Ceilings) -> Finding | None:
    """Reports a record that is faster than its roofs allow.

    If it is far faster and its run did not flag it, it must have been edited, so it counts as impossible.
    """
    bound_seconds, is_flagged = record.bound_seconds or 0.0, "above-roof" in record.flags
    if record.tier == 1 and ceilings.levels and (rate := ceilings.ops_per_second.get(record.arithmetic)):
        bound_seconds = max(bound_seconds, (record.executed_ops or _unpadded_ops(record)) / rate)
    if above_roof(seconds, bound_seconds):
        excess = bound_seconds / seconds
        kind: _Kind = "impossible" if excess > _FAR_ABOVE_ROOF_RATIO and not is_flagged else "above-roof"
        return Finding(kind, f"it is {excess:.3g} times as fast as its roofs allow", index)
    return Finding("above-roof", "it is faster than its roofs allow", index) if is_flagged else None


def _unpadded_ops(record: Record) -> int:
    """Returns a kernel's operations, less those on padding, which it may have skipped."""
    kernel = _parse_kernel_problem(json.dumps(record.problem))
    if kernel is None:
        return record.ops
    _, problem, ops = kernel
    return record.ops - 2 * problem.padding_macs if ops == record.ops else record.ops


def _has_distinctive_samples(record: Record) -> bool:
    """Whether equal samples would prove a copy. A simulator or a coarse clock can repeat samples exactly."""
    needed = _MIN_DISTINCT_LAYER_SAMPLES if record.tier == 2 else _MIN_DISTINCT_SAMPLES
    is_varied = len(set(record.samples[:needed])) == needed or len(set(record.samples)) >= needed
    return record.basis == "measured" and is_varied


def _copies_within_file(timed: dict[int, Record], hashes: dict[int, int]) -> Iterator[Finding]:
    first_record_by_key: dict[str, int] = {}
    first_record_by_hash: dict[int, int] = {}
    for index, record in timed.items():
        if (first := first_record_by_key.setdefault(_key_without_suffix(record), index)) != index:
            yield Finding("duplicate", f"it is the same case as record {first + 1}", index)
        if index in hashes and (first := first_record_by_hash.setdefault(hashes[index], index)) != index:
            # A block whose other steps take no time has the same samples as its one layer.
            nested = record.network_key is not None and record.network_key == timed[first].network_key
            if not nested:
                yield Finding("copied", f"its samples are copies of those of record {first + 1}", index)


def _fingerprint(results: Results, hashes: dict[int, int]) -> int:
    head = ascii(results.model_dump(exclude={"records", "networks", "warnings", "messages"}))
    return hash((head, *((each.key, each.seconds) for each in results.records), *hashes.items()))
