"""The designs that a sweep tries, the speed of each, and which of them to build."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tierbench.errors import InputError
from tierbench.features.sweep.document import RESOURCES, Resource, Resources, SweptDesign
from tierbench.graph import Graph
from tierbench.graph.retyping import retype
from tierbench.measure.models import Model
from tierbench.results.statistics import pareto_front
from tierbench.roofline.overlay import Shared, Workload, shared_engine, workload
from tierbench_kernels.backends.fpga.design import LANE_BITS, Design, Platform

TIE = 0.02  # the cycle model cannot tell speeds apart that are closer than this
_DEPTHS = (512, 1024, 2048, 4096, 8192, 16384)  # in words; a block RAM holds at least 512
_BRAM_BITS = 32 * 1024  # without its parity bits
_WEIGHT_SHARE = 0.75  # of the block RAM; rows, thresholds and the DMA need the rest


def exceeded(used: Resources, budget: Resources) -> list[Resource]:
    return [each for each in RESOURCES if used.of(each) > budget.of(each)]


def shares(used: Resources, budget: Resources) -> dict[Resource, float]:
    """The share of each resource that is used. One of which the budget has none is left out."""
    return {each: used.of(each) / budget.of(each) for each in RESOURCES if budget.of(each)}


def chosen(designs: Iterable[SweptDesign], budget: Resources) -> SweptDesign | None:
    """The fastest design that fits or, of those within `TIE` of it, the one that uses least of the chip."""
    fitting = [design for design in designs if not design.exceeds]
    fastest = max((design.inputs_per_second for design in fitting), default=0)
    tied = [design for design in fitting if design.inputs_per_second >= (1 - TIE) * fastest]
    return min(tied, key=lambda design: sum(shares(design.resources, budget).values()), default=None)


def resource_front(designs: Iterable[SweptDesign], resource: Resource) -> list[SweptDesign]:
    """The Pareto front of speed against one resource, smallest design first."""
    return pareto_front(
        designs,
        accuracy=lambda design: design.inputs_per_second,
        cost=lambda design: design.resources.of(resource),
    )


def is_dominated(design: SweptDesign, rivals: Sequence[SweptDesign]) -> bool:
    """Whether a rival is no worse in speed or in any resource, and better in one of them."""

    def costs(each: SweptDesign) -> list[float]:
        return [each.seconds, *map(each.resources.of, RESOURCES)]

    own = costs(design)
    return any(
        other != own and all(theirs <= mine for theirs, mine in zip(other, own, strict=True))
        for other in map(costs, rivals)
    )


@dataclass(frozen=True)
class Variant:
    """The network in one precision, and the arithmetic that it needs."""

    precision: str
    retyped: bool
    work: Workload
    arithmetic: tuple[str, ...]


@dataclass(frozen=True)
class Candidate:
    variant: Variant
    design: Design
    speed: Shared


def variants(model: Model, precisions: Sequence[str]) -> list[Variant]:
    """The network in each precision. By default its own comes first, unchanged, if the overlay can run it."""
    full = Design()
    for name in precisions:
        if not full.arithmetic(name):
            raise InputError(f"--precision: the overlay has no {name!r}; choose from {', '.join(full.runs)}")
    own = [model.precision] if full.arithmetic(model.precision) else []
    found = []
    for name in dict.fromkeys(precisions or [*own, *LANE_BITS]):
        retyped = name != model.precision or bool(workload(model.graph, full).refusal)
        found.append(_variant(retype(model.graph, name) if retyped else model.graph, name, retyped))
    return found


def _variant(graph: Graph, precision: str, retyped: bool) -> Variant:
    full = Design()
    work = workload(graph, full)
    if work.refusal:
        raise InputError(f"{graph.name} in {precision}: {work.refusal}")
    needed = {full.arithmetic(product.problem.precision) for product in work.products}
    arithmetic = tuple(name for name in LANE_BITS if name in needed)
    # It is planned again for the design that is built, which has no other arithmetic.
    return Variant(precision, retyped, workload(graph, Design(precisions=arithmetic)), arithmetic)


def candidates(
    variant: Variant,
    pes: Sequence[int],
    simds: Sequence[int],
    weight_words: Sequence[int],
    platform: Platform,
    brams: float,
) -> Iterator[Candidate]:
    """Yields each size. Without `weight_words`, it has the least memory that ties with the fastest one."""
    for pe, simd in itertools.product(pes, simds):
        array = Design(pe=pe, simd=simd, precisions=variant.arithmetic)
        affordable = [depth for depth in _DEPTHS if pe * simd * depth <= _WEIGHT_SHARE * brams * _BRAM_BITS]
        designs = [replace(array, weight_words=depth) for depth in weight_words or affordable or _DEPTHS[:1]]
        tried = [Candidate(variant, each, shared_engine(variant.work, each, platform)) for each in designs]
        if weight_words:
            yield from tried
        else:
            least = min(each.speed.seconds for each in tried)
            yield next(each for each in tried if (1 - TIE) * each.speed.seconds <= least)
