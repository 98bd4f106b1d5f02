"""Models with their values, and inputs that are valid for them."""

import numpy as np
import onnx
import pytest

from onnx_text import model, run
from saved_specs import drawn, model_with_values, saved
from support import shared_file
from tierbench.errors import InputError
from tierbench.graph import without_subnormals
from tierbench.models.feeds import Feed, feeds, generated_inputs, other_inputs
from tierbench.models.spec import ModelSpec

WEIGHTS = drawn(32, 16)


def external(folder):
    folder.mkdir(parents=True, exist_ok=True)
    proto = model("(float[n,32] x) => (float[n,16] y) { y = MatMul(x, w) }", w=WEIGHTS)
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="data")
    return ModelSpec(str(folder / "model.onnx"))


def stored(spec, seed=0):
    return onnx.numpy_helper.to_array(model_with_values(spec, seed).graph.initializer[0])


def test_the_seed_draws_a_built_in():
    first, again, other = (stored(ModelSpec("mlp"), seed) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


def test_nodes_have_the_layers_names(tmp_path):
    proto = model("(float[2] x) => (float[2] y) { a = Relu(x) b = Neg(a) y = Abs(b) }")
    proto.graph.node[1].name = proto.graph.node[2].name = "twice"
    spec = saved(proto, tmp_path)
    names = [node.name for node in model_with_values(spec).graph.node]
    assert names == [layer.name for layer in spec.graph().layers] and len(set(names)) == 3


def test_a_fixed_batch_is_changed_through_its_reshapes(tmp_path):
    text = "(float[1,4,8] x) => (float[1,16] y) { flat = Reshape(x, shape) y = MatMul(flat, w) }"
    spec = saved(model(text, shape=np.array([1, 32]), w=WEIGHTS), tmp_path, batch=3)
    (x,) = generated_inputs(spec)
    np.testing.assert_allclose(run(model_with_values(spec), x=x)[0], x.reshape(3, 32) @ WEIGHTS, atol=1e-4)


def test_weights_listed_as_inputs_are_not_fed():
    spec = ModelSpec(str(shared_file("models/qonnx_zoo/TFC_1W1A.onnx")), batch=2)
    assert feeds(spec) == (Feed("0", (2, 1, 28, 28), np.dtype(np.float32)),)
    assert [value.name for value in model_with_values(spec).graph.input] == ["0"]


def test_external_data_loads_through_hugging_faces_links(tmp_path):
    repository = tmp_path / "models--owner--name"
    snapshot = repository / "snapshots" / "0123"
    spec = external(snapshot)
    (repository / "blobs").mkdir()
    for name in ("model.onnx", "data"):
        (snapshot / name).rename(repository / "blobs" / name[::-1])
        (snapshot / name).symlink_to(f"../../blobs/{name[::-1]}")
    assert (stored(spec) == WEIGHTS).all()


@pytest.mark.parametrize("fault", ["absent", "cut short", "outside"])
def test_bad_external_data_is_refused(tmp_path, fault):
    spec, data = external(tmp_path / "model"), tmp_path / "model" / "data"
    if fault == "cut short":
        data.write_bytes(data.read_bytes()[:100])
    else:
        data.rename(tmp_path / "elsewhere")
    if fault == "outside":
        data.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=f"'data'.* {fault}"):
        model_with_values(spec)


def test_berts_inputs_are_valid_and_seeded():
    spec = ModelSpec("bert-base", batch=2)
    tokens, mask, segments = generated_inputs(spec)
    assert tokens.dtype == np.int64 and tokens.shape == (2, 128)
    assert tokens.min() >= 0 and 20000 < tokens.max() < 30522
    assert (mask == 1).all() and set(segments.flat) == {0, 1}
    assert (generated_inputs(spec)[0] == tokens).all() and (generated_inputs(spec, 1)[0] != tokens).any()


def test_indices_fit_the_smallest_table_that_they_reach(tmp_path):
    text = """(int32[1,200] ids, int64[1,200] position_ids) => (float[] a, float[] b, float[] c) {
        wide = Cast<to=7>(ids)
        turned = Transpose(wide)
        a = Gather(large, ids)
        b = Gather<axis=1>(small, turned)
        c = Gather(large, position_ids)
    }"""
    ids, positions = generated_inputs(saved(model(text, large=(150, 2), small=(100, 5)), tmp_path))
    assert ids.dtype == np.int32 and set(ids.flat) == set(range(5))
    assert (positions == np.arange(200) % 150).all()


