"""Builds kernel arguments that are C structs."""

from typing import Any

import numpy as np

DIVISOR = np.dtype([("value", np.uint32), ("magic", np.uint32), ("shift", np.uint32)])


def divisor(value: int) -> tuple[int, int, int]:
    """Returns the fields of Divisor in kernels/common.cuh, for Granlund and Montgomery's fast division."""
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 32) // value + 1, shift


def struct(dtype: np.dtype[Any], *fields: object) -> np.generic:
    scalar: np.generic = np.array([fields], dtype)[0]
    return scalar
