"""Fits cost models to what a calibration measured, and collects them in a profile."""

from collections.abc import Sequence

from tierbench.features.calibrate.measuring import CostModelTarget
from tierbench.graph import Graph
from tierbench.measure.cases.networks import Run
from tierbench.measure.records.kernels import DISTURBED
from tierbench.models.generic import QUANTIZED_FAMILIES, family_of
from tierbench.models.spec import ModelSpec
from tierbench.results import Record, Results
from tierbench.results.costs import CostModel, Disturbance
from tierbench.roofline.bound import BackendKey, backend_key, ceilings_for
from tierbench.roofline.costs import Observation, ceilings_of, fit
from tierbench.roofline.costs.estimating import disturbances
from tierbench.runtimes import StepFacts
from tierbench_kernels.backend import Capabilities

_FEW_NETWORKS = 100
_DIGITS = 4


class Profile:
    def __init__(self, models: Sequence[CostModel] = (), warnings: Sequence[str] = ()) -> None:
        self._models, self.warnings = list(models), list(warnings)

    def add(
        self,
        sitting: CostModelTarget,
        runs: Sequence[Run],
        measured: Results,
        disturbance: Disturbance | None,
    ) -> Results:
        """Fits a cost model to `runs`, whose records end `measured`, and returns the profile so far."""
        records = measured.records[len(measured.records) - len(runs) :]
        verified = [(record, run) for record, run in zip(records, runs, strict=True) if record.status == "ok"]
        if not verified:
            reason = next((record.reason for record in records if record.reason), "no network ran")
            self.warnings.append(f"{sitting.label} has no cost model: {reason}.")
        elif _lacks_roofs(sitting, measured):
            self.warnings.append(f"{sitting.label} has no cost model, for want of its roofs: {DISTURBED}.")
        else:
            record, run = verified[0]
            holder = backend_key(record)  # an execution provider may run on another device than its worker
            model = fit(
                [_observation(record, run.model.graph) for record, run in verified],
                None if run.on_library else sitting.backend.facts.capabilities,
                ceilings_for(measured.roofs, holder),
                key=holder,
                precision=sitting.precision,
                provider=run.job.provider,
            )
            self._models.append(model.model_copy(update={"disturbance": disturbance}))
            if disturbance and (faults := " and ".join(disturbances(disturbance))):
                self.warnings.append(
                    f"For {sitting.label}, {faults}. Each estimate's interval allows for that."
                )
            if len(verified) < _FEW_NETWORKS:
                self.warnings.append(
                    f"Only {len(verified)} networks fitted the budget of {sitting.label}, so its estimates "
                    "are rough. Raise --budget."
                )
        return self.merged_with(measured)

    def merged_with(self, measured: Results) -> Results:
        """Returns the measurements with the cost models and warnings so far added to them."""
        return measured.model_copy(
            update={
                "records": list(map(_compact, measured.records)),
                "cost_models": list(self._models),
                "warnings": [*self.warnings, *measured.warnings],
            }
        )


def _lacks_roofs(sitting: CostModelTarget, measured: Results) -> bool:
    """Says whether a roof was disturbed that the fit needs, to price operations and bytes."""
    return any(
        roof.status == "disturbed" and (roof.kind == "bandwidth" or roof.name == sitting.precision)
        for roof in measured.roofs
        if backend_key(roof).shares_hardware(sitting.backend.holder)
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
        key=_holder(model),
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
    return family is not None and precision == model.precision and backend_key(record) == _holder(model)


def _holder(model: CostModel) -> BackendKey:
    cpus = None if model.cpus is None else tuple(model.cpus)
    return BackendKey(model.device, model.threads, cpus, model.backend, model.isa)
