"""Shows whole networks: latency, throughput, sustained runs, LoadGen's scenarios and power."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from tierbench.features.benchmark.view.records import add_engine_columns, network_name, record_notes
from tierbench.features.benchmark.view.roofs import throttling
from tierbench.models.trained import TRAINED_NAMES
from tierbench.render.canvas import ALARM, BLUE, GREY, Figure, legend_above
from tierbench.render.facts import backend_labels, bases, placement_text, remarks, simulation_notes
from tierbench.render.sections import MOST_PLOTS, Card, Cell, Plot, Section, Table, grouped
from tierbench.render.text import duration, figure, percent, rate, size
from tierbench.results import Record
from tierbench.results.schema import Sustained
from tierbench.wording import listing, plural

# How each setting is written in a cell, and in a title.
_SETTINGS: dict[str, tuple[Callable[[Record], object], Callable[[Record], str]]] = {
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


def _applies(setting: str, record: Record) -> bool:
    return setting == "batch" or not record.accelerator


class Labels:
    """Labels records briefly: settings that vary become columns, and shared settings go in the title."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self.backend = backend_labels(records)
        self._applicable = {name: [r for r in records if _applies(name, r)] for name in _SETTINGS}
        self._varied = [
            name for name, (cell, _) in _SETTINGS.items() if len(set(map(cell, self._applicable[name]))) > 1
        ]
        # Ways to name a record in a note, the shortest first.
        self.names = [
            self.backend,
            network_name,
            lambda r: f"{network_name(r)} on {self.backend(r)}",
            self.label,
        ]

    def label(self, record: Record, with_backend: bool = True) -> str:
        settings = [_SETTINGS[name][1](record) for name in self._varied if _applies(name, record)]
        name = f"{network_name(record)} on {self.backend(record)}" if with_backend else network_name(record)
        return ", ".join(filter(None, [name, *settings]))

    def title(self, subject: str, basis: str | None = None) -> str:
        shared = [
            say(self._applicable[name][0])
            for name, (_, say) in _SETTINGS.items()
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
            table.add(name, [str(_SETTINGS[name][0](r)) if _applies(name, r) else "" for r in rows], "word")
        return table


def main_networks(records: Sequence[Record]) -> list[Record]:
    """Returns the records to show first. The shipped models, which have a Pareto plot, give way to others."""
    others = [record for record in records if record.model not in TRAINED_NAMES]
    shipped = {record.model for record in records} & set(TRAINED_NAMES)
    return others if any(record.seconds for record in others) and len(shipped) > 1 else list(records)


def _across_backends(records: Sequence[Record]) -> list[list[Record]]:
    """Groups records that differ only in backend. An accelerator joins the CPU group with most threads."""
    on_cpu = [record for record in records if not record.accelerator]
    widest = placement_text(max(on_cpu, key=lambda r: (-r.streams, r.threads))) if on_cpu else ""

    def case(record: Record) -> tuple[object, ...]:
        where = widest if record.accelerator else placement_text(record)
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
    labels, groups = Labels(records), _across_backends(records)
    simulated = [record for record in records if record.basis == "simulated" and record.seconds]
    notes = [*remarks(records, _fallbacks, labels.names), *simulation_notes(simulated)]
    if any(record.host_steps for record in simulated):
        notes.append("Nor are the steps that run on the host, which the report names.")
    rows = [min(group, key=lambda record: bool(record.accelerator)) for group in groups]
    table = labels.table("Compute latency", rows, notes, with_backend=False)
    cells = [{labels.backend(record): _latency_cell(record, group) for record in group} for group in groups]
    for backend in dict.fromkeys(map(labels.backend, records)):
        table.add(backend, [row.get(backend) for row in cells])
    return table


def headline_tables(records: Sequence[Record]) -> Iterator[Section | None]:
    """Yields a bar chart of the backends for each of a few networks, or else one table of them all."""
    groups = _across_backends([record for record in records if record.seconds])
    if len(groups) > _MOST_HEADLINES:
        yield latency_table(records)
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
    groups = _across_backends([record for record in records if record.seconds])
    timed = [record for group in groups for record in group]
    labels = Labels(timed)
    notes = [*_speed_notes(timed), *record_notes(timed, labels.names)]
    notes += remarks(timed, lambda record: [*_fallbacks(record), *record.notes], labels.names)
    table = labels.table(subject, timed, notes)
    table.add("compute latency", [_latency_cell(record, group) for group in groups for record in group])
    table.add("with transfers", lambda record: duration(record.system_seconds))
    for name in ("p50", "p90", "p99"):
        table.add(name, [duration(getattr(record.latency, f"{name}_seconds", None)) for record in timed])
    table.add("inputs/s", lambda record: rate(record.throughput()))
    table.add("GOP/s", lambda record: figure(record.gops))
    table.add("share of roof", lambda record: percent(record.roof_share))
    add_engine_columns(table)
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


def _fallbacks(record: Record) -> Iterator[str]:
    if record.basis == "simulated":  # its notes already name the fallbacks, and the work that its time omits
        return
    target = "the CPU" if record.provider or record.device != "cpu" else "native"
    for reason, steps in grouped(record.fallbacks, lambda step: step.reason).items():
        names = listing((step.name for step in steps), most=3)
        yield f"{plural(len(steps), 'step')} fell back to {target} ({names}): {reason}"


def sustained_table(records: Sequence[Record]) -> Table[Record]:
    records = [record for record in records if record.sustained]
    runs = [record.sustained for record in records if record.sustained]
    settings = {"governor": [run.governor for run in runs], "power mode": [run.power_mode for run in runs]}
    notes, unread = [], []
    for name, values in settings.items():
        if any(values):
            notes.append(f"{name.capitalize()}: {'; '.join(dict.fromkeys(filter(None, values)))}.")
        elif not all(record.accelerator for record in records):
            unread.append(name)
    if all(run.peak_celsius is None for run in runs):
        unread.append("temperature")
    if unread:
        notes.append(f"Not readable on this machine: {', '.join(unread)}.")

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
    kept = [run.steady_inputs_per_second / run.burst_inputs_per_second for run in runs]
    table.add("share of burst", map(percent, kept))
    table.add("deg C", map(temperatures, runs))
    table.add("GHz", map(clocks, runs))
    table.add("throttled", [throttling(run.state) for run in runs])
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


def _draw_sustained(run: Sustained, canvas: Figure) -> None:
    axes = canvas.add_subplot()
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
    legend_above(axes, len(lines), handles=lines, columnspacing=1)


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
