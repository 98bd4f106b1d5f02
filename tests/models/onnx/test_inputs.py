"""Binding inputs' shapes, and changing the batch."""

import numpy as np
import pytest

from onnx_text import load, model
from tierbench.errors import InputError


def dynamic(axes="batch,seq,8"):
    return model(f"(float[{axes}] x) => (float[] y) {{ y = MatMul(x, w) }}", w=(8, 4))


def test_each_way_to_bind_gives_the_same_graph():
    by_input = load(dynamic(), inputs={"x": (2, 5, 8)})
    assert (
        by_input == load(dynamic(), dims={"batch": 2, "seq": 5}) == load(dynamic(), dims={"seq": 5}, batch=2)
    )
    assert (by_input.macs, by_input.batch, by_input.notes) == (320, 2, ())
    assert by_input.digest != load(dynamic(), inputs={"x": (5, 2, 8)}).digest


@pytest.mark.parametrize("axes", ["batch,5,8", "?,5,8", "unk__12,5,8", "5,batch_size,8"])
def test_an_unbound_batch_axis_alone_means_one_and_says_so(axes):
    counted = load(dynamic(axes))
    assert counted.macs == 160
    assert "taken as 1" in counted.notes[0]
    assert load(dynamic(axes), batch=3).macs == 480


def test_one_input_binds_the_axes_that_it_shares():
    proto = model("(float[batch,seq] a, float[batch,seq] b) => (float[] y) { y = Add(a, b) }")
    assert load(proto, inputs={"a": (2, 7)}).inputs[1].shape == (2, 7)
    with pytest.raises(InputError, match="--input b=2x9 makes axis 'seq' 9"):
        load(proto, inputs={"a": (2, 7), "b": (2, 9)})


def test_batch_replaces_the_batch_of_a_whole_shape():
    counted = load(dynamic("?,?,8"), inputs={"x": (1, 5, 8)}, batch=4)
    assert counted.inputs[0].shape == (4, 5, 8)
    assert "replaces" in counted.notes[0]


@pytest.mark.parametrize(
    ("axes", "binding", "words"),
    [
        ("batch,seq,8", {}, ["'x'", "--dim seq=128", "--input x=1x128x8"]),
        ("seq_len,1,8", {}, ["--dim seq_len=128"]),
        ("1,?,8", {}, ["'x'", "--input x=1x128x8"]),
        ("", {}, ["'x'", "no shape", "--input x="]),
        ("batch,seq,8", {"inputs": {"z": (1, 5, 8)}}, ["--input", "'z'", "'x'"]),
        ("batch,seq,8", {"dims": {"length": 5}}, ["--dim", "'length'", "'seq'"]),
        ("batch,seq,8", {"inputs": {"x": (5, 8)}}, ["--input x=5x8", "2 axes", "(batch, seq, 8)"]),
        ("batch,seq,8", {"inputs": {"x": (1, 5, 9)}}, ["--input x=1x5x9", "conflicts"]),
        ("1,5,8", {"inputs": {"x": (2, 5, 8)}}, ["conflicts", "--batch"]),
        ("batch,seq,8", {"inputs": {"x": (1, 5, 8)}, "dims": {"seq": 6}}, ["--dim", "'seq'"]),
        ("batch,5,8", {"dims": {"batch": 2}, "batch": 3}, ["--batch 3", "--dim batch=2"]),
        ("batch,5,width", {"dims": {"width": 9}}, ["x=1x5x9", "MatMul", "--dim"]),
        ("batch,seq,8", {"dims": {"seq": -1}}, ["--dim seq=-1"]),
        ("batch,seq,8", {"dims": {"seq": 2**40}}, ["--dim seq="]),
        ("batch,seq,8", {"dims": {"seq": 0}}, ["empty"]),
        ("batch,5,8", {"batch": 0}, ["--batch 0"]),
    ],
)
def test_bad_bindings_name_the_input_and_the_flag(axes, binding, words):
    with pytest.raises(InputError) as caught:
        load(dynamic(axes), **binding)
    message = str(caught.value)
    assert "\n" not in message
    assert [word for word in ["test.onnx", *words] if word not in message] == []


