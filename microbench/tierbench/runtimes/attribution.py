"""Matches the nodes that a library executes to the layers of the graph.

A library names a fused node after some of its parts, or none. So before it sees the model, every layer's
node and tensors get a tag that survives renaming. A layer whose tag is lost joins a neighbour.
"""

import re
from collections import Counter
from collections.abc import Sequence

from tierbench.graph import PRODUCT_KINDS, Graph, Layer
from tierbench.graph.operators import KINDS
from tierbench.models.onnx.editing import LAYER_NUMBER_TAG
from tierbench.runtimes.steps import Attribution, Executed, StepFacts
from tierbench_kernels.precision import FLOATS, QUANTIZED, precision_for

_HARD_SWISH_PARTS = ("HardSigmoid", "Mul")  # ONNX Runtime expands it to these, without its name


def attribute(graph: Graph, nodes: Sequence[Executed], floats: str | None = None) -> Attribution:
    """Groups the nodes into steps. Each layer is in one step, with all the nodes that compute part of it.

    `floats` is the type in which the library computes all floats, if it has just one.
    """
    layers = graph.layers
    # For each node, the indices of the layers that it computes.
    claims = [
        [int(tag) for tag in LAYER_NUMBER_TAG.findall(node.origin) if int(tag) < len(layers)]
        for node in nodes
    ]
    _claim_by_operator(layers, nodes, claims)
    if any(node.opaque for node in nodes):
        _claim_for_opaque_nodes(layers, nodes, claims)

    # A step is placed at its last node, since a weight may be prepared long before its use.
    owners: dict[int, int] = {}  # by layer index, the position of its step's last node
    leaders = list(range(len(nodes)))  # the same for each node
    for position in reversed(leaders):
        if claims[position] and all(index in owners for index in claims[position]):
            leaders[position] = owners[claims[position][0]]
        for index in claims[position]:
            owners.setdefault(index, leaders[position])
    _assign_unclaimed(layers, owners, default=leaders[-1] if leaders else None)

    order = sorted(set(leaders))
    members: dict[int, tuple[list[Executed], list[Layer]]] = {leader: ([], []) for leader in order}
    for node, leader in zip(nodes, leaders, strict=True):
        members[leader][0].append(node)
    for index, leader in sorted(owners.items()):
        members[leader][1].append(layers[index])
    numbers = {leader: number for number, leader in enumerate(order)}
    return Attribution(
        tuple(_step(numbers[leader], *members[leader], floats) for leader in order),
        tuple(map(numbers.__getitem__, leaders)),
    )


def prominence(layer: Layer) -> tuple[int, bool, bool, bool]:
    """Ranks the layers of one step. The highest is the one that the others were fused into."""
    is_quantizer = layer.operator.endswith(("QuantizeLinear", "DequantizeLinear"))
    return layer.macs, layer.kind in ("pool", "norm"), not is_quantizer, layer.kind != "view"


def precision_notes(graph: Graph, steps: Sequence[StepFacts]) -> tuple[str, ...]:
    """Returns notes on the products that ran in a precision other than the model's."""
    ran = {name: step.precision for step in steps for name in step.layers}
    changes: dict[tuple[str, str], list[int]] = {}
    for layer in graph.layers:
        if layer.macs and (precision := ran.get(layer.name)) and precision != layer.precision:
            changes.setdefault((layer.precision, precision), []).append(layer.macs)
    totals = Counter(layer.precision for layer in graph.layers if layer.macs)
    return tuple(
        f"{len(macs)} of its {totals[own]} {own} products ran in {other}, "
        f"{sum(macs) / graph.macs:.0%} of the MACs"
        for (own, other), macs in changes.items()
    )


