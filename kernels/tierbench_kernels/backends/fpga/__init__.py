"""A low-bit matrix engine on an FPGA: on a board through PYNQ, or simulated cycle by cycle.

Only `create` imports the driver, so that code which needs just the cycle model does not load it.
"""

import warnings
from pathlib import Path

from tierbench_kernels.backend import Backend, Options


def create(options: Options) -> Backend:
    from tierbench_kernels.backends.fpga.backend import BoardBackend, SimulatedBackend
    from tierbench_kernels.backends.fpga.selector import parse_selector

    chosen = parse_selector(options.selector)
    if not isinstance(chosen, Path):
        return SimulatedBackend(options, chosen)
    from tierbench_kernels.backends.fpga.board import open_board

    link = open_board(chosen)
    for warning in link.warnings:
        warnings.warn(f"fpga: {warning}", stacklevel=2)
    return BoardBackend(options, link, link.name)
