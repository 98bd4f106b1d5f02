"""Shows what `roofs` found out about the processor: its design, clock, caches and memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tierbench.render import canvas
from tierbench.render.canvas import BLUE, GREY, Axes, Figure
from tierbench.render.facts import backend_labels, bases, placement_text
from tierbench.render.sections import Plot, Section, Table, Text, grouped
from tierbench.render.text import capacity, duration, figure
from tierbench.results import Host, Results, Roof
from tierbench.results.machine import CoreCache
from tierbench.results.schema import Clock, MemoryCurve, MemoryPoint
from tierbench.wording import plural

_HEADLINE_PRECISIONS = ("fp32", "bf16", "int8")
_MOST_TICKS = 7
_SPIKE = 1.25  # times the latency of a larger working set
_CLOCK_NOTE = (
    "Wide vectors and matrix units can lower the clock, so each row has its own: the highest seen under that "
    "load. Operations are those of one core, and a MAC is two."
)
_PAGES = {True: "on huge pages", False: "on ordinary pages", None: "on pages of unknown size"}


class _Level(NamedTuple):
    """A level of memory, with the point of a latency curve that stands for it."""

    name: str
    curve: MemoryCurve
    point: MemoryPoint


def processor_summary(results: Results) -> Text:
    """Says in a few sentences what the processor is. It is empty unless `roofs` measured one."""
    if not (results.host and results.clocks):
        return Text([])
    lines = [_design_sentence(results.host), *_clock_sentences(results.clocks, results.roofs)]
    lines += _cache_sentences(results.host)
    lines += map(_latency_sentence, _latency_curves(results))
    return Text(lines, "conclusion")


def processor_sections(results: Results, page: bool) -> Iterator[Section]:
    yield from memory_plots(results)
    yield _clock_table(results.clocks, results.roofs)
    yield _latency_table(results, page)


def _design_sentence(host: Host) -> str:
    design = f"The microarchitecture is {host.microarchitecture or 'unknown'}"
    if host.virtual_machine is None:
        return f"{design}. Nothing says whether this is a virtual machine."
    if not host.virtual_machine:
        return f"{design}, and this is not a virtual machine."
    return f"{design}, in a virtual machine{f' ({host.hypervisor})' if host.hypervisor else ''}."


def _clock_sentences(clocks: Sequence[Clock], roofs: Sequence[Roof]) -> Iterator[str]:
    """Describes each type of core, from the set of CPUs in which the fewest cores were busy."""
    for core_type, alike in grouped(clocks, lambda clock: clock.core_type).items():
        first = min(alike, key=lambda clock: clock.busy_cores)
        own = [each for each in alike if (each.cpus, each.isa) == (first.cpus, first.isa)]
        busy = f"With {first.busy_cores} cores busy, one" if first.busy_cores > 1 else "One"
        subject = f"{busy} {core_type or 'core'}"
        if first.hertz is None:
            yield f"{subject} has no measured clock: {first.reason}."
            continue
        loaded = [each for each in own if each.ops_per_cycle]
        shown = [each for each in loaded if each.precision in _HEADLINE_PRECISIONS] or loaded[:1]
        rates = [f"{figure(c.ops_per_cycle)} in {c.precision} at {_gigahertz(c.hertz)} GHz" for c in shown]
        yield f"{subject} runs scalar code at up to {_gigahertz(first.hertz)} GHz."
        if rates:
            omitted = _unprobed_sentence(shown, roofs)
            yield f"Its operations per cycle, on {first.isa}, are {_joined(rates)}. {omitted}".rstrip()


def _unprobed_sentence(clocks: Sequence[Clock], roofs: Sequence[Roof]) -> str:
    """Names the processor's faster units, if any, that the loads of these clocks did not use."""
    precisions = {clock.precision for clock in clocks}
    own = (roof for roof in roofs if roof.device == "cpu" and roof.name in precisions)
    units = list(dict.fromkeys(unit for roof in own for unit in roof.unprobed_units))
    return f"They leave out {_joined(units)}, which no probe reaches." if units else ""


