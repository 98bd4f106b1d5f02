"""Tables of top-1 and top-5 accuracy, and Pareto fronts of accuracy against latency, throughput or energy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tierbench.features.benchmark.view.network_tables import Cases, network_name
from tierbench.render.tables import Column, Table, bases, filled, grouped, simulation_notes
from tierbench.render.text import duration, energy, rate, score
from tierbench.results import Evaluation, Record
from tierbench.results.statistics import pareto_front
from tierbench.wording import plural


@dataclass(frozen=True)
class Cost:
    name: str
    heading: str
    of: Callable[[Record], float | None]
    show: Callable[[float | None], str]
    maximize: bool = False


LATENCY = Cost("compute latency", "latency", lambda record: record.seconds, duration)
_COSTS = (
    LATENCY,
    Cost("throughput", "inputs/s", Record.throughput, rate, maximize=True),
    Cost(
        "energy per input",
        "per input",
        lambda record: record.power.joules_per_input if record.power else None,
        energy,
    ),
)


@dataclass(frozen=True)
class Contest:
    """Verified records that were evaluated on the same data, and their Pareto front of accuracy and cost."""

    data: Evaluation
    cost: Cost
    records: Sequence[Record]
    front: Sequence[Record]


def contests(records: Sequence[Record]) -> list[Contest]:
    found = []
    for data, members in _by_dataset(records):
        for cost in _COSTS:
            verified = [r for r in members if r.status == "ok" and r.top1 is not None and cost.of(r)]
            for ranked in grouped(verified, _sensor if cost.show is energy else _is_simulated).values():
                if len(ranked) > 1:
                    best = pareto_front(
                        ranked, accuracy=lambda r: r.top1, cost=cost.of, maximize=cost.maximize
                    )
                    found.append(Contest(data, cost, ranked, best))
    return found


def _is_simulated(record: Record) -> object:
    """A simulated time leaves out the host's work, so it never shares a Pareto front with a measured one."""
    return record.basis == "simulated"


def _sensor(record: Record) -> str | None:
    """Only energies from one sensor are comparable. An accelerator has its own, unless a meter covers all."""
    metered = record.power and record.power.basis == "imported"
    return record.device if record.accelerator and not metered else None


def front_table(contest: Contest) -> Table:
    cost, data = contest.cost, contest.data
    rows = [
        (r, [scored(r.top1, r.evaluation.top1_interval if r.evaluation else None), cost.show(cost.of(r))])
        for r in contest.front
    ]
    note = (
        f"Of {len(contest.records)} verified cases on the same {data.inputs:,} inputs, "
        "none beats these in both. "
        "Where the 95% intervals overlap, the order of accuracy is not certain."
    )
    powers = [r.power.basis for r in contest.records if r.power and r.power.basis and cost.show is energy]
    basis = " and ".join(dict.fromkeys([*(record.basis for record in contest.records), *powers]))
    notes = [note, *simulation_notes(contest.records)]
    subject = f"Pareto front of {cost.name} on {data.dataset}"
    return Cases(contest.records).table(subject, ["top-1 %", cost.heading], rows, notes, basis)


def _by_dataset(records: Sequence[Record]) -> list[tuple[Evaluation, list[Record]]]:
    """Groups the records by their evaluation data, since accuracy is comparable only on identical inputs."""
    pairs = [(record.evaluation, record) for record in records if record.evaluation and record.seconds]
    groups = grouped(pairs, lambda pair: (pair[0].digest or pair[0].dataset, pair[0].inputs))
    return [(members[0][0], [record for _, record in members]) for members in groups.values()]


def accuracy_tables(records: Sequence[Record]) -> list[Table]:
    tables = []
    for data, members in _by_dataset(records):
        # Threads and streams do not change the outputs, so cases that differ only in those share a row.
        cases = Cases(members)
        rows = {(network_name(r), cases.backend(r), *_accuracy_cells(r)): r for r in members}
        shown = list(rows.values())
        stated = dict.fromkeys(record.evaluation.preprocessing for record in shown if record.evaluation)
        notes = [
            "In brackets, 95% intervals. Agree: the inputs whose first class is the reference's.",
            f"Preprocessing: {'; '.join(stated).removesuffix('.')}.",
        ]
        columns = [
            Column("network", "name"),
            Column("backend", "word"),
            *map(Column, ("top-1 %", "top-5 %", "agree %")),
        ]
        title = f"Accuracy on {data.dataset}, {plural(data.inputs, 'input')} ({bases(shown)})"
        tables.append(filled(Table(title, columns, list(rows), notes)))
    return tables


def _accuracy_cells(record: Record) -> list[str]:
    data = record.evaluation
    assert data is not None
    top1 = ("inexact: " if record.status == "inexact" else "") + scored(record.top1, data.top1_interval)
    return [top1, scored(record.top5, data.top5_interval), score(data.agreement)]


def scored(share: float | None, interval: tuple[float, float] | None) -> str:
    ends = ["100" if end >= 0.9995 else f"{100 * end:.1f}" for end in interval or ()]
    return score(share) + (f" ({'-'.join(ends)})" if ends else "")
