"""Scores each device on each criterion from its best figures, and ranks the candidates by weighted total."""

import json
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast, get_args

from tierbench.features.compare.audit import audit
from tierbench.features.scorecard.criteria import built_ins
from tierbench.features.scorecard.document import (
    CRITERIA,
    MAX_SCORE,
    MIN_SCORE,
    TITLES,
    Candidate,
    Card,
    Cell,
    Figure,
    FigureBasis,
    Outcome,
    RankedCandidate,
    Requirement,
    Subject,
    WeightChange,
)
from tierbench.render.facts import stack_name
from tierbench.results import Record, Results, Roof
from tierbench.results.datasheets import Datasheet
from tierbench.wording import listing

_LESS_IS_BETTER = frozenset({"latency", "price", "embedded"})
_CLASSES = {"cpu": "cpu", "cuda": "gpu", "gpu": "gpu", "fpga": "fpga", "npu": "asic", "accelerator": "asic"}
_CASE_KINDS = ("network", "kernel", "roof")  # ordered with the closest to real work first
_MAX_CASES_NAMED, _MAX_CANDIDATES_NAMED = 6, 3
_SMALL_WEIGHT_CHANGE = 0.25  # the conclusion mentions a change of one weight up to this share
_TIE_TOLERANCE = 1e-9
# Totals differ by this much if all figures differ by 3.5%, as they do between two runs.
_TOO_CLOSE_POINTS = 0.05


class Series(NamedTuple):
    """A kind of figure that can be compared between devices, case by case."""

    criterion: str
    basis: FigureBasis
    case_kind: str  # such as "network", "kernel" or "roof"
    unit: str


@dataclass
class DeviceFigures:
    """A candidate, and its best figure in each case of each series."""

    candidate: Candidate
    figures: dict[Series, dict[Hashable, float]] = field(default_factory=dict)
    sources: dict[Series, str] = field(default_factory=dict)
    # The software stack that gave each of an accelerator's best figures.
    stacks: dict[tuple[Series, Hashable], str] = field(default_factory=dict)

    @property
    def has_results(self) -> bool:
        return any(series.basis != "datasheet" for series in self.figures)

    def add(self, series: Series, case: Hashable, value: float | None, source: str, stack: str = "") -> None:
        """Keeps the best value of a case, over its backends, thread counts and runs."""
        if value:
            cases = self.figures.setdefault(series, {})
            best = min if series.criterion in _LESS_IS_BETTER else max
            cases[case] = best(value, cases.get(case, value))
            if cases[case] == value:
                self.stacks[series, case] = stack
            listed = self.sources.get(series, "")
            if f"; {source}; " not in f"; {listed}; ":
                self.sources[series] = f"{listed}; {source}".removeprefix("; ")


def add_datasheet(devices: dict[str, DeviceFigures], sheet: Datasheet) -> None:
    named = Candidate(
        name=sheet.name,
        title=sheet.name,
        aliases=[*sheet.aliases, sheet.title or sheet.name],
        kind=_CLASSES.get(sheet.kind or ""),
    )
    device = devices.setdefault(sheet.name, DeviceFigures(named))
    for precision, peak in sheet.peaks.items():
        device.add(Series("throughput", "datasheet", "peak", "OP/s"), precision, peak.value, peak.source)
        if sheet.power:
            per_joule = peak.value / sheet.power.value
            device.add(Series("energy", "datasheet", "peak", "OP/J"), precision, per_joule, peak.source)
    if power := sheet.power:
        device.add(Series("embedded", "datasheet", "rated power", "W"), "power", power.value, power.source)


def add_results(devices: dict[str, DeviceFigures], results: Results, source: str) -> tuple[set[str], int]:
    """Adds a file's figures to `devices`. Returns its devices' names, and how many records fail the audit."""
    for sheet in results.datasheets:
        add_datasheet(devices, sheet)
    names = {sheet.name for sheet in results.datasheets}

    def device_of(entry: Record | Roof) -> DeviceFigures:
        name = _device_name(entry, results)
        names.add(name)
        if name not in devices:
            kind = _CLASSES.get(re.split(r"[\W\d]", entry.device.lower())[0])
            short = re.sub(r" \([^(]*\)(?= x\d+$)", "", name)  # without the processor's design in brackets
            aliases = [short] * (short != name)
            devices[name] = DeviceFigures(Candidate(name=name, title=name, aliases=aliases, kind=kind))
        return devices[name]

    checked = audit(results)
    rejected = {each.record for each in checked.findings if each.disqualifies and each.record is not None}
    for index, (record, timing) in enumerate(zip(results.records, checked.timings, strict=True)):
        if timing and index not in rejected and _is_ok(record) and record.tier != 2 and not record.fallbacks:
            is_stack = record.tier == 3 and record.accelerator and record.basis == "measured"
            stack = stack_name(record) if is_stack else ""
            for figure in _record_figures(record, timing.seconds):
                device_of(record).add(*figure, source, stack)
    for roof in results.roofs:
        if _is_ok(roof) and roof.kind == "compute":
            series = Series("throughput", cast(FigureBasis, roof.basis), "roof", "OP/s")
            device_of(roof).add(series, roof.name, roof.work_per_second, source)
    for point in results.scaling:
        if _is_ok(point) and point.threads > 1:
            series = Series("scalability", cast(FigureBasis, point.basis), "scaling point", "of linear")
            device_of(point).add(series, f"{point.name} on {point.threads} threads", point.efficiency, source)
    return names, len(rejected)


