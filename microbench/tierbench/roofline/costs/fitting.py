"""Fits a cost model to observations, by robust non-negative regression on relative error.

The fit has three stages of ridge regression. Each family is fitted with the roofs as its prior, then each of
its paths with the family as its prior, and then each class with its path as its prior. So a class with few
samples gets the prices of similar kernels.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np
from numpy.typing import NDArray

from tierbench.errors import InputError
from tierbench.results.costs import ClassCost, CostModel, KernelCapabilities, MemoryLevel, Rules
from tierbench.roofline.bound import BackendKey, Ceilings
from tierbench.roofline.costs.features import ALL_WEIGHTS, LIKE_MACS, MACS, memory_features, sizes, term_of
from tierbench.roofline.costs.kernels import ClassKey, Kernel
from tierbench.roofline.costs.observations import Observation, Sample, rules_and_samples
from tierbench_kernels.backend import Capabilities

Vector = NDArray[np.float64]
Column = tuple[ClassKey | None, str]  # one coefficient: its class and its feature
Increments = Mapping[str, Sequence[str]]
_REWEIGHTINGS = 2
_OUTLIER_ERROR = 0.15  # a sample that is off by this much counts half
_RUN_OVERHEAD: Column = (None, "run")
_PROFILER_OVERHEAD: Column = (None, "profiler")
_WHOLE_RUN_WEIGHT = 2.0  # a single step's sample has a weight of 1
_LENGTH_POWER = 0.15  # a longer network is more like a real one, and counts for more
_STEP_FLOOR_SECONDS = 3e-6  # profilers count in microseconds, so a shorter step's error means little
_PRIOR_WEIGHTS = (0.2, 0.7, 1.0)  # in each stage; 1 weighs as much as a sample
_MAX_BYTE_PRICE = 15  # the highest plausible price of a byte, as a multiple of its price at the roof
_MAX_VALUE_PRICE = 2000  # the highest plausible price of a value, as a multiple of a MAC's
_FOLDS = 4
_LEAST_SPREAD = 1.05  # a machine's speed varies this much from one hour to the next
_DEFAULT_SPREAD = 2.0  # where there are too few samples to measure it
_MIN_SAMPLES_FOR_SPREAD = 8


class _LinearSystem:
    """A stage's equations: each sample's counts, times the coefficients, should give its seconds."""

    def __init__(self, samples: Sequence[Sample], stage: int, increments: Increments) -> None:
        from scipy.sparse import csr_array

        rows = []
        for sample in samples:
            row: dict[Column, float] = defaultdict(float)
            row[_PROFILER_OVERHEAD if sample.profiled else _RUN_OVERHEAD] = sample.profiled or 1
            for kernel, features in sample.kernels:
                key = kernel.key.hierarchy[stage]
                for feature, count in features.items():
                    for name in increments.get(feature, (feature,)):
                        row[key, name] += count
            rows.append(row)
        self.columns = list(dict.fromkeys(column for row in rows for column in row))
        numbers = {column: number for number, column in enumerate(self.columns)}
        places = [numbers[column] for row in rows for column in row]
        counts = [count for row in rows for count in row.values()]
        starts = np.cumsum([0, *map(len, rows)])
        self.counts = csr_array((counts, places, starts), (len(rows), len(numbers)), dtype=float)
        self.seconds = np.array([sample.seconds for sample in samples])

    def typical_rates(self, scales: Vector) -> Vector:
        """Returns each column's root mean square count per second, over the rows that have it."""
        relative = self.counts.multiply(1 / scales[:, None]).tocsc()
        squares: Vector = relative.power(2).sum(axis=0) / np.maximum(np.diff(relative.indptr), 1)
        return np.sqrt(np.ravel(squares))

    def solve(self, weights: Vector, prior: Vector, ridge: Vector) -> Vector:
        """Minimises |weights x errors|^2 + |ridge x (coefficients - prior)|^2; no ridge may be 0."""
        from scipy.linalg import cholesky, solve_triangular
        from scipy.optimize import nnls

        weighted = self.counts.multiply(weights[:, None]).tocsr()
        gram = (weighted.T @ weighted).toarray() + np.diag(ridge**2)
        target = weighted.T @ (weights * self.seconds) + ridge**2 * prior
        norms = np.sqrt(np.diag(gram))
        root = cholesky(gram / np.outer(norms, norms) + 1e-10 * np.eye(len(norms)))
        solution, _ = nnls(root, solve_triangular(root, target / norms, trans="T"), maxiter=30 * len(norms))
        return np.asarray(solution / norms)

    def solve_robustly(
        self, importance: Vector, floors: Vector, prior: Vector, ridge: Vector, start: Vector | None = None
    ) -> tuple[Vector, Vector]:
        """Returns the coefficients and the sample weights, by iteratively reweighted least squares.

        Each error is relative to the sample's seconds plus its floor.
        """

        def reweighted(coefficients: Vector) -> Vector:
            fitted, measured = self.counts @ coefficients + floors, self.seconds + floors
            trust = 1 / np.sqrt(1 + (np.log(fitted / measured) / _OUTLIER_ERROR) ** 2)
            # Dividing by the measurement alone would favour the samples that came out short.
            return np.asarray(importance * trust / np.sqrt(fitted * measured))

        if start is None:
            start = self.solve(importance / (self.seconds + floors), prior, ridge)
        for _ in range(_REWEIGHTINGS):
            weights = reweighted(start)
            start = self.solve(weights, prior, ridge)
        return start, weights


