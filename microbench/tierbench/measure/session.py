"""Runs a request: lists its cases, splits them into groups that fit in memory, and measures each group.

A simulator's cases are in no group. Each runs alone and a single time, outside the budget.
"""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tierbench.errors import Message, code_of
from tierbench.host.facts import free_bytes, read_host
from tierbench.host.sensors.meter import Meter
from tierbench.measure import memory
from tierbench.measure.cases import Cases, KernelCase, Run, list_cases, open_cases, overhead_task
from tierbench.measure.jobs import JobError, KernelJob, Target, Task
from tierbench.measure.log import Group, Log, ResumeError
from tierbench.measure.loop import Loop
from tierbench.measure.models import Model
from tierbench.measure.records.gather import gather
from tierbench.measure.request import Progress, Request
from tierbench.measure.sustained import Sustained
from tierbench.measure.worker.kernel import simulated_call_count
from tierbench.measure.worker.network import simulated_run_count
from tierbench.plan import Plan, make_plan
from tierbench.results import Record, Results
from tierbench_kernels.caches import dram_buffer_bytes
from tierbench_kernels.problem import Problem

_MEMORY_SHARE = 0.8
# After another network has filled the cache, this one needs several runs to reach its steady speed.
_SETTLE_SECONDS = 0.1
_NO_SUSTAINED_RUN_NOTE = "A simulator has no sustained run, so --sustain and --loadgen do not apply."
_SEPARATE_ROUNDS_WARNING = Message(
    "The networks do not all fit in memory at once, so they did not share their rounds, and a change in the "
    "machine's speed may look like an error. Free some memory.",
    "separate-rounds",
)


def run_cases(cases: Cases, log: Log, save: Callable[[], object] = lambda: None) -> Results:
    """Measures whatever `log` does not yet hold. It calls `save` before the first round, and after each."""
    if log.groups:
        _check_resumable(cases, log)
    else:
        log.add(cases.tasks)
        log.groups = _make_groups(cases, log)
    save()
    request, count = cases.request, len(log.groups)
    loop, sustained = Loop(cases, log, save), Sustained(cases, log)
    for index, group in enumerate(log.groups):
        if not group.finished:
            if index:
                _kill_unneeded_workers(cases, log.groups[index - 1], group)
            spent_seconds = sum(each.spent_seconds for each in log.groups)
            left_seconds = max(request.budget_seconds - request.seconds_after_rounds - spent_seconds, 0)
            label = f", group {index + 1} of {count}" if count > 1 else ""
            measure_kernel_power = partial(sustained.measure_kernel_power, request.budget_seconds / count)
            loop.measure(group, left_seconds / (count - index), label, after_rounds=measure_kernel_power)
            save()
        runs = [
            cases.runs[task]
            for task in log.without_errors(cases.tasks_by_name(group.cases))
            if task in cases.runs
        ]
        share = len(runs) / max(len(cases.runs), 1)
        for _ in sustained.run_networks(runs, share * request.seconds_after_rounds):
            save()
    _simulate(loop, sustained)
    sustained.read_power()
    return gather(cases, log, complete=True)


def _kill_unneeded_workers(cases: Cases, previous: Group, group: Group) -> None:
    """Ends the workers that the next group does not need, and those of accelerators.

    An accelerator's driver gives memory back only when its process ends.
    """
    needed = {task.target for task in cases.tasks_by_name([*group.cases, *group.probes])}
    for target in {task.target for task in cases.tasks_by_name([*previous.cases, *previous.probes])}:
        if target not in needed or cases.backends[target].facts.accelerator:
            cases.backends.pool.kill_worker(target)


def _check_resumable(cases: Cases, log: Log) -> None:
    """Raises ResumeError if the tasks changed, or an unfinished saved group no longer fits in memory."""
    log.check_tasks(cases.tasks)
    needs = [
        memory.need(cases.tasks_by_name(group.cases)).peak_bytes for group in log.groups if not group.finished
    ]
    if max(needs, default=0) > (spare_bytes := memory_budget_bytes(cases) / _MEMORY_SHARE):
        raise ResumeError(
            f"cases that share their rounds need about {max(needs) // 10**6:,} MB, "
            f"and only {spare_bytes // 10**6:,.0f} MB is free now"
        )


