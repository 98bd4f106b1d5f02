"""Plots that overlay the compared devices: rooflines, and Pareto fronts of speed and accuracy."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tierbench.features.compare.document import Comparison, Point, Ranking
from tierbench.features.compare.heatmaps import heatmaps
from tierbench.render.canvas import (
    ALARM,
    INK,
    PALE_GREY,
    label,
    legend_entry,
    log_limits,
    log_ticks,
    name_points,
    panel_title,
    plot_file,
    series_colour,
)
from tierbench.render.facts import arithmetic_order
from tierbench.render.sections import Plot, grouped
from tierbench.render.text import count, duration, figure
from tierbench.results import Roof
from tierbench.results.statistics import pareto_front
from tierbench.wording import plural

_MAX_COLOURS, _MAX_PANELS, _MAX_ACCURACY_PLOTS = 7, 6, 2
_MAX_LABELS, _MAX_KERNELS = 8, 300  # in each panel
_STYLES: dict[str, tuple[Any, str]] = {  # the line and the marker of each basis
    "measured": ("-", "o"),
    "simulated": ("--", "D"),
    "datasheet": (":", "s"),
    "imported": ("-.", "^"),
    "estimated": ("-.", "v"),
}
_FAINT_NOTE = "A faint point misses a limit."
_Roofline: TypeAlias = tuple[float, float | None]  # the peak in operations/s, and the slope in bytes/s
_PositionOf: TypeAlias = Callable[[Point], tuple[float, float]]


def plots(comparison: Comparison) -> Iterator[Plot]:
    palette = _Palette(comparison)
    yield from _rooflines(comparison, palette)
    yield from heatmaps(comparison)
    yield from _speed_fronts(comparison, palette)
    yield from _accuracy_fronts(comparison, palette)


def plot_files(comparison: Comparison, kind: str) -> dict[str, bytes]:
    """Returns the contents of each plot's file, by file name. `kind` is "svg" or "png"."""
    return {f"{plot.name}.{kind}": plot_file(plot, kind) for plot in plots(comparison)}


class _Series(NamedTuple):
    """One device of one source."""

    source: int
    accelerator: str  # empty for the CPU
    basis: str


