"""Shows whole networks: latency, throughput, sustained runs, LoadGen's scenarios, and accuracy."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tierbench.features.benchmark.view.records import (
    add_fpga_counter_columns,
    computed_in,
    network_name,
    record_notes,
    remarks,
    simulation_notes,
)
from tierbench.features.benchmark.view.roofs import throttling_text
from tierbench.models.trained import TRAINED_NAMES
from tierbench.render import canvas
from tierbench.render.canvas import ALARM, BLUE, GREY, INK, Axes, Figure, Point
from tierbench.render.facts import backend_labels, bases, placement_text, precision_order, stack_name
from tierbench.render.sections import MOST_PLOTS, Card, Cell, Plot, Section, Table, grouped
from tierbench.render.text import duration, energy, figure, percent, rate, score, size
from tierbench.results import Record
from tierbench.results.schema import Evaluation, Sustained
from tierbench.results.statistics import pareto_front
from tierbench.runtimes.steps import DELEGATED
from tierbench.wording import listing, plural

# Each setting has two formatters: the first for a table cell, and the second for a title.
_FORMATTERS: dict[str, tuple[Callable[[Record], object], Callable[[Record], str]]] = {
    "batch": (lambda record: record.batch, lambda record: f"batch {record.batch}"),
    "threads": (lambda record: record.threads, lambda record: plural(record.threads, "thread")),
    "cores": (lambda record: record.placement or "", lambda record: record.placement or ""),
    "streams": (
        lambda record: record.streams,
        lambda record: plural(record.streams, "stream") if record.streams > 1 else "",
    ),
}
_MOST_HEADLINES = 4
_FEWEST_RUNS_FOR_P99 = 100
_INTERVAL_COLOUR = "#e3ebf8"
_PARETO_CAPTION = (
    "The named points are the Pareto front, and the pale stripes are their 95% intervals. "
    "A point has the colour of the precision that does most of its work."
)


def _applies(setting: str, record: Record) -> bool:
    return setting == "batch" or not record.accelerator


class Labels:
    """Labels records briefly: settings that vary become columns, and shared settings go in the title."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self._backend_label = backend_labels(records)
        self._applicable = {name: [r for r in records if _applies(name, r)] for name in _FORMATTERS}
        self._varied = [
            name for name, (cell, _) in _FORMATTERS.items() if len(set(map(cell, self._applicable[name]))) > 1
        ]
        # Ways to name a record in a note, the shortest first.
        self.names = [
            self.backend,
            network_name,
            lambda r: f"{network_name(r)} on {self.backend(r)}",
            self.label,
        ]

    def backend(self, record: Record) -> str:
        return self._backend_label(record) + computed_in(record)

    def label(self, record: Record, with_backend: bool = True) -> str:
        settings = [_FORMATTERS[name][1](record) for name in self._varied if _applies(name, record)]
        name = f"{network_name(record)} on {self.backend(record)}" if with_backend else network_name(record)
        return ", ".join(filter(None, [name, *settings]))

    def title(self, subject: str, basis: str | None = None) -> str:
        shared = [
            title_text(self._applicable[name][0])
            for name, (_, title_text) in _FORMATTERS.items()
            if name not in self._varied and self._applicable[name]
        ]
        shared.append(" and ".join(dict.fromkeys(r.accelerator for r in self._records if r.accelerator)))
        return f"{', '.join(filter(None, [subject, *shared]))} ({basis or bases(self._records)})"

    def table(
        self,
        subject: str,
        rows: Sequence[Record],
        notes: Iterable[str] = (),
        basis: str | None = None,
        with_backend: bool = True,
    ) -> Table[Record]:
        """Starts a table with the columns that tell its rows apart."""
        table = Table(self.title(subject, basis), rows, notes)
        if with_backend:
            table.add("network", lambda record: Cell(network_name(record), command=record.command), "name")
            table.add("backend", self.backend, "word")
        else:
            table.add("network", network_name, "name")
        for name in self._varied:
            table.add(name, [str(_FORMATTERS[name][0](r)) if _applies(name, r) else "" for r in rows], "word")
        return table


