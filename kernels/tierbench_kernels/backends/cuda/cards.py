"""Finds a GPU through CuPy, or explains why it cannot be used."""

import re
from contextlib import suppress
from typing import Any

from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.backends.cuda.compiling import cupy_cuda
from tierbench_kernels.backends.cuda.gpu import Card


def card_index(selector: str | None) -> int:
    if selector is not None and not re.fullmatch(r"[0-9]{1,4}", selector):
        raise ValueError(f"a card is chosen by its number, as in cuda:1, not by {selector!r}")
    return int(selector or 0)


def require_card(index: int, count: int) -> None:
    if index >= count:
        known = "only card 0" if count == 1 else f"cards 0 to {count - 1}" if count else "no card"
        raise UnavailableError(
            f"there is no card {index}: CUDA sees {known}; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def find_card(index: int) -> Card:
    """Returns the GPU's description, and makes it the thread's current device."""
    runtime = cupy_cuda().runtime
    try:
        require_card(index, runtime.getDeviceCount())
        runtime.setDevice(index)
        free_bytes, memory_bytes = runtime.memGetInfo()
        properties = runtime.getDeviceProperties(index)
    except runtime.CUDARuntimeError as error:
        raise UnavailableError(_failure_message(runtime, index, error)) from error
    bus_id = None
    with suppress(runtime.CUDARuntimeError):  # only the sensors need the bus ID
        bus_id = runtime.deviceGetPCIBusId(index)
    return Card(
        index=index,
        name=properties["name"].decode(errors="replace"),
        architecture=10 * properties["major"] + properties["minor"],
        multiprocessors=properties["multiProcessorCount"],
        l2_bytes=properties["l2CacheSize"],
        memory_bytes=memory_bytes,
        shared_bytes=properties["sharedMemPerBlockOptin"],
        integrated=bool(properties["integrated"]),
        pci_bus_id=bus_id,
        free_bytes=free_bytes,
    )


def _failure_message(runtime: Any, index: int, error: Exception) -> str:
    """Explains why a GPU cannot be opened. CUDA gives the same error for a missing driver and an old one."""
    if not str(error).startswith("cudaErrorInsufficientDriver"):
        return f"card {index} cannot be opened ({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if driver := runtime.driverGetVersion():
        return (
            f"the NVIDIA driver stops at CUDA {cuda_version(driver)}, too old for this CuPy; "
            "update the driver, or for CUDA 12 replace cupy-cuda13x with the cuda12 extra"
        )
    return "there is no NVIDIA driver; install one, or start the container with --gpus all"
