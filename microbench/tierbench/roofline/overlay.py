"""Predicts a network's time on the FPGA overlay, on one shared engine or as a dataflow pipeline.

In a pipeline, each stage keeps its weights, and takes its rows from the stage before over a stream of the
design's width. The logic that forms windows, pools and rescales between stages is assumed to keep up.

The engine is an array of processing elements (PEs), each SIMD bits wide. A PE is divided into lanes, each of
which does one MAC per cycle. The engine "applies thresholds" when it compares each sum with its channel's
thresholds, and so sends a binary or ternary activation in place of the 32-bit sum.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tierbench.errors import Message
from tierbench.graph import Graph, Work
from tierbench.plan import PlanStep, make_plan
from tierbench.results.predictions import Arrangement, PredictedLayer, Prediction
from tierbench.results.schema import UncountedNode
from tierbench.roofline.bound import Bound, Ceilings, Demand, Level, bound, total_bound
from tierbench.roofline.device import RUN_OVERHEAD, bound_fields, extra_layer, planned_layer, prediction_of
from tierbench_kernels.backends.fpga.cycles import Estimate, estimate_network
from tierbench_kernels.backends.fpga.design import LANE_BITS, Design, Platform
from tierbench_kernels.backends.fpga.registers import latency_cycles
from tierbench_kernels.backends.fpga.tiling import capabilities, fits, tile
from tierbench_kernels.backends.fpga.timing import TRANSFER_ACCESSES, Timing
from tierbench_kernels.problem import Problem, as_convolution

_SUM_BITS = 32
_PE_COUNTS = tuple(2**power for power in range(8))
_SIMD_BITS = tuple(2**power for power in range(5, 11))
_LEAST_WORDS, _MOST_ROW_WORDS, _MOST_WEIGHT_WORDS = 4, 1 << 15, 1 << 20
_HOST_WORK_REASON = "it is the host's work, which is not timed"
_BASIS_NOTE = Message(
    "the overlay's roofs are its design's peak and its stated bandwidths. Its estimate is the cycle model's, "
    "without the host's packing, windows and rescaling; nothing was simulated or run on a board",
    "overlay",
)
_PIPELINE_NOTE = Message(
    "the dataflow pipeline is a model. Each stage is the real engine, but the whole has not been built or "
    "simulated, and what lies between stages is assumed to keep up",
    "overlay",
)


@dataclass(frozen=True)
class Product:
    """A GEMM or convolution that the engine can run, with the fewest bytes that its calls must move."""

    step: PlanStep
    problem: Problem
    calls: int
    lane_bits: int  # the width of a lane in the arithmetic that it runs in
    input_bytes: float
    output_bytes: float
    weight_bytes: float  # of one call, as the lanes hold them, with no padding

    @property
    def macs(self) -> int:
        return self.problem.macs * self.calls

    def least_cycles(self, design: Design) -> float:
        """Returns the cycles that it would take if every lane of the array were always busy."""
        return self.macs * self.lane_bits / (design.pe * design.simd)


@dataclass(frozen=True)
class Workload:
    """A network's steps, and the products among them that the engine can run. The host runs the rest."""

    graph: Graph
    steps: tuple[PlanStep, ...]  # all but the views, in running order
    products: tuple[Product, ...]
    refusal: str | None  # why there is no prediction: the engine would do too little of the network
    executor_refusal: str | None  # what the executor cannot run, or leaves to ONNX Runtime

    @property
    def mac_share(self) -> float:
        return sum(each.macs for each in self.products) / max(self.graph.macs, 1)


def workload(graph: Graph, design: Design) -> Workload:
    """Splits the graph between the engine and the host.

    The result depends on the design's precisions and thresholds, but not on its sizes.
    """
    supported = capabilities(design)
    plan = make_plan(graph, supported)
    steps = tuple(step for step in plan.steps if step.kind != "view")
    products = tuple(
        _product(step, work, design)
        for step in steps
        # A plan that cannot be run has no launches, but its products can still be counted.
        for work in [Work(launch.problem) for launch in step.launches] or step.work
        if work.problem.macs and not supported.lacks(work.problem)
    )
    lack = plan.refusal
    if plan.program and plan.program.delegated:
        lead = plan.program.delegated[0].lead
        lack = f"runs {lead.operator} {lead.name!r} in ONNX Runtime"
    return Workload(graph, steps, products, _refusal(graph, steps, products, design), lack)


