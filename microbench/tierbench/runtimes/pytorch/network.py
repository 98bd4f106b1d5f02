"""Runs a graph as PyTorch calls, with the fusions that are usual in deployment.

The planner groups the layers. Norms, scales and biases are folded into the weights of the product before
them. A convolution is fused with its residual and ReLU where cuDNN's fused kernel is faster, and on a
CPU wherever oneDNN has one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from tierbench.graph import Graph, Layer, Value, operators
from tierbench.plan.fusion import EpilogueRules, Group, fuse
from tierbench.plan.patterns import merge
from tierbench.runtimes.pytorch.operators import (
    Constants,
    Function,
    Tensor,
    function_for,
    padded,
    split_window,
)
from tierbench.runtimes.pytorch.packed import can_pack, packed_convolution, packed_linear
from tierbench.runtimes.pytorch.patterns import find_patterns
from tierbench.runtimes.steps import StepFacts
from tierbench_kernels.backend import Call, Capabilities

_FUSIONS = Capabilities({}, fusions=("scale", "bias", "residual", "clip"))
_FOLDABLE = {"scale", "bias"}


@dataclass
class _Operation:
    """One or more layers as a function from tensors to tensors."""

    layer: Layer  # the first of them
    operands: Sequence[Value | None]
    outputs: Sequence[Value]
    variants: dict[str, Function]  # by name; the first is used, unless tuning finds a faster one
    tuning_key: object = None  # operations with equal keys share one tuning result

    @property
    def function(self) -> Function:
        return next(iter(self.variants.values()))


class Network:
    """A graph as PyTorch operations.

    `floats` is the type of all float tensors, or None for the model's own. `packed` chooses the CPU's
    operators, whose weights are packed once.
    """

    def __init__(
        self,
        graph: Graph,
        seed: int,
        place: torch.device,
        floats: str | None,
        channels_last: bool,
        packed: bool = False,
    ) -> None:
        for node in graph.uncounted:
            raise NotImplementedError(f"cannot run {node.operator} {node.name!r}: {node.reason}")
        if graph.open_weights is None:
            raise NotImplementedError(f"{graph.name} has no weights to run with")
        self._graph, self._floats, self._packed = graph, floats, packed
        self._constants = constants = Constants(graph.open_weights(seed).__getitem__, place, floats)
        self._format = torch.channels_last if channels_last else torch.contiguous_format
        self._has_images = any(layer.kind == "conv" for layer in graph.layers)
        self.variant = f"channels {'last' if channels_last else 'first'}" * self._has_images
        found = list(find_patterns(graph, constants))
        self._merged = {pattern.merged.name: (pattern.parts, function) for pattern, function in found}
        self._groups = fuse(merge(graph, (pattern for pattern, _ in found)), EpilogueRules(_FUSIONS))
        self._operations = [list(self._operations_of(group)) for group in self._groups]
        self._constant_tensors = self._constant_operands()
        last_reads = {v.name: each for own in self._operations for each in own for v in each.operands if v}
        self._freed_after: dict[int, list[str]] = {}
        for name in last_reads.keys() - {value.name for value in graph.outputs}:
            self._freed_after.setdefault(id(last_reads[name]), []).append(name)

    def new_inputs(self) -> list[Tensor]:
        """Returns empty input tensors, in the types and layouts that the network takes."""
        place, inputs = self._constants.place, self._graph.inputs
        tensors = (
            torch.empty(each.shape, dtype=self._constants.dtype(each), device=place) for each in inputs
        )
        return [self._in_memory_format(each) if self._has_images else each for each in tensors]

    @property
    def steps(self) -> tuple[StepFacts, ...]:
        return tuple(map(self._step, self._groups, self._operations))

    def __call__(self, inputs: Sequence[Tensor], mark: Callable[[int], object] | None = None) -> list[Tensor]:
        """Runs the network. `mark` is called with each step's number once that step has been launched."""
        return self._run(inputs, mark, lambda operation, operands: operation.function(*operands))

    def tune(self, inputs: Sequence[Tensor], seconds_of: Callable[[Call], float]) -> None:
        """Runs the network once, and keeps the fastest variant of each operation."""
        chosen: dict[object, str] = {}

        def seconds(function: Function, operands: Sequence[Tensor | None]) -> float:
            try:
                return seconds_of(partial(function, *operands))
            except torch.cuda.OutOfMemoryError:
                raise
            except RuntimeError:  # cuDNN has no fused kernel for some shapes and types
                return float("inf")

        def apply(operation: _Operation, operands: Sequence[Tensor | None]) -> object:
            variants = operation.variants
            if len(variants) > 1:
                if operation.tuning_key not in chosen:
                    chosen[operation.tuning_key] = min(
                        variants, key=lambda name: seconds(variants[name], operands)
                    )
                operation.variants = {chosen[operation.tuning_key]: variants[chosen[operation.tuning_key]]}
            with _errors_about(operation.layer):
                return operation.function(*operands)

        self._run(inputs, None, apply)

    def _run(
        self,
        inputs: Sequence[Tensor],
        mark: Callable[[int], object] | None,
        apply: Callable[[_Operation, Sequence[Tensor | None]], object],
    ) -> list[Tensor]:
        tensors = self._constant_tensors | {
            value.name: each for value, each in zip(self._graph.inputs, inputs, strict=True)
        }
        for step, operations in enumerate(self._operations):
            for operation in operations:
                result = apply(operation, [value and tensors[value.name] for value in operation.operands])
                results = result if isinstance(result, list | tuple) else [result]
                tensors.update(zip((value.name for value in operation.outputs), results, strict=True))
                for name in self._freed_after.get(
                    id(operation), ()
                ):  # so that later tensors reuse its memory
                    del tensors[name]
            if mark:
                mark(step)
        return [tensors[value.name] for value in self._graph.outputs]

    def _constant_operands(self) -> dict[str, Tensor]:
        operations = [each for own in self._operations for each in own]
        activations = {value.name for value in self._graph.inputs}
        activations.update(value.name for each in operations for value in each.outputs)
        tensors: dict[str, Tensor] = {}
        for operation in operations:
            with _errors_about(operation.layer):
                fixed = (value for value in operation.operands if value and value.name not in activations)
                tensors |= {value.name: self._constants.tensor(value) for value in fixed}
        return tensors

    def _in_memory_format(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous(memory_format=self._format) if tensor.dim() == 4 else tensor.contiguous()

    def _operations_of(self, group: Group) -> Iterator[_Operation]:
        rest = list(group.layers)
        if _has_foldable_weights(group.lead):
            with _errors_about(group.lead):
                yield self._product(rest)
        for layer in rest:
            with _errors_about(layer):
                merged = self._merged.get(layer.name)
                function = merged[1] if merged else function_for(layer, self._constants)
            yield _Operation(layer, layer.operands, layer.outputs, {layer.operator: function})

    def _product(self, layers: list[Layer]) -> _Operation:
        """Pops the product from the start of `layers`, with the following layers that fuse into it."""
        lead = last = layers.pop(0)

        def take(suits: Callable[[Layer, frozenset[str]], bool]) -> Layer | None:
            nonlocal last
            layer = layers[0] if layers else None
            if not (layer and layer.effect and last.outputs[0] in layer.inputs):
                return None
            if not suits(layer, frozenset(layer.effect.epilogue.features)):
                return None
            last = layers.pop(0)
            return last

        folded = list(iter(partial(take, lambda _, features: bool(features) and features <= _FOLDABLE), None))
        weights, bias = self._folded_weights(lead, folded)
        source = lead.inputs[0]
        packs = self._packed and can_pack(weights) and source.size > 0
        if lead.kind != "conv":
            linear: dict[str, Function] = {"linear": lambda x: functional.linear(x, weights, bias)}
            if packs and len(source.shape) > 1:
                linear = packed_linear(lead, weights, bias)
            return _Operation(lead, [source], last.outputs, linear)
        sums = last.outputs[0]
        added = take(lambda _, features: features == {"residual"})
        residuals = [value for value in added.inputs if value != sums] if added else []
        clip = take(lambda layer, _: layer.operator == "Relu")
        if packs and weights.dim() == 4:
            if not (added or clip):
                clip = take(lambda layer, _: layer.operator == "Clip")
            limits = clip.effect.epilogue if clip and clip.effect else None
            variants = packed_convolution(lead, weights, bias, bool(added), limits)
        else:
            variants = _convolution_variants(lead, weights, bias, bool(added), bool(clip), self._constants)
            if self._packed:  # the others are cuDNN's
                variants = dict([next(iter(variants.items()))])
        tuning_key = (lead.work, lead.attributes, tuple(variants))
        return _Operation(lead, [source, *residuals], last.outputs, variants, tuning_key)

    def _folded_weights(self, lead: Layer, layers: Sequence[Layer]) -> tuple[Tensor, Tensor | None]:
        """Returns the weights, output channels first, and the bias, with `layers` folded in.

        The layers are affine, so evaluating them at two points gives their scale and offset.
        """
        constants, attributes = self._constants, lead.attributes_of(operators.MatMul)
        _, matrix, addend = (*lead.operands, None)[:3]
        assert matrix and lead.effect
        weights = constants.exact(matrix)
        weights = weights if lead.kind == "conv" or attributes.transpose_b else weights.T
        bias = torch.zeros(len(weights), dtype=torch.float64)
        if addend:
            bias += attributes.beta * constants.exact(addend).reshape(-1)
        shape = [1] * len(lead.outputs[0].shape)
        shape[1 if lead.kind == "conv" else -1] = -1
        points = [bias.reshape(shape), bias.reshape(shape) + attributes.alpha]
        for layer in layers:
            function, operands = function_for(layer, constants), list(filter(None, layer.operands))
            fixed = {value: constants.exact(value) for value in operands if value not in layer.inputs}
            points = [function(*(fixed.get(value, end) for value in operands)) for end in points]
        weights = weights * (points[1] - points[0]).reshape(-1, *[1] * (weights.dim() - 1))
        bias = constants.placed(points[0].reshape(-1), lead.inputs[0]) if points[0].any() else None
        return self._in_memory_format(constants.placed(weights, lead.inputs[0])), bias

    def _step(self, group: Group, operations: Sequence[_Operation]) -> StepFacts:
        parts = [part for each in group.layers for part in self._merged.get(each.name, ([each],))[0]]
        names = [next(iter(each.variants)) for each in operations if each.layer.kind != "view"]
        return StepFacts(
            name=group.lead.name,
            kind=group.lead.kind,
            layers=tuple(part.name for part in parts),
            variant=" + ".join(names) or "view",
            precision=self._floats,
        )


def _has_foldable_weights(layer: Layer) -> bool:
    """Whether the layer multiplies its one input by a constant, and adds at most a constant per channel."""
    if layer.operator not in ("Conv", "Gemm", "MatMul") or layer.effect is None or len(layer.inputs) != 1:
        return False
    source, matrix = layer.operands[:2]
    if source != layer.inputs[0] or matrix is None or layer.operands.count(source) > 1 or source.integer:
        return False
    return layer.kind == "conv" or (
        len(matrix.shape) == 2 and not layer.attributes_of(operators.MatMul).transpose_a
    )


def _convolution_variants(
    layer: Layer,
    weights: Tensor,
    bias: Tensor | None,
    has_residual: bool,
    has_relu: bool,
    constants: Constants,
) -> dict[str, Function]:
    convolve = function_for(layer, constants)

    def unfused(x: Tensor, residual: Tensor | None = None) -> Tensor:
        sums = convolve(x, weights, bias)
        sums = sums if residual is None else sums.add_(residual)
        return sums.relu_() if has_relu else sums

    variants = {" + ".join(["conv", *["add"] * has_residual, *["relu"] * has_relu]): unfused}
    if not has_relu or weights.dim() != 4:
        return variants
    window, (padding, border) = layer.attributes_of(operators.Window), split_window(layer)
    rest = (bias, window.strides, padding, window.dilations, window.groups)

    def fused(x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return torch.cudnn_convolution_relu(padded(x, border), weights, *rest)
        return torch.cudnn_convolution_add_relu(padded(x, border), weights, residual, 1, *rest)

    return variants | {"cudnn conv-add-relu" if has_residual else "cudnn conv-relu": fused}


@contextmanager
def _errors_about(layer: Layer) -> Iterator[None]:
    try:
        yield
    except torch.cuda.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError) as error:  # includes NotImplementedError
        cause = str(error).strip().partition("\n")[0]
        raise NotImplementedError(f"cannot run {layer.operator} {layer.name!r}: {cause}") from error
