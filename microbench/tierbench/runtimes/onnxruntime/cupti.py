"""Times every kernel and copy that this process starts on a card, through CUPTI's activity records.

ONNX Runtime's profiler times only the host's launch of a node, unless it was built to use CUPTI itself.
"""

import ctypes
import importlib
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

# By CUpti_ActivityKind, the layout of a record's start, end and correlation id. Newer versions of CUPTI only
# append fields.
_GPU_RECORDS = {1: "16x Q Q 12x I", 2: "16x Q Q 12x I", 10: "16x Q Q 60x I"}  # memcpy, memset, kernel
_API_RECORDS = {4: "8x Q Q 8x I", 5: "8x Q Q 8x I"}  # driver API, runtime API
_LAYOUTS = {kind: struct.Struct(f"={layout}") for kind, layout in (_GPU_RECORDS | _API_RECORDS).items()}
_BUFFER_WORDS = 2**19
_FLUSH_FORCED = 1  # CUPTI_ACTIVITY_FLAG_FLUSH_FORCED
_SIZE, _ADDRESS = ctypes.c_size_t, ctypes.c_void_p
_REQUEST = ctypes.CFUNCTYPE(None, ctypes.POINTER(_ADDRESS), ctypes.POINTER(_SIZE), ctypes.POINTER(_SIZE))
_COMPLETE = ctypes.CFUNCTYPE(None, _ADDRESS, ctypes.c_uint32, _ADDRESS, _SIZE, _SIZE)


class Launch(NamedTuple):
    called_ns: int  # when the host asked for it, by `time.time_ns`
    seconds: float  # its duration on the card


class Tracer:
    """Records activity on the card. Its methods raise OSError if CUPTI refuses, as under another profiler."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._buffers: dict[int, Any] = {}
        self._records: list[tuple[int, ...]] = []
        self._callbacks = (
            _REQUEST(self._on_buffer_requested),
            _COMPLETE(self._on_buffer_completed),
        )  # CUPTI keeps their addresses

    @contextmanager
    def tracing(self) -> Iterator[list[Launch]]:
        """Yields a list that is filled when the block ends. The card must have finished its work by then."""
        launches: list[Launch] = []
        self._call("cuptiActivityRegisterCallbacks", *self._callbacks)
        try:
            for kind in _LAYOUTS:
                self._call("cuptiActivityEnable", kind)
            offset_ns = self._clock_offset_ns()
            yield launches
        finally:
            for kind in _LAYOUTS:
                self._library.cuptiActivityDisable(kind)
            self._library.cuptiActivityFlushAll(_FLUSH_FORCED)
            records, self._records = self._records, []
        called = {number: start for kind, start, _, number in records if kind in _API_RECORDS}
        launches += sorted(
            Launch(called[number] + offset_ns, (end - start) / 1e9)
            for kind, start, end, number in records
            if kind in _GPU_RECORDS and number in called
        )

    def _clock_offset_ns(self) -> int:
        """Returns `time.time_ns` minus CUPTI's clock, from the quickest of a few paired readings."""
        readings, cupti_ns = [], ctypes.c_uint64()
        for _ in range(5):
            before = time.time_ns()
            self._call("cuptiGetTimestamp", ctypes.pointer(cupti_ns))
            after = time.time_ns()
            readings.append((after - before, (before + after) // 2 - cupti_ns.value))
        return min(readings)[1]

    def _on_buffer_requested(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = (ctypes.c_uint64 * _BUFFER_WORDS)()  # records are aligned to 8 bytes
        self._buffers[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), ctypes.sizeof(buffer), 0

    def _on_buffer_completed(
        self, context: int, stream: int, address: int, size: int, valid_bytes: int
    ) -> None:
        buffer, record = self._buffers.pop(address), _ADDRESS()
        advance = self._library.cuptiActivityGetNextRecord
        while not advance(_ADDRESS(address), _SIZE(valid_bytes), ctypes.pointer(record)):
            offset = (record.value or 0) - address
            (kind,) = struct.unpack_from("=I", buffer, offset)
            if kind in _LAYOUTS:
                self._records.append((kind, *_LAYOUTS[kind].unpack_from(buffer, offset)))

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise OSError(f"{function} gave error {status}")


@cache
def find_tracer() -> Tracer | None:
    for path in _library_paths():
        with suppress(OSError):
            return Tracer(ctypes.CDLL(path))
    return None


def _library_paths() -> Iterator[str]:
    """Yields paths to try for libcupti: from NVIDIA's finder (part of CuPy's install), wheels and toolkit."""
    with suppress(ImportError, RuntimeError, ValueError):
        yield importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cupti").abs_path
    for folder in sys.path:
        yield from map(str, Path(folder).glob("nvidia/*/lib/libcupti.so*"))
    yield from ("libcupti.so", "/usr/local/cuda/extras/CUPTI/lib64/libcupti.so")
