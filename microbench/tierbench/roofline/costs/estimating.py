"""Estimates a network's time from a cost model. It needs neither the weights nor the backend."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import NamedTuple

from tierbench.errors import Message, code_of, summary_of
from tierbench.graph import Graph, shape_of
from tierbench.plan import make_plan
from tierbench.results.costs import ClassCost, CostModel, Disturbance
from tierbench.results.predictions import PredictedLayer, Prediction
from tierbench.results.schema import UncountedNode
from tierbench.results.statistics import BUSY_SHARE, QUIET_SLOWDOWN
from tierbench.roofline.bound import (
    WINOGRAD_SIDES,
    Bound,
    Ceilings,
    Level,
    StepWork,
    fewest_ops,
    step_bounds,
    step_works,
    total_bound,
)
from tierbench.roofline.costs.features import Features, sizes, term_of, with_features
from tierbench.roofline.costs.kernels import (
    DELEGATED_CLASS,
    WINOGRAD_CONVOLUTION,
    ClassKey,
    Kernel,
    delegated_kernels,
    executor_kernels,
    read_weight_bytes,
)
from tierbench.roofline.costs.library import library_kernels
from tierbench.roofline.device import RUN_OVERHEAD, bound_fields, extra_layer, prediction_of, winograd_notes
from tierbench.runtimes import StepFacts
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.precision import precision_named

# Factors that widen an interval, for what the calibration did not see.
_OTHER_CLASS_WIDENING = 1.5
_OTHER_PRECISION_WIDENING = 2.0
_OTHER_SIZE_WIDENING = 1.15  # for each factor of ten in size, or for another path
_OTHER_THREADS_WIDENING = 1.4  # for each doubling or halving
_DISTURBED_SAMPLE_WEIGHT = 0.1  # other programs evict cached data even from samples that they don't interrupt
_SIZE_MARGIN = 2  # a size may pass the largest seen by this factor before it counts as extrapolated
_NOTABLE_SHARE = 0.01  # a smaller share of the time is not worth a warning


class Price(NamedTuple):
    """One kernel's estimate, as seconds by term.

    A term is `overhead`, `compute`, `padding` (arithmetic on the empty part of tiles), `staging`, `epilogue`,
    `layout`, `transfer`, or the name of a memory level.
    """

    terms: dict[str, float]
    spread: float  # the error factor of its class in the calibration
    widening: float  # an extra factor on the interval, if the calibration had no such kernel
    warning: str | None


def estimate(
    graph: Graph, model: CostModel, ceilings: Ceilings | None = None, threads: int | None = None
) -> Prediction:
    """Predicts a network, with a layer for each kernel call. The time leaves out whatever is `uncovered`.

    With `ceilings` other than the model's own, each term is scaled by the ratio of its roofs. `threads` other
    than the model's widen the interval, and scale the roofs if no `ceilings` are given.
    """
    calibrated, thread_ratio = ceilings_of(model), (threads or model.threads) / model.threads
    ceilings = ceilings or calibrated.scaled(thread_ratio)
    unpriced: list[Kernel] = []
    if model.capabilities is None:
        kernels = list(library_kernels(graph, model.rules))
    elif (plan := make_plan(graph, Capabilities(**dict(model.capabilities)))).program:
        kernels = list(executor_kernels(plan.program, model.rules, {}))
        unpriced += delegated_kernels(plan.program)
    else:
        return prediction_of(graph, model.device, status="unsupported", reason=plan.refusal)

    prices = list(
        starmap(_Pricer(model, ceilings.as_probed()).price, with_features(kernels, calibrated, model.threads))
    )
    kernels, prices = [*kernels, *unpriced], [*prices, *[None] * len(unpriced)]
    works = _least_works(graph, kernels, model)
    bounds = step_bounds(works, ceilings, may_widen=model.capabilities is None)[: len(kernels)]
    thread_widening = _OTHER_THREADS_WIDENING ** abs(math.log2(thread_ratio))
    disturbance = model.disturbance or Disturbance()
    by_name = {layer.name: layer for layer in graph.layers}

    def layer(kernel: Kernel, price: Price | None, kernel_bound: Bound | None) -> PredictedLayer:
        terms, seconds, interval = {}, None, None
        if price:
            terms, seconds = dict(price.terms), sum(price.terms.values())
            if kernel_bound and kernel_bound.seconds > seconds:
                terms[kernel_bound.limit] = (
                    terms.get(kernel_bound.limit, 0.0) + kernel_bound.seconds - seconds
                )
                seconds = kernel_bound.seconds
            interval = _interval(
                seconds, price.spread * price.widening * thread_widening, disturbance, kernel_bound
            )
        return PredictedLayer(
            name=kernel.name,
            kind=kernel.kind,
            precision=kernel.precision,
            shape=shape_of([by_name[name] for name in kernel.layers if name in by_name]),
            layers=list(kernel.layers),
            ops=2 * kernel.macs,
            weight_bytes=kernel.weight_bytes,
            activation_bytes=kernel.read_bytes + kernel.written_bytes,
            bound_seconds=kernel_bound and kernel_bound.seconds,
            limit=kernel_bound and kernel_bound.limit,
            estimate_seconds=seconds,
            interval_seconds=interval,
            cost_class=kernel.cost_class,
            terms=terms,
        )

    layers = list(map(layer, kernels, prices, bounds))
    seconds = model.run_seconds + sum(each.estimate_seconds or 0 for each in layers)
    widening, warnings = _widening_and_warnings(layers, prices, seconds)
    if thread_ratio != 1:
        warnings.append(
            f"the time is scaled from a calibration on other threads: {model.threads}, not {threads}"
        )
    if faults := " and ".join(disturbances(disturbance)):
        warnings.insert(0, f"{faults}, so the interval is wider; calibrate again on an idle machine")
    total, uncovered = total_bound(bounds), list(_uncovered(graph, layers))
    layer_count = sum(each.kind != "view" for each in graph.layers) + len(graph.uncounted)
    if model.run_seconds:
        layers.append(extra_layer(RUN_OVERHEAD, model.run_seconds, "overhead", graph))
    return prediction_of(
        graph,
        model.device,
        winograd_notes(works),
        estimate_seconds=seconds,
        interval_seconds=_interval(seconds, model.spread * thread_widening * widening, disturbance, total),
        estimate_basis="estimated",
        disturbance=model.disturbance,
        coverage=1 - len(uncovered) / max(layer_count, 1),
        uncovered=uncovered,
        warnings=warnings,
        layers=layers,
        **bound_fields(graph, total, "measured"),
    )


def _widening_and_warnings(
    layers: Sequence[PredictedLayer], prices: Sequence[Price | None], seconds: float
) -> tuple[float, list[str]]:
    """Returns the layers' time-weighted mean widening, and the warnings about a notable share of time."""
    widening = 1.0
    layers_by_warning: dict[str, list[PredictedLayer]] = defaultdict(list)
    for layer, price in zip(layers, prices, strict=True):
        if price and layer.estimate_seconds:
            widening += (price.widening - 1) * layer.estimate_seconds / seconds
            if price.warning:
                layers_by_warning[price.warning].append(layer)
    warnings: list[str] = []
    for warning, affected in layers_by_warning.items():
        if (share := sum(layer.estimate_seconds or 0 for layer in affected) / seconds) >= _NOTABLE_SHARE:
            text = f"{warning} ({share:.0%} of the time, as in {affected[0].name})"
            warnings.append(Message(text, code_of(warning) or "borrowed-price", summary_of(warning)))
    return widening, warnings


