"""Groups a graph's layers so that each group runs as one kernel call.

The caller supplies the fusion rules. `EpilogueRules` follows a kernel backend's capabilities, or `IDEAL`
(every fusion) for a device whose capabilities are unknown. A library's rules are learnt in a calibration; see
roofline/costs/library.py.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

from tierbench.graph import PRODUCT_KINDS, Effect, Graph, Layer, Value
from tierbench.plan.patterns import Dataflow, find_functions, merge
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.precision import FLOATS, HALF_FLOATS, NETWORK_PRECISIONS
from tierbench_kernels.problem import ACTIVATIONS, Epilogue

_STAGES = ("scale", "bias", "residual", "clip", "quantize", "thresholds", "table", "dynamic")
# Fused attention leaves out the scores that a causal mask hides.
IDEAL = Capabilities({"attention": tuple(NETWORK_PRECISIONS)}, fusions=(*_STAGES, *HALF_FLOATS, *ACTIVATIONS))


@dataclass(eq=False)
class Group:
    """A first layer (the lead), the layers fused into it, and the views of their result."""

    layers: list[Layer]
    epilogue: Epilogue | None = None  # what has been fused so far; None if nothing can be
    names: list[str] = field(default_factory=list)  # original layer names, with each part of a pattern
    outputs: tuple[Value, ...] = field(init=False)  # the tensors that the group writes to memory
    axis: int | None = field(init=False)  # the lead's output axis that the scale and the bias run along

    def __post_init__(self) -> None:
        self.outputs = self.lead.outputs
        self.axis = self.lead.effect.axis if self.lead.effect else None

    @property
    def lead(self) -> Layer:
        return self.layers[0]


G = TypeVar("G", bound=Group)


@dataclass
class FusionState(Generic[G]):
    """The results of fusing the earlier layers, which the rules may consult."""

    flow: Dataflow
    writers: dict[str, G] = field(default_factory=dict)  # the group that writes each tensor
    positions: dict[G, int] = field(default_factory=dict)  # index of the layer that writes a group's outputs
    private: set[str] = field(default_factory=set)  # tensors whose memory has one reader, even through views


class FusionRules(Protocol[G]):
    patterns: Collection[str]  # the spellings of the norms and activations that become one layer

    def place(self, layer: Layer, state: FusionState[G]) -> G:
        """Returns the group that absorbs the layer, or a new group that holds only this layer."""


def fuse(graph: Graph, rules: FusionRules[G]) -> list[G]:
    """Returns the fused groups in running order. Every layer is in exactly one group."""
    patterns = list(find_functions(graph, rules.patterns)) if rules.patterns else []
    parts = {pattern.merged.name: pattern.parts for pattern in patterns}
    graph = merge(graph, patterns)
    state = FusionState[G](Dataflow(graph))
    for position, layer in enumerate(graph.layers):
        group = rules.place(layer, state)
        if group.lead is not layer:
            group.layers.append(layer)
        group.names += [part.name for part in parts.get(layer.name, [layer])]
        if group.outputs is layer.outputs:  # the group runs here, once all its inputs have been written
            state.positions[group] = position
        # A view shares its source's memory. One that changes the scale or zero point ends the fusion too.
        owns_memory = layer.kind != "view" or (
            len(layer.outputs) == 1
            and layer.inputs[0].name in state.private
            and layer.inputs[0].qparams == layer.outputs[0].qparams
        )
        for value in layer.outputs:
            state.writers[value.name] = group
            if owns_memory and state.flow.sole_reader(value):
                state.private.add(value.name)
    return sorted(state.positions, key=state.positions.__getitem__)


class EpilogueRules:
    """Fuses a layer into the epilogue of the kernel before it, as far as the backend's `fusions` allow."""

    def __init__(self, capabilities: Capabilities) -> None:
        self.patterns: Collection[str] = ()
        self._fusions = set(capabilities.fusions)

    def place(self, layer: Layer, state: FusionState[Group]) -> Group:
        if layer.kind == "view":
            group = state.writers.get(layer.inputs[0].name) if len(layer.inputs) == 1 else None
        else:
            group = self._fuse_into_writer(layer, state)
        return group or Group([layer], self._first_epilogue(layer))

    def _first_epilogue(self, lead: Layer) -> Epilogue | None:
        """Returns a new group's epilogue, or None if nothing can be fused, as when even its bias cannot."""
        if not self._fusions or lead.kind in ("view", "movement") or len(lead.outputs) != 1:
            return None
        if lead.kind not in PRODUCT_KINDS and not is_pointwise(lead):
            return Epilogue()
        # An activation that the backend lacks runs on `native`, and can still take the layers after it.
        available = self._fusions.union(ACTIVATIONS)
        return lead.effect.epilogue if lead.effect and lead.effect.epilogue.features <= available else None

    def _fuse_into_writer(self, layer: Layer, state: FusionState[Group]) -> Group | None:
        """Adds the layer to the epilogue of a group that writes one of its inputs, trying the latest first.

        Returns that group, or None if none can take the layer.
        """
        if layer.effect is None or layer.kind in PRODUCT_KINDS:
            return None
        candidates = [(state.writers[each.name], each) for each in layer.inputs if each.name in state.private]
        for group, value in sorted(candidates, key=lambda candidate: -state.positions[candidate[0]]):
            if group.epilogue is None or not _shapes_allow_fusion(group, layer, layer.effect, value):
                continue
            epilogue = compose(group.epilogue, layer.effect)
            if epilogue and epilogue.features - group.epilogue.features <= self._fusions:
                group.epilogue, group.outputs = epilogue, layer.outputs
                group.axis = group.axis if layer.effect.axis is None else layer.effect.axis
                return group
        return None


