"""Builds a kernel's tier-1 record from its outcome, with helpers for the fields that all records share."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tierbench.host.sensors.sysfs import Conditions
from tierbench.measure.backends import OpenBackend
from tierbench.measure.cases import KernelCase
from tierbench.measure.jobs import Prepared, Shares
from tierbench.measure.log import Outcome
from tierbench.results import Record
from tierbench.results.machine import DeviceState
from tierbench.results.schema import Power, Status
from tierbench.results.statistics import summarize
from tierbench.roofline.bound import Ceilings, Demand, above_roof, bound

DISTURBED = "other programs interrupted nearly every sample; stop them and measure again"
_OVERHEAD_BOUND_SHARE = 0.25


def kernel_record(
    case: KernelCase,
    outcome: Outcome,
    ceilings: Ceilings,
    quiet_seconds: float | None,
    overhead_seconds: float | None,
) -> Record:
    problem, (name, *aliases) = case.job.problem, case.names
    fields = outcome_fields(case.backend, outcome, quiet_seconds)
    fields["variant"] = " ".join(filter(None, (case.backend.facts.isa, case.job.algorithm)))
    if isinstance(prepared := outcome.prepared, Prepared):
        fields |= vars(prepared)  # its variant, sizes and times have the names of a record's fields
        fields["activation_bytes"] = prepared.input_bytes + prepared.output_bytes
        fields["tune_seconds"] = outcome.tuned.seconds if outcome.tuned else None
        roofline = bound(_demand(case, prepared, ceilings), ceilings)
        if roofline and roofline.seconds:
            fields |= {"bound_seconds": roofline.seconds, "limit": roofline.limit}
        if seconds := fields.get("seconds"):
            flags = {
                "above-roof": roofline and above_roof(seconds, roofline.seconds),
                "overhead-bound": (overhead_seconds or 0) >= _OVERHEAD_BOUND_SHARE * seconds,
                "direct-ops": prepared.executed_ops < 2 * (problem.macs - problem.padding_macs),
                "library-roof": roofline
                and roofline.limit == "compute"
                and case.arithmetic in ceilings.libraries,
            }
            # Power is read with warm weights, so a cold case is assumed to draw the same watts.
            cold_seconds = seconds if case.job.cache == "cold" else None
            fields["power"] = power_of(case.backend, outcome, problem.ops, case.batch, cold_seconds)
            fields["overhead_seconds"] = overhead_seconds
            fields["flags"] = [flag for flag, raised in flags.items() if raised]
    return Record(
        key=case.key,
        tier=1,
        name=name,
        aliases=aliases,
        problem=problem.to_dict(),
        shape=str(problem),
        algorithm=case.job.algorithm,
        precision=problem.precision,
        batch=case.batch,
        cache=case.job.cache,
        command=case.command(),
        ops=problem.ops,
        **fields,
    )


def _demand(case: KernelCase, prepared: Prepared, ceilings: Ceilings) -> Demand:
    cold_bytes = prepared.weight_bytes if case.job.cache == "cold" else 0
    warm_bytes = prepared.weight_bytes - cold_bytes
    read_bytes = prepared.input_bytes + (
        0 if case.backend.keeps_weights_on_chip(warm_bytes, ceilings) else warm_bytes
    )
    return Demand(case.arithmetic, prepared.executed_ops, read_bytes, prepared.output_bytes, cold_bytes)


def outcome_fields(backend: OpenBackend, outcome: Outcome, quiet_seconds: float | None) -> dict[str, Any]:
    """Returns the record fields for a task's placement, status and samples.

    The summary times are included only if `quiet_seconds`, the canary's undisturbed time, is given.
    """
    (status, reason), samples = _status(backend, outcome), outcome.samples
    fields = placement_fields(backend) | {
        "status": status,
        "reason": reason,
        "checked_after_timing": outcome.checked_after_timing,
        "rounds": outcome.rounds,
        "samples": samples.seconds,
        "disturbed_samples": samples.dropped,
        "canary_samples": samples.canaries,
        "quiet_canary_seconds": quiet_seconds,
        "state": device_state(outcome.conditions),
    }
    if status in ("ok", "inexact") and quiet_seconds:
        fields |= time_fields(samples.seconds, samples.canaries, quiet_seconds) | share_fields(outcome.shares)
    return fields


def _status(backend: OpenBackend, outcome: Outcome) -> tuple[Status, str | None]:
    if outcome.error:
        return "failed" if outcome.error.status == "invalid" else outcome.error.status, outcome.error.reason
    if outcome.mismatch and backend.facts.capabilities.always_exact:
        return "failed", f"wrong output: {outcome.mismatch}"
    if outcome.samples.is_disturbed:
        inexact = f". Its output is inexact too: {outcome.mismatch}" if outcome.mismatch else ""
        return "disturbed", DISTURBED + inexact
    if not outcome.samples.seconds:
        return "skipped", "the run ended before it was timed; finish it with --resume"
    return ("inexact", outcome.mismatch) if outcome.mismatch else ("ok", None)


def time_fields(samples: Sequence[float], canaries: Sequence[float], quiet_seconds: float) -> dict[str, Any]:
    summary = summarize(samples, canaries, quiet_seconds)
    names = "seconds", "interval_seconds", "median_seconds", "p90_seconds"
    return {name: getattr(summary, name) for name in names}


def share_fields(shares: Shares | None) -> dict[str, Any]:
    return {"busy_share": shares.busy, "stalled_share": shares.stalled} if shares else {}


def placement_fields(backend: OpenBackend) -> dict[str, Any]:
    facts, cpu_set = backend.facts, backend.cpu_set
    return {
        "device": facts.device,
        "backend": facts.name,
        "isa": facts.isa,
        "basis": facts.basis,
        "assumptions": facts.assumptions,
        "threads": cpu_set.threads,
        "cpus": cpu_set.cpus,
        "placement": backend.placement,
        "accelerator": facts.accelerator.name if facts.accelerator else None,
    }


def power_of(
    backend: OpenBackend, outcome: Outcome, ops: int, inputs: int | None, call_seconds: float | None = None
) -> Power:
    """Returns the power and energy of one call that has this many operations and inputs.

    With `call_seconds`, the result is an estimate for a call of that length that draws the same watts as this
    task.
    """
    if backend.meter.reason or not outcome.power:
        return Power(reason=backend.meter.reason or "the run ended before its power was read")
    if not outcome.power.loaded_watts:
        return outcome.power
    joules = outcome.power.loaded_watts * (call_seconds or outcome.window_call_seconds)
    figures = {
        "basis": "estimated" if call_seconds else outcome.power.basis,
        "joules_per_call": joules,
        "joules_per_input": joules / inputs if inputs else None,
        "gops_per_watt": ops / joules / 1e9 or None,
    }
    return outcome.power.model_copy(update=figures)


def device_state(readings: Sequence[Conditions]) -> DeviceState | None:
    clocks = [each.clock_hertz for each in readings if each.clock_hertz]
    memory_clocks = [each.memory_clock_hertz for each in readings if each.memory_clock_hertz]
    temperatures = [each.celsius for each in readings if each.celsius is not None]
    throttles = [each.throttles for each in readings if each.throttles is not None]
    if not (clocks or memory_clocks or temperatures or throttles):
        return None
    counts = Counter(cause for causes in throttles for cause in sorted(causes))
    return DeviceState(
        readings=len(readings),
        clock_hertz=statistics.median(clocks) if clocks else None,
        clock_range_hertz=(min(clocks), max(clocks)) if clocks else None,
        memory_clock_hertz=statistics.median(memory_clocks) if memory_clocks else None,
        peak_celsius=max(temperatures, default=None),
        throttled={cause: count / len(throttles) for cause, count in counts.items()} if throttles else None,
    )
