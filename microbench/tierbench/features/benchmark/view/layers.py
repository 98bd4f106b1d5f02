"""Shows a network's layers: each one's bound, its kernels' time alone, and its time within the network."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tierbench.features.benchmark.view.records import (
    add_fpga_counter_columns,
    computed_in,
    network_name,
    record_notes,
    records_of_tier,
)
from tierbench.render import canvas
from tierbench.render.canvas import BLUE, ORANGE, PALE_BLUE, PALE_GREY, Figure
from tierbench.render.facts import backend_and_placement, bases
from tierbench.render.sections import MOST_PLOTS, Card, Plot, Section, Table, Text, grouped
from tierbench.render.text import UNKNOWN, count, duration, energy, percent, signed, size
from tierbench.results import Network, Record, Results
from tierbench.results.schema import NetworkStep
from tierbench.wording import plural

EXTRA_TIME_NOTE = (
    "A layer's extra time, beyond its kernels alone, goes on moving data and on its fused bias and "
    "activation. It is negative where fusing, a kept layout or a warm cache saves time. A block's or "
    "a stage's also includes its layers that have no kernel time."
)
_KERNEL_SUM_NOTE = "Each kernel was timed alone, so their sum is not the network's latency."
# Timer overhead is reported if the layers' sum exceeds a whole run by more than this share of the sum.
_NOTABLE_TIMER_SHARE = 0.2
_PALE_GREEN = "#cdebd8"
_MAX_NAMED_BARS = 90
_MIN_BAR_SLOTS = 12  # the axis has room for at least this many bars, so that a few are not drawn very wide
# A series has a label, colour, bar width, and each bar's seconds. Later series are drawn in front.
_BarSeries = tuple[str, str, float, Sequence[float | None]]


@dataclass(frozen=True)
class LayerTimes:
    """One network's times on one backend. A block is a group of layers, and a stage is a run of blocks."""

    title: str
    whole: Record | None  # the tier 3 record of the whole network
    by_scope: dict[str, list[Record]]  # the keys are "layer", "block" and "stage", in that order

    @property
    def layers(self) -> list[Record]:
        return next(iter(self.by_scope.values()))


def _sum_known(seconds: Iterable[float | None]) -> float | None:
    known = [each for each in seconds if each is not None]
    return sum(known) if known else None


def layer_times(results: Results) -> list[LayerTimes]:
    networks = {record.key: record for record in records_of_tier(results, 3)}
    timed = grouped(
        (each for each in records_of_tier(results, 2) if each.seconds), lambda each: each.network_key
    )
    first_records, found = [members[0] for members in timed.values()], []
    for key, members in timed.items():
        first = members[0]
        batch = f", batch {first.batch}" if first.batch > 1 else ""
        whole = networks.get(key or "")
        where = backend_and_placement(first, first_records) + computed_in(whole)
        title = f"{network_name(first)}{batch} on {where} ({bases(members)})"
        found.append(LayerTimes(title, whole, grouped(members, lambda r: str(r.scope))))
    return found


def layers_table(times: LayerTimes, scope: str, max_rows: int | None = None) -> Table[Record]:
    """Lists the layers, blocks or stages, or only the slowest `max_rows`. The total covers all layers."""
    records = times.by_scope[scope]
    ordered = sorted(records, key=lambda record: -(record.seconds or 0)) if max_rows else records
    title = f"Slowest {scope}s" if max_rows else f"{scope.capitalize()}s"
    notes = _layer_notes(records, times.whole, scope)
    table = Table(f"{title} of {times.title}", ordered, notes, max_rows=max_rows, more_in="the report")
    has_total, rows = scope == "layer", [_time_cells([record]) for record in table.items]
    table.add(scope, lambda record: record.name, "name", total=f"sum of {len(records)}" if has_total else "")
    if has_total and times.whole and times.whole.basis != "simulated":
        fell_back = {step.name for step in times.whole.fallbacks}
        table.add("fell back", lambda record: "yes" if record.name in fell_back else "", "word")
    table.add("kind", lambda record: record.problem.get("kind") if has_total else None, "word", wide=True)
    table.add("precision", lambda record: record.precision, "word", wide=True)
    for heading, total in _time_cells(records).items():
        table.add(heading, [row[heading] for row in rows], total=total if has_total else "")
    add_fpga_counter_columns(table, times.whole if has_total else None)
    table.add("estimated energy", lambda r: energy(r.power.joules_per_call if r.power else None), wide=True)
    table.add("shape", lambda record: record.shape, "word", wide=True)
    return table


