"""A sweep as sentences and tables, for both the terminal and the HTML page."""

import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tierbench.features.sweep.document import RESOURCES, TIE, Resource, Resources, Sweep, SweptDesign
from tierbench.render.tables import Column, Table, grouped
from tierbench.render.text import duration, percent, rate, size
from tierbench.results.statistics import pareto_front
from tierbench.wording import plural

NAMES: dict[Resource, str] = {"luts": "LUTs", "brams": "block RAMs", "dsps": "DSPs"}
_CROWDED = 0.8  # a chosen design that uses more of a resource gets a warning


def chosen(designs: Iterable[SweptDesign], budget: Resources) -> SweptDesign | None:
    """The fastest design that fits or, of those within `TIE` of it, the one that uses least of the chip."""
    fitting = [design for design in designs if not design.exceeds]
    fastest = max((design.inputs_per_second for design in fitting), default=0)
    tied = [design for design in fitting if design.inputs_per_second >= (1 - TIE) * fastest]
    return min(tied, key=lambda design: sum(design.resources.shares(budget).values()), default=None)


def resource_front(designs: Iterable[SweptDesign], resource: Resource) -> list[SweptDesign]:
    """The Pareto front of speed against one resource, smallest design first."""
    return pareto_front(
        designs,
        accuracy=lambda design: design.inputs_per_second,
        cost=lambda design: design.resources.of(resource),
    )


def is_dominated(design: SweptDesign, rivals: Sequence[SweptDesign]) -> bool:
    """Whether a rival is no worse in speed or in any resource, and better in one of them."""

    def costs(each: SweptDesign) -> list[float]:
        return [each.seconds, *map(each.resources.of, RESOURCES)]

    own = costs(design)
    return any(
        other != own and all(theirs <= mine for theirs, mine in zip(other, own, strict=True))
        for other in map(costs, rivals)
    )


class Verdict(NamedTuple):
    sentence: str
    design: SweptDesign | None


def by_precision(sweep: Sweep) -> dict[str, list[SweptDesign]]:
    return grouped(sweep.designs, lambda design: design.precision)


def title(sweep: Sweep) -> str:
    return f"{sweep.model} on {sweep.board.name}, batch {sweep.batch}, {sweep.clock_hertz / 1e6:g} MHz"


def shape(design: SweptDesign) -> str:
    return f"{design.pe}x{design.simd}"


def amount(resources: Resources, resource: Resource) -> str:
    return f"{resources.of(resource):,.1f}".removesuffix(".0")


def verdicts(sweep: Sweep) -> list[Verdict]:
    return [_verdict(sweep, designs) for designs in by_precision(sweep).values()]


def _verdict(sweep: Sweep, designs: list[SweptDesign]) -> Verdict:
    budget = sweep.board.budget
    name = designs[0].precision + (" (retyped, for timing only)" if designs[0].retyped else "")
    best = chosen(designs, budget)
    if best is None:
        least = min(
            designs, key=lambda each: (len(each.exceeds), sum(each.resources.shares(budget).values()))
        )
        needs = " and ".join(
            f"{amount(least.resources, each)} {NAMES[each]} of {amount(budget, each)}"
            for each in least.exceeds
        )
        return Verdict(f"{name}: nothing fits. The nearest, {shape(least)}, needs {needs}.", None)
    taken = ", ".join(
        f"{percent(share)} of the {NAMES[each]}"
        for each, share in best.resources.shares(budget).items()
        if share
    )
    return Verdict(
        f"{name}: {shape(best)} is the fastest that fits, at an estimated "
        f"{rate(best.inputs_per_second)} inputs/s, on {taken}.",
        best,
    )


