"""What every pattern is made with: walks along a graph's tensors, and the replacement of layers."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tierbench.graph import Graph, Layer, Value
from tierbench.graph.operators import Attributes


class Dataflow:
    """The writer and the readers of each of a graph's tensors."""

    def __init__(self, graph: Graph) -> None:
        self._writers = {value.name: layer for layer in graph.layers for value in layer.outputs}
        self.positions = {id(layer): position for position, layer in enumerate(graph.layers)}
        # None stands for a reader that is not a layer: an uncounted node, or the graph's caller.
        self.readers: dict[str, list[Layer | None]] = defaultdict(list)
        for layer in graph.layers:
            for value in layer.inputs:
                self.readers[value.name].append(layer)
        uncounted = (name for node in graph.uncounted for name in node.inputs)
        for name in (*uncounted, *(value.name for value in graph.outputs)):
            self.readers[name].append(None)

    def writer(self, value: Value, *operators: str) -> Layer | None:
        """Returns the layer that writes a tensor, if it is one of `operators` or none are given."""
        layer = self._writers.get(value.name)
        return layer if layer and (not operators or layer.operator in operators) else None

    def is_closed(self, parts: Iterable[Layer], last: Layer) -> bool:
        """Whether only `parts` read what they write, apart from the result of `last`."""
        members = {id(part): part for part in parts}
        written = (value for part in members.values() if part is not last for value in part.outputs)
        return all(id(reader) in members for value in written for reader in self.readers[value.name])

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


@dataclass(frozen=True)
class Match:
    """Layers that compute a function of one tensor."""

    operator: str
    attributes: Attributes
    source: Value
    parts: list[Layer]  # in any order, and perhaps with repeats
    constants: tuple[Value | None, ...] = ()  # the operands after `source`


def merge(graph: Graph, patterns: Iterable[Pattern]) -> Graph:
    """Returns the graph with each pattern replaced by its merged layer."""
    changes: dict[int, Layer | None] = {}
    for pattern in patterns:
        changes |= dict.fromkeys(map(id, pattern.parts)) | {id(pattern.parts[-1]): pattern.merged}
    if not changes:
        return graph
    return replace(graph, layers=tuple(filter(None, (changes.get(id(each), each) for each in graph.layers))))


def substitute(graph: Graph, replacements: Iterable[tuple[Layer, Layer]]) -> Graph:
    """Replaces the first layer of each pair by the second, and drops the layers that are then unused.

    A dropped layer's originals pass to the layer that read it.
    """
    changes = {id(old): new for old, new in replacements}
    if not changes:
        return graph
    readers = Dataflow(graph).readers
    needed = {name for name, layers in readers.items() if any(layer is None for layer in layers)}
    kept, heirs, names = list[Layer](), dict[int, int](), defaultdict[int, list[str]](list)
    for old in reversed(graph.layers):
        reader = next((each for value in old.outputs for each in readers[value.name] if each), None)
        layer = changes.get(id(old), old)
        if reader and needed.isdisjoint(value.name for value in layer.outputs):
            heirs[id(old)] = heirs[id(reader)]
        else:
            heirs[id(old)] = len(kept)
            kept.append(layer)
            needed.update(value.name for value in layer.inputs)
        names[heirs[id(old)]] += reversed(old.originals)
    originals = (tuple(dict.fromkeys(reversed(names[index]))) for index in range(len(kept)))
    layers = [
        layer if made_from == layer.originals else replace(layer, made_from=made_from)
        for layer, made_from in zip(kept, originals, strict=True)
    ]
    return replace(graph, layers=tuple(reversed(layers)))


def operands_of(layer: Layer) -> list[Value]:
    return [value for value in layer.operands if value]


def other_operand(layer: Layer, value: Value) -> Value | None:
    """Returns the operand of a binary operator that is not `value`."""
    others = [each for each in operands_of(layer) if each.name != value.name]
    return others[0] if len(others) == 1 and len(layer.operands) == 2 else None


def scaling(layer: Layer) -> float | None:
    """Returns the factor of a layer that only multiplies or divides its input by a constant number."""
    if layer.operator not in ("Mul", "Div") or len(layer.inputs) != 1 or not is_float(layer.outputs[0]):
        return None
    constant = other_operand(layer, layer.inputs[0])
    if not (constant and constant.number):
        return None
    if layer.operator == "Mul":
        return constant.number
    return 1 / constant.number if constant is layer.operands[1] else None


def is_float(value: Value) -> bool:
    return not value.integer and value.element != "index"


def is_float_cast(layer: Layer) -> bool:
    return layer.operator == "Cast" and all(map(is_float, (*layer.inputs, *layer.outputs)))


def with_operands(layer: Layer, operands: Iterable[Value | None], activations: Iterable[Value]) -> Layer:
    """Returns the layer with new operands. Those that are not among `activations` are its constants."""
    operands, names = tuple(operands), {value.name for value in activations}
    present = dict.fromkeys(value for value in operands if value)
    inputs = tuple(value for value in present if value.name in names)
    constants = tuple(value for value in present if value.name not in names)
    return replace(layer, operands=operands, inputs=inputs, constants=constants)
