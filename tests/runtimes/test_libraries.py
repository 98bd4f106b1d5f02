"""Whole networks in ONNX Runtime and OpenVINO."""

import importlib.util

import onnxruntime
import pytest

from onnx_text import model
from saved_specs import drawn, residual_network, saved
from support import shared_file
from tierbench.errors import InputError
from tierbench.models.feeds import generated_inputs
from tierbench.models.spec import ModelSpec
from tierbench.runtimes import Executed, Model
from tierbench.runtimes.attribution import attribute
from tierbench.runtimes.onnx_models import saturates
from tierbench.runtimes.onnxruntime import session as runtime
from tierbench.runtimes.onnxruntime.providers import CPU, choose_provider
from tierbench.runtimes.reference import Reference, mismatch
from tierbench_kernels.backend import Options

CUDA = "CUDAExecutionProvider"
QDQ = "models/made/inverted_residual_qdq_int8.onnx"


@pytest.fixture(params=["onnxruntime", "openvino"])
def opened(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    library = importlib.import_module(f"tierbench.runtimes.{request.param}")
    return lambda spec: library.create(Options()).open(Model(spec))


@pytest.fixture
def with_cuda(monkeypatch):
    names = ["TensorrtExecutionProvider", CUDA, "CoreMLExecutionProvider", CPU.name]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: names)


def verdict(session, spec, seed=1):
    inputs = generated_inputs(spec, seed)
    return mismatch(session.run(inputs), Reference(spec).expected(inputs))


def assert_right_with_each_layer_in_one_step(session, spec):
    assert verdict(session, spec) is None
    done = [layer for step in session.facts.steps for layer in step.layers]
    assert sorted(done) == sorted(layer.name for layer in spec.graph().layers)
    seconds = session.profile()
    assert len(seconds) == len(session.facts.steps) and min(seconds) >= 0


@pytest.mark.parametrize("retyped", [None, "int8"])
def test_a_small_network(opened, tmp_path, retyped):
    spec = saved(residual_network(1), tmp_path, batch=3, retyped=retyped)
    session = opened(spec)
    assert_right_with_each_layer_in_one_step(session, spec)
    assert ("8" in session.facts.variant) == bool(retyped)
    steps = {step.name: step for step in session.facts.steps}
    assert (steps["c1"].kind, steps["c1"].layers) == ("conv", ("c1", "n1", "r1"))
    assert all(step.kind in ("conversion", "view") for step in steps.values() if not step.layers)
    assert not any(step.fallback for step in steps.values())


@pytest.mark.parametrize(
    "name", ["qonnx_zoo/TFC_1W2A", "made/lstm_bidir_2layer", "made/conv1d", "mlperf_tiny/pretrainedResnet"]
)
def test_real_files(opened, name):
    spec = ModelSpec(str(shared_file(f"models/{name}.onnx")), batch=2)
    assert_right_with_each_layer_in_one_step(opened(spec), spec)


@pytest.mark.parametrize("name", ["qonnx_zoo/TFC_1W1A", "made/lstm_bidir_2layer"])
def test_each_product_is_in_order_in_a_step_that_multiplies(opened, name):
    spec = ModelSpec(str(shared_file(f"models/{name}.onnx")))
    products = [layer.name for layer in spec.graph().layers if layer.macs]
    words = ("Gemm", "MatMul", "FullyConnected", "LSTM", "RNNSeq")
    steps = [step for step in opened(spec).facts.steps if any(word in step.variant for word in words)]
    assert [step.name for step in steps] == products


@pytest.mark.parametrize(
    ("name", "said"),
    [
        (
            "fashion-mlp-64-binary",
            [
                "1 of its 1 ternary-int8 products ran in fp32, 91% of the MACs",
                "2 of its 2 binary products ran in fp32, 9% of the MACs",
            ],
        ),
        ("fashion-mlp-64-int8", []),
        ("fashion-mlp-64-fp32", []),
    ],
)
def test_quantized_products_that_run_in_floats_are_owned_up_to(opened, name, said):
    assert [note for note in opened(ModelSpec(name)).facts.notes if "ran in" in note] == said


def test_a_transformer(opened):
    spec = ModelSpec(str(shared_file("models/made/transformer_dynamic.onnx")), inputs=(("x", (2, 9, 96)),))
    assert_right_with_each_layer_in_one_step(opened(spec), spec)


def test_inputs_stay_loaded_through_many_profiles(opened, tmp_path):
    spec = saved(residual_network(), tmp_path)
    session, inputs = opened(spec), generated_inputs(spec, 5)
    expected = Reference(spec).expected(inputs)
    session.load(inputs)
    inputs[0][...] = 0
    profiles = [seconds for _ in range(4) for seconds in (session.profile(), *session.profiles())]
    assert all(len(seconds) == len(session.facts.steps) and sum(seconds) > 0 for seconds in profiles)
    session.compute()
    assert mismatch(session.fetch(), expected) is None


def test_an_output_whose_shape_depends_on_the_data(opened, tmp_path):
    spec = saved(model("(float[1,40] x) => (int64[2,n] y) { r = Relu(x) y = NonZero(r) }"), tmp_path)
    session = opened(spec)
    for seed in range(3):
        inputs = [drawn(1, 40, seed=seed)]
        assert mismatch(session.run(inputs), Reference(spec).expected(inputs)) is None


