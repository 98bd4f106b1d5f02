"""Whole networks on the emulated card: right, and on the card from their first layer to their last."""

import numpy as np
import pytest

from cuda_emulator import SM_80, EmulatedGpu
from small_models import saved
from tierbench.models.builtin import BUILTIN_NAMES
from tierbench.models.feeds import generated_inputs
from tierbench.models.spec import ModelSpec
from tierbench.plan import make_plan
from tierbench.runtimes.executor.session import Executor
from tierbench.runtimes.reference import Reference, mismatch
from tierbench_kernels.backend import Options
from tierbench_kernels.backends.cuda.backend import CAPABILITIES, CudaBackend
from tierbench_kernels.registry import open_backend

RESIDUAL = """(float[2,3,12,12] x) => (float[] y) {
    a = Conv<pads=[1,1,1,1]>(x, stem, bias) b = Relu(a)
    c = Conv<pads=[1,1,1,1], group=32>(b, depthwise) d = Relu(c)
    e = Conv(d, pointwise, bias) f = Add(e, b) g = Relu(f)
    h = GlobalAveragePool(g) i = Sigmoid(h) j = Mul(g, i)
    k = MaxPool<kernel_shape=[2,2], strides=[2,2]>(j) l = LRN<size=5>(k) m = Concat<axis=1>(k, l)
    n = Flatten(m) o = Gemm<transB=1, alpha=0.0001>(n, dense) y = Softmax(o)
}"""
WEIGHTS = {
    "stem": (32, 3, 3, 3),
    "bias": (32,),
    "depthwise": (32, 1, 3, 3),
    "pointwise": (32, 32, 1, 1),
    "dense": (10, 2304),
}


def on_card(spec):
    """Its outputs, once each step has been held to the reference for its own inputs."""
    session = Executor(CudaBackend(Options(), EmulatedGpu(SM_80)), spec.graph())
    assert [step.name for step in session.facts.steps if step.fallback or step.kind == "transfer"] == []
    session.load(generated_inputs(spec))
    assert session.check_steps() is None
    return session.run(generated_inputs(spec))


@pytest.mark.parametrize("precision", ["fp32", "int8", "ternary", "binary"])
def test_a_trained_network_matches_the_reference(precision):
    spec = ModelSpec(f"fashion-cnn-32-{precision}")
    assert mismatch(on_card(spec), Reference(spec).expected(generated_inputs(spec))) is None


def test_a_residual_network_matches_the_reference(tmp_path):
    spec = saved(tmp_path, RESIDUAL, **WEIGHTS)
    assert mismatch(on_card(spec), Reference(spec).expected(generated_inputs(spec))) is None


@pytest.mark.parametrize("precision", ["int8", "ternary", "binary"])
def test_a_retyped_network_matches_native(tmp_path, precision):
    spec = ModelSpec(saved(tmp_path, RESIDUAL, **WEIGHTS).model, retyped=precision)
    expected = Executor(open_backend("native"), spec.graph()).run(generated_inputs(spec))
    np.testing.assert_allclose(on_card(spec), expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("name", sorted({*BUILTIN_NAMES} - {"bert-base", "bitnet-decode", "lstm"}))
@pytest.mark.parametrize("precision", [None, "binary"])
def test_no_built_in_cnn_needs_a_fallback(name, precision):
    plan = make_plan(ModelSpec(name, retyped=precision).graph(), CAPABILITIES)
    assert [(step.name, step.fallback) for step in plan.steps if step.fallback] == []
