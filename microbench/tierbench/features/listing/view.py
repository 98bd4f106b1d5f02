"""Shows what `backends` and `inspect` list."""

from tierbench.render.sections import Cell, Sections, Table, Text, Title, grouped
from tierbench.render.text import count, figure, percent, sentence, size
from tierbench.results.machine import BackendEntry, BackendList
from tierbench.results.schema import Inspection
from tierbench.wording import plural

_GEMM_AND_CONV = ("gemm", "conv")
_MAX_BARS = 10


def backends_view(listing: BackendList, page: bool) -> Sections:
    available = [each for each in listing.backends if each.available]
    table = Table(f"Backends on {listing.host.cpu}, {plural(listing.host.threads, 'thread')}", available)
    table.add("backend", lambda each: each.spec, "word")
    table.add("runs on", lambda e: f"cpu {e.isa}" if e.device == "cpu" and e.isa else e.device, "word")
    table.add("precisions of GEMM and convolution", _precisions_text, "prose")
    table.add("versions", lambda each: ", ".join(map(" ".join, each.versions.items())), "prose", wide=True)
    for entry in available:
        if others := [kind for kind in entry.precisions if kind not in _GEMM_AND_CONV]:
            table.notes.append(f"{entry.spec} also runs {', '.join(others)}.")
    yield table
    absent = grouped([each for each in listing.backends if not each.available], lambda entry: entry.reason)
    yield Text(
        f"Unavailable: {', '.join(each.spec for each in group)}: {why}" for why, group in absent.items()
    )


def _precisions_text(entry: BackendEntry) -> str:
    pairs = [(name, kind) for kind in _GEMM_AND_CONV for name in entry.precisions.get(kind, [])]
    kinds = grouped(pairs, lambda pair: pair[0])
    names = [
        name if len(supported) > 1 else f"{name} ({supported[0][1]} only)"
        for name, supported in kinds.items()
    ]
    return ", ".join(names) or "none: it runs whole networks"


def inspection_view(inspection: Inspection, page: bool) -> Sections:
    yield Title(inspection.name)
    if page:
        ranked = sorted((layer for layer in inspection.layers if layer.macs), key=lambda layer: -layer.macs)
        largest = Table("The layers with the most MACs", ranked[:_MAX_BARS])
        largest.add("layer", lambda layer: layer.name, "name")
        largest.add("MACs", lambda layer: count(layer.macs))
        largest.add("share", lambda layer: percent(layer.macs / inspection.macs))
        largest.add("", lambda layer: Cell(bar=layer.macs / ranked[0].macs), "bar")
        yield largest
    inputs = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in inspection.inputs.items())
    table = Table(f"{inspection.name}: {inputs}", inspection.layers)
    table.add("layer", lambda layer: layer.name, "name", total="total")
    table.add("operator", lambda layer: layer.operator, "word", wide=True)
    table.add("kind", lambda layer: layer.kind, "word")
    table.add("shape", lambda layer: layer.shape, "word", wide=True)
    table.add("precision", lambda layer: layer.precision, "word")
    table.add("MACs", lambda layer: count(layer.macs), total=count(inspection.macs))
    table.add("weights", lambda layer: size(layer.weight_bytes), total=size(inspection.weight_bytes))
    activations = [size(layer.activation_bytes) for layer in inspection.layers]
    table.add("activations", activations, total=size(inspection.activation_bytes))
    table.add("ops per byte", lambda layer: figure(layer.intensity))
    table.merge_repeated_blocks()
    yield table
    notes = [f"{inspection.macs:,} MACs and {inspection.weights:,} weights, counted from the graph."]
    notes += [f"Not counted: {node.name} ({node.operator}): {node.reason}" for node in inspection.uncounted]
    yield Text([*notes, *map(sentence, inspection.notes)], "note")
