"""A language model on a device: its time to the first token, its decode rate, and its memory.

A graph spells attention as an export does, with copies of the KV cache and products over masked positions.
A good runtime avoids both, so the bound charges each weight and cached value once, and no masked position.
"""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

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
from tierbench.roofline.datasheet import arithmetic_for
from tierbench.roofline.demands import wider_precisions
from tierbench.roofline.devices.kinds import (
    DatasheetDevice,
    Device,
    ProfiledDevice,
    memory_bytes,
    no_roof_for,
)
from tierbench_kernels.precision import FLOATS, FORMATS, PRECISIONS, SMALL_FLOATS, Precision

_BLOCK = re.compile(r"block\d+/")
_CACHE_MULTIPLE = 64  # blocks with so many times the caches' bytes gain next to nothing from them
_FEWEST_BLOCKS = 2
_BOUND_ONLY = "roofs give a bound only; for an estimate, run `tierbench calibrate -o FILE` on that machine"
_ON_OVERLAY = (
    "the overlay leaves attention and the KV cache to its host; "
    "for its share of one pass, give --dim sequence=1 --dim past=N"
)


class Pass(NamedTuple):
    """`new` tokens of each sequence, which are the last of its `context`."""

    new: int
    context: int
    batch: int
    precision: str
    kv_precision: str

    @property
    def dims(self) -> dict[str, int]:
        past = self.context - self.new
        return {"sequence": self.new} | ({"past": past} if past else {})


def bounded_parts(model: Architecture, work: Pass, device: ProfiledDevice | DatasheetDevice) -> list[Part]:
    """The weight products and attention; or nothing, for want of a roof."""
    peak = peak_for(_arithmetic(model.storage.main, model, device), device)
    if peak is None or (isinstance(device, ProfiledDevice) and not device.ceilings.levels):
        return []
    macs = [
        (stored, work.new * count * linear.features * linear.width)
        for stored, linear, count in model.block_matrices()
    ]
    macs.append((model.storage.head, model.vocabulary * model.hidden))
    product_ops = 2 * work.batch * sum(count for _, count in macs)
    compute_seconds = sum(
        2 * work.batch * count / (peak_for(_arithmetic(stored, model, device), device) or peak)
        for stored, count in macs
    )
    weight_bytes = model.block_bytes + model.head_bytes
    weight_seconds = _moving_seconds(weight_bytes, device)
    products = _part("weight products", "weights", product_ops, compute_seconds, weight_bytes, weight_seconds)

    past = work.context - work.new
    pairs = sum(_pairs(work.context, window) - _pairs(past, window) for window in model.windows)
    attention_ops = 4 * work.batch * pairs * model.heads * model.head_size
    kv_bytes = work.batch * model.kv_bytes(work.context, work.kv_precision)
    kv_seconds = _moving_seconds(kv_bytes, device)
    if products.limit == "weights":  # which have taken the caches already
        kv_seconds = (_moving_seconds(weight_bytes + kv_bytes, device) or 0) - (weight_seconds or 0)
    attention_peak = peak_for(_arithmetic(FORMATS[work.kv_precision], model, device), device)
    attention_seconds = attention_ops / (attention_peak or peak)
    return [products, _part("attention", "KV cache", attention_ops, attention_seconds, kv_bytes, kv_seconds)]


def _arithmetic(stored: Precision, model: Architecture, device: ProfiledDevice | DatasheetDevice) -> str:
    """That in which the device multiplies a format.

    A runtime that must dequantize weights chooses the fastest float type, for the rest of the model too.
    On a processor, or a device without floats, it may instead round the activations to int8.
    """
    arithmetic = stored.arithmetic
    if isinstance(device, DatasheetDevice):
        is_native = arithmetic not in SMALL_FLOATS or arithmetic in device.sheet.peaks
        may_round = device.sheet.kind == "cpu" or device.sheet.peaks.keys().isdisjoint(FLOATS)
        choices = [half_type(model.dtype), "fp16", "bf16"]
    elif device.on_accelerator:  # which may have an arithmetic, and beat fp32, with no known roof for it
        is_native, may_round = True, False
        choices = [half_type(model.dtype), "fp16", "bf16"]
    else:
        is_native, may_round = arithmetic in PRECISIONS, True
        choices = [*FLOATS]
    if is_native and (arithmetic not in FLOATS or model.precision in PRECISIONS) and not stored.weight_only:
        return arithmetic
    if may_round and stored.weights.name not in (*FLOATS, "fp8"):
        choices.append("int8")
    return max(choices, key=lambda name: peak_for(name, device) or 0)


