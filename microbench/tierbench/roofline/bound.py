"""The bound: a time that no implementation can beat, given the work and the device's roofs.

`bound` computes it for one call, and `step_bounds` for each step of a network. Measured roofs and datasheets
are both passed in as `Ceilings`.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tierbench.graph import Graph, Layer, Work
from tierbench.graph.precisions import stored_weights
from tierbench.plan.patterns import fold_padding, internal_tensors
from tierbench.results import Record, Roof
from tierbench.results.costs import CostModel
from tierbench.runtimes import StepFacts
from tierbench_kernels.precision import arithmetics_holding, narrower_arithmetics
from tierbench_kernels.problem import ConvProblem, Problem

ROOF_TOLERANCE = 1.03
WINOGRAD_SIDES = (2, 4)  # the sides of the output patches that Winograd kernels commonly use
_NUMBERED_CACHES = ("L1", "L2", "L3", "L4")


class Level(NamedTuple):
    """One level of the memory hierarchy."""

    name: str
    bytes_per_second: float
    capacity_bytes: int | None  # None for main memory


@dataclass(frozen=True)
class Ceilings:
    """A device's roofs: its peak compute rates and its memory levels."""

    ops_per_second: Mapping[str, float]  # by precision
    levels: tuple[Level, ...]  # nearest first
    libraries: Mapping[str, str] = field(default_factory=dict)  # by precision, the library that set the roof
    on_chip_bytes: int = 0  # memory nearer than the first level, taken to have infinite bandwidth
    probe_rates: Mapping[str, float] = field(default_factory=dict)  # the lower rates that libraries replaced

    @property
    def cache_bytes(self) -> int:
        return self.on_chip_bytes + sum(level.capacity_bytes or 0 for level in self.levels)

    def as_probed(self) -> "Ceilings":
        """Returns the roofs as the probes found them. Cost models scale by these, and bounds never do."""
        rates = {**self.ops_per_second, **self.probe_rates}
        return replace(self, ops_per_second=rates, libraries={}, probe_rates={})

    def raised_by(self, library_roofs: Iterable[Roof]) -> "Ceilings":
        """Raises each compute roof to the best rate of a library, in its precision or one that holds it."""
        rates, libraries = dict(self.ops_per_second), dict(self.libraries)
        probe_rates = dict(self.probe_rates)
        for roof in library_roofs:
            for name in rates.keys() & {roof.name, *narrower_arithmetics(roof.name)}:
                if roof.work_per_second and roof.work_per_second > rates[name]:
                    probe_rates.setdefault(name, rates[name])
                    rates[name], libraries[name] = roof.work_per_second, roof.backend
        return replace(self, ops_per_second=rates, libraries=libraries, probe_rates=probe_rates)

    def scaled(self, factor: float) -> "Ceilings":
        """Returns the highest roofs that `factor` times as many threads could reach.

        DRAM's bandwidth is never scaled down, because fewer threads may still saturate it.
        """
        growth = max(factor, 1)
        levels = tuple(
            Level(name, rate * (factor if capacity else growth), capacity and int(capacity * growth))
            for name, rate, capacity in self.levels
        )
        rates, probe_rates = (
            {precision: rate * factor for precision, rate in each.items()}
            for each in (self.ops_per_second, self.probe_rates)
        )
        return replace(self, ops_per_second=rates, levels=levels, probe_rates=probe_rates)


class BackendKey(NamedTuple):
    """Identifies a backend on one set of CPUs. Roofs, records and cost models are matched by it."""

    device: str
    threads: int
    cpus: tuple[int, ...] | None
    backend: str
    isa: str | None

    def shares_hardware(self, other: "BackendKey") -> bool:
        return (self.device, self.threads, self.cpus) == (other.device, other.threads, other.cpus)


def backend_key(entry: Roof | Record | CostModel) -> BackendKey:
    cpus = None if entry.cpus is None else tuple(entry.cpus)
    return BackendKey(entry.device, entry.threads, cpus, entry.backend, entry.isa)


