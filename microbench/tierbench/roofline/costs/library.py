"""Predicts the kernels that a library runs for a graph, from the rules that a calibration learnt.

The names and values of the facts below are stored in profiles, so they must not change.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tierbench.graph import PRODUCT_KINDS, Graph, Layer, Value, operators
from tierbench.graph.precisions import unpacks_to_int8
from tierbench.plan.fusion import FusionState, Group, fuse
from tierbench.results.costs import Rules
from tierbench.roofline.costs.decisions import Facts, alignment, decide, shape_facts
from tierbench.roofline.costs.kernels import (
    DEQUANTIZE,
    FIRST_CONVOLUTION,
    QUANTIZE,
    Kernel,
    broadcast_span,
    copy_kernel,
    layer_class,
    quantizing_kernel,
    transposed_span,
)

ABSORBED = "absorbed"  # the path of a layer that gets no step of its own
HOST = "host"  # the "layout" of a step that falls back to the CPU, since that also costs a copy
Reorder = tuple[Value, str, str]  # a tensor, the layout that it has, and the layout that it is copied to


@dataclass(eq=False)
class LibraryStep(Group):
    path: str = ""
    layout: str = ""  # empty for the model's own layout
    has_activation: bool = False  # once it has one, nothing linear can be fused
    has_residual: bool = False
    on_codes: bool = False  # it reads and writes 8-bit codes


class LibraryRules:
    """Fusion rules for `fuse`, from a library's decision trees. `seen_paths` overrides them, by layer."""

    def __init__(self, rules: Rules, seen_paths: Mapping[str, str] | None = None) -> None:
        self.rules = rules
        self.patterns: Collection[str] = rules.idioms
        self.seen_paths = seen_paths or {}

    def place(self, layer: Layer, state: FusionState[LibraryStep]) -> LibraryStep:
        target = _absorbing_step(layer, state)
        path = self.path(layer, target, state)
        if path != ABSORBED:
            layout, _ = _layout(layer, path, _input_layouts(layer, state), self.rules)
            on_codes = (
                _reads_codes(layer, state) if layer.kind == "view" else path in self.rules.integer_paths
            )
            return LibraryStep([layer], path=path, layout=layout, on_codes=on_codes)
        if target is None:
            return LibraryStep([layer], path=ABSORBED)
        target.has_activation |= layer_class(layer) in ("activation", "transcendental")
        target.has_residual |= len(layer.inputs) > 1
        return target

    def path(self, layer: Layer, target: LibraryStep | None, state: FusionState[LibraryStep]) -> str:
        """Returns the layer's path.

        An operator that was never calibrated fuses as it does in most runtimes.
        """
        if self.rules.integer_paths and layer.operator in (QUANTIZE, DEQUANTIZE):
            return ABSORBED  # `library_kernels` adds those that the steps around them need
        if seen := self.seen_paths.get(layer.name):
            return seen
        if tree := self.rules.paths.get(layer.operator):
            return decide(tree, layer_facts(layer, target, state))
        if layer.kind == "view" or (layer.operator in (QUANTIZE, DEQUANTIZE) and layer.inputs):
            return ABSORBED
        may_fuse = layer.effect and layer.kind not in PRODUCT_KINDS
        return ABSORBED if may_fuse and layer_facts(layer, target, state).get("could be an epilogue") else ""


def _absorbing_step(layer: Layer, state: FusionState[LibraryStep]) -> LibraryStep | None:
    """Returns the step that a layer would be fused into, preferring a product that nothing else reads."""
    writers = state.writers
    inputs = [each for each in layer.inputs if each.name in writers and writers[each.name].path != ABSORBED]

    def preference(value: Value) -> tuple[bool, bool]:
        step = writers[value.name]
        is_private_product = bool(state.flow.sole_reader(value)) and step.lead.kind in PRODUCT_KINDS
        return is_private_product, not step.has_activation

    return writers[max(inputs, key=preference).name] if inputs else None


