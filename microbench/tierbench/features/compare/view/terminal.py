"""What `compare` prints: the conclusion, and then a few narrow rows of each table."""

import heapq
import math
from collections.abc import Iterator, Sequence

from rich.console import Console

from tierbench.features.compare.conclusion import best_forecasts, best_generations, leads, setting, some
from tierbench.features.compare.document import Comparison, PredictedNetwork, RankedDevice, Ranking
from tierbench.features.compare.view.tables import (
    VERDICTS,
    case_name,
    change,
    conditions_table,
    flags_table,
    generation_cells,
    generation_setting,
    span,
    times,
)
from tierbench.features.predict import language_view
from tierbench.features.predict.view import remarks
from tierbench.render.tables import Column, Table, filled, grouped
from tierbench.render.terminal import print_line, print_tables, print_warnings
from tierbench.render.text import UNKNOWN, duration, energy, rate, score
from tierbench.wording import plural

_MOST_EXPLAINED = 8  # predictions whose warnings are given
_ONLY_A_BOUND = "A bound (<=) leaves out launches, transfers and other losses; it can only rule a device out."
_MOST_ROWS, _MOST_CASES, _MOST_MINOR_ROWS, _MOST_CONTESTS = 8, 12, 5, 3


def _sources_brief(found: Comparison, most: int) -> Table | None:
    judged = sorted((each for each in found.sources if each.verdicts), key=lambda s: s.speedup or math.inf)
    rows = [
        [each.label, times(each.speedup), *(f"{each.verdicts.get(name, 0):,}" for name in VERDICTS)]
        for each in judged[:most]
    ]
    columns = [Column("file", "name"), Column("mean speed"), *map(Column, VERDICTS)]
    return _table("By file, the slowest first", columns, rows, len(judged)) if len(judged) > 1 else None


def _cases_brief(found: Comparison, most: int) -> Table | None:
    pairs = [(case, cell) for case in found.cases for cell in case.cells if cell.speedup]
    shown = heapq.nlargest(most, pairs, key=lambda pair: (pair[1].verdict == "slower", change(pair[1])))
    rows = [
        [
            case_name(case) + (f" ({cell.basis})" if cell.basis != "measured" else ""),
            found.sources[cell.source].label if len(found.sources) > 2 else "",
            *(duration(case.cells[0].seconds), duration(cell.seconds)),
            *(times(cell.speedup), span(cell.interval), str(cell.verdict)),
        ]
        for case, cell in shown
    ]
    columns = [Column("case", "prose"), Column("file", "name"), Column("baseline", wide=True)]
    columns += [Column("time", wide=True), Column("speed"), Column("interval"), Column("verdict", "word")]
    advice = [*dict.fromkeys(f"{cell.verdict}: {cell.reason}" for _, cell in shown if cell.reason)]
    return _table(f"Like for like, against {found.sources[0].label}", columns, rows, len(pairs), advice[:3])


def _incomparable_brief(found: Comparison, most: int) -> Table | None:
    pairs = ((c, cell) for c in found.cases for cell in c.cells if cell.verdict == "not comparable")
    groups = sorted(grouped(pairs, lambda pair: pair[1].reason or "").items(), key=lambda each: -len(each[1]))
    rows = [
        [
            some([case_name(case) for case, _ in members], most=1),
            some([found.sources[cell.source].label for _, cell in members], most=1),
            reason,
        ]
        for reason, members in groups[:most]
    ]
    columns = [Column(title, "prose") for title in ("case", "file", "why")]
    return _table("Not comparable", columns, rows, len(groups))


def _unmatched_brief(found: Comparison, most: int) -> Table | None:
    groups = grouped(found.unmatched, lambda each: tuple(each.missing_from))
    rows = [
        [
            some([found.sources[index].label for index in missing]),
            f"{len(cases):,}",
            f"{cases[0].name}, {cases[0].precision}, batch {cases[0].batch}, {cases[0].configuration}",
        ]
        for missing, cases in list(groups.items())[:most]
    ]
    columns = [Column("missing from", "prose"), Column("cases"), Column("the first", "prose")]
    return _table("Unmatched", columns, rows, len(groups))


