import numpy as np
import pytest

from tierbench.host.preemption import PreemptionDetector
from tierbench.measure.jobs import KernelJob
from tierbench.measure.worker.kernel import Kernel, Operands
from tierbench_kernels.backend import Backend, Capabilities, Options
from tierbench_kernels.backends.host import host_step
from tierbench_kernels.problem import GemmProblem


class Card(Backend):
    """Its memory is its own, and its kernel stops writing after `lifetime` calls."""

    name = "card"
    capabilities = Capabilities({"gemm": ("fp32", "int8")})

    def __init__(self, lifetime):
        super().__init__(Options())
        self.lifetime = lifetime

    def _prepare(self, request):
        def bind(inputs, output):
            def call():
                self.lifetime -= 1
                if self.lifetime >= 0:
                    output["values"] = inputs[0]["values"].astype(float) @ request.constants.weights

            return call

        return host_step(request.problem, bind, "", 0)

    def upload(self, values, format):
        return {"values": values.copy()}

    def allocate(self, shape, format, host=None):
        return {"values": np.zeros(shape)}

    def download(self, tensor, out):
        out[...] = tensor["values"]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_stale_output_in_private_memory_does_not_pass(precision):
    problem = GemmProblem(m=3, n=4, k=5, precision=precision)
    kernel = Kernel(
        Card(lifetime=2), KernelJob(problem), Operands(problem, 0), lambda: 1.0, PreemptionDetector()
    )
    assert kernel.prepared.mismatch is None
    assert kernel.check().startswith("12 of 12 outputs are wrong")
