"""What fuses, what doesn't, and the bytes that follow."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_text import QONNX, graph, model
from support import shared_file
from tierbench.graph.retyping import retype
from tierbench.models.builtin import BUILTIN_NAMES
from tierbench.models.spec import load_model
from tierbench.plan import make_plan
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.precision import NETWORK_PRECISIONS
from tierbench_kernels.problem import Epilogue

FUSIONS = ("scale", "bias", "residual", "clip", "quantize")
FULL = Capabilities(dict.fromkeys(("gemm", "conv"), tuple(NETWORK_PRECISIONS)), FUSIONS)
PLAIN = Capabilities(dict.fromkeys(("gemm", "conv"), ("fp32",)))
MAP_BYTES = 4 * 8 * 8 * 8
CONSTANTS = {
    "w": (8, 8, 1, 1),
    "vector": (8,),
    "channel": (8, 1, 1),
    "one": (),
    "two": np.float32(2),
    "nil": np.float32(0),
    "six": np.float32(6),
    "half": np.float32(0.5),
    "zero": np.int8(-100),
    "codes": np.ones((8, 8, 1, 1), np.int8),
}
NORM = "BatchNormalization(a, vector, vector, vector, vector)"


def plan(body, capabilities=FULL, outputs="float[] y"):
    return make_plan(graph(f"(float[1,8,8,8] x) => ({outputs}) {{ {body} }}", **CONSTANTS), capabilities)


def operators(planned):
    return ", ".join(" ".join(layer.operator for layer in step.layers) for step in planned.steps)


@pytest.mark.parametrize(
    ("tail", "epilogue"),
    [
        ("y = Identity(a)", None),
        (f"y = {NORM}", Epilogue(scale=True, bias=True)),
        ("y = Add(channel, a)", Epilogue(bias=True)),
        ("b = Div(a, channel) c = Sub(b, two) y = Relu(c)", Epilogue(scale=True, bias=True, low=0)),
        ("y = Sub(two, a)", Epilogue(scale=True, bias=True)),
        ("b = Add(x, a) c = Add(b, channel) y = Clip(c, nil, six)", Epilogue(False, True, True, 0, 6)),
        ("b = Clip(a, , six) c = Flatten(b) y = Relu(c)", Epilogue(low=0, high=6)),
        (
            "b = Clip(a, nil, six) y = QuantizeLinear(b, half, zero)",
            Epilogue(True, True, False, -100, -88, "int8"),
        ),
        (f"b = Add(a, x) y = {QONNX}.BipolarQuant(b, half)", Epilogue(residual=True, output="binary")),
        (f"y = {QONNX}.Quant<narrow=1>(a, half, nil, two)", Epilogue(scale=True, output="ternary")),
        (f"y = {QONNX}.Quant<signed=0>(a, one, nil, two)", Epilogue(low=0, high=3, output="int8")),
    ],
)
def test_what_fuses_into_a_convolution(tail, epilogue):
    (step,) = plan(f"a = Conv(x, w) {tail}").steps
    assert (step.kind, step.macs, step.fallback) == ("conv", 8**4, None)
    assert step.work[0].problem.epilogue == epilogue


@pytest.mark.parametrize(
    ("tail", "steps"),
    [
        ("b = Relu(a) y = Add(a, b)", "Conv, Relu, Add"),  # a second reader
        ("b = Identity(a) c = Relu(b) y = Mul(a, c)", "Conv Identity, Relu, Mul"),  # one behind a view
        ("b = custom.Mystery(a) y = Relu(a)", "Conv, Relu"),  # one that isn't counted
        ("b = Relu(a) y = Mul(b, channel)", "Conv Relu, Mul"),  # the scale comes first in an epilogue
        ("b = Relu(a) y = Add(b, x)", "Conv Relu, Add"),
        ("b = Add(a, x) y = Mul(b, two)", "Conv Add, Mul"),  # it would scale the residual
        ("b = Add(a, x) y = QuantizeLinear(b, half, zero)", "Conv Add, QuantizeLinear"),
        ("b = Add(a, x) y = Add(b, x)", "Conv Add, Add"),
        ("y = Add(a, vector)", "Conv, Add"),  # along the width, which is as long as the channels
        ("y = Div(two, a)", "Conv, Div"),
        ("y = Add(a, a)", "Conv, Add"),
        ("y = Mul(a, x)", "Conv, Mul"),
        ("b = GlobalAveragePool(x) y = Add(a, b)", "Conv, GlobalAveragePool, Add"),  # a broadcast residual
        ("b = Flatten<axis=3>(a) y = Add(b, vector)", "Conv Flatten, Add"),
        ("y = Sigmoid(a)", "Conv, Sigmoid"),
        ("b = Clip(a, , nil) y = Clip(b, two)", "Conv Clip, Clip"),
    ],
)
def test_what_does_not_fuse(tail, steps):
    assert operators(plan(f"a = Conv(x, w) {tail}")) == steps


def test_a_graph_output_is_stored():
    assert operators(plan("a = Conv(x, w) y = Relu(a)", outputs="float[] a, float[] y")) == "Conv, Relu"


def test_a_step_waits_for_its_residual():
    planned = plan("a = Conv(x, w) b = Sigmoid(x) y = Add(a, b)")
    assert operators(planned) == "Sigmoid, Conv Add"
    assert [value.name for value in planned.steps[1].inputs] == ["x", "b"]


def test_only_the_backends_fusions_are_made():
    body = f"a = Conv(x, w) b = {NORM} y = Relu(b)"
    assert operators(plan(body, PLAIN)) == "Conv, BatchNormalization, Relu"
    assert operators(plan(body, replace(FULL, fusions=("scale", "bias")))) == "Conv BatchNormalization, Relu"
    assert (
        operators(plan("a = Conv(x, w, vector) y = Relu(a)", replace(FULL, fusions=("clip",))))
        == "Conv, Relu"
    )


def test_bytes_are_those_at_the_boundary():
    body = f"r = Sigmoid(x) a = Conv(x, w) b = {NORM} c = Add(b, r) y = Relu(c)"
    step = plan(body).steps[1]
    assert (step.weight_bytes, step.activation_bytes) == (4 * (64 + 8 + 8), 3 * MAP_BYTES)
    assert step.activation_bytes == step.work[0].problem.activation_bytes
    assert sum(step.activation_bytes for step in plan(body, PLAIN).steps[1:]) == 9 * MAP_BYTES


def test_pixels_that_a_stride_skips_are_not_read():
    (step,) = plan("y = Conv<strides=[2,2]>(x, w)").steps
    assert step.activation_bytes == 2 * MAP_BYTES // 4


def test_a_qdq_graph_moves_no_floats_between_its_ends():
    def requantized(name):
        return f"{name}q = QuantizeLinear({name}, half, zero) {name}d = DequantizeLinear({name}q, half, zero)"

    planned = plan(f"""{requantized("x")} v = DequantizeLinear(codes, half)
        a = Conv(xd, v) {requantized("a")}
        b = Add(ad, xd) c = Relu(b) {requantized("c")}
        p = MaxPool<kernel_shape=[1,1]>(cd)
        q = QuantizeLinear(p, half, zero) y = DequantizeLinear(q, half, zero)""")
    assert [(step.kind, step.activation_bytes // 512) for step in planned.steps] == [
        ("conversion", 4 + 1),
        ("conv", 1 + 1),
        ("elementwise", 2 + 1),
        ("pool", 1 + 1),
        ("conversion", 1 + 4),
    ]


def test_dynamic_int8_quantizes_and_dequantizes_in_the_gemm(tmp_path):
    text = """(float[4,8] x) => (float[] y) {
        q, s, z = DynamicQuantizeLinear(x) a = MatMulInteger(q, w, z) b = Cast<to=1>(a)
        both = Mul(s, scales) c = Mul(b, both) y = Add(c, bias)
    }"""
    path = tmp_path / "dynamic.onnx"
    path.write_bytes(model(text, w=np.ones((8, 3), np.int8), scales=(3,), bias=(3,)).SerializeToString())
    planned = make_plan(load_model(path), replace(FULL, fusions=(*FUSIONS, "dynamic")))
    assert operators(planned) == "MatMulInteger DynamicQuantizeLinear Cast Mul Add"
    assert planned.steps[0].activation_bytes == 4 * (32 + 12)


@pytest.mark.parametrize("name", ["pretrainedResnet_quant", "vww_96_int8", "kws_ref_model", "ad01_int8"])
def test_mlperf_tiny_is_int8_throughout(name):
    planned = make_plan(load_model(shared_file(f"models/mlperf_tiny/{name}.onnx")), FULL)
    assert {value.bits for step in planned.steps for value in (*step.inputs, *step.outputs)} == {8}
    assert {(step.precision, step.fallback) for step in planned.steps if step.macs} == {("int8", None)}


def test_fallbacks_say_what_the_backend_lacks():
    body = f"""q = {QONNX}.BipolarQuant(x, one) v = {QONNX}.BipolarQuant(w, one)
        a = Conv(q, v) b = Conv(a, w, vector) y = Softmax(b)"""
    assert [step.fallback for step in plan(body, PLAIN).steps[1:]] == [
        "no binary conv kernel",
        None,
        "no fp32 norm kernel",
    ]


def test_a_view_of_an_input_is_a_free_step():
    (step,) = plan("y = Flatten(x)").steps
    assert (step.kind, step.activation_bytes, step.weight_bytes, step.fallback) == ("view", 0, 0, None)


def test_footprint_is_each_weight_once_and_the_most_that_is_alive():
    chain = "a = Conv(x, w) v = Identity(a) b = Conv(v, w) c = Conv(b, w)"
    assert plan(f"{chain} y = Conv(c, w)").footprint_bytes == 4 * 64 + 2 * MAP_BYTES
    assert plan(f"{chain} y = Mul(c, v)").footprint_bytes == 4 * 64 + 3 * MAP_BYTES


def test_resnet50_is_its_convolutions_two_pools_and_a_gemm():
    steps = make_plan(load_model("resnet50"), FULL).steps
    assert sorted(step.kind for step in steps) == ["conv"] * 53 + ["gemm"] + ["pool"] * 2
    assert sum(step.work[0].problem.epilogue.residual for step in steps if step.macs) == 16


@pytest.mark.parametrize("precision", ["fp32", "int8", "ternary", "binary"])
def test_a_retyped_problem_stores_what_its_step_is_counted_for(precision):
    steps = [step for step in make_plan(retype(load_model("cnv"), precision), FULL).steps if step.macs]
    assert [step.activation_bytes for step in steps] == [
        step.work[0].problem.activation_bytes for step in steps
    ]


def check_invariants(planned):
    source = planned.graph
    names = (layer.name for step in planned.steps for layer in step.layers)
    added = {layer.name for layer in planned.prepared.layers if layer.name.endswith("/quantize")}
    own = [layer.name for layer in source.layers]
    assert sorted(name for name in names if name not in added.difference(own)) == sorted(own)
    assert sum(step.macs for step in planned.steps) == source.macs
    assert sum(s.activation_bytes for s in planned.steps) <= sum(
        one.activation_bytes for one in planned.prepared.layers
    )
    stored = {value.name for value in source.inputs}
    for step in planned.steps:
        assert {value.name for value in step.inputs} <= stored
        stored |= {value.name for value in step.outputs}
        for view in (
            layer for layer in step.layers if layer.kind == "view" and layer.inputs[0].name in stored
        ):
            stored.add(view.outputs[0].name)
    assert {value.name for value in source.outputs} <= stored


@pytest.mark.parametrize("name", BUILTIN_NAMES)
def test_built_in_networks_plan_soundly(name):
    source = load_model(name)
    for capabilities in (FULL, PLAIN):
        check_invariants(make_plan(source, capabilities))
        check_invariants(make_plan(retype(source, "ternary-int8"), capabilities))


NODES = ["Conv({}, w)", "Relu({})", "Add({}, {})", "Mul({}, channel)", "Identity({})", "Sigmoid({})"]


@given(
    st.lists(
        st.tuples(st.sampled_from(NODES), st.integers(0, 1), st.integers(0, 4)), min_size=1, max_size=20
    ),
    st.sets(st.sampled_from(FUSIONS)),
)
def test_random_graphs_plan_soundly(nodes, fusions):
    names, body = ["x"], ""
    for template, *ages in nodes:
        body += f" t{len(names)} = " + template.format(*(names[-1 - age % len(names)] for age in ages))
        names.append(f"t{len(names)}")
    planned = plan(body, replace(FULL, fusions=tuple(fusions)), outputs=f"float[] {names[-1]}")
    check_invariants(planned)
    assert all(step.fallback is None for step in planned.steps if step.macs)
