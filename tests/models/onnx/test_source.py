"""Files: external data, links, and those that are not what they should be."""

import numpy as np
import onnx
import pytest

from onnx_text import graph, model
from tierbench.errors import InputError
from tierbench.models.onnx.source import read_source
from tierbench.models.spec import load_model

TEXT = "(float[2,3,4] x) => (float[] y) { flat = Reshape(x, target) y = MatMul(flat, w) }"
MACS = 2 * 12 * 50


def small_model():
    return model(TEXT, target=np.int64([2, 12]), w=(12, 50))


def save_external(folder, size_threshold=0):
    """By default even the Reshape's target is external, so that counting has to read the data."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(small_model(), path, save_as_external_data=True, location="data", size_threshold=size_threshold)
    return path


def test_of_external_data_only_small_constants_are_read(tmp_path):
    path = save_external(tmp_path)
    assert load_model(path).macs == MACS
    assert {t.name: len(t.raw_data) for t in read_source(path).model.graph.initializer} == {
        "target": 16,
        "w": 0,
    }


def test_a_model_counts_without_its_weights_file(tmp_path):
    path = save_external(tmp_path, size_threshold=1024)
    (tmp_path / "data").unlink()
    counted = load_model(path)
    assert (counted.macs, counted.weights) == (MACS, 600)
    assert "'data' is absent" in counted.notes[0]


def test_a_shape_that_was_in_the_absent_file_is_not_guessed(tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "data").unlink()
    assert [node.operator for node in load_model(path).uncounted] == ["Reshape", "MatMul"]


def test_the_digest_ignores_the_files_name(tmp_path):
    for name in ("a.onnx", "b.json"):
        (tmp_path / name).write_bytes(small_model().SerializeToString())
    assert load_model(tmp_path / "a.onnx").digest == load_model(tmp_path / "b.json").digest


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"name,m,n,k\n", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(range(256)), "not an ONNX model"),
        (small_model().SerializeToString()[:1000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (
            onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [])).SerializeToString(),
            "graph is empty",
        ),
    ],
    ids=["empty", "text", "archive", "truncated", "pointer", "no nodes"],
)
def test_a_bad_file_gets_one_line(tmp_path, content, cause):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(InputError, match=rf"^[^\n]*bad\.onnx: [^\n]*{cause}[^\n]*$"):
        load_model(tmp_path / "bad.onnx")


def test_paths_that_are_no_model(tmp_path):
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(2**31)
    for path, cause in (
        (tmp_path / "absent.onnx", "no such file"),
        (tmp_path, "a folder"),
        (tmp_path / "huge.onnx", "limit"),
        ("resnet51", "resnet50"),
    ):
        with pytest.raises(InputError, match=cause):
            load_model(path)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Relu(lost)", "nothing produces"),
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Relu(x) y = Abs(x)", "defined twice"),
        ("y = Constant<value_float=1.0>()", "computes nothing"),
    ],
)
def test_a_damaged_graph_is_refused(body, cause):
    with pytest.raises(InputError, match=cause):
        graph(f"(float[2] x) => (float[] y) {{ {body} }}")


def test_a_name_that_is_not_text_is_refused_in_a_branch_too(tmp_path):
    branches = """then_branch = a () => (float[2] p) { p = Relu(x) },
        else_branch = b () => (float[2] q) { q = Abs(x) }"""
    proto = model(f"(float[2] x) => (float[] y) {{ y = If<{branches}>(c) }}", c=np.array(True))
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString().replace(b"Relu", b"R\xbalu"))
    with pytest.raises(InputError, match="a name in node 0 is not text"):
        load_model(path)


def test_a_weights_file_that_is_cut_short_is_noted_and_still_listed(tmp_path):
    """The list keeps outputs from overwriting it."""
    path = save_external(tmp_path)
    (tmp_path / "data").write_bytes(b"1")
    source = read_source(path)
    assert "'data' is absent or unreadable" in source.notes[0]
    assert source.weight_files == {"data": (tmp_path / "data").resolve()}
