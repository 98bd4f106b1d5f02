"""Shows a fleet's summary, starting with the slow hosts and the unfinished work."""

from tierbench.features.fleet.document import Fleet, FleetHost, Missing
from tierbench.render.sections import Card, Sections, Table, Text, Title
from tierbench.wording import listing, plural

_MAX_CASES = 5


def fleet_view(fleet: Fleet, page: bool) -> Sections:
    done = sum(host.status == "done" for host in fleet.fleet)
    how = "split over" if fleet.sharded else "on"
    extent = f"{fleet.suite} {how} {plural(len(fleet.fleet), 'host')}, of which {done} finished."
    yield Title("Fleet")
    yield Card("", [Text(extent), Text(conclusions(fleet), "conclusion")])
    yield _hosts_table(fleet)
    for host in fleet.outliers:
        table = Table(f"Where {host.host} is slow", host.slow, max_rows=None if page else _MAX_CASES)
        table.add("case", lambda each: each.case, "prose")
        table.add("time vs median host", lambda each: f"{each.ratio:.2f}x")
        yield table
    yield Text(cautions(fleet), "warning")


def conclusions(fleet: Fleet) -> list[str]:
    lines = [
        f"{each.host} is an outlier: slow on {len(each.slow)} of {plural(each.compared, 'case')}, "
        f"taking up to {each.slow[0].ratio:.2f} times as long as the median host of its kind."
        for each in fleet.outliers
    ]
    if fleet.standings and not lines:
        lines.append(f"No outlier among the {len(fleet.standings)} hosts that could be compared.")
    if fleet.complete and fleet.troubled:
        lines.append(
            f"Nothing is missing: the others took over from {listing([h.name for h in fleet.troubled])}."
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
    return [*fleet.warnings, f"The results of {names} have warnings. On {first.name}: {first.warnings[0]}"]


def _hosts_table(fleet: Fleet) -> Table[FleetHost]:
    kinds = list(dict.fromkeys(host.kind for host in fleet.fleet if host.kind))
    notes = [f"Kind {number}: {kind}" if kinds[1:] else kind for number, kind in enumerate(kinds, 1)]
    if fleet.standings:
        notes.append("Time is relative to the median host of the same kind, as the median over shared cases.")
    notes += [f"{host.name}: {why}" for host in fleet.fleet if (why := host.reason or host.first_failure)]
    by_name = {each.host: each for each in fleet.standings}
    speeds = [by_name.get(host.name) for host in fleet.fleet]
    table = Table("Hosts", fleet.fleet, notes)
    table.add("host", lambda host: host.name, "name")
    table.add("kind", lambda host: kinds.index(host.kind) + 1 if host.kind and kinds[1:] else "", "word")
    table.add("status", lambda host: host.status, "word")
    table.add("cases timed", lambda host: host.timed)
    table.add("failed", lambda host: host.failed or "")
    table.add("relative time", [f"{each.ratio:.2f}x" if each else None for each in speeds])
    table.add("slow cases", [f"{len(each.slow)} of {each.compared}" if each else None for each in speeds])
    return table
