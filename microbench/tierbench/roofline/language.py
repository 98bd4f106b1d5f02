"""Predicts a language model's time to the first token, its decode rate and its memory on a device.

The model's graph has attention as an exporter writes it, with copies of the KV cache and products over masked
positions. A good runtime avoids both, so the bound is counted from the architecture instead. It reads each
weight and cached value once, and skips masked positions.
"""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any, NamedTuple, TypeAlias

from tierbench.errors import summary_of
from tierbench.graph import Graph
from tierbench.models.decoders import Architecture
from tierbench.models.decoders.architecture import half_type
from tierbench.results import Basis
from tierbench.results.predictions import (
    FoldedLayer,
    Generation,
    Limit,
    MemoryFit,
    Part,
    PartName,
    Phase,
    PredictedLayer,
)
from tierbench.roofline.bound import Demand, bound
from tierbench.roofline.datasheet import DatasheetDevice
from tierbench.roofline.device import Device
from tierbench.roofline.profile import ROOFS_ONLY, ProfiledDevice, no_roof_for
from tierbench_kernels.precision import FLOATS, FORMATS, NETWORK_PRECISIONS, SMALL_FLOATS, Precision

RoofDevice: TypeAlias = ProfiledDevice | DatasheetDevice
_BLOCK = re.compile(r"block\d+/")
_CACHE_MULTIPLE = 64  # caches hardly help once the weights are this many times their size
_FEWEST_BLOCKS = 2
_OVERLAY_REFUSAL = (
    "the overlay leaves attention and the KV cache to its host; "
    "for its share of one pass, give --dim sequence=1 --dim past=N"
)


class Pass(NamedTuple):
    """One forward pass, which processes the last `new` tokens of each sequence's `context` tokens."""

    new: int
    context: int
    batch: int
    precision: str
    kv_precision: str

    @property
    def dims(self) -> dict[str, int]:
        past = self.context - self.new
        return {"sequence": self.new} | ({"past": past} if past else {})


@dataclass(frozen=True)
class LanguageModel:
    name: str
    architecture: Architecture
    graph_of: Callable[[Pass, int], Graph]  # builds a pass's graph with only this many blocks


def generation_of(
    model: LanguageModel, device: Device, precision: str | None, batch: int, context: int
) -> Generation:
    """Predicts prefill and decode. If `precision` is None, the stored one is used where the device has it."""
    architecture, notes = model.architecture, list(model.architecture.notes)
    profile = device if isinstance(device, ProfiledDevice) else None
    known = profile.precisions if profile else []
    if precision is None and known and architecture.precision in NETWORK_PRECISIONS.keys() - known:
        precision = "fp32" if "fp32" in known else known[0]
        notes.append(
            f"{device.name} has no {architecture.precision}, so the weights are taken as {precision}"
        )
    if precision is not None:
        architecture = architecture.converted(precision)
        notes += [note for note in architecture.notes if note not in notes]
    model, precision = replace(model, architecture=architecture), architecture.precision
    has_cost_model = bool(profile and profile.cost_models) and precision in NETWORK_PRECISIONS
    if has_cost_model and architecture.storage.head.name in FLOATS and precision not in FLOATS:
        notes.append("its output head is in floats, but the estimate prices it as integers")
    if profile:
        notes += profile.kit_notes(precision if precision in NETWORK_PRECISIONS else "fp32")
    decode = Pass(1, context, batch, precision, _kv_precision(architecture, has_cost_model))
    if isinstance(device, RoofDevice):
        refusal = _refusal(model, device, context)
        outcome = {"status": "unsupported", "reason": refusal} if refusal else _phases(model, device, decode)
    else:
        outcome = {"status": "unsupported", "reason": _OVERLAY_REFUSAL}
    return Generation(
        model=model.name,
        device=device.name,
        backend=profile.backend if profile else None,
        threads=profile.threads if profile and not profile.on_accelerator else None,
        precision=precision,
        batch=batch,
        context=context,
        longest_context=architecture.longest_context,
        memory=_memory_fit(architecture, decode, device.memory_bytes),
        notes=notes,
    ).model_copy(update=outcome)


