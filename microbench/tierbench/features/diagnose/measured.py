"""Diagnoses networks from a run that timed their layers within whole inferences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from tierbench.features.diagnose import causes
from tierbench.features.diagnose.causes import BATCH_FACTOR, Alternative, Step
from tierbench.features.diagnose.document import Diagnosis, Evidence
from tierbench.features.diagnose.probes import CHAIN_LENGTH, CHAIN_NAMES, tile_evidence
from tierbench.results import Record, Results
from tierbench.results.predictions import Case
from tierbench.results.schema import NetworkStep
from tierbench.results.statistics import BUSY_SHARE
from tierbench.roofline.bound import Bound, above_roof, backend_key, ceilings_for
from tierbench_kernels.problem import Problem, problem_from_dict

_MOST_TIMER_SECONDS = 2e-5  # the most that timing adds to a step; any more is a disturbance
_DISAGREEING_SHARE = 0.25


def case_of(whole: Record, results: Results) -> Case:
    isas = {r.isa for r in results.records if (r.backend, r.device) == (whole.backend, whole.device)}
    return Case(
        model=whole.model or whole.name,
        digest=str(whole.problem.get("digest", "")),
        retyped=whole.retyped,
        device=whole.device,
        backend=f"{whole.backend}:{whole.isa}" if len(isas) > 1 and whole.isa else whole.backend,
        precision=whole.model_precision or whole.precision,
        batch=whole.batch,
        threads=None if whole.accelerator else whole.threads,
    )


def diagnose_results(results: Results) -> dict[str, Diagnosis]:
    """Diagnoses each network that has a bound and layer times. The keys are those of its record."""
    parts = defaultdict(list)
    for record in results.records:
        if record.scope == "layer" and not record.host_steps:
            parts[record.network_key].append(record)
    wholes = [record for record in results.records if record.tier == 3 and record.seconds]
    runs = [
        _Run(whole, parts[whole.key], results)
        for whole in wholes
        if whole.bound_seconds and any(part.seconds for part in parts[whole.key])
    ]
    others = [
        Alternative(case_of(whole, results), whole.seconds or 0, whole.basis)
        for whole in wholes
        if whole.status == "ok" and whole.streams == 1
    ]
    return {run.whole.key: _diagnosis(run, runs, others) for run in runs}


class _Run:
    """One network on one backend and set of CPUs."""

    def __init__(self, whole: Record, parts: Sequence[Record], results: Results) -> None:
        self.whole, self.parts, self.results = whole, parts, results
        self.case = case_of(whole, results)
        self.ceilings = ceilings_for(results.roofs, backend_key(whole))
        self.peers = [r for r in results.records if r.tier != 2 and backend_key(r) == backend_key(whole)]
        self._kernels = {record.key: record for record in self.peers if record.tier == 1}
        self.planned: dict[str | None, list[NetworkStep]] = defaultdict(list)
        for network in results.networks:
            for step in network.steps if network.record_key == whole.key else ():
                self.planned[step.record_key].append(step)

    @cached_property
    def seconds(self) -> dict[str, float]:
        """Each step's time by its record's key, scaled so that the steps add up to a whole run.

        Reading the clock costs every step the same, so any excess is first taken off all steps equally, down
        to a floor that leaves each some time. The remaining difference is shared in proportion.
        """
        whole_seconds, timed = self.whole.seconds or 0, [part.seconds or 0 for part in self.parts]
        excess = max(sum(timed) - whole_seconds, 0.0) / len(timed)
        clock = min(excess, _MOST_TIMER_SECONDS, *filter(None, timed))
        shares = [max(each - clock, 0.1 * each) for each in timed]
        scale = whole_seconds / sum(shares)
        return {part.key: scale * share for part, share in zip(self.parts, shares, strict=True)}

    def overhead_seconds(self, kind: object) -> float:
        """Returns a step's call overhead: from a chain of tiny layers if one ran, else from kernel calls."""
        name = CHAIN_NAMES["conv" if kind == "conv" else "gemm"]
        if chain := next((r.seconds for r in self.peers if r.model == name and r.seconds), None):
            return chain / CHAIN_LENGTH
        # In a library, a kernel's call includes the overhead of a whole session.
        calls = [record.overhead_seconds for record in self.peers if record.overhead_seconds]
        return min(*calls, *filter(None, self.seconds.values())) if calls else 0.0

    @cached_property
    def _fastest(self) -> dict[Problem, float]:
        """Each problem's best kernel time with warm caches, less the call overhead."""
        fastest: dict[Problem, float] = {}
        for record in self._kernels.values():
            if record.seconds and record.cache == "warm" and record.arithmetic == record.precision:
                seconds = max(record.seconds - (record.overhead_seconds or 0), 0.1 * record.seconds)
                problem = problem_from_dict(record.problem)
                fastest[problem] = min(seconds, fastest.get(problem, seconds))
        return fastest

    def tiles(self, part: Record) -> dict[str, Any]:
        keys = [kernel.key for step in self.planned[part.key] for kernel in step.kernels]
        problems = [problem_from_dict(self._kernels[key].problem) for key in keys if key in self._kernels]
        return tile_evidence(problems, self._fastest.get)

    def step(self, part: Record, one_thread: "_Run | None") -> Step:
        kind = str(part.problem.get("kind", ""))
        # A library's records hold only the bytes that no runtime can avoid. The plan has the rest.
        planned_bytes = sum(step.activation_bytes for step in self.planned[part.key][:1])
        activation_bytes = 0 if kind == "view" else max(part.activation_bytes or 0, planned_bytes)
        roof = self.ceilings.ops_per_second.get(part.precision)
        if part.limit == "compute" and part.bound_seconds and part.executed_ops:
            roof = part.executed_ops / part.bound_seconds  # a library's roof may be a wider precision's
        foreign_share = 0.0 if self.whole.accelerator else self.results.foreign_share or 0.0
        all_weight_bytes = self.whole.weight_bytes or 0
        memory = causes.traffic(part.weight_bytes or 0, activation_bytes, all_weight_bytes, self.ceilings)
        evidence = Evidence(
            ops=part.ops,
            executed_ops=part.executed_ops or 0,
            roof_ops_per_second=roof,
            foreign_share=foreign_share if foreign_share > BUSY_SHARE else 0.0,
            overhead_seconds=self.overhead_seconds(kind),
            **memory,
            **self.tiles(part),
            **(one_thread.scaling(part, self.whole.threads) if one_thread else {}),
        )
        bound = Bound(part.bound_seconds, part.limit) if part.bound_seconds and part.limit else None
        return Step(part.name, kind, part.shape, self.seconds[part.key], bound, evidence)

    def scaling(self, other: Record, threads: int) -> dict[str, Any]:
        """Returns the evidence that this one-thread run gives about the same step on more threads."""
        own = next((part for part in self.parts if part.name == other.name and part.seconds), None)
        if own is None:
            return {}
        return causes.thread_evidence(self.seconds[own.key], own.bound_seconds, other.bound_seconds, threads)


