"""The ONNX reader.

`source` opens a file and its `external` data, `flattening` orders its nodes, `axes` binds the inputs,
`inference` finds every tensor's shape and type on the `branches` and `loops` that run, `batching` finds the
batch axis, and `layers` turns the nodes into layers. `wire` and `expansion` hold a model to the `limits`
before it is parsed or inlined.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tierbench.errors import InputError
from tierbench.graph import Graph, Numbers
from tierbench.models.onnx.axes import Binding, bind_inputs
from tierbench.models.onnx.batching import check_rebatched, find_batch_axes, is_in_doubt, rebatched_binding
from tierbench.models.onnx.inference import Trace, trace
from tierbench.models.onnx.layers import lower
from tierbench.models.onnx.source import Source, flatten, read_source
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape

__all__ = ["Outline", "Source", "numbers_of", "read_graph", "read_source", "read_trace"]

_TRIAL_BATCH = 128  # as an image's height, it is enough for the usual windows and strides


class Outline(NamedTuple):
    """A model's structure and shapes, without its weights."""

    source: Source
    binding: Binding
    trace: Trace

    def graph(self) -> Graph:
        return _graph(*self)


def read_graph(
    source: Source, inputs: Mapping[str, Shape], dims: Mapping[str, int], batch: int | None
) -> Graph:
    return _graph(*read_trace(source, inputs, dims, batch))


def read_trace(
    source: Source, inputs: Mapping[str, Shape], dims: Mapping[str, int], batch: int | None
) -> Outline:
    """The source flattened, its inputs bound, and every tensor's shape and type."""
    source = flatten(source)
    binding, traced = _bound_and_traced(source, inputs, dims, batch)
    if batch is None or batch == binding.batch:
        return Outline(source, binding, traced)
    graph = _graph(source, binding, traced)
    wanted = rebatched_binding(source, binding, batch)
    retraced = trace(source, wanted, original=traced)
    check_rebatched(source, graph, _graph(source, wanted, retraced))
    return Outline(source, wanted, retraced)


def _bound_and_traced(
    source: Source, inputs: Mapping[str, Shape], dims: Mapping[str, int], batch: int | None
) -> tuple[Binding, Trace]:
    """With the batch on the usual axes, unless the graph shows it to be elsewhere, or nowhere."""
    binding = bind_inputs(source, inputs, dims, batch)
    # `batch` must not overwrite a length that was given, before it is known where the batch is.
    given = binding if batch is None else bind_inputs(source, inputs, dims, None)
    trial = next(filter(is_in_doubt, (given, binding)), None)
    if trial is None:
        if binding.assumed_batch and not binding.named_batch:
            binding = bind_inputs(source, inputs, dims, batch, _open_batch_axes(source, inputs, dims))
        return binding, trace(source, binding)
    traced = trace(source, trial)
    binding = bind_inputs(source, inputs, dims, batch, find_batch_axes(trial, traced))
    if binding.shapes == trial.shapes:
        return binding, replace(traced, batch=binding.batch)
    return binding, trace(source, binding)


def _open_batch_axes(
    source: Source, inputs: Mapping[str, Shape], dims: Mapping[str, int]
) -> dict[str, int] | None:
    """At a size of 1, an open axis of tokens or rows looks like a batch, so a larger one is followed.

    None if the model cannot take that size.
    """
    try:
        trial = bind_inputs(source, inputs, dims, _TRIAL_BATCH)
        return find_batch_axes(trial, trace(source, trial))
    except InputError:
        return None


def _graph(source: Source, binding: Binding, traced: Trace) -> Graph:
    layers, uncounted, notes = lower(traced)
    if not layers and not uncounted:
        raise InputError(
            f"{source.label}: the graph computes nothing from its inputs; export the model again"
        )
    return Graph(
        name=source.name,
        digest=hashlib.sha256(
            f"{_identity(source, binding)} {sorted(binding.shapes.items())}".encode()
        ).hexdigest()[:16],
        inputs=traced.values(binding.shapes),
        outputs=traced.values(traced.outputs),
        layers=layers,
        uncounted=uncounted,
        notes=(*source.notes, *binding.notes, *notes),
        batch=binding.batch,
        family=_family(source, binding),
        values=tuple((name, numbers_of(value)) for name, value in binding.values.items()),
    )


def numbers_of(values: Array) -> Numbers:
    """As few as say it all: one number, one row, or every number. Floats have only their type's digits."""
    if (values == values.flat[0]).all():
        values = values.ravel()[:1]
    elif (values == (row := values.reshape(-1, values.shape[-1])[0])).all():
        values = row
    numbers = tuple(int(each) if values.dtype.kind in "biu" else float(str(each)) for each in values.flat)
    return numbers if len(numbers) > 1 else numbers[0]


def _identity(source: Source, binding: Binding) -> str:
    switches = [f"{name}={value.item()}" for name, value in binding.switches.items()]
    values = [f"{name}={numbers_of(value)}" for name, value in sorted(binding.values.items())]
    return " ".join([source.digest, *switches, *values])


def _family(source: Source, binding: Binding) -> str:
    shapes = {}
    for name, shape in sorted(binding.shapes.items()):
        axes = [binding.batch_axes.get(name, 0), *range(len(shape))]
        batch_axis = next((axis for axis in axes if shape[axis : axis + 1] == (binding.batch,)), None)
        # At a batch of 1, any axis of 1 could be the batch's, so none of them counts.
        shapes[name] = [size for axis, size in enumerate(shape) if axis != batch_axis and size != 1]
    return hashlib.sha256(f"{_identity(source, binding)} {shapes}".encode()).hexdigest()[:16]
