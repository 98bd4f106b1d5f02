"""NVIDIA's own GEMM, which is the baseline for the cuda backend."""

from tierbench_kernels.backend import Backend, Options


def create(options: Options) -> Backend:
    from tierbench_kernels.backends.cublas.backend import CublasBackend
    from tierbench_kernels.backends.cuda.cupy_gpu import open_gpu

    return CublasBackend(options, open_gpu(options.selector))
