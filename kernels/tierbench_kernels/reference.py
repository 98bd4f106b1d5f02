"""Seeded operands, plain NumPy answers, and the one rule for whether an output is right."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tierbench_kernels import blocks
from tierbench_kernels.activations import activated, roundoffs_after
from tierbench_kernels.attention import attended, random_grids
from tierbench_kernels.backend import FP16_SUMS, TF32, Constants
from tierbench_kernels.backends.host import aligned_copy, aligned_empty
from tierbench_kernels.precision import ELEMENTS, Array, Element
from tierbench_kernels.problem import (
    THRESHOLD_LEVELS,
    AttentionProblem,
    ConvProblem,
    Epilogue,
    Operand,
    Problem,
    Product,
)
from tierbench_kernels.problem.upsampling import TransposedConvProblem
from tierbench_kernels.weightless import fit_to_domain, transposed_sums, values_of

# Recorded with every result: zeros or sparse data would run faster than a real network's.
DISTRIBUTION = "dense uniform: floats in [-1, 1), integers over their whole set"
_ROUNDOFF = 2.0**-24
# Large matrices, such as a language model's, are processed in chunks so that temporaries stay in cache.
_RANDOM_CHUNK_VALUES = 2**14
_CHUNK_COLUMNS = 256
_CHUNK_BLOCK_ROWS = 64
_TIE_TOLERANCE = 2.0**-14  # in quantization steps; it equals eight fp32 roundoffs at 127


def random_values(operand: Operand, rng: np.random.Generator) -> Array:
    element = operand.element
    values: Array
    if element.limits is None:
        values = aligned_empty(operand.shape, element.dtype)
        for part in np.array_split(values.reshape(-1), 1 + operand.size // _RANDOM_CHUNK_VALUES):
            part[:] = 2 * rng.random(part.size, np.float32) - 1
        return values
    if element.name == "binary":
        values = 2 * rng.integers(0, 2, operand.shape, np.int8) - 1
    else:
        values = rng.integers(*element.limits, size=operand.shape, dtype=element.dtype, endpoint=True)
    return aligned_copy(values.astype(element.dtype, copy=False))


def random_operands(problem: Problem, seed: int) -> tuple[list[Array], Constants]:
    """Returns seeded random inputs and constants for a problem, which are the same for every backend."""
    rng = np.random.default_rng(seed)
    inputs = [random_values(operand, rng) for operand in problem.inputs]
    fit_to_domain(problem, inputs)
    weights = None
    if problem.weights and problem.types.activation_block:
        weights = blocks.random_matrix(problem.weights.shape, problem.precision, rng)
    elif problem.weights:
        weights = random_values(problem.weights, rng)
    epilogue = problem.epilogue or Epilogue()
    per_channel = Operand(problem.output.shape[-1:], ELEMENTS["fp32"])
    # Scaled sums should straddle the output's range, or saturation would hide wrong ones.
    types = problem.types
    spans = [(e.limits or (-1, 1))[0] for e in (types.weights, types.activations) if types.result.limits]
    if isinstance(problem, Product) and problem.quantizes_input:
        spans.pop()
    grids: tuple[tuple[float, int], ...] = ()
    if isinstance(problem, AttentionProblem):
        spans, grids = [], random_grids(problem)
    unit = (100 if epilogue.output == "int8" and not epilogue.activation else 3) / (
        math.prod(spans) * math.sqrt(max(problem.depth, 1))
    )
    scale = random_values(per_channel, rng) * np.float32(unit) if epilogue.scale else None
    bias = random_values(per_channel, rng) if epilogue.bias else None
    thresholds = None
    if epilogue.thresholds:
        shape, spread = (THRESHOLD_LEVELS[epilogue.output], per_channel.size), math.ceil(1 / unit)
        thresholds = np.sort(rng.integers(-spread, spread + 1, shape, np.int32), axis=0)
    prelu = epilogue.activation and epilogue.activation.name == "prelu"
    return inputs, Constants(
        weights,
        scale,
        bias,
        thresholds,
        grids,
        slopes=random_values(per_channel, rng) if prelu else None,
        rescale=(40.0, -20.0) if epilogue.activation and epilogue.output == "int8" else (1.0, 0.0),
        table=rng.permutation(256).astype(np.int8) if epilogue.table else None,
    )


def padded(problem: ConvProblem, images: Array) -> Array:
    top, left, bottom, right = problem.padding
    if not any(problem.padding):
        return images
    return np.pad(images, ((0, 0), (top, bottom), (left, right), (0, 0)), constant_values=problem.pad_value)


def taps(problem: ConvProblem, padded_images: Array) -> Iterator[tuple[int, int, Array]]:
    """Yields (y, x, pixels) for each kernel position, with the input pixel that each output reads there."""
    rows, columns = problem.out_size
    for y, x in np.ndindex(problem.kernel):
        shifted = padded_images[:, y * problem.dilation[0] :, x * problem.dilation[1] :]
        yield y, x, shifted[:, :: problem.stride[0], :: problem.stride[1]][:, :rows, :columns]


def _convolve(problem: ConvProblem, images: Array, weights: Array) -> Array:
    groups = problem.groups
    sums = np.zeros((groups, problem.output.size // problem.filters, problem.filters // groups))
    for y, x, pixels in taps(problem, padded(problem, images)):
        left = pixels.reshape(-1, groups, problem.channels // groups).transpose(1, 0, 2)
        right = weights[y, x].reshape(-1, groups, problem.filters // groups).transpose(1, 0, 2)
        sums += np.ascontiguousarray(left) @ np.ascontiguousarray(right)
    return sums.transpose(1, 0, 2).reshape(problem.output.shape)


@dataclass(frozen=True)
class Answer:
    """The lowest and highest acceptable value of each output. They are equal where the result is exact."""

    low: Array
    high: Array

    def stored_as(self, element: str) -> "Answer":
        """Returns the bounds rounded to a step's output type. Rounding is monotonic, so they stay tight."""
        if element not in ("fp16", "bf16") or self.low.dtype != np.float32:
            return self
        narrow = ELEMENTS[element].dtype
        return Answer(*(each.astype(narrow).astype(np.float32) for each in (self.low, self.high)))

    def mismatch(self, actual: Array) -> str | None:
        """Returns a description of what is wrong with an output, or None if it is within the bounds."""
        wrong = ~((actual >= self.low) & (actual <= self.high))
        if not wrong.any():
            return None
        first = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
        right = (float(self.low[first]) + float(self.high[first])) / 2
        return f"{wrong.sum()} of {wrong.size} outputs are wrong; at {first}, {actual[first]} for {right:.9g}"


