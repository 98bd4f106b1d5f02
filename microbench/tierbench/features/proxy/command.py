"""`synth`: reads a workload, searches for a proxy, writes it, and reports how well it matches."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tierbench.errors import InputError
from tierbench.features.modules import Module, takes_modules
from tierbench.features.predict.command import DeviceChoice, device_files
from tierbench.features.proxy import match, workload
from tierbench.features.proxy.costs import total
from tierbench.features.proxy.document import Proxy
from tierbench.features.proxy.onnx_layers import build
from tierbench.features.proxy.search import search
from tierbench.features.proxy.validation import Validator
from tierbench.features.saving import check_not_an_input, open_output, selected_files
from tierbench.features.settings import OnProgress
from tierbench.measure.models import Model, PathLike, Values, load_models
from tierbench.measure.request import CpuChoice, Progress, ThreadCount
from tierbench.models.spec import ModelSpec, load_model
from tierbench.models.trained import expand_family
from tierbench.results import Output
from tierbench.wording import plural
from tierbench_kernels.problem import Shape


@dataclass
class _LoadedWorkload:
    model_counts: list[workload.ModelStatistics] = field(default_factory=list)
    # Each distinct model and its --weight.
    weighted_models: list[tuple[Model, float]] = field(default_factory=list)
    statistics_files: list[str] = field(default_factory=list)  # the files that were given in place of models
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _is_statistics(model: PathLike) -> bool:
    return not ModelSpec.of(model).format.built_in and workload.holds_statistics(Path(model))


def _read_workload(
    models: Sequence[PathLike],
    weights: Sequence[float] | None,
    inputs: Mapping[str, Shape],
    dims: Mapping[str, int],
    batch: int | None,
    values: Values,
) -> _LoadedWorkload:
    """Counts each model's layers. A given shape, size or value applies to every model that has its name."""
    given = list(zip(models, _model_weights(models, weights), strict=True))
    networks = [model for model in models if not _is_statistics(model)]
    result = _LoadedWorkload()
    if (inputs or dims or values or batch is not None) and len(networks) < len(models):
        fixed_shapes_note = "saved statistics keep the shapes that they were counted at"
        if not networks:
            raise InputError(f"--input, --dim, --value and --batch need a model; {fixed_shapes_note}")
        result.notes.append(fixed_shapes_note)
    input_options = iter(_input_options_per_model(networks, inputs, dims, values))
    paths_by_digest: dict[str, list[str]] = defaultdict(list)
    members: dict[str, tuple[Model, float]] = {}
    for model, weight in given:
        if _is_statistics(model):
            counted = workload.read_statistics(Path(model), weight)
            result.statistics_files.append(os.fspath(model))
        else:
            shapes, sizes, input_values = next(input_options)
            loaded = load_models([model], shapes, sizes, (), [] if batch is None else [batch], input_values)
            counted = [workload.model_statistics(each.graph, weight) for each in loaded]
            for each in loaded:
                first, earlier = members.get(each.graph.digest, (each, 0.0))
                members[each.graph.digest] = first, earlier + weight
                result.notes += [f"{each.graph.name}: {note}" for note in each.graph.notes]
        result.model_counts += counted
        for digest in {each.digest: None for each in counted}:
            paths_by_digest[digest].append(os.fspath(model))
    result.weighted_models = list(members.values())
    result.warnings = [
        f"{' and '.join(names)} hold the same model, so its weights are added; name it once if that is wrong"
        for names in dict.fromkeys(tuple(names) for names in paths_by_digest.values() if len(names) > 1)
    ]
    return result


def _model_weights(models: Sequence[PathLike], weights: Sequence[float] | None) -> list[float]:
    if not models:
        raise InputError("synth: name at least one model, or a file of saved statistics")
    if weights is None:
        return [1.0] * len(models)
    if len(weights) != len(models):
        counts = f"{plural(len(weights), 'weight')} for {plural(len(models), 'model')}"
        raise InputError(f"--weight: {counts}; give one for each MODEL, in their order")
    return [workload.checked_weight(weight, "--weight") for weight in weights]


def _input_options_per_model(
    models: Sequence[PathLike], inputs: Mapping[str, Shape], dims: Mapping[str, int], values: Values
) -> list[tuple[Mapping[str, Shape], Mapping[str, int], Values]]:
    if len(models) == 1 or not (inputs or dims or values):
        return [(inputs, dims, values)] * len(models)
    names = [_input_names(model) for model in models]
    input_names, axis_names = (sorted(set().union(*each)) for each in zip(*names, strict=True))
    checks = (("--input", inputs, input_names), ("--dim", dims, axis_names), ("--value", values, input_names))
    for flag, bound, known in checks:
        if unknown := sorted(bound.keys() - known):
            choices = f"choose from {', '.join(known)}" if known else "leave it out"
            raise InputError(f"{flag} names {unknown[0]!r}, which none of the models has; {choices}")
    return [
        (
            {k: v for k, v in inputs.items() if k in tensors},
            {k: v for k, v in dims.items() if k in axes},
            {k: v for k, v in values.items() if k in tensors},
        )
        for tensors, axes in names
    ]


