"""Turns what a calibration observed into a backend's rules, and into samples for the regression."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from tierbench.graph import Graph, Layer
from tierbench.plan import Program, make_plan
from tierbench.plan.fusion import FusionState, fuse
from tierbench.plan.patterns import find_functions, merge
from tierbench.results.costs import Decision, Rules
from tierbench.roofline.bound import Ceilings, suits_winograd, winograd_macs
from tierbench.roofline.costs.decisions import Example, learn
from tierbench.roofline.costs.features import Features, with_features
from tierbench.roofline.costs.kernels import (
    DEQUANTIZE,
    QUANTIZE,
    Kernel,
    executor_kernels,
    path_facts,
    timed_launches,
)
from tierbench.roofline.costs.library import (
    ABSORBED,
    HOST,
    LibraryRules,
    LibraryStep,
    layer_facts,
    layout_category,
    library_kernels,
    with_reorders,
)
from tierbench.runtimes import StepFacts
from tierbench.runtimes.attribution import prominence
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.problem import ConvProblem

_COPY_KINDS = ("conversion", "transfer")
_ADDED_COPIES_STEP = -1  # the step number that stands for all copies that a runtime added
_CONVERSION_STEPS = {QUANTIZE: -2, DEQUANTIZE: -3}  # and those for all of its conversions of each kind
_MISCOUNTED_SHARE = 0.1  # of the conversions, which may be unexplained before their time is left out
_ON_CODES = re.compile(r"^QLinear|^QGemm|^(?!\w*Integer)\w+ u?int8\b")
_MAX_NETWORKS_PER_CATEGORY = 40  # when testing whether a category of layers accepts any layout


@dataclass(frozen=True)
class Observation:
    """One network's undisturbed time, and what the runtime reported of its steps."""

    graph: Graph
    seconds: float | None  # a whole unprofiled run; None if it was only opened to list its steps
    steps: tuple[StepFacts, ...] = ()  # empty if the runtime hides them, as in a kit
    step_seconds: tuple[float, ...] = ()  # each step's profiled time; empty if it was not profiled


@dataclass(frozen=True)
class Sample:
    """One data point of the regression: a measured time, and the kernels that ran during it."""

    network: int  # the index of its observation
    kernels: Sequence[tuple[Kernel, Features]]
    seconds: float
    profiled: int  # how many steps a profiler timed for it; 0 for a whole run


class Assignment(NamedTuple):
    """The step and the code path that a library gave each layer of one network, by the layer's name."""

    step_numbers: dict[str, int]
    paths: dict[str, str]  # omits layers whose step is uncertain


def rules_and_samples(
    observations: Sequence[Observation],
    capabilities: Capabilities | None,
    ceilings: Ceilings,
    threads: int = 1,
) -> tuple[Rules, list[Sample]]:
    """Returns the backend's learnt rules, and the samples for the regression.

    Samples use the observed paths, not the predicted ones, so that a wrong rule cannot spoil a coefficient.
    """
    observations = _scale_step_times(observations)
    samples: list[Sample] = []
    if capabilities is None:
        rules, assignments = library_rules(observations)
        for number, (each, seen) in enumerate(zip(observations, assignments, strict=True)):
            kernels = library_kernels(each.graph, rules, seen.paths)
            samples += _samples(number, each, with_features(kernels, ceilings, threads), seen.step_numbers)
        return rules, samples

    programs = [make_plan(each.graph, capabilities).program for each in observations]
    # ONNX Runtime's time must not be fitted to our kernels.
    programs = [None if program and program.delegated else program for program in programs]
    rules = _executor_rules(observations, programs)
    for number, (each, program) in enumerate(zip(observations, programs, strict=True)):
        if program:
            kernels = executor_kernels(program, rules, {step.name: step.variant for step in each.steps})
            numbers = {step.name: index for index, step in enumerate(each.steps) if step.kind != "transfer"}
            samples += _samples(number, each, with_features(kernels, ceilings, threads), numbers)
    return rules, samples


