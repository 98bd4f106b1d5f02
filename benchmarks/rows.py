"""The speed targets, as data."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tierbench.results import Cache
from tierbench_kernels.backends.native import _native
from tierbench_kernels.precision import NETWORK_PRECISIONS
from tierbench_kernels.problem import ConvProblem, Epilogue, GemmProblem, Problem

PEERS = ("numpy", "onnxruntime", "openvino", "torch", "ggml")


class Session(NamedTuple):
    """Cases that share their rounds."""

    name: str
    cache: Cache
    weight: float  # its claim on the budget, for each problem in it
    all_cores: bool = False


class Shapes(NamedTuple):
    title: str
    session: Session
    takes: Callable[[Problem], bool]


class Rival(NamedTuple):
    title: str
    backends: tuple[str, ...]
    precision: str | None = None  # where it differs from native's


@dataclass(frozen=True)
class Row:
    key: str
    precisions: tuple[str, ...]
    shapes: Shapes
    against: Rival | Literal["the DRAM roof", "the probe's scaling", "its own GEMM rate", "its own roof"]
    least: float  # for the geometric mean
    least_for_any_shape: float = 0.0
    least_with_avx512: float | None = None  # in place of `least`
    most_bits_per_weight: float | None = None
    epilogue: Epilogue | None = None
    backend: str = "native"
    isa: str | None = None  # by default the processor's best

    @property
    def spec(self) -> str:
        return f"{self.backend}:{self.isa}" if self.isa else self.backend

    @property
    def title(self) -> str:
        whose = "" if self.spec == "native" else f"`{self.spec}` "
        precisions = "every precision's" if self.isa else ", ".join(self.precisions)
        return f"{whose}{precisions} {self.shapes.title}"

    def problems(self, shape: Problem) -> list[tuple[Problem, Problem]]:
        """For each precision, native's problem and the rival's; none if the row does not take this shape."""
        other = self.against.precision if isinstance(self.against, Rival) else None
        ours = [
            dataclasses.replace(shape, precision=name, epilogue=self.epilogue) for name in self.precisions
        ]
        pairs = [(each, dataclasses.replace(each, precision=other or each.precision)) for each in ours]
        return pairs if self.shapes.takes(shape) else []

    def yardsticks(self, shape: Problem) -> list[Problem]:
        """The GEMMs whose mean rate a convolution is held to."""
        if self.against != "its own GEMM rate" or not _GEMM.takes(shape):
            return []
        return [dataclasses.replace(shape, precision=name) for name in self.precisions]


def _rows_from(least: int, most: float) -> Callable[[Problem], bool]:
    return lambda problem: isinstance(problem, GemmProblem) and least <= problem.m <= most


def _dense_3x3(problem: Problem) -> bool:
    return isinstance(problem, ConvProblem) and problem.kernel == (3, 3) and problem.groups == 1


def _dense_3x3_stride_1(problem: Problem) -> bool:
    return isinstance(problem, ConvProblem) and _dense_3x3(problem) and problem.stride == (1, 1)


def _is_cube(problem: Problem) -> bool:
    return problem == GemmProblem(m=1024, n=1024, k=1024)


_GEMMS = Session("GEMM", "warm", 1.0)
_CONVS = Session("convolution", "warm", 1.2)
_COLD = Session("cold weights", "cold", 2.5)
_SCALING = Session("all cores", "warm", 4.0, all_cores=True)

_SETS = Session("instruction sets", "warm", 1.5)

_COMPILERS = Session("compilers", "warm", 1.0)

_GEMM = Shapes("GEMM", _GEMMS, _rows_from(32, float("inf")))
_CUBE = Shapes("GEMM, 1024 cubed", _GEMMS, _is_cube)
_CONV = Shapes("convolution", _CONVS, lambda problem: problem.kind == "conv")
_REQUANTIZED = _CONV._replace(title="convolution, scaled back to int8")
_3X3 = Shapes("convolution, dense 3x3", _CONVS, _dense_3x3)
_3X3_STRIDE_1 = Shapes("convolution, dense 3x3 stride 1", _CONVS, _dense_3x3_stride_1)
_COMPILED_GEMM = _GEMM._replace(session=_COMPILERS)
_COMPILED_CONV = Shapes(
    "convolution, dense", _COMPILERS, lambda problem: isinstance(problem, ConvProblem) and problem.groups == 1
)
_GEMV = Shapes("GEMV, cold", _COLD, _rows_from(1, 1))
_UP_TO_8 = Shapes("GEMM, M of 8 or less, cold", _COLD, _rows_from(1, 8))
_UP_TO_31 = Shapes("GEMM, M of 9 to 31, cold", _COLD, _rows_from(9, 31))
_ALL_CORES = Shapes("GEMM, 1024 cubed, all cores", _SCALING, _is_cube)

_RUNTIMES = ("onnxruntime", "openvino", "torch")
_FP32 = Rival("fastest fp32 peer", ("numpy", *_RUNTIMES), "fp32")
_FP32_CONV = Rival("fastest fp32 peer", _RUNTIMES)
_BF16 = Rival("fastest bf16 peer", ("openvino", "torch"))
_INT8 = Rival("fastest exact int8 peer", _RUNTIMES)
_BLAS = Rival("NumPy's OpenBLAS, fp32", ("numpy",), "fp32")


def _vector_set_rows() -> list[Row]:
    """Returns a row for each vector instruction set that this processor has."""
    cube = _CUBE._replace(session=_SETS)
    return [
        Row(f"roof-{isa}", tuple(NETWORK_PRECISIONS), cube, "its own roof", 0.65, 0.65, isa=isa)
        for isa in _native.instruction_sets()
        if isa not in ("portable", "amx")
    ]


ROWS = (
    Row("gemm-fp32", ("fp32",), _GEMM, _FP32, 1.0, least_for_any_shape=0.9),
    Row("gemm-bf16", ("bf16",), _GEMM, _BF16, 1.0),
    Row("conv-fp32", ("fp32",), _CONV, _FP32_CONV, 1.4, least_for_any_shape=0.9),
    Row("conv-fp32-3x3", ("fp32",), _3X3_STRIDE_1, _FP32_CONV, 1.4),
    Row("gemm-int8", ("int8",), _GEMM, _INT8, 1.0),
    Row("conv-int8", ("int8",), _CONV, _INT8, 1.15, least_for_any_shape=0.9),
    Row(
        "conv-requantized",
        ("int8",),
        _REQUANTIZED,
        Rival("ONNX Runtime's QLinearConv", ("onnxruntime",)),
        1.0,
        epilogue=Epilogue(scale=True, output="int8"),
    ),
    Row("gemm-binary", ("binary",), _GEMM, _FP32, 8.0),
    Row("gemm-ternary", ("ternary",), _GEMM, _FP32, 4.0),
    Row("gemm-ternary-int8", ("ternary-int8",), _GEMM, _FP32, 2.3),
    Row("gemm-int4-int8", ("int4-int8",), _GEMM, _FP32, 2.3),
    Row(
        "conv-binary",
        ("binary",),
        _3X3,
        Rival("OpenVINO's BinaryConvolution", ("openvino",)),
        1.7,
        least_with_avx512=1.3,
    ),
    Row("gemv-ggml", ("ternary-int8",), _GEMV, Rival("ggml's TQ2_0", ("ggml",)), 1.0),
    Row("small-fp32", ("fp32",), _UP_TO_8, _FP32, 1.0, least_for_any_shape=0.9),
    Row("small-int8", ("int8",), _UP_TO_8, _INT8, 1.0),
    Row("medium-fp32", ("fp32",), _UP_TO_31, _FP32, 1.0, least_for_any_shape=0.9),
    Row("medium-int8", ("int8",), _UP_TO_31, _INT8, 1.0),
    Row("dram-fp32", ("fp32",), _GEMV, "the DRAM roof", 0.8),
    Row("dram-fp16", ("fp16",), _GEMV, "the DRAM roof", 0.8),
    Row("dram-bf16", ("bf16",), _GEMV, "the DRAM roof", 0.8),
    Row("dram-int8", ("int8",), _GEMV, "the DRAM roof", 0.8),
    Row("dram-int4-int8", ("int4-int8",), _GEMV, "the DRAM roof", 0.8),
    Row("dram-ternary-int8", ("ternary-int8",), _GEMV, "the DRAM roof", 0.8, most_bits_per_weight=2.1),
    Row("dram-ternary", ("ternary",), _GEMV, "the DRAM roof", 0.8),
    Row("dram-binary", ("binary",), _GEMV, "the DRAM roof", 0.8),
    Row("scaling", ("fp32", "int8", "ternary", "binary"), _ALL_CORES, "the probe's scaling", 0.9),
    Row("cube-fp32", ("fp32",), _CUBE, _BLAS, 0.9),
    Row("cube-int8", ("int8",), _CUBE, _BLAS, 1.3),
    Row("cube-ternary", ("ternary",), _CUBE, _BLAS, 3.5),
    Row("cube-binary", ("binary",), _CUBE, _BLAS, 7.0),
    *_vector_set_rows(),
)


def _compiler_rows(backend: str, fp32_least: float) -> list[Row]:
    gemms = [
        Row(f"{backend}-gemm-{name}", (name,), _COMPILED_GEMM, _BLAS, least, backend=backend)
        for name, least in (("fp32", fp32_least), ("binary", 3.0))
    ]
    return gemms + [
        Row(f"{backend}-conv-{name}", (name,), _COMPILED_CONV, "its own GEMM rate", 0.7, backend=backend)
        for name in ("fp32", "int8", "ternary", "binary")
    ]


COMPILER_ROWS = (*_compiler_rows("numba", 0.6), *_compiler_rows("cython", 0.6), *_compiler_rows("tvm", 0.8))
