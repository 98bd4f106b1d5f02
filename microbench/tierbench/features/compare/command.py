"""The `compare` command, which compares saved results, profiles and datasheets without running anything."""

import gc
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tierbench.errors import DeviceError, InputError
from tierbench.features.compare import matching
from tierbench.features.compare.conclusion import brief_list, conclusion
from tierbench.features.compare.document import Comparison, Flag
from tierbench.features.compare.predictions import devices_in, predicted_generation, predicted_network
from tierbench.features.compare.ranking import Requirements, device_names, rankings
from tierbench.features.compare.runs import Run, datasheet_run, run_of, with_named_processor
from tierbench.features.compare.view import comparison_view
from tierbench.features.predict.command import named_overlay, overlay_name
from tierbench.features.predict.language import generations, language_model_configs
from tierbench.features.saving import JSON_OR_PAGE, open_output, save_document, selected_files
from tierbench.measure.models import ModelChoice, PathLike, Values, load_models
from tierbench.results import Host, Output, Results, read_results
from tierbench.results.catalogue import catalogue, find_device, names_datasheet, plain_name
from tierbench.results.datasheets import Datasheet
from tierbench.results.paths import distinct_names, without_paths
from tierbench.roofline.device import Device
from tierbench_kernels.backends.fpga.selector import Overlay
from tierbench_kernels.precision import FORMATS, LAYER_PRECISIONS

_ResolvedSource: TypeAlias = Path | Results | Datasheet | Overlay
_names = partial(brief_list, max_names=8)


class _LoadedSources(NamedTuple):
    """The parts of the sources that stay in memory once the files have been read."""

    runs: list[Run]
    flags: list[Flag]
    devices: list[tuple[int, str, Device]]  # the source index and name of each device to predict on
    warnings: list[str]


