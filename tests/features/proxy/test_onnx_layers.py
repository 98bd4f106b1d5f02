import math
import re
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest

from random_designs import Chain, random_design
from tierbench.errors import InputError
from tierbench.features.proxy import layers as operators
from tierbench.features.proxy.layers import Design, FusedLayer, Step, Window
from tierbench.features.proxy.match import precision_warnings
from tierbench.features.proxy.onnx_layers import build
from tierbench.features.proxy.search import search
from tierbench.features.proxy.workload import statistics_of
from tierbench.models.feeds import generated_inputs
from tierbench.models.onnx.editing import plain_session
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.registry import open_session
from tierbench_kernels.registry import open_backend

PRECISIONS = ("fp32", "fp16", "int8")


@pytest.fixture
def built(tmp_path):
    def checked(design, seed=0):
        model = build(design, seed)
        onnx.checker.check_model(model, full_check=True)
        assert [entry.domain for entry in model.opset_import] == [""]
        onnx.save(model, tmp_path / "proxy.onnx")
        return model, ModelSpec(str(tmp_path / "proxy.onnx"))

    return checked


def in_series(*layers):
    steps = [Step(layer, (i - 1 if i else None,) * len(layer.inputs)) for i, layer in enumerate(layers)]
    return Design(tuple(steps), 1.0)


def layers_in(spec):
    return Counter(x.layer for x in statistics_of([(spec.graph(), 1)]).counts for _ in range(x.count))


def activations(model, spec):
    """Every float tensor that a layer writes, on an input other than the one it was built on."""
    names = [value.name for layer in spec.graph().layers for value in layer.outputs]
    opened = onnx.ModelProto.FromString(model.SerializeToString())
    opened.graph.ClearField("output")
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    feeds = dict(zip((value.name for value in model.graph.input), generated_inputs(spec, 7), strict=True))
    found = zip(names, plain_session(opened).run(None, feeds), strict=True)
    return {name: values for name, values in found if values.dtype.kind == "f"}


def assert_sound(model, spec, low=1e-3, high=30):
    for name, values in activations(model, spec).items():
        sizes = np.abs(values.astype(np.float64))
        assert low < math.sqrt(np.mean(sizes**2)) < high, name
        denormal = (sizes > 0) & (sizes < np.finfo(values.dtype).tiny)
        # In fp16 they start at 6e-5, so a few of any values around zero are denormal.
        assert denormal.mean() <= (0.05 if values.dtype == np.float16 else 0), name


