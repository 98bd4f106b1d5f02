"""Wraps PYNQ's buffers and AXI DMA, adding a deadline to each wait, because PYNQ's own waits spin for ever.

The registers are those of the AXI DMA in direct register mode (AMD's PG021).
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tierbench_kernels.backends.fpga.link import Buffer
from tierbench_kernels.precision import Array

_SEND, _RECEIVE = 0x00, 0x30  # each channel's control register
_STATUS = 0x04
_RUN, _RESET = 0x1, 0x4
_HALTED, _IDLE = 0x1, 0x2
_ERRORS = {
    0x10: "an internal error: the engine sent more than was expected, or no TLAST",
    0x20: "a slave error: the memory refused it",
    0x40: "a decode error: the buffer is outside the DMA's address map",
}
_RESET_SECONDS = 1.0


class BoardBuffer:
    def __init__(self, array: Any) -> None:
        self._array = array
        self.bytes: Array = array.view(np.ndarray)
        # PYNQ would flush or invalidate the whole buffer again for each transfer of a part of it.
        self.unsynced = array.view()
        self.unsynced.coherent = True

    def flush(self) -> None:
        self._array.flush()

    def invalidate(self) -> None:
        self._array.invalidate()


class BoardChannel:
    def __init__(self, channel: Any, read_status: Callable[[], int], name: str) -> None:
        self._channel, self._read_status, self._name = channel, read_status, name
        self._pending_bytes = 0

    def transfer(self, buffer: Buffer, start: int, nbytes: int) -> None:
        assert isinstance(buffer, BoardBuffer)
        # The DMA checks no bounds, and to PYNQ a length of 0 means all the rest.
        if not 0 <= start < start + nbytes <= buffer.bytes.size:
            raise ValueError(
                f"fpga: {nbytes} bytes at {start} are not within a buffer of {buffer.bytes.size}"
            )
        self._channel.transfer(buffer.unsynced, int(start), int(nbytes))
        self._pending_bytes = nbytes

    def wait(self, deadline_seconds: float) -> None:
        if not self._pending_bytes:
            return
        if not _poll_until(self._finished, deadline_seconds):
            raise TimeoutError(
                f"fpga: the DMA is stuck: it did not {self._name} {self._pending_bytes} bytes within "
                f"{deadline_seconds:.3g} s (status {self._read_status():#x}); check the overlay's streams"
            )
        self._channel.wait()  # it is idle, so this only reads the length
        expected, self._pending_bytes = self._pending_bytes, 0
        if self._channel.transferred != expected:
            raise OSError(
                f"fpga: the DMA moved {self._channel.transferred} of the {expected} bytes to {self._name}; "
                "the engine must raise TLAST on a job's last beat only"
            )

    def restart(self) -> None:
        self._pending_bytes = 0
        self._channel.start()

    def _finished(self) -> bool:
        status = self._read_status()
        for bit, cause in _ERRORS.items():
            if status & bit:
                raise OSError(f"fpga: the DMA's {self._name} channel stopped with {cause}")
        if status & _HALTED:
            raise OSError(
                f"fpga: the DMA's {self._name} channel halted; did another program load an overlay?"
            )
        return bool(status & _IDLE)


def open_channels(mmio: Any, create_dma: Callable[[], Any]) -> tuple[BoardChannel, BoardChannel]:
    reset_dma(mmio)
    dma = create_dma()
    return (
        BoardChannel(dma.sendchannel, lambda: mmio.read(_SEND + _STATUS), "send"),
        BoardChannel(dma.recvchannel, lambda: mmio.read(_RECEIVE + _STATUS), "receive"),
    )


def reset_dma(mmio: Any) -> None:
    """Resets the DMA and leaves both channels running, so that PYNQ's `start` and constructor return."""

    def require(condition: Callable[[], bool], what: str) -> None:
        if not _poll_until(condition, _RESET_SECONDS):
            raise TimeoutError(
                f"fpga: the DMA did not {what} within {_RESET_SECONDS:g} s; "
                "check its clocks and reset in the overlay, and load it again"
            )

    mmio.write(_SEND, _RESET)  # this resets both channels
    require(lambda: not mmio.read(_SEND) & _RESET, "come out of reset")
    mmio.write(_SEND, _RUN)
    mmio.write(_RECEIVE, _RUN)
    require(lambda: not (mmio.read(_SEND + _STATUS) | mmio.read(_RECEIVE + _STATUS)) & _HALTED, "start")


def _poll_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Returns whether the condition becomes true within `seconds`.

    It spins, because a sleep would outlast most jobs. It checks once more after the deadline, in case the
    process was paused.
    """
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        if condition():
            return True
    return condition()
