"""`compare --model`: each source's prediction for a network, by the means of `predict`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from tierbench.analysis.comparison.contests import Terms
from tierbench.analysis.comparison.runs import hardware_of
from tierbench.analysis.prediction.devices import Device, Sheet
from tierbench.analysis.prediction.memory import footprint_bytes, with_fit
from tierbench.analysis.prediction.overlay import Fabric
from tierbench.analysis.prediction.profiles import devices_of
from tierbench.errors import InputError
from tierbench.results import Results
from tierbench.results.comparisons import Forecast
from tierbench.results.datasheets import Datasheet
from tierbench.results.predictions import Arrangement, Prediction
from tierbench.tiers.models import Model
from tierbench_kernels.backends.fpga.selector import Overlay


@dataclass
class Forecaster:
    """Takes the sources in their order, each while it is in memory."""

    models: Sequence[Model]
    warnings: list[str] = field(default_factory=list)
    _by_source: list[list[tuple[str, Prediction]]] = field(default_factory=list)

    def add(self, label: str, held: Results | Datasheet | Overlay) -> None:
        devices = []
        try:
            devices = list(_devices(label, held)) if self.models else []
        except InputError as error:
            self.warnings.append(f"No prediction for {str(error).removeprefix('--device ')}.")
        self._by_source.append(
            [(hardware, _totals(model, device)) for model in self.models for hardware, device in devices]
        )

    def forecasts(self, names: Mapping[tuple[int, str], str], terms: Terms) -> list[Forecast]:
        return [
            _forecast(index, names.get((index, hardware), f"{hardware} ({each.device})"), each, terms)
            for index, predictions in enumerate(self._by_source)
            for hardware, each in predictions
        ]


def _totals(model: Model, device: Device) -> Prediction:
    whole = with_fit(device.predict(model.graph), footprint_bytes(model.graph), device)
    return whole.model_copy(update={"layers": []})


def _devices(label: str, held: Results | Datasheet | Overlay) -> Iterator[tuple[str, Device]]:
    """Each with the name of its hardware."""
    if isinstance(held, Overlay):
        yield from ((label, Fabric(label, *held, arrangement)) for arrangement in get_args(Arrangement))
        return
    sheets = [held] if isinstance(held, Datasheet) else held.datasheets
    yield from ((sheet.name, Sheet(sheet.name, sheet)) for sheet in sheets)
    if isinstance(held, Results) and (held.roofs or held.cost_models or not sheets):
        for device in devices_of(label, held, (), ()):
            plain = device.backend.partition(":")[0]
            alike = [roof for roof in held.roofs if bool(roof.accelerator) == device.on_accelerator]
            # Of several accelerators, a backend's label ends as its device does.
            alike.sort(key=lambda roof: (roof.device != device.backend, roof.backend != plain))
            unprobed = held.host.cpu if held.host else next((each.device for each in held.cost_models), label)
            yield hardware_of(alike[0], held) if alike else unprobed, device


def _forecast(index: int, device: str, prediction: Prediction, terms: Terms) -> Forecast:
    seconds = prediction.estimate_seconds or prediction.bound_seconds
    stated = prediction.estimate_inputs_per_second
    stated = stated if prediction.estimate_seconds else prediction.bound_inputs_per_second
    per_second = stated or (prediction.batch / seconds if seconds else None)
    return Forecast(
        source=index,
        prediction=prediction.model_copy(update={"device": device}),
        per_second=per_second,
        per_second_per_dollar=terms.per_dollar(device, per_second),
        excluded=terms.missed(seconds, None) if seconds else prediction.reason,
    )
