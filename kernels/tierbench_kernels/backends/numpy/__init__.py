"""NumPy and the BLAS that it ships with. It has no fast integer product, so it offers fp32 alone."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from threadpoolctl import ThreadpoolController

from tierbench_kernels.backend import Call, Capabilities, Options, Request, Step
from tierbench_kernels.backends.host import HostBackend, aligned_copy, checked_weights, host_step
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem
from tierbench_kernels.reference import padded


def create(options: Options) -> "NumpyBackend":
    if options.selector is not None:
        raise ValueError(f"numpy takes no selector, so not {options.selector!r}")
    return NumpyBackend(options)


class NumpyBackend(HostBackend):
    name = "numpy"
    capabilities = Capabilities({"gemm": ("fp32",), "conv": ("fp32",)})

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._blas = ThreadpoolController().select(user_api="blas")
        self._limited = False

    def _prepare(self, request: Request) -> Step:
        problem, weights = request.problem, checked_weights(request.problem, request.constants)
        product: Callable[..., object] = np.matmul
        variant = " ".join(
            str(library.get("architecture", "blas")).lower() for library in self._blas.info()[:1]
        )
        stored: list[Array] = []
        if weights is not None:
            if isinstance(problem, ConvProblem):
                product, variant = partial(_convolve, problem), f"{variant} im2col"
                weights = weights.reshape(problem.depth, problem.groups, -1).transpose(1, 0, 2)
            stored = [request.constants.packed(self.name, partial(aligned_copy, weights))]

        def bind(inputs: Sequence[Array], output: Array) -> Call:
            return partial(self._with_thread_limit, partial(product, *inputs, *stored, output))

        return host_step(problem, bind, variant.strip() or "blas", problem.weight_bytes)

    def time(self, calls: Sequence[Call]) -> float:
        return float(self._with_thread_limit(partial(super().time, calls)))  # type: ignore[arg-type]

    def _with_thread_limit(self, call: Call) -> object:
        """Runs a call with this backend's BLAS thread count, and then restores the process-wide count.

        Changing the count takes microseconds, so `time` does it once, outside the timed region.
        """
        if self._limited:
            return call()
        with self._blas.limit(limits=self.options.threads):
            self._limited = True
            try:
                return call()
            finally:
                self._limited = False

    def versions(self) -> dict[str, str]:
        blas = {library["internal_api"]: str(library["version"]) for library in self._blas.info()}
        return {"numpy": np.__version__, **blas}


def _convolve(problem: ConvProblem, images: Array, weights: Array, output: Array) -> None:
    window_extent = tuple((k - 1) * d + 1 for k, d in zip(problem.kernel, problem.dilation, strict=True))
    windows = sliding_window_view(padded(problem, images), window_extent, axis=(1, 2))
    windows = windows[:, :: problem.stride[0], :: problem.stride[1]]
    windows = windows[..., :: problem.dilation[0], :: problem.dilation[1]]
    grouped = windows.reshape(*windows.shape[:3], problem.groups, -1, *problem.kernel)
    columns = grouped.transpose(3, 0, 1, 2, 5, 6, 4).reshape(problem.groups, -1, problem.depth)
    np.matmul(columns, weights, out=output.reshape(-1, problem.groups, weights.shape[2]).transpose(1, 0, 2))
