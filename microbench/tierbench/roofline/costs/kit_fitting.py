"""Fits a cost model to a kit, which gives only the time of each whole network.

A calibration observes a runtime's fusions and layouts, and probes its caches. Here they are chosen from a few
candidates, by which best explains the networks that are held out of the fit.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tierbench.graph import Graph
from tierbench.plan.patterns import find_functions
from tierbench.results.costs import CostModel, Decision, Rules
from tierbench.roofline.bound import BackendKey, Ceilings, Level
from tierbench.roofline.costs.features import with_features
from tierbench.roofline.costs.fitting import Vector, cost_model, require_times, solve
from tierbench.roofline.costs.kernels import FIRST_CONVOLUTION, Kernel
from tierbench.roofline.costs.library import ABSORBED, library_kernels
from tierbench.roofline.costs.observations import Observation, Sample

_FUNCTIONS = (
    *("Relu", "Clip", "LeakyRelu", "PRelu", "HardSigmoid", "HardSwish", "Sigmoid", "Tanh", "Erf", "Gelu"),
    *("Swish", "Elu", "Softplus", "Exp", "Abs", "Neg", "Sqrt", "Pow"),
)
_ARITHMETIC = ("BatchNormalization", "Add", "Sub", "Mul", "Div", "Sum", "Max")
_WINDOWS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "LRN")
_OPERANDS = ("one tensor", "a number", "a vector", "equal tensors", "unequal tensors")
_TILED, _PLAIN, _JOINED = "assumed tiled", "assumed plain", "perhaps fused"
Caches = tuple[int, ...]
_MIB = 2**20
_CACHES: tuple[Caches, ...] = ((_MIB, 16 * _MIB), (_MIB // 4, 2 * _MIB), (_MIB, 6 * _MIB), (_MIB, 32 * _MIB))
_HEADROOM = 1.15  # a network's best layer is quicker than its average
_BEST_SHARE = 0.97
_BYTES_PER_OP = 0.5  # that the nearest cache is assumed to give, though no network may have needed it
_PRIOR_WEIGHTS = (0.3, 1.0, 1.5)
_LEAST_TO_CHOOSE = 60  # networks; fewer cannot tell one candidate from another
_LEAST_GAIN = 0.01  # of the error, for a candidate to replace the usual one
_MOST_ERROR = 0.4  # larger errors count as this, so that outliers do not choose
_FEW_WEIGHTS = 50_000


class Candidate(NamedTuple):
    """A guess at how a runtime fuses and lays out. The defaults are those of most runtimes."""

    fuses: str = "epilogues"  # or `chains`, where elementwise layers also fuse with each other; or `perhaps`
    merges_patterns: bool = True
    tiled: str = "all"  # the convolutions with a layout of their own: none, all, aligned or aligned groups
    vector: int = 8  # the channels that such a layout keeps together


_CHOICES: dict[str, tuple[Any, ...]] = {
    "tiled": ("none", "all", "aligned", "aligned groups"),
    "fuses": ("perhaps", "epilogues", "chains"),
    "vector": (8, 16),
    "merges_patterns": (False, True),
}


def _rules(candidate: Candidate, graphs: Iterable[Graph]) -> Rules:
    spellings = {pattern.spelling for graph in graphs for pattern in find_functions(graph)}
    paths = dict.fromkeys((*_FUNCTIONS, *_ARITHMETIC), _fusion(candidate.fuses))
    idioms = sorted(spellings) if candidate.merges_patterns else []
    if candidate.tiled == "none":
        return Rules(paths=paths, idioms=idioms)
    indifferent = [f"{name} of {what}" for name in (*paths, *_WINDOWS) for what in _OPERANDS]
    indifferent += [f"Concat of multiples of {count}" for count in (1, 2, 4, 8, 16)]
    return Rules(
        paths=paths | {"Conv": _convolution(candidate)},
        idioms=idioms,
        layouts={_TILED: "tiled"},
        indifferent=[FIRST_CONVOLUTION, *indifferent],
    )


def _ask(fact: str, values: Sequence[int | str], yes: Decision, no: Decision) -> Decision:
    """A tree that gives `yes` if the fact has any of these values."""
    for value in values:
        no = Decision(outcome=no.outcome, fact=fact, value=value, yes=yes, no=no)
    return no


def _fusion(fuses: str) -> Decision:
    absorbed, alone = Decision(outcome=ABSORBED), Decision(outcome="")
    if fuses == "perhaps":  # each keeps its step, on a path whose price may come out as nothing
        joined = Decision(outcome=_JOINED)
        later = _ask("could be an epilogue of", [_JOINED], joined, alone)
        return _ask("could be an epilogue", [1], joined, later)
    if fuses == "chains":
        leads = ("Relu", "Sigmoid", "Tanh", "Erf", *_ARITHMETIC)
        alone = _ask("sole reader of", leads, absorbed, alone)
    return _ask("could be an epilogue", [1], absorbed, alone)


def _convolution(candidate: Candidate) -> Decision:
    tiled, plain = Decision(outcome=_TILED), Decision(outcome=_PLAIN)
    if candidate.tiled == "all":
        return tiled
    ungrouped = (
        _ask("channel alignment", [candidate.vector], tiled, plain) if candidate.tiled == "aligned" else tiled
    )
    grouped = _ask("group alignment", [candidate.vector], tiled, plain)
    return _ask(
        "class", ["grouped convolution"], grouped, _ask("class", [FIRST_CONVOLUTION], tiled, ungrouped)
    )


def fit_kit(observations: Sequence[Observation], *, key: BackendKey, precision: str) -> CostModel:
    """Fits a cost model to the times of whole networks. Untimed networks are left out."""
    graphs = [each.graph for each in observations if each.seconds]
    times = [each.seconds for each in observations if each.seconds]
    require_times(times, key, precision)

    @cache
    def planned(candidate: Candidate) -> tuple[Rules, list[list[Kernel]]]:
        rules = _rules(candidate, graphs)
        return rules, [list(library_kernels(graph, rules)) for graph in graphs]

    def samples_and_roofs(candidate: Candidate, caches: Caches) -> tuple[list[Sample], Ceilings]:
        runs = list(zip(planned(candidate)[1], times, strict=True))
        ceilings = _ceilings(runs, caches)
        return [
            Sample(number, with_features(kernels, ceilings), seconds, 0)
            for number, (kernels, seconds) in enumerate(runs)
        ], ceilings

    @cache
    def errors(candidate: Candidate, caches: Caches) -> Vector:
        return np.minimum(solve(*samples_and_roofs(candidate, caches), _PRIOR_WEIGHTS[:2])[1], _MOST_ERROR)

    def error(candidate: Candidate) -> float:
        return float(errors(candidate, _CACHES[0]).mean())

    # Only networks with few MACs for each weight reveal the sizes of the caches.
    streaming = [each.weights / max(each.macs, 1) * (each.weights > _FEW_WEIGHTS) for each in graphs]
    candidate, caches = Candidate(), _CACHES[0]
    if len(times) >= _LEAST_TO_CHOOSE:
        for field, values in _CHOICES.items():
            best = min((candidate._replace(**{field: each}) for each in values), key=error)
            if error(best) < (1 - _LEAST_GAIN) * error(candidate):
                candidate = best
        caches = min(_CACHES, key=lambda each: float(errors(candidate, each) @ streaming))
    samples, ceilings = samples_and_roofs(candidate, caches)
    return cost_model(planned(candidate)[0], samples, ceilings, _PRIOR_WEIGHTS, key, precision)


def _ceilings(runs: Sequence[tuple[Sequence[Kernel], float]], caches: Caches) -> Ceilings:
    """Roofs a little over the best rates that the networks reached. They are not the device's peaks."""
    reached: dict[str, list[float]] = defaultdict(list)
    for kernels, seconds in runs:
        for precision in {kernel.precision for kernel in kernels if kernel.macs}:
            macs = sum(kernel.macs for kernel in kernels if kernel.precision == precision)
            reached[precision].append(2 * macs / seconds)
    rates = {precision: _HEADROOM * _best(each) for precision, each in sorted(reached.items())}

    def moved(kernels: Sequence[Kernel]) -> int:
        return sum(each.weight_bytes + max(each.read_bytes, each.written_bytes) for each in kernels)

    levels: list[Level] = []
    rate = _best([moved(kernels) / seconds for kernels, seconds in runs])
    rate = max(rate, _BYTES_PER_OP * min(rates.values(), default=0))
    for index, capacity in enumerate((*caches, None)):
        nearer_bytes = sum(caches[:index])
        weights = ((sum(each.weight_bytes for each in kernels), seconds) for kernels, seconds in runs)
        beyond = [size / seconds for size, seconds in weights if index and size > 2 * nearer_bytes]
        rate = min(rate, max(beyond, default=rate))  # too few networks stream to leave any out
        levels.append(Level(f"cache {index + 1}" if capacity else "DRAM", _HEADROOM * rate, capacity))
    return Ceilings(rates, tuple(levels))


def _best(rates: Sequence[float]) -> float:
    """Ignores the few highest, since a time may be mistyped, or a compiler may have skipped some work."""
    return float(np.quantile(rates, _BEST_SHARE, method="higher"))
