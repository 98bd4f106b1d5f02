"""Searches for the fastest `Schedule` with TVM's MetaSchedule.

MetaSchedule samples a schedule's fields in a trace, which it applies to a plain product of the problem's
size. That gives its cost model a loop nest to learn from. The times come from the real kernel with the same
fields.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import tvm
from tvm import te
from tvm.s_tir import meta_schedule

from tierbench_kernels.backends.tvm.arithmetic import Arithmetic
from tierbench_kernels.backends.tvm.imports import standing_in
from tierbench_kernels.backends.tvm.layout import Layout
from tierbench_kernels.backends.tvm.schedule import MOST_VECTORS, Schedule, Tile, most_rows

_TRIALS_PER_BATCH = 8  # trials between two fits of the cost model
_POPULATION = 64  # candidates that it ranks for each batch


def search(
    layout: Layout, op: Arithmetic, trials: int, measure: Callable[[Schedule], float]
) -> list[Schedule]:
    """Tries up to `trials` schedules, and returns them fastest first by `measure`."""
    workload, target = _workload(layout, op), tvm.target.Target({**op.cpu.target, "num-cores": 1})
    widths = range(1, min(-(-layout.columns // op.cpu.lanes), MOST_VECTORS) + 1)
    # A context imports every tensor intrinsic that TVM ships, which takes half a minute.
    with standing_in("tvm.s_tir.tensor_intrin", ModuleType("tensor_intrin")):
        context = meta_schedule.TuneContext(
            workload,
            target=target,
            space_generator=meta_schedule.space_generator.ScheduleFn(
                lambda nest: [_design_space(nest.copy(), layout, op, vectors) for vectors in widths],
                sch_rules=[],
                postprocs=[],
                mutator_probs={},
            ),
            search_strategy=meta_schedule.search_strategy.EvolutionarySearch(
                population_size=_POPULATION, init_min_unmeasured=_POPULATION, genetic_num_iters=0
            ),
            rand_state=1,
            num_threads=1,
        )
    model = meta_schedule.cost_model.XGBModel(num_warmup_samples=_TRIALS_PER_BATCH, num_tuning_cores=1)
    context.pre_tuning(trials, _TRIALS_PER_BATCH, cost_model=model)
    seconds: dict[Schedule, float] = {}
    while candidates := context.generate_measure_candidates():
        results = []
        for schedule in (_schedule_of(candidate.sch) for candidate in candidates):
            seconds[schedule] = measure(schedule)
            results.append(meta_schedule.runner.RunnerResult([seconds[schedule]], None))
        context.notify_runner_results(candidates, results)
        model.update(context, candidates, results)
    context.post_tuning()
    if not seconds:
        raise RuntimeError("MetaSchedule proposed no schedule")
    return sorted(seconds, key=seconds.__getitem__)


def _workload(layout: Layout, op: Arithmetic) -> Any:
    left = te.placeholder((layout.rows, layout.steps), op.word)
    right = te.placeholder((layout.steps, layout.columns), op.word)
    step = te.reduce_axis((0, layout.steps))
    sums = te.compute(
        (layout.rows, layout.columns), lambda i, j: te.sum(left[i, step] * right[step, j], step), "product"
    )
    return te.create_prim_func([left, right, sums])


def _design_space(nest: Any, layout: Layout, op: Arithmetic, vectors: int) -> Any:
    """Schedules the nest like the loops of `product`, with sampled sizes, for tiles of one width."""

    def sample(choices: Sequence[int]) -> Any:
        return nest.sample_categorical(list(choices), [1 / len(choices)] * len(choices))

    tallest = min(most_rows(op, vectors), layout.rows)
    rows = sample(range(-(-tallest // 2), tallest + 1))
    block_tiles = sample(_doublings(4, -(-layout.rows // tallest)))
    block_steps = sample(_doublings(32, min(layout.steps, op.longest_run or layout.steps)))

    block = nest.get_sblock("product")
    i, j, k = nest.get_loops(block)
    row_block, tile, row = nest.split(i, [None, block_tiles, rows])
    panel, column = nest.split(j, [None, vectors * op.cpu.lanes])
    piece, step = nest.split(k, [None, block_steps])
    nest.reorder(row_block, panel, piece, tile, step, row, column)
    nest.unroll(row)
    nest.vectorize(column)
    chosen = {"rows": rows, "vectors": vectors, "prefetch": sample([0, 1])}
    for name, value in (chosen | {"block_tiles": block_tiles, "block_steps": block_steps}).items():
        nest.annotate(block, name, value)
    return nest


def _doublings(least: int, extent: int) -> list[int]:
    return [size for size in (least << i for i in range(7)) if size < extent] + [extent]


def _schedule_of(nest: Any) -> Schedule:
    fields = {name: int(value) for name, value in nest.get(nest.get_sblock("product")).annotations.items()}
    tile = Tile(fields["rows"], fields["vectors"], bool(fields["prefetch"]))
    return Schedule(tile, fields["block_tiles"] * tile.rows, fields["block_steps"])
