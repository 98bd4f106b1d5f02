"""A problem's epilogue, as the struct of kernels/epilogue.cuh."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tierbench_kernels.backend import Constants
from tierbench_kernels.backends.cuda.gpu import Buffer, Gpu
from tierbench_kernels.backends.cuda.structs import struct
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Epilogue, Problem

_POINTERS = ("output", "residual", "scale", "bias", "thresholds", "exact")
EPILOGUE = np.dtype(
    [
        *((name, np.uint64) for name in _POINTERS),
        *((name, np.float32) for name in ("low", "high")),
        *((name, np.int32) for name in ("kind", "channels")),
    ]
)
_SUMS, _FLOAT, _ROUNDED, _SIGN, _ONE_THRESHOLD, _TWO_THRESHOLDS = range(6)  # the enum Output in epilogue.cuh


class DeviceEpilogue:
    """An epilogue with its constants on the GPU. It must outlive every launch that takes its struct."""

    def __init__(self, gpu: Gpu, problem: Problem, constants: Constants) -> None:
        epilogue = problem.epilogue or Epilogue()
        channels = (problem.output.shape or (1,))[-1]

        def upload(name: str, used: bool, dtype: type[np.generic], rows: int = 1) -> Buffer | None:
            values: Array | None = getattr(constants, name)
            if not used:
                return None
            if values is None or values.size != rows * channels:
                raise ValueError(f"{problem.kind} {problem} needs {rows * channels} values of {name}")
            return constants.packed((gpu, name), partial(gpu.constant, values.astype(dtype)))

        self._has_residual = epilogue.residual
        self._constants = (
            upload("scale", epilogue.scale, np.float32),
            upload("bias", epilogue.bias, np.float32),
            upload("thresholds", epilogue.thresholds, np.int32, 2 if epilogue.output == "ternary" else 1),
            upload("exact", epilogue.output == "int8" and constants.exact is not None, np.float64, 2),
        )
        self.has_channel_constants = any(self._constants)
        kind = _output_kind(problem)
        low = -math.inf if epilogue.low is None else epilogue.low
        high = math.inf if epilogue.high is None else epilogue.high
        if kind == _ROUNDED:  # saturation is one more clip
            low, high = np.clip([low, high], *problem.output.element.limits or ())
        self._scalars = (low, high, kind, channels)

    def struct(self, inputs: Sequence[Buffer], output: Buffer) -> np.generic:
        """Returns the kernel argument for a step that is bound to these tensors."""
        buffers = (output, inputs[-1] if self._has_residual else None, *self._constants)
        addresses = (0 if buffer is None else buffer.address for buffer in buffers)
        return struct(EPILOGUE, *addresses, *self._scalars)


def _output_kind(problem: Problem) -> int:
    output = problem.output.element.name
    if problem.epilogue is None and output in ("fp32", "int32"):
        return _SUMS
    if problem.epilogue and problem.epilogue.thresholds:
        return _ONE_THRESHOLD if output == "binary" else _TWO_THRESHOLDS
    return {"fp32": _FLOAT, "binary": _SIGN}.get(output, _ROUNDED)
