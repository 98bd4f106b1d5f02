"""Measures the same cases in several separate runs, and checks that their times and intervals agree.

There are two targets:

- Every compute-bound case repeats within 3%, which means that its slowest run's time is at most 3% above
  its fastest run's. A case is compute-bound if any run's record says that compute limits it.
- Of all the intervals, one for each case in each run, nine in ten hold the median of that case's times.

Each run has one thread and workers of its own. Leave the machine idle meanwhile.
"""

import argparse
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tables import table
from tierbench.errors import InputError, code_of
from tierbench.measure.cases import list_cases, open_cases
from tierbench.measure.log import Log
from tierbench.measure.models import load_models
from tierbench.measure.request import ProblemToTime, Request
from tierbench.measure.session import run_cases
from tierbench.render.text import duration
from tierbench.results import Output, Record, Results, read_results, to_json
from tierbench_kernels.problem import ConvProblem, GemmProblem

_MOST_SPREAD, _LEAST_HELD_SHARE = 0.03, 0.9
_GEMV = ProblemToTime("GEMV of 16 MB", GemmProblem(m=1, n=2048, k=2048, precision="fp32"), 1)
_NETWORK = "mobilenet-v2"


def _gemm(side: int, precision: str) -> ProblemToTime:
    return ProblemToTime(f"GEMM of {side}", GemmProblem(m=side, n=side, k=side, precision=precision), 1)


def _convolution(side: int, channels: int, taps: int, precision: str) -> ProblemToTime:
    problem = ConvProblem(
        height=side, width=side, channels=channels, filters=channels, kernel=(taps, taps), precision=precision
    )
    return ProblemToTime(f"{taps}x{taps} convolution of {side}x{side}x{channels}", problem, 1)


# Their operands range from a few KB to more than a core's own caches hold.
_WARM_CASES = (
    _gemm(64, "fp32"),
    *(_gemm(512, precision) for precision in ("fp32", "bf16", "int8", "binary")),
    *(_convolution(28, 128, 3, precision) for precision in ("fp32", "int8", "ternary")),
    *(_convolution(14, 512, 1, precision) for precision in ("fp32", "int8")),
    _GEMV,
)


def measure(backend: str, budget_seconds: float) -> Results:
    """Makes one run. No command times just one of its kernels cold, so this lists the cases itself."""
    request = Request(
        backends=[backend],
        threads=[1],
        subjects=_WARM_CASES,
        runs=load_models([_NETWORK]),
        budget_seconds=budget_seconds,
    )
    with open_cases(request, None) as cases:
        list_cases(cases)
        cases.add_kernel(_GEMV, next(iter(cases.kernels.values())).backend, "cold")
        return run_cases(cases, Log())


@dataclass(frozen=True)
class Case:
    """One case's records, one from each run."""

    records: Sequence[Record]

    @property
    def label(self) -> str:
        first = self.records[0]
        words = first.name, first.precision, first.algorithm, first.cache if first.tier == 1 else None
        return ", ".join(filter(None, words))

    @property
    def is_compute_bound(self) -> bool:
        return any(record.limit == "compute" for record in self.records)

    @property
    def times(self) -> list[float]:
        return [record.seconds for record in self.records if record.seconds]

    @property
    def intervals(self) -> list[tuple[float, float]]:
        return [record.interval_seconds for record in self.records if record.interval_seconds]

    @property
    def spread(self) -> float:
        """How much longer the slowest run's time is than the fastest run's."""
        return max(self.times) / min(self.times) - 1

    @property
    def repeats(self) -> bool:
        """Whether it meets the first target. A run that gave no time did not repeat the others."""
        return len(self.times) == len(self.records) and self.spread <= _MOST_SPREAD

    @property
    def held(self) -> int:
        """The number of its intervals that hold the median of its times."""
        return sum(low <= statistics.median(self.times) <= high for low, high in self.intervals)

    def cells(self) -> list[str]:
        kind = "yes" if self.is_compute_bound else "no"
        if not self.times:
            return [self.label, kind, "none", "", "", ""]
        median_seconds = statistics.median(self.times)
        width = statistics.median(high - low for low, high in self.intervals) / median_seconds
        held = f"{self.held} of {len(self.records)}"
        return [self.label, kind, duration(median_seconds), f"{self.spread:.1%}", held, f"{width:.1%}"]


def cases_of(runs: Sequence[Results]) -> list[Case]:
    """Pairs up the runs' records, leaving out what the backend does not support."""
    by_key = [{each.key: each for each in run.records if each.status != "unsupported"} for run in runs]
    if not by_key[0] or any(records.keys() != by_key[0].keys() for records in by_key):
        raise InputError("the runs must all have timed the same cases; give an empty --folder")
    return [Case([records[key] for records in by_key]) for key in by_key[0]]


def report(runs: Sequence[Results]) -> str:
    """Returns a table of the cases and each target's verdict, in Markdown."""
    cases = cases_of(runs)
    head = "case", "compute-bound", "median time", "slowest over fastest", "intervals that hold it", "width"
    compute_bound = [case for case in cases if case.is_compute_bound]
    repeating = sum(case.repeats for case in compute_bound)
    worst = max((case.spread for case in compute_bound if case.times), default=0.0)
    held, intervals = sum(case.held for case in cases), len(cases) * len(runs)
    codes = Counter(code for run in runs for code in {code_of(text) or "other" for text in run.warnings})
    warnings = ", ".join(f"`{code}` in {count}" for code, count in codes.most_common())
    lines = [
        table(head, (case.cells() for case in cases)),
        "",
        f"Of {len(runs)} runs, these warned: {warnings or 'none'}.",
        f"Compute-bound cases that repeat within {_MOST_SPREAD:.0%}: {repeating} of {len(compute_bound)}, "
        f"and the worst moves by {worst:.1%}: {_verdict(0 < repeating == len(compute_bound))}.",
        f"Intervals that hold the runs' median: {held} of {intervals}, or {held / intervals:.1%} "
        f"(at least {_LEAST_HELD_SHARE:.0%}): {_verdict(held / intervals >= _LEAST_HELD_SHARE)}.",
    ]
    return "\n".join(lines)


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 2 for bad input. A missed target is no fault."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, help="keeps the runs; those that it holds are not made again")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--budget", type=float, default=20, metavar="SECONDS", help="of each run")
    parser.add_argument("--backend", default="native")
    arguments = parser.parse_args(argv)
    if arguments.runs < 2:
        parser.error("--runs must be 2 or more")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = arguments.folder or Path(scratch)
            paths = [folder / f"run-{number:02}.json" for number in range(1, arguments.runs + 1)]
            for number, path in enumerate(paths, 1):
                if not path.exists():
                    Output(path, flag="--folder").write(to_json(measure(arguments.backend, arguments.budget)))
                    print(f"measured run {number} of {len(paths)}", file=sys.stderr)
            print(report([read_results(path) for path in paths]))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