def _time_cells(records: Sequence[Record]) -> dict[str, str]:
    """Returns the time columns' cells by heading, for one record or for the sum of several."""
    bound = _sum_known(r.bound_seconds for r in records)
    kernels = _sum_known(r.kernel_seconds for r in records)
    seconds = _sum_known(r.seconds for r in records)
    extra = _sum_known(r.movement_seconds for r in records)  # data movement, and fused bias and activation
    extra_share = f"{round(100 * extra / kernels):+,}%" if kernels and extra is not None else UNKNOWN
    low, high = records[0].interval_seconds or (0, 0)
    if len(records) == 1 and records[0].basis != "simulated" and kernels and low <= kernels <= high:
        extra_share = "noise"
    return {
        "bound": duration(bound),
        "kernels alone": duration(kernels),
        "in the network": duration(seconds),
        "extra time": signed(extra),
        "extra %": extra_share,
        "share of roof": _roof_share(bound, seconds),
    }


def _roof_share(bound: float | None, seconds: float | None) -> str:
    return percent(bound / seconds if bound and seconds else None)


def _layer_notes(records: Sequence[Record], whole: Record | None, scope: str) -> Iterator[str]:
    yield from record_notes(records, [lambda record: record.name], ["above-roof"])
    if untimed := [record for record in records if record.not_timed]:
        reasons = "; ".join(dict.fromkeys(record.not_timed or "" for record in untimed))
        seconds = duration(_sum_known(record.seconds for record in untimed))
        yield f"No kernel time for {plural(len(untimed), scope)} ({seconds} in the network): {reasons}."
    if whole and whole.host_steps:
        yield f"On the host, and so in none of these times: {', '.join(whole.host_steps)}."
    if scope == "layer" and whole:
        yield f"A whole run, without timing each layer, takes {duration(whole.seconds)}."
        sum_seconds = sum(record.seconds or 0 for record in records)
        if (excess := sum_seconds - (whole.seconds or math.inf)) > _NOTABLE_TIMER_SHARE * sum_seconds:
            yield f"So timing adds about {duration(excess / len(records))} to each layer's extra time."


def layer_cards(results: Results) -> Iterator[Card]:
    for number, times in enumerate(layer_times(results)):
        records = times.layers
        summary = Table(f"The sum of {plural(len(records), records[0].scope)}", [times])
        for heading, cell in _time_cells(records).items():
            summary.add(heading, [cell], "headline")
        if (untimed := _sum_known(r.seconds for r in records if r.kernel_seconds is None)) is not None:
            summary.notes.append(
                f"Layers with no kernel time take {duration(untimed)}, which is not extra time."
            )
        saved = [r.kernel_seconds if (r.movement_seconds or 0) < 0 else 0 for r in records]
        series: list[_BarSeries] = [
            ("time saved", _PALE_GREEN, 0.8, saved),
            ("extra time", ORANGE, 0.8, [r.seconds if (r.movement_seconds or 0) > 0 else 0 for r in records]),
            ("kernels alone", PALE_BLUE, 0.8, [min(r.kernel_seconds or 0, r.seconds or 0) for r in records]),
            ("no kernel time", PALE_GREY, 0.8, [0 if r.kernel_seconds else r.seconds for r in records]),
            ("bound", BLUE, 0.3, [record.bound_seconds for record in records]),
        ]
        plot = Plot("", (10, 3.8), partial(_draw_bars, [record.name for record in records], series))
        tables = [layers_table(times, scope) for scope in reversed(times.by_scope)]
        yield Card(times.title, [summary, plot if number < MOST_PLOTS else None, *tables])


def kernel_sum_tables(results: Results, max_rows: int | None = None) -> Iterator[Section]:
    """Yields a table of the steps and their kernel times for each network that was not timed whole."""
    for network in results.networks:
        if network.seconds is None:
            table = _steps_table(network, results, max_rows)
            yield table if network.kernel_seconds else Text([table.title, *_step_notes(network)])


def kernel_sum_cards(results: Results) -> Iterator[Card]:
    """Yields a card of steps and kernel times for each network whose layers were not timed in whole runs."""
    has_layers = {record.network_key for record in records_of_tier(results, 2)} - {None}
    for network in results.networks:
        if network.record_key in has_layers or not (network.kernel_seconds or network.seconds is None):
            continue
        summary = Table("", [network] if network.kernel_seconds else [], [_KERNEL_SUM_NOTE])
        summary.add("kernel time", [duration(network.kernel_seconds)], "headline")
        summary.add("their bound", [duration(network.timed_bound_seconds)], "headline")
        summary.add("bound of all steps", [duration(network.bound_seconds)], "headline")
        summary.add("MACs", [count(network.macs)], "headline")
        summary.add("memory needed", [size(network.footprint_bytes)], "headline")
        table = _steps_table(network, results)
        title, table.title = table.title, "Every step's bound and kernel time"
        yield Card(title, [summary, _steps_plot(network) if summary and network.steps else None, table])


