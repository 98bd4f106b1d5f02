"""Shows a network's layers: each one's bound, its kernels' time alone, and its time within the network."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tierbench.features.benchmark.view.networks import network_name
from tierbench.features.benchmark.view.records import add_engine_columns, record_notes
from tierbench.render.canvas import BLUE, ORANGE, PALE_BLUE, PALE_GREY, format_ticks, label, legend_above
from tierbench.render.facts import backend_and_placement, backend_label, backend_labels, bases, of_tier
from tierbench.render.sections import MOST_PLOTS, Card, Plot, Section, Sections, Table, Text, grouped
from tierbench.render.text import count, duration, energy, percent, signed, size
from tierbench.results import Network, NetworkStep, Record, Results
from tierbench.wording import plural

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EXTRA_TIME = (
    "A layer's extra time, beyond its kernels alone, goes on moving data and on its fused bias and "
    "activation. It is negative where fusing, a kept layout or a warm cache saves time."
)
_CLOCK_SHARE = 0.2  # if the layers' sum exceeds a whole run by under this share of the sum, it may be noise
_PALE_GREEN = "#cdebd8"
_MOST_NAMED_BARS = 90
_FEWEST_PLACES = 12  # the axis has room for at least this many bars, so that a few are not drawn very wide
# One series: its label, colour, bar width, and each bar's seconds. Later series are drawn in front.
_Bars = tuple[str, str, float, Sequence[float | None]]


@dataclass(frozen=True)
class LayerTimes:
    """The records of one network's parts on one backend."""

    title: str
    whole: Record | None
    by_scope: dict[str, list[Record]]  # its layers, and then its blocks and its stages

    @property
    def layers(self) -> list[Record]:
        return next(iter(self.by_scope.values()))


class _Sums(NamedTuple):
    """Times in seconds. None is unknown."""

    bound: float | None
    kernels: float | None
    in_network: float
    extra: float | None

    @classmethod
    def of(cls, records: Sequence[Record]) -> _Sums:
        kernels = sum(record.kernel_seconds or 0 for record in records)
        return cls(
            bound=sum(record.bound_seconds or 0 for record in records) or None,
            kernels=kernels or None,
            in_network=sum(record.seconds or 0 for record in records),
            extra=sum(record.movement_seconds or 0 for record in records) if kernels else None,
        )


def layer_times(results: Results) -> list[LayerTimes]:
    wholes = {record.key: record for record in of_tier(results, 3)}
    timed = [record for record in of_tier(results, 2) if record.seconds]
    backend, found = backend_labels(timed), []
    for key, members in grouped(timed, lambda record: record.network_key).items():
        first = members[0]
        batch = f", batch {first.batch}" if first.batch > 1 else ""
        where = backend_and_placement(backend(first), first)
        title = f"{network_name(first)}{batch} on {where} ({bases(members)})"
        found.append(LayerTimes(title, wholes.get(key or ""), grouped(members, lambda r: str(r.scope))))
    return found


def layers_table(times: LayerTimes, scope: str, slowest: int | None = None) -> Table[Record]:
    """Lists the layers, blocks or stages. `slowest` limits the rows, but the total covers all of them."""
    records = shown = times.by_scope[scope]
    notes = list(_layer_notes(records, times.whole, scope))
    if slowest is not None and len(records) > slowest:
        kept = {record.key for record in sorted(records, key=lambda r: -(r.seconds or 0))[:slowest]}
        shown = [record for record in records if record.key in kept]
        notes.insert(0, f"The slowest {slowest} of {len(records)} {scope}s; the report has them all.")
    has_total, total = scope == "layer", _time_cells(records)
    rows = [_time_cells([record]) for record in shown]
    table = Table(f"{scope.capitalize()}s of {times.title}", shown, notes)
    table.add(scope, lambda record: record.name, "name", total=f"sum of {len(records)}" if has_total else "")
    table.add(
        "kind", lambda r: "" if r.problem.get("kind") == scope else r.problem.get("kind"), "word", wide=True
    )
    table.add("precision", lambda record: record.precision, "word", wide=True)
    for heading, cell in total.items():
        table.add(heading, [row[heading] for row in rows], total=cell if has_total else "")
    add_engine_columns(table, times.whole if has_total else None)
    table.add("estimated energy", lambda r: energy(r.power.joules_per_call if r.power else None), wide=True)
    table.add("shape", lambda record: record.shape, "word", wide=True)
    return table


