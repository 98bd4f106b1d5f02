"""The reference for an epilogue's activation, in float64."""

import math

import numpy as np

from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Activation

_ROUNDOFFS = 16  # of fp32, relative to an activation's argument, or to 1 if that is more
_STEEPEST = 1.5  # hard-swish's slope at 3, which no smooth activation here reaches


def sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def activated(activation: Activation, x: Array, slopes: Array | None = None) -> Array:
    alpha, beta = activation.alpha, activation.beta
    match activation.name:
        case "gelu":
            erf = np.fromiter(map(math.erf, (x / math.sqrt(2)).ravel()), np.float64, x.size)
            return np.asarray(x * (1 + erf.reshape(x.shape)) / 2)
        case "gelu-tanh":
            return np.asarray(x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        case "swish":
            return np.asarray(x * sigmoid(alpha * x))
        case "hard-swish":
            return np.asarray(x * np.clip(alpha * x + beta, 0, 1))
        case "hard-sigmoid":
            return np.asarray(np.clip(alpha * x + beta, 0, 1))
        case "leaky-relu" | "prelu":
            return np.where(x < 0, x * (alpha if slopes is None else slopes), x)
        case "sigmoid":
            return sigmoid(x)
    return np.asarray(np.tanh(x))


def roundoffs_after(activation: Activation, x: Array, roundoffs: Array, slopes: Array | None) -> Array:
    """Returns the error allowed in an activation's result, given that of its argument."""
    slope = np.maximum(
        _STEEPEST + abs(activation.beta), np.abs(activation.alpha if slopes is None else slopes)
    )
    size = 1 if activation.name in ("sigmoid", "tanh", "hard-sigmoid") else np.maximum(np.abs(x), 1)
    return np.asarray(slope * (roundoffs + _ROUNDOFFS * size))
