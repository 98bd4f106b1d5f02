"""Diagnoses a prediction: a device's estimate or bound, the FPGA overlay's cycles, or a language model."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from tierbench.features.diagnose import causes, probes
from tierbench.features.diagnose.causes import BATCH_FACTOR, Alternative, Step, remedy
from tierbench.features.diagnose.document import (
    Change,
    DiagnosedGeneration,
    Diagnosis,
    Evidence,
    Loss,
    Remedy,
)
from tierbench.graph import Graph
from tierbench.results import Basis
from tierbench.results.predictions import Generation, Phase, PredictedLayer, Prediction
from tierbench.results.schema import UncountedNode
from tierbench.roofline.bound import Bound, Ceilings, padding_macs_by_layer
from tierbench.roofline.device import Device
from tierbench.roofline.language import LanguageModel, generation_of
from tierbench.roofline.overlay import Call, OverlayDevice, shared_engine, workload
from tierbench_kernels.backends.fpga.design import Design
from tierbench_kernels.precision import FORMATS
from tierbench_kernels.problem import Problem

_BOUND_ONLY = "A bound leaves out call overhead, tiles, layouts and threads, so they cannot appear as causes."
# The precisions that keep activations of 8 bits or more, as language models do.
_LLM_PRECISIONS = ("fp16", "bf16", "fp8", "int8", "int4-int8", "ternary-int8")


def diagnose_prediction(
    prediction: Prediction, graph: Graph, device: Device, peers: Sequence[Prediction]
) -> Diagnosis:
    """Diagnoses a network's estimate on a device, or its bound if no layer has an estimate.

    `peers` predict the same model and device with other settings, and become remedies. A bound is compared
    only with other bounds.
    """
    if isinstance(device, OverlayDevice):
        return _diagnose_overlay(prediction, graph, device, peers)
    estimated = _is_estimated(prediction)
    comparable = [peer for peer in peers if peer.bound_seconds and (_is_estimated(peer) or not estimated)]
    on_one_thread: dict[str, PredictedLayer] = {}
    for peer in reversed(comparable) if estimated and prediction.threads != 1 else ():
        same = all(getattr(peer, key) == getattr(prediction, key) for key in ("backend", "digest", "retyped"))
        if same and peer.threads == 1:
            on_one_thread = {layer.name: layer for layer in peer.layers}
    weight_bytes = sum(layer.weight_bytes for layer in prediction.layers) - graph.repeated_weight_bytes
    evidence_of, steps = _evidence_estimator(graph, device), []
    padding_macs = padding_macs_by_layer(graph)
    for layer in prediction.layers:
        if seconds := layer.estimate_seconds if estimated else layer.bound_seconds:
            bound = Bound(layer.bound_seconds, layer.limit) if layer.bound_seconds and layer.limit else None
            padding_ops = min(layer.ops, 2 * sum(padding_macs.get(name, 0) for name in layer.layers))
            facts = _roof_evidence(layer, layer.ops - padding_ops, weight_bytes, device.ceilings)
            if estimated:
                facts |= evidence_of(layer)
            if (serial := on_one_thread.get(layer.name)) and serial.estimate_seconds:
                bounds = serial.bound_seconds, layer.bound_seconds
                facts |= causes.thread_evidence(serial.estimate_seconds, *bounds, prediction.threads or 1)
            evidence = Evidence(ops=layer.ops, padding_ops=padding_ops, **facts)
            steps.append(Step(layer.name, layer.kind, layer.shape, seconds, bound, evidence))
    diagnosis = causes.diagnosis_of(
        prediction,
        steps,
        basis="estimated" if estimated else prediction.bound_basis,
        bound_basis=prediction.bound_basis,
        bound_only=not estimated,
        warnings=[
            *prediction.warnings,
            *map(_left_out_warning, prediction.uncovered or prediction.uncounted),
        ],
        notes=[*prediction.notes, *([] if estimated else filter(None, [_BOUND_ONLY, prediction.reason]))],
    )
    times = ((peer, peer.estimate_seconds if estimated else peer.bound_seconds) for peer in comparable)
    basis = causes.calculated_basis(diagnosis)
    return causes.with_remedies(diagnosis, [Alternative(peer, time, basis) for peer, time in times if time])


def _left_out_warning(node: UncountedNode) -> str:
    return f"Left out: {node.name} ({node.operator}): {node.reason}"


def _is_estimated(prediction: Prediction) -> bool:
    """Says whether any layer has its own estimate. A calibrated datasheet estimates only the total."""
    return any(layer.estimate_seconds for layer in prediction.layers)


def _roof_evidence(
    layer: PredictedLayer, direct_ops: int, all_weight_bytes: int, ceilings: Ceilings
) -> dict[str, Any]:
    """Returns the compute and memory fields of a layer's `Evidence`. `direct_ops` leaves out the padding."""
    if layer.compute_seconds is not None and layer.memory_seconds is not None:
        level = next((each for each in ceilings.levels if math.isfinite(each.bytes_per_second)), None)
        # In fp32, the bound may assume Winograd's algorithm, which executes fewer operations.
        fp32_ops = round(ceilings.ops_per_second.get("fp32", 0) * layer.compute_seconds)
        executed_ops = (layer.precision == "fp32" and min(fp32_ops, direct_ops)) or direct_ops
        return {
            "executed_ops": executed_ops,
            "roof_ops_per_second": executed_ops / layer.compute_seconds if layer.compute_seconds else None,
            "moved_bytes": round(layer.memory_seconds * level.bytes_per_second) if level else 0,
            "level": level and level.name,
            "roof_bytes_per_second": level and level.bytes_per_second,
            "memory_seconds": layer.memory_seconds,
        }
    roof = ceilings.ops_per_second.get(layer.precision)
    # The bound may assume Winograd's algorithm, so cap the operations at what the roof allows in that time.
    max_ops = round(roof * layer.bound_seconds) if roof and layer.bound_seconds else direct_ops
    moved = causes.traffic(layer.weight_bytes, layer.activation_bytes, all_weight_bytes, ceilings)
    if layer.estimate_seconds is None and layer.bound_seconds:  # the bound may assume more cache hits
        moved["memory_seconds"] = min(moved.get("memory_seconds", 0.0), layer.bound_seconds)
        if level := next((each for each in ceilings.levels if each.name == layer.limit), None):
            moved |= {"level": level.name, "roof_bytes_per_second": level.bytes_per_second}
    return {"executed_ops": min(direct_ops, max_ops), "roof_ops_per_second": roof, **moved}


