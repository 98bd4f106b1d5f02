"""Picks the design to build in each precision, and shows it beside the others in a table and a plot."""

import shlex
from collections.abc import Iterable, Sequence
from functools import partial

from tierbench.features.sweep.document import RESOURCES, TIE_SHARE, Resource, Resources, Sweep, SweptDesign
from tierbench.render.canvas import (
    ALARM,
    GREY,
    INK,
    Axes,
    Figure,
    Point,
    format_ticks,
    label,
    log_ticks,
    name_points,
    precision_colour,
)
from tierbench.render.sections import Card, Cell, Plot, Sections, Table, Text, Title, grouped
from tierbench.render.text import count, duration, percent, rate, size
from tierbench.results.statistics import pareto_front
from tierbench.wording import plural

_RESOURCE_NAMES: dict[Resource, str] = {"luts": "LUTs", "brams": "block RAMs", "dsps": "DSPs"}
_NEARLY_FULL_SHARE = 0.8  # a chosen design that uses more of a resource gets a warning
_OVER_LIMIT_COLOUR = "#fdf0ee"
_CAPTION = (
    "Speed is estimated, without the host's work. Resources are Yosys's counts: "
    "not Vivado's, without the DMA, and with no timing. Labels are PE x SIMD."
)


def chosen(designs: Iterable[SweptDesign], budget: Resources) -> SweptDesign | None:
    """Returns the smallest design that fits and is within `TIE_SHARE` of the fastest that fits, or None."""
    fitting = [design for design in designs if not design.exceeds]
    fastest = max((design.inputs_per_second for design in fitting), default=0)
    tied = [design for design in fitting if design.inputs_per_second >= (1 - TIE_SHARE) * fastest]
    return min(tied, key=lambda design: sum(design.resources.shares(budget).values()), default=None)


def is_dominated(design: SweptDesign, rivals: Sequence[SweptDesign]) -> bool:
    """Returns whether a rival is no worse in speed or in any resource, and better in one of them."""

    def costs(each: SweptDesign) -> list[float]:
        return [each.seconds, *map(each.resources.of, RESOURCES)]

    own = costs(design)
    return any(
        other != own and all(theirs <= mine for theirs, mine in zip(other, own, strict=True))
        for other in map(costs, rivals)
    )


def sweep_view(sweep: Sweep, page: bool) -> Sections:
    title = f"{sweep.model} on {sweep.board.name}, batch {sweep.batch}, {sweep.clock_hertz / 1e6:g} MHz"
    yield Title(title) if page else Text(title)
    yield Card("", [Text([_conclusion(sweep, each) for each in _by_precision(sweep).values()], "conclusion")])
    for design in _chosen_designs(sweep):
        yield _build_instructions(sweep, design)
    yield Plot(title, (11.5, 4.6), partial(_draw_sweep, sweep), [_CAPTION])
    yield _designs_table(sweep, page)
    yield Text(_notes(sweep), "note")
    yield Text(warnings_of(sweep), "warning")


def _by_precision(sweep: Sweep) -> dict[str, list[SweptDesign]]:
    return grouped(sweep.designs, lambda design: design.precision)


def _chosen_designs(sweep: Sweep) -> list[SweptDesign]:
    return [best for each in _by_precision(sweep).values() if (best := chosen(each, sweep.board.budget))]


def _size_label(design: SweptDesign) -> str:
    return f"{design.pe}x{design.simd}"


def _amount(resources: Resources, resource: Resource) -> str:
    return f"{resources.of(resource):,.1f}".removesuffix(".0")


