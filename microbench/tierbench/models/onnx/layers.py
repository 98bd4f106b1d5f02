"""Turns traced nodes into the graph's layers.

Each layer also gets its `Effect`: what it would do as part of the epilogue of a convolution or a GEMM. The
planner decides whether to fuse it.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from onnx import TensorProto

from tierbench.graph import UNIT_QPARAMS, Effect, Layer, Uncounted, Value, Work, operators
from tierbench.graph.operators import KINDS, Kind
from tierbench.models.onnx import attention, convolution
from tierbench.models.onnx.inference import Trace
from tierbench.models.onnx.operators import SELECTING_OPS
from tierbench.models.onnx.products import (
    Products,
    contraction,
    expert_elements,
    experts,
    projections,
    recurrence,
)
from tierbench.models.onnx.quantization import gathered_elements, quant_range
from tierbench.models.onnx.tensors import Node, Tensor, UncountableError, malformed_is_uncountable
from tierbench_kernels.precision import ELEMENTS, FLOATS, QUANTIZED, common_element, precision_for
from tierbench_kernels.problem import ConversionProblem, ElementwiseProblem, Epilogue

# The counting rules of the operators that have MACs.
_PRODUCTS: dict[str, Callable[[Node], Products | None]] = {
    "Conv": convolution.convolution,
    "DeformConv": convolution.convolution,
    "CausalConvWithState": convolution.causal_convolution,
    "ConvTranspose": convolution.transposed_convolution,
    **dict.fromkeys(("Gemm", "MatMul", "Einsum"), contraction),
    **dict.fromkeys(("RNN", "LSTM", "GRU"), recurrence),
    "Projections": projections,
    "Experts": experts,
    "LinearAttention": attention.linear_attention,
    **dict.fromkeys(("Attention", "ProjectedAttention"), attention.attention),
    **dict.fromkeys(("MultiHeadAttention", "GroupQueryAttention"), attention.attention),
}
# For operators that read only part of a table, these give how many elements of each table a run reads.
_ELEMENTS_READ: dict[str, Callable[[Node], dict[str, int]]] = {
    "Experts": expert_elements,
    "GatherBlockQuantized": gathered_elements,
    **dict.fromkeys(("RotaryEmbedding", "GroupQueryAttention"), attention.rotary_elements),
}
_DEFAULT_ALPHA_BETA = {
    "LeakyRelu": (0.01, 0.0),
    "Elu": (1.0, 0.0),
    "HardSigmoid": (0.2, 0.5),
    "HardSwish": (1 / 6, 0.5),
    "Swish": (1.0, 0.0),
}
_FLOAT_MAX = 3.4e38  # what older opsets write for a Clip with no bound
# Only these can take an epilogue. Other products scale each block of a sum, or process their sums further.
_FUSIBLE_PRODUCTS = frozenset(
    """Conv Gemm MatMul Einsum ConvInteger MatMulInteger QLinearConv QLinearMatMul QGemm DynamicQuantizeMatMul
    MatMulIntegerToFloat FusedConv FusedGemm FusedMatMul TransposeMatMul""".split()  # noqa: SIM905
)


def make_layers(trace: Trace) -> tuple[tuple[Layer, ...], tuple[Uncounted, ...], tuple[str, ...]]:
    """Returns the layers, the nodes that could not be counted, and notes for the user."""
    used = set(trace.outputs)
    for node in trace.nodes:
        used.update(node.inputs if isinstance(node, Uncounted) else _input_names(node))
    layers: list[Layer] = []
    uncounted: list[Uncounted] = []
    counted_weights: set[str] = set()
    wide_products = 0
    for node in trace.nodes:
        if isinstance(node, Uncounted):
            uncounted.append(node)
            continue
        try:
            with malformed_is_uncountable():
                layer = _layer(node, used)
        except UncountableError as error:
            constants = _values(tensor for tensor in node.inputs if tensor and tensor.constant)
            read, written = _input_names(node), _values(tensor for tensor in node.outputs if tensor.name)
            uncounted.append(Uncounted(node.name, node.operator, str(error), read, constants, written))
            continue
        weights = sum(value.size for value in layer.matrices if value.name not in counted_weights)
        counted_weights.update(value.name for value in layer.matrices)
        layers.append(replace(layer, weights=weights))
        wide_products += bool(layer.macs) and (node[0].bits > 32 or node[0].element == "index")
    note = f"{wide_products} of its products are on doubles or wide integers, and are taken as fp32"
    return tuple(layers), tuple(uncounted), (note,) if wide_products else ()


def _layer(node: Node, used: set[str]) -> Layer:
    read = [tensor for tensor in node.inputs[: 1 if node.op == "CastLike" else None] if tensor]
    written = [tensor for tensor in node.outputs if tensor.name and not tensor.constant]
    inputs = _values(tensor for tensor in read if not tensor.constant)
    kept = [tensor for tensor in written if tensor.name in used] or written[:1]
    if node.op == "Dropout":  # its mask alone would pass for a view of its input
        kept = written[:1] + kept
    outputs = _values(kept)
    if not outputs:
        raise UncountableError("it has no outputs")
    products = _PRODUCTS[node.op](node) if node.op in _PRODUCTS else None
    matrices = _values(tensor for tensor in products.matrices if tensor.constant) if products else ()
    # int64 constants are axes, shapes and offsets: attributes, not data.
    stored = _values(tensor for tensor in read if tensor.constant and tensor.dtype != TensorProto.INT64)
    matrix_names = {value.name for value in matrices}
    if products:
        kind, precision, work = KINDS[node.op], products.precision, products.work
        effect = _product_effect(node, products)
    else:
        elements = [value.element for value in inputs if value.element != "index"]
        element = common_element(*elements or [outputs[0].element])
        kind, precision = _kind(node), precision_for(element, element)
        work = _work(node, kind, precision)
        effect = None if kind == "view" else _weightless_effect(node)
    return Layer(
        name=node.name,
        operator=node.operator,
        kind=kind,
        precision=precision,
        inputs=inputs,
        outputs=outputs,
        work=work,
        matrices=matrices,
        constants=() if kind == "view" else tuple(each for each in stored if each.name not in matrix_names),
        selects=node.op in SELECTING_OPS,
        effect=effect,
        operands=tuple(_operand(each) if each else None for each in node.inputs),
        attributes=_attributes(node),
        picked=_ELEMENTS_READ[node.op](node) if node.op in _ELEMENTS_READ else {},
    )


def _attributes(node: Node) -> operators.Attributes | None:
    """Returns the node's attributes with ONNX's defaults. Some opsets keep them in operands instead."""
    op, kind, get = node.op, KINDS[node.op], node.attributes.get
    if kind == "conv" or op.endswith("Pool"):
        return convolution.window_attributes(node)
    if op == "Einsum":
        return operators.Einsum(equation=get("equation", b"").decode(errors="replace"))
    if kind == "gemm":
        transposes = bool(get("transA")), bool(get("transB"))
        return operators.MatMul(*transposes, get("alpha", 1.0), get("beta", 1.0), node.quantizes_input)
    if get("is_decomposed"):
        return attention.dot_product_attributes(node)
    if kind == "attention":
        return operators.Attention(masked=any(node.inputs[3:5]))
    if op in ("Softmax", "LogSoftmax") and (rank := len(node[0].shape)):
        axis = get("axis", -1 if node.opset >= 13 else 1) % rank
        return operators.Softmax((axis,) if node.opset >= 13 else tuple(range(axis, rank)))
    if op == "LRN":
        names = node.attributes.keys() & {"size", "alpha", "beta", "bias"}  # our defaults are ONNX's
        return operators.LocalResponseNorm(**{name: node.attributes[name] for name in names})
    if kind == "norm":
        groups = int(get("num_groups", 1))
        return operators.Normalization(get("epsilon", 1e-5), groups, get("axis", -1), get("p", 2))
    if kind == "recurrent":
        has_default_activations = {b"Sigmoid", b"Tanh"}.issuperset(get("activations", ()))
        plain = has_default_activations and not any(map(get, ("layout", "clip", "input_forget")))
        direction = get("direction", b"forward").decode(errors="replace")
        states = tuple(tensor.name for tensor in node.outputs[1:])
        return operators.Recurrence(direction, plain, bool(get("linear_before_reset")), states)
    if op in _DEFAULT_ALPHA_BETA:
        alpha, beta = _DEFAULT_ALPHA_BETA[op]
        return operators.Activation(get("alpha", alpha), get("beta", beta))
    if op == "Split":
        axis = get("axis", 0) % len(node[0].shape)
        sizes = tuple(part.shape[axis] if part.known else 0 for part in node.outputs)
        return operators.Split((axis,), sizes, tuple(part.name for part in node.outputs))
    if op == "Slice":
        return _slice(node)
    if op in ("Gather", "GatherElements"):
        return operators.Axes((get("axis", 0) % max(len(node[0].shape), 1),))
    if op.startswith("Reduce"):
        return operators.Axes(_reduced_axes(node))
    if op in ("Resize", "Upsample"):
        return _resize(node)
    if op == "Gelu":
        return operators.Gelu(by_tanh=get("approximate") == b"tanh")
    if op == "Concat":
        return operators.Concat(get("axis", 1) % len(node[0].shape))
    if op == "Transpose":
        return operators.Transpose(node.permutation)
    if op == "Pad":
        given, fill, axes = node.optional(1), node.optional(2), node.optional(3)
        pads = given.data.tolist() if given and given.data is not None and not axes else get("pads", ())
        value = fill.number if fill else get("value", 0)
        return operators.Pad(tuple(pads), get("mode", b"constant").decode(), value)
    return None


def _reduced_axes(node: Node) -> tuple[int, ...] | None:
    given, rank = node.optional(1), len(node[0].shape)
    if given and given.data is None:
        return None
    axes = given.data.ravel() if given and given.data is not None else node.attributes.get("axes", ())
    if not len(axes) and not node.attributes.get("noop_with_empty_axes"):
        axes = range(rank)
    return tuple(int(axis) % max(rank, 1) for axis in axes)


def _resize(node: Node) -> operators.Resize:
    def text(name: str, default: str) -> str:
        return str(node.attributes.get(name, default.encode()).decode(errors="replace"))

    if node.op == "Upsample" or node.opset < 11:
        mode, scales = text("mode", "nearest"), _resize_scales(node)
        shrinks = mode == "nearest" and min(scales, default=1) < 1  # an axis that shrinks rounds up
        scales = () if shrinks and max(scales) > 1 else scales
        return operators.Resize(mode, "asymmetric", "ceil" if shrinks else "floor", scales=scales)
    return operators.Resize(
        text("mode", "nearest"),
        text("coordinate_transformation_mode", "half_pixel"),
        text("nearest_mode", "round_prefer_floor"),
        bool(node.attributes.get("antialias")),
        _resize_scales(node),
        node.attributes.get("cubic_coeff_a", -0.75),
        bool(node.attributes.get("exclude_outside")),
    )


def _resize_scales(node: Node) -> tuple[float, ...]:
    """Returns the scales that map coordinates, which differ from the sizes' ratios if those were rounded."""
    source, result = node[0].shape, node.outputs[0].shape
    given = node.optional(1 if node.op == "Upsample" or node.opset < 11 else 2)
    if given and given.size:
        if not given.constant or given.data is None:
            return ()
        stated = dict(
            zip(
                (a % len(source) for a in node.attributes.get("axes", range(given.size))),
                given.data.tolist(),
                strict=True,
            )
        )
        return tuple(stated.get(axis, 1.0) for axis in range(len(source)))
    if node.attributes.get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        return ()
    ratios = (after / max(before, 1) for before, after in zip(source, result, strict=True))
    return tuple(node.attributes.get("scales", ratios))