def peak_for(precision: str, device: ProfiledDevice | DatasheetDevice) -> float | None:
    if isinstance(device, DatasheetDevice):
        arithmetic = arithmetic_for(precision, device.sheet)
        return device.sheet.peaks[arithmetic].value if arithmetic else None
    peaks = device.ceilings.ops_per_second
    if precision not in peaks:
        return None
    wider = wider_precisions(precision) if device.on_library else ()
    return max(peaks.get(name, 0) for name in (precision, *wider))


def _pairs(tokens: int, window: int | None) -> int:
    """Of a query and a key that it may see."""
    growing = min(tokens, window or tokens)
    return growing * (growing + 1) // 2 + (tokens - growing) * growing


def _moving_seconds(moved_bytes: int, device: ProfiledDevice | DatasheetDevice) -> float | None:
    if isinstance(device, DatasheetDevice) and device.sheet.on_chip:
        moved_bytes = max(0, moved_bytes - int(device.sheet.on_chip.value))
    found = bound(Demand("", 0, moved_bytes, 0), device.ceilings)
    return found and found.seconds


def _part(
    name: PartName,
    moved: Limit,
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
        limit=moved if (memory_seconds or 0) > compute_seconds else "compute",
    )


GraphOf: TypeAlias = Callable[[Pass, int], Graph]  # with so many blocks


class PassEstimate(NamedTuple):
    seconds: float | None = None
    interval_seconds: tuple[float, float] | None = None
    layers: tuple[FoldedLayer, ...] = ()
    warnings: tuple[str, ...] = ()
    reason: str | None = None


def is_calibrated(device: ProfiledDevice | DatasheetDevice) -> bool:
    return bool(device.cost_models if isinstance(device, ProfiledDevice) else device.sheet.fit)


def estimate_pass(
    model: Architecture, work: Pass, device: ProfiledDevice | DatasheetDevice, graph_of: GraphOf
) -> PassEstimate:
    if work.precision not in PRECISIONS:
        nearest = "int4-int8" if model.storage.main.weight_bits <= 4 else "int8"
        return PassEstimate(
            reason=f"no estimate, as no kernel runs {work.precision}; the nearest is --precision {nearest}"
        )
    blocks = _blocks_to_price(model, device)
    graph = graph_of(work, blocks)
    found = device.predict(graph)
    if not found.estimate_seconds:
        return PassEstimate(reason=found.reason)
    parts = _parts(graph)
    if missed := [node for node in found.uncovered if parts.get(node.name) == "weight products"]:
        return PassEstimate(reason=f"no estimate, as {missed[0].reason}")
    alike: dict[str, list[PredictedLayer]] = defaultdict(list)
    for layer in found.layers:
        if layer.estimate_seconds:
            alike[_BLOCK.sub("block*/", layer.name)].append(layer)
    layers = []
    for name, steps in alike.items():
        scale = model.blocks / blocks if "block*/" in name else 1
        layers.append(
            FoldedLayer(
                name=name,
                shape=steps[0].shape,
                part=next((parts[each] for each in steps[0].layers if each in parts), "other layers"),
                calls=round(scale * len(steps)),
                estimate_seconds=scale * sum(step.estimate_seconds or 0 for step in steps),
            )
        )
    seconds = sum(layer.estimate_seconds for layer in layers) or found.estimate_seconds
    scale, ends = seconds / found.estimate_seconds, found.interval_seconds
    lacking = ", ".join(sorted({node.operator for node in found.uncovered}))
    left_out = [f"the estimate leaves out {lacking}, as the calibration had nothing like them"] * bool(
        lacking
    )
    return PassEstimate(
        seconds,
        ends and (scale * ends[0], scale * ends[1]),
        tuple(layers),
        # Without the share and the example in brackets, the contexts' warnings become one.
        (*(text.partition(" (")[0] for text in found.warnings if " of memory, " not in text), *left_out),
    )


