"""Shows a profile's cost models, and the timings that came back in a calibration kit."""

import re
from collections import Counter
from collections.abc import Iterator

from tierbench.features.benchmark.view import run_view
from tierbench.features.benchmark.view.records import unavailable_notes
from tierbench.features.benchmark.view.roofs import roof_tables
from tierbench.render.facts import run_facts
from tierbench.render.sections import Sections, Table, Text, Title
from tierbench.render.text import duration, percent, rate
from tierbench.results import Results
from tierbench.results.costs import CostModel, Decision
from tierbench.roofline.costs.library import ABSORBED

_FAILURES_SHOWN = 20


def is_kit(results: Results) -> bool:
    return any("role" in record.problem for record in results.records[:1])


def profile_view(results: Results, page: bool) -> Sections:
    """Shows a profile, without its hundreds of calibration networks. Other results get `run_view`."""
    if is_kit(results):
        yield from _kit_sections(results)
    elif results.cost_models:
        facts = run_facts(results)
        yield Title(facts[0], facts[1:]) if page else Text(facts)
        yield from roof_tables(results)
    else:
        yield from run_view(results, page)
        return
    yield _cost_models_table(results)
    yield Text(unavailable_notes(results))
    yield Text(results.warnings, "warning")


def _cost_models_table(results: Results) -> Table[CostModel]:
    models, accelerators = results.cost_models, {each.device for each in results.accelerators}
    notes = ["The errors are on generic networks that were held out of the fit."]
    notes += dict.fromkeys(note for model in models if not model.reported for note in _fusion_notes(model))
    table = Table("Cost models (estimated from measurements)", models, notes, folded=False)
    table.add(
        "backend", lambda m: f"{m.backend} on {m.device}" if m.device in accelerators else m.backend, "word"
    )
    table.add("precision", lambda model: model.precision, "word")
    table.add("threads", lambda model: None if model.device in accelerators else model.threads)
    table.add("networks timed", lambda model: model.observations)
    table.add("kinds of kernel", lambda model: len({cost.name for cost in model.classes if cost.name}))
    table.add("median error", lambda m: None if m.median_error is None else f"{m.median_error:.1%}")
    table.add("90% of errors within", lambda m: None if m.median_error is None else f"{m.spread - 1:.1%}")
    return table


def _fusion_notes(model: CostModel) -> Iterator[str]:
    rules = model.rules
    absorbed = [operator for operator, tree in rules.paths.items() if ABSORBED in _leaf_outcomes(tree)]
    subgraphs = ["-".join(re.findall(r"[A-Za-z]+", spelling)) for spelling in rules.idioms]
    fusions = model.capabilities.fusions if model.capabilities else dict.fromkeys([*absorbed, *subgraphs])
    yield f"{model.backend} {model.precision} fuses {', '.join(fusions) or 'nothing'}."
    if rules.layouts:
        yield f"{model.backend} has layouts of its own: {', '.join(sorted(set(rules.layouts.values())))}."


def _leaf_outcomes(tree: Decision) -> set[str]:
    return _leaf_outcomes(tree.yes) | _leaf_outcomes(tree.no) if tree.yes and tree.no else {tree.outcome}


def _kit_sections(results: Results) -> Sections:
    records = results.records
    yield Title("Imported measurements")
    counts = Counter(each.status for each in records if each.problem.get("role") == "calibration")
    notes = [f"It rests on {model.reported.summary}." for model in results.cost_models if model.reported]
    summary = Table("A calibration kit (imported, self-reported)", [counts], notes)
    summary.add("device", [records[0].device], "name")
    summary.add("cases", [counts.total()])
    summary.add("right", [counts["ok"]])
    summary.add("wrong", [counts["failed"]])
    summary.add("not timed", [counts["skipped"]])
    summary.add("share used", [percent(counts["ok"] / counts.total()) if counts else None])
    yield summary

    timed = [each for each in records if each.problem.get("role") == "proxy" and each.status == "ok"]
    proxies = Table("Proxies (imported, self-reported)", timed, ["A proxy is checked, but not fitted."])
    proxies.add("proxy", lambda each: each.name, "name")
    proxies.add("written in", lambda each: each.problem.get("written_in"), "word")
    proxies.add("run in", lambda each: each.arithmetic, "word")
    proxies.add("latency", lambda each: duration(each.seconds))
    proxies.add("inputs/s", lambda each: rate(each.throughput()))
    yield proxies

    failed = [each for each in records if each.status == "failed"]
    failures = Table("Left out", failed, max_rows=_FAILURES_SHOWN)
    failures.add("case", lambda each: each.name, "word")
    failures.add("why", lambda each: each.reason, "prose")
    yield failures
