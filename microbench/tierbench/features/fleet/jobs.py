"""Checks a suite's arguments, and packs them into jobs: a JSON request, and the files that it names."""

import inspect
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tierbench.errors import InputError
from tierbench.features.benchmark.command import kernel_problems, kernels, network, roofs
from tierbench.features.calibrate.command import calibrate
from tierbench.features.settings import Settings
from tierbench.measure.jobs import DataSpec
from tierbench.measure.models import ModelChoice, check_sweep, load_models, require_some
from tierbench.measure.request import Request
from tierbench.models.datasets.array_files import labels_beside
from tierbench.models.datasets.labels import files_in
from tierbench.models.datasets.model_configs import config_files
from tierbench.models.shapes import NamedProblem
from tierbench.models.spec import ModelSpec
from tierbench.models.trained import TEST_DATA
from tierbench.render.sections import grouped
from tierbench.wording import listing
from tierbench_kernels.precision import NETWORK_PRECISIONS, PRECISIONS
from tierbench_kernels.problem import problem_from_dict

SUITES: dict[str, Callable[..., object]] = {
    "roofs": roofs,
    "kernels": kernels,
    "network": network,
    "calibrate": calibrate,
}
_UNSUPPORTED_KEYWORDS = {"model", "models", "settings", "meter", "resume", "save_quantized"}
_MEASURING_KEYWORDS = {"threads", "caches", "streams", "seed"}
_TIME_KEYWORDS = {"sustain_seconds", "budget_seconds", "timeout_seconds"}
_MAX_SHARD_ITEMS = 64  # the most shapes, models, batch sizes or precisions in one shard


@dataclass(frozen=True)
class Upload:
    """A model or data set to send: its name on the host, and its local files by their paths on the host."""

    name: str
    files: Mapping[str, Path] = field(default_factory=dict)
    retyped: str | None = None


@dataclass(frozen=True)
class Job:
    suite: str
    keywords: Mapping[str, Any]
    models: Sequence[Upload] = ()
    problems: Sequence[NamedProblem] = ()
    data: Mapping[str, Upload] = field(default_factory=dict)  # by keyword

    @property
    def files(self) -> dict[str, Path]:
        return {
            name: path for each in (*self.models, *self.data.values()) for name, path in each.files.items()
        }

    @property
    def label(self) -> str:
        names = [*(model.name for model in self.models), *dict.fromkeys(each.name for each in self.problems)]
        parts = [f"{self.suite} {listing(names)}".strip()]
        for keyword, word in (("batches", "batch"), ("precisions", "in")):
            if values := self.keywords.get(keyword):
                parts.append(f"{word} {listing(list(map(str, values)))}")
        return "; ".join(parts)

    @property
    def request(self) -> str:
        request = {
            "suite": self.suite,
            "models": [[model.name, model.retyped] for model in self.models],
            "problems": [[each.name, each.problem.to_dict()] for each in self.problems],
            "keywords": {**self.keywords, **{keyword: each.name for keyword, each in self.data.items()}},
        }
        return json.dumps(request, default=list)  # `default` converts a range or a set of CPUs


def keywords_of(suite: str) -> set[str]:
    if suite not in SUITES:
        raise InputError(f"{suite!r} is not a suite; the first argument must be one of {', '.join(SUITES)}")
    return {*inspect.signature(SUITES[suite]).parameters, *Settings.__annotations__} - _UNSUPPORTED_KEYWORDS


def job_of(suite: str, models: Sequence[ModelChoice], given: dict[str, Any]) -> Job:
    """Makes a job from a command's keywords. Raises InputError before any host is contacted."""
    if unknown := given.keys() - keywords_of(suite):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r} for a fleet's {suite}")
    keywords = {name: value for name, value in given.items() if value is not None}
    checked = {name: keywords[name] for name in keywords.keys() & (_MEASURING_KEYWORDS | _TIME_KEYWORDS)}
    Request(backends=["native"], **{"budget_seconds": 1.0, **checked})  # only to validate them
    known = NETWORK_PRECISIONS if models else PRECISIONS
    check_sweep(keywords.get("precisions", ()), keywords.get("batches", ()), known)
    if len(models) > {"network": len(models), "kernels": 1}.get(suite, 0):
        raise InputError(
            f"{suite} takes {'one' if suite == 'kernels' else 'no'} MODEL; `network` takes several"
        )
    if suite == "network":
        require_some(models)
    problems = _pop_problems(keywords, bool(models)) if suite == "kernels" else []
    data = _pop_data_uploads(keywords)
    inputs, dims, values = (keywords.get(name) for name in ("inputs", "dims", "values"))
    loaded = load_models(models, inputs, dims, batches=keywords.get("batches", ()), values=values)
    named = dict.fromkeys((model.spec.model, model.retyped) for model in loaded)
    uploads = [model_upload(name, to, f"model-{number}") for number, (name, to) in enumerate(named, 1)]
    return Job(suite, keywords, uploads, problems, data)


