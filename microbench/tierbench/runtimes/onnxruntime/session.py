"""An ONNX Runtime session with bound inputs and outputs, whose profiler gives the steps and their times."""

import io
import json
import platform
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from tierbench.graph import without_subnormals
from tierbench.graph.operators import MatMul
from tierbench.models.feeds import generated_inputs
from tierbench.models.onnx.editing import LAYER_NUMBER_TAG, LazyModel, errors_as_unsupported, is_placeholder
from tierbench.runtimes.attribution import attribute, precision_notes
from tierbench.runtimes.onnx_models import make_weights_unsigned, saturates
from tierbench.runtimes.onnxruntime.providers import CPU, choose_provider
from tierbench.runtimes.session import Model, Session, SessionFacts
from tierbench.runtimes.steps import Executed
from tierbench_kernels.backend import Options
from tierbench_kernels.precision import Array

_SPIN_MICROSECONDS = 500  # idle threads spin between nodes or runs, but stop before another session runs
_PROFILED_RUNS = range(3, 65)
_COMPILED_OPERATOR = re.compile(r"_\d+$|^\d+$|^EPContext$")  # providers number their compiled parts
_CHANNELS_LAST = ("QLinearConv", "NhwcMaxPool", "QLinearAveragePool", "QLinearGlobalAveragePool")
_NODE_EVENT = "_kernel_time"
_PRODUCT = re.compile("Conv|Gemm|MatMul|Einsum|Attention|RNN|LSTM|GRU")
_INTEGER_PRODUCT = re.compile(
    "QLinearConv|QLinearMatMul|QGemm|QAttention|Integer|DynamicQuantize(MatMul|LSTM)"
)
_FLOAT_TYPES = {"float": "fp32", "float16": "fp16", "bfloat16": "bf16"}
# ONNX Runtime's x86 kernels have no 16-bit arithmetic. Even those that take fp16 tensors convert them.
_CPU_FLOATS = "fp32" if platform.machine().lower() in ("x86_64", "amd64") else None
_UNSIGNED_NOTE = "its int8 weights are held as uint8, since u8s8 saturates on this processor"
Event = dict[str, Any]


