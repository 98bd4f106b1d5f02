"""Parses `--provider`, and finds the backend that runs that provider."""

import re
from dataclasses import dataclass

from tierbench.errors import InputError
from tierbench.graph import Graph
from tierbench_kernels.backend import TF32

BACKEND = "onnxruntime"
CARD_PROVIDERS = ("cuda", "tensorrt")  # each is also a selector of the backend
_SUFFIX = "ExecutionProvider"
_ALIASES = {"trt": "tensorrt", "directml": "dml", "rtx": "nvtensorrtrtx"}
# For providers whose tensors live in device memory, ONNX Runtime's name for that memory.
_MEMORIES = {"cuda": "cuda", "tensorrt": "cuda", "nvtensorrtrtx": "cuda", "dml": "dml", "cann": "cann"}


@dataclass(frozen=True)
class Provider:
    """An execution provider, with the options that the user gave it."""

    name: str  # ONNX Runtime's full name, such as CUDAExecutionProvider
    options: tuple[tuple[str, str], ...] = ()

    @property
    def label(self) -> str:
        return _label(self.name)

    @property
    def memory(self) -> str:
        return _MEMORIES.get(self.label, "cpu")

    @property
    def device_id(self) -> int:
        return int(dict(self.options).get("device_id", 0)) if self.memory != "cpu" else 0

    @property
    def spec(self) -> str:
        """The --backend value that runs this provider.

        For CUDA and TensorRT it selects the card, so that records get that card's roofs and sensors.
        """
        if self.label not in CARD_PROVIDERS:
            return BACKEND
        return f"{BACKEND}:{self.label}" + f":{self.device_id}" * bool(self.device_id)

    def runs_on(self, spec: str) -> bool:
        """Whether the backend `spec` uses this provider.

        Plain `onnxruntime` takes any; a selector names one.
        """
        return spec in (BACKEND, self.spec) or (spec == f"{self.spec}:0" and self.label in CARD_PROVIDERS)

    def is_on(self, option: str) -> bool:
        return dict(self.options).get(option, "0").lower() in ("1", "true")

    def floats(self, graph: Graph, retyped: str | None) -> str | None:
        """Returns the type in which a GPU provider is asked to compute fp32 layers, or None for fp32."""
        has_fp32 = (retyped or graph.precision) == "fp32"
        if retyped == "fp16" or (has_fp32 and (self.is_on("fp16") or self.is_on("trt_fp16_enable"))):
            return "fp16"
        return TF32 if has_fp32 and self.is_on("use_tf32") else None


CPU = Provider(f"CPU{_SUFFIX}")


def installed_providers() -> dict[str, str]:
    """Maps the short label of each installed provider to ONNX Runtime's full name."""
    import onnxruntime

    return {_label(provider): provider for provider in onnxruntime.get_available_providers()}


def choose_provider(text: str | None) -> Provider:
    """Parses a name with optional settings, such as `tensorrt` or `cuda:device_id=1,use_tf32=1`."""
    if text is None:
        return CPU
    name, _, settings = text.partition(":")
    installed, label = installed_providers(), _ALIASES.get(_label(name), _label(name))
    if label not in installed:
        raise InputError(
            f"--provider {text!r}: the installed ONNX Runtime has only {', '.join(sorted(installed))}; "
            "choose one, or install a build with that provider, such as onnxruntime-gpu"
        )
    options = {}
    for setting in filter(None, map(str.strip, settings.split(","))):
        key, equals, value = map(str.strip, setting.partition("="))
        if not (key and equals) or (key == "device_id" and label in _MEMORIES and not value.isdecimal()):
            raise InputError(f"--provider {text!r}: {setting!r} is not an option; write it like device_id=1")
        options[key] = value
    return Provider(installed[label], tuple(options.items()))


def card_provider(selector: str, user_provider: str | None, in_fp16: bool) -> str:
    """Returns the provider, in the syntax of `--provider`, for the backend `onnxruntime:SELECTOR`.

    That is the user's own if it names the same provider and card. Otherwise it is made from the selector.
    """
    if user_provider and choose_provider(user_provider).runs_on(f"{BACKEND}:{selector}"):
        return user_provider
    label, _, index = selector.partition(":")
    options = [*[f"device_id={index}"] * bool(int(index or 0)), *["fp16=1"] * in_fp16]
    return f"{label}:{','.join(options)}" if options else label


def _label(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower().removesuffix(_SUFFIX.lower())
