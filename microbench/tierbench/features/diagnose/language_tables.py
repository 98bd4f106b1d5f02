"""A language model's diagnosis in words and tables, for prefill and for decode."""

from collections.abc import Iterator

from tierbench.features.diagnose.document import DiagnosedGeneration, Remedy
from tierbench.features.diagnose.tables import remedy_name, times
from tierbench.render.tables import Column, Table, filled, grouped
from tierbench.render.text import UNKNOWN, count, duration, percent, rate, size
from tierbench.results.predictions import Generation, Part, Phase

_LIMITS = {"weights": "the weights' bandwidth", "KV cache": "the KV cache's bandwidth", "compute": "compute"}
_WORTHWHILE_SPEEDUP = 1.05


def conclusions(case: DiagnosedGeneration) -> Iterator[str]:
    """Yields a conclusion for prefill, one for decode, and one for memory if the model does not fit."""
    for name, phase, remedies in _phases(case):
        estimated = phase.estimate_seconds is not None
        if not (seconds := phase.estimate_seconds or phase.bound_seconds):
            continue
        basis = "estimated" if estimated else f"a bound from {phase.bound_basis} roofs"
        if name == "Prefill":
            said = [
                f"Prefill: {'at least ' * (not estimated)}{duration(seconds)} to the first token ({basis})"
            ]
        else:
            said = [f"Decode: {'at most ' * (not estimated)}{rate(case.batch / seconds)} tokens/s ({basis})"]
        if phase.limit:
            by_cause = grouped(phase.parts, lambda part: _LIMITS.get(part.limit or "", part.name))
            spent = {cause: sum(map(_seconds, parts)) for cause, parts in by_cause.items()}
            cause = max(spent, key=spent.__getitem__)
            said.append(f"Its bottleneck is {cause}: {percent(spent[cause] / sum(spent.values()))}")
        remedies = [each for each in remedies if (name, each.change) != ("Prefill", "context")]  # obvious
        if remedies and (best := remedies[0]).speedup >= _WORTHWHILE_SPEEDUP:
            said.append(f"What would help most is {remedy_name(best)}: {times(best.speedup)} ({best.basis})")
        yield ". ".join(said) + "."
    if (fit := case.memory).fits is False:
        needs = f"{size(fit.weight_bytes)} of weights and {size(fit.kv_bytes)} of KV cache"
        room = f"; {fit.longest_context:,} tokens would" if fit.longest_context else ""
        yield f"Memory: {needs} do not fit in {size(fit.device_bytes)}{room}."


def parts_table(case: Generation) -> Table:
    columns = [Column("phase", "word"), Column("part", "word"), Column("moves", wide=True)]
    columns += [Column("MACs", wide=True), Column("bound by, bandwidth"), Column("bound by, compute")]
    columns += [Column("limit", "word"), Column("estimate")]
    rows = [
        [
            name,
            part.name,
            size(part.moved_bytes or None),
            count(part.ops // 2) if part.ops else UNKNOWN,
            duration(part.memory_seconds),
            duration(part.compute_seconds),
            part.limit or UNKNOWN,
            duration(part.estimate_seconds),
        ]
        for name, phase in (("prefill", case.prefill), ("decode", case.decode))
        for part in phase.parts
    ]
    note = "The weight products move the weights, and attention the KV cache."
    return filled(Table("Where one pass's time goes", columns, rows, [note]))


def phase_remedies_table(case: DiagnosedGeneration) -> Table:
    phases = [{remedy_name(each): each for each in remedies} for _, _, remedies in _phases(case)]
    rows = [
        [name, *(times(each[name].speedup) if name in each else UNKNOWN for each in phases), remedy.basis]
        for name, remedy in (phases[1] | phases[0] | phases[1]).items()
    ]
    columns = [Column("change", "name"), Column("prefill"), Column("decode"), Column("basis", "word")]
    notes = ["A batch's gain is in tokens a second, and adds latency. Check another precision's accuracy."]
    return Table("What would help", columns, rows, notes)


def _phases(case: DiagnosedGeneration) -> list[tuple[str, Phase, list[Remedy]]]:
    return [("Prefill", case.prefill, case.prefill_remedies), ("Decode", case.decode, case.decode_remedies)]


def _seconds(part: Part) -> float:
    return part.estimate_seconds or part.bound_seconds or 0
