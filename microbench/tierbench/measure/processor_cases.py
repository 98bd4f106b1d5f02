"""Lists the cases with which `roofs` describes the processor, and chooses those that each round has room for.

They measure its clock, and its memory at each size of working set. They bound nothing, so no other command
runs them.
"""

import contextlib
import math
from collections.abc import Sequence

from tierbench.measure.backends import NATIVE, OpenBackend, OpenBackends
from tierbench.measure.jobs import ClockJob, JobError, ProbeJob, ProcessorJob, Task, WorkingSetJob
from tierbench.measure.log import Group, Log
from tierbench_kernels.caches import cache_bytes, dram_buffer_bytes

_BUDGET_SHARE = 0.4
_SMALLEST_BYTES = 8 << 10  # for each thread
_HALF_STEPS_BELOW_BYTES = 64 << 20  # sizes go 2, 3, 4, 6, 8 up to here, and then only double, as each is slow
_LARGEST_OVER_CACHES = 4
_MIN_LARGEST_BYTES = 64 << 20  # over all threads, in case a cache is neither stated nor found
_PAGE_BYTES = 4096  # the native reads take whole pages
# Rough costs of a visit, which are used only to share out the time.
_VISIT_SECONDS = 3e-3
_SECONDS_PER_BYTE = 4e-10
_MAIN_MEMORY_PRIORITY = 16 << 20  # main memory is visited before the working sets of more bytes than this


def processor_tasks(
    backends: OpenBackends, probers: Sequence[OpenBackend], probes: Sequence[Task]
) -> list[Task]:
    """Returns the tasks for one set of CPUs, given the backends that probe its roofs and their probes."""
    natives = [each.target for each in probers if each.facts.name == NATIVE and not each.error]
    if not natives or not (cpus := natives[0].cpus):  # threads that take turns on a CPU describe no core
        return []
    cores = len({cpu.core for cpu in backends.host.topology if cpu.number in cpus}) or len(cpus)
    tasks = [Task(natives[0], ClockJob(None, cores))]
    tasks += [
        Task(target, ClockJob(job.name, cores))
        for target, job in probes
        if target in natives and isinstance(job, ProbeJob) and job.kind == "compute"
    ]
    huge_pages = None
    with contextlib.suppress(JobError):
        huge_pages = backends.pool.has_huge_pages(natives[0])
    sizes = working_set_sizes(cache_bytes(cpus), dram_buffer_bytes(cpus), len(cpus))
    for size in sizes:
        tasks.append(Task(natives[0], WorkingSetJob("bandwidth", size, size == sizes[-1], huge_pages)))
        if len(cpus) == 1:
            tasks.append(Task(natives[0], WorkingSetJob("latency", size, size == sizes[-1], huge_pages)))
    return tasks


def working_set_sizes(caches_bytes: int, buffer_bytes: int, threads: int) -> list[int]:
    """Returns each thread's sizes of working set, from inside L1 to well beyond the last cache.

    They lie in the buffer of the DRAM probe, so they need no memory of their own.
    """
    all_bytes = min(max(_LARGEST_OVER_CACHES * caches_bytes, _MIN_LARGEST_BYTES), buffer_bytes)
    largest = all_bytes // threads // _PAGE_BYTES * _PAGE_BYTES
    powers = [_SMALLEST_BYTES << shift for shift in range(largest.bit_length())]
    between = [size * 3 // 2 for size in powers if size < _HALF_STEPS_BELOW_BYTES]
    return [*sorted(size for size in powers + between if 1.25 * size < largest), largest]


def with_room_in_round(tasks: Sequence[Task], log: Log, group: Group) -> list[Task]:
    """Leaves out the processor's tasks for which this round has no room, and keeps all other tasks.

    One visit to every working set can take seconds, so the rounds share them out, within a fixed part of the
    time. Every task is visited once before any is visited twice, and then cheap ones are visited more often.
    A clock is always visited once, but a short budget may leave a large working set unmeasured.
    """
    jobs = {task: task.job for task in tasks if isinstance(task.job, ProcessorJob)}
    costs = {task: _cost_seconds(job) for task, job in jobs.items()}
    spent_seconds = sum(log[task].rounds * cost for task, cost in costs.items())
    allowed_seconds = _BUDGET_SHARE * group.spent_seconds
    most_seconds = max(_BUDGET_SHARE * group.budget_seconds, allowed_seconds)
    chosen = [task for task in tasks if task not in jobs]
    for task in sorted(jobs, key=lambda t: (log[t].rounds * math.sqrt(costs[t]), _priority(jobs[t]))):
        has_room = spent_seconds <= allowed_seconds and spent_seconds + costs[task] <= most_seconds
        if has_room or (isinstance(task.job, ClockJob) and not log[task].rounds):
            chosen.append(task)
            spent_seconds += costs[task]
    return chosen


def _cost_seconds(job: ProcessorJob) -> float:
    return _VISIT_SECONDS + (_SECONDS_PER_BYTE * job.thread_bytes if isinstance(job, WorkingSetJob) else 0)


def _priority(job: ProcessorJob) -> int:
    """Orders the first visits: the clocks, the small sizes, main memory, and then the sizes in between."""
    if isinstance(job, ClockJob):
        return 0
    return min(job.thread_bytes, _MAIN_MEMORY_PRIORITY) if job.is_main_memory else job.thread_bytes
