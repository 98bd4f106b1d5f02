"""Compares a proxy's statistics with its workload's, and lists what the proxy reveals about the workload."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from tierbench.features.proxy.costs import clusters_of, cost, intensity, memory_level, moved_bytes, total
from tierbench.features.proxy.document import Amount, Bar, Disclosure, Match, Missing, Shares, UnknownNodes
from tierbench.features.proxy.layers import RECURRENT, WRITTEN_AS, FusedLayer, LayerCount, Statistics
from tierbench.features.proxy.objective import structures
from tierbench_kernels.problem import Shape

_Measure = Callable[[FusedLayer], float]
_Test = Callable[[LayerCount], bool]
_VECTORS = (8, 16, 32, 64)  # lanes
_INTENSITY_EDGES = (1, 4, 16, 32, 64, 128, 256, 512)  # operations per byte
_BANDS = (
    "no MACs",
    f"<{_INTENSITY_EDGES[0]}",
    *(f"{low}-{high}" for low, high in itertools.pairwise(_INTENSITY_EDGES)),
    f"{_INTENSITY_EDGES[-1]}+",
)


def macs(layer: FusedLayer) -> float:
    return layer.macs


def layers(_: FusedLayer) -> float:
    return 1


def _share(part: Iterable[LayerCount], whole: Iterable[LayerCount], measure: _Measure) -> float | None:
    return total(part, measure) / amount if (amount := total(whole, measure)) else None


def as_written(workload: Statistics) -> Statistics:
    """Replaces the precisions that standard ONNX lacks with the proxy's. The bytes are unchanged."""
    return replace(workload, counts=tuple(replace(s, layer=_written(s.layer)) for s in workload.counts))


def _written(layer: FusedLayer) -> FusedLayer:
    return replace(layer, precision=WRITTEN_AS.get(layer.precision, layer.precision))


def precision_warnings(layers: Iterable[FusedLayer]) -> Iterator[str]:
    """Warnings about the precisions that standard ONNX or its runtimes cannot reproduce."""
    for layer in layers:
        if layer.precision in ("fp8", "fp4"):
            yield (f"a proxy cannot hold {layer.precision}, so those layers are written as int8")
        elif layer.precision in WRITTEN_AS:
            yield (
                f"plain ONNX has no {layer.precision} type, so those layers are written as "
                f"{WRITTEN_AS[layer.precision]}: the same MACs on twice the bytes"
            )
        if layer.precision in ("binary", "ternary"):
            yield (
                "ternary layers are written as QuantizeLinear, Clip and DequantizeLinear; a runtime with no "
                "ternary kernels may time those unlike the QONNX originals"
            )
        elif layer.operator in RECURRENT and layer.precision == "int8":
            yield "plain ONNX has no int8 recurrent operator, so runtimes will run those layers in fp32"
        elif layer.precision == "bf16":
            yield ("the proxy keeps its bf16 layers, which ONNX Runtime cannot run on a CPU")


def matches(workload: Statistics, proxy: Statistics, scale: float) -> tuple[Match, list[Match]]:
    """Compares MACs, bytes and layers, in total and by cluster. Clusters only in the proxy come last."""
    clusters = clusters_of(workload)

    def match(name: str, wanted: Sequence[LayerCount], made: Sequence[LayerCount]) -> Match:
        def amount(measure: _Measure) -> Amount:
            aim, got = total(wanted, measure), scale * total(made, measure)
            return Amount(workload=aim, proxy=got, error=got / aim - 1 if aim else None)

        return Match(
            name=name,
            work_share=_share(wanted, workload.counts, cost) or 0,
            macs=amount(macs),
            bytes=amount(moved_bytes),
            layers=amount(layers),
        )

    members: dict[str, tuple[list[LayerCount], list[LayerCount]]] = {
        name: ([], []) for name in clusters.names
    }
    for side, statistics in enumerate((workload, proxy)):
        for counted in statistics.counts:
            members.setdefault(clusters.name_of(counted.layer), ([], []))[side].append(counted)
    each = [match(name, *sides) for name, sides in members.items()]
    return match("total", workload.counts, proxy.counts), each


def alignment(workload: Statistics, proxy: Statistics) -> list[Shares]:
    """The share of the MACs whose channels are a multiple of each vector length."""

    def aligned(vector: int) -> _Test:
        return lambda each: each.layer.macs > 0 and all(size % vector == 0 for size in _widths(each.layer))

    return [_shares(f"multiples of {n}", aligned(n), workload, proxy, macs) for n in _VECTORS]


