"""Runs a network on ONNX Runtime's CUDA or TensorRT provider, with fixed buffers and as one CUDA graph."""

import bisect
import importlib
import os
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from tierbench.models.onnx.editing import LazyModel, errors_as_unsupported, quietly
from tierbench.models.onnx.quantizing import has_zero_points
from tierbench.results.schema import short_digest
from tierbench.runtimes.onnx_models import standard_model, tag_layers, unconverted_spec
from tierbench.runtimes.onnxruntime.cupti import Launch, find_tracer
from tierbench.runtimes.onnxruntime.providers import CPU, card_provider, choose_provider
from tierbench.runtimes.onnxruntime.session import Event, OnnxRuntimeSession
from tierbench.runtimes.session import Model
from tierbench.scratch import scratch_folder
from tierbench_kernels.backend import TF32, Options
from tierbench_kernels.backends.onnxruntime import create as create_backend
from tierbench_kernels.backends.onnxruntime.card import PROVIDERS, ProviderBackend
from tierbench_kernels.precision import Array

_TIERBENCH_OPTIONS = ("fp16", "use_tf32")  # translated into each provider's own options
_GRAPH_OPTIONS = {"cuda": "enable_cuda_graph", "tensorrt": "trt_cuda_graph_enable"}
_CAPTURING_RUNS = 4  # a provider captures its CUDA graph in the second or third run
_HOST_CLOCK_NOTE = (
    "its compute latency is by the host's clock, as ONNX Runtime waits for the card in each run"
)
_NO_GRAPH_NOTE = (
    "it ran without a CUDA graph, which needs fixed shapes, no control flow and every node on the card"
)
_NO_CUPTI_NOTE = (
    "its layers have no times, as CUPTI is missing or cannot trace; try pip install nvidia-cuda-cupti"
)
_SYMMETRIC_NOTE = "it was quantized without zero points for TensorRT, so the check of its outputs is loose"
_ZERO_POINTS_ERROR = (
    "TensorRT takes only symmetric int8, and this model has zero points; "
    "give its fp32 original with --precision int8"
)
_PROCESS_FILES = ExitStack()


