"""The link to an overlay on a PYNQ board. It has run on a simulated `pynq.Device`, and never on hardware."""

import os
import time
import weakref
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tierbench_kernels.backends.fpga import board_overlay
from tierbench_kernels.backends.fpga.board_dma import BoardBuffer, open_channels, reset_dma
from tierbench_kernels.backends.fpga.link import Buffer, Channel, Registers

_open_links: "weakref.WeakValueDictionary[Path, BoardLink]" = weakref.WeakValueDictionary()


def open_board(bitstream: Path) -> "BoardLink":
    """Returns the process's shared link for this bitstream, since loading it again would reset the engine."""
    path = bitstream.resolve()
    link = _open_links.get(path)
    if link is None or link.closed:
        link = _open_links[path] = BoardLink(path)
    return link


class BoardLink:
    """A link to a board. It locks the FPGA against other tierbench runs until it is closed or collected."""

    basis: Literal["measured", "simulated"] = "measured"

    def __init__(self, bitstream: Path) -> None:
        self._pynq = board_overlay.import_pynq(bitstream)
        self._release = weakref.finalize(self, board_overlay.lock_fpga().close)
        try:
            self._load(bitstream)
        except BaseException:
            self.close()
            raise

    def _load(self, bitstream: Path) -> None:
        pynq = self._pynq
        overlay = board_overlay.read_overlay(pynq, bitstream)
        engine, dma = board_overlay.find_blocks(overlay)
        self.clock_hz, self.warnings = board_overlay.program(pynq, overlay)
        self.name = os.environ.get("BOARD") or "PYNQ board"  # PYNQ's images set BOARD
        self.max_transfer_bytes = board_overlay.max_transfer_bytes(dma)
        self.registers: Registers = _Registers(pynq.MMIO(engine["phys_addr"], engine["addr_range"]))
        self._dma_mmio = pynq.MMIO(dma["phys_addr"], dma["addr_range"])
        polled = {**dma, "device": overlay.device, "interrupts": {}}
        self._channels = open_channels(self._dma_mmio, lambda: pynq.lib.dma.DMA(polled))
        self.send: Channel = self._channels[0]
        self.receive: Channel = self._channels[1]

    def allocate(self, nbytes: int) -> Buffer:
        try:
            # Without the cache, the host packs and reads many times slower.
            array = self._pynq.allocate((max(nbytes, 1),), np.uint8, cacheable=True)
        except (RuntimeError, MemoryError) as error:
            raise MemoryError(
                f"fpga: the board has no {nbytes:,} bytes of contiguous memory free ({error}); "
                "use a smaller batch, or raise cma= on the kernel's command line"
            ) from None
        array.flush()  # a dirty line, written back later, would land on top of what the DMA wrote
        return BoardBuffer(array)

    def seconds(self) -> float:
        return time.perf_counter()

    def reset(self) -> None:
        reset_dma(self._dma_mmio)
        for channel in self._channels:
            channel.restart()

    @property
    def closed(self) -> bool:
        return not self._release.alive

    def close(self) -> None:
        self._release()


class _Registers:
    def __init__(self, mmio: Any) -> None:
        self._mmio = mmio

    def read(self, offset: int) -> int:
        return int(self._mmio.read(offset))

    def write(self, offset: int, value: int) -> None:
        self._mmio.write(offset, int(value) & 0xFFFFFFFF)  # MMIO rejects NumPy's integers
