"""The interface that the driver needs from a board or its simulation. The names follow PYNQ's."""

from typing import Literal, Protocol

from tierbench_kernels.precision import Array


class Registers(Protocol):
    def read(self, offset: int) -> int: ...

    def write(self, offset: int, value: int) -> None: ...


class Buffer(Protocol):
    """Contiguous DMA memory.

    The FPGA sees the host's writes after `flush`, and the host sees the FPGA's after `invalidate`.
    """

    @property
    def bytes(self) -> Array:
        """The host's view, as uint8."""

    def flush(self) -> None: ...

    def invalidate(self) -> None: ...


class Channel(Protocol):
    """One direction of the DMA."""

    def transfer(self, buffer: Buffer, start: int, nbytes: int) -> None:
        """Start to move these bytes, which must be whole stream beats, and return without waiting."""

    def wait(self, deadline_seconds: float) -> None:
        """Wait for the transfer to end, or raise TimeoutError. The deadline is by the link's own clock."""


class Link(Protocol):
    basis: Literal["measured", "simulated"]
    max_transfer_bytes: int
    clock_hz: float  # as read back from the device

    @property
    def registers(self) -> Registers: ...

    @property
    def send(self) -> Channel: ...

    @property
    def receive(self) -> Channel: ...

    def allocate(self, nbytes: int) -> Buffer: ...

    def seconds(self) -> float:
        """Return monotonic time: wall time on a board, and cycles / `clock_hz` in simulation."""

    def reset(self) -> None:
        """Reset the DMA after a transfer that never ended."""
