"""Shows a validation in the terminal, as a plot and as an HTML page, starting with the worst error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter
from rich.console import Console

from tierbench.features.proxy.document import CONFIDENCE, Bar, Trial, Validation
from tierbench.features.proxy.view import tables
from tierbench.render.canvas import GREY, INK, inline, picture, series_colour
from tierbench.render.terminal import print_line, print_table, print_warnings
from tierbench.render.text import printable

_PANEL_INCHES = 2.5
_ROW_INCHES = 0.3
_BAR_WIDTH = 0.38
_MOST_FLAT_LABELS = 6  # more labels than this are slanted
_LEAST_REACH = 0.1  # of the error's axis, so that a small error looks small


def validation_picture(found: Validation, kind: str, titled: bool = True) -> bytes:
    heights = [_PANEL_INCHES] * 2 + [0.5 + _ROW_INCHES * len(found.trials)] * (not found.failed)

    def draw(canvas: Figure) -> None:
        rows = canvas.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for row, figure, name in zip(rows, ("macs", "bytes"), ("MACs", "bytes"), strict=False):
            left, right = row.subplots(1, 2, sharey=True)
            _draw_shares(left, found.by_intensity, figure, f"Share of {name} by intensity")
            _draw_shares(right, found.by_kind, figure, f"Share of {name} by kind")
            left.set_xlabel("operations per byte")
            if row is rows[0]:
                right.legend(loc="upper right")
        if not found.failed:
            _draw_errors(rows[2].add_subplot(), found.trials)
        if titled:
            canvas.suptitle(printable(tables.title(found)), x=0.01, ha="left", weight="bold", size=12)

    return picture((11.5, sum(heights) + 0.8), draw, kind)


def _draw_shares(axes: Axes, bars: Sequence[Bar], figure: str, heading: str) -> None:
    places = np.arange(len(bars))
    for index, side in enumerate(("workload", "proxy")):
        shares = [getattr(bar, f"{side}_{figure}") for bar in bars]
        axes.bar(
            places + (index - 0.5) * _BAR_WIDTH, shares, _BAR_WIDTH, color=series_colour(index), label=side
        )
    names = [printable(bar.name) for bar in bars]
    slanted = len(bars) > _MOST_FLAT_LABELS and max(map(len, names)) > len("256-512")
    axes.set_xticks(places, names, rotation=25 * slanted, ha="right" if slanted else "center")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_title(heading, loc="left", weight="bold", size=10)
    axes.grid(axis="y")


def _draw_errors(axes: Axes, trials: Sequence[Trial]) -> None:
    reach = _LEAST_REACH
    for place, trial in enumerate(trials):
        if trial.error is None:
            axes.annotate(
                "not measured", (0, place), (6, 0), textcoords="offset points", va="center", color=GREY
            )
            continue
        low, high = trial.error_interval or (trial.error, trial.error)
        reach = max(reach, -low, high)
        axes.plot((low, high), (place, place), color=series_colour(1), linewidth=4, alpha=0.35)
        axes.plot(trial.error, place, "o", color=series_colour(1))
        axes.annotate(
            tables.signed(trial.error), (high, place), (8, 0), textcoords="offset points", va="center"
        )
    axes.axvline(0, color=INK, linewidth=0.8)
    axes.set(xlim=(-1.2 * reach, 1.2 * reach), ylim=(len(trials) - 0.5, -0.5))
    axes.set_yticks(range(len(trials)), [printable(trial.label) for trial in trials])
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda share, _: f"{100 * share:+.3g}%" if round(share, 9) else "0")
    )
    heading = f"Error of the scaled time, with its {CONFIDENCE:.0%} interval"
    axes.set_title(heading, loc="left", weight="bold", size=10)
    axes.grid(axis="x")


def print_validation(found: Validation) -> None:
    console = Console()
    for sentence in tables.verdicts(found):
        print_line(console, sentence, "bold")
    console.print()
    for table in filter(None, (tables.trials_table(found), tables.standings_table(found))):
        print_table(console, table)
    for fact in (*found.facts[:1], *found.facts[-1:]):
        print_line(console, fact, "dim")
    print_warnings(console, tables.cautions(found))


def validation_view(found: Validation) -> dict[str, Any]:
    return {
        "template": "validation.html",
        "title": tables.title(found),
        "facts": [*found.facts, tables.PRIVACY],
        "verdicts": tables.verdicts(found),
        "warnings": tables.cautions(found),
        "times": tables.trials_table(found),
        "chart": inline(validation_picture(found, "svg", titled=False)),
        "standings": tables.standings_table(found),
        "details": [
            tables.members_table(found),
            tables.shares_table("kind", found.by_kind),
            tables.shares_table("operations per byte", found.by_intensity),
        ],
    }