def test_an_unknown_operator_is_refused_by_name_in_one_line(opened, tmp_path):
    spec = saved(model("(float[1,4] x) => (float[1,4] y) { r = Relu(x) y = custom.Mystery(r) }"), tmp_path)
    with pytest.raises(NotImplementedError, match=r"^[^\n@]*Mystery[^\n@]*$"):
        opened(spec)


def test_a_branch_that_data_chooses_is_one_step(tmp_path):
    text = """(float[1,4] x, float level) => (float[1,4] y) {
        r = Relu(x)
        flag = IsNaN(level)
        y = If(flag) <then_branch = a () => (float[1,4] p) { p = Neg(r) },
                      else_branch = b () => (float[1,4] q) { q = Exp(r) }>
    }"""
    spec = saved(model(text), tmp_path)
    session = runtime.OnnxRuntimeSession(Options(), Model(spec))
    assert_right_with_each_layer_in_one_step(session, spec)
    assert sorted(step.variant.split()[0] for step in session.facts.steps) == ["If", "IsNaN", "Relu"]


@pytest.mark.parametrize(
    "name", [QDQ, "models/mlperf_tiny/kws_ref_model.onnx", "models/mlperf_tiny/ad01_int8.onnx"]
)
def test_onnxruntime_takes_the_exact_int8_path(name):
    spec = ModelSpec(str(shared_file(name)))
    session = runtime.OnnxRuntimeSession(Options(), Model(spec))
    assert verdict(session, spec) is None
    assert ("u8u8" in session.facts.variant) == saturates()


def test_the_saturating_path_is_refused(monkeypatch):
    if not saturates():
        pytest.skip("hardware: nothing saturates on this processor")
    monkeypatch.setattr(runtime, "saturates", lambda: False)
    spec = ModelSpec(str(shared_file(QDQ)))
    assert "is off by" in verdict(runtime.OnnxRuntimeSession(Options(), Model(spec)), spec)


@pytest.mark.parametrize("text", ["tensorrt", "TensorRT", "trt", "TensorrtExecutionProvider", " tensor-rt "])
def test_provider_names_are_forgiving(with_cuda, text):
    assert choose_provider(text).name == "TensorrtExecutionProvider"


def test_provider_options(with_cuda):
    provider = choose_provider("cuda:device_id=1, prefer_nhwc=1")
    assert dict(provider.options) == {"device_id": "1", "prefer_nhwc": "1"}
    assert (provider.memory, provider.device_id, choose_provider("coreml").memory) == ("cuda", 1, "cpu")
    for text in ("cuda:1", "cuda:device_id=first"):
        with pytest.raises(InputError, match="device_id=1"):
            choose_provider(text)
    with pytest.raises(InputError, match=r"'qnn'.* has only coreml, cpu, cuda, tensorrt"):
        choose_provider("qnn")


def test_a_provider_that_does_not_load_gives_no_cpu_figure(with_cuda, monkeypatch, tmp_path):
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda m, o, _, **__: real(m, o, [CPU.name]))
    with pytest.raises(NotImplementedError, match=f"{CUDA} is installed but did not load"):
        runtime.OnnxRuntimeSession(Options(), Model(saved(residual_network(), tmp_path), 0, "cuda"))


@pytest.mark.parametrize("taken", [("Conv",), ()])
def test_nodes_that_fell_back_are_recorded(with_cuda, monkeypatch, tmp_path, taken):
    """The CPU stands in for a provider, and its profile is relabelled as that provider's would be."""
    real, read = onnxruntime.InferenceSession, runtime._profiled_runs

    def pretend(content, options, *_, **__):
        session = real(content, options, [CPU.name])
        session.get_providers = lambda: ["CoreMLExecutionProvider", CPU.name]
        return session

    def relabelled(session):
        runs = read(session)
        for event in runs[0]:
            if event["args"]["op_name"].endswith(taken):
                event["args"]["provider"] = "CoreMLExecutionProvider"
        return runs

    monkeypatch.setattr(onnxruntime, "InferenceSession", pretend)
    monkeypatch.setattr(runtime, "_profiled_runs", relabelled)
    arguments = Options(), Model(saved(residual_network(), tmp_path), 0, "coreml")
    if not taken:
        with pytest.raises(NotImplementedError, match="takes none of the model's nodes"):
            runtime.OnnxRuntimeSession(*arguments)
        return
    facts = runtime.OnnxRuntimeSession(*arguments).facts
    fallbacks = {step.name: step.fallback for step in facts.steps}
    assert facts.device == "coreml" and fallbacks["c1"] is None
    assert fallbacks["pool"] == "CoreMLExecutionProvider did not take MaxPool"


def test_a_providers_compiled_part_takes_the_layers_that_no_node_names(tmp_path):
    graph = saved(residual_network(), tmp_path).graph()
    nodes = [
        Executed("TRTKernel_0", "TRTKernel_graph_0", "compiled", "", opaque=True),
        Executed("Memcpy", "MemcpyToHost", "copy", ""),
        Executed("pool@6@", "MaxPool", "MaxPool", "pool@6@", "not taken"),
        Executed("TRTKernel_1", "TRTKernel_graph_1", "compiled", "", opaque=True),
    ]
    steps = attribute(graph, nodes).steps
    assert [(step.kind, " ".join(step.layers)) for step in steps] == [
        ("conv", "c1 n1 r1 c2 sum r2"),
        ("transfer", ""),
        ("pool", "pool"),
        ("gemm", "flat dense y"),
    ]
