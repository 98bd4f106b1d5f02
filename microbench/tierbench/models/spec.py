"""Defines `ModelSpec`, a model as the user asked for it, and the formats that read one into a graph.

To add a format, put its reader in a folder of `models`, and list a subclass of `ModelFormat` in `FORMATS`.
The subclass imports its reader inside its methods, so that only the models that need it pay for it.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from tierbench.errors import InputError
from tierbench.graph import Graph, Numbers, Weights
from tierbench.graph.retyping import retype
from tierbench.models.builtin import BUILTIN_NAMES, builtin_network
from tierbench.models.decoders import DIMS, Architecture, config_path, is_config, read_architecture
from tierbench.models.generic import family_of
from tierbench.models.pytorch import NOTE, ExportedModule
from tierbench.models.trained import FAMILY, FOLDER, TEST_DATA, TRAINED_NAMES
from tierbench_kernels.problem import Shape

if TYPE_CHECKING:
    from tierbench.models.decoders.forward_pass import ForwardPass
    from tierbench.models.onnx import Outline
    from tierbench.models.onnx.source import Source


@dataclass(frozen=True)
class ModelSpec:
    """Names a model and its input sizes. It is small and hashable, so a worker can load the model itself."""

    model: str  # a built-in name, or the path of a file
    inputs: tuple[tuple[str, Shape], ...] = ()  # --input: the shape of each named input
    dims: tuple[tuple[str, int], ...] = ()  # --dim: the size of each named axis
    batch: int | None = None  # --batch, which can also change a batch size that the model fixes
    retyped: str | None = None  # a precision to give its layers, for timing only
    module: ExportedModule | None = None  # set if `model` is the ONNX export of a PyTorch module
    values: tuple[tuple[str, Numbers], ...] = ()  # --value: the numbers to feed to each named input

    @classmethod
    def of(
        cls,
        model: str | os.PathLike[str],
        inputs: Mapping[str, Shape] = {},
        dims: Mapping[str, int] = {},
        batch: int | None = None,
        values: Mapping[str, Numbers] = {},
    ) -> "ModelSpec":
        """Makes a spec. A path object always means a file, even if it is spelled like a built-in name."""
        text, module = os.fspath(model), model if isinstance(model, ExportedModule) else None
        if not isinstance(model, str) and cls(text).format.built_in:
            text = f".{os.sep}{text}"
        shapes = tuple((name, tuple(shape)) for name, shape in inputs.items())
        return cls(text, shapes, tuple(dims.items()), batch, None, module, tuple(values.items()))

    @property
    def format(self) -> "ModelFormat":
        return next(each for entry in FORMATS if (each := entry(self)).recognizes())

    def graph(self) -> Graph:
        """Reads the model. Raises InputError if it is invalid, or if the sizes do not fit it."""
        graph = self.format.graph()
        return graph if self.retyped is None else retype(graph, self.retyped)


def load_model(
    model: str | os.PathLike[str],
    *,
    inputs: Mapping[str, Shape] = {},
    dims: Mapping[str, int] = {},
    batch: int | None = None,
    values: Mapping[str, Numbers] = {},
) -> Graph:
    return ModelSpec.of(model, inputs, dims, batch, values).graph()


class ModelFormat(ABC):
    """Reads one model of one format. A subclass needs to define only `recognizes` and `graph`."""

    description = ""  # shown in the error message that lists the accepted formats
    built_in = False  # the model ships with tierbench, so its name is enough on any machine
    random_weights = False
    generates_tokens = False  # true for a language model, for which `predict` shows prefill and decode
    has_onnx = False
    test_data: str | None = None  # the data set that the model is scored on by default

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    @abstractmethod
    def recognizes(self) -> bool:
        """Whether `spec.model` is in this format. It is called often, and must not raise."""

    @abstractmethod
    def graph(self) -> Graph:
        """Reads the model at the sizes in `spec`, and in the model's own precision."""

    def outline(self) -> "Outline":
        """Returns the model in ONNX form, for libraries such as ONNX Runtime."""
        raise NotImplementedError(f"{self.description} has no ONNX form; run it with --backend native")

    def architecture(self) -> Architecture:
        """Returns the sizes of a model that `generates_tokens`. Its graph must take the axes in `DIMS`."""
        raise NotImplementedError(f"{self.description} is not a language model")

    def user_file(self) -> Path | None:
        """Returns the user's model file, if any. Files beside it may describe its preprocessing."""
        return None if self.built_in or self.random_weights else Path(self.spec.model)

    def weight_files(self) -> dict[str, Path]:
        """Returns the files of external weights, keyed by their paths relative to the model's folder."""
        return {}

    def portable_file(self) -> tuple[Path, str] | None:
        """Returns the file to copy to another machine to read the model there, and the name to give it."""
        return (path, path.name) if (path := self.user_file()) else None

    def input_names(self) -> tuple[set[str], set[str]]:
        """Returns the names that --input accepts, and the names that --dim accepts."""
        return {value.name for value in self.graph().inputs}, set()

    def input_quantization(self) -> dict[str, tuple[float, int]]:
        """Returns the scale and zero point of each integer input that the format says holds real values."""
        return {}


