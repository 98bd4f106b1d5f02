"""Shows a scorecard in the terminal, as an HTML page, or as Markdown or CSV. The conclusion comes first."""

from collections.abc import Iterator
from typing import Any

from rich.console import Console

from tierbench.features.scorecard.document import (
    TITLES,
    Card,
    Cell,
    Figure,
    RankedCandidate,
    Requirement,
    Scorecard,
)
from tierbench.render import text
from tierbench.render.exports import markdown_table, markdown_text
from tierbench.render.tables import Column, Table
from tierbench.render.terminal import print_line, print_tables, print_warnings

_CREDIT = "Scorecards follow Dai and Berleant's survey (arXiv 1907.03626)."
_MARKS = {
    "model-labelled": ("j", "a model-labelled judgement"),
    "measured": ("m", "measured"),
    "imported": ("i", "imported"),
    "datasheet": ("d", "from datasheets"),
    "simulated": ("s", "simulated"),
    "user": ("u", "from your criteria"),
}
_TOTAL = (
    "The total is the weighted mean of scores from 1 to 5. Its range has each unknown score at 1 and at 5."
)
_ANCHORED = "Two marks: the best figure gets its class's model-labelled score, and the others follow from it."


def _standings_table(card: Card) -> Table:
    columns = [
        Column("candidate", "name"),
        Column("total"),
        Column("weight, known"),
        Column("model-, labelled"),
    ]
    rows = [
        [each.candidate.title, each.total_text, text.percent(each.coverage), text.percent(each.judged)]
        + [_outcome(each)] * bool(card.requirements)
        for each in card.standings
    ]
    notes = [_TOTAL]
    if card.requirements:
        columns.append(Column("requirements", "prose"))
        notes.append(f"Required: {'; '.join(map(_requirement, card.requirements))}.")
    if card.upset:
        notes.append(f"The least change of one weight that matters: {card.upset.describe()}.")
    best = frozenset((row, 1) for row in range(len(card.leaders)))
    return Table(f"{card.subject.capitalize()}: totals", columns, rows, notes, best=best)


def _scores_table(card: Card) -> Table:
    keys = _criteria(card)
    columns = [
        Column(f"{key.replace('_to_', ' to, ').replace('_', ', ')}, x{card.weights[key]:g}") for key in keys
    ]
    rows = [
        [each.candidate.title, *(_score_text(each.candidate.cells[key]) for key in keys)]
        for each in card.standings
    ]
    cells = [each.candidate.cells[key] for each in card.standings for key in keys]
    used = {cell.basis for cell in cells}
    legend = [f"{mark}: {meaning}" for basis, (mark, meaning) in _MARKS.items() if basis in used]
    notes = ["; ".join([*legend, "?: unknown", "x: the weight."])]
    notes += ["+: the source's list may be incomplete, so the score may be low."] * any(
        cell.may_be_low for cell in cells
    )
    notes += [_ANCHORED] * any(cell.anchored for cell in cells)
    return Table(f"{card.subject.capitalize()}: scores", [Column("candidate", "name"), *columns], rows, notes)


def _figures_table(card: Card) -> Table | None:
    columns = [Column("criterion", "word"), Column("candidate", "prose"), Column("figure")]
    columns += [Column("basis", "word"), Column("over", "prose")]
    rows = [
        [
            key,
            each.candidate.title,
            _amount(cell.figure),
            cell.figure.basis,
            cell.figure.over + _unscored(cell),
        ]
        for key in _criteria(card)
        for each in card.standings
        if (cell := each.candidate.cells[key]).figure
    ]
    notes = [
        "Each is the geometric mean of a device's best in every case. Twice as bad costs one point.",
        "Only figures of one basis, over the same cases, are scored against each other.",
    ]
    return Table(f"{card.subject.capitalize()}: figures", columns, rows, notes) if rows else None


def _evidence_table(card: Card) -> Table:
    columns = [Column("candidate", "word"), Column("criterion", "prose"), Column("score")]
    columns += [Column("score's basis", "word"), Column("facts and reasons", "prose")]
    columns += [Column("source", "name"), Column("date", "word")]
    rows = [
        [
            each.candidate.title,
            TITLES[key],
            "?" if cell.score is None else f"{cell.score:.2g}",
            _basis(cell),
            _facts(cell),
            cell.source or "",
            cell.date or "",
        ]
        for each in card.standings
        for key, cell in each.candidate.cells.items()
    ]
    return Table(f"{card.subject.capitalize()}: facts, reasons and sources", columns, rows)


