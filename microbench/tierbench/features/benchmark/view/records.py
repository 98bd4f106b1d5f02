"""Builds the power table, and the columns and notes that tables of kernels, layers and networks share."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from tierbench.render.facts import backend_labels, placement_text, remark_prefix
from tierbench.render.sections import Section, Table, Text, grouped
from tierbench.render.text import energy, figure, percent
from tierbench.results import Record, Results, Roof
from tierbench.results.machine import PowerSource
from tierbench.results.schema import Power
from tierbench.wording import plural

# Each flag of a record has a short label for a table cell, and a longer text for a note.
_FLAG_TEXTS = {
    "above-roof": ("above its roof", "over 3% faster than the roof allows"),
    "overhead-bound": ("call overhead", "the call itself takes a quarter or more of the time"),
    "direct-ops": (
        "fewer operations",
        "GOP/s counts the direct method's operations, and the bound the fewer that were executed",
    ),
    "library-roof": ("library's roof", "the roof is the rate of a library that beat tierbench's own probe"),
    "not-checkable": ("not checked", "not checked, as the outputs are random or a loop magnifies rounding"),
}
_MOST_REASONS = 3
RecordNamers = Sequence[Callable[[Record], str]]  # ways to name a record in a note, the shortest first


def records_of_tier(results: Results, tier: int) -> list[Record]:
    return [record for record in results.records if record.tier == tier]


def simulation_notes(entries: Sequence[Record | Roof]) -> list[str]:
    assumptions = dict.fromkeys(entry.assumptions for entry in entries if entry.basis == "simulated")
    left_out = "The host's work, such as packing, is not in these figures."
    return [f"Simulated{f' for {each}' if each else ''}. {left_out}" for each in assumptions]


def remarks(
    cases: Sequence[Record], remarks_of: Callable[[Record], Iterable[str | None]], names: RecordNamers
) -> list[str]:
    """Returns each distinct remark once, after the names of the cases that it is about."""
    pairs = [(text, case) for case in cases for text in dict.fromkeys(remarks_of(case)) if text]
    return [
        (remark_prefix([case for _, case in own], cases, names) or "Note: ") + text
        for text, own in grouped(pairs, lambda pair: pair[0]).items()
    ]


def power_sources(results: Results) -> dict[str, PowerSource]:
    """Returns the power sensors. Each key is a phrase that names the device, such as " of the CPU", or ""."""
    sources = {" of the CPU" if results.accelerators else "": results.power_source}
    sources |= {f" of {each.device}": each.power_source for each in results.accelerators}
    return {owner: source for owner, source in sources.items() if source}


def unavailable_notes(results: Results) -> list[str]:
    """Returns a sentence for each kind of backend or power sensor that was unavailable in the run."""
    reasons = {each.spec: each.reason for each in results.backends if not each.available}
    # `tierbench backends` opens each backend with no selector, so it cannot say what is wrong with one.
    with_selector = {spec: reason for spec, reason in reasons.items() if reason and ":" in spec}
    lines = [
        f"Not available here: {spec} ({reason.removesuffix('.')})" for spec, reason in with_selector.items()
    ]
    if missing := ", ".join(spec for spec in reasons if spec not in with_selector):
        lines.append(f"Not available here: {missing}. `tierbench backends` gives the reason and the fix")
    lines += [
        f"No power figures{owner}: {s.reason}" for owner, s in power_sources(results).items() if s.reason
    ]
    return [f"{line.removesuffix('.')}." for line in lines]


def network_name(record: Record) -> str:
    return (record.model or record.name) + (f" as {record.retyped}" if record.retyped else "")


def computed_in(network: Record | None) -> str:
    """Returns a suffix such as " in fp32" if a library did not compute in the model's precision."""
    return f" in {network.precision}" if network and network.model_precision else ""


def flag_labels(record: Record) -> str:
    return ", ".join(_FLAG_TEXTS[flag][0] for flag in record.flags if flag in _FLAG_TEXTS)


