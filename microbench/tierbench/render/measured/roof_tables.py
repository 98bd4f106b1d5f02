"""The tables of the roofs: those probed, those that libraries set, and how they scale with threads."""

from collections.abc import Sequence

from tierbench.analysis.roofline import ceilings_for, holder_of
from tierbench.render.tables import Column, Table, backend_label, bases, grouped, seating, simulation_notes
from tierbench.render.text import UNKNOWN, figure, percent
from tierbench.results import Roof, ScalingPoint

_MOST_SETS = 4  # side by side, in a terminal of 80 columns


def rate_unit(roof: Roof) -> str:
    return "GOP/s" if roof.kind == "compute" else "GB/s"


def roof_tables(roofs: Sequence[Roof]) -> list[Table]:
    """The probes' roofs, with a column for each backend and set of CPUs; then the libraries'."""
    probed = [roof for roof in roofs if roof.source == "probe"]

    def heading(roof: Roof) -> str:
        return seating(roof) if roof.accelerator else f"{backend_label(roof, probed)}, {seating(roof)}"

    tables = []
    for alike in grouped(probed, lambda roof: (bool(roof.accelerator), roof.basis)).values():
        sets = list(grouped(alike, heading).items())
        tables += [
            _probe_table(dict(sets[start : start + _MOST_SETS]), [] if start else _caveats(alike))
            for start in range(0, len(sets), _MOST_SETS)
        ]
    shown = [roof for roof in roofs if roof.source == "library"]
    return [*tables, _library_table(shown, probed)] if shown else tables


def scaling_tables(points: Sequence[ScalingPoint]) -> list[Table]:
    """One for each backend, with a row for each thread count."""
    tables = []
    for label, members in grouped(points, lambda point: backend_label(point, points)).items():
        curves = grouped(members, lambda point: f"{point.name}, {rate_unit(point)}")
        placed = any(point.placement for point in members)
        columns = [Column("threads"), *([Column("on", "prose")] if placed else [])]
        for title in curves:
            columns += [Column(title), Column("speed-up"), Column("efficiency")]
        rows = []
        for threads, (first, *_) in sorted(grouped(members, lambda point: point.threads).items()):
            row = [f"{threads:,}", *([first.placement or ""] if placed else [])]
            for curve in curves.values():
                row += next((_point_cells(p) for p in curve if p.threads == threads), [UNKNOWN] * 3)
            rows.append(row)
        notes = ["Efficiency is the speed-up over the thread count.", *_faults(members)]
        tables.append(Table(f"Thread scaling of {label} ({bases(members)})", columns, rows, notes))
    return tables


def _probe_table(sets: dict[str, list[Roof]], caveats: Sequence[str]) -> Table:
    roofs = [roof for members in sets.values() for roof in members]
    rows = []
    for (_, name), alike in grouped(roofs, lambda roof: (roof.kind, roof.name)).items():
        cells = [next((_rate_cell(r) for r in members if r in alike), UNKNOWN) for members in sets.values()]
        rows.append([name, rate_unit(alike[0]), *cells, "; ".join(dict.fromkeys(r.variant for r in alike))])
    columns = [Column("roof", "word"), Column("unit", "word"), *map(Column, sets), Column("probe", "prose")]
    return Table(
        f"Roofs ({bases(roofs)})", columns, rows, [*_faults(roofs), *caveats, *simulation_notes(roofs)]
    )


def _library_table(shown: Sequence[Roof], probed: Sequence[Roof]) -> Table:
    columns = [
        Column("roof", "word"),
        Column("on", "prose"),
        Column("GOP/s"),
        Column("the probe"),
        Column("set by", "prose"),
        Column("unprobed unit", "prose"),
    ]
    rows = []
    for roof in shown:
        probe_rate = ceilings_for(probed, holder_of(roof)).ops_per_second.get(roof.name)
        rates = _rate_cell(roof), figure(probe_rate and probe_rate / 1e9)
        source = f"{roof.backend} {roof.variant}"
        rows.append([roof.name, seating(roof), *rates, source, ", ".join(roof.unprobed_units)])
    probers = " and ".join(dict.fromkeys(r.backend for r in probed if r.device in {s.device for s in shown}))
    note = (
        f"Libraries are held to these, and {probers} to its probes. The unit's own peak may be higher still."
    )
    return Table(
        f"Roofs for libraries: the best verified library rate ({bases(shown)})", columns, rows, [note]
    )


def _rate_cell(roof: Roof) -> str:
    return roof.status if roof.work_per_second is None else figure(roof.work_per_second / 1e9)


def _point_cells(point: ScalingPoint) -> list[str]:
    speedup = UNKNOWN if point.speedup is None else f"{figure(point.speedup)}x"
    return [_rate_cell(point), speedup, percent(point.efficiency)]


def _faults(roofs: Sequence[Roof]) -> list[str]:
    return [f"{roof.name} on {seating(roof)} {roof.status}: {roof.reason}" for roof in roofs if roof.reason]


def _caveats(roofs: Sequence[Roof]) -> list[str]:
    def name(roof: Roof) -> str:
        return f"{roof.name} on {roof.device}" if roof.accelerator else roof.name

    return [
        f"{', '.join(dict.fromkeys(map(name, alike)))}: {caveat}"
        for caveat, alike in grouped(roofs, lambda roof: roof.caveat).items()
        if caveat
    ]
