"""Attention, as the fields of Attention in csrc/attention.h."""

import math
from collections.abc import Sequence
from itertools import accumulate, chain

from tierbench_kernels.attention import grids_of
from tierbench_kernels.backend import Constants
from tierbench_kernels.backends.native.fields import epilogue_fields
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import AttentionProblem, Epilogue, Shape
from tierbench_kernels.problem.attention import HEAD_AXES

PRECISIONS = ("fp32", "fp16", "bf16", "int8")
_MOST_INT8_DEPTH = 1024  # the kernels that multiply int8 as floats are exact in one run of so many


def fields(problem: AttentionProblem, constants: Constants) -> list[float]:
    if problem.precision == "int8" and problem.key_depth > _MOST_INT8_DEPTH:
        raise NotImplementedError(f"native: int8 attention takes keys of at most {_MOST_INT8_DEPTH} values")
    if problem.packed:
        *starts, row = accumulate((heads * depth for _, heads, _, depth in problem.head_shapes), initial=0)
        parts = zip(starts, problem.head_shapes, strict=True)
        strides: list[Shape] = [(start, problem.keys * row, shape[-1], row, 1) for start, shape in parts]
    else:
        shapes = (operand.shape for operand in problem.inputs)
        strides = list(map(_strides, shapes, problem.layouts))
    strides += [
        _strides(problem.mask or (1,) * 4, "heads"),
        _strides(problem.output.shape, problem.output_layout),
    ]
    return [
        *(problem.batch, problem.heads, problem.key_heads, problem.queries, problem.keys),
        *(problem.key_depth, problem.value_depth, *problem.seen, problem.scale),
        *chain(*strides, *grids_of(problem, constants)),
        *epilogue_fields(problem.epilogue or Epilogue()),
    ]


def arrays(problem: AttentionProblem, inputs: Sequence[Array]) -> tuple[Array, Array, Array, Array | None]:
    """Returns the arrays that hold the query, the key, the value and the mask."""
    for array, operand in zip(inputs, problem.inputs, strict=True):
        if array.nbytes != operand.dense_bytes:
            raise ValueError(f"attention {problem} takes {operand.element.name} of shape {operand.shape}")
    query, key, value, *rest = [inputs[0], inputs[0], *inputs] if problem.packed else inputs
    return query, key, value, rest[0] if problem.mask else None


def _strides(shape: Shape, layout: str) -> Shape:
    """Returns a Strides. An axis of size 1 broadcasts, except that such a depth counts as contiguous."""
    *outer, depth = (math.prod(shape[axis + 1 :]) * (shape[axis] > 1) for axis in HEAD_AXES[layout])
    return (0, *outer, depth or 1)
