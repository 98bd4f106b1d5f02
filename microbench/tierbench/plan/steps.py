"""Builds a plan: each fused step with its work, its memory traffic, and whether the backend can run it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tierbench.graph import PRODUCT_KINDS, Graph, Layer, Value, Work, original_names
from tierbench.graph.operators import Kind
from tierbench.plan.fusion import IDEAL, EpilogueRules, Group, fuse
from tierbench.plan.launches import Launch, Program
from tierbench.plan.lowering import lower
from tierbench.plan.memory import peak_activation_bytes
from tierbench.plan.preparing import prepare
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.precision import HALF_FLOATS
from tierbench_kernels.problem import THRESHOLD_LEVELS, Epilogue, Product, WindowProblem


@dataclass(frozen=True)
class PlanStep:
    """Layers that run as one. The name, kind and precision are the first layer's."""

    name: str
    kind: Kind
    precision: str
    layers: tuple[Layer, ...]  # the model's own; one that is decomposed may be in several steps
    work: tuple[Work, ...]  # the problem carries the epilogue that was fused
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    constants: tuple[Value, ...]  # weights, tables, and the vectors that norms and biases fold into
    weight_bytes: int
    activation_bytes: int  # only what crosses the step's boundary
    fallback: str | None  # why the backend lacks the step, which then runs on `native`
    launches: tuple[Launch, ...] = ()  # its kernel calls, with those that lay out or convert what it reads

    @property
    def macs(self) -> int:
        return sum(work.problem.macs * work.calls for work in self.work)


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: tuple[PlanStep, ...]
    footprint_bytes: int  # all weights, and the activations that are live at the peak
    program: Program | None  # every kernel call, in running order; None if there is a `refusal`
    refusal: str | None  # the first node that neither the backend nor `native` can run, and why
    prepared: Graph  # the canonical graph that the launches compute, whose `open_weights` they need


def make_plan(
    graph: Graph, capabilities: Capabilities, wider_weights: Mapping[str, str] | None = None
) -> Plan:
    """`wider_weights` gives a new element type to the weights of layers of the prepared graph, by name."""
    prepared = prepare(graph, capabilities, wider_weights or {})
    groups, steps = _fused_steps(graph, prepared, capabilities)
    footprint_bytes = _footprint_bytes(prepared, steps)
    try:
        program = lower(prepared, groups, capabilities)
    except NotImplementedError as error:
        return Plan(graph, steps, footprint_bytes, None, str(error), prepared)
    if graph.subgraphs and (whole := _nodes_to_keep_whole(graph, program)):
        return make_plan(
            replace(graph, subgraphs=graph.subgraphs.refusing(whole)), capabilities, wider_weights
        )
    launches: dict[str | None, list[Launch]] = {}
    for launch in program.launches:
        launches.setdefault(launch.step, []).append(launch)
    delegated = program.delegated_layers
    steps = _joined_steps(steps, [launch for launch in program.launches if launch.parts])
    steps = tuple(
        replace(step, fallback=delegated[step.name] or None)
        if step.name in delegated
        else _with_launches(step, tuple(launches.get(step.name, ())))
        for step in steps
    )
    return Plan(graph, steps, footprint_bytes, program, None, prepared)


def _nodes_to_keep_whole(graph: Graph, program: Program) -> dict[str, str]:
    """Returns the nodes that delegated layers come from, and why. ONNX Runtime runs only whole ones."""
    if not (graph.decompose and graph.subgraphs):
        return {}
    refused = dict(graph.subgraphs.refused)
    return {
        name: step.reasons.get(layer.name) or "it is fused with a node that no kernel runs"
        for step in program.delegated
        for layer in step.computed
        for name in layer.made_from
        if name not in refused
    }


def ideal_footprint_bytes(graph: Graph) -> int:
    """Returns the memory footprint with every fusion applied, without lowering to kernel calls."""
    prepared = prepare(graph, IDEAL, {})
    _, steps = _fused_steps(graph, prepared, IDEAL)
    return _footprint_bytes(prepared, steps)


