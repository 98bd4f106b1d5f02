"""Shows diagnoses: each one's conclusion, the evidence for each cause, and the remedies."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tierbench.features.diagnose.document import (
    Cause,
    DiagnosedGeneration,
    DiagnosedLayer,
    Diagnoses,
    Diagnosis,
    Remedy,
)
from tierbench.features.predict.view import (
    MAX_DETAILED_CASES,
    MAX_REMARKS,
    case_label,
    generation_label,
    generation_remarks,
    generations_view,
    title_of,
)
from tierbench.render import canvas
from tierbench.render.canvas import Figure
from tierbench.render.facts import run_facts
from tierbench.render.sections import (
    MOST_PLOTS,
    Card,
    Cell,
    Heading,
    Plot,
    Sections,
    Table,
    Text,
    Title,
    grouped,
)
from tierbench.render.text import count, duration, percent, rate, sentence, signed, size
from tierbench.results.predictions import Phase
from tierbench.wording import plural

# Each cause has a name for tables, and a sentence for the conclusion if it is the main cause.
_CAUSE_TEXTS: dict[Cause, tuple[str, str]] = {
    "compute": ("compute", "Its bottleneck is compute"),
    "memory": ("{level} bandwidth", "Its bottleneck is {level} bandwidth"),
    "overhead": ("call overhead", "Its bottleneck is call overhead"),
    "tiles": ("part-filled tiles", "Its bottleneck is shapes that fill tiles badly"),
    "layout": ("layout conversion", "Its bottleneck is layout conversion"),
    "transfer": ("transfer", "Its bottleneck is transfer to and from the device"),
    "threads": ("thread scaling", "Its bottleneck is poor thread scaling"),
    "contention": ("other programs", "Other programs took the largest part"),
    "unexplained": ("unexplained", "The largest part is unexplained"),
    "lanes": ("idle lanes", "Its bottleneck is shapes that leave lanes idle"),
    "reloads": ("weight reloads", "Its bottleneck is reloading weights"),
}
_REMEDY_TEXTS = {
    "precision": "{} precision",
    "batch": "batch {}",
    "backend": "backend {}",
    "shapes": "shapes that fill their tiles",
    "bandwidth": "twice the bandwidth",
    "compute": "twice the compute",
    "design": "an engine with {}",
    "context": "a context of {}",
}
_PHASE_LIMITS = {"weights": "the weights' bandwidth", "KV cache": "the KV cache's bandwidth"}
_HARDWARE_CHANGES = ("bandwidth", "compute")
_SLIGHT_SHARE, _NOTABLE_SHARE, _SIGNIFICANT_SHARE = 0.01, 0.1, 0.2
_WORTHWHILE_SPEEDUP = 1.05
_WORST_LAYERS = 6


def diagnoses_view(document: Diagnoses, page: bool) -> Sections:
    """Shows diagnoses. The terminal gives all conclusions first, then the tables if there are few cases."""
    diagnoses, measured = document.diagnoses, document.measurements
    title = title_of([*diagnoses, *document.undiagnosed, *document.generations])
    yield Title(title, run_facts(measured) if measured else [])
    supported = [each for each in document.generations if each.status == "ok"]
    for case in supported:
        tables = _phase_tables(case) if page or len(supported) <= MAX_DETAILED_CASES else ()
        yield Card(generation_label(case), [Text(_phase_conclusions(case), "conclusion"), *tables])
    yield from generations_view(document.generations, page)
    if page:
        yield from diagnosis_cards(diagnoses, fold_layers=len(diagnoses) > 2)
        yield Text(_general_warnings(document), "warning")
        return
    yield from (Text(conclusion(each), "conclusion") for each in diagnoses)
    for each in diagnoses if len(diagnoses) <= MAX_DETAILED_CASES else ():
        yield Heading(case_label(each)) if diagnoses[1:] else None
        yield _waterfall_table(each)
        yield kinds_table(each)
        yield layers_table(each, _WORST_LAYERS)
        yield remedies_table(each)
        yield Text(map(sentence, each.notes), "note")
    warnings = dict.fromkeys(warning for each in diagnoses for warning in each.warnings)
    yield Text([*warnings, *_general_warnings(document)], "warning", MAX_REMARKS)


def diagnosis_cards(diagnoses: Sequence[Diagnosis], fold_layers: bool = True) -> Iterator[Card]:
    for number, each in enumerate(diagnoses):
        layers = layers_table(each)
        layers.folded = fold_layers
        sections: Sections = [
            Text(conclusion(each), "conclusion"),
            _waterfall_plot(each) if number < MOST_PLOTS else _waterfall_table(each),
            remedies_table(each),
            kinds_table(each),
            Text(each.warnings, "warning"),
            Text(map(sentence, each.notes), "note"),
            layers,
        ]
        yield Card("", sections)


def _general_warnings(document: Diagnoses) -> list[str]:
    """Returns the warnings that belong to no single diagnosis."""
    missing = [f"No diagnosis of {case_label(each)}: {each.reason}" for each in document.undiagnosed]
    return [*missing, *(document.measurements.warnings if document.measurements else ())]


def warnings_of(document: Diagnoses) -> list[str]:
    return _general_warnings(document) + generation_remarks(document.generations)[0]


def conclusion(diagnosis: Diagnosis) -> str:
    seconds, bound = diagnosis.seconds, diagnosis.bound_seconds
    if diagnosis.bound_only:
        time = f"at least {duration(seconds)} (a bound from {diagnosis.bound_basis} roofs)"
    else:
        time = f"{duration(seconds)} ({diagnosis.basis}) against a bound of {duration(bound)}"
    verdict = _CAUSE_TEXTS[diagnosis.cause][1].format(level=diagnosis.level or "memory")
    total_name = "bound" if diagnosis.bound_only else "time"
    sentences = [
        f"{case_label(diagnosis)}: {time}",
        f"{verdict}: {percent(diagnosis.cause_seconds / seconds)} of the {total_name}",
    ]
    contention_seconds = sum(loss.seconds for loss in diagnosis.losses if loss.cause == "contention")
    if contention_seconds >= _NOTABLE_SHARE * seconds:
        sentences.append(f"Other programs took about {percent(contention_seconds / seconds)}")
    non_matmul_seconds = sum(layer.seconds for layer in diagnosis.layers if not layer.evidence.ops)
    if _SIGNIFICANT_SHARE * seconds <= non_matmul_seconds < seconds:
        sentences.append(f"Layers that multiply no matrices take {percent(non_matmul_seconds / seconds)}")
    # The best change of settings comes first, and only then any hardware that would do better.
    helpful = [each for each in diagnosis.remedies if each.speedup >= _WORTHWHILE_SPEEDUP]
    if settings := [each for each in helpful if each.change not in _HARDWARE_CHANGES]:
        sentences.append(f"What would help most is {_remedy_name(settings[0])}: {_speedup_text(settings[0])}")
    if helpful and helpful[0].change in _HARDWARE_CHANGES:
        opening = "A device" if settings else "None of the settings compared helps. A device"
        sentences.append(f"{opening} with {_remedy_name(helpful[0])} would give {_speedup_text(helpful[0])}")
    return ". ".join(sentences) + "."


def _cause_name(cause: Cause, level: str | None) -> str:
    return _CAUSE_TEXTS[cause][0].format(level=level or "memory")


def _remedy_name(remedy: Remedy) -> str:
    if remedy.change == "threads":
        return "1 thread" if remedy.to == "1" else f"{remedy.to} threads"
    where = f" on {remedy.backend}" if remedy.backend else ""
    against = f", against {remedy.baseline_backend}" if remedy.baseline_backend else ""
    return _REMEDY_TEXTS[remedy.change].format(remedy.to) + where + against


def _factor_text(factor: float) -> str:
    return f"{factor:.2f}x" if factor < 10 else f"{factor:,.0f}x"


def _speedup_text(remedy: Remedy) -> str:
    return f"{_factor_text(remedy.speedup)} ({remedy.basis})"


def evidence(layer: DiagnosedLayer) -> str:
    """Describes the figures that support the layer's main cause."""
    facts, cause = layer.evidence, layer.cause
    if cause == "overhead":
        overhead, needed = duration(facts.overhead_seconds), duration(layer.bound_seconds)
        return f"a step with nothing to do takes {overhead}; this one's work needs {needed}"
    if cause == "tiles":
        return f"per MAC, {layer.shape} has {percent(facts.tile_fill)} of the speed of {facts.aligned_shape}"
    if cause == "lanes":
        return f"{layer.shape} fills {percent(facts.tile_fill)} of the array while it is busy"
    if cause == "reloads":
        return f"{size(facts.reloaded_bytes)} of weights cannot stay on chip, and are sent for every batch"
    if cause == "threads" and facts.one_thread_seconds and facts.roof_speedup:
        speedup = _factor_text(facts.one_thread_seconds / layer.seconds)
        return f"{speedup} the speed of one thread, where the roofs allow {_factor_text(facts.roof_speedup)}"
    if cause in ("layout", "transfer"):
        lost = duration(sum(loss.seconds for loss in layer.losses if loss.cause == cause))
        moved = f", for {size(facts.moved_bytes)}" if facts.moved_bytes else ""
        return f"{lost} goes on {'rearranging' if cause == 'layout' else 'copying'} tensors{moved}"
    return "; ".join(_rate_evidence(layer) if layer.seconds else ()) or "no roof describes its work"


