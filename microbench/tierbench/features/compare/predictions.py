"""Predicts a network or a language model on each device for `compare --model`, as `predict` does."""

from collections.abc import Iterator
from typing import get_args

from tierbench.features.compare.document import PredictedGeneration, PredictedNetwork
from tierbench.features.compare.ranking import Requirements
from tierbench.features.compare.runs import hardware_of
from tierbench.graph import Graph
from tierbench.plan.steps import ideal_footprint_bytes
from tierbench.results import Results
from tierbench.results.datasheets import Datasheet
from tierbench.results.predictions import Arrangement, Generation, Prediction
from tierbench.roofline.datasheet import DatasheetDevice
from tierbench.roofline.device import Device, with_memory_fit
from tierbench.roofline.overlay import OverlayDevice
from tierbench.roofline.profile import devices_of
from tierbench.wording import listing
from tierbench_kernels.backends.fpga.selector import Overlay

_TOO_LARGE = "it does not fit in memory"


def devices_in(label: str, loaded: Results | Datasheet | Overlay) -> Iterator[tuple[str, Device]]:
    """Yields the hardware name and the `Device` of each device that a source describes."""
    if isinstance(loaded, Overlay):
        yield from (
            (label, OverlayDevice(label, *loaded, arrangement)) for arrangement in get_args(Arrangement)
        )
        return
    sheets = [loaded] if isinstance(loaded, Datasheet) else loaded.datasheets
    yield from ((sheet.name, DatasheetDevice(sheet.name, sheet)) for sheet in sheets)
    if isinstance(loaded, Results) and (loaded.roofs or loaded.cost_models or not sheets):
        for device in devices_of(label, loaded, (), ()):
            backend_name = device.backend.partition(":")[0]
            roofs = [roof for roof in loaded.roofs if bool(roof.accelerator) == device.on_accelerator]
            # With several accelerators, a backend is labelled after its device, so prefer that match.
            roofs.sort(key=lambda roof: (roof.device != device.backend, roof.backend != backend_name))
            fallback_name = (
                loaded.host.cpu if loaded.host else next((each.device for each in loaded.cost_models), label)
            )
            yield hardware_of(roofs[0], loaded) if roofs else fallback_name, device


def predicted_network(
    source: int, name: str, device: Device, graph: Graph, requirements: Requirements
) -> PredictedNetwork:
    prediction = with_memory_fit(device.predict(graph), ideal_footprint_bytes(graph), device)
    seconds, per_second = prediction.estimate_seconds or prediction.bound_seconds, prediction.throughput()
    why_unmet = prediction.reason
    if seconds:
        why_unmet = _TOO_LARGE if prediction.fits_memory is False else requirements.why_unmet(seconds, None)
    return PredictedNetwork(
        source=source,
        prediction=prediction.model_copy(update={"device": name, "layers": []}),
        per_second=per_second,
        per_second_per_dollar=requirements.per_dollar(name, per_second),
        excluded=why_unmet or _omitted_operators_text(prediction),
    )


def _omitted_operators_text(prediction: Prediction) -> str | None:
    """Says which operators an estimate omits. A partial estimate can rule a device out, but not pick one.

    An FPGA overlay is exempt for the layers that it leaves to the host, which it omits by design.
    """
    nodes = prediction.uncounted if prediction.arrangement else prediction.uncovered or prediction.uncounted
    if not (nodes and prediction.estimate_seconds):
        return None
    return f"its estimate leaves out {listing(sorted({node.operator for node in nodes}))}"


def predicted_generation(
    source: int, name: str, case: Generation, requirements: Requirements
) -> PredictedGeneration:
    """Summarizes a generation. The latency limit applies to the slowest token, nearly always the first."""
    prefill, decode = (phase.model_copy(update={"layers": []}) for phase in (case.prefill, case.decode))
    first_seconds = prefill.estimate_seconds or prefill.bound_seconds
    per_second = decode.estimate_tokens_per_second or decode.bound_tokens_per_second
    wait_seconds = max(first_seconds or 0, decode.estimate_seconds or decode.bound_seconds or 0)
    why_unmet = _TOO_LARGE if case.memory.fits is False else requirements.why_unmet(wait_seconds, None)
    return PredictedGeneration(
        source=source,
        generation=case.model_copy(update={"device": name, "prefill": prefill, "decode": decode}),
        tokens_per_second=per_second,
        first_token_seconds=first_seconds,
        tokens_per_second_per_dollar=requirements.per_dollar(name, per_second),
        excluded=why_unmet if per_second else case.reason,
    )
