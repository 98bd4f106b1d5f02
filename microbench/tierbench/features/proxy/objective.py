"""The search's objective: sums over layers that must be equal in a proxy and its workload.

A feature is a named part of a layer's cost. A device's time is modelled as a linear function of the features'
sums, with unknown coefficients. So the squared distance between two vectors of sums is the expected squared
error of time over all devices.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import numpy.typing as npt

from tierbench.features.proxy import costs
from tierbench.features.proxy.chains import Chain, steps_of, unread_steps
from tierbench.features.proxy.costs import Clusters, arithmetic_cost, cost, family_of, taps_of, value_count
from tierbench.features.proxy.document import CLUSTER_TOLERANCE, TOTAL_TOLERANCE
from tierbench.features.proxy.layers import FusedLayer, LayerCount, Step, Window

_Features = Iterable[tuple[Hashable, float]]
Vector = npt.NDArray[np.float64]
# How much a kernel's speed may depend on a feature, as a share of its time.
_WEAK_EFFECT, _MEDIUM_EFFECT, _STRONG_EFFECT = 0.06, 0.15, 0.5
# Pairs of a vector length, and the effect of a size that is not a multiple of it.
_REMAINDER_COSTS = (
    (4, _STRONG_EFFECT),
    (8, _STRONG_EFFECT),
    (16, _STRONG_EFFECT),
    (32, _MEDIUM_EFFECT),
    (64, _WEAK_EFFECT),
)
_NO_MAC_WEIGHT = 3.0  # libraries differ far more on layers without MACs than on those with them
_REORDER_COST = 32.0  # the cost of moving one value to another memory layout
_MAX_FUSION_COST = 80.0  # the most that fusing a layer without MACs changes its cost per value
_NCHWC_OPERATORS = frozenset(  # the operators that runtimes run in a channel-blocked layout
    "Conv MaxPool AveragePool GlobalAveragePool Concat Add Mul Relu Clip BatchNormalization Resize".split()  # noqa: SIM905
)
_ALL_MACS_KEY, _LAYER_COUNT_KEY = "all clusters", "all layers"
_REVEALED_SHAPES_KEY = "layers of the workload's own shapes"
_CLUSTER_SIZE_KEYS = ("cluster's layers", "cluster's weight bytes", "cluster's activation bytes")
_MIN_LAYERS = 12  # a share of fewer layers than this is too coarse to match
_SPARE_SLOTS = 16  # elements of the vector that are shared by all features that the workload lacks
# Each penalty is stated as the relative error in time that would be equally bad.
_SAME_SHAPE_PENALTY = 0.002  # for a layer that reveals one of the workload's own shapes
_SIZE_PENALTY = 0.01  # for missing a cluster's bytes or layers by 100%
_LAYER_PENALTY = 0.04  # for an error in the layer count, or in a structure's, as large as the whole count
_TOTAL_WEIGHT = 2.0  # an error in the total cost affects every device, and in the same direction
_CACHED_VECTORS = 20_000
_CLUSTER_MARGIN = 0.04  # a layer must stay in its cluster even if its bytes differ by this much in the file


def _features(layer: FusedLayer, source: str, forks: bool) -> _Features:
    """Yields the name and cost of each of a layer's features. `source` and `forks` are as in `LayerCount`."""
    family = family_of(layer), layer.precision
    layer_cost, compute_cost = cost(layer), arithmetic_cost(layer)
    activation_cost = costs.ACTIVATION_BYTE_COST * layer.activation_bytes
    weight_cost = costs.WEIGHT_BYTE_COST * layer.weight_bytes
    yield "cost", layer_cost
    yield "calls", costs.CALL_COST
    yield "activations", activation_cost
    yield "weights", weight_cost / 2
    yield "loading not overlapped by arithmetic", max(0.0, weight_cost - compute_cost)
    yield "branches", forks * (costs.CALL_COST + _WEAK_EFFECT * activation_cost)
    yield (family, "calls"), costs.CALL_COST
    yield (family, "arithmetic"), compute_cost * (1 if layer.macs else _NO_MAC_WEIGHT)
    yield (family, "activations"), activation_cost
    yield (family, "weights"), weight_cost / 2
    yield (family, layer.operator), _MEDIUM_EFFECT * layer_cost
    yield from _binned("activation size", layer.activation_bytes, activation_cost * _STRONG_EFFECT)
    yield from _binned((family, "cost"), layer_cost, layer_cost * _WEAK_EFFECT, octaves=3)
    for part in layer.epilogue:
        per_value = 8.0 if part == "Residual" else 2.0
        yield (layer.kind, part), math.prod(layer.output) * per_value + costs.CALL_COST / 4
    yield from _context_features(layer, source, layer_cost)
    if layer.window:
        yield from _window_features(layer, layer.window, family, layer_cost)
    elif layer.macs:
        yield from _matrix_features(layer, family, layer_cost)
    else:
        yield (family, layer.axes), layer_cost * _STRONG_EFFECT
        yield from _binned(
            (family, "run"), layer.output[-1] if layer.output else 1, layer_cost * _MEDIUM_EFFECT
        )


