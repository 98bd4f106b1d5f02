"""Probes of the overlay's roofs. Each is one job that really runs; the cycle model only chooses its shape."""

from collections.abc import Callable, Iterator

import numpy as np

from tierbench_kernels.backend import Call, Probe
from tierbench_kernels.backends.fpga.cycles import Estimate, estimate
from tierbench_kernels.backends.fpga.engine import Engine, Place, Source
from tierbench_kernels.backends.fpga.streams import pack_vectors
from tierbench_kernels.backends.fpga.tiling import tile
from tierbench_kernels.problem import GemmProblem
from tierbench_kernels.reference import random_values

# A probe is long enough that setting up its job costs under 1%. Setup takes far longer on a board.
_PROBE_CYCLES = {"simulated": 100_000, "measured": 20_000_000}
_PROBES_ON_CHIP = 4  # three compute probes and the bandwidth probe must fit in the weight memory together
_MAX_WEIGHT_WORDS = 4096
_SAMPLE_ROWS = 1024


def roof_probes(engine: Engine) -> list[Probe]:
    design, probes = engine.design, []
    for arithmetic in design.precisions:
        problem, _ = _fastest_gemm(engine, arithmetic, lambda cost: cost.busy_cycles)
        call = _probe_call(engine, problem)
        names = [name for name in design.runs if design.arithmetic(name) == arithmetic]
        probes += [Probe("compute", name, call, problem.ops, f"{design} {arithmetic}") for name in names]
    problem, cost = _fastest_gemm(engine, design.precisions[-1], _stream_bytes)
    variant = f"{design.stream_bits}-bit stream, one way"
    return [*probes, Probe("bandwidth", "DRAM", _probe_call(engine, problem), _stream_bytes(cost), variant)]


def _stream_bytes(cost: Estimate) -> int:
    """Returns the bytes of the busier direction, which is what a bound charges to the DRAM roof."""
    return max(cost.sent_bytes, cost.received_bytes)


def _fastest_gemm(
    engine: Engine, arithmetic: str, work: Callable[[Estimate], int]
) -> tuple[GemmProblem, Estimate]:
    """Returns the one-job GEMM that does the most `work` per cycle on resident weights, and its cost."""
    design = engine.design

    def gemm_of(rows: int, words: int, folds: int) -> GemmProblem:
        return GemmProblem(
            m=rows, n=folds * design.pe, k=words * design.lanes(arithmetic), precision=arithmetic
        )

    def modelled(problem: GemmProblem) -> Estimate:
        return estimate(problem, design, engine.platform, resident=True)

    def candidates() -> Iterator[GemmProblem]:
        max_words = min(max(design.weight_words // _PROBES_ON_CHIP, 1), _MAX_WEIGHT_WORDS)
        for words in _powers_of_two(min(design.row_words, max_words)):
            for folds in _powers_of_two(max_words // words):
                row_cycles = modelled(gemm_of(_SAMPLE_ROWS, words, folds)).cycles / _SAMPLE_ROWS
                rows = max(round(_PROBE_CYCLES[engine.link.basis] / row_cycles), 1)
                tiling = tile(gemm_of(rows, words, folds), design, engine.link.max_transfer_bytes)
                if len(tiling.tiles) == 1:
                    yield gemm_of(tiling.job_rows, words, folds)

    return max(
        ((each, modelled(each)) for each in candidates()), key=lambda pair: work(pair[1]) / pair[1].cycles
    )


def _probe_call(engine: Engine, problem: GemmProblem) -> Call:
    """Returns a call that runs the job.

    Operands are packed in advance and results are not read, so that the host adds no time on a board.
    """
    link, rng, key = engine.link, np.random.default_rng(0), object()
    tiling = tile(problem, engine.design, link.max_transfer_bytes)
    (part,) = tiling.tiles
    assert problem.weights is not None
    operands = random_values(problem.weights, rng).T, random_values(problem.inputs[0], rng)
    weights, left = link.allocate(part.load_bytes), link.allocate(problem.m * part.row_bytes)
    for buffer, values in zip((weights, left), operands, strict=True):
        buffer.bytes[:] = pack_vectors(values, tiling.arithmetic, engine.design).reshape(-1)
        buffer.flush()

    def call(rows: int = problem.m) -> None:
        out = engine.buffer("results", problem.m * part.result_bytes)
        place, resident = engine.reserve(key, tiling)
        engine.run(tiling, part, place or Place(), None if resident else Source(weights, 0), rows, left, out)

    call(rows=1)  # loads the weights
    return call


def _powers_of_two(limit: int) -> list[int]:
    return [1 << power for power in range(limit.bit_length())]
