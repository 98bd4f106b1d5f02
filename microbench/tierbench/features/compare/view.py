"""Shows a comparison: the conclusion, and then tables with their most important rows first."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any, get_args

from tierbench.features.compare.conclusion import (
    Predicted,
    best_predictions,
    brief_list,
    case_title,
    clear_wins,
    most_compared_first,
    ratio_text,
)
from tierbench.features.compare.document import (
    Comparison,
    Point,
    PredictedGeneration,
    PredictedNetwork,
    Ranking,
    Verdict,
)
from tierbench.features.predict.view import generation_remarks, remarks
from tierbench.render.sections import Card, Cell, Heading, Sections, Table, Text, Title, grouped
from tierbench.render.text import UNKNOWN, duration, energy, rate, score
from tierbench.wording import plural

_MAX_PAGE_ROWS = 500
# These limits apply in the terminal, and to the summary at the top of a page.
_MAX_ROWS, _MAX_CASES, _MAX_MINOR_ROWS, _MAX_RANKINGS = 8, 10, 5, 3
_BOUND_NOTE = (
    "A bound (<= or >=) leaves out launches, transfers and other losses; it can only rule a device out."
)


def comparison_view(found: Comparison, page: bool) -> Sections:
    baseline, *others = (source.label for source in found.sources)
    against = " and ".join(others) if len(others) < 3 else plural(len(others), "other")
    yield Title(f"{baseline} against {against}" if others else baseline)
    yield Card("", _opening(found))
    yield from _summary(found, page)
    if page:
        from tierbench.features.compare.plots import plots  # Matplotlib is slow to import

        yield from plots(found)
        yield Heading("Details", "Click a column's heading to sort by it.")
        yield _ranking_table("Each device's best, on every workload", found.contests, _MAX_PAGE_ROWS, page)
        yield _networks_table("Every prediction for a network", found.forecasts, _MAX_PAGE_ROWS)
        yield _generations_table("Every prediction for a language model", found.generations, _MAX_PAGE_ROWS)
    yield _cases_table(found, page)
    yield _files_table(found, page)
    max_rows = _MAX_PAGE_ROWS if page else _MAX_MINOR_ROWS
    for table in (_flags_table, _incomparable_table, _unmatched_table):
        yield table(found, max_rows)
    yield _conditions_table(found, max(max_rows, _MAX_ROWS))


def _opening(found: Comparison) -> Sections:
    yield Text(found.conclusion[:1], "conclusion")
    yield Text(found.conclusion[1:])
    if gate := found.gate:  # the conclusion has the first failure, or else the first undecided case
        undecided = gate.undecided if gate.failures else gate.undecided[1:]
        yield Text([f"Failure: {line}" for line in gate.failures[1:]], "failure", _MAX_MINOR_ROWS)
        yield Text([f"Undecided: {line}" for line in undecided], max_lines=_MAX_MINOR_ROWS)
        yield Text(gate.cautions, "warning", _MAX_MINOR_ROWS)
    yield Text(found.warnings, "warning", _MAX_ROWS)


def _summary(found: Comparison, page: bool) -> Sections:
    """Yields tables of each device's best result on the first few workloads, and then the predictions."""
    has_few_rankings = len(found.contests) <= _MAX_RANKINGS
    rankings = most_compared_first(each for each in found.contests if each.tier == 3 or has_few_rankings)
    for each in rankings[:_MAX_RANKINGS]:
        yield _ranking_table(f"Each device's best: {each.name}", [each], _MAX_ROWS, page)
    if not page and (more := len(rankings[_MAX_RANKINGS:])):
        yield Text(f"The ranking for {plural(more, 'more network')} is in --json and the report.", "note")
    if not has_few_rankings:
        yield _kernels_table([each for each in found.contests if each.tier == 1 and len(each.ranked) > 1])
    yield _networks_table("Predicted, not measured", _top_predictions(found.forecasts), 2 * _MAX_ROWS)
    yield _generations_table("Predicted, not measured", _top_predictions(found.generations), 2 * _MAX_ROWS)


