"""A transposed convolution, as a 1x1 convolution that gives each pixel's sums for all taps, and a pass that
adds those up where they overlap. No zero is inserted, or multiplied."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from tierbench_kernels.backend import Call, Constants, Request, Step
from tierbench_kernels.backends.host import aligned_empty, check_tensors, checked_weights, host_step
from tierbench_kernels.backends.native.fields import stage_arrays, with_residual
from tierbench_kernels.backends.native.passes import Pass, Source, storage_of
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem
from tierbench_kernels.problem.upsampling import TransposedConvProblem


def transposed_step(
    request: Request,
    packed_input: bool,
    prepare_product: Callable[[Request, bool, bool], Step],
    pass_binder: Callable[[Pass], Callable[..., Call]],
) -> Step:
    problem, constants = request.problem, request.constants
    assert isinstance(problem, TransposedConvProblem)
    weights = checked_weights(problem, constants)
    assert weights is not None
    taps, groups = problem.kernel[0] * problem.kernel[1], problem.groups
    pointwise = ConvProblem(
        batch=problem.batch,
        height=problem.height,
        width=problem.width,
        channels=problem.channels,
        filters=taps * problem.filters,
        groups=groups,
        kernel=(1, 1),
        precision=problem.precision,
    )
    by_group = weights.reshape(taps, problem.channels // groups, groups, -1).transpose(1, 2, 0, 3)
    rearranged = constants.packed(
        ("native transposed", groups), lambda: Constants(np.ascontiguousarray(by_group))
    )
    product = prepare_product(
        dataclasses.replace(request, problem=pointwise, constants=rearranged), packed_input, False
    )
    excess = [problem.zero_point * by_group.sum(axis=0, dtype=np.int32)] if problem.zero_point else []
    sources = [Source(storage_of(pointwise.output))] * (1 + len(excess))
    size = (problem.height, problem.width)
    pairs = (size, problem.kernel, problem.stride, problem.dilation, problem.padding[:2], problem.out_size)
    y, x = zip(*pairs, strict=True)
    shape = (problem.batch, problem.filters)
    bind_overlap_add = pass_binder(
        Pass("overlap-add", shape, sources, problem.epilogue, (y, x, False), details=(groups,))
    )
    stages, excess = stage_arrays(problem, constants), list(map(np.ascontiguousarray, excess))

    def bind(inputs: Sequence[Array], output: Array) -> Call:
        check_tensors([problem.output], [output])
        sums = aligned_empty(pointwise.output.shape, pointwise.output.element.dtype)
        multiply = product.bind(inputs[:1], sums)
        add = bind_overlap_add([sums, *excess], output, with_residual(stages, problem, inputs))

        def call() -> None:
            multiply()
            add()

        return call

    return host_step(
        problem, bind, f"{product.variant} overlap-add", product.weight_bytes, product.executed_ops
    )
