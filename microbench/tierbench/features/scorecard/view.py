"""Shows a scorecard, with the conclusion first, and lists its cells for CSV."""

from collections.abc import Iterator
from typing import Any

from tierbench.features.scorecard.document import (
    MAX_SCORE,
    MIN_SCORE,
    TITLES,
    Card,
    Cell,
    Figure,
    RankedCandidate,
    Requirement,
    Scorecard,
)
from tierbench.render import sections, text
from tierbench.render.sections import Heading, Sections, Table, Text, Title

_CREDIT = "Scorecards follow Dai and Berleant's survey (arXiv 1907.03626)."
_BASIS_MARKS = {
    "model-labelled": ("j", "a model-labelled judgement"),
    "measured": ("m", "measured"),
    "imported": ("i", "imported"),
    "datasheet": ("d", "from datasheets"),
    "simulated": ("s", "simulated"),
    "user": ("u", "from your criteria"),
}
_TOTAL = "The total is the weighted mean of scores from 1 to 5. A range takes unknown scores as 1, and as 5."
_ANCHORED = "Two letters: the best device has its class's score, and the others are scored by their figures."


def scorecard_view(document: Scorecard, page: bool) -> Sections:
    conclusions = [f"{card.subject.capitalize()}: {card.conclusion}" for card in document.scorecards]
    yield Title("Scorecard")
    yield sections.Card("", [Text(conclusions, "conclusion"), Text(document.warnings, "warning")])
    for card in document.scorecards:
        yield Heading(card.subject.capitalize())
        yield _totals_table(card, page)
        yield _scores_table(card, page)
        yield _figures_table(card)
        if page:
            yield _evidence_table(card)
    yield Text(_CREDIT + " With -o or --json, each score has its reason and source." * (not page), "note")


def _totals_table(card: Card, page: bool) -> Table[RankedCandidate]:
    table = Table("Totals", card.standings, [_TOTAL, "Shares are of the total weight."], folded=False)
    table.add("candidate", lambda each: each.candidate.title, "name")
    table.add("total", lambda each: sections.Cell(each.total_text, best=each.candidate.title in card.leaders))
    table.add("share known", lambda each: text.percent(each.coverage))
    table.add("share model-labelled", lambda each: text.percent(each.judged))
    if card.requirements:
        table.add("requirements", _outcome_text, "prose")
        table.notes.append(f"Required: {'; '.join(map(_requirement_text, card.requirements))}.")
    if page:
        bars = [
            sections.Cell(bar=_score_fraction(each.high), dark=_score_fraction(each.low))
            for each in card.standings
        ]
        table.add("from 1 to 5; the pale part is unknown", bars, "bar")
    if card.upset:
        table.notes.append(f"The smallest change of one weight that matters: {card.upset.describe()}.")
    return table


def _score_fraction(score: float) -> float:
    return (score - MIN_SCORE) / (MAX_SCORE - MIN_SCORE)


def _scores_table(card: Card, page: bool) -> Table[RankedCandidate]:
    cells = [each.candidate.cells[key] for each in card.standings for key in _shown_criteria(card)]
    used = {cell.basis for cell in cells}
    legend = [f"{mark}: {meaning}" for basis, (mark, meaning) in _BASIS_MARKS.items() if basis in used]
    notes = ["; ".join([*legend, "?: unknown."])]
    if any(cell.may_be_low for cell in cells):
        notes.append("+: the source's list may be incomplete, so the score may be too low.")
    if any(cell.anchored for cell in cells):
        notes.append(_ANCHORED)
    table = Table("Scores", card.standings, notes, folded=False)
    table.add("candidate", lambda each: each.candidate.title, "name")
    for key in _shown_criteria(card):
        weight = f" (weight {card.weights[key]:g})" * (set(card.weights.values()) != {1})
        heading = (TITLES[key] if page else key.replace("_", " ")) + weight
        table.add(heading, [_score_cell(each.candidate.cells[key]) for each in card.standings])
    return table


