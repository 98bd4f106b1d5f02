"""Shows single kernels: speed by backend and precision, each backend's share of its roof, and every case."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tierbench.features.benchmark.view.records import (
    add_fpga_counter_columns,
    flag_labels,
    record_notes,
    records_of_tier,
)
from tierbench.render import canvas
from tierbench.render.canvas import GREY, INK, Figure, format_ticks, name_rows, write_beside
from tierbench.render.facts import arithmetic_order, backend_labels, bases, placement_text
from tierbench.render.sections import Cell, Plot, Table, grouped
from tierbench.render.text import UNKNOWN, count, duration, figure, percent
from tierbench.results import Record, Results
from tierbench.results.statistics import BUSY_SHARE

SHARE_PLOT_CAPTION = (
    "Each point is one problem's bound over its time, by the backend's fastest verified algorithm. Hollow "
    "points have cold weights. Winograd's bound counts the fewer operations that it executes, so it can be "
    "lower here and still faster."
)
_RUNNER_UP_COLOUR, _ROOF_COLOUR = "#98a2b3", "#eef0f4"
_MIN_SIZES_FOR_SIZE_AXIS = 6  # with fewer problem sizes the points overlap, so each backend gets a row


def _commonest_shapes(records: Sequence[Record]) -> Iterator[list[Record]]:
    """Yields, for each device, the records of the shape that was timed on most backends and precisions."""

    def coverage(same_shape: list[Record]) -> tuple[int, int]:
        return len({(r.backend, r.precision) for r in same_shape if r.seconds}), same_shape[0].ops

    with_ops = [record for record in records if record.ops]
    for members in grouped(with_ops, lambda record: record.accelerator and record.device).values():
        if any(record.seconds for record in members):
            shapes = grouped(members, lambda record: repr({**record.problem, "precision": None}))
            yield max(shapes.values(), key=coverage)


def _by_precision(records: Sequence[Record]) -> list[list[Record]]:
    """Groups the records by arithmetic precision, widest first. Each group starts with its fastest."""
    ranked = sorted(records, key=lambda record: (record.status != "ok", record.seconds or math.inf))
    groups = grouped(ranked, lambda record: record.arithmetic)
    return [groups[name] for name in sorted(groups, key=arithmetic_order)]


def _kernel_namers(backend: Callable[[Record], str]) -> list[Callable[[Record], str]]:
    """Returns ways to name a kernel in a note, the shortest first."""
    return [
        backend,
        lambda record: record.name,
        lambda record: f"{record.arithmetic} on {backend(record)}",
        lambda record: f"{record.name} {record.arithmetic} on {backend(record)}",
    ]


def precision_tables(records: Sequence[Record]) -> list[Table[list[Record]]]:
    return list(map(_precision_table, _commonest_shapes(records)))


def _precision_table(records: Sequence[Record]) -> Table[list[Record]]:
    first, backend = records[0], backend_labels(records)
    settings_vary = len({(placement_text(record), record.cache) for record in records}) > 1

    def heading(record: Record) -> str:
        settings = [record.cache] if record.accelerator else [placement_text(record), record.cache]
        return ", ".join([backend(record), *(settings if settings_vary else [])])

    def cell(name: str, row: list[Record]) -> Cell:
        record = next((each for each in row if heading(each) == name), None)
        if record is None or record.seconds is None:
            return Cell(record.status if record and record.status != "unsupported" else UNKNOWN)
        if record.status == "inexact":
            return Cell(f"inexact: {figure(record.gops)}")
        is_fastest = record is row[0] and sum(each.status == "ok" for each in row) > 1
        return Cell(f"{figure(record.gops)} ({percent(record.roof_share)})", best=is_fastest)

    # Only the fastest algorithm of each backend is shown.
    rows = [[alike[0] for alike in grouped(row, heading).values()] for row in _by_precision(records)]
    setting = [f"{first.problem.get('kind')} {first.shape}"]
    setting += [placement_text(first)] if first.accelerator or not settings_vary else []
    setting += [] if settings_vary else [f"weights {first.cache}"]
    notes = record_notes([record for row in rows for record in row], _kernel_namers(heading))
    table = Table(f"GOP/s (and share of roof): {', '.join(setting)} ({bases(records)})", rows, notes)
    table.add("precision", lambda row: row[0].arithmetic, "word")
    for name in dict.fromkeys(map(heading, records)):
        table.add(name, partial(cell, name), keep=True)
    return table


def precision_plots(results: Results) -> Iterator[Plot]:
    """Yields a plot for each device that has verified kernels of one shape in several precisions."""
    verified = [record for record in records_of_tier(results, 1) if record.status == "ok" and record.gops]
    for members in _commonest_shapes(verified):
        records = max(grouped(members, lambda r: (placement_text(r), r.cache)).values(), key=len)
        first, rows = records[0], _by_precision(records)
        where, basis = f"{placement_text(first)}, weights {first.cache}", bases(records)
        if results.host and not first.accelerator:
            where = f"{results.host.cpu}, {where}"
            if (results.foreign_share or 0) > BUSY_SHARE:  # a picture may be shared without the warnings
                basis += " while other programs ran"
        title = f"{first.problem.get('kind')} {first.shape} on {where} ({basis})"
        key = "Colour: the fastest verified backend. Pale: its roof. Grey: the next fastest backend."
        if len(rows) > 1:
            yield Plot(title, (8.4, 0.7 + 0.36 * len(rows)), partial(_draw_precisions, rows), [key])


def _draw_precisions(rows: Sequence[Sequence[Record]], plot: Figure) -> None:
    """Draws each precision's fastest backend, so that a weak kernel cannot make a speed-up look large."""
    axes, backend, widest = plot.add_subplot(), backend_labels(r for row in rows for r in row), rows[0][0]
    for position, (best, *others) in enumerate(rows):
        gops = best.gops or 0
        axes.barh(position, gops / best.roof_share if best.roof_share else 0, 0.48, color=_ROOF_COLOUR)
        axes.barh(position, gops, 0.48, color=canvas.precision_colour(best.arithmetic))
        gain = f"  ({gops / (widest.gops or 1):.1f}x {widest.arithmetic})" if position else ""
        write_beside(axes, (gops, position), f"{figure(gops)}  {backend(best)}{gain}")
        if second := next((each for each in others if backend(each) != backend(best)), None):
            axes.barh(position + 0.39, second.gops or 0, 0.18, color=_RUNNER_UP_COLOUR)
            text = f"{figure(second.gops)}  {backend(second)}"
            write_beside(axes, (second.gops or 0, position + 0.42), text, color=GREY, size=7)
    name_rows(axes, [row[0].arithmetic for row in rows])
    format_ticks(axes.xaxis, figure)
    axes.set(xlabel="GOP/s", xlim=(0, 1.3 * axes.get_xlim()[1]), ylim=(len(rows) - 0.35, -0.4))