def _slice(node: Node) -> operators.Slice:
    if any(not each.constant or each.data is None for each in node.present_operands[1:]):
        return operators.Slice()

    def numbers(index: int, name: str, default: Iterable[int]) -> list[int]:
        given = node.optional(index)
        return list(
            given.data.ravel().tolist()
            if given and given.data is not None
            else node.attributes.get(name, default)
        )

    shape, firsts = node[0].shape, numbers(1, "starts", ())
    axes, strides = numbers(3, "axes", range(len(firsts))), numbers(4, "steps", [1] * len(firsts))
    starts, steps = [0] * len(shape), [1] * len(shape)
    for axis, first, step in zip(axes, firsts, strides, strict=True):
        starts[axis], steps[axis] = max(slice(first, None, step).indices(shape[axis])[0], 0), step
    return operators.Slice(tuple(starts), tuple(steps))


def _kind(node: Node) -> Kind:
    """Returns the operator's usual kind, or "view" if this node leaves the stored values as they are."""
    if node.op == "Einsum":
        return "movement" if len(node.present_operands) == 1 else "elementwise"
    kind = KINDS[node.op]
    if not node.present_operands or node[0].constant:
        return "movement" if kind == "view" else kind
    source, result = node[0], node.outputs[0]
    same_width = (source.element, source.bits) == (result.element, result.bits)
    if node.op == "Transpose":
        moved = [axis for axis in node.permutation if source.shape[axis] != 1]
        unchanged = moved == sorted(moved)
    elif node.op == "DequantizeLinear":
        unchanged = source.bits == result.bits
    elif node.op in ("QuantizeLinear", "Quant"):
        unchanged = same_width and source.qparams is not None and source.qparams == result.qparams
    else:
        unchanged = node.op in ("Cast", "CastLike") and source.dtype == result.dtype
    return "view" if unchanged else kind