def ceilings_for(roofs: Iterable[Roof], key: BackendKey) -> Ceilings:
    """Returns the backend's own probed roofs, or if it has none, the highest on the same hardware.

    Where a library beat every probe, its rate is the roof of every backend on that hardware.
    """
    shared = [roof for roof in roofs if backend_key(roof).shares_hardware(key)]
    probed = [roof for roof in shared if roof.source == "probe"]
    chosen = [roof for roof in probed if backend_key(roof) == key] or probed
    compute: dict[str, float] = {}
    levels: dict[str, Level] = {}
    for roof in sorted(chosen, key=lambda roof: roof.work_per_second or 0):
        if roof.work_per_second is None:
            continue
        if roof.kind == "compute":
            compute[roof.name] = roof.work_per_second
        else:
            levels[roof.name] = Level(roof.name, roof.work_per_second, roof.capacity_bytes)
    if any(roof.kind == "bandwidth" and roof.name not in levels for roof in chosen):
        # A level whose probe failed still holds data. Leaving it out would make the bound too long.
        levels = {}
    ceilings = Ceilings(compute, _nearest_first(levels.values()))
    return ceilings.raised_by(roof for roof in shared if roof.source == "library")


def _nearest_first(levels: Iterable[Level]) -> tuple[Level, ...]:
    """Sorts levels by capacity, but keeps L1 to L4 in order, since all the L2s may exceed the L3."""
    by_size = sorted(levels, key=lambda level: level.capacity_bytes or math.inf)
    by_number = iter(sorted(level for level in by_size if level.name in _NUMBERED_CACHES))
    return tuple(next(by_number) if level.name in _NUMBERED_CACHES else level for level in by_size)


class Demand(NamedTuple):
    """The operations and bytes of one call."""

    precision: str
    executed_ops: float
    read_bytes: float  # bytes that the previous call may have left in a cache
    written_bytes: float
    cold_bytes: float = 0  # bytes that must travel to or from main memory


class Bound(NamedTuple):
    seconds: float
    limit: str  # "compute", or the name of a memory level


def bound(demand: Demand, ceilings: Ceilings) -> Bound | None:
    """Returns the longest of the compute time and each level's transfer time, or None if a roof is unknown.

    A level is charged only the bytes that the nearer levels cannot hold, so a working set just over a cache's
    size still runs mostly at that cache's speed. The probes only read, and a core stores while it loads, so
    only the larger of the two directions counts.
    """
    if not ceilings.levels or (demand.executed_ops and demand.precision not in ceilings.ops_per_second):
        return None
    terms = []
    if demand.executed_ops:
        terms.append(Bound(demand.executed_ops / ceilings.ops_per_second[demand.precision], "compute"))
    nearer_bytes = ceilings.on_chip_bytes
    for index, level in enumerate(ceilings.levels):
        read_bytes = demand.cold_bytes + max(0, demand.read_bytes - nearer_bytes)
        moved_bytes = max(read_bytes, demand.written_bytes - nearer_bytes)
        fastest = max(beyond.bytes_per_second for beyond in ceilings.levels[index:])
        terms.append(Bound(moved_bytes / fastest, level.name))
        nearer_bytes += level.capacity_bytes or 0
    return max(terms, key=lambda term: term.seconds)


def above_roof(seconds: float, bound_seconds: float) -> bool:
    return bound_seconds > ROOF_TOLERANCE * seconds


