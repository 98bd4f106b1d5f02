"""The kernel calls of a plan: layouts, thresholds, packing and buffers, all without weights."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_text import QONNX, graph
from support import shared_file
from tierbench.graph.retyping import retype
from tierbench.models.builtin import BUILTIN_NAMES
from tierbench.models.spec import load_model
from tierbench.plan import make_plan
from tierbench.plan.launches import Layout
from tierbench.plan.memory import share_buffers
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.backends.native.backend import NativeBackend
from tierbench_kernels.precision import NETWORK_PRECISIONS
from tierbench_kernels.problem import Epilogue

NATIVE = NativeBackend.capabilities
PLAIN = Capabilities(dict.fromkeys(("gemm", "conv"), ("fp32", "int8")))
NOT_CNNS = ("bert-base", "lstm", "bitnet-decode", "vit-base", "yolo-n")


@given(st.lists(st.integers(1, 3), min_size=1, max_size=5), st.randoms())
def test_a_layout_is_the_transposition_that_it_was_made_from(shape, random):
    order = tuple(random.sample(range(len(shape)), len(shape)))
    values, layout = np.arange(np.prod(shape)).reshape(shape), Layout.of(tuple(shape), order)
    stored = values.transpose(order).ravel().tolist()
    assert layout.arranged(values).ravel().tolist() == stored
    assert values.transpose(layout.axis_order(tuple(shape))).ravel().tolist() == stored
    assert (layout == Layout()) == (stored == sorted(stored))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 100)), max_size=30))
def test_tensors_that_are_alive_together_never_share_a_buffer(tensors):
    spans = [(first, first + life, size) for first, (life, size) in enumerate(tensors)]
    chosen, sizes = share_buffers(spans)
    for first, _, size in spans:
        alive = [index for index, span in zip(chosen, spans, strict=True) if span[0] <= first <= span[1]]
        assert len(set(alive)) == len(alive)
        assert size <= sizes[chosen[first]]
    assert len(sizes) <= 6


@pytest.mark.parametrize("name", [name for name in BUILTIN_NAMES if name not in NOT_CNNS])
def test_each_step_of_a_built_in_is_one_launch_and_only_the_input_is_laid_out(name):
    planned = make_plan(load_model(name), NATIVE)
    assert [len(step.launches) for step in planned.steps] == [1] * len(planned.steps)
    assert all(step.launches[0].problem == step.work[0].problem for step in planned.steps)
    added = [(each.problem.kind, each.loading) for each in planned.program.launches if not each.layers]
    assert added == [("transpose", True)] * (name != "mlp")
    for precision in ("int8", "ternary", "binary"):
        for capabilities in (NATIVE, PLAIN):
            assert make_plan(retype(planned.graph, precision), capabilities).refusal is None


@pytest.mark.parametrize("name", ["bert-base", "vit-base", "yolo-n"])
def test_transformers_and_detectors_need_no_fallback_in_any_precision(name):
    source = load_model(name)
    for each in (source, *(retype(source, precision) for precision in NETWORK_PRECISIONS)):
        planned = make_plan(each, NATIVE)
        assert planned.refusal is None
        assert not planned.program.delegated
        assert not any(step.fallback for step in planned.steps)
        assert sum(step.macs for step in planned.steps) == source.macs
        assert all(x.problem.packed for x in planned.program.launches if x.kind == "attention")


def test_a_refused_network_still_has_steps_to_bound():
    planned = make_plan(replace(load_model("lstm"), subgraphs=None), NATIVE)
    assert planned.refusal.startswith("cannot run ")
    assert (planned.program, sum(step.macs for step in planned.steps)) == (None, planned.graph.macs)


def test_a_transpose_that_the_layout_absorbs_moves_nothing():
    first = make_plan(load_model(shared_file("models/mlperf_tiny/vww_96_int8.onnx")), NATIVE).steps[0]
    assert (first.layers[0].operator, first.kind, first.activation_bytes) == ("Transpose", "view", 0)


def binary(tail, capabilities=NATIVE, outputs="float[] y"):
    text = f"""(float[1,32,4,4] x) => ({outputs}) {{
        q = {QONNX}.BipolarQuant(x, one) v = {QONNX}.BipolarQuant(w, one) a = Conv(q, v)
        b = BatchNormalization(a, n, n, n, n) c = {QONNX}.BipolarQuant(b, one)
        d = MaxPool<kernel_shape=[2,2]>(c) {tail}
    }}"""
    return make_plan(graph(text, one=np.float32(1), w=(32, 32, 1, 1), n=(32,)), capabilities)


def test_norm_and_quantizer_become_thresholds():
    step = binary("y = Conv(d, v)").steps[1]
    assert step.work[0].problem.epilogue == Epilogue(output="binary", thresholds=True)
    assert step.weight_bytes == 32 * 32 // 8 + 4 * 32


def test_a_tensor_is_packed_only_if_all_that_touch_it_agree():
    assert len(binary("y = Conv(d, v)").program.packed) == 2
    assert not binary("y = Conv(d, v)", replace(NATIVE, packs=False)).program.packed
    assert not binary("y = Conv(d, w)").program.packed  # float weights
    assert not binary("e = Conv(d, v) y = Mul(e, d)").program.packed
    assert not binary("y = Conv(d, v)", outputs="float[] y, float[] c").program.packed
