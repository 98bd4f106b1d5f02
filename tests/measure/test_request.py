import json
import math
from dataclasses import replace

import pytest

from tierbench import InputError
from tierbench.measure.jobs import KernelJob, Target, Task
from tierbench.measure.request import parse_problem, subjects
from tierbench.models.shapes import NamedProblem
from tierbench_kernels.problem import ConvProblem, GemmProblem, NormProblem

CONV = ConvProblem(batch=2, height=9, width=9, channels=4, filters=6, kernel=(3, 2), padding=(1, 0, 2, 1))


def test_a_records_problem_parses_back():
    assert parse_problem(json.dumps(CONV.to_dict())) == CONV


@pytest.mark.parametrize(
    "text",
    [
        "gemm",
        "[]",
        '{"kind": []}',
        '{"kind": "pool"}',
        '{"kind": "gemm", "m": 1, "n": 1}',
        '{"kind": "gemm", "m": 1, "n": 1, "k": 0}',
        '{"kind": "gemm", "m": 1, "n": 1, "k": 1.5}',
        '{"kind": "gemm", "m": 1, "n": 1, "k": 1, "depth": 1}',
        '{"kind": "gemm", "m": 1, "n": 1, "k": 1, "precision": "fp7"}',
        json.dumps(CONV.to_dict() | {"kernel": [3]}),
    ],
)
def test_a_bad_problem_is_bad_input(text):
    with pytest.raises(InputError, match=r"^--problem: [^\n]*$"):
        parse_problem(text)


def test_a_batch_is_more_inputs_through_the_same_weights():
    problems = [GemmProblem(m=3, n=5, k=7), GemmProblem(m=3, n=5, k=7, constant=False), CONV]
    scaled = subjects([NamedProblem("", problem) for problem in problems], [], [4])
    for problem, subject in zip(problems, scaled, strict=True):
        assert (subject.problem.macs, subject.problem.weights) == (4 * problem.macs, problem.weights)
    assert [subject.batch for subject in scaled] == [4, 4, 8]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"kind": "conversion", "shape": [4], "source": "fp7", "target": "fp32"}, "'fp7' is not a type"),
        ({"kind": "transpose", "shape": [4, -1], "order": [1, 0]}, "at least 1"),
        ({"kind": "norm", "operation": "softmax", "shape": []}, "needs an axis"),
        ({"kind": "elementwise", "operation": "add", "shape": [4], "input_shapes": [[4]]}, "takes 2 inputs"),
        ({"kind": "elementwise", "operation": "neg", "shape": [4], "input_shapes": [[2, 4]]}, "broadcast"),
        ({"kind": "resize", "height": 1, "width": 1, "channels": 1, "scales": [1, math.inf]}, "infinity"),
    ],
)
def test_a_pass_that_cannot_run_is_bad_input(fields, cause):
    with pytest.raises(InputError, match=cause):
        subjects([NamedProblem("", parse_problem(json.dumps(fields)))], [], [])


def test_problems_that_differ_in_any_field_keep_their_samples_apart():
    gemm, norm = GemmProblem(m=1, n=1, k=1, precision="int8"), NormProblem(operation="rms-norm", shape=(4,))
    problems = [gemm, replace(gemm, quantizes_input=True), norm, replace(norm, epsilon=1e-6)]
    assert len({Task(Target("native"), KernelJob(each)).name for each in problems}) == 4
    assert [parse_problem(json.dumps(each.to_dict())) for each in problems] == problems
    assert "quantizes_input" not in gemm.to_dict()  # as in the files of 0.1.0
