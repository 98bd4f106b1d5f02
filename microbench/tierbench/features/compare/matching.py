"""Matches the same case across runs, to pool repeats, judge each run against the baseline, and gate CI."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from tierbench.errors import InputError
from tierbench.features.compare.audit import copies_across_files
from tierbench.features.compare.document import Case, Cell, Condition, Flag, Gate, Source, Unmatched
from tierbench.features.compare.runs import Entry, NetworkFigures, Run, Setup
from tierbench.features.compare.verdicts import judge
from tierbench.render.sections import grouped

_SETTING_NAMES = {
    "isa": "instruction set",
    "threads": "thread count",
    "streams": "stream count",
    "placement": "kind of CPU",
    "cache": "cache state",
    "retyped": "retyping",
}
UNSAMPLED_BASES = {"imported": "self-reported", "estimated": "estimated", "datasheet": "from a datasheet"}
_DISTURBED_PAIRS = ({"disturbed"}, {"disturbed", "ok"})  # statuses of a pair on a busy machine
_REPEAT_ADVICE = "to find out, run both several times, alternating them"


def apply_audits(source_runs: Sequence[Sequence[Run]]) -> list[Flag]:
    """Marks the entries that the audits rule out, and returns a flag for each finding."""
    audited = [(index, run, run.audit) for index, runs in enumerate(source_runs) for run in runs if run.audit]
    copies = copies_across_files([each for *_, each in audited], [run.source.label for _, run, _ in audited])
    flags = []
    for (index, run, audit), copied in zip(audited, copies, strict=True):
        for finding in [*audit.findings, *copied]:
            entry = None if finding.record is None else run.entries[finding.record]
            key, name = (entry.key, entry.title) if entry else (None, "the file")
            flags.append(Flag(source=index, kind=finding.kind, key=key, name=name, message=finding.text))
            if finding.disqualifies or (finding.kind == "duplicate" and not entry):
                for each in [entry] if entry else run.entries:
                    each.disqualified_by = finding.text
    return flags


def pool_repeats(repeats: Sequence[Run]) -> Run:
    """Merges the repeats of a run into one, so that repeats that agree can narrow a verdict's interval."""
    first = repeats[0]
    if len(repeats) == 1:
        return first
    setups = {(frozenset(run.source.devices), run.conditions.get("input distribution")) for run in repeats}
    if len(setups) > 1:
        raise InputError(
            f"{first.source.path}: a folder must hold repeats of one run, but its files differ in hardware "
            "or inputs; name the files instead"
        )
    entries = (entry for run in repeats for entry in run.by_case().values())
    cases = grouped(entries, lambda entry: (entry.work, entry.setup))
    conditions = {
        name: ", ".join(sorted({run.conditions[name] for run in repeats if name in run.conditions}))
        for name in _condition_names(repeats)
    }
    source = first.source.model_copy(update={"records": sum(run.source.records for run in repeats)})
    return Run(source, list(map(_pool_entries, cases.values())), conditions)


def _pool_entries(repeats: Sequence[Entry]) -> Entry:
    """Merges the repeats of a case into one entry. If any repeat failed or was inexact, returns that one."""
    if wrong := [each for each in repeats if each.status in ("failed", "inexact")]:
        return wrong[0]
    first, *rest = [each for each in repeats if not each.why_unusable] or repeats
    alike = [first, *(each for each in rest if not _why_incomparable(first, each))]
    return replace(
        first,
        network=first.network and _pool_network_figures([each.network for each in alike if each.network]),
        timings=[timing for each in alike for timing in each.timings],
    )


def _pool_network_figures(networks: Sequence[NetworkFigures]) -> NetworkFigures:
    """Returns the first repeat's figures, with the median throughput and system latency of all repeats."""

    def median(values: Iterable[float | None]) -> float | None:
        return statistics.median(known) if (known := [each for each in values if each]) else None

    sustained = [each for each in networks if each.is_sustained]
    return networks[0]._replace(
        inputs_per_second=median(each.inputs_per_second for each in sustained or networks),
        is_sustained=bool(sustained),
        system_seconds=median(each.system_seconds for each in networks),
    )


def differing_conditions(runs: Sequence[Run]) -> list[Condition]:
    """Returns the conditions that differ between runs, ignoring any run that does not state them."""
    stated = {name: [run.conditions.get(name) for run in runs] for name in _condition_names(runs)}
    return [Condition(name=name, values=each) for name, each in stated.items() if len({*each} - {None}) > 1]


def _condition_names(runs: Sequence[Run]) -> Iterable[str]:
    return dict.fromkeys(name for run in runs for name in run.conditions)


class Match(NamedTuple):
    run: Run
    source: int
    pairs: list[tuple[Entry, Entry | None]]  # each baseline entry, and this run's entry for the same work
    cells: list[Cell | None]  # the verdict on each pair
    extra: list[Entry]  # this run's entries that the baseline lacks