def disturbances(disturbance: Disturbance) -> Iterator[str]:
    """Yields a phrase for each way in which a busy machine noticeably disturbed a calibration."""
    if disturbance.slowdown > QUIET_SLOWDOWN:
        yield f"the machine ran {disturbance.slowdown - 1:.0%} slower than it can in the calibration"
    if disturbance.network_share >= _NOTABLE_SHARE:
        yield f"{disturbance.network_share:.0%} of the calibration's networks lost the CPU, and are left out"
    elif disturbance.sample_share > BUSY_SHARE:
        yield f"{disturbance.sample_share:.0%} of the calibration's samples lost the CPU"


def _least_works(graph: Graph, kernels: Sequence[Kernel], model: CostModel) -> list[StepWork]:
    """Returns each kernel's work. Its algorithm is only predicted, so the bound assumes the cheapest one."""
    saw_3x3 = any((cost.name, cost.precision) == (WINOGRAD_CONVOLUTION, "fp32") for cost in model.classes)
    sides = set(model.rules.winograd.values()) if saw_3x3 and model.rules.paths else WINOGRAD_SIDES

    def facts(kernel: Kernel) -> StepFacts:
        if model.capabilities is None:
            return StepFacts(kernel.name, kernel.kind, kernel.layers, kernel.path)
        ops = fewest_ops(kernel.work, ("fp32",), sides if kernel.cost_class == WINOGRAD_CONVOLUTION else ())
        weight_bytes = sum(read_weight_bytes(work.problem) for work in kernel.work)
        moved = weight_bytes, kernel.read_bytes, kernel.written_bytes
        return StepFacts(kernel.name, kernel.kind, kernel.layers, kernel.path, ops, *moved)

    return step_works(graph, list(map(facts, kernels)), streams=1)


