"""Shows top-1 and top-5 accuracy, and Pareto fronts of accuracy against latency, throughput or energy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tierbench.features.benchmark.view.networks import Labels
from tierbench.features.benchmark.view.records import network_name
from tierbench.render import canvas
from tierbench.render.canvas import INK, Axes, Figure, Point, legend_entry, precision_colour, series_marker
from tierbench.render.facts import backend_labels, bases, precision_order, simulation_notes
from tierbench.render.sections import Card, Plot, Table, grouped
from tierbench.render.text import duration, energy, rate, score
from tierbench.results import Record
from tierbench.results.schema import Evaluation
from tierbench.results.statistics import pareto_front
from tierbench.wording import plural

_INTERVAL_COLOUR = "#e3ebf8"
_PLOT_KEY = (
    "The named points are the Pareto front, and the pale stripes are their 95% intervals. "
    "A point has the colour of the precision that does most of its work."
)


@dataclass(frozen=True)
class Cost:
    name: str
    of: Callable[[Record], float | None]
    show: Callable[[float | None], str]
    maximize: bool = False


LATENCY = Cost("compute latency", lambda record: record.seconds, duration)
_THROUGHPUT = Cost("inputs/s", Record.throughput, rate, maximize=True)
_ENERGY = Cost("energy per input", lambda r: r.power.joules_per_input if r.power else None, energy)


@dataclass(frozen=True)
class TradeOff:
    """Verified records that were evaluated on the same data, and their Pareto front of accuracy and cost."""

    data: Evaluation
    cost: Cost
    records: Sequence[Record]

    @cached_property
    def front(self) -> Sequence[Record]:
        cost = self.cost
        return pareto_front(self.records, accuracy=lambda r: r.top1, cost=cost.of, maximize=cost.maximize)

    @property
    def accuracy_varies(self) -> bool:
        """If it does not, the front only repeats the fastest row of the table of speeds."""
        return len({record.top1 for record in self.records}) > 1

    def place(self, record: Record) -> Point:
        return self.cost.of(record) or 0, record.top1 or 0


def trade_offs(records: Sequence[Record]) -> Iterator[TradeOff]:
    for data, members in _by_dataset(records):
        for cost in (LATENCY, _THROUGHPUT, _ENERGY):
            verified = [r for r in members if r.status == "ok" and r.top1 is not None and cost.of(r)]
            for ranked in grouped(verified, _sensor if cost is _ENERGY else _is_simulated).values():
                if len(ranked) > 1:
                    yield TradeOff(data, cost, ranked)


def _is_simulated(record: Record) -> object:
    """A simulated time leaves out the host's work, so it never shares a Pareto front with a measured one."""
    return record.basis == "simulated"


def _sensor(record: Record) -> str | None:
    """Only energies from one sensor are comparable. An accelerator has its own, unless a meter covers all."""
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
    stated = dict.fromkeys(record.evaluation.preprocessing for record in rows if record.evaluation)
    title = f"Accuracy on {data.dataset}, {plural(data.inputs, 'input')} ({bases(rows)})"
    table = Table(title, rows, [f"Preprocessing: {'; '.join(stated).removesuffix('.')}."])
    table.add("network", network_name, "name")
    table.add("backend", backend, "word")
    table.add("top-1 % (95% interval)", _top1)
    table.add("top-5 % (95% interval)", _top5)
    table.add("% same as reference", agreement)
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


def front_table(found: TradeOff) -> Table[Record]:
    cost, records = found.cost, found.records
    note = (
        f"Of {len(records)} verified cases on the same {found.data.inputs:,} inputs, none beats these "
        "in both. Where the intervals overlap, the order of accuracy is not certain."
    )
    powers = [r.power.basis for r in records if r.power and r.power.basis and cost is _ENERGY]
    basis = " and ".join(dict.fromkeys([*(record.basis for record in records), *powers]))
    subject = f"Pareto front of {cost.name} on {found.data.dataset}"
    table = Labels(records).table(subject, found.front, [note, *simulation_notes(records)], basis)
    table.add("top-1 % (95% interval)", _top1)
    table.add(cost.name, lambda record: cost.show(cost.of(record)))
    return table


def front_card(found: TradeOff) -> Card:
    table = front_table(found)
    plot = Plot(table.title, (10, 4.6), partial(draw_front, found), [_PLOT_KEY, *table.notes])
    table.title, table.notes, table.folded = "The front in figures", [], True
    return Card("", [plot, table])


def draw_front(found: TradeOff, figure: Figure) -> None:
    axes, labels, records = figure.add_subplot(), Labels(found.records), found.records
    backends = list(dict.fromkeys(map(labels.backend, records)))
    on_front = {record.key for record in found.front}
    series = grouped(records, lambda each: (labels.backend(each), each.precision, each.key in on_front))
    for (backend, precision, leads), members in series.items():
        xs, ys = zip(*map(found.place, members), strict=True)
        marker, colour = series_marker(backends.index(backend)), precision_colour(precision)
        size, alpha = (48, 1) if leads else (24, 0.5)
        axes.scatter(xs, ys, size, colour, marker=marker, alpha=alpha, linewidths=0, zorder=3 + leads)
    xs, ys = zip(*map(found.place, found.front), strict=True)
    axes.step(xs, ys, where="post", color=INK, linewidth=1, zorder=2)
    for record in found.front:
        if record.evaluation and (interval := record.evaluation.top1_interval):
            axes.vlines(found.place(record)[0], *interval, color=_INTERVAL_COLOUR, linewidth=9, zorder=0.4)
    _set_up_axes(axes, found)
    precisions = sorted({record.precision for record in records}, key=precision_order)
    entries = [legend_entry(name, precision_colour(name), linewidth=6) for name in precisions]
    entries += [legend_entry(name, marker=series_marker(index)) for index, name in enumerate(backends)]
    figure.legend(handles=entries, loc="outside upper left", ncols=10, handlelength=1, columnspacing=1.4)
    one_model = len({record.model for record in records}) == 1
    names = [(found.place(r), canvas.label(labels.label(r, with_backend=one_model))) for r in found.front]
    canvas.name_points(axes, names, list(map(found.place, records)), mirrored=found.cost.maximize)


def _set_up_axes(axes: Axes, found: TradeOff) -> None:
    """Leaves room for labels on the empty side of the Pareto front."""
    costs = [found.place(record)[0] for record in found.records]
    tight, roomy = canvas.log_limits(costs, 0.05), canvas.log_limits(costs, 0.3)
    axes.set(xscale="log", xlim=(tight[0], roomy[1]) if found.cost.maximize else (roomy[0], tight[1]))
    low, high = axes.get_ylim()
    axes.set(ylim=(low, high + 0.12 * (high - low)), ylabel="top-1 accuracy")
    axes.set_xlabel(f"{found.cost.name} ({bases(found.records)})")
    canvas.log_ticks(axes.xaxis, found.cost.show)
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%" if 0 <= share <= 1 else "")
    axes.grid()