class OnnxRuntimeSession(Session):
    def __init__(self, options: Options, model: Model) -> None:
        self._threads, self._model, self._graph = options.threads, model, model.graph
        self._provider, self._profiled_files = choose_provider(model.provider), ExitStack()
        onnx_model, unsigned = self._onnx_model()
        self._inputs = generated_inputs(model.spec, model.seed)
        # The profile of one first run tells what the runtime made of the graph, and where it put each node.
        with tempfile.TemporaryDirectory() as folder, onnx_model.serialized() as content:
            start = time.perf_counter()
            self._session = self._open(content, folder)
            self._open_seconds = time.perf_counter() - start
            self._binding = self._new_binding(self._session)
            with errors_as_unsupported("onnxruntime"):
                self._session.run_with_iobinding(self._binding)
            (events,) = self._end_profiling(self._session)
        if self._provider != CPU and all(event["args"]["provider"] == CPU.name for event in events):
            raise NotImplementedError(f"{self._provider.name} takes none of the model's nodes")
        nodes = list(map(self._executed, events))
        self._names = [event["name"] for event in events]
        self._attribution = attribute(self._graph, nodes, self._float_type())
        self._is_static = all(isinstance(size, int) for o in self._session.get_outputs() for size in o.shape)
        variant = [self._provider.label, *(f"{key}={value}" for key, value in self._provider.options)]
        steps = self._attribution.steps
        notes = precision_notes(self._graph, steps)
        self.facts = SessionFacts(
            variant=" ".join(variant + _integer_paths(events, unsigned)),
            device=self._provider.label,
            steps=steps,
            compile_seconds=self._open_seconds,
            notes=(*notes, _UNSIGNED_NOTE) if unsigned else notes,
            rounds_activations=any(
                node.operator == "MatMulNBits" and node.precision == "int8" for node in nodes
            ),
        )

    def load(self, inputs: Sequence[Array]) -> None:
        for value, buffer, values in zip(self._session.get_inputs(), self._inputs, inputs, strict=True):
            np.copyto(buffer, values)
            self._binding.bind_cpu_input(value.name, buffer)  # which copies it to the device, if there is one
        self._binding.synchronize_inputs()

    def compute(self) -> None:
        if not self._is_static:  # this run's outputs may have other shapes than the last one's
            self._bind_outputs(self._session, self._binding)
        self._session.run_with_iobinding(self._binding)

    def fetch(self) -> list[Array]:
        self._binding.synchronize_outputs()
        return list(self._binding.copy_outputs_to_cpu())

    def profile(self) -> list[float]:
        return self.profiles()[0]

    def profiles(self) -> list[list[float]]:
        """Profiles several runs in a new session, since a session gives its profile only once."""
        with tempfile.TemporaryDirectory() as folder:
            session = self._open(self._serialized_model, folder)
            binding = self._new_binding(session)

            def run() -> None:
                deadline = time.perf_counter() + self._open_seconds
                for count in range(_PROFILED_RUNS.stop):
                    if not self._is_static:
                        self._bind_outputs(session, binding)
                    session.run_with_iobinding(binding)
                    if count in _PROFILED_RUNS and time.perf_counter() > deadline:
                        break

            _, *warm = self._node_runs(session, run)
        return [self._attribution.step_seconds(_node_seconds(events, self._names)) for events in warm]

    def _node_runs(self, session: onnxruntime.InferenceSession, run: Callable[[], None]) -> list[list[Event]]:
        """Calls `run`, and returns the node events of each inference that it made."""
        run()
        return self._end_profiling(session)

    def _end_profiling(self, session: onnxruntime.InferenceSession) -> list[list[Event]]:
        return _profiled_runs(session)

    def _float_type(self) -> str | None:
        """Returns the type in which the provider computes all floats, or None if it has several."""
        return _CPU_FLOATS if self._provider == CPU else None

    def _providers(self) -> dict[str, dict[str, str]]:
        """Returns the providers to use, by priority, with their options."""
        return {self._provider.name: dict(self._provider.options)}

    @cached_property
    def _serialized_model(self) -> bytes | str:
        """The serialized model, built on first use so that only profiling pays for the memory."""
        return self._profiled_files.enter_context(self._onnx_model()[0].serialized())

    def _standard_model(self) -> LazyModel:
        return self._model.lazy_onnx()

    def _onnx_model(self) -> tuple[LazyModel, bool]:
        """Returns the model to run, and whether its int8 weights were made unsigned."""
        model = self._standard_model()
        _flush_subnormals(model)
        return model, self._provider == CPU and saturates() and make_weights_unsigned(model)

    def _open(self, content: bytes | str, profile_folder: str | None) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
        options.log_severity_level = 4
        if profile_folder:
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(profile_folder) / "profile")
        provider, providers = self._provider, self._providers()
        with errors_as_unsupported("onnxruntime"), redirect_stdout(io.StringIO()):
            session = onnxruntime.InferenceSession(
                content, options, list(providers.items()), enable_fallback=0
            )
        session.disable_fallback()
        if provider.name not in session.get_providers():
            raise NotImplementedError(
                f"{provider.name} is installed but did not load; check its driver and libraries"
            )
        return session

    def _new_binding(self, session: onnxruntime.InferenceSession) -> onnxruntime.IOBinding:
        binding = session.io_binding()
        for value, buffer in zip(session.get_inputs(), self._inputs, strict=True):
            binding.bind_cpu_input(value.name, buffer)
        self._bind_outputs(session, binding)
        return binding

    def _bind_outputs(self, session: onnxruntime.InferenceSession, binding: onnxruntime.IOBinding) -> None:
        """Binds the outputs, so that the next run allocates them and later ones reuse them."""
        for value in session.get_outputs():
            binding.bind_output(value.name, self._provider.memory, self._provider.device_id)

    def _executed(self, event: Event) -> Executed:
        name, facts = event["name"].removesuffix(_NODE_EVENT), event["args"]
        operator, wanted = facts["op_name"], self._provider
        fell_back = facts["provider"] == CPU.name != wanted.name
        return Executed(
            name=name,
            operator=operator,
            variant=" ".join([operator, *_input_types(event)[:1], *(["nchwc"] if "_nchwc" in name else [])]),
            origin=name,
            fallback=f"{wanted.name} did not take {operator}" if fell_back else None,
            opaque=facts["provider"] != CPU.name and bool(_COMPILED_OPERATOR.search(operator)),
            layout="nchwc" if "_nchwc" in name else "nhwc" if operator in _CHANNELS_LAST else None,
            precision=self._precision(event) if _PRODUCT.search(operator) else None,
        )

    def _precision(self, event: Event) -> str | None:
        """Returns the precision in which a product is computed."""
        operator, on_cpu = event["args"]["op_name"], event["args"]["provider"] == CPU.name
        if _INTEGER_PRODUCT.search(operator):
            return "int8"
        if operator == "MatMulNBits" and on_cpu:
            # A node that the runtime fused from DequantizeLinear and MatMul has the int8 level by default.
            layers = [self._graph.layers[int(tag)] for tag in LAYER_NUMBER_TAG.findall(event["name"])]
            products = [each.attributes_of(MatMul) for each in layers if each.operator == operator]
            if all(product.quantizes_input for product in products):
                return "int8"
        stated = _FLOAT_TYPES.get(next(iter(_input_types(event)), ""))
        return _CPU_FLOATS if stated and on_cpu and _CPU_FLOATS else stated


