"""A rough, device-independent cost for each fused layer, and clusters of layers with similar costs.

A cost of 1 is the time of one multiply-accumulate on a vector unit. The constants are orders of magnitude
that hold for any processor, and none was fitted. They only say which mismatches matter most: a proxy that
matches every count has the right time whatever the true costs are.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tierbench.features.proxy.layers import FusedLayer, LayerCount, Statistics, Window
from tierbench.render.sections import grouped

CALL_COST = 100_000.0  # starting a kernel
ACTIVATION_BYTE_COST = 1.0  # an activation is read from a cache
WEIGHT_BYTE_COST = 3.0  # a weight is read from main memory
_TAP_COST = 4.0  # one element of a pooling or depthwise window, which needs a load of its own
_COST_PER_VALUE = {"elementwise": 8.0, "norm": 40.0, "movement": 16.0, "pool": 8.0, "conversion": 16.0}
_EXP_COST = 50.0  # an exponential or the like, as a vectorised polynomial
_POWER_COST = 500.0  # a power with a fractional exponent, which few libraries vectorise
_LIKE_EXP = frozenset(
    {"Elu", "Erf", "Exp", "Gelu", "Log", "LogSoftmax", "Mish", "Selu"}
    | {"Sigmoid", "Softmax", "Softplus", "Swish", "Tanh"}
)
_MAX_FIRST_CONV_CHANNELS = 4  # a convolution with so few input channels counts as a network's first
_MIN_GEMM_ROWS = 8  # a matrix product with fewer rows counts as a GEMV
# Typical capacities, since the proxy is for devices that are not known yet.
CACHE_BYTES = {"a core's own cache": 1 << 20, "a shared cache": 32 << 20}

OTHER_CLUSTER = "other products"
_MIN_SHARE = 0.005  # families with a smaller share of the cost are merged into one cluster
_SPLIT_SHARE = 0.1  # a family is split only if each part has a larger share of the cost
_SPLIT_RATIO = 2.0  # it is split only if the parts' intensities also differ by more than this factor
_CLUSTER_NAMES_BY_KIND = {
    "pool": "pooling",
    "norm": "norms",
    "movement": "data movement",
    "conversion": "conversions",
}


def family_of(layer: FusedLayer) -> str:
    """Names the kind of kernel that a layer runs on, such as "depthwise conv" or "gemv"."""
    if layer.operator == "ConvTranspose":
        return "transposed conv"
    if layer.kind == "conv":
        channels, taps = layer.inputs[0][1], taps_of(layer)
        if 1 < layer.groups == channels:
            return "depthwise conv"
        if channels <= _MAX_FIRST_CONV_CHANNELS:
            return "first conv"
        return "pointwise conv" if taps == 1 else "conv" if taps <= 9 else "wide-window conv"
    if layer.kind == "gemm":
        if len(layer.inputs) > 1:
            return "gemm of activations"
        return "gemv" if math.prod(layer.output[:-1]) < _MIN_GEMM_ROWS else "gemm"
    return layer.kind if layer.macs else layer.operator


def taps_of(layer: FusedLayer) -> int:
    """Returns the number of elements in the layer's window."""
    return math.prod((layer.window or Window()).kernel)


def value_count(layer: FusedLayer) -> int:
    """Returns the number of values that the layer writes or, for a pool, reads."""
    shapes = (*layer.inputs[:1], layer.output) if layer.kind == "pool" else (layer.output,)
    return max(map(math.prod, shapes))


def arithmetic_cost(layer: FusedLayer) -> float:
    """Returns the cost of the layer's arithmetic alone, without its memory traffic."""
    if layer.kind == "attention":
        scores = layer.groups * math.prod(layer.output[:-1]) * layer.inputs[-1][-2]
        return layer.macs + _EXP_COST * scores
    if layer.kind == "recurrent":  # each step reads the state's weights again, for a few rows
        return layer.macs * (1 + 2 * ACTIVATION_BYTE_COST / layer.output[1]) + CALL_COST * layer.output[0]
    if layer.macs:
        return layer.macs * (_TAP_COST if family_of(layer) == "depthwise conv" else 1.0)
    if layer.window:
        return _TAP_COST * math.prod(layer.output) * taps_of(layer)
    if layer.operator in ("LRN", "Pow"):
        return _POWER_COST * value_count(layer)
    return value_count(layer) * (
        _EXP_COST if layer.operator in _LIKE_EXP else _COST_PER_VALUE.get(layer.kind, 8.0)
    )


