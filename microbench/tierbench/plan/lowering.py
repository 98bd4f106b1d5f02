"""Turns fused groups into kernel calls. An unsupported node raises NotImplementedError with its name.

To support an operator, write a function like `_concat` and list it in `_RULES`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tierbench.graph import UNIT_QPARAMS, Effect, Graph, Layer, QParams, Value, operators
from tierbench.plan.fusion import Group, compose, is_pointwise
from tierbench.plan.launches import (
    AxisOrder,
    Builder,
    Layout,
    Program,
    Stored,
    channels_last,
    conversion,
    dequantizing,
    packed_tensors,
    permuted,
)
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.precision import FLOATS, HALF_FLOATS, QUANTIZED, common_element
from tierbench_kernels.problem import (
    ConcatProblem,
    ConvProblem,
    ElementwiseProblem,
    Epilogue,
    GemmProblem,
    NormProblem,
    PoolProblem,
    Problem,
    WindowProblem,
)

_NHWC = channels_last(4)
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


def lower(graph: Graph, groups: Sequence[Group], capabilities: Capabilities) -> Program:
    for node in graph.uncounted:
        raise NotImplementedError(f"cannot run {node.operator} {node.name!r}: {node.reason}")
    builder = Builder(capabilities)
    builder.loading = True
    images = _input_images(graph)
    inputs = tuple(_load_input(builder, graph, value, images.get(value.name)) for value in graph.inputs)
    builder.loading = False

    for group in groups:
        builder.step = group.lead.name
        with _errors_about(f"{group.lead.operator} {group.lead.name!r}"):
            if group.lead.kind != "view":
                builder.stored[group.outputs[0].name] = _lower_group(builder, group)
            for view in (layer for layer in group.layers if layer.kind == "view"):
                _alias_view(builder, view)

    builder.step = None
    outputs = []
    for value in graph.outputs:
        with _errors_about(f"the output {value.name!r}"):
            _require_storage(builder, value)
            outputs.append(builder.read(value, Layout(), None if value.integer else _float_type(value)))
    packed = packed_tensors(builder.launches, outputs, capabilities)
    return Program(tuple(builder.launches), inputs, tuple(outputs), packed)


@contextmanager
def _errors_about(subject: str) -> Iterator[None]:
    try:
        yield
    except (NotImplementedError, ValueError) as error:  # a problem raises ValueError if it is, say, empty
        raise NotImplementedError(f"cannot run {subject}: {error}") from None


def _alias_view(builder: Builder, view: Layer) -> None:
    if len(view.outputs) > 1 or len(view.inputs) > 1:
        raise _unsupported_form(view)
    if view.inputs[0].name in builder.stored:  # else it was fused away
        builder.stored[view.outputs[0].name] = builder.stored[view.inputs[0].name]


def _load_input(builder: Builder, graph: Graph, value: Value, image: Value | None) -> Stored:
    """Returns the input as the caller supplies it, and adds launches that convert it for its readers."""
    floats = "fp32" if graph.retyped else _float_type(value)
    given = Stored(value.name, "int8" if value.integer else floats)
    if value.element not in (*_float_types(builder), "int8", "ternary", "binary"):
        # Let its first reader raise the error, since an operator's name tells the user more than an input's.
        builder.stored[value.name] = Stored(value.name, value.element)
        return given
    stored = builder.stored[value.name] = given
    with _errors_about(f"the input {value.name!r}"):
        if value.element in HALF_FLOATS:
            builder.stored[value.name] = builder.read(value, floats=value.element)
        elif graph.retyped and value.element != "fp32":
            epilogue = Epilogue(scale=True, output=_stored_element(value))  # type: ignore[arg-type]
            problem = conversion((value.size,), "fp32", epilogue)
            stored = builder.launch(f"{value.name}:quantize", "conversion", problem, [stored], Layout())
            builder.stored[value.name] = stored
        if image:
            layout = Layout.of(image.shape, channels_last(len(image.shape)))
            builder.stored[value.name] = builder.read(value, layout)
    return given


def _input_images(graph: Graph) -> dict[str, Value]:
    """Maps each graph input to the image tensor that a convolution or pool reads from it.

    Only views and pointwise layers may lie between the two, since those accept any layout.
    """
    origins = {value.name: value.name for value in graph.inputs}
    images: dict[str, Value] = {}
    for layer in graph.layers:
        if layer.inputs and (origin := origins.get(layer.inputs[0].name)):
            if layer.work and isinstance(layer.work[0].problem, WindowProblem):
                images.setdefault(origin, layer.inputs[0])
            elif layer.kind == "view" or is_pointwise(layer):
                origins[layer.outputs[0].name] = origin
    return images


def _float_type(value: Value) -> str:
    """Returns the float type in which to hold a value: its own, or fp32 if it is quantized."""
    return value.element if value.element in FLOATS else "fp32"


def _float_types(builder: Builder) -> tuple[str, ...]:
    """Returns the float types that the backend stores tensors in."""
    return "fp32", *(name for name in HALF_FLOATS if name in builder.capabilities.fusions)


def _require_storage(builder: Builder, value: Value) -> None:
    # `native` could store each product's sums instead, but that would time `native` and the transfers.
    if _stored_element(value) in HALF_FLOATS and value.element not in _float_types(builder):
        raise NotImplementedError(f"the backend stores no {value.element} tensors, and {value.name!r} is one")


def _stored_element(value: Value) -> str:
    """Returns the element type in which kernels store a tensor.

    Activations of 2 to 4 bits take a byte each.
    """
    if value.element not in (*FLOATS, *QUANTIZED) or value.bits > 32:
        names = {"index": "index or mask", "fp32": "fp64"}
        element = names.get(value.element, value.element)
        raise NotImplementedError(
            f"tierbench's executor has no {element} tensors yet, and {value.name!r} is one"
        )
    unsigned = value.integer and value.qparams != UNIT_QPARAMS  # stored minus 128, so it needs all 8 bits
    return "int8" if value.element == "int4" or unsigned else value.element


def _lower_group(builder: Builder, group: Group) -> Stored:
    lead = group.lead
    rule = _RULES.get(lead.operator)
    only_floats = all(value.element in FLOATS for value in (*lead.inputs, *lead.outputs))
    if is_pointwise(lead) or (lead.operator == "Cast" and only_floats):
        rule = _pointwise
    elif rule is None and lead.kind == "elementwise":
        rule = _elementwise
    elif rule is None and lead.kind == "pool" and lead.work and not lead.operator.startswith("QLinear"):
        rule = _pool
    if lead.attributes_of(operators.Window).channels_last:
        rule = None
    if rule is None or len(lead.outputs) != 1:
        known = rule or lead.operator in ("Pad", "Cast", "Quant", "QuantizeLinear", "DequantizeLinear")
        raise _unsupported_form(lead) if known else NotImplementedError(f"no {lead.operator} kernel")
    for value in (*lead.inputs, *group.outputs):
        _require_storage(builder, value)
    if any(layer.operator in _ARITHMETIC and layer.outputs[0].integer for layer in group.layers):
        raise NotImplementedError("no kernel for arithmetic on integer types, which wraps and truncates")
    return rule(builder, group)


def _unsupported_form(layer: Layer) -> NotImplementedError:
    return NotImplementedError(f"no kernel for this form of {layer.operator}")


def _epilogue(group: Group) -> tuple[Epilogue, QParams]:
    """Returns the epilogue of the group's kernel, and the scale and zero point of its result."""
    lead, result = group.lead, group.outputs[0]
    own = lead.effect.epilogue if lead.effect else Epilogue()
    is_add = lead.kind == "elementwise" and own.residual  # the addition is its arithmetic, not its epilogue
    epilogue = group.epilogue or (Epilogue() if is_add else own)
    if epilogue.output not in FLOATS:
        found = [layer.effect.qparams for layer in group.layers if layer.effect and layer.effect.qparams]
        return epilogue, found[-1] if found else UNIT_QPARAMS
    if result.element in FLOATS or result.qparams is None:
        return replace(epilogue, output=_float_type(result)), UNIT_QPARAMS  # type: ignore[arg-type]
    quantizer = dequantizing(Epilogue(output=_stored_element(result)), result.qparams)  # type: ignore[arg-type]
    if (quantized := compose(epilogue, Effect(quantizer, qparams=result.qparams))) is None:
        raise NotImplementedError(f"its kernel cannot quantize the result to {quantizer.output}")
    return quantized, result.qparams


