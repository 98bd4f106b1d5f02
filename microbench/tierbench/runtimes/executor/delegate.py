"""Runs the nodes that no kernel takes in ONNX Runtime, on the executor's own buffers."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnxruntime

from tierbench.graph import Graph, Weights
from tierbench.models.onnx.editing import errors_as_unsupported
from tierbench.plan.launches import Crossing, Delegated
from tierbench.runtimes.executor.model_types import copy_as
from tierbench_kernels.backend import Call, Options
from tierbench_kernels.precision import Array


class Delegate:
    """One delegated step. Raises NotImplementedError if ONNX Runtime lacks one of its operators too."""

    def __init__(self, step: Delegated, graph: Graph, weights: Weights, options: Options) -> None:
        assert graph.subgraphs
        self.step = step
        inputs, outputs = ([each.value.name for each in side] for side in (step.inputs, step.outputs))
        try:
            with (
                errors_as_unsupported("ONNX Runtime"),
                graph.subgraphs.extract(weights, inputs, [*step.unsized, *outputs]) as model,
            ):
                self._session = onnxruntime.InferenceSession(
                    model, _session_options(options), ["CPUExecutionProvider"], enable_fallback=0
                )
        except NotImplementedError as error:
            named = (
                each for each in step.layers if each.name in step.reasons and each.operator in str(error)
            )
            layer = next(named, step.lead)
            reason = step.reasons.get(layer.name, "no kernel runs it")
            raise NotImplementedError(
                f"cannot run {layer.operator} {layer.name!r}: {reason}, and {error}"
            ) from None
        self._binding = self._session.io_binding()
        self._copies_in: list[Call] = []
        self._copies_out: list[Call] = []

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Call:
        """Binds the buffers. One that is not in the model's type gets a copy that is."""
        for name in self.step.unsized:
            self._binding.bind_output(name)
        for crossing, held in zip(self.step.inputs, inputs, strict=True):
            name, own = crossing.value.name, _in_model_type(crossing, held)
            self._binding.bind_input(name, "cpu", 0, own.dtype, own.shape, own.ctypes.data)
            if own is not held:
                self._copies_in.append(partial(copy_as, name, held, own))
        for crossing, held in zip(self.step.outputs, outputs, strict=True):
            name, own = crossing.value.name, _in_model_type(crossing, held)
            self._binding.bind_output(name, "cpu", 0, own.dtype, own.shape, own.ctypes.data)
            if own is not held:
                self._copies_out.append(partial(copy_as, name, own, held))
        return self._run

    def unsized_outputs(self) -> dict[str, Array]:
        """Returns the last run's outputs that ONNX Runtime allocated, which were bound first."""
        values = zip(self.step.unsized, self._binding.get_outputs(), strict=False)
        return {name: np.array(value.numpy()) for name, value in values}

    def _run(self) -> None:
        for copy in self._copies_in:
            copy()
        for name in self.step.unsized:  # otherwise it must have the shape of the last run
            self._binding.bind_output(name)
        try:
            self._session.run_with_iobinding(self._binding)
        except Exception:  # ONNX Runtime's errors have no other base class
            with errors_as_unsupported("ONNX Runtime"):
                raise
        for copy in self._copies_out:
            copy()


def _in_model_type(crossing: Crossing, held: Array) -> Array:
    dtype = np.dtype(crossing.value.dtype)
    return held if held.dtype == dtype else np.empty(held.shape, dtype)


def _session_options(options: Options) -> onnxruntime.SessionOptions:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.intra_op_num_threads = options.threads
    # Its threads share CPUs with the backend's, which run next.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if options.cpus and 1 < options.threads <= len(options.cpus):
        others = ";".join(str(cpu + 1) for cpu in options.cpus[1 : options.threads])  # it counts from 1
        settings.add_session_config_entry("session.intra_op_thread_affinities", others)
    # Its fused integer kernels round otherwise than the nodes do, and saturate on some CPUs.
    settings.add_session_config_entry("session.disable_quant_qdq", "1")
    return settings