def _cache_sentences(host: Host) -> Iterator[str]:
    def described(cache: CoreCache) -> str:
        sharing = f" that {cache.cores} cores share" if (cache.cores or 0) > 1 else ""
        return f"{capacity(cache.capacity_bytes)} of {cache.name}{sharing}"

    for core_type, caches in grouped(host.core_caches, lambda cache: cache.core_type).items():
        subject = f"Each {core_type}" if core_type else "The first core"
        yield f"{subject} has {_joined(list(map(described, caches)))}."
    if found := [f"about {capacity(c.capacity_bytes)} of {c.name}" for c in host.caches if c.measured]:
        yield f"Timing found {_joined(found)} over {plural(host.threads, 'thread')}, which the system omits."
    elif not host.core_caches:
        yield "The sizes of the caches are unknown."


def _latency_sentence(curve: MemoryCurve) -> str:
    known = [level for level in _levels(curve) if level.point.latency_seconds]
    times = [f"{duration(level.point.latency_seconds)} from {level.name}" for level in known]
    where = f" on {curve.placement}" if curve.placement else ""
    return f"A load{where} takes {_joined(times)}." if times else ""


def _joined(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _gigahertz(hertz: float | None) -> str:
    return figure(hertz and hertz / 1e9)


def _clock_table(clocks: Sequence[Clock], roofs: Sequence[Roof]) -> Table[str | None]:
    backend = backend_labels(clocks)
    has_several_backends = len(set(map(backend, clocks))) > 1

    def heading(clock: Clock) -> str:
        busy = f"{plural(clock.busy_cores, 'core')} busy"
        core_type = None if clock.core_type == "core" else clock.core_type
        return ", ".join(filter(None, [backend(clock) if has_several_backends else None, core_type, busy]))

    loads = grouped(clocks, lambda clock: clock.precision)
    notes = [f"{_CLOCK_NOTE} {_unprobed_sentence(clocks, roofs)}".rstrip()]
    notes += dict.fromkeys(f"A clock is unknown: {clock.reason}." for clock in clocks if clock.reason)
    table = Table(f"Clock and operations per cycle ({bases(clocks)})", loads, notes, folded=False)
    table.add("load", lambda precision: precision or "scalar", "word")
    for name, members in grouped(clocks, heading).items():
        column = list(map({clock.precision: clock for clock in reversed(members)}.get, loads))
        table.add(f"{name}, GHz", [_gigahertz(clock.hertz) if clock else None for clock in column])
        table.add(f"{name}, per cycle", [figure(clock.ops_per_cycle) if clock else None for clock in column])
    return table


def _latency_curves(results: Results) -> list[MemoryCurve]:
    return [curve for curve in results.memory_curves if curve.kind == "latency" and curve.points]


def _is_spike(point: MemoryPoint, curve: MemoryCurve) -> bool:
    """Whether a larger working set was much quicker, which only a disturbed sample can explain."""
    larger = (each for each in curve.points if each.working_set_bytes > point.working_set_bytes)
    return any(_SPIKE * (each.latency_seconds or math.inf) < (point.latency_seconds or 0) for each in larger)


def _levels(curve: MemoryCurve) -> Iterator[_Level]:
    """Yields each level with a working set that is well past the nearer levels, and well inside this one."""
    nearer_bytes = 0
    for cache in curve.caches:
        most_bytes = min(nearer_bytes + cache.capacity_bytes // 2, 4 * nearer_bytes or math.inf)
        if inside := [
            point for point in curve.points if nearer_bytes < point.working_set_bytes <= most_bytes
        ]:
            steady = [point for point in inside if not _is_spike(point, curve)]
            yield _Level(cache.name, curve, (steady or inside)[-1])
        nearer_bytes += cache.capacity_bytes
    yield _Level("DRAM", curve, curve.points[-1])


def _latency_table(results: Results, page: bool) -> Table[_Level]:
    curves = _latency_curves(results)
    scalar = {tuple(clock.cpus): clock.hertz for clock in results.clocks if clock.precision is None}

    def cycles(level: _Level) -> str:
        seconds, hertz = level.point.latency_seconds, scalar.get(tuple(level.curve.cpus))
        return figure(seconds and hertz and seconds * hertz)

    levels = [level for curve in curves for level in _levels(curve)]
    notes = [*_method_notes(curves, results.host), *_gap_notes([level.point for level in levels])]
    if not page:
        notes.append("`tierbench report` plots a saved run's latency and bandwidth at every working set.")
    table = Table(f"Latency of a load ({bases(curves)})", levels, notes, folded=False)
    table.add("level", lambda level: level.name, "word")
    table.add("run on", lambda level: level.curve.placement, "prose")
    table.add("working set", lambda level: capacity(level.point.working_set_bytes))
    table.add("latency", lambda level: duration(level.point.latency_seconds), keep=True)
    table.add("cycles", cycles)
    return table


def _method_notes(curves: Sequence[MemoryCurve], host: Host | None) -> Iterator[str]:
    if pages := dict.fromkeys(_PAGES[curve.huge_pages] for curve in curves if curve.kind == "latency"):
        yield f"Each load waits for the last, in random order, {' or '.join(pages)}. TLB misses are included."
    if host and host.virtual_machine:
        yield "A hypervisor's own pages may add TLB misses, and other guests may use the same caches."


def _gap_notes(points: Sequence[MemoryPoint]) -> Iterator[str]:
    for reason, alike in grouped(points, lambda point: point.reason).items():
        if reason:
            yield f"No figure for {plural(len(alike), 'working set')}: {reason}."


def memory_plots(results: Results) -> Iterator[Plot]:
    """Yields a plot for each set of CPUs, with a panel for each of its curves that has any figure."""
    for curves in grouped(results.memory_curves, lambda curve: tuple(curve.cpus)).values():
        if drawn := [curve for curve in curves if any(point.status == "ok" for point in curve.points)]:
            title = f"Memory against the working set: {placement_text(drawn[0])} ({bases(drawn)})"
            gaps = _gap_notes([point for curve in curves for point in curve.points])
            notes = ["Dashed lines mark the caches' sizes.", *_method_notes(drawn, results.host), *gaps]
            yield Plot(title, (5 * len(drawn), 3.4), partial(_draw_curves, drawn), [" ".join(notes)])


def _draw_curves(curves: Sequence[MemoryCurve], plot: Figure) -> None:
    for index, curve in enumerate(curves, 1):
        axes = plot.add_subplot(1, len(curves), index, xscale="log", yscale="log")
        sizes = [point.working_set_bytes for point in curve.points]
        if curve.kind == "latency":
            label, values = "latency of a load, ns", [1e9 * (p.latency_seconds or 0) for p in curve.points]
        else:
            label, values = "read bandwidth, GB/s", [(p.bytes_per_second or 0) / 1e9 for p in curve.points]
        # An unknown point leaves a gap in the line.
        axes.plot(sizes, [value or math.nan for value in values], color=BLUE, marker="o", markersize=3)
        axes.set(xlabel="working set" + " of all threads" * (curve.threads > 1), ylabel=label)
        axes.set(
            xlim=(sizes[0] / 1.5, sizes[-1] * 1.5), ylim=canvas.log_limits([v for v in values if v], 0.1)
        )
        canvas.log_ticks(axes.yaxis, figure)
        powers = range((sizes[0] - 1).bit_length(), sizes[-1].bit_length())
        ticks = [2**power for power in powers[:: math.ceil(len(powers) / _MOST_TICKS) or 1]]
        axes.set_xticks(ticks, list(map(capacity, ticks)))
        axes.set_xticks([], minor=True)
        axes.grid(axis="y")
        _mark_caches(axes, curve, dict(zip(sizes, values, strict=True)))


def _mark_caches(axes: Axes, curve: MemoryCurve, values: Mapping[int, float]) -> None:
    """Marks each cache's size. The labels are upright, since two levels may be nearly the same size."""
    largest_bytes, middle = 0, math.sqrt(math.prod(axes.get_ylim()))
    for cache in curve.caches:
        axes.axvline(cache.capacity_bytes, color=GREY, linestyle="--", linewidth=0.8)
        # A label goes at the end of its line that is farther from the curve. That of a level no larger than
        # the last goes on the other side of its line.
        beyond = (value for size, value in values.items() if size > cache.capacity_bytes)
        at_top, is_left = next(beyond, 0) < middle, cache.capacity_bytes <= largest_bytes
        axes.annotate(
            canvas.label(f"{cache.name}, {'about ' * cache.measured}{capacity(cache.capacity_bytes)}"),
            (cache.capacity_bytes, 1 if at_top else 0.02),
            (-2 if is_left else 2, 0),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            rotation=90,
            ha="right" if is_left else "left",
            va="top" if at_top else "bottom",
            color=GREY,
            size=8,
        )
        largest_bytes = max(largest_bytes, cache.capacity_bytes)