def tidy_rows(document: Scorecard) -> Iterator[dict[str, str | float | bool | None]]:
    for card in document.scorecards:
        for each in card.standings:
            for key, cell in each.candidate.cells.items():
                yield {
                    "subject": card.subject,
                    "candidate": each.candidate.title,
                    "criterion": key,
                    "weight": card.weights[key],
                    "score": cell.score,
                    "score_basis": _basis(cell),
                    "requirement": each.checks.get(key),
                    **{f"figure_{name}": getattr(cell.figure, name, None) for name in Figure.model_fields},
                    "values": "; ".join(cell.values),
                    "partial": cell.partial,
                    "note": cell.note,
                    "source": cell.source,
                    "date": cell.date,
                    "total_low": each.low,
                    "total_high": each.high,
                    "known_share": each.coverage,
                    "model_labelled_share": each.judged,
                    "outcome": each.outcome,
                }


def _criteria(card: Card) -> list[str]:
    required = {each.criterion for each in card.requirements}
    return [key for key, weight in card.weights.items() if weight or key in required]


def _score_text(cell: Cell) -> str:
    if cell.score is None or cell.basis is None:
        return "?"
    return f"{cell.score:.2g}{'+' * cell.may_be_low} {_MARKS[cell.basis][0]}" + "j" * cell.anchored


def _basis(cell: Cell) -> str:
    return (cell.basis or "unknown") + ", model-labelled anchor" * cell.anchored


def _facts(cell: Cell) -> str:
    shown = cell.figure
    figure = f"{_amount(shown)}, {shown.basis}, {shown.over}{_unscored(cell)}" if shown else ""
    values = ", ".join(cell.values) + " (perhaps more)" * cell.partial
    return "; ".join(filter(None, (figure, values, cell.note)))


def _unscored(cell: Cell) -> str:
    return "" if cell.figure and cell.basis == cell.figure.basis else ", not scored"


def _amount(figure: Figure) -> str:
    if figure.unit == "s":
        return text.duration(figure.value)
    if figure.unit == "of linear":
        return f"{text.percent(figure.value)} of linear"
    if figure.unit.startswith("OP") and figure.value >= 1e3:
        return text.count(figure.value) + figure.unit
    return f"{text.figure(figure.value)} {figure.unit}"


def _outcome(standing: RankedCandidate) -> str:
    keys = [key for key, outcome in standing.checks.items() if outcome == standing.outcome]
    return "pass" if standing.outcome == "pass" else f"{standing.outcome}: {', '.join(keys)}"


def _requirement(requirement: Requirement) -> str:
    title = TITLES[requirement.criterion]
    if requirement.most_dollars:
        return f"{title} at most {requirement.most_dollars:,.10g} dollars"
    if requirement.values:
        return f"{title}: {', '.join(requirement.values)}"
    return f"{title} scores {requirement.least_score:g} or more"


def print_scorecard(document: Scorecard) -> None:
    console = Console()
    for line in _conclusions(document):
        print_line(console, line, "bold")
    print_warnings(console, document.warnings)
    print_tables(console, (table for card in document.scorecards for table in _tables(card)))
    console.print()
    print_line(console, f"{_CREDIT} With -o or --json, each cell has its facts, reason and source.", "dim")


def scorecard_markdown(document: Scorecard) -> str:
    lines = [*_conclusions(document), *(f"Warning: {each}" for each in document.warnings)]
    tables = [table for card in document.scorecards for table in _tables(card)]
    tables += map(_evidence_table, document.scorecards)
    parts = ["# Scorecard\n", *(markdown_text(line) + "\n" for line in lines), *map(markdown_table, tables)]
    return "\n".join([*parts, _CREDIT + "\n"])


def scorecard_view(document: Scorecard) -> dict[str, Any]:
    return {
        "template": "scorecard.html",
        "title": "Scorecard",
        "credit": _CREDIT,
        "warnings": document.warnings,
        "titles": TITLES,
        "score_text": _score_text,
        "cards": [
            {
                "card": card,
                "criteria": _criteria(card),
                "totals": _standings_table(card),
                "scores": _scores_table(card),
                "figures": _figures_table(card),
                "evidence": _evidence_table(card),
            }
            for card in document.scorecards
        ],
    }


def _conclusions(document: Scorecard) -> list[str]:
    return [f"{card.subject.capitalize()}: {card.conclusion}" for card in document.scorecards]


def _tables(card: Card) -> list[Table]:
    return list(filter(None, (_standings_table(card), _scores_table(card), _figures_table(card))))