class _Palette:
    """Colours the devices. If there are too many, the baseline, winners and most changed go first."""

    def __init__(self, comparison: Comparison) -> None:
        self._sources = sources = comparison.sources
        self._accelerators = [{roof.accelerator or "" for roof in each.roofs} for each in sources]
        points = {(p.source, p.device): p for each in comparison.contests for p in each.points}
        devices = {(at, name) for at, names in enumerate(self._accelerators) for name in names}
        devices |= {self.series(point)[:2] for point in points.values()}
        networks = [each for each in comparison.contests if each.tier == 3]
        wins = Counter(each.source for ranking in networks for each in ranking.ranked[:1])

        def order(device: tuple[int, str]) -> tuple[object, ...]:
            at = device[0]
            return at > 0, -wins[at], -abs(math.log(sources[at].speedup or 1)), device

        coloured = sorted(sorted(devices, key=order)[:_MAX_COLOURS])
        self.colours = {device: series_colour(number) for number, device in enumerate(coloured)}

    def series(self, point: Point) -> _Series:
        names = (name for name in self._accelerators[point.source] if name in point.device)
        return _Series(point.source, max(names, key=len, default=""), point.basis)

    def colour(self, series: _Series) -> str:
        return self.colours.get(series[:2], PALE_GREY)

    def style(self, series: _Series) -> dict[str, Any]:
        """Returns the marker style of a series. Only measured points are filled."""
        face = self.colour(series) if series.basis == "measured" else "white"
        return {"marker": _STYLES[series.basis][1], "markerfacecolor": face, "linestyle": ""}

    def scatter(self, axes: Axes, points: Iterable[Point], position: _PositionOf, size: float = 5.5) -> None:
        """Draws points. Those that miss a limit are faint, and those without a colour are small."""
        for (series, excluded), own in grouped(points, lambda p: (self.series(p), bool(p.excluded))).items():
            width, zorder = (size, 3) if series[:2] in self.colours else (0.6 * size, 1.5)
            style: dict[str, Any] = self.style(series) | {"markersize": width, "zorder": zorder}
            xs, ys = zip(*map(position, own), strict=True)
            axes.plot(xs, ys, color=self.colour(series), alpha=0.3 if excluded else 0.95, **style)

    def legend(self, canvas: Figure, points: Iterable[Point], lines: Sequence[_Series] = ()) -> None:
        entries = []
        every = sorted({*map(self.series, points), *lines})
        for series, *alike in grouped(every, lambda each: (self.colour(each), each.basis)).values():
            name = self._name(series) if series[:2] in self.colours else plural(1 + len(alike), "other")
            style = self.style(series) | {"linestyle": _STYLES[series.basis][0] if lines else ""}
            entries.append(legend_entry(f"{name} ({series.basis})", self.colour(series), **style))
        columns = max(1, 165 // max(len(str(each.get_label())) + 10 for each in entries))
        canvas.legend(handles=entries, loc="outside upper left", ncols=columns, handlelength=3)

    def _name(self, series: _Series) -> str:
        name = label(self._sources[series.source].label, 36)
        if series.accelerator and len(self._accelerators[series.source]) > 1:
            name += f": {label(series.accelerator, 36)}"
        return name


def _grid_shape(panels: int) -> tuple[int, int]:
    columns = 2 if panels == 4 else min(panels, 3)
    return math.ceil(panels / columns), columns


def _finish_panel(axes: Axes, title: str, x_text: Callable[[float], str]) -> None:
    """Adds the title, logarithmic ticks and a grid. Call this once the limits are set."""
    panel_title(axes, label(title, 40))
    log_ticks(axes.xaxis, x_text)
    log_ticks(axes.yaxis, count)
    axes.grid()


class _ParetoPanel(NamedTuple):
    axes: Axes
    points: Sequence[Point]
    front: Sequence[Point]
    position: _PositionOf

    def draw(self, palette: _Palette, max_seconds: float | None) -> None:
        axes = self.axes
        axes.set(xscale="log", xlim=log_limits([self.position(each)[0] for each in self.points], 0.3))
        palette.scatter(axes, self.points, self.position)
        if self.front:
            xs, ys = zip(*map(self.position, self.front), strict=True)
            axes.step(xs, ys, where="post", color=INK, linewidth=1, zorder=2)
            axes.scatter(xs, ys, 105, facecolors="none", edgecolors=INK, linewidths=0.9, zorder=4)
        left, right = axes.get_xlim()
        if max_seconds and max_seconds < right:
            axes.axvspan(max(max_seconds, left), right, color=ALARM, alpha=0.05, linewidth=0, zorder=0)
            text = f"over {duration(max_seconds)}"
            axes.text(0.99, 0.02, text, transform=axes.transAxes, ha="right", color=ALARM, fontsize=8)

    def name_points(self, name: Callable[[Point], str], mirrored: bool = False) -> None:
        places = {label(name(point), 40): self.position(point) for point in self.front[:_MAX_LABELS]}
        names = [(place, text) for text, place in places.items()]
        name_points(self.axes, names, list(map(self.position, self.points)), mirrored)


def _speed_fronts(comparison: Comparison, palette: _Palette) -> Iterator[Plot]:
    networks = [each for each in comparison.contests if each.tier == 3 and len(each.points) > 1]
    shown = sorted(networks, key=lambda ranking: -len(ranking.points))[:_MAX_PANELS]
    if not shown:
        return
    rows, columns = _grid_shape(len(shown))
    points = [point for ranking in shown for point in ranking.points]

    def draw(canvas: Figure) -> None:
        fronts = []
        for number, ranking in enumerate(shown, 1):
            axes = canvas.add_subplot(rows, columns, number, yscale="log", ylabel="inputs/s")
            axes.set(xlabel="latency of a batch", ylim=log_limits([p.per_second for p in ranking.points]))
            front = sorted((each for each in ranking.points if each.on_front), key=_latency_and_throughput)
            fronts.append(_ParetoPanel(axes, ranking.points, front, _latency_and_throughput))
            fronts[-1].draw(palette, comparison.max_latency_seconds)
            _finish_panel(axes, ranking.name, duration)
        palette.legend(canvas, points)
        for each, ranking in zip(fronts, shown, strict=True):
            each.name_points(partial(_short_setting, ranking))

    notes = ["A point is one configuration. The line joins the measured ones that no other beats in both."]
    notes += [_FAINT_NOTE] * any(point.excluded for point in points)
    if more := len(networks) - len(shown):
        notes.append(f"Not drawn: {plural(more, 'more network')}.")
    yield Plot("Latency against throughput", (12, 0.9 + 3.2 * rows), draw, notes, "latency-throughput")


def _latency_and_throughput(point: Point) -> tuple[float, float]:
    return point.seconds, point.per_second


def _backend_or_model(point: Point) -> str:
    """Returns the point's backend, or its model in a ranking of several models."""
    return point.configuration.split(",")[0]


def _short_setting(ranking: Ranking, point: Point) -> str:
    precisions = {
        each.precision for each in ranking.points if _backend_or_model(each) == _backend_or_model(point)
    }
    precision = f" {point.precision}" * (len(precisions) > 1) + " (retyped)" * point.retyped
    return f"{_backend_or_model(point)}{precision}, batch {point.batch}"


def _accuracy_fronts(comparison: Comparison, palette: _Palette) -> Iterator[Plot]:
    """Plots accuracy against speed. A model that appears in its data set's plot gets no plot of its own."""
    groups, covered = [], set[tuple[int, str]]()
    for ranking in sorted(comparison.contests, key=lambda ranking: -len(ranking.points)):
        scored = [point for point in ranking.points if point.top1 is not None]
        keys = {(point.source, point.key) for point in scored}
        if len(scored) > 1 and not keys <= covered:
            groups.append((ranking.name, scored))
            covered |= keys
    for number, (subject, points) in enumerate(groups[:_MAX_ACCURACY_PLOTS], 1):
        notes = ["The line joins the measured points that no other beats in both accuracy and speed."]
        notes += [_FAINT_NOTE] * any(point.excluded for point in points)
        if more := len(groups[_MAX_ACCURACY_PLOTS:]):
            notes.append(f"Not drawn: {plural(more, 'more network')}.")
        draw = partial(_draw_accuracy, points, comparison, palette)
        name = "pareto" if number == 1 else f"pareto-{number}"
        yield Plot(f"Accuracy against speed: {label(subject, 60)}", (12, 4.6), draw, notes, name)


def _draw_accuracy(points: Sequence[Point], limits: Comparison, palette: _Palette, canvas: Figure) -> None:
    ranked = [point for point in points if point.basis == "measured" and not point.excluded]
    left, right = canvas.subplots(1, 2, sharey=True)
    left.set(xlabel="latency of a batch", ylabel="top-1 accuracy")
    right.set(xlabel="inputs/s")
    find_front = partial(pareto_front, ranked, accuracy=lambda each: each.top1)
    front = find_front(cost=lambda each: each.seconds)
    by_latency = _ParetoPanel(left, points, front, lambda each: (each.seconds, each.top1 or 0))
    by_latency.draw(palette, limits.max_latency_seconds)
    front = find_front(cost=lambda each: each.per_second, maximize=True)
    by_throughput = _ParetoPanel(right, points, front, lambda each: (each.per_second, each.top1 or 0))
    by_throughput.draw(palette, None)
    for axes, x_text in ((left, duration), (right, count)):
        axes.margins(y=0.15)
        if limits.min_accuracy:
            axes.axhline(limits.min_accuracy, color=ALARM, linewidth=0.8, ls="--", label="minimum accuracy")
        log_ticks(axes.xaxis, x_text)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid()
    if limits.min_accuracy:
        right.legend(loc="lower right")
    palette.legend(canvas, points)
    by_latency.name_points(_backend_or_model)
    by_throughput.name_points(_backend_or_model, mirrored=True)


def _rooflines(comparison: Comparison, palette: _Palette) -> Iterator[Plot]:
    panels: dict[str, dict[_Series, _Roofline]] = {}
    for number, source in enumerate(comparison.sources):
        usable = [roof for roof in source.roofs if roof.status == "ok" and roof.work_per_second]
        for roof in sorted(usable, key=lambda roof: roof.work_per_second or 0):
            if roof.kind == "compute":
                line = roof.work_per_second or 0, _main_memory_bandwidth(roof, usable)
                panels.setdefault(roof.name, {})[_Series(number, roof.accelerator or "", roof.basis)] = line
    if not panels:
        return
    kernels = grouped(_kernel_points(comparison, palette), lambda point: point.precision)
    informative = [each for each in panels if len(panels[each]) > 1 or each in kernels] or list(panels)
    informative.sort(key=lambda each: (len(panels[each]) == 1, each not in kernels, -len(panels[each])))
    shown = sorted(informative[:_MAX_PANELS], key=arithmetic_order)
    subsampled = {each: own[:: math.ceil(len(own) / _MAX_KERNELS)] for each, own in kernels.items()}
    points = [point for each in shown for point in subsampled.get(each, ())]
    lines = [line for each in shown for line in panels[each].values()]
    rows, columns = _grid_shape(len(shown))

    def draw(canvas: Figure) -> None:
        xs = [peak / slope for peak, slope in lines if slope] + [_roofline_xy(each)[0] for each in points]
        ys = [peak for peak, _ in lines] + [_roofline_xy(each)[1] for each in points]
        for number, precision in enumerate(shown):
            axes = canvas.add_subplot(rows, columns, number + 1, xscale="log", yscale="log")
            axes.set(xlim=(min(xs, default=1) / 5, max(xs, default=1) * 12), ylim=(min(ys) / 4, max(ys) * 4))
            _draw_rooflines(axes, panels[precision], palette)
            palette.scatter(axes, subsampled.get(precision, ()), _roofline_xy, size=4.5)
            _finish_panel(axes, precision, count)
            axes.set_xlabel("operations per byte" * (number + columns >= len(shown)))
            axes.set_ylabel("operations per second" * (number % columns == 0))
        palette.legend(canvas, points, [series for each in shown for series in panels[each]])

    notes = ["Each device's highest compute roof, with the bandwidth of its main memory on the same cores."]
    if points:
        notes.append("A point is a kernel; one whose data stay in cache may lie above the slope.")
        notes.append("Winograd, or skipping padding, saves counted operations, and so may exceed the peak.")
    notes += [_FAINT_NOTE] * any(point.excluded for point in points)
    if not all(slope for _, slope in lines):
        notes.append("A roof with no slope has no known bandwidth.")
    omitted = [label(each, 24) for each in sorted(panels, key=arithmetic_order) if each not in shown]
    if dropped := sum(len(kernels.get(each, ())) for each in shown) - len(points):
        omitted.append(plural(dropped, "more kernel"))
    if omitted:
        notes.append(f"Not drawn: {', '.join(omitted)}.")
    yield Plot("Rooflines", (12, 1.1 + 3.0 * rows), draw, notes, "rooflines")


def _main_memory_bandwidth(peak: Roof, roofs: Sequence[Roof]) -> float | None:
    def place(roof: Roof) -> tuple[object, ...]:
        return roof.device, roof.accelerator, roof.threads, roof.cpus, roof.basis

    main = [r for r in roofs if r.kind == "bandwidth" and not r.capacity_bytes and place(r) == place(peak)]
    return max((roof.work_per_second or 0 for roof in main), default=None)


def _kernel_points(comparison: Comparison, palette: _Palette) -> list[Point]:
    points = [point for each in comparison.contests if each.tier == 1 for point in each.points]
    points = points or list(_points_from_cases(comparison, {source for source, _ in palette.colours}))
    return [
        each for each in points if all(_roofline_xy(each)) and palette.series(each)[:2] in palette.colours
    ]


def _points_from_cases(comparison: Comparison, sources: set[int]) -> Iterator[Point]:
    """Makes kernel points from the cases, since runs of one machine are not ranked on kernels."""
    for case in (case for case in comparison.cases if case.tier == 1):
        for cell in case.cells:
            devices = comparison.sources[cell.source].devices
            trusted = cell.status == "ok" and cell.verdict != "not comparable"
            if cell.seconds and trusted and len(devices) == 1 and cell.source in sources:
                yield Point(
                    source=cell.source,
                    device=devices[0],
                    basis=cell.basis,
                    seconds=cell.seconds,
                    per_second=1 / cell.seconds,
                    ops_per_second=case.ops / cell.seconds,
                    **case.model_dump(include={"key", "configuration", "precision", "batch", "ops_per_byte"}),
                )


def _roofline_xy(point: Point) -> tuple[float, float]:
    return point.ops_per_byte or 0, point.ops_per_second or 0


def _draw_rooflines(axes: Axes, lines: Mapping[_Series, _Roofline], palette: _Palette) -> None:
    """Draws the rooflines, and labels each peak unless the label would cover a higher line."""
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    previous_peak = math.inf
    for series, (peak, slope) in sorted(lines.items(), key=lambda item: -item[1][0]):
        colour = palette.colour(series)
        # The baseline's line is wider and underneath, so that an equal line does not hide it.
        width, zorder = (0.6, 1) if colour == PALE_GREY else (1.6, 2) if series.source else (3.2, 1.9)
        corners = [(left, left * slope), (peak / slope, peak)] if slope else [(left, peak)]
        xs, ys = zip(*corners, (right, peak), strict=True)
        axes.plot(xs, ys, _STYLES[series.basis][0], color=colour, linewidth=width, zorder=zorder)
        if colour != PALE_GREY and previous_peak / peak > (top / bottom) ** 0.06:
            text = f"{count(peak)}OP/s" if peak >= 1e3 else f"{figure(peak)} OP/s"
            axes.text(right, peak, text, ha="right", va="bottom", color=colour, size=8)
        previous_peak = peak
