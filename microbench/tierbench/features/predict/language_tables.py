"""A language model's speed and memory as tables."""

from collections.abc import Callable, Sequence

from tierbench.features.predict.tables import interval
from tierbench.render.tables import Column, Table, filled, grouped
from tierbench.render.text import UNKNOWN, duration, rate, sentence, size
from tierbench.results.predictions import Generation
from tierbench.wording import plural

_FITS = {True: "yes", False: "NO", None: "unknown"}
_EXTRAPOLATED = " is extrapolated to "
_KEYS: dict[str, Callable[[Generation], str]] = {
    "model": lambda each: each.model,
    "device": lambda each: each.device,
    "backend": lambda each: each.backend or "",
    "threads": lambda each: plural(each.threads, "thread") if each.threads else "",
    "weights": lambda each: each.precision,
    "batch": lambda each: f"batch {each.batch}",
}


class Labels:
    """Splits the cases' settings into a label that they all share, and a label that tells each apart."""

    def __init__(self, cases: Sequence[Generation], keys: Sequence[str] = tuple(_KEYS)) -> None:
        self._varied = [key for key in keys if len({_KEYS[key](each) for each in cases} - {""}) > 1]
        shared = {key: set(map(_KEYS[key], cases)) for key in keys if key not in self._varied}
        self.shared = ", ".join(max(texts) for texts in shared.values() if "" not in texts)
        if partly := [max(texts) for texts in shared.values() if len(texts) > 1]:  # datasheets lack these
            self.shared += f" (profiles: {', '.join(partly)})"

    def own(self, case: Generation) -> str:
        return ", ".join(filter(None, (_KEYS[key](case) for key in self._varied)))


def speed_table(cases: Sequence[Generation], intervals: bool = False) -> Table:
    labels = Labels(cases)
    columns = [Column("case", "name"), Column("context")]
    columns += [
        Column("first token, bound"),
        Column("first token, estimate"),
        Column("first token, interval"),
    ]
    columns += [Column("tokens/s, bound"), Column("tokens/s, estimate"), Column("tokens/s, interval")]
    columns += [Column("bound's, limit", "word"), Column("fits", "word")]
    rows = [
        [
            labels.own(each),
            f"{each.context:,}",
            duration(each.prefill.bound_seconds) if each.status == "ok" else "unsupported",
            duration(each.prefill.estimate_seconds),
            interval(each.prefill.interval_seconds if intervals else None),
            rate(each.decode.bound_tokens_per_second),
            rate(each.decode.estimate_tokens_per_second),
            _rate_interval(each) if intervals else UNKNOWN,
            each.decode.limit or UNKNOWN,
            _FITS[each.memory.fits] if _is_within_context_limit(each) else UNKNOWN,
        ]
        for each in cases
    ]
    by_basis = grouped((each for each in cases if each.decode.bound_basis), lambda e: e.decode.bound_basis)
    bases = " and ".join(
        f"{basis} roofs" + (f" ({_named([each.device for each in own])})" if len(by_basis) > 1 else "")
        for basis, own in by_basis.items()
    )
    notes = [f"A bound is the best that {bases} allow. Tokens/s is the whole batch's decode rate."] * bool(
        bases
    )
    phases = [phase for each in cases for phase in (each.prefill, each.decode) if phase.estimate_seconds]
    factors = [p.interval_seconds[1] / (p.estimate_seconds or 1) for p in phases if p.interval_seconds]
    if phases:
        within = f", within a factor of {max(factors):.2f}" if len(factors) == len(phases) else ""
        notes.append(f"An estimate is what the calibration expects of a plain ONNX export{within}.")
    return filled(Table(labels.shared or "Language models", columns, rows, notes))


def memory_table(cases: Sequence[Generation]) -> Table:
    """Tabulates each case's memory at its longest context."""
    labels = Labels(cases, ("model", "device", "weights", "batch"))
    titles = ("weights", "KV cache", "at context", "device's, memory", "longest context, that fits")
    rows = []
    for label, own in grouped(cases, labels.own).items():
        last = max(own, key=lambda each: (_is_within_context_limit(each), each.context))
        fit = last.memory
        longest = "unknown" if fit.longest_context is None else f"{fit.longest_context:,}"
        if fit.longest_context in (0, last.longest_context):
            longest = f"all {longest}" if fit.longest_context else "none"
        sizes = [size(fit.weight_bytes), f"{size(fit.kv_bytes)} {fit.kv_precision}", f"{last.context:,}"]
        rows.append([label, *sizes, size(fit.device_bytes) if fit.device_bytes else "unknown", longest])
    notes = ["Activations and the runtime need memory on top of these."]
    if any(each.memory.fits is False for each in cases):
        notes.append("Where it does not fit, times are as if it did; try a narrower --precision.")
    return filled(Table("Memory", [Column("case", "name"), *map(Column, titles)], rows, notes))


def layers_table(case: Generation) -> Table | None:
    """Tabulates the estimated time of each step, summed over the transformer's blocks."""
    phases = [{layer.name: layer for layer in each.layers} for each in (case.prefill, case.decode)]
    rows = [
        [
            name,
            layer.part,
            f"{layer.calls:,}",
            *(duration(each[name].estimate_seconds if name in each else None) for each in phases),
        ]
        for name, layer in (phases[0] | phases[1]).items()
    ]
    columns = [Column("layer", "name"), Column("part", "word"), *map(Column, ("calls", "prefill", "decode"))]
    total = ["total", "", "", duration(case.prefill.estimate_seconds), duration(case.decode.estimate_seconds)]
    return (
        Table(f"Estimated layers of {generation_label(case)}", columns, rows, total=total) if rows else None
    )


def remarks(cases: Sequence[Generation]) -> tuple[list[str], list[str]]:
    """Returns the warnings and the notes, each only once."""
    warnings = [each.reason for each in cases if each.reason and each.status != "ok"]
    warnings += [text for each in cases for text in each.warnings]
    notes = [each.reason for each in cases if each.reason and each.status == "ok"]
    notes += [text for each in cases for text in each.notes]
    beyond = dict.fromkeys(text.partition(_EXTRAPOLATED)[0] for text in warnings if _EXTRAPOLATED in text)
    warnings = [text for text in warnings if _EXTRAPOLATED not in text]
    if beyond:
        warnings.append(f"the estimate goes beyond the sizes that were calibrated, for {', '.join(beyond)}")
    notes = [text for text in notes if text not in warnings]
    return list(map(sentence, dict.fromkeys(warnings))), list(map(sentence, dict.fromkeys(notes)))


def generation_label(case: Generation) -> str:
    return f"{Labels([case]).shared}, context {case.context:,}"


def _is_within_context_limit(case: Generation) -> bool:
    return case.status == "ok" or case.context <= case.longest_context


def _rate_interval(case: Generation) -> str:
    ends = case.decode.interval_seconds
    return f"{rate(case.batch / ends[1])} to {rate(case.batch / ends[0])}" if ends else UNKNOWN


def _named(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct) if len(distinct) <= 3 else plural(len(distinct), "device")