def _scale_step_times(observations: Sequence[Observation]) -> list[Observation]:
    """Scales the step times to add up to the whole time, as the machine may have slowed in a profiled run.

    The profiler's overhead per step is estimated from the networks with the shortest steps, and is kept.
    """
    timed = [
        (each.seconds, each.step_seconds) for each in observations if each.seconds and any(each.step_seconds)
    ]
    timed.sort(key=lambda pair: pair[0] / len(pair[1]))
    excess = sorted((sum(steps) - whole) / len(steps) for whole, steps in timed[: len(timed) // 4 + 1])
    added_seconds = max(excess[len(excess) // 3], 0.0) if excess else 0.0

    def scaled(each: Observation) -> Observation:
        if not each.seconds or not any(each.step_seconds):
            return replace(each, step_seconds=())
        scale = (each.seconds + added_seconds * len(each.steps)) / sum(each.step_seconds)
        return replace(each, step_seconds=tuple(scale * seconds for seconds in each.step_seconds))

    return list(map(scaled, observations))


def _samples(
    number: int,
    observation: Observation,
    with_counts: Sequence[tuple[Kernel, Features]],
    step_numbers: Mapping[str, int],
) -> list[Sample]:
    """Returns one sample for the whole run, and one for each step that a profiler timed."""
    if not observation.seconds:
        return []
    samples = [Sample(number, with_counts, observation.seconds, 0)]
    if not observation.step_seconds:
        return samples

    kernels_by_step: dict[int, list[tuple[Kernel, Features]]] = defaultdict(list)
    for kernel, features in with_counts:
        added = _CONVERSION_STEPS[kernel.path] if kernel.cost_class == "quantization" else _ADDED_COPIES_STEP
        kernels_by_step[step_numbers.get(kernel.name, added)].append((kernel, features))
    times: dict[int, list[float]] = defaultdict(list)
    for index, (step, seconds) in enumerate(zip(observation.steps, observation.step_seconds, strict=True)):
        if index in kernels_by_step:
            times[index].append(seconds)
        elif conversion := _conversion(step):
            times[_CONVERSION_STEPS[conversion]].append(seconds)
        elif step.kind in _COPY_KINDS and not step.layers:
            times[_ADDED_COPIES_STEP].append(seconds)
        elif step.kind == "view" and not step.layers:  # a reshape that the library put beside a GEMM
            beside = (
                near
                for near in (index - 1, index + 1)
                if any(k.views for k, _ in kernels_by_step.get(near, ()))
            )
            for near in islice(beside, 1):
                times[near].append(seconds)
    # The copies cannot be matched.
    if len(times[_ADDED_COPIES_STEP]) != len(kernels_by_step[_ADDED_COPIES_STEP]):
        times[_ADDED_COPIES_STEP].clear()
    for index in _CONVERSION_STEPS.values():
        if abs(len(times[index]) - len(kernels_by_step[index])) > _MISCOUNTED_SHARE * len(times[index]):
            times[index].clear()
    return samples + [
        Sample(number, kernels_by_step[i], sum(spent), len(spent)) for i, spent in times.items() if spent
    ]


def _executor_rules(observations: Sequence[Observation], programs: Sequence[Program | None]) -> Rules:
    examples: dict[str, list[Example]] = defaultdict(list)
    sides: dict[str, set[int]] = {}  # by path, the Winograd patch sides that match every count of operations
    for observation, program in zip(observations, programs, strict=True):
        steps = {step.name: step for step in observation.steps}
        for launch in timed_launches(program) if program else ():
            if (problem := launch.problem).depth and (step := steps.get(launch.name)) and not step.fallback:
                name, facts = path_facts(problem)
                examples[name].append((facts, step.variant))
                if isinstance(problem, ConvProblem) and suits_winograd(problem):
                    matching_sides = {
                        side for side in (2, 4, 6) if step.executed_ops == 2 * winograd_macs(problem, side)
                    }
                    direct_ops = range(2 * (problem.macs - problem.padding_macs), problem.ops + 1)
                    if step.executed_ops and step.executed_ops not in direct_ops:
                        sides[step.variant] = sides.get(step.variant, matching_sides) & matching_sides
    winograd = {path: min(matching_sides) for path, matching_sides in sides.items() if matching_sides}
    transfers = any(step.kind == "transfer" for each in observations for step in each.steps)
    return Rules.model_validate({"paths": _trees(examples), "winograd": winograd, "transfers": transfers})


class _ExampleRecorder(LibraryRules):
    """Follows the observed paths through `fuse`, and records each layer's facts with its path."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self.examples: dict[str, list[Example]] = defaultdict(list)

    def path(self, layer: Layer, target: LibraryStep | None, state: FusionState[LibraryStep]) -> str:
        if self.rules.integer_paths and layer.operator in _CONVERSION_STEPS:
            return ABSORBED
        if path := self.seen_paths.get(layer.name, ""):
            self.examples[layer.operator].append((layer_facts(layer, target, state), path))
        return path


def library_rules(observations: Sequence[Observation]) -> tuple[Rules, list[Assignment]]:
    """Learns a library's rules: the patterns that it merges, its layouts, and the trees that choose paths."""
    steps = [step for each in observations for step in each.steps if step.layers and not _conversion(step)]
    layouts = {_path(step): layout for step in steps if (layout := HOST if step.fallback else step.layout)}
    rules = Rules(idioms=_merged_patterns(observations), layouts=layouts)
    if any(_conversion(step) for each in observations for step in each.steps):
        rules = rules.model_copy(
            update={"integer_paths": sorted(filter(_ON_CODES.search, set(map(_path, steps))))}
        )
    assignments = [_assignment(each, rules.idioms) for each in observations]
    seen = [pair for pair in zip(observations, assignments, strict=True) if pair[0].steps]
    recorder = _ExampleRecorder(_learn_layout_agnostic_layers(rules, seen))
    for observation, assignment in seen:
        recorder.seen_paths = assignment.paths
        fuse(observation.graph, recorder)
    return recorder.rules.model_copy(update={"paths": _trees(recorder.examples)}), assignments


def _trees(examples: Mapping[str, Sequence[Example]]) -> dict[str, Decision]:
    return {name: learn(examples[name]) for name in sorted(examples)}


def _path(step: StepFacts) -> str:
    """Returns a step's path: the variant of its main node, with its layout and whether it fell back.

    A "Fused" prefix is dropped, because the epilogue is a feature of the regression and not part of the path.
    """
    nodes = step.variant.split(" + ")
    main = [node for node in nodes if not node.startswith(tuple(_CONVERSION_STEPS))] or nodes
    path = re.sub(r"^Fused", "", main[-1]) or "unnamed"
    marks = [mark for mark in (step.layout, step.fallback and HOST) if mark and mark not in path]
    return " ".join([path, *marks])


def _conversion(step: StepFacts) -> str | None:
    """Returns QUANTIZE or DEQUANTIZE if that is all that a library's step does."""
    operators = {node.partition(" ")[0] for node in step.variant.split(" + ")}
    return min(operators) if operators <= _CONVERSION_STEPS.keys() else None


def _merged_patterns(observations: Iterable[Observation]) -> list[str]:
    """Returns the spellings of the patterns that the library usually merges into one operator.

    A pattern may span two steps, since its first part may be listed under an earlier step.
    """
    votes: Counter[str] = Counter()
    for observation in observations:
        numbers = {name: number for number, step in enumerate(observation.steps) for name in step.layers}
        for pattern in find_functions(observation.graph) if numbers else ():
            steps = len({numbers.get(part.name) for part in pattern.parts})
            votes[pattern.spelling] += 1 if steps <= min(2, len(pattern.parts) - 1) else -1
    return sorted(+votes)


def _assignment(observation: Observation, spellings: Sequence[str]) -> Assignment:
    graph, steps = observation.graph, observation.steps
    named = {name: number for number, step in enumerate(steps) for name in step.layers}
    members: dict[int, list[Layer]] = defaultdict(list)
    for layer in merge(graph, find_functions(graph, spellings)).layers:
        if layer.name in named:
            members[named[layer.name]].append(layer)
    for number, step in enumerate(steps):
        if not step.layers and step.kind in ("norm", "elementwise", "pool"):
            _move_layer_to(members, number, step.kind)

    paths: dict[str, str] = {}
    for number, layers in members.items():
        lead = max(layers, key=prominence)
        if _conversion(steps[number]):  # any other layer is here only because its name was lost
            paths |= {layer.name: ABSORBED for layer in layers if layer.operator in _CONVERSION_STEPS}
        elif sum(map(_needs_own_step, layers)) < 2:
            paths |= {layer.name: _path(steps[number]) if layer is lead else ABSORBED for layer in layers}
    own = {number: layers for number, layers in members.items() if not _conversion(steps[number])}
    return Assignment({layer.name: number for number, layers in own.items() for layer in layers}, paths)


def _needs_own_step(layer: Layer) -> bool:
    """Whether the layer is never fused into another.

    Two such layers in one step mean that a layer's name was lost, not that they were fused.
    """
    return bool(layer.macs) or layer.operator.endswith(("Pool", "LRN", "Concat"))


def _move_layer_to(members: dict[int, list[Layer]], number: int, kind: str) -> None:
    """Moves the nearest earlier layer of `kind` into step `number`.

    The library renamed that step, so its layer was wrongly listed under an earlier one.
    """
    for earlier in sorted((each for each in members if each < number), reverse=True):
        if lost := [layer for layer in members[earlier][1:] if layer.kind == kind]:
            members[earlier].remove(lost[-1])
            members[number] = lost[-1:]
            return


def _learn_layout_agnostic_layers(rules: Rules, seen: Sequence[tuple[Observation, Assignment]]) -> Rules:
    """Returns the rules with `indifferent` set: the categories of layers that accept any layout.

    They are chosen so that the predicted number of layout copies best matches the observed number.
    """
    networks: dict[str, list[tuple[Graph, list[LibraryStep], int]]] = defaultdict(list)  # by layout category
    for observation, (_, paths) in seen:
        if not rules.layouts.keys().isdisjoint(paths.values()):
            steps = fuse(observation.graph, LibraryRules(rules, paths))
            copies = sum(
                not step.layers and step.kind in _COPY_KINDS and not _conversion(step)
                for step in observation.steps
            )
            leads = (step.lead for step in steps if step.path != ABSORBED and step.lead.name in paths)
            for category in set(filter(None, map(layout_category, leads))):
                networks[category].append((observation.graph, steps, copies))

    def mistakes(category: str, tried: Rules) -> int:
        return sum(
            abs(len(steps) + copies - len(list(with_reorders(graph, steps, tried))))
            for graph, steps, copies in networks[category][:_MAX_NETWORKS_PER_CATEGORY]
        )

    def improved(start: Iterable[str]) -> Rules:
        best = rules.model_copy(update={"indifferent": sorted(start)})
        for _ in range(2):  # twice, as one category's result may depend on a neighbouring layer's
            for category in sorted(networks, key=lambda name: (-len(networks[name]), name)):
                toggled = best.model_copy(update={"indifferent": sorted({*best.indifferent} ^ {category})})
                if mistakes(category, toggled) < mistakes(category, best):
                    best = toggled
        return best

    # Some categories help only together, such as the two halves of a SiLU, so the search starts at both ends.
    return min(
        map(improved, ((), networks)), key=lambda tried: sum(mistakes(each, tried) for each in networks)
    )
