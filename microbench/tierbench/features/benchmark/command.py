"""The commands that measure: `roofs` (tier 0), `kernels` (1), `layers` (2), `network` (3) and `run` (all).

Each also takes the keywords of `Settings`, calls `progress` as each phase advances, and returns `Results`,
which it saves to `output` after every round. With `resume`, it finishes the run saved in `output`.
`inputs` gives a model's input shapes, `dims` the sizes of its named axes, and `values` the contents of
inputs, each by name. Accuracy is scored on `data`, or on a fixed random sample of `limit` inputs.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tierbench.errors import InputError
from tierbench.features.benchmark.view import run_view
from tierbench.features.modules import Module, takes_modules, with_own_runtimes
from tierbench.features.predict.language import decode_passes, language_model_configs, phase_problems
from tierbench.features.recording import ResultsWriter, measure
from tierbench.features.settings import OnProgress, Settings, budget, checked
from tierbench.measure.jobs import DataSpec
from tierbench.measure.models import (
    Model,
    ModelChoice,
    PathLike,
    Values,
    load_models,
    require_some,
    with_data,
    with_quantized,
)
from tierbench.measure.records.roofs import installed
from tierbench.measure.request import ProblemToTime, Progress, Request, parse_problem, subjects
from tierbench.models.shapes import NamedProblem, default_sweep, parse_gemm, read_shapes
from tierbench.models.trained import FAMILY, TEST_DATA, TRAINED_NAMES
from tierbench.reading import note_input
from tierbench.render.page import html_page
from tierbench.results import Cache, Results
from tierbench.results.paths import without_paths
from tierbench.runtimes.loadgen import SCENARIOS
from tierbench.runtimes.onnxruntime.providers import CARD_PROVIDERS, Provider, installed_providers
from tierbench.scratch import scratch_folder
from tierbench_kernels.precision import BLOCK_PRECISIONS, FORMATS, LAYER_PRECISIONS, NETWORK_PRECISIONS
from tierbench_kernels.problem import GemmProblem, Problem
from tierbench_kernels.registry import backend_names, lacks_hardware

if TYPE_CHECKING:
    from typing_extensions import Unpack

_KERNEL_BACKENDS = ("native", "numpy")
_DEFAULT_KERNEL_PRECISIONS = ("fp32", "int8", "ternary", "binary")
_ROOFS_SECONDS = 10.0
_ROOFS_ROUNDS = 10
_RUN_BACKENDS = ("native", "onnxruntime")
_SCENARIOS = {name.lower(): name for name in SCENARIOS}
_TABLE_GEMM = GemmProblem(m=1024, n=1024, k=1024)  # `run` times this for its table of backends by precision
_BUDGET_SECONDS = 30.0
_NETWORK_ROUNDS = 10
_RUN_ROUNDS = 20
_SUSTAINED_SHARE = 1 / 3  # this share of the budget goes on sustained runs of one case at a time


def roofs(
    *,
    backends: Sequence[str] = ("native",),
    precisions: Sequence[str] = (),
    budget_seconds: float | None = None,
    output: PathLike | None = None,
    resume: bool = False,
    progress: OnProgress = None,
    **settings: Unpack[Settings],
) -> Results:
    """Tier 0: peak compute per precision and bandwidth per memory level, also by core type and NUMA node.

    It also measures the processor's clock and operations per cycle, and its memory's bandwidth and latency
    against the working set. Without `threads`, it measures on one thread and on all of them, and the scaling
    curve in between. The default budget is 10 seconds, or 10 rounds if they take longer.
    """
    precisions = [FORMATS[name].arithmetic if name in BLOCK_PRECISIONS else name for name in precisions]
    request = Request(
        backends=backends,
        roof_precisions=precisions or list(LAYER_PRECISIONS),
        **budget(budget_seconds, _ROOFS_SECONDS, _ROOFS_ROUNDS),
        **checked(settings),
    )
    return measure("roofs", request, progress, ResultsWriter(output, resume=resume))


@takes_modules
def kernels(
    model: PathLike | Module | None = None,
    *,
    gemms: Sequence[str] = (),
    shapes: Sequence[PathLike] = (),
    problems: Sequence[Problem | NamedProblem | str] = (),
    backends: Sequence[str] = _KERNEL_BACKENDS,
    precisions: Sequence[str] = (),
    batches: Sequence[int] = (),
    contexts: Sequence[int] = (),
    caches: Sequence[Cache] = (),
    algorithms: Sequence[str] = (),
    tune_trials: int = 0,
    example_inputs: object = None,
    inputs: Mapping[str, tuple[int, ...]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Values | None = None,
    budget_seconds: float = 20.0,
    output: PathLike | None = None,
    resume: bool = False,
    progress: OnProgress = None,
    **settings: Unpack[Settings],
) -> Results:
    """Tier 1: time single kernels in interleaved rounds, and compare each with its roofline bound.

    The problems come from a model, `gemms` such as "64x256x512", CSV files of `shapes`, and `problems`, each
    a Problem, a NamedProblem or JSON. With none of these, a built-in sweep runs. Without `precisions`, a
    model and `problems` keep their own precision, and the rest run in fp32, int8, ternary and binary. With
    `tune_trials`, a backend such as TVM first tries that many schedules for each problem, and keeps the best.
    A language model's config.json gives its decode and prefill shapes at `contexts`, timed with cold weights,
    and the result's `decodes` has the tokens a second that its weight GEMMs alone would allow.
    """
    if model is None and (inputs or dims or values):
        raise InputError("--input, --dim and --value bind a model's inputs; name a MODEL too")
    listed = kernel_problems(model is not None, gemms, shapes, problems, precisions, batches)
    decodes = []
    if language_model_configs([] if model is None else [model], contexts, inputs, dims, values):
        assert model is not None
        listed += phase_problems(model, precisions, batches, contexts)
        decodes = decode_passes(model, precisions, batches)
        model, caches = None, caches or ["cold"]
    request = Request(
        backends=backends,
        models=[] if model is None else load_models([model], inputs, dims, precisions, batches, values),
        subjects=listed,
        decodes=decodes,
        caches=caches,
        algorithms=algorithms,
        tune_trials=tune_trials,
        library_threads=True,
        budget_seconds=budget_seconds,
        **checked(settings),
    )
    return measure("kernels", request, progress, ResultsWriter(output, resume=resume))


def kernel_problems(
    has_model: bool,
    gemms: Sequence[str],
    shapes: Sequence[PathLike],
    problems: Sequence[Problem | NamedProblem | str],
    precisions: Sequence[str],
    batches: Sequence[int],
) -> list[ProblemToTime]:
    """Returns the problems that the options name, or the built-in sweep if they and a model are absent."""
    listed = list(map(parse_gemm, gemms))
    listed += [row for path in shapes for row in read_shapes(Path(path))]
    if not (has_model or listed or problems):
        return _default_problems(precisions or _DEFAULT_KERNEL_PRECISIONS, batches)
    return [
        *subjects(listed, precisions or _DEFAULT_KERNEL_PRECISIONS, batches),
        *subjects(map(_named_problem, problems), precisions, batches),
    ]


def _default_problems(precisions: Sequence[str], batches: Sequence[int]) -> list[ProblemToTime]:
    """Returns the built-in sweep. A GGUF block format gets only the GEMMs whose weights it can store."""

    def supports(problem: Problem, precision: str) -> bool:
        if precision not in BLOCK_PRECISIONS:
            return True
        has_weight_matrix = isinstance(problem, GemmProblem) and problem.constant and problem.batch == 1
        return has_weight_matrix and problem.depth % FORMATS[precision].depth_multiple == 0

    found = []
    for each in default_sweep():
        if supported := [name for name in precisions if supports(each.problem, name)]:
            found += subjects([each], supported, batches)
    return found


def _named_problem(given: Problem | NamedProblem | str) -> NamedProblem:
    if isinstance(given, str):
        given = parse_problem(given)
    return given if isinstance(given, NamedProblem) else NamedProblem(str(given), given)


@takes_modules
def layers(
    *models: ModelChoice | Module,
    backends: Sequence[str] = (),
    precisions: Sequence[str] = (),
    batches: Sequence[int] = (),
    provider: str | None = None,
    example_inputs: object = None,
    inputs: Mapping[str, tuple[int, ...]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Values | None = None,
    budget_seconds: float | None = None,
    output: PathLike | None = None,
    resume: bool = False,
    progress: OnProgress = None,
    **settings: Unpack[Settings],
) -> Results:
    """Tier 2: time each fused layer, block and stage within whole runs, and time its kernels alone.

    `models`, `backends` and the budget are as for `network`.
    """
    require_some(models)
    loaded = load_models(models, inputs, dims, precisions, batches, values)
    request = Request(
        backends=backends or with_own_runtimes(default_runtimes(), loaded),
        models=loaded,  # their kernels are timed alone
        runs=loaded,  # and they are run whole
        provider=provider,
        library_threads=True,
        **budget(budget_seconds, _BUDGET_SECONDS, _NETWORK_ROUNDS),
        **checked(settings),
    )
    return measure("layers", request, progress, ResultsWriter(output, resume=resume))


@takes_modules
def network(
    *models: ModelChoice | Module,
    backends: Sequence[str] = (),
    precisions: Sequence[str] = (),
    batches: Sequence[int] = (),
    streams: Sequence[int] = (),
    provider: str | None = None,
    sustain_seconds: float | None = None,
    data: PathLike | None = None,
    labels: PathLike | None = None,
    preprocessing: str | None = None,
    limit: int | None = None,
    quantize: bool = False,
    save_quantized: PathLike | None = None,
    loadgen: Sequence[str] = (),
    example_inputs: object = None,
    inputs: Mapping[str, tuple[int, ...]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Values | None = None,
    budget_seconds: float | None = None,
    output: PathLike | None = None,
    resume: bool = False,
    progress: OnProgress = None,
    **settings: Unpack[Settings],
) -> Results:
    """Tier 3: latency, throughput, memory, energy and accuracy of whole networks, in interleaved rounds.

    A model is an ONNX file, a built-in name, or a pair of one of those and a precision to retype it to. Each
    runs on every backend: by default `native`, ONNX Runtime and, if it is installed, OpenVINO. The default
    budget is 30 seconds, or 10 rounds if they take longer. A third of it goes on sustained runs of one case
    at a time. With `sustain_seconds`, each sustained run takes that long instead, on top of the budget.
    `quantize` adds an int8 copy of each model, calibrated on `data`, and `save_quantized` saves it. `loadgen`
    names LoadGen's scenarios.
    """
    request = Request(
        backends=backends or default_runtimes(),
        streams=streams,
        provider=provider,
        scenarios=list(dict.fromkeys(_SCENARIOS.get(name.lower(), name) for name in loadgen)),
        sustained_share=_SUSTAINED_SHARE,
        sustain_seconds=sustain_seconds,
        library_threads=True,
        **budget(budget_seconds, _BUDGET_SECONDS, _NETWORK_ROUNDS),
        **checked(settings),
    )
    require_some(models)
    loaded = load_models(models, inputs, dims, precisions, batches, values)
    loaded = _with_accuracy_data(loaded, data, labels, preprocessing, limit)
    with scratch_folder() as folder:
        if quantize or save_quantized:
            if progress:
                progress(Progress("quantizing", 0))
            loaded = with_quantized(loaded, folder, save_quantized, request.seed)
        if save_quantized:
            note_input(save_quantized)  # the workers read it, so `output` must not overwrite it
        request = dataclasses.replace(
            request, runs=loaded, backends=backends or with_own_runtimes(default_runtimes(), loaded)
        )
        return measure("network", request, progress, ResultsWriter(output, resume=resume))


@takes_modules
def run(
    *models: ModelChoice | Module,
    output: PathLike = "out",
    resume: bool = False,
    backends: Sequence[str] = (),
    precisions: Sequence[str] = (),
    batches: Sequence[int] = (),
    caches: Sequence[Cache] = (),
    data: PathLike | None = None,
    labels: PathLike | None = None,
    preprocessing: str | None = None,
    limit: int | None = None,
    example_inputs: object = None,
    inputs: Mapping[str, tuple[int, ...]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Values | None = None,
    budget_seconds: float | None = None,
    progress: OnProgress = None,
    **settings: Unpack[Settings],
) -> Results:
    """Measure every tier on this machine, and write results.json and report.html in the folder `output`.

    The default model is ResNet-50, and the shipped Fashion-MNIST models are added at tier 3. Without
    `backends`, the models run on `native`, ONNX Runtime and any accelerator that is present. On an NVIDIA GPU
    they also run in PyTorch and ONNX Runtime's GPU providers. Every other installed backend runs one GEMM per
    precision. The default budget is 30 seconds, or 20 rounds if they take longer.
    """
    loaded = load_models(models or ["resnet50"], inputs, dims, precisions, batches, values)
    loaded = _with_accuracy_data(loaded, data, labels, preprocessing, limit)
    request = Request(
        backends=backends or with_own_runtimes(_RUN_BACKENDS, loaded),
        gemm_only=[] if backends else _optional_backends(),
        models=loaded,
        runs=loaded,
        extras=with_data(load_models([FAMILY]), None),  # the Fashion-MNIST models, run only whole
        subjects=subjects([NamedProblem(str(_TABLE_GEMM), _TABLE_GEMM)], list(NETWORK_PRECISIONS), []),
        caches=caches,
        roof_threads=[1],
        library_threads=True,
        sustained_share=_SUSTAINED_SHARE,
        **budget(budget_seconds, _BUDGET_SECONDS, _RUN_ROUNDS),
        **checked(settings),
    )
    writer = ResultsWriter(Path(output, "results.json"), Path(output, "report.html"), resume=resume)
    results = measure("run", request, progress, writer)
    if writer.finished and writer.paths[1].exists():
        return results
    if progress:
        progress(Progress("drawing the report", 0))
    writer.save_page(html_page(run_view(without_paths(results), page=True)), results)
    return results


def _optional_backends() -> list[str]:
    """Returns the backends that `run` adds to its defaults if they open, with any NVIDIA GPU's runtimes."""
    names = [name for name in backend_names() if name not in _RUN_BACKENDS and not lacks_hardware(name)]
    return [*names, *_gpu_runtime_specs()] if "cuda" in names else names