def _input_layouts(layer: Layer, state: FusionState[LibraryStep]) -> set[str]:
    return {state.writers[each.name].layout if each.name in state.writers else "" for each in layer.inputs}


def _reads_codes(layer: Layer, state: FusionState[LibraryStep]) -> bool:
    return any(state.writers[each.name].on_codes for each in layer.inputs if each.name in state.writers)


def layer_facts(layer: Layer, target: LibraryStep | None, state: FusionState[LibraryStep]) -> Facts:
    """Returns the facts that a decision tree may test, with those that most often matter first.

    `target` is the step that the layer would be fused into.
    """
    shape, readers = layer.inputs[0].shape if layer.inputs else (), state.flow.readers
    facts: dict[str, int | str] = {"rank": len(shape), "class": layer_class(layer)}
    facts["element"] = layer.inputs[0].element if layer.inputs else ""
    if layer.kind not in ("conv", "gemm"):
        facts["layout"] = " and ".join(sorted(layout or "plain" for layout in _input_layouts(layer, state)))
    if layer.work and layer.kind in ("conv", "gemm", "pool"):
        facts |= shape_facts(layer.work[0].problem)
    elif layer.operator == "Transpose":
        order = layer.attributes_of(operators.Transpose).order
        facts["moves values"] = int(transposed_span(shape, order) < math.prod(shape))
        facts["order"] = " ".join(map(str, order))
    if layer.kind not in ("conv", "gemm", "pool"):
        last = target.layers[-1] if target else None
        sole_target = target if last and all(len(readers[each.name]) == 1 for each in last.outputs) else None
        fusable_target = sole_target if sole_target and not sole_target.has_activation else None
        facts |= {
            "sole reader of": sole_target.lead.operator if sole_target else "",
            "could be an epilogue": int(bool(fusable_target and fusable_target.lead.macs)),
            "could be an epilogue of": fusable_target.path if fusable_target else "",
            "operands": _describe_operands(layer),
            "after a residual": int(bool(target and target.has_residual)),
            "follows": last.operator if last else "",
            "follows two tensors": int(bool(last and len(last.inputs) > 1)),
        }
    if layer.kind != "conv":
        following = {each.operator if each else "output" for each in readers[layer.outputs[0].name]}
        facts["precedes"] = " and ".join(sorted(following))
    facts["precision"] = layer.precision
    if layer.kind != "conv":
        facts["reads codes"] = int(_reads_codes(layer, state))
        facts["readers"] = min(len(readers[layer.outputs[0].name]), 2)
        facts["shares its input"] = int(any(len(readers[each.name]) > 1 for each in layer.inputs[:1]))
    return facts


def _describe_operands(layer: Layer) -> str:
    if len(layer.inputs) > 1:
        return "equal tensors" if len({value.shape for value in layer.inputs}) == 1 else "unequal tensors"
    constants = [value for value in layer.operands if value and value not in layer.inputs]
    if not constants or layer_class(layer) != "arithmetic":
        return "one tensor"
    sides = sum(side > 1 for side in constants[0].shape)
    return ("a number", "a vector", "a table")[min(sides, 2)]


def layout_category(layer: Layer) -> str | None:
    """Returns the layer's key in `Rules.indifferent`, which lists the layers that accept any layout.

    Returns None for a layer that always needs a particular layout.
    """
    if layer.operator == "Concat":
        widths = [value.shape[1] for value in layer.inputs if len(value.shape) > 1]
        return f"Concat of multiples of {min(alignment(*widths), 16)}"
    if layer.kind in PRODUCT_KINDS:
        return FIRST_CONVOLUTION if layer_class(layer) == FIRST_CONVOLUTION else None
    return f"{layer.operator} of {_describe_operands(layer)}"


def _layout(layer: Layer, path: str, input_layouts: Collection[str], rules: Rules) -> tuple[str, bool]:
    """Returns the layout that a step works in, and whether its inputs must be copied to that layout."""
    layout = rules.layouts.get(path, "")
    if len(input_layouts) == 1 and rules.indifferent and layout_category(layer) in rules.indifferent:
        return layout or next(iter(input_layouts)), False
    return layout, True