def _rate_evidence(layer: DiagnosedLayer) -> Iterator[str]:
    facts = layer.evidence
    if layer.cause != "memory" and facts.executed_ops and facts.roof_ops_per_second:
        speed, roof = facts.ops / layer.seconds, f"the {count(facts.roof_ops_per_second)}OP/s roof"
        saving = facts.ops / facts.executed_ops
        if facts.ops - facts.padding_ops > 1.1 * facts.executed_ops:
            bound = f"its algorithm needs {_factor_text(saving)} fewer operations, at {roof}"
            yield f"{count(speed)}OP/s, counted by the direct method; {bound}"
        elif saving > 1 and facts.padding_ops:
            share = percent(speed / saving / facts.roof_ops_per_second)
            yield f"{count(speed / saving)}OP/s, leaving out the padding, is {share} of {roof}"
        else:
            yield f"{count(speed)}OP/s is {percent(speed / facts.roof_ops_per_second)} of {roof}"
    if layer.cause != "compute" and facts.moved_bytes and facts.roof_bytes_per_second:
        bandwidth = f"{facts.level} at {count(facts.roof_bytes_per_second)}B/s"
        yield f"moving {size(facts.moved_bytes)} takes {duration(facts.memory_seconds)}, with {bandwidth}"


class Bar(NamedTuple):
    label: str
    start_seconds: float
    seconds: float
    cause: Cause | None = None  # None for the first bar (the bound) and the last (the total)

    @property
    def time(self) -> str:
        return signed(self.seconds) if self.cause else duration(self.seconds)


