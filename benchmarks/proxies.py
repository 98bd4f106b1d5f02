"""Makes a proxy for each of several workloads, times it against them, and prints the verdicts in Markdown."""

import argparse
import math
import random
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tierbench
from architectures import architectures
from prediction_sets import PACKAGED
from tables import table
from tierbench.features.proxy.document import Amount, Trial
from tierbench.features.proxy.validation import trials
from tierbench.measure.models import Model, load_models
from tierbench.measure.request import Request
from tierbench.measure.session import time_side_by_side
from tierbench.render.terminal import progress_display

Mix = dict[str, float]  # each model's weight

CNNS = ("resnet18", "resnet50", "mobilenet-v1", "mobilenet-v2", "googlenet", "vgg16", "alexnet", "cnv")
MIXES: dict[str, Mix] = {
    "classic": dict.fromkeys(("alexnet", "vgg16", "googlenet"), 1),
    "cnns": dict.fromkeys(CNNS, 1),
    "language": dict.fromkeys(("bert-base", "lstm", "resnet50", "mobilenet-v2"), 1),
}
MOST_TOTAL_ERROR, MOST_CLUSTER_ERROR, MOST_TIME_ERROR = 0.01, 0.03, 0.07
MOST_SECONDS, LEAST_SPEEDUP = 60, 8
_ARCHITECTURES = 7  # one of each family
_WEIGHTS = (1, 1, 2, 3, 5, 10)


@dataclass(frozen=True)
class Made:
    name: str
    members: list[tuple[Model, float]]
    proxy: Model
    scale: float
    total_error: float
    cluster_error: float  # the worst
    seconds: float


def with_weights(path: Path, seed: int) -> onnx.ModelProto:
    """The onnx package fills its networks' weights with one value, which lets a runtime merge layers."""
    model, dice = onnx.load(path), np.random.default_rng(seed)
    graph = model.graph
    shapes = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]].tolist()
        values = dice.random(shape, np.float32)
        is_matrix = math.prod(shape[1:]) > 1
        values = (values - 0.5) * math.sqrt(12 / math.prod(shape[1:])) if is_matrix else (values + 1) / 2
        graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        graph.input.append(helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, shape))
        graph.node.remove(node)
    return model


def drawn_mixes(seed: int, count: int, folder: Path) -> Iterator[tuple[str, Mix]]:
    """Each takes one or two networks from each of two or three sources. Their files go in the folder."""
    packaged = {path.stem: partial(with_weights, path) for path in PACKAGED}
    fresh = {name: each.model for name, each in architectures(seed, _ARCHITECTURES, True).items()}
    sources = [source for source in ([*CNNS, "mlp", "bert-base", "lstm"], [*packaged], [*fresh]) if source]
    makers = packaged | fresh

    @cache
    def located(name: str) -> str:
        if name not in makers:
            return name
        onnx.save(makers[name](seed), path := folder / f"{name}.onnx")
        return str(path)

    for index in range(count):
        dice, mix = random.Random(f"{seed} {index}"), Mix()
        for source in dice.sample(sources, dice.randint(2, len(sources))):
            for name in dice.sample(source, dice.randint(1, 2)):
                mix[located(name)] = dice.choice(_WEIGHTS)
        yield f"drawn-{seed}-{index}", mix


def make(name: str, mix: Mix, folder: Path, seed: int) -> Made:
    path, start = folder / f"{name}.onnx", time.perf_counter()
    made = tierbench.synth(*mix, weights=list(mix.values()), output=path, seed=seed)
    seconds = time.perf_counter() - start
    members = list(zip(load_models(mix), mix.values(), strict=True))
    total_error = _error(made.total.macs)
    cluster_error = max((_error(cluster.macs) for cluster in made.clusters), key=abs)
    return Made(name, members, load_models([path])[0], made.scale, total_error, cluster_error, seconds)


def _error(amount: Amount) -> float:
    """Work that only the proxy has is a miss, however little."""
    return amount.error if amount.error is not None else math.inf if amount.proxy else 0


def judged(text: str, met: bool) -> str:
    return text if met else f"**{text} missed**"


def error_cell(trial: Trial) -> str:
    if trial.error is None:
        return judged("unmeasured", False)
    interval = " ({:+.1%} to {:+.1%})".format(*trial.error_interval) if trial.error_interval else ""
    return judged(f"{trial.error:+.1%}", abs(trial.error) <= MOST_TIME_ERROR) + interval


