"""Judges the estimates of a fresh calibration against measurements, and prints the tables in Markdown."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from prediction_sets import judged, published
from refitting import refit
from tables import table
from tierbench.errors import InputError
from tierbench.features.calibrate.command import calibrate
from tierbench.features.calibrate.profiles import add_group, cost_model_targets, plan_network, time_group
from tierbench.graph import Graph
from tierbench.measure.cases import open_cases
from tierbench.measure.log import Log, Outcome
from tierbench.measure.loop import Loop
from tierbench.measure.models import Model
from tierbench.measure.records.gather import gather
from tierbench.measure.request import Progress, Request
from tierbench.render.terminal import progress_display
from tierbench.results import Output, Record, Results, read_results, to_json
from tierbench.results.predictions import Prediction
from tierbench.roofline.bound import Ceilings, above_roof
from tierbench.roofline.costs import ceilings_of, estimate

SITTINGS = ("onnxruntime-fp32", "onnxruntime-int8", "native-fp32", "native-int8", "native-binary")
MEDIAN_ERROR, CLOSE_ERROR, CLOSE_SHARE = 0.05, 0.10, 0.85
Show = Callable[[Progress], None] | None


class Row(NamedTuple):
    name: str
    seconds: float | None  # as measured
    prediction: Prediction
    roofline_seconds: float

    @property
    def error(self) -> float | None:
        if self.seconds is None or self.prediction.estimate_seconds is None:
            return None
        return self.prediction.estimate_seconds / self.seconds - 1

    @property
    def is_inside(self) -> bool:
        low, high = self.prediction.interval_seconds or (0, 0)
        return self.seconds is not None and low <= self.seconds <= high

    @property
    def beats_bound(self) -> bool:
        bound = self.prediction.bound_seconds
        return bool(self.seconds and bound and above_roof(self.seconds, bound))


def plain_roofline(graph: Graph, ceilings: Ceilings) -> float:
    """Each product at the peak or at main memory's bandwidth, whichever takes longer, and nothing else."""
    peaks, bytes_per_second = ceilings.ops_per_second, ceilings.levels[-1].bytes_per_second
    return sum(
        max(
            2 * layer.macs / peaks.get(layer.precision, peaks["fp32"]),
            (layer.weight_bytes + layer.activation_bytes) / bytes_per_second,
        )
        for layer in graph.layers
        if layer.macs
    )