def _claim_by_operator(
    layers: Sequence[Layer], nodes: Sequence[Executed], claims: Sequence[list[int]]
) -> None:
    """Gives an untagged node the first unclaimed layer of its kind whose output is still unread."""
    ends = {index: position for position, indices in enumerate(claims) for index in indices}
    first_reads: dict[str, int] = {}
    deadlines = [len(nodes)] * len(layers)
    for index, layer in reversed(list(enumerate(layers))):
        uses = [first_reads[value.name] for value in layer.outputs if value.name in first_reads]
        deadlines[index] = min([ends.get(index, len(nodes)), *uses])
        for value in layer.inputs:
            first_reads[value.name] = min(deadlines[index], first_reads.get(value.name, len(nodes)))
    # OpenVINO runs each direction of a recurrent layer as a node.
    claims_left = {
        index: layer.matrices[0].shape[0] if layer.kind == "recurrent" and layer.matrices else 1
        for index, layer in enumerate(layers)
        if index not in ends
    }
    claims_left |= {
        index: len(_HARD_SWISH_PARTS) for index in claims_left if layers[index].operator == "HardSwish"
    }
    for position, (node, indices) in enumerate(zip(nodes, claims, strict=True)):
        if not indices and not node.opaque:
            free = (index for index, left in claims_left.items() if left and deadlines[index] >= position)
            if (found := next((index for index in free if _could_be(node, layers[index])), None)) is not None:
                indices.append(found)
                claims_left[found] -= 1


def _could_be(node: Executed, layer: Layer) -> bool:
    """Whether a fused node with its own name, such as SkipLayerNormalization, may compute this layer."""
    if layer.kind in PRODUCT_KINDS:
        words = {"conv": "Conv", "gemm": "Gemm|MatMul|FullyConnected|Attention", "recurrent": "RNN|LSTM|GRU"}
        return bool(re.search(words.get(layer.kind, re.escape(layer.operator)), node.operator))
    if layer.kind in ("view", "movement", "conversion"):
        return False
    if layer.operator == "HardSwish" and node.operator in _HARD_SWISH_PARTS:
        return True
    return {"Erf": "Gelu"}.get(layer.operator, layer.operator) in node.operator


def _claim_for_opaque_nodes(
    layers: Sequence[Layer], nodes: Sequence[Executed], claims: Sequence[list[int]]
) -> None:
    """Gives each unclaimed layer to the first opaque node that runs once the layer's inputs are ready."""
    parts = [position for position, node in enumerate(nodes) if node.opaque]
    owners = {index: position for position, indices in enumerate(claims) for index in indices}
    ready: dict[str, int] = {}
    for index, layer in enumerate(layers):
        if index not in owners:
            start = max((ready.get(value.name, 0) for value in layer.inputs), default=0)
            owners[index] = next((part for part in parts if part >= start), parts[-1])
            claims[owners[index]].append(index)
        ready |= {value.name: owners[index] for value in layer.outputs}


def _assign_unclaimed(layers: Sequence[Layer], owners: dict[int, int], default: int | None) -> None:
    """Assigns the unclaimed layers: a product joins its consumer's step, and any other its producer's."""
    producers = {value.name: index for index, layer in enumerate(layers) for value in layer.outputs}
    sources = [
        [producers[value.name] for value in layer.inputs if value.name in producers] for layer in layers
    ]
    following: dict[int, int] = {}
    for index in reversed(range(len(layers))):
        if (step := owners.get(index, following.get(index))) is not None:
            for source in sources[index]:
                following[source] = min(step, following.get(source, step))
    for index, layer in enumerate(layers):
        before = max((owners[source] for source in sources[index] if source in owners), default=None)
        choices = (
            (following.get(index), before) if layer.kind in PRODUCT_KINDS else (before, following.get(index))
        )
        if (step := next((each for each in (*choices, default) if each is not None), None)) is not None:
            owners.setdefault(index, step)


def _step(number: int, nodes: Sequence[Executed], layers: Sequence[Layer], floats: str | None) -> StepFacts:
    variant = " + ".join(dict.fromkeys(node.variant for node in nodes))
    fallback = next((node.fallback for node in nodes if node.fallback), None)
    if not layers:
        operator = nodes[-1].operator
        kind = "transfer" if operator.startswith("Memcpy") else KINDS.get(operator, "conversion")
        added = "conversion" if kind == "movement" else kind
        return StepFacts(f"{operator}#{number}", added, (), variant, fallback=fallback)
    main = max(layers, key=prominence)
    names = tuple(layer.name for layer in layers)
    return StepFacts(
        main.name,
        main.kind,
        names,
        variant,
        fallback=fallback,
        layout=nodes[-1].layout,
        precision=_precision(nodes, main, floats),
    )


def _precision(nodes: Sequence[Executed], main: Layer, floats: str | None) -> str | None:
    stated = next((node.precision for node in nodes if node.precision), None)
    if stated == "int8" and main.matrices and main.matrices[0].element in QUANTIZED:
        return precision_for("int8", "int4" if main.matrices[0].element == "int4" else "int8")
    return stated or (floats if main.precision in FLOATS else None)
