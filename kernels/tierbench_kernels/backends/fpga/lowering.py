"""The host's work around the engine: it lowers a problem to matrix products, and applies the epilogue."""

import numpy as np

from tierbench_kernels.backend import Constants
from tierbench_kernels.backends.fpga.tiling import Tiling, pieces
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem, Problem

BLOCK_VALUES = 1 << 19  # the host works on this many values at once, which bounds its scratch memory


def left_block(
    problem: Problem, tiling: Tiling, source: Array, matrix: int, rows: range, depth: range
) -> Array:
    """Returns a block of a product's left operand. A convolution's windows are gathered on demand."""
    if not isinstance(problem, ConvProblem):
        return source.reshape(tiling.matrices, tiling.rows, -1)[matrix, span(rows), span(depth)]
    channels = problem.channels // tiling.matrices
    pixels = source.reshape(-1, tiling.matrices, channels)[:, matrix]
    first_tap, skipped = divmod(depth.start, channels)
    taps = np.arange(first_tap, (depth.stop - 1) // channels + 1)
    if len(taps) == 1:
        pixels, skipped = pixels[:, skipped : skipped + len(depth)], 0
    image, *corner = np.unravel_index(np.arange(rows.start, rows.stop), (problem.batch, *problem.out_size))
    y, x = (
        corner[axis][:, None] * problem.stride[axis] + (tap * problem.dilation[axis] - problem.padding[axis])
        for axis, tap in enumerate(np.divmod(taps, problem.kernel[1]))
    )
    outside = (y < 0) | (y >= problem.height) | (x < 0) | (x >= problem.width)
    windows: Array = pixels[np.where(outside, 0, (image[:, None] * problem.height + y) * problem.width + x)]
    windows[outside] = problem.pad_value
    return windows.reshape(len(rows), -1)[:, skipped : skipped + len(depth)]


def right_matrix(problem: Problem, tiling: Tiling, weights: Array, matrix: int) -> Array:
    """Returns a product's right operand, as (depth, columns)."""
    if not isinstance(problem, ConvProblem):
        return np.asarray(weights.reshape(tiling.matrices, problem.depth, -1)[matrix])
    joined, channels = tiling.joined_groups, problem.channels // problem.groups
    filters = problem.filters // problem.groups
    own = weights.reshape(-1, 1, channels, tiling.matrices, joined, filters)[:, :, :, matrix]
    diagonal = np.eye(joined, dtype=np.int8)[:, None, :, None]
    return np.asarray(own * diagonal if joined > 1 else own).reshape(-1, joined * filters)


def by_matrix(problem: Problem, tiling: Tiling, output: Array) -> Array:
    """Returns a view of an output as (matrices, rows, columns)."""
    if isinstance(problem, ConvProblem):
        return output.reshape(tiling.rows, tiling.matrices, -1).transpose(1, 0, 2)
    return output.reshape(tiling.matrices, tiling.rows, -1)


def matrix_thresholds(problem: Problem, tiling: Tiling, thresholds: Array, matrix: int) -> Array:
    """Returns one matrix's thresholds. A convolution's groups have their own; batched GEMMs share them."""
    if isinstance(problem, ConvProblem):
        return thresholds.reshape(len(thresholds), tiling.matrices, -1)[:, matrix]
    return thresholds


def finish(
    problem: Problem, constants: Constants, sums: Array, residual: Array | None, output: Array
) -> None:
    """Applies the epilogue to complete sums, and writes the result to `output`."""
    channels = problem.output.shape[-1]
    sums, output = sums.reshape(-1, channels), output.reshape(-1, channels)
    for rows in map(span, pieces(len(sums), max(BLOCK_VALUES // channels, 1))):
        added = None if residual is None else residual.reshape(-1, channels)[rows]
        output[rows] = _apply_epilogue(problem, constants, sums[rows], added)


def span(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def _apply_epilogue(problem: Problem, constants: Constants, sums: Array, residual: Array | None) -> Array:
    epilogue, element = problem.epilogue, problem.output.element
    assert epilogue is not None
    if epilogue.thresholds:
        assert constants.thresholds is not None
        reached: Array = (sums >= constants.thresholds[0]).astype(np.int8) + (
            sums >= constants.thresholds[-1]
        )
        return reached - 1
    exact = constants.exact if element.name == "int8" else None
    scale, bias = (constants.scale, constants.bias) if exact is None else exact
    values = sums.astype(np.float64)
    if scale is not None:
        values *= scale
    for term in (bias, residual):
        if term is not None:
            values += term
    if "clip" in epilogue.features:
        values = np.clip(values, epilogue.low, epilogue.high)
    if element.name == "binary":
        return np.where(values >= 0, 1, -1)
    return values if element.limits is None else np.clip(np.rint(values), *element.limits)
