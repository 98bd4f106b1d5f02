"""Draws speed-ups as heatmaps. Verdicts also get a symbol or a pattern, so none depends on colour alone."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from tierbench.features.compare.conclusion import case_title, ratio_text
from tierbench.features.compare.document import Cell, Comparison, RankedDevice
from tierbench.render.canvas import GREY, INK, label, log_ticks
from tierbench.render.sections import Plot, grouped
from tierbench.render.text import printable
from tierbench.wording import plural

_MAX_ROWS, _MAX_COLUMNS = 30, 10
_VERDICT_SYMBOLS = {"faster": "\u25b2", "slower": "\u25bc", "same": "=", "inconclusive": "?"}
_COLOURS = {"faster": "#1d4fa3", "slower": "#b93815", "inconclusive": "#e69f00"}
_PALE_COLOURS = {"faster": "#cfe0f7", "slower": "#fbd9c9"}  # for the smallest changes
_STYLES: dict[str, dict[str, Any]] = {
    "fastest": {"facecolor": "#cfe0f7"},
    "faster": {"facecolor": "#6f97d0"},
    "slower": {"facecolor": "#dc8665"},
    "same": {"facecolor": "#e9ebef"},
    "inconclusive": {"facecolor": "#fffaeb", "edgecolor": "#f7e2a3", "hatch": "////"},
    "not comparable": {"facecolor": "white", "edgecolor": "#e0e3e9", "hatch": "xxx"},
}


class _Row(NamedTuple):
    name: str
    cells: Mapping[str, Cell | RankedDevice]  # by column


def heatmaps(comparison: Comparison) -> Iterator[Plot]:
    if any(cell.speedup for case in comparison.cases for cell in case.cells):
        yield _cases_heatmap(comparison)
    yield from _devices_heatmap(comparison)


def _cases_heatmap(comparison: Comparison) -> Plot:
    """Plots the files and cases that changed most, with the slowest case first."""

    def importance(cells: Sequence[Cell]) -> tuple[int, float]:
        return max((cell.importance for cell in cells), default=(-1, 0))

    def mean_speedup(cells: Sequence[Cell]) -> float:
        return statistics.geometric_mean([cell.speedup for cell in cells if cell.speedup] or [math.inf])

    files = grouped((cell for case in comparison.cases for cell in case.cells[1:]), lambda cell: cell.source)
    shown = sorted(sorted(files, key=lambda at: importance(files[at]), reverse=True)[:_MAX_COLUMNS])
    labels = {at: comparison.sources[at].label for at in shown}
    cases = [(case, [cell for cell in case.cells if cell.source in labels]) for case in comparison.cases]
    cases.sort(key=lambda pair: importance(pair[1]), reverse=True)
    rows = [
        _Row(case_title(case), {labels[cell.source]: cell for cell in cells})
        for case, cells in sorted(cases[:_MAX_ROWS], key=lambda pair: mean_speedup(pair[1]))
    ]
    notes = ["The baseline's time divided by each file's, for the same work in the same configuration."]
    if len(cases) > _MAX_ROWS or len(files) > _MAX_COLUMNS:
        drawn = (
            f"{len(rows)} of {plural(len(cases), 'case')} and {len(shown)} of {plural(len(files), 'file')}"
        )
        notes.append(f"Only those that changed most are drawn: {drawn}.")
    title = f"Speed-up over {label(comparison.sources[0].label, 60)}"
    return _plot("speedups", title, rows, list(labels.values()), notes)


def _devices_heatmap(comparison: Comparison) -> Iterator[Plot]:
    rankings = [each for each in comparison.contests if sum(bool(s.best) for s in each.standings) > 1]
    rows, rank_points = [], Counter[str]()
    for ranking in rankings[:_MAX_ROWS]:
        rank_points.update(
            {each.device: len(ranking.standings) - n for n, each in enumerate(ranking.standings)}
        )
        name = ranking.name if ranking.shape in ranking.name else f"{ranking.name} {ranking.shape}"
        rows.append(_Row(name, {each.device: each for each in ranking.standings if each.best}))
    columns = [device for device, _ in rank_points.most_common(_MAX_COLUMNS)]
    notes = ["The throughput of each device's best configuration, divided by the fastest device's."]
    if len(rankings) > _MAX_ROWS or len(rank_points) > _MAX_COLUMNS:
        workloads, devices = plural(len(rankings), "workload"), plural(len(rank_points), "device")
        notes.append(f"Only the first are drawn: {len(rows)} of {workloads} and {len(columns)} of {devices}.")
    if rows:
        yield _plot("devices", "Each device against the fastest", rows, columns, notes)


def _plot(name: str, title: str, rows: Sequence[_Row], columns: Sequence[str], notes: list[str]) -> Plot:
    if any(column not in row.cells for row in rows for column in columns):
        notes.append("A blank has no figure.")
    if len(columns) == 1:
        notes.append("The bars are the speed-ups' intervals.")
    inches = 12, 1.0 + 0.6 * (len(columns) > 4) + 0.27 * len(rows)
    return Plot(title, inches, partial(_draw, rows, columns), notes, name)


def _draw(rows: Sequence[_Row], columns: Sequence[str], canvas: Figure) -> None:
    if len(columns) == 1:
        axes, interval_axes = canvas.subplots(1, 2, width_ratios=(1, 3))
        _draw_intervals(interval_axes, [row.cells.get(columns[0]) for row in rows])
    else:
        axes = canvas.add_subplot()
    for y, row in enumerate(rows):
        for x, column in enumerate(columns):
            if cell := row.cells.get(column):
                _draw_cell(axes, x, y, cell, wide_cells=len(columns) <= 4)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5), frame_on=False)
    axes.set_yticks(range(len(rows)), [_trimmed(row.name, 64) for row in rows])
    axes.set_xticks(range(len(columns)), [_trimmed(each, 28 if len(columns) > 2 else 48) for each in columns])
    axes.tick_params(length=0, labelcolor=INK, labeltop=True, labelbottom=False)
    if len(columns) > 4:
        for heading in axes.get_xticklabels():
            heading.set(rotation=25, ha="left", rotation_mode="anchor")
    seen = {_verdict(cell) for row in rows for cell in row.cells.values()}
    handles = [
        Patch(label=f"{_VERDICT_SYMBOLS.get(verdict, '')} {verdict}".strip(), linewidth=0, **style)
        for verdict, style in _STYLES.items()
        if verdict in seen
    ]
    canvas.legend(handles=handles, loc="outside upper right", ncols=len(_STYLES), handleheight=1.4)


def _verdict(cell: Cell | RankedDevice) -> str:
    return cell.verdict or ("fastest" if isinstance(cell, RankedDevice) and cell.rank else "not comparable")


def _trimmed(text: str, width: int) -> str:
    """Cuts the middle out of a long label, since its start names the work and its end the configuration."""
    whole = printable(text)
    return whole if len(whole) <= width else whole[: width // 2] + label(whole, width // 2)


def _draw_cell(axes: Axes, x: int, y: int, cell: Cell | RankedDevice, wide_cells: bool) -> None:
    verdict, saturation = _verdict(cell), 0.0
    style = dict(_STYLES[verdict])
    if verdict in _PALE_COLOURS:
        saturation = min(abs(math.log(cell.speedup or 1, 4)), 1) ** 0.7
        colours = LinearSegmentedColormap.from_list(verdict, [_PALE_COLOURS[verdict], _COLOURS[verdict]])
        style["facecolor"] = colours(saturation)
    axes.add_artist(Rectangle((x - 0.49, y - 0.45), 0.98, 0.9, linewidth=0, **style))
    if verdict in _VERDICT_SYMBOLS:
        text = f"{_VERDICT_SYMBOLS[verdict]} {ratio_text(cell.speedup)}"
    else:
        text = "n/a" if verdict == "not comparable" and not wide_cells else verdict
    basis = cell.basis if isinstance(cell, Cell) else cell.best.basis if cell.best else "measured"
    if basis != "measured":
        text = basis if not cell.speedup else f"{text} ({basis})" if wide_cells else f"{text} {basis[:3]}."
    slant, colour = "normal" if basis == "measured" else "italic", "white" if saturation > 0.6 else INK
    axes.text(x, y, text, ha="center", va="center", color=colour, size=8.5, style=slant, in_layout=False)


def _draw_intervals(axes: Axes, cells: Sequence[Cell | RankedDevice | None]) -> None:
    ends = [1.0]
    for y, cell in enumerate(cells):
        if cell and cell.speedup:
            colour, interval = _COLOURS.get(_verdict(cell), GREY), cell.interval or (cell.speedup,) * 2
            axes.plot(interval, (y, y), color=colour, linewidth=3.5, alpha=0.35, solid_capstyle="butt")
            axes.plot(cell.speedup, y, "o", color=colour, markersize=5)
            ends += interval
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set(xscale="log", xlim=(min(ends) / 1.1, max(ends) * 1.1), ylim=(len(cells) - 0.5, -0.5), yticks=[])
    log_ticks(axes.xaxis, lambda value: f"{value:g}x")
    if max(ends) / min(ends) < 3:
        axes.xaxis.set_major_locator(MaxNLocator(8, steps=(1, 2, 5, 10)))
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
