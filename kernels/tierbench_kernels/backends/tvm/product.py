"""The loop nest that both GEMM and convolution use.

The input of a row's step lies at `row_starts[row] + step_starts[step]`. For a convolution those tables hold
the windows and the taps within them, so there is no im2col.
"""

from collections.abc import Callable
from itertools import product as pairs

from tvm import tirx

from tierbench_kernels.backends.tvm.arithmetic import Arithmetic
from tierbench_kernels.backends.tvm.ir import (
    Expr,
    Memory,
    Pointer,
    Size,
    branch,
    let,
    local,
    loop,
    prefetch_to_l2,
    view,
)
from tierbench_kernels.backends.tvm.schedule import Tile

_CACHE_LINE_WORDS = 16


def product(
    op: Arithmetic,
    tile: Tile,
    parallel: bool,
    *,
    source: Pointer,
    weights: Pointer,
    offsets: Pointer,
    target: Pointer,
    row_starts: Pointer,
    row_borders: Pointer,
    step_starts: Pointer,
    groups: Size,
    rows: Size,
    columns: Size,
    steps: Size,
    source_group_stride: Size,
    target_group_stride: Size,
    target_row_stride: Size,
    row_blocks: Size,
    block_steps: Size,
) -> None:
    """Emits the loops.

    For each row block, group and panel, each slice of the weights is multiplied by every tile of the block.

    Results start from `offsets`. Where `op.lacks_zero`, `row_borders` says which set of them a row takes.
    """
    inputs = view(source, op.element if op.lanewise else op.word)
    packed, first_values, output = view(weights, op.word), view(offsets, op.word), view(target, op.word)
    row_start, border, step_start = (view(table, "int64") for table in (row_starts, row_borders, step_starts))
    lanes, width = op.cpu.lanes, tile.vectors * op.cpu.lanes
    step_words = width * op.planes
    panels, tiles = let(tirx.ceildiv(columns, width)), let(tirx.ceildiv(rows, tile.rows))

    with loop(row_blocks * groups * panels, parallel) as task:
        block, panel = let(task // (groups * panels)), let(task % (groups * panels))
        group, column = let(panel // panels), let(panel % panels * width)
        origin = let(group * source_group_stride + (column if op.lanewise else 0))
        first_tile, end_tile = let(block * tiles // row_blocks), let((block + 1) * tiles // row_blocks)

        with loop(tirx.ceildiv(steps, block_steps)) as piece, loop(end_tile - first_tile) as nth:
            first_step, row = let(piece * block_steps), let((first_tile + nth) * tile.rows)
            count = let(tirx.min(block_steps, steps - first_step))
            start = let((panel * steps + first_step) * step_words)
            # A tile's rows past the end read the last row again.
            bases = [let(origin + row_start[tirx.min(row + r, rows - 1)]) for r in range(tile.rows)]
            # The tiles of a block share the prefetching of the next slice, one cache line in each step.
            # It ends with the weights, as each prefetch of a page that is not mapped walks the page tables.
            share = nth % -(-step_words // _CACHE_LINE_WORDS) * _CACHE_LINE_WORDS
            last_start = tirx.max(groups * panels * steps * step_words - count * _CACHE_LINE_WORDS, 0)
            prefetch_start = let(tirx.min(start + count * (step_words + share), last_start))

            sums = local(op.vector, tile.rows * tile.vectors)
            for i in range(tile.rows * tile.vectors):
                sums[i] = op.constant(0)
            with loop(count) as step:
                if tile.prefetch:
                    prefetch_to_l2(packed.address(prefetch_start + step * _CACHE_LINE_WORDS))
                step_offset, at = let(step_start[first_step + step]), let(start + step * step_words)
                for r, v in pairs(range(tile.rows), range(tile.vectors)):
                    left = op.inputs(inputs, bases[r] + step_offset + (v * lanes if op.lanewise else 0))
                    right = [packed[at + plane * width + v * lanes, lanes] for plane in range(op.planes)]
                    sums[r * tile.vectors + v] = op.accumulate(sums[r * tile.vectors + v], left, right)

            corner = let(group * target_group_stride + row * target_row_stride + column)
            valid = let(tirx.min(rows - row, tile.rows)), let(tirx.min(columns - column, width))

            def place(r: Expr) -> Expr:
                return corner + r * target_row_stride

            def offset(r: Expr) -> Expr:
                return panel * width + (border[row + r] if op.lacks_zero else 0)

            with branch(piece == 0) as (first, later):
                with first:
                    _store(op, tile, sums, valid, (first_values, offset), (output, place))
                with later:
                    _store(op, tile, sums, valid, (output, place), (output, place))


_Rows = tuple[Memory, Callable[[Expr], Expr]]  # an array, and where each row of a tile starts in it


def _store(
    op: Arithmetic, tile: Tile, sums: Memory, valid: tuple[Expr, Expr], old: _Rows, new: _Rows
) -> None:
    """Emits new = old + sums for the rows and columns of a tile that lie within the output."""
    (before, old_start), (after, new_start) = old, new
    lanes, width = op.cpu.lanes, tile.vectors * op.cpu.lanes
    with branch(tirx.all(valid[0] == tile.rows, valid[1] == width)) as (whole, ragged):
        with whole:
            for r in range(tile.rows):
                read, write = let(old_start(r)), let(new_start(r))
                for v in range(tile.vectors):
                    total = op.total(sums[r * tile.vectors + v])
                    after[write + v * lanes, lanes] = before[read + v * lanes, lanes] + total
        with ragged:
            totals = local(op.word, tile.rows * width)
            for i in range(tile.rows * tile.vectors):
                totals[i * lanes, lanes] = op.total(sums[i])
            with loop(valid[0]) as r:
                read, write = let(old_start(r)), let(new_start(r))
                with loop(valid[1] // 4) as quad:
                    c = quad * 4
                    after[write + c, 4] = before[read + c, 4] + totals[r * width + c, 4]
                with loop(valid[1] % 4) as rest:
                    c = valid[1] - 1 - rest
                    after[write + c] = before[read + c] + totals[r * width + c]
