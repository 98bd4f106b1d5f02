"""cuBLAS needs the same GPU as the `cuda` backend, so it uses the same check."""

from tierbench_kernels.backends.cuda.attached import attached

__all__ = ["attached"]