def _fused_steps(
    graph: Graph, prepared: Graph, capabilities: Capabilities
) -> tuple[list[Group], tuple[PlanStep, ...]]:
    groups = fuse(prepared, EpilogueRules(capabilities))
    for group in groups:
        group.epilogue = _epilogue(group, capabilities)
    # A layer that stands only for itself is taken as it was prepared, with any padding folded in.
    layers = {layer.name: layer for layer in graph.layers}
    layers |= {layer.name: layer for layer in prepared.layers if layer.name in layers and not layer.made_from}
    return groups, tuple(_step(group, _originals(group, layers), capabilities) for group in groups)


def _originals(group: Group, layers: Mapping[str, Layer]) -> tuple[Layer, ...]:
    """Returns the model's layers that a group computes, with its products first."""
    found = [layers[name] for name in original_names(group.layers) or group.lead.originals if name in layers]
    return tuple(sorted(found or group.layers, key=lambda layer: layer.kind not in PRODUCT_KINDS))


def _footprint_bytes(graph: Graph, steps: tuple[PlanStep, ...]) -> int:
    stored = {value.name: value.dense_bytes for step in steps for value in step.constants}
    stored |= {value.name: value.dense_bytes for node in graph.uncounted for value in node.constants}
    peak_bytes = peak_activation_bytes(
        graph, [(step.inputs, step.outputs) for step in steps if step.kind != "view"]
    )
    return sum(stored.values()) + peak_bytes


def _joined_steps(steps: tuple[PlanStep, ...], launches: list[Launch]) -> tuple[PlanStep, ...]:
    """Returns the steps with one for each launch that joins several GEMMs."""
    by_name: dict[str | None, PlanStep] = {step.name: step for step in steps}
    changes: dict[str | None, PlanStep | None] = {}
    for launch in launches:
        first, parts = by_name[launch.step], [by_name[part.step] for part in launch.parts]
        others = [value for part in parts if part is not first for value in part.outputs]
        changes |= dict.fromkeys(part.name for part in parts)
        changes[first.name] = replace(
            first,
            layers=tuple(sorted((x for part in parts for x in part.layers), key=lambda x: not x.macs)),
            work=(Work(launch.problem),),
            outputs=(*first.outputs, *others),
            constants=tuple(value for part in parts for value in part.constants),
            weight_bytes=sum(part.weight_bytes for part in parts),
            activation_bytes=first.activation_bytes + sum(value.dense_bytes for value in others),
        )
    return tuple(filter(None, (changes.get(step.name, step) for step in steps)))


def _with_launches(step: PlanStep, launches: tuple[Launch, ...]) -> PlanStep:
    if not launches and step.macs:  # nothing reads its result, but the model still counts its work
        return step
    if not launches:  # such as a Transpose that a layout has absorbed
        return replace(step, kind="view", work=(), activation_bytes=0, fallback=None)
    own = [launch for launch in launches if launch.layers]
    is_fused_attention = step.kind == "attention" and not own[0].fallback
    work = (
        step.work
        if step.kind in PRODUCT_KINDS and not is_fused_attention
        else tuple(Work(launch.problem) for launch in own)
    )
    return replace(step, work=work, fallback=(own or launches)[0].fallback, launches=launches)


