"""The sentences that a comparison opens with."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from tierbench.features.compare.document import (
    Comparison,
    Gate,
    Point,
    PredictedGeneration,
    PredictedNetwork,
    RankedDevice,
    Ranking,
    Source,
    Verdict,
)
from tierbench.features.compare.view.tables import case_name, times
from tierbench.models.trained import TEST_DATA, TRAINED_NAMES
from tierbench.render.sections import grouped
from tierbench.render.text import duration, rate
from tierbench.results.predictions import Prediction
from tierbench.wording import listing, plural

_MOST_NAMED = 3
_VERDICTS: tuple[Verdict, ...] = ("slower", "faster", "same", "inconclusive", "not comparable")
_Forecast = TypeVar("_Forecast", PredictedNetwork, PredictedGeneration)


class _Score(NamedTuple):
    device: Hashable
    is_bound: bool
    per_second: float


def conclusion(found: Comparison) -> list[str]:
    """Returns the opening sentences: what changed if the hardware is the same, or else which to pick."""
    changes, choices = list(_changes(found)), list(_choices(found))
    hardware = {device for source in found.sources for device in source.devices}
    is_asked = found.prices or found.max_latency_seconds or found.min_accuracy is not None
    if len(hardware) > 1 or is_asked:
        lines = [*choices, *_predicted(found), *changes]
    else:
        lines = [*(changes or choices), *_predicted(found)]
    if not lines:
        lines = ["Nothing could be compared: no problem or model was timed in two of these sources."]
    if found.flags:
        where = some([found.sources[flag.source].label for flag in found.flags])
        lines.append(f"The audit raised {plural(len(found.flags), 'flag')}, in {where}.")
    return [_gate_sentence(found.gate), *lines] if found.gate else lines


def setting(point: Point) -> str:
    precision = point.precision + " retyped" * point.retyped
    return f"{point.configuration}, {precision}" + f", batch {point.batch}" * (point.batch > 1)


def best_forecasts(found: Comparison) -> list[list[PredictedNetwork]]:
    """Returns each device's best prediction, for each model."""

    def entry(each: PredictedNetwork) -> _Score:
        case = each.prediction
        return _Score((case.device, case.arrangement), case.estimate_seconds is None, each.per_second or 0)

    by_model = grouped(found.forecasts, lambda each: each.prediction.model)
    return [_bests(forecasts, entry) for forecasts in by_model.values()]


def best_generations(found: Comparison) -> list[list[PredictedGeneration]]:
    """Returns each device's best prediction of decode speed, for each context and language model."""

    def entry(each: PredictedGeneration) -> _Score:
        case = each.generation
        return _Score(case.device, case.decode.estimate_seconds is None, each.tokens_per_second or 0)

    by_context = sorted(found.generations, key=lambda each: each.generation.context)
    groups = grouped(by_context, lambda each: (each.generation.context, each.generation.model))
    return [_bests(forecasts, entry) for forecasts in groups.values()]


def _bests(forecasts: Sequence[_Forecast], entry: Callable[[_Forecast], _Score]) -> list[_Forecast]:
    """Picks each device's best and sorts them: those within the limits first, and estimates before bounds.

    A backend with no estimate may still give a bound, which never displaces another backend's estimate.
    """

    def within_device(each: _Forecast) -> tuple[bool, bool, float]:
        return entry(each).is_bound, bool(each.excluded), -entry(each).per_second

    by_device = grouped(forecasts, lambda each: entry(each).device)
    bests = [min(own, key=within_device) for own in by_device.values()]
    return sorted(bests, key=lambda each: (bool(each.excluded), within_device(each)))


def leads(contests: Sequence[Ranking]) -> Counter[str | None]:
    """Counts the contests that each device clearly wins. The key None counts those too close to call."""
    ranked = ([each for each in contest.standings if each.rank] for contest in contests)
    return Counter(each[0].device if each[1].verdict == "slower" else None for each in ranked if each[1:])


def _gate_sentence(gate: Gate) -> str:
    if gate.failures:
        more = f" There are {len(gate.failures):,} failures in all." * (len(gate.failures) > 1)
        return f"FAILED: {gate.failures[0].removesuffix('.')}.{more}"
    if gate.undecided:
        more = f" In all, {len(gate.undecided):,} cases are undecided." * (len(gate.undecided) > 1)
        return f"CANNOT TELL: {gate.undecided[0].removesuffix('.')}.{more}"
    doubts = f", with {plural(len(gate.cautions), 'caution')}" * bool(gate.cautions)
    compared = plural(gate.compared, "case")
    return f"Passed{doubts}: of {compared}, none is shown to take over {gate.slower_percent:g}% longer."


