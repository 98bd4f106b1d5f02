"""Finds operators that exporters split into several layers: norms, activations, attention and padding.

Patterns are matched by dataflow and by the values of their constants. The bound and the cost models ask which
layers belong together, and a runtime asks for the `canonical` graph, in which each pattern is one layer.
"""

from tierbench.graph import Graph
from tierbench.plan.patterns.attention import find_attention
from tierbench.plan.patterns.canonical import canonical
from tierbench.plan.patterns.dataflow import Dataflow, Pattern, merge
from tierbench.plan.patterns.functions import find_functions
from tierbench.plan.patterns.padding import fold_padding

__all__ = [
    "Dataflow",
    "Pattern",
    "canonical",
    "find_attention",
    "find_functions",
    "fold_padding",
    "internal_tensors",
    "merge",
]


def internal_tensors(graph: Graph) -> set[str]:
    """Returns the tensors that are never stored if every pattern is fused, such as attention's scores."""
    patterns = (*find_functions(graph), *find_attention(graph))
    return {value.name for pattern in patterns for layer in pattern.internal for value in layer.outputs}
