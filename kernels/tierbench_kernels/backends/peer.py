"""What the inference libraries have in common: how they are opened, and how integers are put to them."""

import importlib
from types import ModuleType

import numpy as np

from tierbench_kernels.backend import Options, Request, UnavailableError
from tierbench_kernels.backends.host import checked_weights
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem

_LARGEST_EXACT_IN_FP32 = 2**24


def require(package: str, options: Options, install: str) -> ModuleType:
    """The package behind the backend of the same name."""
    if options.selector is not None:
        raise ValueError(f"{package} takes no selector, so not {options.selector!r}")
    try:
        return importlib.import_module(package)
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{package} cannot be imported ({error}); run {install}") from error


def weights_of(request: Request) -> Array:
    """As the libraries take them: (K, N) for a GEMM, and (out, in / groups, H, W) for a convolution."""
    problem, weights = request.problem, checked_weights(request.problem, request.constants)
    assert weights is not None
    return weights.transpose(3, 2, 0, 1) if isinstance(problem, ConvProblem) else weights


def pad_value_of(request: Request) -> int:
    problem = request.problem
    return problem.pad_value if isinstance(problem, ConvProblem) and any(problem.padding) else 0


def pad_bias(request: Request) -> Array:
    """A library pads with the zero point, which it takes off every input. This puts it back, by filter."""
    sums: Array = pad_value_of(request) * weights_of(request).sum(axis=(1, 2, 3), dtype=np.int32)
    return sums


def require_exact_in_fp32(request: Request, backend: str) -> None:
    """Refuse int8 weights unless no activations at all could give a partial sum that fp32 rounds."""
    problem, weights = request.problem, request.constants.weights
    reach = 128 * problem.depth
    if weights is not None:
        axes = (0, 1, 2) if isinstance(problem, ConvProblem) else -2
        reach = int(np.abs(weights, dtype=np.int16).sum(axis=axes).max())
    if 128 * reach > _LARGEST_EXACT_IN_FP32:
        raise NotImplementedError(
            f"{backend}: these int8 sums may pass 2^24, where its fp32 rounds; use native or onnxruntime"
        )