def fit(
    observations: Sequence[Observation],
    capabilities: Capabilities | None,
    ceilings: Ceilings,
    *,
    key: BackendKey,
    precision: str,
    provider: str | None = None,
) -> CostModel:
    """Fits a cost model.

    `capabilities` are a kernel backend's, or None for a library with its own runtime.
    """
    rules, samples = rules_and_samples(observations, capabilities, ceilings, key.threads)
    require_times(samples, key, precision)
    model = cost_model(rules, samples, ceilings, _PRIOR_WEIGHTS, key, precision)
    stored = KernelCapabilities(**asdict(capabilities)) if capabilities else None
    return model.model_copy(update={"provider": provider, "capabilities": stored})


def require_times(times: Sequence[object], key: BackendKey, precision: str) -> None:
    if not times:
        raise InputError(f"{key.backend}: no network was timed in {precision}, so there is nothing to fit")


def solve(
    samples: Sequence[Sample], ceilings: Ceilings, prior_weights: Sequence[float]
) -> tuple[dict[Column, float], Vector]:
    """Fits one stage per prior weight. Returns the coefficients, and each sample's held-out log error."""
    is_whole_run = np.array([not sample.profiled for sample in samples])
    runs = {sample.network: sample.seconds for sample in samples if not sample.profiled}
    lengths = np.array([runs[sample.network] for sample in samples])
    importance = (
        np.where(is_whole_run, _WHOLE_RUN_WEIGHT, 1.0)
        * (lengths / np.median(lengths[is_whole_run])) ** _LENGTH_POWER
    )
    floors = np.array([_STEP_FLOOR_SECONDS * sample.profiled + 1e-9 for sample in samples])

    increments = _increments(ceilings)
    coefficients: dict[Column, float] = {}
    for stage, prior_weight in enumerate(prior_weights):
        system = _LinearSystem(samples, stage, increments)
        columns = system.columns
        typical_rates = dict(zip(columns, system.typical_rates(system.seconds + floors), strict=True))
        if stage:
            parents = [(key and key.hierarchy[stage - 1], feature) for key, feature in columns]
            prior = np.array([coefficients[parent] for parent in parents])
        else:
            prior = np.array([_price_at_roofs(column, ceilings, increments) for column in columns])
        ridge = prior_weight * np.array([_ridge_scale(column, typical_rates, ceilings) for column in columns])
        solution, weights = system.solve_robustly(importance, floors, prior, ridge, prior if stage else None)
        coefficients |= zip(columns, solution, strict=True)

    folds = np.array([sample.network % _FOLDS for sample in samples])
    predicted = np.empty(len(samples))
    for fold in range(_FOLDS):
        held_out = folds == fold
        predicted[held_out] = (system.counts @ system.solve(weights * ~held_out, prior, ridge))[held_out]
    return coefficients, np.abs(np.log((predicted + floors) / (system.seconds + floors)))


