"""Shows a device's roofs, their scaling with threads, its roofline, and an accelerator's links and clocks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from tierbench.features.benchmark.view.records import simulation_notes
from tierbench.render import canvas
from tierbench.render.canvas import ALARM, GREY, INK, Axes, Figure, Line2D, Point
from tierbench.render.facts import backend_labels, bases, placement_text, precision_order
from tierbench.render.sections import Plot, Section, Table, grouped
from tierbench.render.text import UNKNOWN, duration, figure, percent
from tierbench.results import Record, Results, Roof
from tierbench.results.machine import DeviceState
from tierbench.results.schema import ScalingPoint
from tierbench.roofline.bound import BackendKey, Ceilings, backend_key, ceilings_for

ROOFLINE_CAPTION = (
    "Flat lines are the compute roofs in GOP/s, and slopes are the read bandwidths. A kernel has the colour "
    "of its precision's roof. It may lie above a slope when a nearer cache holds some of its data."
)
_MOST_COLUMNS = 4  # this many sets of roofs fit side by side in a terminal of 80 columns
_DASHES = ("-", "--", "-.", ":")  # the line styles of main memory, and then of ever nearer caches


def roof_tables(results: Results) -> Iterator[Section]:
    """Yields tables of the probed roofs, of roofs taken from libraries' best rates, and of accelerators."""
    probed = [roof for roof in results.roofs if roof.source == "probe"]
    backend = backend_labels(probed)

    def heading(roof: Roof) -> str:
        return placement_text(roof) if roof.accelerator else f"{backend(roof)}, {placement_text(roof)}"

    for alike in grouped(probed, lambda roof: (bool(roof.accelerator), roof.basis)).values():
        columns = list(grouped(alike, heading).items())
        for start in range(0, len(columns), _MOST_COLUMNS):
            yield _probe_table(dict(columns[start : start + _MOST_COLUMNS]), [] if start else _caveats(alike))
    yield _library_table([roof for roof in results.roofs if roof.source == "library"], probed)
    yield from accelerator_tables(results)


def _probe_table(columns: Mapping[str, list[Roof]], caveats: Sequence[str]) -> Table[list[Roof]]:
    roofs = [roof for members in columns.values() for roof in members]
    rows = grouped(roofs, lambda roof: (roof.kind, roof.name))
    table = Table(f"Roofs ({bases(roofs)})", rows.values(), folded=False)
    table.notes = [*_failure_notes(roofs), *caveats, *simulation_notes(roofs)]
    table.add("roof", lambda row: row[0].name, "word")
    table.add("unit", lambda row: _unit(row[0]), "word")
    for heading, members in columns.items():
        rates = {(roof.kind, roof.name): _rate(roof) for roof in reversed(members)}
        table.add(heading, map(rates.get, rows))
    table.add("measured with", lambda row: "; ".join(dict.fromkeys(roof.variant for roof in row)), "prose")
    return table


def _library_table(roofs: Sequence[Roof], probed: Sequence[Roof]) -> Table[Roof]:
    def probe_rate(roof: Roof) -> str:
        rate = ceilings_for(probed, backend_key(roof)).ops_per_second.get(roof.name)
        return figure(rate and rate / 1e9)

    note = "These replace the probes' rates in every bound. The real peak may be higher."
    table = Table(f"Roofs from libraries that beat the probe ({bases(roofs)})", roofs, [note])
    table.add("roof", lambda roof: roof.name, "word")
    table.add("run on", placement_text, "prose")
    table.add("GOP/s", _rate)
    table.add("probe's GOP/s", probe_rate)
    table.add("reached by", lambda roof: f"{roof.backend} {roof.variant}", "prose")
    table.add("unit without a probe", lambda roof: ", ".join(roof.unprobed_units), "prose")
    return table


def _unit(roof: Roof) -> str:
    return "GOP/s" if roof.kind == "compute" else "GB/s"


def _rate(roof: Roof) -> str:
    return roof.status if roof.work_per_second is None else figure(roof.work_per_second / 1e9)


def _failure_notes(roofs: Sequence[Roof]) -> list[str]:
    return [f"{r.name} on {placement_text(r)} {r.status}: {r.reason}" for r in roofs if r.reason]


def _caveats(roofs: Sequence[Roof]) -> list[str]:
    def name(roof: Roof) -> str:
        return f"{roof.name} on {roof.device}" if roof.accelerator else roof.name

    groups = grouped(roofs, lambda roof: roof.caveat).items()
    return [f"{', '.join(dict.fromkeys(map(name, alike)))}: {caveat}" for caveat, alike in groups if caveat]