def _work(node: Node, kind: Kind, precision: str) -> tuple[Work, ...]:
    result = node.outputs[0]
    if kind == "pool":
        return convolution.pooling(node, precision)
    if kind == "elementwise":
        operands = node.present_operands[: 1 if node.op in _ELEMENTS_READ else None]
        shapes = tuple(tensor.shape for tensor in operands if not tensor.constant or tensor.size > 1)
        problem = ElementwiseProblem(
            precision=precision, operation=node.op.lower(), shape=result.shape, input_shapes=shapes
        )
        return (Work(problem),)
    if kind == "conversion" and {node[0].element, result.element} <= ELEMENTS.keys():
        shape, source, target = result.shape, node[0].element, result.element
        return (Work(ConversionProblem(precision=precision, shape=shape, source=source, target=target)),)
    return ()


def _values(tensors: Iterable[Tensor]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(tensor.value for tensor in tensors))


def _operand(tensor: Tensor) -> Value:
    """Returns the tensor's Value under its own name, and not that of the weights that it was made from."""
    return replace(tensor.value, name=tensor.name) if tensor.origin else tensor.value


def _input_names(node: Node) -> tuple[str, ...]:
    return tuple(tensor.name for tensor in node.inputs if tensor and not tensor.constant)


def _product_effect(node: Node, products: Products) -> Effect | None:
    """Returns the epilogue that a convolution or a GEMM already applies, or None if it cannot take one."""
    if not products.takes_epilogue or len(products.work) != 1 or "activation" in node.attributes:
        return None
    if node.operator not in _FUSIBLE_PRODUCTS:
        return None
    output = node.outputs[0]
    dequantizes = products.precision not in FLOATS and output.element != "int32"
    has_zero_point = dequantizes and not node.equivalent and (node[0].qparams or UNIT_QPARAMS).zero_point != 0
    epilogue = Epilogue(scale=dequantizes or node.attributes.get("alpha", 1) != 1, bias=has_zero_point)
    if addend := node.optional(2):
        along_channels = node.op == "Conv" or set(_varying_axes(addend, output)) <= {products.channel_axis}
        if addend.constant and along_channels:
            epilogue = replace(epilogue, bias=True)
        elif _is_residual(addend, output) and node.attributes.get("beta", 1) == 1:
            epilogue = replace(epilogue, residual=True)
        else:
            return None
    if output.element in QUANTIZED:
        shifts = output.qparams is None or output.qparams.zero_point != 0
        epilogue = replace(epilogue, bias=epilogue.bias or shifts, output="int8")
    return Effect(epilogue, products.channel_axis)


