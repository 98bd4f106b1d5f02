"""Shows a language model's predicted speed and memory, by context length."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tierbench.errors import code_of
from tierbench.render.canvas import (
    Figure,
    label,
    legend_entry,
    log_ticks,
    panel_title,
    series_colour,
    series_marker,
)
from tierbench.render.sections import Plot, Sections, Table, Text, grouped
from tierbench.render.text import duration, duration_range, rate, sentence, size
from tierbench.results.predictions import FoldedLayer, Generation
from tierbench.wording import listing, plural

MOST_REMARKS = 8
MOST_LAYER_TABLES = 24
_MOST_SERIES, _MOST_TICKS = 8, 6
_FITS = {True: "yes", False: "NO", None: "unknown"}
_SETTINGS: dict[str, Callable[[Generation], str]] = {
    "model": lambda each: each.model,
    "device": lambda each: each.device,
    "backend": lambda each: each.backend or "",
    "threads": lambda each: plural(each.threads, "thread") if each.threads else "",
    "weights": lambda each: each.precision,
    "batch": lambda each: f"batch {each.batch}",
}
# The title of each panel of the plot, and the format of its ticks.
_PANELS: dict[str, Callable[[float], str]] = {
    "Time to first token": duration,
    "Decode, tokens a second": rate,
    "Weights and KV cache": lambda value: size(round(value)),
}


class _Labels:
    """Splits the cases' settings into a label that they all share, and a label that tells each apart."""

    def __init__(self, cases: Sequence[Generation], settings: Sequence[str] = tuple(_SETTINGS)) -> None:
        texts = {name: set(map(_SETTINGS[name], cases)) for name in settings}
        self._varied = [name for name in settings if len(texts[name] - {""}) > 1]
        shared = [texts[name] for name in settings if name not in self._varied]
        self.shared = ", ".join(max(each) for each in shared if "" not in each)
        if partly := [max(each) for each in shared if len(each) > 1]:  # datasheets lack these
            self.shared += f" (profiles: {', '.join(partly)})"

    def own(self, case: Generation) -> str:
        return ", ".join(filter(None, (_SETTINGS[name](case) for name in self._varied)))


def generation_label(case: Generation) -> str:
    return f"{_Labels([case]).shared}, context {case.context:,}"


def generations_view(cases: Sequence[Generation], page: bool) -> Sections:
    if not cases:
        return
    warnings, notes = remarks(cases)
    yield _context_plot(cases)
    yield speed_table(cases, with_ranges=page)
    yield memory_table(cases)
    yield Text(notes, "note", MOST_REMARKS)
    yield Text(warnings, "warning", MOST_REMARKS)
    if page:
        yield from map(_layers_table, cases[:MOST_LAYER_TABLES])


def speed_table(cases: Sequence[Generation], with_ranges: bool = False) -> Table[Generation]:
    def rate_range(case: Generation) -> str | None:
        ends = case.decode.interval_seconds
        return f"{rate(case.batch / ends[1])} to {rate(case.batch / ends[0])}" if ends else None

    labels = _Labels(cases)
    table = Table(labels.shared or "Language models", cases, _speed_notes(cases), folded=False)
    table.add("case", labels.own, "name")
    table.add("context", lambda each: each.context)
    table.add(
        "first token, at best", lambda e: duration(e.prefill.bound_seconds) if e.status == "ok" else e.status
    )
    table.add("first token, estimate", lambda each: duration(each.prefill.estimate_seconds))
    if with_ranges:
        table.add("first token, likely range", lambda each: duration_range(each.prefill.interval_seconds))
    table.add("tokens/s, at best", lambda each: rate(each.decode.bound_tokens_per_second))
    table.add("tokens/s, estimate", lambda each: rate(each.decode.estimate_tokens_per_second))
    if with_ranges:
        table.add("tokens/s, likely range", rate_range)
    table.add("tokens/s limited by", lambda each: each.decode.limit, "word")
    table.add(
        "fits in memory", lambda each: _FITS[each.memory.fits] if _context_is_valid(each) else None, "word"
    )
    return table


def _speed_notes(cases: Sequence[Generation]) -> Iterator[str]:
    by_basis = grouped((each for each in cases if each.decode.bound_basis), lambda e: e.decode.bound_basis)
    bases = []
    for basis, own in by_basis.items():
        devices = listing(dict.fromkeys(each.device for each in own), most=3)
        bases.append(f"{basis} peak rates" + (f" ({devices})" if len(by_basis) > 1 else ""))
    if bases:
        yield f"The best case is a bound from {' and '.join(bases)}. Tokens/s is of the whole batch."
    phases = [phase for each in cases for phase in (each.prefill, each.decode) if phase.estimate_seconds]
    factors = [p.interval_seconds[1] / (p.estimate_seconds or 1) for p in phases if p.interval_seconds]
    if phases:
        within = f", within a factor of {max(factors):.2f}" if len(factors) == len(phases) else ""
        yield f"An estimate is what the calibration expects of a plain ONNX export{within}."


def _context_is_valid(case: Generation) -> bool:
    """Whether the context is within the longest that the model was made for."""
    return case.status == "ok" or case.context <= case.longest_context


