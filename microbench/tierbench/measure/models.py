"""Loads a request's models and the data that they are scored on. Bad input is found before any run."""

import filecmp
import numbers
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tierbench.errors import InputError
from tierbench.graph import Graph, Numbers, numbers_text
from tierbench.graph.retyping import retype
from tierbench.measure.feeding import data_feeds
from tierbench.measure.jobs import DataSpec
from tierbench.models.feeds import feeds
from tierbench.models.spec import ModelSpec
from tierbench.models.trained import expand_family
from tierbench.results import Output
from tierbench.results.paths import shown_paths
from tierbench_kernels.precision import NETWORK_PRECISIONS, PRECISIONS

if TYPE_CHECKING:
    from tierbench.models.datasets import Dataset

PathLike: TypeAlias = str | os.PathLike[str]
ModelChoice: TypeAlias = PathLike | tuple[PathLike, str | None]  # the pair names a precision to retype it to
# By input name: its elements, or one number to fill it.
Values: TypeAlias = Mapping[str, float | Sequence[float]]

_MAX_SCORING_BATCH = 50
_SCORING_BATCH_MACS = 2 * 10**9  # past this, a larger batch costs memory and saves no time


@dataclass(frozen=True)
class Scoring:
    """A data set that fits a model, and that model at the batch size used for scoring."""

    data: DataSpec
    dataset: "Dataset"
    preprocessing: str
    spec: ModelSpec
    graph: Graph


@dataclass(frozen=True)
class Model:
    graph: Graph
    spec: ModelSpec
    scoring: Scoring | None = None
    quantized_from: "Model | None" = None
    calibration_inputs: int = 0  # for an int8 copy that --quantize made

    @property
    def retyped(self) -> str | None:
        return self.spec.retyped

    @cached_property
    def precision(self) -> str:
        return self.graph.precision


def require_some(models: Sequence[object]) -> None:
    if not models:
        raise InputError("name at least one MODEL: an ONNX file, or a built-in name such as resnet50")


def require_one(given: object, models: Sequence[Model], verb: str) -> None:
    """Raises InputError unless there is one model. A family's name expands to several."""
    if len({each.spec.model for each in models}) > 1:
        raise InputError(f"{given}: is several models; {verb} one, such as {models[0].spec.model}")


def check_sweep(
    precisions: Iterable[str], batches: Iterable[int], known: Collection[str] = NETWORK_PRECISIONS
) -> None:
    for name in precisions:
        if name in PRECISIONS and name not in known:
            raise InputError(
                f"--precision: {name} is only for a language model's config.json, and for the shapes of "
                f"`tierbench kernels`; here choose from {', '.join(known)}"
            )
        if name not in known:
            raise InputError(f"--precision: unknown precision {name!r}; choose from {', '.join(known)}")
    for batch in batches:
        if batch < 1:
            raise InputError(f"--batch must be 1 or more, not {batch}")


def load_models(
    choices: Iterable[ModelChoice],
    inputs: Mapping[str, tuple[int, ...]] | None = None,
    dims: Mapping[str, int] | None = None,
    precisions: Sequence[str] = (),
    batches: Sequence[int] = (),
    values: Values | None = None,
    known: Collection[str] = NETWORK_PRECISIONS,
) -> list[Model]:
    """Loads each model at each batch size and precision. An empty list keeps the model's own."""
    check_sweep(precisions, batches, known)
    input_values = {name: _plain_numbers(name, value) for name, value in (values or {}).items()}
    sizes: list[int | None] = [*dict.fromkeys(batches)] or [None]
    models: dict[ModelSpec, Model] = {}
    for choice in choices:
        given, paired_precision = choice if isinstance(choice, tuple) else (choice, None)
        retypings: list[str | None] = (
            [*precisions] if precisions and not paired_precision else [paired_precision]
        )
        requested = ModelSpec.of(given, inputs or {}, dims or {}, values=input_values)
        for name in expand_family(requested.model):
            for batch in sizes:
                graph = (batch_spec := replace(requested, model=name, batch=batch)).graph()
                for precision in retypings:
                    spec = replace(batch_spec, retyped=precision)
                    models[spec] = Model(graph if precision is None else retype(graph, precision), spec)
    return _with_unique_names(list(models.values()))


def _plain_numbers(name: str, value: object) -> Numbers:
    """Converts Python, NumPy or PyTorch numbers to plain ones."""
    value = value.tolist() if hasattr(value, "tolist") else value
    listed: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not listed or not all(isinstance(each, numbers.Real) for each in listed):
        raise InputError(f"--value {name}: give a number or a list of numbers, not {str(value)[:60]!r}")
    plain = tuple(int(each) if isinstance(each, numbers.Integral) else float(each) for each in listed)
    return plain if len(plain) > 1 else plain[0]


def _with_unique_names(models: list[Model]) -> list[Model]:
    """Makes names unique for tables: two files called model.onnx are told apart by their folders."""
    counts = Counter(name for name, _ in {(model.graph.name, model.spec.model) for model in models})
    names = shown_paths([model.spec.model for model in models])
    return [
        Model(replace(model.graph, name=name), model.spec)
        if counts[model.graph.name] > 1 and not model.spec.module
        else model
        for model, name in zip(models, names, strict=True)
    ]