def _parts(graph: Graph) -> dict[str, PartName]:
    """Attention is all between a block's projections, or their rotation, and its weighted sum of values."""
    parts: dict[str, PartName] = {}
    attending = False
    for layer in reversed(graph.layers):
        if layer.matrices or "/rotated" in layer.name or layer.name.endswith("_bias"):
            attending = False
        attending = attending or layer.name.endswith("/attention/context")
        if layer.matrices or attending:
            parts[layer.name] = "attention" if attending else "weight products"
    return parts


def _blocks_to_price(model: Architecture, device: ProfiledDevice | DatasheetDevice) -> int:
    """A few stand for all, where all are alike and none is helped by the caches."""
    if isinstance(device, DatasheetDevice) or len(set(model.windows)) > 1:
        return model.blocks
    cache_bytes = sum(level.capacity_bytes or 0 for level in device.ceilings.levels)
    block_bytes = model.block_bytes / model.blocks
    return min(model.blocks, max(_FEWEST_BLOCKS, math.ceil(_CACHE_MULTIPLE * cache_bytes / block_bytes)))


@dataclass(frozen=True)
class LanguageModel:
    name: str
    architecture: Architecture
    graph_of: GraphOf


def generation_of(
    model: LanguageModel, device: Device, precision: str | None, batch: int, context: int
) -> Generation:
    """Without a precision, the weights are as stored; or in fp32, where a profile lacks that."""
    shape, notes = model.architecture, list(model.architecture.notes)
    backend_and_placement = device if isinstance(device, ProfiledDevice) else None
    if precision is not None:
        shape = shape.converted(precision)
    elif (
        backend_and_placement
        and backend_and_placement.precisions
        and shape.precision in PRECISIONS.keys() - backend_and_placement.precisions
    ):
        taken = "fp32" if "fp32" in backend_and_placement.precisions else backend_and_placement.precisions[0]
        notes.append(f"{device.name} has no {shape.precision}, so the weights are taken as {taken}")
        shape = shape.converted(taken)
    precision = shape.precision
    priced = bool(backend_and_placement and backend_and_placement.cost_models) and precision in PRECISIONS
    kv_precision = _kv_precision(shape, priced)
    if priced and shape.storage.head.name in FLOATS and precision not in FLOATS:
        notes.append("its output head is in floats, but the estimate prices it as integers")
    decode = Pass(1, context, batch, precision, kv_precision)
    kit_notes = (
        backend_and_placement.kit_notes(precision if precision in PRECISIONS else "fp32")
        if backend_and_placement
        else []
    )
    case = Generation(
        model=model.name,
        device=device.name,
        backend=backend_and_placement.backend if backend_and_placement else None,
        threads=backend_and_placement.threads
        if backend_and_placement and not backend_and_placement.on_accelerator
        else None,
        precision=precision,
        batch=batch,
        context=context,
        longest_context=shape.longest_context,
        memory=_memory_fit(shape, decode, memory_bytes(device)),
        notes=notes + kit_notes,
    )
    if not isinstance(device, ProfiledDevice | DatasheetDevice):
        return case.model_copy(update={"status": "unsupported", "reason": _ON_OVERLAY})
    if refusal := _refusal(model.name, shape, device, decode):
        return case.model_copy(update={"status": "unsupported", "reason": refusal})

    passes = {"prefill": decode._replace(new=context), "decode": decode}
    estimates = {
        name: estimate_pass(shape, work, device, model.graph_of)
        if is_calibrated(device)
        else PassEstimate(reason=_BOUND_ONLY)
        for name, work in passes.items()
    }
    basis: Basis = backend_and_placement.basis if backend_and_placement else "datasheet"
    phases = {
        name: _phase(work, bounded_parts(shape, work, device), basis, estimates[name])
        for name, work in passes.items()
    }
    warnings = [
        *_warnings(model.name, shape, device, decode),
        *(w for each in estimates.values() for w in each.warnings),
    ]
    reason = next((each.reason for each in estimates.values() if each.reason), None)
    if not phases["decode"].bound_seconds:
        command = "calibrate" if priced else "roofs"
        lacking = _arithmetic(shape.storage.main, shape, device)
        fix = f"; run `tierbench {command} --precision {lacking}` there"
        reason = f"{device.name} lacks a roof" + (
            f", as its kit was not timed in {lacking}" if kit_notes else fix
        )
    known = any(each.bound_seconds or each.estimate_seconds for each in phases.values())
    outcome = {"status": "ok" if known else "unsupported", "reason": reason}
    return case.model_copy(update={**phases, **outcome, "warnings": list(dict.fromkeys(warnings))})


