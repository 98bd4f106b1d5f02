"""Builds tier-2 records: the times of steps, blocks and stages in a network, and of their kernels alone."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tierbench.graph import Graph, Layer, shape_of
from tierbench.measure.cases import KernelTerm, PlannedNetwork, Run
from tierbench.measure.jobs import Opened, Profile, Shares, Task
from tierbench.measure.log import Outcome
from tierbench.measure.records.kernels import DISTURBED, placement_fields, power_of, share_fields, time_fields
from tierbench.measure.records.networks import work_fields, works_and_bounds
from tierbench.measure.worker.sampling import mean_shares
from tierbench.plan import PlanStep
from tierbench.results import Cache, Network, Record
from tierbench.results.schema import NetworkStep, Scope, StepKernel, UncountedNode
from tierbench.roofline.bound import Ceilings, Demand, bound, fewest_ops
from tierbench.runtimes import StepFacts
from tierbench_kernels.backend import TF32

_INDEXED_SCOPE = re.compile(r"(.*)\.\d+")
_DOTTED_MODULE_NAME = re.compile(r"(?:[^/.]+\.)*?\d+(?=[./])")  # a module's name, up to its first index
# The fields that a tier-2 record copies from the whole network's record.
_INHERITED_FIELDS = {
    *("model", "retyped", "provider", "device", "backend", "isa", "threads", "cpus", "placement", "batch"),
    *("cache", "status", "reason", "basis", "checked_after_timing", "rounds", "quiet_canary_seconds"),
    *("accelerator", "assumptions"),
}
_NO_PROFILE_REASON = "the runtime's profiler reports no time for it; it may be too short to time"
_ON_HOST_REASON = "it runs on the host, which is not simulated"


class Place(NamedTuple):
    """The block (such as a residual block) and the stage (a series of blocks) that a layer belongs to."""

    block: str | None
    stage: str | None


def places(graph: Graph) -> dict[str, Place]:
    """Returns each layer's block and stage, from the layers' names if possible, or else from the graph."""
    named = {layer.name: _place_from_name(layer.name) for layer in graph.layers}
    return named if _names_give_blocks(graph, named) else _places_from_structure(graph)


def _place_from_name(name: str) -> Place:
    """Reads a block and stage from a name: /encoder/layer.3/mlp is in encoder/layer.3 of encoder/layer.

    The block is the name up to its first indexed scope, or else its first scope with a digit, or else its
    first scope.
    """
    if dotted := _DOTTED_MODULE_NAME.match(name):
        return Place(dotted[0], dotted[0].rpartition(".")[0] or None)
    scopes = [part for part in name.split("/")[:-1] if part]
    for is_end in (_INDEXED_SCOPE.fullmatch, re.compile(r"\d").search, bool):
        for depth, scope in enumerate(scopes, 1):
            if is_end(scope):
                block = "/".join(scopes[:depth])
                indexed = _INDEXED_SCOPE.fullmatch(block)
                return Place(block, indexed[1] if indexed else None)
    return Place(None, None)


def _names_give_blocks(graph: Graph, named: Mapping[str, Place]) -> bool:
    """Whether the names group some of the layers that have MACs into a block, but not all into one."""
    products = Counter(named[layer.name].block for layer in graph.layers if layer.macs)
    return len(products) > 1 and any(block and count > 1 for block, count in products.items())


def _places_from_structure(graph: Graph) -> dict[str, Place]:
    """Finds blocks and stages from the graph's shape.

    A block is a segment that has several layers with MACs. A stage is a series of segments that end at the
    same image size.
    """
    found: dict[str, Place] = {}
    blocks, stages = itertools.count(1), itertools.count(1)
    for size, segments in itertools.groupby(_segments(graph), _image_size):
        stage = f"stage {next(stages)}" if size else None
        for segment in segments:
            block = f"block {next(blocks)}" if sum(bool(layer.macs) for layer in segment) > 1 else None
            found |= dict.fromkeys((layer.name for layer in segment), Place(block, stage))
    return found


def _segments(graph: Graph) -> Iterator[list[Layer]]:
    """Splits the layers into segments, cutting before a layer with MACs wherever only one tensor is live.

    Masks and indices do not count as live tensors.
    """
    last_read = {value.name: index for index, layer in enumerate(graph.layers) for value in layer.inputs}
    live_tensors = {value.name for value in graph.inputs[:1]}
    segment: list[Layer] = []
    for index, layer in enumerate(graph.layers):
        if layer.macs and len(live_tensors) <= 1 and any(earlier.macs for earlier in segment):
            yield segment
            segment = []
        segment.append(layer)
        if layer.macs or any(value.name in live_tensors for value in layer.inputs):
            live_tensors |= {value.name for value in layer.outputs if value.element != "index"}
        live_tensors = {name for name in live_tensors if last_read.get(name, 0) > index}
    yield segment


def _image_size(segment: list[Layer]) -> tuple[int, int] | None:
    problems = [work.problem for layer in segment if layer.kind == "conv" for work in layer.work]
    return getattr(problems[-1], "out_size", None) if problems else None


class Part(NamedTuple):
    scope: Scope
    name: str
    steps: Sequence[int]


def parts_of(graph: Graph, steps: Sequence[StepFacts]) -> Iterator[Part]:
    """Yields every step, then each block and stage that has several steps but is not the whole network.

    A step that the runtime added joins a block or stage if the steps on both sides of it are in that one.
    """
    yield from (Part("layer", step.name, [index]) for index, step in enumerate(steps))
    layer_places, products = places(graph), {layer.name for layer in graph.layers if layer.macs}
    step_places = {
        index: layer_places[min(known, key=lambda name: name not in products)]
        for index, step in enumerate(steps)
        if (known := [name for name in step.layers if name in layer_places])
    }
    seen: list[Sequence[int]] = []
    scopes: tuple[Scope, ...] = ("block", "stage")
    for level, scope in enumerate(scopes):
        members: dict[str | None, list[int]] = {}
        previous = -1
        for index, place in step_places.items():
            same_as_previous = previous in step_places and step_places[previous][level] == place[level]
            members.setdefault(place[level], []).extend(
                range(previous + 1 if same_as_previous else index, index + 1)
            )
            previous = index
        for name, indices in members.items():
            if name and len(indices) > 1 and not step_places.keys() <= set(indices) and indices not in seen:
                seen.append(indices)
                yield Part(scope, name, indices)


def layer_records(
    run: Run, outcome: Outcome, whole: Record, network: Network, ceilings: Ceilings, kernels: Sequence[Record]
) -> list[Record]:
    """Returns a run's tier-2 records. `whole` is its tier-3 record, and `network` lists its `kernels`."""
    opened, quiet_seconds = outcome.prepared, whole.quiet_canary_seconds
    if whole.seconds is None or not isinstance(opened, Opened) or not quiet_seconds:
        return []
    if not opened.facts.times_steps:
        return []
    steps, (works, bounds) = opened.facts.steps, works_and_bounds(run, opened, ceilings)
    planned = {step.name: step for step in network.steps}
    if not run.on_library:
        planned |= _steps_by_launch(run.plan.steps, planned, kernels)
    inherited: dict[str, Any] = whole.model_dump(include=_INHERITED_FIELDS) | {
        "command": run.command("layers")
    }
    records = []
    for scope, name, indices in parts_of(run.model.graph, steps):
        part_works, first = [works[index] for index in indices], steps[indices[0]]
        layers = [layer.name for work in part_works for layer in work.layers]
        ops = sum(work.ops for work in part_works)
        problem = {
            "kind": first.kind if scope == "layer" else scope,
            "digest": run.model.graph.digest,
            "steps": list(indices),
        }
        totals = [
            (sum(each.step_seconds[index] for index in indices), each.canary) for each in outcome.profiles
        ]
        timed = [(seconds, canary) for seconds, canary in totals if seconds > 0]
        samples, canaries = [seconds for seconds, _ in timed], [canary for _, canary in timed]
        host_steps = [steps[index].name for index in indices if steps[index].unsimulated]
        fields: dict[str, Any] = {
            "status": "skipped",
            "reason": _ON_HOST_REASON if host_steps else _NO_PROFILE_REASON,
        }
        if outcome.profiles_are_disturbed:
            fields = {"status": "disturbed", "reason": DISTURBED}
        elif 2 * len(timed) > len(totals):
            fields = time_fields(samples, canaries, quiet_seconds)
            fields["power"] = power_of(run.backend, outcome, ops, whole.batch, fields["seconds"])
        fields |= share_fields(_mean_step_shares(outcome.profiles, indices)) | {"host_steps": host_steps}
        fields |= work_fields(part_works, [bounds[index] for index in indices], fields.get("seconds"))
        # Our executor's steps have the plan's names. A library's may each hold several of the plan's.
        own = layers if run.on_library else [steps[index].name for index in indices]
        fields |= kernel_fields([planned[name] for name in own if name in planned], problem["kind"])
        records.append(
            Record(
                key=run.key(2, problem),
                tier=2,
                scope=scope,
                name=name,
                network_key=whole.key,
                problem=problem | {"layers": layers},
                shape=shape_of(part_works[0].layers) if scope == "layer" else f"{len(indices)} steps",
                variant=first.variant if scope == "layer" else whole.variant,
                precision=max(part_works, key=lambda work: work.ops).precision,
                ops=ops,
                samples=samples,
                disturbed_samples=None if whole.disturbed_samples is None else outcome.dropped_profiles,
                canary_samples=canaries,
                **(inherited | fields),
            )
        )
    return records


