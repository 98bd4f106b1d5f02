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
from tierbench.roofline.costs.kernels import Kernel, executor_kernels, path_facts, timed_launches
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
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.problem import ConvProblem

_COPY_KINDS = ("conversion", "transfer")
_COPIES = -1  # the step number that stands for all the copies that a runtime added to a network
_MOST_NETWORKS = 40  # that are consulted on whether a kind of layer accepts any layout


@dataclass(frozen=True)
class Observation:
    """One network's undisturbed time, and what the runtime reported of its steps."""

    graph: Graph
    seconds: float | None  # of a whole run with no profiler; None if it was only opened, to see its steps
    steps: tuple[StepFacts, ...] = ()  # none where the runtime hides them, as in a kit
    step_seconds: tuple[float, ...] = ()  # one for each step, as a profiler read them; or none


@dataclass(frozen=True)
class Sample:
    """A time, and the kernels that ran in it."""

    network: int  # the number of its observation
    kernels: Sequence[tuple[Kernel, Features]]
    seconds: float
    profiled: int  # how many steps a profiler timed for it; 0 for a whole run


class Assignment(NamedTuple):
    """What a library did with each layer of one network, by the layer's name."""

    step_numbers: dict[str, int]
    paths: dict[str, str]  # without the layers whose step is in doubt


def rules_and_samples(
    observations: Sequence[Observation], capabilities: Capabilities | None, ceilings: Ceilings
) -> tuple[Rules, list[Sample]]:
    """The samples use the paths that were observed, so that a wrong rule spoils no coefficient."""
    observations = _scale_step_times(observations)
    samples: list[Sample] = []
    if capabilities is None:
        rules, assignments = library_rules(observations)
        for number, (each, seen) in enumerate(zip(observations, assignments, strict=True)):
            kernels = library_kernels(each.graph, rules, seen.paths)
            samples += _samples(number, each, kernels, seen.step_numbers, ceilings)
        return rules, samples

    programs = [make_plan(each.graph, capabilities).program for each in observations]
    rules = _executor_rules(observations, programs)
    for number, (each, program) in enumerate(zip(observations, programs, strict=True)):
        if program:
            kernels = executor_kernels(program, rules, {step.name: step.variant for step in each.steps})
            numbers = {step.name: index for index, step in enumerate(each.steps) if step.kind != "transfer"}
            samples += _samples(number, each, kernels, numbers, ceilings)
    return rules, samples


def _scale_step_times(observations: Sequence[Observation]) -> list[Observation]:
    """Scales the step times to add up to the whole time, as the machine may have slowed in a profiled run.

    The profiler's overhead on each step shows in the networks with the shortest steps, and is left in.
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
    kernels: Iterable[Kernel],
    step_numbers: Mapping[str, int],
    ceilings: Ceilings,
) -> list[Sample]:
    """One sample for the whole run, and one for each step that a profiler timed."""
    if not observation.seconds:
        return []
    described = with_features(kernels, ceilings)
    samples = [Sample(number, described, observation.seconds, 0)]
    if not observation.step_seconds:
        return samples

    covered: dict[int, list[tuple[Kernel, Features]]] = defaultdict(list)
    for kernel, features in described:
        covered[step_numbers.get(kernel.name, _COPIES)].append((kernel, features))
    times: dict[int, list[float]] = defaultdict(list)
    for index, (step, seconds) in enumerate(zip(observation.steps, observation.step_seconds, strict=True)):
        if index in covered:
            times[index].append(seconds)
        elif step.kind in _COPY_KINDS and not step.layers:
            times[_COPIES].append(seconds)
        elif step.kind == "view" and not step.layers:  # a reshape that the library put beside a GEMM
            beside = (
                near for near in (index - 1, index + 1) if any(k.views for k, _ in covered.get(near, ()))
            )
            for near in islice(beside, 1):
                times[near].append(seconds)
    if len(times[_COPIES]) != len(covered[_COPIES]):  # then it is not known which tensors they moved
        times[_COPIES].clear()
    return samples + [
        Sample(number, covered[i], sum(spent), len(spent)) for i, spent in times.items() if spent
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
                    fitting = {
                        side for side in (2, 4, 6) if step.executed_ops == 2 * winograd_macs(problem, side)
                    }
                    if step.executed_ops != problem.ops:
                        sides[step.variant] = sides.get(step.variant, fitting) & fitting
    winograd = {path: min(fitting) for path, fitting in sides.items() if fitting}
    transfers = any(step.kind == "transfer" for each in observations for step in each.steps)
    return Rules.model_validate({"paths": _trees(examples), "winograd": winograd, "transfers": transfers})


class _ExampleRecorder(LibraryRules):
    """Follows the observed paths through `fuse`, and records each layer's facts with its path."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self.examples: dict[str, list[Example]] = defaultdict(list)

    def path(self, layer: Layer, host: LibraryStep | None, state: FusionState[LibraryStep]) -> str:
        if path := self.seen_paths.get(layer.name, ""):
            self.examples[layer.operator].append((layer_facts(layer, host, state), path))
        return path