def _make_groups(cases: Cases, log: Log) -> list[Group]:
    """Returns the groups to time, and logs an error for each case that cannot run."""
    all_cases: dict[Task, Run | KernelCase] = {**cases.runs, **cases.kernels}
    for task, case in all_cases.items():
        log[task].error = case.refusal

    def skip(too_large: dict[Task, int], where: str, budget_bytes: int) -> None:
        for task, needed_bytes in too_large.items():
            log[task].error = JobError(
                "skipped",
                f"too large for {where}: it needs about {needed_bytes // 10**6:,} MB, and "
                f"{budget_bytes // 10**6:,} MB can be spared; free some, or try a smaller --batch",
            )

    device_splits = []
    for device, free in _free_device_bytes(cases).items():
        spare_bytes = memory.device_budget_bytes(min(free.values()))
        split = partial(memory.split, budget_bytes=spare_bytes, need=partial(memory.device_need, free))
        device_tasks = [task for task in log.without_errors(all_cases) if task.target in free]
        skip(split(device_tasks)[1], f"the memory of {device}", spare_bytes)
        device_splits.append(split)

    groups, budget_bytes = [], memory_budget_bytes(cases)
    simulated = {target for target, backend in cases.backends.items() if backend.is_simulated}
    for workers in cases.worker_sets or [set(cases.backends)]:
        tasks = [task for task in log.without_errors(all_cases) if task.target in workers]
        fitting, too_large = memory.split([t for t in tasks if t.target not in simulated], budget_bytes)
        too_large |= memory.split([t for t in tasks if t.target in simulated], budget_bytes)[1]
        skip(too_large, "memory", budget_bytes)
        for split in device_splits:
            fitting = [part for members in fitting for part in split(members)[0]]
        probes = [task.name for task in cases.probes if task.target in workers - simulated]
        groups += [Group([task.name for task in members], probes) for members in fitting or [[]]]
    return groups


def _free_device_bytes(cases: Cases) -> dict[str, dict[Target, int]]:
    """Returns the free memory of each accelerator that has its own, as each of its workers sees it."""
    free: dict[str, dict[Target, int]] = {}
    for target, backend in cases.backends.items():
        if (accelerator := backend.facts.accelerator) and not accelerator.shares_host_memory:
            free.setdefault(backend.facts.device, {})[target] = accelerator.free_bytes
    return free


def memory_budget_bytes(cases: Cases) -> int:
    # The free memory is read again, since the workers that are now open have taken some.
    spare_bytes = free_bytes(read_host()) - cases.reserved_bytes
    evicting = {task.target for task, case in cases.kernels.items() if case.job.cache == "cold"}
    evicting -= {task.target for task in cases.probes}  # these reuse the DRAM probe's buffer to evict
    evicting -= {target for target, backend in cases.backends.items() if backend.facts.accelerator}
    spare_bytes -= sum(dram_buffer_bytes(target.cpus or cases.backends.host.cpus) for target in evicting)
    return max(0, int(_MEMORY_SHARE * spare_bytes))


def _simulate(loop: Loop, sustained: Sustained) -> None:
    """Runs the simulators' cases, their overheads and their probes, and saves after each."""
    cases, log = loop.cases, loop.log
    simulated = {target for target, backend in cases.backends.items() if backend.is_simulated}
    simulated_cases = [task for task in (*cases.runs, *cases.kernels) if task.target in simulated]
    for task in log.without_errors(simulated_cases):
        if not log[task].rounds:
            with log.attempting(task):
                _check_simulable(cases, task)
    live = log.without_errors(simulated_cases)
    targets = simulated if cases.request.roofs_only else {task.target for task in live}
    probes = [task for task in cases.probes if task.target in targets]
    overheads = [overhead_task(task) for task in live if task in cases.kernels]
    tasks = list(dict.fromkeys([*probes, *live, *overheads]))
    for index, task in enumerate(tasks):
        if log[task].rounds or log[task].error:  # before the run was resumed
            continue
        cases.progress(Progress(f"simulating {task.target.spec}", index / len(tasks)))
        loop.once(task)
        if task in cases.runs and not log[task].error:
            _score_simulated(cases, cases.runs[task], log, sustained)
        loop.save()


