"""PyTorch. On the CPU it uses the packed operators that its compiler emits, and on a GPU cuDNN and cuBLAS."""

import dataclasses
import re

from tierbench_kernels.backend import Backend, Options
from tierbench_kernels.backends.peer import require


def create(options: Options) -> Backend:
    card = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", options.selector or "")
    if options.selector and not card:
        raise ValueError(f"torch takes no selector but cuda or cuda:N, so not {options.selector!r}")
    install = 'pip install ".[torch]" in a checkout of tierbench'
    require("torch", dataclasses.replace(options, selector=None), install)
    if card:
        from tierbench_kernels.backends.torch.card import open_card

        return open_card(options, int(card[1] or 0))
    from tierbench_kernels.backends.torch.backend import TorchBackend

    return TorchBackend(options)
