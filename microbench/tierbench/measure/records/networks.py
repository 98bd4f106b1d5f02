"""Builds a network's tier-3 record from its outcome."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tierbench.graph import numbers_text
from tierbench.graph.precisions import half_floats
from tierbench.host.sensors.sysfs import Conditions
from tierbench.measure.cases import Run, as_computed
from tierbench.measure.jobs import Opened
from tierbench.measure.log import Outcome
from tierbench.measure.records.kernels import device_state, outcome_fields, power_of
from tierbench.measure.worker.sampling import SustainedRun
from tierbench.results import Record
from tierbench.results.schema import Fallback, Moment, StepTime, Sustained
from tierbench.results.statistics import summarize
from tierbench.roofline.bound import (
    Bound,
    Ceilings,
    StepWork,
    above_roof,
    step_bounds,
    step_works,
    stored_bytes,
    total_bound,
)
from tierbench.runtimes import StepFacts
from tierbench.runtimes.steps import delegated_notes
from tierbench.wording import listing, plural

_BURST_SHARE = 0.1  # the first part of a sustained run, in which its burst speed is taken
_MAX_LISTED_STEPS = 3
_NO_SYSTEM_LATENCY = "It has no system latency, as other programs interrupted those samples. Measure again."


def works_and_bounds(
    run: Run, opened: Opened, ceilings: Ceilings
) -> tuple[list[StepWork], list[Bound | None]]:
    """Returns each step's operations and bytes, and each step's roofline bound."""
    works = step_works(as_computed(run.model.graph, opened.facts.floats), opened.facts.steps, run.job.streams)
    if opened.facts.device != run.backend.facts.device:  # a provider's device, whose roofs are unknown
        return works, [None] * len(works)
    for index, step in enumerate(opened.facts.steps):
        if step.unsimulated:  # it has no time, so its work must not count towards a speed or a bound
            works[index] = StepWork(works[index].layers, works[index].precision, 0, 0, 0, 0, 0)
    if run.may_sum_in_fp16:
        ceilings = _with_fp16_sums(ceilings)
    weights_on_chip = run.backend.keeps_weights_on_chip(stored_bytes(works), ceilings)
    bounded_works = [replace(work, weight_bytes=0) for work in works] if weights_on_chip else works
    return works, step_bounds(bounded_works, ceilings, may_widen=run.on_library)


def _with_fp16_sums(ceilings: Ceilings) -> Ceilings:
    """Raises the fp16 roof for a runtime that accumulates in fp16.

    Tensor cores do that at half their int8 rate. On a GeForce card that is twice the rate with fp32
    accumulation.
    """
    rates = dict(ceilings.ops_per_second)
    if "fp16" in rates:
        rates["fp16"] = max(rates["fp16"], rates.get("int8", 0) / 2)
    return replace(ceilings, ops_per_second=rates)


def work_fields(
    works: Sequence[StepWork], bounds: Sequence[Bound | None], seconds: float | None
) -> dict[str, Any]:
    roofline, executed_ops = total_bound(bounds), sum(work.executed_ops for work in works)
    flags = {
        "above-roof": roofline and seconds and above_roof(seconds, roofline.seconds),
        "direct-ops": any(work.saves_ops for work in works),
    }
    return {
        "executed_ops": executed_ops,
        "weight_bytes": sum(work.weight_bytes for work in works),
        "activation_bytes": sum(work.read_bytes + work.written_bytes for work in works),
        "bound_seconds": roofline and roofline.seconds,
        "limit": roofline and roofline.limit,
        "flags": [flag for flag, raised in flags.items() if raised],
    }


def network_record(run: Run, outcome: Outcome, ceilings: Ceilings, quiet_seconds: float | None) -> Record:
    graph, job = run.model.graph, run.job
    ops, notes = 2 * graph.macs * job.streams, list(graph.notes)
    fields = outcome_fields(run.backend, outcome, quiet_seconds)
    fields["system_samples"] = outcome.system_samples.seconds
    fields.update(threads=run.threads, variant=run.backend.facts.isa or "", precision=run.model.precision)
    if fields["status"] == "unsupported" and not (run.on_library or run.backend.is_simulated):
        library = "openvino" if run.model.precision == "bf16" else "onnxruntime"
        lacks_halves = half_floats(graph) and not job.half_floats
        fields["reason"] += f"; try --backend {'native or ' if lacks_halves else ''}{library}"
    if "seconds" in fields:
        if job.brief:
            fields["steps"] = _step_times(outcome)
        else:
            fields |= _sustained_fields(run, outcome)
            fields["power"] = power_of(run.backend, outcome, ops, graph.batch * job.streams)
            if run.backend.is_simulated:
                fields["inputs_per_second"] = graph.batch / fields["seconds"]
            elif (samples := outcome.system_samples).is_disturbed:
                notes.append(_NO_SYSTEM_LATENCY)
            else:
                system = summarize(samples.seconds, samples.canaries, quiet_seconds)
                fields["system_seconds"] = system.seconds
                fields["system_interval_seconds"] = system.interval_seconds
            fields |= _capped_latencies(fields)
        notes += [*outcome.notes, *(outcome.score.notes if outcome.score else ())]
        if run.is_extra and not run.backend.facts.accelerator:
            notes.append("`tierbench network` gives its peak memory.")
    if isinstance(opened := outcome.prepared, Opened):
        facts = opened.facts
        works, bounds = works_and_bounds(run, opened, ceilings)
        if run.backend.is_simulated:
            fields["host_steps"] = [step.name for step in facts.steps if step.unsimulated]
            simulated_ops = sum(work.ops for work in works)
            notes += _host_notes(facts.steps, ops - simulated_ops, ops)
            ops = simulated_ops
        fields |= work_fields(works, bounds, fields.get("seconds")) | {
            "variant": facts.variant,
            "device": facts.device,
            "compile_seconds": None if run.backend.is_simulated else facts.compile_seconds,
            "prepare_seconds": opened.prepare_seconds,
            "fallbacks": [
                Fallback(name=each.name, reason=each.fallback) for each in facts.steps if each.fallback
            ],
        }
        if run.on_library and (computed := _main_precision(works)) not in (None, run.model.precision):
            fields |= {"precision": computed, "model_precision": run.model.precision}
        if opened.random_outputs:
            fields |= {"flags": [*fields["flags"], "not-checkable"], "checked_after_timing": False}
        notes += facts.notes
        if times := _step_times(outcome):
            notes += delegated_notes(facts.steps, [step.seconds for step in times])
        # A card's runtime says for itself why it has no step times.
        has_step_times = facts.steps and (facts.times_steps or run.backend.is_gpu_library)
        if job.profiled and not (job.brief or has_step_times):
            notes.append(f"{run.backend.facts.name} gives no step times, so only the whole network is timed.")
    if graph.uncounted:
        nodes = plural(len(graph.uncounted), "uncounted node")
        notes.append(f"Its operations and its bound leave out {nodes}; `tierbench inspect` lists them.")
    shapes = {value.name: list(value.shape) for value in graph.inputs}
    values = {name: list(each) if isinstance(each, tuple) else each for name, each in graph.values}
    fed = {name: f"{name}={numbers_text(each)}" for name, each in graph.values}
    return Record(
        key=run.key(3, graph.digest),
        tier=3,
        scope="network",
        name=graph.name,
        model=graph.name,
        retyped=run.model.retyped,
        family=(run.model.quantized_from or run.model).graph.family,
        provider=job.provider,
        streams=job.streams,
        problem={"kind": "network", "digest": graph.digest, "inputs": shapes}
        | ({"values": values} if values else {}),
        shape="; ".join(fed.get(name, "x".join(map(str, shape))) for name, shape in shapes.items()),
        batch=graph.batch,
        cache=run.cache,
        command=run.command("network"),
        ops=ops,
        notes=list(dict.fromkeys(notes)),
        **fields,
    )


def _capped_latencies(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Caps both latencies at the sustained run's median, and the compute latency at the system latency.

    Noise only adds time, so the lower is more accurate.
    """
    record = Record.model_construct(**fields)
    lowered: dict[str, Any] = {}
    for prefix, cap in (("", record.latency_cap_seconds), ("system_", record.sustained_median_seconds)):
        if cap and cap < fields.get(f"{prefix}seconds", 0):
            low, high = fields[f"{prefix}interval_seconds"]
            lowered |= {f"{prefix}seconds": cap, f"{prefix}interval_seconds": (min(low, cap), high)}
    return lowered