def main_networks(records: Sequence[Record]) -> list[Record]:
    """Returns the records to show first.

    The shipped models are left out if there are several and another model was timed, since they have their
    own Pareto plot.
    """
    others = [record for record in records if record.model not in TRAINED_NAMES]
    shipped = {record.model for record in records} & set(TRAINED_NAMES)
    return others if any(record.seconds for record in others) and len(shipped) > 1 else list(records)


def _group_across_backends(records: Sequence[Record]) -> list[list[Record]]:
    """Groups records that differ only in backend. An accelerator joins the CPU group with most threads."""
    on_cpu = [record for record in records if not record.accelerator]
    most_threads = placement_text(max(on_cpu, key=lambda r: (-r.streams, r.threads))) if on_cpu else ""

    def case(record: Record) -> tuple[object, ...]:
        where = most_threads if record.accelerator else placement_text(record)
        return network_name(record), record.problem.get("digest"), record.batch, where, record.streams

    return list(grouped(records, case).values())


def _fastest(group: Sequence[Record]) -> Record | None:
    """Returns the fastest of two or more verified records. Simulated ones count only if all are simulated."""
    real = [record for record in group if record.basis != "simulated"]
    ranked = [record for record in real or group if record.status == "ok"]
    return min(ranked, key=lambda record: record.seconds or 0) if len(ranked) > 1 else None


def _latency_cell(record: Record, group: Sequence[Record]) -> Cell:
    if record.seconds is None:
        return Cell(record.status)
    prefix = "inexact: " if record.status == "inexact" else ""
    return Cell(prefix + duration(record.seconds), best=record is _fastest(group))


def latency_table(records: Sequence[Record]) -> Table[Record] | None:
    """Returns a table with a column for each backend, and each row's fastest verified one marked."""
    if not any(record.seconds for record in records):
        return None
    labels, groups = Labels(records), _group_across_backends(records)
    simulated = [record for record in records if record.basis == "simulated" and record.seconds]
    notes = [*remarks(records, _fallback_notes, labels.names), *simulation_notes(simulated)]
    if any(record.host_steps for record in simulated):
        notes.append("Nor are the steps that run on the host, which the report names.")
    rows = [min(group, key=lambda record: bool(record.accelerator)) for group in groups]
    table = labels.table("Compute latency", rows, notes, with_backend=False)
    cells = [{labels.backend(record): _latency_cell(record, group) for record in group} for group in groups]
    for backend in dict.fromkeys(map(labels.backend, records)):
        table.add(backend, [row.get(backend) for row in cells])
    return table


def gpu_latency_sentences(records: Sequence[Record]) -> Iterator[str]:
    """Yields a sentence for each GPU and network, with each runtime's verified time, fastest first."""
    on_gpus = [r for r in records if r.accelerator and r.basis == "measured" and r.status == "ok"]
    cases = grouped(on_gpus, lambda r: (r.device, network_name(r), r.problem.get("digest"), r.batch))
    for group in list(cases.values())[:_MOST_HEADLINES]:
        best, *others = sorted(group, key=lambda record: record.seconds or 0)
        network = network_name(best) + f" at batch {best.batch}" * (best.batch > 1)
        rest = ", ".join(f"{duration(record.seconds)} with {stack_name(record)}" for record in others)
        gpu = f"{best.accelerator} ({best.device})"
        yield f"{gpu} runs {network} in {duration(best.seconds)}, with {stack_name(best)}" + (
            f", against {rest}." if rest else "."
        )


def headline_tables(records: Sequence[Record]) -> Iterator[Section | None]:
    """Yields a bar chart of the backends for each of a few networks, or else one table of them all."""
    groups = _group_across_backends([record for record in records if record.seconds])
    if len(groups) > _MOST_HEADLINES and (table := latency_table(records)):
        table.folded = False
        yield table
        return
    for group in groups:
        yield from map(_headline_table, grouped(group, lambda record: record.basis).values())