def share_plots(records: Sequence[Record]) -> Iterator[Plot]:
    """Yields a plot of verified cases' shares of the roof, per precision, kind of problem and set of CPUs."""
    ranked = [record for record in records if record.status == "ok" and record.roof_share and record.ops]
    backend = backend_labels(ranked)
    backends = list(dict.fromkeys(map(backend, ranked)))  # so that each keeps its colour from plot to plot
    ranked.sort(key=lambda record: (record.problem["kind"] != "gemm", arithmetic_order(record.arithmetic)))
    groups = grouped(ranked, lambda r: f"{r.arithmetic} {r.problem['kind']}, {placement_text(r)}")
    for title, members in groups.items():
        series = {name: _fastest_algorithms(group) for name, group in grouped(members, backend).items()}
        by_size = len({record.ops for record in members}) >= _MIN_SIZES_FOR_SIZE_AXIS
        inches = (4.8, 3.1 if by_size else 0.7 + 0.24 * len(series))
        if len(members) > 1:
            draw = partial(_draw_shares, series, backends, by_size)
            yield Plot(f"{title} ({bases(members)})", inches, draw)


def _fastest_algorithms(records: Sequence[Record]) -> list[Record]:
    """Keeps the fastest record of each problem and cache state, with the warm ones first."""
    ranked = sorted(records, key=lambda record: (record.cache == "cold", record.seconds))
    return [alike[0] for alike in grouped(ranked, lambda r: (str(r.problem), r.cache)).values()]


