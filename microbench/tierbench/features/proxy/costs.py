"""A rough, device-independent cost for each fused layer, and clusters of layers with like costs.

A cost of 1 is the time of one multiply-accumulate on a vector unit. The constants are orders of magnitude
that hold for any processor, and none was fitted. They only say which mismatches matter most: a proxy that
matches every count has the right time whatever the true costs are.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tierbench.features.proxy.layers import FusedLayer, LayerCount, Statistics, Window
from tierbench.render.sections import grouped

CALL = 100_000.0  # starting a kernel
ACTIVATION_BYTE = 1.0  # from a cache
WEIGHT_BYTE = 3.0  # from memory
_TAP = 4.0  # one element of a pooling or depthwise window, which needs a load of its own
_PER_VALUE = {"elementwise": 8.0, "norm": 40.0, "movement": 16.0, "pool": 8.0, "conversion": 16.0}
_EXP = 50.0  # an exponential or the like, as a vectorised polynomial
_POWER = 500.0  # a power with a fractional exponent, which few libraries vectorise
_LIKE_EXP = frozenset(
    {"Elu", "Erf", "Exp", "Gelu", "Log", "LogSoftmax", "Mish", "Selu"}
    | {"Sigmoid", "Softmax", "Softplus", "Swish", "Tanh"}
)
_FIRST_CHANNELS = 4  # a convolution on so few channels is a network's first
_FEW_ROWS = 8  # a matrix product with fewer is a GEMV
# Typical capacities, since the proxy is for devices that are not known yet.
CACHES = {"a core's own cache": 1 << 20, "a shared cache": 32 << 20}

OTHER = "other products"
_MIN_SHARE = 0.005  # of the cost; families with less are merged into one cluster
_SPLIT_SHARE = 0.1  # of the cost; a family is split only if each half has more
_SPLIT_RATIO = 2.0  # and only if the halves' intensities differ by more than this factor
_KINDS = {"pool": "pooling", "norm": "norms", "movement": "data movement", "conversion": "conversions"}


def family_of(layer: FusedLayer) -> str:
    """Names the kind of kernel that a layer runs on, such as "depthwise conv" or "gemv"."""
    if layer.operator == "ConvTranspose":
        return "transposed conv"
    if layer.kind == "conv":
        channels, taps = layer.inputs[0][1], taps_of(layer)
        if 1 < layer.groups == channels:
            return "depthwise conv"
        if channels <= _FIRST_CHANNELS:
            return "first conv"
        return "pointwise conv" if taps == 1 else "conv" if taps <= 9 else "wide-window conv"
    if layer.kind == "gemm":
        if len(layer.inputs) > 1:
            return "gemm of activations"
        return "gemv" if math.prod(layer.output[:-1]) < _FEW_ROWS else "gemm"
    return layer.kind if layer.macs else layer.operator


def taps_of(layer: FusedLayer) -> int:
    """The number of elements in its window."""
    return math.prod((layer.window or Window()).kernel)


def values_of(layer: FusedLayer) -> int:
    """The number of values that it writes or, for a pool, reads."""
    shapes = (*layer.inputs[:1], layer.output) if layer.kind == "pool" else (layer.output,)
    return max(map(math.prod, shapes))


def arithmetic(layer: FusedLayer) -> float:
    """The cost of the layer's arithmetic alone, without its memory traffic."""
    if layer.kind == "attention":
        scores = layer.groups * math.prod(layer.output[:-1]) * layer.inputs[-1][-2]
        return layer.macs + _EXP * scores
    if layer.kind == "recurrent":  # each step reads the state's weights again, for a few rows
        return layer.macs * (1 + 2 * ACTIVATION_BYTE / layer.output[1]) + CALL * layer.output[0]
    if layer.macs:
        return layer.macs * (_TAP if family_of(layer) == "depthwise conv" else 1.0)
    if layer.window:
        return _TAP * math.prod(layer.output) * taps_of(layer)
    if layer.operator in ("LRN", "Pow"):
        return _POWER * values_of(layer)
    return values_of(layer) * (_EXP if layer.operator in _LIKE_EXP else _PER_VALUE.get(layer.kind, 8.0))


def cost(layer: FusedLayer) -> float:
    moving, loading = ACTIVATION_BYTE * layer.activation_bytes, WEIGHT_BYTE * layer.weight_bytes
    return CALL + arithmetic(layer) + moving + loading


def moved_bytes(layer: FusedLayer) -> int:
    return layer.weight_bytes + layer.activation_bytes


def intensity(layer: FusedLayer) -> float:
    """Operations per byte."""
    return 2 * layer.macs / max(moved_bytes(layer), 1)


def total(counts: Iterable[LayerCount], measure: Callable[[FusedLayer], float] = cost) -> float:
    return math.fsum(each.runs * measure(each.layer) for each in counts)


def memory_level(footprint_bytes: int) -> str:
    """Names the memory level that holds a network's weights between two runs, on a typical processor."""
    return next((name for name, capacity in CACHES.items() if footprint_bytes <= capacity), "main memory")


@dataclass(frozen=True)
class Clusters:
    """`cuts` maps each family with MACs that was not merged to the intensity that splits it, or to None."""

    cuts: Mapping[str, float | None]
    names: tuple[str, ...] = ()  # of the workload's clusters, the costliest first

    def name_of(self, layer: FusedLayer) -> str:
        """Names a layer's cluster from the layer alone, so it works for the proxy's layers too."""
        label = _label(layer)
        if not layer.macs:
            return label
        if label not in self.cuts:
            return OTHER
        if (cut := self.cuts[label]) is None:
            return label
        return f"{label}, {'under' if intensity(layer) < cut else 'from'} {cut:g} op/B"


def clusters_of(statistics: Statistics) -> Clusters:
    """Groups the layers by family, precision and arithmetic intensity."""
    whole = total(statistics.counts)
    families = grouped((each for each in statistics.counts if each.layer.macs), lambda x: _label(x.layer))
    small = [label for label, counts in families.items() if total(counts) < _MIN_SHARE * whole]
    merged = small if len(small) > 1 else []
    cuts = {label: _cut(counts, whole) for label, counts in families.items() if label not in merged}
    members = grouped(statistics.counts, lambda each: Clusters(cuts).name_of(each.layer))
    return Clusters(cuts, tuple(sorted(members, key=lambda name: -total(members[name]))))


def _label(layer: FusedLayer) -> str:
    if not layer.macs:
        return _KINDS.get(layer.kind, "elementwise")
    return family_of(layer) + ("" if layer.precision == "fp32" else f" {layer.precision}")


def _cut(counts: Sequence[LayerCount], whole: float) -> float | None:
    """The intensity, a power of two, that splits the cost most evenly into large, unlike halves, or None."""
    cuts: dict[float, float] = {}
    for cut in (2.0**power for power in range(12)):
        low = [each for each in counts if intensity(each.layer) < cut]
        high = [each for each in counts if intensity(each.layer) >= cut]
        least = min(total(low), total(high))
        if least > _SPLIT_SHARE * whole and _mean_intensity(high) > _SPLIT_RATIO * _mean_intensity(low):
            cuts[cut] = least
    return max(cuts, key=cuts.__getitem__, default=None)


def _mean_intensity(counts: Sequence[LayerCount]) -> float:
    return sum(total([each]) * intensity(each.layer) for each in counts) / total(counts)
