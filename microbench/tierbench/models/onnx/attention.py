"""Counts the fused attention operators, with their key and value caches."""

from dataclasses import dataclass, replace

from tierbench.graph import Work, operators, shape_text
from tierbench.models.onnx.products import Products, check_depth, gemm
from tierbench.models.onnx.tensors import ConflictError, Node
from tierbench_kernels.precision import precision_for
from tierbench_kernels.problem import Shape


@dataclass(frozen=True)
class _AttentionSizes:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int  # including the cached keys
    key_size: int
    value_size: int

    def work(self, precision: str) -> tuple[Work, ...]:
        """Returns the score GEMM and the value GEMM. Query heads that share a key head share a GEMM."""
        batch, m = self.batch * self.kv_heads, self.queries * self.heads // self.kv_heads
        scores = gemm(precision, batch=batch, m=m, n=self.keys, k=self.key_size, constant=False)
        return scores + gemm(precision, batch=batch, m=m, n=self.value_size, k=self.keys, constant=False)


def attention(node: Node) -> Products:
    """Counts a fused attention node. Keys that lie before every query's local window are not counted."""
    sizes, window = _SIZE_READERS[node.op](node), node.attributes.get("local_window_size", -1)
    if node.op == "GroupQueryAttention" and window > 0:
        sizes = replace(sizes, keys=min(sizes.keys, window + sizes.queries - 1))
    if node.op != "ProjectedAttention":
        precision = node.precision(node[0], node[1 if node.op == "Attention" else 0])
        return Products(precision, sizes.work(precision), ())
    # com.microsoft's Attention makes its own queries, keys and values, with one GEMM.
    (batch, tokens, width), weights = node[0].shape, node[1]
    precision, element = node.precision(node[0], weights), node.outputs[0].element
    projection = gemm(precision, m=batch * tokens, n=weights.shape[1], k=width, constant=weights.constant)
    return Products(precision, projection + sizes.work(precision_for(element, element)), (weights,))


def dot_product_attributes(node: Node) -> operators.DotProductAttention:
    """Describes an Attention that `decomposing` wrote, whose tensors are (batch, heads, tokens, size)."""
    query, key, value, output = (
        operators.Heads.dense(each.shape, each.qparams)
        for each in (node[0], node[1], node[2], node.outputs[0])
    )
    mask, get = node.optional(3), node.attributes.get
    return operators.DotProductAttention(
        masked=mask is not None,
        query=query,
        key=key,
        value=value,
        output=output,
        scale=node.attributes["scale"],
        mask=None if mask is None else "keep" if mask.element == "index" else "add",
        earliest=get("earliest"),
        latest=get("latest"),
    )


def attention_shapes(node: Node) -> list[Shape]:
    """Returns the shapes of the result, the updated caches and the scores."""
    sizes = _SIZE_READERS[node.op](node)
    result = (sizes.batch, sizes.queries, sizes.heads * sizes.value_size)
    keys, values = (
        (sizes.batch, sizes.kv_heads, sizes.keys, size) for size in (sizes.key_size, sizes.value_size)
    )
    if node.op == "ProjectedAttention":
        return [result, (2, *keys)]
    if node.op == "GroupQueryAttention":
        # A cache with room for the new tokens keeps its size. A 4-bit one has half the head size.
        *_, capacity, size = past.shape if (past := node.optional(3)) else (0, sizes.key_size)
        length = capacity if node.attributes.get("sliding_window_cache") else max(capacity, sizes.keys)
        keys = values = (sizes.batch, sizes.kv_heads, length, size)
    return [result, keys, values, (sizes.batch, sizes.heads, sizes.queries, sizes.keys)]


def total_tokens(node: Node) -> int:
    """Returns a GroupQueryAttention's past plus new tokens.

    It is the total that the graph computes, if that is known. Otherwise the cache is taken to be full.
    """
    past, stated = node.optional(3), node[6].number
    new = (node.optional(1) or node[0]).shape[1]
    capacity = new + (past.shape[2] if past else 0)
    if stated is None:
        return capacity
    if stated < new or (stated > capacity and not node.attributes.get("sliding_window_cache")):
        raise ConflictError(f"{capacity - new} past and {new} new tokens do not make a total of {stated:.0f}")
    return int(stated)


def rotary_elements(node: Node) -> dict[str, int]:
    """Returns how many elements a run reads of the cosine and sine tables: one row for each token."""
    first, shape = (1 if node.op == "RotaryEmbedding" else 7), node[0].shape
    tables = filter(None, map(node.optional, (first, first + 1)))
    return {table.value.name: shape[0] * shape[-2] * table.shape[-1] for table in tables}