def memory(workload: Statistics, proxy: Statistics) -> list[Shares]:
    """The share of weight bytes that is read from each memory level, the fastest level first."""

    def within(level: str) -> _Test:
        return lambda each: memory_level(each.footprint_bytes) == level

    footprints = sorted(each.footprint_bytes for each in (*workload.counts, *proxy.counts))
    levels = dict.fromkeys(map(memory_level, footprints))
    return [_shares(level, within(level), workload, proxy, lambda x: x.weight_bytes) for level in levels]


def structure(workload: Statistics, proxy: Statistics) -> list[Shares]:
    """The share of the layers that add a residual, open a branch, or have an operator fused into them."""

    def having(name: str) -> _Test:
        return lambda each: structures(each.layer, each.forks)[name]

    names = structures(workload.counts[0].layer, forks=False)
    return [_shares(name, having(name), workload, proxy, layers) for name in names]


def bars_by_kind(workload: Statistics, proxy: Statistics) -> list[Bar]:
    bars = _bars(workload, proxy, lambda layer: layer.kind)
    return sorted(bars, key=lambda bar: (-bar.workload_macs - bar.workload_bytes, bar.name))


def bars_by_intensity(workload: Statistics, proxy: Statistics) -> list[Bar]:
    def band(layer: FusedLayer) -> str:
        return _BANDS[1 + bisect.bisect_right(_INTENSITY_EDGES, intensity(layer)) if layer.macs else 0]

    return sorted(_bars(workload, proxy, band), key=lambda bar: _BANDS.index(bar.name))


def _bars(workload: Statistics, proxy: Statistics, name_of: Callable[[FusedLayer], str]) -> Iterator[Bar]:
    def share(counts: Sequence[LayerCount], name: str, measure: _Measure) -> float:
        return _share((each for each in counts if name_of(each.layer) == name), counts, measure) or 0

    for name in {name_of(each.layer) for each in (*workload.counts, *proxy.counts)}:
        yield Bar(
            name=name,
            workload_macs=share(workload.counts, name, macs),
            proxy_macs=share(proxy.counts, name, macs),
            workload_bytes=share(workload.counts, name, moved_bytes),
            proxy_bytes=share(proxy.counts, name, moved_bytes),
        )


def missing(workload: Statistics, proxy: Statistics, omitted: Collection[FusedLayer]) -> list[Missing]:
    """The layers that cannot be represented, and any other operator that the proxy lacks; largest first."""
    present = {(counted.layer.operator, counted.layer.precision) for counted in proxy.counts}
    absent: dict[tuple[str, str, bool], list[LayerCount]] = defaultdict(list)
    for counted in workload.counts:
        layer = counted.layer
        if layer in omitted or (layer.operator, _written(layer).precision) not in present:
            absent[layer.operator, layer.precision, layer not in omitted].append(counted)
    found = [
        Missing(
            operator=operator,
            precision=precision,
            representable=representable,
            layers=sum(counted.count for counted in counts),
            work_share=_share(counts, workload.counts, cost) or 0,
            mac_share=_share(counts, workload.counts, macs),
            byte_share=_share(counts, workload.counts, moved_bytes),
        )
        for (operator, precision, representable), counts in absent.items()
    ]
    return sorted(found, key=lambda each: -each.work_share)


def unknown_nodes(workload: Statistics) -> list[UnknownNodes]:
    whole = total(workload.counts, layers) + sum(runs for _, runs in workload.uncounted)
    return [
        UnknownNodes(operator=name, runs=runs, layer_share=runs / whole) for name, runs in workload.uncounted
    ]


def _shares(name: str, test: _Test, workload: Statistics, proxy: Statistics, measure: _Measure) -> Shares:
    wanted, made = (_share(filter(test, side.counts), side.counts, measure) for side in (workload, proxy))
    return Shares(name=name, workload=wanted, proxy=made)


def _widths(layer: FusedLayer) -> tuple[int, ...]:
    """The axes that a kernel lays along its vectors: the channels or features that go in and come out."""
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
    shown = [counted for counted in workload.counts if _layer_shape(counted.layer) in public]
    return Disclosure(
        proxy_shapes=len(public),
        workload_shapes=len(private),
        shared_shapes=sorted(private & public),
        shared_mac_share=_share(shown, workload.counts, macs),
        proxy_weight_shapes=len(public_weights),
        shared_weight_shapes=len(private_weights & public_weights),
        operators=sorted({counted.layer.operator for counted in proxy.counts}),
        precisions=sorted({counted.layer.precision for counted in proxy.counts if counted.layer.macs}),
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
