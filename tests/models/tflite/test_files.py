"""Whole TFLite files: their counts, their results on each runtime, and the damaged ones."""

import csv
import os
import random
import struct
import sys

import numpy as np
import pytest

from support import shared_file
from tflite_files import Net, classifier, litert_outputs, saved_classifier
from tierbench.errors import InputError
from tierbench.models.feeds import generated_inputs
from tierbench.models.spec import ModelSpec, load_model
from tierbench.plan.steps import make_plan
from tierbench.runtimes.reference import mismatch, open_reference
from tierbench.runtimes.registry import open_backend, open_session
from tierbench_kernels.problem import TransposeProblem

TINY = ["ad01_int8", "kws_ref_model", "pretrainedResnet", "pretrainedResnet_quant", "vww_96_int8"]
MACS, WEIGHTS = 25 * 16 * (27 + 9 + 16) + 160, 16 * (27 + 9 + 16) + 160
FORMS = [("fp32", None), ("fp16", None), ("int8", None), ("int8", "uint8"), ("int8", "float32")]


def launches(spec):
    return make_plan(spec.graph(), open_backend("native").capabilities).program.launches


@pytest.mark.parametrize("name", TINY)
def test_mlperf_tiny_has_the_counts_of_its_onnx_copies(name):
    graph = load_model(shared_file(f"models/mlperf_tiny/{name}.tflite"))
    with shared_file("models/expected.csv").open(newline="") as file:
        (row,) = (row for row in csv.DictReader(file) if row["file"] == f"mlperf_tiny/{name}.onnx")
    assert (graph.macs, graph.weights, graph.uncounted) == (int(row["macs"]), int(row["weights"]), ())


@pytest.mark.parametrize("name", TINY)
def test_mlperf_tiny_on_native_is_within_one_step_of_litert(name):
    path = shared_file(f"models/mlperf_tiny/{name}.tflite")
    spec = ModelSpec.of(path)
    session, outliers = open_session(open_backend("native"), spec), []
    for seed in range(10):
        inputs = generated_inputs(spec, seed)
        (ours,), (theirs,) = session.run(inputs), litert_outputs(path, inputs)
        if np.abs(ours.astype(float) - theirs).max() > (1 if theirs.dtype == np.int8 else 1e-5):
            outliers.append(mismatch([ours], open_reference(spec).expected(inputs)))
    # A sum within fp32's rounding error of a tie may fall either way, and a softmax magnifies that one step.
    assert outliers in ([], [None])
    assert not any(isinstance(each.problem, TransposeProblem) for each in launches(spec))


@pytest.mark.parametrize(("kind", "ends"), [*FORMS, ("dynamic", None), ("uint8", None)])
def test_every_form_has_the_same_counts(tmp_path, kind, ends):
    graph = load_model(saved_classifier(tmp_path, kind, ends))
    assert (graph.macs, graph.weights, graph.uncounted) == (MACS, WEIGHTS, ())
    assert {layer.precision for layer in graph.layers if layer.macs} == {"fp32" if "fp" in kind else "int8"}


@pytest.mark.parametrize(("kind", "ends"), FORMS)
def test_native_moves_no_image_and_keeps_integers(tmp_path, kind, ends):
    problems = [each.problem for each in launches(ModelSpec.of(saved_classifier(tmp_path, kind, ends)))]
    assert not any(isinstance(each, TransposeProblem) for each in problems)
    if kind == "int8":
        assert {each.output.element.name for each in problems[:-1]} == {"int8"}


@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize(
    ("backend", "kind", "ends"),
    [
        *((backend, *form) for backend in ("native", "onnxruntime", "litert") for form in FORMS),
        *((backend, kind, None) for backend in ("onnxruntime", "litert") for kind in ("dynamic", "uint8")),
        ("native", "dynamic", None),
    ],
)
def test_runtimes_pass_the_reference(tmp_path, backend, kind, ends, batch):
    spec = ModelSpec.of(saved_classifier(tmp_path, kind, ends), batch=batch)
    inputs = generated_inputs(spec)
    (expected,) = open_reference(spec).expected(inputs)
    outputs = open_session(open_backend(backend), spec).run(inputs)
    assert outputs[0].shape == (batch or 1, 10)
    assert mismatch(outputs, [expected]) is None
    assert mismatch([outputs[0][:, ::-1]], [expected])


@pytest.mark.parametrize("kind", ["int8", "dynamic"])
def test_onnxruntime_passes_on_a_dense_layer_over_rows(tmp_path, kind):
    """LiteRT gives each row a dynamic scale of its own, and ONNX gives them all one."""
    net = Net(kind)
    spec = ModelSpec.of(net.save(tmp_path, net.dense(net.input(1, 6, 32), 5, keep=True)))
    inputs = generated_inputs(spec)
    outputs = open_session(open_backend("onnxruntime"), spec).run(inputs)
    assert mismatch(outputs, open_reference(spec).expected(inputs)) is None


