"""A comparison's tables. Each puts first what matters most, and says how many rows it leaves out."""

import heapq
import math
from collections.abc import Sequence
from functools import partial

from tierbench.features.compare.document import Case, Cell, Comparison, PredictedGeneration, Verdict
from tierbench.render.tables import Column, Table, filled
from tierbench.render.text import UNKNOWN, duration, energy, figure, rate, score
from tierbench.results.predictions import Generation
from tierbench.wording import listing, plural

VERDICTS: tuple[Verdict, ...] = ("faster", "same", "slower", "inconclusive", "not comparable")
_WEIGHTS = {"slower": 3, "faster": 3, "inconclusive": 2, "not comparable": 1}
_some = partial(listing, most=4)


def times(ratio: float | None) -> str:
    if ratio is None:
        return UNKNOWN
    return f"{ratio:.2f}x" if 0.1 <= ratio < 10 else f"{figure(ratio)}x"


def span(interval: tuple[float, float] | None) -> str:
    return " to ".join(times(end)[:-1] for end in interval) if interval else UNKNOWN


def change(cell: Cell) -> tuple[int, float]:
    """A sort key that puts the clearest and largest changes last."""
    return _WEIGHTS.get(cell.verdict or "", 0), abs(math.log(cell.speedup or 1))


def case_name(case: Case) -> str:
    work = case.name if case.tier > 1 or case.shape in case.name else f"{case.name} {case.shape}"
    settings = [case.precision, f"batch {case.batch}" * (case.batch > 1)]
    return ", ".join(filter(None, [work, *settings, case.configuration]))


def _table(
    title: str, columns: Sequence[Column], rows: Sequence[Sequence[str]], total: int, name: str, *notes: str
) -> Table | None:
    """Makes a table that notes any omitted rows. `name` is the `export` table that has all `total` rows."""
    if total > len(rows):
        more = f"`tierbench export --table {name}` has all, from a comparison saved as JSON"
        notes += (f"{plural(total - len(rows), 'more row')} left out; {more}.",)
    return filled(Table(title, columns, rows, notes)) if rows else None


def _words(*titles: str) -> list[Column]:
    return [Column(title, "word") for title in titles]


def sources_table(comparison: Comparison, most_rows: int) -> Table | None:
    columns = [Column("file", "name"), Column("hardware", "prose"), *_words("kind", "basis", "started")]
    columns += map(Column, ("records", *VERDICTS, "speed-up"))
    rows = [
        [
            each.label,
            ", ".join(each.devices),
            each.kind,
            ", ".join(each.bases),
            (each.started or UNKNOWN)[:16].replace("T", " "),
            f"{each.records:,}" if each.records else "",
            *(f"{each.verdicts.get(verdict, 0):,}" if each.verdicts else "" for verdict in VERDICTS),
            times(each.speedup),
        ]
        for each in comparison.sources[:most_rows]
    ]
    note = "The first is the baseline. A speed-up is the geometric mean over the like-for-like cases."
    return _table("What is compared", columns, rows, len(comparison.sources), "sources", note)


def cases_table(comparison: Comparison, most_rows: int) -> Table | None:
    pairs = [(case, cell) for case in comparison.cases for cell in case.cells[1:]]
    columns = [Column("case", "name"), *_words("shape", "precision"), Column("batch")]
    columns += [*_words("configuration", "file", "basis"), *map(Column, ("baseline", "time", "speed-up"))]
    columns += [Column("interval"), Column("verdict", "word"), Column("why", "prose")]
    rows = [
        [
            case.name,
            case.shape if case.tier < 3 else "",
            case.precision,
            str(case.batch),
            case.configuration,
            comparison.sources[cell.source].label,
            " / ".join(dict.fromkeys((case.cells[0].basis, cell.basis))),
            duration(case.cells[0].seconds),
            duration(cell.seconds),
            times(cell.speedup),
            span(cell.interval),
            cell.verdict or UNKNOWN,
            cell.reason or "",
        ]
        for case, cell in heapq.nlargest(most_rows, pairs, key=lambda pair: change(pair[1]))
    ]
    note = "The largest changes come first. A speed-up above 1 is faster than the baseline."
    return _table("Like for like", columns, rows, len(pairs), "cases", note)


