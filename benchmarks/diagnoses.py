"""Checks that planted bottlenecks get the right cause, measured and from a profile, and prints a table."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tierbench
from planted import planted
from tables import table
from tierbench.features.diagnose.document import Diagnoses
from tierbench.host.facts import read_host
from tierbench.render.terminal import progress_display

_BACKENDS = ("native", "onnxruntime")


def verdicts(found: Diagnoses, backends: Sequence[str], wanted: str) -> list[tuple[bool, str]]:
    by_backend = {each.backend: each for each in found.diagnoses}
    cells = []
    for backend in backends:
        if (diagnosis := by_backend.get(backend)) is None:
            cells.append((False, "**no diagnosis**"))
            continue
        cause = diagnosis.level or diagnosis.cause
        text = f"{cause} {diagnosis.cause_seconds / diagnosis.seconds:.0%}"
        cells.append((cause == wanted, text if cause == wanted else f"**{text}**"))
    return cells


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", help="of this machine; by default it is calibrated first")
    parser.add_argument("--only", choices=("measured", "profile"))
    parser.add_argument("--backend", default=",".join(_BACKENDS), type=lambda text: text.split(","))
    parser.add_argument("--variations", type=int, default=2, help="random networks of each cause")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", type=float, default=10, metavar="SECONDS", help="for each network")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args(argv)
    where = {"backends": arguments.backend, "threads": [arguments.threads]}
    cache_bytes = sum(level.capacity_bytes for level in read_host().caches)
    rows, marks = [], []
    with progress_display() as show, tempfile.TemporaryDirectory() as folder:
        ways = {}
        if arguments.only != "profile":
            ways["measured"] = {"budget_seconds": arguments.budget, "progress": show}
        if arguments.only != "measured":
            ways["profile"] = {"device": arguments.profile or tierbench.calibrate(**where, progress=show)}
        for name, cause, network in planted(arguments.variations, arguments.seed, cache_bytes):
            path = Path(folder, "planted.onnx")
            path.write_bytes(network.model(arguments.seed).SerializeToString())
            found = (tierbench.diagnose(path, **where, **keywords) for keywords in ways.values())
            cells = [cell for each in found for cell in verdicts(each, arguments.backend, cause)]
            rows.append([name, cause, *(text for _, text in cells)])
            marks += [right for right, _ in cells]
    head = ("network", "planted", *(f"{backend}, {way}" for way in ways for backend in arguments.backend))
    print(table(head, rows))
    print(f"\n{sum(marks)} of {len(marks)} causes are right. Each is shown with its share of the time.")
    return int(not all(marks))


if __name__ == "__main__":
    sys.exit(main())