def answer(
    problem: Problem, inputs: Sequence[Array], constants: Constants, algorithm: str | None = None
) -> Answer:
    """Returns the bounds on a correct output.

    They are computed in float64, which is exact for every integer sum that fits int32.

    A float sum of depth K may be off by (64 + sqrt K) x 2^-24 x max|input| x sum|its weights|. That admits
    any order of summation and Winograd's transforms, and refuses a library that quietly drops to bf16.
    TF32 may be off by a further 2^-10 x |the sum| + 2^-8 x max|input| x sqrt(sum of its squared weights). For
    operands of random sign that admits both rounding and truncating them, and still refuses bf16.

    With FP16_SUMS, each addition rounds the running sum by up to 2^-11 of its size. Those errors cancel like
    a random walk, so the sum may be off by a further 2^-11 x (2 + sqrt K) x (|the sum| + max|input| x
    sqrt(sum of its squared weights)). Up to a depth of about 2,000, that still refuses one dropped product.

    The fp8 tensor cores of Ada and Hopper align 16 or 32 products and the running sum to the largest of them,
    and truncate each to 13 bits of mantissa (DeepSeek-V3's report, 3.5.2). The products' errors cancel as
    their signs do, while the running sum's add up. So fp8 may be off by a further 2^-13 x (sqrt K + K / 32)
    x (|the sum| + max|input| x sqrt(sum of its squared weights)). The last factor stands for the running sum.

    In one of GGUF's formats, the answer is that of the activations as rounded by `activation_scales`.
    It has the slack of a float sum, and an activation that fp32 cannot tell from a tie may round either way.
    """
    roundoffs: Array | float
    if problem.types.activation_block:
        sums, roundoffs = _block_sums(problem, inputs[0], constants)
    elif isinstance(problem, Product) and problem.quantizes_input:
        sums, roundoffs = _quantized_sums(problem, inputs[0], constants)
    elif isinstance(problem, AttentionProblem):
        sums, roundoffs = attended(problem, inputs, constants)
    elif problem.depth:
        sums, roundoffs = _sums(problem, inputs, constants, algorithm)
    else:
        sums, roundoffs = values_of(problem, inputs, constants)
    slack, element = roundoffs * _ROUNDOFF, problem.output.element
    if not problem.depth:
        slack = np.where(np.isinf(sums), 0, slack)  # as in a mask
    if problem.epilogue is None:
        if element.limits is None:
            return Answer(_store(element, sums - slack), _store(element, sums + slack))
        exact = sums.astype(np.int32) if element.name == "int32" else _store(element, sums)
        return Answer(exact, exact)
    if constants.thresholds is not None:
        low, high = constants.thresholds[0], constants.thresholds[-1]
        exact = (sums >= low).astype(np.int8) + (sums >= high) - 1
        return Answer(exact, exact)

    scale = 1.0 if constants.scale is None else constants.scale
    bias = 0.0 if constants.bias is None else constants.bias
    residual = inputs[-1].astype(np.float32, copy=False) if problem.epilogue.residual else 0.0
    values = sums * scale + bias
    roundoffs = roundoffs * np.abs(scale) + 4 * (np.abs(sums * scale) + np.abs(bias))
    if activation := problem.epilogue.activation:
        gain, offset = constants.rescale
        roundoffs = abs(gain) * roundoffs_after(activation, values, roundoffs, constants.slopes)
        values = activated(activation, values, constants.slopes) * gain + offset
        roundoffs += 4 * (np.abs(values) + abs(offset))
    values = values + residual
    slack = np.where(np.isinf(values), 0, (roundoffs + 4 * np.abs(residual)) * _ROUNDOFF)
    least = -np.inf if problem.epilogue.low is None else problem.epilogue.low
    most = np.inf if problem.epilogue.high is None else problem.epilogue.high
    low, high = (_store(element, np.clip(each, least, most)) for each in (values - slack, values + slack))
    return Answer(low, high) if constants.table is None else _translated(low, high, constants.table)