def _launch(
    builder: Builder, group: Group, problem: Problem, inputs: list[Stored], layout: Layout, qparams: QParams
) -> Stored:
    return builder.launch(
        group.lead.name, group.lead.kind, problem, inputs, layout, qparams, tuple(group.layers)
    )


def _image_layouts(window: WindowProblem) -> tuple[Layout, Layout]:
    """Returns the channels-last layouts of a convolution's or pool's input and output."""
    batch, *size, channels = replace(window, epilogue=None).output.shape
    source = (window.batch, window.channels, window.height, window.width)
    return Layout.of(source, _NHWC), Layout.of((batch, channels, *size), _NHWC)


def _product(builder: Builder, group: Group) -> Stored:
    lead = group.lead
    source, weights = lead.operands[:2]
    if weights is None or weights.name in (value.name for value in lead.inputs):
        raise NotImplementedError("its weights are not constant")
    problem = lead.work[0].problem if lead.effect else None
    source = lead.inputs[0] if source and source.name == lead.inputs[0].name else None
    if source and isinstance(problem, ConvProblem):
        input_layout, layout = _image_layouts(problem)
    elif source and isinstance(problem, GemmProblem) and len(weights.shape) == 2:
        input_layout, layout = builder.find(source).layout, Layout()
        if lead.attributes_of(operators.MatMul).transpose_a:
            input_layout = Layout.of(source.shape, (1, 0))
        elif (
            input_layout.of_rows(problem.m) is None
        ):  # otherwise the weights' rows are permuted to match the input
            input_layout = Layout()
    else:
        raise _unsupported_form(lead)

    operand = builder.read(source, input_layout, problem.precision if problem.precision in FLOATS else None)
    if common_element(operand.element, kernel_element := problem.types.activations.name) != kernel_element:
        raise NotImplementedError(f"its input is {operand.element}, but its kernel takes {kernel_element}")
    if lead.attributes_of(operators.MatMul).transpose_a:
        operand = replace(operand, layout=Layout())
    if isinstance(problem, ConvProblem) and any(problem.padding):
        problem = replace(problem, pad_value=operand.qparams.zero_point)

    epilogue, qparams = _epilogue(group)
    inside = {value.name for layer in group.layers for value in layer.outputs}
    others = [value for layer in group.layers for value in layer.inputs if value.name not in inside][1:]
    residuals = [
        builder.read(value, layout, epilogue.residual_element)
        for value in others or [source]
        if epilogue.residual
    ]
    fused = replace(problem, epilogue=epilogue if epilogue.features else None)
    if builder.capabilities.lacks(problem) or not builder.capabilities.lacks(fused):
        return _launch(builder, group, fused, [operand, *residuals], layout, qparams)

    sums = builder.launch(lead.name, lead.kind, problem, [operand], layout, layers=(lead,))
    finish = conversion(problem.output.shape, sums.element, epilogue)
    return builder.launch(
        f"{lead.name}:epilogue",
        "elementwise",
        finish,
        [sums, *residuals],
        layout,
        qparams,
        tuple(group.layers),
        builder.launches[-1],
    )


