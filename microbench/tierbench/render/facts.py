"""Describes a run in words: its hardware, its backends, how long it measured, and what was unavailable."""

import re
from collections.abc import Callable, Iterable

from tierbench.host.topology import cpu_list_text
from tierbench.render import text
from tierbench.render.text import duration
from tierbench.results import AcceleratorEntry, Host, Network, Record, Results, Roof
from tierbench.wording import plural
from tierbench_kernels.backend import TF32
from tierbench_kernels.precision import PRECISIONS


def bases(entries: Iterable[Record | Roof | Network]) -> str:
    return " and ".join(dict.fromkeys(entry.basis for entry in entries))


def backend_label(entry: Record | Roof | Network, peers: Iterable[Record | Roof | Network]) -> str:
    """Names the backend, adding its instruction set, device or "simulated" only to tell it from `peers`."""
    peers = list(peers)
    beside_measured = entry.basis == "simulated" and any(peer.basis != "simulated" for peer in peers)
    return _backend_name(entry, peers) + " (simulated)" * beside_measured


def _backend_name(entry: Record | Roof | Network, peers: Iterable[Record | Roof | Network]) -> str:
    if isinstance(entry, Record) and entry.provider:
        return f"{entry.backend} {entry.provider.removesuffix('ExecutionProvider')}"
    variants = {(peer.isa, peer.device) for peer in peers if peer.backend == entry.backend}
    if len({device for _, device in variants}) > 1:
        return entry.device if _device_names_backend(entry) else f"{entry.backend} on {entry.device}"
    return f"{entry.backend}:{entry.isa}" if len(variants) > 1 and entry.isa else entry.backend


def _device_names_backend(entry: Record | Roof | Network) -> bool:
    """Whether the device is named after the backend, as "cuda:0" is after "cuda"."""
    return re.split("[: ]", entry.device)[0] == entry.backend


def backend_labels(records: Iterable[Record]) -> Callable[[Record], str]:
    """Returns a `backend_label` function for these records. Its cost does not grow with their number."""
    peers = {(record.backend, record.isa, record.device): record for record in records}.values()
    return lambda record: backend_label(record, peers)


def placement_text(entry: Record | Roof | Network) -> str:
    """Says where it ran, such as "8 threads, 4 P-cores", or an accelerator's device and name."""
    if entry.accelerator:
        return f"{entry.device}, {entry.accelerator}"
    return ", ".join(filter(None, (plural(entry.threads, "thread"), entry.placement)))


def backend_and_placement(label: str, entry: Record | Network) -> str:
    """Joins a backend's label to where it ran. The label is dropped if the device's name includes it."""
    if entry.accelerator and _device_names_backend(entry):
        return placement_text(entry)
    return f"{entry.backend if entry.accelerator else label}, {placement_text(entry)}"


def precision_order(name: str) -> int:
    return [*PRECISIONS, name].index(name)


def arithmetic_order(name: str) -> float:
    """Sorts like `precision_order`, with TF32 just after fp32."""
    return 0.5 if name == TF32 else precision_order(name)


def _processor_facts(host: Host) -> str:
    """Describes the machine's topology, the CPUs that the run used, and any matrix units without a probe."""
    counts = [(host.sockets, "socket"), *((cores, name) for name, cores in (host.core_types or {}).items())]
    parts = [plural(number, noun) for number, noun in [*counts, (host.numa_nodes, "NUMA node")] if number]
    if host.threads_per_core:
        parts.append(f"{host.threads_per_core}-way SMT" if host.threads_per_core > 1 else "no SMT")
    facts = [", ".join(parts) or "layout unknown", f"CPUs {cpu_list_text(host.cpus)}"]
    if host.matrix_units:
        facts.append(f"no probe for {', '.join(unit.name for unit in host.matrix_units)}")
    return "; ".join(facts)


def absences(results: Results) -> list[str]:
    """Returns a sentence for each kind of backend or power sensor that was unavailable in the run."""
    reasons = {each.spec: each.reason for each in results.backends if not each.available}
    # `tierbench backends` opens each backend with no selector, so it cannot say what is wrong with one.
    selected = {spec: reason for spec, reason in reasons.items() if reason and ":" in spec}
    lines = [f"Not available here: {spec} ({reason.removesuffix('.')})" for spec, reason in selected.items()]
    if missing := ", ".join(spec for spec in reasons if spec not in selected):
        lines.append(f"Not available here: {missing}. `tierbench backends` gives the reason and the fix")
    sources = {" of the CPU" * bool(results.accelerators): results.power_source}
    sources |= {f" of {each.device}": each.power_source for each in results.accelerators}
    lines += [f"No power figures{of}: {each.reason}" for of, each in sources.items() if each and each.reason]
    return [f"{line.removesuffix('.')}." for line in lines]


def _accelerator_facts(entry: AcceleratorEntry) -> str:
    if entry.basis == "simulated":
        return f"{entry.device}: {entry.name}; simulated" + (
            f" for {entry.assumptions}" if entry.assumptions else ""
        )
    shared = ", shared with the CPU" * entry.shares_host_memory
    sizes = (
        f"{text.capacity(entry.memory_bytes)} of memory{shared}, {text.capacity(entry.cache_bytes)} of cache"
    )
    return f"{entry.device}: {entry.name}, {sizes}"


def run_facts(results: Results) -> list[str]:
    if (host := results.host) is None:
        return ["Measured elsewhere"]
    caches = [
        f"{level.name} {'about ' * level.measured}{text.capacity(level.capacity_bytes)}"
        for level in host.caches
    ]
    cut_short = "" if results.complete else "; cut short, so not every output was checked after timing"
    rounds = f"{plural(results.rounds, 'round')} in {duration(results.measured_seconds)}"
    entries: list[Record | Roof] = [*results.records, *results.roofs]
    simulated = any(each.basis == "simulated" and each.samples for each in entries)
    schedules = [rounds] * bool(results.measured_seconds) + ["Simulated cases were timed once"] * simulated
    return [
        ", ".join([host.cpu, plural(host.threads, "thread"), *caches]),
        _processor_facts(host),
        *map(_accelerator_facts, results.accelerators),
        ". ".join(schedules) + cut_short if schedules else "Nothing was timed",
    ]
