"""Converts between NumPy arrays and torch tensors, on the CPU or on a GPU."""

import numpy as np
import torch

from tierbench_kernels.backend import Backend, Format
from tierbench_kernels.backends.layouts import Stored, from_stored, to_stored
from tierbench_kernels.precision import ELEMENTS, Array
from tierbench_kernels.problem import Shape

CHANNELS_LAST = "channels-last"  # NHWC in memory, under NCHW axes


class SlotBackend(Backend):
    """The base of the torch backends.

    Operators allocate their results, so an output tensor is a slot whose value each call replaces.
    """

    name = "torch"

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """Moves a host tensor to this backend's device."""
        return tensor

    def upload(self, values: Array, format: Format) -> Stored:
        tensor = self._to_device(from_numpy(to_stored(values, format)))
        return Stored(tensor.permute(0, 3, 1, 2) if format.layout == CHANNELS_LAST else tensor, format)

    def allocate(self, shape: Shape, format: Format, host: Array | None = None) -> Stored:
        return Stored(None, format)

    def download(self, tensor: Stored, out: Array) -> None:
        values = tensor.values.permute(0, 2, 3, 1) if tensor.format.layout == CHANNELS_LAST else tensor.values
        from_stored(to_numpy(values.cpu()), tensor.format, out)


def from_numpy(values: Array) -> torch.Tensor:
    """Returns a tensor that shares the array's memory. Unlike `torch.from_numpy`, it takes bfloat16."""
    if values.dtype.name == "bfloat16":
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def to_numpy(tensor: torch.Tensor) -> Array:
    """Returns an array that shares a host tensor's memory."""
    is_bf16 = tensor.dtype == torch.bfloat16
    values: Array = (tensor.view(torch.int16) if is_bf16 else tensor).numpy()
    return values.view(ELEMENTS["bf16"].dtype) if is_bf16 else values