def _steps_table(network: Network, results: Results, max_rows: int | None = None) -> Table[NetworkStep]:
    """Lists the steps, or only the slowest `max_rows`. The total covers every timed step."""
    steps, bound, seconds = network.steps, network.timed_bound_seconds, network.kernel_seconds
    timed = [step for step in steps if step.kernel_seconds is not None]
    ordered = sorted(steps, key=lambda step: -(step.kernel_seconds or 0)) if max_rows else steps
    retyped = f" as {network.retyped}" if network.retyped else ""
    batch = f", batch {network.batch}" if network.batch > 1 else ""
    where = backend_and_placement(network, results.networks)
    title = f"{network.name}{retyped}{batch} on {where}, weights {network.cache} ({network.basis})"
    table = Table(title, ordered, _step_notes(network), max_rows=max_rows, more_in="the report")
    table.add("step", lambda step: step.name, "name", total=f"sum of {len(timed)} timed")
    table.add("kind", lambda step: step.kind, "word")
    table.add("precision", lambda step: step.precision, "word", wide=True)
    table.add("MACs", lambda step: count(step.macs), total=count(sum(step.macs for step in timed)))
    table.add("weights", lambda step: size(step.weight_bytes), wide=True)
    table.add("activations", lambda step: size(step.activation_bytes), wide=True)
    table.add("limited by", lambda step: step.limit, "word")
    table.add("bound", lambda step: duration(step.bound_seconds), total=duration(bound))
    times = [duration(step.kernel_seconds) if step.kernel_seconds else "not timed" for step in table.items]
    table.add("kernel time", times, total=duration(seconds))
    shares = [_roof_share(step.bound_seconds, step.kernel_seconds) for step in table.items]
    table.add("share of roof", shares, total=_roof_share(bound, seconds))
    return table


def _step_notes(network: Network) -> Iterator[str]:
    if reasons := Counter(step.not_timed for step in network.steps if step.not_timed):
        listed = ", ".join(f"{plural(number, 'step')} ({reason})" for reason, number in reasons.items())
        yield f"Not timed: {listed}."
        if network.bound_seconds:
            steps = plural(len(network.steps), "step")
            yield f"The bound of all {steps} is {duration(network.bound_seconds)}."
    for node in network.uncounted:
        yield f"Not counted: {node.name} ({node.operator}): {node.reason}"
    yield from network.notes


def _steps_plot(network: Network) -> Plot:
    bars = [(step.name, step.kernel_seconds, step.bound_seconds or 0) for step in network.steps]
    untimed = [bound for _, seconds, bound in bars if seconds is None]
    if len(bars) > _MAX_NAMED_BARS and untimed:  # the untimed steps share one bar at the end
        bars = [*(bar for bar in bars if bar[1]), (f"{len(untimed)} not timed", None, sum(untimed))]
    series: list[_BarSeries] = [
        ("kernel time", PALE_BLUE, 0.8, [seconds for _, seconds, _ in bars]),
        ("bound", BLUE, 0.4, [bound if seconds else None for _, seconds, bound in bars]),
        ("bound of an untimed step", ORANGE, 0.4, [0 if seconds else bound for _, seconds, bound in bars]),
    ]
    return Plot("", (10, 3.8), partial(_draw_bars, [name for name, _, _ in bars], series))


def _draw_bars(names: Sequence[str], series: Sequence[_BarSeries], plot: Figure) -> None:
    axes = plot.add_subplot()
    for name, colour, width, seconds in series:
        if bars := [(place, value) for place, value in enumerate(seconds) if value]:
            places, heights = zip(*bars, strict=True)
            axes.bar(places, heights, width, color=colour, label=name)
    axes.set_xlim(-1, max(len(names), _MIN_BAR_SLOTS))
    canvas.format_ticks(axes.yaxis, duration)
    axes.grid(axis="y")
    canvas.legend_above(axes, len(series))
    if len(names) > _MAX_NAMED_BARS:
        axes.set_xlabel("step, in running order")
        return
    angle, texts = 90 if len(names) > 30 else 35, [canvas.label(name, 22) for name in names]
    axes.set_xticks(range(len(names)), texts, fontsize=7, rotation=angle, ha="right", rotation_mode="anchor")
    axes.tick_params(axis="x", length=0)
