"""External data stays within the model's folder, wherever the model names it and whoever loads it."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tierbench
from onnx_text import model
from saved_specs import model_with_values
from tierbench.errors import InputError
from tierbench.features.fleet.jobs import model_upload
from tierbench.models.onnx.nodes import stored_tensors
from tierbench.models.spec import ModelSpec, load_model
from tierbench.runtimes.onnx_models import quantize
from tierbench.runtimes.reference import Reference
from tierbench.runtimes.registry import open_session
from tierbench_kernels.registry import open_backend

WEIGHTS = np.arange(16 * 8, dtype=np.float32).reshape(16, 8)
INPUT = np.ones((1, 16), np.float32)


def external(location, name="w", values=WEIGHTS):
    tensor = numpy_helper.from_array(values, name)
    onnx.external_data_helper.set_external_data(tensor, str(location), 0, values.nbytes)
    tensor.ClearField("raw_data")
    return tensor


def product():
    return model("(float[1,16] x) => (float[1,8] y) { y = MatMul(x, w) }")


def save(folder, location="data", proto=None):
    if proto is None:
        proto = product()
        proto.graph.initializer.append(external(location))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def cached(hub, shared_store=False):
    """As Hugging Face's cache holds a download: both files are links to blobs."""
    repository = hub / "models--owner--name"
    path = save(repository / "snapshots" / "0123" / "onnx")
    (repository / "blobs").mkdir()
    path.rename(repository / "blobs" / "aa11")
    path.symlink_to("../../../blobs/aa11")
    (path.parent / "data").symlink_to("../../../blobs/bb22")
    if shared_store:
        (hub / "blobs" / "bb").mkdir(parents=True)
        (repository / "blobs" / "bb22").symlink_to("../../blobs/bb/bb22")
    (path.parent / "data").write_bytes(WEIGHTS.tobytes())
    return path


def session(backend):
    def run(path, _):
        if backend != "native":
            pytest.importorskip(backend)
        return open_session(open_backend(backend), ModelSpec(str(path)))

    return run


ROUTES = {
    "reader": lambda path, _: load_model(path),
    "reference": lambda path, _: Reference(ModelSpec(str(path))).outputs([INPUT]),
    "executor": session("native"),
    "onnxruntime": session("onnxruntime"),
    "openvino": session("openvino"),
    "quantize": lambda path, out: quantize(ModelSpec(str(path)), [[INPUT]], out / "int8.onnx"),
    "synth": lambda path, out: tierbench.synth(path, output=out / "proxy.onnx"),
    "fleet": lambda path, _: model_upload(str(path), None, "place"),
    "kit": lambda path, out: tierbench.calibrate(kit=out / "kit", proxies=[path], cases=1),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("way", ["absolute", "parent", "link", "linked folder", "like name", "cache link"])
def test_no_route_follows_a_path_out_of_the_folder(tmp_path, route, way):
    folder, outside = tmp_path / "model", tmp_path / "model2" / "outside"
    outside.parent.mkdir()
    outside.write_bytes(WEIGHTS.tobytes())
    locations = {"absolute": outside, "parent": "sub/../../model2/outside", "linked folder": "sub/outside"}
    if way == "cache link":
        path = cached(tmp_path / "hub")
        (path.parent / "data").unlink()
    else:
        path = save(folder, locations.get(way, "../model2/outside" if way == "like name" else "data"))
    (path.parent / "data").symlink_to(outside)
    if way == "linked folder":
        (folder / "sub").symlink_to(outside.parent)
    with pytest.raises(InputError, match="outside the model's folder"):
        ROUTES[route](path, tmp_path)


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_loads_hugging_faces_cache(tmp_path, route):
    ROUTES[route](cached(tmp_path / "hub"), tmp_path)


@pytest.mark.parametrize("shared_store", [False, True])
def test_the_caches_weights_are_the_ones_that_run(tmp_path, shared_store):
    path = cached(tmp_path, shared_store)
    (result,) = ROUTES["reference"](path, None)
    assert result.tolist() == (INPUT @ WEIGHTS).tolist()
    assert ROUTES["fleet"](path, None).files["place/data"].read_bytes() == WEIGHTS.tobytes()


def test_a_model_in_the_cache_cannot_name_another_blob(tmp_path):
    path = cached(tmp_path)
    save(path.parent, "../../../blobs/bb22")
    with pytest.raises(InputError, match="outside the model's folder"):
        load_model(path)


def test_a_kit_holds_a_proxys_weights_within_its_file(tmp_path):
    ROUTES["kit"](cached(tmp_path / "hub"), tmp_path)
    (written,) = (tmp_path / "kit" / "models").glob("proxy*")
    tensors = list(stored_tensors(onnx.load(written, load_external_data=False)))
    assert [len(tensor.raw_data) for tensor in tensors] == [WEIGHTS.nbytes]


def places(descriptor=onnx.ModelProto.DESCRIPTOR, trail=()):
    """Each way from a model to a tensor, by ONNX's own schema, through at most one subgraph."""
    for field in descriptor.fields:
        inner = field.message_type
        if inner is onnx.TensorProto.DESCRIPTOR:
            yield (*trail, field.name)
        elif (
            inner
            and "Type" not in inner.name
            and not (field.name in ("g", "graphs") and {"g", "graphs"} & {*trail})
        ):
            yield from places(inner, (*trail, field.name))


def test_a_path_is_checked_wherever_onnx_can_store_a_tensor(tmp_path):
    (tmp_path / "outside").write_bytes(WEIGHTS.tobytes())
    trails = list(places())
    assert len(trails) > 50
    for trail in trails:
        proto = message = product()
        for name in trail:
            message = getattr(message, name)
            message = message.add() if hasattr(message, "add") else message
        message.CopyFrom(external("../outside"))
        with pytest.raises(InputError, match="outside the model's folder"):
            load_model(save(tmp_path / "model", proto=proto))


def test_a_runtime_never_looks_for_sparse_weights_in_the_working_folder(tmp_path, monkeypatch):
    """Given a model's bytes, ONNX Runtime takes a location to be relative to where it runs."""
    proto, values = product(), np.float32([5])
    indices = numpy_helper.from_array(np.int64([0]))
    proto.graph.sparse_initializer.append(
        helper.make_sparse_tensor(external("data", values=values), indices, WEIGHTS.shape)
    )
    path = save(tmp_path / "model", proto=proto)
    (tmp_path / "data").write_bytes(np.float32([7]).tobytes())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="absent"):
        model_with_values(ModelSpec(str(path)))
    (path.parent / "data").write_bytes(values.tobytes())
    assert ROUTES["reference"](path, None)[0][0, 0] == 5
