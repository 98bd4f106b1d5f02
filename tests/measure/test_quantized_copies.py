"""What --quantize calibrates on, what it scores, and how many bits its weights keep."""

import numpy as np
import onnx
import pytest

import tierbench
from hand_made_models import write_model
from tierbench.errors import InputError
from tierbench.measure.jobs import DataSpec
from tierbench.measure.models import load_models, with_data, with_quantized
from tierbench.models.feeds import feeds
from tierbench.runtimes import onnx_models


def quantized(folder, inputs, limit=None):
    """The original and its twin. Each input is all of one shade, by which it is known."""
    np.savez(folder / "shades.npz", x=np.arange(inputs, dtype=np.float32).repeat(784).reshape(-1, 784))
    data = DataSpec(str(folder / "shades.npz"), limit=limit)
    return with_quantized(with_data(load_models(["fashion-mlp-64-fp32"]), data), folder, None, 0)


@pytest.mark.parametrize(
    ("inputs", "limit", "calibrated", "scored"),
    [(40, None, 10, 30), (40, 8, 10, 8), (40, 39, 10, 30), (2, None, 1, 1), (1100, None, 256, 844)],
)
def test_no_input_is_both_calibrated_on_and_scored(tmp_path, monkeypatch, inputs, limit, calibrated, scored):
    seen, quantize = set(), onnx_models.quantize

    def watched(spec, batches, *rest, **keywords):
        batches = list(batches)
        seen.update(batch[0].max() for batch in batches)
        quantize(spec, batches[:1], *rest, **keywords)

    monkeypatch.setattr(onnx_models, "quantize", watched)
    original, twin = quantized(tmp_path, inputs, limit)
    shades = set(twin.scoring.data.load().outputs(feeds(twin.spec), lambda batch: batch)[:, 0])
    assert (len(seen), len(shades), seen & shades) == (calibrated, scored, set())
    assert original.scoring.dataset.digest == twin.scoring.dataset.digest


def test_one_input_cannot_serve_both(tmp_path):
    with pytest.raises(InputError, match="--quantize needs 2 inputs"):
        quantized(tmp_path, 1)


@pytest.mark.parametrize(("saturates", "largest"), [(False, 127), (True, 64)])
def test_a_weight_bit_is_lost_only_where_products_saturate(tmp_path, monkeypatch, saturates, largest):
    monkeypatch.setattr(onnx_models, "saturates", lambda: saturates)
    _, twin = quantized(tmp_path, 8)
    tensors = map(onnx.numpy_helper.to_array, onnx.load(twin.spec.model).graph.initializer)
    assert {abs(each).max() for each in tensors if each.dtype == np.int8 and each.ndim == 2} == {largest}


@pytest.mark.parametrize("binding", [{"dims": {"width": 6}}, {"inputs": {"x": (1, 2, 6)}}])
def test_a_twin_is_bound_as_its_original_and_held_against_it(tmp_path, binding):
    generator = np.random.default_rng(0)
    # One large input sets the scale, so that the twin rounds the others to nothing.
    x = generator.normal(size=(80, 2, 6)).astype(np.float32)
    x[:, 0, 0] = 1e4
    weights = generator.normal(size=(5, 2, 1)).astype(np.float32) * np.float32([0, 1])[:, None]
    body = "c = Conv(x, w) p = GlobalAveragePool(c) y = Flatten(p)"
    write_model(tmp_path / "m.onnx", "(float[batch,2,width] x) => (float[batch,5] y)", body, w=weights)
    np.savez(tmp_path / "data.npz", x=x, y=(x.mean(2) @ weights[..., 0].T).argmax(1))
    results = tierbench.network(
        tmp_path / "m.onnx",
        data=tmp_path / "data.npz",
        quantize=True,
        backends=["onnxruntime"],
        threads=[1],
        budget_seconds=0.3,
        **binding,
    )
    original, twin = (record for record in results.records if record.tier == 3)
    assert original.top1 == original.evaluation.agreement == 1
    assert twin.top1 == twin.evaluation.agreement < 0.9
