"""Float networks: right answers in any layout, on any backend, with honest steps."""

import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fake_backend
from onnx_text import run
from small_models import BACKENDS, backend, normal, reference_outputs, saved
from support import shared_file
from tierbench.models.feeds import generated_inputs
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.executor.session import Executor
from tierbench.runtimes.reference import Reference, mismatch

CONSTANTS = {
    "w": (4, 4, 3, 3),
    "grouped": (6, 2, 3, 2),
    "line": (3, 4, 3),
    "dense": (120, 7),
    "rows": (7, 120),
    "last": (6, 3),
    "tall": (2, 3),
    "seven": (7,),
    "vector": (4,),
    "variance": np.float32([1, 2, 3, 4]),
    "channel": (4, 1, 1),
    "picture": (5, 6),
    "two": 2,
    "nil": 0,
    "sides": np.int64([0, 0, 0, 1, 0, 0, 2, 1]),
    "flat": np.int64([2, 4, 30]),
    "other": np.int64([2, 4, 6, 5]),
    "shuffled": np.int64([2, 2, 2, 5, 6]),
    "image": np.int64([2, 4, 5, 6]),
    "spatial": np.int64([2, 3]),
}
CONV = "a = Conv<pads=[1,1,1,1]>(x, w, vector)"


def small(folder, body, outputs="float[] y", **options):
    return saved(folder, f"(float[2,4,5,6] x) => ({outputs}) {{ {body} }}", **options, **CONSTANTS)


def assert_close(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert (output.shape, output.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(output, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())


def check(name, spec):
    """Twice over, on other inputs, and with a repeated run that must leave its inputs loaded."""
    session = Executor(backend(name), spec.graph())
    for seed in (1, 2):
        x = normal(2, 4, 5, 6, seed=seed)
        session.load([x])
        session.compute()
        session.compute()
        assert_close(session.fetch(), run(onnx.load(spec.model), x=x))
    return session


def kinds(session):
    return " ".join(step.kind for step in session.facts.steps)


every_layer = pytest.mark.parametrize(
    "body",
    [
        "b = BatchNormalization<epsilon=0.1>(a, vector, vector, vector, variance) c = Add(b, x) y = Relu(c)",
        "b = Sub(channel, a) c = Div(b, two) y = Clip(c, nil, two)",
        "b = Relu(a) c = Mul(b, channel) y = Sub(c, two)",
        "y = Conv<group=2, strides=[2,1], dilations=[1,2], pads=[1,0,0,2]>(a, grouped)",
        "b = Pad(a, sides) y = Conv<strides=[2,2], pads=[1,0,0,0]>(b, w)",
        "b = Reshape(a, flat) y = Conv<pads=[1,0]>(b, line)",
        "b = Reshape(a, other) y = Conv(b, w)",
        "b = Flatten(a) y = Gemm<alpha=0.5, beta=2.0>(b, dense, seven)",
        "b = Flatten(a) c = MatMul(b, dense) d = Gemm<alpha=-3.0>(b, dense, c) y = Relu(d)",
        "b = Flatten(a) y = Gemm<transB=1>(b, rows)",
        "b = Flatten(a) y = Gemm<transA=1>(b, tall)",
        "y = MatMul(a, last)",
        "b = Reshape(a, shuffled) c = Transpose<perm=[0,2,1,3,4]>(b) d = Reshape(c, image) y = Conv(d, w)",
        "y = MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(a)",
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)",
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a)",
        "y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1>(a)",
        "b = ReduceMean<keepdims=0>(a, spatial) y = Mul(b, vector)",
        "b = GlobalAveragePool(a) c = Sigmoid(b) y = Mul(a, c)",
        "b = Add(a, picture) c = Tanh(b) y = Max(channel, c)",
        "y = LRN<size=3, alpha=0.1, bias=2.0>(a)",
        "y = Softmax<axis=1>(a)",
        "y = Softmax(a)",
        "y = Concat<axis=1>(a, x, a)",
        "y = Concat<axis=-1>(x, a)",
        "y = Identity(x)",
    ],
)