def cost(layer: FusedLayer) -> float:
    moving, loading = ACTIVATION_BYTE_COST * layer.activation_bytes, WEIGHT_BYTE_COST * layer.weight_bytes
    return CALL_COST + arithmetic_cost(layer) + moving + loading


def moved_bytes(layer: FusedLayer) -> int:
    return layer.weight_bytes + layer.activation_bytes


def intensity(layer: FusedLayer) -> float:
    """Returns the layer's arithmetic intensity, in operations per byte."""
    return 2 * layer.macs / max(moved_bytes(layer), 1)


def total(counts: Iterable[LayerCount], measure: Callable[[FusedLayer], float] = cost) -> float:
    """Sums `measure`, by default the cost, over the layers, weighted by how often each runs."""
    return math.fsum(each.runs * measure(each.layer) for each in counts)


def memory_level(footprint_bytes: int) -> str:
    """Names the memory level that holds a network's weights between two runs, on a typical processor."""
    return next(
        (name for name, capacity in CACHE_BYTES.items() if footprint_bytes <= capacity), "main memory"
    )


@dataclass(frozen=True)
class Clusters:
    """The rule that assigns a layer to a cluster, by its family, precision and arithmetic intensity."""

    # Each family with MACs that was not merged maps to the intensity that splits it in two, or to None.
    split_intensities: Mapping[str, float | None]
    names: tuple[str, ...] = ()  # the workload's clusters, the costliest first

    def name_of(self, layer: FusedLayer) -> str:
        """Names a layer's cluster from the layer alone, so it works for the proxy's layers too."""
        label = _label(layer)
        if not layer.macs:
            return label
        if label not in self.split_intensities:
            return OTHER_CLUSTER
        if (cut := self.split_intensities[label]) is None:
            return label
        return f"{label}, {'under' if intensity(layer) < cut else 'from'} {cut:g} op/B"


def clusters_of(statistics: Statistics) -> Clusters:
    """Groups the layers by family, precision and arithmetic intensity."""
    total_cost = total(statistics.counts)
    families = grouped((each for each in statistics.counts if each.layer.macs), lambda x: _label(x.layer))
    small = [label for label, counts in families.items() if total(counts) < _MIN_SHARE * total_cost]
    merged = small if len(small) > 1 else []
    cuts = {
        label: _split_intensity(counts, total_cost)
        for label, counts in families.items()
        if label not in merged
    }
    members = grouped(statistics.counts, lambda each: Clusters(cuts).name_of(each.layer))
    return Clusters(cuts, tuple(sorted(members, key=lambda name: -total(members[name]))))


def _label(layer: FusedLayer) -> str:
    if not layer.macs:
        return _CLUSTER_NAMES_BY_KIND.get(layer.kind, "elementwise")
    return family_of(layer) + ("" if layer.precision == "fp32" else f" {layer.precision}")


def _split_intensity(counts: Sequence[LayerCount], total_cost: float) -> float | None:
    """Returns the power-of-two intensity that splits the layers' cost most evenly.

    Returns None unless both parts are large, and differ enough in their mean intensity.
    """
    smaller_costs: dict[float, float] = {}
    for cut in (2.0**power for power in range(12)):
        low = [each for each in counts if intensity(each.layer) < cut]
        high = [each for each in counts if intensity(each.layer) >= cut]
        smaller_cost = min(total(low), total(high))
        is_large = smaller_cost > _SPLIT_SHARE * total_cost
        if is_large and _mean_intensity(high) > _SPLIT_RATIO * _mean_intensity(low):
            smaller_costs[cut] = smaller_cost
    return max(smaller_costs, key=smaller_costs.__getitem__, default=None)


def _mean_intensity(counts: Sequence[LayerCount]) -> float:
    return sum(total([each]) * intensity(each.layer) for each in counts) / total(counts)