def _steps_by_launch(
    steps: Sequence[PlanStep], planned: Mapping[str, NetworkStep], kernels: Sequence[Record]
) -> dict[str, NetworkStep]:
    """Divides each step of several launches, such as a Split, among them, as each has its own row."""
    seconds, found = {record.key: record.seconds for record in kernels}, {}
    for step in steps:
        names, whole = [launch.name for launch in step.launches if launch.layers], planned.get(step.name)
        if whole and not whole.not_timed and len(names) == len(whole.kernels) > 1:
            for name, kernel in zip(names, whole.kernels, strict=True):
                own_seconds = kernel.calls * (seconds[kernel.key] or 0)
                found[name] = whole.model_copy(update={"kernels": [kernel], "kernel_seconds": own_seconds})
    return found


def _mean_step_shares(profiles: Sequence[Profile], indices: Sequence[int]) -> Shares | None:
    counted = [each for each in profiles if each.step_shares]
    return mean_shares([(each.step_seconds[at], each.step_shares[at]) for each in counted for at in indices])


def kernel_fields(steps: Sequence[NetworkStep], kind: object) -> dict[str, Any]:
    """Returns a record field with the sum of the steps' tier-1 times, or with why it is unknown."""
    with_kernels = [step for step in steps if step.kernels]
    if not with_kernels:
        return {"not_timed": f"no {kind} is timed alone"}
    if fault := next((step.not_timed for step in with_kernels if step.not_timed), None):
        return {"not_timed": fault}
    return {"kernel_seconds": sum(step.kernel_seconds or 0 for step in with_kernels)}


