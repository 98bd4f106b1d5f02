"""Networks in bf16 and fp16: saved so or retyped, what they move, and what their check refuses."""

from dataclasses import replace

import numpy as np
import pytest

import tierbench
from small_models import backend, normal, saved
from tierbench.models.feeds import generated_inputs
from tierbench.models.spec import ModelSpec
from tierbench.plan import make_plan
from tierbench.runtimes.executor.session import Executor
from tierbench.runtimes.reference import Reference, mismatch
from tierbench_kernels.backends.native.backend import NativeBackend
from tierbench_kernels.precision import ELEMENTS

both = pytest.mark.parametrize("precision", ["bf16", "fp16"])
TYPES = {"fp32": ("float", 1), "fp16": ("float16", 10), "bf16": ("bfloat16", 16)}
BLOCK = """
a = Conv<pads=[1,1,1,1]>(x, first, bias) b = Relu(a)
c = Conv<pads=[1,1,1,1]>(b, second) d = Add(c, b) e = Relu(d)
f = GlobalAveragePool(e) g = Flatten(f) y = Gemm(g, dense)
"""
WEIGHTS = {
    "first": normal(32, 8, 3, 3) / 8,
    "bias": normal(32),
    "second": normal(32, 32, 3, 3) / 16,
    "dense": normal(32, 10),
}


def block(folder, precision="fp32", body=BLOCK, ends=None, opset=22, **changed):
    """The weights are of `precision`, and so are the input and the output unless `ends` is given."""
    name, dtype = TYPES[ends or precision][0], ELEMENTS[precision].dtype
    weights = {key: values.astype(dtype) for key, values in (WEIGHTS | changed).items()}
    folder.mkdir(exist_ok=True)
    return saved(folder, f"({name}[1,8,9,9] x) => ({name}[1,10] y) {{ {body} }}", opset=opset, **weights)


def verdict(running, meant, precision):
    inputs = generated_inputs(meant)
    outputs = Executor(backend("native"), running.graph()).run(inputs)
    return mismatch(outputs, Reference(meant, 0, precision).expected(inputs))


@both
def test_a_saved_model_takes_and_gives_its_own_type(tmp_path, precision):
    spec = block(tmp_path, precision)
    session = Executor(backend("native"), spec.graph())
    assert session.run(generated_inputs(spec))[0].dtype == ELEMENTS[precision].dtype
    assert verdict(spec, spec, precision) is None and session.check_steps() is None


@both
def test_casts_at_a_models_ends_run_as_conversions(tmp_path, precision):
    inner = BLOCK.replace("(x,", "(narrow,").replace("y =", "last =")
    body = f"narrow = Cast<to={TYPES[precision][1]}>(x) {inner} y = Cast<to=1>(last)"
    spec = block(tmp_path, precision, body, ends="fp32")
    session = Executor(backend("native"), spec.graph())
    assert session.run(generated_inputs(spec))[0].dtype == np.float32
    assert verdict(spec, spec, precision) is None and session.check_steps() is None


@pytest.mark.parametrize(
    ("own", "precision", "opset"), [("fp16", "bf16", 22), ("bf16", "fp16", 22), ("fp32", "bf16", 11)]
)
def test_any_float_model_can_be_retyped(tmp_path, own, precision, opset):
    spec = replace(block(tmp_path, own, opset=opset), retyped=precision)
    assert verdict(spec, spec, precision) is None


@both
def test_a_residual_is_fused_and_read_in_16_bits(tmp_path, precision):
    graph = replace(block(tmp_path), retyped=precision).graph()
    session = Executor(backend("native"), graph)
    assert [step.kind for step in session.facts.steps] == ["conv", "conv", "pool", "gemm"]
    step, image_bytes = session.facts.steps[1], 2 * 32 * 9 * 9
    assert (step.layers, step.read_bytes, step.written_bytes) == (
        ("c", "d", "e"),
        2 * image_bytes,
        image_bytes,
    )
    # The residual is also the convolution's input, which the plan counts once.
    assert next(each for each in session.plan.steps if each.name == "c").activation_bytes == 2 * image_bytes