def recipe(sweep: Sweep, design: SweptDesign) -> list[tuple[str, str]]:
    """How to simulate and build a design, as pairs of a heading and the text to copy."""
    file = f"{design.precision}-{shape(design)}.toml"
    retyping = ["--precision", design.precision] * design.retyped
    flags = shlex.join(["--backend", f"fpga:{file}", *retyping, *sweep.model_flags])
    return [(f"Save as {file}, and simulate it with {flags}", design.toml), ("Build it", design.vivado)]


def designs_table(sweep: Sweep, whole: bool) -> Table:
    """Lists every design if `whole`, and otherwise the Pareto front of each precision."""
    rows: list[list[str]] = []
    best = set()
    for designs in by_precision(sweep).values():
        winner = chosen(designs, sweep.board.budget)
        for design in sorted(designs, key=lambda each: (each.seconds, each.resources.luts)):
            if design is winner:
                best |= {(len(rows), 1), (len(rows), 3)}
            if whole or design is winner or not is_dominated(design, designs):
                rows.append(_row(design, design is winner))
    columns = [
        Column("precision", "word"),
        Column("PE x, SIMD", "word"),
        Column("weight, words"),
        Column("inputs/s, estimated"),
        Column("a batch", wide=True),
        *(Column(NAMES[each].replace(" ", ", ")) for each in RESOURCES),
        Column("flip-flops", wide=True),
        Column("weights", "word", wide=True),
        Column("fits", "prose"),
    ]
    notes = ["* Retyped, for timing only."] if any(design.retyped for design in sweep.designs) else []
    notes.append(f"Of the designs within {TIE:.0%} of the fastest that fits, the smallest is chosen.")
    if hidden := len(sweep.designs) - len(rows):
        notes.append(
            f"Left to --json and the report: {plural(hidden, 'design')} that a smaller one matches or beats."
        )
    heading = "Every design" if whole else "The Pareto front"
    return Table(f"{heading}, fastest first", columns, rows, notes, best=frozenset(best))


def _row(design: SweptDesign, wins: bool) -> list[str]:
    lacking = ", ".join(NAMES[each] for each in design.exceeds)
    return [
        design.precision + "*" * design.retyped,
        shape(design),
        f"{design.weight_words:,}",
        rate(design.inputs_per_second),
        duration(design.seconds),
        *(amount(design.resources, each) for each in RESOURCES),
        f"{design.flip_flops:,}",
        "on chip" if design.resident else "streamed",
        f"no: {lacking}" if lacking else "yes, chosen" if wins else "yes",
    ]


def notes(sweep: Sweep) -> list[str]:
    board = sweep.board
    figures = ", ".join(
        f"{amount(board.budget, each)} {NAMES[each]}" + " (yours)" * (each in board.overridden)
        for each in RESOURCES
    )
    source = (
        "" if len(board.overridden) == len(RESOURCES) else f" Source for the {board.chip}: {board.source}."
    )
    return [
        f"Budget: {figures}. A block RAM is 36 Kibit.{source}",
        "Speed is estimated by the cycle model, for one shared engine with DRAM at "
        f"{size(round(sweep.dram_bytes_per_second))}/s. The host's work is not timed, "
        "and nothing ran on a board.",
        f"Resources are sums of modules that {sweep.synthesis} synthesised apart: one PE is multiplied, and "
        "the control logic is that of a like design. So LUTs run high, most of all in small designs. "
        "They include LUT RAM and shift registers.",
        f"Yosys gives no timing, so {sweep.clock_hertz / 1e6:g} MHz is assumed. Its counts are not Vivado's, "
        "and they leave out the DMA and the interconnect.",
    ]


def cautions(sweep: Sweep) -> list[str]:
    crowded = [
        f"{design.precision} {shape(design)} takes {percent(share)} of the {NAMES[each]}, "
        f"which leaves little for the DMA and for routing; a lower --{each} keeps room"
        for _, design in verdicts(sweep)
        if design
        for each, share in design.resources.shares(sweep.board.budget).items()
        if share > _CROWDED and each not in sweep.board.overridden
    ]
    return [*sweep.warnings, *crowded]
