"""Draws plots as SVG or PNG in one style, with helpers for ticks, legends, labels and heatmaps.

Matplotlib takes a second to import, so only the functions that need it import it.
"""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tierbench.render.sections import Plot, grouped
from tierbench.render.text import UNKNOWN, printable, rate, shorten

if TYPE_CHECKING:
    import matplotlib.pyplot

# Matplotlib's types, which a view can use in annotations without importing it.
Axes: TypeAlias = "matplotlib.axes.Axes"
Axis: TypeAlias = "matplotlib.axis.Axis"
Figure: TypeAlias = "matplotlib.figure.Figure"
Line2D: TypeAlias = "matplotlib.lines.Line2D"

BLUE, PALE_BLUE, ORANGE, PALE_GREY = "#1d4fa3", "#9ec1f2", "#f08a4b", "#c5cad3"
INK, GREY, _GRID_COLOUR, ALARM = "#1c2430", "#667085", "#e4e7ec", "#d92d20"
# These colours follow Okabe and Ito's palette, which suits colour-blind readers.
_PRECISION_COLOURS = {
    "fp32": "#0072b2",
    "fp16": "#56b4e9",
    "bf16": "#7a5cc7",
    "fp8": "#1b8a9a",
    "int8": "#009e73",
    "int4-int8": "#8a9a1b",
    "ternary-int8": "#e69f00",
    "fp4": "#8c5a2b",
    "ternary": "#d55e00",
    "binary": "#cc79a7",
}
_MARKERS = "os^Dv<>P*"
_SERIES_COLOURS = ("#1d4fa3", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5cc7", GREY)
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # keeps text as text, not outlines
    "svg.hashsalt": "tierbench",
    "text.parse_math": False,
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": GREY,
    "axes.edgecolor": "#c5cad3",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "grid.color": _GRID_COLOUR,
    "legend.frameon": False,
}
# Lengths are in typographic points.
_MARKER_RADIUS = 4.5
_LABEL_DISTANCES = (9, 16, 26, 38, 52, 68, 86, 106, 130)
# Directions to try for a label, in degrees. The empty side of a rising Pareto front comes first.
_LABEL_ANGLES = ((180, 140, 160, 115, 100), (70, 35, 0, -20, -45, -65, -80, -110, -135, -160))
# Each pair is a ratio of an axis's limits, and the ticks in each decade for an axis that exceeds that ratio.
_LOG_STEPS = ((300, (1,)), (30, (1, 3)), (5, (1, 2, 5)), (0, (1, 1.5, 2, 3, 5, 7)))
_LETTERS_PER_INCH = 15
_FONT_WIDTH_MARGIN = 1.04  # the browser's font may be wider than the one that is measured here
Point = tuple[float, float]
MAX_ROWS, MAX_COLUMNS = 80, 20  # the most that a heatmap draws
_ROW_INCHES = 0.26
_MAX_UNROTATED_HEADINGS = 6


def plot_file(plot: Plot, kind: str) -> bytes:
    """Returns the contents of an "svg" or "png" file, which carries the plot's title and notes."""

    def draw(canvas: Figure) -> None:
        plot.draw(canvas)
        title, notes = printable(plot.title), printable(" ".join(plot.notes))
        letters = round(plot.inches[0] * _LETTERS_PER_INCH)
        canvas.text(0.008, 1, textwrap.fill(title, round(0.8 * letters)), va="bottom", size=10, weight="bold")
        canvas.text(0.008, 0, textwrap.fill(notes, letters), va="top", size=8.5, color=GREY)

    return _render_figure(plot.inches, draw, kind, bbox_inches="tight")


def inline_svg(plot: Plot) -> str:
    """Returns the plot as an element of a page, without its title and notes."""
    svg = _render_figure(plot.inches, plot.draw, "svg").decode()
    return svg[svg.index("<svg") :]


def _render_figure(
    inches: tuple[float, float], draw: Callable[[Figure], None], kind: str, **options: Any
) -> bytes:
    """Draws a figure and returns the contents of its file. `kind` is "svg" or "png"."""
    import matplotlib.figure

    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # the user's own settings may ask for LaTeX
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph")  # the browser has fonts that Matplotlib lacks
        canvas = matplotlib.figure.Figure(inches, layout="constrained")
        draw(canvas)
        out = io.BytesIO()
        no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        canvas.savefig(out, format=kind, dpi=150, metadata=no_metadata, **options)
    return out.getvalue()


