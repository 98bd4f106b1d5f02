"""Packs weights into streams of words, one for each vector of columns, and works out the columns' offsets."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numba import types

from tierbench_kernels.backends.host import aligned_empty
from tierbench_kernels.backends.numba.arithmetic import Arithmetic
from tierbench_kernels.backends.numba.compiler import Kernel, compile_kernel
from tierbench_kernels.precision import Array

_INT32 = np.dtype(np.int32)


class Packed(NamedTuple):
    words: Array  # (groups, vectors, steps, planes, lanes)
    offsets: Array  # (groups, vectors x lanes)

    @property
    def stored_bytes(self) -> int:
        return self.words.nbytes + self.offsets.nbytes


def pack(arithmetic: Arithmetic, weights: Array) -> Packed:
    """Packs weights of (groups, cells, values in a cell, columns), padding each cell to whole words."""
    (groups, cells, values, columns), lanes = weights.shape, arithmetic.lanes
    vectors = -(-columns // lanes)
    words = aligned_empty(
        (groups, vectors, cells * arithmetic.steps(values), arithmetic.planes, lanes), _INT32
    )
    offsets = aligned_empty((groups, vectors * lanes), _INT32)
    offsets.fill(0)
    weights = np.ascontiguousarray(weights)
    packer(arithmetic.is_float)(
        weights.view(_INT32) if arithmetic.is_float else weights,
        arithmetic.bits,
        arithmetic.offset_per_weight,
        arithmetic.offset_per_nonzero,
        np.empty(offsets.shape[1], _INT32),
        words,
        offsets,
    )
    return Packed(words, offsets)


@cache
def packer(is_float: bool) -> Kernel:
    def pack_words(
        weights: Array,
        bits: int,
        per_weight: int,
        per_nonzero: int,
        line: Array,
        words: Array,
        offsets: Array,
    ) -> None:
        groups, cells, values, columns = weights.shape
        _, vectors, steps, planes, lanes = words.shape
        per_word, cell_steps, mask = 32 // bits, steps // cells, (1 << bits) - 1
        for group in range(groups):
            for step in range(steps):
                cell, first = step // cell_steps, step % cell_steps * per_word
                for plane in range(planes):
                    # Of -1, 0 and 1, bit 1 is set in the negative one, and bit 0 in those that are not 0.
                    shift = 1 - plane if bits == 1 else 0
                    for column in range(len(line)):
                        line[column] = 0
                    for place in range(min(per_word, values - first)):
                        row = weights[group, cell, first + place]
                        for column in range(columns):
                            line[column] |= (row[column] >> shift & mask) << place * bits
                        if plane == 0 and (per_weight or per_nonzero):
                            for column in range(columns):
                                weight = row[column]
                                offsets[group, column] += per_weight * weight + per_nonzero * (weight & 1)
                    for vector in range(vectors):
                        for lane in range(lanes):
                            words[group, vector, step, plane, lane] = line[vector * lanes + lane]

    unpacked = types.Array(types.int32 if is_float else types.int8, 4, "C", readonly=True)
    arrays = (types.Array(types.int32, axes, "C") for axes in (1, 5, 2))
    return compile_kernel(pack_words, str(unpacked.dtype), unpacked, *[types.int64] * 3, *arrays)
