"""Computes a language model's decode rate from the tier-1 times of its weight GEMMs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from tierbench.measure.backends import OpenBackend
from tierbench.measure.cases import Cases
from tierbench.measure.jobs import Target, Task
from tierbench.measure.records.kernels import placement_fields
from tierbench.measure.request import DecodePass
from tierbench.results import Record
from tierbench.results.schema import Decode, StepKernel
from tierbench_kernels.backend import TF32
from tierbench_kernels.problem import Problem


def decodes_of(cases: Cases, records: Mapping[Task, Record]) -> Iterator[Decode]:
    """Yields a total for each backend that ran every GEMM of a decode step correctly, with cold weights.

    Each token reads all the blocks' weights in turn, so times with warm caches do not apply.
    """
    fastest: dict[Target, dict[Problem, Record]] = defaultdict(dict)
    for task, case in cases.kernels.items():
        record, by_problem = records[task], fastest[task.target]
        if record.status == "ok" and record.cache == "cold" and record.arithmetic != TF32:
            candidates = record, by_problem.get(case.job.problem, record)
            by_problem[case.job.problem] = min(candidates, key=lambda each: each.seconds or 0)
    for work in cases.request.decodes:
        for target, by_problem in fastest.items():
            if by_problem.keys() >= work.calls.keys():
                terms = [(by_problem[problem], calls) for problem, calls in work.calls.items()]
                yield _decode(work, terms, cases.backends[target], cases.backends.host.memory_bytes)


def _decode(
    work: DecodePass, terms: list[tuple[Record, int]], backend: OpenBackend, host_bytes: int | None
) -> Decode:
    seconds = sum(calls * (record.seconds or 0) for record, calls in terms)
    bounds = [calls * (record.bound_seconds or 0) for record, calls in terms]
    bound_seconds = sum(bounds) if all(bounds) else None
    memory_bytes = backend.facts.accelerator.memory_bytes if backend.facts.accelerator else host_bytes
    fits, notes = memory_bytes is None or work.weight_bytes <= memory_bytes, list(work.notes)
    if memory_bytes and not fits:
        sizes = f"{work.weight_bytes / 1e9:,.1f} GB of weights do not fit in {memory_bytes / 1e9:,.1f} GB"
        notes.append(f"no rate, as its {sizes}")
    return Decode(
        model=work.model,
        precision=work.precision,
        batch=work.batch,
        **placement_fields(backend),
        kernels=[StepKernel(key=record.key, calls=calls) for record, calls in terms],
        weight_bytes=sum(calls * (record.weight_bytes or 0) for record, calls in terms),
        kernel_seconds=seconds,
        bound_seconds=bound_seconds,
        tokens_per_second=work.batch / seconds if fits else None,
        bound_tokens_per_second=work.batch / bound_seconds if fits and bound_seconds else None,
        notes=notes,
    )
