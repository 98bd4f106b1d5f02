"""Lowers the logic and the casts that make masks.

Indices arrive as int32, and kernels compute in fp32. A tensor of integers is held as fp32 only where that
changes no result: if it is made of booleans or counts them, or if it ends in casts to floats or booleans.
"""

from collections import defaultdict

import numpy as np

from tierbench.graph import Graph, Layer, Value
from tierbench.plan.fusion import Group
from tierbench.plan.launches import Builder, Stored, literal
from tierbench.plan.lowering.common import is_index, launch_group, unsupported_form
from tierbench_kernels.precision import FLOATS
from tierbench_kernels.problem import ElementwiseProblem

_EXACT_INTEGERS = 2**24  # fp32 holds every integer below this
_MOVES = ("Slice", "Split", "Expand", "Tile", "Gather", "GatherND", "Transpose")


def only_cast(graph: Graph) -> set[str]:
    """Returns the integer tensors that are at most moved before a cast to floats or booleans."""
    needs_integers = defaultdict[str, bool](bool)
    needs_integers |= {value.name: True for value in graph.outputs}
    needs_integers |= {name: True for node in graph.uncounted for name in node.inputs}
    for layer in reversed(graph.layers):
        casts = layer.operator == "Cast" and layer.outputs[0].dtype in ("bool", "float32")
        moves = layer.kind == "view" or layer.operator in _MOVES
        passes = casts or (moves and not any(needs_integers[value.name] for value in layer.outputs))
        for value in filter(is_index, layer.inputs):
            needs_integers[value.name] |= not passes or value in layer.operands[1:]
    return {name for name, needed in needs_integers.items() if not needed}


def fits_floats(builder: Builder, layer: Layer, value: Value) -> bool:
    """Whether fp32 is known to hold each of an operand's values exactly."""
    if value.dtype == "bool" or not is_index(value):
        return True
    if value in layer.inputs:
        return builder.find(value).element in FLOATS and value.name not in builder.only_cast
    return value.data is not None and bool(np.all(np.abs(1.0 * value.data) < _EXACT_INTEGERS))


def lower_index_cast(builder: Builder, group: Group) -> Stored:
    """Lowers Not, and a Cast to booleans or wide integers."""
    lead, value, result = group.lead, group.lead.inputs[0], group.outputs[0]
    if len(group.outputs) > 1 or group.outputs != lead.outputs:
        raise unsupported_form(lead)
    if result.dtype != "bool":
        if not is_index(value) or result.dtype not in ("int32", "int64"):
            raise unsupported_form(lead)
        return builder.read(value)
    operand, shape = builder.read(value, floats="fp32"), (value.size,)
    choices = [literal(1.0), literal(0.0)][:: -1 if lead.operator == "Not" else 1]
    problem = ElementwiseProblem(operation="where", shape=shape, input_shapes=(shape, (1,), (1,)))
    return launch_group(builder, group, problem, [operand, *choices], operand.layout, operand.qparams)