def _pool(builder: Builder, group: Group) -> Stored:
    lead, value = group.lead, group.lead.inputs[0]
    problem = lead.work[0].problem
    assert isinstance(problem, PoolProblem)
    input_layout, layout = _image_layouts(problem)
    counts = _counts_padding(lead, problem)
    pads_with_zero_point = counts and builder.find(value).qparams.zero_point != 0
    operand = builder.read(value, input_layout, "fp32" if pads_with_zero_point else None)
    problem = replace(problem, precision=operand.element, counts_padding=counts)
    unchanged = _stored_element(group.outputs[0]) == operand.element and group.outputs == lead.outputs
    if unchanged and (problem.operation == "max" or operand.element in FLOATS):
        return _launch(builder, group, problem, [operand], layout, operand.qparams)
    epilogue, qparams = _epilogue(group)
    problem = replace(problem, epilogue=dequantizing(epilogue, operand.qparams))
    return _launch(builder, group, problem, [operand], layout, qparams)


def _counts_padding(lead: Layer, problem: PoolProblem) -> bool:
    """Whether an average pool includes padding in its divisor.

    Padding that is added only to round the output size up never counts.
    """
    window = lead.attributes_of(operators.Window)
    if not window.counts_padding or not any(problem.padding):
        return False
    pads = window.pads
    end_pads = pads[2:] if len(pads) == 4 else (0, pads[1])
    if any(pads) and any(used > given for used, given in zip(problem.padding[2:], end_pads, strict=True)):
        raise NotImplementedError("no kernel for an average that counts only a part of its padding")
    return any(pads)


def _move_axes_last(order: AxisOrder, *axes: int) -> AxisOrder:
    return (*(axis for axis in order if axis not in axes), *axes)


