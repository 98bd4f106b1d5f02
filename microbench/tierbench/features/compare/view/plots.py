"""Plots that overlay the compared devices: Pareto fronts of speed and accuracy, and rooflines."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tierbench.features.compare.document import Comparison, Point, Ranking
from tierbench.features.compare.view.series import (
    Palette,
    Plot,
    Series,
    heading,
    log_axes,
    log_limits,
    log_ticks,
    name,
)
from tierbench.render.canvas import ALARM, INK, name_points
from tierbench.render.tables import arithmetic_order, grouped
from tierbench.render.text import count, duration, figure
from tierbench.results import Roof
from tierbench.results.statistics import pareto_front
from tierbench.wording import plural

_MOST_PANELS, _MOST_FRONTS, _MOST_NAMES = 6, 2, 8
_FAINT_NOTE = " A faint point misses a limit."
_MOST_ROOFLINES, _MOST_POINTS = 6, 300  # the points are for each panel
_ROOF_NOTE = "Each device's highest compute roof, with the bandwidth of its main memory on the same cores."


class _Roofline(NamedTuple):
    ops_per_second: float
    bytes_per_second: float | None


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
            _label_points(
                axes,
                _speed_front(contest),
                contest.points,
                _speeds,
                partial(_setting, contest),
                mirrored=False,
            )

    note = "A point is one configuration. The line joins the measured ones that no other beats in both."
    note += _FAINT_NOTE * any(point.excluded for point in points)
    if more := len(networks) - len(shown):
        note += f" Not drawn: {plural(more, 'network')} with as few configurations or fewer."
    return [Plot("latency-throughput", "Latency against throughput", (12, 0.9 + 3.2 * rows), draw, note)]


def _speeds(point: Point) -> tuple[float, float]:
    return point.seconds, point.per_second


def _subject(point: Point) -> str:
    """Returns the point's backend, or its model in a contest between several models."""
    return point.configuration.split(",")[0]


def _setting(contest: Ranking, point: Point) -> str:
    precisions = {each.precision for each in contest.points if _subject(each) == _subject(point)}
    precision = f" {point.precision}" * (len(precisions) > 1) + " (retyped)" * point.retyped
    return name(f"{_subject(point)}{precision}, batch {point.batch}", 40)


def _speed_front(contest: Ranking) -> list[Point]:
    return sorted((point for point in contest.points if point.on_front), key=_speeds)


def _draw_trade_off(axes: Axes, contest: Ranking, palette: Palette, limit_seconds: float | None) -> None:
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


