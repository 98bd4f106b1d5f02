"""Packs a suite into jobs to send to hosts: a JSON request, and the files that it names."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tierbench.errors import InputError
from tierbench.models.datasets.labels import files_in
from tierbench.models.datasets.model_configs import config_files
from tierbench.models.decoders import config_path, read_architecture
from tierbench.models.loading import model_path, names_config
from tierbench.models.shapes import NamedProblem
from tierbench.models.trained import TEST_DATA, TRAINED_NAMES
from tierbench.wording import listing
from tierbench_kernels.problem import problem_from_dict

_MAX_SHARD_ITEMS = 64


@dataclass(frozen=True)
class Shipment:
    """A model or data set to send: its name on the host, and its local files by their paths on the host."""

    name: str
    files: Mapping[str, Path] = field(default_factory=dict)
    retyped: str | None = None


@dataclass(frozen=True)
class Job:
    suite: str
    keywords: Mapping[str, Any]
    models: Sequence[Shipment] = ()
    problems: Sequence[NamedProblem] = ()
    data: Mapping[str, Shipment] = field(default_factory=dict)  # by keyword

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
        return json.dumps(request, default=list)  # a range or a set of CPUs


def arguments(request: str) -> tuple[str, list[Any], dict[str, Any]]:
    """Unpacks a request on a host into the name of the function to call, its models and its keywords."""
    found = json.loads(request)
    keywords = found["keywords"]
    if found["problems"]:
        keywords["problems"] = [
            NamedProblem(name, problem_from_dict(each)) for name, each in found["problems"]
        ]
    return found["suite"], [(name, to) if to else name for name, to in found["models"]], keywords


def shards(job: Job, hosts: int) -> list[Job]:
    """Splits a job along its longest list. A shape's precisions stay together, and so do all backends."""
    by_shape = defaultdict(list)
    for each in sorted(job.problems, key=lambda each: -each.problem.ops):
        by_shape[replace(each.problem, precision="fp32")].append(each)
    lists: dict[str, Sequence[Any]] = {"problems": list(by_shape.values()), "models": job.models}
    lists |= {name: list(dict.fromkeys(job.keywords.get(name, ()))) for name in ("batches", "precisions")}
    name, longest = max(lists.items(), key=lambda item: len(item[1]))
    if len(longest) < 2:
        raise InputError(
            "--shard: there is nothing to split; give several shapes, models, batches or precisions"
        )
    count = min(len(longest), hosts * math.ceil(len(longest) / hosts / _MAX_SHARD_ITEMS))
    parts = [longest[first::count] for first in range(count)]
    if name == "models":
        return [replace(job, models=part) for part in parts]
    if name == "problems":
        return [
            replace(job, models=() if index else job.models, problems=[one for same in part for one in same])
            for index, part in enumerate(parts)
        ]
    return [replace(job, keywords={**job.keywords, name: part}) for part in parts]


def ship_model(model: str, retyped: str | None, folder: str) -> Shipment:
    """Includes the model's external weights and preprocessing files. `folder` is for this shipment alone."""
    if names_config(model):
        remote = Path(folder, f"{read_architecture(model).name}.json")
        return Shipment(str(remote), {str(remote): config_path(model)}, retyped)
    if model in TRAINED_NAMES or (path := model_path(model)) is None:
        return Shipment(model, retyped=retyped)
    from tierbench.models.onnx.source import external_files

    remote = _remote_path(path, folder)
    files = {str(remote.parent / each.name): each for each in reversed(config_files(path))}
    files[str(remote)] = path
    for location, store in external_files(path).items():
        if not _is_inside_folder(Path(location)):
            raise InputError(f"{path}: its weights in {location!r} cannot be sent; keep them in its folder")
        files[str(remote.parent / location)] = store
    return Shipment(str(remote) if remote.suffix else f"./{remote}", files, retyped)


def ship_data(given: str, folder: str) -> Shipment:
    """Sends a file, or a folder with everything in it."""
    if given == TEST_DATA:
        return Shipment(given)
    path = Path(given)
    remote = _remote_path(path, folder)
    if not path.is_dir():
        return Shipment(str(remote), {str(remote): path})
    inside = (each for each in files_in(path) if (path / each).is_file())
    return Shipment(str(remote), {str(remote / each): path / each for each in inside})


def _remote_path(path: Path, folder: str) -> Path:
    """A path inside the working folder is kept, so that a record's command also works on this machine."""
    return path if _is_inside_folder(path) else Path(folder, Path(os.path.abspath(path)).name)  # noqa: PTH100


def _is_inside_folder(path: Path) -> bool:
    return not path.is_absolute() and ".." not in path.parts
