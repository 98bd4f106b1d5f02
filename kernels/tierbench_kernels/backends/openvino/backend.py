"""Compiles each model for latency, and runs it on tensors that are bound once."""

from collections.abc import Sequence
from typing import Any

import openvino as ov

from tierbench_kernels.backend import Call, Capabilities, Format, Options, Request, Step
from tierbench_kernels.backends.layouts import LayoutBackend, Stored, stored_step
from tierbench_kernels.backends.openvino.models import Model, model_for

_PRODUCT_LAYER_TYPES = ("Convolution", "FullyConnected", "MatMul")


class OpenVinoBackend(LayoutBackend):
    name = "openvino"
    capabilities = Capabilities(
        precisions={"gemm": ("fp32", "int8"), "conv": ("fp32", "int8", "binary")},
        algorithms={"int8": ("exact", "quantized")},  # the second rounds past 2^24, and may saturate
    )

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._core = ov.Core()
        self.settings: dict[str, Any] = {
            "PERFORMANCE_HINT": "LATENCY",
            "NUM_STREAMS": 1,
            "INFERENCE_NUM_THREADS": options.threads,
            "ENABLE_CPU_PINNING": False,  # it would pin the caller's thread too
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 wherever the processor has it
        }

    def _prepare(self, request: Request) -> Step:
        problem = request.problem
        (_, form, weight_bytes), compiled = self._compile(request)

        def bind(inputs: Sequence[Stored], output: Stored) -> Call:
            infer_request = compiled.create_infer_request()
            tensors = [ov.Tensor(tensor.values, shared_memory=True) for tensor in (*inputs, output)]
            infer_request.set_input_tensors(dict(enumerate(tensors[:-1])))
            infer_request.set_output_tensor(tensors[-1])
            # This calls the base class's method, since the subclass spends microseconds on dispatching its
            # inputs.
            infer = super(ov.InferRequest, infer_request).infer  # type: ignore[misc]

            def call(kept_alive: object = tensors) -> None:  # the request holds only their addresses
                infer({}, True, False)

            return call

        inputs = [form] * len(problem.inputs)
        return stored_step(
            problem, bind, inputs, Format("fp32"), _kernel_name(compiled), weight_bytes, skips_padding=True
        )

    def _compile(self, request: Request) -> tuple[Model, ov.CompiledModel]:
        model = model_for(request)
        compiled = self._core.compile_model(model.model, "CPU", self.settings)
        # With AMX the plugin wants signed activations, and would spend a quarter of the time converting.
        if model.input.element == "uint8" and _converts_input(compiled):
            model = model_for(request, signed=True)
            compiled = self._core.compile_model(model.model, "CPU", self.settings)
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
