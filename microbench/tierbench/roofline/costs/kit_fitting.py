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
from tierbench.roofline.bound import BackendKey, Ceilings, Level, fewest_ops
from tierbench.roofline.costs.features import with_features, without_stale
from tierbench.roofline.costs.fitting import Vector, cost_model, require_times, solve
from tierbench.roofline.costs.kernels import FIRST_CONVOLUTION, Kernel
from tierbench.roofline.costs.library import ABSORBED, library_kernels
from tierbench.roofline.costs.observations import Observation, Sample

_UNARY_OPERATORS = (
    *("Relu", "Clip", "LeakyRelu", "PRelu", "HardSigmoid", "HardSwish", "Sigmoid", "Tanh", "Erf", "Gelu"),
    *("Swish", "Elu", "Softplus", "Exp", "Abs", "Neg", "Sqrt", "Pow"),
)
_ARITHMETIC = ("BatchNormalization", "Add", "Sub", "Mul", "Div", "Sum", "Max")
_WINDOW_OPERATORS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "LRN")
_OPERANDS = ("one tensor", "a number", "a vector", "equal tensors", "unequal tensors")
_TILED, _PLAIN, _PERHAPS_FUSED = "assumed tiled", "assumed plain", "perhaps fused"
Caches = tuple[int, ...]
_MIB = 2**20
_CACHE_CANDIDATES: tuple[Caches, ...] = (
    (_MIB, 16 * _MIB),
    (_MIB // 4, 2 * _MIB),
    (_MIB, 6 * _MIB),
    (_MIB, 32 * _MIB),
)
_HEADROOM = 1.15  # a network's best layer is quicker than its average
_BEST_RATE_QUANTILE = 0.97
_BYTES_PER_OP = 0.5  # the nearest cache's assumed minimum bandwidth, relative to the compute roof
_PRIOR_WEIGHTS = (0.3, 1.0, 1.5)
_MIN_NETWORKS_TO_CHOOSE = 60  # fewer cannot tell one candidate from another
_LEAST_GAIN = 0.01  # a candidate must cut the error by this share to replace the default
_ERROR_CAP = 0.4  # keeps outliers from deciding between candidates
_FEW_WEIGHTS = 50_000


class Candidate(NamedTuple):
    """A guess at a runtime's fusions and layouts. The defaults are those of most runtimes."""

    # "chains" also fuses elementwise layers with each other; "perhaps" lets the fit decide.
    fuses: str = "epilogues"
    merges_patterns: bool = True
    tiled: str = "all"  # which convolutions use a blocked layout: none, all, aligned or aligned groups
    vector: int = 8  # the channels in each block of that layout


_CHOICES: dict[str, tuple[Any, ...]] = {
    "tiled": ("none", "all", "aligned", "aligned groups"),
    "fuses": ("perhaps", "epilogues", "chains"),
    "vector": (8, 16),
    "merges_patterns": (False, True),
}


def _rules(candidate: Candidate, graphs: Iterable[Graph]) -> Rules:
    spellings = {pattern.spelling for graph in graphs for pattern in find_functions(graph)}
    paths = dict.fromkeys((*_UNARY_OPERATORS, *_ARITHMETIC), _fusion_tree(candidate.fuses))
    idioms = sorted(spellings) if candidate.merges_patterns else []
    if candidate.tiled == "none":
        return Rules(paths=paths, idioms=idioms)
    indifferent = [f"{name} of {what}" for name in (*paths, *_WINDOW_OPERATORS) for what in _OPERANDS]
    indifferent += [f"Concat of multiples of {count}" for count in (1, 2, 4, 8, 16)]
    return Rules(
        paths=paths | {"Conv": _convolution_tree(candidate)},
        idioms=idioms,
        layouts={_TILED: "tiled"},
        indifferent=[FIRST_CONVOLUTION, *indifferent],
    )


def _branch(fact: str, values: Sequence[int | str], yes: Decision, no: Decision) -> Decision:
    """Returns a tree that gives `yes` if the fact passes the split at any of these values, and else `no`."""
    for value in values:
        no = Decision(outcome=no.outcome, fact=fact, value=value, yes=yes, no=no)
    return no


def _fusion_tree(fuses: str) -> Decision:
    absorbed, alone = Decision(outcome=ABSORBED), Decision(outcome="")
    if fuses == "perhaps":  # each layer keeps its own step, on a path that the fit may price at zero
        joined = Decision(outcome=_PERHAPS_FUSED)
        later = _branch("could be an epilogue of", [_PERHAPS_FUSED], joined, alone)
        return _branch("could be an epilogue", [1], joined, later)
    if fuses == "chains":
        leads = ("Relu", "Sigmoid", "Tanh", "Erf", *_ARITHMETIC)
        alone = _branch("sole reader of", leads, absorbed, alone)
    return _branch("could be an epilogue", [1], absorbed, alone)


def _convolution_tree(candidate: Candidate) -> Decision:
    tiled, plain = Decision(outcome=_TILED), Decision(outcome=_PLAIN)
    if candidate.tiled == "all":
        return tiled
    ungrouped = (
        _branch("channel alignment", [candidate.vector], tiled, plain)
        if candidate.tiled == "aligned"
        else tiled
    )
    grouped = _branch("group alignment", [candidate.vector], tiled, plain)
    return _branch(
        "class", ["grouped convolution"], grouped, _branch("class", [FIRST_CONVOLUTION], tiled, ungrouped)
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
            Sample(number, without_stale(with_features(kernels, ceilings)), seconds, 0)
            for number, (kernels, seconds) in enumerate(runs)
        ], ceilings

    @cache
    def errors(candidate: Candidate, caches: Caches) -> Vector:
        return np.minimum(solve(*samples_and_roofs(candidate, caches), _PRIOR_WEIGHTS[:2])[1], _ERROR_CAP)

    def error(candidate: Candidate) -> float:
        return float(errors(candidate, _CACHE_CANDIDATES[0]).mean())

    # Only networks with few MACs for each weight reveal the sizes of the caches.
    weights_per_mac = [each.weights / max(each.macs, 1) * (each.weights > _FEW_WEIGHTS) for each in graphs]
    candidate, caches = Candidate(), _CACHE_CANDIDATES[0]
    if len(times) >= _MIN_NETWORKS_TO_CHOOSE:
        for field, values in _CHOICES.items():
            best = min((candidate._replace(**{field: each}) for each in values), key=error)
            if error(best) < (1 - _LEAST_GAIN) * error(candidate):
                candidate = best
        caches = min(_CACHE_CANDIDATES, key=lambda each: float(errors(candidate, each) @ weights_per_mac))
    samples, ceilings = samples_and_roofs(candidate, caches)
    return cost_model(planned(candidate)[0], samples, ceilings, _PRIOR_WEIGHTS, key, precision)


def _ceilings(runs: Sequence[tuple[Sequence[Kernel], float]], caches: Caches) -> Ceilings:
    """Returns roofs a little above the best rates that the networks reached.

    They are not the device's peaks.
    """
    reached: dict[str, list[float]] = defaultdict(list)
    for kernels, seconds in runs:
        for precision in {kernel.precision for kernel in kernels if kernel.macs}:
            works = (work for kernel in kernels if kernel.precision == precision for work in kernel.work)
            reached[precision].append(fewest_ops(works) / seconds)
    rates = {precision: _HEADROOM * _best_rate(each) for precision, each in sorted(reached.items())}

    def moved(kernels: Sequence[Kernel]) -> int:
        return sum(each.weight_bytes + max(each.read_bytes, each.written_bytes) for each in kernels)

    levels: list[Level] = []
    rate = _best_rate([moved(kernels) / seconds for kernels, seconds in runs])
    rate = max(rate, _BYTES_PER_OP * min(rates.values(), default=0))
    for index, capacity in enumerate((*caches, None)):
        nearer_bytes = sum(caches[:index])
        weights = ((sum(each.weight_bytes for each in kernels), seconds) for kernels, seconds in runs)
        streaming_rates = [size / seconds for size, seconds in weights if index and size > 2 * nearer_bytes]
        rate = min(rate, max(streaming_rates, default=rate))  # too few samples to discard outliers
        levels.append(Level(f"cache {index + 1}" if capacity else "DRAM", _HEADROOM * rate, capacity))
    return Ceilings(rates, tuple(levels))


def _best_rate(rates: Sequence[float]) -> float:
    """Returns a high quantile, as the maximum may come from a mistyped time or from skipped work."""
    return float(np.quantile(rates, _BEST_RATE_QUANTILE, method="higher"))