def _step(group: Group, originals: tuple[Layer, ...], capabilities: Capabilities) -> PlanStep:
    lead, epilogue = group.lead, group.epilogue
    work = tuple(Work(replace(item.problem, epilogue=epilogue), item.calls) for item in lead.work)

    inside = {value.name for layer in group.layers for value in layer.outputs}
    read_bytes: dict[Value, int] = {}
    for layer in group.layers:
        read_bytes |= {value: layer.read_bytes(value) for value in layer.inputs if value.name not in inside}
    if work and isinstance(window := work[0].problem, WindowProblem) and len(lead.inputs) == 1:
        reached = replace(lead.inputs[0], shape=(window.batch, reached_pixels(window), window.channels))
        read_bytes[lead.inputs[0]] = min(reached.dense_bytes, lead.inputs[0].dense_bytes)
    written_bytes = 0 if lead.kind == "view" else sum(value.dense_bytes for value in group.outputs)

    if epilogue and lead.kind in PRODUCT_KINDS:
        channels = work[0].problem.output.shape[-1:]
        vectors = sorted(epilogue.features & {"scale", "bias"})
        if epilogue.thresholds:
            vectors = [f"threshold{level}" for level in range(THRESHOLD_LEVELS[epilogue.output])]
        # Steps that fold the same constants share the vectors too.
        sources = "+".join(
            value.name for layer in group.layers for value in (*layer.matrices, *layer.constants)
        )
        constants = (
            *lead.matrices,
            *(value for layer in group.layers[1:] if _keeps_constants(layer) for value in layer.constants),
            *(Value(f"{sources or lead.name}:{name}", channels, 32) for name in vectors),
        )
        weight_bytes = sum(value.dense_bytes for value in constants)
    else:
        constants = tuple(value for layer in group.layers for value in (*layer.matrices, *layer.constants))
        weight_bytes = sum(layer.weight_bytes for layer in group.layers)

    return PlanStep(
        name=lead.name,
        kind=lead.kind,
        precision=lead.precision,
        layers=originals,
        work=work,
        inputs=tuple(read_bytes),
        outputs=group.outputs,
        constants=constants,
        weight_bytes=weight_bytes,
        activation_bytes=sum(read_bytes.values()) + written_bytes,
        fallback=_fallback_reason(lead, work, capabilities),
    )


def _keeps_constants(layer: Layer) -> bool:
    """Whether a fused layer's constants are read as they are, and not folded into the scale and bias."""
    return bool(layer.effect and {"residual", "prelu"} & layer.effect.epilogue.features)


def reached_pixels(window: WindowProblem) -> int:
    """Returns how many pixels of one input image are read.

    A window smaller than its stride skips some pixels, as in ResNet's shortcuts.
    """
    sides = zip((window.height, window.width), window.out_size, window.kernel, strict=True)
    return math.prod(min(side, outputs * taps) for side, outputs, taps in sides)


def _epilogue(group: Group, capabilities: Capabilities) -> Epilogue | None:
    """Returns the epilogue that the group's kernel runs, or None if it needs none."""
    epilogue = group.epilogue
    if epilogue is None:
        return None
    # A retyped graph has narrow tensors but no quantizers, so each product must quantize its own output.
    element = group.outputs[0].element
    quantizes = element in ("int8", "ternary", "binary") and "quantize" in capabilities.fusions
    rounds = element in HALF_FLOATS and element in capabilities.fusions
    if group.lead.kind in PRODUCT_KINDS and (quantizes or rounds):
        epilogue = replace(epilogue, output=element)  # type: ignore[arg-type]
    if "thresholds" in capabilities.fusions and _suits_thresholds(group.lead, epilogue):
        return Epilogue(output=epilogue.output, thresholds=True)
    return epilogue if epilogue.features or group.outputs != group.lead.outputs else None


def _suits_thresholds(lead: Layer, epilogue: Epilogue) -> bool:
    """Whether the epilogue maps integer sums to so few levels that thresholds can replace it."""
    if lead.kind not in PRODUCT_KINDS or epilogue.residual or epilogue.output not in THRESHOLD_LEVELS:
        return False
    problem = lead.work[0].problem
    if epilogue.activation or not isinstance(problem, Product) or problem.quantizes_input:
        return False
    return problem.weights is not None and problem.types.result.limits is not None


def _fallback_reason(lead: Layer, work: tuple[Work, ...], capabilities: Capabilities) -> str | None:
    if not work:
        has_no_work = lead.kind == "view" or lead.kind in PRODUCT_KINDS
        return None if has_no_work else f"no {lead.operator} kernel"
    return next(filter(None, (capabilities.lacks(item.problem) for item in work)), None)
