"""What a library's record says of its check and of its arithmetic."""

import platform
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import tierbench
from onnx_text import model
from saved_specs import drawn, saved
from tierbench.models.feeds import generated_inputs
from tierbench.runtimes.reference import Reference, mismatch

LIBRARIES = [name for name in ("onnxruntime", "openvino") if find_spec(name)]
CODES = np.random.default_rng(0).integers(-8, 8, (256, 128))
NOISY = """(float[1,64] x) => (float[1,64] y, float[1,64] m) {
    m = MatMul(x, w) e = RandomNormalLike(m) y = Add(m, e)
}"""


def weight_only():
    text = """(float[4,256] x) => (float[4,128] y) {
        f = DequantizeLinear<axis=0, block_size=32>(w, s) y = MatMul(x, f)
    }"""
    proto = model(text, opset=21, s=np.full((8, 128), 0.01, np.float32))
    proto.graph.initializer.append(
        onnx.helper.make_tensor("w", onnx.TensorProto.INT4, CODES.shape, CODES.flat)
    )
    proto.ir_version = 10
    return proto


def packed(level):
    text = f"""(float[4,256] x) => (float[4,128] y) {{
        y = com.microsoft.MatMulNBits<K=256, N=128, bits=4, block_size=32, accuracy_level={level}>(x, w, s)
    }}"""
    w = np.random.default_rng(0).integers(0, 256, (128, 8, 16), np.uint8)
    return model(text, w=w, s=np.full(128 * 8, 0.01, np.float32))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    protos = {
        "noisy": model(NOISY, w=drawn(64, 64)),
        "picks": model(
            "(float[1,32,16] x, int64[1,8,2] i) => (float[1,8,16] y) { e = GatherND(x, i) y = MatMul(e, w) }",
            w=drawn(16, 16),
        ),
        "qdq": weight_only(),
        "level4": packed(4),
        "level0": packed(0),
        "half": model(
            "(float16[256,256] x) => (float16[256,256] y) { y = MatMul(x, w) }",
            w=drawn(256, 256).astype(np.float16),
        ),
    }
    folder = tmp_path_factory.mktemp("models")
    paths = [saved(proto, folder, name).model for name, proto in protos.items()]
    return tierbench.network(
        *paths, "fashion-mlp-64-binary", backends=LIBRARIES, threads=[1], budget_seconds=0.05
    )


def record(results, name, backend):
    (found,) = (each for each in results.records if (each.model, each.backend) == (name, backend))
    return found


@pytest.mark.parametrize("backend", LIBRARIES)
def test_generated_indices_give_a_time(results, backend):
    assert record(results, "picks", backend).status == "ok"


@pytest.mark.parametrize("backend", LIBRARIES)
def test_a_random_model_is_ranked_as_not_checkable(results, backend):
    noisy = record(results, "noisy", backend)
    assert (noisy.status, noisy.checked_after_timing) == ("ok", False) and "not-checkable" in noisy.flags
    assert "not-checkable" not in record(results, "half", backend).flags


def test_what_can_be_checked_of_a_random_model_still_is(tmp_path):
    spec = saved(model(NOISY, w=drawn(64, 64)), tmp_path)
    expected = Reference(spec).expected(generated_inputs(spec))
    y, m = (each.values for each in expected)
    assert mismatch([y + 1, m], expected) is None
    assert "'m'" in mismatch([y, m + 1], expected) and "'y'" in mismatch([y * np.nan, m], expected)


@pytest.mark.parametrize("training", [False, True])
def test_dropout_is_random_only_in_training(tmp_path, training):
    text = "(float[1,64] x) => (float[1,64] y) { y = Dropout(x, ratio, training) }"
    spec = saved(model(text, ratio=np.float32(0.5), training=np.array(training)), tmp_path)
    inputs = generated_inputs(spec)
    assert (mismatch([inputs[0] + 1], Reference(spec).expected(inputs)) is None) == training


@pytest.mark.parametrize("backend", LIBRARIES)
@pytest.mark.parametrize("name", ["qdq", "level4", "level0"])
def test_weight_only_models_are_ranked_in_the_precision_that_ran(results, name, backend):
    rounds = backend == "onnxruntime" and name != "level0"
    found = record(results, name, backend)
    assert (found.status, found.precision) == ("ok", "int4-int8" if rounds else "fp32")
    assert found.bound_seconds


def test_rounded_activations_excuse_only_their_own_error(tmp_path):
    spec = saved(weight_only(), tmp_path)
    (x,) = generated_inputs(spec)
    expected, blocks = Reference(spec).expected([x]), x.reshape(-1, 32)

    def product(levels):
        scale = np.abs(blocks).max(axis=1, keepdims=True) / levels
        return [(np.round(blocks / scale) * scale).reshape(x.shape) @ (0.01 * CODES)]

    assert mismatch(product(127), expected) and mismatch(product(127), expected, rounded=True) is None
    assert mismatch(product(7), expected, rounded=True)


@pytest.mark.parametrize("backend", LIBRARIES)
@pytest.mark.parametrize(("name", "own"), [("half", "fp16"), ("fashion-mlp-64-binary", "ternary-int8")])
def test_a_model_that_runs_in_fp32_is_recorded_so_and_held_to_that_roof(results, name, own, backend):
    if own == "fp16" and platform.machine().lower() not in ("x86_64", "amd64"):
        pytest.skip("hardware: this processor may compute in fp16")
    found = record(results, name, backend)
    assert (found.status, found.precision) == ("ok", "fp32")
    assert found.model_precision == own
    roof = max(each.work_per_second for each in results.roofs if each.name == "fp32")
    assert found.bound_seconds >= 0.999 * found.ops / roof


MEAN_OF_TOKENS = "m = MatMul(x, eye) pooled = ReduceMean<keepdims=0>(m, first) y = MatMul(pooled, eye)"


@pytest.mark.parametrize(
    ("axes", "body"),
    [
        ("6,batch,4", MEAN_OF_TOKENS),
        ("6,3,4", MEAN_OF_TOKENS),
        ("6,1,4", MEAN_OF_TOKENS),
        ("6,4", "m = MatMul(x, eye) pooled = ReduceMean(m, first) y = MatMul(pooled, eye)"),
    ],
)
def test_data_is_fed_along_the_batch_axis_wherever_that_is(tmp_path, axes, body):
    text = f"(float[{axes}] x) => (float[] y) {{ {body} }}"
    spec = saved(model(text, eye=np.eye(4, dtype=np.float32), first=np.int64([0])), tmp_path)
    x = drawn(13, 6, 4)
    np.savez(data := tmp_path / "data.npz", x=x, y=x.mean(axis=1).argmax(axis=1))
    found = tierbench.network(
        spec.model, data=data, backends=["onnxruntime"], threads=[1], budget_seconds=0.03
    )
    assert [each.top1 for each in found.records] == [1]
