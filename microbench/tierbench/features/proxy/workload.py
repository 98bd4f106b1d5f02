"""Counts a workload's fused layers, weighted by how often each runs. Saves and reads those statistics."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx.defs
from pydantic import ConfigDict, TypeAdapter, ValidationError

from tierbench.errors import InputError
from tierbench.features.proxy.extraction import fused_layers
from tierbench.features.proxy.layers import LayerCount, Statistics
from tierbench.graph import Graph
from tierbench.reading import open_input, read_json
from tierbench_kernels.text import decode

# Replaces the name of any operator that ONNX does not define, which may be private.
CUSTOM_OPERATOR = "custom operator"
_FORMAT = 1
_MIN_WEIGHT, _MAX_WEIGHT = 1e-12, 1e15
_MODELS_KEY = "workload_statistics"
_LIMIT_BYTES = 256 << 20
_ADVICE = "give a file that --save-statistics wrote"


@dataclass(frozen=True)
class ModelStatistics:
    """The counts of one model's fused layers, without their names or their order."""

    digest: str  # identifies the model's file and input shapes
    weight: float  # how often the workload runs it
    counts: tuple[LayerCount, ...]  # for one run
    uncounted: tuple[tuple[str, int], ...] = ()  # operators of unknown cost, and how many nodes each has


_FILE_KEYS_BY_FIELD = {"counts": "samples", "layer": "unit", "epilogue": "tail"}
_FILE_ADAPTER = TypeAdapter(
    list[ModelStatistics], config=ConfigDict(alias_generator=lambda name: _FILE_KEYS_BY_FIELD.get(name, name))
)


def statistics_of(models: Sequence[tuple[Graph, float]]) -> Statistics:
    return combined([model_statistics(graph, weight) for graph, weight in models])


def model_statistics(graph: Graph, weight: float = 1.0) -> ModelStatistics:
    found = Counter(fused_layers(graph))
    stored = {
        x.name: layer.read_bytes(x) for layer in graph.layers for x in (*layer.matrices, *layer.constants)
    }
    largest_bytes = max((each.layer.activation_bytes for each in found), default=0)
    footprint_bytes = 1 << round(math.log2(max(sum(stored.values()) + largest_bytes, 1)))
    counts = [replace(x, runs=float(n), count=n, footprint_bytes=footprint_bytes) for x, n in found.items()]
    unknown = Counter(
        node.operator if onnx.defs.has(node.operator) else CUSTOM_OPERATOR for node in graph.uncounted
    )
    counts.sort(key=repr)
    return ModelStatistics(graph.digest, weight, tuple(counts), tuple(sorted(unknown.items())))


def combined(models: Sequence[ModelStatistics]) -> Statistics:
    """Merges the models' counts by their weights. The sums are exact, so the order makes no difference."""
    alike: dict[LayerCount, list[tuple[int, float]]] = defaultdict(list)
    uncounted: dict[str, list[float]] = defaultdict(list)
    for model in models:
        for counted in model.counts:
            alike[replace(counted, runs=1.0, count=1)].append((counted.count, counted.count * model.weight))
        for operator, count in model.uncounted:
            uncounted[operator].append(count * model.weight)
    counts = [
        replace(counted, count=sum(count for count, _ in each), runs=math.fsum(runs for _, runs in each))
        for counted, each in alike.items()
    ]
    return Statistics(
        counts=tuple(sorted(counts, key=repr)),
        runs=math.fsum(model.weight for model in models),
        uncounted=tuple(sorted((operator, math.fsum(runs)) for operator, runs in uncounted.items())),
    )


def checked_weight(weight: object, what: str) -> float:
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 < weight < math.inf:
        raise InputError(f"{what}: {weight!r} is not a number above 0; give how often the model runs")
    if not _MIN_WEIGHT <= weight <= _MAX_WEIGHT:
        raise InputError(f"{what}: {weight} is outside {_MIN_WEIGHT:g} to {_MAX_WEIGHT:g}; use another unit")
    return float(weight)


def to_text(models: Sequence[ModelStatistics]) -> str:
    """Returns the statistics file's JSON. The models are sorted, to hide the order that they came in."""
    entries = _FILE_ADAPTER.dump_python(
        sorted(models, key=lambda each: (each.digest, each.weight)), by_alias=True
    )
    document = {"format": _FORMAT, _MODELS_KEY: [entry | {"checksum": _checksum(entry)} for entry in entries]}
    return json.dumps(document) + "\n"


def holds_statistics(path: Path) -> bool:
    """Whether a MODEL is a statistics file, by its suffix or first byte. No ONNX file starts with `{`."""
    if path.suffix.lower() == ".json":
        return True
    try:
        with open_input(path, "a model", 2**63) as file:
            return decode(file.read(64)).startswith("{")
    except ValueError:
        return False


def read_statistics(path: Path, weight: float = 1.0) -> list[ModelStatistics]:
    """Reads a statistics file, and multiplies each model's saved weight by `weight`."""
    data = read_json(path, "a file that --save-statistics wrote", _LIMIT_BYTES)
    if not isinstance(data, dict) or _MODELS_KEY not in data or not isinstance(data.get("format"), int):
        raise InputError(f"{path}: holds no workload's statistics; {_ADVICE}")
    if data["format"] > _FORMAT:
        raise InputError(
            f"{path}: format {data['format']} is newer than this tierbench's {_FORMAT}; upgrade tierbench"
        )
    try:
        models = _FILE_ADAPTER.validate_python(data[_MODELS_KEY])
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, (_MODELS_KEY, *first["loc"])))
        raise InputError(f"{path}: damaged statistics: {place}: {first['msg']}; {_ADVICE}") from None
    if not models:
        raise InputError(f"{path}: holds no model; {_ADVICE}")
    if any(entry.get("checksum") != _checksum(entry) for entry in data[_MODELS_KEY]):
        raise InputError(
            f"{path}: its layers have been changed, but only a model's weight may be edited; {_ADVICE}"
        )
    return [replace(each, weight=checked_weight(each.weight * weight, f"{path}: weight")) for each in models]


def _checksum(entry: dict[str, Any]) -> str:
    """Detects edits to a model's layers, since shapes and counts that disagree would mislead the search.

    Numbers are hashed as floats, because some tools save 1.0 as 1.
    """
    counts = json.loads(json.dumps([entry["samples"], entry.get("uncounted")]), parse_int=float)
    return hashlib.sha256(json.dumps(counts, sort_keys=True).encode()).hexdigest()[:16]
