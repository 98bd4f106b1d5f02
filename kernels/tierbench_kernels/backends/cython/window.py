"""Plans where a tile finds its inputs.

The batch is treated as one tall padded image in the kernel's format. A thread stages (copies and converts)
only the lines that its block reads. Each output pixel has an origin in that image, and each step of its sum
lies at a fixed offset from the origin.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np

from tierbench_kernels.backends.cython.layout import Kernel, Layout
from tierbench_kernels.backends.windows import image_positions, tap_positions
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem


class Pieces(TypedDict):
    """How a line is cut into pieces for conversion. It mirrors the struct in interface.pxd."""

    count: int
    values: int
    source_stride: int
    target_stride: int


class Staging(TypedDict):
    """How a line is staged: gathered from the source, then converted unless it is fp32.

    Strides are in bytes.
    """

    in_place: bool  # the source is the staged image already
    converts: bool
    whole_lines: bool  # gathering would only copy
    filler: int
    source_bytes: int
    group_stride: int
    line_stride: int
    pixel_stride: int
    pixel_bytes: int  # the bytes of one group's channels
    gathered_bytes: int
    staged_bytes: int
    # The stride between the inputs of neighbouring columns; 0 unless the kernel is lanewise.
    column_bytes: int
    pieces: Pieces


@dataclass(frozen=True)
class Window:
    staging: Staging
    lines: Array  # the source line of each staged line, or -1 for padding
    spans: Array  # the runs that make up a line, each (first source pixel or -1 for padding, count)
    origins: Array  # bytes into the staged image, for each output pixel
    offsets: Array  # bytes from an origin, for each step
    reach: int  # the staged lines that one output pixel reads


class _Axis(NamedTuple):
    sources: Array  # the source position of each staged position, or -1 for padding
    stride: int
    dilation: int


def _axis(conv: ConvProblem, axis: int, adjacent: bool = False) -> _Axis:
    """Returns how one axis is staged.

    Normally the padded axis is staged as it is. Each output's taps are staged in turn instead where that is
    shorter, or where dilated taps must be `adjacent`.
    """
    outputs, taps, stride, dilation = (
        v[axis] for v in (conv.out_size, conv.kernel, conv.stride, conv.dilation)
    )
    extent = (outputs - 1) * stride + (taps - 1) * dilation + 1
    if extent > outputs * taps or (adjacent and dilation > 1):
        return _Axis(tap_positions(conv, axis).ravel(), taps, 1)
    return _Axis(image_positions(conv, axis, np.arange(extent)), stride, dilation)


def _spans(sources: Array) -> Array:
    before, after = sources[:-1], sources[1:]
    breaks = np.flatnonzero(np.where(before < 0, after >= 0, after != before + 1)) + 1
    edges = np.concatenate([[0], breaks, [len(sources)]])
    return np.stack([sources[edges[:-1]], np.diff(edges)], axis=1)


def plan_window(conv: ConvProblem, matrices: int, kernel: Kernel, layout: Layout, filler: int) -> Window:
    y, x = _axis(conv, 0), _axis(conv, 1, adjacent=layout.folded)
    (out_height, out_width), width = conv.out_size, len(x.sources)
    channels = conv.channels if kernel.lanewise else conv.channels // conv.groups
    value_bytes = conv.types.activations.dtype.itemsize

    if layout.folded:  # a staged pixel is all that one row of the kernel covers
        count, values, source_stride, stride = out_width, layout.segment_values, x.stride * channels, 1
    else:
        count, values, source_stride, stride = width, channels, channels, x.stride
    piece_bytes = kernel.steps(values) * kernel.input_bytes
    staged_bytes = count * piece_bytes
    if source_stride == values and values % kernel.depth == 0:
        count, values = 1, count * values

    whole_lines = channels == conv.channels and np.array_equal(x.sources, np.arange(width))
    whole_image = whole_lines and width == conv.width and np.array_equal(y.sources, np.arange(conv.height))
    matrix_bytes = conv.inputs[0].size * value_bytes
    staging = Staging(
        in_place=whole_image and conv.precision == "fp32" and not kernel.lanewise,
        converts=conv.precision != "fp32",
        whole_lines=whole_lines,
        filler=filler,
        source_bytes=matrices * matrix_bytes,
        group_stride=matrix_bytes if matrices > 1 else channels * value_bytes,
        line_stride=conv.width * conv.channels * value_bytes,
        pixel_stride=conv.channels * value_bytes,
        pixel_bytes=channels * value_bytes,
        gathered_bytes=width * channels * value_bytes,
        staged_bytes=staged_bytes,
        column_bytes=kernel.input_bytes if kernel.lanewise else 0,
        pieces=Pieces(count=count, values=values, source_stride=source_stride, target_stride=piece_bytes),
    )
    images = _loop_offsets((conv.batch, conv.height))[:, None]
    return Window(
        staging=staging,
        lines=np.where(y.sources < 0, -1, images + y.sources).ravel(),
        spans=_spans(x.sources),
        origins=_loop_offsets(
            (conv.batch, len(y.sources) * staged_bytes),
            (out_height, y.stride * staged_bytes),
            (out_width, stride * piece_bytes),
        ),
        offsets=_loop_offsets(
            (conv.kernel[0], y.dilation * staged_bytes),
            (layout.segments // conv.kernel[0], x.dilation * piece_bytes),
            (kernel.steps(layout.segment_values), kernel.input_bytes),
        ),
        reach=(conv.kernel[0] - 1) * y.dilation + 1,
    )


def _loop_offsets(*axes: tuple[int, int]) -> Array:
    """Returns the offsets that nested loops of (count, stride) visit."""
    offsets: Array = np.zeros(1, np.intp)
    for count, stride in axes:
        offsets = np.add.outer(offsets, np.arange(count) * stride).ravel()
    return offsets
