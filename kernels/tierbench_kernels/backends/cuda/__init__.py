"""tierbench's own CUDA kernels. The selector is the card's index."""

from tierbench_kernels.backend import Backend, Options


def create(options: Options) -> Backend:
    # These imports are here because other backends use parts of this package without its kernels.
    from tierbench_kernels.backends.cuda.backend import CudaBackend
    from tierbench_kernels.backends.cuda.cupy_gpu import open_gpu

    return CudaBackend(options, open_gpu(options.selector))