def _headline_table(group: Sequence[Record]) -> Table[Record]:
    labels, longest = Labels(group), max(record.seconds or 0 for record in group)

    def bar(record: Record) -> Cell:
        length = (record.seconds or 0) / longest
        return Cell(bar=length, dark=length * min(record.roof_share or 0, 1))

    ranked = sorted(group, key=lambda record: (record.status != "ok", record.seconds))
    table = Table(labels.title(network_name(group[0])), ranked, simulation_notes(group))
    table.add("backend", labels.backend, "word")
    table.add("latency", lambda record: _latency_cell(record, group), "headline")
    table.add("dark: the least that the roofs allow", bar, "bar")
    table.add("share of roof", lambda record: percent(record.roof_share))
    table.add("steps that fell back", lambda record: len(record.fallbacks) or "")
    return table


def speed_table(records: Sequence[Record], subject: str = "Latency and throughput") -> Table[Record]:
    groups = _group_across_backends([record for record in records if record.seconds])
    timed = [record for group in groups for record in group]
    labels = Labels(timed)
    notes = [*_speed_notes(timed), *record_notes(timed, labels.names)]
    notes += remarks(timed, lambda record: [*_fallback_notes(record), *record.notes], labels.names)
    table = labels.table(subject, timed, notes)
    table.add("compute latency", [_latency_cell(record, group) for group in groups for record in group])
    table.add("with transfers", lambda record: duration(record.system_seconds))
    for name in ("p50", "p90", "p99"):
        table.add(name, [duration(getattr(record.latency, f"{name}_seconds", None)) for record in timed])
    table.add("inputs/s", lambda record: rate(record.throughput()))
    table.add("GOP/s", lambda record: figure(record.gops))
    table.add("share of roof", lambda record: percent(record.roof_share))
    add_fpga_counter_columns(table)
    table.add("peak memory", lambda record: size(record.peak_memory_bytes))
    return table


def _speed_notes(records: Sequence[Record]) -> Iterator[str]:
    if any(record.system_seconds for record in records):
        yield "The latencies are of an undisturbed run. Transfers convert and copy the inputs and outputs."
    if runs := [record.latency.runs for record in records if record.latency]:
        yield f"Percentiles and inputs/s are as observed, with transfers, over {min(runs):,} or more runs."
        if min(runs) < _FEWEST_RUNS_FOR_P99:
            yield "With under 100 runs, p99 is about the slowest run; raise --budget."
    if not all(record.inputs_per_second for record in records):
        yield "Where a case has no percentiles, its inputs/s follows from its undisturbed latency."


def _fallback_notes(record: Record) -> Iterator[str]:
    if record.basis == "simulated":  # its notes already name the fallbacks, and the work that its time omits
        return
    target = "the CPU" if record.provider or record.device != "cpu" else "native"
    for reason, steps in grouped(record.fallbacks, lambda step: step.reason).items():
        names = listing((step.name for step in steps), most=3)
        where = "" if reason.startswith(DELEGATED) else f" to {target}"
        yield f"{plural(len(steps), 'step')} fell back{where} ({names}): {reason}"


def sustained_table(records: Sequence[Record]) -> Table[Record]:
    records = [record for record in records if record.sustained]
    runs = [record.sustained for record in records if record.sustained]
    settings = {"governor": [run.governor for run in runs], "power mode": [run.power_mode for run in runs]}
    notes, unreadable = [], []
    for name, values in settings.items():
        if any(values):
            notes.append(f"{name.capitalize()}: {'; '.join(dict.fromkeys(filter(None, values)))}.")
        elif not all(record.accelerator for record in records):
            unreadable.append(name)
    if all(run.peak_celsius is None for run in runs):
        unreadable.append("temperature")
    if unreadable:
        notes.append(f"Not readable on this machine: {', '.join(unreadable)}.")

    def temperatures(run: Sustained) -> str:
        readings = [each for each in (run.start_celsius, run.peak_celsius) if each is not None]
        return " to ".join(f"{celsius:.0f}" for celsius in readings)

    def clocks(run: Sustained) -> str:
        gigahertz = [moment.clock_hertz / 1e9 for moment in run.series if moment.clock_hertz]
        return f"{gigahertz[0]:.2f} to {gigahertz[-1]:.2f}" if gigahertz else ""

    table = Labels(records).table("Burst and steady state", records, notes)
    table.add("run for", [duration(run.seconds) for run in runs])
    table.add("burst inputs/s", [rate(run.burst_inputs_per_second) for run in runs])
    table.add("steady inputs/s", [rate(run.steady_inputs_per_second) for run in runs])
    steady_shares = [run.steady_inputs_per_second / run.burst_inputs_per_second for run in runs]
    table.add("share of burst", map(percent, steady_shares))
    table.add("deg C", map(temperatures, runs))
    table.add("GHz", map(clocks, runs))
    table.add("throttled", [throttling_text(run.state) for run in runs])
    return table


