"""Lists a product's schedules (an arithmetic, a tile and a split of K) in order of their estimated time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tierbench_kernels.backend import Request
from tierbench_kernels.backends.cuda.gpu import Card, Kernel
from tierbench_kernels.backends.cuda.product_geometry import Geometry
from tierbench_kernels.backends.cuda.product_operands import ARITHMETIC, FP32, INT2_WEIGHTS, Arithmetic
from tierbench_kernels.backends.cuda.product_tiles import EMULATING_ARCHITECTURE, Tile, tiles
from tierbench_kernels.problem import THRESHOLD_LEVELS

# Binary and ternary run on the 1-bit tensor cores, on the int8 ones, or by default on whichever is faster.
AUTO, ON_BITS, ON_INT8 = "auto", "tensor-core", "int8-tensor-core"
ALGORITHMS = dict.fromkeys(THRESHOLD_LEVELS, (AUTO, ON_BITS, ON_INT8))

_MAX_SPLITS = 32
# Narrow weights are multiplied in the top bits of their bytes, so a deeper split's sum could overflow.
_MAX_NARROW_SPLIT_WORDS = (1 << 15) - 256


@dataclass(frozen=True)
class Schedule:
    """Each tile is computed by `splits` blocks, which take `split_words` of K each."""

    geometry: Geometry
    tile: Tile
    split_words: int

    def __str__(self) -> str:
        name = f"{self.geometry.arithmetic.instruction} {self.tile}"
        return name + (f" split-{self.splits}" if self.splits > 1 else "")

    @property
    def splits(self) -> int:
        return math.ceil(self.geometry.depth_words / self.split_words)

    @property
    def kernel(self) -> Kernel:
        return self.tile.kernel(self.geometry.arithmetic)

    def cost(self, card: Card) -> float:
        """Estimates the work of the busiest multiprocessor.

        A lone block counts as 1.3, because the multiprocessor idles at its barriers.
        """
        tile, arithmetic = self.tile, self.geometry.arithmetic
        blocks = max(math.ceil(tile.count(self.geometry) * self.splits / card.multiprocessors), 1.3)
        # The cost of starting, combining splits and storing, in words of K. Tensor cores get through K
        # faster, so it counts for more there.
        overhead_words = (16 if self.splits == 1 else 48 + 2 * self.splits) * (1 if arithmetic == FP32 else 4)
        words = self.split_words * max(arithmetic.levels, 1) + overhead_words
        return blocks * tile.rows * tile.columns * words / tile.efficiency


def split(geometry: Geometry, tile: Tile, parts: int) -> Schedule:
    """Returns the schedule that splits K into at most `parts` parts, each of whole stages."""
    stages = math.ceil(geometry.depth_words / parts / tile.stage_words)
    return Schedule(geometry, tile, stages * tile.stage_words)


def schedules(card: Card, request: Request) -> list[Schedule]:
    """Returns every schedule of a GEMM or a convolution, in order of estimated cost."""
    found = [
        schedule
        for arithmetic in _arithmetics(card, request)
        for tile in tiles(arithmetic, card.architecture)
        if tile.shared_bytes(arithmetic) <= card.shared_bytes
        for schedule in _splits(card, Geometry.of(request.problem, arithmetic), tile)
    ]
    by_name: dict[str, Schedule] = {}  # keeps the faster of two tiles that differ only in their `reading`
    for schedule in sorted(found, key=lambda schedule: schedule.cost(card)):
        by_name.setdefault(str(schedule), schedule)
    return list(by_name.values())


def _arithmetics(card: Card, request: Request) -> tuple[Arithmetic, ...]:
    native = ARITHMETIC[request.problem.precision]
    if not native.levels or request.algorithm == ON_BITS:
        return (native,)
    if request.algorithm == ON_INT8 or card.architecture >= EMULATING_ARCHITECTURE:
        return (INT2_WEIGHTS,)
    return native, INT2_WEIGHTS


def _splits(card: Card, geometry: Geometry, tile: Tile) -> Iterator[Schedule]:
    """Yields the fewest possible splits of K, and those that give each multiprocessor 1, 2 or 4 blocks."""
    min_parts = (
        math.ceil(geometry.depth_words / _MAX_NARROW_SPLIT_WORDS)
        if geometry.arithmetic.weights_per_byte > 1
        else 1
    )
    if not tile.suits(geometry) or (min_parts > 1 and not tile.can_split):
        return
    yield split(geometry, tile, min_parts)
    for blocks in (1, 2, 4) if tile.can_split else ():
        parts = min(blocks * card.multiprocessors // tile.count(geometry), _MAX_SPLITS)
        yield split(geometry, tile, max(parts, min_parts))
