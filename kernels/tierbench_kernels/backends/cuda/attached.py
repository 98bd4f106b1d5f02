"""Checks whether this machine may have an NVIDIA GPU, without importing CuPy or starting the driver."""

import ctypes


def attached() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