def compare(
    *files: PathLike | Results,
    baseline: PathLike | Results | None = None,
    max_latency_seconds: float | None = None,
    min_accuracy: float | None = None,
    prices: Mapping[str, float] | None = None,
    fail_slower_percent: float | None = None,
    models: Sequence[ModelChoice] = (),
    precisions: Sequence[str] = (),
    batches: Sequence[int] = (),
    contexts: Sequence[int] = (),
    inputs: Mapping[str, tuple[int, ...]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Values | None = None,
    output: PathLike | None = None,
    plots: PathLike | None = None,
) -> Comparison:
    """Compare each file with the baseline (by default the first), and rank devices by their best results.

    A file is a saved result, profile or import, its `Results`, a catalogue name, a datasheet's TOML file,
    "all", or an FPGA overlay as `predict` takes it. A folder of files holds repeats of one run.
    `min_accuracy` is a top-1 accuracy from 0 to 1. `prices` maps a file's or a device's name to dollars.
    `models` are predicted on each device with the given `precisions`, `batches`, `contexts`, `inputs` and
    `dims`. A language model's config.json gives predictions under the result's `generations`. `plots` is a
    folder in which to save the plots. With `fail_slower_percent`, the result's `gate.passed` says whether the
    check for slowdowns passed.
    """
    _check_limits(max_latency_seconds, min_accuracy, prices or {}, fail_slower_percent)
    if not models and (precisions or batches or contexts or inputs or dims or values):
        raise InputError(
            "--precision, --batch, --context, --input, --dim and --value apply only to --model; "
            "add --model, or leave them out"
        )
    sources = _resolve_all(files, baseline)
    models = [models] if isinstance(models, str | os.PathLike) else models
    llm_configs = language_model_configs(models, contexts, inputs, dims, values)
    others = [each for each in models if each not in llm_configs]
    allowed = LAYER_PRECISIONS if others else FORMATS
    graphs = [each.graph for each in load_models(others, inputs, dims, precisions, batches, values, allowed)]
    generate = partial(generations, llm_configs, precisions=precisions, batches=batches, contexts=contexts)
    list(generate([]))  # with no device, this checks the configs before any large file is read
    given = [*files, baseline, *(file for each in sources for file in _expand_folder(each))]
    output_file = open_output(output, [*given, *models, *selected_files(given)], JSON_OR_PAGE)
    if plots is not None and Path(plots).exists() and not Path(plots).is_dir():
        raise InputError(f"--plots {plots}: is a file; name a folder")
    with _gc_paused():
        loaded = _load(sources, has_models=bool(models))
        limits = Requirements(max_latency_seconds, min_accuracy, _prices_by_device(prices or {}, loaded.runs))
        networks = [predicted_network(*each, graph, limits) for graph in graphs for each in loaded.devices]
        predicted = {
            "forecasts": sorted(networks, key=lambda each: each.source),
            "generations": [
                predicted_generation(source, name, generation, limits)
                for source, name, device in loaded.devices
                for *_, generation in generate([device])
            ],
        }
        found = _compare_runs(loaded, limits, fail_slower_percent).model_copy(update=predicted)
        found = found.model_copy(update={"conclusion": conclusion(found)})
        save_document(found, output_file, comparison_view)
    if plots is not None:
        _save_plots(without_paths(found), Path(plots))
    return found


def _check_limits(
    seconds: float | None, accuracy: float | None, prices: Mapping[str, float], slower_percent: float | None
) -> None:
    positive = {"--max-latency": seconds} | {f"--price {name}": price for name, price in prices.items()}
    for flag, value in positive.items():
        if value is not None and not 1e-12 <= value <= 1e12:
            raise InputError(f"{flag} must be a number above 0, not {value:g}")
    if accuracy is not None and not 0 <= accuracy <= 1:
        raise InputError(f"--min-accuracy must be a share from 0 to 1, such as 0.76, not {accuracy:g}")
    if slower_percent is not None and not 0 <= slower_percent < math.inf:
        raise InputError(f"--fail-slower must be a percentage of 0 or more, not {slower_percent:g}")


def _resolve_all(
    files: Sequence[PathLike | Results], baseline: PathLike | Results | None
) -> list[_ResolvedSource]:
    """Resolves the arguments, baseline first. A baseline that is also in `files` appears only once."""
    chosen = [each for choice in files for each in _resolve(choice)]
    if baseline is not None:
        first, *rest = _resolve(baseline)
        if rest:
            raise InputError("--baseline: name one file or device")
        chosen = [first, *(each for each in chosen if _identity(each) != _identity(first))]
    if not chosen:
        raise InputError("name at least one FILE: saved results, a profile, or a device of the catalogue")
    return chosen


def _resolve(choice: PathLike | Results) -> Sequence[_ResolvedSource]:
    if isinstance(choice, Results):
        return [choice]
    path = Path(choice)
    if os.path.isfile(path / "results.json"):  # noqa: PTH113 - it never raises
        return [path / "results.json"]
    if os.path.isdir(path):  # noqa: PTH112
        return [path]
    if path.suffix.lower() == ".csv":
        raise InputError(f"{choice}: is a CSV file; convert it with `tierbench import -o FILE` first")
    try:
        if overlay := named_overlay(choice):
            return [overlay]
        if choice == "all" or names_datasheet(choice):
            return catalogue() if choice == "all" else [find_device(choice)]
    except DeviceError as error:
        raise InputError(error.args[0]) from None
    return [path]


def _identity(source: _ResolvedSource) -> str | int:
    return os.path.realpath(source) if isinstance(source, Path) else id(source)


def _expand_folder(source: _ResolvedSource) -> Sequence[_ResolvedSource]:
    """Returns the JSON files in a folder. Any other source is returned alone."""
    if not (isinstance(source, Path) and os.path.isdir(source)):  # noqa: PTH112 - it never raises
        return [source]
    if not (files := sorted(source.glob("*.json"))):
        raise InputError(f"{source}: is a folder with no .json file; give files that -o saved")
    return files


def _full_name(source: _ResolvedSource) -> str:
    if isinstance(source, Path):
        return str(source.absolute()).removesuffix(".json")
    if isinstance(source, Overlay):
        return overlay_name(source)
    return source.name if isinstance(source, Datasheet) else "results"


def _load(sources: Sequence[_ResolvedSource], has_models: bool) -> _LoadedSources:
    """Reads the files one by one, so that only one file's samples are in memory at a time."""

    def read(source: _ResolvedSource) -> Iterator[Results | Datasheet | Overlay]:
        return (read_results(each) if isinstance(each, Path) else each for each in _expand_folder(source))

    @cache
    def hosts() -> list[Host]:
        every = (each for source in sources for each in read(source))
        return [each.host for each in every if isinstance(each, Results) and each.host]

    source_runs: list[list[Run]] = [[] for _ in sources]
    devices, warnings = [], []
    for index, label in enumerate(distinct_names(list(map(_full_name, sources)))):
        path = str(sources[index]) if isinstance(sources[index], Path) else None
        for each in read(sources[index]):
            if isinstance(each, Results):
                each = with_named_processor(each, hosts)
                source_runs[index].append(run_of(label, each, path))
            else:
                source_runs[index].append(datasheet_run(label, each if isinstance(each, Datasheet) else None))
            if has_models and len(source_runs[index]) == 1:
                try:
                    devices += [(index, hardware, device) for hardware, device in devices_in(label, each)]
                except InputError as error:
                    warnings.append(f"No prediction for {error.args[0]}.")
    flags = matching.apply_audits(source_runs)
    runs = list(map(matching.pool_repeats, source_runs))
    names = device_names(runs)
    named = [(at, names.get((at, name), f"{name} ({device.name})"), device) for at, name, device in devices]
    return _LoadedSources(runs, flags, named, [*_warnings(runs, has_models), *warnings])


def _warnings(runs: Sequence[Run], has_models: bool) -> Iterator[str]:
    if not has_models and (empty := [run.source.label for run in runs if not run.entries]):
        yield f"No measurements in {_names(empty)}; add --model NAME to compare predictions."
    imports = [run for run in runs if run.source.kind == "imported"]
    with_digest = [
        run for run in imports if any(each.network and each.network.digest for each in run.entries)
    ]
    if kits := [run.source.label for run in with_digest]:
        yield f"The times in {_names(kits)} are self-reported, and any prediction there is based on them."
    if imported := [run.source.label for run in imports if run.source.label not in kits]:
        yield (
            f"The rows of {_names(imported)} were imported and have no model hash, so they are matched only "
            "with other imported rows that have the same counts of operations and weights."
        )


def _prices_by_device(prices: Mapping[str, float], runs: Sequence[Run]) -> dict[str, float]:
    """Maps prices to device names. A price for a device or file overrides one for its kind of hardware."""
    names = device_names(runs)
    priced: dict[str, float] = {}
    for given, dollars in prices.items():
        matching_devices = [name for name in names.values() if name == given]
        files = [at for at, run in enumerate(runs) if given in (run.source.label, run.source.path)]
        in_files = [name for (at, _), name in names.items() if at in files]
        if not matching_devices and len(in_files) > len(files):
            raise InputError(f"--price {given}: has several devices; price each of {_names(in_files)}")
        if to_price := matching_devices or in_files:
            priced |= dict.fromkeys(to_price, dollars)
            continue
        plain = plain_name(given)
        kinds = {hardware for _, hardware in names if plain and plain in plain_name(hardware)}
        kinds = {each for each in kinds if plain_name(each) == plain} or kinds
        if len(kinds) != 1:
            known = [*(run.source.label for run in runs), *names.values()]
            cause = "matches several devices" if kinds else "matches no file or device"
            raise InputError(f"--price {given}: {cause}; name one of {_names(sorted(kinds) or known)}")
        priced = {name: dollars for (_, hardware), name in names.items() if hardware in kinds} | priced
    return priced


def _compare_runs(loaded: _LoadedSources, limits: Requirements, slower_percent: float | None) -> Comparison:
    """Compares the measurements. The predictions and the conclusion are left empty."""
    runs, warnings = loaded.runs, loaded.warnings
    baseline = list(runs[0].by_case().values())
    matches = [matching.match(baseline, run, index) for index, run in enumerate(runs) if index]
    cases, unmatched = matching.shared_and_unmatched_cases(baseline, matches)
    # Shortening the paths here saves copying the whole comparison to shorten them later.
    sources = without_paths(matching.tally_sources(runs, cases))
    # If all runs are of one machine, a ranking on a kernel would only repeat that case's verdict.
    one_machine = len({frozenset(each.devices) for each in sources}) == 1 == len(sources[0].devices)
    all_compared = not unmatched and all(each.speedup for each in sources[1:])
    is_redundant = matches and one_machine and all_compared and limits == Requirements(None, None, {})
    if limits.min_accuracy is not None and not any(each.network for run in runs for each in run.entries):
        warnings = [*warnings, "--min-accuracy applies to whole networks, and these files have timed none."]
    return Comparison(
        conclusion=[],
        sources=sources,
        gate=None if slower_percent is None else matching.gate(matches, slower_percent),
        cases=cases,
        unmatched=unmatched,
        conditions=matching.differing_conditions(runs),
        flags=loaded.flags,
        contests=rankings(runs, limits, with_kernels=not is_redundant),
        warnings=warnings,
        **limits._asdict(),
    )


def _save_plots(found: Comparison, folder: Path) -> None:
    from tierbench.features.compare.plots import plot_files  # Matplotlib is slow to import

    drawn = plot_files(found, "svg") | plot_files(found, "png")
    files = Output(*(folder / name for name in drawn))
    for index, content in enumerate(drawn.values()):
        files.write(content, index)


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would rescan the growing, acyclic comparison every few files."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Move new objects to the oldest generation, or they would be scanned once in each generation.
            if not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()