def _weightless_effect(node: Node) -> Effect | None:
    """Returns what a node without MACs would add to the previous layer's epilogue, if it can be fused."""
    if len(node.outputs) > 1 and any(tensor.name for tensor in node.outputs[1:]):
        return None
    if node.op in ("Add", "Sum", "Sub", "Mul", "Div"):
        return None if node.equivalent or len(node.present_operands) != 2 else _arithmetic_effect(node)
    if not node.present_operands or not all(tensor.constant for tensor in node.present_operands[1:]):
        return None
    if node.op == "BatchNormalization" and len(node[1].shape) == 1:
        return Effect(Epilogue(scale=True, bias=True), axis=1 if node[1].size > 1 else None)
    if node.op == "Relu":
        return Effect(Epilogue(low=0.0))
    if node.op == "Clip":
        return _clip_effect(node)
    if node.op == "Cast" and node[0].element in ("int32", "int8") and node.outputs[0].element in FLOATS:
        return Effect(Epilogue())
    if node.op == "DequantizeLinear" and node[1].size == 1:
        return Effect(Epilogue(scale=True, bias=True))
    if node.op in ("QuantizeLinear", "Quant", "BipolarQuant"):
        return _quantizer_effect(node)
    return None


def _arithmetic_effect(node: Node) -> Effect | None:
    first, second, output = node[0], node[1], node.outputs[0]
    adds = node.op in ("Add", "Sum")
    if not first.constant and not second.constant:
        is_residual = first.name != second.name and first.shape == second.shape == output.shape
        return Effect(Epilogue(residual=True)) if adds and is_residual else None
    activations, constant = (second, first) if first.constant else (first, second)
    axes = _varying_axes(constant, output)
    if activations.shape != output.shape or len(axes) > 1 or (node.op == "Div" and first.constant):
        return None
    if output.element not in FLOATS and node.op == "Div":  # integer division rounds
        return None
    scales = node.op in ("Mul", "Div") or (node.op == "Sub" and first.constant)
    return Effect(Epilogue(scale=scales, bias=adds or node.op == "Sub"), axes[0] if axes else None)


