"""The reference is exact, and its rule passes right answers and refuses wrong ones."""

import gzip
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnx_text import QONNX, model
from saved_specs import library_model, residual_network, saved
from small_models import reference_outputs
from support import shared_file
from tierbench.models.feeds import generated_inputs
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.reference import Expected, Reference, mismatch


def changed(spec, folder, change):
    """The model with `change` made to its four-axis weights."""
    proto = library_model(spec)
    for tensor in [tensor for tensor in proto.graph.initializer if len(tensor.dims) == 4][-1:]:
        values = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(change(values).astype(values.dtype), tensor.name))
    return saved(proto, folder, "changed")


def verdict(spec, other):
    inputs = generated_inputs(spec)
    return mismatch(reference_outputs(other, 0, inputs), Reference(spec).expected(inputs))


@pytest.mark.parametrize("name", ["TFC_1W1A", "TFC_1W2A", "TFC_2W2A"])
def test_it_reproduces_the_qonnx_executor(name):
    pixels = np.frombuffer(gzip.decompress(shared_file("mnist/t10k-images-idx3-ubyte.gz").read_bytes()), "u1")
    images = (pixels[16:] / 255).astype(np.float32).reshape(-1, 1, 28, 28)
    spec = ModelSpec(str(shared_file(f"models/qonnx_zoo/{name}.onnx")), batch=len(images))
    wanted = np.load(shared_file("models/qonnx_zoo/tfc_reference_outputs.npz"))[name]
    np.testing.assert_allclose(reference_outputs(spec, 0, [images])[0], wanted, atol=1e-5)


@pytest.mark.parametrize(("dtype", "value"), [("uint8", 255), ("int8", -128)])
@pytest.mark.parametrize("weight", [127, -128])
def test_integer_products_do_not_saturate(tmp_path, dtype, value, weight):
    text = f"""({dtype}[4,64] x) => (int32[4,16] y, {dtype}[4,16] z) {{
        y = MatMulInteger(x, w, zero)
        z = QLinearMatMul(x, one, zero, w, one, signed, step, middle)
    }}"""
    operands = {"one": np.float32(1), "step": np.float32(2**15), "signed": np.int8(0)}
    middle = np.array(128 * (dtype == "uint8"), dtype)
    proto = model(
        text, w=np.full((64, 16), weight, np.int8), zero=np.zeros((), dtype), middle=middle, **operands
    )
    sums, codes = reference_outputs(saved(proto, tmp_path), 0, [np.full((4, 64), value, dtype)])
    assert (sums == 64 * value * weight).all()
    assert (codes == round(64 * value * weight / 2**15) + int(middle)).all()


def test_floats_may_differ_by_rounding_but_not_by_bf16(tmp_path):
    spec = saved(residual_network(), tmp_path)
    assert verdict(spec, changed(spec, tmp_path, lambda w: w * (1 + 2e-5))) is None
    assert "'y' is off by" in verdict(spec, changed(spec, tmp_path, lambda w: w.astype(ml_dtypes.bfloat16)))


@pytest.mark.parametrize("retyped", [None, "fp32", "int8"])
def test_a_wrong_layer_is_refused(tmp_path, retyped):
    spec = ModelSpec("cnv", retyped=retyped)
    assert verdict(spec, changed(spec, tmp_path, lambda w: w)) is None
    assert verdict(spec, changed(spec, tmp_path, lambda w: w.swapaxes(2, 3)))


def test_an_int8_output_may_be_one_step_off(tmp_path):
    text = "(float[1,2] x) => (float[1,2] y) { q = QuantizeLinear(x, step) y = DequantizeLinear(q, step) }"
    x = np.array([[1, 2]], np.float32)
    expected = Reference(saved(model(text, step=np.float32(0.25)), tmp_path)).expected([x])
    assert mismatch([x + 0.25], expected) is None and mismatch([x + 0.5], expected)


def test_a_tie_may_fall_either_way_and_excuses_only_its_own_input(tmp_path):
    text = f"(float[2,2] x) => (float[2,1] y) {{ sum = MatMul(x, w) y = {QONNX}.BipolarQuant(sum, one) }}"
    spec = saved(model(text, w=(2, 1), one=np.float32(1)), tmp_path)
    expected = Reference(spec).expected([np.array([[1 + 2**-23, -1], [2, 1]], np.float32)])
    assert mismatch([np.array([[-1.0], [1]])], expected) is None and not expected[0].loose
    assert mismatch([np.array([[1.0], [-1]])], expected)


def test_whole_sums_that_meet_their_thresholds_are_no_ties(tmp_path):
    text = f"(float[1,2] x) => (float[1,1] y) {{ sum = MatMul(x, w) y = {QONNX}.MultiThreshold(sum, t) }}"
    spec = saved(model(text, w=(2, 1), t=np.float32([[2]])), tmp_path)
    assert mismatch([np.zeros((1, 1))], Reference(spec).expected([np.ones((1, 2), np.float32)]))


def test_shapes_counts_and_nans_must_match():
    wanted = Expected("y", np.array([1.0, np.inf]), np.array(0.1))
    assert mismatch([np.array([1.05, np.inf])], [wanted]) is None
    assert "off by inf" in mismatch([np.array([np.nan, np.inf])], [wanted])
    assert "shape (1, 2)" in mismatch([wanted.values[None]], [wanted])
    assert "0 outputs" in mismatch([], [wanted])
    assert replace(wanted, allowed=np.array(3.0)).loose