@dataclass(frozen=True)
class StepWork:
    """The operations and bytes of one step of a network, summed over its concurrent streams."""

    layers: tuple[Layer, ...]  # excluding layers that an earlier step already lists
    precision: str
    ops: int
    executed_ops: int
    weight_bytes: int
    read_bytes: int
    written_bytes: int
    repeated_bytes: int = 0  # the part of `weight_bytes` that an earlier step reads too
    observed: bool = False  # whether a library was seen to compute in `precision`
    spilled_bytes: int = 0  # activations that are known to go to or from main memory
    padding_ops: int = 0  # the part of `ops` that multiplies padding

    @property
    def saves_ops(self) -> bool:
        """Whether it saves more operations than skipping the padding would, as causal attention does."""
        return self.executed_ops < self.ops - self.padding_ops

    @property
    def uses_fast_algorithm(self) -> bool:
        """Whether a convolution does so, as by Winograd's algorithm."""
        return self.saves_ops and any(layer.kind == "conv" for layer in self.layers)


def step_works(graph: Graph, steps: Sequence[StepFacts], streams: int) -> list[StepWork]:
    """Returns the work of each step, followed by that of each product that no step lists.

    Our executor reports each step's operations and bytes. A library does not, and may fuse layers, change
    layouts and skip padding freely, so its steps are charged only what no runtime can avoid.
    """
    unlisted = {layer.name: layer for layer in graph.layers}
    pairs = [(step, tuple(unlisted.pop(name) for name in step.layers if name in unlisted)) for step in steps]
    pairs += [(StepFacts("", "", (), ""), (layer,)) for layer in unlisted.values() if layer.macs]
    never_stored, padding_macs = internal_tensors(graph), padding_macs_by_layer(graph)

    def size(reported: int | None, least: int) -> int:
        return streams * (least if reported is None else reported)

    works, seen = [], set[str]()
    for step, layers in pairs:
        products = [layer for layer in layers if layer.macs]
        ops = 2 * sum(layer.macs for layer in products)
        padding_ops = 2 * sum(padding_macs[layer.name] for layer in products)
        weights = {each.name: layer.read_bytes(each) for layer in products for each in stored_weights(layer)}
        weight_bytes = size(step.weight_bytes, sum(weights.values()))
        repeated = sum(weights[name] for name in weights if name in seen) / max(sum(weights.values()), 1)
        seen.update(weights)
        # A product may skip pixels, and a copy may be done in place, so only these must read a whole tensor.
        read = layers[0].inputs[:1] if layers and layers[0].kind in ("pool", "norm") else ()
        written = layers[-1].outputs[:1] if products else ()
        read_bytes, written_bytes = (
            sum(value.dense_bytes for value in values if value.name not in never_stored)
            for values in (read, written)
        )
        works.append(
            StepWork(
                layers=layers,
                precision=step.precision or next((each.precision for each in (*products, *layers)), "fp32"),
                ops=streams * ops,
                executed_ops=size(step.executed_ops, ops - padding_ops) if products else 0,
                weight_bytes=weight_bytes,
                read_bytes=size(step.read_bytes, read_bytes),
                written_bytes=size(step.written_bytes, written_bytes),
                repeated_bytes=round(repeated * weight_bytes),
                observed=step.precision is not None,
                padding_ops=streams * padding_ops,
            )
        )
    return works


def padding_macs_by_layer(graph: Graph) -> dict[str, int]:
    """Returns each layer's MACs on padding, including that of a Pad which a runtime can fold into it."""
    return {layer.name: layer.padding_macs for layer in fold_padding(graph).layers}


def stored_bytes(works: Iterable[StepWork]) -> int:
    """Returns the bytes of the steps' weights, counting shared weights once."""
    return sum(max(work.weight_bytes - work.repeated_bytes, 0) for work in works)