def test_int4_weights_are_unpacked(tmp_path):
    net = Net("int8")
    x, packed = net.input(1, 16), net.random.integers(0, 256, 32, np.uint8)
    weights = net.tensor((4, 16), "int4", packed, [0.02, 0.03, 0.04, 0.05])
    path = net.save(tmp_path, net.op("FULLY_CONNECTED", [x, weights, -1], (1, 4), "FullyConnected"))
    spec = ModelSpec.of(path)
    assert {layer.precision for layer in spec.graph().layers if layer.macs} == {"int4-int8"}
    inputs = generated_inputs(spec)
    (ours,) = open_session(open_backend("native"), spec).run(inputs)
    assert np.abs(ours.astype(int) - litert_outputs(path, inputs)[0]).max() <= 1


def test_dynamic_sizes_come_from_input(tmp_path):
    net = Net()
    path = net.save(tmp_path, net.conv(net.input(1, 1, 1, 2, signature=[-1, -1, -1, 2]), 3, stride=2))
    with pytest.raises(InputError, match="--input"):
        load_model(path)
    spec = ModelSpec.of(path, {"t0": (2, 8, 5, 2)})
    inputs = generated_inputs(spec)
    assert spec.graph().macs == 2 * 4 * 3 * 3 * 18
    (ours,) = open_session(open_backend("native"), spec).run(inputs)
    np.testing.assert_allclose(ours, litert_outputs(path, inputs)[0], atol=1e-5)


@pytest.mark.parametrize("name", ["Vendor_Op", "L2_POOL_2D"])
def test_an_unknown_operator_is_uncounted_and_the_rest_is_counted(tmp_path, name):
    net = Net("int8")
    unknown = net.op(name, [net.conv(net.input(1, 4, 4, 2), 3)], (1, 2, 2, 3))
    graph = load_model(net.save(tmp_path, net.conv(unknown, 5, taps=1)))
    assert [(node.operator, node.reason) for node in graph.uncounted] == [
        (name, f"no counting rule for tflite.{name}")
    ]
    assert graph.macs == 16 * 3 * 18 + 4 * 5 * 3


def test_litert_runs_and_checks_an_operator_that_only_it_knows(tmp_path):
    net = Net()
    spec = ModelSpec.of(net.save(tmp_path, net.op("REVERSE_V2", [net.input(1, 4), net.ints([1])], (1, 4))))
    inputs = generated_inputs(spec)
    (expected,) = open_reference(spec).expected(inputs)
    assert np.array_equal(expected.values, inputs[0][:, ::-1])
    assert mismatch(open_session(open_backend("litert"), spec).run(inputs), [expected]) is None


def test_without_the_extra_one_line_says_what_to_install(tmp_path, monkeypatch):
    path = saved_classifier(tmp_path)
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(InputError, match=r'int8.tflite: .* pip install "tierbench\[litert\]"$'):
        load_model(path)


@pytest.mark.parametrize(
    ("tensor", "shape", "cause"),
    [
        (0, [2**31 - 1] * 4, "claims a shape of"),
        (0, [1, -9, 9, 3], "claims a shape"),
        (3, [16, 3, 2**30, 3], "bytes"),
    ],
)
def test_absurd_sizes_are_refused(tmp_path, tensor, shape, cause):
    net, output = classifier()
    net.graph.tensors[tensor].shape = shape
    with pytest.raises(InputError, match=f"cut short or damaged .*{cause}"):
        load_model(net.save(tmp_path, output))


@pytest.mark.parametrize("kind", ["int8", "dynamic"])
def test_a_damaged_file_gives_a_graph_or_one_line_that_names_it(tmp_path, kind):
    path, draw = saved_classifier(tmp_path, kind), random.Random(0)
    clean, refusals = path.read_bytes(), 0
    for _ in range(int(os.environ.get("TIERBENCH_FUZZ_CASES", "60"))):
        # Offsets, lengths and sizes are all aligned words.
        at, word = (
            draw.randrange(0, len(clean), 4),
            draw.choice([0, 1, 2, 7, -1, -2, 2**31 - 1, -(2**31), 2**16]),
        )
        rest = struct.pack("<i", word) + clean[at + 4 :] if draw.random() < 0.9 else b""
        path.write_bytes(clean[:at] + rest)
        try:
            load_model(path)
        except InputError as error:
            refusals += 1
            assert str(error).startswith(str(path))
            assert "\n" not in str(error)
    assert refusals
