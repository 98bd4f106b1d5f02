"""What `predict` prints."""

from collections.abc import Sequence

from rich.console import Console

from tierbench.features.predict import language_tables, tables
from tierbench.render.tables import folded
from tierbench.render.terminal import (
    close_with_warnings,
    first_remarks,
    print_line,
    print_table,
    print_tables,
)
from tierbench.results.predictions import Generation, Predictions

MOST_DETAILED = 4


def print_predictions(document: Predictions) -> None:
    """Prints the layers if there is one network and device, and the totals last, so they stay on screen."""
    console, predictions = Console(), document.predictions
    if document.generations:
        print_generations(console, document.generations)
        if not predictions:
            return
        console.print()
    shown = [tables.totals_table(predictions)]
    if tables.is_matrix(predictions):
        shown = list(tables.matrices(predictions))
    elif len(predictions) <= MOST_DETAILED and len({each.device for each in predictions}) == 1:
        shown[:0] = [folded(tables.layers_table(each)) for each in predictions if each.layers]
    print_table(console, shown[0])
    print_tables(console, shown[1:])
    warnings, notes = tables.remarks(predictions)
    for note in first_remarks(notes):
        print_line(console, note, "dim")
    close_with_warnings(console, first_remarks(warnings))


def print_generations(console: Console, cases: Sequence[Generation]) -> None:
    print_table(console, language_tables.speed_table(cases))
    print_tables(console, [language_tables.memory_table(cases)])
    warnings, notes = language_tables.remarks(cases)
    for note in first_remarks(notes):
        print_line(console, note, "dim")
    close_with_warnings(console, first_remarks(warnings))