def _conclusion(sweep: Sweep, designs: Sequence[SweptDesign]) -> str:
    budget = sweep.board.budget
    name = designs[0].precision + (" (retyped, for timing only)" if designs[0].retyped else "")
    if best := chosen(designs, budget):
        shares = best.resources.shares(budget).items()
        used = ", ".join(
            f"{percent(share)} of the {_RESOURCE_NAMES[each]}" for each, share in shares if share
        )
        speed = f"an estimated {rate(best.inputs_per_second)} inputs/s"
        return f"{name}: {_size_label(best)} is the fastest that fits, at {speed}, using {used}."
    nearest = min(designs, key=lambda each: (len(each.exceeds), sum(each.resources.shares(budget).values())))
    needs = [
        f"{_amount(nearest.resources, r)} {_RESOURCE_NAMES[r]} of {_amount(budget, r)}"
        for r in nearest.exceeds
    ]
    return f"{name}: nothing fits. The nearest, {_size_label(nearest)}, needs {' and '.join(needs)}."


def _build_instructions(sweep: Sweep, design: SweptDesign) -> Card:
    file = f"{design.precision}-{_size_label(design)}.toml"
    retyping = ["--precision", design.precision] * design.retyped
    flags = shlex.join(["--backend", f"fpga:{file}", *retyping, *sweep.model_flags])
    simulating = [Text(f"Save as {file}, and simulate it with {flags}:"), Text(design.toml, "code")]
    building = [Text("Build it:"), Text(design.vivado, "code")]
    return Card(
        f"Simulate or build {design.precision} {_size_label(design)}", simulating + building, folded=True
    )


def _designs_table(sweep: Sweep, page: bool) -> Table[SweptDesign]:
    """Tabulates every design on a page, but only each precision's Pareto front in the terminal."""
    chosen_designs = _chosen_designs(sweep)
    shown = [
        design
        for designs in _by_precision(sweep).values()
        for design in sorted(designs, key=lambda each: (each.seconds, each.resources.luts))
        if page or design in chosen_designs or not is_dominated(design, designs)
    ]
    notes = ["* Retyped, for timing only."] * any(design.retyped for design in sweep.designs)
    notes.append(f"Of the designs within {TIE_SHARE:.0%} of the fastest that fits, the smallest is chosen.")
    if hidden := len(sweep.designs) - len(shown):
        notes.append(f"Left out: {plural(hidden, 'design')} no faster than a smaller one. --json has all.")

    def fits(design: SweptDesign) -> str:
        exceeded = ", ".join(_RESOURCE_NAMES[each] for each in design.exceeds)
        return f"no: {exceeded}" if exceeded else "yes, chosen" if design in chosen_designs else "yes"

    table = Table("Designs, fastest first", shown, notes, folded=False)
    table.add("precision", lambda each: each.precision + "*" * each.retyped, "word")
    table.add("PE x SIMD", lambda each: Cell(_size_label(each), best=each in chosen_designs), "word")
    table.add("weight words", lambda each: each.weight_words)
    table.add(
        "estimated inputs/s", lambda each: Cell(rate(each.inputs_per_second), best=each in chosen_designs)
    )
    table.add("time per batch", lambda each: duration(each.seconds), wide=True)
    for resource, name in _RESOURCE_NAMES.items():
        table.add(name, [_amount(each.resources, resource) for each in shown])
    table.add("flip-flops", lambda each: each.flip_flops, wide=True)
    table.add("weights", lambda each: "on chip" if each.resident else "streamed", "word", wide=True)
    table.add("fits", fits, "prose")
    return table


def _notes(sweep: Sweep) -> list[str]:
    board = sweep.board
    figures = ", ".join(
        f"{_amount(board.budget, each)} {_RESOURCE_NAMES[each]}" + " (yours)" * (each in board.overridden)
        for each in RESOURCES
    )
    is_all_given = len(board.overridden) == len(RESOURCES)
    source = "" if is_all_given else f" Source for the {board.chip}: {board.source}."
    return [
        f"Budget: {figures}. A block RAM is 36 Kibit.{source}",
        "Speed is estimated by the cycle model, for one shared engine with DRAM at "
        f"{size(round(sweep.dram_bytes_per_second))}/s. The host's work is not timed, "
        "and nothing ran on a board.",
        f"Resources are sums of modules that {sweep.synthesis} synthesised separately: one PE is multiplied, "
        "and the control logic comes from a similar design. So LUTs are overestimated, most of all in "
        "small designs. They include LUT RAM and shift registers.",
        f"Yosys gives no timing, so {sweep.clock_hertz / 1e6:g} MHz is assumed. Its counts are not Vivado's, "
        "and they leave out the DMA and the interconnect.",
    ]