def memory_table(cases: Sequence[Generation]) -> Table[Generation]:
    """Tabulates each case's memory at its longest context."""

    def longest_that_fits(case: Generation) -> str:
        longest = case.memory.longest_context
        if not longest:
            return "unknown" if longest is None else "none"
        return f"all {longest:,}" if longest == case.longest_context else f"{longest:,}"

    labels = _Labels(cases, ("model", "device", "weights", "batch"))
    rows = [
        max(own, key=lambda e: (_context_is_valid(e), e.context))
        for own in grouped(cases, labels.own).values()
    ]
    table = Table("Memory", rows, ["Activations and the runtime need memory on top of these."], folded=False)
    table.add("case", labels.own, "name")
    table.add("weights", lambda each: size(each.memory.weight_bytes))
    table.add("KV cache", lambda each: f"{size(each.memory.kv_bytes)} {each.memory.kv_precision}")
    table.add("at context", lambda each: each.context)
    table.add(
        "device's memory", lambda e: size(e.memory.device_bytes) if e.memory.device_bytes else "unknown"
    )
    table.add("longest context that fits", longest_that_fits)
    if any(each.memory.fits is False for each in cases):
        table.notes.append("Where it does not fit, times are as if it did; try a narrower --precision.")
    return table


def _layers_table(case: Generation) -> Table[FoldedLayer]:
    """Tabulates the estimated time of each step, summed over the transformer's blocks."""
    layers = {layer.name: layer for layer in (*case.prefill.layers, *case.decode.layers)}
    table = Table(f"Estimated layers of {generation_label(case)}", layers.values())
    table.add("layer", lambda layer: layer.name, "name", total="total")
    table.add("part", lambda layer: layer.part, "word")
    table.add("calls", lambda layer: layer.calls)
    for name, phase in (("prefill", case.prefill), ("decode", case.decode)):
        times = {layer.name: duration(layer.estimate_seconds) for layer in phase.layers}
        table.add(name, map(times.get, layers), total=duration(phase.estimate_seconds))
    return table


def remarks(cases: Sequence[Generation]) -> tuple[list[str], list[str]]:
    """Returns the warnings and the notes, each only once."""
    warnings = [each.reason for each in cases if each.reason and each.status != "ok"]
    warnings += [text for each in cases for text in each.warnings]
    notes = [each.reason for each in cases if each.reason and each.status == "ok"]
    notes += [text for each in cases for text in each.notes]
    warnings.sort(key=lambda text: code_of(text) == "extrapolated")  # a terminal shows only the first few
    notes = [text for text in notes if text not in warnings]
    return list(map(sentence, dict.fromkeys(warnings))), list(map(sentence, dict.fromkeys(notes)))


def _context_plot(cases: Sequence[Generation]) -> Plot | None:
    """Plots the cases that fit and decode fastest, if there are several contexts."""
    series = grouped((each for each in cases if each.status == "ok"), _Labels(cases).own)
    if not series or len({each.context for each in cases}) == 1:
        return None

    def merit(name: str) -> tuple[bool, float]:
        first = series[name][0]
        return first.memory.fits is not False, first.decode.bound_tokens_per_second or 0

    kept = {name: series[name] for name in sorted(series, key=merit, reverse=True)[:_MOST_SERIES]}
    more = len(series) - len(kept)
    notes = [f"The table has {more} more, which are slower or do not fit."] if more else []
    return Plot("By context length", (10, 4), partial(_draw, kept), notes)


def _plotted(case: Generation) -> list[tuple[float | None, float | None]]:
    """Returns, for each panel, the figure that is drawn solid and the one that is drawn dashed."""
    return [
        (case.prefill.estimate_seconds, case.prefill.bound_seconds),
        (case.decode.estimate_tokens_per_second, case.decode.bound_tokens_per_second),
        (case.memory.weight_bytes + case.memory.kv_bytes, case.memory.device_bytes),
    ]


def _draw(series: dict[str, list[Generation]], canvas: Figure) -> None:
    contexts = sorted({each.context for own in series.values() for each in own})
    ticks = contexts[:: -(-len(contexts) // _MOST_TICKS)]
    for panel, (title, show) in enumerate(_PANELS.items()):
        axes = canvas.add_subplot(
            1, len(_PANELS), panel + 1, xscale="log", yscale="log", xlabel="context, tokens"
        )
        for index, own in enumerate(series.values()):
            colour, marker = series_colour(index), series_marker(index)
            for line, (style, fill) in enumerate((("-", colour), ("--", "white"))):
                points = sorted(
                    (each.context, value) for each in own if (value := _plotted(each)[panel][line])
                )
                axes.plot(
                    *zip(*points, strict=True), linestyle=style, color=colour, marker=marker, mfc=fill, ms=5
                )
        panel_title(axes, title)
        axes.set_xticks(ticks, [f"{each:,}" for each in ticks])
        axes.set_xticks([], minor=True)
        low, high = axes.get_ylim()
        axes.set_ylim(low / 1.5, high * 1.5)
        log_ticks(axes.yaxis, show)
        axes.grid()
    entries = [
        legend_entry(label(name, 44), series_colour(index), marker=series_marker(index), linestyle="-")
        for index, name in enumerate(series)
        if name
    ]
    entries += [
        legend_entry("estimate; memory needed"),
        legend_entry("bound; the device's memory", linestyle="--"),
    ]
    canvas.legend(handles=entries, loc="outside upper center", ncols=3)
