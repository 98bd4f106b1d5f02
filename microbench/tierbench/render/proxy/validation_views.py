"""A validation on the terminal and on the page. Both open with the worst error."""

from typing import Any

from rich.console import Console

from tierbench.render.proxy import validation_tables as says
from tierbench.render.terminal_layout import print_line, print_table, print_warnings
from tierbench.results.validations import Validation


def print_validation(found: Validation) -> None:
    console = Console()
    for sentence in says.verdicts(found):
        print_line(console, sentence, "bold")
    console.print()
    for table in filter(None, (says.trials_table(found), says.standings_table(found))):
        print_table(console, table)
    for fact in (*found.facts[:1], *found.facts[-1:]):
        print_line(console, fact, "dim")
    print_warnings(console, says.cautions(found))


def validation_view(found: Validation) -> dict[str, Any]:
    from tierbench.render.canvas import inline  # Matplotlib takes a second to import
    from tierbench.render.proxy.validation_plots import validation_picture

    return {
        "template": "validation.html",
        "title": says.title(found),
        "facts": [*found.facts, says.PRIVACY],
        "verdicts": says.verdicts(found),
        "warnings": says.cautions(found),
        "times": says.trials_table(found),
        "chart": inline(validation_picture(found, "svg", titled=False)),
        "standings": says.standings_table(found),
        "details": [
            says.members_table(found),
            says.shares_table("kind", found.by_kind),
            says.shares_table("operations per byte", found.by_intensity),
        ],
    }
