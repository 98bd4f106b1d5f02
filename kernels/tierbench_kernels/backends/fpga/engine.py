"""Drives the engine over a link: reads its design, tracks which weights are on chip, and runs jobs."""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

from tierbench_kernels.backend import Activity, UnavailableError
from tierbench_kernels.backends.fpga.cycles import job_cycles
from tierbench_kernels.backends.fpga.design import Design, Platform
from tierbench_kernels.backends.fpga.link import Buffer, Link
from tierbench_kernels.backends.fpga.registers import (
    MAGIC,
    PRECISION_CODES,
    VERSION,
    Control,
    Register,
    Start,
    Status,
)
from tierbench_kernels.backends.fpga.tiling import Tile, Tiling, fits, pieces
from tierbench_kernels.backends.fpga.timing import Timing

# A wait may take this many times the cycle model's estimate for the whole job, plus the spare time below.
_DEADLINE_FACTOR = 10
_SPARE_CYCLES = 20_000
_SPARE_BOARD_SECONDS = 1.0  # the driver's process may be descheduled at any time
_OUTPUT_FLAGS = {"int32": 0, "binary": Start.BINARY_OUTPUT, "ternary": Start.TERNARY_OUTPUT}


class Place(NamedTuple):
    """A tile's base addresses in each PE's weight memory and threshold memory."""

    weights: int = 0
    thresholds: int = 0

    def after(self, weights: int, thresholds: int) -> "Place":
        return Place(self.weights + weights, self.thresholds + thresholds)


class Source(NamedTuple):
    buffer: Buffer
    start: int


