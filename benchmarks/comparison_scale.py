"""Times `tierbench compare` on many large files, page included, and prints the figures in Markdown.

The files are invented, but hold all that real ones do: every figure follows from the samples beside it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tierbench
from tables import table
from tierbench.measure.records.kernels import time_fields
from tierbench.results import Results
from tierbench.results.schema import case_key, non_default_fields
from tierbench.results.statistics import quiet_canary_seconds
from tierbench_kernels.problem import GemmProblem

MOST_SECONDS, MOST_BYTES = 30, 2e9
_CANARY_SECONDS = 1e-5


def invented(real: Results, number: int, records: int, samples: int, machines: int) -> str:
    """A real run's file, with its one record made into many."""
    random, document = np.random.default_rng(number), real.model_dump()
    (model,) = document["records"]
    runner = [model[name] for name in ("device", "backend", "isa", "algorithm", "threads")]
    canaries = _CANARY_SECONDS * (1 + random.exponential(0.01, (records, samples)))
    noise = random.lognormal(0, 0.02, (records, 1)) * (1 + random.exponential(0.02, (records, samples)))
    quiet_seconds = quiet_canary_seconds(canaries.ravel().tolist())
    document["records"], spent_seconds = [], 0.0
    for index in range(records):
        problem = GemmProblem(m=64 + index, n=256, k=256)
        growth = problem.ops / model["ops"]
        times = (model["seconds"] * growth * (1.2 + 0.1 * (number % machines)) * noise[index]).tolist()
        spent_seconds += sum(times)
        case = {
            "key": case_key(1, non_default_fields(problem), runner, model["cache"]),
            "name": str(problem),
            "shape": str(problem),
            "problem": problem.to_dict(),
            "ops": problem.ops,
            "executed_ops": problem.ops,
            "bound_seconds": model["bound_seconds"] * growth,
            "rounds": samples,
            "samples": times,
            "canary_samples": canaries[index].tolist(),
            "quiet_canary_seconds": quiet_seconds,
        }
        document["records"].append(model | case | time_fields(times, case["canary_samples"], quiet_seconds))
    document["host"]["cpu"] = f"Invented CPU {number % machines}"
    return json.dumps(document | {"measured_seconds": 1 + 3 * spent_seconds, "rounds": samples})


def timed(*words: str) -> tuple[float, int, int]:
    """The command's seconds, its peak memory in bytes, and the lines that it printed."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "tierbench", *words], stdout=subprocess.PIPE) as child:
        assert child.stdout
        lines = child.stdout.read().count(b"\n")
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("tierbench compare failed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--records", type=int, default=500)
    parser.add_argument("--samples", type=int, default=100, help="of each record, and as many canaries")
    parser.add_argument("--machines", type=int, default=8, help="kinds of hardware among the files")
    parser.add_argument("--folder", type=Path, help="keep the files here, and reuse those that it has")
    given = parser.parse_args()
    real = tierbench.kernels(
        problems=[GemmProblem(m=64, n=256, k=256)],
        backends=["native"],
        precisions=["fp32"],
        threads=[1],
        budget_seconds=1,
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"run{number:03}.json" for number in range(given.files)]
        for number, path in enumerate(paths):
            if not path.exists():
                path.write_text(invented(real, number, given.records, given.samples, given.machines))
        print(
            f"{given.files} files of {given.records} records with {given.samples} samples each, "
            f"{sum(path.stat().st_size for path in paths) / 1e6:,.0f} MB in all\n"
        )
        rows, passed = [], True
        for output in (Path(scratch) / "comparison.html", Path(scratch) / "comparison.json"):
            seconds, peak_bytes, lines = timed("compare", *map(str, paths), "-o", str(output))
            passed &= seconds < MOST_SECONDS and peak_bytes < MOST_BYTES
            sizes = [f"{size / 1e6:,.1f}" for size in (peak_bytes, output.stat().st_size)]
            rows.append([output.suffix, f"{seconds:.1f}", *sizes, str(lines)])
    print(table(["-o", "seconds", "peak memory, MB", "output, MB", "lines printed"], rows))
    print(f"\n{'Within' if passed else 'NOT within'} {MOST_SECONDS} s and {MOST_BYTES / 1e9:g} GB.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
