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

_MAX_TIMER_SECONDS = 2e-5  # the most that timing adds to a step; any more is a disturbance
_MAX_LAYER_SHORTFALL = 0.25  # warn if the layers' sum is more than this share below a whole run's time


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
    """Diagnoses each network that has a bound and layer times. Returns them by the network record's key."""
    layer_records = defaultdict(list)
    for record in results.records:
        if record.scope == "layer" and not record.host_steps:
            layer_records[record.network_key].append(record)
    network_records = [record for record in results.records if record.tier == 3 and record.seconds]
    runs = [
        _NetworkRun(whole, layer_records[whole.key], results)
        for whole in network_records
        if whole.bound_seconds and any(layer.seconds for layer in layer_records[whole.key])
    ]
    alternatives = [
        Alternative(case_of(whole, results), whole.seconds or 0, whole.basis)
        for whole in network_records
        if whole.status == "ok" and whole.streams == 1
    ]
    return {run.whole.key: _diagnosis(run, runs, alternatives) for run in runs}


class _NetworkRun:
    """Holds the measurements of one network on one backend and set of CPUs. `whole` is its tier 3 record."""

    def __init__(self, whole: Record, layer_records: Sequence[Record], results: Results) -> None:
        self.whole, self.layer_records, self.results = whole, layer_records, results
        self.case = case_of(whole, results)
        self.ceilings = ceilings_for(results.roofs, backend_key(whole))
        self.backend_records = [
            r for r in results.records if r.tier != 2 and backend_key(r) == backend_key(whole)
        ]
        self._kernels = {record.key: record for record in self.backend_records if record.tier == 1}
        self.planned_steps: dict[str | None, list[NetworkStep]] = defaultdict(list)
        for network in results.networks:
            for step in network.steps if network.record_key == whole.key else ():
                self.planned_steps[step.record_key].append(step)

    @cached_property
    def seconds(self) -> dict[str, float]:
        """Returns each step's time by its record's key, scaled so that the steps add up to a whole run.

        Reading the clock costs every step the same, so any excess is first taken off all steps equally, down
        to a floor that leaves each some time. The remaining difference is shared in proportion.
        """
        whole_seconds, timed = self.whole.seconds or 0, [layer.seconds or 0 for layer in self.layer_records]
        excess = max(sum(timed) - whole_seconds, 0.0) / len(timed)
        timer_seconds = min(excess, _MAX_TIMER_SECONDS, *filter(None, timed))
        net_seconds = [max(each - timer_seconds, 0.1 * each) for each in timed]
        scale = whole_seconds / sum(net_seconds)
        return {layer.key: scale * net for layer, net in zip(self.layer_records, net_seconds, strict=True)}

    def overhead_seconds(self, kind: object) -> float:
        """Returns a step's call overhead: from a chain of tiny layers if one ran, else from kernel calls."""
        name = CHAIN_NAMES["conv" if kind == "conv" else "gemm"]
        if chain := next((r.seconds for r in self.backend_records if r.model == name and r.seconds), None):
            return chain / CHAIN_LENGTH
        # In a library, a kernel's call includes the overhead of a whole session.
        calls = [record.overhead_seconds for record in self.backend_records if record.overhead_seconds]
        return min(*calls, *filter(None, self.seconds.values())) if calls else 0.0

    @cached_property
    def _best_kernel_seconds(self) -> dict[Problem, float]:
        """Returns each problem's best kernel time with warm caches, less the call overhead."""
        fastest: dict[Problem, float] = {}
        for record in self._kernels.values():
            if record.seconds and record.cache == "warm" and record.arithmetic == record.precision:
                seconds = max(record.seconds - (record.overhead_seconds or 0), 0.1 * record.seconds)
                problem = problem_from_dict(record.problem)
                fastest[problem] = min(seconds, fastest.get(problem, seconds))
        return fastest

    def _problems(self, layer: Record) -> list[Problem]:
        keys = [kernel.key for step in self.planned_steps[layer.key] for kernel in step.kernels]
        return [problem_from_dict(self._kernels[key].problem) for key in keys if key in self._kernels]

    def step(self, layer: Record, one_thread: "_NetworkRun | None") -> Step:
        kind = str(layer.problem.get("kind", ""))
        # A library's records hold only the bytes that no runtime can avoid. The plan has the rest.
        planned_bytes = sum(step.activation_bytes for step in self.planned_steps[layer.key][:1])
        activation_bytes = 0 if kind == "view" else max(layer.activation_bytes or 0, planned_bytes)
        roof = self.ceilings.ops_per_second.get(layer.precision)
        if layer.limit == "compute" and layer.bound_seconds and layer.executed_ops:
            roof = layer.executed_ops / layer.bound_seconds  # a library's roof may be a wider precision's
        foreign_share = 0.0 if self.whole.accelerator else self.results.foreign_share or 0.0
        all_weight_bytes = self.whole.weight_bytes or 0
        memory = causes.traffic(layer.weight_bytes or 0, activation_bytes, all_weight_bytes, self.ceilings)
        problems = self._problems(layer)
        evidence = Evidence(
            ops=layer.ops,
            padding_ops=2 * sum(problem.padding_macs for problem in problems),
            executed_ops=layer.executed_ops or 0,
            roof_ops_per_second=roof,
            foreign_share=foreign_share if foreign_share > BUSY_SHARE else 0.0,
            overhead_seconds=self.overhead_seconds(kind),
            **memory,
            **tile_evidence(problems, self._best_kernel_seconds.get),
            **(one_thread.thread_fields(layer, self.whole.threads) if one_thread else {}),
        )
        bound = Bound(layer.bound_seconds, layer.limit) if layer.bound_seconds and layer.limit else None
        return Step(layer.name, kind, layer.shape, self.seconds[layer.key], bound, evidence)

    def thread_fields(self, other: Record, threads: int) -> dict[str, Any]:
        """Returns the evidence that this one-thread run gives about the same step on more threads."""
        serial = next(
            (layer for layer in self.layer_records if layer.name == other.name and layer.seconds), None
        )
        if serial is None:
            return {}
        return causes.thread_evidence(
            self.seconds[serial.key], serial.bound_seconds, other.bound_seconds, threads
        )