def precision_colour(precision: str) -> str:
    return _PRECISION_COLOURS.get(precision, GREY)


def series_colour(index: int) -> str:
    return _SERIES_COLOURS[index % len(_SERIES_COLOURS)]


def series_marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def label(name: str, width: int = 60) -> str:
    """Escapes a name from the user for drawing, and cuts it from the left to `width` characters."""
    return shorten(printable(name), width)


def legend_entry(name: str, colour: str = GREY, **style: Any) -> Line2D:
    """Returns a legend's entry: a marker if `style` has one and no linestyle, and otherwise a line."""
    import matplotlib.lines

    style.setdefault("linestyle", "" if "marker" in style else "-")
    return matplotlib.lines.Line2D([], [], color=colour, label=label(name), **style)


def panel_title(axes: Axes, title: str) -> None:
    axes.set_title(textwrap.fill(printable(title), 60), loc="left", fontsize=10, fontweight="bold")


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Labels the y axis with one row for each name, with the first at the top."""
    axes.set_yticks(range(len(names)), list(map(label, names)), color=INK)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(names) - 0.4, -0.6)


def write_beside(axes: Axes, point: Point, text: str, **style: Any) -> None:
    """Writes just to the right of a point, such as the end of a bar."""
    style |= {"textcoords": "offset points", "va": "center", "annotation_clip": False}
    axes.annotate(printable(text), point, (4, 0), **style)


def format_ticks(axis: Axis, formatter: Callable[[float], str]) -> None:
    """Labels the ticks with a formatter from `render.text`, such as `duration` or `count`."""
    axis.set_major_formatter(lambda value, _: _without_trailing_zeros(formatter(value)) if value else "0")
    axis.set_minor_formatter("")


def log_ticks(axis: Axis, formatter: Callable[[float], str]) -> None:
    """Puts round ticks on a logarithmic axis, and labels them. Call this once its limits are set."""
    from matplotlib.ticker import LogLocator

    low, high = axis.get_view_interval()
    steps = next(steps for span, steps in _LOG_STEPS if high / low > span)
    axis.set_major_locator(LogLocator(subs=steps, numticks=9))
    format_ticks(axis, formatter)


def log_limits(values: Sequence[float], margin: float = 0.15) -> tuple[float, float]:
    """Returns limits for a logarithmic axis that hold the values, and are wide enough for two ticks."""
    room = max((max(values) / min(values)) ** margin, 1.5)
    return min(values) / room, max(values) * room


def legend_above(axes: Axes, columns: int, **options: Any) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderaxespad=0, **options)


def _without_trailing_zeros(shown: str) -> str:
    """Turns a tick label such as "2.00 ms" into "2 ms"."""
    number, space, unit = shown.partition(" ")
    return (number.rstrip("0").rstrip(".") if "." in number else number) + space + unit


def name_points(
    axes: Axes, names: Sequence[tuple[Point, str]], points: Sequence[Point], mirrored: bool
) -> None:
    """Draws a label for each of `names`, skipping any that has no room. Call it last: it freezes the layout.

    Labels keep clear of all the `points`. They go to the upper left if possible, or with `mirrored` the upper
    right.
    """
    from matplotlib.path import Path
    from matplotlib.transforms import Bbox

    canvas = axes.figure.figure
    if canvas.get_constrained_layout():  # an earlier panel may have frozen the layout already
        canvas.draw_without_rendering()
        canvas.set_layout_engine("none")
    px_per_point, frame = canvas.dpi / 72, axes.get_window_extent()
    markers = [
        Bbox([at, at]).padded(_MARKER_RADIUS * px_per_point) for at in axes.transData.transform(points)
    ]
    boxes: list[Bbox] = []
    lines = [line.get_transform().transform_path(line.get_path()) for line in axes.lines]
    for point, name in names:
        text = axes.annotate(name, point, (0, 0), textcoords="offset points", fontsize=8, va="center")
        width, height = (length * _FONT_WIDTH_MARGIN for length in text.get_window_extent().size)
        x, y = axes.transData.transform(point)
        for across, up in _label_offsets(mirrored):
            end = x + across * px_per_point, y + up * px_per_point
            box = Bbox.from_bounds(end[0] - width * (across < 0), end[1] - height / 2, width, height)
            leader_line = Path([(x, y), end])
            if (
                all(frame.contains(*corner) for corner in (box.p0, box.p1))
                and not box.padded(px_per_point).count_overlaps([*markers, *boxes])
                and not any(each.intersects_bbox(box, filled=False) for each in lines)
                and not any(leader_line.intersects_bbox(each, filled=False) for each in boxes)
            ):
                text.set(position=(across, up), ha="right" if across < 0 else "left")
                ends = zip(point, axes.transData.inverted().transform(end), strict=True)
                axes.plot(*ends, color=GREY, linewidth=0.5, zorder=1)
                boxes.append(box)
                lines.append(leader_line)
                break
        else:
            text.remove()


def _label_offsets(mirrored: bool) -> Iterator[Point]:
    for side in _LABEL_ANGLES:
        for distance in _LABEL_DISTANCES:
            for angle in side:
                turn = math.radians(180 - angle if mirrored else angle)
                yield distance * math.cos(turn), distance * math.sin(turn)


class Speed(NamedTuple):
    network: str
    device: str
    precision: str
    inputs_per_second: float | None  # None where the device cannot run the network
    basis: str  # such as "estimated" or "datasheet bound"

    @property
    def sign(self) -> str:
        return "\u2264" if self.basis.endswith("bound") else "~" if self.basis == "estimated" else ""


def heatmap(speeds: Sequence[Speed], note: str = "") -> Plot:
    """Plots throughput with a column for each network, and a row for each device and precision.

    If several speeds share a cell, the fastest is shown. Rows without any figure are left out.
    """
    by_device = grouped((each for each in speeds if each.inputs_per_second), lambda each: each.device)
    known = list(itertools.chain(*by_device.values()))
    rows = list(grouped(known, lambda each: (each.device, each.precision)).values())
    columns = list(dict.fromkeys(each.network for each in speeds))
    bases = ", ".join(sorted({f"{each.sign} {each.basis}".strip() for each in known}))
    notes = [f"Inputs a second; darker is faster. Basis: {bases or 'none'}. {note}".strip()]
    if len(rows) > MAX_ROWS or len(columns) > MAX_COLUMNS:
        notes.append(f"Only the first {MAX_ROWS} rows and {MAX_COLUMNS} networks are drawn.")
    rows, columns = rows[:MAX_ROWS], columns[:MAX_COLUMNS]
    height = 0.7 + (len(columns) > _MAX_UNROTATED_HEADINGS) + _ROW_INCHES * len(rows)
    inches = max(10, 3 + 0.6 * len(columns)), height
    return Plot("Networks by device and precision", inches, partial(_draw_heatmap, rows, columns), notes)


def _draw_heatmap(rows: Sequence[Sequence[Speed]], columns: Sequence[str], canvas: Figure) -> None:
    from matplotlib import colormaps

    axes = canvas.add_subplot(xlim=(-0.5, len(columns) - 0.5), frame_on=False)
    logs = [math.log(each.inputs_per_second or 1) for row in rows for each in row]
    slowest, fastest = min(logs, default=0), max(logs, default=0)
    for y, row in enumerate(rows):
        best = {each.network: each for each in sorted(row, key=lambda each: each.inputs_per_second or 0)}
        for x, speed in enumerate(map(best.get, columns)):
            text, colour = UNKNOWN, GREY
            if speed and speed.inputs_per_second:
                level = (math.log(speed.inputs_per_second) - slowest) / (fastest - slowest or 1)
                axes.barh(
                    y, 0.99, 0.94, x - 0.5, color=colormaps["YlGnBu"](0.08 + 0.8 * level), in_layout=False
                )
                text, colour = speed.sign + rate(speed.inputs_per_second), "white" if level > 0.6 else INK
            axes.text(x, y, text, ha="center", va="center", color=colour, size=8, in_layout=False)
    name_rows(axes, [f"{label(row[0].device, 46)}  {label(row[0].precision, 12)}" for row in rows])
    axes.tick_params(length=0, labelcolor=INK, labeltop=True, labelbottom=False)
    axes.set_xticks(range(len(columns)), [label(name, 24) for name in columns])
    for name in axes.get_xticklabels() if len(columns) > _MAX_UNROTATED_HEADINGS else ():
        name.set(rotation=40, ha="left", rotation_mode="anchor")
