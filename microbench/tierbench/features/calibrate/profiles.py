"""Makes a profile: times the networks of each cost model in turn, and fits it to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tierbench.errors import Message, code_of
from tierbench.features.calibrate import cases as generic
from tierbench.features.calibrate.cases import CostModelTarget
from tierbench.features.recording import ResultsWriter, sparingly
from tierbench.graph import Graph
from tierbench.measure.cases import Cases
from tierbench.measure.log import Group
from tierbench.measure.loop import Loop
from tierbench.measure.records.gather import gather
from tierbench.measure.records.kernels import DISTURBED
from tierbench.measure.request import Progress
from tierbench.models.generic import QUANTIZED_FAMILIES, family_of
from tierbench.models.spec import ModelSpec
from tierbench.results import Record, Results
from tierbench.results.costs import CostModel
from tierbench.roofline.bound import backend_key, ceilings_for
from tierbench.roofline.costs import Observation, ceilings_of, fit
from tierbench.roofline.costs.estimating import disturbances
from tierbench.runtimes import StepFacts
from tierbench_kernels.backend import Capabilities

_FEW_NETWORKS = 100
_DIGITS = 4
_SAVING_SHARE = 0.02  # the most of the timing budget that saving may take, since a fit needs every round
_CODES = ("no-cost-model", "disturbed-calibration", "few-networks")  # of the warnings about a cost model


def measure_profile(cases: Cases, precisions: Sequence[str], writer: ResultsWriter) -> Results:
    targets, profile = generic.cost_model_targets(cases, precisions), Profile()
    log = writer.begin(cases)

    def save() -> None:
        writer.save_unfinished(lambda: profile.merged_with(gather(cases, log, complete=False)), log)

    loop = Loop(cases, log, sparingly(save, share=_SAVING_SHARE))
    if earlier := writer.earlier:
        generic.restore_cases(loop, targets)
        profile = Profile(
            list(earlier.cost_models), [each for each in earlier.warnings if code_of(each) in _CODES]
        )
    for index in range(sum(group.finished for group in log.groups), len(targets)):
        save()
        if index < len(log.groups):  # it was interrupted in its rounds
            generic.time_group(loop, targets[index], log.groups[index], log.groups[index].budget_seconds)
        else:
            generic.time_generic(loop, targets[index])
        cases.progress(Progress(f"fitting, {targets[index].label}", 0))
        profile.add(loop, targets[index], log.groups[index])
    return profile.merged_with(gather(cases, log, complete=True))


@dataclass
class Profile:
    models: list[CostModel] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, loop: Loop, target: CostModelTarget, group: Group) -> None:
        """Fits a cost model to the group that was timed last, or warns why there is none."""
        measured, label = gather(loop.cases, loop.log, complete=False), target.label
        runs = [loop.cases.runs[task] for task in loop.cases.named(group.cases)]
        records = measured.records[len(measured.records) - len(runs) :]
        verified = [(record, run) for record, run in zip(records, runs, strict=True) if record.status == "ok"]
        if not verified or _lacks_roofs(target, measured):
            reason = next((record.reason for record in records if record.reason), "no network ran")
            reason = f"its roofs are unknown, as {DISTURBED}" if verified else reason
            self.warnings.append(Message(f"{label} has no cost model: {reason}.", "no-cost-model"))
            return
        record, run = verified[0]
        key = backend_key(record)  # an execution provider may run on another device than its worker
        model = fit(
            [_observation(record, run.model.graph) for record, run in verified],
            None if run.on_library else target.backend.facts.capabilities,
            ceilings_for(measured.roofs, key),
            key=key,
            precision=target.precision,
            provider=run.job.provider,
        )
        disturbance = generic.disturbance(loop, group)
        self.models.append(model.model_copy(update={"disturbance": disturbance}))
        if disturbance and (faults := " and ".join(disturbances(disturbance))):
            text = f"For {label}, {faults}, which widens the intervals. Calibrate on an idle machine."
            self.warnings.append(Message(text, "disturbed-calibration"))
        if len(verified) < _FEW_NETWORKS:
            text = f"Only {len(verified)} networks fitted the budget of {label}, so its estimates are rough."
            self.warnings.append(Message(f"{text} Raise --budget.", "few-networks"))

    def merged_with(self, measured: Results) -> Results:
        """Returns the measurements with the cost models and warnings so far added to them."""
        records, warnings = list(map(_compact, measured.records)), [*self.warnings, *measured.warnings]
        return measured.model_copy(
            update={"records": records, "cost_models": [*self.models], "warnings": warnings}
        )


def _lacks_roofs(target: CostModelTarget, measured: Results) -> bool:
    """Says whether a roof was disturbed that the fit needs, to price operations and bytes."""
    return any(
        roof.status == "disturbed" and (roof.kind == "bandwidth" or roof.name == target.precision)
        for roof in measured.roofs
        if backend_key(roof).shares_hardware(target.backend.key)
    )


def _compact(record: Record) -> Record:
    """Rounds the samples, whose last digits would otherwise make up most of the file."""

    def rounded(samples: Sequence[float]) -> list[float]:
        return [float(f"{seconds:.{_DIGITS}g}") for seconds in samples]

    return record.model_copy(
        update={"samples": rounded(record.samples), "canary_samples": rounded(record.canary_samples)}
    )


def refit(profile: Results, model: CostModel) -> CostModel:
    """Fits one of a profile's cost models again, with this version's code."""
    capabilities = Capabilities(**model.capabilities.model_dump()) if model.capabilities else None
    fitted = fit(
        observations(profile, model),
        capabilities,
        ceilings_of(model),
        key=backend_key(model),
        precision=model.precision,
        provider=model.provider,
    )
    return fitted.model_copy(update={"disturbance": model.disturbance})


def observations(profile: Results, model: CostModel) -> list[Observation]:
    """Returns a cost model's measurements, except of networks that this version generates differently."""
    found = []
    for record in profile.records:
        if record.status == "ok" and _belongs(record, model):
            graph = ModelSpec(record.name, retyped=record.retyped).graph()
            if graph.digest == record.problem.get("digest"):
                found.append(_observation(record, graph))
    return found


def _observation(record: Record, graph: Graph) -> Observation:
    steps = tuple(
        StepFacts(layers=tuple(step.layers), **step.model_dump(exclude={"layers", "seconds"}))
        for step in record.steps
    )
    return Observation(graph, record.seconds, steps, tuple(step.seconds for step in record.steps))


def _belongs(record: Record, model: CostModel) -> bool:
    family = family_of(record.name)
    precision = family if family in QUANTIZED_FAMILIES else record.retyped or "fp32"
    return family is not None and precision == model.precision and backend_key(record) == backend_key(model)
