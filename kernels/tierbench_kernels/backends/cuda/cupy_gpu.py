"""Implements `Gpu` on a real device, through CuPy's bindings of the CUDA runtime and driver.

Memory comes straight from cudaMalloc. That bypasses CuPy's pool, and any allocator that the user has set,
which might give managed memory.
"""

import ctypes
import gc
import importlib
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tierbench_kernels.backend import Call, Probe, UnavailableError
from tierbench_kernels.backends.cuda.cards import card_index, cuda_version, find_card
from tierbench_kernels.backends.cuda.compiling import compile_kernel, cupy_cuda, nvrtc_version
from tierbench_kernels.backends.cuda.gpu import VECTOR_BYTES, Argument, Buffer, Card, Gpu, Kernel, Launch
from tierbench_kernels.backends.cuda.graph_cache import GraphCache
from tierbench_kernels.precision import Array

KERNELS = (HOLD, SWEEP, NOTHING) = tuple(Kernel("timing.cu", name) for name in ("hold", "sweep", "nothing"))

TRANSFER_BYTES = 64 << 20
# HOLD blocks the stream until the host sets a flag, the gate, or for this many polls of about a microsecond.
_HOLD_POLLS = 50_000
# L2 is not strictly least-recently-used, so reading just its size would not evict everything.
_EVICTION_CACHE_MULTIPLE = 4
_SWEEP_THREADS = 256
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation, which CuPy does not export
_UNIT_EXTENT = (1, 1, 1)


def open_gpu(selector: str | None) -> "CupyGpu":
    card = find_card(card_index(selector))
    try:
        return CupyGpu(card)
    except UnavailableError:
        raise
    except (RuntimeError, MemoryError) as error:
        raise UnavailableError(f"{card.name} cannot be used: {error}") from error


