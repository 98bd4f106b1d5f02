"""Races transformers, efficient CNNs and a detector on `native` against the libraries, in Markdown."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import tierbench
from published_networks import NAMES, spec_of
from tables import table
from tierbench.render.terminal import progress_display
from tierbench.results import Record

PEERS = ("onnxruntime", "openvino")
LEAST_MEAN, LEAST_EACH, LEAST_MEAN_ON_THREADS = 1.15, 0.95, 1.05


class Race(NamedTuple):
    network: str
    precision: str
    threads: int
    records: dict[str, Record]  # by backend

    def seconds(self, backend: str) -> float | None:
        record = self.records.get(backend)
        return record.seconds if record and record.status == "ok" else None

    @property
    def fallbacks(self) -> int:
        return sum(bool(step.fallback) for step in self.records["native"].steps)

    @property
    def ratio(self) -> float | None:
        """Is None unless `native` and a library were both right."""
        ours, theirs = self.seconds("native"), list(filter(None, map(self.seconds, PEERS)))
        return min(theirs) / ours if ours and theirs else None

    def cells(self) -> list[str]:
        times = [
            f"{1e3 * seconds:.3g} ms" if (seconds := self.seconds(name)) else self.records[name].status
            for name in ("native", *PEERS)
        ]
        ratio = f"{self.ratio:.2f}x" if self.ratio else ""
        return [self.network, self.precision, str(self.threads), *times, ratio, str(self.fallbacks)]


def summary(races: Sequence[Race]) -> list[str]:
    """A network without a ratio, or with a step that fell back, misses the target."""
    first, ratios = races[0], [race.ratio for race in races if race.ratio]
    mean, worst = (statistics.geometric_mean(ratios), min(ratios)) if ratios else (0, 0)
    least_mean, least_each = (LEAST_MEAN, LEAST_EACH) if first.threads == 1 else (LEAST_MEAN_ON_THREADS, 0)
    whole = len(ratios) == len(races) and not any(race.fallbacks for race in races)
    verdict = "met" if whole and mean >= least_mean and worst >= least_each else "**missed**"
    target = f"{least_mean:g}x" + (f", each {least_each:g}x" if least_each else "")
    return [first.precision, str(first.threads), f"{mean:.2f}x", f"{worst:.2f}x", target, verdict]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/published"), help="keeps the ONNX files")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--precision", nargs="+", choices=("fp32", "int8"), default=("fp32", "int8"))
    parser.add_argument("--threads", nargs="+", type=int, default=(1, 2))
    parser.add_argument("--budget", type=float, default=10, metavar="SECONDS", help="for each file")
    arguments = parser.parse_args(argv)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    races, notes = [], dict[str, None]()
    with progress_display() as show:
        for precision, name in product(arguments.precision, arguments.only):
            spec = spec_of(name, precision, arguments.folder)
            results = tierbench.network(
                (spec.model, spec.retyped),
                dims=dict(spec.dims),
                backends=["native", *PEERS],
                threads=arguments.threads,
                budget_seconds=arguments.budget,
                progress=show,
            )
            records = [record for record in results.records if record.tier == 3]
            for threads in arguments.threads:
                races.append(
                    Race(name, precision, threads, {r.backend: r for r in records if r.threads == threads})
                )
            notes |= {
                f"{name} in {precision} on {r.backend}: {r.reason}": None for r in records if r.status != "ok"
            }
    head = ("network", "precision", "threads", "native", *PEERS, "ratio", "steps that fell back")
    print(table(head, (race.cells() for race in races)), end="\n\n")
    groups = product(arguments.precision, arguments.threads)
    sets = ([race for race in races if (race.precision, race.threads) == group] for group in groups)
    print(table(("precision", "threads", "mean", "worst", "target", "verdict"), map(summary, sets)))
    print(f"\n- Measured on {results.host and results.host.cpu}.", *notes, sep="\n- ")
    return int(any(record.status == "failed" for race in races for record in race.records.values()))


if __name__ == "__main__":
    sys.exit(main())
