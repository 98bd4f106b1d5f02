"""Rooflines, and how the roofs scale with threads."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter, NullLocator

from tierbench.analysis.roofline import Ceilings
from tierbench.render.canvas import ALARM, GREY, INK, precision_colour, series_marker, svg
from tierbench.render.tables import backend_label, grouped, precision_order
from tierbench.render.text import figure, printable
from tierbench.results import Record, ScalingPoint

_DASHES = ("-", "--", "-.", ":")  # from main memory inward


def roofline(ceilings: Ceilings, records: Sequence[Record]) -> str:
    """Each kernel is placed by the operations that it executes and the bytes that it really moves."""
    return svg((10, 5.2), lambda axes: _draw_roofline(axes, ceilings, records))


def scaling_chart(points: Sequence[ScalingPoint]) -> str:
    """One backend's curves as speed-ups, so that compute and bandwidth share an axis."""
    return svg((5, 3.2), lambda axes: _draw_scaling(axes, points))


def _place(record: Record) -> tuple[float, float] | None:
    """Operations per byte, and GOP/s."""
    moved_bytes = (record.weight_bytes or 0) + (record.activation_bytes or 0)
    if not (record.executed_ops and record.seconds and moved_bytes):
        return None
    return record.executed_ops / moved_bytes, record.executed_ops / record.seconds / 1e9


def _draw_roofline(axes: Axes, ceilings: Ceilings, records: Sequence[Record]) -> None:
    peaks = {name: rate / 1e9 for name, rate in ceilings.ops_per_second.items()}
    slopes = {level.name: level.bytes_per_second / 1e9 for level in ceilings.levels}
    points = [(record, place) for record in records if (place := _place(record))]
    ridges = [peak / slope for peak in peaks.values() for slope in slopes.values()]
    across = [*ridges, *(x for _, (x, _) in points)]
    up = [*peaks.values(), *(y for _, (_, y) in points)]
    left, right = min(across) / 4, max(across) * 3
    bottom, top = min(min(up) / 2, min(peaks.values()) / 20), max(up) * 1.6
    axes.set(xscale="log", yscale="log", xlim=(left, right), ylim=(bottom, top))
    axes.set(xlabel="operations executed per byte", ylabel="GOP/s executed")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid()

    slope_lines = [
        axes.plot(
            [left, max(peaks.values()) / slope],
            [left * slope, max(peaks.values())],
            color=GREY,
            linewidth=1.1,
            linestyle=_DASHES[min(len(slopes) - 1 - index, len(_DASHES) - 1)],
            label=printable(f"{name}, {figure(slope)} GB/s"),
        )[0]
        for index, (name, slope) in enumerate(slopes.items())
    ]
    _draw_peaks(axes, peaks, max(slopes.values()), ceilings.libraries)
    if markers := _draw_points(axes, points):
        axes.figure.legend(
            handles=markers, loc="outside upper left", ncols=10, handletextpad=0, columnspacing=0.8
        )
    axes.legend(handles=slope_lines, loc="upper left")


def _draw_peaks(
    axes: Axes, peaks: Mapping[str, float], steepest: float, libraries: Mapping[str, str]
) -> None:
    """Precisions that run on the same instructions share a line, and their labels stack beside it."""
    (_, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    line_height = (top / bottom) ** 0.034
    shared: list[list[str]] = []
    for name in sorted(peaks, key=peaks.__getitem__):
        if not shared or peaks[name] > 1.03 * peaks[shared[-1][0]]:
            shared.append([])
        shared[-1].append(name)
    label_at = 0.0
    for names in shared:
        lowest_label = peaks[names[0]] / line_height ** ((len(names) - 1) / 2)
        for name in sorted(names, key=precision_order, reverse=True):
            peak, colour = peaks[name], precision_colour(name)
            dashes, source = ("--", f", best library ({libraries[name]})") if name in libraries else ("-", "")
            axes.plot([peak / steepest, right], [peak, peak], dashes, color=colour, linewidth=1.4)
            label_at = max(lowest_label, label_at * line_height)
            label = printable(f"{name} {figure(peak)}{source}")
            axes.text(right * 1.06, label_at, label, color=colour, va="center")


def _draw_points(axes: Axes, points: Sequence[tuple[Record, tuple[float, float]]]) -> list[Line2D]:
    """Gives their entries for the legend."""
    peers = list({(record.backend, record.isa, record.device): record for record, _ in points}.values())
    legend = []
    for index, (label, members) in enumerate(
        grouped(points, lambda point: backend_label(point[0], peers)).items()
    ):
        marker = series_marker(index)
        colours = [precision_colour(record.arithmetic) for record, _ in members]
        fills = [
            colour if record.cache == "warm" else "white"
            for colour, (record, _) in zip(colours, members, strict=True)
        ]
        xs, ys = zip(*(place for _, place in members), strict=True)
        axes.scatter(
            xs,
            ys,
            s=30,
            marker=marker,
            facecolors=fills,
            edgecolors=colours,
            linewidths=1.1,
            alpha=0.85,
            zorder=3,
        )
        legend.append(Line2D([], [], marker=marker, color=INK, linestyle="", label=printable(label)))
    if any(record.cache == "cold" for record, _ in points):
        legend.append(Line2D([], [], marker="o", color=INK, mfc="white", linestyle="", label="cold weights"))
    if above := [place for record, place in points if "above-roof" in record.flags]:
        xs, ys = zip(*above, strict=True)
        axes.scatter(xs, ys, s=150, facecolors="none", edgecolors=ALARM, zorder=4)
        legend.append(
            Line2D([], [], marker="o", color=ALARM, mfc="none", linestyle="", label="above its roof")
        )
    return legend


def _draw_scaling(axes: Axes, points: Sequence[ScalingPoint]) -> None:
    counts = sorted({point.threads for point in points})
    axes.plot(counts, counts, ":", color=GREY, linewidth=1.1, label="perfect scaling")
    for name, curve in grouped(points, lambda point: point.name).items():
        colour, marker = (precision_colour(name), "o") if curve[0].kind == "compute" else (INK, "s")
        speedups = [point.speedup or math.nan for point in curve]
        threads = [point.threads for point in curve]
        axes.plot(threads, speedups, color=colour, marker=marker, markersize=4, label=printable(name))
    axes.set(xscale="log", yscale="log", xlabel="threads", ylabel="speed-up over one thread")
    # The powers of two that leave room for the label of the last count.
    ticks = [*(2**n for n in range(counts[-1].bit_length()) if 1.3 * 2**n < counts[-1]), counts[-1]]
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, list(map(str, ticks)))
        axis.set_minor_locator(NullLocator())
    axes.grid()
    axes.legend(loc="upper left")