def _pop_problems(keywords: dict[str, Any], has_model: bool) -> list[NamedProblem]:
    """Reads the problems that the keywords list, and removes those keywords."""
    gemms, shapes, problems = (keywords.pop(name, ()) for name in ("gemms", "shapes", "problems"))
    listed = kernel_problems(has_model, gemms, shapes, problems, keywords.get("precisions", ()), ())
    return list(dict.fromkeys(NamedProblem(each.name, each.problem) for each in listed))


def _pop_data_uploads(keywords: dict[str, Any]) -> dict[str, Upload]:
    paths = {name: os.fspath(keywords.pop(name)) for name in ("data", "labels") if name in keywords}
    if data := paths.get("data"):
        DataSpec(data, paths.get("labels"), keywords.get("preprocessing"), keywords.get("limit")).load()
        if Path(data).is_file() and (beside := labels_beside(Path(data))):
            paths.setdefault("labels", str(beside))
    return {name: data_upload(path, name) for name, path in paths.items()}


def unpack_request(request: str) -> tuple[str, list[Any], dict[str, Any]]:
    """Unpacks a request on a host into the name of the function to call, its models and its keywords."""
    found = json.loads(request)
    keywords = found["keywords"]
    if found["problems"]:
        keywords["problems"] = [
            NamedProblem(name, problem_from_dict(each)) for name, each in found["problems"]
        ]
    return found["suite"], [(name, to) if to else name for name, to in found["models"]], keywords


def shards(job: Job, n_hosts: int) -> list[Job]:
    """Splits a job along its longest list of shapes, models, batch sizes or precisions.

    When shapes are split, all precisions of a shape stay in one shard. Backends are never split.
    """
    largest_first = sorted(job.problems, key=lambda each: -each.problem.ops)
    by_shape = grouped(largest_first, lambda each: replace(each.problem, precision="fp32"))
    lists: dict[str, Sequence[Any]] = {"problems": list(by_shape.values()), "models": job.models}
    lists |= {name: list(dict.fromkeys(job.keywords.get(name, ()))) for name in ("batches", "precisions")}
    name, longest = max(lists.items(), key=lambda item: len(item[1]))
    if len(longest) < 2:
        raise InputError(
            "--shard: there is nothing to split; give several shapes, models, batches or precisions"
        )
    n_shards = min(len(longest), n_hosts * math.ceil(len(longest) / n_hosts / _MAX_SHARD_ITEMS))
    parts = [longest[first::n_shards] for first in range(n_shards)]
    if name == "models":
        return [replace(job, models=part) for part in parts]
    if name == "problems":
        return [
            replace(job, models=() if index else job.models, problems=[one for same in part for one in same])
            for index, part in enumerate(parts)
        ]
    return [replace(job, keywords={**job.keywords, name: part}) for part in parts]


def model_upload(model: str, retyped: str | None, folder: str) -> Upload:
    """Lists a model's files to send, including its external weights and preprocessing files.

    `folder` is a folder on the host that no other upload uses.
    """
    reader = ModelSpec(model).format
    if not (portable := reader.portable_file()):
        return Upload(model, retyped=retyped)
    path, name = portable
    remote = _remote_path(path, folder) if name == path.name else Path(folder, name)
    configs = config_files(path) if reader.user_file() else []
    files = {str(remote.parent / each.name): each for each in reversed(configs)}
    files[str(remote)] = path
    for location, store in reader.weight_files().items():
        if not _is_inside_folder(Path(location)):
            raise InputError(f"{path}: its weights in {location!r} cannot be sent; keep them in its folder")
        files[str(remote.parent / location)] = store
    return Upload(str(remote) if remote.suffix else f"./{remote}", files, retyped)


def data_upload(given: str, folder: str) -> Upload:
    """Lists a data set's files to send: one file, or everything in a folder."""
    if given == TEST_DATA:
        return Upload(given)
    path = Path(given)
    remote = _remote_path(path, folder)
    if not path.is_dir():
        return Upload(str(remote), {str(remote): path})
    inside = (each for each in files_in(path) if (path / each).is_file())
    return Upload(str(remote), {str(remote / each): path / each for each in inside})


def _remote_path(path: Path, folder: str) -> Path:
    """Returns a file's path on the host.

    A path inside the working folder is unchanged, so that a record's command also works on this machine.
    """
    return path if _is_inside_folder(path) else Path(folder, Path(os.path.abspath(path)).name)  # noqa: PTH100


def _is_inside_folder(path: Path) -> bool:
    return not path.is_absolute() and ".." not in path.parts