def with_layer_times(network: Network, whole: Record, parts: Sequence[Record]) -> Network:
    """Adds the tier-2 times to a network. If the runtime fused several steps, the first gets their time."""
    records = {name: part for part in parts if part.scope == "layer" for name in part.problem["layers"]}
    steps, seen = [], set()
    for step in network.steps:
        if part := records.get(step.name):
            seconds = None if part.key in seen else part.seconds
            step = step.model_copy(update={"seconds": seconds, "record_key": part.key})
            seen.add(part.key)
        steps.append(step)
    return network.model_copy(update={"steps": steps, "seconds": whole.seconds, "record_key": whole.key})


def network_of(planned: PlannedNetwork, records: Mapping[Task, Record], ceilings: Ceilings) -> Network:
    """Describes a model's plan, with each step's bound and the time of its kernels when run alone."""
    graph = planned.model.graph
    steps = [
        _network_step(step, terms, planned.cache, records, ceilings)
        for step, terms in zip(planned.plan.steps, planned.terms, strict=True)
        if step.kind != "view"
    ]
    timed = [step for step in steps if step.kernel_seconds is not None]
    library_notes = [
        f"The {precision} compute roof is the speed of {library}, which beat tierbench's own probe."
        for precision, library in ceilings.libraries.items()
        if any(step.macs and step.precision == precision for step in steps)
    ]
    return Network(
        name=graph.name,
        digest=graph.digest,
        retyped=planned.model.retyped,
        batch=graph.batch,
        **placement_fields(planned.backend),
        cache=planned.cache,
        macs=graph.macs,
        weights=graph.weights,
        footprint_bytes=planned.plan.footprint_bytes,
        bound_seconds=_sum_if_known(step.bound_seconds for step in steps),
        timed_bound_seconds=_sum_if_known(step.bound_seconds for step in timed),
        kernel_seconds=_sum_if_known(step.kernel_seconds for step in timed),
        steps=steps,
        uncounted=[UncountedNode(**dataclasses.asdict(node)) for node in graph.uncounted],
        notes=[*graph.notes, *library_notes],
    )


