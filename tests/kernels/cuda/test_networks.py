"""Whole networks on the emulated card: right, and on the card from their first layer to their last."""

import dataclasses
from dataclasses import replace

import numpy as np
import pytest

import cupy_stand_in
from cuda_emulator import SM_80, EmulatedGpu
from small_models import saved
from tierbench.models.builtin import BUILTIN_NAMES
from tierbench.models.feeds import generated_inputs, other_inputs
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
    native = open_backend("native")
    # The seeded constants follow the plan, so both backends must fuse alike.
    native.capabilities = replace(native.capabilities, fusions=CAPABILITIES.fusions)
    expected = Executor(native, spec.graph()).run(generated_inputs(spec))
    np.testing.assert_allclose(on_card(spec), expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    "name", sorted({*BUILTIN_NAMES} - {"bert-base", "bitnet-decode", "lstm", "vit-base", "yolo-n"})
)
@pytest.mark.parametrize("precision", [None, "binary"])
def test_no_built_in_cnn_needs_a_fallback(name, precision):
    plan = make_plan(ModelSpec(name, retyped=precision).graph(), CAPABILITIES)
    assert [(step.name, step.fallback) for step in plan.steps if step.fallback] == []


@pytest.fixture
def machine(monkeypatch):
    return cupy_stand_in.install(monkeypatch, SM_80)


def costs(machine, work):
    """Its allocations, its launches and its copies of pageable memory."""
    machine.allocations = machine.submissions = machine.pageable_copies = 0
    work()
    return machine.allocations, machine.submissions, machine.pageable_copies


def check_fresh_inputs(spec, run):
    """Two inputs in turn, so that neither can pass with what the other left behind."""
    first, reference = generated_inputs(spec), Reference(spec)
    for inputs in (other_inputs(spec, first), first):
        assert mismatch(run(inputs), reference.expected(inputs)) is None


TWO_BY_TWO = """(float[1,3,6,6] x, float[1,32,6,6] skip) => (float[] y, float[] z) {
    a = Conv<pads=[1,1,1,1]>(x, stem, bias) b = Add(a, skip) y = Relu(b)
    c = Sigmoid(y) z = GlobalAveragePool(c)
}"""


@pytest.mark.parametrize("name", ["fashion-mlp-64-fp32", "fashion-mlp-64-binary", None])
def test_an_inference_allocates_nothing_and_is_one_launch(machine, tmp_path, name):
    spec = ModelSpec(name) if name else saved(tmp_path, TWO_BY_TWO, stem=(32, 3, 3, 3), bias=(32,))
    session = Executor(open_backend("cuda"), spec.graph())
    assert costs(machine, lambda: check_fresh_inputs(spec, session.run)) == (0, 2, 0)
    assert costs(machine, session.compute) == (0, 1, 0)

    def in_phases(inputs):
        session.load(inputs)
        session.compute()
        return session.fetch()

    allocations, launches, pageable = costs(machine, lambda: check_fresh_inputs(spec, in_phases))
    assert (allocations, pageable) == (0, 0) and launches <= 2 * 3


def test_inputs_are_not_overwritten_on_their_way_to_the_card(machine):
    spec = ModelSpec("fashion-mlp-64-fp32")
    session, first = Executor(open_backend("cuda"), spec.graph()), generated_inputs(spec)
    session.load(first)
    session.compute()
    session.load(other_inputs(spec, first))
    assert mismatch(session.fetch(), Reference(spec).expected(first)) is None


# The host's two branches share a buffer, so the second would spoil an upload of the first that had not ended.
PARTLY_ON_THE_HOST = """(float[2,32] x) => (float[] y) {
    a = MatMul(x, first) b = Sigmoid(a) c = MatMul(b, second) d = Tanh(a) e = MatMul(d, third) f = Add(c, e)
    g = MatMul(f, first) y = Sigmoid(g)
}"""


def test_steps_on_the_host_take_their_turn_between_replays(machine, tmp_path):
    spec = saved(tmp_path, PARTLY_ON_THE_HOST, first=(32, 32), second=(32, 32), third=(32, 32))
    backend = open_backend("cuda")
    kept = tuple(set(backend.capabilities.operations) - {"sigmoid", "tanh"})
    backend.capabilities = dataclasses.replace(backend.capabilities, operations=kept)
    session = Executor(backend, spec.graph())
    assert sum(bool(step.fallback) for step in session.facts.steps) == 3 and machine.graphs_made
    allocations, _, pageable = costs(machine, lambda: check_fresh_inputs(spec, session.run))
    assert (allocations, pageable) == (0, 0)
    assert session.check_steps() is None and len(session.profile()) == len(session.facts.steps)


@pytest.mark.cupy
def test_a_library_takes_part_in_a_network(machine):
    spec = ModelSpec("fashion-mlp-64-int8")
    check_fresh_inputs(spec, Executor(open_backend("cublas"), spec.graph()).run)
