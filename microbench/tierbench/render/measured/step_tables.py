"""The table of a network's steps: each one's bound beside its kernel time."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tierbench.render import text
from tierbench.render.tables import Column, Table, backend_label, seated
from tierbench.render.text import UNKNOWN, duration, percent
from tierbench.results import Network, NetworkStep
from tierbench.wording import plural


def network_title(network: Network, peers: Sequence[Network]) -> str:
    retyped = f" as {network.retyped}" if network.retyped else ""
    batch = f", batch {network.batch}" if network.batch > 1 else ""
    where = seated(backend_label(network, peers), network)
    return f"{network.name}{retyped}{batch} on {where}, weights {network.cache}"


def network_share(network: Network) -> float | None:
    if network.timed_bound_seconds is None or network.kernel_seconds is None:
        return None
    return network.timed_bound_seconds / network.kernel_seconds


def steps_table(network: Network, peers: Sequence[Network], slowest: int | None = None) -> Table:
    """Each step's bound beside its kernel time; or only the `slowest` few, though the sums cover all."""
    steps = network.steps
    timed = [step for step in steps if step.kernel_seconds is not None]
    notes = list(network_notes(network))
    if slowest is not None and len(steps) > slowest:
        steps = sorted(timed, key=lambda step: -(step.kernel_seconds or 0))[:slowest]
        notes.insert(0, f"The slowest {len(steps)} of {len(network.steps)} steps; the report has them all.")
    columns = [
        Column("step", "name"),
        Column("kind", "word"),
        Column("precision", "word", wide=True),
        Column("MACs"),
        Column("weights", wide=True),
        Column("activations", wide=True),
        Column("limit", "word"),
        Column("bound"),
        Column("kernel"),
        Column("of roof"),
    ]
    total = [f"sum of {len(timed)} timed", "", "", text.count(sum(step.macs for step in timed)), "", "", ""]
    total += [
        duration(network.timed_bound_seconds),
        duration(network.kernel_seconds),
        percent(network_share(network)),
    ]
    title = f"{network_title(network, peers)} ({network.basis})"
    return Table(title, columns, list(map(_step_row, steps)), notes, total)


def _step_row(step: NetworkStep) -> list[str]:
    share = step.bound_seconds / step.kernel_seconds if step.bound_seconds and step.kernel_seconds else None
    return [
        step.name,
        step.kind,
        step.precision,
        text.count(step.macs),
        text.size(step.weight_bytes),
        text.size(step.activation_bytes),
        step.limit or UNKNOWN,
        duration(step.bound_seconds),
        "not timed" if step.kernel_seconds is None else duration(step.kernel_seconds),
        percent(share),
    ]


def network_notes(network: Network) -> Iterable[str]:
    if reasons := Counter(step.not_timed for step in network.steps if step.not_timed):
        yield (
            "Not timed: "
            + ", ".join(f"{plural(n, 'step')} ({reason})" for reason, n in reasons.items())
            + "."
        )
        yield f"The bound of all {plural(len(network.steps), 'step')} is {duration(network.bound_seconds)}."
    for node in network.uncounted:
        yield f"Not counted: {node.name} ({node.operator}): {node.reason}"
    yield from network.notes