class CupyGpu(Gpu):
    def __init__(self, card: Card) -> None:
        self.card = card
        self._cuda = cuda = cupy_cuda()
        self._runtime = runtime = cuda.runtime
        self.select()
        self.stream = cuda.Stream(non_blocking=True)
        self._start, self._end = cuda.Event(), cuda.Event()
        self._modules: dict[object, Any] = {}
        self._functions: dict[Kernel, Any] = {}
        self._timed_graphs = GraphCache()
        self._evictor: Call | None = None
        self._gate = cuda.PinnedMemory(VECTOR_BYTES, runtime.hostAllocMapped)
        self._gate_open = ctypes.c_uint32.from_address(self._gate.ptr)
        # Mapped memory has the same address on the host and the GPU.
        gate = Buffer(self._gate.ptr, VECTOR_BYTES, self._gate)
        self._hold = self.bind(
            [Launch(HOLD, _UNIT_EXTENT, _UNIT_EXTENT, (gate, np.uint32(1), np.uint32(_HOLD_POLLS)))]
        )

    def select(self) -> None:
        """Makes this GPU the current device, in case another backend has changed it."""
        self._runtime.setDevice(self.card.index)

    def allocate(self, nbytes: int) -> Buffer:
        self.select()
        nbytes = max(nbytes + -nbytes % VECTOR_BYTES, VECTOR_BYTES)
        memory = self._try_allocate(nbytes)
        if memory is None:  # a cycle of references may be all that keeps a finished case in memory
            gc.collect()
            memory = self._try_allocate(nbytes)
        if memory is None:
            free_bytes, total_bytes = self._runtime.memGetInfo()
            raise MemoryError(
                f"{self.card.name} is out of memory: {nbytes / 2**20:,.1f} MiB more are needed, and "
                f"{free_bytes / 2**20:,.1f} of {total_bytes / 2**20:,.0f} MiB are free; try a smaller size"
            )
        return Buffer(memory.ptr, nbytes, memory)

    def _try_allocate(self, nbytes: int) -> Any:
        try:
            return self._cuda.Memory(nbytes) if nbytes <= self.card.memory_bytes else None
        except self._runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            return None

    def write(self, buffer: Buffer, values: Array) -> None:
        self._copy(buffer.address, _address(values, buffer), values.nbytes, self._runtime.memcpyHostToDevice)
        self.wait()

    def read(self, buffer: Buffer, out: Array) -> None:
        self._copy(_address(out, buffer), buffer.address, out.nbytes, self._runtime.memcpyDeviceToHost)
        self.wait()

    def allocate_pinned(self, nbytes: int) -> Array:
        self.select()
        try:
            memory = self._cuda.PinnedMemory(max(nbytes, 1), self._runtime.hostAllocDefault)
        except self._runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise MemoryError(f"the host cannot pin {nbytes / 2**20:,.1f} MiB for {self.card.name}") from None
        raw = (ctypes.c_uint8 * nbytes).from_address(memory.ptr)
        vars(raw)["keeps"] = memory
        return np.frombuffer(memoryview(raw), np.uint8)

    def bind_write(self, buffer: Buffer, values: Array) -> Call:
        kind = self._runtime.memcpyHostToDevice
        call = partial(self._copy, buffer.address, _address(values, buffer), values.nbytes, kind)
        return _keep_alive(call, buffer, values)

    def bind_read(self, buffer: Buffer, out: Array) -> Call:
        kind = self._runtime.memcpyDeviceToHost
        call = partial(self._copy, _address(out, buffer), buffer.address, out.nbytes, kind)
        return _keep_alive(call, buffer, out)

    def copy(self, target: Buffer, source: Buffer) -> Call:
        if source.nbytes > target.nbytes:
            raise ValueError(f"{source.nbytes} bytes do not fit a buffer of {target.nbytes}")
        kind = self._runtime.memcpyDeviceToDevice
        return lambda: self._copy(target.address, source.address, source.nbytes, kind)

    def _copy(self, target: int, source: int, nbytes: int, kind: int) -> None:
        self.select()
        self._runtime.memcpyAsync(target, source, nbytes, kind, self.stream.ptr)

    def load(self, kernel: Kernel) -> None:
        if kernel in self._functions:
            return
        if not kernel.runs_on(self.card.architecture):
            raise NotImplementedError(f"{kernel.name} does not run on sm_{self.card.architecture}")
        self.select()
        began, key = time.perf_counter(), (kernel.source, kernel.macros)
        if key not in self._modules:
            module = self._cuda.Module()
            try:
                module.load(compile_kernel(kernel, self.card.architecture).image)
            except self._cuda.driver.CUDADriverError as error:
                versions = ", ".join(map(" ".join, self.versions().items()))
                raise RuntimeError(f"the driver refuses {kernel.source} ({error}) with {versions}") from error
            self._modules[key] = module
        self._functions[kernel] = self._modules[key].get_function(kernel.name)
        self.load_seconds += time.perf_counter() - began

    def bind(self, launches: Sequence[Launch]) -> Call:
        starts = [self._bind_launch(launch) for launch in launches]

        def call() -> None:
            self.select()
            for start in starts:
                start()

        return call

    def _bind_launch(self, launch: Launch) -> Call:
        """Returns a call that starts a launch. The arguments are packed once, to keep Python's cost low."""
        self.load(launch.kernel)
        self.select()
        driver, function = self._cuda.driver, self._functions[launch.kernel].ptr
        limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if launch.shared_bytes and launch.shared_bytes > driver.funcGetAttribute(limit, function):
            driver.funcSetAttribute(function, limit, launch.shared_bytes)
        values = [ctypes.create_string_buffer(_argument_bytes(argument)) for argument in launch.arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        configuration = (*launch.grid, *launch.block, launch.shared_bytes, self.stream.ptr)
        start = partial(
            driver.launchKernel, function, *configuration, ctypes.addressof(pointers) if values else 0, 0
        )
        return _keep_alive(start, launch, values, pointers)

    def wait(self) -> None:
        try:
            self.stream.synchronize()
        except self._runtime.CUDARuntimeError as error:
            message = f"{self.card.name} has faulted ({error}); only a new process can use it again"
            raise RuntimeError(message) from error

    def time(self, calls: Sequence[Call]) -> float:
        """Times the calls as one graph.

        A spinning kernel blocks the stream until both events and the graph are queued, so the GPU never waits
        for Python.
        """
        self.select()
        graph = self._timed_graphs.get(calls, self._graph)
        self._gate_open.value = 0
        try:
            self._hold()
            self._start.record(self.stream)
            graph.launch(self.stream)
            self._end.record(self.stream)
        finally:
            self._gate_open.value = 1
        self.wait()
        return float(self._cuda.get_elapsed_time(self._start, self._end)) / 1e3

    def record(self, calls: Sequence[Call]) -> Call:
        self.select()
        graph = self._graph(calls)

        def replay() -> None:
            self.select()
            graph.launch(self.stream)

        return _keep_alive(replay, *calls)

    def _graph(self, calls: Sequence[Call]) -> Any:
        """Captures and uploads a graph of the calls. Neither step runs them, so cold weights stay cold."""
        graph = self._capture(calls)
        graph.upload(self.stream)
        self.wait()
        return graph

    def _capture(self, calls: Sequence[Call]) -> Any:
        gc_was_enabled = gc.isenabled()
        self.stream.begin_capture()
        gc.disable()  # freeing device memory waits for the card, which a capture forbids
        try:
            for call in calls:
                call()
        finally:
            try:
                graph = self.stream.end_capture()
            finally:
                if gc_was_enabled:
                    gc.enable()
        return graph

    def evictor(self) -> Call:
        if self._evictor is None:
            zeros = self.allocate(_EVICTION_CACHE_MULTIPLE * self.card.l2_bytes)
            self._runtime.memsetAsync(zeros.address, 0, zeros.nbytes, self.stream.ptr)
            vectors = zeros.nbytes // VECTOR_BYTES
            grid, block = (-(-vectors // _SWEEP_THREADS), 1, 1), (_SWEEP_THREADS, 1, 1)
            self._evictor = self.bind([Launch(SWEEP, grid, block, (zeros, np.uint32(vectors)))])
        return self._evictor

    def probes(self) -> list[Probe]:
        device = self.allocate(TRANSFER_BYTES)
        pinned = self._cuda.PinnedMemory(TRANSFER_BYTES, self._runtime.hostAllocDefault)
        pageable = np.ones(TRANSFER_BYTES, np.uint8)  # written, so that its pages exist
        nothing = self.bind([Launch(NOTHING, _UNIT_EXTENT, _UNIT_EXTENT, ())])

        def transfer(target: Buffer, source: Buffer, kind: int) -> Call:
            return lambda: self._copy(target.address, source.address, TRANSFER_BYTES, kind)

        def round_trip() -> None:
            nothing()
            self.wait()

        probes = []
        for name, host in (
            ("pinned", Buffer(pinned.ptr, TRANSFER_BYTES, pinned)),
            ("pageable", Buffer(pageable.ctypes.data, TRANSFER_BYTES, pageable)),
        ):
            for destination, call in (
                ("device", transfer(device, host, self._runtime.memcpyHostToDevice)),
                ("host", transfer(host, device, self._runtime.memcpyDeviceToHost)),
            ):
                probes.append(
                    Probe("transfer", f"{name} to {destination}", call, TRANSFER_BYTES, "cudaMemcpyAsync")
                )
        return [
            *probes,
            Probe("launch", "queued", nothing, 1, "empty kernel"),
            Probe("launch", "round trip", round_trip, 1, "empty kernel"),
        ]

    def versions(self) -> dict[str, str]:
        return {
            "cupy": importlib.import_module("cupy").__version__,
            "nvrtc": nvrtc_version(),
            "cuda driver": cuda_version(self._runtime.driverGetVersion()),
        }


def _keep_alive(call: Call, *owners: object) -> Call:
    """Returns the call, after attaching the objects that own the memory behind its raw addresses."""
    vars(call)["keeps"] = owners
    return call


def _argument_bytes(argument: Argument) -> bytes:
    if isinstance(argument, np.generic):
        return argument.tobytes()
    return np.uint64(0 if argument is None else argument.address).tobytes()


def _address(array: Array, buffer: Buffer) -> int:
    if not array.flags.c_contiguous or array.nbytes > buffer.nbytes:
        raise ValueError(f"only a contiguous array of at most {buffer.nbytes} bytes fits this buffer")
    return array.ctypes.data
