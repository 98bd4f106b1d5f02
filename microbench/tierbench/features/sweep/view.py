"""Shows a sweep in the terminal and as an HTML page, with plots of throughput against each resource."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from rich.console import Console

from tierbench.features.sweep import tables
from tierbench.features.sweep.document import RESOURCES, Resource, Sweep, SweptDesign
from tierbench.features.sweep.tables import NAMES, amount, by_precision, chosen, resource_front, shape, title
from tierbench.render.canvas import ALARM, GREY, INK, Point, inline, name_points, picture, precision_colour
from tierbench.render.terminal import print_line, print_table, print_warnings
from tierbench.render.text import printable

_OVER_LIMIT_COLOUR = "#fdf0ee"
_CAPTION = (
    "Speed is estimated, without the host's work. Resources are sums of Yosys's modules: "
    "not Vivado's, without the DMA, and with no timing. Names are PE x SIMD."
)


def sweep_picture(sweep: Sweep, kind: str) -> bytes:
    return picture((11.5, 4.8), lambda canvas: _draw_sweep(canvas, sweep), kind)


def _draw_sweep(canvas: Figure, sweep: Sweep) -> None:
    panels = canvas.subplots(1, len(RESOURCES), sharey=True)
    winners = [best for each in by_precision(sweep).values() if (best := chosen(each, sweep.board.budget))]
    speeds = [design.inputs_per_second for design in sweep.designs]
    panels[0].set(yscale="log", ylim=(min(speeds) / 1.5, max(speeds) * 2), ylabel="inputs/s, estimated")
    panels[0].yaxis.set_major_locator(LogLocator(subs=(1,) if max(speeds) > 300 * min(speeds) else (1, 2, 5)))
    panels[0].yaxis.set_major_formatter(FuncFormatter(_tick))
    panels[0].yaxis.set_minor_formatter(NullFormatter())
    for axes, resource in zip(panels, RESOURCES, strict=True):
        _draw_designs(axes, sweep, resource, winners)
        _draw_frame(axes, sweep, resource)
    canvas.legend(
        handles=_legend(sweep),
        loc="outside upper left",
        ncols=8,
        title=printable(title(sweep)),
        alignment="left",
        title_fontproperties={"weight": "bold", "size": 11},
    )
    canvas.supxlabel(_CAPTION, color=GREY, fontsize=8)
    for axes, resource in zip(panels, RESOURCES, strict=True):
        names = [(_point(design, resource), shape(design)) for design in winners]
        name_points(axes, names, [_point(design, resource) for design in sweep.designs], mirrored=False)


def _point(design: SweptDesign, resource: Resource) -> Point:
    return design.resources.of(resource), design.inputs_per_second


def _draw_designs(axes: Axes, sweep: Sweep, resource: Resource, winners: list[SweptDesign]) -> None:
    for precision, designs in by_precision(sweep).items():
        colour = precision_colour(precision)
        leading = resource_front([design for design in designs if not design.exceeds], resource)
        if leading:
            xs, ys = zip(*(_point(design, resource) for design in leading), strict=True)
            axes.step(xs, ys, where="post", color=colour, linewidth=1.2, zorder=2)
        for design in designs:
            x, y = _point(design, resource)
            if design.exceeds:
                axes.scatter(x, y, 26, colour, marker="x", linewidths=1.2, zorder=3)
            elif design in winners:
                axes.scatter(x, y, 150, colour, marker="*", edgecolors=INK, linewidths=0.6, zorder=5)
            else:
                area, alpha = (28, 1) if design in leading else (16, 0.45)
                axes.scatter(x, y, area, colour, alpha=alpha, linewidths=0, zorder=4)


def _draw_frame(axes: Axes, sweep: Sweep, resource: Resource) -> None:
    limit = sweep.board.budget.of(resource)
    used = [limit, *(design.resources.of(resource) for design in sweep.designs)]
    end = max(*used, 5) * 2
    if min(used):
        axes.set(xscale="log", xlim=(min(used) / 2, end))
    else:  # a design may take no DSP at all, and a logarithm has no place for that
        axes.set_xscale("symlog", linthresh=1, linscale=0.4)
        axes.set_xlim(-0.6, end)
    axes.axvspan(limit, end, color=_OVER_LIMIT_COLOUR, linewidth=0, zorder=0)
    axes.axvline(limit, color=ALARM, linestyle="--", linewidth=1)
    axes.annotate(
        f"limit {amount(sweep.board.budget, resource)}",
        (limit, 1),
        (0, 3),
        xycoords=("data", "axes fraction"),
        textcoords="offset points",
        ha="center",
        color=ALARM,
        fontsize=8,
    )
    axes.set_xlabel(NAMES[resource] + " of 36 Kibit" * (resource == "brams"))
    axes.xaxis.set_major_formatter(FuncFormatter(_tick))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid()


def _tick(value: float, _: object) -> str:
    scale, prefix = next((each for each in ((1e6, " M"), (1e3, " k")) if value >= each[0]), (1, ""))
    return f"{value / scale:g}{prefix}"


def _legend(sweep: Sweep) -> list[Line2D]:
    colours = [
        Line2D(
            [],
            [],
            color=precision_colour(name),
            linewidth=4,
            label=printable(name) + " (retyped, timing only)" * designs[0].retyped,
        )
        for name, designs in by_precision(sweep).items()
    ]
    marks = (("*", 11, "fastest that fits"), ("o", 5, "fits"), ("x", 5, "over any limit"))
    return colours + [
        Line2D([], [], marker=marker, markersize=size, color=GREY, linestyle="", label=label)
        for marker, size, label in marks
    ]


def print_sweep(sweep: Sweep) -> None:
    console, verdicts = Console(), tables.verdicts(sweep)
    print_line(console, title(sweep))
    for verdict in verdicts:
        print_line(console, verdict.sentence, "bold")
    for _, design in verdicts:
        if design:
            console.print()
        for heading, text in tables.recipe(sweep, design) if design else ():
            print_line(console, f"{heading}:")
            for line in text.splitlines():
                console.out(f"    {printable(line)}", highlight=False)  # unwrapped, so that it can be copied
    console.print()
    print_table(console, tables.designs_table(sweep, whole=False))
    for note in tables.notes(sweep):
        print_line(console, note, "dim")
    print_warnings(console, tables.cautions(sweep))


def sweep_view(sweep: Sweep) -> dict[str, Any]:
    return {
        "template": "sweep.html",
        "title": title(sweep),
        "verdicts": [
            (sentence, tables.recipe(sweep, design) if design else [])
            for sentence, design in tables.verdicts(sweep)
        ],
        "warnings": tables.cautions(sweep),
        "chart": inline(sweep_picture(sweep, "svg")),
        "notes": tables.notes(sweep),
        "table": tables.designs_table(sweep, whole=True),
    }