def _input_names(model: PathLike) -> tuple[set[str], set[str]]:
    """Returns the names of the model's inputs, and the names of their symbolic axes."""
    spec = ModelSpec.of(model)
    return replace(spec, model=expand_family(spec.model)[0]).format.input_names()


@takes_modules
def synth(
    *models: PathLike | Module,
    output: PathLike = "proxy.onnx",
    weights: Sequence[float] | None = None,
    fraction: float = 0.1,
    seed: int = 0,
    example_inputs: object = None,
    inputs: Mapping[str, tuple[int, ...]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Values | None = None,
    batch: int | None = None,
    save_statistics: PathLike | None = None,
    validate: bool = False,
    backends: Sequence[str] = (),
    threads: Sequence[ThreadCount] = (),
    cpus: CpuChoice = None,
    budget_seconds: float | None = None,
    timeout_seconds: float | None = None,
    device: DeviceChoice | Sequence[DeviceChoice] = (),
    report: PathLike | None = None,
    progress: OnProgress = None,
) -> Proxy:
    """Write a proxy: one small ONNX network that stands in for several models.

    Its run time, multiplied by the result's `scale`, estimates the weighted sum of the models' run times.

    A model is an ONNX file, a built-in name, or a file that `save_statistics` wrote. The keywords from
    `backends` to `report` are settings of the validation, and imply `validate`.
    """
    _check_numbers(fraction, seed)
    report_progress = progress or (lambda _: None)
    report_progress(Progress("reading models", 0))
    loaded = _read_workload(models, weights, inputs or {}, dims or {}, batch, values or {})
    target = workload.combined(loaded.model_counts)
    if not target.counts:
        unknown = ", ".join(name for name, _ in target.uncounted)
        cause = f"all its nodes are of unknown cost ({unknown})" if unknown else "it only reshapes its inputs"
        raise InputError(f"the workload has no work for a proxy to imitate: {cause}")
    proxy_file, statistics_file = _open_outputs(
        output, save_statistics, models, [*device_files(device), *selected_files(backends)]
    )
    settings: dict[str, Any] = {
        "backends": backends or None,
        "threads": threads or None,
        "cpus": cpus,
        "budget_seconds": budget_seconds,
        "timeout_seconds": timeout_seconds,
        "devices": device or None,
        "report": report,
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    sources = [*models, output, save_statistics]
    validator = Validator(**settings, seed=seed, sources=sources) if validate or settings else None

    if statistics_file:
        statistics_file.write(workload.to_text(loaded.model_counts))
    report_progress(Progress("searching", 0))
    design = search(target, fraction, seed)
    report_progress(Progress("building", 0))
    proxy_file.write(build(design, seed).SerializeToString())

    path, scale = proxy_file.paths[0], design.scale
    warnings = [*loaded.warnings, *design.warnings]
    warnings += match.precision_warnings(each.layer for each in target.counts)
    proxy_statistics = workload.statistics_of([(load_model(path), 1.0)])
    missing = match.missing(target, proxy_statistics, set(design.omitted))
    target = match.with_proxy_precisions(target)
    overall, clusters = match.matches(target, proxy_statistics, scale)
    validation = None
    if validator:
        validation = validator.run(
            loaded.weighted_models, path, scale, (target, proxy_statistics), loaded.statistics_files, progress
        )
    return Proxy(
        path=os.fspath(output),
        file_bytes=path.stat().st_size,
        statistics_path=None if save_statistics is None else os.fspath(save_statistics),
        models=len({model.digest for model in loaded.model_counts}),
        runs=target.runs,
        seed=seed,
        fraction=fraction,
        work_share=total(proxy_statistics.counts) / total(target.counts),
        scale=scale,
        total=overall,
        clusters=clusters,
        alignment=match.alignment(target, proxy_statistics),
        memory=match.memory(target, proxy_statistics),
        structure=match.structure(target, proxy_statistics),
        missing=missing,
        uncounted=match.unknown_nodes(target),
        disclosure=match.disclosure(target, proxy_statistics),
        notes=list(dict.fromkeys(loaded.notes)),
        warnings=list(dict.fromkeys(warnings)),
        validation=validation,
    )


def _check_numbers(fraction: float, seed: int) -> None:
    if isinstance(fraction, bool) or not isinstance(fraction, int | float) or not 0 < fraction <= 1:
        raise InputError(
            f"--fraction {fraction!r}: give a share above 0 and up to 1, such as 0.1 for a tenth"
        )
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise InputError(f"--seed {seed!r}: give a whole number from 0 to {2**32 - 1}")


def _open_outputs(
    output: PathLike, statistics: PathLike | None, models: Sequence[PathLike], others: Sequence[object]
) -> tuple[Output, Output | None]:
    """Opens the proxy's file and the statistics file, which may also be an input that is being extended."""
    proxy_file = open_output(output, [*models, *others], (".onnx",))
    assert proxy_file
    if statistics is None:
        return proxy_file, None
    if not any(
        _is_statistics(model) and os.path.realpath(model) == os.path.realpath(statistics) for model in models
    ):
        try:
            check_not_an_input(statistics, [output, *models, *others])
        except InputError:
            raise InputError(
                f"--save-statistics {statistics}: is the proxy or one of the models, or another file to be "
                "read; give another name"
            ) from None
    return proxy_file, Output(statistics, flag="--save-statistics")
