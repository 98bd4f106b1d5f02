"""Cuts a GEMM or convolution into the engine's jobs. The driver runs these jobs; the cycle model counts them.

A problem is `matrices` products of one shape. A tile is as much of one product's weights as the chip holds.
Each tile is loaded once, and all the rows stream past it, in as many jobs as the DMA's buffers need.
"""

from dataclasses import dataclass

from tierbench_kernels.backend import Capabilities
from tierbench_kernels.backends.fpga.design import Design
from tierbench_kernels.backends.fpga.registers import MOST_COLUMNS, threshold_words
from tierbench_kernels.backends.windows import pads_with_zeros
from tierbench_kernels.precision import ELEMENTS
from tierbench_kernels.problem import ConvProblem, GemmProblem, Problem, as_convolution

BUFFER_BYTES = 4 << 20  # of a job's rows, and of its results: a board has little contiguous memory


def capabilities(design: Design) -> Capabilities:
    """The engine compares thresholds; the host does the rest of an epilogue as it unpacks the sums."""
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
    words: int  # of a row or a column
    folds: int  # groups of PE columns
    load_bytes: int  # its weights, then its thresholds
    row_bytes: int
    result_bytes: int  # for each row


@dataclass(frozen=True)
class Tiling:
    arithmetic: str
    masked: bool  # rows say which of their values are zero padding
    output: str  # of the engine: int32, or what its thresholds give
    matrices: int
    joined_groups: int  # of a convolution, which make one block-diagonal matrix
    rows: int
    job_rows: int  # in every job of a tile but its last
    tiles: tuple[Tile, ...]  # of each matrix
    most_transfer_bytes: int

    @property
    def compares(self) -> bool:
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


def fits(design: Design, weight_words: int, thresholds: int) -> bool:
    return weight_words <= design.weight_words and thresholds <= threshold_words(design)


def word_bytes(design: Design) -> int:
    """On the stream, where a narrow word takes a whole beat."""
    return max(design.simd, design.stream_bits) // 8


def threshold_bytes(design: Design) -> int:
    return max(64, design.stream_bits) // 8


def pieces(total: int, size: int) -> list[range]:
    return [range(start, min(start + size, total)) for start in range(0, total, size)]


def tile(problem: Problem, design: Design, most_transfer_bytes: int = BUFFER_BYTES) -> Tiling:
    arithmetic = design.arithmetic(problem.precision)
    if arithmetic is None or not isinstance(problem, GemmProblem | ConvProblem):
        raise NotImplementedError(f"fpga: no {problem.precision} {problem.kind} kernel")
    conv = as_convolution(problem)
    joined, arithmetic = _join_groups(conv, design, arithmetic)
    depth, columns = joined * conv.depth, joined * conv.filters // conv.groups
    masked = arithmetic == "binary" and pads_with_zeros(conv)
    lanes, beat_bytes = design.lanes(arithmetic), design.stream_bits // 8
    buffer_bytes = min(most_transfer_bytes, BUFFER_BYTES) // beat_bytes * beat_bytes

    words = _even_share(_ceil(depth, lanes), min(design.row_words, design.weight_words))
    # Partial sums cannot be compared, so a depth that is cut leaves its thresholds to the host.
    compares = bool(problem.epilogue and problem.epilogue.thresholds) and design.thresholds
    output = problem.output.element.name if compares and words * lanes >= depth else "int32"
    bits = ELEMENTS[output].bits
    most_folds = min(design.weight_words // words, min(MOST_COLUMNS, 8 * buffer_bytes // bits) // design.pe)
    if output != "int32":
        most_folds = min(most_folds, threshold_words(design))
    folds = _even_share(_ceil(columns, design.pe), most_folds)

    def part(values: range, outputs: range) -> Tile:
        length = _ceil(len(values), lanes)
        vector_bytes = length * word_bytes(design)
        return Tile(
            values,
            outputs,
            length,
            _ceil(len(outputs), design.pe),
            load_bytes=len(outputs) * (vector_bytes + (output != "int32") * threshold_bytes(design)),
            row_bytes=vector_bytes * (1 + masked),
            result_bytes=_ceil(len(outputs) * bits, design.stream_bits) * beat_bytes,
        )

    across = pieces(columns, folds * design.pe)
    tiles = tuple(part(values, outputs) for values in pieces(depth, words * lanes) for outputs in across)
    rows = conv.output.size // conv.filters
    most_rows = min(BUFFER_BYTES // tiles[0].row_bytes, buffer_bytes // tiles[0].result_bytes)
    matrices = problem.batch if isinstance(problem, GemmProblem) else conv.groups // joined
    job_rows = _even_share(rows, max(most_rows, 1))
    return Tiling(arithmetic, masked, output, matrices, joined, rows, job_rows, tiles, buffer_bytes)


def _join_groups(conv: ConvProblem, design: Design, arithmetic: str) -> tuple[int, str]:
    """A group of few filters leaves most PEs idle, so several share a matrix, with zeros between them."""
    most = design.pe * conv.groups // conv.filters
    joined = max((count for count in range(2, most + 1) if conv.groups % count == 0), default=1)
    with_zeros = design.arithmetic("ternary") if arithmetic == "binary" else arithmetic
    if joined == 1 or with_zeros is None:
        return 1, arithmetic
    apart = joined * _ceil(conv.depth, design.lanes(arithmetic))
    pays = _ceil(joined * conv.depth, design.lanes(with_zeros)) <= apart
    return (joined, with_zeros) if pays else (1, arithmetic)


def _even_share(total: int, most: int) -> int:
    """The size of the fewest pieces of at most `most`, made as equal as they can be."""
    return _ceil(total, _ceil(total, most))


def _ceil(count: int, per: int) -> int:
    return -(-count // per)
