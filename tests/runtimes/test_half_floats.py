"""Whole networks in bf16 and fp16, in OpenVINO and in PyTorch on the CPU."""

import platform

import numpy as np
import pytest

import tierbench
from onnx_text import model
from operator_samples import SAMPLES, sample
from saved_specs import drawn, residual_network, saved
from tierbench.models.feeds import generated_inputs, other_inputs
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.executor.session import Executor
from tierbench.runtimes.reference import FP32_ERROR, Expected, Reference, mismatch
from tierbench.runtimes.registry import open_backend, open_session
from tierbench_kernels.precision import ELEMENTS

LIBRARIES = ["openvino", "torch"]
QUICK = {"threads": [1], "budget_seconds": 0.05}


def backend(name):
    pytest.importorskip(name)
    return open_backend(name)


def verdict(session, spec):
    inputs = generated_inputs(spec, 1)
    session.run(other_inputs(spec, inputs))
    return mismatch(session.run(inputs), Reference(spec).expected(inputs), floats=session.facts.floats)


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_network_passes_in_16_bits_and_fails_without_one_of_its_layers(tmp_path, name, precision):
    library, spec = backend(name), saved(residual_network(), tmp_path, batch=3, retyped=precision)
    session = open_session(library, spec)
    is_widened = name == "openvino" and precision not in library.capabilities.precisions["conv"]
    computed = "fp32" if is_widened else precision
    assert verdict(session, spec) is None
    assert {step.precision for step in session.facts.steps if step.kind == "conv"} == {computed}
    assert len(session.profile()) == len(session.facts.steps)

    inputs = generated_inputs(spec)
    assert is_widened or mismatch(session.run(inputs), Reference(spec).expected(inputs))
    for dropped in ("r1", "sum", "y"):  # the first norm moves the output by 2%, which bf16 is allowed
        broken = residual_network()
        node = next(each for each in broken.graph.node if each.output[0] == dropped)
        node.op_type, node.input[:] = "Identity", node.input[:1]
        assert verdict(
            open_session(library, saved(broken, tmp_path, dropped, batch=3, retyped=precision)), spec
        )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="hardware: it holds oneDNN to AVX2")
def test_openvino_s_record_says_fp32_where_the_processor_lacks_bf16(tmp_path, monkeypatch):
    backend("openvino")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    path = saved(residual_network(1), tmp_path).model
    plain, narrow = tierbench.network(path, (path, "bf16"), backends=["openvino"], **QUICK).records
    assert (narrow.status, narrow.precision, narrow.model_precision) == ("ok", "fp32", "bf16")
    assert any("bf16 products ran in fp32" in note for note in narrow.notes)
    assert narrow.weight_bytes == plain.weight_bytes
    assert not any("--precision" in note for note in plain.notes)


def test_openvino_is_held_to_fp32_and_says_so_where_its_default_is_narrower(tmp_path):
    library, spec = backend("openvino"), saved(residual_network(1), tmp_path)
    session = open_session(library, spec)
    assert session.facts.floats is None and verdict(session, spec) is None
    said = [note for note in session.facts.notes if f"--precision {library.default_floats}" in note]
    assert len(said) == (library.default_floats != "fp32")


def test_torch_records_a_file_in_each_float_type_and_checks_it_against_the_reference(tmp_path):
    backend("torch")
    path = saved(residual_network(1), tmp_path).model
    results = tierbench.network(path, precisions=["fp32", "bf16"], backends=["torch"], **QUICK)
    assert [(r.status, r.precision, r.variant) for r in results.records] == [
        ("ok", precision, "packed, channels last") for precision in ("fp32", "bf16")
    ]
    assert all(record.bound_seconds for record in results.records)


def test_torch_fuses_into_packed_operators(tmp_path):
    text = """(float[1,8,9,9] x) => (float[1,4] y) {
        a = Conv<pads=[0,1,2,1]>(x, w) b = Clip(a, low, high)
        c = Conv<pads=[1,1,1,1]>(b, w) d = Add(c, b) e = Relu(d)
        f = Flatten(e) y = MatMul(f, dense)
    }"""
    weights = {"w": drawn(8, 8, 3, 3), "dense": drawn(648, 4), "low": drawn() * 0, "high": drawn() * 0 + 6}
    spec = saved(model(text, **weights), tmp_path)
    session = open_session(backend("torch"), spec)
    assert verdict(session, spec) is None
    first, second, *_, last = (step.variant for step in session.facts.steps)
    assert (first, second) == ("onednn conv-hardtanh", "onednn conv-add-relu")
    assert last in ("mkl linear", "onednn linear")


@pytest.mark.parametrize(
    "body", [body for body in SAMPLES if any(op in body for op in ("Conv", "Gemm", "MatMul"))]
)
def test_every_product_on_torch_s_cpu_operators_agrees_with_the_reference(tmp_path, body):
    spec = saved(sample(body), tmp_path)
    assert verdict(open_session(backend("torch"), spec), spec) is None


@pytest.mark.parametrize("retyped", [None, "fp32"])
def test_torch_leaves_a_quantized_model_to_the_executor(retyped):
    assert isinstance(
        open_session(backend("torch"), ModelSpec("fashion-mlp-64-int8", retyped=retyped)), Executor
    )


def test_torch_fuses_a_residual_that_no_relu_follows(tmp_path):
    text = "(float[1,8,9,9] x) => (float[1,8,9,9] y) { a = Conv<pads=[1,1,1,1]>(x, w) y = Add(a, x) }"
    spec = saved(model(text, w=drawn(8, 8, 3, 3)), tmp_path)
    session = open_session(backend("torch"), spec)
    assert verdict(session, spec) is None
    assert [step.variant for step in session.facts.steps] == ["onednn conv-add"]


def test_an_output_of_type_bf16_gets_the_tolerance_of_bf16():
    values = np.linspace(-1, 1, 9, dtype=np.float32)
    expected = [Expected("y", values, np.array(FP32_ERROR))]
    near, far = ((values * factor).astype(ELEMENTS["bf16"].dtype) for factor in (1.04, 1.2))
    assert mismatch([near], expected, floats="bf16") is None and mismatch([far], expected, floats="bf16")
