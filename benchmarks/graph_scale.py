"""Sets the cost of a graph of 20,000 layers against that of 2,000, and prints the figures in Markdown.

Each command runs in a process of its own, first on a graph of a few layers. That run's CPU time and peak
memory are taken off, since imports and other fixed costs would flatter the ratios.
"""

import argparse
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from large_graphs import FAMILIES, save
from tables import table
from tierbench import cli

GROWTH, MOST_RATIO = 10, 12
FEW_LAYERS = 20
DATASHEET = "h100-sxm"
_USUAL = ["chain", "residual", "wide"]
_PROFILE = Path(__file__).parents[1] / "tests" / "compatibility" / "format1" / "profile.json"


class Cost(NamedTuple):
    cpu_seconds: float
    peak_bytes: int


def commands(profile: Path, backend: str) -> dict[str, list[str]]:
    """The words of each, but for the model. All print their tables."""
    calibrated = ["--device", str(profile), "--backend", backend, "--threads", "1"]
    return {
        "inspect": ["inspect"],
        "predict, datasheet": ["predict", "--device", DATASHEET],
        "predict, profile": ["predict", *calibrated],
        "diagnose, profile, to a page": ["diagnose", *calibrated, "-o", "{page}"],
    }


def run(words: Sequence[str], model: Path) -> Cost:
    said, start = io.StringIO(), time.process_time()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(said), redirect_stderr(said):
        status = cli.main([*(word.replace("{page}", f"{folder}/page.html") for word in words), str(model)])
    if status:
        raise RuntimeError(f"tierbench {words[0]} failed: {said.getvalue()}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Cost(time.process_time() - start, peak * (1 if sys.platform == "darwin" else 1024))


def net_costs(words: Sequence[str], few: Path, small: Path, large: Path) -> list[Cost]:
    """Of the small model and the large. A peak never falls, so they go in rising order."""
    run(words, few)
    fixed = run(words, few)
    costs = [run(words, model) for model in (small, large)]
    return [Cost(each.cpu_seconds - fixed.cpu_seconds, each.peak_bytes - fixed.peak_bytes) for each in costs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--layers", type=int, default=2000, help=f"the large graph has {GROWTH} times as many"
    )
    parser.add_argument("--profile", type=Path, default=_PROFILE, help="a file of `tierbench calibrate`")
    parser.add_argument("--backend", default="onnxruntime", help="of those in the profile")
    parser.add_argument("--family", action="append", choices=FAMILIES, help=f"by default {_USUAL}")
    parser.add_argument("--processes", type=int, default=2)
    given = parser.parse_args()
    sizes, words = (FEW_LAYERS, given.layers, GROWTH * given.layers), commands(given.profile, given.backend)
    cases = [(family, command) for command in reversed(words) for family in given.family or _USUAL]
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(given.processes, maxtasksperchild=1) as pool,
    ):
        models = {  # made elsewhere, since a process starts with its parent's peak memory
            family: pool.starmap(save, [(family, size, Path(folder)) for size in sizes], len(sizes))
            for family in dict(cases)
        }
        costs = pool.starmap(net_costs, [(words[name], *models[family]) for family, name in cases], 1)
    rows, passed = [], True
    for case, (small, large) in sorted(zip(cases, costs, strict=True)):
        cells = list(case)
        for before, after, unit in zip(small, large, (1, 1e6), strict=True):
            passed &= after <= MOST_RATIO * before
            cells += [
                f"{before / unit:.2f}",
                f"{after / unit:.2f}",
                f"{after / before:.1f}x" if before else "",
            ]
        rows.append(cells)
    head = [cell for unit in ("CPU s", "MB") for cell in (f"{unit}, {sizes[1]:,}", f"{sizes[2]:,}", "ratio")]
    print(table(["graph", "command", *head], rows))
    print(f"\n{'Within' if passed else 'NOT within'} {MOST_RATIO} times, for {GROWTH} times the layers.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