def optimised_operators(spec, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(spec.model, options, ["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("seed", range(6))
def test_any_design_runs_soundly_and_reads_back_as_it_claims(built, seed, precision):
    design = random_design(seed, precision)
    model, spec = built(design, seed)
    assert_sound(model, spec)
    found = Counter(
        {layer: n for layer, n in layers_in(spec).items() if layer.operator != "DequantizeLinear"}
    )
    assert found == Counter(step.layer for step in design.steps)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_activations_keep_their_size_through_hundreds_of_layers(built, precision):
    assert_sound(*built(random_design(100, precision, blocks=40)))


def test_a_long_run_of_residual_blocks_does_not_grow(built):
    chain = Chain([], (1, 8, 8, 8))
    chain.conv(8)
    for _ in range(150):
        chain.conv(8, 3, epilogue=("Bias", "Residual", "Relu"), residual=chain.last)
    assert_sound(*built(Design(tuple(chain.steps), 1.0)))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("operator", ["Add", "Mul", "Div", "Exp", "Pow", "Log", "Sqrt", "Reciprocal"])
def test_a_run_of_layers_without_weights_stays_finite(built, operator, precision):
    shapes = ((16, 32),) * (2 if operator in operators.BINARY else 1)
    layer = FusedLayer(operator, "elementwise", shapes, shapes[0], precision)
    for name, values in activations(*built(in_series(*[layer] * (20 if operator == "Add" else 4)))).items():
        assert np.isfinite(values).all(), name


def test_a_reduction_over_an_axis_of_size_one_keeps_the_others(built):
    layer = FusedLayer("ReduceSum", "pool", ((8, 6, 1),), (8, 6, 1))
    _, spec = built(in_series(layer))
    assert spec.graph().outputs[0].shape == layer.output


def example_of(operator):
    image, half, double = (1, 8, 6, 6), (1, 8, 3, 3), (1, 8, 12, 12)
    if operator in ("MaxPool", "AveragePool"):
        return FusedLayer(operator, "pool", (image,), half, window=Window((2, 2), (2, 2)))
    if operator in operators.POOLS | operators.REDUCTIONS:
        return FusedLayer(operator, "pool", (image,), (1, 8, 1, 1) if "Global" in operator else (1, 8, 6, 1))
    outputs = {"Concat": (1, 16, 6, 6), "DepthToSpace": (1, 2, 12, 12), "SpaceToDepth": (1, 32, 3, 3)}
    outputs |= {"Slice": half, "Gather": (1, 8, 6), "Expand": (2, 8, 6, 6), "Transpose": image[::-1]}
    outputs |= dict.fromkeys(("Pad", "Resize", "Tile"), double)
    inputs = (image,) * (2 if operator in ("Concat", "Where") else 1)
    return FusedLayer(operator, "movement", inputs, outputs.get(operator, image))


@pytest.mark.parametrize(
    "operator",
    sorted(
        operators.OPERATORS - {"Attention", "Conv", "ConvTranspose", "Gemm", "MatMul", *operators.RECURRENT}
    ),
)
def test_every_other_operator_that_is_offered_can_be_written(built, operator):
    layer = example_of(operator)
    model, spec = built(
        in_series(replace(layer, precision="int8") if operator == "DequantizeLinear" else layer)
    )
    assert_sound(model, spec, low=1e-2)
    assert (operator, layer.output) in {(each.operator, each.output) for each in layers_in(spec)}


@pytest.mark.parametrize("precision", ["bf16", "int4-int8", "ternary-int8", "ternary", "binary"])
def test_other_precisions_read_back_as_they_are_or_with_a_note(built, precision):
    chain = Chain([], (1, 8, 8, 8))
    for _ in range(3):
        chain.conv(8, 3, epilogue=("BatchNormalization", *["Quantize"] * (precision != "bf16")))
    chain.dense(16, epilogue=())
    layers = [replace(step.layer, precision=precision) for step in chain.steps]
    model, spec = built(in_series(*layers))
    written = operators.SUBSTITUTE_PRECISIONS.get(precision, precision)
    assert [layer.precision for layer in spec.graph().layers if layer.macs] == [written] * 4
    assert any(precision_warnings(layers)) == (precision in ("bf16", "ternary", "binary"))
    if precision != "bf16":
        assert_sound(model, spec)


def test_a_norm_keeps_its_own_scale_and_shift_by_channel(built):
    chain = Chain([], (1, 16, 7, 7))
    chain.add("BatchNormalization", "norm", chain.shape, vectors=6 * 16, epilogue=("Bias", "Scale", "Relu"))
    assert layers_in(built(Design(tuple(chain.steps), 1.0))[1]) == {chain.steps[0].layer: 1}


def test_attention_and_recurrences_keep_int8(built):
    chain = Chain([], (9, 16), "int8")
    chain.attention(2, ("Scale", "Mask"))
    chain.recurrent("LSTM", 12, 2)
    model, spec = built(Design(tuple(chain.steps), 1.0))
    assert_sound(model, spec)
    assert {layer.precision for layer in spec.graph().layers if layer.macs} == {"int8"}
    assert spec.graph().macs == sum(step.layer.macs for step in chain.steps)
    assert "recurrent" in " ".join(precision_warnings(step.layer for step in chain.steps))


def test_onnx_runtime_runs_every_int8_product_on_integers(built, tmp_path):
    design = random_design(3, "int8", blocks=8)
    found = optimised_operators(built(design)[1], tmp_path)
    wanted = Counter(step.layer.operator for step in design.steps)
    assert found["QLinearConv"] == wanted["Conv"]
    assert found["QGemm"] + found["QLinearMatMul"] == wanted["Gemm"] + wanted["MatMul"]


def test_dynamic_int8_is_written_as_onnx_runtime_fuses_it(built, tmp_path):
    quantizer = FusedLayer("DynamicQuantizeLinear", "conversion", ((1, 8, 32),), (1, 8, 32))
    dense = FusedLayer("MatMul", "gemm", ((8, 32),), (8, 32), "int8", ("Bias", "Scale"), macs=8 * 32 * 32)
    model, spec = built(in_series(quantizer, dense, dense))
    assert 0.3 < activations(model, spec)[model.graph.output[0].name].std() < 3
    assert optimised_operators(spec, tmp_path) == {"DynamicQuantizeMatMul": 2}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_lookup_takes_indices_within_its_table(built, precision):
    size = 9 * 32 * (4 if precision == "fp32" else 1)
    layer = FusedLayer("Gather", "movement", ((1, 9),), (1, 9, 32), precision, weight_bytes=size)
    model, spec = built(in_series(layer))
    assert_sound(model, spec)
    assert replace(layer, activation_bytes=size + 9 * 8) in layers_in(spec)


@pytest.mark.parametrize(
    ("backend", "precision"), [*product(("onnxruntime", "openvino", "native"), PRECISIONS)]
)
def test_every_runtime_does_every_product_and_gives_the_same_outputs(built, backend, precision):
    if backend == "openvino":
        pytest.importorskip("openvino")
    model, spec = built(random_design(0, precision))
    session = open_session(open_backend(backend), spec)
    done = {name for step in session.facts.steps for name in step.layers}
    assert done >= {layer.name for layer in spec.graph().layers if layer.macs}
    inputs = generated_inputs(spec)
    feeds = dict(zip((value.name for value in model.graph.input), inputs, strict=True))
    for found, wanted in zip(session.run(inputs), plain_session(model).run(None, feeds), strict=True):
        np.testing.assert_allclose(found, wanted, atol={"fp32": 1e-3, "fp16": 0.03, "int8": 0.2}[precision])


def test_glue_adds_no_cast_to_an_fp16_chain(built):
    chain = Chain([], (1, 4, 8, 8), "fp16")
    chain.conv(8)
    glue = Step(FusedLayer("GlobalAveragePool", "pool", (chain.shape,), (1, 8, 1, 1)), (0,), glue=True)
    model, _ = built(Design((*chain.steps, glue), 1.0))
    assert [node.op_type for node in model.graph.node] == ["Conv", "Relu", "GlobalAveragePool"]


def test_the_proxy_of_a_real_mix_is_sound(built):
    models = [(ModelSpec(name).graph(), 1) for name in ("mobilenet-v2", "bert-base", "lstm")]
    design = search(statistics_of(models), 0.05, generations=1)
    model, spec = built(design)
    assert_sound(model, spec)
    assert spec.graph().macs == sum(step.layer.macs for step in design.steps)


def test_the_seed_alone_decides_the_bytes():
    first, again, other = (build(random_design(2), seed).SerializeToString() for seed in (5, 5, 6))
    assert first == again != other


def test_weights_are_dense_and_unshared_and_names_are_generic():
    model = build(random_design(4, blocks=8))
    weights = [tensor for tensor in model.graph.initializer if len(tensor.dims) > 1]
    assert len({tensor.raw_data for tensor in weights}) == len(weights) > 10
    assert all(onnx.numpy_helper.to_array(tensor).all() for tensor in weights)
    assert all(re.fullmatch(rf"{node.op_type.lower()}(_\d+)?", node.name) for node in model.graph.node)
    assert not model.metadata_props
    assert not model.doc_string


def test_over_two_gigabytes_is_refused_before_any_is_drawn():
    chain = Chain([], (1, 2**20))
    chain.dense(2**20)
    with pytest.raises(InputError, match=r"4398\.\d GB of weights.*smaller --fraction"):
        build(Design(tuple(chain.steps), 1.0))
