"""Counts what a kernel spends time on: the regression's features, each named `term: what is counted`.

Profiles store these names. A release that drops a feature, or changes what one counts, raises
`CostModel.version`. A new feature needs no new version: an earlier model has no price for it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tierbench.results.costs import CostModel
from tierbench.roofline.bound import Ceilings, Level, winograd_patches
from tierbench.roofline.costs.kernels import Kernel
from tierbench_kernels.problem import (
    AttentionProblem,
    ConversionProblem,
    ConvProblem,
    GemmProblem,
    PoolProblem,
    Problem,
    WindowProblem,
)

Features = dict[str, float]
Counts = Iterator[tuple[str, float]]

MACS = "compute: MACs"
# No price is negative, so a kernel that skips the padding pays for these instead of for all its MACs.
_UNPADDED_MACS = "compute: MACs outside the padding"
# If a layer's channels do not fill whole vectors, a library may give the whole layer to a slower kernel.
_RAGGED_MACS = "padding: MACs of ragged columns"
ALL_WEIGHTS = "all weights"  # including those that a kernel loads while it computes
_UNHIDDEN_WEIGHTS = "weights that no arithmetic hides"
_WEIGHTS = (ALL_WEIGHTS, _UNHIDDEN_WEIGHTS)
_CROWDED = ", crowded"  # marks bytes that the last cache serves only while no other program uses it
# Marks bytes that the last cache loses over a long run, if other programs keep filling it. They are
# counted among that cache's bytes as well, so their price is a surcharge.
_STALE = ", stale"
# How long it keeps a line that is not read, with runs timed at the roofs. Calibration must have runs that
# outlast this, or the prices would be extrapolated.
_CACHE_LIFETIME_SECONDS = 5e-4
# Candidate tile sizes. The fit finds the backend's own by giving the others a price of zero.
_COLUMN_TILES = (8, 16, 32, 64)
_CHANNEL_TILES = (4, 8, 32, 64)
_ROW_TILES = (4, 6, 16)
_QUERY_TILES = (16, 32, 48, 64)
# Candidate sizes under which a step is not worth splitting among threads, or is slowed by waking them.
_UNSPLIT = {"MACs": (2**17, 2**20, 2**23), "values": (2**12, 2**15, 2**18)}
_UNEVEN_SHARES = ("padding: uneven matrices", "padding: uneven columns")
_SHARED_COLUMNS = 64  # threads that divide a product's columns take about this many at a time
LIKE_MACS = frozenset(  # features that count MACs too, so their prices are near a MAC's
    {_UNPADDED_MACS, _RAGGED_MACS, "staging: edge taps", "staging: strided taps", "staging: aliased rows"}
    | {f"padding: columns to {tile}" for tile in _COLUMN_TILES}
    | {f"padding: channels to {tile}" for tile in _CHANNEL_TILES}
    | {f"padding: rows to {tile}" for tile in _ROW_TILES}
    | {f"padding: queries to {tile}" for tile in _QUERY_TILES}
    | set(_UNEVEN_SHARES)
)
_VECTOR_LANES, _LINE_BYTES = 16, 64
_CACHE_SHARING_FACTOR = 2  # other programs may shrink the usable last cache by this factor
# Rows a multiple of 4 KiB apart map to the same L1 sets, and evict each other if they outnumber its ways.
_ALIASING_DEPTH, _MAX_L1_WAYS = 1024, 12
_OTHER_FEATURES = {  # by term
    "overhead": (
        *("calls", "stale calls", "inner calls", "added views", "matrices"),
        *(f"the first {size} {unit}" for unit, listed in _UNSPLIT.items() for size in listed),
    ),
    "compute": ("values", "taps", "scores", "masked scores"),
    "layout": ("values",),
    "transfer": ("values",),
    "padding": (
        *("ragged rows", "ragged taps", "ragged values"),
        *(f"taps left over by {tile}" for tile in (8, 16, 32, 64)),
    ),
    "staging": (
        *("rows", "gathered values", "right operand", "taps", "lines", "taps of lines"),
        *("stale outputs", "inputs", "input pixels", "padded inputs", "unfolded values"),
        *("runs", "scattered values", "taps in one dimension", "pixel taps", "quantized inputs"),
        *(f"pixels that fill no vector of {tile}" for tile in (4, 8, 32)),
    ),
}


def term_of(feature: str) -> str:
    return feature.partition(":")[0]


def memory_features(levels: Sequence[str]) -> list[list[str]]:
    """Returns three lists of memory features: for all weights, unhidden weights and activations.

    Each list runs from the nearest level to the farthest, and the fit lets prices only rise along it.
    """
    states = [(level, "") for level in levels]
    states[-1:-1] = [(name, _CROWDED) for name, _ in states[-2:-1]]
    weights = [[f"{name}: {what}{state}" for name, state in states] for what in _WEIGHTS]
    return [*weights, [f"{level}: activations" for level in levels]]


def unknown_features(model: CostModel) -> list[str]:
    """Returns the features that a model prices and this version cannot count.

    Epilogue features are exempt.
    """
    known = {f"{term}: {what}" for term, counted in _OTHER_FEATURES.items() for what in counted}
    known = known.union([MACS], LIKE_MACS, *memory_features([level.name for level in model.levels]))
    known.update(f"{level.name}: {what}{_STALE}" for level in model.levels for what in _WEIGHTS)
    priced = {name for cost in model.classes for name in cost.seconds_per if term_of(name) != "epilogue"}
    return sorted(priced - known)


def with_features(
    kernels: Iterable[Kernel], ceilings: Ceilings, threads: int = 1
) -> list[tuple[Kernel, Features]]:
    """Pairs each of a network's kernels with its features."""
    kernels = list(kernels)
    reuse = _reuse(kernels, ceilings)
    return [(kernel, _features(kernel, reuse, ceilings, threads)) for kernel in kernels]


