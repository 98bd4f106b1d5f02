"""Races whole networks on `native` against ONNX Runtime and OpenVINO, and prints the table in Markdown."""

import argparse
import sys
from collections.abc import Sequence
from typing import NamedTuple

import tierbench
from tables import table
from tierbench.render.terminal import progress_display
from tierbench.results import Record

_PEERS = ("onnxruntime", "openvino")


class Race(NamedTuple):
    model: str
    least: float | None = None
    peers_retyped: str | None = None  # where the peers run the model in another precision


RACES = (
    Race("resnet50", 1.2),
    Race("mobilenet-v2", 0.85),
    Race("cnv", 5.0, "fp32"),
    *map(Race, ("resnet18", "mobilenet-v1", "googlenet", "alexnet", "mlp")),
)


def row(race: Race, records: Sequence[Record]) -> list[str]:
    def verified(backend: str, retyped: str | None) -> Record | None:
        wanted = (3, race.model, retyped, backend, "ok")
        return next((r for r in records if (r.tier, r.model, r.retyped, r.backend, r.status) == wanted), None)

    ours = verified("native", None)
    peers = [verified(name, race.peers_retyped) for name in _PEERS]
    times = [f"{1e3 * r.seconds:.3g} ms" if r and r.seconds else "unmeasured" for r in (ours, *peers)]
    title = race.model + (f", against its {race.peers_retyped} twin" if race.peers_retyped else "")
    target = f"{race.least:g}x" if race.least else ""
    if not (ours and ours.seconds and ours.system_seconds and all(peers)):
        return [title, *times, "", "", target, "unmeasured"]
    compute = min(r.seconds for r in peers if r and r.seconds) / ours.seconds
    system = min(r.system_seconds for r in peers if r and r.system_seconds) / ours.system_seconds
    verdict = "" if race.least is None else "met" if min(compute, system) >= race.least else "**missed**"
    return [title, *times, f"{compute:.2f}x", f"{system:.2f}x", target, verdict]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--budget", type=float, default=60, metavar="SECONDS", help="the time spent measuring"
    )
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args(argv)
    twins = [(race.model, race.peers_retyped) for race in RACES if race.peers_retyped]
    with progress_display() as show:
        results = tierbench.network(
            *(race.model for race in RACES),
            *twins,
            backends=["native", *_PEERS],
            threads=[arguments.threads],
            budget_seconds=arguments.budget,
            progress=show,
        )
    head = ("network", "native", *_PEERS, "compute", "system", "target", "verdict")
    print(table(head, (row(race, results.records) for race in RACES)))
    assert results.host
    print(f"\n- {results.rounds} rounds on {results.host.cpu}.", *results.warnings, sep="\n- ")
    return int(any(record.status == "failed" for record in results.records))


if __name__ == "__main__":
    sys.exit(main())