def _interval(
    seconds: float, spread: float, disturbance: Disturbance, bound: Bound | None
) -> tuple[float, float]:
    """Returns the low and high ends of an estimate.

    A machine that ran slowly during calibration lowers only the low end. Networks and samples that lost the
    CPU widen both ends.
    """
    spread *= 1 + disturbance.network_share + _DISTURBED_SAMPLE_WEIGHT * disturbance.sample_share
    low = max(seconds / spread / disturbance.slowdown, bound.seconds if bound else 0.0)
    return min(seconds, low), seconds * spread


def _uncovered(graph: Graph, steps: Sequence[PredictedLayer]) -> Iterator[UncountedNode]:
    for node in graph.uncounted:
        yield UncountedNode(name=node.name, operator=node.operator, reason=node.reason)
    operators = {layer.name: layer.operator for layer in graph.layers if layer.kind != "view"}
    for step in (each for each in steps if each.estimate_seconds is None):
        reason = (
            f"the calibration had nothing like {step.cost_class}{f' in {step.precision}' if step.ops else ''}"
        )
        if step.cost_class == DELEGATED_CLASS:
            reason = "no kernel takes it, so it runs in ONNX Runtime"
        for name in filter(operators.__contains__, step.layers):
            yield UncountedNode(name=name, operator=operators[name], reason=reason)


def ceilings_of(model: CostModel) -> Ceilings:
    """Returns the roofs under which the model was calibrated."""
    levels = tuple(Level(each.name, each.bytes_per_second, each.capacity_bytes) for each in model.levels)
    return Ceilings(dict(model.ops_per_second), levels)


def nearest_model(models: Sequence[CostModel], precision: str, threads: int) -> CostModel:
    """Chooses among one backend's models. The precision matters more than the thread count."""

    def distance(model: CostModel) -> tuple[bool, float, float]:
        apart = _bits_apart(model.precision, precision)
        return model.precision != precision, apart, abs(math.log(model.threads / threads))

    return min(models, key=distance)


def _bits_apart(first: str, second: str) -> float:
    one, other = precision_named(first), precision_named(second)
    pairs = (one.weights, other.weights), (one.activations, other.activations)
    return sum(abs(math.log(a.bits / b.bits)) for a, b in pairs)