def _check_simulable(cases: Cases, task: Task) -> None:
    """Raises JobError if the simulator runs none of the task, or would take too long."""
    if isinstance(task.job, KernelJob):
        problems, repeats, model = [task.job.problem], simulated_call_count(task.job), ["MODEL"]
    else:
        run = cases.runs[task]
        problems, repeats, model = _device_problems(run.plan), simulated_run_count(run.job), run.model_words()
        if not problems:
            offered = {name for names in run.backend.facts.capabilities.precisions.values() for name in names}
            raise JobError(
                "unsupported",
                f"none of its steps runs on {task.target.spec}, which takes "
                f"{', '.join(sorted(offered))}; choose one of those with --precision",
            )
    if cause := _timeout_reason(cases, task.target, problems, repeats):
        command = shlex.join(["tierbench", "predict", *model, "--device", task.target.spec])
        raise JobError("skipped", f"{cause}; raise that, or estimate it with `{command}`")


def _score_simulated(cases: Cases, run: Run, log: Log, sustained: Sustained) -> None:
    with log.attempting(run.task) as outcome:
        if run.request.sustain_seconds or run.request.scenarios:
            outcome.notes.append(_NO_SUSTAINED_RUN_NOTE)
        if (scoring := run.model.scoring) is None:
            return
        problems = _device_problems(make_plan(scoring.graph, run.backend.facts.capabilities))
        batches = math.ceil(scoring.dataset.count / scoring.graph.batch)
        if cause := _timeout_reason(cases, run.task.target, problems, batches):
            outcome.notes.append(
                f"It has no accuracy: for {scoring.dataset.count:,} inputs, {cause}. "
                "Raise that, or score fewer with --limit."
            )
        else:
            outcome.score = sustained.scorer.score(run)


def _timeout_reason(cases: Cases, target: Target, problems: Sequence[Problem], repeats: int) -> str | None:
    """Returns a message if simulating would take longer than --timeout, and otherwise None."""
    seconds = repeats * cases.backends.pool.simulating_seconds(target, problems)
    if seconds <= cases.request.timeout_seconds:
        return None
    shown = f"{seconds:,.0f}" if seconds >= 10 else f"{seconds:.2g}"
    return f"simulating would take about {shown} s, and --timeout is {cases.request.timeout_seconds:g}"


def _device_problems(plan: Plan) -> list[Problem]:
    launches = plan.program.launches if plan.program else ()
    return [launch.problem for launch in launches if not launch.fallback]


@dataclass(frozen=True)
class BackendRecords:
    """The records of one backend on one set of CPUs."""

    records: dict[tuple[str, str | None], Record]  # by the model's digest and retyping

    def record(self, model: Model) -> Record:
        return self.records[model.graph.digest, model.retyped].model_copy(update={"name": model.graph.name})


def time_side_by_side(
    request: Request, progress: Callable[[Progress], None]
) -> tuple[Results, Sequence[BackendRecords]]:
    """Times whole networks in the same rounds, only to compare them: without roofs, power or accuracy."""
    with open_cases(request, progress, Meter(reason="it was not asked for")) as cases:
        list_cases(cases)
        runs = [
            replace(run, job=replace(run.job, brief=True, settle_seconds=_SETTLE_SECONDS))
            for run in cases.runs.values()
        ]
        cases.runs, cases.probes = {run.task: run for run in runs}, []
        _fit_in_memory(cases)
        results = run_cases(cases, Log())
    by_target = {run.backend.target: BackendRecords({}) for run in runs}
    for run, record in zip(runs, results.records, strict=True):
        by_target[run.backend.target].records[run.model.graph.digest, run.model.retyped] = record
    warnings = [each for each in results.warnings if code_of(each) != "no-bound"]
    return results.model_copy(update={"warnings": warnings}), list(by_target.values())


def _fit_in_memory(cases: Cases) -> None:
    """If memory is short, opens one worker at a time, so that its networks still share their rounds."""
    budget_bytes = memory_budget_bytes(cases)
    tasks = [task for task, run in cases.runs.items() if not run.refusal]
    if memory.need(tasks).peak_bytes > budget_bytes:
        targets = dict.fromkeys(task.target for task in tasks)
        cases.worker_sets = [{target} for target in targets]
        by_target = ([task for task in tasks if task.target == target] for target in targets)
        if any(len(memory.split(target_tasks, budget_bytes)[0]) > 1 for target_tasks in by_target):
            cases.backends.warnings.append(_SEPARATE_ROUNDS_WARNING)
