"""Finds the norms and activations that are written as several layers."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from tierbench.graph import Graph
from tierbench.graph.operators import KINDS
from tierbench.plan.patterns.activations import GATES, match_activation
from tierbench.plan.patterns.dataflow import Dataflow, Match, Pattern
from tierbench.plan.patterns.norms import match_norm


def find_functions(graph: Graph, spellings: Collection[str] | None = None) -> Iterator[Pattern]:
    """Yields the norms and activations, or only those that have one of `spellings`."""
    flow, taken = Dataflow(graph), set[int]()
    for layer in graph.layers:
        if layer.operator in GATES:
            match = match_activation(layer, flow)
        else:
            match = match_norm(layer, flow) if layer.operator == "Sqrt" else None
        if match and taken.isdisjoint(map(id, match.parts)):
            taken.update(map(id, match.parts))
            pattern = _pattern(match, flow)
            if spellings is None or pattern.spelling in spellings:
                yield pattern


def _pattern(match: Match, flow: Dataflow) -> Pattern:
    distinct = {id(part): part for part in match.parts}
    parts = tuple(distinct[key] for key in sorted(distinct, key=flow.positions.__getitem__))
    numbers = {part.outputs[0].name: str(number) for number, part in enumerate(parts, 1)}
    words = (
        f"{part.operator}({','.join(sorted(numbers.get(v.name, '0') for v in part.inputs))})"
        for part in parts
    )
    merged = replace(
        parts[-1],
        operator=match.operator,
        kind=KINDS[match.operator],
        inputs=(match.source,),
        operands=(match.source, *match.constants),
        work=(),
        effect=None,
        attributes=match.attributes,
    )
    return Pattern(" ".join(words), parts, merged, parts[:-1])