def is_pointwise(layer: Layer) -> bool:
    """Whether the layer has one input, and an epilogue can express all that it does."""
    return layer.kind not in PRODUCT_KINDS and layer.effect is not None and not layer.effect.epilogue.residual


def _shapes_allow_fusion(group: Group, layer: Layer, effect: Effect, value: Value) -> bool:
    """Whether `layer`, which reads the result of `group` as `value`, matches the group's shape and axis."""
    lead, added = group.lead, effect.epilogue
    if added.output != "fp32" or not (added.scale or added.bias or added.residual or effect.axis is not None):
        return True  # clips, quantizers and most activations treat all values alike
    product = lead.kind in PRODUCT_KINDS
    if not product and (added.residual or not (is_pointwise(lead) or (lead.kind == "pool" and lead.work))):
        return False
    if effect.axis is None and not added.residual:
        return True
    if value.shape != lead.outputs[0].shape:
        return False
    if added.residual:
        return all(other.element in FLOATS for other in layer.inputs if other != value)
    if lead.kind == "pool":
        return effect.axis == 1
    return effect.axis == group.axis or (group.axis is None and not product)


def compose(first: Epilogue, effect: Effect) -> Epilogue | None:
    """Returns one epilogue that does `first` and then `effect`.

    Returns None if the fixed order of an epilogue's operations cannot express that.
    """
    then = effect.epilogue
    low, high = first.low, first.high
    if then.table:
        if first.output == "int8" and not first.table:
            return replace(first, table=True)
        return None if first.features else then
    if then.activation and first.features - {"scale", "bias"}:
        return None
    if first.activation and effect.axis is not None:  # its result has one scale and bias for all channels
        return None
    if first.output != "fp32" or (first.residual and (then.residual or then.scale)):
        return None
    if "clip" in first.features and (then.scale or then.bias or then.residual):
        if effect.qparams is None:
            return None
        # A quantizer's scale can move ahead of a clip, if the clip's bounds are rescaled too.
        scale, zero = effect.qparams
        low, high = (None if bound is None else bound / scale + zero for bound in (low, high))
    low = max((bound for bound in (low, then.low) if bound is not None), default=None)
    high = min((bound for bound in (high, then.high) if bound is not None), default=None)
    if low is not None and high is not None and low > high:
        return None
    return replace(
        then,
        scale=first.scale or (then.scale and not first.activation),
        bias=first.bias or (then.bias and not first.activation),
        activation=first.activation or then.activation,
        residual=first.residual or then.residual,
        low=low,
        high=high,
    )
