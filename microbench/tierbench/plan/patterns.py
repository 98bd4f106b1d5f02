"""Finds operators that exporters split into several layers: norms, GELU, attention and padding."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from tierbench.graph import UNIT_QPARAMS, Graph, Layer, Value, Work, operators
from tierbench.graph.operators import Kind
from tierbench_kernels.problem import ConvProblem

_LAYER_NORM = "ReduceMean Sub Pow ReduceMean Add Sqrt Div"
_OPERATOR_SEQUENCES: tuple[tuple[str, Kind, str], ...] = (  # longest first
    ("LayerNormalization", "norm", f"{_LAYER_NORM} Mul Add"),
    ("LayerNormalization", "norm", _LAYER_NORM),
    ("RMSNormalization", "norm", "Pow ReduceMean Add Sqrt Div Mul"),
    ("Gelu", "elementwise", "Div Erf Add Mul Mul"),
    ("Gelu", "elementwise", "Mul Div Erf Add Mul"),
    ("Swish", "elementwise", "Sigmoid Mul"),
    ("HardSwish", "elementwise", "HardSigmoid Mul"),
)
_SCALES = {"Mul", "Div"}
_MASKS = {"Add", "Sub", "Where"}


class Dataflow:
    """The writer and the readers of each of a graph's tensors."""

    def __init__(self, graph: Graph) -> None:
        self._writers = {value.name: layer for layer in graph.layers for value in layer.outputs}
        # None stands for a reader that is not a layer: an uncounted node, or the graph's caller.
        self.readers: dict[str, list[Layer | None]] = defaultdict(list)
        for layer in graph.layers:
            for value in layer.inputs:
                self.readers[value.name].append(layer)
        uncounted = (name for node in graph.uncounted for name in node.inputs)
        for name in (*uncounted, *(value.name for value in graph.outputs)):
            self.readers[name].append(None)

    def sole_reader(self, value: Value) -> Layer | None:
        readers = self.readers[value.name]
        return readers[0] if len(readers) == 1 else None

    def writer_if_sole_reader(self, value: Value) -> Layer | None:
        """Returns the layer that writes a tensor, or None unless exactly one layer reads the tensor."""
        return self._writers.get(value.name) if self.sole_reader(value) else None

    def back(self, value: Value, passes: Callable[[Layer], bool]) -> tuple[list[Layer], Value]:
        """Walks back from a tensor through the layers that satisfy `passes`, while each has one reader.

        Returns those layers, last first, and the tensor at which the walk stopped.
        """
        passed = []
        while (layer := self.writer_if_sole_reader(value)) and layer.inputs and passes(layer):
            passed.append(layer)
            # Follow the largest input. An attention mask may be as large as the scores, so a tie goes to
            # the input that no other layer reads.
            value = max(
                layer.inputs, key=lambda each: (each.size, self.writer_if_sole_reader(each) is not None)
            )
        return passed, value

    def forward(self, value: Value, passes: Callable[[Layer], bool]) -> tuple[list[Layer], Value]:
        """Walks forward from a tensor through layers that satisfy `passes` and are the only reader.

        Returns those layers in order, and the tensor at which the walk stopped.
        """
        passed = []
        while (layer := self.sole_reader(value)) and passes(layer):
            passed.append(layer)
            value = layer.outputs[0]
        return passed, value


@dataclass(frozen=True)
class Pattern:
    """Layers that one operator can replace."""

    # How the layers are wired, as in "Sigmoid(0) Mul(0,1)": 0 is the input, and n is the nth layer's output.
    # A runtime may fuse only some spellings of an operator.
    spelling: str
    parts: tuple[Layer, ...]  # the last one writes the result
    merged: Layer
    internal: tuple[Layer, ...]  # the parts whose outputs a fused kernel never stores


def find_functions(graph: Graph, spellings: Collection[str] | None = None) -> Iterator[Pattern]:
    """Yields the norms and activations that are written as consecutive layers.

    If `spellings` is given, only patterns with those spellings are yielded.
    """
    names, flow = [layer.operator for layer in graph.layers], Dataflow(graph)
    by_first = defaultdict(list)
    for operator, kind, text in _OPERATOR_SEQUENCES:
        by_first[text.split()[0]].append((operator, kind, text.split()))
    end = 0
    for start, first in enumerate(names):
        for operator, kind, sequence in by_first.get(first, ()):
            stop = start + len(sequence)
            matches = start >= end and names[start:stop] == sequence
            if matches and (pattern := _match_function(operator, kind, graph.layers[start:stop], flow)):
                end = stop
                if spellings is None or pattern.spelling in spellings:
                    yield pattern