def waterfall(diagnosis: Diagnosis) -> list[Bar]:
    """Returns the bars: the bound, then each loss starting where the last one ended, then the total."""
    minor = [loss for loss in diagnosis.losses if 0 < loss.seconds < _SLIGHT_SHARE * diagnosis.seconds]
    minor = minor if len(minor) > 1 else []
    parts = []
    for loss in (each for each in diagnosis.losses if each not in minor):
        below = " below peak" if loss.cause in ("compute", "memory") else ""
        parts.append((_cause_name(loss.cause, loss.level) + below, loss.seconds, loss.cause))
    if minor:
        parts.append((f"{len(minor)} smaller causes", sum(loss.seconds for loss in minor), minor[0].cause))
    bars = [Bar("bound", 0.0, diagnosis.bound_seconds)]
    for label, seconds, cause in parts:
        bars.append(Bar(label, bars[-1].start_seconds + bars[-1].seconds, seconds, cause))
    return [*bars, Bar(diagnosis.basis, 0.0, diagnosis.seconds)]


def _waterfall_title(diagnosis: Diagnosis) -> str:
    return f"From the bound to the {'estimate' if diagnosis.basis == 'estimated' else 'measurement'}"


def _waterfall_table(diagnosis: Diagnosis) -> Table[Bar]:
    *parts, whole = waterfall(diagnosis)
    table = Table(_waterfall_title(diagnosis), [] if diagnosis.bound_only else parts)
    table.add("part", lambda bar: bar.label, "word", total=whole.label)
    table.add("time", lambda bar: bar.time, total=whole.time)
    table.add("share", lambda bar: percent(bar.seconds / whole.seconds), total="100%")
    table.add("", lambda bar: Cell(bar=max(bar.seconds / whole.seconds, 0)), "bar")
    return table


def _waterfall_plot(diagnosis: Diagnosis) -> Plot | None:
    bars = waterfall(diagnosis)
    plot = Plot(_waterfall_title(diagnosis), (6, 0.6 + 0.3 * len(bars)), partial(_draw_waterfall, bars))
    return None if diagnosis.bound_only else plot


