"""A device that a datasheet describes: its bound, and an estimate fitted to whole-network measurements.

The bound assumes the best case throughout. Weights are read once for a whole batch, the on-chip memory always
holds what is needed next, and activations that fit there never leave it.

The estimate is a sum of terms with coefficients of 0 or more. The terms need only a network's operations and
weights, as that is all that published measurements give.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tierbench.errors import Message
from tierbench.graph import Graph
from tierbench.graph.precisions import layer_precision, main_precision
from tierbench.plan import PlanStep
from tierbench.plan.patterns import internal_tensors
from tierbench.results.datasheets import Arithmetic, Datasheet, DatasheetFit
from tierbench.results.predictions import PredictedLayer, Prediction
from tierbench.roofline.bound import (
    Bound,
    Ceilings,
    Demand,
    Level,
    StepWork,
    bound,
    step_bounds,
    stored_bytes,
    total_bound,
)
from tierbench.roofline.device import (
    bound_fields,
    ideal_steps,
    planned_layer,
    prediction_of,
    qutibench_seconds,
    winograd_notes,
)
from tierbench_kernels.precision import FLOATS, FORMATS, LAYER_PRECISIONS, Array, arithmetics_holding

COVERAGE = 0.8  # the share of unseen networks whose time should fall within the interval
_ENOUGH_CONFIGURATIONS = 8
_MAX_FOLDS = 50
_RANGE_MARGIN = 1.5  # how far past the measured range an estimate goes without a warning
_MAX_VECTOR_SPEEDUP = 2.1  # of 16-bit floats over fp32 on a vector unit, allowing for rounded peaks
_BOUND_ONLY = "a datasheet gives a bound only; for an estimate, give `tierbench import` some measurements"


class Totals(NamedTuple):
    """A network described only by its total operations and weights, as in a published measurement."""

    model: str
    ops: float  # per input
    weights: float
    precision: str
    inputs: int  # the batch size

    @property
    def weight_bytes(self) -> float:
        return self.weights * FORMATS[self.precision].weight_bits / 8


@dataclass(frozen=True)
class DatasheetDevice:
    name: str
    sheet: Datasheet

    @property
    def precisions(self) -> list[str]:
        return list(self.sheet.peaks)

    @property
    def memory_bytes(self) -> int | None:
        return int(self.sheet.memory.value) if self.sheet.memory else None

    @property
    def is_calibrated(self) -> bool:
        return self.sheet.fit is not None

    @cached_property
    def ceilings(self) -> Ceilings:
        """The datasheet's roofs. An unknown bandwidth is taken as infinite, so only compute counts."""
        bandwidth, on_chip = self.sheet.bandwidth, self.sheet.on_chip
        peaks = {name: fact.value for name, fact in self.sheet.peaks.items()}
        dram = Level("DRAM", bandwidth.value if bandwidth else math.inf, None)
        return Ceilings(peaks, (dram,), on_chip_bytes=int(on_chip.value) if on_chip else 0)

    def arithmetic(self, precision: str) -> Arithmetic | None:
        """Returns the fastest arithmetic that can represent the precision. A tie goes to the narrowest."""
        holding = [each for each in arithmetics_holding(precision) if each in self.sheet.peaks]
        return max(holding, key=self.ceilings.ops_per_second.__getitem__, default=None)

    def peak(self, precision: str) -> float | None:
        return self.ceilings.ops_per_second.get(self.arithmetic(precision) or "")

    def refusal(self, precision: str) -> str | None:
        """Returns why the device cannot run a network in this precision, or None if it can."""
        if self.peak(precision):
            return None
        known = ", ".join(self.precisions)
        text = f"{self.name} has no peak for {precision} or wider, only for {known}; try another --precision"
        return Message(text, "datasheet")

    def totals_bound(self, totals: Totals) -> Bound | None:
        """Returns the bound of one batch from the network's totals, or None if the device cannot run it."""
        arithmetic = self.arithmetic(totals.precision) or ""
        return bound(Demand(arithmetic, totals.inputs * totals.ops, totals.weight_bytes, 0), self.ceilings)

    def predict(self, graph: Graph) -> Prediction:
        precision, sheet = main_precision(graph), self.sheet
        if (arithmetic := self.arithmetic(precision)) is None:
            return prediction_of(graph, self.name, status="unsupported", reason=self.refusal(precision))
        steps, works = self._steps(graph, arithmetic)
        bounds = step_bounds(works, self.ceilings)
        if not (total := total_bound(bounds)):
            return prediction_of(graph, self.name, reason="no bound, as nothing in it is counted")

        layers = list(map(self._layer, steps, works, bounds))
        fields = bound_fields(graph, total, "datasheet")
        if sheet.dataflow:  # all the steps run at once, on different inputs
            compute_seconds = sum(layer.compute_seconds or 0 for layer in layers)
            period = max(compute_seconds, self._transfer_seconds(stored_bytes(works)))
            fields["bound_inputs_per_second"] = graph.batch / period if period else None
        if sheet.bandwidth and graph.macs:
            peak = sheet.peaks[arithmetic].value
            fields["qutibench_seconds"] = qutibench_seconds(graph, peak, sheet.bandwidth.value)
        used = sorted({layer_precision(layer) for layer in graph.layers if layer.macs})
        fields |= self._estimate_fields(graph, precision, total.seconds)
        fields["warnings"][:0] = self._assumption_warnings(used, arithmetic, stored_bytes(works))
        notes = [*fields.pop("notes", ()), *winograd_notes(works)]
        return prediction_of(graph, self.name, notes, layers=layers, **fields)

    def _steps(self, graph: Graph, main_arithmetic: str) -> tuple[list[PlanStep], list[StepWork]]:
        """Returns the steps, and their work in the device's arithmetic, including activations that spill.

        A datasheet's bandwidth is for reads and writes together, so both count. The chip may be full of a
        step's inputs as it starts and of its outputs as it ends, and may take a batch one input at a time.
        """
        steps, works = ideal_steps(graph, list(filter(self._may_use_winograd, LAYER_PRECISIONS)))
        may_spill = self.sheet.on_chip and not self.sheet.dataflow
        room_bytes, never_stored = graph.batch * self.ceilings.on_chip_bytes, internal_tensors(graph)
        for index, (step, work) in enumerate(zip(steps, works, strict=True)):
            read_bytes = work.read_bytes
            if step.macs and never_stored.isdisjoint(value.name for value in step.inputs):
                read_bytes = step.activation_bytes - sum(value.dense_bytes for value in step.outputs)
            spilled_bytes = max(0, read_bytes - room_bytes) + max(0, work.written_bytes - room_bytes)
            works[index] = replace(
                work,
                # The few layers that are too wide for the device can be no faster than the rest.
                precision=self.arithmetic(layer_precision(step.layers[0])) or main_arithmetic,
                read_bytes=0,
                written_bytes=0,
                spilled_bytes=spilled_bytes if may_spill else 0,
            )
        return steps, works

    def _may_use_winograd(self, precision: str) -> bool:
        """Whether this precision runs as floats on a vector unit, where libraries use Winograd's algorithm.

        On a matrix unit, direct convolution is faster.
        """
        peaks, arithmetic = self.ceilings.ops_per_second, self.arithmetic(precision) or ""
        return arithmetic in FLOATS and peaks[arithmetic] <= _MAX_VECTOR_SPEEDUP * peaks.get("fp32", 0)

    def _transfer_seconds(self, weight_bytes: int, spilled_bytes: int = 0) -> float:
        transfer = bound(Demand("", 0, weight_bytes, 0, spilled_bytes), self.ceilings)
        return transfer.seconds if transfer else 0

    def _layer(self, step: PlanStep, work: StepWork, step_bound: Bound | None) -> PredictedLayer:
        assert step_bound
        memory_seconds = step_bound.seconds
        if step_bound.limit == "compute":
            memory_seconds = self._transfer_seconds(work.weight_bytes, work.spilled_bytes)
        return planned_layer(
            step,
            step_bound if step_bound.seconds else Bound(0, "on chip"),
            compute_seconds=work.executed_ops / self.ceilings.ops_per_second[work.precision],
            memory_seconds=memory_seconds,
        )

    def _assumption_warnings(
        self, precisions: Sequence[str], main_arithmetic: str, weight_bytes: int
    ) -> list[str]:
        sheet, found = self.sheet, []
        for name in precisions:
            if (arithmetic := self.arithmetic(name)) is None:
                found.append(
                    f"has no peak for {name} or wider, so those layers get that of {main_arithmetic}"
                )
            elif name not in sheet.peaks:
                found.append(f"has no peak for {name}, which runs as {arithmetic}")
        if sheet.bandwidth is None:
            found.append("has no known bandwidth, so the bound counts compute alone")
        elif sheet.on_chip is None:
            found.append(
                "has no known on-chip memory; weights that it holds there would let it beat the bound"
            )
        elif sheet.dataflow and weight_bytes > sheet.on_chip.value:
            found.append("cannot hold all the weights on chip, which most dataflow designs need")
        return [Message(f"{sheet.name} {text}", "datasheet") for text in found]

    def _estimate_fields(self, graph: Graph, precision: str, bound_seconds: float) -> dict[str, Any]:
        fit = self.sheet.fit
        if fit is None or not graph.macs:
            return {"reason": _BOUND_ONLY, "warnings": []}
        totals = Totals(graph.name, 2 * graph.macs / graph.batch, graph.weights, precision, graph.batch)
        seconds = max(self.fitted_seconds(totals, fit), bound_seconds)
        range_warnings = [
            f"{self.sheet.name} {text}: this extrapolates, so it has no interval"
            for text in _extrapolations(totals, fit)
        ]
        factor = None if range_warnings or graph.uncounted else fit.error_factor
        return {
            "estimate_seconds": seconds,
            "interval_seconds": factor and (max(seconds / factor, bound_seconds), seconds * factor),
            "estimate_basis": "estimated",
            "warnings": [*few_measurements_warning(self.sheet.name, fit), *range_warnings],
            "notes": ["a calibrated datasheet estimates whole networks, not their layers"],
        }

    def fit(self, measurements: Sequence[tuple[Totals, float]]) -> DatasheetFit:
        """Fits the terms to measurements, each a network that the device can run and its seconds per batch.

        The error is found by cross-validation, leaving out each configuration (a model in one precision) in
        turn.
        """
        networks = [totals for totals, _ in measurements]
        terms = list(map(self._terms, networks))
        table = np.array([list(row.values()) for row in terms])
        seconds = np.array([seconds for _, seconds in measurements])
        bounds = np.array(list(map(self._bound_seconds, networks)))
        numbers: dict[tuple[str, str], int] = {}
        configurations = np.array(
            [numbers.setdefault((n.model, n.precision), len(numbers)) for n in networks]
        )

        errors: list[float] = []
        for fold in range(min(len(numbers), _MAX_FOLDS) if len(numbers) > 1 else 0):
            held_out = configurations % _MAX_FOLDS == fold
            weights = _solve(table[~held_out], seconds[~held_out], configurations[~held_out])
            log_errors = np.abs(
                np.log(np.maximum(table[held_out] @ weights, bounds[held_out]) / seconds[held_out])
            )
            errors += [
                log_errors[configurations[held_out] == each].max()
                for each in np.unique(configurations[held_out])
            ]
        # A new network's error is equally likely to have any rank among these, as in conformal prediction.
        rank = math.ceil(round(COVERAGE * (len(errors) + 1), 9))
        sizes = list(map(_sizes, networks))
        return DatasheetFit(
            weights=dict(zip(terms[0], _solve(table, seconds, configurations).tolist(), strict=True)),
            measurements=len(measurements),
            configurations=len(numbers),
            error_factor=math.exp(sorted(errors)[rank - 1]) if rank <= len(errors) else None,
            precisions=sorted({totals.precision for totals in networks}),
            ranges={name: (min(s[name] for s in sizes), max(s[name] for s in sizes)) for name in sizes[0]},
        )

    def fitted_seconds(self, totals: Totals, fit: DatasheetFit) -> float:
        seconds = sum(fit.weights.get(name, 0) * term for name, term in self._terms(totals).items())
        return max(seconds, self._bound_seconds(totals))

    def _bound_seconds(self, totals: Totals) -> float:
        least = self.totals_bound(totals)
        return least.seconds if least else 0

    def _terms(self, totals: Totals) -> dict[str, float]:
        """Returns the regression's terms, most informative first, as a small fit uses only the first few."""
        arithmetic = self.arithmetic(totals.precision)
        assert arithmetic
        compute_seconds = totals.inputs * totals.ops / self.sheet.peaks[arithmetic].value
        weight_bytes = totals._replace(precision=arithmetic).weight_bytes  # a device widens what it lacks
        return {
            "compute": compute_seconds,
            "call": 1,
            "weight_bytes": weight_bytes,
            "input": totals.inputs,
            # Layers d wide hold about d x d weights, and move one activation for every d MACs.
            "narrowness": compute_seconds / math.sqrt(max(totals.weights, 1)),
            "weight_bytes_per_input": totals.inputs * weight_bytes,
        }


