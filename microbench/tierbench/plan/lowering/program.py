"""Lowers a whole graph.

A node that no kernel takes is left to ONNX Runtime. If the model's format does not allow that, it raises
NotImplementedError with the node's name.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tierbench.graph import Graph, Layer, Uncounted, Value
from tierbench.graph.subgraphs import Subgraphs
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
from tierbench.plan.lowering.delegating import Delegator, is_plain_view
from tierbench.plan.lowering.indices import only_cast
from tierbench.plan.lowering.joining import join_projections
from tierbench.plan.lowering.rules import lower_group
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.precision import HALF_FLOATS
from tierbench_kernels.problem import Epilogue, WindowProblem

_REFUSALS = (NotImplementedError, ValueError)  # a problem raises ValueError if it is, say, empty
_UNSIZED = "its shapes are known only in a run"


def lower(graph: Graph, groups: Sequence[Group], capabilities: Capabilities) -> Program:
    subgraphs = graph.subgraphs if graph.open_weights else None
    if subgraphs is None:
        for node in graph.uncounted:
            raise NotImplementedError(f"cannot run {node.operator} {node.name!r}: {node.reason}")
    builder = Builder(capabilities, graph.retyped is not None)
    builder.only_cast = only_cast(graph)
    builder.loading = True
    images = _input_images(graph)
    inputs = tuple(_load_input(builder, graph, value, images.get(value.name)) for value in graph.inputs)
    builder.loading = False

    if subgraphs:
        _lower_or_delegate(builder, graph, groups, subgraphs)
    else:
        for group in groups:
            with _errors_about(f"{group.lead.operator} {group.lead.name!r}"):
                _lower(builder, group, [layer for layer in group.layers if layer.kind == "view"])

    builder.step = None
    outputs: dict[str, Stored | None] = dict.fromkeys(subgraphs.outputs if subgraphs else ())
    for value in graph.outputs:
        if not (subgraphs and value.name in subgraphs.unsized):
            with _errors_about(f"the output {value.name!r}"):
                outputs[value.name] = _read_output(builder, value)
    plain = [each.stored for step in builder.delegated for each in step.inputs]
    plain += filter(None, outputs.values())
    join_projections(builder, plain)
    packed = packed_tensors(builder.launches, plain, capabilities)
    return Program(graph, tuple(builder.launches), inputs, outputs, packed, tuple(builder.delegated))


def _lower(builder: Builder, group: Group, views: Sequence[Layer]) -> None:
    builder.step = group.lead.name
    if group.lead.kind != "view":
        builder.stored[group.outputs[0].name] = lower_group(builder, group)
    for view in views:
        _alias_view(builder, view)


def _lower_or_delegate(builder: Builder, graph: Graph, groups: Sequence[Group], subgraphs: Subgraphs) -> None:
    """Lowers each group that a kernel takes. All that follows an unsized tensor runs in one last step."""
    delegator, refused = Delegator(graph, builder), dict(subgraphs.refused)
    last: list[tuple[Sequence[Layer], str]] = []

    def is_unsized(layer: Layer) -> bool:
        return any(value.name in subgraphs.unsized for value in layer.outputs)

    def delegate(layers: Sequence[Layer], reason: str) -> None:
        if any(map(is_unsized, layers)):
            last.append((layers, reason))
        else:
            delegator.add(layers, reason)

    for item in _in_running_order(graph, groups):
        if isinstance(item, Uncounted):
            delegate([delegator.as_layer(item)], item.reason)
            continue
        # A view with several outputs or an unsized one, and the views of that, cannot alias the result.
        apart, unaliased = [], set[str]()
        for view in (layer for layer in item.layers[1:] if layer.kind == "view"):
            if not is_plain_view(view) or is_unsized(view) or view.inputs[0].name in unaliased:
                apart.append(view)
                unaliased.update(value.name for value in view.outputs)
        layers = [layer for layer in item.layers if layer.outputs[0].name not in unaliased]
        if any(value.name in subgraphs.unsized for value in item.outputs):
            last.append((item.layers, _UNSIZED))
            continue
        if item.lead.name in refused:
            delegator.add(layers, refused[item.lead.name])
        elif is_plain_view(item.lead) and delegator.is_needed_by(layers):
            delegator.add(layers, None)
        else:
            _try_kernels(builder, delegator, item, layers)
        for view in apart:
            delegate([view], _UNSIZED if is_unsized(view) else str(unsupported_form(view)))

    for waiting in last:
        delegator.add(*waiting)
    if delegator.waiting:
        first, _ = next((each for each in delegator.waiting if each.reason), delegator.waiting[0])
        with _errors_about(f"{first.operator} {first.name!r}"):
            delegator.emit([name for name in subgraphs.outputs if name in subgraphs.unsized])


def _try_kernels(builder: Builder, delegator: Delegator, group: Group, layers: Sequence[Layer]) -> None:
    """Lowers a group after the waiting layers that it needs. If that fails, it waits with them."""
    needs_waiting = delegator.is_needed_by(layers)
    try:
        with builder.attempt():
            if needs_waiting:
                delegator.emit()
            _lower(builder, group, [layer for layer in layers if layer.kind == "view"])
    except _REFUSALS as error:
        delegator.add(layers, str(error))
    else:
        if needs_waiting:
            delegator.clear()


def _in_running_order(graph: Graph, groups: Sequence[Group]) -> Iterator[Group | Uncounted]:
    """Yields the groups, with each uncounted node before the first that needs it or a later node."""
    ends = {value.name: end for end, node in enumerate(graph.uncounted, 1) for value in node.outputs}
    done = 0
    for group in groups:
        end = max((ends.get(value.name, 0) for layer in group.layers for value in layer.inputs), default=0)
        yield from graph.uncounted[done:end]
        done = max(done, end)
        yield group
    yield from graph.uncounted[done:]


def _read_output(builder: Builder, value: Value) -> Stored:
    if value.element in ("index", "int32"):
        return builder.read(value, Layout())
    require_storage(builder, value)
    return builder.read(value, Layout(), None if value.integer else float_type(value))


@contextmanager
def _errors_about(subject: str) -> Iterator[None]:
    try:
        yield
    except _REFUSALS as error:
        raise NotImplementedError(f"cannot run {subject}: {error}") from None


def _alias_view(builder: Builder, view: Layer) -> None:
    if not is_plain_view(view):
        raise unsupported_form(view)
    if view.inputs[0].name in builder.stored:  # else it was fused away
        builder.stored[view.outputs[0].name] = builder.stored[view.inputs[0].name]


def _load_input(builder: Builder, graph: Graph, value: Value, image: Value | None) -> Stored:
    """Returns the input as the caller supplies it, and adds launches that convert it for its readers."""
    if value.element == "index":
        builder.index_inputs.add(value.name)
        return builder.stored.setdefault(value.name, Stored(value.name, "int32"))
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
