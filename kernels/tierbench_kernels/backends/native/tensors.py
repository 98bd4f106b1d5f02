"""Tensors as NumPy arrays. A packed one is uint32 of (words, levels): see Compare in csrc/pass_kernels.h."""

from tierbench_kernels.backend import PACKED, Format
from tierbench_kernels.backends.host import HostBackend, aligned_empty
from tierbench_kernels.backends.packing import WORD, pack, packed_shape, unpack
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape


class PackingBackend(HostBackend):
    def upload(self, values: Array, format: Format) -> Array:
        return pack(values, format) if format.layout == PACKED else super().upload(values, format)

    def allocate(self, shape: Shape, format: Format, host: Array | None = None) -> Array:
        if format.layout != PACKED:
            return super().allocate(shape, format, host)
        return aligned_empty(packed_shape(shape, format), WORD)

    def view(self, tensor: Array, shape: Shape, format: Format) -> Array:
        if format.layout != PACKED:
            return super().view(tensor, shape, format)
        return super().view(tensor, packed_shape(shape, format), Format("int32")).view(WORD)

    def download(self, tensor: Array, out: Array) -> None:
        if tensor.dtype != WORD:
            return super().download(tensor, out)
        unpack(tensor, out)
