"""Prepares, checks and times one kernel inside a worker, on hardware or a simulator."""

import dataclasses
import math
import time
from collections.abc import Callable

import numpy as np

from tierbench.host.preemption import PreemptionDetector
from tierbench.measure.jobs import NO_CANARY, KernelJob, Prepared, Visit
from tierbench.measure.memory import max_cold_copies
from tierbench.measure.worker.sampling import CycleCounter, Sampler, cold_copies_needed
from tierbench_kernels import reference
from tierbench_kernels.backend import FP16_SUMS, TF32, Backend, Call, Step
from tierbench_kernels.backends.host import aligned_empty
from tierbench_kernels.precision import ELEMENTS, Array
from tierbench_kernels.problem import Problem


class Operands:
    """A problem's seeded inputs and expected output, shared by its algorithms and cache states."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self.inputs, self.constants = reference.random_operands(problem, seed)
        self._problem = problem
        self.answer = reference.answer(problem, self.inputs, self.constants)
        self._wider_answers: dict[str | None, reference.Answer] = {}

    def mismatch(self, output: Array, algorithm: str | None, step: Step) -> str | None:
        if algorithm in (TF32, FP16_SUMS) and algorithm not in self._wider_answers:
            wider = reference.answer(self._problem, self.inputs, self.constants, algorithm)
            self._wider_answers[algorithm] = wider
        answer = self._wider_answers.get(algorithm, self.answer)
        return answer.stored_as(step.output.element).mismatch(output)

    def poison_output(self, output: Array) -> None:
        """Fills the output with wrong values, so that a kernel that writes nothing fails the check."""
        if output.dtype.kind == "f":
            output.fill(np.nan)
        else:
            output.fill(1)
            output[self.answer.low > 0] = -1


def describe(step: Step, problem: Problem, mismatch: str | None) -> Prepared:
    """Describes a prepared step, without the times that need the host's clock."""
    result = problem.output
    plain_bytes = math.prod(result.shape) * result.element.dtype.itemsize
    stored_bytes = plain_bytes if step.output.layout == "plain" else result.dense_bytes
    if step.output.element in ("fp16", "bf16"):  # a library may store its sums in 16 bits
        stored_bytes = ELEMENTS[step.output.element].dense_bytes(result.size)
    output_bytes = min(stored_bytes, step.activation_bytes)
    return Prepared(
        variant=step.variant,
        executed_ops=step.executed_ops,
        weight_bytes=step.weight_bytes,
        input_bytes=step.activation_bytes - output_bytes,
        output_bytes=output_bytes,
        mismatch=mismatch,
    )


class Kernel:
    def __init__(
        self,
        backend: Backend,
        job: KernelJob,
        operands: Operands,
        canary: Callable[[], float],
        detector: PreemptionDetector,
    ) -> None:
        self._backend, self._job, self._operands = backend, job, operands
        result = job.problem.output
        self._host_output = aligned_empty(result.shape, result.element.dtype)
        operands.poison_output(self._host_output)

        start = time.perf_counter()
        self._step = step = self._prepare()
        prepared_at = time.perf_counter()
        self._inputs = [backend.upload(*pair) for pair in zip(operands.inputs, step.inputs, strict=True)]
        self._output = backend.allocate(result.shape, step.output, self._host_output)
        backend.wait()
        upload_seconds = time.perf_counter() - prepared_at

        self._calls = [step.bind(self._inputs, self._output)]
        self._counter = CycleCounter(backend)
        self.sampler = Sampler(self._counter.time, self._calls[0], canary, detector)
        self._download_seconds = 0.0
        mismatch = self.check()
        if job.cache == "cold":
            self.sampler.warm()
            device = backend.accelerator
            device_bytes = device.free_bytes if device and not device.shares_host_memory else 0
            max_copies = max_cold_copies(job.problem, device_bytes)
            copies = min(cold_copies_needed(self.sampler.best_seconds), max_copies)
            self._calls += [self._prepare().bind(self._inputs, self._output) for _ in range(copies)]

        self.prepared = dataclasses.replace(
            describe(step, job.problem, mismatch),
            compile_seconds=step.compile_seconds,
            prepare_seconds=max(prepared_at - start - step.compile_seconds, 0.0),
            transfer_seconds=upload_seconds + self._download_seconds,
        )

    def visit(self, evictor: Callable[[], Call]) -> Visit:
        if self._job.cache == "cold":
            visit = self.sampler.visit_cold(evictor(), self._calls[1:], bool(self._backend.accelerator))
        else:
            visit = self.sampler.visit()
        return dataclasses.replace(visit, shares=self._counter.take_shares())

    def check(self) -> str | None:
        """Checks the output of the calls that are timed. Returns what is wrong, or None."""
        runs = [(call, self._output) for call in self._calls]
        if self._output is not self._host_output:
            # The host cannot overwrite a tensor in the backend's own memory, so upload a poisoned one.
            wrong = np.empty_like(self._host_output)
            self._operands.poison_output(wrong)
            tensor = self._backend.upload(wrong, self._step.output)
            runs.append((self._step.bind(self._inputs, tensor), tensor))
        for call, output in runs:
            self._operands.poison_output(self._host_output)
            call()
            self._backend.wait()
            start = time.perf_counter()
            self._backend.download(output, self._host_output)
            self._download_seconds = time.perf_counter() - start
            if mismatch := self._operands.mismatch(self._host_output, self._job.algorithm, self._step):
                return mismatch
        return None

    def _prepare(self) -> Step:
        """Prepares a step with its own copy of the packed weights."""
        constants = dataclasses.replace(self._operands.constants)
        return self._backend.prepare(self._job.problem, constants, algorithm=self._job.algorithm)


def simulated_call_count(job: KernelJob) -> int:
    """Returns how many calls a simulator makes. A warm case needs two, as the first loads the weights."""
    return 1 if job.cache == "cold" else 2


def simulate_kernel(backend: Backend, job: KernelJob, operands: Operands) -> tuple[Prepared, Visit]:
    """Times a kernel on a simulator as it loads, before another case can evict its weights."""
    step = backend.prepare(job.problem, dataclasses.replace(operands.constants), algorithm=job.algorithm)
    inputs = [backend.upload(*pair) for pair in zip(operands.inputs, step.inputs, strict=True)]
    counter, mismatch = CycleCounter(backend), None
    for _ in range(simulated_call_count(job)):
        values = np.empty(job.problem.output.shape, job.problem.output.element.dtype)
        operands.poison_output(values)
        output = backend.upload(values, step.output)
        visit = Visit([counter.time([step.bind(inputs, output)])], [NO_CANARY], shares=counter.take_shares())
        backend.download(output, values)
        mismatch = mismatch or operands.mismatch(values, job.algorithm, step)
    return describe(step, job.problem, mismatch), visit
