"""Draws speed-ups as a heatmap. Verdicts also get a symbol or a pattern, so none depends on colour alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from tierbench.features.compare.document import Cell, Comparison, RankedDevice
from tierbench.features.compare.view.series import Plot, log_ticks, name
from tierbench.features.compare.view.tables import case_name, change, times
from tierbench.render.canvas import GREY, INK
from tierbench.wording import plural

_MOST_ROWS, _MOST_COLUMNS = 30, 10
_SIGNS = {"faster": "\u25b2", "slower": "\u25bc", "same": "=", "inconclusive": "?"}
_COLOUR_MAPS = {
    "faster": LinearSegmentedColormap.from_list("faster", ["#cfe0f7", "#1d4fa3"]),
    "slower": LinearSegmentedColormap.from_list("slower", ["#fbd9c9", "#b93815"]),
}
_STYLES: dict[str, dict[str, Any]] = {
    "leader": {"facecolor": "#cfe0f7", "linewidth": 0},
    "faster": {"facecolor": "#6f97d0", "linewidth": 0},
    "slower": {"facecolor": "#dc8665", "linewidth": 0},
    "same": {"facecolor": "#e9ebef", "linewidth": 0},
    "inconclusive": {"facecolor": "#fffaeb", "edgecolor": "#f7e2a3", "hatch": "////", "linewidth": 0},
    "not comparable": {"facecolor": "white", "edgecolor": "#e0e3e9", "hatch": "xxx", "linewidth": 0},
}


class _Mark(NamedTuple):
    verdict: str
    speedup: float | None
    interval: tuple[float, float] | None
    basis: str


_Row = tuple[str, Mapping[str, _Mark]]  # its name, and its marks by column


def speedup_maps(comparison: Comparison) -> list[Plot]:
    return [*_like_for_like(comparison), *_best_against_best(comparison)]


def _like_for_like(comparison: Comparison) -> list[Plot]:
    if not any(cell.speedup for case in comparison.cases for cell in case.cells):
        return []
    sources, cases = comparison.sources, comparison.cases
    changes: dict[int, tuple[int, float]] = {}
    for case in cases:
        for cell in case.cells[1:]:
            changes[cell.source] = max(change(cell), changes.get(cell.source, (-1, 0)))
    numbers = sorted(sorted(changes, key=changes.__getitem__, reverse=True)[:_MOST_COLUMNS])
    cells = [[cell for cell in case.cells[1:] if cell.source in numbers] for case in cases]
    order = sorted(range(len(cases)), key=lambda i: max(map(change, cells[i]), default=(-1, 0)), reverse=True)
    rows: list[_Row] = [
        (case_name(cases[i]), {sources[cell.source].label: _mark(cell, cell.basis) for cell in cells[i]})
        for i in sorted(order[:_MOST_ROWS], key=lambda i: _mean_log(cells[i]))
    ]
    note = "The same work in the same configuration: the baseline's time over each other's."
    note += _left_out("changed most", (len(cases), "case"), (len(changes), "file"))
    title = f"Speed-up over {name(sources[0].label, 60)}"
    return [_plot("speedups", title, rows, [sources[number].label for number in numbers], note)]


def _best_against_best(comparison: Comparison) -> list[Plot]:
    contests = [each for each in comparison.contests if sum(bool(s.best) for s in each.standings) > 1]
    shown = sorted(contests, key=lambda contest: -contest.tier)[:_MOST_ROWS]
    if not shown:
        return []
    merit: Counter[str] = Counter()
    for contest in shown:
        merit.update({each.device: len(contest.standings) - n for n, each in enumerate(contest.standings)})
    rows: list[_Row] = [
        (
            contest.name
            if contest.tier == 3 or contest.shape in contest.name
            else f"{contest.name} {contest.shape}",
            {each.device: _mark(each, each.best.basis) for each in contest.standings if each.best},
        )
        for contest in shown
    ]
    note = "Each device's best configuration: its throughput over the leader's."
    note += _left_out("come first", (len(contests), "workload"), (len(merit), "device"))
    columns = [device for device, _ in merit.most_common(_MOST_COLUMNS)]
    return [_plot("devices", "Best against best", rows, columns, note)]


def _mark(entry: Cell | RankedDevice, basis: str) -> _Mark:
    leads = isinstance(entry, RankedDevice) and entry.rank == 1 and not entry.verdict
    return _Mark(
        "leader" if leads else entry.verdict or "not comparable", entry.speedup, entry.interval, basis
    )


def _mean_log(cells: Sequence[Cell]) -> float:
    logs = [math.log(cell.speedup) for cell in cells if cell.speedup]
    return sum(logs) / len(logs) if logs else math.inf


def _left_out(why: str, rows: tuple[int, str], columns: tuple[int, str]) -> str:
    cut = [
        f"the {most} of {plural(*all_of)}"
        for all_of, most in ((rows, _MOST_ROWS), (columns, _MOST_COLUMNS))
        if all_of[0] > most
    ]
    return f" Drawn are {' and '.join(cut)} that {why}." if cut else ""


def _plot(stem: str, title: str, rows: Sequence[_Row], columns: Sequence[str], note: str) -> Plot:
    note += " A blank has no figure." * any(column not in marks for _, marks in rows for column in columns)
    note += " The bars are the speed-ups' intervals." * (len(columns) == 1)
    inches = 12, 1.0 + 0.6 * (len(columns) > 4) + 0.27 * len(rows)
    return Plot(stem, title, inches, partial(_draw, rows, columns), note)


def _draw(rows: Sequence[_Row], columns: Sequence[str], canvas: Figure) -> None:
    if len(columns) == 1:
        axes, beside = canvas.subplots(1, 2, width_ratios=(1, 3))
        _draw_intervals(beside, [marks.get(columns[0]) for _, marks in rows])
    else:
        axes = canvas.add_subplot()
    for y, (_, marks) in enumerate(rows):
        for x, column in enumerate(columns):
            if mark := marks.get(column):
                _draw_cell(axes, x, y, mark, roomy=len(columns) <= 4)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), [_trimmed(label, 64) for label, _ in rows])
    axes.set_xticks(range(len(columns)), [_trimmed(each, 28 if len(columns) > 2 else 48) for each in columns])
    axes.tick_params(length=0, labelcolor=INK, labeltop=True, labelbottom=False)
    if len(columns) > 4:
        for label in axes.get_xticklabels():
            label.set(rotation=25, ha="left", rotation_mode="anchor")
    axes.spines[:].set_visible(False)
    seen = {mark.verdict for _, marks in rows for mark in marks.values()}
    handles = [
        Patch(label=f"{_SIGNS.get(verdict, '')} {verdict}".strip(), **look)
        for verdict, look in _STYLES.items()
        if verdict in seen
    ]
    canvas.legend(handles=handles, loc="outside upper right", ncols=len(_STYLES), handleheight=1.4)


def _trimmed(text: str, width: int) -> str:
    """Cuts the middle out of a long label, since its start names the work and its end the configuration."""
    whole = name(text, len(text) * 10 + 10)
    return whole if len(whole) <= width else whole[: width // 2] + name(whole, width // 2)


def _draw_cell(axes: Axes, x: int, y: int, mark: _Mark, roomy: bool) -> None:
    look, dark = _STYLES[mark.verdict], False
    if mark.verdict in _COLOUR_MAPS:
        depth = min(abs(math.log(mark.speedup or 1)) / math.log(4), 1) ** 0.7
        look, dark = look | {"facecolor": _COLOUR_MAPS[mark.verdict](depth)}, depth > 0.6
    axes.add_artist(Rectangle((x - 0.49, y - 0.45), 0.98, 0.9, **look))
    if mark.verdict in _SIGNS:
        label = f"{_SIGNS[mark.verdict]} {times(mark.speedup)}"
    else:
        label = "n/c" if mark.verdict == "not comparable" and not roomy else mark.verdict
    if mark.basis != "measured" and not mark.speedup:
        label = mark.basis
    elif mark.basis != "measured":
        label += f" ({mark.basis})" if roomy else f" {mark.basis[:3]}."
    style = "normal" if mark.basis == "measured" else "italic"
    colour = "white" if dark else INK
    axes.text(x, y, label, ha="center", va="center", color=colour, size=8.5, style=style, in_layout=False)


def _draw_intervals(axes: Axes, marks: Sequence[_Mark | None]) -> None:
    ends = [1.0]
    for y, mark in enumerate(marks):
        if mark and mark.speedup:
            colour = {"faster": "#1d4fa3", "slower": "#b93815", "inconclusive": "#e69f00"}.get(
                mark.verdict, GREY
            )
            interval = mark.interval or (mark.speedup, mark.speedup)
            axes.plot(interval, (y, y), color=colour, linewidth=3.5, alpha=0.35, solid_capstyle="butt")
            axes.plot(mark.speedup, y, "o", color=colour, markersize=5)
            ends += interval
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set(xscale="log", xlim=(min(ends) / 1.1, max(ends) * 1.1), ylim=(len(marks) - 0.5, -0.5), yticks=[])
    log_ticks(axes.xaxis, lambda value: f"{value:g}x")
    if max(ends) / min(ends) < 3:
        axes.xaxis.set_major_locator(MaxNLocator(8, steps=(1, 2, 5, 10)))
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