class Engine:
    """The engine's driver. A link must have only one, since it tracks what the chip's memories hold."""

    def __init__(self, link: Link, platform: Platform | None = None) -> None:
        self.link = link
        self.design = _read_design(link)
        self.platform = platform or Platform(link.clock_hz)
        self._timing = Timing.of(self.design, self.platform)
        self._buffers: dict[tuple[str, int], Buffer] = {}
        self._resident: dict[Hashable, Place] = {}
        self._next_free = Place()
        link.registers.write(Register.CONTROL, int(Control.RESET | Control.CLEAR_COUNTERS))

    def buffer(self, role: str, nbytes: int) -> Buffer:
        """Returns a DMA buffer that steps share, of under twice `nbytes`, since a flush covers all of it."""
        size = 1 << (nbytes - 1).bit_length()
        if (role, size) not in self._buffers:
            self._buffers[role, size] = self.link.allocate(size)
        return self._buffers[role, size]

    def reserve(self, key: Hashable, tiling: Tiling) -> tuple[Place | None, bool]:
        """Returns the weights' place on chip (None if they are too large), and whether they are loaded.

        When the memory is full, everything in it is evicted. So a network is resident as a whole, or not at
        all.
        """
        if key in self._resident:
            return self._resident[key], True
        needed = tiling.weight_words, tiling.threshold_words
        if not fits(self.design, *self._next_free.after(*needed)):
            self.evict_weights()
        if not fits(self.design, *needed):
            return None, False
        self._resident[key], self._next_free = self._next_free, self._next_free.after(*needed)
        return self._resident[key], False

    def evict_weights(self) -> None:
        self._resident.clear()
        self._next_free = Place()

    def activity(self) -> Activity:
        read = self.link.registers.read
        busy, starved, blocked = (
            read(counter) | read(counter + 4) << 32
            for counter in (
                Register.BUSY_CYCLES,
                Register.INPUT_STALLED_CYCLES,
                Register.OUTPUT_STALLED_CYCLES,
            )
        )
        return Activity(busy, starved + blocked, self.link.clock_hz)

    def run(
        self,
        tiling: Tiling,
        tile: Tile,
        place: Place,
        weights: Source | None,
        rows: int,
        left: Buffer,
        out: Buffer,
    ) -> None:
        """Runs one job on buffers that are already flushed. `cycles.job_cycles` must match these accesses."""
        link, start_flags = self.link, PRECISION_CODES[tiling.arithmetic] | _OUTPUT_FLAGS[tiling.output]
        settings = {
            Register.ROWS: rows,
            Register.DEPTH: len(tile.depth),
            Register.COLUMNS: len(tile.columns),
            Register.WEIGHT_BASE: place.weights,
        }
        sends = [("rows", Source(left, 0), rows * tile.row_bytes)]
        if tiling.compares:
            settings[Register.THRESHOLD_BASE] = place.thresholds
        if tiling.masked:
            start_flags |= Start.MASKED
        if weights is not None:
            start_flags |= Start.LOAD_WEIGHTS | (Start.LOAD_THRESHOLDS if tiling.compares else 0)
            sends.insert(0, ("weights", weights, tile.load_bytes))
        deadline = self._deadline_seconds(
            job_cycles(tiling, tile, rows, weights is not None, self.design, self._timing)
        )
        action = "starting a job"
        try:
            for register, value in settings.items():
                link.registers.write(register, value)
            link.receive.transfer(out, 0, rows * tile.result_bytes)
            link.registers.write(Register.START, int(start_flags))
            for name, source, nbytes in sends:
                action = f"sending {nbytes} bytes of {name}"
                for piece in pieces(nbytes, tiling.max_transfer_bytes):
                    link.send.transfer(source.buffer, source.start + piece.start, len(piece))
                    link.send.wait(deadline)
            action = f"receiving {rows * tile.result_bytes} bytes of results"
            link.receive.wait(deadline)
        except TimeoutError as error:
            state = self._state()
            self._recover()
            raise TimeoutError(
                f"fpga: the DMA was still {action} after its deadline of {deadline * 1e3:.3g} ms ({error}), "
                f"and {state}. Both have been reset; if it recurs, check the overlay's streams and clock"
            ) from None
        except BaseException:  # an interrupt too: the DMA must not go on writing to memory
            self._recover()
            raise

    def _deadline_seconds(self, cycles: float) -> float:
        seconds = (_DEADLINE_FACTOR * cycles + _SPARE_CYCLES) / self.link.clock_hz
        return seconds + (_SPARE_BOARD_SECONDS if self.link.basis == "measured" else 0.0)

    def _state(self) -> str:
        """Describes the engine's status and which of its counters are still running, for an error message."""
        read = self.link.registers.read
        status = read(Register.STATUS)
        names = [str(flag.name).lower().replace("_", " ") for flag in Status if status & flag]
        counters = {
            Register.LOAD_CYCLES: "waiting for weights",
            Register.INPUT_STALLED_CYCLES: "waiting for rows",
            Register.OUTPUT_STALLED_CYCLES: "unable to give its results",
            Register.BUSY_CYCLES: "multiplying",
        }
        names += [meaning for counter, meaning in counters.items() if read(counter) != read(counter)]
        return f"the engine's status is {status:#x} ({', '.join(names) or 'idle'})"

    def _recover(self) -> None:
        self.evict_weights()
        # Reset the engine first, or the DMA would receive stale beats.
        self.link.registers.write(Register.CONTROL, int(Control.RESET))
        self.link.reset()


_engines: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()


def engine_of(link: Link) -> Engine:
    """Returns the link's one `Engine`, which several backends may share."""
    return _engines.get(id(link)) or _engines.setdefault(id(link), Engine(link))


def _read_design(link: Link) -> Design:
    read = link.registers.read
    if (magic := read(Register.MAGIC)) != MAGIC:
        raise UnavailableError(
            f"fpga: this bitstream does not hold tierbench's engine: its first register reads {magic:#010x}, "
            f"not {MAGIC:#010x}. Build the overlay as docs/reference/fpga.md says"
        )
    if (version := read(Register.VERSION)) != VERSION:
        raise UnavailableError(
            f"fpga: this bitstream holds version {version} of the engine, and the driver needs {VERSION}. "
            "Build the overlay again from this release"
        )
    precision_bits = read(Register.PRECISIONS)
    try:
        return Design(
            pe=read(Register.PE),
            simd=read(Register.SIMD),
            precisions=tuple(name for name, code in PRECISION_CODES.items() if precision_bits >> code & 1),
            weight_words=read(Register.WEIGHT_WORDS),
            row_words=read(Register.ROW_WORDS),
            thresholds=read(Register.THRESHOLD_WORDS) > 0,
            stream_bits=read(Register.STREAM_BITS),
        )
    except ValueError as error:
        raise UnavailableError(
            f"fpga: this bitstream's engine reports an impossible design: {error}"
        ) from None
