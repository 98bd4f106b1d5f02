"""Runs a float model that is not a module in PyTorch on the CPU, on the operators that its compiler emits."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from tierbench.models.feeds import generated_inputs
from tierbench.runtimes.pytorch.network import Network
from tierbench.runtimes.pytorch.operators import Tensor, declared_type
from tierbench.runtimes.session import Model, Session, SessionFacts
from tierbench_kernels.backend import Options
from tierbench_kernels.backends.torch.tensors import from_numpy, to_numpy
from tierbench_kernels.precision import HALF_FLOATS, Array


class CpuSession(Session):
    def __init__(self, options: Options, model: Model) -> None:
        spec, floats = replace(model.spec, retyped=None), model.spec.retyped
        self._threads, self._graph = options.threads, spec.graph()
        self._use_own_threads()  # the best packing depends on the thread count
        start = time.perf_counter()
        self._network = Network(self._graph, model.seed, torch.device("cpu"), floats, True, packed=True)
        self._inputs = self._network.new_inputs()
        self._outputs: list[Tensor] = []
        self.load(generated_inputs(spec, model.seed))
        with torch.inference_mode():
            self._network.tune(self._inputs, lambda _: 0.0)  # this finds any layer that cannot run
        self.facts = SessionFacts(
            variant=", ".join(filter(None, ["packed", self._network.variant])),
            steps=self._network.steps,
            compile_seconds=time.perf_counter() - start,
            floats=floats or (self._graph.precision if self._graph.precision in HALF_FLOATS else None),
        )

    def load(self, inputs: Sequence[Array]) -> None:
        self._use_own_threads()
        for tensor, values in zip(self._inputs, inputs, strict=True):
            tensor.copy_(from_numpy(values if values.flags.carray else values.copy()))

    def compute(self) -> None:
        self._outputs = []  # freed first, so that the next outputs reuse the same warm memory
        with torch.inference_mode():
            self._outputs = self._network(self._inputs)

    def fetch(self) -> list[Array]:
        pairs = zip(self._outputs, self._graph.outputs, strict=True)
        return [to_numpy(tensor.to(declared_type(value)).contiguous()) for tensor, value in pairs]

    def profile(self) -> list[float]:
        with torch.inference_mode():
            moments = [time.perf_counter()]
            self._outputs = self._network(self._inputs, lambda _: moments.append(time.perf_counter()))
        return [end - start for start, end in itertools.pairwise(moments)]

    def _use_own_threads(self) -> None:
        if torch.get_num_threads() != self._threads:  # setting it empties the cache of oneDNN's kernels
            torch.set_num_threads(self._threads)