def _score_cell(cell: Cell) -> sections.Cell:
    tooltip = "; ".join(filter(None, [*cell.values, cell.note]))
    if cell.score is None or cell.basis is None:
        return sections.Cell("?", tooltip=tooltip)
    marks = _BASIS_MARKS[cell.basis][0] + "j" * cell.anchored
    shown = f"{cell.score:.2g}{'+' * cell.may_be_low} {marks}"
    return sections.Cell(shown, shade=_score_fraction(cell.score), tooltip=tooltip)


def _figures_table(card: Card) -> Table[Any]:
    rows = [
        (key, each.candidate.title, cell.figure, cell)
        for key in _shown_criteria(card)
        for each in card.standings
        if (cell := each.candidate.cells[key]).figure
    ]
    notes = [
        "Each is the geometric mean of a device's best in every case. Twice as bad costs one point.",
        "Only figures of one basis, over the same cases, are scored against each other.",
    ]
    table = Table("The figures behind the scores", rows, notes)
    table.add("criterion", lambda row: row[0], "word")
    table.add("candidate", lambda row: row[1], "prose")
    table.add("figure", lambda row: _figure_text(row[2]))
    table.add("basis", lambda row: row[2].basis, "word")
    table.add("taken from", lambda row: row[2].over + _unscored_suffix(row[3]), "prose")
    return table


def _evidence_table(card: Card) -> Table[Any]:
    rows = [(each.candidate, key) for each in card.standings for key in each.candidate.cells]
    cells = [candidate.cells[key] for candidate, key in rows]
    table = Table("Facts, reasons and sources", rows)
    table.add("candidate", lambda row: row[0].title, "word")
    table.add("criterion", lambda row: TITLES[row[1]], "prose")
    table.add("score", ["?" if cell.score is None else f"{cell.score:.2g}" for cell in cells])
    table.add("basis of the score", map(_basis_text, cells), "word")
    table.add("facts and reasons", map(_facts_text, cells), "prose")
    table.add("source", [cell.source or "" for cell in cells], "name")
    table.add("date", [cell.date or "" for cell in cells], "word")
    return table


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
                    "score_basis": _basis_text(cell),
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


def _shown_criteria(card: Card) -> list[str]:
    required = {each.criterion for each in card.requirements}
    return [key for key, weight in card.weights.items() if weight or key in required]


def _basis_text(cell: Cell) -> str:
    return (cell.basis or "unknown") + ", model-labelled anchor" * cell.anchored


def _facts_text(cell: Cell) -> str:
    shown = cell.figure
    figure = f"{_figure_text(shown)}, {shown.basis}, {shown.over}{_unscored_suffix(cell)}" if shown else ""
    values = ", ".join(cell.values) + " (perhaps more)" * cell.partial
    return "; ".join(filter(None, (figure, values, cell.note)))


def _unscored_suffix(cell: Cell) -> str:
    return "" if cell.figure and cell.basis == cell.figure.basis else ", not scored"


def _figure_text(figure: Figure) -> str:
    if figure.unit == "s":
        return text.duration(figure.value)
    if figure.unit == "of linear":
        return f"{text.percent(figure.value)} of linear"
    if figure.unit.startswith("OP") and figure.value >= 1e3:
        return text.count(figure.value) + figure.unit
    return f"{text.figure(figure.value)} {figure.unit}"


def _outcome_text(ranked: RankedCandidate) -> str:
    keys = [key for key, outcome in ranked.checks.items() if outcome == ranked.outcome]
    return "pass" if ranked.outcome == "pass" else f"{ranked.outcome}: {', '.join(keys)}"


def _requirement_text(requirement: Requirement) -> str:
    title = TITLES[requirement.criterion]
    if requirement.most_dollars:
        return f"{title} at most {requirement.most_dollars:,.10g} dollars"
    if requirement.values:
        return f"{title}: {', '.join(requirement.values)}"
    return f"{title} scores {requirement.least_score:g} or more"
