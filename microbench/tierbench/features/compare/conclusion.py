"""Writes a comparison's opening sentences. Its tables and plots share the labels and orderings here."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar, get_args

from tierbench.features.compare.document import (
    Case,
    Comparison,
    Gate,
    Point,
    PredictedGeneration,
    PredictedNetwork,
    Ranking,
    Unmatched,
    Verdict,
)
from tierbench.models.generic import family_of
from tierbench.models.trained import TEST_DATA, TRAINED_NAMES
from tierbench.render.sections import grouped
from tierbench.render.text import UNKNOWN, duration, figure, rate
from tierbench.wording import listing, plural

_MAX_NAMED = 3
Predicted = TypeVar("Predicted", PredictedNetwork, PredictedGeneration)


def conclusion(found: Comparison) -> list[str]:
    """Returns the opening sentences. With several devices, or limits or prices, the best device leads.

    Otherwise the changes from the baseline lead, and replace the ranking if there are any.
    """
    changes, rankings = list(_change_sentences(found)), list(_ranking_sentences(found))
    predicted = [_prediction_sentence(each) for each in best_predictions(found.forecasts)[:_MAX_NAMED]]
    predicted += [_prediction_sentence(each) for each in best_predictions(found.generations)[:_MAX_NAMED]]
    hardware = {device for source in found.sources for device in source.devices}
    if len(hardware) > 1 or found.prices or found.max_latency_seconds or found.min_accuracy is not None:
        lines = [*rankings, *predicted, *changes]
    else:
        lines = [*(changes or rankings), *predicted]
    if not lines:
        lines = ["Nothing could be compared: no problem or model was timed in two of these files."]
    if found.flags:  # the audit's findings
        where = brief_list(found.sources[flag.source].label for flag in found.flags)
        lines.append(f"Checking the files found {plural(len(found.flags), 'problem')}, in {where}.")
    return [_gate_sentence(found.gate), *lines] if found.gate else lines


def brief_list(names: Iterable[str], separator: str = ", ", max_names: int = _MAX_NAMED) -> str:
    """Lists the first `max_names` distinct names, and counts the rest."""
    return listing(dict.fromkeys(names), max_names, separator)


def ratio_text(ratio: float | None) -> str:
    if ratio is None:
        return UNKNOWN
    return f"{ratio:.2f}x" if 0.1 <= ratio < 10 else f"{figure(ratio)}x"


def case_title(case: Case | Unmatched) -> str:
    work = case.name if case.tier > 1 or case.shape in case.name else f"{case.name} {case.shape}"
    parts = [work, case.precision, f"batch {case.batch}" * (case.batch > 1), case.configuration]
    return ", ".join(filter(None, parts))


def clear_wins(rankings: Sequence[Ranking]) -> Counter[str | None]:
    """Counts the workloads on which each device is clearly fastest. Close calls count under the key None."""
    ranked = (each.ranked for each in rankings)
    return Counter(each[0].device if each[1].verdict == "slower" else None for each in ranked if each[1:])


def best_predictions(predictions: Sequence[Predicted]) -> list[list[Predicted]]:
    """Returns a list for each model, which holds each device's best prediction.

    Predictions within the user's limits come first, and among them estimates come before bounds. A backend
    with no estimate may still give a bound, which never displaces another backend's estimate.
    """

    def order(each: Predicted) -> tuple[bool, bool, float]:
        return each.is_bound, bool(each.excluded), -(each.per_second or 0)

    found = []
    for same_model in grouped(predictions, lambda each: each.subject).values():
        bests = [min(own, key=order) for own in grouped(same_model, lambda each: each.device).values()]
        found.append(sorted(bests, key=lambda each: (bool(each.excluded), order(each))))
    return found


def _gate_sentence(gate: Gate) -> str:
    if gate.failures:
        more = f" There are {len(gate.failures):,} failures in all." * (len(gate.failures) > 1)
        return f"FAILED: {gate.failures[0].removesuffix('.')}.{more}"
    if gate.undecided:
        more = f" In all, {len(gate.undecided):,} cases are undecided." * (len(gate.undecided) > 1)
        return f"CANNOT TELL: {gate.undecided[0].removesuffix('.')}.{more}"
    cautions = f", with {plural(len(gate.cautions), 'caution')}" * bool(gate.cautions)
    compared = plural(gate.compared, "case")
    return f"Passed{cautions}: of {compared}, none is shown to take over {gate.slower_percent:g}% longer."


def _change_sentences(found: Comparison) -> Iterator[str]:
    baseline, *others = found.sources
    judged = [each for each in others if each.verdicts]
    if len(judged) > _MAX_NAMED:
        counts = {name: sum(name in each.verdicts for each in judged) for name in ("slower", "faster")}
        total = sum((Counter(each.verdicts) for each in judged), Counter[Verdict]())
        yield (
            f"Against {baseline.label}, {counts['slower']:,} of {len(judged):,} files have a slower case "
            f"and {counts['faster']:,} a faster one. In all: {_tally(total)}."
        )
        if means := sorted((each.speedup, each.label) for each in judged if each.speedup):
            (min_speedup, slowest), (max_speedup, fastest) = means[0], means[-1]
            low, high = ratio_text(min_speedup), ratio_text(max_speedup)
            yield f"Mean speed-ups range from {low} for {slowest} to {high} for {fastest}."
    else:
        for each in judged:
            mean = f"; on average {ratio_text(each.speedup)} the speed" if each.speedup else ""
            yield f"{each.label} against {baseline.label}, case by case: {_tally(each.verdicts)}{mean}."
    slower = [(cell, case) for case in found.cases for cell in case.cells if cell.verdict == "slower"]
    if slower and not found.gate:
        cell, case = min(slower, key=lambda pair: pair[0].speedup or 1)
        where, speed = found.sources[cell.source].label, ratio_text(cell.speedup)
        yield f"The largest slowdown is {case_title(case)}, in {where}, at {speed} the speed."
    if judged and found.unmatched:
        yield f"Not in every file: {plural(len(found.unmatched), 'case')}."


def _tally(counts: dict[Verdict, int]) -> str:
    return ", ".join(f"{counts[name]:,} {name}" for name in get_args(Verdict) if counts.get(name))


def _ranking_sentences(found: Comparison) -> Iterator[str]:
    latency = f" within {duration(found.max_latency_seconds)}" if found.max_latency_seconds else ""
    accuracy = "" if found.min_accuracy is None else f" at {100 * found.min_accuracy:g}% top-1 or more"
    networks = _networks_to_mention([each for each in found.contests if each.tier == 3])
    if len(networks) > _MAX_NAMED:
        yield from _win_count_sentences(networks, "network")
    for ranking in most_compared_first(networks)[:_MAX_NAMED]:
        yield f"For {ranking.name}{latency}{accuracy}, {_ranking_outcome(ranking)}"
    kernels = [each for each in found.contests if each.tier == 1]
    if len(kernels) == 1:
        yield f"For {kernels[0].name}{latency}, {_ranking_outcome(kernels[0])}"
    elif kernels:
        yield from _win_count_sentences(kernels, "kernel")


def most_compared_first(rankings: Iterable[Ranking]) -> list[Ranking]:
    """Sorts rankings of several devices first, and those with no ranked device last."""
    return sorted(rankings, key=lambda ranking: -min(2, len(ranking.ranked)))


def _networks_to_mention(networks: Sequence[Ranking]) -> Sequence[Ranking]:
    """Drops a calibration's random networks, unless there are no others.

    If several built-in trained networks ran, they are dropped too, unless there are no others, or only
    they ran on several devices.
    """
    networks = [each for each in networks if family_of(each.name) is None] or networks

    def devices_up_to_two(rankings: Sequence[Ranking]) -> int:
        return min(2, max((len(each.standings) for each in rankings), default=0))

    # The ranking on the built-in networks' own data set is dropped with them.
    others = [each for each in networks if each.name not in (*TRAINED_NAMES, f"any model on {TEST_DATA}")]
    has_several_built_ins = sum(each.name in TRAINED_NAMES for each in networks) > 1
    others_suffice = devices_up_to_two(others) == devices_up_to_two(networks)
    return others if has_several_built_ins and others_suffice else networks


def _win_count_sentences(rankings: Sequence[Ranking], noun: str) -> Iterator[str]:
    counts = clear_wins(rankings)
    if total := counts.total():
        close = counts.pop(None, 0)
        parts = [f"{device} is fastest in {count:,}" for device, count in counts.most_common(_MAX_NAMED)]
        parts += [f"{close:,} {'is' if close == 1 else 'are'} too close to call"] * bool(close)
        yield f"Of {plural(total, noun)}, with each device in its best configuration, {'; '.join(parts)}."


def _ranking_outcome(ranking: Ranking) -> str:
    """Says which device is best or, if none is ranked, which came nearest or why nothing ran."""

    def figures(point: Point) -> str:
        speed = f"{rate(point.per_second)} {ranking.unit}"
        return f"{speed}, and an undisturbed latency of {duration(point.seconds)} ({point.setting})"

    bests = [each.best for each in ranking.standings if each.best]
    measured = [each for each in bests if each.basis == "measured"]
    unranked = max(bests[len(measured) :], key=lambda point: point.per_second, default=None)
    if measured:
        text = _fastest_text(ranking, figures(measured[0]))
        priced = [
            (each.per_second_per_dollar, each.device) for each in measured if each.per_second_per_dollar
        ]
        if len(priced) > 1:
            value, device = max(priced)
            text += f" Per dollar, {device} gives the most: {rate(value)} {ranking.unit}."
        if unranked:
            speed = f"{rate(unranked.per_second)} {ranking.unit}"
            text += f" Not ranked: {unranked.device}, at {speed} ({unranked.basis})."
        return text
    if unranked:
        return f"{unranked.device} gives {figures(unranked)}, which is {unranked.basis}, and so not ranked."
    if misses := [each.nearest for each in ranking.standings if each.nearest]:
        miss_texts = [f"{each.device} gives {figures(each)}: {each.excluded}" for each in misses]
        return f"no device qualifies. {brief_list(miss_texts, '. ')}."
    return f"no device is ranked: {brief_list((each.reason or '' for each in ranking.standings), '; ')}."


def _fastest_text(ranking: Ranking, figures: str) -> str:
    first, *others = ranking.ranked
    if len(ranking.standings) == 1:
        return f"the best on {first.device} is {figures}."
    if not others:
        return f"only {first.device} is ranked, at {figures}."
    second = others[0]
    if second.verdict == "slower" and second.speedup:
        lead = f"{ratio_text(1 / second.speedup)} the speed of {second.device}"
        return f"{first.device} is fastest: {figures}, {lead}."
    doubt = "cannot be compared" if second.verdict == "not comparable" else "cannot be told apart"
    return f"{first.device} and {second.device} {doubt}; the first gives {figures}."


def _prediction_sentence(bests: Sequence[Predicted]) -> str:
    qualified = grouped((each for each in bests if not each.excluded), lambda each: each.is_bound)
    parts = [
        f"the {'highest bound' if is_bound else 'best estimate'} is {_predicted_speed(own[0])}"
        for is_bound, own in qualified.items()
    ]
    none_qualifies = f"no device qualifies: {brief_list((each.excluded or '' for each in bests), '; ')}"
    return f"Predicted for {bests[0].subject}, not measured: {'; '.join(parts) or none_qualifies}."


def _predicted_speed(best: PredictedNetwork | PredictedGeneration) -> str:
    if isinstance(best, PredictedNetwork):
        return f"{rate(best.per_second)} inputs/s, on {best.device}"
    least = "at least " * (best.generation.prefill.estimate_seconds is None)
    wait = f"{least}{duration(best.first_token_seconds)}"
    return f"{rate(best.per_second)} tokens/s, on {best.device}, with the first token after {wait}"