def match(baseline: Sequence[Entry], run: Run, source: int) -> Match:
    """Pairs each case of the baseline with the same case in `run`, and judges each pair.

    A case with no exact match is paired with the most similar one that has the same work and backend, so that
    the report can say what differs.
    """
    unpaired = run.by_case()
    exact_matches = [unpaired.pop((entry.work, entry.setup), None) for entry in baseline]
    near_matches = grouped(unpaired.values(), lambda entry: (entry.work, entry.setup.backend))
    pairs = []
    for entry, partner in zip(baseline, exact_matches, strict=True):
        if partner is None and (candidates := near_matches.get((entry.work, entry.setup.backend))):
            distances = [len(_setup_differences(entry, candidate)) for candidate in candidates]
            partner = candidates.pop(distances.index(min(distances)))
            del unpaired[partner.work, partner.setup]
        pairs.append((entry, partner))
    cells = [_judged_cell(source, entry, partner) if partner else None for entry, partner in pairs]
    return Match(run, source, pairs, cells, list(unpaired.values()))


def _judged_cell(source: int, baseline: Entry, other: Entry) -> Cell:
    if reason := _why_incomparable(baseline, other):
        return _cell(source, other, verdict="not comparable", reason=reason)
    return _cell(source, other, **verdict_fields(baseline, other))


def _cell(source: int, entry: Entry, **verdict: Any) -> Cell:
    return Cell(source=source, status=entry.status, basis=entry.basis, seconds=entry.seconds, **verdict)


def verdict_fields(baseline: Entry, other: Entry, work_ratio: float = 1) -> dict[str, Any]:
    """Returns the verdict fields of a `Cell` or a `RankedDevice`.

    One call of `other` does `work_ratio` times the work of one call of `baseline`.
    """
    timings = other.timings if work_ratio == 1 else [each.divided_by(work_ratio) for each in other.timings]
    ratio, interval, verdict, advice = judge(baseline.timings, timings)
    speedups = interval and (1 / interval[1], 1 / interval[0])
    return {"verdict": verdict, "speedup": 1 / ratio, "interval": speedups, "reason": advice}


def _why_incomparable(baseline: Entry, other: Entry) -> str | None:
    """Returns why two entries of the same work cannot be compared, or None if they can."""
    if baseline.setup != other.setup and (differences := _setup_differences(baseline, other)):
        return "; ".join(differences)
    if other.basis != baseline.basis:
        return f"{UNSAMPLED_BASES.get(other.basis, other.basis)}, while the baseline is {baseline.basis}"
    if reason := other.why_unusable:
        return reason
    if reason := baseline.why_unusable:
        return f"the baseline: {reason}"
    if other.basis in UNSAMPLED_BASES:
        return f"both are {UNSAMPLED_BASES[other.basis]}, with no samples to check"
    if other.assumptions != baseline.assumptions:
        return f"simulated for {other.assumptions}, not {baseline.assumptions}"
    if other.distribution != baseline.distribution:
        return f"another input distribution: {other.distribution}, not {baseline.distribution}"
    return None


def _setup_differences(baseline: Entry, other: Entry) -> list[str]:
    found = []
    for name, was, now in zip(Setup._fields, baseline.setup, other.setup, strict=True):
        # Equal keys mean that each run used its own machine's default CPUs, whatever those are called.
        if was == now or (name == "placement" and baseline.key == other.key):
            continue
        if name == "retyped" and not (was and now):
            found.append(f"only {'this' if now else 'the baseline'} is retyped")
        else:
            setting = _SETTING_NAMES.get(name, name)
            found.append(f"another {setting}: {now or 'default'}, not {was or 'default'}")
    return found


def shared_and_unmatched_cases(
    baseline: Sequence[Entry], matches: Sequence[Match]
) -> tuple[list[Case], list[Unmatched]]:
    """Lists the cases that runs share with the baseline, and the cases that some runs lack.

    A source without records, such as a datasheet, is never listed as lacking a case. A case that no run
    supports is left out.
    """
    cases, baseline_cases = [], []
    for entry, *judged in zip(baseline, *(each.cells for each in matches), strict=True):
        cells = [_cell(0, entry), *filter(None, judged)]
        if any(cell.status != "unsupported" for cell in cells):
            baseline_cases.append((entry, [cell.source for cell in cells]))
            if len(cells) > 1:
                cases.append(Case(cells=cells, **_case_fields(entry)))
    extra: dict[tuple[str, Setup], tuple[Entry, list[int]]] = {}
    for each in matches:
        for entry in each.extra:
            if entry.status != "unsupported":
                extra.setdefault((entry.work, entry.setup), (entry, []))[1].append(each.source)
    with_records = {each.source for each in matches if each.run.entries} | ({0} if baseline else set())
    unmatched = [
        Unmatched(sources=sources, missing_from=missing, **_case_fields(entry))
        for entry, sources in [*baseline_cases, *extra.values()]
        if (missing := sorted(with_records.difference(sources)))
    ]
    return cases, unmatched


