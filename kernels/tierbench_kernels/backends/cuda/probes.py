"""Calls that measure a card's roofs: arithmetic by precision, and the bandwidth of L2 and of DRAM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tierbench_kernels.backend import TF32, Probe
from tierbench_kernels.backends.cuda.gpu import Argument, Card, Gpu, Kernel, Launch
from tierbench_kernels.precision import Array, narrower_arithmetics

# As in kernels/probes.cu.
_THREADS, _CHAINS, _UNROLL = 256, 8, 16
_SPAN_BYTES = 4 * 16 * _THREADS
_MMA_SUMS, _WGMMA_SUMS = 4, 64  # the sums that one thread holds in one instruction
_FIRST_SUM = 1 << 24  # the bits of the sums' initial value, which is almost zero as a float

_BLOCKS_PER_MULTIPROCESSOR = 16  # several waves, so that none sits idle for long at the end
_L2_PASSES = 256
_MIN_DRAM_BYTES = 512 << 20  # so that starting and stopping take about 2% on the fastest cards


def _kernel(name: str, first_sm: int = 0, last_sm: int | None = None, specific: bool = False) -> Kernel:
    return Kernel(
        "probes.cu", f"probe_{name}", (("LEAST_ARCHITECTURE", first_sm),), first_sm, last_sm, specific
    )


@dataclass(frozen=True)
class Unit:
    """A hardware unit's instruction, and the probe kernel that repeats it."""

    kernel: Kernel
    variant: str
    arithmetic: str
    macs: int  # the MACs of one thread in one iteration
    rounds: int  # the loop's iterations, enough for about a millisecond
    factors: tuple[int, int]  # a word of each operand; every product is 1, so that a sum counts the products
    instructions_per_ternary: int | None = None  # the 1-bit instructions that one ternary product takes


# For each type, a word filled with ones, and how many values the word holds.
_ONES = {
    TF32: (0x3F800000, 1),
    "fp16": (0x3C003C00, 2),
    "bf16": (0x3F803F80, 2),
    "fp8": (0x38383838, 4),
    "int8": (0x01010101, 4),
    "fp4": (0x22222222, 8),
    "binary": (0xFFFFFFFF, 32),
}


def _scalar(name: str, arithmetic: str, macs: int, rounds: int, word: int, cost: int | None = None) -> Unit:
    return Unit(_kernel(name), name, arithmetic, macs * _UNROLL * _CHAINS, rounds, (word, word), cost)


def _tensor(kernel: Kernel, variant: str, arithmetic: str) -> Unit:
    """Describes a tensor core instruction, in which each of a thread's sums takes 8 words of products.

    No sum of fp8 products may pass 2^13, since tensor cores keep only 14 bits of it, and would drop the ones.
    A ternary product takes four 1-bit products, one for each pair of levels.
    """
    word, values = _ONES[arithmetic]
    is_wgmma = "wgmma" in kernel.name
    sums = _WGMMA_SUMS if is_wgmma else _CHAINS * _MMA_SUMS
    rounds = 32 if is_wgmma and arithmetic != "fp8" else 16
    factors = word, 0 if "xor" in kernel.name else word
    macs = _UNROLL * sums * 8 * values
    return Unit(kernel, variant, arithmetic, macs, rounds, factors, 4 if arithmetic == "binary" else None)


UNITS = (
    _scalar("ffma", "fp32", 1, 256, 0x3F800000),
    _scalar("dp4a", "int8", 4, 128, 0x01000000),  # only the top byte, as in the sum
    _scalar("popc", "binary", 32, 32, 0xFFFFFFFF, cost=2),
    _tensor(_kernel("mma_tf32", 80), "mma tf32", TF32),
    _tensor(_kernel("mma_fp16", 75), "mma fp16", "fp16"),
    _tensor(_kernel("mma_bf16", 80), "mma bf16", "bf16"),
    _tensor(_kernel("mma_int8", 75), "mma int8", "int8"),
    # For sm_90 and sm_100 the compiler multiplies fp8 as fp16, once for the whole loop, and leaves only
    # additions to be timed. On sm_120 the block-scaled form is at least as fast.
    _tensor(_kernel("mma_fp8", 89, 89), "mma fp8", "fp8"),
    # Later cards build XOR out of two ANDs, and then AND out of int8 products.
    _tensor(_kernel("mma_xor_popc", 75, 89), "mma 1-bit xor", "binary"),
    _tensor(_kernel("mma_and_popc", 80, 99), "mma 1-bit and", "binary"),
    *(
        _tensor(_kernel(f"wgmma_{name}", 90, 90, specific=True), f"wgmma {name}", name)
        for name in (TF32, "fp16", "bf16", "fp8", "int8")
    ),
    _tensor(_kernel("wgmma_and_popc", 90, 90, specific=True), "wgmma 1-bit and", "binary"),
    _tensor(_kernel("mma_mxfp8", 120, 129, specific=True), "block-scaled mma fp8", "fp8"),
    _tensor(_kernel("mma_mxfp4", 120, 129, specific=True), "block-scaled mma fp4", "fp4"),
)
_READ, _COPY, _FILL = map(_kernel, ("read", "copy", "fill"))
KERNELS = (*(unit.kernel for unit in UNITS), _READ, _COPY, _FILL)