def _changes(found: Comparison) -> Iterator[str]:
    baseline, *others = found.sources
    judged = [each for each in others if each.verdicts]
    if len(judged) > _MOST_NAMED:
        counts = {name: sum(name in each.verdicts for each in judged) for name in ("slower", "faster")}
        total = sum((Counter(each.verdicts) for each in judged), Counter[Verdict]())
        yield (
            f"Against {baseline.label}, {counts['slower']:,} of {len(judged):,} sources have a slower case "
            f"and {counts['faster']:,} a faster one. In all: {_tally(total)}."
        )
        if means := sorted((each.speedup, each.label) for each in judged if each.speedup):
            (least, slowest), (most, fastest) = means[0], means[-1]
            yield f"Mean speed runs from {times(least)} for {slowest} to {times(most)} for {fastest}."
    else:
        yield from (_change(each, baseline) for each in judged)
    slower = [(cell, case) for case in found.cases for cell in case.cells if cell.verdict == "slower"]
    if slower and not found.gate:
        cell, case = min(slower, key=lambda pair: pair[0].speedup or 1)
        yield (
            f"The largest loss is {case_name(case)}, in "
            f"{found.sources[cell.source].label}, at {times(cell.speedup)} the speed."
        )
    if judged and found.unmatched:
        yield f"Not in every file: {plural(len(found.unmatched), 'case')}."


def _change(source: Source, baseline: Source) -> str:
    mean = f"; {times(source.speedup)} the speed, as a geometric mean" if source.speedup else ""
    return (
        f"{source.label} against {baseline.label}, like for like: {_tally(Counter(source.verdicts))}{mean}."
    )


def _tally(counts: Counter[Verdict]) -> str:
    return ", ".join(f"{counts[name]:,} {name}" for name in _VERDICTS if counts[name])


def _choices(found: Comparison) -> Iterator[str]:
    limits = [
        f"within {duration(found.max_latency_seconds)}" if found.max_latency_seconds else "",
        f"at {100 * found.min_accuracy:g}% top-1 or more" if found.min_accuracy is not None else "",
    ]
    terms = "".join(f" {each}" for each in limits if each)
    networks = _featured([each for each in found.contests if each.tier == 3])
    # Models on which several devices are ranked come first, and those on which none is come last.
    ordered = sorted(networks, key=lambda contest: -min(2, sum(bool(s.rank) for s in contest.standings)))
    if len(networks) > _MOST_NAMED:
        yield from _win_counts(networks, "network contest")
    for contest in ordered[:_MOST_NAMED]:
        yield f"For {contest.name}{terms}, {_outcome(contest, 'inputs')}"
    kernels = [each for each in found.contests if each.tier == 1]
    if len(kernels) == 1:
        yield f"For {kernels[0].name} {limits[0]}".strip() + f", {_outcome(kernels[0], 'calls')}"
    elif kernels:
        yield from _win_counts(kernels, "kernel")


def _featured(networks: Sequence[Ranking]) -> Sequence[Ranking]:
    """Drops the built-in trained networks in favour of others, unless only they ran on several devices."""

    def most_devices(contests: Sequence[Ranking]) -> int:
        return min(2, max((len(each.standings) for each in contests), default=0))

    # The contest on the built-in networks' own data set is dropped with them.
    others = [each for each in networks if each.name not in (*TRAINED_NAMES, f"any model on {TEST_DATA}")]
    is_family = sum(each.name in TRAINED_NAMES for each in networks) > 1
    return others if is_family and most_devices(others) == most_devices(networks) else networks


def _win_counts(contests: Sequence[Ranking], noun: str) -> Iterator[str]:
    counts = leads(contests)
    if total := counts.total():
        close = counts.pop(None, 0)
        parts = [f"{device} is fastest in {count:,}" for device, count in counts.most_common(_MOST_NAMED)]
        parts += [f"{close:,} {'is' if close == 1 else 'are'} too close to call"] * bool(close)
        yield f"Of {plural(total, noun)} with each device at its best, {'; '.join(parts)}."


def _figures(point: Point, unit: str) -> str:
    return f"{rate(point.per_second)} {unit}/s at a latency of {duration(point.seconds)} ({setting(point)})"


