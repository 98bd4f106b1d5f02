"""The geometry of sliding windows, for kernels on any device. A tap is one position within the window."""

from typing import NamedTuple

import numpy as np

from tierbench_kernels.backend import Constants
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem, Problem, WindowProblem


def is_depthwise(problem: Problem) -> bool:
    """Whether each of several channels has one filter of its own."""
    return isinstance(problem, ConvProblem) and 1 < problem.groups == problem.channels == problem.filters


def image_positions(problem: WindowProblem, axis: int, padded: Array) -> Array:
    """Converts positions along a padded axis to positions in the image, or to -1 for padding."""
    positions = padded - problem.padding[axis]
    return np.where((positions >= 0) & (positions < (problem.height, problem.width)[axis]), positions, -1)


def tap_positions(problem: WindowProblem, axis: int) -> Array:
    """Returns (outputs, taps) along one axis: the image position that each tap reads, or -1 for padding."""
    starts = np.arange(problem.out_size[axis])[:, None] * problem.stride[axis]
    return image_positions(problem, axis, starts + np.arange(problem.kernel[axis]) * problem.dilation[axis])


def has_empty_window(problem: WindowProblem) -> bool:
    """Whether some window holds nothing but padding."""
    return any((tap_positions(problem, axis) < 0).all(axis=1).any() for axis in (0, 1))


def pads_with_zeros(conv: ConvProblem) -> bool:
    """Whether the convolution pads with zeros.

    A bit cannot hold zero, so a binary kernel then needs a mask or `Borders`.
    """
    return any(conv.padding) and conv.pad_value == 0


class Borders(NamedTuple):
    """The corrections to subtract from a binary convolution that read its zero padding as 1.

    Output pixels that have the same taps on padding are of one kind. A pixel's kind is its entry of
    `row_kinds` plus its entry of `column_kinds`.
    """

    excess: Array  # int32 of (kinds, filters): the sum of the weights on padding
    row_kinds: Array
    column_kinds: Array

    def pixel_kinds(self, images: int) -> Array:
        return np.tile(np.add.outer(self.row_kinds, self.column_kinds).ravel(), images)


def borders_of(conv: ConvProblem, constants: Constants) -> Borders:
    weights = constants.weights
    assert weights is not None
    by_tap = constants.packed("tap sums", lambda: weights.sum(axis=2, dtype=np.int32))
    (rows, row_kinds), (columns, column_kinds) = (
        np.unique((tap_positions(conv, axis) >= 0).astype(np.int32), axis=0, return_inverse=True)
        for axis in (0, 1)
    )
    inside = np.einsum("cx,rxf->rcf", columns, np.einsum("ry,yxf->rxf", rows, by_tap))
    excess = (by_tap.sum(axis=(0, 1), dtype=np.int32) - inside).reshape(-1, conv.filters)
    return Borders(excess, row_kinds.ravel() * len(columns), column_kinds.ravel())


def offsets_by_kind(borders: Borders, offsets: Array) -> Array:
    """Expands offsets of (groups, padded columns) to (kinds, groups, padded columns), minus each excess."""
    excess = borders.excess.reshape(len(borders.excess), len(offsets), -1)
    corrected = np.tile(offsets, (len(excess), 1, 1))
    corrected[..., : excess.shape[-1]] -= excess.astype(offsets.dtype)
    return corrected