def _evidence_estimator(graph: Graph, device: Device) -> Callable[[PredictedLayer], dict[str, Any]]:
    """Returns a function that estimates a layer's overhead, layout, transfer and tile evidence.

    It predicts the same small networks that a measured diagnosis would time. The cost model's fitted terms
    are not enough: their sum is right, but the cost of badly filled tiles may be in any of them.
    """
    by_name = {layer.name: layer for layer in graph.layers}

    @cache
    def overhead_seconds(kind: str) -> float:
        chain = probes.graph_of(probes.overhead_chain(kind))
        return (device.predict(chain).estimate_seconds or 0) / probes.CHAIN_LENGTH

    @cache
    def working_seconds(problem: Problem) -> float | None:
        network = probes.single_layer_graph(problem)
        products = [layer for layer in device.predict(network).layers if layer.ops] if network else []
        return sum((each.estimate_seconds or 0) - each.terms.get("overhead", 0) for each in products)

    def evidence(layer: PredictedLayer) -> dict[str, Any]:
        works = [work for name in layer.layers if name in by_name for work in by_name[name].work]
        problems = [replace(work.problem, epilogue=None) for work in works if work.problem.macs]
        chain_overhead_seconds = overhead_seconds(layer.kind) if layer.kind in probes.CHAIN_NAMES else 0.0
        return {
            "overhead_seconds": max(chain_overhead_seconds, layer.terms.get("overhead", 0.0)),
            "conversion_seconds": layer.terms.get("layout", 0.0),
            "transfer_seconds": layer.terms.get("transfer", 0.0),
            **probes.tile_evidence(problems, working_seconds),
        }

    return evidence