def _standings_brief(contest: Ranking, most: int) -> Table | None:
    columns = [Column("#", "word"), Column("device: best configuration", "prose")]
    columns += [Column("inputs/s" if contest.tier == 3 else "calls/s"), Column("latency"), Column("top-1")]
    columns += [Column("energy", wide=True), Column("per $"), Column("speed"), Column("interval", wide=True)]
    shown = contest.standings[:most]
    reasons = grouped((each for each in shown if each.reason), lambda each: each.reason)
    notes = [f"{some([each.device for each in own])}: {reason}" for reason, own in reasons.items()]
    if contest.tier == 3 and any(each.rank for each in shown):
        notes.append("Throughput and latency both include conversions and transfers.")
    if any(each.best and each.best.retyped for each in shown):
        notes.append("A retyped model is for timing only: nothing shows that it works in that precision.")
    title, rows = f"Each device's best: {contest.name}", list(map(_standing_row, shown))
    return _table(title, [*columns, Column("verdict", "word")], rows, len(contest.standings), notes)


def _kernels_brief(found: Comparison, most: int) -> Table | None:
    contests = [
        each for each in found.contests if each.tier == 1 and sum(map(_is_ranked, each.standings)) > 1
    ]
    wins = leads(contests)
    ranked = grouped((s for each in contests for s in each.standings if _is_ranked(s)), lambda s: s.device)
    means = {
        device: math.exp(sum(math.log(each.speedup or 1) for each in own) / len(own))
        for device, own in ranked.items()
    }
    rows = [
        [device, f"{len(ranked[device]):,}", f"{wins[device]:,}", times(means[device])]
        for device in heapq.nlargest(most, means, key=means.__getitem__)
    ]
    columns = [Column("device", "prose"), Column("kernels"), Column("fastest in"), Column("mean speed")]
    notes = ["Mean speed is the geometric mean against each kernel's leader."]
    return _table("Each device's best: kernels", columns, rows, len(means), notes)


