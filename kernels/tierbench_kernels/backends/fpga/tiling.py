"""Cuts a GEMM or convolution into the engine's jobs. The driver runs these jobs; the cycle model counts them.

A problem is `matrices` products of one shape. A tile is as much of one product's weights as the chip holds.
Each tile is loaded once, and all the rows stream past it, in as many jobs as the DMA's buffers need.
"""

from dataclasses import dataclass

from tierbench_kernels.backend import Capabilities
from tierbench_kernels.backends.fpga.design import Design
from tierbench_kernels.backends.fpga.registers import MAX_COLUMNS, threshold_words
from tierbench_kernels.backends.windows import pads_with_zeros
from tierbench_kernels.precision import ELEMENTS
from tierbench_kernels.problem import ConvProblem, GemmProblem, Problem, as_convolution

BUFFER_BYTES = 4 << 20  # the limit on a job's rows, and on its results; a board has little contiguous memory


def capabilities(design: Design) -> Capabilities:
    """Returns what a design can run. The engine applies thresholds; the host does any other epilogue."""
    return Capabilities(
        precisions=dict.fromkeys(("gemm", "conv"), design.runs),
        fusions=("scale", "bias", "residual", "clip", "quantize", "thresholds"),
        always_exact=True,
    )


@dataclass(frozen=True)
class Tile:
    """Part of one product's weights, with its sizes on chip and on the streams."""

    depth: range
    columns: range
    words: int  # the words in one row or one column
    folds: int  # the number of groups of `pe` columns
    load_bytes: int  # its weights, then its thresholds
    row_bytes: int
    result_bytes: int  # for each row


@dataclass(frozen=True)
class Tiling:
    arithmetic: str
    masked: bool  # whether each row carries a mask that marks its zero padding
    output: str  # the engine's output type: int32, or binary or ternary if it applies thresholds
    matrices: int
    joined_groups: int  # how many of a convolution's groups make one block-diagonal matrix
    rows: int
    job_rows: int  # the rows in each of a tile's jobs, except perhaps the last
    tiles: tuple[Tile, ...]  # the tiles of one matrix
    max_transfer_bytes: int

    @property
    def compares(self) -> bool:
        """Whether the engine itself applies the thresholds."""
        return self.output != "int32"

    @property
    def row_ranges(self) -> list[range]:
        return pieces(self.rows, self.job_rows)

    @property
    def weight_words(self) -> int:
        return self.matrices * sum(tile.words * tile.folds for tile in self.tiles)

    @property
    def threshold_words(self) -> int:
        return self.matrices * sum(tile.folds for tile in self.tiles) if self.compares else 0

    @property
    def load_bytes(self) -> int:
        return self.matrices * sum(tile.load_bytes for tile in self.tiles)


def fits(design: Design, weight_words: int, threshold_pairs: int) -> bool:
    return weight_words <= design.weight_words and threshold_pairs <= threshold_words(design)


def word_bytes(design: Design) -> int:
    """Returns the bytes that a word takes on the stream, where a narrow word takes a whole beat."""
    return max(design.simd, design.stream_bits) // 8


def threshold_bytes(design: Design) -> int:
    return max(64, design.stream_bits) // 8


def pieces(total: int, size: int) -> list[range]:
    return [range(start, min(start + size, total)) for start in range(0, total, size)]


def tile(problem: Problem, design: Design, max_transfer_bytes: int = BUFFER_BYTES) -> Tiling:
    arithmetic = design.arithmetic(problem.precision)
    if arithmetic is None or not isinstance(problem, GemmProblem | ConvProblem):
        raise NotImplementedError(f"fpga: no {problem.precision} {problem.kind} kernel")
    conv = as_convolution(problem)
    joined, arithmetic = _join_groups(conv, design, arithmetic)
    depth, columns = joined * conv.depth, joined * conv.filters // conv.groups
    masked = arithmetic == "binary" and pads_with_zeros(conv)
    lanes, beat_bytes = design.lanes(arithmetic), design.stream_bits // 8
    buffer_bytes = min(max_transfer_bytes, BUFFER_BYTES) // beat_bytes * beat_bytes

    words = _even_piece_size(_ceil(depth, lanes), min(design.row_words, design.weight_words))
    # Thresholds need complete sums, so if the depth is split into several tiles the host applies them.
    has_thresholds = bool(problem.epilogue and problem.epilogue.thresholds) and design.thresholds
    output = problem.output.element.name if has_thresholds and words * lanes >= depth else "int32"
    bits = ELEMENTS[output].bits
    max_folds = min(design.weight_words // words, min(MAX_COLUMNS, 8 * buffer_bytes // bits) // design.pe)
    if output != "int32":
        max_folds = min(max_folds, threshold_words(design))
    folds = _even_piece_size(_ceil(columns, design.pe), max_folds)

    def part(values: range, outputs: range) -> Tile:
        tile_words = _ceil(len(values), lanes)
        vector_bytes = tile_words * word_bytes(design)
        return Tile(
            values,
            outputs,
            tile_words,
            _ceil(len(outputs), design.pe),
            load_bytes=len(outputs) * (vector_bytes + (output != "int32") * threshold_bytes(design)),
            row_bytes=vector_bytes * (1 + masked),
            result_bytes=_ceil(len(outputs) * bits, design.stream_bits) * beat_bytes,
        )

    column_ranges = pieces(columns, folds * design.pe)
    tiles = tuple(
        part(values, outputs) for values in pieces(depth, words * lanes) for outputs in column_ranges
    )
    rows = conv.output.size // conv.filters
    max_rows = min(BUFFER_BYTES // tiles[0].row_bytes, buffer_bytes // tiles[0].result_bytes)
    matrices = problem.batch if isinstance(problem, GemmProblem) else conv.groups // joined
    job_rows = _even_piece_size(rows, max(max_rows, 1))
    return Tiling(arithmetic, masked, output, matrices, joined, rows, job_rows, tiles, buffer_bytes)


def _join_groups(conv: ConvProblem, design: Design, arithmetic: str) -> tuple[int, str]:
    """Returns how many groups to join into one block-diagonal matrix, and the arithmetic that this needs.

    A group with few filters would leave most PEs idle. Joining adds zeros, which binary cannot hold.
    """
    max_joined = design.pe * conv.groups // conv.filters
    joined = max((count for count in range(2, max_joined + 1) if conv.groups % count == 0), default=1)
    with_zeros = design.arithmetic("ternary") if arithmetic == "binary" else arithmetic
    if joined == 1 or with_zeros is None:
        return 1, arithmetic
    separate_words = joined * _ceil(conv.depth, design.lanes(arithmetic))
    worthwhile = _ceil(joined * conv.depth, design.lanes(with_zeros)) <= separate_words
    return (joined, with_zeros) if worthwhile else (1, arithmetic)


def _even_piece_size(total: int, limit: int) -> int:
    """Returns the size that splits `total` most evenly into the fewest pieces of at most `limit`."""
    return _ceil(total, _ceil(total, limit))


def _ceil(count: int, per: int) -> int:
    return -(-count // per)
