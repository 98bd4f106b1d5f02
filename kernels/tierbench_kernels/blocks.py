"""GGUF's block formats: the bytes of a block, the weights that they stand for, and how activations round.

A matrix is uint8 of shape (outputs, bytes of a row), as the gguf package reads a tensor. To add a format,
give it a row in `FORMATS` with an `activation_block`, and an entry in `LAYOUTS`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierbench_kernels.precision import Array

LARGEST_CODE = 127
# The floor on a block's largest magnitude, so that dividing by its scale cannot overflow.
SMALLEST_RANGE = 2.0**-100


@dataclass(frozen=True)
class Layout:
    """One block of a format. Its fields have ggml's names, and are in the order of the file."""

    dtype: np.dtype[Any]
    decode: Callable[[Array], Array]  # turns blocks into their float32 weights, along a new last axis
    # The largest value of each scale field that keeps every weight within about 1 of zero.
    largest_scales: Mapping[str, float]
    valid_codes: Array | None = None  # the bytes that `qs` may hold, if not all


def _bit_fields(codes: Array, bits: int, run: int) -> Array:
    """Unpacks fields of `bits` bits.

    Each `run` bytes yield all their lowest fields, then all their next lowest, and so on.
    """
    runs = codes.reshape(*codes.shape[:-1], -1, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & np.uint8(2**bits - 1)
    unpacked: Array = fields.reshape(*codes.shape[:-1], -1).view(np.int8)
    return unpacked


def _scaled(blocks: Array, codes: Array) -> Array:
    weights: Array = blocks["d"].astype(np.float32)[..., None] * codes
    return weights


def _decode_q4_k(blocks: Array) -> Array:
    """Decodes q4_k, in which each group of 32 weights has a 6-bit scale and a 6-bit minimum.

    The first four scales, then the first four minima, are the low bits of bytes 0 to 7. The other four of
    each have their high pairs in the rest of those bytes, and their low nibbles in bytes 8 to 11.
    """
    first, nibbles = blocks["scales"][..., :8], blocks["scales"][..., 8:]
    last = first >> 6 << 4 | np.concatenate([nibbles & 15, nibbles >> 4], axis=-1)
    scales = _scaled(blocks, np.concatenate([first[..., :4] & 63, last[..., :4]], axis=-1))
    minima = np.concatenate([first[..., 4:] & 63, last[..., 4:]], axis=-1)
    weights: Array = scales[..., None] * _bit_fields(blocks["qs"], 4, 32).reshape(*blocks.shape, 8, 32)
    weights -= (blocks["dmin"].astype(np.float32)[..., None] * minima)[..., None]
    return weights.reshape(*blocks.shape, -1)


_BYTES = np.arange(256, dtype=np.uint8)
LAYOUTS = {
    "q8_0": Layout(
        np.dtype([("d", "<f2"), ("qs", "u1", 32)]),
        lambda blocks: _scaled(blocks, blocks["qs"].view(np.int8)),
        {"d": 1 / 128},
    ),
    "q4_0": Layout(
        np.dtype([("d", "<f2"), ("qs", "u1", 16)]),
        lambda blocks: _scaled(blocks, _bit_fields(blocks["qs"], 4, 16) - 8),
        {"d": 1 / 8},
    ),
    "q4_k": Layout(
        np.dtype([("d", "<f2"), ("dmin", "<f2"), ("scales", "u1", 12), ("qs", "u1", 128)]),
        _decode_q4_k,
        {"d": 1 / (63 * 15), "dmin": 1 / (63 * 2)},
    ),
    "tq2_0": Layout(
        np.dtype([("qs", "u1", 64), ("d", "<f2")]),
        lambda blocks: _scaled(blocks, _bit_fields(blocks["qs"], 2, 32) - 1),
        {"d": 1},
        valid_codes=_BYTES[_BYTES & _BYTES >> 1 & 0x55 == 0],  # no pair of bits is 3
    ),
}


def blocks_of(matrix: Array, precision: str) -> Array:
    """Views a matrix as a structured array of (outputs, blocks per row), with the format's fields."""
    return np.ascontiguousarray(matrix).view(LAYOUTS[precision].dtype)


def dequantize(matrix: Array, precision: str) -> Array:
    """Returns the float32 weights of a matrix, as (outputs, depth)."""
    return LAYOUTS[precision].decode(blocks_of(matrix, precision)).reshape(len(matrix), -1)


def random_matrix(shape: tuple[int, ...], precision: str, rng: np.random.Generator) -> Array:
    """Returns a matrix with uniform random codes, and uniform random scales of either sign."""
    layout, matrix = LAYOUTS[precision], rng.integers(0, 256, shape, np.uint8)
    blocks = blocks_of(matrix, precision)
    for field, largest in layout.largest_scales.items():
        blocks[field] = largest * (2 * rng.random(blocks.shape, np.float32) - 1)
    if layout.valid_codes is not None:
        for row in blocks["qs"]:  # by row, because choice's indices take eight times the memory of its result
            row[:] = rng.choice(layout.valid_codes, row.shape)
    return matrix


def activation_scales(activations: Array, block: int) -> Array:
    """Returns each activation's quantization scale, which is its block's largest magnitude / 127."""
    largest = np.abs(activations.astype(np.float64)).reshape(len(activations), -1, block).max(axis=-1)
    return np.repeat(np.maximum(largest, SMALLEST_RANGE) / LARGEST_CODE, block, axis=-1)