@pytest.mark.parametrize("shape", [(1, 4, 8, 8), (1, 3, 2, 2), (1, 3, 1, 1), (1, 3, 9, 9)])
def test_sizes_that_the_layers_cannot_take_are_refused(shape):
    text = "(float[n,c,h,w] x) => (float[] y) { a = Conv(x, k) y = Reshape(a, target) }"
    proto = model(text, k=(2, 3, 3, 3), target=np.int64([1, 72]))
    assert load(proto, inputs={"x": (1, 3, 8, 8)}).macs == 72 * 27
    with pytest.raises(InputError, match="cannot run"):
        load(proto, inputs={"x": shape})


@pytest.mark.parametrize("target", [[2, 12], [2, -1], [-1, 12]])
def test_a_fixed_batch_is_changed_through_reshapes(target):
    text = "(float[2,3,4] x) => (float[] y) { flat = Reshape(x, target) y = MatMul(flat, w) }"
    counted = load(model(text, target=np.int64(target), w=(12, 5)), batch=3)
    assert (counted.macs, counted.batch, counted.outputs[0].shape) == (180, 3, (3, 5))


@pytest.mark.parametrize(
    "text",
    [
        "(float[4,4,1] x) => (float[] y) { t = Transpose<perm=[0,2,1]>(x) y = RNN<hidden_size=4>(t, w, w) }",
        "(float[4,6] x) => (float[] y) { t = Transpose(x) y = MatMul(x, t) }",  # rows attend to each other
        "(float[4,1,4] x) => (float[] y) { c = Concat<axis=0>(x, w4) y = Relu(c) }",
        "(float[4,6] a, float[6,2] b) => (float[] y) { y = MatMul(a, b) }",
    ],
)
def test_a_first_axis_that_is_no_batch_is_not_changed(text):
    with pytest.raises(InputError, match=r"--batch 8.*dynamic batch axis"):
        load(model(text, w=(1, 4, 4), w4=(4, 1, 4)), batch=8)


def recurrent(inputs, body):
    return model(f"({inputs}) => (float[] y) {{ {body} }}", w=(1, 4, 4), table=(50, 4), dense=(4, 4))


@pytest.mark.parametrize(
    ("inputs", "body", "binding"),
    [
        ("float[7,1,4] x", "y = RNN<hidden_size=4>(x, w, w)", {}),
        ("float[L,N,4] x", "y = RNN<hidden_size=4>(x, w, w)", {"dims": {"L": 7}}),
        ("float[7,?,4] x, float[1,?,4] h", "y = RNN<hidden_size=4>(x, w, w, , , h)", {}),
        ("int64[7,1] x", "e = Gather(table, x) t = Tanh(e) y = RNN<hidden_size=4>(t, w, w)", {}),
        ("float[1,7,4] x", "t = Transpose<perm=[1,0,2]>(x) y = RNN<hidden_size=4>(t, w, w)", {}),
        ("float[1,7,4] x", "y = RNN<hidden_size=4, layout=1>(x, w, w)", {}),
    ],
)
def test_a_recurrent_layer_tells_time_from_batch(inputs, body, binding):
    for batch, size in ((None, 1), (3, 3)):
        counted = load(recurrent(inputs, body), batch=batch, **binding)
        assert (counted.batch, counted.macs) == (size, size * 7 * 32)
        assert counted.layers[-1].work[-1].calls == 7


@pytest.mark.parametrize("axes", ["?,1,4", "L,N,4", "unk__1,unk__2,4"])
def test_an_unbound_time_axis_is_never_taken_as_one_step(axes):
    with pytest.raises(InputError, match=r"unbound axis.*--input x=128x1x4"):
        load(recurrent(f"float[{axes}] x", "m = MatMul(x, dense) y = RNN<hidden_size=4>(m, w, w)"))


@pytest.mark.parametrize(("stored", "macs"), [("N,8", 128), ("4,8", 128), ("1,8", 0)])
def test_a_shape_stored_for_another_batch_is_not_believed(stored, macs):
    text = f"(float[N,8] x) => (float[] y) <float[{stored}] r> {{ r = custom.Odd(x) y = MatMul(r, w) }}"
    counted = load(model(text, w=(8, 4)), batch=4)
    assert (counted.macs, len(counted.uncounted)) == (macs, 1 if macs else 2)


ATTENTION = """heads = Reshape(x, split) q = Transpose<perm=[1,0,2]>(heads) k = Transpose<perm=[1,2,0]>(heads)
    scores = MatMul(q, k) masked = Add(scores, mask) weights = Softmax(masked) y = MatMul(weights, q)"""
