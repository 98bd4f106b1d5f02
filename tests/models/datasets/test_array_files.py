"""Data held in IDX and NumPy files."""

import gzip
import struct
import zipfile

import numpy as np
import pytest

from tierbench.errors import InputError
from tierbench.models.datasets import array_files, load_dataset
from tierbench.models.feeds import Feed

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 4, 6), np.uint8)
X = (PIXELS / 255).astype(np.float32)
Y = np.array([3, 0, 9, 1, 1], np.uint8)


def feed(*shape, dtype=np.float32, name="x"):
    return Feed(name, shape, np.dtype(dtype))


def idx_bytes(values, code=0x08):
    return struct.pack(f">HBB{values.ndim}I", 0, code, values.ndim, *values.shape) + values.tobytes()


def all_inputs(dataset, *feeds):
    return np.concatenate([batch[0] for batch in dataset.batches(feeds)])[: dataset.count]


@pytest.fixture
def images(tmp_path):
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx_bytes(Y))
    path = tmp_path / "t10k-images-idx3-ubyte"
    path.write_bytes(idx_bytes(PIXELS))
    return path


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return save


@pytest.mark.parametrize("shape", [(1, 4, 6), (4, 6, 1), (4, 6), (24,)])
def test_idx_takes_the_models_layout(images, shape):
    dataset = load_dataset(images)
    dataset.check([feed(2, *shape)], (2, 10))
    np.testing.assert_array_equal(all_inputs(dataset, feed(2, *shape)), X.reshape(5, *shape), strict=True)
    assert dataset.labels.tolist() == Y.tolist()
    assert dataset.preprocessing([feed(2, *shape)]).startswith("pixel / 255")


@pytest.mark.parametrize(
    ("images_name", "labels_name", "pack"),
    [
        ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz", gzip.compress),
        ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte", bytes),
        ("T10K-IMAGES.IDX3-UBYTE", "t10k-labels.idx1-ubyte", bytes),
    ],
)
def test_idx_however_it_was_saved(images, tmp_path, images_name, labels_name, pack):
    folder = tmp_path / "other"
    folder.mkdir()
    (folder / images_name).write_bytes(pack(idx_bytes(PIXELS)))
    (folder / labels_name).write_bytes(pack(idx_bytes(Y)))
    (folder / "train-images-idx3-ubyte").write_bytes(idx_bytes(PIXELS[:2]))
    assert load_dataset(folder).digest == load_dataset(folder / images_name).digest
    assert load_dataset(folder).digest == load_dataset(images).digest


def test_idx_of_floats_is_big_endian_and_model_ready(tmp_path):
    (tmp_path / "x").write_bytes(idx_bytes(X.astype(">f4"), 0x0D))
    dataset = load_dataset(tmp_path / "x")
    np.testing.assert_array_equal(all_inputs(dataset, feed(1, 4, 6)), X)
    assert dataset.labels is None


@pytest.mark.parametrize(
    ("preprocessing", "dtype", "expected"),
    [("raw", np.float32, PIXELS), ("symmetric", np.float32, PIXELS / 127.5 - 1), (None, np.uint8, PIXELS)],
)
def test_scalings(images, preprocessing, dtype, expected):
    inputs = all_inputs(load_dataset(images, preprocessing=preprocessing), feed(1, 4, 6, dtype=dtype))
    np.testing.assert_allclose(inputs, expected, atol=1e-6)
    assert inputs.dtype == dtype


def test_the_last_batch_is_filled_and_its_filling_dropped(images):
    dataset, feeds, reused = load_dataset(images), [feed(3, 24)], np.empty((3, 24), np.float32)
    assert [batch[0].shape for batch in dataset.batches(feeds)] == [(3, 24), (3, 24)]
    outputs = dataset.outputs(feeds, lambda inputs: [np.negative(inputs[0], out=reused)])
    np.testing.assert_array_equal(outputs, -X.reshape(5, 24))


