"""Shows predictions of networks and of language models. A bound and an estimate never share a column."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tierbench.errors import Message, code_of, summary_of
from tierbench.render import canvas
from tierbench.render.canvas import Figure, Speed
from tierbench.render.facts import remark_prefix
from tierbench.render.sections import Heading, Plot, Sections, Table, Text, Title, grouped
from tierbench.render.text import count, duration, duration_range, percent, rate, sentence, size
from tierbench.results.predictions import (
    Case,
    FoldedLayer,
    Generation,
    PredictedLayer,
    Prediction,
    Predictions,
)
from tierbench.wording import listing, plural

MAX_DETAILED_CASES = 4  # the terminal gives no details for more cases than this
_TERMS_NOTE = "A bound is the least time that the device's peak rates allow; an estimate, the time to expect."
_MAX_NAMED = 5
# Messages with these codes already say what they are about, so no prediction's name is put before them.
_CODES_WITHOUT_PREFIX = ("overlay", "datasheet", "no-roofs", "too-large")
MAX_REMARKS = 8
MAX_LAYER_TABLES = 24
_MAX_SERIES, _MAX_TICKS = 8, 6
_FITS_TEXT = {True: "yes", False: "NO", None: "unknown"}
_FORMATTERS: dict[str, Callable[[Generation], str]] = {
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


def predictions_view(document: Predictions, page: bool) -> Sections:
    """Shows predictions. The terminal puts the totals after the layers, so that they stay on the screen."""
    predictions = document.predictions
    yield Title(title_of([*predictions, *document.generations]), ["Nothing was run."])
    yield from generations_view(document.generations, page)
    if not predictions:
        return
    several = len({(each.model, each.device) for each in predictions}) > 1
    detailed = [each for each in predictions if each.layers]
    if page:
        yield _heatmap(predictions) if len(predictions) > 1 else None
        yield _totals_table(predictions)
    elif several and len(set(map(_network_label, predictions))) > 1:
        yield from _pivot_tables(predictions)
    else:
        if len(predictions) <= MAX_DETAILED_CASES and len({each.device for each in predictions}) == 1:
            yield from map(layers_table, detailed)
        yield _totals_table(predictions)
    warnings, notes = remarks(predictions)
    yield Text(notes, "note", MAX_REMARKS)
    yield Text(warnings, "warning", MAX_REMARKS)
    if page and len(detailed) > MAX_LAYER_TABLES:
        yield Text("The layers of so many predictions are in the JSON alone.", "note")
    elif page and detailed:
        yield Heading("Layer by layer")
        yield from (layers_table(each, folded=None if detailed[1:] else False) for each in detailed)


def title_of(cases: Sequence[Case | Generation]) -> str:
    def named(names: set[str], noun: str) -> str:
        return min(names) if len(names) == 1 else plural(len(names), noun)

    models, devices = {case.model for case in cases}, {case.device for case in cases}
    return f"{named(models, 'network')} on {named(devices, 'device')}"


def _totals_table(predictions: Sequence[Prediction]) -> Table[Prediction]:
    """Returns a row for each prediction. Settings that they all share go in the title."""
    settings: dict[str, Callable[[Prediction], str | None]] = {
        "network": _network_label,
        "device": lambda each: each.device,
        "backend": lambda each: each.backend,
        "threads": lambda each: plural(each.threads, "thread") if each.threads else None,
        "arrangement": lambda each: each.arrangement,
    }
    varied = [name for name, cell in settings.items() if len(set(map(cell, predictions))) > 1]
    shared = [cell(predictions[0]) for name, cell in settings.items() if name not in varied]
    table = Table(", ".join(filter(None, shared)) or "Predictions", predictions, [_TERMS_NOTE])
    for name in varied:
        if name == "threads":
            table.add(name, lambda each: each.threads, "word")
        else:
            table.add(name, settings[name], "word" if name == "arrangement" else "name")
    table.add("bound", _bound_text)
    table.add("bound from", lambda each: each.bound_basis, "word")
    table.add("limited by", lambda each: each.limit, "word", wide=True)
    table.add("estimate", lambda each: duration(each.estimate_seconds))
    table.add("likely range", lambda each: duration_range(each.interval_seconds))
    table.add("inputs/s", lambda each: rate(each.estimate_inputs_per_second))
    table.add("layers estimated", lambda each: percent(each.coverage))
    table.add("by QuTiBench's formula", lambda each: duration(each.qutibench_seconds), wide=True)
    return table


def _bound_text(prediction: Prediction) -> str:
    return "unsupported" if prediction.status != "ok" else duration(prediction.bound_seconds)


def _pivot_tables(predictions: Sequence[Prediction]) -> Iterator[Table[str]]:
    """Yields tables of devices by networks: the bounds, then the estimates of the devices that have any."""

    def estimate(prediction: Prediction) -> str:
        seconds, ends = prediction.estimate_seconds, prediction.interval_seconds
        if not (seconds and ends):
            return duration(seconds)
        low, high = (round(100 * (end / seconds - 1)) for end in ends)
        return f"{duration(seconds)} ({low:+}%, {high:+}%)"

    def throughput(prediction: Prediction) -> str:
        return rate(prediction.throughput() if prediction.estimate_seconds else None)

    bases = " and ".join(dict.fromkeys(each.bound_basis for each in predictions if each.bound_basis))
    yield _pivot_table(
        f"Bounds: the least time that {bases or 'the'} peak rates allow", predictions, _bound_text
    )
    calibrated = {_device_label(each) for each in predictions if each.estimate_seconds}
    estimated = [each for each in predictions if _device_label(each) in calibrated]
    yield _pivot_table("Estimates: the time to expect, and its likely range", estimated, estimate)
    if any(each.arrangement == "dataflow" for each in estimated):  # a pipeline overlaps its inputs
        yield _pivot_table("Throughput: inputs a second (estimated)", estimated, throughput)


def _pivot_table(
    title: str, predictions: Sequence[Prediction], cell: Callable[[Prediction], str]
) -> Table[str]:
    table = Table(title, dict.fromkeys(map(_device_label, predictions)))
    table.add("device", table.items, "name")
    for network, members in grouped(predictions, _network_label).items():
        cells = {_device_label(each): cell(each) for each in members}
        table.add(network, map(cells.get, table.items), keep=True)
    return table


def _heatmap(predictions: Sequence[Prediction]) -> Plot:
    """Draws each prediction's estimated throughput, or its bound where it has no estimate."""
    batches_vary = len({each.batch for each in predictions}) > 1
    threads_vary = len({each.threads for each in predictions} - {None}) > 1
    speeds = []
    for each in predictions:
        threads = plural(each.threads, "thread") if threads_vary and each.threads else None
        network = f"{each.model}, batch {each.batch}" if batches_vary else each.model
        device = ", ".join(filter(None, (each.device, each.backend, threads, each.arrangement)))
        basis = "estimated" if each.estimate_seconds else f"{each.bound_basis} bound"
        speeds.append(Speed(network, device, each.precision, each.throughput(), basis))
    return canvas.heatmap(speeds)