def _translated(low: Array, high: Array, table: Array) -> Answer:
    """Returns the least and the greatest of a table's entries for the codes from `low` to `high`."""
    first, last = low.astype(np.int16) + 128, high.astype(np.int16) + 128
    least = most = table[first]
    for step in range(1, int((last - first).max()) + 1):
        entries = table[np.minimum(first + step, last)]
        least, most = np.minimum(least, entries), np.maximum(most, entries)
    return Answer(least, most)


def _quantized_sums(problem: Product, floats: Array, constants: Constants) -> tuple[Array, Array]:
    """Rounds the input as ONNX's DynamicQuantizeLinear does, in fp32, so that ties go the same way."""
    assert constants.weights is not None
    low, high = floats.min(initial=0), floats.max(initial=0)
    step = (high - low) / np.float32(255) if high > low else np.float32(1)
    zero = np.minimum(np.rint(-low / step), 255)
    codes = np.clip(np.rint(floats / step) + zero, 0, 255) - zero
    sums, _ = _sums(problem, [codes], constants, None)
    sizes = np.abs(constants.weights, dtype=np.int16).reshape(problem.depth, -1).sum(axis=0, dtype=np.float64)
    if (zeros := constants.weight_zeros) is not None:
        sums -= codes.sum(axis=-1, keepdims=True, dtype=np.float64) * zeros
        sizes += problem.depth * np.abs(zeros)
    return sums * float(step), 4 * 128 * sizes * float(step)