def test_a_limit_samples_all_of_the_data_and_keeps_labels_with_inputs(npz):
    path = npz(x=np.arange(1000.0)[:, None], y=np.arange(1000) // 100)
    dataset = load_dataset(path, limit=100)
    assert set(dataset.labels) == set(range(10))
    np.testing.assert_array_equal(all_inputs(dataset, feed(7, 1))[:, 0] // 100, dataset.labels)
    assert dataset.digest == load_dataset(path, limit=100).digest != load_dataset(path).digest
    assert "100 of 1,000" in dataset.preprocessing([feed(7, 1)])
    assert load_dataset(path, limit=5000).count == 1000


def test_the_digest_follows_inputs_and_labels(npz):
    contents = [{"x": X, "y": Y}, {"x": X, "y": Y[::-1]}, {"x": X / 2, "y": Y}, {"x": X}]
    assert len({load_dataset(npz(**arrays)).digest for arrays in contents}) == 4


@pytest.mark.parametrize("y", [Y, Y[:, None], Y.astype(float), np.eye(10)[Y]])
def test_npz(npz, y):
    dataset = load_dataset(npz(X=X.astype(np.float64), y=y))
    inputs = all_inputs(dataset, feed(2, 1, 4, 6, name="image"))
    np.testing.assert_array_equal(inputs, X[:, None], strict=True)
    assert dataset.labels.tolist() == Y.tolist()


def test_several_inputs_go_by_name(npz):
    ids = np.arange(15).reshape(5, 3)
    feeds = [feed(5, 3, dtype=np.int32, name="ids"), feed(5, 3, dtype=np.int64, name="mask")]
    (batch,) = load_dataset(npz(mask=ids > 1, ids=ids)).batches(feeds)
    np.testing.assert_array_equal(batch[0], ids.astype(np.int32), strict=True)
    np.testing.assert_array_equal(batch[1], (ids > 1).astype(np.int64), strict=True)
    with pytest.raises(InputError, match="as 'ids' and 'mask'"):
        load_dataset(npz(x=ids)).check(feeds)


def test_colour_pixels_in_an_npz_are_transposed_when_preprocessed(npz):
    pixels = np.stack([PIXELS, PIXELS // 2, PIXELS // 3], -1)
    inputs = all_inputs(load_dataset(npz(x=pixels), preprocessing="raw"), feed(2, 3, 4, 6))
    np.testing.assert_array_equal(inputs, pixels.transpose(0, 3, 1, 2))


def test_labels_from_another_file_replace_the_datas_own(npz, images, tmp_path):
    np.save(tmp_path / "y.npy", Y[::-1])
    (tmp_path / "y.txt").write_text("1\n1\n9\n0\n3\n")
    for data in (images, npz(x=X, y=Y)):
        for name in ("y.npy", "y.txt"):
            assert load_dataset(data, tmp_path / name).labels.tolist() == Y[::-1].tolist()


@pytest.mark.parametrize(
    ("arrays", "model", "output", "message"),
    [
        ({"x": X}, feed(1, 6, 4), (1, 10), "inputs of 4x6, but .* takes 6x4"),
        ({"x": np.zeros((5, 4, 4, 3))}, feed(1, 3, 4, 4), (1, 10), "4x4x3, but .* takes 3x4x4"),
        ({"x": PIXELS}, feed(1, 4, 6), (1, 10), "holds uint8.*choose a preprocessing"),
        ({"x": X}, feed(1, 4, 6, dtype=np.int64), (1, 10), "holds float32"),
        ({"x": PIXELS}, feed(1, 4, 6, dtype=np.int8), (1, 10), "ranges from"),
        ({"x": X * np.nan}, feed(1, 4, 6), (1, 10), "NaN"),
        ({"x": X, "y": Y[:4]}, feed(1, 4, 6), (1, 10), "4 labels, but .* 5 inputs"),
        ({"x": X, "y": Y + 1}, feed(1, 4, 6), (1, 10), "from 1 to 10, but the model has 10 classes"),
        ({"x": X, "y": -np.ones(5)}, feed(1, 4, 6), (1, 10), "from -1"),
        ({"x": X, "y": Y / 2}, feed(1, 4, 6), (1, 10), "whole number"),
        ({"x": X, "y": np.array(list("abcde"))}, feed(1, 4, 6), (1, 10), "whole number"),
        ({"x": X, "y": Y}, feed(1, 4, 6), (1, 7, 10), "one score for each class"),
        ({"x": X}, feed(2, 4, 6), (10,), "no row for each"),
        ({"x": X}, feed(0, 4, 6), (1, 10), "batch axis"),
        ({"a": X, "b": X}, feed(1, 4, 6), (1, 10), "holds 'a', 'b'"),
        ({"x_train": X, "x_test": X[:2]}, feed(1, 4, 6), (1, 10), "save the inputs as x"),
        ({"x": X[:0]}, feed(1, 4, 6), (1, 10), "one row for each"),
        ({"y": Y}, feed(1, 4, 6), (1, 10), "no inputs"),
        ({"x": np.array([{}], object)}, feed(1, 4, 6), (1, 10), "never unpickled"),
    ],
)
def test_an_npz_that_does_not_fit(npz, arrays, model, output, message):
    with pytest.raises(InputError, match=f"data.npz.*{message}"):
        load_dataset(npz(**arrays)).check([model], output)


@pytest.mark.parametrize(
    ("feeds", "preprocessing", "message"),
    [
        ([feed(1, 3, 224, 224)], None, "images are 4x6, but .* takes 3x224x224"),
        ([feed(1, 25)], None, "images are 4x6"),
        ([feed(1, 26)], None, "takes 26 float32"),
        ([feed(1, 24, dtype=np.int64)], None, "takes 24 int64"),
        ([feed(1, 24), feed(1, 24)], None, "the model has 2"),
        ([feed(1, 24)], "imagenet", "for RGB"),
        ([feed(1, 24, dtype=np.uint8)], "unit", "gives floats"),
        ([feed(1, 24)], "caffe", "choose from unit"),
    ],
)
def test_images_that_do_not_fit(images, feeds, preprocessing, message):
    with pytest.raises(InputError, match=message):
        load_dataset(images, preprocessing=preprocessing).check(feeds)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"hello", "not a known data format"),
        (idx_bytes(PIXELS)[:-1], "cut short"),
        (idx_bytes(PIXELS)[:9], "cut short"),
        (gzip.compress(idx_bytes(PIXELS), mtime=0)[:-9], "cut short"),
        (gzip.compress(b"a tar archive", mtime=0), "not an IDX file"),
        (struct.pack(">HBB3I", 0, 8, 3, 2**31, 2**31, 2**31), "may hold 1 to"),
        (idx_bytes(Y), "holds labels"),
        (b"PK\x03\x04 and no more", "damaged"),
        (b"\x93NUMPY\x01\x00\x04\x00{'a\n", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "data")


def test_other_refusals(npz, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"no such file.*fashion-mnist"):
        load_dataset(tmp_path / "absent")
    with pytest.raises(InputError, match="1 or more"):
        load_dataset(npz(x=X), limit=0)
    with pytest.raises(InputError, match="model-ready"):
        load_dataset(npz(x=X), preprocessing="unit")
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cat.png", "")
    with pytest.raises(InputError, match="unpack it"):
        load_dataset(tmp_path / "photos.zip")
    monkeypatch.setattr(array_files, "MAX_NUMPY_BYTES", 10_000)
    np.savez_compressed(tmp_path / "zeros.npz", x=np.zeros(10_000))
    with pytest.raises(InputError, match="unpacks to"):
        load_dataset(tmp_path / "zeros.npz")
