"""The `backends` and `inspect` commands, which measure nothing."""

import dataclasses
from collections.abc import Mapping

from tierbench.features.modules import Module, takes_modules
from tierbench.features.saving import JSON, open_output, save_document
from tierbench.graph import Layer
from tierbench.host.facts import read_host
from tierbench.measure.backends import cpu_set, open_in_worker, with_forced_isa
from tierbench.measure.models import PathLike, Values, load_models, require_one
from tierbench.measure.worker.pool import WorkerPool
from tierbench.results.machine import BackendList
from tierbench.results.schema import InspectedLayer, Inspection, UncountedNode
from tierbench.runtimes.registry import backend_names


def backends(*, output: PathLike | None = None) -> BackendList:
    """List the backends that run here, and why the others cannot. Each is opened in a worker process."""
    host, file = read_host(), open_output(output, [], JSON)
    with WorkerPool() as pool:
        one_cpu = cpu_set(host, 1)
        entries = [
            open_in_worker(pool, host, with_forced_isa(name), one_cpu).entry() for name in backend_names()
        ]
    listing = BackendList(host=host, backends=entries)
    save_document(listing, file)
    return listing


@takes_modules
def inspect(
    model: PathLike | Module,
    *,
    example_inputs: object = None,
    inputs: Mapping[str, tuple[int, ...]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Values | None = None,
    batch: int | None = None,
    precision: str | None = None,
    output: PathLike | None = None,
) -> Inspection:
    """Count each layer's operations and bytes. `model` is an ONNX file or a built-in name."""
    precisions, batches = [] if precision is None else [precision], [] if batch is None else [batch]
    models = load_models([model], inputs, dims, precisions, batches, values)
    require_one(model, models, "inspect")
    graph = models[0].graph
    inspection = Inspection(
        name=graph.name,
        digest=graph.digest,
        inputs={value.name: list(value.shape) for value in graph.inputs},
        values=dict(graph.values),
        macs=graph.macs,
        weights=graph.weights,
        weight_bytes=sum(layer.weight_bytes for layer in graph.layers),
        activation_bytes=sum(layer.activation_bytes for layer in graph.layers),
        layers=list(map(_inspect_layer, graph.layers)),
        uncounted=[UncountedNode(**dataclasses.asdict(node)) for node in graph.uncounted],
        notes=list(graph.notes),
    )
    save_document(inspection, open_output(output, [model], JSON))
    return inspection


def _inspect_layer(layer: Layer) -> InspectedLayer:
    products = [
        str(work.problem) + (f" *{work.calls}" if work.calls > 1 else "")
        for work in layer.work
        if work.problem.macs
    ]
    outputs = ["x".join(map(str, value.shape)) or "scalar" for value in layer.outputs]
    return InspectedLayer(
        name=layer.name,
        operator=layer.operator,
        kind=layer.kind,
        precision=layer.precision,
        shape="; ".join(products or outputs),
        work=[{"problem": work.problem.to_dict(), "calls": work.calls} for work in layer.work],
        macs=layer.macs,
        weights=layer.weights,
        weight_bytes=layer.weight_bytes,
        activation_bytes=layer.activation_bytes,
        intensity=layer.intensity,
    )