def _draw_waterfall(bars: Sequence[Bar], figure: Figure) -> None:
    axes = figure.add_subplot()
    colours = {None: canvas.PALE_BLUE, "contention": canvas.PALE_GREY, "unexplained": canvas.PALE_GREY}
    for place, bar in enumerate(bars):
        start, end = bar.start_seconds, bar.start_seconds + bar.seconds
        colour = colours.get(bar.cause, canvas.ORANGE) if place else canvas.BLUE
        axes.barh(place, bar.seconds, 0.66, left=start, color=colour)
        canvas.write_beside(axes, (max(start, end), place), bar.time)
        if place + 1 < len(bars):
            axes.plot([end, end], [place - 0.33, place + 1.33], color=canvas.GREY, linewidth=0.6)
    canvas.name_rows(axes, [bar.label for bar in bars])
    canvas.format_ticks(axes.xaxis, duration)
    axes.locator_params(axis="x", nbins=6)
    axes.set_xlim(0, 1.2 * max(bar.start_seconds + max(bar.seconds, 0) for bar in bars))
    axes.grid(axis="x")


def kinds_table(diagnosis: Diagnosis) -> Table[str] | None:
    """Sums time by kind of layer, as a transformer has many small layers and none tops the ranking."""
    kinds = grouped(diagnosis.layers, lambda layer: layer.kind)
    if diagnosis.bound_only or len(kinds) < 2:
        return None
    seconds = {kind: sum(layer.seconds for layer in layers) for kind, layers in kinds.items()}
    bounds = {kind: sum(layer.bound_seconds for layer in layers) for kind, layers in kinds.items()}
    table = Table(f"Time by kind of layer ({diagnosis.basis})", sorted(kinds, key=lambda k: -seconds[k]))
    table.add("kind", table.items, "word")
    table.add("layers", lambda kind: len(kinds[kind]))
    table.add("time", lambda kind: duration(seconds[kind]))
    table.add("share", lambda kind: percent(seconds[kind] / diagnosis.seconds))
    table.add("bound", lambda kind: duration(bounds[kind] or None))
    table.add("time lost", lambda kind: signed(seconds[kind] - bounds[kind]))
    return table


def layers_table(diagnosis: Diagnosis, max_rows: int | None = None) -> Table[DiagnosedLayer]:
    """Ranks all layers, with evidence in a column, or the first `max_rows`, with evidence in the notes."""
    layers = diagnosis.layers[:max_rows]
    title = "Layers by their bound ({} roofs)" if diagnosis.bound_only else "Layers by time lost ({})"
    table = Table(title.format(diagnosis.basis), layers)
    table.add("#", range(1, len(layers) + 1))
    table.add("layer", lambda layer: layer.name, "name")
    table.add("kind", lambda layer: layer.kind, "word")
    table.add("time", lambda layer: None if diagnosis.bound_only else duration(layer.seconds))
    table.add("bound", lambda layer: duration(layer.bound_seconds or None))
    table.add("time lost", lambda layer: None if diagnosis.bound_only else signed(layer.lost_seconds))
    table.add("main cause", lambda layer: _cause_name(layer.cause, layer.level), "word")
    if max_rows is None:
        table.add("evidence", evidence, "prose")
        return table
    for text, places in grouped(range(len(layers)), lambda place: evidence(layers[place])).items():
        table.notes.append(f"{', '.join(f'#{place + 1}' for place in places)}: {text}.")
    if omitted := diagnosis.layers[max_rows:]:
        causes = Counter(_cause_name(layer.cause, layer.level) for layer in omitted)
        listed = ", ".join(f"{name} for {number}" for name, number in causes.most_common())
        table.notes.append(f"{plural(len(omitted), 'more layer')}, in --json and the report: {listed}.")
    return table


