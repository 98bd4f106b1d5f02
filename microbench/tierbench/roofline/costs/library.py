"""The kernels that a library's runtime makes of a graph, by the rules that a calibration learnt."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from tierbench.graph import PRODUCT_KINDS, Graph, Layer, Value, operators
from tierbench.results.costs import Rules
from tierbench.roofline.costs.decisions import Facts, alignment, decide, shape_facts
from tierbench.roofline.costs.idioms import collapse
from tierbench.roofline.costs.kernels import (
    FIRST_CONVOLUTION,
    Kernel,
    broadcast_span,
    layer_class,
    transposed_span,
)

ABSORBED = "absorbed"
HOST = "host"  # stands for a layout where a step falls back to the CPU, since that too costs a copy
_QDQ = ("QuantizeLinear", "DequantizeLinear")
Chooser = Callable[[Layer, Callable[[], Facts]], str]


@dataclass(eq=False)
class Node:
    """A step of the runtime: a layer and those that it absorbs."""

    lead: Layer
    path: str
    layout: str
    absorbed: list[Layer] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the graph's layers
    closed: bool = False  # it has absorbed an activation, behind which nothing linear can go
    has_residual: bool = False

    def absorb(self, layer: Layer) -> None:
        self.absorbed.append(layer)
        self.closed |= layer_class(layer) in ("activation", "transcendental")
        self.has_residual |= len(layer.inputs) > 1


@dataclass(frozen=True)
class Reorder:
    value: Value
    source: str
    target: str


class Network:
    """A graph, ready to be walked as often as the search for rules needs."""

    def __init__(self, graph: Graph, idioms: Collection[str]) -> None:
        self.graph = graph
        self.layers = collapse(graph.layers, idioms)
        self.readers: dict[str, list[str]] = defaultdict(list)
        for layer, _ in self.layers:
            for value in layer.inputs:
                self.readers[value.name].append(layer.operator)
        for value in graph.outputs:
            self.readers[value.name].append("output")
        self.habits = {layer.name: _habit(layer) for layer, _ in self.layers}

    def steps(
        self, choose: Chooser, layouts: Mapping[str, str], indifferent: Collection[str]
    ) -> list[Node | Reorder]:
        steps: list[Node | Reorder] = []
        makers: dict[str, Node] = {}
        waiting: list[str] = []  # absorbed, with no step before them

        def layout_of(value: Value) -> str:
            return makers[value.name].layout if value.name in makers else ""

        def bring(values: tuple[Value, ...], layout: str) -> None:
            for value in values:
                if layout_of(value) != layout and (value.name, layout) not in brought:
                    brought.add((value.name, layout))
                    steps.append(Reorder(value, layout_of(value), layout))

        brought: set[tuple[str, str]] = set()
        for layer, names in self.layers:
            host, held = self._host(layer, makers), {layout_of(value) for value in layer.inputs}
            path = choose(layer, partial(self._facts, layer, host, held))
            if path != ABSORBED:
                layout, takes_any = layouts.get(path, ""), self.habits[layer.name] in indifferent
                if takes_any and not layout and len(held) == 1:
                    (layout,) = held
                if not (takes_any and len(held) == 1):
                    bring(layer.inputs, layout)
                host = Node(layer, path, layout, names=waiting)
                waiting = []
                steps.append(host)
            elif host:
                host.absorb(layer)
            (host.names if host else waiting).extend(names)
            makers |= {value.name: host for value in layer.outputs if host}
        bring(self.graph.outputs, "")
        return steps

    def _host(self, layer: Layer, makers: Mapping[str, Node]) -> Node | None:
        """The step that would absorb it: best of all a product whose result nothing else reads."""
        made = [value for value in layer.inputs if value.name in makers]

        def fitness(value: Value) -> tuple[bool, bool]:
            node = makers[value.name]
            return len(self.readers[value.name]) == 1 and node.lead.kind in PRODUCT_KINDS, not node.closed

        return makers[max(made, key=fitness).name] if made else None

    def _facts(self, layer: Layer, host: Node | None, held: Collection[str]) -> Facts:
        """Those that most often matter come first."""
        shape = layer.inputs[0].shape if layer.inputs else ()
        facts: dict[str, int | str] = {"rank": len(shape), "class": layer_class(layer)}
        facts["element"] = layer.inputs[0].element if layer.inputs else ""
        if layer.kind not in ("conv", "gemm"):
            facts["layout"] = " and ".join(sorted(layout or "plain" for layout in held))
        if layer.work and layer.kind in ("conv", "gemm", "pool"):
            facts |= shape_facts(layer.work[0].problem)
        elif layer.operator == "Transpose":
            order = layer.attributes_of(operators.Transpose).order
            facts["moves values"] = int(transposed_span(shape, order) < math.prod(shape))
            facts["order"] = " ".join(map(str, order))
        if layer.kind not in ("conv", "gemm", "pool"):
            last = (host.absorbed or [host.lead])[-1] if host else None
            private = last and all(len(self.readers[value.name]) == 1 for value in last.outputs)
            lead = host.lead.operator if host and private else ""
            opened = host and private and not host.closed
            facts |= {
                "sole reader of": lead,
                "could be an epilogue": int(bool(opened and host and host.lead.macs)),
                "could be an epilogue of": host.path if opened and host else "",
                "operands": _operands(layer),
                "after a residual": int(bool(host and host.has_residual)),
                "follows": last.operator if last else "",
                "follows two tensors": int(bool(last and len(last.inputs) > 1)),
            }
        if layer.kind != "conv":
            facts["precedes"] = " and ".join(sorted(set(self.readers[layer.outputs[0].name])))
        return facts


def chooser(rules: Rules) -> Chooser:
    """An operator that the calibration never met is taken to fuse as it would in nearly any runtime."""

    def choose(layer: Layer, facts: Callable[[], Facts]) -> str:
        if tree := rules.paths.get(layer.operator):
            return decide(tree, facts())
        if layer.kind == "view" or (layer.operator in _QDQ and layer.inputs):
            return ABSORBED
        joins = layer.effect and layer.kind not in PRODUCT_KINDS and facts().get("could be an epilogue")
        return ABSORBED if joins else ""

    return choose


def _operands(layer: Layer) -> str:
    if len(layer.inputs) > 1:
        return "equal tensors" if len({value.shape for value in layer.inputs}) == 1 else "unequal tensors"
    constants = [value for value in layer.operands if value and value not in layer.inputs]
    if not constants or layer_class(layer) != "arithmetic":
        return "one tensor"
    sides = sum(side > 1 for side in constants[0].shape)
    return ("a number", "a vector", "a table")[min(sides, 2)]


def _habit(layer: Layer) -> str | None:
    """Its name among the layers that may take any layout; None for one that surely does not."""
    if layer.operator == "Concat":
        widths = [value.shape[1] for value in layer.inputs if len(value.shape) > 1]
        return f"Concat of multiples of {min(alignment(*widths), 16)}"
    if layer.kind in PRODUCT_KINDS:
        return FIRST_CONVOLUTION if layer_class(layer) == FIRST_CONVOLUTION else None
    return f"{layer.operator} of {_operands(layer)}"


def library_kernels(steps: Sequence[Node | Reorder]) -> list[Kernel]:
    return [_reorder(step) if isinstance(step, Reorder) else _node(step) for step in steps]


def _stored_bytes(value: Value) -> int:
    """No library packs values of under a byte: it computes with them as floats."""
    return value.dense_bytes if value.bits >= 8 else 4 * value.size


def _reorder(step: Reorder) -> Kernel:
    value, crosses = step.value, HOST in (step.source, step.target)
    return Kernel(
        name=f"{value.name}:{step.target or 'plain'}",
        kind="transfer" if crosses else "conversion",
        cost_class="transfer" if crosses else "layout",
        precision="fp32",
        path=f"{step.source or 'plain'} to {step.target or 'plain'}",
        inputs=value.size,
        outputs=value.size,
        read_bytes=_stored_bytes(value),
        written_bytes=_stored_bytes(value),
    )


def _node(node: Node) -> Kernel:
    lead = node.lead
    moves = lead.kind != "view"
    results = lead.outputs if moves else ()
    outputs = sum(value.size for value in results)
    read = [value for value in lead.inputs if moves]
    selected = sum(map(lead.read_bytes, read))
    residuals = sum(len(layer.inputs) > 1 for layer in node.absorbed if layer.kind == "elementwise")
    written_bytes = sum(map(_stored_bytes, results))
    packed = lead.operator == "MatMulNBits"  # its kernels unpack the weights as they multiply
    precision = "int8" if packed and lead.precision == "int4-int8" else lead.precision
    widened = lead.macs and precision not in ("fp32", "fp16", "int8")
    return Kernel(
        name=lead.name,
        kind=lead.kind,
        cost_class=layer_class(lead),
        precision=precision if lead.macs and not widened else "fp32",
        path=node.path + ", by tanh" * lead.attributes_of(operators.Gelu).by_tanh,
        layers=tuple(node.names),
        work=lead.work,
        inputs=sum(value.size for value in read),
        outputs=outputs,
        read_bytes=(selected if lead.selects else sum(map(_stored_bytes, read))) + residuals * written_bytes,
        written_bytes=written_bytes,
        weight_bytes=sum(4 * each.size for each in lead.matrices) if widened else lead.weight_bytes,
        matrices=tuple(each.name for each in lead.matrices),
        span=_span(lead),
        epilogue=frozenset(filter(None, map(_epilogue_part, node.absorbed if lead.macs else ()))),
        views=2 if lead.kind == "gemm" and lead.matrices and len(lead.outputs[0].shape) > 2 else 0,
    )


def _epilogue_part(layer: Layer) -> str | None:
    if layer.kind == "elementwise" and len(layer.inputs) > 1:
        return "residual"
    if (
        layer.operator == "Relu"
    ):  # which kernels do in their registers, where other activations may take a pass
        return "ReLU"
    parts = {"transcendental": "function", "activation": "activation", "conversion": "quantize"}
    return parts.get(layer_class(layer))


def _span(layer: Layer) -> int:
    if not layer.inputs or layer.macs:
        return 0
    source, result, name = layer.inputs[0].shape, layer.outputs[0].shape, layer_class(layer)
    if layer.operator == "Transpose":
        return transposed_span(source, layer.attributes_of(operators.Transpose).order)
    if name == "arithmetic":
        return broadcast_span(result, [value.shape for value in layer.operands if value])
    if name == "softmax":
        return math.prod(source[axis] for axis in layer.attributes_of(operators.Softmax).axes)
    if name == "norm":
        return math.prod(source[-1:])
    if name in ("scaling", "global pool"):
        return math.prod(source[2:])
    if name == "reduction":
        return math.prod(source) // max(math.prod(result), 1)
    if name in ("concat", "copy") and len(source) == len(result):
        changed = [axis for axis in range(len(source)) if source[axis] != result[axis]]
        return math.prod(min(source, result)[max(changed, default=0) :])
    return 0
