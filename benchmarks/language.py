"""Judges first-token times and decode rates from a config.json against real models in ONNX Runtime."""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from language_exports import Feeds, exported, feeds, open_session
from tables import table
from tierbench.errors import InputError
from tierbench.features.calibrate.profiles import FittedCostModels, cost_model_targets, time_generic
from tierbench.features.predict.command import predict
from tierbench.measure.cases import open_cases
from tierbench.measure.log import Log
from tierbench.measure.loop import Loop
from tierbench.measure.records.gather import gather
from tierbench.measure.request import Progress, Request
from tierbench.results import Results, to_json
from tierbench.results.statistics import ESTIMATE_QUANTILE, quantile

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
MOST_ERROR = 0.15
_SHORT_RUNS_A_VISIT = 4


@dataclass
class Timed:
    session: Any
    given: Feeds
    runs_a_visit: int = _SHORT_RUNS_A_VISIT
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return quantile(self.samples, ESTIMATE_QUANTILE)

    def visit(self) -> None:
        for _ in range(self.runs_a_visit):
            start = time.perf_counter()
            self.session.run(None, self.given)
            self.samples.append(time.perf_counter() - start)


class Case(NamedTuple):
    """A prompt of `context` tokens, or its last token with all the others in the cache."""

    config: Path
    context: int
    decodes: bool
    timed: Timed


class Interleaver:
    """Visits the models before each round of a calibration, so that a slow spell falls on both alike."""

    def __init__(self, timed: Sequence[Timed]) -> None:
        self.rounds = 0
        self._timed, self._shuffler = timed, random.Random(0)
        self._phase, self._own_seconds = "", 0.0

    def clock(self) -> float:
        """It stands still during the visits, so the calibration is one of the usual size."""
        return time.monotonic() - self._own_seconds

    def __call__(self, progress: Progress) -> None:
        if progress.phase.startswith("round") and progress.phase != self._phase:
            start = time.monotonic()
            for each in self._shuffler.sample(self._timed, len(self._timed)):
                each.visit()
            self._own_seconds += time.monotonic() - start
            self.rounds += 1
        self._phase = progress.phase


def calibrated(request: Request, interleaver: Interleaver) -> Results:
    with open_cases(request, interleaver) as cases:
        target, profile = cost_model_targets(cases, ["fp32"])[0], FittedCostModels()
        loop = Loop(cases, Log(), clock=interleaver.clock)
        profile.add(loop, target, time_generic(loop, target))
        return profile.merged_with(gather(cases, loop.log, complete=True))


def cases_of(config: Path, path: Path, contexts: Sequence[int], threads: int) -> list[Case]:
    session, cases = open_session(path, threads), []
    for context in contexts:
        prompt = feeds(session, np.random.default_rng(0).integers(0, 10_000, (1, context)))
        _, *cache = session.run(None, prompt)
        step = feeds(session, prompt["input_ids"][:, -1:], [held[:, :, :-1].copy() for held in cache])
        cases.append(Case(config, context, False, Timed(session, prompt, runs_a_visit=1)))
        cases.append(Case(config, context, True, Timed(session, step)))
    return cases


def predicted_seconds(case: Case, profile: Results, threads: int) -> float | None:
    (generation,) = predict(
        case.config,
        device=profile,
        backends=["onnxruntime"],
        threads=[threads],
        precisions=["fp32"],
        contexts=[case.context],
    ).generations
    return (generation.decode if case.decodes else generation.prefill).estimate_seconds


def error(case: Case, seconds: float | None) -> float:
    """Of the figure that is shown: a time for the first token, and a rate for decoding."""
    if seconds is None:
        return float("inf")
    return (case.timed.seconds / seconds if case.decodes else seconds / case.timed.seconds) - 1


def cells(case: Case, seconds: float | None) -> list[str]:
    def shown(seconds: float | None) -> str:
        if seconds is None:
            return "unknown"
        return f"{1 / seconds:.1f} tokens/s" if case.decodes else f"{1e3 * seconds:.0f} ms"

    return [
        case.config.parent.name,
        "decode rate" if case.decodes else "first token",
        str(case.context),
        shown(case.timed.seconds),
        shown(quantile(case.timed.samples, 0.5)),
        shown(seconds),
        f"{error(case, seconds):+.1%}",
        "met" if abs(error(case, seconds)) <= MOST_ERROR else "**missed**",
    ]


def report(arguments: argparse.Namespace, folder: Path) -> str:
    threads = arguments.threads
    files = [exported(name, arguments.attention, folder) for name in arguments.models or MODELS]
    cases = [case for each in files for case in cases_of(*each, arguments.context, threads)]
    interleaver = Interleaver([case.timed for case in cases])
    request = Request(
        backends=["onnxruntime"], threads=[threads], budget_seconds=arguments.budget, seed=arguments.seed
    )
    profile = calibrated(request, interleaver)
    (folder / "profile.json").write_text(to_json(profile))
    estimates = [predicted_seconds(case, profile, threads) for case in cases]
    head = ("model", "figure", "context", "measured", "its median", "predicted", "error", "verdict")
    notes = (
        f"Target: within {MOST_ERROR:.0%}. Predicted from config.json and a calibration on generic networks.",
        f"Measured on PyTorch's export of the real weights, in fp32 with {arguments.attention} attention.",
        "Both sides work out the logits of the last token only.",
        f"The quantile {ESTIMATE_QUANTILE} of the times in the calibration's {interleaver.rounds} rounds, "
        f"with --threads {threads} on {profile.host and profile.host.cpu}.",
        *profile.warnings,
    )
    return "\n".join([table(head, map(cells, cases, estimates)), "", *(f"- {note}" for note in notes)])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"on the Hugging Face hub; default: {' '.join(MODELS)}")
    parser.add_argument("--folder", type=Path, help="keeps the profile, and the exports for the next run")
    parser.add_argument("--context", type=int, nargs="+", default=[128, 768], metavar="TOKENS")
    parser.add_argument("--attention", choices=("eager", "sdpa"), default="eager", help="as exported")
    parser.add_argument("--budget", type=float, default=180, metavar="SECONDS", help="of the calibration")
    parser.add_argument("--seed", type=int, default=0, help="of the calibration's networks")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args(argv)
    if min(*arguments.context, arguments.threads) < 1:
        parser.error("--context and --threads must be 1 or more")
    try:
        with tempfile.TemporaryDirectory(prefix="tierbench-") as scratch:
            print(report(arguments, arguments.folder or Path(scratch)))
    except InputError as problem:
        parser.error(str(problem))
    except ModuleNotFoundError as problem:
        parser.error(f"{problem.name} is missing; install the extra `transformers`")
    return 0


if __name__ == "__main__":
    sys.exit(main())
