"""One kernel on a simulator. Its clock is deterministic, so one call says all that many would."""

import dataclasses

import numpy as np

from tierbench.measure.activity import Tally
from tierbench.measure.jobs import NO_CANARY, KernelJob, Visit
from tierbench.measure.kernel import Operands, describe
from tierbench_kernels.backend import Backend


def calls_needed(job: KernelJob) -> int:
    """The first call loads the weights, and the second finds those that the device has kept."""
    return 1 if job.cache == "cold" else 2


class SimulatedKernel:
    """It is timed as it is loaded, before another case can displace its weights. Every call is checked."""

    def __init__(self, backend: Backend, job: KernelJob, operands: Operands) -> None:
        step = backend.prepare(job.problem, dataclasses.replace(operands.constants), algorithm=job.algorithm)
        inputs = [backend.upload(*pair) for pair in zip(operands.inputs, step.inputs, strict=True)]
        tally, mismatch = Tally(backend), None
        for _ in range(calls_needed(job)):
            values = np.empty(job.problem.output.shape, job.problem.output.element.dtype)
            operands.poison(values)
            output = backend.upload(values, step.output)
            self.visited = Visit([tally.time([step.bind(inputs, output)])], [NO_CANARY], shares=tally.take())
            backend.download(output, values)
            mismatch = mismatch or operands.mismatch(values, job.algorithm)
        self.prepared = describe(step, job.problem, mismatch)