def library_rules(observations: Sequence[Observation]) -> tuple[Rules, list[Assignment]]:
    """Learns which patterns a library merges, then its layouts, and last the trees that choose its paths."""
    steps = (step for each in observations for step in each.steps if step.layers)
    layouts = {_path(step): layout for step in steps if (layout := HOST if step.fallback else step.layout)}
    rules = Rules(idioms=_merged_patterns(observations), layouts=layouts)
    assignments = [_assignment(each, rules.idioms) for each in observations]
    seen = [pair for pair in zip(observations, assignments, strict=True) if pair[0].steps]
    recorder = _ExampleRecorder(_with_indifferent_layers(rules, seen))
    for observation, assignment in seen:
        recorder.seen_paths = assignment.paths
        fuse(observation.graph, recorder)
    return recorder.rules.model_copy(update={"paths": _trees(recorder.examples)}), assignments


def _trees(examples: Mapping[str, Sequence[Example]]) -> dict[str, Decision]:
    return {name: learn(examples[name]) for name in sorted(examples)}


def _path(step: StepFacts) -> str:
    """The variant of a step's main node. Whether an epilogue is fused is a feature, and no part of a path."""
    path = re.sub(r"^Fused", "", step.variant.rpartition(" + ")[2]) or "unnamed"
    marks = [mark for mark in (step.layout, step.fallback and HOST) if mark and mark not in path]
    return " ".join([path, *marks])


def _merged_patterns(observations: Iterable[Observation]) -> list[str]:
    """The spellings that the library merges. It may list the first part under an earlier step."""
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
        lead = max(layers, key=lambda each: (each.macs, each.kind in ("pool", "norm"), each.kind != "view"))
        if sum(map(_needs_own_step, layers)) < 2:
            paths |= {layer.name: _path(steps[number]) if layer is lead else ABSORBED for layer in layers}
    return Assignment({layer.name: number for number, layers in members.items() for layer in layers}, paths)


def _needs_own_step(layer: Layer) -> bool:
    """Two such layers in one step mean that a name was lost, and not that they were fused."""
    return bool(layer.macs) or layer.operator.endswith(("Pool", "LRN", "Concat"))


def _move_layer_to(members: dict[int, list[Layer]], number: int, kind: str) -> None:
    """Gives a step that the library renamed its layer, which was wrongly listed under an earlier step."""
    for earlier in sorted((each for each in members if each < number), reverse=True):
        if lost := [layer for layer in members[earlier][1:] if layer.kind == kind]:
            members[earlier].remove(lost[-1])
            members[number] = lost[-1:]
            return


def _with_indifferent_layers(rules: Rules, seen: Sequence[tuple[Observation, Assignment]]) -> Rules:
    """Finds the layers that accept any layout. These best explain how many copies the runtime made."""
    networks: dict[str, list[tuple[Graph, list[LibraryStep], int]]] = defaultdict(list)  # by layout category
    for observation, (_, paths) in seen:
        if not rules.layouts.keys().isdisjoint(paths.values()):
            steps = fuse(observation.graph, LibraryRules(rules, paths))
            copies = sum(not step.layers and step.kind in _COPY_KINDS for step in observation.steps)
            leads = (step.lead for step in steps if step.path != ABSORBED and step.lead.name in paths)
            for category in set(filter(None, map(layout_category, leads))):
                networks[category].append((observation.graph, steps, copies))

    def mistakes(category: str, tried: Rules) -> int:
        return sum(
            abs(len(steps) + copies - len(list(with_reorders(graph, steps, tried))))
            for graph, steps, copies in networks[category][:_MOST_NETWORKS]
        )

    for _ in range(2):  # that a layer accepts any layout may show only once its neighbour is known to
        for category in sorted(networks, key=lambda name: (-len(networks[name]), name)):
            toggled = rules.model_copy(update={"indifferent": sorted({*rules.indifferent} ^ {category})})
            if mistakes(category, toggled) < mistakes(category, rules):
                rules = toggled
    return rules
