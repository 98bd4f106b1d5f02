"""The tile and block sizes of a product, and the heuristics that choose them without a search."""

from dataclasses import dataclass

from tierbench_kernels.backends.tvm.arithmetic import Arithmetic
from tierbench_kernels.backends.tvm.layout import Layout

MOST_ROWS = 8  # each row takes a general-purpose register for its address
MOST_VECTORS = 4
_SLICE_BYTES = 128 << 10  # a slice of weights stays in L2, beside the next slice and the block's input
_BLOCK_ROWS = 256


@dataclass(frozen=True)
class Tile:
    """The block of sums that stays in registers. Each tile is compiled as its own kernel."""

    rows: int
    vectors: int
    prefetch: bool


@dataclass(frozen=True)
class Schedule:
    tile: Tile
    block_rows: int  # an upper limit; see `blocking`
    block_steps: int  # likewise


def most_rows(op: Arithmetic, vectors: int) -> int:
    """Returns the largest tile height that leaves registers for a step's weights and one row's input."""
    free = op.cpu.registers - op.spare_registers - op.planes * (vectors + 1)
    return min(free // vectors, MOST_ROWS)


def hand_schedule(layout: Layout, op: Arithmetic) -> Schedule:
    """Returns the default schedule.

    Its tile's width depends only on the columns, so that one packing of the weights serves any number of
    rows.
    """
    needed = -(-layout.columns // op.cpu.lanes)
    widths = [v for v in range(1, MOST_VECTORS + 1) if v == 1 or most_rows(op, v) >= 4]
    vectors = _best_tile_size(widths, needed)
    tallest = most_rows(op, vectors)
    rows = 1 if layout.rows == 1 else _best_tile_size(list(range(min(4, tallest), tallest + 1)), layout.rows)
    step_bytes = 4 * op.planes * vectors * op.cpu.lanes
    return Schedule(
        Tile(rows, vectors, rows > 1 and not op.lanewise), _BLOCK_ROWS, _SLICE_BYTES // step_bytes
    )


def _best_tile_size(sizes: list[int], extent: int) -> int:
    """Returns the tile size that covers `extent` at least cost, taking each tile's cost as its size + 0.5."""
    return min(reversed(sizes), key=lambda size: -(-extent // size) * (size + 0.5))


def blocking(schedule: Schedule, layout: Layout, op: Arithmetic, threads: int) -> dict[str, int]:
    """Returns even block sizes within the schedule's limits, with enough blocks to balance the threads."""
    tiles = -(-layout.rows // schedule.tile.rows)
    panels = layout.groups * -(-layout.columns // (schedule.tile.vectors * op.cpu.lanes))
    blocks = min(-(-layout.rows // schedule.block_rows), tiles)
    while blocks < tiles and -(blocks * panels) % threads > blocks * panels / 16:
        blocks += 1
    slices = -(-layout.steps // min(schedule.block_steps, op.longest_run or layout.steps))
    return {"row_blocks": blocks, "block_steps": -(-layout.steps // slices)}