def _draw_shares(series: dict[str, list[Record]], backends: list[str], by_size: bool, plot: Figure) -> None:
    """Draws each case's share of its roof against its size, or else in a row for its backend."""
    axes = plot.add_subplot()
    for row, (name, records) in enumerate(series.items()):
        shares, colour = [r.roof_share or 0 for r in records], canvas.series_colour(backends.index(name))
        xs, ys = ([record.ops for record in records], shares) if by_size else (shares, [row] * len(shares))
        fills = [colour if record.cache == "warm" else "white" for record in records]
        marker = canvas.series_marker(backends.index(name))
        axes.scatter(
            xs, ys, 24, fills, marker=marker, edgecolors=colour, label=canvas.label(name), clip_on=False
        )
        if not by_size:
            span = " to ".join(dict.fromkeys((percent(min(shares)), percent(max(shares)))))
            axes.text(1.01, row, span, va="center", transform=axes.get_yaxis_transform())
    if by_size:
        axes.axhline(1, color=INK, linewidth=1)
        axes.set(xscale="log", xlabel="operations in the problem", ylabel="share of roof", ylim=(0, None))
        format_ticks(axes.xaxis, count)
        canvas.legend_above(axes, 4, columnspacing=0.6, handletextpad=0)
    else:
        axes.axvline(1, color=INK, linewidth=1)
        axes.set(xlabel="share of roof", xlim=(0, None))
        name_rows(axes, list(series))
    format_ticks(axes.yaxis if by_size else axes.xaxis, percent)
    axes.grid()


def kernel_tables(records: Sequence[Record], folded: bool | None = None) -> Iterator[Table[Record]]:
    """Yields a table of the timed cases for each set of CPUs and cache state."""
    backend = backend_labels(records, with_algorithm=True)

    def case(record: Record) -> Cell:
        alike = f" (and {len(record.aliases)} alike)" if record.aliases else ""
        return Cell(record.name + alike, command=record.command)

    def uncertainty(record: Record) -> str:
        low, high = record.interval_seconds or (0, 0)
        return percent((high - low) / record.seconds if high and record.seconds else None)

    timed = [record for record in records if record.seconds is not None]
    for setting, members in grouped(timed, lambda r: f"{placement_text(r)}, weights {r.cache}").items():
        rows = [record for alike in grouped(members, lambda r: repr(r.problem)).values() for record in alike]
        measured = members[0].basis != "simulated"  # a simulation has one sample, and no times of the host
        notes = record_notes(rows, _kernel_namers(backend))
        table = Table(f"Kernels on {setting} ({bases(rows)})", rows, notes, folded=folded)
        table.add("case", case, "name")
        table.add("shape", lambda record: record.shape, "word", wide=True)
        table.add("precision", lambda record: record.arithmetic, "word")
        table.add("backend", backend, "word")
        table.add("variant", lambda record: record.variant, "prose", wide=True)
        table.add("time", lambda record: duration(record.seconds))
        if measured:
            table.add("spread", uncertainty)
        if measured and members[0].accelerator:
            table.add("transfer time", lambda record: duration(record.transfer_seconds), wide=True)
            table.notes.append("Times are by the device's clock, and leave out the transfers.")
        elif measured:
            table.add("median time", lambda record: duration(record.median_seconds), wide=True)
        table.add("GOP/s", lambda record: figure(record.gops or None))
        table.add("share of roof", lambda r: "inexact" if r.status == "inexact" else percent(r.roof_share))
        table.add("limited by", lambda record: record.limit, "word")
        add_fpga_counter_columns(table)
        table.add("remarks", flag_labels, "prose", wide=True)
        if measured:
            table.add("compile time", lambda record: duration(record.compile_seconds or None), wide=True)
            table.add("prepare time", lambda record: duration(record.prepare_seconds), wide=True)
        table.add("call overhead", lambda record: duration(record.overhead_seconds), wide=True)
        yield table
