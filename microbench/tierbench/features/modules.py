"""Lets a function that takes ONNX files take PyTorch modules too."""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar

from tierbench.errors import FixedBatchError, InputError
from tierbench.measure.models import Model
from tierbench.models.pytorch import BACKEND, is_module
from tierbench.models.spec import TfliteModel
from tierbench.scratch import scratch_folder
from tierbench_kernels.precision import FLOATS

if TYPE_CHECKING:
    import torch

    Module: TypeAlias = torch.nn.Module
else:
    Module = type("Module", (), {})  # for annotations alone, since torch may be absent

_TIMING_COMMANDS = ("layers", "network", "run", "diagnose")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def takes_modules(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorates a function so that each PyTorch module is exported to ONNX and passed as an `ExportedModule`.

    The exported files are deleted when the call returns.
    """

    @functools.wraps(function)
    def wrapper(*models: Any, **keywords: Any) -> _Result:
        examples = keywords.get("example_inputs")
        if not models and "model" in keywords:
            models = (keywords.pop("model"),)
        without_precisions = [each[0] if isinstance(each, tuple) and each else each for each in models]
        modules = {id(each): each for each in without_precisions if is_module(each)}
        _check_models(without_precisions, list(modules.values()), examples)
        if not modules:
            return function(*models, **keywords)
        from tierbench.models.pytorch.files import export_module

        timed = function.__name__ in _TIMING_COMMANDS
        rebatched = bool(keywords.get("batches") or keywords.get("batch"))
        with scratch_folder() as folder:
            exports = {}
            for (key, module), name in zip(modules.items(), _unique_names(modules.values()), strict=True):
                path = Path(folder, f"{name}.onnx")
                exports[key] = export_module(module, examples, path, timed=timed, rebatched=rebatched)
            arguments = []
            for model, each in zip(without_precisions, models, strict=True):
                exported = exports.get(id(model), model)
                arguments.append(exported if each is model else (exported, *each[1:]))
            try:
                return function(*arguments, **keywords)  # type: ignore[arg-type]
            except InputError as error:
                text = str(error)
                if isinstance(error, FixedBatchError):
                    text = f"{error.args[0]}; give example_inputs of that batch"
                exported_path_pattern = rf"{re.escape(str(folder) + os.sep)}([\w-]+)\.onnx"
                raise InputError(re.sub(exported_path_pattern, r"\1", text)) from None

    return wrapper


def with_own_runtimes(backends: Sequence[str], models: Sequence[Model]) -> list[str]:
    """Returns a command's default backends, plus PyTorch for a module and LiteRT for a TFLite file."""
    has_tflite = any(isinstance(model.spec.format, TfliteModel) and not model.retyped for model in models)
    has_module = any(model.spec.module and model.retyped in (None, *FLOATS) for model in models)
    return [*backends, *["litert"] * has_tflite, *[BACKEND] * has_module]


def _check_models(models: Sequence[object], modules: Sequence[object], examples: object) -> None:
    if modules and examples is None:
        raise InputError(
            f"{type(modules[0]).__name__}: a module needs example_inputs, such as "
            "example_inputs=torch.randn(1, 3, 224, 224); a tuple gives several, and a dict keywords"
        )
    for model in models:
        if not (model is None or isinstance(model, str | os.PathLike) or is_module(model)):
            raise InputError(
                f"a {type(model).__name__} is not a model; give an ONNX or TFLite file, a built-in name, "
                "or a torch.nn.Module with example_inputs="
            )
    if examples is not None and not modules:
        raise InputError(
            "example_inputs is for a torch.nn.Module; bind a file's shapes with inputs= or dims="
        )


def _unique_names(modules: Iterable[object]) -> Iterable[str]:
    counts: Counter[str] = Counter()
    for module in modules:
        name = re.sub(r"\W", "_", type(getattr(module, "_orig_mod", module)).__name__)
        counts[name] += 1
        yield name if counts[name] == 1 else f"{name}-{counts[name]}"
