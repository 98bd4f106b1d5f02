"""What each command prints."""

from collections.abc import Sequence

from rich.console import Console

from tierbench.render.choosing.catalogue_tables import catalogue_table, datasheet_table
from tierbench.render.facts import absences, run_facts
from tierbench.render.folding import folded
from tierbench.render.listing_tables import backends_table, layers_table
from tierbench.render.measured.digest import result_tables
from tierbench.render.measured.imported import imported_summary
from tierbench.render.measured.kit_tables import is_kit, kit_tables
from tierbench.render.predicted import findings, generation_tables, prediction_tables
from tierbench.render.predicted.diagnosis_tables import (
    kinds_table,
    ranking_table,
    remedies_table,
    waterfall_table,
)
from tierbench.render.terminal_layout import print_line, print_table, print_tables, print_warnings
from tierbench.results import BackendList, Inspection, Results
from tierbench.results.datasheets import Datasheet
from tierbench.results.diagnoses import Diagnoses
from tierbench.results.generations import Generation
from tierbench.results.predictions import Predictions

_MOST_DETAILED = 4
_MOST_REMARKS = 8
_WORST_LAYERS = 6


def print_results(results: Results, brief: bool = False) -> None:
    """`brief` leaves to the report what would scroll off the screen."""
    console = Console()
    if is_kit(results):
        print_tables(console, kit_tables(results))
        _close_with_warnings(console, results.warnings)
        return
    if results.host is None:
        print_table(console, imported_summary(results))
    else:
        for line in run_facts(results):
            print_line(console, line)
        print_tables(console, result_tables(results, brief))
    if lacking := absences(results):
        console.print()
    for line in lacking:
        print_line(console, line)
    _close_with_warnings(console, results.warnings)


def print_listing(listing: BackendList | Inspection) -> None:
    print_table(
        Console(),
        backends_table(listing) if isinstance(listing, BackendList) else folded(layers_table(listing)),
    )


def print_datasheets(sheets: Sequence[Datasheet], with_sources: bool) -> None:
    console = Console()
    first, *rest = map(datasheet_table, sheets) if with_sources else [catalogue_table(sheets)]
    print_table(console, first)
    print_tables(console, rest)


def print_predictions(document: Predictions) -> None:
    """The layers are shown for one network on one device. The totals come last, and stay on the screen."""
    console, predictions = Console(), document.predictions
    if document.generations:
        _print_generations(console, document.generations)
        if not predictions:
            return
        console.print()
    shown = [prediction_tables.totals_table(predictions)]
    if prediction_tables.is_matrix(predictions):
        shown = list(prediction_tables.matrices(predictions))
    elif len(predictions) <= _MOST_DETAILED and len({each.device for each in predictions}) == 1:
        shown[:0] = [folded(prediction_tables.layers_table(each)) for each in predictions if each.layers]
    print_table(console, shown[0])
    print_tables(console, shown[1:])
    warnings, notes = prediction_tables.remarks(predictions)
    for note in _first_remarks(notes):
        print_line(console, note, "dim")
    _close_with_warnings(console, _first_remarks(warnings))


def print_diagnoses(document: Diagnoses) -> None:
    """The conclusions come first, and then what is behind each."""
    console, diagnoses = Console(), document.diagnoses
    able = [each for each in document.generations if each.status == "ok"]
    for case in able:
        print_line(console, generation_tables.case_label(case), "bold underline")
        for conclusion in generation_tables.conclusions(case):
            print_line(console, conclusion, "bold")
        if len(able) <= _MOST_DETAILED:
            print_tables(
                console, [generation_tables.parts_table(case), generation_tables.remedies_table(case)]
            )
        console.print()
    if document.generations:
        _print_generations(console, document.generations)
    for number, diagnosis in enumerate(diagnoses):
        if number:
            console.print()
        print_line(console, findings.conclusion(diagnosis), "bold")
    for diagnosis in diagnoses if len(diagnoses) <= _MOST_DETAILED else ():
        if len(diagnoses) > 1:
            console.print()
            print_line(console, findings.case_label(diagnosis), "bold underline")
        ranking = ranking_table(diagnosis, _WORST_LAYERS)
        print_tables(
            console, [waterfall_table(diagnosis), kinds_table(diagnosis), ranking, remedies_table(diagnosis)]
        )
        for note in diagnosis.notes:
            print_line(console, findings.sentence(note), "dim")
    warnings = dict.fromkeys(warning for each in diagnoses for warning in each.warnings)
    _close_with_warnings(console, _first_remarks([*warnings, *findings.cautions(document)]))


def _print_generations(console: Console, cases: Sequence[Generation]) -> None:
    print_table(console, generation_tables.speed_table(cases))
    print_tables(console, [generation_tables.memory_table(cases)])
    warnings, notes = generation_tables.remarks(cases)
    for note in _first_remarks(notes):
        print_line(console, note, "dim")
    _close_with_warnings(console, _first_remarks(warnings))


def _first_remarks(remarks: Sequence[str]) -> Sequence[str]:
    if len(remarks) <= _MOST_REMARKS:
        return remarks
    return [
        *remarks[: _MOST_REMARKS - 1],
        f"{len(remarks) - _MOST_REMARKS + 1} more are in --json and the report.",
    ]


def _close_with_warnings(console: Console, warnings: Sequence[str]) -> None:
    if warnings:
        console.print()
    print_warnings(console, warnings)