def _phases(model: LanguageModel, device: RoofDevice, decode: Pass) -> dict[str, Any]:
    """Returns the fields of a `Generation` for prefill, decode and the status."""
    architecture, phases, reason = model.architecture, {}, None
    basis = device.basis if isinstance(device, ProfiledDevice) else "datasheet"
    warnings = list(_warnings(model, device, decode.context))
    for name, work in (("prefill", decode._replace(new=decode.context)), ("decode", decode)):
        estimate = _estimate_pass(model, work, device)
        phases[name] = _phase(work, _bounded_parts(architecture, work, device), basis, estimate)
        warnings += estimate.warnings
        reason = reason or estimate.reason
    if isinstance(device, ProfiledDevice) and not phases["decode"].bound_seconds:
        lacking = _arithmetic(architecture.storage.main, architecture, device)
        reason = f"no bound, as {device.missing_roof(lacking)}"
    has_time = any(each.bound_seconds or each.estimate_seconds for each in phases.values())
    status = "ok" if has_time else "unsupported"
    return {**phases, "status": status, "reason": reason, "warnings": list(dict.fromkeys(warnings))}


def _kv_precision(model: Architecture, has_cost_model: bool) -> str:
    if has_cost_model:  # a cost model prices the graph, whose attention is in fp32 beside integer weights
        return model.precision if model.precision in FLOATS else "fp32"
    if model.precision not in NETWORK_PRECISIONS:  # such formats have activations of 16 bits or fewer
        return model.storage.kv_cache or half_type(model.dtype)
    floats = model.precision if model.precision in FLOATS else model.dtype or model.storage.floats
    return model.storage.kv_cache or floats


def _refusal(model: LanguageModel, device: RoofDevice, context: int) -> str | None:
    architecture, longest = model.architecture, model.architecture.longest_context
    if architecture.family == "gpt2" and context > longest:
        return f"{model.name} has position embeddings for only {longest:,} tokens; give a shorter --context"
    if architecture.storage.unknown:
        return architecture.storage.unknown
    arithmetic = _arithmetic(architecture.storage.main, architecture, device)
    if isinstance(device, DatasheetDevice):
        return device.refusal(arithmetic)
    return None if arithmetic in NETWORK_PRECISIONS or device.peak(arithmetic) else no_roof_for(arithmetic)


def _warnings(model: LanguageModel, device: RoofDevice, context: int) -> Iterator[str]:
    stored, longest = model.architecture.storage.main, model.architecture.longest_context
    if context > longest:
        yield f"{model.name} was made for at most {longest:,} tokens, and {context:,} is past that"
    if isinstance(device, DatasheetDevice):
        if stored.arithmetic not in device.sheet.peaks:
            runs_as = device.arithmetic(_arithmetic(stored, model.architecture, device))
            yield f"{device.name} has no peak for {stored.name}, which runs as {runs_as}"
        if device.sheet.bandwidth is None:
            yield f"{device.name} has no known bandwidth, so the bound counts compute alone"


def _bounded_parts(model: Architecture, work: Pass, device: RoofDevice) -> list[Part]:
    """Returns the bounds of the weight products and of attention, or [] if a roof is missing."""
    main_peak = device.peak(_arithmetic(model.storage.main, model, device))
    if main_peak is None or not device.ceilings.levels:
        return []

    def compute_seconds(ops: int, stored: Precision) -> float:
        return ops / (device.peak(_arithmetic(stored, model, device)) or main_peak)

    def memory_seconds(moved_bytes: int) -> float | None:
        least = bound(Demand("", 0, moved_bytes, 0), device.ceilings)
        return least.seconds if least and math.isfinite(device.ceilings.levels[-1].bytes_per_second) else None

    matrices = [
        (2 * work.batch * work.new * count * linear.features * linear.width, stored)
        for stored, linear, count in model.block_matrices()
    ]
    matrices.append((2 * work.batch * model.vocabulary * model.hidden, model.storage.head))
    product_ops, product_seconds = sum(ops for ops, _ in matrices), sum(starmap(compute_seconds, matrices))
    weight_bytes = model.block_bytes + model.head_bytes
    weight_seconds = memory_seconds(weight_bytes)
    products = _part("weight products", "weights", product_ops, product_seconds, weight_bytes, weight_seconds)

    past = work.context - work.new
    pairs = sum(
        _attention_pairs(work.context, window) - _attention_pairs(past, window) for window in model.windows
    )
    attention_ops = 4 * work.batch * pairs * model.heads * model.head_size
    attention_seconds = compute_seconds(attention_ops, FORMATS[work.kv_precision])
    kv_bytes = work.batch * model.kv_bytes(work.context, work.kv_precision)
    kv_seconds = memory_seconds(kv_bytes)
    if products.limit == "weights":  # the weights have filled the caches already
        kv_seconds = (memory_seconds(weight_bytes + kv_bytes) or 0) - (weight_seconds or 0)
    return [products, _part("attention", "KV cache", attention_ops, attention_seconds, kv_bytes, kv_seconds)]