def _is_ok(entry: Record | Roof) -> bool:
    return entry.status == "ok" and entry.basis in get_args(FigureBasis)


def _device_name(entry: Record | Roof, results: Results) -> str:
    if entry.device == "cpu" and results.host:
        return f"{results.host.cpu} x{results.host.threads}"
    if entry.basis == "simulated":
        return f"{entry.accelerator or entry.device} (simulated)"
    return entry.accelerator or entry.device


def _record_figures(record: Record, seconds: float) -> Iterator[tuple[Series, Hashable, float | None]]:
    basis, power = cast(FigureBasis, record.basis), record.power
    if record.tier == 1:
        case: Hashable = (json.dumps(record.problem, sort_keys=True), record.arithmetic, record.cache)
        case_kind, work, rate = "kernel", "OP", record.ops / seconds
        per_joule = power.gops_per_watt * 1e9 if power and power.gops_per_watt else None
    else:
        # The batch size is not part of the case, as any batch may give a device's best throughput. An
        # imported row is identified only by its model's name.
        model = record.family or record.problem.get("digest") or record.model
        case = (str(model), record.model_precision or record.precision, record.retyped, _input_shapes(record))
        case_kind, work, rate = "network", "inputs", record.throughput(seconds) or 0
        per_joule = 1 / power.joules_per_input if power and power.joules_per_input else None
    yield Series("throughput", basis, case_kind, f"{work}/s"), case, rate
    if record.tier == 1 or record.batch == 1:
        yield Series("latency", basis, case_kind, "s"), case, seconds
    if power and power.basis in ("measured", "imported"):
        yield Series("energy", power.basis, case_kind, f"{work}/J"), case, per_joule


def _input_shapes(record: Record) -> str:
    """Returns the shapes of a network's inputs without the batch axis, as text."""
    inputs = record.problem.get("inputs")
    shapes = inputs.values() if isinstance(inputs, dict) else inputs if isinstance(inputs, list) else ()
    return str(
        [each[1:] if isinstance(each, list) and each[:1] == [record.batch] else each for each in shapes]
    )


class _SharedFigures(NamedTuple):
    series: Series
    devices: frozenset[int]
    cases: list[Hashable]  # the cases that all of those devices have


def scored_candidates(devices: Sequence[DeviceFigures]) -> list[Candidate]:
    columns = {key: _score_criterion(key, devices) for key in CRITERIA["hardware"]}
    return [
        device.candidate.model_copy(update={"cells": {key: cells[index] for key, cells in columns.items()}})
        for index, device in enumerate(devices)
    ]


def _score_criterion(criterion: str, devices: Sequence[DeviceFigures]) -> list[Cell]:
    class_cells = [_class_cell(criterion, device.candidate) for device in devices]
    cells = [_with_figure(criterion, device, cell) for device, cell in zip(devices, class_cells, strict=True)]
    if (shared := _shared_figures(criterion, devices)) is None:
        return cells
    figures = {i: _figure(devices[i], shared.series, shared.cases, shared=True) for i in shared.devices}
    best = (min if criterion in _LESS_IS_BETTER else max)(figure.value for figure in figures.values())
    # Beside devices with only their class's scores, the better of two slow devices must not get a 5.
    anchored = any(cell.score for index, cell in enumerate(class_cells) if index not in figures)
    anchors = [score for index in figures if (score := class_cells[index].score)] if anchored else []
    for index, figure in figures.items():
        cells[index] = Cell(
            score=max(MIN_SCORE, max(anchors, default=MAX_SCORE) - abs(math.log2(figure.value / best))),
            basis=figure.basis,
            anchored=bool(anchors),
            figure=figure,
            source=devices[index].sources[shared.series],
        )
    return cells


def _class_cell(criterion: str, candidate: Candidate) -> Cell:
    hardware_class = next((each for each in built_ins("hardware") if each.name == candidate.kind), None)
    if hardware_class is None:
        return candidate.cells.get(criterion, Cell())
    cell = hardware_class.cells[criterion]
    return cell.model_copy(update={"note": f"{hardware_class.title} class: {cell.note}"})


