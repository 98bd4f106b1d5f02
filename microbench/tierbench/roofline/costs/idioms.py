"""Functions that exporters spell out as several operators, and that a runtime may put together again."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tierbench.graph import Layer
from tierbench.graph.operators import Kind

_LAYER_NORM = "ReduceMean Sub Pow ReduceMean Add Sqrt Div"
_SPELLINGS: tuple[tuple[str, Kind, str], ...] = (  # the longest first
    ("LayerNormalization", "norm", f"{_LAYER_NORM} Mul Add"),
    ("LayerNormalization", "norm", _LAYER_NORM),
    ("RMSNormalization", "norm", "Pow ReduceMean Add Sqrt Div Mul"),
    ("Gelu", "elementwise", "Div Erf Add Mul Mul"),
    ("Gelu", "elementwise", "Mul Div Erf Add Mul"),
    ("Swish", "elementwise", "Sigmoid Mul"),
    ("HardSwish", "elementwise", "HardSigmoid Mul"),
)


@dataclass(frozen=True)
class Idiom:
    spelling: str  # its operators, each with those that it reads; a runtime may know one wiring and no other
    parts: tuple[Layer, ...]
    whole: Layer


def find_idioms(layers: Sequence[Layer]) -> Iterator[Idiom]:
    operators = [layer.operator for layer in layers]
    spellings = [(operator, kind, spelled.split()) for operator, kind, spelled in _SPELLINGS]
    end = 0
    for start in range(len(layers)):
        for operator, kind, spelled in spellings:
            stop = start + len(spelled)
            matches = start >= end and operators[start:stop] == spelled
            if matches and (idiom := _idiom(operator, kind, tuple(layers[start:stop]))):
                end = stop
                yield idiom


def collapse(layers: Sequence[Layer], known: Collection[str]) -> list[tuple[Layer, tuple[str, ...]]]:
    """The layers with each known idiom as one, and the names of those that each stands for."""
    idioms = [idiom for idiom in find_idioms(layers) if idiom.spelling in known]
    wholes = {idiom.whole.name: (idiom.whole, tuple(part.name for part in idiom.parts)) for idiom in idioms}
    gone = {part.name for idiom in idioms for part in idiom.parts[:-1]}
    return [wholes.get(layer.name, (layer, (layer.name,))) for layer in layers if layer.name not in gone]


def _idiom(operator: str, kind: Kind, parts: tuple[Layer, ...]) -> Idiom | None:
    """None unless they are a function of one tensor."""
    inputs = parts[0].inputs[:1]
    numbers = {value.name: 0 for value in inputs}
    words = []
    for number, part in enumerate(parts, 1):
        if not part.inputs or any(value.name not in numbers for value in part.inputs):
            return None
        words.append(f"{part.operator}({','.join(sorted(str(numbers[v.name]) for v in part.inputs))})")
        numbers[part.outputs[0].name] = number
    whole = replace(
        parts[-1], operator=operator, kind=kind, inputs=inputs, operands=inputs, work=(), effect=None
    )
    return Idiom(" ".join(words), parts, whole.recounted())
