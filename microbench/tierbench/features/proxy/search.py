"""An evolutionary search for chains of layers whose statistics add up to the workload's.

Each generation makes variants of every chain, and some new chains. Because the objective is quadratic,
one matrix product rates every pair of changes at once, so a chain may grow where another shrinks. At the end
of each stage SciPy's differential evolution recombines the variants of all chains together.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import differential_evolution
from threadpoolctl import threadpool_limits

from tierbench.errors import InputError
from tierbench.features.proxy.chains import Chain, Gene, is_representable, join_chains, steps_of, width_of
from tierbench.features.proxy.costs import (
    CACHE_BYTES,
    CALL_COST,
    WEIGHT_BYTE_COST,
    arithmetic_cost,
    clusters_of,
    cost,
    memory_level,
    total,
)
from tierbench.features.proxy.layers import Design, FusedLayer, Statistics, Step
from tierbench.features.proxy.mutation import Mutator
from tierbench.features.proxy.objective import Objective, Vector

# The weight of errors in MACs, relative to the other errors. It starts low, to let the layers vary.
_MAC_WEIGHT_BY_STAGE = (0.0005, 0.001, 0.002, 0.004, 0.01, 0.03)
_VARIANTS = 240  # in each generation
_RESTART_GENERATIONS = 8  # a random chain is dropped this often, to escape a local minimum
_NEW_SLOTS = 4  # in each generation
_STOP_TOLERANCE = 0.8  # the search ends once every sum of MACs is within this share of its tolerance
_GENERATIONS_PER_STAGE = 32  # a count and not a time, so that a seed gives the same result on any machine
# A result that exceeds one of these limits gets a warning.
_MAX_LOADING_SHARE = 0.05  # the cost of loading weights that only the proxy can keep in a cache
_MAX_COST_RATIO = 1.15  # the proxy's cost divided by its target
_MAX_OVERHEAD_SHARE = 0.25  # the cost of starting the proxy and its layers
_MAX_MISMATCH_SHARE = 0.12  # the distance from the workload's features, as a share of the cost
_NETWORK_START_COST = 5 * CALL_COST


class _Candidate(NamedTuple):
    chain: Chain | None  # None leaves its slot of the network empty
    vector: Vector  # its contribution to the objective's sums


_Slots = list[list[_Candidate]]  # a slot is a place for one chain in the network, and lists its candidates
_Vary = Callable[[Chain, Chain], Chain]  # makes a variant of a chain, given another as its mate


def _evolve(objective: Objective, mutator: Mutator, generations: int) -> list[Chain]:
    """Runs `generations` generations in each stage, and returns the best chains."""
    members: list[_Candidate] = []
    for mac_weight in _MAC_WEIGHT_BY_STAGE:
        weights = np.ones_like(objective.target)
        weights[: objective.mac_slots] = mac_weight
        best = members
        for generation in range(generations):
            if best and generation % _RESTART_GENERATIONS == 0 and mac_weight < _MAC_WEIGHT_BY_STAGE[-1]:
                members = mutator.rng.sample(best, len(best) - 1)
            members = _descend(_candidates(members, objective, mutator, mutator.mutated), objective, weights)
            best = min(best, members, key=lambda each: _distance(each, objective, weights))
        slots = _candidates(best, objective, mutator, lambda chain, _: mutator.resized(chain))
        members = _recombine(slots, objective, weights, mutator.rng.getrandbits(32))
    for _ in range(generations):
        if np.abs(_residual(members, objective)[: objective.mac_slots]).max(initial=0) < _STOP_TOLERANCE:
            break
        weights[: objective.mac_slots] *= 1.5
        members = _descend(_candidates(members, objective, mutator, mutator.mutated), objective, weights)
    return [member.chain for member in members if member.chain]


def _residual(members: Sequence[_Candidate], objective: Objective) -> Vector:
    return sum((member.vector for member in members), -objective.target)


def _distance(members: Sequence[_Candidate], objective: Objective, weights: Vector) -> float:
    return float(np.sum((_residual(members, objective) * weights) ** 2))


def _candidates(members: list[_Candidate], objective: Objective, mutator: Mutator, vary: _Vary) -> _Slots:
    """Lists the candidates for each slot of the network. The first is what the slot holds now."""
    nothing = _Candidate(None, np.zeros_like(objective.target))
    chains = [each.chain for each in members if each.chain]

    def viable(candidates: list[Chain]) -> list[_Candidate]:
        vectors = {chain: objective.vector_of(chain) for chain in dict.fromkeys(candidates)}
        return [_Candidate(chain, vector) for chain, vector in vectors.items() if vector is not None]

    slots = []
    for member, chain in zip(members, chains, strict=True):
        variants = [vary(chain, mutator.rng.choice(chains)) for _ in range(_VARIANTS // len(chains) + 1)]
        slots.append([member, nothing, *viable(variants)])
    for _ in range(_NEW_SLOTS):
        slots.append([nothing, *viable([mutator.new_chain() for _ in range(_VARIANTS // 4 // _NEW_SLOTS)])])
    return slots


def _descend(slots: _Slots, objective: Objective, weights: Vector) -> list[_Candidate]:
    """Descends greedily, by repeating the best change of one or two slots until no change helps."""
    members = [member for slot in slots for member in slot]
    slot_indices = np.repeat(np.arange(len(slots)), [len(slot) for slot in slots])
    chosen = np.searchsorted(slot_indices, np.arange(len(slots)))
    vectors, target = np.array([member.vector for member in members]) * weights, objective.target * weights
    for _ in slots:
        changes = vectors - vectors[chosen[slot_indices]]
        products = changes @ changes.T
        single_changes = 2 * changes @ (vectors[chosen].sum(axis=0) - target) + products.diagonal()
        pair_changes = single_changes[:, None] + single_changes + 2 * products
        pair_changes[slot_indices[:, None] == slot_indices] = np.inf
        pair = np.array(np.unravel_index(pair_changes.argmin(), pair_changes.shape))
        if pair_changes.min() > -1e-12:
            break
        chosen[slot_indices[pair]] = pair
    return [members[index] for index in chosen if members[index].chain]


def _recombine(slots: _Slots, objective: Objective, weights: Vector, seed: int) -> list[_Candidate]:
    """Runs differential evolution over all slots.

    A slot's candidates are sorted by distance from its current one, so that nearby indices are similar.
    """
    ranked = [
        sorted(slot, key=lambda each: float(np.sum(((each.vector - slot[0].vector) * weights) ** 2)))
        for slot in slots
    ]
    tables = [np.array([member.vector for member in slot]) * weights for slot in ranked]

    def distances(choices: Vector) -> Vector:
        totals = sum(table[row] for table, row in zip(tables, choices.astype(int), strict=True))
        return np.asarray(np.sum((totals - objective.target * weights) ** 2, axis=-1))

    generator, counts = np.random.default_rng(seed), np.array([len(slot) for slot in ranked])
    population = np.floor(counts * generator.random((96, len(ranked))) ** 6)
    population[0] = 0
    result = differential_evolution(
        distances,
        [(0, count - 1) for count in counts],
        init=population,
        integrality=[True] * len(ranked),
        recombination=0.3,
        maxiter=60,
        tol=0,
        polish=False,
        vectorized=True,
        updating="deferred",
        seed=generator,
    )
    picked = (slot[int(choice)] for slot, choice in zip(ranked, result.x, strict=True))
    return [member for member in picked if member.chain]


def search(
    statistics: Statistics, fraction: float = 0.1, seed: int = 0, *, generations: int = _GENERATIONS_PER_STAGE
) -> Design:
    """Designs a proxy that does `fraction` of the workload's work."""
    counts = [each for each in statistics.counts if is_representable(each.layer)]
    if not counts:
        operators = sorted({each.layer.operator for each in statistics.counts})
        raise InputError(
            "no layer of the workload can be represented in a proxy"
            + (f": it has only {', '.join(operators)}" if operators else "")
        )
    costs: dict[FusedLayer, float] = defaultdict(float)
    for each in counts:
        costs[each.layer] += each.runs * cost(each.layer)
    # With model weights in the thousands, a tenth of the work would exceed one run of every model.
    single_run_cost = sum(each.count * cost(each.layer) for each in counts)
    share = min(fraction, single_run_cost / sum(costs.values()))
    objective = Objective(counts, clusters_of(statistics), share)
    targets = [share * costs[layer] for layer in objective.templates]
    mutator = Mutator(objective.templates, targets, random.Random(seed))
    with threadpool_limits(1):  # one thread sums in the same order on any machine
        chains = _evolve(objective, mutator, min(generations, 2 * len(costs)))
    if not chains:  # even a single layer exceeds the target cost, so use the costliest one
        layer = max(costs, key=costs.__getitem__)
        chains = [Chain(layer.inputs[0], (Gene(objective.templates.index(layer), width_of(layer)),))]
    steps = join_chains([steps_of(chain, objective.templates) or [] for chain in chains])
    omitted = tuple(dict.fromkeys(each.layer for each in statistics.counts if each.layer not in costs))
    warnings = [
        *_size_warning(steps, share * total(statistics.counts), objective.mismatch(chains)),
        *_cache_warning(statistics, steps, share),
    ]
    if share < 0.999 * fraction:
        warnings.append(
            f"the proxy does {share:.3g} of the weighted work, not {fraction:g}, "
            "which would be more than running each model once"
        )
    return Design(steps, 1 / share, tuple(warnings), omitted)