def _flush_subnormals(model: LazyModel) -> None:
    def flushed(values: Array) -> Array:
        return without_subnormals(values) if values.ndim > 1 else values

    read = model.read
    model.read = lambda tensor: flushed(read(tensor))
    for tensor in model.proto.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and not is_placeholder(tensor):
            values = model.values(tensor)
            if flushed(values) is not values:
                tensor.CopyFrom(onnx.numpy_helper.from_array(flushed(values), tensor.name))


def _profiled_runs(session: onnxruntime.InferenceSession) -> list[list[Event]]:
    """Ends a session's profiling, and returns the events of the main graph's nodes in each run.

    A build with CUPTI lists the card's kernels after their node, which then gets their sum as `kernels_dur`.
    """
    runs: list[list[Event]] = [[]]
    node: Event = {}
    for event in json.loads(Path(session.end_profiling()).read_text("utf-8", "replace"), strict=False):
        if event["name"] == "model_run":
            runs.append([])
        elif event["cat"] == "Node" and event["name"].endswith(_NODE_EVENT):
            if event["args"]["op_name"] in ("If", "Loop", "Scan"):  # its time includes that of its body
                runs[-1] = [inner for inner in runs[-1] if inner["ts"] + inner["dur"] <= event["ts"]]
            runs[-1].append(node := event)
        elif event["cat"] == "Kernel":
            node["kernels_dur"] = node.get("kernels_dur", 0) + event["dur"]
    return runs[:-1]


def _node_seconds(events: Sequence[Event], names: Sequence[str]) -> list[float]:
    """Returns the nodes' times, matched by position, since a provider may renumber them in each session.

    They are matched by name only if the number of nodes differs.
    """
    if len(events) != len(names):
        seconds = {event["name"]: event["dur"] / 1e6 for event in events}
        return [seconds.get(name, 0.0) for name in names]
    return [event["dur"] / 1e6 for event in events]


def _input_types(event: Event) -> list[str]:
    return [name for operand in event["args"].get("input_type_shape", ()) for name in operand]


def _integer_paths(events: Sequence[Event], unsigned: bool) -> list[str]:
    """Returns the operand types of the CPU's integer products, such as u8s8, as `kernels` names them."""
    products = [event for event in events if _INTEGER_PRODUCT.search(event["args"]["op_name"])]
    signed = {
        _input_types(event)[:1] == ["int8"] for event in products if event["args"]["provider"] == CPU.name
    }
    return sorted("s8s8" if is_signed else "u8u8" if unsigned else "u8s8" for is_signed in signed)