def structures(layer: FusedLayer, forks: bool) -> dict[str, bool]:
    """Says which structures a layer has. A proxy matches the share of the layers that have each."""
    adds = "Residual" in layer.epilogue or (
        layer.operator in ("Add", "Sum") and layer.inputs == (layer.output,) * 2
    )
    fusable = layer.kind != "attention" and any(word != "Bias" for word in layer.epilogue)
    return {"add a residual": adds, "open a branch": forks, "have a fusable pair": fusable}


def _context_features(layer: FusedLayer, source: str, layer_cost: float) -> _Features:
    """Yields the features that depend on the previous layer: a change of memory layout, and fusion."""
    if not layer.inputs:
        return
    values = math.prod(layer.inputs[0])
    if len(layer.inputs[0]) == 4 and family_of(layer) != "first conv":
        changes = (source.partition(" ")[0] in _NCHWC_OPERATORS) != (layer.operator in _NCHWC_OPERATORS)
        for name in ("cost", "reordered values"):
            yield name, changes * (_REORDER_COST * values + costs.CALL_COST)
    if not source:  # an input of the network is not yet in the core's caches
        yield "uncached input values", 4.0 * values
    if not layer.macs:
        yield (source, layer.operator), min(2 * layer_cost, _MAX_FUSION_COST * value_count(layer))


def _window_features(layer: FusedLayer, window: Window, family: Hashable, layer_cost: float) -> _Features:
    (batch, filters, height, width), channels = layer.output, layer.inputs[0][1]
    yield (family, window.kernel, window.stride, window.dilation), layer_cost * 2 * _MEDIUM_EFFECT
    yield (family, "strided"), layer_cost * _MEDIUM_EFFECT * (window.stride != (1, 1))
    yield (family, "padded"), layer_cost * _MEDIUM_EFFECT * any(window.padding)
    yield (family, "width", width), layer_cost * _WEAK_EFFECT
    yield from _binned((family, "width"), width, layer_cost * _MEDIUM_EFFECT)
    yield from _binned((family, "pixels"), batch * height * width, layer_cost * _WEAK_EFFECT)
    for axis, size in enumerate((height, width)):  # taps in the padding are skipped, or take a slower path
        edge = min(size, (window.padding[axis] + window.padding[axis + 2]) / window.stride[axis]) / size
        yield (family, "edge", axis), layer_cost * edge * _STRONG_EFFECT
    yield (
        "rows that two threads cannot halve",
        layer_cost * (batch * height % 2) / (batch * height) * _STRONG_EFFECT,
    )
    if layer.macs and layer.groups < channels:
        channels, filters = channels // layer.groups, filters // layer.groups
        yield (family, "grouped"), layer_cost * _MEDIUM_EFFECT * (layer.groups > 1)
        yield (family, "unfolded values"), layer.macs / filters * 4 * (taps_of(layer) > 1)
        yield (family, "outputs"), 8.0 * math.prod(layer.output)
        yield from _axis_features((family, "filters"), filters, layer_cost)
    yield from _axis_features((family, "channels"), channels, layer_cost)


