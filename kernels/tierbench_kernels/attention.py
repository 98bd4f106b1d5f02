"""Attention in float64, with the error that a right kernel may have."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tierbench_kernels.backend import Constants
from tierbench_kernels.precision import Array
from tierbench_kernels.problem.attention import HEAD_AXES, AttentionProblem

Grid: TypeAlias = tuple[float, int]
_NO_ROUNDING = (0.0, 0)
_ROUNDOFF = 2.0**-24
_CHUNK_SCORES = 2**18


def grids_of(problem: AttentionProblem, constants: Constants) -> tuple[Grid, ...]:
    """Returns the scale and zero point of the query, the key, the value, the probabilities and the scores."""
    given = constants.grids if problem.precision == "int8" else ((1.0, 0),) * 3
    grids = (*given, _NO_ROUNDING, _NO_ROUNDING)[:5]
    in_range = all(0 <= scale < math.inf and -128 <= zero <= 127 for scale, zero in grids)
    if not (3 <= len(given) <= 5 and in_range and all(scale for scale, _ in grids[:3])):
        raise ValueError(
            f"attention {problem} needs 3 to 5 positive scales with int8 zero points, not {given}"
        )
    return grids


def random_grids(problem: AttentionProblem) -> tuple[Grid, ...]:
    """Returns grids on which random codes give scores of a few units, and probabilities of many codes."""
    if problem.precision != "int8":
        return ()
    step = math.sqrt(2 / (problem.scale * math.sqrt(problem.key_depth))) / 74
    return (step, 3), (step, -5), (1 / 64, 7), (min(1, 40 / problem.keys) / 255, -128)


def attended(problem: AttentionProblem, inputs: Sequence[Array], constants: Constants) -> tuple[Array, Array]:
    """Returns the outputs before any epilogue, and the error allowed in each, in units of fp32's roundoff."""
    grids = grids_of(problem, constants)
    query, key, value = (
        (part.astype(np.float64) - zero) * scale
        for part, (scale, zero) in zip(_by_head(problem, inputs), grids, strict=False)
    )
    mask = inputs[1 if problem.packed else 3] if problem.mask else np.zeros(1)
    mask = np.broadcast_to(mask, (*query.shape[:3], problem.keys))
    outputs, errors = np.empty((2, *query.shape[:3], problem.value_depth))
    (first, end), rows = problem.seen, max(1, _CHUNK_SCORES // problem.keys)
    for start in range(0, problem.queries, rows):
        part = slice(start, start + rows)
        ahead = np.arange(problem.keys) - np.arange(problem.queries)[part, None]
        for image, head in np.ndindex(problem.batch, problem.heads):
            own, shared = (image, head, part), (image, head * problem.key_heads // problem.heads)
            added = np.where((first <= ahead) & (ahead < end), mask[own], -np.inf).astype(np.float64)
            scores, slack = _scores(problem, query[own], key[shared], added, grids[4])
            weights, slack = _probabilities(problem, scores, slack, grids[3])
            outputs[own] = weights @ value[shared]
            slack += weights * (16 + math.sqrt(problem.keys)) * _ROUNDOFF
            errors[own] = slack @ np.abs(value[shared])
    axes = HEAD_AXES[problem.output_layout]
    return outputs.transpose(axes), errors.transpose(axes) / _ROUNDOFF


def _by_head(problem: AttentionProblem, inputs: Sequence[Array]) -> list[Array]:
    if problem.packed:
        shapes = problem.head_shapes
        parts = np.split(inputs[0], np.cumsum([heads * depth for _, heads, _, depth in shapes[:2]]), axis=-1)
        inputs = [
            part.reshape(*part.shape[:2], shape[1], -1) for part, shape in zip(parts, shapes, strict=True)
        ]
    return [part.transpose(HEAD_AXES[layout]) for part, layout in zip(inputs, problem.layouts, strict=False)]


def _rounded(steps: Array, slack: Array, zero: int) -> tuple[Array, Array]:
    """Returns the middle of the codes that a value may round to, less their zero, and half their range."""
    low, high = (np.clip(np.rint(each), -128 - zero, 127 - zero) for each in (steps - slack, steps + slack))
    return (low + high) / 2, (high - low) / 2


def _scores(
    problem: AttentionProblem, query: Array, key: Array, mask: Array, grid: Grid
) -> tuple[Array, Array]:
    scores = query @ key.T
    if problem.precision == "int8":  # the sums are exact
        slack = 8 * _ROUNDOFF * np.abs(scores)
    else:
        slack = (8 + math.sqrt(problem.key_depth)) * _ROUNDOFF * (np.abs(query) @ np.abs(key).T)
    if step := grid[0]:
        scores, slack = (step * each for each in _rounded(scores / step, slack / step, grid[1]))
    scores, slack = scores * problem.scale, slack * problem.scale
    # Adding a huge mask loses the score, but no more than that.
    return scores + mask, slack + np.minimum(2 * _ROUNDOFF * np.abs(scores + mask), 2 * np.abs(scores))


def _probabilities(problem: AttentionProblem, scores: Array, slack: Array, grid: Grid) -> tuple[Array, Array]:
    below = scores - scores.max(axis=-1, keepdims=True, initial=np.finfo(np.float32).min)
    weights = np.exp(below)
    relative = np.expm1(np.minimum(slack, 30)) + _ROUNDOFF * (16 + 4 * np.minimum(-below, 100))
    errors = weights * relative
    if problem.precision == "int8" and not grid[0]:
        # The largest score may be any that is within its error of the top.
        of_largest = np.where(below >= -2 * slack.max(axis=-1, keepdims=True), relative, 0)
        errors += weights * of_largest.max(axis=-1, keepdims=True)
        weights, errors = _rounded(255 * weights, 255 * errors, -128)
    total = np.maximum(weights.sum(axis=-1, keepdims=True), 1)
    least_total = np.maximum(total - errors.sum(axis=-1, keepdims=True), 0.5)
    weights = weights / total
    errors = (errors + weights * errors.sum(axis=-1, keepdims=True)) / least_total
    errors += weights * _ROUNDOFF * (8 + math.sqrt(problem.keys))
    if step := grid[0]:
        weights, errors = (step * each for each in _rounded(weights / step, errors / step, grid[1]))
    elif problem.precision == "bf16":
        errors += weights * 2.0**-8
    return weights, errors + 2.0**-49 * (weights > 0)  # a kernel may drop a weight as small as that
