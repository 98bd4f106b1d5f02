"""Describes a GEMM or a convolution by the sizes, strides and tables that the kernels take."""

from dataclasses import dataclass

import numpy as np

from tierbench_kernels.backends.tvm.arithmetic import Arithmetic
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem, GemmProblem, Problem

_SLACK_BYTES = 1024  # a lanewise tile reads past the last channel, by less than its own width


@dataclass(frozen=True)
class Stage:
    """A pass over the input: the sizes that its kernel takes, and the scratch memory that it fills."""

    sizes: dict[str, int]
    scratch_bytes: int


@dataclass(frozen=True)
class Layout:
    """`groups` products of `rows` by `columns`.

    Each sum covers `taps` runs of `length` consecutive inputs.
    """

    groups: int
    columns: int
    taps: int
    length: int
    row_starts: Array
    step_starts: Array
    source_group_stride: int
    weight_strides: tuple[int, int]  # between groups, and between rows
    target_strides: tuple[int, int]
    pad: Stage | None
    encode: Stage | None

    @property
    def rows(self) -> int:
        return len(self.row_starts)

    @property
    def steps(self) -> int:
        return len(self.step_starts)


def layout_of(problem: Problem, op: Arithmetic) -> Layout:
    if isinstance(problem, ConvProblem):
        return _convolution(problem, op)
    assert isinstance(problem, GemmProblem)
    m, n, k, steps = problem.m, problem.n, problem.k, _steps(op, problem.k)
    return Layout(
        groups=problem.batch,
        columns=n,
        taps=1,
        length=k,
        row_starts=_loop_offsets((m, steps * op.planes)),
        step_starts=_loop_offsets((steps, op.planes)),
        source_group_stride=m * steps * op.planes,
        weight_strides=(k * n, n),
        target_strides=(m * n, n),
        pad=None,
        encode=_encoding(op, problem.batch * m, k, 1, k, k),
    )


def _convolution(problem: ConvProblem, op: Arithmetic) -> Layout:
    top, left, bottom, right = problem.padding
    height, width = top + problem.height + bottom, left + problem.width + right
    (out_height, out_width), (tap_rows, tap_columns) = problem.out_size, problem.kernel
    groups, length = 1 if op.lanewise else problem.groups, problem.channels // problem.groups
    positions, stride = width, problem.stride[1]
    runs, run_stride = width * groups, length

    # Where a pixel would leave its words mostly empty, each row of each window becomes one run.
    folding_saves_steps = 4 * _steps(op, tap_columns * length) <= 3 * tap_columns * _steps(op, length)
    if folding_saves_steps and groups == 1 and problem.dilation[1] == 1:
        positions, runs, run_stride = out_width, out_width, stride * length
        length, tap_columns, stride = tap_columns * length, 1, 1

    steps = _steps(op, length)
    pixel = problem.groups * steps * op.planes
    line = positions * pixel
    columns = problem.filters // groups
    return Layout(
        groups=groups,
        columns=columns,
        taps=tap_rows * tap_columns,
        length=length,
        row_starts=_loop_offsets(
            (problem.batch, height * line),
            (out_height, problem.stride[0] * line),
            (out_width, stride * pixel),
        ),
        step_starts=_loop_offsets(
            (tap_rows, problem.dilation[0] * line),
            (tap_columns, problem.dilation[1] * pixel),
            (steps, op.planes),
        ),
        source_group_stride=steps * op.planes,
        weight_strides=(columns, problem.filters),
        target_strides=(columns, problem.filters),
        pad=_padding(problem, height, width) if any(problem.padding) or op.lanewise else None,
        encode=_encoding(op, problem.batch * height, width * problem.channels, runs, run_stride, length),
    )


def _steps(op: Arithmetic, length: int) -> int:
    return -(-length // op.values)


def _loop_offsets(*axes: tuple[int, int]) -> Array:
    """Returns the offsets that nested loops of (count, stride) visit."""
    points: Array = np.zeros(1, np.int64)
    for count, stride in axes:
        points = np.add.outer(points, np.arange(count, dtype=np.int64) * stride).ravel()
    return points


def _padding(problem: ConvProblem, height: int, width: int) -> Stage:
    pixel_bytes = problem.channels * problem.types.activations.dtype.itemsize
    sizes = {
        "images": problem.batch,
        "height": problem.height,
        "top": problem.padding[0],
        "padded_height": height,
        "line_bytes": problem.width * pixel_bytes,
        "left_bytes": problem.padding[1] * pixel_bytes,
        "padded_line_bytes": width * pixel_bytes,
        "fill": problem.pad_value,
    }
    return Stage(sizes, problem.batch * height * width * pixel_bytes + _SLACK_BYTES)


def _encoding(
    op: Arithmetic, lines: int, line_stride: int, runs: int, run_stride: int, length: int
) -> Stage | None:
    if not op.encodes:
        return None
    if run_stride == length and length % op.values == 0:  # no gaps, so a line is one run
        runs, length = 1, runs * length
    sizes = {"lines": lines, "line_stride": line_stride, "runs": runs, "run_stride": run_stride}
    return Stage(sizes | {"length": length}, 4 * lines * runs * _steps(op, length) * op.planes)
