"""Attention problems whose sizes do not fill whole tiles, and operands that are hard on a softmax."""

from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from tierbench_kernels.backend import Constants
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import AttentionProblem, Epilogue, Problem
from tierbench_kernels.reference import random_operands
from tierbench_kernels.testing.problems import EDGES, epilogues, epilogues_to


def attention(
    precision: str, heads: int, queries: int, keys: int, depth: int, **fields: Any
) -> AttentionProblem:
    defaults = {"key_heads": heads, "key_depth": depth, "value_depth": depth, "scale": 4 / depth**0.5}
    return AttentionProblem(precision=precision, heads=heads, queries=queries, keys=keys, **defaults | fields)


@st.composite
def attentions(draw: st.DrawFn, precision: str) -> AttentionProblem:
    def pick(*choices: Any) -> Any:
        return draw(st.sampled_from(choices))

    batch, key_heads, packed = pick(1, 2), pick(1, 2), pick(False, False, False, True)
    heads, keys = key_heads * pick(1, 1, 2, 3), pick(*EDGES, 97, 200, 401)
    queries = keys if packed else pick(1, 1, *EDGES)
    layouts = {"output_layout": pick("tokens", "heads")}
    if not packed:
        layouts |= {"query_layout": pick("tokens", "heads"), "value_layout": pick("tokens", "heads")}
        layouts["key_layout"] = pick("tokens", "heads", "transposed")
    stored: st.SearchStrategy[Epilogue | None] = st.none() | epilogues | epilogues_to(pick("fp16", "bf16"))
    return attention(
        *(precision, heads, queries, keys, pick(*EDGES)),
        batch=batch,
        key_heads=key_heads,
        value_depth=pick(*EDGES),
        causal=pick(False, True),
        offset=pick(0, keys - queries, -3),
        window=pick(None, None, 1, 20, 110),
        mask=pick(None, (pick(1, batch), pick(1, heads), pick(1, queries), keys)),
        packed=packed,
        epilogue=draw(stored),
        **layouts,
    )


def hard_operands(problem: Problem) -> tuple[list[Array], Constants]:
    """Returns operands whose mask hides keys and whole rows, and whose int8 grids vary with the sizes."""
    assert isinstance(problem, AttentionProblem)
    inputs, constants = random_operands(problem, seed=1)
    rng = np.random.default_rng([problem.queries, problem.keys, problem.key_depth])
    if problem.mask:
        mask = inputs[1 if problem.packed else 3]
        for hidden in (-np.inf, np.finfo(np.float32).min):
            mask[rng.random(mask.shape) < 0.2] = hidden
            mask[rng.random(mask.shape[:3]) < 0.1] = hidden
    if constants.grids:
        probabilities = [constants.grids[3], (0.0, 0), (1 / 200, -90)][rng.integers(3)]
        scores = [(0.0, 0), (0.04 / problem.scale, 9)][rng.integers(2)]
        constants = replace(constants, grids=(*constants.grids[:3], probabilities, scores))
    return inputs, constants