def forecasts_brief(found: Comparison, most: int) -> Table | None:
    models = best_forecasts(found)
    bests = [each for own in models for each in own[: max(3, most // len(models))]][:most]
    rows = []
    for each in bests:
        case = each.prediction
        threads = plural(case.threads, "thread") if case.threads else None
        parts = [case.precision, case.backend, threads, case.arrangement]
        sign = "<= " * (case.estimate_seconds is None)
        rows.append(
            [
                case.model * (len(models) > 1),
                f"{case.device}: {', '.join(filter(None, parts))}"
                + f", batch {case.batch}" * (case.batch > 1),
                *(duration(case.estimate_seconds), duration(case.bound_seconds), case.bound_basis or UNKNOWN),
                *(sign + rate(v) if v else UNKNOWN for v in (each.per_second, each.per_second_per_dollar)),
            ]
        )
    columns = [Column("model", "name"), Column("device: best configuration", "prose"), Column("estimate")]
    columns += [Column("bound"), Column("roofs", "word"), Column("inputs/s"), Column("per $")]
    reasons = grouped((each for each in bests if each.excluded), lambda each: each.excluded)
    notes = [f"{some([each.prediction.device for each in own])}: {why}" for why, own in reasons.items()]
    if len(bests) <= _MOST_EXPLAINED:
        notes += remarks([each.prediction for each in bests])[0]
    title = "Predicted, not measured" + (f": {bests[0].prediction.model}" if len(models) == 1 else "")
    return _table(title, columns, rows, sum(map(len, models)), [*notes, *_forecast_notes(bests)])


def generations_brief(found: Comparison, most: int) -> Table | None:
    groups = best_generations(found)
    bests = [each for own in groups for each in own[: max(3, most // len(groups))]][:most]
    models = list(dict.fromkeys(each.generation.model for each in bests))
    rows = [
        [
            each.generation.model * (len(models) > 1),
            f"{each.generation.context:,}",
            f"{each.generation.device}: {generation_setting(each.generation)}",
            *generation_cells(each, "<= ", ">= "),
            "no" if each.excluded else "yes" * any(other.excluded for other in bests),
        ]
        for each in bests
    ]
    columns = [Column("model", "name"), Column("context"), Column("device: best configuration", "prose")]
    columns += [*map(Column, ("decode, tokens/s", "first token", "per $")), Column("qualifies", "word")]
    reasons = grouped((each for each in bests if each.excluded), lambda each: each.excluded)
    notes = [f"{some([each.generation.device for each in own])}: {why}" for why, own in reasons.items()]
    timed = [each.generation for each in bests if each.tokens_per_second]
    notes += language_view.remarks(timed)[0][:_MOST_EXPLAINED]
    notes.append("Tokens/s is of the whole batch. The first token follows a prompt as long as the context.")
    if any(not each.decode.estimate_seconds for each in timed):
        notes.append(_ONLY_A_BOUND)
    title = "Predicted, not measured" + (f": {models[0]}" if len(models) == 1 else "")
    return _table(title, columns, rows, sum(map(len, groups)), notes)


def _forecast_notes(forecasts: Sequence[PredictedNetwork]) -> Iterator[str]:
    if any(not each.prediction.estimate_seconds for each in forecasts):
        yield _ONLY_A_BOUND
    if any(each.prediction.arrangement == "dataflow" for each in forecasts):
        yield "The dataflow pipeline is a model, which has not been built or simulated."


def _is_ranked(standing: RankedDevice) -> bool:
    return bool(standing.rank)


def _standing_row(standing: RankedDevice) -> list[str]:
    if not (best := standing.best or standing.nearest):
        return [UNKNOWN, f"{standing.device}: none", *[UNKNOWN] * 8]
    return [
        str(standing.rank or UNKNOWN),
        f"{standing.device}: {setting(best)}" + (f" ({best.basis})" if best.basis != "measured" else ""),
        *(rate(best.per_second), duration(best.seconds), score(best.top1), energy(best.joules_per_input)),
        *(rate(best.per_second_per_dollar), times(standing.speedup), span(standing.interval)),
        standing.verdict or ("misses a limit" if standing.nearest else UNKNOWN),
    ]


def _table(
    title: str,
    columns: Sequence[Column],
    rows: Sequence[Sequence[str]],
    total: int,
    notes: Sequence[str] = (),
) -> Table | None:
    left_out = [f"{plural(total - len(rows), 'more row')} in --json."] * (total > len(rows))
    return filled(Table(title, columns, rows, [*notes, *left_out])) if rows else None


def print_comparison(found: Comparison) -> None:
    console = Console()
    for number, line in enumerate(found.conclusion):
        print_line(console, line, "" if number else "bold")
    if gate := found.gate:
        for word, lines, style in (
            ("Failure", gate.failures[1:], "red"),
            ("Undecided", gate.undecided if gate.failures else gate.undecided[1:], "yellow"),
            ("Caution", gate.cautions, "yellow"),
        ):
            for line in lines[:_MOST_MINOR_ROWS]:
                print_line(console, f"{word}: {line}", style)
    contests = [each for each in found.contests if each.tier == 3 or len(found.contests) <= _MOST_CONTESTS]
    contests.sort(key=lambda contest: -min(2, sum(bool(each.rank) for each in contest.standings)))
    shown = [
        *(_standings_brief(each, _MOST_ROWS) for each in contests[:_MOST_CONTESTS]),
        _kernels_brief(found, _MOST_ROWS) if len(contests) < len(found.contests) else None,
        forecasts_brief(found, 2 * _MOST_ROWS),
        generations_brief(found, 2 * _MOST_ROWS),
        _cases_brief(found, _MOST_CASES),
        _sources_brief(found, _MOST_ROWS),
        flags_table(found, _MOST_MINOR_ROWS),
        _incomparable_brief(found, _MOST_MINOR_ROWS),
        _unmatched_brief(found, _MOST_MINOR_ROWS),
        conditions_table(found, _MOST_ROWS),
    ]
    print_tables(console, shown)
    if (more := len(contests) - _MOST_CONTESTS) > 0:
        print_line(console, f"Each device's best for {plural(more, 'more network')}: in --json.", "dim")
    print_warnings(console, found.warnings[:_MOST_ROWS])