def _matrix_features(layer: FusedLayer, family: Hashable, layer_cost: float) -> _Features:
    depth, columns = layer.inputs[0][-1], layer.output[-1] // layer.groups
    rows = layer.output[1] if layer.kind == "recurrent" else layer.output[-2]
    yield (family, "rows", rows), layer_cost * _MEDIUM_EFFECT
    yield from _binned((family, "rows"), rows, layer_cost * _STRONG_EFFECT)
    yield from _axis_features((family, "columns"), columns, layer_cost)
    if layer.kind == "attention":
        yield from _binned((family, "keys"), layer.inputs[-1][-2], layer_cost * _STRONG_EFFECT)
        return
    yield from _axis_features((family, "depth"), depth, layer_cost)
    # Each step reads the state's weights again, from whichever cache holds them.
    if layer.kind == "recurrent":
        yield from _binned((family, "state"), columns**2, layer_cost * _STRONG_EFFECT)
        yield from _binned((family, "steps"), layer.output[0], layer_cost * _MEDIUM_EFFECT)
        yield (family, "state MACs"), layer_cost * columns / (columns + depth)
        # With few steps, loading and packing the weights is a large part of the time.
        yield (family, "weights of a run"), costs.WEIGHT_BYTE_COST * layer.weight_bytes


def _axis_features(name: Hashable, size: int, layer_cost: float) -> _Features:
    """Yields the features of a vectorised axis. A partly filled last vector matters more on a short axis."""
    yield from _binned(name, size, layer_cost * _WEAK_EFFECT)
    yield (name, "short"), layer_cost * min(1.0, 16 / size) * _STRONG_EFFECT
    for lanes, effect in _REMAINDER_COSTS:
        if size % lanes:
            yield (name, "remainder", lanes), layer_cost * effect * min(1.0, max(0.25, 2 * lanes / size))


def _binned(name: Hashable, size: float, amount: float, octaves: int = 2) -> _Features:
    """Splits an amount between the two nearest bins of a log scale, so that similar sizes count alike."""
    index, upper_share = divmod(math.log2(max(size, 1)) / octaves, 1)
    yield (name, index), amount * (1 - upper_share)
    yield (name, index + 1), amount * upper_share


