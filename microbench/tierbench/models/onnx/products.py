"""Counts matrix products: MatMul, Gemm, Einsum, recurrent layers, fused projections and experts.

The first three are contractions over labelled axes. An axis of both operands and of the result is the GEMM's
batch; one of both operands only is its k; one of one operand and the result is its m or n. A broadcast axis
belongs to only one operand, and so joins m or n.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tierbench.graph import Work, shape_text
from tierbench.models.builder import GATES
from tierbench.models.onnx.quantization import packed_matrix
from tierbench.models.onnx.tensors import ConflictError, Node, Tensor, UncountableError
from tierbench_kernels.problem import GemmProblem, Shape

Labels: TypeAlias = list[str]


@dataclass(frozen=True)
class Products:
    """A node's multiply-accumulates."""

    precision: str
    work: tuple[Work, ...]
    matrices: tuple[Tensor, ...]  # the operands that are weights if they are constant
    takes_epilogue: bool = False  # true if the node's output is exactly one problem's result
    channel_axis: int | None = None  # the output axis that matches the last axis of that result


def gemm(
    precision: str, *, m: int, n: int, k: int, batch: int = 1, constant: bool = True, calls: int = 1
) -> tuple[Work, ...]:
    """Returns a GEMM's work, which is empty if a size is 0, as a KV cache's length is at the first token."""
    if min(m, n, k, batch, calls) < 0:
        raise UncountableError("its attributes give it a negative size")
    if 0 in (m, n, k, batch, calls):
        return ()
    return (Work(GemmProblem(precision=precision, m=m, n=n, k=k, batch=batch, constant=constant), calls),)


def check_depth(activations: Tensor, depth: int) -> None:
    if activations.shape[-1] != depth:
        raise ConflictError(f"its weights take {depth} features, not {activations.shape[-1]}")


def product_shape(node: Node) -> Shape:
    terms, result = labels(node)
    if node.op != "Einsum" and node[0].shape[terms[0].index("k")] != node[1].shape[terms[1].index("k")]:
        raise ConflictError(f"{node[0].shape_text} cannot be multiplied by {node[1].shape_text}")
    sizes = _sizes(node.present_operands[: len(terms)], terms)
    return tuple(sizes[label] for label in result)


def labels(node: Node) -> tuple[list[Labels], Labels]:
    """Returns the einsum labels of each operand's axes, and of the result's axes."""
    return _einsum_labels(node) if node.op == "Einsum" else _matmul_labels(node)


def contraction(node: Node) -> Products | None:
    """Counts a MatMul, Gemm or Einsum. Returns None for an Einsum that sums no products."""
    terms, result = labels(node)
    label_counts = Counter(label for term in terms for label in set(term))
    if all(count == 1 or label in result for label, count in label_counts.items()):
        return None
    return _contract(node, node.present_operands[: len(terms)], terms, result)


def _matmul_labels(node: Node) -> tuple[list[Labels], Labels]:
    terms = []
    for tensor, matrix, side in ((node[0], ["m", "k"], "A"), (node[1], ["k", "n"], "B")):
        rank = len(tensor.shape)
        rows, columns = matrix[::-1] if node.attributes.get(f"trans{side}") else matrix
        if rank == 1:
            terms.append(["k"])
        elif node.attributes.get(f"transBatch{side}"):  # FusedMatMul can put the rows before the batch axes
            terms.append([rows, *_broadcast_labels(rank - 2), columns])
        else:
            terms.append([*_broadcast_labels(rank - 2), rows, columns])
    leading = _broadcast_labels(max(map(len, terms)) - 2)
    return terms, leading + [label for label, term in zip("mn", terms, strict=True) if label in term]


def _einsum_labels(node: Node) -> tuple[list[Labels], Labels]:
    equation = node.attributes["equation"].decode().replace(" ", "")
    left, arrow, right = equation.partition("->")

    def expand(text: str, ellipsis_rank: int) -> Labels:
        before, dots, after = text.partition("...")
        return [*before, *(_broadcast_labels(ellipsis_rank) if dots else ()), *after]

    texts = left.split(",")
    ranks = [len(operand.shape) for operand in node.present_operands]
    ellipsis_rank = [rank - len(text.replace("...", "")) for rank, text in zip(ranks, texts, strict=True)]
    terms = [expand(text, count) for text, count in zip(texts, ellipsis_rank, strict=True)]
    if not arrow:
        once = sorted(letter for letter, count in Counter(left).items() if count == 1 and letter.isalpha())
        right = "..." + "".join(once)
    return terms, expand(right, max(ellipsis_rank))