def _case_fields(entry: Entry) -> dict[str, Any]:
    """Returns the fields of a `Case` that describe its work and setup. `Unmatched` ignores the extra ones."""
    copied = ("key", "tier", "scope", "name", "shape", "batch", "cache", "ops", "ops_per_byte")
    fields = {name: getattr(entry, name) for name in copied}
    return fields | {"precision": entry.setup.precision, "configuration": str(entry.setup)}


def tally_sources(runs: Sequence[Run], cases: Sequence[Case]) -> list[Source]:
    """Returns the sources, with their verdict counts and mean speed-ups filled in."""
    sources = [run.source for run in runs]
    judged = (cell for case in cases for cell in case.cells[1:])
    for index, cells in grouped(judged, lambda cell: cell.source).items():
        speedups = [cell.speedup for cell in cells if cell.speedup]
        mean = statistics.geometric_mean(speedups) if speedups else None
        verdicts = dict(Counter(cell.verdict for cell in cells))
        sources[index] = sources[index].model_copy(update={"verdicts": verdicts, "speedup": mean})
    return sources


class _GateLine(NamedTuple):
    kind: Literal["failure", "undecided", "caution"]
    text: str
    speedup: float = float("inf")  # the slowest cases are listed first


def gate(matches: Sequence[Match], slower_percent: float) -> Gate:
    """Checks `--fail-slower`: each case of the baseline must be timed again, and shown not to be slower."""
    lines = []
    for each in matches:
        if each.run.source.kind != "datasheet":
            own = _gate_lines(each, 1 + slower_percent / 100)
            lines += [line._replace(text=f"{each.run.source.label}: {line.text}") for line in own]
    texts = defaultdict(list)
    for line in sorted(lines, key=lambda line: line.speedup):
        texts[line.kind].append(line.text)
    compared = sum(bool(cell and cell.speedup) for each in matches for cell in each.cells)
    if not (compared or texts["failure"] or texts["undecided"]):
        why = "no other file has measurements" if matches else "give a baseline and at least one other file"
        texts["failure"].append(f"nothing could be compared: {why}")
    return Gate(
        slower_percent=slower_percent,
        passed=not (texts["failure"] or texts["undecided"]),
        compared=compared,
        failures=texts["failure"],
        undecided=texts["undecided"],
        cautions=texts["caution"],
    )


def _gate_lines(matched: Match, max_ratio: float) -> Iterator[_GateLine]:
    pairs = zip(matched.pairs, matched.cells, strict=True)
    lines = [
        line for (entry, other), cell in pairs if (line := _case_gate_line(entry, other, cell, max_ratio))
    ]
    is_compared = any(cell and cell.speedup for cell in matched.cells)
    if not (is_compared or any(line.kind == "undecided" for line in lines)):
        yield _GateLine("failure", "nothing could be compared with the baseline")
    yield from lines
    for entry in [*matched.extra, *(other for _, other in matched.pairs)]:
        if entry and entry.status == "failed":
            yield _GateLine("failure", f"{entry.title} {entry.why_unusable}")
    if "cut short" in matched.run.conditions.get("run", ""):
        yield _GateLine("caution", "its run was cut short")


def _case_gate_line(
    entry: Entry, other: Entry | None, cell: Cell | None, max_ratio: float
) -> _GateLine | None:
    """Returns the gate's message for a baseline case, or None if it passes.

    It is also None if the baseline has no result, or if the other run failed, which the caller reports.
    """
    if cell and cell.speedup:
        return _slowdown_line(entry, cell, cell.speedup, max_ratio)
    text = f"{entry.title} is not comparable: {cell.reason}" if cell else f"{entry.title} is missing"
    if other and {entry.status, other.status} in _DISTURBED_PAIRS:
        return _GateLine("caution" if entry.tier == 2 else "undecided", text)
    if entry.status not in ("ok", "disturbed") or (other and other.status == "failed"):
        return None
    # Layers appear and vanish as a runtime's fusions change, and their network's time still covers them.
    is_untimed = not other or other.status == "skipped" or entry.why_unusable
    return _GateLine("caution" if entry.tier == 2 and is_untimed else "failure", text)


def _slowdown_line(entry: Entry, cell: Cell, speedup: float, max_ratio: float) -> _GateLine | None:
    ratio, worst_ratio = 1 / speedup, cell.interval and 1 / cell.interval[0]
    # One run on each side cannot rule out a few percent, so a verdict of `same` is enough. A layer needs
    # only its ratio within the limit, because its network is judged too.
    is_certain = cell.verdict == "same" or entry.tier == 2 or (worst_ratio and worst_ratio <= max_ratio)
    if ratio <= max_ratio and is_certain:
        return None
    if ratio > max_ratio and cell.verdict == "slower":
        return _GateLine("failure", f"{entry.title} takes {ratio - 1:.1%} longer", speedup)
    text = f"{entry.title} took {abs(ratio - 1):.1%} {'longer' if ratio > 1 else 'less'}"
    if worst_ratio:
        text += f", and may take up to {worst_ratio - 1:.0%} longer"
    return _GateLine("undecided", f"{text}; {cell.reason or _REPEAT_ADVICE}", speedup)
