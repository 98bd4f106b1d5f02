"""A GPU for ONNX Runtime's CUDA and TensorRT providers, which run whole networks and no single kernels.

It queries the CUDA driver directly, so that those providers do not need CuPy.
"""

import ctypes
import weakref
from typing import Any

import numpy as np
import onnxruntime

from tierbench_kernels.backend import Accelerator, Capabilities, Options, Request, Step, UnavailableError
from tierbench_kernels.backends.host import HostBackend
from tierbench_kernels.precision import Array

PROVIDERS = {"cuda": "CUDAExecutionProvider", "tensorrt": "TensorrtExecutionProvider"}
_INTEGRATED, _L2_CACHE_SIZE = 18, 38  # values of CUdevice_attribute
_TEXT_BYTES = 256
_UUID_BYTES = 16


class ProviderBackend(HostBackend):
    name = "onnxruntime"
    capabilities = Capabilities({})

    def __init__(self, options: Options, provider: str, index: int) -> None:
        super().__init__(options)
        if PROVIDERS[provider] not in onnxruntime.get_available_providers():
            raise UnavailableError(f"the installed ONNX Runtime lacks {provider}; install onnxruntime-gpu")
        self.isa, self.device = provider, f"cuda:{index}"
        self.driver = Driver(index)
        self.accelerator = self.driver.accelerator()

    def _prepare(self, request: Request) -> Step:
        raise NotImplementedError("onnxruntime runs only whole networks on a card")

    def wait(self) -> None:
        self.driver.wait()

    def versions(self) -> dict[str, str]:
        return {"onnxruntime": onnxruntime.__version__}


class Driver:
    """The CUDA driver API on one GPU's primary context, which is the context that ONNX Runtime uses."""

    def __init__(self, index: int) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            fix = "install one, or start the container with --gpus all"
            raise UnavailableError(f"there is no NVIDIA driver; {fix}") from error
        self._device, context = ctypes.c_int(), ctypes.c_void_p()
        try:
            self._call("cuInit", 0)
            self._call("cuDeviceGet", ctypes.pointer(self._device), index)
            self._call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), self._device)
            self._call("cuCtxSetCurrent", context)
        except RuntimeError as error:
            fix = "check nvidia-smi and CUDA_VISIBLE_DEVICES"
            raise UnavailableError(f"card {index} cannot be opened ({error}); {fix}") from error

    def accelerator(self) -> Accelerator:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuMemGetInfo_v2", ctypes.pointer(free), ctypes.pointer(total))
        uuid = ctypes.create_string_buffer(_UUID_BYTES)
        self._call("cuDeviceGetUuid", uuid, self._device)
        return Accelerator(
            name=self._text("cuDeviceGetName"),
            memory_bytes=total.value,
            free_bytes=free.value,
            cache_bytes=self._attribute(_L2_CACHE_SIZE),
            shares_host_memory=bool(self._attribute(_INTEGRATED)),
            uuid=uuid.raw.hex(),
            pci_address=self._text("cuDeviceGetPCIBusId"),
        )

    def pinned(self, values: Array) -> Array:
        """Returns a copy of the values in pinned host memory."""
        address, nbytes = ctypes.c_void_p(), max(values.nbytes, 1)
        self._call("cuMemAllocHost_v2", ctypes.pointer(address), ctypes.c_size_t(nbytes))
        assert address.value
        memory = (ctypes.c_char * nbytes).from_address(address.value)
        weakref.finalize(memory, self._library.cuMemFreeHost, address)
        copy: Array = np.frombuffer(memoryview(memory), values.dtype, values.size).reshape(values.shape)
        np.copyto(copy, values)
        return copy

    def wait(self) -> None:
        self._call("cuCtxSynchronize")

    def _attribute(self, number: int) -> int:
        value = ctypes.c_int()
        self._call("cuDeviceGetAttribute", ctypes.pointer(value), number, self._device)
        return value.value

    def _text(self, function: str) -> str:
        text = ctypes.create_string_buffer(_TEXT_BYTES)
        self._call(function, text, _TEXT_BYTES, self._device)
        return text.value.decode(errors="replace")

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.pointer(name))
            raise RuntimeError(f"{function} gave {name.value.decode() if name.value else status}")
