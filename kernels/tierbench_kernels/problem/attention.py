"""Attention: two products and the softmax between them, as one piece of work."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from tierbench_kernels.precision import ELEMENTS
from tierbench_kernels.problem.base import Operand, Problem, Shape

HeadLayout: TypeAlias = Literal["tokens", "heads"]
# Each layout's axes, by their places in (batch, heads, tokens, depth). Each order is its own inverse.
HEAD_AXES = {"tokens": (0, 2, 1, 3), "heads": (0, 1, 2, 3), "transposed": (0, 1, 3, 2)}
_MOST_TOKENS = 2**28


@dataclass(frozen=True, kw_only=True)
class AttentionProblem(Problem):
    """Computes softmax(query x key x scale + mask) x value for each head, in fp32 unless an epilogue follows.

    The inputs are the query, the key, the value, and a mask if there is one. Their layouts are:

    tokens      (batch, tokens, heads, depth)
    heads       (batch, heads, tokens, depth)
    transposed  (batch, heads, depth, tokens), for the key only

    If `packed`, one input of (batch, tokens, columns) takes the place of all three. Its columns are every
    head's query, then the keys, then the values.

    Query i stands at position i + `offset` among the keys. If `causal` it sees no later key, and with a
    `window` none that is so many positions away or more. The mask is fp32. A query that sees no key, or only
    scores of -inf, gives zeros.

    In int8, `Constants.grids` holds the scale and zero point of the query, the key and the value. A fourth
    pair rounds the probabilities to int8, and a fifth rounds query x key before it is scaled. A scale of zero
    leaves either out. Without the fourth, weights are rounded to 255ths of their query's largest, and then
    divided by their sum. In bf16, the weights may be rounded to bf16.
    """

    kind: ClassVar[str] = "attention"
    batch: int = 1
    heads: int
    key_heads: int  # consecutive heads share one of these
    queries: int
    keys: int
    key_depth: int
    value_depth: int
    scale: float
    causal: bool = False
    offset: int = 0
    window: int | None = None
    mask: Shape | None = None  # (batch, heads, queries, keys), where any but the last may be 1
    query_layout: HeadLayout = "tokens"
    key_layout: HeadLayout | Literal["transposed"] = "tokens"
    value_layout: HeadLayout = "tokens"
    output_layout: HeadLayout = "tokens"
    packed: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(
            1, "batch", "heads", "key_heads", "queries", "keys", "key_depth", "value_depth"
        )
        if self.window is not None:
            self._require_at_least(1, "window")
        if max(self.queries, self.keys, abs(self.offset)) > _MOST_TOKENS:
            raise ValueError(f"attention: the queries, keys and offset may be {_MOST_TOKENS} at most")
        if self.heads % self.key_heads:
            raise ValueError(f"attention: {self.heads} heads cannot share {self.key_heads} key heads evenly")
        if not 0 < self.scale < math.inf:
            raise ValueError(f"attention: the scale must be positive and finite, not {self.scale}")
        others = {self.query_layout, self.value_layout, self.output_layout}
        if self.key_layout not in HEAD_AXES or not others <= {"tokens", "heads"}:
            raise ValueError("attention: a layout must be tokens or heads, or transposed for the key")
        layouts = {self.query_layout, self.key_layout, self.value_layout}
        if self.packed and (self.queries != self.keys or layouts != {"tokens"}):
            raise ValueError("attention: a packed input has the tokens layout, and as many keys as queries")
        whole = (self.batch, self.heads, self.queries, self.keys)
        if self.mask is not None and (
            self.mask[3:] != whole[3:]
            or any(size not in (1, full) for size, full in zip(self.mask, whole, strict=True))
        ):
            raise ValueError(
                f"attention: a mask must be {whole}, or 1 on any axis but the last, not {self.mask}"
            )

    def __str__(self) -> str:
        heads = f"{self.heads}" + (f"/{self.key_heads}" if self.key_heads != self.heads else "")
        depth = f"{self.key_depth}" + (f"/{self.value_depth}" if self.value_depth != self.key_depth else "")
        notes = (
            " causal" * self.causal
            + f" window {self.window}" * bool(self.window)
            + " masked" * bool(self.mask)
        )
        return f"{self.batch}x{heads}x{self.queries}x{self.keys}x{depth}{notes}"

    @property
    def head_shapes(self) -> tuple[Shape, Shape, Shape]:
        """The query, the key and the value as (batch, heads, tokens, depth), whatever their layouts."""
        shared = (self.batch, self.key_heads, self.keys)
        query = (self.batch, self.heads, self.queries, self.key_depth)
        return query, (*shared, self.key_depth), (*shared, self.value_depth)

    @property
    def layouts(self) -> tuple[str, str, str]:
        return self.query_layout, self.key_layout, self.value_layout

    @property
    def seen(self) -> tuple[int, int]:
        """Query i sees the keys in range(i + first, i + end), as far as there are any."""
        reach = self.window or self.queries + self.keys + abs(self.offset)
        first, end = self.offset - reach + 1, self.offset + (1 if self.causal else reach)
        return min(max(first, -self.queries), self.keys), min(max(end, -self.queries), self.keys)

    @property
    def macs(self) -> int:
        """Those of the keys that each query sees. The mask input's values change nothing."""

        def pairs_before(shift: int) -> int:  # of a query i and a key before i + shift
            corners = ((self.queries, 1), (0, -1), (self.queries - self.keys, -1), (-self.keys, 1))
            return sum(sign * math.comb(max(shift + corner, 0), 2) for corner, sign in corners)

        first, end = self.seen
        pairs = pairs_before(end) - pairs_before(first)
        return self.batch * self.heads * pairs * (self.key_depth + self.value_depth)

    def _sources(self) -> tuple[Operand, ...]:
        shapes = list(map(_laid_out, self.head_shapes, self.layouts))
        if self.packed:
            shapes = [(self.batch, self.keys, sum(math.prod(shape[2:]) for shape in shapes))]
        mask = [] if self.mask is None else [Operand(self.mask, ELEMENTS["fp32"])]
        return (*(Operand(shape, self.types.activations) for shape in shapes), *mask)

    def _result(self) -> Operand:
        shape = (self.batch, self.heads, self.queries, self.value_depth)
        return Operand(_laid_out(shape, self.output_layout), ELEMENTS["fp32"])


def _laid_out(shape: Shape, layout: str) -> Shape:
    return tuple(shape[axis] for axis in HEAD_AXES[layout])
