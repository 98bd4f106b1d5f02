"""Shows a fleet's summary in the terminal, starting with the outliers and the unfinished work."""

from rich.console import Console

from tierbench.features.fleet.document import Fleet, HostSpeed, Missing
from tierbench.render.tables import Column, Table, filled
from tierbench.render.terminal import print_line, print_tables, print_warnings
from tierbench.render.text import UNKNOWN
from tierbench.wording import listing, plural

_MOST_CASES = 5


def print_fleet(fleet: Fleet) -> None:
    console = Console()
    done = sum(host.status == "done" for host in fleet.fleet)
    how = "split over" if fleet.sharded else "on"
    print_line(console, f"{fleet.suite} {how} {plural(len(fleet.fleet), 'host')}, of which {done} finished.")
    for sentence in conclusions(fleet):
        print_line(console, sentence, "bold")
    print_tables(console, fleet_tables(fleet))
    print_warnings(console, cautions(fleet))


def fleet_tables(fleet: Fleet) -> list[Table]:
    return [_hosts_table(fleet), *map(_slow_table, fleet.outliers)]


def conclusions(fleet: Fleet) -> list[str]:
    lines = [
        f"{each.host} is an outlier: slow on {len(each.slow)} of {plural(each.compared, 'case')}, "
        f"taking up to {each.slow[0].ratio:.2f} times as long as like hosts."
        for each in fleet.outliers
    ]
    if fleet.standings and not lines:
        lines.append(f"No outlier among the {len(fleet.standings)} hosts that could be judged.")
    if fleet.complete and fleet.troubled:
        lines.append(
            f"Nothing is missing: the others did without {listing([h.name for h in fleet.troubled])}."
        )
    return lines + [f"Missing: {_missing_text(each)}" for each in fleet.missing]


def _missing_text(missing: Missing) -> str:
    where = f" on {listing(missing.hosts)}" if missing.hosts else ""
    kept = (
        f"Kept the finished rounds of {plural(missing.kept, 'case')}" if missing.kept else "Nothing was timed"
    )
    never = f"; never timed: {listing(missing.cases)}" if missing.cases else ""
    return f"{missing.work}{where}: {missing.reason.removesuffix('.')}. {kept}{never}."


def cautions(fleet: Fleet) -> list[str]:
    warned = [host for host in fleet.fleet if host.warnings]
    if not warned:
        return fleet.warnings
    names, first = listing([host.name for host in warned]), warned[0]
    return [*fleet.warnings, f"The results of {names} carry warnings. On {first.name}: {first.warnings[0]}"]


def _hosts_table(fleet: Fleet) -> Table:
    standings = {standing.host: standing for standing in fleet.standings}
    kinds = list(dict.fromkeys(host.kind for host in fleet.fleet if host.kind))
    rows = []
    for host in fleet.fleet:
        own = standings.get(host.name)
        rows.append(
            [
                host.name,
                str(kinds.index(host.kind) + 1) if host.kind and len(kinds) > 1 else "",
                host.status,
                str(host.timed),
                str(host.failed or ""),
                f"{own.ratio:.2f}x" if own else UNKNOWN,
                f"{len(own.slow)} of {own.compared}" if own else UNKNOWN,
            ]
        )
    columns = [Column("host", "name"), Column("kind", "word"), Column("status", "word")]
    columns += map(Column, ("timed", "failed", "time", "slow on"))
    notes = [f"Kind {number}: {kind}" if kinds[1:] else kind for number, kind in enumerate(kinds, 1)]
    if standings:
        notes.append("Time: against the median like host, as the median over the cases that they share.")
    notes += [f"{host.name}: {why}" for host in fleet.fleet if (why := host.reason or host.first_failure)]
    return filled(Table("Hosts", columns, rows, notes))


def _slow_table(standing: HostSpeed) -> Table:
    rows = [[each.case, f"{each.ratio:.2f}x"] for each in standing.slow[:_MOST_CASES]]
    notes = [f"The summary has all {len(standing.slow)}."] * (len(standing.slow) > _MOST_CASES)
    return Table(f"Where {standing.host} is slow", [Column("case", "prose"), Column("time")], rows, notes)
