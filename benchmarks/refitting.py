"""Fits a saved profile's cost models again, to try a change to the fit without timing anything."""

from tierbench.features.calibrate.profiles import observation_of
from tierbench.models.generic import QUANTIZED_FAMILIES, family_of
from tierbench.models.spec import ModelSpec
from tierbench.results import Record, Results
from tierbench.results.costs import CostModel
from tierbench.roofline.bound import backend_key
from tierbench.roofline.costs import Observation, ceilings_of, fit
from tierbench_kernels.backend import Capabilities


def refit(profile: Results, model: CostModel) -> CostModel:
    """Fits one of a profile's cost models again, with this version's code."""
    capabilities = Capabilities(**model.capabilities.model_dump()) if model.capabilities else None
    fitted = fit(
        _observations(profile, model),
        capabilities,
        ceilings_of(model),
        key=backend_key(model),
        precision=model.precision,
        provider=model.provider,
    )
    return fitted.model_copy(update={"disturbance": model.disturbance})


def _observations(profile: Results, model: CostModel) -> list[Observation]:
    """Returns a cost model's measurements, except of networks that this version generates differently."""
    found = []
    for record in profile.records:
        if record.status == "ok" and _belongs(record, model):
            graph = ModelSpec(record.name, retyped=record.retyped).graph()
            if graph.digest == record.problem.get("digest"):
                found.append(observation_of(record, graph))
    return found


def _belongs(record: Record, model: CostModel) -> bool:
    family = family_of(record.name)
    precision = QUANTIZED_FAMILIES.get(family or "", record.retyped or "fp32")
    return family is not None and precision == model.precision and backend_key(record) == backend_key(model)