def _interval_text(ends: tuple[float, float] | None) -> str | None:
    return " to ".join(ratio_text(end)[:-1] for end in ends) if ends else None


def _ranking_table(title: str, rankings: Sequence[Ranking], max_rows: int, page: bool) -> Table[Any]:
    rows = [(ranking, each) for ranking in rankings for each in ranking.standings]
    table = Table(title, rows, max_rows=max_rows)
    devices = [device for _, device in table.items]
    points = [each.best or each.nearest for each in devices]
    unit = " or ".join(dict.fromkeys(each.unit for each in rankings))

    def column(text: Callable[[Point], str]) -> list[str | None]:
        return [text(point) if point else None for point in points]

    if len(rankings) > 1:
        table.add("workload", lambda row: row[0].name, "name")
    table.add("rank", [each.rank for each in devices], "word")
    table.add("device", [each.device for each in devices], "prose")
    table.add("best configuration", column(lambda best: best.setting), "prose")
    if any(each and each.basis != "measured" for each in points):
        table.add("basis", column(lambda best: best.basis), "word")
    table.add(unit, column(lambda best: rate(best.per_second)))
    if page and len(rankings) == 1 and len(rankings[0].ranked) > 1:
        table.add("", [Cell(bar=1 if each.rank == 1 else each.speedup) for each in devices], "bar")
    table.add("latency", column(lambda best: duration(best.seconds)))
    table.add("top-1 %", column(lambda best: score(best.top1)))
    table.add("energy per input", column(lambda best: energy(best.joules_per_input)), wide=True)
    table.add(f"{unit} per $", column(lambda best: rate(best.per_second_per_dollar)))
    table.add("vs fastest", [ratio_text(each.speedup) for each in devices])
    table.add("interval", [_interval_text(each.interval) for each in devices], wide=True)
    table.add("verdict", [each.verdict or "misses a limit" * bool(each.nearest) for each in devices], "prose")
    if len(rankings) > 1:
        table.add("note", [each.reason or "" for each in devices], "prose")
    else:
        table.notes += _reason_notes([(each.device, each.reason) for each in devices])
    if any(ranking.tier == 3 and device.rank for ranking, device in table.items):
        table.notes.append("A network's throughput and latency both include conversions and transfers.")
    if any(each and each.retyped for each in points):
        table.notes.append("A retyped model is for timing only: it may not work in that precision.")
    return table


def _reason_notes(pairs: Sequence[tuple[str, str | None]]) -> list[str]:
    """Gives each reason once, after the names of the devices that it applies to."""
    groups = grouped(pairs, lambda pair: pair[1])
    return [f"{brief_list(name for name, _ in own)}: {reason}" for reason, own in groups.items() if reason]


def _kernels_table(rankings: Sequence[Ranking]) -> Table[str]:
    results = grouped((device for each in rankings for device in each.ranked), lambda each: each.device)
    means = {name: geometric_mean(each.speedup or 1 for each in own) for name, own in results.items()}
    note = "The mean is geometric, and compares a device with the fastest one on each kernel."
    fastest_first = sorted(means, key=lambda name: -means[name])
    table = Table("Each device's best: kernels", fastest_first, [note], max_rows=_MAX_ROWS)
    table.add("device", str, "prose")
    table.add("kernels", lambda name: len(results[name]))
    table.add("fastest in", clear_wins(rankings).__getitem__)
    table.add("mean speed vs fastest", lambda name: ratio_text(means[name]))
    return table


