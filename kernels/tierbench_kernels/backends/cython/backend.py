"""Plans a problem, and hands the plan to the Cython driver."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tierbench_kernels.backend import Call, Capabilities, Options, Request, Step, UnavailableError
from tierbench_kernels.backends.cython import _driver
from tierbench_kernels.backends.cython.borders import plan_borders
from tierbench_kernels.backends.cython.layout import Kernel, lay_out
from tierbench_kernels.backends.cython.schedule import plan_schedule
from tierbench_kernels.backends.cython.sets import kernels_for, nearest_set
from tierbench_kernels.backends.cython.window import plan_window
from tierbench_kernels.backends.host import HostBackend, aligned_empty, checked_weights, host_step
from tierbench_kernels.backends.native.machine import choose_isa
from tierbench_kernels.backends.windows import is_depthwise, pads_with_zeros
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import ConvProblem, GemmProblem, as_convolution

_PRECISIONS = ("fp32", "int8", "ternary", "binary")


class CythonBackend(HostBackend):
    name = "cython"
    isa: str
    capabilities = Capabilities({"gemm": _PRECISIONS, "conv": _PRECISIONS}, always_exact=True)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.isa = nearest_set(choose_isa(options.selector, self.name))
        self._kernels = kernels_for(self.isa)
        if options.threads > 1 and not _driver.THREADED:
            raise UnavailableError(
                f"cython was built without OpenMP, so it cannot use {options.threads} threads; "
                "use one, or reinstall with a compiler that has OpenMP"
            )

    def _prepare(self, request: Request) -> Step:
        problem, constants = request.problem, request.constants
        weights = checked_weights(problem, constants)
        conv = as_convolution(problem)
        matrices = problem.batch if isinstance(problem, GemmProblem) else 1
        kernel = self._kernel(conv)
        layout = lay_out(conv, matrices, kernel)
        borders = None
        if conv.precision == "binary" and not kernel.lanewise and pads_with_zeros(conv):
            borders = plan_borders(conv, constants)
        window = plan_window(conv, matrices, kernel, layout, filler=1 if borders else conv.pad_value)
        schedule = plan_schedule(conv, matrices, kernel, layout, window, self.options.threads)
        product = _driver.Product(kernel.functions, layout, window, schedule, borders)
        variant = f"{self.isa} {kernel.name}" + " lanewise" * kernel.lanewise + " folded" * layout.folded

        if weights is None:

            def bind_both(inputs: Sequence[Array], output: Array) -> Call:
                return partial(product.pack_and_run, inputs[0], inputs[1], output)

            return host_step(problem, bind_both, variant, 0)

        def pack() -> Array:
            packed = aligned_empty((layout.packed_bytes,), np.dtype(np.uint8))
            product.pack(np.ascontiguousarray(weights), packed)
            return packed

        packed = constants.packed((self.name, kernel, layout), pack)

        def bind(inputs: Sequence[Array], output: Array) -> Call:
            return partial(product.run, inputs[0], packed, output)

        return host_step(
            problem, bind, variant, packed.nbytes + (borders.corrections.nbytes if borders else 0)
        )

    def _kernel(self, conv: ConvProblem) -> Kernel:
        if is_depthwise(conv):
            return self._kernels["float lanes" if conv.precision == "fp32" else "integer lanes"]
        return self._kernels[conv.precision]

    def versions(self) -> dict[str, str]:
        return dict(_driver.VERSIONS)