def _kv_precision(model: Architecture, priced: bool) -> str:
    if priced:  # a cost model prices the graph, whose attention is in fp32 beside integer weights
        return model.precision if model.precision in FLOATS else "fp32"
    if model.precision not in PRECISIONS:  # whose activations have no more than 16 bits
        return model.storage.kv_cache or half_type(model.dtype)
    floats = model.precision if model.precision in FLOATS else model.dtype or model.storage.floats
    return model.storage.kv_cache or floats


def _refusal(
    name: str, model: Architecture, device: ProfiledDevice | DatasheetDevice, work: Pass
) -> str | None:
    longest = model.longest_context
    if model.family == "gpt2" and work.context > longest:
        return f"{name} has learnt positions for only {longest:,} tokens; give a shorter --context"
    if model.storage.unknown:
        return model.storage.unknown
    arithmetic = _arithmetic(model.storage.main, model, device)
    if isinstance(device, DatasheetDevice) and peak_for(arithmetic, device) is None:
        return (
            f"{device.name} has no peak for {arithmetic} or wider, only for "
            f"{', '.join(device.precisions)}; try another --precision"
        )
    if isinstance(device, ProfiledDevice) and arithmetic not in PRECISIONS:
        return no_roof_for(arithmetic)
    return None


def _warnings(
    name: str, model: Architecture, device: ProfiledDevice | DatasheetDevice, work: Pass
) -> list[str]:
    found, longest = [], model.longest_context
    if work.context > longest:
        found.append(f"{name} was made for at most {longest:,} tokens, and {work.context:,} is past that")
    if isinstance(device, DatasheetDevice):
        if (needed := model.storage.main.arithmetic) not in device.sheet.peaks:
            runs_as = arithmetic_for(_arithmetic(model.storage.main, model, device), device.sheet)
            found.append(f"{device.name} has no peak for {needed}, which runs as {runs_as}")
        if device.sheet.bandwidth is None:
            found.append(f"{device.name} has no known bandwidth, so the bound counts compute alone")
    return found


def _phase(work: Pass, parts: list[Part], basis: Basis, estimate: PassEstimate) -> Phase:
    by_limit: dict[Limit, float] = {}
    for part in parts:
        if part.limit:
            by_limit[part.limit] = by_limit.get(part.limit, 0) + (part.bound_seconds or 0)
    bound_seconds, tokens = sum(by_limit.values()) or None, work.batch * work.new
    if estimate.layers:
        parts = [
            *(parts or [Part(name="weight products"), Part(name="attention")]),
            Part(name="other layers"),
        ]
        spent = [sum(each.estimate_seconds for each in estimate.layers if each.part == p.name) for p in parts]
        parts = [p.model_copy(update={"estimate_seconds": s}) for p, s in zip(parts, spent, strict=True)]
    least = bound_seconds or 0
    seconds, ends = estimate.seconds and max(estimate.seconds, least), estimate.interval_seconds
    return Phase(
        bound_seconds=bound_seconds,
        bound_basis=basis if bound_seconds else None,
        bound_tokens_per_second=bound_seconds and tokens / bound_seconds,
        limit=max(by_limit, key=by_limit.__getitem__, default=None),
        estimate_seconds=seconds,
        interval_seconds=ends and (max(ends[0], least), max(ends[1], least)),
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
