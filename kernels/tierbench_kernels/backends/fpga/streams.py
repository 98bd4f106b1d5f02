"""Packs values into the bytes of the engine's streams, and unpacks results. `registers` gives the layout."""

import numpy as np

from tierbench_kernels.backends.fpga.design import Design
from tierbench_kernels.backends.fpga.tiling import threshold_bytes, word_bytes
from tierbench_kernels.precision import Array

# The four ternary values in each byte.
_TERNARY: Array = np.array([0, 1, 0, -1], np.int8)[np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3]


def pack_vectors(values: Array, arithmetic: str, design: Design, masked: bool = False) -> Array:
    """Packs int8 of (vectors, depth) into stream bytes, as uint8 of (vectors, bytes)."""
    count, depth = values.shape
    lanes = design.lanes(arithmetic)
    words = -(-depth // lanes)
    padded = np.zeros((count, words * lanes), np.int8)
    padded[:, :depth] = values
    if arithmetic == "binary":
        planes = [padded > 0, padded != 0] if masked else [padded > 0]
        parts = [np.packbits(plane, axis=1, bitorder="little") for plane in planes]
    elif arithmetic == "ternary":
        fours = padded.view("<u4") & np.uint32(0x03030303)
        fours |= fours >> 6
        parts = [(fours | fours >> 12).astype(np.uint8)]
    else:
        parts = [padded.view(np.uint8)]
    packed = np.zeros((count, words, len(parts), word_bytes(design)), np.uint8)
    for index, part in enumerate(parts):
        packed[:, :, index, : design.simd // 8] = part.reshape(count, words, -1)
    return packed.reshape(count, -1)


def pack_thresholds(thresholds: Array, design: Design) -> Array:
    """Packs int32 thresholds of (levels, columns) into stream bytes."""
    pairs = np.zeros((thresholds.shape[1], threshold_bytes(design) // 4), "<i4")
    pairs[:, 0], pairs[:, 1] = thresholds[0], thresholds[-1]
    return pairs.view(np.uint8).reshape(-1)


def unpack_results(received: Array, output: str, columns: int) -> Array:
    """Unpacks uint8 of (rows, bytes) into values of (rows, columns), which may share its memory."""
    if output == "int32":
        return received.view("<i4")[:, :columns]
    if output == "ternary":
        return np.take(_TERNARY, received, axis=0).reshape(len(received), -1)[:, :columns]
    signs: Array = 2 * np.unpackbits(received, axis=1, count=columns, bitorder="little").view(np.int8) - 1
    return signs
