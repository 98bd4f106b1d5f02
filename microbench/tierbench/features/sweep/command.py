"""`sweep`: estimates a network's speed, and the board resources used, for each size of the FPGA overlay."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tierbench.errors import InputError
from tierbench.features.modules import Module, takes_modules
from tierbench.features.saving import open_output, save_document
from tierbench.features.settings import OnProgress
from tierbench.features.sweep.document import TIE_SHARE, Board, Resource, Resources, Sweep, SweptDesign
from tierbench.features.sweep.view import sweep_view
from tierbench.graph.retyping import retype
from tierbench.measure.models import Model, PathLike, Values, binding_flags, load_models, require_one
from tierbench.measure.request import Progress
from tierbench.results.catalogue import plain_name
from tierbench.roofline.overlay import SharedEngine, Workload, shared_engine, workload
from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.backends.fpga.cells import Usage
from tierbench_kernels.backends.fpga.design import LANE_BITS, Design, Platform
from tierbench_kernels.backends.fpga.synthesis import SynthesisError, find_yosys, synthesise

_VIVADO_SOURCE = "the Available column of Vivado's report_utilization, as published for this chip"
_FINN_SOURCE = "github.com/Xilinx/finn at 057e810, src/finn/util/platforms.py"
# Maps each PYNQ board to its chip, family, resources and their source. The overlay uses no UltraRAM.
_BOARDS = {
    "zcu104": ("XCZU7EV", "xcup", {"luts": 230_400, "brams": 312, "dsps": 1728}, _VIVADO_SOURCE),
    "kv260": ("XCK26", "xcup", {"luts": 117_120, "brams": 144, "dsps": 1248}, _VIVADO_SOURCE),
    "ultra96": ("XCZU3EG", "xcup", {"luts": 70_560, "brams": 216, "dsps": 360}, _VIVADO_SOURCE),
    "pynq-z2": ("XC7Z020", "xc7", {"luts": 53_200, "brams": 140, "dsps": 220}, _FINN_SOURCE),
}
_WEIGHT_DEPTHS = (512, 1024, 2048, 4096, 8192, 16384)  # in words; a block RAM holds at least 512
_BRAM_BITS = 32 * 1024  # without its parity bits
_WEIGHT_BRAM_SHARE = 0.75  # input rows, thresholds and the DMA need the rest of the block RAM
_DEFAULT_PES = (4, 16, 32, 64)
_DEFAULT_SIMDS = (64, 128, 256)
_SUFFIXES = (".json", ".html", ".htm", ".png", ".svg")
# The shell finds the script, since its path differs between machines and may hold the user's name.
_SCRIPT = '''"$(python -c 'import tierbench_kernels.backends.fpga as f; print(f.__path__[0])')/overlay.tcl"'''


class _Variant(NamedTuple):
    precision: str  # a variant is the network in one precision
    retyped: bool
    work: Workload
    arithmetic: tuple[str, ...]  # the precisions that the overlay needs hardware for


class _Candidate(NamedTuple):
    variant: _Variant
    design: Design
    speed: SharedEngine


@takes_modules
def sweep(
    model: PathLike | Module,
    *,
    board: str = "zcu104",
    luts: int | None = None,
    brams: float | None = None,
    dsps: int | None = None,
    pes: Sequence[int] = (),
    simds: Sequence[int] = (),
    weight_words: Sequence[int] = (),
    precisions: Sequence[str] = (),
    clock_mhz: float | None = None,
    batch: int | None = None,
    example_inputs: object = None,
    inputs: Mapping[str, tuple[int, ...]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Values | None = None,
    timeout_seconds: float = 1800,
    output: PathLike | None = None,
    progress: OnProgress = None,
) -> Sweep:
    """Size the FPGA overlay for a network, by trying every combination of the lists.

    The cycle model gives each design's speed, and Yosys its resources. `luts`, `brams` and `dsps` replace the
    board's own figures. `output` is JSON, a page, or the plot alone.
    """
    report_progress = progress or (lambda _: None)
    target = _board(board, {"luts": luts, "brams": brams, "dsps": dsps})
    platform = _platform(clock_mhz)
    sizes = (
        _checked_sizes("pe", pes or _DEFAULT_PES),
        _checked_sizes("simd", simds or _DEFAULT_SIMDS),
        _checked_sizes("weight_words", weight_words),
    )
    if not timeout_seconds > 0:
        raise InputError(f"--timeout must be above 0, not {timeout_seconds:g}")
    if output is not None and Path(output).suffix.lower() not in _SUFFIXES:
        raise InputError(f"{output}: give -o a name that ends in .json, .html, .png or .svg")
    models = load_models([model], inputs, dims, batches=[] if batch is None else [batch], values=values)
    require_one(model, models, "sweep")
    variants = _variants(models[0], precisions)
    output_file = open_output(output, [model])
    try:
        yosys = find_yosys(timeout_seconds)
        candidates: list[_Candidate] = []
        for number, variant in enumerate(variants):
            report_progress(Progress("estimating", number / len(variants)))
            candidates += _candidates(variant, *sizes, platform, target.budget.brams)
        usage = synthesise(
            [each.design for each in candidates],
            target.family,
            yosys,
            timeout_seconds=timeout_seconds,
            progress=lambda done: report_progress(Progress("synthesising", done)),
        )
    except TimeoutError as error:
        raise InputError(f"{error}; they are cached, so run it again, or raise --timeout") from error
    except (UnavailableError, SynthesisError) as error:
        raise InputError(f"sweep: {error}") from error
    graph = models[0].graph
    found = Sweep(
        model=graph.name,
        digest=graph.digest,
        batch=graph.batch,
        model_flags=binding_flags(models[0].spec) + ([] if batch is None else [f"--batch={batch}"]),
        board=target,
        clock_hertz=platform.clock_hz,
        dram_bytes_per_second=platform.dram_bytes_per_second,
        synthesis=f"{yosys.version} (synth_xilinx -family {target.family})",
        designs=[
            _swept_design(each, usage[each.design], target, platform, graph.batch) for each in candidates
        ],
        warnings=[_host_work_warning(variant) for variant in variants if variant.work.mac_share < 0.995],
    )
    save_document(found, output_file, sweep_view)
    return found


def _board(wanted: str, given: Mapping[Resource, float | None]) -> Board:
    """Finds a board by name, ignoring case and punctuation. Values in `given` override its resources."""
    name = next((each for each in _BOARDS if plain_name(each) == plain_name(wanted)), None)
    if name is None:
        raise InputError(
            f"--board {wanted}: unknown; choose from {', '.join(_BOARDS)}, "
            "and give another chip's figures with --luts, --brams and --dsps"
        )
    overrides = {resource: value for resource, value in given.items() if value is not None}
    for resource, value in overrides.items():
        if not 0 <= value < 1e12 or (resource != "brams" and value != math.floor(value)):
            raise InputError(f"--{resource} must be a count of 0 or more, not {value}")
    chip, family, published, source = _BOARDS[name]
    budget = Resources.model_validate({**published, **overrides})
    return Board(
        name=name, chip=chip, family=family, budget=budget, source=source, overridden=list(overrides)
    )


def _platform(clock_mhz: float | None) -> Platform:
    try:
        return Platform() if clock_mhz is None else Platform(clock_hz=clock_mhz * 1e6)
    except ValueError as error:
        raise InputError(f"--clock is in MHz, from 1 to 2000, not {clock_mhz:g}") from error


def _checked_sizes(name: str, values: Sequence[int]) -> list[int]:
    for value in values:
        try:
            Design(**{name: value})  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(f"--{name.replace('_', '-')}: {error}") from error
    return sorted(set(values))


def _variants(model: Model, precisions: Sequence[str]) -> list[_Variant]:
    """Returns the network in each of `precisions`, by default all that the overlay has.

    By default the network's own precision comes first, unchanged, if the overlay can run it.
    """
    full_design = Design()
    for name in precisions:
        if not full_design.arithmetic(name):
            raise InputError(
                f"--precision: the overlay has no {name!r}; choose from {', '.join(full_design.runs)}"
            )
    own_precision = [model.precision] if full_design.arithmetic(model.precision) else []
    return [_variant(model, name) for name in dict.fromkeys(precisions or [*own_precision, *LANE_BITS])]


def _variant(model: Model, precision: str) -> _Variant:
    full_design = Design()
    retyped = precision != model.precision or bool(workload(model.graph, full_design).refusal)
    graph = retype(model.graph, precision) if retyped else model.graph
    work = workload(graph, full_design)
    if work.refusal:
        raise InputError(f"{graph.name} in {precision}: {work.refusal}")
    needed = {full_design.arithmetic(product.problem.precision) for product in work.products}
    arithmetic = tuple(name for name in LANE_BITS if name in needed)
    # The workload is planned again for the design that will be built, which has only this arithmetic.
    return _Variant(precision, retyped, workload(graph, Design(precisions=arithmetic)), arithmetic)


def _candidates(
    variant: _Variant,
    pes: Sequence[int],
    simds: Sequence[int],
    weight_words: Sequence[int],
    platform: Platform,
    brams: float,
) -> Iterator[_Candidate]:
    """Yields a candidate for each combination of PE count, SIMD width and weight memory size.

    Without `weight_words`, it picks the smallest weight memory whose speed ties with the fastest.
    """
    for pe, simd in itertools.product(pes, simds):
        affordable = [
            depth for depth in _WEIGHT_DEPTHS if pe * simd * depth <= _WEIGHT_BRAM_SHARE * brams * _BRAM_BITS
        ]
        depths = weight_words or affordable or _WEIGHT_DEPTHS[:1]
        designs = [Design(pe=pe, simd=simd, precisions=variant.arithmetic, weight_words=n) for n in depths]
        candidates = [
            _Candidate(variant, each, shared_engine(variant.work, each, platform)) for each in designs
        ]
        if weight_words:
            yield from candidates
        else:
            fastest_seconds = min(each.speed.seconds for each in candidates)
            yield next(each for each in candidates if (1 - TIE_SHARE) * each.speed.seconds <= fastest_seconds)


def _swept_design(
    candidate: _Candidate, usage: Usage, board: Board, platform: Platform, batch: int
) -> SweptDesign:
    variant, design, speed = candidate.variant, candidate.design, candidate.speed
    resources = Resources(luts=usage.luts, brams=usage.brams, dsps=usage.dsps)
    return SweptDesign(
        precision=variant.precision,
        retyped=variant.retyped,
        pe=design.pe,
        simd=design.simd,
        weight_words=design.weight_words,
        arithmetic=list(design.precisions),
        seconds=speed.seconds,
        inputs_per_second=batch / speed.seconds,
        resident=speed.resident,
        mac_share=variant.work.mac_share,
        resources=resources,
        flip_flops=usage.flip_flops,
        exceeds=resources.over(board.budget),
        toml=_toml(design, platform),
        vivado=_vivado_command(design, platform, board),
    )


def _toml(design: Design, platform: Platform) -> str:
    """Returns a design's TOML file. It has every field, so that a change of defaults cannot alter it."""
    lines = []
    for table, part in (("design", design), ("platform", platform)):
        fields = dataclasses.asdict(part).items()
        lines += [f"[{table}]", *(f"{name} = {_toml_value(value)}" for name, value in fields)]
    return "\n".join([*lines, ""])


def _toml_value(value: object) -> str:
    """Formats a TOML value. JSON writes integers, booleans and lists of strings just as TOML does."""
    return f"{value:.15g}" if isinstance(value, float) else json.dumps(value)


def _vivado_command(design: Design, platform: Platform, board: Board) -> str:
    return (
        f"vivado -mode batch -source {_SCRIPT} -tclargs board={board.name} "
        f"mhz={platform.clock_hz / 1e6:.12g} pe={design.pe} simd={design.simd} "
        f"weight_words={design.weight_words} precisions={','.join(design.precisions)}"
    )


def _host_work_warning(variant: _Variant) -> str:
    share = 1 - variant.work.mac_share
    return f"in {variant.precision}, {share:.0%} of the MACs are left to the host, and are not timed"