def few_measurements_warning(name: str, fit: DatasheetFit) -> list[str]:
    if fit.configurations >= _ENOUGH_CONFIGURATIONS:
        return []
    effect = "rough" if fit.error_factor else "rough and have no interval"
    return [
        f"{name} was measured on only {fit.configurations} of the {_ENOUGH_CONFIGURATIONS} or more networks "
        f"and precisions that a fit needs, so its estimates are {effect}; import more"
    ]


def _solve(table: Array, seconds: Array, configurations: Array) -> Array:
    """Returns the non-negative coefficients that minimise the squared relative error.

    Only the first few terms are fitted, since one configuration's batch sizes can determine two at most.
    """
    from scipy.optimize import nnls

    count = max(1, min(len(np.unique(table, axis=0)) - 1, 2 * len(np.unique(configurations))))
    relative = table[:, :count] / seconds[:, None]
    norms = np.linalg.norm(relative, axis=0)
    norms[norms == 0] = 1
    weights = np.zeros(table.shape[1])
    weights[:count] = nnls(relative / norms, np.ones(len(seconds)), maxiter=1000)[0] / norms
    return weights


def _sizes(totals: Totals) -> dict[str, float]:
    return {
        "operations an input": totals.ops,
        "weights": totals.weights,
        "operations a weight": totals.ops / max(totals.weights, 1),
        "inputs a batch": totals.inputs,
    }


def _extrapolations(totals: Totals, fit: DatasheetFit) -> Iterator[str]:
    """Yields a phrase for each way in which the network lies outside the measurements of the fit."""
    if totals.precision not in fit.precisions:
        yield f"was measured in {', '.join(fit.precisions)}, and not in {totals.precision}"
    for name, value in _sizes(totals).items():
        low, high = fit.ranges.get(name, (value, value))
        if not low / _RANGE_MARGIN <= value <= high * _RANGE_MARGIN:
            yield f"was measured with {low:,.0f} to {high:,.0f} {name}, and not {value:,.0f}"