def _broadcast_labels(count: int) -> Labels:
    """Returns labels for broadcast axes, numbered from the right, as broadcasting aligns them."""
    return [f"axis{index}" for index in range(count, 0, -1)]


def _sizes(operands: Sequence[Tensor], terms: Sequence[Labels]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for tensor, term in zip(operands, terms, strict=True):
        for label, size in zip(term, tensor.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise ConflictError(f"operands of {' and '.join(t.shape_text for t in operands)} don't match")
    return sizes


def _contract(node: Node, operands: Sequence[Tensor], terms: Sequence[Labels], result: Labels) -> Products:
    """Multiplies pairs from the left, as ONNX Runtime does. A constant operand always goes on the right."""
    sizes = _sizes(operands, terms)
    spans = [
        {label for label, size in zip(term, tensor.shape, strict=True) if size != 1}
        for tensor, term in zip(operands, terms, strict=True)
    ]

    def extent(labels: set[str]) -> int:
        return math.prod(sizes[label] for label in labels)

    work: tuple[Work, ...] = ()
    left, left_span = operands[0], spans[0]
    for index in range(1, len(operands)):
        right, right_span = operands[index], spans[index]
        if left.constant and not right.constant:
            left, left_span, right, right_span = right, right_span, left, left_span
        kept = set(result).union(*spans[index + 1 :])
        shared, columns = left_span & right_span, (right_span - left_span) & kept
        precision = node.precision(left, right)
        if not left.constant:
            work += gemm(
                precision,
                batch=extent(shared & kept),
                m=extent((left_span - right_span) & kept),
                n=extent(columns),
                k=extent(shared - kept),
                constant=right.constant,
            )
        left_span = (left_span | right_span) & kept
    channel_axis = result.index(columns.pop()) if len(columns) == 1 else None
    return Products(precision, work, tuple(operands), len(operands) == 2, channel_axis)


def check_recurrent_weights(node: Node) -> None:
    """Raises if an RNN, GRU or LSTM's weights have the wrong shapes.

    onnx does not check them, and PyTorch exports an LSTM with a projection with shapes that are invalid.
    """
    directions, _, depth = node[1].shape
    check_depth(node[0], depth)
    hidden = node.attributes.get("hidden_size", node[2].shape[2])
    rows = GATES[node.op] * hidden
    for weights, wanted in ((node[1], (directions, rows, depth)), (node[2], (directions, rows, hidden))):
        if weights.shape != wanted:
            raise UncountableError(
                f"not a valid {node.op}: {weights.name!r} is {weights.shape_text}, "
                f"where a hidden size of {hidden} takes {shape_text(wanted)}"
            )


def recurrence(node: Node) -> Products:
    """Counts a recurrent layer: per direction, one GEMM over all inputs, and one on the state per step."""
    sequence, weights, recurrent = node[0], node[1], node[2]
    steps, batch, features = sequence.shape
    if node.attributes.get("layout"):
        steps, batch = batch, steps
    directions, hidden = weights.shape[0], min(recurrent.shape[1:])  # DynamicQuantizeLSTM transposes it
    precision, n = node.precision(sequence, weights), GATES[node.op] * hidden
    inputs = gemm(precision, m=steps * batch, n=n, k=features, constant=weights.constant, calls=directions)
    states = gemm(precision, m=batch, n=n, k=hidden, constant=recurrent.constant, calls=directions * steps)
    return Products(precision, inputs + states, (weights, recurrent))


def projections(node: Node) -> Products:
    """Counts a node into which ONNX Runtime has fused several MatMulNBits."""
    matrices, rows = _projection_weights(node), math.prod(node[0].shape[:-1])
    check_depth(node[0], node.attributes["K"])
    precision = node.precision(node[0], matrices[0])
    work = [each for w in matrices for each in gemm(precision, m=rows, k=w.shape[0], n=w.shape[1])]
    return Products(precision, tuple(work), matrices)


def projection_shapes(node: Node) -> list[Shape]:
    """Returns the output shapes of fused projections. The last is the input plus its skip connection."""
    widths = [weights.shape[1] for weights in _projection_weights(node)]
    output_widths = widths if node.operator == "MatMulNBitsQkv" else widths[:1]
    return [*((*node[0].shape[:-1], width) for width in output_widths), node[0].shape]


def experts(node: Node) -> Products:
    """Counts a mixture of experts, in which each token is multiplied by the matrices of its top k experts."""
    matrices, top_k = tuple(_expert_weights(node)), _experts_per_token(node)
    precision, tokens = node.precision(node[0], matrices[0]), math.prod(node[0].shape[:-1])
    work: tuple[Work, ...] = ()
    for weights in matrices:
        _, columns, depth = weights.shape
        work += gemm(precision, m=tokens, n=columns, k=depth, constant=weights.constant, calls=top_k)
    return Products(precision, work, matrices)


def expert_shapes(node: Node) -> list[Shape]:
    if node.operator == "GroupedMatMul":
        return [(*node[2].shape, next(_expert_weights(node)).shape[1])]
    return [node[0].shape]


def expert_elements(node: Node) -> dict[str, int]:
    """Returns the fewest elements that a run reads of each tensor: all tokens choose the same experts."""
    matrices = list(_expert_weights(node))
    experts, names = matrices[0].shape[0], {weights.name for weights in matrices}
    others = [
        t
        for t in node.present_operands[2:]
        if t.constant and t.shape[:1] == (experts,) and t.name not in names
    ]
    return {each.value.name: each.size // experts * _experts_per_token(node) for each in (*matrices, *others)}


def _projection_weights(node: Node) -> tuple[Tensor, ...]:
    """Returns the matrices of fused projections, each with the shape (inputs, outputs)."""
    attributes = node.attributes
    depth, bits = attributes["K"], attributes.get("bits", 4)
    if node.operator == "MatMulNBitsQLoRA":
        rank, width, lora_bits = node[3].shape[0], attributes["N"], attributes.get("lora_bits", 8)
        parts = [(1, depth, width, bits), (3, depth, rank, lora_bits), (5, rank, width, lora_bits)]
    elif node.operator == "MatMulNBitsMlp":
        parts = [(index, depth, attributes["N"], bits) for index in (3, 6)]
    else:
        parts = [(index, depth, attributes["Nq" if index == 3 else "Nkv"], bits) for index in (3, 6, 9)]
    return tuple(packed_matrix(node[index], (rows, columns), width) for index, rows, columns, width in parts)


def _experts_per_token(node: Node) -> int:
    top_k: int = node[2].shape[1] if node.operator == "GroupedMatMul" else node.attributes.get("k", 1)
    if node.operator != "GroupedMatMul" and not 0 < top_k <= node[2].shape[0]:
        raise UncountableError(f"a token cannot choose {top_k} of {node[2].shape[0]} experts")
    return top_k


def _expert_weights(node: Node) -> Iterator[Tensor]:
    """Yields the experts' weights as (experts, outputs, inputs), whichever order the file stores them in."""
    hidden = node[0].shape[-1]
    if node.operator == "GroupedMatMul":
        stacks = [node[1]]
    elif node.operator == "MoE":
        stacks = list(filter(None, (node[2], node[4], node.optional(6))))
    else:
        if node.attributes.get("quant_type", b"int") != b"int":
            raise UncountableError("experts in a floating-point format are not counted")
        stacks = []
        for number, stack in enumerate(filter(None, (node[2], node[5], node.optional(8))), start=1):
            bits = node.attributes.get(f"fc{number}_expert_weight_bits")
            bits = bits or node.attributes.get("expert_weight_bits", 4)
            experts = stack.shape[0]
            stacks.append(packed_matrix(stack, (experts, stack.size // experts * 8 // bits), bits))
    for index, stack in enumerate(stacks):
        inner, remainder = divmod(stack.size, stack.shape[0] * hidden)
        if remainder:
            raise ConflictError(f"its experts' weights do not take {hidden} features")
        yield replace(stack, shape=(stack.shape[0], *((hidden, inner) if index == 1 else (inner, hidden))))
