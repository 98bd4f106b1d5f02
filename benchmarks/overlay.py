"""Prints how busy the simulated overlay keeps its array, and how near the cycle model comes to it.

Shapes and platforms are drawn afresh on each run, unless --seed is given. The exit status is 1 if a target
is missed. Every figure is simulated, so it is the same on any machine.
"""

import argparse
import math
import random
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tierbench_kernels.backend import Options
from tierbench_kernels.backends.fpga.backend import FpgaBackend, SimulatedBackend
from tierbench_kernels.backends.fpga.cycles import estimate
from tierbench_kernels.backends.fpga.design import Design, Platform
from tierbench_kernels.backends.fpga.selector import Overlay
from tierbench_kernels.problem import ConvProblem, Epilogue, GemmProblem, Problem
from tierbench_kernels.reference import answer, random_operands

LEAST_BUSY_SHARE = 0.9
MOST_MODEL_ERROR = 0.02
LARGE = GemmProblem(m=1024, n=1024, k=1024, precision="binary")
SMALL_DESIGN = Design(pe=4, simd=32, weight_words=96, row_words=24)
DESIGNS = (
    Design(),
    SMALL_DESIGN,
    Design(pe=32, simd=128, weight_words=1024, row_words=128, stream_bits=128),
    Design(pe=8, simd=256, precisions=("binary", "int8"), weight_words=512, thresholds=False, stream_bits=32),
    Design(pe=1, simd=64, precisions=("ternary",), weight_words=2048, row_words=64),
)
EPILOGUES = (
    None,
    None,
    Epilogue(thresholds=True, output="binary"),
    Epilogue(thresholds=True, output="ternary"),
)


class Simulated(NamedTuple):
    cycles: int
    busy_cycles: int


class Comparison(NamedTuple):
    problem: Problem
    overlay: Overlay
    resident: bool
    modelled: int
    simulated: int

    @property
    def error(self) -> float:
        return self.modelled / self.simulated - 1


def simulate(backend: FpgaBackend, problem: Problem, calls: int = 1) -> list[Simulated]:
    """Each of these calls in turn; the first loads the weights. A wrong output is an error."""
    inputs, constants = random_operands(problem, seed=0)
    step = backend.prepare(problem, constants)
    output = backend.allocate(problem.output.shape, step.output)
    call, found = step.bind(inputs, output), []
    for _ in range(calls):
        before = backend.activity().busy_cycles
        cycles = round(backend.time([call]) * backend.platform.clock_hz)
        found.append(Simulated(cycles, backend.activity().busy_cycles - before))
    if mismatch := answer(problem, inputs, constants).mismatch(output):
        raise AssertionError(f"{problem!r}: {mismatch}")
    return found


def random_platform(rng: random.Random, starved: bool) -> Platform:
    """A starved one has less bandwidth than its two streams could use."""
    clock_hz = rng.choice([100e6, 150e6, 200e6, 300e6, 450e6])
    bytes_per_cycle = rng.uniform(1, 8) if starved else rng.uniform(8, 48)
    return Platform(
        clock_hz, bytes_per_cycle * clock_hz, rng.uniform(50e-9, 600e-9), rng.uniform(40e-9, 400e-9)
    )


def random_problem(rng: random.Random, design: Design) -> Problem:
    def size(most: int) -> int:
        return round(math.exp(rng.uniform(0, math.log(most))))

    precision = rng.choice(design.runs)
    epilogue = rng.choice(EPILOGUES)
    if rng.random() < 0.6:
        constant, batch = bool(epilogue) or rng.random() < 0.8, rng.choice([1, 1, 1, 3])
        m, n, k = size(2000), size(1500), size(6000)
        return GemmProblem(
            m=m, n=n, k=k, batch=batch, constant=constant, precision=precision, epilogue=epilogue
        )
    kernel, groups, stride = rng.choice([1, 3, 3, 5]), rng.choice([1, 1, 1, 2, 24]), rng.choice([1, 1, 2])
    return ConvProblem(
        height=kernel + size(40),
        width=kernel + size(40),
        channels=groups * size(256 // groups),
        filters=groups * size(256 // groups),
        groups=groups,
        kernel=(kernel, kernel),
        stride=(stride, stride),
        padding=(rng.choice([0, kernel // 2]),) * 4,
        precision=precision,
        epilogue=epilogue,
    )


def short_rows(rng: random.Random, design: Design) -> Problem:
    """The model's hardest case: rows of a few words, whose results can fill the DRAM by themselves."""
    precision = rng.choice(design.precisions)
    k = rng.randint(1, 4 * design.lanes(precision))
    return GemmProblem(m=rng.randint(2, 1000), n=rng.randint(1, 8 * design.pe), k=k, precision=precision)


def compare(
    seed: int,
    designs: Sequence[Design],
    count: int,
    most_cycles: int,
    draw: Callable[[random.Random, Design], Problem] = random_problem,
) -> list[Comparison]:
    """`count` problems, each with its weights to load and then again. Every third platform is starved."""
    rng, found = random.Random(seed), []
    for index in range(count):
        overlay = Overlay(rng.choice(designs), random_platform(rng, starved=index % 3 == 0))
        while estimate(problem := draw(rng, overlay.design), *overlay).cycles > most_cycles:
            pass
        runs = simulate(SimulatedBackend(Options(), overlay), problem, calls=2)
        for resident, run in zip((False, True), runs, strict=True):
            found.append(
                Comparison(
                    problem, overlay, resident, estimate(problem, *overlay, resident).cycles, run.cycles
                )
            )
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--designs", type=int, default=len(DESIGNS), choices=range(1, len(DESIGNS) + 1))
    parser.add_argument("--short-rows", action="store_true", help="draw only the model's hardest case")
    arguments = parser.parse_args()

    default = Overlay(Design(), Platform())
    (large,) = simulate(SimulatedBackend(Options(), default), LARGE)
    busy_share, modelled = large.busy_cycles / large.cycles, estimate(LARGE, *default).cycles
    print(f"binary {LARGE} on {default}, simulated, weight loads included")
    print(f"  busy for {large.busy_cycles:,} of {large.cycles:,} cycles (the model says {modelled:,})")
    print(f"  {busy_share:.1%} busy; the target is {LEAST_BUSY_SHARE:.0%}")

    draw = short_rows if arguments.short_rows else random_problem
    found = compare(arguments.seed, DESIGNS[: arguments.designs], arguments.problems, 200_000, draw)
    found.sort(key=lambda each: -abs(each.error))
    errors = [abs(each.error) for each in found]
    print(f"the cycle model over {len(found)} calls on {arguments.designs} designs, seed {arguments.seed}")
    missed = sum(error > MOST_MODEL_ERROR for error in errors)
    print(f"  median error {statistics.median(errors):.2%}, worst {errors[0]:.2%}")
    print(f"  {missed} are off by more than the target of {MOST_MODEL_ERROR:.0%}; the worst:")
    for each in found[:3]:
        problem = f"{each.problem.precision} {each.problem}"
        print(f"  {each.error:+.2%} of {each.simulated:,} cycles: {problem} on {each.overlay}")
    return int(busy_share < LEAST_BUSY_SHARE or missed > 0)


if __name__ == "__main__":
    sys.exit(main())
