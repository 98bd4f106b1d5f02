"""Divides the time that a network takes beyond its bound among causes, and ranks what would help."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from tierbench.features.diagnose.document import (
    Cause,
    Change,
    DiagnosedLayer,
    Diagnosis,
    Evidence,
    Loss,
    Remedy,
)
from tierbench.results import Basis
from tierbench.results.predictions import Case, Generation
from tierbench.roofline.bound import Bound, Ceilings

_ROUNDING_SECONDS = 1e-15  # a loss below this is floating-point rounding
# A loss of this share of the time counts as the main cause, even if the bound itself is larger.
_SIGNIFICANT_SHARE = 0.2
# Time that no other cause explains is put down to compute or memory, if the step is this near its roof.
_NEAR_ROOF_SHARE = 0.4
_COPY_CAUSES: dict[str, Cause] = {"conversion": "layout", "transfer": "transfer"}
_LIMIT_CAUSES: dict[str, Cause] = {"compute": "compute", "reloads": "reloads"}  # the rest are memory levels
BATCH_FACTOR = 8  # the larger batch that is tried as a remedy is this many times the size
_COMPARED_SETTINGS: tuple[Change, ...] = ("precision", "batch", "backend", "threads")
_CAUSES_BY_ROOF: dict[Change, tuple[Cause, ...]] = {"bandwidth": ("memory",), "compute": ("compute", "tiles")}


class Step(NamedTuple):
    name: str
    kind: str
    shape: str
    seconds: float
    bound: Bound | None  # None for a step that a runtime could avoid, such as a layout conversion
    evidence: Evidence
    losses: Sequence[Loss] | None = None  # given by the FPGA's cycle model; otherwise they are inferred


class Alternative(NamedTuple):
    """Holds the diagnosed network's time under other settings."""

    case: Case | Generation
    seconds: float
    basis: Basis


def traffic(
    weight_bytes: int, activation_bytes: int, all_weight_bytes: int, ceilings: Ceilings
) -> dict[str, Any]:
    """Returns the memory fields of `Evidence`.

    A step's weights are read from the nearest memory level that can hold all of the network's weights.
    """
    seconds: dict[int, float] = defaultdict(float)
    levels = ceilings.levels
    if not levels:
        return {"moved_bytes": weight_bytes + activation_bytes}
    capacities = list(accumulate(level.capacity_bytes or math.inf for level in levels))  # as in the bound
    for moved_bytes, working_set_bytes in (
        (weight_bytes, all_weight_bytes),
        (activation_bytes, activation_bytes),
    ):
        fitting = (i for i, capacity in enumerate(capacities) if working_set_bytes <= capacity)
        index = next(fitting, len(levels) - 1)
        seconds[index] += moved_bytes / levels[index].bytes_per_second
    slowest = levels[max(seconds, key=seconds.__getitem__)]
    return {
        "moved_bytes": weight_bytes + activation_bytes,
        "level": slowest.name,
        "roof_bytes_per_second": slowest.bytes_per_second,
        "memory_seconds": sum(seconds.values()),
    }


def thread_evidence(
    one_thread_seconds: float, one_thread_bound: float | None, bound: float | None, threads: int
) -> dict[str, Any]:
    """Returns the thread fields of `Evidence`. The bounds' ratio is the speed-up that the roofs allow."""
    speedup = one_thread_bound / bound if one_thread_bound and bound else threads
    return {"one_thread_seconds": one_thread_seconds, "roof_speedup": min(speedup, threads)}


def compute_seconds(evidence: Evidence) -> float:
    """Returns the time that the step's operations would take at the compute roof."""
    return evidence.executed_ops / (evidence.roof_ops_per_second or math.inf)


def explain(step: Step) -> DiagnosedLayer:
    bound_seconds, limit = step.bound or (0.0, None)
    losses = _merge_losses(_attribute_losses(step, bound_seconds) if step.losses is None else step.losses)
    main = _main_cause([step.bound], losses)
    return DiagnosedLayer(
        name=step.name,
        kind=step.kind,
        shape=step.shape,
        seconds=step.seconds,
        bound_seconds=bound_seconds,
        limit=limit,
        lost_seconds=step.seconds - bound_seconds,
        cause=main.cause,
        level=main.level,
        losses=losses,
        evidence=step.evidence,
    )


def _merge_losses(losses: Iterable[Loss]) -> list[Loss]:
    """Sums the losses by cause and memory level, and sorts them largest first."""
    seconds: dict[tuple[Cause, str | None], float] = defaultdict(float)
    for loss in losses:
        seconds[loss.cause, loss.level] += loss.seconds
    sums = [Loss(cause=cause, level=level, seconds=each) for (cause, level), each in seconds.items()]
    return sorted((loss for loss in sums if abs(loss.seconds) > _ROUNDING_SECONDS), key=lambda s: -s.seconds)