def without_stale(counted: Iterable[tuple[Kernel, Features]]) -> list[tuple[Kernel, Features]]:
    """Drops the counts of stale data, which whole times alone cannot tell from a network's size."""
    return [
        (kernel, {name: count for name, count in features.items() if "stale" not in name})
        for kernel, features in counted
    ]


def sizes(kernel: Kernel) -> dict[str, float]:
    """Returns the sizes that show whether a kernel is larger than any that the calibration saw."""
    return {
        "MACs": kernel.macs,
        "weight bytes": kernel.weight_bytes if kernel.macs else 0,
        "activation bytes": kernel.read_bytes + kernel.written_bytes,
    }


class _Reuse(NamedTuple):
    """What happens to the caches between two uses of a weight, which are one run apart."""

    footprint_bytes: int  # what passes through them
    stale_share: float  # of the last cache's lines, those that other programs may evict meanwhile


def _reuse(kernels: Sequence[Kernel], ceilings: Ceilings) -> _Reuse:
    activation_bytes = [kernel.read_bytes + kernel.written_bytes for kernel in kernels]
    stored = {kernel.matrices or index: kernel.weight_bytes for index, kernel in enumerate(kernels)}
    weight_bytes = sum(stored.values())
    seconds = sum(_busy_seconds(kernel, kernel.macs, ceilings) for kernel in kernels)
    for last_cache in ceilings.levels[-2:-1]:
        seconds += (weight_bytes + sum(activation_bytes)) / last_cache.bytes_per_second
    stale_share = 1 - math.exp(-seconds / _CACHE_LIFETIME_SECONDS)
    return _Reuse(weight_bytes + max(activation_bytes, default=0), stale_share)


def _busy_seconds(kernel: Kernel, macs: float, ceilings: Ceilings) -> float:
    return 2 * macs / ceilings.ops_per_second.get(kernel.precision, math.inf)


