"""`Gemm` and `Conv2d`: weights packed once, then called on host arrays of any batch or image size."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tierbench_kernels.backend import Constants, Step
from tierbench_kernels.backends.host import aligned_empty
from tierbench_kernels.precision import Array, precision_named
from tierbench_kernels.problem import ConvProblem, GemmProblem, Problem, Shape
from tierbench_kernels.registry import open_backend

_MAX_CACHED_STEPS = 32


class _Layer(ABC):
    _weight_axes: tuple[str, ...]

    def __init__(self, weights: npt.ArrayLike, precision: str, backend: str, threads: int) -> None:
        self._types = precision_named(precision)
        values, self._weight_shape = self._checked_weights(weights)
        self._constants = Constants(values.copy())
        self._backend = open_backend(backend, threads)
        self._steps: dict[Shape, tuple[Shape, Step]] = {}

    def _checked_weights(self, weights: npt.ArrayLike) -> tuple[Array, Shape]:
        """Returns the weights converted for a kernel, and their size along each of `_weight_axes`."""
        values = self._types.weights.convert(weights, "weights")
        if values.ndim != len(self._weight_axes) or values.size == 0:
            axes = ", ".join(self._weight_axes)
            raise ValueError(f"weights must be ({axes}) and not empty, not {values.shape}")
        return values, values.shape

    @abstractmethod
    def _problem(self, shape: Shape) -> Problem:
        """Returns the problem for an input of this shape. Raises ValueError if the shape does not fit."""

    def _step(self, shape: Shape) -> tuple[Shape, Step]:
        prepared = self._steps.get(shape)
        if prepared is None:
            problem = self._problem(shape)
            prepared = problem.output.shape, self._backend.prepare(problem, self._constants)
            if len(self._steps) >= _MAX_CACHED_STEPS:
                self._steps.clear()
            self._steps[shape] = prepared
        return prepared

    def __call__(self, x: npt.ArrayLike, out: Array | None = None) -> Array:
        values = self._types.inputs.convert(x, "activations")
        empty = values.ndim > 0 and len(values) == 0
        shape, step = self._step((1, *values.shape[1:]) if empty else values.shape)
        shape, dtype = (len(values), *shape[1:]), self._types.result.dtype
        if out is None:
            out = aligned_empty(shape, dtype)
        elif not (
            isinstance(out, np.ndarray) and (out.shape, out.dtype) == (shape, dtype) and out.flags.carray
        ):
            raise ValueError(f"out must be a writeable, aligned, contiguous {dtype} array of shape {shape}")
        elif np.may_share_memory(values, out):
            values = values.copy()
        if not empty:
            result = self._backend.allocate(shape, step.output, out)
            step.bind([self._backend.upload(values, step.inputs[0])], result)()
            self._backend.download(result, out)
        return out


class Gemm(_Layer):
    """x (M, K) times weights (K, N) gives (M, N): float32 for float precisions, else exact int32.

    In one of GGUF's formats, such as q4_k, the weights are uint8 (N, bytes of a row), as the gguf package
    reads a tensor. Then x is float32 and is quantized inside the call, and the result is float32.
    """

    _weight_axes = ("K", "N")

    def __init__(
        self, weights: npt.ArrayLike, precision: str = "fp32", backend: str = "native", threads: int = 1
    ) -> None:
        super().__init__(weights, precision, backend, threads)
        offered = self._backend.capabilities.precisions.get("gemm", ())
        if self._types.activation_block and precision not in offered:
            raise NotImplementedError(f'{self._backend.name}: no {precision} gemm kernel; use backend="cuda"')
        self._step((1, self._weight_shape[0]))

    def _checked_weights(self, weights: npt.ArrayLike) -> tuple[Array, Shape]:
        if not self._types.activation_block:
            return super()._checked_weights(weights)
        values, name, block = np.asarray(weights), self._types.name, self._types.depth_multiple
        if values.dtype != np.uint8 or values.ndim != 2 or values.size == 0:
            raise ValueError(
                f"{name} weights must be uint8 (N, bytes of a row) and not empty, as the gguf package "
                f"reads a tensor, not {values.dtype} {values.shape}"
            )
        (outputs, row_bytes), block_bytes = values.shape, self._types.matrix_bytes(block, 1)
        if row_bytes % block_bytes:
            raise ValueError(
                f"a row of {name} weights has {block_bytes} bytes for each {block} weights, so it cannot "
                f"have {row_bytes}; check the tensor's type"
            )
        return values, (row_bytes // block_bytes * block, outputs)

    def _problem(self, shape: Shape) -> Problem:
        k, n = self._weight_shape
        if len(shape) != 2 or shape[1] != k:
            raise ValueError(f"x must be (M, {k}) to match weights of {self._weight_shape}, not {shape}")
        return GemmProblem(m=shape[0], n=n, k=k, precision=self._types.name)


class Conv2d(_Layer):
    """x NHWC with weights (H, W, in / groups, out) gives NHWC, padded with zeros.

    `stride` and `dilation` take an int or a pair; `padding` also takes (top, left, bottom, right).
    """

    _weight_axes = ("H", "W", "in / groups", "out")

    def __init__(
        self,
        weights: npt.ArrayLike,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        precision: str = "fp32",
        backend: str = "native",
        threads: int = 1,
    ) -> None:
        if precision_named(precision).activation_block:
            raise ValueError(f"{precision} is a format for Gemm, not for Conv2d")
        super().__init__(weights, precision, backend, threads)
        rows, columns, group_channels, filters = self._weight_shape
        (groups,) = _integers("groups", groups, 1)
        self._conv_fields: dict[str, Any] = {
            "kernel": (rows, columns),
            "stride": _integers("stride", stride, 2),
            "padding": _integers("padding", padding, 4),
            "dilation": _integers("dilation", dilation, 2),
            "channels": group_channels * groups,
            "filters": filters,
            "groups": groups,
            "precision": precision,
        }
        # Preparing a step for a small image raises on bad arguments now, rather than at the first call.
        height, width = (
            max(k * d, 1) for k, d in zip((rows, columns), self._conv_fields["dilation"], strict=True)
        )
        self._step((1, height, width, self._conv_fields["channels"]))

    def _problem(self, shape: Shape) -> Problem:
        channels = self._conv_fields["channels"]
        if len(shape) != 4 or shape[3] != channels:
            raise ValueError(f"x must be (N, H, W, {channels}) to match weights and groups, not {shape}")
        return ConvProblem(batch=shape[0], height=shape[1], width=shape[2], **self._conv_fields)


def _integers(name: str, value: Any, count: int) -> tuple[int, ...]:
    """Returns `count` integers, repeating those in `value` if it has fewer."""
    try:
        given = tuple(map(operator.index, value if np.ndim(value) else [value]))
    except TypeError:
        given = ()
    if not given or count % len(given):
        forms = {1: "an int", 2: "an int or a pair", 4: "an int, a pair or (top, left, bottom, right)"}
        raise ValueError(f"{name} must be {forms[count]}, not {value!r}")
    return given * (count // len(given))
