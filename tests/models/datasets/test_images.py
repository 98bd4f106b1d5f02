"""Data held as a folder of images."""

import numpy as np
import pytest
from PIL import Image

from tierbench.errors import InputError
from tierbench.models.datasets import images, load_dataset
from tierbench.models.feeds import Feed

RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = RGB[..., 0]


def feeds(*shape):
    return [Feed("x", (1, *shape), np.dtype(np.float32))]


def fill(folder, *names):
    """Each image is all of one grey: its place among `names`."""
    for shade, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), shade).save(folder / name)
    return folder


def labels_by_shade(folder, labels=None):
    dataset = load_dataset(folder, labels, preprocessing="raw")
    shades = dataset.outputs(feeds(1, 2, 2), lambda inputs: inputs)[:, 0]
    return [label for _, label in sorted(zip(shades, dataset.labels.tolist(), strict=True))]


def decoded(folder, *shape, preprocessing="raw"):
    (batch,) = load_dataset(folder, preprocessing=preprocessing).batches(feeds(*shape))
    return batch[0][0]


def test_a_subfolder_for_each_class_among_stray_files(tmp_path):
    fill(
        tmp_path, "dog/a.PNG", "cat/deep/b.bmp", "dog/c.png", "preview.png", ".cache/d.png", "__MACOSX/e.png"
    )
    (tmp_path / "cow").mkdir()
    for name in ("cat/._b.png", "cat/Thumbs.db", "cat/notes.txt", ".DS_Store"):
        (tmp_path / name).write_text("stray")
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    assert labels_by_shade(tmp_path) == [2, 0, 2]
    dataset = load_dataset(tmp_path)
    dataset.check(feeds(4), (1, 3))
    assert "sorted order of their names; other files left out: 2" in dataset.preprocessing(feeds(4))
    with pytest.raises(InputError, match=r"3 classes \('cat', 'cow', 'dog'\), but the model has 1,000"):
        dataset.check(feeds(4), (1, 1000))


def test_numbered_subfolders_are_their_own_labels(tmp_path):
    assert labels_by_shade(fill(tmp_path, "10/a.png", "2/a.png", "007/a.png")) == [10, 2, 7]


@pytest.mark.parametrize(
    "content",
    [
        b"img10.png 7\nimg2.png 0\nmy cat.png 3\n",
        b"0\r\n7\r\n3\r\n\r\n",
        b'\xef\xbb\xbf"IMG2.PNG",0\n"C:\\photos\\img10.png",7\n"./my cat.png",3',
        b"Test set\n\nLabel;File name\n3;my cat.png\n7;img10.png\n0;img2.png\n",
        b"id,label\nimg10,7.0\nimg2,0.0\nmy cat,3.0\n",
        "photo\tclass\nimg10.png\t7\nimg2.png\t0\nmy cat.png\t3\n".encode("utf-16"),
    ],
    ids=["list", "in order", "quoted", "table", "stems", "utf-16"],
)
def test_a_labels_file_as_people_save_it(tmp_path, content):
    folder = fill(tmp_path / "photos", "img2.png", "img10.png", "my cat.png")
    (tmp_path / "given").write_bytes(content)
    assert labels_by_shade(folder, tmp_path / "given") == [0, 7, 3]
    (folder / "Labels.csv").write_bytes(content)
    assert labels_by_shade(folder) == [0, 7, 3]


