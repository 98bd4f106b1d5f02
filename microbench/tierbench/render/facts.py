"""Describes results in words: the hardware, the backends, and how long they were measured."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

from tierbench.host.topology import cpu_list_text
from tierbench.render.text import capacity, duration
from tierbench.results import Host, Network, Record, Results, Roof
from tierbench.results.machine import UNKNOWN_DEVICE, AcceleratorEntry
from tierbench.results.schema import Decode, ProcessorFigure
from tierbench.wording import listing, plural
from tierbench_kernels.backend import TF32
from tierbench_kernels.precision import PRECISIONS

_Entry: TypeAlias = Record | Roof | Network | Decode | ProcessorFigure
_Case = TypeVar("_Case")
_Namer: TypeAlias = Callable[[_Case], str]


def bases(entries: Iterable[_Entry]) -> str:
    return " and ".join(dict.fromkeys(entry.basis for entry in entries))


def _device_names_backend(entry: _Entry) -> bool:
    """Whether the device is named after the backend, as "cuda:0" is after "cuda"."""
    return re.split("[: ]", entry.device)[0] == entry.backend


def backend_labels(entries: Iterable[_Entry], with_algorithm: bool = False) -> Callable[[_Entry], str]:
    """Returns a function that labels an entry's backend, in just enough detail to tell entries apart."""
    peers = {(entry.backend, entry.isa, entry.device): entry for entry in entries}.values()

    def label(entry: _Entry) -> str:
        variants = {(peer.isa, peer.device) for peer in peers if peer.backend == entry.backend}
        devices = {device for _, device in variants}
        if isinstance(entry, Record) and entry.provider:
            name = f"{entry.backend} {entry.provider.removesuffix('ExecutionProvider')}"
        elif entry.device == UNKNOWN_DEVICE:
            name = f"{entry.backend}:{entry.isa}" if entry.isa else entry.backend
        elif len(devices) > 1 and _device_names_backend(entry):
            name = entry.device
        elif len(devices - {UNKNOWN_DEVICE}) > 1:
            name = f"{entry.backend} on {entry.device}"
        else:
            name = f"{entry.backend}:{entry.isa}" if len(variants) > 1 and entry.isa else entry.backend
        if entry.basis == "simulated" and any(peer.basis != "simulated" for peer in peers):
            name += " (simulated)"
        if with_algorithm and isinstance(entry, Record) and entry.algorithm:
            name += f" {entry.algorithm}"
        return name

    return label


def stack_name(record: Record) -> str:
    """Names the runtime and provider that ran a network on a GPU, and the precision that they computed in."""
    provider = (record.provider or "").partition(":")[0].removesuffix("ExecutionProvider")
    return f"{record.backend} {provider}".rstrip() + f" in {record.precision}"


def placement_text(entry: _Entry) -> str:
    """Says where an entry ran, such as "8 threads, 4 P-cores", or an accelerator's device and name."""
    if not isinstance(entry, ProcessorFigure) and entry.accelerator:
        return f"{entry.device}, {entry.accelerator}"
    return ", ".join(filter(None, (plural(entry.threads, "thread"), entry.placement)))


def backend_and_placement(entry: Record | Roof | Network | Decode, peers: Iterable[_Entry]) -> str:
    """Joins a backend's label to where it ran. The label is dropped if the device's name includes it."""
    if entry.accelerator and _device_names_backend(entry):
        return placement_text(entry)
    return f"{entry.backend if entry.accelerator else backend_labels(peers)(entry)}, {placement_text(entry)}"


def precision_order(name: str) -> int:
    return [*PRECISIONS, name].index(name)


def arithmetic_order(name: str) -> float:
    """Sorts like `precision_order`, with TF32 just after fp32."""
    return 0.5 if name == TF32 else precision_order(name)


def remark_prefix(
    concerned: Sequence[_Case], cases: Sequence[_Case], namers: Sequence[_Namer[_Case]], max_names: int = 3
) -> str:
    """Returns a prefix such as "int8: " for a remark that is about the `concerned` cases, or "" if all are.

    `namers` are ways to name a case, such as by its precision. The first is used that picks out exactly these
    cases with at most `max_names` names. Failing that, it names one case and counts the rest.
    """
    if len(concerned) == len(cases):
        return ""
    for name in namers:
        listed = list(dict.fromkeys(map(name, concerned)))
        if len(listed) <= max_names and len(concerned) == sum(name(case) in listed for case in cases):
            return f"{'; '.join(listed)}: "
    return f"{listing(map(namers[-1], concerned), most=1)}: "


def _processor_facts(host: Host) -> str:
    """Describes the machine's topology, the CPUs that the run used, and any matrix units without a probe."""
    counts = [(host.sockets, "socket"), *((cores, name) for name, cores in (host.core_types or {}).items())]
    parts = [plural(number, noun) for number, noun in [*counts, (host.numa_nodes, "NUMA node")] if number]
    if host.threads_per_core:
        parts.append(f"{host.threads_per_core}-way SMT" if host.threads_per_core > 1 else "no SMT")
    facts = [", ".join(parts) or "layout unknown", f"CPUs {cpu_list_text(host.cpus)}"]
    if unprobed := [unit.name for unit in host.matrix_units or () if not unit.probed]:
        facts.append(f"peak not measured for {', '.join(unprobed)}")
    return "; ".join(facts)


def _accelerator_facts(entry: AcceleratorEntry) -> str:
    if entry.basis == "simulated":
        assumed = f" for {entry.assumptions}" if entry.assumptions else ""
        return f"{entry.device}: {entry.name}; simulated{assumed}"
    shared = ", shared with the CPU" if entry.shares_host_memory else ""
    sizes = f"{capacity(entry.memory_bytes)} of memory{shared}, {capacity(entry.cache_bytes)} of cache"
    return f"{entry.device}: {entry.name}, {sizes}"


def run_facts(results: Results) -> list[str]:
    if (host := results.host) is None:
        return ["Measured elsewhere"]
    caches = [
        f"{each.name} {'about ' * each.measured}{capacity(each.capacity_bytes)}" for each in host.caches
    ]
    cut_short = "" if results.complete else "; cut short, so not every output was checked after timing"
    rounds = f"{plural(results.rounds, 'round')} in {duration(results.measured_seconds)}"
    entries: list[Record | Roof] = [*results.records, *results.roofs]
    simulated = any(each.basis == "simulated" and each.samples for each in entries)
    schedules = [rounds] * bool(results.measured_seconds) + ["Simulated cases were timed once"] * simulated
    return [
        f"{host.cpu}, {plural(host.threads, 'thread')}" + f"; in total {', '.join(caches)}" * bool(caches),
        _processor_facts(host),
        *map(_accelerator_facts, results.accelerators),
        ". ".join(schedules) + cut_short if schedules else "Nothing was timed",
    ]