def step_bounds(works: Sequence[StepWork], ceilings: Ceilings, may_widen: bool = False) -> list[Bound | None]:
    """Returns each step's part of the network's bound.

    Any one step may find its weights in the caches, but not every step can. The time that the network must
    wait for main memory is shared among the steps that would wait if their own weights came from there.

    `may_widen` is for a library, which may compute in a wider precision than the layer's. A step then gets
    the highest roof that it might use, unless its real precision was observed.
    """

    def bound_of(work: StepWork, cold_bytes: int) -> Bound | None:
        choices = [work.precision, *(wider_precisions(work.precision) if may_widen else ())]
        if work.observed:  # int4 weights are unpacked for the int8 instructions
            choices = [work.precision, "int8"] if work.precision == "int4-int8" else [work.precision]
        precision = max(choices, key=lambda name: ceilings.ops_per_second.get(name, 0))
        read_bytes = work.read_bytes + work.weight_bytes - cold_bytes
        cold_bytes += work.spilled_bytes
        demand = Demand(precision, work.executed_ops, read_bytes, work.written_bytes, cold_bytes)
        return bound(demand, ceilings)

    warm = [bound_of(work, 0) for work in works]
    if not ceilings.levels or not (stall_seconds := _stall_seconds(works, warm, ceilings)):
        return warm
    cold = [bound_of(work, stored_bytes([work])) for work in works]
    waits = [
        slow.seconds - fast.seconds if slow and fast else 0 for slow, fast in zip(cold, warm, strict=True)
    ]
    share = stall_seconds / (sum(waits) or math.inf)
    return [
        Bound(fast.seconds + share * wait, slow.limit) if fast and slow and wait > 0 else fast
        for fast, slow, wait in zip(warm, cold, waits, strict=True)
    ]


def _stall_seconds(works: Sequence[StepWork], bounds: Sequence[Bound | None], ceilings: Ceilings) -> float:
    """Returns the least time spent waiting for weights, if the caches start full and prefetch perfectly."""
    bytes_per_second = ceilings.levels[-1].bytes_per_second
    cache_seconds = ceilings.cache_bytes / bytes_per_second
    prefetched_seconds, stalled = cache_seconds, 0.0  # cached bytes count as their DRAM transfer time
    for work, own in zip(works, bounds, strict=True):
        prefetched_seconds += own.seconds if own else math.inf
        prefetched_seconds -= (stored_bytes([work]) + work.spilled_bytes) / bytes_per_second
        stalled += max(-prefetched_seconds, 0)
        prefetched_seconds = min(max(prefetched_seconds, 0), cache_seconds)
    return stalled


def total_bound(bounds: Iterable[Bound | None]) -> Bound | None:
    """Returns the sum of the bounds, with the limit that accounts for most of it.

    Returns None if any bound is unknown, or if the sum is zero.
    """
    by_limit: dict[str, float] = defaultdict(float)
    for term in bounds:
        if term is None:
            return None
        by_limit[term.limit] += term.seconds
    seconds = sum(by_limit.values())
    return Bound(seconds, max(by_limit, key=by_limit.__getitem__)) if seconds else None


def wider_precisions(precision: str) -> tuple[str, ...]:
    """Returns the precisions in which a library might run a layer instead of its own."""
    return ("int8", "fp32") if "int8" in arithmetics_holding(precision) else ("fp32",)


def fewest_ops(
    works: Iterable[Work], precisions: Collection[str] = (), sides: Iterable[int] = WINOGRAD_SIDES
) -> int:
    """Returns the total operations with padding skipped, or by Winograd in `precisions` if that is fewer."""

    def macs(problem: Problem) -> int:
        direct_macs = problem.macs - problem.padding_macs
        if isinstance(problem, ConvProblem) and problem.precision in precisions and suits_winograd(problem):
            return min([direct_macs, *(winograd_macs(problem, side) for side in sides)])
        return direct_macs

    return 2 * sum(macs(work.problem) * work.calls for work in works)


def suits_winograd(problem: ConvProblem) -> bool:
    return (problem.kernel, problem.stride, problem.dilation, problem.groups) == ((3, 3), (1, 1), (1, 1), 1)


def winograd_patches(problem: ConvProblem, side: int) -> int:
    return problem.batch * math.prod(-(-size // side) for size in problem.out_size)


def winograd_macs(problem: ConvProblem, side: int) -> int:
    return winograd_patches(problem, side) * (side + 2) ** 2 * problem.channels * problem.filters
