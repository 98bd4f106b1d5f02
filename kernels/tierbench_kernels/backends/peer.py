"""Helpers for backends that wrap inference libraries: importing them, and giving them integer problems."""

import importlib
import platform
from types import ModuleType

import numpy as np

from tierbench_kernels.backend import FP16_SUMS, Options, Request, UnavailableError
from tierbench_kernels.backends.host import checked_weights
from tierbench_kernels.precision import HALF_FLOATS, Array
from tierbench_kernels.problem import ConvProblem, Problem

_LARGEST_EXACT_IN_FP32 = 2**24


def on_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def fp16_algorithms() -> dict[str, tuple[str, ...]]:
    """Names how OpenVINO and PyTorch sum fp16 products.

    On x86 both sum in fp32. On Arm both use the Arm Compute Library, whose kernels sum in fp16.
    """
    return {"fp16": (FP16_SUMS,)} if on_arm() else {}


def require(package: str, options: Options, install: str) -> ModuleType:
    """Imports the package behind the backend of the same name. Raises UnavailableError if that fails."""
    if options.selector is not None:
        raise ValueError(f"{package} takes no selector, so not {options.selector!r}")
    try:
        return importlib.import_module(package)
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{package} cannot be imported ({error}); run {install}") from error


def weights_of(request: Request) -> Array:
    """Returns the weights as (K, N) for a GEMM, or as (out, in / groups, H, W) for a convolution."""
    problem, weights = request.problem, checked_weights(request.problem, request.constants)
    assert weights is not None
    return weights.transpose(3, 2, 0, 1) if isinstance(problem, ConvProblem) else weights


def float_type(problem: Problem) -> str:
    """Returns the type of a library's float tensors, which is fp32 for an integer problem."""
    return problem.precision if problem.precision in HALF_FLOATS else "fp32"


def pad_value_of(request: Request) -> int:
    problem = request.problem
    return problem.pad_value if isinstance(problem, ConvProblem) and any(problem.padding) else 0


def pad_bias(request: Request) -> Array:
    """Returns the bias per filter that makes up for passing the pad value as a zero point.

    A library pads with the zero point, but also subtracts it from every input. This bias adds it back.
    """
    sums: Array = pad_value_of(request) * weights_of(request).sum(axis=(1, 2, 3), dtype=np.int32)
    return sums


def require_exact_in_fp32(request: Request, backend: str) -> None:
    """Raises NotImplementedError if any int8 activations could give a partial sum that fp32 rounds."""
    problem, weights = request.problem, request.constants.weights
    weight_l1_norm = 128 * problem.depth
    if weights is not None:
        axes = (0, 1, 2) if isinstance(problem, ConvProblem) else -2
        weight_l1_norm = int(np.abs(weights, dtype=np.int16).sum(axis=axes).max())
    if 128 * weight_l1_norm > _LARGEST_EXACT_IN_FP32:
        raise NotImplementedError(
            f"{backend}: these int8 sums may pass 2^24, where its fp32 rounds; use native or onnxruntime"
        )
