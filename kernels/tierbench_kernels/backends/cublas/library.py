"""cuBLAS's C interface, in the library that CuPy would use.

CuPy's own wrappers refuse to run during CUDA graph capture, which cuBLAS itself allows. With them, the time
of a small GEMM would include Python's overhead, while our kernels are timed in a graph.
"""

import ctypes
import importlib
import weakref
from ctypes import byref, c_int, c_longlong, c_size_t, c_void_p
from typing import Any, NamedTuple

from tierbench_kernels.backend import TF32, Call, UnavailableError
from tierbench_kernels.backends.cuda.compiling import unavailable
from tierbench_kernels.backends.cuda.cupy_gpu import CupyGpu
from tierbench_kernels.backends.cuda.gpu import Buffer
from tierbench_kernels.precision import ELEMENTS

# From library_types.h and cublas_api.h.
DATA_TYPES = {"fp32": 0, "fp16": 2, "int8": 3, "int32": 10, "bf16": 14}
COMPUTE_TYPES = {"fp32": 68, "int32": 72, TF32: 77}
_ANY_ALGORITHM = -1
_ALLOC_FAILED, _ARCH_MISMATCH, _NOT_SUPPORTED = 3, 8, 15

# NVIDIA advises this size for Hopper and later. Without a workspace, each captured call would allocate one.
WORKSPACE_BYTES = 32 << 20

_MATRIX = (c_void_p, c_int, c_int)  # its address, type and leading dimension
_STRIDED = (*_MATRIX, c_longlong)
_LEADING_ARGUMENTS = (c_void_p, *[c_int] * 5, c_void_p)  # handle, two transpositions, m, n, k, alpha
SIGNATURES = {
    "cublasCreate_v2": (c_void_p,),
    "cublasDestroy_v2": (c_void_p,),
    "cublasGetVersion_v2": (c_void_p, c_void_p),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmEx": (*_LEADING_ARGUMENTS, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int),
    "cublasGemmStridedBatchedEx": (
        *_LEADING_ARGUMENTS,
        *_STRIDED,
        *_STRIDED,
        c_void_p,
        *_STRIDED,
        c_int,
        c_int,
        c_int,
    ),
}


class Matrices(NamedTuple):
    """A batch of dense row-major matrices."""

    buffer: Buffer
    element: str
    rows: int
    columns: int


def load_library() -> Any:
    try:
        library = _open_library()
        for name, arguments in SIGNATURES.items():
            getattr(library, name).argtypes = arguments
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        raise unavailable("cuBLAS cannot be loaded", error) from error
    return library


def _open_library() -> Any:
    return ctypes.CDLL(_library_path())


def _library_path() -> str:
    """Returns a path from which cuBLAS's symbols can be loaded.

    CuPy 14 finds cuBLAS through NVIDIA's pathfinder, and from 14.3 its own module does not link to it.
    """
    cupy = importlib.import_module("cupy")
    if int(cupy.__version__.partition(".")[0]) < 14:
        return str(cupy.cuda.cublas.__file__)  # symbol lookup also searches a library's dependencies
    return str(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)


class Cublas:
    """A private cuBLAS handle with the default settings: scalars on the host, and TF32 only on request."""

    def __init__(self, gpu: CupyGpu) -> None:
        self._gpu, self._library, self._handle = gpu, load_library(), c_void_p()
        try:
            self._workspace = gpu.allocate(WORKSPACE_BYTES)
            self._call("cublasCreate_v2", byref(self._handle))
            weakref.finalize(self, self._library.cublasDestroy_v2, self._handle).atexit = False
            self._call("cublasSetStream_v2", self._handle, gpu.stream.ptr)  # first: it resets the workspace
            self._call("cublasSetWorkspace_v2", self._handle, self._workspace.address, WORKSPACE_BYTES)
        except (RuntimeError, MemoryError) as error:
            raise UnavailableError(f"cuBLAS cannot start on {gpu.card.name}: {error}") from error

    def version(self) -> str:
        number = c_int()
        self._call("cublasGetVersion_v2", self._handle, byref(number))
        return f"{number.value // 10000}.{number.value // 100 % 100}.{number.value % 100}"

    def product(
        self, left: Matrices, right: Matrices, out: Matrices, batch: int, transposed: bool, compute: str
    ) -> Call:
        """Returns a call that computes out = left x right, or left x right' if the right is `transposed`.

        cuBLAS is column-major, so it sees each matrix transposed, and is asked for out' = right' x left'.
        """
        for each in (left, right, out):
            if each.buffer.nbytes < batch * each.rows * each.columns * ELEMENTS[each.element].bits // 8:
                raise ValueError(f"cublas: a tensor is too small for {batch} of {each.rows}x{each.columns}")
        scalar = ctypes.c_int32 if compute == "int32" else ctypes.c_float

        def matrix_arguments(matrices: Matrices) -> tuple[int, ...]:
            matrix = matrices.buffer.address, DATA_TYPES[matrices.element], matrices.columns
            return (*matrix, matrices.rows * matrices.columns) if batch > 1 else matrix

        name = "cublasGemmStridedBatchedEx" if batch > 1 else "cublasGemmEx"
        arguments = (
            *(self._handle, int(transposed), 0, out.columns, out.rows, left.columns),
            *(
                byref(scalar(1)),
                *matrix_arguments(right),
                *matrix_arguments(left),
                byref(scalar(0)),
                *matrix_arguments(out),
            ),
            *([batch] if batch > 1 else []),
            *(COMPUTE_TYPES[compute], _ANY_ALGORITHM),
        )

        def call() -> None:
            self._call(name, *arguments)

        vars(call)["keeps"] = left, right, out  # keeps the memory behind those addresses alive
        return call

    def _call(self, name: str, *arguments: object) -> None:
        self._gpu.select()
        status = getattr(self._library, name)(*arguments)
        if status == _ALLOC_FAILED:
            raise MemoryError(f"{self._gpu.card.name} has no memory left for {name}; try a smaller size")
        if status in (_ARCH_MISMATCH, _NOT_SUPPORTED):
            raise NotImplementedError(f"cublas: no kernel for these sizes and types on {self._gpu.card.name}")
        if status:
            raise RuntimeError(f"{name} failed with cuBLAS status {status}")
