"""How the tables and plots of whole networks name their cases, and which cases are rivals."""

from collections.abc import Callable, Iterable, Sequence

from tierbench.render.tables import Column, Table, backend_labels, bases, filled, grouped, seating
from tierbench.render.text import UNKNOWN
from tierbench.results import Record
from tierbench.wording import plural
from tierbench.workload.trained import TRAINED_NAMES

_SETTINGS: dict[str, tuple[Callable[[Record], object], Callable[[Record], str]]] = {  # as a cell, in a title
    "batch": (lambda record: record.batch, lambda record: f"batch {record.batch}"),
    "threads": (lambda record: record.threads, lambda record: plural(record.threads, "thread")),
    "on": (lambda record: record.placement or "", lambda record: record.placement or ""),
    "streams": (
        lambda record: record.streams,
        lambda record: plural(record.streams, "stream") if record.streams > 1 else "",
    ),
}


def network_name(record: Record) -> str:
    return (record.model or record.name) + (f" as {record.retyped}" if record.retyped else "")


def _applies(setting: str, record: Record) -> bool:
    return setting == "batch" or not record.accelerator


class Cases:
    """Names some records as briefly as tells them apart: what all of them share goes in the title."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self.backend = backend_labels(records)
        # By setting, the records to which it applies.
        self._holders = {name: [r for r in records if _applies(name, r)] for name in _SETTINGS}
        self._varied = [
            name for name, (cell, _) in _SETTINGS.items() if len(set(map(cell, self._holders[name]))) > 1
        ]

    def cells(self, record: Record) -> list[str]:
        return [network_name(record), self.backend(record), *self.settings(record)]

    def settings(self, record: Record) -> list[str]:
        return [str(_SETTINGS[name][0](record)) if _applies(name, record) else "" for name in self._varied]

    def label(self, record: Record, with_backend: bool = True) -> str:
        settings = filter(
            None, (_SETTINGS[name][1](record) for name in self._varied if _applies(name, record))
        )
        return ", ".join([network_name(record) + f" on {self.backend(record)}" * with_backend, *settings])

    def title(self, subject: str, basis: str | None = None) -> str:
        shared = [
            say(self._holders[name][0])
            for name, (_, say) in _SETTINGS.items()
            if name not in self._varied and self._holders[name]
        ]
        if names := list(dict.fromkeys(record.accelerator for record in self._records if record.accelerator)):
            shared.append(" and ".join(names))
        return f"{', '.join(filter(None, [subject, *shared]))} ({basis or bases(self._records)})"

    def table(
        self,
        subject: str,
        titles: Sequence[str],
        rows: Iterable[tuple[Record, Sequence[str]]],
        notes: Iterable[str] = (),
        basis: str | None = None,
    ) -> Table:
        columns = [Column("network", "name"), *(Column(name, "word") for name in ("backend", *self._varied))]
        columns += map(Column, titles)
        cells = [[*self.cells(record), *figures] for record, figures in rows]
        return filled(Table(self.title(subject, basis), columns, cells, list(notes)))

    def by_backend(self, subject: str, cell: Callable[[Record], str], notes: Sequence[str]) -> Table:
        """A column for each backend, in which the fastest verified one of each row wins."""
        backends = list(dict.fromkeys(map(self.backend, self._records)))
        keys = [Column("network", "name"), *(Column(name, "word") for name in self._varied)]
        rows, best = [], set()
        for row, members in enumerate(rivalries(self._records)):
            cells = {self.backend(record): cell(record) for record in members}
            first = min(members, key=lambda record: bool(record.accelerator))
            rows.append(
                [network_name(first), *self.settings(first), *(cells.get(b, UNKNOWN) for b in backends)]
            )
            if winner := fastest(members):
                best.add((row, len(keys) + backends.index(self.backend(winner))))
        return Table(self.title(subject), [*keys, *map(Column, backends)], rows, notes, best=frozenset(best))


def rivalries(records: Sequence[Record]) -> list[list[Record]]:
    """The records that differ only in their backend. An accelerator meets those on the most threads."""
    on_cpu = [record for record in records if not record.accelerator]
    widest = seating(max(on_cpu, key=lambda record: (-record.streams, record.threads))) if on_cpu else ""

    def case(record: Record) -> tuple[object, ...]:
        return (
            network_name(record),
            record.problem.get("digest"),
            record.batch,
            widest if record.accelerator else seating(record),
            record.streams,
        )

    return list(grouped(records, case).values())


def fastest(rivals: Sequence[Record]) -> Record | None:
    """None where there is no contest. A simulated time competes only where all are simulated."""
    real = [record for record in rivals if record.basis != "simulated"]
    ranked = [record for record in real or rivals if record.status == "ok"]
    return min(ranked, key=lambda record: record.seconds or 0) if len(ranked) > 1 else None


def whose(some: Sequence[Record], records: Sequence[Record], cases: Cases) -> str:
    """What goes before a remark on some of the records."""
    if len(some) == len(records):
        return ""
    for name in (cases.backend, network_name, lambda r: f"{network_name(r)} on {cases.backend(r)}"):
        names = list(dict.fromkeys(map(name, some)))
        if len(names) <= 3 and len(some) == sum(name(record) in names for record in records):
            return f"{', '.join(names)}: "
    return cases.label(some[0]) + (f" and {len(some) - 1} more" if some[1:] else "") + ": "


def featured(records: Sequence[Record]) -> list[Record]:
    """Those to open with. The shipped family, which has its Pareto front, gives way to any other network."""
    others = [record for record in records if record.model not in TRAINED_NAMES]
    family = {record.model for record in records} & set(TRAINED_NAMES)
    return others if any(record.seconds for record in others) and len(family) > 1 else list(records)