def _sums(
    problem: Problem, inputs: Sequence[Array], constants: Constants, algorithm: str | None
) -> tuple[Array, Array | float]:
    """Returns a product's sums, and the error allowed in each, in units of fp32's roundoff."""
    left = inputs[0].astype(np.float64)
    right = inputs[1] if constants.weights is None else constants.weights
    if isinstance(problem, ConvProblem):
        sums, right = _convolve(problem, left, right.astype(np.float64)), right.reshape(-1, problem.filters)
    elif isinstance(problem, TransposedConvProblem):
        sums, right = transposed_sums(problem, left, right), right.reshape(-1, problem.filters)
    else:
        sums = _by_columns(lambda part: left @ part, right)
    if problem.types.result.limits is not None:
        return sums, 0.0
    largest = np.abs(left).max()
    weight_l1_norms = _by_columns(lambda part: np.abs(part, out=part).sum(axis=-2, keepdims=True), right)
    roundoffs = (64 + math.sqrt(problem.depth)) * largest * weight_l1_norms
    if algorithm not in (TF32, FP16_SUMS) and problem.precision != "fp8":
        return sums, roundoffs
    spread = largest * _by_columns(lambda part: np.linalg.norm(part, axis=-2, keepdims=True), right)
    if algorithm == TF32:
        return sums, roundoffs + 2.0**14 * np.abs(sums) + 2.0**16 * spread
    if algorithm == FP16_SUMS:
        return sums, roundoffs + 2.0**13 * (2 + math.sqrt(problem.depth)) * (np.abs(sums) + spread)
    truncations = math.sqrt(problem.depth) + problem.depth / 32
    return sums, roundoffs + 2.0**11 * truncations * (np.abs(sums) + spread)


def _block_sums(problem: Problem, activations: Array, constants: Constants) -> tuple[Array, Array]:
    assert problem.weights and problem.types.activation_block and constants.weights is not None
    scales = blocks.activation_scales(activations, problem.types.activation_block)
    ratios = activations / scales
    lowest, highest = np.rint(ratios - _TIE_TOLERANCE), np.rint(ratios + _TIE_TOLERANCE)
    left = scales * (lowest + highest) / 2
    input_roundoffs = (64 + math.sqrt(problem.depth)) * blocks.LARGEST_CODE + (
        highest - lowest
    ) / 2 / _ROUNDOFF
    input_roundoffs *= scales
    matrix = constants.weights.reshape(problem.weights.shape)
    sums, roundoffs = np.empty(problem.output.shape), np.empty(problem.output.shape)
    for start in range(0, len(matrix), _CHUNK_BLOCK_ROWS):
        part = slice(start, start + _CHUNK_BLOCK_ROWS)
        right = blocks.dequantize(matrix[part], problem.precision).astype(np.float64).T
        sums[:, part] = left @ right
        roundoffs[:, part] = input_roundoffs @ np.abs(right, out=right)
    return sums, roundoffs


def _by_columns(function: Callable[[Array], Array], matrix: Array) -> Array:
    """Applies `function` to float64 copies of a few columns at a time, and joins the results."""
    starts = range(0, matrix.shape[-1], _CHUNK_COLUMNS)
    parts = (matrix[..., start : start + _CHUNK_COLUMNS].astype(np.float64) for start in starts)
    return np.concatenate(list(map(function, parts)), axis=-1)


def _store(element: Element, values: Array) -> Array:
    if element.name == "binary":
        values = np.where(values >= 0, 1, -1)
    elif element.limits is not None:
        values = np.clip(np.rint(values), *element.limits)
    with np.errstate(over="ignore"):  # what fp16 cannot hold becomes infinite, as it does in a kernel
        return values.astype(element.dtype)
