"""The reference must be right, and must refuse what is wrong."""

import dataclasses
import itertools
import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

from tierbench_kernels.backends.host import host_activation_bytes
from tierbench_kernels.problem import ConvProblem, Epilogue, GemmProblem, problem_from_dict
from tierbench_kernels.reference import answer, padded, random_operands, taps
from tierbench_kernels.testing import problems


def test_convolution_matches_its_definition():
    problem = ConvProblem(
        height=7, width=8, channels=4, filters=6, groups=2, kernel=(2, 3), stride=(2, 1), dilation=(3, 2),
        padding=(2, 0, 1, 3), pad_value=-5, precision="int8",
    )  # fmt: skip
    (x,), constants = random_operands(problem, seed=0)
    expected = np.zeros(problem.output.shape, np.int32)
    for (_, y, z, f), ky, kx, c in itertools.product(
        np.ndindex(expected.shape), range(2), range(3), range(2)
    ):
        row, column = 2 * y - 2 + 3 * ky, z + 2 * kx
        value = x[0, row, column, f // 3 * 2 + c] if 0 <= row < 7 and 0 <= column < 8 else -5
        expected[0, y, z, f] += int(value) * int(constants.weights[ky, kx, c, f])
    assert answer(problem, [x], constants).mismatch(expected) is None
    expected[0, 1, 2, 3] += 1
    assert "1 of 168 outputs are wrong; at (0, 1, 2, 3)" in answer(problem, [x], constants).mismatch(expected)


@pytest.mark.parametrize("depth", [1, 64, 4096])
def test_floats_may_round_but_not_drop_precision_a_term_or_give_nan(depth):
    problem = GemmProblem(m=20, n=20, k=depth)
    (x,), constants = random_operands(problem, seed=0)
    right, weights = answer(problem, [x], constants), constants.weights
    assert right.mismatch(x @ weights) is None
    assert right.mismatch(x.astype(ml_dtypes.bfloat16).astype(np.float32) @ weights)
    assert right.mismatch(x[:, 1:] @ weights[1:])
    assert right.mismatch(np.full((20, 20), np.nan, np.float32))


def truncated_product(x, weights, step, mantissa_bits):
    """As a tensor core sums: a step's products and the running sum are cut to the largest one's last bit."""

    def cut(values, largest):
        unit = np.ldexp(1.0, np.frexp(largest)[1] - 1 - mantissa_bits)
        return np.trunc(values / unit) * unit

    sums = np.zeros((len(x), weights.shape[1]))
    for start in range(0, len(weights), step):
        products = x.T[start : start + step, :, None] * weights[start : start + step, None]
        terms = np.concatenate([products, sums[None]])
        sums = cut(terms, np.abs(terms).max(axis=0)).sum(axis=0)
        sums = cut(sums, sums)
    return sums


@pytest.mark.parametrize("depth", [32, 300, 4096])
def test_fp8_sums_may_be_truncated_to_13_bits_but_not_to_8_nor_lose_a_step(depth):
    problem = GemmProblem(m=48, n=48, k=depth, precision="fp8")
    inputs, constants = random_operands(problem, seed=0)
    right, x, weights = answer(problem, inputs, constants), inputs[0].astype(float), constants.weights
    weights = weights.astype(float)
    for step in (16, 32):
        assert right.mismatch(truncated_product(x, weights, step, 13)) is None
    assert right.mismatch(truncated_product(x, weights, 32, 8))
    lost = 16 if depth > 1000 else 1
    assert right.mismatch(x[:, lost:] @ weights[lost:])
    assert right.mismatch(x @ weights.astype(ml_dtypes.float8_e5m2).astype(float))


@pytest.mark.parametrize(
    ("precision", "values"), [("binary", {-1, 1}), ("ternary", {-1, 0, 1}), ("int8", set(range(-128, 128)))]
)
def test_operands_are_seeded_and_cover_their_set(precision, values):
    problem = GemmProblem(m=100, n=1, k=100, precision=precision)
    first, again, other = (random_operands(problem, seed)[0][0] for seed in (3, 3, 4))
    assert set(first.ravel().tolist()) == values
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@given(problems.convs("int8", problems.epilogues) | problems.gemms("binary"))
def test_a_problem_survives_json(problem):
    assert problem_from_dict(json.loads(json.dumps(problem.to_dict()))) == problem


def test_pixels_that_a_stride_steps_over_are_not_counted_as_read():
    problem = ConvProblem(height=8, width=8, channels=10, filters=1, kernel=(1, 1), stride=(2, 2))
    assert host_activation_bytes(problem) == 4 * 16 * (10 + 1)


@given(problems.convs("int8"))
def test_bytes_read_match_a_count_of_the_pixels_that_taps_meet(problem):
    numbered = np.arange(1, problem.height * problem.width + 1).reshape(1, problem.height, problem.width, 1)
    image = padded(dataclasses.replace(problem, pad_value=0), numbered)
    met = {int(pixel) for *_, pixels in taps(problem, image) for pixel in pixels.flat} - {0}
    assert (
        host_activation_bytes(problem)
        == len(met) * problem.batch * problem.channels + 4 * problem.output.size
    )


@pytest.mark.parametrize("batch", [1, 2])
def test_a_matrix_taken_in_parts_has_the_values_and_the_answer_of_the_whole(batch):
    problem = GemmProblem(m=2, n=601, k=67, batch=batch)
    (left,), constants = random_operands(problem, 5)
    drawn = 2 * np.random.default_rng(5).random(left.size + constants.weights.size, np.float32) - 1
    assert np.array_equal(constants.weights.ravel(), drawn[left.size :])
    right, found = constants.weights.astype(np.float64), answer(problem, [left], constants)
    slack = (64 + 67**0.5) * 2.0**-24 * np.abs(left).max() * np.abs(right).sum(axis=-2, keepdims=True)
    assert found.low == pytest.approx(left @ right - slack, abs=2e-6)
    assert found.high == pytest.approx(left @ right + slack, abs=2e-6)


def test_a_mask_of_minus_infinity_may_be_an_epilogues_residual():
    problem = GemmProblem(m=2, n=3, k=4, epilogue=Epilogue(residual=True))
    (x, mask), constants = random_operands(problem, seed=0)
    mask[0, 1] = -np.inf
    right = answer(problem, [x, mask], constants)
    assert right.mismatch(x @ constants.weights + mask) is None
    assert right.mismatch(np.nan_to_num(x @ constants.weights + mask))