def _product(step: PlanStep, work: Work, design: Design) -> Product:
    problem = work.problem
    conv, arithmetic = as_convolution(problem), design.arithmetic(problem.precision)
    assert arithmetic
    matrices = conv.groups * (problem.output.size // conv.output.size)
    rows, columns = work.calls * (conv.output.size // conv.filters), conv.filters // conv.groups
    source, lane_bits = problem.inputs[0], LANE_BITS[arithmetic]
    inputs = min(source.size * work.calls, matrices * rows * conv.depth)  # a stride may skip pixels
    # The engine applies thresholds. For any other epilogue, it sends the sums to the host.
    thresholded = design.thresholds and problem.epilogue is not None and problem.epilogue.thresholds
    result_bits = problem.output.element.bits if thresholded else _SUM_BITS
    return Product(
        step=step,
        problem=problem,
        calls=work.calls,
        lane_bits=lane_bits,
        input_bytes=inputs * source.element.bits / 8,
        output_bytes=matrices * rows * columns * result_bits / 8,
        weight_bytes=matrices * columns * conv.depth * lane_bits / 8,
    )


def _refusal(
    graph: Graph, steps: Sequence[PlanStep], products: Sequence[Product], design: Design
) -> str | None:
    if not graph.macs:
        return "it has no GEMM or convolution, and the engine does nothing else"
    if 2 * sum(each.macs for each in products) >= graph.macs:
        return None
    taken = {each.step.name for each in products}
    on_host = (step for step in steps if step.name not in taken)
    largest = max(on_host, key=lambda step: step.macs, default=None)
    if largest and design.arithmetic(largest.precision):
        return f"the engine cannot run {largest.name}: {largest.fallback}"
    return Message(
        f"the overlay has no {largest.precision if largest else graph.precision} arithmetic; "
        f"quantize the model, or time it with --precision {','.join(design.precisions)}",
        "overlay",
    )


@dataclass(frozen=True)
class Call:
    """The cycles and bytes of one product on the shared engine, summed over its calls."""

    product: Product
    cycles: int
    busy_cycles: int
    sent_bytes: int
    received_bytes: int
    reloaded_bytes: int  # the weights among those sent
    thresholded: bool  # whether the engine applies thresholds; it cannot if it splits the depth into parts
    terms: dict[str, float]  # `cycles`, split by what they are spent on


@dataclass(frozen=True)
class SharedEngine:
    """A network on one engine, which runs its products in turn."""

    calls: tuple[Call, ...]
    weight_words: int  # the memory words that each PE needs to keep all of the weights
    clock_hz: float

    @property
    def cycles(self) -> int:
        """The cycles of one batch, when resident weights are already loaded."""
        return sum(call.cycles for call in self.calls)

    @property
    def seconds(self) -> float:
        return self.cycles / self.clock_hz

    @property
    def resident(self) -> bool:
        return not any(call.reloaded_bytes for call in self.calls)


def shared_engine(work: Workload, design: Design, platform: Platform) -> SharedEngine:
    """Estimates the network on one engine. Weights stay on chip if those of the whole network fit."""
    found = estimate_network([each.problem for each in work.products], design, platform)
    calls = (_call(*pair, design) for pair in zip(work.products, found, strict=True))
    return SharedEngine(tuple(calls), sum(each.weight_words for each in found), platform.clock_hz)


def _call(product: Product, found: Estimate, design: Design) -> Call:
    calls, tiling, least = product.calls, tile(product.problem, design), product.least_cycles(design)
    # A product of two activations loads one of them, which is not a reload of weights.
    reloads = product.problem.weights is not None and not found.resident
    return Call(
        product=product,
        cycles=calls * found.cycles,
        busy_cycles=calls * found.busy_cycles,
        sent_bytes=calls * found.sent_bytes,
        received_bytes=calls * found.received_bytes,
        reloaded_bytes=calls * tiling.load_bytes * reloads,
        thresholded=tiling.compares,
        terms={
            "compute": least,
            "lanes": calls * found.busy_cycles - least,  # lost to lanes that compute on padding
            "reloads": calls * found.load_cycles * reloads,
            "stream": calls * (found.stream_cycles + found.load_cycles * (not reloads)),
            "overhead": calls * found.overhead_cycles,
        },
    )


@dataclass(frozen=True)
class Stage:
    """One product on an engine of its own. Its cycles and bytes are for one input."""

    product: Product
    design: Design
    busy_cycles: float
    cycles: float  # the interval between inputs: the slowest of its array and its two streams
    fill_cycles: float  # the extra latency to get the first row in and the last result out
    weight_bits: int  # padded to whole words and to a multiple of the PEs
    sent_bytes: float
    received_bytes: float

    @property
    def array_bits(self) -> int:
        return self.design.pe * self.design.simd


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[Stage, ...]
    dram_cycles: float  # for one input to come from DRAM and its result to go there
    start_cycles: int  # to start the two transfers, with their latencies

    @property
    def slowest(self) -> Stage:
        return max(self.stages, key=lambda stage: stage.cycles)

    @property
    def input_cycles(self) -> float:
        """The cycles between one input and the next, once the pipeline is full."""
        return max(self.slowest.cycles, self.dram_cycles)

    @property
    def weight_bits(self) -> int:
        return sum(stage.weight_bits for stage in self.stages)


def dataflow(work: Workload, design: Design, platform: Platform) -> Pipeline | None:
    """Returns the pipeline with the highest throughput, or None if the lanes are too few for its stages."""
    choices = [foldings(each, design, work.graph.batch) for each in work.products]
    stages = _balance_stages(choices, design.pe * design.simd)
    if not stages:
        return None
    timing = Timing.of(design, platform)
    return Pipeline(
        stages=stages,
        dram_cycles=(stages[0].sent_bytes + stages[-1].received_bytes) / timing.dram_bytes_per_cycle,
        start_cycles=2 * (TRANSFER_ACCESSES * timing.register_cycles + timing.latency_cycles),
    )


def foldings(product: Product, design: Design, batch: int) -> list[Stage]:
    """Returns a product's stage at each useful size (PE x SIMD), each larger and faster than the last."""
    sizes = itertools.product(_PE_COUNTS, _SIMD_BITS)
    legal = filter(None, (_stage(product, design, batch, *size) for size in sizes))
    worthwhile: list[Stage] = []
    for stage in sorted(legal, key=lambda each: (each.array_bits, each.cycles, each.weight_bits)):
        if not worthwhile or stage.cycles < worthwhile[-1].cycles:
            worthwhile.append(stage)
    return worthwhile


def _stage(product: Product, overlay: Design, batch: int, pe: int, simd: int) -> Stage | None:
    """Returns a stage with only the memories and arithmetic that the product needs; None if it cannot fit."""
    largest = replace(overlay, pe=pe, simd=simd, weight_words=_MOST_WEIGHT_WORDS, row_words=_MOST_ROW_WORDS)
    tiling = tile(product.problem, largest)
    if len(tiling.tiles) > 1 or not fits(largest, tiling.weight_words, tiling.threshold_words):
        return None
    (part,) = tiling.tiles
    design = replace(
        largest,
        precisions=(tiling.arithmetic,),
        weight_words=max(tiling.weight_words, _LEAST_WORDS),
        row_words=max(part.words, _LEAST_WORDS),
        thresholds=tiling.compares,
    )
    rows, beat_bytes = product.calls * tiling.matrices * tiling.rows / batch, design.stream_bits // 8
    row_busy, row_beats = part.words * part.folds, part.row_bytes // beat_bytes
    # A right operand that is not constant, as in attention, is reloaded for each input.
    loaded_bytes = 0 if product.problem.weights else product.calls * tiling.load_bytes / batch
    return Stage(
        product=product,
        design=design,
        busy_cycles=rows * row_busy,
        cycles=rows * max(row_busy, row_beats, part.result_bytes // beat_bytes) + loaded_bytes / beat_bytes,
        fill_cycles=product.calls * (min(row_beats, row_busy) + latency_cycles(design)),
        weight_bits=tiling.weight_words * pe * simd,
        sent_bytes=rows * part.row_bytes,
        received_bytes=rows * part.result_bytes,
    )


def _balance_stages(choices: Sequence[list[Stage]], array_bits: int) -> tuple[Stage, ...]:
    """Starts each stage at its smallest size, and keeps widening the slowest that the spare lanes allow.

    Returns () if even the smallest sizes do not fit in `array_bits`.
    """
    if not all(choices):
        return ()
    options = [list(reversed(each)) for each in choices]  # a stage's present size is the last in its list
    spare_bits = array_bits - sum(sizes[-1].array_bits for sizes in options)
    if spare_bits < 0:
        return ()

    def added_bits(sizes: list[Stage]) -> int:
        return sizes[-2].array_bits - sizes[-1].array_bits

    while growing := [sizes for sizes in options if sizes[1:] and added_bits(sizes) <= spare_bits]:
        slowest = max(growing, key=lambda sizes: sizes[-1].cycles)
        spare_bits -= added_bits(slowest)
        slowest.pop()
    return tuple(sizes[-1] for sizes in options)


@dataclass(frozen=True)
class OverlayDevice:
    name: str
    design: Design
    platform: Platform
    arrangement: Arrangement
    memory_bytes: int | None = None

    @property
    def precisions(self) -> list[str]:
        return list(self.design.precisions)

    @property
    def ceilings(self) -> Ceilings:
        """The roofs. The only peak is in cycles of the whole array, since all precisions share the lanes."""
        stream = Level("stream", self.design.stream_bits / 8 * self.platform.clock_hz, None)
        dram = Level("DRAM", self.platform.dram_bytes_per_second, None)
        return Ceilings({"cycles": self.platform.clock_hz}, (stream, dram))

    def predict(self, graph: Graph) -> Prediction:
        work = workload(graph, self.design)
        if work.refusal:
            fields = _unsupported(work.refusal)
        else:
            fields = (
                self._shared_engine_fields(work)
                if self.arrangement == "shared engine"
                else self._dataflow_fields(work)
            )
        if graph.uncounted and fields.get("weights_resident"):  # the uncounted nodes may have weights too
            fields["weights_resident"] = None
        return prediction_of(graph, self.name, arrangement=self.arrangement, **fields)

    def _shared_engine_fields(self, work: Workload) -> dict[str, Any]:
        engine, available_words = shared_engine(work, self.design, self.platform), self.design.weight_words
        residency = (
            "all weights stay on chip" if engine.resident else "weights are loaded anew for each batch"
        )
        note = f"{residency} (they need {engine.weight_words:,} words a PE, of {available_words:,})"
        code = "weights-resident" if engine.resident else "weights-reloaded"
        thresholded = {call.product.step.name: call.thresholded for call in engine.calls}
        return _total_fields(work, list(map(self._call_layer, engine.calls)), thresholded) | {
            "estimate_inputs_per_second": work.graph.batch / engine.seconds,
            "weights_resident": engine.resident,
            "notes": [_BASIS_NOTE, Message(note, code, residency)],
        }

    def _call_layer(self, call: Call) -> PredictedLayer:
        product, clock_hz = call.product, self.platform.clock_hz
        reloaded = product.weight_bytes * product.calls if call.reloaded_bytes else 0
        sent, received = product.input_bytes + reloaded, product.output_bytes
        least_cycles = product.least_cycles(self.design)
        peak, (stream, dram) = self.ceilings.ops_per_second, self.ceilings.levels
        # The streams in and out run side by side, but they share DRAM's bandwidth.
        bounds = (
            bound(Demand("cycles", least_cycles, sent, received), Ceilings(peak, (stream,))),
            bound(Demand("cycles", least_cycles, sent + received, 0), Ceilings(peak, (dram,))),
        )
        seconds, limit = max(filter(None, bounds), key=lambda each: each.seconds)
        if limit != "compute" and reloaded > max(product.input_bytes, received):
            limit = "reloads"
        return _timed_layer(
            product,
            Bound(seconds, limit),
            estimate_seconds=call.cycles / clock_hz,
            terms={name: cycles / clock_hz for name, cycles in call.terms.items()},
            cycles=call.cycles,
            lane_share=least_cycles / call.cycles,
        )

    def _dataflow_fields(self, work: Workload) -> dict[str, Any]:
        pipeline, design = dataflow(work, self.design, self.platform), self.design
        least_bits = sum(8 * each.weight_bytes for each in work.products)
        needed_bits = pipeline.weight_bits if pipeline else least_bits
        if needed_bits > (available_bits := design.pe * design.simd * design.weight_words):
            return _unsupported(
                "the weights do not fit on chip, where a pipeline keeps them; try a larger array, more "
                "weight_words or fewer bits "
                f"(they need {needed_bits / 1e6:,.2f} Mbit, of {available_bits / 1e6:,.2f})"
            )
        if pipeline is None:
            return _unsupported(
                f"the lanes of {design.pe}x{design.simd} are too few for {len(work.products)} stages, "
                f"each at least {_PE_COUNTS[0]}x{_SIMD_BITS[0]} and with room for its weights; try more"
            )
        clock_hz, batch = self.platform.clock_hz, work.graph.batch
        stages = [self._stage_layer(stage, pipeline, batch) for stage in pipeline.stages]
        bound_seconds = sum(each.bound_seconds or 0 for each in stages)
        extras = [extra_layer(RUN_OVERHEAD, pipeline.start_cycles / clock_hz, "overhead", work.graph)]
        if rest_cycles := batch * pipeline.input_cycles - pipeline.slowest.cycles:
            name = "(the rest of the batch)" if batch > 1 else "(waiting for DRAM)"
            rest_bound = (
                {"bound_seconds": (batch - 1) * bound_seconds, "limit": "compute"} if batch > 1 else {}
            )
            extras.append(extra_layer(name, rest_cycles / clock_hz, "pipeline", work.graph, **rest_bound))
        slowest = pipeline.slowest
        thresholded = {stage.product.step.name: stage.design.thresholds for stage in pipeline.stages}
        return _total_fields(work, stages, thresholded, extras) | {
            "estimate_inputs_per_second": clock_hz / pipeline.input_cycles,
            "weights_resident": True,
            "slowest_stage": slowest.product.step.name if slowest.cycles >= pipeline.dram_cycles else "DRAM",
            "notes": [_BASIS_NOTE, _PIPELINE_NOTE],
        }

    def _stage_layer(self, stage: Stage, pipeline: Pipeline, batch: int) -> PredictedLayer:
        """Returns a stage's row, for one input.

        Its bound assumes all of the overlay's lanes, so it holds however they are divided among the stages.
        """
        product, clock_hz = stage.product, self.platform.clock_hz
        least = product.least_cycles(stage.design) / batch
        terms = {
            "compute": least,
            "lanes": stage.busy_cycles - least,  # lost to lanes that compute on padding
            "stream": stage.cycles - stage.busy_cycles,
            "overhead": stage.fill_cycles,
        }
        return _timed_layer(
            product,
            Bound(product.least_cycles(self.design) / batch / clock_hz, "compute"),
            estimate_seconds=(stage.cycles + stage.fill_cycles) / clock_hz,
            terms={name: cycles / clock_hz for name, cycles in terms.items()},
            cycles=round(stage.cycles),
            lane_share=min(least / pipeline.input_cycles, 1),
            folding=(stage.design.pe, stage.design.simd),
        )


def _timed_layer(product: Product, least: Bound, **fields: Any) -> PredictedLayer:
    """Returns a product's row.

    A step with several products, such as a recurrent layer, has a row for each.
    """
    layer, problem = planned_layer(product.step, least, **fields), product.problem
    if product.macs == product.step.macs:
        return layer
    own = {"weight_bytes": problem.weight_bytes, "activation_bytes": problem.activation_bytes * product.calls}
    return layer.model_copy(update={"shape": str(problem), "ops": 2 * product.macs, **own})


def _unsupported(reason: str) -> dict[str, Any]:
    return {"status": "unsupported", "reason": reason}


def _total_fields(
    work: Workload,
    timed: Sequence[PredictedLayer],
    thresholded: Mapping[str, bool],
    extras: Sequence[PredictedLayer] = (),
) -> dict[str, Any]:
    """Returns the `Prediction` fields that both arrangements share. Host steps are listed without times."""
    by_step = defaultdict(list)
    for layer in timed:
        by_step[layer.name].append(layer)
    layers = [
        layer
        for step in work.steps
        for layer in by_step[step.name] or [planned_layer(step, None, on_host=True)]
    ] + list(extras)
    bounds = [Bound(each.bound_seconds, each.limit) for each in layers if each.bound_seconds and each.limit]
    uncovered = list(_uncovered(work, thresholded))
    counted = sum(layer.kind != "view" for step in work.steps for layer in step.layers)
    warnings = []
    if work.mac_share < 1:
        warnings.append(f"the figures leave out the {1 - work.mac_share:.1%} of its MACs that the host does")
    if work.executor_refusal:
        warnings.append(f"`tierbench network` {work.executor_refusal}")
    return bound_fields(work.graph, total_bound(bounds), "datasheet") | {
        "estimate_seconds": sum(each.estimate_seconds or 0 for each in layers),
        "estimate_basis": "estimated",
        "coverage": (counted - len(uncovered)) / (counted + len(work.graph.uncounted)),
        "uncovered": uncovered,
        "warnings": warnings,
        "layers": layers,
    }


def _uncovered(work: Workload, thresholded: Mapping[str, bool]) -> Iterator[UncountedNode]:
    """Yields the layers that are left to the host. The engine runs an epilogue only if it is thresholds."""
    for step in work.steps:
        engine_layer_count = {None: 0, False: 1, True: len(step.layers)}[thresholded.get(step.name)]
        for layer in step.layers[engine_layer_count:]:
            if layer.kind != "view":
                yield UncountedNode(name=layer.name, operator=layer.operator, reason=_HOST_WORK_REASON)
