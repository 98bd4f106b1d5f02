"""The link to an engine that Verilator simulates."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from tierbench_kernels.backends.fpga.design import Design, Platform
from tierbench_kernels.backends.fpga.harness import RECEIVE, SEND, Harness
from tierbench_kernels.backends.fpga.link import Buffer
from tierbench_kernels.backends.fpga.registers import SOURCES
from tierbench_kernels.backends.fpga.timing import TRANSFER_ACCESSES

_UNWRITTEN = 0xA5
_PLATFORM = Platform()


class SimulatedBuffer:
    """A DMA buffer with separate host and DRAM copies, so that a missing `flush` or `invalidate` shows."""

    def __init__(self, nbytes: int) -> None:
        self.bytes = np.zeros(nbytes, np.uint8)
        self.dram = np.full(nbytes, _UNWRITTEN, np.uint8)

    def flush(self) -> None:
        self.dram[:] = self.bytes

    def invalidate(self) -> None:
        self.bytes[:] = self.dram


class SimulatedChannel:
    def __init__(self, harness: Harness, index: int, clock_hz: float) -> None:
        self._harness = harness
        self._index = index
        self._clock_hz = clock_hz
        self._nbytes = 0

    def transfer(self, buffer: Buffer, start: int, nbytes: int) -> None:
        if not isinstance(buffer, SimulatedBuffer):
            raise TypeError("the DMA reaches only buffers that the link has allocated")
        harness, timing = self._harness, self._harness.timing
        if not 0 <= start <= start + nbytes <= buffer.dram.size:
            raise ValueError(f"{nbytes} bytes from {start} are outside a buffer of {buffer.dram.size}")
        if start % timing.beat_bytes:
            raise ValueError(f"a transfer starts at a multiple of {timing.beat_bytes} bytes, not at {start}")
        if harness.busy(self._index):  # checked before programming, as PYNQ does
            raise RuntimeError("the DMA channel is still busy with its last transfer")
        harness.run(TRANSFER_ACCESSES * timing.register_cycles)
        harness.start(self._index, buffer.dram[start : start + nbytes])
        self._nbytes = nbytes

    def wait(self, deadline_seconds: float) -> None:
        harness, start = self._harness, self._harness.cycles
        if not harness.wait(self._index, math.ceil(min(deadline_seconds * self._clock_hz - 1e-6, 1 << 62))):
            raise TimeoutError(
                f"the simulated DMA had {'sent' if self._index == SEND else 'received'} "
                f"{harness.moved_bytes(self._index):,} of {self._nbytes:,} bytes "
                f"after a wait of {harness.cycles - start:,} cycles"
            )

    def stick(self, after_beats: int = 0) -> None:
        """Inject a fault: after `after_beats` more beats, this channel hangs until the link is reset."""
        self._harness.stick(self._index, after_beats)


class SimulatedLink:
    """A link to a simulator, which is built unless it is cached. `stalls` and `seed` go to `Harness`."""

    basis: Literal["measured", "simulated"] = "simulated"

    def __init__(
        self,
        design: Design,
        platform: Platform = _PLATFORM,
        *,
        stalls: float = 0.0,
        seed: int = 0,
        sources: Sequence[Path] = SOURCES,
    ) -> None:
        self.harness = Harness(design, platform, stalls=stalls, seed=seed, sources=sources)
        self.registers = self.harness
        self.send = SimulatedChannel(self.harness, SEND, platform.clock_hz)
        self.receive = SimulatedChannel(self.harness, RECEIVE, platform.clock_hz)
        self.max_transfer_bytes = self.harness.max_transfer_bytes
        self.clock_hz = platform.clock_hz

    @property
    def cycles(self) -> int:
        return self.harness.cycles

    def allocate(self, nbytes: int) -> SimulatedBuffer:
        return SimulatedBuffer(nbytes)

    def seconds(self) -> float:
        return self.cycles / self.clock_hz

    def reset(self) -> None:
        self.harness.reset_channel(SEND)
        self.harness.reset_channel(RECEIVE)