def _network_step(
    step: PlanStep, terms: list[KernelTerm], cache: Cache, records: Mapping[Task, Record], ceilings: Ceilings
) -> NetworkStep:
    chosen = [
        (min((records[task] for task in algorithms), key=_preference_order), calls)
        for algorithms, calls in terms
    ]
    faults = [f"{record.status}: {record.reason}" for record, _ in chosen if record.status != "ok"]
    faults += [f"only {TF32} ran, which is not fp32" for record, _ in chosen if record.arithmetic == TF32]
    not_timed = next(iter(faults), None) if chosen else f"no {step.kind} kernel"
    if not_timed:
        kernel_seconds = None
        bound_seconds, limit = bound(_demand(step, cache), ceilings) or (None, None)
    else:
        kernel_seconds = sum(calls * (record.seconds or 0) for record, calls in chosen)
        bound_seconds = _sum_if_known(
            record.bound_seconds and calls * record.bound_seconds for record, calls in chosen
        )
        limit = max(chosen, key=lambda pair: pair[1] * (pair[0].bound_seconds or 0))[0].limit
    return NetworkStep(
        name=step.name,
        kind=step.kind,
        precision=step.precision,
        layers=[layer.name for layer in step.layers],
        macs=step.macs,
        weight_bytes=step.weight_bytes,
        activation_bytes=step.activation_bytes,
        kernels=[StepKernel(key=record.key, calls=calls) for record, calls in chosen],
        bound_seconds=bound_seconds,
        limit=limit,
        kernel_seconds=kernel_seconds,
        not_timed=not_timed,
    )


def _preference_order(record: Record) -> tuple[bool, bool, float]:
    return record.arithmetic == TF32, record.status != "ok", record.seconds or 0


def _demand(step: PlanStep, cache: Cache) -> Demand:
    """Returns a step's operations and bytes from the plan's dense sizes, for when no kernel reports them."""
    cold_bytes = step.weight_bytes if cache == "cold" else 0
    written_bytes = min(sum(value.dense_bytes for value in step.outputs), step.activation_bytes)
    read_bytes = step.activation_bytes - written_bytes + step.weight_bytes - cold_bytes
    return Demand(step.precision, fewest_ops(step.work), read_bytes, written_bytes, cold_bytes)


def _sum_if_known(terms: Iterable[float | None]) -> float | None:
    """Returns the sum, or None if any term is unknown or there are no terms."""
    listed = list(terms)
    return None if not listed or None in listed else sum(term or 0 for term in listed)