def _outcome(contest: Ranking, unit: str) -> str:
    """Describes a contest's result. Reasons for not running are given only if nothing ran."""
    if any(each.rank for each in contest.standings):
        return _ranking(contest, unit) + _unranked(contest, unit)
    if best := _best_unmeasured(contest):
        return f"{best.device} gives {_figures(best, unit)}, which is {best.basis}, and so not ranked."
    if misses := [each.nearest for each in contest.standings if each.nearest]:
        said = [f"{each.device} gives {_figures(each, unit)}: {each.excluded}" for each in misses]
        return f"no device qualifies. {some(said, '. ')}."
    return f"no device is ranked: {some([each.reason or '' for each in contest.standings], '; ')}."


def _ranking(contest: Ranking, unit: str) -> str:
    ranked = [each for each in contest.standings if each.rank]
    assert ranked[0].best
    first, figures = ranked[0].device, _figures(ranked[0].best, unit)
    if len(ranked) == 1:
        others = len(contest.standings) > 1
        return f"only {first} is ranked, at {figures}." if others else f"the best on {first} is {figures}."
    second = ranked[1]
    if second.verdict == "slower" and second.speedup:
        text = f"{first} is fastest: {figures}, {times(1 / second.speedup)} the speed of {second.device}."
    else:
        doubt = "cannot be compared" if second.verdict == "not comparable" else "cannot be told apart"
        text = f"{first} and {second.device} {doubt}; the first gives {figures}."
    return text + _best_per_dollar(ranked, unit)


def _best_unmeasured(contest: Ranking) -> Point | None:
    others = [each.best for each in contest.standings if each.best and each.best.basis != "measured"]
    return max(others, key=lambda point: point.per_second, default=None)


def _unranked(contest: Ranking, unit: str) -> str:
    best = _best_unmeasured(contest)
    return f" Not ranked: {best.device}, at {rate(best.per_second)} {unit}/s ({best.basis})." if best else ""


def _best_per_dollar(ranked: Sequence[RankedDevice], unit: str) -> str:
    priced = [(value, s.device) for s in ranked if s.best and (value := s.best.per_second_per_dollar)]
    if len(priced) < 2:
        return ""
    value, device = max(priced)
    return f" Per dollar, {device} gives the most: {rate(value)} {unit}/s."


def _predicted_device(prediction: Prediction) -> str:
    if not prediction.arrangement:
        return prediction.device
    partly = ", without the host's layers" * bool(prediction.uncovered)
    return f"{prediction.device} ({prediction.arrangement}{partly})"


def _predicted(found: Comparison) -> Iterator[str]:
    for bests in best_forecasts(found)[:_MOST_NAMED]:
        within = [each for each in bests if not each.excluded]
        estimate = next((each for each in within if each.prediction.estimate_seconds), None)
        bound = next((each for each in within if not each.prediction.estimate_seconds), None)
        parts = [
            f"{what} is {most}{rate(each.per_second)} inputs/s, on {_predicted_device(each.prediction)}"
            for each, what, most in (
                (estimate, "the best estimate", ""),
                (bound, "the highest bound without an estimate", "at most "),
            )
            if each
        ]
        nothing = f"no device qualifies: {some([each.excluded or '' for each in bests], '; ')}"
        yield f"Predicted for {bests[0].prediction.model}, not measured: {'; '.join(parts) or nothing}."
    yield from map(_generation_sentence, best_generations(found)[:_MOST_NAMED])


def _generation_sentence(bests: Sequence[PredictedGeneration]) -> str:
    def speed(each: PredictedGeneration) -> str:
        least = "at least " * (each.generation.prefill.estimate_seconds is None)
        return (
            f"{rate(each.tokens_per_second)} tokens/s, on {each.generation.device}, "
            f"with the first token after {least}{duration(each.first_token_seconds)}"
        )

    within = [each for each in bests if not each.excluded]
    estimates = [each for each in within if each.generation.decode.estimate_seconds]
    bounds = [each for each in within if not each.generation.decode.estimate_seconds]
    parts = [f"the best estimate of decode is {speed(each)}" for each in estimates[:1]]
    parts += [f"the highest bound on decode is {speed(each)}" for each in bounds[:1]]
    nothing = f"no device qualifies: {some([each.excluded or '' for each in bests], '; ')}"
    subject = f"{bests[0].generation.model} at a context of {bests[0].generation.context:,}"
    return f"Predicted for {subject}, not measured: {'; '.join(parts) or nothing}."


def some(names: Sequence[str], separator: str = ", ", most: int = _MOST_NAMED) -> str:
    return listing(dict.fromkeys(names), most, separator)