def _time_cells(records: Sequence[Record]) -> dict[str, str]:
    """Returns the cells of one record, or of the sum of several, by heading."""
    sums, first = _Sums.of(records), records[0]
    share = (
        f"{round(100 * sums.extra / sums.kernels):+,}%" if sums.kernels and sums.extra is not None else "-"
    )
    low, high = first.interval_seconds or (0, 0)
    if len(records) == 1 and first.basis != "simulated" and sums.kernels and low <= sums.kernels <= high:
        share = "noise"
    return {
        "bound": duration(sums.bound),
        "kernels alone": duration(sums.kernels),
        "in the network": duration(sums.in_network),
        "extra time": signed(sums.extra),
        "extra %": share,
        "share of roof": percent(sums.bound and sums.bound / sums.in_network),
    }


def _layer_notes(records: Sequence[Record], whole: Record | None, scope: str) -> Iterator[str]:
    yield from record_notes(records, [lambda record: record.name], ["above-roof"])
    if bare := [record for record in records if record.not_timed]:
        reasons = "; ".join(dict.fromkeys(record.not_timed or "" for record in bare))
        seconds = duration(_Sums.of(bare).in_network)
        yield f"No kernel time for {plural(len(bare), scope)} ({seconds} in the network): {reasons}."
    if whole and whole.host_steps:
        yield f"On the host, and so in none of these times: {', '.join(whole.host_steps)}."
    if scope == "layer" and whole:
        yield f"A whole run, without timing each layer, takes {duration(whole.seconds)}."
        timed = _Sums.of(records).in_network
        if (excess := timed - (whole.seconds or math.inf)) > _CLOCK_SHARE * timed:
            yield f"So timing adds about {duration(excess / len(records))} to each layer's extra time."


def layer_cards(results: Results) -> Iterator[Card]:
    for number, times in enumerate(layer_times(results)):
        records, sums = times.layers, _Sums.of(times.layers)
        summary = f"Its {plural(len(records), records[0].scope)} take {duration(sums.in_network)}"
        summary += f", against a bound of {duration(sums.bound)}." if sums.bound else "."
        if sums.kernels:
            summary += f" Kernels alone: {duration(sums.kernels)}. Extra time: {signed(sums.extra)}."
        series: list[_Bars] = [
            ("time saved", _PALE_GREEN, 0.8, [r.kernel_seconds if _extra(r) < 0 else None for r in records]),
            ("extra time", ORANGE, 0.8, [r.seconds if _extra(r) > 0 else None for r in records]),
            ("kernels alone", PALE_BLUE, 0.8, [min(r.kernel_seconds or 0, r.seconds or 0) for r in records]),
            (
                "no kernel timed alone",
                PALE_GREY,
                0.8,
                [None if r.kernel_seconds else r.seconds for r in records],
            ),
            ("bound", BLUE, 0.3, [record.bound_seconds for record in records]),
        ]
        plot = Plot("", (10, 3.8), partial(_draw_bars, [record.name for record in records], series))
        tables = [layers_table(times, scope) for scope in reversed(times.by_scope)]
        yield Card(times.title, [Text(summary, "conclusion"), plot if number < MOST_PLOTS else None, *tables])


def _extra(record: Record) -> float:
    return record.movement_seconds or 0


def kernel_sum_tables(results: Results, slowest: int | None = None) -> Iterator[Section]:
    """Yields the steps of each network that was not timed whole."""
    for network in results.networks:
        if network.seconds is None:
            table = _steps_table(network, results.networks, slowest)
            yield table if network.kernel_seconds else Text([table.title, *_step_notes(network)])


def kernel_sum_cards(results: Results) -> Iterator[Card]:
    """Yields the steps of each network whose layers were not timed within whole runs."""
    has_layers = {record.network_key for record in of_tier(results, 2)} - {None}
    for network in results.networks:
        if network.record_key in has_layers or not (network.kernel_seconds or network.seconds is None):
            continue
        table = _steps_table(network, results.networks)
        summary = (
            f"The kernels take {duration(network.kernel_seconds)}, against a bound of "
            f"{duration(network.timed_bound_seconds)}."
        )
        caveat = (
            "Each step's GEMM or convolution was timed alone, so their sum is not the network's latency. "
            f"It has {count(network.macs)} MACs, and needs {size(network.footprint_bytes)} of memory."
        )
        timed: Sections = [Text(summary, "conclusion"), Text(caveat, "note"), _steps_plot(network)]
        title, table.title = table.title, "Every step's bound and kernel time"
        yield Card(title, [*(timed if network.kernel_seconds and network.steps else []), table])