def scaling_sections(points: Sequence[ScalingPoint]) -> Iterator[Section]:
    """Yields a plot and a table for each backend, with a row for each thread count."""
    for backend, members in grouped(points, backend_labels(points)).items():
        title = f"Thread scaling of {backend} ({bases(members)})"
        rows = grouped(sorted(members, key=lambda point: point.threads), lambda point: point.threads)
        table = Table(title, rows.values(), _failure_notes(members))
        table.add("threads", list(rows))
        table.add("cores", lambda row: row[0].placement, "prose")
        for heading, curve in grouped(members, lambda point: f"{point.name} {_unit(point)}").items():
            shown = list(map({point.threads: point for point in curve}.get, rows))
            table.add(heading, [_rate(point) if point else None for point in shown])
            table.add("speed-up", [f"{figure(p.speedup)}x" if p and p.speedup else None for p in shown])
            table.add("speed-up per thread", [percent(p.efficiency) if p else None for p in shown])
        yield Plot(title, (5, 3.2), partial(_draw_scaling, members))
        yield table


def _draw_scaling(points: Sequence[ScalingPoint], plot: Figure) -> None:
    """Draws speed-ups, so that compute and bandwidth share an axis."""
    axes, counts = plot.add_subplot(), sorted({point.threads for point in points})
    axes.plot(counts, counts, ":", color=GREY, linewidth=1.1, label="perfect scaling")
    for name, curve in grouped(points, lambda point: point.name).items():
        colour, marker = (canvas.precision_colour(name), "o") if curve[0].kind == "compute" else (INK, "s")
        threads, speedups = [point.threads for point in curve], [p.speedup or math.nan for p in curve]
        axes.plot(threads, speedups, color=colour, marker=marker, markersize=4, label=canvas.label(name))
    axes.set(xscale="log", yscale="log", xlabel="threads", ylabel="speed-up over one thread")
    # The ticks are the largest count, and each power of two whose label would not overlap it.
    ticks = [*(2**n for n in range(counts[-1].bit_length()) if 1.3 * 2**n < counts[-1]), counts[-1]]
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    axes.grid()
    axes.legend(loc="upper left")


def accelerator_tables(results: Results) -> Iterator[Section]:
    """Yields a table of host-device transfer and launch costs, and one of clocks and temperatures."""
    rows = grouped(results.links, lambda link: (link.kind, link.name))
    note = "By the host's clock. No kernel's time or bound includes these; the latency with transfers does."
    links = Table(
        f"Between host and device ({bases(results.links)})", rows, [note, *_failure_notes(results.links)]
    )
    links.add("link", lambda row: row[0], "word")
    links.add("how", lambda row: row[1], "prose")
    for device, own in grouped(results.links, placement_text).items():
        links.add(device, map({(link.kind, link.name): _link_cell(link) for link in own}.get, rows))
    yield links

    states = {entry.device: entry.state for entry in results.accelerators if entry.state}
    clocks = Table("Clocks and temperature while timing (measured)", states.values())
    clocks.add("device", list(states), "word")
    clocks.add("clock MHz", lambda state: _megahertz(state.clock_hertz))
    clocks.add("range MHz", lambda s: " to ".join(dict.fromkeys(map(_megahertz, s.clock_range_hertz or ()))))
    clocks.add("memory MHz", lambda state: _megahertz(state.memory_clock_hertz))
    clocks.add("peak deg C", lambda state: None if state.peak_celsius is None else round(state.peak_celsius))
    clocks.add("throttled", throttling_text, "prose")
    yield clocks


def throttling_text(state: DeviceState | None) -> str:
    if state is None or state.throttled is None:
        return UNKNOWN
    return ", ".join(f"{cause} {percent(share)}" for cause, share in state.throttled.items()) or "never"


def _link_cell(link: Roof) -> str:
    if link.work_per_second is None:
        return link.status
    return duration(1 / link.work_per_second) if link.kind == "launch" else f"{_rate(link)} GB/s"


def _megahertz(hertz: float | None) -> str:
    return UNKNOWN if hertz is None else f"{hertz / 1e6:,.0f}"


def rooflines(roofs: Sequence[Roof], kernels: Sequence[Record]) -> Iterator[Plot]:
    """Yields a plot for each set of roofs. All but the first are folded if they have no verified kernel."""
    roofs_by_key = grouped((roof for roof in roofs if roof.source == "probe"), backend_key)
    ceilings = {key: ceilings_for(roofs, key) for key in roofs_by_key}
    points: dict[BackendKey, list[Record]] = {key: [] for key in roofs_by_key}
    for key, records in grouped((each for each in kernels if each.status == "ok"), backend_key).items():
        if matching := [key] if key in roofs_by_key else list(filter(key.shares_hardware, roofs_by_key)):
            points[max(matching, key=lambda each: sum(ceilings[each].ops_per_second.values()))] += records
    drawn = [key for key in roofs_by_key if ceilings[key].ops_per_second and ceilings[key].levels]
    for number, key in enumerate(sorted(drawn, key=lambda each: -len(points[each]))):
        first = roofs_by_key[key][0]
        owner = key.backend if first.accelerator else f"{key.device} {key.isa or key.backend}"
        title = f"{owner}, {placement_text(first)} ({bases([*roofs_by_key[key], *points[key]])})"
        draw = partial(_draw_roofline, ceilings[key], points[key])
        yield Plot(title, (10, 5.2), draw, folded=number > 0 and not points[key])


