"""`predict`: gives a network's bound and estimate on devices that files describe. Nothing is run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias, get_args

from tierbench.errors import DeviceError, InputError
from tierbench.features.modules import Module, takes_modules
from tierbench.features.predict.language import generations, language_model_configs
from tierbench.features.predict.view import predictions_view
from tierbench.features.saving import JSON_OR_PAGE, open_output, save_document, selected_files
from tierbench.measure.models import ModelChoice, PathLike, Values, load_models, require_some
from tierbench.measure.request import ThreadCount
from tierbench.plan.steps import ideal_footprint_bytes
from tierbench.results import Results, read_results
from tierbench.results.catalogue import catalogue, find_device, names_datasheet
from tierbench.results.datasheets import Datasheet
from tierbench.results.paths import shown_paths
from tierbench.results.predictions import Arrangement, Predictions
from tierbench.roofline.datasheet import DatasheetDevice
from tierbench.roofline.device import Device, with_memory_fit
from tierbench.roofline.overlay import OverlayDevice
from tierbench.roofline.profile import devices_of
from tierbench_kernels.backends.fpga.selector import Overlay, parse_selector
from tierbench_kernels.precision import LAYER_PRECISIONS
from tierbench_kernels.registry import MAX_THREADS

DeviceChoice: TypeAlias = PathLike | Results


@takes_modules
def predict(
    *models: ModelChoice | Module,
    device: DeviceChoice | Sequence[DeviceChoice],
    backends: Sequence[str] = (),
    precisions: Sequence[str] = (),
    batches: Sequence[int] = (),
    contexts: Sequence[int] = (),
    threads: Sequence[ThreadCount] = (),
    example_inputs: object = None,
    inputs: Mapping[str, tuple[int, ...]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Values | None = None,
    output: PathLike | None = None,
) -> Predictions:
    """Return each model's bound on each device, and its estimate where the device has been calibrated.

    A device is a results file or its `Results`, a catalogue name, a datasheet's TOML file, "all" for the
    whole catalogue, or the FPGA overlay, such as "fpga" or "fpga:32x128@300". `backends` and `threads` choose
    among those in a results file, by default all; other devices ignore them. The overlay gives two
    predictions: as one shared engine, and as a dataflow pipeline.

    A language model's config.json gives `generations`: the time to the first token, the decode rate and the
    memory, for each of `contexts`. With `dims`, it is one pass, and is predicted like any other network.
    """
    require_some(models)
    devices, _ = read_devices(device, backends, threads)
    llm_configs = language_model_configs(models, contexts, inputs, dims, values)
    networks = [model for model in models if model not in llm_configs]
    loaded = (
        load_models(networks, inputs, dims, precisions, batches, values, LAYER_PRECISIONS) if networks else []
    )
    output_file = open_output(output, [*models, *device_files(device)], JSON_OR_PAGE)
    graphs_and_footprints = [(model.graph, ideal_footprint_bytes(model.graph)) for model in loaded]
    found = Predictions(
        predictions=[
            with_memory_fit(each.predict(graph), size, each)
            for graph, size in graphs_and_footprints
            for each in devices
        ],
        generations=[each for *_, each in generations(llm_configs, devices, precisions, batches, contexts)],
    )
    save_document(found, output_file, predictions_view)
    return found


def device_list(choices: DeviceChoice | Sequence[DeviceChoice]) -> Sequence[DeviceChoice]:
    return [choices] if isinstance(choices, str | os.PathLike | Results) else choices


def device_files(choices: DeviceChoice | Sequence[DeviceChoice]) -> list[object]:
    """Returns the files that describe these devices, which an output must not overwrite."""
    listed = device_list(choices)
    return [*listed, *selected_files(listed)]


def read_devices(
    choices: DeviceChoice | Sequence[DeviceChoice], backends: Sequence[str], threads: Sequence[ThreadCount]
) -> tuple[list[Device], list[Device]]:
    """Returns the devices that were asked for, and also every device in the same results files."""
    listed = device_list(choices)
    if not listed:
        raise InputError("--device: name a profile, or a device that `tierbench devices` lists")
    for count in threads:
        if count != "all" and not 1 <= count <= MAX_THREADS:
            raise InputError(f"--threads must be from 1 to {MAX_THREADS}, not {count}")
    chosen: list[Device] = []
    all_devices: list[Device] = []
    seen: list[Results | Datasheet | Overlay] = []
    names: list[str] = []
    found = [pair for choice in listed for pair in _device_sources(choice)]
    for name, (_, source) in zip(shown_paths([name for name, _ in found]), found, strict=True):
        if source in seen:
            continue
        seen.append(source)
        names.append(name)
        label = name if names.count(name) == 1 else f"{name} ({names.count(name)})"
        if isinstance(source, Datasheet):
            chosen.append(DatasheetDevice(label, source))
        elif isinstance(source, Overlay):
            chosen += [OverlayDevice(label, *source, arrangement) for arrangement in get_args(Arrangement)]
        else:
            chosen += devices_of(label, source, backends, threads)
            all_devices += devices_of(label, source, (), ())
    return chosen, all_devices


def _device_sources(choice: DeviceChoice) -> Iterator[tuple[str, Results | Datasheet | Overlay]]:
    """Yields the name and contents of each results file, datasheet or overlay that one --device gives."""
    if isinstance(choice, Results):
        name, results = choice.host.cpu if choice.host else "results", choice
    elif overlay := named_overlay(choice):
        yield overlay_name(overlay), overlay
        return
    elif choice == "all" or names_datasheet(choice):
        sheets = catalogue() if choice == "all" else [find_device(choice)]
        yield from ((sheet.name, sheet) for sheet in sheets)
        return
    elif os.fspath(choice).lower().endswith(".csv"):
        raise DeviceError(f"{choice}: a CSV file must first go through `tierbench import -o FILE`")
    else:
        name, results = os.fspath(choice), read_results(choice)
    yield from ((sheet.name, sheet) for sheet in results.datasheets)
    if results.roofs or results.cost_models or not results.datasheets:
        yield name, results


def overlay_name(overlay: Overlay) -> str:
    return f"fpga {overlay}"


def named_overlay(choice: PathLike) -> Overlay | None:
    """Parses a choice such as fpga:32x128@300. Returns None if it does not name the FPGA overlay."""
    name, _, selector = choice.partition(":") if isinstance(choice, str) else ("", "", "")
    if name.lower() != "fpga":
        return None
    try:
        found = parse_selector(selector)
    except ValueError as error:
        raise DeviceError(f"{error}") from None
    if isinstance(found, Path):
        raise DeviceError(
            f"{choice}: only a board can read a bitstream's design; "
            "name the design, as in fpga:32x128@300 or fpga:FILE.toml"
        )
    return found