def _steps_table(
    network: Network, peers: Sequence[Network], slowest: int | None = None
) -> Table[NetworkStep]:
    """`slowest` limits the rows, but the total covers all steps."""
    steps, notes = network.steps, list(_step_notes(network))
    timed = [step for step in steps if step.kernel_seconds is not None]
    if slowest is not None and len(steps) > slowest:
        steps = sorted(timed, key=lambda step: -(step.kernel_seconds or 0))[:slowest]
        notes.insert(0, f"The slowest {len(steps)} of {len(network.steps)} steps; the report has them all.")
    retyped = f" as {network.retyped}" if network.retyped else ""
    batch = f", batch {network.batch}" if network.batch > 1 else ""
    where = backend_and_placement(backend_label(network, peers), network)
    bound, seconds = network.timed_bound_seconds, network.kernel_seconds

    def share(bound: float | None, seconds: float | None) -> str:
        return percent(bound / seconds if bound and seconds else None)

    def kernel_time(step: NetworkStep) -> str:
        return "not timed" if step.kernel_seconds is None else duration(step.kernel_seconds)

    title = f"{network.name}{retyped}{batch} on {where}, weights {network.cache} ({network.basis})"
    table = Table(title, steps, notes)
    table.add("step", lambda step: step.name, "name", total=f"sum of {len(timed)} timed")
    table.add("kind", lambda step: step.kind, "word")
    table.add("precision", lambda step: step.precision, "word", wide=True)
    table.add("MACs", lambda step: count(step.macs), total=count(sum(step.macs for step in timed)))
    table.add("weights", lambda step: size(step.weight_bytes), wide=True)
    table.add("activations", lambda step: size(step.activation_bytes), wide=True)
    table.add("limited by", lambda step: step.limit, "word")
    table.add("bound", lambda step: duration(step.bound_seconds), total=duration(bound))
    table.add("kernel time", kernel_time, total=duration(seconds))
    table.add(
        "share of roof", lambda s: share(s.bound_seconds, s.kernel_seconds), total=share(bound, seconds)
    )
    return table


def _step_notes(network: Network) -> Iterator[str]:
    if reasons := Counter(step.not_timed for step in network.steps if step.not_timed):
        listed = ", ".join(f"{plural(number, 'step')} ({reason})" for reason, number in reasons.items())
        yield f"Not timed: {listed}."
        yield f"The bound of all {plural(len(network.steps), 'step')} is {duration(network.bound_seconds)}."
    for node in network.uncounted:
        yield f"Not counted: {node.name} ({node.operator}): {node.reason}"
    yield from network.notes


def _steps_plot(network: Network) -> Plot:
    bars = [(step.name, step.kernel_seconds, step.bound_seconds or 0) for step in network.steps]
    untimed = [bound for _, seconds, bound in bars if seconds is None]
    if len(bars) > _MOST_NAMED_BARS and untimed:  # they share one bar at the end
        bars = [*(bar for bar in bars if bar[1]), (f"{len(untimed)} not timed", None, sum(untimed))]
    series: list[_Bars] = [
        ("kernel time", PALE_BLUE, 0.8, [seconds for _, seconds, _ in bars]),
        ("bound", BLUE, 0.4, [bound if seconds else None for _, seconds, bound in bars]),
        (
            "bound of a step that is not timed",
            ORANGE,
            0.4,
            [None if each else bound for _, each, bound in bars],
        ),
    ]
    return Plot("", (10, 3.8), partial(_draw_bars, [name for name, _, _ in bars], series))


def _draw_bars(names: Sequence[str], series: Sequence[_Bars], canvas: Figure) -> None:
    axes = canvas.add_subplot()
    for name, colour, width, seconds in series:
        if bars := [(place, value) for place, value in enumerate(seconds) if value]:
            places, heights = zip(*bars, strict=True)
            axes.bar(places, heights, width, color=colour, label=name)
    axes.set_xlim(-1, max(len(names), _FEWEST_PLACES))
    format_ticks(axes.yaxis, duration)
    axes.grid(axis="y")
    legend_above(axes, len(series))
    if len(names) > _MOST_NAMED_BARS:
        axes.set_xlabel("step, in running order")
        return
    slant = (
        {"rotation": 90} if len(names) > 30 else {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    )
    axes.set_xticks(range(len(names)), [label(name, 22) for name in names], fontsize=7, **slant)
    axes.tick_params(axis="x", length=0)
