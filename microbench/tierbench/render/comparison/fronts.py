"""Whole networks across devices: latency against throughput, and accuracy against both."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tierbench.analysis.pareto import front
from tierbench.render.canvas import ALARM, INK
from tierbench.render.comparison.series import Palette, Plot, heading, log_axes, log_limits, log_ticks, name
from tierbench.render.labels import name_points
from tierbench.render.text import count, duration
from tierbench.results.comparisons import Comparison, Contest, Point
from tierbench.wording import plural

_MOST_PANELS, _MOST_FRONTS, _MOST_NAMES = 6, 2, 8
_FAINT = " A faint point misses a limit."


def trade_offs(comparison: Comparison, palette: Palette) -> list[Plot]:
    networks = [each for each in comparison.contests if each.tier == 3 and len(each.points) > 1]
    shown = sorted(networks, key=lambda contest: -len(contest.points))[:_MOST_PANELS]
    if not shown:
        return []
    columns = 2 if len(shown) == 4 else min(len(shown), 3)
    rows = math.ceil(len(shown) / columns)
    points = [point for contest in shown for point in contest.points]

    def draw(canvas: Figure) -> None:
        panels = [canvas.add_subplot(rows, columns, number + 1) for number in range(len(shown))]
        for axes, contest in zip(panels, shown, strict=True):
            _draw_trade_off(axes, contest, palette, comparison.max_latency_seconds)
        palette.legend(canvas, map(palette.of_point, points))
        for axes, contest in zip(panels, shown, strict=True):
            _name(
                axes,
                _speed_front(contest),
                contest.points,
                _speeds,
                partial(_setting, contest),
                mirrored=False,
            )

    note = "A point is one configuration. The line joins the measured ones that no other beats in both."
    note += _FAINT * any(point.excluded for point in points)
    if more := len(networks) - len(shown):
        note += f" Not drawn: {plural(more, 'network')} with as few configurations or fewer."
    return [Plot("latency-throughput", "Latency against throughput", (12, 0.9 + 3.2 * rows), draw, note)]


def _speeds(point: Point) -> tuple[float, float]:
    return point.seconds, point.per_second


def _subject(point: Point) -> str:
    """Its backend; or its model, in a contest of several."""
    return point.configuration.split(",")[0]


def _setting(contest: Contest, point: Point) -> str:
    precisions = {each.precision for each in contest.points if _subject(each) == _subject(point)}
    precision = f" {point.precision}" * (len(precisions) > 1) + " (retyped)" * point.retyped
    return name(f"{_subject(point)}{precision}, batch {point.batch}", 40)


def _speed_front(contest: Contest) -> list[Point]:
    return sorted((point for point in contest.points if point.on_front), key=_speeds)


def _draw_trade_off(axes: Axes, contest: Contest, palette: Palette, limit_seconds: float | None) -> None:
    latencies, throughputs = zip(*map(_speeds, contest.points), strict=True)
    axes.set(xscale="log", yscale="log", xlabel="latency of a batch", ylabel="inputs a second")
    axes.set(xlim=log_limits(latencies, 0.25), ylim=log_limits(throughputs))
    palette.scatter(axes, contest.points, _speeds)
    _draw_front(axes, list(map(_speeds, _speed_front(contest))))
    _draw_limit(axes, limit_seconds)
    heading(axes, name(contest.name, 40))
    log_axes(axes, duration, count)


def _draw_front(axes: Axes, places: Sequence[tuple[float, float]]) -> None:
    if places:
        xs, ys = zip(*places, strict=True)
        axes.step(xs, ys, where="post", color=INK, linewidth=1, zorder=2)
        axes.scatter(xs, ys, 105, facecolors="none", edgecolors=INK, linewidths=0.9, zorder=4)


def _draw_limit(axes: Axes, seconds: float | None) -> None:
    left, right = axes.get_xlim()
    if seconds and seconds < right:
        axes.axvspan(max(seconds, left), right, color=ALARM, alpha=0.05, linewidth=0, zorder=0)
        label = f"over {duration(seconds)}"
        axes.text(0.99, 0.02, label, transform=axes.transAxes, ha="right", color=ALARM, fontsize=8)


def _name(
    axes: Axes,
    leading: Sequence[Point],
    points: Sequence[Point],
    place: Callable[[Point], tuple[float, float]],
    label: Callable[[Point], str],
    mirrored: bool,
) -> None:
    names = {label(point): place(point) for point in leading[:_MOST_NAMES]}
    name_points(axes, [(at, text) for text, at in names.items()], list(map(place, points)), mirrored)


def accuracy_fronts(comparison: Comparison, palette: Palette) -> list[Plot]:
    """A model has no plot of its own where a wider contest, of all models on the same data, holds it."""
    fields, covered = [], set[tuple[int, str]]()
    for contest in sorted(comparison.contests, key=lambda contest: -len(contest.points)):
        scored = [point for point in contest.points if point.top1 is not None]
        keys = {(point.source, point.key) for point in scored}
        if len(scored) > 1 and not keys <= covered:
            fields.append((contest.name, scored))
            covered |= keys
    plots = []
    for number, (subject, points) in enumerate(fields[:_MOST_FRONTS]):
        note = "The line joins the measured points that no other beats in both accuracy and speed."
        note += _FAINT * any(point.excluded for point in points)
        if more := len(fields[_MOST_FRONTS:]):
            note += f" Not drawn: {plural(more, 'smaller contest')}."
        stem, draw = (
            "pareto" + f"-{number + 1}" * bool(number),
            partial(_draw_accuracy, points, comparison, palette),
        )
        plots.append(Plot(stem, f"Pareto fronts: {name(subject, 60)}", (12, 4.6), draw, note))
    return plots


def _draw_accuracy(points: Sequence[Point], limits: Comparison, palette: Palette, canvas: Figure) -> None:
    ranked = [point for point in points if point.basis == "measured" and not point.excluded]
    named = []
    for axes, by_rate in zip(canvas.subplots(1, 2, sharey=True), (False, True), strict=True):

        def place(point: Point, by_rate: bool = by_rate) -> tuple[float, float]:
            return point.per_second if by_rate else point.seconds, point.top1 or 0

        leading = front(ranked, accuracy=lambda p: p.top1, cost=lambda p: place(p)[0], maximize=by_rate)
        axes.set(xscale="log", xlim=log_limits([place(point)[0] for point in points], 0.3))
        palette.scatter(axes, points, place)
        _draw_front(axes, list(map(place, leading)))
        axes.margins(y=0.15)
        if limits.min_accuracy:
            axes.axhline(
                limits.min_accuracy, color=ALARM, linewidth=0.8, linestyle="--", label="accuracy floor"
            )
        if by_rate:
            axes.set_xlabel("inputs a second")
        else:
            axes.set(xlabel="latency of a batch", ylabel="top-1 accuracy")
            _draw_limit(axes, limits.max_latency_seconds)
        log_ticks(axes.xaxis, count if by_rate else duration)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid()
        named.append((axes, leading, place, by_rate))
    if limits.min_accuracy:
        axes.legend(loc="lower right")
    palette.legend(canvas, map(palette.of_point, points))
    for axes, leading, at, mirrored in named:
        _name(axes, leading, points, at, lambda point: name(_subject(point), 32), mirrored)
