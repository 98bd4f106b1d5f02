"""The timing of the host and DRAM around the engine, in clock cycles, as the simulation assumes it.

- A register access takes `register_cycles`, with its handshake at their start. The fabric runs meanwhile.
- Programming a transfer takes TRANSFER_ACCESSES of those. The channel starts at their end.
- Sending offers its first beat `latency_cycles` later, then up to one a cycle, and ends with the last.
- Receiving takes up to one beat a cycle from its start, and ends `latency_cycles` after the last.
- Sending and receiving share `dram_bytes_per_cycle`, and take turns beat by beat. Bandwidth that goes unused
  builds up as credit, to at most two beats.
"""

from dataclasses import dataclass

from tierbench_kernels.backends.fpga.design import Design, Platform

TRANSFER_ACCESSES = 4  # as PYNQ does it: the status twice, the address, the length


@dataclass(frozen=True)
class Timing:
    register_cycles: int
    latency_cycles: int
    dram_bytes_per_cycle: float
    beat_bytes: int

    @classmethod
    def of(cls, design: Design, platform: Platform) -> "Timing":
        return cls(
            register_cycles=max(1, round(platform.register_seconds * platform.clock_hz)),
            latency_cycles=max(1, round(platform.dram_latency_seconds * platform.clock_hz)),
            dram_bytes_per_cycle=platform.dram_bytes_per_second / platform.clock_hz,
            beat_bytes=design.stream_bits // 8,
        )