def cost_model(
    rules: Rules,
    samples: Sequence[Sample],
    ceilings: Ceilings,
    prior_weights: Sequence[float],
    key: BackendKey,
    precision: str,
) -> CostModel:
    coefficients, errors = solve(samples, ceilings, prior_weights)
    is_whole_run = np.array([not sample.profiled for sample in samples])
    return CostModel(
        **key._asdict(),
        precision=precision,
        ops_per_second=dict(ceilings.ops_per_second),
        levels=[MemoryLevel(**level._asdict()) for level in ceilings.levels],
        rules=rules,
        classes=_class_costs(samples, coefficients, errors, ceilings),
        run_seconds=coefficients[_RUN_OVERHEAD],
        profiler_seconds=coefficients.get(_PROFILER_OVERHEAD, 0.0),
        observations=int(is_whole_run.sum()),
        median_error=math.expm1(np.median(errors[is_whole_run]))
        if is_whole_run.sum() >= _MIN_SAMPLES_FOR_SPREAD
        else None,
        spread=_spread(errors[is_whole_run]),
    )


def _increments(ceilings: Ceilings) -> Increments:
    """Maps each memory feature to the coefficients that sum to its price: one per level up to its own.

    A coefficient is a byte's extra cost over the level before, so prices can only rise with distance.
    """
    lists = memory_features([level.name for level in ceilings.levels])
    return {name: names[: index + 1] for names in lists for index, name in enumerate(names)}


def _ridge_scale(column: Column, typical_rates: Mapping[Column, float], ceilings: Ceilings) -> float:
    """Returns a column's typical count per second, with a floor to keep rare features' prices plausible."""
    key, feature = column
    term, mac_rate = term_of(feature), typical_rates.get((key, MACS), 0.0)
    rates = {level.name: level.bytes_per_second / _MAX_BYTE_PRICE for level in ceilings.levels}
    least = mac_rate if feature in LIKE_MACS else 0.0 if term == "overhead" else mac_rate / _MAX_VALUE_PRICE
    return max(typical_rates[column], rates.get(term, least))


def _price_at_roofs(column: Column, ceilings: Ceilings, increments: Increments) -> float:
    """Returns what a feature would cost on a device that always reached its roofs."""
    key, feature = column
    if key and feature == MACS:
        return 2 / ceilings.ops_per_second.get(key.precision, math.inf)
    if feature not in increments or ALL_WEIGHTS in feature:
        return 0.0
    prices = {level.name: 1 / level.bytes_per_second for level in ceilings.levels}
    *_, nearer, here = (0.0, *(prices[term_of(name)] for name in increments[feature]))
    return max(here - nearer, 0.0)


def _spread(errors: Vector) -> float:
    """Returns the factor that covers 90% of these log errors."""
    if len(errors) < _MIN_SAMPLES_FOR_SPREAD:
        return _DEFAULT_SPREAD
    return max(_LEAST_SPREAD, math.exp(np.quantile(errors, 0.9, method="higher")))


def _class_costs(
    samples: Sequence[Sample], coefficients: dict[Column, float], errors: Vector, ceilings: Ceilings
) -> list[ClassCost]:
    increments = _increments(ceilings)
    members: dict[ClassKey, list[Kernel]] = defaultdict(list)
    step_errors: dict[ClassKey, list[float]] = defaultdict(list)
    for sample, error in zip(samples, errors, strict=True):
        for kernel, _ in sample.kernels:
            for key in kernel.key.hierarchy[::2]:
                if sample.profiled:
                    step_errors[key].append(error)
                else:
                    members[key].append(kernel)
    by_key: dict[ClassKey | None, dict[str, float]] = defaultdict(dict)
    for (owner, feature), seconds in coefficients.items():
        by_key[owner][feature] = seconds

    def cost(key: ClassKey) -> ClassCost:
        # A feature that the class never showed, such as weights in main memory, costs what its family paid.
        seconds_per = {name: each for parent in key.hierarchy for name, each in by_key[parent].items()}
        extra = {
            name: seconds_per.get(name, _price_at_roofs((key, name), ceilings, increments))
            for name in increments
        }
        for name, nearer in increments.items():
            if not seconds_per.keys().isdisjoint(nearer):
                seconds_per[name] = sum(extra[each] for each in nearer)
        on_any_path = (other for other in members if other._replace(path=key.path) == key)
        seen = [sizes(kernel) for other in on_any_path for kernel in members[other]]
        return ClassCost(
            **key._asdict(),
            seconds_per={name: float(f"{each:.5g}") for name, each in sorted(seconds_per.items()) if each},
            kernels=len(members[key]),
            largest={name: max(each[name] for each in seen) for name in seen[0]},
            spread=_spread(np.array(step_errors[key])),
        )

    return [cost(key) for key in sorted(members, key=lambda key: (*key[:2], key.name or "", key.path))]