def sustained_plots(records: Sequence[Record]) -> Card | None:
    labels = Labels(records)
    plots = [
        Plot(labels.label(record), (4.8, 2.8), partial(_draw_sustained, record.sustained))
        for record in records
        if record.sustained and record.sustained.series
    ]
    title = "Speed over time" + (f", for the first {MOST_PLOTS}" if plots[MOST_PLOTS:] else "")
    return Card(title, plots[:MOST_PLOTS], folded=len(plots) > _MOST_HEADLINES) if plots else None


def _draw_sustained(run: Sustained, plot: Figure) -> None:
    axes = plot.add_subplot()
    times, speeds = zip(*((each.at_seconds, each.inputs_per_second) for each in run.series), strict=True)
    lines = [
        *axes.plot(times, speeds, color=BLUE, linewidth=1.4, label="speed"),
        axes.axhline(run.burst_inputs_per_second, color=GREY, linestyle=":", linewidth=1, label="burst"),
        axes.axhline(run.steady_inputs_per_second, color=GREY, linestyle="--", linewidth=1, label="steady"),
    ]
    top = 1.1 * max(*speeds, run.burst_inputs_per_second)
    axes.set(xlabel="seconds", ylabel="inputs/s", xlim=(0, times[-1]), ylim=(0, top))
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.grid()
    if readings := [(each.at_seconds, each.celsius) for each in run.series if each.celsius is not None]:
        right = axes.twinx()
        lines += right.plot(*zip(*readings, strict=True), color=ALARM, linewidth=1, label="temperature")
        right.set_ylabel("°C", color=ALARM)
    canvas.legend_above(axes, len(lines), handles=lines, columnspacing=1)


def loadgen_tables(records: Sequence[Record]) -> list[Table[Record]]:
    names = dict.fromkeys(run.name for record in records for run in record.scenarios)
    return [_scenario_table(name, records) for name in names]


def _scenario_table(name: str, records: Sequence[Record]) -> Table[Record]:
    driven = [record for record in records for run in record.scenarios if run.name == name]
    runs = [run for record in records for run in record.scenarios if run.name == name]
    labels = Labels(driven)
    reasons = remarks(driven, lambda r: [run.reason for run in r.scenarios if run.name == name], labels.names)
    notes = ["Driven by MLCommons LoadGen. These are not MLPerf results.", *reasons]
    table = labels.table(f"LoadGen's {name} scenario", driven, notes)
    table.add("valid", [{True: "yes", False: "no", None: None}[run.valid] for run in runs])
    for percentile in ("p50", "p90", "p99"):
        table.add(percentile, [duration(getattr(run, f"{percentile}_seconds")) for run in runs])
    table.add("inputs/s", [rate(run.inputs_per_second) for run in runs])
    return table


@dataclass(frozen=True)
class Cost:
    """A metric that is traded against accuracy. Lower is better, unless `maximize` is set."""

    name: str
    value_of: Callable[[Record], float | None]
    format_value: Callable[[float | None], str]
    maximize: bool = False


LATENCY = Cost("compute latency", lambda record: record.seconds, duration)
_THROUGHPUT = Cost("inputs/s", Record.throughput, rate, maximize=True)
_ENERGY = Cost("energy per input", lambda r: r.power.joules_per_input if r.power else None, energy)


