"""ONNX Runtime. On the CPU each step is a session; on a GPU it runs only whole networks."""

import dataclasses
import re

from tierbench_kernels.backend import Backend, Options
from tierbench_kernels.backends.peer import require


def create(options: Options) -> Backend:
    card = re.fullmatch(r"(cuda|tensorrt)(?::([0-9]{1,4}))?", options.selector or "")
    if options.selector and not card:
        raise ValueError(
            f"onnxruntime takes no selector but cuda[:N] or tensorrt[:N], so not {options.selector!r}"
        )
    require("onnxruntime", dataclasses.replace(options, selector=None), "pip install onnxruntime")
    if card:
        from tierbench_kernels.backends.onnxruntime.card import ProviderBackend

        return ProviderBackend(options, card[1], int(card[2] or 0))
    from tierbench_kernels.backends.onnxruntime.backend import OnnxRuntimeBackend

    return OnnxRuntimeBackend(options)
