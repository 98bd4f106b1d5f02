"""Compares a proxy's statistics with its workload's, and lists what the proxy reveals about the workload."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from tierbench.features.proxy.costs import clusters_of, cost, intensity, memory_level, moved_bytes, total
from tierbench.features.proxy.document import Amount, Bar, Disclosure, Match, Missing, Shares, UnknownNodes
from tierbench.features.proxy.layers import (
    RECURRENT,
    SUBSTITUTE_PRECISIONS,
    FusedLayer,
    LayerCount,
    Statistics,
)
from tierbench.features.proxy.objective import structures
from tierbench.render.sections import grouped
from tierbench_kernels.problem import Shape

_Measure = Callable[[FusedLayer], float]
_Traits = Callable[[LayerCount], dict[str, bool]]  # says whether a layer has each named trait
_VECTOR_LANES = (8, 16, 32, 64)
_INTENSITY_EDGES = (1, 4, 16, 32, 64, 128, 256, 512)  # operations per byte
_BANDS = ("no MACs", "<1", *(f"{low}-{high}" for low, high in itertools.pairwise(_INTENSITY_EDGES)), "512+")


def macs(layer: FusedLayer) -> float:
    return layer.macs


def layer_count(_: FusedLayer) -> float:
    return 1


def _share(part: Iterable[LayerCount], whole: Iterable[LayerCount], measure: _Measure) -> float | None:
    return total(part, measure) / amount if (amount := total(whole, measure)) else None


def with_proxy_precisions(workload: Statistics) -> Statistics:
    """Replaces the precisions that standard ONNX lacks with the proxy's. The bytes are unchanged."""
    return replace(
        workload, counts=tuple(replace(s, layer=_with_proxy_precision(s.layer)) for s in workload.counts)
    )


def _with_proxy_precision(layer: FusedLayer) -> FusedLayer:
    return replace(layer, precision=SUBSTITUTE_PRECISIONS.get(layer.precision, layer.precision))


def precision_warnings(layers: Iterable[FusedLayer]) -> Iterator[str]:
    """Yields warnings about the precisions that standard ONNX or its runtimes cannot reproduce."""
    for layer in layers:
        if layer.precision in ("fp8", "fp4"):
            yield f"a proxy cannot hold {layer.precision}, so those layers are written as int8"
        elif layer.precision in SUBSTITUTE_PRECISIONS:
            yield (
                f"plain ONNX has no {layer.precision} type, so those layers are written as "
                f"{SUBSTITUTE_PRECISIONS[layer.precision]}: the same MACs on twice the bytes"
            )
        if layer.precision in ("binary", "ternary"):
            yield (
                "ternary layers are written as QuantizeLinear, Clip and DequantizeLinear; a runtime with no "
                "ternary kernels may time those unlike the QONNX originals"
            )
        elif layer.operator in RECURRENT and layer.precision == "int8":
            yield "plain ONNX has no int8 recurrent operator, so runtimes will run those layers in fp32"
        elif layer.precision == "bf16":
            yield "the proxy keeps its bf16 layers, which ONNX Runtime cannot run on a CPU"


def matches(workload: Statistics, proxy: Statistics, scale: float) -> tuple[Match, list[Match]]:
    """Compares MACs, bytes and layers, in total and by cluster. Clusters only in the proxy come last."""
    clusters = clusters_of(workload)

    def match(name: str, workload_layers: Sequence[LayerCount], proxy_layers: Sequence[LayerCount]) -> Match:
        def amount(measure: _Measure) -> Amount:
            target, scaled = total(workload_layers, measure), scale * total(proxy_layers, measure)
            return Amount(workload=target, proxy=scaled, error=scaled / target - 1 if target else None)

        return Match(
            name=name,
            work_share=_share(workload_layers, workload.counts, cost) or 0,
            macs=amount(macs),
            bytes=amount(moved_bytes),
            layers=amount(layer_count),
        )

    workload_layers, proxy_layers = (
        grouped(x.counts, lambda each: clusters.name_of(each.layer)) for x in (workload, proxy)
    )
    names = dict.fromkeys((*clusters.names, *proxy_layers))
    by_cluster = [match(name, workload_layers.get(name, []), proxy_layers.get(name, [])) for name in names]
    return match("total", workload.counts, proxy.counts), by_cluster


def alignment(workload: Statistics, proxy: Statistics) -> list[Shares]:
    """Returns, for each vector length, the share of MACs in layers whose channels are a multiple of it."""

    def aligned(each: LayerCount) -> dict[str, bool]:
        widths = _vectorized_sizes(each.layer) if each.layer.macs else ()
        return {f"multiples of {lanes}": all(size % lanes == 0 for size in widths) for lanes in _VECTOR_LANES}

    return _shares(workload, proxy, aligned, macs)


def memory(workload: Statistics, proxy: Statistics) -> list[Shares]:
    """Returns the share of weight bytes that is read from each memory level, the fastest level first."""
    return _shares(
        workload, proxy, lambda x: {memory_level(x.footprint_bytes): True}, lambda x: x.weight_bytes
    )


def structure(workload: Statistics, proxy: Statistics) -> list[Shares]:
    """Returns the shares of layers that add a residual, open a branch, or have a fused operator."""
    return _shares(workload, proxy, lambda each: structures(each.layer, each.forks), layer_count)