@dataclass(frozen=True)
class TradeOff:
    """Holds verified records that were evaluated on the same data, and their accuracy-cost Pareto front."""

    data: Evaluation
    cost: Cost
    records: Sequence[Record]

    @cached_property
    def front(self) -> Sequence[Record]:
        cost = self.cost
        return pareto_front(
            self.records, accuracy=lambda r: r.top1, cost=cost.value_of, maximize=cost.maximize
        )

    @property
    def accuracy_varies(self) -> bool:
        """Whether top-1 accuracies differ. If not, the front only repeats the speed table's fastest row."""
        return len({record.top1 for record in self.records}) > 1

    def point(self, record: Record) -> Point:
        return self.cost.value_of(record) or 0, record.top1 or 0


def trade_offs(records: Sequence[Record]) -> Iterator[TradeOff]:
    for data, members in _by_dataset(records):
        for cost in (LATENCY, _THROUGHPUT, _ENERGY):
            verified = [r for r in members if r.status == "ok" and r.top1 is not None and cost.value_of(r)]
            for ranked in grouped(verified, partial(_cost_source, cost)).values():
                if len(ranked) > 1:
                    yield TradeOff(data, cost, ranked)


def _cost_source(cost: Cost, record: Record) -> str | None:
    """Returns a key for what produced the record's cost. Only records with equal keys share a Pareto front.

    A simulated time is kept apart because it leaves out the host's work. Energy is kept apart by device,
    because an accelerator has its own sensor, unless an external meter covered the whole machine.
    """
    if cost is not _ENERGY:
        return "simulator" if record.basis == "simulated" else None
    metered = record.power and record.power.basis == "imported"
    return record.device if record.accelerator and not metered else None


def _by_dataset(records: Sequence[Record]) -> list[tuple[Evaluation, list[Record]]]:
    """Groups the records by their evaluation data, since accuracy is comparable only on identical inputs."""
    pairs = [(record.evaluation, record) for record in records if record.evaluation and record.seconds]
    groups = grouped(pairs, lambda pair: (pair[0].digest or pair[0].dataset, pair[0].inputs))
    return [(members[0][0], [record for _, record in members]) for members in groups.values()]


def accuracy_tables(records: Sequence[Record]) -> list[Table[Record]]:
    return [_accuracy_table(data, members) for data, members in _by_dataset(records)]


def _accuracy_table(data: Evaluation, records: Sequence[Record]) -> Table[Record]:
    backend = backend_labels(records)

    def agreement(record: Record) -> str:
        return score(record.evaluation.agreement if record.evaluation else None)

    # Threads and streams do not change the outputs, so cases that differ only in those share a row.
    rows = {(network_name(r), backend(r), _top1(r), _top5(r), agreement(r)): r for r in records}.values()
    preprocessings = dict.fromkeys(record.evaluation.preprocessing for record in rows if record.evaluation)
    title = f"Accuracy on {data.dataset}, {plural(data.inputs, 'input')} ({bases(rows)})"
    table = Table(title, rows, [f"Preprocessing: {'; '.join(preprocessings).removesuffix('.')}."])
    table.add("network", network_name, "name")
    table.add("backend", backend, "word")
    table.add("top-1 % (95% interval)", _top1)
    table.add("top-5 % (95% interval)", _top5)
    table.add("% same as ref. model", agreement)
    return table


def _top1(record: Record) -> str:
    prefix = "inexact: " if record.status == "inexact" else ""
    interval = record.evaluation.top1_interval if record.evaluation else None
    return prefix + _with_interval(record.top1, interval)


def _top5(record: Record) -> str:
    return _with_interval(record.top5, record.evaluation.top5_interval if record.evaluation else None)


def _with_interval(share: float | None, interval: tuple[float, float] | None) -> str:
    ends = ["100" if end >= 0.9995 else f"{100 * end:.1f}" for end in interval or ()]
    return score(share) + (f" ({'-'.join(ends)})" if ends else "")


