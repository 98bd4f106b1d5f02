"""Runs each graph in a session of its own, on tensors that are bound once."""

from collections.abc import Sequence

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernelError

from tierbench_kernels.backend import Call, Capabilities, Options, Request, Step
from tierbench_kernels.backends.layouts import LayoutBackend, Stored, stored_step
from tierbench_kernels.backends.onnxruntime.blocking import blocked
from tierbench_kernels.backends.onnxruntime.graphs import INPUTS, OUTPUT, graph_for
from tierbench_kernels.backends.peer import on_arm

# Each session has its own thread pool. Spinning this long keeps its threads awake between two calls, and ends
# before another step is timed.
_SPIN_MICROSECONDS = 500


class OnnxRuntimeBackend(LayoutBackend):
    name = "onnxruntime"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # Each algorithm names the activations' type and then the weights'. s8s8 is ONNX Runtime's own
        # choice on Arm, but is slow on x86, where u8s8 is the fastest. That saturates without VNNI.
        int8 = ("s8s8", "u8u8", "u8s8") if on_arm() else ("u8u8", "u8s8", "s8s8")
        self.capabilities = Capabilities(
            precisions={"gemm": ("fp32", "int8"), "conv": ("fp32", "int8")},
            fusions=("scale", "quantize"),
            algorithms={"int8": int8},
        )

    def _prepare(self, request: Request) -> Step:
        problem, graph = request.problem, graph_for(request)
        if graph.nodes[0].op_type == "Conv":
            graph = blocked(graph, problem)
        try:
            session = onnxruntime.InferenceSession(
                graph.serialized(problem), self._session_options(), ["CPUExecutionProvider"]
            )
        except NoKernelError as error:  # 1.23, the last for Python 3.10, has no ConvInteger of signed weights
            raise NotImplementedError(
                f"onnxruntime: {onnxruntime.__version__} has no {graph.nodes[0].op_type} for these types"
            ) from error

        def bind(inputs: Sequence[Stored], output: Stored) -> Call:
            arrays = [tensor.values for tensor in (*inputs, output)]
            *sources, result = map(onnxruntime.OrtValue.ortvalue_from_numpy, arrays)
            binding = session.io_binding()
            for name, source in zip(INPUTS, sources, strict=False):
                binding.bind_ortvalue_input(name, source)
            binding.bind_ortvalue_output(OUTPUT, result)

            def call(kept_alive: object = arrays) -> None:  # the binding holds only their addresses
                session.run_with_iobinding(binding)

            return call

        layout = None if graph.output.layout == "plain" else graph.output.layout
        variant = " ".join(filter(None, (graph.nodes[0].op_type, layout, request.algorithm)))
        weight_bytes = graph.constants["w"].nbytes if problem.weights else 0
        return stored_step(problem, bind, graph.inputs, graph.output, variant, weight_bytes)

    def _session_options(self) -> onnxruntime.SessionOptions:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.options.threads
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
        return options

    def versions(self) -> dict[str, str]:
        return {"onnxruntime": onnxruntime.__version__}
