"""RNN, LSTM and GRU."""

import onnx

from tierbench.graph.operators import KINDS
from tierbench.models.onnx.operators import TWINS
from tierbench.models.onnx.products import Products, gemm, product_precision
from tierbench.models.onnx.tensors import ConflictError, Node, UncountableError, by

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_SEQUENCE_AND_STATES = (0, 5, 6)


def time_major_names(graph: onnx.GraphProto) -> set[str]:
    """The tensors whose batch axis is their second, since a recurrent layer takes them as they are laid out.

    Its sequence is (time, batch, features), and its states are (directions, batch, features).
    """
    names: set[str] = set()
    for node in reversed(graph.node):
        twin = TWINS.get((node.domain, node.op_type))
        op = twin.op if twin else node.op_type
        flags = {attribute.name for attribute in node.attribute if attribute.i}
        if op in GATES and "layout" not in flags:
            names.update(name for index, name in enumerate(node.input) if index in _SEQUENCE_AND_STATES)
        elif names.isdisjoint(filter(None, node.output)):
            continue
        elif op == "Gather" and "axis" not in flags:  # an embedding
            names.update(node.input[1:])
        elif op in ("MatMul", "Identity", "Dropout", "Slice", "Split", "LayerNormalization"):
            names.update(node.input[:1])
        elif op == "Concat" or KINDS.get(op) in ("elementwise", "conversion"):
            names.update(node.input)
    return names


def check_weights(node: Node) -> None:
    """onnx checks none of this, and PyTorch exports an LSTM with a projection in a form that breaks it."""
    features, (directions, _, depth) = node[0].shape[2], node[1].shape
    if features != depth:
        raise ConflictError(f"its weights take {depth} features, not {features}")
    hidden = node.attributes.get("hidden_size", node[2].shape[2])
    rows = GATES[node.op] * hidden
    for weights, wanted in ((node[1], (directions, rows, depth)), (node[2], (directions, rows, hidden))):
        if weights.shape != wanted:
            raise UncountableError(
                f"not a valid {node.op}: {weights.name!r} is {by(weights.shape)}, "
                f"where a hidden size of {hidden} takes {by(wanted)}"
            )


def recurrence(node: Node) -> Products:
    """In each direction, one GEMM over all inputs, and then one on the state at every time step."""
    sequence, weights, recurrent = node[0], node[1], node[2]
    steps, batch, features = sequence.shape
    if node.attributes.get("layout"):
        steps, batch = batch, steps
    directions, hidden = weights.shape[0], min(recurrent.shape[1:])  # the quantized twin stores it transposed
    columns = GATES[node.op] * hidden
    precision = product_precision(node, sequence, weights)
    inputs = gemm(
        precision, m=steps * batch, n=columns, k=features, constant=weights.constant, calls=directions
    )
    states = gemm(
        precision, m=batch, n=columns, k=hidden, constant=recurrent.constant, calls=directions * steps
    )
    return Products(precision, inputs + states, (weights, recurrent))