def front_table(trade_off: TradeOff) -> Table[Record]:
    cost, records = trade_off.cost, trade_off.records
    note = (
        f"Of {len(records)} verified cases on the same {trade_off.data.inputs:,} inputs, none beats these "
        "in both. Where the intervals overlap, the order of accuracy is not certain."
    )
    powers = [r.power.basis for r in records if r.power and r.power.basis and cost is _ENERGY]
    basis = " and ".join(dict.fromkeys([*(record.basis for record in records), *powers]))
    subject = f"Pareto front of {cost.name} on {trade_off.data.dataset}"
    table = Labels(records).table(subject, trade_off.front, [note, *simulation_notes(records)], basis)
    table.add("top-1 % (95% interval)", _top1)
    table.add(cost.name, lambda record: cost.format_value(cost.value_of(record)))
    return table


def front_card(trade_off: TradeOff) -> Card:
    table = front_table(trade_off)
    plot = Plot(table.title, (10, 4.6), partial(draw_front, trade_off), [_PARETO_CAPTION, *table.notes])
    table.title, table.notes, table.folded = "The front in figures", [], True
    return Card("", [plot, table])


def draw_front(trade_off: TradeOff, figure: Figure) -> None:
    axes, labels, records = figure.add_subplot(), Labels(trade_off.records), trade_off.records
    backends = dict.fromkeys(map(labels.backend, records))
    markers = {name: canvas.series_marker(index) for index, name in enumerate(backends)}
    on_front = {record.key for record in trade_off.front}
    series = grouped(records, lambda each: (labels.backend(each), each.precision, each.key in on_front))
    for (backend, precision, is_on_front), members in series.items():
        xs, ys = zip(*map(trade_off.point, members), strict=True)
        marker, colour = markers[backend], canvas.precision_colour(precision)
        size, alpha = (48, 1) if is_on_front else (24, 0.5)
        axes.scatter(xs, ys, size, colour, marker=marker, alpha=alpha, linewidths=0, zorder=3 + is_on_front)
    xs, ys = zip(*map(trade_off.point, trade_off.front), strict=True)
    axes.step(xs, ys, where="post", color=INK, linewidth=1, zorder=2)
    for record in trade_off.front:
        if record.evaluation and (interval := record.evaluation.top1_interval):
            axes.vlines(
                trade_off.point(record)[0], *interval, color=_INTERVAL_COLOUR, linewidth=9, zorder=0.4
            )
    _set_up_axes(axes, trade_off)
    precisions = sorted({record.precision for record in records}, key=precision_order)
    entries = [canvas.legend_entry(name, canvas.precision_colour(name), linewidth=6) for name in precisions]
    entries += [canvas.legend_entry(name, marker=marker) for name, marker in markers.items()]
    figure.legend(handles=entries, loc="outside upper left", ncols=10, handlelength=1, columnspacing=1.4)
    one_model = len({record.model for record in records}) == 1
    names = [
        (trade_off.point(r), canvas.label(labels.label(r, with_backend=one_model))) for r in trade_off.front
    ]
    canvas.name_points(axes, names, list(map(trade_off.point, records)), mirrored=trade_off.cost.maximize)


def _set_up_axes(axes: Axes, trade_off: TradeOff) -> None:
    """Leaves room for labels on the empty side of the Pareto front."""
    costs = [trade_off.point(record)[0] for record in trade_off.records]
    tight, roomy = canvas.log_limits(costs, 0.05), canvas.log_limits(costs, 0.3)
    axes.set(xscale="log", xlim=(tight[0], roomy[1]) if trade_off.cost.maximize else (roomy[0], tight[1]))
    low, high = axes.get_ylim()
    axes.set(ylim=(low, high + 0.12 * (high - low)), ylabel="top-1 accuracy")
    axes.set_xlabel(f"{trade_off.cost.name} ({bases(trade_off.records)})")
    canvas.log_ticks(axes.xaxis, trade_off.cost.format_value)
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%" if 0 <= share <= 1 else "")
    axes.grid()