def row(made: Made, timed: Sequence[Trial]) -> list[str]:
    speedup = min((trial.speedup or 0 for trial in timed), default=0)
    return [
        made.name,
        judged(f"{made.total_error:+.2%}", abs(made.total_error) <= MOST_TOTAL_ERROR),
        judged(f"{made.cluster_error:+.2%}", abs(made.cluster_error) <= MOST_CLUSTER_ERROR),
        judged(f"{made.seconds:.1f} s", made.seconds < MOST_SECONDS),
        judged(f"{speedup:.1f}x" if speedup else "unmeasured", speedup >= LEAST_SPEEDUP),
        *map(error_cell, timed),
    ]


def measure(everything: Sequence[Made], arguments: argparse.Namespace) -> bool:
    """Every distinct model and every proxy in the same rounds. True if all targets are met."""
    request = Request(
        backends=arguments.backend.split(","),
        threads=[int(count) for count in arguments.threads.split(",")],
        runs=[model for made in everything for model in (*(each for each, _ in made.members), made.proxy)],
        budget_seconds=arguments.budget,
        fewest_rounds=arguments.rounds,
    )
    with progress_display() as show:
        results, seats = time_side_by_side(request, show)
    timed = [trials(results, seats, made.members, made.proxy, made.scale) for made in everything]
    rows = list(map(row, everything, timed))
    head = ["mix", "MACs", "worst cluster", "made in", "least speed-up", *(each.label for each in timed[0])]
    targets = [
        f"{MOST_TOTAL_ERROR:.0%}",
        f"{MOST_CLUSTER_ERROR:.0%}",
        f"{MOST_SECONDS} s",
        f"{LEAST_SPEEDUP}x",
    ]
    print(table(head, [["target", *targets, *[f"{MOST_TIME_ERROR:.0%}"] * len(seats)], *rows]))
    remarks = [
        f"{made.name} on {trial.label}: {text}"
        for made, own in zip(everything, timed, strict=True)
        for trial in own
        for text in filter(None, (trial.reason, *trial.notes))
    ]
    assert results.host
    print(f"\n- {results.rounds} rounds on {results.host.cpu}.", *results.warnings, *remarks, sep="\n- ")
    print(flush=True)
    return not any("missed" in cell for cells in rows for cell in cells[1:])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "mixes",
        nargs="*",
        metavar="MIX",
        help=f"{', '.join(MIXES)}, or such as resnet50=2,lstm; default: those, and 3 drawn",
    )
    add("--drawn", type=int, default=0, metavar="N", help="adds so many mixes, drawn from the seed")
    add("--seed", type=int, default=0, help="of the drawn mixes and of the search")
    add("--backend", default="onnxruntime,openvino", metavar="LIST")
    add("--threads", default="1,2", metavar="LIST")
    add("--budget", type=float, default=60, metavar="SECONDS", help="the time spent measuring")
    add("--rounds", type=int, default=8, help="the fewest, even if they overrun the budget")
    add("--repeat", type=int, default=1, metavar="N", help="measure N times, each with new workers")
    add("--keep", type=Path, metavar="FOLDER", help="where to leave the proxies")
    arguments = parser.parse_args(argv)
    chosen, drawn = (arguments.mixes, arguments.drawn) if arguments.mixes or arguments.drawn else (MIXES, 3)
    with tempfile.TemporaryDirectory(prefix="tierbench-") as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        mixes = dict(_named(text, index) for index, text in enumerate(chosen))
        mixes |= drawn_mixes(arguments.seed, drawn, folder)
        for name, mix in mixes.items():
            print(f"- {name}:", ", ".join(f"{weight:g} x {Path(each).stem}" for each, weight in mix.items()))
        print(flush=True)
        everything = [make(name, mix, folder, arguments.seed) for name, mix in mixes.items()]
        verdicts = [measure(everything, arguments) for _ in range(arguments.repeat)]
    return int(not all(verdicts))


def _named(text: str, index: int) -> tuple[str, Mix]:
    if text in MIXES:
        return text, MIXES[text]
    parts = (part.partition("=") for part in text.split(","))
    return f"given-{index}", {name: float(weight or 1) for name, _, weight in parts}


if __name__ == "__main__":
    sys.exit(main())