def _diagnose_overlay(
    prediction: Prediction, graph: Graph, device: OverlayDevice, peers: Sequence[Prediction]
) -> Diagnosis:
    work = workload(graph, device.design)
    engine = shared_engine(work, device.design, device.platform)
    timed = [layer for layer in prediction.layers if not layer.on_host]
    steps = [_overlay_step(layer, call, device) for layer, call in zip(timed, engine.calls, strict=True)]
    warnings = list(prediction.warnings)
    if host_operators := ", ".join(sorted({node.operator for node in prediction.uncovered})):
        warnings.append(f"Left out, as the host's work is not timed: {host_operators}")
    warnings += map(_left_out_warning, prediction.uncounted)
    copied = prediction.model_dump(include={"bound_basis", "notes"})
    diagnosis = causes.diagnosis_of(prediction, steps, basis="estimated", warnings=warnings, **copied)
    others = [Alternative(p, p.estimate_seconds, "estimated") for p in peers if p.estimate_seconds]
    remedies = list(causes.remedies_from(diagnosis, others))
    for name, design in _larger_designs(device.design, engine.weight_words):
        seconds = shared_engine(work, design, device.platform).seconds
        remedies.append(remedy("design", name, engine.seconds, seconds, "estimated"))
    return diagnosis.model_copy(update={"remedies": sorted(remedies, key=lambda each: each.seconds)})


def _overlay_step(layer: PredictedLayer, call: Call, device: OverlayDevice) -> Step:
    assert layer.estimate_seconds and layer.bound_seconds and layer.limit
    level, bytes_per_second, _ = min(device.ceilings.levels, key=lambda each: each.bytes_per_second)
    terms = dict(layer.terms)
    # A bound above the compute time already includes some stalls, which must not count again as losses.
    stall_seconds_in_bound = layer.bound_seconds - terms["compute"]
    for name in ("reloads",) * (layer.limit == "reloads") + ("stream", "reloads", "lanes", "overhead"):
        taken = min(stall_seconds_in_bound, terms[name])
        terms[name], stall_seconds_in_bound = terms[name] - taken, stall_seconds_in_bound - taken
    losses = [
        Loss(cause="lanes", seconds=terms["lanes"]),
        Loss(cause="reloads", seconds=terms["reloads"]),
        Loss(cause="memory", level=level, seconds=terms["stream"]),
        Loss(cause="overhead", seconds=terms["overhead"]),
    ]
    # The input and output streams run in parallel, but share DRAM's bandwidth.
    stream_bytes, ops = (call.sent_bytes, call.received_bytes), 2 * call.product.macs
    moved_bytes = sum(stream_bytes) if level == "DRAM" else max(stream_bytes)
    evidence = Evidence(
        ops=ops,
        executed_ops=ops,
        roof_ops_per_second=ops / terms["compute"],
        moved_bytes=moved_bytes,
        level=level,
        roof_bytes_per_second=bytes_per_second,
        memory_seconds=moved_bytes / bytes_per_second,
        overhead_seconds=layer.terms["overhead"],
        tile_fill=min(call.product.least_cycles(device.design) / call.busy_cycles, 1),
        reloaded_bytes=call.reloaded_bytes,
    )
    bound = Bound(layer.bound_seconds, layer.limit)
    return Step(layer.name, layer.kind, layer.shape, layer.estimate_seconds, bound, evidence, losses)


def _larger_designs(design: Design, weight_words: int) -> Iterator[tuple[str, Design]]:
    """Yields each valid design that enlarges one parameter of this one, with a name for the change."""
    sizes = {name: 2 * getattr(design, name) for name in ("pe", "simd", "stream_bits")}
    if weight_words > design.weight_words:
        sizes["weight_words"] = 1 << (weight_words - 1).bit_length()
    for name, size in sizes.items():
        with suppress(ValueError):
            yield f"{name} = {size}", replace(design, **{name: size})