def _match_function(operator: str, kind: Kind, parts: tuple[Layer, ...], flow: Dataflow) -> Pattern | None:
    """Returns the pattern that merges `parts` into one operator.

    Returns None if they depend on more than one tensor, or if another layer reads an intermediate result.
    """
    inputs, internal = parts[0].inputs[:1], parts[:-1]
    if any(reader not in parts for part in internal for reader in flow.readers[part.outputs[0].name]):
        return None
    numbers = {value.name: 0 for value in inputs}
    words = []
    for number, part in enumerate(parts, 1):
        if not part.inputs or any(value.name not in numbers for value in part.inputs):
            return None
        words.append(f"{part.operator}({','.join(sorted(str(numbers[v.name]) for v in part.inputs))})")
        numbers[part.outputs[0].name] = number
    merged = replace(
        parts[-1], operator=operator, kind=kind, inputs=inputs, operands=inputs, work=(), effect=None
    )
    return Pattern(" ".join(words), parts, merged, internal)


def find_attention(graph: Graph) -> Iterator[Pattern]:
    """Yields each softmax between two products of activations, with its scaling, mask and transposes."""
    flow, taken = Dataflow(graph), set[int]()
    for layer in graph.layers:
        pattern = (
            _match_attention(layer, flow) if layer.operator == "Softmax" and len(layer.inputs) == 1 else None
        )
        if pattern and taken.isdisjoint(map(id, pattern.parts)):
            taken.update(map(id, pattern.parts))
            yield pattern


def _match_attention(softmax: Layer, flow: Dataflow) -> Pattern | None:
    before, raw_scores = flow.back(
        softmax.inputs[0], lambda x: _is_view_or_conversion(x) or x.operator in _SCALES | _MASKS
    )
    after, probabilities = flow.forward(softmax.outputs[0], _is_view_or_conversion)
    scores, context = flow.writer_if_sole_reader(raw_scores), flow.sole_reader(probabilities)
    if not (scores and context and _is_activation_gemm(scores) and _is_activation_gemm(context)):
        return None
    first, second = (layer.work[0].problem.to_dict() for layer in (scores, context))
    if (first["batch"], first["m"], first["n"]) != (second["batch"], second["m"], second["k"]):
        return None
    operands = (*scores.inputs, *(value for value in context.inputs if value != probabilities))
    splits = [flow.back(value, lambda x: _is_layout(x) or _is_scaling(x)) for value in operands]
    merging, output = flow.forward(context.outputs[0], _is_layout)
    before_softmax = [*(layer for passed, _ in splits for layer in passed), *before]
    operator_names = {layer.operator for layer in before_softmax}
    merged = replace(
        context,
        operator="Attention",
        kind="attention",
        precision=scores.precision,
        inputs=tuple(value for _, value in splits),
        outputs=(output,),
        work=scores.work + context.work,
        effect=None,
        attributes=operators.Attention(
            scaled=bool(operator_names & _SCALES), masked=bool(operator_names & _MASKS)
        ),
    )
    parts = (*before_softmax, scores, softmax, *after, context, *merging)
    return Pattern("Attention", parts, merged, internal=(scores, *before, softmax, *after))


def _is_activation_gemm(layer: Layer) -> bool:
    return layer.kind == "gemm" and len(layer.work) == 1 and len(layer.inputs) == 2 and not layer.matrices


def _is_view_or_conversion(layer: Layer) -> bool:
    return layer.kind in ("view", "conversion") and len(layer.inputs) == 1


def _is_layout(layer: Layer) -> bool:
    return (layer.kind == "view" or layer.operator == "Transpose") and len(layer.inputs) == 1


def _is_scaling(layer: Layer) -> bool:
    return layer.operator in _SCALES and len(layer.inputs) == 1


def merge(graph: Graph, patterns: Iterable[Pattern]) -> Graph:
    """Returns the graph with each pattern replaced by its merged layer."""
    changes: dict[int, Layer | None] = {}
    for pattern in patterns:
        changes |= dict.fromkeys(map(id, pattern.parts)) | {id(pattern.parts[-1]): pattern.merged}
    if not changes:
        return graph
    return replace(graph, layers=tuple(filter(None, (changes.get(id(each), each) for each in graph.layers))))


def internal_tensors(graph: Graph) -> set[str]:
    """Returns the tensors that are never stored if every pattern is fused, such as attention's scores."""
    patterns = (*find_functions(graph), *find_attention(graph))
    return {value.name for pattern in patterns for layer in pattern.internal for value in layer.outputs}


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