def _main_cause(bounds: Iterable[Bound | None], losses: Sequence[Loss]) -> Loss:
    """Picks the largest explained loss if it is significant, and otherwise whatever takes the most time.

    The result has all of the cause's time, both within the bound and beyond it. Time lost to other programs
    says nothing about the network, so it is left out.
    """
    losses = [loss for loss in losses if loss.cause != "contention"]
    parts = _merge_losses(
        [*(_loss_at_limit(bound.limit, bound.seconds) for bound in bounds if bound), *losses]
    )
    if not parts:
        return Loss(cause="unexplained", seconds=0.0)
    totals, lost = _seconds_by_cause(parts), _seconds_by_cause(losses)
    threshold = max(_SIGNIFICANT_SHARE * sum(totals.values()), lost.pop("unexplained", 0))
    is_significant = sum(totals.values()) > 0 and any(seconds >= threshold for seconds in lost.values())
    ranked = lost if is_significant else totals
    cause = max(ranked, key=ranked.__getitem__)
    return next((part for part in parts if part.cause == cause), parts[0])


def _loss_at_limit(limit: str, seconds: float) -> Loss:
    """Attributes time within the bound to the roof that sets the bound."""
    cause = _LIMIT_CAUSES.get(limit, "memory")
    return Loss(cause=cause, level=limit if cause == "memory" else None, seconds=seconds)


def _seconds_by_cause(parts: Iterable[Loss]) -> dict[Cause, float]:
    seconds: dict[Cause, float] = defaultdict(float)
    for part in parts:
        seconds[part.cause] += part.seconds
    return seconds


def _attribute_losses(step: Step, bound_seconds: float) -> Iterator[Loss]:
    """Divides a step's lost time among causes, most direct evidence first, each capped at what remains."""
    evidence, remaining = step.evidence, step.seconds - bound_seconds
    if remaining <= 0:
        yield Loss(cause="unexplained", seconds=remaining)
        return

    def attribute(cause: Cause, seconds: float, level: str | None = None) -> Loss:
        nonlocal remaining
        taken = min(remaining, max(seconds, 0.0))
        remaining -= taken
        return Loss(cause=cause, level=level, seconds=taken)

    if step.kind in _COPY_CAUSES:
        yield attribute(_COPY_CAUSES[step.kind], remaining)
        return
    yield attribute("overhead", evidence.overhead_seconds)
    yield attribute("layout", evidence.conversion_seconds)
    yield attribute("transfer", evidence.transfer_seconds)
    if evidence.one_thread_seconds and evidence.roof_speedup:
        parallel_seconds = max(evidence.one_thread_seconds - evidence.overhead_seconds, 0.0)
        yield attribute("threads", bound_seconds + remaining - parallel_seconds / evidence.roof_speedup)
    if evidence.tile_fill is not None:
        yield attribute("tiles", (bound_seconds + remaining) * (1 - evidence.tile_fill))
    working_seconds, peak_compute_seconds = bound_seconds + remaining, compute_seconds(evidence)
    yield attribute("memory", peak_compute_seconds + evidence.memory_seconds - bound_seconds, evidence.level)

    # Winograd's bound leaves out its transforms, so such a step is judged by direct convolution's time.
    direct_ops = evidence.ops - evidence.padding_ops
    direct_seconds = max(direct_ops / (evidence.roof_ops_per_second or math.inf), peak_compute_seconds)
    near_roof_seconds = (direct_seconds + evidence.memory_seconds) / _NEAR_ROOF_SHARE
    if working_seconds > near_roof_seconds:  # contention is last, as a quick step may have escaped it
        yield (contention := attribute("contention", evidence.foreign_share * working_seconds))
        working_seconds -= contention.seconds
    if working_seconds > near_roof_seconds:
        yield attribute("unexplained", remaining)
    elif peak_compute_seconds >= evidence.memory_seconds:
        yield attribute("compute", remaining)
    else:
        yield attribute("memory", remaining, evidence.level)


def diagnosis_of(case: Case, steps: Sequence[Step], **fields: Any) -> Diagnosis:
    layers = sorted(map(explain, steps), key=lambda layer: (-layer.lost_seconds, -layer.seconds))
    losses = _merge_losses(loss for layer in layers for loss in layer.losses)
    main = _main_cause([step.bound for step in steps], losses)
    return Diagnosis(
        **case.model_dump(include=set(Case.model_fields)),
        seconds=sum(layer.seconds for layer in layers),
        bound_seconds=sum(layer.bound_seconds for layer in layers),
        cause=main.cause,
        level=main.level,
        cause_seconds=main.seconds,
        losses=losses,
        layers=layers,
        **fields,
    )