def _label_points(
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
    """Plots accuracy against speed. A model that is in its data set's plot gets no plot of its own."""
    groups, covered = [], set[tuple[int, str]]()
    for contest in sorted(comparison.contests, key=lambda contest: -len(contest.points)):
        scored = [point for point in contest.points if point.top1 is not None]
        keys = {(point.source, point.key) for point in scored}
        if len(scored) > 1 and not keys <= covered:
            groups.append((contest.name, scored))
            covered |= keys
    plots = []
    for number, (subject, points) in enumerate(groups[:_MOST_FRONTS]):
        note = "The line joins the measured points that no other beats in both accuracy and speed."
        note += _FAINT_NOTE * any(point.excluded for point in points)
        if more := len(groups[_MOST_FRONTS:]):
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

        leading = pareto_front(
            ranked, accuracy=lambda p: p.top1, cost=lambda p: place(p)[0], maximize=by_rate
        )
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
        _label_points(axes, leading, points, at, lambda point: name(_subject(point), 32), mirrored)


def rooflines(comparison: Comparison, palette: Palette) -> list[Plot]:
    panels: dict[str, dict[Series, _Roofline]] = {}
    for number, source in enumerate(comparison.sources):
        usable = [roof for roof in source.roofs if roof.status == "ok" and roof.work_per_second]
        for roof in sorted(usable, key=lambda roof: roof.work_per_second or 0):
            if roof.kind == "compute":
                line = _Roofline(roof.work_per_second or 0, _bandwidth(roof, usable))
                panels.setdefault(roof.name, {})[palette.of_roof(number, roof)] = line
    if not panels:
        return []
    kernels = grouped(_kernels(comparison, palette), lambda point: point.precision)
    weights = {each: (len(lines) > 1, each in kernels, len(lines)) for each, lines in panels.items()}
    informative = [each for each in panels if len(panels[each]) > 1 or each in kernels] or list(panels)
    shown = sorted(
        sorted(informative, key=weights.__getitem__, reverse=True)[:_MOST_ROOFLINES], key=arithmetic_order
    )
    points = {each: _thinned(kernels.get(each, [])) for each in shown}
    columns = 2 if len(shown) == 4 else min(len(shown), 3)
    rows = math.ceil(len(shown) / columns)

    def draw(canvas: Figure) -> None:
        lines = [line for each in shown for line in panels[each].values()]
        places = [_place(point) for each in shown for point in points[each]]
        ridges = [peak / slope for peak, slope in lines if slope]
        xs, ys = (
            [*ridges, *(x for x, _ in places)] or [1.0],
            [*(p for p, _ in lines), *(y for _, y in places)],
        )
        limits = {"xlim": (min(xs) / 5, max(xs) * 12), "ylim": (min(ys) / 4, max(ys) * 4)}
        for number, precision in enumerate(shown):
            axes = canvas.add_subplot(rows, columns, number + 1, xscale="log", yscale="log", **limits)
            _draw_lines(axes, panels[precision], palette)
            palette.scatter(axes, points[precision], _place, size=26)
            heading(axes, name(precision, 24))
            log_axes(axes, count, count)
            axes.set_xlabel("operations per byte" * (number + columns >= len(shown)))
            axes.set_ylabel("operations a second" * (number % columns == 0))
        drawn = [series for each in shown for series in [*panels[each], *map(palette.of_point, points[each])]]
        palette.legend(canvas, drawn, lines=True)

    notes = [_ROOF_NOTE]
    if any(points.values()):
        notes.append("A point is a kernel; one whose data stay in cache may lie above the slope.")
        notes.append("Operations are the direct method's, so a Winograd convolution may lie above the peak.")
    if any(point.excluded for each in points.values() for point in each):
        notes.append("A faint one is over the latency limit.")
    if any(not line.bytes_per_second for each in shown for line in panels[each].values()):
        notes.append("A roof with no slope has no known bandwidth.")
    if omitted := sorted(set(panels) - set(shown), key=arithmetic_order):
        notes.append(f"Not drawn: {', '.join(name(each, 24) for each in omitted)}.")
    if dropped := sum(len(kernels.get(each, ())) - len(points[each]) for each in shown):
        notes.append(f"Left out: {plural(dropped, 'more kernel')}.")
    return [Plot("rooflines", "Rooflines", (12, 1.1 + 3.0 * rows), draw, " ".join(notes))]


def _bandwidth(peak: Roof, roofs: Sequence[Roof]) -> float | None:
    def place(roof: Roof) -> tuple[object, ...]:
        return roof.device, roof.accelerator, roof.threads, roof.cpus, roof.basis

    main = [r for r in roofs if r.kind == "bandwidth" and not r.capacity_bytes and place(r) == place(peak)]
    return max((roof.work_per_second or 0 for roof in main), default=None)


def _kernels(comparison: Comparison, palette: Palette) -> list[Point]:
    points = [point for each in comparison.contests if each.tier == 1 for point in each.points]
    points = points or list(_points_from_cases(comparison, palette))
    placed = [point for point in points if point.ops_per_byte and point.ops_per_second]
    return [point for point in placed if palette.is_named(palette.of_point(point))]


def _points_from_cases(comparison: Comparison, palette: Palette) -> Iterator[Point]:
    """Makes kernel points from the like-for-like cases, since runs of one machine have no kernel contests."""
    for case in (case for case in comparison.cases if case.tier == 1):
        for cell in case.cells:
            devices = comparison.sources[cell.source].devices
            trusted = cell.status == "ok" and cell.verdict != "not comparable"
            if cell.seconds and trusted and len(devices) == 1 and palette.names_source(cell.source):
                yield Point(
                    source=cell.source,
                    device=devices[0],
                    basis=cell.basis,
                    seconds=cell.seconds,
                    per_second=1 / cell.seconds,
                    ops_per_second=case.ops / cell.seconds,
                    **case.model_dump(include={"key", "configuration", "precision", "batch", "ops_per_byte"}),
                )


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    step = max(len(points) / _MOST_POINTS, 1)
    return [points[int(number * step)] for number in range(min(len(points), _MOST_POINTS))]


def _place(point: Point) -> tuple[float, float]:
    return point.ops_per_byte or 0, point.ops_per_second or 0


def _draw_lines(axes: Axes, lines: Mapping[Series, _Roofline], palette: Palette) -> None:
    """Draws the rooflines, and labels each peak unless the label would cover a higher line."""
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    higher = math.inf
    for series, (peak, slope) in sorted(lines.items(), key=lambda item: -item[1].ops_per_second):
        if slope:
            palette.line(axes, series, [left, peak / slope, right], [left * slope, peak, peak])
        else:
            palette.line(axes, series, [left, right], [peak, peak])
        if palette.is_named(series) and higher / peak > (top / bottom) ** 0.06:
            label = f"{count(peak)}OP/s" if peak >= 1e3 else f"{figure(peak)} OP/s"
            colour = palette.colour(series)
            axes.annotate(
                label, (right, peak), (-2, 3), textcoords="offset points", ha="right", c=colour, size=8
            )
        higher = peak