def _with_figure(criterion: str, device: DeviceFigures, class_cell: Cell) -> Cell:
    """Adds the device's most trusted figure to a cell, without changing the score."""
    own = (each for each in device.figures if each.criterion == criterion)
    series = min(own, key=_trust_order, default=None)
    if series is None:
        return class_cell
    figure = _figure(device, series, device.figures[series], shared=False)
    source = "; ".join(filter(None, (device.sources[series], class_cell.source)))
    return class_cell.model_copy(update={"figure": figure, "source": source})


def _shared_figures(criterion: str, devices: Sequence[DeviceFigures]) -> _SharedFigures | None:
    """Chooses the figures to score: the most trusted basis that two devices share, then the largest group."""
    devices_by_case: dict[Series, dict[Hashable, set[int]]] = defaultdict(lambda: defaultdict(set))
    for index, device in enumerate(devices):
        for series, cases in device.figures.items():
            for case in cases if series.criterion == criterion else ():
                devices_by_case[series][case].add(index)
    choices = []
    for series, by_case in devices_by_case.items():
        groups = Counter(map(frozenset, by_case.values()))
        group = max(groups, key=lambda each: (len(each), groups[each]))
        if len(group) > 1:
            choices.append(
                _SharedFigures(series, group, [case for case in by_case if by_case[case] == group])
            )
    return min(
        choices,
        key=lambda each: (_trust_order(each.series)[0], -len(each.devices), _trust_order(each.series)),
        default=None,
    )


def _trust_order(series: Series) -> tuple[int, int]:
    return get_args(FigureBasis).index(series.basis), [*_CASE_KINDS, series.case_kind].index(series.case_kind)


def _figure(device: DeviceFigures, series: Series, cases: Collection[Hashable], shared: bool) -> Figure:
    over = f"{len(cases):,} {'shared ' * shared}{series.case_kind}{'s' * (len(cases) > 1)}"
    if series.criterion in ("price", "embedded"):  # a device has one of each
        over = series.case_kind
    elif len(cases) <= _MAX_CASES_NAMED and series.case_kind in ("peak", "roof"):
        over += f" ({', '.join(map(str, cases))})"
    if stacks := sorted({device.stacks[series, case] for case in cases} - {""}):
        over += f", best with {listing(stacks, _MAX_CANDIDATES_NAMED)}"
    value = statistics.geometric_mean([device.figures[series][case] for case in cases])
    return Figure(value=value, unit=series.unit, basis=series.basis, over=over)


def ranked_card(
    subject: Subject,
    candidates: Sequence[Candidate],
    weights: Mapping[str, float],
    requirements: Sequence[Requirement],
) -> Card:
    ranked = sorted(
        (_total_and_checks(each, weights, requirements) for each in candidates),
        key=lambda each: (get_args(Outcome).index(each.outcome), -round(each.low, 9), -each.high),
    )
    first, eligible = ranked[0], [each for each in ranked if each.outcome != "fail"]
    peers = [each for each in eligible if each.outcome == first.outcome]
    leaders = [each for each in peers if each.low > first.low - _TIE_TOLERANCE]
    # If the leader may yet fail a requirement, any candidate that has not failed one could take over.
    contenders = [
        each for each in eligible[1:] if each.high > first.low + _TIE_TOLERANCE or first.outcome == "unknown"
    ]
    contenders += [each for each in leaders[1:] if each not in contenders and first.high > first.low]
    weight_change = _least_weight_change(first, peers[1:], weights) if len(leaders) == 1 else None
    return Card(
        subject=subject,
        conclusion=_conclusion(leaders, contenders, weight_change, ranked),
        leaders=[each.candidate.title for each in leaders],
        contenders=[each.candidate.title for each in contenders],
        upset=weight_change,
        weights=dict(weights),
        requirements=list(requirements),
        standings=ranked,
    )


def normalize_word(word: str) -> str:
    """Drops case, spaces, hyphens and underscores. Other signs stay, so that C, C++ and C# differ."""
    return re.sub(r"[\s_-]", "", word.casefold())


def _total_and_checks(
    candidate: Candidate, weights: Mapping[str, float], requirements: Sequence[Requirement]
) -> RankedCandidate:
    cells, whole = {key: candidate.cells.get(key, Cell()) for key in weights}, math.fsum(weights.values())
    checks = {each.criterion: _check(each, cells[each.criterion]) for each in requirements}
    return RankedCandidate(
        candidate=candidate.model_copy(update={"cells": cells}),
        low=math.fsum(weights[key] * (cell.score or MIN_SCORE) for key, cell in cells.items()) / whole,
        high=math.fsum(weights[key] * (cell.score or MAX_SCORE) for key, cell in cells.items()) / whole,
        coverage=math.fsum(weights[key] for key, cell in cells.items() if cell.score) / whole,
        judged=math.fsum(weights[key] for key, cell in cells.items() if cell.judged) / whole,
        outcome=max(checks.values(), key=get_args(Outcome).index, default="pass"),
        checks=checks,
    )


