"""Invented runs whose keys and figures follow from their samples, as a real file's do."""

import numpy as np

import fake_results
from tierbench.measure.records.kernels import time_fields
from tierbench.results.schema import case_key, non_default_fields
from tierbench.results.statistics import quiet_canary_seconds
from tierbench_kernels.problem import GemmProblem

CANARY_SECONDS = 1e-5


def timed(samples, canaries=None, m=100, quiet_seconds=CANARY_SECONDS, **changes):
    """A GEMM of m x 100 x 100, whose bound is m x 0.2 us."""
    problem = GemmProblem(m=m, n=100, k=100, precision="fp32")
    samples = list(map(float, samples))
    canaries = [quiet_seconds] * len(samples) if canaries is None else list(map(float, canaries))
    fields = {
        "key": case_key(1, non_default_fields(problem), ["cpu", "native", "avx2", None, 1], "warm"),
        "name": str(problem),
        "shape": str(problem),
        "problem": problem.to_dict(),
        "ops": problem.ops,
        "executed_ops": problem.ops,
        "bound_seconds": problem.ops / 1e11,
        "rounds": len(samples),
        "samples": samples,
        "canary_samples": canaries,
        "quiet_canary_seconds": quiet_seconds,
    }
    return fake_results.record(**fields | time_fields(samples, canaries, quiet_seconds) | changes)


def run(seed, slowdown=1.0, machine_slowdown=1.0, cases=10, samples=100, drift=0.015, **changes):
    """`slowdown` is of the cases alone, and `machine_slowdown` of the canaries too.

    Each case drifts from run to run, and spells of ten samples are disturbed, a third of them in all.
    """
    random = np.random.default_rng(seed)
    spells = machine_slowdown * np.repeat(random.choice([1, 1, 1.4], samples // 10 + 1), 10)[:samples]
    canaries = CANARY_SECONDS * spells * (1 + random.exponential(0.005, (cases, samples)))
    noise = random.lognormal(0, drift, (cases, 1)) * (1 + random.exponential(0.02, (cases, samples)))
    quiet_seconds = quiet_canary_seconds(canaries.ravel().tolist())
    records = [
        timed(4e-7 * m * slowdown * spells * noise[case], canaries[case], m, quiet_seconds)
        for case, m in enumerate(range(100, 100 + cases))
    ]
    seconds = 1 + 3 * sum(sum(record.samples) for record in records)
    return fake_results.results(**{"records": records, "measured_seconds": seconds, "seed": seed} | changes)