def _size_warning(steps: Sequence[Step], target_cost: float, mismatch: float) -> Iterator[str]:
    """Warns if the proxy is too small to resemble its workload."""
    proxy_cost = _NETWORK_START_COST + sum(cost(step.layer) for step in steps)
    fixed_share = (_NETWORK_START_COST + CALL_COST * len(steps)) / proxy_cost
    if proxy_cost > _MAX_COST_RATIO * target_cost or fixed_share > _MAX_OVERHEAD_SHARE:
        yield (
            f"the workload is too small to shrink this far: about {fixed_share:.0%} of the proxy's time is "
            f"the fixed cost of starting it and its layers, and in all it has {proxy_cost / target_cost:.0%} "
            "of the work that it should, so its scaled time is unreliable; use a larger --fraction"
        )
    elif mismatch > _MAX_MISMATCH_SHARE:
        yield (
            "the workload has too few layers to shrink this far without changing their shapes: about "
            f"{min(mismatch, 1):.0%} of the proxy's work is unlike the workload's, and its scaled time "
            "may be off by as much; use a larger --fraction"
        )


def _cache_warning(statistics: Statistics, steps: Sequence[Step], fraction: float) -> Iterator[str]:
    """Warns if only the proxy's weights fit a cache, and the workload spends much time loading its own."""
    layers, total_cost = [step.layer for step in steps], total(statistics.counts)
    footprint = sum(layer.weight_bytes for layer in layers) + max(layer.activation_bytes for layer in layers)
    capacity = next((size for size in CACHE_BYTES.values() if footprint <= size), None)
    if capacity is None:
        return
    loading = sum(
        each.runs * max(0.0, WEIGHT_BYTE_COST * each.layer.weight_bytes - arithmetic_cost(each.layer) / 2)
        for each in statistics.counts
        if each.footprint_bytes > capacity
    )
    if loading > _MAX_LOADING_SHARE * total_cost:
        min_fraction = 2 * capacity / footprint * fraction
        advice = f"; --fraction {min_fraction:.2g} would make the proxy too large for it too"
        yield (
            f"the proxy's {footprint / 1e6:.3g} MB fit {memory_level(footprint)} of {capacity >> 20} MiB, "
            f"but the workload's weights do not; loading them is about {loading / total_cost:.0%} of the "
            "work, and may be too quick in the proxy" + advice * (min_fraction < 1)
        )
