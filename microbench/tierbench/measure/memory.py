"""Estimates the memory that tasks will need, and splits them into groups that fit."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from tierbench.measure.jobs import Job, KernelJob, NetworkJob, Target, Task
from tierbench.runtimes.registry import runtime_names
from tierbench_kernels.problem import ConvProblem, Operand, Problem

# A cold sample runs a kernel once on each of several copies of its weights, so that none is in a cache.
_MAX_COLD_COPIES = 8
_COLD_COPIES_BYTES = 2**20  # reading this much from DRAM takes long enough to time
# A GPU reads that too fast to time, so it gets more copies, up to a share of its memory.
_MAX_DEVICE_COLD_COPIES = 32
_DEVICE_COLD_COPIES_BYTES, _DEVICE_COLD_COPIES_SHARE = 2**27, 1 / 64
_EMBEDDED_MODEL_COPIES = 6  # copies of the weights while a library loads a single-file or retyped model
_EXTERNAL_DATA_COPIES = 1.25  # copies while it loads a model with external data
_PACKING_BYTES = 2**29  # the most that packing is taken to add to a network's weights
_USABLE_DEVICE_FRACTION = 0.8
_DEVICE_RESERVE_BYTES = 2**31


def max_cold_copies(problem: Problem, device_bytes: int = 0) -> int:
    """Returns how many copies of the weights one cold sample may time, not counting the warm-up copy.

    `device_bytes` is the free memory of an accelerator that has its own.
    """
    copies = min(_MAX_COLD_COPIES, _COLD_COPIES_BYTES // max(problem.weight_bytes, 1))
    room_bytes = min(_DEVICE_COLD_COPIES_BYTES, int(_DEVICE_COLD_COPIES_SHARE * device_bytes))
    return max(1, copies, min(_MAX_DEVICE_COLD_COPIES, room_bytes // max(_array_bytes(problem.weights), 1)))


class MemoryNeed(NamedTuple):
    """The memory that tasks need. Only one runs at a time, so they share their scratch space."""

    held_bytes: int  # allocated for as long as the tasks are loaded
    scratch_bytes: int

    @property
    def peak_bytes(self) -> int:
        return self.held_bytes + self.scratch_bytes

    def combined_with(self, other: "MemoryNeed") -> "MemoryNeed":
        return MemoryNeed(self.held_bytes + other.held_bytes, max(self.scratch_bytes, other.scratch_bytes))


def need(tasks: Sequence[Task]) -> MemoryNeed:
    kernels = [(target, job) for target, job in tasks if isinstance(job, KernelJob)]
    problems = [problem for _, problem in {(target, job.problem) for target, job in kernels}]
    # The seeded operands, and the lower and upper limits of a right answer.
    held_bytes = sum(_array_bytes(*each.inputs, each.weights, each.output, each.output) for each in problems)
    held_bytes += sum(_kernel_bytes(job) for _, job in kernels)
    needed = MemoryNeed(held_bytes, max(map(_scratch_bytes, problems), default=0))
    for target, job in tasks:
        if isinstance(job, NetworkJob):
            needed = needed.combined_with(_network_need(target, job))
    return needed


def device_need(free_bytes: Mapping[Target, int], tasks: Sequence[Task]) -> MemoryNeed:
    """Returns the accelerator memory needed by the tasks whose workers are in `free_bytes`."""
    needed = MemoryNeed(0, 0)
    for target, job in tasks:
        if target in free_bytes and isinstance(job, KernelJob):
            # A check takes a second output, and a kernel may repack its inputs.
            problem = job.problem
            held_bytes = _kernel_bytes(job, free_bytes[target]) + _array_bytes(*problem.inputs)
            needed = needed.combined_with(MemoryNeed(held_bytes, _array_bytes(problem.output)))
        elif target in free_bytes and isinstance(job, NetworkJob):
            needed = needed.combined_with(
                MemoryNeed(job.weight_bytes + job.activation_bytes, job.weight_bytes)
            )
    return needed


def device_budget_bytes(free_bytes: int) -> int:
    """Returns a fraction of the memory left after a reserve for probes, cache eviction and workspaces."""
    return int(_USABLE_DEVICE_FRACTION * (free_bytes - min(_DEVICE_RESERVE_BYTES, free_bytes // 2)))


def split(
    tasks: Sequence[Task], budget_bytes: int, need: Callable[[Sequence[Task]], MemoryNeed] = need
) -> tuple[list[list[Task]], dict[Task, int]]:
    """Returns groups that each fit the budget, and the bytes needed by each task that fits in none.

    All tasks of one shape or model share a group, so that its backends are timed in the same rounds. If that
    group is too large, it is split by precision and batch, and never by backend.
    """
    inseparable: list[list[Task]] = []
    for same_shape in _group_by(tasks, _shape_key):
        fits = need(same_shape).peak_bytes <= budget_bytes
        inseparable += [same_shape] if fits else _group_by(same_shape, _problem_or_model)

    groups: list[list[Task]] = []
    too_large: dict[Task, int] = {}
    group_need = MemoryNeed(0, 0)
    for together in inseparable:
        needed = need(together)
        if needed.peak_bytes > budget_bytes:
            too_large |= dict.fromkeys(together, needed.peak_bytes)
        elif groups and group_need.combined_with(needed).peak_bytes <= budget_bytes:
            groups[-1] += together
            group_need = group_need.combined_with(needed)
        else:
            groups.append(together)
            group_need = needed
    return groups, too_large


def _group_by(tasks: Sequence[Task], key: Callable[[Job], Hashable]) -> list[list[Task]]:
    groups: dict[Hashable, list[Task]] = {}
    for task in tasks:
        groups.setdefault(key(task.job), []).append(task)
    return list(groups.values())


def _problem_or_model(job: Job) -> Hashable:
    if isinstance(job, NetworkJob):
        return job.spec
    return job.problem if isinstance(job, KernelJob) else None


def _shape_key(job: Job) -> Hashable:
    if not isinstance(job, KernelJob):
        return job.spec.model if isinstance(job, NetworkJob) else None
    problem = job.problem
    fields = dataclasses.fields(problem)
    return problem.kind, *(getattr(problem, field.name) for field in fields if field.name != "precision")


def _network_need(target: Target, job: NetworkJob) -> MemoryNeed:
    from tierbench.models.onnx.editing import MAX_EMBEDDED_BYTES  # a kernel's worker must not import ONNX

    # A library may keep the model's own weights beside the packed ones. Our executor keeps only the packed
    # ones, which padding and Winograd's transform enlarge in the convolutions of smaller networks.
    weight_bytes, is_library = job.weight_bytes, target.spec.partition(":")[0] in runtime_names()
    is_library |= job.spec.module is not None or target.spec == "torch"
    session_bytes = weight_bytes + (weight_bytes if is_library else min(weight_bytes, _PACKING_BYTES))
    sessions = job.streams + (job.profiled and is_library)  # a library profiles with a session of its own
    is_embedded = weight_bytes <= MAX_EMBEDDED_BYTES or (job.spec.retyped and job.has_reference)
    loading_bytes = int(weight_bytes * (_EMBEDDED_MODEL_COPIES if is_embedded else _EXTERNAL_DATA_COPIES))
    return MemoryNeed(sessions * (session_bytes + job.activation_bytes), loading_bytes + job.activation_bytes)


def _array_bytes(*operands: Operand | None) -> int:
    return sum(operand.size * operand.element.dtype.itemsize for operand in operands if operand)


def _kernel_bytes(job: KernelJob, device_bytes: int = 0) -> int:
    """Estimates a kernel's packed weights, allowing for padding and widening, plus its inputs and output."""
    problem = job.problem
    copies = 1 + max_cold_copies(problem, device_bytes) if job.cache == "cold" else 1
    return 2 * copies * _array_bytes(problem.weights) + _array_bytes(*problem.inputs, problem.output)


def _scratch_bytes(problem: Problem) -> int:
    """Estimates temporary memory: that of the float64 reference, of packing, or of a library's im2col."""
    input_size = sum(operand.size for operand in problem.inputs)
    weight_size = problem.weights.size if problem.weights else 0
    im2col_bytes = 0
    if isinstance(problem, ConvProblem):
        top, left, bottom, right = problem.padding
        padded_pixels = (problem.height + top + bottom) * (problem.width + left + right)
        input_size += problem.batch * problem.channels * padded_pixels
        im2col_bytes = 4 * (problem.macs // problem.filters * problem.groups + input_size)
    return max(8 * (2 * input_size + 2 * weight_size + 3 * problem.output.size), im2col_bytes)
