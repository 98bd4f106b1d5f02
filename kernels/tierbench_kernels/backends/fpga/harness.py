"""Wraps the C++ simulator of the engine's RTL: its registers, and two DMA channels over host arrays."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_uint32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.backends.fpga.design import Design, Platform
from tierbench_kernels.backends.fpga.registers import ADDRESS_BITS, SOURCES, Control, Register
from tierbench_kernels.backends.fpga.timing import Timing
from tierbench_kernels.backends.fpga.verilator import build
from tierbench_kernels.precision import Array

SEND, RECEIVE = 0, 1

_LENGTH_BITS = 26  # the widest length register of an AXI DMA
_SLICE_CYCLES = 20_000  # Python sees Ctrl-C only between calls into C++
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "open": (c_void_p, c_int64, c_int64, c_double, c_double, c_uint32),
    "close": (None, c_void_p),
    "cycles": (c_int64, c_void_p),
    "last_beat_cycle": (c_int64, c_void_p),
    "moved_bytes": (c_int64, c_void_p, c_int),
    "busy": (c_bool, c_void_p, c_int),
    "take_fault": (c_char_p, c_void_p),
    "read": (c_uint32, c_void_p, c_uint32),
    "write": (None, c_void_p, c_uint32, c_uint32),
    "start": (None, c_void_p, c_int, c_void_p, c_int64),
    "run": (None, c_void_p, c_int64),
    "wait": (None, c_void_p, c_int, c_int64),
    "stick": (None, c_void_p, c_int, c_int64),
    "reset_channel": (None, c_void_p, c_int),
    "expect_reset": (None, c_void_p),
    "reset_engine": (None, c_void_p),
}


class ProtocolError(RuntimeError):
    """The engine broke a rule of AXI, or its output and the receiving transfer differ in length."""


class Harness:
    """One running simulation of a design.

    `stalls` is the fraction of cycles in which each stream is stalled. `seed` chooses those cycles, and the
    random initial contents of the engine's registers and memories.
    """

    def __init__(
        self,
        design: Design,
        platform: Platform,
        *,
        stalls: float = 0.0,
        seed: int = 0,
        sources: Sequence[Path] = SOURCES,
    ) -> None:
        if not 0 <= stalls < 1:
            raise ValueError(f"stalls is a share of cycles, from 0 to below 1, not {stalls}")
        self.timing = timing = Timing.of(design, platform)
        self.max_transfer_bytes = (1 << _LENGTH_BITS) - timing.beat_bytes
        # A working engine never goes this long without a beat, as its memories' sizes bound its work.
        self._max_idle_cycles = (
            _SLICE_CYCLES
            + 16 * (design.weight_words + design.row_words + timing.latency_cycles)
            + math.ceil((timing.beat_bytes / timing.dram_bytes_per_cycle + 1000 * stalls) / (1 - stalls))
        )
        self._memory: dict[int, Array] = {}  # keeps each array alive, as C++ holds only its address
        self._library = _load(build(design, sources))
        self._handle = self._library.harness_open(
            timing.register_cycles, timing.latency_cycles, timing.dram_bytes_per_cycle, stalls, seed
        )
        weakref.finalize(self, self._library.harness_close, self._handle).atexit = False
        self._raise_fault()

    @property
    def cycles(self) -> int:
        return int(self._library.harness_cycles(self._handle))

    def read(self, offset: int) -> int:
        value: int = self._library.harness_read(self._handle, _checked_offset(offset))
        self._raise_fault()
        return value

    def write(self, offset: int, value: int) -> None:
        if not 0 <= value < 1 << 32:
            raise ValueError(f"{value} does not fit the 32-bit register at {offset:#x}")
        if offset == Register.CONTROL and value & Control.RESET:
            self._library.harness_expect_reset(self._handle)
        self._library.harness_write(self._handle, _checked_offset(offset), value)
        self._raise_fault()

    def start(self, channel: int, memory: Array) -> None:
        """Begin to transfer all of this array, in the current cycle."""
        beat_bytes, limit = self.timing.beat_bytes, self.max_transfer_bytes
        if not 0 < memory.nbytes <= limit or memory.nbytes % beat_bytes:
            raise ValueError(
                f"a transfer is whole beats of {beat_bytes} bytes, up to {limit} bytes, not {memory.nbytes}"
            )
        if not memory.flags.c_contiguous:
            raise ValueError("a transfer needs contiguous memory")
        if self.busy(channel):
            raise RuntimeError("the DMA channel is still busy with its last transfer")
        self._memory[channel] = memory
        self._library.harness_start(self._handle, channel, memory.ctypes.data, memory.nbytes)

    def busy(self, channel: int) -> bool:
        return bool(self._library.harness_busy(self._handle, channel))

    def moved_bytes(self, channel: int) -> int:
        """Return the bytes that the channel's latest transfer has moved."""
        return int(self._library.harness_moved_bytes(self._handle, channel))

    def run(self, cycles: int) -> None:
        for done in range(0, cycles, _SLICE_CYCLES):
            self._library.harness_run(self._handle, min(_SLICE_CYCLES, cycles - done))
            self._raise_fault()

    def wait(self, channel: int, max_cycles: int) -> bool:
        """Run until the transfer ends, and say whether it did. Gives up early once neither stream moves."""
        start = self.cycles
        while self.busy(channel):
            now = self.cycles
            last_beat = max(start, self._library.harness_last_beat_cycle(self._handle))
            if now - start >= max_cycles or now - last_beat > self._max_idle_cycles:
                return False
            self._library.harness_wait(self._handle, channel, min(_SLICE_CYCLES, start + max_cycles - now))
            self._raise_fault()
        return True

    def stick(self, channel: int, after_beats: int = 0) -> None:
        """Inject a fault: after `after_beats` more beats, the channel hangs until it is reset."""
        self._library.harness_stick(self._handle, channel, after_beats)

    def reset_channel(self, channel: int) -> None:
        self._library.harness_reset_channel(self._handle, channel)

    def reset_engine(self) -> None:
        """Pulse the fabric's reset, which the DMA shares."""
        self._library.harness_reset_engine(self._handle)
        self._raise_fault()

    def _raise_fault(self) -> None:
        if fault := self._library.harness_take_fault(self._handle):
            raise ProtocolError(f"fpga: {fault.decode()}, by cycle {self.cycles} of the simulation")


def _checked_offset(offset: int) -> int:
    if offset % 4 or not 0 <= offset < 1 << ADDRESS_BITS:
        raise ValueError(f"a register's offset is a multiple of 4 below {1 << ADDRESS_BITS}, not {offset}")
    return offset


@cache
def _load(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise UnavailableError(
            f"fpga: cannot load the simulator ({error}). Delete {path.parent} to build it again, "
            "or set TIERBENCH_CACHE to a folder from which programs may run"
        ) from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"harness_{name}")
        function.restype, function.argtypes = result, arguments
    return library
