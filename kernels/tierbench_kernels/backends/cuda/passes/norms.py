"""Softmax and LRN: kernels/norm.cu."""

from collections.abc import Sequence

import numpy as np

from tierbench_kernels.backend import Constants, Step
from tierbench_kernels.backends.cuda.epilogue import DeviceEpilogue
from tierbench_kernels.backends.cuda.gpu import Buffer, Gpu, Launch
from tierbench_kernels.backends.cuda.passes.geometry import (
    THREAD_ITEMS,
    THREADS,
    divide_up,
    kernels_of,
    launch,
    next_power_of_two,
    saturating_threads,
)
from tierbench_kernels.backends.cuda.structs import DIVISOR, divisor, struct
from tierbench_kernels.backends.cuda.tensors import device_step
from tierbench_kernels.problem import NormProblem

# A name's suffix is the vector width: the number of channels that a thread loads at once.
KERNELS = kernels_of("norm.cu", "softmax_1", "softmax_4", "lrn_1", "lrn_4")
_LRN_PARAMS = np.dtype(  # the struct Response in norm.cu
    [("vectors", DIVISOR), ("size", np.int32), *((name, np.float32) for name in ("weight", "beta", "offset"))]
)


def prepare(gpu: Gpu, problem: NormProblem, constants: Constants) -> Step:
    channels = problem.shape[-1]
    width = 1 if channels % 4 else 4
    rows, vectors = problem.output.size // channels, channels // width
    kernel, epilogue = KERNELS[f"{problem.operation}_{width}"], DeviceEpilogue(gpu, problem, constants)
    gpu.load(kernel)

    def softmax(inputs: Sequence[Buffer], output: Buffer) -> list[Launch]:
        thread_vectors = THREAD_ITEMS if rows * vectors > THREAD_ITEMS * saturating_threads(gpu.card) else 1
        row_threads = min(next_power_of_two(divide_up(vectors, thread_vectors)), THREADS)
        block_rows = THREADS // row_threads
        grid, block = (divide_up(rows, block_rows), 1, 1), (row_threads, block_rows, 1)
        return [Launch(kernel, grid, block, (inputs[0], epilogue.struct(inputs, output), np.uint32(rows)))]

    def lrn(inputs: Sequence[Buffer], output: Buffer) -> list[Launch]:
        weight, count = problem.alpha / problem.size, rows * vectors
        params = struct(_LRN_PARAMS, divisor(vectors), problem.size, weight, problem.beta, problem.offset)
        return [launch(kernel, count, inputs[0], epilogue.struct(inputs, output), params, np.uint32(count))]

    return device_step(gpu, problem, lrn if problem.operation == "lrn" else softmax, problem.operation)