def _main_precision(works: Sequence[StepWork]) -> str | None:
    """Returns the precision of most of the operations, or None if the library was not seen to use it."""
    ops = Counter[str]()
    for work in works:
        ops[work.precision] += work.ops
    main = max(ops, key=ops.__getitem__, default=None)
    return main if any(work.observed and work.ops and work.precision == main for work in works) else None


def _host_notes(steps: Sequence[StepFacts], host_ops: int, ops: int) -> list[str]:
    names = [
        step.name + (f" ({step.fallback})" if step.fallback else "")
        for step in steps
        if step.unsimulated and step.kind != "transfer"
    ]
    if not names:
        return []
    ops_share_text = f", with {100 * host_ops / ops:.3g}% of its operations" if host_ops else ""
    return [
        f"Its simulated time and speed leave out what runs on the host{ops_share_text}: "
        f"{listing(names, _MAX_LISTED_STEPS)}."
    ]


def sustained(timed: SustainedRun, batch: int, readings: Sequence[tuple[float, Conditions]]) -> Sustained:
    """Summarizes a sustained run.

    The burst rate is that of the best time slice in its first tenth, and the steady rate is the median of the
    slices in its second half.
    """
    points = timed.series or [(timed.seconds, timed.calls_per_second)]
    rates = [batch * rate for _, rate in points]

    def moment(at_seconds: float, rate: float) -> Moment:
        nearest = min(readings, key=lambda reading: abs(reading[0] - at_seconds))[1]
        return Moment(
            at_seconds=at_seconds,
            inputs_per_second=rate,
            celsius=nearest.celsius,
            clock_hertz=nearest.clock_hertz,
        )

    first, last = readings[0][1], readings[-1][1]
    return Sustained(
        seconds=timed.seconds,
        burst_inputs_per_second=max(rates[: max(1, round(_BURST_SHARE * len(rates)))]),
        steady_inputs_per_second=statistics.median(rates[len(rates) // 2 :]),
        governor=last.governor,
        power_mode=last.power_mode,
        start_celsius=first.celsius,
        peak_celsius=max((each.celsius for _, each in readings if each.celsius is not None), default=None),
        series=[moment(at_seconds, rate) for (at_seconds, _), rate in zip(points, rates, strict=True)],
    )


def _step_times(outcome: Outcome) -> list[StepTime]:
    """Returns each step's time as the mean of its faster half of the samples.

    A mean is used because a profiler may count in whole microseconds. If every profile was preempted, the
    times are zero, but the steps still show what the backend fused.
    """
    runs = [each.step_seconds for each in outcome.profiles]
    if not (runs or outcome.dropped_profiles) or not isinstance(outcome.prepared, Opened):
        return []
    runs = runs or [[0.0] * len(outcome.prepared.facts.steps)]
    by_step = (sorted(seconds)[: (len(runs) + 1) // 2] for seconds in zip(*runs, strict=True))
    return [
        StepTime(seconds=round(statistics.fmean(seconds), 9), **vars(step))
        for step, seconds in zip(outcome.prepared.facts.steps, by_step, strict=True)
    ]


def _sustained_fields(run: Run, outcome: Outcome) -> dict[str, Any]:
    fields: dict[str, Any] = {"scenarios": outcome.scenarios}
    timed, batch, on_accelerator = outcome.sustained, run.model.graph.batch, run.backend.facts.accelerator
    if timed and not (run.is_extra or on_accelerator):  # a process's size leaves out a device's memory
        fields["peak_memory_bytes"] = timed.peak_memory_bytes
    if timed and not timed.is_disturbed:
        fields["latency"] = timed.latency
        fields["inputs_per_second"] = batch * timed.calls_per_second
        if readings := outcome.sustained_conditions:
            state = device_state([each for _, each in readings]) if on_accelerator else None
            fields["sustained"] = sustained(timed, batch, readings).model_copy(update={"state": state})
    if score := outcome.score:
        fields |= {"top1": score.top1, "top5": score.top5, "evaluation": score.evaluation}
    return fields
