"""Joins the query, key and value projections of one input into one GEMM, which packed attention reads.

The input is then read, and quantized if the product is dynamic, once and not three times. Each projection
keeps its own columns of the weights, the scale and the bias, so no result changes.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tierbench.plan.launches import Builder, Launch, Stored
from tierbench_kernels.problem import AttentionProblem, Epilogue, GemmProblem


def join_projections(builder: Builder, needed: Iterable[Stored]) -> None:
    """Rewrites the builder's launches. `needed` are the tensors that something other than a launch reads."""
    launches = dict(enumerate(builder.launches))
    writers = {launch.output.name: index for index, launch in launches.items()}
    reads = Counter(stored.name for launch in builder.launches for stored in launch.inputs)
    reads.update(stored.name for stored in needed)
    for index, attention in enumerate(builder.launches):
        if not isinstance(problem := attention.problem, AttentionProblem) or attention.fallback:
            continue
        if problem.packed or problem.queries != problem.keys or set(problem.layouts) != {"tokens"}:
            continue
        places = [writers[s.name] for s in attention.inputs[:3] if s.name in writers and reads[s.name] == 1]
        if len(places) < 3 or not (parts := _as_columns([launches[place] for place in places], problem)):
            continue
        first = parts[places.index(min(places))]
        for place in places:
            del launches[place]
        width = sum(part.problem.output.shape[-1] for part in parts)
        assert isinstance(first.problem, GemmProblem)
        layers = tuple(layer for part in parts for layer in part.layers)
        launches[min(places)] = replace(
            first, problem=replace(first.problem, n=width), layers=layers, parts=parts
        )
        launches[index] = replace(
            attention,
            problem=replace(problem, packed=True),
            inputs=(first.output, *attention.inputs[3:]),
            heads=attention.inputs[:3],
        )
    kept = sorted(launches)
    builder.launches = [launches[index] for index in kept]
    builder.delegated = [replace(s, position=bisect_left(kept, s.position)) for s in builder.delegated]


def _as_columns(launches: Sequence[Launch], attention: AttentionProblem) -> tuple[Launch, ...]:
    """Returns the projections with one epilogue for all, or nothing if they differ in more than that."""
    epilogues = [launch.problem.epilogue or Epilogue() for launch in launches]
    scale, bias = any(each.scale for each in epilogues), any(each.bias for each in epilogues)
    parts, forms = [], set()
    for launch, own, (_, heads, _, depth) in zip(launches, epilogues, attention.head_shapes, strict=True):
        problem = launch.problem
        if not isinstance(problem, GemmProblem) or launch.fallback or own.activation or own.table:
            return ()
        if not problem.constant or own.residual or (problem.batch, problem.n) != (1, heads * depth):
            return ()
        epilogue = replace(own, scale=scale, bias=bias) if not own.thresholds else own
        problem = replace(problem, epilogue=epilogue if epilogue.features else None)
        forms.add((launch.inputs, replace(problem, n=1)))
        parts.append(replace(launch, problem=problem))
    return tuple(parts) if len(forms) == 1 else ()
