"""The tiles of the product kernels. A tile is the part of the output that one thread block computes."""

import dataclasses
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from tierbench_kernels.backends.cuda.gpu import Kernel
from tierbench_kernels.backends.cuda.product_geometry import Geometry, Reading
from tierbench_kernels.backends.cuda.product_operands import ARITHMETIC, FP32, WORD_BYTES, Arithmetic, Panels

# From this architecture on, the compiler emulates the 1-bit instruction with int8.
EMULATING_ARCHITECTURE = 100


@dataclass(frozen=True)
class Tile(ABC):
    rows: int
    columns: int
    efficiency: float  # roughly the fraction of peak throughput that its main loop reaches
    reading: Reading = Reading.ANY
    can_split: bool = False  # whether several blocks can share its K

    def __str__(self) -> str:
        return f"tile {self.rows}x{self.columns}"

    @property
    def threads(self) -> int:
        return 256

    @property
    def stage_words(self) -> int:
        """The words of K that a block loads at once, called a stage. A split is whole stages."""
        return 16

    @property
    def partial_sums(self) -> int:
        """The number of partial sums that a block stores when K is split."""
        return self.rows * self.columns

    @abstractmethod
    def kernel(self, arithmetic: Arithmetic) -> Kernel: ...

    def shared_bytes(self, arithmetic: Arithmetic) -> int:
        """Returns the dynamic shared memory that a block needs."""
        return 0

    def suits(self, geometry: Geometry) -> bool:
        if self.reading == Reading.TAPS_OF_QUADS:
            return geometry.reading <= self.reading
        return self.reading in (Reading.ANY, geometry.reading)

    def count(self, geometry: Geometry) -> int:
        """Returns how many tiles cover the output."""
        per_matrix = math.ceil(geometry.rows / self.rows) * math.ceil(geometry.columns / self.columns)
        return geometry.matrices * geometry.conv.groups * per_matrix


@dataclass(frozen=True)
class FmaTile(Tile):
    def kernel(self, arithmetic: Arithmetic) -> Kernel:
        quads = ("ROW_QUADS", self.rows // 64), ("COLUMN_QUADS", self.columns // 64)
        return Kernel("tiles.cu", "tiled_product", (*quads, ("READING", int(self.reading))))


@dataclass(frozen=True)
class GemvTile(Tile):
    def __str__(self) -> str:
        return f"gemv {self.rows}x{self.columns}"

    def kernel(self, arithmetic: Arithmetic) -> Kernel:
        return Kernel("gemv.cu", "gemv", (("ROWS", self.rows),))

    def suits(self, geometry: Geometry) -> bool:
        few_rows = geometry.rows == 1 if self.rows == 1 else 1 < geometry.rows <= 2 * self.rows
        return geometry.is_flat and geometry.conv.groups == 1 and few_rows


@dataclass(frozen=True)
class MmaTile(Tile):
    """A tile on the tensor cores. kernels/mma_tile.cuh explains its sizes."""

    warps: tuple[int, int, int] = (2, 2, 1)  # down, across, and slices of K
    steps: int = 2
    stages: int = 4
    blocks: int = 1  # the blocks that must fit in a multiprocessor's registers at once
    architectures: tuple[int, int | None] = (80, None)  # the first and the last that it is used on

    def __str__(self) -> str:
        """Returns the tile's name, whose last number is the bytes of K in a stage."""
        return f"tile {self.rows}x{self.columns}x{self.stage_words * WORD_BYTES}"

    @property
    def threads(self) -> int:
        return 32 * math.prod(self.warps)

    @property
    def stage_words(self) -> int:
        return self.warps[2] * self.steps * Panels.STEP_WORDS

    @property
    def partial_sums(self) -> int:
        return self.warps[2] * self.rows * self.columns

    def shared_bytes(self, arithmetic: Arithmetic) -> int:
        down, _, slices = self.warps
        stage_words = self.stage_words * (self.rows + self.columns // arithmetic.weights_per_byte)
        slab_words = slices * down * 16 * (self.columns + 16)
        return WORD_BYTES * max(self.stages * stage_words, slab_words)

    def kernel(self, arithmetic: Arithmetic) -> Kernel:
        macros: dict[str, int | str] = {
            "MATH": arithmetic.name,
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            **dict(zip(("WARPS_DOWN", "WARPS_ACROSS", "SLICES"), self.warps, strict=True)),
            "STEPS": self.steps,
            "STAGES": self.stages,
            "BLOCKS": self.blocks,
            "READING": int(self.reading),
            "SPLITS": int(self.can_split),
            "SHARED_BYTES": self.shared_bytes(arithmetic),
        }
        first_sm, last_sm = max(arithmetic.min_architecture, self.architectures[0]), self.architectures[1]
        if arithmetic.levels and self.rows > 64:  # emulating takes more registers than a large tile leaves
            last_sm = last_sm or EMULATING_ARCHITECTURE - 1
        return Kernel("mma.cu", "mma_product", tuple(macros.items()), first_sm, last_sm)


_FP32_TILES = (
    FmaTile(128, 128, 0.85, Reading.ROWS_OF_QUADS),
    FmaTile(128, 128, 0.83, Reading.TAPS_OF_QUADS),
    FmaTile(128, 64, 0.72),
    FmaTile(64, 64, 0.66, can_split=True),
    GemvTile(1, 32, 0.05, can_split=True),
    GemvTile(4, 32, 0.2, can_split=True),
)
_MMA_TILES = (
    MmaTile(
        128, 256, 0.92, Reading.ROWS_OF_QUADS, warps=(2, 4, 1), steps=4, stages=3, architectures=(80, 90)
    ),
    MmaTile(128, 256, 0.9, Reading.ROWS_OF_QUADS, warps=(2, 4, 1)),
    MmaTile(128, 128, 0.85, Reading.ROWS_OF_QUADS, stages=3, blocks=2),
    MmaTile(128, 128, 0.8, Reading.TAPS_OF_QUADS, stages=3, blocks=2),
    MmaTile(128, 64, 0.65, Reading.TAPS_OF_QUADS, blocks=3),
    MmaTile(64, 64, 0.45, can_split=True, blocks=3),
    MmaTile(16, 32, 0.1, Reading.TAPS_OF_QUADS, can_split=True, warps=(1, 1, 4), blocks=4),
)
# Where registers are short, 128 x 128 takes eight warps in place of four.
_LOW_REGISTER_TILES = tuple(
    dataclasses.replace(tile, warps=(2, 4, 1), stages=4, blocks=1) if tile.columns == 128 else tile
    for tile in _MMA_TILES
    if tile.steps == 2
)
# Turing has no asynchronous copies, so a stage passes through registers on its way to shared memory.
_TURING_TILES = tuple(
    dataclasses.replace(tile, stages=2, architectures=(75, 75)) for tile in _LOW_REGISTER_TILES
)
# Hopper and Blackwell's largest chips widen fp8 to fp16 in registers.
_FP8_TILES = tuple(
    dataclasses.replace(tile, blocks=min(tile.blocks, 2))
    for tile in _LOW_REGISTER_TILES
    if tile.columns <= 128
)
_TILES: dict[Arithmetic, tuple[Tile, ...]] = {FP32: _FP32_TILES, ARITHMETIC["fp8"]: _FP8_TILES}


def tiles(arithmetic: Arithmetic, architecture: int) -> list[Tile]:
    offered = _TILES.get(arithmetic, (*_MMA_TILES, *_TURING_TILES))
    return [tile for tile in offered if tile.kernel(arithmetic).runs_on(architecture)]