def details(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        if row.seconds is None or row.prediction.estimate_seconds is None:
            return [row.name, _time(row.seconds), _time(row.prediction.estimate_seconds), "", "", "", ""]
        bound = row.prediction.bound_seconds
        return [
            row.name,
            _time(row.seconds),
            _time(row.prediction.estimate_seconds),
            f"{row.error:+.1%}",
            "yes" if row.is_inside else "no",
            _time(bound) + " **beaten**" * row.beats_bound,
            f"{row.roofline_seconds / row.seconds - 1:+.0%}",
        ]

    head = ("network", "measured", "estimate", "error", "in its interval", "bound", "plain roofline's error")
    return table(head, map(cells, rows))


def summary_cells(title: str, rows: Sequence[Row]) -> list[str]:
    """A network that lacks a measurement or an estimate counts as a miss."""
    errors = [float("inf") if row.error is None else abs(row.error) for row in rows]
    plain = [abs(row.roofline_seconds / row.seconds - 1) for row in rows if row.seconds]
    median, close = statistics.median(errors), sum(error <= CLOSE_ERROR for error in errors)
    beaten = sum(row.beats_bound for row in rows)
    met = median <= MEDIAN_ERROR and close >= CLOSE_SHARE * len(rows) and not beaten
    return [
        title,
        f"{median:.1%}",
        f"{close} of {len(rows)} ({close / len(rows):.0%})",
        f"{sum(row.is_inside for row in rows) / len(rows):.0%}",
        f"{statistics.median(plain):.0%}" if plain else "",
        str(beaten),
        "met" if met else "**missed**",
    ]


def _time(seconds: float | None) -> str:
    return "unknown" if seconds is None else f"{1e3 * seconds:.3g} ms"


def _name(graph: Graph, others: Sequence[Graph]) -> str:
    if sum(other.name == graph.name for other in others) == 1:
        return graph.name
    return f"{graph.name} at {'x'.join(map(str, graph.inputs[0].shape))}"


def _kept(path: Path, make: Callable[[], Results]) -> Results:
    if not path.exists():
        Output(path).write(to_json(make()))
    return read_results(path)


def _measure(request: Request, precision: str, models: Sequence[Model], show: Show) -> Results:
    """Times the models as a calibration times its own. The whole budget goes on the rounds."""
    with open_cases(request, show) as cases:
        target = cost_model_targets(cases, [precision])[0]
        runs = [plan_network(cases, target, model) for model in models]
        loop = Loop(cases, Log({run.task.name: Outcome(run.refusal) for run in runs}))
        time_group(loop, target, add_group(loop, target, runs), request.budget_seconds)
        return gather(cases, loop.log, complete=True)


def _seconds(model: Model, records: Sequence[Record]) -> float | None:
    wanted = model.graph.digest, model.retyped, "ok"
    return next((r.seconds for r in records if (r.problem["digest"], r.retyped, r.status) == wanted), None)


def drift(profile: Results, measured: Results) -> float:
    """How much longer the canary usually took beside the measurements than beside the calibration."""
    before, after = (
        statistics.median(seconds for record in results.records for seconds in record.canary_samples)
        for results in (profile, measured)
    )
    return after / before - 1


def judge(
    name: str, arguments: argparse.Namespace, scratch: Path, show: Show
) -> tuple[dict[str, list[Row]], list[str]]:
    """The rows of each set, and notes."""
    backend, precision = name.split("-", 1)
    folder, threads = arguments.folder or scratch, [arguments.threads]
    if arguments.published:
        sets, judged_on = published(precision, arguments.published), "published"
    else:
        sets, judged_on = judged(backend, precision, scratch, arguments.seed, arguments.fresh), arguments.seed
    if not sets.models:
        return {}, [f"Skipped {text}" for text in sets.skipped]
    stem = f"{name}-{arguments.threads}t"
    profile = _kept(
        folder / f"{stem}.profile.json",
        lambda: calibrate(backends=[backend], precisions=[precision], threads=threads, progress=show),
    )
    if not profile.cost_models:
        return {}, [f"Skipped {name}: {' '.join(profile.warnings)}"]
    request = Request(backends=[backend], threads=threads, budget_seconds=arguments.budget)
    models = [model for each in sets.models.values() for model in each]
    measured = _kept(
        folder / f"{stem}.measured-{judged_on}.json", lambda: _measure(request, precision, models, show)
    )
    costs = refit(profile, profile.cost_models[0]) if arguments.refit else profile.cost_models[0]
    graphs = [model.graph for model in models]

    def row(model: Model) -> Row:
        graph, seconds = model.graph, _seconds(model, measured.records)
        return Row(
            _name(graph, graphs), seconds, estimate(graph, costs), plain_roofline(graph, ceilings_of(costs))
        )

    notes = [
        f"{name}: calibrated on {costs.observations} networks in {profile.rounds} rounds, and judged in "
        f"{measured.rounds} rounds, with --threads {costs.threads} on {profile.host and profile.host.cpu}.",
        f"{name}: between the two, the canary's time moved by {drift(profile, measured):+.1%}. No error "
        "is corrected for that.",
        *(f"Skipped {text}" for text in sets.skipped),
        *(f"{name}: {r.name} is {r.status}: {r.reason}" for r in measured.records if r.status != "ok"),
        *(f"{name}: {text}" for text in dict.fromkeys([*profile.warnings, *measured.warnings])),
    ]
    return {f"{name}, {title}": list(map(row, each)) for title, each in sets.models.items() if each}, notes


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sittings", nargs="*", metavar="BACKEND-PRECISION", help=f"default: {' '.join(SITTINGS)}"
    )
    parser.add_argument(
        "--folder",
        type=Path,
        help="keeps and reuses each profile and its measurements, such as native-fp32-1t.profile.json",
    )
    parser.add_argument(
        "--budget", type=float, default=60, metavar="SECONDS", help="to measure each sitting's networks"
    )
    parser.add_argument("--refit", action="store_true", help="fit each kept profile again, with today's code")
    parser.add_argument(
        "--published",
        type=Path,
        metavar="FOLDER",
        help="judge only the published networks, kept here",
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="of the fresh architectures")
    parser.add_argument("--fresh", type=int, default=14, metavar="COUNT", help="how many of those")
    arguments = parser.parse_args(argv)
    if wrong := [name for name in arguments.sittings if "-" not in name]:
        parser.error(f"{wrong[0]} names no precision; write it like {SITTINGS[0]}")
    sets: dict[str, list[Row]] = {}
    notes: list[str] = []
    try:
        with tempfile.TemporaryDirectory(prefix="tierbench-") as scratch, progress_display() as show:
            for name in arguments.sittings or SITTINGS:
                rows, said = judge(name, arguments, Path(scratch), show)
                sets, notes = sets | rows, notes + said
    except InputError as error:
        parser.error(str(error))
    for title, each in sets.items():
        print(f"### {title}\n\n{details(each)}\n")
    head = ("set", "median error", "within 10%", "in the interval", "plain roofline's median error")
    print("### Summary\n")
    print(table((*head, "beat their bound", "verdict"), (summary_cells(*each) for each in sets.items())))
    print(f"\nTargets: a median error of at most {MEDIAN_ERROR:.0%}, and {CLOSE_SHARE:.0%} within 10%.\n")
    print(*(f"- {note}" for note in notes), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
