"""A scorecard in the terminal, on the page and as Markdown. Each opens with the conclusions."""

from typing import Any

from rich.console import Console

from tierbench.render.choosing.scorecard_tables import (
    CREDIT,
    counted,
    evidence_table,
    figures_table,
    score_text,
    scores_table,
    standings_table,
)
from tierbench.render.exports import markdown_table, markdown_text
from tierbench.render.tables import Table
from tierbench.render.terminal_layout import print_line, print_tables, print_warnings
from tierbench.results.scorecards import TITLES, Card, Scorecard


def print_scorecard(document: Scorecard) -> None:
    console = Console()
    for line in _conclusions(document):
        print_line(console, line, "bold")
    print_warnings(console, document.warnings)
    print_tables(console, (table for card in document.scorecards for table in _tables(card)))
    console.print()
    print_line(console, f"{CREDIT} With -o or --json, each cell has its facts, reason and source.", "dim")


def scorecard_markdown(document: Scorecard) -> str:
    lines = [*_conclusions(document), *(f"Warning: {each}" for each in document.warnings)]
    tables = [table for card in document.scorecards for table in _tables(card)]
    tables += map(evidence_table, document.scorecards)
    parts = ["# Scorecard\n", *(markdown_text(line) + "\n" for line in lines), *map(markdown_table, tables)]
    return "\n".join([*parts, CREDIT + "\n"])


def scorecard_view(document: Scorecard) -> dict[str, Any]:
    return {
        "template": "scorecard.html",
        "title": "Scorecard",
        "credit": CREDIT,
        "warnings": document.warnings,
        "titles": TITLES,
        "score_text": score_text,
        "cards": [
            {
                "card": card,
                "criteria": counted(card),
                "totals": standings_table(card),
                "scores": scores_table(card),
                "figures": figures_table(card),
                "evidence": evidence_table(card),
            }
            for card in document.scorecards
        ],
    }


def _conclusions(document: Scorecard) -> list[str]:
    return [f"{card.subject.capitalize()}: {card.conclusion}" for card in document.scorecards]


def _tables(card: Card) -> list[Table]:
    return list(filter(None, (standings_table(card), scores_table(card), figures_table(card))))