def record_notes(
    records: Sequence[Record], names: RecordNamers, flags: Collection[str] = _FLAG_TEXTS
) -> list[str]:
    """Returns notes that explain the records' flags and the assumptions of any simulation."""
    flagged = remarks(
        records, lambda each: [_FLAG_TEXTS[flag][1] for flag in each.flags if flag in flags], names
    )
    return [*flagged, *simulation_notes(records)]


def add_fpga_counter_columns(table: Table[Record], whole: Record | None = None) -> None:
    """Adds columns for the FPGA engine's busy and stalled time. The totals come from the `whole` network."""
    busy, stalled = map(percent, (whole.busy_share, whole.stalled_share)) if whole else ("", "")
    table.add("time multiplying", lambda record: percent(record.busy_share), total=busy)
    table.add("waiting for data", lambda record: percent(record.stalled_share), total=stalled)


def power_table(results: Results, of_networks: bool) -> Section:
    """Tabulates the power of networks, or of roofs and kernels. Without figures, it only says why."""
    entries: list[Record | Roof] = (
        [*records_of_tier(results, 3)] if of_networks else [*results.roofs, *records_of_tier(results, 1)]
    )
    notes = _power_notes([entry.power for entry in entries if entry.power], results)
    rows = [entry for entry in entries if entry.power and entry.power.loaded_watts]
    powers = [entry.power for entry in rows if entry.power]
    if not rows:
        return Text(notes, "note")

    def case(entry: Record | Roof) -> str:
        if isinstance(entry, Roof):
            return f"{entry.name} roof"
        return network_name(entry) if of_networks else f"{entry.name} {entry.arithmetic}"

    def setting(entry: Record | Roof) -> str:
        if isinstance(entry, Roof):
            return placement_text(entry)
        streams = f", {entry.streams} streams" if entry.streams > 1 else ""
        return f"{placement_text(entry)}{streams}, {f'batch {entry.batch}' if of_networks else entry.cache}"

    basis = " and ".join(dict.fromkeys(power.basis for power in powers if power.basis))
    table = Table(f"Power of {'networks' if of_networks else 'roofs and kernels'}", rows, notes)
    table.add("case", case, "name")
    table.add("backend", backend_labels(entries, with_algorithm=True), "word")
    if len(set(map(setting, rows))) > 1:
        table.add("run on", setting, "word")
    else:
        table.title += f", {setting(rows[0])}"
    table.title += f" ({basis})"
    table.add("idle watts", [figure(power.idle_watts) for power in powers])
    table.add("loaded watts", [figure(power.loaded_watts) for power in powers])
    table.add("GOP/s per watt", [figure(power.gops_per_watt) for power in powers])
    if of_networks:
        table.add("energy per input", [energy(power.joules_per_input) for power in powers])
    else:
        joules = [r.power.joules_per_call if r.power and isinstance(r, Record) else None for r in rows]
        table.add("energy per call", map(energy, joules))
    return table


def _power_notes(powers: Sequence[Power], results: Results) -> list[str]:
    """Names the sensors that gave figures, and says why any case has none."""
    sources = power_sources(results)
    lines = [
        f"Power{owner} is from {source.name}, which covers {source.covers}. Idle draw is included."
        for owner, source in sources.items()
        if source.name and any(power.loaded_watts for power in powers)
    ]
    said_elsewhere = {source.reason for source in sources.values()}
    # Each reason from a meter's log has its own timestamps, so there can be many. Only a few are shown.
    reasons = Counter(power.reason for power in powers if power.reason and power.reason not in said_elsewhere)
    for reason, number in reasons.most_common(_MOST_REASONS):
        lines.append(f"No power figures for {plural(number, 'case')}: {reason}")
    if len(reasons) > _MOST_REASONS:
        lines.append("The results file has the other reasons.")
    return lines