def _roofline_point(record: Record) -> Point | None:
    """Returns a kernel's operations per byte and GOP/s, from the operations that it really executes."""
    moved_bytes = (record.weight_bytes or 0) + (record.activation_bytes or 0)
    if not (record.executed_ops and record.seconds and moved_bytes):
        return None
    return record.executed_ops / moved_bytes, record.executed_ops / record.seconds / 1e9


def _draw_roofline(ceilings: Ceilings, records: Sequence[Record], plot: Figure) -> None:
    peaks = {name: rate / 1e9 for name, rate in ceilings.ops_per_second.items()}
    slopes = {level.name: level.bytes_per_second / 1e9 for level in ceilings.levels}
    points = [(record, place) for record in records if (place := _roofline_point(record))]
    xs_to_fit = [peak / slope for peak in peaks.values() for slope in slopes.values()]
    xs_to_fit += [x for _, (x, _) in points]
    ys_to_fit, highest = [*peaks.values(), *(y for _, (_, y) in points)], max(peaks.values())
    left, right = min(xs_to_fit) / 4, max(xs_to_fit) * 3
    bottom, top = min(min(ys_to_fit) / 2, min(peaks.values()) / 20), max(ys_to_fit) * 1.6
    axes = plot.add_subplot(xscale="log", yscale="log", xlim=(left, right), ylim=(bottom, top))
    axes.set(xlabel="operations executed per byte", ylabel="GOP/s executed")
    canvas.format_ticks(axes.xaxis, figure)
    canvas.format_ticks(axes.yaxis, figure)
    axes.grid()
    for index, (name, slope) in enumerate(slopes.items()):
        dashes = _DASHES[min(len(slopes) - index, len(_DASHES)) - 1]
        text = canvas.label(f"{name}, {figure(slope)} GB/s")
        axes.plot([left, highest / slope], [left * slope, highest], dashes, color=GREY, label=text)
    axes.legend(loc="upper left")
    _draw_peaks(axes, peaks, max(slopes.values()), ceilings.libraries)
    if entries := list(_draw_kernels(axes, points)):
        plot.legend(handles=entries, loc="outside upper left", ncols=10, handletextpad=0, columnspacing=0.8)


def _draw_peaks(
    axes: Axes, peaks: Mapping[str, float], top_bandwidth: float, libraries: Mapping[str, str]
) -> None:
    """Draws the compute roofs. Peaks within 3% of each other overlap, so their labels are stacked."""
    (_, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    line_height = (top / bottom) ** 0.034
    peak_groups: list[list[str]] = []
    for name in sorted(peaks, key=peaks.__getitem__):
        if not peak_groups or peaks[name] > 1.03 * peaks[peak_groups[-1][0]]:
            peak_groups.append([])
        peak_groups[-1].append(name)
    label_at = 0.0
    for names in peak_groups:
        lowest_label = peaks[names[0]] / line_height ** ((len(names) - 1) / 2)
        for name in sorted(names, key=precision_order, reverse=True):
            peak, colour = peaks[name], canvas.precision_colour(name)
            dashes, source = ("--", f", best library ({libraries[name]})") if name in libraries else ("-", "")
            axes.plot([peak / top_bandwidth, right], [peak, peak], dashes, color=colour, linewidth=1.4)
            label_at = max(lowest_label, label_at * line_height)
            canvas.write_beside(axes, (right, label_at), f"{name} {figure(peak)}{source}", color=colour)


def _draw_kernels(axes: Axes, points: Sequence[tuple[Record, Point]]) -> Iterator[Line2D]:
    """Draws the kernels, and yields their entries for the legend."""
    backend = backend_labels(record for record, _ in points)
    for index, (name, members) in enumerate(grouped(points, lambda point: backend(point[0])).items()):
        marker = canvas.series_marker(index)
        colours = [canvas.precision_colour(record.arithmetic) for record, _ in members]
        fills = [canvas.precision_colour(r.arithmetic) if r.cache == "warm" else "white" for r, _ in members]
        xs, ys = zip(*(place for _, place in members), strict=True)
        axes.scatter(xs, ys, 30, fills, marker=marker, edgecolors=colours, lw=1.1, alpha=0.85, zorder=3)
        yield canvas.legend_entry(name, INK, marker=marker)
    if any(record.cache == "cold" for record, _ in points):
        yield canvas.legend_entry("cold weights", INK, marker="o", mfc="white")
    if above := [place for record, place in points if "above-roof" in record.flags]:
        xs, ys = zip(*above, strict=True)
        axes.scatter(xs, ys, s=150, facecolors="none", edgecolors=ALARM, zorder=4)
        yield canvas.legend_entry("above its roof", ALARM, marker="o", mfc="none")