@pytest.mark.parametrize("name", BACKENDS)
@every_layer
def test_layers_match_onnx_runtime(tmp_path, body, name):
    check(name, small(tmp_path, f"{CONV} {body}"))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@every_layer
def test_layers_in_16_bits_need_no_more_steps_and_match_the_reference(tmp_path, body, precision):
    own = small(tmp_path, f"{CONV} {body}")
    spec, inputs = replace(own, retyped=precision), [normal(2, 4, 5, 6)]
    session = Executor(backend("native"), spec.graph())
    assert mismatch(session.run(inputs), Reference(spec, 0, precision).expected(inputs)) is None
    assert session.check_steps() is None
    wide = Executor(backend("native"), own.graph())
    assert [(step.name, 2 * step.written_bytes) for step in session.facts.steps] == [
        (step.name, step.written_bytes) for step in wide.facts.steps
    ]


def test_an_old_softmax_spans_all_later_axes(tmp_path):
    check("native", small(tmp_path, f"{CONV} y = Softmax<axis=2>(a)", opset=11))


NODES = [
    "Conv<pads=[1,1,1,1]>({}, w)",
    "Relu({})",
    "Add({}, {})",
    "Sub({}, {})",
    "Mul({}, channel)",
    "Add({}, vector)",
    "Tanh({})",
    "Identity({})",
    "Transpose<perm=[0,2,3,1]>({})",
    "Transpose<perm=[3,1,0,2]>({})",
    "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({})",
    "Softmax<axis=2>({})",
]


@given(
    st.lists(
        st.tuples(st.sampled_from(NODES), st.integers(0, 1), st.integers(0, 4)), min_size=3, max_size=14
    ),
    st.sampled_from(BACKENDS),
)
def test_random_graphs_match_onnx_runtime(tmp_path_factory, nodes, name):
    """All axes are equally long, so that taking one for another would show only in the values."""
    names, body = ["x"], ""
    for template, *ages in nodes:
        body += f" t{len(names)} = " + template.format(*(names[-1 - age % len(names)] for age in ages))
        names.append(f"t{len(names)}")
    text = f"(float[4,4,4,4] x) => (float[] {names[-1]}, float[] t2) {{ {body} }}"
    spec = saved(tmp_path_factory.mktemp("graph"), text, **CONSTANTS | {"w": normal(4, 4, 3, 3) / 6})
    x = normal(4, 4, 4, 4)
    assert_close(Executor(backend(name), spec.graph()).run([x]), run(onnx.load(spec.model), x=x))


@pytest.mark.parametrize(
    "spec",
    [
        *map(ModelSpec, ("resnet18", "mobilenet-v1", "googlenet")),
        ModelSpec("mobilenet-v2", batch=2),
        ModelSpec("mlp", batch=3),
    ],
    ids=lambda spec: spec.model,
)
def test_built_in_networks_match_onnx_runtime(spec):
    inputs, session = generated_inputs(spec), Executor(backend("native"), spec.graph(), seed=5)
    assert_close(session.run(inputs), reference_outputs(spec, 5, inputs))
    assert [step.name for step in session.facts.steps] == [step.name for step in session.plan.steps]
    assert not any(step.fallback for step in session.facts.steps)


@pytest.mark.parametrize("name", ["native", "numpy", "cython", "torch"])
def test_a_tensorflow_export_runs_on_real_backends_without_transposing(name):
    if name == "torch":
        pytest.importorskip("torch")
    spec = ModelSpec(str(shared_file("models/mlperf_tiny/pretrainedResnet.onnx")), batch=2)
    inputs, session = generated_inputs(spec), Executor(backend(name), spec.graph())
    assert_close(session.run(inputs), reference_outputs(spec, 0, inputs))
    assert all(launch.problem.kind != "transpose" for launch in session.plan.program.launches)


CHAIN = f"""{CONV} b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, w) d = Add(c, b) e = Add(d, picture)
    f = MaxPool<kernel_shape=[1,1]>(e)"""
HEAD = "h = Flatten(g) y = MatMul(h, dense)"


