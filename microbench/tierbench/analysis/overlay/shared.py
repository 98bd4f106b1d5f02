"""One engine that takes a network's products in turn, as the driver runs them."""

from dataclasses import dataclass

from tierbench.analysis.overlay.products import Product, Workload
from tierbench_kernels.backends.fpga.cycles import Estimate, estimate_network
from tierbench_kernels.backends.fpga.design import Design, Platform
from tierbench_kernels.backends.fpga.tiling import tile


@dataclass(frozen=True)
class Call:
    """All of one product's calls."""

    product: Product
    cycles: int
    busy_cycles: int
    sent_bytes: int
    received_bytes: int
    reloaded_bytes: int  # the weights among those sent
    thresholded: bool  # by the engine, which cannot if it takes the depth in parts
    terms: dict[str, float]  # cycles by what they go on, which add up to `cycles`


@dataclass(frozen=True)
class Shared:
    calls: tuple[Call, ...]
    weight_words: int  # that each PE needs to keep all of the weights
    clock_hz: float

    @property
    def cycles(self) -> int:
        """Of one batch, in a run that follows another."""
        return sum(call.cycles for call in self.calls)

    @property
    def seconds(self) -> float:
        return self.cycles / self.clock_hz

    @property
    def resident(self) -> bool:
        return not any(call.reloaded_bytes for call in self.calls)


def shared_engine(work: Workload, design: Design, platform: Platform) -> Shared:
    """Weights stay on chip if those of the whole network fit."""
    found = estimate_network([each.problem for each in work.products], design, platform)
    calls = (_call(*pair, design) for pair in zip(work.products, found, strict=True))
    return Shared(tuple(calls), sum(each.weight_words for each in found), platform.clock_hz)


def _call(product: Product, found: Estimate, design: Design) -> Call:
    calls, tiling, least = product.calls, tile(product.problem, design), product.least_cycles(design)
    # Where it has no weights, what it loads is activations.
    reloads = product.problem.weights is not None and not found.resident
    return Call(
        product=product,
        cycles=calls * found.cycles,
        busy_cycles=calls * found.busy_cycles,
        sent_bytes=calls * found.sent_bytes,
        received_bytes=calls * found.received_bytes,
        reloaded_bytes=calls * tiling.load_bytes * reloads,
        thresholded=tiling.compares,
        terms={
            "compute": least,
            "lanes": calls * found.busy_cycles - least,
            "reloads": calls * found.load_cycles * reloads,
            "stream": calls * (found.stream_cycles + found.load_cycles * (not reloads)),
            "overhead": calls * found.overhead_cycles,
        },
    )
