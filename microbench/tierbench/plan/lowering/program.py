"""Lowers a whole graph. An unsupported node raises NotImplementedError with its name."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tierbench.graph import Graph, Layer, Value
from tierbench.plan.fusion import Group, is_pointwise
from tierbench.plan.launches import (
    Builder,
    Layout,
    Program,
    Stored,
    channels_last,
    conversion,
    packed_tensors,
)
from tierbench.plan.lowering.common import (
    float_type,
    float_types,
    require_storage,
    stored_element,
    unsupported_form,
)
from tierbench.plan.lowering.rules import lower_group
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.precision import HALF_FLOATS
from tierbench_kernels.problem import (
    Epilogue,
    WindowProblem,
)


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
                builder.stored[group.outputs[0].name] = lower_group(builder, group)
            for view in (layer for layer in group.layers if layer.kind == "view"):
                _alias_view(builder, view)

    builder.step = None
    outputs = []
    for value in graph.outputs:
        with _errors_about(f"the output {value.name!r}"):
            require_storage(builder, value)
            outputs.append(builder.read(value, Layout(), None if value.integer else float_type(value)))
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
        raise unsupported_form(view)
    if view.inputs[0].name in builder.stored:  # else it was fused away
        builder.stored[view.outputs[0].name] = builder.stored[view.inputs[0].name]


def _load_input(builder: Builder, graph: Graph, value: Value, image: Value | None) -> Stored:
    """Returns the input as the caller supplies it, and adds launches that convert it for its readers."""
    floats = "fp32" if graph.retyped else float_type(value)
    given = Stored(value.name, "int8" if value.integer else floats)
    if value.element not in (*float_types(builder), "int8", "ternary", "binary"):
        # Let its first reader raise the error, since an operator's name tells the user more than an input's.
        builder.stored[value.name] = Stored(value.name, value.element)
        return given
    stored = builder.stored[value.name] = given
    with _errors_about(f"the input {value.name!r}"):
        if value.element in HALF_FLOATS:
            builder.stored[value.name] = builder.read(value, floats=value.element)
        elif graph.retyped and value.element != "fp32":
            epilogue = Epilogue(scale=True, output=stored_element(value))  # type: ignore[arg-type]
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
