"""Splits a design into modules that many designs share, so that a sweep has few of them to synthesise."""

from collections import Counter
from dataclasses import dataclass, replace

from tierbench_kernels.backends.fpga import registers
from tierbench_kernels.backends.fpga.design import Design

_RAM_WORDS = 512  # a PE is synthesised with at most this much weight memory, and its real memory separately


@dataclass(frozen=True)
class Part:
    module: str
    parameters: tuple[tuple[str, int], ...]
    batch: str  # the parts of one batch go through one Yosys, and share their submodules
    without: tuple[str, ...] = ()  # submodules that are left out; the same for every part of a batch


def parts_of(design: Design) -> Counter[Part]:
    """Returns the parts whose resources add up to the design's. A negative count is subtracted.

    The PEs and the memories are exact. The control logic is approximated by that of 16 PEs with every
    precision, and the result queue by one with the sum width of SIMD 128. Neither depends much on the
    parameters that this ignores.
    """
    parameters, batch = registers.parameters(design), f"simd {design.simd}"
    pe_ram_words = min(design.weight_words, _RAM_WORDS)
    pe = {name: parameters[name] for name in ("SIMD", "PRECISIONS", "THRESHOLD_WORDS")} | {
        "WEIGHT_WORDS": pe_ram_words,
        "THRESHOLD_ADDRESS_BITS": max(1, (parameters["THRESHOLD_WORDS"] - 1).bit_length()),
        "SUM_BITS": sum_bits(design),
    }
    queue = {
        "PE": design.pe,
        "STREAM_BITS": design.stream_bits,
        "SUM_BITS": sum_bits(replace(design, simd=128)),
    }
    control_design = replace(
        design, pe=16, precisions=Design().precisions, weight_words=Design().weight_words
    )
    control = tuple(registers.parameters(control_design).items())
    parts = Counter(
        {
            Part(registers.TOP, control, "control", ("tierbench_array", "tierbench_results")): 1,
            Part("tierbench_array", (*pe.items(), ("PE", 1), ("ROW_WORDS", design.row_words)), batch): 1,
            Part("tierbench_pe", tuple(pe.items()), batch): design.pe - 1,
            Part("tierbench_results", tuple(queue.items()), "results"): 1,
        }
    )
    for words, count in ((pe_ram_words, -design.pe), (design.weight_words, design.pe)):
        parts[Part("tierbench_ram", (("BITS", design.simd), ("WORDS", words)), batch)] += count
    return parts


def sum_bits(design: Design) -> int:
    """Returns SUM_BITS as tierbench_engine.v computes it."""
    row_bits = (design.row_words - 1).bit_length() + (design.simd - 1).bit_length()
    return min(32, row_bits + 11 * ("int8" in design.precisions) + 2)