def _check(requirement: Requirement, cell: Cell) -> Outcome:
    if requirement.most_dollars is not None:
        met = cell.figure and round(cell.figure.value, 6) <= requirement.most_dollars
    elif requirement.least_score is not None:
        met = None if cell.score is None else cell.score >= requirement.least_score - _TIE_TOLERANCE
    elif set(map(normalize_word, requirement.values)) <= set(map(normalize_word, cell.values)):
        met = True
    else:
        met = None if cell.partial or not cell.values else False
    return "unknown" if met is None else "pass" if met else "fail"


def _least_weight_change(
    leader: RankedCandidate, rivals: Sequence[RankedCandidate], weights: Mapping[str, float]
) -> WeightChange | None:
    """Returns the smallest change to one weight that lets a rival tie. Totals are linear in the weights."""
    changes = []
    for rival in rivals:
        lead = (leader.low - rival.low) * sum(weights.values())
        for key, weight in weights.items():
            ours, theirs = (each.candidate.cells[key].score or MIN_SCORE for each in (leader, rival))
            if (gain := weight * (theirs - ours)) and lead / gain >= -1:
                changes.append(WeightChange(criterion=key, change=lead / gain, rival=rival.candidate.title))
    return min(changes, key=lambda each: abs(each.change), default=None)


def _conclusion(
    leaders: Sequence[RankedCandidate],
    contenders: Sequence[RankedCandidate],
    weight_change: WeightChange | None,
    standings: Sequence[RankedCandidate],
) -> str:
    if not leaders:
        return "No candidate meets the requirements."
    first = leaders[0]
    total = f"{first.total_text} of {MAX_SCORE:.0f}"
    if len(leaders) > 1:
        unsure = any(each.coverage < 1 for each in leaders)
        sentences = [f"{_list_titles(leaders)} tie, with {'at least ' * unsure}{first.low:.2f} of 5."]
    elif len(standings) == 1:
        sentences = [f"{_list_titles(leaders)} is the only candidate, with {total}."]
    else:
        sentences = [
            f"{_list_titles(leaders)} leads{' on the known scores' * bool(contenders)}, with {total}."
        ]
    if unchecked := [TITLES[key] for key, outcome in first.checks.items() if outcome == "unknown"]:
        sentences.append(f"No candidate is known to meet every requirement: check {', '.join(unchecked)}.")
    if contenders:
        sentences.append(
            f"The winner depends on the unknown scores: {_list_titles(contenders, 'or')} could lead."
        )
    if weight_change and abs(weight_change.change) <= _SMALL_WEIGHT_CHANGE + _TIE_TOLERANCE:
        sentences.append(f"The winner depends on the weights: {weight_change.describe()}.")
    behind = [each for each in standings[len(leaders) :] if each.outcome == first.outcome]
    if close := [each for each in behind if first.low - each.low < _TOO_CLOSE_POINTS]:
        sentences.append(f"Too close to call, within {_TOO_CLOSE_POINTS}: {_list_titles(close)}.")
    if any(cell.may_be_low for each in behind for cell in each.candidate.cells.values()):
        sentences.append("The facts on some other candidates are incomplete, so their scores may be too low.")
    if len(timed := [each for each in standings if _is_timed(each)]) > 1:
        unshared = [each for each in timed if each.candidate.cells["throughput"].basis == "model-labelled"]
        if unshared:
            sentences.append(
                f"For {_list_titles(unshared)}, no case was timed in common, so throughput is judged."
            )
    if failed := sum(each.outcome == "fail" for each in standings):
        sentences.append(f"Requirements rule out {failed} of {len(standings)}.")
    if first.judged:
        sentences.append(f"By weight, {first.judged:.0%} of the leader's scores are model-labelled.")
    return " ".join(sentences)


def _is_timed(standing: RankedCandidate) -> bool:
    figure = standing.candidate.cells.get("throughput", Cell()).figure
    return figure is not None and figure.basis != "datasheet"


def _list_titles(ranked: Collection[RankedCandidate], conjunction: str = "and") -> str:
    names = [each.candidate.title for each in ranked]
    if len(names) > _MAX_CANDIDATES_NAMED + 1:
        names[_MAX_CANDIDATES_NAMED:] = [f"{len(names) - _MAX_CANDIDATES_NAMED} others"]
    return f" {conjunction} ".join(filter(None, (", ".join(names[:-1]), names[-1])))