@both
@pytest.mark.parametrize("fault", ["layer", "residual", "tap", "bias"])
def test_the_tolerance_refuses_what_is_dropped(tmp_path, precision, fault):
    without_tap = WEIGHTS["second"].copy()
    without_tap[:, :, 0, 0] = 0
    changes = {
        "layer": {"body": BLOCK.replace("Relu(d)", "Identity(d)")},
        "residual": {"body": BLOCK.replace("Add(c, b)", "Identity(c)")},
        "tap": {"second": without_tap},
        "bias": {"bias": np.zeros(32)},
    }
    meant, wrong = block(tmp_path / "meant"), block(tmp_path / "wrong", **changes[fault])
    assert "is off by" in verdict(*(replace(each, retyped=precision) for each in (wrong, meant)), precision)


def test_the_tolerance_of_fp16_refuses_bf16(tmp_path):
    spec = block(tmp_path, body="a = Conv<strides=[9,9]>(x, first) g = Flatten(a) y = Gemm(g, dense)")
    inputs = generated_inputs(spec)
    expected = {
        name: Reference(replace(spec, retyped=name), 0, name).expected(inputs) for name in ("bf16", "fp16")
    }
    outputs = Executor(backend("native"), replace(spec, retyped="bf16").graph()).run(inputs)
    assert mismatch(outputs, expected["bf16"]) is None and mismatch(outputs, expected["fp16"])


def test_a_network_that_overflows_fp16_is_wrong_in_it(tmp_path):
    spec = block(tmp_path, second=WEIGHTS["second"] * 1e5, dense=WEIGHTS["dense"] / 1e3)
    narrow, wide = (replace(spec, retyped=name) for name in ("fp16", "bf16"))
    assert verdict(narrow, narrow, "fp16") and verdict(wide, wide, "bf16") is None


def test_one_wrong_weight_fails_the_check_of_its_step(tmp_path, monkeypatch):
    def product(self, request, *packing):
        weights = request.constants.weights.copy()
        if weights.shape == (3, 3, 32, 32):
            weights[1, 1, 5, 7] = 0
        return original(
            self, replace(request, constants=replace(request.constants, weights=weights)), *packing
        )

    original = NativeBackend._product
    monkeypatch.setattr(NativeBackend, "_product", product)
    spec = replace(block(tmp_path), retyped="bf16")
    session = Executor(backend("native"), spec.graph())
    session.run(generated_inputs(spec))
    assert session.check_steps().startswith("c (bf16 conv ")


def test_a_backend_that_stores_no_bf16_is_refused():
    plan = make_plan(ModelSpec("mlp", retyped="bf16").graph(), backend("numpy").capabilities)
    assert "the backend stores no bf16 tensors" in plan.refusal


def test_a_model_that_ends_in_a_quantizer_is_not_held_to_its_original(tmp_path):
    """Retyping removes the quantizer, so the two compute different functions."""
    text = "(float[1,32] x) => (uint8[1,10] y) { a = MatMul(x, dense) y = QuantizeLinear(a, scale) }"
    spec = saved(tmp_path, text, dense=WEIGHTS["dense"], scale=0.1)
    results = tierbench.network((spec.model, "bf16"), backends=["native"], threads=[1], budget_seconds=0.05)
    assert [each.status for each in results.records] == ["ok"]


def test_saved_and_retyped_models_are_measured_and_checked(tmp_path):
    models = [block(tmp_path, "bf16").model, ("fashion-cnn-32-fp32", "bf16"), ("fashion-mlp-64-int8", "bf16")]
    results = tierbench.network(*models, backends=["native"], threads=[1], budget_seconds=0.05)
    found = [
        (each.status, each.precision, each.checked_after_timing, each.fallbacks) for each in results.records
    ]
    assert found == [("ok", "bf16", True, [])] * 3