def _arithmetic(stored: Precision, model: Architecture, device: RoofDevice) -> str:
    """Returns the arithmetic in which the device multiplies a stored format.

    A runtime that must dequantize weights chooses the fastest float type, for the rest of the model too.
    On a processor, or a device without floats, it may instead round the activations to int8.
    """
    arithmetic, choices = stored.arithmetic, [half_type(model.dtype), "fp16", "bf16"]
    if isinstance(device, DatasheetDevice):
        is_native = arithmetic not in SMALL_FLOATS or arithmetic in device.sheet.peaks
        may_round = device.sheet.kind == "cpu" or device.sheet.peaks.keys().isdisjoint(FLOATS)
    elif device.on_accelerator:  # it may have an arithmetic that beats fp32, though no roof is known for it
        is_native, may_round = True, False
    else:
        is_native, may_round = arithmetic in NETWORK_PRECISIONS, True
        choices = [*FLOATS]
    if (
        is_native
        and (arithmetic not in FLOATS or model.precision in NETWORK_PRECISIONS)
        and not stored.weight_only
    ):
        return arithmetic
    if may_round and stored.weights.name not in (*FLOATS, "fp8"):
        choices.append("int8")
    return max(choices, key=lambda name: device.peak(name) or 0)


def _attention_pairs(tokens: int, window: int | None) -> int:
    """Returns how many query-key pairs causal attention computes, with a sliding `window` if given."""
    growing = min(tokens, window or tokens)
    return growing * (growing + 1) // 2 + (tokens - growing) * growing


def _part(
    name: PartName,
    memory_limit: Limit,
    ops: int,
    compute_seconds: float,
    moved_bytes: int,
    memory_seconds: float | None,
) -> Part:
    return Part(
        name=name,
        ops=ops,
        moved_bytes=moved_bytes,
        compute_seconds=compute_seconds,
        memory_seconds=memory_seconds,
        bound_seconds=max(compute_seconds, memory_seconds or 0),
        limit=memory_limit if (memory_seconds or 0) > compute_seconds else "compute",
    )


class PassEstimate(NamedTuple):
    seconds: float | None = None
    interval_seconds: tuple[float, float] | None = None
    layers: tuple[FoldedLayer, ...] = ()
    warnings: tuple[str, ...] = ()
    reason: str | None = None


def _estimate_pass(model: LanguageModel, work: Pass, device: RoofDevice) -> PassEstimate:
    """Predicts the graph of a few blocks, and scales their time to all of them."""
    architecture = model.architecture
    if not device.is_calibrated:
        return PassEstimate(reason=ROOFS_ONLY)
    if work.precision not in NETWORK_PRECISIONS:
        nearest = "int4-int8" if architecture.storage.main.weight_bits <= 4 else "int8"
        cause = f"no calibration covers {work.precision}"
        return PassEstimate(reason=f"no estimate, as {cause}; the nearest is --precision {nearest}")
    blocks = _blocks_to_estimate(architecture, device)
    graph = model.graph_of(work, blocks)
    prediction = device.predict(graph)
    if not prediction.estimate_seconds:
        return PassEstimate(reason=prediction.reason)
    parts = _part_by_layer(graph)
    if missed := [node for node in prediction.uncovered if parts.get(node.name) == "weight products"]:
        return PassEstimate(reason=f"no estimate, as {missed[0].reason}")
    steps_by_name: dict[str, list[PredictedLayer]] = defaultdict(list)
    for layer in prediction.layers:
        if layer.estimate_seconds:
            steps_by_name[_BLOCK.sub("block*/", layer.name)].append(layer)
    layers = []
    for name, steps in steps_by_name.items():
        scale = architecture.blocks / blocks if "block*/" in name else 1
        layers.append(
            FoldedLayer(
                name=name,
                shape=steps[0].shape,
                part=next((parts[each] for each in steps[0].layers if each in parts), "other layers"),
                calls=round(scale * len(steps)),
                estimate_seconds=scale * sum(step.estimate_seconds or 0 for step in steps),
            )
        )
    seconds = sum(layer.estimate_seconds for layer in layers) or prediction.estimate_seconds
    scale, interval = seconds / prediction.estimate_seconds, prediction.interval_seconds
    # Use the summaries, so that the warnings of several context lengths merge into one.
    warnings = list(map(summary_of, prediction.warnings))
    if lacking := ", ".join(sorted({node.operator for node in prediction.uncovered})):
        warnings.append(f"the estimate leaves out {lacking}, as the calibration had nothing like them")
    return PassEstimate(
        seconds, interval and (scale * interval[0], scale * interval[1]), tuple(layers), tuple(warnings)
    )