def _features(kernel: Kernel, reuse: _Reuse, ceilings: Ceilings, threads: int) -> Features:
    counts: Features = defaultdict(float, {"overhead: calls": 1})
    if kernel.cost_class == "view":
        return counts
    for work in kernel.work if kernel.macs else ():
        for name, count in _arithmetic_counts(work.problem, kernel.winograd, threads):
            counts[name] += count * work.calls
        counts["overhead: inner calls"] += work.calls - 1
    if threads > 1:
        unit, size = ("MACs", kernel.macs) if kernel.macs else ("values", max(kernel.inputs, kernel.outputs))
        counts.update({f"overhead: the first {most} {unit}": min(size, most) for most in _UNSPLIT[unit]})
    counts["overhead: added views"] = kernel.views
    counts.update(_input_output_counts(kernel) if kernel.macs else _non_product_counts(kernel))
    counts.update({f"epilogue: {part}": kernel.outputs for part in kernel.epilogue - {"dynamic"}})
    counts.update(_table_counts(kernel))
    counts.update(_stale_counts(kernel, reuse, ceilings.levels))
    counts.update(_memory_counts(kernel, reuse, ceilings, counts[MACS]))
    return {name: count for name, count in counts.items() if count > 0}


def _padding(size: int, tile: int) -> int:
    return -size % tile


