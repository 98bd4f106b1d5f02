"""Converts counts of Xilinx primitives to the LUTs, block RAMs and DSPs that they occupy (UG474, UG574)."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_MULTIPORT_LUTS = {"RAM32M": 4, "RAM64M": 4, "RAM32M16": 8, "RAM64M8": 8, "RAM32X16DR8": 8, "RAM64X8SW": 8}
# These take no resources of their own, since every slice includes them.
_UNCOUNTED_CELLS = re.compile(r"CARRY[48]|MUXF[789]|MUXCY|XORCY|BUFG|GND|VCC|\$scopeinfo")


@dataclass(frozen=True)
class Usage:
    luts: int  # logic, LUT RAM and shift registers
    flip_flops: int
    brams: float  # in units of 36 Kibit
    dsps: int


def usage(cells: Mapping[str, int]) -> Usage:
    """Returns the resources that these cells use. Raises ValueError for an unknown type of cell."""
    luts = flip_flops = half_brams = dsps = 0
    for kind, count in cells.items():
        if re.fullmatch(r"LUT[1-6](_2)?|INV|SRLC?(16|32)E?", kind):
            luts += count
        elif kind in _MULTIPORT_LUTS:
            luts += count * _MULTIPORT_LUTS[kind]
        elif memory := re.fullmatch(r"RAM(\d+)X1([SD])(_1)?", kind):  # 64 bits a LUT, and a copy a port
            luts += count * max(1, int(memory[1]) // 64) * (2 if memory[2] == "D" else 1)
        elif kind.startswith("FD"):
            flip_flops += count
        elif block := re.fullmatch(r"RAMB(18|36)E[12]", kind):
            half_brams += count * int(block[1]) // 18
        elif kind.startswith("DSP48"):
            dsps += count
        elif not _UNCOUNTED_CELLS.fullmatch(kind):
            raise ValueError(f"Yosys left a cell of type {kind}, whose size is not known")
    return Usage(luts, flip_flops, half_brams / 2, dsps)
