"""Runs a whole network in OpenVINO's CPU plugin, compiled for latency."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tierbench.models.feeds import generated_inputs
from tierbench.models.onnx.editing import errors_as_unsupported
from tierbench.runtimes.attribution import attribute, precision_notes
from tierbench.runtimes.onnx_models import has_wide_weights, saturates, unconverted_spec
from tierbench.runtimes.session import Model, Runtime, Session, SessionFacts
from tierbench.runtimes.steps import Executed
from tierbench_kernels.backend import Options
from tierbench_kernels.backends.openvino import create as create_backend
from tierbench_kernels.precision import HALF_FLOATS, Array

_WINDOW_SECONDS = 0.005  # a faster network is profiled over enough runs to fill this time
_COUNTER_SECONDS = 1e-6
_COUNTER_ERROR = 0.03  # the error, relative to a mean node's time, at which the counters are reset
_PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNCell", "RNNSeq")
_PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "int8", "u8": "int8"}
_SATURATION_NOTE = "its u8s8 products can saturate on this processor with these weights; it has no exact path"


class OpenVino(Runtime):
    def open(self, model: Model) -> Session:
        if model.provider is not None:
            raise NotImplementedError("--provider is for onnxruntime, and openvino runs on the CPU")
        return OpenVinoSession(self.options, model)


create = OpenVino


class OpenVinoSession(Session):
    def __init__(self, options: Options, model: Model) -> None:
        backend: Any = create_backend(options)  # which imports OpenVINO without its telemetry
        wanted = _wanted_floats(model)
        floats = wanted if wanted in backend.capabilities.precisions["conv"] else "fp32"
        # By default it quantizes the inputs of fp32 products whose weights are stored as integers.
        self._settings = backend.settings(floats) | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        # OpenVINO itself converts a float model to 16 bits, as it compiles it.
        self._model, self._profiled_files = replace(model, spec=unconverted_spec(model.spec)), ExitStack()
        onnx_model = self._model.lazy_onnx()
        with onnx_model.serialized() as content:
            start = time.perf_counter()
            compiled = _compiled(content, self._settings)
            compile_seconds = time.perf_counter() - start
        self._request = compiled.create_infer_request()
        self._inputs = [tensor.data for tensor in self._request.input_tensors]
        # Call the base class's method, since the subclass spends microseconds on absent inputs.
        self._infer = super(type(self._request), self._request).infer  # type: ignore[misc]
        with errors_as_unsupported("openvino"):
            self.run(generated_inputs(model.spec, model.seed))
        nodes = _executed_nodes(compiled)
        self._attribution = attribute(model.graph, nodes, floats)
        self._counters: _NodeTimer | None = None
        is_integer = any(node.precision == "int8" for node in nodes)
        notes = precision_notes(model.graph, self._attribution.steps)
        if is_integer and has_wide_weights(onnx_model) and saturates():
            notes += (_SATURATION_NOTE,)
        default = backend.default_floats
        if default != floats and model.graph.precision == "fp32" and not model.spec.retyped:
            notes += (f"it was held to fp32; --precision {default} times its own default on this processor",)
        self.facts = SessionFacts(
            variant="latency u8s8" if is_integer else "latency",
            steps=self._attribution.steps,
            compile_seconds=compile_seconds,
            notes=notes,
            floats=floats if wanted in HALF_FLOATS else None,
        )

    def load(self, inputs: Sequence[Array]) -> None:
        for buffer, values in zip(self._inputs, inputs, strict=True):
            np.copyto(buffer, values)

    def compute(self) -> None:
        self._infer({}, True, False)  # no new inputs, shared outputs, and no decoding of strings

    def fetch(self) -> list[Array]:
        return [tensor.data for tensor in self._request.output_tensors]

    def profile(self) -> list[float]:
        if self._counters is None or self._counters.is_imprecise:
            self._counters = None  # frees its weights first
            self._counters = _NodeTimer(
                _compiled(self._serialized_model, self._settings | {"PERF_COUNT": True}), self._inputs
            )
        return self._attribution.step_seconds(self._counters.measure(self._inputs))

    @cached_property
    def _serialized_model(self) -> bytes | str:
        """The serialized model, built on first use so that only profiling pays for the memory."""
        return self._profiled_files.enter_context(self._model.lazy_onnx().serialized())


def _wanted_floats(model: Model) -> str:
    """Returns the type to compute floats in. An fp16 file is widened, as OpenVINO does on x86."""
    if model.spec.retyped == "fp16":
        return "fp16"
    return "bf16" if model.graph.precision == "bf16" else "fp32"


class _NodeTimer:
    """Derives each node's time in recent runs from OpenVINO's performance counters.

    A counter gives only the node's mean since compiling, in whole microseconds. So the time of new runs is
    the increase in mean x runs, whose rounding error grows with the number of runs.
    """

    def __init__(self, compiled: Any, inputs: Sequence[Array]) -> None:
        self._request = compiled.create_infer_request()
        self._names = [node.name for node in _executed_nodes(compiled)]
        self._runs = 0
        self._totals = self._total_seconds_after(1, inputs)  # a cold run
        self._window = math.ceil(_WINDOW_SECONDS / max(self._request.latency / 1000, 1e-5))
        self.is_imprecise = False

    def measure(self, inputs: Sequence[Array]) -> list[float]:
        before, self._totals = self._totals, self._total_seconds_after(self._window, inputs)
        seconds = np.maximum(self._totals - before, 0) / self._window
        self.is_imprecise = self._runs / self._window * _COUNTER_SECONDS > _COUNTER_ERROR * seconds.mean()
        return list(map(float, seconds))

    def _total_seconds_after(self, runs: int, inputs: Sequence[Array]) -> Array:
        for tensor, values in zip(self._request.input_tensors, inputs, strict=True):
            np.copyto(tensor.data, values)
        for _ in range(runs):
            self._request.infer(share_outputs=True)
        self._runs += runs
        means = {node.node_name: node.real_time.total_seconds() for node in self._request.profiling_info}
        return np.array([means[name] * self._runs for name in self._names])


def _compiled(content: bytes | str, settings: dict[str, Any]) -> Any:
    import openvino

    core = openvino.Core()
    with errors_as_unsupported("openvino"):
        return core.compile_model(core.read_model(content), "CPU", settings)


def _executed_nodes(compiled: Any) -> list[Executed]:
    """Returns the nodes that depend on the inputs, in running order. The others run once, at compile time."""
    input_dependent: set[str] = set()
    nodes = {}
    for node in compiled.get_runtime_model().get_ordered_ops():
        facts = {key: value.astype(str) for key, value in node.get_rt_info().items()}
        name, operator = node.get_friendly_name(), facts["layerType"]
        sources = {value.get_node().get_name() for value in node.input_values()}
        if operator == "Input" or not sources.isdisjoint(input_dependent):
            input_dependent.add(node.get_name())
            if operator not in ("Input", "Output"):
                origin = "" if operator == "Reorder" else facts["originalLayersNames"]
                variant = f"{operator} {facts['primitiveType']}"
                layout = _layout(facts["outputLayouts"])
                kernel_type = facts["primitiveType"].rpartition("_")[2].lower()
                precision = _PRECISIONS.get(kernel_type) if operator in _PRODUCTS else None
                nodes[int(facts["execOrder"])] = Executed(
                    name, operator, variant, origin, layout=layout, precision=precision
                )
    return [nodes[order] for order in sorted(nodes)]


def _layout(outputs: str) -> str | None:
    """Returns the first output's layout, such as `acdb` for channels last, or None for the model's own."""
    axes = outputs.partition(",")[0]
    return None if axes == "undef" or list(axes) == sorted(axes) else axes