class Objective:
    """Maps chains to vectors of sums, which the search brings close to `target`.

    The first `mac_slots` elements are sums of MACs, in units of their tolerance. The rest are relative costs
    and penalties.
    """

    def __init__(self, counts: Sequence[LayerCount], clusters: Clusters, fraction: float) -> None:
        self.clusters = clusters
        self.cost = fraction * sum(each.runs * cost(each.layer) for each in counts)
        self.templates = list(dict.fromkeys(each.layer for each in counts))
        self._shapes = {_shape_of(layer) for layer in self.templates}
        layers = sum(each.runs for each in counts)
        self._structures: dict[str, float] = defaultdict(float)
        for each in counts:
            for name, has in structures(each.layer, each.forks).items():
                self._structures[name] += has * each.runs / layers
        macs: dict[Hashable, float] = defaultdict(float)
        sizes: dict[Hashable, float] = defaultdict(float)
        parts: dict[Hashable, float] = defaultdict(float)
        shares: dict[str, float] = defaultdict(float)
        for each in counts:
            layer, runs = each.layer, each.runs * fraction
            shares[clusters.name_of(layer)] += runs * cost(layer) / self.cost
            for sums, found in (
                (macs, self._macs(layer)),
                (sizes, self._sizes(layer)),
                (parts, _features(layer, each.source, each.forks)),
            ):
                for key, amount in found:
                    sums[key] += runs * amount
        self.mac_slots = len(macs)
        weights = {
            key: 1 / (macs[key] * (TOTAL_TOLERANCE if key == _ALL_MACS_KEY else CLUSTER_TOLERANCE))
            for key in macs
        }
        for name, share in shares.items():
            count, *moved = (sizes[name, size] for size in _CLUSTER_SIZE_KEYS)
            for size, whole in zip(_CLUSTER_SIZE_KEYS, (max(count, 1), sum(moved), sum(moved)), strict=True):
                weights[name, size] = _SIZE_PENALTY * math.sqrt(share) / max(whole, 1)
        weights |= dict.fromkeys(parts, 1 / self.cost) | {_REVEALED_SHAPES_KEY: _SAME_SHAPE_PENALTY}
        weights["cost"] *= _TOTAL_WEIGHT
        weights |= dict.fromkeys(self._structures, _LAYER_PENALTY / max(layers * fraction, _MIN_LAYERS))
        weights[_LAYER_COUNT_KEY] = _LAYER_PENALTY / 4 / max(layers * fraction, _MIN_LAYERS)
        self._slots = {key: (place, weight) for place, (key, weight) in enumerate(weights.items())}
        self._spare_slots: dict[Hashable, int] = {}
        self._cached_vector = lru_cache(_CACHED_VECTORS)(self._layer_vector)
        self.target = self._vector((macs | sizes | parts).items())

    def vector_of(self, chain: Chain) -> Vector | None:
        """Returns the chain's contribution to each sum, or None if the chain cannot be built."""
        if (steps := steps_of(chain, self.templates)) is None:
            return None
        total, read = np.zeros_like(self.target), set[int | None]()
        for step in steps:
            first = step.sources[0]
            source = "" if first is None else steps[first].layer.as_source
            if (vector := self._cached_vector(step.layer, source, first in read - {None})) is None:
                return None
            total += vector
            read.update(step.sources[: len(step.layer.inputs)])
        return total + self._vector(_input_output_features(steps))

    def mismatch(self, chains: Sequence[Chain]) -> float:
        """Returns the distance between the chains' features and the workload's, as a share of the cost."""
        vectors = (vector for vector in map(self.vector_of, chains) if vector is not None)
        return float(np.linalg.norm(sum(vectors, -self.target)[self.mac_slots :]))

    def _layer_vector(self, layer: FusedLayer, source: str, forks: bool) -> Vector | None:
        """Returns a layer's vector, or None if it has MACs and is not safely inside a workload's cluster."""
        if layer.macs:
            neighbours = (
                replace(layer, macs=round(layer.macs * (1 + sign * _CLUSTER_MARGIN))) for sign in (-1, 1)
            )
            names = set(map(self.clusters.name_of, neighbours))
            if len(names) > 1 or names.pop() not in self._slots:
                return None
        reveals = bool(layer.macs) and _shape_of(layer) in self._shapes
        excess = [(name, has - self._structures[name]) for name, has in structures(layer, forks).items()]
        found = [*self._macs(layer), *self._sizes(layer), *_features(layer, source, forks), *excess]
        return self._vector([*found, (_REVEALED_SHAPES_KEY, reveals)])

    def _macs(self, layer: FusedLayer) -> _Features:
        if layer.macs:
            yield _ALL_MACS_KEY, layer.macs
            yield self.clusters.name_of(layer), layer.macs

    def _sizes(self, layer: FusedLayer) -> _Features:
        name = self.clusters.name_of(layer)
        yield _LAYER_COUNT_KEY, 1
        for size, amount in zip(
            _CLUSTER_SIZE_KEYS, (1, layer.weight_bytes, layer.activation_bytes), strict=True
        ):
            if amount:
                yield (name, size), amount

    def _vector(self, found: _Features) -> Vector:
        vector = [0.0] * (len(self._slots) + _SPARE_SLOTS)
        for key, amount in found:
            if known := self._slots.get(key):
                vector[known[0]] += amount * known[1]
            elif amount:
                vector[-1 - self._spare_slots.setdefault(key, len(self._spare_slots) % _SPARE_SLOTS)] += (
                    amount / self.cost
                )
        return np.array(vector)


def _shape_of(layer: FusedLayer) -> Hashable:
    return layer.kind, layer.inputs, layer.output, layer.window and layer.window.kernel


def _input_output_features(steps: Sequence[Step]) -> _Features:
    """Yields the cost of feeding each input, and of reordering and copying each chain's end to the output."""
    outputs = [math.prod(steps[end].layer.output) for end in unread_steps(steps)]
    inputs = sum(step.sources.count(None) for step in steps)
    overhead = costs.CALL_COST * (len(outputs) + inputs / 2) + 8 * costs.ACTIVATION_BYTE_COST * sum(outputs)
    yield "cost", overhead
    yield "joining", overhead
