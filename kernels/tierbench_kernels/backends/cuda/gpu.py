"""The interface that the kernels need from a GPU: memory, launches and a clock.

A launch is plain data, so the tests run the very same launches on a CPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tierbench_kernels.backend import Accelerator, Call, Probe
from tierbench_kernels.precision import Array

SOURCES = Path(__file__).with_name("kernels")
# Allocations start and end on multiples of this, so a kernel may read and write whole vectors.
VECTOR_BYTES = 16


@dataclass(frozen=True)
class Card:
    index: int
    name: str
    architecture: int  # 86 for sm_86
    multiprocessors: int
    l2_bytes: int
    memory_bytes: int
    shared_bytes: int  # the most shared memory that one block may opt in to
    integrated: bool = False  # its memory is the CPU's, as on a Jetson
    pci_bus_id: str | None = None
    free_bytes: int | None = None  # when it was opened

    @property
    def accelerator(self) -> Accelerator:
        free_bytes = self.memory_bytes if self.free_bytes is None else self.free_bytes
        return Accelerator(
            self.name, self.memory_bytes, free_bytes, self.l2_bytes, self.integrated, None, self.pci_bus_id
        )


@dataclass(frozen=True)
class Buffer:
    """Device memory, which lives as long as its `owner`."""

    address: int
    nbytes: int
    owner: object


@dataclass(frozen=True)
class Kernel:
    """An `extern "C"` function of a file in SOURCES, as compiled with these macros."""

    source: str
    name: str
    macros: tuple[tuple[str, int | str], ...] = ()
    min_architecture: int = 0
    max_architecture: int | None = None
    architecture_specific: bool = False  # it uses instructions of a single architecture, such as sm_90a's

    def runs_on(self, architecture: int) -> bool:
        return self.min_architecture <= architecture <= (self.max_architecture or architecture)


# A pointer, a null pointer, a scalar, or a struct as a scalar of a structured dtype.
Argument: TypeAlias = Buffer | np.generic | None
Extent: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: Extent
    block: Extent
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0  # dynamic shared memory


class Gpu(ABC):
    """One card and one stream on it."""

    card: Card
    has_clock = True  # False on an emulated GPU, where nothing can be tuned
    load_seconds: float = 0.0  # spent in `load` so far

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Return uninitialised memory, rounded up to VECTOR_BYTES, or raise MemoryError."""

    @abstractmethod
    def write(self, buffer: Buffer, values: Array) -> None:
        """Copy a contiguous array to the buffer's start. The array may change once this returns."""

    @abstractmethod
    def read(self, buffer: Buffer, out: Array) -> None:
        """Wait, and fill a contiguous array from the buffer's start."""

    @abstractmethod
    def load(self, kernel: Kernel) -> None:
        """Compile the kernel or fetch it from the cache, unless that has been done."""

    @abstractmethod
    def bind(self, launches: Sequence[Launch]) -> Call:
        """Return a call that starts these in order. It must not allocate or wait, as graphs capture it."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def time(self, calls: Sequence[Call]) -> float:
        """Return the seconds that the calls take on the GPU.

        Each runs once, must only launch kernels, and is not kept alive.
        """

    def allocate_pinned(self, nbytes: int) -> Array:
        """Return pinned host memory for `bind_write` and `bind_read`."""
        return np.empty(nbytes, np.uint8)

    def bind_write(self, buffer: Buffer, values: Array) -> Call:
        """Return a call that starts a copy from pinned memory, which must not change until `wait`."""
        return partial(self.write, buffer, values)

    def bind_read(self, buffer: Buffer, out: Array) -> Call:
        """Return a call that starts a copy to pinned memory, which is complete after the next `wait`."""
        return partial(self.read, buffer, out)

    def record(self, calls: Sequence[Call]) -> Call | None:
        """Return a call that starts all of these as one graph, or None if graphs are not supported."""
        return None

    def evictor(self) -> Call | None:
        """Return a call that empties L2, or None if there is no way to."""
        return None

    def copy(self, target: Buffer, source: Buffer) -> Call:
        """Return a call that starts the driver's own device-to-device copy of all of `source`."""
        raise NotImplementedError(f"{self.card.name} has no driver to copy with")

    def probes(self) -> list[Probe]:
        """Return the probes of transfers and launches, which measure the driver rather than a kernel."""
        return []

    def versions(self) -> dict[str, str]:
        return {}

    def constant(self, values: Array) -> Buffer:
        buffer = self.allocate(values.nbytes)
        self.write(buffer, np.ascontiguousarray(values))
        return buffer
