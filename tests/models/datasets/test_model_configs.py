"""Images are prepared as the files beside a model say, or the user is asked."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import tierbench
from tierbench.errors import InputError
from tierbench.features.fleet.jobs import model_upload
from tierbench.measure.jobs import DataSpec
from tierbench.measure.models import load_models, with_data, with_quantized
from tierbench.models.feeds import feeds

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 71, 3), np.uint8))
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
VIT = {"do_normalize": True, "do_resize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": 16}
TIMM = {"input_size": [3, 16, 16], "interpolation": "bicubic", "crop_pct": 0.8, "mean": MEAN, "std": STD}
HUGGING_FACE = "preprocessor_config.json"


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for name in ("a.png", "b.png"):
        PHOTO.save(tmp_path / "photos" / name)


def publish(folder, config=None, name=HUGGING_FACE, model="model.onnx"):
    """A model whose three scores are the means of the channels, with a config at the top of its folder."""
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
        means (float[1,3,16,16] x) => (float[1,3] y) <float[3,3] w = {1,0,0, 0,1,0, 0,0,1}>
        { pooled = GlobalAveragePool(x) flat = Flatten(pooled) y = MatMul(flat, w) }""")
    proto.doc_string = folder.name  # or else a run would take two for the same model
    (folder / model).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, folder / model)
    if config is not None:
        (folder / name).write_text(config if isinstance(config, str) else json.dumps(config))
    return folder / model


def scored(path, preprocessing=None):
    return with_data(load_models([path]), DataSpec("photos", preprocessing=preprocessing))


def fed(model):
    """As a worker loads it."""
    return next(model.scoring.data.load().batches(feeds(model.spec)))[0][0]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": 16}),
        ("ConvNext", {"size": 16, "crop_pct": 0.875, "image_mean": MEAN, "image_std": STD}),
        ("Bit", {"size": {"shortest_edge": 19}, "crop_size": {"height": 16, "width": 16}}),
        ("CLIP", {"size": 16, "crop_size": 16}),
        ("DeiT", {"size": 21, "crop_size": 16}),
        ("Levit", {"size": 16, "crop_size": 16}),
        ("PoolFormer", {"size": 16, "crop_size": 16, "crop_pct": 0.8}),
        ("MobileViT", {"size": 20, "crop_size": 16}),
        ("EfficientNet", {"size": 16, "rescale_factor": 1 / 127.5, "rescale_offset": True}),
    ],
)
@pytest.mark.parametrize("numbers_as_sizes", [False, True])
def test_pixels_are_those_that_transformers_gives(tmp_path, kind, settings, numbers_as_sizes):
    transformers = pytest.importorskip("transformers")
    processor = getattr(transformers, f"{kind}ImageProcessorPil", None)
    processor = (processor or getattr(transformers, f"{kind}ImageProcessor"))(**settings)
    config = json.loads(processor.to_json_string()) | (settings if numbers_as_sizes else {})
    (model,) = scored(publish(tmp_path, config))
    expected = np.asarray(processor(PHOTO)["pixel_values"][0])
    np.testing.assert_allclose(fed(model), expected, atol=0.035)  # the filters may round a shade apart
    assert abs(fed(model) - expected).mean() < 1e-3


@pytest.mark.parametrize(
    ("changes", "resized"),
    [
        ({}, (31, 20)),
        ({"crop_mode": "squash"}, (20, 20)),
        ({"input_size": [3, 12, 12], "test_input_size": [3, 16, 16], "test_crop_pct": 1.0}, (25, 16)),
    ],
)
def test_timm_resizes_and_crops_as_its_config_says(tmp_path, changes, resized):
    (model,) = scored(publish(tmp_path, {"pretrained_cfg": TIMM | changes}, "config.json"))
    left, top = (round((edge - 16) / 2) for edge in resized)
    pixels = np.asarray(PHOTO.resize(resized, Image.Resampling.BICUBIC))[top : top + 16, left : left + 16]
    np.testing.assert_allclose(fed(model), ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1), atol=0.02)


def test_the_recipe_is_found_above_onnx_travels_in_a_fleet_and_serves_the_twin(tmp_path):
    path = publish(tmp_path / "hub", VIT, model="onnx/model.onnx")
    (tmp_path / "twins").mkdir()
    symmetric = fed(*scored(path, "symmetric"))
    for model in with_quantized(scored(path), tmp_path / "twins", None, 0):
        np.testing.assert_allclose(fed(model), symmetric, atol=1e-6)
    assert fed(*scored(path, "raw")).max() > 100
    assert f"there/{HUGGING_FACE}" in model_upload(str(path), None, "there").files


def test_each_model_of_a_run_is_scored_by_its_own_recipe(tmp_path):
    """All channels of a grey photo are alike, so the class is the one whose mean is the lowest."""
    for name in ("a.png", "b.png"):
        PHOTO.convert("L").save(tmp_path / "photos" / name)
    (tmp_path / "photos/labels.txt").write_text("2\n2\n")
    means = {"right": [0.5, 0.5, 0.1], "wrong": [0.5, 0.1, 0.5]}
    models = [publish(tmp_path / name, VIT | {"image_mean": mean}) for name, mean in means.items()]
    results = tierbench.network(*models, data="photos", backends=["native"], threads=[1], budget_seconds=0.03)
    assert [record.top1 for record in results.records] == [1, 0]


def test_copies_of_a_model_with_different_recipes_are_not_scored_as_one(tmp_path):
    first, second = (
        publish(tmp_path / name, VIT | {"image_mean": mean}) for name, mean in (("a", 0), ("b", 1))
    )
    second.write_bytes(first.read_bytes())
    with pytest.raises(InputError, match="same model with different preprocessing"):
        tierbench.network(first, second, data="photos")


def test_the_first_mobilevit_configs_give_bgr(tmp_path):
    config = {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 20, "crop_size": 16}
    rgb = fed(*scored(publish(tmp_path / "rgb", config | {"do_flip_channels": False})))
    bgr = fed(*scored(publish(tmp_path / "bgr", config | {"do_flip_channels": True})))
    np.testing.assert_array_equal(bgr, rgb[::-1])


@pytest.mark.parametrize(
    ("config", "name", "cause"),
    [
        (None, HUGGING_FACE, "no file says"),
        ({"model_type": "vit"}, "config.json", "no file says"),
        ("{", HUGGING_FACE, "not valid JSON"),
        ("[]", HUGGING_FACE, "not a JSON object"),
        ({"size": 16}, HUGGING_FACE, "image_mean"),
        (VIT | {"image_std": [0, 1, 1]}, HUGGING_FACE, "image_std"),
        (VIT | {"image_mean": [0.1, 0.2]}, HUGGING_FACE, "2 channels"),
        (VIT | {"do_pad": True}, HUGGING_FACE, "do_pad"),
        (VIT | {"crop_pct": 99}, HUGGING_FACE, "crop"),
        (VIT | {"size": {"shortest_edge": 800, "longest_edge": 1333}}, HUGGING_FACE, "size of its own"),
        ({"pretrained_cfg": TIMM | {"crop_mode": "border"}}, "config.json", "crop_mode"),
    ],
)
def test_without_a_recipe_that_can_be_followed_it_asks(tmp_path, config, name, cause):
    path = publish(tmp_path, config, name)
    with pytest.raises(InputError, match=f"{cause}.*--preprocess"):
        scored(path)
    assert fed(*scored(path, "unit")).max() <= 1


def test_a_shipped_model_needs_no_recipe():
    assert 0.5 < fed(*scored("fashion-mlp-64-fp32")).max() <= 1