def _standard_sizes(node: Node) -> _AttentionSizes:
    def split(index: int, attribute: str) -> Shape:
        shape = node[index].shape
        if len(shape) == 4:
            return shape
        heads = node.attributes[attribute]
        return (shape[0], heads, shape[1], shape[2] // heads)

    batch, heads, queries, key_size = split(0, "q_num_heads")
    _, kv_heads, keys, value_size = split(2, "kv_num_heads")
    cached = past.shape[2] if (past := node.optional(4)) else 0
    return _AttentionSizes(batch, heads, kv_heads, queries, cached + keys, key_size, value_size)


def _group_query_sizes(node: Node) -> _AttentionSizes:
    (batch, tokens, width), key = node[0].shape, node.optional(1)
    heads, kv_heads = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    # Without a key input, the first input holds queries, keys and values side by side.
    size, remainder = divmod(width, heads if key else heads + 2 * kv_heads)
    if remainder or heads % kv_heads or (key and key.shape[2] != kv_heads * size):
        raise ConflictError(f"its inputs don't split into {heads} heads that share {kv_heads} key heads")
    if past := node.optional(3):
        stored = size // 2 if node.attributes.get("kv_cache_bit_width") == 4 else size
        if past.shape != (wanted := (batch, kv_heads, past.shape[2], stored)):
            raise ConflictError(f"its past is {past.shape_text}, and not {shape_text(wanted)}")
    if node[5].size != batch:
        raise ConflictError(f"it has {node[5].size} sequence lengths for a batch of {batch}")
    return _AttentionSizes(batch, heads, kv_heads, tokens, total_tokens(node), size, size)


def _projected_sizes(node: Node) -> _AttentionSizes:
    (batch, tokens, _), (depth, columns) = node[0].shape, node[1].shape
    check_depth(node[0], depth)
    heads, past = node.attributes["num_heads"], node.optional(2)
    _, key_width, value_width = node.attributes.get("qkv_hidden_sizes") or [columns // 3] * 3
    # Its cache is a fixed buffer, taken as full once the new token is in.
    is_buffer = past and node.operator == "DecoderMaskedSelfAttention"
    keys = (0 if is_buffer else tokens) + (past.shape[3] if past else 0)
    return _AttentionSizes(batch, heads, heads, tokens, keys, key_width // heads, value_width // heads)


def _multi_head_sizes(node: Node) -> _AttentionSizes:
    heads, query, past = node.attributes["num_heads"], node[0].shape, node.optional(3)
    if len(query) == 5:  # (batch, tokens, heads, 3, size) holds queries, keys and values
        keys, key_size, value_size = query[1], query[4], query[4]
    elif not node.optional(1):  # queries, keys and values are side by side in the last axis
        keys, key_size, value_size = query[1], query[2] // heads // 3, query[2] // heads // 3
    elif len(key := node[1].shape) == 5:  # (batch, tokens, heads, 2, size) holds keys and values
        keys, key_size, value_size = key[1], key[4], key[4]
    elif len(key) == 4:  # already split into heads
        keys, key_size, value_size = key[2], key[3], node[2].shape[3]
    else:
        keys, key_size, value_size = key[1], key[2] // heads, node[2].shape[2] // heads
    # With a past_sequence_length input, the cache is a fixed buffer, which the new tokens are taken to fill.
    if past:
        length = node.input(8 if node.operator == "MultiHeadAttention" else 7)
        keys = past.shape[2] + (0 if length else keys)
    return _AttentionSizes(query[0], heads, heads, query[1], keys, key_size, value_size)


def linear_attention(node: Node) -> Products:
    """Counts a linear attention node.

    For each token, a head adds an outer product to its state, and multiplies its query by that state. The
    delta rule first multiplies the key by the state too.
    """
    batch, tokens, heads, states, key_size, value_size = _linear_attention_sizes(node)
    precision = precision_for(node[0].element, node[0].element)
    is_delta = b"delta" in node.attributes.get("update_rule", b"gated_delta")

    def step(m: int, k: int) -> tuple[Work, ...]:
        return gemm(precision, batch=batch * states, m=m, n=value_size, k=k, constant=False, calls=tokens)

    return Products(
        precision, step(int(is_delta), key_size) + step(key_size, 1) + step(heads // states, key_size), ()
    )


def linear_attention_shapes(node: Node) -> list[Shape]:
    batch, tokens, heads, states, key_size, value_size = _linear_attention_sizes(node)
    state, window = (states, key_size, value_size), node.attributes.get("state_window", 0)
    present = (window, batch, *state) if window else (batch, *state)
    return [(batch, tokens, heads * value_size), present, (batch, tokens, *state)]


def _linear_attention_sizes(node: Node) -> tuple[int, ...]:
    (batch, tokens, width), queries = node[0].shape, node.attributes["q_num_heads"]
    states = node.attributes.get("v_num_heads") or node.attributes["kv_num_heads"]
    return batch, tokens, max(queries, states), states, width // queries, node[2].shape[2] // states


_SIZE_READERS = {
    "Attention": _standard_sizes,
    "ProjectedAttention": _projected_sizes,
    "MultiHeadAttention": _multi_head_sizes,
    "GroupQueryAttention": _group_query_sizes,
}