def remedies_table(diagnosis: Diagnosis) -> Table[Remedy]:
    quantity = "bound" if diagnosis.bound_only else "time"
    cautions = {
        "batch": f"Each {quantity} is for {plural(diagnosis.batch, 'input')}; a larger batch adds latency.",
        "shapes": "This assumes the same MACs, in shapes that leave no part of a kernel's tile empty.",
        "precision": "Another precision is for timing only; check its accuracy. Its speed-up is between the "
        "fastest backend at each precision.",
        "design": "A larger engine takes more of the chip; `tierbench sweep` says how much.",
    }
    notes = dict.fromkeys(cautions.get(remedy.change, "") for remedy in diagnosis.remedies)
    table = Table("What would help", diagnosis.remedies, notes)
    table.add("change", _remedy_name, "name")
    table.add(quantity, lambda remedy: duration(remedy.seconds))
    table.add("speed-up", lambda remedy: _factor_text(remedy.speedup))
    table.add("basis", lambda remedy: remedy.basis, "word")
    return table


def _phase_conclusions(case: DiagnosedGeneration) -> Iterator[str]:
    """Yields a conclusion for prefill, one for decode, and one for memory if the model does not fit."""
    # A shorter context is not offered for prefill, since a shorter prompt obviously takes less time.
    prefill_remedies = [each for each in case.prefill_remedies if each.change != "context"]
    if seconds := case.prefill.estimate_seconds or case.prefill.bound_seconds:
        time = duration(seconds) if case.prefill.estimate_seconds else f"at least {duration(seconds)}"
        yield _phase_conclusion(f"Prefill: {time} to the first token", case.prefill, prefill_remedies)
    if seconds := case.decode.estimate_seconds or case.decode.bound_seconds:
        at_most = "" if case.decode.estimate_seconds else "at most "
        speed = f"Decode: {at_most}{rate(case.batch / seconds)} tokens/s"
        yield _phase_conclusion(speed, case.decode, case.decode_remedies)
    if (fit := case.memory).fits is False:
        needs = f"{size(fit.weight_bytes)} of weights and {size(fit.kv_bytes)} of KV cache"
        room = f"; {fit.longest_context:,} tokens would" if fit.longest_context else ""
        yield f"Memory: {needs} do not fit in {size(fit.device_bytes)}{room}."


def _phase_conclusion(speed: str, phase: Phase, remedies: Sequence[Remedy]) -> str:
    basis = "estimated" if phase.estimate_seconds else f"a bound from {phase.bound_basis} roofs"
    sentences = [f"{speed} ({basis})"]
    if phase.limit:
        by_cause: dict[str, float] = defaultdict(float)
        for part in phase.parts:
            cause = _PHASE_LIMITS.get(part.limit or "", part.limit or part.name)
            by_cause[cause] += part.estimate_seconds or part.bound_seconds or 0
        cause = max(by_cause, key=by_cause.__getitem__)
        sentences.append(f"Its bottleneck is {cause}: {percent(by_cause[cause] / sum(by_cause.values()))}")
    if remedies and remedies[0].speedup >= _WORTHWHILE_SPEEDUP:
        sentences.append(f"What would help most is {_remedy_name(remedies[0])}: {_speedup_text(remedies[0])}")
    return ". ".join(sentences) + "."


def _phase_tables(case: DiagnosedGeneration) -> Sections:
    note = "The weight products move the weights, and attention the KV cache."
    table = Table("Where one pass's time goes", [*case.prefill.parts, *case.decode.parts], [note])
    table.add("phase", ["prefill"] * len(case.prefill.parts) + ["decode"] * len(case.decode.parts), "word")
    table.add("part", lambda part: part.name, "word")
    table.add("bytes moved", lambda part: size(part.moved_bytes or None), wide=True)
    table.add("MACs", lambda part: count(part.ops // 2) if part.ops else None, wide=True)
    table.add("at peak bandwidth", lambda part: duration(part.memory_seconds))
    table.add("at peak compute", lambda part: duration(part.compute_seconds))
    table.add("limited by", lambda part: part.limit, "word")
    table.add("estimate", lambda part: duration(part.estimate_seconds))
    yield table

    prefill = {_remedy_name(each): each for each in case.prefill_remedies}
    decode = {_remedy_name(each): each for each in case.decode_remedies}
    note = "A batch's gain is in tokens a second, and adds latency. Check another precision's accuracy."
    changes = Table("What would help", (decode | prefill | decode).values(), [note])
    changes.add("change", _remedy_name, "name")
    for phase, remedies in (("prefill", prefill), ("decode", decode)):
        speedups = {name: _factor_text(remedy.speedup) for name, remedy in remedies.items()}
        changes.add(f"{phase} speed-up", map(speedups.get, decode | prefill))
    changes.add("basis", lambda remedy: remedy.basis, "word")
    yield changes
