"""The devices' rooflines laid over each other, in a panel for each precision."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tierbench.render.comparison.series import Palette, Plot, Series, heading, log_axes, name
from tierbench.render.tables import arithmetic_order, grouped
from tierbench.render.text import count, figure
from tierbench.results import Roof
from tierbench.results.comparisons import Comparison, Point
from tierbench.wording import plural

_MOST_PANELS, _MOST_POINTS = 6, 300  # of points, in one panel
_NOTE = "Each device's highest compute roof, with the bandwidth of its main memory on the same cores."


class Roofline(NamedTuple):
    ops_per_second: float
    bytes_per_second: float | None


def rooflines(comparison: Comparison, palette: Palette) -> list[Plot]:
    panels: dict[str, dict[Series, Roofline]] = {}
    for number, source in enumerate(comparison.sources):
        usable = [roof for roof in source.roofs if roof.status == "ok" and roof.work_per_second]
        for roof in sorted(usable, key=lambda roof: roof.work_per_second or 0):
            if roof.kind == "compute":
                line = Roofline(roof.work_per_second or 0, _bandwidth(roof, usable))
                panels.setdefault(roof.name, {})[palette.of_roof(number, roof)] = line
    if not panels:
        return []
    kernels = grouped(_kernels(comparison, palette), lambda point: point.precision)
    weights = {each: (len(lines) > 1, each in kernels, len(lines)) for each, lines in panels.items()}
    telling = [each for each in panels if len(panels[each]) > 1 or each in kernels] or list(panels)
    shown = sorted(
        sorted(telling, key=weights.__getitem__, reverse=True)[:_MOST_PANELS], key=arithmetic_order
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

    notes = [_NOTE]
    if any(points.values()):
        notes.append("A point is a kernel; one whose data stay in cache may lie above the slope.")
        notes.append("Operations are the direct method's, so a Winograd convolution may lie above the peak.")
    if any(point.excluded for each in points.values() for point in each):
        notes.append("A faint one is over the latency limit.")
    if any(not line.bytes_per_second for each in shown for line in panels[each].values()):
        notes.append("A roof with no slope has no known bandwidth.")
    if omitted := sorted(set(panels) - set(shown), key=arithmetic_order):
        notes.append(f"Not drawn: {', '.join(name(each, 24) for each in omitted)}.")
    if spared := sum(len(kernels.get(each, ())) - len(points[each]) for each in shown):
        notes.append(f"Left out: {plural(spared, 'more kernel')}.")
    return [Plot("rooflines", "Rooflines", (12, 1.1 + 3.0 * rows), draw, " ".join(notes))]


def _bandwidth(peak: Roof, roofs: Sequence[Roof]) -> float | None:
    def place(roof: Roof) -> tuple[object, ...]:
        return roof.device, roof.accelerator, roof.threads, roof.cpus, roof.basis

    main = [r for r in roofs if r.kind == "bandwidth" and not r.capacity_bytes and place(r) == place(peak)]
    return max((roof.work_per_second or 0 for roof in main), default=None)


def _kernels(comparison: Comparison, palette: Palette) -> list[Point]:
    points = [point for each in comparison.contests if each.tier == 1 for point in each.points]
    points = points or list(_repeated(comparison, palette))
    placed = [point for point in points if point.ops_per_byte and point.ops_per_second]
    return [point for point in placed if palette.is_named(palette.of_point(point))]


def _repeated(comparison: Comparison, palette: Palette) -> Iterator[Point]:
    """Runs of one machine hold no contests, so their kernels are placed from the cases."""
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


def _draw_lines(axes: Axes, lines: Mapping[Series, Roofline], palette: Palette) -> None:
    """A peak is labelled where that covers no higher one's line."""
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