class _OnnxBased(ModelFormat):
    has_onnx = True

    @abstractmethod
    def source(self) -> "Source":
        """Returns the ONNX model, with placeholders for its weights."""

    def graph(self) -> Graph:
        return replace(self.outline().graph(), open_weights=self._weights)

    def outline(self) -> "Outline":
        from tierbench.models.onnx.dynamic_shapes import read_outline

        spec, examples = self.spec, self.spec.module.examples() if self.spec.module else {}
        inputs, dims, values = dict(spec.inputs), dict(spec.dims), dict(spec.values)
        return read_outline(self.source(), inputs, dims, spec.batch, values, examples)

    def _weights(self, seed: int) -> Weights:
        """Reads the model again to open its weights, so that a graph need not keep its outline in memory."""
        from tierbench.models.onnx.weights import OnnxWeights

        return OnnxWeights(self.outline(), seed)

    def input_names(self) -> tuple[set[str], set[str]]:
        from tierbench.models.onnx.inputs import input_names

        return input_names(self.source().model.graph)


class OnnxFile(_OnnxBased):
    """The fallback format: it is last in `FORMATS`, and recognizes every model."""

    description = "an ONNX file"

    def recognizes(self) -> bool:
        return True

    def path(self) -> Path:
        model, path = self.spec.model, Path(self.spec.model)
        # This uses os.path because pathlib raises on a name that is too long.
        if not model or (path.name == model and not path.suffix and not os.path.exists(path)):  # noqa: PTH110
            choices = "; ".join(entry.description for entry in reversed(FORMATS) if entry.description)
            raise InputError(f"{model!r} is neither a file nor a built-in network; give {choices}")
        return path

    def source(self) -> "Source":
        from tierbench.models.onnx.source import read_source

        return read_source(self.path())

    def weight_files(self) -> dict[str, Path]:
        return self.source().weight_files or {}


class PyTorchExport(OnnxFile):
    description = ""  # not listed, as only the Python API accepts a module

    def recognizes(self) -> bool:
        return self.spec.module is not None

    def graph(self) -> Graph:
        graph = super().graph()
        return replace(graph, notes=(NOTE, *graph.notes))

    def user_file(self) -> None:
        return None


class TfliteModel(_OnnxBased):
    """A TFLite file, which is translated to ONNX as it is read."""

    description = "a .tflite file"

    def recognizes(self) -> bool:
        return self.spec.model.lower().endswith((".tflite", ".lite"))

    def source(self) -> "Source":
        from tierbench.models.tflite import read_tflite

        return read_tflite(Path(self.spec.model))

    def input_quantization(self) -> dict[str, tuple[float, int]]:
        from tierbench.models.tflite.file import read_file

        return {
            tensor.name: (float(found.scales[0]), int(found.zero_points[0]))
            for tensor in read_file(Path(self.spec.model)).inputs
            if (found := tensor.quantization)
        }


class TrainedModel(OnnxFile):
    description = f"{FAMILY}-{{mlp-64,mlp-256,cnn-32,cnn-64}}-{{fp32,int8,ternary,binary}}"
    built_in = True
    test_data = TEST_DATA

    def recognizes(self) -> bool:
        return self.spec.model in (FAMILY, *TRAINED_NAMES)

    def path(self) -> Path:
        if self.spec.model == FAMILY:
            raise InputError(
                f"{FAMILY!r} names {len(TRAINED_NAMES)} models; choose one of {self.description}"
            )
        return FOLDER / f"{self.spec.model}.onnx"


class BuiltInNetwork(_OnnxBased):
    """A well-known network, or one of the random ones that calibration times."""

    description = f"one of {', '.join(BUILTIN_NAMES)}"
    built_in = random_weights = True

    def recognizes(self) -> bool:
        return self.spec.model in BUILTIN_NAMES or family_of(self.spec.model) is not None

    def source(self) -> "Source":
        from tierbench.models.onnx.source import Source

        network = builtin_network(self.spec.model)
        return Source.of(self.spec.model, network.outline(), network.default_dims, network.tensor_reader)

    def outline(self) -> "Outline":
        return _built_in_outline(replace(self.spec, retyped=None))


# Opening one network reads its outline several times; calibration opens hundreds, so keep just one.
@lru_cache(maxsize=1)
def _built_in_outline(spec: ModelSpec) -> "Outline":
    return _OnnxBased.outline(BuiltInNetwork(spec))


class DecoderConfig(_OnnxBased):
    """A language model given by its Hugging Face config.json alone."""

    description = "a language model's config.json"
    random_weights = generates_tokens = True

    def recognizes(self) -> bool:
        return is_config(self.spec.model)

    def graph(self) -> Graph:
        return replace(self._forward_pass().graph(self.spec.batch), open_weights=self._weights)

    def source(self) -> "Source":
        return self._forward_pass().source()

    def outline(self) -> "Outline":
        from tierbench.models.onnx import read_trace

        forward = self._forward_pass()
        return read_trace(forward.source(), dims=forward.dims, batch=self.spec.batch)

    def architecture(self) -> Architecture:
        return read_architecture(self.spec.model)

    def portable_file(self) -> tuple[Path, str]:
        # The model may be named after its folder.
        return config_path(self.spec.model), f"{self.architecture().name}.json"

    def input_names(self) -> tuple[set[str], set[str]]:
        return set(), set(DIMS)

    def _forward_pass(self) -> "ForwardPass":
        from tierbench.models.decoders.forward_pass import read_pass

        spec = self.spec
        if spec.values:
            raise InputError(
                f"{spec.model}: a config takes no --value; use --dim sequence=N and --dim past=N"
            )
        return read_pass(spec.model, dict(spec.inputs), dict(spec.dims))


# The first entry that recognizes a model reads it.
FORMATS: list[type[ModelFormat]] = [
    PyTorchExport,
    BuiltInNetwork,
    TrainedModel,
    DecoderConfig,
    TfliteModel,
    OnnxFile,
]