def _part_by_layer(graph: Graph) -> dict[str, PartName]:
    """Assigns layers to "attention" or "weight products", and omits the rest.

    Attention spans from after the rotary embedding to the weighted sum of values.
    """
    parts: dict[str, PartName] = {}
    in_attention = False
    for layer in reversed(graph.layers):
        if layer.matrices or "/rotated" in layer.name or layer.name.endswith("_bias"):
            in_attention = False
        in_attention = in_attention or layer.name.endswith("/attention/context")
        if layer.matrices or in_attention:
            parts[layer.name] = "attention" if in_attention else "weight products"
    return parts


def _blocks_to_estimate(model: Architecture, device: RoofDevice) -> int:
    """Returns how many blocks to estimate.

    A few suffice if all are alike and those few far exceed the caches.
    """
    if isinstance(device, DatasheetDevice) or len(set(model.windows)) > 1:
        return model.blocks
    cache_bytes, block_bytes = device.ceilings.cache_bytes, model.block_bytes / model.blocks
    return min(model.blocks, max(_FEWEST_BLOCKS, math.ceil(_CACHE_MULTIPLE * cache_bytes / block_bytes)))


def _phase(work: Pass, parts: list[Part], basis: Basis, estimate: PassEstimate) -> Phase:
    by_limit = {
        part.limit: sum(p.bound_seconds or 0 for p in parts if p.limit == part.limit) for part in parts
    }
    bound_seconds, tokens = sum(by_limit.values()) or None, work.batch * work.new
    if estimate.layers:
        parts = [
            *(parts or [Part(name="weight products"), Part(name="attention")]),
            Part(name="other layers"),
        ]
        spent = [sum(each.estimate_seconds for each in estimate.layers if each.part == p.name) for p in parts]
        parts = [p.model_copy(update={"estimate_seconds": s}) for p, s in zip(parts, spent, strict=True)]
    least = bound_seconds or 0
    seconds, interval = estimate.seconds and max(estimate.seconds, least), estimate.interval_seconds
    return Phase(
        bound_seconds=bound_seconds,
        bound_basis=basis if bound_seconds else None,
        bound_tokens_per_second=bound_seconds and tokens / bound_seconds,
        limit=max(by_limit, key=by_limit.__getitem__, default=None),
        estimate_seconds=seconds,
        interval_seconds=interval and (max(interval[0], least), max(interval[1], least)),
        estimate_basis="estimated" if seconds else None,
        estimate_tokens_per_second=seconds and tokens / seconds,
        parts=parts,
        layers=list(estimate.layers),
    )


def _memory_fit(model: Architecture, work: Pass, device_bytes: int | None) -> MemoryFit:
    weight_bytes = model.weight_bytes

    def kv_bytes(context: int) -> int:
        return work.batch * model.kv_bytes(context, work.kv_precision)

    fits = longest = None
    if device_bytes is not None and not model.storage.unknown:
        fits = weight_bytes + kv_bytes(work.context) <= device_bytes
        longest = bisect_right(range(1, model.longest_context + 1), device_bytes - weight_bytes, key=kv_bytes)
    return MemoryFit(
        weight_bytes=weight_bytes,
        kv_bytes=kv_bytes(work.context),
        kv_precision=work.kv_precision,
        device_bytes=device_bytes,
        fits=fits,
        longest_context=longest,
    )
