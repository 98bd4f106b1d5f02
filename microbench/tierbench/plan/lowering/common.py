"""What the rules for single operators share: types, epilogues and layouts."""

from dataclasses import replace

from tierbench.graph import UNIT_QPARAMS, Effect, Layer, QParams, Value
from tierbench.plan.fusion import Group, compose
from tierbench.plan.launches import AxisOrder, Builder, Layout, Stored, channels_last, dequantizing
from tierbench_kernels.precision import FLOATS, HALF_FLOATS, QUANTIZED
from tierbench_kernels.problem import Epilogue, Problem, WindowProblem

_NHWC = channels_last(4)


def float_type(value: Value) -> str:
    """Returns the float type in which to hold a value: its own, or fp32 if it is quantized."""
    return value.element if value.element in FLOATS else "fp32"


def is_index(value: Value) -> bool:
    return value.element == "index"


def read_operand(builder: Builder, layer: Layer, value: Value, layout: Layout, floats: str | None) -> Stored:
    """Like `Builder.read`, for an operand that may be a constant."""
    if activation := next((each for each in layer.inputs if each.name == value.name), None):
        return builder.read(activation, layout, floats)
    return Stored(value.name, floats or ("int32" if is_index(value) else "fp32"), layout, constant=True)


def storing(epilogue: Epilogue, element: str) -> Epilogue | None:
    """Returns the epilogue, or None if a pass over floats of this type does the same without it."""
    return epilogue if epilogue.features or element != "fp32" else None


def float_types(builder: Builder) -> tuple[str, ...]:
    """Returns the float types that the backend stores tensors in."""
    return "fp32", *(name for name in HALF_FLOATS if name in builder.capabilities.fusions)


def require_storage(builder: Builder, value: Value) -> None:
    # `native` could store each product's sums instead, but that would time `native` and the transfers.
    if stored_element(value) in HALF_FLOATS and value.element not in float_types(builder):
        raise NotImplementedError(f"the backend stores no {value.element} tensors, and {value.name!r} is one")


def stored_element(value: Value) -> str:
    """Returns the element type in which kernels store a tensor.

    Activations of 2 to 4 bits take a byte each.
    """
    if value.element not in (*FLOATS, *QUANTIZED) or value.bits > 32:
        if value.element == "index":
            raise NotImplementedError(
                f"no kernel for this use of {value.name!r}, which holds indices or a mask"
            )
        element = "fp64" if value.element == "fp32" else value.element
        raise NotImplementedError(
            f"tierbench's executor has no {element} tensors yet, and {value.name!r} is one"
        )
    unsigned = value.integer and value.qparams != UNIT_QPARAMS  # stored minus 128, so it needs all 8 bits
    return "int8" if value.element == "int4" or unsigned else value.element


def unsupported_form(layer: Layer) -> NotImplementedError:
    return NotImplementedError(f"no kernel for this form of {layer.operator}")


def epilogue_of(group: Group) -> tuple[Epilogue, QParams]:
    """Returns the epilogue of the group's kernel, and the scale and zero point of its result."""
    lead, result = group.lead, group.outputs[0]
    own = lead.effect.epilogue if lead.effect else Epilogue()
    is_add = lead.kind == "elementwise" and own.residual  # the addition is its arithmetic, not its epilogue
    epilogue = group.epilogue or (Epilogue() if is_add else own)
    if epilogue.output not in FLOATS:
        found = [layer.effect.qparams for layer in group.layers if layer.effect and layer.effect.qparams]
        return epilogue, found[-1] if found else UNIT_QPARAMS
    if result.element in FLOATS or result.qparams is None or is_index(result):
        return replace(epilogue, output=float_type(result)), UNIT_QPARAMS  # type: ignore[arg-type]
    quantizer = dequantizing(Epilogue(output=stored_element(result)), result.qparams)  # type: ignore[arg-type]
    if (quantized := compose(epilogue, Effect(quantizer, qparams=result.qparams))) is None:
        raise NotImplementedError(f"its kernel cannot quantize the result to {quantizer.output}")
    return quantized, result.qparams


def launch_group(
    builder: Builder, group: Group, problem: Problem, inputs: list[Stored], layout: Layout, qparams: QParams
) -> Stored:
    return builder.launch(
        group.lead.name, group.lead.kind, problem, inputs, layout, qparams, tuple(group.layers)
    )


def image_layouts(window: WindowProblem) -> tuple[Layout, Layout]:
    """Returns the channels-last layouts of a convolution's or pool's input and output."""
    batch, *size, channels = replace(window, epilogue=None).output.shape
    source = (window.batch, window.channels, window.height, window.width)
    return Layout.of(source, _NHWC), Layout.of((batch, channels, *size), _NHWC)


def move_axes_last(order: AxisOrder, *axes: int) -> AxisOrder:
    return (*(axis for axis in order if axis not in axes), *axes)
