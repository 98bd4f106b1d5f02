"""Makes a fleet's job from a command's keywords, and refuses bad input before any host is contacted."""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tierbench.errors import InputError
from tierbench.features.benchmark import kernels, networks
from tierbench.features.calibrate.command import calibrate
from tierbench.features.fleet.suite import Job, Shipment, ship_data, ship_model
from tierbench.features.settings import Settings
from tierbench.measure.jobs import DataSpec
from tierbench.measure.models import ModelChoice, check_sweep, load_models, require_some
from tierbench.measure.request import Request
from tierbench.models.datasets.array_files import labels_beside
from tierbench.models.shapes import NamedProblem

_SUITES: dict[str, Callable[..., object]] = {
    "roofs": kernels.roofs,
    "kernels": kernels.kernels,
    "network": networks.network,
    "calibrate": calibrate,
}
_LOCAL_KEYWORDS = {"model", "models", "settings", "meter", "resume", "save_quantized"}
_MEASURING_KEYWORDS = (
    "threads",
    "caches",
    "streams",
    "sustain_seconds",
    "budget_seconds",
    "timeout_seconds",
    "seed",
)


def keywords_of(suite: str) -> set[str]:
    if suite not in _SUITES:
        raise InputError(f"{suite!r} is not a suite; name one of {', '.join(_SUITES)} first")
    return {*inspect.signature(_SUITES[suite]).parameters, *Settings.__annotations__} - _LOCAL_KEYWORDS


def job_of(suite: str, models: Sequence[ModelChoice], given: dict[str, Any]) -> Job:
    if unknown := given.keys() - keywords_of(suite):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r} for a fleet's {suite}")
    keywords = {name: value for name, value in given.items() if value is not None}
    checked: dict[str, Any] = {name: keywords[name] for name in _MEASURING_KEYWORDS if name in keywords}
    Request(backends=["native"], **{"budget_seconds": 1.0, **checked})  # only to validate them
    check_sweep(keywords.get("precisions", ()), keywords.get("batches", ()))
    if len(models) > {"network": len(models), "kernels": 1}.get(suite, 0):
        raise InputError(
            f"{suite} takes {'one' if suite == 'kernels' else 'no'} MODEL; `network` takes several"
        )
    if suite == "network":
        require_some(models)
    problems = _problems(keywords, bool(models)) if suite == "kernels" else []
    data = _data(keywords)
    loaded = load_models(
        models,
        keywords.get("inputs"),
        keywords.get("dims"),
        (),
        keywords.get("batches", ()),
        keywords.get("values"),
    )
    named = dict.fromkeys((model.spec.model, model.retyped) for model in loaded)
    shipped = [ship_model(name, to, f"model-{number}") for number, (name, to) in enumerate(named, 1)]
    return Job(suite, keywords, shipped, problems, data)


def _problems(keywords: dict[str, Any], has_model: bool) -> list[NamedProblem]:
    """Reads the problems that the keywords list, and removes those keywords."""
    gemms, shapes, problems = (keywords.pop(name, ()) for name in ("gemms", "shapes", "problems"))
    subjects = kernels.kernel_subjects(has_model, gemms, shapes, problems, keywords.get("precisions", ()), ())
    return list(dict.fromkeys(NamedProblem(subject.name, subject.problem) for subject in subjects))


def _data(keywords: dict[str, Any]) -> dict[str, Shipment]:
    paths = {name: os.fspath(keywords.pop(name)) for name in ("data", "labels") if name in keywords}
    if data := paths.get("data"):
        DataSpec(data, paths.get("labels"), keywords.get("preprocessing"), keywords.get("limit")).load()
        if Path(data).is_file() and (beside := labels_beside(Path(data))):
            paths.setdefault("labels", str(beside))
    return {name: ship_data(path, name) for name, path in paths.items()}