def warnings_of(sweep: Sweep) -> list[str]:
    nearly_full = [
        f"{design.precision} {_size_label(design)} takes {percent(share)} of the {_RESOURCE_NAMES[each]}, "
        f"which leaves little for the DMA and for routing; lower --{each} to keep some free"
        for design in _chosen_designs(sweep)
        for each, share in design.resources.shares(sweep.board.budget).items()
        if share > _NEARLY_FULL_SHARE and each not in sweep.board.overridden
    ]
    return [*sweep.warnings, *nearly_full]


def _draw_sweep(sweep: Sweep, canvas: Figure) -> None:
    panels, chosen_designs = canvas.subplots(1, len(RESOURCES), sharey=True), _chosen_designs(sweep)
    speeds = [design.inputs_per_second for design in sweep.designs]
    panels[0].set(yscale="log", ylim=(min(speeds) / 1.5, max(speeds) * 2), ylabel="estimated inputs/s")
    log_ticks(panels[0].yaxis, count)
    for axes, resource in zip(panels, RESOURCES, strict=True):
        _draw_designs(axes, sweep, resource, chosen_designs)
        _draw_limit(axes, sweep, resource)
    for precision, designs in _by_precision(sweep).items():
        name = label(precision, 24) + " (retyped, timing only)" * designs[0].retyped
        panels[0].plot([], [], color=precision_colour(precision), linewidth=4, label=name)
    for marker, width, name in (("*", 11, "fastest that fits"), ("o", 5, "fits"), ("x", 5, "over any limit")):
        panels[0].plot([], [], marker, markersize=width, color=GREY, label=name)
    canvas.legend(loc="outside upper left", ncols=8)
    for axes, resource in zip(panels, RESOURCES, strict=True):
        names = [(_point(design, resource), _size_label(design)) for design in chosen_designs]
        name_points(axes, names, [_point(design, resource) for design in sweep.designs], mirrored=False)


def _point(design: SweptDesign, resource: Resource) -> Point:
    return design.resources.of(resource), design.inputs_per_second


def _draw_designs(axes: Axes, sweep: Sweep, resource: Resource, chosen_designs: list[SweptDesign]) -> None:
    for precision, designs in _by_precision(sweep).items():
        colour = precision_colour(precision)
        fitting = [_point(design, resource) for design in designs if not design.exceeds]
        if front := pareto_front(fitting, cost=lambda point: point[0], accuracy=lambda point: point[1]):
            xs, ys = zip(*front, strict=True)
            axes.step(xs, ys, where="post", color=colour, linewidth=1.2, zorder=2)
        for design in designs:
            x, y = _point(design, resource)
            if design.exceeds:
                axes.scatter(x, y, 26, colour, marker="x", linewidths=1.2, zorder=3)
            elif design in chosen_designs:
                axes.scatter(x, y, 150, colour, marker="*", edgecolors=INK, linewidths=0.6, zorder=5)
            else:
                area, alpha = (28, 1) if (x, y) in front else (16, 0.45)
                axes.scatter(x, y, area, colour, alpha=alpha, linewidths=0, zorder=4)


def _draw_limit(axes: Axes, sweep: Sweep, resource: Resource) -> None:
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
    text = f"limit {_amount(sweep.board.budget, resource)}"
    axes.text(limit, 1.01, text, transform=axes.get_xaxis_transform(), ha="center", color=ALARM, fontsize=8)
    axes.set_xlabel(_RESOURCE_NAMES[resource] + " of 36 Kibit" * (resource == "brams"))
    format_ticks(axes.xaxis, count)
    axes.grid()
