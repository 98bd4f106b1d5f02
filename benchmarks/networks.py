"""Races whole networks on `native` against the libraries, and prints the table in Markdown."""

import argparse
import sys
from collections.abc import Sequence
from typing import NamedTuple

import tierbench
from tables import table
from tierbench.render.terminal import progress_display
from tierbench.results import Record

# The libraries that run whole networks in each precision. The speed targets are for fp32.
PEERS = {
    "fp32": ("onnxruntime", "openvino"),
    "bf16": ("openvino", "torch"),
    "fp16": ("openvino", "torch"),
    "int8": ("onnxruntime", "openvino"),
}


class Race(NamedTuple):
    model: str
    least: float | None = None
    peers_retyped: str | None = None  # where the peers run the model in a precision other than its own
    retyped: str | None = None  # the same, for native


RACES = (
    Race("resnet50", 1.3),
    Race("mobilenet-v2", 1.1),
    Race("cnv", 5.0, "fp32"),
    *map(Race, ("resnet18", "mobilenet-v1", "googlenet", "alexnet", "mlp")),
)


def races_in(precision: str) -> Sequence[Race]:
    """Returns the races of one precision. In any but fp32, each float model is retyped and has no target."""
    if precision == "fp32":
        return RACES
    return [Race(race.model, None, precision, precision) for race in RACES if not race.peers_retyped]


def _time(record: Record | None, retyped: str | None) -> str:
    if not (record and record.seconds):
        return "unmeasured"
    widened = f" in {record.precision}" if retyped and record.precision != retyped else ""
    return f"{1e3 * record.seconds:.3g} ms{widened}"


def row(race: Race, records: Sequence[Record], peer_names: Sequence[str]) -> list[str]:
    def verified(backend: str, retyped: str | None) -> Record | None:
        wanted = (3, race.model, retyped, backend, "ok")
        return next((r for r in records if (r.tier, r.model, r.retyped, r.backend, r.status) == wanted), None)

    ours = verified("native", race.retyped)
    peers = [verified(name, race.peers_retyped) for name in peer_names]
    times = [_time(ours, race.retyped), *(_time(each, race.peers_retyped) for each in peers)]
    title = race.model + (
        f", against its {race.peers_retyped} copy" if race.peers_retyped != race.retyped else ""
    )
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
    parser.add_argument("--precision", choices=PEERS, default="fp32")
    parser.add_argument("--only", metavar="MODELS", help="the networks to race, separated by commas")
    arguments = parser.parse_args(argv)
    races, peers = races_in(arguments.precision), PEERS[arguments.precision]
    if arguments.only:
        by_model = {race.model: race for race in races}
        if unknown := set(arguments.only.split(",")) - by_model.keys():
            parser.error(
                f"--only: no race of {', '.join(sorted(unknown))}; choose from {', '.join(by_model)}"
            )
        races = [by_model[model] for model in arguments.only.split(",")]
    models = ((race.model, retyped) for race in races for retyped in (race.retyped, race.peers_retyped))
    with progress_display() as show:
        results = tierbench.network(
            *dict.fromkeys(models),
            backends=["native", *peers],
            threads=[arguments.threads],
            budget_seconds=arguments.budget,
            progress=show,
        )
    head = ("network", "native", *peers, "compute", "system", "target", "verdict")
    print(table(head, (row(race, results.records, peers) for race in races)))
    assert results.host
    print(f"\n- {results.rounds} rounds on {results.host.cpu}.", *results.warnings, sep="\n- ")
    return int(any(record.status == "failed" for record in results.records))


if __name__ == "__main__":
    sys.exit(main())