def _gpu_runtime_specs() -> list[str]:
    """Returns the backend specs of the installed libraries that run whole networks on an NVIDIA GPU."""
    built_in = installed_providers() if installed("onnxruntime") else {}
    providers = [Provider(built_in[label]).spec for label in CARD_PROVIDERS if label in built_in]
    return [*["torch:cuda"] * installed("torch"), *providers]


def default_runtimes() -> list[str]:
    return ["native", *filter(installed, ("onnxruntime", "openvino"))]


def _with_accuracy_data(
    models: Sequence[Model],
    data: PathLike | None,
    labels: PathLike | None,
    preprocessing: str | None,
    limit: int | None,
) -> list[Model]:
    flags = {"--labels": labels, "--preprocess": preprocessing, "--limit": limit}
    if data is None and (given := [flag for flag, value in flags.items() if value is not None]):
        if not all(model.spec.model in TRAINED_NAMES for model in models):
            raise InputError(f"{given[0]} applies to --data; give that too")
        data = TEST_DATA
    if data is None:
        return with_data(models, None)
    labels = None if labels is None else os.fspath(labels)
    with_scoring = with_data(models, DataSpec(os.fspath(data), labels, preprocessing, limit))
    _require_same_preprocessing(with_scoring)
    return with_scoring


def _require_same_preprocessing(models: Sequence[Model]) -> None:
    """Raises InputError if two identical models have different preprocessing.

    Identical models are measured once, so only one of the two accuracies could be kept.
    """
    first_by_digest: dict[str, tuple[str, str]] = {}
    for model in models:
        if model.scoring:
            name, preprocessing = first_by_digest.setdefault(
                model.graph.digest, (model.graph.name, model.scoring.preprocessing)
            )
            if preprocessing != model.scoring.preprocessing:
                raise InputError(
                    f"{name} and {model.graph.name} are the same model with different preprocessing; "
                    "run each on its own, or give both one --preprocess"
                )
