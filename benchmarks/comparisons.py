"""Checks the verdicts of `compare` on real runs: identical ones, and ones with a planted slowdown.

A trial is a baseline and its repeat. Every other trial also has a run on slowed backends, which is
compared with both. A trial's runs are in a shuffled order.
"""

import argparse
import itertools
import random
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import tierbench
from slowed_backend import SLOWDOWN
from tables import table
from tierbench.features.compare.audit import audit
from tierbench.features.compare.verdicts import Timing, judge
from tierbench.results import read_results
from tierbench_kernels.problem import ConvProblem

_MOST_FALSE_SHARE, _LEAST_CAUGHT_SHARE = 0.05, 0.9
_VERDICTS = ("faster", "slower", "same", "inconclusive")
_BACKENDS = ("native", "numpy")
_PRECISIONS = ("fp32", "int8", "binary")
# From a few microseconds in L1, through L2, to a GEMV whose weights spill out of it.
_GEMMS = ("32x64x128", "128x128x256", "256x512x256", "1x1024x2048")
_CONVOLUTIONS = (
    ConvProblem(height=28, width=28, channels=64, filters=64, kernel=(3, 3), precision="fp32"),
    ConvProblem(height=14, width=14, channels=256, filters=128, kernel=(1, 1), precision="fp32"),
)


def measure(folder: Path, trials: int, budget_seconds: float, threads: Sequence[int]) -> None:
    for trial in range(trials):
        sides = ("baseline", "repeat") if trial % 2 else ("baseline", "repeat", "slowed")
        for side in random.Random(trial).sample(sides, len(sides)):
            tierbench.kernels(
                gemms=_GEMMS,
                problems=_CONVOLUTIONS,
                precisions=_PRECISIONS,
                backends=[f"slowed:{name}" if side == "slowed" else name for name in _BACKENDS],
                threads=[threads[trial % len(threads)]],
                budget_seconds=budget_seconds,
                output=folder / f"{trial:02}-{side}.json",
            )
        print(f"measured trial {trial + 1} of {trials}", file=sys.stderr)


def timings_of(path: Path) -> dict[str, Timing]:
    results = read_results(path)
    pairs = zip(results.records, audit(results).timings, strict=True)
    return {record.key: timing for record, timing in pairs if timing and record.status == "ok"}


def count_verdicts(folder: Path, side: str, against: Sequence[str]) -> Counter[str]:
    counts = Counter[str]()
    for path, name in itertools.product(sorted(folder.glob(f"*-{side}.json")), against):
        if (earlier := path.with_name(path.name.replace(side, name))).exists():
            old, new = timings_of(earlier), timings_of(path)
            counts.update(judge([old[key]], [new[key]]).verdict for key in old.keys() & new.keys())
    return counts


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs; if it holds some, they are judged again")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--budget", type=float, default=5, metavar="SECONDS", help="of each run")
    parser.add_argument("--threads", type=int, nargs="+", default=[1], help="the trials take them in turn")
    arguments = parser.parse_args(argv)
    if not any(arguments.folder.glob("*-baseline.json")):
        measure(arguments.folder, arguments.trials, arguments.budget, arguments.threads)
    alike = count_verdicts(arguments.folder, "repeat", ["baseline"])
    planted = count_verdicts(arguments.folder, "slowed", ["baseline", "repeat"])
    if not (alike and planted):
        parser.error(f"{arguments.folder} holds no whole trial; give an empty folder")
    rows = [
        [label, str(counts.total()), *(f"{counts[verdict] / counts.total():.1%}" for verdict in _VERDICTS)]
        for label, counts in (("identical", alike), (f"{SLOWDOWN - 1:.0%} slower", planted))
    ]
    print(table(("runs", "cases", *_VERDICTS), rows))
    false_share = (alike["faster"] + alike["slower"]) / alike.total()
    caught_share = planted["slower"] / planted.total()
    print(
        f"\nCalled faster or slower, of identical runs: {false_share:.1%} (at most {_MOST_FALSE_SHARE:.0%})."
    )
    print(f"Planted slowdowns caught: {caught_share:.1%} (at least {_LEAST_CAUGHT_SHARE:.0%}).")
    return 0 if false_share <= _MOST_FALSE_SHARE and caught_share >= _LEAST_CAUGHT_SHARE else 1


if __name__ == "__main__":
    sys.exit(main())
