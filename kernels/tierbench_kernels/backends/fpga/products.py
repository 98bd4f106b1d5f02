"""One prepared problem: its weights in the DMA's memory, and the jobs of a call."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from tierbench_kernels.backend import Constants
from tierbench_kernels.backends.fpga import lowering, streams
from tierbench_kernels.backends.fpga.engine import Engine, Place, Source
from tierbench_kernels.backends.fpga.link import Buffer
from tierbench_kernels.backends.fpga.lowering import span
from tierbench_kernels.backends.fpga.tiling import Tile, pieces, tile
from tierbench_kernels.backends.host import checked_weights
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Problem


class Product:
    def __init__(self, engine: Engine, problem: Problem, constants: Constants) -> None:
        self._engine, self._problem, self._constants = engine, problem, constants
        self.tiling = tiling = tile(problem, engine.design, engine.link.max_transfer_bytes)
        if problem.epilogue and problem.epilogue.thresholds and constants.thresholds is None:
            raise ValueError(f"{problem.kind} {problem} needs thresholds")
        # The key identifies the weights on chip. Using their buffer as the key would keep it alive for ever.
        self._key, self._weights = object(), None
        if (values := checked_weights(problem, constants)) is not None:
            parts = tuple((part.depth, part.columns) for part in tiling.tiles)
            layout = engine, problem.kind, tiling.arithmetic, tiling.output, tiling.matrices, parts
            self._key, self._weights = constants.packed(layout, partial(self._store, values))

    @property
    def finishes_on_host(self) -> bool:
        return self._problem.epilogue is not None and not self.tiling.compares

    def __call__(self, inputs: Sequence[Array], output: Array) -> None:
        problem, weights = self._problem, self._weights
        if weights is None:
            weights = self._engine.buffer("right operand", self.tiling.load_bytes)
            self._pack_right(inputs[1], weights)
        sums = np.empty(output.shape, np.int32) if self.finishes_on_host else output
        try:
            self._multiply(inputs[0], weights, lowering.by_matrix(problem, self.tiling, sums))
        except BaseException:  # the weights' place is reserved, but they may not all have arrived
            self._engine.evict_weights()
            raise
        if self.finishes_on_host:
            residual = inputs[-1] if problem.epilogue and problem.epilogue.residual else None
            lowering.finish(problem, self._constants, sums, residual, output)

    def _multiply(self, source: Array, weights: Buffer, sums: Array) -> None:
        engine, tiling = self._engine, self.tiling
        left = engine.buffer("rows", tiling.job_rows * tiling.tiles[0].row_bytes)
        out = engine.buffer("results", tiling.job_rows * tiling.tiles[0].result_bytes)
        place, resident = engine.reserve(self._key, tiling)
        must_load = not resident or self._weights is None
        load_offset, packed_block = 0, None
        for matrix, part in itertools.product(range(tiling.matrices), tiling.tiles):
            for rows in tiling.row_ranges:
                if packed_block != (matrix, rows, part.depth):
                    packed_block = matrix, rows, part.depth
                    self._pack_left(source, matrix, rows, part, left)
                load = Source(weights, load_offset) if must_load and rows.start == 0 else None
                engine.run(tiling, part, place or Place(), load, len(rows), left, out)
                out.invalidate()
                received = out.bytes[: len(rows) * part.result_bytes].reshape(len(rows), -1)
                results = streams.unpack_results(received, tiling.output, len(part.columns))
                if part.depth.start == 0:
                    sums[matrix, span(rows), span(part.columns)] = results
                else:
                    sums[matrix, span(rows), span(part.columns)] += results
            load_offset += part.load_bytes
            if place is not None:
                place = place.after(part.words * part.folds, part.folds * tiling.compares)

    def _pack_left(self, source: Array, matrix: int, rows: range, part: Tile, buffer: Buffer) -> None:
        tiling = self.tiling
        packed = buffer.bytes[: len(rows) * part.row_bytes].reshape(len(rows), -1)
        for block in map(span, pieces(len(rows), max(lowering.BLOCK_VALUES // len(part.depth), 1))):
            values = lowering.left_block(self._problem, tiling, source, matrix, rows[block], part.depth)
            packed[block] = streams.pack_vectors(
                values, tiling.arithmetic, self._engine.design, tiling.masked
            )
        buffer.flush()

    def _store(self, weights: Array) -> tuple[object, Buffer]:
        buffer = self._engine.link.allocate(self.tiling.load_bytes)
        self._pack_right(weights, buffer)
        return self._key, buffer

    def _pack_right(self, weights: Array, buffer: Buffer) -> None:
        problem, tiling, design = self._problem, self.tiling, self._engine.design
        thresholds, start = self._constants.thresholds if tiling.compares else None, 0
        for matrix in range(tiling.matrices):
            right = lowering.right_matrix(problem, tiling, weights, matrix)
            for part in tiling.tiles:
                columns = span(part.columns)
                sections = [
                    streams.pack_vectors(right[span(part.depth), columns].T, tiling.arithmetic, design)
                ]
                if thresholds is not None:
                    own = lowering.matrix_thresholds(problem, tiling, thresholds, matrix)
                    sections.append(streams.pack_thresholds(own[:, columns], design))
                np.concatenate(sections, axis=None, out=buffer.bytes[start : start + part.load_bytes])
                start += part.load_bytes
        buffer.flush()
