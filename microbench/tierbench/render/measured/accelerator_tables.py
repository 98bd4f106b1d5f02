"""What concerns an accelerator alone: its state while it was measured, and its links to the host."""

from tierbench.render.tables import Column, Table, bases, filled, grouped, seating
from tierbench.render.text import UNKNOWN, duration, figure, percent
from tierbench.results import DeviceState, Results, Roof


def accelerator_tables(results: Results) -> list[Table]:
    return [table for table in (_links_table(results), _state_table(results)) if table]


def throttling(state: DeviceState | None) -> str:
    if state is None or state.throttled is None:
        return UNKNOWN
    return ", ".join(f"{cause} {percent(share)}" for cause, share in state.throttled.items()) or "never"


def _links_table(results: Results) -> Table | None:
    if not results.links:
        return None
    devices = grouped(results.links, seating)
    rows = [
        [kind, name, *(next((_link_cell(r) for r in own if r in alike), UNKNOWN) for own in devices.values())]
        for (kind, name), alike in grouped(results.links, lambda link: (link.kind, link.name)).items()
    ]
    notes = ["By the host's clock. No kernel's time or bound includes these; system latency does."]
    notes += [
        f"{link.name} on {link.device} {link.status}: {link.reason}" for link in results.links if link.reason
    ]
    columns = [Column("link", "word"), Column("way", "prose"), *map(Column, devices)]
    return Table(f"Between host and device ({bases(results.links)})", columns, rows, notes)


def _link_cell(link: Roof) -> str:
    if link.work_per_second is None:
        return link.status
    if link.kind == "launch":
        return duration(1 / link.work_per_second)
    return f"{figure(link.work_per_second / 1e9)} GB/s"


def _state_table(results: Results) -> Table | None:
    rows = [
        [
            entry.device,
            _megahertz(state.clock_hertz),
            " to ".join(dict.fromkeys(map(_megahertz, state.clock_range_hertz or ()))),
            _megahertz(state.memory_clock_hertz),
            UNKNOWN if state.peak_celsius is None else f"{state.peak_celsius:.0f}",
            throttling(state),
        ]
        for entry in results.accelerators
        if (state := entry.state)
    ]
    if not rows:
        return None
    titles = ["clock, MHz", "range, MHz", "memory, MHz", "peak, deg C"]
    columns = [Column("device", "word"), *map(Column, titles), Column("throttled", "prose")]
    return filled(Table("Clocks and heat, read after each visit (measured)", columns, rows))


def _megahertz(hertz: float | None) -> str:
    return UNKNOWN if hertz is None else f"{hertz / 1e6:,.0f}"