def _pointwise(builder: Builder, group: Group) -> Stored:
    value = group.lead.inputs[0]
    if group.axis is None:
        operand, shape = builder.read(value), value.shape
        shape = permuted(shape, operand.layout.axis_order(shape) or tuple(range(len(shape))))
    else:
        order = _move_axes_last(builder.order(value), group.axis)
        operand, shape = builder.read(value, Layout.of(value.shape, order)), permuted(value.shape, order)
    epilogue, qparams = _epilogue(group)
    problem = conversion(shape, operand.element, dequantizing(epilogue, operand.qparams))
    return _launch(builder, group, problem, [operand], operand.layout, qparams)


def _elementwise(builder: Builder, group: Group) -> Stored:
    lead, shape = group.lead, group.lead.outputs[0].shape or (1,)
    activations = {value.name: value for value in lead.inputs}
    full_size_input = next((value for value in lead.inputs if value.shape == shape), None)
    order = builder.order(full_size_input) if full_size_input else tuple(range(len(shape)))
    inputs, shapes = [], []
    for operand in filter(None, lead.operands):
        aligned = (1,) * (len(shape) - len(operand.shape)) + operand.shape
        layout = Layout.of(aligned, order)
        if operand.name in activations:
            inputs.append(builder.read(activations[operand.name], layout))
        else:
            inputs.append(Stored(operand.name, "fp32", layout, constant=True))
        shapes.append(permuted(aligned, order))
    if len(inputs) != 2 and lead.operator in ("Sum", "Max", "Min"):
        raise NotImplementedError(f"no kernel for a {lead.operator} of {len(inputs)} tensors")
    epilogue, qparams = _epilogue(group)
    elements = tuple(stored.element for stored in inputs)
    problem = ElementwiseProblem(
        operation="add" if lead.operator == "Sum" else lead.operator.lower(),
        shape=permuted(shape, order),
        input_shapes=tuple(shapes),
        input_elements=() if set(elements) == {"fp32"} else elements,
        epilogue=epilogue if epilogue.features else None,
    )
    return _launch(builder, group, problem, inputs, Layout.of(shape, order), qparams)


def _norm(builder: Builder, group: Group) -> Stored:
    lead, value = group.lead, group.lead.inputs[0]
    axes = (1,) if lead.operator == "LRN" else lead.attributes_of(operators.Softmax).axes
    layout = Layout.of(value.shape, _move_axes_last(builder.order(value), *axes))
    width = math.prod(value.shape[axis] for axis in axes)
    epilogue, qparams = _epilogue(group)
    problem = NormProblem(
        precision=_float_type(value),
        operation="softmax",
        shape=(value.size // max(width, 1), width),
        epilogue=epilogue if epilogue.features else None,
    )
    if lead.operator == "LRN":
        lrn = lead.attributes_of(operators.LocalResponseNorm)
        problem = replace(
            problem, operation="lrn", size=lrn.size, alpha=lrn.alpha, beta=lrn.beta, offset=lrn.bias
        )
    return _launch(builder, group, problem, [builder.read(value, layout, problem.precision)], layout, qparams)


def _concat(builder: Builder, group: Group) -> Stored:
    lead, shape = group.lead, group.lead.outputs[0].shape
    activations = {value.name: value for value in lead.inputs}
    parts: list[Value] = [activations.get(value.name, value) for value in filter(None, lead.operands)]
    found = list(map(builder.find, parts))
    element = common_element(*(stored.element for stored in found))
    if lead.outputs[0].element in FLOATS or len({stored.qparams for stored in found}) > 1:
        element = _float_type(lead.outputs[0])
    order = builder.order(parts[0])
    rows = math.prod(permuted(shape, order)[: order.index(lead.attributes_of(operators.Concat).axis)])
    floats = element if element in FLOATS else None
    inputs = [builder.read(part, Layout.of(part.shape, order), floats) for part in parts]
    widths = tuple(part.size // max(rows, 1) for part in parts)
    problem = ConcatProblem(precision=element, rows=rows, widths=widths)
    return _launch(builder, group, problem, inputs, Layout.of(shape, order), inputs[0].qparams)


def _transpose(builder: Builder, group: Group) -> Stored:
    """Gives the tensor a new layout in place of moving its values, so it usually needs no kernel call."""
    value = group.lead.inputs[0]
    order = builder.order(value)
    axes = group.lead.attributes_of(operators.Transpose).order
    stored = builder.read(value, Layout.of(value.shape, order))
    return replace(stored, layout=Layout.of(group.lead.outputs[0].shape, tuple(map(axes.index, order))))


_RULES: dict[str, Callable[[Builder, Group], Stored]] = {
    **dict.fromkeys(("Conv", "Gemm", "MatMul"), _product),
    **dict.fromkeys(("Softmax", "LRN"), _norm),
    "Concat": _concat,
    "Transpose": _transpose,
}
