"""Runs one problem through the backend protocol, and compares its output with the reference."""

from collections.abc import Sequence

import numpy as np

from tierbench_kernels.backend import FP16_SUMS, Backend, Constants, Format, Step
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Problem
from tierbench_kernels.reference import answer, random_operands

# The inputs' formats and the output's; None lets the backend choose.
Formats = tuple[Sequence[Format] | None, Format | None]


def run(
    backend: Backend,
    problem: Problem,
    inputs: Sequence[Array],
    constants: Constants,
    algorithm: str | None = None,
    formats: Formats = (None, None),
) -> Array:
    step = backend.prepare(problem, constants, inputs=formats[0], output=formats[1], algorithm=algorithm)
    return _result(backend, problem, step, inputs)


def _result(backend: Backend, problem: Problem, step: Step, inputs: Sequence[Array]) -> Array:
    tensors = [backend.upload(values, form) for values, form in zip(inputs, step.inputs, strict=True)]
    result = np.full(problem.output.shape, 77, problem.output.element.dtype)
    output = backend.allocate(result.shape, step.output, result)
    call = step.bind(tensors, output)
    call()
    call()  # state left over from the first call must not show
    backend.download(output, result)
    return result


def check(
    backend: Backend,
    problem: Problem,
    operands: tuple[Sequence[Array], Constants] | None = None,
    algorithm: str | None = None,
    formats: Formats = (None, None),
) -> None:
    inputs, constants = operands or random_operands(problem, seed=1)
    step = backend.prepare(problem, constants, inputs=formats[0], output=formats[1], algorithm=algorithm)
    result = _result(backend, problem, step, inputs)
    chosen = algorithm or next(iter(backend.capabilities.algorithms.get(problem.precision, ())), None)
    right = answer(problem, inputs, constants, chosen if chosen == FP16_SUMS else None)
    if mismatch := right.stored_as(step.output.element).mismatch(result):
        raise AssertionError(f"{backend.name}: {mismatch}, in {problem!r}")
