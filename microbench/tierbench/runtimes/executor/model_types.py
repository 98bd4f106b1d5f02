"""Copies tensors between a model's own types and those that the executor holds them in.

The executor holds indices and masks as int32, and uint8 as int8 minus 128.
"""

import numpy as np

from tierbench_kernels.precision import Array

_SIGN_BIT = np.uint8(0x80)  # flipping it converts a uint8 x to the int8 x - 128, and back
_INT32 = np.iinfo(np.int32)


def copy_as(name: str, source: Array, target: Array) -> None:
    """Copies in either direction. Raises ValueError for an index that int32 cannot hold."""
    if {source.dtype.char, target.dtype.char} == {"b", "B"}:
        np.bitwise_xor(source.view(np.uint8), _SIGN_BIT, out=target.view(np.uint8))
        return
    if target.dtype == np.int32 and source.size and not np.can_cast(source.dtype, np.int32):
        for extreme in (source.min(), source.max()):
            if not _INT32.min <= extreme.item() <= _INT32.max:
                raise ValueError(
                    f"{name!r} holds {extreme}, but tierbench's executor keeps indices in 32 bits; "
                    "use --backend onnxruntime"
                )
    np.copyto(target, source, casting="unsafe")