def with_remedies(diagnosis: Diagnosis, others: Iterable[Alternative]) -> Diagnosis:
    """Adds ranked remedies: the other settings, faster hardware, and shapes that fill their tiles."""
    basis, before = calculated_basis(diagnosis), diagnosis.seconds
    remedies = list({(each.change, each.to): each for each in remedies_from(diagnosis, others)}.values())
    for change, causes in _CAUSES_BY_ROOF.items():
        after = sum(_seconds_if_doubled(layer, causes) for layer in diagnosis.layers)
        remedies.append(remedy(change, "2x", before, after, basis))
    if wasted := sum(loss.seconds for loss in diagnosis.losses if loss.cause == "tiles"):
        remedies.append(remedy("shapes", "aligned", before, before - wasted, basis))
    return diagnosis.model_copy(update={"remedies": sorted(remedies, key=lambda each: -each.speedup)})


def calculated_basis(diagnosis: Diagnosis) -> Basis:
    """Returns the basis of a remedy that was calculated and never run, which is never "measured"."""
    return "datasheet" if diagnosis.bound_only and diagnosis.bound_basis == "datasheet" else "estimated"


def batched_seconds(diagnosis: Diagnosis, weight_bytes: dict[str, int], factor: int) -> float:
    """Estimates the time of a batch `factor` times as large, whose calls and weight reads do not grow."""

    def seconds(layer: DiagnosedLayer) -> float:
        weight_share = min(weight_bytes.get(layer.name, 0) / max(layer.evidence.moved_bytes, 1), 1.0)
        weight_seconds = weight_share * _seconds_spent_on(layer, ("memory",))
        fixed_seconds = _seconds_spent_on(layer, ("overhead",)) + weight_seconds
        floor_seconds = min(factor * compute_seconds(layer.evidence), factor * layer.seconds)
        return max(fixed_seconds + factor * (layer.seconds - fixed_seconds), floor_seconds)

    return sum(map(seconds, diagnosis.layers))


def remedies_from(diagnosis: Diagnosis, others: Iterable[Alternative]) -> Iterator[Remedy]:
    """Yields a remedy for each other case that differs in just one setting, and for each other precision."""
    on_any_backend = []
    for other in others:
        case, seconds, basis = other
        if (case.model, case.device) != (diagnosis.model, diagnosis.device):
            continue
        changes = [name for name in _COMPARED_SETTINGS if getattr(case, name) != getattr(diagnosis, name)]
        if set(changes) <= {"precision", "backend"}:
            on_any_backend.append(other)
        if len(changes) == 1 and changes != ["precision"]:
            after = seconds * diagnosis.batch / case.batch
            yield remedy(changes[0], getattr(case, changes[0]), diagnosis.seconds, after, basis)
    yield from precision_remedies(Alternative(diagnosis, diagnosis.seconds, diagnosis.basis), on_any_backend)


def precision_remedies(diagnosed: Alternative, others: Iterable[Alternative]) -> Iterator[Remedy]:
    """Yields a remedy for each other precision.

    Each precision is taken on its fastest backend, so that a weak kernel cannot make a gain look large.
    """

    def other_backend(each: Alternative) -> str | None:
        return None if each.case.backend == diagnosed.case.backend else each.case.backend

    fastest: dict[str, Alternative] = {}
    for each in sorted([diagnosed, *others], key=lambda each: (each.seconds, bool(other_backend(each)))):
        fastest.setdefault(each.case.precision, each)
    baseline = fastest.pop(diagnosed.case.precision)
    for precision, each in fastest.items():
        backends = {"backend": other_backend(each), "baseline_backend": other_backend(baseline)}
        found = remedy("precision", precision, baseline.seconds, each.seconds, each.basis)
        yield found.model_copy(update=backends)


def remedy(change: Change, to: object, old_seconds: float, seconds: float, basis: Basis) -> Remedy:
    return Remedy(change=change, to=str(to), seconds=seconds, speedup=old_seconds / seconds, basis=basis)


def _seconds_spent_on(layer: DiagnosedLayer, causes: Sequence[Cause]) -> float:
    in_bound = [_loss_at_limit(layer.limit, min(layer.bound_seconds, layer.seconds))] if layer.limit else []
    return sum(part.seconds for part in (*in_bound, *layer.losses) if part.cause in causes)


def _seconds_if_doubled(layer: DiagnosedLayer, causes: Sequence[Cause]) -> float:
    """Returns the layer's time with twice the bandwidth or compute. The other roof still bounds it."""
    floor_seconds = compute_seconds(layer.evidence) if "memory" in causes else layer.evidence.memory_seconds
    return max(layer.seconds - _seconds_spent_on(layer, causes) / 2, min(floor_seconds, layer.seconds))
