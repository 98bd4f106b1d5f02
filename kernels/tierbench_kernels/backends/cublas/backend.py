"""GEMM by cuBLAS, with operands laid out as its fastest kernels want them.

int8 reaches the tensor cores only if both operands are contiguous along k and the sizes are multiples of 4,
and is fastest at multiples of 16. So it has two layouts besides `plain`: `padded` pads each row with zeros,
and `transposed` transposes a matrix and pads both of its axes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tierbench_kernels.backend import TF32, Call, Capabilities, Format, Options, Request, Step
from tierbench_kernels.backends.cublas.library import Cublas, Matrices
from tierbench_kernels.backends.cuda.cupy_gpu import CupyGpu
from tierbench_kernels.backends.cuda.gpu import Buffer
from tierbench_kernels.backends.cuda.tensors import DeviceBackend
from tierbench_kernels.backends.peer import weights_of
from tierbench_kernels.precision import ELEMENTS, Array
from tierbench_kernels.problem import GemmProblem, Shape

_INT8_SIZE_MULTIPLE = 16
_AMPERE = 80  # the first architecture with TF32 and bf16
_MAX_SIZE = 2**31 - _INT8_SIZE_MULTIPLE


@dataclass(frozen=True)
class _PaddedBuffer(Buffer):
    format: Format


class CublasBackend(DeviceBackend):
    name = "cublas"

    def __init__(self, options: Options, gpu: CupyGpu) -> None:
        super().__init__(options, gpu)
        self._cublas = Cublas(gpu)
        ampere_or_later = gpu.card.architecture >= _AMPERE
        self.capabilities = Capabilities(
            precisions={
                "gemm": ("fp32", "fp16", "bf16", "int8") if ampere_or_later else ("fp32", "fp16", "int8")
            },
            algorithms={"fp32": ("fp32", TF32)} if ampere_or_later else {},
        )

    def _prepare(self, request: Request) -> Step:
        problem = request.problem
        assert isinstance(problem, GemmProblem)
        if max(problem.m, problem.n, problem.k, problem.batch) > _MAX_SIZE:
            raise NotImplementedError(f"cublas: no size may pass {_MAX_SIZE}")
        element, result = problem.precision, problem.types.result.name
        compute_type = TF32 if request.algorithm == TF32 else result
        is_int8 = element == "int8"
        # Tensor cores prefer weights contiguous along k. Float weights are transposed, but need no padding.
        transposed = is_int8 or (problem.constant and (element, compute_type) != ("fp32", "fp32"))
        m, (n, k) = problem.m, (_padded_size(size) if is_int8 else size for size in (problem.n, problem.k))
        left = Format(element, "plain" if k == problem.k else "padded")
        right = Format(element, "transposed" if is_int8 else "plain")
        out = Format(result, "plain" if n == problem.n else "padded")
        weights = None
        if problem.constant:
            values = weights_of(request)
            values = values.swapaxes(-1, -2) if transposed and not is_int8 else values
            weights = request.constants.packed((self, transposed), lambda: self.upload(values, right))

        def bind(inputs: Sequence[Buffer], output: Buffer) -> Call:
            return self._cublas.product(
                Matrices(inputs[0], element, m, k),
                Matrices((weights or inputs[1]), element, *((n, k) if transposed else (k, n))),
                Matrices(output, result, m, n),
                problem.batch,
                transposed,
                compute_type,
            )

        value_bytes = ELEMENTS[element].bits // 8
        right_bytes = problem.batch * n * k * value_bytes
        left_and_out_bytes = problem.batch * m * (k * value_bytes + n * 4)
        return Step(
            bind=bind,
            inputs=(left,) if problem.constant else (left, right),
            output=out,
            variant=f"GemmEx {TF32 if compute_type == TF32 else element} {'TN' if transposed else 'NN'}",
            executed_ops=problem.ops,
            weight_bytes=right_bytes if problem.constant else 0,
            activation_bytes=left_and_out_bytes + (0 if problem.constant else right_bytes),
        )

    def upload(self, values: Array, format: Format) -> Buffer:
        if format.layout == "plain":
            return super().upload(values, format)
        stored = np.zeros(_stored_shape(values.shape, format), values.dtype)
        _unpadded_view(stored, values.shape, format)[...] = values
        return self.view(self.gpu.constant(stored), values.shape, format)

    def allocate(self, shape: Shape, format: Format, host: Array | None = None) -> Buffer:
        nbytes = math.prod(_stored_shape(shape, format)) * ELEMENTS[format.element].dtype.itemsize
        return self.view(self.gpu.allocate(nbytes), shape, format)

    def view(self, tensor: Buffer, shape: Shape, format: Format) -> Buffer:
        plain = super().view(tensor, _stored_shape(shape, format), Format(format.element))
        return (
            plain
            if format.layout == "plain"
            else _PaddedBuffer(plain.address, plain.nbytes, plain.owner, format)
        )

    def download(self, tensor: Buffer, out: Array) -> None:
        if not isinstance(tensor, _PaddedBuffer):
            return super().download(tensor, out)
        stored = np.empty(_stored_shape(out.shape, tensor.format), out.dtype)
        self.gpu.read(tensor, stored)
        out[...] = _unpadded_view(stored, out.shape, tensor.format)

    def versions(self) -> dict[str, str]:
        return self.gpu.versions() | {"cublas": self._cublas.version()}


def _padded_size(size: int) -> int:
    return size + -size % _INT8_SIZE_MULTIPLE


def _stored_shape(shape: Shape, format: Format) -> Shape:
    if format.layout == "transposed":
        return (*shape[:-2], _padded_size(shape[-1]), _padded_size(shape[-2]))
    return (*shape[:-1], _padded_size(shape[-1])) if format.layout == "padded" else shape


def _unpadded_view(stored: Array, shape: Shape, format: Format) -> Array:
    untransposed = stored.swapaxes(-1, -2) if format.layout == "transposed" else stored
    return untransposed[..., : shape[-2], : shape[-1]]
