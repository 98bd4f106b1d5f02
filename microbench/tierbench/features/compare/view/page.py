"""Builds a comparison's HTML page (conclusion, plots, then tables), and its plots as separate files."""

import math
import textwrap
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from tierbench.features.compare.document import Comparison, Ranking
from tierbench.features.compare.view import tables
from tierbench.features.compare.view.plots import accuracy_fronts, rooflines, trade_offs
from tierbench.features.compare.view.series import Palette, Plot
from tierbench.features.compare.view.speedup_map import speedup_maps
from tierbench.features.compare.view.tables import VERDICTS, times
from tierbench.features.compare.view.terminal import forecasts_brief, generations_brief
from tierbench.render.canvas import GREY, inline, picture
from tierbench.render.text import duration, rate, score
from tierbench.wording import plural

_MOST_ROWS = 500
_MOST_TALLIES, _MOST_RANKINGS, _MOST_BARS, _MOST_FAILURES = 6, 4, 6, 5
_MOST_FORECASTS = 12
_TABLES = (
    tables.sources_table,
    tables.standings_table,
    tables.cases_table,
    tables.forecasts_table,
    tables.generations_table,
    tables.flags_table,
    tables.conditions_table,
    tables.unmatched_table,
)


def _plots(comparison: Comparison) -> list[Plot]:
    palette = Palette(comparison)
    return [
        *rooflines(comparison, palette),
        *speedup_maps(comparison),
        *trade_offs(comparison, palette),
        *accuracy_fronts(comparison, palette),
    ]


def plot_files(comparison: Comparison, suffix: str) -> dict[str, bytes]:
    """The contents of "svg" or "png" files, by name. Each carries its own title and note."""
    return {
        f"{plot.name}.{suffix}": picture(
            (plot.inches[0], plot.inches[1] + 0.5), partial(_captioned, plot), suffix
        )
        for plot in _plots(comparison)
    }


def _captioned(plot: Plot, canvas: Figure) -> None:
    caption = textwrap.fill(f"{plot.title}. {plot.note}", 180)
    canvas.supxlabel(caption, x=0.005, ha="left", color=GREY, fontsize=8.5)
    plot.draw(canvas)


def comparison_view(comparison: Comparison) -> dict[str, Any]:
    sources = comparison.sources
    judged = [each for each in sources if any(each.verdicts.values())]
    changed = sorted(judged, key=lambda source: -abs(math.log(source.speedup or 1)))
    networks = [each for each in comparison.contests if each.tier == 3 and len(each.standings) > 1]
    return {
        "template": "comparison.html",
        "title": _title(comparison),
        "facts": _facts(comparison),
        "comparison": comparison,
        "most_failures": _MOST_FAILURES,
        "verdicts": VERDICTS,
        "tallies": [(each, times(each.speedup)) for each in changed[:_MOST_TALLIES]],
        "more_tallies": len(changed[_MOST_TALLIES:]),
        "races": list(map(_ranking_chart, networks[:_MOST_RANKINGS])),
        "more_races": len(networks[_MOST_RANKINGS:]),
        "forecasts": forecasts_brief(comparison, _MOST_FORECASTS),
        "generations": generations_brief(comparison, _MOST_FORECASTS),
        "plots": [(plot, inline(picture(plot.inches, plot.draw, "svg"))) for plot in _plots(comparison)],
        "tables": [table(comparison, _MOST_ROWS) for table in _TABLES],
    }


def _title(comparison: Comparison) -> str:
    baseline, *others = (source.label for source in comparison.sources)
    if not others:
        return baseline
    return f"{baseline} against {' and '.join(others) if len(others) < 3 else plural(len(others), 'other')}"


def _facts(comparison: Comparison) -> str:
    facts = [plural(len(comparison.cases), "like-for-like case")] * bool(comparison.cases)
    facts += [f"{len(comparison.unmatched):,} unmatched"] * bool(comparison.unmatched)
    facts += [f"{plural(len(comparison.flags), 'finding')} of the audit"] * bool(comparison.flags)
    if comparison.max_latency_seconds:
        facts.append(f"latency at most {duration(comparison.max_latency_seconds)}")
    if comparison.min_accuracy:
        facts.append(f"top-1 at least {score(comparison.min_accuracy)}%")
    return " \u00b7 ".join(facts)


def _ranking_chart(contest: Ranking) -> dict[str, Any]:
    """Returns the data for one contest's bar chart. Only a ranked device gets a bar."""
    most = max((each.best.per_second for each in contest.standings if each.best and each.rank), default=1)
    return {
        "name": contest.name,
        "more": len(contest.standings[_MOST_BARS:]),
        "lanes": [
            (each, point, rate(point.per_second) if point else "", point and point.per_second / most)
            for each in contest.standings[:_MOST_BARS]
            for point in [each.best or each.nearest]
        ],
    }
