"""Compiles each model for latency, and runs it on tensors that are bound once."""

import os
from collections.abc import Sequence
from typing import Any

import openvino as ov

from tierbench_kernels.backend import Call, Capabilities, Options, Request, Step
from tierbench_kernels.backends.layouts import LayoutBackend, Stored, stored_step
from tierbench_kernels.backends.openvino.models import FLOAT_TYPES, Model, model_for, shared_tensor
from tierbench_kernels.backends.peer import fp16_algorithms, on_arm
from tierbench_kernels.precision import HALF_FLOATS

_PRODUCT_LAYER_TYPES = ("Convolution", "FullyConnected", "MatMul")
_SETS_WITHOUT_HALF_FLOATS = ("SSE41", "AVX", "AVX2", "AVX2_VNNI")
_PRECISION_HINT = "INFERENCE_PRECISION_HINT"


class OpenVinoBackend(LayoutBackend):
    name = "openvino"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._core = ov.Core()
        # Left to itself, it runs an fp32 model in bf16 on some x86 processors, and in fp16 on Arm.
        default_type = self._core.get_property("CPU", _PRECISION_HINT)
        floats = ("fp32", *filter(self._computes_in, HALF_FLOATS))
        self.default_floats = next((name for name in floats if FLOAT_TYPES[name] == default_type), "fp32")
        self.capabilities = Capabilities(
            precisions={"gemm": (*floats, "int8"), "conv": (*floats, "int8", "binary")},
            # `quantized` rounds past 2^24, and may saturate.
            algorithms={"int8": ("exact", "quantized"), **fp16_algorithms()},
        )

    def settings(self, floats: str = "fp32") -> dict[str, Any]:
        """Returns the properties that compile a model for latency, with its floats in this type."""
        return {
            "PERFORMANCE_HINT": "LATENCY",
            "NUM_STREAMS": 1,
            "INFERENCE_NUM_THREADS": self.options.threads,
            "ENABLE_HYPER_THREADING": True,  # or it would use fewer threads than it was given
            "ENABLE_CPU_PINNING": False,  # it would pin the caller's thread too
            _PRECISION_HINT: FLOAT_TYPES[floats],
        }

    def _computes_in(self, floats: str) -> bool:
        """Whether the plugin accepts this type as a hint. It ignores one that the processor lacks."""
        # It overlooks a limit on oneDNN's instruction sets, and then finds no kernel for a layer.
        limit = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", ""))
        if limit.upper() in _SETS_WITHOUT_HALF_FLOATS and not on_arm():
            return False
        self._core.set_property("CPU", {_PRECISION_HINT: FLOAT_TYPES[floats]})
        return bool(self._core.get_property("CPU", _PRECISION_HINT) == FLOAT_TYPES[floats])

    def _prepare(self, request: Request) -> Step:
        problem = request.problem
        (_, form, output_form, weight_bytes), compiled = self._compile(request)

        def bind(inputs: Sequence[Stored], output: Stored) -> Call:
            infer_request = compiled.create_infer_request()
            tensors = [shared_tensor(tensor.values) for tensor in (*inputs, output)]
            infer_request.set_input_tensors(dict(enumerate(tensors[:-1])))
            infer_request.set_output_tensor(tensors[-1])
            # This calls the base class's method, since the subclass spends microseconds on dispatching its
            # inputs.
            infer = super(ov.InferRequest, infer_request).infer  # type: ignore[misc]

            def call(kept_alive: object = tensors) -> None:  # the request holds only their addresses
                infer({}, True, False)

            return call

        inputs = [form] * len(problem.inputs)
        return stored_step(problem, bind, inputs, output_form, _kernel_name(compiled), weight_bytes)

    def _compile(self, request: Request) -> tuple[Model, ov.CompiledModel]:
        model = model_for(request)
        settings = self.settings(model.output.element)
        compiled = self._core.compile_model(model.model, "CPU", settings)
        # With AMX the plugin wants signed activations, and would spend a quarter of the time converting.
        if model.input.element == "uint8" and _converts_input(compiled):
            model = model_for(request, signed=True)
            compiled = self._core.compile_model(model.model, "CPU", settings)
        return model, compiled

    def versions(self) -> dict[str, str]:
        return {"openvino": ov.get_version().partition("-")[0]}


def _converts_input(compiled: ov.CompiledModel) -> bool:
    nodes = compiled.get_runtime_model().get_ordered_ops()
    return any(node.get_rt_info()["layerType"].astype(str) in ("Subgraph", "FakeQuantize") for node in nodes)


def _kernel_name(compiled: ov.CompiledModel) -> str:
    """Returns the plugin's name for the kernel that it chose, such as brgconv_avx512_f32."""
    nodes = [node.get_rt_info() for node in compiled.get_runtime_model().get_ordered_ops()]
    products = [
        node for node in nodes if any(name in node["layerType"].astype(str) for name in _PRODUCT_LAYER_TYPES)
    ]
    return " ".join(node["primitiveType"].astype(str) for node in products) or "elementwise"