def bars_by_kind(workload: Statistics, proxy: Statistics) -> list[Bar]:
    bars = _bars(workload, proxy, lambda each: {each.layer.kind: True})
    return sorted(bars, key=lambda bar: (-bar.workload_macs - bar.workload_bytes, bar.name))


def bars_by_intensity(workload: Statistics, proxy: Statistics) -> list[Bar]:
    def band(each: LayerCount) -> dict[str, bool]:
        index = 1 + bisect.bisect_right(_INTENSITY_EDGES, intensity(each.layer)) if each.layer.macs else 0
        return {_BANDS[index]: True}

    return sorted(_bars(workload, proxy, band), key=lambda bar: _BANDS.index(bar.name))


def _bars(workload: Statistics, proxy: Statistics, traits_of: _Traits) -> Iterator[Bar]:
    by_macs, by_bytes = (_shares(workload, proxy, traits_of, measure) for measure in (macs, moved_bytes))
    for work, moved in zip(by_macs, by_bytes, strict=True):
        yield Bar(
            name=work.name,
            workload_macs=work.workload or 0,
            proxy_macs=work.proxy or 0,
            workload_bytes=moved.workload or 0,
            proxy_bytes=moved.proxy or 0,
        )


def _shares(workload: Statistics, proxy: Statistics, traits_of: _Traits, measure: _Measure) -> list[Shares]:
    """Returns, for each trait, the share of `measure` in layers that have it, in workload and proxy."""

    def share(side: Statistics, name: str) -> float | None:
        return _share((each for each in side.counts if traits_of(each).get(name)), side.counts, measure)

    smallest_first = sorted((*workload.counts, *proxy.counts), key=lambda each: each.footprint_bytes)
    names = dict.fromkeys(name for each in smallest_first for name in traits_of(each))
    return [Shares(name=name, workload=share(workload, name), proxy=share(proxy, name)) for name in names]


def missing(workload: Statistics, proxy: Statistics, omitted: Collection[FusedLayer]) -> list[Missing]:
    """Lists the unrepresentable layers, and any other operator that the proxy lacks, costliest first."""
    present = {(each.layer.operator, each.layer.precision) for each in proxy.counts}
    absent: dict[tuple[str, str, bool], list[LayerCount]] = defaultdict(list)
    for each in workload.counts:
        layer = each.layer
        if layer in omitted or (layer.operator, _with_proxy_precision(layer).precision) not in present:
            absent[layer.operator, layer.precision, layer not in omitted].append(each)
    found = [
        Missing(
            operator=operator,
            precision=precision,
            representable=representable,
            layers=sum(each.count for each in counts),
            work_share=_share(counts, workload.counts, cost) or 0,
            mac_share=_share(counts, workload.counts, macs),
            byte_share=_share(counts, workload.counts, moved_bytes),
        )
        for (operator, precision, representable), counts in absent.items()
    ]
    return sorted(found, key=lambda each: -each.work_share)


def unknown_nodes(workload: Statistics) -> list[UnknownNodes]:
    whole = total(workload.counts, layer_count) + sum(runs for _, runs in workload.uncounted)
    return [
        UnknownNodes(operator=name, runs=runs, layer_share=runs / whole) for name, runs in workload.uncounted
    ]


def _vectorized_sizes(layer: FusedLayer) -> tuple[int, ...]:
    """Returns the sizes of the axes that a kernel vectorizes: the input and output channels or features."""
    if layer.kind == "conv":
        return layer.inputs[0][1], layer.output[1]
    if layer.kind == "attention":
        return (layer.output[-1] // layer.groups,)
    return *layer.inputs[0][-1:], *(size // layer.groups for size in layer.output[-1:])


def disclosure(workload: Statistics, proxy: Statistics) -> Disclosure:
    private, public = ({_layer_shape(each.layer) for each in side.counts} for side in (workload, proxy))
    private_weights, public_weights = (
        {_weight_shape(each.layer) for each in side.counts} - {None} for side in (workload, proxy)
    )
    shown = [each for each in workload.counts if _layer_shape(each.layer) in public]
    return Disclosure(
        proxy_shapes=len(public),
        workload_shapes=len(private),
        shared_shapes=sorted(private & public),
        shared_mac_share=_share(shown, workload.counts, macs),
        proxy_weight_shapes=len(public_weights),
        shared_weight_shapes=len(private_weights & public_weights),
        operators=sorted({each.layer.operator for each in proxy.counts}),
        precisions=sorted({each.layer.precision for each in proxy.counts if each.layer.macs}),
    )


def _layer_shape(layer: FusedLayer) -> str:
    """Describes a layer's shape. Layers that differ only in precision, padding or epilogue are equal."""
    operator = "MatMul" if layer.operator == "Gemm" else layer.operator
    window = f", {_text(layer.window.kernel)} window" if layer.window else ""
    groups = f", {layer.groups} groups" if layer.groups > 1 else ""
    return f"{operator} {' and '.join(map(_text, layer.inputs))} to {_text(layer.output)}{window}{groups}"


def _weight_shape(layer: FusedLayer) -> Hashable:
    if not layer.macs or len(layer.inputs) != 1:
        return None
    axis = 1 if layer.kind == "conv" else -1
    sizes = (shape[axis:][:1] for shape in (layer.inputs[0], layer.output))
    return layer.kind, *sizes, layer.groups, layer.window and layer.window.kernel


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"
