"""A graph gives its constants by name, wherever its file keeps them."""

import mmap

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx_text import model, run
from saved_specs import drawn, saved
from tierbench.errors import InputError
from tierbench.models.builtin import builtin_network
from tierbench.models.feeds import generated_inputs
from tierbench.models.onnx import editing
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.onnx_models import quantize, standard_model
from tierbench.runtimes.reference import Reference

WEIGHTS = drawn(256, 128)
PRODUCT = "(float[1,256] x) => (float[1,128] y) {{ {} y = MatMul(x, w) }}"


def written(proto, folder, external):
    options = {"location": "data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(proto, folder / "model.onnx", save_as_external_data=external, **options)
    return ModelSpec(str(folder / "model.onnx"))


def stored_as(form):
    """A product whose weights are stored in this form, and the values of those."""
    proto = model(PRODUCT.format(""), opset=21)
    if form == "raw":
        proto.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    elif form == "list":
        proto.graph.initializer.append(
            helper.make_tensor("w", TensorProto.FLOAT, WEIGHTS.shape, WEIGHTS.ravel())
        )
    elif form == "node":
        proto.graph.node.insert(
            0, helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(WEIGHTS))
        )
    else:
        codes = np.clip(np.rint(3 * WEIGHTS / WEIGHTS.std()), -8, 7).astype(np.int8).astype(ml_dtypes.int4)
        proto = model(
            PRODUCT.format("w = DequantizeLinear(q, scale)"), opset=21, q=codes, scale=np.float32(2)
        )
        proto.ir_version = 10
        return proto, 2 * codes.astype(np.float32)
    return proto, WEIGHTS


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("form", ["raw", "list", "node", "int4"])
def test_every_form_of_weights_reaches_the_graph_and_a_library(tmp_path, monkeypatch, form, external):
    proto, values = stored_as(form)
    spec = written(proto, tmp_path, external)
    np.testing.assert_array_equal(spec.graph().open_weights(0)["w"], values)
    (x,) = generated_inputs(spec)
    for most_bytes in (editing.MAX_EMBEDDED_BYTES, 0):
        monkeypatch.setattr(editing, "MAX_EMBEDDED_BYTES", most_bytes)
        np.testing.assert_allclose(Reference(spec).outputs([x])[0], x @ values, atol=1e-3)


@pytest.mark.parametrize("external", [False, True])
def test_raw_weights_are_mapped_and_not_read(tmp_path, external):
    owner = written(stored_as("raw")[0], tmp_path, external).graph().open_weights(0)["w"]
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    assert isinstance(owner, mmap.mmap)


def test_weights_that_are_cut_short_within_the_file_are_refused(tmp_path):
    proto, _ = stored_as("raw")
    proto.graph.initializer[0].raw_data = bytes(100)
    with pytest.raises(InputError, match=r"'w'.*cut short"):
        saved(proto, tmp_path).graph().open_weights(0)["w"]


def test_seeded_weights_are_the_same_in_any_order():
    weights, tensors = (
        ModelSpec("mlp").graph().open_weights(3),
        builtin_network("mlp").model(3).graph.initializer,
    )
    for tensor in (*reversed(tensors), *tensors):
        np.testing.assert_array_equal(weights[tensor.name], numpy_helper.to_array(tensor))


def test_a_large_model_reaches_a_library_in_a_folder_that_is_then_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(editing, "MAX_EMBEDDED_BYTES", 0)
    spec = written(stored_as("raw")[0], tmp_path, external=True)
    with standard_model(spec).serialized() as path:
        assert not path.startswith(str(tmp_path))
        np.testing.assert_allclose(run(onnx.load(path))[0][0], WEIGHTS.sum(axis=0), atol=1e-3)
    with pytest.raises(FileNotFoundError):
        onnx.load(path)


def test_a_large_model_is_quantized(tmp_path, monkeypatch):
    monkeypatch.setattr(editing, "MAX_EMBEDDED_BYTES", 0)
    spec = written(stored_as("raw")[0], tmp_path, external=True)
    quantize(spec, [generated_inputs(spec)], tmp_path / "int8.onnx")
    assert ModelSpec(str(tmp_path / "int8.onnx")).graph().precision == "int8"