def standings_table(comparison: Comparison, most_rows: int) -> Table | None:
    contests = sorted(comparison.contests, key=lambda contest: -contest.tier)
    each_gets = max(most_rows // max(len(contests), 1), 10)
    columns = [Column("workload", "name"), Column("rank"), Column("device", "prose")]
    columns += [Column("best configuration", "prose"), Column("basis", "word")]
    columns += map(
        Column, ("latency", "per, second", "per second, per dollar", "energy, per input", "top-1, %")
    )
    columns += [Column("of the, leader"), Column("interval"), Column("verdict", "prose")]
    rows = []
    for contest, standing in [(c, each) for c in contests for each in c.standings[:each_gets]][:most_rows]:
        figures = [UNKNOWN] * 7
        if best := standing.best or standing.nearest:
            figures = [
                f"{best.precision}{' (retyped)' * best.retyped}, batch {best.batch}, {best.configuration}",
                best.basis,
                duration(best.seconds),
                rate(best.per_second),
                rate(best.per_second_per_dollar),
                energy(best.joules_per_input),
                score(best.top1),
            ]
        verdict = [standing.verdict or "leader" * (standing.rank == 1), standing.reason]
        against = [times(standing.speedup), span(standing.interval), ": ".join(filter(None, verdict))]
        rows.append([contest.name, str(standing.rank or UNKNOWN), standing.device, *figures, *against])
    note = "Only measured figures are ranked. A network's throughput is in inputs, and a kernel's in calls."
    total = sum(len(contest.standings) for contest in contests)
    return _table("Each device's best", columns, rows, total, "standings", note)


def forecasts_table(comparison: Comparison, most_rows: int) -> Table | None:
    columns = [Column("network", "name"), Column("device", "prose"), Column("configuration", "prose")]
    columns += [Column("bound"), Column("its roofs", "word"), Column("estimate")]
    columns += [Column("inputs/s"), Column("inputs/s, per dollar"), Column("note", "prose")]
    rows = []
    for forecast in comparison.forecasts[:most_rows]:
        each = forecast.prediction
        sign = "~" if each.estimate_seconds else "\u2264"
        threads = plural(each.threads, "thread") if each.threads else None
        setting = [each.precision, f"batch {each.batch}", each.backend, threads, each.arrangement]
        rates = (forecast.per_second, forecast.per_second_per_dollar)
        rows.append(
            [
                each.model,
                comparison.sources[forecast.source].label,
                ", ".join(filter(None, setting)),
                duration(each.bound_seconds),
                each.bound_basis or UNKNOWN,
                duration(each.estimate_seconds),
                *(sign * bool(value) + rate(value) for value in rates),
                forecast.excluded or ("" if forecast.per_second else each.reason or ""),
            ]
        )
    note = "Predicted, and never ranked with measurements: ~ is an estimate, and \u2264 a bound."
    return _table("Predictions", columns, rows, len(comparison.forecasts), "forecasts", note)


def generation_setting(case: Generation) -> str:
    threads = plural(case.threads, "thread") if case.threads else None
    return ", ".join(
        filter(None, [case.precision, case.backend, threads, f"batch {case.batch}" * (case.batch > 1)])
    )


def generation_cells(forecast: PredictedGeneration, at_most: str, at_least: str) -> list[str]:
    """The decode rate, the time to the first token and the rate per dollar. A bound gets its sign."""
    case = forecast.generation
    most, least = at_most * (not case.decode.estimate_seconds), at_least * (not case.prefill.estimate_seconds)
    figures = [
        (most, rate, forecast.tokens_per_second),
        (least, duration, forecast.first_token_seconds),
        (most, rate, forecast.tokens_per_second_per_dollar),
    ]
    return [sign + show(value) if value else UNKNOWN for sign, show, value in figures]


def generations_table(comparison: Comparison, most_rows: int) -> Table | None:
    columns = [Column("model", "name"), Column("device", "prose"), Column("configuration", "prose")]
    columns += map(Column, ("context", "decode, tokens/s", "first token", "tokens/s, per dollar"))
    columns += [Column("basis", "word"), Column("note", "prose")]
    rows = []
    for forecast in comparison.generations[:most_rows]:
        case = forecast.generation
        rows.append(
            [
                *(case.model, case.device, generation_setting(case), f"{case.context:,}"),
                *generation_cells(forecast, "\u2264", "\u2265"),
                case.decode.estimate_basis or case.decode.bound_basis or UNKNOWN,
                forecast.excluded or "",
            ]
        )
    note = "Predicted, and never ranked with measurements: \u2264 and \u2265 mark a bound."
    return _table("Language models", columns, rows, len(comparison.generations), "generations", note)


def conditions_table(comparison: Comparison, most_rows: int) -> Table | None:
    rows = []
    for condition in comparison.conditions:
        holders: dict[str | None, list[str]] = {}
        for source, value in zip(comparison.sources, condition.values, strict=True):
            holders.setdefault(value, []).append(source.label)
        rows += [[condition.name, value, _some(labels)] for value, labels in holders.items() if value]
    columns = [Column("condition", "word"), Column("value", "prose"), Column("in", "prose")]
    return _table("Conditions that differ", columns, rows[:most_rows], len(rows), "conditions")


def flags_table(comparison: Comparison, most_rows: int) -> Table | None:
    columns = [
        Column("file", "name"),
        Column("kind", "word"),
        Column("of", "name"),
        Column("finding", "prose"),
    ]
    rows = [
        [comparison.sources[each.source].label, each.kind, each.name, each.message]
        for each in comparison.flags[:most_rows]
    ]
    return _table("What the audit found", columns, rows, len(comparison.flags), "flags")


def unmatched_table(comparison: Comparison, most_rows: int) -> Table | None:
    columns = [Column("case", "name"), *_words("shape", "precision"), Column("batch")]
    columns += [Column(title, "prose") for title in ("configuration", "in", "missing from")]
    rows = [
        [
            *(each.name, each.shape, each.precision, str(each.batch), each.configuration),
            *(_some(comparison.sources[n].label for n in side) for side in (each.sources, each.missing_from)),
        ]
        for each in comparison.unmatched[:most_rows]
    ]
    return _table("Unmatched cases", columns, rows, len(comparison.unmatched), "unmatched")