CELL = "a = Gather(x, zero) h = MatMul(a, dense) b = Gather(x, one) s = Add(h, b) y = MatMul(s, dense)"
TOWERS = """a = Gather(x, zero) b = Gather(x, one) p = MatMul(a, dense) q = MatMul(b, dense)
    c = Concat<axis=0>(p, q) y = MatMul(c, dense)"""


def fixed(inputs, body):
    constants = {
        "zero": np.int64(0),
        "one": np.int64(1),
        "first": np.int64([0]),
        "split": np.int64([5, -1, 2]),
    }
    weights = {"kernel": (8, 3, 3, 3), "taps": (4, 4, 3), "dense": (4, 4), "table": (50, 4)}
    return model(f"({inputs}) => (float[] y) {{ {body} }}", **constants, **weights)


@pytest.mark.parametrize(
    ("inputs", "body", "batch"),
    [
        (
            "uint8[9,12,3] x",
            "f = Cast<to=1>(x) t = Transpose<perm=[2,0,1]>(f) u = Unsqueeze(t, first) y = Conv(u, kernel)",
            1,
        ),
        ("float[3,9,12] x", "u = Unsqueeze(x, first) y = Conv(u, kernel)", 1),
        ("float[4,12] x", "u = Unsqueeze(x, first) y = Conv(u, taps)", 1),
        (
            "float[9,4] x",
            "a = MatMul(x, dense) m = ReduceMax(a, first) y = MatMul(m, dense)",
            1,
        ),  # a point cloud
        ("float[5,4] x, float[5,5] mask", ATTENTION, 1),
        ("float[5,3,4] x, float[5,5] mask", ATTENTION, 3),
        ("int64[5,3] ids, float[5,5] mask", f"x = Gather(table, ids) {ATTENTION}", 3),
        ("float[2,3,4] x", CELL, 3),
        ("float[2,3,4] x", TOWERS, 2),
        ("float[5,9,12,3] x", "t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, kernel)", 5),
        ("float[5,3,4] x", "a = MatMul(x, dense) y = ReduceMean(a)", 5),  # a loss
        ("float[5,3,4] x", "y = custom.Mystery(x)", 5),
    ],
)
def test_an_axis_along_which_layers_mix_values_is_no_batch(inputs, body, batch):
    assert load(fixed(inputs, body)).batch == batch


@pytest.mark.parametrize("given", [1, 3])
def test_batch_sets_the_second_axis_of_a_sequence_that_has_its_tokens_first(given):
    proto = fixed("float[?,?,4] x, float[5,5] mask", ATTENTION)
    assert load(proto, inputs={"x": (5, given, 4)}).batch == given
    counted = load(proto, inputs={"x": (5, given, 4)}, batch=8)
    assert (counted.batch, counted.inputs[0].shape, counted.macs) == (8, (5, 8, 4), 8 * 2 * 5 * 5 * 4)


def test_batch_does_not_set_the_height_of_an_image():
    proto = fixed(
        "float[H,W,3] x", "t = Transpose<perm=[2,0,1]>(x) u = Unsqueeze(t, first) y = Conv(u, kernel)"
    )
    assert load(proto, dims={"H": 9, "W": 12}).batch == 1
    with pytest.raises(InputError, match="no batch axis"):
        load(proto, inputs={"x": (9, 12, 3)}, batch=8)


@pytest.mark.parametrize("batch", [None, 1])
@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[?,12,3] x", "t = Transpose<perm=[2,0,1]>(x) u = Unsqueeze(t, first) y = Conv(u, kernel)"),
        ("float[N,4] x", "a = MatMul(x, dense) m = ReduceMax(a, first) y = MatMul(m, dense)"),
        ("float[L,4] x", "t = Transpose(x) s = MatMul(x, t) y = MatMul(s, x)"),
    ],
)
def test_an_open_axis_that_is_no_batch_is_not_taken_as_one(inputs, body, batch):
    with pytest.raises(InputError, match=r"unbound axis.*--input x=128x"):
        load(fixed(inputs, body), batch=batch)


def test_an_open_batch_that_the_model_can_take_only_as_one_stays_the_batch():
    proto = model(
        "(float[N,2,4] x) => (float[] y) { f = Reshape(x, row) y = MatMul(f, w) }",
        row=np.int64([1, 8]),
        w=(8, 3),
    )
    assert load(proto).macs == 24