def with_reorders(
    graph: Graph, steps: Sequence[LibraryStep], rules: Rules
) -> Iterator[LibraryStep | Reorder]:
    """Yields the steps, with the changes of layout that they and the graph's outputs need."""
    layouts: dict[str, str] = {}  # by tensor
    copies: set[tuple[str, str]] = set()

    def reorders(values: Sequence[Value], target: str) -> Iterator[Reorder]:
        for value in values:
            if (source := layouts.get(value.name, "")) != target and (value.name, target) not in copies:
                copies.add((value.name, target))
                yield value, source, target

    for step in steps:
        input_layouts = {layouts.get(value.name, "") for value in step.lead.inputs}
        layout, must_copy = _layout(step.lead, step.path, input_layouts, rules)
        if must_copy:
            yield from reorders(step.lead.inputs, layout)
        layouts |= {value.name: layout for layer in step.layers for value in layer.outputs}
        yield step
    yield from reorders(graph.outputs, "")


def library_kernels(
    graph: Graph, rules: Rules, seen_paths: Mapping[str, str] | None = None
) -> Iterator[Kernel]:
    pending: list[str] = []  # layers that were absorbed with no step before them; the next step lists them
    codes: set[str] = set()  # the tensors that the library holds in 8 bits
    for step in with_reorders(graph, fuse(graph, LibraryRules(rules, seen_paths)), rules):
        if isinstance(step, tuple):
            value, source, target = step
            name, path = f"{value.name}:{target or 'plain'}", f"{source or 'plain'} to {target or 'plain'}"
            yield copy_kernel(name, value.size, _stored_bytes(value), HOST in (source, target), path)
        elif step.path == ABSORBED:
            pending += step.names
        else:
            kernel = _kernel(step, (*pending, *step.names))
            yield from _with_conversions(kernel, step, codes) if rules.integer_paths else [kernel]
            pending = []
    for value in graph.outputs:
        if value.name in codes and (graph.retyped or value.bits > 8):
            yield quantizing_kernel(f"{value.name}:dequantize", value.size, DEQUANTIZE)


def _with_conversions(kernel: Kernel, step: LibraryStep, codes: set[str]) -> Iterator[Kernel]:
    """Yields a step's kernel, with the conversions between floats and codes around it, and updates `codes`.

    The path decides a step's types, so a QDQ file and a retyped model are priced alike. A tensor is quantized
    once, but dequantized for each of its readers.
    """
    lead, written = step.lead, [value.name for layer in step.layers for value in layer.outputs]
    if lead.kind == "view":
        codes.update(written if any(value.name in codes for value in lead.inputs) else ())
        yield kernel
        return
    read = [value for value in lead.inputs if value.element != "index"]
    for value in read:
        if step.on_codes and value.name not in codes:
            codes.add(value.name)
            yield quantizing_kernel(f"{value.name}:quantize", value.size, QUANTIZE)
        elif not step.on_codes and value.name in codes:
            yield quantizing_kernel(f"{lead.name}:{value.name}:dequantize", value.size, DEQUANTIZE)

    def resized(size_bytes: int, values: Sequence[Value]) -> int:
        own_bytes = sum(map(_stored_bytes, values))
        width = 1 if step.on_codes else 4
        return (
            size_bytes * width * sum(value.size for value in values) // own_bytes if own_bytes else size_bytes
        )

    yield replace(
        kernel,
        path=kernel.path if step.layout in kernel.path else f"{kernel.path}, {step.layout}",
        read_bytes=resized(kernel.read_bytes, read),
        written_bytes=resized(kernel.written_bytes, lead.outputs),
        epilogue=kernel.epilogue - {"quantize"},
    )
    quantized = [layer.outputs[0] for layer in step.layers if layer.operator == QUANTIZE]
    if step.on_codes or quantized:
        codes.update(written)
    for value in () if step.on_codes else quantized:
        yield quantizing_kernel(f"{value.name}:quantize", value.size, QUANTIZE)