def test_a_labels_file_may_name_its_classes(tmp_path):
    (fill(tmp_path, "a.png", "b.png") / "labels.csv").write_text("file,label\na.png,dog\nb.png,cat\n")
    assert labels_by_shade(tmp_path) == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("p/a.png 1\n", "1 labels for 3 images, and none for 'p/b.png'"),
        ("1\n2\n", "2 labels, but .* 3 inputs"),
        ("z.png 1\n", "'z.png' is not among"),
        ("b.png 1\nb.png 2\n", "listed twice"),
        ("a.png 1\n", "any of several"),
        ("file,label\np/a.png,\n", "line 2: label is empty"),
        ("file,label\np/a.png,1\nq/a.png,2\nb.png,?\n", "line 4: .* not a whole number"),
        ("cat\ndog\n", "no header row"),
    ],
)
def test_labels_that_do_not_fit(tmp_path, text, message):
    (tmp_path / "given.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        load_dataset(fill(tmp_path / "photos", "p/a.png", "p/b.png", "q/a.png"), tmp_path / "given.txt")


def test_layouts(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    np.testing.assert_array_equal(decoded(tmp_path, 4, 6, 3), RGB)
    np.testing.assert_array_equal(decoded(tmp_path, 3, 4, 6), RGB.transpose(2, 0, 1))
    np.testing.assert_allclose(decoded(tmp_path, 4, 6), RGB @ [0.299, 0.587, 0.114], atol=0.51)
    assert decoded(tmp_path, 3, 9, 9).shape == (3, 9, 9)
    assert load_dataset(tmp_path).labels is None


@pytest.mark.parametrize(
    "image",
    [
        *(Image.fromarray(GREY).convert(mode) for mode in ("L", "LA", "P", "RGB", "RGBA")),
        Image.fromarray(GREY.astype(np.uint16) * 257),
    ],
    ids=lambda image: image.mode,
)
def test_every_mode_gives_the_same_pixels(tmp_path, image):
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(decoded(tmp_path, 3, 4, 6), [GREY] * 3)


def test_transparency_is_white(tmp_path):
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert (decoded(tmp_path, 3, 2, 2) == 255).all()


def test_a_photo_is_turned_upright(tmp_path):
    upright, exif = np.kron(GREY, np.ones((8, 8), np.uint8)), Image.Exif()
    exif[0x0112] = 6  # the orientation: to be turned clockwise
    Image.fromarray(np.rot90(upright)).save(tmp_path / "IMG_1.JPG", exif=exif, quality=100)
    np.testing.assert_allclose(decoded(tmp_path, 32, 48), upright, atol=2)


@pytest.mark.parametrize(
    ("size", "resized", "corner"), [((500, 375), (341, 256), (58, 16)), ((90, 200), (256, 568), (16, 172))]
)
def test_imagenet_resizes_crops_and_normalizes(tmp_path, size, resized, corner):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8))
    image.save(tmp_path / "a.bmp")
    cropped = image.resize(resized, Image.Resampling.BILINEAR).crop((*corner, *np.add(corner, 224)))
    expected = (np.asarray(cropped) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    actual = decoded(tmp_path, 3, 224, 224, preprocessing="imagenet").transpose(1, 2, 0)
    np.testing.assert_allclose(actual, expected, atol=1.01 / 255 / 0.224)  # one level, from rounding
    assert np.isclose(actual, expected, atol=1e-5).mean() > 0.99
    text = load_dataset(tmp_path, preprocessing="imagenet").preprocessing(feeds(3, 224, 224))
    assert "cover 256x256, centre 224x224" in text


def test_images_are_decoded_late_but_their_headers_are_checked_early(tmp_path):
    (fill(tmp_path, "a.png") / "b.jpg").write_text("<html>Not found</html>")
    dataset = load_dataset(tmp_path)
    assert len(next(dataset.batches(feeds(4)))[0]) == 1
    with pytest.raises(InputError, match=r"b\.jpg: not an image"):
        dataset.check(feeds(4))


def test_an_image_that_is_cut_short_is_named(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:-50])
    with pytest.raises(InputError, match=r"a\.png: not an image, or damaged"):
        decoded(tmp_path, 4, 6)


def test_the_digest_follows_content_and_not_place(tmp_path):
    one, same = (fill(tmp_path / name, "0/a.png", "1/b.png") for name in ("one", "same"))
    other = fill(tmp_path / "other", "1/b.png", "0/a.png")
    assert load_dataset(one).digest == load_dataset(same).digest != load_dataset(other).digest


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no image"):
        load_dataset(tmp_path)
    fill(tmp_path, "a.png", "b.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 3)
    with pytest.raises(InputError, match="limit for an image is 3 pixels"):
        load_dataset(tmp_path).check(feeds(4))
    monkeypatch.setattr("tierbench.models.datasets.labels.MAX_ENTRIES", 1)
    with pytest.raises(InputError, match="limit is 1 files"):
        load_dataset(tmp_path)