class CardSession(OnnxRuntimeSession):
    """A session on a GPU.

    The base class opens a profiled session, which cannot use a CUDA graph. Where possible, this class then
    replaces it with one that does.
    """

    def __init__(self, options: Options, model: Model) -> None:
        backend = create_backend(options)
        assert isinstance(backend, ProviderBackend) and options.selector
        text = card_provider(options.selector, model.provider, in_fp16=False)
        provider, retyped = choose_provider(text), model.spec.retyped
        if retyped == "bf16":
            raise NotImplementedError("onnxruntime runs a network on a card in fp32, fp16 or int8, not bf16")
        self._floats, self._driver = provider.floats(model.graph, retyped), backend.driver
        self._converts_to_fp16 = self._floats == "fp16" and (retyped == "fp16" or provider.is_on("fp16"))
        self._quantizes = provider.label == "tensorrt" and retyped == "int8"
        self._as_graph, self._has_own_tracer = False, False
        if provider.label == "tensorrt" and not provider.is_on("use_tf32"):
            # TensorRT has no option against TF32. It reads this once, and each provider has its own worker.
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        _load_libraries(provider.label)
        start = time.perf_counter()
        super().__init__(options, Model(unconverted_spec(model.spec), model.seed, text))
        self._inputs = list(map(self._driver.pinned, self._inputs))
        self._graph_inputs: list[Any] = []
        is_traced = self._has_own_tracer or self._can_trace()
        option = _GRAPH_OPTIONS[provider.label]
        wants_graph = option not in dict(provider.options) or provider.is_on(option)
        if wants_graph and self._is_static:
            with suppress(NotImplementedError):
                self._replace_with_graph()
        notes = [
            _HOST_CLOCK_NOTE,
            *[_NO_GRAPH_NOTE] * (wants_graph and not self._graph_inputs),
            *[_NO_CUPTI_NOTE] * (not is_traced),
            *[_SYMMETRIC_NOTE] * self._quantizes,
        ]
        self.facts = replace(
            self.facts,
            variant=self.facts.variant + ", CUDA graph" * bool(self._graph_inputs),
            device=backend.device,
            compile_seconds=time.perf_counter() - start,
            notes=(*self.facts.notes, *notes),
            floats="int8" if self._quantizes else self._floats,
            times_steps=is_traced,
        )

    def load(self, inputs: Sequence[Array]) -> None:
        if not self._graph_inputs:
            super().load(inputs)
            return
        for tensor, pinned, values in zip(self._graph_inputs, self._inputs, inputs, strict=True):
            np.copyto(pinned, values)
            tensor.update_inplace(pinned)  # a graph reads the addresses that it was captured with
        self._binding.synchronize_inputs()

    def _replace_with_graph(self) -> None:
        results = self._binding.copy_outputs_to_cpu()
        self._as_graph = True
        try:
            with self._onnx_model()[0].serialized() as content:
                session = self._open(content, None)
        finally:
            self._as_graph = False
        with errors_as_unsupported("onnxruntime"):
            binding, tensors = session.io_binding(), list(map(self._uploaded, self._inputs))
            for value, tensor in zip(session.get_inputs(), tensors, strict=True):
                binding.bind_ortvalue_input(value.name, tensor)
            for value, result in zip(session.get_outputs(), results, strict=True):
                binding.bind_ortvalue_output(value.name, self._uploaded(result))
            for _ in range(_CAPTURING_RUNS):
                session.run_with_iobinding(binding)
        self._binding, self._session, self._graph_inputs = binding, session, tensors

    def _uploaded(self, values: Array) -> Any:
        return onnxruntime.OrtValue.ortvalue_from_numpy(values, "cuda", self._provider.device_id)

    def _can_trace(self) -> bool:
        """Whether CUPTI reports kernel times. It may refuse, or in some virtual machines report nothing."""
        if not (tracer := find_tracer()):
            return False
        try:
            with tracer.tracing() as launches:
                self.compute()
                self._driver.wait()
        except OSError:
            return False
        return any(launch.seconds > 0 for launch in launches)

    def _standard_model(self) -> LazyModel:
        is_tensorrt = self._provider.label == "tensorrt"
        model = standard_model(self._model.spec, self._model.seed, for_tensorrt=is_tensorrt)
        if is_tensorrt and has_zero_points(model):  # it would drop them, and multiply floats
            raise NotImplementedError(_ZERO_POINTS_ERROR)
        tag_layers(model.proto, self._graph)
        return model

    def _onnx_model(self) -> tuple[LazyModel, bool]:
        model, unsigned = super()._onnx_model()
        if self._converts_to_fp16 and self._graph.precision != "fp16":
            from onnxruntime.transformers.float16 import convert_float_to_float16

            with quietly(), warnings.catch_warnings(), errors_as_unsupported("onnxruntime", "convert"):
                warnings.simplefilter("ignore")
                model = LazyModel(convert_float_to_float16(model.whole(), keep_io_types=True))
        return model, unsigned

    def _providers(self) -> dict[str, dict[str, str]]:
        provider, is_half = self._provider, "fp16" in (self._floats, self._graph.precision)
        cuda = {"device_id": provider.device_id, "use_tf32": provider.is_on("use_tf32")}
        cuda["prefer_nhwc"] = is_half or self._floats == TF32  # tensor cores prefer channels last
        chosen: dict[str, dict[str, Any]] = {PROVIDERS["cuda"]: cuda}
        if provider.label == "tensorrt":  # nodes that TensorRT refuses should stay on the card
            # Cache the engine between sessions. TensorRT's cache key ignores the weights, so each model gets
            # a folder.
            folder = _engines_folder() / short_digest(
                repr(self._model.spec) + repr((self._model.seed, provider))
            )
            folder = folder.with_suffix(f".{self._floats}")
            folder.mkdir(exist_ok=True)
            own = {
                "device_id": provider.device_id,
                "trt_fp16_enable": is_half or self._quantizes,
                "trt_int8_enable": self._graph.precision == "int8",
                "trt_engine_cache_enable": True,
                "trt_engine_cache_path": folder,
            }
            chosen = {provider.name: own, **chosen}
        graph_option = _GRAPH_OPTIONS[provider.label]
        chosen[provider.name] |= {
            key: value for key, value in provider.options if key not in _TIERBENCH_OPTIONS
        }
        chosen[provider.name][graph_option] = self._as_graph
        return {
            name: {key: _option_text(key, value) for key, value in own.items()}
            for name, own in chosen.items()
        }

    def _float_type(self) -> str | None:
        return self._floats

    def _precision(self, event: Event) -> str | None:
        # Input types do not show an engine's precision.
        if event["args"]["provider"] == PROVIDERS["tensorrt"]:
            return None
        stated = super()._precision(event)
        is_tf32 = stated == "fp32" and self._floats == TF32 and event["args"]["provider"] != CPU.name
        return TF32 if is_tf32 else stated

    def _node_runs(self, session: Any, run: Callable[[], None]) -> list[list[Event]]:
        """Gives each node on the card the time of its kernels, in place of the time of launching them."""
        tracer = find_tracer() if self.facts.times_steps and not self._has_own_tracer else None
        with ExitStack() as stack:
            launches = stack.enter_context(tracer.tracing()) if tracer else []
            run()
            self._driver.wait()
        origin_ns = session.get_profiling_start_time_ns()
        runs = self._end_profiling(session)
        nodes = [event for events in runs for event in events if event["args"]["provider"] != CPU.name]
        for event, seconds in zip(nodes, _kernel_seconds(nodes, launches, origin_ns), strict=True):
            event["dur"] = event.get("kernels_dur", 1e6 * seconds)
        return runs

    def _end_profiling(self, session: Any) -> list[list[Event]]:
        runs = super()._end_profiling(session)
        self._has_own_tracer |= any("kernels_dur" in event for events in runs for event in events)
        return runs


def _kernel_seconds(nodes: Sequence[Event], launches: Sequence[Launch], origin_ns: int) -> list[float]:
    """Returns each node's GPU time.

    A launch belongs to the node that the host was running when it was made.
    """
    seconds, starts = [0.0] * len(nodes), [node["ts"] for node in nodes]
    for launch in launches:
        microseconds = (launch.called_ns - origin_ns) / 1e3
        at = bisect.bisect_right(starts, microseconds) - 1
        if at >= 0 and microseconds <= starts[at] + nodes[at]["dur"] + 2:  # both are rounded down
            seconds[at] += launch.seconds
    return seconds


def _option_text(key: str, value: object) -> str:
    """Formats an option's value. The CUDA provider wants a boolean as 0 or 1, and TensorRT as a word."""
    return str(int(value) if isinstance(value, bool) and not key.startswith("trt_") else value)


def _load_libraries(provider: str) -> None:
    """Finds cuDNN, cuBLAS and TensorRT in NVIDIA's wheels too, which are not on the loader's path."""
    if hasattr(onnxruntime, "preload_dlls"):
        with quietly():
            onnxruntime.preload_dlls()
    if provider == "tensorrt":
        with suppress(ImportError, OSError):
            importlib.import_module("tensorrt_libs")  # importing it loads the libraries


@cache
def _engines_folder() -> Path:
    return _PROCESS_FILES.enter_context(scratch_folder())
