"""Moves an explicit Pad into the convolutions that read it."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tierbench.graph import UNIT_GRID, Graph, Layer, Value, Work, operators
from tierbench_kernels.problem import ConvProblem


def fold_padding(graph: Graph) -> Graph:
    """The graph with each such Pad as a view. TensorFlow's exporters write them for uneven padding."""
    pads = [position for position, layer in enumerate(graph.layers) if layer.operator == "Pad"]
    if not pads:
        return graph
    layers = list(graph.layers)
    readers: dict[str, list[int]] = defaultdict(list)
    for position, layer in enumerate(layers):
        for value in layer.inputs:
            readers[value.name].append(position)
    kept = {value.name for value in graph.outputs}.union(*(node.inputs for node in graph.uncounted))
    for start in pads:
        for position, layer in _folded(layers, start, readers, kept).items():
            layers[position] = layer
    return replace(graph, layers=tuple(layers))


def _folded(
    layers: Sequence[Layer], start: int, readers: Mapping[str, list[int]], kept: Collection[str]
) -> dict[int, Layer]:
    """The layers that change, by position. There are none if anything needs the padded tensor."""
    pad = layers[start]
    sides = _sides(pad)
    if sides is None:
        return {}

    def unpadded(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return (replace(values[0], shape=pad.inputs[0].shape), *values[1:])

    changed = {start: replace(pad, kind="view", outputs=unpadded(pad.outputs), constants=()).recounted()}
    padded = [pad.outputs[0].name]
    while padded:
        if (name := padded.pop()) in kept:
            return {}
        for position in readers.get(name, ()):
            layer = layers[position]
            if len(layer.inputs) > 1:
                return {}
            if layer.kind == "view" and layer.outputs[0].shape == layer.inputs[0].shape:
                padded.append(layer.outputs[0].name)
                layer = replace(layer, outputs=unpadded(layer.outputs))
            elif layer.operator == "Conv" and layer.operands[0] == layer.inputs[0] and _is_windowed(layer):
                layer = replace(layer, work=(_padding(layer, sides),))
            else:
                return {}
            changed[position] = replace(layer, inputs=unpadded(layer.inputs)).recounted()
    return changed


def _sides(pad: Layer) -> tuple[int, ...] | None:
    """Top, left, bottom and right, if it only puts real zeros around an image."""
    padding = pad.attributes_of(operators.Pad)
    zeros = padding.mode == "constant" and padding.value == 0
    if not zeros or len(pad.inputs) != 1 or pad.inputs[0].integer:
        return None
    pads, rank = padding.pads, len(pad.inputs[0].shape)
    if rank not in (3, 4) or len(pads) != 2 * rank or min(pads) < 0 or any(pads[:2] + pads[rank : rank + 2]):
        return None
    return (*pads[2:4], *pads[6:]) if rank == 4 else (0, pads[2], 0, pads[5])


def _is_windowed(conv: Layer) -> bool:
    return len(conv.work) == 1 and isinstance(conv.work[0].problem, ConvProblem)


def _padding(conv: Layer, sides: tuple[int, ...]) -> Work:
    problem = conv.work[0].problem
    assert isinstance(problem, ConvProblem)
    top, left, bottom, right = (own + added for own, added in zip(problem.padding, sides, strict=True))
    return Work(
        replace(
            problem,
            height=problem.height - sides[0] - sides[2],
            width=problem.width - sides[1] - sides[3],
            padding=(top, left, bottom, right),
            pad_value=(conv.inputs[0].grid or UNIT_GRID)[1] if problem.types.activations.bits == 8 else 0,
        )
    )