def probes(gpu: Gpu) -> list[Probe]:
    return [*compute_probes(gpu), *bandwidth_probes(gpu)]


def compute_probes(gpu: Gpu, blocks: int | None = None, rounds: int | None = None) -> list[Probe]:
    """Returns a probe of each unit. Each also counts for the narrower precisions that its type can hold."""
    blocks = blocks or gpu.card.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    units = [unit for unit in UNITS if unit.kernel.runs_on(gpu.card.architecture)]
    unavailable = [unit for unit in units if not _try_load(gpu, unit.kernel)]
    probes = []
    for unit in (unit for unit in units if unit not in unavailable):
        repeats, totals = np.int32(rounds or unit.rounds), gpu.allocate(blocks * _THREADS * 4)
        call = gpu.bind([_launch(gpu, unit.kernel, blocks, gpu.constant(_operands(unit)), repeats, totals)])
        ops = 2 * unit.macs * int(repeats) * blocks * _THREADS
        unreached = _unreached(gpu.card, unit, unavailable)
        probe = Probe("compute", unit.arithmetic, call, ops, unit.variant, unreached=unreached)
        probes.append(replace(probe, narrower=narrower_arithmetics(unit.arithmetic)))
        if unit.instructions_per_ternary:
            probes.append(replace(probe, name="ternary", work=ops // unit.instructions_per_ternary))
    return probes


def bandwidth_probes(gpu: Gpu, dram_bytes: int | None = None, l2_passes: int = _L2_PASSES) -> list[Probe]:
    card = gpu.card
    dram_bytes = dram_bytes or min(max(16 * card.l2_bytes, _MIN_DRAM_BYTES), card.memory_bytes // 32)
    spans = dram_bytes // _SPAN_BYTES
    # Only a quarter of L2 is read: where it has two partitions, a line that both read takes room in both.
    l2_spans = min(max(card.l2_bytes // 4 // _SPAN_BYTES, 1), spans)
    source, target = gpu.allocate(spans * _SPAN_BYTES), gpu.allocate(spans * _SPAN_BYTES)
    matches = gpu.constant(np.zeros(1, np.uint32))
    gpu.bind([_launch(gpu, _FILL, spans, source)])()

    def read_probe(name: str, spans: int, passes: int, capacity_bytes: int | None) -> Probe:
        launch = _launch(gpu, _READ, spans * passes, source, np.uint32(spans), np.uint32(1), matches)
        return Probe(
            "bandwidth", name, gpu.bind([launch]), spans * passes * _SPAN_BYTES, "read", capacity_bytes
        )

    copy = gpu.bind([_launch(gpu, _COPY, spans, source, target)])
    return [
        read_probe("L2", l2_spans, l2_passes, card.l2_bytes),
        read_probe("DRAM", spans, 1, None),
        Probe("bandwidth", "DRAM", copy, 2 * spans * _SPAN_BYTES, "copy, read plus written"),
    ]


def _launch(gpu: Gpu, kernel: Kernel, blocks: int, *arguments: Argument) -> Launch:
    gpu.load(kernel)
    return Launch(kernel, (blocks, 1, 1), (_THREADS, 1, 1), arguments)


def _try_load(gpu: Gpu, kernel: Kernel) -> bool:
    """Returns False if a kernel for a GPU after sm_80 fails to load, as an old NVRTC lacks instructions."""
    try:
        gpu.load(kernel)
    except RuntimeError:
        if kernel.min_architecture <= 80:
            raise
        return False
    return True


def _operands(unit: Unit) -> Array:
    """Returns a probe's input: a vector of each factor for each thread, then the sums' initial values.

    Ones switch few transistors, so the card is less likely to throttle below what a real kernel may reach.
    """
    factors = np.repeat(np.array(unit.factors, np.uint32), 4 * _THREADS)
    return np.concatenate([factors, _FIRST_SUM + np.arange(_CHAINS * _MMA_SUMS, dtype=np.uint32)])


def _unreached(card: Card, unit: Unit, unavailable: Sequence[Unit]) -> tuple[str, ...]:
    """Returns the instructions that were not probed, and may be faster than this tensor core probe."""
    if not unit.kernel.min_architecture:
        return ()
    precisions = (unit.arithmetic, *narrower_arithmetics(unit.arithmetic))
    names = [each.variant for each in unavailable if each.arithmetic in precisions]
    return (*names, "tcgen05") if 100 <= card.architecture < 120 else tuple(names)
