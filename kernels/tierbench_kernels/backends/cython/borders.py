"""Zero padding in a binary convolution. A bit cannot be zero, so padding is read as 1 and then subtracted."""

from dataclasses import dataclass

import numpy as np

from tierbench_kernels.backend import Constants
from tierbench_kernels.backends.windows import borders_of
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem


@dataclass(frozen=True)
class Borders:
    corrections: Array  # a row of filters for each way that a window overlaps the padding
    starts: Array  # each output pixel's offset into `corrections`, in values; -1 if it needs none


def plan_borders(conv: ConvProblem, constants: Constants) -> Borders:
    borders = borders_of(conv, constants)
    kinds = borders.pixel_kinds(conv.batch)
    starts = np.where(np.take(borders.excess.any(axis=1), kinds), kinds * conv.filters, -1)
    return Borders(np.ascontiguousarray(-borders.excess), starts)
