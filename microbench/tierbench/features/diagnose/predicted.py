"""Diagnoses a prediction: a device's estimate or bound, or the FPGA overlay's cycle model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from tierbench.features.diagnose.causes import (
    Step,
    calculated_basis,
    diagnosis_of,
    main_cause,
    merged,
    remedies_from,
    remedy,
    thread_evidence,
    traffic,
    with_remedies,
)
from tierbench.features.diagnose.document import DiagnosedLayer, Diagnosis, Evidence, Loss
from tierbench.features.diagnose.probes import (
    CHAIN_LENGTH,
    CHAIN_NAMES,
    chain,
    graph_of,
    lone_graph,
    tile_evidence,
)
from tierbench.graph import Graph
from tierbench.results import Basis
from tierbench.results.predictions import Case, PredictedLayer, Prediction
from tierbench.roofline.bound import Bound, Ceilings
from tierbench.roofline.device import Device
from tierbench.roofline.overlay import Call, OverlayDevice, shared_engine, workload
from tierbench_kernels.backends.fpga.design import Design
from tierbench_kernels.problem import Problem

_BOUND_ONLY = "A bound knows nothing of call overhead, tiles, layouts or threads, so it cannot blame them."


def diagnose_prediction(
    prediction: Prediction,
    graph: Graph,
    device: Device,
    peers: Sequence[Prediction],
) -> Diagnosis:
    """`peers` predict the same model and device with other settings. Bounds are compared only with bounds."""
    assert prediction.bound_basis
    estimated = _is_estimated(prediction)
    alike = [peer for peer in peers if peer.bound_seconds and (_is_estimated(peer) or not estimated)]
    matched_fields = ("backend", "digest", "retyped")
    one_thread = next(
        (
            {layer.name: layer for layer in peer.layers}
            for peer in alike
            if estimated and peer.threads == 1 != prediction.threads
            if all(getattr(peer, name) == getattr(prediction, name) for name in matched_fields)
        ),
        {},
    )
    weight_bytes = sum(layer.weight_bytes for layer in prediction.layers) - graph.repeated_weight_bytes
    evidence_of, steps = _evidence_estimator(graph, device), []
    for layer in prediction.layers:
        if seconds := layer.estimate_seconds if estimated else layer.bound_seconds:
            bound = Bound(layer.bound_seconds, layer.limit) if layer.bound_seconds and layer.limit else None
            evidence = Evidence(
                ops=layer.ops,
                **_roof_evidence(layer, weight_bytes, device.ceilings),
                **(evidence_of(layer) if estimated else {}),
                **_scaling(layer, one_thread.get(layer.name), prediction.threads or 1),
            )
            steps.append(Step(layer.name, layer.kind, layer.shape, seconds, bound, evidence))
    basis: Basis = "estimated" if estimated else prediction.bound_basis
    left_out = [
        f"Left out: {n.name} ({n.operator}): {n.reason}" for n in prediction.uncovered or prediction.uncounted
    ]
    diagnosis = diagnosis_of(
        prediction,
        steps,
        basis=basis,
        bound_basis=prediction.bound_basis,
        bound_only=not estimated,
        warnings=[*prediction.warnings, *left_out],
        notes=[*prediction.notes, *([] if estimated else filter(None, [_BOUND_ONLY, prediction.reason]))],
    )
    times = ((peer, peer.estimate_seconds if estimated else peer.bound_seconds) for peer in alike)
    remedy_basis = calculated_basis(diagnosis)
    return with_remedies(diagnosis, [(peer, seconds, remedy_basis) for peer, seconds in times if seconds])


def _is_estimated(prediction: Prediction) -> bool:
    """Says whether any layer has its own estimate. A calibrated datasheet estimates only the total."""
    return any(layer.estimate_seconds for layer in prediction.layers)


def _roof_evidence(layer: PredictedLayer, all_weight_bytes: int, ceilings: Ceilings) -> dict[str, Any]:
    if layer.compute_seconds is not None and layer.memory_seconds is not None:
        level = next((each for each in ceilings.levels if math.isfinite(each.bytes_per_second)), None)
        # In fp32, the bound may assume Winograd's algorithm, which executes fewer operations.
        fp32_ops = round(ceilings.ops_per_second.get("fp32", 0) * layer.compute_seconds)
        executed_ops = (layer.precision == "fp32" and min(fp32_ops, layer.ops)) or layer.ops
        return {
            "executed_ops": executed_ops,
            "roof_ops_per_second": executed_ops / layer.compute_seconds if layer.compute_seconds else None,
            "moved_bytes": round(layer.memory_seconds * level.bytes_per_second) if level else 0,
            "level": level and level.name,
            "roof_bytes_per_second": level and level.bytes_per_second,
            "memory_seconds": layer.memory_seconds,
        }
    roof = ceilings.ops_per_second.get(layer.precision)
    # An algorithm such as Winograd's executes no more than its bound has time for.
    allowed = round(roof * layer.bound_seconds) if roof and layer.bound_seconds else layer.ops
    moved = traffic(layer.weight_bytes, layer.activation_bytes, all_weight_bytes, ceilings)
    if layer.estimate_seconds is None and layer.bound_seconds:  # a bound may keep more in the caches
        moved["memory_seconds"] = min(moved.get("memory_seconds", 0.0), layer.bound_seconds)
        if level := next((each for each in ceilings.levels if each.name == layer.limit), None):
            moved |= {"level": level.name, "roof_bytes_per_second": level.bytes_per_second}
    return {"executed_ops": min(layer.ops, allowed), "roof_ops_per_second": roof, **moved}


def _evidence_estimator(graph: Graph, device: Device) -> Callable[[PredictedLayer], dict[str, Any]]:
    """Returns a function that gets a layer's evidence by predicting what a measured diagnosis would time.

    The fitted terms are not enough: their sum is right, but any of them may hold the cost of a ragged shape.
    """
    by_name = {layer.name: layer for layer in graph.layers}

    @cache
    def overhead_seconds(kind: str) -> float:
        return (device.predict(graph_of(chain(kind))).estimate_seconds or 0) / CHAIN_LENGTH

    @cache
    def working_seconds(problem: Problem) -> float | None:
        lone = lone_graph(problem)
        products = [layer for layer in device.predict(lone).layers if layer.ops] if lone else []
        return sum((each.estimate_seconds or 0) - each.terms.get("overhead", 0) for each in products)

    def evidence(layer: PredictedLayer) -> dict[str, Any]:
        works = [work for name in layer.layers if name in by_name for work in by_name[name].work]
        problems = [replace(work.problem, epilogue=None) for work in works if work.problem.macs]
        chained = overhead_seconds(layer.kind) if layer.kind in CHAIN_NAMES else 0.0
        return {
            "overhead_seconds": max(chained, layer.terms.get("overhead", 0.0)),
            "conversion_seconds": layer.terms.get("layout", 0.0),
            "transfer_seconds": layer.terms.get("transfer", 0.0),
            **tile_evidence(problems, working_seconds),
        }

    return evidence


def _scaling(layer: PredictedLayer, serial: PredictedLayer | None, threads: int) -> dict[str, Any]:
    if not (serial and serial.estimate_seconds):
        return {}
    return thread_evidence(serial.estimate_seconds, serial.bound_seconds, layer.bound_seconds, threads)


def diagnose_overlay(
    prediction: Prediction, graph: Graph, device: OverlayDevice, peers: Sequence[Prediction]
) -> Diagnosis:
    """`peers` predict the same model on the same engine, in other precisions and batches."""
    assert prediction.bound_basis
    work = workload(graph, device.design)
    found = shared_engine(work, device.design, device.platform)
    timed = [layer for layer in prediction.layers if not layer.on_host]
    layers = [_diagnose_overlay_layer(*pair, device) for pair in zip(timed, found.calls, strict=True)]
    losses = merged(loss for layer in layers for loss in layer.losses)
    verdict = main_cause([Bound(each.bound_seconds, each.limit) for each in layers if each.limit], losses)
    hosted = ", ".join(sorted({node.operator for node in prediction.uncovered}))
    left_out = [f"Left out, as the host's work is not timed: {hosted}"] if hosted else []
    left_out += [f"Left out: {node.name} ({node.operator}): {node.reason}" for node in prediction.uncounted]
    diagnosis = Diagnosis(
        **prediction.model_dump(include={*Case.model_fields, "bound_seconds", "bound_basis", "notes"}),
        basis="estimated",
        seconds=found.seconds,
        cause=verdict.cause,
        level=verdict.level,
        cause_seconds=verdict.seconds,
        losses=losses,
        layers=sorted(layers, key=lambda layer: -layer.lost_seconds),
        warnings=[*prediction.warnings, *left_out],
    )
    remedies = [
        *remedies_from(
            diagnosis, [(p, p.estimate_seconds, "estimated") for p in peers if p.estimate_seconds]
        ),
        *(
            remedy(
                diagnosis, "design", name, shared_engine(work, other, device.platform).seconds, "estimated"
            )
            for name, other in _upgrades(device.design, found.weight_words)
        ),
    ]
    return diagnosis.model_copy(update={"remedies": sorted(remedies, key=lambda each: each.seconds)})


def _diagnose_overlay_layer(layer: PredictedLayer, call: Call, device: OverlayDevice) -> DiagnosedLayer:
    assert layer.estimate_seconds and layer.bound_seconds and layer.limit
    level, bytes_per_second, _ = min(device.ceilings.levels, key=lambda each: each.bytes_per_second)
    terms = dict(layer.terms)
    # A bound above the compute time already includes some stalls, which must not count again as losses.
    counted = layer.bound_seconds - terms["compute"]
    for name in ("reloads",) * (layer.limit == "reloads") + ("stream", "reloads", "lanes", "overhead"):
        taken = min(counted, terms[name])
        terms[name], counted = terms[name] - taken, counted - taken
    losses = merged(
        [
            Loss(cause="lanes", seconds=terms["lanes"]),
            Loss(cause="reloads", seconds=terms["reloads"]),
            Loss(cause="memory", level=level, seconds=terms["stream"]),
            Loss(cause="overhead", seconds=terms["overhead"]),
        ]
    )
    verdict, product = main_cause([Bound(layer.bound_seconds, layer.limit)], losses), call.product
    # The input and output streams run in parallel, but share DRAM's bandwidth.
    both = call.sent_bytes, call.received_bytes
    moved_bytes = sum(both) if level == "DRAM" else max(both)
    return DiagnosedLayer(
        **layer.model_dump(include={"name", "kind", "shape", "bound_seconds", "limit"}),
        seconds=layer.estimate_seconds,
        lost_seconds=layer.estimate_seconds - layer.bound_seconds,
        cause=verdict.cause,
        level=verdict.level,
        losses=losses,
        evidence=Evidence(
            ops=2 * product.macs,
            executed_ops=2 * product.macs,
            roof_ops_per_second=2 * product.macs / terms["compute"],
            moved_bytes=moved_bytes,
            level=level,
            roof_bytes_per_second=bytes_per_second,
            memory_seconds=moved_bytes / bytes_per_second,
            overhead_seconds=layer.terms["overhead"],
            tile_fill=min(product.least_cycles(device.design) / call.busy_cycles, 1),
            reloaded_bytes=call.reloaded_bytes,
        ),
    )


def _upgrades(design: Design, weight_words: int) -> Iterator[tuple[str, Design]]:
    """Yields each valid design that enlarges one parameter of this one, with a name for the change."""
    sizes = {name: 2 * getattr(design, name) for name in ("pe", "simd", "stream_bits")}
    if weight_words > design.weight_words:
        sizes["weight_words"] = 1 << (weight_words - 1).bit_length()
    for name, size in sizes.items():
        try:
            yield f"{name} = {size}", replace(design, **{name: size})
        except ValueError:
            continue