def _diagnosis(run: _Run, runs: Sequence[_Run], others: Sequence[Alternative]) -> Diagnosis:
    whole, single = run.whole, run.case.model_copy(update={"threads": 1})
    one_thread = next((other for other in runs if other.case == single and whole.threads > 1), None)
    steps = [run.step(part, one_thread) for part in run.parts]
    probed = [roof for roof in run.results.roofs if backend_key(roof).shares_hardware(backend_key(whole))]
    notes = list(whole.notes)
    if not any(record.model in CHAIN_NAMES.values() for record in run.peers):
        lacking = "tile fill" + (" and thread scaling" if whole.threads > 1 and not one_thread else "")
        notes.append(f"`tierbench diagnose` measures {lacking} too, which may explain some of these losses.")
    diagnosis = causes.diagnosis_of(
        run.case,
        steps,
        basis=whole.basis,
        bound_basis=probed[0].basis if probed else whole.basis,
        warnings=list(_warnings(run)),
        notes=notes,
    )
    larger = run.case.model_copy(update={"batch": BATCH_FACTOR * whole.batch})
    weight_bytes = {part.name: part.weight_bytes or 0 for part in run.parts}
    guess = causes.batched_seconds(diagnosis, weight_bytes, BATCH_FACTOR)
    return causes.with_remedies(diagnosis, [Alternative(larger, guess, "estimated"), *others])


def _warnings(run: _Run) -> Iterator[str]:
    whole, timed = run.whole, sum(part.seconds or 0 for part in run.parts)
    if whole.status != "ok":
        yield f"Its outputs are {whole.status}: {whole.reason}"
    if whole.seconds and above_roof(whole.seconds, whole.bound_seconds or 0):
        yield "It beat its bound by over 3%, so the roofs are too low. Raise --budget."
    if timed < (1 - _DISAGREEING_SHARE) * (whole.seconds or 0):
        yield (
            f"Its layers add up to only {timed / (whole.seconds or 1):.0%} of a whole run, so their "
            "times are stretched. Stop other work, or raise --budget."
        )
