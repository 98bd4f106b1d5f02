"""Hands each problem to the module whose kernels run it."""

import dataclasses

from tierbench_kernels.backend import Capabilities, Options, Probe, Request, Step
from tierbench_kernels.backends.cuda import block_gemv, cupy_gpu, passes, probes, products
from tierbench_kernels.backends.cuda.gpu import Gpu, Kernel
from tierbench_kernels.backends.cuda.product_operands import ARITHMETIC
from tierbench_kernels.backends.cuda.product_schedule import ALGORITHMS
from tierbench_kernels.backends.cuda.tensors import DeviceBackend
from tierbench_kernels.backends.walks import ARITY

KERNELS: tuple[Kernel, ...] = tuple(
    kernel for module in (products, block_gemv, passes, probes, cupy_gpu) for kernel in module.KERNELS
)
_PASS_PRECISIONS = ("fp32", "int8", "int4-int8", "ternary-int8", "ternary", "binary")
# The capabilities on the newest GPUs. An older GPU lacks some of the GEMM and convolution precisions.
CAPABILITIES = Capabilities(
    precisions={
        "gemm": (*ARITHMETIC, *block_gemv.PRECISIONS),
        "conv": tuple(ARITHMETIC),
        **dict.fromkeys(("pool", "elementwise", "conversion", "transpose", "concat"), _PASS_PRECISIONS),
        "norm": ("fp32",),
    },
    fusions=("scale", "bias", "residual", "clip", "quantize", "thresholds"),
    always_exact=True,
    operations=tuple(ARITY),
    packs=True,
    algorithms=ALGORITHMS,
)


class CudaBackend(DeviceBackend):
    name = "cuda"

    def __init__(self, options: Options, gpu: Gpu) -> None:
        super().__init__(options, gpu)
        self.isa = f"sm_{gpu.card.architecture}"
        unsupported = {
            name for name, each in ARITHMETIC.items() if each.min_architecture > gpu.card.architecture
        }
        precisions = {
            kind: tuple(name for name in names if name not in unsupported)
            for kind, names in CAPABILITIES.precisions.items()
        }
        self.capabilities = dataclasses.replace(CAPABILITIES, precisions=precisions)

    def _prepare(self, request: Request) -> Step:
        if not request.problem.depth:
            prepare = passes.prepare
        else:
            prepare = products.prepare if request.problem.precision in ARITHMETIC else block_gemv.prepare
        before = self.gpu.load_seconds
        step = prepare(self.gpu, request)
        return dataclasses.replace(step, compile_seconds=self.gpu.load_seconds - before)

    def probes(self) -> list[Probe]:
        return [*probes.probes(self.gpu), *self.gpu.probes()]
