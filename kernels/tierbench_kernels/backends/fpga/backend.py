"""The backend for an engine on a board or in simulation. Tensors stay on the host and are packed per job."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import psutil

from tierbench_kernels.backend import Accelerator, Activity, Call, Options, Probe, Request, Step
from tierbench_kernels.backends.fpga.cycles import estimate
from tierbench_kernels.backends.fpga.engine import Engine, engine_of
from tierbench_kernels.backends.fpga.link import Link
from tierbench_kernels.backends.fpga.probes import roof_probes
from tierbench_kernels.backends.fpga.products import Product
from tierbench_kernels.backends.fpga.registers import VERSION
from tierbench_kernels.backends.fpga.selector import Overlay
from tierbench_kernels.backends.fpga.simulation import SimulatedLink
from tierbench_kernels.backends.fpga.tiling import Tiling, capabilities
from tierbench_kernels.backends.fpga.verilator import find_tools
from tierbench_kernels.backends.host import HostBackend, host_step
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Problem

# Verilator's speed, roughly: a cost for each cycle, and one for each bit of the array.
_SECONDS_PER_CYCLE = 2e-7
_SECONDS_PER_ARRAY_BIT = 7e-10


class FpgaBackend(HostBackend):
    name = "fpga"
    accelerator: Accelerator

    def __init__(
        self, options: Options, overlay: Overlay, connect: Callable[[], Engine], name_suffix: str = ""
    ) -> None:
        super().__init__(options)
        self.design, self.platform = design, _ = overlay
        self._connect = connect
        self.capabilities = capabilities(design)
        self.isa = str(overlay)
        size = f"{design.pe}x{design.simd}@{self.platform.clock_hz / 1e6:g}"
        is_file = (options.selector or "").strip().lower().endswith((".toml", ".bit"))
        self.device = f"fpga:{options.selector if is_file else size}"  # a spec that opens it again
        memory = psutil.virtual_memory()
        self.accelerator = Accelerator(
            f"{design} overlay at {self.platform}{name_suffix}",
            memory.total,
            memory.available,
            cache_bytes=design.pe * design.weight_words * design.simd // 8,
            shares_host_memory=True,
            on_rails=self.basis == "measured",
        )

    @cached_property
    def engine(self) -> Engine:
        return self._connect()

    def build(self) -> None:
        _ = self.engine

    def _prepare(self, request: Request) -> Step:
        problem = request.problem
        product = Product(self.engine, problem, request.constants)
        tiling = product.tiling

        def bind(inputs: Sequence[Array], output: Array) -> Call:
            return partial(product, inputs, output)

        notes = {
            "masked": tiling.masked,
            f"{tiling.joined_groups} groups joined": tiling.joined_groups > 1,
            f"{len(tiling.tiles)} tiles": len(tiling.tiles) > 1,
            "thresholds on chip": tiling.compares,
            "epilogue on host": product.finishes_on_host,
        }
        variant = ", ".join([f"{self.design} {tiling.arithmetic}", *(note for note in notes if notes[note])])
        step = host_step(problem, bind, variant, tiling.load_bytes if problem.weights else 0)
        return dataclasses.replace(step, activation_bytes=_streamed_bytes(problem, tiling))

    def time(self, calls: Sequence[Call]) -> float:
        seconds = self.engine.link.seconds
        start = seconds()
        for call in calls:
            call()
        return seconds() - start

    def activity(self) -> Activity:
        return self.engine.activity()

    def evictor(self) -> Call:
        return self.engine.evict_weights

    def probes(self) -> list[Probe]:
        return roof_probes(self.engine)

    def versions(self) -> dict[str, str]:
        return {"engine": str(VERSION)}


class BoardBackend(FpgaBackend):
    """An engine on a board. Its design is read from its registers, and its time includes the host's work."""

    def __init__(self, options: Options, link: Link, board_name: str = "a board") -> None:
        engine = engine_of(link)
        self.basis = link.basis
        super().__init__(
            options, Overlay(engine.design, engine.platform), lambda: engine, f" on {board_name}"
        )


class SimulatedBackend(FpgaBackend):
    """A simulated engine, whose RTL is built when first needed. `stalls` and `seed` go to `SimulatedLink`."""

    basis = "simulated"

    def __init__(self, options: Options, overlay: Overlay, stalls: float = 0.0, seed: int = 0) -> None:
        design, platform = overlay
        self._verilator_version = find_tools().version

        def connect() -> Engine:
            return Engine(SimulatedLink(design, platform, stalls=stalls, seed=seed), platform)

        super().__init__(options, overlay, connect)
        self.assumptions = (
            f"{platform.clock_hz / 1e6:g} MHz, DRAM at {platform.dram_bytes_per_second / 1e9:g} GB/s and "
            f"{platform.dram_latency_seconds * 1e9:g} ns, registers at {platform.register_seconds * 1e9:g} ns"
        )

    def simulating_seconds(self, problem: Problem) -> float:
        if self.capabilities.lacks(problem):
            return 0.0
        cycle_seconds = _SECONDS_PER_CYCLE + _SECONDS_PER_ARRAY_BIT * self.design.pe * self.design.simd
        return estimate(problem, self.design, self.platform).cycles * cycle_seconds

    def versions(self) -> dict[str, str]:
        return {**super().versions(), "simulated by": " ".join(self._verilator_version.split()[:2])}


def _streamed_bytes(problem: Problem, tiling: Tiling) -> int:
    """Returns the packed bytes that the engine reads and writes, counting a row once for all its tiles."""
    rows = {part.depth: part.row_bytes for part in tiling.tiles}
    results = {part.columns: part.result_bytes for part in tiling.tiles}
    right_bytes = 0 if problem.weights else tiling.load_bytes
    return tiling.matrices * tiling.rows * (sum(rows.values()) + sum(results.values())) + right_bytes