def _arithmetic_counts(problem: Problem, winograd: int, threads: int) -> Counts:
    if isinstance(problem, AttentionProblem):
        yield from _attention_counts(problem)
        yield _UNEVEN_SHARES[0], problem.macs * _idle_share(problem.batch * problem.heads, threads)
    elif isinstance(problem, ConvProblem | GemmProblem):
        yield from _product_counts(problem, winograd)
        if isinstance(problem, GemmProblem) and problem.batch > 1:
            yield _UNEVEN_SHARES[0], problem.macs * _idle_share(problem.batch, threads)
        else:
            panels = -(-problem.output.shape[-1] // _SHARED_COLUMNS)
            yield _UNEVEN_SHARES[1], problem.macs * _idle_share(panels, threads)
    else:
        yield from ((MACS, problem.macs), (_UNPADDED_MACS, problem.macs))


def _idle_share(parts: int, threads: int) -> float:
    """Returns the time that threads wait when they divide equal parts, as a share of their work."""
    return _padding(parts, threads) / parts


def _attention_counts(problem: AttentionProblem) -> Counts:
    """Yields the features of fused attention, which packs the keys and values, and stores no scores."""
    heads, depth = problem.batch * problem.heads, problem.key_depth + problem.value_depth
    scores = problem.macs / depth
    yield MACS, problem.macs
    yield _UNPADDED_MACS, problem.macs
    yield "compute: scores", scores
    yield "compute: masked scores", scores * (problem.mask is not None)
    for tile in _QUERY_TILES:
        yield f"padding: queries to {tile}", problem.macs * _padding(problem.queries, tile) / problem.queries
    for tile in _COLUMN_TILES:
        yield f"padding: columns to {tile}", problem.macs * _padding(problem.keys, tile) / problem.keys
    for tile in _CHANNEL_TILES:
        yield f"padding: channels to {tile}", scores * _padding(problem.value_depth, tile)
    yield "overhead: matrices", heads
    yield "staging: rows", heads * problem.queries
    yield "staging: right operand", problem.batch * problem.key_heads * problem.keys * depth


def _product_counts(problem: ConvProblem | GemmProblem, winograd: int) -> Counts:
    """Yields a product's features, treating it as `matrices` GEMMs of rows x (taps x channels) x columns."""
    if isinstance(problem, GemmProblem):
        matrices, rows, taps, channels, columns = problem.batch, problem.m, 1, problem.k, problem.n
        if rows > _MAX_L1_WAYS and channels % _ALIASING_DEPTH == 0:
            yield "staging: aliased rows", matrices * rows * channels * columns
    else:
        matrices, taps = problem.groups, math.prod(problem.kernel)
        rows = problem.batch * math.prod(problem.out_size)
        channels, columns = problem.channels // matrices, problem.filters // matrices
        if channels == 1 < matrices:  # vectors run across the groups
            matrices, columns = 1, problem.filters
        if winograd:
            matrices, rows, taps = (winograd + 2) ** 2, winograd_patches(problem, winograd), 1
        else:
            yield from _window_counts(problem, channels * columns * matrices)
    depth = taps * channels
    macs = matrices * rows * depth * columns
    yield MACS, macs
    yield _UNPADDED_MACS, macs if winograd else macs - problem.padding_macs
    for tile in _COLUMN_TILES:
        yield f"padding: columns to {tile}", matrices * rows * depth * _padding(columns, tile)
    padded_columns = columns + _padding(columns, 8)
    for tile in _CHANNEL_TILES:
        yield (
            f"padding: channels to {tile}",
            matrices * rows * taps * _padding(channels, tile) * padded_columns,
        )
    for tile in _ROW_TILES if rows > 1 else ():  # a lone row has a kernel of its own
        yield f"padding: rows to {tile}", matrices * _padding(rows, tile) * depth * padded_columns
    yield _RAGGED_MACS, macs * bool(columns % _VECTOR_LANES)
    yield "padding: ragged rows", matrices * rows * bool(columns % 8)
    yield "padding: ragged taps", matrices * rows * taps * bool(channels % 8)
    yield "overhead: matrices", matrices
    yield "staging: rows", matrices * rows
    yield "staging: gathered values", matrices * rows * depth
    yield "staging: right operand", matrices * depth * columns * (problem.weights is None)
    yield "staging: taps", matrices * rows * taps * -(-columns // _VECTOR_LANES)
    yield "epilogue: sums", matrices * rows * padded_columns


def _window_counts(problem: WindowProblem, lanes: int) -> Counts:
    """Yields the features of a sliding window. A tap is one position of the window.

    Each output line starts a loop, and pixels whose window overlaps the padding take slower code.
    """
    height, width = problem.out_size
    lines, taps = problem.batch * height, math.prod(problem.kernel)
    edge = min(width, sum(-(-side // problem.stride[1]) for side in problem.padding[1::2]))
    yield "staging: lines", lines * lanes
    yield "staging: taps of lines", lines * lanes * taps
    yield "staging: edge taps", lines * edge * lanes * taps
    if problem.stride != (1, 1):
        yield "staging: strided taps", lines * width * lanes * taps


def _input_output_counts(kernel: Kernel) -> Counts:
    problem = kernel.work[0].problem
    yield "staging: inputs", kernel.inputs
    yield "staging: quantized inputs", kernel.inputs * ("dynamic" in kernel.epilogue)
    if isinstance(problem, ConvProblem):
        pixels, is_depthwise = kernel.inputs / problem.channels, 1 < problem.groups == problem.channels
        yield "staging: input pixels", pixels
        for tile in _CHANNEL_TILES[:3]:
            is_ragged = bool(problem.channels // problem.groups % tile) and not is_depthwise
            yield f"staging: pixels that fill no vector of {tile}", pixels * problem.groups * is_ragged
        yield "staging: padded inputs", kernel.inputs * any(problem.padding)
        if problem.kernel != (1, 1) or problem.stride != (1, 1):
            yield "staging: unfolded values", kernel.macs / problem.filters * problem.groups
    yield "epilogue: outputs", kernel.outputs


def _table_counts(kernel: Kernel) -> Counts:
    """Yields the features of a table lookup, which reads back each row of codes a cache line at a time.

    A row that ends within a line costs a whole one, and waits for the narrower stores that wrote it.
    """
    if "table" in kernel.epilogue:
        columns = (kernel.work[0].problem.output.shape or (1,))[-1]
        yield "epilogue: table, ragged rows", kernel.outputs / columns * bool(columns % _LINE_BYTES)


def _non_product_counts(kernel: Kernel) -> Counts:
    term = kernel.cost_class if kernel.cost_class in ("layout", "transfer") else "compute"
    values = max(kernel.inputs, kernel.outputs) if kernel.kind == "pool" else kernel.outputs
    yield f"{term}: values", values
    if kernel.span:
        runs = values / kernel.span
        yield "staging: runs", runs
        yield "staging: scattered values", values * (kernel.span == 1)
        yield "padding: ragged values", runs * (kernel.span % 8)
    problem = kernel.work[0].problem if kernel.work else None
    if isinstance(problem, ConversionProblem) and problem.epilogue:  # an epilogue takes a row at a time
        yield "staging: rows", math.prod(problem.shape[:-1])
    if isinstance(problem, PoolProblem):
        taps = math.prod(problem.kernel)
        yield "compute: taps", kernel.outputs * taps
        yield "staging: taps in one dimension", kernel.outputs * taps * (problem.height == 1)
        pixel_taps = kernel.outputs // problem.channels * taps
        yield "staging: pixel taps", pixel_taps
        for tile in _COLUMN_TILES:
            yield f"padding: taps left over by {tile}", pixel_taps * (problem.channels % tile)
        yield "epilogue: outputs", kernel.outputs
        yield from _window_counts(problem, problem.channels)


def _stale_counts(kernel: Kernel, reuse: _Reuse, levels: Sequence[Level]) -> Counts:
    """Yields what a step must fetch again, however small it is, in a long run.

    Its code, its constants and the memory that it writes to leave the core's own caches if the network
    overflows them, and then the last cache may lose them too.
    """
    evicted = _miss_rate(reuse.footprint_bytes, levels[-3].capacity_bytes) if len(levels) > 2 else 0.0
    yield "overhead: stale calls", evicted * reuse.stale_share
    yield "staging: stale outputs", evicted * reuse.stale_share * kernel.written_bytes


def _memory_counts(kernel: Kernel, reuse: _Reuse, ceilings: Ceilings, macs: float) -> Counts:
    """Yields the bytes that each memory level serves.

    Weights come from the level that holds the whole network, and activations from one that holds this kernel.
    """
    own_bytes = kernel.read_bytes + kernel.written_bytes + kernel.weight_bytes
    for level, _, share in _level_shares(own_bytes, ceilings.levels):
        yield f"{level.name}: activations", share * (own_bytes - kernel.weight_bytes * bool(macs))
    if not macs:
        return
    busy_seconds = _busy_seconds(kernel, macs, ceilings)
    for level, crowded, share in _level_shares(reuse.footprint_bytes, ceilings.levels):
        exposed_bytes = kernel.weight_bytes - busy_seconds * level.bytes_per_second
        for state, part in (("", share - crowded), (_CROWDED, crowded)):
            yield f"{level.name}: {ALL_WEIGHTS}{state}", part * kernel.weight_bytes
            yield f"{level.name}: {_UNHIDDEN_WEIGHTS}{state}", part * exposed_bytes
        if level in ceilings.levels[-2:-1]:
            stale = (share - crowded) * reuse.stale_share
            exposed_bytes = kernel.weight_bytes - busy_seconds * ceilings.levels[-1].bytes_per_second
            yield f"{level.name}: {ALL_WEIGHTS}{_STALE}", stale * kernel.weight_bytes
            yield f"{level.name}: {_UNHIDDEN_WEIGHTS}{_STALE}", stale * exposed_bytes


def _level_shares(size_bytes: int, levels: Sequence[Level]) -> Iterator[tuple[Level, float, float]]:
    """Yields (level, crowded share, total share) for a working set of `size_bytes`.

    The total share is the fraction of the data that the level serves. The crowded share is the part of it
    that is lost if other cores or tenants use the level too. Only the last cache has one.
    """
    left, nearer_bytes = 1.0, 0
    for index, level in enumerate(levels):
        capacity = level.capacity_bytes if index < len(levels) - 1 else None
        if capacity and capacity <= nearer_bytes:  # a victim cache, which holds what the nearer one evicts
            capacity += nearer_bytes
        nearer_bytes = capacity or 0
        missed = min(left, _miss_rate(size_bytes, capacity))
        is_last_cache = capacity and index == len(levels) - 2
        crowded = (
            min(left, _miss_rate(size_bytes * _CACHE_SHARING_FACTOR, capacity)) - missed
            if is_last_cache
            else 0.0
        )
        yield level, crowded, left - missed
        left = missed


def _miss_rate(size_bytes: int, capacity_bytes: int | None) -> float:
    """Returns the miss rate of cyclic reads, which rises from 0 at half the capacity to 1 at all of it."""
    if not size_bytes or not capacity_bytes:
        return 0.0
    return min(1.0, max(0.0, 1 + math.log2(size_bytes / capacity_bytes)))
