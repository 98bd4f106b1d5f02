"""Attention's counts, its reference, and what `native` promises beyond the contract."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from tierbench_kernels.backend import Constants
from tierbench_kernels.backends.native import _native
from tierbench_kernels.backends.native.attention import PRECISIONS, fields
from tierbench_kernels.problem import problem_from_dict
from tierbench_kernels.reference import answer, random_operands
from tierbench_kernels.registry import open_backend
from tierbench_kernels.testing.attention import attention
from tierbench_kernels.testing.checks import run


def test_only_the_keys_that_a_query_sees_are_counted():
    for queries, keys, causal, offset, window in product(
        (1, 9), (1, 6), (False, True), (-11, -2, 0, 4, 20), (None, 3)
    ):
        problem = attention("fp32", 2, queries, keys, 5, causal=causal, offset=offset, window=window)
        ahead = np.arange(keys) - np.arange(queries)[:, None] - offset
        assert problem.macs == 20 * np.sum((abs(ahead) < (window or 99)) & (ahead <= (0 if causal else 99)))


def test_a_problem_survives_json():
    problem = attention("int8", 4, 3, 5, 8, key_heads=2, mask=(1, 1, 3, 5), key_layout="transposed")
    assert problem_from_dict(json.loads(json.dumps(problem.to_dict()))) == problem


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"key_heads": 3}, "evenly"),
        ({"scale": 0.0}, "positive"),
        ({"packed": True}, "as many keys"),
        ({"mask": (3, 5)}, "a mask must"),
        ({"mask": (1, 2, 3, 5)}, "a mask must"),
        ({"value_layout": "transposed"}, "layout"),
    ],
)
def test_a_bad_problem_names_its_cause(wrong, cause):
    with pytest.raises(ValueError, match=cause):
        attention("fp32", 4, 3, 5, 8, **wrong)


def test_the_reference_agrees_with_a_sum_by_hand():
    problem = attention("fp32", 1, 2, 2, 1, scale=float(np.log(3)), causal=True)
    inputs = [np.array(each, np.float32).reshape(1, 2, 1, 1) for each in ([1, 1], [0, 1], [4, 8])]
    right = answer(problem, inputs, Constants())
    assert [*right.low.ravel(), *right.high.ravel()] == pytest.approx([4, 7, 4, 7], rel=2e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_reference_refuses_small_faults(precision):
    problem = attention(precision, 2, 40, 200, 32, causal=True, offset=160)
    inputs, constants = random_operands(problem, seed=1)
    right = answer(problem, inputs, constants)
    faults = [
        (replace(problem, offset=159), constants),
        (replace(problem, scale=problem.scale * 1.02), constants),
    ]
    if grids := constants.grids:
        for wrong in (grids[:3], (*grids, (0.1, 0)), ((grids[0][0], grids[0][1] + 1), *grids[1:])):
            faults.append((problem, replace(constants, grids=wrong)))
    for faulty, values in faults:
        assert right.mismatch(run(open_backend("native"), faulty, inputs, values))


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_scratch_stays_under_16_megabytes_a_thread(isa):
    for precision, tokens, depth, l2_bytes in product(
        PRECISIONS, (4096, 32768), (64, 128), (1 << 18, 1 << 22)
    ):
        problem = attention(precision, 8, tokens, tokens, depth, key_heads=2)
        constants = Constants(grids=((1.0, 0),) * 4)
        step = _native.Attention(_native.Machine(isa, 1, [], l2_bytes), precision, fields(problem, constants))
        assert step.scratch_bytes < 16e6


@pytest.mark.parametrize("hidden", [{"causal": True}, {"window": 512}])
def test_hidden_keys_are_skipped(hidden):
    problem = attention("fp32", 2, 4096, 4096, 64, **hidden)
    assert (
        problem.ops <= open_backend("native").prepare(problem, Constants()).executed_ops < 1.1 * problem.ops
    )
