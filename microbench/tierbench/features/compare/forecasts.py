"""`compare --model`: each source's prediction for a network or a language model, as `predict` makes it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar, get_args

from tierbench.errors import InputError
from tierbench.features.compare.contests import Requirements
from tierbench.features.compare.document import Forecast, GenerationForecast
from tierbench.features.compare.runs import hardware_of
from tierbench.features.predict.language import generations, language_choices
from tierbench.measure.models import Model, ModelChoice, Values, load_models
from tierbench.results import Results
from tierbench.results.datasheets import Datasheet
from tierbench.results.predictions import Arrangement, Generation, Prediction
from tierbench.roofline.devices.kinds import DatasheetDevice, Device, footprint_bytes, with_fit
from tierbench.roofline.devices.overlay import OverlayDevice
from tierbench.roofline.devices.profiles import devices_of
from tierbench.wording import listing
from tierbench_kernels.backends.fpga.selector import Overlay
from tierbench_kernels.precision import FORMATS, LAYER_PRECISIONS

_Names: TypeAlias = Mapping[tuple[int, str], str]  # of devices, by source and hardware
_Case = TypeVar("_Case", Prediction, Generation)


@dataclass
class Forecaster:
    """Predicts the models on each source. Add the sources in order, each while it is in memory."""

    networks: Sequence[Model]
    generate: Callable[[Device], Iterable[Generation]] | None = None  # predicts the language models
    warnings: list[str] = field(default_factory=list)
    # For each source, each prediction with the name of its hardware.
    _predictions: list[list[tuple[str, Prediction]]] = field(default_factory=list)
    _generations: list[list[tuple[str, Generation]]] = field(default_factory=list)

    @property
    def has_models(self) -> bool:
        return bool(self.networks or self.generate)

    def add(self, label: str, loaded: Results | Datasheet | Overlay) -> None:
        devices = []
        try:
            devices = list(_devices(label, loaded)) if self.has_models else []
        except InputError as error:
            self.warnings.append(f"No prediction for {str(error).removeprefix('--device ')}.")
        self._predictions.append(
            [(hardware, _totals(model, device)) for model in self.networks for hardware, device in devices]
        )
        self._generations.append(
            [
                (hardware, each)
                for hardware, device in devices
                if self.generate
                for each in self.generate(device)
            ]
        )

    def forecasts(self, names: _Names, requirements: Requirements) -> list[Forecast]:
        return [_forecast(index, each, requirements) for index, each in _named(self._predictions, names)]

    def generations(self, names: _Names, requirements: Requirements) -> list[GenerationForecast]:
        return [
            _generation_forecast(index, each, requirements)
            for index, each in _named(self._generations, names)
        ]


def forecaster_of(
    models: Sequence[ModelChoice],
    precisions: Sequence[str],
    batches: Sequence[int],
    contexts: Sequence[int],
    inputs: Mapping[str, tuple[int, ...]] | None,
    dims: Mapping[str, int] | None,
    values: Values | None,
) -> Forecaster:
    """Loads the models to predict. Raises InputError for a bad model before any source is read."""
    language = language_choices(models, contexts, inputs, dims, values)
    others = [each for each in models if each not in language]
    known = LAYER_PRECISIONS if others else FORMATS
    networks = load_models(others, inputs, dims, precisions, batches, values, known)
    if not language:
        return Forecaster(networks)

    def generate(*devices: Device) -> list[Generation]:
        return [each for *_, each in generations(language, devices, precisions, batches, contexts)]

    generate()  # with no device, this only checks that the configs can be read
    return Forecaster(networks, generate)


def _named(by_source: Sequence[Sequence[tuple[str, _Case]]], names: _Names) -> Iterator[tuple[int, _Case]]:
    """Yields each prediction with its source's index, and its device named as in the whole comparison."""
    for index, cases in enumerate(by_source):
        for hardware, each in cases:
            device = names.get((index, hardware), f"{hardware} ({each.device})")
            yield index, each.model_copy(update={"device": device})


def _totals(model: Model, device: Device) -> Prediction:
    whole = with_fit(device.predict(model.graph), footprint_bytes(model.graph), device)
    return whole.model_copy(update={"layers": []})


def _devices(label: str, loaded: Results | Datasheet | Overlay) -> Iterator[tuple[str, Device]]:
    if isinstance(loaded, Overlay):
        yield from (
            (label, OverlayDevice(label, *loaded, arrangement)) for arrangement in get_args(Arrangement)
        )
        return
    sheets = [loaded] if isinstance(loaded, Datasheet) else loaded.datasheets
    yield from ((sheet.name, DatasheetDevice(sheet.name, sheet)) for sheet in sheets)
    if isinstance(loaded, Results) and (loaded.roofs or loaded.cost_models or not sheets):
        for device in devices_of(label, loaded, (), ()):
            plain = device.backend.partition(":")[0]
            alike = [roof for roof in loaded.roofs if bool(roof.accelerator) == device.on_accelerator]
            # With several accelerators, a backend is labelled after its device, so prefer that match.
            alike.sort(key=lambda roof: (roof.device != device.backend, roof.backend != plain))
            unprobed = (
                loaded.host.cpu if loaded.host else next((each.device for each in loaded.cost_models), label)
            )
            yield hardware_of(alike[0], loaded) if alike else unprobed, device


def _forecast(index: int, prediction: Prediction, requirements: Requirements) -> Forecast:
    seconds, per_second = prediction.estimate_seconds or prediction.bound_seconds, prediction.throughput()
    missed = _missed(seconds, prediction.fits_memory, requirements) if seconds else prediction.reason
    return Forecast(
        source=index,
        prediction=prediction,
        per_second=per_second,
        per_second_per_dollar=requirements.per_dollar(prediction.device, per_second),
        excluded=missed or _left_out(prediction),
    )


def _left_out(prediction: Prediction) -> str | None:
    """Says which operators an estimate omits. A partial estimate can rule a device out, but not pick one.

    An FPGA overlay is exempt for the layers that it leaves to the host, which it omits by design.
    """
    nodes = prediction.uncounted if prediction.arrangement else prediction.uncovered or prediction.uncounted
    if not (nodes and prediction.estimate_seconds):
        return None
    return f"its estimate leaves out {listing(sorted({node.operator for node in nodes}))}"


def _generation_forecast(index: int, case: Generation, requirements: Requirements) -> GenerationForecast:
    """Applies the latency limit to the longest wait for a token, which is nearly always the first."""
    prefill, decode = case.prefill, case.decode
    first_seconds = prefill.estimate_seconds or prefill.bound_seconds
    per_second = decode.estimate_tokens_per_second or decode.bound_tokens_per_second
    wait_seconds = max(first_seconds or 0, decode.estimate_seconds or decode.bound_seconds or 0)
    totals = {name: getattr(case, name).model_copy(update={"layers": []}) for name in ("prefill", "decode")}
    return GenerationForecast(
        source=index,
        generation=case.model_copy(update=totals),
        tokens_per_second=per_second,
        first_token_seconds=first_seconds,
        tokens_per_second_per_dollar=requirements.per_dollar(case.device, per_second),
        excluded=_missed(wait_seconds, case.memory.fits, requirements) if per_second else case.reason,
    )


def _missed(seconds: float, fits: bool | None, requirements: Requirements) -> str | None:
    return "it does not fit in memory" if fits is False else requirements.missed(seconds, None)
