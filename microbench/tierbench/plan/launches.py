"""A network as kernel calls over named tensors: all that running it takes, but for its values."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tierbench.graph import UNIT_GRID, Grid, Layer
from tierbench.graph.operators import Kind
from tierbench.plan.layouts import Layout
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.problem import PoolProblem, Problem


@dataclass(frozen=True)
class Stored:
    """A tensor in memory. Views of it differ in their grids and layouts, and share its name."""

    name: str
    element: str
    layout: Layout = field(default_factory=Layout)
    grid: Grid = UNIT_GRID
    constant: bool = False  # the model's constant of this name, which is uploaded once


@dataclass(frozen=True)
class Launch:
    """One kernel call."""

    name: str
    kind: Kind
    step: str | None  # the plan's step that it serves; None if it only prepares an input or an output
    problem: Problem
    inputs: tuple[Stored, ...]  # one for each of the problem's
    output: Stored  # its grid is the one that the epilogue rounds to
    layers: tuple[Layer, ...]  # that it does; none if it only lays out or converts a tensor
    fallback: str | None  # why it runs on `native`
    product: "Launch | None" = None  # the one whose sums it finishes, on a backend that cannot do that itself
    loading: bool = False  # it prepares an input, and so runs once for each input rather than in each run


@dataclass(frozen=True)
class Program:
    launches: tuple[Launch, ...]
    inputs: tuple[Stored, ...]  # the graph's, as the model lays them out
    outputs: tuple[Stored, ...]
    packed: frozenset[str]  # the tensors that are stored at one or two bits a value


def packed_tensors(
    launches: Sequence[Launch], outputs: Sequence[Stored], capabilities: Capabilities
) -> frozenset[str]:
    """Those that their writer and all of their readers take packed."""
    own = (launch for launch in launches if launch.fallback is None)
    packed = {launch.output.name for launch in own if capabilities.writes_packed(launch.problem)}
    packed -= {output.name for output in outputs}
    for launch in launches:
        first, *others = launch.inputs
        packed -= {other.name for other in others}
        widens = first.element != launch.problem.inputs[0].element.name
        if launch.fallback or widens or not capabilities.reads_packed(launch.problem):
            packed.discard(first.name)

    # A pool is packed at both ends or at neither.
    other_ends: dict[str, list[str]] = defaultdict(list)
    for launch in launches:
        if isinstance(launch.problem, PoolProblem):
            other_ends[launch.inputs[0].name].append(launch.output.name)
            other_ends[launch.output.name].append(launch.inputs[0].name)
    unpacked = list(other_ends.keys() - packed)
    while unpacked:
        reached = packed.intersection(other_ends[unpacked.pop()])
        packed -= reached
        unpacked += reached
    return frozenset(packed)