def diagnose_generation(
    model: LanguageModel, device: Device, found: Generation, other_backends: Sequence[Device] = ()
) -> DiagnosedGeneration:
    """Finds what would shorten each phase of a language model. `other_backends` are on the same CPUs."""
    stored, batch, context = model.architecture, found.batch, found.context
    # A checkpoint's quantization blocks and output head may differ from the standard format of that name.
    as_stored = (found.precision, found.memory.weight_bytes) == (stored.precision, stored.weight_bytes)
    precision = None if as_stored else found.precision
    weight_bits = (stored.storage.main if as_stored else FORMATS[found.precision]).weight_bits
    offered = [name for name in _LLM_PRECISIONS if FORMATS[name].runs_networks or name in device.precisions]
    narrower = [name for name in offered if FORMATS[name].weight_bits < weight_bits]
    retypings = [(device, name) for name in narrower]
    retypings += [(other, name) for other in other_backends for name in (found.precision, *narrower)]
    alternatives: list[tuple[Change, Generation]] = [
        ("precision", generation_of(model, each, name, batch, context)) for each, name in retypings
    ]
    alternatives.append(("batch", generation_of(model, device, precision, BATCH_FACTOR * batch, context)))
    if context > 1:
        alternatives.append(("context", generation_of(model, device, precision, batch, context // 2)))
    # A change that would no longer fit in memory is no remedy.
    alternatives = [
        (change, other)
        for change, other in alternatives
        if other.memory.fits is not False or (change != "batch" and not found.memory.fits)
    ]
    prefill, decode = (_phase_remedies(found, name, alternatives) for name in ("prefill", "decode"))
    return DiagnosedGeneration(**dict(found), prefill_remedies=prefill, decode_remedies=decode)


def _phase_remedies(
    found: Generation, phase_name: str, alternatives: Sequence[tuple[Change, Generation]]
) -> list[Remedy]:
    """Ranks the changes for the phase called `phase_name`. Bounds are compared only with bounds."""
    phase: Phase = getattr(found, phase_name)
    if not (before := phase.estimate_seconds or phase.bound_seconds):
        return []
    is_datasheet_bound = not phase.estimate_seconds and phase.bound_basis == "datasheet"
    basis: Basis = "datasheet" if is_datasheet_bound else "estimated"
    retyped, remedies = [], []
    for change, other in alternatives:
        other_phase: Phase = getattr(other, phase_name)
        after = other_phase.estimate_seconds if phase.estimate_seconds else other_phase.bound_seconds
        if not (after and other_phase.bound_seconds):
            continue
        if change == "batch":  # a larger batch may be priced as another kernel class, but is never quicker
            after = max(after, before) / BATCH_FACTOR
        if change == "precision":
            retyped.append(Alternative(other, after, basis))
        else:
            remedies.append(remedy(change, getattr(other, change), before, after, basis))
    if phase.bound_seconds:
        remedies.append(remedy("bandwidth", "2x", before, before - _seconds_saved(phase, 1, 2), basis))
        remedies.append(remedy("compute", "2x", before, before - _seconds_saved(phase, 2, 1), basis))
    remedies[:0] = causes.precision_remedies(Alternative(found, before, basis), retyped)
    return sorted(remedies, key=lambda each: -each.speedup)


def _seconds_saved(phase: Phase, compute_factor: float, bandwidth_factor: float) -> float:
    """Returns the time saved if the two roofs grew by these factors. Each part shrinks as its bound does."""
    saved = 0.0
    for part in phase.parts:
        if part.bound_seconds:
            after = max(
                (part.compute_seconds or 0) / compute_factor, (part.memory_seconds or 0) / bandwidth_factor
            )
            saved += (part.estimate_seconds or part.bound_seconds) * (1 - after / part.bound_seconds)
    return saved