def _stored_bytes(value: Value) -> int:
    """Returns a tensor's bytes in a library, which stores values of under 8 bits as fp32."""
    return value.dense_bytes if value.bits >= 8 else 4 * value.size


def _kernel(step: LibraryStep, names: tuple[str, ...]) -> Kernel:
    lead, *absorbed = step.layers
    read, results = ((), ()) if lead.kind == "view" else (lead.inputs, lead.outputs)
    read_bytes = sum(map(lead.read_bytes if lead.selects else _stored_bytes, read))
    residuals = sum(len(layer.inputs) > 1 for layer in absorbed if layer.kind == "elementwise")
    written_bytes = sum(map(_stored_bytes, results))
    precision = "int8" if unpacks_to_int8(lead) else lead.precision
    widened = lead.macs and precision not in ("fp32", "fp16", "int8")
    parts = set(filter(None, map(_epilogue_part, absorbed if lead.macs else ())))
    parts |= {"hard-swish" for layer in absorbed if lead.macs and layer.operator == "HardSwish"}
    return Kernel(
        name=lead.name,
        kind=lead.kind,
        cost_class=layer_class(lead),
        precision=precision if lead.macs and not widened else "fp32",
        path=step.path + _variant(lead),
        layers=names,
        work=lead.work,
        inputs=sum(value.size for value in read),
        outputs=sum(value.size for value in results),
        read_bytes=read_bytes + residuals * written_bytes,
        written_bytes=written_bytes,
        weight_bytes=sum(4 * each.size for each in lead.matrices) if widened else lead.weight_bytes,
        matrices=tuple(each.name for each in lead.matrices),
        span=_span(lead),
        epilogue=frozenset(parts),
        views=2 if lead.kind == "gemm" and lead.matrices and len(lead.outputs[0].shape) > 2 else 0,
    )


def _variant(layer: Layer) -> str:
    """Returns a suffix for the path of a layer whose attributes choose other code under the same name."""
    if layer_class(layer) == "softmax":
        axes = layer.attributes_of(operators.Softmax).axes
        is_strided = math.prod(layer.outputs[0].shape[max(axes, default=0) :][1:]) > 1
        return ", strided" * is_strided  # a library transposes the axis to the end, and back
    return ", by tanh" * layer.attributes_of(operators.Gelu).by_tanh


def _epilogue_part(layer: Layer) -> str | None:
    if layer.kind == "elementwise" and len(layer.inputs) > 1:
        return "residual"
    if layer.operator == "Relu":  # done in registers, whereas other activations may need another pass
        return "ReLU"
    if layer.operator == "DynamicQuantizeLinear":  # the next product does it
        return None
    parts = {"transcendental": "function", "activation": "activation", "conversion": "quantize"}
    return parts.get(layer_class(layer))


def _span(layer: Layer) -> int:
    """Returns the length of the contiguous runs of values that the layer handles, or 0 for one run."""
    if not layer.inputs or layer.macs:
        return 0
    source, result, name = layer.inputs[0].shape, layer.outputs[0].shape, layer_class(layer)
    if layer.operator == "Transpose":
        return transposed_span(source, layer.attributes_of(operators.Transpose).order)
    if name == "arithmetic":
        return broadcast_span(result, [value.shape for value in layer.operands if value])
    if name == "softmax":
        return math.prod(source[axis] for axis in layer.attributes_of(operators.Softmax).axes)
    if name == "norm":
        return math.prod(source[-1:])
    if name in ("scaling", "global pool"):
        return math.prod(source[2:])
    if name == "reduction":
        return math.prod(source) // max(math.prod(result), 1)
    if name in ("concat", "copy") and len(source) == len(result):
        changed = [axis for axis in range(len(source)) if source[axis] != result[axis]]
        return math.prod(min(source, result)[max(changed, default=0) :])
    return 0