def _clip_effect(node: Node) -> Effect | None:
    bounds = []
    for index, attribute in ((1, "min"), (2, "max")):
        given = node.optional(index)
        bound = given.number if given else node.attributes.get(attribute, math.inf)
        if bound is None or math.isnan(bound):
            return None
        bounds.append(bound if abs(bound) < _FLOAT_MAX else None)
    return Effect(Epilogue(low=bounds[0], high=bounds[1]))


def _quantizer_effect(node: Node) -> Effect | None:
    output = node.outputs[0]
    if output.element == "binary":
        return Effect(Epilogue(output="binary"), qparams=UNIT_QPARAMS)
    rounding = node.attributes.get("rounding_mode", b"ROUND").upper()
    if output.element not in QUANTIZED or output.qparams is None or rounding not in (b"ROUND", b"HALF_EVEN"):
        return None
    if node.op == "Quant":
        low, high = quant_range(node)
        low, high = (low - 128, high - 128) if high > 127 else (low, high)
    else:
        is_unsigned = output.bits < 8 and TensorProto.DataType.Name(output.dtype)[0] == "U"
        low = 0 if is_unsigned else -(2**output.bits) // 2
        high = low + 2**output.bits - 1
    scale, zero = output.qparams
    epilogue = Epilogue(
        scale=scale != 1, bias=zero != 0, output="ternary" if output.element == "ternary" else "int8"
    )
    if (low, high) not in ((-1, 1), (-128, 127)):
        epilogue = replace(epilogue, low=float(low), high=float(high))
    return Effect(epilogue, qparams=output.qparams)


def _varying_axes(operand: Tensor, output: Tensor) -> list[int]:
    offset = len(output.shape) - len(operand.shape)
    return [offset + axis for axis, size in enumerate(operand.shape) if size != 1]


def _is_residual(addend: Tensor, output: Tensor) -> bool:
    return not addend.constant and addend.shape == output.shape and addend.element in FLOATS
