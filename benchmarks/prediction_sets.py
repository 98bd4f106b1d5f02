"""The networks that estimates are judged on."""

import csv
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from architectures import architectures
from published_networks import NAMES, spec_of
from tierbench.measure.models import Model
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.registry import runtime_names

MODELS = Path(os.environ.get("TIERBENCH_TEST_DATA", "data"), "models").resolve()
PACKAGED = sorted(Path(onnx.__path__[0], "backend/test/data/light").glob("light_*.onnx"))  # with onnx
_BUILT_IN = (
    "resnet18",
    "resnet50",
    "mobilenet-v1",
    "mobilenet-v2",
    "googlenet",
    "vgg16",
    "alexnet",
    "cnv",
    "mlp",
)


@dataclass
class Sets:
    models: dict[str, list[Model]] = field(default_factory=dict)  # by title
    skipped: list[str] = field(default_factory=list)


def judged(backend: str, precision: str, folder: Path, seed: int, fresh: int) -> Sets:
    """The fresh architectures are written into the folder."""
    sets, on_library = Sets(), backend in runtime_names()
    if on_library and precision == "fp32":
        packaged = [_model(ModelSpec(str(path)), "fp32") for path in PACKAGED]
        sets.models["outside networks"] = [*packaged, *filter(_is_float, _listed(sets.skipped))]
    else:
        sets.models["built-in networks"] = [_model(ModelSpec(name), precision) for name in _BUILT_IN]
    folder.mkdir(parents=True, exist_ok=True)
    drawn = sets.models["fresh architectures"] = []
    for name, network in architectures(seed, fresh, with_encoders=on_library).items():
        onnx.save(network.model(seed), path := folder / f"{name}.onnx")
        drawn.append(_model(ModelSpec(str(path)), precision))
    return sets


def published(precision: str, folder: Path) -> Sets:
    """The folder holds the networks' files, or gets those that it lacks."""
    if precision not in ("fp32", "int8"):
        return Sets(skipped=[f"the published networks in {precision}, as they come in fp32 and int8"])
    specs = {name: spec_of(name, precision, folder) for name in NAMES}
    models = [Model(replace(spec.graph(), name=name), spec) for name, spec in specs.items()]
    return Sets({"published networks": models})


def _model(spec: ModelSpec, precision: str) -> Model:
    own = Model(spec.graph(), spec)
    if own.precision == precision:
        return own
    retyped = ModelSpec(spec.model, spec.inputs, retyped=precision)
    return Model(retyped.graph(), retyped)


def _is_float(model: Model) -> bool:
    return all(matrix.bits == 32 for layer in model.graph.layers for matrix in layer.matrices)


def _listed(skipped: list[str]) -> Iterator[Model]:
    listing = MODELS / "expected.csv"
    if not listing.exists():
        skipped.append("the listed networks, as models/expected.csv is absent from TIERBENCH_TEST_DATA")
        return
    for row in csv.DictReader(listing.read_text().splitlines()):
        name = row["file"]
        if name.startswith("onnx:") or "quantized" in name:  # judged already, or not worth a download
            continue
        try:
            path = _locate(name)
        except (ImportError, OSError) as error:
            skipped.append(f"{name}: {str(error).splitlines()[0]}")
            continue
        bindings = (binding.split("=") for binding in row["input_shapes"].split(";"))
        shapes = tuple((key, tuple(map(int, shape.split("x")))) for key, shape in bindings)
        graph = (spec := ModelSpec(str(path), shapes)).graph()
        if name.startswith("hf:"):  # there every file is model.onnx, and the repository has the name
            graph = replace(graph, name=name.split("/")[1])
        yield Model(graph, spec)


def _locate(name: str) -> Path:
    source, _, rest = name.partition(":")
    if source == "hf":
        from huggingface_hub import hf_hub_download

        owner, repository, file = rest.split("/", 2)
        return Path(hf_hub_download(f"{owner}/{repository}", file))
    path = MODELS / name
    path.stat()
    return path
