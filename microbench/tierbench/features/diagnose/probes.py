"""Builds small networks and problems that isolate two causes of lost time: call overhead and tile fill."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tierbench.graph import Graph
from tierbench.graph.retyping import retype
from tierbench.models.builder import NetworkBuilder
from tierbench.models.onnx import read_trace
from tierbench.models.onnx.source import Source
from tierbench_kernels.problem import ConvProblem, GemmProblem, Problem

CHAIN_LENGTH = 48
CHAIN_NAMES = {"gemm": "tierbench-overhead-gemm", "conv": "tierbench-overhead-conv"}
_CHAIN_WIDTH = 16
_FULL_TILE_FILL = 0.9  # a fill above this counts as full, since equally fast kernels can differ by as much
# An input with this few channels is an image. Users cannot widen it, and backends have kernels for it.
_MAX_IMAGE_CHANNELS = 4


def overhead_chain(kind: str) -> NetworkBuilder:
    """Builds a chain of one-pixel layers, whose time is almost all call overhead."""
    net, pixel = NetworkBuilder(), (1, 1) if kind == "conv" else ()
    x = net.input("x", _CHAIN_WIDTH, *pixel)
    for _ in range(CHAIN_LENGTH):
        weights = net.weights(_CHAIN_WIDTH, _CHAIN_WIDTH, *pixel, fan_in=_CHAIN_WIDTH, gain=2)
        x = net.node("Relu", net.node(kind.capitalize(), x, weights, net.random(_CHAIN_WIDTH)))
    return net.output(x, _CHAIN_WIDTH, *pixel)


def aligned(problem: Problem) -> Problem:
    """Returns the problem with its channels rounded up to whole vectors: 16 floats, or 32 integers."""
    lanes = 32 if problem.types.activations.limits else 16

    def round_up(count: int) -> int:
        return -(-count // lanes) * lanes

    if isinstance(problem, GemmProblem):
        return replace(problem, n=round_up(problem.n), k=round_up(problem.k))
    if not isinstance(problem, ConvProblem):
        return problem
    groups, channels, filters = problem.groups, problem.channels, problem.filters
    if groups == channels > 1:
        return replace(
            problem,
            groups=round_up(groups),
            channels=round_up(groups),
            filters=filters // groups * round_up(groups),
        )
    padded_channels = channels if channels <= _MAX_IMAGE_CHANNELS else groups * round_up(channels // groups)
    return replace(problem, channels=padded_channels, filters=groups * round_up(filters // groups))


def tile_evidence(
    problems: Iterable[Problem], seconds_of: Callable[[Problem], float | None]
) -> dict[str, Any]:
    """Returns the tile fields of `Evidence`, if the largest problem is slower per MAC than an aligned one."""
    largest = max(problems, key=lambda problem: problem.macs, default=None)
    if largest is None or (padded := aligned(largest)) == largest:
        return {}
    largest_seconds, padded_seconds = seconds_of(largest), seconds_of(padded)
    if not (largest_seconds and padded_seconds):
        return {}
    # Even if the padded problem is faster outright, only the empty part of the tiles counts as wasted.
    fill = max(padded_seconds / largest_seconds, 1.0) * largest.macs / padded.macs
    return {"tile_fill": fill, "aligned_shape": str(padded)} if fill < _FULL_TILE_FILL else {}


def single_layer_graph(problem: Problem) -> Graph | None:
    """Returns a network of just this convolution or GEMM, or None if one layer cannot express it."""
    net = NetworkBuilder()
    if isinstance(problem, ConvProblem):
        x = net.input("x", problem.channels, problem.height, problem.width)
        weights = net.random(problem.filters, problem.channels // problem.groups, *problem.kernel)
        window: dict[str, Any] = {
            "strides": problem.stride,
            "pads": problem.padding,
            "dilations": problem.dilation,
        }
        y = net.node("Conv", x, weights, group=problem.groups, **window)
        return graph_of(net.output(y, problem.filters, *problem.out_size), problem.precision, problem.batch)
    if isinstance(problem, GemmProblem) and problem.constant and problem.batch == 1:
        y = net.node("Gemm", net.input("x", problem.k), net.random(problem.k, problem.n))
        return graph_of(net.output(y, problem.n), problem.precision, problem.m)
    return None


def graph_of(net: NetworkBuilder, precision: str = "fp32", batch: int = 1) -> Graph:
    graph = read_trace(Source.of("probe", net.outline(), net.default_dims), {}, {}, batch).graph()
    return graph if precision == "fp32" else retype(graph, precision)
