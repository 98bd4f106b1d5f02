"""Reads an ONNX model into a `Graph`.

`source` opens a file, `inputs` gives its inputs their sizes, `inference` finds every tensor's shape and type,
`batching` finds the batch axis, and `layers` turns the nodes into layers. `dynamic_shapes` adds the models
whose work depends on values, and `feeds` generates valid inputs. `decomposing` replaces fused and integer
operators by their `definitions`, for a runtime that has only plain ones.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tierbench.errors import InputError
from tierbench.graph import Graph, Numbers
from tierbench.models.onnx.batching import check_rebatched, find_batch_axes, is_ambiguous, rebatched_binding
from tierbench.models.onnx.definitions import is_compound
from tierbench.models.onnx.inference import Trace, trace
from tierbench.models.onnx.inputs import Binding, bind_inputs
from tierbench.models.onnx.layers import make_layers
from tierbench.models.onnx.source import Source, flatten
from tierbench.models.onnx.subgraphs import subgraphs_of
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

_TRIAL_BATCH = 128  # large enough for common kernel sizes, in case the axis is really an image's height


class Outline(NamedTuple):
    """A model's structure and shapes, without its weights."""

    source: Source
    binding: Binding
    trace: Trace

    def graph(self) -> Graph:
        source, binding, traced = self
        layers, uncounted, notes = make_layers(traced)
        if not layers and not uncounted:
            raise InputError(
                f"{source.label}: the graph computes nothing from its inputs; export the model again"
            )
        return Graph(
            name=source.name,
            digest=_digest(source, binding, sorted(binding.shapes.items())),
            inputs=traced.values(binding.shapes),
            outputs=traced.values(traced.outputs),
            layers=layers,
            uncounted=uncounted,
            notes=(*source.notes, *binding.notes, *notes),
            batch=binding.batch,
            family=_digest(source, binding, _unbatched_shapes(binding)),
            values=tuple((name, numbers_of(value)) for name, value in binding.values.items()),
            decompose=_decompose if any(map(is_compound, traced.nodes)) else None,
            subgraphs=subgraphs_of(*self),
        )


def _decompose(graph: Graph) -> Graph:
    from tierbench.models.onnx.decomposing import decompose  # it imports this module

    return decompose(graph)


def read_trace(
    source: Source, inputs: Mapping[str, Shape] = {}, dims: Mapping[str, int] = {}, batch: int | None = None
) -> Outline:
    """Flattens the model, binds its inputs, and finds every tensor's shape and type."""
    source = flatten(source)
    as_exported = _bind_and_trace(source, inputs, dims, batch)
    if batch is None or batch == as_exported.binding.batch:
        return as_exported
    graph, binding = as_exported.graph(), rebatched_binding(source, as_exported.binding, batch)
    rebatched = Outline(source, binding, trace(source, binding, original=as_exported.trace))
    check_rebatched(source, graph, rebatched.graph())
    return rebatched


def _bind_and_trace(
    source: Source, inputs: Mapping[str, Shape], dims: Mapping[str, int], batch: int | None
) -> Outline:
    """Binds the inputs and traces the model, with the batch on the usual axes unless the graph disagrees."""
    binding = bind_inputs(source, inputs, dims, batch)
    # Until the batch axis is known, `batch` must not overwrite a length that the user gave.
    given = binding if batch is None else bind_inputs(source, inputs, dims, None)
    trial = next(filter(is_ambiguous, (given, binding)), None)
    if trial is None:
        if binding.is_batch_assumed and not binding.has_named_batch:
            binding = bind_inputs(source, inputs, dims, batch, _probe_batch_axes(source, inputs, dims))
        return Outline(source, binding, trace(source, binding))
    traced = trace(source, trial)
    binding = bind_inputs(source, inputs, dims, batch, find_batch_axes(trial, traced))
    if binding.shapes == trial.shapes:
        return Outline(source, binding, replace(traced, batch=binding.batch))
    return Outline(source, binding, trace(source, binding))


def _probe_batch_axes(
    source: Source, inputs: Mapping[str, Shape], dims: Mapping[str, int]
) -> dict[str, int] | None:
    """Returns each input's batch axis, or None if the model cannot take a large batch.

    It traces with a large batch, since at a size of 1 a dynamic axis of tokens looks like a batch too.
    """
    try:
        trial = bind_inputs(source, inputs, dims, _TRIAL_BATCH)
        return find_batch_axes(trial, trace(source, trial))
    except InputError:
        return None


def numbers_of(values: Array) -> Numbers:
    """Returns `values` in the shortest form that --value takes: one number, one row, or every number."""
    if (values == values.flat[0]).all():
        values = values.ravel()[:1]
    elif (values == (row := values.reshape(-1, values.shape[-1])[0])).all():
        values = row
    numbers = tuple(int(each) if values.dtype.kind in "biu" else float(str(each)) for each in values.flat)
    return numbers if len(numbers) > 1 else numbers[0]


def _digest(source: Source, binding: Binding, shapes: object) -> str:
    switches = [f"{name}={value.item()}" for name, value in binding.switches.items()]
    values = [f"{name}={numbers_of(value)}" for name, value in sorted(binding.values.items())]
    text = " ".join([source.digest, *switches, *values, str(shapes)])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _unbatched_shapes(binding: Binding) -> dict[str, list[int]]:
    shapes = {}
    for name, shape in sorted(binding.shapes.items()):
        axes = [binding.batch_axes.get(name, 0), *range(len(shape))]
        batch_axis = next((axis for axis in axes if shape[axis : axis + 1] == (binding.batch,)), None)
        # At a batch of 1, any axis of size 1 could be the batch axis, so all of them are dropped.
        shapes[name] = [size for axis, size in enumerate(shape) if axis != batch_axis and size != 1]
    return shapes
