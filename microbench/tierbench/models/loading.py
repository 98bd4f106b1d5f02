"""From what a user calls a model to its graph."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tierbench.errors import InputError
from tierbench.graph import Graph, Numbers, Weights
from tierbench.models.builtin import BUILTIN_NAMES, builtin_network
from tierbench.models.decoders import is_config
from tierbench.models.generic import family_of
from tierbench.models.pytorch import ExportedModule
from tierbench.models.trained import FAMILY, FOLDER, TRAINED_NAMES
from tierbench_kernels.problem import Shape

if TYPE_CHECKING:
    from tierbench.models.onnx import Outline, Source

_Model = TypeVar("_Model", bound=str | Path)
_TRAINED_PATTERN = f"{FAMILY}-{{mlp-64,mlp-256,cnn-32,cnn-64}}-{{fp32,int8,ternary,binary}}"


def load_model(
    model: str | Path,
    *,
    inputs: Mapping[str, Shape] = {},
    dims: Mapping[str, int] = {},
    batch: int | None = None,
    values: Mapping[str, Numbers] = {},
    module: ExportedModule | None = None,
) -> Graph:
    """Count a built-in network, given by name, an ONNX file, or a Hugging Face config.json.

    `inputs` binds whole shapes and `dims` named axes. `batch` sets the batch axis, even one that the model
    fixes, provided that every layer then scales with it. `values` are fed to inputs. Where shapes depend on
    data, the model runs once, on the examples of `module` if it is one's export. Bad input raises InputError.
    """
    from tierbench.models.decoders.forward_pass import read_pass

    outline = partial(load_outline, model, inputs, dims, batch, values, module)
    if names_config(model) and values:
        raise InputError(f"{model}: a config takes no --value; use --dim sequence=N and --dim past=N")
    graph = read_pass(model, inputs, dims).graph(batch) if names_config(model) else outline().graph()
    return replace(graph, open_weights=partial(_open_weights, outline))


def load_outline(
    model: str | Path,
    inputs: Mapping[str, Shape],
    dims: Mapping[str, int],
    batch: int | None,
    values: Mapping[str, Numbers],
    module: ExportedModule | None,
) -> "Outline":
    from tierbench.models.decoders.forward_pass import read_pass
    from tierbench.models.onnx import read_trace
    from tierbench.models.settling import read_outline

    if names_config(model):
        request = read_pass(model, inputs, dims)
        return read_trace(request.source(), {}, request.dims, batch)
    return read_outline(model, inputs, dims, batch, values, module)


def _open_weights(outline: Callable[[], "Outline"], seed: int) -> Weights:
    """Reads the model again, so that a graph that is only counted does not keep its outline in memory."""
    from tierbench.models.onnx.weights import OnnxWeights

    return OnnxWeights(outline(), seed)


def expand_models(models: Iterable[_Model]) -> tuple[_Model | str, ...]:
    """The models, with the trained family's name replaced by its members."""
    expanded: list[_Model | str] = []
    for model in models:
        expanded += TRAINED_NAMES if model == FAMILY else [model]
    return tuple(expanded)


def names_config(model: str | Path) -> bool:
    """A built-in's name stays one, even beside a folder of that name."""
    return model not in (*BUILTIN_NAMES, *TRAINED_NAMES, FAMILY) and is_config(model)


def model_source(model: str | Path) -> "Source":
    """Of any model but a config, whose source depends on the sizes that are asked for."""
    from tierbench.models import onnx

    if path := model_path(model):
        return onnx.read_source(path)
    network = builtin_network(str(model))
    return onnx.Source.of(str(model), network.outline(), network.default_dims, network.tensor_reader)


def model_path(model: str | Path) -> Path | None:
    """The model's ONNX file. None for a network whose weights are drawn from a seed."""
    if names_config(model):
        return None
    if isinstance(model, Path):
        return model
    if model in BUILTIN_NAMES or family_of(model):
        return None
    if model in TRAINED_NAMES:
        return FOLDER / f"{model}.onnx"
    if model == FAMILY:
        raise InputError(
            f"{model!r} stands for {len(TRAINED_NAMES)} models, and just one is wanted here; "
            f"choose from {_TRAINED_PATTERN}"
        )
    if _is_mistyped_name(model):
        raise InputError(
            f"{model!r} is neither a file nor a built-in network; give the path of an ONNX file, "
            f"of a config.json, or one of {', '.join(BUILTIN_NAMES)}, {_TRAINED_PATTERN}"
        )
    return Path(model)


def _is_mistyped_name(model: str) -> bool:
    path = Path(model)
    try:
        return not model or (path.name == model and not path.suffix and not path.exists())
    except OSError:
        return False
