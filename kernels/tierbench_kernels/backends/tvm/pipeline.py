"""Builds the sequence of kernels that runs a problem under a schedule: pad, encode, pack, multiply."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tierbench_kernels.backend import Call, Constants
from tierbench_kernels.backends.host import aligned_copy, aligned_empty, check_tensors, checked_weights
from tierbench_kernels.backends.tvm.arithmetic import arithmetic_for
from tierbench_kernels.backends.tvm.layout import layout_of
from tierbench_kernels.backends.tvm.library import Library
from tierbench_kernels.backends.tvm.pool import Pool
from tierbench_kernels.backends.tvm.product import product
from tierbench_kernels.backends.tvm.schedule import Schedule, blocking
from tierbench_kernels.backends.tvm.staging import encode, pack, pad
from tierbench_kernels.backends.windows import borders_of, is_depthwise, offsets_by_kind, pads_with_zeros
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem, Problem

Bind = Callable[[Sequence[Array], Array], Call]


class Pipeline:
    def __init__(self, problem: Problem, library: Library, pool: Pool) -> None:
        self.problem, self.library, self.pool = problem, library, pool
        self.op = arithmetic_for(problem.precision, library.cpu, is_depthwise(problem))
        self.layout = layout_of(problem, self.op)

    def build(self, schedule: Schedule, constants: Constants) -> tuple[Bind, int]:
        """Compiles the kernels and packs the weights.

        Returns a step's `bind`, and the weights' size in bytes.
        """
        op, layout, vectors, parallel = self.op, self.layout, schedule.tile.vectors, self.pool.threads > 1
        stages = [
            (partial(self.library.kernel(*kernel, parallel), **stage.sizes), stage.scratch_bytes)
            for stage, kernel in ((layout.pad, (pad,)), (layout.encode, (encode, op)))
            if stage is not None
        ]
        multiply = partial(
            self.library.kernel(product, op, schedule.tile, parallel),
            row_starts=layout.row_starts,
            step_starts=layout.step_starts,
            groups=layout.groups,
            rows=layout.rows,
            columns=layout.columns,
            steps=layout.steps,
            source_group_stride=layout.source_group_stride,
            target_group_stride=layout.target_strides[0],
            target_row_stride=layout.target_strides[1],
            **blocking(schedule, layout, op, self.pool.threads),
        )
        packing = self._packing(vectors)
        row_borders = np.zeros(layout.rows if op.lacks_zero else 0, np.int64)
        stored = None
        if self.problem.weights is not None:
            stored, row_borders = self._pack_constants(constants, vectors, packing, row_borders)

        def bind(inputs: Sequence[Array], output: Array) -> Call:
            check_tensors((*self.problem.inputs, self.problem.output), (*inputs, output))
            calls, source = [], inputs[0]
            for stage, scratch_bytes in stages:
                scratch = aligned_empty((scratch_bytes,), np.dtype(np.uint8))
                calls.append(stage(source=source, target=scratch))
                source = scratch
            weights, offsets = stored or self._allocate_weights(vectors)
            if stored is None:
                calls.append(packing(source=inputs[1], target=weights, offsets=offsets))
            calls.append(
                multiply(
                    source=source, weights=weights, offsets=offsets, row_borders=row_borders, target=output
                )
            )
            return partial(self.pool.run, partial(_call_all, calls))

        return bind, sum(array.nbytes for array in stored or ())

    def _packing(self, vectors: int) -> Callable[..., Call]:
        layout = self.layout
        return partial(
            self.library.kernel(pack, self.op, vectors, self.pool.threads > 1),
            groups=layout.groups,
            group_stride=layout.weight_strides[0],
            taps=layout.taps,
            length=layout.length,
            row_stride=layout.weight_strides[1],
            columns=layout.columns,
        )

    def _allocate_weights(self, vectors: int) -> tuple[Array, Array]:
        """Returns empty arrays for the packed words and for their columns' offsets."""
        width, word = vectors * self.op.cpu.lanes, np.dtype(self.op.word)
        shape = (self.layout.groups, -(-self.layout.columns // width) * width)
        return aligned_empty((*shape, self.layout.steps * self.op.planes), word), aligned_empty(shape, word)

    def _pack_constants(
        self, constants: Constants, vectors: int, packing: Callable[..., Call], row_borders: Array
    ) -> tuple[tuple[Array, Array], Array]:
        problem, layout, values = self.problem, self.layout, checked_weights(self.problem, constants)
        assert values is not None

        def packed() -> tuple[Array, Array]:
            weights, offsets = self._allocate_weights(vectors)
            self.pool.run(packing(source=np.ascontiguousarray(values), target=weights, offsets=offsets))
            return weights, offsets

        weights, offsets = constants.packed(("tvm", self.op, vectors, layout.groups, layout.taps), packed)
        if self.op.lacks_zero and isinstance(problem, ConvProblem) and pads_with_zeros(problem):
            borders = borders_of(problem, constants)
            row_borders = borders.pixel_kinds(problem.batch).astype(np.int64) * offsets.size
            offsets = aligned_copy(offsets_by_kind(borders, offsets))
        return (weights, offsets), row_borders


def _call_all(calls: Sequence[Call]) -> None:
    for call in calls:
        call()
