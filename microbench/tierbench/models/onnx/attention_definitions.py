"""Defines the attention and rotary operators, as `definitions` does the others.

Every attention becomes one form of ONNX's Attention: its tensors are (batch, heads, tokens, size), its past
is a Concat before it, and its causality and window are the attributes `earliest` and `latest`.
"""

from typing import NamedTuple

import numpy as np

from tierbench.models.onnx.attention import total_tokens
from tierbench.models.onnx.tensors import Node, Tensor
from tierbench.models.onnx.writing import Writer


class _Split(NamedTuple):
    """A tensor of (batch, heads, tokens, size)."""

    name: str
    shape: tuple[int, ...]


def attention(write: Writer, node: Node) -> None:
    (_standard if node.op == "Attention" else _projected)(write, node)


def _standard(write: Writer, node: Node) -> None:
    get, mask = node.attributes.get, node.input(3)
    known = {
        "q_num_heads",
        "kv_num_heads",
        "scale",
        "is_causal",
        "softmax_precision",
        "qk_matmul_output_mode",
    }
    if (
        any(get(name) not in (0, -1) for name in node.attributes.keys() - known)
        or node.input(6)
        or write.output(node, 3)
    ):
        raise NotImplementedError
    past = given.shape[2] if (given := node.input(4)) else 0
    if mask and mask.shape[-1:] != (past + node[1].shape[-2],):
        raise NotImplementedError
    query = _heads(write, node[0], get("q_num_heads", 0))
    key, value = (
        _after_past(
            write,
            _heads(write, node[index], get("kv_num_heads", 0)),
            node.input(index + 3),
            write.output(node, index),
        )
        for index in (1, 2)
    )
    _attend(
        write,
        node,
        query,
        key,
        value,
        mask.name if mask else None,
        latest=past if get("is_causal") else None,
    )