def binding_flags(spec: ModelSpec) -> list[str]:
    """Returns the command-line flags that give a model's inputs these shapes and values."""
    return [
        *(f"--input={name}={'x'.join(map(str, shape))}" for name, shape in spec.inputs),
        *(f"--dim={axis}={size}" for axis, size in spec.dims),
        *(f"--value={name}={numbers_text(value)}" for name, value in spec.values),
    ]


def with_data(models: Sequence[Model], data: DataSpec | None) -> list[Model]:
    """Attaches scoring data to each model that is not retyped.

    The shipped models default to their test set.
    """
    if data and all(model.retyped for model in models):
        raise InputError("--data: a model that --precision retypes is for timing only; leave one of them out")
    datasets: dict[DataSpec, Dataset] = {}
    scorings: dict[ModelSpec, Scoring] = {}
    scored = []
    for model in models:
        chosen = data or (DataSpec(default) if (default := model.spec.format.test_data) else None)
        if chosen is None or model.retyped:
            scored.append(model)
            continue
        if model.spec.format.user_file():
            chosen = replace(chosen, model=model.spec.model)
        if chosen not in datasets:
            datasets[chosen] = chosen.load()
        unbatched = replace(model.spec, batch=None)
        if unbatched not in scorings:
            scorings[unbatched] = _scoring(model, chosen, datasets[chosen])
        scored.append(replace(model, scoring=scorings[unbatched]))
    return scored


def with_quantized(models: Sequence[Model], folder: Path, keep: PathLike | None, seed: int) -> list[Model]:
    """Appends an int8 copy of each model. Both are scored on the inputs not used for calibration."""
    from tierbench.runtimes.onnx_models import quantize, saturates

    originals = [model for model in models if not model.retyped]
    if not originals or not all(model.scoring for model in originals):
        raise InputError("--quantize needs calibration data and a model that is not retyped; give --data")
    by_name = {model.spec.model: model for model in reversed(originals)}
    if keep and len(by_name) > 1:
        raise InputError("--save-quantized saves the int8 copy of one model; name just one")
    paths, counts = {}, {}
    for index, (name, model) in enumerate(by_name.items()):
        assert model.scoring
        path = paths[name] = folder / str(index) / f"{Path(name).stem}-quantized.onnx"
        path.parent.mkdir()
        sample = replace(model.scoring.data, part="calibration").load()
        counts[name] = sample.count
        quantize(model.spec, sample.batches(feeds(model.spec)), path, seed, reduce_range=saturates())

    models, copies = list(models), []
    for index, model in enumerate(models):
        if model.scoring:
            held_out = replace(model.scoring.data, part="held out")
            models[index] = _scored_on(model, held_out)
            spec = _quantized_spec(model, paths[model.spec.model])
            quantized = Model(spec.graph(), spec, None, models[index], counts[model.spec.model])
            copies.append(_scored_on(quantized, held_out))
    if keep:
        _save_quantized(Path(copies[0].spec.model), Path(keep))
    return [*models, *copies]


def _quantized_spec(original: Model, path: Path) -> ModelSpec:
    """Returns the int8 copy's spec, with the original's input shapes.

    The copy lacks any input that only selected a branch.
    """
    spec, switches = original.spec, original.spec.format.outline().binding.switches
    inputs = tuple((name, shape) for name, shape in spec.inputs if name not in switches)
    dims = tuple((name, size) for name, size in spec.dims if name not in switches)
    return ModelSpec(str(path), inputs, dims, spec.batch, values=original.graph.values)


def _scored_on(model: Model, data: DataSpec) -> Model:
    return replace(model, scoring=_scoring(model, data, data.load()))


def _save_quantized(quantized: Path, path: Path) -> None:
    try:
        if not path.exists():
            Output(path, flag="--save-quantized").write(quantized.read_bytes())
        elif not filecmp.cmp(quantized, path, shallow=False):
            raise InputError(f"{path}: exists already; remove it, or choose another name")
    except InputError as error:
        raise InputError(f"--save-quantized {error}") from error
    except OSError as error:
        raise InputError(f"--save-quantized {path}: cannot be written: {error.strerror}") from error


def _scoring(model: Model, data: DataSpec, dataset: "Dataset") -> Scoring:
    from tierbench.models.datasets.images import PREPROCESS_ADVICE

    inputs = data_feeds(model.spec, dataset)
    dataset.check(inputs, model.graph.outputs[0].shape)
    # The shipped models take pixel / 255, and the scale does not matter for random weights.
    is_built_in = (model.quantized_from or model).spec.format.built_in
    if dataset.needs_preprocessing(inputs) and not is_built_in:
        raise InputError(
            f"{model.graph.name}: no file says how to scale the images of {data.data} for it; put its "
            f"preprocessor_config.json or timm's config.json beside it, or {PREPROCESS_ADVICE}"
        )
    macs = max(model.graph.macs // model.graph.batch, 1)
    batch = max(1, min(_MAX_SCORING_BATCH, _SCORING_BATCH_MACS // macs, dataset.count))
    try:
        spec = replace(model.spec, batch=batch)
        graph = spec.graph()
        dataset.check(data_feeds(spec, dataset), graph.outputs[0].shape)
    except InputError:  # the model runs at no batch size but its own
        spec, graph = model.spec, model.graph
    return Scoring(data, dataset, dataset.preprocessing(data_feeds(spec, dataset)), spec, graph)