def layers_table(prediction: Prediction, folded: bool | None = None) -> Table[PredictedLayer]:
    def estimate(layer: PredictedLayer) -> str:
        if layer.estimate_seconds is None:
            return "on the host" if layer.on_host else "left out"
        return duration(layer.estimate_seconds)

    table = Table(f"Layers of {case_label(prediction)}", prediction.layers, folded=folded)
    table.add("layer", lambda layer: layer.name, "name", total="total")
    table.add("kind", lambda layer: layer.kind, "word", wide=True)
    table.add("shape", lambda layer: layer.shape, "word", wide=True)
    table.add("MACs", lambda layer: count(layer.ops // 2), total=count(prediction.ops // 2))
    table.add(
        "bound", lambda layer: duration(layer.bound_seconds or None), total=duration(prediction.bound_seconds)
    )
    table.add("limited by", lambda layer: layer.limit if layer.bound_seconds else None, "word")
    if any(layer.estimate_seconds for layer in prediction.layers):
        table.add("estimate", estimate, total=duration(prediction.estimate_seconds))
    whole_range = duration_range(prediction.interval_seconds)
    table.add("likely range", lambda layer: duration_range(layer.interval_seconds), total=whole_range)
    table.add("PE x SIMD", lambda layer: "{}x{}".format(*layer.folding) if layer.folding else None)
    table.add("cycles", lambda layer: layer.cycles or None)
    table.add("lanes used", lambda layer: percent(layer.lane_share))
    if prediction.slowest_stage:
        table.notes.append(
            f"The slowest stage, {prediction.slowest_stage}, allows "
            f"{rate(prediction.estimate_inputs_per_second)} inputs a second. Stages' times are per input."
        )
    table.merge_repeated_blocks()
    return table


def warnings_of(document: Predictions) -> list[str]:
    return remarks(document.predictions)[0] + generation_remarks(document.generations)[0]


def remarks(predictions: Sequence[Prediction]) -> tuple[list[str], list[str]]:
    """Returns the distinct warnings and notes, each prefixed with the predictions that it concerns."""
    summarize = len(predictions) > _MAX_NAMED

    def merged(texts_of: Callable[[Prediction, bool], Sequence[str]]) -> Iterator[str]:
        pairs = [(text, each) for each in predictions for text in dict.fromkeys(texts_of(each, summarize))]
        pairs.sort(key=lambda pair: code_of(pair[0]) != "overlay")  # a terminal shows only the first
        for text, members in grouped(pairs, lambda pair: pair[0]).items():
            concerned = [each for _, each in members]
            has_subject = code_of(text) in _CODES_WITHOUT_PREFIX
            yield sentence(
                text if has_subject else remark_prefix(concerned, predictions, _NAMERS, _MAX_NAMED) + text
            )

    general = [sentence(each.reason) for each in predictions if each.reason and each.bound_seconds]
    if any(code_of(note) == "retyped" for each in predictions for note in each.notes):
        general.append("A network in another precision is retyped, for timing only.")
    return list(merged(_warnings)), [*merged(_notes), *dict.fromkeys(general)]


def _notes(prediction: Prediction, summarize: bool) -> list[str]:
    omitted_codes = ("retyped", "weights-resident") if summarize else ("retyped",)
    kept = [note for note in prediction.notes if code_of(note) not in omitted_codes]
    if prediction.reason and not prediction.bound_seconds:
        kept.insert(0, prediction.reason)
    return list(map(summary_of, kept)) if summarize and prediction.arrangement else kept


def _warnings(prediction: Prediction, summarize: bool) -> list[str]:
    found = list(prediction.warnings)
    uncounted = {node.name for node in prediction.uncounted}
    uncovered = [node for node in prediction.uncovered if node.name not in uncounted]
    if prediction.arrangement and uncovered:
        operators = ", ".join(sorted({node.operator for node in uncovered}))
        summary = "the overlay's figures leave out the host's layers"
        found.append(Message(f"{summary} ({operators})", "overlay", summary))
        uncovered = []
    if summarize:
        found = list(map(summary_of, found))
    for subject, nodes in (("The estimate leaves", uncovered), ("All figures leave", prediction.uncounted)):
        for (operator, reason), alike in grouped(nodes, lambda node: (node.operator, node.reason)).items():
            which = alike[0].name if len(alike) == 1 else plural(len(alike), "node")
            found.append(f"{subject} out {which} ({operator}): {reason}")
    return found


def _network_label(case: Case) -> str:
    retyped = f" as {case.retyped}" if case.retyped else ""
    return case.model + retyped + (f", batch {case.batch}" if case.batch > 1 else "")


def _device_label(case: Case) -> str:
    device = None if case.device == "cpu" else case.device
    threads = plural(case.threads, "thread") if case.threads else None
    backend = None if device and device.partition(":")[0] == case.backend and ":" in device else case.backend
    return ", ".join(filter(None, [device, backend, threads, case.arrangement]))


def case_label(case: Case) -> str:
    return f"{_network_label(case)} on {_device_label(case)}"


# Ways to name a prediction in a remark, the shortest first.
_NAMERS: list[Callable[[Prediction], str]] = [
    lambda each: each.model,
    lambda each: each.device,
    lambda each: each.backend or "datasheets",
    lambda each: each.arrangement or "other devices",
    _network_label,
    _device_label,
    lambda each: f"{each.model}, {each.arrangement or each.device}",
    lambda each: f"{each.precision} on {each.device}",
    lambda each: f"{each.precision} on {_device_label(each)}",
    case_label,
]


class _GenerationLabels:
    """Splits the cases' settings into a label that they all share, and a label that tells each apart."""

    def __init__(self, cases: Sequence[Generation], settings: Sequence[str] = tuple(_FORMATTERS)) -> None:
        texts = {name: set(map(_FORMATTERS[name], cases)) for name in settings}
        self._varied = [name for name in settings if len(texts[name] - {""}) > 1]
        shared = [texts[name] for name in settings if name not in self._varied]
        self.shared = ", ".join(max(each) for each in shared if "" not in each)
        if profile_only := [max(each) for each in shared if len(each) > 1]:  # a datasheet lacks these
            self.shared += f" (profiles: {', '.join(profile_only)})"

    def label(self, case: Generation) -> str:
        return ", ".join(filter(None, (_FORMATTERS[name](case) for name in self._varied)))


def generation_label(case: Generation) -> str:
    return f"{_GenerationLabels([case]).shared}, context {case.context:,}"


def generations_view(cases: Sequence[Generation], page: bool) -> Sections:
    if not cases:
        return
    warnings, notes = generation_remarks(cases)
    yield _context_plot(cases)
    yield speed_table(cases, with_ranges=page)
    yield memory_table(cases)
    yield Text(notes, "note", MAX_REMARKS)
    yield Text(warnings, "warning", MAX_REMARKS)
    if page:
        yield from map(_phase_layers_table, cases[:MAX_LAYER_TABLES])


def speed_table(cases: Sequence[Generation], with_ranges: bool = False) -> Table[Generation]:
    def rate_range(case: Generation) -> str | None:
        ends = case.decode.interval_seconds
        return f"{rate(case.batch / ends[1])} to {rate(case.batch / ends[0])}" if ends else None

    labels = _GenerationLabels(cases)
    table = Table(labels.shared or "Language models", cases, _speed_notes(cases), folded=False)
    table.add("case", labels.label, "name")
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
        "fits in memory",
        lambda each: _FITS_TEXT[each.memory.fits] if _context_is_valid(each) else None,
        "word",
    )
    return table


def _speed_notes(cases: Sequence[Generation]) -> Iterator[str]:
    by_basis = grouped((each for each in cases if each.decode.bound_basis), lambda e: e.decode.bound_basis)
    bases = []
    for basis, group in by_basis.items():
        devices = listing(dict.fromkeys(each.device for each in group), most=3)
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

    labels = _GenerationLabels(cases, ("model", "device", "weights", "batch"))
    rows = [
        max(group, key=lambda e: (_context_is_valid(e), e.context))
        for group in grouped(cases, labels.label).values()
    ]
    table = Table("Memory", rows, ["Activations and the runtime need memory on top of these."], folded=False)
    table.add("case", labels.label, "name")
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


def _phase_layers_table(case: Generation) -> Table[FoldedLayer]:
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


def generation_remarks(cases: Sequence[Generation]) -> tuple[list[str], list[str]]:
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
    series = grouped((each for each in cases if each.status == "ok"), _GenerationLabels(cases).label)
    if not series or len({each.context for each in cases}) == 1:
        return None

    def rank_key(name: str) -> tuple[bool, float]:
        first = series[name][0]
        return first.memory.fits is not False, first.decode.bound_tokens_per_second or 0

    shown = {name: series[name] for name in sorted(series, key=rank_key, reverse=True)[:_MAX_SERIES]}
    more = len(series) - len(shown)
    notes = [f"The table has {more} more, which are slower or do not fit."] if more else []
    return Plot("By context length", (10, 4), partial(_draw_contexts, shown), notes)


def _panel_values(case: Generation) -> list[tuple[float | None, float | None]]:
    """Returns, for each panel, the figure that is drawn solid and the one that is drawn dashed."""
    return [
        (case.prefill.estimate_seconds, case.prefill.bound_seconds),
        (case.decode.estimate_tokens_per_second, case.decode.bound_tokens_per_second),
        (case.memory.weight_bytes + case.memory.kv_bytes, case.memory.device_bytes),
    ]


def _draw_contexts(series: dict[str, list[Generation]], plot: Figure) -> None:
    contexts = sorted({each.context for group in series.values() for each in group})
    ticks = contexts[:: -(-len(contexts) // _MAX_TICKS)]
    for panel, (title, formatter) in enumerate(_PANELS.items()):
        axes = plot.add_subplot(1, len(_PANELS), panel + 1, xscale="log", yscale="log")
        axes.set_xlabel("context, tokens")
        for index, group in enumerate(series.values()):
            colour, marker = canvas.series_colour(index), canvas.series_marker(index)
            for line, (style, fill) in enumerate((("-", colour), ("--", "white"))):
                points = [
                    (each.context, value) for each in group if (value := _panel_values(each)[panel][line])
                ]
                xs_and_ys = zip(*sorted(points), strict=True)
                axes.plot(*xs_and_ys, linestyle=style, color=colour, marker=marker, mfc=fill, ms=5)
        canvas.panel_title(axes, title)
        axes.set_xticks(ticks, [f"{each:,}" for each in ticks])
        axes.set_xticks([], minor=True)
        low, high = axes.get_ylim()
        axes.set_ylim(low / 1.5, high * 1.5)
        canvas.log_ticks(axes.yaxis, formatter)
        axes.grid()
    entries = []
    for index, name in enumerate(series):
        colour, marker = canvas.series_colour(index), canvas.series_marker(index)
        if name:
            entries.append(canvas.legend_entry(canvas.label(name, 44), colour, marker=marker, linestyle="-"))
    entries.append(canvas.legend_entry("estimate; memory needed"))
    entries.append(canvas.legend_entry("bound; the device's memory", linestyle="--"))
    plot.legend(handles=entries, loc="outside upper center", ncols=3)