def _projected(write: Writer, node: Node) -> None:
    get, is_quantized = node.attributes.get, node.operator == "QAttention"
    padding, bias, past = (node.input(5), None, node.input(8)) if is_quantized else map(node.input, (3, 5, 4))
    if get("do_rotary") or get("past_present_share_buffer"):
        raise NotImplementedError
    (batch, tokens, _), columns = node[0].shape, node[1].shape[1]
    mask = _padding_mask(write, node, padding, bias, tokens + (past.shape[3] if past else 0))
    if is_quantized:
        scale = node.input(3)
        weights = write.dequantize(node[1], node.input(4), node.input(7), 1)
        if source := write.float_source(node[0], scale.name if scale else None, node.input(6)):
            packed = write("MatMul", source.input[0], weights, quantizes_input=1)
        else:
            packed = write("MatMul", write.dequantize(node[0], scale, node.input(6)), weights)
    else:
        packed = write("MatMul", node[0], node[1])
    widths = get("qkv_hidden_sizes") or [columns // 3] * 3
    query, key, value = _unpacked(
        write, write.plus(packed, node.input(2)), batch, tokens, widths, [get("num_heads", 0)] * 3
    )
    if past:
        key, value = (
            _Split(
                write("Concat", write("Gather", past, write.constant(index)), new.name, axis=2),
                (*new.shape[:2], past.shape[3] + tokens, new.shape[3]),
            )
            for index, new in enumerate((key, value))
        )
    if present := write.output(node, 1):
        write(
            "Concat", *(write.reshape(each.name, 1, *each.shape) for each in (key, value)), to=present, axis=0
        )
    _attend(
        write, node, query, key, value, mask, latest=key.shape[2] - tokens if get("unidirectional") else None
    )


def multi_head_attention(write: Writer, node: Node) -> None:
    heads, bias, past = node.attributes["num_heads"], node.input(3), node.input(6)
    tensors = [each for each in node.inputs[:3] if each]
    if len(tensors) < 3 or any(node.inputs[8:]) or write.output(node, 3) or len(node[0].shape) != 3:
        raise NotImplementedError
    cached = past.shape[2] if past else 0
    mask = _padding_mask(write, node, node.input(4), node.input(5), cached + node[1].shape[-2])
    parts, start = [], 0
    for tensor in tensors:
        stop = start + tensor.shape[-1]
        biased = write.plus(
            tensor, write.slice(bias, start, stop) if bias and len(tensor.shape) == 3 else None
        )
        parts.append(_heads(write, Tensor(biased, tensor.shape), heads))
        start = stop
    key, value = (
        _after_past(write, parts[index], node.input(index + 5), write.output(node, index)) for index in (1, 2)
    )
    _attend(
        write,
        node,
        parts[0],
        key,
        value,
        mask,
        latest=cached if node.attributes.get("unidirectional") else None,
    )


def group_query_attention(write: Writer, node: Node) -> None:
    """Defines a GroupQueryAttention whose cache, if it has one, is full for every sequence."""
    get, (batch, tokens, width) = node.attributes.get, node[0].shape
    cached = past.shape[2] if (past := node.input(3)) else 0
    known = {"num_heads", "kv_num_heads", "scale", "local_window_size", "do_rotary", "rotary_interleaved"}
    if any(get(name) not in (0, -1, b"NONE") for name in node.attributes.keys() - known):
        raise NotImplementedError
    lengths = node[5].data
    is_full = batch == 1 or not cached if lengths is None else (lengths == cached + tokens - 1).all()
    if not is_full or total_tokens(node) != cached + tokens or any(node.inputs[9:]) or write.output(node, 3):
        raise NotImplementedError
    counts = [get("num_heads", 0), *[get("kv_num_heads", 0)] * 2]
    if node.input(1):
        query, key, value = (_heads(write, node[index], count) for index, count in enumerate(counts))
    else:
        widths = [width // sum(counts) * count for count in counts]
        query, key, value = _unpacked(write, node[0].name, batch, tokens, widths, counts)
    if get("do_rotary"):
        tables = [write.slice(node[index], cached, cached + tokens, axis=0) for index in (7, 8)]
        shape, interleaved = (1, 1, tokens, node[7].shape[-1]), get("rotary_interleaved", 0)
        query, key = (
            _Split(_rotated(write, each, tables, shape, interleaved), each.shape) for each in (query, key)
        )
    key = _after_past(write, key, past, write.output(node, 1))
    value = _after_past(write, value, node.input(4), write.output(node, 2))
    window = get("local_window_size", -1)
    _attend(
        write,
        node,
        query,
        key,
        value,
        None,
        latest=cached,
        earliest=cached - window + 1 if window > 0 else None,
    )


def rotary_embedding(write: Writer, node: Node) -> None:
    get, x, positions, half = node.attributes.get, node[0], node.optional(3), node[1].shape[-1]
    if (
        get("is_packed_batching")
        or get("scale", 1) != 1
        or get("rotary_embedding_dim", 0) not in (0, 2 * half)
    ):
        raise NotImplementedError
    batch, tokens = x.shape[0], x.shape[-2]
    tables, rows = [node[1].name, node[2].name], node[1].shape[0]
    if positions:
        rows, indices = positions.shape[0], positions.name
        if len(positions.shape) < 2:  # it is the first token's position
            rows, indices = 1, write("Add", positions, write.constant(np.arange(tokens)))
        tables = [write("Gather", table, indices) for table in tables]
    if len(x.shape) == 4:
        rotated = _rotated(
            write, _Split(x.name, x.shape), tables, (rows, 1, tokens, half), get("interleaved", 0)
        )
    else:
        heads = get("num_heads") or x.shape[2] // (2 * half)
        shape = batch, tokens, heads, x.shape[2] // heads
        split = _Split(write.reshape(x, *shape), shape)
        rotated = _rotated(write, split, tables, (rows, tokens, 1, half), get("interleaved", 0))
    write.reshape(rotated, *x.shape, to=node.outputs[0])


def _rotated(write: Writer, x: _Split, tables: list[str], shape: tuple[int, ...], interleaved: int) -> str:
    """Writes a rotary embedding. The tables have one value for each pair, and broadcast to x in `shape`."""
    half, size = shape[-1], x.shape[-1]

    def paired(first: str, second: str, leading: tuple[int, ...]) -> str:
        if not interleaved:
            return write("Concat", first, second, axis=-1)
        columns = (write.reshape(each, *leading, half, 1) for each in (first, second))
        return write.reshape(write("Concat", *columns, axis=-1), *leading, 2 * half)

    cosine, sine = (
        paired(table, table, shape[:-1]) for table in (write.reshape(each, *shape) for each in tables)
    )
    part = x.name if size == 2 * half else write.slice(x.name, 0, 2 * half)
    ranges = ((0, 2 * half, 2), (1, 2 * half, 2)) if interleaved else ((0, half), (half, 2 * half))
    first, second = (write.slice(part, *each) for each in ranges)
    turned = paired(write("Neg", second), first, x.shape[:-1])
    result = write("Add", write("Mul", part, cosine), write("Mul", turned, sine))
    return (
        result if size == 2 * half else write("Concat", result, write.slice(x.name, 2 * half, size), axis=-1)
    )


def _heads(write: Writer, x: Tensor, count: int) -> _Split:
    if len(x.shape) == 4:
        return _Split(x.name, x.shape)
    batch, tokens, width = x.shape
    split = write("Transpose", write.reshape(x, batch, tokens, count, width // count), perm=(0, 2, 1, 3))
    return _Split(split, (batch, count, tokens, width // count))


def _unpacked(
    write: Writer, x: str, batch: int, tokens: int, widths: list[int], counts: list[int]
) -> list[_Split]:
    """Splits a tensor that holds the queries, the keys and the values side by side."""
    parts = (write.slice(x, sum(widths[:index]), sum(widths[: index + 1])) for index in range(3))
    return [
        _heads(write, Tensor(part, (batch, tokens, width)), count)
        for part, width, count in zip(parts, widths, counts, strict=True)
    ]


def _after_past(write: Writer, new: _Split, past: Tensor | None, present: Tensor | None) -> _Split:
    if past and past.size:
        batch, heads, tokens, size = new.shape
        return _Split(
            write("Concat", past, new.name, to=present, axis=2), (batch, heads, past.shape[2] + tokens, size)
        )
    if present:
        write("Identity", new.name, to=present)
    return new


def _padding_mask(
    write: Writer, node: Node, padding: Tensor | None, bias: Tensor | None, keys: int
) -> str | None:
    """Writes the additive mask for ONNX Runtime's key padding, which is lengths or a mask, and its bias."""
    if padding is None:
        return bias.name if bias else None
    (batch, tokens), dtype = node[0].shape[:2], node.outputs[0].numpy_dtype
    if padding.shape == (batch,):
        visible = write(
            "Less", write.constant(np.arange(keys), np.int32), write.reshape(padding, batch, 1, 1, 1)
        )
    elif padding.shape in ((batch, keys), (batch, tokens, keys)):
        visible = write("Greater", write.reshape(padding, batch, 1, -1, keys), write.constant(0, np.int32))
    else:
        raise NotImplementedError
    hidden = write.constant(node.attributes.get("mask_filter_value", -10000), dtype)
    return write.plus(write("Where", visible, write.constant(0, dtype), hidden), bias)


def _attend(
    write: Writer,
    node: Node,
    query: _Split,
    key: _Split,
    value: _Split,
    mask: str | None,
    **attributes: int | None,
) -> None:
    result, scale = node.outputs[0], node.attributes.get("scale") or query.shape[3] ** -0.5
    to = result if len(result.shape) == 4 else None
    heads = write(
        "Attention", query.name, key.name, value.name, mask, to=to, scale=scale, is_decomposed=1, **attributes
    )
    if to is None:
        write.reshape(write("Transpose", heads, perm=(0, 2, 1, 3)), *result.shape, to=result)