class _Pricer:
    """Turns features into seconds by a cost model's prices, scaled to a device with the given roofs."""

    def __init__(self, model: CostModel, ceilings: Ceilings) -> None:
        self._costs = {ClassKey(c.family, c.precision, c.name, c.path): c for c in model.classes}
        self._calibrated_peaks, self._peaks = model.ops_per_second, ceilings.ops_per_second
        rates = {level.name: level.bytes_per_second for level in ceilings.levels}
        self._memory_slowdowns = {
            level.name: level.bytes_per_second / rates.get(level.name, level.bytes_per_second)
            for level in model.levels
        }

    def price(self, kernel: Kernel, features: Features) -> Price | None:
        """Returns the kernel's estimate, or None if the calibration had no similar kernel.

        It is also None for a product calibrated only in another precision, if a roof to scale by is missing.
        """
        cost = self._costs.get(kernel.key) or self._nearest_class(kernel.key)
        if cost is None:
            return None
        has_roofs = cost.precision in self._calibrated_peaks and kernel.precision in self._peaks
        if kernel.macs and cost.precision != kernel.precision and not has_roofs:
            return None
        core_slowdown = self._slowdown(cost.precision, cost.precision)
        scales = self._memory_slowdowns | dict.fromkeys(("overhead", "transfer"), 1.0)
        scales |= dict.fromkeys(("compute", "padding"), self._slowdown(cost.precision, kernel.precision))
        terms: dict[str, float] = defaultdict(float)
        for feature, count in features.items():
            if seconds := cost.seconds_per.get(feature):
                term = term_of(feature)
                is_copy = kernel.cost_class in ("layout", "transfer") and term != "overhead"
                terms[kernel.cost_class if is_copy else term] += (
                    count * seconds * scales.get(term, core_slowdown)
                )
        return Price(dict(terms), cost.spread, *_widening(kernel, cost))

    def _slowdown(self, calibrated: str, wanted: str) -> float:
        before = self._calibrated_peaks.get(calibrated)
        after = self._peaks.get(wanted) or self._peaks.get(calibrated)
        return before / after if before and after else 1.0

    def _nearest_class(self, key: ClassKey) -> ClassCost | None:
        """Returns the most similar calibrated class in the same family.

        It prefers the same precision, and then the same path, the same class, or the family as a whole.
        """
        similar = [cost for cost in self._costs.values() if cost.family == key.family]
        if not similar and key.family in ("depthwise", "GEMV"):
            similar = [cost for cost in self._costs.values() if cost.family == "product"]

        def distance(cost: ClassCost) -> tuple[bool, float, int, int]:
            same_path = bool(key.path) and cost.path == key.path
            likeness = [same_path, cost.name == key.name, cost.name is None, True]
            apart = _bits_apart(cost.precision, key.precision)
            return cost.precision != key.precision, apart, likeness.index(True), -cost.kernels

        return min(similar, key=distance, default=None)


def _widening(kernel: Kernel, cost: ClassCost) -> tuple[float, str | None]:
    """Returns how much to widen the interval if the prices were fitted to other kernels, and any warning."""
    name = kernel.cost_class
    if cost.precision != kernel.precision:
        return _OTHER_PRECISION_WIDENING, f"{kernel.precision} is scaled by the roofs from {cost.precision}"
    if cost.name != name:
        return _OTHER_CLASS_WIDENING, f"the calibration had no {name}, so it is priced like similar kernels"
    for size, value in sizes(kernel).items():
        if value > _SIZE_MARGIN * cost.largest.get(size, math.inf) > 0:
            widening = _OTHER_SIZE_WIDENING ** max(1, math.log10(value / cost.largest[size]))
            summary = f"{name} is extrapolated beyond the sizes that were calibrated"
            text = f"{name} is extrapolated to more {size} than the calibration saw"
            return widening, Message(text, "extrapolated", summary)
    return (1.0 if cost.path == kernel.path else _OTHER_SIZE_WIDENING), None
