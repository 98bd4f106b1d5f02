"""The Numba backend. It expresses every problem as a convolution, and runs it on one compiled driver."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import llvmlite.binding
import numba
import numpy as np

from tierbench_kernels.backend import Call, Capabilities, Constants, Options, Request, Step
from tierbench_kernels.backends.host import (
    HostBackend,
    aligned_copy,
    check_tensors,
    checked_weights,
    host_step,
)
from tierbench_kernels.backends.numba.arithmetic import CHUNK_BYTES, Arithmetic, choose_arithmetic
from tierbench_kernels.backends.numba.driver import Tables, driver
from tierbench_kernels.backends.numba.processor import Processor, target_processor
from tierbench_kernels.backends.numba.schedule import schedule
from tierbench_kernels.backends.numba.thread_pool import ThreadPool
from tierbench_kernels.backends.numba.weights import Packed, pack, packer
from tierbench_kernels.backends.numba.window import lay_out
from tierbench_kernels.backends.windows import borders_of, is_depthwise, offsets_by_kind, pads_with_zeros
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import GemmProblem, Shape, as_convolution

_PRECISIONS = ("fp32", "int8", "ternary", "binary")


class NumbaBackend(HostBackend):
    name = "numba"
    capabilities = Capabilities({"gemm": _PRECISIONS, "conv": _PRECISIONS}, always_exact=True)

    def __init__(self, options: Options, processor: Processor | None = None) -> None:
        super().__init__(options)
        self._processor = processor or target_processor()
        self._pool = ThreadPool(options.threads, options.cpus)
        self.isa = self._processor.isa

    def _prepare(self, request: Request) -> Step:
        problem, conv = request.problem, as_convolution(request.problem)
        depthwise = is_depthwise(conv)
        arithmetic = choose_arithmetic(self._processor, problem.precision, depthwise)
        window, taps = lay_out(conv, arithmetic)
        matrices = problem.batch if isinstance(problem, GemmProblem) else 1
        groups = 1 if depthwise else conv.groups
        shape = (matrices * groups, len(taps), conv.depth // len(taps), conv.filters // groups)
        tasks = schedule(conv, arithmetic, window, shape, self.options.threads)

        start = time.perf_counter()
        kernel = driver(arithmetic)
        packer(arithmetic.is_float)
        compile_seconds = time.perf_counter() - start

        packed = None
        row_kinds, column_kinds = (np.zeros(size, np.int64) for size in conv.out_size)
        if (weights := checked_weights(problem, request.constants)) is not None:
            packed = self._packed(request.constants, weights, arithmetic, shape, groups)
            if arithmetic.padding_reads_one and pads_with_zeros(conv):
                borders, kind_bytes = borders_of(conv, request.constants), packed.offsets[0].nbytes
                row_kinds, column_kinds = borders.row_kinds * kind_bytes, borders.column_kinds * kind_bytes
                offsets = aligned_copy(offsets_by_kind(borders, packed.offsets).swapaxes(0, 1))
                packed = packed._replace(offsets=offsets.reshape(groups, -1))
        pad = np.full(window.source_bytes + CHUNK_BYTES, conv.pad_value, np.int8)
        tables = Tables(taps.astype(np.int32).ravel(), pad.view(np.uint8), row_kinds, column_kinds)
        run = partial(self._pool.run, tasks.threads, kernel, tasks.scratch_bytes, window, tasks, tables)
        operands = (*problem.inputs, problem.output)

        def bind(inputs: Sequence[Array], output: Array) -> Call:
            check_tensors(operands, (*inputs, output))
            left, result = _bytes(inputs[0]), _bytes(output)
            if packed is not None:
                return partial(run, *packed, left, result)
            return lambda: run(*pack(arithmetic, inputs[1].reshape(shape)), left, result)

        weight_bytes = 0 if packed is None else packed.stored_bytes
        step = host_step(problem, bind, arithmetic.name, weight_bytes)
        return replace(step, compile_seconds=compile_seconds)

    def _packed(
        self, constants: Constants, weights: Array, arithmetic: Arithmetic, shape: Shape, groups: int
    ) -> Packed:
        """Packs weights whose groups lie along the last axis, or whose batch lies along the first."""
        if groups > 1:
            weights = weights.reshape(*shape[1:3], groups, -1).transpose(2, 0, 1, 3)
        return constants.packed(
            (self.name, arithmetic, shape), lambda: pack(arithmetic, weights.reshape(shape))
        )

    def versions(self) -> dict[str, str]:
        return {"numba": numba.__version__, "llvm": ".".join(map(str, llvmlite.binding.llvm_version_info))}


def _bytes(array: Array) -> Array:
    return np.frombuffer(array, np.uint8)