def test_supported_steps_chain_without_transfers_or_allocations(tmp_path):
    session = check("private", small(tmp_path, f"{CHAIN} g = Identity(f) {HEAD}"))
    assert kinds(session) == "conv conv elementwise pool gemm"
    device = session._backend
    device.transfers = device.allocations = 0
    session.compute()
    assert (device.transfers, device.allocations) == (0, 0)
    session.run([normal(2, 4, 5, 6)])
    assert (device.transfers, device.allocations) == (2, 0)  # the input and the output, but not `picture`


def test_a_missing_kernel_runs_on_native_between_timed_transfers(tmp_path):
    session = check("private", small(tmp_path, f"{CHAIN} g = LRN<size=3>(f) {HEAD}"))
    assert kinds(session) == "conv conv elementwise pool transfer norm transfer gemm"
    assert [step.fallback for step in session.facts.steps if step.fallback] == ["no fp32 norm kernel"]
    seconds = session.profile()
    assert seconds[4] == seconds[6] == fake_backend.TRANSFER_SECONDS
    assert seconds[0] == fake_backend.expected_seconds(session.plan.steps[0].work[0].problem)
    assert session.facts.steps[4].read_bytes == 4 * 240


def test_a_backend_without_fusions_gets_its_epilogue_as_steps(tmp_path):
    session = check("numpy", small(tmp_path, f"{CONV} b = Relu(a) y = GlobalMaxPool(b)"))
    assert [(step.name, bool(step.fallback)) for step in session.facts.steps] == [
        ("a", False),
        ("a:epilogue", True),
        ("b", True),
        ("y", True),
    ]


def test_a_shape_that_the_backend_refuses_runs_on_native(tmp_path, monkeypatch):
    def refuse(self, request):
        raise NotImplementedError("too odd")

    monkeypatch.setattr(fake_backend.Private, "_prepare", refuse)
    session = check("private", small(tmp_path, f"{CONV} y = GlobalMaxPool(a)"))
    assert [step.fallback for step in session.facts.steps] == ["too odd"] * 2


def test_step_facts_are_those_of_the_prepared_kernel(tmp_path):
    session = check("private", small(tmp_path, f"{CONV} b = Add(a, x) y = Relu(b)"))
    step = session.facts.steps[0]
    assert (step.layers, step.variant, step.executed_ops) == (("a", "b", "y"), "formula", 2 * 240 * 36)
    assert (step.weight_bytes, step.read_bytes, step.written_bytes) == (4 * 144, 8 * 240, 4 * 240)


def test_buffers_are_reused_and_a_run_allocates_nothing():
    spec = ModelSpec("resnet18", retyped="int8")
    session = Executor(backend("native"), spec.graph())
    written = [action.output.tensor for action in session._actions]
    assert len({tensor.ctypes.data for tensor in written}) <= 4 < 30 <= len(written)
    session.load(generated_inputs(spec))
    tracemalloc.start()
    session.compute()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1000


def test_check_steps_names_the_step_that_is_wrong(tmp_path):
    session = check("native", small(tmp_path, f"{CHAIN} g = Identity(f) {HEAD}"))
    assert session.check_steps() is None
    second = session._actions[1]
    session._calls[1] = lambda: second.output.tensor.fill(1)
    assert session.check_steps().startswith("c (fp32 conv ")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Sin(a)", "no sin kernel"),
        ("m = ReduceMax<keepdims=0>(x) y = Pad(a, sides, m)", "no kernel for this form of Pad"),
        ("y = Conv(a, x)", "its weights are not constant"),
    ],
)
def test_what_no_backend_has_runs_in_onnx_runtime(tmp_path, body, reason):
    session = check("native", small(tmp_path, f"{CONV} {body}"))
    (fallback,) = (step.fallback for step in session.facts.steps if step.fallback)
    assert fallback.endswith(reason)


def test_an_input_of_another_shape_is_not_broadcast(tmp_path):
    session = Executor(backend("native"), small(tmp_path, f"{CONV} y = Relu(a)").graph())
    with pytest.raises(ValueError, match=r"'x' must have the shape \(2, 4, 5, 6\)"):
        session.load([normal(1, 4, 5, 6)])
