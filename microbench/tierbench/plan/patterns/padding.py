"""Folds padding into the convolutions that read it."""

from dataclasses import replace

from tierbench.graph import UNIT_QPARAMS, Graph, Layer, Value, Work, operators
from tierbench.plan.patterns.dataflow import Dataflow
from tierbench_kernels.problem import ConvProblem


def fold_padding(graph: Graph) -> Graph:
    """Folds each Pad into the convolutions that read it. TensorFlow exports uneven padding as a Pad."""
    pads = [layer for layer in graph.layers if layer.operator == "Pad"]
    if not pads:
        return graph
    flow, changes = Dataflow(graph), dict[int, Layer]()
    for pad in pads:
        changes |= _fold_pad(pad, flow)
    return replace(graph, layers=tuple(changes.get(id(layer), layer) for layer in graph.layers))


def _fold_pad(pad: Layer, flow: Dataflow) -> dict[int, Layer]:
    """Returns replacement layers, keyed by `id` of the originals. It is empty if the Pad cannot be folded."""
    sides = _zero_padding_sides(pad)
    if sides is None:
        return {}

    def unpadded(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return (replace(values[0], shape=pad.inputs[0].shape), *values[1:])

    changed = {id(pad): replace(pad, kind="view", outputs=unpadded(pad.outputs), constants=())}
    padded = [pad.outputs[0].name]
    while padded:
        for layer in flow.readers[padded.pop()]:
            if layer is None or len(layer.inputs) > 1:
                return {}
            if layer.kind == "view" and layer.outputs[0].shape == layer.inputs[0].shape:
                padded.append(layer.outputs[0].name)
                folded = replace(layer, outputs=unpadded(layer.outputs))
            elif work := _padded_work(layer, sides):
                folded = replace(layer, work=(work,))
            else:
                return {}
            changed[id(layer)] = replace(folded, inputs=unpadded(layer.inputs))
    return changed


def _zero_padding_sides(pad: Layer) -> tuple[int, ...] | None:
    """Returns a Pad's top, left, bottom and right, or None unless it only puts zeros around an image."""
    padding = pad.attributes_of(operators.Pad)
    zeros = padding.mode == "constant" and padding.value == 0
    if not zeros or len(pad.inputs) != 1 or pad.inputs[0].integer:
        return None
    pads, rank = padding.pads, len(pad.inputs[0].shape)
    if rank not in (3, 4) or len(pads) != 2 * rank or min(pads) < 0 or any(pads[:2] + pads[rank : rank + 2]):
        return None
    return (*pads[2:4], *pads[6:]) if rank == 4 else (0, pads[2], 0, pads[5])


def _padded_work(conv: Layer, sides: tuple[int, ...]) -> Work | None:
    """Returns a convolution's work with `sides` added to its own padding, or None for any other layer."""
    problem = conv.work[0].problem if conv.operator == "Conv" and len(conv.work) == 1 else None
    if not isinstance(problem, ConvProblem) or conv.operands[0] != conv.inputs[0]:
        return None
    top, left, bottom, right = (own + added for own, added in zip(problem.padding, sides, strict=True))
    return Work(
        replace(
            problem,
            height=problem.height - sides[0] - sides[2],
            width=problem.width - sides[1] - sides[3],
            padding=(top, left, bottom, right),
            pad_value=(conv.inputs[0].qparams or UNIT_QPARAMS).zero_point
            if problem.types.activations.bits == 8
            else 0,
        )
    )