def _top_predictions(predictions: Sequence[Predicted]) -> list[Predicted]:
    """Lists each device's best prediction, with every model's top few devices before all other rows."""
    models = best_predictions(predictions)
    rows_each = max(3, 2 * _MAX_ROWS // max(len(models), 1))
    top = [each for rows in models for each in rows[:rows_each]]
    return top + [each for rows in models for each in rows[rows_each:]]


def _predictions_table(title: str, predictions: Sequence[Predicted], max_rows: int) -> Table[Predicted]:
    """Starts a table with the columns and notes that networks and language models share."""
    table = Table(title, predictions, max_rows=max_rows)
    if len({each.subject for each in predictions}) > 1:
        table.add("model", lambda each: each.subject, "prose")
    elif predictions:
        table.title += f": {predictions[0].subject}"
    table.add("device", lambda each: each.device, "prose")
    table.add("configuration", _configuration, "prose")
    if any(each.excluded for each in table.items):
        table.add("ruled out", lambda each: "yes" if each.excluded else "no", "word")
    table.notes += _reason_notes([(each.device, each.excluded) for each in table.items])
    if any(each.is_bound and each.per_second for each in table.items):
        table.notes.append(_BOUND_NOTE)
    return table


def _configuration(row: PredictedNetwork | PredictedGeneration) -> str:
    case = row.prediction if isinstance(row, PredictedNetwork) else row.generation
    threads = plural(case.threads, "thread") if case.threads else None
    batch = f"batch {case.batch}" * (case.batch > 1)
    return ", ".join(filter(None, [case.precision, case.backend, threads, batch]))


def _rate_text(per_second: float | None, is_bound: bool) -> str | None:
    return "<= " * is_bound + rate(per_second) if per_second else None


def _networks_table(title: str, predictions: Sequence[PredictedNetwork], max_rows: int) -> Table[Any]:
    table = _predictions_table(title, predictions, max_rows)
    cases = [each.prediction for each in table.items]
    table.add("estimate", [duration(each.estimate_seconds) for each in cases])
    table.add("bound", [duration(each.bound_seconds) for each in cases])
    table.add("bound from", [each.bound_basis for each in cases], "word", wide=True)
    table.add("inputs/s", lambda each: _rate_text(each.per_second, each.is_bound))
    table.add("inputs/s per $", lambda each: _rate_text(each.per_second_per_dollar, each.is_bound))
    if len(cases) <= _MAX_ROWS:
        table.notes += remarks(cases)[0]
    if any(each.arrangement == "dataflow" for each in cases):
        table.notes.append("The dataflow pipeline is a model, which has not been built or simulated.")
    return table


def _generations_table(title: str, predictions: Sequence[PredictedGeneration], max_rows: int) -> Table[Any]:
    def first_token(each: PredictedGeneration) -> str | None:
        sign = ">= " * (each.generation.prefill.estimate_seconds is None)
        return sign + duration(each.first_token_seconds) if each.first_token_seconds else None

    table = _predictions_table(title, predictions, max_rows)
    table.add("decode tokens/s", lambda each: _rate_text(each.per_second, each.is_bound))
    table.add("first token", first_token)
    table.add("tokens/s per $", lambda each: _rate_text(each.tokens_per_second_per_dollar, each.is_bound))
    table.add("bound from", lambda each: each.generation.decode.bound_basis if each.is_bound else "", "word")
    timed = [each.generation for each in table.items if each.per_second]
    table.notes += generation_remarks(timed)[0][:_MAX_ROWS]
    table.notes.append("Tokens/s is for the whole batch. The prompt is as long as the context.")
    return table


def _cases_table(found: Comparison, page: bool) -> Table[Any]:
    """Lists the cases by size of change. The terminal shows only a few, so there the slower ones lead."""
    rows = [(case, cell) for case in found.cases for cell in case.cells[1:] if cell.speedup or page]
    rows.sort(key=lambda row: (not page and row[1].verdict == "slower", row[1].importance), reverse=True)
    title = f"Case by case, against {found.sources[0].label}"
    table = Table(title, rows, max_rows=_MAX_PAGE_ROWS if page else _MAX_CASES)
    cells = [cell for _, cell in table.items]
    table.add("case", lambda row: case_title(row[0]), "prose")
    if len(found.sources) > 2:
        table.add("file", [found.sources[each.source].label for each in cells], "name")
    if any(each.basis != "measured" for each in cells):
        table.add("basis", [each.basis for each in cells], "word")
    table.add("baseline time", lambda row: duration(row[0].cells[0].seconds), wide=True)
    table.add("time", [duration(each.seconds) for each in cells], wide=True)
    table.add("speed-up", [ratio_text(each.speedup) for each in cells])
    table.add("interval", [_interval_text(each.interval) for each in cells])
    table.add("verdict", [each.verdict for each in cells], "word")
    if page:
        table.add("why", [each.reason or "" for each in cells], "prose")
    else:
        table.notes += [*dict.fromkeys(f"Inconclusive: {each.reason}." for each in cells if each.reason)][:3]
    return table


def _files_table(found: Comparison, page: bool) -> Table[Any] | None:
    """Lists every file on a page. The terminal lists only those with verdicts, if there are several."""
    judged = sorted((each for each in found.sources if each.verdicts), key=lambda s: s.speedup or math.inf)
    notes = ["The mean is geometric, over the cases that could be compared with the baseline."] * bool(judged)
    if page:
        table = Table("Files, the baseline first", found.sources, notes, max_rows=_MAX_PAGE_ROWS)
    else:
        table = Table("Files, the slowest first", judged, max_rows=_MAX_ROWS)
    table.add("file", lambda each: each.label, "name")
    if page:
        table.add("hardware", lambda each: ", ".join(each.devices), "prose")
        table.add("kind", lambda each: each.kind, "word")
        table.add("basis", lambda each: ", ".join(each.bases), "word")
        table.add("started", lambda each: (each.started or UNKNOWN)[:16].replace("T", " "), "word")
        table.add("records", lambda each: each.records or "")
    table.add("mean speed-up", lambda each: ratio_text(each.speedup))
    for verdict in get_args(Verdict):
        table.add(verdict, [each.verdicts.get(verdict, 0) if each.verdicts else "" for each in table.items])
    return table if page or len(judged) > 1 else None


def _flags_table(found: Comparison, max_rows: int) -> Table[Any]:
    table = Table("Problems found in the files", found.flags, max_rows=max_rows)
    table.add("file", lambda each: found.sources[each.source].label, "name")
    table.add("kind", lambda each: each.kind, "word")
    table.add("where", lambda each: each.name, "prose")
    table.add("problem", lambda each: each.message, "prose")
    return table


def _incomparable_table(found: Comparison, max_rows: int) -> Table[Any]:
    pairs = ((case, cell) for case in found.cases for cell in case.cells if cell.verdict == "not comparable")
    groups = sorted(grouped(pairs, lambda pair: pair[1].reason).values(), key=len, reverse=True)
    table, first = Table("Not comparable", groups, max_rows=max_rows), partial(brief_list, max_names=1)
    table.add("case", lambda group: first(case_title(case) for case, _ in group), "prose")
    table.add("file", lambda group: first(found.sources[cell.source].label for _, cell in group), "prose")
    table.add("why", lambda group: group[0][1].reason, "prose")
    return table


def _unmatched_table(found: Comparison, max_rows: int) -> Table[Any]:
    table = Table("Cases that are not in every file", found.unmatched, max_rows=max_rows)
    table.add("case", case_title, "prose")
    table.add(
        "in", lambda each: brief_list(found.sources[at].label for at in each.sources), "prose", wide=True
    )
    table.add(
        "missing from", lambda each: brief_list(found.sources[at].label for at in each.missing_from), "prose"
    )
    return table


def _conditions_table(found: Comparison, max_rows: int) -> Table[Any]:
    rows = [
        (condition.name, value, brief_list(found.sources[at].label for at in files))
        for condition in found.conditions
        for value, files in grouped(range(len(found.sources)), condition.values.__getitem__).items()
        if value
    ]
    table = Table("Conditions that differ", rows, max_rows=max_rows)
    table.add("condition", lambda row: row[0], "word")
    table.add("value", lambda row: row[1], "prose")
    table.add("in", lambda row: row[2], "prose")
    return table
