"""Runs the operators on torch's own tensors, in inference mode and on the backend's threads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from tierbench_kernels.backend import Call, Capabilities, Options, Request, Step, UnavailableError
from tierbench_kernels.backends.layouts import Stored, stored_step
from tierbench_kernels.backends.peer import fp16_algorithms
from tierbench_kernels.backends.torch.operators import operator_for, packed_floats
from tierbench_kernels.backends.torch.tensors import SlotBackend


class TorchBackend(SlotBackend):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if not torch.backends.mkldnn.is_available():
            raise UnavailableError("this build of torch lacks oneDNN, which its packed operators need")
        self.capabilities = Capabilities(
            precisions=dict.fromkeys(("gemm", "conv"), (*packed_floats(), "int8")),
            algorithms={
                "fp32": ("onednn", "mkl") if torch.backends.mkl.is_available() else ("onednn",),
                "int8": ("exact", "quantized"),  # the second rounds past 2^24, and may saturate
                **fp16_algorithms(),
            },
        )
        self._settings_applied = False

    def _prepare(self, request: Request) -> Step:
        problem = request.problem
        with self._settings():  # the best packing depends on the thread count
            run, form, output_form, variant, weight_bytes = operator_for(request)

        def bind(inputs: Sequence[Stored], output: Stored) -> Call:
            def compute() -> None:
                output.values = None  # freed first, so that the result takes the same, warm memory
                output.values = run(*[tensor.values for tensor in inputs])

            def call() -> None:
                if self._settings_applied:
                    return compute()
                with self._settings():
                    return compute()

            return call

        return stored_step(problem, bind, [form] * len(problem.inputs), output_form, variant, weight_bytes)

    def time(self, calls: Sequence[Call]) -> float:
        with self._settings():
            return super().time(calls)

    @contextmanager
    def _settings(self) -> Iterator[None]:
        """Enters inference mode with this backend's thread count, and then restores the process-wide count.

        Setting it empties torch's cache of oneDNN kernels, so a count that is right already is left alone.
        """
        previous, wanted = torch.get_num_threads(), self.options.threads
        if previous != wanted:
            torch.set_num_threads(wanted)
        self._settings_applied = True
        try:
            with torch.inference_mode():
                yield
        finally:
            self._settings_applied = False
            if previous != wanted:
                torch.set_num_threads(previous)

    def versions(self) -> dict[str, str]:
        return {"torch": str(torch.__version__)}
