"""The columns and notes that tables of kernels, layers and networks share."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tierbench.render.facts import power_sources, remarks, simulation_notes
from tierbench.render.sections import Table
from tierbench.render.text import figure, percent
from tierbench.results import Power, Record, Results
from tierbench.wording import plural

# For each flag of a record: a few words for a cell, and a clause for a note.
_FLAGS = {
    "above-roof": ("above its roof", "over 3% faster than the roof allows"),
    "overhead-bound": ("call overhead", "the call itself takes a quarter or more of the time"),
    "direct-ops": (
        "fewer operations",
        "GOP/s counts direct convolution's operations, and the bound the fewer that were executed",
    ),
    "library-roof": (
        "a library's roof",
        "the roof is the best library's rate, as no probe uses the matrix unit",
    ),
    "not-checkable": (
        "not checked",
        "the outputs cannot be checked: they are random, or a loop magnifies rounding",
    ),
}
_MOST_REASONS = 3


def flag_words(record: Record) -> str:
    return ", ".join(_FLAGS[flag][0] for flag in record.flags if flag in _FLAGS)


def record_notes(
    records: Sequence[Record], names: Sequence[Callable[[Record], str]], flags: Collection[str] = _FLAGS
) -> list[str]:
    """Spells out the records' flags and what a simulation assumes. `names` are ways to name a record."""
    flagged = remarks(records, lambda each: [_FLAGS[flag][1] for flag in each.flags if flag in flags], names)
    return [*flagged, *simulation_notes(records)]


def add_engine_columns(table: Table[Record], whole: Record | None = None) -> None:
    """Adds the figures of an FPGA engine's counters. The total is that of the `whole` network."""
    busy, stalled = map(percent, (whole.busy_share, whole.stalled_share)) if whole else ("", "")
    table.add("time multiplying", lambda record: percent(record.busy_share), total=busy)
    table.add("waiting for data", lambda record: percent(record.stalled_share), total=stalled)


def add_power_columns(table: Table[Any], powers: Sequence[Power]) -> None:
    table.add("idle watts", [figure(power.idle_watts) for power in powers])
    table.add("loaded watts", [figure(power.loaded_watts) for power in powers])
    table.add("GOP/s per watt", [figure(power.gops_per_watt) for power in powers])


def power_bases(powers: Sequence[Power]) -> str:
    return " and ".join(dict.fromkeys(power.basis for power in powers if power.basis))


def power_notes(powers: Sequence[Power], results: Results) -> list[str]:
    """Names the sensors that gave figures, and says why any case has none."""
    sources = power_sources(results)
    lines = [
        f"Power{whose} is from {source.name}, which covers {source.covers}. Idle draw is included."
        for whose, source in sources.items()
        if source.name and any(power.loaded_watts for power in powers)
    ]
    said_elsewhere = {source.reason for source in sources.values()}
    # A meter log's reasons all differ in their times, so only a few are given.
    reasons = Counter(power.reason for power in powers if power.reason and power.reason not in said_elsewhere)
    for reason, number in reasons.most_common(_MOST_REASONS):
        lines.append(f"No power figures for {plural(number, 'case')}: {reason}")
    if len(reasons) > _MOST_REASONS:
        lines.append("The results file has the other reasons.")
    return lines