def _diagnosis(
    run: _NetworkRun, runs: Sequence[_NetworkRun], alternatives: Sequence[Alternative]
) -> Diagnosis:
    whole, one_thread_case = run.whole, run.case.model_copy(update={"threads": 1})
    one_thread = next((other for other in runs if other.case == one_thread_case and whole.threads > 1), None)
    steps = [run.step(layer, one_thread) for layer in run.layer_records]
    probed = [roof for roof in run.results.roofs if backend_key(roof).shares_hardware(backend_key(whole))]
    notes = list(whole.notes)
    if not any(record.model in CHAIN_NAMES.values() for record in run.backend_records):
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
    batched = run.case.model_copy(update={"batch": BATCH_FACTOR * whole.batch})
    weight_bytes = {layer.name: layer.weight_bytes or 0 for layer in run.layer_records}
    estimate = causes.batched_seconds(diagnosis, weight_bytes, BATCH_FACTOR)
    return causes.with_remedies(diagnosis, [Alternative(batched, estimate, "estimated"), *alternatives])


def _warnings(run: _NetworkRun) -> Iterator[str]:
    whole, timed = run.whole, sum(layer.seconds or 0 for layer in run.layer_records)
    if whole.status != "ok":
        yield f"Its outputs are {whole.status}: {whole.reason}"
    if whole.seconds and above_roof(whole.seconds, whole.bound_seconds or 0):
        yield "It beat its bound by over 3%, so the roofs are too low. Raise --budget."
    if timed < (1 - _MAX_LAYER_SHORTFALL) * (whole.seconds or 0):
        yield (
            f"Its layers add up to only {timed / (whole.seconds or 1):.0%} of a whole run, so their "
            "times are stretched. Stop other work, or raise --budget."
        )
