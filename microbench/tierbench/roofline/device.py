"""The `Device` protocol, and helpers that build a device's `Prediction`."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from tierbench.errors import Message
from tierbench.graph import Graph, shape_of
from tierbench.plan import IDEAL, PlanStep, make_plan
from tierbench.results import Basis
from tierbench.results.predictions import PredictedLayer, Prediction
from tierbench.results.schema import UncountedNode
from tierbench.roofline.bound import Bound, Ceilings, StepWork, fewest_ops, step_works
from tierbench.runtimes import StepFacts

RUN_OVERHEAD = "(the run itself)"


class Device(Protocol):
    """A profile, a datasheet or the FPGA overlay."""

    @property
    def name(self) -> str: ...

    @property
    def precisions(self) -> list[str]:
        """The precisions that it has figures for."""

    @property
    def memory_bytes(self) -> int | None:
        """The size of its main memory, if that is known."""

    @property
    def ceilings(self) -> Ceilings: ...

    def predict(self, graph: Graph) -> Prediction:
        """Returns the network's bound, and an estimate if the device can give one. Nothing is run."""


def prediction_of(graph: Graph, device: str, notes: Sequence[str] = (), **fields: Any) -> Prediction:
    return Prediction(
        model=graph.name,
        digest=graph.digest,
        retyped=graph.retyped,
        device=device,
        precision=graph.precision,
        batch=graph.batch,
        ops=2 * graph.macs,
        uncounted=[UncountedNode(name=n.name, operator=n.operator, reason=n.reason) for n in graph.uncounted],
        notes=[*graph.notes, *notes],
        **fields,
    )


def bound_fields(graph: Graph, bound: Bound | None, basis: Basis) -> dict[str, Any]:
    """Returns the fields of a `Prediction` that state its bound."""
    return {
        "bound_seconds": bound and bound.seconds,
        "bound_basis": bound and basis,
        "limit": bound and bound.limit,
        "bound_inputs_per_second": bound and graph.batch / bound.seconds,
    }


def planned_layer(step: PlanStep, bound: Bound | None, **fields: Any) -> PredictedLayer:
    return PredictedLayer(
        name=step.name,
        kind=step.kind,
        precision=step.precision,
        shape=shape_of(step.layers),
        layers=[layer.name for layer in step.layers],
        ops=2 * step.macs,
        weight_bytes=step.weight_bytes,
        activation_bytes=step.activation_bytes,
        bound_seconds=bound and bound.seconds,
        limit=bound and bound.limit,
        **fields,
    )


def extra_layer(name: str, seconds: float, term: str, graph: Graph, **fields: Any) -> PredictedLayer:
    """Returns a row for time that belongs to no step, so that the layers add up to the total."""
    fields |= {"layers": [], "ops": 0, "weight_bytes": 0, "activation_bytes": 0, "terms": {term: seconds}}
    return PredictedLayer(
        name=name, kind="call", precision=graph.precision, estimate_seconds=seconds, **fields
    )


def qutibench_rate(ops: float, weight_bytes: float, ops_per_second: float, bytes_per_second: float) -> float:
    """Returns inputs per second by the QuTiBench paper's roofline formula.

    The formula reads all weights for every input, so a device can beat it.
    """
    return 1 / max(ops / ops_per_second, weight_bytes / bytes_per_second)


def qutibench_seconds(graph: Graph, ops_per_second: float, bytes_per_second: float) -> float:
    weights = {value.name: value.dense_bytes for layer in graph.layers for value in layer.matrices}
    ops = 2 * graph.macs / graph.batch
    return graph.batch / qutibench_rate(ops, sum(weights.values()), ops_per_second, bytes_per_second)


def ideal_steps(graph: Graph, winograd_precisions: Collection[str]) -> tuple[list[PlanStep], list[StepWork]]:
    """Returns the steps with every fusion applied, and for each the work that no runtime can avoid."""
    steps = [step for step in make_plan(graph, IDEAL).steps if step.kind != "view"]
    facts = []
    for step in steps:
        names = tuple(layer.name for layer in step.layers)
        facts.append(StepFacts(step.name, step.kind, names, "", fewest_ops(step.work, winograd_precisions)))
    return steps, step_works(graph, facts, streams=1)


def winograd_notes(works: Sequence[StepWork]) -> list[str]:
    """Returns a note if the bound of these steps counts on Winograd's algorithm."""
    text = "the bound allows for Winograd convolution, which needs fewer multiplications"
    return [text] if any(work.uses_fast_algorithm for work in works) else []


def with_memory_fit(prediction: Prediction, needed_bytes: int, device: Device) -> Prediction:
    """Adds whether a network of this footprint fits in the device's memory, and a warning if it does not."""
    memory_bytes, warnings = device.memory_bytes, list(prediction.warnings)
    fits = None if memory_bytes is None else needed_bytes <= memory_bytes
    if fits and prediction.uncounted:  # the uncounted nodes may need more
        fits = None
    if memory_bytes and fits is False:
        text = (
            f"{device.name} has {memory_bytes / 1e6:,.1f} MB of memory, and the network needs "
            f"{'at least ' * bool(prediction.uncounted)}{needed_bytes / 1e6:,.1f} MB; "
            "try a narrower --precision or a smaller --batch"
        )
        warnings.append(Message(text, "too-large"))
    sizes = {"footprint_bytes": None if prediction.uncounted else needed_bytes, "memory_bytes": memory_bytes}
    return prediction.model_copy(update={**sizes, "fits_memory": fits, "warnings": warnings})