INDEXED = {
    "GatherND": ("float[1,32,3] x, int64[1,80,2] i", "y = GatherND(x, i)", [1, 32]),
    "batch_dims": ("float[2,5,3] x, int64[2,80,2] i", "y = GatherND<batch_dims=1>(x, i)", [5, 3]),
    "stacked": (
        "float[2,6] x, int64[80,1] i, int64[80,1] j",
        "both = Concat<axis=1>(j, i) y = GatherND(x, both)",
        [6],
    ),
    "offset": ("float[6,2] x, int64[80,1] i", "on = Add(i, four) y = Gather(x, on)", [2]),
    "ScatterND": ("float[1,4] x, int64[4,2] i, float[4] new", "y = ScatterND(x, i, new)", [1, 4]),
    "ScatterElements": ("float[4,1] x, int64[4,1] i, float[4,1] new", "y = ScatterElements(x, i, new)", [4]),
    "OneHot": ("float[2] x, int64[80,1] i", "y = OneHot(i, four, x)", [4]),
    "RoiAlign": ("float[1,1,4,4] x, int64[1] i", "y = RoiAlign(x, box, i)", [1]),
    "loss": ("float[1,1] x, int64[1] i", "y = SoftmaxCrossEntropyLoss(x, i)", [1]),
    "RotaryEmbedding": (
        "float[80,1,8] x, int64[80,1] i, float[3,4] table",
        "y = com.microsoft.RotaryEmbedding(x, i, table, table)",
        [3],
    ),
}


@pytest.mark.parametrize("kind", INDEXED)
def test_indices_span_what_they_index_and_no_more(tmp_path, kind):
    inputs, body, sizes = INDEXED[kind]
    spec = saved(model(f"({inputs}) => (float[] y) {{ {body} }}", four=np.int64(4), box=(1, 4)), tmp_path)
    fed = dict(zip((feed.name for feed in feeds(spec)), generated_inputs(spec), strict=True))
    rows = fed["i"].reshape(-1, len(sizes))
    assert rows.min() == 0 and (rows.max(axis=0) + 1).tolist() == sizes
    assert not kind.startswith("Scatter") or len(np.unique(rows, axis=0)) == len(rows)
    run(model_with_values(spec), **fed)


def test_a_recurrence_runs_all_its_steps(tmp_path):
    text = "(float[7,1,4] x, int32[1] lengths) => (float[] y) { y = RNN<hidden_size=4>(x, w, w, b, lengths) }"
    assert generated_inputs(saved(model(text, w=(1, 4, 4), b=(1, 8)), tmp_path))[1] == [7]


@pytest.mark.parametrize(("dtype", "low", "high"), [("uint8", 0, 255), ("int8", -128, 127)])
def test_bytes_span_their_range(tmp_path, dtype, low, high):
    text = f"({dtype}[1,5000] x) => (float[] y) {{ y = Cast<to=1>(x) }}"
    (x,) = generated_inputs(saved(model(text), tmp_path))
    assert (x.dtype, x.min(), x.max()) == (dtype, low, high)


def test_floats_are_dense():
    (x,) = generated_inputs(ModelSpec("mlp", retyped="binary"))
    assert x.dtype == np.float32 and x.all() and 0.9 < x.std() < 1.1


def test_subnormal_weights_become_zero():
    weights = np.float32([1e-40, -1e-39, 2e-38, 0, 1])
    np.testing.assert_array_equal(without_subnormals(weights), np.float32([0, 0, 2e-38, 0, 1]))


@pytest.mark.parametrize(
    ("columns", "body"),
    [
        (4, "y = RoiAlign<spatial_scale=0.25>(x, rois, images)"),
        (5, "y = MaxRoiPool<pooled_shape=[2,2], spatial_scale=0.25>(x, rois)"),
        (  # as torchvision exports it
            5,
            """first = Gather<axis=1>(rois, zero) i = Cast<to=7>(first) boxes = Gather<axis=1>(rois, rest)
            y = RoiAlign<spatial_scale=0.25>(x, boxes, i)""",
        ),
    ],
)
def test_boxes_lie_all_over_the_picture(tmp_path, columns, body):
    constants = {"zero": np.int64(0), "rest": np.int64([1, 2, 3, 4]), "images": np.zeros(200, np.int64)}
    text = f"(float[1,2,10,20] x, float[200,{columns}] rois) => (float[] y) {{ {body} }}"
    spec = saved(model(text, **constants), tmp_path)
    inputs = generated_inputs(spec)
    starts, ends = inputs[1][:, -4:-2], inputs[1][:, -2:]
    assert (starts >= 0).all() and (starts < ends).all() and (ends <= [80, 40]).all()
    assert (ends - starts).mean(axis=0) == pytest.approx([80 / 3, 40 / 3], rel=0.2)
    for x, rois in (inputs, other_inputs(spec, inputs)):
        run(model_with_values(spec), x=x, rois=rois)
