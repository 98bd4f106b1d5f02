"""Nodes that no kernel takes run in ONNX Runtime, between the executor's own steps."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from onnx_text import run
from small_models import BACKENDS, backend, normal, saved
from tierbench.graph.retyping import retype
from tierbench.plan import make_plan
from tierbench.plan.launches import Builder, Stored
from tierbench.runtimes.executor.session import Executor
from tierbench.runtimes.steps import delegated_notes
from tierbench_kernels.problem import ConvProblem

CONSTANTS = {
    "w": (4, 4, 3, 3),
    "grid": (1, 5, 6, 2),
    "table": (9, 4),
    "three": np.int64([3]),
    "one": np.int64(1),
    "sides": np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
    "cells": np.int64([1, 30, 4]),
    "ranks": np.int64([1, 4, 30]),
    "many": np.int64([100]),
    "half": np.float32([0.5]),
    "step": 0.1,
    "zero": np.uint8(120),
    "codes": np.random.default_rng(0).integers(-99, 99, (4, 4, 3, 3), np.int8),
}
CONV = "a = Conv<pads=[1,1,1,1]>(x, w)"
RARE = f"{CONV} b = Hardmax<axis=1>(a) c = Mish(b) d = Add(c, a) y = Conv(d, w)"


def small(folder, body, outputs="float[] y", inputs="float[1,4,5,6] x"):
    return saved(folder, f"({inputs}) => ({outputs}) {{ {body} }}", **CONSTANTS)


def check(session, spec, tolerance=1e-4, **inputs):
    """Returns the last outputs. Without `inputs` it runs on two, so that stale results cannot pass."""
    for feeds in [inputs] if inputs else [{"x": normal(1, 4, 5, 6, seed=seed)} for seed in (0, 1, 2)]:
        session.load(list(feeds.values()))
        session.compute()
        session.compute()
        outputs = session.fetch()
        for output, wanted in zip(outputs, run(onnx.load(spec.model), **feeds), strict=True):
            assert (output.shape, output.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(
                1.0 * output, wanted, atol=tolerance * max(np.abs(1.0 * wanted).max(), 1)
            )
    return outputs


def delegated(session):
    return [step.layers for step in session.facts.steps if step.is_delegated]


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (RARE, "float[] y"),
        (f"{CONV} b = GridSample(a, grid) y = Conv(b, w)", "float[] y"),
        (f"{CONV} b, i = TopK(a, three) y = Conv(b, w)", "int64[] i, float[] y"),
        (f"{CONV} s = Shape(x) b = Hardmax(a) c = Expand(b, s) y = Greater(c, a)", "bool[] y"),
        (f"{CONV} b, m = Dropout(a) y = Relu(b)", "float[] y, bool[] m"),
        (f"{CONV} b, m = Dropout(a) y = Cast<to=1>(m)", "float[] y"),
        (f"{CONV} b = Cast<to=11>(a) c = Neg(b) d = Cast<to=1>(c) y = Conv(d, w)", "float[] y"),
        (
            f"{CONV} m = ReduceMean<keepdims=0>(a) c = Greater(m, step) b = If(c) <"
            "then_branch = t () => (float[1,4,5,6] p) { p = Neg(a) }, "
            "else_branch = e () => (float[1,4,5,6] q) { q = Abs(x) }> y = Conv(b, w)",
            "float[] y",
        ),
    ],
)
def test_rare_nodes_match_the_model(tmp_path, name, body, outputs):
    spec = small(tmp_path, body, outputs)
    session = Executor(backend(name), spec.graph())
    check(session, spec)
    assert delegated(session)
    assert session.check_steps() is None
    assert not any("a" in layers for layers in delegated(session))


def test_neighbours_share_a_step_that_is_timed_and_listed(tmp_path):
    session = Executor(backend("native"), small(tmp_path, RARE).graph())
    (step,) = (step for step in session.facts.steps if step.is_delegated)
    assert (step.layers, step.variant) == (("b", "c"), "onnxruntime")
    assert step.fallback.startswith("timed in ONNX Runtime, not on this backend's kernels: ")
    session.load([normal(1, 4, 5, 6)])
    count = len(session.facts.steps)
    assert len(session.profile()) == count
    (note,) = delegated_notes(session.facts.steps, [1.0] * count)
    assert note == f"ONNX Runtime ran 1 of its {count} steps, in {100 / count:.3g}% of its time: b."


@pytest.mark.parametrize("name", ["native", "private"])
def test_the_shapes_after_a_detector_follow_each_input(tmp_path, name):
    body = (
        f"{CONV} boxes = Reshape(a, cells) scores = Reshape(a, ranks) "
        "kept = NonMaxSuppression(boxes, scores, many, half, half) "
        "f = Cast<to=1>(kept) y = Relu(f) n = Shape(kept) z = Relu(a)"
    )
    spec = small(tmp_path, body, "float[] y, float[] z, int64[] n")
    session = Executor(backend(name), spec.graph())
    shapes = {check(session, spec, x=normal(1, 4, 5, 6, seed=seed))[0].shape for seed in range(4)}
    assert len(shapes) > 1
    assert len(delegated(session)) == 1


def test_quantized_tensors_cross_in_both_directions(tmp_path):
    def rounded(source, result):
        codes = f"{result}q = QuantizeLinear({source}, step, zero)"
        return f"{codes} {result} = DequantizeLinear({result}q, step, zero)"

    body = (
        f"k = DequantizeLinear(codes, step) {rounded('x', 'a')} b = Mish(a) {rounded('b', 'c')} "
        f'p = Pad<mode="edge">(c, sides) {rounded("p", "r")} y = Conv(r, k)'
    )
    spec = small(tmp_path, body)
    session = Executor(backend("native"), spec.graph())
    check(session, spec)
    assert not any("y" in layers for layers in delegated(session))


@pytest.mark.parametrize("precision", ["bf16", "int8", "ternary", "binary"])
def test_a_retyped_network_delegates_in_floats(tmp_path, precision):
    spec = small(tmp_path, f"{CONV} b = Mish(a) y = Conv(b, w)")
    session = Executor(backend("native"), retype(spec.graph(), precision))
    session.load([normal(1, 4, 5, 6)])
    assert session.check_steps() is None
    assert [step.precision for step in session.facts.steps if step.is_delegated] == ["fp32"]


def test_a_shape_that_native_refuses_runs_with_its_folded_padding(tmp_path, monkeypatch):
    native = backend("native")
    prepare = native.prepare

    def refuse(problem, *others, **options):
        if isinstance(problem, ConvProblem):
            raise NotImplementedError("too odd")
        return prepare(problem, *others, **options)

    monkeypatch.setattr(native, "prepare", refuse)
    spec = small(tmp_path, "a = Relu(x) b = Pad(a, sides) c = Conv(b, w) y = Relu(c)")
    session = Executor(native, spec.graph())
    check(session, spec)
    assert delegated(session) == [("c", "y")]
    assert session.facts.variant == "mostly onnxruntime"
    assert session.facts.notes == (
        "ONNX Runtime computes 100% of its MACs, so its time says little about native.",
    )


def test_indices_and_masks_keep_the_models_types(tmp_path):
    body = (
        "e = Gather(table, ids) m = Cast<to=1>(mask) y = Mul(e, m) later = Add(ids, one) hidden = Not(mask)"
    )
    spec = small(
        tmp_path, body, "float[] y, int64[] later, bool[] hidden", "int64[1,3] ids, bool[1,3,1] mask"
    )
    session, mask = Executor(backend("native"), spec.graph()), np.array([[[True], [False], [True]]])
    check(session, spec, ids=np.int64([[8, -2, 0]]), mask=mask)
    with pytest.raises(ValueError, match=r"'ids' holds 2147483648, but .* 32 bits"):
        session.load([np.int64([[0, 2**31, 0]]), mask])


def test_a_computed_index_that_int32_cannot_hold_is_an_error(tmp_path):
    spec = small(tmp_path, "y = Mul(ids, ids)", "int64[] y", "int64[1] ids")
    with pytest.raises(ValueError, match="'y' holds 4294967296"):
        Executor(backend("native"), spec.graph()).run([np.int64([2**16])])


def test_a_mask_input_is_converted_to_floats_as_it_loads(tmp_path):
    (mask,) = small(tmp_path, "y = Not(mask)", "bool[] y", "bool[1,3] mask").graph().inputs
    builder = Builder(backend("native").capabilities)
    builder.stored["mask"], builder.index_inputs = Stored("mask", "int32"), {"mask"}
    assert (builder.read(mask).element, builder.read(mask, floats="fp32").element) == ("int32", "fp32")
    assert [launch.loading for launch in builder.launches] == [True]


def test_what_onnx_runtime_lacks_too_is_refused_in_one_line(tmp_path):
    graph = small(tmp_path, f"{CONV} b = Mish(a) y = custom.Mystery(b)").graph()
    with pytest.raises(NotImplementedError, match=r"^cannot run Mystery 'y': .* ONNX Runtime cannot run .*$"):
        Executor(backend("native"), graph)


def test_a_format_without_subgraphs_is_refused(tmp_path):
    graph = replace(small(tmp_path, RARE).graph(), subgraphs=None)
    assert make_plan(graph, backend("native").capabilities).refusal.startswith("cannot run Hardmax 'b': ")


def test_qoperators_after_a_rare_node_stay_on_the_kernels(tmp_path):
    def conv(source):
        return f"QLinearConv<pads=[1,1,1,1]>({source}, step, zero, codes, fine, nought, step, zero)"

    text = f"""(float[1,4,5,6] x) => (float[] y) {{ a = Mish(x) b = QuantizeLinear(a, step, zero)
        c = {conv("b")} d = {conv("c")} y = DequantizeLinear(d, step, zero) }}"""
    spec = saved(tmp_path, text, fine=0.002, nought=np.int8(0), **CONSTANTS)
    session = Executor(backend("native"), spec.graph())
    check(session, spec, tolerance=0.03)
    assert [step.layers for step in session.facts.steps if step.layers] == [
        ("a", "b"),
        ("c",),
        ("d",),
        ("y",),
    ]


def test_a_retyped_transformer_delegates_beside_its_added_quantizers(tmp_path):
    text = """(float[9,4] x) => (float[] y) { a = LayerNormalization(x, gain) b = Mish(a) c = MatMul(b, m)
        d = LayerNormalization(c, gain) y = Einsum<equation="ij,jk->ki">(d, m) }"""
    session = Executor(backend("native"), retype(saved(tmp_path, text, gain=(4,), m=(4, 4)).graph(), "int8"))
    (output,) = session.run([normal(9, 4)])
    assert output.std() > 0
    assert [layers[0] for layers in delegated(session)] == ["b", "y"]
